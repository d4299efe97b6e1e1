"""The Bayesian model that stacks the learners' held-out predictions."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution, StudentT

from copula_ppl._data.design import Design
from copula_ppl._data.tables import Table, TableSchema
from copula_ppl._runtime.sites import record_deterministic, sample_standard_normal
from copula_ppl.distributions import RESHAPED_KNOT_SCORES, Bounded, JohnsonSU, ReshapedDistribution
from copula_ppl.families import Family
from copula_ppl.marginals._inputs import ModelInputs
from copula_ppl.marginals._levels import sample_prediction_noise
from copula_ppl.marginals._mean_error import add_location_error, expand_scales, get_function_draw_index
from copula_ppl.marginals._model import MarginalModel
from copula_ppl.marginals._predictive import Outputs
from copula_ppl.marginals._regression import (
    MAX_LOG_MEAN_EXCESS,
    LevelRegression,
    add_variance,
)
from copula_ppl.marginals._response import Response, TaskSubset
from copula_ppl.marginals.kernels import DEBIASING_PRIOR_SCALE, AnyArray, ErrorDraws, FunctionDraws
from copula_ppl.marginals.stacking._ensemble import LOCATION_LEARNERS, SCALE_LEARNERS
from copula_ppl.marginals.stacking._point_masses import POINT_MASS_LEARNERS
from copula_ppl.storage import register_state

SCORE_SHIFTS = "score_shifts"
"""The derived input with the (row, reshaped task, knot) shifts of the splines. Zero leaves a distribution as it is."""

_LOG_SCALE_PRIOR_MEANS = {
    # These four predict the same log error, so their weights sum to about 1; to 0.8, since each has estimation error.
    "linear": 0.1,
    "kernel": 0.3,
    "forest": 0.3,
    "all_tasks": 0.1,
    # These two, and the disagreement, measure the uncertainty of the mean. Their sum is below 1 for the same reason.
    "distance": 0.3,
    "near_distance": 0.3,
    "disagreement": 0.1,
    "warp": 1.0,  # By the change of variables from the warped scale.
    "centre": 0.0,  # The scale may increase or decrease with the location.
    # Those of external forecasts, whose scale is about proportional to the spread that they state.
    "spread": 1.0,
    "magnitude": 0.0,
    "missing": 0.0,
}
"""The prior means of the log scale's weights. Stored draws are relative to them and to the prior scales below."""

_SHARED_SCALE_WEIGHT_PRIOR_SCALE = 0.3
_TASK_SCALE_WEIGHT_PRIOR_SCALE = 0.2
"""All tasks together may double or remove a typical weight of 0.3. One task's rows can change it somewhat less."""

_TOTAL_WEIGHT_PRIOR_SCALE = 0.3
_LEARNER_WEIGHT_PRIOR_SCALE = 0.05
"""The sum of the location weights has a wider prior than their split, which the blend already fitted to all tasks."""

_LOG_ODDS_WEIGHT_PRIOR_MEAN = 0.4
_LOG_ODDS_WEIGHT_PRIOR_SCALE = 0.7
"""The three weights sum to over 1, since the learners' log odds are too flat where the probability changes steeply."""

_LOG_ODDS_NOISE_SCALE = 2.5
"""One indicator measures its log odds with the standard deviation `1 / sqrt(p * (1 - p))`, which is this at 0.2."""

_DISPERSION_LEARNERS = ("linear", "kernel", "forest", "spread")
"""These predictors of the log scale estimate the absolute errors, and so also predict a count's overdispersion."""

_STD_PER_ABSOLUTE_ERROR = 1.2
"""The ratio of the standard deviation to the mean absolute error, which is `sqrt(pi / 2) = 1.25` for normal noise."""


def get_log_scale_weights(learner_names: Sequence[str]) -> np.ndarray:
    """Return the prior means of the weights of these predictors of the log scale."""
    return np.array([_LOG_SCALE_PRIOR_MEANS[name] for name in learner_names])


def get_reshapable_body(distribution: Distribution) -> JohnsonSU | StudentT | None:
    """Return the location-scale distribution inside an automatic continuous family's `distribution`, or else None."""
    body = distribution.base_dist if isinstance(distribution, Bounded) else distribution
    return body if isinstance(body, JohnsonSU | StudentT) else None


def estimate_noise_scales(residuals: np.ndarray) -> np.ndarray:
    """Return the (task,) `noise_scales` of a `StackModel` for (row, task) `residuals` with missing values."""
    return _STD_PER_ABSOLUTE_ERROR * np.nanmean(np.abs(residuals), 0) + 1e-9


