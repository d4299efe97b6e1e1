"""Draws of the error of a fitted mean, each of which is one function of the features.

A draw is a prior function of random Fourier features, updated at inducing points (Wilson et al., 2020). Its weights are
stored, so that it is the same function at every row and in every call.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import cho_factor, cho_solve

from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl._numerics.linear_algebra import scale_to_unit_diagonal
from copula_ppl._runtime.executor import get_executor
from copula_ppl.marginals.kernels._conditioning import select_inducing_points
from copula_ppl.marginals.kernels._debiasing import DEBIASING_PRIOR_SCALE
from copula_ppl.marginals.kernels._kernel import AnyArray, MaternKernel
from copula_ppl.storage import register_state

FUNCTION_DRAW_COUNT = 100

_FREQUENCY_COUNT = 96
_MATERN_DEGREES_OF_FREEDOM = 5
"""The spectral density of the Matern 5/2 kernel is a multivariate Student-t."""

_CENTRE_COUNT_MULTIPLE = 128
"""The inducing points are padded to a multiple of this, so that similar fits share their compiled programs."""

_MAX_CONDITIONING_ROWS = 2048
"""A larger task is represented by this many rows, with proportionally less noise."""

_MIN_SLOPE_PRIOR_VARIANCE = 9.0
_MAX_SLOPE_NOISE_FRACTION = 0.25
"""A slope's prior variance is at least this multiple of its sampling variance, since a kernel that switched a weak
feature off would be certain that it has no effect. All slopes together add at most this fraction of the noise."""

_MIN_NOISE_FRACTION = 0.01
"""At least this fraction of the predictive variance remains noise, so that each draw has a density."""

_MAX_ABS_RESIDUAL = 5.0
"""In standard deviations. Residuals are clipped to it, so that one outlier does not set a correlation."""


class ErrorDraws(NamedTuple):
    """The (row, task) values of one draw, and the variance over all draws."""

    values: Array
    variances: Array


@register_state("kernels.function_draws")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FunctionDraws:
    """`FUNCTION_DRAW_COUNT` functions for each task, whose mean is zero. A pytree.

    Attributes
    ----------
    kernels
        Each field has a leading task axis.
    frequencies
        The (feature, frequency) angular frequencies at unit length scales.
    centres
        The (task or 1, centre, feature) inducing points.
    weights
        The (task, function, draw) weights of the Fourier, linear, constant, debiasing and kernel functions.
    task_factor
        A (task, task) square root of the correlation of the tasks' residuals.
    shared_normals
        (task, draw) standard normals with that correlation, for an error that is the same at all rows.
    """

    kernels: MaternKernel
    frequencies: AnyArray
    centres: AnyArray
    weights: AnyArray
    task_factor: AnyArray
    shared_normals: AnyArray

    def correlate_shared_normals(self, correlation: np.ndarray, rng: np.random.Generator) -> FunctionDraws:
        """Return it with `shared_normals` that have the (task, task) `correlation` instead."""
        return replace(self, shared_normals=_sample_coupled_normals(1, np.linalg.cholesky(correlation), rng)[:, 0])

    def get_shared_normals(self, draw_index: Array) -> Array:
        """Return one draw's (task,) entries of `shared_normals`."""
        return jnp.asarray(self.shared_normals)[:, draw_index % self.shared_normals.shape[1]]

    def evaluate_draw(self, points: Array, terms: Array, draw_index: Array) -> ErrorDraws:
        """Return one draw at the (row, column) `points`, whose debiasing terms are the (row, term) `terms`."""

        def evaluate_task(kernel: MaternKernel, centres: Array, weights: Array) -> Array:
            prior_basis = _compute_prior_basis(kernel, self.frequencies, jnp.asarray(points))
            return jnp.hstack([prior_basis, terms, kernel(jnp.asarray(points), centres)]) @ weights

        centres = jnp.broadcast_to(self.centres, (len(self.weights), *self.centres.shape[1:]))
        draw_values = jax.vmap(evaluate_task, out_axes=1)(self.kernels, centres, self.weights)
        return ErrorDraws(draw_values[..., draw_index % draw_values.shape[-1]], (draw_values**2).mean(-1))

    def evaluate_relative_draw(self, points: Array, terms: Array, draw_index: Array) -> ErrorDraws:
        """Return `evaluate_draw` in units of the predictive scale, so that its variance is a fraction below one."""
        draw_values, variances = self.evaluate_draw(points, terms, draw_index)
        total_variances = self.kernels.noise_variance + variances / (1 - _MIN_NOISE_FRACTION)
        return ErrorDraws(draw_values / jnp.sqrt(total_variances), variances / total_variances)


