"""Statistics of each (row, task) mixture over posterior draws, and their evaluation by NumPy or by XLA."""

import functools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from copula_ppl._runtime.devices import choose_accelerator_chunk_size, get_accelerator
from copula_ppl._runtime.executor import MAX_CHUNK_ROWS, PyTree, get_executor
from copula_ppl._runtime.interpreter import BatchFunction, interpret_function
from copula_ppl._runtime.programs import jit
from copula_ppl._runtime.scope import run_in_runtime_scope
from copula_ppl.distributions import (
    estimate_center,
    from_normal_score,
    get_atom_values,
    get_body_bounds,
    has_atoms,
    has_outer_tails,
    is_discrete,
    log_density,
    mean,
    round_down,
    split_log_mass,
    split_mass,
    support_bounds,
)
from copula_ppl.marginals import ModelInputs, Predictive, RowDraws, list_task_distributions
from copula_ppl.prediction._segments import SupportLayout

_COMPILED_CHUNK_ELEMENTS = 2**16
"""Rows x tasks x posterior draws in one compiled call: few enough to stay in the CPU cache."""

_CALL_OVERHEAD_ELEMENTS = 2**13
"""A compiled chunk of this size costs about as much as the call itself."""

_INTERPRETED_BLOCK_ELEMENTS = 2**20
"""Rows x tasks x posterior draws that one thread interprets at a time."""

_MAX_INTERPRETED_LOOP_ELEMENTS = 2**19
"""XLA sums a count's or a gamma's CDF about 1.6 times as fast, which repays its compilation beyond this many rows x
tasks x posterior draws."""

_MIN_ACCELERATED_ELEMENTS = 2**24
"""The rows x tasks x posterior draws from which an accelerator is estimated to repay its compilations."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class TaskProperties:
    """The properties of each task's distribution that do not depend on the row or the posterior draw."""

    is_discrete: tuple[bool, ...]
    has_atoms: tuple[bool, ...]
    has_outer_tails: tuple[bool, ...]
    max_atom_count: int


@jax.tree_util.register_static
@dataclass(frozen=True)
class Statistic:
    """A JAX `function(predictive, inputs, *options, *values)` with (row, task, ...) values and results."""

    function: Callable[..., PyTree]
    options: tuple[Hashable, ...] = ()

    def __call__(self, predictive: Predictive, inputs: ModelInputs, *values: Array) -> PyTree:
        return self.function(predictive, inputs, *self.options, *values)


@dataclass
class _PredictiveCache:
    """What is derived once from a predictive. An interpreted function is None if its statistic needs XLA."""

    device_predictives: dict[jax.Device | None, Predictive] = field(default_factory=dict)
    task_properties: TaskProperties | None = None
    interpreted_functions: dict[Hashable, BatchFunction | None] = field(default_factory=dict)


_PREDICTIVE_CACHES: dict[int, _PredictiveCache] = {}
"""The cache of each live predictive by its `id`, since a predictive is unhashable and must stay plain data.

An attribute of the distribution would cost each `predict_dist` more than a one-row `mean`.
"""


def _get_cache(predictive: Predictive) -> _PredictiveCache:
    if (key := id(predictive)) not in _PREDICTIVE_CACHES:
        _PREDICTIVE_CACHES[key] = _PredictiveCache()
        weakref.finalize(predictive, _PREDICTIVE_CACHES.pop, key, None)
    return _PREDICTIVE_CACHES[key]


@run_in_runtime_scope
def get_task_properties(predictive: Predictive, inputs: ModelInputs) -> TaskProperties:
    if (cache := _get_cache(predictive)).task_properties is None:
        cache.task_properties = _describe_tasks.eval_shape(predictive, inputs.resize(8))
    return cache.task_properties


