"""The block length of the bootstrap of a graph, from the autocorrelation of its rows."""

import numpy as np

MIN_BLOCK_COUNT = 8
"""Fewer blocks would add more noise to a standard error than they remove bias."""

_MAX_VARIANCE_BIAS = 0.03
"""The fraction of the variance that the covariances between neighbouring blocks may hold."""

_MIN_Z_STATISTIC = 2.5
"""The standard errors by which the autocorrelations at the first two lags must exceed zero."""

_PAIR_COUNTS = (1, 4, 32)
"""The pairs of the most autocorrelated tasks that are pooled: few detect some persistent tasks, and many weak ones."""


def choose_block_count(scores: np.ndarray, node_precisions: np.ndarray, node_labels: np.ndarray) -> int:
    """Return the number of blocks for the partial correlations of the consecutive (row, task) `scores`.

    Independent rows get blocks of `n^(1/3)` rows. Blocks of `b` rows miss the fraction `mean_lag / b` of a variance,
    where `mean_lag` is the mean absolute lag under the autocorrelation function, so dependent rows get longer ones.
    Each row's fitted precision is `node_precisions[node_labels]`.
    """
    row_count = len(scores)
    max_block_count = int(np.ceil(row_count ** (2 / 3)))
    if max_block_count <= MIN_BLOCK_COUNT:
        return max_block_count
    residuals = np.empty_like(scores)
    for node, precision in enumerate(node_precisions):
        residuals[node_labels == node] = scores[node_labels == node] @ precision
    order = np.argsort(-np.abs(_compute_autocorrelations(residuals)[1]))[: max(_PAIR_COUNTS) + 1]
    first_indices, second_indices = order[:-1], order[1:]
    # A row's influence on a partial correlation is its product of residuals, less a multiple of their squares.
    covariances, first_variances, second_variances = (
        node_precisions[:, row_indices, column_indices][node_labels]
        for row_indices, column_indices in (
            (first_indices, second_indices),
            (first_indices,) * 2,
            (second_indices,) * 2,
        )
    )
    scaled_squares = (
        residuals[:, first_indices] ** 2 / first_variances + residuals[:, second_indices] ** 2 / second_variances
    )
    autocorrelations = _compute_autocorrelations(
        residuals[:, first_indices] * residuals[:, second_indices] - covariances * scaled_squares / 2
    )
    mean_lag = max(_estimate_mean_lag(autocorrelations[:, :pair_count]) for pair_count in _PAIR_COUNTS)
    return int(np.clip(row_count * _MAX_VARIANCE_BIAS / max(mean_lag, 1e-9), MIN_BLOCK_COUNT, max_block_count))


def _compute_autocorrelations(values: np.ndarray) -> np.ndarray:
    """Return the (lag, column) autocorrelations of (row, column) `values`."""
    spectrum = np.abs(np.fft.rfft(values - values.mean(0), 2 * len(values), axis=0)) ** 2
    covariances = np.fft.irfft(spectrum, axis=0)[: len(values)]
    return covariances / (covariances[0] + 1e-300)


def _estimate_mean_lag(autocorrelations: np.ndarray) -> float:
    """Return the mean absolute lag under the mean of (lag, column) `autocorrelations`, while that exceeds its noise."""
    row_count, column_count = autocorrelations.shape
    mean_autocorrelations = autocorrelations[1:].mean(1)
    standard_error = np.sqrt(2 / (row_count * column_count))  # That of a sum over two lags, for independent rows.
    if mean_autocorrelations[:2].sum() < _MIN_Z_STATISTIC * standard_error:
        return 0.0
    mean_autocorrelations = mean_autocorrelations[
        : np.argmax(np.r_[mean_autocorrelations[:-1] + mean_autocorrelations[1:], 0] < 2 * standard_error)
    ]
    return float(
        2 * np.arange(1, len(mean_autocorrelations) + 1) @ mean_autocorrelations / (1 + 2 * mean_autocorrelations.sum())
    )
