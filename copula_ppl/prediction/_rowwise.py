"""The state of a joint distribution: reading tables for its rows, and working through those rows in chunks."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import NamedTuple, Self

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from copula_ppl._data.alignment import check_index_alignment
from copula_ppl._data.interval_censoring import CensoredValues, read_upper
from copula_ppl._data.tables import TableLike, TableSchema, read_censored
from copula_ppl._runtime.executor import (
    choose_chunk_size,
    create_progress_bar,
    get_executor,
)
from copula_ppl.dependence import Copula, DependenceModel
from copula_ppl.marginals import ModelInputs, Predictive
from copula_ppl.prediction._arguments import check_support, read_task_values
from copula_ppl.prediction._conditional import ConditionalDistribution
from copula_ppl.prediction._grid_table import GridTable, build_grid_table
from copula_ppl.prediction._marginal import MarginalPredictive
from copula_ppl.prediction._quantile_table import MAX_TABLE_ENTRIES, QuantileTable, build_quantile_table
from copula_ppl.prediction._region import Region

_TABLE_CACHE_BYTES = 2**28
"""The memory limit for the cached quantile tables of one distribution, and that for its grid tables."""


class _RowBlock(NamedTuple):
    """Consecutive rows that have one quantile table. `copula` is padded with extra rows at its end."""

    rows: slice
    marginals: MarginalPredictive
    table: QuantileTable
    copula: Copula


class RowwiseDistribution:
    """The base of `JointDistribution`, which documents the parameters and has the public methods."""

    def __init__(
        self,
        predictive: Predictive,
        dependence: DependenceModel,
        inputs: ModelInputs,
        tasks: TableSchema,
        index: pd.Index | None = None,
    ) -> None:
        self._marginals = MarginalPredictive(predictive, inputs, len(tasks))
        self._dependence = dependence
        self._tasks = tasks
        self._index = index
        self._region: Region | None = None
        self._table_cache: dict[int, QuantileTable] = {}
        self._grid_cache: dict[int, GridTable] = {}
        self._executor = get_executor()
        self._row_source = "the X of predict_dist"
        self._describe_serial_correlation: Callable[[], str | None] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The row count and the task count."""
        return len(self._marginals), len(self._tasks)

    @property
    def _is_factorized(self) -> bool:
        """Whether the density is the product of the marginal densities and of one copula density."""
        return self._region is None

    def _read_observations(
        self, Y: TableLike, censored: TableLike | None, upper: TableLike | None = None
    ) -> tuple[Self, CensoredValues]:
        """Return the distribution with the rows of `Y`, and the (row, task) values with their censoring."""
        check_index_alignment(self._index, Y=Y, censored=censored, upper=upper)
        joint, (y,) = self._read_tables({"Y": Y}, allow_inf=upper is not None)
        if (y == np.inf).any():
            raise ValueError(f"Y has an infinite value, in row {(y == np.inf).any(1).argmax()}.")
        y = np.where(y == -np.inf, np.nan, y)

        def add_row_axis(table: TableLike | None) -> TableLike | None:
            is_row = isinstance(table, list | tuple | np.ndarray) and np.shape(table) == y.shape[1:] and len(y) == 1
            return np.asarray(table)[None] if is_row else table

        censoring_codes = read_censored(add_row_axis(censored), self._tasks, y)
        y, censoring_codes, limits = read_upper(add_row_axis(upper), self._tasks, y, censoring_codes)
        get_executor().check_consistent(censored=censoring_codes, upper=limits)
        uncensored_y = y if censoring_codes is None else np.where(censoring_codes, np.nan, y)
        check_support(joint._marginals, uncensored_y, self._tasks, "Y")
        return joint, CensoredValues(y, censoring_codes, limits)

    def _read_tables(
        self, arguments: dict[str, TableLike | None], *, allow_partial: bool = False, allow_inf: bool = False
    ) -> tuple[Self, list[np.ndarray]]:
        """Return this distribution, broadcast if it has one row, and the (row, task) matrix of each of `arguments`.

        With `allow_partial`, a table may be None, omit tasks, or have one row that applies to all.
        """
        check_index_alignment(self._index, **arguments)
        tables = {
            name: read_task_values(
                data, self._tasks, name, allow_partial=allow_partial, allow_inf=allow_inf or name in ("lower", "upper")
            )
            for name, data in arguments.items()
        }
        get_executor().check_consistent(**tables)
        row_count = self.shape[0]
        row_source = self._row_source
        if row_count == 1:
            row_source = max(tables, key=lambda name: len(tables[name]))
            row_count = len(tables[row_source])
        for name, table in tables.items():
            if allow_partial and len(table) == 1:
                tables[name] = np.broadcast_to(table, (row_count, self.shape[1]))
            elif len(table) != row_count:
                raise ValueError(f"{name} has {len(table)} rows, but {row_source} has {row_count}.")
        joint = self if row_count == self.shape[0] else self._repeat_row(row_count, row_source)
        return joint, list(tables.values())

    def _repeat_row(self, row_count: int, argument: str) -> Self:
        """Return this one-row distribution with the `row_count` rows of the table `argument`."""
        row_indices = np.zeros(row_count, int)
        result = copy.copy(self)
        result._marginals = self._marginals.select_rows(row_indices)
        result._index = None
        result._region = None if self._region is None else self._region.select_rows(row_indices)
        result._table_cache = {}
        result._grid_cache = {}
        result._row_source = f"the {argument} of the condition"
        return result

    @property
    def _copula_elements_per_row(self) -> int:
        return max(self._dependence.component_count * self.shape[1] ** 2, self._marginals.inputs.elements_per_row)

    def _create_copula(self, rows: slice, padded_size: int) -> Copula:
        """Return the copula of `rows`, padded to `padded_size` rows so that it compiles once."""
        features = self._marginals.inputs.features[rows]
        return self._dependence.copula(features[np.minimum(np.arange(padded_size), len(features) - 1)])

    def _create_conditional(self, rows: slice, copula: Copula) -> ConditionalDistribution:
        """Return the distribution of `rows`, whose padded copula is `copula`."""
        marginals = self._marginals.select_rows(rows)
        if self._region is None:
            region = Region.create_unconstrained((len(marginals), self.shape[1]))
        else:
            region = self._region.select_rows(rows)
        return ConditionalDistribution(marginals, copula.take(np.arange(len(marginals))), region)

    def _map_conditional(self, function: Callable[..., np.ndarray], *arrays: np.ndarray | Region) -> np.ndarray:
        """Concatenate `function(conditional, *arrays)` over chunks of rows."""
        chunk_size = choose_chunk_size(self.shape[0], self._copula_elements_per_row)
        results = []
        for start in range(0, self.shape[0], chunk_size):
            row_slice = slice(start, start + chunk_size)
            conditional = self._create_conditional(row_slice, self._create_copula(row_slice, chunk_size))
            results.append(function(conditional, *jax.tree.map(itemgetter(row_slice), arrays)))
        return np.concatenate(results)

    def _map_copula(self, function: Callable[..., ArrayLike], features: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
        """Concatenate `function(copula, *arrays)` over chunks of the rows of `features`."""
        return get_executor().map_rows(
            lambda feature_chunk, *chunks: function(self._dependence.copula(feature_chunk), *chunks),
            features,
            *arrays,
            elements_per_row=self._copula_elements_per_row,
        )

    def _iterate_conditionals(self, description: str) -> Iterator[tuple[slice, ConditionalDistribution, QuantileTable]]:
        """Yield the rows, the distribution and the quantile table of each of `_iterate_blocks`."""
        for block in self._iterate_blocks(description):
            yield block.rows, self._create_conditional(block.rows, block.copula), block.table

    def _iterate_blocks(self, description: str) -> Iterator[_RowBlock]:
        """Yield each of `_iterate_rows` with its quantile table."""
        for rows, marginals, copula in self._iterate_rows(description):
            yield _RowBlock(rows, marginals, self._get_quantile_table(rows, marginals), copula)

    def _iterate_rows(self, description: str) -> Iterator[tuple[slice, MarginalPredictive, Copula]]:
        """Yield each block's rows, marginals and padded copula, under a progress bar with the label `description`."""
        row_count, task_count = self.shape
        block_size = choose_chunk_size(row_count, self._copula_elements_per_row)
        block_size = min(block_size, 2 ** int(np.log2(max(MAX_TABLE_ENTRIES / task_count, 1))))
        with create_progress_bar(description, row_count, "row") as progress_bar:
            for start in range(0, row_count, block_size):
                rows = slice(start, start + block_size)
                marginals = self._marginals.select_rows(rows)
                yield rows, marginals, self._create_copula(rows, block_size)
                progress_bar.update(len(marginals))

    def _get_quantile_table(self, rows: slice, marginals: MarginalPredictive) -> QuantileTable:
        """Return the table of a block of `_iterate_rows`."""
        return _get_cached_table(self._table_cache, rows.start, lambda: build_quantile_table(marginals))

    def _get_grid_table(self, rows: slice, marginals: MarginalPredictive) -> GridTable:
        """Return the grid table of a block of `_iterate_rows`."""
        return _get_cached_table(
            self._grid_cache, rows.start, lambda: build_grid_table(marginals, self._get_quantile_table(rows, marginals))
        )


def _get_cached_table[T: (QuantileTable, GridTable)](cache: dict[int, T], first_row: int, build: Callable[[], T]) -> T:
    """Return the entry `first_row` of `cache`, or else `build` it, and add it if `_TABLE_CACHE_BYTES` allows."""
    if (table := cache.get(first_row)) is None:
        table = build()
        if table.nbytes + sum(cached_table.nbytes for cached_table in list(cache.values())) <= _TABLE_CACHE_BYTES:
            cache[first_row] = table
    return table
