"""Conversions that keep both tails of a probability accurate, for NumPy and JAX arrays.

A probability `u` is represented as `log_neg_log_u = log(-log u)`. Unused branches never make a JAX gradient NaN.
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from copula_ppl.distributions._log_space import NumericArray, get_array_module, score_from_tails, tails_from_score

LOG_ZERO = -1e30
"""The logarithm of zero, for use where minus infinity would give NaN gradients."""

_LOG_EPSILON = -37.0
"""Below this value of `x`, `1 + exp(x)` rounds to one in float64."""

_LOG_HALF = -0.6931471805599453


def compute_finite_log(x: NumericArray) -> NumericArray:
    """Return `log(x)`, and `LOG_ZERO` where `x` is not positive."""
    xp = get_array_module(x)
    return xp.where(x > 0, xp.log(xp.where(x > 0, x, 1)), LOG_ZERO)


def compute_logsumexp(terms: NumericArray) -> NumericArray:
    """Return the log of the sum of `exp(terms)` over the last axis."""
    if get_array_module(terms) is jnp:
        return jax.nn.logsumexp(terms, -1)
    max_term = terms.max(-1, keepdims=True)
    max_term = np.where(np.isfinite(max_term), max_term, 0)
    with np.errstate(divide="ignore", over="ignore"):
        return np.log(np.exp(terms - max_term).sum(-1)) + max_term[..., 0]


def compute_log_softplus(x: NumericArray) -> NumericArray:
    """Return `log(log(1 + exp(x)))`."""
    xp = get_array_module(x)
    return xp.where(x < _LOG_EPSILON, x, xp.log(xp.logaddexp(0, xp.where(x < _LOG_EPSILON, 0, x))))


def compute_log_complement(log_neg_log_u: NumericArray) -> NumericArray:
    """Return `log(1 - u)`."""
    xp = get_array_module(log_neg_log_u)
    neg_log_u = xp.exp(xp.clip(log_neg_log_u, _LOG_EPSILON - 1, 10))
    small_u_result = xp.log1p(-xp.exp(-xp.where(log_neg_log_u > 0, neg_log_u, 1)))
    return xp.where(
        log_neg_log_u < _LOG_EPSILON,
        log_neg_log_u,
        xp.where(log_neg_log_u > 0, small_u_result, xp.log(-xp.expm1(-neg_log_u))),
    )


def compute_log_odds_against(log_neg_log_u: NumericArray) -> NumericArray:
    """Return `log((1 - u) / u)`, which inverts `compute_log_softplus`."""
    return get_array_module(log_neg_log_u).exp(log_neg_log_u) + compute_log_complement(log_neg_log_u)


def compute_log_neg_log(log_u: NumericArray, log_complement_u: NumericArray) -> NumericArray:
    """Return `log(-log u)` from the smaller of `log u` and `log(1 - u)`."""
    xp = get_array_module(log_u, log_complement_u)
    is_upper = log_complement_u < log_u
    is_negligible = log_complement_u < _LOG_EPSILON
    upper_log_u = xp.log1p(-xp.exp(xp.where(is_upper & ~is_negligible, log_complement_u, _LOG_HALF)))
    return xp.where(is_negligible, log_complement_u, xp.log(-xp.where(is_upper, upper_log_u, log_u)))


def complement_log_neg_log(log_neg_log_u: NumericArray) -> NumericArray:
    """Return `log(-log(1 - u))`."""
    return compute_log_neg_log(
        compute_log_complement(log_neg_log_u), -get_array_module(log_neg_log_u).exp(log_neg_log_u)
    )


def convert_score_to_log_neg_log(z: NumericArray) -> NumericArray:
    """Return `log(-log Phi(z))`."""
    if get_array_module(z) is jnp:
        return compute_log_neg_log(*tails_from_score(z))
    log_smaller_tail = special.log_ndtr(-np.abs(z))
    log_larger_tail = np.log1p(-np.exp(log_smaller_tail))
    return compute_log_neg_log(
        np.where(z < 0, log_smaller_tail, log_larger_tail), np.where(z < 0, log_larger_tail, log_smaller_tail)
    )


def convert_log_neg_log_to_score(log_neg_log_u: NumericArray) -> NumericArray:
    """Invert `convert_score_to_log_neg_log`."""
    log_u = -get_array_module(log_neg_log_u).exp(log_neg_log_u)
    log_complement_u = compute_log_complement(log_neg_log_u)
    if get_array_module(log_neg_log_u) is jnp:
        return score_from_tails(log_u, log_complement_u)
    return np.where(log_complement_u < log_u, -1, 1) * special.ndtri_exp(np.minimum(log_u, log_complement_u))


def compute_log_exprel(x: NumericArray) -> NumericArray:
    """Return `log((exp(x) - 1) / x)`, for `x` of either sign."""
    xp = get_array_module(x)
    is_small = xp.abs(x) < 0.01
    abs_x = xp.where(is_small, 1, xp.abs(x))
    return xp.where(is_small, x / 2 + x**2 / 24 - x**4 / 2880, xp.maximum(x, 0) + xp.log(-xp.expm1(-abs_x) / abs_x))
