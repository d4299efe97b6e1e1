"""Conversion of frames and arrays to float64 matrices, with the schema that later tables must match."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeGuard

import narwhals as nw
import numpy as np
import pandas as pd
from narwhals.typing import IntoDataFrame, IntoSeries
from numpy.typing import ArrayLike
from pandas.api import types
from pandas.api.extensions import ExtensionArray
from scipy import sparse

from copula_ppl._data.alignment import check_identical_indexes
from copula_ppl._data.categories import (
    Levels,
    encode_levels,
    get_declared_levels,
    infer_levels,
    strip_label,
)
from copula_ppl._data.dates import (
    DateFormat,
    DateOrder,
    TimeZone,
    encode_dates,
    encode_durations,
    infer_date_format,
)
from copula_ppl._numerics.cross_validation import MIN_GROUPS, RowIndices, select_groups
from copula_ppl.storage import register_state

type TableLike = (
    ArrayLike | IntoDataFrame | IntoSeries | Mapping[Hashable, ArrayLike] | Sequence[Mapping[Hashable, object]] | Table
)

_NUMERIC_KINDS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}
_DURATION_KINDS = {"timedelta", "timedelta64"}
_STRING_KINDS = {"string", "mixed", "mixed-integer"}
_MAX_SHOWN_NAMES = 8

_ROUNDING_TOLERANCE = 1e-14
"""A smaller relative range is rounding error: about 45 times the float64 machine epsilon."""

if TYPE_CHECKING:
    import pyarrow as pa


class NestedValueError(ValueError, TypeError):
    """A column holds lists or dicts. scikit-learn's estimator checks require a TypeError for that."""


class UnnamedFrame(pd.DataFrame):
    """A frame whose columns are matched by position, like those of an array, but keep their dtypes."""


