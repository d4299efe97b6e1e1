"""`Bounded` and `BoundedCount`: a body between two bounds, optional atoms, and a small mass beyond each bound."""

import functools
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from copula_ppl._runtime.programs import jit
from copula_ppl.distributions._cdf import (
    RULES,
    Rule,
    RuleDistribution,
    check_has_cdf,
    compute_clipped_mean,
    estimate_center,
    get_rule,
    has_atoms,
    integrate_quantiles,
    is_discrete,
    log_density,
    log_tails,
    log_tails_below,
    mean,
)
from copula_ppl.distributions._intervals import (
    Bounds,
    apply_bounded_link,
    get_constraint_bounds,
    get_interior_point,
    invert_bounded_link,
)
from copula_ppl.distributions._log_space import (
    LogCdfSf,
    compute_log_probability,
    convert_to_float,
    is_concrete,
    log1mexp,
    replace_non_finite,
    score_from_tails,
    swap_where,
    tails_from_score,
)
from copula_ppl.distributions._root_finding import create_level_test
from copula_ppl.distributions.rules._counts import IntegerRule

TAIL_MASS = 1e-6
"""The probability beyond each bound: negligible for intervals, yet a value there has a finite log density."""

LOG_TAIL_MASS = math.log(TAIL_MASS)

_TAIL_SHAPE = 3
"""The shape of the Lomax distribution beyond a bound, whose survival function is `(1 + t / tail_scale) ** -shape`."""


class _Atom(NamedTuple):
    value: Array
    log_mass: Array


class _PartMasses(NamedTuple):
    """The probabilities of the parts of an `_AtomMixture`, which sum to one."""

    lower_tail: Array
    upper_tail: Array
    log_body: Array
    atoms: tuple[_Atom, ...]

    def split_outside_body(self, is_below: list[Array]) -> tuple[Array, Array]:
        """Return the mass of the lower tail plus the atoms whose `is_below` holds, and that of the other parts."""
        mass_below = self.lower_tail
        mass_above = self.upper_tail
        for atom, condition in zip(self.atoms, is_below, strict=True):
            mass = jnp.exp(atom.log_mass)
            mass_below = mass_below + jnp.where(condition, mass, 0)
            mass_above = mass_above + jnp.where(condition, 0, mass)
        return mass_below, mass_above

    def compute_log_cdf_sf(self, body_log_cdf_sf: LogCdfSf, x: Array, is_strict: ArrayLike) -> LogCdfSf:
        """Return the log probabilities on either side of `x`, within the bounds, as `Rule.split_log_mass` does."""
        mass_below, mass_above = self.split_outside_body(
            [jnp.where(is_strict, atom.value < x, atom.value <= x) for atom in self.atoms]
        )
        log_body_below = self.log_body + body_log_cdf_sf[0]
        log_body_above = self.log_body + body_log_cdf_sf[1]
        cdf = mass_below + jnp.exp(log_body_below)
        survival = mass_above + jnp.exp(log_body_above)
        is_upper = survival < cdf
        smaller_tail = jnp.where(is_upper, survival, cdf)
        # A tail that holds only the body can underflow, so it stays in log space.
        is_sum = jnp.where(is_upper, mass_above, mass_below) > 0
        log_body_tail = jnp.where(is_upper, log_body_above, log_body_below)
        log_smaller_tail = jnp.where(is_sum, jnp.log(jnp.where(is_sum, smaller_tail, 1)), log_body_tail)
        return swap_where(is_upper, log_smaller_tail, jnp.log1p(-smaller_tail))

    def compute_atom_log_mass(self, x: Array) -> Array:
        """Return the log mass of the atom at `x`, and minus infinity where there is none."""
        log_mass = convert_to_float(-jnp.inf)
        for atom in self.atoms:
            log_mass = jnp.where((x == atom.value) & (atom.log_mass > -jnp.inf), atom.log_mass, log_mass)
        return log_mass


