"""One sparse graph for all rows: its estimate at fixed settings, and the search for those settings."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from copula_ppl._data.tables import TableSchema
from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl.dependence.graphical._graphical_lasso import solve_graphical_lasso
from copula_ppl.dependence.latent._moments import (
    RIDGE_GRID,
    compute_mean_log_density,
    compute_second_moment,
    convert_to_correlation,
    enforce_min_eigenvalue,
    rescale_to_unit_variance,
)
from copula_ppl.storage import register_state

type TaskPairs = Collection[tuple[Hashable, Hashable]]

MIN_EIGENVALUE = 1e-3
"""The floor on a precision's eigenvalues, which keeps the result of an unconverged solve invertible."""

SEARCH_TOLERANCE = 1e-4
"""The duality gap of a solve that only ranks settings or selects edges."""

MIN_TUNING_ROWS = 3
FOLD_COUNT = 5

PATH_START = 3.0
"""The largest penalty of the path, in standard errors of a zero correlation: it removes nearly all spurious edges."""

PATH_RATIO = 2.5
"""The ratio of consecutive penalties of the path. A smaller one needs more solves."""

PENALTY_RIDGE_FACTORS = ((1.5, 0.0), (0.67, 0.0), (0.67, 0.25), (0.4, 0.5), (0.15, 0.75), (0.0, 1.0))
"""Multiples of the best penalty alone and the best ridge alone: a refinement of the first, then steps to the second."""

REWEIGHTING_COSTS = (0.1, 0.35, 1.2)
"""The grid of `reweighting` times the row count, which is about the cost of one edge in nats."""


@register_state("dependence.graph_settings")
class GraphSettings(NamedTuple):
    """How a second moment becomes a sparse precision.

    Attributes
    ----------
    penalty
        The graphical lasso's penalty on the off-diagonal entries. At 1 there is no edge.
    ridge
        The fraction by which the correlation is first shrunk toward the identity.
    reweighting
        If positive, a second lasso follows, with the penalty ``reweighting / |S_ij|`` from the first one's S. It drops
        weak edges, and shrinks strong ones less.
    """

    penalty: float = 0.0
    ridge: float = 0.0
    reweighting: float = 0.0


def read_allowed_mask(forbidden: TaskPairs | None, tasks: TableSchema) -> np.ndarray:
    """Return a (task, task) mask that is False for the pairs in `forbidden`."""
    allowed_mask = np.ones((len(tasks), len(tasks)), dtype=bool)
    if forbidden is None:
        return allowed_mask
    if not isinstance(forbidden, Sequence | set | frozenset | np.ndarray) or isinstance(forbidden, str):
        raise ValueError(f"forbidden must be a list of pairs of tasks, got {forbidden!r}.")
    for pair in forbidden:
        if not isinstance(pair, Iterable) or isinstance(pair, str) or len(list(pair)) != 2:
            raise ValueError(f"forbidden must be a list of pairs of tasks, but contains {pair!r}.")
        first_index, second_index = (tasks.index(name, "forbidden") for name in pair)
        if first_index == second_index:
            raise ValueError(f"forbidden pairs the task {tasks.names[first_index]!r} with itself.")
        allowed_mask[[first_index, second_index], [second_index, first_index]] = False
    return allowed_mask


def estimate_sparse_precision(correlation: np.ndarray, penalty: np.ndarray, tolerance: float) -> np.ndarray:
    """Return the graphical lasso's (..., task, task) solution, rescaled so that its inverse has a unit diagonal."""
    return rescale_to_unit_variance(
        enforce_min_eigenvalue(solve_graphical_lasso(correlation, penalty, tolerance), MIN_EIGENVALUE)
    )[0]


def estimate_graphs(
    moments: np.ndarray, settings: Sequence[GraphSettings], allowed_mask: np.ndarray, tolerance: float = 1e-8
) -> np.ndarray:
    """Return the (setting, moment, task, task) precisions of the (moment, task, task) `moments`."""
    penalty, ridge, reweighting = np.array(
        [(setting.penalty, setting.ridge, setting.reweighting) for setting in settings]
    ).T[..., None, None, None]
    correlation = convert_to_correlation(moments, ridge)
    # Settings that differ only in `reweighting` have the same first lasso.
    _, unique_indices, inverse_indices = np.unique(
        np.c_[penalty.ravel(), ridge.ravel()], axis=0, return_index=True, return_inverse=True
    )
    first_penalty = np.where(allowed_mask, penalty[unique_indices], np.inf)
    precision = estimate_sparse_precision(correlation[unique_indices], first_penalty, tolerance)
    precision = precision[inverse_indices.reshape(len(settings))]
    reweighted_mask = reweighting.ravel() > 0
    if reweighted_mask.any():
        with np.errstate(divide="ignore"):
            second_penalty = reweighting[reweighted_mask] / np.abs(precision[reweighted_mask])
            precision[reweighted_mask] = estimate_sparse_precision(
                correlation[reweighted_mask], second_penalty, tolerance
            )
    return precision


