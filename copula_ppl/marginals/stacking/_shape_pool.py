"""One task's linear pool of its unimodal distribution and kernel densities of its neighbours' outputs and errors.

Every density here is a histogram of the row's unimodal CDF value, so the unimodal distribution itself is flat.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter1d
from scipy.special import ndtr, ndtri, softmax

from copula_ppl.distributions import RESHAPED_KNOT_SCORES
from copula_ppl.marginals.stacking._neighbours import BIN_COUNT, build_histograms, compute_rounding_radii
from copula_ppl.storage import register_state

RESIDUAL_GRID = np.sinh(np.linspace(-8, 8, 513))
"""The standardised residuals at which a task's unimodal CDF is tabulated."""

_BANDWIDTHS = ((0.006, 0.025, 0.1), (0.006, 0.025), (0.025, 0.1))
"""The kernels' standard deviations, in probability: for near outputs, for distant ones, and for distant errors."""

_MIN_NEIGHBOUR_PROBABILITY = 1e-4
"""A neighbour's output further in a tail of the row's distribution is ignored. It is seen across a step of the mean."""

_UNIMODAL_PRIOR_ROWS = 5.0
_MIN_UNIMODAL_WEIGHT = 0.03
"""The prior on the weights. No value is less probable under the pool than this fraction of its unimodal density."""

_CALIBRATION_SCORES = np.array([0.6, 1.2, 1.8])
_CALIBRATION_PRIOR_ROWS = 50
"""The absolute scores whose held-out coverage is made nominal. The prior rows shrink that correction."""

_TIE_DECIMALS = 9
"""Adding the level effects back to the targets restores tied values only up to floating-point error."""

_EM_STEP_COUNT = 60
_NEWTON_STEP_COUNT = 3
_MAX_LOG_TILT = 2.0


class Reference(NamedTuple):
    """A task's (row,) unimodal locations and scales, in the units of its learners' targets."""

    locations: np.ndarray
    scales: np.ndarray

    def select_rows(self, row_indices: np.ndarray | slice) -> Reference:
        return Reference(self.locations[row_indices], self.scales[row_indices])


