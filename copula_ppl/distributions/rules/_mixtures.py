"""The rules of mixtures, and of the wrappers that leave a distribution unchanged."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import Distribution

from copula_ppl.distributions._cdf import (
    RULES,
    Rule,
    compute_clipped_mean,
    estimate_center,
    from_normal_score,
    get_atom_values,
    get_body_bounds,
    get_rule,
    is_atom,
    log_density,
    log_tails,
    mean,
    normal_score,
    round_down,
    split_log_mass,
    support_bounds,
)
from copula_ppl.distributions._intervals import Bounds
from copula_ppl.distributions._log_space import LogCdfSf, mix_log_cdf_sf, mix_log_values, score_from_tails
from copula_ppl.distributions._root_finding import create_level_test, solve_scores
from copula_ppl.distributions.rules._categorical import compute_categorical_log_masses


class WrapperRule(Rule):
    """A distribution that equals its `base_dist`."""

    def compute_log_cdf_sf(self, d: Distribution, x: Array) -> LogCdfSf:
        return get_rule(d.base_dist).compute_log_cdf_sf(d.base_dist, x)

    def compute_normal_score(self, d: Distribution, x: Array) -> Array:
        return get_rule(d.base_dist).compute_normal_score(d.base_dist, x)

    def compute_log_density(self, d: Distribution, x: Array) -> Array:
        return get_rule(d.base_dist).compute_log_density(d.base_dist, x)

    def invert_normal_score(self, d: Distribution, z: Array) -> Array:
        return get_rule(d.base_dist).invert_normal_score(d.base_dist, z)

    def split_log_mass(self, d: Distribution, x: Array, is_strict: Array) -> LogCdfSf:
        return get_rule(d.base_dist).split_log_mass(d.base_dist, x, is_strict)

    def is_atom(self, d: Distribution, x: Array) -> Array:
        return get_rule(d.base_dist).is_atom(d.base_dist, x)

    def round_down(self, d: Distribution, x: Array) -> Array:
        return get_rule(d.base_dist).round_down(d.base_dist, x)

    def compute_clipped_mean(self, d: Distribution, lower: Array, upper: Array) -> Array:
        return compute_clipped_mean(d.base_dist, lower, upper)

    def get_support_bounds(self, d: Distribution) -> Bounds:
        return get_rule(d.base_dist).get_support_bounds(d.base_dist)

    def get_atom_values(self, d: Distribution) -> tuple[Array, ...]:
        return get_atom_values(d.base_dist)

    def get_body_bounds(self, d: Distribution) -> Bounds:
        return get_body_bounds(d.base_dist)

    def estimate_center(self, d: Distribution) -> Array:
        return estimate_center(d.base_dist)

    def compute_mean(self, d: Distribution) -> Array:
        return mean(d.base_dist)

    def get_base_distributions(self, d: Distribution) -> Sequence[Distribution]:
        return (d.base_dist,)


class MixtureRule(Rule):
    """A mixture whose weights are the probabilities of its `mixing_distribution`."""

    @abstractmethod
    def map_components[Result](self, function: Callable[..., Result], d: Distribution, *values: Array) -> Result:
        """Return `function(component, *values)` for every component, stacked on the last axis."""

    def compute_log_cdf_sf(self, d: Distribution, x: Array) -> LogCdfSf:
        return mix_log_cdf_sf(_compute_log_weights(d), *self.map_components(log_tails, d, x))

    def compute_log_density(self, d: Distribution, x: Array) -> Array:
        log_densities = self.map_components(log_density, d, x)
        if self.has_atoms(d) and not self.is_discrete(d):
            # Where a component has an atom, the densities of the others contribute no mass.
            atom_mask = self.map_components(is_atom, d, x) & (log_densities > -jnp.inf)
            log_densities = jnp.where(atom_mask == atom_mask.any(-1, keepdims=True), log_densities, -jnp.inf)
        return mix_log_values(_compute_log_weights(d), log_densities)

    def split_log_mass(self, d: Distribution, x: Array, is_strict: Array) -> LogCdfSf:
        return mix_log_cdf_sf(_compute_log_weights(d), *self.map_components(split_log_mass, d, x, is_strict))

    def is_atom(self, d: Distribution, x: Array) -> Array:
        return self.map_components(is_atom, d, x).any(-1)

    def round_down(self, d: Distribution, x: Array) -> Array:
        return self.map_components(round_down, d, x).max(-1)

    def invert_normal_score(self, d: Distribution, z: Array) -> Array:
        if self.is_discrete(d):
            return _search_atoms(d, z, self.map_components(from_normal_score, d, z))
        if self.has_atoms(d) or self.has_outer_tails(d):
            return _search_between_breakpoints(d, z, jax.lax.stop_gradient(self.estimate_quantile(d, z)))
        return super().invert_normal_score(d, z)

    def get_atom_values(self, d: Distribution) -> tuple[Array, ...]:
        atom_arrays = self.map_components(get_atom_values, d)
        return tuple(value for atom_array in atom_arrays for value in jnp.unstack(jnp.atleast_1d(atom_array), axis=-1))

    def get_body_bounds(self, d: Distribution) -> Bounds:
        lower, upper = map(jnp.atleast_1d, self.map_components(get_body_bounds, d))
        return lower.min(-1), upper.max(-1)

    def estimate_center(self, d: Distribution) -> Array:
        return _average_components(d, self.map_components(estimate_center, d))

    def compute_clipped_mean(self, d: Distribution, lower: Array, upper: Array) -> Array:
        return _average_components(d, self.map_components(compute_clipped_mean, d, lower, upper))

    def get_support_bounds(self, d: Distribution) -> Bounds:
        lower, upper = map(jnp.atleast_1d, self.map_components(support_bounds, d))
        return lower.min(-1), upper.max(-1)

    def estimate_quantile(self, d: Distribution, z: Array) -> Array:
        return jnp.sum(jnp.exp(_compute_log_weights(d)) * self.map_components(from_normal_score, d, z), -1)

    def compute_mean(self, d: Distribution) -> Array:
        return _average_components(d, self.map_components(mean, d))


class _SameFamilyMixtureRule(MixtureRule):
    def map_components[Result](self, function: Callable[..., Result], d: Distribution, *values: Array) -> Result:
        return function(d.component_distribution, *(value[..., None] for value in values))

    def get_base_distributions(self, d: Distribution) -> Sequence[Distribution]:
        return (d.component_distribution,)


class _GeneralMixtureRule(MixtureRule):
    def map_components[Result](self, function: Callable[..., Result], d: Distribution, *values: Array) -> Result:
        results = [function(component, *values) for component in d.component_distributions]
        return jax.tree.map(lambda *leaves: jnp.stack(jnp.broadcast_arrays(*leaves), -1), *results)

    def get_base_distributions(self, d: Distribution) -> Sequence[Distribution]:
        return d.component_distributions

    def get_atom_values(self, d: dist.MixtureGeneral) -> tuple[Array, ...]:
        return tuple(value for component in d.component_distributions for value in get_atom_values(component))

    def find_unsupported_reason(self, d: Distribution) -> str | None:
        if len({component.support.is_discrete for component in d.component_distributions}) > 1:
            return "it mixes discrete and continuous components; for a mass at zero, use Hurdle"
        return None


def _search_between_breakpoints(d: Distribution, z: Array, initial_values: Array) -> Array:
    """Return the atom or bound whose scores include `z`, or else the root between the two that enclose it."""
    values = (*support_bounds(d), *get_body_bounds(d), *get_atom_values(d))
    breakpoints = jnp.stack([jnp.broadcast_to(value, d.batch_shape) for value in values], -1)

    def compute_scores(is_strict: Array) -> Array:
        return score_from_tails(*jax.vmap(lambda x: split_log_mass(d, x, is_strict), -1, -1)(breakpoints))

    score_below, score_at = jax.lax.stop_gradient(jax.vmap(compute_scores)(jnp.array([True, False])))
    target_score = z[..., None]
    target_mask = (score_below <= target_score) & (target_score <= score_at)
    is_on_point = target_mask.any(-1)
    low = jnp.where(score_at < target_score, breakpoints, -jnp.inf).max(-1)
    high = jnp.where(score_below > target_score, breakpoints, jnp.inf).min(-1)

    def compute_score_and_log_density(y: Array) -> tuple[Array, Array]:
        # An element that needs no search gets an equation whose root is its starting value, zero.
        return jnp.where(is_on_point, z + y, normal_score(d, y)), log_density(d, y)

    bracket = jnp.where(is_on_point, -jnp.inf, low), jnp.where(is_on_point, jnp.inf, high)
    solution = solve_scores(
        compute_score_and_log_density, z, *jax.lax.stop_gradient(bracket), jnp.where(is_on_point, 0, initial_values)
    )
    return jnp.where(is_on_point, jnp.where(target_mask, breakpoints, jnp.inf).min(-1), solution)


def _search_atoms(d: Distribution, z: Array, quantiles: Array) -> Array:
    """Bisect between the components' `quantiles`, until the mass below the upper bound is less than `Phi(z)`."""
    is_level_reached = create_level_test(z)

    def bisect_bracket(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high, is_done = state
        midpoint = low / 2 + high / 2
        points = jnp.stack([midpoint, high])
        is_strict = jnp.array([False, True])
        is_reached_at_midpoint, is_reached_below_high = jax.vmap(
            lambda x, is_point_strict: is_level_reached(split_log_mass(d, x, is_point_strict))
        )(points, is_strict)
        is_done |= ~is_reached_below_high | ~((midpoint > low) & (midpoint < high))
        rounded_midpoint = jax.lax.stop_gradient(round_down(d, midpoint))
        return (
            jnp.where(is_reached_at_midpoint, low, midpoint),
            jnp.where(is_reached_at_midpoint & ~is_done, rounded_midpoint, high),
            is_done,
        )

    quantiles = jax.lax.stop_gradient(quantiles) + jnp.zeros((*d.batch_shape, 1))
    low = quantiles.min(-1)
    high = quantiles.max(-1)
    return jax.lax.while_loop(lambda state: ~state[2].all(), bisect_bracket, (low, high, low == high))[1]


def _average_components(d: Distribution, values: Array) -> Array:
    weights = jnp.exp(_compute_log_weights(d))
    return jnp.sum(weights * jnp.where(weights > 0, values, 0), -1)


def _compute_log_weights(d: Distribution) -> Array:
    return compute_categorical_log_masses(d.mixing_distribution)


RULES.update(dict.fromkeys([dist.ExpandedDistribution, dist.MaskedDistribution], WrapperRule()))
RULES.update({dist.MixtureSameFamily: _SameFamilyMixtureRule(), dist.MixtureGeneral: _GeneralMixtureRule()})
