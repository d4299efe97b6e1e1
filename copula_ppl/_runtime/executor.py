"""The executor, which runs work in the runtime scope, on chunks of rows and on every core."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from copula_ppl._runtime.devices import get_accelerator, use_devices
from copula_ppl._runtime.scope import enter_runtime_scope, run_in_runtime_scope

type PyTree = Any
"""Nested containers of arrays, as `jax.tree` traverses them."""

type RandomState = int | np.random.Generator | np.random.RandomState | None

CHUNK_ELEMENTS = 2**21
"""The number of floats that one intermediate array of a chunk should hold: 16 MiB."""

MAX_CHUNK_ROWS = 4096

PROGRESS_DELAY = 2.0
"""Seconds of work after which a progress bar appears."""

SHARD_ROWS = 8192
"""The largest row count of one slice of `sum_rows` or `concatenate_rows`. One slice is not communicated."""

_IS_POOL_THREAD: ContextVar[bool] = ContextVar("is_pool_thread", default=False)


class Executor:
    """Runs work on the cores of this process. `MeshExecutor` distributes the same calls over a device mesh.

    A `step` argument names the work in the error that the processes of a mesh raise when their calls differ.
    """

    device_count = 1

    @contextlib.contextmanager
    def activate(self, call_name: str) -> Iterator[None]:
        """Enter the runtime scope for the public call `call_name`. An enclosing executor stays active."""
        with enter_runtime_scope():
            yield

    def map_local[S, T](self, function: Callable[[S], T], items: Iterable[S], *, reserve_core: bool = False) -> list[T]:
        """Map `function` over `items` on this process's cores, in the runtime scope and with the caller's devices.

        `reserve_core` leaves one core to XLA's thread pool, which a compiled program that calls LAPACK needs to avoid
        a deadlock. A nested map runs serially, and nothing inside `function` communicates.
        """
        with enter_runtime_scope():
            caller_devices = use_devices(jax.config.jax_default_device, get_accelerator())
        function = disable_communication()(run_in_runtime_scope(caller_devices(function)))
        items = list(items)
        worker_count = min(get_core_count() - reserve_core, len(items))
        if _IS_POOL_THREAD.get() or worker_count <= 1:
            return list(map(function, items))
        pool = ThreadPoolExecutor(worker_count, initializer=_IS_POOL_THREAD.set, initargs=(True,))
        try:
            return list(pool.map(function, items))
        finally:
            pool.shutdown(cancel_futures=True)

    def map_tasks[S, T](self, function: Callable[[S], T], items: Sequence[S], step: str) -> list[T]:
        """Map `function` over independent `items` on every core and device. Every process gets all the results."""
        return list(map(function, items)) if len(items) <= 1 else self.map_local(function, items)

    def is_sharding(self, row_count: int) -> bool:
        """Return whether `sum_rows` and `concatenate_rows` distribute `row_count` rows over a mesh."""
        return False

    def sum_rows(self, function: Callable[[slice], Sequence[Any]], row_count: int, step: str) -> Sequence[Any]:
        """Return the sums over all rows of the arrays that the NumPy `function` returns for a slice of rows."""
        slices = split_rows(row_count, SHARD_ROWS)
        return function(slices[0]) if len(slices) == 1 else self._sum_slices(function, slices)

    def _sum_slices(self, function: Callable[[slice], Sequence[Any]], slices: list[slice]) -> Sequence[Any]:
        batches = itertools.batched(slices, get_core_count(), strict=False)
        terms = itertools.chain.from_iterable(self.map_local(function, batch) for batch in batches)
        return functools.reduce(lambda total, term: list(map(np.add, total, term, strict=True)), terms)

    def concatenate_rows(
        self, function: Callable[[slice], np.ndarray], row_count: int, step: str, *, elements_per_row: int = 1
    ) -> np.ndarray:
        """Return the (row, ...) array that the NumPy `function` computes for slices small enough for the CPU cache."""
        slices = split_rows(row_count, min(SHARD_ROWS, CHUNK_ELEMENTS // (8 * elements_per_row)))
        return self._concatenate_slices(function, slices, f"{step} of {row_count} rows")

    def _concatenate_slices(
        self, function: Callable[[slice], np.ndarray], slices: list[slice], step: str
    ) -> np.ndarray:
        def store_slice(rows: slice) -> None:
            result[rows] = function(rows)

        first_result = function(slices[0])
        result = np.empty((slices[-1].stop, *first_result.shape[1:]), first_result.dtype)
        result[slices[0]] = first_result
        self.map_local(store_slice, slices[1:])
        return result

    @run_in_runtime_scope
    def map_rows(
        self,
        function: Callable[..., PyTree],
        *arrays: PyTree,
        elements_per_row: int,
        description: str = "Rows",
        chunk_size: int | None = None,
    ) -> PyTree:
        """Apply a row-wise JAX function to chunks of one shape, and concatenate the results as NumPy arrays.

        Parameters
        ----------
        function
            Takes one chunk of each of `arrays`, and returns a pytree of arrays whose first axis is the row.
        arrays
            Pytrees of NumPy arrays whose first axis is the row. The last chunk is padded with copies of its last row.
        elements_per_row
            The floats per row in the largest intermediate array of `function`, which sets the chunk size.
        description
            The label of the progress bar.
        chunk_size
            A fixed row count per chunk instead, for a function that must compile only once.
        """
        row_count = len(jax.tree.leaves(arrays)[0])
        rows_per_device = -(-row_count // self.device_count)
        padded_size = chunk_size or choose_chunk_size(rows_per_device, elements_per_row)
        stride = max(min(padded_size, rows_per_device), 1)
        result: PyTree = None

        def evaluate_chunk(start: int) -> PyTree:
            stop = min(start + stride, row_count)
            row_indices = np.minimum(np.arange(start, start + padded_size), stop - 1)
            chunk = function(*jax.tree.map(lambda array: array[row_indices], arrays))
            return jax.tree.map(lambda leaf: np.asarray(leaf)[: stop - start], chunk)

        def store_chunk(start: int, chunk: PyTree) -> None:
            nonlocal result
            if start == 0:
                result = jax.tree.map(lambda leaf: np.empty((row_count, *leaf.shape[1:]), leaf.dtype), chunk)
            for destination, leaf in zip(jax.tree.leaves(result), jax.tree.leaves(chunk), strict=True):
                destination[start : start + stride] = leaf
            progress_bar.update(min(stride, row_count - start))

        with create_progress_bar(description, row_count, "row") as progress_bar:
            self._run_chunks(
                evaluate_chunk,
                store_chunk,
                range(0, max(row_count, 1), stride),
                f"{description} of {row_count} rows",
                padded_size * max(elements_per_row, 1),
            )
        return result

    def _run_chunks(
        self,
        evaluate_chunk: Callable[[int], PyTree],
        store_chunk: Callable[[int, PyTree], None],
        starts: range,
        step: str,
        elements_per_chunk: int,
    ) -> None:
        store_chunk(0, evaluate_chunk(0))  # Serially, because it compiles.
        self.map_local(lambda start: store_chunk(start, evaluate_chunk(start)), starts[1:], reserve_core=True)

    def broadcast(self, array: np.ndarray) -> np.ndarray:
        """Return the first process's `array`."""
        return array

    def check_consistent(self, **arguments: PyTree) -> None:
        """Raise a ValueError that names an argument which differs among the processes."""


