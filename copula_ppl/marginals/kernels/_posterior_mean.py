"""Posterior means of several columns under one kernel, with each block of rows held out, at several noise levels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from copula_ppl._numerics.ridge import iterate_fold_rows
from copula_ppl._runtime.executor import get_executor
from copula_ppl.marginals.kernels._conditioning import (
    choose_fitc_dtype,
    compute_fitc_statistics,
    solve_with_held_out_blocks,
)
from copula_ppl.marginals.kernels._kernel import Kernel, cast_kernel, iterate_row_chunks
from copula_ppl.storage import register_state

_MAX_FITC_FOLDS = 7
"""Each fold costs a factorisation and a stored Gram matrix, so further blocks share these folds."""

_MAX_CHOLESKY_FACTORS = 3
"""For more noise factors, one eigendecomposition is cheaper than a Cholesky factorisation for each."""


@register_state("stacking.process")
class PosteriorMean(NamedTuple):
    """The posterior mean `kernel(x, points) @ weights`, without the (row, row) factor that a variance needs.

    `weights` is (point,) or (point, column), and the (column,) `noise_factors` multiply the columns' noise variances.
    `add_rows` needs the `noise_variances` of the points if they are the training rows, and the `precision` of the
    whitened weights, at a noise factor of 1, if they are inducing points.
    """

    kernel: Kernel
    points: np.ndarray
    weights: np.ndarray
    noise_variances: np.ndarray | None = None
    precision: np.ndarray | None = None
    noise_factors: np.ndarray | float = 1.0

    def __call__(self, X: np.ndarray) -> np.ndarray:
        chunks = iterate_row_chunks(X, len(self.points) * X.itemsize // 8)
        return np.concatenate([self.kernel(X[row_slice], self.points) @ self.weights for row_slice in chunks])

    def add_rows(self, X: np.ndarray, Y: np.ndarray, noise_variances: np.ndarray) -> PosteriorMean:
        """Return the mean conditioned on these rows too. Only their residuals change the weights."""
        weights = self.weights.reshape(len(self.points), -1)
        Y = Y.reshape(len(X), -1)
        factors = np.broadcast_to(self.noise_factors, Y.shape[1])
        if self.noise_variances is not None:
            residuals = np.vstack([np.zeros_like(weights), Y - self._replace(weights=weights)(X)])
            weights = np.vstack([weights, np.zeros_like(Y)])
            mean = self._replace(
                points=np.vstack([self.points, X]), noise_variances=np.r_[self.noise_variances, noise_variances]
            )
            assert mean.noise_variances is not None
            for factor in np.unique(factors):
                covariance = self.kernel.compute_noisy_covariance(mean.points, factor * mean.noise_variances)
                weights[:, factors == factor] += _solve_positive_definite(covariance, residuals[:, factors == factor])
        else:
            whitening = self.kernel.compute_whitening(self.points)
            dtype = choose_fitc_dtype(self.kernel, self.points, whitening, X, noise_variances.min(initial=np.inf))
            X = X.astype(dtype, copy=False)
            gram, projection = get_executor().sum_rows(
                lambda rows: compute_fitc_statistics(
                    self.kernel, self.points, whitening, X[rows], Y[rows], noise_variances[rows], weights
                )[:2],
                len(Y),
                "A process",
            )
            mean = self._replace(precision=self.precision + gram)
            weights = weights.copy()
            for factor in np.unique(factors):
                precision = mean.precision + (factor - 1) * np.eye(len(gram))
                weights[:, factors == factor] += whitening @ _solve_positive_definite(
                    precision, projection[:, factors == factor]
                )
        return mean._replace(weights=weights.reshape(-1, *self.weights.shape[1:]))


def condition_mean(
    kernel: Kernel,
    X: np.ndarray,
    Y: np.ndarray,
    noise_variances: np.ndarray,
    folds: np.ndarray,
    inducing_points: np.ndarray | None,
    noise_factors: Sequence[float] = (1.0,),
) -> tuple[list[PosteriorMean], np.ndarray]:
    """Return the posterior mean of the (row, column) `Y` for each of `noise_factors`, by FITC on any `inducing_points`.

    Also return the (factor, row, column) means of the rows given the other `folds`.
    """
    if inducing_points is None:
        mean = PosteriorMean(kernel, X, np.zeros(0), np.array(noise_variances))
        weights, held_out_means = _solve_exactly(kernel, X, Y, noise_variances, folds, noise_factors)
    else:
        mean = PosteriorMean(kernel, inducing_points, np.zeros(0))
        weights, held_out_means, precision = _solve_fitc(mean, X, Y, noise_variances, folds, noise_factors)
        mean = mean._replace(precision=precision)
    return [
        mean._replace(weights=factor_weights, noise_factors=factor)
        for factor_weights, factor in zip(weights, noise_factors, strict=True)
    ], held_out_means


def _solve_exactly(
    kernel: Kernel,
    X: np.ndarray,
    Y: np.ndarray,
    noise_variances: np.ndarray,
    folds: np.ndarray,
    noise_factors: Sequence[float],
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (factor, row, column) weights and held-out means."""
    fold_indices = list(iterate_fold_rows(folds))
    if len(noise_factors) <= _MAX_CHOLESKY_FACTORS:
        solutions = (
            solve_with_held_out_blocks(kernel.compute_noisy_covariance(X, factor * noise_variances), Y, fold_indices)
            for factor in noise_factors
        )
        weights, held_out_means = np.stack([(solution.weights, solution.held_out_means) for solution in solutions], 1)
        return weights, held_out_means

    inverse_scales = noise_variances[:, None] ** -0.5
    eigenvalues, vectors = np.linalg.eigh(kernel.compute_noisy_covariance(X, 0.0) * inverse_scales * inverse_scales.T)
    vectors *= inverse_scales
    precisions = 1 / (np.maximum(eigenvalues, 0) + np.array(noise_factors)[:, None])
    weights = vectors @ (precisions[..., None] * (vectors.T @ Y))
    held_out_means = np.empty_like(weights)
    for indices in fold_indices:
        block_precisions = (vectors[indices] * precisions[:, None]) @ vectors[indices].T
        held_out_means[:, indices] = Y[indices] - np.linalg.solve(block_precisions, weights[:, indices])
    return weights, held_out_means


