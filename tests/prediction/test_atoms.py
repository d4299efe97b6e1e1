"""Discrete and mixed outputs, against SciPy's distributions, enumeration and rejection sampling."""

import copy
import itertools
from dataclasses import replace

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from copula_ppl.distributions import Censored, Hurdle, Ordinal, ZeroInflated
from copula_ppl.marginals._predictive import Outputs
from copula_ppl.prediction import create_joint_distribution

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

RATES = np.array([0.8, 1.2])
LEVELS = np.array([-1.5, 0.0, 0.25, 10.0])
CUTPOINTS = np.array([-1.0, 0.2, 1.5])
DISCRETE_CORRELATION = np.array([[1, 0.8, -0.5], [0.8, 1, -0.3], [-0.5, -0.3, 1]])
MIXED_CORRELATION = 0.5 + 0.5 * np.eye(4)
NAN = np.nan


def create_discrete_outputs(X):
    rate = numpyro.sample("rate", dist.Exponential()) * X
    count = ZeroInflated(np.array([-40.0, -1.0]), dist.Poisson(rate))
    return [Outputs((0, 1), count), Outputs(2, Ordinal(0 * X[:, 0], CUTPOINTS, LEVELS))]


def create_mixed_outputs(X):
    shift = numpyro.sample("shift", dist.Normal()) + X[:, 0]
    return [
        Outputs(0, dist.Normal(shift, 2.0)),
        Outputs(1, Hurdle(X[:, 0] - 1, dist.LogNormal(shift - X[:, 0], 0.5))),
        Outputs(2, Censored(dist.Normal(shift, 1.0), -1.0, 0.5)),
        Outputs(3, dist.Bernoulli(logits=shift)),
    ]


def compute_count_cdf(k, x, task):
    zero_probability = special.expit([-40, -1][task])
    return np.where(
        k < 0,
        0,
        zero_probability + (1 - zero_probability) * stats.poisson.cdf(np.asarray(k)[..., None], RATES * x).mean(-1),
    )


@pytest.fixture(scope="module")
def build_discrete_joint(build_distribution):
    return lambda x: build_distribution(create_discrete_outputs, {"rate": RATES}, DISCRETE_CORRELATION, x)


@pytest.fixture(scope="module")
def enumerated_masses(build_discrete_joint):
    grid = np.array(list(itertools.product(range(16), range(16), LEVELS)))
    return grid, np.exp(build_discrete_joint([2.5]).log_prob(grid))


@pytest.fixture(scope="module")
def mixed_joint(build_distribution):
    return build_distribution(create_mixed_outputs, {"shift": [0.0]}, MIXED_CORRELATION, [0.0])


@pytest.fixture(scope="module")
def reference_samples():
    """Samples of `mixed_joint`, drawn with SciPy."""
    z = np.random.default_rng(1).multivariate_normal(np.zeros(4), MIXED_CORRELATION, 400_000)
    positive_level = (special.ndtr(z[:, 1]) - special.expit(-1)) / special.expit(1)
    cost = np.exp(0.5 * special.ndtri(positive_level.clip(0)))
    return np.column_stack([2 * z[:, 0], cost, z[:, 2].clip(-1, 0.5), z[:, 3] > 0])


def test_masses_sum_to_one_and_are_rectangle_probabilities(build_discrete_joint, enumerated_masses):
    grid, mass = enumerated_masses
    assert_allclose(mass.sum(), 1, atol=2e-4)
    score_bounds = special.ndtri(
        np.column_stack([compute_count_cdf(np.array([2, 3]), 2.5, 0), compute_count_cdf(np.array([1, 2]), 2.5, 1)])
    )
    low, high = np.column_stack([score_bounds, special.ndtri(special.expit(CUTPOINTS[:2]))])
    expected = stats.multivariate_normal(cov=DISCRETE_CORRELATION).cdf(high, lower_limit=low)
    assert_allclose(mass[(grid == [3, 2, 0]).all(1)], expected, rtol=5e-3)
    assert_allclose(
        np.exp(build_discrete_joint([2.5]).log_prob([3, NAN, NAN])), stats.poisson.pmf(3, 2.5 * RATES).mean()
    )
    inside_mask = (grid[:, 0] > 1) & (grid[:, 2] <= 0.25)
    assert_allclose(
        build_discrete_joint([2.5]).probability({"task0": 1}, {"task2": 0.25}), mass[inside_mask].sum(), atol=2e-4
    )


