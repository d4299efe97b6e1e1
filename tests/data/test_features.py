"""Complete fits on frames with missing values, levels and unusual names."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import copula_ppl as cp

TASKS = ["cost/visit", "größe"]


def simulate_tables(row_count, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.standard_normal((row_count, 2)), columns=["often missing", "dose"])
    X["smoker"] = pd.array(rng.random(row_count) < 0.4, "boolean")
    X["site"] = rng.choice(list("abcdef"), row_count)
    mean = X["often missing"] + 2 * X.dose + X.smoker.astype(float) + X.site.map(ord) - 100
    Y = pd.DataFrame(mean.to_numpy()[:, None] + 0.5 * rng.standard_normal((row_count, 2)), columns=TASKS)
    X.loc[rng.random(row_count) < 0.2, "often missing"] = np.nan
    return X, Y


def fit_model(X, Y):
    return cp.MultiTaskCopula(cp.Linear("normal"), cp.StaticGraph(tails="gaussian")).fit(X, Y)


@pytest.fixture(scope="module")
def model():
    return fit_model(*simulate_tables(400, 0))


def compute_mean_std(model, X):
    return np.diff(model.predict_dist(X).quantile([0.1587, 0.8413]), axis=0).mean() / 2


@pytest.mark.slow
def test_a_missing_value_in_a_feature_widens_the_interval_by_that_feature(model):
    X = simulate_tables(30, 1)[0].fillna(0.0)
    assert compute_mean_std(model, X) == pytest.approx(0.5, rel=0.15)
    assert compute_mean_std(model, X.assign(**{"often missing": np.nan})) == pytest.approx(np.hypot(0.5, 1), rel=0.2)
    assert compute_mean_std(model, X.assign(dose=None)) == pytest.approx(np.hypot(0.5, 2), rel=0.15)


def test_an_unseen_level_gets_the_population(model):
    X = simulate_tables(30, 1)[0].fillna(0.0)
    average = np.mean([model.predict(X.assign(site=site)) for site in "abcdef"], 0)
    assert_allclose(model.predict(X.assign(site="new")), average, atol=0.6)
    assert compute_mean_std(model, X.assign(site="new")) > 1.2


def test_a_row_is_predicted_alone_and_by_name(model):
    X, Y = simulate_tables(30, 1)
    X.loc[3:, "dose"] = np.nan
    X.loc[7, "site"] = "new"
    expected = model.predict_dist(X).log_prob(Y)
    assert_allclose(model.predict_dist(X[:3]).log_prob(Y[:3]), expected[:3], atol=1e-9)
    assert_allclose(model.predict_dist(X[::-1].iloc[:, ::-1]).log_prob(Y[::-1][TASKS[::-1]]), expected[::-1], atol=1e-9)
    polars = pl.DataFrame({name: X[name].tolist() for name in X})
    assert_allclose(model.predict_dist(polars).log_prob(pl.DataFrame(Y.to_dict("list"))), expected, atol=1e-9)


def test_a_failed_fit_leaves_the_previous_one_intact(model, monkeypatch):
    X, Y = simulate_tables(400, 2)
    before = model.predict(X)
    with pytest.raises(ValueError, match="'größe' of Y is constant"):
        model.fit(X, Y.assign(größe=3.5))

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(cp.StaticGraph, "fit", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y)
    assert_allclose(model.predict(X), before)


@pytest.mark.slow
def test_the_default_ignores_units_and_constant_features():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((260, 2))
    Y = np.sin(2 * X) + 0.2 * rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 260)
    scaled_X = np.c_[X * [1e-6, 1e5] + [0, 3e5], np.full(260, 7.0)]
    scales = np.array([1e-8, 1e6])
    unscaled, scaled = (
        cp.MultiTaskCopula().fit(x[:200], y[:200]).predict_dist(x[200:]).log_prob(y[200:])
        for x, y in ((X, Y), (scaled_X, Y * scales))
    )
    assert_allclose(scaled, unscaled - np.log(scales).sum(), atol=1e-4)
