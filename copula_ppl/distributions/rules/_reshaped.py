"""`ReshapedDistribution`: a continuous distribution whose normal scores pass through a monotone spline."""

import functools
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.distributions import Distribution, constraints
from scipy.special import ndtr, ndtri

from copula_ppl._runtime.programs import jit
from copula_ppl.distributions._cdf import (
    QUADRATURE_SCORES,
    RULES,
    Rule,
    RuleDistribution,
    estimate_center,
    get_rule,
    integrate_quantiles,
    mean,
)
from copula_ppl.distributions._log_space import LogCdfSf, convert_to_float, tails_from_score

_TAIL_SCORES = np.array([2.3, 3.0, 4.0, 5.5])
RESHAPED_KNOT_SCORES = np.r_[-_TAIL_SCORES[::-1], ndtri(np.arange(1, 32) / 32), _TAIL_SCORES]
"""The normal scores of the reshaped distribution at the spline's knots. Saved files depend on them."""

_MAX_QUADRATURE_SCORE = 8.0


class ReshapedDistribution(RuleDistribution):
    """The distribution whose normal score is `RESHAPED_KNOT_SCORES[j]` where that of `base_dist` is `base_scores[j]`.

    Between the knots the map is a rational quadratic spline (Gregory & Delbourgo, 1982), which has a continuous
    derivative and an exact inverse. Beyond them it is a shift, so the tails decay like those of `base_dist`. The last
    axis of `base_scores` is the knot, and increases strictly.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}  # type: ignore[misc]
    pytree_data_fields = ("base_dist", "base_scores")
    support = constraints.real

    def __init__(self, base_dist: Distribution, base_scores: Array, *, validate_args: bool | None = None) -> None:
        self.base_dist = base_dist
        self.base_scores = base_scores
        super().__init__(
            jnp.broadcast_shapes(base_dist.batch_shape, jnp.shape(base_scores)[:-1]), validate_args=validate_args
        )


class _Segment(NamedTuple):
    """One piece of the spline: its start, its size, and its derivatives at both ends relative to its secant."""

    base_start: Array
    base_width: Array
    start: Array
    width: Array
    left_slope: Array
    right_slope: Array


@jit
def _count_knots_below(knots: Array, values: Array) -> Array:
    """Return the number of the (..., knot) `knots` that are at most `values`."""
    # Unrolled and in one byte, it takes a third of the time of a reduction in NumPy.
    return functools.reduce(lax.add, ((values >= knot).astype(jnp.int8) for knot in jnp.unstack(knots, axis=-1)))


def _find_segment(base_scores: Array, knots: Array, values: Array) -> _Segment:
    """Return the segment in which `values` lie among the (..., knot) `knots`, or the outermost one."""
    knot_scores = convert_to_float(RESHAPED_KNOT_SCORES)
    base_widths = jnp.diff(base_scores)
    secants = jnp.diff(knot_scores) / base_widths
    end_derivatives = jnp.ones_like(secants[..., :1])
    derivatives = jnp.concatenate(
        [end_derivatives, jnp.sqrt(secants[..., 1:] * secants[..., :-1]), end_derivatives], -1
    )
    fields = jnp.broadcast_arrays(
        base_scores[..., :-1],
        base_widths,
        knot_scores[:-1],
        jnp.diff(knot_scores),
        derivatives[..., :-1] / secants,
        derivatives[..., 1:] / secants,
    )
    indices = _count_knots_below(knots[..., 1:-1], values)
    # Flat indices make the lookup one gather, without a copy of the knots for every value.
    offsets = secants.shape[-1] * jnp.arange(secants[..., 0].size).reshape(secants.shape[:-1])
    table = jnp.stack(fields, -1).reshape(-1, len(fields))
    segments = table.at[offsets + indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return _Segment(*jnp.unstack(segments, axis=-1))


def _clip_to_unit_interval(values: Array) -> Array:
    # Unlike `jnp.clip`, this keeps the whole gradient at a knot.
    return jnp.where(values < 0, 0, jnp.where(values > 1, 1, values))


def _apply_spline(d: ReshapedDistribution, base_score: Array) -> tuple[Array, Array]:
    """Return the reshaped score less `base_score`, which stays accurate in the tails, and the spline's derivative."""
    base_scores = convert_to_float(d.base_scores)
    segment = _find_segment(base_scores, base_scores, base_score)
    fraction = _clip_to_unit_interval((base_score - segment.base_start) / segment.base_width)
    product = fraction * (1 - fraction)
    denominator = 1 + (segment.left_slope + segment.right_slope - 2) * product
    score = segment.start + segment.width * (fraction**2 + segment.left_slope * product) / denominator
    numerator = segment.right_slope * fraction**2 + 2 * product + segment.left_slope * (1 - fraction) ** 2
    derivative = segment.width / segment.base_width * numerator / denominator**2
    return score - segment.base_start - fraction * segment.base_width, derivative


