"""The Gaussian copula's log density at normal scores, and its measure of intervals of them by Genz's method."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from copula_ppl._numerics.truncated_normal import LOG_SQRT_2PI
from copula_ppl._runtime.programs import jit
from copula_ppl.distributions._log_space import (
    collapse_narrow_intervals,
    compute_independent_log_mass,
    compute_normal_log_mass,
    convert_to_float,
    sample_truncated_normal,
)

DEFAULT_POINT_COUNT = 128
"""The quasi-random points for each row. Time and memory grow in proportion, and the integration error falls."""


@jit
def gaussian_log_density(z: ArrayLike, precision: ArrayLike) -> Array:
    """Return the log density of a Gaussian copula, `log det(S) / 2 - z'(S - I)z / 2`.

    Parameters
    ----------
    z
        (..., task) normal scores. Their leading axes broadcast against those of `precision`.
    precision
        (..., task, task) matrices `S` whose inverses have a unit diagonal, as `standardise_precision` gives.
    """
    z = jnp.asarray(z)
    precision = jnp.asarray(precision)
    shifted_precision = precision - jnp.broadcast_to(jnp.eye(z.shape[-1], dtype=precision.dtype), precision.shape)
    quadratic_form = jnp.sum(z * jnp.einsum("...ij,...j->...i", shifted_precision, z), -1)
    half_log_det = jnp.log(jnp.diagonal(jnp.linalg.cholesky(precision), axis1=-2, axis2=-1)).sum(-1)
    return jnp.broadcast_to(half_log_det, quadratic_form.shape) - quadratic_form / 2


@jit
def standardise_precision(precision: ArrayLike) -> tuple[Array, Array]:
    """Rescale (..., task, task) precisions `S` to `D S D`, where `D^2` is the diagonal of the inverse of `S`.

    Returns
    -------
    precision
        The rescaled matrices. They keep the exact zeros of `S`.
    correlation
        Their inverses, whose diagonal is exactly one.
    """
    precision = jnp.asarray(precision)
    covariance = invert_by_cholesky(precision)
    stds = jnp.sqrt(jnp.diagonal(covariance, axis1=-2, axis2=-1))
    scale = stds[..., :, None] * stds[..., None, :]
    diagonal_mask = jnp.broadcast_to(jnp.eye(precision.shape[-1], dtype=bool), precision.shape)
    # scale / scale is one, and stays NaN for a matrix that is not positive definite.
    return precision * scale, jnp.where(diagonal_mask, scale, covariance) / scale


@jit
def invert_by_cholesky(matrix: ArrayLike) -> Array:
    """Return the exactly symmetric inverses of (..., k, k) matrices, and NaN for one that is not positive definite."""
    cholesky_factor = jnp.linalg.cholesky(matrix)
    identity = jnp.broadcast_to(jnp.eye(cholesky_factor.shape[-1], dtype=cholesky_factor.dtype), cholesky_factor.shape)
    inverse_factor = solve_triangular(cholesky_factor, identity, lower=True)
    inverse = inverse_factor.mT @ inverse_factor
    return (inverse + inverse.mT) / 2


@jit
def compute_log_density_from_cholesky(z: Array, scale_tril: Array) -> Array:
    """Return the Gaussian copula's log density, `(|z|^2 - |L^-1 z|^2) / 2 - log det(L)`.

    `z` holds finite (..., task) normal scores, and `scale_tril` the (..., task, task) Cholesky factors `L` of their
    correlation. The result is finite however ill-conditioned `L` is: see `_standardize_residual`.
    """
    identity = jnp.broadcast_to(jnp.eye(z.shape[-1], dtype=scale_tril.dtype), scale_tril.shape)
    is_well_conditioned = compute_inverse_norm(scale_tril) * jnp.abs(z).max(initial=1) <= _get_max_exact_residual(z)

    def whiten_by_inverse(z: Array, scale_tril: Array) -> Array:
        # Under vmap both branches run, and an overflow in the unused one would make the gradient NaN.
        inverse = solve_triangular(jnp.where(is_well_conditioned, scale_tril, identity), identity, lower=True)
        return jnp.einsum("...ij,...j->...i", inverse, z)

    whitened_scores = lax.cond(is_well_conditioned, whiten_by_inverse, _whiten_by_substitution, z, scale_tril)
    log_determinant = jnp.log(jnp.diagonal(scale_tril, axis1=-2, axis2=-1) + _get_min_std(z)).sum(-1)
    quadratic_form = ((z - whitened_scores) * (z + whitened_scores)).sum(-1)
    return quadratic_form / 2 - jnp.broadcast_to(log_determinant, quadratic_form.shape)


def compute_inverse_norm(scale_tril: Array) -> Array:
    """Return the largest infinity norm of the inverses of (..., task, task) Cholesky factors, without a derivative.

    It is infinite or NaN if an inverse overflows.
    """
    identity = jnp.broadcast_to(jnp.eye(scale_tril.shape[-1], dtype=scale_tril.dtype), scale_tril.shape)
    return jnp.abs(solve_triangular(lax.stop_gradient(scale_tril), identity, lower=True)).sum(-1).max(initial=0)


def compute_observed_log_density(z: Array, missing_mask: Array, scale_tril: Array) -> Array:
    """Return the copula's log density at the observed entries of `z`, for a well-conditioned Cholesky factor.

    With a row's observed entries first, the QR decomposition of the permuted `L.T` gives their Cholesky factor.
    """
    order = jnp.argsort(missing_mask, -1, stable=True)
    scale_tril = jnp.broadcast_to(scale_tril, (*z.shape, z.shape[-1]))
    permuted_factor = jnp.linalg.qr(jnp.take_along_axis(scale_tril, order[..., None], -2).mT, mode="r").mT
    z = jnp.take_along_axis(z, order, -1)
    whitened_scores = solve_triangular(permuted_factor, z[..., None], lower=True)[..., 0]
    log_stds = jnp.log(jnp.abs(jnp.diagonal(permuted_factor, axis1=-2, axis2=-1)))
    terms = (z - whitened_scores) * (z + whitened_scores) / 2 - log_stds
    return jnp.where(jnp.take_along_axis(missing_mask, order, -1), 0, terms).sum(-1)


def _whiten_by_substitution(z: Array, scale_tril: Array) -> Array:
    """Return `L^-1 z` by forward substitution, with each entry passed through `_standardize_residual`."""

    def substitute_column(residuals: Array, index: Array) -> tuple[Array, Array]:
        column = jnp.broadcast_to(scale_tril[..., index], residuals.shape)
        whitened_scores = _standardize_residual(residuals[..., index], column[..., index] + _get_min_std(z))
        return residuals - column * whitened_scores[..., None], whitened_scores

    residuals = jnp.broadcast_to(z, jnp.broadcast_shapes(z.shape, scale_tril.shape[:-1]))
    _, whitened_scores = lax.scan(jax.checkpoint(substitute_column), residuals, jnp.arange(z.shape[-1]))
    return jnp.moveaxis(whitened_scores, 0, -1)


def _standardize_residual(residual: Array, std: Array) -> Array:
    """Return `residual / std`, continued logarithmically beyond 1e4 in float32 and 1e60 in float64.

    At NumPyro's default initial values, the Cholesky factor of 100 outputs gives quotients near 1e36, whose squares
    overflow float32. The continuation is increasing and has a continuous derivative, so a sampler or an optimiser can
    leave that region. It changes only log densities below -5e7 in float32. An infinite `residual` stays infinite.
    """
    threshold = _get_max_exact_residual(residual)
    is_infinite = jnp.isinf(residual)
    is_exact = jnp.abs(residual) <= threshold * std
    magnitude = jnp.abs(jnp.where(is_exact | is_infinite, 1, residual))
    compressed_residual = jnp.sign(residual) * threshold * (1 + jnp.log(magnitude) - jnp.log(threshold * std))
    return jnp.where(
        is_infinite, residual, jnp.where(is_exact, jnp.where(is_exact, residual, 0) / std, compressed_residual)
    )


def _get_max_exact_residual(values: Array) -> float:
    return 1e60 if values.dtype == jnp.float64 else 1e4


def _get_min_std(values: Array) -> float:
    """Return the constant that is added to each conditional standard deviation, in the precision of `values`.

    It is far below the rounding error of a normal score, and keeps the derivative with respect to `L` finite.
    """
    return 1e-100 if values.dtype == jnp.float64 else 1e-10


@jit(static_argnames="num_points")
def gaussian_log_measure(
    lower: ArrayLike, upper: ArrayLike, correlation: ArrayLike, num_points: int = DEFAULT_POINT_COUNT
) -> Array:
    """Return the log copula density of the exact entries, plus the conditional log probability of the intervals.

    Parameters
    ----------
    lower, upper
        (..., task) bounds of each entry's normal score, from `score_interval`. They are equal for an exact entry, and
        infinite for a missing one. An empty interval, or an exact entry at infinity, gives minus infinity.
    correlation
        (..., task, task), with leading axes that broadcast against those of `lower` and `upper`.
    num_points
        The number of fixed quasi-random points, preferably a power of two. Time and memory grow in proportion. One
        point is exact for a row with at most one interval besides its missing entries.

    References
    ----------
    Genz (1992), Numerical computation of multivariate normal probabilities.
    """
    lower, upper = jnp.broadcast_arrays(convert_to_float(lower), convert_to_float(upper))
    narrow_mask, start, stop = collapse_narrow_intervals(lower, upper)
    log_masses = (
        jnp.log(jnp.where(narrow_mask, upper - lower, 1)) - jnp.where(narrow_mask, start, 0) ** 2 / 2 - LOG_SQRT_2PI
    )
    log_measure = _compute_log_measure(start, stop, convert_to_float(correlation), num_points, is_cholesky_factor=False)
    return log_measure + jnp.where(narrow_mask, log_masses, 0).sum(-1)


@jit(static_argnames=("num_points", "is_cholesky_factor"))
def compute_gaussian_log_dependence(
    lower: Array,
    upper: Array,
    matrix: Array,
    num_points: int = DEFAULT_POINT_COUNT,
    *,
    is_cholesky_factor: bool = False,
) -> Array:
    """Return `gaussian_log_measure` minus its value for independent entries.

    That is the term which the copula adds to the marginal log likelihoods. `matrix` is the correlation, or its Cholesky
    factor if `is_cholesky_factor`.
    """
    _, lower, upper = collapse_narrow_intervals(lower, upper)
    independent_log_mass = compute_independent_log_mass(lower, upper)
    return _compute_log_measure(lower, upper, matrix, num_points, is_cholesky_factor) - independent_log_mass


class _ConditioningState(NamedTuple):
    """The distribution of a row's remaining entries, given those that have been conditioned on."""

    remaining_mask: Array
    """(..., task)."""
    matrix: Array
    """The (..., task, task) conditional covariance, or a factor `A` such that the covariance is `A @ A.T`."""
    means: Array
    """The (..., task, point) conditional means."""
    log_weights: Array
    """The (..., point) log measure of the entries conditioned on."""


