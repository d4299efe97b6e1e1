"""String and categorical columns: what is a level, how later values match, and Arrow's dtypes."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from copula_ppl._data.observations import read_outputs
from copula_ppl._data.tables import read_table
from copula_ppl.prediction._arguments import read_task_values


def read_schema(column):
    return read_table({"item": column}, "X", allow_missing=True, allow_dates=True).columns


def encode_values(training, later):
    return read_schema(training).read({"item": later}, "X", allow_missing=True).values[:, 0]


@pytest.mark.parametrize(
    "template",
    [
        *("{} lb", "{}kg", "{}.5m", "-{} °C", "{} km/h", "{} m2", "{} widgets", "{}k", "5 ft {} in", "1 days 02:{}:00"),
        *("USD {}", "{} EUR", "CHF{}.50", "¥{}", "R$ {},00", "₹{}", "({}.00)", "${}K", "09:{}"),
    ],
)
def test_amounts_raise_an_error(template):
    with pytest.raises(ValueError, match="'item' of X holds numbers stored as strings"):
        read_schema([template.format(value) for value in range(10, 40)] * 2 + ["unknown"])


@pytest.mark.parametrize(
    "labels",
    [
        *([template.format(value) for value in range(30)] for template in ("s{}", "store {}", "SKU {}", "{}B", "{}_x")),
        [f"AUD{value:03}" for value in range(30)],
        [f"{row}{seat}" for row in range(9) for seat in "ABCDEFK"],
        [f"{value}th" for value in range(4, 20)] + ["1st", "2nd", "3rd floor"],
        [f"{value}-{value + 4}" for value in range(0, 90, 5)] + ["90+"],
        [f"{value} to {value + 4} years" for value in range(0, 90, 5)],
        [f"{value} {name} Street" for value, name in enumerate("ABCDEFGHIJ")],
        ["3 months", "6 months", "1 year"],
        [(0, 5), (5, 10)],
        ["<$10", "$10-$20", "$20+"],
    ],
)
def test_identifiers_and_bins_stay_levels(labels):
    assert read_schema(labels * 3).levels == (tuple(sorted(labels)),)


@pytest.mark.parametrize(
    ("training", "later", "expected"),
    [
        (pd.Categorical(["7", "8", "9"]), [9.0, np.nan, 7.0], [2, np.nan, 0]),
        (pd.Categorical([7, 8, 9]), ["9.0", " 8"], [2, 1]),
        (pd.Categorical([7.0, 8.5]), ["8.50", "7"], [1, 0]),
        (pd.Categorical(["0042", "0107"]), [107, 42], [1, 0]),
        (["Café", "Tea"], ["TEA", "cafe\N{COMBINING ACUTE ACCENT} "], [1, 0]),
        (["Café", "Cafe\N{COMBINING ACUTE ACCENT}", "Tea"], ["Café", "Tea"], [0, 1]),
        (["FALSE", "TRUE"], [True, False], [1, 0]),
        (pd.Categorical(["mM", "MM"]), ["mM", "MM"], [1, 0]),
        ([1, "1", "a", "b", "c"], [1, "1", "c"], [0, 0, 3]),
    ],
)
def test_other_spellings_match_their_level(training, later, expected):
    assert_array_equal(encode_values(training, later), expected)


@pytest.mark.parametrize(("levels", "later"), [(["mM", "MM"], "mm"), (["1.1", "1.2"], "1.10"), (["07", "007"], 7)])
def test_a_value_without_one_matching_level_is_unseen(levels, later):
    assert encode_values(pd.Categorical(levels), later)[0] >= len(levels)


def test_an_unseen_number_has_one_code():
    assert len(set(encode_values(["a", "b"], pd.Series([12, 12.0, "12"], dtype=object)))) == 1
    assert encode_values(["a", "b"], 12.0) == encode_values(["a", "b"], "12")


def test_training_strings_that_differ_in_case_raise_an_error():
    with pytest.raises(ValueError, match="'item' of X has the strings 'Oslo' and 'oslo'"):
        read_schema(["oslo ", "Bergen", "Oslo"])
    with pytest.raises(ValueError, match="'ok' of Y has the strings 'NO' and 'no'"):
        read_outputs({"ok": ["no", "NO", "yes"]})


def test_an_output_takes_its_levels_in_other_spellings_and_its_codes():
    tasks = read_outputs({"ok": ["No", "Yes"], "grade": pd.Categorical(["10", "20"], ordered=True)}).columns
    for data in ({"ok": "yes", "grade": 20.0}, {"ok": 1, "grade": 1}):
        assert_array_equal(read_task_values(data, tasks, "Y"), [[1, 1]])


ARROW_RATINGS = pa.DictionaryArray.from_arrays([1, 0, None, 2], ["low", "mid", "high"], ordered=True)
RATINGS = pd.Categorical(["mid", "low", None, "high"], ["low", "mid", "high"], ordered=True)


@pytest.mark.parametrize(
    "Y",
    [
        ARROW_RATINGS,
        pa.chunked_array([ARROW_RATINGS[:2], ARROW_RATINGS[2:]]),
        pa.table({"rating": ARROW_RATINGS}),
        pa.record_batch({"rating": ARROW_RATINGS}),
        pa.table({"rating": ARROW_RATINGS}).to_pandas(types_mapper=pd.ArrowDtype),
        {"rating": pd.arrays.ArrowExtensionArray(ARROW_RATINGS)},
        {"rating": RATINGS.rename_categories(RATINGS.categories.astype(pd.ArrowDtype(pa.string())))},
        {"rating": pl.Series(["mid", "low", None, "high"], dtype=pl.Enum(["low", "mid", "high"]))},
        pd.Series(RATINGS),
        RATINGS,
    ],
)
def test_ordered_categories_keep_their_order(Y):
    outputs = read_outputs(Y)
    assert outputs.is_ordered == (True,)
    assert outputs.columns.levels == (("low", "mid", "high"),)
    assert_array_equal(outputs.values[:, 0], [1, 0, np.nan, 2])


def test_arrow_backed_columns_read_as_native_ones():
    columns = {"n": [1, None, 3], "ok": [True, None, False], "s": ["a", None, "b"], "empty": [None] * 3}
    columns["price"] = [Decimal("1.5"), None, Decimal("2")]
    expected = read_table(columns, "X", allow_missing=True)
    arrow_backed = pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype)
    for data in (pa.table(columns), arrow_backed, pl.DataFrame(columns)):
        table = read_table(data, "X", allow_missing=True)
        assert table.columns == expected.columns
        assert_array_equal(table.values, expected.values)
    assert all(isinstance(dtype, pd.ArrowDtype) for dtype in arrow_backed.dtypes)
    assert read_outputs(arrow_backed["n"].astype("category")).declared_levels == ((1, 3),)


@pytest.mark.parametrize(
    "column",
    [
        [b"a", b"b"],
        [dt.time(1), dt.time(2)],
        [1j, 2j],
        pd.interval_range(0, 2),
        pa.array([[1], [2, 3]]),
        pa.array([{"a": 1}, {"a": 2}]),
        pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])]),
        pl.Series([[1, 2], [3, 4]], dtype=pl.Array(pl.Int64, 2)),
        pl.Series([{"a": 1}, {"a": 2}]),
    ],
)
def test_an_unreadable_dtype_names_its_column(column):
    with pytest.raises(ValueError, match="'item' of X"):
        read_schema(column)
    with pytest.raises(ValueError, match="'item' of X"):
        encode_values([1.0, 2.0], column)
