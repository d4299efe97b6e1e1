"""Marginals whose density is divided into segments by breakpoints: their atoms, and the bounds of their body."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtri

from copula_ppl._numerics.truncated_normal import (
    compute_normal_log_mass,
    convert_log_masses_to_score,
    map_score_to_interval,
)
from copula_ppl.distributions import compute_adjacent_value

type ScoreFunction = Callable[[np.ndarray], np.ndarray]


class SupportLayout(NamedTuple):
    """The center, the bounds and the atoms of each (row, task) marginal.

    `atoms` has the shape (row, task, atom), in increasing order and padded with NaN.
    """

    center: np.ndarray
    support_lower: np.ndarray
    support_upper: np.ndarray
    body_lower: np.ndarray
    body_upper: np.ndarray
    atoms: np.ndarray

    def select_rows(self, rows: np.ndarray | slice) -> SupportLayout:
        return SupportLayout(*(field[rows] for field in self))

    def is_atom(self, y: np.ndarray) -> np.ndarray:
        return (y[..., None] == self.atoms).any(-1)

    def list_breakpoints(self) -> np.ndarray:
        """Return the atoms and the bounds of the body, in the format of `atoms`."""
        return sort_unique(np.concatenate([self.body_lower[..., None], self.atoms, self.body_upper[..., None]], -1))


class Segments(NamedTuple):
    """The open intervals between consecutive breakpoints, as (row, task, segment) arrays or a selection from those.

    The scores between one segment's `stop` and the next one's `start` belong to the atom between them. A segment may be
    empty.

    Attributes
    ----------
    lower, upper
        The values at its endpoints.
    start, stop
        The normal scores of `P(Y <= lower)` and `P(Y < upper)`.
    is_body
        Whether it lies in the body, and not in an outer tail.
    log_mass_before, log_mass_after
        The log probability of the body's earlier segments, and of its later ones.
    """

    lower: np.ndarray
    upper: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    is_body: np.ndarray
    log_mass_before: np.ndarray
    log_mass_after: np.ndarray

    def select_rows(self, rows: np.ndarray | slice) -> Segments:
        return Segments(*(field[rows] for field in self))

    def unstack(self) -> list[Segments]:
        """Return the (row, task) arrays of each segment in turn."""
        return [Segments(*(field[..., index] for field in self)) for index in range(self.lower.shape[-1])]

    def locate_scores(self, rows: np.ndarray, tasks: np.ndarray, z: np.ndarray) -> Segments:
        """Return, for each entry `(rows, tasks)`, the first segment whose `stop` is at least `z`."""
        _, task_count, segment_count = self.stop.shape
        first_indices = (rows * task_count + tasks) * segment_count
        segment_indices = first_indices + sum(
            self.stop.take(first_indices + offset) < z for offset in range(segment_count - 1)
        )
        return Segments(*(field.take(segment_indices) for field in self))

    def get_breakpoint_values(self, z: np.ndarray) -> np.ndarray:
        """Return the endpoint of each selected segment that `z` falls on, and NaN where `z` is strictly inside it."""
        return np.where(z <= self.start, self.lower, np.where(z >= self.stop, self.upper, np.nan))

    def clip_inside(self, y: np.ndarray) -> np.ndarray:
        """Return `y` moved strictly inside each selected segment."""
        return np.clip(y, compute_adjacent_value(self.lower, 1), compute_adjacent_value(self.upper, -1))

    def compute_segment_scores(self, z: np.ndarray) -> np.ndarray:
        """Return the normal scores of `z` given that the value lies in each selected segment."""
        z = np.clip(z, self.start, self.stop)
        return convert_log_masses_to_score(
            compute_normal_log_mass(self.start, z), compute_normal_log_mass(z, self.stop)
        )

    def compute_body_scores(self, z: np.ndarray) -> np.ndarray:
        """Return the normal scores of `z`, from each selected segment, given that the value lies in the body."""
        z = np.clip(z, self.start, self.stop)
        log_mass_below = np.where(self.is_body, compute_normal_log_mass(self.start, z), -np.inf)
        log_mass_above = np.where(self.is_body, compute_normal_log_mass(z, self.stop), -np.inf)
        return convert_log_masses_to_score(
            np.logaddexp(self.log_mass_before, log_mass_below), np.logaddexp(self.log_mass_after, log_mass_above)
        )

    def compute_body_log_mass(self) -> np.ndarray:
        """Return the (row, task) log probability of the body."""
        first_log_mass = np.where(
            self.is_body[..., 0], compute_normal_log_mass(self.start[..., 0], self.stop[..., 0]), -np.inf
        )
        return np.logaddexp(first_log_mass, self.log_mass_after[..., 0])

    @np.errstate(all="ignore")
    def invert_body_scores(self, body_scores: np.ndarray) -> np.ndarray:
        """Return the (row, task) scores whose `compute_body_scores` are `body_scores`, which must be moderate."""
        log_level = (log_ndtr(body_scores) + self.compute_body_log_mass())[..., None]
        fraction = (np.exp(log_level) - np.exp(self.log_mass_before)) / np.exp(
            compute_normal_log_mass(self.start, self.stop)
        )
        scores = map_score_to_interval(self.start, self.stop, ndtri(np.minimum(fraction, 1)))
        return np.fmax.reduce(np.where(self.is_body & (self.start < self.stop), scores, np.nan), -1)


def sort_unique(values: np.ndarray) -> np.ndarray:
    """Return the distinct values along the last axis in increasing order, padded with as few NaN as possible."""
    values = np.sort(values, -1)
    values[..., 1:][values[..., 1:] == values[..., :-1]] = np.nan
    return np.sort(values, -1)[..., : (~np.isnan(values)).sum(-1).max()]


def find_segments(
    layout: SupportLayout,
    has_breakpoints: np.ndarray,
    compute_scores: ScoreFunction,
    compute_left_scores: ScoreFunction | None,
) -> Segments:
    """Return the segments of `layout`. A task for which `has_breakpoints` is false has all its mass in one.

    `compute_scores` and `compute_left_scores` give the scores of `P(Y <= y)` and `P(Y < y)`.
    The second is None if they are equal.
    """
    breakpoints = layout._replace(atoms=np.where(has_breakpoints[:, None], layout.atoms, np.nan)).list_breakpoints()
    infinity = np.full(layout.center.shape, np.inf)
    scores = [-infinity]
    for point in np.moveaxis(breakpoints, -1, 0):
        is_scored = has_breakpoints & np.isfinite(point)
        right_score = np.where(point == layout.body_upper, np.inf, np.nan)
        left_score = right_score
        if is_scored.any():
            right_score = np.where(is_scored, compute_scores(point), right_score)
            left_score = right_score
            is_atom = is_scored & layout.is_atom(point)
            if compute_left_scores and is_atom.any():
                left_score = np.where(is_atom, np.minimum(compute_left_scores(point), right_score), right_score)
        scores += [left_score, right_score]
    # The accumulation also replaces the NaN of the padding, whose segments become empty.
    sorted_scores = np.fmax.accumulate(np.stack([*scores, infinity], -1), -1)
    endpoints = np.concatenate([layout.support_lower[..., None], breakpoints, layout.support_upper[..., None]], -1)
    endpoints = np.fmax.accumulate(endpoints, -1)
    lower, upper, start, stop = map(
        np.ascontiguousarray,
        (endpoints[..., :-1], endpoints[..., 1:], sorted_scores[..., 0::2], sorted_scores[..., 1::2]),
    )
    is_body = (lower >= layout.body_lower[..., None]) & (upper <= layout.body_upper[..., None])
    log_masses = np.where(is_body, compute_normal_log_mass(start, stop), -np.inf)
    log_mass_before = np.full(log_masses.shape, -np.inf)
    log_mass_after = np.full(log_masses.shape, -np.inf)
    log_mass_before[..., 1:] = np.logaddexp.accumulate(log_masses[..., :-1], -1)
    log_mass_after[..., :-1] = np.logaddexp.accumulate(log_masses[..., :0:-1], -1)[..., ::-1]
    return Segments(lower, upper, start, stop, is_body, log_mass_before, log_mass_after)