@run_in_runtime_scope
def evaluate_statistic(
    statistic: Statistic,
    predictive: Predictive,
    inputs: ModelInputs,
    values: tuple[np.ndarray, ...],
    task_count: int,
    total_row_count: int,
) -> PyTree:
    """Return `statistic` at the rows of `inputs`, as NumPy arrays.

    It is traced for one row and interpreted, unless it needs XLA, or has many rows and either a loop or an accelerator.
    The choice depends on `total_row_count`, the size of the distribution that `inputs` come from, and on no earlier
    call.

    A compiled chunk's size does not depend on the row count, so a search can drop its converged rows without a new
    compilation. A few copies of a distribution's only row are evaluated one at a time, without padding.
    """
    elements_per_row = predictive.draw_count * task_count
    rows = jax.tree.map(lambda array: array[:, None], (inputs, values))
    accelerator = get_accelerator() if total_row_count * elements_per_row >= _MIN_ACCELERATED_ELEMENTS else None
    function = None if accelerator else _get_interpreted_function(statistic, predictive, rows)
    is_large = total_row_count * elements_per_row > _MAX_INTERPRETED_LOOP_ELEMENTS
    if function is not None and not (is_large and function.has_loop):
        block_count = max(round(len(inputs) * elements_per_row / _INTERPRETED_BLOCK_ELEMENTS), 1)
        results = get_executor().map_rows(
            functools.partial(function, elements_per_item=elements_per_row),
            rows,
            elements_per_row=elements_per_row,
            description="Marginals",
            chunk_size=max(-(-len(inputs) // block_count), 1),
        )
        return jax.tree.map(lambda result: result[:, 0], results)
    if accelerator not in (device_predictives := _get_cache(predictive).device_predictives):
        device_predictives[accelerator] = jax.device_put(predictive, accelerator)
    chunk_size = 2 ** round(np.log2(np.clip(_COMPILED_CHUNK_ELEMENTS / elements_per_row, 8, 256)))
    if accelerator is not None:
        chunk_size = choose_accelerator_chunk_size(elements_per_row, MAX_CHUNK_ROWS)
    is_padding_costly = 8 * len(inputs) <= chunk_size and chunk_size * elements_per_row > _CALL_OVERHEAD_ELEMENTS
    return get_executor().map_rows(
        functools.partial(_apply_compiled, (statistic, device_predictives[accelerator]), None),
        (inputs, values),
        elements_per_row=elements_per_row,
        description="Marginals",
        chunk_size=1 if total_row_count == 1 and is_padding_costly else chunk_size,
    )


def _get_interpreted_function(statistic: Statistic, predictive: Predictive, rows: PyTree) -> BatchFunction | None:
    if isinstance(predictive, RowDraws):  # Each row would get a copy of its draw.
        return None
    leaves, structure = jax.tree.flatten(rows)
    key = statistic, structure, tuple((leaf.shape[1:], leaf.dtype) for leaf in leaves)
    if key not in (functions := _get_cache(predictive).interpreted_functions):
        row = jax.tree.map(lambda array: np.empty(array.shape[1:], array.dtype), rows)
        try:
            functions[key] = interpret_function(_apply_statistic, (statistic, predictive), None, row)
        except TypeError, ValueError, IndexError:
            # A user's function may fail on a single row. Compiling it raises any other error again.
            return None
    return functions[key]


def _apply_statistic(data: tuple[Statistic, Predictive], _: None, rows: PyTree) -> PyTree:
    (statistic, predictive), (inputs, values) = data, rows
    return statistic(predictive, inputs, *values)


@jit
def _apply_compiled(data: tuple[Statistic, Predictive], _: None, rows: PyTree) -> PyTree:
    return _apply_statistic(data, None, rows)


@jit
def _describe_tasks(predictive: Predictive, X: ModelInputs) -> TaskProperties:
    outputs = predictive.compute_outputs(X, *jax.tree.map(lambda leaf: leaf[0], (predictive.draws, predictive.seeds)))
    distributions = list_task_distributions(outputs)
    return TaskProperties(
        is_discrete=tuple(map(is_discrete, distributions)),
        has_atoms=tuple(map(has_atoms, distributions)),
        has_outer_tails=tuple(map(has_outer_tails, distributions)),
        max_atom_count=max(len(get_atom_values(group.distribution)) for group in outputs),
    )


def compute_layout(predictive: Predictive, X: ModelInputs, atom_count: int) -> SupportLayout:
    """Return the layout of tasks with at most `atom_count` atoms, which are not yet sorted."""

    def describe_support(distribution: Distribution) -> PyTree:
        atoms = get_atom_values(distribution)
        atoms += (jnp.asarray(jnp.nan),) * (atom_count - len(atoms))
        return estimate_center(distribution), support_bounds(distribution), get_body_bounds(distribution), atoms

    center, support, body_bounds, atoms = predictive.map_draws(describe_support, X)
    # Of an atom that moves between draws only the extremes are listed. The root search finds the other jumps.
    atom_extrema = [reduce(values, 0) for values in atoms for reduce in (jnp.nanmin, jnp.nanmax)]
    atoms = jnp.stack(atom_extrema, -1) if atom_extrema else jnp.empty((*center.shape[1:], 0))
    return SupportLayout(
        center.mean(0), support[0].min(0), support[1].max(0), body_bounds[0].min(0), body_bounds[1].max(0), atoms
    )


def compute_probabilities(predictive: Predictive, X: ModelInputs, y: Array, is_strict: Array) -> tuple[Array, ...]:
    """Return the two results of `split_mass`, and the log density."""

    def evaluate_distribution(distribution: Distribution, y: Array, is_strict: Array) -> tuple[Array, ...]:
        return *split_mass(distribution, y, is_strict), log_density(distribution, y)

    cdf, sf, log_densities = predictive.map_draws(evaluate_distribution, X, y, is_strict)
    return cdf.mean(0), sf.mean(0), _average_log_values(log_densities)


def compute_log_probabilities(predictive: Predictive, X: ModelInputs, y: Array, is_strict: Array) -> tuple[Array, ...]:
    return tuple(map(_average_log_values, predictive.map_draws(split_log_mass, X, y, is_strict)))


def round_values_down(predictive: Predictive, X: ModelInputs, y: Array) -> Array:
    return predictive.map_draws(round_down, X, y).max(0)


def compute_means(predictive: Predictive, X: ModelInputs) -> Array:
    return predictive.map_draws(mean, X).mean(0)


def compute_mean_draws(predictive: Predictive, X: ModelInputs) -> Array:
    """Return the (row, draw, task) means, with independent effects for different unseen levels."""
    return jnp.swapaxes(replace(predictive, stratifies_levels=False).map_draws(mean, X), 0, 1)


def compute_median_draws(predictive: Predictive, X: ModelInputs) -> Array:
    return jnp.swapaxes(predictive.map_draws(lambda distribution: from_normal_score(distribution, 0.0), X), 0, 1)


def transform_first_draw_scores(predictive: Predictive, X: ModelInputs, z: Array) -> Array:
    return predictive.map_draws(from_normal_score, X, z.transpose(2, 0, 1))[0].transpose(1, 2, 0)


def _average_log_values(log_values: Array) -> Array:
    maximum = log_values.max(0)
    shift = jnp.where(jnp.isfinite(maximum), maximum, 0)
    return shift + jnp.log(jnp.exp(log_values - shift).mean(0))
