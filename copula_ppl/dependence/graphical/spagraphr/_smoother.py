"""Prediction: the graph at any point, from the anchors near it.

All the smoothed precisions have one sparsity pattern, so they are stored *packed*: a matrix is a column of entries,
a zero and then each pair of the pattern once. One step of a factorisation is then one vector operation on all matrices.
Against dense Cholesky, this scored 250 points of a chain 1.4, 5 and 11 times faster at 10, 50 and 100 tasks (one core).
"""

import functools
from typing import NamedTuple

import numpy as np

from copula_ppl._numerics.linear_algebra import invert_lower_triangular
from copula_ppl.dependence._input_metric import compute_kernel_weights

MIN_SPARSE_POINT_COUNT = 32
"""Fewer points are faster to factor densely, since the sparse factorisation loops over the tasks in Python."""

MAX_ELIMINATION_COST = 2
"""The multiplications of an elimination, over tasks^2, beyond which a dense factorisation of each matrix is faster."""


class GraphSmoother:
    """Eq 14: the kernel-weighted mean of the (anchor, task, task) `precisions` near each of some points.

    Only the entries that some anchor has are averaged, and each pair once, so a result is exactly symmetric.

    Attributes
    ----------
    elements_per_row
        The floats for each point in the largest array of `compute_density_terms`.
    """

    def __init__(self, anchor_points: np.ndarray, precisions: np.ndarray, bandwidth: float) -> None:
        pattern = _create_pattern(np.asarray(precisions.any(0)).tobytes(), precisions.shape[-1])
        anchor_count = len(anchor_points)
        self._anchor_points = anchor_points
        self._bandwidth = bandwidth
        self._pattern = pattern
        self._entries = np.hstack(
            [np.zeros((anchor_count, 1)), precisions[:, pattern.row_indices, pattern.column_indices]]
        )
        entry_count = len(pattern.row_indices) if pattern.elimination_steps else pattern.entry_indices.size
        self.elements_per_row = max(entry_count, anchor_count)

    def average_precisions(self, points: np.ndarray) -> np.ndarray:
        """Return the (point, task, task) means, which are not yet rescaled."""
        return self._unpack_entries(self._average_entries(points))

    def predict_precision(self, points: np.ndarray) -> np.ndarray:
        """Return the (point, task, task) means, rescaled so that their inverses have a unit diagonal."""
        return self._unpack_entries(self._compute_standardised_entries(points)[0])

    def compute_density_terms(self, points: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return ``z' S z`` of (..., point, task) `scores` and ``log det S / 2``, where S is each point's precision."""
        entries, log_determinant = self._compute_standardised_entries(points)
        row_indices = self._pattern.row_indices
        column_indices = self._pattern.column_indices
        z = np.ascontiguousarray(scores.mT)
        coefficients = entries[1:] * (1.0 + (row_indices != column_indices))[:, None]
        quadratic_form = np.einsum(
            "ep,...ep,...ep->...p", coefficients, z[..., row_indices, :], z[..., column_indices, :]
        )
        return quadratic_form, log_determinant / 2

    def _average_entries(self, points: np.ndarray) -> np.ndarray:
        return self._entries.T @ compute_kernel_weights(points, self._anchor_points, self._bandwidth).T

    def _unpack_entries(self, entries: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(entries.T).take(self._pattern.entry_indices, 1)

    def _compute_standardised_entries(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rescaled precisions, packed as (entry, point), and their log determinants."""
        entries = self._average_entries(points)
        pattern = self._pattern
        if pattern.elimination_steps and len(points) >= MIN_SPARSE_POINT_COUNT:
            variances, log_determinant = pattern.compute_inverse_diagonal(entries)
        else:
            cholesky_factor = np.linalg.cholesky(self._unpack_entries(entries))
            inverse_factor = invert_lower_triangular(cholesky_factor)
            log_determinant = 2 * np.log(np.einsum("pii->pi", cholesky_factor)).sum(1)
            variances = np.einsum("pij,pij->jp", inverse_factor, inverse_factor)
        scales = np.sqrt(variances, order="C")
        entries[1:] *= scales[pattern.row_indices] * scales[pattern.column_indices]
        return entries, log_determinant + np.log(variances).sum(0)


class SparsityPattern(NamedTuple):
    """The layout of packed symmetric matrices, including the fill-in of their factorisation.

    Attributes
    ----------
    row_indices, column_indices
        The two tasks of each entry after the zero.
    entry_indices
        The entry of each (task, task).
    elimination_steps
        For each task in the order of elimination, the entries of its diagonal, of its edges to later tasks, and of the
        (later, later) pairs of those. It is empty if the pattern is too dense.
    """

    row_indices: np.ndarray
    column_indices: np.ndarray
    entry_indices: np.ndarray
    elimination_steps: list[tuple[int, np.ndarray, np.ndarray]]

    def compute_inverse_diagonal(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (task, matrix) diagonals of the inverses of (entry, matrix) precisions, and log determinants."""
        factor = entries.copy()
        diagonal_indices = np.diagonal(self.entry_indices)
        for pivot_index, edge_indices, pair_indices in self.elimination_steps:
            column = factor[edge_indices]
            multipliers = column / factor[pivot_index]
            factor[edge_indices] = multipliers
            factor[pair_indices] -= multipliers[:, None] * column
        log_determinant = np.log(factor[diagonal_indices]).sum(0)
        # Takahashi's recursion needs the inverse only where the factor has entries, and overwrites those.
        for pivot_index, edge_indices, pair_indices in reversed(self.elimination_steps):
            multipliers = factor[edge_indices]
            column = -np.einsum("ijm,jm->im", factor[pair_indices], multipliers)
            factor[edge_indices] = column
            factor[pivot_index] = 1 / factor[pivot_index] - np.einsum("im,im->m", multipliers, column)
        return factor[diagonal_indices], log_determinant


@functools.lru_cache(maxsize=16)
def _create_pattern(mask_bytes: bytes, task_count: int) -> SparsityPattern:
    """Return the pattern of a symmetric (task, task) mask, which is passed as bytes so that it is hashable."""
    nonzero_mask = np.frombuffer(mask_bytes, bool).reshape(task_count, task_count) | np.eye(task_count, dtype=bool)
    filled_mask, order = _find_elimination_order(nonzero_mask)
    row_indices, column_indices = np.nonzero(np.triu(filled_mask))
    entry_indices = np.zeros(nonzero_mask.shape, dtype=int)
    entry_indices[row_indices, column_indices] = 1 + np.arange(len(row_indices))
    entry_indices = np.maximum(entry_indices, entry_indices.T)
    elimination_steps = [
        (
            entry_indices[task, task],
            entry_indices[task, neighbour_indices],
            entry_indices[np.ix_(neighbour_indices, neighbour_indices)],
        )
        for task, neighbour_indices in order
    ]
    return SparsityPattern(row_indices, column_indices, entry_indices, elimination_steps)


def _find_elimination_order(nonzero_mask: np.ndarray) -> tuple[np.ndarray, list[tuple[int, np.ndarray]]]:
    """Return the mask with its fill-in, and each task with its later neighbours, in minimum degree order.

    Return `nonzero_mask` and an empty order if the cost exceeds `MAX_ELIMINATION_COST`.
    """
    filled_mask = nonzero_mask.copy()
    remaining_mask = np.ones(len(nonzero_mask), dtype=bool)
    order = []
    multiplication_count = 0
    while remaining_mask.any():
        task = int(np.where(remaining_mask, (filled_mask & remaining_mask).sum(1), len(remaining_mask) + 1).argmin())
        remaining_mask[task] = False
        neighbour_indices = np.flatnonzero(filled_mask[task] & remaining_mask)
        filled_mask[np.ix_(neighbour_indices, neighbour_indices)] = True
        order.append((task, neighbour_indices))
        multiplication_count += len(neighbour_indices) ** 2
        if multiplication_count > MAX_ELIMINATION_COST * nonzero_mask.size:
            return nonzero_mask, []
    return filled_mask, order
