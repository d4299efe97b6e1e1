"""The programs that this process holds: a least-recently-used cache that builds each program in one thread."""

import ctypes
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from copula_ppl._runtime.programs._disk_cache import read_size_variable
from copula_ppl._runtime.programs._program import Program

MEMORY_VARIABLE = "COPULA_PPL_CACHE_MEMORY_MIB"

DEFAULT_MEMORY_MIB = 96

_MIN_PROGRAM_BYTES = 2**17
"""The least size that a program is counted as, which bounds the number of programs."""

_FIRST_FIT_PROGRAM_COUNT = 8
"""The programs of one small fit. A process that has no more is not slowed by releasing memory."""

_LARGE_PROGRAM_BYTES = 2**21
"""The size from which a program's compilation leaves much more free memory in the heap than the program uses."""


@dataclass(eq=False)
class _Entry:
    key: Hashable
    lock: threading.RLock = field(default_factory=threading.RLock)
    program: Program | None = None


class MemoryCache:
    """Programs by key, within the estimated memory of `MEMORY_VARIABLE`.

    The last `min_program_count` stay at any size, so that the programs of one large model do not evict each other.
    """

    def __init__(self, min_program_count: int = 32) -> None:
        self._min_program_count = min_program_count
        self._lock = threading.RLock()
        self._entry_by_key: dict[Hashable, _Entry] = {}
        self._size_by_entry: OrderedDict[_Entry, int] = OrderedDict()
        """The built entries from the least recently used. A key is slow to compare, so it is looked up only once."""

    def get_or_build(self, key: Hashable, build_program: Callable[[], Program]) -> Program:
        with self._lock:
            if (entry := self._entry_by_key.get(key)) is None:
                entry = self._entry_by_key[key] = _Entry(key)
            elif entry.program is not None and entry in self._size_by_entry:
                self._size_by_entry.move_to_end(entry)
                return entry.program
        with entry.lock:
            try:
                if entry.program is None:
                    entry.program = build_program()
            finally:
                self._record_size(entry)
            return entry.program

    def cache_clear(self) -> None:
        """Drop every program. `jax.clear_caches` calls it by this name."""
        with self._lock:
            self._entry_by_key.clear()
            self._size_by_entry.clear()

    def _record_size(self, entry: _Entry) -> None:
        """Count `entry`, even if its build has failed, and evict others to make room for it."""
        max_bytes = read_size_variable(MEMORY_VARIABLE, DEFAULT_MEMORY_MIB)
        size = max(entry.program.estimate_memory_bytes() if entry.program else 0, _MIN_PROGRAM_BYTES)
        with self._lock:
            self._size_by_entry[entry] = size
            self._size_by_entry.move_to_end(entry)
            program_count = len(self._size_by_entry)
            while len(self._size_by_entry) > self._min_program_count and sum(self._size_by_entry.values()) > max_bytes:
                self._entry_by_key.pop(self._size_by_entry.popitem(last=False)[0].key, None)
        if program_count > _FIRST_FIT_PROGRAM_COUNT or size >= _LARGE_PROGRAM_BYTES:
            _release_free_memory()


def _release_free_memory() -> None:
    """Return freed pages to the system. glibc otherwise keeps those of evicted programs and of XLA's compiler."""
    if sys.platform == "linux" and (trim_heap := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim_heap(ctypes.c_size_t(0))
