"""`sample(shared_parameters=True)` raises on a time series with correlated residuals, and not on a sorted table."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.stats import zscore

import copula_ppl as cp
from copula_ppl._diagnostics.row_order import compute_autoregression_log_evidence, compute_group_log_evidence
from copula_ppl._diagnostics.serial_correlation import describe_serial_correlation
from copula_ppl._estimator import _read_dataset
from copula_ppl.marginals import Scores

ROW_COUNT = 400


def simulate_table(coefficient):
    rng = np.random.default_rng(0)
    noise = lfilter([np.sqrt(1 - coefficient**2)], [1, -coefficient], rng.normal(size=ROW_COUNT))
    x = rng.normal(size=ROW_COUNT)
    return pd.DataFrame({"x": x, "site": rng.choice(list("abc"), ROW_COUNT), "y": noise + x, "score": noise})


def describe_table(table, index=None):
    dataset, _ = _read_dataset(table.drop(columns=["y", "score"]), table[["y"]], cp.Linear(), sample_weight=None)
    scores = table[["score"]].to_numpy()
    return describe_serial_correlation(dataset, Scores(scores, scores), index)


@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"step": np.arange(ROW_COUNT)},
        {"date": pd.date_range("2020", periods=ROW_COUNT)},
        {"year": np.arange(ROW_COUNT) // 100, "day": np.arange(ROW_COUNT) % 100},
    ],
)
def test_time_ordered_rows_are_reported_only_if_their_residuals_are_correlated(columns):
    assert "cp.Forecaster" in describe_table(simulate_table(0.5).assign(**columns))
    assert describe_table(simulate_table(0.0).assign(**columns)) is None


@pytest.mark.parametrize("keys", [["y"], ["x"], ["site"], ["site", "y"], ["site", "x"]])
def test_a_sorted_table_is_no_time_series(keys):
    table = simulate_table(0.0)
    table["score"] += table["x"] ** 2 + (table["site"] == "a")
    assert describe_table(table.sort_values(keys).assign(identifier=np.arange(ROW_COUNT))) is None


@pytest.mark.parametrize("effect", [np.positive, np.exp, np.square, lambda key: 30 * key])
def test_a_table_sorted_by_an_unobserved_column_is_no_time_series(effect):
    table = simulate_table(0.0)
    key = np.sort(np.random.default_rng(1).normal(size=ROW_COUNT))
    table["score"] += effect(key)
    assert describe_table(table) is None
    assert describe_table(table, pd.date_range("2003", periods=5)) is not None


@pytest.mark.parametrize("group_count", [4, 20, 40])
@pytest.mark.parametrize("keys", [["group"], ["group", "y"]])
def test_a_table_sorted_by_an_unobserved_group_is_no_time_series(group_count, keys):
    rng = np.random.default_rng(1)
    table = simulate_table(0.0).assign(group=rng.integers(group_count, size=ROW_COUNT))
    table[["y", "score"]] += 1.5 * rng.normal(size=(group_count, 1))[table["group"]]
    assert describe_table(table.sort_values(keys).drop(columns="group")) is None


@pytest.mark.parametrize("coefficient", [0.3, 0.7, 0.99])
@pytest.mark.parametrize("slope", [0, 3])
def test_an_undated_time_series_is_reported_with_or_without_a_trend(coefficient, slope):
    table = simulate_table(coefficient)
    table["score"] += np.linspace(0, slope, ROW_COUNT)
    assert describe_table(table) is not None


def describe_scores(scores):
    table = simulate_table(0.0)[: len(scores)]
    return describe_table(table.assign(score=scores))


def test_most_short_undated_series_with_a_trend_are_reported():
    noise = lfilter([0.8], [1, -0.6], np.random.default_rng(0).normal(size=(20, 50)))
    assert sum(describe_scores(scores + np.linspace(0, 2, 50)) is not None for scores in noise) >= 15


@pytest.mark.parametrize("group_size", [3, 4, 6, 10])
def test_small_unobserved_groups_of_one_size_are_no_time_series(group_size):
    rng = np.random.default_rng(0)
    for _ in range(3):
        assert describe_scores(rng.normal(size=240) + rng.normal(size=240)[np.arange(240) // group_size]) is None


def test_group_evidence_of_even_runs_exceeds_that_of_an_autoregression_only_for_groups():
    rng = np.random.default_rng(0)
    grouped = rng.normal(size=300) + 1.5 * rng.normal(size=30)[np.sort(rng.integers(30, size=300))]
    series = rng.normal(size=300) + lfilter([0.7], [1, -0.9], rng.normal(size=300))
    for values, is_grouped in ((grouped, True), (series, False)):
        z = zscore(values)
        assert (compute_group_log_evidence(z) > compute_autoregression_log_evidence(z)) == is_grouped


def test_a_dated_index_overrides_a_monotone_feature():
    table = simulate_table(0.5).assign(year=np.linspace(2000, 2003, ROW_COUNT))
    assert describe_table(table, pd.date_range("2003", periods=5)) is not None


def test_shared_parameters_raises_for_totals_of_a_time_series():
    table = simulate_table(0.6)
    model = cp.MultiTaskCopula(cp.Linear("normal", scale="constant"), cp.Independent(), "svi")
    model.fit(table[["x"]], table[["y"]])
    with pytest.raises(ValueError, match=r"'y' are serially correlated.*cp\.Forecaster"):
        model.predict_dist(table[["x"]][:14]).sample(10, shared_parameters=True)
