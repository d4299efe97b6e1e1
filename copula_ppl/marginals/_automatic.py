"""`marginals="auto"`: a linear model, a stack of learners or a mixture, by held-out score."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtr
from scipy.stats import entropy

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.design import Design
from copula_ppl._data.expansion import is_expandable
from copula_ppl._numerics.cross_validation import compute_effective_sample_fraction
from copula_ppl.families import Normal, resolve_families
from copula_ppl.inference import Inference
from copula_ppl.marginals._base import FittedMarginals, ParametricMarginals, WarmStart, fit_distinct_rows
from copula_ppl.marginals._confounding import find_confounded_feature
from copula_ppl.marginals._response import Response
from copula_ppl.marginals.gaussian_process import GaussianProcess
from copula_ppl.marginals.kernels import FeatureEncoding
from copula_ppl.marginals.linear._marginals import Linear
from copula_ppl.marginals.linear._model import LinearModel
from copula_ppl.marginals.mixture._expectation_maximisation import estimate_mixture_improvement
from copula_ppl.marginals.mixture._model import Mixture
from copula_ppl.marginals.stacking._marginals import (
    MIN_LEARNER_ROWS,
    LearnerFit,
    add_shapes,
    find_shape_candidates,
    fit_learners,
    fit_stack,
    update_fit,
)

MIN_ROWS = 50
"""The observed rows that every task needs before anything but a linear model is tried."""

MIN_IMPROVEMENT = 0.01
"""The held-out nats per observation by which a model must beat a simpler one, besides two standard errors."""

MIN_HISTOGRAM_DIVERGENCE = 0.04
"""The nats by which a histogram of CDF values must differ from a uniform one before a mixture is tried."""

MAX_LINEAR_WEIGHTS = 600
"""Beyond this many weights, the stack is the faster way to a linear fit too, and a mixture is too slow to try."""

_BIN_COUNT = 12
"""The bins of that histogram. More resolve narrower modes, but their counts are noisier."""

_NONLINEAR_RESIDUAL_RATIO = 0.95
"""A mean counts as nonlinear if the stack's residual standard deviation is below this fraction of the linear one."""

_MIN_EFFECTIVE_SAMPLE_FRACTION = 0.5
"""Below this, rows are serially dependent, and leaving out single rows would favour the mixture."""


class Automatic(ParametricMarginals):
    """The marginals of `marginals="auto"`."""

    def build_model(self, dataset: Dataset) -> LinearModel:
        return Linear().build_model(dataset)

    def fit_marginals(
        self, dataset: Dataset, inference: Inference, rng: np.random.Generator, warm_start_from: WarmStart | None = None
    ) -> FittedMarginals:
        if dataset.outputs.weights is not None:  # Linear marginals take weights as they are.
            if warm_start_from is not None and not inference.is_point_estimate:
                return warm_start_from.update_marginals(dataset, inference, rng)
            reason = _explain_linear_only(dataset.expand_weights(), inference)
            if reason is None and not is_expandable(dataset.outputs):
                reason = "sample_weight stands for more observations than the other learners take."
            if reason is not None:
                return _add_reason(Linear().fit_marginals(dataset, inference, rng), "linear", reason)

        def fit_dataset(distinct_dataset: Dataset) -> FittedMarginals:
            if warm_start_from is None or inference.is_point_estimate:
                return _choose_model(distinct_dataset, inference, rng)
            return update_fit(warm_start_from, distinct_dataset, inference, rng)

        return fit_distinct_rows(fit_dataset, "auto", dataset)


def _choose_model(dataset: Dataset, inference: Inference, rng: np.random.Generator) -> FittedMarginals:
    unimodal_fit, fitted, is_nonlinear = _fit_single_model(dataset, inference, rng)
    if fitted.rows is not None:
        dataset = dataset.select_rows(fitted.rows)
    if inference.is_point_estimate or not _is_mixture_promising(unimodal_fit, dataset):
        return fitted
    # The mixture itself supplies skew and heavy tails.
    names = dataset.outputs.columns.names
    families = {name: family.replace_body(Normal()) for name, family in zip(names, fitted.model.families, strict=True)}
    component = GaussianProcess(families) if is_nonlinear else Linear(families, scale="constant")
    mixture = Mixture(component).fit_marginals(dataset, inference, rng)
    is_better, description = _compare_scores(mixture.log_scores - fitted.log_scores, dataset)
    if not is_better or mixture.posterior.problem:
        return fitted
    reason = f"On held-out rows, a mixture gains {description} over the best single model."
    return _add_reason(replace(mixture, rows=fitted.rows), "mixture", reason)