@register_state("stacking.shape_pool")
@dataclass(frozen=True)
class ShapePool:
    """The pool of one task.

    Attributes
    ----------
    residual_cdf
        The unimodal CDF at `RESIDUAL_GRID`.
    intervals
        The (training row, 2) range that each target stands for, or NaN. A tied value fills the gap to the next one, so
        rounding makes no spike.
    cdf_values, cdf_intervals
        Each training row's held-out unimodal CDF value, or NaN, and the (training row, 2) range of it for a tied value.
    weights
        The weight of the unimodal distribution, and then that of each of `_BANDWIDTHS`.
    tilt_weights
        The coefficients of an intercept and the debiasing terms in an exponential tilt. The neighbours' outputs shrink
        weak effects, and the tilt restores them without moving the modes.
    knot_shifts
        What the pool's scores exceed `RESHAPED_KNOT_SCORES` by at the knots. A linear pool of calibrated distributions
        is too wide (Gneiting & Ranjan, 2013), and this corrects it.
    """

    residual_cdf: np.ndarray
    intervals: np.ndarray
    cdf_values: np.ndarray
    cdf_intervals: np.ndarray
    weights: np.ndarray | None = None
    tilt_weights: np.ndarray | None = None
    knot_shifts: np.ndarray | None = None

    @classmethod
    def from_targets(
        cls, targets: np.ndarray, level_means: np.ndarray | float, reference: Reference, residual_cdf: np.ndarray
    ) -> ShapePool:
        """Return the pool, without weights, of the (row,) `targets`, from which `level_means` were subtracted."""
        values = np.round(targets + level_means, _TIE_DECIMALS)
        intervals = targets[:, None] + compute_rounding_radii(values) * [-1, 1]
        cdf_values = _evaluate_cdf(residual_cdf, reference, targets[:, None])
        tied_mask = pd.Index(values).duplicated(keep=False)
        cdf_intervals = np.where(tied_mask[:, None], _evaluate_cdf(residual_cdf, reference, intervals), cdf_values)
        return cls(residual_cdf, intervals, cdf_values[:, 0], cdf_intervals)

    def fit_weights(
        self, row_indices: np.ndarray, neighbours: np.ndarray, reference: Reference
    ) -> tuple[ShapePool, np.ndarray]:
        """Return the pool fitted to these training rows and their held-out `neighbours`, and each row's log gain."""
        bin_indices = self._find_bins(row_indices)
        histograms = self._build_histograms(neighbours, reference.select_rows(row_indices))
        densities = np.ones((len(row_indices), 1))
        for histogram, kernels in zip(histograms, _create_kernels(), strict=True):
            densities = np.c_[densities, np.einsum("krb,rb->rk", kernels[:, bin_indices], histogram)]
        weights = np.full(densities.shape[1], 1 / densities.shape[1])
        for _ in range(_EM_STEP_COUNT):
            weights *= (1 / (densities @ weights)) @ densities
            weights[0] = max(weights[0] + _UNIMODAL_PRIOR_ROWS, _MIN_UNIMODAL_WEIGHT * len(densities))
            weights /= weights.sum()
        return replace(self, weights=weights), np.log(densities @ weights)

    def calibrate(
        self, row_indices: np.ndarray, neighbours: np.ndarray, reference: Reference, terms: np.ndarray
    ) -> ShapePool:
        """Return the pool with nominal held-out coverage, and errors uncorrelated with the (row, term) `terms`."""
        log_densities = np.log(self._mix_densities(neighbours, reference.select_rows(row_indices)))
        residuals = self._compute_bin_residuals()
        design = np.c_[np.ones(len(row_indices)), terms[row_indices]]
        bin_indices = self._find_bins(row_indices)
        weights = np.zeros(design.shape[1])
        penalty = len(weights) * _UNIMODAL_PRIOR_ROWS
        for _ in range(_NEWTON_STEP_COUNT):
            probabilities = softmax(log_densities + self._compute_log_tilts(design @ weights), 1)
            means = probabilities @ residuals
            information = (design.T * (probabilities @ residuals**2 - means**2)) @ design
            gradient = (residuals[bin_indices] - means) @ design - penalty * weights
            weights += np.linalg.solve(information + penalty * np.eye(len(weights)), gradient)
        probabilities = softmax(log_densities + self._compute_log_tilts(design @ weights), 1)
        covered_fractions = np.clip(BIN_COUNT * self.cdf_values[row_indices, None] - np.arange(BIN_COUNT), 0, 1)
        distances = np.abs((probabilities * covered_fractions).sum(1) - 0.5)
        levels = 0.5 + np.quantile(distances, 2 * ndtr(_CALIBRATION_SCORES) - 1)
        scores = np.minimum(ndtri(levels), 2 * _CALIBRATION_SCORES)
        shifts = (scores - _CALIBRATION_SCORES) * len(distances) / (len(distances) + _CALIBRATION_PRIOR_ROWS)
        knot_shifts = np.sign(RESHAPED_KNOT_SCORES) * np.interp(
            np.abs(RESHAPED_KNOT_SCORES), [0, *_CALIBRATION_SCORES, RESHAPED_KNOT_SCORES[-1]], [0, *shifts, 0]
        )
        return replace(self, tilt_weights=weights, knot_shifts=knot_shifts)

    def compute_base_scores(
        self, neighbours: np.ndarray, reference: Reference, terms: np.ndarray, strengths: np.ndarray
    ) -> np.ndarray:
        """Return the (row, knot) `base_scores` of a `ReshapedDistribution`.

        The pool has the (row,) probabilities `strengths`, and the unimodal distribution the remainder.
        """
        assert self.tilt_weights is not None
        log_tilts = self._compute_log_tilts(self.tilt_weights[0] + terms @ self.tilt_weights[1:])
        probabilities = self._mix_densities(neighbours, reference) * np.exp(log_tilts)
        probabilities *= (strengths / probabilities.sum(1))[:, None]
        probabilities += (1 - strengths[:, None]) / BIN_COUNT
        # Adding the row index makes all rows one increasing sequence, which a single interpolation inverts.
        offsets = np.arange(len(probabilities))[:, None]
        levels = np.interp(
            ndtr(RESHAPED_KNOT_SCORES + strengths[:, None] * self.knot_shifts) + offsets,
            np.append(0, probabilities.cumsum(1) + offsets),
            np.arange(probabilities.size + 1) / BIN_COUNT,
        )
        return ndtri(levels - offsets)

    def _find_bins(self, row_indices: np.ndarray) -> np.ndarray:
        return np.minimum(self.cdf_values[row_indices] * BIN_COUNT, BIN_COUNT - 1).astype(int)

    def _compute_bin_residuals(self) -> np.ndarray:
        """Return the centred and scaled residual at the middle of each bin."""
        residuals = np.interp((np.arange(BIN_COUNT) + 0.5) / BIN_COUNT, self.residual_cdf, RESIDUAL_GRID)
        return (residuals - residuals.mean()) / residuals.std()

    def _compute_log_tilts(self, slopes: np.ndarray) -> np.ndarray:
        return np.clip(slopes[:, None] * self._compute_bin_residuals(), -_MAX_LOG_TILT, _MAX_LOG_TILT)

    def _build_histograms(self, neighbours: np.ndarray, reference: Reference) -> list[np.ndarray]:
        """Return the (row, bin) histogram for each group of `_BANDWIDTHS`."""
        histograms = []
        for indices in neighbours.swapaxes(0, 1):
            observed_mask = ~np.isnan(self.cdf_values)[indices]
            weights = observed_mask / np.maximum(observed_mask.sum(1, keepdims=True), 1)
            lower, upper = (
                _evaluate_cdf(self.residual_cdf, reference, np.nan_to_num(limits)[indices])
                for limits in self.intervals.T
            )
            plausible_mask = (upper > _MIN_NEIGHBOUR_PROBABILITY) & (lower < 1 - _MIN_NEIGHBOUR_PROBABILITY)
            histograms.append(build_histograms(lower, upper, weights * plausible_mask))
        lower, upper = np.nan_to_num(self.cdf_intervals).T[:, indices]
        return [*histograms, build_histograms(lower, upper, weights)]

    def _mix_densities(self, neighbours: np.ndarray, reference: Reference) -> np.ndarray:
        assert self.weights is not None
        kernel_weights = np.split(self.weights[1:], np.cumsum(list(map(len, _BANDWIDTHS[:-1]))))
        histograms = self._build_histograms(neighbours, reference)
        return self.weights[0] + sum(
            histogram @ np.tensordot(weights, kernels, 1)
            for histogram, weights, kernels in zip(histograms, kernel_weights, _create_kernels(), strict=True)
        )


def _evaluate_cdf(residual_cdf: np.ndarray, reference: Reference, values: np.ndarray) -> np.ndarray:
    """Return the unimodal CDF at the (row, any) `values`."""
    return np.interp((values - reference.locations[:, None]) / reference.scales[:, None], RESIDUAL_GRID, residual_cdf)


@cache
def _create_kernels() -> list[np.ndarray]:
    """Return, for each group of `_BANDWIDTHS`, the symmetric (bandwidth, bin, bin) matrices that smooth a histogram."""
    identity = np.eye(BIN_COUNT)
    return [np.stack([gaussian_filter1d(identity, BIN_COUNT * width) for width in group]) for group in _BANDWIDTHS]
