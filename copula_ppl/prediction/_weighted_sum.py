"""The distribution of a weighted sum of the tasks."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from copula_ppl._data.alignment import check_index_alignment
from copula_ppl._runtime.executor import CHUNK_ELEMENTS, Executor, RandomState, create_generator, get_executor
from copula_ppl._runtime.validation import check_choice, check_count, check_result_size
from copula_ppl.prediction._arguments import read_quantile_levels
from copula_ppl.prediction._conditional import ConditionalDistribution
from copula_ppl.prediction._quantile_table import QuantileTable
from copula_ppl.prediction._sum_integration import tabulate_sum
from copula_ppl.prediction._sum_table import SumTable

_TABLE_CACHE_BYTES = 2**28
"""The memory limit for the cached tables of one sum. The other rows are integrated again by each call."""

_ROWS_PER_STEP = 16
"""The rows that are integrated in parallel."""


class JointSource(Protocol):
    """The members of `JointDistribution` that a sum needs."""

    _executor: Executor
    _index: pd.Index | None

    def mean(self) -> np.ndarray: ...

    def quantile(self, level: ArrayLike) -> np.ndarray: ...

    def sample(self, num_draws: int, random_state: RandomState, *, shared_parameters: bool) -> np.ndarray: ...

    def _find_undefined_means(self) -> np.ndarray: ...

    def _iterate_conditionals(
        self, description: str
    ) -> Iterator[tuple[slice, ConditionalDistribution, QuantileTable]]: ...


class WeightedSum:
    """For each row, the distribution of `S = sum(weights * Y)`. Create it with `JointDistribution.combine`.

    `quantile`, `cdf` and `expected_shortfall` are deterministic. The first of them integrates each row, to about 0.3%
    of a tail probability down to the level 0.001, and later calls reuse that. Levels below 1e-5 are not resolved.

    Attributes
    ----------
    weights
        The (row, task) weights.
    """

    def __init__(self, joint: JointSource, weights: np.ndarray) -> None:
        self.weights = weights
        self._joint = joint
        self._tables: dict[int, SumTable] = {}

    def __repr__(self) -> str:
        return f"WeightedSum(rows={len(self.weights)})"

    def mean(self) -> np.ndarray:
        """Return the (row,) weighted sum of `JointDistribution.mean`, which has the median of a task without a mean."""
        return self._sum_tasks(self._joint.mean())

    def quantile(self, level: ArrayLike) -> np.ndarray:
        """Return the smallest value at which the CDF reaches `level`, (row,). A list of levels adds a leading axis."""
        levels = read_quantile_levels(level)
        return self._map_levels("quantile", levels, SumTable.compute_quantiles, {0: False, 1: True})

    def cdf(self, value: ArrayLike) -> np.ndarray:
        """Return the probability that the sum is at most `value`, and NaN where that is NaN.

        `value` is a number, or an array that broadcasts against (row,), and the result has the broadcast shape.
        """
        check_index_alignment(self._joint._index, value=value)
        row_count = len(self.weights)
        try:
            values = np.asarray(value, float)
            shape = np.broadcast_shapes(values.shape, (row_count,))
        except TypeError, ValueError:
            raise ValueError(
                f"value must be a number, or numbers whose last axis has length 1 or the row count {row_count}, "
                f"got {value!r:.80}."
            ) from None
        check_result_size("cdf", *shape)
        value_matrix = np.broadcast_to(values, shape).reshape(-1, row_count)
        with self._joint._executor.activate("cdf"):
            get_executor().check_consistent(value=values)
            probabilities = [
                table.compute_cdf(value_matrix[:, row_index]) for row_index, table in enumerate(self._iterate_tables())
            ]
        return np.stack(probabilities, -1).reshape(shape)

    def expected_shortfall(self, level: ArrayLike, tail: str = "lower") -> np.ndarray:
        """Return the signed mean of a tail, (row,). A list of levels adds a leading axis.

        It is infinite if a task that has no mean is unbounded toward that tail.

        Parameters
        ----------
        level
            The probability of the tail, such as 0.025.
        tail
            `"lower"` for `E[S | S <= quantile(level)]`, or `"upper"` for `E[S | S >= quantile(1 - level)]`.
        """
        levels = read_quantile_levels(level)
        check_choice("tail", tail, ("lower", "upper"))
        is_upper = tail == "upper"
        with self._joint._executor.activate("expected_shortfall"):
            means = self._map_levels(
                "expected_shortfall",
                levels,
                lambda table, flat_levels: table.compute_tail_means(flat_levels, is_upper),
                {0: is_upper},
            )
            if (undefined_mask := self._joint._find_undefined_means() & (self.weights != 0)).any():
                is_infinite = (undefined_mask & np.isinf(self._find_task_bounds(is_upper))).any(1)
                means[..., is_infinite] = np.inf if is_upper else -np.inf
        return means

    def sample(
        self, num_draws: int = 1, random_state: RandomState = None, *, shared_parameters: bool = False
    ) -> np.ndarray:
        """Return (draw, row) weighted sums of joint draws. The arguments are those of `JointDistribution.sample`."""
        check_count("num_draws", num_draws)
        check_result_size("sample", num_draws, len(self.weights))
        result = np.empty((num_draws, len(self.weights)))
        chunk_size = max(8 * CHUNK_ELEMENTS // self.weights.size, 1)
        with self._joint._executor.activate("sample"):
            rng = create_generator(random_state)
            for start in range(0, num_draws, chunk_size):
                chunk = result[start : start + chunk_size]
                chunk[...] = self._sum_tasks(self._joint.sample(len(chunk), rng, shared_parameters=shared_parameters))
        return result

    def _sum_tasks(self, values: np.ndarray) -> np.ndarray:
        """Return the weighted sums of (..., row, task) `values`, in which a weight of zero cancels an infinity."""
        return (np.where(self.weights != 0, values, 0) * self.weights).sum(-1)

    def _find_task_bounds(self, is_upper: bool) -> np.ndarray:
        """Return the (row, task) values at which the sum has its supremum, or its infimum."""
        lower, upper = self._joint.quantile([0, 1])
        return np.where((self.weights > 0) == is_upper, upper, lower)

    def _map_levels(
        self,
        call_name: str,
        levels: np.ndarray,
        function: Callable[[SumTable, np.ndarray], np.ndarray],
        bound_levels: dict[int, bool],
    ) -> np.ndarray:
        """Return `function` of each row's table. `bound_levels` maps a level to whether it gives the upper bound."""
        check_result_size(call_name, levels.size, len(self.weights))
        flat_levels = levels.ravel()
        with self._joint._executor.activate(call_name):
            get_executor().check_consistent(level=levels)
            result = np.stack([function(table, flat_levels) for table in self._iterate_tables()], -1)
            for level, is_upper in bound_levels.items():
                if (level_mask := flat_levels == level).any():
                    result[level_mask] = self._sum_tasks(self._find_task_bounds(is_upper))
        return result.reshape(*levels.shape, len(self.weights))

    def _iterate_tables(self) -> Iterator[SumTable]:
        """Yield the table of each row in order, and cache those that fit."""
        if len(self._tables) == len(self.weights):
            yield from (self._tables[row_index] for row_index in range(len(self.weights)))
            return
        cached_bytes = sum(table.nbytes for table in list(self._tables.values()))
        for row_slice, conditional, quantile_table in self._joint._iterate_conditionals("Weighted sum"):
            for row_index, table in enumerate(
                self._tabulate_block(row_slice.start, conditional, quantile_table), row_slice.start
            ):
                if row_index not in self._tables and cached_bytes + table.nbytes <= _TABLE_CACHE_BYTES:
                    self._tables[row_index] = table
                    cached_bytes += table.nbytes
                yield table

    def _tabulate_block(
        self, first_row: int, conditional: ConditionalDistribution, quantile_table: QuantileTable
    ) -> Iterator[SumTable]:
        def tabulate_row(offset: int) -> SumTable:
            row_indices = np.array([offset])
            return self._tables.get(first_row + offset) or tabulate_sum(
                conditional.select_rows(row_indices),
                quantile_table.select_rows(row_indices),
                self.weights[first_row + offset],
            )

        offsets = range(len(conditional.marginals))
        for start in offsets[::_ROWS_PER_STEP]:
            yield from get_executor().map_local(
                tabulate_row, offsets[start : start + _ROWS_PER_STEP], reserve_core=True
            )
