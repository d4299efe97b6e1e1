"""A Gaussian process conditioned on normal observations at fixed hyperparameters, in NumPy.

Each `condition_` function also predicts every training row with its block left out. FITC is the fully independent
training conditional (Snelson & Ghahramani, 2006): the variance that the inducing points omit counts as noise.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from copula_ppl._numerics.linear_algebra import compute_inverse_cholesky, invert_with_log_determinant
from copula_ppl.marginals.kernels._kernel import (
    AnyArray,
    Kernel,
    MaternKernel,
    cast_kernel,
    compute_squared_distances,
    iterate_row_chunks,
)
from copula_ppl.storage import register_state

_MIN_PRODUCT_ROWS = 256
"""Chunks that are multiplied by a large matrix have this many rows, which keeps the product efficient."""

_MIN_FLOAT32_ROWS = 10_000
_ROUNDING_SAMPLE_ROWS = 64
_MAX_MEAN_ROUNDING_ERROR = 0.01
_MAX_VARIANCE_ROUNDING_ERROR = 0.05
"""From `_MIN_FLOAT32_ROWS` rows, FITC evaluates its basis in float32 if the rounding errors on a sample are below these
fractions of the noise's standard deviation (for the mean) and of its variance (for the omitted variance)."""

_MAX_INDUCING_CANDIDATES = 4000
_NEIGHBOUR_COUNT = 16
"""The rows that a local variance is conditioned on. Its cost is cubic in them."""


class LatentMoments(NamedTuple):
    """The mean and the variance of the latent function, without the noise."""

    mean: np.ndarray
    variance: np.ndarray


@register_state("gaussian_process.task_posterior")
class TaskPosterior(NamedTuple):
    """For `k = kernel(x, points)`, the mean is `k @ weights`, and the variance falls by `|precision_factor @ k|^2`."""

    kernel: MaternKernel
    points: np.ndarray
    weights: np.ndarray
    precision_factor: np.ndarray

    def __call__(self, X: np.ndarray) -> LatentMoments:
        mean = np.empty(len(X))
        variance = self.kernel.compute_prior_variances(X)
        for row_slice in iterate_row_chunks(X, len(self.points), _MIN_PRODUCT_ROWS):
            cross_covariance = self.kernel(X[row_slice], self.points)
            mean[row_slice] = cross_covariance @ self.weights
            variance[row_slice] -= ((cross_covariance @ self.precision_factor.T) ** 2).sum(1)
        return LatentMoments(mean, np.maximum(variance, 0))


@register_state("gaussian_process.independent_posteriors")
class IndependentPosteriors(NamedTuple):
    """A separate posterior for each task."""

    tasks: tuple[TaskPosterior, ...]

    def __call__(self, X: np.ndarray) -> LatentMoments:
        return LatentMoments(*np.stack([posterior(X) for posterior in self.tasks], -1))


@register_state("gaussian_process.kronecker_posterior")
class KroneckerPosterior(NamedTuple):
    """The process with covariance `kernel(x, x') * task_covariance[t, t']`, given complete rows with constant noise.

    The data's precision is `V @ diag(eigen_precisions) @ V.T`, for `V = kron(row_vectors, task_vectors)`.
    """

    kernel: MaternKernel
    task_covariance: np.ndarray
    points: np.ndarray
    row_vectors: np.ndarray
    task_vectors: np.ndarray
    eigen_precisions: np.ndarray
    weights: np.ndarray

    def apply_precision(self, Z: np.ndarray) -> np.ndarray:
        """Return the data's precision times the (..., row, task) values `Z`."""
        rotated_values = self.row_vectors.T @ Z @ self.task_vectors
        return self.row_vectors @ (self.eigen_precisions * rotated_values) @ self.task_vectors.T

    def __call__(self, X: np.ndarray) -> LatentMoments:
        mean = np.empty((len(X), len(self.task_covariance)))
        variance = np.outer(self.kernel.compute_prior_variances(X), self.task_covariance.diagonal())
        squared_loadings = (self.task_vectors.T @ self.task_covariance) ** 2
        for row_slice in iterate_row_chunks(X, len(self.points), _MIN_PRODUCT_ROWS):
            cross_covariance = self.kernel(X[row_slice], self.points)
            mean[row_slice] = cross_covariance @ self.weights @ self.task_covariance
            variance[row_slice] -= (cross_covariance @ self.row_vectors) ** 2 @ self.eigen_precisions @ squared_loadings
        return LatentMoments(mean, np.maximum(variance, 0))


