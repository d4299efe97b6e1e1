"""The warp against quadrature and finite differences, and a fit against the model that made its data."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

import copula_ppl as cp
from copula_ppl import distributions
from copula_ppl._runtime.scope import run_in_runtime_scope
from copula_ppl.distributions.rules._warped import HyperbolicWarp, WarpedDistribution

KNOTS = np.array([-2.0, -1.0, 0.5, 1.0, 4.0])
CURVATURES = np.array([0.4, -0.7, 0.2, -0.5, 0.3])


@pytest.mark.parametrize("base", [lambda: dist.Normal(0.5, 1.5), lambda: dist.StudentT(4.0, 0.5, 1.0)])
@run_in_runtime_scope
def test_agrees_with_quadrature(base):
    y = np.sinh(np.linspace(-9, 9, 4001))

    @jax.jit
    def evaluate_distribution(y):
        distribution = WarpedDistribution(base(), HyperbolicWarp.from_knots(KNOTS, CURVATURES))
        round_trip = distribution.warp.inverse(distribution.warp.forward(y)[0])
        return (
            distributions.log_density(distribution, y),
            distributions.log_cdf(distribution, y),
            distributions.mean(distribution),
            round_trip,
        )

    log_density, log_cdf, mean, round_trip = map(np.asarray, evaluate_distribution(y))
    cdf = integrate.cumulative_simpson(np.exp(log_density), x=y, initial=0)
    np.testing.assert_allclose(np.exp(log_cdf), cdf, atol=1e-6)
    np.testing.assert_allclose(mean, integrate.simpson(y * np.exp(log_density), x=y), atol=1e-3)
    np.testing.assert_allclose(round_trip, y, rtol=1e-9, atol=1e-9)


@run_in_runtime_scope
def test_starts_at_the_identity_and_is_free_of_units_with_linear_tails():
    warp = jax.jit(lambda knots, curvatures, y: HyperbolicWarp.from_knots(knots, curvatures).forward(y))
    y = np.append(KNOTS, [1e5, 1e9])
    np.testing.assert_allclose(warp(KNOTS, 0 * CURVATURES, y)[0], y)
    value, log_derivative = map(np.asarray, warp(KNOTS, CURVATURES, y))
    np.testing.assert_allclose([value[:5].mean(), value[:5].std()], [KNOTS.mean(), KNOTS.std()])
    np.testing.assert_allclose(log_derivative[-1], log_derivative[-2])
    np.testing.assert_allclose(warp(7 + 1e-3 * KNOTS, CURVATURES, 7 + 1e-3 * y)[0], 7 + 1e-3 * value)


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_recovers_a_logarithm_and_an_s_shape():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 1))
    latent = 0.8 * X + 0.5 * rng.normal(size=(1000, 2))
    Y = np.column_stack([1e4 * np.exp(latent[:, 0]), np.sinh(1.5 * latent[:, 1])])
    derivatives = np.column_stack([Y[:, 0], 1.5 * np.cosh(1.5 * latent[:, 1])])
    expected = stats.norm.logpdf(latent, 0.8 * X, 0.5) - np.log(derivatives)
    model = cp.MultiTaskCopula(cp.Linear("warped", scale="constant"), cp.Independent()).fit(X[:500], Y[:500])
    excess_loss = (expected[500:] - model.predict_dist(X[500:]).marginal_log_prob(Y[500:])).mean(0)
    assert (np.abs(excess_loss) < 0.05).all()


def test_a_base_that_is_not_on_the_real_line_raises():
    with pytest.raises(ValueError, match="base must be one of"):
        cp.families.Warped("poisson").check()
