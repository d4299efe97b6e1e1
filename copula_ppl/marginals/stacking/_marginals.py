"""`cp.Stack`: cross-fitted learners, weighted and calibrated by a Bayesian model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.design import Design
from copula_ppl._data.tables import TableLike
from copula_ppl._numerics.cross_validation import FoldAssignment, compute_effective_sample_fraction, select_working_rows
from copula_ppl._numerics.level_effects import LevelEffects, LevelFit, fit_level_effects
from copula_ppl._runtime.executor import create_progress_bar
from copula_ppl.families import Family, FamilyLike, get_task_choices, resolve_families
from copula_ppl.inference import Inference
from copula_ppl.marginals._base import FittedMarginals, Marginals, WarmStart, fit_distinct_rows, fit_model
from copula_ppl.marginals._inputs import ModelInputs
from copula_ppl.marginals._regression import LevelRegression, Regression, count_rows
from copula_ppl.marginals._response import Response
from copula_ppl.marginals.kernels import (
    DebiasingTerms,
    ErrorSources,
    FeatureEncoding,
    FunctionDraws,
    average_kernels,
    estimate_level_effects,
    estimate_term_design_effects,
    fit_debiasing_terms,
    sample_posterior_errors,
)
from copula_ppl.marginals.stacking._censoring import sample_censored_values
from copula_ppl.marginals.stacking._ensemble import Ensemble, EnsemblePredictions, fit_ensemble
from copula_ppl.marginals.stacking._extrapolation import Drift, estimate_extrapolation_correlation
from copula_ppl.marginals.stacking._model import SCORE_SHIFTS, StackModel, estimate_noise_scales, get_log_scale_weights
from copula_ppl.marginals.stacking._order_drift import FORWARD_VARIANCE_FRACTION, estimate_order_drift
from copula_ppl.marginals.stacking._point_masses import PointMassLearners, fit_point_mass_learners
from copula_ppl.marginals.stacking._shape import ShapeCandidates, ShapeData, ShapeLearner, fit_shapes, screen_shapes
from copula_ppl.marginals.stacking._user_ensemble import UserEnsemble, fit_user_ensemble
from copula_ppl.marginals.stacking._user_learners import (
    LearnerSettings,
    UserLearners,
    list_learners,
    name_learners,
    read_learners,
)
from copula_ppl.priors import Independent
from copula_ppl.storage import register_state

MIN_LEARNER_ROWS = 20
"""The learners leave out one of 20 blocks at a time, so each task needs this many values outside its point masses."""

_MAX_SMALL_LEVEL_ROWS = 30
"""In a larger level, one row makes up under 3% of the effect."""

_MAX_WITHIN_LEVEL_VARIANCE = 0.1
"""A standardised feature that varies less within the levels identifies them."""

_UPDATE_ENTRY_COUNT = 2**20

_MAX_FUNCTION_CENTRES = 256
"""The inducing points of the function draws. The cost of `mean_draws` is linear in them."""


@register_state("stacking.stack")
@dataclass(repr=False, eq=False)
class Stack(Marginals):
    """Ridge regressions, a Gaussian process and forests, whose held-out predictions a Bayesian model combines.

    It is what `marginals="auto"` chooses for a nonlinear table. Each level of a categorical feature gets a partially
    pooled effect, and trends continue beyond the features' training range. Duplicate rows count once.

    Parameters
    ----------
    family
        `"auto"`, a name, an object from `cp.families`, or a dict of these by task name.
    learners
        `"auto"`, for the built-in learners, or a list of scikit-learn regressors, `(name, regressor)` pairs and
        `"auto"`. A regressor is cloned for each output and fold, and gets `X` with its dtypes. Its settings are the
        nested parameters `name__setting`, where the default name is that of its class in lower case.
    """

    family: FamilyLike = "auto"
    learners: str | BaseEstimator | Sequence[str | BaseEstimator | tuple[str, BaseEstimator]] = "auto"

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        parameters = super().get_params(deep=False)
        for name, learner in name_learners(self.learners) if deep else ():
            if isinstance(learner, BaseEstimator) and name not in parameters:
                parameters[name] = learner
                parameters |= {f"{name}__{key}": value for key, value in learner.get_params().items()}
        if deep and isinstance(self.family, BaseEstimator):
            parameters |= {f"family__{key}": value for key, value in self.family.get_params().items()}
        return parameters

    def set_params(self, **parameters: Any) -> Self:
        """Set parameters as `VotingRegressor` does: `learners` first, then a learner by name, then nested settings."""
        self.learners = parameters.pop("learners", self.learners)
        for index, (name, learner) in enumerate(name_learners(self.learners)):
            if name in parameters and isinstance(learner, BaseEstimator):
                entries = list_learners(self.learners)
                entries[index] = name, parameters.pop(name)
                self.learners = entries
        return super().set_params(**parameters)

    def fit_marginals(
        self, dataset: Dataset, inference: Inference, rng: np.random.Generator, warm_start_from: WarmStart | None = None
    ) -> FittedMarginals:
        read_learners(self.learners)
        fit_dataset = self._fit_dataset if warm_start_from is None else partial(update_fit, warm_start_from)
        return fit_distinct_rows(partial(fit_dataset, inference=inference, rng=rng), self.family, dataset)

    def _fit_dataset(self, dataset: Dataset, inference: Inference, rng: np.random.Generator) -> FittedMarginals:
        families = resolve_families(self.family, dataset)
        response, linked_outputs = Response.from_data(families, dataset.features, dataset.outputs, shared_units=False)
        row_counts = (~np.isnan(linked_outputs)).sum(0)
        if row_counts.min() < MIN_LEARNER_ROWS:
            raise ValueError(
                f"cp.Stack needs {MIN_LEARNER_ROWS} values of each output besides its point masses, but column "
                f"{dataset.outputs.columns.names[row_counts.argmin()]!r} of Y has {row_counts.min()}. Use cp.Linear()."
            )
        fit = fit_learners(dataset, response, linked_outputs, rng, read_learners(self.learners))
        fitted = fit_stack(fit, inference, rng)
        return add_shapes(fitted, find_shape_candidates(fit, self.family, rng), rng)


@register_state("stacking.predictions")
@dataclass(frozen=True)
class StackLearners:
    """The fitted learners, as a map from (row, column) features to the derived inputs of `StackModel`.

    Attributes
    ----------
    level_effects
        The effects that were subtracted from the ensemble's targets.
    debiasing_terms
        The terms that the model adds to the learners' locations, or None in a file that predates them.
    shape_learner
        The learner of the tasks whose shape changes with the input, or None if there is none.
    forward_variances
        The (task,) variances that a drift along the row order adds at every new row, or None if there is no such drift.
    """

    ensemble: Ensemble | UserEnsemble
    point_masses: PointMassLearners | None = None
    level_effects: LevelEffects | None = None
    debiasing_terms: DebiasingTerms | None = None
    shape_learner: ShapeLearner | None = None
    forward_variances: np.ndarray | None = None

    def __call__(self, features: np.ndarray) -> dict[str, np.ndarray]:
        encoded_features = self.ensemble.encoding(features)
        log_odds = {} if self.point_masses is None else self.point_masses.predict(encoded_features)
        derived_inputs = _create_derived_inputs(self.ensemble(features), log_odds)
        if self.forward_variances is not None:
            derived_inputs["extrapolation_variance"] = derived_inputs["extrapolation_variance"] + self.forward_variances
        if self.debiasing_terms is not None:
            derived_inputs |= {
                "points": encoded_features.compressed,
                "debiasing_terms": self.debiasing_terms(encoded_features.compressed),
            }
        if self.shape_learner is not None:
            factors = self.ensemble.encoding.design.get_factors(features)
            level_means = 0.0 if self.level_effects is None else self.level_effects.predict(factors)[0]
            derived_inputs[SCORE_SHIFTS] = self.shape_learner(ModelInputs(features, derived_inputs), level_means)
        return derived_inputs

    def bind_labels(self, X: TableLike) -> StackLearners:
        """Implement `FittedMarginals.bind_labels`."""
        return replace(self, ensemble=self.ensemble.bind_labels(X)) if isinstance(self.ensemble, UserEnsemble) else self


def _create_derived_inputs(predictions: EnsemblePredictions, log_odds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    derived_inputs = {
        "locations": predictions.locations.swapaxes(1, 2),
        "log_scales": predictions.log_scales.swapaxes(1, 2),
    }
    if predictions.extrapolation_variance is not None and predictions.extrapolation_log_scale is not None:
        derived_inputs["extrapolation_variance"] = predictions.extrapolation_variance
        derived_inputs["extrapolation_log_scale"] = predictions.extrapolation_log_scale
    if predictions.extrapolation_shift is not None:
        derived_inputs["extrapolation_shift"] = predictions.extrapolation_shift
    return derived_inputs | {f"{name}_log_odds": values for name, values in log_odds.items()}


@dataclass(frozen=True)
class LearnerFit:
    """The ensemble of a table, with its held-out predictions.

    Attributes
    ----------
    row_indices, dataset
        The working rows of `full_dataset`, or None for all, and their data. The arrays here describe those rows.
    blocks
        Each row's validation block.
    targets
        The standardised (row, task) outputs on the scale of the link, less the held-out effects of `levels`.
    """

    full_dataset: Dataset
    row_indices: np.ndarray | None
    dataset: Dataset
    response: Response
    blocks: np.ndarray
    levels: LevelFit
    targets: np.ndarray
    ensemble: Ensemble | UserEnsemble
    predictions: EnsemblePredictions

    @property
    def blended_locations(self) -> np.ndarray:
        return (self.predictions.locations * self.ensemble.blend_weights).sum(-1)

    @property
    def residuals(self) -> np.ndarray:
        return self.targets - self.blended_locations

    @cached_property
    def drift(self) -> Drift | None:
        """The drift along a time feature, or along the row order if there is no such feature."""
        return self.ensemble.drift or estimate_order_drift(self.ensemble.encoding.design, self.dataset, self.residuals)

    @property
    def log_scales(self) -> np.ndarray:
        """The centred (row, task) log scales under the prior means of their weights."""
        return self.predictions.log_scales @ get_log_scale_weights(self.ensemble.scale_learner_names)


def fit_learners(
    full_dataset: Dataset,
    response: Response,
    linked: np.ndarray,
    rng: np.random.Generator,
    settings: LearnerSettings | None = None,
) -> LearnerFit:
    """Cross-fit the learners of `settings`, or the built-in ones, to the standardised (row, task) `linked` outputs."""
    encoding = FeatureEncoding.from_table(full_dataset.features)
    dataset = full_dataset
    linked = _impute_censored(encoding, dataset, linked, rng)
    if (row_indices := select_working_rows(dataset.observed_mask, rng, ~np.isnan(linked))) is not None:
        dataset = full_dataset.select_rows(row_indices)
        linked = linked[row_indices]
    folds = _create_learner_folds(encoding.design, dataset)
    blocks = folds.assign_validation_blocks(linked)
    levels = estimate_level_effects(encoding, dataset, linked, blocks, rng)
    targets = linked - levels.held_out_means
    if encoding.design.categorical_features:  # Rows that are sorted by a level are no time series.
        blocks = folds.assign_validation_blocks(targets)
    warpable_mask = np.array([_has_flexible_shape(family) for family in response.families])
    log_units = response.compute_log_units()
    create_fit = partial(LearnerFit, full_dataset, row_indices, dataset, response, blocks, levels, targets)
    fit_builtin = partial(
        fit_ensemble, encoding, dataset.features.values, targets, warpable_mask, log_units, blocks, rng
    )
    if settings is None or not settings.regressors:
        return create_fit(*fit_builtin())
    learners = UserLearners.from_dataset(
        settings.regressors, dataset, response, encoding.design, levels, targets, blocks, int(rng.integers(2**30))
    )
    locations = learners.predict_held_out(levels.held_out_means)
    builtin_fit = fit_builtin() if settings.has_builtin else None
    return create_fit(*fit_user_ensemble(encoding, learners, locations, builtin_fit, log_units, blocks, rng))


def _impute_censored(
    encoding: FeatureEncoding, dataset: Dataset, linked: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    if (codes := dataset.outputs.censored) is None:
        return linked
    codes = np.where(dataset.outputs.interval_mask, 0, codes)  # `linked` has a point inside each interval.
    basis = encoding(dataset.features.values).standardised
    return sample_censored_values(basis, linked, codes, dataset.folds.assign_blocks(), rng)


def _create_learner_folds(design: Design, dataset: Dataset) -> FoldAssignment:
    """Return the folds of `dataset`, or folds of whole levels if a numeric feature identifies some small levels.

    A row's output is in the subtracted effects of the other rows of its level, where the learners could read it back.
    """
    if dataset.outputs.groups is not None:
        return dataset.folds
    standardised_features = design.standardise_features(dataset.features.values)
    for factor in sorted(design.get_factors(dataset.features.values), key=lambda factor: -factor.level_count):
        codes, levels = pd.factorize(factor.codes)
        level_means = pd.DataFrame(standardised_features).groupby(codes).transform("mean").to_numpy()
        within_variances = ((standardised_features - level_means) ** 2).sum(0) / max(len(codes) - len(levels), 1)
        is_small = len(levels) >= MIN_LEARNER_ROWS and len(codes) < _MAX_SMALL_LEVEL_ROWS * len(levels)
        if is_small and (within_variances < _MAX_WITHIN_LEVEL_VARIANCE).any():
            return FoldAssignment(len(codes), codes)
    return dataset.folds


def _has_flexible_shape(family: Family) -> bool:
    """Return whether the family has a skew, with which it can follow the errors of learners on a warped scale."""
    return "skew" in family.shapes()


def fit_stack(fit: LearnerFit, inference: Inference, rng: np.random.Generator) -> FittedMarginals:
    """Infer the model that combines the learners of `fit`."""
    features = fit.dataset.features.values
    encoding = fit.ensemble.encoding
    varying_tasks = fit.response.get_varying_tasks()
    indicators = fit.response.compute_indicators(fit.dataset.outputs.values)
    indicators = {name: varying_tasks[name].select(values) for name, values in indicators.items()}
    point_masses = None
    log_odds: dict[str, np.ndarray] = {}
    if indicators:
        point_masses, log_odds = fit_point_mass_learners(encoding(features), indicators, fit.blocks, rng)

    residuals = fit.residuals
    level_regressions = {}
    if factors := encoding.design.get_factors(features):
        levels = fit_level_effects(factors, residuals + fit.levels.held_out_means)
        regressions = {"": Regression.create_location(fit.response, encoding.design, features, levels)}
        row_counts = count_rows(encoding.design, features, fit.dataset.observed_mask)
        information = {label: count / 10 for label, count in row_counts.items()}  # That of an indicator with mean 0.1.
        for name in indicators:
            regressions[name] = Regression.create_centred(
                f"{name}_", varying_tasks[name], Independent(), 1.0, 0, information
            )
        level_regressions = {
            name: LevelRegression(encoding.design, regression) for name, regression in regressions.items()
        }
    weights = fit.ensemble.blend_weights
    noise_scale = estimate_noise_scales(residuals)
    effective_fraction = compute_effective_sample_fraction(residuals)
    # The sandwich covariance allows for the correlation within a group, which the weight must not count again.
    likelihood_weight = max(
        compute_effective_sample_fraction(residuals, fit.dataset.outputs.groups), effective_fraction
    )
    points = encoding(features).compressed
    debiasing_terms, terms, function_draws = _fit_mean_error(
        fit, points, effective_fraction, likelihood_weight, inference, rng.spawn(1)[0]
    )
    extrapolation_correlation = _estimate_error_correlation(fit)
    function_draws = function_draws.correlate_shared_normals(extrapolation_correlation, rng.spawn(1)[0])
    order_drift = fit.drift if fit.ensemble.drift is None else None
    forward_variances = None if order_drift is None else FORWARD_VARIANCE_FRACTION * order_drift.variance_rates
    column_names = encoding.get_column_names(fit.dataset.features.columns)
    model = StackModel(
        fit.response,
        weights,
        noise_scale,
        likelihood_weight,
        level_regressions,
        varies_concentration=True,
        function_draws=function_draws,
        term_names=tuple(column_names[column] for column in debiasing_terms.column_indices),
        learner_names=fit.ensemble.learner_names,
        scale_learner_names=fit.ensemble.scale_learner_names,
        extrapolation_correlation=extrapolation_correlation,
    )
    derived_inputs = _create_derived_inputs(fit.predictions, log_odds)
    inputs = ModelInputs(features, derived_inputs | {"points": points, "debiasing_terms": terms})
    fitted = replace(
        fit_model(model, inputs, fit.dataset.outputs, inference, rng),
        derive_inputs=StackLearners(
            fit.ensemble,
            point_masses,
            fit.levels.effects if factors else None,
            debiasing_terms,
            forward_variances=forward_variances,
        ),
        rows=fit.row_indices,
        findings={
            "weights": pd.DataFrame(
                weights, pd.Index(fit.dataset.outputs.columns.names, tupleize_cols=False), fit.ensemble.learner_names
            )
        },
    )
    if fit.row_indices is None:
        return fitted
    return _add_rows(fitted, fit.full_dataset, np.setdiff1d(np.arange(len(fit.full_dataset)), fit.row_indices), rng)


def find_shape_candidates(fit: LearnerFit, family: FamilyLike, rng: np.random.Generator) -> ShapeCandidates:
    """Screen the continuous, uncensored tasks with an automatic `family` for a shape that changes with the input."""
    outputs = fit.dataset.outputs
    task_mask = outputs.standard_likelihood_mask & [
        choice == "auto" and task_family.has_scale
        for choice, task_family in zip(get_task_choices(family, outputs.columns), fit.response.families, strict=True)
    ]
    points = fit.ensemble.encoding(fit.dataset.features.values).compressed
    data = ShapeData(fit.dataset, points, fit.blocks, fit.targets, fit.levels.held_out_means)
    return screen_shapes(data, task_mask, fit.blended_locations, fit.log_scales, rng.spawn(1)[0])


def add_shapes(fitted: FittedMarginals, candidates: ShapeCandidates, rng: np.random.Generator) -> FittedMarginals:
    """Return the result of `fit_stack` with the shapes of those `candidates` that improve its held-out score."""
    if not candidates.task_indices:
        return fitted
    assert isinstance(fitted.derive_inputs, StackLearners)
    reshaped_fit, shape_learner = fit_shapes(fitted, candidates, rng.spawn(1)[0])
    return replace(reshaped_fit, derive_inputs=replace(fitted.derive_inputs, shape_learner=shape_learner))


def _estimate_error_correlation(fit: LearnerFit) -> np.ndarray:
    """Return the (task, task) correlation of the errors of the mean beyond the training range."""
    locations = fit.predictions.locations
    names = fit.ensemble.learner_names
    blended_locations = fit.blended_locations
    linear_locations = locations[..., names.index("linear")] if "linear" in names else blended_locations
    return estimate_extrapolation_correlation(fit.drift, blended_locations - linear_locations, fit.residuals)


def _fit_mean_error(
    fit: LearnerFit,
    points: np.ndarray,
    effective_fraction: float,
    likelihood_weight: float,
    inference: Inference,
    rng: np.random.Generator,
) -> tuple[DebiasingTerms, np.ndarray, FunctionDraws]:
    """Return the debiasing terms, their held-out (row, term) values, and draws of the learners' remaining error."""
    kernels = fit.ensemble.get_task_kernels()
    residuals = fit.residuals
    effective_row_count = effective_fraction * (~np.isnan(residuals)).sum(0).mean()
    debiasing_terms, terms = fit_debiasing_terms(
        fit.ensemble.encoding, points, average_kernels(kernels).relevance, fit.blocks, effective_row_count, rng
    )
    variance_factors = np.zeros(1 + terms.shape[1])  # The posterior of the weights has their variance.
    if inference.is_point_estimate:
        variance_factors = estimate_term_design_effects(fit.dataset.folds, terms, residuals)
        variance_factors *= effective_fraction / likelihood_weight  # Both count the correlation within a group.
    sources = ErrorSources(points, terms, residuals, variance_factors, effective_fraction)
    return debiasing_terms, terms, sample_posterior_errors(kernels, sources, _MAX_FUNCTION_CENTRES, rng)


