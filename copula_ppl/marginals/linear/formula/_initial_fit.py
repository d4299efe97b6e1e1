"""A quick fit of one task's formula by penalised quasi-likelihood. It sets the coordinates of inference."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit

from copula_ppl.families import Bernoulli, Family, Poisson
from copula_ppl.marginals.linear.formula._model import COEFFICIENT_PRIOR_STD, SMOOTH_SCALE_MEDIAN

_ITERATION_COUNT = 15
_MAX_WORKING_RESIDUAL = 3.0
"""Bounds a step on the scale of a log or logit link, where the quadratic approximation fails far from the data."""

_MIN_VARIANCE = 1e-12


class GroupColumns(NamedTuple):
    """A grouping at the training rows: (row,) `codes`, (row, term) `columns`, and the (level, row) `membership`."""

    codes: np.ndarray
    columns: np.ndarray
    membership: sparse.csr_array

    def sum_products(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the (level, i, j) sums of the outer products of (row, i) `left` and (row, j) `right`."""
        return np.stack([self.membership @ (column[:, None] * right) for column in left.T], 1)

    def apply_effects(self, effects: np.ndarray) -> np.ndarray:
        """Return the (row,) sums of the (level, term) `effects` times the columns."""
        return (self.columns * effects[self.codes]).sum(1)


class TaskData(NamedTuple):
    """One task's (row,) arrays.

    Attributes
    ----------
    centre
        The location at a standardised value of zero.
    outputs, linked, counts
        The values, their standardised form on the scale of the link, and the observations that each row stands for.
    trials
        The number of trials of a binomial output, or None.
    """

    family: Family
    centre: float
    outputs: np.ndarray
    linked: np.ndarray
    counts: np.ndarray
    trials: np.ndarray | None
    log_exposure: np.ndarray | float


class InitialFit(NamedTuple):
    """The result of `fit_task`.

    Attributes
    ----------
    coefficients, precisions, prior_precisions
        For each column of the basis: its estimate, and the precisions of its likelihood and of its prior.
    effects, covariances
        For each grouping, the (level, term) estimates and their population's (term, term) covariance.
    weights, residuals
        The (row,) precisions and residuals of the working regression.
    """

    coefficients: np.ndarray
    precisions: np.ndarray
    prior_precisions: np.ndarray
    effects: list[np.ndarray]
    covariances: list[np.ndarray]
    weights: np.ndarray
    residuals: np.ndarray
    noise_scale: float


def fit_task(
    data: TaskData,
    basis: np.ndarray,
    offset: np.ndarray,
    smooth_slices: Sequence[slice],
    groups: Sequence[GroupColumns],
    covariance_masks: Sequence[np.ndarray],
) -> InitialFit:
    """Fit `offset + basis @ coefficients` plus the effects of `groups`, by backfitting and EM.

    The columns `smooth_slices` of `basis` share a variance each. `covariance_masks` holds each grouping's
    (term, term) pattern of nonzero covariances.
    """
    prior_precisions = np.full(basis.shape[1], COEFFICIENT_PRIOR_STD**-2)
    for smooth in smooth_slices:
        prior_precisions[smooth] = (10 * SMOOTH_SCALE_MEDIAN) ** -2
    coefficients = np.zeros(basis.shape[1])
    effects = [np.zeros((group.membership.shape[0], group.columns.shape[1])) for group in groups]
    covariances = []
    for group, mask in zip(groups, covariance_masks, strict=True):
        gram = mask * (group.columns.T @ group.columns) / len(basis) + 1e-9 * np.eye(len(mask))
        covariances.append(0.3 * mask * np.linalg.inv(gram))
    predictor = offset.copy()
    dispersion = 0.1
    gram = previous_weights = None
    for _ in range(_ITERATION_COUNT):
        unit_weights, residuals, is_scaled = _compute_working_response(data, predictor, dispersion)
        if gram is None or not np.array_equal(unit_weights, previous_weights):
            gram = basis.T @ (unit_weights[:, None] * basis)
            previous_weights = unit_weights
        variance = dispersion if is_scaled else 1.0
        weights = unit_weights / variance
        targets = predictor + residuals
        posterior_covariance = np.linalg.inv(gram / variance + np.diag(prior_precisions))
        step = posterior_covariance @ (basis.T @ (weights * residuals) - prior_precisions * coefficients)
        coefficients += step
        residuals = residuals - basis @ step
        leverages = 1 - prior_precisions * np.diag(posterior_covariance)
        degrees_of_freedom = leverages.sum()
        for smooth in smooth_slices:  # The update of Fellner and Schall.
            prior_precisions[smooth] = (leverages[smooth].sum() + 0.01) / (
                coefficients[smooth] @ coefficients[smooth] + 1e-4
            )
        for index, group in enumerate(groups):
            residuals = residuals + group.apply_effects(effects[index])
            weighted = weights[:, None] * group.columns
            precision = group.sum_products(weighted, group.columns)
            posterior = covariances[index] @ np.linalg.inv(np.eye(weighted.shape[1]) + precision @ covariances[index])
            effects[index] = (posterior @ group.sum_products(weighted, residuals[:, None]))[..., 0]
            residuals -= group.apply_effects(effects[index])
            second_moments = posterior.mean(0) + effects[index].T @ effects[index] / len(posterior)
            covariances[index] = covariance_masks[index] * (second_moments + second_moments.T) / 2
            degrees_of_freedom += (posterior * precision).sum()
        predictor = targets - residuals
        residual_count = max(data.counts[unit_weights > 0].sum() - degrees_of_freedom, 1.0)
        if is_scaled:
            dispersion = (unit_weights @ residuals**2 + dispersion) / (residual_count + 1) + _MIN_VARIANCE
        else:
            dispersion = np.clip(dispersion * (weights @ residuals**2 + 1) / (residual_count + 1), 1e-6, 10)
    precisions = np.diag(gram) / variance
    return InitialFit(
        coefficients, precisions, prior_precisions, effects, covariances, weights, residuals, variance**0.5
    )


def _compute_working_response(
    data: TaskData, predictor: np.ndarray, dispersion: float
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return the (row,) weights and residuals of a Newton step, and whether `dispersion` divides those weights."""
    family = data.family
    counts = data.counts * ~np.isnan(data.linked)
    location = np.clip(data.centre + data.log_exposure + predictor, -30, 30)
    if isinstance(family, Poisson):
        mean = derivative = np.exp(location)
        weights = mean / (1 + bool(family.shapes()) * dispersion * mean)
    elif isinstance(family, Bernoulli) or data.trials is not None:
        mean = expit(location) * (1.0 if data.trials is None else data.trials)
        weights = derivative = mean * expit(-location) + 1e-12
    else:
        return counts, np.nan_to_num(data.linked - predictor), True
    residuals = np.nan_to_num(data.outputs - mean) / derivative
    # Beyond the bound, a larger weight keeps the product, which is the gradient.
    ratios = np.maximum(np.abs(residuals) / _MAX_WORKING_RESIDUAL, 1)
    return counts * weights * ratios, residuals / ratios, False
