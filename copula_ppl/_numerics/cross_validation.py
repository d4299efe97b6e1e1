"""The rows and folds of every internal validation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from copula_ppl._numerics.occurrences import number_occurrences

type RowIndices = np.ndarray | slice | Sequence[int]

MIN_GROUPS = 2
"""One group to hold out, and one to train on."""

BLOCKS_PER_FOLD = 4
"""More blocks make the folds more alike. Fewer leave fewer validation rows next to a training row."""

_BLOCK_COUNT = 20
"""The blocks of five folds. A clustered standard error from 20 blocks has a relative error of about 16%."""

_SERIAL_BLOCK_COUNT = 6
_MAX_SERIAL_CORRELATION = 0.5
"""Beyond this lag-1 correlation, neighbouring rows leak into a held-out block, so fewer and longer blocks are used."""

_MAX_AUTOREGRESSION = 0.9
"""The cap on the AR(1) coefficient, which keeps the effective sample size above 1/19 of the row count."""

_MAX_FOLD_FRACTION = 0.35
"""The fraction of a task's entries that one fold may hold. Five balanced folds hold 0.2 each."""

WORKING_ELEMENTS = 2_000_000
MIN_WORKING_ROWS = 5000
MAX_WORKING_ROWS = 50_000
"""The base size of the working subset, which trades the accuracy of model selection against its time."""

_MIN_BODY_ROWS = 200
"""The working subset grows until it has this many of a task's values outside its point masses."""

_MIN_SUBSET_REDUCTION = 1.5
"""A table within this factor of the base size is used in full, since a subset would save little time."""

WORKING_RUN_LENGTH = 50
"""The working subset consists of runs of this many consecutive rows, which preserve any serial correlation."""

_MAX_DESIGN_EFFECT_COLUMNS = 8
"""A design effect for each term pools this many columns of scores. Its cost is proportional, and its noise is small."""

_SELECTS_ROWS: ContextVar[bool] = ContextVar("selects_rows", default=True)


