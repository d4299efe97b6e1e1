"""The default prior: one factor with a signed loading for each task, plus independent deviations."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr, ndtri

from copula_ppl._runtime.sites import Axes, record_deterministic, sample_log_normal, sample_standard_normal
from copula_ppl._runtime.validation import check_number
from copula_ppl.priors._base import (
    Evidence,
    FloatArray,
    Prior,
    Weights,
    check_strength,
    reweight_density,
    sample_normal,
)
from copula_ppl.priors._penalties import Penalty, PenaltyTerm
from copula_ppl.priors._shrinkage import FEATURE_SCALE_LOG_STD
from copula_ppl.storage import register_state

_TASK_SCALE_LOG_STD = 0.3
"""The standard deviation of the tasks' log scales, which lets a task that the factor does not fit deviate more."""

_MAX_UNPOOLED_SIZE = 20
_MIN_TASK_COUNT = 6
_SIZE_PER_HALVING = 4
"""A matrix's size is `(feature_count - 1) * max(task_count, 6)`, as each task's loading uses one of its weights. Up to
a size of 20, too few weights remain to distinguish a shared structure from chance. Beyond it, the default `min_scale`
halves with every 4."""

_MAGNITUDE_VARIATION_MEDIAN = 0.5
_MAGNITUDE_VARIATION_LOG_STD = 1.0
"""The log-normal prior on the loadings' standard deviation around their two modes, relative to the modes' magnitude."""

_POWER_ITERATIONS = 16
"""The iterations for the initial loadings. They converge slowly only where no factor dominates."""


@register_state("priors.shared_factor")
@dataclass(repr=False, eq=False)
class SharedFactor(Prior):
    """Each task's weights are a positive or negative multiple of one shared column, plus its own deviations.

    The model is `W = outer(factor, loading) + deviations`. So each feature's weights have a mean of zero and an
    inferred task covariance of rank one plus a diagonal. Negating an output negates its weights, and changes no others.
    The loadings have unit variance, and how closely their magnitudes agree is inferred. Inside your own model, which
    has no single-task fits to find their signs, they are standard normal, and the factor's scale is fixed.

    Parameters
    ----------
    strength
        The prior precision of the factor's entries and of the deviations. By default the scale of the factor is
        inferred, and that of the deviations is the product of inferred scales of the feature and of the task.
    min_scale
        The lower bound of the deviations' inferred standard deviation. By default it is 1 for a small matrix, whose
        tasks are then practically unpooled: one feature, or `(features - 1) * max(tasks, 6)` up to 20. It falls
        quickly to 0 beyond that.
    """

    strength: float | None = None
    min_scale: float | None = None

    def check(self) -> None:
        check_strength(self.strength)
        if self.min_scale is not None:
            check_number("min_scale", self.min_scale, 0, np.inf, "[)")
            if self.strength is not None:
                raise ValueError("min_scale bounds an inferred scale, and strength fixes it. Give only one of them.")

    def create_penalty_terms(self, task_count: int) -> list[PenaltyTerm]:
        if self.min_scale:
            raise ValueError("min_scale has no MAP. Leave it unset, or use inference='svi' or 'nuts'.")
        return [PenaltyTerm(SharedFactorPenalty(), self.strength)]

    def sample(self, weights: Weights) -> Array:
        if self.strength is not None:
            return _sample_factor_model(weights, self.strength**-0.5, self.strength**-0.5)
        feature_count, task_count = weights.shape
        excess_size = max((feature_count - 1) * max(task_count, _MIN_TASK_COUNT) - _MAX_UNPOOLED_SIZE, 0)
        min_scale = self.min_scale
        if min_scale is None:
            min_scale = weights.predictor_scale * 0.5 ** (excess_size / _SIZE_PER_HALVING)
        typical_scale = weights.sample_scale("typical_scale", {})
        scale = sample_log_normal(f"{weights.name}_scale", typical_scale, FEATURE_SCALE_LOG_STD, weights.features)
        if not excess_size or task_count == 1:
            return sample_normal(
                weights.name, 0.0, jnp.sqrt(scale[:, None] ** 2 + min_scale**2), weights.axes, weights.evidence
            )
        task_scale = sample_log_normal(f"{weights.name}_task_scale", 1.0, _TASK_SCALE_LOG_STD, weights.tasks)
        deviation_scale = jnp.sqrt(jnp.outer(scale, task_scale) ** 2 + min_scale**2)
        if weights.evidence is None:
            # The loadings start near zero, and in SVI an inferred scale would collapse before they grow.
            return _sample_factor_model(weights, weights.predictor_scale / feature_count**0.5, deviation_scale)
        return _sample_factor_model(weights, weights.sample_scale("factor_scale", {}), deviation_scale)


class SharedFactorPenalty(Penalty):
    """Half the sum of the squared singular values, with the largest divided by one more than the task count.

    It is the penalty of `Hierarchical` along the best direction among the tasks, instead of along their mean. It is not
    convex, but its proximal map is exact.
    """

    degree = 2

    def __call__(self, weights: np.ndarray) -> float:
        task_count = weights.shape[1]
        leading_component = _project_on_leading_direction(weights)
        return float(
            (np.vdot(weights, weights) - np.vdot(leading_component, leading_component) / (1 + 1 / task_count)) / 2
        )

    def apply_prox(self, weights: np.ndarray, step_size: float) -> np.ndarray:
        leading_component = _project_on_leading_direction(weights)
        return leading_component / (1 + step_size / (weights.shape[1] + 1)) + (weights - leading_component) / (
            1 + step_size
        )


