"""Distributions over a finite set of ordered values: `Ordinal`, and NumPyro's binary and categorical ones."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from copula_ppl._runtime.programs import jit
from copula_ppl.distributions._cdf import RULES, AtomRule, RuleDistribution
from copula_ppl.distributions._intervals import Bounds, FiniteSetConstraint
from copula_ppl.distributions._log_space import (
    LogCdfSf,
    compute_log_probability,
    convert_to_float,
    log1mexp,
    mix_log_cdf_sf,
)
from copula_ppl.distributions._root_finding import create_level_test


class Ordinal(RuleDistribution):
    """An ordered logit over `values`: `P(X <= values[k]) = sigmoid(cutpoints[k] - predictor)`.

    Parameters
    ----------
    predictor
        Larger predictors favour larger values.
    cutpoints
        Increasing, of the shape (..., len(values) - 1). The leading axes broadcast against `predictor`.
    values
        Two or more increasing numbers, which are not traced.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {  # type: ignore[misc]
        "predictor": constraints.real,
        "cutpoints": constraints.ordered_vector,
    }
    pytree_aux_fields = ("values",)

    def __init__(
        self, predictor: ArrayLike, cutpoints: ArrayLike, values: Sequence[float], *, validate_args: bool | None = None
    ) -> None:
        self.values = tuple(map(float, values))
        if len(self.values) < 2 or not np.isfinite(self.values).all() or (np.diff(self.values) <= 0).any():
            raise ValueError(f"values must be two or more finite, increasing numbers, got {self.values}.")
        self.predictor = predictor
        self.cutpoints = jnp.asarray(cutpoints, float) if isinstance(cutpoints, Sequence) else cutpoints
        shape = jnp.shape(self.cutpoints)
        if shape[-1:] != (len(self.values) - 1,):
            raise ValueError(
                f"cutpoints must have the shape (..., {len(self.values) - 1}), one fewer than values, got {shape}."
            )
        super().__init__(jnp.broadcast_shapes(jnp.shape(predictor), shape[:-1]), validate_args=validate_args)

    @property
    def support(self) -> FiniteSetConstraint:
        return FiniteSetConstraint(self.values)


class _FiniteSetRule(AtomRule):
    """A distribution on a few static values."""

    is_stackable = True

    def get_values(self, d: Distribution) -> np.ndarray:
        return np.arange(super().get_support_bounds(d)[1] + 1.0)

    @abstractmethod
    def compute_log_cdf_sf_at(self, d: Distribution, index: Array) -> LogCdfSf:
        """Return the log CDF and survival function at the value with this `index`, which is not the last."""

    @abstractmethod
    def compute_log_mass(self, d: Distribution, index: Array) -> Array:
        """Return the log mass of the value with this `index`."""

    def get_support_bounds(self, d: Distribution) -> Bounds:
        return self.get_values(d)[0], self.get_values(d)[-1]

    def split_log_mass(self, d: Distribution, x: Array, is_strict: Array) -> LogCdfSf:
        values = convert_to_float(self.get_values(d))
        return self.compute_log_cdf_sf_at(d, jnp.clip(_find_value_index(values, x, is_strict), 0, len(values) - 2))

    def compute_log_density(self, d: Distribution, x: Array) -> Array:
        values = convert_to_float(self.get_values(d))
        index = _find_value_index(values, x, False)
        return jnp.where(values[index] == x, self.compute_log_mass(d, index), -jnp.inf)

    def round_down(self, d: Distribution, x: Array) -> Array:
        values = convert_to_float(self.get_values(d))
        return values[_find_value_index(values, x, False)]

    def invert_normal_score(self, d: Distribution, z: Array) -> Array:
        values = convert_to_float(self.get_values(d))
        log_cdf_sf = jax.vmap(lambda index: self.compute_log_cdf_sf_at(d, index), out_axes=-1)(
            jnp.arange(len(values) - 1)
        )
        index = jnp.sum(~create_level_test(z[..., None])(log_cdf_sf), -1)
        return jnp.where(jnp.isnan(log_cdf_sf[0][..., 0]), jnp.nan, values[index])

    def compute_mean(self, d: Distribution) -> Array:
        return self.compute_clipped_mean(d, convert_to_float(-jnp.inf), convert_to_float(jnp.inf))

    def compute_clipped_mean(self, d: Distribution, lower: Array, upper: Array) -> Array:
        values = convert_to_float(self.get_values(d))
        masses = jnp.exp(jax.vmap(lambda index: self.compute_log_mass(d, index), out_axes=-1)(jnp.arange(len(values))))
        return jnp.sum(masses * jnp.clip(values, lower[..., None], upper[..., None]), -1)


