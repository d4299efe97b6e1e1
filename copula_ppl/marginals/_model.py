"""The interface of a marginal model, and the likelihood that conditions it on the outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array

from copula_ppl._data.design import Design
from copula_ppl._data.observations import Observations
from copula_ppl._data.tables import Table, TableSchema
from copula_ppl._runtime.executor import PyTree
from copula_ppl._runtime.sites import sample_standard_normal
from copula_ppl.distributions import compute_normal_log_mass, log_likelihood, score_interval
from copula_ppl.families import Family
from copula_ppl.inference import CheckSettings, Guide, PosteriorDensity, create_initial_guide
from copula_ppl.marginals._inputs import ModelInputs, ObservationLayout
from copula_ppl.marginals._predictive import Outputs, map_outputs
from copula_ppl.priors import Prior

type FeatureUsage = Literal["smooth", "step", "label", "unused"]
"""How a mean depends on a numeric feature: differentiably, with jumps, only at its training values, or not at all."""

_INITIAL_JITTER = 1e-3
"""The noise on the starting point, which moves it off the saddle at the centre of a model with symmetries."""

_INITIAL_GUIDE_SCALE = 0.1
"""A tenth of a standardised site's prior scale, so that the first draws stay near the initial estimates."""

_MAX_ABS_SCORE = 1e3
"""Replaces an infinite bound of a normal score, whose gradient would be NaN."""

TERMS_SITE = "_likelihood_terms"
"""The deterministic site of `observe_rows` that holds each (row, task) observation's term."""

_LIKELIHOOD_SITE = "_likelihood"

MAX_CORRELATED_LEVELS = 64
"""The guide leaves the effects of a feature with more levels uncorrelated, as a step costs a gradient per parameter."""

_MAX_CROSS_TASK_BLOCK_SIZE = 384
"""Up to this many parameters, tasks with correlated effects share one block, since their coefficients correlate too."""


class MarginalModel(ABC):
    """A NumPyro model of the features that returns every task's distribution. A subclass is a pytree."""

    supports_ragged_tasks: ClassVar[bool] = False
    """Whether it also takes training features of shape (row, task, column), which differ by task."""

    @abstractmethod
    def __call__(self, inputs: ModelInputs, *, training: bool = False) -> Sequence[Outputs]:
        """Sample the parameters, and return the distributions at `inputs`, which are training rows if `training`."""

    @abstractmethod
    def get_coords(self, features: TableSchema, tasks: TableSchema) -> dict[str, Sequence[Hashable]]:
        """Return the labels along the sites' named axes."""

    @property
    def families(self) -> tuple[Family, ...]:
        """Each task's family, if the model has families."""
        return ()

    def create_fitted_prior(self, get_draws: Callable[[str], np.ndarray], tasks: TableSchema) -> Prior | None:
        """Return the prior on the weights with its fitted attributes, or None. `get_draws` maps a site to its draws."""
        return None

    def check_features(self, X: Table, tasks: TableSchema) -> None:
        """Raise a ValueError for features that the model cannot predict at."""
        return

    def get_feature_usage(self, index: int) -> FeatureUsage:
        """Return how the model uses the column `index` of the features."""
        return "smooth"

    def compute_objective(self, outputs: Sequence[Outputs], Y: Array, log_likelihood: Array) -> Array:
        """Return each (row, task) observation's term of the log posterior."""
        return log_likelihood

    def get_task_indices(self) -> Mapping[str, Sequence[int]]:
        """Return, for each named axis that runs over tasks, the task index of each entry."""
        return {}

    def get_independent_masks(self) -> Mapping[str, np.ndarray]:
        """Return, by latent site, the mask of the entries that the guide need not correlate with any other."""
        return {}

    @property
    def level_design(self) -> Design | None:
        """The design whose categorical features have a `Regression`'s effects in this model, if there is one."""
        return None

    def get_check_settings(self) -> CheckSettings | None:
        """Return how an approximate posterior is checked, or None if the sites are not parameters that users read."""
        return None

    @property
    def has_correlated_effects(self) -> bool:
        """Whether a level's effects on the location correlate across tasks."""
        return False

    def create_inputs(self, features: np.ndarray) -> ModelInputs:
        """Return the inputs at (row, column) `features`, with any derived arrays that do not depend on the outputs."""
        return ModelInputs(features)

    def get_level_counts(self) -> dict[str, int]:
        """Return the level count of each factor with pooled effects, by label."""
        features = () if self.level_design is None else self.level_design.categorical_features
        return {label: count for label, _, count in features}

    def get_level_codes(self, inputs: ModelInputs) -> list[np.ndarray]:
        """Return the (row,) codes of each factor with pooled effects on the location."""
        return [] if self.level_design is None else list(self.level_design.get_codes(inputs.features).values())

    def find_unseen_rows(self, inputs: ModelInputs) -> np.ndarray | None:
        """Return the mask of the rows with a level that some task did not observe, or None.

        A model that returns a mask records the effects' covariance inside `shift_unseen_effects`.
        """
        return None

    def remove_noise_correction(self) -> MarginalModel:
        """Return the model for a likelihood that includes the dependence between a row's outputs."""
        return self

    def get_initial_point(self, target: PosteriorDensity) -> np.ndarray:
        """Return the unconstrained point where inference starts."""
        return np.zeros(target.size)


