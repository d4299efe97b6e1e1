"""A linear map that gives posterior draws the sandwich covariance of a likelihood whose terms are dependent.

A product of dependent terms is a composite likelihood. In coordinates where its posterior is standard normal, the
estimate's error has the covariance `I + C`, where `C` sums the covariances between the gradients of different terms.
`C` is estimated as a correlation and scaled by the likelihood's information, so the result is positive definite, and
a parameter on which only independent terms depend keeps its variance.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

_MIN_GRADIENT_VARIANCE = 0.1
"""The floor of the gradients' whitened variance. Below it the prior dominates, or too few rows inform a correlation."""

_MAX_INFORMATION_FRACTION = 1 - 1e-4
"""The limit of the likelihood's fraction of the posterior precision, which keeps the map invertible."""


class GradientBlock(NamedTuple):
    """The statistics of some whitened parameters. No term of the likelihood depends on two blocks.

    Attributes
    ----------
    gradients
        The (cluster, width) sums of dependent terms' gradients. Different clusters are independent.
    independent_covariance
        The (width, width) sum of the outer products of the single terms' gradients.
    information
        The (width, width) fraction of the posterior precision that comes from the likelihood.
    """

    gradients: np.ndarray
    independent_covariance: np.ndarray
    information: np.ndarray

    def scale_row_count(self, factor: float) -> GradientBlock:
        """Return the statistics of `factor` times as many rows, of which these are a sample."""
        return GradientBlock(factor**0.5 * self.gradients, factor * self.independent_covariance, self.information)


def apply_sandwich(noise: np.ndarray, blocks: Sequence[GradientBlock]) -> np.ndarray:
    """Map standard normal (draw, size) `noise`, whose columns are those of `blocks`, to the sandwich covariance.

    That covariance is `N + B'B`, for the block-diagonal part `N` of the prior and the rescaled gradients `B`. The
    map is its factor `N^(1/2) (I + V'V)^(1/2)` with `V = B N^(-1/2)`, which is the identity for independent terms.
    """
    prior_square_roots, gradients = zip(*map(_rescale_block, blocks), strict=True)
    V = np.hstack(gradients)
    if len(V) < V.shape[1]:
        eigenvalues, eigenvectors = np.linalg.eigh(V @ V.T)
        basis = V.T @ eigenvectors
        noise = noise + (noise @ basis / (1 + np.sqrt(1 + np.maximum(eigenvalues, 0)))) @ basis.T
    else:
        noise = noise @ _compute_power(np.eye(V.shape[1]) + V.T @ V, 0.5, 1.0)
    noise_blocks = np.split(noise, np.cumsum([len(square_root) for square_root in prior_square_roots])[:-1], 1)
    return np.hstack(
        [noise_block @ square_root for noise_block, square_root in zip(noise_blocks, prior_square_roots, strict=True)]
    )


def _rescale_block(block: GradientBlock) -> tuple[np.ndarray, np.ndarray]:
    """Return the block's `N^(1/2)` and its columns of `V`."""
    covariance = block.independent_covariance
    information_square_root = _compute_power(block.information, 0.5, 0.0, _MAX_INFORMATION_FRACTION)
    rescaling_matrix = _compute_power(covariance, -0.5, _MIN_GRADIENT_VARIANCE) @ information_square_root
    prior_covariance = np.eye(len(covariance)) - rescaling_matrix.T @ covariance @ rescaling_matrix
    prior_square_root = _compute_power(prior_covariance, 0.5, 1 - _MAX_INFORMATION_FRACTION)
    return prior_square_root, block.gradients @ (rescaling_matrix @ np.linalg.inv(prior_square_root))


def _compute_power(matrix: np.ndarray, exponent: float, minimum: float, maximum: float = np.inf) -> np.ndarray:
    """Return a power of the symmetric part of `matrix`, after clipping its eigenvalues."""
    eigenvalues, eigenvectors = np.linalg.eigh((matrix + matrix.T) / 2)
    return eigenvectors * np.clip(eigenvalues, minimum, maximum) ** exponent @ eigenvectors.T


def gaussianize_columns(points: np.ndarray) -> np.ndarray:
    """Return normal deviations with the ranks and the standard deviation of each column of (draw, size) `points`."""
    quantiles = ndtri((np.arange(len(points)) + 0.5) / len(points))
    return (quantiles / quantiles.std())[_rank_columns(points)] * points.std(0)


def restore_columns(deviations: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Invert `gaussianize_columns`: return the values of `points` with the ranks and the scale of `deviations`."""
    reordered_points = np.take_along_axis(np.sort(points, 0), _rank_columns(deviations), 0)
    median = np.median(points, 0)
    return median + (reordered_points - median) * deviations.std(0) / np.maximum(points.std(0), 1e-300)


def _rank_columns(values: np.ndarray) -> np.ndarray:
    return values.argsort(0, kind="stable").argsort(0)