class _BernoulliRule(_FiniteSetRule):
    def compute_log_cdf_sf_at(self, d: Distribution, index: Array) -> LogCdfSf:
        if isinstance(d, dist.BernoulliLogits):
            return compute_bernoulli_log_masses(logits=d.logits)
        return compute_bernoulli_log_masses(probs=d.probs)

    def compute_log_mass(self, d: Distribution, index: Array) -> Array:
        return jnp.where(index == 0, *self.compute_log_cdf_sf_at(d, index))


class _CategoricalRule(_FiniteSetRule):
    def compute_log_cdf_sf_at(self, d: Distribution, index: Array) -> LogCdfSf:
        below_mask = jnp.arange(len(self.get_values(d))) <= index[..., None]
        return mix_log_cdf_sf(
            compute_categorical_log_masses(d),
            jnp.where(below_mask, 0.0, -jnp.inf),
            jnp.where(below_mask, -jnp.inf, 0.0),
        )

    def compute_log_mass(self, d: Distribution, index: Array) -> Array:
        return _take_along_last_axis(compute_categorical_log_masses(d), index)


class _OrderedLogitRule(_FiniteSetRule):
    def get_values(self, d: Distribution) -> np.ndarray:
        return np.array(d.values) if isinstance(d, Ordinal) else np.arange(d.cutpoints.shape[-1] + 1.0)

    def compute_log_cdf_sf_at(self, d: Distribution, index: Array) -> LogCdfSf:
        return compute_bernoulli_log_masses(
            logits=d.predictor - _take_along_last_axis(convert_to_float(d.cutpoints), index)
        )

    def compute_log_mass(self, d: Distribution, index: Array) -> Array:
        return _compute_ordered_log_mass(convert_to_float(d.predictor), convert_to_float(d.cutpoints), index)


def compute_bernoulli_log_masses(*, logits: ArrayLike | None = None, probs: ArrayLike | None = None) -> LogCdfSf:
    """Return the log probabilities of zero and of one, from `logits` or `probs`, without clamping."""
    if logits is not None:
        return jax.nn.log_sigmoid(-convert_to_float(logits)), jax.nn.log_sigmoid(convert_to_float(logits))
    probs = convert_to_float(probs)
    return jnp.where(probs == 1, -jnp.inf, jnp.log1p(-jnp.where(probs == 1, 0, probs))), compute_log_probability(probs)


def compute_categorical_log_masses(categorical: Distribution) -> Array:
    """Return the log probabilities of the `categorical` distribution, on the last axis."""
    return jax.nn.log_softmax(convert_to_float(categorical.logits))


@jit
def _compute_ordered_log_mass(predictor: Array, cutpoints: Array, index: Array) -> Array:
    # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)), in which nothing cancels.
    lower_cutpoint = _take_along_last_axis(cutpoints, index - 1)
    upper_cutpoint = _take_along_last_axis(cutpoints, index)
    is_first = index == 0
    is_last = index == cutpoints.shape[-1]
    return (
        jnp.where(is_last, 0, jax.nn.log_sigmoid(upper_cutpoint - predictor))
        + jnp.where(is_first, 0, jax.nn.log_sigmoid(predictor - lower_cutpoint))
        + jnp.where(is_first | is_last, 0, log1mexp(jnp.where(is_first | is_last, -1, lower_cutpoint - upper_cutpoint)))
    )


@jit
def _find_value_index(values: Array, x: Array, is_strict: Array) -> Array:
    """Return the index of the last of `values` that is at most `x`, or below `x` where `is_strict` holds."""
    return jnp.where(is_strict, jnp.sum(values < x[..., None], -1), jnp.sum(values <= x[..., None], -1)) - 1


@jit
def _take_along_last_axis(array: Array, index: Array) -> Array:
    """Return `array[..., index]` with broadcasting, and zero for an `index` out of range."""
    return jnp.sum(jnp.where(jnp.arange(array.shape[-1]) == index[..., None], array, 0), -1)


RULES.update(dict.fromkeys([dist.BernoulliProbs, dist.BernoulliLogits], _BernoulliRule()))
RULES.update(dict.fromkeys([dist.CategoricalProbs, dist.CategoricalLogits], _CategoricalRule()))
RULES.update(dict.fromkeys([dist.OrderedLogistic, Ordinal], _OrderedLogitRule()))
