"""Rows are paired by position. This module rejects pandas indexes that suggest another pairing."""

from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np
import pandas as pd


def check_index_alignment(prediction_index: pd.Index | None = None, /, **tables: object) -> None:
    """Raise a ValueError if two of `tables` could be paired by their index labels as well as by position.

    Parameters
    ----------
    prediction_index
        The index of the `X` of `predict_dist`, if `tables` are arguments of that distribution.
    tables
        The arguments by name. Only pandas frames and Series, also inside a dict, have an index. Tables of different
        lengths are not compared, since their readers report that.
    """
    indexes = {} if prediction_index is None else {"the X of predict_dist": prediction_index}
    for argument, table in tables.items():
        for name, index in _iterate_indexes(table, argument):
            if not any(index.equals(other_index) for other_index in indexes.values()):
                indexes[name] = index
    for (first_name, first_index), (second_name, second_index) in combinations(indexes.items(), 2):
        if len(first_index) == len(second_index) and (conflict := _describe_conflict(first_index, second_index)):
            raise ValueError(
                f"The index of {second_name} and the index of {first_name} {conflict}, so the pairing of their rows is "
                "ambiguous. To pair them by label, select the same rows of both with .loc. To pair them by position, "
                "call .reset_index(drop=True) on both."
            )


def check_identical_indexes(columns: Mapping[object, object], argument: str) -> None:
    """Raise a ValueError if pandas would realign the Series among `columns` when it builds a frame."""
    indexes = list(_iterate_indexes(columns, argument))
    for name, index in indexes[1:]:
        first_name, first_index = indexes[0]
        if not index.equals(first_index):
            raise ValueError(
                f"The index of {name} differs from the index of {first_name}, so the pairing of their rows is "
                f"ambiguous. To pair them by label, pass pd.DataFrame({argument}). To pair them by position, call "
                ".reset_index(drop=True) on each Series."
            )


def get_row_index(table: object) -> pd.Index | None:
    """Return the index of a pandas frame, a Series or a dict of Series, and None for any other table."""
    return next((index for _, index in _iterate_indexes(table, "")), None)


def _iterate_indexes(table: object, argument: str) -> Iterator[tuple[str, pd.Index]]:
    if isinstance(table, pd.DataFrame | pd.Series):
        yield argument, table.index
    elif isinstance(table, Mapping):
        for name, column in table.items():
            if isinstance(column, pd.Series):
                yield f"{argument}[{name!r}]", column.index


def _describe_conflict(first_index: pd.Index, second_index: pd.Index) -> str | None:
    """Return how two indexes of one length contradict a pairing by position, or None if they do not."""
    codes = pd.factorize(first_index.to_flat_index().append(second_index.to_flat_index()))[0]
    first_codes, second_codes = np.split(codes, 2)
    if np.array_equal(first_codes, second_codes):
        return None
    if np.array_equal(np.sort(first_codes), np.sort(second_codes)):
        row_index = (first_codes != second_codes).argmax()
        return f"have the same labels in different orders (first in row {row_index})"
    if not all(map(_is_sorted_selection, (first_index, second_index))):
        return None
    second_row_indices = pd.Index(second_codes).get_indexer(first_codes)
    signs = np.trim_zeros(np.sign(second_row_indices - np.arange(len(first_index)))[second_row_indices >= 0], "f")
    # A lag or a reset moves the shared labels in one direction. Dropping different rows from each table also moves
    # them back.
    return "omit different labels, as after separate calls of dropna" if len(np.unique(signs)) > 1 else None


def _is_sorted_selection(index: pd.Index) -> bool:
    """Return whether `index` is strictly increasing, and is not the default index."""
    return bool(index.is_monotonic_increasing and index.is_unique and not index.equals(pd.RangeIndex(len(index))))
