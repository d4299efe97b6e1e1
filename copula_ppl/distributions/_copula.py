"""The base class of NumPyro distributions that join scalar marginals by a copula."""

from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, MaskedDistribution

from copula_ppl.distributions._cdf import (
    RULES,
    check_has_cdf,
    from_normal_score,
    get_rule,
    has_atoms,
    log_likelihood,
    mean,
    score_interval,
    support_bounds,
)
from copula_ppl.distributions._intervals import BoxConstraint, BoxWithAtomsConstraint
from copula_ppl.distributions._log_space import NumericArray, convert_to_float, is_concrete


def use_default_promotion[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` under JAX's default dtype and rank promotion, in the caller's precision."""
    return jax.numpy_dtype_promotion("standard")(jax.numpy_rank_promotion("allow")(function))


class CopulaDistribution(Distribution):
    """Scalar distributions joined by a copula of their normal scores, which a subclass defines."""

    pytree_data_fields: tuple[str, ...] = ("marginals", "censored")

    @use_default_promotion
    def __init__(
        self,
        marginals: tuple[Distribution, ...],
        parameter_shape: tuple[int, ...],
        description: str,
        censored: ArrayLike | None,
        validate_args: bool | None,
    ) -> None:
        """`parameter_shape` is the batch shape of the copula's parameter, and `description` its name in errors."""
        self.marginals = marginals
        shapes = [marginal.batch_shape for marginal in marginals]
        try:
            batch_shape = np.broadcast_shapes(parameter_shape, *shapes)
        except ValueError:
            raise ValueError(
                f"The marginals' batch shapes {shapes} and {description} {parameter_shape} must broadcast together."
            ) from None
        self.censored = _validate_censored(censored, (*batch_shape, len(shapes)))
        if self.censored is not None:
            batch_shape = np.broadcast_shapes(batch_shape, self.censored.shape[:-1])
        super().__init__(batch_shape, (len(marginals),), validate_args=validate_args)

    @property
    def support(self) -> BoxConstraint:
        lower, upper = zip(*map(support_bounds, self.marginals), strict=True)
        lower_and_upper = jnp.broadcast_arrays(stack_columns(lower), stack_columns(upper))
        return (BoxWithAtomsConstraint if any(map(has_atoms, self.marginals)) else BoxConstraint)(*lower_and_upper)

    @property
    def has_rsample(self) -> bool:
        return not any(map(has_atoms, self.marginals))

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(stack_columns([mean(marginal) for marginal in self.marginals]), self.shape())

    @use_default_promotion
    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        z = self._sample_scores(key, self.shape(tuple(sample_shape)))
        return _map_columns(from_normal_score, self.marginals, z)

    @use_default_promotion
    def log_prob(self, value: ArrayLike, intermediates: object = None) -> Array:
        is_complete = is_known_complete(value)
        value = self.validate_values(value, "value")
        if self._validate_args:
            # The decorator `validate_sample` would give minus infinity to a censoring limit outside the support.
            self._validate_sample(value)
        marginal_log_likelihood = _map_columns(log_likelihood, self.marginals, *self._append_censoring(value)).sum(-1)
        return self.compute_log_dependence(value, is_complete) + marginal_log_likelihood

    def _append_censoring(self, values: Array) -> tuple[Array, ...]:
        return (values,) if self.censored is None else (values, jnp.broadcast_to(self.censored, values.shape))

    def compute_log_dependence(self, values: Array, is_complete: bool) -> Array:
        """Return the joint log likelihood of (..., task) `values` minus the marginal ones."""
        lower, upper = _map_columns(score_interval, self.marginals, *self._append_censoring(values))
        return self._compute_log_copula(lower, upper, None if is_complete else jnp.isnan(values))

    def _sample_scores(self, key: Array, shape: tuple[int, ...]) -> Array:
        """Sample normal scores of this `shape`, whose last axis is the task. Each subclass defines it."""
        raise NotImplementedError

    def _compute_log_copula(self, lower: Array, upper: Array, missing_mask: Array | None) -> Array:
        """Return `compute_log_dependence` from score intervals. `missing_mask` is None if no entry is missing."""
        raise NotImplementedError

    def validate_values(self, values: ArrayLike, argument_name: str) -> Array:
        values = convert_to_float(values)
        if values.shape[-1:] != self.event_shape:
            raise ValueError(
                f"{argument_name} must have one entry for each of the {len(self.marginals)} marginals on its last "
                f"axis, got the shape {values.shape}."
            )
        try:
            return jnp.broadcast_to(values, np.broadcast_shapes(values.shape, self.shape()))
        except ValueError:
            raise ValueError(
                f"{argument_name} has the shape {values.shape}, which does not broadcast with the copula's "
                f"{self.shape()}."
            ) from None


def is_known_complete(values: ArrayLike) -> bool:
    """Return whether `values` are known, while tracing, to have no NaN."""
    return is_concrete(values) and not any(np.isnan(np.asarray(leaf, float)).any() for leaf in jax.tree.leaves(values))


def stack_columns(columns: Sequence[Array]) -> Array:
    return jnp.stack(jnp.broadcast_arrays(*columns), -1)


def _map_columns[Result](function: Callable[..., Result], marginals: Sequence[Distribution], *arrays: Array) -> Result:
    """Apply `function(marginal, *columns)` to each column of `arrays`. It returns an array, or a tuple of them.

    Stackable marginals of one class and shape are evaluated together, so compilation does not grow with their number.
    """
    indices_by_key: dict[Hashable, list[int]] = {}
    for index, marginal in enumerate(marginals):
        key: Hashable = index
        if type(marginal) in RULES and RULES[type(marginal)].is_stackable:
            leaves, structure = jax.tree.flatten(marginal)
            key = (structure, *map(jnp.shape, leaves))
        indices_by_key.setdefault(key, []).append(index)

    def evaluate_group(indices: list[int]) -> Result:
        if len(indices) == 1:
            result = function(marginals[indices[0]], *(array[..., indices[0]] for array in arrays))
            return jax.tree.map(lambda column: column[..., None], result)
        stacked_marginals = jax.tree.map(
            lambda *leaves: jnp.stack(list(map(convert_to_float, leaves))), *(marginals[index] for index in indices)
        )
        return jax.vmap(function, (0, *[-1] * len(arrays)), -1)(
            stacked_marginals, *(array[..., np.array(indices)] for array in arrays)
        )

    order = np.argsort(np.concatenate(list(indices_by_key.values())))
    return jax.tree.map(
        lambda *blocks: jnp.concatenate(blocks, -1)[..., order], *map(evaluate_group, indices_by_key.values())
    )


def validate_marginals(marginals: Sequence[Distribution]) -> tuple[Distribution, ...]:
    """Return `marginals` as a tuple, and raise ValueError unless each is an unmasked scalar distribution with a CDF."""
    if not isinstance(marginals, Sequence) or not marginals:
        raise ValueError(f"marginals must be a list with one NumPyro distribution for each output, got {marginals!r}.")
    for index, marginal in enumerate(marginals):
        check_has_cdf(marginal, f"marginals[{index}]")
        if _is_masked(marginal):
            raise ValueError(
                f"marginals[{index}] is masked. Pass it without the mask, and put NaN in the missing entries or mask "
                "entire rows of the copula."
            )
    return tuple(marginals)


def _validate_censored(censored: ArrayLike | None, shape: tuple[int, ...]) -> NumericArray | None:
    if censored is None:
        return None
    codes = censored if isinstance(censored, jax.core.Tracer) else np.asarray(censored)
    if is_concrete(codes) and (codes.dtype == bool or not np.isin(codes, (-1, 0, 1)).all()):
        raise ValueError("censored must hold only -1 (at most the value), 0 (exact) and 1 (more than the value).")
    size_pairs = zip(codes.shape[::-1], shape[::-1], strict=False)
    if codes.shape[-1:] != shape[-1:] or any(
        1 not in size_pair and size_pair[0] != size_pair[1] for size_pair in size_pairs
    ):
        raise ValueError(f"censored has the shape {codes.shape}, which does not match the copula's {shape}.")
    return codes


def _is_masked(d: Distribution) -> bool:
    return isinstance(d, MaskedDistribution) or any(map(_is_masked, get_rule(d).get_base_distributions(d)))