@register_state("data.schema")
@dataclass(frozen=True)
class TableSchema:
    """The schema of a training table.

    Attributes
    ----------
    names
        A frame's column names, or `x0`, `x1`, ... (`y0`, `y1`, ...) for an array.
    levels
        For each column, its levels if it is categorical, and otherwise None.
    is_named
        Whether the table was a frame, so that later frames are matched by name.
    date_indices
        The indices of the date columns, which hold days since 1970-01-01.
    date_formats
        For each of `date_indices`, the fields of its `DateFormat`.
    duration_indices
        The indices of the duration columns, which hold days.
    """

    names: tuple[Hashable, ...]
    levels: tuple[Levels | None, ...]
    is_named: bool
    date_indices: tuple[int, ...] = field(default=(), kw_only=True)
    date_formats: tuple[tuple[TimeZone, DateOrder], ...] = field(default=(), kw_only=True)
    duration_indices: tuple[int, ...] = field(default=(), kw_only=True)

    def __len__(self) -> int:
        return len(self.names)

    def index(self, name: Hashable, argument: str) -> int:
        """Return the index of the column `name`, which `argument` refers to. An array's columns also take indices."""
        if name in self.names:
            return self.names.index(name)
        if not self.is_named and isinstance(name, int | np.integer) and 0 <= name < len(self):
            return int(name)
        raise ValueError(f"{argument} names {name!r}, which is not one of the columns {list(self.names)}.")

    def read(self, data: TableLike | None, argument: str, *, allow_missing: bool = False) -> Table:
        """Read a later table with this schema: a frame by name, an array by position. `argument` names it in errors."""
        if isinstance(data, Table):
            return data
        if data is None:
            if self.names:
                raise ValueError(f"{argument} is None, but the model was fitted with the columns {list(self.names)}.")
            return Table(np.empty((1, 0)), self)
        frame, is_named = read_frame(data, argument)
        if is_named and (self.is_named or set(frame.columns) == set(self.names)):
            if absent_names := [name for name in self.names if name not in frame.columns]:
                message = f"{argument} lacks the columns {absent_names}, which the model was fitted with."
                if isinstance(data, pd.Series) and all(name in data.index for name in absent_names):
                    message += " A Series is read as one column; for one row, pass .iloc[[0]] or a dict."
                raise ValueError(message)
            frame = frame[list(self.names)]
        elif frame.shape[1] != len(self):
            raise ValueError(self._format_width_error(argument, frame.shape[1], is_vector(data)))
        return self.encode_frame(frame, argument, allow_missing=allow_missing)

    def encode_frame(self, frame: pd.DataFrame, argument: str, *, allow_missing: bool) -> Table:
        """Return the table of a `frame` whose columns are those of this schema, in order."""
        values = np.empty(frame.shape)
        for index, (_, column) in enumerate(frame.items()):
            values[:, index] = self.encode_column(index, column, argument)
            if not allow_missing and (missing_mask := np.isnan(values[:, index])).any():
                label = format_column_label(self.names[index], argument)
                raise ValueError(f"{label} has a missing value (NaN), in row {missing_mask.argmax()}.")
        return Table(values, self)

    def encode_column(self, index: int, column: pd.Series, argument: str, *, allow_inf: bool = False) -> np.ndarray:
        """Return the float64 values of `column`, read as the column `index` of this schema."""
        label = format_column_label(self.names[index], argument)
        _check_scalar_values(column, label)
        if (levels := self.levels[index]) is not None:
            return encode_levels(column, levels)
        if index in self.date_indices:
            return encode_dates(column, DateFormat(*self.date_formats[self.date_indices.index(index)]), label)
        if index in self.duration_indices and _infer_kind(column) not in _NUMERIC_KINDS:
            return encode_durations(column, label)
        values = encode_numbers(column, label)
        if not allow_inf and (infinite_mask := np.isinf(values)).any():
            raise ValueError(f"{label} has an infinite value, in row {infinite_mask.argmax()}.")
        return values

    def create_synthetic_rows(self, row_count: int) -> np.ndarray:
        """Return deterministic (row, column) values that a model can predict at, and that are no training rows."""
        values = self._sample_numeric_rows(row_count)
        for index, levels in enumerate(self.levels):
            if levels:
                values[:, index] = np.arange(row_count) % len(levels)
        return values

    def _sample_numeric_rows(self, row_count: int) -> np.ndarray:
        return np.random.default_rng(0).normal(size=(row_count, len(self)))

    def _format_width_error(self, argument: str, column_count: int, is_one_dimensional: bool) -> str:
        if argument == "X":  # scikit-learn's estimator checks match these words.
            problem = f"X has {column_count} features, but prediction is expecting {len(self)} features as input"
        else:
            noun = "column" if column_count == 1 else "columns"
            problem = f"{argument} has {column_count} {noun}, but the model was fitted with {len(self)}"
        name_list = ", ".join(map(repr, self.names[:_MAX_SHOWN_NAMES])) + (
            ", ..." if len(self) > _MAX_SHOWN_NAMES else ""
        )
        message = f"{problem}: [{name_list}]. Pass a frame with those names, or an array in that order."
        if is_one_dimensional:
            message += " A vector is read as one column. Reshape your data with .reshape(1, -1) if it is one row."
        return message


@register_state("data.table")
@dataclass(frozen=True)
class Table[C: TableSchema]:
    """A (row, column) float64 matrix. A categorical column holds each level's `get_level_code`.

    `groups` is None, or for each row the code of a group whose rows no validation may split. `weights` is None,
    or for each row the positive number of independent observations that it stands for. `patterns` is None, or in a
    table that was expanded from weights, each row's result of `find_identifying_patterns`.
    """

    values: np.ndarray
    columns: C
    groups: np.ndarray | None = field(default=None, kw_only=True)
    weights: np.ndarray | None = field(default=None, kw_only=True)
    patterns: np.ndarray | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def frequencies(self) -> np.ndarray:
        """The (row,) number of observations in each row: `weights`, or ones."""
        return np.ones(len(self)) if self.weights is None else self.weights

    def take(self, row_indices: RowIndices) -> Table:
        """Return the table of the rows `row_indices`, as `np.take` does along the first axis."""
        groups = select_groups(self.groups, row_indices)
        weights = None if self.weights is None else self.weights[row_indices]
        return Table(self.values[row_indices], self.columns, groups=groups, weights=weights)


