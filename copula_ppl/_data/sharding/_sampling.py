"""The choice of the working rows among all processes' rows: random runs, and the rare values that those miss.

Every row has a pseudo-random priority in [0, 1). The working rows are those of the lowest priority, overall and within
each stratum that a model must know of, such as a level or a column's maximum.
"""

import numpy as np
import pandas as pd

from copula_ppl._data.features import MIN_MISSING_COUNT
from copula_ppl._numerics.cross_validation import MIN_WORKING_ROWS, WORKING_RUN_LENGTH
from copula_ppl._numerics.occurrences import number_occurrences
from copula_ppl._runtime.collectives import ProcessGroup

_GROUP_RUN_LENGTH = 128
"""A group of up to this many rows in each process is sampled whole, so that its correlation can be estimated."""

_LEVEL_ROW_RANGE = (2, 32)
"""The rows that represent a level. Two tell it from an identifier, and more improve its effect's initial estimate."""


def compute_priorities(first_index: int, row_count: int, group_codes: np.ndarray | None, seed: int) -> np.ndarray:
    """Return the priorities of the rows from the global `first_index`. A run of rows, or of a group's, shares one."""
    if group_codes is None:
        keys = (first_index + np.arange(row_count, dtype=np.uint64)) // WORKING_RUN_LENGTH
    else:
        ranks = pd.Series(group_codes).groupby(group_codes, dropna=False).cumcount().to_numpy(np.uint64)
        keys = pd.util.hash_array(group_codes) + ranks // _GROUP_RUN_LENGTH
    return (pd.util.hash_array(keys + np.uint64(seed)) >> np.uint64(11)) / 2**53


class RowSampler:
    """Collects the `mask` of this process's working rows. Every process calls the same methods in the same order.

    Parameters
    ----------
    priorities
        The result of `compute_priorities`.
    fraction
        The probability of a row to be sampled at random.
    max_level_count
        The most levels of one column that `add_levels` covers.
    """

    def __init__(self, group: ProcessGroup, priorities: np.ndarray, fraction: float, max_level_count: int) -> None:
        self.mask = priorities < fraction
        self._group = group
        self._priorities = priorities
        self._order = np.argsort(priorities, kind="stable")
        self._max_level_count = max_level_count

    def add_rare_tasks(self, observed_mask: np.ndarray) -> None:
        """Add about `MIN_WORKING_ROWS` observed rows of each task of the (row, task) mask, or all if it has fewer."""
        [counts] = self._group.sum_arrays("counting the outputs", [observed_mask.sum(0)])
        for task_mask, count in zip(observed_mask.T, counts, strict=True):
            self.mask |= task_mask & (self._priorities * count < MIN_WORKING_ROWS)

    def add_extremes(self, values: np.ndarray) -> None:
        """Add a row with the minimum of (row,) `values`, one with the maximum, a non-integer, and some missing values.

        They determine whether a column varies, its range, and the support of an output's family.
        """
        finite_values = values[np.isfinite(values)]
        bounds = [finite_values.min(initial=np.inf), finite_values.max(initial=-np.inf)]
        [all_bounds] = self._group.concatenate_arrays("finding the extremes", [bounds])
        strata = [values == all_bounds[:, 0].min(), values == all_bounds[:, 1].max(), values > np.floor(values)]
        for stratum_mask in strata:
            self._add_strata(np.where(stratum_mask, 0, np.nan), 1)
        self.add_missing(values)

    def add_missing(self, values: np.ndarray) -> None:
        """Add enough rows where `values` are NaN for a feature to get a missing-value flag."""
        self._add_strata(np.where(np.isnan(values), 0, np.nan), MIN_MISSING_COUNT)

    def add_levels(self, values: np.ndarray, observed_masks: np.ndarray, max_level_count: int | None = None) -> None:
        """Add rows of each distinct value within each of the (mask, row) `observed_masks`, unless too many exist."""
        if level_count := self._count_levels(values, max_level_count or self._max_level_count):
            row_count = int(np.clip(self._max_level_count // (2 * level_count), *_LEVEL_ROW_RANGE))
            for observed_mask in observed_masks:
                self._add_strata(np.where(observed_mask, values, np.nan), row_count)

    def add_values(self, values: np.ndarray, max_count: int) -> None:
        """Add one row of each of the distinct (row,) `values`, unless there are over `max_count`."""
        if self._count_levels(values, max_count):
            self._add_strata(values, 1)

    def _count_levels(self, values: np.ndarray, max_count: int) -> int:
        """Return the number of distinct `values` in all processes, or 0 if it exceeds `max_count`."""
        local_levels = pd.unique(values[~np.isnan(values)])[: max_count + 1]
        level_count = len(pd.unique(self._group.concatenate_arrays("counting the levels", local_levels)[0]))
        return level_count if level_count <= max_count else 0

    def _add_strata(self, keys: np.ndarray, row_count: int) -> None:
        """Add, for each of the (row,) `keys` but NaN, the `row_count` rows of the lowest priority in all processes."""
        indices = self._order[~np.isnan(keys)[self._order]]
        indices = indices[number_occurrences(keys[indices]) < row_count]
        all_keys, priorities, ranks = self._group.concatenate_arrays(
            "sampling the rows", keys[indices], self._priorities[indices], np.full(len(indices), self._group.rank)
        )
        order = np.argsort(priorities, kind="stable")
        selected_mask = np.empty(len(order), bool)
        selected_mask[order] = number_occurrences(all_keys[order]) < row_count
        self.mask[indices[selected_mask[ranks == self._group.rank]]] = True
