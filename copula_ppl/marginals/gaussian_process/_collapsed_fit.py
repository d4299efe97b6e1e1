"""The fit for normal noise: infer the hyperparameters, then condition on a few posterior samples in closed form."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from jax.tree_util import Partial
from scipy.optimize import minimize
from scipy.special import expit, logsumexp

from copula_ppl._data.observations import Observations
from copula_ppl._data.tables import Table
from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl._numerics.level_effects import LevelEffects, fit_level_effects
from copula_ppl.inference import Inference, Posterior, PosteriorDensity
from copula_ppl.marginals._base import FittedMarginals
from copula_ppl.marginals._inputs import ModelInputs
from copula_ppl.marginals._normal_scores import Scores, compute_weighted_scores
from copula_ppl.marginals._predictive import Predictive
from copula_ppl.marginals.gaussian_process._basis import (
    InitialKernelFit,
    NoiseBasis,
    compute_noise_terms,
    create_shared_kernel,
)
from copula_ppl.marginals.gaussian_process._collapsed_errors import fit_mean_error
from copula_ppl.marginals.gaussian_process._collapsed_inference import infer_hyperparameters
from copula_ppl.marginals.gaussian_process._collapsed_model import (
    SAMPLE_INDEX_SITE,
    CollapsedModel,
    KernelHyperparameters,
    TrainingSubset,
    create_kernel_prior,
    observe_subset,
)
from copula_ppl.marginals.kernels import (
    DebiasingTerms,
    FeatureEncoding,
    IndependentPosteriors,
    LatentMoments,
    MultiTaskPosterior,
    compute_exact_posterior,
    compute_squared_distances,
    condition_dense_multi_task,
    condition_fitc,
    condition_kronecker,
    select_inducing_points,
)
from copula_ppl.storage import register_state

MIN_SAMPLE_COUNT = 4
_MAX_SAMPLE_COUNT = 16
_SAMPLE_ELEMENT_BUDGET = 2**24
"""Each conditioned sample stores its precision factors. As many are kept as have this many elements in all."""

_MAX_SUBSET_ROWS = 600
_MAX_SUBSET_ENTRIES = 1200
"""Inference is cubic in a task's rows, or in the entries of the dense form. Only `method="exact"` exceeds these."""

_CLUSTER_SIZE = 20
"""A third of a subset's rows are clusters of this many neighbours."""

_VALIDATION_BLOCK_COUNT = 20
"""Consecutive rows are often near duplicates, so a task's exact process is scored on this many held-out blocks."""

_LOG_SCALE_CORRECTION_PRIOR_SCALE = 0.3
"""The held-out residuals are already about standard, so their scale is expected to be within 30% or so of 1."""


class CollapsedFitOptions(NamedTuple):
    """The form of a fit with normal noise.

    Attributes
    ----------
    is_kronecker, is_dense
        Whether the tasks are correlated, and whether missing values or varying noise then require dense algebra.
    uses_all_rows
        Whether the hyperparameters are inferred from all rows, however many.
    inducing_count
        The number of inducing points, or None to condition exactly.
    calibrated_mask
        The tasks whose tail weight and scale are fitted to their held-out residuals.
    """

    is_kronecker: bool
    is_dense: bool
    uses_all_rows: bool
    inducing_count: int | None
    calibrated_mask: np.ndarray


