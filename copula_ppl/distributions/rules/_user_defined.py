"""The rules of user-defined classes: those given to `register_cdf`, and those that define the method `cdf`."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.distributions import Distribution, constraints

from copula_ppl.distributions._cdf import RULES, Rule, get_density_attributes, log_density, support_bounds
from copula_ppl.distributions._intervals import FiniteSetConstraint
from copula_ppl.distributions._log_space import LogCdfSf, convert_to_float, log1mexp, mix_log_values, swap_where
from copula_ppl.distributions.rules._counts import IntegerRule

# The exp-sinh rule on the positive half line, which suits both exponential and power tails.
_GRID, _SPACING = np.linspace(-3, 2.6, 29, retstep=True)
_NODES = np.exp(np.pi / 2 * np.sinh(_GRID))
_LOG_WEIGHTS = np.log(_NODES * np.pi / 2 * np.cosh(_GRID) * _SPACING)

_TERM_COUNT = 24
"""The number of masses that are summed in a far tail. A geometric series approximates the remainder."""

type DistributionFunction = Callable[[Distribution, Array], Array]


class _CdfMethodRule(Rule):
    """The rule of a class that has no other rule but defines the method `cdf`.

    That method rounds to zero or one in the far tails, where the rule integrates `log_prob` instead.
    """

    def find_unsupported_reason(self, d: Distribution) -> str | None:
        ancestors = type(d).__mro__
        attributes = get_density_attributes(d) | {"cdf"}
        defining_class = next(cls for cls in ancestors if attributes & vars(cls).keys())
        example_call = "cp.register_cdf(cls, log_cdf=...)"
        if defining_class is Distribution or "cdf" not in vars(defining_class):
            return f"define cdf in the class that defines log_prob and support, or give it one with {example_call}"
        if d.support is None or constraints.is_dependent(d.support) or isinstance(d.support, FiniteSetConstraint):
            return "its support must be an interval of real numbers or of integers"
        parent_rule = next(RULES[cls] for cls in ancestors if cls in RULES)
        if not d.support.is_discrete and parent_rule.has_atoms(d):
            return "it inherits both atoms and a density, and its cdf does not say where the atoms are"
        return None

    def select_instance_rule(self, d: Distribution) -> Rule:
        return _IntegerCdfMethodRule() if d.support.is_discrete else self

    def compute_log_cdf_sf(self, d: Distribution, x: Array) -> LogCdfSf:
        cdf = convert_to_float(d.cdf(x))
        is_upper = cdf > 0.5
        is_far_tail = jnp.where(is_upper, 1 - cdf, cdf) < jnp.finfo(cdf.dtype).eps ** (2 / 3)
        cdf = jnp.where(is_far_tail, 0.5, cdf)
        log_tail_integral = self.integrate_tail(
            d, jnp.broadcast_to(x, cdf.shape), jnp.where(is_upper, 1, -1), is_far_tail
        )
        log_tail = jnp.where(is_far_tail, log_tail_integral, jnp.log(jnp.where(is_upper, 1 - cdf, cdf)))
        return swap_where(is_upper, log_tail, log1mexp(log_tail))

    def integrate_tail(self, d: Distribution, x: Array, direction: Array, is_selected: Array) -> Array:
        """Return the log probability beyond `x` in `direction` (1 or -1), where `is_selected` holds."""
        lower, upper = support_bounds(d)
        bound = jnp.where(direction > 0, upper, lower)
        inverse_distance = jnp.where(jnp.isfinite(bound), 1 / jnp.where(jnp.isfinite(bound), jnp.abs(bound - x), 1), 0)
        derivative = lax.stop_gradient(jax.jvp(d.log_prob, (x,), (jnp.ones_like(x),))[1])
        rate = jnp.fmax(jnp.abs(derivative), inverse_distance)
        rate = jnp.where(is_selected & (rate > 0) & (rate < jnp.inf), rate, 1 + inverse_distance)
        # The offset t / (rate + t / distance) maps the half line of t to the rest of the support.
        denominator = rate[..., None] + convert_to_float(_NODES) * inverse_distance[..., None]
        points = x[..., None] + direction[..., None] * convert_to_float(_NODES) / denominator
        log_weights = convert_to_float(_LOG_WEIGHTS) + jnp.log(rate)[..., None] - 2 * jnp.log(denominator)
        return mix_log_values(log_weights, _compute_log_densities(d, points))

    def compute_mean(self, d: Distribution) -> Array:
        # An inherited mean may belong to another density.
        attributes = get_density_attributes(d) | {"mean"}
        defining_class = next(cls for cls in type(d).__mro__ if attributes & vars(cls).keys())
        return d.mean if "mean" in vars(defining_class) else super().compute_mean(d)


class _IntegerCdfMethodRule(_CdfMethodRule, IntegerRule):
    def integrate_tail(self, d: Distribution, x: Array, direction: Array, is_selected: Array) -> Array:
        points = (x + (direction > 0))[..., None] + direction[..., None] * np.arange(_TERM_COUNT)
        log_masses = _compute_log_densities(d, points)
        is_decreasing = (log_masses[..., -1] < log_masses[..., -2]) & (log_masses[..., -1] > -jnp.inf)
        log_ratio = jnp.where(is_decreasing, log_masses[..., -1] - log_masses[..., -2], -jnp.inf)
        return mix_log_values(
            jnp.where(np.arange(_TERM_COUNT) == _TERM_COUNT - 1, -log1mexp(log_ratio)[..., None], 0), log_masses
        )


def _compute_log_densities(d: Distribution, points: Array) -> Array:
    """Return the log densities of (..., point) values, with minus infinity and a zero derivative for an overflow."""
    evaluate_points = jax.vmap(lambda x: log_density(d, x), -1, -1)
    is_valid = jnp.isfinite(lax.stop_gradient(evaluate_points(points)))
    return jnp.where(is_valid, evaluate_points(jnp.where(is_valid, points, jnp.nan)), -jnp.inf)


def register_cdf(
    cls: type,
    log_cdf: DistributionFunction,
    log_sf: DistributionFunction | None = None,
    quantile: DistributionFunction | None = None,
) -> None:
    """Give a class of continuous or integer-valued scalar distributions a CDF, so that it can be a marginal.

    Subclasses inherit it unless they change `log_prob` or `support`.

    Parameters
    ----------
    cls
        A subclass of `numpyro.distributions.Distribution`, with a `log_prob` and a `support`. If that support is
        discrete, the values are the integers in it.
    log_cdf
        A JAX function of `(distribution, value)`. It is only called on values strictly inside the support, or, for
        an integer-valued class, on its integers (as floats) below the largest.
    log_sf
        Likewise, for `log P(X > value)`. By default it is `log(1 - exp(log_cdf))`, which is as exact as `log_cdf` is
        near zero.
    quantile
        A function of `(distribution, probability)`. It starts the root search, which refines it in the tails and gives
        it derivatives; an approximation is sufficient.
    """
    if not (isinstance(cls, type) and issubclass(cls, Distribution)):
        raise TypeError(f"cls must be a subclass of numpyro.distributions.Distribution, got {cls!r}.")
    for name, function in {"log_cdf": log_cdf, "log_sf": log_sf, "quantile": quantile}.items():
        if not callable(function) and (function is not None or name == "log_cdf"):
            raise TypeError(f"{name} must be a function of (distribution, value), got {function!r}.")
    RULES[cls] = _RegisteredRule(log_cdf, log_sf, quantile)


@dataclass(frozen=True)
class _RegisteredRule(Rule):
    log_cdf: DistributionFunction
    log_sf: DistributionFunction | None
    quantile: DistributionFunction | None

    def select_instance_rule(self, d: Distribution) -> Rule:
        return _RegisteredIntegerRule(self.log_cdf, self.log_sf, self.quantile) if d.support.is_discrete else self

    def compute_log_cdf_sf(self, d: Distribution, x: Array) -> LogCdfSf:
        log_cdf = self.log_cdf(d, x)
        if self.log_sf is not None:
            return log_cdf, self.log_sf(d, x)
        is_cdf_one = log_cdf >= 0
        return log_cdf, jnp.where(is_cdf_one, -jnp.inf, log1mexp(jnp.where(is_cdf_one, -1, log_cdf)))

    def estimate_quantile(self, d: Distribution, z: Array) -> Array:
        return super().estimate_quantile(d, z) if self.quantile is None else self.quantile(d, jax.scipy.special.ndtr(z))

    def compute_mean(self, d: Distribution) -> Array:
        # An inherited mean belongs to another density.
        return d.mean if "mean" in vars(type(d)) else super().compute_mean(d)


class _RegisteredIntegerRule(_RegisteredRule, IntegerRule):
    pass


RULES[Distribution] = _CdfMethodRule()
