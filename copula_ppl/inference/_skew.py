"""The removal of skew from single entries, such as a log scale whose data cannot exclude zero."""

from itertools import product
from typing import NamedTuple

import numpy as np
from jax import Array

_CURVATURES = (-1.0, -0.7, -0.45, -0.25, -0.12, 0.12, 0.25, 0.45, 0.7, 1.0)
_RELATIVE_WIDTHS = (0.5, 1.0)
"""The grid of an entry's map. Its width is relative to the entry's standard deviation."""

_MIN_LOSS_REDUCTION = 0.03
"""The fraction of an entry's Fisher loss that its map must remove."""

_MAX_LOSS = 4.0
"""An entry's loss is 1 for an independent normal. A much larger one means a linear ridge, which a map would bend."""


class SkewTransform(NamedTuple):
    """The elementwise map `x = center + width * (sinh(arcsinh(t) + curvature) - sinh(curvature))`. A pytree.

    Here `t = (y - center) / width`. Its derivative goes from `exp(-curvature)` to `exp(curvature)`. Arrays are (size,).
    """

    center: np.ndarray
    width: np.ndarray
    sinh_curvature: np.ndarray

    @classmethod
    def create_identity(cls, size: int) -> SkewTransform:
        return cls(np.zeros(size), np.ones(size), np.zeros(size))

    def apply_forward(self, y: np.ndarray | Array) -> tuple[np.ndarray, np.ndarray]:
        """Return the points `x` at (draw, size) `y`, and the (draw,) log determinants of the map, in NumPy or JAX."""
        xp = y.__array_namespace__()
        t = (y - self.center) / self.width
        hypotenuse = xp.sqrt(1 + t**2)
        cosh_curvature = xp.sqrt(1 + self.sinh_curvature**2)
        x = self.center + self.width * (cosh_curvature * t + self.sinh_curvature * (hypotenuse - 1))
        return x, xp.log(cosh_curvature + self.sinh_curvature * t / hypotenuse).sum(1)

    def apply_inverse(self, x: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `y` at (draw, size) points `x`, and the gradients of the potential of `y`, from those of `x`."""
        cosh_curvature = np.sqrt(1 + self.sinh_curvature**2)
        image = (x - self.center) / self.width + self.sinh_curvature
        t = cosh_curvature * image - self.sinh_curvature * np.sqrt(1 + image**2)
        hypotenuse = np.sqrt(1 + t**2)
        derivative = cosh_curvature + self.sinh_curvature * t / hypotenuse
        second_derivative = self.sinh_curvature / (self.width * hypotenuse**2 * hypotenuse)
        return self.center + self.width * t, gradients * derivative - second_derivative / derivative


def find_skew(points: np.ndarray, gradients: np.ndarray) -> SkewTransform:
    """Return the transform with the lowest Fisher loss of each entry of (draw, size) `points` with `gradients`."""
    size = points.shape[1]
    center = np.median(points, 0)
    std = points.std(0)
    normal_loss = std * np.sqrt((gradients**2).mean(0))
    candidate_mask = (normal_loss < _MAX_LOSS) & (std > 0)
    best_loss = (1 - _MIN_LOSS_REDUCTION) * normal_loss
    best = np.array(SkewTransform.create_identity(size))
    for curvature, relative_width in product(_CURVATURES, _RELATIVE_WIDTHS):
        transform = SkewTransform(center, relative_width * std, np.full(size, np.sinh(curvature)))
        y, y_gradients = transform.apply_inverse(points, gradients)
        loss = y.std(0) * np.sqrt((y_gradients**2).mean(0))
        improved_mask = candidate_mask & (loss < best_loss)
        best = np.where(improved_mask, transform, best)
        best_loss = np.where(improved_mask, loss, best_loss)
    return SkewTransform(*best)
