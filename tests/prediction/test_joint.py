"""The joint distribution of normal marginals is a multivariate normal, and that of other pairs has a quadrature."""

import pickle

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from copula_ppl._runtime.mesh import create_executor
from copula_ppl.marginals._predictive import Outputs

SLOPE = np.array([1.0, -2.0, 300.0])
SCALE = np.array([0.5, 2.0, 100.0])
X = np.linspace(-0.9, 0.9, 5)


def create_normal_outputs(X):
    return [Outputs((0, 1, 2), dist.Normal(X * numpyro.sample("slope", dist.Normal()), SCALE))]


def create_gamma_and_student_t_outputs(X):
    shape = numpyro.sample("shape", dist.Exponential())
    return [Outputs(1, dist.StudentT(shape + 2, X[:, 0] + shape / 3, 2.0)), Outputs(0, dist.Gamma(shape, 2.0))]


def compute_ar1_correlation(x):
    return x[0] ** np.abs(np.subtract.outer(range(3), range(3)))


def compute_covariance(x):
    return compute_ar1_correlation([x]) * np.outer(SCALE, SCALE)


@pytest.fixture(scope="module")
def build_normal_joint(build_distribution):
    return lambda x: build_distribution(create_normal_outputs, {"slope": [SLOPE]}, compute_ar1_correlation, x)


@given(st.integers(0, 10**6), st.floats(0.1, 40), st.floats(0, 1))
def test_log_prob_is_the_multivariate_normal_of_the_observed_values(
    build_normal_joint, seed, max_score, missing_fraction
):
    rng = np.random.default_rng(seed)
    Y = X[:, None] * SLOPE + max_score * SCALE * rng.uniform(-1, 1, (5, 3))
    Y[rng.random(Y.shape) < missing_fraction] = np.nan
    expected = [
        stats.multivariate_normal(
            (x * SLOPE)[observed_mask], compute_covariance(x)[observed_mask][:, observed_mask]
        ).logpdf(y[observed_mask])
        if observed_mask.any()
        else 0
        for x, y, observed_mask in zip(X, Y, ~np.isnan(Y), strict=True)
    ]
    marginals = stats.norm(X[:, None] * SLOPE, SCALE)
    assert_allclose(build_normal_joint(X).log_prob(Y), expected, rtol=1e-9, atol=1e-9)
    assert_allclose(build_normal_joint(X).marginal_log_prob(Y), marginals.logpdf(Y), rtol=1e-9)
    assert_allclose(build_normal_joint(X).marginal_cdf(Y), marginals.cdf(Y), rtol=1e-8, atol=1e-300)


def test_samples_have_each_rows_mean_and_covariance(build_normal_joint):
    draws = build_normal_joint(X).sample(50_000, random_state=0)
    assert draws.shape == (50_000, 5, 3)
    for x, row in zip(X, draws.swapaxes(0, 1), strict=True):
        assert_allclose((row.mean(0) - x * SLOPE) / SCALE, 0, atol=0.02)
        assert_allclose(np.cov((row / SCALE).T), compute_ar1_correlation([x]), atol=0.025)
    assert abs(np.corrcoef(draws[:, 0, 0], draws[:, 1, 0])[0, 1]) < 0.02


def test_summaries_match_the_multivariate_normal(build_normal_joint):
    joint = build_normal_joint(X)
    matrices = np.array([compute_ar1_correlation([x]) for x in X])
    marginals = stats.norm(X[:, None] * SLOPE, SCALE)
    levels = np.array([1e-12, 0.5, 0.9])
    assert_allclose(joint.mean(), marginals.mean())
    assert_allclose(joint.mean_draws(), marginals.mean()[None])
    assert_allclose(joint.quantile(0.9), marginals.ppf(0.9))
    assert_allclose(joint.quantile(levels.tolist()), marginals.ppf(levels[:, None, None]), atol=1e-12)
    assert_allclose(joint.correlation(), matrices)
    assert_allclose(joint.precision(), np.linalg.inv(matrices))
    assert_allclose(joint.kendall_tau(), np.arcsin(matrices) * 2 / np.pi)
    assert_allclose(joint.mode(), marginals.mean(), atol=1e-4)