def read_table(data: TableLike, argument: str, *, allow_missing: bool = False, allow_dates: bool = False) -> Table:
    """Read a training table, which `argument` names in errors."""
    if isinstance(data, Table):
        return data
    frame, is_named = read_frame(data, argument)
    return infer_schema(frame, is_named, argument, allow_dates=allow_dates).encode_frame(
        frame, argument, allow_missing=allow_missing
    )


def infer_schema(frame: pd.DataFrame, is_named: bool, argument: str, *, allow_dates: bool = False) -> TableSchema:
    """Return the schema of a training `frame`. Without `allow_dates`, dates are an error and their strings levels."""
    names = tuple(frame.columns) if is_named else tuple(f"{argument.lower()}{index}" for index in range(frame.shape[1]))
    levels: list[Levels | None] = [None] * len(names)
    date_formats: dict[int, tuple[TimeZone, DateOrder]] = {}
    duration_indices = []
    for index, (_, column) in enumerate(frame.items()):
        label = format_column_label(names[index], argument)
        _check_scalar_values(column, label)
        if isinstance(column.dtype, pd.CategoricalDtype):
            levels[index] = get_declared_levels(column)
        elif (kind := _infer_kind(column)) in _NUMERIC_KINDS:
            continue
        elif kind in _DURATION_KINDS:
            duration_indices.append(index)
        elif (date_format := infer_date_format(column, label, parse_strings=allow_dates)) is not None:
            if not allow_dates:
                raise ValueError(f"{label} holds dates. Subtract a reference date, or convert it to a category.")
            date_formats[index] = (date_format.time_zone, date_format.order)
        elif kind in _STRING_KINDS:
            levels[index] = infer_levels(column, label)
        elif kind == "complex":
            raise ValueError(f"Complex data not supported: {label} holds complex numbers.")
        else:
            raise ValueError(f"{label} holds {kind} values. Convert it to numbers or to a category.")
    return TableSchema(
        names,
        tuple(levels),
        is_named,
        date_indices=tuple(date_formats),
        date_formats=tuple(date_formats.values()),
        duration_indices=tuple(duration_indices),
    )


def read_censored(censored: TableLike | None, tasks: TableSchema, values: np.ndarray) -> np.ndarray | None:
    """Read the codes -1 (at most this value), 0 (exact) and 1 (more than it) of the (row, task) `values`.

    A frame or a dict may omit the tasks that are exact throughout. The result is None if no entry is censored.
    """
    if censored is None:
        return None
    frame, is_named = read_frame(censored, "censored")
    match_by_name = is_named and (tasks.is_named or set(frame.columns) <= set(tasks.names))
    if len(frame) != len(values) or not (match_by_name or frame.shape[1] == len(tasks)):
        raise ValueError(f"censored has the shape {frame.shape}, but Y has {values.shape}.")
    censoring_codes = np.zeros(values.shape, np.int8)
    for index, (name, column) in enumerate(frame.items()):
        task_index = tasks.index(name, "censored") if match_by_name else index
        label = format_column_label(tasks.names[task_index], "censored")
        task_codes = np.where(np.isnan(values[:, task_index]), 0, encode_numbers(column, label))
        # True could mean either side.
        if not np.isin(task_codes, (-1, 0, 1)).all() or (task_codes.any() and _infer_kind(column) == "boolean"):
            raise ValueError(f"{label} must hold -1 (at most this value), 0 (exact) or 1 (more than it).")
        censoring_codes[:, task_index] = task_codes
    return censoring_codes if censoring_codes.any() else None


