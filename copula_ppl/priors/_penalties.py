"""Convex penalties on a (feature, task) matrix, with their proximal operators, in NumPy."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

_MAX_DUAL_STEPS = 500
_DUAL_TOLERANCE = 1e-9
"""The limits of the fused lasso's inner solver, whose error must be far below the tolerance of the outer one."""

_TIE_TOLERANCE = 1e-6
"""The difference, relative to the largest weight, below which two fused weights are made exactly equal."""


class Penalty(ABC):
    """A convex function of the (feature, task) weights.

    Attributes
    ----------
    degree
        The degree of homogeneity: 1 for a norm, which gives exact zeros, and 2 for a squared norm.
    is_feature_selecting
        Whether it is a sum over the features that sets entire features to zero.
    """

    degree = 1
    is_feature_selecting = False

    @abstractmethod
    def __call__(self, weights: np.ndarray) -> float:
        """Return the penalty of `weights`."""

    @abstractmethod
    def apply_prox(self, weights: np.ndarray, step_size: float) -> np.ndarray:
        """Return the `V` that minimizes `|V - weights|^2 / 2 + step_size * penalty(V)`."""


class PenaltyTerm(NamedTuple):
    """The penalty on one of the matrices that sum to the weights, and its multiplier, or None if that is unset."""

    penalty: Penalty
    strength: float | None


class QuadraticPenalty(Penalty):
    """`tr(W A W') / 2` for a positive semi-definite (task, task) `matrix` `A`, by default the identity."""

    degree = 2

    def __init__(self, matrix: np.ndarray | None = None) -> None:
        self.eigendecomposition = None if matrix is None else np.linalg.eigh(matrix)

    def __call__(self, weights: np.ndarray) -> float:
        if self.eigendecomposition is None:
            return float(np.vdot(weights, weights) / 2)
        eigenvalues, eigenvectors = self.eigendecomposition
        return float(((weights @ eigenvectors) ** 2 @ eigenvalues).sum() / 2)

    def apply_prox(self, weights: np.ndarray, step_size: float) -> np.ndarray:
        if self.eigendecomposition is None:
            return weights / (1 + step_size)
        eigenvalues, eigenvectors = self.eigendecomposition
        return weights @ eigenvectors / (1 + step_size * np.maximum(eigenvalues, 0)) @ eigenvectors.T


class L1Norm(Penalty):
    """The sum of the absolute weights."""

    is_feature_selecting = True

    def __call__(self, weights: np.ndarray) -> float:
        return float(np.abs(weights).sum())

    def apply_prox(self, weights: np.ndarray, step_size: float) -> np.ndarray:
        return weights - np.minimum(np.maximum(weights, -step_size), step_size)


class GroupNorm(Penalty):
    """The sum of the `q`-norms, for `q` 2 or infinity, along `axis`: 1 for each feature's, and 0 for each task's."""

    def __init__(self, q: float, axis: int) -> None:
        self.q = q
        self.axis = axis
        self.is_feature_selecting = axis == 1

    def __call__(self, weights: np.ndarray) -> float:
        return float(np.linalg.norm(weights, self.q, self.axis).sum())

    def apply_prox(self, weights: np.ndarray, step_size: float) -> np.ndarray:
        if self.q == 2:
            norms = np.sqrt((weights * weights).sum(self.axis, keepdims=True))
            return weights * (1 - step_size / np.maximum(norms, step_size))
        # Each group is clipped at the threshold that reduces its 1-norm by `step_size`.
        cumulative_sums = np.cumsum(-np.sort(-np.abs(weights), self.axis), self.axis)
        counts = np.expand_dims(np.arange(1, weights.shape[self.axis] + 1), 1 - self.axis)
        threshold = np.maximum(((cumulative_sums - step_size) / counts).max(self.axis, keepdims=True), 0)
        return np.clip(weights, -threshold, threshold)


class NestedGroupNorm(Penalty):
    """The sum of each feature's 2-norms in the nested or disjoint groups of the (group, task) `membership_mask`."""

    is_feature_selecting = True

    def __init__(self, membership_mask: np.ndarray) -> None:
        self.membership = membership_mask.astype(float)
        group_sizes = membership_mask.sum(1)
        self._layers = [self.membership[group_sizes == size] for size in np.unique(group_sizes)]

    def __call__(self, weights: np.ndarray) -> float:
        return float(np.sqrt(weights**2 @ self.membership.T).sum())

    def apply_prox(self, weights: np.ndarray, step_size: float) -> np.ndarray:
        # One pass from the leaves to the root is exact (Jenatton et al., 2011).
        for layer in self._layers:
            norms = np.sqrt(weights**2 @ layer.T)
            weights = weights * (1 - (step_size / np.maximum(norms, step_size)) @ layer)
        return weights


class TraceNorm(Penalty):
    """The sum of the singular values. `max_rank` makes the problem non-convex wherever it is binding."""

    def __init__(self, max_rank: int | None = None) -> None:
        self.max_rank = max_rank

    def __call__(self, weights: np.ndarray) -> float:
        return float(np.linalg.svd(weights, compute_uv=False).sum())

    def apply_prox(self, weights: np.ndarray, step_size: float) -> np.ndarray:
        left_vectors, singular_values, right_vectors = np.linalg.svd(weights, full_matrices=False)
        leading_slice = slice(self.max_rank)
        return (
            left_vectors[:, leading_slice]
            * np.maximum(singular_values[leading_slice] - step_size, 0)
            @ right_vectors[leading_slice]
        )


