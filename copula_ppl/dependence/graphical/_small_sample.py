"""The predictive copula of a graph that was fitted to few rows.

A penalty that is tuned for density shrinks the leading eigenvalues of the correlation, so intervals of a sum of
outputs are too narrow. The predictive copula restores those that exceed sampling noise. It also allows for the error
of the estimate, by a larger conditional variance and by the Student-t tails that a Wishart posterior implies.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from copula_ppl._numerics.linear_algebra import invert_positive_definite, scale_to_unit_diagonal
from copula_ppl.dependence._base import DependenceModel
from copula_ppl.dependence.copulas._copula import Copula
from copula_ppl.dependence.copulas._gaussian import Gaussian
from copula_ppl.dependence.copulas._student import StudentT
from copula_ppl.dependence.graphical._static_fit import StaticFit
from copula_ppl.dependence.latent._moments import (
    compute_second_moment,
    convert_to_correlation,
    rescale_to_unit_variance,
)
from copula_ppl.storage import register_state

_MATRIX_ROW_RANGE = (60, 100)
_TAIL_ROW_RANGE = (40, 60)
"""The effective row counts over which the corrections of the matrix and of the tails decrease linearly to zero."""

_EIGENVALUE_RAMP = (0.7, 1.3)
"""An eigenvalue is restored in part from 0.7 times the excess over one that independent tasks reach, and fully from
1.3 times."""

_RIDGE_FACTOR = 0.3
"""Times the tasks per row, the fraction of each task's conditional variance that is added to its variance."""

_MIN_DF = 4.0
_ITERATION_COUNT = 30


@register_state("dependence.small_sample_correction")
@dataclass(frozen=True, eq=False)
class SmallSampleCorrection:
    """The difference between the predictive copula and the fitted one.

    Attributes
    ----------
    loadings
        The (task, component) factor of a covariance that is added to the fitted correlation.
    ridge
        The fraction of each task's conditional variance that is then added to the diagonal.
    df
        The degrees of freedom; infinite for Gaussian tails.
    """

    loadings: np.ndarray
    ridge: float
    df: float

    @classmethod
    def from_static_fit(
        cls, static_fit: StaticFit, df: float, *, corrects_matrix: bool, corrects_tails: bool
    ) -> Self | None:
        """Return the correction of a copula with the fitted `df`, or None if it needs none."""
        task_count = len(static_fit.precision)
        row_count = float(static_fit.weights.sum())
        matrix_weight = corrects_matrix * np.interp(row_count, _MATRIX_ROW_RANGE, (1, 0))
        tail_weight = corrects_tails * np.interp(row_count, _TAIL_ROW_RANGE, (1, 0))
        if task_count == 1 or len(static_fit.row_indices) == 1 or not (matrix_weight or tail_weight):
            return None
        if tail_weight:
            df = max(1 / (1 / df + tail_weight / row_count), min(df, _MIN_DF))
        ridge = matrix_weight * _RIDGE_FACTOR * min(task_count / row_count, 2.0)
        return cls(_estimate_loadings(static_fit, row_count, matrix_weight), float(ridge), float(df))

    def correct_copula(self, correlation: np.ndarray, row_count: int) -> Copula:
        """Return the predictive copula of `row_count` rows for the fitted (..., task, task) `correlation`."""
        correlation = scale_to_unit_diagonal(correlation + self.loadings @ self.loadings.T)
        precisions = np.diagonal(invert_positive_definite(correlation), axis1=-2, axis2=-1)
        correlation = correlation + self.ridge * np.eye(correlation.shape[-1]) / precisions[..., None]
        correlation = scale_to_unit_diagonal(correlation)
        gaussian_copula = Gaussian(invert_positive_definite(correlation), correlation, row_count)
        return gaussian_copula if self.df == np.inf else StudentT.from_gaussian(gaussian_copula, self.df)


def _estimate_loadings(static_fit: StaticFit, row_count: float, weight: float) -> np.ndarray:
    """Return loadings that give the fit the sample variance along each significant principal component."""
    fitted_correlation = rescale_to_unit_variance(static_fit.precision)[1]
    task_count = len(fitted_correlation)
    if static_fit.intervals is None:
        sample_correlation = convert_to_correlation(compute_second_moment(static_fit.scores, static_fit.weights))
    else:
        sample_correlation = static_fit.intervals.correlation
    eigenvalues, components = np.linalg.eigh(
        np.where(static_fit.unobserved_mask, fitted_correlation, sample_correlation)
    )
    # The upper edge of the Marchenko-Pastur law, with a factor that fits it to few tasks.
    noise_excess = ((1 + np.sqrt(task_count / row_count)) ** 2 - 1) * (task_count - 1) / (task_count + 2)
    weights = weight * np.interp((eigenvalues - 1) / noise_excess, _EIGENVALUE_RAMP, (0, 1))
    eigenvalues, components, weights = (array[..., weights > 0] for array in (eigenvalues, components, weights))

    def compute_variances(correlation: np.ndarray) -> np.ndarray:
        return (components * (correlation @ components)).sum(0)

    target_variances = compute_variances(fitted_correlation) + weights * np.maximum(
        eigenvalues - compute_variances(fitted_correlation), 0
    )
    added_variances = np.zeros(len(target_variances))
    for _ in range(_ITERATION_COUNT):  # Rescaling to a unit diagonal undoes a part of each addition.
        correlation = scale_to_unit_diagonal(fitted_correlation + components * added_variances @ components.T)
        added_variances = np.maximum(added_variances + target_variances - compute_variances(correlation), 0)
    return components * np.sqrt(added_variances)


class CorrectedGraph(DependenceModel):
    """The predictive copulas of the fitted `graph`."""

    def __init__(self, graph: DependenceModel, correction: SmallSampleCorrection) -> None:
        self.graph = graph
        self.correction = correction
        self.features_ = graph.features_
        self.tasks_ = graph.tasks_

    def copula(self, X_values: np.ndarray) -> Copula:
        copula = self.graph.copula(X_values)
        gaussian_copula = copula.gaussian if isinstance(copula, StudentT) else copula
        assert isinstance(gaussian_copula, Gaussian)
        return self.correction.correct_copula(np.asarray(gaussian_copula.correlation_matrix), len(X_values))
