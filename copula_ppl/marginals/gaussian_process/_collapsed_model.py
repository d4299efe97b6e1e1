"""The NumPyro model for normal noise, in which the latent function is integrated out.

Only the hyperparameters, under a hierarchical prior, and the outputs' warps are left to infer.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers

from copula_ppl._data.design import Design
from copula_ppl._data.tables import TableSchema
from copula_ppl._runtime.executor import to_numpy
from copula_ppl._runtime.programs import jit
from copula_ppl._runtime.sites import Axes, isolate_trace, record_deterministic, sample_standard_normal
from copula_ppl.distributions import Bounded, WarpedDistribution, apply_bounded_link
from copula_ppl.families import Family
from copula_ppl.marginals._inputs import ModelInputs
from copula_ppl.marginals._levels import is_stratified, select_effects
from copula_ppl.marginals._mean_error import get_function_draw_index
from copula_ppl.marginals._model import MarginalModel
from copula_ppl.marginals._predictive import Outputs, map_outputs
from copula_ppl.marginals._response import Response
from copula_ppl.marginals.gaussian_process._basis import InitialKernelFit
from copula_ppl.marginals.kernels import (
    MIN_NOISE_VARIANCE,
    MIN_RELEVANCE_DEVIATION,
    PRIOR_LOG_VARIANCES,
    RELATIVE_JITTER,
    AnyArray,
    FunctionDraws,
    MaternKernel,
    compute_dense_log_likelihood,
    compute_kronecker_log_likelihood,
    compute_prior_log_relevance,
    compute_relevance_prior_scale,
)
from copula_ppl.storage import register_state

SAMPLE_INDEX_SITE = "_member"
"""The site whose value is the index of the conditioned posterior sample with which a draw predicts."""

_KERNEL_SITES = ("log_relevance", "log_reach", "log_smooth", "log_linear")
"""The sites that all tasks share in the Kronecker form."""

_MAX_LOG_NOISE_SHIFT = 8.0
"""The features change the log noise variance by less than this, which keeps the covariance well conditioned."""

_LOADING_SCALE = 2.0
"""The prior scale of the off-diagonal loadings of the task similarity. Above 1, strong correlations are plausible."""


@register_state("gaussian_process.hierarchical_normal")
class HierarchicalNormal(NamedTuple):
    """A mean from `Normal(location, mean_scale)`, and each task's value from `Normal(mean, task_scale)`."""

    location: float
    mean_scale: float
    task_scale: float


@register_state("gaussian_process.hyperparameters")
class KernelHyperparameters(NamedTuple):
    """One value of the hyperparameters, for standardised data.

    Attributes
    ----------
    kernels
        Each field has a leading task axis. In the Kronecker form, the tasks differ only in the noise variance.
    noise_weights
        The (term, task) weights of the log noise variance.
    task_covariance
        The (task, task) covariance of the Kronecker form, or None.
    """

    kernels: MaternKernel
    noise_weights: AnyArray
    task_covariance: AnyArray | None

    def get_kernel(self, task: int) -> MaternKernel:
        return jax.tree.map(lambda values: values[task], self.kernels)

    def compute_noise_variances(self, noise_terms: AnyArray, min_noise_scales: AnyArray) -> AnyArray:
        """Return the (row, task) noise variances for (task or 1, row, term) `noise_terms`, in NumPy or JAX."""
        xp = self.noise_weights.__array_namespace__()
        log_shifts = (noise_terms @ self.noise_weights.T[..., None])[..., 0].T
        log_shifts = log_shifts / xp.sqrt(1 + (log_shifts / _MAX_LOG_NOISE_SHIFT) ** 2)
        task_variances = 1 if self.task_covariance is None else self.task_covariance.diagonal()
        jitter = RELATIVE_JITTER * ((self.kernels.matern_variance + self.kernels.linear_variance) * task_variances)
        return self.kernels.noise_variance * xp.exp(log_shifts) + min_noise_scales**2 + MIN_NOISE_VARIANCE + jitter


