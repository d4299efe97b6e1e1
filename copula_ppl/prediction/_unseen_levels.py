"""The copula at unseen levels and beyond the training range, where errors of the mean are correlated too."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from copula_ppl._data.duplicates import hash_rows
from copula_ppl.dependence import (
    Copula,
    CopulaMixture,
    DependenceModel,
    Gaussian,
    Independent,
    RowwiseCopula,
    StudentT,
    map_correlations,
)
from copula_ppl.marginals import UNSEEN_DRAW_COUNT, ModelInputs, Predictive, compute_unseen_covariance

_CALL_ELEMENTS = 2**18
_MAX_CALL_ROWS = 64
"""The floats and the rows of one compiled call, whose shape is fixed so that it compiles once."""

_MIN_VARIANCE_FRACTION = 0.01
"""A row whose extrapolation errors make up less of each task's variance keeps its copula."""

_MIN_EIGENVALUE = 1e-6


def add_unseen_levels(dependence: DependenceModel, predictive: Predictive, inputs: ModelInputs) -> DependenceModel:
    """Return `dependence`, or a model for the rows of `inputs` if some have unseen levels or are extrapolated."""
    if isinstance(dependence, Independent) or len(dependence.tasks_) < 2:
        return dependence
    model = predictive.model
    if (correlation := getattr(model, "extrapolation_correlation", None)) is not None:
        fractions = model.compute_extrapolation_fractions(inputs)  # type: ignore[attr-defined]
        compute_covariances = partial(_scale_correlation, np.asarray(correlation), fractions)
        extrapolated_mask = (fractions > _MIN_VARIANCE_FRACTION).any(1)
        dependence = _add_errors(dependence, inputs, extrapolated_mask, compute_covariances)
    if hasattr(model, "find_unseen_rows") and (unseen_mask := model.find_unseen_rows(inputs)) is not None:
        compute_effects = partial(_compute_effect_covariances, predictive, inputs, len(dependence.tasks_))
        dependence = _add_errors(dependence, inputs, unseen_mask, compute_effects)
    return dependence


def _add_errors(
    base: DependenceModel,
    inputs: ModelInputs,
    row_mask: np.ndarray,
    compute_covariances: Callable[[np.ndarray], np.ndarray],
) -> DependenceModel:
    if not row_mask.any():
        return base
    row_indices = np.flatnonzero(row_mask)
    row_hashes, first_indices = np.unique(hash_rows(np.asarray(inputs.features)[row_indices]), return_index=True)
    return UnseenLevelDependence(base, row_hashes, row_indices[first_indices], compute_covariances)


class UnseenLevelDependence(DependenceModel):
    """The copula of `base`, except at the rows `row_indices`, whose features have the sorted `row_hashes`.

    There, the correlation is that of the sum of the noise and of errors of the mean. `compute_covariances` maps row
    indices to the (row, task, task) part of that correlation which the errors contribute. A copula that is not
    elliptical is replaced by the Gaussian one with the same Kendall's tau before they are added.
    """

    def __init__(
        self,
        base: DependenceModel,
        row_hashes: np.ndarray,
        row_indices: np.ndarray,
        compute_covariances: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self.parent = base
        self.tasks_ = base.tasks_
        self.row_hashes = row_hashes
        self.row_indices = row_indices
        self.compute_covariances = compute_covariances

    @property
    def base(self) -> DependenceModel:
        """The model of the noise alone."""
        return self.parent.base if isinstance(self.parent, UnseenLevelDependence) else self.parent

    @property
    def component_count(self) -> int:
        return self.parent.component_count

    def get_predictive_model(self) -> DependenceModel:
        if (parent := self.parent.get_predictive_model()) is self.parent:
            return self
        return UnseenLevelDependence(parent, self.row_hashes, self.row_indices, self.compute_covariances)

    def copula(self, X_values: np.ndarray) -> Copula:
        copula = self.parent.copula(X_values)
        hashes = hash_rows(np.asarray(X_values))
        indices = np.minimum(np.searchsorted(self.row_hashes, hashes), len(self.row_hashes) - 1)
        if not (row_mask := self.row_hashes[indices] == hashes).any():
            return copula
        covariances = self.compute_covariances(self.row_indices[indices[row_mask]])[:, None]
        noise_stds = np.sqrt(1 - np.diagonal(covariances, axis1=-2, axis2=-1))

        def add_errors(correlations: np.ndarray) -> np.ndarray:
            return covariances + correlations * noise_stds[..., :, None] * noise_stds[..., None, :]

        if isinstance(copula, Gaussian | StudentT | CopulaMixture):
            return map_correlations(copula, row_mask, add_errors)
        correlation = _project_to_correlation(np.sin(np.pi / 2 * copula.kendall_tau()))
        gaussian_copula = Gaussian(np.linalg.inv(correlation), correlation, len(row_mask))
        return RowwiseCopula(copula, map_correlations(gaussian_copula, row_mask, add_errors), row_mask)


def _scale_correlation(correlation: np.ndarray, variances: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
    stds = np.sqrt(variances[row_indices])
    return stds[:, :, None] * correlation * stds[:, None]


def _compute_effect_covariances(
    predictive: Predictive, inputs: ModelInputs, task_count: int, row_indices: np.ndarray
) -> np.ndarray:
    distinct_indices, inverse_indices = np.unique(row_indices, return_inverse=True)
    call_size = int(np.clip(_CALL_ELEMENTS / (UNSEEN_DRAW_COUNT * task_count**2), 1, _MAX_CALL_ROWS))
    chunks = np.resize(distinct_indices, (-(-len(distinct_indices) // call_size), call_size))
    predictive = jax.device_put(predictive)
    return np.concatenate([compute_unseen_covariance(predictive, inputs[chunk]) for chunk in chunks])[inverse_indices]


def _project_to_correlation(matrices: np.ndarray) -> np.ndarray:
    """Return positive definite correlations near the symmetric (row, task, task) `matrices`."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrices)
    factors = eigenvectors * np.sqrt(np.maximum(eigenvalues, _MIN_EIGENVALUE))[:, None]
    factors /= np.linalg.norm(factors, axis=2, keepdims=True)
    return factors @ factors.mT
