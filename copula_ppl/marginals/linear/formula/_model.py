"""The NumPyro model of `Linear` with a formula."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from copula_ppl._data.tables import Table, TableSchema
from copula_ppl._runtime.sites import record_deterministic, sample_log_normal
from copula_ppl.inference import CheckSettings
from copula_ppl.marginals._inputs import ModelInputs
from copula_ppl.marginals._levels import (
    is_shifted,
    is_stratified,
    record_unseen_covariance,
    sample_level_noise,
    sample_prediction_noise,
)
from copula_ppl.marginals._model import FeatureUsage
from copula_ppl.marginals._regression import Predictor
from copula_ppl.marginals._response import Response, TaskSubset
from copula_ppl.marginals.linear._check_settings import create_check_settings
from copula_ppl.marginals.linear._model import LinearModel, summarize_prior
from copula_ppl.marginals.linear.formula._design import FormulaDesign
from copula_ppl.marginals.linear.formula._group_effects import GroupDraw, GroupEffects
from copula_ppl.priors import Evidence, Prior, Weights, sample_normal
from copula_ppl.storage import register_state

COEFFICIENT_PRIOR_STD = 2.5
"""The prior standard deviation of the standardised location along each orthonormal direction of the design."""

SMOOTH_SCALE_MEDIAN = 0.5
_SMOOTH_SCALE_LOG_STD = 1.5
"""The log-normal prior on the size of a smooth's departure from a line, in standard deviations of the output."""


@register_state("formula.smooth")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Smooth:
    """The `tasks` that have a smooth, and a normal approximation of the likelihood of its (basis, task) weights."""

    tasks: TaskSubset = field(metadata={"static": True})
    likelihood: Evidence