def test_counts_of_any_size_have_integer_samples_and_exact_quantiles(build_discrete_joint):
    x = np.array([0.01, 2.5, 40, 5000])
    levels = np.array([1e-9, 0.1, 0.6, 0.999])
    joint = build_discrete_joint(x)
    draws = joint.sample(40_000, random_state=0)
    quantiles = joint.quantile(levels)
    assert_array_equal(draws[..., :2] % 1, 0)
    assert_array_equal(np.unique(draws[..., 2]), LEVELS)
    for row, task in itertools.product(range(4), range(2)):
        values, frequency = np.unique(draws[:, row, task], return_counts=True)
        assert_allclose(frequency.cumsum() / 40_000, compute_count_cdf(values, x[row], task), atol=0.01)
        assert (compute_count_cdf(quantiles[:, row, task], x[row], task) >= levels).all()
        assert (compute_count_cdf(quantiles[:, row, task] - 1, x[row], task) < levels).all()
    assert_array_equal(quantiles[:, 0, 2], [-1.5, -1.5, 0.25, 10])
    assert_array_equal(joint.quantile([0, 1])[:, 0], [[0, 0, -1.5], [np.inf, np.inf, 10]])
    assert_allclose(joint.marginal_cdf(np.full((4, 3), 2.5))[1, 0], compute_count_cdf(2, 2.5, 0))


def test_the_table_of_a_long_count_is_accurate(build_discrete_joint):
    _, marginals, table, _ = next(build_discrete_joint([5000.0])._iterate_blocks(""))
    z = np.linspace(-5, 5, 4001)
    y = table.compute_values(marginals, np.tile(z, (1, 3, 1)))[0]
    for task in range(2):
        assert (compute_count_cdf(y[task], 5000, task) > special.ndtr(z) - 3e-4).all()
        assert (compute_count_cdf(y[task] - 1, 5000, task) < special.ndtr(z) + 3e-4).all()
    assert table.discrete.y.shape[-1] < 500


def test_the_mode_of_discrete_outputs_matches_enumeration(build_discrete_joint, enumerated_masses):
    grid, mass = enumerated_masses
    assert_array_equal(build_discrete_joint([2.5]).mode()[0], grid[mass.argmax()])
    inside_mask = (grid[:, 1] > 2) & (grid[:, 2] == 0)
    conditional = build_discrete_joint([2.5]).condition({"task2": 0}, lower={"task1": 2})
    weight = mass * inside_mask / mass[inside_mask].sum()
    assert_array_equal(conditional.mode()[0], grid[weight.argmax()])
    assert_allclose(conditional.mean()[0], weight @ grid, atol=3e-3)
    assert_allclose(np.exp(conditional.log_prob(grid)), weight, atol=2e-4)
    assert_array_equal(conditional.quantile(0)[0], [0, 3, 0])


@pytest.mark.parametrize(
    ("row", "message"), [([-1, 0, 0], "'task0'.*-1.0"), ([0, 1.5, 0], "'task1'.*1.5"), ([0, 0, 3], "'task2'.*3.0")]
)
def test_value_outside_a_discrete_support_raises_value_error(build_discrete_joint, row, message):
    joint = build_discrete_joint([2.5])
    for method in (joint.log_prob, joint.marginal_log_prob, joint.condition):
        with pytest.raises(ValueError, match=message):
            method(row)


def test_string_levels_are_accepted_by_name_or_by_code(mixed_joint):
    joint = copy.copy(mixed_joint)
    joint._tasks = replace(mixed_joint._tasks, levels=(None, None, None, ("no", "yes")))
    assert_allclose(joint.probability(lower={"task3": ["no", "yes", None]}), [0.5, 0, 1])
    frame = pd.DataFrame({"task0": [0.0], "task1": 1.0, "task2": 0.0, "task3": "yes"})
    assert_array_equal(joint.log_prob(frame), joint.log_prob([0, 1, 0, 1]))
    with pytest.raises(ValueError, match="'task3' of Y_partial has the unseen level 'maybe'"):
        joint.condition({"task3": "maybe"})