def _solve_fitc(
    prior: PosteriorMean,
    X: np.ndarray,
    Y: np.ndarray,
    noise_variances: np.ndarray,
    folds: np.ndarray,
    noise_factors: Sequence[float],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (factor, point, column) weights at `prior.points`, the held-out means, and the weights' precision."""
    kernel, points = prior.kernel, prior.points
    whitening = kernel.compute_whitening(points)
    X = X.astype(choose_fitc_dtype(kernel, points, whitening, X, noise_variances.min()), copy=False)
    identity = np.eye(len(points))
    fold_indices = list(iterate_fold_rows(np.unique(folds, return_inverse=True)[1] % _MAX_FITC_FOLDS))

    def compute_fold_statistics(shard: slice) -> list[np.ndarray]:
        shard_indices = (indices[(shard.start <= indices) & (indices < shard.stop)] for indices in fold_indices)
        statistics = [
            compute_fitc_statistics(kernel, points, whitening, X[indices], Y[indices], noise_variances[indices])[:2]
            for indices in shard_indices
        ]
        return list(map(np.array, zip(*statistics, strict=True)))

    def solve_weights(gram: np.ndarray, projection: np.ndarray) -> np.ndarray:
        return whitening @ [_solve_positive_definite(gram + factor * identity, projection) for factor in noise_factors]

    fold_grams, fold_projections = get_executor().sum_rows(compute_fold_statistics, len(Y), "A process")
    gram = fold_grams.sum(0)
    projection = fold_projections.sum(0)

    def predict_fold(fold: int) -> np.ndarray:
        weights = np.hstack(list(solve_weights(gram - fold_grams[fold], projection - fold_projections[fold])))
        mean = PosteriorMean(cast_kernel(kernel, X.dtype), points.astype(X.dtype), weights.astype(X.dtype, copy=False))
        return mean(X[fold_indices[fold]])

    held_out_means = np.empty((len(noise_factors), *Y.shape))
    fold_means = get_executor().map_tasks(predict_fold, range(len(fold_indices)), "the folds of a process")
    for indices, means in zip(fold_indices, fold_means, strict=True):
        held_out_means[:, indices] = means.reshape(len(indices), len(noise_factors), -1).swapaxes(0, 1)
    return solve_weights(gram, projection), held_out_means, gram + identity


def _solve_positive_definite(matrix: np.ndarray, right_side: np.ndarray) -> np.ndarray:
    """Return `inv(matrix) @ right_side`. `matrix` is overwritten."""
    _, solution, error_code = lapack.dposv(matrix.T, right_side, lower=True, overwrite_a=True)
    if error_code:
        raise np.linalg.LinAlgError("The covariance of a Gaussian process is not positive definite.")
    return solution
