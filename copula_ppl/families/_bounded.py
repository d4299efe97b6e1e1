"""Families that restrict a base family: to soft bounds with point masses, or to fixed censoring limits."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from copula_ppl import distributions
from copula_ppl._runtime.validation import check_number
from copula_ppl.families._base import Family, LinkedValues, Shape, check_transformable, create_family
from copula_ppl.families._discrete import Poisson
from copula_ppl.storage import register_state

MAX_POINT_MASSES = 8
"""Each point mass adds a regression. An output with more is better treated as ordinal."""

_POINT_MASS_LOGIT = Shape(lambda raw: 3 * raw - 1, varies=True)
"""Two prior standard deviations span the probabilities from 0.001 to 0.99."""


@dataclass(repr=False, eq=False)
class _BoundedFamily(Family):
    """Numeric settings reach `distribution` as constants, so tasks that differ only in them share a template."""

    base: str | Family
    lower: float | None = None
    upper: float | None = None
    point_masses: Sequence[float] = ()

    def check(self) -> None:
        if self.lower is not None:
            check_number("lower", self.lower, -np.inf)
        if self.upper is not None:
            check_number("upper", self.upper, self.bounds[0])
        values = np.asarray(self.point_masses)
        is_valid = values.ndim == 1 and values.dtype.kind in "iuf" and len(values) <= MAX_POINT_MASSES
        if not (is_valid and (np.diff(values) > 0).all() and (np.clip(values, *self.bounds) == values).all()):
            raise ValueError(
                f"point_masses must be at most {MAX_POINT_MASSES} increasing numbers from lower to upper, "
                f"got {self.point_masses!r}."
            )

    @property
    def bounds(self) -> tuple[float, float]:
        return -np.inf if self.lower is None else self.lower, np.inf if self.upper is None else self.upper

    @property
    def support_maximum(self) -> float:
        return self.bounds[1]

    @property
    def has_scale(self) -> bool:
        return create_family(self.base).has_scale

    def shapes(self) -> dict[str, Shape]:
        return create_family(self.base).shapes() | dict.fromkeys(self._get_logit_names(), _POINT_MASS_LOGIT)

    def get_point_masses(self) -> dict[str, float]:
        return dict(zip(self._get_logit_names(), self.point_masses, strict=True))

    def _get_logit_names(self) -> list[str]:
        return [f"point_mass_{index}" for index in range(len(self.point_masses))]

    def compute_constants(self, y: np.ndarray) -> dict[str, np.ndarray]:
        constants = {
            f"{name}_value": value for name, value in zip(self._get_logit_names(), self.point_masses, strict=True)
        }
        constants |= dict(zip(("lower", "upper"), self.bounds, strict=True))
        return {name: np.array(value, float) for name, value in constants.items()}

    def get_template(self) -> Self:
        return type(self)(create_family(self.base), point_masses=tuple(range(len(self.point_masses))))

    def bind_constants(self, constants: Mapping[str, np.ndarray]) -> Self:
        lower, upper = (float(constants[name]) if np.isfinite(constants[name]) else None for name in ("lower", "upper"))
        point_masses = tuple(float(constants[f"{name}_value"]) for name in self._get_logit_names())
        return replace(self, lower=lower, upper=upper, point_masses=point_masses)

    def _stack_point_masses(self, shapes: Mapping[str, Array]) -> tuple[Array, Array] | tuple[None, None]:
        """Return the values and the logits of the point masses, each on a last axis."""
        if not (logit_names := self._get_logit_names()):
            return None, None
        logits = jnp.broadcast_arrays(*(shapes[name] for name in logit_names))
        return jnp.stack([shapes[f"{name}_value"] for name in logit_names], -1), jnp.stack(logits, -1)


@register_state("families.bounded")
@dataclass(repr=False, eq=False)
class Bounded(_BoundedFamily):
    """A continuous family between soft bounds, with point masses whose log odds depend on the features.

    `base` is the distribution of a link that is the identity far from the bounds, and a logarithm near one. A
    probability of 1e-6 stays beyond each bound, so every value has a finite log density.

    Parameters
    ----------
    base
        `"johnson_su"`, `"normal"`, `"student_t"` or `"warped"`, or an object of one of these families.
    lower, upper
        The bounds, or None. A training value may equal one only if that is among the `point_masses`.
    point_masses
        The increasing values that have a positive probability.
    link_scale
        The distance from a bound, in the output's units, within which the link is close to a logarithm. If None, it
        is the median distance of the training values from the nearer bound.
    """

    base: str | Family = "johnson_su"
    link_scale: float | None = None

    name = "bounded"
    support = "its point masses, and numbers strictly between its bounds"

    def check(self) -> None:
        check_transformable(self.base)
        if self.link_scale is not None:
            check_number("link_scale", self.link_scale)
        super().check()

    @property
    def body(self) -> Family:
        return create_family(self.base)

    def get_log_slope(self, location: float) -> float:
        if self.lower is None or self.upper is not None or self.link_scale is None:
            return 0.0
        return float(location < self.lower - self.link_scale) / self.link_scale

    def replace_body(self, body: Family) -> Bounded:
        return replace(self, base=body)

    def accepts(self, y: np.ndarray) -> np.ndarray:
        return self._compute_body_mask(y) | np.isin(y, self.point_masses)

    def _compute_body_mask(self, y: np.ndarray) -> np.ndarray:
        return (y > self.bounds[0]) & (y < self.bounds[1]) & ~np.isin(y, self.point_masses)

    def bind_levels(self, levels: tuple[float, ...]) -> Bounded:
        if self.link_scale is not None:
            return self
        body_values = np.array(levels)[self._compute_body_mask(np.array(levels))]
        distances = np.minimum(body_values - self.bounds[0], self.bounds[1] - body_values)
        return replace(self, link_scale=float(np.median(distances)) if np.isfinite(distances).any() else 1.0)

    def _apply_link(self, y: np.ndarray) -> np.ndarray:
        return distributions.apply_bounded_link(y, *self.bounds, self.link_scale)[0]

    def link_outputs(self, y: np.ndarray, offset: np.ndarray) -> LinkedValues:
        body_mask = self._compute_body_mask(y)
        linked_values = np.full(y.shape, np.nan)
        if not body_mask.any():
            return LinkedValues(linked_values, 0.0, 0.0)
        linked_values[body_mask], centre, scale = self.body.link_outputs(
            self._apply_link(y[body_mask]), offset[body_mask]
        )
        # The point masses give the units of a body that has a single value.
        return LinkedValues(linked_values, centre, scale if np.ptp(y[body_mask]) else np.ptp(y) / 2)

    def compute_constants(self, y: np.ndarray) -> dict[str, np.ndarray]:
        scales = {"link_scale": np.array(self.link_scale, float), "tail_scale": np.array(y.std())}
        return (
            self.body.compute_constants(self._apply_link(y[self._compute_body_mask(y)]))
            | super().compute_constants(y)
            | scales
        )

    def bind_constants(self, constants: Mapping[str, np.ndarray]) -> Bounded:
        return replace(super().bind_constants(constants), link_scale=float(constants["link_scale"]))

    def distribution(self, location: Array, scale: Array, shapes: Mapping[str, Array]) -> Distribution:
        settings = (shapes[name] for name in ("lower", "upper", "link_scale", "tail_scale"))
        base = self.body.distribution(location, scale, shapes)
        return distributions.Bounded(base, *settings, *self._stack_point_masses(shapes), validate_args=False)


@register_state("families.bounded_count")
@dataclass(repr=False, eq=False)
class BoundedCount(_BoundedFamily):
    """`lower` plus a count from `base`, capped at `upper`, with extra mass at some values.

    A probability of 1e-6 stays on the counts beyond each bound.

    Parameters
    ----------
    base
        A count family without an exposure: a name or an object.
    lower, upper
        Non-negative integers, or None for 0 and for no cap.
    point_masses
        The increasing integers with extra probability, whose log odds depend on the features.
    """

    base: str | Family = "negative_binomial"

    name = "bounded_count"
    support = "integers from lower to upper"
    has_log_link = True

    def check(self) -> None:
        base = create_family(self.base)
        if not isinstance(base, Poisson) or base.offset is not None:
            raise ValueError(f"base must be a count family without an exposure, got {self.base!r}.")
        super().check()
        values = np.array([*self.point_masses, self.bounds[0], self.upper or 0], float)
        if not base.accepts(values).all():
            raise ValueError(f"lower, upper and point_masses must be non-negative integers, got {self!r}.")

    @property
    def bounds(self) -> tuple[float, float]:
        return self.lower or 0.0, np.inf if self.upper is None else self.upper

    def get_point_masses(self) -> dict[str, float]:
        return dict.fromkeys(create_family(self.base).get_point_masses(), self.bounds[0]) | super().get_point_masses()

    def accepts(self, y: np.ndarray) -> np.ndarray:
        return (y >= self.bounds[0]) & (y <= self.bounds[1]) & (y == np.floor(y))

    def get_template(self) -> BoundedCount:
        # The template keeps whether there is a cap, because its mass needs the base's CDF, which is slow to compile.
        return replace(super().get_template(), upper=None if self.upper is None else MAX_POINT_MASSES)

    def link_outputs(self, y: np.ndarray, offset: np.ndarray) -> LinkedValues:
        informative_mask = ~np.isin(y, self.point_masses) | (y == self.upper)
        linked_values = np.full(y.shape, np.nan)
        if not informative_mask.any():
            return LinkedValues(linked_values, 0.0, 0.0)
        shifted_counts = y[informative_mask] - self.bounds[0]
        linked_values[informative_mask], centre, scale = create_family(self.base).link_outputs(
            shifted_counts, offset[informative_mask]
        )
        return LinkedValues(linked_values, centre, scale)

    def distribution(self, location: Array, scale: Array, shapes: Mapping[str, Array]) -> Distribution:
        base = create_family(self.base).distribution(location, scale, shapes)
        point_masses = self._stack_point_masses(shapes)
        upper = np.inf if self.upper is None else shapes["upper"]
        return distributions.BoundedCount(base, shapes["lower"], upper, *point_masses, validate_args=False)


@register_state("families.censored")
@dataclass(repr=False, eq=False)
class Censored(Family):
    """A family whose values beyond fixed limits are recorded as those limits, in the density and in samples.

    For limits that differ by entry, or to predict the value before censoring, use `fit(..., censored=)`.

    Parameters
    ----------
    base
        The family before censoring: a name or an object.
    lower, upper
        The limits, of which at least one must be set.
    """

    base: str | Family = "normal"
    lower: float | None = None
    upper: float | None = None
    name = "censored"
    support = "values of its base family within the limits"

    def check(self) -> None:
        create_family(self.base)
        if self.lower is None and self.upper is None:
            raise ValueError("cp.families.Censored needs a limit: lower=, upper= or both.")
        if self.lower is not None:
            check_number("lower", self.lower, -np.inf)
        if self.upper is not None:
            check_number("upper", self.upper, -np.inf if self.lower is None else self.lower)

    @property
    def has_scale(self) -> bool:
        return create_family(self.base).has_scale

    @property
    def has_log_link(self) -> bool:
        return create_family(self.base).has_log_link

    def get_point_masses(self) -> dict[str, float]:
        return create_family(self.base).get_point_masses()

    def bind_levels(self, levels: tuple[float, ...]) -> Family:
        base = create_family(self.base)
        return self if (bound_base := base.bind_levels(levels)) == base else replace(self, base=bound_base)

    @property
    def offset(self) -> Hashable | None:
        return create_family(self.base).offset

    @property
    def has_trials_column(self) -> bool:
        return create_family(self.base).has_trials_column

    @property
    def support_maximum(self) -> float:
        return min(create_family(self.base).support_maximum, np.inf if self.upper is None else self.upper)

    def shapes(self) -> dict[str, Shape]:
        return create_family(self.base).shapes()

    def compute_constants(self, y: np.ndarray) -> dict[str, np.ndarray]:
        return create_family(self.base).compute_constants(y)

    def link_outputs(self, y: np.ndarray, offset: np.ndarray) -> LinkedValues:
        return create_family(self.base).link_outputs(y, offset)

    def accepts(self, y: np.ndarray) -> np.ndarray:
        within_limits_mask = y == np.clip(y, self.lower, self.upper)
        return within_limits_mask & create_family(self.base).accepts(y)

    def distribution(self, location: Array, scale: Array, shapes: Mapping[str, Array]) -> Distribution:
        base = create_family(self.base).distribution(location, scale, shapes)
        return distributions.Censored(base, self.lower, self.upper, validate_args=False)