def _invert_spline(d: ReshapedDistribution, score: Array) -> Array:
    segment = _find_segment(convert_to_float(d.base_scores), convert_to_float(RESHAPED_KNOT_SCORES), score)
    score_fraction = _clip_to_unit_interval((score - segment.start) / segment.width)
    linear_term = segment.left_slope - score_fraction * (segment.left_slope + segment.right_slope - 2)
    fraction = 2 * score_fraction / (linear_term + jnp.sqrt(linear_term**2 + 4 * (1 - linear_term) * score_fraction))
    return segment.base_start + fraction * segment.base_width + score - segment.start - score_fraction * segment.width


def _create_segment_quadrature() -> tuple[np.ndarray, np.ndarray]:
    """Return the scores and weights of a three-point Gauss rule on each segment, where the quantile is smooth."""
    edges = np.r_[-_MAX_QUADRATURE_SCORE, RESHAPED_KNOT_SCORES, _MAX_QUADRATURE_SCORE]
    nodes, weights = np.polynomial.legendre.leggauss(3)
    scores = edges[:-1, None] + np.diff(edges)[:, None] * (nodes + 1) / 2
    weights = weights * np.exp(-(scores**2) / 2)
    return scores.ravel(), (weights / weights.sum(1, keepdims=True) * np.diff(ndtr(edges))[:, None]).ravel()


class _ReshapedRule(Rule):
    def compute_log_cdf_sf(self, d: ReshapedDistribution, x: Array) -> LogCdfSf:
        return tails_from_score(self.compute_normal_score(d, x))

    def compute_normal_score(self, d: ReshapedDistribution, x: Array) -> Array:
        base_score = get_rule(d.base_dist).compute_normal_score(d.base_dist, x)
        return base_score + _apply_spline(d, base_score)[0]

    def compute_log_density(self, d: ReshapedDistribution, x: Array) -> Array:
        base_rule = get_rule(d.base_dist)
        base_score = base_rule.compute_normal_score(d.base_dist, x)
        shift, derivative = _apply_spline(d, base_score)
        return base_rule.compute_log_density(d.base_dist, x) + jnp.log(derivative) - shift * (base_score + shift / 2)

    def invert_normal_score(self, d: ReshapedDistribution, z: Array) -> Array:
        return get_rule(d.base_dist).invert_normal_score(d.base_dist, _invert_spline(d, z))

    def get_quadrature(self, d: ReshapedDistribution) -> tuple[Distribution, Array]:
        # Each weight is the mean of a node's cubic Lagrange polynomial, so it does not depend on the base's parameters.
        angles = np.arcsinh(QUADRATURE_SCORES / 2)
        node_angles = angles.reshape(-1, *[1] * (jnp.ndim(d.base_scores) - 1))

        def add_term(totals: Array, term: tuple[Array, ...]) -> tuple[Array, None]:
            angle = jnp.clip(jnp.arcsinh(_invert_spline(d, term[0]) / 2), angles[1], angles[-2])
            distances = jnp.abs(angle - node_angles) / (angles[1] - angles[0])
            factors = jnp.where(distances < 1, (1 + distances) / 2, jnp.where(distances < 2, (3 - distances) / 6, 0))
            return totals + term[1] * (1 - distances) * (2 - distances) * factors, None

        initial_totals = jnp.zeros((len(angles), *jnp.shape(d.base_scores)[:-1]))
        terms = tuple(map(convert_to_float, _create_segment_quadrature()))
        return d.base_dist, jax.lax.scan(add_term, initial_totals, terms)[0]

    def compute_mean(self, d: ReshapedDistribution) -> Array:
        # The last term is NaN where the base has no mean.
        return integrate_quantiles(d, lambda value: value) + 0 * mean(d.base_dist)

    def estimate_center(self, d: ReshapedDistribution) -> Array:
        return estimate_center(d.base_dist)

    def get_base_distributions(self, d: ReshapedDistribution) -> Sequence[Distribution]:
        return (d.base_dist,)


RULES[ReshapedDistribution] = _ReshapedRule()
