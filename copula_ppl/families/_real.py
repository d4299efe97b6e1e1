"""Families on the real line, and a family that applies after a learnt warp of the output."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import Distribution

from copula_ppl import distributions
from copula_ppl._numerics.quantiles import compute_smoothed_quantiles
from copula_ppl._runtime.validation import check_number
from copula_ppl.families._base import Family, Shape, check_transformable, create_family
from copula_ppl.storage import register_state

_BULK_QUANTILES = (0.05, 0.95)
"""Values are clipped at one such range beyond these quantiles, which is 4.9 standard deviations for a normal output."""

_KNOT_QUANTILES = np.array([0.03, 0.2, 0.5, 0.8, 0.97])
"""The knots of a warp. Their normal scores are about equally spaced, from -1.9 to 1.9."""


@register_state("families.normal")
class Normal(Family):
    """Normal noise. The location is the mean, and the scale the standard deviation."""

    name = "normal"
    is_transformable = True

    @property
    def is_transformed_normal(self) -> bool:
        return type(self) is Normal  # A subclass may have another distribution.

    def distribution(self, location: Array, scale: Array, shapes: Mapping[str, Array]) -> dist.Distribution:
        return dist.Normal(location, scale, validate_args=False)


class _RobustFamily(Family):
    """A family whose units ignore outliers. One extreme value would otherwise set them, and with them every prior."""

    def link(self, y: np.ndarray) -> np.ndarray:
        lower, upper = np.quantile(y, _BULK_QUANTILES)
        return np.clip(y, 2 * lower - upper, 2 * upper - lower) if upper > lower else y


@register_state("families.student_t")
@dataclass(repr=False, eq=False)
class StudentT(_RobustFamily):
    """Student-t noise around the location.

    Parameters
    ----------
    df
        The degrees of freedom. If None, they are inferred per task, and exceed 2 so that the variance is finite.
    """

    df: float | None = None
    name = "student_t"
    is_transformable = True

    def check(self) -> None:
        if self.df is not None:
            check_number("df", self.df)

    def shapes(self) -> dict[str, Shape]:
        # The prior median is 8, and two prior standard deviations span 2.4 to 83.
        return {"df": Shape(lambda raw: 2 + 6 * jnp.exp(1.3 * raw))} if self.df is None else {}

    def distribution(self, location: Array, scale: Array, shapes: Mapping[str, Array]) -> dist.Distribution:
        return dist.StudentT(shapes.get("df", self.df), location, scale, validate_args=False)


@register_state("families.laplace")
class Laplace(_RobustFamily):
    """Laplace noise: median regression."""

    name = "laplace"

    def distribution(self, location: Array, scale: Array, shapes: Mapping[str, Array]) -> dist.Distribution:
        return dist.Laplace(location, scale, validate_args=False)


@register_state("families.cauchy")
class Cauchy(_RobustFamily):
    """Cauchy noise. It has no mean, so `predict` gives the median."""

    name = "cauchy"

    def distribution(self, location: Array, scale: Array, shapes: Mapping[str, Array]) -> dist.Distribution:
        return dist.Cauchy(location, scale, validate_args=False)


@register_state("families.asymmetric_laplace")
@dataclass(repr=False, eq=False)
class AsymmetricLaplace(_RobustFamily):
    """Quantile regression (Zhou & Tao, eq 23): the location is both the mode and the specified quantile.

    Parameters
    ----------
    quantile
        The level, between 0 and 1. If None, it is inferred per task.
    """

    quantile: float | None = None
    name = "asymmetric_laplace"

    def check(self) -> None:
        if self.quantile is not None:
            check_number("quantile", self.quantile, 0, 1)

    def shapes(self) -> dict[str, Shape]:
        return {"quantile": Shape(jax.nn.sigmoid)} if self.quantile is None else {}

    def distribution(self, location: Array, scale: Array, shapes: Mapping[str, Array]) -> dist.Distribution:
        level = shapes["quantile"] if self.quantile is None else self.quantile
        return dist.AsymmetricLaplace(location, scale, jnp.sqrt(level / (1 - level)), validate_args=False)


@register_state("families.johnson_su")
class JohnsonSU(_RobustFamily):
    """Noise with an inferred skew and tail weight around its median, from normal to about log-normal."""

    name = "johnson_su"
    is_default_continuous = True
    is_transformable = True

    def shapes(self) -> dict[str, Shape]:
        # The bounds keep single draws within a few hundred scales, and the short tail from acting as a hard bound.
        return {
            "tail": Shape(lambda raw: 0.01 + 1.2 * jax.nn.sigmoid(1.2 * raw - 0.8)),
            "skew": Shape(lambda raw: 2 * jnp.tanh(0.4 * raw)),
        }

    def distribution(self, location: Array, scale: Array, shapes: Mapping[str, Array]) -> dist.Distribution:
        return distributions.JohnsonSU(location, scale, shapes["tail"], shapes["skew"], validate_args=False)


@register_state("families.warped")
@dataclass(repr=False, eq=False)
class Warped(_RobustFamily):
    """The family `base` for `g(y)`, where `g` is a smooth increasing function that is inferred per task.

    `g` has knots at five quantiles of the task, so it can follow a logarithm or an S shape. It is linear beyond them,
    so the variance is finite if that of `base` is. It keeps the output's centre and units, and its prior is centred on
    the identity.

    Parameters
    ----------
    base
        `"normal"`, `"student_t"` or `"johnson_su"`, or an object of one of these families.
    """

    base: str | Family = "normal"
    name = "warped"
    is_transformable = True

    def check(self) -> None:
        check_transformable(self.base, excluded_name=Warped.name)

    @property
    def is_transformed_normal(self) -> bool:
        return create_family(self.base).is_transformed_normal

    def shapes(self) -> dict[str, Shape]:
        # The bound keeps the warp from concentrating density at a tied value.
        curvatures = Shape(lambda raw: 1.2 * jnp.tanh(0.3 * raw), len(_KNOT_QUANTILES))
        return create_family(self.base).shapes() | {"bend": curvatures}

    def compute_constants(self, y: np.ndarray) -> dict[str, np.ndarray]:
        distinct_values = np.unique(y)
        knots = compute_smoothed_quantiles(distinct_values, _KNOT_QUANTILES)
        # The knots are no closer than the rounding step of the values.
        spacings = np.maximum(np.diff(knots), max(np.median(np.diff(distinct_values)), 1e-3 * np.ptp(knots)))
        spaced_knots = np.append(0, spacings.cumsum())
        return {"knots": spaced_knots + np.mean(knots - spaced_knots)}

    def distribution(self, location: Array, scale: Array, shapes: Mapping[str, Array]) -> Distribution:
        base = create_family(self.base).distribution(location, scale, shapes)
        return distributions.WarpedDistribution(
            base, distributions.HyperbolicWarp.from_knots(shapes["knots"], shapes["bend"]), validate_args=False
        )
