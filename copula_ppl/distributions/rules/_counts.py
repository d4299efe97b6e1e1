"""The rules of integer-valued distributions."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.special import gammaln
from numpyro.distributions import Distribution

from copula_ppl.distributions._cdf import RULES, Rule, from_normal_score, log_density, support_bounds
from copula_ppl.distributions._log_space import LogCdfSf, convert_to_float, log1mexp, replace_non_finite, swap_where
from copula_ppl.distributions._root_finding import search_integers
from copula_ppl.distributions._special_functions import (
    compute_beta_log_kernel,
    compute_gamma_log_cdf_sf,
    compute_gamma_log_density,
    compute_logit_beta_log_cdf_sf,
    define_derivatives,
)
from copula_ppl.distributions.rules._continuous import estimate_gamma_quantile

_MAX_SUMMED_SCORE = 8.0
"""A sum over the values whose scores are within this limit omits about 1e-15 of the mass."""


class IntegerRule(Rule):
    """A distribution on the integers within its bounds. `compute_log_cdf_sf` receives those below the largest."""

    def has_atoms(self, d: Distribution) -> bool:
        return True

    def round_down(self, d: Distribution, x: Array) -> Array:
        return jnp.floor(x)

    def compute_log_mass(self, d: Distribution, k: Array) -> Array:
        return d.log_prob(k)

    def compute_log_density(self, d: Distribution, x: Array) -> Array:
        k = jnp.floor(x)
        return jnp.where(k == x, self.compute_log_mass(d, k), -jnp.inf)

    def split_log_mass(self, d: Distribution, x: Array, is_strict: Array) -> LogCdfSf:
        lower, upper = support_bounds(d)
        k = jnp.where(is_strict, jnp.ceil(x) - 1, jnp.floor(x))
        return self.compute_log_cdf_sf(d, lax.stop_gradient(jnp.maximum(jnp.minimum(k, upper - 1), lower)))

    def invert_normal_score(self, d: Distribution, z: Array) -> Array:
        initial_values = self.estimate_quantile(d, z) + jnp.zeros(d.batch_shape)
        return search_integers(lambda k: self.compute_log_cdf_sf(d, k), z, *support_bounds(d), initial_values)

    def compute_mean(self, d: Distribution) -> Array:
        return self.compute_clipped_mean(d, convert_to_float(-jnp.inf), convert_to_float(jnp.inf))

    def compute_clipped_mean(self, d: Distribution, lower: Array, upper: Array) -> Array:
        """Sum over the values. The number of terms varies, so the result has derivatives in forward mode only."""
        min_k, max_k = jax.vmap(lambda z: from_normal_score(d, z))(jnp.array([-_MAX_SUMMED_SCORE, _MAX_SUMMED_SCORE]))

        def add_term(state: tuple[Array, Array]) -> tuple[Array, Array]:
            k, partial_sum = state
            return k + 1, partial_sum + jnp.where(k > max_k, 0, jnp.clip(k, lower, upper) * jnp.exp(log_density(d, k)))

        def has_more_terms(state: tuple[Array, Array]) -> Array:
            return jnp.any((state[0] <= max_k) & (state[0] + 1 > state[0]))

        return lax.while_loop(has_more_terms, add_term, (min_k, jnp.zeros_like(min_k + lower + upper)))[1]


class _CountRule(IntegerRule):
    """A family defined by array functions of `(k, *get_parameters(d))`, or of `(z, ...)` for `estimate_quantile`.

    `apply_size_bias` maps the parameters to those whose mass at `k - 1` is proportional to `k p(k)`.
    """

    is_stackable = True

    def __init__(
        self,
        get_parameters: Callable[[Distribution], tuple],
        compute_log_cdf_sf: Callable[..., LogCdfSf],
        compute_log_mass: Callable[..., Array],
        estimate_quantile: Callable[..., Array],
        apply_size_bias: Callable[..., tuple] | None = None,
    ) -> None:
        self.parameter_function = get_parameters
        self.log_cdf_sf_function = jax.jit(compute_log_cdf_sf)
        self.log_mass_function = jax.jit(compute_log_mass)
        self.size_bias_function = apply_size_bias

        def invert_score(z: Array, lower: Array, upper: Array, *parameters: Array) -> Array:
            initial_values = jnp.broadcast_arrays(estimate_quantile(z, *parameters), *parameters)[0]
            return search_integers(lambda k: compute_log_cdf_sf(k, *parameters), z, lower, upper, initial_values)

        self.quantile_function = jax.jit(invert_score)

    def get_parameters(self, d: Distribution) -> list[Array]:
        return [convert_to_float(value) for value in self.parameter_function(d)]

    def compute_log_cdf_sf(self, d: Distribution, x: Array) -> LogCdfSf:
        return self.log_cdf_sf_function(x, *self.get_parameters(d))

    def compute_log_mass(self, d: Distribution, k: Array) -> Array:
        return self.log_mass_function(k, *self.get_parameters(d))

    def invert_normal_score(self, d: Distribution, z: Array) -> Array:
        return self.quantile_function(z, *support_bounds(d), *lax.stop_gradient(self.get_parameters(d)))

    def compute_mean(self, d: Distribution) -> Array:
        return d.mean

    def compute_clipped_mean(self, d: Distribution, lower: Array, upper: Array) -> Array:
        if self.size_bias_function is None:
            return super().compute_clipped_mean(d, lower, upper)
        parameters = self.get_parameters(d)
        max_value = support_bounds(d)[1]

        def compute_cdf(k: Array, parameters: Sequence[Array], max_value: Array) -> Array:
            log_cdf_sf = self.log_cdf_sf_function(jnp.where((k >= 0) & (k < max_value), k, 0), *parameters)
            return jnp.where(k < 0, 0, jnp.where(k >= max_value, 1, jnp.exp(log_cdf_sf[0])))

        k = jnp.floor(jnp.stack(jnp.broadcast_arrays(lower, upper)))
        cdfs = jax.vmap(lambda k: compute_cdf(k, parameters, max_value))(k)
        biased_parameters = self.size_bias_function(*parameters)
        biased_cdfs = jax.vmap(lambda k: compute_cdf(k - 1, biased_parameters, max_value - 1))(k)
        clipped_contribution = replace_non_finite(lower) * cdfs[0] + replace_non_finite(upper) * (1 - cdfs[1])
        return clipped_contribution + self.compute_mean(d) * (biased_cdfs[1] - biased_cdfs[0])


def _clip_logit(logit: Array) -> Array:
    """Clip `logit` so that neither of its two probabilities, nor their odds, underflows."""
    max_logit = -0.8 * math.log(jnp.finfo(convert_to_float(logit).dtype).tiny)
    return jnp.clip(convert_to_float(logit), -max_logit, max_logit)


def _compute_logit(probs: Array) -> Array:
    probs = convert_to_float(probs)
    is_interior = (probs != 0) & (probs != 1)
    interior_probs = jnp.where(is_interior, probs, 0.5)
    return jnp.where(
        is_interior, jnp.log(interior_probs) - jnp.log1p(-interior_probs), jnp.where(probs == 0, -jnp.inf, jnp.inf)
    )


def _compute_logit_beta_kernel(logit: Array, a: Array, b: Array) -> Array:
    return compute_beta_log_kernel(jax.nn.sigmoid(logit), jax.nn.sigmoid(-logit), a, b)


def _create_poisson_rule() -> _CountRule:
    def clip_rate(rate: Array) -> Array:
        return jnp.maximum(rate, jnp.finfo(rate.dtype).tiny ** 0.8)

    return _CountRule(
        lambda d: (d.rate,),
        lambda k, rate: compute_gamma_log_cdf_sf(clip_rate(rate), k + 1)[::-1],
        lambda k, rate: jnp.where(k == 0, -rate, compute_gamma_log_density(clip_rate(rate), k + 1)),
        lambda z, rate: rate + z * jnp.sqrt(rate) + (z**2 + 2) / 6,
        lambda rate: (rate,),
    )


def _create_negative_binomial_rule(get_parameters: Callable[[Distribution], tuple]) -> _CountRule:
    """Return the rule of the failures before success number `r`. `get_parameters` returns a success's logit and `r`."""

    def compute_log_mass(k: Array, logit: Array, r: Array) -> Array:
        clipped_logit = _clip_logit(logit)
        log_mass = (
            _compute_logit_beta_kernel(clipped_logit, r, k + 1) - jax.nn.log_sigmoid(-clipped_logit) - jnp.log(r + k)
        )
        return jnp.where(k == 0, r * jax.nn.log_sigmoid(clipped_logit), log_mass)

    return _CountRule(
        get_parameters,
        lambda k, logit, r: compute_logit_beta_log_cdf_sf(_clip_logit(logit), r, k + 1),
        compute_log_mass,
        lambda z, logit, r: estimate_gamma_quantile(z, r * jax.nn.sigmoid(-logit)) / jax.nn.sigmoid(logit),
        lambda logit, r: (logit, r + 1),
    )


