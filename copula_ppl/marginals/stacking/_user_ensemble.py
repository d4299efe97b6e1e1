"""The ensemble of a stack with the user's learners, alone or beside the built-in ones."""

from dataclasses import dataclass, replace

import numpy as np

from copula_ppl._data.frames import find_unseen_labels
from copula_ppl._data.tables import TableLike
from copula_ppl._numerics.ridge import RidgeSmoother, fit_ridge
from copula_ppl._runtime.executor import get_executor
from copula_ppl.marginals.kernels import (
    MIN_NOISE_VARIANCE,
    FeatureEncoding,
    KernelSearch,
    MaternKernel,
    blend_predictions,
)
from copula_ppl.marginals.stacking._ensemble import (
    SCALE_LEARNERS,
    Ensemble,
    EnsemblePredictions,
    compute_disagreement,
    compute_log_scale_bounds,
    fit_extrapolation,
)
from copula_ppl.marginals.stacking._extrapolation import (
    RECENT_ROW_COUNT,
    Drift,
    Extrapolation,
    ExtrapolationRays,
    continue_log_scale,
    estimate_drift,
)
from copula_ppl.marginals.stacking._scale_learners import ScaleLearners, fit_scale_learners
from copula_ppl.marginals.stacking._user_learners import UserLearners
from copula_ppl.storage import register_state

_ERROR_PREDICTORS = ("linear", "kernel", "forest", "all_tasks", "centre", "disagreement")
_DISTANCE_PREDICTORS = ("distance", "near_distance")
"""The predictors of the log scale. The second kind comes from the built-in Gaussian processes."""

_FLATNESS_ROW_COUNT = 8


