"""Detection of a process that was forked after JAX started, in which any JAX computation would hang."""

import os
from pathlib import Path

from jax._src import xla_bridge  # JAX has no public way to query its backends without starting them.

_FORKED_WITHOUT_EXEC = 0x40
"""Linux's `PF_FORKNOEXEC`, in the flags field of `/proc/self/stat`."""


def _was_forked_before_import() -> bool:
    """Return whether JAX's backends are a parent's: this process was forked, and has none of XLA's threads.

    Only Linux reports this. Elsewhere the result is False.
    """
    if not xla_bridge._backends:
        return False
    try:
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
        thread_names = (path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
        return bool(flags & _FORKED_WITHOUT_EXEC) and not any("XLA" in name for name in thread_names)
    except OSError:
        return False


_has_inherited_backends = _was_forked_before_import()


def _record_fork() -> None:
    global _has_inherited_backends
    # A held lock means that another thread of the parent was starting the backends.
    _has_inherited_backends = bool(xla_bridge._backends) or xla_bridge._backend_lock.locked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)


def check_not_forked() -> None:
    """Raise a RuntimeError if this process was forked after JAX started."""
    if _has_inherited_backends:
        raise RuntimeError(
            "This process was forked after JAX started. JAX's threads do not survive a fork, so the call would hang. "
            "Start worker processes with the method 'spawn' or 'forkserver', as in "
            "multiprocessing.get_context('spawn'), and run JAX only under `if __name__ == '__main__':` in the main "
            "module. Alternatively, fork before the first fit, prediction, load or other JAX computation."
        )
