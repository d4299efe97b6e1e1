"""A limit of one BLAS thread that concurrent calls share."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from threadpoolctl import LibController, ThreadpoolController

_LOCK = threading.Lock()

_holders: set[object] = set()
_original_limits: list[int] = []


def _has_thread_local_limit(library: LibController) -> bool:
    return library.internal_api == "mkl" or (
        library.internal_api == "openblas" and getattr(library, "threading_layer", None) == "openmp"
    )


@functools.cache
def _find_libraries() -> tuple[ThreadpoolController, ThreadpoolController]:
    """Return the BLAS libraries with a process-wide limit, and with a thread-local one. The search is slow."""
    blas = ThreadpoolController().select(user_api="blas")
    local_paths = [library.filepath for library in blas.lib_controllers if _has_thread_local_limit(library)]
    shared_paths = [library.filepath for library in blas.lib_controllers if library.filepath not in local_paths]
    return blas.select(filepath=shared_paths), blas.select(filepath=local_paths)


def _set_limits(libraries: ThreadpoolController, limits: list[int]) -> None:
    for library, limit in zip(libraries.lib_controllers, limits, strict=True):
        library.set_num_threads(limit)
    # threadpoolctl ignores other threads until the one that set a limit leaves a `limit` scope. This one is a no-op.
    with libraries.limit():
        pass


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Enter a scope with one BLAS thread. The last thread to leave restores the limits that the first one found."""
    shared_libraries, local_libraries = _find_libraries()
    holder = object()
    try:
        with _LOCK:
            if not _holders:
                _original_limits[:] = [library.get_num_threads() for library in shared_libraries.lib_controllers]
            _holders.add(holder)
            if len(_holders) == 1:
                _set_limits(shared_libraries, [1] * len(_original_limits))
        with local_libraries.limit(limits=1) if local_libraries.lib_controllers else contextlib.nullcontext():
            yield
    finally:
        with _LOCK:
            is_last = _holders == {holder}
            _holders.discard(holder)
            if is_last:
                _set_limits(shared_libraries, _original_limits)
