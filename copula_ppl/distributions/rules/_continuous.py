"""The rules of NumPyro's continuous families that are not built from another distribution."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import erf, erfinv
from numpyro.distributions import Distribution

from copula_ppl._runtime.programs import jit
from copula_ppl.distributions._cdf import RULES, Rule
from copula_ppl.distributions._log_space import (
    LogCdfSf,
    compute_magnitude,
    convert_to_float,
    log1mexp,
    score_from_tails,
    swap_where,
    tails_from_score,
)
from copula_ppl.distributions._root_finding import solve_scores
from copula_ppl.distributions._special_functions import (
    compute_beta_log_cdf_sf,
    compute_beta_log_density,
    compute_gamma_log_cdf_sf,
    compute_gamma_log_density,
    compute_log1p_square,
    compute_student_t_log_cdf_sf,
    compute_student_t_log_density,
)

_LOG_ERF_DERIVATIVE = math.log(2 / math.sqrt(math.pi))


class _ContinuousRule(Rule):
    """A family defined by the functions `compute_log_cdf_sf(x, *parameters)` and `invert_score(z, *parameters)`.

    `parameter_names` lists the attributes that they take, separated by spaces. Both are jitted, so that an eager call
    compiles only once. `is_heavy_tailed` is the value of `has_power_tails`.
    """

    is_stackable = True

    def __init__(
        self,
        parameter_names: str,
        compute_log_cdf_sf: Callable[..., LogCdfSf],
        invert_score: Callable[..., Array],
        is_heavy_tailed: bool = False,
    ) -> None:
        self.parameter_names = parameter_names.split()
        self.log_cdf_sf_function = jax.jit(compute_log_cdf_sf)
        self.quantile_function = jax.jit(invert_score)
        self.is_heavy_tailed = is_heavy_tailed

    def get_parameters(self, d: Distribution) -> list[Array]:
        return [convert_to_float(getattr(d, name)) for name in self.parameter_names]

    def compute_log_cdf_sf(self, d: Distribution, x: Array) -> LogCdfSf:
        return self.log_cdf_sf_function(x, *self.get_parameters(d))

    def invert_normal_score(self, d: Distribution, z: Array) -> Array:
        return self.quantile_function(z, *self.get_parameters(d))

    def compute_mean(self, d: Distribution) -> Array:
        return d.mean

    def has_power_tails(self, d: Distribution) -> bool:
        return self.is_heavy_tailed


class _LocationScaleRule(_ContinuousRule):
    """A family defined by its functions at `loc=0` and `scale=1`. `shape_names` lists its other parameters."""

    def __init__(
        self,
        compute_log_cdf_sf: Callable[..., LogCdfSf],
        invert_score: Callable[..., Array],
        shape_names: str = "",
        is_heavy_tailed: bool = False,
    ) -> None:
        super().__init__(
            f"loc scale {shape_names}",
            lambda x, loc, scale, *shapes: compute_log_cdf_sf(_standardize_value(x, loc, scale), *shapes),
            lambda z, loc, scale, *shapes: loc + scale * invert_score(z, *shapes),
            is_heavy_tailed,
        )


class _NormalRule(_LocationScaleRule):
    def compute_normal_score(self, d: Distribution, x: Array) -> Array:
        return _standardize_value(x, *self.get_parameters(d))


class _StudentTRule(_LocationScaleRule):
    def compute_log_density(self, d: Distribution, x: Array) -> Array:
        # NumPyro's difference of log gammas loses its digits as df grows.
        loc, scale, df = self.get_parameters(d)
        return compute_student_t_log_density(_standardize_value(x, loc, scale), df) - jnp.log(scale)


class _CauchyRule(_LocationScaleRule):
    def compute_log_density(self, d: Distribution, x: Array) -> Array:
        # NumPyro's log density squares the value, which overflows at a score of nine in float32.
        loc, scale = self.get_parameters(d)
        return -compute_log1p_square(_standardize_value(x, loc, scale)) - jnp.log(math.pi * scale)


class _AsymmetricLaplaceQuantileRule(_ContinuousRule):
    def get_parameters(self, d: Distribution) -> list[Array]:
        """Return the parameters of the equivalent `AsymmetricLaplace`."""
        loc, scale, level = super().get_parameters(d)
        asymmetry = (1 / (1 / level - 1)) ** 0.5
        return [loc, scale * asymmetry / level, asymmetry]


class _GompertzRule(_ContinuousRule):
    # NumPyro's closed form runs JAX's exponential integral, which is very slow to converge under vmap.
    compute_mean = Rule.compute_mean


@jit
def _standardize_value(x: Array, loc: Array, scale: Array) -> Array:
    max_float = jnp.finfo(x.dtype).max
    return jnp.clip((x - loc) / scale, -max_float, max_float)


def _create_symmetric_functions(
    compute_log_sf: Callable[[Array], Array], invert_log_sf: Callable[[Array], Array]
) -> tuple[Callable, Callable]:
    """Return a symmetric family's two functions, from `log P(T > t)` for `t >= 0` and its inverse."""

    def compute_log_cdf_sf(t: Array) -> LogCdfSf:
        log_tail = compute_log_sf(compute_magnitude(t))
        return swap_where(t < 0, jnp.log1p(-jnp.exp(log_tail)), log_tail)

    return (
        compute_log_cdf_sf,
        lambda z: jnp.where(z < 0, -1, 1) * invert_log_sf(tails_from_score(compute_magnitude(z))[1]),
    )


