"""Distributions that add atoms to a base distribution: a mass at zero, or the masses beyond fixed limits."""

from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from copula_ppl._runtime.programs import jit
from copula_ppl.distributions._cdf import (
    RULES,
    AtomRule,
    Rule,
    RuleDistribution,
    check_has_cdf,
    compute_clipped_mean,
    compute_unbroadcast_quantile,
    estimate_center,
    get_atom_values,
    get_body_bounds,
    has_atoms,
    is_atom,
    is_discrete,
    log_density,
    mean,
    round_down,
    split_log_mass,
    support_bounds,
)
from copula_ppl.distributions._intervals import Bounds, get_constraint_bounds
from copula_ppl.distributions._log_space import (
    LogCdfSf,
    add_log_masses,
    convert_to_float,
    is_concrete,
    log1mexp,
    mix_log_cdf_sf,
    mix_log_values,
    score_from_tails,
    subtract_log_masses,
    swap_where,
    tails_from_score,
)
from copula_ppl.distributions._root_finding import create_level_test
from copula_ppl.distributions.rules._categorical import compute_bernoulli_log_masses
from copula_ppl.distributions.rules._mixtures import WrapperRule


class _ZeroGated(RuleDistribution):
    """A mixture of a mass at zero and a non-negative `base`.

    NumPyro's `HurdleLogits` and `ZeroInflatedLogits` cannot replace it: they have no `cdf` or `icdf` method.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {"gate_logits": constraints.real}  # type: ignore[misc]
    pytree_data_fields = ("base_dist", "gate_logits")

    def __init__(self, gate_logits: ArrayLike, base: Distribution, *, validate_args: bool | None = None) -> None:
        check_has_cdf(base, "base")
        if _has_negative_support(base):
            raise ValueError(f"base must have no negative values, but {type(base).__name__} has some.")
        self.gate_logits = gate_logits
        self.base_dist = base
        super().__init__(jnp.broadcast_shapes(jnp.shape(gate_logits), base.batch_shape), validate_args=validate_args)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        gate_key, base_key = jax.random.split(key)
        values = self.base_dist.expand(self.batch_shape).sample(base_key, sample_shape)
        return jnp.where(
            jax.random.logistic(gate_key, jnp.shape(values)) < convert_to_float(self.gate_logits), 0, values
        )


class Hurdle(_ZeroGated):
    """Zero with the probability `sigmoid(gate_logits)`, and otherwise a draw from the positive continuous `base`."""

    support = constraints.nonnegative

    def __init__(self, gate_logits: ArrayLike, base: Distribution, *, validate_args: bool | None = None) -> None:
        super().__init__(gate_logits, base, validate_args=validate_args)
        if has_atoms(base):
            raise ValueError(f"base must be continuous, got {type(base).__name__}. For counts, use ZeroInflated.")


class ZeroInflated(_ZeroGated):
    """Zero with the probability `sigmoid(gate_logits)`, and otherwise a draw from the count distribution `base`."""

    support = constraints.nonnegative_integer

    def __init__(self, gate_logits: ArrayLike, base: Distribution, *, validate_args: bool | None = None) -> None:
        super().__init__(gate_logits, base, validate_args=validate_args)
        if not is_discrete(base):
            raise ValueError(f"base must be discrete, got {type(base).__name__}. For a continuous one, use Hurdle.")


class Censored(RuleDistribution):
    """A draw from `base`, continuous or discrete, clipped to fixed limits. Each limit has the mass at and beyond it."""

    pytree_data_fields = ("base_dist", "lower", "upper")

    def __init__(
        self,
        base: Distribution,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        check_has_cdf(base, "base")
        self.base_dist = base
        self.lower = -np.inf if lower is None else lower
        self.upper = np.inf if upper is None else upper
        if is_concrete(lower, upper) and not np.all(np.asarray(self.lower) < np.asarray(self.upper)):
            raise ValueError(f"lower must be below upper, got {lower} and {upper}.")
        shape = jnp.broadcast_shapes(base.batch_shape, jnp.shape(self.lower), jnp.shape(self.upper))
        super().__init__(shape, validate_args=validate_args)

    @property
    def support(self) -> constraints.Constraint:
        create_constraint = constraints.integer_interval if is_discrete(self) else constraints.interval
        return create_constraint(*support_bounds(self))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        values = self.base_dist.expand(self.batch_shape).sample(key, sample_shape)
        return _clip_to_limits(convert_to_float(values), *_get_limits(self))


class _AddedAtomsRule(AtomRule):
    def get_base_distributions(self, d: Distribution) -> Sequence[Distribution]:
        return (d.base_dist,)


class _ZeroGateRule(_AddedAtomsRule):
    """A mixture of a mass at zero and a base with no negative values."""

    def compute_log_weights(self, d: Distribution) -> LogCdfSf:
        """Return the log weights of the base and of the zero."""
        if isinstance(d, _ZeroGated | dist.HurdleLogits | dist.ZeroInflatedLogits):
            return compute_bernoulli_log_masses(logits=d.gate_logits)
        return compute_bernoulli_log_masses(probs=d.gate)

    def get_support_bounds(self, d: Distribution) -> Bounds:
        return 0.0, support_bounds(d.base_dist)[1]

    def split_log_mass(self, d: Distribution, x: Array, is_strict: Array) -> LogCdfSf:
        log_cdf, log_sf = split_log_mass(d.base_dist, x, is_strict)
        return mix_log_cdf_sf(
            _stack_pair(*self.compute_log_weights(d)), _stack_pair(log_cdf, 0.0), _stack_pair(log_sf, -jnp.inf)
        )

    def compute_log_density(self, d: Distribution, x: Array) -> Array:
        log_weights = self.compute_log_weights(d)
        base_log_density = log_density(d.base_dist, x)
        zero_log_mass = (
            mix_log_values(_stack_pair(*log_weights), _stack_pair(base_log_density, 0.0))
            if has_atoms(d.base_dist)
            else log_weights[1]
        )
        return jnp.where(x == 0, zero_log_mass, log_weights[0] + base_log_density)

    def is_atom(self, d: Distribution, x: Array) -> Array:
        return (x == 0) | is_atom(d.base_dist, x)

    def get_atom_values(self, d: Distribution) -> tuple[Array, ...]:
        # In a discrete distribution the zero is the first step, which needs no special treatment.
        return (() if self.is_discrete(d) else (convert_to_float(0),)) + get_atom_values(d.base_dist)

    def estimate_center(self, d: Distribution) -> Array:
        return self.compute_mean(d) if self.is_discrete(d) else estimate_center(d.base_dist)

    def round_down(self, d: Distribution, x: Array) -> Array:
        return jnp.where(x < support_bounds(d.base_dist)[0], 0, round_down(d.base_dist, x))

    def invert_normal_score(self, d: Distribution, z: Array) -> Array:
        is_zero, base_score = _split_score_at_gate(z, *self.compute_log_weights(d))
        return jnp.where(is_zero, 0, compute_unbroadcast_quantile(d.base_dist, base_score))

    def compute_mean(self, d: Distribution) -> Array:
        return jnp.exp(self.compute_log_weights(d)[0]) * mean(d.base_dist)

    def compute_clipped_mean(self, d: Distribution, lower: Array, upper: Array) -> Array:
        base_weight, zero_weight = map(jnp.exp, self.compute_log_weights(d))
        return base_weight * compute_clipped_mean(d.base_dist, lower, upper) + zero_weight * jnp.clip(0, lower, upper)

    def find_unsupported_reason(self, d: Distribution) -> str | None:
        return "its base has negative values" if _has_negative_support(d.base_dist) else None


class _CensoredRule(_AddedAtomsRule):
    def get_support_bounds(self, d: Distribution) -> Bounds:
        lower, upper = (_clip_to_limits(bound, *_get_limits(d)) for bound in support_bounds(d.base_dist))
        return lower, upper

    def split_log_mass(self, d: Distribution, x: Array, is_strict: Array) -> LogCdfSf:
        return split_log_mass(d.base_dist, x, is_strict)

    def compute_log_density(self, d: Distribution, x: Array) -> Array:
        is_lower_limit, is_upper_limit = (x == limit for limit in _get_limits(d))
        log_cdf, log_sf = split_log_mass(
            d.base_dist, jnp.where(is_lower_limit | is_upper_limit, x, jnp.nan), is_upper_limit
        )
        return jnp.where(is_lower_limit, log_cdf, jnp.where(is_upper_limit, log_sf, log_density(d.base_dist, x)))

    def is_atom(self, d: Distribution, x: Array) -> Array:
        lower, upper = _get_limits(d)
        return (x == lower) | (x == upper) | is_atom(d.base_dist, x)

    def get_atom_values(self, d: Censored) -> tuple[Array, ...]:
        return *_get_limits(d), *(_clip_to_limits(value, *_get_limits(d)) for value in get_atom_values(d.base_dist))

    def get_body_bounds(self, d: Censored) -> Bounds:
        lower, upper = (_clip_to_limits(bound, *_get_limits(d)) for bound in get_body_bounds(d.base_dist))
        return lower, upper

    def round_down(self, d: Distribution, x: Array) -> Array:
        lower, upper = _get_limits(d)
        return jnp.where(x == upper, x, _clip_to_limits(round_down(d.base_dist, x), lower, upper))

    def invert_normal_score(self, d: Distribution, z: Array) -> Array:
        return _clip_to_limits(compute_unbroadcast_quantile(d.base_dist, z), *_get_limits(d))

    def compute_mean(self, d: Distribution) -> Array:
        return compute_clipped_mean(d.base_dist, *_get_limits(d))

    def compute_clipped_mean(self, d: Distribution, lower: Array, upper: Array) -> Array:
        return compute_clipped_mean(d.base_dist, *(_clip_to_limits(limit, lower, upper) for limit in _get_limits(d)))


class _CensoredObservationRule(WrapperRule):
    def find_unsupported_reason(self, d: Distribution) -> str | None:
        return (
            "it holds the censoring of particular observations. Use its base distribution and mark those entries with "
            "censored=, or, for a fixed limit, use copula_ppl.distributions.Censored(base, lower, upper)"
        )


def _get_limits(d: Censored) -> tuple[Array, Array]:
    return convert_to_float(d.lower), convert_to_float(d.upper)


@jit
def _clip_to_limits(x: Array, lower: Array, upper: Array) -> Array:
    return jnp.where(x < lower, lower, jnp.where(x > upper, upper, x))


def _stack_pair(first: ArrayLike, second: ArrayLike) -> Array:
    return jnp.stack(jnp.broadcast_arrays(first, second), -1)


@jit
def _split_score_at_gate(z: Array, base_log_weight: Array, zero_log_weight: Array) -> tuple[Array, Array]:
    """Return whether the quantile at `Phi(z)` is the added zero, and otherwise its score under the base."""
    log_cdf, log_sf = tails_from_score(z)
    is_zero = create_level_test(z)((zero_log_weight, base_log_weight))
    log_ratio = jnp.minimum(jnp.where(is_zero, -1, zero_log_weight - log_cdf), -jnp.finfo(z.dtype).tiny)
    base_log_cdf_sf = (
        jnp.where(is_zero, -np.log(2), log_tail - base_log_weight)
        for log_tail in (log_cdf + log1mexp(log_ratio), log_sf)
    )
    return is_zero, score_from_tails(*base_log_cdf_sf)


def _has_negative_support(d: Distribution) -> bool:
    """Return whether the declared support has negative values. That of a transformed distribution may be too wide."""
    lower = get_constraint_bounds(d.support)[0]
    if isinstance(d, dist.TransformedDistribution) or not is_concrete(lower):
        return False
    return bool(np.any(np.asarray(lower) < 0))


class _NumPyroHurdleRule(_ZeroGateRule):
    """NumPyro's hurdles: zero with the probability `gate`, and otherwise a nonzero value of the base.

    Unlike in `_ZeroGateRule`, the base may have negative values, and a discrete base loses its mass at zero.
    """

    def select_instance_rule(self, d: dist.HurdleProbs) -> Rule:
        lower = get_constraint_bounds(d.base_dist.support)[0]
        is_positive = not d.base_dist.support.is_discrete and is_concrete(lower) and np.all(np.greater_equal(lower, 0))
        return _ZeroGateRule() if is_positive else self

    def find_unsupported_reason(self, d: dist.HurdleProbs) -> str | None:
        if not d.base_dist.support.is_discrete and has_atoms(d.base_dist):
            return "its base has both atoms and a density"
        return None

    def get_support_bounds(self, d: dist.HurdleProbs) -> Bounds:
        lower, upper = support_bounds(d.base_dist)
        return jnp.minimum(lower, 0), jnp.maximum(upper, 0)

    def compute_log_density(self, d: dist.HurdleProbs, x: Array) -> Array:
        log_nonzero_mass, log_zero_mass = self.compute_log_weights(d)
        base_log_density = log_density(d.base_dist, jnp.where(x == 0, 1, x))
        return jnp.where(x == 0, log_zero_mass, log_nonzero_mass + base_log_density - _compute_log_normalizer(d))

    def split_log_mass(self, d: dist.HurdleProbs, x: Array, is_strict: Array) -> LogCdfSf:
        is_left = (x < 0) | ((x == 0) & is_strict)
        log_cdf_sf_below_zero, log_cdf_sf_at_zero = _split_base_at_zero(d)
        # The outer tails point away from zero on the side of x, and the inner ones toward it.
        log_inner_tail, log_outer_tail = swap_where(is_left, *split_log_mass(d.base_dist, x, is_strict))
        zero_log_inner = jnp.where(is_left, log_cdf_sf_below_zero[1], log_cdf_sf_at_zero[0])
        zero_log_outer = jnp.where(is_left, log_cdf_sf_below_zero[0], log_cdf_sf_at_zero[1])
        is_outer_smaller = zero_log_outer < log_inner_tail
        log_mass_between = subtract_log_masses(
            jnp.where(is_outer_smaller, zero_log_outer, log_inner_tail),
            jnp.where(is_outer_smaller, log_outer_tail, zero_log_inner),
        )
        log_inner_tail = add_log_masses(
            jnp.where(x == 0, -jnp.inf, log_mass_between),
            jnp.where(is_left, log_cdf_sf_at_zero[1], log_cdf_sf_below_zero[0]),
        )
        log_normalizer = _compute_log_normalizer(d)
        log_cdf_sf = mix_log_cdf_sf(
            _stack_pair(*self.compute_log_weights(d)),
            _stack_pair(log_inner_tail - log_normalizer, 0.0),
            _stack_pair(log_outer_tail - log_normalizer, -jnp.inf),
        )
        return swap_where(is_left, *log_cdf_sf)

    def round_down(self, d: dist.HurdleProbs, x: Array) -> Array:
        return jnp.maximum(round_down(d.base_dist, x), jnp.where(x >= 0, 0, -jnp.inf))

    def invert_normal_score(self, d: dist.HurdleProbs, z: Array) -> Array:
        log_cdf_sf_below_zero, log_cdf_sf_at_zero = _split_base_at_zero(d)
        log_nonzero_mass, log_zero_mass = self.compute_log_weights(d)
        log_weight = log_nonzero_mass - _compute_log_normalizer(d)
        log_negative_mass = log_weight + log_cdf_sf_below_zero[0]
        log_positive_mass = log_weight + log_cdf_sf_at_zero[1]
        is_level_reached = create_level_test(z)
        is_left = is_level_reached((log_negative_mass, add_log_masses(log_zero_mass, log_positive_mass))) & (
            log_negative_mass > -jnp.inf
        )
        is_zero = ~is_left & is_level_reached((add_log_masses(log_zero_mass, log_negative_mass), log_positive_mass))

        log_inner_tail, log_outer_tail = swap_where(is_left, *tails_from_score(z))
        log_mass_between = subtract_log_masses(
            log_inner_tail, add_log_masses(log_zero_mass, jnp.where(is_left, log_positive_mass, log_negative_mass))
        )
        log_weight = jnp.where(is_zero, 0, log_weight)
        log_inner_tail = add_log_masses(
            log_mass_between - log_weight, jnp.where(is_left, log_cdf_sf_below_zero[1], log_cdf_sf_at_zero[0])
        )
        log_cdf_sf = (
            jnp.where(is_zero, -np.log(2), log_tail)
            for log_tail in swap_where(is_left, log_inner_tail, log_outer_tail - log_weight)
        )
        return jnp.where(is_zero, 0, compute_unbroadcast_quantile(d.base_dist, score_from_tails(*log_cdf_sf)))

    def compute_mean(self, d: dist.HurdleProbs) -> Array:
        return jnp.exp(self.compute_log_weights(d)[0] - _compute_log_normalizer(d)) * mean(d.base_dist)

    def compute_clipped_mean(self, d: dist.HurdleProbs, lower: Array, upper: Array) -> Array:
        clipped_zero = jnp.clip(0, lower, upper)
        weight = jnp.exp(self.compute_log_weights(d)[0] - _compute_log_normalizer(d))
        return clipped_zero + weight * (compute_clipped_mean(d.base_dist, lower, upper) - clipped_zero)


def _split_base_at_zero(d: dist.HurdleProbs) -> tuple[LogCdfSf, LogCdfSf]:
    """Return the base's log CDF and survival function just below zero, and at zero."""
    if not is_discrete(d.base_dist):
        log_cdf_sf = split_log_mass(d.base_dist, 0.0, False)
        return log_cdf_sf, log_cdf_sf
    lower = get_constraint_bounds(d.base_dist.support)[0]
    if is_concrete(lower) and np.all(np.equal(lower, 0)):
        log_mass = log_density(d.base_dist, 0.0)
        return (convert_to_float(-jnp.inf), convert_to_float(0)), (log_mass, _compute_log_normalizer(d))
    log_cdf, log_sf = jax.vmap(lambda is_strict: split_log_mass(d.base_dist, 0.0, is_strict))(jnp.array([True, False]))
    return (log_cdf[0], log_sf[0]), (log_cdf[1], log_sf[1])


def _compute_log_normalizer(d: dist.HurdleProbs) -> Array:
    """Return the log probability that the base is not zero."""
    return (
        subtract_log_masses(convert_to_float(0), log_density(d.base_dist, 0.0))
        if is_discrete(d.base_dist)
        else convert_to_float(0)
    )


_GATED_CLASSES = [Hurdle, ZeroInflated, dist.ZeroInflatedProbs, dist.ZeroInflatedLogits]
RULES.update(dict.fromkeys([*_GATED_CLASSES, dist.ZeroInflatedPoisson], _ZeroGateRule()))
RULES[Censored] = _CensoredRule()
RULES.update(
    dict.fromkeys(
        [dist.LeftCensoredDistribution, dist.RightCensoredDistribution, dist.IntervalCensoredDistribution],
        _CensoredObservationRule(),
    )
)
RULES.update(
    dict.fromkeys(
        [dist.HurdleProbs, dist.HurdleLogits, dist.HurdlePoisson, dist.HurdleGamma, dist.HurdleLogNormal],
        _NumPyroHurdleRule(),
    )
)