@register_state("formula.location")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FormulaLocation:
    """The standardised location of every task. A pytree.

    Attributes
    ----------
    prior
        The user's prior on the population-level weights, or None for the weakly informative one.
    formula_indices
        Each task's index among the distinct population-level designs.
    transforms, origin
        The (1 + feature, task) coefficients of the standardised columns are `origin`, plus each task's
        (design, 1 + feature, 1 + feature) transform of its sampled vector. Under the default prior, that vector has
        the coordinates of an orthonormal basis.
    likelihood
        A normal approximation of the likelihood of the sampled vectors.
    coefficient_mask, offset_mean
        The (1 + feature, task) mask of the terms in each formula, and each task's mean offset in training.
    max_excess, smoothing_fraction
        As in `Regression`.
    """

    design: FormulaDesign
    prior: Prior | None = field(metadata={"static": True})
    formula_indices: tuple[int, ...] = field(metadata={"static": True})
    transforms: np.ndarray
    origin: np.ndarray
    likelihood: Evidence
    coefficient_mask: np.ndarray
    offset_mean: np.ndarray
    smooths: dict[str, Smooth]
    groups: tuple[GroupEffects, ...]
    max_excess: np.ndarray
    smoothing_fraction: np.ndarray

    def __call__(self, derived: Mapping[str, Array], response: Response, training: bool) -> Predictor:
        """Sample the location at the inputs of `FormulaDesign.derive_inputs`, and record its sites."""
        task_count = len(self.formula_indices)
        coefficients = self._sample_coefficients(response)
        value = derived["basis"] @ coefficients
        if "offset" in derived:
            value += (derived["offset"] - self.offset_mean) / response.std
        preceding_coefficients = [coefficients]
        for name, smooth in self.smooths.items():
            scale = sample_log_normal(f"{name}_scale", SMOOTH_SCALE_MEDIAN, _SMOOTH_SCALE_LOG_STD, smooth.tasks.axes)
            axes = {f"{name}_basis": len(smooth.likelihood.estimate)} | smooth.tasks.axes
            weights = sample_normal(f"{name}_weight", 0.0, scale, axes, smooth.likelihood)
            record_deterministic(f"{name}_weight", weights * smooth.tasks.select(response.std), *axes)
            preceding_coefficients.append(_expand_tasks(weights, smooth.tasks, task_count))
            value += derived[f"smooth {name}"] @ preceding_coefficients[-1]
        draws = []
        for group, grouping in zip(self.groups, self.design.groupings, strict=True):
            draw = group(jnp.concatenate(preceding_coefficients))
            group.record_sites(draw, grouping.columns.scale, response.std)
            draws.append(
                GroupDraw(
                    *(
                        _expand_tasks(array, group.tasks, task_count, axis)
                        for array, axis in zip(draw, (1, 0), strict=True)
                    )
                )
            )
            effects = draws[-1].effects
            preceding_coefficients.append(effects.mT.reshape(-1, task_count))
            codes = derived[f"codes {group.label}"]
            row_effects = effects[jnp.minimum(codes, len(effects) - 1).astype(int)]
            row_values = (row_effects * derived[f"columns {group.label}"][:, None]).sum(-1)
            value += row_values if training else jnp.where((codes < len(effects))[:, None], row_values, 0)
        predictor = Predictor(value, coefficients[1:], {})
        if training or not (draws or "basis_variance" in derived):
            return predictor
        return self._add_unseen_effects(predictor, derived, draws)

    def _sample_coefficients(self, response: Response) -> Array:
        task_axes = response.tasks.axes
        if self.prior is None or len(self.origin) == 1:
            axes = {"direction": len(self.origin)} | task_axes
            vectors = sample_normal("weight", 0.0, COEFFICIENT_PRIOR_STD, axes, self.likelihood)
        else:
            intercept_likelihood, likelihood = (
                Evidence(*(array[index] for array in self.likelihood)) for index in (0, slice(1, None))
            )
            intercept = sample_normal("intercept", 0.0, COEFFICIENT_PRIOR_STD, task_axes, intercept_likelihood)
            weights = self.prior.sample(Weights("weight", {"feature": len(self.origin) - 1} | task_axes, likelihood))
            vectors = jnp.vstack([intercept, weights])
        if len(self.transforms) == 1:
            coefficients = self.origin + self.transforms[0] @ vectors
        else:
            coefficients = self.origin + jnp.einsum(
                "tij,jt->it", self.transforms[np.array(self.formula_indices)], vectors
            )
        columns = self.design.population
        coef = response.std * coefficients[1:] / columns.scale[:, None]
        if len(coef):
            record_deterministic("coef", coef, "feature", "task")
        intercept = response.centre - self.offset_mean + response.std * coefficients[0] - columns.center @ coef
        record_deterministic("intercept", intercept * self.coefficient_mask[0], "task")
        return coefficients

    def _add_unseen_effects(
        self, predictor: Predictor, derived: Mapping[str, Array], draws: Sequence[GroupDraw]
    ) -> Predictor:
        """Add the effects of the levels that training did not have, of groupings and of population-level factors."""
        task_count = predictor.value.shape[1]
        factor_variance = jnp.zeros_like(predictor.value)
        if "basis_variance" in derived:
            factor_variance = derived["basis_variance"] @ predictor.weights**2
        variance = factor_variance
        covariance = factor_variance[..., None] * np.eye(task_count)
        unseen = jnp.sqrt(factor_variance) * sample_prediction_noise((task_count,))
        limit = self.max_excess + jnp.sqrt(factor_variance)
        for group, (effects, factor) in zip(self.groups, draws, strict=True):
            codes = derived[f"codes {group.label}"]
            is_unseen = codes >= len(effects)
            columns = (is_unseen[:, None] * derived[f"columns {group.label}"])[:, None]
            limit += jnp.maximum(columns * effects.max(0), columns * effects.min(0)).sum(-1)
            if is_shifted():
                covariance += jnp.einsum(
                    "ri,sitj,rj->rst", columns[:, 0], jnp.tensordot(factor, factor, (2, 2)), columns[:, 0]
                )
            elif is_stratified():
                variance += (columns[..., None] * (factor @ factor.mT) * columns[..., None, :]).sum((-2, -1))
            else:
                noise = sample_level_noise(codes, factor.shape[-1:], ~is_unseen.any())
                unseen += (jnp.tensordot(noise, factor, (1, 2)) * columns).sum(-1)
        if is_shifted():
            return predictor._replace(value=predictor.value + record_unseen_covariance(covariance))
        if is_stratified():
            variance = jnp.maximum(variance, 0)
            unseen = jnp.sqrt((1 - self.smoothing_fraction) * variance) * sample_prediction_noise((task_count,))
            predictor = predictor._replace(variance=self.smoothing_fraction * variance)
        return predictor._replace(value=predictor.value + jnp.minimum(unseen, limit))