def _compute_cauchy_log_sf(t: Array) -> Array:
    # The derivative of the arctangent squares t, so the far tail uses its limit 1 / t.
    is_asymptotic = t > 1 / jnp.finfo(t.dtype).eps
    return jnp.where(is_asymptotic, -1, 1) * jnp.log(
        jnp.where(is_asymptotic, t, jnp.arctan2(1, jnp.where(is_asymptotic, 1, t)))
    ) - math.log(math.pi)


def _apply_in_log_space(function: Callable[[Array], Array], log_x: Array) -> Array:
    """Return `log(function(exp(log_x)))` without underflow, for a `function` that is the identity near zero."""
    is_small = log_x < math.log(jnp.finfo(log_x.dtype).eps) - 2
    return jnp.where(is_small, log_x, jnp.log(function(jnp.exp(jnp.where(is_small, -1, log_x)))))


def _invert_cauchy_log_sf(log_p: Array) -> Array:
    """Return `1 / tan(pi p)`, in a form whose derivative does not overflow."""
    is_asymptotic = log_p < math.log(jnp.finfo(log_p.dtype).eps)
    return jnp.where(
        is_asymptotic, jnp.exp(-log_p) / math.pi, 1 / jnp.tan(math.pi * jnp.exp(jnp.where(is_asymptotic, -1, log_p)))
    )


def _convert_from_log_hazard(log_hazard: Array) -> LogCdfSf:
    """Return the log CDF and survival function from the log of the cumulative hazard `H = -log P(X > x)`."""
    hazard = jnp.exp(jnp.minimum(log_hazard, math.log(jnp.finfo(log_hazard.dtype).max) - 1e-3))
    is_small = hazard < jnp.finfo(hazard.dtype).eps
    return jnp.where(is_small, log_hazard, log1mexp(-jnp.where(is_small, 1, hazard))), -hazard


def _convert_to_log_hazard(log_cdf: Array, log_sf: Array) -> Array:
    """Invert `_convert_from_log_hazard`."""
    is_small = -log_sf < jnp.finfo(log_sf.dtype).eps
    return jnp.where(is_small, log_cdf, jnp.log(jnp.where(is_small, 1, -log_sf)))


def _create_hazard_functions(
    parameter_names: str, compute_log_hazard: Callable[..., Array], invert_log_hazard: Callable[..., Array]
) -> tuple[str, Callable[..., LogCdfSf], Callable[..., Array]]:
    """Return the arguments of `_ContinuousRule`, from a log cumulative hazard and its inverse."""
    return (
        parameter_names,
        lambda x, *arguments: _convert_from_log_hazard(compute_log_hazard(x, *arguments)),
        lambda z, *arguments: invert_log_hazard(_convert_to_log_hazard(*tails_from_score(z)), *arguments),
    )


def _compute_asymmetric_laplace_log_cdf_sf(x: Array, loc: Array, scale: Array, asymmetry: Array) -> LogCdfSf:
    # The mass on the left is k^2 / (1 + k^2), and decays over the length scale * k; on the right, k becomes 1 / k.
    t = _standardize_value(x, loc, scale)
    decay_rate = jnp.where(t < 0, 1 / asymmetry, asymmetry)
    log_tail = -jnp.log1p(decay_rate**2) - compute_magnitude(t) * decay_rate
    return swap_where(t < 0, log1mexp(log_tail), log_tail)


def _invert_asymmetric_laplace(z: Array, loc: Array, scale: Array, asymmetry: Array) -> Array:
    log_cdf, log_sf = tails_from_score(z)
    left_exponent = log_cdf + jnp.log1p(asymmetry**-2)
    right_exponent = log_sf + jnp.log1p(asymmetry**2)
    return loc + scale * jnp.where(left_exponent < 0, left_exponent * asymmetry, -right_exponent / asymmetry)


