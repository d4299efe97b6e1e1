"""The joint structure search for related Gaussian networks, and a screen for pairs whose correlation varies.

A network is scored by its BGe marginal likelihood (Geiger and Heckerman). Each pair of tasks has an edge probability,
which all groups share and which has a beta prior. So the number of groups with an edge between a pair is beta-binomial,
and an edge that other groups have is penalised less. The prior's mean and its correlation between groups maximise the
marginal likelihood.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special

from copula_ppl._data.tables import Table
from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl.dependence._input_metric import evaluate_coordinates, find_coordinates
from copula_ppl.dependence._strength import MIN_VARYING_ROWS
from copula_ppl.dependence.latent._moments import convert_to_correlation

_SCREENING_MARGIN = 2.0
"""The nats by which a pair's best term must exceed `log(term count)`, about the maximum for a constant correlation."""

_PRIOR_ROW_COUNT = 3.0
"""The weight, in rows, of the BGe prior of independent scores with unit variance."""

_WEAK_EDGE_PENALTY = 1.0
"""Nats added to each edge. The BGe prior expects so many weak edges that one group's edge would be added to all."""

_DENSITY_GRID = special.expit(np.linspace(-6, 1.5, 16))
_SHARING_GRID = (0.0, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95)

_MAX_PRIOR_UPDATES = 3
_TOLERANCE = 1e-6


def screen_varying_pairs(X: Table, z: np.ndarray) -> np.ndarray:
    """Return the approximate (task, task) improvement in nats from a correlation that follows one feature.

    It is a score test, and zero for most pairs. A structure search adds it to find edges whose mean is near zero.
    """
    improvements = np.zeros((z.shape[1],) * 2)
    if len(z) < MIN_VARYING_ROWS or not (coordinates := find_coordinates(X)):
        return improvements
    points = evaluate_coordinates(coordinates, X.values)
    terms = np.hstack([points, points[:, [not coordinate.is_categorical for coordinate in coordinates]] ** 2])
    terms -= terms.mean(0)
    z = z / np.sqrt((z**2).mean(0) + 1e-100)
    correlation = convert_to_correlation(z.T @ z)
    squared_terms = terms**2
    folds = FoldAssignment(len(X), X.groups)
    for task in range(1, len(improvements)):
        a = z[:, task, None]
        b = z[:, :task]
        rho = correlation[task, :task]
        gradients = a * b * (1 + rho**2) - rho * (a**2 + b**2)
        gradients -= gradients.mean(0)
        design_effects = folds.estimate_term_design_effects(terms, gradients)
        variances = (squared_terms.T @ gradients**2 + 1e-100) * design_effects[:, None]
        improvements[task, :task] = ((terms.T @ gradients) ** 2 / variances).max(0) / 2
    return np.maximum(improvements + improvements.T - np.log(terms.shape[1]) - _SCREENING_MARGIN, 0)


