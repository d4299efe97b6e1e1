"""Readers and checks of the arguments of a joint distribution: tables of outputs, and quantile levels."""

import numbers
from collections.abc import Hashable, Mapping

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pandas.api import types
from pandas.api.extensions import ExtensionArray

from copula_ppl._data.alignment import check_index_alignment
from copula_ppl._data.tables import (
    Table,
    TableLike,
    TableSchema,
    convert_column,
    encode_numbers,
    format_column_label,
    read_frame,
)
from copula_ppl.prediction._marginal import MarginalPredictive


def read_task_values(
    data: TableLike | None, tasks: TableSchema, argument: str, *, allow_partial: bool = False, allow_inf: bool = False
) -> np.ndarray:
    """Return the (row, task) matrix of `data`, with NaN for a missing value.

    Parameters
    ----------
    allow_partial
        Whether a frame or a dict may omit tasks, and None all of them.
    allow_inf
        Whether the values may be infinite, as the bounds of ranges may.
    """
    if isinstance(data, Table):
        return data.values
    if data is None and allow_partial:
        return np.full((1, len(tasks)), np.nan)
    if data is None:
        raise ValueError(f"{argument} is None, but must be a table of (row, task).")
    if type(data) is np.ndarray and not any(tasks.levels):  # Building a frame would take most of a small call's time.
        matrix = np.asarray(data)
        if (
            matrix.dtype.kind == "f"
            and matrix.shape[1:] == (len(tasks),)
            and len(matrix)
            and not np.isinf(matrix).any()
        ):
            return matrix.astype(float)
    columns = _split_columns(data, tasks, argument, allow_partial)
    values = np.full((_count_rows(columns, argument), len(tasks)), np.nan)
    for task_index, column in columns.items():
        values[:, task_index] = _encode_output(column, tasks, task_index, argument, allow_inf=allow_inf)
    return values


def read_task_weights(weights: TableLike, tasks: TableSchema) -> np.ndarray:
    """Return the (row, task) matrix of `weights`, with zero for a task that a dict or a frame omits."""
    if weights is None or isinstance(weights, numbers.Number):
        raise ValueError(f"weights must have a number for each task, or be a dict by task name, got {weights!r}.")
    if isinstance(weights, list | tuple | np.ndarray) and np.ndim(weights) == 1 and 1 < len(tasks) != len(weights):
        raise ValueError(f"weights has {len(weights)} values, but the model has {len(tasks)} tasks.")
    if isinstance(weights, pd.Series) and len(tasks) > 1:
        is_by_position = isinstance(weights.index, pd.RangeIndex) and len(weights) == len(tasks)
        if weights.name not in tasks.names:
            weights = weights.to_list() if is_by_position else weights.to_dict()
    columns = _split_columns(weights, tasks, "weights", allow_partial=True)
    weight_matrix = np.zeros((_count_rows(columns, "weights"), len(tasks)))
    for task_index, column in columns.items():
        label = format_column_label(tasks.names[task_index], "weights")
        weight_matrix[:, task_index] = encode_numbers(column, label)
        if (invalid_mask := ~np.isfinite(weight_matrix[:, task_index])).any():
            raise ValueError(f"{label} has a missing or infinite value, in row {invalid_mask.argmax()}.")
    return weight_matrix


def _count_rows(columns: dict[int, pd.Series], argument: str) -> int:
    """Return the common length of `columns`, of which any may have a single value instead."""
    lengths = {len(column) for column in columns.values()} - {1}
    if len(lengths) > 1 or 0 in lengths:
        raise ValueError(
            f"{argument} must have one value, or one for each row, per task; got {sorted(lengths)} values."
        )
    return max(lengths, default=1)


def read_quantile_levels(level: ArrayLike) -> np.ndarray:
    """Return `level` as an array of probabilities with at most one axis, or raise ValueError."""
    try:
        levels = np.asarray(level, float)
    except TypeError, ValueError:
        levels = np.array(np.nan)
    if levels.ndim > 1 or not ((levels >= 0) & (levels <= 1)).all():
        raise ValueError(f"level must be a number in [0, 1] or a list of such numbers, got {level!r}.")
    return levels


