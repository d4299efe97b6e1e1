"""The stack's linear learner: a ridge regression, blended with a sparse fit where few features matter."""

import numpy as np

from copula_ppl._numerics.ridge import Ridge, RidgeSmoother
from copula_ppl.marginals.kernels import blend_predictions

_FOLD_COUNT = 5
_STEP_SIZE = 0.2
_STEP_COUNTS = (3, 6, 12, 24, 48, 96, 192)
"""The sparse fit is componentwise boosting (Buhlmann & Yu, 2003). Held-out errors choose among these step counts."""

_COLUMN_COUNT_BOUNDS = (6, 1500)
"""Fewer columns need no selection. With more, the folds' Gram matrices would take too much memory."""


def blend_with_sparse_fit(
    smoother: RidgeSmoother, Y: np.ndarray, ridge: Ridge, ridge_predictions: np.ndarray
) -> tuple[Ridge, np.ndarray]:
    """Return the blend of a fit by `smoother` with a sparse one, and its held-out predictions of (row, task) `Y`."""
    if not _COLUMN_COUNT_BOUNDS[0] <= smoother.basis.shape[1] <= _COLUMN_COUNT_BOUNDS[1]:
        return ridge, ridge_predictions
    sparse_fit, sparse_predictions = fit_sparse_regression(smoother.basis, Y, smoother.folds)
    predictions, weights = blend_predictions(np.stack([ridge_predictions, sparse_predictions], -1), Y)
    return Ridge(*(weights[:, 0] * a + weights[:, 1] * b for a, b in zip(ridge, sparse_fit, strict=True))), predictions


def fit_sparse_regression(basis: np.ndarray, Y: np.ndarray, folds: np.ndarray) -> tuple[Ridge, np.ndarray]:
    """Return the fit of (row, task) `Y`, which has NaN for missing values, and its held-out predictions.

    A column with a small norm gets a proportionally smaller weight, as under a ridge penalty.
    """
    fold_codes = np.unique(folds, return_inverse=True)[1] % _FOLD_COUNT
    observed_mask = ~np.isnan(Y)
    # The last fit leaves out no fold.
    training_masks = fold_codes != np.arange(fold_codes.max() + 2)[:, None]
    grams = np.empty((len(training_masks), basis.shape[1], basis.shape[1]), np.float32)
    covariances = np.empty((len(training_masks), Y.shape[1], basis.shape[1]), np.float32)
    centres = np.array([basis[mask].mean(0) for mask in training_masks])
    means = training_masks @ np.nan_to_num(Y) / np.maximum(training_masks @ observed_mask.astype(float), 1)
    task_indices = np.arange(Y.shape[1])
    for fit, training_mask in enumerate(training_masks):
        centred_basis = (basis[training_mask] - centres[fit]).astype(np.float32)
        grams[fit] = centred_basis.T @ centred_basis
        # All tasks use the Gram matrix of all rows, so that of a task with missing values is only approximate.
        covariances[fit] = np.nan_to_num(Y[training_mask] - means[fit]).T @ centred_basis

    squared_norms = np.diagonal(grams, axis1=1, axis2=2)
    squared_norms = np.maximum(squared_norms, np.median(squared_norms) + 1e-9)[:, None]
    fit_indices = np.arange(len(grams))[:, None]
    weights = np.zeros(covariances.shape)
    path = []
    for step in range(1, _STEP_COUNTS[-1] + 1):
        columns = (covariances**2 / squared_norms).argmax(-1)
        increments = (
            _STEP_SIZE * covariances[fit_indices, task_indices, columns] / squared_norms[fit_indices, 0, columns]
        )
        weights[fit_indices, task_indices, columns] += increments
        covariances -= increments[..., None] * grams[fit_indices, columns]
        if step in _STEP_COUNTS:
            path.append(weights.mT.copy())

    weights_by_fit = np.swapaxes(path, 0, 1)
    predictions = np.empty((len(path), *Y.shape))
    for fit, training_mask in enumerate(training_masks[:-1]):
        predictions[:, ~training_mask] = (basis[~training_mask] - centres[fit]) @ weights_by_fit[fit] + means[fit]
    log_errors = np.log(np.nanmean((predictions - Y) ** 2, 1) + 1e-300)
    indices = (log_errors + log_errors.mean(1, keepdims=True)).argmin(0)
    final_weights = weights_by_fit[-1][indices, :, task_indices].T
    return Ridge(final_weights, means[-1] - centres[-1] @ final_weights), predictions[indices, :, task_indices].T