def read_groups(groups: TableLike | None, row_count: int) -> np.ndarray | None:
    """Return a code for each row's group, numbered in the order of first appearance."""
    if groups is None:
        return None
    frame = read_frame(groups, "groups")[0] if np.ndim(groups) else pd.DataFrame()
    if frame.shape != (row_count, 1):
        raise ValueError(
            f"groups must have one label for each of the {row_count} rows, got the shape {np.shape(groups)}."
        )
    _check_scalar_values(frame.iloc[:, 0], "groups")
    codes, labels = pd.factorize(frame.iloc[:, 0].map(strip_label))
    if (codes < 0).any():
        raise ValueError(f"groups has a missing label, in row {codes.argmin()}.")
    if len(labels) < MIN_GROUPS:
        raise ValueError(f"groups must have at least {MIN_GROUPS} different labels, so that one can be held out.")
    return codes


def read_frame(data: TableLike, argument: str) -> tuple[pd.DataFrame, bool]:
    """Return `data` as a pandas frame, and whether its columns have names."""
    if sparse.issparse(data):
        raise TypeError(f"{argument} is a sparse matrix; pass {argument}.toarray().")
    frame, is_named = _convert_to_frame(data, argument)
    if frame.columns.has_duplicates:
        raise ValueError(f"{argument} has more than one column named {frame.columns[frame.columns.duplicated()][0]!r}.")
    if len(frame) == 0:
        raise ValueError(f"{argument} has no rows.")
    if arrow_indices := [index for index, dtype in enumerate(frame.dtypes) if isinstance(dtype, pd.ArrowDtype)]:
        frame = frame.copy(deep=False)
        for index in arrow_indices:
            label = format_column_label(frame.columns[index], argument)
            frame.isetitem(index, convert_column(frame.iloc[:, index], label).array)
    return frame, is_named


def is_vector(data: TableLike) -> bool:
    """Return whether `data` is one column without a column axis."""
    shape = data.shape if hasattr(data, "shape") else np.asarray(data, object).shape
    return len(shape) == 1 and not _is_records(data)


def find_varying_columns(values: np.ndarray) -> np.ndarray:
    """Return the mask of the columns whose observed `values` vary by more than rounding error."""
    minima = np.fmin.reduce(values, 0)
    maxima = np.fmax.reduce(values, 0)
    return maxima - minima > _ROUNDING_TOLERANCE * np.maximum(np.abs(minima), np.abs(maxima))


def format_column_label(name: Hashable, argument: str) -> str:
    return f"Column {name!r} of {argument}"