def _compute_uniform_log_cdf_sf(x: Array, low: Array, high: Array) -> LogCdfSf:
    is_upper = high - x < x - low
    fraction = jnp.where(is_upper, high - x, x - low) / (high - low)
    return swap_where(is_upper, jnp.log(fraction), jnp.log1p(-fraction))


def _invert_uniform(z: Array, low: Array, high: Array) -> Array:
    distance = (high - low) * jnp.exp(tails_from_score(compute_magnitude(z))[1])
    return jnp.where(z < 0, low + distance, high - distance)


def _solve_quantiles(
    compute_log_cdf_sf: Callable[..., LogCdfSf],
    compute_log_density: Callable[..., Array],
    z: Array,
    shapes: tuple,
    bounds: tuple,
    initial_values: Array,
) -> Array:
    low, high = bounds
    return solve_scores(
        lambda y: (score_from_tails(*compute_log_cdf_sf(y, *shapes)), compute_log_density(y, *shapes)),
        z,
        low,
        high,
        initial_values,
    )


def _invert_student_t(z: Array, df: Array) -> Array:
    # z^2 is close to (df - 1/2) log(1 + t^2 / df) for large df, and to df times that logarithm in the far tail.
    exponent = jnp.minimum(z**2 / (df - 0.5 * df / (df + 1)), math.log(jnp.finfo(z.dtype).max) - 8)
    initial_values = jnp.sign(z) * jnp.sqrt(df) * jnp.sqrt(jnp.expm1(exponent))
    initial_values = jnp.where(jnp.isfinite(initial_values), initial_values, z)
    return _solve_quantiles(
        compute_student_t_log_cdf_sf, compute_student_t_log_density, z, (df,), (-jnp.inf, jnp.inf), initial_values
    )


def estimate_gamma_quantile(z: Array, shape: Array) -> Array:
    """Return the larger of Wilson and Hilferty's approximation and a lower bound that is tight near zero."""
    cube_estimate = shape * (1 - 1 / (9 * shape) + z / (3 * jnp.sqrt(shape))) ** 3
    lower_bound = jnp.exp((tails_from_score(z)[0] + jax.scipy.special.gammaln(shape + 1)) / shape)
    return jnp.maximum(jnp.maximum(cube_estimate, lower_bound), jnp.finfo(z.dtype).tiny)


def _invert_gamma(z: Array, shape: Array, rate: Array) -> Array:
    initial_values = estimate_gamma_quantile(z, shape)
    unit_rate_quantile = _solve_quantiles(
        compute_gamma_log_cdf_sf, compute_gamma_log_density, z, (shape,), (0.0, jnp.inf), initial_values
    )
    return _clip_to_positive(unit_rate_quantile / rate)


def _invert_beta(z: Array, a: Array, b: Array) -> Array:
    initial_values = jax.nn.sigmoid(jnp.log(a / b) + z * jnp.sqrt(1 / a + 1 / b))
    return _solve_quantiles(compute_beta_log_cdf_sf, compute_beta_log_density, z, (a, b), (0.0, 1.0), initial_values)


def _clip_to_positive(x: Array) -> Array:
    """Clip a product that has underflowed or overflowed to the positive finite floats."""
    float_info = jnp.finfo(x.dtype)
    return jnp.where(x < float_info.tiny, float_info.tiny, jnp.where(x > float_info.max, float_info.max, x))


def _compute_scaled_gamma_log_cdf_sf(x: Array, shape: Array, rate: Array) -> LogCdfSf:
    return compute_gamma_log_cdf_sf(_clip_to_positive(x * rate), shape)


def _compute_dagum_log_cdf_sf(x: Array, concentration: Array, sharpness: Array, scale: Array) -> LogCdfSf:
    # The log CDF is -concentration * softplus(exponent), so it is minus a cumulative hazard of the reversed variable.
    exponent = sharpness * (jnp.log(scale) - jnp.log(x))
    log_softplus = _convert_to_log_hazard(jax.nn.log_sigmoid(exponent), jax.nn.log_sigmoid(-exponent))
    return _convert_from_log_hazard(jnp.log(concentration) + log_softplus)[::-1]


def _invert_dagum(z: Array, concentration: Array, sharpness: Array, scale: Array) -> Array:
    log_sigmoid, log_complement = _convert_from_log_hazard(
        _convert_to_log_hazard(*tails_from_score(-z)) - jnp.log(concentration)
    )
    return scale * jnp.exp((log_complement - log_sigmoid) / sharpness)