def _compute_log_measure(lower: Array, upper: Array, matrix: Array, num_points: int, is_cholesky_factor: bool) -> Array:
    """Condition on the exact entries, then on the intervals from the least probable, then on the missing entries.

    Each step computes one column of a pivoted Cholesky factorisation, so the order differs by row. If
    `is_cholesky_factor`, the steps update a factor of the covariance and never form the covariance itself.
    """
    task_count = lower.shape[-1]
    if matrix.shape[-2:] != (task_count, task_count):
        raise ValueError(f"correlation must have the shape (..., {task_count}, {task_count}), got {matrix.shape}.")
    if not isinstance(num_points, int | np.integer) or num_points < 1:
        raise ValueError(f"num_points must be a positive integer, got {num_points!r}.")
    batch_shape = jnp.broadcast_shapes(lower.shape[:-1], matrix.shape[:-2])
    nan_mask = jnp.isnan(lower) | jnp.isnan(upper)
    possible_mask = (lower < upper) | ((lower == upper) & jnp.isfinite(lower))
    lower = jnp.where(possible_mask, lower, -jnp.inf)
    upper = jnp.where(possible_mask, upper, jnp.inf)
    exact_mask = lower == upper
    missing_mask = (lower == -jnp.inf) & (upper == jnp.inf)
    points = convert_to_float(create_midpoint_sobol_points(task_count, num_points))
    eliminate_entry = _eliminate_from_factor if is_cholesky_factor else _eliminate_from_covariance
    standardize = _standardize_residual if is_cholesky_factor else _divide_finite

    def select_pivot(state: _ConditioningState) -> Array:
        variances = (state.matrix**2).sum(-1) if is_cholesky_factor else jnp.diagonal(state.matrix, axis1=-2, axis2=-1)
        stds = jnp.sqrt(jnp.where(state.remaining_mask, variances, 1))
        log_masses = compute_normal_log_mass(*((bound - state.means.mean(-1)) / stds for bound in (lower, upper)))
        # The lower limit keeps an interval whose log mass overflows behind the exact entries.
        interval_keys = jnp.fmax(jnp.fmin(log_masses, 0), jnp.finfo(log_masses.dtype).min)
        sort_keys = jnp.where(exact_mask, -jnp.inf, jnp.where(missing_mask, 1, interval_keys))
        return jnp.arange(task_count) == jnp.argmin(jnp.where(state.remaining_mask, sort_keys, 2), -1)[..., None]

    def condition_on_entry(state: _ConditioningState, step_index: Array) -> tuple[_ConditioningState, None]:
        pivot_mask = select_pivot(lax.stop_gradient(state))

        def get_pivot_value(values: Array) -> Array:
            return jnp.where(pivot_mask, values, 0).sum(-1, keepdims=True)

        std, column, conditional_matrix = eliminate_entry(state.matrix, pivot_mask)
        is_exact = get_pivot_value(exact_mask) > 0
        mean = jnp.where(pivot_mask[..., None], state.means, 0).sum(-2)
        start = standardize(get_pivot_value(lower) - mean, std)
        stop = standardize(get_pivot_value(upper) - mean, std)
        width = standardize(get_pivot_value(upper - lower), std)

        # The first interval of each row takes the first coordinate of the points, which is the most uniform.
        levels = points[jnp.maximum(step_index - exact_mask.sum(-1), 0)]
        log_mass, draw = _sample_interval(
            jnp.where(is_exact, -jnp.inf, start), jnp.where(is_exact, jnp.inf, stop), width, levels
        )
        whitened_scores = jnp.where(is_exact, start, draw)
        score = jnp.where(is_exact, get_pivot_value(lower), 0)
        log_density = (score - whitened_scores) * (score + whitened_scores) / 2 - jnp.log(std)
        return _ConditioningState(
            state.remaining_mask & ~pivot_mask,
            conditional_matrix,
            state.means + column[..., None] * whitened_scores[..., None, :],
            state.log_weights + jnp.where(is_exact, log_density, log_mass),
        ), None

    matrix = matrix if is_cholesky_factor else (matrix + matrix.mT) / 2
    initial_state = _ConditioningState(
        jnp.ones((*batch_shape, task_count), bool),
        jnp.broadcast_to(matrix, (*batch_shape, task_count, task_count)),
        jnp.zeros((*batch_shape, task_count, num_points)),
        jnp.zeros((*batch_shape, num_points)),
    )
    final_state, _ = lax.scan(condition_on_entry, initial_state, jnp.arange(task_count))
    log_measure = jax.nn.logsumexp(final_state.log_weights, -1) - np.log(num_points)
    return jnp.where(nan_mask.any(-1), jnp.nan, jnp.where(possible_mask.all(-1), log_measure, -jnp.inf))


