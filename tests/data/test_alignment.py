"""The pairing of rows by position, and the indexes that make it ambiguous."""

import numpy as np
import pandas as pd
import pytest

import copula_ppl as cp
from copula_ppl._data.alignment import check_index_alignment
from copula_ppl._data.tables import read_frame, read_table
from copula_ppl.prediction._arguments import read_task_values

DATES = pd.date_range("2023-05-01", periods=6)
PANEL = pd.MultiIndex.from_product([["a", "b"], [1, 2, 3]])


def create_series(index):
    return pd.Series(np.arange(len(index), dtype=float), index)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([3, 1, 2], [3, 1, 2]),
        ([0, 1, 2], [7, 8, 9]),
        (DATES[:-1], DATES[1:]),
        ([4, 0, 2, 1], [5, 1, 3, 2]),
        ([9, 2, 0, 1], range(4)),
        ([0, 1, 3, 4, 6], range(5)),
        ([1, 3, 4, 6], [1, 2, 3, 4]),
        (DATES, range(6)),
        (PANEL, range(6)),
        (DATES, DATES.tz_localize("UTC")),
        (list("aabb"), list("abbb")),
    ],
)
def test_position_is_the_only_sensible_pairing(first, second):
    assert check_index_alignment(X=create_series(first), Y=create_series(second), groups=pd.Index(first)[::-1]) is None


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ([2, 0, 1], range(3), "same labels"),
        (DATES, DATES[::-1], "same labels"),
        (PANEL, PANEL.sortlevel(1)[0], "same labels"),
        (list("aabb"), list("abab"), "same labels"),
        (DATES.delete(1), DATES.delete(4), "omit different labels"),
    ],
)
def test_an_ambiguous_pairing_raises_an_error(first, second, message):
    with pytest.raises(ValueError, match=f"index of Y and the index of X .*{message}"):
        check_index_alignment(X=create_series(first).to_frame(), Y=create_series(second))
    with pytest.raises(ValueError, match=r"index of lower\['cost'\] and the index of the X of predict_dist"):
        check_index_alignment(pd.Index(first), lower={"cost": create_series(second), "visits": 1})


@pytest.mark.parametrize("argument", ["X", "censored", "groups"])
def test_fit_and_score_check_every_argument(argument):
    y = create_series(DATES)
    arguments = {"X": None, "Y": y, argument: y[::-1]}
    with pytest.raises(ValueError, match=f"index of {argument}"):
        cp.MultiTaskCopula().fit(**arguments)
    with pytest.raises(ValueError, match="index of sample_weight"):
        cp.MultiTaskCopula().score(y, y, sample_weight=y[::-1])


def test_a_dict_of_series_is_never_realigned():
    series = create_series([5, 3, 4])
    assert read_frame({"a": series, "b": series, "c": [7, 8, 9]}, "X")[0].to_numpy()[0].tolist() == [0, 0, 7]
    for other in (series.sort_index(), create_series([3, 4, 6])):
        with pytest.raises(ValueError, match=r"index of X\['b'\] differs"):
            read_frame({"a": series, "b": other}, "X")
    tasks = read_table({"a": series, "b": series}, "Y").columns
    with pytest.raises(ValueError, match=r"index of Y\['b'\]"):
        read_task_values({"a": series, "b": series.sort_index()}, tasks, "Y")
