"""The executors of a device mesh.

Every process runs the same Python, and only the thread that activated the executor communicates.
"""

import contextlib
import copy
import functools
import hashlib
import itertools
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import PyTreeDef
from sklearn.base import BaseEstimator

from copula_ppl._runtime import executor
from copula_ppl._runtime.collectives import ProcessGroup
from copula_ppl._runtime.devices import use_devices
from copula_ppl._runtime.executor import (
    CHUNK_ELEMENTS,
    LOCAL_EXECUTOR,
    Executor,
    PyTree,
    disable_communication,
    get_executor,
    is_executor_set,
    split_rows,
    use_executor,
)
from copula_ppl._runtime.scope import enter_runtime_scope

_TASKS_PER_EXCHANGE = 64


class MeshMixin:
    """An estimator with a `mesh` parameter. Devices cannot be copied, so a clone shares and a pickle drops them."""

    mesh: Mesh | None

    def __getstate__(self) -> dict[str, Any]:
        return BaseEstimator.__getstate__(self) | {"mesh": None}

    def __sklearn_clone__(self) -> Self:
        clone = BaseEstimator.__sklearn_clone__(copy.copy(self))
        clone.mesh = self.mesh
        return clone


class MeshExecutor(Executor):
    """Distributes work over the devices of a mesh, flattened whatever its axes. Every process gets every result.

    Attributes
    ----------
    local_indices
        The indices of this process's devices in `devices`.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.devices = [] if mesh.empty else list(mesh.devices.flat)
        self.device_count = len(self.devices)
        process_index = jax.process_index()
        self.local_indices = [
            index for index, device in enumerate(self.devices) if device.process_index == process_index
        ]
        if not self.local_indices:
            raise ValueError(f"mesh has no device of this process, number {process_index}.")
        self.process_group = ProcessGroup(self.devices)

    def __reduce__(self) -> tuple[type[Executor], tuple[()]]:
        """Devices mean nothing in another process, so a pickle holds a local executor."""
        return Executor, ()

    @contextlib.contextmanager
    def activate(self, call_name: str) -> Iterator[None]:
        """Enter the runtime scope as the active executor. The processes enter and leave it together."""
        with enter_runtime_scope(), contextlib.ExitStack() as stack:
            if not is_executor_set():
                stack.enter_context(self._synchronize_call(call_name))
                stack.enter_context(use_executor(self))
                stack.enter_context(use_devices(self.devices[self.local_indices[0]]))
            yield

    def _synchronize_call(self, call_name: str) -> contextlib.AbstractContextManager[None]:
        if len(self.process_group) > 1 and threading.current_thread() is not threading.main_thread():
            raise ValueError(
                f"With a mesh of several processes, call {call_name} from the main thread: threads would reach their "
                "collectives in a different order in each process."
            )
        return self.process_group.synchronize_call(call_name)

    @functools.cached_property
    def local_executor(self) -> Executor:
        """The executor of this process's devices alone, for work on rows that only this process holds."""
        devices = [self.devices[index] for index in self.local_indices]
        return LOCAL_EXECUTOR if len(devices) == 1 else MeshExecutor(Mesh(np.array(devices), ("device",)))

    def map_devices[S, T](
        self, function: Callable[[S], T], items: Sequence[S], step: str, *, batch_size: int = 1, compiles: bool = False
    ) -> Iterator[T]:
        """Assign `items` round-robin to the devices, and yield all the results in order.

        Parameters
        ----------
        function
            Runs with the item's device as JAX's default, and does not communicate. It returns a pytree of arrays and
            scalars. Only the leaves are sent, so a process that has not produced a result of the same structure
            repeats the item to obtain it.
        batch_size
            The items for each device between two exchanges, which bounds the memory.
        compiles
            Whether `function` compiles. If so, each device's first item runs serially, so that it compiles once.
        """
        structures: dict[str, _ResultStructure] = {"": _ResultStructure.from_result(None)}
        for batch in itertools.batched(range(len(items)), batch_size * self.device_count, strict=False):
            jobs = [(index % self.device_count, items[index]) for index in batch]
            local_jobs = [job for job in jobs if job[0] in self.local_indices]
            serial_count = len(self.local_indices) if compiles and batch[0] == 0 else 0
            if len(self.process_group) == 1:
                results, error = self._run_jobs(function, jobs, serial_count)
                if error is not None:
                    raise error
                yield from results
                continue
            # A process without an item runs the first one, concurrently with its owner, for the result's structure.
            structure_jobs = [] if local_jobs or batch[0] else [(self.local_indices[0], items[0])]
            results, error = self._run_jobs(function, local_jobs + structure_jobs, serial_count)
            keys = [_register_structure(structures, result) for result in results][: len(local_jobs)]
            leaves = jax.tree.leaves(results[: len(local_jobs)])
            shards = self.process_group.gather_arrays(
                f"{step}, part {batch[0]} of {len(items)}", [np.array(keys, str), *leaves], error
            )
            streams = {
                process: (iter(shard[0].tolist()), iter(shard[1:]))
                for process, shard in zip(self.process_group.processes, shards, strict=True)
            }
            for device_index, item in jobs:
                key_stream, leaf_stream = streams[self.devices[device_index].process_index]
                if (key := next(key_stream)) not in structures:
                    key = _register_structure(structures, self.map_local(function, [item])[0])
                yield structures[key].restore_result(leaf_stream)

    def sum_devices[S](
        self, function: Callable[[S], Sequence[Any]], jobs: Sequence[tuple[int, S]], step: str
    ) -> list[np.ndarray]:
        """Return the sums of the arrays `function(item)` over the (device index, item) `jobs` of all processes."""
        results, error = self._run_jobs(function, [job for job in jobs if job[0] in self.local_indices], 0)
        return self.process_group.sum_arrays(step, [sum(terms) for terms in zip(*results, strict=True)], error)

    def _run_jobs[S, T](
        self, function: Callable[[S], T], jobs: list[tuple[int, S]], serial_count: int
    ) -> tuple[list[T], Exception | None]:
        """Run the first `serial_count` jobs serially and the rest in threads. An error is returned, to be sent."""

        def run_job(job: tuple[int, S]) -> T:
            with disable_communication(), enter_runtime_scope(), use_devices(self.devices[job[0]]):
                return function(job[1])

        try:
            serial_results = list(map(run_job, jobs[:serial_count]))
            return serial_results + self.map_local(run_job, jobs[serial_count:], reserve_core=True), None
        except Exception as error:
            return [], error

    def map_tasks[S, T](self, function: Callable[[S], T], items: Sequence[S], step: str) -> list[T]:
        if len(items) <= 1:
            return list(map(function, items))
        return list(self.map_devices(function, items, step, batch_size=_TASKS_PER_EXCHANGE))

    def is_sharding(self, row_count: int) -> bool:
        return row_count > executor.SHARD_ROWS

    def sum_rows(self, function: Callable[[slice], Sequence[Any]], row_count: int, step: str) -> Sequence[Any]:
        slices = split_rows(row_count, executor.SHARD_ROWS)
        if len(slices) == 1:
            return function(slices[0])
        jobs = [(index, slices[index :: self.device_count]) for index in self.local_indices if index < len(slices)]
        return self.sum_devices(functools.partial(self._sum_slices, function), jobs, f"{step} of {row_count} rows")

    def _concatenate_slices(
        self, function: Callable[[slice], np.ndarray], slices: list[slice], step: str
    ) -> np.ndarray:
        return np.concatenate(self.map_tasks(function, slices, step))

    def _run_chunks(
        self,
        evaluate_chunk: Callable[[int], PyTree],
        store_chunk: Callable[[int, PyTree], None],
        starts: range,
        step: str,
        elements_per_chunk: int,
    ) -> None:
        batch_size = max(8 * CHUNK_ELEMENTS // elements_per_chunk, 1)
        chunks = self.map_devices(evaluate_chunk, starts, step, batch_size=batch_size, compiles=True)
        for start, chunk in zip(starts, chunks, strict=True):
            store_chunk(start, chunk)

    def broadcast(self, array: np.ndarray) -> np.ndarray:
        return self.process_group.gather_arrays("a shared value", [array])[0][0]

    def check_consistent(self, **arguments: PyTree) -> None:
        if len(self.process_group) == 1:
            return
        step = f"the check of {', '.join(arguments)}"
        [checksums] = self.process_group.concatenate_arrays(step, [list(map(compute_checksum, arguments.values()))])
        for name, is_different in zip(arguments, (checksums != checksums[0]).any(0), strict=True):
            if is_different:
                raise ValueError(
                    f"{name} differs among the processes of mesh. Each must pass the same arguments, with all the "
                    "rows. For different rows in each, fit with sharded=True, and predict after set_params(mesh=None)."
                )


class ShardedRowsExecutor(Executor):
    """Runs work on rows that only this process holds. `sum_rows` also adds the sums of the other processes' rows."""

    def __init__(self, process_group: ProcessGroup) -> None:
        self.process_group = process_group

    def sum_rows(self, function: Callable[[slice], Sequence[Any]], row_count: int, step: str) -> Sequence[Any]:
        return self.process_group.sum_arrays(step, super().sum_rows(function, row_count, step))


class _ResultStructure(NamedTuple):
    """The tree of a result of `map_devices`, and the type of each leaf."""

    tree: PyTreeDef
    leaf_types: tuple[type, ...]

    @classmethod
    def from_result(cls, result: PyTree) -> _ResultStructure:
        leaves, tree = jax.tree.flatten(result)
        return cls(tree, tuple(np.ndarray if isinstance(leaf, jax.Array) else type(leaf) for leaf in leaves))

    def restore_result(self, arrays: Iterator[np.ndarray]) -> Any:
        """Return the result whose leaves are the next of `arrays`."""
        return self.tree.unflatten(
            next(arrays) if leaf_type is np.ndarray else leaf_type(next(arrays)[()]) for leaf_type in self.leaf_types
        )


def _register_structure(structures: dict[str, _ResultStructure], result: PyTree) -> str:
    """Add the structure of `result` to `structures`, and return its key, which is the same in every process."""
    structure = _ResultStructure.from_result(result)
    key = "" if result is None else hashlib.blake2b(repr(structure).encode(), digest_size=8).hexdigest()
    structures[key] = structure
    return key


def create_executor(mesh: object) -> Executor:
    """Return the executor for an estimator's `mesh` parameter."""
    if mesh is None:
        return LOCAL_EXECUTOR
    if not isinstance(mesh, Mesh):
        raise ValueError(
            "mesh must be None or a jax.sharding.Mesh, such as jax.sharding.Mesh(jax.devices(), 'rows'). "
            f"Got {mesh!r:.80}."
        )
    return MeshExecutor(mesh)


def get_mesh_executor() -> MeshExecutor | None:
    """Return the active executor if it has a mesh, for code that keeps data on particular devices."""
    active_executor = get_executor()
    return active_executor if isinstance(active_executor, MeshExecutor) else None


def compute_checksum(value: PyTree) -> int:
    """Return a checksum of the arrays and scalars in `value`, which is the same in every process."""
    summaries = [
        (leaf.shape, zlib.crc32(np.ascontiguousarray(leaf).data)) if isinstance(leaf, np.ndarray) else str(leaf)
        for leaf in jax.tree.leaves(value)
    ]
    return zlib.crc32(repr(summaries).encode())
