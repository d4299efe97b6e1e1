"""Priors under which the tasks' weights lie in or near a subspace."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import softplus
from jax.scipy.linalg import solve_triangular
from scipy.cluster.hierarchy import cut_tree, ward
from scipy.spatial.distance import pdist

from copula_ppl._data.tables import TableSchema
from copula_ppl._runtime.sites import record_deterministic, sample_log_normal, sample_standard_normal
from copula_ppl._runtime.validation import check_count, check_number
from copula_ppl.priors._base import Prior, Weights, check_strength, reweight_density, sample_gamma, sample_normal
from copula_ppl.priors._penalties import ClusterNorm, PenaltyTerm, TraceNorm
from copula_ppl.storage import register_state

_MAX_INFERRED_RANK = 10
"""The default factor count of a posterior with inferred scales. Each factor adds time, whether or not it is used."""

_FACTOR_SCALE_LOG_STD = 1.5
"""The standard deviation of a factor's log scale, which is wide so that an unneeded factor can shrink to near zero."""


@register_state("priors.low_rank")
@dataclass(repr=False, eq=False)
class LowRank(Prior):
    """The tasks mix a few shared predictors. The penalty is the trace norm: the sum of the singular values of `W`.

    The model is `W = U V'` with normal factors of precision `strength`, whose mode is that of the trace norm.

    Parameters
    ----------
    strength
        The penalty's multiplier. By default each factor has an inferred scale, which shrinks unneeded ones.
    rank
        The maximum rank. By default there is none, except that a posterior with an inferred strength has ten factors.
    """

    strength: float | None = None
    rank: int | None = None

    def check(self) -> None:
        check_strength(self.strength)
        if self.rank is not None:
            check_count("rank", self.rank)

    def create_penalty_terms(self, task_count: int) -> list[PenaltyTerm]:
        return [PenaltyTerm(TraceNorm(self.rank), self.strength)]

    def sample(self, weights: Weights) -> Array:
        name = weights.name
        rank = min(*weights.shape, self.rank or (_MAX_INFERRED_RANK if self.strength is None else weights.shape[0]))
        if self.strength is not None:
            return _sample_factor_product(weights, _sample_bartlett_factor(weights, rank) / self.strength)
        median = weights.sample_scale("typical_scale", {}) / np.arange(1, rank + 1)
        loadings = _sample_loadings(weights, rank)
        scales = sample_log_normal(f"{name}_scale", median, _FACTOR_SCALE_LOG_STD, {f"{name}_factor": rank})
        return _sample_factor_product(weights, loadings * scales)


