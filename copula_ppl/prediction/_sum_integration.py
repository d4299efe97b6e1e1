"""One row's weighted sum as a function of standard normal innovations, and its integration into a table."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import logsumexp, ndtr, ndtri

from copula_ppl._numerics.tail_integration import Evaluation, integrate_tails
from copula_ppl._numerics.truncated_normal import create_sobol_points
from copula_ppl.dependence import transform_innovations
from copula_ppl.prediction._conditional import NEXT_VALUE_OFFSET, ConditionalDistribution
from copula_ppl.prediction._quantile_table import QuantileTable
from copula_ppl.prediction._sum_table import SumTable

_MAX_CLIPPED_MASS = 1e-5
"""A task's scores beyond its quantile table are clipped to it, unless they have a larger probability."""

_PILOT_POINT_COUNT = 256
"""The points that give each mixture component its location, its scale and the normalizer of its weights."""

_SEGMENT_SIZE = 64
"""The points of one mixture component that are evaluated together."""

_LOCATION_EDGES = np.linspace(-2.5, 2.5, 11)
"""The normal scores that divide the components of a mixture into strata of similar location."""


def tabulate_sum(conditional: ConditionalDistribution, table: QuantileTable, weights: np.ndarray) -> SumTable:
    """Return the distribution of the sum with the (task,) `weights`, under the one row of `conditional`."""
    region = conditional.region
    free_mask = (weights != 0) & ~region.has_value[0]
    if not free_mask.any():
        terms = weights * np.nan_to_num(region.value[0])
        return SumTable.from_points(terms.sum(keepdims=True), np.ones(1), np.abs(terms).sum(), True)
    integrand = _SumIntegrand(*conditional.split_components(table), weights)
    values, masses = integrate_tails(integrand.evaluate, integrand.dimension)
    magnitude = float(np.median(np.abs(integrand.pilot_terms).sum(1)))
    magnitude = max(magnitude, *np.abs(values[np.searchsorted(masses.cumsum(), [1e-3, 1 - 1e-3])]))
    return SumTable.from_points(values, masses, magnitude, bool(conditional.marginals.is_discrete[free_mask].all()))


