"""The incomplete beta and gamma functions in log space, and the Student-t CDF, with derivatives in all arguments.

All three use Gauss's continued fraction for the hypergeometric function. With the odds `u = x / (1 - x)`,

    I_x(a, b) = x^a (1 - x)^(b - 1) / (a B(a, b) f),    f = 1 + k_1 u / (1 + k_2 u / (1 + ...)),
    k_(2m+1) = (m + 1 - b)(a + m) / ((a + 2m)(a + 2m + 1)),
    k_(2m+2) = (m + 1)(a + b + m) / ((a + 2m + 1)(a + 2m + 2)).

It converges quickly below the mean, and `I_x(a, b) = 1 - I_(1-x)(b, a)` is used above it. Arguments lie strictly inside
the support.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.scipy.special import gammaln

from copula_ppl._numerics.truncated_normal import LOG_SQRT_2PI
from copula_ppl._runtime.programs import jit
from copula_ppl.distributions._log_space import LogCdfSf, convert_to_float, log1mexp, swap_where

_MAX_TERM_PAIRS = 100_000
"""The maximum for an adaptive continued fraction, whose length at the mean grows as the cube root of the shape."""

# Coefficients of asymptotic series in 1 / a^2, from the highest power down.
_STIRLING_SERIES = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_PEAK_SERIES = (-5461 / 425984, 691 / 180224, -31 / 18432, 17 / 14336, -1 / 640, 1 / 192, -1 / 8)
_PEAK_DERIVATIVE_SERIES = tuple(power * term for power, term in zip(range(13, 0, -2), _PEAK_SERIES, strict=True))
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_ARCTANH_SERIES = tuple(2 / power for power in range(21, 0, -2))


@jit
def compute_student_t_log_density(t: Array, df: Array) -> Array:
    df = _clip_df(df)
    return _compute_student_t_log_peak(df) - (df + 1) / 2 * compute_log1p_square(t * lax.rsqrt(df))


@jit
def compute_gamma_log_density(x: Array, shape: Array) -> Array:
    return (
        _compute_log_gamma_kernel(x, shape)
        + jnp.log(shape) / 2
        - LOG_SQRT_2PI
        - _compute_stirling_error(shape)
        - jnp.log(x)
    )


@jit
def compute_beta_log_density(x: Array, a: Array, b: Array) -> Array:
    return compute_beta_log_kernel(x, 1 - x, a, b) - jnp.log(x * (1 - x))


@jit
def compute_beta_log_kernel(x: Array, complement: Array, a: Array, b: Array) -> Array:
    """Return `log(x^a complement^b / B(a, b))`, where `complement = 1 - x`."""
    total_concentration = a + b
    log_normalizer = jnp.log(a * b / total_concentration) / 2 - LOG_SQRT_2PI
    log_normalizer += (
        _compute_stirling_error(total_concentration) - _compute_stirling_error(a) - _compute_stirling_error(b)
    )
    return (
        _compute_log_gamma_kernel(x * total_concentration, a)
        + _compute_log_gamma_kernel(complement * total_concentration, b)
        + log_normalizer
    )


def _evaluate_student_t_fraction(t: Array, df: Array, unroll: bool = False) -> LogCdfSf:
    """Use `P(T > |t|) = I(df / 2, 1 / 2) / 2` at the odds `df / t^2`, by a fixed-length fraction without divisions."""
    df = _clip_df(df)
    abs_t = jnp.abs(t)
    sqrt_df = jnp.sqrt(df)
    ratio = abs_t / sqrt_df
    # At this threshold both fractions need about the same number of terms, whatever df is.
    is_tail = abs_t**2 > 11 * df / (df + 9)
    odds = jnp.where(is_tail, 1 / ratio, ratio) ** 2
    a, b = swap_where(is_tail, jnp.full_like(df, 0.5), df / 2)

    # Level n is multiplied by (a + n) * normalizer, which clears its denominators and prevents overflow.
    normalizer = 1 / (a + 8)
    scaled_odds = odds * normalizer * normalizer

    def prepend_term_pair(state: tuple[Array, Array, Array], _: None) -> tuple[tuple[Array, Array, Array], None]:
        m, numerator, denominator = state
        next_denominator = (a + (2 * m + 1)) * normalizer * numerator + (m + 1) * (
            a + b + m
        ) * scaled_odds * denominator
        return (
            m - 1,
            (a + 2 * m) * normalizer * next_denominator + (m + 1 - b) * (a + m) * scaled_odds * numerator,
            next_denominator,
        ), None

    pair_count = 14 if t.dtype == jnp.float64 else 6
    initial_state = (convert_to_float(pair_count - 1), (a + 2 * pair_count) * normalizer, jnp.ones_like(odds))
    (_, numerator, denominator), _ = lax.scan(prepend_term_pair, initial_state, length=pair_count, unroll=unroll)

    log_kernel = _compute_student_t_log_peak(df) - df / 2 * compute_log1p_square(ratio)
    factor = jnp.where(is_tail, 1 / sqrt_df, abs_t) * jnp.sqrt(1 + odds) * (a * normalizer * denominator / numerator)
    mass = jnp.exp(log_kernel) * factor
    tail_probability = jnp.where(is_tail, mass, 0.5 - mass)
    log_tail = jnp.where(is_tail, log_kernel, 0) + jnp.log(jnp.where(is_tail, factor, tail_probability))
    return swap_where(t < 0, jnp.log1p(-tail_probability), log_tail)


def _evaluate_gamma_fraction(x: Array, shape: Array) -> LogCdfSf:
    """Use the limits of the beta fraction as `b` grows (the lower tail) and as `a` grows (the upper tail)."""
    # The upper fraction needs some 80 / x pairs of terms. In float64 the lower one has the digits to go further.
    is_upper = x > shape + 1 + (jnp.minimum(3, 10 * shape) if x.dtype == jnp.float64 else 0)

    def compute_terms(m: Array) -> tuple[Array, Array, Array]:
        level = shape + 2 * m + 1
        odd_term = jnp.where(is_upper, 1, -x * (shape + m)) / jnp.where(is_upper, x, (shape + 2 * m) * level)
        even_term = (m + 1) * jnp.where(is_upper, 1, x) / jnp.where(is_upper, x, level * (level + 1))
        return jnp.where(is_upper, m + 1 - shape, 1), odd_term, even_term

    log_tail = compute_gamma_log_density(x, shape) + jnp.where(is_upper, 0, jnp.log(x) - jnp.log(shape))
    return _complete_log_cdf_sf(log_tail - jnp.log(_sum_continued_fraction(compute_terms, log_tail)), is_upper)


def _evaluate_beta_fraction(x: Array, complement: Array, concentration1: Array, concentration0: Array) -> LogCdfSf:
    is_upper = x * (concentration0 + 1) > complement * (concentration1 + 1)
    a, b = swap_where(is_upper, concentration1, concentration0)
    argument, argument_complement = swap_where(is_upper, x, complement)
    odds = argument / argument_complement

    def compute_terms(m: Array) -> tuple[Array, Array, Array]:
        level = a + 2 * m + 1
        return m + 1 - b, odds * (a + m) / ((a + 2 * m) * level), odds * (m + 1) * (a + b + m) / (level * (level + 1))

    log_tail = (
        compute_beta_log_kernel(x, complement, concentration1, concentration0)
        - jnp.log(argument_complement)
        - jnp.log(a)
    )
    return _complete_log_cdf_sf(log_tail - jnp.log(_sum_continued_fraction(compute_terms, log_tail)), is_upper)


def _complete_log_cdf_sf(log_tail: Array, is_upper: Array) -> LogCdfSf:
    """Return the log CDF and survival function from `log_tail`, which is the second where `is_upper` holds."""
    log_tail = jnp.minimum(
        log_tail, -jnp.finfo(log_tail.dtype).tiny
    )  # With a tiny shape, rounding can exceed a probability of one.
    return swap_where(is_upper, log_tail, log1mexp(log_tail))


def _sum_continued_fraction(compute_terms: Callable[[Array], tuple[Array, Array, Array]], prototype: Array) -> Array:
    """Sum `1 + c_1 / (1 + c_2 / (1 + ...))`, in the shape of `prototype`, until every element has converged.

    `compute_terms(m)` returns `(odd_factor, odd_term, even_term)`, with `c_(2m+1) = odd_factor * odd_term` and
    `c_(2m+2) = even_term`. At an integer shape some `odd_factor` is zero and the fraction terminates, but its
    derivative does not, so the error bound treats `|odd_factor|` as at least 0.5.
    """
    tolerance = jnp.finfo(prototype.dtype).eps

    def append_term_pair(state: tuple[Array, ...]) -> tuple[Array, ...]:
        # `ratio` is that of the last two convergents' denominators, and `determinant` is their scaled determinant.
        m, convergent, ratio, determinant, error_bound, _ = state
        odd_factor, odd_term, even_term = compute_terms(m)
        partial_denominator = 1 + odd_factor * odd_term * ratio
        inverse_denominator = 1 / (partial_denominator + even_term)
        increment = odd_factor * odd_term * determinant * inverse_denominator
        error = jnp.maximum(jnp.abs(odd_factor), 0.5) * jnp.abs(odd_term * inverse_denominator) * error_bound
        is_active = jnp.any(error > tolerance * jnp.abs(convergent))
        return (
            m + 1,
            convergent + increment,
            partial_denominator * inverse_denominator,
            increment * even_term * inverse_denominator,
            error * jnp.abs(even_term * inverse_denominator),
            is_active,
        )

    ones = jnp.ones_like(prototype)
    initial_state: tuple[Array, ...] = (
        convert_to_float(0),
        ones,
        jnp.zeros_like(prototype),
        ones,
        ones,
        jnp.asarray(True),
    )
    return lax.while_loop(lambda state: state[-1] & (state[0] < _MAX_TERM_PAIRS), append_term_pair, initial_state)[1]


def _compute_log_gamma_kernel(x: Array, shape: Array) -> Array:
    """Return `log(x^a e^-x / (a^a e^-a))` for `a = shape`, in a form whose large terms do not cancel near `x = a`."""
    float_info = jnp.finfo(x.dtype)
    ratio = jnp.clip(x / shape, float_info.tiny, float_info.max)
    return shape * (jnp.log(ratio) - (ratio - 1))


def _compute_stirling_error(a: Array) -> Array:
    """Return `log Gamma(a)` minus Stirling's approximation."""
    is_large = a > 8
    series_argument = jnp.where(is_large, a, 8)
    direct_argument = jnp.where(is_large, 8, a)
    series = _evaluate_polynomial(_STIRLING_SERIES, series_argument**-2)
    return jnp.where(
        is_large,
        series / series_argument,
        gammaln(direct_argument) - (direct_argument - 0.5) * jnp.log(direct_argument) + direct_argument - LOG_SQRT_2PI,
    )