def test_a_seed_gives_the_same_draws_from_a_new_a_used_and_a_pickled_distribution(build_normal_joint, monkeypatch):
    joint = build_normal_joint(X)
    first_samples = joint.sample(7, random_state=3)
    assert first_samples.dtype == np.float64
    assert_array_equal(joint.sample(7, random_state=3), first_samples)
    assert not np.isin(joint.sample(7, random_state=4), first_samples).any()
    monkeypatch.setattr(joint, "_dependence", None)  # The class from conftest cannot be imported.
    unpickled_joint = pickle.loads(pickle.dumps(joint))
    unpickled_joint._dependence = build_normal_joint(X)._dependence
    assert_array_equal(unpickled_joint.sample(7, random_state=3), first_samples)


def test_a_distribution_and_its_conditions_keep_their_mesh(build_normal_joint, monkeypatch):
    executor = create_executor(jax.sharding.Mesh(jax.devices()[:1], "rows"))
    steps = []
    with executor.activate("predict_dist"):
        joint = build_normal_joint(X)
    activate = executor.activate
    map_rows = executor.map_rows
    monkeypatch.setattr(executor, "activate", lambda call_name: steps.append(call_name) or activate(call_name))
    monkeypatch.setattr(
        executor,
        "map_rows",
        lambda *args, **kwargs: steps.append(kwargs.get("description")) or map_rows(*args, **kwargs),
    )
    assert_array_equal(
        *(distribution.condition({"task0": 0.2}).sample(3, 0) for distribution in (joint, build_normal_joint(X)))
    )
    assert "Marginals" in steps[steps.index("sample") :]


def test_many_rows_are_sampled_in_blocks(build_normal_joint):
    x = np.linspace(-0.9, 0.9, 4500)
    joint = build_normal_joint(x)
    scores = (joint.sample(4, random_state=0) - x[:, None] * SLOPE) / SCALE
    assert stats.kstest(scores[..., 0].ravel(), "norm").pvalue > 0.01
    assert_allclose(np.polyfit(x, (scores[..., 0] * scores[..., 1]).mean(0), 1), [1, 0], atol=0.06)


def test_a_single_row_with_many_posterior_draws_needs_no_padding(build_distribution):
    slopes = np.linspace(0.8, 1.2, 50)[:, None] * SLOPE
    joint = build_distribution(create_normal_outputs, {"slope": slopes}, compute_ar1_correlation, [0.5])
    marginals = stats.norm(0.5 * slopes[:, None], SCALE)
    assert_allclose(marginals.cdf(joint.quantile(0.9)).mean(0), 0.9)
    Y = np.outer([-1, 0, 2], SCALE)
    assert_allclose(joint.marginal_cdf(Y), marginals.cdf(Y).mean(0))


def test_frames_match_by_name_and_one_row_broadcasts(build_normal_joint):
    Y = np.random.default_rng(0).normal(size=(300, 3)) * SCALE
    frame = pd.DataFrame(Y).add_prefix("task").iloc[:, ::-1]
    expected = stats.multivariate_normal(0.5 * SLOPE, compute_covariance(0.5)).logpdf(Y)
    assert_allclose(build_normal_joint([0.5]).log_prob(frame), expected)
    assert_allclose(build_normal_joint([0.5]).log_prob(Y[0].tolist()), expected[:1])
    assert build_normal_joint([0.5]).marginal_cdf(Y).shape == (300, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda joint: joint.log_prob(np.zeros((4, 3))), "Y has 4 rows, but the X of predict_dist has 5"),
        (lambda joint: joint.log_prob(np.zeros((5, 2))), "Y has 2 columns"),
        (lambda joint: joint.log_prob(np.full((5, 3), np.inf)), "'task0' of Y has an infinite value"),
        (lambda joint: joint.log_prob(pd.DataFrame({"task0": X})), "lacks the columns"),
        (lambda joint: joint.sample(0), "num_draws"),
        (lambda joint: joint.sample(1, random_state="a"), "random_state"),
        (lambda joint: joint.sample(10**13), r"\(10000000000000, 5, 3\) and take 1,117,587.1 GiB"),
        (lambda joint: joint.quantile(90), "level"),
        (lambda joint: joint.quantile([0.5, np.nan]), "level"),
        (lambda joint: joint.mode("newton"), "method must be one of 'admm', 'gradient'"),
    ],
)
def test_invalid_arguments_raise_value_error(build_normal_joint, call, message):
    with pytest.raises(ValueError, match=message):
        call(build_normal_joint(X))