def _compute_levy_log_cdf_sf(x: Array, loc: Array, scale: Array) -> LogCdfSf:
    # The value is loc + scale / Z^2, so the CDF is P(|Z| > t) with t = sqrt(scale / (x - loc)).
    log_t = (jnp.log(scale) - jnp.log(x - loc)) / 2
    is_upper = log_t < 0
    log_cdf = _LOG_2 + tails_from_score(jnp.exp(jnp.where(is_upper, 0, log_t)))[1]
    log_linear_term = jnp.where(is_upper, log_t, 0) + _LOG_ERF_DERIVATIVE - _LOG_2 / 2
    log_sf = _apply_in_log_space(lambda linear_term: erf(linear_term * math.exp(-_LOG_ERF_DERIVATIVE)), log_linear_term)
    log_tail = jnp.where(is_upper, log_sf, log_cdf)
    return swap_where(is_upper, log_tail, log1mexp(log_tail))


def _invert_levy(z: Array, loc: Array, scale: Array) -> Array:
    log_tail = tails_from_score(compute_magnitude(z))[1]
    lower_log_t = jnp.log(score_from_tails(convert_to_float(0), log_tail - _LOG_2))
    log_linear_term = _apply_in_log_space(lambda level: erfinv(level) * math.exp(_LOG_ERF_DERIVATIVE), log_tail)
    return loc + scale * jnp.exp(-2 * jnp.where(z < 0, lower_log_t, log_linear_term - _LOG_ERF_DERIVATIVE + _LOG_2 / 2))


def _compute_log_ratio(larger: Array, smaller: Array) -> Array:
    """Return `log(larger / smaller)`, exact for close arguments, and a large finite number where `smaller` is zero."""
    is_close = larger < 2 * smaller
    log1p_ratio = jnp.log1p((larger - smaller) / jnp.where(is_close, smaller, larger))
    log_difference = jnp.log(larger) - jnp.log(jnp.where(smaller > 0, smaller, 1))
    return jnp.where(is_close, log1p_ratio, jnp.where(smaller > 0, log_difference, 1e15))


def _integrate_exponential(rate: Array, length: Array) -> Array:
    """Return the log of the integral of `exp(-rate * t)` from zero to `length`, smooth as `rate` falls to zero."""
    exponent = rate * length
    is_small = exponent < jnp.finfo(exponent.dtype).eps ** 0.25
    series_argument = jnp.where(is_small, exponent, 0)
    closed_form = log1mexp(-jnp.where(is_small, 1, exponent)) - jnp.log(jnp.where(is_small, 1, rate))
    return jnp.where(is_small, jnp.log(length) - series_argument / 2 + series_argument**2 / 24, closed_form)


@jit
def _integrate_power(alpha: Array, low: Array, high: Array) -> Array:
    """Return the log of the integral of `x ** alpha` from `low` to `high`."""
    power = alpha + 1
    log_peak = power * jnp.log(jnp.where(power < 0, low, high))
    return log_peak + _integrate_exponential(compute_magnitude(power), _compute_log_ratio(high, low))


class _DoublyTruncatedPowerLawRule(Rule):
    def compute_log_cdf_sf(self, d: dist.DoublyTruncatedPowerLaw, x: Array) -> LogCdfSf:
        alpha, low, high = map(convert_to_float, (d.alpha, d.low, d.high))
        log_mass_below = _integrate_power(alpha, low, x)
        log_mass_above = _integrate_power(alpha, x, high)
        log_tail = jnp.where(log_mass_above < log_mass_below, log_mass_above, log_mass_below) - _integrate_power(
            alpha, low, high
        )
        return swap_where(log_mass_above < log_mass_below, log_tail, log1mexp(log_tail))

    def compute_log_density(self, d: dist.DoublyTruncatedPowerLaw, x: Array) -> Array:
        alpha, low, high = map(convert_to_float, (d.alpha, d.low, d.high))
        return alpha * jnp.log(x) - _integrate_power(alpha, low, high)

    def compute_mean(self, d: dist.DoublyTruncatedPowerLaw) -> Array:
        alpha, low, high = map(convert_to_float, (d.alpha, d.low, d.high))
        return jnp.exp(_integrate_power(alpha + 1, low, high) - _integrate_power(alpha, low, high))


class _LowerTruncatedPowerLawRule(_ContinuousRule):
    def compute_mean(self, d: dist.LowerTruncatedPowerLaw) -> Array:
        alpha, low = self.get_parameters(d)
        return jnp.where(alpha < -2, low * (alpha + 1) / jnp.where(alpha < -2, alpha + 2, 1), jnp.inf)