@register_state("gaussian_process.conditioned_samples")
@dataclass(frozen=True)
class ConditionedSamples:
    """A map from features to the derived inputs of `CollapsedModel`, with a posterior for each of `hyperparameters`.

    With categorical features, `level_effects` has each sample's effects, and `variance_ratios` the (sample, task)
    factors that remove the error of the initial effects from the processes' variances. The (sample, term, task)
    `debiasing_weights` multiply `debiasing_terms`. Both are None in a file that predates them.
    """

    encoding: FeatureEncoding
    noise_basis: NoiseBasis | None
    min_noise_scales: np.ndarray
    hyperparameters: tuple[KernelHyperparameters, ...]
    posteriors: tuple[MultiTaskPosterior, ...]
    log_scale_corrections: np.ndarray
    level_effects: tuple[LevelEffects, ...] = ()
    variance_ratios: np.ndarray | None = None
    debiasing_terms: DebiasingTerms | None = None
    debiasing_weights: np.ndarray | None = None

    def __call__(self, X: np.ndarray) -> dict[str, np.ndarray]:
        points = self.encoding(X).compressed
        factors = self.encoding.design.get_factors(X)
        level_moments = [effects.predict(factors) for effects in self.level_effects]
        derived_inputs = self.combine_moments(X, [posterior(points) for posterior in self.posteriors], level_moments)
        if self.debiasing_terms is not None and self.debiasing_weights is not None:
            terms = self.debiasing_terms(points)
            derived_inputs["means"] += (terms @ self.debiasing_weights).swapaxes(0, 1)
            derived_inputs |= {"points": points, "debiasing_terms": terms}
        return derived_inputs

    def combine_moments(
        self,
        X: np.ndarray,
        latent_moments: Sequence[LatentMoments],
        level_moments: Sequence[tuple[np.ndarray, np.ndarray]] = (),
    ) -> dict[str, np.ndarray]:
        """Return the derived inputs, given each sample's moments of the process and of any levels' effects."""
        noise_terms = compute_noise_terms(self.noise_basis, X)[None]
        sample_variances = [
            moments.variance + sample.compute_noise_variances(noise_terms, self.min_noise_scales)
            for sample, moments in zip(self.hyperparameters, latent_moments, strict=True)
        ]
        variances = np.stack(sample_variances, 1)
        means = np.stack([moments.mean for moments in latent_moments], 1)
        if level_moments:
            level_means, level_variances = np.moveaxis(level_moments, 0, 2)
            means += level_means
            variances = self.variance_ratios * variances + level_variances
        return {"means": means, "log_scales": np.log(variances) / 2 + self.log_scale_corrections}


def fit_collapsed_model(
    initial_fit: InitialKernelFit,
    options: CollapsedFitOptions,
    X: Table,
    Y: Observations,
    inference: Inference,
    rng: np.random.Generator,
) -> FittedMarginals:
    """Infer the hyperparameters, condition on a few of their samples, and calibrate on the held-out residuals."""
    observed_mask = ~np.isnan(Y.values)
    filled_outputs = np.where(observed_mask, Y.values, np.nanmedian(Y.values, 0))
    noise_terms = compute_noise_terms(initial_fit.noise_basis, X.values)
    subset = _select_subset(initial_fit, options, noise_terms, filled_outputs, observed_mask, rng)
    model, posterior = _infer_model(initial_fit, options, subset, X, inference, rng)

    is_subsampled = subset.observed_mask.sum() < observed_mask.sum()
    if is_subsampled:  # The draws overstate the uncertainty given all rows, so their mean is used.
        draws = {name: values.mean(0, keepdims=True) for name, values in posterior.thin_draws().items()}
    else:
        draws = posterior.thin_draws(_choose_sample_count(observed_mask, options))
    sample_draws = [dict(zip(draws, values, strict=True)) for values in zip(*draws.values(), strict=True)]
    hyperparameters, Z, log_jacobians = zip(
        *(model.evaluate_draw(draw, filled_outputs) for draw in sample_draws), strict=True
    )
    Z = np.where(observed_mask, Z, np.nan)
    targets = Z - initial_fit.levels.held_out_means

    inducing_points = None
    if options.inducing_count is not None:
        inducing_points = [
            select_inducing_points(
                hyperparameters[0].get_kernel(task), initial_fit.points[row_mask], options.inducing_count, rng
            )
            for task, row_mask in enumerate(observed_mask.T)
        ]
    validation_masks = [] if Y.groups is None else FoldAssignment(len(Y), Y.groups).split_rows()
    min_noise_scales = model.min_noise_scales
    posteriors = []
    held_out_moments = []
    for sample, z in zip(hyperparameters, targets, strict=True):
        noise_variances = sample.compute_noise_variances(noise_terms[None], min_noise_scales)
        sample_posterior, moments = _condition_with_folds(
            sample, options, initial_fit.points, z, noise_variances, inducing_points, validation_masks
        )
        posteriors.append(sample_posterior)
        held_out_moments.append(moments)
    if is_subsampled:
        hyperparameters = (
            _refit_noise(hyperparameters[0], noise_terms, min_noise_scales, targets[0], held_out_moments[0]),
        )

    samples = ConditionedSamples(
        initial_fit.encoding,
        initial_fit.noise_basis,
        min_noise_scales,
        hyperparameters,
        tuple(posteriors),
        np.zeros(Z.shape[2]),
    )
    samples, derived_inputs = _add_level_effects(samples, X, Z, held_out_moments)
    log_scale_corrections, raw_tail_weights = _calibrate_tasks(
        Z, np.array(log_jacobians), derived_inputs, options.calibrated_mask
    )
    mean_error = fit_mean_error(
        initial_fit,
        hyperparameters,
        samples.level_effects,
        min_noise_scales,
        Z,
        derived_inputs,
        Y.groups,
        rng.spawn(1)[0],
    )
    samples = replace(
        samples,
        log_scale_corrections=log_scale_corrections,
        debiasing_terms=mean_error.debiasing_terms,
        debiasing_weights=mean_error.debiasing_weights,
    )
    derived_inputs |= {"points": initial_fit.points, "debiasing_terms": mean_error.held_out_terms}
    warp_samples = {name: values for name, values in draws.items() if name.endswith("bend_raw")}
    model = replace(
        model,
        raw_tail_weights=raw_tail_weights,
        warp_samples=warp_samples,
        function_draws=mean_error.function_draws,
        known_level_variances=tuple(
            variances * np.exp(2 * log_scale_corrections) for variances in mean_error.level_variances
        ),
    )
    inputs = ModelInputs(
        X.values, derived_inputs | {"log_scales": derived_inputs["log_scales"] + log_scale_corrections}
    )
    findings = _create_findings(hyperparameters, options, model.feature_names, Y)
    return _create_fitted_marginals(model, posterior, samples, inputs, Y, findings)


