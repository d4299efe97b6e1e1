"""A copula's scores as a smooth function of independent standard normal innovations, for numerical integration."""

import functools

import numpy as np
from scipy import special

from copula_ppl.dependence.copulas._copula import Copula, find_interval_entries
from copula_ppl.dependence.copulas._gaussian import Gaussian, compute_conditional_moments
from copula_ppl.dependence.copulas._student import StudentT
from copula_ppl.dependence.copulas._student_tables import approximate_ratio_score, convert_score_to_angle

_MAX_INNOVATION = 8.0
"""Beyond this magnitude, the upper tail's level rounds to one."""

_MAX_EXACT_SCORE = 8.0
"""Given a larger score, a Student-t ratio may overflow, and `Copula.propose` rescales it."""

_SCALE_GRID = np.linspace(-10, 10, 2001)


def transform_innovations(
    copula: Copula, lower: np.ndarray, upper: np.ndarray, innovations: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the result of `Copula.propose` for the (row, task + 1, point) standard normal `innovations`.

    Without intervals, the last innovation is the common scale of a Student-t copula, so that a linear combination of
    its variables depends on only two directions. Other copulas ignore it.
    """
    exact_mask = lower == upper
    exact_scores = np.where(exact_mask, lower, 0)
    is_elliptical = isinstance(copula, Gaussian | StudentT) and np.abs(exact_scores).max() <= _MAX_EXACT_SCORE
    if not is_elliptical or find_interval_entries(lower, upper).any():
        uniforms = special.ndtr(innovations[:, :-1].clip(-_MAX_INNOVATION, _MAX_INNOVATION))
        return copula.propose(lower, upper, uniforms.mT)

    df = copula.degrees_of_freedom
    correlation = np.asarray(copula.correlation())
    identity = np.eye(lower.shape[1])
    exact_values = exact_scores if np.isinf(df) else np.sinh(convert_score_to_angle(exact_scores, df))
    mean, covariance = compute_conditional_moments(correlation, exact_values, exact_mask)
    z = np.linalg.cholesky(covariance + identity * exact_mask[..., None]) @ innovations[:, :-1]
    if np.isfinite(df):
        exact_block = np.where(exact_mask[:, :, None] & exact_mask[:, None], correlation, identity)
        squared_radii = 1 + (exact_values * np.linalg.solve(exact_block, exact_values[..., None])[..., 0]).sum(1)
        for row, exact_count in enumerate(exact_mask.sum(1).tolist()):
            log_scales = np.interp(innovations[row, -1], _SCALE_GRID, _tabulate_log_scale(df + exact_count))
            z[row] *= np.sqrt(squared_radii[row]) * np.exp(log_scales)
    z += mean[..., None]
    if np.isfinite(df):
        z = approximate_ratio_score(z, df)
    z[exact_mask] = lower[exact_mask, None]
    return z, np.zeros(z[:, 0].shape)


@functools.lru_cache(maxsize=16)
def _tabulate_log_scale(df: float) -> np.ndarray:
    """Return the quantiles of `-log(chi_square(df)) / 2` at the normal scores `_SCALE_GRID`."""
    levels = special.ndtr(-np.abs(_SCALE_GRID))
    gamma_quantiles = np.where(
        _SCALE_GRID > 0, special.gammaincinv(df / 2, levels), special.gammainccinv(df / 2, levels)
    )
    return -np.log(2 * gamma_quantiles) / 2