@register_state("priors.clustered")
@dataclass(repr=False, eq=False)
class Clustered(Prior):
    """The tasks fall into clusters with similar weights: the convex relaxation of Jacob, Bach & Vert (2008).

    Let `U` average over all tasks, and `M` over each task's cluster. The penalty is half the minimum of
    `trace(W inv(S) W')`, with `S = U / mean + (M - U) / between + (I - M) / within`, over the relaxed set
    `U <= M <= I` with `trace(M) = n_clusters`. The posterior averages over that set's extreme points, the projections.

    Parameters
    ----------
    n_clusters
        The number of clusters.
    strength
        The penalty's multiplier. By default a posterior infers the scales of the three terms separately.
    mean, between, within
        The relative penalties on the mean of all tasks, on the variance between clusters, and on the variance within
        them. The last must be the largest.

    Attributes
    ----------
    similarity_
        The (task, task) posterior mean of `M`: about one over the cluster's size within a cluster, and zero across.
    clusters_
        Each task's cluster, as an integer from zero.
    """

    n_clusters: int
    strength: float | None = None
    mean: float = 0.01
    between: float = 0.02
    within: float = 1.0

    def check(self) -> None:
        check_count("n_clusters", self.n_clusters)
        check_strength(self.strength)
        check_number("within", self.within)
        check_number("mean", self.mean, 0, self.within, "(]")
        check_number("between", self.between, 0, self.within, "(]")

    def _check_task_count(self, task_count: int) -> None:
        if self.n_clusters > task_count:
            raise ValueError(f"n_clusters is {self.n_clusters}, which is more clusters than the {task_count} tasks.")

    def resolve_tasks(self, tasks: TableSchema, estimates: np.ndarray) -> Prior:
        self._check_task_count(len(tasks))
        return super().resolve_tasks(tasks, estimates)

    def create_penalty_terms(self, task_count: int) -> list[PenaltyTerm]:
        return [PenaltyTerm(ClusterNorm(self.n_clusters - 1, self.mean, self.between, self.within), self.strength)]

    def sample(self, weights: Weights) -> Array:
        name = weights.name
        likelihood = weights.evidence
        task_count = weights.shape[1]
        rank = self.n_clusters - 1
        self._check_task_count(task_count)
        directions = jnp.full((task_count, 1), task_count**-0.5)
        if rank:
            contrasts = (_sample_loadings if self.strength is None else _sample_bartlett_factor)(weights, rank)
            contrasts -= contrasts.mean(0)
            orthonormal_rows = solve_triangular(jnp.linalg.cholesky(contrasts.T @ contrasts), contrasts.T, lower=True)
            directions = jnp.hstack([directions, orthonormal_rows.T])
        (task_dim,) = weights.tasks
        record_deterministic(f"{name}_similarity", directions @ directions.T, task_dim, f"other_{task_dim}")
        if self.strength is None:
            within_scale = weights.sample_scale("within_scale", {})
            loadings = jnp.full((task_count, 1), weights.sample_scale("mean_scale", {}))
            if rank:
                loadings = jnp.hstack([loadings, weights.sample_scale("between_scale", {}) * contrasts])
        else:
            within_scale = jnp.asarray((self.strength * self.within) ** -0.5)
            excess_variance = 1 / np.array([self.mean] + rank * [self.between]) - 1 / self.within
            loadings = directions * np.sqrt(excess_variance / self.strength)
        center_likelihood = likelihood and likelihood.add_variance(within_scale**2)
        centers = _sample_factor_product(weights._replace(evidence=center_likelihood), loadings)
        return sample_normal(name, centers, within_scale, weights.axes, likelihood)

    def summarize_weights(self, weights: np.ndarray, tasks: TableSchema) -> dict[str, object]:
        centered_weights = weights - weights.mean(-1, keepdims=True)
        eigenvalues, contrasts = (
            array[..., ::-1][..., : self.n_clusters - 1]
            for array in np.linalg.eigh(centered_weights.mT @ centered_weights)
        )
        contrasts = contrasts * (eigenvalues > 1e-12 * eigenvalues[:, :1])[:, None]
        similarity = 1 / len(tasks) + np.einsum("dtk,dsk->ts", contrasts, contrasts, optimize=True) / len(weights)
        clusters = cut_tree(ward(pdist(similarity)), self.n_clusters)[:, 0] if self.n_clusters > 1 else [0] * len(tasks)
        return {"similarity_": similarity, "clusters_": np.array(clusters)}


def _sample_loadings(weights: Weights, rank: int) -> Array:
    """Sample (task, factor) loadings of order one, triangular with a positive diagonal to fix rotation and signs."""
    noise = sample_standard_normal(f"{weights.name}_loading", {**weights.tasks, f"{weights.name}_factor": rank})
    return jnp.tril(noise, -1) + np.eye(len(noise), rank) * softplus(1 + 1.5 * noise)


def _sample_bartlett_factor(weights: Weights, rank: int) -> Array:
    """Sample a standard normal (task, factor) matrix, rotated to triangular form (Bartlett's decomposition)."""
    name = weights.name
    factor_axes = {f"{name}_factor": rank}
    noise = sample_standard_normal(f"{name}_loading", {**weights.tasks, **factor_axes})
    diagonal = jnp.sqrt(2 * sample_gamma(f"{name}_diagonal", (rank - np.arange(rank)) / 2, factor_axes))
    return jnp.tril(noise, -1) + np.eye(len(noise), rank) * diagonal


def _sample_factor_product(weights: Weights, loadings: Array) -> Array:
    """Sample `U @ loadings.T` for a standard normal `U`, in partially centered coordinates as in `sample_normal`."""
    name = f"{weights.name}_basis"
    likelihood = weights.evidence
    rank = loadings.shape[1]
    if likelihood is None:
        return sample_standard_normal(name, {**weights.features, name: rank}) @ loadings.T
    # A guide is dense only within a task's block, so each factor uses one task's column. The others are unused.
    noise = sample_standard_normal(name, weights.axes)[:, :rank]
    # One precision for all of a task's features lets them share a factorization.
    precision = likelihood.precision.mean(0)
    weighted_estimate = jnp.minimum(likelihood.precision, precision) * likelihood.estimate
    cholesky_factor = jnp.linalg.cholesky(np.eye(rank) + (loadings.T * precision) @ loadings)
    inverse_factor = solve_triangular(cholesky_factor, np.eye(rank), lower=True)
    basis = (weighted_estimate @ loadings @ inverse_factor.T + noise) @ inverse_factor
    reweight_density(name, (noise**2 - basis**2) / 2 - jnp.log(jnp.diag(cholesky_factor)))
    return basis @ loadings.T
