"""Matern 5/2 kernels with a linear term: their covariances and derivatives."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from copula_ppl._numerics.linear_algebra import compute_inverse_cholesky
from copula_ppl.storage import register_state

type AnyArray = np.ndarray | jax.Array

MIN_NOISE_VARIANCE = 1e-6
"""The lower bound on the noise variance, in units of the output's variance."""

RELATIVE_JITTER = 1e-10
"""The rounding error of a covariance grows with its diagonal, so this fraction of it is added to the noise."""

_WHITENING_JITTER = 1e-8
"""The relative jitter of the covariance of inducing points, which has no noise to keep it positive definite."""

_MAX_FLOAT32_DISTANCE = 30.0
"""The correlation is negligible here. Smaller ones would lead to subnormal numbers, which are slow."""

_LOG2_E = float(np.log2(np.e))
"""NumPy's `exp2` is faster than its `exp` in float64."""

_CHUNK_ELEMENT_COUNT = 2**15
"""A few matrices of this size (256 KiB) stay in the processor's cache."""


@register_state("stacking.kernel")
class MaternKernel(NamedTuple):
    """`matern_variance * matern(relevance * (x - x')) + linear_variance * mean(x * x') + 1`, for Matern 5/2.

    `relevance` is the (feature,) inverse length scale. `noise_variance` is not part of the covariances.
    """

    relevance: AnyArray
    matern_variance: AnyArray | float
    linear_variance: AnyArray | float
    noise_variance: AnyArray | float

    @classmethod
    def from_log_parameters(cls, log_parameters: np.ndarray) -> MaternKernel:
        """Return the kernel for the logarithms of the relevances, followed by those of the three variances."""
        parameters = np.exp(log_parameters)
        return cls(parameters[:-3], parameters[-3], parameters[-2], parameters[-1] + MIN_NOISE_VARIANCE)

    def __call__(self, A: AnyArray, B: AnyArray) -> AnyArray:
        """Return the (..., row of A, row of B) covariances of (..., row, feature) points, in NumPy or JAX."""
        covariance = _compute_matern_covariance(A * self.relevance, B * self.relevance, self.matern_variance)
        covariance += compute_linear_covariance(A, B, self.linear_variance)
        return covariance

    def compute_prior_variances(self, points: np.ndarray) -> np.ndarray:
        """Return the diagonal of `self(points, points)`."""
        return self.matern_variance + self.linear_variance * (points**2).mean(-1) + 1

    def compute_noisy_covariance(
        self, points: np.ndarray, noise_variances: np.ndarray | float, relative_jitter: float = RELATIVE_JITTER
    ) -> np.ndarray:
        """Return the (row, row) covariance of observations at `points` with these `noise_variances`."""
        return _compute_noisy_covariance(self, points, noise_variances, relative_jitter)

    def compute_whitening(self, points: np.ndarray) -> np.ndarray:
        """Return the matrix that maps covariances with `points` to features with standard normal weights."""
        return _compute_whitening(self, points)

    def differentiate_product(self, points: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the (row, column, parameter) derivatives of `self(points, points) @ weights`.

        The parameters are the logarithms of the relevances, of `matern_variance` and of `linear_variance`.
        """
        matern_covariance, derivative_factor = compute_matern_terms(points * self.relevance, self.matern_variance)
        scaled_points = (points * self.relevance)[:, None]
        # Expanding the squared difference avoids a (row, row, feature) array.
        weighted_sums = [
            np.tensordot(derivative_factor, weights[..., None] * power, 1)
            for power in (1, scaled_points, scaled_points**2)
        ]
        relevance_derivatives = (
            5
            / 3
            * self.matern_variance
            * (2 * scaled_points * weighted_sums[1] - scaled_points**2 * weighted_sums[0] - weighted_sums[2])
        )
        linear_derivative = self.linear_variance / points.shape[1] * points @ (points.T @ weights)
        return np.dstack([relevance_derivatives, matern_covariance @ weights, linear_derivative])


@register_state("kernels.two_scale_kernel")
class TwoScaleKernel(NamedTuple):
    """A `MaternKernel` with two Matern terms, for a smooth trend and for local structure in other features.

    Attributes
    ----------
    relevances, matern_variances
        The (2, feature) inverse length scales and the (2,) variances of the terms.
    mixing
        A (feature, feature) matrix that multiplies the first term's scaled points, or None for the identity. With it,
        the trend can vary along any linear combination of the features.
    """

    relevances: np.ndarray
    matern_variances: np.ndarray
    linear_variance: float
    noise_variance: float
    mixing: np.ndarray | None = None

    def __call__(self, A: np.ndarray, B: np.ndarray) -> np.ndarray:
        """Return the (..., row of A, row of B) covariances of (..., row, feature) points."""
        covariance = compute_linear_covariance(A, B, self.linear_variance)
        for arguments in zip(self.scale_points(A), self.scale_points(B), self.matern_variances, strict=True):
            covariance += _compute_matern_covariance(*arguments)
        return np.asarray(covariance)

    def scale_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `points` in units of each term's length scales."""
        trend_points = points * self.relevances[0]
        return trend_points if self.mixing is None else trend_points @ self.mixing, points * self.relevances[1]

    @property
    def relevance(self) -> np.ndarray:
        """The (feature,) relevances of one Matern term with the same variance and the same mean squared slopes."""
        squared_relevances = self.relevances**2
        if self.mixing is not None:
            squared_relevances[0] *= (self.mixing**2).sum(1)
        return np.sqrt(self.matern_variances @ squared_relevances / self.matern_variances.sum())

    def compute_prior_variances(self, points: np.ndarray) -> np.ndarray:
        """Return the diagonal of `self(points, points)`."""
        return self.matern_variances.sum() + self.linear_variance * (points**2).mean(-1) + 1

    def compute_noisy_covariance(self, points: np.ndarray, noise_variances: np.ndarray | float) -> np.ndarray:
        """Return the (row, row) covariance of observations at `points` with these `noise_variances`."""
        return _compute_noisy_covariance(self, points, noise_variances, RELATIVE_JITTER)

    def compute_whitening(self, points: np.ndarray) -> np.ndarray:
        """Return the matrix that maps covariances with `points` to features with standard normal weights."""
        return _compute_whitening(self, points)


type Kernel = MaternKernel | TwoScaleKernel


def cast_kernel(kernel: Kernel, dtype: np.dtype) -> Kernel:
    """Return `kernel` with parameters of `dtype`, so that its covariances at points of `dtype` have that dtype too."""
    return jax.tree.map(lambda parameter: np.asarray(parameter, dtype), kernel)


def _compute_noisy_covariance(
    kernel: Kernel, points: np.ndarray, noise_variances: np.ndarray | float, relative_jitter: float
) -> np.ndarray:
    covariance = np.empty((len(points), len(points)))
    for rows in iterate_row_chunks(points, len(points)):
        covariance[rows, : rows.stop] = kernel(points[rows], points[: rows.stop])
        covariance[: rows.start, rows] = covariance[rows, : rows.start].T
    covariance.flat[:: len(points) + 1] += noise_variances + relative_jitter * covariance.diagonal()
    return covariance


def _compute_whitening(kernel: Kernel, points: np.ndarray) -> np.ndarray:
    return compute_inverse_cholesky(_compute_noisy_covariance(kernel, points, 0.0, _WHITENING_JITTER)).T


def compute_linear_covariance(A: AnyArray, B: AnyArray, linear_variance: AnyArray | float) -> AnyArray:
    """Return the covariances of a kernel's linear term and its constant."""
    return _append_columns(linear_variance / A.shape[-1] * A, 1.0) @ _append_columns(B, 1.0).mT


def _compute_matern_covariance(A: AnyArray, B: AnyArray, variance: AnyArray | float) -> AnyArray:
    """Return the covariances of a Matern term at points in units of its length scales."""
    distances = _compute_matern_distances(A, B)
    is_numpy_float32 = isinstance(distances, np.ndarray) and distances.dtype == np.float32
    if is_numpy_float32:
        np.minimum(distances, _MAX_FLOAT32_DISTANCE, out=np.asarray(distances))
    covariance = distances * (variance / 3)  # In place, since temporaries take most of NumPy's time.
    covariance += variance
    covariance *= distances
    covariance += variance
    xp = distances.__array_namespace__()
    covariance *= xp.exp(-distances) if is_numpy_float32 else xp.exp2(distances * -_LOG2_E)
    return covariance


def compute_matern_terms(scaled_points: np.ndarray, variance: AnyArray | float) -> tuple[np.ndarray, np.ndarray]:
    """Return the (row, row) covariance of a Matern term, and the factor of its derivatives.

    The derivative in one coordinate of the first point is `-5 / 3 * variance * factor * difference`.
    """
    distances = np.asarray(_compute_matern_distances(scaled_points, scaled_points))
    if distances.dtype == np.float32:
        np.minimum(distances, _MAX_FLOAT32_DISTANCE, out=distances)
    decay = distances * -_LOG2_E
    np.exp2(decay, out=decay)
    derivative_factor = distances * decay
    covariance = np.multiply(distances, derivative_factor, out=distances)
    derivative_factor += decay
    covariance *= 1 / 3
    covariance += derivative_factor
    covariance *= float(variance)
    return covariance, derivative_factor


def compute_squared_distances(A: AnyArray, B: AnyArray) -> AnyArray:
    """Return the (..., row of A, row of B) squared Euclidean distances, by one matrix product."""
    return _append_columns(-2 * A, (A**2).sum(-1), 1.0) @ _append_columns(B, 1.0, (B**2).sum(-1)).mT


def iterate_row_chunks(X: np.ndarray, column_count: int, min_row_count: int = 32) -> Iterator[slice]:
    """Yield slices of the rows of `X` whose covariances with `column_count` points stay in the processor's cache.

    Each slice scales the points again, which is negligible only if its rows outnumber the features.
    """
    chunk_size = max(_CHUNK_ELEMENT_COUNT // max(column_count, 1), max(min_row_count, min(2 * X.shape[-1], 256)))
    return (slice(start, start + chunk_size) for start in range(0, len(X), chunk_size))


def _compute_matern_distances(A: AnyArray, B: AnyArray) -> AnyArray:
    """Return the distances times `sqrt(5)`. Their lower bound keeps JAX's gradient finite at equal points."""
    squared_distances = compute_squared_distances(5**0.5 * A, 5**0.5 * B)
    if isinstance(squared_distances, np.ndarray):
        return np.sqrt(np.abs(squared_distances, out=squared_distances), out=squared_distances)
    return jnp.sqrt(jnp.maximum(squared_distances, 1e-30))


def _append_columns(points: AnyArray, *columns: AnyArray | float) -> AnyArray:
    if isinstance(points, np.ndarray) and not any(isinstance(column, jax.Array) for column in columns):
        result = np.empty((*points.shape[:-1], points.shape[-1] + len(columns)), np.result_type(points, 1.0))
        result[..., : points.shape[-1]] = points
        for index, column in enumerate(columns, points.shape[-1]):
            result[..., index] = column
        return result
    return jnp.concatenate(
        [points, *(jnp.broadcast_to(column, points.shape[:-1])[..., None] for column in columns)], -1
    )
