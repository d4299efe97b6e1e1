"""The rules of transformed distributions: under monotonic bijections, truncated to an interval, or folded."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import AbsTransform, AffineTransform, ComposeTransform, ExpTransform, Transform

from copula_ppl._runtime.programs import jit
from copula_ppl.distributions._cdf import (
    RULES,
    Rule,
    compute_unbroadcast_quantile,
    get_atom_values,
    get_body_bounds,
    get_rule,
    has_atoms,
    is_atom,
    log_density,
    log_tails,
    mean,
    normal_score,
    split_log_mass,
    support_bounds,
)
from copula_ppl.distributions._intervals import Bounds, get_constraint_bounds, get_interior_point
from copula_ppl.distributions._log_space import (
    LogCdfSf,
    add_log_masses,
    convert_to_float,
    log1mexp,
    score_from_tails,
    swap_where,
    tails_from_score,
)


class _SupportImage(NamedTuple):
    """The bounds of the support after some transforms, and whether their composition is decreasing."""

    lower: Array
    upper: Array
    is_decreasing: Array


class _TransformedRule(Rule):
    def compute_log_cdf_sf(self, d: Distribution, x: Array) -> LogCdfSf:
        return swap_where(_compute_support_image(d).is_decreasing, *log_tails(d.base_dist, _invert_transforms(d, x)))

    def split_log_mass(self, d: Distribution, x: Array, is_strict: Array) -> LogCdfSf:
        is_decreasing = _compute_support_image(d).is_decreasing
        return swap_where(
            is_decreasing,
            *split_log_mass(d.base_dist, _snap_to_atoms(d, x, _invert_transforms(d, x)), is_strict ^ is_decreasing),
        )

    def is_atom(self, d: Distribution, x: Array) -> Array:
        return is_atom(d.base_dist, _snap_to_atoms(d, x, _invert_transforms(d, x)))

    def compute_normal_score(self, d: Distribution, x: Array) -> Array:
        z = normal_score(d.base_dist, _invert_transforms(d, x))
        return jnp.where(_compute_support_image(d).is_decreasing, -z, z)

    def compute_log_density(self, d: Distribution, x: Array) -> Array:
        value = x
        log_jacobian = convert_to_float(0)
        for transform in reversed(d.transforms):
            y = x
            x = transform.inv(y)
            log_jacobian += transform.log_abs_det_jacobian(x, y, None)
        if self.has_atoms(d):
            x = _snap_to_atoms(d, value, x)
            log_jacobian = jnp.where(is_atom(d.base_dist, x), 0, log_jacobian)
        base_log_density = log_density(d.base_dist, x)
        return jnp.where(base_log_density == -jnp.inf, base_log_density, base_log_density - log_jacobian)

    def invert_normal_score(self, d: Distribution, z: Array) -> Array:
        return _apply_transforms(
            d, compute_unbroadcast_quantile(d.base_dist, jnp.where(_compute_support_image(d).is_decreasing, -z, z))
        )

    def get_atom_values(self, d: dist.TransformedDistribution) -> tuple[Array, ...]:
        return tuple(_apply_transforms(d, value) for value in get_atom_values(d.base_dist))

    def get_body_bounds(self, d: dist.TransformedDistribution) -> Bounds:
        return _compute_support_image(d, base_bounds=get_body_bounds(d.base_dist))[:2]

    def get_support_bounds(self, d: Distribution) -> Bounds:
        return _compute_support_image(d)[:2]

    def compute_mean(self, d: Distribution) -> Array:
        transforms = list(_flatten_transforms(d.transforms))
        nonlinear_indices = [
            index for index, transform in enumerate(transforms) if not isinstance(transform, AffineTransform)
        ]
        if not nonlinear_indices:
            return ComposeTransform(transforms)(mean(d.base_dist))
        mean_value = super().compute_mean(d)
        if (
            len(nonlinear_indices) == 1
            and isinstance(transforms[nonlinear_indices[0]], ExpTransform)
            and self.has_power_tails(d)
        ):
            # With a large df the divergence starts beyond the outermost node of any quadrature.
            return jnp.where(jnp.isinf(_compute_support_image(d, nonlinear_indices[0]).upper), jnp.nan, mean_value)
        return mean_value

    def get_base_distributions(self, d: Distribution) -> Sequence[Distribution]:
        return (d.base_dist,)

    def has_power_tails(self, d: Distribution) -> bool:
        preserves_power_tails = all(
            isinstance(transform, AffineTransform | ExpTransform) for transform in _flatten_transforms(d.transforms)
        )
        return preserves_power_tails and get_rule(d.base_dist).has_power_tails(d.base_dist)

    def find_unsupported_reason(self, d: Distribution) -> str | None:
        if d.base_dist.support.is_discrete:
            return "its base is discrete; for a finite set of arbitrary values, use Ordinal"
        if any(isinstance(transform, AbsTransform) for transform in _flatten_transforms(d.transforms)):
            return "AbsTransform is not a bijection"
        return None


class _ClosedFormMeanRule(_TransformedRule):
    def compute_mean(self, d: Distribution) -> Array:
        return d.mean


def _flatten_transforms(transforms: Iterable[Transform]) -> Iterator[Transform]:
    for transform in transforms:
        yield from _flatten_transforms(transform.parts) if isinstance(transform, ComposeTransform) else (transform,)


def _invert_transforms(d: Distribution, x: Array) -> Array:
    for transform in reversed(d.transforms):
        x = transform.inv(x)
    return x


def _apply_transforms(d: dist.TransformedDistribution, base_value: Array) -> Array:
    """Apply the transforms. An atom at a bound of the base's support maps to exactly that bound of the image."""
    x = base_value
    for transform in d.transforms:
        x = transform(x)
    if not has_atoms(d):
        return x
    image = _compute_support_image(d)
    lower_preimage, upper_preimage = swap_where(image.is_decreasing, *support_bounds(d.base_dist))
    return jnp.where(base_value == lower_preimage, image.lower, jnp.where(base_value == upper_preimage, image.upper, x))


