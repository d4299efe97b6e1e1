"""Ridge regression: with predictions of each fold from the others, or with generalised cross-validation."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl._numerics.level_effects import Factor, fit_level_effects
from copula_ppl.storage import register_state

PENALTIES = np.geomspace(1e-6, 1e3, 19)
"""Half-decade steps from nearly least squares to nearly the mean, relative to a column's mean squared norm."""

_MIN_RELATIVE_EIGENVALUE = 1e-12
"""A wide basis is decomposed through its rows' Gram matrix, whose smaller eigenvalues are rounding error."""

_MAX_BATCH_ELEMENTS = 2**20
"""Penalties are evaluated in batches whose arrays have at most about this size."""

_POOLING_WEIGHT = 0.3
"""The weight of all tasks' mean log error in a task's choice of penalty. More is steadier, but less specific."""

_GCV_PENALTIES = np.geomspace(1e-7, 1e3, 41)
"""Penalties per row. The grid is finer than `PENALTIES` because generalised cross-validation needs no solve."""

_GCV_INFLATION = 1.2
"""The factor on the fitted degrees of freedom, which prevents interpolation when features outnumber rows."""

_SCREENING_PENALTIES = np.geomspace(1e-4, 1e2, 7)
_SCREENING_BLOCK_COUNT = 10
"""A screening regression uses a coarse grid and few blocks, which trades accuracy for speed."""

_MIN_SCREENING_ROW_COUNT = 6
"""With fewer rows, a screening regression predicts their mean."""


@register_state("numerics.ridge")
class Ridge(NamedTuple):
    """(feature, task) weights and (task,) intercepts."""

    weights: np.ndarray
    intercept: np.ndarray

    def __call__(self, basis: np.ndarray) -> np.ndarray:
        return basis @ self.weights + self.intercept


