"""Interpolation tables between normal scores and Student-t quantiles.

A quantile `t` is represented by the hyperbolic *angle* `u` with `t = sqrt(df) sinh(u)`. The angle grows only as the
square of the score, so it never overflows, and its density is proportional to `cosh(u)^-df`. The *ratio* is
`sinh(u) = t / sqrt(df)`.
"""

import functools
from types import ModuleType

import jax
import numpy as np
from scipy import special

from copula_ppl._numerics.truncated_normal import LOG_SQRT_2PI

type Array = np.ndarray | jax.Array

_KNOTS_PER_UNIT = 64
"""A table's knots are evenly spaced in the inverse hyperbolic sine of its argument."""

_SCORE_KNOT_COUNT = 512
_ANGLE_KNOT_COUNT = 768
_LINEAR_PIECE_COUNT = 2**14
_LINEAR_TABLE_BOUND = 0.96
"""Beyond this value of `t / (2 + |t|)`, the score is too curved for linear interpolation."""

_CHUNK_SIZE = 2**14


def convert_score_to_angle(z: np.ndarray, df: float) -> np.ndarray:
    """Return the angle of the normal score `z`."""
    return _interpolate_in_chunks(build_angle_table(df), z)


def convert_angle_to_score(u: np.ndarray, df: float) -> np.ndarray:
    """Return the normal score of the angle `u`."""
    return _interpolate_in_chunks(_build_score_table(df), u * np.sqrt(df))


def approximate_ratio_score(ratio: np.ndarray, df: float) -> np.ndarray:
    """Return the normal score of a finite `ratio` to about 1e-6, which suffices for draws, in a tenth of the time."""
    intercepts, slopes = _build_linear_table(df)
    flat_ratio = ratio.ravel()
    result = np.empty(ratio.size)
    for start in range(0, len(flat_ratio), _CHUNK_SIZE):
        chunk = flat_ratio[start : start + _CHUNK_SIZE]
        x = chunk / (2 / np.sqrt(df) + np.abs(chunk))
        piece_indices = ((x + 1) * (_LINEAR_PIECE_COUNT / 2)).astype(np.intp)
        result[start : start + _CHUNK_SIZE] = (
            intercepts.take(piece_indices, mode="clip") + slopes.take(piece_indices, mode="clip") * x
        )
    tail_indices = np.flatnonzero(np.isnan(result))
    result[tail_indices] = convert_angle_to_score(np.arcsinh(flat_ratio[tail_indices]), df)
    return result.reshape(ratio.shape)


def compute_log_cosh(u: Array, xp: ModuleType = np) -> Array:
    return xp.logaddexp(u, -u) - np.log(2)


def compute_scaled_sinh(u: Array, log_scale: Array, xp: ModuleType = np) -> Array:
    """Return `sinh(u) / exp(log_scale)`, without overflow."""
    return (xp.exp(u - log_scale) - xp.exp(-u - log_scale)) / 2


def compute_angle_log_density(u: np.ndarray, df: float | np.ndarray) -> np.ndarray:
    return -df * compute_log_cosh(u) - special.betaln(df / 2, 0.5)


def compute_log_normalizer(df: float, task_count: int | np.ndarray) -> np.ndarray:
    """Return the term of the log copula density that depends only on `df` and `task_count`."""
    log_gamma = special.gammaln(df / 2)
    return special.gammaln((df + task_count) / 2) - log_gamma - task_count * (special.gammaln((df + 1) / 2) - log_gamma)


def interpolate_table(table: Array, x: Array, xp: ModuleType = np) -> Array:
    """Evaluate the odd, twice differentiable function in `table` at finite `x`, in NumPy or JAX."""
    sign = xp.where(x < 0, -1.0, 1.0)
    magnitude = sign * x
    piece_indices = xp.fmin(xp.arcsinh(magnitude) * _KNOTS_PER_UNIT, table.shape[1] - 1).astype(int)
    knot, result, *coefficients = xp.take(table, piece_indices, axis=1, mode="clip")
    offset = magnitude - knot
    for coefficient in coefficients:
        result = result * offset + coefficient
    return sign * result


