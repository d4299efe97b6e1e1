"""The input space of the copulas that change with the features: unit-free coordinates, and a Gaussian kernel."""

from dataclasses import dataclass

import numpy as np

from copula_ppl._data.tables import Table
from copula_ppl.storage import register_state

MAX_KNOT_COUNT = 257
"""A rank is interpolated between this many quantiles, which bounds the size of a fitted model."""

MAX_LEVEL_COUNT = 64
"""The most frequent levels of a categorical feature get a coordinate each. The others are at the origin."""

MIN_LEVEL_ROWS = 12
"""Of more than `MAX_LEVEL_COUNT` levels, only those with this many rows get a coordinate. With fewer, the correlation
of a level has a standard error above 0.3, which a search among so many levels cannot distinguish from noise."""

KERNEL_CUTOFF = 1e-4
"""A kernel weight below this fraction of the nearest point's is zero: the ball of eq 14 of Zhou and Tao (2014)."""

_RANK_SCALE = np.sqrt(12)
"""Gives a uniform rank unit variance."""

_LEVEL_SCALE = np.sqrt(3)
"""Places a level's indicator as far from the origin as the extremes of a rank are from its median."""


@register_state("dependence.coordinate")
@dataclass(frozen=True, eq=False)
class Coordinate:
    """A feature's rank, or the indicator of one level, on a scale where a continuous feature has unit variance.

    Attributes
    ----------
    feature_index
        The feature's column.
    knots, values
        The coordinate is `values` at `knots`. For a numeric feature it is linear between them, and constant beyond.
    is_categorical
        Whether `knots` are the codes of the training levels. Any other level gives NaN.
    row_counts
        For a numeric feature, the number of training rows at each knot, or None if it is unknown.
    """

    feature_index: int
    knots: np.ndarray
    values: np.ndarray
    is_categorical: bool
    row_counts: np.ndarray | None = None

    def __call__(self, X_values: np.ndarray) -> np.ndarray:
        """Return the (row,) coordinate of the (row, feature) matrix `X_values`."""
        column = X_values[:, self.feature_index]
        result = np.interp(column, self.knots, self.values)
        return np.where(np.isin(column, self.knots), result, np.nan) if self.is_categorical else result

    def refit(self, X_values: np.ndarray) -> Coordinate:
        """Return the coordinate of the same feature and level, for the training rows `X_values`."""
        unique_values, counts = np.unique(X_values[:, self.feature_index], return_counts=True)
        if self.is_categorical:
            return _create_level_coordinate(self.feature_index, unique_values, self.knots[self.values.argmax()])
        return _create_rank_coordinate(self.feature_index, unique_values, counts)


def find_coordinates(X: Table) -> tuple[Coordinate, ...]:
    """Return the coordinates of every feature of `X` that is not constant."""
    coordinates = []
    for feature_index, levels in enumerate(X.columns.levels):
        column = X.values[:, feature_index]
        unique_values, counts = np.unique(column, return_counts=True)
        if len(unique_values) < 2:
            continue
        if levels is None:
            coordinates.append(_create_rank_coordinate(feature_index, unique_values, counts))
        else:
            coordinates += [
                _create_level_coordinate(feature_index, unique_values, level) for level in _select_levels(column)
            ]
    return tuple(coordinates)


def evaluate_coordinates(coordinates: tuple[Coordinate, ...], X_values: np.ndarray) -> np.ndarray:
    """Return the (row, coordinate) points of the (row, feature) matrix `X_values`."""
    return np.array([coordinate(X_values) for coordinate in coordinates]).reshape(len(coordinates), len(X_values)).T


def _select_levels(codes: np.ndarray) -> np.ndarray:
    """Return the levels that get a coordinate. Ties go by first appearance, since the codes follow the spelling."""
    levels, first_row_indices, counts = np.unique(codes, return_index=True, return_counts=True)
    order = np.lexsort((first_row_indices, -counts))
    if len(levels) > MAX_LEVEL_COUNT:
        order = order[counts[order] >= MIN_LEVEL_ROWS]
    return levels[order[: 1 if len(levels) == 2 else MAX_LEVEL_COUNT]]


def _create_rank_coordinate(feature_index: int, unique_values: np.ndarray, counts: np.ndarray) -> Coordinate:
    ranks = (np.cumsum(counts) - counts / 2) / counts.sum()
    knot_indices = np.unique(np.searchsorted(ranks, np.linspace(ranks[0], ranks[-1], MAX_KNOT_COUNT)))
    values = _RANK_SCALE * (ranks[knot_indices] - 0.5)
    return Coordinate(feature_index, unique_values[knot_indices], values, False, counts[knot_indices])


def _create_level_coordinate(feature_index: int, unique_values: np.ndarray, level: float) -> Coordinate:
    return Coordinate(feature_index, unique_values, _LEVEL_SCALE * (unique_values == level), True)


def compute_log_kernel(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return minus half the (point, centre) squared distances, up to a constant for each point.

    A NaN coordinate of a point is omitted from its distances.
    """
    valid_mask = ~np.isnan(points)
    return np.hstack([np.where(valid_mask, points, 0.0), valid_mask]) @ np.hstack([centres, -(centres**2) / 2]).T


@np.errstate(over="ignore")
def exponentiate_log_kernel(log_kernel: np.ndarray, max_log_kernel: np.ndarray, bandwidth: float) -> np.ndarray:
    """Overwrite a result of `compute_log_kernel` with the Gaussian kernel, which is 1 from `max_log_kernel` up."""
    log_kernel -= max_log_kernel
    log_kernel /= max(bandwidth * bandwidth, 1e-300)
    kernel = np.exp(np.clip(log_kernel, np.log(KERNEL_CUTOFF / 2), 0.0, out=log_kernel), out=log_kernel)
    kernel *= kernel >= KERNEL_CUTOFF
    return kernel


def compute_kernel_weights(points: np.ndarray, centres: np.ndarray, bandwidth: float) -> np.ndarray:
    """Return (point, centre) Gaussian kernel weights, which sum to 1 however far a point is from all `centres`."""
    log_kernel = compute_log_kernel(points, centres)
    weights = exponentiate_log_kernel(log_kernel, log_kernel.max(1, keepdims=True), bandwidth)
    weights /= weights.sum(1, keepdims=True)
    return weights