class _AtomMixture(RuleDistribution):
    """The bounds and the atoms of a distribution whose body comes from `base_dist`."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}  # type: ignore[misc]
    pytree_data_fields: tuple[str, ...] = ("base_dist", "lower", "upper", "atom_values", "atom_logits")

    def __init__(
        self,
        base: Distribution,
        lower: ArrayLike,
        upper: ArrayLike,
        atom_values: ArrayLike | None,
        atom_logits: ArrayLike | None,
        parameter_shape: tuple[int, ...],
        validate_args: bool | None,
    ) -> None:
        self.base_dist = base
        self.lower = _convert_argument(lower)
        self.upper = _convert_argument(upper)
        self.atom_values = _convert_argument(np.empty(0) if atom_values is None else atom_values)
        self.atom_logits = _convert_argument(np.empty(0) if atom_logits is None else atom_logits)
        value_shape = self.atom_values.shape
        logit_shape = self.atom_logits.shape
        if not value_shape or value_shape[-1:] != logit_shape[-1:]:
            raise ValueError(
                f"atom_values and atom_logits must both have the shape (..., K), got {value_shape} and {logit_shape}."
            )
        if is_concrete(self.atom_values, self.lower, self.upper):
            values = self.atom_values
            within_bounds_mask = (
                (values >= self.lower[..., None]) & (values <= self.upper[..., None]) & np.isfinite(values)
            )
            if not (within_bounds_mask.all() and (np.diff(values) > 0).all()):
                raise ValueError(f"atom_values must be finite, increasing and within [lower, upper], got {values}.")
        shapes = (self.lower.shape, self.upper.shape, value_shape[:-1], logit_shape[:-1], parameter_shape)
        super().__init__(jnp.broadcast_shapes(base.batch_shape, *shapes), validate_args=validate_args)

    @property
    def atom_count(self) -> int:
        return self.atom_values.shape[-1]

    def get_bounds(self) -> tuple[Array, Array]:
        return convert_to_float(self.lower), convert_to_float(self.upper)

    def get_atom_values(self) -> tuple[Array, ...]:
        """Return each atom's value, or NaN where its logit removes it."""
        return jnp.unstack(jnp.where(self.atom_logits > -jnp.inf, convert_to_float(self.atom_values), jnp.nan), axis=-1)

    def compute_masses(self, has_lower_tail: Array, has_upper_tail: Array) -> _PartMasses:
        lower_tail = jnp.where(has_lower_tail, convert_to_float(TAIL_MASS), 0)
        upper_tail = jnp.where(has_upper_tail, convert_to_float(TAIL_MASS), 0)
        # The atoms are unrolled, because XLA reduces a short last axis slowly.
        values = jnp.unstack(convert_to_float(self.atom_values), axis=-1)
        logits = jnp.unstack(convert_to_float(self.atom_logits), axis=-1)
        log_normalizer = functools.reduce(jnp.logaddexp, logits, convert_to_float(0))
        log_interior_mass = jnp.log1p(-lower_tail - upper_tail)
        atoms = (
            _Atom(value, logit - log_normalizer + log_interior_mass)
            for value, logit in zip(values, logits, strict=True)
        )
        return _PartMasses(lower_tail, upper_tail, log_interior_mass - log_normalizer, tuple(atoms))


def _convert_argument(value: ArrayLike) -> Array:
    """Return a float array: a NumPy one unless `value` is traced, so that it can be validated under `jax.jit`."""
    return np.asarray(value, float) if is_concrete(value) else convert_to_float(value)


