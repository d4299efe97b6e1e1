"""Monotone cubic interpolation of continuous quantile functions, from the normal score `z` to the value `y`."""

from typing import NamedTuple, Protocol, Self

import numpy as np

from copula_ppl._numerics.root_finding import map_from_line, map_to_line
from copula_ppl._numerics.truncated_normal import LOG_SQRT_2PI

MAX_SCORE = 5.8
"""A table covers normal scores up to this magnitude, which leaves 7 draws in a billion to the root search."""

MAX_KNOTS = 160
"""This bounds the cost of a table. An interval that is still inaccurate is left to the root search."""

_PROBABILITY_TOLERANCE = 2e-4
"""The estimated error allowed in a value's CDF: the standard error of a median's level from 6 million draws."""

_SCORE_TOLERANCE = 1e-2
"""The estimated error allowed in a value's normal score, which is the stricter tolerance in the tails."""

_MIN_SMOOTH_SPAN = 1.3
"""A density counts as smooth over two intervals that span more scores than this: a kink would have them split."""

_LIMIT_MARGIN = 1e-9
"""A knot whose `u` is this close to that of a limit is on the limit."""

_BIN_COUNT = 128
"""The number of equal bins of `z`, each of which points to the first interval that it overlaps."""

_CHUNK_ELEMENTS = 2**15
"""The number of scores that are looked up together: few enough to stay in the CPU cache."""


