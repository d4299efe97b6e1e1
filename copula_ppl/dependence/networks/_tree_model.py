"""The estimator of a tree of pair copulas."""

from collections.abc import Collection, Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse import csgraph
from sklearn.utils.validation import check_is_fitted

from copula_ppl._data.tables import Table, TableLike, TableSchema
from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl._runtime.executor import RandomState, create_generator
from copula_ppl._runtime.validation import check_choice
from copula_ppl.dependence._base import Dependence
from copula_ppl.dependence._edges import Edges, Rescore
from copula_ppl.dependence._strength import check_varying
from copula_ppl.dependence.copulas._copula import Copula
from copula_ppl.dependence.copulas._gaussian import Gaussian
from copula_ppl.dependence.latent._imputation import impute_scores, latent_correlation
from copula_ppl.dependence.latent._moments import convert_to_correlation, limit_intervals
from copula_ppl.dependence.latent._training_scores import collapse_duplicate_groups, estimate_design_effect
from copula_ppl.dependence.networks._gaussian_network import compute_network_matrices
from copula_ppl.dependence.networks._pairs import FAMILIES, FittedEdge, fit_edge
from copula_ppl.dependence.networks._structure_search import screen_varying_pairs
from copula_ppl.dependence.networks._tree import PairCopulaTree
from copula_ppl.storage import register_state

type Edge = tuple[int, int]


@register_state("dependence.tree_copula")
class TreeCopula(Dependence):
    """A tree of the tasks with a pair copula on each edge: `c(u | x) = prod c_ab(u_a, u_b | x)`.

    Two tasks are independent given any task on the path between them.

    Parameters
    ----------
    edges
        Pairs of tasks that join all of them without a cycle. If None, the tree is learnt.
    families
        The name or names among which BIC chooses for each edge: "independent", "gaussian", "student_t", "clayton",
        "gumbel", "frank" and "joe". "auto" is all of them. Clayton, Gumbel and Joe are also tried rotated.
    varying
        Whether each edge's Kendall's tau depends on the features. "auto" decides on validation blocks of rows.
    random_state
        Seeds the search for a tree if some scores are intervals or missing.

    Attributes
    ----------
    edges_
        The pairs of task names, from the first task outward. `summary` adds their families and Kendall's tau.
    """

    edges_: list[tuple[Hashable, Hashable]]
    _edge_indices: tuple[Edge, ...]
    _fitted_edges: tuple[FittedEdge, ...]
    _mean_tau: np.ndarray

    def __init__(
        self,
        edges: Collection[tuple[Hashable, Hashable]] | None = None,
        families: str | Collection[str] = "auto",
        varying: bool | str = "auto",
        random_state: RandomState = None,
    ) -> None:
        self.edges = edges
        self.families = families
        self.varying = varying
        self.random_state = random_state

    def check(self, tasks: TableSchema) -> None:
        check_varying(self.varying)
        _read_families(self.families)
        create_generator(self.random_state)
        if self.edges is not None:
            _read_edges(self.edges, tasks)

    def _fit(self, X: Table, Z: Table) -> dict[str, Any]:
        return self._fit_intervals(X, Z, Z.values)

    def _fit_intervals(self, X: Table, Z: Table, upper: np.ndarray) -> dict[str, Any]:
        X, Z, upper, _ = collapse_duplicate_groups(X, Z, upper)
        lower, upper = limit_intervals(Z.values, upper)
        families = _read_families(self.families)
        # All edges share one design effect, so that their likelihoods stay comparable.
        design_effect = estimate_design_effect(FoldAssignment(len(X), X.groups), lower, upper)
        if self.edges is None:
            candidates = self._find_candidate_edges(X, lower, upper, design_effect)
        else:
            candidates = _read_edges(self.edges, Z.columns)
        candidate_fits = {
            edge: fit_edge(X, lower[:, edge], upper[:, edge], families, self.varying, design_effect)
            for edge in candidates
        }
        bic_scores = np.full((len(Z.columns),) * 2, -np.inf)
        for edge, fitted_edge in candidate_fits.items():
            bic_scores[edge] = fitted_edge.bic_score
        edge_indices = _find_maximum_spanning_tree(bic_scores)
        fitted_edges = [candidate_fits.get((a, b)) or candidate_fits[b, a].swap_arguments() for a, b in edge_indices]
        return {
            "edges_": [(Z.columns.names[a], Z.columns.names[b]) for a, b in edge_indices],
            "_edge_indices": tuple(edge_indices),
            "_fitted_edges": tuple(fitted_edges),
            "_mean_tau": np.array([edge.tau(X.values).mean() for edge in fitted_edges]),
        }

    def _find_candidate_edges(self, X: Table, lower: np.ndarray, upper: np.ndarray, design_effect: float) -> list[Edge]:
        """Return the edges to fit in full: those of the two best disjoint Gaussian trees (Chow and Liu)."""
        if is_exact := np.array_equal(lower, upper):
            z = lower
            correlation = convert_to_correlation(lower.T @ lower)
        else:
            rng = create_generator(self.random_state)
            correlation = latent_correlation(lower, upper, rng)
            z = impute_scores(lower, upper, correlation, 1, rng)[0]
        edge_scores = -len(z) / design_effect / 2 * np.log1p(-(np.triu(correlation, 1) ** 2))
        if self.varying:
            edge_scores += screen_varying_pairs(X, z)
        edge_scores[np.tril_indices_from(edge_scores)] = -np.inf
        best_edges = [(min(edge), max(edge)) for edge in _find_maximum_spanning_tree(edge_scores)]
        if not is_exact:  # A discrete task has low pair likelihoods, so a selection by them would bypass it.
            return best_edges
        for edge in best_edges:
            edge_scores[edge] = -np.inf
        second_forest = _find_maximum_spanning_forest(edge_scores)
        return best_edges + [(int(a), int(b)) for a, b in zip(*second_forest.nonzero(), strict=True)]

    def copula(self, X_values: np.ndarray) -> Copula:
        pairs = tuple(edge.pair for edge in self._fitted_edges)
        task_count = len(self.tasks_)
        is_varying = any(edge.tau.varies for edge in self._fitted_edges)
        features = X_values if is_varying else X_values[:1]
        parameters = np.empty((len(features), task_count - 1))
        for index, edge in enumerate(self._fitted_edges):
            parameters[:, index] = edge.pair.compute_parameter(edge.tau(features))
        if not all(pair.is_gaussian for pair in pairs):
            return PairCopulaTree(np.resize(parameters, (len(X_values), task_count - 1)), self._edge_indices, pairs)
        weights = np.zeros((len(features), task_count, task_count))
        for (parent, child), rho in zip(self._edge_indices, parameters.T, strict=True):
            weights[:, parent, child] = rho / np.sqrt(1 - rho**2)
        return Gaussian(*compute_network_matrices(weights if is_varying else weights[0]), len(X_values))

    def summary(self, X: TableLike | None = None) -> pd.DataFrame:
        """Return a line for each edge: its tasks, `family`, `rotation`, `df`, whether it `varies`, and Kendall's `tau`.

        With `X` there is a line for each `row` and edge. Without it, tau is the mean over the training inputs.
        """
        check_is_fitted(self)
        records = [
            (*names, edge.pair.family, edge.pair.rotation, edge.pair.df, edge.tau.varies)
            for names, edge in zip(self.edges_, self._fitted_edges, strict=True)
        ]
        table = pd.DataFrame(records, columns=["task_a", "task_b", "family", "rotation", "df", "varies"])
        table["df"] = table["df"].where(table["family"] == "student_t")
        if X is None:
            return table.assign(tau=self._mean_tau)
        features = self._read_features(X)
        table = pd.DataFrame({"row": np.arange(len(features))}).merge(table, how="cross")
        return table.assign(tau=np.array([edge.tau(features) for edge in self._fitted_edges]).T.ravel())

    def edge_summary(self, X_values: np.ndarray | None, level: float = 0.9, rescore: Rescore | None = None) -> Edges:
        raise ValueError("edges has no intervals for a TreeCopula. Its tree is in dependence_.summary().")


