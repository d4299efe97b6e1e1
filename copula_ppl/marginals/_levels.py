"""Partially pooled effects of the levels of a categorical variable."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jax.typing import ArrayLike
from scipy.special import ndtri

from copula_ppl._data.categories import get_level_code
from copula_ppl._runtime.sites import record_deterministic, sample_standard_normal


@dataclass(frozen=True, eq=False)
class Categorical:
    """A string or categorical column in a user's model. It supports `==`, `!=`, `isin` and `cp.group_effect`."""

    name: Hashable
    codes: Array
    levels: tuple[Hashable, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    def __eq__(self, level: Hashable) -> Array:  # type: ignore[override]
        return self.codes == get_level_code(level, self.levels)

    def __ne__(self, level: Hashable) -> Array:  # type: ignore[override]
        return self.codes != get_level_code(level, self.levels)

    def isin(self, levels: Iterable[Hashable]) -> Array:
        return jnp.isin(self.codes, np.array([get_level_code(level, self.levels) for level in levels], float))

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        raise TypeError(f"Column {self.name!r} of X is categorical. Use ==, .isin or cp.group_effect on it.")


class KnownLevels(NamedTuple):
    """For each group effect by name, the sorted codes of its training levels, and their labels."""

    codes: dict[str, np.ndarray]
    labels: dict[str, list[Hashable]]
    training: bool


_KNOWN_LEVELS: ContextVar[KnownLevels | None] = ContextVar("known_levels", default=None)


@contextmanager
def use_known_levels(registry: KnownLevels) -> Iterator[None]:
    """Enter a scope in which each `group_effect` reads its levels from `registry`, or adds them if they are absent."""
    token = _KNOWN_LEVELS.set(registry)
    try:
        yield
    finally:
        _KNOWN_LEVELS.reset(token)


class LevelsNeededError(ValueError):
    """A group effect received traced values before its levels were known."""


def group_effect(name: str, groups: Categorical | Array | np.ndarray, scale: ArrayLike = 1.0) -> Array:
    """Sample a `Normal(0, scale)` effect for each level of `groups`, inside a NumPyro model.

    A level that is absent from the training data gets an effect from that population in each posterior draw.

    Parameters
    ----------
    name
        The site's name. In the posterior its first axis is `{name}_level`.
    groups
        Each row's level: a column of `X`, holding strings or numbers.
    scale
        The effects' standard deviation, usually a latent site. One per task gives each level one effect per task.

    Returns
    -------
    The effect of each row, with the shape of `scale` after the row axis.
    """
    registry = _KNOWN_LEVELS.get() or KnownLevels({}, {}, training=True)
    codes = groups.codes if isinstance(groups, Categorical) else groups
    if np.ndim(codes) != 1:
        raise ValueError(f"The groups of the effect {name!r} must be one column, got the shape {np.shape(codes)}.")
    if name not in registry.codes:
        if isinstance(codes, jax.core.Tracer):
            raise LevelsNeededError(f"The groups of the effect {name!r} must be data, not a traced value.")
        distinct_codes, inverse_indices = np.unique(np.asarray(codes), return_inverse=True)
        if distinct_codes.dtype.kind not in "biuf":
            distinct_codes = np.arange(len(distinct_codes))
            codes = inverse_indices
        registry.codes[name] = distinct_codes.astype(float)
        labels = [int(code) if code % 1 == 0 else code for code in distinct_codes.tolist()]
        registry.labels[name] = [groups.levels[code] for code in labels] if isinstance(groups, Categorical) else labels
    levels = jnp.asarray(registry.codes[name])
    axes = {f"{name}_level": len(levels)} | {f"{name}_dim_{axis}": size for axis, size in enumerate(jnp.shape(scale))}
    effects = record_deterministic(name, scale * sample_standard_normal(name, axes), *axes)
    indices = jnp.minimum(jnp.searchsorted(levels, jnp.asarray(codes, float)), len(levels) - 1)
    if registry.training:
        return effects[indices]
    return select_effects(effects, indices, levels[indices] == codes, codes, scale)


@dataclass
class _Stratum:
    """The index of the posterior draw that is being traced, their number, and the effects that it has sampled."""

    draw_index: Array
    draw_count: int
    effect_count: int = 0


_STRATUM: ContextVar[_Stratum | None] = ContextVar("stratum", default=None)


@contextmanager
def stratify_unseen_levels(draw_index: Array | None, draw_count: int) -> Iterator[None]:
    """Enter a scope in which all unseen levels share one quantile of their population, unless `draw_index` is None.

    The draws then cover the population evenly, so a row's marginal does not depend on its level's name. Quantities
    that join several rows need independent levels instead, and are computed outside this scope.
    """
    token = _STRATUM.set(None if draw_index is None else _Stratum(draw_index, draw_count))
    try:
        yield
    finally:
        _STRATUM.reset(token)


def is_stratified() -> bool:
    """Return whether the current trace is inside `stratify_unseen_levels`."""
    return _STRATUM.get() is not None


def sample_prediction_noise(shape: tuple[int, ...]) -> Array:
    """Return standard normal noise of this `shape` that all rows share, and that no posterior draw determines."""
    if (stratum := _STRATUM.get()) is None:
        return jax.random.normal(numpyro.prng_key(), shape)
    stratum.effect_count += 1
    quantiles = ndtri((np.arange(stratum.draw_count) + 0.5) / stratum.draw_count)
    table = np.random.default_rng(stratum.effect_count).permuted(np.tile(quantiles, (*shape, 1)), axis=-1)
    return jnp.asarray(table)[..., stratum.draw_index]


def select_effects(
    effects: Array,
    indices: Array,
    known_mask: Array,
    codes: Array,
    scale: ArrayLike,
    upper_limit: ArrayLike | None = None,
    mean: ArrayLike = 0.0,
) -> Array:
    """Return each row's entry of the (level, ...) `effects`, or a `Normal(mean, scale)` draw for an unseen level.

    `known_mask` is (row,), or has the shape of the result. A draw is at most `upper_limit`.
    """

    def combine_effects(standard_normal: Array) -> Array:
        unseen_effects = mean + scale * standard_normal
        unseen_effects = unseen_effects if upper_limit is None else jnp.minimum(unseen_effects, upper_limit)
        return jnp.where(
            known_mask.reshape(known_mask.shape + (1,) * (effects.ndim - known_mask.ndim)),
            effects[indices],
            unseen_effects,
        )

    if is_stratified():
        return combine_effects(sample_prediction_noise(effects.shape[1:]))
    return combine_effects(sample_level_noise(codes, effects.shape[1:], known_mask.all()))


def sample_level_noise(codes: Array, shape: tuple[int, ...], is_unused: ArrayLike) -> Array:
    """Return (row, *shape) standard normal noise that depends on each row's code alone, or zeros if `is_unused`."""
    key = numpyro.prng_key()
    code_words = jax.lax.bitcast_convert_type(jnp.asarray(codes, float) + 0.0, jnp.uint32)

    def sample_level(words: Array) -> Array:
        return jax.random.normal(jax.random.fold_in(jax.random.fold_in(key, words[0]), words[1]), shape)

    return jax.lax.cond(is_unused, lambda: jnp.zeros((len(codes), *shape)), lambda: jax.vmap(sample_level)(code_words))


UNSEEN_COVARIANCE_SITE = "_unseen_covariance"
"""The site of `shift_unseen_effects` that holds the covariance of the unseen levels' effects on the location."""

_UNSEEN_SHIFT: ContextVar[Array | None] = ContextVar("unseen_shift", default=None)


@contextmanager
def shift_unseen_effects(shift: Array) -> Iterator[None]:
    """Enter a scope in which the unseen levels' total effect on the location is `shift` standard deviations."""
    token = _UNSEEN_SHIFT.set(shift)
    try:
        yield
    finally:
        _UNSEEN_SHIFT.reset(token)


def is_shifted() -> bool:
    """Return whether the current trace is inside `shift_unseen_effects`."""
    return _UNSEEN_SHIFT.get() is not None


def record_unseen_covariance(covariance: Array) -> Array:
    """Record the (row, task, task) `covariance` inside `shift_unseen_effects`, and return the (row, task) effects."""
    numpyro.deterministic(UNSEEN_COVARIANCE_SITE, covariance)
    return jnp.sqrt(jnp.diagonal(covariance, axis1=1, axis2=2)) * jnp.asarray(_UNSEEN_SHIFT.get())
