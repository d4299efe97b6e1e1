"""Unweighted tables that stand for a weighted one, for the steps that cannot take frequency weights.

Likelihoods use the weights themselves. The row indices here depend only on the weights, and their number is bounded.
"""

import numpy as np
import pandas as pd

from copula_ppl._data.duplicates import hash_rows
from copula_ppl._data.tables import Table

MAX_EXPANDED_ROWS = 20_000
MAX_EXPANSION_FACTOR = 5
"""An expanded table has at most this many rows, or this multiple of the weighted table's rows if that is more."""

_MIN_IDENTIFIED_FRACTION = 0.5
"""Features identify rows if over this fraction of the repeated rows share their features with no other row."""


def get_expansion_limit(row_count: int) -> int:
    """Return the largest total weight of `row_count` rows that is expanded without subsampling."""
    return max(MAX_EXPANDED_ROWS, MAX_EXPANSION_FACTOR * row_count)


def is_expandable(table: Table) -> bool:
    """Return whether an expanded table has a row for each observation of `table`."""
    return bool(table.frequencies.sum() <= get_expansion_limit(len(table)))


def expand_row_indices(table: Table) -> np.ndarray:
    """Return every row's index in order, and then those of its further copies in random order.

    Beyond the expansion limit, the copies are in proportion to the weights, rounded up so that no row is lost.
    """
    weights = table.frequencies
    copy_counts = np.ceil(weights * min(get_expansion_limit(len(table)) / weights.sum(), 1)).astype(int)
    row_indices = np.arange(len(table))
    return np.r_[row_indices, np.random.default_rng(0).permutation(np.repeat(row_indices, copy_counts - 1))]


def resample_row_indices(table: Table, max_row_count: int | None = None) -> np.ndarray:
    """Return the row index of each observation in random order, or all rows in order if `table` has no weights.

    Beyond `max_row_count`, by default the expansion limit, they are a systematic sample of the observations.
    """
    if table.weights is None:
        return np.arange(len(table))
    rng = np.random.default_rng(0)
    order = rng.permutation(len(table))  # A periodic pattern of weights would bias a systematic sample.
    cumulative_weights = np.cumsum(table.weights[order])
    sample_size = int(min(cumulative_weights[-1], max_row_count or get_expansion_limit(len(table))))
    positions = (np.arange(sample_size) + 0.5) * (cumulative_weights[-1] / sample_size)
    return rng.permutation(order[np.searchsorted(cumulative_weights, positions)])


def find_identifying_patterns(X: Table) -> np.ndarray | None:
    """Return a (row,) code of each distinct feature vector if those identify the rows of weight above 1, else None.

    In a contingency table they do not, and a random split of the observations is a valid validation. If they do, a
    flexible model could memorise a row from its copies, so a validation must keep each pattern in one fold.
    """
    patterns = pd.factorize(hash_rows(X.values))[0]
    identified_mask = np.bincount(patterns)[patterns[X.frequencies > 1]] == 1
    return patterns if identified_mask.sum() > _MIN_IDENTIFIED_FRACTION * len(identified_mask) else None