def _select_subset(
    initial_fit: InitialKernelFit,
    options: CollapsedFitOptions,
    noise_terms: np.ndarray,
    Y: np.ndarray,
    observed_mask: np.ndarray,
    rng: np.random.Generator,
) -> TrainingSubset:
    """Return each task's rows for inference, padded with masked repeats to a common length."""
    row_masks = [observed_mask.any(1)] if options.is_kronecker else observed_mask.T
    row_indices_by_task = [np.flatnonzero(row_mask) for row_mask in row_masks]
    if not options.uses_all_rows:
        max_rows = _MAX_SUBSET_ROWS
        if options.is_dense:
            max_rows = min(max_rows, int(_MAX_SUBSET_ENTRIES / observed_mask[row_indices_by_task[0]].sum(1).mean()))
        scaled_points = initial_fit.points * create_shared_kernel(initial_fit.log_parameters).relevance
        row_indices_by_task = [
            indices[_sample_rows(scaled_points[indices], max_rows, rng)] for indices in row_indices_by_task
        ]
    row_count = max(map(len, row_indices_by_task))
    row_indices = np.array([np.resize(indices, row_count) for indices in row_indices_by_task])
    unpadded_mask = np.transpose([np.arange(row_count) < len(indices) for indices in row_indices_by_task])
    Y, observed_mask, offsets = (
        np.take_along_axis(array, row_indices.T, 0) for array in (Y, observed_mask, initial_fit.levels.held_out_means)
    )
    observed_indices = np.nonzero(observed_mask) if options.is_dense else None
    return TrainingSubset(
        initial_fit.points[row_indices],
        noise_terms[row_indices],
        Y,
        observed_mask & unpadded_mask,
        observed_indices,
        offsets,
    )