@dataclass
class _SumIntegrand:
    """The sum under a mixture of the rows of `components`, which have the `probabilities`.

    The coordinates are the copula's innovations, and the scale of a Student-t copula. With several components, two more
    select one, by its location and then by its scale, so that the sum is almost smooth in them.
    """

    components: ConditionalDistribution
    table: QuantileTable
    probabilities: np.ndarray
    weights: np.ndarray

    def __post_init__(self) -> None:
        task_count = len(self.weights)
        self.innovation_count = task_count + int(np.isfinite(self.components.copula.degrees_of_freedom))
        self.dimension = task_count + 1 if len(self.probabilities) == 1 else self.innovation_count + 2
        innovations = ndtri(create_sobol_points(_PILOT_POINT_COUNT, task_count + 1)).T
        innovations = np.broadcast_to(innovations, (len(self.probabilities), *innovations.shape))
        z, log_weights = transform_innovations(self.components.copula, *self.components.box, innovations)
        self.log_normalizers = logsumexp(log_weights, 1) - np.log(_PILOT_POINT_COUNT)
        self.pilot_terms = self.weights[:, None] * self._compute_values(self.components, self.table, z, np.ones(1))
        scales = self.pilot_terms.std(2).mean(0)
        self.feature_tasks = np.argsort(-scales, kind="stable")[: np.count_nonzero(self._free_mask)]

    def evaluate(self, points: np.ndarray, importance_weights: np.ndarray) -> Evaluation:
        task_count = len(self.weights)
        if len(self.probabilities) == 1:
            components, table, segment_components = self.components, self.table, np.zeros(1, int)
            slot_indices: np.ndarray | slice = slice(None)
            innovations, point_weights = points[None], importance_weights[None]
        else:
            segment_components, slot_indices = _group_into_segments(self._select_components(points[-2], points[-1]))
            components = self.components.select_rows(segment_components)
            table = self.table.select_rows(segment_components)
            padded_points = np.zeros((task_count + 2, len(segment_components) * _SEGMENT_SIZE))
            padded_points[: self.innovation_count, slot_indices] = points[: self.innovation_count]
            padded_points[-1, slot_indices] = importance_weights
            padded_points = padded_points.reshape(task_count + 2, -1, _SEGMENT_SIZE)
            innovations, point_weights = padded_points[:-1].swapaxes(0, 1), padded_points[-1]
        z, log_weights = transform_innovations(components.copula, *components.box, innovations)
        point_weights = point_weights * np.exp(log_weights - self.log_normalizers[segment_components, None])
        y = self._compute_values(components, table, z, point_weights[:, None])
        features = z[:, self.feature_tasks].swapaxes(0, 1).reshape(len(self.feature_tasks), -1)
        return Evaluation(
            (self.weights @ y).ravel()[slot_indices], point_weights.ravel()[slot_indices], features[:, slot_indices]
        )

    @cached_property
    def _free_mask(self) -> np.ndarray:
        return (self.weights != 0) & ~self.components.region.has_value[0]

    def _compute_values(
        self, components: ConditionalDistribution, table: QuantileTable, z: np.ndarray, point_weights: np.ndarray
    ) -> np.ndarray:
        """Return the values at the (row, task, point) scores `z`, with zero for a task that has no weight.

        Importance sampling puts many points of little weight beyond the table, each of which would need a root search.
        """
        lower, upper = table.find_score_limits(components.marginals)
        clipped_z = z.clip(lower[..., None] + NEXT_VALUE_OFFSET, upper[..., None] - NEXT_VALUE_OFFSET)
        point_weights = np.broadcast_to(point_weights, (len(z), 1, z.shape[2]))
        clipped_masses = ((clipped_z != z) @ point_weights.mT).sum((0, 2)) / point_weights.sum()
        search_mask = self._free_mask & (clipped_masses > _MAX_CLIPPED_MASS)
        clipped_z[:, search_mask] = z[:, search_mask]
        y = components.compute_values(table, clipped_z)
        y[:, self.weights == 0] = 0
        return y

    @cached_property
    def _strata(self) -> tuple[np.ndarray, np.ndarray]:
        """The components in the order of their strata and then of their scales, and the strata's cumulative masses."""
        sums = self.pilot_terms.sum(1)
        order = np.argsort(np.median(sums, 1), kind="stable")
        levels = self.probabilities[order].cumsum() - self.probabilities[order] / 2
        strata = np.empty(len(order), int)
        strata[order] = np.digitize(levels, ndtr(_LOCATION_EDGES))
        return np.lexsort((sums.std(1), strata)), np.r_[0, np.bincount(strata, self.probabilities).cumsum()]

    def _select_components(self, location_scores: np.ndarray, scale_scores: np.ndarray) -> np.ndarray:
        order, edges = self._strata
        strata = np.searchsorted(edges[1:-1], ndtr(location_scores))
        levels = edges[strata] + ndtr(scale_scores) * np.diff(edges)[strata]
        return order[np.searchsorted(self.probabilities[order].cumsum()[:-1], levels)]


def _group_into_segments(component_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the component of each segment of `_SEGMENT_SIZE` slots, and the flat slot of each point."""
    point_counts = np.bincount(component_indices)
    segment_counts = -(-point_counts // _SEGMENT_SIZE)
    padding = segment_counts * _SEGMENT_SIZE - point_counts
    slot_indices = np.empty_like(component_indices)
    slot_indices[np.argsort(component_indices, kind="stable")] = np.arange(len(slot_indices))
    return np.arange(len(point_counts)).repeat(segment_counts), slot_indices + (padding.cumsum() - padding)[
        component_indices
    ]