LOCAL_EXECUTOR = Executor()
_ACTIVE_EXECUTOR: ContextVar[Executor | None] = ContextVar("active_executor", default=None)


def get_executor() -> Executor:
    """Return the active executor: the local one without a mesh, and inside work that is already one device's shard."""
    return _ACTIVE_EXECUTOR.get() or LOCAL_EXECUTOR


def is_executor_set() -> bool:
    """Return whether this code runs inside `use_executor`."""
    return _ACTIVE_EXECUTOR.get() is not None


@contextlib.contextmanager
def use_executor(executor: Executor) -> Iterator[None]:
    """Enter a scope in which `get_executor` returns `executor`."""
    token = _ACTIVE_EXECUTOR.set(executor)
    try:
        yield
    finally:
        _ACTIVE_EXECUTOR.reset(token)


def disable_communication() -> contextlib._GeneratorContextManager[None]:
    """Return a scope without collectives, for work that the other processes do not do at the same time."""
    return use_executor(LOCAL_EXECUTOR)


def create_generator(random_state: RandomState) -> np.random.Generator:
    """Return a NumPy generator for `random_state`. None gives fresh entropy, which the processes of a mesh share."""
    if random_state is None:
        return np.random.default_rng(get_executor().broadcast(np.random.SeedSequence().generate_state(4)))
    if isinstance(random_state, np.random.RandomState):
        return np.random.default_rng(random_state.randint(2**31))
    try:
        return np.random.default_rng(random_state)
    except TypeError, ValueError:
        raise ValueError(
            f"random_state must be None, a non-negative integer or a NumPy generator, got {random_state!r}."
        ) from None


def to_numpy(tree: PyTree) -> PyTree:
    """Convert every leaf to a NumPy array. A float64 JAX array is not safe outside the runtime scope."""
    return jax.tree.map(np.asarray, tree)


def create_progress_bar(description: str, total: int | None, unit: str = "it") -> tqdm:
    """Return a progress bar on standard error that appears after `PROGRESS_DELAY` seconds."""
    return tqdm(desc=description, total=total, unit=unit, delay=PROGRESS_DELAY, leave=False, mininterval=0.5)


def get_core_count() -> int:
    return os.process_cpu_count() or 1


def split_rows(row_count: int, max_rows: int) -> list[slice]:
    """Return the fewest even slices of at most `max_rows` rows, or of one row. No rows give one empty slice."""
    slice_count = max(-(-row_count // max(max_rows, 1)), 1)
    return [
        slice(index * row_count // slice_count, (index + 1) * row_count // slice_count) for index in range(slice_count)
    ]


def choose_chunk_size(row_count: int, elements_per_row: int) -> int:
    """Return the rows per chunk: one of three sizes, so that calls on varying row counts share their compilations."""
    max_size = 2 ** int(np.log2(np.clip(CHUNK_ELEMENTS / max(elements_per_row, 1), 1, MAX_CHUNK_ROWS)))
    return next((size for size in (8, 256) if row_count <= size < max_size), max_size)
