"""The CDF layer: a `Rule` for each class of distribution, and the functions that dispatch to it.

Every function is elementwise, and broadcasts its argument against the batch shape of the distribution `d`.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, TransformedDistribution

from copula_ppl._runtime.programs import jit
from copula_ppl.distributions._intervals import Bounds, get_constraint_bounds, get_interior_point
from copula_ppl.distributions._log_space import (
    LogCdfSf,
    convert_to_float,
    create_score_quadrature,
    replace_non_finite,
    score_from_tails,
    subtract_log_masses,
    tails_from_score,
)
from copula_ppl.distributions._root_finding import solve_scores

_CLIPPED_MEAN_NODE_COUNT = 40
"""The Gauss-Legendre nodes of `Rule.compute_clipped_mean`. Each costs one quantile."""

QUADRATURE_SCORES, _QUADRATURE_WEIGHTS = create_score_quadrature(2.1, 28)
"""The nodes of `integrate_quantiles`, which extend from -8 to 8."""

_MAX_INTEGRATED_SCORE = 12
"""`Rule.compute_clipped_mean` ignores the probability beyond this score, which is below 1e-32."""

_MAX_OUTER_TERM_FRACTION = 1e-3
"""`Rule.compute_mean` reports divergence if its two outermost terms exceed this fraction of the absolute sum."""


class Rule(ABC):
    """The computations for one class of distribution. Only `compute_log_cdf_sf` is required.

    Methods receive finite scores and values strictly inside the support, and need not broadcast their results.

    An atom is a value with a positive probability. A rule with atoms also defines `split_log_mass`, its
    `compute_log_density` is the log mass at an atom, and its methods also receive the finite bounds of the support.
    """

    is_stackable = False
    """Whether instances of one shape can be stacked, leaf by leaf, and evaluated together."""

    @abstractmethod
    def compute_log_cdf_sf(self, d: Distribution, x: Array) -> LogCdfSf:
        """Return `log P(X <= x)` and `log P(X > x)`."""

    def compute_normal_score(self, d: Distribution, x: Array) -> Array:
        return score_from_tails(*self.compute_log_cdf_sf(d, x))

    def compute_log_density(self, d: Distribution, x: Array) -> Array:
        return d.log_prob(x)

    def get_support_bounds(self, d: Distribution) -> Bounds:
        return get_constraint_bounds(d.support)

    def invert_normal_score(self, d: Distribution, z: Array) -> Array:
        initial_values = _broadcast_to_batch(d, jax.lax.stop_gradient(self.estimate_quantile(d, z)))
        return solve_scores(
            lambda y: (self.compute_normal_score(d, y), self.compute_log_density(d, y)),
            z,
            *self.get_support_bounds(d),
            initial_values,
        )

    def estimate_quantile(self, d: Distribution, z: Array) -> Array:
        """Return the initial values of the search in `invert_normal_score`."""
        return get_interior_point(*self.get_support_bounds(d))

    def compute_mean(self, d: Distribution) -> Array:
        """Return the mean, or a value that is not finite where there is none."""
        nodes, weights = _create_mean_quadrature(convert_to_float(0).dtype)
        quantiles = jax.vmap(lambda z: self.invert_normal_score(d, z), out_axes=-1)(convert_to_float(nodes))
        terms = quantiles * weights
        # The outermost terms vanish if, and only if, the integral converges within the range of floats.
        has_converged = jnp.abs(terms[..., 0]) + jnp.abs(terms[..., -1]) <= _MAX_OUTER_TERM_FRACTION * jnp.abs(
            terms
        ).sum(-1)
        return jnp.where(has_converged, terms.sum(-1), jnp.nan)

    def get_quadrature(self, d: Distribution) -> tuple[Distribution, ArrayLike]:
        """Return a distribution whose quantiles at `QUADRATURE_SCORES` stand for `d`, and their (node, ...) weights."""
        return d, _QUADRATURE_WEIGHTS

    def compute_clipped_mean(self, d: Distribution, lower: Array, upper: Array) -> Array:
        """Return the mean of the value clipped to `lower` and `upper`, which may be infinite."""
        nodes, weights = map(convert_to_float, np.polynomial.legendre.leggauss(_CLIPPED_MEAN_NODE_COUNT))
        limit_scores = jax.vmap(lambda x: normal_score(d, x))(jnp.stack(jnp.broadcast_arrays(lower, upper)))
        start, stop = jnp.arcsinh(jnp.clip(limit_scores, -_MAX_INTEGRATED_SCORE, _MAX_INTEGRATED_SCORE) / 2)

        def add_term(total: Array, node_and_weight: tuple[Array, Array]) -> tuple[Array, None]:
            angle = (start + stop + (stop - start) * node_and_weight[0]) / 2
            z = 2 * jnp.sinh(angle)
            weight = node_and_weight[1] * (stop - start) * jnp.cosh(angle) * jax.scipy.stats.norm.pdf(z)
            return total + weight * compute_unbroadcast_quantile(d, z), None

        interior_integral = jax.lax.scan(add_term, jnp.zeros_like(start), (nodes, weights))[0]
        log_cdfs, log_sfs = tails_from_score(jnp.clip(limit_scores, -40, 40))
        clipped_mean = (
            interior_integral
            + replace_non_finite(lower) * jnp.exp(log_cdfs[0])
            + replace_non_finite(upper) * jnp.exp(log_sfs[1])
        )
        support_lower, support_upper = self.get_support_bounds(d)
        is_bounded = jnp.isfinite(jnp.maximum(lower, support_lower)) & jnp.isfinite(jnp.minimum(upper, support_upper))
        return (
            jnp.where(is_bounded | jnp.isfinite(self.compute_mean(d)), clipped_mean, jnp.nan)
            if self.has_power_tails(d)
            else clipped_mean
        )

    def has_atoms(self, d: Distribution) -> bool:
        return any(map(has_atoms, self.get_base_distributions(d)))

    def is_discrete(self, d: Distribution) -> bool:
        return self.has_atoms(d) and all(map(is_discrete, self.get_base_distributions(d)))

    def split_log_mass(self, d: Distribution, x: Array, is_strict: Array) -> LogCdfSf:
        """Return the log probabilities on either side of `x`. An atom at `x` joins the upper one where `is_strict`."""
        return self.compute_log_cdf_sf(d, x)

    def is_atom(self, d: Distribution, x: Array) -> Array:
        return self.round_down(d, x) == x

    def round_down(self, d: Distribution, x: Array) -> Array:
        return x

    def get_atom_values(self, d: Distribution) -> tuple[Array, ...]:
        """Return the atoms of a mixed distribution, or the points where the masses of a discrete one are not smooth.

        Their number is static. They may repeat, and a value that is not finite is not an atom.
        """
        return ()

    def has_outer_tails(self, d: Distribution) -> bool:
        """Return whether a continuous part has a negligible mass beyond `get_body_bounds`."""
        return any(map(has_outer_tails, self.get_base_distributions(d)))

    def get_body_bounds(self, d: Distribution) -> Bounds:
        """Return the bounds of the body, which is the support without any outer tails."""
        return self.get_support_bounds(d)

    def estimate_center(self, d: Distribution) -> Array:
        """Return a value near the middle of the body that is cheap to compute, or NaN. It starts root searches."""
        return self.compute_mean(d)

    def select_instance_rule(self, d: Distribution) -> Rule:
        """Return the rule for `d`, where its class alone does not determine it."""
        return self

    def get_base_distributions(self, d: Distribution) -> Sequence[Distribution]:
        """Return the distributions that `d` is built from."""
        return ()

    def has_power_tails(self, d: Distribution) -> bool:
        """Return whether the density is known to decay as a power wherever the support is unbounded."""
        return any(get_rule(base).has_power_tails(base) for base in self.get_base_distributions(d))

    def find_unsupported_reason(self, d: Distribution) -> str | None:
        """Return why this rule does not apply to `d`, or None if it does."""
        return None


class AtomRule(Rule):
    """A rule for a class that always has atoms, defined by `split_log_mass`."""

    def has_atoms(self, d: Distribution) -> bool:
        return True

    def compute_log_cdf_sf(self, d: Distribution, x: Array) -> LogCdfSf:
        return self.split_log_mass(d, x, jnp.asarray(False))

    @abstractmethod
    def split_log_mass(self, d: Distribution, x: Array, is_strict: Array) -> LogCdfSf: ...


RULES: dict[type, Rule] = {}
"""The rule of each class. The modules of `rules` fill it when they are imported."""


def get_rule(d: Distribution, label: str = "This marginal") -> Rule:
    """Return the rule of the first class in the MRO of `d`, unless an earlier class changes the density.

    In that case it is the rule of `Distribution` itself, which needs a `cdf` method. Errors refer to `d` as `label`.
    """
    if not isinstance(d, Distribution):
        raise TypeError(f"{label} must be a NumPyro distribution, got {type(d).__name__}.")
    class_name = type(d).__name__
    if d.event_shape:
        raise ValueError(
            f"{label} must be a scalar distribution, but {class_name} has the event shape {d.event_shape}."
        )
    attributes = get_density_attributes(d)
    defining_class = next(cls for cls in type(d).__mro__ if cls in RULES or attributes & vars(cls).keys())
    rule = RULES.get(defining_class, RULES[Distribution])
    if reason := rule.find_unsupported_reason(d):
        raise ValueError(f"{label} uses the distribution {class_name}, which has no CDF here: {reason}.")
    return rule.select_instance_rule(d)


def get_density_attributes(d: Distribution) -> set[str]:
    """Return the names of the attributes by which a subclass can change the density of `d`."""
    # A transformed distribution's support follows from its base, so restating it changes nothing.
    return {"log_prob", "component_log_probs"} | (set() if isinstance(d, TransformedDistribution) else {"support"})


def check_has_cdf(d: Distribution, label: str) -> None:
    """Raise a `ValueError` that names `label` unless `d`, and all that it is built from, is scalar and has a CDF."""
    for base in get_rule(d, label).get_base_distributions(d):
        check_has_cdf(base, label)


def has_atoms(d: Distribution) -> bool:
    """Return whether some values have a positive probability, so that `d` is discrete or mixed."""
    return get_rule(d).has_atoms(d)


def is_discrete(d: Distribution) -> bool:
    """Return whether `d` has no continuous part."""
    return get_rule(d).is_discrete(d)


def has_outer_tails(d: Distribution) -> bool:
    """See `Rule.has_outer_tails`."""
    return get_rule(d).has_outer_tails(d)


def get_atom_values(d: Distribution) -> tuple[Array, ...]:
    """See `Rule.get_atom_values`. A value that is not an atom is NaN."""
    return tuple(
        jnp.where(jnp.isfinite(value), convert_to_float(value), jnp.nan) for value in get_rule(d).get_atom_values(d)
    )


def get_body_bounds(d: Distribution) -> tuple[Array, Array]:
    """See `Rule.get_body_bounds`."""
    lower, upper = get_rule(d).get_body_bounds(d) if has_outer_tails(d) else support_bounds(d)
    return convert_to_float(lower), convert_to_float(upper)


def estimate_center(d: Distribution) -> Array:
    """See `Rule.estimate_center`."""
    center = convert_to_float(get_rule(d).estimate_center(d))
    return _broadcast_to_batch(d, jnp.where(jnp.isfinite(center), center, jnp.nan))


def log_tails(d: Distribution, x: ArrayLike) -> LogCdfSf:
    """Return the log CDF and the log survival function at `x`, each accurate in both tails."""
    return split_log_mass(d, x, False)


def log_tails_below(d: Distribution, x: ArrayLike) -> LogCdfSf:
    """Return `log P(X < x)` and `log P(X >= x)`, which differ from `log_tails` only at an atom."""
    return split_log_mass(d, x, True)


def split_log_mass(d: Distribution, x: ArrayLike, is_strict: ArrayLike) -> LogCdfSf:
    """Return `log_tails_below` where `is_strict` holds, and `log_tails` elsewhere."""
    rule = get_rule(d)
    below_value = (-np.inf, 0.0)
    above_value = (0.0, -np.inf)
    if not rule.has_atoms(d):
        return _evaluate_in_open_support(rule.compute_log_cdf_sf, d, x, below_value, above_value)
    is_strict = jnp.asarray(is_strict)
    return _evaluate_in_closed_support(
        lambda d, x: rule.split_log_mass(d, x, is_strict),
        d,
        x,
        below_value,
        above_value,
        is_closed=(~is_strict, is_strict),
    )


def log_cdf(d: Distribution, x: ArrayLike) -> Array:
    """Return `log P(X <= x)`."""
    return log_tails(d, x)[0]


def log_sf(d: Distribution, x: ArrayLike) -> Array:
    """Return `log P(X > x)`."""
    return log_tails(d, x)[1]


def normal_score(d: Distribution, x: ArrayLike) -> Array:
    """Return the `z` with `Phi(z) = P(X <= x)`. It is never clipped, so it is infinite at a probability of 0 or 1."""
    if has_atoms(d):
        return score_from_tails(*log_tails(d, x))
    return _evaluate_in_open_support(get_rule(d).compute_normal_score, d, x, below_value=-np.inf, above_value=np.inf)


def log_density(d: Distribution, x: ArrayLike) -> Array:
    """Return the log mass at an atom, the log density strictly inside a continuous part, and minus infinity elsewhere.

    Unlike `d.log_prob`, it ignores masks, uses the true support of a transformed distribution, and stays exact and
    differentiable for a distribution truncated far into a tail.
    """
    return (_evaluate_in_closed_support if has_atoms(d) else _evaluate_in_open_support)(
        get_rule(d).compute_log_density, d, x, below_value=-np.inf, above_value=-np.inf
    )


def is_atom(d: Distribution, x: ArrayLike) -> Array:
    """Return whether `x` is one of the values that may have a positive probability."""
    if not has_atoms(d):
        return _broadcast_to_batch(d, jnp.zeros(jnp.shape(x), bool))
    return _evaluate_in_closed_support(get_rule(d).is_atom, d, x, below_value=0.0, above_value=0.0) == 1


def round_down(d: Distribution, x: ArrayLike) -> Array:
    """Return the largest point of the support that is at most `x`, or minus infinity if there is none."""
    x = jnp.minimum(convert_to_float(x), support_bounds(d)[1])
    return _evaluate_in_closed_support(get_rule(d).round_down, d, x, below_value=-np.inf, above_value=np.inf)


def from_normal_score(d: Distribution, z: ArrayLike) -> Array:
    """Return the quantile at `Phi(z)`, exact in both tails: the smallest value whose normal score is at least `z`."""
    return _broadcast_to_batch(d, compute_unbroadcast_quantile(d, convert_to_float(z)))


def compute_unbroadcast_quantile(d: Distribution, z: Array) -> Array:
    """Return `from_normal_score` without broadcasting, so that equal shape parameters need only one search."""
    rule = get_rule(d)
    return _map_infinite_scores(rule.invert_normal_score(d, replace_non_finite(z)), z, *rule.get_support_bounds(d))


def quantile(d: Distribution, p: ArrayLike) -> Array:
    """Return the smallest value whose CDF is at least `p`. For levels that round to one, use `from_normal_score`."""
    return from_normal_score(d, _ndtri(convert_to_float(p)))


def support_bounds(d: Distribution) -> tuple[Array, Array]:
    """Return the bounds of the support, which may be infinite, as arrays that broadcast to the batch shape."""
    lower, upper = get_rule(d).get_support_bounds(d)
    return convert_to_float(lower), convert_to_float(upper)


def mean(d: Distribution) -> Array:
    """Return the mean, in the batch shape, and NaN where it is infinite or does not exist."""
    mean_value = convert_to_float(get_rule(d).compute_mean(d))
    return _broadcast_to_batch(d, jnp.where(jnp.isfinite(mean_value), mean_value, jnp.nan))


def integrate_quantiles(d: Distribution, transform: Callable[[Array], Array]) -> Array:
    """Return the mean of `transform` of a continuous `d`, whose tails beyond a normal score of 8 are left out."""
    source, weights = get_rule(d).get_quadrature(d)

    def add_term(total: Array, term: tuple[Array, Array]) -> tuple[Array, None]:
        return total + term[1] * transform(get_rule(source).invert_normal_score(source, term[0])), None

    # A loop vectorizes better than a reduction over the nodes, and takes half its time.
    shape = jax.eval_shape(transform, jnp.zeros(d.batch_shape)).shape
    return jax.lax.scan(add_term, jnp.zeros(shape), (convert_to_float(QUADRATURE_SCORES), convert_to_float(weights)))[0]


def compute_clipped_mean(d: Distribution, lower: Array, upper: Array) -> Array:
    """Return the mean of the value clipped to `lower` and `upper`, which may be infinite."""
    lower, upper = (_broadcast_to_batch(d, convert_to_float(limit)) for limit in (lower, upper))
    return get_rule(d).compute_clipped_mean(d, lower, upper)


def _evaluate_in_open_support[Result](
    function: Callable[[Distribution, Array], Result],
    d: Distribution,
    x: ArrayLike,
    below_value: float | tuple[float, float],
    above_value: float | tuple[float, float],
) -> Result:
    """Call `function` strictly inside the support. Elsewhere return the constants `below_value` and `above_value`."""
    x = convert_to_float(x)
    bounds = get_rule(d).get_support_bounds(d)
    return _fill_outside(
        function(d, _replace_outside_open_support(x, *bounds)),
        x,
        *bounds,
        below_value,
        above_value,
        d.batch_shape,
        (False, False),
    )


def _evaluate_in_closed_support[Result](
    function: Callable[[Distribution, Array], Result],
    d: Distribution,
    x: ArrayLike,
    below_value: float | tuple[float, float],
    above_value: float | tuple[float, float],
    is_closed: tuple[ArrayLike, ArrayLike] = (True, True),
) -> Result:
    """Extend `_evaluate_in_open_support` to each finite bound whose entry of `is_closed` holds."""
    x = convert_to_float(x)
    bounds = support_bounds(d)
    return _fill_outside(
        function(d, _clip_to_closed_support(x, *bounds)), x, *bounds, below_value, above_value, d.batch_shape, is_closed
    )


@jit
def _clip_to_closed_support(x: Array, lower: Array, upper: Array) -> Array:
    x = replace_non_finite(x)
    return jnp.where(x < lower, lower, jnp.where(x > upper, upper, x))


@jit
def _replace_outside_open_support(x: Array, lower: Array, upper: Array) -> Array:
    # Masking the result is not enough: a NaN in the unused branch would still reach the gradient.
    return jnp.where((x > lower) & (x < upper), x, get_interior_point(lower, upper))


@jit(static_argnums=(4, 5, 6))
def _fill_outside[Result](
    result: Result,
    x: Array,
    lower: Array,
    upper: Array,
    below_value: float | tuple[float, float],
    above_value: float | tuple[float, float],
    batch_shape: tuple,
    is_closed: tuple[ArrayLike, ArrayLike],
) -> Result:
    is_below = jnp.where(is_closed[0] & jnp.isfinite(lower), x < lower, x <= lower)
    is_above = jnp.where(is_closed[1] & jnp.isfinite(upper), x > upper, x >= upper)

    def fill_leaf(leaf: Array, below_constant: float, above_constant: float) -> Array:
        filled_leaf = jnp.where(
            is_below, below_constant, jnp.where(is_above, above_constant, jnp.where(jnp.isnan(x), x, leaf))
        )
        return jnp.broadcast_to(filled_leaf, jnp.broadcast_shapes(filled_leaf.shape, batch_shape))

    return jax.tree.map(fill_leaf, result, below_value, above_value)


@jit
def _map_infinite_scores(y: Array, z: Array, lower: Array, upper: Array) -> Array:
    return jnp.where(jnp.isfinite(z), y, jnp.where(z < 0, lower, jnp.where(z > 0, upper, jnp.nan)))


_ndtri = jit(ndtri)


def _broadcast_to_batch(d: Distribution, value: Array) -> Array:
    return jnp.broadcast_to(value, jnp.broadcast_shapes(jnp.shape(value), d.batch_shape))


@functools.cache
def _create_mean_quadrature(dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and weights of a trapezoidal rule for `E f(z)`, with a spacing that grows in the tails."""
    # The quantile of a Cauchy distribution at this score is still a finite float.
    max_score = 36.0 if dtype == np.float64 else 12.0
    grid = np.linspace(-1, 1, 65) * np.arcsinh(max_score / 2)
    nodes = 2 * np.sinh(grid)
    weights = np.cosh(grid) * np.exp(-(nodes**2) / 2)
    return nodes.astype(dtype), (weights / weights.sum()).astype(dtype)


