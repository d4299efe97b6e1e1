"""The training outputs: their values, censoring and declared levels."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pandas.api import types

from copula_ppl._data.interval_censoring import read_upper, replace_negative_infinity
from copula_ppl._data.tables import (
    Table,
    TableLike,
    find_varying_columns,
    infer_schema,
    read_censored,
    read_frame,
    read_groups,
)
from copula_ppl._data.weights import read_weights
from copula_ppl._numerics.cross_validation import RowIndices, select_groups
from copula_ppl.storage import register_state

_MIN_AGREEMENT_COUNT = 5
"""The number of rows, besides those at the mode, in which two outputs must agree to count as copies."""

_MIN_COPY_CORRELATION = 1 - 1e-11
"""An affine copy reaches this even after rounding to float32."""

_MIN_COPY_RANK_CORRELATION = 0.9999
"""The rank correlation excludes a correlation that one outlier causes. Rounding may still tie a few ranks."""

_MAX_SCREENED_ELEMENTS = 2**22


@register_state("data.auxiliary_index_moments")
class AuxiliaryIndexMoments(NamedTuple):
    """The moments of the auxiliary index of each task whose missingness depends on the other outputs.

    The index is a standard normal combination of the other tasks' scores. `mean` and `variance`, of shape (row, task),
    are conditional on the observed entries. For a task without an index they are 0 and 1.
    """

    mean: ArrayLike
    variance: ArrayLike


@register_state("data.observations")
@dataclass(frozen=True)
class Observations(Table):
    """The (row, task) outputs, with NaN for a missing value.

    Attributes
    ----------
    declared_levels
        For each task, the values of its levels if its dtype was categorical or string, and otherwise None.
    is_ordered
        For each task, whether its dtype gave those levels an order.
    censored
        The (row, task) codes -1, 0 and 1, or None if every entry is exact.
    index_moments
        None, unless some task's missingness depends on the other outputs.
    upper
        None, or the (row, task) limits of interval censoring: an entry with the code 1 lies in `(value, upper]`. The
        limit of every other entry is infinite.
    """

    declared_levels: tuple[tuple[float, ...] | None, ...]
    is_ordered: tuple[bool, ...]
    censored: np.ndarray | None = None
    index_moments: AuxiliaryIndexMoments | None = None
    upper: np.ndarray | None = None

    def take(self, row_indices: RowIndices) -> Observations:
        arrays = {name: getattr(self, name) for name in ("values", "censored", "index_moments", "upper", "weights")}
        arrays = jax.tree.map(lambda array: array[row_indices], arrays)
        return replace(self, groups=select_groups(self.groups, row_indices), **arrays)

    @property
    def likelihood_arrays(self) -> tuple[np.ndarray, ...]:
        """The (row, task) arguments of `log_likelihood` and `score_interval`: `values`, any `censored`, any `upper`."""
        return tuple(array for array in (self.values, self.censored, self.upper) if array is not None)

    @property
    def observation_counts(self) -> np.ndarray:
        """The (task,) number of observations that are not missing, in which each row counts by its weight."""
        return self.frequencies @ ~np.isnan(self.values)

    @property
    def interval_mask(self) -> np.ndarray:
        """The (row, task) mask of the entries that are censored from both sides."""
        return np.zeros(self.values.shape, bool) if self.upper is None else np.isfinite(self.upper)

    @property
    def exact_mask(self) -> np.ndarray:
        """The (row, task) mask of the entries that are neither missing nor censored."""
        return ~np.isnan(self.values) & (True if self.censored is None else self.censored == 0)

    @property
    def censored_task_mask(self) -> np.ndarray:
        """The mask of the tasks that have a censored entry."""
        return np.zeros(len(self.columns), bool) if self.censored is None else (self.censored != 0).any(0)

    @property
    def auxiliary_index_mask(self) -> np.ndarray:
        """The mask of the tasks that have an auxiliary index."""
        return (
            np.zeros(len(self.columns), bool)
            if self.index_moments is None
            else (self.index_moments.variance != 1).any(0)
        )

    @property
    def standard_likelihood_mask(self) -> np.ndarray:
        """The mask of the tasks that have no censored entry and no auxiliary index."""
        return ~(self.censored_task_mask | self.auxiliary_index_mask)

    def is_binary(self, task: int) -> bool:
        """Return whether `task` is boolean, 0/1, or a string column of two levels."""
        values = self.values[:, task]
        declared_levels = self.declared_levels[task]
        has_one_string_level = self.columns.levels[task] is not None and declared_levels == (0,)
        return bool(np.isin(declared_levels or values[~np.isnan(values)], (0, 1)).all()) and not has_one_string_level

    def check_varies(self, task: int) -> None:
        """Raise a ValueError if `task` is constant and not binary."""
        if not find_varying_columns(self.values[:, task]) and not self.is_binary(task):
            raise ValueError(f"Column {self.columns.names[task]!r} of Y is constant, so it has no distribution to fit.")

    def get_task_levels(self) -> dict[Hashable, list[Hashable]]:
        """Return the non-numeric levels, in the order of their codes, of the tasks that have them."""
        name_level_pairs = zip(self.columns.names, self.columns.levels, strict=True)
        return {name: list(levels) for name, levels in name_level_pairs if levels is not None}


def read_outputs(
    Y: TableLike,
    censored: TableLike | None = None,
    groups: TableLike | None = None,
    sample_weight: TableLike | None = None,
    upper: TableLike | None = None,
) -> Observations:
    """Read the training outputs. String levels become codes, and numeric categories keep their values."""
    if Y is None:
        raise ValueError("fit requires y to be passed, but the target y is None.")
    frame, is_named = read_frame(Y, "Y")
    if not frame.shape[1]:
        raise ValueError("Y has no columns.")
    weights = read_weights(sample_weight, len(frame))
    if upper is not None:
        frame = replace_negative_infinity(frame)
    if (len(frame) if weights is None else np.count_nonzero(weights)) == 1:
        raise ValueError("Y has only 1 sample, and a distribution needs several rows to fit.")
    schema = infer_schema(frame, is_named, "Y")
    coded_levels = list(schema.levels)
    declared_levels: list[tuple[float, ...] | None] = []
    is_ordered = []
    for task_index, (dtype, levels) in enumerate(zip(frame.dtypes, schema.levels, strict=True)):
        is_categorical = isinstance(dtype, pd.CategoricalDtype)
        if is_categorical and types.is_numeric_dtype(dtype.categories):
            coded_levels[task_index] = None
            declared_levels.append(tuple(np.sort(np.array(levels, float)).tolist()))
            is_ordered.append(True)
        else:
            declared_levels.append(None if levels is None else tuple(map(float, range(len(levels)))))
            is_ordered.append(is_categorical and bool(dtype.ordered))
    table = replace(schema, levels=tuple(coded_levels)).encode_frame(frame, "Y", allow_missing=True)
    censoring_codes = read_censored(censored, table.columns, table.values)
    values, censoring_codes, upper_limits = read_upper(upper, table.columns, table.values, censoring_codes)
    if (empty_mask := np.isnan(values).all(0)).any():
        raise ValueError(f"Column {schema.names[empty_mask.argmax()]!r} of Y has no observed value.")
    _check_no_copies(table)
    group_codes = read_groups(groups, len(table))
    return Observations(
        values,
        table.columns,
        tuple(declared_levels),
        tuple(is_ordered),
        censoring_codes,
        upper=upper_limits,
        groups=group_codes,
        weights=weights,
    )


def _check_no_copies(Y: Table) -> None:
    """Raise a ValueError if an output is an affine function of another, since the two have no joint density."""
    values = Y.values[:: -(-Y.values.size // _MAX_SCREENED_ELEMENTS)]
    weights = 1.0 - np.isnan(values)
    with np.errstate(all="ignore"):
        centred_values = np.nan_to_num(values - np.nansum(values, 0) / weights.sum(0))
        pair_counts = weights.T @ weights
        sums = centred_values.T @ weights
        sums_of_squares = (centred_values**2).T @ weights - sums**2 / pair_counts
        correlation = (centred_values.T @ centred_values - sums * sums.T / pair_counts) / np.sqrt(
            sums_of_squares * sums_of_squares.T
        )
    candidate_mask = np.triu(np.abs(correlation) > _MIN_COPY_CORRELATION, 1) & (pair_counts > _MIN_AGREEMENT_COUNT)
    for i, j in np.argwhere(candidate_mask):
        pair_frame = pd.DataFrame(Y.values[:, [i, j]]).dropna()
        agreement_count = len(pair_frame) - pair_frame[0].value_counts().max()
        if (
            agreement_count >= _MIN_AGREEMENT_COUNT
            and abs(pair_frame.corr("spearman")[0][1]) > _MIN_COPY_RANK_CORRELATION
        ):
            raise ValueError(
                f"Column {Y.columns.names[j]!r} of Y copies column {Y.columns.names[i]!r}, perhaps in other "
                "units, so the two have no joint density. Drop one of them."
            )
