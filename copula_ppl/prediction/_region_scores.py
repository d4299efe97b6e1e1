"""Nested prediction regions of a joint distribution, and the nonconformity scores that index them.

Each function depends on a row only through that row's distribution, as the guarantee of split conformal prediction
requires.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtr, ndtri

from copula_ppl._data.tables import TableLike
from copula_ppl._numerics.truncated_normal import create_sobol_points
from copula_ppl._runtime.executor import get_executor
from copula_ppl.dependence import Copula, transform_innovations
from copula_ppl.prediction._conditional import NEXT_VALUE_OFFSET
from copula_ppl.prediction._joint import JointDistribution
from copula_ppl.prediction._marginal import MarginalPredictive
from copula_ppl.prediction._quantile_table import QuantileTable
from copula_ppl.prediction._region import Region

_EDGE_SCORES = np.linspace(0.05, 4.5, 179)
"""The candidate magnitudes of the normal score of a box's edge."""

_COVERAGE_POINT_COUNT = 2048
_FACE_POINT_COUNT = 128
"""The Sobol points for the probability of a box, and for that of each face given the score on it."""

_FACE_STEP_COUNT = 3
_BISECTION_STEP_COUNT = 10
_LOG_MULTIPLIER_RANGE = -14.0, 1.0

_MIN_RELATIVE_WIDTH = 0.02
"""This fraction of a task's range is added to a width, which keeps the volume of an interval on an atom positive."""

_OUTER_TAIL_SCALE = 10.0
"""A box stops at the inferred bounds of the outputs, unless calibration scales it by this much."""

_ENTROPY_POINT_COUNT = 32
"""All rows share these Sobol points, so the error of their entropies is mostly a common constant."""

_SIGNS = np.array([-1.0, 1.0])[:, None]


def compute_box_nonconformity(joint: JointDistribution, Y: TableLike, level: float) -> np.ndarray:
    """Return the (row,) smallest `scale` at which the box of `compute_box_bounds` contains each row of `Y`."""
    with joint._executor.activate("compute_box_nonconformity"):
        broadcast_joint, (y, _, _) = joint._read_observations(Y, None)
        event = Region.from_values(broadcast_joint._marginals, y)
        lower, upper = _find_box_scores(joint, level)
        scales = np.maximum(event.upper_score / lower, event.lower_score / upper).clip(0)
        layout = broadcast_joint._marginals.layout
        scales = np.where((y < layout.body_lower) | (y > layout.body_upper), scales.clip(_OUTER_TAIL_SCALE), scales)
        return np.where((y < layout.support_lower) | (y > layout.support_upper), np.inf, scales).max(1)


