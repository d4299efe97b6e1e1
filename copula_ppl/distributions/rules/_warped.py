"""Distributions that are smooth increasing transforms of another on the real line: Johnson's SU, and warps."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution, constraints

from copula_ppl._numerics.truncated_normal import LOG_SQRT_2PI
from copula_ppl.distributions._cdf import RULES, Rule, RuleDistribution, estimate_center, get_rule, mean
from copula_ppl.distributions._log_space import (
    LogCdfSf,
    convert_to_float,
    create_score_quadrature,
    tails_from_score,
)
from copula_ppl.storage import register_state

_RELATIVE_WIDTH = 1.4
"""A hyperbola's width is 0.7 times the harmonic mean of the spacings at its knot: wider is smoother but less local."""

_MEAN_QUADRATURE = create_score_quadrature(2.2, 33)
"""The nodes and weights of a warped mean. Linear tails let the trapezoidal rule stop at a score of nine."""


class JohnsonSU(Distribution):
    """The distribution of `loc + scale * (sinh(tail * z + skew) - sinh(skew)) / (tail * cosh(skew))`, for normal `z`.

    It is skewed and heavy-tailed, and every moment is finite.
    The median is `loc`, and the density there is that of a normal with this `scale`. It tends to that normal as `tail`
    tends to zero, and to a shifted log-normal as `skew` grows.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {  # type: ignore[misc]
        "loc": constraints.real,
        "scale": constraints.positive,
        "tail": constraints.positive,
        "skew": constraints.real,
    }
    support = constraints.real

    def __init__(
        self, loc: Array, scale: Array, tail: Array, skew: Array, *, validate_args: bool | None = None
    ) -> None:
        self.loc = loc
        self.scale = scale
        self.tail = tail
        self.skew = skew
        super().__init__(jnp.broadcast_shapes(*map(jnp.shape, (loc, scale, tail, skew))), validate_args=validate_args)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.invert_normal_score(jax.random.normal(key, sample_shape + self.batch_shape))

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        z, derivative = self._compute_score_and_derivative(value)
        return jnp.log(derivative) - z**2 / 2 - LOG_SQRT_2PI

    @property
    def mean(self) -> Array:
        return self.loc + self.scale * jnp.tanh(self.skew) * jnp.expm1(self.tail**2 / 2) / self.tail

    def compute_normal_score(self, value: Array) -> Array:
        return self._compute_score_and_derivative(value)[0]

    def invert_normal_score(self, z: Array) -> Array:
        sinh_difference = jnp.sinh(self.tail * z + self.skew) - jnp.sinh(self.skew)
        return self.loc + self.scale * sinh_difference / (self.tail * jnp.cosh(self.skew))

    def _compute_score_and_derivative(self, value: Array) -> tuple[Array, Array]:
        inverse_scale = jnp.cosh(self.skew) / self.scale
        sinh_value = jnp.clip((value - self.loc) * inverse_scale * self.tail + jnp.sinh(self.skew), -1e150, 1e150)
        cosh_value = jnp.sqrt(1 + sinh_value**2)
        return (_compute_arcsinh(sinh_value, cosh_value) - self.skew) / self.tail, inverse_scale / cosh_value


@jax.custom_jvp
def _compute_arcsinh(sinh_value: Array, cosh_value: Array) -> Array:
    """Return `arcsinh(sinh_value)` by one logarithm and no branch, given `cosh_value = sqrt(1 + sinh_value**2)`."""
    return jnp.sign(sinh_value) * jnp.log(jnp.abs(sinh_value) + cosh_value)


_compute_arcsinh.defjvps(lambda tangent, _, sinh_value, cosh_value: tangent / cosh_value, None)


class _JohnsonRule(Rule):
    def compute_log_cdf_sf(self, d: JohnsonSU, x: Array) -> LogCdfSf:
        return tails_from_score(d.compute_normal_score(x))

    def compute_normal_score(self, d: JohnsonSU, x: Array) -> Array:
        return d.compute_normal_score(x)

    def invert_normal_score(self, d: JohnsonSU, z: Array) -> Array:
        return d.invert_normal_score(z)

    def compute_mean(self, d: JohnsonSU) -> Array:
        return d.mean


@register_state("distributions.warp")
class HyperbolicWarp(NamedTuple):
    """A smooth increasing map with linear tails and an exact inverse. It is a pytree.

    It composes hyperbolas `t -> sinh(arcsinh(t) + curvature)`, each followed by an affine map. A hyperbola's
    derivative goes from `exp(-curvature)` to `exp(curvature)`, and the opposite curvature inverts it. The first axis of
    `sinh_curvatures` is the hyperbola. `offsets` and `scale_factors` have one more entry, for an initial affine map.
    A method computes in NumPy if all its arrays are NumPy arrays.
    """

    sinh_curvatures: Array
    offsets: Array
    scale_factors: Array

    @classmethod
    def from_knots(cls, knots: Array, curvatures: Array) -> HyperbolicWarp:
        """Return the warp whose log derivative rises by twice each (..., knot) curvature around the increasing `knots`.

        The images of the knots keep their mean and variance, so the warp neither shifts nor scales, and with zero
        `curvatures` it is the identity.
        """
        xp = _get_namespace(knots, curvatures)
        knots, sinh_curvatures = (
            xp.moveaxis(array, -1, 0) for array in xp.broadcast_arrays(knots, xp.sinh(curvatures))
        )
        knot_count = len(knots)
        left_indices = np.maximum(np.arange(knot_count) - 1, 0)
        right_indices = np.minimum(np.arange(knot_count), knot_count - 2)
        spacings = xp.diff(knots, axis=0)
        widths = _RELATIVE_WIDTH / (1 / spacings[left_indices] + 1 / spacings[right_indices])

        def add_hyperbola(carry: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
            images, image_widths = carry
            center = images[index]
            width = image_widths[index]
            images, derivatives = _apply_hyperbola((images - center) / width, sinh_curvatures[index])
            return (images, image_widths * derivatives / width), (center, width)

        scan = _scan_in_numpy if xp is np else jax.lax.scan
        (images, _), (centers, widths) = scan(add_hyperbola, (knots, widths), np.arange(knot_count))
        final_factor = knots.std(0) / images.std(0)
        offsets = xp.concatenate([centers, (images.mean(0) - knots.mean(0) / final_factor)[None]])
        return cls(sinh_curvatures, offsets, xp.concatenate([1 / widths, final_factor[None]]))

    def forward(self, y: Array) -> tuple[Array, Array]:
        """Return the warped value of `y`, and the derivative there."""
        max_magnitude = jnp.finfo(y.dtype).max ** 0.4
        value = _get_namespace(y, *self).clip(
            (y - self.offsets[0]) * self.scale_factors[0], -max_magnitude, max_magnitude
        )
        derivative = self.scale_factors.prod(0)
        for index in range(len(self.sinh_curvatures)):
            value, factor = _apply_hyperbola(value, self.sinh_curvatures[index])
            value = (value - self.offsets[index + 1]) * self.scale_factors[index + 1]
            derivative = derivative * factor
        return value, derivative

    def inverse(self, value: Array) -> Array:
        """Return the `y` whose warped value is `value`."""
        max_magnitude = jnp.finfo(value.dtype).max ** 0.4
        value = _get_namespace(value, *self).clip(
            value / self.scale_factors[-1] + self.offsets[-1], -max_magnitude, max_magnitude
        )
        for index in reversed(range(len(self.sinh_curvatures))):
            value = (
                _apply_hyperbola(value, -self.sinh_curvatures[index])[0] / self.scale_factors[index]
                + self.offsets[index]
            )
        return value

    def compute_inverse_mean(self, location: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Return the mean of the `y` whose warped value is `Normal(location, scale)`."""
        return sum(
            weight * self.inverse(location + scale * node) for node, weight in zip(*_MEAN_QUADRATURE, strict=True)
        )


