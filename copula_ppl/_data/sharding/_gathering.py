"""The concatenation of the processes' frames."""

from collections.abc import Sequence

import pandas as pd
from pandas.api import types

from copula_ppl._data.tables import UnnamedFrame, format_column_label
from copula_ppl._runtime.collectives import ProcessGroup
from copula_ppl.storage import decode_plain_value, encode_plain_value


def gather_frame(group: ProcessGroup, frame: pd.DataFrame, argument: str) -> pd.DataFrame:
    """Return the rows of every process's `frame` in process order, with the columns in the first process's order.

    It raises a ValueError in every process if their columns differ in name or in type.
    """
    columns = [_remove_unused_categories(column).reset_index(drop=True) for _, column in frame.items()]
    shard = isinstance(frame, UnnamedFrame), len(frame), dict(zip(frame.columns.tolist(), columns, strict=True))
    shards = map(decode_plain_value, group.gather_arrays(f"gathering {argument}", encode_plain_value(shard, argument)))
    unnamed_flags, row_counts, columns_by_name = zip(*shards, strict=True)
    names = list(columns_by_name[0])
    for process, is_unnamed, process_columns in zip(group.processes, unnamed_flags, columns_by_name, strict=True):
        if is_unnamed != unnamed_flags[0] or set(process_columns) != set(names):
            raise ValueError(
                f"With sharded=True, {argument} must have the same columns in every process, but it is "
                f"{_describe_columns(names, unnamed_flags[0])} in process {group.processes[0]} and "
                f"{_describe_columns(list(process_columns), is_unnamed)} in process {process}."
            )
    result = pd.DataFrame(
        {
            index: _concatenate_columns([shard[name] for shard in columns_by_name], format_column_label(name, argument))
            for index, name in enumerate(names)
        },
        pd.RangeIndex(sum(row_counts)),
    ).set_axis(pd.Index(names, tupleize_cols=False), axis=1)
    return UnnamedFrame(result) if unnamed_flags[0] else result


def _describe_columns(names: list, is_unnamed: bool) -> str:
    return f"an array of {len(names)} columns" if is_unnamed else f"a frame with {names}"


def _remove_unused_categories(column: pd.Series) -> pd.Series:
    """Return `column` without unused categories if they outnumber its rows, as those of an identifier do."""
    is_unordered = isinstance(column.dtype, pd.CategoricalDtype) and not column.cat.ordered
    return column.cat.remove_unused_categories() if is_unordered and len(column.cat.categories) > 2**16 else column


def _concatenate_columns(columns: Sequence[pd.Series], label: str) -> pd.Series:
    """Return the concatenation of `columns`. One without an observed value takes the type of the others."""
    observed_columns = [column for column in columns if column.notna().any()] or [columns[0]]
    kinds = list(dict.fromkeys(map(_describe_type, observed_columns)))
    if len(kinds) > 1:
        raise ValueError(
            f"{label} holds {kinds[0]} in one process and {kinds[1]} in another. Give it one dtype in all."
        )
    template = observed_columns[0]
    if isinstance(template.dtype, pd.CategoricalDtype):
        template = template.cat.set_categories(
            _merge_categories([column.cat.categories for column in observed_columns])
        )
        columns = [pd.Series(pd.Categorical(column.astype(object), dtype=template.dtype)) for column in columns]
    else:
        columns = [column if column.notna().any() else template[:0].reindex(column.index) for column in columns]
    result = pd.concat(columns, ignore_index=True)
    return result.infer_objects() if template.dtype != object else result


def _merge_categories(indexes: Sequence[pd.Index]) -> pd.Index:
    """Return the union of `indexes`: sorted if each is, as `astype("category")` sorts, else by first appearance."""
    union = indexes[0].append(list(indexes[1:])).unique()
    is_sorted = all(index.is_monotonic_increasing and index.dtype == union.dtype for index in indexes)
    return union.sort_values() if is_sorted else union


def _describe_type(column: pd.Series) -> str:
    """Return the description of the type of `column` on which the processes must agree."""
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return f"the ordered categories {dtype.categories.tolist()}" if dtype.ordered else "unordered categories"
    if isinstance(dtype, pd.DatetimeTZDtype):
        return f"times in {dtype.tz}"
    if isinstance(dtype, pd.PeriodDtype):
        return str(dtype)
    if dtype.kind in "mM":
        return "durations" if dtype.kind == "m" else "dates"
    return "numbers" if types.is_numeric_dtype(column.dropna().infer_objects()) else "strings or objects"
