"""Intervals whose bounds are arrays and may be infinite: their maps to the real line, and NumPyro constraints."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints, transforms

from copula_ppl._runtime.programs import jit
from copula_ppl.distributions._log_space import get_array_module

type Bounds = tuple[ArrayLike, ArrayLike]
"""The lower and the upper bound of an interval."""

_MAX_EXPONENT = 800.0
"""`exp(-_MAX_EXPONENT)` is zero. Clipping to it keeps an infinite bound out of the derivatives."""


def get_constraint_bounds(constraint: constraints.Constraint) -> Bounds:
    """Return the bounds of a scalar `constraint`, which are infinite where it has none."""
    if isinstance(constraint, type(constraints.boolean)):
        return 0, 1
    # NumPyro's constraint classes are private, and those without a bound lack its attribute.
    return getattr(constraint, "lower_bound", -np.inf), getattr(constraint, "upper_bound", np.inf)


def _compute_bound_distances(y: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Return the distance from `y` to each bound, or one where that bound is infinite."""
    return jnp.where(jnp.isfinite(lower), y - lower, 1), jnp.where(jnp.isfinite(upper), upper - y, 1)


@jit
def map_to_real_line(y: Array, lower: Array, upper: Array) -> Array:
    """Map `y` increasingly to the real line: by the identity, the log distance from one bound, or the logit."""
    lower_distance, upper_distance = _compute_bound_distances(y, lower, upper)
    return jnp.where(jnp.isfinite(lower) | jnp.isfinite(upper), jnp.log(lower_distance) - jnp.log(upper_distance), y)


@jit
def map_from_real_line(u: Array, lower: Array, upper: Array) -> Array:
    """Invert `map_to_real_line`."""
    has_lower = jnp.isfinite(lower)
    has_upper = jnp.isfinite(upper)
    lower = jnp.where(has_lower, lower, 0)
    upper = jnp.where(has_upper, upper, 0)
    has_both_bounds = has_lower & has_upper
    is_bounded = has_lower | has_upper
    is_offset_from_lower = jnp.where(has_both_bounds, u < 0, has_lower)
    exponential = jnp.exp(jnp.where(is_bounded, jnp.where(is_offset_from_lower, u, -u), 0))
    distance = jnp.where(has_both_bounds, (upper - lower) * exponential / (1 + exponential), exponential)
    return jnp.where(is_bounded, jnp.where(is_offset_from_lower, lower + distance, upper - distance), u)


@jit
def compute_map_derivative(y: Array, lower: Array, upper: Array) -> Array:
    """Return the derivative of `map_from_real_line` at the point that it maps to `y`."""
    lower_distance, upper_distance = _compute_bound_distances(y, lower, upper)
    return lower_distance * (
        upper_distance / jnp.where(jnp.isfinite(lower) & jnp.isfinite(upper), lower_distance + upper_distance, 1)
    )


@jit
def get_interior_point(lower: Array, upper: Array) -> Array:
    """Return a point strictly between `lower` and `upper`, where any function on the interval is defined."""
    lower, upper = jax.lax.stop_gradient((jnp.asarray(lower, float), jnp.asarray(upper, float)))
    one_sided_point = jnp.where(jnp.isfinite(lower), lower + 1 + jnp.abs(lower) / 64, upper - 1 - jnp.abs(upper) / 64)
    has_both_bounds = jnp.isfinite(lower) & jnp.isfinite(upper)
    return jnp.where(
        has_both_bounds, lower / 2 + upper / 2, jnp.where(jnp.isfinite(one_sided_point), one_sided_point, 0)
    )


class BoxConstraint(constraints.Constraint):
    """Vectors with an interval for each entry. The bounds have the shape (..., task), and NaN is a missing value."""

    event_dim = 1

    def __init__(self, lower: Array, upper: Array) -> None:
        self.lower = lower
        self.upper = upper

    def __call__(self, x: Array) -> Array:
        return ~jnp.any(jnp.isinf(x) | (x < self.lower) | (x > self.upper), -1)

    def __repr__(self) -> str:
        return f"Box(lower={self.lower}, upper={self.upper})"

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.zeros_like(prototype) + get_interior_point(self.lower, self.upper)

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.lower, self.upper), (("lower", "upper"), {})


class BoxWithAtomsConstraint(BoxConstraint):
    """A `BoxConstraint` in which some values have a mass. It is discrete, so gradient samplers reject it."""

    is_discrete = True


