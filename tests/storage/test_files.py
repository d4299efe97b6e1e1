"""The values that a file preserves, and the errors for invalid files."""

import datetime as dt
import enum
import errno
import os
import pickle
import stat
import uuid
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from sklearn.exceptions import NotFittedError

import copula_ppl as cp
from copula_ppl.storage import _file

RNG = np.random.default_rng(0)
Z = RNG.normal(size=(40, 1)) + RNG.normal(size=(40, 3))


@pytest.fixture
def model():
    return cp.Independent().fit(None, Z)


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "fit.nc")
    return tmp_path / "fit.nc"


@pytest.fixture(scope="module")
def round_trip(tmp_path_factory):
    path = tmp_path_factory.mktemp("values") / "fit.nc"
    model = cp.Independent().fit(None, Z)

    def save_and_load(value):
        model.note_ = value
        model.save(path)
        return cp.load(path).note_

    return save_and_load


LEVELS = [
    *("a/b", "Größe 温度 🌧", "nul\0", "\ud800", "7", 7, 2**70, 1.5, np.inf, True, b"\xff", ("a", (1, 2.0))),
    *(np.int32(3), np.float32(0.1), np.str_("é"), np.True_, np.datetime64("2024-02-29"), np.timedelta64(3, "h")),
    *(dt.date(2024, 2, 29), dt.time(1, 2, 3, 4), dt.timedelta(-1, 2, 3), dt.datetime(2024, 1, 1, tzinfo=dt.UTC)),
    dt.datetime(2023, 10, 29, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    *(pd.Timestamp("2024-02-29 01:02:03.000000004"), pd.Timestamp("2024-07-01", tz="Asia/Tokyo"), pd.Timedelta("3h")),
    *(pd.Period("2024Q1"), pd.Interval(0, 1.5), Decimal("1.50"), Fraction(1, 3), uuid.UUID(int=5), frozenset({1})),
]


def test_levels_keep_their_types_and_values(round_trip):
    levels = [*LEVELS, np.nan, pd.NA, pd.NaT, None, {(1, 2): {3}, "tuple": range(3)}]
    assert [(type(level), repr(level)) for level in round_trip(levels)] == [
        (type(level), repr(level)) for level in levels
    ]


def test_a_loaded_model_keeps_its_column_names_and_levels(tmp_path):
    days = [dt.date(2024, 1, 1), dt.date(2024, 1, 2)]
    X = pd.DataFrame({"día/noche": pd.Categorical(days * 20), 3: pd.cut(Z[:, 0], 2), ("a", 1): RNG.normal(size=40)})
    model = cp.StaticGraph().fit(X, pd.DataFrame(Z, columns=["λ/β", 0, "0"]))
    model.save(tmp_path / "é 温度.nc")
    loaded = cp.load(str(tmp_path / "é 温度.nc"))
    assert (loaded.features_.names, loaded.features_.levels) == (model.features_.names, model.features_.levels)
    assert loaded.tasks_.names == ("λ/β", 0, "0")


@given(npst.arrays(npst.scalar_dtypes() | npst.unicode_string_dtypes(), npst.array_shapes(min_dims=0, min_side=0)))
def test_arrays_keep_their_values(round_trip, array):
    for actual, expected in zip(round_trip([array, array.T]), [array, array.T], strict=True):
        np.testing.assert_array_equal(actual, expected.astype(expected.dtype.newbyteorder("=")), strict=True)
        assert actual.flags.writeable


def test_frames_and_generators_round_trip(round_trip):
    frame = pd.DataFrame(
        {
            "text": ["a", None],
            1: pd.array([1, None], "Int64"),
            "level": pd.Categorical(["u", "v"], ["v", "u"], ordered=True),
            "when": pd.date_range("2024-01-01", periods=2, tz="Europe/Paris"),
            "pair": [(1, 2), (3, 4)],
        },
        pd.MultiIndex.from_tuples([("a", 1), ("b", 2)], names=["k", None]),
    )
    generator = np.random.default_rng(1)
    random_state = np.random.RandomState(1)
    generator.normal(size=3)
    actual = round_trip([frame, frame["level"], generator, random_state])
    pd.testing.assert_frame_equal(actual[0], frame)
    pd.testing.assert_series_equal(actual[1], frame["level"])
    assert (actual[2].random(), actual[3].rand()) == (generator.random(), random_state.rand())
    assert actual[2].spawn(1)[0].random() == generator.spawn(1)[0].random()


def test_equal_arrays_are_stored_once_but_not_aliased(model, path):
    original_size = path.stat().st_size
    values = RNG.normal(size=(100, 200))
    model.note_ = [values, values, values.copy(), values.T]
    model.save(path)
    assert path.stat().st_size < original_size + 1.1 * values.nbytes
    first, alias, copy, transposed = cp.load(path).note_
    assert first is alias
    assert not np.shares_memory(first, copy)
    assert transposed.flags.f_contiguous


def test_file_is_netcdf(path):
    with xr.open_dataset(path, engine="h5netcdf") as data:
        assert (data.attrs["model"], data.attrs["format_version"]) == ("Independent", _file.FORMAT_VERSION)
        assert b'"tag":"dependence.independent"' in data["json"].to_numpy().tobytes()


@given(st.floats(0, 1, exclude_max=True))
def test_truncation_and_corruption_are_detected(tmp_path_factory, fraction):
    path = tmp_path_factory.mktemp("damaged") / "fit.nc"
    cp.Independent().fit(None, Z).save(path)
    content = path.read_bytes()
    offset = int(fraction * len(content))
    for damaged in (
        content[:offset],
        content[:-1],
        content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :],
    ):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="truncated or corrupted" if offset >= 8 else "truncated|not a model"):
            cp.load(path)


def test_missing_foreign_and_newer_files(model, path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="absent"):
        cp.load(path.with_name("absent.nc"))
    with pytest.raises(ValueError, match="path must be"):
        cp.load(None)
    with monkeypatch.context() as patch:
        patch.setattr(_file, "FORMAT_VERSION", 99)
        model.save(path)
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        cp.load(path)
    xr.Dataset({"a": ("x", [1.0])}).to_netcdf(path, engine="h5netcdf")
    for content in (path.read_bytes(), pickle.dumps(model), b"a,b\n1,2\n"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="is not a model that copula-ppl saved"):
            cp.load(path)


def test_only_registered_classes_are_instantiated(path):
    _, document, arrays = _file.read_file(path)
    document["objects"][0] = {"tag": "fractions.Fraction", "fields": {}}
    _file.write_file(path, document, arrays, {})
    with pytest.raises(ValueError, match="which this release doesn't have"):
        cp.load(path)


def test_a_failed_save_leaves_the_existing_file_unchanged(model, path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    original_content = path.read_bytes()
    with pytest.raises(NotFittedError):
        cp.StaticGraph().save(path)
    model.note_ = enum.IntEnum("Colour", "red").red
    with pytest.raises(ValueError, match=r"Cannot save Independent\.note_, which holds a .*Colour"):
        model.save(path)
    model.note_ = 1
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space left.*fit\.nc'"):
        model.save(path)
    assert path.read_bytes() == original_content
    assert list(path.parent.iterdir()) == [path]


def test_paths_and_permissions(model, path):
    reference_path = path.with_name("plain")
    link = path.with_name("link.nc")
    reference_path.touch()
    assert path.stat().st_mode == reference_path.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    model.save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    with pytest.raises(ValueError, match="is a directory"):
        model.save(path.parent)
    with pytest.raises(FileNotFoundError, match="there is no directory"):
        model.save(path.parent / "absent" / "fit.nc")
