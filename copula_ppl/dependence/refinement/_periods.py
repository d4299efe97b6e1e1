"""A mixture over the correlations of consecutive periods, for ordered rows whose dependence changes in time.

No feature says which period a new row resembles. Its copula is thus the mean of one copula for each training period.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl._numerics.linear_algebra import invert_lower_triangular, invert_positive_definite
from copula_ppl.dependence.copulas._gaussian import Gaussian
from copula_ppl.dependence.graphical._graph import SEARCH_TOLERANCE, estimate_graphs
from copula_ppl.dependence.graphical._static_fit import StaticFit
from copula_ppl.dependence.latent._moments import convert_to_correlation
from copula_ppl.dependence.latent._tails import (
    choose_df,
    compute_log_kernel,
    compute_student_ratios,
    sum_marginal_terms,
)
from copula_ppl.storage import register_state

MAX_PERIOD_COUNT = 8
MIN_PERIOD_COUNT = 4
"""The cost of a prediction is proportional to the period count."""

_MIN_PERIOD_ROWS = 30
_ROWS_PER_TASK = 2
_MAX_PERIOD_ROWS = 1000
_MODEL_ROW_COUNT = 16
"""The rows of a period that give its scores' moment, and those over which the fitted correlation is averaged."""

_STRENGTHS = (0.25, 0.5, 0.7, 0.85)
_MIN_VARIANCE_RATIO = 1.5
"""The screen: the periods' correlations must vary by this multiple of the variance of interleaved subsets of rows."""

MIN_Z_STATISTIC = 2.0
MIN_IMPROVEMENT = 0.02
"""The standard errors and the nats per row by which the mixture must beat one copula on held-out periods."""


@register_state("dependence.period_mixture")
@dataclass(frozen=True, eq=False)
class PeriodMixture:
    """The components of the mixture.

    Attributes
    ----------
    strength
        The weight of a period's sample correlation against the static graph.
    transforms
        The (period, task, task) linear maps from scores under the fitted correlation to those of each period.
    df
        The components' degrees of freedom, or None for those of the graph. One correlation for several periods makes
        the graph's tails too heavy.
    """

    strength: float
    transforms: np.ndarray
    df: float | None

    def create_components(self, gaussian: Gaussian) -> Gaussian:
        """Return the copula with the (row x period, task, task) matrices of the rows of `gaussian`."""
        inverse_transforms = np.linalg.inv(self.transforms)
        covariances = self.transforms @ np.asarray(gaussian.correlation_matrix)[..., None, :, :] @ self.transforms.mT
        precisions = inverse_transforms.mT @ np.asarray(gaussian.precision_matrix)[..., None, :, :] @ inverse_transforms
        stds = np.sqrt(np.diagonal(covariances, 0, -2, -1))
        scales = stds[..., :, None] * stds[..., None, :]
        covariances /= scales
        precisions *= scales
        shape = gaussian.num_rows, *self.transforms.shape
        precisions, covariances = (
            np.broadcast_to(matrices, shape).reshape(-1, *shape[2:]) for matrices in (precisions, covariances)
        )
        return Gaussian(precisions, covariances, len(precisions))


