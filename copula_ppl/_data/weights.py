"""Frequency weights: a row of weight `w` stands for `w` independent observations with the same values."""

import numpy as np

from copula_ppl._data.tables import Table, TableLike, UnnamedFrame, encode_numbers, read_frame

MAX_TOTAL_WEIGHT = 1e12
"""Beyond this, the float64 rounding error of a log likelihood approaches the differences that inference needs."""


def read_weights(sample_weight: TableLike | None, row_count: int) -> np.ndarray | None:
    """Return the (row,) non-negative integer weights as float64, or None if all are one."""
    if sample_weight is None:
        return None
    if np.isscalar(sample_weight):
        sample_weight = np.full(row_count, sample_weight)
    frame = read_frame(sample_weight, "sample_weight")[0]
    if frame.shape != (row_count, 1):
        raise ValueError(f"sample_weight must have one count for each of the {row_count} rows, got {frame.shape}.")
    weights = encode_numbers(frame.iloc[:, 0], "sample_weight")
    if (invalid_mask := ~(np.isfinite(weights) & (weights >= 0) & (weights == np.floor(weights)))).any():
        index = invalid_mask.argmax()
        raise ValueError(
            f"sample_weight must hold non-negative integers, but is {weights[index]:g} in row {index}. A weight is the "
            "number of independent observations that its row stands for, and not a survey or precision weight."
        )
    if not weights.any():
        raise ValueError("sample_weight is zero in every row. At least one weight must be non-zero.")
    if weights.sum() > MAX_TOTAL_WEIGHT:
        raise ValueError(f"sample_weight sums to {weights.sum():g}, but must sum to at most {MAX_TOTAL_WEIGHT:g}.")
    return None if (weights == 1).all() else weights.copy()


def select_table_rows(data: TableLike | None, row_mask: np.ndarray, argument: str) -> TableLike | None:
    """Return the rows of the user's table `data` in `row_mask`, before their values are validated."""
    if data is None or np.isscalar(data):
        return data
    frame, is_named = read_frame(data, argument)
    if len(frame) != len(row_mask):
        raise ValueError(f"{argument} has {len(frame)} rows, but sample_weight has {len(row_mask)}.")
    return frame[row_mask] if is_named else UnnamedFrame(frame[row_mask])


def drop_zero_weight_rows(tables: dict[str, TableLike | None]) -> dict[str, TableLike | None]:
    """Return the arguments of `fit`, by name, without the rows whose `sample_weight` is zero."""
    if tables["sample_weight"] is None or tables["Y"] is None:
        return tables
    weights = read_weights(tables["sample_weight"], len(read_frame(tables["Y"], "Y")[0]))
    if weights is None or weights.all():
        return tables
    return {argument: select_table_rows(data, weights > 0, argument) for argument, data in tables.items()}


def split_weights(table: Table, folds: np.ndarray) -> np.ndarray:
    """Return the (fold, row) observations that each fold holds out. A row's own entry of `folds` gets the first.

    The observations of a row are independent, so they are divided among the folds, unless they belong to a group.
    """
    fold_indices = np.unique(folds, return_inverse=True)[1]
    fold_count = fold_indices.max() + 1
    ranks = (np.arange(fold_count)[:, None] - fold_indices) % fold_count
    return (
        np.ceil((table.frequencies - ranks) / fold_count) if table.groups is None else table.frequencies * (ranks == 0)
    )