def _divide_finite(residual: Array, std: Array) -> Array:
    """Return `residual / std`, with a zero derivative where `residual` is infinite."""
    is_infinite = jnp.isinf(residual)
    return jnp.where(is_infinite, residual, jnp.where(is_infinite, 0, residual) / std)


def _eliminate_from_covariance(covariance: Array, pivot_mask: Array) -> tuple[Array, Array, Array]:
    """Return the pivot entry's standard deviation, its Cholesky column, and the covariance given that entry."""
    pivot_row = jnp.where(pivot_mask[..., None], covariance, 0).sum(-2)
    std = jnp.sqrt(jnp.where(pivot_mask, pivot_row, 0).sum(-1, keepdims=True))
    column = pivot_row / std
    return std, column, covariance - column[..., :, None] * column[..., None, :]


def _eliminate_from_factor(factor: Array, pivot_mask: Array) -> tuple[Array, Array, Array]:
    """Return the results of `_eliminate_from_covariance` for `factor @ factor.T`, with the last one as a factor.

    A Householder reflection maps the pivot row onto the column of its largest element, which is then set to exactly
    zero. Unlike a subtraction of covariances, this resolves standard deviations far below the machine epsilon.
    """
    pivot_row = jnp.where(pivot_mask[..., None], factor, 0).sum(-2)
    target_mask = jnp.arange(factor.shape[-1]) == jnp.argmax(jnp.abs(pivot_row), -1)[..., None]
    signed_target = jnp.where(target_mask, jnp.where(pivot_row < 0, -1, 1), 0).astype(factor.dtype)
    pivot_row += signed_target * _get_min_std(factor)
    std = jnp.linalg.norm(pivot_row, axis=-1, keepdims=True)
    direction = pivot_row / std
    column = (factor * direction[..., None, :]).sum(-1)
    target_column = (factor * signed_target[..., None, :]).sum(-1)
    coefficients = (column + target_column) / (1 + (direction * signed_target).sum(-1, keepdims=True))
    reflected_factor = factor - coefficients[..., :, None] * direction[..., None, :]
    return std, column, jnp.where(target_mask[..., None, :], 0, reflected_factor)


