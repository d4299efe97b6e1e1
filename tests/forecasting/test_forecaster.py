import copy
import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.signal import lfilter
from sklearn.base import clone

import copula_ppl as cp
from copula_ppl.forecasting._backtest import _score_paths

TRAIN_COUNT = 400
NORMAL = cp.Linear("normal")


def simulate_series(row_count=440):
    """Return an AR(1) series with a feature and a correlated random walk, on business days."""
    rng = np.random.default_rng(0)
    dates = pd.bdate_range("2020-01-01", periods=row_count)
    noise = rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], row_count)
    X = pd.DataFrame({"price": rng.normal(size=row_count)}, dates)
    demand = lfilter([1], [1, -0.6], noise[:, 0] + 2 * X["price"])
    return pd.DataFrame({"demand": demand, "stock": noise[:, 1].cumsum()}, dates), X


Y, X = simulate_series()
Y_NEW, X_NEW = Y[TRAIN_COUNT:], X[TRAIN_COUNT:]


@pytest.fixture(scope="module")
def forecaster():
    return cp.Forecaster(NORMAL, inference="svi", warm_start=True).fit(Y[:TRAIN_COUNT], X[:TRAIN_COUNT])


def summarise_forecasts(joint):
    """Return a (row, statistic) summary of the marginals and the copula, which does not depend on the outcomes."""
    return np.c_[joint.marginal_log_prob(np.zeros(joint.shape)), joint.correlation()[:, 0, 1]]


def test_the_structure_and_the_one_step_density_are_recovered(forecaster):
    assert forecaster.findings_["differenced"] == ["stock"]
    assert forecaster.converged_
    residuals = Y - Y.shift() * [0.6, 1] - X.to_numpy() * [2, 0]
    expected = stats.multivariate_normal(cov=[[1, 0.6], [0.6, 1]]).logpdf(residuals[TRAIN_COUNT:])
    assert forecaster.predict_dist(Y_NEW, X_NEW).log_prob(Y_NEW).mean() == pytest.approx(expected.mean(), abs=0.08)


@pytest.mark.parametrize("row", [0, 17, 39])
def test_no_forecast_depends_on_its_row_or_a_later_one(forecaster, row):
    changed_outputs, changed_features = Y_NEW.copy(), X_NEW.copy()
    changed_outputs.iloc[row:] = [50.0, np.nan]
    changed_features.iloc[row + 1 :] += 3
    expected = summarise_forecasts(forecaster.predict_dist(Y_NEW, X_NEW))
    actual = summarise_forecasts(forecaster.predict_dist(changed_outputs, changed_features))
    np.testing.assert_array_equal(actual[: row + 1], expected[: row + 1])
    assert (actual[row + 1 :] != expected[row + 1 :]).all()


def test_no_training_predictor_depends_on_its_row_or_a_later_one(forecaster):
    filter_ = forecaster._fit.filter
    known_predictors = np.ones((len(Y), len(forecaster._fit.structure.known.get_names())))
    expected, actual = (
        filter_.filter_outputs(filter_.create_initial_state(), values, known_predictors)[0]
        for values in (Y.to_numpy(), np.r_[Y[:100], -Y[100:]])
    )
    for name in expected:
        np.testing.assert_array_equal(actual[name][:101], expected[name][:101])


def test_update_equals_one_pass_over_the_longer_history(forecaster):
    outputs = Y_NEW.mask(np.random.default_rng(0).random(Y_NEW.shape) < 0.2)
    expected = summarise_forecasts(forecaster.predict_dist(outputs, X_NEW))
    updated = copy.deepcopy(forecaster)
    size = len(pickle.dumps(updated))
    assert updated.update(outputs[:7], X_NEW[:7]).update(outputs[7:12], X_NEW[7:12]) is updated
    np.testing.assert_allclose(summarise_forecasts(updated.predict_dist(outputs[12:], X_NEW[12:])), expected[12:])
    assert len(pickle.dumps(updated)) == pytest.approx(size, abs=200)
    assert updated.get_future_index(1)[0] == Y_NEW.index[12]


def test_missing_values_widen_the_next_forecast_of_a_random_walk(forecaster):
    outputs = Y_NEW.copy()
    outputs.iloc[:8, 1] = np.nan
    widths = np.ptp(forecaster.predict_dist(outputs, X_NEW).quantile([0.05, 0.95]), axis=0)[:, 1]
    np.testing.assert_allclose(widths[[3, 8, 9]] / widths[0], [2, 3, 1], rtol=0.12)


