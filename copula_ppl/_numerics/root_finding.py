"""Elementwise root finding for increasing functions in NumPy: on an interval, and on a discrete support.

Each search works on a flat array of independent problems. Its callbacks take the `indices` of the unconverged problems
and one point for each.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import expit

_MAX_NEWTON_STEPS = 30
"""After this many steps, `find_roots` only bisects."""

_MAX_BISECTION_STEPS = 66
"""Enough halvings to exhaust the floats between any two."""

_RESIDUAL_TOLERANCE = 1e-7
"""From a smaller residual, one more Newton step reaches about the precision of a float64."""

_MAX_DISCRETE_STEPS = 400
"""At least every other step halves the bracket or multiplies its finite end, so this covers values up to 2**53."""

type SearchFunction = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps `(indices, y)` to the residuals at `y` and the logarithms of their derivatives, which are NaN if unknown."""


def map_to_line(y: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Map `y` from `(lower, upper)` to the real line, and return the result and the logarithm of its derivative.

    The map is the identity, a logarithm or a logit for none, one or two finite bounds. `y` has the shape (..., point),
    and the bounds (..., 1).
    """
    has_lower = np.isfinite(lower)
    has_upper = np.isfinite(upper)
    log_lower_distance = np.log(np.where(has_lower, y - lower, 1))
    log_upper_distance = np.log(np.where(has_upper, upper - y, 1))
    log_width = np.log(np.where(has_lower & has_upper, upper - lower, 1))
    x = np.where(has_lower | has_upper, log_lower_distance - log_upper_distance, y)
    return x, log_width - log_lower_distance - log_upper_distance


def map_from_line(x: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return the inverse of `map_to_line`, computed in place in `x`."""
    has_lower = np.isfinite(lower[..., 0])
    has_upper = np.isfinite(upper[..., 0])
    if (bound_mask := has_lower & ~has_upper).any():
        x[bound_mask] = lower[bound_mask] + np.exp(x[bound_mask])
    if (bound_mask := has_upper & ~has_lower).any():
        x[bound_mask] = upper[bound_mask] - np.exp(-x[bound_mask])
    if (bound_mask := has_lower & has_upper).any():
        logit = x[bound_mask]
        distance = (upper[bound_mask] - lower[bound_mask]) * expit(-np.abs(logit))
        x[bound_mask] = np.where(logit < 0, lower[bound_mask] + distance, upper[bound_mask] - distance)
    return x


@np.errstate(all="ignore")
def find_roots(
    compute_residuals: SearchFunction,
    lower: np.ndarray,
    upper: np.ndarray,
    initial_guess: np.ndarray,
    bracket: tuple[np.ndarray, np.ndarray] | None = None,
) -> np.ndarray:
    """Return the smallest points at which increasing functions reach zero, or NaN where the first residual is NaN.

    Newton steps work in the coordinate of `map_to_line`, with the secant in place of an unknown derivative. Bisection
    replaces a step that leaves the bracket, or that follows one which did not halve the residual. SciPy's
    `bracket_root` and `find_root` take no derivative, and need 2.4 times as long for 6,000 quantiles of mixtures.

    Parameters
    ----------
    compute_residuals
        The functions. Their residuals should have a scale of about one, as differences of normal scores do.
    lower, upper
        The bounds of each function's open domain, which may be infinite.
    initial_guess
        The first points. One that is NaN or outside the bracket is ignored.
    bracket
        Intervals `(low, high]` that contain the roots. The default is the domain.
    """
    result = np.full(len(lower), np.nan)
    indices = np.arange(len(lower))
    low, high = (lower, upper) if bracket is None else bracket
    origin = map_from_line(np.zeros((len(low), 1)), low[:, None], high[:, None])[:, 0]
    y = _clip_inside(np.where((initial_guess > low) & (initial_guess < high), initial_guess, origin), lower, upper)
    initial_y = y
    max_residual = np.full(len(y), np.inf)
    previous_x, previous_residual, previous_step = np.full((3, len(y)), np.nan)
    for iteration in range(_MAX_NEWTON_STEPS + _MAX_BISECTION_STEPS):
        if not len(indices):
            break
        residual, log_derivative = compute_residuals(indices, y)
        if iteration:  # A later NaN is an overflow: the search has gone too far from its start.
            residual = np.where(np.isnan(residual), np.where(y < initial_y[indices], -np.inf, np.inf), residual)
        is_too_low = residual < 0
        low = np.where(is_too_low, y, low)
        high = np.where(is_too_low, high, y)

        line_points, log_jacobians = map_to_line(np.stack([low, y, high], -1), lower[:, None], upper[:, None])
        low_x, x, high_x = line_points.T
        log_jacobian = log_jacobians[:, 1]
        secant_slope = (residual - previous_residual) / (x - previous_x)
        log_line_derivative = np.where(np.isnan(log_derivative), np.log(secant_slope), log_derivative - log_jacobian)
        step = -residual * np.exp(-log_line_derivative)
        # A logarithmic coordinate has no units, so its steps can be limited, and need no valid slope.
        max_step = np.where(np.isfinite(lower) | np.isfinite(upper), 3.0 ** (iteration + 1), np.inf)
        step = np.where(np.abs(step) < max_step, step, np.where(is_too_low, max_step, -max_step))
        candidates = np.stack([x + step, (low_x + high_x) / 2], -1)
        newton_point, midpoint = map_from_line(candidates, lower[:, None], upper[:, None]).T
        # A short step is made in y itself, because a round trip to the line loses digits.
        newton_point = _clip_inside(
            np.where(np.abs(step) < 1e-8, y + step / np.exp(log_jacobian), newton_point), lower, upper
        )

        is_bracketed = np.isfinite(high_x - low_x)
        is_newton_phase = iteration < _MAX_NEWTON_STEPS
        is_newton_accepted = (
            is_newton_phase
            & (newton_point > low)
            & (newton_point < high)
            & (~is_bracketed | (np.abs(residual) < max_residual))
        )
        is_midpoint_valid = is_newton_phase & is_bracketed & (midpoint > low) & (midpoint < high)
        midpoint = _clip_inside(np.where(is_midpoint_valid, midpoint, _bisect_floats(low, high)), lower, upper)
        proposal = np.where(is_newton_accepted, newton_point, midpoint)

        # The last step needs no check if it is short. On a plateau it is not.
        is_close = (np.abs(residual) < _RESIDUAL_TOLERANCE) & (np.abs(step) < 0.01 * np.abs(previous_step))
        is_exact = (np.abs(residual) < 1e-14) | ((newton_point == y) & (np.abs(residual) < 1e-3))
        estimate = np.where(is_close, newton_point, np.where(is_exact, y, _clip_inside(high, lower, upper)))
        result[indices] = np.where(np.isnan(residual), np.nan, estimate)
        active_mask = ~(is_close | is_exact | np.isnan(residual)) & (proposal > low) & (proposal < high)
        max_residual = np.where(is_newton_accepted, np.abs(residual) / 2, np.inf)
        indices, y, lower, upper, low, high, max_residual, previous_x, previous_residual, previous_step = (
            array[active_mask]
            for array in (indices, proposal, lower, upper, low, high, max_residual, x, residual, step)
        )
    return result


@np.errstate(all="ignore")
def find_discrete_roots(
    compute_residuals: SearchFunction,
    round_down: Callable[[np.ndarray, np.ndarray], np.ndarray],
    lower: np.ndarray,
    upper: np.ndarray,
    initial_guess: np.ndarray,
) -> np.ndarray:
    """Return the smallest support points at which increasing functions reach zero, by Newton steps and bisection.

    Parameters
    ----------
    compute_residuals
        The functions. A derivative is the increase from one integer to the next.
    round_down
        Maps `(indices, y)` to the largest support points that are at most `y`, and to `-inf` below the support. The
        support is usually the integers, but may be any discrete set.
    lower, upper
        Inclusive bounds on the roots, which may be infinite.
    initial_guess
        The first points. One that is not finite is ignored.
    """
    result = np.full(len(lower), np.nan)
    indices = np.arange(len(lower))
    # The root lies in (low, high].
    low = np.full(len(lower), -np.inf)
    high = upper
    proposal = np.where(np.isfinite(initial_guess), initial_guess, np.fmax(lower, 0))
    for iteration in range(_MAX_DISCRETE_STEPS):
        result[indices] = high
        max_candidate = np.where(np.isinf(high), high, round_down(indices, nudge_down(high)))
        if not (active_mask := (max_candidate > low) & (max_candidate >= lower)).any():
            break
        indices, lower, low, high, max_candidate, proposal = (
            array[active_mask] for array in (indices, lower, low, high, max_candidate, proposal)
        )
        y = round_down(indices, np.fmin(np.fmax(proposal, lower), max_candidate))
        y = np.where(y > low, y, round_down(indices, np.fmin(low + 1, max_candidate)))
        y = np.where(y > low, y, max_candidate)
        residual, log_derivative = compute_residuals(indices, y)
        is_reached = residual >= 0
        low = np.where(is_reached, low, y)
        high = np.where(is_reached, y, high)

        newton_point = np.ceil(y - residual * np.exp(-log_derivative))
        start = np.fmax(low, lower)
        stop = np.where(np.isfinite(high), high, start + 8 * (np.abs(start) + 1))
        midpoint = np.where(np.isfinite(start), (start + stop) / 2, high - 4 * (np.abs(high) + 1))
        is_newton_accepted = (newton_point >= start) & (newton_point <= stop) & (iteration < 5 or iteration % 2 == 0)
        proposal = np.where(is_newton_accepted, newton_point, midpoint)
    return result


@np.errstate(invalid="ignore")
def nudge_down(y: np.ndarray) -> np.ndarray:
    """Return a value just below `y`, by more than its rounding error, which rounds down to the previous point."""
    return y - np.maximum(np.abs(y) * 1e-14, 1e-300)


def _clip_inside(y: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return `y` moved strictly between the finite bounds, and not to a subnormal number, which XLA treats as zero."""
    limits = np.finfo(float)
    lower_margin, upper_margin = (
        np.maximum(np.where(np.isfinite(bound), np.abs(bound), 0) * limits.eps, limits.tiny) for bound in (lower, upper)
    )
    return np.clip(y, lower + lower_margin, upper - upper_margin)


def _bisect_floats(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the floats that have as many floats between them and `low` as between them and `high`."""
    low_rank, high_rank = (np.where(bound < 0, -1, 1) * np.abs(bound).view(np.int64) for bound in (low, high))
    rank = (low_rank >> 1) + (high_rank >> 1) + (low_rank & high_rank & 1)
    return np.sign(rank) * np.abs(rank).view(np.float64)
