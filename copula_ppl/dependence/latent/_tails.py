"""The selection of a copula's degrees of freedom, and the scores on which Gaussian estimators fit a Student-t copula.

A Student-t row is a Gaussian one over a random scale. EM multiplies each row's t quantiles by the square root of its
expected precision, and these *working scores* have the copula's correlation as their second moment.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl.dependence.copulas._copula import find_interval_entries
from copula_ppl.dependence.copulas._gaussian import Gaussian, compute_gaussian_log_measure
from copula_ppl.dependence.copulas._student import compute_student_log_measure
from copula_ppl.dependence.copulas._student_tables import compute_log_normalizer, convert_score_to_angle
from copula_ppl.dependence.latent._moments import (
    RIDGE_GRID,
    compute_second_moment,
    convert_to_correlation,
    limit_scores,
)
from copula_ppl.storage import register_state

TAILS = ("auto", "gaussian", "student_t")

_DF_GRID = (2.0, 3.0, 4.5, 7.0, 11.0, 18.0, 32.0, 64.0, 200.0)
"""The candidate degrees of freedom. One more is interpolated between the best and its neighbours."""

_EM_STEP_COUNT = 3

MIN_DF_ROWS = 10
"""With fewer rows the degrees of freedom are not estimated, and the lightest permitted tails are used."""

_MAX_ROWS = 5000
_MAX_ENTRIES = 100_000
"""The selection uses evenly spaced rows within these limits, which bound its cost."""

_MAX_INTERVAL_ROWS = 2000
_MAX_INTERVAL_ELEMENTS = 2_000_000
"""The limits for intervals, on the rows and on rows x tasks^2."""

_INTERVALS_PER_ROW = 3
_INTERVAL_POINT_COUNT = 16
"""The expected intervals that remain in a row, and the Sobol points that integrate them: accuracy against time."""

_MIN_IMPROVEMENT = 3.0
"""`"auto"` selects Student-t tails if their log likelihood is higher by this many nats, and by a standard error."""

_MAX_ANGLE = 100.0
"""Angles are clipped to this, so that the squares of the ratios do not overflow."""


@register_state("dependence.student_t_weights")
class StudentTWeights(NamedTuple):
    """The degrees of freedom, and the (row, 1) factors that convert the ratios `t / sqrt(df)` to working scores."""

    df: float
    factors: np.ndarray

    @classmethod
    def from_precision(cls, ratios: np.ndarray, df: float, precision: np.ndarray) -> StudentTWeights:
        """Run the E step for (row, task) `ratios` and one (task, task) `precision`."""
        return cls.from_quadratic(np.einsum("ri,ri->r", ratios @ precision, ratios), df, ratios.shape[1])

    @classmethod
    def from_quadratic(cls, quadratic_form: np.ndarray, df: float, task_count: int) -> StudentTWeights:
        """Run the E step for the (row,) quadratic forms of the ratios in the precision."""
        return cls(df, np.sqrt((df + task_count) / (1 + quadratic_form))[:, None])

    def compute_working_scores(self, ratios: np.ndarray) -> np.ndarray:
        """Return the (1, row, task) working scores of (row, task) `ratios`."""
        return (ratios * self.factors)[None]


def compute_student_ratios(z: np.ndarray, df: float) -> np.ndarray:
    """Return `t / sqrt(df)` for the normal scores `z`, or `z` itself if `df` is infinite."""
    return z if df == np.inf else np.sinh(np.clip(convert_score_to_angle(z, df), -_MAX_ANGLE, _MAX_ANGLE))


def estimate_dense_weights(ratios: np.ndarray, df: float, ridge: float) -> StudentTWeights:
    """Return the weights of (row, task) `ratios` under their dense correlation, shrunk by `ridge`."""
    correlation = convert_to_correlation(_estimate_correlation(ratios, df, ridge), ridge)
    return StudentTWeights.from_precision(ratios, df, np.linalg.inv(correlation))


def compute_partial_log_density(z: np.ndarray, df: float, precision: np.ndarray) -> np.ndarray:
    """Return the log copula density of (row, task) scores, without half the log determinant of each `precision`."""
    ratios = compute_student_ratios(z, df)
    quadratic_form = np.einsum("ri,ri->r", ratios, (precision @ ratios[..., None])[..., 0])
    return compute_log_kernel(quadratic_form, df, z.shape[1]) + sum_marginal_terms(ratios, df)


def select_df_rows(row_count: int, task_count: int) -> np.ndarray:
    """Return the evenly spaced indices of the rows on which the degrees of freedom are selected."""
    sample_size = min(row_count, _MAX_ROWS, max(_MAX_ENTRIES // task_count, 10 * task_count))
    return np.arange(sample_size) * row_count // sample_size


def choose_df(compute_log_densities: Callable[[float], np.ndarray], tails: str, folds: FoldAssignment) -> float:
    """Return the degrees of freedom with the highest sum of (row,) log densities, or infinity for Gaussian tails."""
    gaussian_log_densities = compute_log_densities(np.inf)
    improvements: dict[float, np.ndarray] = {}
    total_improvements: list[float] = []
    for df in _DF_GRID[::-1]:
        improvements[df] = compute_log_densities(df) - gaussian_log_densities
        total_improvements.append(improvements[df].sum())
        if len(total_improvements) > 2 and total_improvements[-1] < total_improvements[-2] < total_improvements[-3]:
            break
    best_index = int(np.argmax(total_improvements))
    if 0 < best_index < len(total_improvements) - 1:
        neighbor_slice = slice(best_index - 1, best_index + 2)
        quadratic_coefficient, linear_coefficient, _ = np.polyfit(
            1 / np.array(list(improvements)[neighbor_slice]), total_improvements[neighbor_slice], 2
        )
        if quadratic_coefficient < 0:
            df = float(f"{-2 * quadratic_coefficient / linear_coefficient:.3g}")
            improvements[df] = compute_log_densities(df) - gaussian_log_densities
    df = max(improvements, key=lambda df: improvements[df].sum())
    standard_error = folds.row_count * folds.estimate_standard_error(improvements[df])
    threshold = max(_MIN_IMPROVEMENT * folds.estimate_design_effect(improvements[df]), standard_error)
    return df if tails == "student_t" or improvements[df].sum() > threshold else np.inf


def choose_df_and_ridge(z: np.ndarray, tails: str, folds: FoldAssignment) -> tuple[float, float]:
    """Cross-validate the degrees of freedom of (row, task) scores under one dense correlation, and its ridge."""
    if tails == "gaussian":
        return np.inf, 0.0
    if len(z) < MIN_DF_ROWS or z.shape[1] == 1:
        return np.inf if tails == "auto" else _DF_GRID[-1], 1.0
    row_indices = select_df_rows(*z.shape)
    z = z[row_indices]
    folds = folds.select_rows(row_indices)
    validation_masks = folds.split_rows()
    best_ridges = {np.inf: 0.0}

    def compute_validation_log_densities(df: float) -> np.ndarray:
        ratios = compute_student_ratios(z, df)
        result = np.empty((len(z), len(RIDGE_GRID)))
        ridges = np.maximum(RIDGE_GRID, 1e-9)
        for validation_mask in validation_masks:
            correlation = _estimate_correlation(ratios[~validation_mask], df, best_ridges[np.inf])
            eigenvalues, eigenvectors = np.linalg.eigh(correlation)
            eigenvalues = (1 - ridges) * eigenvalues[:, None] + ridges
            quadratic_form = (ratios[validation_mask] @ eigenvectors) ** 2 @ (1 / eigenvalues)
            result[validation_mask] = (
                compute_log_kernel(quadratic_form, df, z.shape[1]) - np.log(eigenvalues).sum(0) / 2
            )
        best_index = result.sum(0).argmax()
        best_ridges[df] = RIDGE_GRID[best_index]
        return result[:, best_index] + sum_marginal_terms(ratios, df)

    df = choose_df(compute_validation_log_densities, tails, folds)
    return df, best_ridges[df]


def choose_df_for_intervals(
    create_copula: Callable[[np.ndarray], Gaussian],
    lower: np.ndarray,
    upper: np.ndarray,
    tails: str,
    folds: FoldAssignment,
    rng: np.random.Generator,
) -> float:
    """Return the degrees of freedom for a (row, task) box. `create_copula` maps row indices to their fitted copula.

    The matrices remain those of the Gaussian fit, because the normal scores of a Student-t copula have nearly its
    correlation parameter (0.49 for 0.5 at four degrees of freedom).
    """
    row_count, task_count = lower.shape
    if row_count < MIN_DF_ROWS or task_count == 1:
        return np.inf if tails == "auto" else _DF_GRID[-1]
    sample_size = min(row_count, _MAX_INTERVAL_ROWS, max(_MAX_INTERVAL_ELEMENTS // task_count**2, 10 * MIN_DF_ROWS))
    row_indices = np.arange(sample_size) * row_count // sample_size
    lower, upper = _subsample_intervals(lower[row_indices], upper[row_indices], rng)
    correlation = np.asarray(create_copula(row_indices).correlation_matrix)

    def compute_log_likelihoods(df: float) -> np.ndarray:
        if df == np.inf:
            return compute_gaussian_log_measure(correlation, lower, upper, _INTERVAL_POINT_COUNT)
        return compute_student_log_measure(correlation, df, lower, upper, _INTERVAL_POINT_COUNT)

    return choose_df(compute_log_likelihoods, tails, folds.select_rows(row_indices))


def _subsample_intervals(
    lower: np.ndarray, upper: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the box with random tasks of each row made missing, so that few intervals remain to be integrated.

    The selection does not depend on the row's values, so the remaining measure is still a likelihood.
    """
    interval_rates = find_interval_entries(lower, upper).mean(0)
    task_order = np.argsort(rng.random(lower.shape) * (interval_rates > 0), 1)
    selected_mask = np.empty(lower.shape, bool)
    np.put_along_axis(selected_mask, task_order, interval_rates[task_order].cumsum(1) <= _INTERVALS_PER_ROW, 1)
    return np.where(selected_mask, lower, -np.inf), np.where(selected_mask, upper, np.inf)