@register_state("gaussian_process.kernel_prior")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KernelPrior:
    """The prior of `KernelHyperparameters`, which ties each of them across the tasks.

    A feature's log relevance is the site `log_relevance` plus `log_reach`, which all of a task's features share.
    `log_smooth` is the log Matern variance. `output_scales` converts the reported sites to the outputs' units.
    """

    feature_count: int = field(metadata={"static": True})
    noise_term_count: int = field(metadata={"static": True})
    task_count: int = field(metadata={"static": True})
    is_kronecker: bool = field(metadata={"static": True})
    site_priors: dict[str, HierarchicalNormal]
    output_scales: AnyArray

    def __call__(self) -> KernelHyperparameters:
        feature_axis = {"feature": self.feature_count}
        relevance = jnp.exp(self._sample_site("log_relevance", feature_axis) + self._sample_site("log_reach", {}))
        matern_variance = jnp.exp(self._sample_site("log_smooth", {}))
        linear_variance = jnp.exp(self._sample_site("log_linear", {}))
        noise_variance = jnp.exp(self._sample_site("log_noise", {}))
        if self.noise_term_count:
            noise_weights = self._sample_site("noise_weight", {"noise_term": self.noise_term_count})
        else:
            noise_weights = jnp.zeros((0, self.task_count))
        task_covariance = None
        task_scales = jnp.ones(())
        if self.is_kronecker:
            task_scales = jnp.exp(self._sample_site("log_task_scale", {}))
            correlation = record_deterministic("task_similarity", self._sample_task_correlation(), "task", "other_task")
            task_covariance = correlation * task_scales * task_scales[:, None]
        record_deterministic("length_scale", 1 / relevance, "feature", "task")
        record_deterministic("amplitude", self.output_scales * task_scales * jnp.sqrt(matern_variance), "task")
        record_deterministic("linear_amplitude", self.output_scales * task_scales * jnp.sqrt(linear_variance), "task")
        record_deterministic("scale", self.output_scales * jnp.sqrt(noise_variance), "task")
        kernels = MaternKernel(relevance.T, matern_variance, linear_variance, noise_variance)
        return KernelHyperparameters(kernels, noise_weights, task_covariance)

    def _sample_site(self, name: str, axes: Axes) -> Array:
        """Return the (*axes, task) values of the site `name`, sampled around the site `{name}_mean`."""
        prior = self.site_priors[name]
        shape = tuple(axes.values())
        mean_prior = dist.Normal(prior.location, prior.mean_scale, validate_args=False).expand(shape)
        mean = jnp.asarray(numpyro.sample(f"{name}_mean", mean_prior, infer={"dims": tuple(axes)}))
        means = jnp.broadcast_to(mean[..., None], (*shape, self.task_count))
        if self.is_kronecker and name in _KERNEL_SITES:
            return means
        task_prior = dist.Normal(means, prior.task_scale, validate_args=False)
        return jnp.asarray(numpyro.sample(name, task_prior, infer={"dims": (*axes, "task")}))

    def _sample_task_correlation(self) -> Array:
        cholesky_factor = jnp.eye(self.task_count)
        lower_indices = np.tril_indices(self.task_count, -1)
        if self.task_count > 1:
            loadings = _LOADING_SCALE * sample_standard_normal("task_loading", {"task_pair": len(lower_indices[0])})
            cholesky_factor = cholesky_factor.at[lower_indices].set(loadings)
        cholesky_factor /= jnp.linalg.norm(cholesky_factor, axis=1, keepdims=True)
        return cholesky_factor @ cholesky_factor.T


def create_kernel_prior(
    initial_fit: InitialKernelFit, row_count: int, is_kronecker: bool
) -> tuple[KernelPrior, dict[str, np.ndarray]]:
    """Return the prior for `row_count` rows, and the sites' values in `initial_fit`, from which inference starts."""
    log_parameters = initial_fit.log_parameters.T
    task_count = log_parameters.shape[1]
    feature_count = initial_fit.points.shape[1]
    term_count = 0 if initial_fit.noise_basis is None else len(initial_fit.noise_basis.term_means)
    mean_log_relevance = log_parameters[:-3].mean(0)
    log_relevance = log_parameters[:-3] - mean_log_relevance
    relevance_scale = compute_relevance_prior_scale(row_count, feature_count)
    # The tasks' relevances are tied as far as they agree in the initial fit.
    task_scale = MIN_RELEVANCE_DEVIATION + (log_relevance - log_relevance.mean(1, keepdims=True)).std()
    log_matern_mean, log_linear_mean, log_noise_mean = PRIOR_LOG_VARIANCES
    # Each variance's two scales add in quadrature to about the scale of `KernelSearch`'s prior: 2, 2 and 3.
    sites = {
        "log_relevance": ((0.0, relevance_scale, min(relevance_scale, task_scale)), log_relevance),
        "log_reach": ((compute_prior_log_relevance(feature_count), 1.3, 0.6), mean_log_relevance),
        "log_smooth": ((log_matern_mean, 1.7, 1.0), log_parameters[-3]),
        "log_linear": ((log_linear_mean, 1.7, 1.2), log_parameters[-2]),
        "log_noise": ((log_noise_mean, 2.5, 1.5), np.maximum(log_parameters[-1], np.log(MIN_NOISE_VARIANCE))),
    }
    if term_count:
        sites["noise_weight"] = (0.0, 0.5, 0.6), np.zeros((term_count, task_count))
    if is_kronecker:
        sites["log_task_scale"] = (0.0, 0.3, 0.5), np.zeros(task_count)
    site_priors = {name: HierarchicalNormal(*map(np.float64, parameters)) for name, (parameters, _) in sites.items()}
    initial_values = {name: values for name, (_, values) in sites.items()}
    initial_values |= {f"{name}_mean": values.mean(-1) for name, values in initial_values.items()}
    prior = KernelPrior(feature_count, term_count, task_count, is_kronecker, site_priors, initial_fit.response.std)
    return prior, initial_values