@register_state("gaussian_process.dense_multi_task_posterior")
class DenseMultiTaskPosterior(NamedTuple):
    """The process of `KroneckerPosterior`, given the entries at `row_indices` and `task_indices`, with any noise."""

    kernel: MaternKernel
    task_covariance: np.ndarray
    points: np.ndarray
    row_indices: np.ndarray
    task_indices: np.ndarray
    precision_factor: np.ndarray
    weights: np.ndarray

    def apply_precision(self, Z: np.ndarray) -> np.ndarray:
        """Return the data's precision times the (..., row, task) values `Z`, with zeros at the missing entries."""
        entries = ..., self.row_indices, self.task_indices
        product = np.zeros_like(Z)
        product[entries] = Z[entries] @ self.precision_factor.T @ self.precision_factor
        return product

    def __call__(self, X: np.ndarray) -> LatentMoments:
        mean = np.empty((len(X), len(self.task_covariance)))
        variance = np.outer(self.kernel.compute_prior_variances(X), self.task_covariance.diagonal())
        for row_slice in iterate_row_chunks(X, len(self.points), _MIN_PRODUCT_ROWS):
            cross_covariance = self.kernel(X[row_slice], self.points)[:, self.row_indices]
            for task, task_factors in enumerate(self.task_covariance[:, self.task_indices]):
                mean[row_slice, task] = cross_covariance @ (task_factors * self.weights)
                variance[row_slice, task] -= ((cross_covariance * task_factors @ self.precision_factor.T) ** 2).sum(1)
        return LatentMoments(mean, np.maximum(variance, 0))


type MultiTaskPosterior = IndependentPosteriors | KroneckerPosterior | DenseMultiTaskPosterior


class _BlockSolution(NamedTuple):
    """A solved covariance. `block_precisions` holds each held-out block's indices and its block of the precision."""

    precision_factor: np.ndarray
    weights: np.ndarray
    held_out_means: np.ndarray
    block_precisions: list[tuple[np.ndarray, np.ndarray]]

    def compute_held_out_moments(self, noise_variances: np.ndarray) -> LatentMoments:
        variances = np.empty(len(self.weights))
        for indices, block_precision in self.block_precisions:
            variances[indices] = np.linalg.inv(block_precision).diagonal()
        return LatentMoments(self.held_out_means, np.maximum(variances - noise_variances, 0))


def compute_exact_posterior(
    kernel: MaternKernel,
    points: np.ndarray,
    z: np.ndarray,
    noise_variances: np.ndarray,
    block_indices: Iterable[np.ndarray],
) -> tuple[TaskPosterior, LatentMoments]:
    """Return the posterior given `z`, and the held-out moments of the rows of each of `block_indices`.

    `noise_variances` must include any jitter.
    """
    covariance = kernel.compute_noisy_covariance(points, noise_variances, relative_jitter=0.0)
    solution = solve_with_held_out_blocks(covariance, z, block_indices)
    posterior = TaskPosterior(kernel, points, solution.weights, solution.precision_factor)
    return posterior, solution.compute_held_out_moments(noise_variances)


def condition_fitc(
    kernel: MaternKernel, points: np.ndarray, z: np.ndarray, noise_variances: np.ndarray, inducing_points: np.ndarray
) -> tuple[TaskPosterior, LatentMoments]:
    """Return the FITC posterior given `z`, and its leave-one-out moments, at a cost that is linear in the rows."""
    whitening = kernel.compute_whitening(inducing_points)
    gram, projection, omitted_variances = compute_fitc_statistics(
        kernel, inducing_points, whitening, points, z[:, None], noise_variances
    )
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    eigenvalues = np.maximum(eigenvalues, 0)
    axes = whitening @ eigenvectors
    weights = axes @ (projection[:, 0] @ eigenvectors / (1 + eigenvalues))
    posterior = TaskPosterior(kernel, inducing_points, weights, (axes * np.sqrt(eigenvalues / (1 + eigenvalues))).T)

    mean, variance = posterior(points)
    total_noise = noise_variances + omitted_variances
    one_minus_leverage = np.clip(1 - (variance - omitted_variances) / total_noise, 1e-9, 1)
    held_out_variance = total_noise / one_minus_leverage - noise_variances
    return posterior, LatentMoments(z - (z - mean) / one_minus_leverage, held_out_variance)


