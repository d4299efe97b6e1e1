"""Processes transfer only arrays, and errors as strings."""

import io

import numpy as np
import pytest

import copula_ppl as cp
from copula_ppl._runtime.collectives import create_error, describe_error, read_arrays, write_arrays


class UserValueError(ValueError):
    pass


class UserError(Exception):
    pass


def test_arrays_keep_their_values_and_dtypes():
    arrays = [np.arange(6.0).reshape(2, 3).T, np.zeros((0, 4), np.int32), np.array(True), np.array(["é", ""])]
    assert repr(read_arrays(write_arrays(arrays))) == repr(arrays)
    assert read_arrays(write_arrays([])) == []


def test_a_pickled_array_is_rejected():
    stream = io.BytesIO()
    np.save(stream, np.array([{1}]), allow_pickle=True)
    with pytest.raises(ValueError, match="Object arrays cannot be loaded"):
        read_arrays(np.frombuffer(stream.getvalue(), np.uint8))


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (KeyError("name"), KeyError("name")),
        (cp.FitError("NaN"), cp.FitError("NaN")),
        (UserValueError("invalid"), ValueError("UserValueError: invalid")),
        (UserError("invalid"), RuntimeError("UserError: invalid")),
    ],
)
def test_an_error_arrives_as_its_nearest_common_type(error, expected):
    assert repr(create_error(*describe_error(error))) == repr(expected)


@pytest.mark.parametrize("type_name", ["SystemExit", "print"])
def test_a_name_that_is_no_exception_type_gives_a_runtime_error(type_name):
    assert type(create_error(type_name, "text")) is RuntimeError