def test_paths_start_at_the_one_step_distribution_and_have_the_true_variance_of_totals(forecaster):
    paths = forecaster.sample_paths(14, 4000, X_NEW[:14], random_state=0)
    joint = forecaster.predict_dist(Y_NEW, X_NEW)
    np.testing.assert_allclose(np.quantile(paths[:, 0], [0.05, 0.95], 0), joint.quantile([0.05, 0.95])[:, 0], atol=0.1)
    assert np.corrcoef(paths[:, 0].T)[0, 1] == pytest.approx(joint.correlation()[0, 0, 1], abs=0.03)
    responses = np.cumsum([0.6 ** np.arange(14), np.ones(14)], 1)
    np.testing.assert_allclose(paths.sum(1).std(0), np.linalg.norm(responses, axis=1), rtol=0.15)


def test_a_forecaster_survives_save_pickle_and_clone(forecaster, tmp_path):
    forecaster.save(tmp_path / "forecaster.nc")
    expected = forecaster.sample_paths(14, 20, X_NEW[:14], random_state=0)
    for restored in (cp.load(tmp_path / "forecaster.nc"), pickle.loads(pickle.dumps(forecaster))):
        np.testing.assert_array_equal(restored.sample_paths(14, 20, X_NEW[:14], random_state=0), expected)
    assert not hasattr(clone(forecaster), "findings_")


def test_a_sliding_window_starts_warm_and_an_earlier_one_cold(forecaster):
    refitted = copy.deepcopy(forecaster).fit(Y[20:420], X[20:420])
    assert refitted.warm_started_
    assert refitted.get_future_index(1)[0] == Y.index[420]
    assert not refitted.fit(Y[:TRAIN_COUNT], X[:TRAIN_COUNT]).warm_started_


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.sample_paths(3, 10), "X_future is required.*price"),
        (lambda model: model.sample_paths(3, 10, X_NEW), "X_future has 40 rows, but horizon is 3"),
        (lambda model: model.predict_dist(Y_NEW), "X_new is required"),
        (lambda model: model.update(Y, X), "already consumed"),
        (lambda model: model.update(Y_NEW[::-1], X_NEW[::-1]), "index of Y_new is not sorted"),
        (lambda model: clone(model).fit(Y[:10]), "'demand' of Y is too short"),
        (lambda model: clone(model).fit(Y[:50], X[1:51]), "index of X"),
        (lambda _: cp.Forecaster(lags=-1).fit(Y), "lags must be"),
        (lambda _: cp.Forecaster(seasonality="weekly").fit(Y), "seasonality must be"),
        (lambda _: cp.Forecaster(cp.Stack()).fit(Y), "marginals must be"),
        (lambda _: cp.Forecaster(cp.Linear(shared_units=True)).fit(Y), "shared_units"),
        (lambda _: cp.Forecaster(dependence=cp.LKJ()).fit(Y), "cannot use dependence"),
        (lambda model: cp.backtest(model, Y, X, start=440), "start=440"),
    ],
)
def test_bad_input_is_named(forecaster, call, message):
    with pytest.raises(ValueError, match=message):
        call(forecaster)


def test_path_scores_match_closed_forms():
    paths = np.random.default_rng(0).normal(size=(40_000, 3, 1, 1))
    targets = np.array([0.5, -2.0, 3.0])
    scores = _score_paths(paths, targets[:, None, None], 0.9, 0.01)
    expected = targets * (2 * stats.norm.cdf(targets) - 1) + 2 * stats.norm.pdf(targets) - np.pi**-0.5
    np.testing.assert_allclose([scores["crps"], scores["energy_score"]], [expected, expected], atol=0.015)
    np.testing.assert_allclose([scores["coverage"], scores["upper_exceedance"]], [[1, 0, 0], [0, 0, 1]])


@pytest.mark.slow
def test_a_backtest_scores_each_origin_from_its_past(forecaster):
    scores = cp.backtest(forecaster, Y, X, start=Y.index[TRAIN_COUNT], horizon=14, num_draws=256)
    log_densities = forecaster.predict_dist(Y_NEW, X_NEW).log_prob(Y_NEW)
    assert scores.index.equals(Y_NEW.index[:27])
    np.testing.assert_allclose(scores["log_score"], pd.Series(log_densities).rolling(14).mean().dropna())
    assert scores["crps"].mean() < scores["naive_crps"].mean()
    refitted = cp.backtest(forecaster, Y, X, start=-40, refit_every=20, window=TRAIN_COUNT)
    np.testing.assert_allclose(refitted["log_score"][:20], log_densities[:20])
    assert (refitted["log_score"][20:] != log_densities[20:]).all()


