"""Weighted sums, against closed forms, enumeration and simulation."""

import pickle
from dataclasses import dataclass

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import copula_ppl as cp
from copula_ppl._data.tables import read_table
from copula_ppl.dependence import Dependence, Gaussian, StudentT
from copula_ppl.dependence.copulas._archimedean import ExchangeableArchimedean
from copula_ppl.distributions import Hurdle
from copula_ppl.marginals import ModelInputs
from copula_ppl.marginals._predictive import Outputs, Predictive
from copula_ppl.prediction import _weighted_sum, create_joint_distribution

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CORRELATION = np.array([[1, 0.6, -0.3], [0.6, 1, 0.2], [-0.3, 0.2, 1]])
SCALE = np.array([0.5, 2.0, 1.0])
COVARIANCE = CORRELATION * np.outer(SCALE, SCALE)
LEVELS = np.array([0.001, 0.05, 0.5, 0.999])
TASKS = read_table(pd.DataFrame(np.zeros((1, 3)), columns=list("abc")), "Y").columns


@dataclass
class FixedCopula(Dependence):
    """A Gaussian or a Student-t copula, or an Archimedean one of the given `kind`."""

    matrix: np.ndarray
    df: float = np.inf
    kind: str | None = None

    def _fit(self, X, Z):
        return {}

    def copula(self, X_values):
        if self.kind:
            return ExchangeableArchimedean(np.full(len(X_values), 2.0), self.kind, 3)
        gaussian = Gaussian(np.linalg.inv(self.matrix), self.matrix, len(X_values))
        return gaussian if np.isinf(self.df) else StudentT.from_gaussian(gaussian, self.df)


def sample_value(name):
    return numpyro.sample(name, dist.Normal())


def create_normal_outputs(inputs):
    return [Outputs((0, 1, 2), dist.Normal(inputs.features + sample_value("shift"), sample_value("scale") * SCALE))]


def create_student_t_outputs(inputs):
    return [Outputs((0, 1, 2), dist.StudentT(sample_value("df"), inputs.features + np.zeros(3), SCALE))]


def create_count_outputs(inputs):
    return [Outputs((0, 1, 2), dist.Poisson(sample_value("rate") * SCALE + inputs.features))]


def create_hurdle_outputs(inputs):
    return [Outputs((0, 1, 2), Hurdle(inputs.features + np.zeros(3), dist.LogNormal(sample_value("shift"), SCALE / 2)))]


def build_joint(model, draws, dependence=None, x=(0.0,), correlations=None):
    draws = {name: np.asarray(values, float) for name, values in draws.items()}
    seeds = np.zeros((len(next(iter(draws.values()))), 2), np.uint32)
    predictive = Predictive(jax.tree_util.Partial(model), draws, seeds)
    inputs = ModelInputs(np.reshape(x, (-1, 1)))
    return create_joint_distribution(
        predictive, dependence or FixedCopula(CORRELATION), inputs, TASKS, None, correlations
    )


def build_normal_joint(x=(0.0,), dependence=None):
    return build_joint(create_normal_outputs, {"shift": [0], "scale": [1]}, dependence, x)


def assert_matches_location_scale(total, standard, location, scale):
    """Compare with a symmetric SciPy distribution, to 1% of the distance from `location`."""
    quantiles = standard.ppf(LEVELS)[:, None]
    assert_allclose((total.quantile(LEVELS) - location) / scale - quantiles, 0, atol=0.01 * abs(quantiles[0, 0]))
    assert_allclose(total.cdf(location + scale * quantiles[0]), 0.001, rtol=0.01)
    assert_allclose(1 - total.cdf(location + scale * quantiles[-1]), 0.001, rtol=0.01)
    if np.isfinite(standard.mean()):
        shortfall = standard.expect(ub=quantiles[0, 0]) / 0.001
        assert_allclose((total.expected_shortfall(0.001) - location) / scale, shortfall, rtol=0.01)
        assert_allclose((total.expected_shortfall(0.001, "upper") - location) / scale, -shortfall, rtol=0.01)