class Bounded(_AtomMixture):
    """A continuous body on `(lower, upper)`, optional atoms, and a mass of 1e-6 beyond each finite bound.

    The body is the distribution of the `y` whose `apply_bounded_link(y, lower, upper, link_scale)` has the distribution
    `base`. `log_prob` is finite on the real line, and is the log mass at an atom. All arguments broadcast.

    Parameters
    ----------
    base
        A continuous distribution on the real line.
    lower, upper
        The bounds of the body. Either may be infinite.
    link_scale
        The distance from a bound within which the link is a logarithm. Beyond it, the link tends to the identity.
    tail_scale
        The scale of the Lomax distribution, of shape 3, beyond a bound. A bound without an atom has its density.
    atom_values
        (..., K) increasing values in `[lower, upper]` that have a point mass.
    atom_logits
        (..., K) log odds of each atom against the body. Minus infinity removes an atom.
    """

    pytree_data_fields = ("link_scale", "tail_scale")
    support = constraints.real

    def __init__(
        self,
        base: Distribution,
        lower: ArrayLike,
        upper: ArrayLike,
        link_scale: ArrayLike,
        tail_scale: ArrayLike,
        atom_values: ArrayLike | None = None,
        atom_logits: ArrayLike | None = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        check_has_cdf(base, "base")
        if has_atoms(base) or any(
            is_concrete(bound) and np.isfinite(bound).any() for bound in get_constraint_bounds(base.support)
        ):
            raise ValueError(f"base must be continuous on the whole real line, got {type(base).__name__}.")
        if is_concrete(lower, upper) and not np.less(lower, upper).all():
            raise ValueError(f"lower must be below upper, got {lower} and {upper}.")
        for name, scale in (("link_scale", link_scale), ("tail_scale", tail_scale)):
            if is_concrete(scale) and not (np.greater(scale, 0) & np.isfinite(scale)).all():
                raise ValueError(f"{name} must be positive and finite, got {scale}.")
        self.link_scale = _convert_argument(link_scale)
        self.tail_scale = _convert_argument(tail_scale)
        scale_shape = jnp.broadcast_shapes(self.link_scale.shape, self.tail_scale.shape)
        super().__init__(base, lower, upper, atom_values, atom_logits, scale_shape, validate_args)


class _BoundedRule(Rule):
    def get_base_distributions(self, d: Bounded) -> Sequence[Distribution]:
        return (d.base_dist,)

    def has_atoms(self, d: Bounded) -> bool:
        return d.atom_count > 0

    def has_outer_tails(self, d: Bounded) -> bool:
        return True

    def get_body_bounds(self, d: Bounded) -> Bounds:
        return d.get_bounds()

    def get_atom_values(self, d: Bounded) -> tuple[Array, ...]:
        return d.get_atom_values()

    def estimate_center(self, d: Bounded) -> Array:
        return _invert_link(d, estimate_center(d.base_dist))

    def is_atom(self, d: Bounded, x: Array) -> Array:
        return _compute_continuous_masses(d).compute_atom_log_mass(x) > -jnp.inf

    def compute_log_density(self, d: Bounded, x: Array) -> Array:
        masses = _compute_continuous_masses(d)
        is_inside, linked_value, log_derivative = _apply_link(d, x)
        body_log_density = (
            get_rule(d.base_dist).compute_log_density(d.base_dist, linked_value) + log_derivative + masses.log_body
        )
        tail_log_density = (
            LOG_TAIL_MASS
            + jnp.log(_TAIL_SHAPE / convert_to_float(d.tail_scale))
            - (_TAIL_SHAPE + 1) * _compute_log_excess(d, x)
        )
        log_density = jnp.where(is_inside, body_log_density, tail_log_density)
        if not masses.atoms:
            return log_density
        log_mass = masses.compute_atom_log_mass(x)
        return jnp.where(log_mass == -jnp.inf, log_density, log_mass)

    def compute_log_cdf_sf(self, d: Bounded, x: Array) -> LogCdfSf:
        return self.split_log_mass(d, x, jnp.asarray(False))

    def split_log_mass(self, d: Bounded, x: Array, is_strict: Array) -> LogCdfSf:
        lower, upper = d.get_bounds()
        is_inside, linked_value, _ = _apply_link(d, x)
        log_cdf, log_sf = get_rule(d.base_dist).compute_log_cdf_sf(d.base_dist, linked_value)
        body_log_cdf_sf = (
            jnp.where(is_inside, log_cdf, jnp.where(x <= lower, -jnp.inf, 0)),
            jnp.where(is_inside, log_sf, jnp.where(x <= lower, 0, -jnp.inf)),
        )
        log_cdf, log_sf = _compute_continuous_masses(d).compute_log_cdf_sf(body_log_cdf_sf, x, is_strict)
        log_outer_mass = LOG_TAIL_MASS - _TAIL_SHAPE * _compute_log_excess(d, x)
        outer_log_cdf, outer_log_sf = swap_where(x > upper, log_outer_mass, jnp.log1p(-jnp.exp(log_outer_mass)))
        is_outside = (x < lower) | (x > upper)
        return jnp.where(is_outside, outer_log_cdf, log_cdf), jnp.where(is_outside, outer_log_sf, log_sf)

    def invert_normal_score(self, d: Bounded, z: Array) -> Array:
        lower, upper = d.get_bounds()
        masses = _compute_continuous_masses(d)
        log_cdf, log_sf = tails_from_score(z)
        is_past_start, is_past_end = self._compare_with_atoms(d, z, masses)
        mass_below, mass_above = masses.split_outside_body(is_past_end)
        base_score = score_from_tails(
            _subtract_mass(log_cdf, mass_below) - masses.log_body, _subtract_mass(log_sf, mass_above) - masses.log_body
        )
        y = _invert_link(d, get_rule(d.base_dist).invert_normal_score(d.base_dist, replace_non_finite(base_score)))
        for atom, is_above_start, is_above_end in zip(masses.atoms, is_past_start, is_past_end, strict=True):
            y = jnp.where(is_above_start & ~is_above_end, atom.value, y)

        is_below = jnp.isfinite(lower) & (log_cdf <= LOG_TAIL_MASS)
        is_above = jnp.isfinite(upper) & (log_sf < LOG_TAIL_MASS)
        log_outer_mass = jnp.where(is_below, log_cdf, jnp.where(is_above, log_sf, LOG_TAIL_MASS))
        excess_distance = convert_to_float(d.tail_scale) * jnp.expm1((LOG_TAIL_MASS - log_outer_mass) / _TAIL_SHAPE)
        return jnp.where(is_below, lower - excess_distance, jnp.where(is_above, upper + excess_distance, y))

    def _compare_with_atoms(self, d: Bounded, z: Array, masses: _PartMasses) -> tuple[list[Array], list[Array]]:
        """Return, for each atom, whether `Phi(z)` exceeds `P(X < atom)`, and whether it exceeds `P(X <= atom)`."""
        if not masses.atoms:
            return [], []
        values = jnp.stack([atom.value for atom in masses.atoms])
        is_level_reached = create_level_test(z)

        def compare_with_level(is_strict: Array) -> Array:
            return jax.vmap(lambda value: ~is_level_reached(self.split_log_mass(d, value, is_strict)))(values)

        is_past_start, is_past_end = jax.vmap(compare_with_level)(jnp.array([True, False]))
        return list(is_past_start), list(is_past_end)

    def compute_mean(self, d: Bounded) -> Array:
        lower, upper = d.get_bounds()
        masses = _compute_continuous_masses(d)
        body_mean = integrate_quantiles(d.base_dist, functools.partial(_invert_link, d))
        excess_distance = convert_to_float(d.tail_scale) / (_TAIL_SHAPE - 1)
        total = jnp.exp(masses.log_body) * body_mean + sum(jnp.exp(atom.log_mass) * atom.value for atom in masses.atoms)
        total += masses.lower_tail * (replace_non_finite(lower) - excess_distance)
        total += masses.upper_tail * (replace_non_finite(upper) + excess_distance)
        return jnp.where(jnp.isfinite(upper - lower) | _has_finite_mean(d.base_dist), total, jnp.nan)

    def compute_clipped_mean(self, d: Bounded, lower: Array, upper: Array) -> Array:
        # The quadrature needs a smooth quantile function. The weight that this gives the tails is off by under 1e-6.
        continuous_part = Bounded(d.base_dist, d.lower, d.upper, d.link_scale, d.tail_scale, validate_args=False)
        continuous_mean = super().compute_clipped_mean(continuous_part, lower, upper)
        clipped_mean = continuous_mean
        for atom in _compute_continuous_masses(d).atoms:
            clipped_mean += jnp.exp(atom.log_mass) * (jnp.clip(atom.value, lower, upper) - continuous_mean)
        return clipped_mean


def _compute_continuous_masses(d: Bounded) -> _PartMasses:
    return d.compute_masses(*map(jnp.isfinite, d.get_bounds()))


@jit
def _apply_link_inside(x: Array, lower: Array, upper: Array, link_scale: Array) -> tuple[Array, Array, Array]:
    is_inside = (x > lower) & (x < upper)
    # Masking the result is not enough: a NaN in the unused branch would still reach the gradient.
    return is_inside, *apply_bounded_link(
        jnp.where(is_inside, x, get_interior_point(lower, upper)), lower, upper, link_scale
    )


def _apply_link(d: Bounded, x: Array) -> tuple[Array, Array, Array]:
    """Return whether `x` is strictly inside the bounds, and its link and log derivative, which are always finite."""
    return _apply_link_inside(x, *d.get_bounds(), convert_to_float(d.link_scale))


def _invert_link(d: Bounded, linked: Array) -> Array:
    max_float = jnp.finfo(linked.dtype).max
    return invert_bounded_link(jnp.clip(linked, -max_float, max_float), *d.get_bounds(), d.link_scale)


def _compute_log_excess(d: Bounded, x: Array) -> Array:
    """Return `log(1 + t / tail_scale)`, where `t` is the distance of `x` beyond a bound, and zero within the bounds."""
    lower, upper = d.get_bounds()
    tail_scale = convert_to_float(d.tail_scale)
    distance = jnp.where(x <= lower, lower - x, jnp.where(x >= upper, x - upper, 0))
    return jnp.log(tail_scale + distance) - jnp.log(tail_scale)


def _subtract_mass(log_probability: Array, mass: Array) -> Array:
    """Return `log(exp(log_probability) - mass)`. A difference that is not positive becomes one rounding error."""
    log_ratio = compute_log_probability(mass) - log_probability
    return log_probability + log1mexp(jnp.minimum(log_ratio, -jnp.finfo(log_ratio.dtype).eps))


def _has_finite_mean(d: Distribution) -> Array:
    """Return whether every distribution that `d` is built from has a mean, without the quadrature of a warp."""
    bases = get_rule(d).get_base_distributions(d)
    return functools.reduce(jnp.logical_and, map(_has_finite_mean, bases)) if bases else jnp.isfinite(mean(d))


class BoundedCount(_AtomMixture):
    """The count `min(lower + N, upper)` for `N` from `base`, with optional atoms and a mass of 1e-6 beyond each bound.

    The mass below `lower` is uniform on the integers from 0. Above a finite `upper`, the value minus `upper + 1` is
    geometric with the mean `max(1, (upper - lower) / 10)`. All arguments broadcast.

    Parameters
    ----------
    base
        A distribution on the integers from 0, such as `Poisson`, `NegativeBinomial2` or `ZeroInflated`.
    lower
        An integer that is not negative.
    upper
        An integer of at least `lower`, or infinity. If it is infinite throughout and not traced, `log_prob` does not
        evaluate the CDF of `base`, and is several times faster.
    atom_values
        (..., K) increasing integers in `[lower, upper]` that get extra mass.
    atom_logits
        (..., K) log odds of each atom's extra mass against the body. Minus infinity removes an atom.
    """

    pytree_aux_fields = ("may_have_upper_bound",)
    support = constraints.nonnegative_integer

    def __init__(
        self,
        base: Distribution,
        lower: ArrayLike,
        upper: ArrayLike,
        atom_values: ArrayLike | None = None,
        atom_logits: ArrayLike | None = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        check_has_cdf(base, "base")
        base_lower = get_constraint_bounds(base.support)[0]
        if not is_discrete(base) or (is_concrete(base_lower) and np.any(np.not_equal(base_lower, 0))):
            raise ValueError(f"base must be a distribution on the integers from 0, got {type(base).__name__}.")
        for name, value in (("lower", lower), ("upper", upper), ("atom_values", atom_values)):
            if value is not None and is_concrete(value) and not np.equal(np.abs(np.floor(value)), value).all():
                raise ValueError(f"{name} must hold integers that are not negative, got {value}.")
        if is_concrete(lower, upper) and not (np.less_equal(lower, upper) & np.isfinite(lower)).all():
            raise ValueError(f"lower must be finite and at most upper, got {lower} and {upper}.")
        self.may_have_upper_bound = not is_concrete(upper) or bool(np.isfinite(upper).any())
        super().__init__(base, lower, upper, atom_values, atom_logits, (), validate_args)


class _BoundedCountRule(IntegerRule):
    def get_base_distributions(self, d: BoundedCount) -> Sequence[Distribution]:
        return (d.base_dist,)

    def compute_log_mass(self, d: BoundedCount, k: Array) -> Array:
        lower, upper = d.get_bounds()
        masses = _compute_count_masses(d)
        count = jnp.clip(k, lower, upper) - lower
        log_mass = log_density(d.base_dist, count)
        if d.may_have_upper_bound:
            # Other elements get NaN, for which the continued fraction of the tail converges at once.
            log_capped_mass = log_tails_below(d.base_dist, jnp.where(k == upper, count, jnp.nan))[1]
            log_mass = jnp.where(k == upper, log_capped_mass, log_mass)
        log_mass += masses.log_body
        if masses.atoms:
            log_atom_mass = masses.compute_atom_log_mass(k)
            is_atom = log_atom_mass > -jnp.inf
            log_mass = jnp.where(is_atom, jnp.logaddexp(jnp.where(is_atom, log_mass, 0), log_atom_mass), log_mass)
        excess_mean = _compute_excess_mean(d)
        log_relative_mass_above = -jnp.log1p(excess_mean) - jnp.maximum(k - upper - 1, 0) * jnp.log1p(1 / excess_mean)
        log_outside_mass = LOG_TAIL_MASS + jnp.where(
            k < lower, -jnp.log(jnp.maximum(lower, 1)), log_relative_mass_above
        )
        return jnp.where((k < lower) | (k > upper), log_outside_mass, log_mass)

    def compute_log_cdf_sf(self, d: BoundedCount, x: Array) -> LogCdfSf:
        lower, upper = d.get_bounds()
        is_outside = (x < lower) | (x >= upper)
        body_log_cdf_sf = log_tails(d.base_dist, jnp.where(is_outside, 0, x - lower))
        log_cdf, log_sf = _compute_count_masses(d).compute_log_cdf_sf(body_log_cdf_sf, x, False)
        log_relative_mass_below = jnp.log(jnp.minimum((x + 1) / jnp.maximum(lower, 1), 1))
        log_relative_mass_above = -jnp.maximum(x - upper, 0) * jnp.log1p(1 / _compute_excess_mean(d))
        log_outer_mass = LOG_TAIL_MASS + jnp.where(x < lower, log_relative_mass_below, log_relative_mass_above)
        outer_log_cdf, outer_log_sf = swap_where(x >= upper, log_outer_mass, jnp.log1p(-jnp.exp(log_outer_mass)))
        return jnp.where(is_outside, outer_log_cdf, log_cdf), jnp.where(is_outside, outer_log_sf, log_sf)

    def get_atom_values(self, d: BoundedCount) -> tuple[Array, ...]:
        return *d.get_bounds(), *d.get_atom_values()

    def estimate_quantile(self, d: BoundedCount, z: Array) -> Array:
        return self.estimate_center(d)

    def estimate_center(self, d: BoundedCount) -> Array:
        lower, upper = d.get_bounds()
        return jnp.minimum(lower + mean(d.base_dist), upper)

    def compute_mean(self, d: BoundedCount) -> Array:
        lower, upper = d.get_bounds()
        masses = _compute_count_masses(d)
        count_mean = (
            compute_clipped_mean(d.base_dist, convert_to_float(0), upper - lower)
            if d.may_have_upper_bound
            else mean(d.base_dist)
        )
        weighted_sum = jnp.exp(masses.log_body) * (lower + count_mean)
        weighted_sum += sum(jnp.exp(atom.log_mass) * atom.value for atom in masses.atoms)
        weighted_sum += masses.lower_tail * (lower - 1) / 2
        return weighted_sum + masses.upper_tail * (replace_non_finite(upper) + 1 + _compute_excess_mean(d))


def _compute_count_masses(d: BoundedCount) -> _PartMasses:
    lower, upper = d.get_bounds()
    return d.compute_masses(lower > 0, jnp.isfinite(upper))


def _compute_excess_mean(d: BoundedCount) -> Array:
    """Return the mean of the geometric distribution above `upper`."""
    lower, upper = d.get_bounds()
    return jnp.maximum(replace_non_finite(upper - lower) / 10, 1)


RULES[Bounded] = _BoundedRule()
RULES[BoundedCount] = _BoundedCountRule()