@pytest.mark.slow
def test_edges_plots_and_the_posterior(forecaster):
    edges = forecaster.edges(Y_NEW, X_NEW)
    np.testing.assert_allclose(
        edges["partial_correlation"], forecaster.predict_dist(Y_NEW, X_NEW).correlation()[:, 0, 1]
    )
    assert edges["time"].tolist() == Y_NEW.index.tolist()
    assert pytest.approx(edges["partial_correlation"].mean(), abs=0.1) == 0.6
    assert (edges["lower"] < edges["partial_correlation"]).all()
    assert len(cp.plots.edges_over_time(forecaster)[0].lines[0].get_xdata()) == TRAIN_COUNT
    assert [ax.get_title() for ax in cp.plots.fan(forecaster, 14, Y, X_NEW[:14])] == ["demand", "stock"]
    plt.close("all")
    posterior = forecaster.to_arviz()["posterior"].to_dataset().mean(["chain", "draw"])
    np.testing.assert_allclose(posterior["lag_coef"].sel(lag="lag 1"), [0.6, 0], atol=0.08)


@pytest.mark.slow
def test_deferred_coupling_reaches_joint_draws_and_changes_no_one_step_forecast(tmp_path):
    values = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 1210)
    forecaster = cp.Forecaster(cp.Linear("normal", scale="constant"), cp.StaticGraph(), lags=0).fit(values[:1200])
    assert forecaster._fit.is_coupling_deferred
    expected = forecaster.predict_dist(values[1200:]).log_prob(values[1200:])
    forecaster.save(tmp_path / "forecaster.nc")
    joint = forecaster.predict_dist(values[1200:])
    intercepts = forecaster.to_arviz().posterior["intercept"].values[0]
    for draws in (joint.mean_draws()[:, 0], intercepts):
        assert np.corrcoef(draws.T)[0, 1] == pytest.approx(0.9, abs=1.5 / len(draws) ** 0.5)
    assert joint.sample(3, shared_parameters=True).shape == joint.condition({0: 1.0}).sample(3).shape
    np.testing.assert_array_equal(forecaster.predict_dist(values[1200:]).log_prob(values[1200:]), expected)
    loaded = cp.load(tmp_path / "forecaster.nc")
    np.testing.assert_array_equal(*(model.sample_paths(2, 8, random_state=0) for model in (loaded, forecaster)))


@pytest.mark.slow
def test_volatility_follows_a_simulated_garch_process():
    noise = np.random.default_rng(0).normal(size=(1300, 2))
    variances = np.ones_like(noise)
    for row in range(1, len(noise)):
        variances[row] = 0.03 + variances[row - 1] * (0.85 + 0.24 * np.minimum(noise[row - 1], 0) ** 2)
    returns = noise * np.sqrt(variances)
    model = cp.Forecaster(NORMAL, cp.Independent(), "svi", lags=0).fit(returns[:1000])
    widths = np.ptp(model.predict_dist(returns[1000:]).quantile([0.16, 0.84]), axis=0)
    assert np.corrcoef(np.log(widths).ravel(), np.log(variances[1000:]).ravel())[0, 1] > 0.9


@pytest.mark.slow
def test_counts_and_non_negative_seasonal_series_keep_their_supports():
    rng = np.random.default_rng(0)
    dates = pd.date_range("2020-01-01", periods=300)
    season = np.cos(2 * np.pi * dates.day_of_week.to_numpy() / 7)
    outputs = pd.DataFrame(
        {
            "calls": rng.poisson(np.exp(1 + season)),
            "rain": rng.gamma(2, 2, 300) * (rng.random(300) < 0.5 + 0.4 * season),
        },
        dates,
    )
    model = cp.Forecaster(inference="svi").fit(outputs[:-7].mask(rng.random((293, 2)) < 0.05).drop(dates[50:53]))
    paths = model.sample_paths(7, 1000, random_state=0)
    assert paths.min() == 0
    assert (paths[..., 0] == np.rint(paths[..., 0])).all()
    np.testing.assert_allclose(paths[..., 0].mean(0), np.exp(1 + season[-7:]), rtol=0.3)
    np.testing.assert_allclose((paths[..., 1] > 0).mean(0), 0.5 + 0.4 * season[-7:], atol=0.17)
    with pytest.raises(ValueError, match=r"'calls' of Y_new has the value 0\.5"):
        model.update(outputs[-1:].assign(calls=0.5))