@jax.custom_jvp
def _compute_student_t_log_peak(df: Array) -> Array:
    """Return the log density at zero, `log(Gamma(a + 1/2) / (Gamma(a) sqrt(2 pi a)))` with `a = df / 2`.

    The recurrence of the gamma function increases `a` by eight, where the ratio's asymptotic series is exact.
    """
    a = df / 2
    inverse_shifted_shape = 1 / (a + 8)
    shift_factor = math.prod((a + k) * (a + (k + 1)) / (a + (k + 0.5)) ** 2 for k in range(8))
    return (
        inverse_shifted_shape * _evaluate_polynomial(_PEAK_SERIES, inverse_shifted_shape**2)
        + jnp.log(shift_factor) / 2
        - LOG_SQRT_2PI
    )


@_compute_student_t_log_peak.defjvp
def _differentiate_student_t_log_peak(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # Reverse mode would keep every factor of the product, and XLA compiles a kernel for each.
    a = primals[0] / 2
    inverse_square = 1 / (a + 8) ** 2
    shift_derivative = sum(0.25 / ((a + k) * (a + (k + 0.5)) * (a + (k + 1))) for k in range(8))
    return _compute_student_t_log_peak(*primals), tangents[0] * (
        (shift_derivative - inverse_square * _evaluate_polynomial(_PEAK_DERIVATIVE_SERIES, inverse_square)) / 2
    )


def _evaluate_polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    """Apply Horner's rule to `coefficients`, which start at the highest power."""
    polynomial_value = jnp.zeros_like(x)
    for coefficient in coefficients:
        polynomial_value = coefficient + polynomial_value * x
    return polynomial_value


def _clip_df(df: Array) -> Array:
    """Clip `df` to the value beyond which the distribution is normal to the last digit."""
    return jnp.minimum(convert_to_float(df), jnp.finfo(convert_to_float(df).dtype).eps ** -1.5)


@jax.custom_jvp
def compute_log1p_square(x: Array) -> Array:
    """Return `log(1 + x^2)` without overflow."""
    is_large = jnp.abs(x) > 1 / jnp.finfo(x.dtype).eps
    return jnp.where(is_large, 2, 1) * _compute_log1p(jnp.where(is_large, jnp.abs(x), x**2))


@compute_log1p_square.defjvp
def _differentiate_log1p_square(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,) = primals
    is_large = jnp.abs(x) > 1 / jnp.finfo(x.dtype).eps
    return compute_log1p_square(x), tangents[0] * (
        jnp.where(is_large, 2, 2 * x) / jnp.where(is_large, x, 1 + jnp.where(is_large, 0, x) ** 2)
    )


def _compute_log1p(x: Array) -> Array:
    """Return `log(1 + x)` for `x >= 0`, by arithmetic that vectorises.

    In float64 XLA calls the C library for each element: a Student-t density takes 3.3 ns with it, and 1.9 ns with this.
    """
    if x.dtype != jnp.float64:
        return jnp.log1p(x)
    # With 1 + x = 2^power (1 + remainder) and the second factor within sqrt(2) of 1, the series of arctanh is short.
    bits = lax.bitcast_convert_type(1 + x, jnp.int64)
    power = (bits - _SQRT_HALF_BITS) >> 52
    remainder = jnp.where(power == 0, x, lax.bitcast_convert_type(bits - (power << 52), jnp.float64) - 1)
    ratio = remainder / (2 + remainder)
    return jnp.where(x < jnp.inf, power * math.log(2) + ratio * _evaluate_polynomial(_ARCTANH_SERIES, ratio**2), x)


def _differentiate_log_cdf_sf(log_density: Array, log_cdf_sf: LogCdfSf) -> tuple[Array, Array]:
    return jnp.exp(log_density - log_cdf_sf[0]), -jnp.exp(log_density - log_cdf_sf[1])


def _differentiate_gamma_log_cdf_sf(log_cdf_sf: LogCdfSf, x: Array, shape: Array) -> tuple[Array, Array]:
    # In the far tail the log density and the log survival cancel, and the hazard's expansion is more accurate.
    is_asymptotic = x > (shape + 1) * jnp.finfo(x.dtype).eps ** (-1 / 3)
    cdf_derivative, sf_derivative = _differentiate_log_cdf_sf(
        compute_gamma_log_density(x, shape), (log_cdf_sf[0], jnp.where(is_asymptotic, 0, log_cdf_sf[1]))
    )
    return cdf_derivative, jnp.where(is_asymptotic, (shape - 1) / jnp.where(is_asymptotic, x, 1) - 1, sf_derivative)


def define_derivatives(
    evaluate_function: Callable[..., LogCdfSf],
    compute_x_derivatives: Callable[..., tuple[Array, Array]],
    evaluate_primal: Callable[..., LogCdfSf] | None = None,
) -> Callable[..., LogCdfSf]:
    """Return `evaluate_function(x, *shapes)` with derivatives in `x` and, by forward mode, in the shapes.

    Those in `x` are `compute_x_derivatives(log_cdf_sf, x, *shapes)`. The function is elementwise, so one forward pass
    gives a shape's full Jacobian, and reverse mode never differentiates the loop. `evaluate_primal` computes the same
    values faster, by code that would be slow to compile with its derivatives.
    """
    function = jax.custom_jvp(evaluate_primal or evaluate_function)

    def compute_jvp(
        primals: tuple[Array, ...], tangents: tuple[Array | SymbolicZero, ...]
    ) -> tuple[LogCdfSf, LogCdfSf]:
        def differentiate_shape(index: int) -> tuple[LogCdfSf, LogCdfSf]:
            def evaluate_at_shape(shape: Array) -> LogCdfSf:
                return evaluate_function(*primals[:index], shape, *primals[index + 1 :])

            return jax.jvp(evaluate_at_shape, (primals[index],), (jnp.ones_like(primals[index]),))

        active_indices = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        log_cdf_sf = None
        partials = {}
        for index in active_indices:
            if index > 0:
                log_cdf_sf, partials[index] = differentiate_shape(index)
        log_cdf_sf = log_cdf_sf or function(*primals)
        if 0 in active_indices:
            partials[0] = compute_x_derivatives(log_cdf_sf, *primals)
        cdf_tangent, sf_tangent = (
            sum(
                (partials[index][tail_index] * tangents[index] for index in active_indices),
                jnp.zeros_like(log_cdf_sf[tail_index]),
            )
            for tail_index in (0, 1)
        )
        return log_cdf_sf, (cdf_tangent, sf_tangent)

    function.defjvp(compute_jvp, symbolic_zeros=True)
    return jax.jit(lambda *arguments: function(*map(convert_to_float, arguments)))


compute_student_t_log_cdf_sf = define_derivatives(
    _evaluate_student_t_fraction,
    lambda log_cdf_sf, t, df: _differentiate_log_cdf_sf(compute_student_t_log_density(t, df), log_cdf_sf),
    evaluate_primal=lambda t, df: _evaluate_student_t_fraction(t, df, unroll=True),
)
compute_gamma_log_cdf_sf = define_derivatives(_evaluate_gamma_fraction, _differentiate_gamma_log_cdf_sf)
compute_beta_log_cdf_sf = define_derivatives(
    lambda x, a, b: _evaluate_beta_fraction(x, 1 - x, a, b),
    lambda log_cdf_sf, x, a, b: _differentiate_log_cdf_sf(compute_beta_log_density(x, a, b), log_cdf_sf),
)
# The logit keeps the digits of both `x` and `1 - x`.
compute_logit_beta_log_cdf_sf = define_derivatives(
    lambda u, a, b: _evaluate_beta_fraction(jax.nn.sigmoid(u), jax.nn.sigmoid(-u), a, b),
    lambda log_cdf_sf, u, a, b: _differentiate_log_cdf_sf(
        compute_beta_log_kernel(jax.nn.sigmoid(u), jax.nn.sigmoid(-u), a, b), log_cdf_sf
    ),
)
