"""Second moments of normal scores, and conversions between moments, correlations and precisions.

Scores are (copy, row, task) throughout: imputed copies of the same rows, whose products are averaged.
"""

import numpy as np
from scipy.special import ndtri

from copula_ppl._numerics.linear_algebra import invert_positive_definite, scale_to_unit_diagonal
from copula_ppl._runtime.executor import get_executor

RIDGE_GRID = (0.0, 1e-4, 1e-3, 0.003, 0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 0.9, 1.0)
"""The ridge grid. It is roughly geometric near zero, where the likelihood of correlated tasks is most sensitive."""

_OUTLIER_PROBABILITY = 0.01
"""A score is an outlier beyond the value that a task's largest score exceeds with this probability."""

_MIN_OUTLIER_THRESHOLD = 3.0
"""The threshold for few rows, so that ordinary scores of a small sample are not scaled down."""

_NORMAL_MEDIAN_DEVIATION = 0.6745
"""The median of `|Z|` for a standard normal `Z`."""

_MIN_EIGENVALUE = 1e-6
"""The smallest eigenvalue of an estimated correlation matrix, so that tasks may be exact copies."""


def limit_scores(scores: np.ndarray) -> np.ndarray:
    """Scale down each row that has an outlier, so that no single row determines a correlation."""
    return scores / _compute_outlier_scale(scores)


def limit_intervals(lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Apply `limit_scores` to (row, task) intervals, each represented by its point nearest to zero."""
    outlier_scale = _compute_outlier_scale(np.clip(0.0, lower, upper)[None])[0]
    return lower / outlier_scale, upper / outlier_scale


def _compute_outlier_scale(scores: np.ndarray) -> np.ndarray:
    robust_std = np.maximum(np.median(np.abs(scores), axis=(0, 1)) / _NORMAL_MEDIAN_DEVIATION, 1.0)
    threshold = max(-ndtri(_OUTLIER_PROBABILITY / scores.shape[1]), _MIN_OUTLIER_THRESHOLD)
    return np.maximum(np.abs(scores / robust_std).max(-1, keepdims=True) / threshold, 1.0)


def sum_outer_products(scores: np.ndarray, weights: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
    """Return the weighted sum of `z z'` over all rows, or over the indices `rows`, averaged over the copies."""
    rows = np.flatnonzero(weights) if rows is None else rows
    weighted_scores = scores.take(rows, 1) * np.sqrt(weights[rows] / len(scores))[:, None]
    weighted_scores = weighted_scores.reshape(-1, scores.shape[-1])
    return weighted_scores.T @ weighted_scores


def compute_second_moment(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean of `z z'` over rows and copies, (task, task), or zeros if all `weights` are zero."""
    [total] = get_executor().sum_rows(
        lambda rows: [sum_outer_products(scores[:, rows], weights[rows])], len(weights), "the moment"
    )
    return total / (weights.sum() or 1.0)


def match_second_moment(scores: np.ndarray, weights: np.ndarray, moment: np.ndarray) -> np.ndarray:
    """Return a linear transform of `scores` that has the second moment `moment`, if they are of full rank."""
    sample_moment = compute_second_moment(scores, weights) + _MIN_EIGENVALUE**2 * np.eye(len(moment))
    sample_factor = np.linalg.cholesky(sample_moment, upper=True)
    return scores @ np.linalg.solve(sample_factor, np.linalg.cholesky(moment, upper=True))


def convert_to_correlation(moment: np.ndarray, ridge: float | np.ndarray = 0.0) -> np.ndarray:
    """Return the positive definite correlation of a second `moment`, shrunk by the fraction `ridge` to the identity."""
    shrinkage = np.maximum(ridge, _MIN_EIGENVALUE)
    return (1 - shrinkage) * scale_to_unit_diagonal(moment) + shrinkage * np.eye(moment.shape[-1])


def enforce_min_eigenvalue(precision: np.ndarray, floor: float) -> np.ndarray:
    """Add to the diagonal of each matrix until its smallest eigenvalue is `floor`. Off-diagonal zeros remain."""
    identity = np.eye(precision.shape[-1])
    try:
        np.linalg.cholesky(precision - floor * identity)  # Much cheaper than eigenvalues, and usually sufficient.
    except np.linalg.LinAlgError:
        return precision + np.maximum(floor - np.linalg.eigvalsh(precision)[..., :1, None], 0.0) * identity
    return precision


def rescale_to_unit_variance(precision: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the precision rescaled to unit variances, and its inverse, the correlation.

    It is `standardise_precision` in NumPy, because a fit uses many shapes and JAX would compile for each.
    """
    covariance = invert_positive_definite(precision)
    std = np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1))
    scale = std[..., :, None] * std[..., None, :]
    return np.multiply(precision, scale, out=scale), scale_to_unit_diagonal(covariance)


def compute_mean_log_density(precision: np.ndarray, moment: np.ndarray) -> np.ndarray:
    """Return the mean log density, under a Gaussian copula, of scores with the second moment `moment`."""
    difference = precision - np.eye(precision.shape[-1])
    return (np.linalg.slogdet(precision)[1] - (difference * moment).sum((-2, -1))) / 2
