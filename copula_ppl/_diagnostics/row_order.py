"""The residual patterns of a table that is sorted by an unobserved column: a trend, or a mean for each run of rows."""

from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.optimize import isotonic_regression
from scipy.signal import lfilter
from scipy.special import logsumexp, ndtri

_MAX_TREND_DEGREE = 5
_ROWS_PER_DEGREE = 60

_STEP_PENALTY = 1.5
"""The nats that each step of a monotone trend adds to its maximum likelihood, beyond its marginal likelihood."""

_MEAN_RUN_LENGTHS = (3, 5, 8, 13, 22, 40, 100)
_RUN_LENGTH_SHAPES = (1, 12)
"""The shapes of the gamma distributions of run lengths: exponential, and about as even as a random assignment gives."""

_INTRACLASS_CORRELATIONS = np.array([0.1, 0.25, 0.45, 0.65, 0.8, 0.92, 0.98])
_MAX_RUN_LENGTH = 128
"""A longer run counts as several, which keeps the cost linear in the row count."""

_AUTOCORRELATIONS = np.tanh(np.linspace(0.25, 2.5, 16))
_SIGNAL_FRACTIONS = np.array([0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97, 1.0])
"""The fractions of a time series' variance that its AR(1) component has."""

_AVERAGE_DECAYS = (0.5, 0.7, 0.85, 0.93, 0.97)


class Trend(NamedTuple):
    """The (row,) remainder after a trend, and its approximate log marginal likelihood with independent noise."""

    remainder: np.ndarray
    log_evidence: float