@functools.lru_cache(maxsize=256)
def build_angle_table(df: float) -> np.ndarray:
    """Return the table from a score to its angle. Beyond a score of about 1,500 it extrapolates as a parabola."""
    z = _create_knots(_SCORE_KNOT_COUNT)
    inverse_table = _build_score_table(df)
    u = np.interp(z, inverse_table[-1], inverse_table[0]) / np.sqrt(df)
    target_log_sf = special.log_ndtr(-z)
    for _ in range(3):  # Newton steps from the linear interpolation.
        log_sf = _compute_angle_log_sf(u, df)
        u = np.abs(u + (log_sf - target_log_sf) * np.exp(log_sf - compute_angle_log_density(u, df)))
    derivative = np.exp(-(z**2) / 2 - LOG_SQRT_2PI - compute_angle_log_density(u, df))
    return _fit_quintic_spline(z, u * (z > 0), derivative, derivative * (df * np.tanh(u) * derivative - z))


@functools.lru_cache(maxsize=256)
def _build_score_table(df: float) -> np.ndarray:
    """Return the table from `sqrt(df)` times an angle to its score."""
    x = _create_knots(_ANGLE_KNOT_COUNT)
    u = x / np.sqrt(df)
    z = -special.ndtri_exp(_compute_angle_log_sf(u, df)) * (x > 0)
    derivative = np.exp(compute_angle_log_density(u, df) + z**2 / 2 + LOG_SQRT_2PI) / np.sqrt(df)
    table = _fit_quintic_spline(x, z, derivative, derivative * (z * derivative - np.sqrt(df) * np.tanh(u)))
    table[-3, -1] = 0.0  # Extrapolate linearly, because a concave parabola is not monotonic.
    return table


@functools.lru_cache(maxsize=8)
def _build_linear_table(df: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each piece's intercept and slope from `t / (2 + |t|)` to the score; NaN beyond `_LINEAR_TABLE_BOUND`."""
    x = np.linspace(-1, 1, _LINEAR_PIECE_COUNT + 1)
    x[np.abs(x) > _LINEAR_TABLE_BOUND] = np.nan
    z = convert_angle_to_score(np.arcsinh(2 * x / (1 - np.abs(x)) / np.sqrt(df)), df)
    slopes = np.diff(z) / np.diff(x)
    return z[:-1] - slopes * x[:-1], slopes


def _create_knots(count: int) -> np.ndarray:
    return np.sinh(np.arange(count) / _KNOTS_PER_UNIT)


def _fit_quintic_spline(x: np.ndarray, value: np.ndarray, derivative: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """Return the (7, piece) Hermite table: each piece's knot, then its coefficients from the highest degree."""
    width = np.diff(x)
    a = (np.diff(value) / width - derivative[:-1]) / width - curvature[:-1] / 2
    b = np.diff(derivative) / width - curvature[:-1]
    c = np.diff(curvature) / 2
    leading_coefficients = [
        (6 * a - 3 * b + c) / width**3,
        (7 * b - 15 * a - 2 * c) / width**2,
        (10 * a - 4 * b + c) / width,
    ]
    return np.vstack([x, np.pad(leading_coefficients, ((0, 0), (0, 1))), curvature / 2, derivative, value])


@np.errstate(all="ignore")
def _interpolate_in_chunks(table: np.ndarray, x: np.ndarray) -> np.ndarray:
    flat_x = np.ravel(x)
    result = np.empty(np.size(x))
    for start in range(0, len(flat_x), _CHUNK_SIZE):
        chunk = flat_x[start : start + _CHUNK_SIZE]
        result[start : start + _CHUNK_SIZE] = np.where(np.isinf(chunk), chunk, interpolate_table(table, chunk))
    return result.reshape(np.shape(x))


@np.errstate(all="ignore")
def _compute_angle_log_sf(u: np.ndarray, df: float) -> np.ndarray:
    """Return the log survival function at non-negative angles, by a hypergeometric series where `stdtr` underflows."""
    result = np.log(special.stdtr(df, -np.sqrt(df) * np.sinh(u)))
    tail_mask = (u > 3) | ~(result > -500)
    series = special.hyp2f1((df + 1) / 2, 1, df / 2 + 1, np.cosh(u[tail_mask]) ** -2.0)
    result[tail_mask] = compute_angle_log_density(u[tail_mask], df) + np.log(np.tanh(u[tail_mask]) * series / df)
    return result
