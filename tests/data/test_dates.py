"""Date and duration columns."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.dates import date2num
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import copula_ppl as cp
from copula_ppl._data.features import read_features
from copula_ppl._data.observations import read_outputs
from copula_ppl._data.tables import TableSchema
from copula_ppl.prediction._arguments import read_task_values

DATES = pd.Series(pd.to_datetime(["2021-03-01", "2021-12-25", None, "2022-07-04"]))
DAYS = np.array([18687, 18986, np.nan, 19177])
FORMATS = ["%Y-%m-%d", " %Y-%m-%dT%H:%M:%S ", "%Y-%m-%d %H:%MZ", "%G-W%V-%u", "%Y/%m/%d", "%d %b %Y", "%A, %B %d, %Y"]
REPRESENTATIONS = {
    **{f"datetime64[{unit}]": DATES.to_numpy().astype(f"datetime64[{unit}]") for unit in ("D", "h", "s", "ns")},
    **{date_format: DATES.dt.strftime(date_format) for date_format in FORMATS},
    "date objects": DATES.dt.date,
    "mixed objects": [dt.date(2021, 3, 1), "2021-12-25", "", np.datetime64("2022-07-04")],
    "periods": DATES.dt.to_period("D"),
    "Arrow-backed": DATES.astype("date32[pyarrow]"),
    "Arrow": pa.array(DATES).cast(pa.date64()),
    "polars": pl.Series(DATES).cast(pl.Date),
}


def read_schema(column, **options):
    return read_features({"when": column}, len(column), "Y", **options).columns


def read_days(schema, column):
    return schema.read_raw_values({"when": column}, "X")[:, 0]


def list_terms(dates):
    return [term for _, term in read_schema(dates).calendar_terms]


@pytest.mark.parametrize("column", REPRESENTATIONS.values(), ids=REPRESENTATIONS)
def test_every_representation_gives_the_same_days(column):
    schema = read_schema(column)
    assert schema.date_indices == schema.raw_schema.date_indices == (0,)
    assert_array_equal(read_days(schema, column), DAYS)
    assert_array_equal(read_days(schema, DATES), DAYS)
    assert_array_equal(read_days(read_schema(DATES), column), DAYS)


@pytest.mark.parametrize(
    "value", ["2021-03-01", "2021-03", "Mar 2021", dt.date(2021, 3, 1), np.datetime64("2021-03"), pd.Period("2021-03")]
)
def test_a_dict_of_scalars_is_one_row(value):
    assert_array_equal(read_days(read_schema(DATES), value), DAYS[:1])


@pytest.mark.filterwarnings("error")
def test_a_quarter_is_read_as_its_first_day():
    quarters = pd.period_range("2021-01", periods=3, freq="Q")
    assert_array_equal(read_days(read_schema(quarters.astype(str)), quarters), [18628, 18718, 18809])
    assert_array_equal(read_days(read_schema(quarters), "2021-Q2"), [18718])


def test_times_are_read_on_the_clock_of_the_training_zone():
    local = pd.Series(pd.date_range("2022-03-11 06:00", periods=5, freq="D", tz="America/Denver"))
    expected = 19062.25 + np.arange(5)
    for training in (local, pl.Series(local), pa.array(local), local.astype(object)):
        schema = read_schema(training)
        for later in (local.dt.tz_convert("Asia/Tokyo"), local.dt.tz_convert("UTC").astype(str), local.astype(str)):
            assert_array_equal(read_days(schema, later), expected)
    assert_array_equal(read_days(read_schema(local.astype(str)), local), expected)


def test_local_midnights_keep_their_dates_in_summer_time():
    schema = read_schema(["2021-01-04 00:00+01:00", "2021-01-05 00:00+01:00"])
    assert_array_equal(read_days(schema, "2022-07-04 00:00+02:00"), DAYS[3:])


@pytest.mark.parametrize(("date_format", "later"), [("%d.%m.%Y", "01.03.2021"), ("%m/%d/%Y %H:%M", "3/1/2021")])
def test_training_determines_the_order_of_day_and_month(date_format, later):
    assert_array_equal(read_days(read_schema(DATES.dt.strftime(date_format)), later), DAYS[:1])
    with pytest.raises(ValueError, match="'when' of X holds dates in an ambiguous format"):
        read_days(read_schema(DATES), later)


@pytest.mark.parametrize(
    ("strings", "message"),
    [
        (["01/02/2021", "03/04/2021"], "ambiguous format, such as '01/02/2021'"),
        (["25/02/2021", "02/25/2021"], "ambiguous format"),
        (["25/02/21", "26/02/21"], "ambiguous format"),
        (["Jan-21", "Feb-21"], "ambiguous format"),
        (["2021-02-27", "2021-02-28", "2021-02-30"], "'2021-02-30' is not a valid date"),
        (["2021-02-27", "2021-02-28", "pending"], "'pending' is not a valid date"),
    ],
)
def test_unreadable_dates_raise_an_error(strings, message):
    with pytest.raises(ValueError, match=f"'when' of X holds dates.*{message}"):
        read_schema(strings)


def test_numbers_are_not_dates_and_dates_are_not_outputs():
    with pytest.raises(ValueError, match="'when' of X holds dates, but 20210301 is not"):
        read_days(read_schema(DATES), 20210301)
    with pytest.raises(ValueError, match="'when' of Y holds dates"):
        read_outputs({"when": DATES})


@pytest.mark.parametrize(
    "labels", [["2009-10", "2010-11"], ["1001-01", "1002-02"], ["1-2-10", "1-3-11"], ["May", "June"]]
)
def test_labels_that_resemble_dates_stay_levels(labels):
    assert read_schema(labels).levels == (tuple(sorted(labels)),)


def test_dates_that_are_levels_stay_levels():
    declared = read_schema(DATES.astype("category"))
    assert not declared.date_indices
    assert_array_equal(read_days(declared, ["2022-07-04", "2021-03-01"]), [2, 0])
    stored = TableSchema(("when",), (("2021-03-01", "2021-12-25"),), True)
    assert_array_equal(stored.read({"when": "2021-12-25"}, "X").values, [[1]])


def test_durations_are_days():
    durations = pd.to_timedelta(["36h", None, "6h"])
    schema = read_schema(durations)
    for later in (durations, pl.Series(durations), durations.astype(str), [1.5, None, 0.25]):
        assert_array_equal(read_days(schema, later), [1.5, np.nan, 0.25])
    tasks = read_outputs({"wait": durations}).columns
    assert_array_equal(read_task_values({"wait": dt.timedelta(hours=12)}, tasks, "upper"), [[0.5]])
    with pytest.raises(ValueError, match="'when' of X must hold numbers"):
        read_days(read_schema([1.0, 2.0]), durations)


@pytest.mark.parametrize(
    ("frequency", "row_count", "expected_cycles"),
    [
        ("min", 600, set()),
        ("h", 100, {"daily"}),
        ("D", 5, set()),
        ("D", 100, {"weekend", "weekly"}),
        ("B", 400, {"weekly", "yearly"}),
        ("W", 120, {"yearly"}),
        ("MS", 12, {"yearly"}),
        ("QE", 40, {"yearly"}),
        ("YS", 60, set()),
    ],
)
def test_cycles_follow_the_span_and_the_resolution(frequency, row_count, expected_cycles):
    terms = list_terms(pd.date_range("2019-01-01", periods=row_count, freq=frequency))
    assert {term.split()[0] for term in terms} == expected_cycles
    assert len(terms) <= 8


def test_calendar_terms_have_full_rank_and_span_every_weekday():
    dates = pd.date_range("2019-01-01", periods=800)
    design = np.c_[np.ones(800), read_features(dates, 800, "Y").values]
    assert np.linalg.matrix_rank(design) == design.shape[1]
    weekdays = np.eye(7)[dates.day_of_week]
    assert_allclose(design @ np.linalg.lstsq(design, weekdays)[0], weekdays, atol=1e-6)


def test_a_user_function_gets_only_the_trend():
    assert read_schema(pd.date_range("2019-01-01", periods=50), derive_columns=False).names == ("when",)


def test_a_missing_date_has_an_uncertain_weekday():
    schema = read_schema(pd.date_range("2019-01-01", periods=140))
    weekend_index = schema.names.index("when (weekend)")
    assert schema.read({"when": pd.NaT}, "X").values[0, weekend_index] == pytest.approx(2 / 7)
    weekend_draws = schema.sample_imputations(np.array([[np.nan]]), 200)[0, :, weekend_index]
    assert set(weekend_draws) == {0, 1}


def test_a_model_with_dates_predicts_plots_saves_and_warm_starts(tmp_path):
    rng = np.random.default_rng(0)
    dates = pd.date_range("2022-02-01", periods=150, tz="Europe/Oslo")
    X = pd.DataFrame({"day": dates, "load": np.where(np.arange(150) == 9, 9999, rng.normal(size=150))})
    mean = 0.02 * np.arange(150) + 3 * (dates.day_of_week >= 5)
    Y = mean[:, None] + 0.2 * rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 150)
    marginals = cp.Linear("normal", cp.priors.Independent(1.0), scale="constant")
    graph = cp.SpaGraphR(feature_weights={"day": 1}, shrinkage=0, num_layers=1, tails="gaussian")
    with pytest.warns(UserWarning, match="9999"):
        cp.MultiTaskCopula(marginals, graph, "map", warm_start=True).fit(X[:120], Y[:120]).save(tmp_path / "model.nc")
    model = cp.load(tmp_path / "model.nc")
    future = X[130:].assign(day=dates[130:].strftime("%Y-%m-%d"))
    assert_allclose(model.predict(future)[:, 0], mean[130:], atol=0.25)
    with pytest.warns(UserWarning, match="9999") as record:
        assert model.fit(X[:128], Y[:128]).warm_started_
    assert len(record) == 1
    assert "2 features" in model.summary().text

    (ax,) = cp.plots.edges_along(model, "day", at={"load": 0}, axes=Figure().subplots())
    days, strengths = ax.lines[0].get_data()
    assert_allclose(strengths, model.edges({"day": days, "load": 0})["partial_correlation"])
    map_ax, _ = cp.plots.anchors(model, 1, axes=Figure().subplots(2))
    assert date2num(dates[0]) < np.mean(map_ax.get_xlim()) < date2num(dates[-1])
    assert cp.plots.graph(model, {"day": "2022-03-05"}, ax=Figure().subplots()).patches
