"""Conditions and probabilities of normal marginals, against the multivariate normal's closed forms."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from copula_ppl.dependence import Copula, Gaussian
from copula_ppl.marginals._predictive import Outputs

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SCALE = np.array([0.5, 2.0, 100.0])
CORRELATION = np.array([[1, 0.8, -0.5], [0.8, 1, -0.3], [-0.5, -0.3, 1]])
COVARIANCE = CORRELATION * np.outer(SCALE, SCALE)
NAN = np.nan
PARTIAL = np.array([[0.7, NAN, NAN], [NAN, -3.1, 50], [NAN, NAN, NAN], [NAN, 40, NAN]])


def create_normal_outputs(X):
    return [Outputs((0, 1, 2), dist.Normal(X * numpyro.sample("slope", dist.Normal()), SCALE))]


@pytest.fixture(scope="module")
def joint(build_distribution):
    return build_distribution(create_normal_outputs, {"slope": [0.0]}, CORRELATION, [0.0])


@pytest.mark.parametrize("has_closed_forms", [True, False])
def test_exact_values_give_the_conditional_normal(joint, has_closed_forms, monkeypatch):
    if not has_closed_forms:
        monkeypatch.setattr(Gaussian, "conditional_quantile", Copula.conditional_quantile)
        monkeypatch.setattr(Gaussian, "given", Copula.given)
    conditional = joint.condition(PARTIAL)
    known_mask = ~np.isnan(PARTIAL)
    mean = conditional.mean()
    quantile = conditional.quantile(0.9)
    mode = conditional.mode()
    tau = conditional.kendall_tau()
    draws = conditional.sample(20_000 if has_closed_forms else 1, random_state=0)
    for result in (mean, quantile, mode, draws[-1]):
        assert_array_equal(result[known_mask], PARTIAL[known_mask])
    Y = np.where(known_mask, PARTIAL, mean + 0.3 * SCALE)
    assert_array_equal(conditional.log_prob(Y), conditional.log_prob(np.where(known_mask, NAN, Y)))
    assert_array_equal(np.isinf(conditional.log_prob(Y + 1)), known_mask.any(1))
    for row, observed_mask in enumerate(known_mask):
        slopes = np.linalg.solve(
            COVARIANCE[observed_mask][:, observed_mask], COVARIANCE[observed_mask][:, ~observed_mask]
        )
        expected_mean = PARTIAL[row, observed_mask] @ slopes
        covariance = (
            COVARIANCE[~observed_mask][:, ~observed_mask] - COVARIANCE[~observed_mask][:, observed_mask] @ slopes
        )
        reference = stats.norm(expected_mean, np.sqrt(np.diag(covariance)))
        y = Y[row, ~observed_mask]
        correlation = covariance / np.outer(reference.std(), reference.std())
        assert_allclose(mean[row, ~observed_mask], expected_mean, atol=1e-6)
        assert_allclose((mode[row, ~observed_mask] - expected_mean) / reference.std(), 0, atol=1e-4)
        assert_allclose(quantile[row, ~observed_mask], reference.ppf(0.9))
        assert_allclose(conditional.log_prob(Y)[row], stats.multivariate_normal(expected_mean, covariance).logpdf(y))
        assert_allclose(conditional.marginal_log_prob(Y)[row, ~observed_mask], reference.logpdf(y))
        assert_allclose(conditional.marginal_cdf(Y)[row, ~observed_mask], reference.cdf(y))
        assert_allclose(
            tau[row][~observed_mask][:, ~observed_mask], np.arcsin(correlation.clip(-1, 1)) * 2 / np.pi, atol=0.01
        )
        if has_closed_forms:
            assert_allclose(conditional.correlation()[row][~observed_mask][:, ~observed_mask], correlation)
            assert_allclose(conditional.precision()[row] @ conditional.correlation()[row], np.eye(3), atol=1e-12)
            assert (stats.kstest(reference.cdf(draws[:, row, ~observed_mask]), "uniform").pvalue > 1e-3).all()


@pytest.mark.parametrize(("low", "high"), [(-1, 0.5), (1, 1.0001), (-np.inf, -12), (35, np.inf)])
def test_range_gives_the_truncated_normal_even_in_the_far_tail(joint, low, high):
    conditional = joint.condition(lower={"task1": 2 * low}, upper={"task1": 2 * high})
    reference = stats.truncnorm(low, high)
    assert_allclose(conditional.mean()[0] / SCALE, reference.mean() * CORRELATION[1], atol=2e-3)
    assert_allclose(conditional.quantile(0.3)[0, 1], 2 * reference.ppf(0.3))
    assert_allclose(conditional.mode()[0] / SCALE, np.clip(0, low, high) * CORRELATION[1], atol=1e-3)
    assert stats.kstest(conditional.sample(2000, random_state=0)[:, 0, 1] / 2, reference.cdf).pvalue > 1e-3
    mass = stats.norm.sf(low) if high == np.inf else stats.norm.cdf(high) - stats.norm.cdf(low)
    assert_allclose(joint.probability({"task1": 2 * low}, {"task1": 2 * high}), mass)


def test_several_ranges_agree_with_rejection_sampling(joint):
    lower = np.array([0.3, -np.inf, -20])
    upper = np.array([np.inf, 1.5, 150])
    draws = np.random.default_rng(0).multivariate_normal(np.zeros(3), COVARIANCE, 500_000)
    accepted_samples = draws[((draws > lower) & (draws <= upper)).all(1)]
    expected = stats.multivariate_normal(cov=CORRELATION).cdf(upper / SCALE, lower_limit=lower / SCALE)
    assert_allclose(joint.probability(lower, upper), expected, rtol=3e-3)
    conditional = joint.condition(lower=lower).condition(upper=upper)
    assert (stats.ks_2samp(conditional.sample(20_000, random_state=0)[:, 0], accepted_samples).pvalue > 1e-3).all()
    assert_allclose(conditional.mean()[0] / SCALE, accepted_samples.mean(0) / SCALE, atol=0.015)
    assert_allclose(
        conditional.quantile(0.8)[0] / SCALE, np.quantile(accepted_samples, 0.8, axis=0) / SCALE, atol=0.025
    )
    assert_allclose(conditional.kendall_tau()[0, 0, 1], stats.kendalltau(*accepted_samples.T[:2]).statistic, atol=0.02)
    assert_array_equal(conditional.mean(), joint.condition(lower=lower, upper=upper).mean())


def test_a_joint_tail_keeps_its_relative_accuracy(joint):
    z = 10 + (np.arange(20_000) + 0.5) * 2e-4
    density = stats.norm.pdf(z) * stats.norm.sf((10 + 0.5 * z) / np.sqrt(0.75))
    lower = {"task0": 5, "task2": 1000}
    assert_allclose(joint.probability(lower), density.sum() * 2e-4, rtol=1e-3)
    draws = joint.condition(lower=lower).sample(1000, random_state=0)
    assert_allclose(draws[:, 0, 0].mean() / 0.5, density @ z / density.sum(), atol=0.006)


def test_every_format_of_a_condition_is_equivalent(joint):
    expected = joint.condition([[1, NAN, NAN], [2, NAN, 5]]).quantile(0.4)
    columns = {"task2": [None, 5], "task0": np.array([1, 2])}
    assert_array_equal(joint.condition(columns).quantile(0.4), expected)
    assert_array_equal(joint.condition(pd.DataFrame(columns)).quantile(0.4), expected)
    assert_array_equal(joint.condition({"task0": [1, 2]}).condition(columns).quantile(0.4), expected)
    assert_array_equal(joint.probability(), [1])
    assert_array_equal(joint.probability({"task0": 1}, {"task0": [0, 1]}), [0, 0])
    assert_array_equal(joint.condition(columns).probability(upper={"task0": 1}), [1, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda joint: joint.condition(lower={"task1": 1}, upper={"task1": 1}), "'task1' has probability zero"),
        (lambda joint: joint.condition({"task2": 1}, lower={"task2": [0, 1]}), r"'task2' .* 1 of 2 rows \(1\)"),
        (lambda joint: joint.condition({"task0": 1}).condition({"task0": 2}), "'task0' has probability zero"),
        (lambda joint: joint.condition({"other": 1}), "Y_partial names 'other'"),
        (lambda joint: joint.probability({"task0": "a"}), "'task0' of lower must hold numbers"),
        (lambda joint: joint.probability({"task0": [1, 2]}, {"task0": [1, 2, 3]}), "lower has 2 rows, but upper has 3"),
        (lambda joint: joint.condition({"task0": [1, 2]}).log_prob(PARTIAL), "Y_partial of the condition has 2"),
        (lambda joint: joint.condition({"task0": 1}).mean_draws(), "mean_draws is not defined"),
        (lambda joint: joint.condition(upper={"task0": 1}).correlation(), "correlation is not defined.*task0"),
    ],
)
def test_invalid_conditions_raise_value_error(joint, call, message):
    with pytest.raises(ValueError, match=message):
        call(joint)
