"""The CDF and the survival function without logarithms, for averages over many distributions."""

import math

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import erfc
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from copula_ppl.distributions._cdf import RULES, Rule, _evaluate_in_closed_support, _evaluate_in_open_support, get_rule
from copula_ppl.distributions._log_space import swap_where
from copula_ppl.distributions.rules._bounded import (
    _TAIL_SHAPE,
    TAIL_MASS,
    Bounded,
    _apply_link,
    _compute_continuous_masses,
    _compute_log_excess,
)

MIN_PROBABILITY = 1e-300
"""Inside the support, `split_mass` returns this in place of a smaller probability."""


def split_mass(d: Distribution, x: ArrayLike, is_strict: ArrayLike) -> tuple[Array, Array]:
    """Return `P(X <= x)` and `P(X > x)`, or `P(X < x)` and `P(X >= x)` where `is_strict` holds.

    Each has a small relative error down to `MIN_PROBABILITY`, and is zero only at an edge of the support or beyond it.
    """
    is_strict = jnp.asarray(is_strict)

    def split_in_support(d: Distribution, x: Array) -> tuple[Array, Array]:
        cdf, sf = _split_mass(d, x, is_strict)
        return jnp.maximum(cdf, MIN_PROBABILITY), jnp.maximum(sf, MIN_PROBABILITY)

    if not get_rule(d).has_atoms(d):
        return _evaluate_in_open_support(split_in_support, d, x, (0.0, 1.0), (1.0, 0.0))
    return _evaluate_in_closed_support(split_in_support, d, x, (0.0, 1.0), (1.0, 0.0), (~is_strict, is_strict))


def _split_mass(d: Distribution, x: Array, is_strict: Array) -> tuple[Array, Array]:
    rule = get_rule(d)
    if rule is RULES[Bounded]:
        return _split_bounded_mass(d, x, is_strict)
    has_direct_score = type(rule).compute_normal_score is not Rule.compute_normal_score
    if has_direct_score and not rule.has_atoms(d):
        z = rule.compute_normal_score(d, x)
        smaller_tail = 0.5 * erfc(math.sqrt(0.5) * jnp.abs(z))
        return swap_where(z < 0, 1 - smaller_tail, smaller_tail)
    log_cdf, log_sf = rule.split_log_mass(d, x, is_strict) if rule.has_atoms(d) else rule.compute_log_cdf_sf(d, x)
    return jnp.exp(log_cdf), jnp.exp(log_sf)


def _split_bounded_mass(d: Bounded, x: Array, is_strict: Array) -> tuple[Array, Array]:
    lower, upper = d.get_bounds()
    masses = _compute_continuous_masses(d)
    is_inside, linked_value, _ = _apply_link(d, x)
    body_cdf, body_sf = _split_mass(d.base_dist, linked_value, is_strict)
    mass_below, mass_above = masses.split_outside_body(
        [jnp.where(is_strict, atom.value < x, atom.value <= x) for atom in masses.atoms]
    )
    body_mass = jnp.exp(masses.log_body)
    cdf = mass_below + body_mass * jnp.where(is_inside, body_cdf, x > lower)
    sf = mass_above + body_mass * jnp.where(is_inside, body_sf, x <= lower)
    outer_mass = TAIL_MASS * jnp.exp(-_TAIL_SHAPE * _compute_log_excess(d, x))
    outer_cdf, outer_sf = swap_where(x > upper, outer_mass, 1 - outer_mass)
    is_outside = (x < lower) | (x > upper)
    return jnp.where(is_outside, outer_cdf, cdf), jnp.where(is_outside, outer_sf, sf)