@dataclass(frozen=True)
class FoldAssignment:
    """Assigns `row_count` rows to blocks and folds for every internal validation.

    A block is a contiguous range of rows, because rows are often in time order and resemble their neighbours. With
    `groups`, a (row,) array of codes, a block is a set of whole groups instead.
    """

    row_count: int
    groups: np.ndarray | None = None

    def select_rows(self, row_indices: RowIndices) -> FoldAssignment:
        return FoldAssignment(len(np.arange(self.row_count)[row_indices]), select_groups(self.groups, row_indices))

    def assign_blocks(self, block_count: int = _BLOCK_COUNT) -> np.ndarray:
        """Return each row's block, in row or group order. Few rows or groups give fewer than `block_count`."""
        if self.groups is None:
            return np.arange(self.row_count) * min(block_count, self.row_count) // self.row_count
        _, group_indices, group_sizes = np.unique(self.groups, return_inverse=True, return_counts=True)
        if len(group_sizes) <= block_count:
            return group_indices
        midpoint_blocks = (np.cumsum(group_sizes) - group_sizes / 2) * block_count // self.row_count
        return np.unique(midpoint_blocks, return_inverse=True)[1][group_indices]

    def assign_validation_blocks(self, values: np.ndarray) -> np.ndarray:
        """Return each row's block for leave-one-block-out validation of (row, column) `values`."""
        is_serial = compute_serial_correlation(values) > _MAX_SERIAL_CORRELATION
        return self.assign_blocks(_SERIAL_BLOCK_COUNT if is_serial else _BLOCK_COUNT)

    def assign_folds(self, fold_count: int = 5) -> np.ndarray:
        """Return each row's fold. Blocks are assigned to the folds round-robin.

        A validation row is thus seldom between two training rows. On shuffled rows, this is as good as random folds.
        """
        return self.assign_blocks(fold_count * BLOCKS_PER_FOLD) % fold_count

    def split_rows(self, fold_count: int = 5) -> list[np.ndarray]:
        """Return the (row,) validation mask of each fold that has rows."""
        folds = self.assign_folds(fold_count)
        return [folds == fold for fold in np.unique(folds)]

    def sort_rows(self) -> np.ndarray:
        """Return the row indices in an order that makes every group, and so every block, contiguous."""
        return np.arange(self.row_count) if self.groups is None else np.argsort(self.groups, kind="stable")

    def assign_task_folds(
        self, observed_mask: np.ndarray, fold_count: int = 5, level_codes: np.ndarray | None = None
    ) -> np.ndarray:
        """Return each row's fold, such that no fold holds most of one task's entries of the (row, task) mask.

        Unless there are groups, the levels of the (row,) `level_codes` are divided among the folds too. Blocks of a
        table that is sorted by level would otherwise score every row as if its level were unseen.
        """
        folds = self.assign_folds(fold_count)
        if self.groups is None and level_codes is not None:
            folds = _divide_levels(folds, level_codes)
        return _divide_tasks(folds, observed_mask, self.groups)

    def estimate_standard_error(self, row_scores: np.ndarray, block_count: int = _BLOCK_COUNT) -> float:
        """Return the standard error, clustered by block, of the mean of (row, ...) scores. NaN entries are skipped."""
        scores = row_scores.reshape(self.row_count, -1)
        block_indices = self.assign_blocks(block_count)
        entry_counts = np.bincount(block_indices, (~np.isnan(scores)).sum(1))
        block_totals = np.bincount(block_indices, np.nansum(scores - np.nanmean(scores), 1))
        nonempty_block_count = np.count_nonzero(entry_counts)
        return float(
            np.sqrt(block_totals @ block_totals * nonempty_block_count / max(nonempty_block_count - 1, 1))
            / entry_counts.sum()
        )

    def estimate_design_effect(self, row_scores: np.ndarray) -> float:
        """Return the factor, at least 1, by which the groups inflate the variance of the mean of (row, ...) scores.

        It is 1 without groups, and `m` for groups of `m` copies. The row count over it is the effective sample size.
        """
        if self.groups is None:
            return 1.0
        scores = row_scores.reshape(self.row_count, -1)
        group_variances, row_variances = _estimate_sum_variances(self._build_group_indicators(), scores)
        return max(float(group_variances.sum() / (row_variances.sum() + 1e-300)), 1.0)

    def estimate_term_design_effects(self, terms: np.ndarray, row_scores: np.ndarray) -> np.ndarray:
        """Return the design effect of the score statistic of each of the centred (row, term) `terms`.

        The statistic is the sum of a term's products with a column of the (row, ...) `row_scores`.
        """
        if self.groups is None:
            return np.ones(terms.shape[1])
        indicators = self._build_group_indicators()
        variances = np.zeros((2, terms.shape[1]))
        for scores in row_scores.reshape(self.row_count, -1).T[:_MAX_DESIGN_EFFECT_COLUMNS]:
            variances += _estimate_sum_variances(indicators, terms * scores[:, None])
        return np.maximum(variances[0] / (variances[1] + 1e-300), 1.0)

    def assign_bootstrap_blocks(self, block_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return each row's block, after a random circular shift of the rows or of the groups."""
        if self.groups is None:
            return np.roll(self.assign_blocks(block_count), rng.integers(self.row_count))
        group_count = self.groups.max() + 1
        shifted_groups = (self.groups + rng.integers(group_count)) % group_count
        return FoldAssignment(self.row_count, shifted_groups).assign_blocks(block_count)

    def count_effective_blocks(self, block_count: int) -> int:
        """Return the number of equal blocks whose mean is as variable as that of `assign_blocks(block_count)`."""
        if self.groups is None:
            return min(block_count, self.row_count)
        block_sizes = np.bincount(self.assign_blocks(block_count))
        return max(round(self.row_count**2 / float(block_sizes @ block_sizes)), MIN_GROUPS)

    def _build_group_indicators(self) -> sparse.csr_array:
        """Return the (group, row) matrix that sums the rows of each group."""
        codes = np.unique(self.groups, return_inverse=True)[1]
        return sparse.csr_array((np.ones(self.row_count), (codes, np.arange(self.row_count))))


def _estimate_sum_variances(indicators: sparse.csr_array, values: np.ndarray) -> np.ndarray:
    """Return the (2, column) variances of the column sums of `values`: for independent groups, and independent rows."""
    centred_values = values - values.mean(0)
    # Centring removes one degree of freedom from the groups, and one from the rows.
    corrections = [[count / max(count - 1, 1)] for count in indicators.shape]
    return np.array([((indicators @ centred_values) ** 2).sum(0), (centred_values**2).sum(0)]) * corrections


def count_working_rows(row_count: int, task_count: int) -> int | None:
    """Return the size of a table's working subset, which grows as the fourth root of `row_count`; None for all rows."""
    base_count = np.clip(WORKING_ELEMENTS // task_count, MIN_WORKING_ROWS, MAX_WORKING_ROWS)
    return None if row_count <= _MIN_SUBSET_REDUCTION * base_count else int(base_count**0.75 * row_count**0.25)


@contextmanager
def disable_row_selection() -> Iterator[None]:
    """Enter a scope in which `select_working_rows` keeps all rows, for a table that is a working subset already."""
    token = _SELECTS_ROWS.set(False)
    try:
        yield
    finally:
        _SELECTS_ROWS.reset(token)


def select_working_rows(
    observed_mask: np.ndarray, rng: np.random.Generator, body_mask: np.ndarray | None = None
) -> np.ndarray | None:
    """Return the row indices of a large table on which costly model selection runs, or None for all rows.

    A task with few entries in the (row, task) `observed_mask` keeps them all. One with few in `body_mask`, those
    outside its point masses, gets more rows of either kind, because the masses' frequencies must stay as they are.
    """
    row_count, task_count = observed_mask.shape
    if (working_count := count_working_rows(row_count, task_count)) is None or not _SELECTS_ROWS.get():
        return None
    run_ranks = rng.permutation(-(-row_count // WORKING_RUN_LENGTH))
    order = np.argsort(np.repeat(run_ranks, WORKING_RUN_LENGTH)[:row_count], kind="stable")
    selected_indices = order[:working_count]
    task_row_indices = []
    for task in range(task_count):
        observed_indices = order[observed_mask[order, task]]
        body_counts = np.cumsum((observed_mask if body_mask is None else body_mask)[observed_indices, task])
        task_row_indices.append(observed_indices[: max(MIN_WORKING_ROWS, (body_counts <= _MIN_BODY_ROWS).sum())])
    return np.unique(np.concatenate([selected_indices, *task_row_indices]))


def select_groups(groups: np.ndarray | None, row_indices: RowIndices) -> np.ndarray | None:
    """Return the `groups` of the rows `row_indices`, or None if they are too few to hold one out."""
    return None if groups is None or len(np.unique(groups[row_indices])) < MIN_GROUPS else groups[row_indices]


def compute_serial_correlation(values: np.ndarray) -> float:
    """Return the median over the columns of the lag-1 autocorrelation of (row, column) `values`."""
    centred_values = np.nan_to_num(values - np.nanmean(values, 0))
    return float(np.median((centred_values[1:] * centred_values[:-1]).sum(0) / ((centred_values**2).sum(0) + 1e-300)))


def compute_effective_sample_fraction(residuals: np.ndarray, groups: np.ndarray | None = None) -> float:
    """Return the effective sample size over the row count, for AR(1) `residuals` of shape (row, task).

    With `groups`, it counts only the correlation between groups: the mean of each run of one group's rows is one row.
    """
    if groups is not None:
        residuals = pd.DataFrame(residuals).groupby(np.r_[0, np.cumsum(groups[1:] != groups[:-1])]).mean().to_numpy()
    # Subtracting two standard errors gives independent rows a fraction of exactly 1, nearly always.
    coefficient = np.clip(compute_serial_correlation(residuals) - 2 / len(residuals) ** 0.5, 0, _MAX_AUTOREGRESSION)
    return float((1 - coefficient) / (1 + coefficient))


def _divide_levels(folds: np.ndarray, level_codes: np.ndarray) -> np.ndarray:
    """Return `folds`, or folds of contiguous parts of each level if most rows share theirs with most of their level."""
    fold_count = folds.max() + 1
    level_sizes = np.bincount(level_codes)[level_codes]
    same_fold_counts = np.bincount(level_codes * fold_count + folds)[level_codes * fold_count + folds]
    if 2 * (same_fold_counts - 1).sum() <= (level_sizes - 1).sum():
        return folds
    ranks = number_occurrences(level_codes)
    return (ranks * fold_count // level_sizes + pd.factorize(level_codes)[0]) % fold_count


def _divide_tasks(folds: np.ndarray, observed_mask: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Return `folds`, reassigned for any task that one fold holds much of, as when rows are sorted by task."""
    fold_count = folds.max() + 1
    for task, row_indices in enumerate(map(np.flatnonzero, observed_mask.T)):
        if np.bincount(folds[row_indices], minlength=1).max() <= _MAX_FOLD_FRACTION * len(row_indices):
            continue
        task_groups = None if groups is None else groups[row_indices]
        task_folds = (FoldAssignment(len(row_indices), task_groups).assign_folds(fold_count) + task) % fold_count
        if groups is None:
            folds[row_indices] = task_folds
        elif len(np.unique(task_groups)) >= fold_count * BLOCKS_PER_FOLD:  # With fewer, a fold could become empty.
            group_folds = np.empty(groups.max() + 1, int)
            group_folds[groups] = folds
            group_folds[task_groups] = task_folds
            folds = group_folds[groups]
    return folds
