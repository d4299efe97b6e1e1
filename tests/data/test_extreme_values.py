"""Isolated extreme feature values, which are read as missing values."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from copula_ppl._data.features import read_features

pytestmark = pytest.mark.filterwarnings("error")

ROW_COUNT = 200
SAMPLERS = {
    "normal": lambda rng: rng.normal(60, 8, ROW_COUNT),
    "rating": lambda rng: rng.integers(1, 6, ROW_COUNT).astype(float),
    "log-normal": lambda rng: rng.lognormal(0, 1.5, ROW_COUNT),
    "mostly zero": lambda rng: (rng.random(ROW_COUNT) < 0.1) * rng.lognormal(1, 1, ROW_COUNT),
    "rare binary": lambda rng: 999.0 * (np.arange(ROW_COUNT) < 3),
    "design": lambda rng: rng.choice([0.0, 1, 10, 100, 1000], ROW_COUNT),
    "two clusters": lambda rng: rng.normal(size=ROW_COUNT) + 500 * (np.arange(ROW_COUNT) % 2),
}


def read_column(x, y, **options):
    return read_features({"level": x}, len(x), "Y", outputs=np.reshape(y, (len(x), -1)), **options)


def simulate_column(kind, seed=0):
    rng = np.random.default_rng(seed)
    x = SAMPLERS[kind](rng)
    return x, x / x.std() + 0.3 * rng.normal(size=ROW_COUNT)


@pytest.mark.parametrize("extreme_count", [1, 40])
@pytest.mark.parametrize(
    ("kind", "value"),
    [("normal", -99), ("normal", 6150), ("rating", 99), ("log-normal", -9999), ("mostly zero", -999)],
)
def test_an_extreme_value_reads_as_a_missing_value(kind, value, extreme_count):
    x, y = simulate_column(kind)
    extreme_mask = np.arange(ROW_COUNT) < extreme_count
    with pytest.warns(UserWarning, match=rf"'level' of X has an extreme value \({value}\) in {extreme_count} of 200"):
        table = read_column(np.where(extreme_mask, value, x), y)
    expected = read_column(np.where(extreme_mask, np.nan, x), y)
    assert table.columns == expected.columns
    assert_array_equal(table.values, expected.values)


def test_several_sentinels_on_both_sides_are_detected():
    x, y = simulate_column("normal")
    x[:6] = -999, -99, -99, 9998, 9999, np.nan
    with pytest.warns(UserWarning, match=r"\(-999, -99, 9998, \.\.\.\) in 5 of"):
        assert_allclose(read_column(x, y).values[:6, 0], x[6:].mean())


def test_prediction_uses_the_training_threshold_on_that_side():
    x, y = simulate_column("normal")
    x[0] = 9999
    with pytest.warns(UserWarning, match="9999"):
        schema = read_column(x, y).columns
    with pytest.warns(UserWarning, match=r"\(999, 9999\)") as record:
        values = schema.read_raw_values({"level": [9999, 999, 200, -999]}, "X")
    assert_array_equal(values[:, 0], [np.nan, np.nan, 200, -999])
    assert record[0].filename == __file__


def test_a_placeholder_date_is_missing_but_a_pause_is_not():
    dates = pd.date_range("2020-01-01", periods=60).strftime("%Y-%m-%d").tolist()
    y = np.random.default_rng(0).normal(size=61)
    with pytest.warns(UserWarning, match=r"\(9999-12-31\)"):
        assert read_column([*dates, "9999-12-31"], y).values[:, 0].max() == 18321
    assert not read_column([*dates, "2023-01-01"], y).columns.valid_ranges


@pytest.mark.parametrize("kind", SAMPLERS)
def test_legitimate_features_are_unchanged(kind):
    for seed in range(10):
        x, _ = simulate_column(kind, seed)
        assert_array_equal(read_column(x, np.random.default_rng(seed + 10).normal(size=ROW_COUNT)).values[:, 0], x)


@pytest.mark.parametrize(("value", "response"), [(999, lambda x: x), (4000, np.log), (4000, lambda x: x > 60)])
def test_a_value_that_the_outputs_follow_is_unchanged(value, response):
    x, _ = simulate_column("normal")
    x[0] = value
    Y = np.c_[response(x), np.random.default_rng(1).normal(size=(ROW_COUNT, 3))]
    assert_array_equal(read_column(x, Y).values[:, 0], x)


def test_a_user_function_gets_the_value():
    x, y = simulate_column("normal")
    x[0] = -999
    assert_array_equal(read_column(x, y, derive_columns=False).values[:, 0], x)
