"""Priors that shrink each task's weights toward zero, toward a shared mean, or toward its neighbors in a graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from copula_ppl._data.tables import TableSchema
from copula_ppl._runtime.sites import record_deterministic, sample_standard_normal
from copula_ppl._runtime.validation import check_number
from copula_ppl.priors._base import (
    Evidence,
    FloatArray,
    Prior,
    Weights,
    check_strength,
    create_indexed_tasks,
    is_list_like,
    reparameterize_normal,
    reweight_density,
    sample_normal,
)
from copula_ppl.priors._penalties import FusedPenalty, PenaltyTerm, QuadraticPenalty
from copula_ppl.storage import register_state

type Edge = Sequence[Any]
"""`(task, task)` or `(task, task, weight)`, where a task is a column name or an index."""

FEATURE_SCALE_LOG_STD = 0.8
"""The standard deviation of the features' log scales in `Hierarchical`: 95% are within a factor of 5 of the median."""

_NEIGHBOR_COUNT = 3
"""The neighbors per task of a default graph. More pool more data, but join more unrelated tasks."""


@register_state("priors.independent")
@dataclass(repr=False, eq=False)
class Independent(Prior):
    """Ridge regression per task: the single-task baseline.

    Parameters
    ----------
    strength
        Each weight's prior precision. By default it is inferred for each task.
    """

    strength: float | None = None

    def check(self) -> None:
        check_strength(self.strength)

    def create_penalty_terms(self, task_count: int) -> list[PenaltyTerm]:
        return [PenaltyTerm(QuadraticPenalty(), self.strength)]

    def sample(self, weights: Weights) -> Array:
        scale = weights.sample_scale("scale", weights.tasks) if self.strength is None else self.strength**-0.5
        return sample_normal(weights.name, 0.0, scale, weights.axes, weights.evidence)


@register_state("priors.hierarchical")
@dataclass(repr=False, eq=False)
class Hierarchical(Independent):
    """For each feature, the tasks' weights are normal around a shared mean, with a shared scale.

    Parameters
    ----------
    strength
        The prior precision of each mean, and of each weight around it. By default the scale of the means is inferred,
        and so is the scale around them, for each feature.
    """

    def create_penalty_terms(self, task_count: int) -> list[PenaltyTerm]:
        return [PenaltyTerm(QuadraticPenalty(np.eye(task_count) - 1 / (task_count + 1)), self.strength)]

    def sample(self, weights: Weights) -> Array:
        name = weights.name
        features = weights.features
        likelihood = weights.evidence
        if self.strength is None:
            mean_scale = weights.sample_scale("mean_scale", {})
            relative_scale = jnp.exp(FEATURE_SCALE_LOG_STD * sample_standard_normal(f"{name}_scale", features))
            feature_scale = weights.sample_scale("typical_scale", {}) * relative_scale
            scale = record_deterministic(f"{name}_scale", feature_scale, *features)[:, None]
        else:
            mean_scale = scale = jnp.asarray(self.strength**-0.5)
        mean_likelihood = likelihood and likelihood.add_variance(scale**2).pool_tasks()
        mean = sample_normal(f"{name}_mean", 0.0, mean_scale, features, mean_likelihood)
        mean = record_deterministic(f"{name}_mean", mean, *features)
        return sample_normal(name, mean[:, None], scale, weights.axes, likelihood)


@dataclass(repr=False, eq=False)
class _TaskGraphPrior(Prior):
    """A prior on the differences between the tasks that `edges` joins."""

    edges: Sequence[Edge] | None
    strength: float | None = None

    def check(self) -> None:
        check_strength(self.strength)
        edges = self.edges
        if edges is None or not (
            is_list_like(edges) and all(is_list_like(edge) and len(edge) in (2, 3) for edge in edges)
        ):
            raise ValueError(f"edges must be a list of (task, task) or (task, task, weight), got {edges!r}.")
        for first_task, second_task, *weight in edges:
            if first_task == second_task:
                raise ValueError(f"edges joins the task {first_task!r} to itself.")
            if weight:
                check_number(f"In edges, the weight of {(first_task, second_task)!r}", weight[0])

    def resolve_tasks(self, tasks: TableSchema, estimates: np.ndarray) -> Prior:
        return replace(self, edges=self._index_edges(tasks))

    def summarize_weights(self, weights: np.ndarray, tasks: TableSchema) -> dict[str, object]:
        edges = self._index_edges(create_indexed_tasks(len(tasks)))
        return {"edges_": [(tasks.names[i], tasks.names[j], weight) for i, j, weight in edges]}

    def _index_edges(self, tasks: TableSchema) -> tuple[tuple[int, int, float], ...]:
        """Return the two task indices and the weight of each edge. Without `edges`, the graph is complete."""
        edges: Sequence[Edge] = list(combinations(tasks.names, 2)) if self.edges is None else self.edges
        return tuple(
            (tasks.index(first_task, "edges"), tasks.index(second_task, "edges"), float(weight[0]) if weight else 1.0)
            for first_task, second_task, *weight in edges
        )

    def _create_incidence(self, task_count: int, weight_exponent: float = 1.0) -> np.ndarray:
        """Return the (task, edge) signed incidence matrix, times the edges' weights to `weight_exponent`."""
        edges = self._index_edges(create_indexed_tasks(task_count))
        incidence = np.zeros((task_count, len(edges)))
        for edge_index, (i, j, weight) in enumerate(edges):
            incidence[[i, j], edge_index] = weight**weight_exponent, -(weight**weight_exponent)
        return incidence