class BoxTransform(transforms.Transform):
    """The bijection from real vectors to a `BoxConstraint`, for NumPyro's unconstrained inference."""

    domain = constraints.real_vector

    def __init__(self, box: BoxConstraint) -> None:
        self.box = box

    @property
    def codomain(self) -> BoxConstraint:
        return self.box

    def __call__(self, x: Array) -> Array:
        return map_from_real_line(x, self.box.lower, self.box.upper)

    def _inverse(self, y: Array) -> Array:
        return map_to_real_line(y, self.box.lower, self.box.upper)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        return jnp.log(compute_map_derivative(y, self.box.lower, self.box.upper)).sum(-1)

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return jnp.broadcast_shapes(shape, jnp.shape(self.box.lower))

    inverse_shape = forward_shape

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.box,), (("box",), {})


transforms.biject_to.register(BoxConstraint, BoxTransform)


class FiniteSetConstraint(constraints.Constraint):
    """The constraint to a tuple of increasing numbers."""

    is_discrete = True

    def __init__(self, values: tuple[float, ...]) -> None:
        self.values = values
        self.lower_bound = values[0]
        self.upper_bound = values[-1]

    def __call__(self, x: ArrayLike) -> Array:
        return jnp.isin(jnp.asarray(x, float), np.array(self.values))

    def __repr__(self) -> str:
        return f"FiniteSetConstraint({self.values})"

    def feasible_like(self, prototype: ArrayLike) -> Array:
        return jnp.full(jnp.shape(prototype), self.lower_bound)

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (), ((), dict(vars(self)))


def apply_bounded_link(y: ArrayLike, lower: ArrayLike, upper: ArrayLike, link_scale: ArrayLike) -> tuple[Array, Array]:
    """Return the link `g(y)` and `log g'(y)`, for `y` strictly between `lower` and `upper`, which may be infinite.

    With `c = link_scale`, `g(y) = y + c * (log(1 - exp(-(y - lower) / c)) - log(1 - exp(-(upper - y) / c)))`.
    """
    xp = get_array_module(y, lower, upper, link_scale)
    y, lower, upper, link_scale = (xp.asarray(value, float) for value in (y, lower, upper, link_scale))

    def compute_log_factor(distance: Array) -> Array:
        exponent = xp.minimum(distance, _MAX_EXPONENT * link_scale) / link_scale
        return xp.log(-xp.expm1(-xp.maximum(exponent, xp.finfo(exponent.dtype).tiny)))

    lower_term = compute_log_factor(y - lower)
    upper_term = compute_log_factor(upper - y)
    return y + link_scale * (lower_term - upper_term), compute_log_factor(upper - lower) - lower_term - upper_term


def invert_bounded_link(value: ArrayLike, lower: ArrayLike, upper: ArrayLike, link_scale: ArrayLike) -> Array:
    """Return the `y` whose link is the finite `value`. A result that would round to a bound stays strictly inside.

    With `c = link_scale`, `y = lower + c * (softplus((value - lower) / c) - softplus((value - upper) / c))`.
    """
    xp = get_array_module(value, lower, upper, link_scale)
    value, lower, upper, link_scale = (xp.asarray(array, float) for array in (value, lower, upper, link_scale))
    max_distance = _MAX_EXPONENT * link_scale
    # The result is an offset from `value`, or from the nearer bound where `value` is beyond it, so nothing cancels.
    is_lower_nearer = value - lower < upper - value
    min_distance_to_bound = xp.where(is_lower_nearer, value - lower, upper - value)
    max_distance_to_bound = xp.where(is_lower_nearer, upper - value, value - lower)
    is_beyond = min_distance_to_bound < 0
    dominant_term = xp.exp(
        -xp.minimum(xp.where(is_beyond, -min_distance_to_bound, min_distance_to_bound), max_distance) / link_scale
    )
    opposite_term = xp.exp(-xp.minimum(max_distance_to_bound, max_distance) / link_scale)
    width_factor = -xp.expm1(-xp.minimum(upper - lower, max_distance) / link_scale)
    offset = link_scale * xp.log1p(
        xp.where(is_beyond, dominant_term * width_factor, dominant_term - opposite_term) / (1 + opposite_term)
    )
    origin = xp.where(is_beyond, xp.where(is_lower_nearer, lower, upper), value)
    y = origin + xp.where(is_lower_nearer, offset, -offset)
    return xp.clip(y, compute_adjacent_value(lower, 1), compute_adjacent_value(upper, -1))


def compute_adjacent_value(value: Array, direction: int) -> Array:
    """Return a float one or two units in the last place from `value`, in `direction` (1 or -1).

    An infinite `value` is unchanged. Unlike `nextafter` it never returns a subnormal, which XLA treats as zero.
    """
    xp = get_array_module(value)
    float_info = xp.finfo(value.dtype)
    magnitude = xp.where(xp.isfinite(value), xp.abs(value), 0)
    return value + direction * xp.maximum(magnitude * float_info.eps, float_info.tiny)
