import numpy as np
import pandas as pd
import pytest

from copula_ppl.forecasting._timeline import Timeline, decode_labels, encode_labels, read_time_index

HOURS = pd.date_range("2024-01-01", periods=24 * 70, freq="h")
INDEXES = {
    "days": pd.date_range("2020-01-01", periods=800),
    "business days": pd.bdate_range("2020-01-01", periods=800),
    "six-day weeks": pd.bdate_range("2020-01-01", periods=800, freq="C", weekmask="1111110"),
    "weeks": pd.date_range("2020-01-03", periods=200, freq="W-FRI"),
    "month starts": pd.date_range("2020-01-01", periods=60, freq="MS"),
    "month ends": pd.date_range("2020-01-31", periods=60, freq="ME"),
    "years": pd.date_range("1650", periods=60, freq="YS"),
    "quarters": pd.period_range("2000Q1", periods=60, freq="Q"),
    "hours across a clock change": pd.date_range("2024-03-10", periods=515, freq="h", tz="Europe/Paris"),
    "days across a clock change": pd.date_range("2024-01-01", periods=95, tz="Europe/Paris"),
    "opening hours": HOURS[(HOURS.hour >= 9) & (HOURS.hour < 17) & (HOURS.day_of_week < 5)],
    "integers": pd.Index(np.arange(1900, 2000, 2)),
}


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_future_labels_continue_the_index_without_skipped_steps(index):
    timeline, steps = Timeline.from_index(index[:-12])
    assert list(timeline.create_future_index(12)) == list(index[-12:])
    _, later_steps = timeline.locate_rows(index[-12:], 12, "Y_new")
    np.testing.assert_array_equal(np.r_[steps.positions, later_steps.positions], np.arange(len(index)))
    assert list(decode_labels(encode_labels(index), timeline.last_label)) == list(index)


def test_a_regular_index_has_a_missing_row_for_each_skipped_step_but_a_holiday_is_no_step():
    timeline, steps = Timeline.from_index(INDEXES["month starts"].delete([5, 6]))
    assert np.flatnonzero(np.isnan(steps.expand_outputs(np.ones((58, 1))))).tolist() == [5, 6]
    assert timeline.locate_rows(pd.DatetimeIndex(["2025-03-01"]), 1, "Y_new")[1].row_indices.tolist() == [2]
    assert len(Timeline.from_index(INDEXES["business days"].delete([50, 51]))[1].positions) == 798


@pytest.mark.parametrize(
    ("name", "expected"),
    [("days", {"week": 7, "year": 365.2425}), ("month ends", {"year": 12}), ("quarters", {"year": 4}), ("years", {})],
)
def test_seasons_follow_from_the_index(name, expected):
    timeline, steps = Timeline.from_index(INDEXES[name])
    assert {season.name: season.period for season in timeline.find_seasons(steps)} == expected


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["2020-01-02", "2020-01-01"], "index of Y is not sorted"),
        ([1, 2, 2], "index of Y has the duplicate 2"),
        (["a", "b"], "index of Y must hold dates"),
        ([1.0, np.nan], "index of Y has a missing value"),
    ],
)
def test_an_invalid_index_is_named(labels, message):
    with pytest.raises(ValueError, match=message):
        read_time_index(pd.Series(0.0, labels), "Y")