@register_state("stacking.stack_model")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StackModel(MarginalModel):
    """Each task's location is linear in the learners' locations, and its log scale in their log scales.

    Attributes
    ----------
    blend_weights, noise_scales
        The (task, learner) least-squares weights of the locations, and the scale of their errors: the priors' means.
    likelihood_weight
        The weight of each row's likelihood, which is below one where consecutive rows have similar errors.
    levels
        The effects of the categorical features on the location, under the key "", and on each point mass's log odds.
    varies_concentration
        Whether a count's concentration depends on the learners.
    function_draws
        Draws of the learners' error, or None in a file that predates them.
    term_names
        The features whose average effects have a debiasing term.
    learner_names, scale_learner_names, point_mass_learner_names
        The labels of the predictors of the location, of the log scale and of a point mass's log odds.
    has_learnt_mean
        False if the locations are external forecasts, whose only uncertainty in the model is that of their weights.
    reshaped_tasks
        The tasks whose predictions, but not whose likelihood, pass through the splines of `SCORE_SHIFTS`.
    extrapolation_correlation
        The (task, task) correlation of the errors of the mean beyond the training range, or None for that of the noise.
    """

    response: Response
    blend_weights: AnyArray
    noise_scales: AnyArray
    likelihood_weight: float
    levels: dict[str, LevelRegression] = field(default_factory=dict)
    varies_concentration: bool = field(default=False, metadata={"static": True})
    function_draws: FunctionDraws | None = None
    term_names: tuple[Hashable, ...] = field(default=(), metadata={"static": True})
    learner_names: tuple[str, ...] = field(default=LOCATION_LEARNERS, metadata={"static": True})
    scale_learner_names: tuple[str, ...] = field(default=SCALE_LEARNERS, metadata={"static": True})
    point_mass_learner_names: tuple[str, ...] = field(default=POINT_MASS_LEARNERS, metadata={"static": True})
    has_learnt_mean: bool = field(default=True, metadata={"static": True})
    reshaped_tasks: tuple[int, ...] = field(default=(), metadata={"static": True})
    extrapolation_correlation: AnyArray | None = None

    @property
    def families(self) -> tuple[Family, ...]:
        return self.response.task_families

    @property
    def lacks_mean_uncertainty(self) -> bool:
        return self.has_learnt_mean and self.function_draws is None

    def __call__(self, inputs: ModelInputs, *, training: bool = False) -> Sequence[Outputs]:
        axes = self.response.tasks.axes
        weights = self.blend_weights.T * (1 + _TOTAL_WEIGHT_PRIOR_SCALE * sample_standard_normal("total_weight", axes))
        shifts = _LEARNER_WEIGHT_PRIOR_SCALE * sample_standard_normal(
            "learner_weight", {"learner": len(self.learner_names)} | axes
        )
        weights = record_deterministic("learner_weight", weights + shifts - shifts.mean(0), "learner", "task")
        bias = record_deterministic("bias", self.noise_scales * sample_standard_normal("bias", axes), "task")
        learnt_location = (inputs.derived["locations"] * weights).sum(1) + bias
        if "extrapolation_shift" in inputs.derived:
            # It is unweighted: the debiasing terms may take over a noisy learner's trend, and do not extrapolate.
            learnt_location += inputs.derived["extrapolation_shift"]
        if self.term_names:
            learnt_location += self._sample_debiasing_shift(inputs, "", self.response.tasks, self.noise_scales)
        location = learnt_location
        variance = inputs.derived.get("extrapolation_variance")
        if variance is not None and not training:
            location += self._sample_extrapolation_error(variance)
        if "" in self.levels:
            effects = self.levels[""](inputs.features, training, bias, self.response.std)
            location += effects.value
            variance = variance if effects.variance is None else variance + effects.variance

        draw_index = None if self.function_draws is None else get_function_draw_index(training)
        auxiliary_predictors = {}
        for name, tasks in self.response.get_varying_tasks().items():
            if name == "scale":
                log_scale = self._sample_log_scale(inputs, tasks)
                auxiliary_predictors[name] = add_variance(log_scale, variance if draw_index is None else None, tasks)
            elif name != "concentration" or not self.response.get_concentration_tasks():
                auxiliary_predictors[name] = self._sample_log_odds(inputs, name, tasks, learnt_location, training)
            elif self.varies_concentration:
                auxiliary_predictors[name] = self._sample_log_concentration(inputs, tasks, learnt_location)
        if draw_index is not None and self.function_draws is not None:
            location, auxiliary_predictors = self._apply_function_draw(
                self.function_draws, draw_index, inputs, location, weights.sum(0), auxiliary_predictors
            )
        outputs = self.response.sample_outputs(inputs.features, location, auxiliary_predictors)
        return outputs if training else [self._reshape_group(group, inputs) for group in outputs]

    def _reshape_group(self, group: Outputs, inputs: ModelInputs) -> Outputs:
        reshaped_mask = np.isin(group.tasks, self.reshaped_tasks)
        if not reshaped_mask.any():
            return group
        indices = np.where(reshaped_mask, np.searchsorted(self.reshaped_tasks, group.tasks), 0)
        base_scores = RESHAPED_KNOT_SCORES + inputs.derived[SCORE_SHIFTS][:, indices] * reshaped_mask[:, None]
        body = ReshapedDistribution(get_reshapable_body(group.distribution), base_scores, validate_args=False)
        if not isinstance(group.distribution, Bounded):
            return group._replace(distribution=body)
        distribution = copy.copy(group.distribution)
        distribution.base_dist = body
        return group._replace(distribution=distribution)

    def _sample_debiasing_shift(
        self, inputs: ModelInputs, prefix: str, tasks: TaskSubset, noise_scales: AnyArray | float
    ) -> Array:
        name = f"{prefix}debiasing_weight"
        axes = {"debiased_feature": len(self.term_names)} | tasks.axes
        weights = DEBIASING_PRIOR_SCALE * noise_scales * sample_standard_normal(name, axes)
        return inputs.derived["debiasing_terms"] @ record_deterministic(name, weights, *axes)

    def _apply_function_draw(
        self,
        function_draws: FunctionDraws,
        draw_index: Array,
        inputs: ModelInputs,
        location: Array,
        total_weights: Array,
        auxiliary_predictors: dict[str, Array],
    ) -> tuple[Array, dict[str, Array]]:
        """Return the predictors with one draw of the learners' error, whose variance the scale then excludes."""
        arguments = inputs.derived["points"], inputs.derived["debiasing_terms"]
        relative_draw = function_draws.evaluate_relative_draw(*arguments, draw_index)
        # Without a scale to calibrate it, the learners' error grows with their weight, as it does for log odds.
        fallback_scales = self.noise_scales * jnp.maximum(total_weights, 1)
        scales = expand_scales(self.response, auxiliary_predictors.get("scale"), fallback_scales)
        # The other families have their extrapolation error in the location already.
        has_scale_mask = np.array([family.has_scale for family in self.response.families])
        extrapolation_variances = has_scale_mask * inputs.derived["extrapolation_variance"]
        error = ErrorDraws(
            scales * relative_draw.values
            + jnp.sqrt(extrapolation_variances) * function_draws.get_shared_normals(draw_index),
            scales**2 * relative_draw.variances + extrapolation_variances,
        )
        predictors = dict(auxiliary_predictors)
        for offset, (name, tasks) in enumerate(self.response.get_varying_tasks().items(), 1):
            if name == "scale":
                predictors[name] += jnp.log1p(-tasks.select(relative_draw.variances)) / 2
            elif f"{name}_log_odds" in inputs.derived:  # Another draw's function is independent of the location's.
                log_odds_draw = function_draws.evaluate_relative_draw(*arguments, draw_index + offset)
                predictors[name] += _LOG_ODDS_NOISE_SCALE * tasks.select(log_odds_draw.values)
        return add_location_error(self.response, location, error), predictors

    def _sample_extrapolation_error(self, variance: Array) -> Array | float:
        """Return the error of the location for the families without a scale, whose noise cannot absorb it."""
        no_scale_mask = np.array([not family.has_scale for family in self.response.families])
        if not no_scale_mask.any():
            return 0.0
        errors = no_scale_mask * jnp.sqrt(variance) * sample_prediction_noise(no_scale_mask.shape)
        log_link_mask = np.array([family.has_log_link for family in self.response.families])
        return jnp.where(log_link_mask, jnp.minimum(errors, MAX_LOG_MEAN_EXCESS), errors)

    def _sample_log_scale(self, inputs: ModelInputs, tasks: TaskSubset) -> Array:
        learner_axis = {"scale_learner": len(self.scale_learner_names)}
        axes = learner_axis | tasks.axes
        prior_means = get_log_scale_weights(self.scale_learner_names)
        shared_weights = prior_means + _SHARED_SCALE_WEIGHT_PRIOR_SCALE * sample_standard_normal(
            "scale_weight_mean", learner_axis
        )
        deviations = _TASK_SCALE_WEIGHT_PRIOR_SCALE * sample_standard_normal("scale_weight", axes)
        weights = record_deterministic("scale_weight", shared_weights[:, None] + deviations, *axes)
        log_scale = jnp.log(tasks.select(self.noise_scales)) + sample_standard_normal("scale", tasks.axes)
        record_deterministic("scale", self.response.compute_scale(log_scale), tasks.dim)
        log_scale += (tasks.select(inputs.derived["log_scales"]) * weights).sum(1)
        if (log_scale_increase := inputs.derived.get("extrapolation_log_scale")) is not None:
            log_scale += tasks.select(log_scale_increase)
        return log_scale

    def _sample_log_odds(
        self, inputs: ModelInputs, name: str, tasks: TaskSubset, location: Array, training: bool
    ) -> Array:
        log_odds = tasks.select(location) * record_deterministic(
            f"{name}_slope", sample_standard_normal(f"{name}_slope", tasks.axes), tasks.dim
        )
        if (predictions := inputs.derived.get(f"{name}_log_odds")) is not None:
            axes = {"point_mass_learner": len(self.point_mass_learner_names)} | tasks.axes
            deviations = _LOG_ODDS_WEIGHT_PRIOR_SCALE * sample_standard_normal(f"{name}_weight", axes)
            weights = record_deterministic(f"{name}_weight", _LOG_ODDS_WEIGHT_PRIOR_MEAN + deviations, *axes)
            log_odds += (predictions * weights).sum(1)
            if self.term_names:
                log_odds += self._sample_debiasing_shift(inputs, f"{name}_", tasks, _LOG_ODDS_NOISE_SCALE)
        if name in self.levels:
            log_odds += self.levels[name](inputs.features, training).value
        return log_odds

    def _sample_log_concentration(self, inputs: ModelInputs, tasks: TaskSubset, location: Array) -> Array:
        slope = record_deterministic(
            "concentration_slope", 0.5 * sample_standard_normal("concentration_slope", tasks.axes), tasks.dim
        )
        weight = record_deterministic(
            "concentration_weight", 2 * sample_standard_normal("concentration_weight", tasks.axes), tasks.dim
        )
        learner_indices = np.flatnonzero(np.isin(self.scale_learner_names, _DISPERSION_LEARNERS))
        log_scale = tasks.select(inputs.derived["log_scales"][:, learner_indices]).mean(1)
        return slope * tasks.select(location) + weight * log_scale

    def compute_objective(self, outputs: Sequence[Outputs], Y: Array, log_likelihood: Array) -> Array:
        return self.likelihood_weight * log_likelihood

    def check_has_effects(self) -> None:
        if not self.has_learnt_mean:
            raise ValueError(
                "Effects are not defined for cp.ExternalForecasts: the model does not know how your forecasts change "
                "with a feature. Pass your regressors to cp.Stack(learners=[...]) instead."
            )

    def check_features(self, X: Table, tasks: TableSchema) -> None:
        self.response.check_features(X, tasks)

    def compute_extrapolation_fractions(self, inputs: ModelInputs) -> np.ndarray:
        """Return the (row, task) fraction of the variance that is the error of extrapolation, at the typical noise."""
        variances = np.asarray(inputs.derived["extrapolation_variance"])
        noise_scales = np.asarray(self.noise_scales) * np.exp(np.asarray(inputs.derived["extrapolation_log_scale"]))
        return np.minimum(np.nan_to_num(variances / (variances + noise_scales**2), nan=1.0), 1 - 1e-9)

    def find_unseen_rows(self, inputs: ModelInputs) -> np.ndarray | None:
        return self.levels[""].find_unseen_rows(inputs.features) if self.levels else None

    def get_task_indices(self) -> Mapping[str, Sequence[int]]:
        return self.response.get_task_indices()

    @property
    def level_design(self) -> Design | None:
        return self.levels[""].design if self.levels else None

    def get_coords(self, features: TableSchema, tasks: TableSchema) -> dict[str, Sequence[Hashable]]:
        learner_coords = {
            "learner": self.learner_names,
            "scale_learner": self.scale_learner_names,
            "point_mass_learner": self.point_mass_learner_names,
            "debiased_feature": self.term_names,
        }
        level_coords = self.levels[""].design.get_coords(features) if self.levels else {}
        return {**learner_coords, **level_coords, **self.response.get_coords(tasks)}