def estimate_graph(
    moment: np.ndarray, settings: GraphSettings, allowed_mask: np.ndarray, tolerance: float = 1e-8
) -> np.ndarray:
    """Return the precision of one (task, task) second `moment`."""
    return estimate_graphs(moment[None], [settings], allowed_mask, tolerance)[0, 0]


def select_static_edges(
    scores: np.ndarray, weights: np.ndarray, settings: GraphSettings, allowed_mask: np.ndarray
) -> np.ndarray:
    """Return the (task, task) mask of the edges that `settings` select on (imputation, row, task) `scores`."""
    return estimate_graph(compute_second_moment(scores, weights), settings, allowed_mask, SEARCH_TOLERANCE) != 0


def tune_graph(
    scores: np.ndarray, weights: np.ndarray, allowed_mask: np.ndarray, folds: FoldAssignment
) -> GraphSettings:
    """Return the settings with the best held-out copula likelihood. `weights` sum to the effective sample size."""
    if len(weights) < MIN_TUNING_ROWS or len(allowed_mask) == 1:
        return GraphSettings(penalty=1.0)
    validation_masks = folds.split_rows(FOLD_COUNT)
    validation_moments = np.array([compute_second_moment(scores, weights * mask) for mask in validation_masks])
    fold_fractions = np.array([weights[mask].sum() for mask in validation_masks]) / weights.sum()
    training_weights = fold_fractions * (1 - np.eye(len(validation_masks)))
    training_moments = np.tensordot(training_weights / training_weights.sum(1, keepdims=True), validation_moments, 1)
    return search_settings(training_moments, validation_moments, fold_fractions, weights.sum(), allowed_mask)


def search_settings(
    training_moments: np.ndarray,
    validation_moments: np.ndarray,
    fold_fractions: np.ndarray,
    effective_row_count: float,
    allowed_mask: np.ndarray,
) -> GraphSettings:
    """Return the best settings of a coordinate search, from the folds' (fold, task, task) moments and sizes."""
    log_densities: dict[GraphSettings, float] = {}

    def score_precisions(precision: np.ndarray) -> np.ndarray:
        return compute_mean_log_density(precision, validation_moments) @ fold_fractions

    def select_best_settings(candidates: list[GraphSettings]) -> GraphSettings:
        if new_candidates := [candidate for candidate in dict.fromkeys(candidates) if candidate not in log_densities]:
            precision = estimate_graphs(training_moments, new_candidates, allowed_mask, SEARCH_TOLERANCE)
            log_densities.update(zip(new_candidates, score_precisions(precision), strict=True))
        return max(candidates, key=log_densities.__getitem__)

    dense_precision = rescale_to_unit_variance(
        np.linalg.inv(convert_to_correlation(training_moments, np.reshape(RIDGE_GRID, (-1, 1, 1, 1))))
    )[0]
    ridge = RIDGE_GRID[np.argmax(score_precisions(dense_precision))]

    # Stop the path once the likelihood falls: the smaller penalties are the slow ones to solve.
    max_penalty = min(PATH_START / np.sqrt(effective_row_count), 1.0)
    path = [GraphSettings(penalty) for penalty in (max_penalty / PATH_RATIO ** np.arange(9)).tolist()]
    for path_length in (3, 6, 9):
        lasso_settings = select_best_settings([GraphSettings(penalty=1.0), *path[:path_length]])
        if lasso_settings != path[path_length - 1]:
            break
    penalty = min(lasso_settings.penalty, 2 * path[0].penalty)
    combined_settings = [
        GraphSettings(penalty * penalty_factor, ridge * ridge_factor)
        for penalty_factor, ridge_factor in PENALTY_RIDGE_FACTORS
    ]
    best_settings = select_best_settings([lasso_settings, *combined_settings])
    if best_settings.penalty >= 1:
        return best_settings
    reweighted_settings = [best_settings._replace(reweighting=cost / effective_row_count) for cost in REWEIGHTING_COSTS]
    return select_best_settings([best_settings, *reweighted_settings])
