"""The inverse of reading a table: the model's feature matrix as a frame with the user's dtypes."""

import datetime as dt
from collections.abc import Hashable, Mapping
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from pandas.api import types

from copula_ppl._data.categories import encode_labels, strip_label
from copula_ppl._data.dates import decode_dates
from copula_ppl._data.features import ORDERED_CATEGORY, FeatureSchema
from copula_ppl._data.tables import TableLike, read_frame

type UnseenLabels = Mapping[int, Mapping[int, Hashable]]
"""By the index of a categorical column, the label of each code that is no training level."""

_INTEGER_TOLERANCE = 1e-9


def find_unseen_labels(schema: FeatureSchema, X: TableLike) -> UnseenLabels:
    """Return the labels of `X` that are no training levels, whose codes are hashes and cannot be decoded."""
    raw_schema = schema.raw_schema
    if all(levels is None for levels in raw_schema.levels):
        return {}
    frame, is_named = read_frame(X, "X")
    if is_named and (raw_schema.is_named or set(frame.columns) == set(raw_schema.names)):
        frame = frame.reindex(columns=list(raw_schema.names))
    unseen_labels = {}
    for index, (levels, (_, column)) in enumerate(zip(raw_schema.levels, frame.items(), strict=False)):
        if levels is not None:
            labels = list(map(strip_label, column.dropna().unique().tolist()))
            codes = encode_labels(labels, levels)
            unseen_labels[index] = {
                code: label for code, label in zip(codes, labels, strict=True) if code >= len(levels)
            }
    return unseen_labels


def decode_features(
    schema: FeatureSchema, features: np.ndarray, restore_missing: bool, unseen_labels: UnseenLabels
) -> pd.DataFrame | np.ndarray:
    """Return the user's columns of the model's (row, column) `features`, as an array if the user passed one.

    With `restore_missing`, a number that has a missing-value flag is NaN again. Other missing numbers stay imputed.
    """
    raw_schema = schema.raw_schema
    values = features[:, : len(raw_schema)].copy()
    if restore_missing:
        for flag_index, column_indices in enumerate(schema.flagged_indices, len(raw_schema)):
            values[np.ix_(features[:, flag_index] == 1, column_indices)] = np.nan
    columns = {
        index: _decode_column(schema, index, column, unseen_labels.get(index, {}))
        for index, column in enumerate(values.T)
    }
    frame = pd.DataFrame(columns, pd.RangeIndex(len(values)))
    if not raw_schema.is_named:
        return frame.to_numpy()
    return frame.set_axis(pd.Index(raw_schema.names, tupleize_cols=False), axis=1)


def _decode_column(
    schema: FeatureSchema, index: int, values: np.ndarray, unseen_labels: Mapping[int, Hashable]
) -> pd.Series:
    dtype = schema.dtypes[index]
    raw_schema = schema.raw_schema
    if (levels := raw_schema.levels[index]) is not None:
        codes = pd.Index([*range(len(levels)), *unseen_labels]).get_indexer(values.astype(np.int64))
        categories = pd.Index([*levels, *unseen_labels.values()], tupleize_cols=False)
        column = pd.Series(pd.Categorical.from_codes(codes, categories, ordered=dtype == ORDERED_CATEGORY))
        return column if dtype in ("category", ORDERED_CATEGORY) else column.astype(object).astype(dtype)
    if index in schema.date_indices:
        return _decode_date_column(values, dtype, schema.raw_schema.date_formats[schema.date_indices.index(index)][0])
    if index in raw_schema.duration_indices:
        return (
            pd.Series(pd.to_timedelta(values, unit="D"))
            .dt.round("us")
            .astype(dtype if dtype.startswith("timedelta") else "timedelta64[us]")
        )
    if types.is_float_dtype(dtype):
        return pd.Series(values).astype(dtype)
    rounded_values = values.round()
    is_integer = (np.abs(values - rounded_values) <= _INTEGER_TOLERANCE * (1 + np.abs(values)))[~np.isnan(values)].all()
    if types.is_bool_dtype(dtype) or (types.is_integer_dtype(dtype) and is_integer):
        try:
            column = pd.Series(rounded_values).astype(dtype)
        except ValueError, TypeError:  # A missing value, or one beyond the range of a nullable dtype.
            return pd.Series(values)
        if np.array_equal(column.to_numpy(float, na_value=np.nan), rounded_values, equal_nan=True):
            return column
    return pd.Series(values)


def _decode_date_column(days: np.ndarray, dtype: str, time_zone: str | dt.timedelta | None) -> pd.Series:
    """Return the dates of `days` in their training `dtype`, or as datetime64 if they were strings or objects."""
    column = pd.Series(decode_dates(np.nan_to_num(days))).where(~np.isnan(days))
    if dtype.startswith("period"):
        return column.dt.to_period(pd.PeriodDtype(dtype).freq)
    if dtype.startswith("datetime64"):
        column = column.dt.as_unit(dtype.removeprefix("datetime64[").rstrip("]").partition(",")[0])
    if time_zone is None:
        return column
    zone = ZoneInfo(time_zone) if isinstance(time_zone, str) else dt.timezone(time_zone)
    return column.dt.tz_localize(zone, ambiguous=np.zeros(len(days), bool), nonexistent="shift_forward")
