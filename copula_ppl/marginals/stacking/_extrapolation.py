"""The continuation of the learners beyond the features' training range.

Forests and kernels level off there, whatever the trend. So the learners are evaluated at the nearest point within the
range, and a linear term continues them along the line from that point to the row. A time feature may also have a
random-walk drift, which no validation on blocks inside the training period can show.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh
from scipy.special import expit

from copula_ppl._data.design import Design
from copula_ppl._numerics.linear_algebra import scale_to_unit_diagonal
from copula_ppl._numerics.ridge import RidgeSmoother
from copula_ppl.storage import register_state

_BASELINE_FRACTION = 0.6
"""The learners' slope at a boundary is a secant over this fraction of the distance back to the feature's mean."""

_SECANT_NOISE = 0.25
"""The error of the difference of two predictions, in residual standard deviations, that is no sign of curvature."""

_LINEARITY_TOLERANCE = 0.3
"""A secant that differs from the linear slope by this fraction of it counts as half linear, half curved."""

_PARABOLA_ERROR = _BASELINE_FRACTION / (2 - _BASELINE_FRACTION)
"""A parabola about the mean leaves its tangent by this multiple of `departure * distance**2 / baseline`."""

RECENT_ROW_COUNT = 200
"""The latest rows, whose residuals set the level from which the future starts."""

DRIFT_BLOCK_COUNT = 20
_DRIFT_THRESHOLD = 2.2
"""The mean squared difference of 20 block means of white noise exceeds this multiple of its expectation in about 1%."""

_STEP_DEGREES_OF_FREEDOM = 13
_COMMON_DRIFT_MARGIN = 1.3
"""Those differences have about this many degrees of freedom. In about 1% of white noise, their leading eigenvalue
exceeds this multiple of the upper edge of Wachter's law."""

_WINDOW_TIME_CONSTANTS = 2.5
_MIN_WINDOW_ROWS = 3
"""Differences between the means of windows of this many time constants have twice as much drift as noise."""

_TYPICAL_HORIZON = 0.25
"""The distance beyond the range, as a fraction of it, at which the sources of an extrapolation error are weighted."""

_NOISE_CORRELATION_WEIGHT = 0.05
"""The correlation of the errors rests on few independent values, so it is shrunk by this toward that of the noise."""

_MIN_EIGENVALUE = 1e-6
_MIN_NOISE_EIGENVALUE = 0.05
"""The floors on the eigenvalues of a correlation. The second keeps the test for a common drift off collinear tasks."""

_INCREMENT_ERROR_VARIANCE = 2.0
"""Times the window's fraction of the rows, about the sampling variance of a correlation of increments."""


class ExtrapolationRays(NamedTuple):
    """The lines on which some rows leave the training range.

    Attributes
    ----------
    row_indices
        The rows outside the range.
    directions
        The (row, numeric feature) directions in standardised units, with a largest absolute entry of one.
    distances, baselines
        The (row, 1) distances from the boundary out to the row, and back to the inner point.
    inner_features
        The (row, column) features of the inner points.
    """

    row_indices: np.ndarray
    directions: np.ndarray
    distances: np.ndarray
    baselines: np.ndarray
    inner_features: np.ndarray


