"""`ReshapedDistribution` against SciPy's quadrature and finite differences."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from copula_ppl import distributions
from copula_ppl.distributions import RESHAPED_KNOT_SCORES, JohnsonSU, ReshapedDistribution

BASE_PARAMETERS = 1.0, 2.0, 0.3, 0.5


def sample_base_scores(seed):
    widths = np.diff(RESHAPED_KNOT_SCORES) * np.random.default_rng(seed).lognormal(
        0, 0.8, len(RESHAPED_KNOT_SCORES) - 1
    )
    base_scores = np.append(0, widths.cumsum())
    return (base_scores - np.median(base_scores)) * 11 / base_scores[-1]


@jax.jit
def evaluate_at_scores(base_scores, scores):
    distribution = ReshapedDistribution(JohnsonSU(*BASE_PARAMETERS), base_scores)
    values = distributions.from_normal_score(distribution, scores)
    return values, distributions.normal_score(distribution, values), distribution.log_prob(values), distribution.mean


SCORES = np.linspace(-8, 8, 40_001)


@given(st.integers(0, 2**20))
def test_quantile_cdf_density_and_mean_agree(seed):
    with jax.enable_x64(True):
        values, scores, log_densities, mean = map(np.asarray, evaluate_at_scores(sample_base_scores(seed), SCORES))
    np.testing.assert_allclose(scores, SCORES, atol=1e-8)
    cdf = integrate.cumulative_trapezoid(np.exp(log_densities), values, initial=0)
    np.testing.assert_allclose(cdf, stats.norm.cdf(SCORES), atol=1e-4)
    assert mean == pytest.approx(np.trapezoid(values * stats.norm.pdf(SCORES), SCORES), abs=5e-3)


def test_unshifted_knots_give_the_base_distribution(x64):
    values, _, log_densities, mean = evaluate_at_scores(RESHAPED_KNOT_SCORES, SCORES)
    base = JohnsonSU(*BASE_PARAMETERS)
    np.testing.assert_allclose(values, base.invert_normal_score(SCORES), atol=1e-9)
    np.testing.assert_allclose(log_densities, base.log_prob(values), atol=1e-9)
    assert mean == pytest.approx(float(base.mean), abs=1e-4)


def test_knots_are_indexed_by_batch_entry(x64):
    base_scores = np.stack([sample_base_scores(seed) for seed in range(6)]).reshape(3, 2, -1)
    values = evaluate_at_scores(base_scores, RESHAPED_KNOT_SCORES[:, None, None])[0]
    expected_values = JohnsonSU(*BASE_PARAMETERS).invert_normal_score(np.moveaxis(base_scores, -1, 0))
    np.testing.assert_allclose(values, expected_values, atol=1e-9)