@settings(max_examples=5)
@given(st.integers(0, 10**6))
def test_sum_of_normals_is_normal_for_weights_of_any_sign_in_each_row(seed):
    x = np.array([-1.0, 30.0])
    weights = np.random.default_rng(seed).normal(size=(2, 3)) * [[1, 1, 1], [1, 0, 1]]
    total = build_normal_joint(x).combine(weights)
    scale = np.sqrt(np.einsum("ri,ij,rj->r", weights, COVARIANCE, weights))
    assert_allclose(total.mean(), x * weights.sum(1))
    assert_matches_location_scale(total, stats.norm(), x * weights.sum(1), scale)


def test_sum_of_a_multivariate_student_t_is_student_t_before_and_after_a_condition():
    joint = build_joint(create_student_t_outputs, {"df": [4]}, FixedCopula(CORRELATION, 4))
    weights = np.array([2.0, -1.0, 0.5])
    assert_matches_location_scale(joint.combine(weights), stats.t(4), 0, np.sqrt(weights @ COVARIANCE @ weights))

    slopes = COVARIANCE[0] / COVARIANCE[0, 0]
    covariance = (COVARIANCE - np.outer(slopes, COVARIANCE[0])) * (4 + 2**2 / COVARIANCE[0, 0]) / 5
    total = joint.condition({"a": 2.0}).combine(weights)
    assert_matches_location_scale(total, stats.t(5), 2 * slopes @ weights, np.sqrt(weights @ covariance @ weights))


def test_sum_of_independent_cauchy_outputs_is_cauchy_and_has_no_shortfall():
    total = build_joint(create_student_t_outputs, {"df": [1]}, FixedCopula(np.eye(3))).combine([1, -1, 2])
    assert_matches_location_scale(total, stats.cauchy(), 0, SCALE @ [1, 1, 2])
    assert total.expected_shortfall(0.01) == -np.inf
    assert total.expected_shortfall(0.01, "upper") == np.inf


def test_sum_of_independent_counts_is_poisson_with_exact_atoms():
    total = build_joint(create_count_outputs, {"rate": [1]}, FixedCopula(np.eye(3))).combine([0.1, 0.1, 0.1])
    counts = np.arange(40)
    expected = stats.poisson(SCALE.sum())
    assert_allclose(total.quantile([0, *LEVELS, 1])[:, 0], [0, *expected.ppf(LEVELS) / 10, np.inf])
    assert_allclose(total.cdf(counts[:, None] / 10)[:, 0], expected.cdf(counts), rtol=0.01)
    assert total.cdf(0.3) == total.cdf(0.39)
    assert_allclose(total.expected_shortfall(0.05), expected.expect(ub=1, conditional=True) / 10, rtol=0.01)
    shortfall = expected.expect(lb=expected.ppf(0.999), conditional=True) / 10
    assert_allclose(total.expected_shortfall(0.001, "upper"), shortfall, rtol=0.01)


@pytest.mark.parametrize("condition", [None, {"a": 1.5}])
def test_joint_posterior_gives_a_mixture_of_normals(condition):
    rng = np.random.default_rng(0)
    shifts, scales, correlations = rng.normal(0, 0.5, 100), rng.lognormal(0, 0.3, 100), rng.uniform(-0.3, 0.9, 100)
    matrices = correlations[:, None, None] * (1 - np.eye(3)) + np.eye(3)
    joint = build_joint(create_normal_outputs, {"shift": shifts, "scale": scales}, correlations=matrices)
    weights = np.array([1.0, 1.0, -0.5])
    means = shifts[:, None] * np.ones(3)
    covariances = matrices * np.outer(SCALE, SCALE) * scales[:, None, None] ** 2
    probabilities = np.ones(100)
    if condition:
        joint = joint.condition(condition)
        probabilities = stats.norm.pdf(1.5, shifts, scales * SCALE[0])
        slopes = covariances[:, 0] / covariances[:, :1, 0]
        means = means + slopes * (1.5 - means[:, :1])
        covariances = covariances - slopes[:, :, None] * covariances[:, None, 0]
    components = stats.norm(means @ weights, np.sqrt(covariances @ weights @ weights))
    levels = components.cdf(joint.combine(weights).quantile(LEVELS)) @ probabilities / probabilities.sum()
    assert_allclose(np.minimum(levels, 1 - levels), np.minimum(LEVELS, 1 - LEVELS), rtol=0.02)