@register_state("stacking.user_ensemble")
@dataclass(frozen=True)
class UserEnsemble:
    """A map from (row, column) features to `EnsemblePredictions`, in which the user's learners follow any `builtin`.

    Attributes
    ----------
    blend_weights, residual_scale
        The (task, learner) least-squares weights, and the (task,) standard deviation of the held-out errors.
    flat_mask
        Whether each of the user's learners is constant beyond the training range, as trees are. Such a learner is
        continued by `extrapolation` and `drift`. The others keep their own predictions there.
    """

    encoding: FeatureEncoding
    learners: UserLearners
    builtin: Ensemble | None
    blend_weights: np.ndarray
    residual_scale: np.ndarray
    kernels: tuple[MaternKernel, ...]
    scale_learners: ScaleLearners
    flat_mask: np.ndarray
    extrapolation: Extrapolation
    drift: Drift | None = None
    log_scale_means: np.ndarray | float = 0.0
    min_log_scales: np.ndarray | float = -np.inf
    max_log_scales: np.ndarray | float = np.inf

    @property
    def learner_names(self) -> tuple[str, ...]:
        return (*(self.builtin.learner_names if self.builtin else ()), *self.learners.names)

    @property
    def scale_learner_names(self) -> tuple[str, ...]:
        return (*_ERROR_PREDICTORS, *(_DISTANCE_PREDICTORS if self.builtin else ()))

    def get_task_kernels(self) -> list[MaternKernel]:
        return list(self.kernels)

    def bind_labels(self, X: TableLike) -> UserEnsemble:
        """Return it for predictions at `X`, whose unseen labels the learners then get."""
        return replace(
            self, learners=self.learners.bind_labels(find_unseen_labels(self.learners.fold_models.schema, X))
        )

    def add_rows(self, X: np.ndarray, Y: np.ndarray) -> UserEnsemble:
        """Return it with the built-in processes also conditioned on these rows. The user's learners are unchanged."""
        return replace(self, builtin=self.builtin and self.builtin.add_rows(X, Y))

    def __call__(self, X: np.ndarray) -> EnsemblePredictions:
        clipped_features, rays = self.extrapolation.clip_features(self.encoding.design, X)
        locations = self.learners(X)
        shifts, variances = np.zeros((2, *locations.shape))
        log_scale_increases = np.zeros(locations.shape[:2])
        if len(row_indices := rays.row_indices):
            for index in range(locations.shape[-1]):
                shifts[row_indices, :, index], variances[row_indices, :, index] = self._continue_learner(
                    index, locations[row_indices, :, index], clipped_features[row_indices], rays
                )
            boundary_log_scales, inner_log_scales = (
                self.scale_learners.linear(self.encoding(features).scale_terms)
                for features in (clipped_features[row_indices], rays.inner_features)
            )
            log_scale_increases[row_indices] = continue_log_scale(rays, boundary_log_scales - inner_log_scales)
        builtin_predictions = None if self.builtin is None else self.builtin(X)
        if builtin_predictions is not None:
            assert builtin_predictions.extrapolation_variance is not None
            locations = np.dstack([builtin_predictions.locations, locations])
            shifts = np.dstack([np.zeros(builtin_predictions.locations.shape), shifts])
            builtin_count = builtin_predictions.locations.shape[-1]
            variances = np.dstack([*[builtin_predictions.extrapolation_variance] * builtin_count, variances])
        log_scales = self.stack_log_scales(
            locations + shifts, self.scale_learners(self.encoding(clipped_features)), builtin_predictions
        )
        variance, shift = (np.array([variances, shifts]) * self.blend_weights).sum(-1)
        return EnsemblePredictions(locations, log_scales, variance, log_scale_increases, shift)

    def _continue_learner(
        self, index: int, locations: np.ndarray, clipped_features: np.ndarray, rays: ExtrapolationRays
    ) -> tuple[np.ndarray | float, np.ndarray]:
        """Return the shift and the variance of one learner's (row, task) `locations` at the rows of `rays`."""
        is_flat = self.flat_mask[index]
        if is_flat:
            secants = locations - self.learners(rays.inner_features, [index])[..., 0]
        else:
            secants = rays.directions @ self.extrapolation.slopes * rays.baselines
        shifts, variances = self.extrapolation.continue_location(rays, secants)
        # A date that is clipped to the range has another weekday and season, so the comparison would be of those.
        if not is_flat and not self.learners.fold_models.schema.date_indices:
            variances += (locations - self.learners(clipped_features, [index])[..., 0] - shifts) ** 2
        if self.drift is not None:
            drift_shifts, drift_variances = self.drift.predict(rays.directions * rays.distances)
            shifts += drift_shifts
            variances += drift_variances
        return shifts if is_flat else 0.0, variances

    def stack_log_scales(
        self, locations: np.ndarray, log_errors: list[np.ndarray], builtin: EnsemblePredictions | None
    ) -> np.ndarray:
        """Return the centred (row, task, learner) predictors of `scale_learner_names`."""
        blended_locations = (locations * self.blend_weights).sum(-1)
        task_mean = np.broadcast_to(np.mean(log_errors, 0).mean(1, keepdims=True), blended_locations.shape)
        disagreement = compute_disagreement(locations, self.blend_weights, self.residual_scale)
        predictors = [*log_errors, task_mean, np.tanh(blended_locations / 2), disagreement]
        if builtin is not None:
            predictors += [builtin.log_scales[..., SCALE_LEARNERS.index(name)] for name in _DISTANCE_PREDICTORS]
        return np.clip(np.stack(predictors, -1) - self.log_scale_means, self.min_log_scales, self.max_log_scales)


