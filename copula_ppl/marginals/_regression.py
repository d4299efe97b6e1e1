"""A linear predictor with weights on numeric features and pooled effects of categorical ones, and its initial fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from copula_ppl._data.design import Design
from copula_ppl._numerics.level_effects import Factor, LevelFit, fit_level_effects, sum_by_level
from copula_ppl._numerics.ridge import fit_gcv_ridge
from copula_ppl._runtime.sites import record_deterministic, sample_log_normal
from copula_ppl.marginals._effect_coordinates import sample_whitened_effects
from copula_ppl.marginals._levels import (
    is_shifted,
    is_stratified,
    record_unseen_covariance,
    sample_level_noise,
    select_effects,
)
from copula_ppl.marginals._response import Response, TaskSubset
from copula_ppl.priors import Evidence, Independent, Prior, Selection, Weights, sample_normal
from copula_ppl.storage import register_state

MAX_LOG_MEAN_EXCESS = float(np.log(4))
"""Under a log link, an unseen level's mean is at most four times the largest known level's. The posterior of the
effects' scale has a heavy tail when levels are few, and the predictive mean would otherwise not exist."""

MAX_LOG_SCALE_EXCESS = float(np.log(1.5))
"""The same limit for the noise scale, whose square enters the exponent of a log-normal mean."""

_EFFECT_SCALE_RATIO = 0.3
_EFFECT_SCALE_EXPONENT = 0.7
_TYPICAL_EFFECT_LOG_STD = 1.3
_TASK_EFFECT_LOG_STD = 0.8
"""A factor's typical effect scale is log-normal with median `ratio * typical_scale**exponent`, and each task's is
log-normal around that. These are heuristics: wider priors adapt to more data sets, but pool few levels less."""

_SMOOTHING_FRACTION = 0.1
"""The fraction of an unseen level's variance that is added to the noise instead of being drawn. Its square root exceeds
the spacing of 100 normal quantiles up to two standard deviations, so the mixture has no ripples."""

_MAX_SELECTED_COUNT = 50
"""The most features that stepwise selection keeps, which bounds its cubic cost."""


class Predictor(NamedTuple):
    """A regression's result.

    Attributes
    ----------
    value, weights, effects
        The (row, task) predictor, the (feature, task) weights, and each categorical feature's (level, task) effects.
    variance
        The (row, task) variance that unseen levels add to the noise, or None.
    """

    value: Array
    weights: Array
    effects: dict[str, Array]
    variance: Array | None = None


