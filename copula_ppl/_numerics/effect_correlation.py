"""The correlation of a factor's effects across tasks, as a low-rank matrix plus a diagonal, from moments."""

import numpy as np
from scipy import linalg, sparse

MAX_RANK = 8
"""The most factors. Inference takes time quadratic in their number, and they represent any matrix of 9 tasks."""

_MIN_UNIQUE_VARIANCE = 0.02
"""Keeps each task's effects from being a function of the others'."""

_MIN_FACTOR_VARIANCE = 0.05
"""A factor that explains less, summed over the tasks, changes no correlation by more than half of this."""

_MIN_LEVEL_COUNT = 5
_ITERATION_COUNT = 10


def estimate_loadings(
    codes: np.ndarray, contributions: np.ndarray, exposures: np.ndarray, max_rank: int = MAX_RANK
) -> np.ndarray:
    """Return the (task, factor) loadings of the effects' correlation. There are no factors unless it is significant.

    Only products of different rows of a level are used, so correlated noise within a row does not bias it.

    Parameters
    ----------
    codes
        Each row's level.
    contributions, exposures
        (row, task), and zero at a missing value. A contribution's mean is its exposure times the level's effect, in
        units of an initial estimate of the effects' standard deviation.
    """
    task_count = contributions.shape[1]
    level_indices = np.unique(codes, return_inverse=True)[1]
    if task_count < 2 or level_indices.max() + 1 < _MIN_LEVEL_COUNT:
        return np.zeros((task_count, 0))
    membership = sparse.csr_array((np.ones(len(codes)), (level_indices, np.arange(len(codes)))))
    level_totals = membership @ contributions
    total_exposures = membership @ exposures
    pair_weights = np.maximum(total_exposures.T @ total_exposures - exposures.T @ exposures, 1e-12)
    covariance = (level_totals.T @ level_totals - contributions.T @ contributions) / pair_weights
    stds = np.sqrt(np.maximum(np.diag(covariance), 0.5))
    correlation = np.clip(covariance / np.outer(stds, stds), -1, 1)
    # The sampling variance under independence, from the levels that both tasks have.
    presence_indicators = (total_exposures != 0).astype(float)
    squared_totals = (level_totals / stds) ** 2
    shared_counts = presence_indicators.T @ presence_indicators
    square_sums = squared_totals.T @ presence_indicators
    error_variance = square_sums * square_sums.T / np.maximum(shared_counts, 1) / pair_weights**2 + 1e-12
    pair_mask = ~np.eye(task_count, dtype=bool) & (shared_counts >= _MIN_LEVEL_COUNT) & (error_variance < 1)
    if not pair_mask.any():
        return np.zeros((task_count, 0))
    return _factorize_correlation(_shrink_correlation(correlation, error_variance, pair_mask), max_rank)


def _shrink_correlation(correlation: np.ndarray, error_variance: np.ndarray, pair_mask: np.ndarray) -> np.ndarray:
    """Return the off-diagonal empirical Bayes estimates, if the pairs are significant together or singly."""
    pair_count = pair_mask.sum() / 2
    precisions = 1 / error_variance[pair_mask]
    mean_z_squared = np.mean(correlation[pair_mask] ** 2 * precisions)
    is_significant = mean_z_squared > 1 + 2 * np.sqrt(2 / pair_count)
    common_signal_variance = is_significant * (mean_z_squared - 1) / precisions.mean()
    signal_variance = np.maximum(correlation**2 - error_variance * (4 + 3 * np.log(pair_count)), common_signal_variance)
    return pair_mask * correlation * signal_variance / (signal_variance + error_variance)


def _factorize_correlation(off_diagonal: np.ndarray, max_rank: int) -> np.ndarray:
    """Return loadings whose outer product approximates `off_diagonal`, by iterated principal axes."""
    task_count = len(off_diagonal)
    rank = min(task_count - 1, max_rank)
    # This start is exact at full rank.
    communalities = np.full(task_count, -linalg.eigvalsh(off_diagonal)[0])
    for _ in range(_ITERATION_COUNT):
        variances, axes = linalg.eigh(
            off_diagonal + np.diag(communalities), subset_by_index=(task_count - rank, task_count - 1)
        )
        loadings = (axes * np.sqrt(np.maximum(variances, 0)))[:, variances > _MIN_FACTOR_VARIANCE]
        communalities = np.minimum((loadings**2).sum(1), 1 - _MIN_UNIQUE_VARIANCE)
    return loadings[:, ::-1] * np.sqrt(communalities / np.maximum((loadings**2).sum(1), 1e-300))[:, None]
