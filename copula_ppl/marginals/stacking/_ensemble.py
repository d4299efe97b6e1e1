"""Several learners' predictions of each task's location and log scale, for a Bayesian model to stack.

Every prediction of a training row comes from learners that left out the row's block. So the stack weights them by their
held-out accuracy, and calibrates its intervals on held-out errors.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from copula_ppl._numerics.cross_validation import compute_effective_sample_fraction
from copula_ppl._numerics.ridge import Ridge, RidgeSmoother, fit_ridge
from copula_ppl._runtime.executor import create_progress_bar, get_executor
from copula_ppl.marginals.kernels import (
    TREE_COUNT,
    FeatureEncoding,
    MaternKernel,
    blend_predictions,
    fit_boosted_trees,
    fit_forest,
    predict_baseline,
)
from copula_ppl.marginals.stacking._extrapolation import (
    RECENT_ROW_COUNT,
    Drift,
    Extrapolation,
    continue_log_scale,
    estimate_drift,
)
from copula_ppl.marginals.stacking._linear import blend_with_sparse_fit
from copula_ppl.marginals.stacking._location_learners import LocationLearners, stack_locations
from copula_ppl.marginals.stacking._processes import (
    ProcessFit,
    SharedProcess,
    fit_processes,
    map_processes,
)
from copula_ppl.marginals.stacking._scale_learners import ScaleLearners, fit_scale_learners
from copula_ppl.marginals.stacking._warp import choose_transforms
from copula_ppl.storage import register_state

LOCATION_LEARNERS = ("linear", "warped_linear", "gaussian_process", "forest", "gaussian_process_and_forest")
BUILTIN_LEARNERS = (*LOCATION_LEARNERS, "shared_process", "boosted_trees")
"""The learners of the location. Files of formats 1 to 3 have only those of `LOCATION_LEARNERS`."""

SCALE_LEARNERS = (
    "linear",
    "kernel",
    "forest",
    "all_tasks",
    "distance",
    "near_distance",
    "warp",
    "centre",
    "disagreement",
)
"""The predictors of the log scale, in the order of `_stack_log_scales`, which defines them."""

_NOVELTY_PREDICTORS = ("distance", "near_distance", "disagreement")
"""Only these predictors detect a row that is less certain than any in training. They may exceed their range by 1."""

_FOREST_LEAF_ROWS = 2
_RESIDUAL_FOREST_LEAF_ROWS = 3
"""The minimum rows in a leaf. The process's residuals are mostly noise, so their forest averages more."""

_MIN_DISAGREEMENT_WEIGHT = 0.02
_DISAGREEMENT_OFFSET = 0.5
"""A learner with no weight in the blend still counts in the disagreement, which matters from half a residual scale."""

_PRECISION_CACHE_BYTES = 2**28


class EnsemblePredictions(NamedTuple):
    """The (row, task, learner) standardised locations and log scales, and the (row, task) terms of extrapolation."""

    locations: np.ndarray
    log_scales: np.ndarray
    extrapolation_variance: np.ndarray | None = None
    extrapolation_log_scale: np.ndarray | None = None
    extrapolation_shift: np.ndarray | None = None


