"""A stack's Gaussian processes, conditioned on the rows of every process by sums of their statistics."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.sharding import Shard
from copula_ppl._runtime.collectives import ProcessGroup
from copula_ppl._runtime.executor import split_rows, use_executor
from copula_ppl._runtime.mesh import MeshExecutor
from copula_ppl.marginals._base import FittedMarginals
from copula_ppl.marginals.kernels import PosteriorMean
from copula_ppl.marginals.stacking._ensemble import Ensemble
from copula_ppl.marginals.stacking._extrapolation import RECENT_ROW_COUNT
from copula_ppl.marginals.stacking._marginals import StackLearners, _add_rows

_CHUNK_ELEMENTS = 2**21


def is_stack(fitted: FittedMarginals) -> bool:
    """Return whether `fitted` combines learners, which `add_sharded_rows` can update."""
    return isinstance(fitted.derive_inputs, StackLearners)


def add_sharded_rows(
    fitted: FittedMarginals, working_dataset: Dataset, shard: Shard, rng: np.random.Generator, executor: MeshExecutor
) -> FittedMarginals:
    """Return the stack `fitted` to `working_dataset`, with its processes conditioned on every shard's other rows."""
    if (ensemble := _get_builtin_ensemble(fitted)) is None:
        return fitted
    group = executor.process_group
    local_rng = np.random.default_rng([rng.integers(2**31), group.rank])
    row_indices = shard.remaining_indices
    recent_indices = row_indices[:0]
    if ensemble.drift is not None:  # Its level is filtered from the latest rows, which are therefore gathered.
        time_index = ensemble.encoding.design.numeric_indices[ensemble.drift.time_index]
        recent_indices = row_indices[np.argsort(shard.dataset.features.values[row_indices, time_index], kind="stable")]
        recent_indices = recent_indices[-RECENT_ROW_COUNT:]
        row_indices = np.setdiff1d(row_indices, recent_indices)
        recent_indices = np.repeat(recent_indices, shard.dataset.outputs.frequencies[recent_indices].astype(int))

    local_fit = _replace_ensemble(fitted, _map_means(_freeze_exact_mean, ensemble))
    with use_executor(executor.local_executor):
        for indices in _iterate_observations(shard.dataset, row_indices):
            local_fit = _append_rows(local_fit, working_dataset, _get_row_arrays(shard.dataset, indices), local_rng)
    ensemble = _map_means(lambda *means: _sum_updates(group, *means), ensemble, _get_builtin_ensemble(local_fit))
    fitted = _replace_ensemble(fitted, ensemble)
    recent_arrays = group.concatenate_arrays("the latest rows", *_get_row_arrays(shard.dataset, recent_indices))
    return _append_rows(fitted, working_dataset, recent_arrays, rng) if len(recent_arrays[0]) else fitted


def _get_builtin_ensemble(fitted: FittedMarginals) -> Ensemble | None:
    assert isinstance(fitted.derive_inputs, StackLearners)
    ensemble = fitted.derive_inputs.ensemble
    return ensemble if isinstance(ensemble, Ensemble) else ensemble.builtin


def _replace_ensemble(fitted: FittedMarginals, builtin: Ensemble) -> FittedMarginals:
    learners = fitted.derive_inputs
    assert isinstance(learners, StackLearners)
    ensemble = builtin if isinstance(learners.ensemble, Ensemble) else replace(learners.ensemble, builtin=builtin)
    return replace(fitted, derive_inputs=replace(learners, ensemble=ensemble))


