"""The interface of a multi-task prior, and the sampling functions that the priors share."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from scipy.special import digamma, gammaln, polygamma
from sklearn.base import clone

from copula_ppl._data.tables import TableSchema
from copula_ppl._runtime.settings import Settings
from copula_ppl._runtime.sites import (
    Axes,
    record_deterministic,
    sample_log_normal,
    sample_standard_normal,
    suspend_plates,
)
from copula_ppl._runtime.validation import check_count, check_number
from copula_ppl.priors._penalties import PenaltyTerm
from copula_ppl.priors._selection import Selection
from copula_ppl.storage import register_state

type FloatArray = np.ndarray | Array | float
"""A NumPy array, a JAX array or a scalar."""

_SCALE_LOG_STD = 1.5
"""The standard deviation of the logarithm of an inferred scale: 95% of its prior is within a factor of 19."""


@register_state("priors.likelihood_approximation")
class Evidence(NamedTuple):
    """A Gaussian approximation of each weight's likelihood, with the mean `estimate` and the given `precision`.

    It chooses the coordinates of inference. A poor one slows inference, and does not change the posterior, except
    that `SharedFactor` uses it to sum out the signs of its loadings.
    """

    estimate: np.ndarray
    precision: np.ndarray

    def add_variance(self, variance: FloatArray) -> Evidence:
        """Return the likelihood of a mean from which each weight deviates with this `variance`."""
        return Evidence(self.estimate, self.precision / (1 + self.precision * variance))

    def subtract_offset(self, offset: FloatArray) -> Evidence:
        """Return the likelihood of each weight minus `offset`."""
        return Evidence(self.estimate - offset, self.precision)

    def pool_tasks(self) -> Evidence:
        """Return the likelihood of one value per feature that all tasks share."""
        precision = self.precision.sum(-1)
        return Evidence((self.precision * self.estimate).sum(-1) / (precision + 1e-300), precision)


class Weights(NamedTuple):
    """The description of the (feature, task) matrix that a prior samples.

    Attributes
    ----------
    name
        The prefix of the name of every site.
    axes
        The name and the length of the feature axis and of the task axis.
    evidence
        The approximate likelihood of the matrix, if one is available.
    predictor_scale
        The typical size of each task's linear predictor, for standardized features.
    total_evidence
        For a term of a sum, the approximate likelihood of the sum. Unlike `evidence`, it depends on no sampled value.
    selection
        For a sparse prior, the features on which `evidence` is conditional.
    """

    name: str
    axes: Axes
    evidence: Evidence | None = None
    predictor_scale: float = 1.0
    total_evidence: Evidence | None = None
    selection: Selection | None = None

    @property
    def features(self) -> Axes:
        """The feature axis alone."""
        return dict(list(self.axes.items())[:1])

    @property
    def tasks(self) -> Axes:
        """The task axis alone."""
        return dict(list(self.axes.items())[1:])

    @property
    def shape(self) -> tuple[int, int]:
        feature_count, task_count = self.axes.values()
        return feature_count, task_count

    def sample_scale(self, suffix: str, axes: Axes) -> Array:
        """Sample a log-normal scale of the weights, at whose median the predictor has half of `predictor_scale`."""
        (feature_count,) = self.features.values()
        median = 0.5 * self.predictor_scale / feature_count**0.5
        return sample_log_normal(f"{self.name}_{suffix}", median, _SCALE_LOG_STD, axes)


class Prior(Settings, ABC):
    """A prior on the (feature, task) weights of standardized data.

    A subclass implements `sample`. It may override `check` to validate its settings, `create_penalty_terms` to support
    MAP, `resolve_tasks` if its settings name tasks, and `summarize_weights` to report on a fit.
    """

    is_sparse: ClassVar[bool] = False
    """Whether it expects most weights to be close to zero, so that its `Evidence` should come from a sparse fit."""

    def __call__(self, name: str, num_features: int, num_tasks: int) -> Array:
        """Sample a (feature, task) weight matrix inside a NumPyro model. Every site's name starts with `name`."""
        check_count("num_features", num_features)
        check_count("num_tasks", num_tasks)
        self.check()
        axes = {f"{name}_feature": num_features, f"{name}_task": num_tasks}
        return record_deterministic(name, self.sample(Weights(name, axes)), *axes)

    @abstractmethod
    def sample(self, weights: Weights) -> Array:
        """Sample the (feature, task) matrix inside a NumPyro model. Start every site's name with `weights.name`."""

    def check(self) -> None:
        """Raise a ValueError that names any invalid setting."""
        return

    def create_penalty_terms(self, task_count: int) -> list[PenaltyTerm]:
        """Return MAP's convex penalty on each of the matrices that sum to the weights. Call `resolve_tasks` first."""
        raise ValueError(f"The prior {type(self).__name__} has no MAP. Use inference='svi' or 'nuts', or Lasso().")

    def resolve_tasks(self, tasks: TableSchema, estimates: np.ndarray) -> Prior:
        """Return a copy that refers to `tasks` by index. `estimates` are the (feature, task) single-task weights."""
        return clone(self)

    def summarize_weights(self, weights: np.ndarray, tasks: TableSchema) -> dict[str, object]:
        """Return the attributes of the fitted `prior_`, from the (draw, feature, task) posterior `weights`."""
        return {}