def encode_numbers(column: pd.Series, label: str) -> np.ndarray:
    """Return a numeric `column` as float64, with NaN for a missing value. `label` names it in errors."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    if (kind := _infer_kind(column)) in _NUMERIC_KINDS:
        return column.to_numpy(dtype=float, na_value=np.nan)
    if column.notna().any():
        raise ValueError(f"{label} must hold numbers, but holds {kind} values such as {column.dropna().iloc[0]!r}.")
    return np.full(len(column), np.nan)


def _convert_to_frame(data: TableLike, argument: str) -> tuple[pd.DataFrame, bool]:
    if isinstance(data, pd.DataFrame):
        return data, not isinstance(data, UnnamedFrame)
    if isinstance(data, pd.Series):
        return data.to_frame(), data.name is not None
    if isinstance(data, Mapping):
        return _convert_dict(data, argument), True
    if _is_records(data):
        return pd.DataFrame([dict(row) for row in data]), True
    if (pyarrow := nw.dependencies.get_pyarrow()) and isinstance(data, pyarrow.RecordBatch):
        data = pyarrow.table(data)
    narwhals_data = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(narwhals_data, nw.LazyFrame):
        raise TypeError(f"{argument} is a lazy frame; pass {argument}.collect().")
    if isinstance(narwhals_data, nw.DataFrame):
        return _convert_dict({name: narwhals_data[name].to_native() for name in narwhals_data.columns}, argument), True
    if isinstance(narwhals_data, nw.Series):
        return _convert_dict({narwhals_data.name: data}, argument), bool(narwhals_data.name)
    data = convert_column(data, argument)
    if isinstance(data, ExtensionArray | pd.DatetimeIndex | pd.PeriodIndex | pd.CategoricalIndex):
        return pd.DataFrame({0: data}), False
    array = data if isinstance(data, np.ndarray) else np.asarray(data, object if isinstance(data, list) else None)
    if array.ndim not in (1, 2):
        raise ValueError(f"{argument} must be a table of (row, column), got an array of shape {array.shape}.")
    return pd.DataFrame(array), False


def _convert_dict(data: Mapping[Hashable, ArrayLike], argument: str) -> pd.DataFrame:
    """Return the frame of a dict of columns, or of a dict of scalars, which is one row."""
    check_identical_indexes(data, argument)
    columns = {name: convert_column(column, format_column_label(name, argument)) for name, column in data.items()}
    try:
        return pd.DataFrame(columns, [0] if columns and all(map(types.is_scalar, columns.values())) else None)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{argument} must be a dict of columns of one length, or of single values, but its columns "
            f"{list(columns)[:_MAX_SHOWN_NAMES]} are not: {error}"
        ) from None


def _is_records(data: object) -> TypeGuard[Sequence[Mapping[Hashable, object]]]:
    return isinstance(data, list | tuple) and len(data) > 0 and all(isinstance(row, Mapping) for row in data)


def _infer_kind(column: pd.Series) -> str:
    """Return pandas' name for the type of the observed values of `column`."""
    # `skipna` does not skip every kind of missing value, such as NaT among numbers.
    return types.infer_dtype(column.dropna() if column.dtype == object else column, skipna=True)


def _check_scalar_values(column: pd.Series, label: str) -> None:
    is_mixed = column.dtype == object and _infer_kind(column) in ("mixed", "mixed-integer", "unknown-array")
    if is_mixed and not all(map(types.is_hashable, column)):
        raise NestedValueError(
            f"{label} holds lists or dicts. Each entry of the argument must be a string or a number."
        )


def convert_column(column: ArrayLike, label: str) -> ArrayLike:
    """Return an Arrow-backed or polars `column` in a native pandas dtype, and any other value unchanged.

    `label` names the column in errors. The order of categories and the time zone are preserved.
    """
    if isinstance(column, pd.Series):
        if not isinstance(column.dtype, pd.ArrowDtype):
            return column
        return pd.Series(_convert_arrow_array(column.array.__arrow_array__(), label), column.index, name=column.name)
    if (pyarrow := nw.dependencies.get_pyarrow()) and isinstance(column, pyarrow.Array | pyarrow.ChunkedArray):
        return _convert_arrow_array(pyarrow.chunked_array(column), label)
    series = nw.from_native(column, pass_through=True, series_only=True)
    return _convert_series(series) if isinstance(series, nw.Series) else column


def _convert_arrow_array(array: pa.ChunkedArray, label: str) -> ArrayLike:
    try:
        return array.to_pandas(date_as_object=False).array
    except (NotImplementedError, ValueError) as error:
        raise ValueError(f"{label} has the Arrow type {array.type}, which cannot be read: {error}") from None


def _convert_series(series: nw.Series) -> ArrayLike:
    dtype = series.dtype
    if isinstance(dtype, nw.Enum):
        return pd.Categorical(series.to_list(), dtype.categories, ordered=True)
    if dtype == nw.Categorical:
        return pd.Categorical(series.to_list())
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        return pd.DatetimeIndex(series.to_numpy(), tz="UTC").tz_convert(dtype.time_zone).array
    if dtype.is_nested() or dtype in (nw.Int128, nw.UInt128):
        return pd.Series(series.to_list(), dtype=object).array
    return series.to_numpy()
