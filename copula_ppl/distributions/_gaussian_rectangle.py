"""The Gaussian copula's term of a likelihood with interval scores, for a gradient that is evaluated many times.

It is Genz's method, as in `gaussian_log_measure`, at a fraction of the time to run and to compile. Each row is ordered
once by its marginal masses, probabilities are not held as logarithms, and the derivatives are in closed form. With
several points, whose integration error dominates, each interval is evaluated in float32, which XLA vectorises. It needs
a well-conditioned correlation, and is only approximate beyond `_MAX_SCORES`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from copula_ppl._numerics.truncated_normal import LOG_SQRT_2PI
from copula_ppl._runtime.programs import jit
from copula_ppl.distributions._gaussian_measure import create_midpoint_sobol_points

_MAX_SCORES = {"float32": 10.0, "float64": 30.0}
"""An interval that is further from zero is moved to this distance, and its log mass continues as a normal density's."""

_INFINITE_SCORE = 1e6
"""Replaces an infinite bound, whose derivatives would be NaN."""

_MIN_WIDTHS = {"float32": 2e-3, "float64": 1e-6}
"""A narrower interval counts as a point, because the difference of its CDFs would be less accurate."""


@jit(static_argnames="point_count")
def compute_rectangle_log_dependence(lower: Array, upper: Array, correlation: Array, point_count: int) -> Array:
    """Return the (row,) log measure of (row, task) intervals under `correlation`, less that under independence.

    `lower` equals `upper` for an exact score, and the two are infinite for a missing one.
    """
    row_count, task_count = lower.shape
    dtype = "float32" if point_count > 1 else "float64"
    min_width = _MIN_WIDTHS[dtype]
    bounds = _materialize(jnp.clip(jnp.stack([lower, upper]), -_INFINITE_SCORE, _INFINITE_SCORE))
    order = _order_entries(lax.stop_gradient(bounds), min_width)
    lower, upper = jnp.take_along_axis(bounds, order[None], -1)
    cholesky_factors = jnp.linalg.cholesky(correlation[order[:, :, None], order[:, None]])
    exact_counts = (upper - lower < min_width).sum(1)
    # The first interval of each row takes the first coordinate of the points, which is the most uniform.
    coordinate_indices = jnp.maximum(np.arange(task_count)[:, None] - exact_counts, 0)
    levels = jnp.asarray(create_midpoint_sobol_points(task_count, point_count))[coordinate_indices]

    def condition_on_entry(state: tuple[Array, Array], entry: tuple[Array, ...]) -> tuple[tuple[Array, Array], None]:
        whitened_scores, log_weights = state
        index, start, stop, coefficients, log_diagonal, level = entry
        # An extra point with a mean of zero and a unit scale gives the measure under independence.
        mean = jnp.pad((coefficients.T[..., None] * whitened_scores).sum(0), ((0, 0), (0, 1)))
        std = jnp.where(np.arange(point_count + 1) < point_count, coefficients[:, index, None], 1)
        log_std = jnp.where(np.arange(point_count + 1) < point_count, log_diagonal[:, None], 0)
        is_exact = (stop - start < min_width)[:, None]
        start, stop = ((bound[:, None] - mean) / std for bound in (start, stop))
        arguments = (
            jnp.where(is_exact, -1, start),
            jnp.where(is_exact, 1, stop),
            jnp.pad(level, ((0, 0), (0, 1)), "edge"),
        )
        log_mass, draw = _sample_interval(*(array.astype(dtype) for array in arguments))
        midpoint = (start + stop) / 2
        log_weights += jnp.where(is_exact, -(midpoint**2) / 2 - log_std, log_mass)
        return (whitened_scores.at[index].set(jnp.where(is_exact, midpoint, draw)[:, :-1]), log_weights), None

    initial_state = jnp.zeros((task_count, row_count, point_count)), jnp.zeros((row_count, point_count + 1))
    log_diagonals = jnp.log(jnp.diagonal(cholesky_factors, axis1=1, axis2=2))
    entries = jnp.arange(task_count), lower.T, upper.T, cholesky_factors.swapaxes(0, 1), log_diagonals.T, levels
    (_, log_weights), _ = lax.scan(condition_on_entry, initial_state, entries)
    return jax.nn.logsumexp(log_weights[:, :-1], -1) - math.log(point_count) - log_weights[:, -1]


