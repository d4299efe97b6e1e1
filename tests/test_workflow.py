"""Predictive groups for ArviZ, labelled samples, shared parameters and the summary."""

import arviz as az
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import copula_ppl as cp
from copula_ppl._runtime import validation as _checks
from copula_ppl.marginals import _site_draws

RNG = np.random.default_rng(0)
X = pd.DataFrame({"a/b": RNG.normal(size=120)}, index=pd.date_range("2020", periods=120))
NOISE = RNG.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 120)
Y = pd.DataFrame(X.to_numpy() * [1, -2] + NOISE, columns=["km/h", 7])
Y.iloc[3] = np.nan
Y.iloc[5, 0] = np.nan


def sample_marginals(X):
    level = numpyro.sample("level", dist.Normal(1, 3))
    slope = numpyro.sample("task", dist.Normal(0, 2).expand([2]))
    numpyro.sample("Y", dist.Normal(level + X["a/b"][:, None] * slope, 1))


def compute_residuals(parameters, replicates):
    level = parameters["level"].values[..., None, None]
    slope = parameters["task"].values[..., None, :]
    return replicates["Y"].values - level - X.to_numpy() * slope


@pytest.fixture(scope="module")
def model():
    return cp.MultiTaskCopula(sample_marginals, cp.StaticGraph(tails="gaussian")).fit(X, Y)


@pytest.fixture(scope="module")
def data(model):
    return model.to_arviz(prior_predictive=True, posterior_predictive=True, random_state=0)


@pytest.mark.parametrize("group", ["prior", "posterior"])
def test_replicates_follow_the_parameters_of_the_same_draw_and_the_copula(model, data, group):
    residuals = compute_residuals(data[group], data[f"{group}_predictive"])
    np.testing.assert_allclose(np.cov(residuals.reshape(-1, 2).T), model.dependence_.correlation_, atol=0.02)
    # Another draw's level would add its variance to that of a mean over the rows.
    assert residuals[..., 0].mean(-1).var() == pytest.approx(1 / len(X), rel=0.2)


def test_prior_draws_follow_the_user_prior(data):
    assert stats.kstest(data["prior"]["level"].values.ravel(), stats.norm(1, 3).cdf).pvalue > 0.01


def test_arviz_reads_plots_and_writes_every_group(model, data, tmp_path):
    assert len(az.summary(data, kind="stats")) == 3
    loo = az.loo(data, pointwise=True)
    assert 3 not in loo.pareto_k["row"]
    assert loo.pareto_k.max() < 0.7
    az.plot_trace(data, var_names=["level"])
    az.plot_ppc_dist(data, cols=["task"], num_samples=3)
    plt.close("all")
    data.to_netcdf(str(tmp_path / "fit.nc"))
    stored = az.from_netcdf(str(tmp_path / "fit.nc"))["posterior_predictive"]["Y"]
    expected = model.to_arviz(posterior_predictive=True, random_state=0)["posterior_predictive"]["Y"]
    assert list(stored["task"].values) == ["km/h", "7"]
    np.testing.assert_array_equal(stored, expected)


def test_unsupported_requests_raise(model, monkeypatch):
    with pytest.raises(ValueError, match="posterior_predictive must be True or False"):
        model.to_arviz(posterior_predictive=100)
    with pytest.raises(ValueError, match="shared_parameters=True is not defined after condition"):
        model.predict_dist(X[:2]).condition({7: 0.0}).sample(2, shared_parameters=True)
    with pytest.raises(ValueError, match="already resemble the data"):
        _site_draws.check_has_prior(type(model.marginals_)(**vars(model.marginals_) | {"derive_inputs": np.abs}))
    monkeypatch.setattr(_checks, "get_memory_limit", lambda: 10**6)
    with pytest.raises(ValueError, match=r"predictive draws would have the shape \(1000, 120, 2\)"):
        model.to_arviz(posterior_predictive=True)


