"""Tabulated quantile functions of continuous, discrete and mixed tasks, so that a sample needs no root search."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from copula_ppl._numerics.root_finding import map_from_line
from copula_ppl.distributions import compute_adjacent_value
from copula_ppl.prediction._interpolation import (
    MAX_SCORE,
    ContinuousTable,
    TableLimits,
    build_continuous_table,
    compute_score_tolerance,
    locate_intervals,
)
from copula_ppl.prediction._marginal import MarginalPredictive
from copula_ppl.prediction._segments import Segments, SupportLayout

MAX_TABLE_ENTRIES = 2**13
"""The largest number of (row, task) entries that are tabulated together."""

_CENTRAL_SCORE = 3.0
"""Up to this magnitude, outer tails change a score by under 3e-4, and its probability by 2e-6."""

_OUTER_TAIL_MARGIN = 0.02
"""A score closer than this to an outer tail may be beyond the table, as a score of the body."""

_MIN_RELATIVE_DISTANCE = 1e-13
_MIN_DISTANCE = 1e-250
"""The table of a body with outer tails ends this close to a bound, where floats still resolve the distance."""

_MAX_DISCRETE_SCORE = 5.0
"""A discrete table covers normal scores up to this magnitude, which leaves 6 draws in 10 million to the root search."""

_DISCRETE_SCORE_TOLERANCE = 3e-3
"""The estimated error allowed in the score of an interpolated count. It trades accuracy in the tails against knots."""

_MAX_ENUMERATED_RANGE = 64
"""An entry whose tabulated values span at most this range has a knot at every support point."""

_MAX_LISTED_RANGE = 12
"""A support of at most this range is tabulated from bound to bound, which is cheaper than two root searches."""

_MIN_SPLIT_WIDTH = 1e-5
"""An irregular interval whose scores differ by less than this is rarely sampled, and is left to the root search."""

_UNRESOLVED, _SINGLE_VALUE, _INTERPOLATED = range(3)


class DiscreteTable(NamedTuple):
    """Support points `y` in increasing order with their scores `z`, as (row, task, knot) arrays padded with infinity.

    `interval_kind` describes the values since the previous knot: there is no other (`_SINGLE_VALUE`), they are integers
    whose scores are linear in the cube root of the distance from `origin` (`_INTERPOLATED`), or they need a root search
    (`_UNRESOLVED`).
    """

    y: np.ndarray
    z: np.ndarray
    interval_kind: np.ndarray
    origin: np.ndarray

    @np.errstate(all="ignore")
    def interpolate(self, z: np.ndarray) -> np.ndarray:
        """Return the values at the (row, task, draw) scores `z`, and NaN in an unresolved interval."""
        interval_indices = locate_intervals(self.z, z)
        y = np.where(self.interval_kind == _SINGLE_VALUE, self.y, np.nan).take(interval_indices)
        if (self.interval_kind == _INTERPOLATED).any():
            interpolated_mask = self.interval_kind.take(interval_indices) == _INTERPOLATED
            interval_indices = interval_indices[interpolated_mask]
            u = np.cbrt(self.y - self.origin)
            derivative = (u - np.roll(u, 1)) / (self.z - np.roll(self.z, 1))
            interpolated_values = (
                u.take(interval_indices)
                + derivative.take(interval_indices) * (z[interpolated_mask] - self.z.take(interval_indices))
            ) ** 3
            interpolated_values += self.origin.take(interval_indices // self.y.shape[2])
            y[interpolated_mask] = np.clip(
                np.ceil(interpolated_values), self.y.take(interval_indices - 1) + 1, self.y.take(interval_indices)
            )
        return y


@dataclass(frozen=True)
class BodyMarginals:
    """The tasks of `marginals` that are not discrete, each given that it lies in its body and on no atom."""

    marginals: MarginalPredictive
    layout: SupportLayout
    segments: Segments

    @property
    def task_indices(self) -> np.ndarray:
        return np.flatnonzero(~self.marginals.is_discrete)

    @property
    def task_count(self) -> int:
        return len(self.task_indices)

    def __len__(self) -> int:
        return len(self.marginals)

    def select_rows(self, rows: np.ndarray | slice) -> BodyMarginals:
        return BodyMarginals(
            self.marginals.select_rows(rows), self.layout.select_rows(rows), self.segments.select_rows(rows)
        )

    @np.errstate(all="ignore")
    def compute_scores_and_log_densities(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y = self._expand_tasks(y)
        is_interior_atom = self.layout.is_atom(y) & (y > self.layout.body_lower) & (y < self.layout.body_upper)
        y = np.where(is_interior_atom, compute_adjacent_value(y, 1), y)
        z, log_density = self.marginals.compute_scores_and_log_densities(y)
        row_indices, task_indices = np.nonzero(self.marginals.has_breakpoints & ~np.isnan(z))
        z[row_indices, task_indices] = self.segments.locate_scores(
            row_indices, task_indices, z[row_indices, task_indices]
        ).compute_body_scores(z[row_indices, task_indices])
        return z[:, self.task_indices], (log_density - self.segments.compute_body_log_mass())[:, self.task_indices]

    def invert_scores(self, z: np.ndarray, initial_guess: np.ndarray) -> np.ndarray:
        z = self._expand_tasks(z)
        z = np.where(self.marginals.has_breakpoints, self.segments.invert_body_scores(z), z)
        return self.marginals.invert_scores(z, self._expand_tasks(initial_guess))[:, self.task_indices]

    def get_center_and_bounds(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        task_indices = self.task_indices
        return (
            self.layout.center[:, task_indices],
            self.layout.body_lower[:, task_indices],
            self.layout.body_upper[:, task_indices],
        )

    def compute_limits(self) -> TableLimits:
        """Return the limits of the table, which are finite only at the finite bounds of a body with outer tails."""
        limit_values = []
        limit_scores = []
        for bound, direction in zip(self.get_center_and_bounds()[1:], (1, -1), strict=True):
            is_limited = self.marginals.has_outer_tails[self.task_indices] & np.isfinite(bound)
            distance = np.maximum(np.where(is_limited, np.abs(bound), 0) * _MIN_RELATIVE_DISTANCE, _MIN_DISTANCE)
            value = np.where(is_limited, bound + direction * distance, -direction * np.inf)
            score = self.compute_scores_and_log_densities(value)[0] if is_limited.any() else value
            limit_values.append(value)
            limit_scores.append(np.where(is_limited, score, value))
        return TableLimits(*(array[..., None] for array in (*limit_values, *limit_scores)))

    def _expand_tasks(self, values: np.ndarray) -> np.ndarray:
        result = np.full((len(values), self.marginals.task_count), np.nan)
        result[:, self.task_indices] = values
        return result


class QuantileTable(NamedTuple):
    """The quantile functions of every task.

    Attributes
    ----------
    continuous, discrete
        The table of the tasks that have a density, and that of the others. Each is None if it has no task.
    initial_guess
        The (row, task) start of the root search for a score that neither table covers.
    layout, segments, limits
        Those of the `BodyMarginals` that `continuous` tabulates, or None if it tabulates the marginals themselves.
    """

    continuous: ContinuousTable | None
    discrete: DiscreteTable | None
    initial_guess: np.ndarray
    layout: SupportLayout | None = None
    segments: Segments | None = None
    limits: TableLimits | None = None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in jax.tree.leaves(self))

    def select_rows(self, rows: np.ndarray | slice) -> QuantileTable:
        return jax.tree.map(lambda array: array[rows], self)

    def find_score_limits(self, marginals: MarginalPredictive) -> tuple[np.ndarray, np.ndarray]:
        """Return the (row, task) normal scores outside which `compute_values` may need a root search."""
        upper = np.broadcast_to(
            np.where(marginals.is_discrete, _MAX_DISCRETE_SCORE, MAX_SCORE), self.initial_guess.shape
        )
        lower = -upper
        if self.layout is not None and self.segments is not None:
            is_outer = ~self.segments.is_body & marginals.has_outer_tails[:, None]
            is_below = is_outer & (self.segments.upper <= self.layout.body_lower[..., None])
            is_above = is_outer & (self.segments.lower >= self.layout.body_upper[..., None])
            lower = np.fmax(lower, self.segments.stop.max(-1, where=is_below, initial=-np.inf) + _OUTER_TAIL_MARGIN)
            upper = np.fmin(upper, self.segments.start.min(-1, where=is_above, initial=np.inf) - _OUTER_TAIL_MARGIN)
        return lower, upper

    def interpolate(self, marginals: MarginalPredictive, z: np.ndarray) -> np.ndarray:
        """Return the values at the (row, task, draw) scores `z`, and NaN where the tables have none."""
        if self.discrete is None:
            return self._interpolate_continuous(marginals, z)
        is_discrete = marginals.is_discrete
        y = np.empty(z.shape)
        y[:, is_discrete] = self.discrete.interpolate(np.ascontiguousarray(z[:, is_discrete]))
        if self.continuous is not None:
            y[:, ~is_discrete] = self._interpolate_continuous(marginals, z[:, ~is_discrete])
        return y

    def compute_values(self, marginals: MarginalPredictive, z: np.ndarray) -> np.ndarray:
        """Return the values at the (row, task, draw) scores `z`, by root search where the tables have none."""
        y = self.interpolate(marginals, z)
        if (is_unknown := np.isnan(y)).any():
            row_indices, task_indices, _ = np.nonzero(is_unknown)
            y[is_unknown] = marginals.invert_entries(
                row_indices, task_indices, z[is_unknown], self.initial_guess[row_indices, task_indices]
            )
        return y

    @np.errstate(all="ignore")
    def _interpolate_continuous(self, marginals: MarginalPredictive, z: np.ndarray) -> np.ndarray:
        """Return the values at the scores `z` of the tasks that are not discrete, or NaN."""
        assert self.continuous is not None
        if self.segments is None or self.limits is None:
            return self.continuous.interpolate(z)
        task_indices = np.flatnonzero(~marginals.is_discrete)
        z = z.copy(order="C")
        # Other scores are those of the body already, to well within the tolerance of the table.
        threshold = np.where(marginals.is_mixed, -1, np.where(marginals.has_outer_tails, _CENTRAL_SCORE, np.inf))
        indices = np.flatnonzero(np.abs(z) > threshold[task_indices, None])
        row_indices, column_indices = np.divmod(indices // z.shape[2], len(task_indices))
        scores = z.take(indices)
        segments = self.segments.locate_scores(row_indices, task_indices[column_indices], scores)
        breakpoint_values = segments.get_breakpoint_values(scores)
        is_in_body = segments.is_body & np.isnan(breakpoint_values)
        segments = segments.select_rows(is_in_body)
        z.put(indices, 0)
        z.put(indices[is_in_body], segments.compute_body_scores(scores[is_in_body]).clip(-99, 99))

        y = self.continuous.interpolate(z)
        if (is_unknown := np.isnan(y)).any():
            row_indices, column_indices, _ = np.nonzero(is_unknown)
            min_value, max_value, min_score, max_score = (
                field[row_indices, column_indices, 0] for field in self.limits
            )
            scores = z[is_unknown]
            y[is_unknown] = np.where(scores < min_score, min_value, np.where(scores > max_score, max_value, np.nan))
        # The error of the table must not move a value onto or across an atom.
        breakpoint_values[is_in_body] = segments.clip_inside(y.take(indices[is_in_body]))
        y.put(indices, breakpoint_values)
        return y


def build_quantile_table(marginals: MarginalPredictive) -> QuantileTable:
    """Return the table of `marginals`, whose tasks may be continuous, discrete or mixed."""
    if not marginals.has_atoms.any() and not marginals.has_outer_tails.any():
        table = build_continuous_table(marginals)
        lower, upper, center, _ = table.transform
        return QuantileTable(table, None, map_from_line(center.copy(), lower, upper)[..., 0])
    body_marginals = BodyMarginals(marginals, marginals.layout, marginals.segments)
    limits = body_marginals.compute_limits() if body_marginals.task_count else None
    continuous_table = build_continuous_table(body_marginals, limits) if body_marginals.task_count else None
    discrete_table = _build_discrete_table(marginals) if marginals.is_discrete.any() else None
    return QuantileTable(
        continuous_table,
        discrete_table,
        body_marginals.layout.center,
        body_marginals.layout,
        body_marginals.segments,
        limits,
    )


@np.errstate(all="ignore")
def _build_discrete_table(marginals: MarginalPredictive) -> DiscreteTable:
    """Bisect each interval `(y0, y1]` of a discrete task until it has one value or can be interpolated."""
    task_indices = np.flatnonzero(marginals.is_discrete)
    center, lower, upper = marginals.get_center_and_bounds()
    max_scores = np.where(upper - lower <= _MAX_LISTED_RANGE, np.inf, _MAX_DISCRETE_SCORE)
    max_scores[:, ~marginals.is_discrete] = np.nan
    endpoints = [marginals.invert_scores(scores, center) for scores in (-max_scores, max_scores)]
    y0, y1, z0, z1 = (
        array[:, task_indices].ravel() for array in (*endpoints, *map(marginals.compute_scores, endpoints))
    )
    lower = lower[:, task_indices].ravel()
    origin = np.where(np.isfinite(lower), lower, 2 * y0 - y1) - 1
    is_long_count = y1 - y0 > _MAX_ENUMERATED_RANGE
    knot_batches = [(np.arange(len(y0)), y0, z0, np.where(y0 == lower, _SINGLE_VALUE, _UNRESOLVED))]

    # `entry_indices` holds the flat (row, discrete task) index of each remaining interval.
    entry_indices, y0, y1, z0, z1 = _split_at_atoms(marginals, y0, y1, z0, z1)
    entry_indices, y0, y1, z0, z1 = (array[(y1 > y0) & np.isfinite(y1)] for array in (entry_indices, y0, y1, z0, z1))
    is_linear = np.zeros(len(entry_indices), bool)

    def unravel_entries(entry_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return entry_indices // len(task_indices), task_indices[entry_indices % len(task_indices)]

    while len(entry_indices):
        previous_y = marginals.map_entries(MarginalPredictive.find_previous_values, *unravel_entries(entry_indices), y1)
        is_long_count[entry_indices[(previous_y != y1 - 1) | (y1 % 1 != 0)]] = False
        interval_kinds = np.where(is_linear & is_long_count[entry_indices], _INTERPOLATED, _UNRESOLVED)
        interval_kinds = np.where(previous_y <= y0, _SINGLE_VALUE, interval_kinds)
        split_mask = (interval_kinds == _UNRESOLVED) & (z1 - z0 > _MIN_SPLIT_WIDTH)
        knot_batches.append((entry_indices[~split_mask], y1[~split_mask], z1[~split_mask], interval_kinds[~split_mask]))
        entry_indices, y0, y1, z0, z1, previous_y = (
            array[split_mask] for array in (entry_indices, y0, y1, z0, z1, previous_y)
        )
        if not len(entry_indices):
            break
        u0 = np.cbrt(y0 - origin[entry_indices])
        u1 = np.cbrt(y1 - origin[entry_indices])
        midpoint = np.fmin(np.fmax(((u0 + u1) / 2) ** 3 + origin[entry_indices], y0 + 1), previous_y)
        y = marginals.round_down_entries(*unravel_entries(entry_indices), midpoint)
        y = np.where(y > y0, y, previous_y)
        z = np.clip(marginals.evaluate_entries(*unravel_entries(entry_indices), y)[0], z0, z1)
        error = np.abs(z0 + (z1 - z0) * (np.cbrt(y - origin[entry_indices]) - u0) / (u1 - u0) - z)
        tolerance = compute_score_tolerance(np.maximum(np.maximum(z0, -z1), 0), _DISCRETE_SCORE_TOLERANCE)
        # Each half has about a quarter of the error of the interval.
        is_linear = (error < 2 * tolerance) & (error < 0.02 * (z1 - z0)) & (z1 - z0 < 1.5)
        split_intervals = (entry_indices, entry_indices), (y0, y), (y, y1), (z0, z), (z, z1), (is_linear, is_linear)
        entry_indices, y0, y1, z0, z1, is_linear = map(np.concatenate, split_intervals)

    entry_indices, y, z, interval_kinds = map(np.concatenate, zip(*knot_batches, strict=True))
    order = np.lexsort((y, entry_indices))
    entry_indices = entry_indices[order]
    knot_indices = np.arange(len(entry_indices)) - np.searchsorted(entry_indices, entry_indices)
    shape = len(marginals), len(task_indices), knot_indices.max() + 2
    table = DiscreteTable(
        np.full(shape, np.inf), np.full(shape, np.inf), np.zeros(shape, np.int8), origin.reshape(*shape[:2], 1)
    )
    for field, values in zip(table, (y, np.fmin(z, np.inf), interval_kinds), strict=False):
        field.reshape(-1, shape[2])[entry_indices, knot_indices] = values[order]
    return table


def _split_at_atoms(
    marginals: MarginalPredictive, y0: np.ndarray, y1: np.ndarray, z0: np.ndarray, z1: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Split each discrete entry's interval `(y0, y1]` so that every atom of the layout has a separate interval.

    Interpolation could otherwise smooth over one. Return the flat entry index of each interval, and the four arguments.
    """
    is_discrete = marginals.is_discrete
    values = [y0, y1]
    scores = [z0, z1]
    for atom in np.moveaxis(marginals.layout.atoms, -1, 0):
        if not np.isnan(atom[:, is_discrete]).all():
            for point in (marginals.round_down(atom), marginals.find_previous_values(atom)):
                value = point[:, is_discrete].ravel()
                is_inside = (value > y0) & (value < y1)
                if is_inside.any():
                    values.append(np.where(is_inside, value, y1))
                    scores.append(np.where(is_inside, marginals.compute_scores(point)[:, is_discrete].ravel(), z1))
    order = np.argsort(values, 0, kind="stable")
    y = np.take_along_axis(np.array(values), order, 0)
    z = np.take_along_axis(np.array(scores), order, 0)
    return np.tile(np.arange(len(y0)), len(y) - 1), y[:-1].ravel(), y[1:].ravel(), z[:-1].ravel(), z[1:].ravel()
