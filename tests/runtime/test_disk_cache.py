"""The cache directory is private, bounded and atomic, and no failure of it reaches the caller."""

import hashlib
import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from copula_ppl._runtime.programs._disk_cache import DIRECTORY_VARIABLE, SIZE_VARIABLE, DiskCache, open_disk_cache

posix_only = pytest.mark.skipif(os.name != "posix", reason="It tests POSIX permissions.")

KEYS = [hashlib.sha256(bytes([index])).digest() for index in range(8)]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.delenv(SIZE_VARIABLE, raising=False)
    cache = open_disk_cache()
    cache.write_entry(KEYS[0], b"payload")
    return cache


def get_path(cache, key):
    return cache.directory / key.hex()


def test_entry_is_read_back(cache):
    assert [cache.read_entry(key) for key in KEYS[:2]] == [b"payload", None]


@posix_only
def test_directory_and_entries_are_private(cache):
    assert stat.S_IMODE(cache.directory.stat().st_mode) == 0o700
    assert stat.S_IMODE(get_path(cache, KEYS[0]).stat().st_mode) == 0o600


@posix_only
@pytest.mark.parametrize("permission", [stat.S_IWGRP, stat.S_IWOTH])
def test_path_that_others_can_write_is_refused(cache, permission):
    get_path(cache, KEYS[0]).chmod(0o600 | permission)
    assert cache.read_entry(KEYS[0]) is None
    cache.directory.chmod(0o700 | permission)
    assert open_disk_cache() is None


@posix_only
def test_path_of_another_user_is_refused(cache, monkeypatch):
    other_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    assert cache.read_entry(KEYS[0]) is None
    assert open_disk_cache() is None


@posix_only
def test_symbolic_link_and_fifo_are_refused(cache, tmp_path):
    get_path(cache, KEYS[0]).rename(tmp_path / "entry")
    get_path(cache, KEYS[0]).symlink_to(tmp_path / "entry")
    os.mkfifo(get_path(cache, KEYS[1]), 0o600)
    assert [cache.read_entry(key) for key in KEYS[:2]] == [None, None]
    cache.directory.rename(tmp_path / "target")
    cache.directory.symlink_to(tmp_path / "target")
    assert open_disk_cache() is None


def test_corrupt_or_renamed_entry_is_a_miss(cache):
    path = get_path(cache, KEYS[0])
    content = path.read_bytes()
    for corrupt_content in (b"", content[:-1], content[:-1] + b"?"):
        path.write_bytes(corrupt_content)
        assert cache.read_entry(KEYS[0]) is None
    path.write_bytes(content)
    path.rename(get_path(cache, KEYS[1]))
    assert cache.read_entry(KEYS[1]) is None


def test_eviction_deletes_only_the_least_recently_used_entries(tmp_path):
    cache = DiskCache(tmp_path, 36_000)
    (tmp_path / "notes.txt").write_bytes(bytes(50_000))
    (abandoned_path := tmp_path / f"{KEYS[7].hex()}.abc_1.tmp").touch()
    os.utime(abandoned_path, (0, 0))
    for index, key in enumerate(KEYS[:3], 1):
        cache.write_entry(key, bytes(11_000))
        os.utime(get_path(cache, key), (index, index))
    cache.read_entry(KEYS[0])
    cache.write_entry(KEYS[3], bytes(11_000))
    cache.write_entry(KEYS[4], bytes(40_000))
    assert {path.name for path in tmp_path.iterdir()} == {"notes.txt", *(KEYS[index].hex() for index in (0, 2, 3))}


def test_concurrent_writers_and_readers_see_only_complete_entries(tmp_path):
    cache = DiskCache(tmp_path, 300_000)

    def write_and_read(index):
        key = KEYS[index % 8]
        cache.write_entry(key, key * 2000)
        return cache.read_entry(key) in (None, key * 2000)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(200)))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 300_000


def test_failed_write_leaves_no_file(cache, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", raise_disk_full)
    cache.write_entry(KEYS[1], b"payload")
    assert list(cache.directory.iterdir()) == [get_path(cache, KEYS[0])]


def test_unusable_directory_disables_the_cache(cache, monkeypatch):
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(get_path(cache, KEYS[0]) / "below_a_file"))
    assert open_disk_cache() is None


def test_size_variable_disables_the_cache_or_raises(tmp_path, monkeypatch):
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setenv(SIZE_VARIABLE, "0")
    assert open_disk_cache() is None
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv(SIZE_VARIABLE, "-1")
    with pytest.raises(ValueError, match=f"{SIZE_VARIABLE} must be a non-negative integer"):
        open_disk_cache()


@pytest.mark.skipif(sys.platform != "linux", reason="It sets the XDG directory.")
def test_default_directory_is_the_platforms(tmp_path, monkeypatch):
    pytest.importorskip("platformdirs")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for variable in (DIRECTORY_VARIABLE, SIZE_VARIABLE):
        monkeypatch.delenv(variable, raising=False)
    assert open_disk_cache() == DiskCache(tmp_path / "copula_ppl" / "programs", 512 * 2**20)
