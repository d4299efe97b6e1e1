"""An intercept that may follow a random walk: a mixture of steady-state Kalman filters with different gains.

Under one gain, the intercept is an exponential moving average of the regression's errors. A short series cannot exclude
a slow change, so several gains keep some posterior probability, and each later row updates those probabilities.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter
from scipy.special import logsumexp, softmax

from copula_ppl.forecasting._ridge import DEGREES_OF_FREEDOM, fit_pooled_ridge
from copula_ppl.storage import register_state

_POSITIVE_GAIN_COUNT = 6
_MIN_SCALED_GAIN = 2.0
_MAX_GAIN = 0.2
"""The positive gains are spaced geometrically, from `_MIN_SCALED_GAIN / row_count` to this. Lags cover faster ones."""

_MIN_GAIN = 0.01
"""A smaller gain counts as zero. It barely widens a short-term total, and adds noise to the forecast of every task."""

_CONSTANT_PROBABILITY = 0.5
_PRIOR_SCALED_GAIN = 8.0
"""The prior of a gain: zero with this probability, and otherwise half-Cauchy with this scale over the row count, at
which a test can just distinguish the random walk from a constant."""

_SHARED_GAIN_PROBABILITY = 0.6
"""The prior probability that a task has the gain that the tasks share, and not an independent one."""

_SWITCH_COUNT = 1.0
"""The expected number of times that a gain is redrawn from its prior, in as many steps as training had."""


@register_state("forecasting.intercept_state")
class InterceptState(NamedTuple):
    """The (task, gain) shifts of the intercept, in standardised units, and the gains' probabilities."""

    shifts: np.ndarray
    probabilities: np.ndarray

    def compute_mean_shift(self) -> np.ndarray:
        return (self.shifts * self.probabilities).sum(-1)


@register_state("forecasting.intercept_filter")
class InterceptFilter(NamedTuple):
    """The constants of the intercept's recursion. A pytree.

    Attributes
    ----------
    gains
        The (gain,) fractions of an error that are added to the intercept.
    initial_state
        The shifts before the first training row, and the probabilities given all training rows.
    switch_probabilities
        The (task, gain) probabilities of a switch to each gain at one step.
    learning_rate
        The exponent of a row's likelihood in the update of the probabilities: 1, or 0 for the training rows.
    """

    gains: np.ndarray
    initial_state: InterceptState
    switch_probabilities: np.ndarray
    learning_rate: float = 1.0

    @classmethod
    def create_constant(cls, task_count: int) -> InterceptFilter:
        zeros = np.zeros((task_count, 1))
        return cls(np.zeros(1), InterceptState(zeros, 1 + zeros), zeros)

    def advance_state(
        self, state: InterceptState, residual: np.ndarray, scale: np.ndarray, observed_mask: np.ndarray
    ) -> InterceptState:
        """Return the state after a step, in NumPy or JAX. The (task,) `residual` is from the mean shift."""
        errors = observed_mask[:, None] * ((residual + state.compute_mean_shift())[:, None] - state.shifts)
        exponent = -self.learning_rate * (DEGREES_OF_FREEDOM + 1) / 2
        weights = state.probabilities * (1 + (errors / scale[:, None]) ** 2 / DEGREES_OF_FREEDOM) ** exponent
        switches = self.learning_rate * self.switch_probabilities
        probabilities = weights * ((1 - switches.sum(1)) / weights.sum(1))[:, None] + switches
        return InterceptState(state.shifts + self.gains * errors, probabilities)

    def compute_innovations(self, residuals: np.ndarray) -> np.ndarray:
        """Return the (step, task) training `residuals` less the mean shift from the earlier ones. NaN stays NaN."""
        innovations = residuals.copy()
        for column, shifts, probabilities in zip(innovations.T, *self.initial_state, strict=True):
            observed_mask = ~np.isnan(column)
            values = column[observed_mask] - shifts[:, None]
            column[observed_mask] = probabilities @ np.array(
                list(map(_remove_moving_average, values, self.gains, strict=True))
            )
        return innovations


def fit_intercept_filter(
    create_rows: Callable[[int], tuple[np.ndarray, np.ndarray]], row_counts: np.ndarray, is_adaptive: np.ndarray
) -> tuple[np.ndarray, InterceptFilter]:
    """Return the posterior mean of the (task, column) weights of ridge regressions, and their intercepts' filter.

    Parameters
    ----------
    create_rows
        A function from a task to its (row, column + 1) matrix, with the intercept first and the target last, and the
        (row,) weights of the rows.
    row_counts, is_adaptive
        The (task,) numbers of positive weights, and the mask of the intercepts that may change.
    """
    row_count = row_counts.max()
    min_gain = np.clip(_MIN_SCALED_GAIN / row_count, _MIN_GAIN, _MAX_GAIN / 4)
    gains = np.r_[0, np.geomspace(min_gain, _MAX_GAIN, _POSITIVE_GAIN_COUNT * is_adaptive.any())]
    moments = np.stack([_compute_moments(*create_rows(task), gains) for task in range(len(row_counts))], 1)
    fits = [fit_pooled_ridge(gain_moments, row_counts) for gain_moments in moments]
    weights, log_likelihoods = map(np.array, zip(*fits, strict=True))
    probabilities = np.tile(np.eye(len(gains))[0], (len(row_counts), 1))
    switch_probabilities = 0 * probabilities
    if is_adaptive.any():
        edges = np.sqrt(gains[1:] * np.r_[gains[1] ** 2 / gains[2], gains[1:-1]])
        tails = (1 - _CONSTANT_PROBABILITY) * np.arctan(_PRIOR_SCALED_GAIN / (edges * row_count)) / (np.pi / 2)
        prior = -np.diff(np.r_[1, tails, 0])
        probabilities[is_adaptive] = _compute_gain_posterior(log_likelihoods[:, is_adaptive], prior).T
        switch_probabilities[is_adaptive] = _SWITCH_COUNT / row_count * prior
    mean_weights = np.einsum("tg,gtc->tc", probabilities, weights)
    # The initial shift under each gain, given the mean weights, with a prior of the weight of one row.
    residual_products = np.vecdot(moments[:, :, 0], np.c_[-mean_weights, np.ones(len(row_counts))])
    shifts = (residual_products / (moments[:, :, 0, 0] + 1)).T
    return mean_weights, InterceptFilter(gains, InterceptState(shifts, probabilities), switch_probabilities)


def _remove_moving_average(values: np.ndarray, gain: float) -> np.ndarray:
    """Return `values` less the exponential moving average of the earlier ones on the last axis, which starts at 0."""
    return lfilter([1, -1], [1, gain - 1], values)


def _compute_moments(rows: np.ndarray, weights: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Return the (gain, column, column) weighted products of `rows`, after `_remove_moving_average`."""
    columns = np.ascontiguousarray(rows.T)
    innovations = (_remove_moving_average(columns, gain) * np.sqrt(weights) for gain in gains)
    return np.array([values @ values.T for values in innovations])


def _compute_gain_posterior(log_likelihoods: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Return the (gain, task) posterior probabilities, from the (gain, task) `log_likelihoods`."""
    conditional_prior = _SHARED_GAIN_PROBABILITY * np.eye(len(prior)) + (1 - _SHARED_GAIN_PROBABILITY) * prior
    log_joint = np.log(conditional_prior)[:, :, None] + log_likelihoods  # (shared gain, gain, task)
    shared_posterior = softmax(np.log(prior) + logsumexp(log_joint, 1).sum(1))
    return np.tensordot(shared_posterior, softmax(log_joint, 1), 1)