def condition_kronecker(
    kernel: MaternKernel, task_covariance: np.ndarray, points: np.ndarray, Z: np.ndarray, noise_variances: np.ndarray
) -> tuple[KroneckerPosterior, LatentMoments]:
    """Return the posterior given complete `Z` and (task,) `noise_variances`, and its leave-one-row-out moments."""
    noise_scales = np.sqrt(noise_variances)
    _, row_vectors, _, task_vectors, precisions = decompose_kronecker(
        kernel(points, points), task_covariance, noise_scales
    )
    posterior = KroneckerPosterior(
        kernel, task_covariance, points, row_vectors, task_vectors / noise_scales[:, None], precisions, Z
    )
    weights = posterior.apply_precision(Z)
    # On these axes, the tasks of a held-out row are independent.
    task_axes = task_vectors * noise_scales[:, None]
    axis_variances = 1 / (row_vectors**2 @ precisions)
    mean = Z - (weights @ task_axes * axis_variances) @ task_axes.T
    variance = np.maximum(axis_variances @ task_axes.T**2 - noise_variances, 0)
    return posterior._replace(weights=weights), LatentMoments(mean, variance)


def decompose_kronecker(
    row_covariance: AnyArray, task_covariance: AnyArray, noise_scales: AnyArray
) -> tuple[AnyArray, AnyArray, AnyArray, AnyArray, AnyArray]:
    """Diagonalise a Kronecker covariance plus noise, in units of the (task,) `noise_scales`, in NumPy or JAX.

    Return the eigenvalues and eigenvectors for the rows, those for the tasks, and the (row, task) eigenvalues of the
    precision.
    """
    xp = row_covariance.__array_namespace__()
    row_eigenvalues, row_vectors = xp.linalg.eigh(row_covariance)
    task_eigenvalues, task_vectors = xp.linalg.eigh(task_covariance / noise_scales / noise_scales[:, None])
    row_eigenvalues = xp.maximum(row_eigenvalues, 0)
    return (
        row_eigenvalues,
        row_vectors,
        task_eigenvalues,
        task_vectors,
        1 / (1 + xp.outer(row_eigenvalues, task_eigenvalues)),
    )


def condition_dense_multi_task(
    kernel: MaternKernel, task_covariance: np.ndarray, points: np.ndarray, Z: np.ndarray, noise_variances: np.ndarray
) -> tuple[DenseMultiTaskPosterior, LatentMoments]:
    """Return the results of `condition_kronecker` for `Z` with NaN for missing values, and (row, task) noise."""
    entries = np.nonzero(~np.isnan(Z))
    row_indices, task_indices = entries
    covariance = (
        kernel(points, points)[np.ix_(row_indices, row_indices)] * task_covariance[np.ix_(task_indices, task_indices)]
    )
    covariance.flat[:: len(covariance) + 1] += noise_variances[entries]
    block_indices = np.split(np.arange(len(row_indices)), np.flatnonzero(np.diff(row_indices)) + 1)
    solution = solve_with_held_out_blocks(covariance, Z[entries], block_indices)
    posterior = DenseMultiTaskPosterior(
        kernel, task_covariance, points, row_indices, task_indices, solution.precision_factor, solution.weights
    )
    moments = posterior(points)
    moments.mean[entries], moments.variance[entries] = solution.compute_held_out_moments(noise_variances[entries])
    return posterior, moments