def _find_maximum_spanning_forest(edge_scores: np.ndarray) -> sparse.csr_array:
    """Return the sparse adjacency matrix, for `edge_scores` that hold each pair's score once and `-inf` elsewhere."""
    costs = np.where(np.isfinite(edge_scores), edge_scores.max(initial=0) + 1 - edge_scores, 0)
    return csgraph.minimum_spanning_tree(costs)


def _find_maximum_spanning_tree(edge_scores: np.ndarray) -> list[Edge]:
    """Return the (parent, child) edges, from the first task outward."""
    order, parents = csgraph.breadth_first_order(_find_maximum_spanning_forest(edge_scores), 0, directed=False)
    return [(int(parents[child]), int(child)) for child in order[1:]]


def _read_families(families: object) -> tuple[str, ...]:
    if isinstance(families, str) and families == "auto":
        return FAMILIES
    names = list(families) if isinstance(families, Collection) and not isinstance(families, str) else [families]
    for name in names or [families]:
        check_choice("families", name, FAMILIES)
    return tuple(family for family in FAMILIES if family in names)


def _read_edges(edges: object, tasks: TableSchema) -> list[Edge]:
    """Return the task indices of `edges`, which must be a spanning tree of `tasks`."""
    if isinstance(edges, str) or not isinstance(edges, Collection):
        raise ValueError(f"edges must be a list of pairs of tasks, got {edges!r}.")
    component_labels = np.arange(len(tasks))
    edge_indices = []
    for edge in edges:
        if isinstance(edge, str) or not isinstance(edge, Iterable) or len(names := tuple(edge)) != 2:
            raise ValueError(f"edges must be a list of pairs of tasks, but holds {edge!r}.")
        a, b = (tasks.index(name, "edges") for name in names)
        if component_labels[a] == component_labels[b]:
            is_repeated = (a, b) in edge_indices or (b, a) in edge_indices
            problem = "joins a task to itself" if a == b else "is repeated" if is_repeated else "closes a cycle"
            raise ValueError(f"edges is not a tree: {names!r} {problem}.")
        component_labels[component_labels == component_labels[b]] = component_labels[a]
        edge_indices.append((a, b))
    largest_component = np.bincount(component_labels).argmax()
    if disconnected_tasks := [tasks.names[task] for task in np.flatnonzero(component_labels != largest_component)]:
        raise ValueError(
            f"edges is not a tree: it does not join {disconnected_tasks} to {tasks.names[largest_component]!r}."
        )
    return edge_indices