def test_nearly_certain_atom_gives_a_small_conditional_mean(build_distribution):
    conditional = build_distribution(
        create_mixed_outputs, {"shift": [0.0]}, MIXED_CORRELATION, [12.0, 16.0, 41.0]
    ).condition({"task0": [14, 18, 43]})
    mean = conditional.mean()[:, 1]
    assert ((mean >= 0) & (mean < 1e-4)).all()


def test_atoms_and_censored_values_are_intervals_given_the_exact_values(mixed_joint):
    conditional_normal = stats.norm(0.5 * 0.6, np.sqrt(0.75))
    Y = [[1.2, 0, NAN, NAN], [1.2, NAN, 0.5, NAN], [1.2, NAN, 0.1, NAN], [1.2, NAN, 0.1, NAN], [1.2, -1, NAN, NAN]]
    censored = np.outer([0, 0, 1, -1, 0], [0, 0, 1, 0])
    expected = [
        conditional_normal.logcdf(special.ndtri(special.expit(-1))),
        conditional_normal.logsf(0.5),
        conditional_normal.logsf(0.1),
        conditional_normal.logcdf(0.1),
        -np.inf,
    ]
    assert_allclose(mixed_joint.log_prob(Y, censored=censored), stats.norm(0, 2).logpdf(1.2) + expected)
    expected_marginals = [NAN, stats.norm.logsf(0.5), stats.norm.logsf(0.1), stats.norm.logcdf(0.1), NAN]
    assert_allclose(mixed_joint.marginal_log_prob(Y, censored=censored)[:, 2], expected_marginals)


@pytest.mark.parametrize(
    ("condition", "select_samples"),
    [
        ({}, lambda y: np.ones(len(y), bool)),
        ({"Y_partial": {"task0": 1.0}}, lambda y: np.abs(y[:, 0] - 1) < 0.15),
        ({"Y_partial": {"task1": 0, "task3": 1}}, lambda y: (y[:, 1] == 0) & (y[:, 3] == 1)),
        ({"lower": {"task1": 0}, "upper": {"task0": -1}}, lambda y: (y[:, 1] > 0) & (y[:, 0] <= -1)),
    ],
)
def test_mixed_outputs_agree_with_rejection_sampling(mixed_joint, reference_samples, condition, select_samples):
    conditional = mixed_joint.condition(**condition)
    accepted_samples = reference_samples[select_samples(reference_samples)]
    draws = conditional.sample(30_000, random_state=0)[:, 0]
    point = np.array([-1.2, 0.8, 0.0, 0.0])
    assert_allclose(conditional.mean()[0], accepted_samples.mean(0), atol=0.03)
    assert_allclose(draws.mean(0), accepted_samples.mean(0), atol=0.04)
    assert_allclose((draws == [NAN, 0, 0.5, 1]).mean(0), (accepted_samples == [NAN, 0, 0.5, 1]).mean(0), atol=0.015)
    assert_allclose(conditional.marginal_cdf(point)[0], (accepted_samples <= point).mean(0), atol=0.01)
    assert_allclose(conditional.probability(upper=point), (accepted_samples <= point).all(1).mean(), atol=0.01)
    assert_allclose(conditional.quantile(0.9)[0], np.quantile(draws, 0.9, axis=0), atol=0.06)
    assert conditional.log_prob(conditional.mode()) >= conditional.log_prob(draws[:500]).max()


def test_average_over_paired_draws_has_exact_discrete_quantiles(build_discrete_joint):
    joint = build_discrete_joint([0.01, 2.5, 40, 5000])
    marginals = joint._marginals
    correlations = np.tile(np.eye(3), (len(RATES), 1, 1))
    averaged = create_joint_distribution(
        marginals.predictive, joint._dependence, marginals.inputs, joint._tasks, None, correlations
    )
    levels = [0.1, 0.6, 0.999]
    upper = {"task2": 0.0}  # The tasks are independent, so this only selects the conditional code path.
    assert_array_equal(averaged.condition(upper=upper).quantile(levels)[..., :2], joint.quantile(levels)[..., :2])