def solve_with_held_out_blocks(
    covariance: np.ndarray, z: np.ndarray, block_indices: Iterable[np.ndarray]
) -> _BlockSolution:
    """Solve `covariance @ weights = z`, and predict each block of `z` from the others. `covariance` is overwritten."""
    precision_factor = compute_inverse_cholesky(covariance)
    transposed_factor = precision_factor.T
    weights = transposed_factor @ (precision_factor @ z)
    held_out_means = z.copy()
    block_precisions = []
    for indices in block_indices:
        # Only the precision's diagonal blocks are needed, and its factor is triangular.
        block_factor = transposed_factor[indices, indices.min() :]
        block_precision = block_factor @ block_factor.T
        held_out_means[indices] -= np.linalg.solve(block_precision, weights[indices])
        block_precisions.append((indices, block_precision))
    return _BlockSolution(precision_factor, weights, held_out_means, block_precisions)


def choose_fitc_dtype(
    kernel: Kernel, inducing_points: np.ndarray, whitening: np.ndarray, X: np.ndarray, noise_variance: float
) -> np.dtype:
    """Return float32 if `X` is large and rounding errors are negligible against `noise_variance`, or else float64."""
    if len(X) < _MIN_FLOAT32_ROWS:
        return np.dtype(float)
    sample = np.vstack([X[:: len(X) // _ROUNDING_SAMPLE_ROWS], X[np.einsum("ij,ij->i", X, X).argmax()]])
    exact_basis, rounded_basis = (
        _compute_cross_covariance(kernel, sample.astype(dtype), inducing_points) @ whitening.astype(dtype)
        for dtype in (np.float64, np.float32)
    )
    # The whitened weights have unit prior variance, so the norm of a row's error is the scale of its mean's error.
    mean_error = np.linalg.norm(rounded_basis - exact_basis, axis=1).max() / noise_variance**0.5
    variance_error = np.abs((rounded_basis**2 - exact_basis**2).sum(1)).max() / noise_variance
    is_accurate = mean_error < _MAX_MEAN_ROUNDING_ERROR and variance_error < _MAX_VARIANCE_ROUNDING_ERROR
    return np.dtype(np.float32 if is_accurate else float)


def compute_fitc_statistics(
    kernel: Kernel,
    inducing_points: np.ndarray,
    whitening: np.ndarray,
    X: np.ndarray,
    Y: np.ndarray,
    noise_variances: np.ndarray,
    weights: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sufficient statistics of the (row, column) `Y` for the whitened weights at `inducing_points`.

    They are the weighted Gram matrix, the weighted projection, and the (row,) variances that the inducing points omit.
    With the (point, column) `weights` of a mean, the projection is that of the residuals from it. The basis
    has the dtype of `X`. The sums are always float64, since a rounded Gram matrix might not be positive semidefinite.
    """
    inverse_factor = whitening.astype(X.dtype, copy=False).T
    multiply_triangular = blas.get_blas_funcs("trmm", dtype=X.dtype)
    weights = None if weights is None else weights.astype(X.dtype, copy=False)
    gram = np.zeros_like(whitening)
    projection = np.zeros((len(whitening), Y.shape[1]))
    omitted_variances = kernel.compute_prior_variances(X)
    for rows in iterate_row_chunks(X, len(inducing_points), 2 * _MIN_PRODUCT_ROWS):
        cross_covariance = _compute_cross_covariance(kernel, X[rows], inducing_points)
        residuals = Y[rows] if weights is None else Y[rows] - cross_covariance @ weights
        basis = multiply_triangular(1.0, inverse_factor, cross_covariance.T, lower=True, overwrite_b=True).T
        omitted_variances[rows] = np.maximum(omitted_variances[rows] - np.einsum("ij,ij->i", basis, basis), 0)
        inverse_scales = (noise_variances[rows] + omitted_variances[rows])[:, None] ** -0.5
        basis = basis.astype(float, copy=False)
        basis *= inverse_scales
        gram += basis.T @ basis
        projection += basis.T @ (inverse_scales * residuals)
    return gram, projection, omitted_variances


def _compute_cross_covariance(kernel: Kernel, X: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return `kernel(X, points)` in the dtype of `X`, evaluated in chunks that stay in the processor's cache."""
    kernel = cast_kernel(kernel, X.dtype)
    points = points.astype(X.dtype, copy=False)
    covariance = np.empty((len(X), len(points)), X.dtype)
    for rows in iterate_row_chunks(X, len(points) * X.itemsize // 8):
        covariance[rows] = kernel(X[rows], points)
    return covariance


def select_inducing_points(
    kernel: MaternKernel, points: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return at most `count` distinct points, each drawn in proportion to its distance from the earlier ones."""
    candidates = np.unique(points[rng.permutation(len(points))[: max(_MAX_INDUCING_CANDIDATES, 2 * count)]], axis=0)
    if len(candidates) <= count:
        return candidates
    scaled_candidates = candidates * kernel.relevance
    min_distances = np.full(len(candidates), 1e30)
    selected_indices = []
    for _ in range(count):
        index = rng.choice(len(candidates), p=min_distances / min_distances.sum())
        selected_indices.append(index)
        distances = np.abs(compute_squared_distances(scaled_candidates, scaled_candidates[[index]])[:, 0]) ** 0.5
        min_distances = np.minimum(min_distances, distances + 1e-12)
        min_distances[index] = 0
    return candidates[selected_indices]


def invert_covariance(kernel: Kernel, points: np.ndarray) -> np.ndarray:
    """Return the precision of observations at `points` with the kernel's noise variance."""
    return invert_with_log_determinant(kernel.compute_noisy_covariance(points, kernel.noise_variance))[0]


def compute_predictive_variance(
    kernel: Kernel,
    points: np.ndarray,
    X: np.ndarray,
    folds: tuple[np.ndarray, np.ndarray] | None = None,
    precision: np.ndarray | None = None,
) -> np.ndarray:
    """Return the variance of an observation at each row of `X`, given observations at all of a few `points`.

    `folds` holds the folds of `points` and of `X`; a row then ignores the points of its fold. `precision` is the
    result of `invert_covariance`, if the caller has it.
    """
    precision = invert_covariance(kernel, points) if precision is None else precision
    variances = kernel.compute_prior_variances(X) + kernel.noise_variance
    for row_slice in iterate_row_chunks(X, len(points), 2 * _MIN_PRODUCT_ROWS):
        cross_covariance = _compute_cross_covariance(kernel, X[row_slice], points)
        coefficients = cross_covariance @ precision
        variances[row_slice] -= (cross_covariance * coefficients).sum(1)
        if folds is None:
            continue
        point_folds, row_folds = folds
        for fold in np.unique(row_folds[row_slice]):
            # Add back the variance that the fold's points explained.
            point_mask = point_folds == fold
            row_mask = row_folds[row_slice] == fold
            fold_coefficients = coefficients[row_mask][:, point_mask]
            variances[row_slice][row_mask] += (
                fold_coefficients * np.linalg.solve(precision[point_mask][:, point_mask], fold_coefficients.T).T
            ).sum(1)
    return np.maximum(variances, kernel.noise_variance)


def compute_local_variance(
    kernel: Kernel, points: np.ndarray, X: np.ndarray, folds: tuple[np.ndarray, np.ndarray] | None = None
) -> np.ndarray:
    """Return the result of `compute_predictive_variance`, but given only each row's nearest `points`."""
    neighbour_count = min(_NEIGHBOUR_COUNT, len(points) // 2)
    variances = []
    scaled_points = points * kernel.relevance
    for row_slice in iterate_row_chunks(X, len(points), _MIN_PRODUCT_ROWS // 2):
        distances = compute_squared_distances(X[row_slice] * kernel.relevance, scaled_points)
        if folds is not None:
            point_folds, row_folds = folds
            np.putmask(distances, row_folds[row_slice, None] == point_folds, np.inf)
        neighbours = points[np.argpartition(distances, neighbour_count - 1)[:, :neighbour_count]]
        local_points = np.concatenate([neighbours, X[row_slice, None]], 1)
        covariance = kernel(local_points, local_points)
        covariance += np.eye(neighbour_count + 1) * (kernel.noise_variance + 1e-9 * covariance)
        variances.append(np.linalg.cholesky(covariance)[:, -1, -1] ** 2)
    return np.concatenate(variances)
