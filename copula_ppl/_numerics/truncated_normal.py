"""The truncated standard normal distribution in NumPy, and the Sobol points of integrals over boxes."""

import functools
import math

import numpy as np
from scipy import special, stats

LOG_SQRT_2PI = math.log(2 * math.pi) / 2

_LOG_SPACE_THRESHOLD = -30.0
"""Below this score, probabilities are computed as logarithms, because `ndtr` underflows near -38."""


@np.errstate(all="ignore")
def compute_normal_log_mass(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return `log P(lower < Z <= upper)`, with full relative accuracy in both tails."""
    log_lower_cdf = special.log_ndtr(np.minimum(lower, -upper))
    log_upper_cdf = special.log_ndtr(np.minimum(upper, -lower))
    return np.where(lower < upper, log_upper_cdf + np.log(-np.expm1(log_lower_cdf - log_upper_cdf)), -np.inf)


@np.errstate(all="ignore")
def compute_truncated_quantile(
    lower: np.ndarray, upper: np.ndarray, level: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the quantile at `level` of the normal truncated to `(lower, upper]`, and the interval's log mass."""
    lower, upper, level = np.broadcast_arrays(lower, upper, level)
    is_reflected = lower > -upper
    reflected_lower = np.minimum(lower, -upper)
    reflected_upper = np.minimum(upper, -lower)
    upper_weight = np.where(is_reflected, 1 - level, level)
    lower_weight = np.where(is_reflected, level, 1 - level)
    lower_cdf = special.ndtr(reflected_lower)
    upper_cdf = special.ndtr(reflected_upper)
    z = special.ndtri(np.minimum(lower_weight * lower_cdf + upper_weight * upper_cdf, 1 - 2**-53))
    log_mass = np.log(upper_cdf - lower_cdf)
    if (tail_mask := reflected_upper < _LOG_SPACE_THRESHOLD).any():
        lower_term = np.log(lower_weight[tail_mask]) + special.log_ndtr(reflected_lower[tail_mask])
        upper_term = np.log(upper_weight[tail_mask]) + special.log_ndtr(reflected_upper[tail_mask])
        z[tail_mask] = special.ndtri_exp(np.logaddexp(lower_term, upper_term))
        log_mass[tail_mask] = compute_normal_log_mass(reflected_lower[tail_mask], reflected_upper[tail_mask])
    return np.clip(np.where(is_reflected, -z, z), lower, upper), log_mass


@np.errstate(all="ignore")
def map_score_to_interval(lower: np.ndarray, upper: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Return the truncated normal's quantile at the level `Phi(score)`, which maps the real line to the interval."""
    log_lower_weight = special.log_ndtr(-score)
    log_upper_weight = special.log_ndtr(score)
    log_cdf = np.logaddexp(log_lower_weight + special.log_ndtr(lower), log_upper_weight + special.log_ndtr(upper))
    log_sf = np.logaddexp(log_lower_weight + special.log_ndtr(-lower), log_upper_weight + special.log_ndtr(-upper))
    return np.clip(convert_log_masses_to_score(log_cdf, log_sf), lower, upper)


@np.errstate(all="ignore")
def convert_log_masses_to_score(log_below: np.ndarray, log_above: np.ndarray) -> np.ndarray:
    """Return the normal score of a point from the log masses below and above it, which need not be normalised."""
    negative_score = special.ndtri_exp(np.minimum(log_below, log_above) - np.logaddexp(log_below, log_above))
    return np.where(log_below < log_above, negative_score, -negative_score)


@np.errstate(all="ignore")
def compute_truncated_moments(lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the variance of the normal truncated to `(lower, upper]`."""
    log_normalizer = compute_normal_log_mass(lower, upper) + LOG_SQRT_2PI
    lower_density = np.exp(-(lower**2) / 2 - log_normalizer)
    upper_density = np.exp(-(upper**2) / 2 - log_normalizer)
    mean = np.clip(lower_density - upper_density, lower, upper)
    lower_term = np.where(lower_density > 0, (lower - mean) * lower_density, 0)
    upper_term = np.where(upper_density > 0, (upper - mean) * upper_density, 0)
    return mean, np.clip(1 + lower_term - upper_term, 0, np.minimum((upper - lower) ** 2 / 12, 1))


@functools.lru_cache(maxsize=64)
def create_sobol_points(count: int, dimension: int) -> np.ndarray:
    """Return a (count, dimension) scrambled Sobol net with a fixed seed, rounded to the midpoints of its strata."""
    points = stats.qmc.Sobol(max(dimension, 1), seed=0).random(count)[:, :dimension]
    return (np.floor(points * count) + 0.5) / count


def sample_positive_uniforms(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Draw uniform numbers in the open interval (0, 1), whose quantiles are therefore finite."""
    return np.maximum(rng.random(shape), 2**-54)
