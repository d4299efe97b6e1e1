"""A directory of checksummed entries that is private to the user, bounded in size and safe under concurrent processes.

An entry holds machine code, so a directory or a file that another user could have written is never read. No failure
of the file system propagates: a read then misses, and a write is skipped.
"""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path

DIRECTORY_VARIABLE = "COPULA_PPL_CACHE_DIR"
SIZE_VARIABLE = "COPULA_PPL_CACHE_SIZE_MIB"

DEFAULT_SIZE_MIB = 512

_BLOCK_BYTES = 4096
"""The least size that a file is counted as, which bounds the number of files."""

_CHECKSUM_BYTES = hashlib.sha256().digest_size

_ENTRY_NAME = re.compile(r"[0-9a-f]{64}(\.\w+\.tmp)?")
"""An entry, or the temporary file of a write that is in progress or was interrupted. No other file is deleted."""

# A symbolic link is not followed, and a FIFO does not block. Each flag exists only on some platforms.
_READ_FLAGS = os.O_RDONLY | sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))


@dataclass(frozen=True)
class DiskCache:
    """The entries in `directory`, by SHA-256 key. The least recently used are deleted beyond `max_bytes`."""

    directory: Path
    max_bytes: int

    def read_entry(self, key: bytes) -> bytes | None:
        """Return the payload of `key`, or None if it is missing, corrupt or not private."""
        path = self.directory / key.hex()
        try:
            with open(os.open(path, _READ_FLAGS), "rb") as file:
                status = os.fstat(file.fileno())
                if not (stat.S_ISREG(status.st_mode) and _is_private(status)):
                    return None
                checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if checksum != _compute_checksum(key, payload):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return payload

    def write_entry(self, key: bytes, payload: bytes) -> None:
        """Store `payload` atomically. The checksum detects a file that a crash has truncated, so none is synced."""
        if _CHECKSUM_BYTES + len(payload) > self.max_bytes - self._reserve_bytes:
            return
        with contextlib.suppress(OSError):
            descriptor, temporary_path = tempfile.mkstemp(".tmp", f"{key.hex()}.", self.directory)
            try:
                with open(descriptor, "wb") as file:
                    file.writelines([_compute_checksum(key, payload), payload])
                os.replace(temporary_path, self.directory / key.hex())
            except BaseException:
                os.unlink(temporary_path)
                raise
            unscanned_bytes = _UNSCANNED_BYTES.get(self, self.max_bytes) + _BLOCK_BYTES + len(payload)
            if unscanned_bytes >= self._reserve_bytes:
                self._evict_entries()
                unscanned_bytes = 0
            _UNSCANNED_BYTES[self] = unscanned_bytes

    @property
    def _reserve_bytes(self) -> int:
        """The space that a scan leaves free, and that a process then fills before it scans the directory again."""
        return self.max_bytes // 16

    def _evict_entries(self) -> None:
        entries = []
        with os.scandir(self.directory) as files:
            for file in files:
                with contextlib.suppress(OSError):  # Another process may delete any file at any time.
                    if _ENTRY_NAME.fullmatch(file.name):
                        status = file.stat(follow_symlinks=False)
                        entries.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), file.path))
        total_bytes = 0
        for _, size, path in sorted(entries, reverse=True):
            total_bytes += size
            if total_bytes > self.max_bytes - self._reserve_bytes:
                with contextlib.suppress(OSError):
                    os.unlink(path)


_UNSCANNED_BYTES: dict[DiskCache, int] = {}
"""What this process has written to each cache since it last scanned the directory."""


def read_size_variable(name: str, default_mib: int) -> int:
    """Return the environment variable `name`, a size in MiB, in bytes. Raise a ValueError if it is not valid."""
    size_mib = os.environ.get(name, "").strip() or str(default_mib)
    if not size_mib.isdecimal():
        raise ValueError(f"The environment variable {name} must be a non-negative integer (MiB), got {size_mib!r}.")
    return int(size_mib) * 2**20


def open_disk_cache() -> DiskCache | None:
    """Return the cache that the environment selects, or None if it is disabled, cannot be created or is not private."""
    if (max_bytes := read_size_variable(SIZE_VARIABLE, DEFAULT_SIZE_MIB)) == 0:
        return None
    try:
        directory = _get_root_directory() / "programs"
        directory.parent.mkdir(0o700, parents=True, exist_ok=True)
        directory.mkdir(0o700, exist_ok=True)
        status = directory.lstat()
    except OSError, ImportError, RuntimeError:  # A RuntimeError means that the user has no home directory.
        return None
    return DiskCache(directory, max_bytes) if stat.S_ISDIR(status.st_mode) and _is_private(status) else None


def _get_root_directory() -> Path:
    if directory := os.environ.get(DIRECTORY_VARIABLE):
        return Path(directory).expanduser()
    import platformdirs

    # Without a home directory the default begins with "~", for which `expanduser` raises a RuntimeError.
    return platformdirs.user_cache_path("copula_ppl", appauthor=False).expanduser()


def _is_private(status: os.stat_result) -> bool:
    """Return whether this user owns a file and no other can write to it. Windows has access control lists instead."""
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _compute_checksum(key: bytes, payload: bytes) -> bytes:
    """Return a checksum that also covers `key`, so that a renamed entry is invalid."""
    checksum = hashlib.sha256(key)
    checksum.update(payload)
    return checksum.digest()