@register_state("gaussian_process.collapsed_model")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CollapsedModel(MarginalModel):
    """A model that predicts with processes that are each conditioned on one posterior sample of the hyperparameters.

    Their standardised means and log standard deviations are the (row, sample, task) derived inputs.

    Attributes
    ----------
    min_noise_scales
        Each task's minimum standardised noise scale. The derived inputs include it, so `response` has none.
    raw_tail_weights
        The raw tail weight of each task whose family was chosen automatically.
    warp_samples
        By the name of a site of the families' warps, its value in each sample.
    design, level_variances
        The categorical features, and the (feature, sample, task) variance of an unseen level's effect; or None.
    function_draws
        Draws of the processes' error, or None in a file that predates them.
    known_level_variances
        For each categorical feature, the (sample, level, task) posterior variance that `function_draws` leaves out.
    """

    prior: KernelPrior
    response: Response
    min_noise_scales: AnyArray
    raw_tail_weights: AnyArray
    warp_samples: dict[str, AnyArray]
    feature_names: tuple[Hashable, ...] = field(metadata={"static": True})
    design: Design | None = None
    level_variances: AnyArray | None = None
    function_draws: FunctionDraws | None = None
    known_level_variances: tuple[AnyArray, ...] = ()

    @property
    def families(self) -> tuple[Family, ...]:
        return self.response.task_families

    @property
    def lacks_mean_uncertainty(self) -> bool:
        return self.function_draws is None

    def __call__(self, inputs: ModelInputs, *, training: bool = False) -> Sequence[Outputs]:
        sample_index = sample_standard_normal(SAMPLE_INDEX_SITE, {}).astype(int)
        warp_values = {}
        if training:
            self.prior()
        else:
            warp_values = {
                name: jnp.asarray(relative_errors)[sample_index] for name, relative_errors in self.warp_samples.items()
            }
        mean = inputs.derived["means"][:, sample_index]
        log_scale = inputs.derived["log_scales"][:, sample_index]
        draw_index = None if self.function_draws is None else get_function_draw_index(training)
        if self.design is not None and not training and not is_stratified():
            # The scales include the variance of a level's effect, which the level's rows must share instead.
            for index, (_, column, level_count) in enumerate(self.design.categorical_features):
                codes = inputs.features[:, column]
                known_level_mask = codes < level_count
                variance = ~known_level_mask[:, None] * jnp.asarray(self.level_variances)[index, sample_index]
                if draw_index is not None:
                    known_variances = jnp.asarray(self.known_level_variances[index])[sample_index]
                    variance += (
                        known_level_mask[:, None] * known_variances[jnp.minimum(codes, level_count - 1).astype(int)]
                    )
                    known_level_mask = jnp.zeros_like(known_level_mask)
                normals = select_effects(0 * mean[:1], jnp.zeros(len(codes), int), known_level_mask, codes, 1.0)
                if draw_index is not None and self.function_draws is not None:
                    normals = jnp.where(
                        (codes < level_count)[:, None], normals @ self.function_draws.task_factor.T, normals
                    )
                mean += jnp.sqrt(variance) * normals
                log_scale = jnp.log(jnp.maximum(jnp.exp(2 * log_scale) - variance, 1e-24)) / 2
        if draw_index is not None and self.function_draws is not None:
            points, terms = inputs.derived["points"], inputs.derived["debiasing_terms"]
            relative_errors, variance_fractions = self.function_draws.evaluate_relative_draw(points, terms, draw_index)
            mean += jnp.exp(log_scale) * relative_errors
            log_scale += jnp.log1p(-variance_fractions) / 2
        return self._create_outputs(mean, log_scale, warp_values)

    def _create_outputs(self, mean: Array, log_scale: Array, warp_values: dict[str, Array]) -> list[Outputs]:
        shape_parameters = {"tail": self.raw_tail_weights, "skew": 0 * self.raw_tail_weights}
        with handlers.block(hide=list(warp_values)), handlers.substitute(data=warp_values):
            return self.response.sample_outputs(mean, mean, {"scale": log_scale}, shape_parameters)

    def warp_outputs(self, Y: AnyArray) -> tuple[Array, Array]:
        """Sample the warps, and return the (row, task) values that the process models, with their log Jacobians."""
        response = self.response
        zeros = jnp.zeros(len(response.families))
        warped_outputs, log_jacobians = map_outputs(_apply_warp, self._create_outputs(zeros, zeros, {}), len(Y), Y)
        return (warped_outputs - response.centre) / response.std, log_jacobians - jnp.log(response.std)

    def evaluate_draw(
        self, draw: dict[str, np.ndarray], Y: np.ndarray
    ) -> tuple[KernelHyperparameters, np.ndarray, np.ndarray]:
        """Return the hyperparameters in one `draw` of the sites, and the results of `warp_outputs` under it."""
        return to_numpy(_evaluate_draw(self, draw, Y))

    def get_coords(self, features: TableSchema, tasks: TableSchema) -> dict[str, Sequence[Hashable]]:
        return {"feature": self.feature_names, "other_task": tasks.names, **self.response.get_coords(tasks)}