def check_support(marginals: MarginalPredictive, y: np.ndarray, tasks: TableSchema, argument: str) -> None:
    """Raise a ValueError for a value of `y` that its discrete task cannot take."""
    discrete_mask = marginals.is_discrete & ~np.isnan(y)
    if discrete_mask.any() and (invalid_mask := discrete_mask & (marginals.round_down(y) != y)).any():
        row, task = np.argwhere(invalid_mask)[0]
        raise ValueError(
            f"Column {tasks.names[task]!r} of {argument} has the value {float(y[row, task])} in row {row}, which this "
            "discrete output cannot take: a count must be a non-negative integer, and a level must be one from "
            "training."
        )


def _split_columns(data: TableLike, tasks: TableSchema, argument: str, allow_partial: bool) -> dict[int, pd.Series]:
    """Return the columns of `data` by task index."""
    if allow_partial and isinstance(data, pd.Series) and len(data) and all(name in tasks.names for name in data.index):
        data = data if data.name in tasks.names else data.to_dict()
    if isinstance(data, Mapping) and (allow_partial or set(data) == set(tasks.names)):
        check_index_alignment(**{argument: data})
        return {tasks.index(name, argument): _convert_to_series(value, name, argument) for name, value in data.items()}
    if isinstance(data, list | tuple | np.ndarray | jax.Array) and np.ndim(data) == 1 and len(data) == len(tasks):
        data = [list(data)] if isinstance(data, list | tuple) else np.asarray(data)[None]
    frame, is_named = read_frame(data, argument)
    if is_named and (tasks.is_named or set(frame.columns) <= set(tasks.names)):
        absent_names = [name for name in tasks.names if name not in frame.columns]
        if absent_names and (not allow_partial or len(absent_names) == len(tasks)):
            raise ValueError(f"{argument} lacks the columns {absent_names}, which the model was fitted with.")
        # In a frame with only some tasks, another column is more likely a misspelt task than a feature.
        return {tasks.index(name, argument): frame[name] for name in (frame.columns if absent_names else tasks.names)}
    if frame.shape[1] != len(tasks):
        raise ValueError(f"{argument} has {frame.shape[1]} columns, but the model was fitted with {len(tasks)}.")
    return {task_index: frame.iloc[:, task_index] for task_index in range(len(tasks))}


def _convert_to_series(value: ArrayLike, name: Hashable, argument: str) -> pd.Series:
    value = convert_column(value, format_column_label(name, argument))
    if np.ndim(value) > 1:
        raise ValueError(
            f"{argument}[{name!r}] must be one value, or one for each row; got the shape {np.shape(value)}."
        )
    return pd.Series(value if isinstance(value, pd.Series | ExtensionArray | list | tuple) else np.atleast_1d(value))


def _encode_output(column: pd.Series, tasks: TableSchema, task: int, argument: str, *, allow_inf: bool) -> np.ndarray:
    values = tasks.encode_column(task, column, argument, allow_inf=allow_inf)
    if (levels := tasks.levels[task]) is None:
        return values
    label = format_column_label(tasks.names[task], argument)
    unseen_mask = values >= len(levels)
    has_numeric_level = any(isinstance(level, numbers.Number) for level in levels)
    if not has_numeric_level and types.infer_dtype(column) in ("integer", "floating", "mixed-integer-float"):
        # Results hold string levels as codes, so numbers are codes, unless they can only be levels such as "101".
        codes = encode_numbers(column, label)
        if not allow_inf and (infinite_mask := np.isinf(codes)).any():
            raise ValueError(f"{label} has an infinite value, in row {infinite_mask.argmax()}.")
        return values if (codes >= len(levels)).any() and not unseen_mask.any() else codes
    if unseen_mask.any():
        raise ValueError(
            f"{label} has the unseen level {column.iloc[unseen_mask.argmax()]!r}. Its levels are {list(levels)}."
        )
    return values