def _sample_rows(points: np.ndarray, max_rows: int, rng: np.random.Generator) -> np.ndarray:
    """Return row indices that include clusters of neighbours, which show the short-range structure."""
    if len(points) <= max_rows:
        return np.arange(len(points))
    selected_mask = np.zeros(len(points), bool)
    for centre_index in rng.choice(len(points), max_rows // 3 // _CLUSTER_SIZE):
        distances = compute_squared_distances(points[[centre_index]], points)[0]
        selected_mask[np.argpartition(distances, _CLUSTER_SIZE)[:_CLUSTER_SIZE]] = True
    selected_mask[rng.choice(np.flatnonzero(~selected_mask), max_rows - selected_mask.sum(), replace=False)] = True
    return np.flatnonzero(selected_mask)


def _infer_model(
    initial_fit: InitialKernelFit,
    options: CollapsedFitOptions,
    subset: TrainingSubset,
    X: Table,
    inference: Inference,
    rng: np.random.Generator,
) -> tuple[CollapsedModel, Posterior]:
    """Return the model before its calibration, and the posterior of its sites given `subset`."""
    prior, initial_values = create_kernel_prior(
        initial_fit, int(subset.observed_mask.sum(0).max()), options.is_kronecker
    )
    response = initial_fit.response
    min_noise_scales = response.min_scale / response.std
    model = CollapsedModel(
        prior,
        replace(response, min_scale=0 * min_noise_scales),
        min_noise_scales,
        raw_tail_weights=np.zeros(options.calibrated_mask.sum()),
        warp_samples={},
        feature_names=initial_fit.encoding.get_column_names(X.columns),
    )
    density = PosteriorDensity.from_rows(
        Partial(observe_subset, model, subset), np.zeros(1), subset.Y.size * len(subset.Y), use_minibatches=False
    )
    initial_point = np.concatenate(
        [np.ravel(initial_values.get(site.name, np.zeros(site.size))) for site in density.sites]
    )
    return model, infer_hyperparameters(density, model, subset, initial_point, inference, rng)


def _choose_sample_count(observed_mask: np.ndarray, options: CollapsedFitOptions) -> int:
    """Return the even number of posterior samples to condition on."""
    row_counts = observed_mask.sum(0).astype(float)
    if options.is_dense:
        element_count = row_counts.sum() ** 2
    else:
        element_count = row_counts[0] ** 2 if options.is_kronecker else row_counts @ row_counts
    sample_count = int(np.clip(_SAMPLE_ELEMENT_BUDGET / element_count, MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT))
    return sample_count - sample_count % 2


def _condition_with_folds(
    hyperparameters: KernelHyperparameters,
    options: CollapsedFitOptions,
    points: np.ndarray,
    Z: np.ndarray,
    noise_variances: np.ndarray,
    inducing_points: list[np.ndarray] | None,
    validation_masks: list[np.ndarray],
) -> tuple[MultiTaskPosterior, LatentMoments]:
    """Return the posterior and the held-out moments, which come from a refit for each of any `validation_masks`.

    A fold that holds all of a task's values keeps the closed-form held-out moments.
    """
    posterior, moments = _condition_tasks(hyperparameters, options, points, Z, noise_variances, inducing_points)
    for validation_mask in validation_masks:
        if not np.isnan(Z[~validation_mask]).all(0).any():
            fold_posterior, _ = _condition_tasks(
                hyperparameters,
                options,
                points[~validation_mask],
                Z[~validation_mask],
                noise_variances[~validation_mask],
                inducing_points,
            )
            moments.mean[validation_mask], moments.variance[validation_mask] = fold_posterior(points[validation_mask])
    return posterior, moments


def _condition_tasks(
    hyperparameters: KernelHyperparameters,
    options: CollapsedFitOptions,
    points: np.ndarray,
    Z: np.ndarray,
    noise_variances: np.ndarray,
    inducing_points: list[np.ndarray] | None,
) -> tuple[MultiTaskPosterior, LatentMoments]:
    """Return the posterior given (row, task) `Z` with NaN for missing values, and its closed-form held-out moments."""
    if options.is_kronecker:
        prior = hyperparameters.get_kernel(0), hyperparameters.task_covariance, points
        if options.is_dense:
            return condition_dense_multi_task(*prior, Z, noise_variances)
        return condition_kronecker(*prior, Z, noise_variances[0])
    posteriors = []
    held_out_moments = np.empty((2, *Z.shape))
    for task, row_mask in enumerate(~np.isnan(Z.T)):
        arguments = (
            hyperparameters.get_kernel(task),
            points[row_mask],
            Z[row_mask, task],
            noise_variances[row_mask, task],
        )
        if inducing_points is None:
            block_indices = np.array_split(np.arange(row_mask.sum()), min(_VALIDATION_BLOCK_COUNT, row_mask.sum()))
            posterior, moments = compute_exact_posterior(*arguments, block_indices)
        else:
            posterior, moments = condition_fitc(*arguments, inducing_points[task])
        held_out_moments[:, row_mask, task] = moments
        held_out_moments[:, ~row_mask, task] = posterior(points[~row_mask])
        posteriors.append(posterior)
    return IndependentPosteriors(tuple(posteriors)), LatentMoments(*held_out_moments)


def _refit_noise(
    hyperparameters: KernelHyperparameters,
    noise_terms: np.ndarray,
    min_noise_scales: np.ndarray,
    Z: np.ndarray,
    held_out_moments: LatentMoments,
) -> KernelHyperparameters:
    """Return `hyperparameters`, inferred from a subset, with the noise fitted to the residuals of all rows."""
    design_matrix = np.c_[np.ones(len(noise_terms)), noise_terms]
    observed_mask = ~np.isnan(Z)
    squared_residuals = np.where(observed_mask, Z - held_out_moments.mean, 0) ** 2
    initial_weights = np.vstack([np.zeros(Z.shape[1]), hyperparameters.noise_weights])
    # The search runs in coordinates where the prior and the likelihood together have about unit curvature.
    curvature = design_matrix.T @ design_matrix * observed_mask.mean() / 2 + np.eye(len(initial_weights))
    preconditioner = np.linalg.inv(np.linalg.cholesky(curvature)).T

    def apply_step(step: np.ndarray) -> tuple[np.ndarray, KernelHyperparameters]:
        weights = initial_weights + preconditioner @ step.reshape(initial_weights.shape)
        kernels = hyperparameters.kernels
        kernels = kernels._replace(noise_variance=kernels.noise_variance * np.exp(np.clip(weights[0], -20, 20)))
        return weights, hyperparameters._replace(kernels=kernels, noise_weights=weights[1:])

    def compute_loss(step: np.ndarray) -> tuple[float, np.ndarray]:
        weights, candidate = apply_step(step)
        noise_variances = candidate.compute_noise_variances(noise_terms[None], min_noise_scales)
        variances = held_out_moments.variance + noise_variances
        log_noise_gradient = (
            observed_mask * (1 - squared_residuals / variances) * (noise_variances - min_noise_scales**2) / variances
        )
        gradient = design_matrix.T @ log_noise_gradient / 2 + weights
        deviance = (observed_mask * (squared_residuals / variances + np.log(variances))).sum()
        return (deviance + (weights**2).sum()) / 2, (preconditioner.T @ gradient).ravel()

    result = minimize(
        compute_loss, np.zeros(initial_weights.size), jac=True, method="L-BFGS-B", options={"maxiter": 25}
    )
    return apply_step(result.x)[1]


def _add_level_effects(
    samples: ConditionedSamples, X: Table, Z: np.ndarray, held_out_moments: list[LatentMoments]
) -> tuple[ConditionedSamples, dict[str, np.ndarray]]:
    """Return `samples` with effects fitted to the residuals of (sample, row, task) `Z`, and the held-out inputs."""
    derived_inputs = samples.combine_moments(X.values, held_out_moments)
    if not (factors := samples.encoding.design.get_factors(X.values)):
        return samples, derived_inputs
    level_fits = [
        fit_level_effects(factors, z - moments.mean, X.groups) for z, moments in zip(Z, held_out_moments, strict=True)
    ]
    mean_variances = np.nanmean(np.exp(2 * derived_inputs["log_scales"]) + 0 * Z.swapaxes(0, 1), 0)
    variance_ratios = np.array([fit.noise_variance for fit in level_fits]) / mean_variances
    samples = replace(samples, level_effects=tuple(fit.effects for fit in level_fits), variance_ratios=variance_ratios)
    level_moments = [(fit.held_out_means, fit.held_out_variances) for fit in level_fits]
    return samples, samples.combine_moments(X.values, held_out_moments, level_moments)


def _calibrate_tasks(
    Z: np.ndarray, log_jacobians: np.ndarray, derived_inputs: dict[str, np.ndarray], calibrated_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (task,) log scale corrections, and the raw tail weights of the tasks in `calibrated_mask`.

    `Z` and `log_jacobians` are (sample, row, task), and `derived_inputs` holds the held-out predictions.
    """
    log_scales = derived_inputs["log_scales"].swapaxes(0, 1)
    residuals = (Z - derived_inputs["means"].swapaxes(0, 1)) / np.exp(log_scales)
    log_jacobians = log_jacobians - log_scales
    log_scale_corrections, raw_tail_weights = np.zeros((2, len(calibrated_mask)))
    for task in np.flatnonzero(calibrated_mask):
        entries = slice(None), ~np.isnan(Z[0, :, task]), task
        log_scale_corrections[task], raw_tail_weights[task] = _fit_johnson_su(
            residuals[entries], log_jacobians[entries]
        )
    return log_scale_corrections, raw_tail_weights[calibrated_mask]


def _fit_johnson_su(residuals: np.ndarray, log_jacobians: np.ndarray) -> np.ndarray:
    """Return the log scale and the raw tail weight of a symmetric Johnson SU fit to (sample, row) `residuals`."""

    def compute_loss(parameters: np.ndarray) -> float:
        log_scale, raw_tail_weight = parameters
        tail_weight = 0.01 + 1.2 * expit(1.2 * raw_tail_weight - 0.8)  # The parameterisation of `JohnsonSU`.
        scaled_residuals = tail_weight * residuals / np.exp(log_scale)
        log_densities = (
            log_jacobians
            - log_scale
            - (np.log1p(scaled_residuals**2) + (np.arcsinh(scaled_residuals) / tail_weight) ** 2) / 2
        )
        # The harmonic mean over the samples leaves each row out of the hyperparameters too.
        loss = logsumexp(-log_densities, 0).sum()
        return loss + (log_scale / _LOG_SCALE_CORRECTION_PRIOR_SCALE) ** 2 / 2 + raw_tail_weight**2 / 2

    return minimize(compute_loss, np.zeros(2), method="L-BFGS-B", bounds=[(-3, 3), (-6, 6)]).x


def _create_fitted_marginals(
    model: CollapsedModel,
    posterior: Posterior,
    samples: ConditionedSamples,
    inputs: ModelInputs,
    Y: Observations,
    findings: dict[str, object],
) -> FittedMarginals:
    """Return the fit whose predictive distribution mixes `samples`, with the normal scores of the held-out `inputs`."""
    if samples.level_effects:
        variances = np.array([[factor[-1] for factor in effects.variances] for effects in samples.level_effects])
        level_variances = variances.swapaxes(0, 1) * np.exp(2 * samples.log_scale_corrections)
        model = replace(model, design=samples.encoding.design, level_variances=level_variances)
    sample_count = len(samples.posteriors)
    site = f"{SAMPLE_INDEX_SITE}_raw"
    predictive = Predictive(
        model, {site: np.arange(float(sample_count))}, np.zeros((sample_count, 2), np.uint32), stratifies_levels=True
    )
    lower, upper, log_scores, _ = compute_weighted_scores(model, predictive, inputs, Y, leave_out=True)
    draw_count = int(np.prod(posterior.shape))
    sample_indices = (np.arange(draw_count) * sample_count // draw_count).astype(float).reshape(posterior.shape)
    posterior = replace(posterior, draws=posterior.draws | {site: sample_indices})
    return FittedMarginals(model, posterior, predictive, Scores(lower, upper), log_scores, inputs, samples, findings)


def _create_findings(
    hyperparameters: Sequence[KernelHyperparameters],
    options: CollapsedFitOptions,
    feature_names: Sequence[Hashable],
    Y: Observations,
) -> dict[str, object]:
    task_names = list(Y.columns.names)
    length_scales = np.exp(-np.mean([np.log(sample.kernels.relevance) for sample in hyperparameters], 0))
    findings = {
        "method": "exact" if options.inducing_count is None else "inducing points",
        "length_scale": pd.DataFrame(length_scales.T, list(feature_names), task_names),
    }
    if options.is_kronecker:
        covariances = np.array([sample.task_covariance for sample in hyperparameters])
        correlations = [matrix / np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal())) for matrix in covariances]
        findings["task_similarity"] = pd.DataFrame(np.mean(correlations, 0), task_names, task_names)
    return findings