def _create_binomial_rule(get_parameters: Callable[[Distribution], tuple]) -> _CountRule:
    def compute_log_mass(k: Array, logit: Array, n: Array) -> Array:
        clipped_logit = _clip_logit(logit)
        return (
            _compute_logit_beta_kernel(clipped_logit, k + 1, n - k + 1)
            - jax.nn.log_sigmoid(clipped_logit)
            - jax.nn.log_sigmoid(-clipped_logit)
            - jnp.log(n + 1)
        )

    return _CountRule(
        get_parameters,
        lambda k, logit, n: compute_logit_beta_log_cdf_sf(-_clip_logit(logit), jnp.maximum(n - k, 1), k + 1),
        compute_log_mass,
        lambda z, logit, n: n * jax.nn.sigmoid(logit) + z * jnp.sqrt(n) / (2 * jnp.cosh(logit / 2)),
        lambda logit, n: (logit, n - 1),
    )


def _compute_beta_binomial_log_mass(k: Array, a: Array, b: Array, n: Array) -> Array:
    def compute_log_coefficient(count: Array, shape: Array) -> Array:
        return gammaln(count + shape) - gammaln(shape) - gammaln(count + 1)

    return compute_log_coefficient(k, a) + compute_log_coefficient(n - k, b) - compute_log_coefficient(n, a + b)