class ErrorSources(NamedTuple):
    """What determines the error of a fitted mean, besides the kernels.

    Attributes
    ----------
    points, terms
        The (row, column) inputs of the kernels, and the (row, term) debiasing terms.
    residuals
        The held-out (row, task) residuals, with NaN for missing values.
    term_variance_factors
        For the intercept and each term, the variance of its weight in the draws over that for independent rows. It is
        0 if the model's posterior already has that variance.
    effective_fraction
        The effective sample size over the row count.
    """

    points: np.ndarray
    terms: np.ndarray
    residuals: np.ndarray
    term_variance_factors: np.ndarray
    effective_fraction: float = 1.0


def sample_posterior_errors(
    kernels: Sequence[MaternKernel], sources: ErrorSources, max_centre_count: int, rng: np.random.Generator
) -> FunctionDraws:
    """Return draws of each task's Gaussian process less its posterior mean, under flat priors on the terms' weights."""
    points, terms, residuals, term_variance_factors, effective_fraction = sources
    observed_mask = ~np.isnan(residuals)
    row_counts = observed_mask.sum(0)
    kernels = [_widen_slope_prior(kernel, count) for kernel, count in zip(kernels, row_counts, strict=True)]
    centres = select_inducing_points(average_kernels(kernels), points, max_centre_count, rng)
    task_factor = _factorise_correlation(residuals)
    frequencies = _sample_frequencies(points.shape[1], rng)
    prior_weights = _sample_coupled_normals(2 * _FREQUENCY_COUNT + points.shape[1] + 1, task_factor, rng)
    term_noise = _sample_coupled_normals(terms.shape[1] + 1, task_factor, rng)
    row_order = rng.permutation(len(points))
    row_noise = _sample_coupled_normals(min(len(points), _MAX_CONDITIONING_ROWS), task_factor, rng)
    padding = -len(centres) % _CENTRE_COUNT_MULTIPLE

    def compute_weights(task: int) -> np.ndarray:
        kernel = kernels[task]
        # Tasks read the same noise at the same row, unless a task has too few of the first rows.
        noise_indices = np.flatnonzero(observed_mask[row_order[:_MAX_CONDITIONING_ROWS], task])
        row_indices = row_order[noise_indices]
        if 2 * len(noise_indices) < min(row_counts[task], _MAX_CONDITIONING_ROWS):
            row_indices = row_order[observed_mask[row_order, task]][:_MAX_CONDITIONING_ROWS]
            noise_indices = np.arange(len(row_indices))
        row_weight = effective_fraction * row_counts[task] / len(row_indices)
        task_points = points[row_indices]
        whitening = kernel.compute_whitening(centres)
        basis = kernel(task_points, centres) @ whitening
        omitted_variances = np.maximum(kernel.compute_prior_variances(task_points) - (basis**2).sum(1), 0)
        scaled_basis = basis * np.sqrt(row_weight / (kernel.noise_variance + omitted_variances))[:, None]
        precision = scaled_basis.T @ scaled_basis + np.eye(len(centres))
        prior_values = whitening.T @ (_compute_prior_basis(kernel, frequencies, centres) @ prior_weights[task])
        update = (
            cho_solve(cho_factor(precision), prior_values + scaled_basis.T @ row_noise[task, noise_indices])
            - prior_values
        )
        errors = _compute_prior_basis(kernel, frequencies, task_points) @ prior_weights[task] + basis @ update

        # Along the terms, the error is that of their weights: the kernel's is projected out, and theirs is added.
        design = np.c_[np.ones(len(row_indices)), terms[row_indices]]
        covariance = np.linalg.inv(row_weight * design.T @ design + np.eye(design.shape[1]) / DEBIASING_PRIOR_SCALE**2)
        term_scales = np.sqrt(kernel.noise_variance * term_variance_factors)[:, None]
        term_weights = term_scales * (np.linalg.cholesky(covariance) @ term_noise[task])
        term_weights -= row_weight * covariance @ (design.T @ errors)
        weights = np.vstack([prior_weights[task], term_weights[1:], np.pad(whitening @ update, ((0, padding), (0, 0)))])
        weights[len(prior_weights[task]) - 1] += term_weights[0]
        return weights

    weights = np.stack(get_executor().map_tasks(compute_weights, range(len(kernels)), "the function draws"))
    padded_centres = np.pad(centres, ((0, padding), (0, 0)))[None]
    shared_normals = _sample_coupled_normals(1, task_factor, rng)[:, 0]
    return FunctionDraws(_stack_kernels(kernels), frequencies, padded_centres, weights, task_factor, shared_normals)


