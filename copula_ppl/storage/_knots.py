"""Replacements for knots that are training values, for a file without training rows."""

from itertools import groupby

import numpy as np

MIN_KNOT_ROWS = 4
"""A training value is rare if fewer rows have it. A mean of this many rare values replaces them."""

_GRID_STEPS_PER_INTERVAL = 8
_GRID_OFFSET = 1 / np.sqrt(3)
"""An irrational fraction of a step, so that no grid point is a value with few digits."""


def round_knots(knots: np.ndarray) -> np.ndarray:
    """Return each of the increasing `knots` on a grid, at most a tenth of the distance to a neighbour away."""
    intervals = np.diff(knots)
    steps = 2 ** np.floor(
        np.log2(np.minimum(np.r_[np.inf, intervals], np.r_[intervals, np.inf]) / _GRID_STEPS_PER_INTERVAL)
    )
    return (np.floor(knots / steps) + _GRID_OFFSET) * steps


def merge_rare_knots(knots: np.ndarray, values: np.ndarray, row_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the knots and values of a piecewise linear function, without the knots that few rows have.

    Frequent knots stay. Consecutive rare ones become means of `MIN_KNOT_ROWS` or more, and a shorter run is removed.
    """
    blocks: list[np.ndarray] = []
    for is_frequent, indices in groupby(range(len(knots)), lambda index: row_counts[index] >= MIN_KNOT_ROWS):
        run = np.array(list(indices))
        if block_count := len(run) if is_frequent else len(run) // MIN_KNOT_ROWS:
            blocks += np.array_split(run, block_count)
    new_knots, new_values = (np.array([array[block].mean() for block in blocks]) for array in (knots, values))
    if len(blocks) < 2:  # The function is constant, so its knot is arbitrary.
        return np.array([_GRID_OFFSET]), np.array([new_values[0] if blocks else 0.0])
    is_merged = np.array([len(block) > 1 for block in blocks])
    return np.where(is_merged, round_knots(new_knots), new_knots), new_values