def compute_log_kernel(quadratic_form: np.ndarray, df: float, task_count: int) -> np.ndarray:
    """Return the term of the log copula density that depends on the ratios' `quadratic_form` in the precision."""
    if df == np.inf:
        return -quadratic_form / 2
    return compute_log_normalizer(df, task_count) - (df + task_count) / 2 * np.log1p(quadratic_form)


def sum_marginal_terms(ratios: np.ndarray, df: float) -> np.ndarray:
    """Return the term of the log copula density that the marginal densities of (row, task) `ratios` contribute."""
    return (ratios**2 / 2 if df == np.inf else (df + 1) / 2 * np.log1p(ratios**2)).sum(1)


def _estimate_correlation(ratios: np.ndarray, df: float, ridge: float) -> np.ndarray:
    """Return the correlation of (row, task) `ratios`, by a few EM steps in which it is shrunk by `ridge`."""
    if df == np.inf:
        scores = limit_scores(ratios[None])[0]
        return convert_to_correlation(scores.T @ scores)
    correlation = np.eye(ratios.shape[1])
    for _ in range(_EM_STEP_COUNT):
        precision = np.linalg.inv(convert_to_correlation(correlation, ridge))
        factors = StudentTWeights.from_precision(ratios, df, precision).factors
        correlation = convert_to_correlation(compute_second_moment(ratios[None], factors[:, 0] ** 2))
    return correlation