def _project_on_leading_direction(matrix: np.ndarray) -> np.ndarray:
    """Return the best approximation of `matrix` of rank one."""
    if not matrix.size:
        return matrix
    if len(matrix) < matrix.shape[1]:
        return _project_on_leading_direction(matrix.T).T
    direction = np.linalg.eigh(matrix.T @ matrix)[1][:, -1]
    return np.outer(matrix @ direction, direction)


def _sample_factor_model(weights: Weights, factor_scale: FloatArray, deviation_scale: FloatArray) -> Array:
    """Sample `outer(factor, loading)` plus normal deviations with the standard deviation `deviation_scale`.

    Negating both vectors leaves their product unchanged, so the posterior has two equivalent modes, and a saddle point
    at zero. The coordinates start inference away from the saddle point, and select one mode.
    """
    loading_name = f"{weights.name}_loading"
    if weights.evidence is None:
        likelihood = None
        noise = sample_standard_normal(loading_name, weights.tasks)
        loading = noise.at[0].set(-ndtri(ndtr(-noise[0]) / 2))  # Half-normal.
    else:
        likelihood = weights.evidence.add_variance(deviation_scale**2)
        initial_loading = _estimate_loading(weights.total_evidence or weights.evidence, weights.predictor_scale)
        loading_likelihood = _approximate_loading_likelihood(likelihood, initial_loading, factor_scale)
        loading = _sample_signed_loading(loading_name, weights.tasks, loading_likelihood)
        # The two modes' multipliers sum to a constant, so the distribution of the product is unchanged.
        alignment = loading @ initial_loading / len(loading) ** 0.5
        reweight_density(loading_name, jax.nn.log_sigmoid(2 * alignment) + np.log(2))
    factor_likelihood = likelihood and _regress_on_multiplier(likelihood, loading, 1)
    factor = sample_normal(f"{weights.name}_factor", 0.0, factor_scale, weights.features, factor_likelihood)
    record_deterministic(f"{weights.name}_factor", factor, *weights.features)
    record_deterministic(loading_name, loading, *weights.tasks)
    return sample_normal(weights.name, jnp.outer(factor, loading), deviation_scale, weights.axes, weights.evidence)


def _sample_signed_loading(name: str, axes: Axes, evidence: Evidence) -> Array:
    """Sample loadings of unit variance from an equal mixture of two normals at plus and minus an inferred magnitude.

    A normal guide would commit to one sign even for a task without data. So the sign is summed out under `evidence`:
    each mixture is replaced by the normal with its moments given the sign's posterior, times the ratio of their
    marginal likelihoods. That is exact for a certain sign, and a standard normal without information.
    """
    variation = sample_log_normal(f"{name}_variation", _MAGNITUDE_VARIATION_MEDIAN, _MAGNITUDE_VARIATION_LOG_STD, {})
    magnitude = (1 + variation**2) ** -0.5
    mode_variance = (variation * magnitude) ** 2
    score = evidence.precision * evidence.estimate

    def compute_log_marginal_likelihood(mean: Array, variance: Array) -> Array:
        variance_ratio = 1 + variance * evidence.precision
        return (
            (variance * score**2 + 2 * mean * score - mean**2 * evidence.precision) / variance_ratio
            - jnp.log(variance_ratio)
        ) / 2

    positive_mode_log_likelihood, negative_mode_log_likelihood = (
        compute_log_marginal_likelihood(sign * magnitude, mode_variance) for sign in (1, -1)
    )
    mean = magnitude * jnp.tanh((positive_mode_log_likelihood - negative_mode_log_likelihood) / 2)
    variance = mode_variance + magnitude**2 - mean**2
    log_ratio = (
        jnp.logaddexp(positive_mode_log_likelihood, negative_mode_log_likelihood)
        - np.log(2)
        - compute_log_marginal_likelihood(mean, variance)
    )
    reweight_density(f"{name}_sign", log_ratio)
    return sample_normal(name, mean, jnp.sqrt(variance), axes, evidence)


def _approximate_loading_likelihood(evidence: Evidence, initial_loading: Array, factor_scale: FloatArray) -> Evidence:
    """Return the likelihood of each task's loading, given the factor's posterior mean from the other tasks."""
    scores = evidence.precision * evidence.estimate * initial_loading
    precisions = evidence.precision * initial_loading**2
    other_precisions = precisions.sum(1, keepdims=True) - precisions
    factors = (scores.sum(1, keepdims=True) - scores) / (other_precisions + factor_scale**-2)
    return _regress_on_multiplier(evidence, factors, 0)


def _regress_on_multiplier(evidence: Evidence, multiplier: Array, axis: int) -> Evidence:
    """Return the likelihood of a vector that `multiplier` expands along `axis` into the weights."""
    precision = (evidence.precision * multiplier**2).sum(axis)
    return Evidence((evidence.precision * evidence.estimate * multiplier).sum(axis) / (precision + 1e-30), precision)


def _estimate_loading(evidence: Evidence, predictor_scale: float) -> Array:
    """Return the leading (task,) singular vector of the weights' z-statistics, with a mean square of 1, or zeros."""
    # The weights' typical prior variance limits the influence of the tasks with the most rows.
    precision = evidence.add_variance((predictor_scale / 2) ** 2 / len(evidence.estimate)).precision
    z_statistics = jax.lax.stop_gradient(evidence.estimate * jnp.sqrt(precision))

    def normalize_vector(vector: Array) -> Array:
        return vector / jnp.sqrt(jnp.mean(vector**2) + 1e-30)

    # The first vector depends on no task's sign, so negating a task negates only its own loading.
    loading = normalize_vector(jnp.linalg.norm(z_statistics, axis=1) @ z_statistics)
    return jax.lax.fori_loop(
        0, _POWER_ITERATIONS, lambda _, vector: normalize_vector(z_statistics @ vector @ z_statistics), loading
    )
