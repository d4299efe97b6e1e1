"""Monotone warps of the outputs, which make the errors' variance more constant, and logarithms of skewed features."""

from itertools import batched
from typing import NamedTuple

import numpy as np

from copula_ppl._numerics.ridge import RidgeSmoother
from copula_ppl._runtime.executor import CHUNK_ELEMENTS, get_executor
from copula_ppl.marginals.kernels import FeatureEncoding, KernelSearch
from copula_ppl.storage import register_state

_POLE_DISTANCES = (0.1, 0.3, 1.0, 3.0)
"""The candidate distances of the pole from the data, in standard deviations: from a logarithm to nearly linear."""

_OUTLIER_FRACTION = 0.005
"""The warp is linear for this fraction of the values on the pole's side, so that no outlier locates the pole."""

_MIN_WARP_IMPROVEMENT = 0.02
"""The nats a row by which a warp must beat the identity, besides an AIC penalty for its two parameters."""

_MAX_ERROR_RATIO = 1.01
"""A warp may increase the linear fit's absolute error by this factor only, since the scale has separate learners."""

_PROCESS_ROW_COUNT = 250
_CONFIRMATION_TASK_COUNT = 3
"""A Gaussian process on so many rows confirms each warp. If it confirms those of so many tasks, the others stand."""

_MAX_LOG_FEATURE_LOSS = 0.002
"""The nats a value that logarithms of the features may cost the linear fit. Kernels and the scale gain from them."""


@register_state("stacking.warp")
class LogWarp(NamedTuple):
    """`sign * log(sign * (y - pole))`, standardised by `mean` and `std`. It is linear beyond `lower` and `upper`.

    `sign` is 0 for the identity.
    """

    sign: float
    pole: float
    lower: float
    upper: float
    mean: float = 0.0
    std: float = 1.0

    def __call__(self, y: np.ndarray) -> np.ndarray:
        if not self.sign:
            return y
        clipped_values = np.clip(y, self.lower, self.upper)
        warped_values = (self.sign * np.log(self.sign * (clipped_values - self.pole)) - self.mean) / self.std
        return warped_values + (y - clipped_values) * self.compute_derivative(y)

    def compute_derivative(self, y: np.ndarray) -> np.ndarray:
        if not self.sign:
            return np.ones_like(y)
        return 1 / (self.std * np.abs(np.clip(y, self.lower, self.upper) - self.pole))

    def apply_inverse(self, warped_values: np.ndarray) -> np.ndarray:
        if not self.sign:
            return warped_values
        clipped_values = np.clip(warped_values, *self(np.array([self.lower, self.upper])))
        y = self.pole + self.sign * np.exp(self.sign * (self.mean + self.std * clipped_values))
        return y + (warped_values - clipped_values) / self.compute_derivative(y)


_IDENTITY = LogWarp(0.0, 0.0, 0.0, 0.0)


def choose_transforms(
    encoding: FeatureEncoding,
    X: np.ndarray,
    Y: np.ndarray,
    smoother: RidgeSmoother,
    penalties: np.ndarray,
    baseline_predictions: np.ndarray,
    warpable_mask: np.ndarray,
) -> tuple[tuple[LogWarp, ...], FeatureEncoding, RidgeSmoother]:
    """Return the warp of each column of the standardised `Y`, which is the identity outside `warpable_mask`.

    Also return `encoding` and `smoother`, whose (task,) `penalties` are tuned to `Y`, or their counterparts with
    logarithms of the skewed features. `baseline_predictions` are held-out predictions of `Y` by a flexible learner.
    """
    candidates = [
        _list_warps(y[~np.isnan(y)]) if is_warpable else [_IDENTITY]
        for y, is_warpable in zip(Y.T, warpable_mask, strict=True)
    ]
    warps, score = _choose_warps(candidates, Y, smoother, penalties, baseline_predictions)
    if (log_encoding := encoding.take_logarithms(X)) is not None:
        log_smoother = RidgeSmoother(log_encoding(X).compressed, smoother.folds)
        log_warps, log_score = _choose_warps(candidates, Y, log_smoother, penalties, baseline_predictions)
        if log_score > score - _MAX_LOG_FEATURE_LOSS:
            warps, encoding, smoother = log_warps, log_encoding, log_smoother
    points = encoding(X).compressed

    def confirm_warp(task: int) -> LogWarp:
        # What looks like varying noise to the baseline may be structure that a Gaussian process can fit.
        warp = warps[task]
        row_mask = ~np.isnan(Y[:, task])
        return warp if _is_preferred_by_process(warp, points[row_mask], Y[row_mask, task]) else _IDENTITY

    warped_tasks = [task for task, warp in enumerate(warps) if warp.sign]
    for tasks in np.split(np.array(warped_tasks, int), [_CONFIRMATION_TASK_COUNT]):
        for task, warp in zip(tasks, get_executor().map_local(confirm_warp, tasks), strict=True):
            warps[task] = warp
        if all(warps[task].sign for task in tasks):
            break
    return tuple(warps), encoding, smoother


