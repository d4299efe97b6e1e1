"""Binomial and Weibull outputs and interval censoring, against statsmodels and SciPy."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special, stats

import copula_ppl as cp
from copula_ppl.distributions import log_likelihood, score_interval


def get_draws(model, name):
    draws = model.to_arviz().posterior[name].to_numpy()
    return draws.reshape(-1, *draws.shape[2:])


@pytest.fixture(scope="module")
def binomial_data():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"dose": rng.standard_normal(200), "size": rng.integers(0, 40, 200)})
    levels = special.ndtr(rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 200))
    Y = pd.DataFrame(
        {
            "dead": stats.binom.ppf(levels[:, 0], X["size"], special.expit(X["dose"] - 1)),
            "correct": stats.binom.ppf(levels[:, 1], 8, special.expit(0.05 * X["size"])),
        }
    )
    Y.loc[::9, "dead"] = np.nan
    return X, Y, {"dead": cp.families.Binomial("size"), "correct": cp.families.Binomial(8)}


@pytest.mark.slow
def test_binomial_agrees_with_statsmodels(binomial_data, tmp_path):
    X, Y, families = binomial_data
    model = cp.MultiTaskCopula(cp.Linear(families), cp.StaticGraph()).fit(X, Y)
    rows = Y["dead"].notna() & (X["size"] > 0)
    counts = np.c_[Y["dead"], X["size"] - Y["dead"]][rows]
    expected = sm.GLM(counts, sm.add_constant(X["dose"][rows]), sm.families.Binomial()).fit()
    draws = get_draws(model, "coef")
    assert draws[:, 0, 0].mean() == pytest.approx(expected.params["dose"], abs=0.4 * expected.bse["dose"])
    assert draws[:, 0, 0].std() == pytest.approx(expected.bse["dose"], rel=0.2)
    assert not draws[:, 1, 0].any()
    assert draws[:, 1, 1].mean() == pytest.approx(0.05, abs=0.015)
    assert model.dependence_.correlation_[0, 1] == pytest.approx(0.6, abs=0.12)

    X_new = pd.DataFrame({"dose": 0.5, "size": [0, 1, 1000]})
    means = model.predict(X_new)
    np.testing.assert_allclose(means[:, 0], X_new["size"] * expected.predict([1, 0.5]), rtol=0.03)
    assert (model.predict_dist(X_new).sample(50)[..., 0] <= X_new["size"].to_numpy()).all()
    model.save(tmp_path / "model.nc")
    np.testing.assert_array_equal(cp.load(tmp_path / "model.nc").predict(X_new), means)
    with pytest.raises(ValueError, match="trials of the output 'dead', column 'size' of X"):
        model.predict(X_new.assign(size=2.5))


@pytest.mark.parametrize(
    ("trials", "message"),
    [
        ("half", "'dead' of Y has more successes in row"),
        ("dose", "must be a non-negative integer"),
        ("absent", "trials names 'absent'"),
        (3, "outside the support of its family 'binomial'"),
        (2.5, "trials must be"),
        ([3], "trials must be"),
    ],
)
def test_invalid_trials_are_an_error(binomial_data, trials, message):
    X, Y, _ = binomial_data
    with pytest.raises(ValueError, match=message):
        cp.MultiTaskCopula(cp.Linear(cp.families.Binomial(trials))).fit(X.assign(half=X["size"] // 2), Y["dead"])


@pytest.fixture(scope="module")
def interval_data():
    """Weibull times that are inspected every 4 units up to 16, and an exact output that depends on them."""
    scores = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 400)
    times = stats.weibull_min(1.5, scale=8).ppf(special.ndtr(scores[:, 0]))
    lower = np.minimum(times // 4 * 4, 16)
    upper = np.where(lower == 16, np.inf, lower + 4)
    lower[:40] = upper[:40] = times[:40]
    return pd.DataFrame({"time": lower, "marker": scores[:, 1]}), {"time": upper}, times


def check_weibull_fit(model, Y, upper):
    data = stats.CensoredData.interval_censored(Y["time"], upper["time"])
    shape, _, scale = stats.weibull_min.fit(data, floc=0)
    assert np.exp(get_draws(model, "intercept")[:, 0].mean()) == pytest.approx(scale, rel=0.03)
    assert 1 / get_draws(model, "scale")[:, 0].mean() == pytest.approx(shape, rel=0.03)
    assert model.edges().partial_correlation[0] == pytest.approx(0.7, abs=0.06)
    return stats.weibull_min(shape, scale=scale)


@pytest.mark.slow
def test_interval_censored_weibull_agrees_with_scipy(interval_data):
    Y, upper, _ = interval_data
    marginals = cp.Linear({"time": cp.families.Weibull(), "marker": "normal"})
    model = cp.MultiTaskCopula(marginals, cp.StaticGraph(tails="gaussian")).fit(None, Y, upper=upper)
    oracle = check_weibull_fit(model, Y, upper)
    joint = model.predict_dist()
    Y_new = np.array([[2, np.nan], [-np.inf, np.nan], [9, np.nan]])
    upper_new = np.array([[5, np.nan], [3, np.nan], [np.inf, np.nan]])
    expected = np.log(oracle.cdf(upper_new[:, 0]) - oracle.cdf(Y_new[:, 0]))
    np.testing.assert_allclose(joint.marginal_log_prob(Y_new, upper=upper_new)[:, 0], expected, atol=0.03)
    np.testing.assert_allclose(joint.log_prob(Y_new, upper=upper_new), expected, atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"dependence": cp.LKJ(), "inference": "svi"}, {"inference": "map"}], ids=["lkj", "map"]
)
def test_interval_censoring_under_other_inference(interval_data, options):
    Y, upper, _ = interval_data
    marginals = cp.Linear({"time": "weibull", "marker": "normal"})
    check_weibull_fit(cp.MultiTaskCopula(marginals, **options).fit(None, Y, upper=upper), Y, upper)


@pytest.mark.slow
def test_the_default_predicts_within_censoring_intervals(interval_data):
    Y, upper, times = interval_data
    joint = cp.MultiTaskCopula(inference="svi").fit(None, Y, upper=upper).predict_dist()
    levels = [0.25, 0.5, 0.75]
    np.testing.assert_allclose(joint.quantile(levels)[:, 0, 0], np.quantile(times, levels), rtol=0.12)


@pytest.mark.parametrize(
    ("create_distribution", "oracle"),
    [(lambda value: dist.Weibull(value, 2.0), stats.weibull_min(2, scale=3)), (dist.Poisson, stats.poisson(3))],
)
def test_the_likelihood_of_an_interval_is_its_mass_in_both_tails(x64, create_distribution, oracle):
    lower = np.array([-1, 0, 2, 30, 4.0])
    upper = np.array([0.001, 2, 5, 31, np.inf])
    codes = np.ones(5, int)
    expected = np.log(np.r_[oracle.cdf(upper[0]), (oracle.sf(lower) - oracle.sf(upper))[1:]])
    np.testing.assert_allclose(log_likelihood(create_distribution(3.0), lower, codes, upper), expected, rtol=1e-6)
    scores = score_interval(create_distribution(3.0), lower, codes, upper)
    np.testing.assert_allclose(special.ndtr(scores), oracle.cdf([lower, upper]), rtol=1e-6)
    assert np.isfinite(
        jax.grad(lambda value: log_likelihood(create_distribution(value), lower, codes, upper).sum())(3.0)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"upper": [0, 2, 3, 4]}, "'y0' of upper is below Y, in row 1"),
        ({"upper": [1, 4]}, "upper has the shape"),
        ({"upper": [1, 4, 5, 6], "censored": [0, -1, 0, 0]}, "censored is -1"),
        ({"upper": [-1, 4, 5, 6]}, r"interval \(-2, -1\] in row 0, outside the support"),
    ],
)
def test_an_invalid_interval_is_an_error(options, message):
    with pytest.raises(ValueError, match=message):
        cp.MultiTaskCopula(cp.Linear("weibull")).fit(None, [-2, 3, 4, 5], **options)


@pytest.mark.slow
def test_the_advice_for_a_nominal_output_recovers_its_probabilities():
    codes = np.random.default_rng(0).choice(3, 600, p=[0.5, 0.1, 0.4])
    with pytest.raises(ValueError, match="nested binary outputs"):
        cp.MultiTaskCopula().fit(None, pd.Series(np.array(["bus", "car", "rail"])[codes]))
    Y = np.c_[codes == 0, np.where(codes == 0, np.nan, codes == 1)]
    draws = cp.MultiTaskCopula().fit(None, Y).predict_dist().sample(20_000, random_state=0)[:, 0]
    sampled_codes = np.c_[draws, np.ones(len(draws))].argmax(1)
    np.testing.assert_allclose(np.bincount(sampled_codes) / len(draws), np.bincount(codes) / 600, atol=0.015)