def search_networks(
    correlations: np.ndarray, row_counts: np.ndarray, edge_penalties: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the (group, parent, child) edge masks, and the prior correlation of an edge's presence in two groups.

    Parameters
    ----------
    correlations, row_counts
        Each group's (task, task) correlation and its effective number of rows.
    edge_penalties
        An additional, symmetric penalty in nats for each (group, task, task) edge.
    """
    group_count, task_count = correlations.shape[:2]
    scatter = correlations * row_counts[:, None, None] + _PRIOR_ROW_COUNT * np.eye(task_count)
    state = _SearchState.create_empty(scatter, row_counts, edge_penalties + _WEAK_EDGE_PENALTY)
    if task_count == 1:
        return state.edge_masks, 0.0
    prior = _EdgePrior(min(2 / task_count, 0.5), 0.0)
    for _ in range(_MAX_PRIOR_UPDATES):
        state = _search_with_restarts(state, prior)
        previous_prior = prior
        prior = _fit_edge_prior(state)
        if prior == previous_prior:
            break
    return _search_greedily(state, prior)[0].edge_masks, prior.sharing if group_count > 1 else 0.0


class _EdgePrior(NamedTuple):
    """The mean probability of an edge, and the correlation of its presence in two groups."""

    density: float
    sharing: float

    def compute_log_probabilities(self, group_count: int) -> np.ndarray:
        """Return the log probability that one specific set of 0, 1, ... groups has an edge between a pair."""
        counts = np.arange(group_count + 1)
        if not self.sharing:
            return counts * np.log(self.density) + (group_count - counts) * np.log1p(-self.density)
        a, b = np.array([self.density, 1 - self.density]) * (1 / self.sharing - 1)
        return special.betaln(a + counts, b + group_count - counts) - special.betaln(a, b)


@dataclass(frozen=True)
class _SearchState:
    """The edges, the (group, child) `scores`, and their `score_changes` if a (group, parent, child) edge is toggled."""

    scatter: np.ndarray
    row_counts: np.ndarray
    edge_penalties: np.ndarray
    edge_masks: np.ndarray
    scores: np.ndarray
    score_changes: np.ndarray

    @classmethod
    def create_empty(cls, scatter: np.ndarray, row_counts: np.ndarray, edge_penalties: np.ndarray) -> _SearchState:
        shape = edge_penalties.shape
        unscored_state = cls(
            scatter, row_counts, edge_penalties, np.ones(shape, bool), np.zeros(shape[:2]), np.zeros(shape)
        )
        return unscored_state.replace_edges(np.zeros(shape, bool))

    def replace_edges(self, edge_masks: np.ndarray) -> _SearchState:
        """Return the state with `edge_masks`. Only children whose parents differ are scored again."""
        scores = self.scores.copy()
        score_changes = self.score_changes.copy()
        for group, child in np.argwhere((edge_masks != self.edge_masks).any(1)):
            scores[group, child], score_changes[group, :, child] = _compute_bge_score(
                self.scatter[group], self.row_counts[group], edge_masks[group, :, child], child
            )
        return replace(self, edge_masks=edge_masks, scores=scores, score_changes=score_changes)

    def compute_edge_improvements(self) -> np.ndarray:
        """Return the score of each (group, parent, child) edge relative to no edge; `-inf` if it closes a cycle."""
        adjacency = self.edge_masks.astype(np.float32)
        closure = adjacency
        for _ in range(adjacency.shape[1].bit_length()):
            closure = np.minimum(closure + closure @ closure, 1)
        cycle_mask = (adjacency @ closure).mT + np.eye(adjacency.shape[1]) > 0
        improvements = np.where(self.edge_masks, -self.score_changes, self.score_changes) - self.edge_penalties
        return np.where(cycle_mask, -np.inf, improvements)


@np.errstate(all="ignore")
def _compute_bge_score(
    scatter: np.ndarray, row_count: float, parent_mask: np.ndarray, child: int
) -> tuple[float, np.ndarray]:
    """Return the log marginal likelihood of `child` given its parents, and its change if each task is toggled."""
    parent_rows = scatter[parent_mask]
    inverse = np.linalg.inv(parent_rows[:, parent_mask])
    coefficients = inverse @ parent_rows
    pivots = scatter.diagonal() - (parent_rows * coefficients).sum(0)
    cross_terms = scatter[child] - parent_rows[:, child] @ coefficients
    residual_sum = pivots[child]
    count_changes = 1 - 2 * parent_mask
    pivots[parent_mask] = inverse.diagonal()
    cross_terms[parent_mask] = coefficients[:, child]

    def compute_partial_score(parent_count: int | np.ndarray, residual_sum: np.ndarray) -> np.ndarray:
        shape = (_PRIOR_ROW_COUNT + parent_count + 2) / 2
        prior_term = (shape + parent_count / 2) * np.log(_PRIOR_ROW_COUNT) - special.gammaln(shape)
        return prior_term + special.gammaln(shape + row_count / 2) - (shape + row_count / 2) * np.log(residual_sum)

    score = compute_partial_score(len(parent_rows), residual_sum)
    toggled_sums = residual_sum - count_changes * cross_terms**2 / pivots
    score_changes = compute_partial_score(len(parent_rows) + count_changes, toggled_sums) - np.log(pivots) / 2 - score
    score_changes[child] = 0
    return float(score + np.linalg.slogdet(inverse)[1] / 2), score_changes


def _fit_edge_prior(state: _SearchState) -> _EdgePrior:
    """Return the prior with the highest marginal likelihood, summed over which groups have each edge."""
    improvements = state.compute_edge_improvements()
    group_count = len(improvements)
    first_indices, second_indices = np.triu_indices(state.edge_masks.shape[1], 1)
    log_sums_by_count = np.full((group_count + 1, len(first_indices)), -np.inf)
    log_sums_by_count[0] = 0
    for improvement in np.maximum(improvements, improvements.mT)[:, first_indices, second_indices]:
        log_sums_by_count[1:] = np.logaddexp(log_sums_by_count[1:], log_sums_by_count[:-1] + improvement)

    def compute_log_marginal_likelihood(prior: _EdgePrior) -> float:
        return np.logaddexp.reduce(log_sums_by_count + prior.compute_log_probabilities(group_count)[:, None]).sum()

    sharing_grid = _SHARING_GRID if group_count > 1 else (0.0,)
    priors = (_EdgePrior(float(density), sharing) for density in _DENSITY_GRID for sharing in sharing_grid)
    return max(priors, key=compute_log_marginal_likelihood)


def _search_greedily(state: _SearchState, prior: _EdgePrior) -> tuple[_SearchState, float]:
    """Optimise one pair at a time, in all groups at once. Return the local maximum and its log posterior."""
    log_priors = prior.compute_log_probabilities(len(state.edge_masks))
    conflict_penalty = -np.log1p(-prior.sharing)  # For an edge that has both directions among the groups.
    while True:
        edge_masks = state.edge_masks
        improvements = state.compute_edge_improvements()
        conflict_mask = edge_masks.any(0) & edge_masks.any(0).T
        current_priors = log_priors[(edge_masks | edge_masks.mT).sum(0)] - conflict_penalty * conflict_mask
        current_scores = np.where(edge_masks, improvements, 0).sum(0)
        # The groups with the largest improvements get the edge: all in one direction, or each in its better one.
        option_improvements = np.stack([improvements, np.maximum(improvements, improvements.mT)])
        total_improvements = np.zeros((2, len(log_priors), *current_scores.shape))
        total_improvements[:, 1:] = -np.sort(-option_improvements, axis=1).cumsum(1)
        total_improvements[1] -= conflict_penalty + _TOLERANCE / 2
        total_improvements += log_priors[:, None, None] - (current_priors + current_scores + current_scores.T)
        best_index = np.unravel_index(total_improvements.argmax(), total_improvements.shape)
        if total_improvements[best_index] < _TOLERANCE:
            penalized_score = state.scores.sum() - state.edge_penalties[edge_masks].sum()
            return state, float(penalized_score + np.triu(current_priors, 1).sum())
        option_index, selected_group_count, a, b = best_index
        group_mask = np.isin(
            np.arange(len(edge_masks)), np.argsort(-option_improvements[option_index, :, a, b])[:selected_group_count]
        )
        reversed_mask = bool(option_index) & (improvements[:, b, a] > improvements[:, a, b])
        edge_masks = edge_masks.copy()
        edge_masks[:, a, b] = group_mask & ~reversed_mask
        edge_masks[:, b, a] = group_mask & reversed_mask
        state = state.replace_edges(edge_masks)


def _search_with_restarts(state: _SearchState, prior: _EdgePrior) -> _SearchState:
    """Search greedily, then restart with each task in turn as a source and as a sink, which never closes a cycle."""
    state, log_posterior = _search_greedily(state, prior)
    for task in range(state.edge_masks.shape[1]):
        for is_source in (True, False):
            edge_masks = state.edge_masks.copy()
            neighbor_mask = edge_masks[:, task] | edge_masks[:, :, task]
            edge_masks[:, task] = neighbor_mask & is_source
            edge_masks[:, :, task] = neighbor_mask & (not is_source)
            if (edge_masks != state.edge_masks).any():
                candidate, candidate_log_posterior = _search_greedily(state.replace_edges(edge_masks), prior)
                if candidate_log_posterior > log_posterior - _TOLERANCE:
                    state = candidate
                    log_posterior = candidate_log_posterior
    return state
