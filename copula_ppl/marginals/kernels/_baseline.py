"""A fast cross-fitted regression: extremely randomised trees, blended with a ridge regression.

It serves the decisions that precede a Gaussian process. The stack also uses its two parts at full size.
"""

import numpy as np
from scipy.optimize import nnls

from copula_ppl._numerics.cross_validation import compute_effective_sample_fraction
from copula_ppl.marginals.kernels._forest import fit_forest, get_screening_tree_count

_BASELINE_LEAF_ROWS = 3

_PRIOR_ROW_COUNT = 30
"""The rows that a task needs for its blend weights to depart halfway from the common ones."""

_COMMON_WEIGHT_VALUE_COUNT = 400_000
_MIN_ROWS_PER_TASK = 10
"""The common weights use a sample of about this many values, with enough rows to estimate the tasks' covariance."""

_MAX_BLEND_ROWS = 20_000
_COVARIANCE_SHRINKAGE = 0.02
"""The fraction by which the diagonal of the tasks' error covariance is inflated, so that it is well conditioned."""


def blend_predictions(predictions: np.ndarray, Y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the best convex combination of (row, task, learner) `predictions`, and its (task, learner) weights.

    Tasks with similar weights have correlated errors, which the copula can use. So each task's weights are shrunk
    toward the common ones that best predict the tasks jointly. The first learner must be the linear one.
    """
    learner_count = predictions.shape[-1]
    observed_mask = ~np.isnan(Y)
    errors = np.where(observed_mask[..., None], Y[..., None] - predictions, 0)[:: -(-len(Y) // _MAX_BLEND_ROWS)]
    common_weights = np.full(learner_count, 1 / learner_count)
    # With serially correlated rows, new rows tend to lie outside the training data, where a linear fit is safest.
    effective_fraction = compute_effective_sample_fraction(errors @ common_weights)
    linear_weights = np.eye(learner_count)[0]
    linear_prior_rows = 1 + _PRIOR_ROW_COUNT * Y.shape[1] * (1 / effective_fraction - 1)
    stride = max(len(errors) // max(_COMMON_WEIGHT_VALUE_COUNT // Y.shape[1], _MIN_ROWS_PER_TASK * Y.shape[1]), 1)
    sample = errors[::stride]
    for _ in range(3):  # Iterated generalised least squares.
        scatter_matrix = (sample @ common_weights).T @ (sample @ common_weights)
        scatter_matrix += np.diag(_COVARIANCE_SHRINKAGE * scatter_matrix.diagonal() + 1e-300)
        whitened_errors = (np.linalg.inv(np.linalg.cholesky(scatter_matrix)) @ sample).reshape(-1, learner_count)
        common_weights = _solve_simplex_least_squares(whitened_errors, linear_weights, linear_prior_rows / stride)
    weights = [
        _solve_simplex_least_squares(
            task_errors[task_errors.any(1)], common_weights, _PRIOR_ROW_COUNT / effective_fraction
        )
        for task_errors in errors.swapaxes(0, 1)
    ]
    return (predictions * weights).sum(-1), np.array(weights)


def _solve_simplex_least_squares(errors: np.ndarray, prior_weights: np.ndarray, prior_row_count: float) -> np.ndarray:
    """Return the convex weights that minimise the squared (row, learner) `errors`, shrunk toward `prior_weights`."""
    error_scale = np.sqrt(np.mean((errors @ prior_weights) ** 2)) + 1e-300 if len(errors) else 1.0
    # The last row is a penalty that makes the weights sum to one.
    penalty_rows = np.vstack([prior_row_count**0.5 * np.eye(len(prior_weights)), np.full(len(prior_weights), 1e4)])
    targets = np.r_[np.zeros(len(errors)), penalty_rows @ prior_weights]
    weights = nnls(np.vstack([errors / error_scale, penalty_rows]), targets)[0]
    return weights / weights.sum()


def predict_baseline(
    X: np.ndarray, Y: np.ndarray, linear_predictions: np.ndarray, folds: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return held-out predictions of (row, task) `Y`: the held-out `linear_predictions` blended with a small forest."""
    filled_targets = np.where(np.isnan(Y), linear_predictions, Y)
    forest_predictions = fit_forest(
        X, filled_targets, folds, get_screening_tree_count(len(Y)), _BASELINE_LEAF_ROWS, rng
    )[1]
    return blend_predictions(np.stack([linear_predictions, forest_predictions], -1), Y)[0]