class ContinuousMarginals(Protocol):
    """The methods of `MarginalPredictive` that a table and the mode search need of marginals that have a density."""

    @property
    def task_count(self) -> int: ...

    def __len__(self) -> int: ...

    def select_rows(self, rows: np.ndarray | slice) -> Self: ...

    def compute_scores_and_log_densities(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...

    def invert_scores(self, z: np.ndarray, initial_guess: np.ndarray) -> np.ndarray: ...

    def get_center_and_bounds(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]: ...


class ValueTransform(NamedTuple):
    """A coordinate `u` for the values of each entry, in which the quantile function is almost linear in `z`.

    `map_to_line` maps the support to `x` on the real line, and `u = asinh((x - center) / scale)` compresses heavy
    tails. The fields have the shape (row, task, 1), and values (row, task, point).
    """

    lower: np.ndarray
    upper: np.ndarray
    center: np.ndarray
    scale: np.ndarray

    def select_rows(self, rows: np.ndarray | slice) -> ValueTransform:
        return ValueTransform(*(field[rows] for field in self))

    def compute_values(self, u: np.ndarray) -> np.ndarray:
        """Return the values `y` at the coordinates `u`."""
        x = np.exp(u)  # A third of the time of `np.sinh`.
        x -= 1 / x
        x *= self.scale / 2
        x += self.center
        return map_from_line(x, self.lower, self.upper)

    def compute_coordinates(self, y: np.ndarray) -> np.ndarray:
        """Return the coordinates `u` of the values `y`."""
        return np.arcsinh((map_to_line(y, self.lower, self.upper)[0] - self.center) / self.scale)

    def create_knots(self, y: np.ndarray, z: np.ndarray, log_density: np.ndarray) -> Knots:
        """Return the knots at the values `y`, with NaN where `y` or its score `z` is on an edge of the support."""
        x, log_derivative = map_to_line(y, self.lower, self.upper)
        offset = (x - self.center) / self.scale
        log_jacobian = log_density + z**2 / 2 + LOG_SQRT_2PI
        derivative = np.exp(np.minimum(log_derivative - log_jacobian - np.log(self.scale * np.hypot(1, offset)), 100))
        is_valid = np.isfinite(z) & np.isfinite(offset) & ~np.isnan(derivative)
        fields = z, np.arcsinh(offset), derivative, np.clip(log_jacobian, -1e4, 1e4)
        return Knots(*(np.where(is_valid, field, np.nan) for field in fields))


class Knots(NamedTuple):
    """Exact points of the quantile functions in increasing order, as (row, task, knot) arrays padded with NaN.

    Attributes
    ----------
    z, u
        The normal score, and the coordinate of the value under a `ValueTransform`.
    slope
        `du / dz`.
    log_jacobian
        `log(dz / dy)`, which is the log density minus that of a standard normal at `z`.
    """

    z: np.ndarray
    u: np.ndarray
    slope: np.ndarray
    log_jacobian: np.ndarray

    @property
    def last_index(self) -> np.ndarray:
        """The (row, task, 1) index of each entry's last knot."""
        return np.maximum(np.count_nonzero(self.z == self.z, axis=-1, keepdims=True) - 1, 0)

    def select_rows(self, rows: np.ndarray | slice) -> Knots:
        return Knots(*(field[rows] for field in self))

    def select_knots(self, indices: np.ndarray) -> Knots:
        """Return the knots at the (row, task, any) `indices`."""
        return Knots(*(take_along_last_axis(field, indices) for field in self))

    def insert_knots(self, new_knots: Knots) -> Knots:
        """Return these knots and `new_knots`, in increasing order."""
        merged_knots = Knots(*(np.concatenate(fields, -1) for fields in zip(self, new_knots, strict=True)))
        knot_count = max(int(merged_knots.last_index.max()) + 1, 3)
        return merged_knots.select_knots(np.argsort(merged_knots.u, -1, kind="stable")[..., :knot_count])

    def propose_outer_knot(self, is_upward: np.ndarray) -> np.ndarray:
        """Return the `u` of a new knot above the last one, or below the first. Steps lengthen toward the tails."""
        last_index = self.last_index
        outer_knot = self.select_knots(np.where(is_upward, last_index, 0))
        inner_knot = self.select_knots(np.where(is_upward, np.maximum(last_index - 1, 0), 1))
        step = np.fmin(outer_knot.slope * (0.8 + 0.4 * np.abs(outer_knot.z)), 3 * np.abs(outer_knot.u - inner_knot.u))
        return outer_knot.u + np.where(is_upward, step, -step)

    def compute_cubics(self) -> np.ndarray:
        """Return monotone Hermite cubics for `u`: (4, row, task, interval) coefficients in `z` minus the left knot."""
        width = np.diff(self.z)
        secant = np.diff(self.u) / width
        # Slopes of at most three times the secant make a cubic monotone (Fritsch and Carlson).
        left_derivative = np.minimum(self.slope[..., :-1], 3 * secant)
        right_derivative = np.minimum(self.slope[..., 1:], 3 * secant)
        derivative_excess = left_derivative + right_derivative - 2 * secant
        quadratic_coefficient = (secant - left_derivative - derivative_excess) / width
        return np.stack([self.u[..., :-1], left_derivative, quadratic_coefficient, derivative_excess / width**2])


class TableLimits(NamedTuple):
    """The (row, task, 1) values at which a table ends however much mass lies beyond them, and their scores."""

    min_value: np.ndarray
    max_value: np.ndarray
    min_score: np.ndarray
    max_score: np.ndarray


class ContinuousTable(NamedTuple):
    """Knots, and whether the interpolation in each (row, task, interval) between them `is_accurate`."""

    transform: ValueTransform
    knots: Knots
    is_accurate: np.ndarray

    def select_rows(self, rows: np.ndarray | slice) -> ContinuousTable:
        return ContinuousTable(self.transform.select_rows(rows), self.knots.select_rows(rows), self.is_accurate[rows])

    @np.errstate(all="ignore")
    def interpolate(self, z: np.ndarray) -> np.ndarray:
        """Return the values at the (row, task, draw) scores `z`, and NaN outside the accurate intervals."""
        row_count, task_count, knot_count = self.knots.z.shape
        # Each entry gets an interval of NaN before its first knot and after its last.
        cubics = np.full((4, row_count, task_count, knot_count + 1), np.nan)
        cubics[..., 1:-1] = self.knots.compute_cubics()
        cubics[0, ..., 1:-1][~self.is_accurate] = np.nan
        stops = np.full((row_count, task_count, knot_count + 1), np.inf)
        stops[..., :-1] = np.fmin(self.knots.z, np.inf)
        starts = np.roll(stops, 1)
        bin_offsets = _compute_bin_offsets(stops)

        result = np.empty(z.shape)
        chunk_size = max(_CHUNK_ELEMENTS // max(task_count * z.shape[2], 1), 1)
        for first_row in range(0, row_count, chunk_size):
            row_slice = slice(first_row, first_row + chunk_size)
            scores = np.ascontiguousarray(z[row_slice])
            interval_indices = _search_bins(stops, bin_offsets, scores, first_row)
            offset = scores - starts.take(interval_indices, mode="clip")
            u = cubics[3].take(interval_indices, mode="clip")
            for coefficient in cubics[2::-1]:
                u *= offset
                u += coefficient.take(interval_indices, mode="clip")
            result[row_slice] = self.transform.select_rows(row_slice).compute_values(u)
        return result


def take_along_last_axis(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `np.take_along_axis(array, indices, -1)` for three axes, by a faster flat index."""
    row_count, task_count, length = array.shape
    return array.take(indices + length * np.arange(row_count * task_count).reshape(row_count, task_count, 1))


def evaluate_knots(marginals: ContinuousMarginals, transform: ValueTransform, u: np.ndarray) -> Knots:
    """Return the knots at the (row, task, point) coordinates `u`. A NaN, or a point on an edge, gives a NaN knot."""
    y = transform.compute_values(u)
    return transform.create_knots(y, *_evaluate_points(marginals, y))


@np.errstate(all="ignore")
def build_continuous_table(marginals: ContinuousMarginals, limits: TableLimits | None = None) -> ContinuousTable:
    """Add knots outward to `MAX_SCORE` or `limits`, and then split the inaccurate intervals until none is left.

    A knot need not have a specified score, so it costs one evaluation of the marginal and no root search.
    """
    if limits is None:
        infinity = np.full((len(marginals), marginals.task_count, 1), np.inf)
        limits = TableLimits(-infinity, infinity, -infinity, infinity)
    transform, knots = _create_initial_knots(marginals, limits)
    knots = _add_outer_knots(marginals, transform, knots, limits)
    knots, is_accurate = _split_intervals(marginals, transform, knots)
    return ContinuousTable(transform, knots, is_accurate)


def _evaluate_points(marginals: ContinuousMarginals, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores and the log densities of the (row, task, point) values `y`, skipping rows that are all NaN."""
    z, log_density = np.full((2, *y.shape), np.nan)
    row_indices, point_indices = np.nonzero(~np.isnan(y).all(1))
    if len(row_indices):
        entry_indices = np.s_[row_indices, :, point_indices]
        z[entry_indices], log_density[entry_indices] = marginals.select_rows(
            row_indices
        ).compute_scores_and_log_densities(y[entry_indices])
    return z, log_density


def _add_outer_knots(
    marginals: ContinuousMarginals, transform: ValueTransform, knots: Knots, limits: TableLimits
) -> Knots:
    """Return `knots` extended on both sides, until they pass `MAX_SCORE`, reach `limits` or twice hit an edge."""
    directions = np.array([-1, 1])
    min_u = np.fmax(transform.compute_coordinates(limits.min_value), -np.inf)
    max_u = np.fmin(transform.compute_coordinates(limits.max_value), np.inf)
    limit_u = np.concatenate([min_u, max_u], -1)
    failure_counts = np.zeros(limit_u.shape, int)
    for _ in range((MAX_KNOTS - 3) // 2):
        last_index = knots.last_index
        outer_knots = knots.select_knots(last_index * [0, 1])
        inner_u = take_along_last_axis(knots.u, np.maximum(last_index * [0, 1] - directions, 0))
        open_mask = (directions * outer_knots.z < MAX_SCORE) & (directions * (limit_u - outer_knots.u) > _LIMIT_MARGIN)
        open_mask &= failure_counts < 2
        if not open_mask.any():
            break
        score_step = np.minimum(0.8 + 0.6 * np.abs(outer_knots.z), MAX_SCORE + 1 - directions * outer_knots.z)
        step = np.fmin(outer_knots.slope * score_step, 3 * np.abs(outer_knots.u - inner_u)) / 3**failure_counts
        u = np.where(open_mask, np.clip(outer_knots.u + directions * step, min_u, max_u), np.nan)
        new_knots = evaluate_knots(marginals, transform, u)
        failure_counts += np.isnan(new_knots.z)
        knots = knots.insert_knots(new_knots)
    return knots


def _split_intervals(
    marginals: ContinuousMarginals, transform: ValueTransform, knots: Knots
) -> tuple[Knots, np.ndarray]:
    """Bisect inaccurate intervals, up to `MAX_KNOTS`. Return the knots, and the mask of the accurate intervals."""
    shape = knots.z.shape[:2]
    row_indices = np.arange(shape[0])
    remaining_counts = MAX_KNOTS - 1 - knots.last_index
    finished_batches = []
    while True:
        errors = _estimate_relative_errors(knots)
        # A split changes the estimates of the neighbors too, so a much smaller error waits for the next round.
        split_mask = errors > 1
        split_mask[..., 1:] &= ~(errors[..., :-1] > 2 * errors[..., 1:])
        split_mask[..., :-1] &= ~(errors[..., 1:] > 2 * errors[..., :-1])
        split_mask &= split_mask.cumsum(-1) <= remaining_counts
        split_counts = split_mask.sum(-1, keepdims=True)
        active_mask = split_counts.any((1, 2))
        finished_batches.append((row_indices[~active_mask], knots.select_rows(~active_mask), errors[~active_mask] <= 1))
        if not active_mask.any():
            break
        midpoints = np.where(split_mask, (knots.u[..., :-1] + knots.u[..., 1:]) / 2, np.nan)[active_mask]
        row_indices = row_indices[active_mask]
        remaining_counts = (remaining_counts - split_counts)[active_mask]
        new_knots = evaluate_knots(
            marginals.select_rows(row_indices),
            transform.select_rows(row_indices),
            np.sort(midpoints, -1)[..., : split_counts.max()],
        )
        knots = knots.select_rows(active_mask).insert_knots(new_knots)
    knot_count = max(batch_knots.z.shape[-1] for _, batch_knots, _ in finished_batches)
    final_knots = Knots(*np.full((len(knots), *shape, knot_count), np.nan))
    is_accurate = np.zeros((*shape, knot_count - 1), bool)
    for row_indices, batch_knots, accurate_mask in finished_batches:
        for destination, field in zip((*final_knots, is_accurate), (*batch_knots, accurate_mask), strict=True):
            destination[row_indices, :, : field.shape[-1]] = field
    return final_knots, is_accurate


def compute_score_tolerance(min_abs_score: np.ndarray, max_tolerance: float) -> np.ndarray:
    """Return the error in a score beyond `min_abs_score` that keeps the CDF accurate, at most `max_tolerance`."""
    return np.minimum(_PROBABILITY_TOLERANCE * np.sqrt(2 * np.pi) * np.exp(min_abs_score**2 / 2), max_tolerance)


def locate_intervals(stops: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Return the flat index in the sorted (row, task, interval) `stops` of the first that is at least each of `z`."""
    return _search_bins(stops, _compute_bin_offsets(stops), z, 0)


def _create_initial_knots(marginals: ContinuousMarginals, limits: TableLimits) -> tuple[ValueTransform, Knots]:
    """Return three knots near the scores -1, 0 and 1: from the density at the center, or else by root search."""
    center, lower, upper = (array[..., None] for array in marginals.get_center_and_bounds())
    target_scores = np.array([-1.0, 0.0, 1.0])
    y, z, log_density = np.empty((3, *center.shape[:2], 3))
    y[..., 1:2] = center
    z[..., 1:2], log_density[..., 1:2] = _evaluate_points(marginals, center)
    x, log_derivative = map_to_line(center, lower, upper)
    local_scale = np.exp(log_derivative - log_density[..., 1:2] - z[..., 1:2] ** 2 / 2 - LOG_SQRT_2PI)
    y[..., ::2] = map_from_line(x + local_scale * target_scores[::2], lower, upper)
    z[..., ::2], log_density[..., ::2] = _evaluate_points(marginals, y[..., ::2])

    widths = np.diff(z)
    search_mask = ~((np.abs(z[..., 1]) < 1.5) & ((widths > 0.2) & (widths < 2.5)).all(-1))
    if search_mask.any():
        # The targets move between the scores of the limits, and are NaN where those leave almost no mass.
        min_score = np.clip(limits.min_score, -MAX_SCORE, MAX_SCORE)
        max_score = np.clip(limits.max_score, -MAX_SCORE, MAX_SCORE)
        spacing = np.where(max_score - min_score > 1e-3, np.minimum((max_score - min_score) / 3, 1), np.nan)
        target_scores = np.clip(0, min_score + 1.5 * spacing, max_score - 1.5 * spacing) + spacing * target_scores
        for point_index in range(3):
            scores = np.where(search_mask, target_scores[..., point_index], np.nan)
            y[search_mask, point_index] = marginals.invert_scores(scores, center[..., 0])[search_mask]
        results = _evaluate_points(marginals, np.where(search_mask[..., None], y, np.nan))
        z[search_mask], log_density[search_mask] = (result[search_mask] for result in results)
    x, log_derivative = map_to_line(y, lower, upper)
    slopes = np.exp(log_derivative - log_density - z**2 / 2 - LOG_SQRT_2PI)
    transform = ValueTransform(lower, upper, *_fit_center_and_scale(x, z, slopes))
    knots = transform.create_knots(y, z, log_density)
    return transform, knots.select_knots(np.argsort(knots.u, -1))


def _fit_center_and_scale(x: np.ndarray, z: np.ndarray, slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the parameters of a `ValueTransform` under which three points have about equal `slopes`, `dx / dz`.

    If `x = center + scale * sinh(rate * z + shift)`, the squared slope is `rate**2 * ((x - center)**2 + scale**2)`.
    """
    unit = np.diff(x[..., ::2]) / np.diff(z[..., ::2])
    offsets = (x[..., ::2] - x[..., 1:2]) / unit
    squares = np.clip(slopes / unit, 0.2, 5) ** 2
    secants = (squares[..., ::2] - squares[..., 1:2]) / offsets
    curvature = np.diff(secants) / np.diff(offsets)
    gradient = secants[..., :1] - curvature * offsets[..., :1]
    # These limits keep the scale positive, and the transform well conditioned.
    squared_rate = np.fmax(np.fmax(curvature, gradient**2 / (3.6 * squares[..., 1:2])), 0.02)
    shift = np.nan_to_num(-gradient / (2 * squared_rate))
    return x[..., 1:2] + unit * shift, unit * np.sqrt(np.fmax(squares[..., 1:2] / squared_rate - shift**2, 0.01))


def _estimate_relative_errors(knots: Knots) -> np.ndarray:
    """Return each interval's estimated error, as a multiple of the tolerance.

    A knot's value and slope are predicted from its two neighbors. That error is scaled to each of its two intervals by
    the square of their fraction of the span, as at a kink of the density, or by the fourth power if it is smooth.
    """
    width = np.diff(knots.z)
    increment = np.diff(knots.u)
    span = width[..., :-1] + width[..., 1:]
    t = width[..., :-1] / span
    secant = (increment[..., :-1] + increment[..., 1:]) / span
    left_excess = knots.slope[..., :-2] - secant
    right_excess = knots.slope[..., 2:] - secant
    value_error = span * t * (secant + (1 - t) * ((1 - t) * left_excess - t * right_excess)) - increment[..., :-1]
    derivative_error = (
        secant + (1 - t) * (1 - 3 * t) * left_excess + t * (3 * t - 2) * right_excess - knots.slope[..., 1:-1]
    )
    span_error = (np.abs(value_error) + np.abs(derivative_error) * span * t * (1 - t)) / (4 * t * (1 - t)) ** 2

    is_smooth = span > _MIN_SMOOTH_SPAN
    error = np.full(width.shape, np.nan)
    error[..., :-1] = span_error * t**2 * np.where(is_smooth, t**2, 1)
    error[..., 1:] = np.fmax(error[..., 1:], span_error * (1 - t) ** 2 * np.where(is_smooth, (1 - t) ** 2, 1))
    error /= np.minimum(np.minimum(knots.slope[..., :-1], knots.slope[..., 1:]), increment / width)
    min_abs_score = np.maximum(np.maximum(knots.z[..., :-1], -knots.z[..., 1:]), 0)
    tolerance = compute_score_tolerance(min_abs_score, _SCORE_TOLERANCE)
    # A monotone interpolant stays inside its interval, so the width bounds the error.
    return np.where(min_abs_score > MAX_SCORE, np.nan, np.fmin(error, width) / tolerance)


def _compute_bin_indices(scores: np.ndarray, first_row: int) -> np.ndarray:
    """Return the flat index of each score's bin, for rows that start at `first_row`."""
    row_count, task_count, _ = scores.shape
    position = scores * (_BIN_COUNT / (2 * MAX_SCORE))
    position += _BIN_COUNT / 2
    indices = position.clip(0, _BIN_COUNT - 1, out=position).astype(np.intp)
    entry_indices = np.arange(first_row * task_count, (first_row + row_count) * task_count)
    indices += _BIN_COUNT * entry_indices.reshape(row_count, task_count, 1)
    return indices


def _compute_bin_offsets(stops: np.ndarray) -> np.ndarray:
    """Return, for each bin, the flat index of the first of `stops` that is not in an earlier bin."""
    bin_counts = np.bincount(
        _compute_bin_indices(stops, 0).ravel(), minlength=stops.shape[0] * stops.shape[1] * _BIN_COUNT
    )
    return bin_counts.cumsum() - bin_counts


def _search_bins(stops: np.ndarray, bin_offsets: np.ndarray, z: np.ndarray, first_row: int) -> np.ndarray:
    """Return `locate_intervals` for rows that start at `first_row`, by a linear search from each bin's offset."""
    indices = bin_offsets.take(_compute_bin_indices(z, first_row), mode="clip")
    flat_indices = indices.reshape(-1)
    flat_z = z.reshape(-1)
    active_indices = np.flatnonzero(z > stops.take(indices, mode="clip"))
    while len(active_indices):
        flat_indices[active_indices] += 1
        active_indices = active_indices[flat_z[active_indices] > stops.take(flat_indices[active_indices])]
    return indices