def fit_user_ensemble(
    encoding: FeatureEncoding,
    learners: UserLearners,
    locations: np.ndarray,
    builtin_fit: tuple[Ensemble, EnsemblePredictions] | None,
    log_units: np.ndarray,
    blocks: np.ndarray,
    rng: np.random.Generator,
) -> tuple[UserEnsemble, EnsemblePredictions]:
    """Return the ensemble of `learners`, whose held-out predictions are `locations`, and its own held-out ones."""
    X = learners.fold_models.features
    Y = learners.fold_models.targets
    builtin_ensemble, builtin_predictions = builtin_fit or (None, None)
    encoding = builtin_ensemble.encoding if builtin_ensemble else encoding  # The kernels are in its units.
    features = encoding(X)
    if builtin_predictions is not None:
        locations = np.dstack([builtin_predictions.locations, locations])
    blended_locations, blend_weights = blend_predictions(locations, Y)
    errors = Y - blended_locations
    residual_scale = np.nanstd(errors, 0) + 1e-12

    if builtin_ensemble:
        kernels = builtin_ensemble.get_task_kernels()
    else:
        kernels = _estimate_kernels(features.compressed, Y, residual_scale, rng)
    relevances = [np.asarray(kernel.relevance) for kernel in kernels]
    prior_factors = encoding.design.get_scale_prior_factors()
    scale_learners, log_errors = fit_scale_learners(features, errors, relevances, blocks, prior_factors, rng)

    smoother = RidgeSmoother(features.standardised, blocks)
    penalties = smoother.choose_penalties(np.nan_to_num(Y))
    linear_learner, linear_means = fit_ridge(smoother, Y, penalties)
    extrapolation = fit_extrapolation(
        encoding, smoother, linear_learner, penalties, Y - linear_means, errors, log_units
    )
    drift = None
    for time_index in encoding.design.time_indices[:1]:
        times = features.standardised[:, time_index]
        if (drift := estimate_drift(time_index, times, Y - linear_learner(features.standardised))) is not None:
            row_indices = np.argsort(times, kind="stable")[-RECENT_ROW_COUNT:]
            drift = drift.update_offsets(times[row_indices], Y[row_indices] - learners(X[row_indices]).mean(-1))

    ensemble = UserEnsemble(
        encoding,
        learners,
        builtin_ensemble,
        blend_weights,
        residual_scale,
        tuple(kernels),
        scale_learners,
        np.array([_is_flat_beyond_range(learners, index) for index in range(len(learners.names))]),
        extrapolation,
        drift,
    )
    log_scales = ensemble.stack_log_scales(locations, log_errors, builtin_predictions)
    log_scale_means = log_scales.mean(0)
    log_scales -= log_scale_means
    lower_bounds, upper_bounds = compute_log_scale_bounds(log_scales, ensemble.scale_learner_names)
    ensemble = replace(
        ensemble, log_scale_means=log_scale_means, min_log_scales=lower_bounds, max_log_scales=upper_bounds
    )
    return ensemble, EnsemblePredictions(locations, log_scales, *np.zeros((3, *Y.shape)))


def _estimate_kernels(
    points: np.ndarray, Y: np.ndarray, residual_scale: np.ndarray, rng: np.random.Generator
) -> list[MaternKernel]:
    """Return each task's kernel, which sets the metric of its scale and the smoothness of its mean's error."""

    task_rngs = rng.spawn(Y.shape[1])

    def estimate_kernel(task: int) -> MaternKernel:
        row_mask = ~np.isnan(Y[:, task])
        search = KernelSearch(points[row_mask], Y[row_mask, task], task_rngs[task])
        search.fit_independently()
        kernel = MaternKernel.from_log_parameters(search.log_parameters)
        return kernel._replace(noise_variance=residual_scale[task] ** 2 + MIN_NOISE_VARIANCE)

    return get_executor().map_local(estimate_kernel, range(Y.shape[1]))


def _is_flat_beyond_range(learners: UserLearners, index: int) -> bool:
    """Return whether a learner predicts the same at two distances above the range of the nonbinary features."""
    design = learners.design
    numeric_indices = list(design.nonbinary_indices)
    column_indices = np.array(design.numeric_indices, int)[numeric_indices]
    features = np.tile(learners.fold_models.features[:_FLATNESS_ROW_COUNT], (2, 1, 1))
    for probe_features, distance in zip(features, (0.3, 1.0), strict=True):
        probe_features[:, column_indices] = (design.mean + design.std * (design.maximum + distance))[numeric_indices]
    try:
        return np.array_equal(*(learners(probe_features, [index]) for probe_features in features))
    except ValueError:  # The learner rejects values beyond the range, so it needs no continuation.
        return False