@pytest.fixture(scope="module")
def build_gamma_student_t_joint(build_distribution):
    return lambda x: build_distribution(
        create_gamma_and_student_t_outputs, {"shape": [2.0, 3.0, 4.5]}, [[1, 0.7], [0.7, 1]], x
    )


def test_the_density_integrates_to_one_and_agrees_with_its_samples(build_gamma_student_t_joint):
    joint = build_gamma_student_t_joint([0.5])
    nodes, weights = np.polynomial.legendre.leggauss(10)

    def create_quadrature_rule(edges):
        half_width = np.diff(edges)[:, None] / 2
        return (edges[:-1, None] + half_width * (1 + nodes)).ravel(), (half_width * weights).ravel()

    gamma_edges = np.array([0, 0.01, 0.1, 0.5, 1, 1.5, 2.5, 4, 7, 16])
    student_t_edges = np.array([-300, -60, -20, -8, -3, 0, 1.5, 3, 6, 12, 25, 60, 300])
    gamma_nodes, gamma_weights = create_quadrature_rule(gamma_edges)
    student_t_nodes, student_t_weights = create_quadrature_rule(student_t_edges)
    density = np.exp(
        joint.log_prob(np.stack(np.meshgrid(gamma_nodes, student_t_nodes, indexing="ij"), -1).reshape(-1, 2))
    )
    mass = (
        (density.reshape(len(gamma_nodes), -1) * np.outer(gamma_weights, student_t_weights))
        .reshape(9, 10, 12, 10)
        .sum((1, 3))
    )
    assert_allclose(mass.sum(), 1, atol=1e-5)

    sample_count = 400_000
    counts = np.histogram2d(*joint.sample(sample_count, random_state=0)[:, 0].T, [gamma_edges, student_t_edges])[0]
    assert np.all(np.abs(counts - sample_count * mass) < 4 * np.sqrt(sample_count * mass) + 3)

    # Integrating the Student-t task out leaves the Gamma mixture.
    expected = stats.gamma([2.0, 3.0, 4.5], scale=0.5).pdf(1.2).mean()
    assert_allclose(
        np.exp(joint.log_prob(np.column_stack([np.full_like(student_t_nodes, 1.2), student_t_nodes])))
        @ student_t_weights,
        expected,
        rtol=1e-5,
    )
    assert_allclose(np.exp(joint.log_prob([1.2, np.nan])), expected)


def test_log_prob_is_minus_infinity_outside_the_support_and_never_nan(build_gamma_student_t_joint):
    joint = build_gamma_student_t_joint([0.5])
    assert_array_equal(joint.log_prob([[-1, 0], [0, 0], [-1, np.nan]]), -np.inf)
    assert np.isfinite(joint.log_prob([[1e-300, 1e300], [1e6, -1e300]])).all()
    assert not np.isnan(joint.log_prob([[1.7e308, -1.7e308], [1.7e308, np.nan]])).any()


def test_a_rows_results_do_not_depend_on_the_other_rows(build_gamma_student_t_joint):
    x = np.random.default_rng(0).normal(size=270) * 5
    Y = np.column_stack([np.abs(x), x])
    Y[::2, 0] = np.nan
    all_rows_joint = build_gamma_student_t_joint(x)
    last_rows_joint = build_gamma_student_t_joint(x[-3:])
    assert_allclose(all_rows_joint.log_prob(Y)[-3:], last_rows_joint.log_prob(Y[-3:]), rtol=1e-13)
    assert_allclose(all_rows_joint.quantile(0.8)[-3:], last_rows_joint.quantile(0.8), rtol=1e-13)
    assert_allclose(all_rows_joint.mode()[-3:], last_rows_joint.mode(), rtol=1e-7)