def _snap_to_atoms(d: dist.TransformedDistribution, x: Array, base_value: Array) -> Array:
    """Map each atom and each bound of the support to exactly that of the base, which rounding would otherwise miss."""
    for value in get_atom_values(d.base_dist):
        base_value = jnp.where(x == _apply_transforms(d, value), value, base_value)
    image = _compute_support_image(d)
    lower_preimage, upper_preimage = swap_where(image.is_decreasing, *support_bounds(d.base_dist))
    return jnp.where(x == image.lower, lower_preimage, jnp.where(x == image.upper, upper_preimage, base_value))


def _compute_support_image(
    d: Distribution, transform_count: int | None = None, base_bounds: tuple[Array, Array] | None = None
) -> _SupportImage:
    """Map `base_bounds`, by default the base's support. NumPyro's `support` is only the last transform's codomain."""
    lower, upper = base_bounds or support_bounds(d.base_dist)
    image = _SupportImage(lower, upper, jnp.asarray(False))
    for transform in list(_flatten_transforms(d.transforms))[:transform_count]:
        if type(transform) is AffineTransform:
            image = _compute_affine_image(image, convert_to_float(transform.loc), convert_to_float(transform.scale))
        elif type(transform) is ExpTransform:
            image = _compute_exp_image(image)
        else:
            image = _compute_general_image(image, transform)
    return image


@jit
def _compute_affine_image(image: _SupportImage, loc: Array, scale: Array) -> _SupportImage:
    def map_bound(bound: Array) -> Array:
        is_finite = jnp.isfinite(bound)
        return jnp.where(is_finite, loc + scale * jnp.where(is_finite, bound, 0), jnp.where(scale < 0, -bound, bound))

    return _SupportImage(
        *swap_where(scale < 0, map_bound(image.lower), map_bound(image.upper)), image.is_decreasing ^ (scale < 0)
    )


@jit
def _compute_exp_image(image: _SupportImage) -> _SupportImage:
    is_unbounded = image.upper == jnp.inf
    upper = jnp.where(is_unbounded, jnp.inf, jnp.exp(jnp.where(is_unbounded, 0, image.upper)))
    return _SupportImage(jnp.exp(image.lower), upper, image.is_decreasing)