def fit_trends(z: np.ndarray) -> list[Trend]:
    """Return the best monotone and a polynomial trend of the (row,) standardised residuals `z`."""
    monotone_fits = (isotonic_regression(z, increasing=flag) for flag in (True, False))
    monotone = min(monotone_fits, key=lambda fit: np.var(z - fit.x))
    ranks = (np.arange(len(z)) + 0.5) / len(z)
    degree = min(len(z) // _ROWS_PER_DEGREE, _MAX_TREND_DEGREE)
    basis = np.c_[np.polynomial.legendre.legvander(2 * ranks - 1, degree), np.vander(ndtri(ranks), min(degree + 1, 3))]
    weights, _, rank, _ = np.linalg.lstsq(basis, z)
    return [
        Trend(remainder, _compute_normal_log_likelihood(remainder) - penalty)
        for remainder, penalty in (
            (z - monotone.x, _STEP_PENALTY * len(monotone.weights)),
            (z - basis @ weights, _compute_parameter_penalty(rank - 1, len(z))),
        )
    ]


def compute_group_log_evidence(z: np.ndarray) -> float:
    """Return the log marginal likelihood of runs of rows with normal means, summed over all partitions of `z`.

    Groups can have the autocorrelations of an autoregression, but a group's mean is constant and then jumps.
    """
    correlations = _INTRACLASS_CORRELATIONS[:, None]
    counts = np.arange(min(_MAX_RUN_LENGTH, len(z)))
    shrinkage = correlations / (1 - correlations + counts * correlations)
    precisions = 1 / ((1 - correlations) * (1 + shrinkage))
    hazards = _compute_run_hazards(len(counts))[:, None]
    # The (length distribution, correlation, count) probability that the current run has `count` earlier rows.
    probabilities = np.zeros((len(hazards), *precisions.shape))
    probabilities[..., 0] = 1
    sums = np.zeros(len(counts))
    log_likelihoods = np.zeros(probabilities.shape[:2])
    for value in z:
        probabilities *= np.sqrt(precisions) * np.exp(
            np.maximum(-precisions * (value - shrinkage * sums) ** 2 / 2, -50)
        )
        totals = probabilities.sum(-1)
        log_likelihoods += np.log(totals)
        probabilities /= totals[..., None]
        ended = probabilities * hazards
        probabilities[..., 1:] = (probabilities - ended)[..., :-1]
        probabilities[..., 0] = ended.sum(-1)
        sums = np.append(0, sums[:-1] + value)
    return _average_likelihoods([_average_likelihoods(log_likelihoods), _compute_balanced_log_evidence(z)])


def compute_autoregression_log_evidence(z: np.ndarray) -> float:
    """Return the log marginal likelihood of a time series: AR(1) plus noise, or two lags and a moving average."""
    coefficients, signal_fractions = _AUTOCORRELATIONS[:, None], _SIGNAL_FRACTIONS
    # A Kalman filter for each (coefficient, signal fraction).
    means, first_order = np.zeros((2, len(coefficients), len(signal_fractions)))
    variances = signal_fractions + means
    for value in z:
        total_variances = variances + (1 - signal_fractions)
        first_order -= ((value - means) ** 2 / total_variances + np.log(total_variances)) / 2
        gains = variances / total_variances
        means = coefficients * (means + gains * (value - means))
        variances = coefficients**2 * (variances * (1 - gains) - signal_fractions) + signal_fractions
    lags = [lfilter([0, 1], [1], z), lfilter([0, 0, 1], [1], z)]
    bases = (np.column_stack([*lags, lfilter([0, 1], [1, -decay], z)])[1:] for decay in _AVERAGE_DECAYS)
    remainders = (z[1:] - basis @ np.linalg.lstsq(basis, z[1:])[0] for basis in bases)
    higher_order = _average_likelihoods(list(map(_compute_normal_log_likelihood, remainders))) - z[0] ** 2 / 2
    return _average_likelihoods(
        [_average_likelihoods(first_order), higher_order - _compute_parameter_penalty(3, len(z))]
    )


def _compute_run_hazards(max_length: int) -> np.ndarray:
    """Return the (length distribution, count) probabilities that a run ends after its row `count + 1`."""
    means, shapes = (np.ravel(grid)[:, None] for grid in np.meshgrid(_MEAN_RUN_LENGTHS, _RUN_LENGTH_SHAPES))
    log_survivals = stats.gamma.logsf(np.arange(max_length), shapes, scale=(means - 0.5) / shapes)
    return np.c_[-np.expm1(np.diff(log_survivals)), np.ones(len(means))]


def _compute_balanced_log_evidence(z: np.ndarray) -> float:
    """Return the log marginal likelihood of groups of one size, whose prior probability is inverse to that size."""
    sizes = np.arange(2, min(_MAX_RUN_LENGTH, max(len(z) // 2, 2)) + 1)
    correlations = _INTRACLASS_CORRELATIONS[:, None]
    log_likelihoods = []
    for size in sizes:
        starts = np.arange(0, len(z), size)
        counts = np.diff(starts, append=len(z))
        variance_ratios = 1 + counts * correlations / (1 - correlations)
        explained_squares = ((1 - 1 / variance_ratios) * np.add.reduceat(z, starts) ** 2 / counts).sum(1)
        noise_variances = 1 - _INTRACLASS_CORRELATIONS
        log_determinants = len(z) * np.log(noise_variances) + np.log(variance_ratios).sum(1)
        log_likelihoods.append(
            _average_likelihoods(-((z @ z - explained_squares) / noise_variances + log_determinants) / 2)
        )
    return float(logsumexp(log_likelihoods, b=1 / sizes / (1 / sizes).sum()))


def _compute_normal_log_likelihood(remainder: np.ndarray) -> float:
    """Return the maximum log likelihood of independent normal noise. Like the others here, it omits `log(2 * pi)`."""
    return float(-len(remainder) * (np.log(np.mean(remainder**2) + 1e-12) + 1) / 2)


def _compute_parameter_penalty(parameter_count: int, row_count: int) -> float:
    """Return the Occam factor, in nats, of standardised weights whose prior standard deviation is about 0.4."""
    return float(parameter_count * (1 + np.log1p(row_count / 6)) / 2)


def _average_likelihoods(log_likelihoods: np.ndarray | list[float]) -> float:
    return float(logsumexp(log_likelihoods) - np.log(np.size(log_likelihoods)))