class TrainingSubset(NamedTuple):
    """The rows from which the hyperparameters are inferred. They differ by task, except in the Kronecker form.

    Attributes
    ----------
    points, noise_terms
        The inputs of the kernel and of the noise, as (task, row, column), or (1, row, column) in the Kronecker form.
    Y, observed_mask
        The (row, task) outputs, with the task's median for a missing value, and the entries that count.
    observed_indices
        The rows and the tasks of the observed entries if the Kronecker form needs dense algebra, and otherwise None.
    offsets
        The (row, task) effects of the categorical features, which the process does not model.
    """

    points: np.ndarray
    noise_terms: np.ndarray
    Y: np.ndarray
    observed_mask: np.ndarray
    observed_indices: tuple[np.ndarray, np.ndarray] | None
    offsets: np.ndarray


def observe_subset(model: CollapsedModel, subset: TrainingSubset, _batch: Array, likelihood_weight: float) -> None:
    """Sample the hyperparameters, and add the log marginal likelihood of `subset`, which is never batched."""
    hyperparameters = model.prior()
    Z, log_jacobians = model.warp_outputs(subset.Y)
    Z -= subset.offsets
    noise_variances = hyperparameters.compute_noise_variances(subset.noise_terms, model.min_noise_scales)
    task_covariance = hyperparameters.task_covariance

    def compute_task_log_likelihood(task_arrays: tuple[MaternKernel, Array, Array, Array, Array]) -> Array:
        kernel, points, task_noise_variances, z, observed_mask = task_arrays
        return compute_dense_log_likelihood(kernel(points, points), task_noise_variances, z, observed_mask)

    if task_covariance is None:
        task_arrays = hyperparameters.kernels, subset.points, noise_variances.T, Z.T, subset.observed_mask.T
        log_likelihood = jax.lax.map(compute_task_log_likelihood, task_arrays).sum()
    elif (entries := subset.observed_indices) is None:
        row_covariance = hyperparameters.get_kernel(0)(subset.points[0], subset.points[0])
        log_likelihood = compute_kronecker_log_likelihood(row_covariance, task_covariance, noise_variances[0], Z)
    else:
        row_indices, task_indices = entries
        points = subset.points[0, row_indices]
        covariance = hyperparameters.get_kernel(0)(points, points) * task_covariance[task_indices][:, task_indices]
        log_likelihood = compute_dense_log_likelihood(
            covariance, noise_variances[entries], Z[entries], subset.observed_mask[entries]
        )
    log_likelihood += jnp.where(subset.observed_mask, log_jacobians, 0).sum()
    numpyro.factor("_likelihood", likelihood_weight * log_likelihood)


def _apply_warp(distribution: dist.Distribution, y: Array) -> tuple[Array, Array]:
    """Return `y` on the scale where `distribution` is normal, and the log derivative of that transform."""
    if isinstance(distribution, Bounded):
        linked_outputs, log_derivative = apply_bounded_link(
            y, distribution.lower, distribution.upper, distribution.link_scale
        )
        warped_outputs, log_warp_derivative = _apply_warp(distribution.base_dist, linked_outputs)
        return warped_outputs, log_derivative + log_warp_derivative
    if isinstance(distribution, WarpedDistribution):
        warped_outputs, derivative = distribution.warp.forward(y)
        return warped_outputs, jnp.log(derivative)
    return (jnp.log(y), -jnp.log(y)) if isinstance(distribution, dist.LogNormal) else (y, jnp.zeros(()))


@jit
def _evaluate_draw(
    model: CollapsedModel, draw: dict[str, Array], Y: Array
) -> tuple[KernelHyperparameters, Array, Array]:
    with isolate_trace(), handlers.substitute(data=draw):
        return model.prior(), *model.warp_outputs(Y)