def _iterate_observations(dataset: Dataset, row_indices: np.ndarray) -> Iterator[np.ndarray]:
    """Yield chunks of `row_indices` in which each row is repeated by its weight."""
    if not len(row_indices):
        return
    cumulative_weights = np.cumsum(dataset.outputs.frequencies[row_indices])
    column_count = len(dataset.features.columns) + len(dataset.outputs.columns)
    for chunk in split_rows(int(cumulative_weights[-1]), max(_CHUNK_ELEMENTS // column_count, 2**14)):
        yield row_indices[np.searchsorted(cumulative_weights, np.arange(chunk.start, chunk.stop), "right")]


def _get_row_arrays(dataset: Dataset, row_indices: np.ndarray | slice) -> list[np.ndarray]:
    """Return the features, the outputs, their censoring codes and their upper limits."""
    Y = dataset.outputs
    values = Y.values[row_indices]
    censored = np.zeros(values.shape, np.int8) if Y.censored is None else Y.censored[row_indices]
    upper = np.broadcast_to(np.inf, values.shape) if Y.upper is None else Y.upper[row_indices]
    return [dataset.features.values[row_indices], values, censored, upper]


def _append_rows(
    fitted: FittedMarginals, working_dataset: Dataset, row_arrays: Sequence[np.ndarray], rng: np.random.Generator
) -> FittedMarginals:
    """Run `_add_rows` on `row_arrays`. The working rows precede them, for the units and to impute censored values."""
    working_arrays = _get_row_arrays(working_dataset, slice(None))
    features, values, censored, upper = map(np.concatenate, zip(working_arrays, row_arrays, strict=True))
    outputs = replace(
        working_dataset.outputs,
        values=values,
        censored=censored if censored.any() else None,
        upper=upper if np.isfinite(upper).any() else None,
        groups=None,
        weights=None,
    )
    dataset = Dataset(replace(working_dataset.features, values=features, groups=None, weights=None), outputs)
    return _add_rows(fitted, dataset, np.arange(len(working_dataset), len(dataset)), rng)


class _FrozenMean(PosteriorMean):
    """A mean without inducing points. It has no statistics of a fixed size, so it keeps its working rows."""

    def add_rows(self, *_: np.ndarray) -> PosteriorMean:  # type: ignore[override]
        return self


def _freeze_exact_mean(mean: PosteriorMean) -> PosteriorMean:
    return _FrozenMean(*mean) if mean.precision is None else mean


def _sum_updates(group: ProcessGroup, mean: PosteriorMean, local_mean: PosteriorMean) -> PosteriorMean:
    """Return `mean` given the rows of all processes, each of which has added its own rows to get `local_mean`."""
    if mean.precision is None:
        return mean
    whitening = mean.kernel.compute_whitening(mean.points)
    updates = np.linalg.solve(whitening, (local_mean.weights - mean.weights).reshape(len(whitening), -1))
    factors = np.broadcast_to(mean.noise_factors, updates.shape[1])
    # The precision and the projection of the residuals are both sums over the rows.
    gram, projection = group.sum_arrays(
        "the statistics of a process",
        [local_mean.precision - mean.precision, local_mean.precision @ updates + (factors - 1) * updates],
    )
    precision = mean.precision + gram
    for factor in np.unique(factors):
        matrix = precision + (factor - 1) * np.eye(len(gram))
        updates[:, factors == factor] = np.linalg.solve(matrix, projection[:, factors == factor])
    weights = mean.weights + (whitening @ updates).reshape(mean.weights.shape)
    return mean._replace(weights=weights, precision=precision)


def _map_means(function: Callable[..., PosteriorMean], value: Any, *others: Any) -> Any:
    """Return `value` with `function` of each `PosteriorMean` in its dataclasses and tuples, and those of `others`."""
    if isinstance(value, PosteriorMean):
        return function(value, *others)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        names = list(value._fields)
    elif isinstance(value, tuple):
        items = tuple(_map_means(function, *items) for items in zip(value, *others, strict=True))
        return value if all(item is old_item for item, old_item in zip(items, value, strict=True)) else items
    else:
        return value
    fields = {name: _map_means(function, *(getattr(tree, name) for tree in (value, *others))) for name in names}
    changes = {name: item for name, item in fields.items() if item is not getattr(value, name)}
    return copy.replace(value, **changes) if changes else value