def score_interval(
    d: Distribution, x: ArrayLike, censored: ArrayLike | None = None, limit: ArrayLike | None = None
) -> tuple[Array, Array]:
    """Return the lower and upper bounds of the normal scores that are consistent with an observation `x`.

    They are bitwise equal for an exact value in a continuous part, and span the real line where `x` is NaN.
    `censored` is -1 where the value is at most `x`, 0 where it is `x`, and 1 where it is more than `x`. Such a
    value is also at most `limit`, which is infinite for every other entry.
    """
    x = convert_to_float(x)
    if has_atoms(d):
        lower, upper = score_from_tails(
            *jax.vmap(lambda is_strict: split_log_mass(d, x, is_strict))(jnp.array([True, False]))
        )
        lower = jnp.where(is_atom(d, x), jnp.minimum(lower, upper), upper)
    else:
        lower = upper = normal_score(d, x)
    lower, upper = _apply_censoring(lower, upper, x, 0 if censored is None else jnp.asarray(censored))
    if limit is None:
        return lower, upper
    return lower, jnp.where(jnp.isfinite(limit), normal_score(d, jnp.where(jnp.isfinite(limit), limit, jnp.nan)), upper)


def log_likelihood(
    d: Distribution, x: ArrayLike, censored: ArrayLike | None = None, limit: ArrayLike | None = None
) -> Array:
    """Return the log density, mass or tail probability of an observation, and zero where `x` is NaN.

    `censored` and `limit` are as for `score_interval`.
    """
    x = convert_to_float(x)
    if censored is None:
        return jnp.where(jnp.isnan(x), 0, log_density(d, x))
    censored = jnp.asarray(censored)
    # Each function receives NaN at the other's entries, which could make its gradient NaN or its iteration slow.
    log_densities = log_density(d, jnp.where(censored == 0, x, jnp.nan))
    log_cdfs, log_sfs = log_tails(d, jnp.where(censored == 0, jnp.nan, x))
    if limit is not None:
        has_limit = jnp.isfinite(limit)
        limit_log_cdfs, limit_log_sfs = log_tails(d, jnp.where(has_limit, limit, jnp.nan))
        # The difference of the two smaller tail probabilities does not cancel.
        is_upper_tail = log_sfs < limit_log_cdfs
        log_minuend = jnp.where(has_limit, jnp.where(is_upper_tail, log_sfs, limit_log_cdfs), 0)
        log_subtrahend = jnp.where(has_limit, jnp.where(is_upper_tail, limit_log_sfs, log_cdfs), -1)
        log_sfs = jnp.where(has_limit, subtract_log_masses(log_minuend, log_subtrahend), log_sfs)
    return jnp.where(
        jnp.isnan(x), 0, jnp.where(censored == 0, log_densities, jnp.where(censored < 0, log_cdfs, log_sfs))
    )


@jit
def _apply_censoring(lower: Array, upper: Array, x: Array, censored: Array) -> tuple[Array, Array]:
    missing_mask = jnp.isnan(x)
    return (
        jnp.where(missing_mask | (censored < 0), -jnp.inf, jnp.where(censored > 0, upper, lower)),
        jnp.where(missing_mask | (censored > 0), jnp.inf, upper),
    )


class RuleDistribution(Distribution):
    """A distribution whose NumPyro methods all follow from its rule."""

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return from_normal_score(self, jax.random.normal(key, self.shape(tuple(sample_shape))))

    def log_prob(self, value: ArrayLike, intermediates: object = None) -> Array:
        return log_density(self, value)

    def cdf(self, value: ArrayLike) -> Array:
        return jnp.exp(log_cdf(self, value))

    def icdf(self, q: ArrayLike) -> Array:
        return quantile(self, q)

    @property
    def mean(self) -> Array:
        return mean(self)