_GAMMA = _ContinuousRule("concentration rate", _compute_scaled_gamma_log_cdf_sf, _invert_gamma)
_BETA = _ContinuousRule("concentration1 concentration0", compute_beta_log_cdf_sf, _invert_beta)
_ASYMMETRIC_LAPLACE = (_compute_asymmetric_laplace_log_cdf_sf, _invert_asymmetric_laplace)
_LOG_2 = math.log(2)
_LOG_HALF_PI = math.log(math.pi / 2)

RULES.update(
    {
        dist.Normal: _NormalRule(tails_from_score, lambda z: z),
        dist.StudentT: _StudentTRule(compute_student_t_log_cdf_sf, _invert_student_t, "df", is_heavy_tailed=True),
        dist.Laplace: _LocationScaleRule(
            *_create_symmetric_functions(lambda t: -t - _LOG_2, lambda log_p: -log_p - _LOG_2)
        ),
        dist.Logistic: _LocationScaleRule(
            *_create_symmetric_functions(
                lambda t: -jax.nn.softplus(t), lambda log_p: jnp.log1p(-jnp.exp(log_p)) - log_p
            )
        ),
        dist.Cauchy: _CauchyRule(
            *_create_symmetric_functions(_compute_cauchy_log_sf, _invert_cauchy_log_sf), is_heavy_tailed=True
        ),
        dist.SoftLaplace: _LocationScaleRule(
            *_create_symmetric_functions(
                lambda t: _apply_in_log_space(jnp.arctan, -t) - _LOG_HALF_PI,
                lambda log_p: -_apply_in_log_space(jnp.tan, log_p + _LOG_HALF_PI),
            )
        ),
        dist.Gumbel: _LocationScaleRule(
            lambda t: _convert_from_log_hazard(-t)[::-1], lambda z: -_convert_to_log_hazard(*tails_from_score(-z))
        ),
        dist.AsymmetricLaplace: _ContinuousRule("loc scale asymmetry", *_ASYMMETRIC_LAPLACE),
        dist.AsymmetricLaplaceQuantile: _AsymmetricLaplaceQuantileRule("loc scale quantile", *_ASYMMETRIC_LAPLACE),
        dist.Uniform: _ContinuousRule("low high", _compute_uniform_log_cdf_sf, _invert_uniform),
        dist.Gamma: _GAMMA,
        dist.Beta: _BETA,
        dist.BetaProportion: _BETA,
        dist.Exponential: _ContinuousRule(
            *_create_hazard_functions(
                "rate", lambda x, rate: jnp.log(x) + jnp.log(rate), lambda log_hazard, rate: jnp.exp(log_hazard) / rate
            )
        ),
        dist.Weibull: _ContinuousRule(
            *_create_hazard_functions(
                "scale concentration",
                lambda x, scale, power: power * (jnp.log(x) - jnp.log(scale)),
                lambda log_hazard, scale, power: scale * jnp.exp(log_hazard / power),
            )
        ),
        dist.Gompertz: _GompertzRule(
            *_create_hazard_functions(
                "concentration rate",
                lambda x, shape, rate: jnp.log(shape) + rate * x + log1mexp(-rate * x),
                lambda log_hazard, shape, rate: jnp.log1p(jnp.exp(log_hazard) / shape) / rate,
            )
        ),
        # For Kumaraswamy's distribution, x^a is the CDF that goes with the cumulative hazard H / b.
        dist.Kumaraswamy: _ContinuousRule(
            *_create_hazard_functions(
                "concentration1 concentration0",
                lambda x, a, b: jnp.log(b) + _convert_to_log_hazard(a * jnp.log(x), log1mexp(a * jnp.log(x))),
                lambda log_hazard, a, b: jnp.exp(_convert_from_log_hazard(log_hazard - jnp.log(b))[0] / a),
            )
        ),
    }
)
RULES.update(
    {
        dist.Dagum: _ContinuousRule(
            "concentration sharpness scale", _compute_dagum_log_cdf_sf, _invert_dagum, is_heavy_tailed=True
        ),
        dist.Levy: _ContinuousRule("loc scale", _compute_levy_log_cdf_sf, _invert_levy, is_heavy_tailed=True),
        dist.DoublyTruncatedPowerLaw: _DoublyTruncatedPowerLawRule(),
        dist.LowerTruncatedPowerLaw: _LowerTruncatedPowerLawRule(
            *_create_hazard_functions(
                "alpha low",
                lambda x, alpha, low: jnp.log(-(alpha + 1) * _compute_log_ratio(x, low)),
                lambda log_hazard, alpha, low: low * jnp.exp(-jnp.exp(log_hazard) / (alpha + 1)),
            ),
            is_heavy_tailed=True,
        ),
    }
)
