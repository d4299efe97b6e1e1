"""Quantiles for constants that a saved model keeps, which must not reveal the value of one row."""

import numpy as np
from numpy.typing import ArrayLike

_ORDER_STATISTIC_COUNT = 4


def compute_smoothed_quantiles(values: np.ndarray, levels: ArrayLike) -> np.ndarray:
    """Return quantiles of the (row,) `values`, each the mean of the four order statistics around its level."""
    count = min(_ORDER_STATISTIC_COUNT, len(values))
    window_means = np.lib.stride_tricks.sliding_window_view(np.sort(values), count).mean(1)
    positions = np.asarray(levels) * (len(values) - 1) - (count - 1) / 2
    return np.interp(positions, np.arange(len(window_means)), window_means)