def test_shared_parameters_add_their_variance_to_a_total_over_rows(model):
    joint = model.predict_dist(pd.DataFrame({"a/b": np.zeros(250)}))
    independent_draws, shared_draws = (joint.sample(2000, 0, shared_parameters=flag) for flag in (False, True))
    mean_variance = joint.mean_draws()[:, 0, 0].var()
    assert independent_draws[..., 0].mean(1).var() == pytest.approx((1 + mean_variance) / 250, rel=0.1)
    assert shared_draws[..., 0].mean(1).var() == pytest.approx(mean_variance + 1 / 250, rel=0.1)
    np.testing.assert_allclose(
        *(np.cov(draws.reshape(-1, 2).T) for draws in (shared_draws, independent_draws)), atol=0.01
    )


def test_labelled_samples(model):
    joint = model.predict_dist(X[10:14])
    labelled = joint.sample_xarray(5, random_state=1)
    np.testing.assert_array_equal(labelled.sel(row="2020-01-12", task=7), joint.sample(5, 1)[:, 1, 1])
    X_multi_index = X[:4].set_axis(pd.MultiIndex.from_product([["u", "v"], [1, 2]], names=["site", "visit"]))
    assert model.predict_dist(X_multi_index).sample_xarray(5).sel(site="v").shape == (5, 2, 2)
    assert list(model.predict_dist(X.to_numpy()[:2]).sample_xarray()["row"]) == [0, 1]
    assert model.predict_dist(X[:1]).condition({7: [0.0, 1.0, 2.0]}).sample_xarray(5).shape == (5, 3, 2)


def test_the_summary_reports_the_dependence_gain_and_the_coverage(model):
    summary = model.summary()
    z = np.where(Y.isna(), np.nan, model.marginals_.scores.upper)
    complete_scores = z[~np.isnan(z).any(1)]
    joint_normal = stats.multivariate_normal(cov=model.dependence_.correlation_)
    log_copula_densities = joint_normal.logpdf(complete_scores) - stats.norm.logpdf(complete_scores).sum(1)
    assert summary.dependence_gain == pytest.approx(log_copula_densities.sum() / 119)
    np.testing.assert_allclose(summary.tasks["coverage"], (np.abs(z) < stats.norm.ppf(0.95)).sum(0) / [118, 119])
    assert str(summary) == repr(summary)
    for substring in (
        "120 rows",
        "3 missing values",
        "function sample_marginals",
        "Converged   yes",
        "km/h & 7",
        "optimistic",
    ):
        assert substring in str(summary)


def test_the_summary_of_200_tasks_fits_a_screen():
    def sample_many_tasks(X):
        numpyro.sample("Y", dist.Normal(jnp.zeros(200), numpyro.sample("scale", dist.HalfNormal(2))))

    Y_wide = pd.DataFrame(RNG.normal(size=(40, 200))).add_prefix("a rather long name " * 5)
    summary = cp.MultiTaskCopula(sample_many_tasks, cp.Independent(), "map").fit(None, Y_wide).summary()
    lines = str(summary).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100
    assert len(summary.tasks) == 200
    assert summary.dependence_gain == pytest.approx(0, abs=1e-9)


def test_ragged_tasks_have_their_log_likelihood_and_a_prior_that_ignores_the_data():
    rng = np.random.default_rng(1)
    task_indices = np.arange(120) % 4
    Y_ragged = np.where(task_indices[:, None] == np.arange(4), 5 * X.to_numpy() + rng.normal(size=(120, 4)), np.nan)
    Y_ragged[0, 1] = 0.3
    linear = cp.Linear("normal", cp.priors.Independent(strength=4.0), scale="constant")
    data = cp.MultiTaskCopula(linear, cp.Independent(), cp.SVI(20)).fit(X, Y_ragged).to_arviz(True, random_state=0)
    draw = data["posterior"].isel(chain=0, draw=7)
    expected = stats.norm(draw["intercept"].values + X.to_numpy() @ draw["coef"].values, draw["scale"]).logpdf(Y_ragged)
    np.testing.assert_allclose(data["log_likelihood"]["Y"][0, 7], np.nansum(expected, 1))
    standardized_coef = data["prior"]["coef"].values * X.to_numpy().std() / np.nanstd(Y_ragged, 0)
    assert abs(standardized_coef.mean()) < 0.05
    assert standardized_coef.std() == pytest.approx(0.5, rel=0.15)
