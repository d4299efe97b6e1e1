"""Predictions beyond the features' training range."""

import numpy as np
import pandas as pd
import pytest

import copula_ppl as cp


def simulate_table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"load": rng.uniform(1, 3, 400), "phase": rng.uniform(-2, 2, 400), "id": rng.permutation(400)})
    Y = pd.DataFrame(
        {
            "trend": 3 * X["load"] + np.cos(3 * X["phase"]) + 0.3 * rng.normal(size=400),
            "parabola": 2 * X["load"] ** 2 + 0.3 * rng.normal(size=400),
            "noise": X["load"] * rng.normal(size=400),
        }
    )
    return X, Y


def compute_intervals(model, **features):
    rows = pd.DataFrame({"load": 2.0, "phase": 0.0, "id": 200} | features)
    return model.predict_dist(rows).quantile([0.05, 0.5, 0.95])


@pytest.fixture(scope="module")
def stack():
    return cp.MultiTaskCopula(cp.Stack("normal"), cp.Independent()).fit(*simulate_table())


def test_stack_continues_a_linear_trend_with_a_narrow_interval(stack):
    loads = np.array([-3.0, 4, 8])
    lower, median, upper = compute_intervals(stack, load=loads)[..., 0]
    np.testing.assert_allclose(median, 3 * loads + 1, atol=1)
    assert ((lower < 3 * loads + 1) & (3 * loads + 1 < upper)).all()
    assert (upper - lower).max() < 6


def test_stack_interval_widens_as_fast_as_the_error_of_a_curved_trend(stack):
    loads = np.array([-2.0, 0, 4, 6, 12])
    lower, _, upper = compute_intervals(stack, load=loads)[..., 1]
    assert ((lower < 2 * loads**2) & (2 * loads**2 < upper)).all()


def test_irrelevant_feature_beyond_its_range_changes_little(stack):
    lower, median, upper = compute_intervals(stack, id=[200, 800])
    widths = upper - lower
    assert (np.abs(median[1] - median[0]) < 0.2 * widths[0]).all()
    assert (widths[1] < 1.6 * widths[0]).all()


def test_rising_scale_continues_linearly(stack):
    X, Y = simulate_table()
    linear = cp.MultiTaskCopula(cp.Linear("normal"), cp.Independent()).fit(X, Y[["noise"]])
    for model in (stack, linear):
        lower, _, upper = compute_intervals(model, load=[6.0, 12])[..., -1]
        np.testing.assert_allclose((upper - lower) / 3.29, [6, 12], rtol=0.4)


def test_default_interval_of_a_random_walk_widens_with_the_horizon():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=700)})
    y = np.cumsum(rng.normal(size=400))
    model = cp.MultiTaskCopula(dependence=cp.Independent()).fit(X[:400], y)
    horizons = np.array([50, 300])
    lower, median, upper = model.predict_dist(X.iloc[399 + horizons]).quantile([0.16, 0.5, 0.84])[..., 0]
    ratios = (upper - lower) / 2 / np.sqrt(horizons)
    assert ((ratios > 0.7) & (ratios < 2.5)).all()
    assert (np.abs(median - y[-1]) < 2 * np.sqrt(horizons)).all()