def _sample_interval(start: Array, stop: Array, width: Array, levels: Array) -> tuple[Array, Array]:
    """Return `_truncated_normal(start, stop, levels)`, with finite derivatives at any distance from zero.

    Far in a tail, those of `sample_truncated_normal` and the difference `stop - start` lose every digit to
    cancellation. There the distribution is exponential over `width`, with a relative error of `distance^-2`.
    """
    distance = jnp.maximum(start, -stop)
    is_far_tail = distance > jnp.finfo(start.dtype).eps ** -0.25
    log_mass, draw = sample_truncated_normal(
        jnp.where(is_far_tail, -jnp.inf, start), jnp.where(is_far_tail, jnp.inf, stop), levels
    )
    rate = jnp.where(is_far_tail, distance, 1)
    is_bounded = is_far_tail & jnp.isfinite(width)
    tail_fraction = jnp.where(is_bounded, -jnp.expm1(-rate * jnp.where(is_bounded, width, 1)), 1)
    tail_log_mass = jnp.log(tail_fraction) - jnp.log(rate) - rate**2 / 2 - LOG_SQRT_2PI
    tail_distance = rate - jnp.log1p(-jnp.where(start > 0, levels, 1 - levels) * tail_fraction) / rate
    tail_draw = jnp.where(start > 0, tail_distance, -tail_distance)
    return jnp.where(is_far_tail, tail_log_mass, log_mass), jnp.where(is_far_tail, tail_draw, draw)


@functools.cache
def create_midpoint_sobol_points(task_count: int, num_points: int) -> np.ndarray:
    """Return (task, point) scrambled Sobol points, shifted so that each coordinate takes a uniform grid's midpoints."""
    from scipy.stats import qmc  # Slow to import, and many models never need it.

    points = qmc.Sobol(task_count, seed=0).random_base2(int(num_points - 1).bit_length())[:num_points].T
    return (points.argsort(-1).argsort(-1) + 0.5) / num_points