def update_fit(
    warm_start_from: WarmStart, dataset: Dataset, inference: Inference, rng: np.random.Generator
) -> FittedMarginals:
    """Return the fit of `warm_start_from` updated with the new rows of `dataset`, which a stack's learners get too."""
    new_indices = np.flatnonzero(warm_start_from.find_previous_indices(dataset.features, dataset.outputs) < 0)
    return _add_rows(warm_start_from.update_marginals(dataset, inference, rng), dataset, new_indices, rng)


def _add_rows(
    fitted: FittedMarginals, dataset: Dataset, row_indices: np.ndarray, rng: np.random.Generator
) -> FittedMarginals:
    """Return the fit after a stack's Gaussian processes are also conditioned on `row_indices`."""
    learners = fitted.derive_inputs
    if not isinstance(learners, StackLearners) or not isinstance(fitted.model, StackModel):
        return fitted
    X = dataset.features
    Y = dataset.outputs
    fitted_response = fitted.model.response
    response, linked_outputs = Response.from_data(fitted_response.task_families, X, Y, shared_units=False)
    ensemble = learners.ensemble
    linked_outputs = _impute_censored(ensemble.encoding, dataset, linked_outputs, rng)
    chunk_size = max(_UPDATE_ENTRY_COUNT // max(len(Y.columns), len(X.columns)), 2**14)
    with create_progress_bar("Gaussian processes", len(row_indices), "row") as progress_bar:
        for start in range(0, len(row_indices), chunk_size):
            chunk_indices = row_indices[start : start + chunk_size]
            targets = linked_outputs[chunk_indices] * response.std + (response.centre - fitted_response.centre)
            targets /= fitted_response.std
            if learners.level_effects is not None:
                targets -= learners.level_effects.predict(
                    ensemble.encoding.design.get_factors(X.values[chunk_indices])
                )[0]
            ensemble = ensemble.add_rows(X.values[chunk_indices], targets)
            progress_bar.update(len(chunk_indices))
    return replace(fitted, derive_inputs=replace(learners, ensemble=ensemble))
