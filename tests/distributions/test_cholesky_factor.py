"""The Gaussian copula's `scale_tril`, against dense algebra in double and in arbitrary precision."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions.transforms import CorrCholeskyTransform
from numpyro.infer.util import initialize_model
from scipy import stats

from copula_ppl.distributions import GaussianCopula, LKJCholesky, gaussian_copula_factor
from copula_ppl.distributions._gaussian_measure import (
    compute_gaussian_log_dependence,
    compute_log_density_from_cholesky,
)


def sample_cholesky_factor(task_count, radius, seed=0):
    """Return the factor whose unconstrained parameters are uniform on (-radius, radius); NumPyro's default is 2."""
    parameters = np.tril(np.random.default_rng(seed).uniform(-radius, radius, (task_count, task_count)), -1)
    remaining_norms = np.cumprod(1 / np.cosh(parameters), 1) * np.cosh(parameters)
    return (np.tanh(parameters) + np.eye(task_count)) * remaining_norms


def compute_reference_log_prob(y, scale_tril, censored_index=None):
    """Return the normal log likelihood of a row, in 100 digits. The entry `censored_index` is right-censored."""
    indices = [index for index in np.flatnonzero(~np.isnan(y)) if index != censored_index]
    indices += [] if censored_index is None else [censored_index]
    with mpmath.workdps(100):
        rows = mpmath.matrix(scale_tril[indices].tolist())
        factor = mpmath.cholesky(rows * rows.T)
        whitened = []
        for row, value in enumerate(y[indices]):
            whitened.append((value - mpmath.fdot(factor[row, :row], whitened) if row else value) / factor[row, row])
        terms = [mpmath.log(mpmath.npdf(value) / factor[row, row]) for row, value in enumerate(whitened)]
        if censored_index is not None:
            terms[-1] = mpmath.log(mpmath.ncdf(-whitened[-1]))
        return float(mpmath.fsum(terms))


@pytest.mark.parametrize("censored_index", [None, 3])
def test_log_prob_and_gradient_are_exact_for_any_conditioning(x64, censored_index):
    task_count = 16
    rng = np.random.default_rng(1)
    complete = rng.normal(size=(2, task_count))
    incomplete = complete.copy()
    incomplete[0, [0, 7, 14]] = np.nan
    censored = None if censored_index is None else (np.arange(task_count) == censored_index).astype(int)

    @jax.jit
    @jax.value_and_grad
    def compute_log_prob(scale_tril, y):
        joint = GaussianCopula([dist.Normal()] * task_count, censored=censored, num_points=1, scale_tril=scale_tril)
        return joint.log_prob(y).sum()

    for radius, y in [(0.2, complete), (0.2, incomplete), (4.0, incomplete)]:
        scale_tril = sample_cholesky_factor(task_count, radius)
        value, gradient = jax.device_get(compute_log_prob(scale_tril, y))
        assert_allclose(value, sum(compute_reference_log_prob(row, scale_tril, censored_index) for row in y), rtol=1e-9)
        step = 1e-7 * scale_tril * rng.normal(size=scale_tril.shape)
        forward, backward = (float(compute_log_prob(scale_tril + sign * step, y)[0]) for sign in (1, -1))
        assert_allclose((gradient * step).sum(), (forward - backward) / 2, rtol=1e-4)


def test_batched_factors_give_the_orthant_probabilities():
    factors = np.stack([sample_cholesky_factor(3, 1.0, seed) for seed in range(2)])
    signs = np.array([1, -1, -1])
    lower = np.where(signs > 0, 0, -np.inf)
    upper = np.where(signs > 0, np.inf, 0)
    log_dependence = np.asarray(compute_gaussian_log_dependence(lower, upper, factors, is_cholesky_factor=True))
    correlations = factors @ factors.mT * np.outer(signs, signs)
    orthant_probabilities = 1 / 8 + np.arcsin(np.triu(correlations, 1)).sum((1, 2)) / (4 * np.pi)
    assert_allclose(np.exp(log_dependence) / 8, orthant_probabilities, atol=2e-3)