def compute_box_bounds(joint: JointDistribution, level: float, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the (row, task) inclusive bounds of the smallest box of probability `level`, with its scores scaled."""
    if np.isinf(scale):
        return np.full(joint.shape, -np.inf), np.full(joint.shape, np.inf)
    with joint._executor.activate("compute_box_bounds"):
        marginals = joint._marginals
        lower, upper = scale * _find_box_scores(joint, level)
        # An atom whose scores start exactly on the upper edge is inside.
        upper = upper + NEXT_VALUE_OFFSET * marginals.has_atoms
        layout = marginals.layout
        lower, upper = (marginals.invert_scores(scores, layout.center) for scores in (lower, upper))
        if scale < _OUTER_TAIL_SCALE:
            return np.maximum(lower, layout.body_lower), np.minimum(upper, layout.body_upper)
        return lower, upper


def compute_density_nonconformity(joint: JointDistribution, Y: TableLike) -> np.ndarray:
    """Return the (row,) negative log density of `Y`, less the entropy of its row.

    Without the entropy, one threshold would cover the rows of low noise too often, and give noisy rows empty regions.
    """
    log_densities = joint.log_prob(Y)
    point_values = np.empty((*joint.shape, _ENTROPY_POINT_COUNT))
    with joint._executor.activate("compute_density_nonconformity"):
        for row_slice, marginals, table, copula in joint._iterate_blocks("Entropy"):
            free_box = np.full((len(marginals), joint.shape[1]), np.inf)
            z = _create_points(copula.take(np.arange(len(marginals))), -free_box, free_box, _ENTROPY_POINT_COUNT)
            point_values[row_slice] = table.compute_values(marginals, z)
    point_log_densities = np.ma.masked_invalid([joint.log_prob(point) for point in np.moveaxis(point_values, -1, 0)])
    return point_log_densities.mean(0).filled(0) - log_densities


def _create_points(copula: Copula, lower: np.ndarray, upper: np.ndarray, point_count: int) -> np.ndarray:
    """Return equally weighted (row, task, point) scores in a box that has no interval."""
    innovations = ndtri(create_sobol_points(point_count, lower.shape[1] + 1)).T
    return transform_innovations(copula, lower, upper, np.broadcast_to(innovations, (len(lower), *innovations.shape)))[
        0
    ]


def _find_box_scores(joint: JointDistribution, level: float) -> np.ndarray:
    """Return the (2, row, task) negative lower and positive upper normal scores of each row's smallest box."""
    edges = []
    for _, marginals, table, copula in joint._iterate_blocks("Boxes"):
        edges += get_executor().map_local(_create_row_search(marginals, table, copula, level), range(len(marginals)))
    return np.stack(edges, 1) * _SIGNS[..., None]


def _create_row_search(
    marginals: MarginalPredictive, table: QuantileTable, copula: Copula, level: float
) -> Callable[[int], np.ndarray]:
    """Return the function from a row index of a block to the result of `_minimize_volume`."""
    lower, upper = (limit[..., None] for limit in table.find_score_limits(marginals))
    # An outer tail may hold much of the mass of a row far from the training data.
    lower, upper = np.minimum(lower + NEXT_VALUE_OFFSET, -3), np.maximum(upper - NEXT_VALUE_OFFSET, 3)
    edge_values = np.stack(
        [sign * table.compute_values(marginals, (sign * _EDGE_SCORES).clip(lower, upper)) for sign in (-1, 1)], 1
    )
    ranges = edge_values[..., np.searchsorted(_EDGE_SCORES, 3)].sum(1)
    width_offsets = np.where(
        marginals.is_discrete, 1, _MIN_RELATIVE_WIDTH * ranges * marginals.has_atoms + (ranges <= 0)
    )
    return lambda row: _minimize_volume(copula.take(np.array([row])), edge_values[row], width_offsets[row], level)


def _minimize_volume(copula: Copula, values: np.ndarray, width_offsets: np.ndarray, level: float) -> np.ndarray:
    """Return the (2, task) magnitudes of the edge scores of a box of probability `level` with locally least volume.

    `values`, (2, task, edge), are the negated lower and the upper quantiles at `_EDGE_SCORES`. Moving an edge outward
    adds its marginal probability times the probability of the face: that the other tasks are inside, given this score.
    Each step fixes the faces' probabilities and linearises the log widths, so the Lagrangian separates by edge.
    """
    task_count = values.shape[1]
    free_box = np.full((1, task_count), np.inf)
    (z,) = _create_points(copula, -free_box, free_box, _COVERAGE_POINT_COUNT)
    edge_probabilities = ndtr(_EDGE_SCORES)

    def rescale_to_level(edges: np.ndarray) -> np.ndarray:
        return edges * np.quantile(np.maximum(-z / edges[0, :, None], z / edges[1, :, None]).max(0), level)

    edges = rescale_to_level(np.ones((2, task_count)))
    for _ in range(_FACE_STEP_COUNT):
        edge_indices = np.minimum(np.searchsorted(_EDGE_SCORES, edges), len(_EDGE_SCORES) - 1)
        widths = np.take_along_axis(values, edge_indices[..., None], 2).sum(0) + width_offsets[:, None]
        costs = values / np.maximum(widths, np.finfo(float).tiny)
        benefits = _compute_face_probabilities(copula, edges)[..., None] * edge_probabilities
        low, high = _LOG_MULTIPLIER_RANGE
        for _ in range(_BISECTION_STEP_COUNT):
            midpoint = (low + high) / 2
            candidate_edges = _EDGE_SCORES[(benefits - np.exp(midpoint) * costs).argmax(-1)]
            low, high = (midpoint, high) if _is_inside(z, candidate_edges).mean() >= level else (low, midpoint)
        edges = _EDGE_SCORES[(benefits - np.exp(low) * costs).argmax(-1)]
    return rescale_to_level(edges)


def _is_inside(z: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return whether each of the (..., task, point) scores `z` lies in the box, (..., point)."""
    return ((z >= -edges[0, :, None]) & (z <= edges[1, :, None])).all(-2)


def _compute_face_probabilities(copula: Copula, edges: np.ndarray) -> np.ndarray:
    """Return the (2, task) probabilities that the other tasks are inside the box, given a score on one edge."""
    task_count = edges.shape[1]
    exact_mask = np.tile(np.eye(task_count, dtype=bool), (2, 1))
    scores = (_SIGNS * edges).reshape(-1, 1)
    face_copula = copula.take(np.zeros(2 * task_count, int))
    z = _create_points(
        face_copula, np.where(exact_mask, scores, -np.inf), np.where(exact_mask, scores, np.inf), _FACE_POINT_COUNT
    )
    # Half a point keeps each probability positive.
    return ((_is_inside(z, edges).sum(1) + 0.5) / (_FACE_POINT_COUNT + 0.5)).reshape(edges.shape)