def _list_warps(y: np.ndarray) -> list[LogWarp]:
    """Return the identity, and the candidate warps of the standardised `y`."""
    is_right_skewed = np.median(y) <= 0
    sign = 1.0 if is_right_skewed else -1.0
    lower, upper = np.quantile(y, [_OUTLIER_FRACTION, 1] if is_right_skewed else [0, 1 - _OUTLIER_FRACTION])
    warps = [_IDENTITY]
    for distance in _POLE_DISTANCES:
        unscaled_warp = LogWarp(sign, lower - distance if is_right_skewed else upper + distance, lower, upper)
        warped_values = unscaled_warp(y)
        warps.append(unscaled_warp._replace(mean=warped_values.mean(), std=warped_values.std()))
    return warps


def _choose_warps(
    candidates: list[list[LogWarp]],
    Y: np.ndarray,
    smoother: RidgeSmoother,
    penalties: np.ndarray,
    baseline_predictions: np.ndarray,
) -> tuple[list[LogWarp], float]:
    """Return each task's best of its `candidates`, and the mean held-out log likelihood of `smoother` with them."""
    warps = [_IDENTITY] * Y.shape[1]
    scores = np.empty(Y.shape[1])
    batch_size = max(CHUNK_ELEMENTS // (len(Y) * (1 + len(_POLE_DISTANCES))), 1)
    for penalty in np.unique(penalties):
        for tasks in batched(np.flatnonzero(penalties == penalty), batch_size, strict=False):
            warped_values = np.stack([warp(Y[:, task]) for task in tasks for warp in candidates[task]], 1)
            predictions = smoother.predict_held_out(np.nan_to_num(warped_values), penalty)
            offsets = np.cumsum([len(candidates[task]) for task in tasks])[:-1]
            for task, task_predictions in zip(tasks, np.hsplit(predictions, offsets), strict=True):
                row_mask = ~np.isnan(Y[:, task])
                warps[task], scores[task] = _choose_warp(
                    candidates[task],
                    Y[row_mask, task],
                    task_predictions[row_mask],
                    baseline_predictions[row_mask, task],
                )
    return warps, scores.mean()


def _choose_warp(
    warps: list[LogWarp], y: np.ndarray, predictions: np.ndarray, baseline_predictions: np.ndarray
) -> tuple[LogWarp, float]:
    """Return the warp of `y` with the best held-out normal likelihood, and that of the (row, warp) `predictions`.

    Each is scored by the better of the warped `baseline_predictions` and the linear `predictions` of its values.
    """
    warped_values = np.stack([warp(y) for warp in warps], 1)
    warped_baseline = np.stack([warp(baseline_predictions) for warp in warps], 1)
    log_jacobians = np.array([np.log(warp.compute_derivative(y)).mean() for warp in warps])
    linear_scores = log_jacobians - np.log((warped_values - predictions).std(0) + 1e-300)
    scores = np.maximum(linear_scores, log_jacobians - np.log((warped_values - warped_baseline).std(0) + 1e-300))
    scores[0] += _MIN_WARP_IMPROVEMENT + 2 / len(y)
    absolute_errors = np.array(
        [np.abs(y - warp.apply_inverse(column)).mean() for warp, column in zip(warps, predictions.T, strict=True)]
    )
    index = np.where(absolute_errors <= _MAX_ERROR_RATIO * absolute_errors[0], scores, -np.inf).argmax()
    return warps[index], linear_scores[index]


def _is_preferred_by_process(warp: LogWarp, X: np.ndarray, y: np.ndarray) -> bool:
    """Return whether `warp` raises a Gaussian process's posterior density at its mode, on the same subset of rows."""
    unwarped_search, warped_search = (
        KernelSearch(X, values, np.random.default_rng(0), max_row_count=_PROCESS_ROW_COUNT) for values in (y, warp(y))
    )
    unwarped_loss = unwarped_search.fit_independently()
    warped_search.log_parameters = unwarped_search.log_parameters
    log_jacobian = np.log(warp.compute_derivative(y[warped_search.subset_indices[0]])).sum()
    return warped_search.minimise_loss(8) - log_jacobian < unwarped_loss
