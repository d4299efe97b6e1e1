"""What the screening fits of `family="auto"` share: a task's values, its regression, and its point masses.

These fits share one out-of-fold regression, and differ only in the few parameters of the distribution around it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from copula_ppl._numerics.ridge import ScreeningRegression
from copula_ppl.families._base import Family

MAX_SAMPLE_ROWS = 3000
"""The sample of a screening fit, which trades the power to tell families apart against time."""

PARAMETER_PENALTY = 2.0
"""The nats by which a family must beat one with a parameter less: a likelihood ratio test at about 5%."""

_RECURRENCE_BLOCK_COUNT = 10
"""A value that is confined to one period or to a few groups is absent from most of this many blocks."""

_MAX_ADJACENT_SPACING = 3
"""Two distinct values are neighbours on a rounding grid if they are within this many median spacings."""

_MIN_PERSISTENCE = 0.1
"""A series is persistent if its fraction of repeated values exceeds twice that of shuffled rows by this much."""

MIN_TIE_COUNT = 5
"""Fewer ties cannot determine a probability, let alone its dependence on the features."""

MIN_EXTREME_FRACTION = 0.01
MIN_INTERIOR_FRACTION = 0.03
"""The fractions of the rows that a floor or a cap needs, and that another point mass needs. Ignoring a smaller one
moves no quantile by more than its sampling error in a table of a thousand rows."""

MAX_INTERIOR_COUNT = 2
"""More interior point masses than this suggest a coarser rounding of some rows."""

MIN_RECURRENCE = 0.7
"""A point mass occurs in at least this fraction of the blocks that would hold it if the rows were shuffled."""


class Candidate(NamedTuple):
    """A family, and the log likelihood of the task's sample under its screening fit, less its parameters' penalties."""

    family: Family
    log_score: float


@dataclass(frozen=True)
class TaskValues:
    """The exact `values` of a task, at the `row_indices` of the table of `regression`.

    Attributes
    ----------
    left_limits, right_limits
        The limits of its entries that are censored as at most, and as more than, a value.
    censored_row_indices
        The rows of those limits, the left ones first.
    has_informative_missingness
        Whether its missing values depend on the other outputs.
    """

    regression: ScreeningRegression
    row_indices: np.ndarray
    values: np.ndarray
    left_limits: np.ndarray
    right_limits: np.ndarray
    censored_row_indices: np.ndarray
    has_informative_missingness: bool

    @cached_property
    def sample_indices(self) -> np.ndarray:
        """The indices of the evenly spaced values that screening fits use, and of both extremes."""
        value_count = len(self.values)
        indices = np.linspace(0, value_count - 1, min(value_count, MAX_SAMPLE_ROWS)).astype(int)
        return np.union1d(indices, [self.values.argmin(), self.values.argmax()])

    @cached_property
    def _predictions(self) -> dict[tuple[bytes, bytes], np.ndarray]:
        return {}

    def predict_held_out(self, row_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return `regression.predict_held_out`, which several candidate families need for the same arguments."""
        key = row_indices.tobytes(), values.tobytes()
        if key not in self._predictions:
            self._predictions[key] = self.regression.predict_held_out(row_indices, values)
        return self._predictions[key]

    def assign_blocks(self) -> np.ndarray:
        """Return the block of each value, across which a point mass must recur."""
        return self.regression.folds.select_rows(self.row_indices).assign_blocks(_RECURRENCE_BLOCK_COUNT)

    def split_sample(self, point_masses: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the sample's row indices and values outside `point_masses`, and the log likelihood of that split."""
        values = self.values[self.sample_indices]
        body_mask = ~np.isin(values, point_masses)
        counts = np.array([body_mask.sum(), *((values == value).sum() for value in point_masses)])
        log_likelihood = float(xlogy(counts, counts / len(values)).sum())
        return self.row_indices[self.sample_indices][body_mask], values[body_mask], log_likelihood

    def append_censored(self, row_indices: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a sample's row indices, values and censoring codes, with limits added at the same sampling rate."""
        limits = np.r_[self.left_limits, self.right_limits]
        censoring_codes = np.repeat([-1, 1], [len(self.left_limits), len(self.right_limits)])
        stride = -(-len(self.values) // MAX_SAMPLE_ROWS)
        row_indices = np.r_[row_indices, self.censored_row_indices[::stride]]
        order = np.argsort(row_indices, kind="stable")
        return (
            row_indices[order],
            np.r_[values, limits[::stride]][order],
            np.r_[np.zeros(len(values)), censoring_codes[::stride]][order],
        )


def find_point_masses(y: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Return the increasing values of `y` whose ties recur across the (row,) `blocks`, and are no rounding."""
    distinct_values, row_counts = np.unique(y, return_counts=True)
    if len(distinct_values) < 2:
        return distinct_values[:0]
    spacings = np.diff(distinct_values)
    adjacent_mask = spacings <= _MAX_ADJACENT_SPACING * np.median(spacings)
    neighbour_counts = np.maximum(
        np.r_[1, row_counts[:-1] * adjacent_mask], np.r_[row_counts[1:] * adjacent_mask, 1]
    ).clip(1)
    # Rounding gives adjacent values similar counts. The second term is three Poisson standard errors.
    peak_mask = row_counts >= np.maximum(2 * neighbour_counts + 3 * np.sqrt(neighbour_counts), MIN_TIE_COUNT)
    extreme_mask = (distinct_values == distinct_values[0]) | (distinct_values == distinct_values[-1])
    # Many equally frequent values are a coarser rounding of some rows.
    background_count = np.sort(row_counts)[::-1][min(MAX_INTERIOR_COUNT + 2, len(row_counts) - 1)]
    min_interior_count = max(MIN_INTERIOR_FRACTION * len(y), 2 * background_count)
    frequent_mask = row_counts >= np.where(extreme_mask, MIN_EXTREME_FRACTION * len(y), min_interior_count)
    is_sorted = (np.diff(y) >= 0).all() or (np.diff(y) <= 0).all()
    extreme_values = []
    interior_values = []
    for index in sorted(np.flatnonzero(peak_mask & frequent_mask), key=lambda index: -row_counts[index]):
        if not (is_sorted or _is_recurrent(y, distinct_values[index], blocks)):
            continue
        if extreme_mask[index]:
            extreme_values.append(distinct_values[index])
        elif not _is_rounding_artifact(y, distinct_values[index]):
            interior_values.append(distinct_values[index])
    return np.sort([*extreme_values, *interior_values[:MAX_INTERIOR_COUNT]])


def _is_recurrent(y: np.ndarray, value: float, blocks: np.ndarray) -> bool:
    """Return whether `value` occurs in about as many `blocks` as it would if the rows were shuffled."""
    tied_mask = y == value
    probabilities = 1 - (1 - tied_mask.mean()) ** np.bincount(blocks)
    block_count = len(np.unique(blocks[tied_mask]))
    other_values = y[~tied_mask]
    expected_repeat_fraction = ((np.unique(other_values, return_counts=True)[1] / len(other_values)) ** 2).sum()
    if (np.diff(other_values) == 0).sum() > (2 * expected_repeat_fraction + _MIN_PERSISTENCE) * len(other_values):
        # Every value of this series persists, as list prices do, so any block without it shows that it is temporary.
        return bool(block_count >= probabilities.sum() - 2 * np.sqrt(probabilities @ (1 - probabilities)) - 0.5)
    return bool(block_count >= MIN_RECURRENCE * probabilities.sum() - 1)


def _is_rounding_artifact(y: np.ndarray, value: float) -> bool:
    """Return whether the ties at `value` are mostly missing from its neighbourhood, as zero returns of a price are.

    Two tests compare the density next to `value` with that further out. Each needs about two standard errors.
    """
    distances = np.sort(np.abs(y[y != value] - value))
    tie_count = len(y) - len(distances)
    if tie_count > len(distances) / 4:  # The neighbourhood would span most of the distribution.
        return False
    # With one rounding step, the interval up to the nearest value is empty, and half of it was rounded to `value`.
    reference_count = min(4 * tie_count, len(distances) // 2)
    empty_count = reference_count * distances[0] / distances[reference_count]
    # With a step that varies, the interval that holds as many values as there are ties is only sparse.
    radius = distances[tie_count - 1] * (1 + 1e-9)
    inner_count, total_count = np.searchsorted(distances, [radius, 2 * radius])
    deficit = total_count - 2 * inner_count
    return bool(empty_count > max(2 * tie_count / 3, 4) or deficit > max(tie_count / 2, 2 * np.sqrt(2 * inner_count)))
