"""Partially pooled effects of categorical features on normal residuals, in closed form."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from copula_ppl._numerics.effect_correlation import estimate_loadings
from copula_ppl.storage import register_state

_VARIANCE_RATIOS = np.geomspace(1e-4, 1e6, 101)
"""The grid of the effects' variance over the noise variance."""


class Factor(NamedTuple):
    """A categorical feature: its (row,) integer `codes`, of which `level_count` and above denote unseen levels."""

    codes: np.ndarray
    level_count: int


@register_state("numerics.level_effects")
class LevelEffects(NamedTuple):
    """For each factor, the (level + 1, task) posterior means and variances. The last entry is any unseen level's."""

    means: tuple[np.ndarray, ...]
    variances: tuple[np.ndarray, ...]

    def predict(self, factors: Sequence[Factor]) -> tuple[np.ndarray | float, np.ndarray | float]:
        """Return the (row, task) mean and variance of the sum of each row's effects."""
        indices = [np.minimum(factor.codes, factor.level_count) for factor in factors]
        mean = sum((means[index] for means, index in zip(self.means, indices, strict=True)), 0.0)
        variance = sum((variances[index] for variances, index in zip(self.variances, indices, strict=True)), 0.0)
        return mean, variance


class LevelFit(NamedTuple):
    """The result of `fit_level_effects`.

    Attributes
    ----------
    held_out_means, held_out_variances
        The (row, task) moments of the sum of each row's effects, estimated without that row or its group.
    noise_variance
        The (task,) variance of the residuals given the true effects.
    level_means, level_counts
        For each factor, the (level, task) unpooled means of its partial residuals, and their numbers of rows.
    residuals
        The (row, task) values that were fitted, or None without factors.
    """

    effects: LevelEffects
    held_out_means: np.ndarray
    held_out_variances: np.ndarray
    noise_variance: np.ndarray
    level_means: tuple[np.ndarray, ...]
    level_counts: tuple[np.ndarray, ...]
    residuals: np.ndarray | None = None

    def estimate_loadings(self, factors: Sequence[Factor], index: int) -> np.ndarray:
        """Return the (task, rank) loadings of the correlation of the effects of `factors[index]` across tasks."""
        assert self.residuals is not None
        # A finer factor's effects would absorb those of a factor that it is nested in.
        codes, level_count = factors[index]
        partial_residuals = self.residuals - sum(
            means[factor.codes]
            for other_index, (factor, means) in enumerate(zip(factors, self.effects.means, strict=True))
            if (factor.level_count, other_index) < (level_count, index)
        )
        variance = self.effects.variances[index][-1]
        observed_mask = ~np.isnan(partial_residuals)
        weights = observed_mask / (self.level_counts[index][codes] + self.noise_variance / variance)
        centred_residuals = np.nan_to_num(partial_residuals)
        centred_residuals -= (weights * centred_residuals).sum(0) / np.maximum(weights.sum(0), 1e-300)
        return estimate_loadings(codes, weights * centred_residuals / np.sqrt(variance), weights)


def fit_level_effects(factors: Sequence[Factor], residuals: np.ndarray, groups: np.ndarray | None = None) -> LevelFit:
    """Fit additive normal random effects to standardised (row, task) `residuals` with NaN for missing values.

    Factors are backfitted from the fewest levels up, so that a factor takes its effect before one nested in it.
    """
    if not factors:
        zeros = np.zeros(residuals.shape)
        observed_counts = np.maximum((~np.isnan(residuals)).sum(0), 1)
        return LevelFit(LevelEffects((), ()), zeros, zeros, np.nansum(residuals**2, 0) / observed_counts, (), ())
    order = np.argsort([factor.level_count for factor in factors], kind="stable").tolist()
    factor_fits: dict[int, LevelFit] = {}
    for index in order * min(len(factors), 2):
        other_effects = sum(fit.held_out_means for other_index, fit in factor_fits.items() if other_index != index)
        factor_fits[index] = _fit_factor(factors[index], residuals - other_effects, None)
    if groups is not None:
        total_effects = sum(fit.held_out_means for fit in factor_fits.values())
        factor_fits = {
            index: _fit_factor(factors[index], residuals - total_effects + fit.held_out_means, groups)
            for index, fit in factor_fits.items()
        }
    ordered_fits = [factor_fits[index] for index in range(len(factors))]
    return LevelFit(
        LevelEffects(
            tuple(fit.effects.means[0] for fit in ordered_fits), tuple(fit.effects.variances[0] for fit in ordered_fits)
        ),
        sum(fit.held_out_means for fit in ordered_fits),
        sum(fit.held_out_variances for fit in ordered_fits),
        factor_fits[order[-1]].noise_variance,
        tuple(fit.level_means[0] for fit in ordered_fits),
        tuple(fit.level_counts[0] for fit in ordered_fits),
        residuals,
    )