def _order_entries(bounds: Array, min_width: float) -> Array:
    """Return each row's task indices: the exact entries, then the intervals from the least probable."""
    lower, upper = bounds
    masses = lax.erf(upper / math.sqrt(2)) - lax.erf(lower / math.sqrt(2))
    return jnp.argsort(jnp.where(upper - lower < min_width, -1, masses), stable=True)


@jax.custom_vjp
def _materialize(values: Array) -> Array:
    """Return `values` through a loop, so that XLA does not compile their producer again for each of their consumers."""
    return lax.map(lambda subarray: subarray + 0.0, values)


_materialize.defvjp(lambda values: (_materialize(values), None), lambda _, cotangents: (_materialize(cotangents),))


@jax.custom_jvp
def _sample_interval(start: Array, stop: Array, level: Array) -> tuple[Array, Array]:
    """Return the standard normal's log mass on `(start, stop)`, and its quantile at `level` within that interval."""
    log_mass, draw, *_ = _evaluate_interval(start, stop, level)
    return log_mass, draw


@_sample_interval.defjvp
def _differentiate_interval(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[tuple, tuple]:
    log_mass, draw, *derivatives = _evaluate_interval(*primals)
    mass_by_start, mass_by_stop, draw_by_start, draw_by_stop = derivatives
    return (log_mass, draw), (
        mass_by_start * tangents[0] + mass_by_stop * tangents[1],
        draw_by_start * tangents[0] + draw_by_stop * tangents[1],
    )


def _evaluate_interval(start: Array, stop: Array, level: Array) -> tuple[Array, ...]:
    """Return the results of `_sample_interval`, and the derivatives of each with respect to `start` and `stop`."""
    is_reflected = start > -stop  # In the lower tail, the CDFs keep their digits.
    sign = jnp.where(is_reflected, -1, 1).astype(start.dtype)
    level = jnp.where(is_reflected, 1 - level, level)
    reflected_stop = jnp.where(is_reflected, -start, stop)
    max_score = _MAX_SCORES[start.dtype.name]
    excess_distance = jnp.maximum(-reflected_stop - max_score, 0)
    bounds = jnp.stack([jnp.where(is_reflected, -stop, start), reflected_stop]) + excess_distance
    low, high = bounds
    low_cdf, high_cdf = lax.map(lambda bound: lax.erfc(-bound / math.sqrt(2)) / 2, bounds)
    mass = jnp.maximum(high_cdf - low_cdf, 1e6 * jnp.finfo(start.dtype).tiny)
    draw = jax.scipy.special.ndtri(low_cdf + level * mass)
    low_density, high_density = (jnp.exp(-(bound**2) / 2 - float(LOG_SQRT_2PI)) for bound in (low, high))
    inverse_density = jnp.exp(draw**2 / 2 + float(LOG_SQRT_2PI))
    mass_derivatives = -low_density / mass, high_density / mass + excess_distance
    draw_derivatives = (1 - level) * low_density * inverse_density, level * high_density * inverse_density
    return (
        jnp.log(mass) - excess_distance * (max_score + excess_distance / 2),
        sign * (draw - excess_distance),
        *(
            sign * jnp.where(is_reflected, *derivative_pair)
            for derivative_pair in (mass_derivatives[::-1], mass_derivatives)
        ),
        *(jnp.where(is_reflected, *derivative_pair) for derivative_pair in (draw_derivatives[::-1], draw_derivatives)),
    )