def _get_namespace(*arrays: Array) -> ModuleType:
    return np if all(isinstance(array, np.ndarray | np.generic) for array in arrays) else jnp


def _scan_in_numpy(function: Callable[..., Any], carry: Any, indices: np.ndarray) -> tuple[Any, Any]:
    """Implement `jax.lax.scan` for a `function` whose output is a tuple of arrays."""
    outputs = []
    for index in indices:
        carry, output = function(carry, index)
        outputs.append(output)
    return carry, tuple(map(np.stack, zip(*outputs, strict=True)))


def _apply_hyperbola(t: Array, sinh_curvature: Array) -> tuple[Array, Array]:
    """Return `sinh(arcsinh(t) + curvature)` and its derivative in `t`."""
    xp = _get_namespace(t, sinh_curvature)
    hypotenuse = xp.sqrt(1 + t**2)
    cosh_curvature = xp.sqrt(1 + sinh_curvature**2)
    return cosh_curvature * t + sinh_curvature * hypotenuse, cosh_curvature + sinh_curvature * t / hypotenuse


class WarpedDistribution(RuleDistribution):
    """The distribution of the `y` whose warped value has `base_dist`, a density on the real line."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}  # type: ignore[misc]
    pytree_data_fields = ("base_dist", "warp")
    support = constraints.real

    def __init__(self, base_dist: Distribution, warp: HyperbolicWarp, *, validate_args: bool | None = None) -> None:
        self.base_dist = base_dist
        self.warp = warp
        super().__init__(
            jnp.broadcast_shapes(base_dist.batch_shape, warp.scale_factors.shape[1:]), validate_args=validate_args
        )


class _WarpedRule(Rule):
    def compute_log_cdf_sf(self, d: WarpedDistribution, x: Array) -> LogCdfSf:
        return get_rule(d.base_dist).compute_log_cdf_sf(d.base_dist, d.warp.forward(x)[0])

    def compute_normal_score(self, d: WarpedDistribution, x: Array) -> Array:
        return get_rule(d.base_dist).compute_normal_score(d.base_dist, d.warp.forward(x)[0])

    def compute_log_density(self, d: WarpedDistribution, x: Array) -> Array:
        warped_value, derivative = d.warp.forward(x)
        return get_rule(d.base_dist).compute_log_density(d.base_dist, warped_value) + jnp.log(derivative)

    def invert_normal_score(self, d: WarpedDistribution, z: Array) -> Array:
        return d.warp.inverse(get_rule(d.base_dist).invert_normal_score(d.base_dist, z))

    def compute_mean(self, d: WarpedDistribution) -> Array:
        nodes, weights = _MEAN_QUADRATURE
        quantiles = jax.vmap(lambda z: self.invert_normal_score(d, z), out_axes=-1)(convert_to_float(nodes))
        # The last term is NaN where the base has no mean.
        return (quantiles * weights).sum(-1) + 0 * mean(d.base_dist)

    def estimate_center(self, d: WarpedDistribution) -> Array:
        return d.warp.inverse(estimate_center(d.base_dist))

    def get_base_distributions(self, d: WarpedDistribution) -> Sequence[Distribution]:
        return (d.base_dist,)


RULES[JohnsonSU] = _JohnsonRule()
RULES[WarpedDistribution] = _WarpedRule()
