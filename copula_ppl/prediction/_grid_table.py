"""Quantile functions on an even grid of normal scores, whose linear interpolation needs no search."""

from typing import NamedTuple

import numpy as np

from copula_ppl._numerics.occurrences import number_occurrences
from copula_ppl.prediction._interpolation import compute_score_tolerance
from copula_ppl.prediction._marginal import MarginalPredictive
from copula_ppl.prediction._quantile_table import QuantileTable

_CELLS_PER_UNIT = 32
_CELL_COUNT = 320
"""The grid spans the scores from -5 to 5. Its first and last cells are never valid, and take all scores beyond it."""

_NODES = (np.arange(_CELL_COUNT + 1) - _CELL_COUNT / 2) / _CELLS_PER_UNIT

_SCORE_TOLERANCES = compute_score_tolerance(np.abs(_NODES[1:-1]), 1e-2) / 4
"""The error that a line may add at each inner node: a quarter of the tolerance of the table that it interpolates."""

_CHUNK_ELEMENTS = 2**15
"""The number of scores that are looked up together: few enough to stay in the CPU cache."""


class GridTable(NamedTuple):
    """The line through `table` in each (row, task, cell). Its slope is NaN where it is inaccurate or spans a jump.

    `values` holds the value at each cell's left node, and `slopes` the change over the cell.
    """

    values: np.ndarray
    slopes: np.ndarray
    table: QuantileTable

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.slopes.nbytes

    def select_rows(self, rows: slice) -> GridTable:
        return GridTable(self.values[rows], self.slopes[rows], self.table.select_rows(rows))

    def compute_values(self, marginals: MarginalPredictive, z: np.ndarray) -> np.ndarray:
        """Return the values at the (row, task, draw) scores `z`, from `table` where the cell is not valid."""
        scores = z.reshape(-1, z.shape[2])
        y = np.empty(scores.shape)
        chunk_size = max(_CHUNK_ELEMENTS // z.shape[2], 1)
        entry_offsets = _CELL_COUNT * np.arange(len(scores))[:, None]
        for start in range(0, len(scores), chunk_size):
            chunk = slice(start, start + chunk_size)
            positions = scores[chunk] * _CELLS_PER_UNIT
            positions += _CELL_COUNT / 2
            cells = np.floor(positions.clip(0, _CELL_COUNT - 1, out=positions))
            positions -= cells
            indices = cells.astype(np.intp)
            indices += entry_offsets[chunk]
            positions *= self.slopes.take(indices, mode="clip")
            np.add(positions, self.values.take(indices, mode="clip"), out=y[chunk])
        y = y.reshape(z.shape)
        if len(missing_indices := np.flatnonzero(np.isnan(y))):
            entry_indices = missing_indices // z.shape[2]
            row_indices, task_indices = np.divmod(entry_indices, z.shape[1])
            missing_rows, row_indices = np.unique(row_indices, return_inverse=True)
            point_indices = number_occurrences(entry_indices)
            missing_scores = np.zeros((len(missing_rows), z.shape[1], point_indices.max() + 1))
            missing_scores[row_indices, task_indices, point_indices] = scores.take(missing_indices)
            values = self.table.select_rows(missing_rows).compute_values(
                marginals.select_rows(missing_rows), missing_scores
            )
            y.put(missing_indices, values[row_indices, task_indices, point_indices])
        return y


@np.errstate(all="ignore")
def build_grid_table(marginals: MarginalPredictive, table: QuantileTable) -> GridTable:
    """Return the grid table that interpolates `table`, the quantile table of `marginals`."""
    values, slopes = np.empty((2, len(marginals), marginals.task_count, _CELL_COUNT))
    chunk_size = max(4 * _CHUNK_ELEMENTS // values[0].size, 1)
    for start in range(0, len(marginals), chunk_size):
        rows = slice(start, start + chunk_size)
        y = _evaluate_nodes(marginals.select_rows(rows), table.select_rows(rows))
        steps = np.diff(y)
        # A parabola leaves its chord by an eighth of its second difference, and a kink by at most a half.
        max_bend = (4 * _CELLS_PER_UNIT * _SCORE_TOLERANCES) * np.minimum(steps[..., :-1], steps[..., 1:])
        smooth_mask = np.abs(np.diff(steps)) <= max_bend
        smooth_mask[:, marginals.is_discrete] = False
        is_valid = steps == 0
        is_valid[..., 1:-1] |= smooth_mask[..., :-1] & smooth_mask[..., 1:]
        is_valid[..., [0, -1]] = False
        values[rows] = y[..., :-1]
        slopes[rows] = np.where(is_valid, steps, np.nan)
    if table.segments is not None:
        # An atom with a small mass may lie inside one cell, and barely bend the line.
        atom_mask = table.segments.stop[..., :-1] < table.segments.start[..., 1:]
        row_indices, task_indices, _ = np.nonzero(atom_mask)
        cells = (table.segments.start[..., 1:][atom_mask] * _CELLS_PER_UNIT + _CELL_COUNT / 2).clip(0, _CELL_COUNT - 1)
        slopes[row_indices, task_indices, cells.astype(int)] = np.nan
    return GridTable(values, slopes, table)


def _evaluate_nodes(marginals: MarginalPredictive, table: QuantileTable) -> np.ndarray:
    """Return the (row, task, node) values, and NaN where they would need a root search."""
    lower, upper = table.find_score_limits(marginals)
    covered_mask = (lower[..., None] < _NODES) & (upper[..., None] > _NODES)
    return np.where(covered_mask, table.interpolate(marginals, np.where(covered_mask, _NODES, 0)), np.nan)
