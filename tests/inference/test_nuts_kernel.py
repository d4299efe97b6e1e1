"""The parts of NUTS that must be exact for it to leave the posterior invariant."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from copula_ppl.inference._guide import Guide
from copula_ppl.inference._layout import transpose_narrow_arrays
from copula_ppl.inference._marginal_funnels import MarginalFunnels, find_marginal_funnels
from copula_ppl.inference._nuts_kernel import ITERATIONS_PER_CALL, ChainState, IterationInputs, run_iterations
from copula_ppl.inference._reparameterization import FunnelTransform, Reparameterization
from copula_ppl.inference._skew import SkewTransform, find_skew

pytestmark = pytest.mark.usefixtures("x64")


def compute_potential(x):
    """Return the potential of a log-gamma variable with shape 1.5, and of a normal one around half its square."""
    return jnp.exp(x[0]) - 1.5 * x[0] + (x[1] - x[0] ** 2 / 2) ** 2 / 2


def test_exact_draws_stay_exact_under_coarse_steps_and_a_short_tree():
    rng = np.random.default_rng(0)
    chain_count = 20_000
    iteration_count = 4
    initial_x = stats.loggamma(1.5).rvs(chain_count, rng)
    initial_positions = np.c_[initial_x, initial_x**2 / 2 + rng.standard_normal(chain_count)]

    def run_chain(position, momenta, seeds, step_size):
        state = ChainState(position, *jax.value_and_grad(compute_potential)(position))
        inputs = IterationInputs(iteration_count, momenta, seeds, jnp.zeros(ITERATIONS_PER_CALL), 0.8)
        return run_iterations(jax.value_and_grad(compute_potential), state, jnp.log(step_size), inputs, 4)[0].position

    run_chains = jax.jit(jax.vmap(run_chain, (0, 0, 0, None)))
    for step_size in (0.25, 0.7):
        noise = (
            rng.standard_normal((chain_count, ITERATIONS_PER_CALL, 2)),
            rng.integers(2**64, size=(chain_count, ITERATIONS_PER_CALL), dtype=np.uint64),
        )
        x, y = np.asarray(run_chains(initial_positions, *noise, step_size)).T
        assert np.corrcoef(x, initial_x)[0, 1] < 0.6
        assert stats.kstest(x, stats.loggamma(1.5).cdf).pvalue > 0.001
        assert stats.kstest(y - x**2 / 2, stats.norm.cdf).pvalue > 0.001


def test_a_reparameterization_has_the_inverse_determinant_and_gradient_of_its_map():
    rng = np.random.default_rng(0)
    # Entry 0 is a log scale and entry 1 a mean; 2 is a centered effect, and 3 a non-centered one.
    parameters = [[0, 0, 0.7, 0.4], [0, 0, -2, 1.5], [0, 0, 0.3, 0.3], [0, 0, 0.5, 0], [0, 0, 0.9, 0]]
    funnel_transform = FunnelTransform(np.array([0, 1, 0, 0]), np.array([0, 1, 1, 3]), *np.array(parameters))
    guide = Guide(rng.normal(size=4), (rng.normal(size=(2, 2, 2)),), np.array([2, 0, 3, 1]))
    skew_transform = SkewTransform(rng.normal(size=4), rng.uniform(0.5, 2, 4), rng.normal(size=4))
    directions = np.array([[0, 0], [1, 0], [0.4, 0], [-0.8, 0]])
    parameters = np.array([[0.2, 0], [0.6, 0], [1.2, 0], [-0.3, 0]])
    marginal_funnels = MarginalFunnels(directions, np.array([1, 0]), np.array([0, 0]), *parameters)
    reparameterization = Reparameterization(guide, skew_transform, marginal_funnels, funnel_transform)
    positions = rng.normal(size=(5, 4))

    def compute_point(position):
        return reparameterization.to_points(position[None])[0][0]

    def compute_log_determinant(position):
        return jnp.linalg.slogdet(jax.jacfwd(compute_point)(position))[1]

    points, log_determinants = reparameterization.to_points(positions)
    np.testing.assert_allclose(
        np.ptp(log_determinants - jax.jit(jax.vmap(compute_log_determinant))(positions)), 0, atol=1e-10
    )
    recovered_positions, gradients = reparameterization.to_positions(points, np.cos(points))
    np.testing.assert_allclose(recovered_positions, positions, atol=1e-10)
    compute_exact_gradients = jax.jit(
        jax.vmap(jax.grad(lambda position: jnp.sin(compute_point(position)).sum() - compute_log_determinant(position)))
    )
    np.testing.assert_allclose(gradients, compute_exact_gradients(positions), atol=1e-9)


def test_a_funnel_along_a_ridge_is_removed():
    u, z, noise = np.random.default_rng(0).standard_normal((3, 500))
    width = np.exp(u / 2)
    points = np.c_[u, width * z, width * z + 0.1 * noise]
    gradients = np.c_[u + (1 - z**2) / 2, z / width - 10 * noise, 10 * noise]
    guide = Guide(points.mean(0), (np.array([[[1, 0, 0], [0, 1, 0], [0, 1, 0.1]]]),), np.arange(3))
    y, _ = find_marginal_funnels(guide, points, gradients).apply_inverse(points, gradients)
    assert np.corrcoef(u, np.abs(points[:, 1]))[0, 1] > 0.4
    assert abs(np.corrcoef(u, np.abs(y[:, 1]))[0, 1]) < 0.15
    np.testing.assert_allclose(y[:, 2] - y[:, 1], 0.1 * noise, atol=1e-12)


def test_skew_is_removed_only_from_a_skewed_entry():
    rng = np.random.default_rng(0)
    points = np.c_[stats.loggamma(1).rvs(1000, rng), rng.standard_normal(1000)]
    gradients = np.c_[np.exp(points[:, 0]) - 1, points[:, 1]]
    y, _ = find_skew(points, gradients).apply_inverse(points, gradients)
    assert stats.skew(points[:, 0]) < -0.9
    assert abs(stats.skew(y[:, 0])) < 0.3
    np.testing.assert_allclose(y[:, 1], points[:, 1])


def test_transposing_narrow_arrays_changes_no_value():
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(2, 100, 3))
    codes = rng.integers(3, size=100)

    def compute_loss(weights, X, Y):
        location = jax.nn.softplus(X / X.std(0)) @ weights + weights[codes] + X[:, :1]
        location = jax.lax.cond(weights.sum() > 0, jnp.cumsum, jnp.ravel, location).reshape(Y.shape)
        return jnp.where(Y > 0, jax.scipy.stats.t.logpdf(Y, 3, location), jax.scipy.special.ndtr(location)).sum()

    @jax.jit
    def evaluate_both(weights, X, Y):
        function = jax.value_and_grad(lambda weights: compute_loss(weights, X, Y))
        return transpose_narrow_arrays(function, weights)(-weights), function(-weights)

    jax.tree.map(np.testing.assert_allclose, *evaluate_both(rng.normal(size=(3, 3)), X, Y))