def _compute_beta_binomial_log_cdf_sf(k: Array, a: Array, b: Array, n: Array) -> LogCdfSf:
    """Sum the masses of all counts up to the largest `n`, because there is no closed form."""

    def add_term(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        j, log_cdf, log_sf = state
        log_mass = _compute_beta_binomial_log_mass(jnp.minimum(j, n), a, b, n)
        log_cdf = jnp.where(j <= k, jnp.logaddexp(log_cdf, log_mass), log_cdf)
        return j + 1, log_cdf, jnp.where((j > k) & (j <= n), jnp.logaddexp(log_sf, log_mass), log_sf)

    log_zero = jnp.full_like(k + a + b + n, jnp.finfo(k.dtype).min / 2)
    _, log_cdf, log_sf = lax.while_loop(
        lambda state: state[0] <= n.max(), add_term, (convert_to_float(0), log_zero, log_zero)
    )
    log_smaller_tail = jnp.minimum(log_cdf, log_sf)
    return swap_where(log_sf < log_cdf, log_smaller_tail, log1mexp(log_smaller_tail))


def _compute_uniform_log_cdf_sf(k: Array, low: Array, high: Array) -> LogCdfSf:
    log_count = jnp.log(high - low + 1)
    return jnp.log(k - low + 1) - log_count, jnp.log(high - k) - log_count


_GAMMA_POISSON = _create_negative_binomial_rule(lambda d: (jnp.log(convert_to_float(d.rate)), d.concentration))

RULES.update(
    {
        dist.Poisson: _create_poisson_rule(),
        dist.GammaPoisson: _GAMMA_POISSON,
        dist.NegativeBinomial2: _GAMMA_POISSON,
        dist.NegativeBinomialProbs: _create_negative_binomial_rule(lambda d: (-_compute_logit(d.probs), d.total_count)),
        dist.NegativeBinomialLogits: _create_negative_binomial_rule(lambda d: (-d.logits, d.total_count)),
        dist.GeometricProbs: _create_negative_binomial_rule(lambda d: (_compute_logit(d.probs), 1)),
        dist.GeometricLogits: _create_negative_binomial_rule(lambda d: (d.logits, 1)),
        dist.BinomialProbs: _create_binomial_rule(lambda d: (_compute_logit(d.probs), d.total_count)),
        dist.BinomialLogits: _create_binomial_rule(lambda d: (d.logits, d.total_count)),
        dist.BetaBinomial: _CountRule(
            lambda d: (d.concentration1, d.concentration0, d.total_count),
            define_derivatives(
                _compute_beta_binomial_log_cdf_sf, lambda log_cdf_sf, *_: jax.tree.map(jnp.zeros_like, log_cdf_sf)
            ),
            _compute_beta_binomial_log_mass,
            lambda z, a, b, n: n * jax.nn.sigmoid(jnp.log(a / b) + z * jnp.sqrt(1 / a + 1 / b)),
        ),
        dist.DiscreteUniform: _CountRule(
            lambda d: (d.low, d.high),
            _compute_uniform_log_cdf_sf,
            lambda k, low, high: -jnp.log(high - low + 1),
            lambda z, low, high: low + (high - low + 1) * jax.scipy.special.ndtr(z),
        ),
    }
)