def _expand_tasks(values: Array, tasks: TaskSubset, task_count: int, axis: int = 1) -> Array:
    """Return `values` with all tasks along `axis`, and zeros for those outside `tasks`."""
    if len(tasks.indices) == task_count:
        return values
    zeros = jnp.zeros((*values.shape[:axis], task_count, *values.shape[axis + 1 :]))
    return zeros.at[(*[slice(None)] * axis, np.array(tasks.indices))].set(values)


@register_state("formula.model")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FormulaModel(LinearModel):
    """`LinearModel` with a formula for the location. Its `design` serves the other parameters' regressions."""

    location: FormulaLocation  # type: ignore[assignment]

    supports_ragged_tasks = False

    def _sample_location(self, inputs: ModelInputs, training: bool) -> Predictor:
        return self.location(inputs.derived, self.response, training)

    def create_inputs(self, features: np.ndarray) -> ModelInputs:
        return ModelInputs(features, self.location.design.derive_inputs(features))

    def check_features(self, X: Table, tasks: TableSchema) -> None:
        super().check_features(X, tasks)
        self.location.design.check_features(X.values)

    def get_feature_usage(self, index: int) -> FeatureUsage:
        usage = self.location.design.get_feature_usage(index)
        return "smooth" if usage == "unused" and index in self.response.offsets else usage

    def create_fitted_prior(self, get_draws: Callable[[str], np.ndarray], tasks: TableSchema) -> Prior | None:
        if self.location.prior is None:
            return None
        units = self.response.std / self.location.design.population.scale[:, None]
        return summarize_prior(self.location.prior, get_draws, units, tasks)

    @property
    def has_correlated_effects(self) -> bool:
        return any(len(group.tasks.indices) > 1 for group in self.location.groups)

    def get_level_codes(self, inputs: ModelInputs) -> list[np.ndarray]:
        return [inputs.derived[f"codes {group.label}"] for group in self.location.groups]

    def get_level_counts(self) -> dict[str, int]:
        return super().get_level_counts() | {item.label: len(item.keys) for item in self.location.design.groupings}

    def find_unseen_rows(self, inputs: ModelInputs) -> np.ndarray:
        masks = [inputs.derived[f"codes {item.label}"] >= len(item.keys) for item in self.location.design.groupings]
        masks.append(inputs.derived.get("basis_variance", inputs.features[:, :0]).any(1))
        return np.any(masks, 0)

    def remove_noise_correction(self) -> FormulaModel:
        groups = tuple(replace(group, noise_likelihoods=None) for group in self.location.groups)
        return replace(self, location=replace(self.location, groups=groups))

    def get_task_indices(self) -> Mapping[str, Sequence[int]]:
        subsets = [item.tasks for item in self.location.groups] + [
            item.tasks for item in self.location.smooths.values()
        ]
        return {**super().get_task_indices(), **{tasks.dim: tasks.indices for tasks in subsets}}

    def get_coords(self, features: TableSchema, tasks: TableSchema) -> dict[str, Sequence[Hashable]]:
        design = self.location.design
        coords = super().get_coords(features, tasks) | {"feature": design.population.names}
        for dim, indices in self.get_task_indices().items():
            coords[dim] = coords[f"other_{dim}"] = [tasks.names[index] for index in indices]
        for grouping in design.groupings:
            coords[f"{grouping.label}_level"] = grouping.format_labels(features)
            coords[f"{grouping.label}_term"] = coords[f"other_{grouping.label}_term"] = grouping.columns.names
        return coords

    def get_check_settings(self) -> CheckSettings:
        prefixes = [regression.prefix for regression in self.parameter_regressions.values()]
        return create_check_settings(prefixes, is_multilevel=bool(self.location.groups))