@register_state("marginals.regression")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Regression:
    """The prior and the inference coordinates of one linear predictor of some tasks. A pytree.

    Attributes
    ----------
    prefix
        The prefix of the names of its sites and of its feature axis.
    typical_scale
        The expected magnitude of its value.
    weight_likelihood, level_likelihoods
        Normal approximations of the likelihood of the weights, and of each categorical feature's effects by its label.
    mask
        A factor on each (feature, task) weight, which is zero for one that is left out, or None.
    level_feature_means
        By label, each level's (level, feature) mean of the basis. If given, `level_likelihoods` is on the level's total
        mean, and the effects' coordinates move with the intercept and the weights, which decorrelates them.
    max_excess
        How far an unseen level's effect may exceed the largest known one, (task,), or None for no limit.
    smoothing_fraction
        The (task,) fraction of an unseen level's variance that is returned as `Predictor.variance`, or None.
    level_masks
        By label, which (level, task) pairs have training rows. The others count as unseen. None means all.
    level_loadings
        By label, the (task, factor) loadings of the correlation of a level's effects across tasks. With None, the
        effects are independent, and the copula at an unseen level is that at a known one.
    task_masks
        By label, the (task,) mask of the tasks that have the effects. None means all.
    selection
        For a sparse prior, the features on which `weight_likelihood` is conditional, or None.
    """

    prefix: str = field(metadata={"static": True})
    tasks: TaskSubset = field(metadata={"static": True})
    prior: Prior = field(metadata={"static": True})
    typical_scale: float = field(metadata={"static": True})
    weight_likelihood: Evidence
    level_likelihoods: dict[str, Evidence]
    mask: np.ndarray | None = None
    level_feature_means: dict[str, np.ndarray] | None = None
    max_excess: np.ndarray | None = None
    smoothing_fraction: np.ndarray | None = None
    level_masks: dict[str, np.ndarray] | None = None
    level_loadings: dict[str, np.ndarray] | None = None
    task_masks: dict[str, np.ndarray] | None = None
    selection: Selection | None = None

    @classmethod
    def create_centred(
        cls,
        prefix: str,
        tasks: TaskSubset,
        prior: Prior,
        typical_scale: float,
        feature_count: int,
        information: Mapping[str, np.ndarray],
    ) -> Regression:
        """Return a regression whose coordinates are centred on zero.

        `information` is the (task,) precision of a weight under the key "", and (level, task) under each label.
        """
        precisions = {label: tasks.select(precision) for label, precision in information.items()}
        precisions[""] = np.tile(precisions[""], (feature_count, 1))
        likelihoods = {label: Evidence(np.zeros_like(precision), precision) for label, precision in precisions.items()}
        return cls(prefix, tasks, prior, typical_scale, likelihoods.pop(""), likelihoods)

    @classmethod
    def create_location(
        cls,
        response: Response,
        design: Design,
        features: np.ndarray,
        levels: LevelFit,
        prior: Prior | None = None,
        weights: np.ndarray | None = None,
        likelihood: Evidence | None = None,
    ) -> Regression:
        """Return the regression of the location, in coordinates that are centred on initial estimates.

        `levels` was fitted to the residuals of the (feature, task) `weights` on the standardised (row, column)
        `features`. Without `weights`, the regression has only the levels' effects.
        """
        if weights is None or likelihood is None:
            weights = np.zeros((0, len(response.families)))
            likelihood = Evidence(weights, weights)
        basis = np.c_[np.ones(len(features)), design.standardise_features(features)[:, : len(weights)]]
        feature_means = {}
        level_likelihoods = {}
        loadings = {}
        factors = design.get_factors(features)
        for index, factor in enumerate(factors):
            label = design.categorical_features[index][0]
            loadings[label] = levels.estimate_loadings(factors, index)
            level_sums = sum_by_level(factor, basis)
            feature_means[label] = level_sums[:, 1:] / np.maximum(level_sums[:, :1], 1)
            estimate = levels.level_means[index] + feature_means[label] @ weights
            level_likelihoods[label] = Evidence(estimate, levels.level_counts[index] / levels.noise_variance)
        return cls(
            "",
            response.tasks,
            Independent() if prior is None else prior,
            1.0,
            likelihood,
            level_likelihoods,
            level_feature_means=feature_means,
            level_masks={label: level.precision > 0 for label, level in level_likelihoods.items()},
            max_excess=compute_max_excess(response),
            smoothing_fraction=compute_smoothing_fraction(response),
            level_loadings=loadings,
        )

    def __call__(
        self, basis: Array, codes: Mapping[str, Array], training: bool, intercept: ArrayLike = 0.0
    ) -> Predictor:
        """Sample the predictor. `basis` is (row, feature) and `codes` are (row,), or both have a second, task axis.

        `intercept` is the caller's (task,) constant term. It only sets the coordinates, and is not added to the value.
        """
        axes = {f"{self.prefix}feature": basis.shape[-1]} | self.tasks.axes
        weights = jnp.zeros(tuple(axes.values()))
        if basis.shape[-1]:
            weights = self.prior.sample(
                Weights(f"{self.prefix}weight", axes, self.weight_likelihood, self.typical_scale, None, self.selection)
            )
            weights = weights if self.mask is None else weights * self.mask
        value = apply_weights(basis, weights, self.tasks)
        effects = {}
        scales = {}
        common_effects = {}
        for label, likelihood in self.level_likelihoods.items():
            name = f"{label}_{self.prefix}effect"
            effect_scale = sample_log_normal(
                f"{name}_typical_scale",
                _EFFECT_SCALE_RATIO * self.typical_scale**_EFFECT_SCALE_EXPONENT,
                _TYPICAL_EFFECT_LOG_STD,
                {},
            )
            scales[label] = sample_log_normal(f"{name}_scale", effect_scale, _TASK_EFFECT_LOG_STD, self.tasks.axes)
            if self.task_masks is not None:
                scales[label] *= self.task_masks[label]
            if self.level_feature_means is not None:
                likelihood = likelihood.subtract_offset(intercept + self.level_feature_means[label] @ weights)
            level_axes = {f"{label}_level": len(likelihood.estimate)} | self.tasks.axes
            unique_scale = scales[label]
            if (loadings := self._get_loadings(label)).size:
                unique_scale *= jnp.sqrt(1 - (loadings**2).sum(1))
                common_effects[label] = _sample_common_effects(
                    name, label, scales[label][:, None] * loadings, likelihood.add_variance(unique_scale**2)
                )
            effects[label] = sample_normal(name, common_effects.get(label, 0.0), unique_scale, level_axes, likelihood)
        return self._add_effects(
            Predictor(value, weights, effects), codes, None if training else scales, common_effects
        )

    def _get_loadings(self, label: str) -> np.ndarray:
        return np.zeros((len(self.tasks.indices), 0)) if self.level_loadings is None else self.level_loadings[label]

    def _add_effects(
        self,
        predictor: Predictor,
        codes: Mapping[str, Array],
        scales: Mapping[str, Array] | None,
        common_effects: Mapping[str, Array] | None = None,
    ) -> Predictor:
        """Add each row's effects to the value. `scales` are the populations', or None if every level is known.

        `common_effects` are the (level, task) parts of the effects that the loadings explain. A level that only other
        tasks observed has that part too.
        """
        value = predictor.value
        variances = []
        covariances = []
        for label, effects in predictor.effects.items():
            level_indices = jnp.minimum(codes[label], len(effects) - 1).astype(int)
            if level_indices.ndim == 2:
                value += jnp.take_along_axis(effects, self.tasks.select(level_indices), 0)
                continue
            if scales is None:
                value += effects[level_indices]
                continue
            level_mask = (
                jnp.ones(effects.shape, bool) if self.level_masks is None else jnp.asarray(self.level_masks[label])
            )
            known_mask = (codes[label] < len(effects))[:, None] & level_mask[level_indices]
            scale = scales[label]
            loadings = scale[:, None] * self._get_loadings(label)
            unique_variance = scale**2 - (loadings**2).sum(1)
            mean = jnp.zeros(())
            unseen_factor_mask = ~known_mask
            if common_effects and label in common_effects:
                unseen_factor_mask = ~known_mask.any(1, keepdims=True)
                mean = jnp.where(unseen_factor_mask, 0, common_effects[label][level_indices])
            if is_shifted():
                row_loadings = unseen_factor_mask[..., None] * loadings
                covariances.append(
                    row_loadings @ row_loadings.mT + (~known_mask * unique_variance)[..., None] * np.eye(len(scale))
                )
                value += jnp.where(known_mask, effects[level_indices], mean)
                continue
            if loadings.size and is_stratified():
                scale = jnp.where(unseen_factor_mask, scale, jnp.sqrt(unique_variance))
            elif loadings.size:
                factors = sample_level_noise(codes[label], loadings.shape[1:], known_mask.all())
                mean += unseen_factor_mask * (factors @ loadings.T)
                scale = jnp.sqrt(unique_variance)
            if self.smoothing_fraction is not None and is_stratified():
                variances.append(~known_mask * self.smoothing_fraction * scale**2)
                scale = scale * jnp.sqrt(1 - self.smoothing_fraction)
            upper_limit = (
                None
                if self.max_excess is None
                else effects.max(0, where=level_mask, initial=-jnp.inf) + self.max_excess
            )
            value += select_effects(effects, level_indices, known_mask, codes[label], scale, upper_limit, mean)
        if covariances and self.level_loadings is not None:
            value += record_unseen_covariance(sum(covariances[1:], covariances[0]))
        return predictor._replace(value=value, variance=sum(variances[1:], variances[0]) if variances else None)

    def find_unseen_rows(self, codes: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """Implement `MarginalModel.find_unseen_rows` for the (row,) `codes` of each label."""
        if not self.level_loadings or self.level_masks is None:
            return None
        return np.any(
            [
                ~np.append(np.all(mask, 1), False)[np.minimum(codes[label], len(mask)).astype(int)]
                for label, mask in self.level_masks.items()
            ],
            0,
        )

    def record_sites(
        self, predictor: Predictor, name: str, feature_units: ArrayLike = 1.0, task_units: ArrayLike = 1.0
    ) -> None:
        """Record the weights as `name`, and the effects, multiplied by these units."""
        if len(predictor.weights):
            weights = predictor.weights * task_units * jnp.reshape(feature_units, (-1, 1))
            record_deterministic(name, weights, f"{self.prefix}feature", self.tasks.dim)
        for label, effects in predictor.effects.items():
            record_deterministic(f"{label}_{self.prefix}effect", effects * task_units, f"{label}_level", self.tasks.dim)


@register_state("marginals.level_regression")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LevelRegression:
    """The effects of the categorical features of `design` alone, for models whose other terms are learnt. A pytree."""

    design: Design
    regression: Regression

    def __call__(
        self, features: Array, training: bool, intercept: ArrayLike = 0.0, units: ArrayLike = 1.0
    ) -> Predictor:
        """Sample the effects at (row, column) `features`, and record them multiplied by the (task,) `units`."""
        predictor = self.regression(features[:, :0], self.design.get_codes(features), training, intercept)
        self.regression.record_sites(predictor, "", task_units=units)
        return predictor

    def find_unseen_rows(self, features: np.ndarray) -> np.ndarray | None:
        """Implement `MarginalModel.find_unseen_rows` for (row, column) `features`."""
        return self.regression.find_unseen_rows(self.design.get_codes(features))


def _sample_common_effects(name: str, label: str, loadings: Array, likelihood: Evidence) -> Array:
    """Sample the (level, task) part of the effects that (task, factor) `loadings` explain, whose `likelihood` it is."""
    task_count, rank = loadings.shape
    products = (loadings[:, :, None] * loadings[:, None]).reshape(task_count, -1)
    factors = sample_whitened_effects(
        f"{name}_factor",
        {f"{label}_level": len(likelihood.estimate), f"{name}_factor": rank},
        (likelihood.precision @ products).reshape(-1, rank, rank),
        (likelihood.precision * likelihood.estimate) @ loadings,
    )
    return factors @ loadings.T


def compute_max_excess(response: Response) -> np.ndarray:
    """Return each task's `MAX_LOG_MEAN_EXCESS` on its standardised location, or infinity without a log link."""
    log_units = response.compute_log_units()
    return np.divide(MAX_LOG_MEAN_EXCESS, log_units, out=np.full(len(log_units), np.inf), where=log_units > 0)


def compute_smoothing_fraction(response: Response) -> np.ndarray:
    """Return the (task,) fraction of an unseen level's variance that is added to the noise."""
    return _SMOOTHING_FRACTION * np.array([family.has_scale for family in response.families])


def apply_weights(basis: Array, weights: Array, tasks: TaskSubset) -> Array:
    """Return the (row, task) product of a (row, feature) or (row, any task, feature) `basis` and `tasks`' weights."""
    return basis @ weights if basis.ndim == 2 else (tasks.select(basis.swapaxes(1, 2)) * weights).sum(1)


def count_rows(design: Design, features: np.ndarray, mask: np.ndarray) -> dict[str, np.ndarray]:
    """Return the (task,) counts of a (row, task) `mask` under the key "", and its (level, task) counts by label."""
    factors = zip(design.categorical_features, design.get_factors(features), strict=True)
    return {"": mask.sum(0).astype(float)} | {label: sum_by_level(factor, mask) for (label, _, _), factor in factors}


def add_variance(log_scale: Array, variance: Array | None, tasks: TaskSubset) -> Array:
    """Return the (row, task) `log_scale` of `tasks` with the `variance` of all tasks added to its square."""
    return log_scale if variance is None else jnp.log(jnp.exp(2 * log_scale) + tasks.select(variance)) / 2


class InitialEstimate(NamedTuple):
    """The (feature, task) weights, a normal approximation of their likelihood, and the (task,) noise scale."""

    weights: np.ndarray
    likelihood: Evidence
    noise_scale: np.ndarray


def fit_initial_estimate(X: np.ndarray, Y: np.ndarray, is_sparse: bool = False) -> InitialEstimate:
    """Fit each task of `Y` on its observed rows: by ridge regression, or by stepwise selection if `is_sparse`.

    The result sets the starting point and the coordinates of inference.
    """
    weights, estimate, precision = np.zeros((3, X.shape[1], Y.shape[1]))
    noise_scale = np.ones(Y.shape[1])
    tasks_by_pattern: dict[bytes, list[int]] = {}
    for task, missing_mask in enumerate(np.isnan(Y).T):
        tasks_by_pattern.setdefault(missing_mask.tobytes(), []).append(task)
    for task_indices in tasks_by_pattern.values():
        row_indices = np.flatnonzero(~np.isnan(Y[:, task_indices[0]]))
        if len(row_indices) > 2:
            fit = (_fit_stepwise if is_sparse else fit_gcv_ridge)(X[row_indices], Y[row_indices[:, None], task_indices])
            (
                weights[:, task_indices],
                estimate[:, task_indices],
                precision[:, task_indices],
                noise_scale[task_indices],
            ) = fit
    return InitialEstimate(weights, Evidence(estimate, precision), noise_scale)


def fit_with_levels(
    X: np.ndarray, factors: Sequence[Factor], Y: np.ndarray, is_sparse: bool = False
) -> tuple[InitialEstimate, LevelFit]:
    """Return `fit_initial_estimate` backfitted with the effects of `factors`, and those effects on its residuals."""
    initial_estimate = fit_initial_estimate(X, Y, is_sparse)
    levels = fit_level_effects(factors, Y - X @ initial_estimate.weights)
    if factors:
        initial_estimate = fit_initial_estimate(X, Y - levels.held_out_means, is_sparse)
        levels = fit_level_effects(factors, Y - X @ initial_estimate.weights)
        levels = levels._replace(
            noise_variance=np.maximum(levels.noise_variance, 1e-2 * initial_estimate.noise_scale**2)
        )
        initial_estimate = initial_estimate._replace(
            noise_scale=np.minimum(initial_estimate.noise_scale, np.sqrt(levels.noise_variance))
        )
    return initial_estimate, levels


def _fit_stepwise(X: np.ndarray, Y: np.ndarray) -> tuple[np.ndarray, ...]:
    """Select features by the extended BIC, and return the same arrays as `fit_gcv_ridge`.

    Each weight's likelihood is conditional on the other selected features.
    """
    X = X - X.mean(0)
    Y = Y - Y.mean(0)
    row_count, feature_count = X.shape
    gram = X.T @ X + 1e-9 * row_count * np.eye(feature_count)
    min_t_squared = np.log(row_count) + 2 * np.log(max(feature_count, 1))
    weights, estimate, precision = np.zeros((3, feature_count, Y.shape[1]))
    noise_scale = np.ones(Y.shape[1])
    for task in np.flatnonzero(np.ptp(Y, axis=0) > 0):
        cross_products = X.T @ Y[:, task]
        total_squares = Y[:, task] @ Y[:, task]
        selected_mask = np.zeros(feature_count, bool)
        for _ in range(4 * min(feature_count, _MAX_SELECTED_COUNT) + 1):
            inverse_gram = np.linalg.inv(gram[selected_mask][:, selected_mask])
            weights[:, task] = 0
            selected_weights = inverse_gram @ cross_products[selected_mask]
            variance = max(
                (total_squares - cross_products[selected_mask] @ selected_weights)
                / (row_count - 1 - selected_mask.sum()),
                1e-12,
            )
            residual_squares = np.maximum(
                np.diag(gram) - (gram[selected_mask] * (inverse_gram @ gram[selected_mask])).sum(0), 1e-9 * row_count
            )
            estimate[:, task] = (cross_products - selected_weights @ gram[selected_mask]) / residual_squares
            weights[selected_mask, task] = selected_weights
            estimate[selected_mask, task] = selected_weights
            residual_squares[selected_mask] = 1 / np.diag(inverse_gram)
            precision[:, task] = residual_squares / variance
            noise_scale[task] = variance**0.5
            t_squared = estimate[:, task] ** 2 * precision[:, task]
            if (t_squared[selected_mask] < min_t_squared).any():
                selected_mask[np.where(selected_mask, t_squared, np.inf).argmin()] = False
            elif (t_squared[~selected_mask] > min_t_squared).any() and selected_mask.sum() < min(
                _MAX_SELECTED_COUNT, row_count // 3
            ):
                selected_mask[np.where(selected_mask, 0, t_squared).argmax()] = True
            else:
                break
    return weights, estimate, precision, noise_scale