def fit_period_mixture(
    static_fit: StaticFit,
    folds: FoldAssignment,
    predict_correlations: Callable[[np.ndarray], np.ndarray],
    tails: str,
    warm_start_from: PeriodMixture | None = None,
) -> PeriodMixture | None:
    """Return the mixture, or None unless held-out periods favour it. A warm start keeps its strength and tails.

    `predict_correlations` maps indices of the rows of `static_fit` to their fitted (row, task, task) correlations.
    """
    _, row_count, task_count = static_fit.scores.shape
    labels = folds.assign_blocks(
        int(np.clip(row_count // max(_MIN_PERIOD_ROWS, _ROWS_PER_TASK * task_count), 1, MAX_PERIOD_COUNT))
    )
    if labels.max() + 1 < MIN_PERIOD_COUNT or np.bincount(labels).min() < _MIN_PERIOD_ROWS:
        return None
    period_rows = [np.flatnonzero(labels == period) for period in range(labels.max() + 1)]
    period_rows = [indices[:: -(-len(indices) // _MAX_PERIOD_ROWS)] for indices in period_rows]
    static_correlation = invert_positive_definite(static_fit.precision)
    if warm_start_from is None and not _has_varying_periods(static_fit, period_rows):
        return None

    # The part of a period's correlation that the features explain is removed from its scores.
    fitted_correlations = [
        predict_correlations(indices[:: max(len(indices) // _MODEL_ROW_COUNT, 1)]).mean(0) for indices in period_rows
    ]
    transforms = [_find_transforms(correlation, static_correlation) for correlation in fitted_correlations]
    moments = np.array(
        [
            _compute_moment(static_fit.scores[:, indices] @ transform.T)
            for indices, transform in zip(period_rows, transforms, strict=True)
        ]
    )
    if warm_start_from is not None:
        strength, df = warm_start_from.strength, warm_start_from.df
    elif settings := _choose_settings(static_fit, folds, period_rows, transforms, moments, tails):
        strength, df = settings
    else:
        return None
    correlations = strength * convert_to_correlation(moments) + (1 - strength) * static_correlation
    return PeriodMixture(strength, _find_transforms(static_correlation, correlations), df)


def _compute_moment(scores: np.ndarray) -> np.ndarray:
    rows = scores.reshape(-1, scores.shape[-1])
    return rows.T @ rows / len(rows)


def _has_varying_periods(static_fit: StaticFit, period_rows: list[np.ndarray]) -> bool:
    """Return whether the correlations of `period_rows` differ more than those of as many interleaved subsets."""
    all_rows = np.concatenate(period_rows)
    interleaved_rows = [all_rows[offset :: len(period_rows)] for offset in range(len(period_rows))]
    variances = []
    for subsets in (period_rows, interleaved_rows):
        correlations = convert_to_correlation(
            np.array([_compute_moment(static_fit.scores[:, rows]) for rows in subsets])
        )
        deviations = (correlations - correlations.mean(0)) @ static_fit.precision
        variances.append(np.einsum("pij,pji->", deviations, deviations))
    return bool(variances[0] > _MIN_VARIANCE_RATIO * variances[1])


def _find_transforms(source: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the linear maps from the covariance `source` to the (..., task, task) `targets`, without a rotation."""
    factor = np.linalg.cholesky(source)
    inverse_factor = invert_lower_triangular(factor)
    eigenvalues, eigenvectors = np.linalg.eigh(inverse_factor @ targets @ inverse_factor.T)
    return factor @ (eigenvectors * np.sqrt(eigenvalues)[..., None, :]) @ eigenvectors.mT @ inverse_factor


def _choose_settings(
    static_fit: StaticFit,
    folds: FoldAssignment,
    period_rows: list[np.ndarray],
    transforms: list[np.ndarray],
    moments: np.ndarray,
    tails: str,
) -> tuple[float, float | None] | None:
    """Return the strength and the tails at which the other periods best predict each, or None if one copula does."""
    training_weights = np.array([len(indices) for indices in period_rows]) * (1 - np.eye(len(moments)))
    training_moments = np.tensordot(training_weights / training_weights.sum(1, keepdims=True), moments, 1)
    (precisions,) = estimate_graphs(training_moments, [static_fit.settings], static_fit.allowed_mask, SEARCH_TOLERANCE)
    static_correlations = invert_positive_definite(precisions)
    period_correlations = convert_to_correlation(moments)
    z = None if static_fit.t_weights is None else static_fit.z

    @functools.cache
    def compute_ratios(df: float) -> list[np.ndarray]:
        return [
            static_fit.scores[:, rows] if z is None else compute_student_ratios(z[rows], df)[None]
            for rows in period_rows
        ]

    @functools.cache
    def validate_settings(strength: float, df: float) -> np.ndarray:
        log_densities = []
        for period, (ratios, correlation) in enumerate(zip(compute_ratios(df), static_correlations, strict=True)):
            differences = np.delete(period_correlations, period, 0) - correlation
            correlations = correlation + strength * differences if strength else correlation[None]
            joint_terms = _compute_log_densities(ratios @ transforms[period].T, df, correlations)
            log_densities.append(joint_terms + sum_marginal_terms(ratios[0], df))
        return np.concatenate(log_densities)

    scored_folds = folds.select_rows(np.concatenate(period_rows))
    df = graph_df = np.inf if static_fit.t_weights is None else static_fit.t_weights.df
    strength = max(_STRENGTHS, key=lambda strength: validate_settings(strength, graph_df).sum())
    if z is not None:
        df = choose_df(functools.partial(validate_settings, strength), tails, scored_folds)
    improvements = validate_settings(strength, df) - validate_settings(0.0, graph_df)
    threshold = max(MIN_Z_STATISTIC * scored_folds.estimate_standard_error(improvements), MIN_IMPROVEMENT)
    return (strength, None if z is None else df) if improvements.mean() > threshold else None


def _compute_log_densities(ratios: np.ndarray, df: float, correlations: np.ndarray) -> np.ndarray:
    """Return the (row,) mixture log densities of (imputation, row, task) `ratios`, without the marginal terms."""
    inverse_factors = invert_lower_triangular(np.linalg.cholesky(correlations))
    whitened_ratios = ratios.reshape(-1, ratios.shape[-1]) @ inverse_factors.mT
    log_densities = compute_log_kernel(np.einsum("crt,crt->cr", whitened_ratios, whitened_ratios), df, ratios.shape[-1])
    log_densities += np.log(np.diagonal(inverse_factors, 0, 1, 2)).sum(1, keepdims=True)
    return logsumexp(log_densities, 0).reshape(ratios.shape[:2]).mean(0) - np.log(len(correlations))