class ClusterNorm(Penalty):
    """The convex relaxation of clustered tasks (Jacob, Bach & Vert, 2008), halved.

    With `M` the tasks' mean in every column and `C = W - M`, it is `mean_precision * |M|^2 + min tr(C inv(S) C')`. The
    minimum is over (task, task) matrices `S` with eigenvalues from `1 / within_precision` to `1 / between_precision`,
    and the trace that they have when `rank` of them are at the upper bound and the rest at the lower.
    """

    degree = 2

    def __init__(self, rank: int, mean_precision: float, between_precision: float, within_precision: float) -> None:
        self.rank = rank
        self.min_variance = 1 / within_precision
        self.max_variance = 1 / between_precision
        self.mean_precision = mean_precision

    def __call__(self, weights: np.ndarray) -> float:
        mean = weights.mean(1, keepdims=True)
        singular_values = np.linalg.svd(weights - mean, compute_uv=False)
        deviation_penalty = (singular_values**2 / self._optimize_variances(singular_values, 0.0)).sum()
        return float(deviation_penalty + self.mean_precision * weights.shape[1] * (mean**2).sum()) / 2

    def apply_prox(self, weights: np.ndarray, step_size: float) -> np.ndarray:
        mean = weights.mean(1, keepdims=True)
        left_vectors, singular_values, right_vectors = np.linalg.svd(weights - mean, full_matrices=False)
        variances = self._optimize_variances(singular_values, step_size)
        shrunk_singular_values = singular_values * variances / (variances + step_size)
        return mean / (1 + step_size * self.mean_precision) + left_vectors * shrunk_singular_values @ right_vectors

    def _optimize_variances(self, singular_values: np.ndarray, step_size: float) -> np.ndarray:
        """Return the eigenvalues of `S` that minimize `sum(singular_values^2 / (eigenvalues + step_size))`."""
        # They are `multiplier * singular_values - step_size`, clipped, so their sum is piecewise linear in it.
        bounds = self.min_variance, self.max_variance
        singular_values = np.maximum(singular_values, 1e-12 * singular_values[0] + 1e-100)
        breakpoints = np.sort(np.outer(np.add(bounds, step_size), 1 / singular_values), axis=None)
        excess_traces = (np.clip(np.outer(breakpoints, singular_values) - step_size, *bounds) - self.min_variance).sum(
            1
        )
        multiplier = np.interp(self.rank * (self.max_variance - self.min_variance), excess_traces, breakpoints)
        return np.clip(multiplier * singular_values - step_size, *bounds)


class FusedPenalty(Penalty):
    """`sum(abs(W @ incidence))` for a weighted (task, edge) `incidence` matrix. Its prox has no closed form."""

    def __init__(self, incidence: np.ndarray) -> None:
        self.incidence = incidence
        magnitudes = np.abs(incidence)
        self._endpoints = incidence.argmax(0), incidence.argmin(0)
        self._dual_step_sizes = 1 / (magnitudes.sum(1) @ magnitudes)
        self._dual = np.zeros((0, 0))

    def __call__(self, weights: np.ndarray) -> float:
        return float(np.abs(weights @ self.incidence).sum())

    def apply_prox(self, weights: np.ndarray, step_size: float) -> np.ndarray:
        # Accelerated projected gradients on the dual, warm-started from the previous call.
        incidence = self.incidence
        shape = (len(weights), incidence.shape[1])
        dual = lookahead = self._dual if self._dual.shape == shape else np.zeros(shape)
        scaled_weights = weights / step_size
        steps_since_restart = 0
        threshold = _DUAL_TOLERANCE**2 * np.vdot(scaled_weights, scaled_weights)
        for _ in range(_MAX_DUAL_STEPS):
            new_dual = lookahead + (scaled_weights - lookahead @ incidence.T) @ incidence * self._dual_step_sizes
            new_dual = np.minimum(np.maximum(new_dual, -1), 1)
            projected_step = new_dual - lookahead
            displacement = new_dual - dual
            steps_since_restart = steps_since_restart + 1 if np.vdot(projected_step, displacement) > 0 else 0
            dual = new_dual
            lookahead = new_dual + steps_since_restart / (steps_since_restart + 3) * displacement
            if np.vdot(projected_step, projected_step) <= threshold:
                break
        self._dual = dual
        return self._average_ties(weights - step_size * dual @ incidence.T, np.abs(dual) < 1)

    def _average_ties(self, weights: np.ndarray, slack_mask: np.ndarray) -> np.ndarray:
        """Make exactly equal the weights joined by a (feature, edge) entry whose dual constraint is slack."""
        first_task_indices, second_task_indices = self._endpoints
        differences = np.abs(weights[:, first_task_indices] - weights[:, second_task_indices])
        tie_mask = slack_mask & (differences <= _TIE_TOLERANCE * np.abs(weights).max())
        feature_indices, edge_indices = np.nonzero(tie_mask)
        first_indices, second_indices = (
            feature_indices * weights.shape[1] + task_indices[edge_indices] for task_indices in self._endpoints
        )
        labels = np.arange(weights.size)  # Label propagation finds the connected components.
        while (labels[first_indices] != labels[second_indices]).any():
            np.minimum.at(labels, first_indices, labels[second_indices])
            np.minimum.at(labels, second_indices, labels[first_indices])
            labels = labels[labels]
        return (np.bincount(labels, weights.ravel())[labels] / np.bincount(labels)[labels]).reshape(weights.shape)
