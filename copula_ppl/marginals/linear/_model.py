"""The NumPyro models of linear marginals: the Bayesian model, and its form for a penalised point estimate."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from copula_ppl._data.design import Design
from copula_ppl._data.tables import Table, TableSchema
from copula_ppl._runtime.sites import record_deterministic, sample_log_normal, sample_standard_normal
from copula_ppl.families import Family
from copula_ppl.inference import CheckSettings
from copula_ppl.marginals._inputs import ModelInputs
from copula_ppl.marginals._model import MarginalModel
from copula_ppl.marginals._predictive import Outputs
from copula_ppl.marginals._regression import Predictor, Regression, add_variance, apply_weights
from copula_ppl.marginals._response import Response, TaskSubset, limit_log_ratio
from copula_ppl.marginals.linear._check_settings import create_check_settings
from copula_ppl.priors import AdditivePrior, Evidence, Prior, sample_normal
from copula_ppl.storage import register_state

INTERCEPT_PRIOR_STD = 2.5
"""The prior standard deviation of a standardised intercept, which is weak beside data of unit variance."""

_LOG_SCALE_PRIOR_STD = 1.5
"""The prior standard deviation of the log noise scale around its initial estimate: a factor of 4.5."""

_BETWEEN_TASK_MEDIAN = 0.3
_BETWEEN_TASK_LOG_STD = 1.2
"""The log-normal prior on the standard deviation between tasks in shared units, from about 0.03 to 3."""

_MAX_DENSE_FEATURE_COUNT = 96
_CANDIDATE_FEATURE_COUNT = 16
"""With more features, the guide of a sparse prior correlates only a task's selected weights and the next most
significant ones. A step of SVI costs a gradient for each correlated weight of a task, and is cubic in their count."""


@register_state("linear.linear_model")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LinearModel(MarginalModel):
    """The NumPyro model of `Linear`.

    Attributes
    ----------
    location, parameter_regressions
        The regression of the location, and those of the other parameters that vary, by name.
    initial_scale
        Each task's standardised noise scale in the initial fit, which centres a weak prior.
    intercept_likelihood
        A normal approximation of the intercepts' likelihood.
    extrapolates_scale
        Whether a rising noise scale continues beyond the training range.
    """

    design: Design
    response: Response
    shared_units: bool = field(metadata={"static": True})
    location: Regression
    parameter_regressions: dict[str, Regression]
    initial_scale: np.ndarray
    intercept_likelihood: Evidence
    extrapolates_scale: bool = field(default=False, metadata={"static": True})

    supports_ragged_tasks = True

    @property
    def families(self) -> tuple[Family, ...]:
        return self.response.task_families

    def __call__(self, inputs: ModelInputs, *, training: bool = False) -> Sequence[Outputs]:
        design = self.design
        response = self.response
        standardised_features = design.standardise_features(inputs.features)
        codes = design.get_codes(inputs.features)
        location = self._sample_location(inputs, training)

        bases = {"scale": design.append_magnitudes(standardised_features)}
        if response.get_concentration_tasks():
            bases["concentration"] = design.clip_to_range(standardised_features)
        predictors = {}
        for name, regression in self.parameter_regressions.items():
            predictors[name] = regression(bases.get(name, standardised_features), codes, training)
            regression.record_sites(predictors[name], f"{name}_weight")
        parameters = {name: predictor.value for name, predictor in predictors.items()}
        if tasks := response.get_varying_tasks().get("scale"):
            information = tasks.select(self.intercept_likelihood.precision * self.initial_scale**2)
            log_scale_offset = self._sample_per_task(
                "scale", tasks, _LOG_SCALE_PRIOR_STD, Evidence(0 * information, information)
            )
            log_scale = jnp.log(tasks.select(self.initial_scale)) + log_scale_offset
            record_deterministic("scale", response.compute_scale(log_scale), tasks.dim)
            if "scale" in predictors:
                log_scale += limit_log_ratio(parameters["scale"])
                if self.extrapolates_scale and not training:
                    log_scale += self._extrapolate_log_scale(standardised_features, predictors["scale"].weights, tasks)
            parameters["scale"] = add_variance(log_scale, location.variance, tasks)
        return response.sample_outputs(inputs.features, location.value, parameters)

    def _sample_location(self, inputs: ModelInputs, training: bool) -> Predictor:
        """Sample the standardised location with its intercept, and record its sites."""
        design = self.design
        response = self.response
        intercept = self._sample_intercept()
        standardised_features = design.standardise_features(inputs.features)
        location = self.location(standardised_features, design.get_codes(inputs.features), training, intercept)
        self.location.record_sites(location, "coef", 1 / design.std, response.std)
        origin_intercept = intercept - (design.mean / design.std) @ location.weights
        record_deterministic("intercept", response.centre + response.std * origin_intercept, "task")
        return location._replace(value=intercept + location.value)

    def _extrapolate_log_scale(self, standardised_features: Array, weights: Array, tasks: TaskSubset) -> Array:
        """Return the (row, task) increase of the log scale, if the scale continues linearly beyond the training range.

        Its slope on each side of a feature is the secant from the feature's mean to that boundary, or zero if it falls.
        """
        design = self.design
        linear_weights, magnitude_weights = jnp.split(weights, [len(design.numeric_indices)])
        magnitude_weights = (
            jnp.zeros_like(linear_weights).at[np.array(design.nonbinary_indices, int)].set(magnitude_weights)
        )
        relative_increase = jnp.zeros(())
        for sign, boundary in ((1, design.maximum), (-1, design.minimum)):
            log_ratios = (sign * linear_weights + magnitude_weights) * (sign * boundary)[:, None]
            relative_slopes = -jnp.expm1(-jnp.maximum(log_ratios, 0))
            relative_increase += apply_weights(
                jnp.maximum(standardised_features / boundary - 1, 0), relative_slopes, tasks
            )
        return jnp.log1p(relative_increase)

    def _sample_intercept(self) -> Array:
        return self._sample_per_task("intercept", self.response.tasks, INTERCEPT_PRIOR_STD, self.intercept_likelihood)

    def _sample_per_task(self, name: str, tasks: TaskSubset, prior_std: float, likelihood: Evidence) -> Array:
        """Sample a (task,) parameter with the prior scale `prior_std`. Tasks in shared units are partially pooled."""
        if not self.shared_units:
            return prior_std * sample_standard_normal(name, tasks.axes)
        between_task_std = sample_log_normal(f"{name}_spread", _BETWEEN_TASK_MEDIAN, _BETWEEN_TASK_LOG_STD, {})
        return sample_normal(
            name, prior_std * sample_standard_normal(f"{name}_mean", {}), between_task_std, tasks.axes, likelihood
        )

    def create_fitted_prior(self, get_draws: Callable[[str], np.ndarray], tasks: TableSchema) -> Prior | None:
        return summarize_prior(self.location.prior, get_draws, self.response.std / self.design.std[:, None], tasks)

    @property
    def has_correlated_effects(self) -> bool:
        return any(loadings.size for loadings in (self.location.level_loadings or {}).values())

    def find_unseen_rows(self, inputs: ModelInputs) -> np.ndarray | None:
        return self.location.find_unseen_rows(self.design.get_codes(inputs.features))

    def check_features(self, X: Table, tasks: TableSchema) -> None:
        self.response.check_features(X, tasks)

    def get_independent_masks(self) -> Mapping[str, np.ndarray]:
        if not isinstance(self.location, Regression) or self.location.selection is None:
            return {}
        estimate, precision = self.location.weight_likelihood
        if len(estimate) <= _MAX_DENSE_FEATURE_COUNT:
            return {}
        ranks = np.argsort(-(estimate**2) * precision, 0).argsort(0)
        return {"weight_raw": ranks >= self.location.selection.indices.shape[1] + _CANDIDATE_FEATURE_COUNT}

    def get_task_indices(self) -> Mapping[str, Sequence[int]]:
        return self.response.get_task_indices()

    @property
    def level_design(self) -> Design | None:
        return self.design

    def get_coords(self, features: TableSchema, tasks: TableSchema) -> dict[str, Sequence[Hashable]]:
        return {**self.design.get_coords(features), **self.response.get_coords(tasks)}

    def get_check_settings(self) -> CheckSettings:
        prefixes = [regression.prefix for regression in self.parameter_regressions.values()]
        return create_check_settings(prefixes, is_multilevel=bool(self.design.categorical_features))


def summarize_prior(
    prior: Prior, get_draws: Callable[[str], np.ndarray], units: np.ndarray, tasks: TableSchema
) -> Prior:
    """Return a copy of `prior` with its fitted attributes. `coef` is the weights times (feature, task) `units`."""
    prior = copy.copy(prior)
    if len(units) and type(prior).summarize_weights is not Prior.summarize_weights:
        prior.__dict__.update(prior.summarize_weights(get_draws("coef") / units, tasks))
    return prior


@register_state("linear.point_regression")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PointRegression(Regression):
    """A regression whose sites are its weights and effects themselves, or whose (row, task) value is `fixed_value`.

    `level_scales` holds, by label, the (task,) standard deviation of the effect of an unseen level. Without them,
    that effect is zero.
    """

    fixed_value: Array | None = None
    level_scales: dict[str, np.ndarray] | None = None

    def __call__(
        self, basis: Array, codes: Mapping[str, Array], training: bool, intercept: ArrayLike = 0.0
    ) -> Predictor:
        axes = {"feature": basis.shape[-1]} | self.tasks.axes
        if self.fixed_value is not None:
            return Predictor(self.fixed_value, jnp.zeros(tuple(axes.values())), {})
        weights = sample_standard_normal("weight", axes)
        if isinstance(self.prior, AdditivePrior):
            weights_b = record_deterministic("weight_b", sample_standard_normal("weight_b", axes), *axes)
            record_deterministic("weight_a", weights - weights_b, *axes)
            record_deterministic("weight_b_norm", jnp.linalg.norm(weights_b, axis=0), self.tasks.dim)
        value = apply_weights(basis, weights, self.tasks)
        effects = {
            label: sample_standard_normal(
                f"{label}_effect", {f"{label}_level": len(likelihood.estimate)} | self.tasks.axes
            )
            for label, likelihood in self.level_likelihoods.items()
        }
        predictor = Predictor(value, weights, effects)
        if self.level_scales is not None:
            return self._add_effects(predictor, codes, None if training else self.level_scales)
        padded_effects = {label: jnp.pad(level_effects, ((0, 1), (0, 0))) for label, level_effects in effects.items()}
        return self._add_effects(predictor._replace(effects=padded_effects), codes, None)._replace(effects=effects)


@register_state("linear.penalised_model")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PenalisedModel(LinearModel):
    """`LinearModel` with a point estimate of the location. The scales and shapes keep their Bayesian priors.

    `prior_attributes` holds the fitted prior's attributes, such as `strength_`.
    """

    location: PointRegression
    prior_attributes: dict[str, object] = field(default_factory=dict)

    def _sample_intercept(self) -> Array:
        tasks = self.response.tasks
        if self.location.fixed_value is not None:
            return jnp.zeros(len(tasks.indices))
        return sample_standard_normal("intercept", tasks.axes)

    def fix_location(self, predictor: Array) -> PenalisedModel:
        """Return the model with the standardised (row, task) location `predictor`."""
        return replace(self, location=replace(self.location, fixed_value=predictor))

    def create_fitted_prior(self, get_draws: Callable[[str], np.ndarray], tasks: TableSchema) -> Prior | None:
        prior = super().create_fitted_prior(get_draws, tasks)
        prior.__dict__.update(self.prior_attributes)
        return prior
