"""The kernel's hyperparameters: their marginal likelihood in JAX, and their prior.

For a covariance `S` and `a = inv(S) z`, the log likelihood has the differential `tr((a a' - inv(S)) dS) / 2 - a' dz`.
That is cheaper than differentiating a factorisation, and is finite at repeated eigenvalues. The JAX functions get it
from a surrogate that is linear in `S` and `z`.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.linalg import solve_triangular

from copula_ppl._numerics.truncated_normal import LOG_SQRT_2PI
from copula_ppl.marginals.kernels._conditioning import decompose_kronecker

PRIOR_LOG_VARIANCES = np.array([-0.7, -1.5, -2.5])
"""The prior means of the log Matern, linear and noise variances: about 50%, 22% and 8% of the output's variance."""

MIN_RELEVANCE_DEVIATION = 0.3
"""A task's log relevances have this prior scale around those of the other tasks, even if all tasks agreed."""


def compute_dense_log_likelihood(
    latent_covariance: Array, noise_variances: Array, z: Array, observed_mask: Array
) -> Array:
    """Return the log density of the observed entries of `z` under `latent_covariance + diag(noise_variances)`."""
    covariance = jnp.where(observed_mask & observed_mask[:, None], latent_covariance, 0)
    covariance += jnp.diag(jnp.where(observed_mask, noise_variances, 1))
    z = jnp.where(observed_mask, z, 0)
    cholesky_factor = jnp.linalg.cholesky(stop_gradient(covariance))
    inverse_factor = solve_triangular(cholesky_factor, jnp.eye(len(z)), lower=True)
    whitened_targets = inverse_factor @ stop_gradient(z)
    weights = whitened_targets @ inverse_factor
    log_likelihood = (
        -whitened_targets @ whitened_targets / 2
        - jnp.log(cholesky_factor.diagonal()).sum()
        - observed_mask.sum() * LOG_SQRT_2PI
    )
    covariance_gradient = jnp.outer(weights, weights) - inverse_factor.T @ inverse_factor
    return _attach_gradient(log_likelihood, (covariance_gradient * covariance).sum() / 2 - weights @ z)


def compute_kronecker_log_likelihood(
    row_covariance: Array, task_covariance: Array, noise_variances: Array, Z: Array
) -> Array:
    """Return the log density of (row, task) `Z` under `kron(row_covariance, task_covariance)` plus (task,) noise."""
    K, B, noise_scales = stop_gradient((row_covariance, task_covariance, jnp.sqrt(noise_variances)))
    row_eigenvalues, row_vectors, task_eigenvalues, task_vectors, precisions = decompose_kronecker(K, B, noise_scales)
    task_vectors = task_vectors / noise_scales[:, None]
    rotated_targets = row_vectors.T @ stop_gradient(Z) @ task_vectors
    weights = row_vectors @ (precisions * rotated_targets) @ task_vectors.T
    log_likelihood = (jnp.log(precisions) - precisions * rotated_targets**2).sum() / 2
    log_likelihood = log_likelihood - len(Z) * jnp.log(noise_scales).sum() - Z.size * LOG_SQRT_2PI
    row_gradient = weights @ B @ weights.T - (row_vectors * (precisions @ task_eigenvalues)) @ row_vectors.T
    task_gradient = weights.T @ K @ weights - (task_vectors * (row_eigenvalues @ precisions)) @ task_vectors.T
    noise_gradient = (weights**2).sum(0) - task_vectors**2 @ precisions.sum(0)
    trace = (
        (row_gradient * row_covariance).sum()
        + (task_gradient * task_covariance).sum()
        + noise_gradient @ noise_variances
    )
    return _attach_gradient(log_likelihood, trace / 2 - (weights * Z).sum())


def _attach_gradient(value: Array, surrogate: Array) -> Array:
    """Return `value` with the gradient of `surrogate`."""
    return value + (surrogate - stop_gradient(surrogate))


def compute_prior_log_relevance(feature_count: int) -> float:
    """Return the prior mean of a log relevance. It puts two typical rows 0.7 length scales apart in any dimension."""
    return -0.5 * np.log(feature_count) - 0.7


def compute_relevance_prior_scale(row_count: int, feature_count: int) -> float:
    """Return the prior scale of a log relevance. With few rows per feature, free relevances would fit the noise."""
    return float(np.clip(0.35 * np.sqrt(row_count / feature_count), 0.1, 1.5))
