"""Arithmetic on log probabilities, and the standard normal distribution, accurate arbitrarily far into the tails."""

import math
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erfc
from jax.typing import ArrayLike

from copula_ppl._numerics.truncated_normal import LOG_SQRT_2PI
from copula_ppl._runtime.programs import jit
from copula_ppl.distributions._ndtri_exp import ndtri_exp

_MIN_RELATIVE_MASS = 1e-15
"""The lower limit of a normal interval's mass relative to the CDF: below it, their difference is rounding error."""

type LogCdfSf = tuple[Array, Array]
"""The log CDF and the log survival function."""

type NumericArray = np.ndarray | Array
"""An argument or a result of a function that computes in either NumPy or JAX."""


def get_array_module(*arrays: ArrayLike | None) -> ModuleType:
    """Return `jax.numpy` if any of `arrays` is a JAX array, and otherwise `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def is_concrete(*values: ArrayLike | None) -> bool:
    """Return whether no leaf of `values` is traced."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


@jit
def replace_non_finite(x: Array) -> Array:
    """Return `x` with zero in place of infinity and NaN."""
    return jnp.where(jnp.isfinite(x), x, 0)


def convert_to_float(x: ArrayLike) -> Array:
    """Return `x` as an array of the widest float type that the caller has enabled."""
    return jnp.asarray(x, float)


def log1mexp(x: Array) -> Array:
    """Return `log(1 - exp(x))` for `x <= 0`."""
    is_near_zero = x > -math.log(2)
    return jnp.where(
        is_near_zero,
        jnp.log(-jnp.expm1(jnp.where(is_near_zero, x, -1))),
        jnp.log1p(-jnp.exp(jnp.where(is_near_zero, -1, x))),
    )


def swap_where(condition: ArrayLike, first: Array, second: Array) -> tuple[Array, Array]:
    """Return `(second, first)` where `condition` holds, and `(first, second)` elsewhere."""
    return jnp.where(condition, second, first), jnp.where(condition, first, second)


def compute_log_probability(probability: Array) -> Array:
    """Return the logarithm of `probability`, with a zero derivative at zero."""
    return jnp.where(probability == 0, -jnp.inf, jnp.log(jnp.where(probability == 0, 1, probability)))


def add_log_masses(first_log_mass: Array, second_log_mass: Array) -> Array:
    """Return `log(exp(first) + exp(second))`, with a finite gradient also where both are minus infinity."""
    is_empty = (first_log_mass == -jnp.inf) & (second_log_mass == -jnp.inf)
    return jnp.where(is_empty, -jnp.inf, jnp.logaddexp(jnp.where(is_empty, 0, first_log_mass), second_log_mass))


def subtract_log_masses(total: Array, log_subtrahend: Array) -> Array:
    """Return `log(exp(total) - exp(log_subtrahend))`, or minus infinity with a zero gradient if the mass is <= 0."""
    is_empty = log_subtrahend >= total
    return jnp.where(is_empty, -jnp.inf, total + log1mexp(jnp.where(is_empty, -1, log_subtrahend - total)))


def compute_magnitude(x: Array) -> Array:
    """Return `|x|`, using the branch for `x >= 0` at zero, so that derivatives agree with a test of `x < 0`."""
    return jnp.where(x < 0, -x, x)


@jit
def tails_from_score(z: ArrayLike) -> LogCdfSf:
    """Return the log CDF and the log survival function of the standard normal at `z`."""
    z = convert_to_float(z)
    abs_z = compute_magnitude(z)
    is_asymptotic = abs_z > _get_asymptotic_threshold(z)
    erfc_argument = jnp.where(is_asymptotic, 0, abs_z)
    series_argument = jnp.where(is_asymptotic, abs_z, 1)
    erfc_probability = erfc(erfc_argument / math.sqrt(2)) / 2
    exponent = jnp.where(is_asymptotic, -(series_argument**2) / 2 - LOG_SQRT_2PI, 0)
    log_smaller_tail = exponent + jnp.log(
        jnp.where(is_asymptotic, _evaluate_mills_series(series_argument**-2) / series_argument, erfc_probability)
    )
    return swap_where(z < 0, jnp.log1p(-jnp.exp(log_smaller_tail)), log_smaller_tail)


@jit
def score_from_tails(log_cdf: ArrayLike, log_sf: ArrayLike) -> Array:
    """Return the normal score `z` with `log Phi(z) = log_cdf` and `log Phi(-z) = log_sf`.

    It is computed from the smaller of the two, in log space, and is never clipped.
    """
    log_cdf = convert_to_float(log_cdf)
    log_sf = convert_to_float(log_sf)
    is_upper = log_sf < log_cdf
    return jnp.where(is_upper, -1, 1) * ndtri_exp(jnp.where(is_upper, log_sf, log_cdf))


def _get_asymptotic_threshold(prototype: Array) -> float:
    """Return the score beyond which the asymptotic series is exact and `erfc` is close to underflow."""
    return 30.0 if prototype.dtype == jnp.float64 else 8.0


def _evaluate_mills_series(inverse_square: Array) -> Array:
    """Return `z Phi(-z) / phi(z) = 1 - 1 / z^2 + 3 / z^4 - ...` for a large `z`, from `inverse_square = 1 / z^2`."""
    series_sum = jnp.ones_like(inverse_square)
    for odd_factor in (11, 9, 7, 5, 3, 1):
        series_sum = 1 - odd_factor * inverse_square * series_sum
    return series_sum