def sum_by_level(factor: Factor, values: np.ndarray) -> np.ndarray:
    """Return the (level, column) sums of (row, column) `values`."""
    totals = np.zeros((factor.level_count, values.shape[1]))
    np.add.at(totals, factor.codes, values)
    return totals


def _fit_factor(factor: Factor, residuals: np.ndarray, groups: np.ndarray | None) -> LevelFit:
    observed_mask = ~np.isnan(residuals)
    filled_residuals = np.nan_to_num(residuals)
    counts = sum_by_level(factor, observed_mask)
    totals = sum_by_level(factor, filled_residuals)
    level_means = totals / np.maximum(counts, 1)
    within_squares = (observed_mask * (filled_residuals - level_means[factor.codes]) ** 2).sum(0)
    variance_ratio, intercept, noise_variance, population_variance = _estimate_variances(
        counts, level_means, within_squares
    )

    def compute_moments(total: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        prior_weight = 1 / (1 + variance_ratio * count)
        variance = np.where(count > 0, variance_ratio * noise_variance * prior_weight, population_variance)
        return prior_weight * (intercept + variance_ratio * total), variance

    excluded_totals = filled_residuals
    excluded_counts = observed_mask
    if groups is not None:
        codes, pairs = pd.factorize(groups * factor.level_count + factor.codes)
        excluded_totals = sum_by_level(Factor(codes, len(pairs)), filled_residuals)[codes]
        excluded_counts = sum_by_level(Factor(codes, len(pairs)), observed_mask)[codes]
    held_out_moments = compute_moments(totals[factor.codes] - excluded_totals, counts[factor.codes] - excluded_counts)
    means, variances = compute_moments(*np.pad([totals, counts], ((0, 0), (0, 1), (0, 0))))
    return LevelFit(LevelEffects((means,), (variances,)), *held_out_moments, noise_variance, (level_means,), (counts,))


def _estimate_variances(
    counts: np.ndarray, level_means: np.ndarray, within_squares: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return each task's variance ratio, population mean, noise variance and predictive variance of a new level.

    They are averaged over the restricted likelihood of the ratio, under a standard half-normal prior on the effects'
    standard deviation. A maximum would understate the variance of few levels.
    """
    degrees_of_freedom = np.maximum(counts.sum(0) - 1, 1)
    log_weights, intercepts, noise_variances, new_level_variances = np.empty(
        (4, len(_VARIANCE_RATIOS), counts.shape[1])
    )
    for index, variance_ratio in enumerate(_VARIANCE_RATIOS):
        weights = counts / (1 + variance_ratio * counts)
        total_weight = np.maximum(weights.sum(0), 1e-300)
        intercepts[index] = (weights * level_means).sum(0) / total_weight
        sum_of_squares = within_squares + (weights * (level_means - intercepts[index]) ** 2).sum(0)
        noise_variances[index] = noise_variance = np.maximum(sum_of_squares / degrees_of_freedom, 1e-12)
        new_level_variances[index] = noise_variance * (variance_ratio + 1 / total_weight)
        log_determinant = np.log1p(variance_ratio * counts).sum(0) + np.log(total_weight)
        log_prior = np.log(variance_ratio * noise_variance) - variance_ratio * noise_variance
        log_weights[index] = (log_prior - log_determinant - degrees_of_freedom * np.log(noise_variance)) / 2
    posterior = softmax(log_weights, axis=0)
    mean_ratio = np.exp(np.log(_VARIANCE_RATIOS) @ posterior)
    return mean_ratio, *((posterior * values).sum(0) for values in (intercepts, noise_variances, new_level_variances))
