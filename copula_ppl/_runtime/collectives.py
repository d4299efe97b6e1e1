"""The all-gather and the all-reduce among the processes of a mesh, as `shard_map` programs on global arrays.

Each is preceded by an all-gather of a fixed-size status. So processes whose calls differ, or of which one has failed,
meet in the same collective and all raise, where they would otherwise deadlock. Only arrays are transferred.
"""

import builtins
import contextlib
import functools
import io
import zlib
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax import Array
from jax._src.distributed import global_state  # The public barrier is itself a collective.
from jax.experimental import multihost_utils
from jax.sharding import Mesh, PartitionSpec
from numpy.typing import ArrayLike

from copula_ppl._runtime.errors import FitError, OutOfStepError
from copula_ppl._runtime.scope import enter_runtime_scope

_AXIS = "process"

_SEGMENT_BYTE_RANGE = (2**12, 2**24)
"""The bytes that each process contributes to one collective. Larger arrays take several."""

_FIRST_CALL_TIMEOUT_SECONDS = 1800

_ERROR_TYPES: dict[str, type[Exception]] = {
    error_type.__name__: error_type
    for error_type in (*vars(builtins).values(), FitError, OutOfStepError, np.linalg.LinAlgError)
    if isinstance(error_type, type)
    and issubclass(error_type, Exception)
    and not issubclass(error_type, UnicodeError | ExceptionGroup | StopIteration)
}
"""The types under which another process's error is raised. All are constructed from a message alone."""