def sample_omitted_functions(
    kernels: Sequence[MaternKernel],
    centres: Sequence[np.ndarray],
    projections: Sequence[np.ndarray],
    residuals: np.ndarray,
    rng: np.random.Generator,
) -> FunctionDraws:
    """Return draws of the part of each task's prior that the basis `kernel(x, centres) @ projection` omits."""
    feature_count = centres[0].shape[1]
    task_factor = _factorise_correlation(residuals)
    frequencies = _sample_frequencies(feature_count, rng)
    prior_weights = _sample_coupled_normals(2 * _FREQUENCY_COUNT + feature_count + 1, task_factor, rng)
    centre_count = -(-max(map(len, centres)) // _CENTRE_COUNT_MULTIPLE) * _CENTRE_COUNT_MULTIPLE
    padded_centres = np.zeros((len(kernels), centre_count, feature_count))
    updates = np.zeros((len(kernels), centre_count, FUNCTION_DRAW_COUNT))
    for task, (kernel, points, projection) in enumerate(zip(kernels, centres, projections, strict=True)):
        prior_values = _compute_prior_basis(kernel, frequencies, points) @ prior_weights[task]
        padded_centres[task, : len(points)] = points
        updates[task, : len(points)] = -projection @ (projection.T @ prior_values)
    weights = np.concatenate([prior_weights, updates], 1)
    shared_normals = _sample_coupled_normals(1, task_factor, rng)[:, 0]
    return FunctionDraws(_stack_kernels(kernels), frequencies, padded_centres, weights, task_factor, shared_normals)


def estimate_term_design_effects(folds: FoldAssignment, terms: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Return the factors by which the groups of `folds` inflate the variance of the intercept and each weight."""
    scores = np.nan_to_num((residuals - np.nanmean(residuals, 0)) / (np.nanstd(residuals, 0) + 1e-300))
    return folds.estimate_term_design_effects(np.c_[np.ones(len(terms)), terms], scores)


def average_kernels(kernels: Sequence[MaternKernel]) -> MaternKernel:
    """Return the kernel with the root mean square of the relevances, and the geometric mean of each variance."""
    relevance, *variances = _stack_kernels(kernels)
    return MaternKernel(np.sqrt((relevance**2).mean(0)), *np.exp(np.log(variances).mean(1)))


def _stack_kernels(kernels: Sequence[MaternKernel]) -> MaternKernel:
    return MaternKernel(*(np.array(values, float) for values in zip(*kernels, strict=True)))


def _widen_slope_prior(kernel: MaternKernel, row_count: int) -> MaternKernel:
    fraction = min(_MIN_SLOPE_PRIOR_VARIANCE * len(kernel.relevance) / row_count, _MAX_SLOPE_NOISE_FRACTION)
    return kernel._replace(linear_variance=max(kernel.linear_variance, fraction * kernel.noise_variance))


def _compute_prior_basis(kernel: MaternKernel, frequencies: AnyArray, points: AnyArray) -> AnyArray:
    """Return (row, function) values whose sum with standard normal weights has the covariance `kernel`."""
    xp = points.__array_namespace__()
    phases = (points * kernel.relevance) @ frequencies
    amplitude = (kernel.matern_variance / frequencies.shape[1]) ** 0.5
    linear_terms = points * (kernel.linear_variance / points.shape[1]) ** 0.5
    return xp.hstack([amplitude * xp.cos(phases), amplitude * xp.sin(phases), linear_terms, xp.ones((len(points), 1))])


def _sample_frequencies(feature_count: int, rng: np.random.Generator) -> np.ndarray:
    chi_squares = rng.chisquare(_MATERN_DEGREES_OF_FREEDOM, _FREQUENCY_COUNT)
    return rng.standard_normal((feature_count, _FREQUENCY_COUNT)) * np.sqrt(_MATERN_DEGREES_OF_FREEDOM / chi_squares)


def _sample_coupled_normals(count: int, task_factor: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return (task, count, draw) standard normals that correlate across the tasks, and are centred over the draws."""
    normals = rng.standard_normal((len(task_factor), count, FUNCTION_DRAW_COUNT))
    normals -= normals.mean(-1, keepdims=True)
    normals /= normals.std(-1, keepdims=True)
    return np.tensordot(task_factor, normals, 1)


def _factorise_correlation(residuals: np.ndarray) -> np.ndarray:
    """Return the symmetric square root of the pairwise correlation of (row, task) `residuals` with missing values."""
    observed_mask = ~np.isnan(residuals)
    standardised_residuals = np.nan_to_num((residuals - np.nanmean(residuals, 0)) / (np.nanstd(residuals, 0) + 1e-300))
    standardised_residuals = np.clip(standardised_residuals, -_MAX_ABS_RESIDUAL, _MAX_ABS_RESIDUAL)
    pair_counts = np.maximum(observed_mask.T @ observed_mask.astype(float), 1)
    eigenvalues, eigenvectors = np.linalg.eigh(
        scale_to_unit_diagonal(standardised_residuals.T @ standardised_residuals / pair_counts)
    )
    factor = (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))) @ eigenvectors.T
    return factor / np.linalg.norm(factor, axis=1, keepdims=True)