@register_state("priors.graph")
@dataclass(repr=False, eq=False)
class Graph(_TaskGraphPrior):
    """Adjacent tasks have similar weights.

    The penalty is `trace(W L W') / 2` for the graph's Laplacian `L`: half the sum, over the edges, of the edge's
    weight times the squared distance between its two tasks. It does not penalize the mean of a connected component,
    so the posterior gives those means a normal prior with an inferred scale.

    Parameters
    ----------
    edges
        Pairs of tasks, each with an optional positive weight as a third entry. By default each task is joined to its
        three nearest neighbors by their single-task fits; inside your own model, which has none, to all the others.
    strength
        The penalty's multiplier. By default it is inferred.
    """

    edges: Sequence[Edge] | None = None

    def check(self) -> None:
        if self.edges is None:
            check_strength(self.strength)
        else:
            super().check()

    def resolve_tasks(self, tasks: TableSchema, estimates: np.ndarray) -> Prior:
        if self.edges is not None:
            return super().resolve_tasks(tasks, estimates)
        distances = cdist(estimates.T, estimates.T) + np.diag(np.full(len(tasks), np.inf))
        neighbor_indices = distances.argsort(axis=1, kind="stable")[:, : min(_NEIGHBOR_COUNT, len(tasks) - 1)].tolist()
        pairs = {(min(i, j), max(i, j)) for i, neighbors in enumerate(neighbor_indices) for j in neighbors}
        return replace(self, edges=tuple((*pair, 1.0) for pair in sorted(pairs)))

    def create_penalty_terms(self, task_count: int) -> list[PenaltyTerm]:
        incidence = self._create_incidence(task_count, 0.5)
        return [PenaltyTerm(QuadraticPenalty(incidence @ incidence.T), self.strength)]

    def sample(self, weights: Weights) -> Array:
        incidence = self._create_incidence(weights.shape[1], 0.5)
        return _sample_markov_field(weights, incidence, self.strength and self.strength**-0.5)[0]


@register_state("priors.fused")
@dataclass(repr=False, eq=False)
class Fused(_TaskGraphPrior):
    """Adjacent tasks have mostly equal weights, and a few that differ.

    The penalty is the sum, over the edges, of the edge's weight times `sum(abs(W[:, a] - W[:, b]))`. It does not
    penalize the mean of a connected component, so the posterior gives those means a normal prior with an inferred
    scale.

    Parameters
    ----------
    edges
        Pairs of tasks, each with an optional positive weight as a third entry.
    strength
        The penalty's multiplier. By default it is inferred.
    """

    def create_penalty_terms(self, task_count: int) -> list[PenaltyTerm]:
        return [PenaltyTerm(FusedPenalty(self._create_incidence(task_count)), self.strength)]

    def sample(self, weights: Weights) -> Array:
        incidence = self._create_incidence(weights.shape[1])
        # The normal that is reweighted has about the variance of the result, and exactly that on a tree.
        edges_per_cut = max(incidence.shape[1], 1) / max(np.linalg.matrix_rank(incidence @ incidence.T), 1)
        inverse_std = (edges_per_cut / 2) ** 0.5
        matrix, scale = _sample_markov_field(weights, inverse_std * incidence, self.strength and 1 / self.strength)
        differences = matrix @ incidence / scale
        reweight_density(weights.name, (inverse_std * differences) ** 2 / 2 - jnp.abs(differences))
        return matrix


def _sample_markov_field(weights: Weights, incidence: np.ndarray, scale: FloatArray | None) -> tuple[Array, FloatArray]:
    """Sample `W` with the density `exp(-sum((W @ incidence / scale) ** 2) / 2)`.

    Return `W` and `scale`, which is inferred if it is None.
    """
    laplacian = incidence @ incidence.T
    likelihood = weights.evidence
    eigenvalues, eigenvectors = np.linalg.eigh(laplacian)
    null_mask = np.arange(len(eigenvectors)) < connected_components(laplacian != 0)[0]
    if scale is None:
        scale = weights.sample_scale("scale", {}) * np.sqrt(eigenvalues.mean() or 1.0)
    mean_scale = weights.sample_scale("mean_scale", {}) * np.sqrt(len(eigenvectors) / null_mask.sum())
    scales = jnp.where(null_mask, mean_scale, scale / np.sqrt(np.where(null_mask, 1, eigenvalues)))
    if likelihood is not None:
        # The geometric mean lies between the precision of a sum (harmonic) and that of a shared value (arithmetic).
        precision = jnp.exp(jnp.log(likelihood.precision + 1e-30) @ eigenvectors**2)
        shrinkage = likelihood.precision / (likelihood.precision + weights.predictor_scale**-2)
        likelihood = Evidence((shrinkage * likelihood.estimate) @ eigenvectors, precision)
    noise = sample_standard_normal(weights.name, weights.axes) @ eigenvectors
    return reparameterize_normal(weights.name, noise, 0.0, scales, likelihood) @ eigenvectors.T, scale
