"""The bias and the posterior uncertainty of the mean of a process that was conditioned in closed form."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl._numerics.level_effects import LevelEffects
from copula_ppl.marginals.gaussian_process._basis import InitialKernelFit
from copula_ppl.marginals.gaussian_process._collapsed_model import KernelHyperparameters
from copula_ppl.marginals.kernels import (
    DEBIASING_PRIOR_SCALE,
    DebiasingTerms,
    ErrorSources,
    FunctionDraws,
    MaternKernel,
    average_kernels,
    estimate_term_design_effects,
    fit_debiasing_terms,
    get_feature_indices,
    sample_posterior_errors,
)

_MAX_FUNCTION_CENTRES = 512
"""The inducing points of the function draws. The cost of `mean_draws` is linear in them."""


class MeanError(NamedTuple):
    """The result of `fit_mean_error`.

    Attributes
    ----------
    held_out_terms, debiasing_weights
        The (row, term) held-out values of `debiasing_terms`, and their (sample, term, task) weights.
    level_variances
        For each categorical feature, the (sample, level, task) posterior variance of its effects. It is zero for a
        feature with debiasing terms, whose weights carry that variance in `function_draws`.
    """

    debiasing_terms: DebiasingTerms
    held_out_terms: np.ndarray
    debiasing_weights: np.ndarray
    function_draws: FunctionDraws
    level_variances: tuple[np.ndarray, ...]


def fit_mean_error(
    initial_fit: InitialKernelFit,
    hyperparameters: Sequence[KernelHyperparameters],
    level_effects: Sequence[LevelEffects],
    min_noise_scales: np.ndarray,
    Z: np.ndarray,
    held_out_inputs: dict[str, np.ndarray],
    groups: np.ndarray | None,
    rng: np.random.Generator,
) -> MeanError:
    """Regress the residuals of (sample, row, task) `Z` from `held_out_inputs` on the debiasing terms, and draw.

    Only features with few values get a term, since their effects are what a length scale's prior shrinks.
    """
    encoding = initial_fit.encoding
    points = initial_fit.points
    kernels = [_average_task_kernel(hyperparameters, task, scale) for task, scale in enumerate(min_noise_scales)]
    folds = FoldAssignment(len(points), groups)
    observed_mask = ~np.isnan(Z[0])
    debiasing_terms, terms = fit_debiasing_terms(
        encoding,
        points,
        average_kernels(kernels).relevance,
        folds.assign_blocks(),
        observed_mask.sum(0).mean(),
        rng,
        includes_continuous=False,
    )
    residuals = Z - held_out_inputs["means"].swapaxes(0, 1)
    row_weights = observed_mask * np.exp(-2 * held_out_inputs["log_scales"].mean(1))
    weights = np.empty((len(Z), terms.shape[1], len(kernels)))
    for task, task_weights in enumerate(row_weights.T):
        weighted_terms = terms * (task_weights / task_weights[observed_mask[:, task]].mean())[:, None]
        precision = weighted_terms.T @ terms + np.eye(terms.shape[1]) / DEBIASING_PRIOR_SCALE**2
        weights[..., task] = np.linalg.solve(precision, weighted_terms.T @ np.nan_to_num(residuals[..., task]).T).T

    debiased_indices = get_feature_indices(encoding)[debiasing_terms.column_indices]
    level_variances = tuple(
        np.array([effects.variances[index][:-1] for effects in level_effects])
        * (len(encoding.design.numeric_indices) + index not in debiased_indices)
        for index in range(len(encoding.design.categorical_features))
    )
    mean_residuals = residuals.mean(0)
    variance_factors = estimate_term_design_effects(folds, terms, mean_residuals)
    if any(variances.any() for variances in level_variances):  # The levels' effects carry the intercept's variance.
        variance_factors[0] = 0
    sources = ErrorSources(points, terms, mean_residuals, variance_factors)
    function_draws = sample_posterior_errors(kernels, sources, _MAX_FUNCTION_CENTRES, rng)
    return MeanError(debiasing_terms, terms, weights, function_draws, level_variances)


def _average_task_kernel(
    hyperparameters: Sequence[KernelHyperparameters], task: int, min_noise_scale: float
) -> MaternKernel:
    """Return one task's typical kernel over the samples, with its typical noise variance."""
    kernels = []
    for sample in hyperparameters:
        relevance, matern_variance, linear_variance, _ = sample.get_kernel(task)
        task_variance = 1.0 if sample.task_covariance is None else sample.task_covariance[task, task]
        central_terms = np.zeros((1, 1, len(sample.noise_weights)))
        noise_variance = sample.compute_noise_variances(central_terms, np.asarray(min_noise_scale))[0, task]
        kernels.append(
            MaternKernel(relevance, task_variance * matern_variance, task_variance * linear_variance, noise_variance)
        )
    return average_kernels(kernels)
