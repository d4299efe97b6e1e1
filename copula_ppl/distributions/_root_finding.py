"""The root searches that turn normal scores into values, for continuous and for integer-valued distributions."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from copula_ppl._numerics.truncated_normal import LOG_SQRT_2PI
from copula_ppl.distributions._intervals import (
    compute_map_derivative,
    get_interior_point,
    map_from_real_line,
    map_to_real_line,
)
from copula_ppl.distributions._log_space import LogCdfSf, convert_to_float, tails_from_score

_MAX_STEPS = 200
"""At least every other step halves the bracket or the error, and some 70 halvings exhaust a float64."""

type ScoreAndLogDensity = Callable[[Array], tuple[Array, Array]]


class _NewtonState(NamedTuple):
    """The state of the search. `length_scale` and `log_derivative` are measured after `map_to_real_line`."""

    step_count: Array
    y: Array
    is_done: Array
    low: Array
    high: Array
    length_scale: Array
    score: Array
    log_derivative: Array
    allowed_error: Array


def invert_scores(
    score_and_log_density: ScoreAndLogDensity,
    z: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    guess: ArrayLike | None = None,
) -> Array:
    """Find the values whose normal scores are `z`, elementwise. The result carries no derivative.

    The search takes Newton steps on the score, corrected for curvature, in a coordinate that maps the support to the
    real line. A step that leaves the bracket, or follows one that did not halve the error, is replaced by bisection on
    a logarithmic scale around `guess`, so no location or scale is needed.

    Parameters
    ----------
    score_and_log_density
        Maps values strictly inside the support to their normal scores and log densities, of the same shape.
    z
        The target scores. An infinite one gives that bound of the support.
    lower, upper
        The bounds of the support, which may be infinite.
    guess
        Starting values. Those outside the support, or NaN, are ignored.

    Returns
    -------
    Values with the broadcast shape of the four arrays, and NaN where `z` or the score at the start is NaN.
    """
    arrays = (convert_to_float(array) for array in (z, lower, upper, jnp.nan if guess is None else guess))
    return jax.jit(lambda *arrays: _run_safeguarded_newton(score_and_log_density, *arrays))(
        *map(lax.stop_gradient, arrays)
    )


def solve_scores(
    compute_score_and_log_density: ScoreAndLogDensity,
    z: Array,
    lower: ArrayLike,
    upper: ArrayLike,
    initial_values: Array,
) -> Array:
    """Return `invert_scores`, with implicit derivatives in `z` and in the arrays that the function closes over."""
    shape = jnp.broadcast_shapes(*map(jnp.shape, (z, lower, upper, initial_values)))
    return lax.custom_root(
        lambda y: compute_score_and_log_density(y)[0] - z,
        jnp.broadcast_to(convert_to_float(initial_values), shape),
        lambda _, start: invert_scores(compute_score_and_log_density, z, lower, upper, start),
        lambda apply_jacobian, tangent: tangent / apply_jacobian(jnp.ones_like(tangent)),
    )


def create_level_test(z: Array) -> Callable[[LogCdfSf], Array]:
    """Return a predicate of a log CDF and survival function: whether the CDF is at least `Phi(z)`, up to rounding."""
    z = lax.stop_gradient(z)
    min_log_cdf, max_log_sf = tails_from_score(z - 16 * jnp.finfo(z.dtype).eps * (1 + jnp.abs(z)))
    return lambda log_cdf_sf: jnp.where(z < 0, log_cdf_sf[0] >= min_log_cdf, log_cdf_sf[1] <= max_log_sf)


def search_integers(
    compute_log_cdf_sf: Callable[[Array], LogCdfSf], z: Array, lower: Array, upper: Array, initial_values: Array
) -> Array:
    """Return the smallest integers whose CDF is at least `Phi(z)`, by exponential search and then bisection.

    `compute_log_cdf_sf` is called only on integers from `lower` to `upper - 1`.
    """
    is_level_reached = create_level_test(z)
    _, lower, upper, initial_values = jnp.broadcast_arrays(
        *lax.stop_gradient((z, lower, upper, convert_to_float(initial_values)))
    )

    def narrow_bracket(state: tuple[Array, ...]) -> tuple[Array, ...]:
        # The answer lies in (low, high].
        stride, low, high, k, active_mask = state
        log_cdf_sf = lax.stop_gradient(compute_log_cdf_sf(k))
        reached_mask = is_level_reached(log_cdf_sf)
        low = jnp.where(active_mask & ~reached_mask, k, low)
        high = jnp.where(active_mask & reached_mask, k, high)
        high = jnp.where(active_mask & jnp.isnan(log_cdf_sf[0]), jnp.nan, high)
        midpoint = jnp.floor(low / 2 + high / 2)
        max_step = jnp.maximum(stride, jnp.ceil(jnp.abs(k) * jnp.finfo(k.dtype).eps))
        next_k = jnp.clip(midpoint, k - max_step, k + max_step)
        active_mask &= (next_k > low) & (next_k < high)
        return 4 * stride, low, high, jnp.where(active_mask, next_k, k), active_mask

    start = jnp.maximum(
        jnp.minimum(jnp.where(jnp.isfinite(initial_values), jnp.floor(initial_values), 0), upper - 1), lower
    )
    state: tuple[Array, ...] = (convert_to_float(1), lower - 1, upper, start, lower < upper)
    return lax.while_loop(lambda state: state[-1].any(), narrow_bracket, state)[2]


def _run_safeguarded_newton(
    compute_score_and_log_density: ScoreAndLogDensity, z: Array, lower: Array, upper: Array, initial_values: Array
) -> Array:
    float_info = jnp.finfo(z.dtype)
    shape = jnp.broadcast_shapes(z.shape, lower.shape, upper.shape, initial_values.shape)
    is_bounded = jnp.isfinite(lower) | jnp.isfinite(upper)
    min_value = jnp.where(
        jnp.isfinite(lower), lower + jnp.maximum(jnp.abs(lower) * float_info.eps, float_info.tiny), -float_info.max
    )
    max_value = jnp.where(
        jnp.isfinite(upper), upper - jnp.maximum(jnp.abs(upper) * float_info.eps, float_info.tiny), float_info.max
    )
    start = jnp.broadcast_to(
        jnp.where(
            (initial_values > lower) & (initial_values < upper), initial_values, get_interior_point(lower, upper)
        ),
        shape,
    )
    origin = map_to_real_line(start, lower, upper)

    def bisect_bracket(low: Array, high: Array, length_scale: Array) -> Array:
        endpoints = map_to_real_line(jnp.stack([low, high]), lower, upper)
        # On the scale sign(d) log(1 + |d|), with d the distance from the start in units of length_scale,
        # bisection reaches any float in a few steps.
        offset = endpoints - origin
        log_offsets = jnp.sign(offset) * (jnp.log(jnp.abs(offset) + length_scale) - jnp.log(length_scale))
        max_log_offset = 2 * jnp.abs(log_offsets).min(0) + 2
        midpoint_log_offset = jnp.clip(log_offsets.mean(0), -max_log_offset, max_log_offset)
        log_midpoint = map_from_real_line(
            origin
            + jnp.sign(midpoint_log_offset)
            * (jnp.exp(jnp.abs(midpoint_log_offset) + jnp.log(length_scale)) - length_scale),
            lower,
            upper,
        )
        is_narrow = (log_offsets[1] - log_offsets[0] < 1) & (~is_bounded | (endpoints[1] - endpoints[0] < 1))
        log_midpoint = jnp.clip(log_midpoint, min_value, max_value)
        return jnp.where(
            ~is_narrow & (log_midpoint > low) & (log_midpoint < high),
            log_midpoint,
            jnp.clip(low / 2 + high / 2, min_value, max_value),
        )

    def update_state(state: _NewtonState) -> _NewtonState:
        y = state.y
        is_first_step = state.step_count == 0
        score, log_density = (value.astype(z.dtype) for value in lax.stop_gradient(compute_score_and_log_density(y)))
        error = z - score
        # A NaN is treated as an overflow: `y` is too far from the start.
        is_too_low = jnp.where(jnp.isnan(score), y < start, error > 0)
        low = jnp.where(is_too_low, y, state.low)
        high = jnp.where(is_too_low, state.high, y)

        # dy/dz = phi(z) / p(y). Its two logarithms cancel at huge scores, where only bisection is left.
        map_derivative = compute_map_derivative(y, lower, upper)
        log_derivative = -(score**2) / 2 - LOG_SQRT_2PI - log_density - jnp.log(map_derivative)
        log_derivative = jnp.where(score**2 * float_info.eps < 0.01, log_derivative, jnp.nan)
        derivative = jnp.exp(log_derivative)
        max_length_scale = jnp.where(is_bounded, 1, jnp.maximum(jnp.abs(start), 1))
        length_scale = jnp.where(
            is_first_step,
            jnp.maximum(jnp.fmin(derivative, max_length_scale), float_info.eps * jnp.abs(origin)),
            state.length_scale,
        )
        length_scale = jnp.maximum(length_scale, float_info.tiny)

        # Integrate a derivative whose logarithm is linear in the score, through this point and the previous one.
        curvature = jnp.clip((log_derivative - state.log_derivative) / (score - state.score) * error, -3, 3)
        step = error * derivative * jnp.where(jnp.abs(curvature) > float_info.eps, jnp.expm1(curvature) / curvature, 1)
        # A short step is made in y itself, because a round trip through `map_to_real_line` loses digits.
        is_short_step = ~is_bounded | (jnp.abs(step) < float_info.eps**0.5)
        newton_value = jnp.where(
            is_short_step,
            y + step * map_derivative,
            map_from_real_line(map_to_real_line(y, lower, upper) + step, lower, upper),
        )
        is_in_bracket = (newton_value > low) & (newton_value < high)
        is_trusted = is_in_bracket & (jnp.abs(error) < state.allowed_error)
        proposal = jnp.where(is_trusted, newton_value, bisect_bracket(low, high, length_scale))

        # After convergence a last Newton step is exact and needs no check, unless it is long, as on a plateau.
        has_converged = (jnp.abs(error) < float_info.eps**0.5) | ((newton_value == y) & (jnp.abs(error) < 1))
        is_refinable = is_in_bracket & (
            jnp.abs(step) < 0.01 * (length_scale + jnp.abs(map_to_real_line(y, lower, upper) - origin))
        )
        is_bracket_exhausted = ~((proposal > low) & (proposal < high))
        has_failed = is_first_step & jnp.isnan(score)
        next_y = jnp.where(
            has_converged, jnp.where(is_refinable, newton_value, y), jnp.where(is_bracket_exhausted, y, proposal)
        )
        return _NewtonState(
            step_count=state.step_count + 1,
            y=jnp.where(state.is_done, y, jnp.where(has_failed, jnp.nan, next_y)),
            is_done=state.is_done | has_converged | is_bracket_exhausted | has_failed,
            low=low,
            high=high,
            length_scale=length_scale,
            score=score,
            log_derivative=log_derivative,
            allowed_error=jnp.where(is_trusted, jnp.abs(error) / 2, jnp.inf),
        )

    def broadcast_value(value: ArrayLike) -> Array:
        return jnp.broadcast_to(jnp.asarray(value, z.dtype), shape)

    nans = broadcast_value(jnp.nan)
    is_done = ~jnp.isfinite(broadcast_value(z))
    state = _NewtonState(
        jnp.asarray(0),
        start,
        is_done,
        broadcast_value(lower),
        broadcast_value(upper),
        nans,
        nans,
        nans,
        broadcast_value(jnp.inf),
    )
    y = lax.while_loop(lambda state: (state.step_count < _MAX_STEPS) & ~state.is_done.all(), update_state, state).y
    y = jnp.where(
        (z == -jnp.inf) | (y == -float_info.max), lower, jnp.where((z == jnp.inf) | (y == float_info.max), upper, y)
    )
    return jnp.where(jnp.isnan(z), jnp.nan, y)