@jit
def mix_log_values(log_weights: Array, log_values: Array) -> Array:
    """Return the log of a weighted sum over the last axis, with a finite gradient also where every term is zero."""
    terms = log_weights + log_values
    is_empty = jnp.all(terms == -jnp.inf, -1)
    return jnp.where(is_empty, -jnp.inf, jax.nn.logsumexp(jnp.where(is_empty[..., None], 0, terms), -1))


@jit
def mix_log_cdf_sf(log_weights: Array, log_cdf: Array, log_sf: Array) -> LogCdfSf:
    """Return the log CDF and log survival function of a mixture, from those of its components on the last axis."""
    # The sum for the larger tail rounds to one, so it is computed as the complement of the smaller.
    log_cdf = mix_log_values(log_weights, log_cdf)
    log_sf = mix_log_values(log_weights, log_sf)
    log_smaller_tail = jnp.where(log_sf < log_cdf, log_sf, log_cdf)
    return swap_where(log_sf < log_cdf, log_smaller_tail, jnp.log1p(-jnp.exp(log_smaller_tail)))


def create_score_quadrature(half_width: float, node_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and weights of a trapezoidal rule for a standard normal expectation.

    The nodes are `2 sinh(t)` for evenly spaced `t` within `half_width` of zero, so their spacing grows in the tails.
    """
    nodes = 2 * np.sinh(np.linspace(-half_width, half_width, node_count))
    weights = np.hypot(nodes, 2) * np.exp(-(nodes**2) / 2)
    return nodes, weights / weights.sum()


def collapse_narrow_intervals(lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """Replace each interval by its midpoint where a difference of CDFs would be less accurate.

    Return the mask of those intervals, and the new lower and upper bounds.
    """
    narrow_mask = (lower < upper) & ((upper - lower) * (1 + jnp.abs(lower)) < jnp.finfo(lower.dtype).eps ** (1 / 3))
    midpoint = (lower + upper) / 2
    return narrow_mask, jnp.where(narrow_mask, midpoint, lower), jnp.where(narrow_mask, midpoint, upper)


def compute_independent_log_mass(lower: Array, upper: Array) -> Array:
    """Return the sum over the last axis of the standard normal's log masses on the intervals with `lower < upper`."""
    interval_mask = lower < upper
    lower = jnp.where(interval_mask, lower, -jnp.inf)
    upper = jnp.where(interval_mask, upper, jnp.inf)
    return sample_truncated_normal(lower, upper, convert_to_float(0.5))[0].sum(-1)


def compute_normal_log_mass(lower: Array, upper: Array) -> Array:
    """Return the standard normal's log mass on `(lower, upper)`, accurate in both tails."""
    return _evaluate_normal_interval(lower, upper)[0]


def _evaluate_normal_interval(lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """Return the log mass, and the log CDF at both bounds after a reflection that makes the midpoint negative."""
    lower_log_cdf, upper_log_cdf = tails_from_score(
        jnp.stack(swap_where(lower > -upper, lower, upper)) * jnp.where(lower > -upper, -1, 1)
    )[0]
    return (
        upper_log_cdf + jnp.log(-jnp.expm1(jnp.minimum(lower_log_cdf - upper_log_cdf, -_MIN_RELATIVE_MASS))),
        lower_log_cdf,
        upper_log_cdf,
    )


@jax.custom_jvp
def sample_truncated_normal(lower: Array, upper: Array, level: Array) -> tuple[Array, Array]:
    """Return the standard normal's log mass on `(lower, upper)`, and its quantile at `level` within that interval."""
    log_mass, lower_log_cdf, upper_log_cdf = _evaluate_normal_interval(lower, upper)
    is_reflected = lower > -upper
    reflected_level = jnp.where(is_reflected, 1 - level, level)
    quantile = score_from_tails(
        upper_log_cdf + jnp.log(reflected_level + (1 - reflected_level) * jnp.exp(lower_log_cdf - upper_log_cdf)), 0.0
    )
    return log_mass, jnp.clip(jnp.where(is_reflected, -quantile, quantile), lower, upper)


@sample_truncated_normal.defjvp
def _differentiate_truncated_normal(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[tuple, tuple]:
    log_mass, z = sample_truncated_normal(*primals)
    lower, upper, level = primals
    mass_tangent = jnp.zeros_like(z)
    quantile_tangent = jnp.zeros_like(z)
    # The mass is Phi(upper) - Phi(lower), and Phi(z) = (1 - level) Phi(lower) + level Phi(upper).
    for bound, tangent, sign, weight in ((lower, tangents[0], -1, 1 - level), (upper, tangents[1], 1, level)):
        is_finite = jnp.isfinite(bound)
        bound = jnp.where(is_finite, bound, z)
        mass_tangent += jnp.where(is_finite, sign * jnp.exp(-(bound**2) / 2 - LOG_SQRT_2PI - log_mass), 0) * tangent
        quantile_tangent += jnp.where(is_finite, weight * jnp.exp((z - bound) * (z + bound) / 2), 0) * tangent
    return (log_mass, z), (mass_tangent, quantile_tangent)
