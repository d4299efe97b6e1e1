"""The distribution of a function of independent standard normal variables, with relative accuracy in both tails.

The method is quasi-Monte Carlo with multiple importance sampling. Each component of the proposal moves one coordinate
into a tail, and aligns it with the first Sobol dimension, so a function of one linear combination is integrated as in
one dimension. Pilot runs find the directions and the mixture weights. Nothing is random.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from copula_ppl._numerics.truncated_normal import create_sobol_points

_TARGET_LEVEL = 1e-3
_MONITORED_LEVELS = np.array([_TARGET_LEVEL, 1e-2, 0.1, 0.5])
_RELATIVE_TOLERANCE = 4e-3
"""The point count doubles until each monitored tail probability has this standard error, relative to itself."""

_BLOCK_COUNT = 8
"""The blocks of consecutive Sobol points whose variance estimates that error. It is an overestimate."""

_BATCH_SIZE = 2048
_ALLOCATION_UNIT = 8
"""A batch gives each component a multiple of `_ALLOCATION_UNIT` points."""

_MAX_BATCH_COUNT = 128
_MAX_ELEMENTS = 2**23
"""The limits on the batches, and on points x dimensions. They bound the time and the memory."""

_TAIL_MEAN = 2.6
_TAIL_STD = 1.2
"""The normal proposal along a direction, which covers the levels from 0.5 to 1e-8."""

_CENTRAL_FRACTION = 1 / 8
"""The minimum fraction of points from the standard normal itself. Its inverse bounds the importance weights."""

_MAX_FEATURE_COUNT = 96
_WEIGHT_STEP_COUNT = 20

type Integrand = Callable[[np.ndarray, np.ndarray], Evaluation]
"""Maps (dimension, point) coordinates and their (point,) importance weights to an `Evaluation`."""


class Evaluation(NamedTuple):
    """The (point,) `values` of the function, and their `weights`, which it may have multiplied by a likelihood.

    `features`, (feature, point), are smooth terms of the function, any one of which may drive it into a tail.
    """

    values: np.ndarray
    weights: np.ndarray
    features: np.ndarray


class _Proposal(NamedTuple):
    """A mixture with `counts` points of a batch for each of the (component, dimension) unit `directions`.

    Component 0 is the standard normal. Components 1 and 2 point to the function's lower and upper tail.
    """

    directions: np.ndarray
    counts: np.ndarray

    def create_points(self, first_batch: int, stop_batch: int, max_batch_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the (dimension, point) coordinates of a range of batches, and the batch index of each point."""
        normals = _create_sobol_normals(max_batch_count * _BATCH_SIZE, self.directions.shape[1])
        offsets = max_batch_count * (self.counts.cumsum() - self.counts)
        points = []
        batch_indices = []
        for component in np.flatnonzero(self.counts):
            count = self.counts[component]
            block = normals[:, offsets[component] + count * first_batch : offsets[component] + count * stop_batch]
            direction = self.directions[component, :, None]
            basis = np.linalg.qr(np.hstack([direction, self.directions[1:3].T]), mode="complete").Q
            basis[:, :1] = direction * (_TAIL_STD if component else 1)
            points.append(basis @ block + direction * (_TAIL_MEAN if component else 0))
            batch_indices.append(np.arange(first_batch, stop_batch).repeat(count))
        return np.hstack(points), np.concatenate(batch_indices)

    def compute_weights(self, points: np.ndarray) -> np.ndarray:
        """Return the standard normal density over that of the mixture, at the (dimension, point) `points`."""
        used_mask = self.counts > 0
        chunks = np.array_split(points, -(-points.shape[1] // _BATCH_SIZE), axis=1)
        ratios = [self.counts[used_mask] @ _compute_ratios(self.directions[used_mask], chunk) for chunk in chunks]
        return _BATCH_SIZE / np.concatenate(ratios)


def integrate_tails(integrand: Integrand, dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """Return sorted values of `integrand`, and their probabilities when its coordinates are standard normal."""
    max_batch_count = 2 ** int(np.log2(_MAX_ELEMENTS / (_BATCH_SIZE * dimension)))
    max_batch_count = int(np.clip(max_batch_count, _BLOCK_COUNT, _MAX_BATCH_COUNT))
    proposal = _adapt_proposal(integrand, dimension, max_batch_count)
    values, weights, batch_indices = np.empty(0), np.empty(0), np.empty(0, int)
    first_batch, stop_batch = 0, _BLOCK_COUNT
    while True:
        points, new_indices = proposal.create_points(first_batch, stop_batch, max_batch_count)
        evaluation = integrand(points, proposal.compute_weights(points))
        values = np.concatenate([values, evaluation.values])
        order = np.argsort(values)
        values = values[order]
        weights = np.concatenate([weights, evaluation.weights])[order]
        batch_indices = np.concatenate([batch_indices, new_indices])[order]
        block_indices = batch_indices * _BLOCK_COUNT // stop_batch
        if stop_batch == max_batch_count or _estimate_error(values, weights, block_indices) < _RELATIVE_TOLERANCE:
            return values, weights / weights.sum()
        first_batch, stop_batch = stop_batch, 2 * stop_batch


@functools.lru_cache(maxsize=2)
def _create_sobol_normals(count: int, dimension: int) -> np.ndarray:
    # The points bypass their own cache, which has too many entries for arrays of this size.
    return np.ascontiguousarray(special.ndtri(create_sobol_points.__wrapped__(count, dimension)).T)


def _compute_ratios(directions: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the (component, point) density of each component over that of the standard normal, which is the first."""
    projections = directions @ points
    ratios = np.exp((projections**2 - ((projections - _TAIL_MEAN) / _TAIL_STD) ** 2) / 2) / _TAIL_STD
    ratios[0] = 1
    return ratios


def _adapt_proposal(integrand: Integrand, dimension: int, max_batch_count: int) -> _Proposal:
    """Return the proposal from three pilot runs, each of which reaches further into the tails."""
    points = _create_sobol_normals(max_batch_count * _BATCH_SIZE, dimension)[:, :_BATCH_SIZE]
    evaluation = integrand(points, np.ones(_BATCH_SIZE))
    feature_directions = _find_feature_directions(points, evaluation.features)
    directions = np.vstack([_find_tail_directions(points, evaluation, 0.05), feature_directions])
    fractions = np.r_[np.full(3, 1 / 6), np.full(len(feature_directions), 0.5 / max(len(feature_directions), 1))]
    for batch_count in (1, 2):
        proposal = _Proposal(directions, _allocate_points(fractions))
        points = proposal.create_points(0, batch_count, max_batch_count)[0]
        evaluation = integrand(points, proposal.compute_weights(points))
        directions = np.vstack([_find_tail_directions(points, evaluation, _TARGET_LEVEL), feature_directions])
        optimal_fractions = _optimize_fractions(directions, points, evaluation, proposal.compute_weights(points))
        fractions = (fractions + optimal_fractions) / 2
    return _Proposal(directions, _allocate_points(optimal_fractions))


def _compute_levels(evaluation: Evaluation) -> tuple[np.ndarray, np.ndarray]:
    """Return the probabilities below and above each value, each with half of that of the value itself."""
    inverse_indices = np.unique(evaluation.values, return_inverse=True)[1]
    masses = np.bincount(inverse_indices, evaluation.weights / evaluation.weights.sum())
    below = masses.cumsum() - masses / 2
    above = masses[::-1].cumsum()[::-1] - masses / 2
    return below[inverse_indices], above[inverse_indices]


def _normalize_directions(vectors: np.ndarray) -> np.ndarray:
    """Return the rows of `vectors` with unit length. A zero row becomes the first axis."""
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.where(norms > 0, vectors / np.where(norms > 0, norms, 1), np.eye(1, vectors.shape[1]))


def _fit_gradient(points: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the slopes of the weighted least-squares fit of the (point,) `targets`."""
    weights = weights / weights.sum()
    centered = points - (points @ weights)[:, None]
    covariance = (centered * weights) @ centered.T
    return np.linalg.solve(covariance + 1e-6 * np.eye(len(points)), centered @ (weights * targets))


def _find_tail_directions(points: np.ndarray, evaluation: Evaluation, level: float) -> np.ndarray:
    """Return the gradients of the function's normal score: overall, and outward in each tail near `level`."""
    below, above = _compute_levels(evaluation)
    scores = np.where(below < above, 1, -1) * special.ndtri(np.maximum(np.minimum(below, above), 1e-12))
    gradients = [
        sign * _fit_gradient(points, scores, evaluation.weights / (tail_probabilities + level) ** 2)
        for sign, tail_probabilities in ((-1, below), (1, above))
    ]
    return _normalize_directions(np.array([_fit_gradient(points, scores, evaluation.weights), *gradients]))


def _find_feature_directions(points: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Return the outward gradients in both tails of each of the first features, from standard normal `points`."""
    features = features[:_MAX_FEATURE_COUNT]
    features = features - features.mean(1, keepdims=True)
    slopes = np.linalg.solve(points @ points.T, points @ features.T).T
    residuals = features - slopes @ points
    directions = []
    for sign in (-1, 1):
        tail_weights = (sign * features > features.std(1, keepdims=True)) + 1e-12
        tail_weights /= tail_weights.sum(1, keepdims=True)
        centered = residuals - (tail_weights * residuals).sum(1, keepdims=True)
        directions.append(sign * (slopes + (tail_weights * centered) @ points.T))
    return _normalize_directions(np.vstack(directions))


def _optimize_fractions(
    directions: np.ndarray, points: np.ndarray, evaluation: Evaluation, importance_weights: np.ndarray
) -> np.ndarray:
    """Return the mixture weights that minimise the summed relative variance of tail probabilities.

    The problem is convex, and each step multiplies a weight by the square root of the variance's derivative in it.
    """
    tail_probabilities = np.minimum(*_compute_levels(evaluation))
    second_moments = (evaluation.weights / (tail_probabilities + _TARGET_LEVEL)) ** 2 / importance_weights
    ratios = _compute_ratios(directions, points)
    fractions = np.full(len(directions), 1 / len(directions))
    for _ in range(_WEIGHT_STEP_COUNT):
        fractions = fractions * np.sqrt(ratios @ (second_moments / (fractions @ ratios) ** 2))
        fractions /= fractions.sum()
    # The tail directions have less error than this variance suggests, because one Sobol dimension stratifies them.
    fractions[1:3] += 0.15
    return fractions / fractions.sum()


def _allocate_points(fractions: np.ndarray) -> np.ndarray:
    """Return each component's points in a batch, in proportion to `fractions`, with at least the central fraction."""
    central_fraction = max(fractions[0], _CENTRAL_FRACTION)
    fractions = np.r_[central_fraction, fractions[1:] * (1 - central_fraction) / max(fractions[1:].sum(), 1e-300)]
    units = fractions * (_BATCH_SIZE // _ALLOCATION_UNIT)
    counts = units.astype(int)
    counts[np.argsort(counts - units, kind="stable")[: _BATCH_SIZE // _ALLOCATION_UNIT - counts.sum()]] += 1
    return counts * _ALLOCATION_UNIT


def _estimate_error(values: np.ndarray, weights: np.ndarray, block_indices: np.ndarray) -> float:
    """Return the largest relative standard error of the monitored tail probabilities of the sorted `values`."""
    totals = np.bincount(block_indices, weights)
    errors = []
    for sign in (1, -1):
        tail_values, tail_weights, tail_blocks = sign * values[::sign], weights[::sign], block_indices[::sign]
        thresholds = tail_values[np.searchsorted(tail_weights.cumsum(), _MONITORED_LEVELS * totals.sum())]
        for stop in np.searchsorted(tail_values, thresholds, side="right"):
            probabilities = np.bincount(tail_blocks[:stop], tail_weights[:stop], _BLOCK_COUNT) / totals
            errors.append(probabilities.std(ddof=1) / probabilities.mean())
    return float(max(errors) / np.sqrt(_BLOCK_COUNT))
