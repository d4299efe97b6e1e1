"""`cp.ExternalForecasts` against the distributions that generated the outputs."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.base import clone

import copula_ppl as cp

LEVELS = [0.1, 0.25, 0.5, 0.75, 0.9]
CORRELATION = np.array([[1, 0.6], [0.6, 1]])
COLUMNS = {task: [f"{task}_{level}" for level in LEVELS] for task in "ab"}


def simulate_quantiles(row_count, seed):
    """Return normal quantiles of half the true width, the outputs, and their true joint log density."""
    rng = np.random.default_rng(seed)
    means = rng.normal(size=(row_count, 2)) * [3, 1] + [10, 0]
    scales = np.exp(0.5 * rng.normal(size=(row_count, 2))) * [1, 0.2]
    errors = rng.multivariate_normal(np.zeros(2), CORRELATION, row_count)
    quantiles = means[..., None] + 0.5 * scales[..., None] * stats.norm.ppf(LEVELS)
    X = pd.DataFrame(quantiles.reshape(row_count, -1), columns=COLUMNS["a"] + COLUMNS["b"])
    log_density = stats.multivariate_normal(cov=CORRELATION).logpdf(errors) - np.log(scales).sum(1)
    return X, pd.DataFrame(means + scales * errors, columns=["a", "b"]), log_density


@pytest.fixture(scope="module")
def model():
    X, Y, _ = simulate_quantiles(2000, 0)
    return cp.MultiTaskCopula(cp.ExternalForecasts(COLUMNS, LEVELS)).fit(X, Y)


def test_narrow_quantiles_are_recalibrated(model):
    X, Y, log_density = simulate_quantiles(2000, 1)
    assert np.mean(log_density - model.predict_dist(X).log_prob(Y)) < 0.03


def test_crossing_quantiles_are_sorted(model):
    X, Y, _ = simulate_quantiles(2000, 1)
    crossed = X.rename(columns={"a_0.1": "a_0.75", "a_0.75": "a_0.1"})
    np.testing.assert_allclose(model.predict_dist(crossed).log_prob(Y), model.predict_dist(X).log_prob(Y))


def test_reports_do_not_call_forecasts_out_of_sample(model):
    assert "out of sample" not in str(model.summary())
    with pytest.raises(ValueError, match="ExternalForecasts"):
        model.estimate_effects("a_0.5")


def test_model_survives_storage(model, tmp_path):
    X, Y, _ = simulate_quantiles(2000, 1)
    model.save(tmp_path / "model.nc")
    for restored in (cp.load(tmp_path / "model.nc"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(restored.predict_dist(X).log_prob(Y), model.predict_dist(X).log_prob(Y))
    assert clone(model).marginals == model.marginals


@pytest.mark.parametrize(
    ("columns", "levels", "message"),
    [
        (COLUMNS | {"a": ["absent"]}, None, r"columns\['a'\] names 'absent'"),
        (COLUMNS | {"c": "a_0.5"}, None, "columns names 'c'"),
        ({"a": "a_0.5"}, None, "no forecast of the output 'b'"),
        (COLUMNS | {"a": ["a_0.5", "a_0.5"]}, None, "more than once"),
        (COLUMNS | {"a": "site"}, None, "'site' of X is a forecast"),
        (COLUMNS["a"], None, "columns must be a dict"),
        (COLUMNS, [10, 25, 50, 75, 90], "between 0 and 1, but has 10"),
        (COLUMNS, [0.1, 0.1, 0.5, 0.75, 0.9], "distinct"),
        (COLUMNS, {"b": [0.1, 0.9]}, r"2 entries, but columns\['b'\] has 5"),
        (COLUMNS, "median", "list of numbers"),
    ],
)
def test_invalid_arguments_are_named(columns, levels, message):
    X, Y, _ = simulate_quantiles(40, 0)
    with pytest.raises(ValueError, match=message):
        cp.MultiTaskCopula(cp.ExternalForecasts(columns, levels)).fit(X.assign(site=["x", "y"] * 20), Y)


@pytest.mark.slow
def test_members_and_point_forecasts_keep_the_support():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=1600)
    wet_probability = expit(2 * signal)
    rain = stats.gamma(3, scale=np.exp(signal / 2))
    rain_draws = rain.rvs((21, 1600), rng) * (rng.random((21, 1600)) < wet_probability)
    counts = stats.poisson(np.exp(signal))
    events = stats.bernoulli(wet_probability)
    Y = pd.DataFrame({"rain": rain_draws[0], "count": counts.rvs(1600, rng), "event": events.rvs(1600, rng)})
    members = pd.DataFrame(0.7 * rain_draws[1:].T).add_prefix("member_")
    X = members.assign(count=1.5 * counts.mean(), event=wet_probability**2)
    marginals = cp.ExternalForecasts({"rain": list(members), "count": "count", "event": "event"})
    joint = cp.MultiTaskCopula(marginals, cp.Independent()).fit(X[:800], Y[:800]).predict_dist(X[800:])

    rain_log_density = np.where(
        Y["rain"] > 0, np.log(wet_probability) + rain.logpdf(Y["rain"]), np.log1p(-wet_probability)
    )
    expected = np.c_[rain_log_density, counts.logpmf(Y["count"]), events.logpmf(Y["event"])][800:]
    np.testing.assert_array_less((expected - joint.marginal_log_prob(Y[800:])).mean(0), [0.08, 0.03, 0.03])
    samples = joint.sample(20, random_state=0)
    assert samples.min() == 0
    assert (samples[..., 1:] % 1 == 0).all()