@register_state("stacking.ensemble")
@dataclass(frozen=True)
class Ensemble:
    """A map from (row, column) features to `EnsemblePredictions`.

    The log scales are centred by `log_scale_means`, and clipped to bounds near their training range.
    """

    encoding: FeatureEncoding
    location_learners: LocationLearners
    scale_learners: ScaleLearners
    log_scale_means: np.ndarray
    min_log_scales: np.ndarray
    max_log_scales: np.ndarray
    extrapolation: Extrapolation | None = None
    drift: Drift | None = None

    @property
    def learner_names(self) -> tuple[str, ...]:
        return BUILTIN_LEARNERS[: self.blend_weights.shape[1]]

    @property
    def scale_learner_names(self) -> tuple[str, ...]:
        return SCALE_LEARNERS

    @property
    def blend_weights(self) -> np.ndarray:
        return self.location_learners.blend_weights

    def get_task_kernels(self) -> list[MaternKernel]:
        return self.location_learners.get_task_kernels()

    def __call__(self, X: np.ndarray) -> EnsemblePredictions:
        if self.extrapolation is None:
            return self._predict_within_range(X)
        clipped_features, rays = self.extrapolation.clip_features(self.encoding.design, X)
        locations, log_scales, *_ = self._predict_within_range(clipped_features)
        variances, log_scale_increases = np.zeros((2, *locations.shape[:2]))
        if len(row_indices := rays.row_indices):
            learners = self.location_learners
            inner_features = self.encoding(rays.inner_features)
            boundary_locations = learners.blend_locations(locations[row_indices])
            inner_locations = learners.blend_locations(learners(inner_features))
            shifts, variances[row_indices] = self.extrapolation.continue_location(
                rays, boundary_locations - inner_locations
            )
            if self.drift is not None:
                drift_shifts, drift_variances = self.drift.predict(rays.directions * rays.distances)
                shifts += drift_shifts
                variances[row_indices] += drift_variances
            locations[row_indices] += shifts[..., None]
            # The linear learner of the scale is the one that does not level off near a boundary.
            linear_learner = self.scale_learners.linear
            increases = linear_learner(self.encoding(clipped_features[row_indices]).scale_terms) - linear_learner(
                inner_features.scale_terms
            )
            increases += learners.compute_log_jacobians(boundary_locations) - learners.compute_log_jacobians(
                inner_locations
            )
            log_scale_increases[row_indices] = continue_log_scale(rays, increases)
        return EnsemblePredictions(locations, log_scales, variances, log_scale_increases)

    def _predict_within_range(self, X: np.ndarray) -> EnsemblePredictions:
        features = self.encoding(X)
        locations = self.location_learners(features)
        log_stds = np.zeros((*locations.shape[:2], 2))
        for (task_indices, process), precisions in zip(self._variance_processes, self._precisions, strict=True):
            log_stds[:, task_indices] = process.predict_log_stds(features.compressed, precisions=precisions)[:, None]
        log_scales = _stack_log_scales(self.location_learners, locations, self.scale_learners(features), log_stds)
        return EnsemblePredictions(
            locations, np.clip(log_scales - self.log_scale_means, self.min_log_scales, self.max_log_scales)
        )

    @property
    def _variance_processes(self) -> list[SharedProcess]:
        """The processes that give the predictive variances: the shared ones, if the file has them."""
        return list(self.location_learners.shared_processes) or self.location_learners.list_processes()

    @cached_property
    def _precisions(self) -> list[list[np.ndarray]]:
        """The precisions of as many of `_variance_processes` as fit in `_PRECISION_CACHE_BYTES`."""
        precisions = []
        byte_count = 0
        for _, process in self._variance_processes:
            precisions.append(process.compute_precisions() if byte_count < _PRECISION_CACHE_BYTES else [])
            byte_count += sum(precision.nbytes for precision in precisions[-1])
        return precisions

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_precisions"}

    def add_rows(self, X: np.ndarray, Y: np.ndarray) -> Ensemble:
        """Return it with the processes also conditioned on the standardised `Y`, which has NaN for missing values."""
        features = self.encoding(X)
        learners = self.location_learners
        processes = learners.list_processes()
        has_varying_noise = any(process.noise_multiplier.exponent for _, process in processes)
        log_scales = np.mean(self.scale_learners(features), 0) if has_varying_noise else np.zeros(Y.shape)
        warped_outputs = np.stack([warp(y) for warp, y in zip(learners.warps, Y.T, strict=True)], 1)

        def update_process(item: SharedProcess) -> SharedProcess:
            row_mask = ~np.isnan(Y[:, item.task_indices]).all(1)
            if not row_mask.any():
                return item
            entries = np.ix_(row_mask, item.task_indices)
            arguments = features.compressed[row_mask], warped_outputs[entries], log_scales[entries].mean(1)
            return item._replace(process=item.process.add_rows(*arguments))

        learners = _replace_processes(learners, map_processes(update_process, processes, len(Y)))
        extrapolation = self.extrapolation and self.extrapolation.extend_range(
            self.encoding.design.standardise_features(X)
        )
        ensemble = replace(self, location_learners=learners, extrapolation=extrapolation)
        return ensemble.update_drift(X, Y)

    def update_drift(self, X: np.ndarray, Y: np.ndarray) -> Ensemble:
        """Return it with the drift's level filtered from these rows, if they reach the end of the training period."""
        if self.drift is None or self.extrapolation is None:
            return self
        times = self.encoding.design.standardise_features(X)[:, self.drift.time_index]
        if times.max() < self.extrapolation.upper_bounds[self.drift.time_index] - self.drift.time_constants.max():
            return self
        row_indices = np.argsort(times, kind="stable")[-RECENT_ROW_COUNT:]
        learners = self.location_learners
        residuals = Y[row_indices] - learners.blend_locations(learners(self.encoding(X[row_indices])))
        return replace(self, drift=self.drift.update_offsets(times[row_indices], residuals))