def condition_model(
    model: MarginalModel,
    X: ModelInputs,
    Y: Observations,
    excluded_counts: np.ndarray | float = 0.0,
    shape: tuple[int, int] | None = None,
) -> PosteriorDensity:
    """Return the posterior density given `Y` less each row's `excluded_counts`, padded to `shape` if provided."""
    layout = ObservationLayout.from_outputs(Y.values, model.supports_ragged_tasks)
    rows = pack_observations(layout, X, Y, Y.frequencies - excluded_counts)
    return PosteriorDensity.from_rows(jax.tree_util.Partial(observe_rows, model), rows, len(Y.columns), shape=shape)


def pack_observations(layout: ObservationLayout, X: ModelInputs, Y: Observations, row_counts: np.ndarray) -> PyTree:
    """Return the rows for `observe_rows`: inputs, likelihood arrays, observation counts and index moments."""
    observations, index_moments = jax.tree.map(layout.pack, (Y.likelihood_arrays, Y.index_moments))
    return layout.gather_rows(X), observations, layout.pack_counts(row_counts), index_moments


def create_model_guide(model: MarginalModel, target: PosteriorDensity, rng: np.random.Generator) -> Guide:
    """Return the guide from which inference of `target` starts."""
    mean = model.get_initial_point(target) + _INITIAL_JITTER * rng.standard_normal(target.size)
    independent_dims = [
        f"{label}_level" for label, count in model.get_level_counts().items() if count > MAX_CORRELATED_LEVELS
    ]
    dense_size = sum(site.size for site in target.sites if set(site.dims).isdisjoint(independent_dims))
    is_one_block = model.has_correlated_effects and dense_size <= _MAX_CROSS_TASK_BLOCK_SIZE
    block_indices = None if is_one_block else model.get_task_indices()
    return create_initial_guide(
        target.sites, mean, _INITIAL_GUIDE_SCALE, block_indices, independent_dims, model.get_independent_masks()
    )


def observe_rows(model: MarginalModel, data: PyTree, weight: float) -> None:
    """Add the likelihood of a batch of rows to the NumPyro trace, multiplied by `weight`."""
    row_mask, (X, observations, counts, index_moments) = data
    outputs = model(X, training=True)
    Y = observations[0]
    terms = model.compute_objective(outputs, Y, map_outputs(log_likelihood, outputs, len(X), *observations))
    if index_moments is not None:
        raw_correlation = sample_standard_normal("_lead", {"task": Y.shape[1]})
        terms += compute_missingness_terms(outputs, observations, index_moments, raw_correlation)
    terms = numpyro.deterministic(TERMS_SITE, counts * jnp.where((counts > 0) & row_mask[:, None], terms, 0))
    numpyro.factor(_LIKELIHOOD_SITE, weight * terms.sum())


def select_tasks(density: PosteriorDensity, task_mask: np.ndarray) -> PosteriorDensity:
    """Return a density of `condition_model` with only the observations of the tasks in `task_mask`."""
    row_mask, (X, observations, counts, *other_arrays) = density.data
    selected_counts = np.asarray(counts) * task_mask
    if isinstance(counts, Array):  # An array of the same kind reuses the compiled gradient.
        selected_counts = jax.device_put(selected_counts)
    return replace(density, data=(row_mask, (X, observations, selected_counts, *other_arrays)))


def remove_likelihood(density: PosteriorDensity) -> PosteriorDensity:
    """Return the prior of a density of `condition_model`."""
    return replace(density, model=jax.tree_util.Partial(_hide_likelihood, density.model))


def _hide_likelihood(model: Callable[[PyTree, float], object], data: PyTree, weight: float) -> None:
    numpyro.handlers.block(model, hide=[_LIKELIHOOD_SITE])(data, weight)


def compute_missingness_terms(
    outputs: Sequence[Outputs], observations: Sequence[Array], index_moments: PyTree, raw_correlation: Array
) -> Array:
    """Return the (row, task) correction of the log likelihood for informative missingness.

    Each normal score has the correlation `tanh(raw_correlation)` with a standard normal auxiliary index, whose
    (row, task) mean and variance given the other outputs are `index_moments`.
    """
    correlation = jnp.tanh(raw_correlation)
    lower, upper = map_outputs(score_interval, outputs, len(observations[0]), *observations)
    mean = correlation * index_moments.mean
    return _compute_log_ratio(lower, upper, mean, jnp.sqrt(1 - correlation**2 * (1 - index_moments.variance)))


def _compute_log_ratio(lower: Array, upper: Array, mean: Array, scale: Array) -> Array:
    """Return the log probability of each interval of scores under `Normal(mean, scale)`, less that under N(0, 1)."""
    exact_mask = lower >= upper
    z = jnp.where(exact_mask, lower, 0)
    lower = jnp.clip(jnp.where(exact_mask, -1, lower), -_MAX_ABS_SCORE, _MAX_ABS_SCORE)
    upper = jnp.clip(jnp.where(exact_mask, 1, upper), -_MAX_ABS_SCORE, _MAX_ABS_SCORE)
    log_mass_ratio = compute_normal_log_mass((lower - mean) / scale, (upper - mean) / scale) - compute_normal_log_mass(
        lower, upper
    )
    return jnp.where(exact_mask, (z**2 - ((z - mean) / scale) ** 2) / 2 - jnp.log(scale), log_mass_ratio)
