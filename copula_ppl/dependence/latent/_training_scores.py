"""The training scores of stage 2, which may be intervals, and the effect of groups on them.

Groups of copies count as one row, and other groups lower the effective sample size.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import ndtr

from copula_ppl._data.duplicates import find_original_rows, hash_rows, merge_groups
from copula_ppl._data.tables import Table, TableLike, TableSchema, read_frame, read_table
from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl._numerics.truncated_normal import compute_truncated_moments

MAX_WITHIN_GROUP_VARIANCE = 0.05
"""Groups whose scores vary by less than this fraction of the total variance are groups of copies. Beyond its first
row, such a group adds at most a tenth of a row's information about a correlation."""

MIN_COLLAPSED_ROWS = 20
"""Fewer groups are not reduced to one row each, unless they are small: they are sites or periods with an offset."""

_INTERVAL_CODE_COUNT = 8
_MAX_TASK_PAIRS = 32

_INFINITY_SENTINEL = 1e300
"""Represents infinity while a table is read, because the reader requires finite values."""


def read_intervals(Z: TableLike, upper: TableLike | None) -> tuple[Table, np.ndarray | None]:
    """Return the lower bounds, and the upper bounds or None if every score is exact. NaN becomes an infinite bound."""
    scores = read_table(Z if upper is None else _replace_infinities(Z, "Z"), "Z", allow_missing=True)
    columns = scores.columns
    if not len(columns):
        raise ValueError("Z has no columns.")
    for name, levels in zip(columns.names, columns.levels, strict=True):
        if levels is not None and not isinstance(Z, Table):
            raise ValueError(f"Column {name!r} of Z must hold normal scores, but is categorical.")
    lower_bounds = scores.values
    if upper is None:
        upper_bounds = lower_bounds
    else:
        upper_bounds = columns.read(_replace_infinities(upper, "upper"), "upper", allow_missing=True).values
    if upper_bounds.shape != lower_bounds.shape:
        raise ValueError(f"upper has the shape {upper_bounds.shape}, but Z has {lower_bounds.shape}.")
    if (np.abs(lower_bounds) < _INFINITY_SENTINEL).all() and np.array_equal(lower_bounds, upper_bounds):
        return scores, None
    lower_bounds = np.where(lower_bounds > -_INFINITY_SENTINEL, lower_bounds, -np.inf)
    upper_bounds = np.where(upper_bounds < _INFINITY_SENTINEL, upper_bounds, np.inf)
    infinite_mask = (lower_bounds >= _INFINITY_SENTINEL) | (upper_bounds <= -_INFINITY_SENTINEL)
    _check_entries(infinite_mask, columns, "is not finite")
    _check_entries(lower_bounds > upper_bounds, columns, "is above upper")
    return Table(lower_bounds, columns), upper_bounds


def _replace_infinities(data: TableLike, argument: str) -> TableLike:
    if isinstance(data, Table):
        return data
    frame, has_names = read_frame(data, argument)
    frame = frame.replace([-np.inf, np.inf], [-_INFINITY_SENTINEL, _INFINITY_SENTINEL])
    return frame if has_names else frame.to_numpy()


def _check_entries(invalid_mask: np.ndarray, columns: TableSchema, problem: str) -> None:
    if invalid_mask.any():
        row, task = np.argwhere(invalid_mask)[0]
        raise ValueError(f"Column {columns.names[task]!r} of Z {problem}, in row {row}.")


def find_duplicate_groups(
    features: np.ndarray, columns: TableSchema, lower: np.ndarray, upper: np.ndarray | None
) -> np.ndarray | None:
    """Return a group code for each row that its copies share, or None if there are no copies.

    `features` has NaN for missing values, because imputed ones depend on a row's ID. `upper` is None for exact scores.
    """
    label_indices = [index for index, levels in enumerate(columns.levels) if levels is not None]
    if upper is None:
        return merge_groups(None, find_original_rows(features, lower, label_indices))
    # The bounds of a discrete output look continuous, although rows with equal features share them by chance.
    interval_codes = np.floor((ndtr(lower) + ndtr(upper)) / 2 * _INTERVAL_CODE_COUNT)
    original_row_indices = find_original_rows(features, np.where(lower == upper, lower, interval_codes), label_indices)
    hashes = hash_rows(lower, upper)
    return merge_groups(
        None, np.where(hashes == hashes[original_row_indices], original_row_indices, np.arange(len(lower)))
    )


def collapse_duplicate_groups[Upper: (np.ndarray, np.ndarray | None)](
    X: Table, Z: Table, upper: Upper
) -> tuple[Table, Table, Upper, np.ndarray]:
    """If the groups of `X` consist of copies, return the first row of each without groups; otherwise all rows.

    The results are the three arguments at those rows, and the rows' indices. The decision is one for all groups:
    discrete outputs agree within some groups by chance, and collapsing only those would bias the fit.
    """
    all_row_indices = np.arange(len(X))
    if X.groups is None:
        return X, Z, upper, all_row_indices
    groups = pd.factorize(X.groups)[0]
    first_row_indices = np.unique(groups, return_index=True)[1]
    if len(first_row_indices) == len(X):
        return replace(X, groups=None), Z, upper, all_row_indices
    if len(first_row_indices) < min(MIN_COLLAPSED_ROWS, len(X) / len(first_row_indices)):
        return X, Z, upper, all_row_indices
    scores = _compute_expected_scores(Z.values, upper)
    within_variance = ((scores - scores[first_row_indices[groups]]) ** 2).sum(0) / (
        2 * (len(X) - len(first_row_indices))
    )
    if (within_variance > MAX_WITHIN_GROUP_VARIANCE * scores.var(0) + 1e-12).any():
        return X, Z, upper, all_row_indices
    X = replace(X.take(first_row_indices), groups=None)
    return X, Z.take(first_row_indices), upper if upper is None else upper[first_row_indices], first_row_indices


def estimate_design_effect(folds: FoldAssignment, lower: np.ndarray, upper: np.ndarray | None = None) -> float:
    """Return the factor by which groups inflate the variance of the correlations of (row, task) scores."""
    if folds.groups is None or lower.shape[1] == 1:
        return 1.0
    # A normal score beyond 4 is an outlier, which would dominate a variance of products.
    scores = np.clip(_compute_expected_scores(lower, upper)[:, : _MAX_TASK_PAIRS + 1], -4, 4)
    scores /= np.sqrt((scores**2).mean(0) + 1e-100)
    products = scores[:, 1:] * scores[:, :-1]
    influences = products - products.mean(0) * (scores[:, 1:] ** 2 + scores[:, :-1] ** 2) / 2
    return folds.estimate_design_effect(influences)


def _compute_expected_scores(lower: np.ndarray, upper: np.ndarray | None) -> np.ndarray:
    """Return the mean of a standard normal score in each interval, which is zero for a missing value."""
    scores = lower.copy()
    if upper is not None:
        interval_mask = lower < upper
        scores[interval_mask] = np.nan_to_num(compute_truncated_moments(lower[interval_mask], upper[interval_mask])[0])
    return scores