def fit_ensemble(
    encoding: FeatureEncoding,
    X: np.ndarray,
    Y: np.ndarray,
    warpable_mask: np.ndarray,
    log_units: np.ndarray,
    folds: np.ndarray,
    rng: np.random.Generator,
) -> tuple[Ensemble, EnsemblePredictions]:
    """Return the learners of the standardised `Y`, which has NaN for missing values, and their held-out predictions."""
    features = encoding(X)
    observed_mask = ~np.isnan(Y)
    with create_progress_bar("Learners", 5) as progress_bar:
        smoother = RidgeSmoother(features.standardised, folds)
        penalties = smoother.choose_penalties(np.nan_to_num(Y))
        ridge, ridge_means = fit_ridge(smoother, Y, penalties)
        linear_learner, unwarped_means = blend_with_sparse_fit(smoother, Y, ridge, ridge_means)
        baseline_means = predict_baseline(features.compressed, Y, unwarped_means, folds, rng)
        warps, encoding, warped_smoother = choose_transforms(
            encoding, X, Y, smoother, penalties, baseline_means, warpable_mask
        )
        features = encoding(X)
        points = features.compressed
        warped_outputs = np.stack([warp(y) for warp, y in zip(warps, Y.T, strict=True)], 1)
        warped_linear_learner, linear_means = linear_learner, unwarped_means
        if warped_smoother is not smoother or any(warp.sign for warp in warps):
            warped_linear_learner, linear_means = blend_with_sparse_fit(
                warped_smoother, warped_outputs, *fit_ridge(warped_smoother, warped_outputs)
            )
        progress_bar.update()

        nonlinearities = np.nanstd(Y - unwarped_means, 0) / (np.nanstd(Y - baseline_means, 0) + 1e-12)
        effective_fraction = compute_effective_sample_fraction(Y - baseline_means)
        linear_errors = np.nanstd(warped_outputs - linear_means, 0)
        fits = fit_processes(points, warped_outputs, folds, linear_errors, nonlinearities, effective_fraction, rng)
        progress_bar.update(2)

        def blend_means(*means: np.ndarray) -> np.ndarray:
            return blend_predictions(np.stack([linear_means, *means], -1), warped_outputs)[0]

        # Trees are screened against the learners before them, whose blend also replaces the missing values.
        means = fits.stack_held_out_means(points)
        reference = blend_means(*means)
        filled_targets = np.where(observed_mask, warped_outputs, reference)
        forest, forest_means = fit_forest(points, filled_targets, folds, TREE_COUNT, _FOREST_LEAF_ROWS, rng, reference)
        boosted_trees, boosted_means = fit_boosted_trees(
            points, filled_targets, folds, blend_means(*means, forest_means), rng
        )
        errors = warped_outputs - blend_means(*means, forest_means, boosted_means)
        prior_factors = encoding.design.get_scale_prior_factors()
        scale_learners, log_errors = fit_scale_learners(
            features, errors, fits.get_relevances(), folds, prior_factors, rng
        )
        progress_bar.update()

        fits = fits.refit_with_varying_noise(np.mean(log_errors, 0))
        shared_means, process_means = fits.stack_held_out_means(points)
        residual_scale = np.nanstd(warped_outputs - process_means, axis=0) + 1e-12
        residuals = np.where(observed_mask, warped_outputs - process_means, 0) / residual_scale
        residual_forest, residual_means = fit_forest(
            points, residuals, folds, TREE_COUNT, _RESIDUAL_FOREST_LEAF_ROWS, rng, np.zeros(Y.shape)
        )
        corrected_means = process_means + residual_scale * residual_means
        locations = stack_locations(
            unwarped_means,
            warps,
            [linear_means, process_means, forest_means, corrected_means, shared_means, boosted_means],
        )
        task_processes = {fit.data.task_indices[0]: fit.process for fit in fits.task_fits}
        learners = LocationLearners(
            warps,
            linear_learner,
            warped_linear_learner,
            tuple(map(task_processes.get, range(Y.shape[1]))),
            forest,
            residual_forest,
            residual_scale,
            blend_predictions(locations, Y)[1],
            tuple(SharedProcess(fit.data.task_indices, fit.process) for fit in fits.shared_fits),
            fits.task_kernels,
            boosted_trees,
            has_compressed_inputs=warped_smoother is not smoother,
        )
        log_stds = _predict_held_out_log_stds(fits.shared_fits, Y.shape)
        progress_bar.update()

    log_scales = _stack_log_scales(learners, locations, log_errors, log_stds)
    log_scale_means = log_scales.mean(0)
    log_scales -= log_scale_means
    errors = Y - learners.blend_locations(locations)
    extrapolation = fit_extrapolation(encoding, smoother, ridge, penalties, Y - ridge_means, errors, log_units)
    log_scale_bounds = compute_log_scale_bounds(log_scales, SCALE_LEARNERS)
    ensemble = Ensemble(encoding, learners, scale_learners, log_scale_means, *log_scale_bounds, extrapolation)
    for time_index in encoding.design.time_indices[:1]:
        drift = estimate_drift(time_index, features.standardised[:, time_index], Y - ridge(features.standardised))
        ensemble = replace(ensemble, drift=drift).update_drift(X, Y)
    return ensemble, EnsemblePredictions(locations, log_scales, *np.zeros((2, *Y.shape)))