def _fit_single_model(
    dataset: Dataset, inference: Inference, rng: np.random.Generator
) -> tuple[FittedMarginals, FittedMarginals, bool]:
    """Return a linear model or the stack, without and with its shapes, and whether the mean is far from linear."""
    reason = _explain_linear_only(dataset, inference)
    if reason is None:
        families = resolve_families("auto", dataset)
        response, linked_outputs = Response.from_data(families, dataset.features, dataset.outputs, shared_units=False)
        if (~np.isnan(linked_outputs)).sum(0).min() < MIN_LEARNER_ROWS:
            reason = f"An output has fewer than {MIN_LEARNER_ROWS} values besides its point masses."
    if reason is None:
        fit = fit_learners(dataset, response, linked_outputs, rng)
        is_better, description = _compare_scores(_compute_improvements(fit), fit.dataset)
        reason = f"On held-out blocks of rows, the stack gains {description} over a linear fit."
        if fit.drift is not None:
            reason += " An output drifts in time, which only the stack carries into the future."
        uses_stack = is_better or fit.drift is not None or _count_weights(dataset) > MAX_LINEAR_WEIGHTS
        shape_candidates = find_shape_candidates(fit, "auto", rng)
        if not uses_stack and (uses_stack := bool(shape_candidates.task_indices)):
            reason += " An output has a shape that the linear model's families lack."
        if not uses_stack:
            name = find_confounded_feature(fit.ensemble.encoding, fit.dataset.features, fit.targets)
            if uses_stack := name is not None:
                reason += f" A nonlinear confounder would bias the linear effect of {name!r}."
        if uses_stack:
            linear_residuals = fit.targets - fit.predictions.locations[..., 0]
            is_nonlinear = (
                np.nanstd(fit.residuals, 0) < _NONLINEAR_RESIDUAL_RATIO * np.nanstd(linear_residuals, 0)
            ).any()
            fitted = _add_reason(fit_stack(fit, inference, rng), "stack", reason)
            return fitted, add_shapes(fitted, shape_candidates, rng), bool(is_nonlinear)
    fitted = _add_reason(Linear().fit_marginals(dataset, inference, rng), "linear", reason)
    return fitted, fitted, False


def _add_reason(fitted: FittedMarginals, choice: str, reason: str) -> FittedMarginals:
    return replace(
        fitted, findings={"choice": choice, "reason": reason, **fitted.findings}, is_flexible_choice=choice != "linear"
    )


def _count_weights(dataset: Dataset) -> int:
    return len(Design.from_table(dataset.features).numeric_indices) * len(dataset.outputs.columns)


def _explain_linear_only(dataset: Dataset, inference: Inference) -> str | None:
    """Return why only a linear model is tried, or None if the learners are tried too."""
    observation_counts = dataset.observed_mask.sum(0)
    encoding = FeatureEncoding.from_table(dataset.features)
    if not encoding.design.numeric_indices and not encoding.design.categorical_features:
        return "No feature varies."
    if not encoding.design.numeric_indices and sum(len(levels) > 0 for levels in encoding.frequent_levels) < 2:
        return "The features are categorical, and have no interactions to learn."
    if observation_counts.min() < MIN_ROWS:
        return f"An output has fewer than {MIN_ROWS} observed rows."
    if observation_counts.max() < len(dataset) / 3:
        return "The outputs are observed in different rows, and benefit most from a shared prior."
    if not dataset.outputs.standard_likelihood_mask.all():
        return "The other learners would be biased by the censored or informatively missing values."
    return "MAP inference is for linear marginals." if inference.is_point_estimate else None


def _compute_improvements(fit: LearnerFit) -> np.ndarray:
    """Return the (row, task) Laplace log scores of all learners, less those of the linear ones."""
    has_scale_mask = np.array([family.has_scale for family in fit.response.families])

    def compute_log_scores(residuals: np.ndarray, log_scales: np.ndarray) -> np.ndarray:
        magnitudes = np.abs(residuals) * np.exp(-log_scales * has_scale_mask)
        mean_magnitudes = np.nanmean(magnitudes, 0) + 1e-300
        return -log_scales * has_scale_mask - np.log(mean_magnitudes) - magnitudes / mean_magnitudes

    linear_log_scores = compute_log_scores(
        fit.targets - fit.predictions.locations[..., 0], fit.predictions.log_scales[..., 0]
    )
    return compute_log_scores(fit.residuals, fit.log_scales) - linear_log_scores


def _compare_scores(improvements: np.ndarray, dataset: Dataset) -> tuple[bool, str]:
    """Return whether the mean of the (row, task) `improvements` is clearly positive, and its description."""
    mean = float(np.nanmean(improvements))
    standard_error = dataset.folds.estimate_standard_error(improvements)
    threshold = max(MIN_IMPROVEMENT, 2 * standard_error)
    return mean >= threshold, f"{mean:.3f} ± {standard_error:.3f} nats a value (it needs {threshold:.3f})"


def _is_mixture_promising(fitted: FittedMarginals, dataset: Dataset) -> bool:
    """Return whether some task's held-out CDF values are far from uniform, and two regressions fit it better."""
    X = dataset.features
    Y = dataset.outputs
    is_continuous = all(family.has_scale and not family.get_point_masses() for family in fitted.model.families)
    if not is_continuous or Y.exact_mask.sum(0).min() < 2 * MIN_ROWS or not Y.standard_likelihood_mask.all():
        return False
    scores = np.where(Y.exact_mask, fitted.scores.upper, np.nan)
    if (
        compute_effective_sample_fraction(scores) < _MIN_EFFECTIVE_SAMPLE_FRACTION
        or _count_weights(dataset) > MAX_LINEAR_WEIGHTS
    ):
        return False
    linked_outputs = Response.from_data(fitted.model.families, X, Y, shared_units=False)[1]
    for y, task_scores in zip(linked_outputs.T, scores.T, strict=True):
        bin_counts = np.histogram(ndtr(task_scores[~np.isnan(task_scores)]), _BIN_COUNT, (0, 1))[0]
        divergence = np.log(_BIN_COUNT) - entropy(bin_counts) - _BIN_COUNT / bin_counts.sum()
        if (
            divergence > MIN_HISTOGRAM_DIVERGENCE
            and estimate_mixture_improvement(Design.from_table(X).standardise_features(X.values), y, dataset.folds) > 0
        ):
            return True
    return False
