"""A Bayesian network of Gaussian local copulas, which is a Gaussian copula, and its fit to one group of rows.

A task's score is `(w @ parents + noise) / s`, where `s` gives it unit variance, so any weights `w` are valid.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph

from copula_ppl._data.tables import Table
from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl._numerics.truncated_normal import compute_truncated_moments
from copula_ppl.dependence._strength import MAX_TAU, ParameterRegression, fit_parameter_regression
from copula_ppl.dependence.latent._imputation import impute_scores, latent_correlation
from copula_ppl.dependence.latent._moments import convert_to_correlation, limit_intervals
from copula_ppl.dependence.latent._training_scores import estimate_design_effect
from copula_ppl.dependence.networks._structure_search import screen_varying_pairs
from copula_ppl.storage import register_state

_MAX_ELEMENTS = 2**24
"""Varying weights need a correlation matrix per row, so they are fitted on evenly spaced rows within this size."""

_PRIOR_ROW_COUNT = 3
_PRIOR_DECAY_ROW_COUNT = 20
"""Prior rows of independent tasks regularise a small group's correlation. Their weight decays beyond this count."""

_EDGE_PENALTY = 3.0
"""About the nats that the search requires of an edge. It is scaled up for a pair that is observed in fewer rows."""

_BACKFITTING_SWEEP_COUNT = 3
_REIMPUTATION_COUNT = 2

_MIN_REVERSAL_IMPROVEMENT = 2.0
"""The nats by which a reversal must raise the log likelihood. Less would follow noise, and each costs a refit."""


def sort_topologically(edge_mask: np.ndarray, names: Sequence[Hashable] = ()) -> list[int]:
    """Return the tasks of a (parent, child) mask, parents first. For a cycle, raise ValueError with its `names`."""
    try:
        graph = {child: np.flatnonzero(parent_mask).tolist() for child, parent_mask in enumerate(edge_mask.T)}
        return list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        raise ValueError(f"parents has a cycle: {' -> '.join(repr(names[task]) for task in error.args[1])}.") from None


def fit_weights(correlation: np.ndarray, edge_mask: np.ndarray) -> np.ndarray:
    """Return the (..., parent, child) weights of each task's regression on its parents, under `correlation`."""
    weights = np.zeros(correlation.shape)
    for child in np.flatnonzero(edge_mask.any(0)):
        parent_indices = np.flatnonzero(edge_mask[:, child])
        covariance = correlation[..., parent_indices, child]
        coefficients = np.linalg.solve(
            correlation[..., parent_indices[:, None], parent_indices], covariance[..., None]
        )[..., 0]
        weights[..., parent_indices, child] = coefficients / np.sqrt(
            1 - (coefficients * covariance).sum(-1, keepdims=True)
        )
    return weights


