"""The readers of frames, dicts and arrays."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from copula_ppl._data.features import MISSING_LEVEL, read_features
from copula_ppl._data.observations import read_outputs
from copula_ppl._data.tables import is_vector


def read_training_features(X):
    return read_features(X, len(X), "Y")


def simulate_correlated(row_count=3000, seed=0):
    covariance = np.array([[1, 0.8, 0.3], [0.8, 1, 0.5], [0.3, 0.5, 1]])
    return np.random.default_rng(seed).multivariate_normal(np.zeros(3), covariance, row_count), covariance


def test_polars_and_pandas_give_the_same_table():
    columns = {"a/b": [1.5, None, 3.0, 4.0], "größe": [1, 2, None, 7], "ok": [True, None, False, True]}
    columns |= {"site": ["x", "y", None, "x"], "zip": ["10", "20", "10", "30"]}
    pandas = pd.DataFrame(columns).astype({"a/b": "Float64", "größe": "Int64", "ok": "boolean", "zip": "category"})
    polars = pl.DataFrame(columns, schema_overrides={"zip": pl.Categorical})
    first = read_training_features(pandas)
    second = read_training_features(polars)
    assert first.columns == second.columns
    assert first.columns.levels[3] == ("x", "y", MISSING_LEVEL)
    assert_array_equal(first.values, second.values)
    assert_array_equal(first.columns.read(polars.select(polars.columns[::-1]), "X").values, first.values)


def test_a_polars_enum_keeps_its_order():
    Y = read_outputs(pl.DataFrame({"r": pl.Series(["mid", "low", "high"], dtype=pl.Enum(["low", "mid", "high"]))}))
    assert Y.is_ordered == (True,)
    assert_array_equal(Y.values[:, 0], [1, 0, 2])


def test_whitespace_is_stripped_and_blank_strings_are_missing():
    clean, padded = (
        read_training_features(pd.DataFrame({0: strings}))
        for strings in (["a", "b", None, "a"], ["a ", " b", " ", "a"])
    )
    assert clean.columns == padded.columns
    assert_array_equal(clean.values, padded.values)
    labels = read_training_features(pd.DataFrame({"id": pd.Categorical([7, 8, 9])})).columns
    assert_array_equal(labels.read(pd.DataFrame({"id": ["9", "7"]}), "X").values, [[2], [0]])


@pytest.mark.parametrize(
    "strings", [["1,5", "2,5", "3"], ["1.5", "n/a", "3"], ["1 200", "5%", "$3"], ["<1"] * 9 + ["1.2", "2", "3.4"]]
)
def test_numbers_stored_as_strings_raise_an_error(strings):
    with pytest.raises(ValueError, match="'dose' of X holds numbers stored as strings"):
        read_training_features(pd.DataFrame({"dose": strings}))
    with pytest.raises(ValueError, match="'dose' of Y holds numbers stored as strings"):
        read_outputs(pl.DataFrame({"dose": strings}))


def test_rows_may_be_dicts():
    X = pd.DataFrame({"dose": [1.0, 2.0, 4.0], "site": ["a", "b", "a"]})
    table = read_features(X, 3, "Y")
    assert_array_equal(table.columns.read(X.to_dict("records"), "X").values, table.values)
    assert_array_equal(table.columns.read({"site": "b", "dose": 2}, "X").values, table.values[1:2])
    assert not is_vector(X.to_dict("records"))
    for data, message in [
        (X.iloc[1], r"for one row, pass \.iloc\[\[0\]\]"),
        ({"dose": [1, 2], "site": ["a"]}, "x must be a dict of columns of one length"),
        (np.ones(2), r"x has 1 column, but the model was fitted with 2: \['dose', 'site'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            table.columns.read(data, "x")


def test_duplicate_and_absent_columns_are_named():
    with pytest.raises(ValueError, match="more than one column named 'a'"):
        read_training_features(pd.DataFrame([[1, 2]], columns=["a", "a"]))
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        read_training_features(pd.DataFrame({"a": [1, 2], "b": [1, 3]})).columns.read(pd.DataFrame({"a": [1]}), "X")


@pytest.mark.parametrize("copy", [lambda y: y, lambda y: 32 + 1.8 * y, lambda y: -y.astype(np.float32)])
def test_an_output_that_copies_another_raises_an_error(copy):
    Y = pd.DataFrame(simulate_correlated(40)[0], columns=["a", "b", "c"])
    Y["again"] = copy(Y.b).where(np.arange(40) > 3)
    with pytest.raises(ValueError, match="'again' of Y copies column 'b'"):
        read_outputs(Y)


def test_coincidental_agreement_is_not_a_copy():
    Y = np.c_[simulate_correlated(60)[0][:, :2], np.zeros((60, 2))]
    Y[0] = 1e12, 1e12, 1, 1
    assert_array_equal(read_outputs(Y).values, Y)


def test_a_missing_value_gets_the_conditional_normal():
    X, covariance = simulate_correlated()
    X[:300, 2] = np.nan
    columns = read_training_features(X).columns
    row = np.array([[np.nan, 1.0, -1.0]])
    slope = np.linalg.solve(covariance[1:, 1:], covariance[1:, 0])
    assert columns.names[3:] == (f"x2 {MISSING_LEVEL}",)
    assert_allclose(columns.encode_raw_values(row).values, [[slope @ [1, -1], 1, -1, 0]], atol=0.06)
    draws = columns.sample_imputations(row, 400)[0]
    assert_allclose(draws.std(0), [np.sqrt(1 - slope @ covariance[1:, 0]), 0, 0, 0], atol=0.05)


@given(st.floats(-8, 8), st.floats(-100, 100), st.integers(0, 2))
def test_imputation_ignores_units_constants_and_other_rows(exponent, shift, column):
    X = simulate_correlated(200)[0]
    X[np.random.default_rng(1).random(X.shape) < 0.2] = np.nan
    scale = np.where(np.arange(3) == column, 10**exponent, 1)
    table = read_training_features(X)
    other = read_training_features(np.c_[(X + shift) * scale, np.full(200, 4.0)])
    assert_allclose(other.values[:, :3] / scale - shift, table.values[:, :3], atol=1e-8)
    assert_allclose(table.columns.read(X[:7], "X").values, table.values[:7], atol=1e-12)