class RidgeSmoother:
    """Ridge regressions on one basis, for any number of targets. `folds` holds each row's fold."""

    def __init__(self, basis: np.ndarray, folds: np.ndarray) -> None:
        self.basis = basis
        self.folds = folds
        self.centre = basis.mean(0)
        centred_basis = basis - self.centre
        if basis.shape[1] > len(basis):
            eigenvalues, vectors = np.linalg.eigh(centred_basis @ centred_basis.T)
            rank_mask = eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
            self.axes = centred_basis.T @ (vectors[:, rank_mask] / np.sqrt(eigenvalues[rank_mask]))
        else:
            self.axes = np.linalg.eigh(centred_basis.T @ centred_basis)[1]
        self.rotated = np.c_[centred_basis @ self.axes, np.ones(len(basis))]
        fold_bases = [(row_indices, self.rotated[row_indices]) for row_indices in iterate_fold_rows(folds)]
        self.blocks = [
            (row_indices, fold_basis, fold_basis.T @ fold_basis if len(row_indices) > fold_basis.shape[1] else None)
            for row_indices, fold_basis in fold_bases
        ]
        self.squared_norms = (self.rotated**2).sum(0)
        self.penalty_scale = np.r_[
            np.full(len(self.squared_norms) - 1, self.squared_norms[:-1].sum() / max(basis.shape[1], 1) + 1e-300), 1e-9
        ]

    def predict_held_out(self, Y: np.ndarray, penalty: float) -> np.ndarray:
        """Return the (row, task) predictions of `Y` at `penalty`, each made without its row's fold."""
        return Y - self._compute_held_out_residuals(Y, np.array([penalty]))[0]

    def _compute_held_out_residuals(self, Y: np.ndarray, penalties: np.ndarray) -> np.ndarray:
        """Return the (penalty, row, task) errors of `predict_held_out`."""
        diagonals = self.squared_norms + penalties[:, None] * self.penalty_scale
        projection = self.rotated.T @ Y
        residuals = np.empty((len(penalties), *Y.shape))
        solutions = projection / diagonals[..., None]
        for row_indices, fold_basis, gram in self.blocks:
            if gram is None:
                leverages = (fold_basis / diagonals[:, None]) @ fold_basis.T
                residuals[:, row_indices] = np.linalg.solve(
                    np.eye(len(row_indices)) - leverages, Y[row_indices] - fold_basis @ solutions
                )
            else:
                scales = diagonals[..., None] ** -0.5
                fold_solutions = scales * np.linalg.solve(
                    np.eye(len(gram)) - scales * gram * scales.mT, scales * (projection - fold_basis.T @ Y[row_indices])
                )
                residuals[:, row_indices] = Y[row_indices] - fold_basis @ fold_solutions
        return residuals

    def choose_penalties(self, Y: np.ndarray, penalties: np.ndarray = PENALTIES) -> np.ndarray:
        """Return each task's penalty, from its held-out error and, as a weak prior, the other tasks'.

        Errors are raised to the power 1.5, between the efficiency of squares and the robustness of magnitudes.
        """
        size = max(Y.size, *(fold_basis.size for _, fold_basis, _ in self.blocks))
        batches = np.array_split(penalties, min(1 + len(penalties) * size // _MAX_BATCH_ELEMENTS, len(penalties)))
        magnitudes = (np.abs(self._compute_held_out_residuals(Y, batch)) for batch in batches)
        errors = np.concatenate([(values * np.sqrt(values)).mean(1) for values in magnitudes])
        errors = np.log(errors + 1e-300)
        return penalties[(errors + _POOLING_WEIGHT * errors.mean(1, keepdims=True)).argmin(0)]

    def fit(self, Y: np.ndarray, penalties: np.ndarray) -> tuple[Ridge, np.ndarray]:
        """Return the fit on all rows and the held-out predictions, at the (task,) `penalties`."""
        predictions = np.empty_like(Y)
        for penalty in np.unique(penalties):
            predictions[:, penalties == penalty] = self.predict_held_out(Y[:, penalties == penalty], penalty)
        solution = self.rotated.T @ Y / (self.squared_norms[:, None] + self.penalty_scale[:, None] * penalties)
        weights = self.axes @ solution[:-1]
        return Ridge(weights, solution[-1] - self.centre @ weights), predictions


def iterate_fold_rows(folds: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the row indices of each fold."""
    return (np.flatnonzero(folds == fold) for fold in np.unique(folds))


def fit_ridge(smoother: RidgeSmoother, Y: np.ndarray, penalties: np.ndarray | None = None) -> tuple[Ridge, np.ndarray]:
    """Return the fit and its held-out predictions. A task with missing values gets a smoother of its observed rows.

    `penalties` are the results of `smoother.choose_penalties` on the zero-filled `Y`, if the caller has them.
    """
    complete_mask = ~np.isnan(Y).any(0)
    filled_targets = np.nan_to_num(Y)
    ridge, predictions = smoother.fit(
        filled_targets, smoother.choose_penalties(filled_targets) if penalties is None else penalties
    )
    for task in np.flatnonzero(~complete_mask):
        observed_mask = ~np.isnan(Y[:, task])
        task_smoother = RidgeSmoother(smoother.basis[observed_mask], smoother.folds[observed_mask])
        y = Y[observed_mask, task, None]
        task_ridge, task_predictions = task_smoother.fit(y, task_smoother.choose_penalties(y))
        ridge.weights[:, task] = task_ridge.weights[:, 0]
        ridge.intercept[task] = task_ridge.intercept[0]
        predictions[:, task] = task_ridge(smoother.basis)[:, 0]
        predictions[observed_mask, task] = task_predictions[:, 0]
    return ridge, predictions


def fit_gcv_ridge(X: np.ndarray, Y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Fit each task of the complete `Y` at the penalty with the best generalised cross-validation score.

    Return the (feature, task) weights, the mean and the precision of each weight's likelihood, and the (task,) noise
    scale. Unlike `RidgeSmoother`, it uses no folds, so it suits initial estimates and not held-out decisions.
    """
    X = X - X.mean(0)
    Y = Y - Y.mean(0)
    row_count = len(X)
    left_vectors, singular_values, right_vectors = np.linalg.svd(X, full_matrices=False)
    eigenvalues = singular_values[:, None] ** 2
    projection = left_vectors.T @ Y
    shrinkage = 1 / (1 + eigenvalues / (row_count * _GCV_PENALTIES))
    residual_squares = ((Y - left_vectors @ projection) ** 2).sum(0) + shrinkage.T**2 @ projection**2
    residual_df = np.maximum(row_count - 1 - _GCV_INFLATION * (1 - shrinkage).sum(0), 1e-9)
    best_indices = (residual_squares / residual_df[:, None] ** 2).argmin(0)
    variance = residual_squares[best_indices, np.arange(len(best_indices))] / residual_df[best_indices]
    variance = np.where(np.ptp(Y, axis=0) > 0, np.maximum(variance, 1e-12), 1.0)
    penalty = row_count * _GCV_PENALTIES[best_indices]
    weights = right_vectors.T @ (singular_values[:, None] * projection / (eigenvalues + penalty))
    # Dividing each weight's posterior by its prior leaves the likelihood, with the other weights integrated out.
    data_fraction = np.clip(right_vectors.T**2 @ (1 - shrinkage[:, best_indices]), 1e-12, 1 - 1e-12)
    precision = penalty / variance * data_fraction / (1 - data_fraction)
    return weights, weights / data_fraction, precision, np.sqrt(variance)


class ScreeningRegression:
    """Out-of-fold ridge regression with level effects, for screening decisions.

    It holds a table's standardised (row, feature) `basis`, its categorical `factors` and its `folds`.
    """

    def __init__(self, basis: np.ndarray, factors: Sequence[Factor], folds: FoldAssignment) -> None:
        self.basis = basis
        self.factors = factors
        self.folds = folds
        self._cached_smoother: tuple[bytes, RidgeSmoother] | None = None

    def predict_held_out(self, row_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return predictions of (row, column) `values` at `row_indices`, each made without its row's block."""
        centre = values.mean(0)
        if len(values) < _MIN_SCREENING_ROW_COUNT:
            return np.broadcast_to(centre, values.shape)
        scale = values.std(0) + 1e-300
        standardised_values = (values - centre) / scale
        folds = self.folds.select_rows(row_indices)
        # Tasks usually have the same rows, and the smoother's decomposition is most of the cost.
        if self._cached_smoother is None or self._cached_smoother[0] != row_indices.tobytes():
            smoother = RidgeSmoother(self.basis[row_indices], folds.assign_blocks(_SCREENING_BLOCK_COUNT))
            self._cached_smoother = row_indices.tobytes(), smoother
        smoother = self._cached_smoother[1]
        predictions = smoother.fit(
            standardised_values, smoother.choose_penalties(standardised_values, _SCREENING_PENALTIES)
        )[1]
        factors = [factor._replace(codes=factor.codes[row_indices]) for factor in self.factors]
        predictions += fit_level_effects(factors, standardised_values - predictions, folds.groups).held_out_means
        return centre + scale * predictions