def compute_network_matrices(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the precision and the correlation of (..., parent, child) `weights` that share one acyclic graph."""
    edge_mask = (weights != 0).reshape(-1, *weights.shape[-2:]).any(0)
    correlation = np.zeros(weights.shape)
    factor = -weights
    for child in sort_topologically(edge_mask):
        factor[..., child, child] = _add_child(correlation, weights[..., child], edge_mask, child)
    return factor @ factor.mT, correlation


def _add_child(correlation: np.ndarray, weights: np.ndarray, edge_mask: np.ndarray, child: int) -> np.ndarray:
    """Write the correlations of `child` with the earlier tasks, from its (..., task) `weights`, and return its `s`."""
    parent_indices = np.flatnonzero(edge_mask[:, child])
    parent_weights = weights[..., parent_indices]
    covariance = np.einsum("...p,...pt->...t", parent_weights, correlation[..., parent_indices, :])
    scale = np.sqrt(1 + (parent_weights * covariance[..., parent_indices]).sum(-1))
    correlation[..., child, :] = correlation[..., child] = covariance / scale[..., None]
    correlation[..., child, child] = 1
    return np.asarray(scale)


@register_state("dependence.network")
@dataclass(frozen=True, eq=False)
class GaussianNetwork:
    """A (parent, child) `edge_mask` with constant `weights`, some of which `regressions` on the features replace.

    A regression's value `tau` is the weight `tan(pi tau / 2)`, so it is Kendall's tau if the child has one parent.
    """

    edge_mask: np.ndarray
    weights: np.ndarray
    regressions: tuple[tuple[int, int, ParameterRegression], ...] = ()

    @property
    def varying_mask(self) -> np.ndarray:
        """The (parent, child) edges whose weight depends on the features."""
        mask = np.zeros_like(self.edge_mask)
        for parent, child, regression in self.regressions:
            mask[parent, child] = regression.varies
        return mask

    def predict_weights(self, X_values: np.ndarray) -> np.ndarray:
        """Return the (row, parent, child) weights, without the first axis if all rows share them."""
        if not self.regressions:
            return self.weights
        weights = np.tile(self.weights, (len(X_values), 1, 1))
        for parent, child, regression in self.regressions:
            weights[:, parent, child] = _convert_tau_to_weight(regression(X_values))
        return weights

    def compute_mean_strengths(self, X_values: np.ndarray) -> np.ndarray:
        """Return the (parent, child) mean over the rows of the `strength` of `summary`, `w / sqrt(1 + w^2)`."""
        means = np.sin(np.arctan(self.weights))
        for parent, child, regression in self.regressions:
            means[parent, child] = np.sin(np.pi / 2 * regression(X_values)).mean()
        return means


class NetworkSample(NamedTuple):
    """The training rows of one network.

    Attributes
    ----------
    lower, upper, z
        The (row, task) intervals of the scores, and one imputation of them.
    effective_row_count
        The number of exact, independent rows with the same information.
    edge_penalties
        The additional (task, task) penalty in nats for an edge between tasks that are observed in fewer rows.
    design_effect
        The factor by which `X.groups` inflate the variance of a correlation. `effective_row_count` accounts for it.
    """

    X: Table
    lower: np.ndarray
    upper: np.ndarray
    z: np.ndarray
    correlation: np.ndarray
    effective_row_count: float
    edge_penalties: np.ndarray
    design_effect: float

    @classmethod
    def from_intervals(cls, X: Table, lower: np.ndarray, upper: np.ndarray, rng: np.random.Generator) -> NetworkSample:
        lower, upper = limit_intervals(lower, upper)
        design_effect = estimate_design_effect(FoldAssignment(len(X), X.groups), lower, upper)
        if np.array_equal(lower, upper):
            row_count = len(X) / design_effect
            ridge = _PRIOR_ROW_COUNT / (row_count + _PRIOR_ROW_COUNT) * min(_PRIOR_DECAY_ROW_COUNT / row_count, 1)
            correlation = convert_to_correlation(lower.T @ lower, ridge)
            return cls(X, lower, upper, lower, correlation, row_count, np.zeros_like(correlation), design_effect)
        correlation = latent_correlation(lower, upper, rng)
        reliability = 1 - np.where(lower == upper, 0, np.nan_to_num(compute_truncated_moments(lower, upper)[1]))
        pair_counts = reliability.T @ reliability * (1 - np.eye(len(correlation))) / design_effect
        row_count = float(pair_counts.sum() / max(np.count_nonzero(pair_counts), 1))
        edge_penalties = _EDGE_PENALTY * np.maximum(row_count / np.maximum(pair_counts, 1e-4) - 1, 0)
        z = impute_scores(lower, upper, correlation, 1, rng)[0]
        return cls(X, lower, upper, z, correlation, row_count, edge_penalties, design_effect)

    def screen_varying_edges(self) -> np.ndarray:
        """Return the (task, task) improvement in nats from a varying edge, with the other tasks regressed out."""
        return screen_varying_pairs(self.X, self.z @ np.linalg.inv(self.correlation))

    def fit_network(self, edge_mask: np.ndarray, varying: bool | str, rng: np.random.Generator) -> GaussianNetwork:
        """Fit the weights of the (parent, child) `edge_mask`."""
        constant_network = GaussianNetwork(edge_mask, fit_weights(self.correlation, edge_mask))
        if not varying or not np.ptp(self.X.values, axis=0).any():
            return constant_network
        row_slice = self._select_regression_rows()
        X = self.X.take(row_slice)
        lower = self.lower[row_slice]
        upper = self.upper[row_slice]
        network = _fit_varying_weights(constant_network, X, self.z[row_slice], varying)
        # Scores imputed under a constant correlation attenuate the variation, so they are imputed again.
        for _ in range(0 if np.array_equal(lower, upper) else _REIMPUTATION_COUNT):
            if network.regressions:
                correlation = compute_network_matrices(network.predict_weights(X.values))[1]
                z = impute_scores(lower, upper, correlation, 1, rng)[0]
                network = _fit_varying_weights(constant_network, X, z, varying)
        return network

    def orient_edges(self, network: GaussianNetwork) -> np.ndarray:
        """Return the edge mask after reversals that fit better. A constant correlation cannot orient a varying edge."""
        if not network.regressions:
            return network.edge_mask
        row_slice = self._select_regression_rows()
        z = self.z[row_slice]
        varying_edges = [(a, b, regression) for a, b, regression in network.regressions if regression.varies]

        def compute_log_likelihood(edge_mask: np.ndarray) -> float:
            regressions = tuple(
                (a, b, regression) if edge_mask[a, b] else (b, a, regression) for a, b, regression in varying_edges
            )
            candidate = GaussianNetwork(edge_mask, fit_weights(self.correlation, edge_mask), regressions)
            weights = candidate.predict_weights(self.X.values[row_slice])
            correlation = np.zeros(weights.shape)
            total_log_likelihood = 0.0
            for child in sort_topologically(edge_mask):
                scale = _add_child(correlation, weights[..., child], edge_mask, child)
                total_log_likelihood += (
                    np.log(scale) - (scale * z[:, child] - (weights[..., child] * z).sum(1)) ** 2 / 2
                ).sum()
            return total_log_likelihood

        best_mask = network.edge_mask
        best_log_likelihood = compute_log_likelihood(best_mask)
        for a, b, _ in varying_edges:
            for candidate_mask in _generate_reversals(best_mask, a, b):
                log_likelihood = compute_log_likelihood(candidate_mask)
                if log_likelihood > best_log_likelihood + _MIN_REVERSAL_IMPROVEMENT * self.design_effect:
                    best_mask = candidate_mask
                    best_log_likelihood = log_likelihood
        return best_mask

    def _select_regression_rows(self) -> slice:
        return slice(None, None, len(self.z) * self.correlation.size // _MAX_ELEMENTS + 1)


def _generate_reversals(edge_mask: np.ndarray, a: int, b: int) -> Iterator[np.ndarray]:
    """Yield the acyclic graphs that reverse the edge between `a` and `b`, or all edges among either's ancestors."""
    task_count = len(edge_mask)
    ancestor_mask = np.isfinite(csgraph.shortest_path(edge_mask, unweighted=True))
    for task_mask in (np.isin(np.arange(task_count), (a, b)), ancestor_mask[:, a], ancestor_mask[:, b]):
        candidate_mask = np.where(task_mask[:, None] & task_mask, edge_mask.T, edge_mask)
        is_changed = (candidate_mask != edge_mask).any()
        if is_changed and csgraph.connected_components(candidate_mask, connection="strong")[0] == task_count:
            yield candidate_mask


def _convert_tau_to_weight(tau: np.ndarray) -> np.ndarray:
    return np.tan(np.pi / 2 * tau)


def _fit_varying_weights(network: GaussianNetwork, X: Table, z: np.ndarray, varying: bool | str) -> GaussianNetwork:
    """Regress each weight on the features by its child's likelihood, given the other weights and the ancestors."""
    correlation = np.zeros((len(z), *network.edge_mask.shape))
    regressions = []
    for child in sort_topologically(network.edge_mask):
        parent_indices = np.flatnonzero(network.edge_mask[:, child])
        weights = np.tile(network.weights[:, child], (len(z), 1))
        parent_correlation = correlation[:, parent_indices[:, None], parent_indices]
        parent_regressions: dict[int, ParameterRegression] = {}
        for _ in range(_BACKFITTING_SWEEP_COUNT if len(parent_indices) > 1 else 1):
            for index, parent in enumerate(parent_indices.tolist()):
                other_weights = np.where(parent_indices == parent, 0, weights[:, parent_indices])
                covariances = np.einsum("rpq,rq->rp", parent_correlation, other_weights)
                mean = (other_weights * z[:, parent_indices]).sum(1)
                variance = 1 + (other_weights * covariances).sum(1)
                log_likelihood = partial(
                    _compute_child_log_likelihoods, z[:, child], z[:, parent], mean, variance, covariances[:, index]
                )
                regression = fit_parameter_regression(X, log_likelihood, -MAX_TAU, MAX_TAU, varying)
                if regression.varies or parent_regressions:
                    parent_regressions[parent] = regression
                    weights[:, parent] = _convert_tau_to_weight(regression(X.values))
            if not parent_regressions:
                break
        _add_child(correlation, weights, network.edge_mask, child)
        regressions += [(parent, child, regression) for parent, regression in parent_regressions.items()]
    return GaussianNetwork(network.edge_mask, network.weights, tuple(regressions))


def _compute_child_log_likelihoods(
    child_z: np.ndarray,
    parent_z: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    covariance: np.ndarray,
    tau: np.ndarray,
) -> np.ndarray:
    """Return the (row,) log likelihoods of `child_z` for the `tau` of one parent.

    `mean` is the other parents' term, `variance` its variance plus the noise's, and `covariance` that with `parent_z`.
    """
    weight = _convert_tau_to_weight(tau)
    scale = np.sqrt(variance + weight * (2 * covariance + weight))
    return np.asarray(np.log(scale) - (scale * child_z - mean - weight * parent_z) ** 2 / 2)
