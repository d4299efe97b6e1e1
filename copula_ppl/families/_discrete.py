"""Families for counts, binary outputs and ordered levels.

The location of a count is its log mean, before any inflation of zeros. That of the others is on the logit scale.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from scipy.special import logit
from scipy.stats import rankdata

from copula_ppl import distributions
from copula_ppl.distributions import ZeroInflated
from copula_ppl.families._base import Family, LinkedValues, Shape
from copula_ppl.storage import register_state

_MIN_LOG_MEAN = -300.0
"""Keeps the mean, and its square, above the float64 underflow."""

_MAX_LOG_MEAN = 36.0
"""Beyond this, float64 cannot represent every integer: `exp(36)` is about `2**52`."""

MAX_LEVELS = 200
"""Each level adds a cutpoint to infer. An output with more is better treated as a count or as continuous."""

_MIN_ORDINAL_INFORMATION = 0.02
"""Limits the linked values where one level has nearly all rows. Without ties the information is 1/3."""


@register_state("families.poisson")
@dataclass(repr=False, eq=False)
class Poisson(Family):
    """Poisson counts.

    Parameters
    ----------
    exposure
        A positive column of `X`, such as time at risk, to which the mean is proportional.
    """

    exposure: Hashable | None = None
    name = "poisson"
    support = "integers from 0 up"
    has_log_link = True

    @property
    def has_scale(self) -> bool:
        return False

    @property
    def offset(self) -> Hashable | None:
        return self.exposure

    def get_point_masses(self) -> dict[str, float]:
        return {"zero": 0.0} if "zero" in self.shapes() else {}

    def accepts(self, y: np.ndarray) -> np.ndarray:
        return (y >= 0) & (y == np.floor(y))

    def link_outputs(self, y: np.ndarray, offset: np.ndarray) -> LinkedValues:
        centre = np.log((y.sum() + 0.5) / np.exp(offset).sum())
        expected_counts = np.exp(centre + offset)
        # A logarithm whose slope at the expected count is that of the link, however small the count.
        linked_values = (1 + 1 / expected_counts) * np.log((y + 1) / (expected_counts + 1))
        return LinkedValues(centre + linked_values - linked_values.mean(), centre, 1.0)

    def distribution(self, location: Array, scale: Array, shapes: Mapping[str, Array]) -> dist.Distribution:
        mean = jnp.exp(jnp.clip(location, _MIN_LOG_MEAN, _MAX_LOG_MEAN))
        if "concentration" in shapes:
            count_distribution = dist.NegativeBinomial2(mean, shapes["concentration"], validate_args=False)
        else:
            count_distribution = dist.Poisson(mean, validate_args=False)
        return (
            ZeroInflated(shapes["zero"], count_distribution, validate_args=False)
            if "zero" in shapes
            else count_distribution
        )


_CONCENTRATION_SHAPES = {
    "concentration": Shape(lambda raw: 1e-3 + 2 * jnp.exp(1.8 * raw), varies=True, is_positive=True)
}
"""Two prior standard deviations span 0.06 to 73: from strong overdispersion to nearly Poisson."""

_INFLATION_SHAPES = {"zero": Shape(lambda raw: 1.5 * raw - 1, varies=True)}
"""Two prior standard deviations span the probabilities from 0.02 to 0.88."""


@register_state("families.negative_binomial")
class NegativeBinomial(Poisson):
    """Overdispersed counts, with the variance `mean + mean ** 2 / concentration`. It takes an `exposure` too."""

    name = "negative_binomial"

    def shapes(self) -> dict[str, Shape]:
        return _CONCENTRATION_SHAPES


@register_state("families.zero_inflated_poisson")
class ZeroInflatedPoisson(Poisson):
    """Poisson counts with extra zeros, whose log odds `zero` are linear in the features."""

    name = "zero_inflated_poisson"

    def shapes(self) -> dict[str, Shape]:
        return _INFLATION_SHAPES


@register_state("families.zero_inflated_negative_binomial")
class ZeroInflatedNegativeBinomial(Poisson):
    """Negative binomial counts with extra zeros, whose log odds `zero` are linear in the features."""

    name = "zero_inflated_negative_binomial"

    def shapes(self) -> dict[str, Shape]:
        return _CONCENTRATION_SHAPES | _INFLATION_SHAPES


@register_state("families.bernoulli")
class Bernoulli(Family):
    """Logistic regression. The location is the log odds of a one."""

    name = "bernoulli"
    support = "0 and 1"

    @property
    def has_scale(self) -> bool:
        return False

    @property
    def support_maximum(self) -> float:
        return 1.0

    def accepts(self, y: np.ndarray) -> np.ndarray:
        return (y == 0) | (y == 1)

    def link_outputs(self, y: np.ndarray, offset: np.ndarray) -> LinkedValues:
        # The posterior mean under the Jeffreys prior, which is never 0 or 1.
        probability = (y.sum() + 0.5) / (len(y) + 1)
        return LinkedValues(
            logit(probability) + (y - y.mean()) / (probability * (1 - probability)), logit(probability), 1.0
        )

    def link_indicators(self, y: np.ndarray) -> np.ndarray:
        """Return the linked values of the indicators `y`, less their centre, and NaN where `y` is NaN."""
        observed_mask = ~np.isnan(y)
        centred_values = np.full(y.shape, np.nan)
        if observed_mask.any():
            linked_outputs = self.link_outputs(y[observed_mask], np.zeros(observed_mask.sum()))
            centred_values[observed_mask] = linked_outputs.values - linked_outputs.centre
        return centred_values

    def distribution(self, location: Array, scale: Array, shapes: Mapping[str, Array]) -> dist.Distribution:
        return dist.BernoulliLogits(location, validate_args=False)


@register_state("families.ordinal")
@dataclass(repr=False, eq=False)
class Ordinal(Family):
    """Ordered logistic regression: the level is the number of `cutpoints` below the location plus logistic noise.

    Parameters
    ----------
    levels
        The values that the task can take. If None, they are its categories, or else the training values.
    """

    levels: Sequence[float] | None = None
    name = "ordinal"
    support = "its levels"

    @property
    def has_scale(self) -> bool:
        return False

    @property
    def support_maximum(self) -> float:
        return np.inf if self.levels is None else max(self.levels)

    @property
    def _has_training_values(self) -> bool:
        """Whether `levels` are more than small integer codes, so that no program with them may be written to disk."""
        return self.levels is not None and any(level % 1 or abs(level) > MAX_LEVELS for level in self.levels)

    def check(self) -> None:
        if self.levels is None:
            return
        levels = np.asarray(self.levels)
        if levels.dtype.kind not in "iuf" or levels.ndim != 1 or not (np.diff(levels) > 0).all():
            raise ValueError(f"levels must be increasing numbers, got {self.levels!r}. For strings, use a categorical.")
        if not 2 <= len(levels) <= MAX_LEVELS:
            raise ValueError(f"An ordinal output needs from 2 to {MAX_LEVELS} levels, got {len(levels)}.")

    def bind_levels(self, levels: tuple[float, ...]) -> Ordinal:
        return Ordinal(levels if self.levels is None else tuple(map(float, self.levels)))

    def accepts(self, y: np.ndarray) -> np.ndarray:
        return np.isin(y, np.asarray(self.levels))

    def link_outputs(self, y: np.ndarray, offset: np.ndarray) -> LinkedValues:
        # The score of the logistic likelihood, over its information.
        score = 2 * (rankdata(y) - 0.5) / len(y) - 1
        return LinkedValues(score / max(score.var(), _MIN_ORDINAL_INFORMATION), 0.0, 1.0)

    def shapes(self) -> dict[str, Shape]:
        return {"cutpoints": Shape(_compute_cutpoints, len(self.levels or ()) - 1)}

    def distribution(self, location: Array, scale: Array, shapes: Mapping[str, Array]) -> dist.Distribution:
        return distributions.Ordinal(location, shapes["cutpoints"], tuple(self.levels or ()), validate_args=False)


def _compute_cutpoints(raw: Array) -> Array:
    """Return increasing cutpoints from standard normal `raw`, centred on zero since the intercept shifts them all."""
    cutpoints = jnp.cumsum(4 / raw.shape[-1] * jnp.exp(1.2 * raw), -1)
    return cutpoints - cutpoints.mean(-1, keepdims=True)