def test_samples_and_the_factor_follow_the_correlation():
    scale_tril = sample_cholesky_factor(3, 1.0)
    correlation = scale_tril @ scale_tril.T
    marginals = [dist.Normal()] * 3
    y = np.array([0.4, -1.0, 0.2])

    def compute_factor():
        with numpyro.handlers.trace() as trace:
            gaussian_copula_factor("copula", marginals, y, scale_tril=scale_tril)
        return trace["copula"]["fn"].log_factor

    sample_copula = jax.jit(lambda key: GaussianCopula(marginals, scale_tril=scale_tril).sample(key, (10_000,)))
    assert_allclose(np.cov(sample_copula(jax.random.key(0)).T), correlation, atol=0.05)
    expected = stats.multivariate_normal(cov=correlation).logpdf(y) - stats.norm.logpdf(y).sum()
    assert_allclose(jax.jit(compute_factor)(), expected, rtol=1e-4)


def test_100_outputs_start_at_the_default_initial_values_in_float32():
    y = np.random.default_rng(2).normal(size=(3, 100))

    def model():
        scale_tril = numpyro.sample("scale_tril", LKJCholesky(100))
        numpyro.sample("y", GaussianCopula([dist.Normal()] * 100, scale_tril=scale_tril), obs=y)

    state = jax.jit(lambda key: initialize_model(key, model).param_info)(jax.random.key(0))
    assert state.potential_energy.dtype == np.float32
    assert np.isfinite(state.potential_energy)
    assert np.isfinite(state.z_grad["scale_tril"]).all()
    assert type(dist.biject_to(dist.constraints.corr_cholesky)) is CorrCholeskyTransform


def test_float32_is_exact_up_to_the_threshold_and_decreasing_beyond_it():
    std = 1e-3
    scale_tril = np.array([[1, 0], [np.sqrt(1 - std**2), std]])
    scores = np.array([0.1, 9.0, 11.0, 1e3])
    values = np.asarray(compute_log_density_from_cholesky(np.c_[np.zeros(4), scores], scale_tril))
    assert_allclose(values[:2], ((scores**2 - (scores / std) ** 2) / 2 - np.log(std))[:2], rtol=1e-5)
    assert (np.diff(values) < 0).all()


def test_the_stable_transform_equals_numpyros_and_inverts_a_nearly_singular_factor(x64):
    parameters = np.random.default_rng(3).uniform(-1, 1, 16 * 15 // 2) * [[0.2], [5.0]]

    @jax.jit
    def apply_transforms(x):
        stable = dist.biject_to(LKJCholesky.support)
        y = stable(x)
        return stable.inv(y), stable.log_abs_det_jacobian(x, y), CorrCholeskyTransform().log_abs_det_jacobian(x, y)

    inverse, actual, expected = jax.device_get(apply_transforms(jnp.asarray(parameters)))
    assert_allclose(inverse, parameters, atol=1e-10)
    assert_allclose(actual[0], expected[0], rtol=1e-10)
    assert np.isfinite(actual[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scale_tril": np.eye(2), "precision": np.eye(2)}, "got both precision and scale_tril"),
        ({"scale_tril": np.eye(3)}, r"scale_tril must have the shape \(..., 2, 2\)"),
        ({"scale_tril": [[1, 0.6], [0, 0.8]]}, "scale_tril must be lower triangular"),
        ({"scale_tril": [[1, 0], [0.6, -0.8]]}, "scale_tril must have a positive diagonal"),
        ({"scale_tril": [[2, 0], [0.6, 0.8]]}, "scale_tril must have rows of unit norm"),
        ({"scale_tril": [[1, 0], [np.nan, 0.8]]}, "scale_tril has an entry that is NaN"),
    ],
)
def test_an_invalid_factor_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: GaussianCopula([dist.Normal(), dist.Normal()], **arguments))
