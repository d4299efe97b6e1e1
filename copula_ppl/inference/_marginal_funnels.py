"""The removal of funnels that appear only after other parameters are integrated out.

The mean of a hierarchy's effects has a marginal variance of `a + b exp(2u)`, where `u` is their log scale. The effects
move with their mean, so the funnel lies along a direction of the posterior and not along one entry.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
from jax import Array

from copula_ppl.inference._guide import Guide

_MAX_FUNNEL_COUNT = 48
"""The funnels of one transform. Its shape is fixed, so that the kernel compiles once."""

_MIN_LOSS_REDUCTION = 0.02
"""The fraction of an entry's Fisher loss that a funnel must remove."""

_MIN_RESIDUAL_FRACTION = 0.5
"""An entry whose variance the earlier funnels mostly explain moves with them, and gets no funnel."""

_FRACTIONS = (0.25, 0.5, 0.75, 0.9)
_RATE_MULTIPLIERS = (0.7, 1.0, 1.4)
"""The grid of a funnel's shape. The multipliers apply to the rate that matches the trend of the draws."""


class MarginalFunnels(NamedTuple):
    """The map `x = y + directions @ ((width - 1) * (y[indices] - center))`, in NumPy or JAX. A pytree.

    With `u = y[scale_indices]`, `width^2 = 1 - fraction + fraction * exp(rate * (u - reference))`. The (size, funnel)
    `directions` are the identity at `indices` and zero at `scale_indices`, so the determinant is the product of the
    widths. The other arrays are (funnel,), and an unused funnel has a `fraction` of zero.
    """

    directions: np.ndarray
    indices: np.ndarray
    scale_indices: np.ndarray
    center: np.ndarray
    fraction: np.ndarray
    rate: np.ndarray
    reference: np.ndarray

    @classmethod
    def create_identity(cls, size: int) -> MarginalFunnels:
        funnel_count = min(size // 2, _MAX_FUNNEL_COUNT)
        return cls(np.zeros((size, funnel_count)), *np.zeros((2, funnel_count), int), *np.zeros((4, funnel_count)))

    def apply_forward(self, y: np.ndarray | Array) -> tuple[np.ndarray, np.ndarray]:
        """Return the points `x` at (draw, size) `y`, and the (draw,) log determinants of the map."""
        deviations, width = self._compute_deviations_and_width(y)
        shifts = (width - 1) * deviations
        return y + shifts @ self.directions.T, width.__array_namespace__().log(width).sum(1)

    def apply_inverse(self, x: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `y` at (draw, size) points `x`, and the gradients of the potential of `y`, from those of `x`."""
        deviations, width = self._compute_deviations_and_width(x)
        derivatives = gradients @ self.directions
        log_width_derivative = self.rate / 2 * (1 - (1 - self.fraction) / width**2)
        y_gradients = gradients.copy()
        np.add.at(y_gradients.T, self.indices, (derivatives * (width - 1)).T)
        np.add.at(y_gradients.T, self.scale_indices, ((derivatives * deviations - 1) * log_width_derivative).T)
        return x - (deviations * (1 - 1 / width)) @ self.directions.T, y_gradients

    def _compute_deviations_and_width(self, points: np.ndarray | Array) -> tuple[np.ndarray, np.ndarray]:
        xp = points.__array_namespace__()
        scales, entries = gather_entries(points, self.scale_indices, self.indices)
        variance_ratio = xp.exp(self.rate * (scales - self.reference))
        return entries - self.center, xp.sqrt(1 - self.fraction + self.fraction * variance_ratio)


def gather_entries(points: np.ndarray | Array, *index_arrays: np.ndarray) -> np.ndarray:
    """Return the columns of `points` at each of `index_arrays`. One gather compiles faster than several."""
    xp = points.__array_namespace__()
    return xp.take(points.T, xp.stack(index_arrays), axis=0, mode="clip").mT


def find_marginal_funnels(guide: Guide, points: np.ndarray, gradients: np.ndarray) -> MarginalFunnels:
    """Return the funnels of (draw, size) `points` with `gradients`, whose covariance is about that of `guide`.

    An entry's deviation is proportional to its marginal width, and the derivative along its regression direction is
    inversely proportional to it. Their squares are equal for a normal, so their difference has little noise.
    """
    size = len(guide.mean)
    transform = MarginalFunnels.create_identity(size)
    covariance = guide.scale_noise(guide.whiten_gradients(np.eye(size)))
    mean = points.mean(0)
    deviations = points - mean
    deviation_squares, derivative_squares = (
        values**2 / (values**2).mean(0) for values in (deviations, gradients @ covariance)
    )
    std = deviations.std(0)
    # (entry, other): the derivative of the entry's log variance, per standard deviation of the other.
    trends = np.nan_to_num((deviation_squares - derivative_squares).T @ deviations / (2 * len(points) * std))
    np.fill_diagonal(trends, 0)
    scale_indices = np.abs(trends).argmax(1)
    trend = trends[np.arange(size), scale_indices] / std[scale_indices]

    shapes = np.array([(np.full(size, f), m * trend / f) for f, m in product(_FRACTIONS, _RATE_MULTIPLIERS)])
    scale_deviations = deviations[:, scale_indices]
    variances = (1 - fraction + fraction * np.exp(rate * scale_deviations) for fraction, rate in shapes)
    losses = np.sqrt([(deviation_squares / v).mean(0) * (derivative_squares * v).mean(0) for v in variances])
    losses = np.nan_to_num(losses, nan=np.inf)

    indices: list[int] = []
    residual_covariance = covariance.copy()
    for index in np.argsort(losses.min(0)):
        if len(indices) == len(transform.indices) or not losses[:, index].min() < 1 - _MIN_LOSS_REDUCTION:
            break
        is_triangular = index not in scale_indices[indices] and scale_indices[index] not in indices
        row = residual_covariance[index]
        if is_triangular and row[index] > _MIN_RESIDUAL_FRACTION * covariance[index, index]:
            indices.append(index)
            residual_covariance -= np.outer(row, row / row[index])
    if not indices:
        return transform
    directions = np.linalg.solve(covariance[np.ix_(indices, indices)], covariance[indices])
    directions[:, indices] = np.eye(len(indices))
    directions[:, scale_indices[indices]] = 0
    fraction, rate = shapes[losses.argmin(0)[indices], :, indices].T
    values = directions.T, indices, scale_indices[indices], mean[indices], fraction, rate, mean[scale_indices[indices]]
    for array, value in zip(transform, values, strict=True):
        array[..., : len(indices)] = value
    return transform