def _compute_general_image(image: _SupportImage, transform: Transform) -> _SupportImage:
    domain = get_constraint_bounds(transform.domain)
    codomain = get_constraint_bounds(transform.codomain)
    bounds = jnp.stack(jnp.broadcast_arrays(jnp.maximum(image.lower, domain[0]), jnp.minimum(image.upper, domain[1])))
    interior_point = get_interior_point(*bounds)
    limits = lax.stop_gradient(jax.vmap(transform)(bounds))
    try:
        is_transform_decreasing = jnp.asarray(transform.sign) < 0
    except NotImplementedError:
        # NumPyro has no other way to ask whether a transform has a sign. Either comparison may be false because of a
        # NaN at an infinite bound or of saturation, but neither is ever true for an increasing transform.
        is_transform_decreasing = (limits[1] < limits[0]) | (
            transform(get_interior_point(interior_point, bounds[1])) < transform(interior_point)
        )

    def map_bound(bound_index: int, declared_bound: Array) -> Array:
        # A bound of the domain maps to the declared bound of the codomain: the transform may clip there, or give NaN.
        is_interior = (bounds[bound_index] > domain[0]) & (bounds[bound_index] < domain[1])
        limit = jnp.where(
            jnp.isfinite(declared_bound) | jnp.isnan(limits[bound_index]), declared_bound, limits[bound_index]
        )
        return jnp.where(is_interior, transform(jnp.where(is_interior, bounds[bound_index], interior_point)), limit)

    declared_bounds = swap_where(is_transform_decreasing, *map(convert_to_float, codomain))
    return _SupportImage(
        *swap_where(is_transform_decreasing, map_bound(0, declared_bounds[0]), map_bound(1, declared_bounds[1])),
        image.is_decreasing ^ is_transform_decreasing,
    )


class _BasePoint(NamedTuple):
    """A value, with the base distribution's log CDF, log survival function and log density at it."""

    x: Array
    log_cdf: Array
    log_sf: Array
    log_density: Array


class _TruncatedRule(Rule):
    """A distribution restricted to an interval, accurate however little mass the interval has."""

    def get_base_distributions(self, d: Distribution) -> Sequence[Distribution]:
        return (d.base_dist,)

    def get_support_bounds(self, d: Distribution) -> Bounds:
        lower, upper = support_bounds(*self.get_base_distributions(d))
        low, high = super().get_support_bounds(d)
        return jnp.maximum(lower, low), jnp.minimum(upper, high)

    def compute_log_cdf_sf(self, d: Distribution, x: Array) -> LogCdfSf:
        return _compute_truncated_log_cdf_sf(
            *self._evaluate_bounds(d), _evaluate_point(self.get_base_distributions(d)[0], x)
        )

    def compute_log_density(self, d: Distribution, x: Array) -> Array:
        return log_density(self.get_base_distributions(d)[0], x) - _compute_log_mass_between(*self._evaluate_bounds(d))

    def invert_normal_score(self, d: Distribution, z: Array) -> Array:
        low, high = self._evaluate_bounds(d)
        log_mass_below, log_mass_above, base_score = _convert_to_base_score(low, high, z)
        return _refine_near_bounds(
            compute_unbroadcast_quantile(self.get_base_distributions(d)[0], base_score),
            low,
            high,
            log_mass_below,
            log_mass_above,
        )

    def _evaluate_bounds(self, d: Distribution) -> tuple[_BasePoint, _BasePoint]:
        points = jax.vmap(lambda x: _evaluate_point(self.get_base_distributions(d)[0], x))(
            jnp.stack(jnp.broadcast_arrays(*self.get_support_bounds(d)))
        )
        return _BasePoint(*(field[0] for field in points)), _BasePoint(*(field[1] for field in points))


class _HalfRule(_TruncatedRule):
    """The positive half of a symmetric family."""

    def __init__(self, family: type) -> None:
        self.family = family

    def get_base_distributions(self, d: Distribution) -> Sequence[Distribution]:
        return (self.family(0.0, d.scale, validate_args=False),)

    def compute_mean(self, d: Distribution) -> Array:
        return d.mean


class _FoldedRule(Rule):
    """The absolute value of a continuous base."""

    def get_base_distributions(self, d: dist.FoldedDistribution) -> Sequence[Distribution]:
        return (d.base_dist,)

    def find_unsupported_reason(self, d: dist.FoldedDistribution) -> str | None:
        return "its base has atoms" if has_atoms(d.base_dist) else None

    def get_support_bounds(self, d: dist.FoldedDistribution) -> Bounds:
        lower, upper = support_bounds(d.base_dist)
        return jnp.maximum(jnp.maximum(lower, -upper), 0), jnp.maximum(upper, -lower)

    def compute_log_density(self, d: dist.FoldedDistribution, x: Array) -> Array:
        return add_log_masses(log_density(d.base_dist, x), log_density(d.base_dist, -x))

    def compute_log_cdf_sf(self, d: dist.FoldedDistribution, x: Array) -> LogCdfSf:
        left_point = _evaluate_point(d.base_dist, -x)
        right_point = _evaluate_point(d.base_dist, x)
        log_sf = add_log_masses(left_point.log_cdf, right_point.log_sf)
        is_upper = log_sf < -math.log(2)
        log_tail = jnp.where(is_upper, log_sf, _compute_log_mass_between(left_point, right_point))
        return swap_where(is_upper, log_tail, log1mexp(log_tail))