@pytest.mark.parametrize(
    ("dependence", "condition"),
    [
        (FixedCopula(None, kind="clayton"), {}),
        (FixedCopula(CORRELATION, 5), {"lower": {"a": 0.0, "b": 1.0}}),
        pytest.param(FixedCopula(None, kind="gumbel"), {"Y_partial": {"a": 0.0}}, marks=pytest.mark.slow),
    ],
)
def test_mixed_outputs_agree_with_simulation(dependence, condition):
    total = build_joint(create_hurdle_outputs, {"shift": [0]}, dependence).condition(**condition).combine([1, 1, -2])
    draws = total.sample(200_000, random_state=0)[:, 0]
    values = np.r_[np.quantile(draws, [0.01, 0.2, 0.9, 0.99]), -1e-9, 0]
    expected = (draws[:, None] <= values).mean(0)
    errors = total.cdf(values[:, None])[:, 0] - expected
    assert (np.abs(errors) < 4 * np.sqrt(expected * (1 - expected) / len(draws)) + 0.002 * expected).all()
    assert_allclose(total.expected_shortfall(0.05), draws[draws <= np.quantile(draws, 0.05)].mean(), rtol=0.02)


def test_extreme_condition_reaches_beyond_the_quantile_table():
    weights = np.array([0.0, 1.0, 0.0])
    total = build_normal_joint().condition({"a": 4.5}).combine(weights)
    assert_matches_location_scale(total, stats.norm(), 9 * 0.6 * 2, 2 * 0.8)


def test_sum_without_a_free_task_is_a_point_mass():
    total = build_normal_joint().condition({"a": 2.0}).combine([[3, 0, 0], [0, 0, 0]])
    for result in (total.mean(), total.quantile(0), total.quantile(0.3), total.expected_shortfall(0.1, "upper")):
        assert_array_equal(result, [6, 0])
    assert_array_equal(total.cdf([[5.9, 0], [6, -0.1], [np.inf, np.nan]]), [[0, 1], [1, 0], [1, np.nan]])


def test_results_depend_on_neither_the_format_nor_the_other_rows_nor_the_cache(monkeypatch):
    joint = build_normal_joint([0.0, 1.0])
    total = joint.combine([1, 0, -2])
    expected = total.quantile(0.01)
    for weights in ({"c": -2, "a": 1}, pd.Series({"c": -2, "a": 1}), pd.DataFrame({"c": [-2, -2], "a": [1, 1]})):
        assert_array_equal(joint.combine(weights).weights, total.weights)
    assert_array_equal(pickle.loads(pickle.dumps(total)).quantile(0.01), expected)
    assert_allclose(build_normal_joint([1.0]).combine([1, 0, -2]).quantile(0.01), expected[1], rtol=1e-6)
    monkeypatch.setattr(_weighted_sum, "_TABLE_CACHE_BYTES", 0)
    assert_array_equal(joint.combine([1, 0, -2]).quantile(0.01), expected)
    assert_allclose(total.sample(5, random_state=0), joint.sample(5, random_state=0) @ [1, 0, -2])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 2], "weights has 2 values, but the model has 3 tasks"),
        (np.ones((3, 3)), "weights has 3 rows"),
        ([1, np.nan, 1], "'b' of weights has a missing or infinite"),
        ({"a": np.inf}, "'a' of weights has a missing or infinite"),
        ({"d": 1}, "'d'"),
        ({"a": "half"}, "must hold numbers"),
        (1.0, "a number for each task"),
    ],
)
def test_invalid_weights_raise(weights, message):
    with pytest.raises(ValueError, match=message):
        build_normal_joint([0.0, 1.0]).combine(weights)


def test_invalid_arguments_raise():
    total = build_normal_joint([0.0, 1.0]).combine([1, 1, 1])
    with pytest.raises(ValueError, match="level"):
        total.quantile(95)
    with pytest.raises(ValueError, match="tail"):
        total.expected_shortfall(0.05, "left")
    with pytest.raises(ValueError, match="value"):
        total.cdf([1, 2, 3])


def test_dependence_model_samples_its_own_copula():
    Z = np.random.default_rng(0).multivariate_normal(np.zeros(3), CORRELATION, 300)
    dependence = cp.StaticGraph(penalty=0.01, tails="gaussian").fit(None, Z)
    draws = dependence.sample(num_draws=20_000, random_state=0)
    assert draws.shape == (20_000, 1, 3)
    assert_allclose(np.cov(draws[:, 0].T), dependence.correlation()[0], atol=0.04)
    with pytest.raises(ValueError, match="num_draws"):
        dependence.sample(num_draws=0)