@register_state("stacking.extrapolation")
class Extrapolation(NamedTuple):
    """The linear learner's slopes on the numeric features, and their uncertainty.

    Attributes
    ----------
    slopes
        The (feature, task) ridge weights.
    axes, variances
        The (feature, axis) principal axes of their covariance, and its (axis, task) eigenvalues.
    residual_scale
        The (task,) standard deviation of the ensemble's held-out errors.
    lower_bounds, upper_bounds
        The standardised range of each numeric feature in the rows that the learners were fitted to.
    log_units
        The (task,) change of the logarithm of the output per unit of the location, or zero if its link is no logarithm.
    """

    slopes: np.ndarray
    axes: np.ndarray
    variances: np.ndarray
    residual_scale: np.ndarray
    row_count: int
    lower_bounds: np.ndarray
    upper_bounds: np.ndarray
    log_units: np.ndarray

    @classmethod
    def from_ridge(
        cls,
        design: Design,
        smoother: RidgeSmoother,
        slopes: np.ndarray,
        penalties: np.ndarray,
        linear_residuals: np.ndarray,
        residuals: np.ndarray,
        effective_fraction: float,
        log_units: np.ndarray,
    ) -> Extrapolation:
        """Return it for a ridge fit with these (row, task) held-out `linear_residuals`, and the ensemble's `residuals`.

        `effective_fraction` is the effective sample size over the row count.
        """
        noise_variance = np.nanvar(linear_residuals, 0) / (~np.isnan(residuals)).mean(0) / effective_fraction
        precisions = smoother.squared_norms[:-1, None] + smoother.penalty_scale[:-1, None] * penalties
        axes = smoother.axes[: len(slopes)]
        return cls(
            slopes,
            axes,
            noise_variance / precisions,
            np.nanstd(residuals, 0),
            len(residuals),
            design.minimum,
            design.maximum,
            log_units,
        )

    def clip_features(self, design: Design, features: np.ndarray) -> tuple[np.ndarray, ExtrapolationRays]:
        """Return the nearest (row, column) features within the training range, and the rays of the rows outside it."""
        design = replace(design, minimum=self.lower_bounds, maximum=self.upper_bounds)
        standardised_features = design.standardise_features(features)
        bounded_features = design.clip_to_range(standardised_features)
        row_indices = np.flatnonzero((np.abs(standardised_features - bounded_features) > 1e-9).any(1))
        bounded_features = bounded_features[row_indices]
        excess = standardised_features[row_indices] - bounded_features
        distances = np.abs(excess).max(1, keepdims=True, initial=0)
        directions = excess / distances
        baselines = _BASELINE_FRACTION * np.abs(directions * bounded_features).max(1, keepdims=True, initial=0)
        clipped_features = features.copy()
        clipped_features[np.ix_(row_indices, np.array(design.numeric_indices, int))] = (
            design.mean + design.std * bounded_features
        )
        inner_features = clipped_features[row_indices]
        inner_features[:, design.numeric_indices] = design.mean + design.std * design.clip_to_range(
            bounded_features - baselines * directions
        )
        return clipped_features, ExtrapolationRays(row_indices, directions, distances, baselines, inner_features)

    def extend_range(self, standardised_features: np.ndarray) -> Extrapolation:
        """Return it with a training range that includes these (row, numeric feature) values."""
        return self._replace(
            lower_bounds=np.minimum(self.lower_bounds, standardised_features.min(0)),
            upper_bounds=np.maximum(self.upper_bounds, standardised_features.max(0)),
        )

    def continue_location(
        self, rays: ExtrapolationRays, secant_differences: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (row, task) shift of the location from the boundary to the rows of `rays`, and its variance.

        `secant_differences` are the ensemble's locations at the boundary, less those at the inner points.
        """
        linear_slopes = rays.directions @ self.slopes
        slope_variances = (rays.directions @ self.axes) ** 2 @ self.variances + 1e-300
        # By the Bayesian information criterion, so that an irrelevant feature far from its range has little effect.
        trend_probabilities = expit((linear_slopes**2 / slope_variances - np.log(self.row_count)) / 2)
        slopes = trend_probabilities * linear_slopes
        variances = trend_probabilities * (slope_variances + (1 - trend_probabilities) * linear_slopes**2)

        slope_deviations = secant_differences - slopes * rays.baselines
        slope_deviations = np.sign(slope_deviations) * np.maximum(
            np.abs(slope_deviations) - _SECANT_NOISE * self.residual_scale, 0
        )
        slope_deviations /= rays.baselines
        curvature_weights = slope_deviations**2 / (slope_deviations**2 + (_LINEARITY_TOLERANCE * slopes) ** 2 + 1e-300)
        # A trend that flattens keeps its local slope. One that steepens may revert, so it keeps half of the departure.
        slopes += curvature_weights * slope_deviations / np.where(slopes * slope_deviations < 0, 1, 2)
        curvature_factors = _PARABOLA_ERROR * np.sqrt(curvature_weights) * rays.distances / rays.baselines
        standard_deviations = np.sqrt(variances + (slope_deviations * (1 + curvature_factors)) ** 2) * rays.distances
        shifts = slopes * rays.distances

        # Under a logarithmic link the growth may be linear in the output's units. That is so if the learners flatten,
        # and possible if the noise would hide it: such growth halves the secant.
        log_growths = np.maximum(shifts * self.log_units, 1e-12)
        excess_shifts = shifts * (1 - np.log1p(log_growths) / log_growths)
        noise_variance = (2 * _SECANT_NOISE * self.residual_scale) ** 2
        undetectable_weights = noise_variance / (noise_variance + (slopes * rays.baselines / 2) ** 2 + 1e-300)
        linear_weights = np.maximum((slope_deviations < 0) * np.sqrt(curvature_weights), undetectable_weights)
        standard_deviations /= 1 + linear_weights * log_growths
        variances = standard_deviations**2 + linear_weights * (1 - linear_weights) * excess_shifts**2
        return shifts - linear_weights * excess_shifts, variances


def continue_log_scale(rays: ExtrapolationRays, secant_differences: np.ndarray) -> np.ndarray:
    """Return the (row, task) increase of a log scale with these `secant_differences`, for a linear scale.

    A decreasing scale stays constant.
    """
    return np.log1p(-np.expm1(-np.maximum(secant_differences, 0)) * rays.distances / rays.baselines)


@register_state("stacking.drift")
class Drift(NamedTuple):
    """A local-level model of each task's residuals from its linear fit. Times are standardised.

    Attributes
    ----------
    time_index
        The index of the time among the numeric features.
    variance_rates, duration
        The (task,) increase of the level's variance per unit of time, and the length of the training period.
    time_constants
        The (task,) time constants of the steady-state Kalman filter.
    offsets
        The (task,) level at the end of the training period, less the learners' prediction there.
    correlation
        The (task, task) correlation of the levels' increments, or None in a file that predates it.
    """

    time_index: int
    variance_rates: np.ndarray
    duration: float
    time_constants: np.ndarray
    offsets: np.ndarray
    correlation: np.ndarray | None = None

    def update_offsets(self, times: np.ndarray, residuals: np.ndarray) -> Drift:
        """Return it with the filtered level of the learners' (row, task) `residuals` at the latest rows."""
        weights = ~np.isnan(residuals) * np.exp((times - times.max())[:, None] / self.time_constants)
        offsets = (weights * np.nan_to_num(residuals)).sum(0) / np.maximum(weights.sum(0), 1)
        return self._replace(offsets=np.where(self.variance_rates > 0, offsets, 0))

    def predict(self, excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (row, task) shift and variance at the signed (row, numeric feature) distances beyond the range."""
        horizons = excess[:, self.time_index, None]
        # The second term is the error of a slope that was estimated from the same random walk.
        return (horizons > 0) * self.offsets, self.variance_rates * (np.abs(horizons) + horizons**2 / self.duration)


def estimate_drift(time_index: int, times: np.ndarray, linear_residuals: np.ndarray) -> Drift | None:
    """Return the drift of the (row, task) in-sample residuals at these (row,) `times`, or None if no task has any."""
    residuals = linear_residuals[np.argsort(times, kind="stable")]
    duration = float(np.ptp(times))
    counts = (~np.isnan(residuals)).sum(0)
    steps = np.zeros((DRIFT_BLOCK_COUNT - 1, len(counts)))
    noise_variances = np.ones(len(counts))
    for task in np.flatnonzero(counts >= 2 * DRIFT_BLOCK_COUNT):
        values = residuals[~np.isnan(residuals[:, task]), task]
        noise_variances[task] = np.mean(np.diff(values) ** 2) / 2 + 1e-300
        steps[:, task] = np.diff([block.mean() for block in np.array_split(values, DRIFT_BLOCK_COUNT)])
    noise_steps = 2 * noise_variances * DRIFT_BLOCK_COUNT / np.maximum(counts, 1)
    steps /= np.sqrt(noise_steps)
    noise_correlation = _floor_correlation(_compute_pairwise_moment(np.diff(residuals, axis=0)), _MIN_NOISE_EIGENVALUE)
    ratios = (steps**2).mean(0)
    excess_ratios = np.where(
        ratios > _DRIFT_THRESHOLD, ratios - 1, _estimate_common_excess(steps, noise_correlation, int(np.median(counts)))
    )
    if not excess_ratios.any():
        return None
    # If the tasks drift on average, an insignificant excess of one counts too.
    if ratios.mean() - 1 > (_DRIFT_THRESHOLD - 1) / np.sqrt(len(ratios)):
        excess_ratios = np.maximum(excess_ratios, ratios - 1)
    excess_ratios *= _STEP_DEGREES_OF_FREEDOM / (_STEP_DEGREES_OF_FREEDOM - 2)  # The posterior mean of a variance.
    # Means of adjacent blocks of a random walk differ by two thirds of the variance of one block's increment.
    variance_rates = excess_ratios * noise_steps / (2 / 3 * duration / DRIFT_BLOCK_COUNT)
    drifting_mask = variance_rates > 0
    time_constants = np.ones(len(counts))
    time_constants[drifting_mask] = 1e-12 + np.sqrt(
        noise_variances[drifting_mask] * duration / counts[drifting_mask] / variance_rates[drifting_mask]
    )
    window_size = _WINDOW_TIME_CONSTANTS * np.median(time_constants[drifting_mask]) * len(residuals) / duration
    window_size = max(int(min(window_size, len(residuals) / DRIFT_BLOCK_COUNT)), _MIN_WINDOW_ROWS)
    correlation = np.eye(len(counts))
    correlation[np.ix_(drifting_mask, drifting_mask)] = _estimate_increment_correlation(
        residuals[:, drifting_mask], window_size
    )
    return Drift(time_index, variance_rates, duration, time_constants, np.zeros(len(counts)), correlation)


def _estimate_common_excess(steps: np.ndarray, noise_correlation: np.ndarray, row_count: int) -> np.ndarray:
    """Return each task's part of a significant common factor of (step, task) `steps`, whose noise has unit variance.

    A drift that is too weak to detect in one task still dominates the error of a sum over the tasks.
    """
    task_count = steps.shape[1]
    task_ratio = task_count / _STEP_DEGREES_OF_FREEDOM
    noise_ratio = 1.5 * task_count / row_count  # A difference of rows has 2/3 of a degree of freedom.
    if noise_ratio > 0.5:
        return np.zeros(task_count)
    max_noise_eigenvalue = ((1 + np.sqrt(task_ratio + noise_ratio - task_ratio * noise_ratio)) / (1 - noise_ratio)) ** 2
    (eigenvalue,), eigenvector = eigh(
        steps.T @ steps / len(steps), noise_correlation, subset_by_index=[task_count - 1] * 2
    )
    if eigenvalue < _COMMON_DRIFT_MARGIN * max_noise_eigenvalue:
        return np.zeros(task_count)
    return (eigenvalue - 1 - task_ratio) * (noise_correlation @ eigenvector[:, 0]) ** 2 * steps.any(0)


def _estimate_increment_correlation(residuals: np.ndarray, window_size: int) -> np.ndarray:
    """Return the correlation of the drift in (row, task) `residuals`, from the means of adjacent windows."""
    sums, counts = (
        np.vstack([np.zeros(residuals.shape[1]), values.cumsum(0)])
        for values in (np.nan_to_num(residuals), ~np.isnan(residuals))
    )
    with np.errstate(invalid="ignore"):
        means = (sums[window_size:] - sums[:-window_size]) / (counts[window_size:] - counts[:-window_size])
    moment = _compute_pairwise_moment(means[window_size:] - means[:-window_size])
    observed_indicators = 1.0 * ~np.isnan(residuals)
    pair_fractions = observed_indicators.T @ observed_indicators * len(residuals) / np.outer(counts[-1], counts[-1])
    covariance = moment - pair_fractions * _compute_pairwise_moment(np.diff(residuals, axis=0)) / window_size
    np.fill_diagonal(covariance, np.maximum(covariance.diagonal(), moment.diagonal() / 4))
    identity = np.eye(len(moment))
    off_diagonal = _floor_correlation(covariance) - identity
    error_variance = (
        _INCREMENT_ERROR_VARIANCE * window_size / len(residuals) * ((1 - identity - off_diagonal**2) ** 2).sum()
    )
    return identity + max(1 - error_variance / ((off_diagonal**2).sum() + 1e-12), 0) * off_diagonal


def estimate_extrapolation_correlation(
    drift: Drift | None, nonlinear_terms: np.ndarray, residuals: np.ndarray
) -> np.ndarray:
    """Return the (task, task) correlation of the errors of the mean beyond the training range.

    Its sources are the error of a slope, which is correlated as the (row, task) `residuals` are, and either the `drift`
    or the curvature. Tasks whose (row, task) `nonlinear_terms` are alike within the range depart alike beyond it.
    """
    noise_covariance = _compute_pairwise_moment(residuals)
    covariance = 12 * _TYPICAL_HORIZON**2 * noise_covariance / len(residuals)
    if drift is None or drift.correlation is None:
        covariance += _compute_pairwise_moment(nonlinear_terms - nonlinear_terms.mean(0))
    else:
        stds = np.sqrt(drift.variance_rates * drift.duration * (_TYPICAL_HORIZON + _TYPICAL_HORIZON**2))
        covariance += stds[:, None] * drift.correlation * stds
    correlation, noise_correlation = map(_floor_correlation, (covariance, noise_covariance))
    return correlation + _NOISE_CORRELATION_WEIGHT * (noise_correlation - correlation)


def _compute_pairwise_moment(values: np.ndarray) -> np.ndarray:
    """Return the second moment of (row, task) `values`, each entry from the rows in which neither task is NaN."""
    observed_indicators = 1.0 * ~np.isnan(values)
    values = np.nan_to_num(values)
    return values.T @ values / np.maximum(observed_indicators.T @ observed_indicators, 1)


def _floor_correlation(covariance: np.ndarray, min_eigenvalue: float = _MIN_EIGENVALUE) -> np.ndarray:
    """Return a positive definite correlation near that of a symmetric `covariance`."""
    eigenvalues, eigenvectors = np.linalg.eigh(np.clip(scale_to_unit_diagonal(covariance), -1, 1))
    return scale_to_unit_diagonal(eigenvectors * np.maximum(eigenvalues, min_eigenvalue) @ eigenvectors.T)
