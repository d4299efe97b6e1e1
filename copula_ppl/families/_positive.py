"""Families on the positive numbers and on the unit interval."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from scipy.special import logit

from copula_ppl.distributions import Hurdle
from copula_ppl.families._base import Family, LinkedValues, Shape
from copula_ppl.storage import register_state


class _PositiveFamily(Family):
    support = "positive numbers"
    has_log_link = True

    def link(self, y: np.ndarray) -> np.ndarray:
        return np.log(y)

    def accepts(self, y: np.ndarray) -> np.ndarray:
        return y > 0


@register_state("families.log_normal")
class LogNormal(_PositiveFamily):
    """Normal noise on the logarithm. The location is the log median."""

    name = "lognormal"

    @property
    def is_transformed_normal(self) -> bool:
        return type(self) is LogNormal  # A subclass may have another distribution.

    def distribution(self, location: Array, scale: Array, shapes: Mapping[str, Array]) -> dist.Distribution:
        return dist.LogNormal(location, scale, validate_args=False)


@register_state("families.gamma")
class Gamma(_PositiveFamily):
    """The location is the log mean, and the scale the coefficient of variation."""

    name = "gamma"

    def distribution(self, location: Array, scale: Array, shapes: Mapping[str, Array]) -> dist.Distribution:
        return dist.Gamma(scale**-2, jnp.exp(-location) / scale**2, validate_args=False)


@register_state("families.weibull")
class Weibull(_PositiveFamily):
    """Accelerated failure times: the location is the log of the 63.2% quantile, and the scale is one over the shape."""

    name = "weibull"

    def distribution(self, location: Array, scale: Array, shapes: Mapping[str, Array]) -> dist.Distribution:
        return dist.Weibull(jnp.exp(location), 1 / scale, validate_args=False)


@register_state("families.beta")
class Beta(Family):
    """The location is the logit of the mean, and the two concentrations sum to `4 / scale ** 2`."""

    name = "beta"
    support = "numbers strictly between 0 and 1"

    def link(self, y: np.ndarray) -> np.ndarray:
        return logit(y)

    def accepts(self, y: np.ndarray) -> np.ndarray:
        return (y > 0) & (y < 1)

    def distribution(self, location: Array, scale: Array, shapes: Mapping[str, Array]) -> dist.Distribution:
        concentration = 4 / scale**2
        return dist.Beta(
            concentration * jax.nn.sigmoid(location), concentration * jax.nn.sigmoid(-location), validate_args=False
        )


@register_state("families.hurdle_gamma")
class HurdleGamma(Gamma):
    """Zero, with log odds `zero` that are linear in the features, and otherwise `Gamma`."""

    name = "hurdle_gamma"
    support = "zero and positive numbers"

    def link_outputs(self, y: np.ndarray, offset: np.ndarray) -> LinkedValues:
        log_values = np.log(y, out=np.full(y.shape, np.nan), where=y > 0)
        return (
            LinkedValues(log_values, np.nanmean(log_values), np.nanstd(log_values))
            if (y > 0).any()
            else LinkedValues(log_values, 0.0, 0.0)
        )

    def get_point_masses(self) -> dict[str, float]:
        return {"zero": 0.0}

    def accepts(self, y: np.ndarray) -> np.ndarray:
        return y >= 0

    def shapes(self) -> dict[str, Shape]:
        # Two prior standard deviations span the probabilities from 0.02 to 0.98.
        return {"zero": Shape(lambda raw: 2 * raw, varies=True)}

    def distribution(self, location: Array, scale: Array, shapes: Mapping[str, Array]) -> dist.Distribution:
        return Hurdle(shapes["zero"], super().distribution(location, scale, shapes), validate_args=False)