def fit_extrapolation(
    encoding: FeatureEncoding,
    smoother: RidgeSmoother,
    linear: Ridge,
    penalties: np.ndarray,
    linear_errors: np.ndarray,
    errors: np.ndarray,
    log_units: np.ndarray,
) -> Extrapolation:
    """Return the continuation of an ensemble with the held-out (row, task) `errors`, by the ridge fit `linear`."""
    slopes = linear.weights[: len(encoding.design.numeric_indices)]
    effective_fraction = compute_effective_sample_fraction(errors)
    return Extrapolation.from_ridge(
        encoding.design, smoother, slopes, penalties, linear_errors, errors, effective_fraction, log_units
    )


def compute_log_scale_bounds(log_scales: np.ndarray, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the (task, learner) bounds at new rows of the training `log_scales`, whose predictors are `names`."""
    return log_scales.min(0), log_scales.max(0) + np.isin(names, _NOVELTY_PREDICTORS)


def _replace_processes(learners: LocationLearners, processes: Sequence[SharedProcess]) -> LocationLearners:
    """Return `learners` with these `processes`, which are in the order of `list_processes`."""
    shared_count = len(learners.shared_processes)
    task_processes = {task_indices[0]: process for task_indices, process in processes[shared_count:]}
    return replace(
        learners,
        shared_processes=tuple(processes[:shared_count]),
        processes=tuple(map(task_processes.get, range(len(learners.warps)))),
    )


def _predict_held_out_log_stds(fits: Sequence[ProcessFit], shape: tuple[int, ...]) -> np.ndarray:
    """Return the (row, task, 2) results of `predict_log_stds`, with the task's mean at a missing value."""

    def predict_fit(fit: ProcessFit) -> np.ndarray:
        return fit.process.predict_log_stds(fit.data.X, fit.data.folds)

    log_stds = np.zeros((*shape, 2))
    all_log_stds = get_executor().map_tasks(predict_fit, fits, "the processes' variances")
    for (data, *_), fit_log_stds in zip(fits, all_log_stds, strict=True):
        log_stds[:, data.task_indices] = fit_log_stds.mean(0)
        log_stds[np.ix_(data.row_mask, data.task_indices)] = fit_log_stds[:, None]
    return log_stds


def _stack_log_scales(
    learners: LocationLearners, locations: np.ndarray, log_errors: list[np.ndarray], log_stds: np.ndarray
) -> np.ndarray:
    """Return the (row, task, learner) predictors of `SCALE_LEARNERS`.

    They are the three predicted `log_errors`, their mean over all tasks, the processes' two `log_stds`, the warp's log
    Jacobian, the squashed location, and the log disagreement of the `locations`.
    """
    blended_locations = learners.blend_locations(locations)
    log_jacobians = learners.compute_log_jacobians(blended_locations)
    task_mean = np.broadcast_to(np.mean(log_errors, 0).mean(1, keepdims=True), blended_locations.shape)
    log_disagreement = compute_disagreement(locations, learners.blend_weights, learners.residual_scale, log_jacobians)
    return np.stack(
        [
            *log_errors,
            task_mean,
            *np.moveaxis(log_stds, -1, 0),
            log_jacobians,
            np.tanh(blended_locations / 2),
            log_disagreement,
        ],
        -1,
    )


def compute_disagreement(
    locations: np.ndarray, weights: np.ndarray, residual_scale: np.ndarray, log_jacobians: np.ndarray | float = 0.0
) -> np.ndarray:
    """Return the (row, task) log weighted standard deviation of (row, task, learner) `locations`, with a floor."""
    deviations = locations - (locations * weights).sum(-1, keepdims=True)
    disagreement = np.sqrt((deviations**2 * (weights + _MIN_DISAGREEMENT_WEIGHT)).sum(-1))
    return np.log(disagreement * np.exp(-log_jacobians) + _DISAGREEMENT_OFFSET * residual_scale)
