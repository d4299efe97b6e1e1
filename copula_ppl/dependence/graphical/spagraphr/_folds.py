"""The rows on which a changing graph is tuned, and their outer folds."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl.dependence.graphical._graph import estimate_graphs
from copula_ppl.dependence.graphical._static_fit import StaticFit
from copula_ppl.dependence.graphical.spagraphr._propagation import FINAL_TOLERANCE
from copula_ppl.dependence.latent._moments import compute_second_moment

OUTER_FOLD_COUNT = 4
ERROR_BLOCK_COUNT = 20

VALIDATION_ELEMENTS = 2_000_000
SHORT_VALIDATION_ELEMENTS = 500_000
MIN_VALIDATION_ROWS = 1000
"""The validation rows x tasks^2 that a trial scores in a full and in a short search, and the minimum row count."""

MIN_RETAINED_VARIANCE = 0.4
"""The floor on the variance that imputations have in common, which keeps the minimum improvement above their noise."""

DRIFT_AUTOCORRELATION = 0.3
"""The correlation between consecutive rows' scores above which each outer fold is one long block."""


@dataclass(frozen=True, eq=False)
class TuningData:
    """Training rows: their points (row, coordinate), scores (imputation, row, task), weights (row,) and folds."""

    points: np.ndarray
    scores: np.ndarray
    weights: np.ndarray
    folds: FoldAssignment

    def __len__(self) -> int:
        return len(self.weights)

    def select_rows(self, rows: np.ndarray) -> TuningData:
        return TuningData(self.points[rows], self.scores[:, rows], self.weights[rows], self.folds.select_rows(rows))

    def sample_rows(self, max_row_count: int, rng: np.random.Generator) -> TuningData:
        """Return at most `max_row_count` random rows, in the same order."""
        if len(self) <= max_row_count:
            return self
        return self.select_rows(sample_row_indices(len(self), max_row_count, rng))

    def estimate_information_fraction(self) -> float:
        """Return roughly the information about a correlation in the imputations, over that in exact scores."""
        if len(self.scores) == 1:
            return 1.0
        return float(max(1 - self.scores.var(0, ddof=1).mean(), MIN_RETAINED_VARIANCE) ** 2)

    def scale_points(self, metric: np.ndarray) -> np.ndarray:
        return self.points[:, metric > 0] * metric[metric > 0]


def sample_row_indices(row_count: int, max_row_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the sorted indices of at most `max_row_count` random rows."""
    if row_count <= max_row_count:
        return np.arange(row_count)
    return np.sort(rng.choice(row_count, max_row_count, replace=False))


class OuterSplit(NamedTuple):
    """One outer fold, with the static graph of its training rows alone."""

    training: TuningData
    validation: TuningData
    static_precision: np.ndarray


def split_tuning_data(
    data: TuningData, static_fit: StaticFit, is_short_search: bool, rng: np.random.Generator
) -> tuple[list[OuterSplit], FoldAssignment]:
    """Return the outer folds, and the blocks of all their validation rows in that order."""
    element_count = SHORT_VALIDATION_ELEMENTS if is_short_search else VALIDATION_ELEMENTS
    max_validation_count = max(element_count // static_fit.precision.size, MIN_VALIDATION_ROWS)
    sufficient_row_count = (
        MIN_VALIDATION_ROWS if is_short_search else max(max_validation_count, 2 * MIN_VALIDATION_ROWS)
    )
    validation_masks = _assign_outer_folds(data, sufficient_row_count, is_short_search)
    training_sets = [data.select_rows(~mask) for mask in validation_masks]
    moments = np.array([compute_second_moment(training.scores, training.weights) for training in training_sets])
    precisions = estimate_graphs(moments, [static_fit.settings], static_fit.allowed_mask, FINAL_TOLERANCE)[0]
    validation_indices = [
        np.flatnonzero(mask)[sample_row_indices(mask.sum(), max_validation_count // len(validation_masks), rng)]
        for mask in validation_masks
    ]
    splits = list(map(OuterSplit, training_sets, map(data.select_rows, validation_indices), precisions, strict=True))
    return splits, data.folds.select_rows(np.concatenate(validation_indices))


def _assign_outer_folds(data: TuningData, sufficient_row_count: int, is_short_search: bool) -> list[np.ndarray]:
    """Return the folds' validation masks: of short blocks or, if the scores drift, of one long block for each fold.

    Drifting features then identify a row's period, and a graph that memorises the period wins on short blocks while
    it loses on new data. Rows that are only sorted by a feature keep the short blocks, which need no extrapolation.
    Two folds are enough if they contain `sufficient_row_count` rows. Of long blocks, a short search then takes the
    first and the last, which are predicted backward and forward in time.
    """
    scores = data.scores - data.scores.mean(1, keepdims=True)
    if (scores[:, 1:] * scores[:, :-1]).sum() > DRIFT_AUTOCORRELATION * (scores**2).sum():
        block_indices = data.folds.assign_blocks(OUTER_FOLD_COUNT)
        block_masks = [block_indices == block for block in np.unique(block_indices)]
        outer_masks = [block_masks[0], block_masks[-1]]
        return outer_masks if is_short_search and np.sum(outer_masks) >= sufficient_row_count else block_masks
    validation_masks = data.folds.split_rows(OUTER_FOLD_COUNT)
    has_enough_rows = np.sum(validation_masks[::2]) >= sufficient_row_count
    return validation_masks[::2] if len(validation_masks) == OUTER_FOLD_COUNT and has_enough_rows else validation_masks