class ScaleMixture(Prior):
    """A prior whose weights are independent normals, given their scales. A subclass implements `sample_scales`."""

    strength: float | None

    def check(self) -> None:
        check_strength(self.strength)

    @abstractmethod
    def sample_scales(self, weights: Weights) -> FloatArray:
        """Sample the scales, which broadcast to (feature, task)."""

    def sample_conditional(self, weights: Weights, scales: FloatArray) -> Array:
        """Sample the (feature, task) matrix, given its `scales`."""
        noise = sample_standard_normal(weights.name, weights.axes)
        evidence = weights.evidence
        if evidence is not None and weights.selection is not None:
            # Only the selected weights move, by a function of the others, so the Jacobian stays triangular.
            matrix = scales * _condition_noise(noise, 0.0, scales, evidence)[0]
            evidence = evidence.subtract_offset(weights.selection.project_weights(matrix))
        return reparameterize_normal(weights.name, noise, 0.0, scales, evidence)

    def sample(self, weights: Weights) -> Array:
        return self.sample_conditional(weights, self.sample_scales(weights))


def sample_normal(name: str, mean: FloatArray, scale: FloatArray, axes: Axes, evidence: Evidence | None) -> Array:
    """Sample `Normal(mean, scale)` in coordinates where the posterior is close to a standard normal at every scale.

    Those are non-centered where `evidence` is weak and centered where it is strong, so neither case has a funnel.
    """
    return reparameterize_normal(name, sample_standard_normal(name, axes), mean, scale, evidence)


def reparameterize_normal(
    name: str, noise: Array, mean: FloatArray, scale: FloatArray, evidence: Evidence | None
) -> Array:
    """Return the value of `sample_normal` at its standard normal `noise`, and add the correction of the density."""
    if evidence is None:
        return mean + scale * noise
    z, variance_ratio = _condition_noise(noise, mean, scale, evidence)
    numpyro.factor(f"{name}_coordinates", jnp.sum(noise**2 - z**2 + jnp.log(variance_ratio)) / 2)
    return mean + scale * z


def _condition_noise(noise: Array, mean: FloatArray, scale: FloatArray, evidence: Evidence) -> tuple[Array, FloatArray]:
    """Return the standardized value at `noise` under the posterior given `evidence`, and the variance of that value."""
    variance_ratio = 1 / (1 + scale**2 * evidence.precision)
    z = variance_ratio * scale * evidence.precision * (evidence.estimate - mean) + jnp.sqrt(variance_ratio) * noise
    return z, variance_ratio


def sample_gamma(name: str, concentration: FloatArray, axes: Axes) -> Array:
    """Sample `Gamma(concentration, 1)`, as a reweighted log-normal whose logarithm has the same mean and variance."""
    noise = sample_standard_normal(name, axes)
    log_value = digamma(concentration) + np.sqrt(polygamma(1, concentration)) * noise
    reweight_density(name, concentration * log_value - jnp.exp(log_value) - gammaln(concentration) + noise**2 / 2)
    return jnp.exp(log_value)


def reweight_density(name: str, log_ratio: Array) -> None:
    """Add the sum of `log_ratio` to the prior's log density. It affects inference, but not forward sampling."""
    with suspend_plates():
        numpyro.factor(f"{name}_density", jnp.sum(log_ratio))


def check_strength(value: float | None, name: str = "strength") -> None:
    """Raise a ValueError that names `name` unless `value` is None or a positive number."""
    if value is not None:
        check_number(name, value)


def create_indexed_tasks(task_count: int) -> TableSchema:
    """Return tasks whose names are their indices."""
    return TableSchema(tuple(range(task_count)), (None,) * task_count, False)


def is_list_like(value: object) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str | Mapping)