class ProcessGroup:
    """The collectives among the processes that own `devices`. A `step` argument names the work in errors.

    Attributes
    ----------
    processes
        Their JAX process indices, in ascending order.
    rank
        The index of this process in `processes`.
    """

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        first_devices = {device.process_index: device for device in reversed(devices)}
        self.processes = sorted(first_devices)
        self.rank = self.processes.index(jax.process_index())
        self._mesh = Mesh(np.array([first_devices[process] for process in self.processes]), (_AXIS,))
        self._fatal_error: Exception | None = None

    def __len__(self) -> int:
        return len(self.processes)

    @contextlib.contextmanager
    def synchronize_call(self, call_name: str) -> Iterator[None]:
        """Enter and leave a scope together. An exception in one process is raised in all."""
        self._fatal_error = None
        self._check_status(f"the start of {call_name}")
        try:
            yield
        except Exception as error:
            with contextlib.suppress(Exception):
                self._check_status(f"the end of {call_name}", error)
            raise
        self._check_status(f"the end of {call_name}")

    def gather_arrays(
        self, step: str, arrays: Sequence[ArrayLike], error: Exception | None = None
    ) -> list[list[np.ndarray]]:
        """Return the `arrays` of each process, whose number and shapes may differ. If any has an `error`, all raise."""
        if len(self) == 1:
            self._check_status(step, error)
            return [list(map(np.asarray, arrays))]
        buffer = write_arrays(arrays)
        return self._gather_buffers(buffer, self._check_status(step, error, len(buffer)))

    def concatenate_arrays(self, step: str, *arrays: ArrayLike) -> list[np.ndarray]:
        """Return each of `arrays` concatenated over the processes along its first axis."""
        return [np.concatenate(shards) for shards in zip(*self.gather_arrays(step, arrays), strict=True)]

    def sum_arrays(self, step: str, terms: Sequence[ArrayLike], error: Exception | None = None) -> list[np.ndarray]:
        """Return the float64 sums over the processes of `terms`. A process with nothing to add passes no terms."""
        shapes = list(map(np.shape, terms))
        sizes = self._check_status(step, error, sum(map(np.size, terms)))
        if sizes.min() < sizes.max():
            all_shapes = self.gather_arrays(step, [np.array(shape, int) for shape in shapes])
            shapes = list(map(tuple, all_shapes[sizes.argmax()]))
        vector = np.concatenate([np.ravel(term) for term in terms or map(np.zeros, shapes)], dtype=float)
        min_size, max_size = (byte_count // vector.itemsize for byte_count in _SEGMENT_BYTE_RANGE)
        for start in range(0, len(vector) * (len(self) > 1), max_size):
            segment = vector[start : start + max_size]
            padded_segment = np.pad(segment, (0, _round_up_size(len(segment), min_size) - len(segment)))
            segment[:] = self._run_collective(_all_reduce, padded_segment)[0, : len(segment)]
        offsets = np.cumsum([np.prod(shape, dtype=int) for shape in shapes])
        return [values.reshape(shape) for values, shape in zip(np.split(vector, offsets), shapes, strict=False)]

    def _check_status(self, step: str, error: Exception | None = None, size: int = 0) -> np.ndarray:
        """Return every process's `size`, or raise if any has an `error` or is at another `step`."""
        if self._fatal_error is not None:
            raise self._fatal_error
        if len(self) == 1:
            if error is not None:
                raise error
            return np.array([size])
        status = np.array([zlib.crc32(step.encode()), error is not None, size], np.int64)
        checksums, error_flags, sizes = self._run_collective(_all_gather, status).T
        is_same_step = (checksums == checksums[0]).all()
        if is_same_step and not error_flags.any():
            return sizes
        buffer = write_arrays([step, *(() if error is None else describe_error(error))])
        sizes = self._run_collective(_all_gather, np.array([len(buffer), 0, 0], np.int64))[:, 0]
        reports = [list(map(str, report)) for report in self._gather_buffers(buffer, sizes)]
        if error_flags.any():
            rank = error_flags.argmax() if error is None else self.rank
            error = error or create_error(*reports[rank][1:])
            if not error_flags.all():
                error.add_note(f"Process {self.processes[rank]} of mesh raised this error.")
        else:
            steps = "; ".join(
                f"process {i} is at {report[0]}" for i, report in zip(self.processes, reports, strict=True)
            )
            error = OutOfStepError(
                f"The processes of mesh are desynchronized: {steps}. Each must make the same calls in the same order."
            )
        if not is_same_step:  # Some process has left the call, and joins no more of its collectives.
            self._fatal_error = error
        raise error

    def _gather_buffers(self, buffer: np.ndarray, sizes: np.ndarray) -> list[list[np.ndarray]]:
        min_size, max_size = _SEGMENT_BYTE_RANGE
        segments = [np.empty((len(self), 0), np.uint8)]
        for start in range(0, sizes.max(), max_size):
            size = min(_round_up_size(int(sizes.max()) - start, min_size), max_size)
            segment = buffer[start : start + size]
            segments.append(self._run_collective(_all_gather, np.pad(segment, (0, size - len(segment)))))
        return [read_arrays(row[:size]) for row, size in zip(np.hstack(segments), sizes, strict=True)]

    def _run_collective(self, collective: Callable[[Array, Mesh], Array], vector: np.ndarray) -> np.ndarray:
        """Return the result of `collective` on the global (process, element) array of every process's `vector`."""
        with enter_runtime_scope():
            rows = multihost_utils.host_local_array_to_global_array(vector[None], self._mesh, PartitionSpec(_AXIS))
            try:
                _wait_for_processes(self._mesh)
                return np.asarray(collective(rows, self._mesh).addressable_data(0))
            except (jax.errors.JaxRuntimeError, ValueError) as error:  # Gloo's failures have both types.
                self._fatal_error = RuntimeError(
                    f"A collective among the processes of mesh failed, probably because one has exited: {error}"
                )
                raise self._fatal_error from error


@functools.cache
def _wait_for_processes(mesh: Mesh) -> None:
    """Wait until all processes reach their first collective on `mesh`, for which Gloo itself waits only 30 seconds."""
    if (client := global_state.client) is not None:
        barrier_name = f"copula_ppl_{zlib.crc32(mesh.device_ids.tobytes())}"
        process_indices = [device.process_index for device in mesh.devices.flat]
        client.wait_at_barrier(barrier_name, 1000 * _FIRST_CALL_TIMEOUT_SECONDS, process_indices)


def write_arrays(arrays: Sequence[ArrayLike]) -> np.ndarray:
    """Return the bytes of `arrays` in NumPy's `.npy` format. An array of objects raises a ValueError."""
    stream = io.BytesIO()
    for array in arrays:
        np.lib.format.write_array(stream, np.asarray(array), allow_pickle=False)
    return np.frombuffer(stream.getbuffer(), np.uint8)


def read_arrays(buffer: np.ndarray) -> list[np.ndarray]:
    """Invert `write_arrays`. A pickled array raises a ValueError, so reading runs no code."""
    stream = io.BytesIO(buffer.data)
    arrays = []
    while stream.tell() < len(buffer):
        arrays.append(np.lib.format.read_array(stream, allow_pickle=False))
    return arrays


def describe_error(error: Exception) -> tuple[str, str]:
    """Return the name of the nearest base of `error` that all processes have, and a message naming any other type."""
    error_type = type(error)
    base_type = next(base_type for base_type in error_type.__mro__ if base_type in _ERROR_TYPES.values())
    if base_type is not error_type:
        return (RuntimeError if base_type is Exception else base_type).__name__, f"{error_type.__name__}: {error}"
    # The `str` of a KeyError is the `repr` of its key, which the receiver's KeyError would quote again.
    return base_type.__name__, str(error.args[0] if base_type is KeyError and error.args else error)


def create_error(type_name: str, message: str) -> Exception:
    """Return the exception of `describe_error`. An unknown `type_name` gives a RuntimeError."""
    return _ERROR_TYPES.get(type_name, RuntimeError)(message)


@functools.partial(jax.jit, static_argnums=1)
def _all_gather(rows: Array, mesh: Mesh) -> Array:
    return _map_shards(functools.partial(jax.lax.all_gather, axis_name=_AXIS, tiled=True), mesh)(rows)


@functools.partial(jax.jit, static_argnums=1)
def _all_reduce(rows: Array, mesh: Mesh) -> Array:
    return _map_shards(functools.partial(jax.lax.psum, axis_name=_AXIS), mesh)(rows)


def _map_shards(function: Callable[[Array], Array], mesh: Mesh) -> Callable[[Array], Array]:
    return jax.shard_map(function, mesh=mesh, in_specs=PartitionSpec(_AXIS), out_specs=PartitionSpec(), check_vma=False)


def _round_up_size(size: int, min_size: int) -> int:
    """Return a power of two, so that few collectives are compiled."""
    return max(1 << (size - 1).bit_length(), min_size)