def _evaluate_point(base: Distribution, x: Array) -> _BasePoint:
    return _BasePoint(x, *log_tails(base, x), log_density(base, x))


@jit
def _compute_log_mass_between(left_point: _BasePoint, right_point: _BasePoint) -> Array:
    """Return the base's log mass between `left_point` and `right_point`, as a difference in the smaller tail."""
    is_upper = left_point.log_sf < right_point.log_cdf
    log_larger_tail = jnp.where(is_upper, left_point.log_sf, right_point.log_cdf)
    log_ratio = jnp.where(is_upper, right_point.log_sf, left_point.log_cdf) - log_larger_tail
    # For close points the difference cancels, and the density between them gives more digits.
    is_close = log_ratio > -(jnp.finfo(log_ratio.dtype).eps ** (1 / 3))
    density_estimate = (
        jnp.log(jnp.where(is_close, right_point.x - left_point.x, 1))
        + (left_point.log_density + right_point.log_density) / 2
    )
    return jnp.where(is_close, density_estimate, log_larger_tail + log1mexp(jnp.where(is_close, -1, log_ratio)))


@jit
def _compute_truncated_log_cdf_sf(low: _BasePoint, high: _BasePoint, point: _BasePoint) -> LogCdfSf:
    log_mass_below = _compute_log_mass_between(low, point)
    log_mass_above = _compute_log_mass_between(point, high)
    is_upper = log_mass_above < log_mass_below
    log_smaller_tail = jnp.where(is_upper, log_mass_above, log_mass_below) - _compute_log_mass_between(low, high)
    return swap_where(is_upper, log_smaller_tail, jnp.log1p(-jnp.exp(log_smaller_tail)))


@jit
def _convert_to_base_score(low: _BasePoint, high: _BasePoint, z: Array) -> tuple[Array, Array, Array]:
    """Return the base's log mass between each bound and the quantile at `Phi(z)`, and that quantile's base score."""
    log_mass_below, log_mass_above = (
        log_tail + _compute_log_mass_between(low, high) for log_tail in tails_from_score(z)
    )
    return (
        log_mass_below,
        log_mass_above,
        score_from_tails(jnp.logaddexp(low.log_cdf, log_mass_below), jnp.logaddexp(high.log_sf, log_mass_above)),
    )


@jit
def _refine_near_bounds(
    x: Array, low: _BasePoint, high: _BasePoint, log_mass_below: Array, log_mass_above: Array
) -> Array:
    """Correct `x` next to a bound, where a mass too small to change the base's CDF has the density at that bound."""
    threshold = math.log(jnp.finfo(x.dtype).eps) / 2
    for bound, log_mass, direction in ((low, log_mass_below, 1), (high, log_mass_above, -1)):
        is_close = log_mass < jnp.minimum(bound.log_cdf, bound.log_sf) + threshold
        x = jnp.where(is_close, bound.x + direction * jnp.exp(jnp.where(is_close, log_mass - bound.log_density, 0)), x)
    return jnp.where(x < low.x, low.x, jnp.where(x > high.x, high.x, x))


RULES[dist.TransformedDistribution] = _TransformedRule()
RULES.update(dict.fromkeys([dist.LogNormal, dist.LogUniform, dist.InverseGamma, dist.Pareto], _ClosedFormMeanRule()))
RULES.update(
    dict.fromkeys(
        [
            dist.LeftTruncatedDistribution,
            dist.RightTruncatedDistribution,
            dist.TwoSidedTruncatedDistribution,
            dist.LeftTruncatedGamma,
            dist.RightTruncatedGamma,
            dist.TwoSidedTruncatedGamma,
        ],
        _TruncatedRule(),
    )
)
RULES[dist.FoldedDistribution] = _FoldedRule()
RULES.update({dist.HalfNormal: _HalfRule(dist.Normal), dist.HalfCauchy: _HalfRule(dist.Cauchy)})
