"""The export by task, the log prior and the table of coefficients, against SciPy's densities."""

import warnings

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import copula_ppl as cp

RNG = np.random.default_rng(0)
X = pd.DataFrame({"dose": RNG.normal(5, 2, 80), "arm": RNG.choice(["control", "drug"], 80)})
Y = pd.DataFrame({"score": 3 * X.dose + 4 * RNG.normal(size=80), "visits": RNG.poisson(np.exp(0.2 * X.dose))})
Y.loc[[3, 5], "visits"] = np.nan
Y.loc[3, "score"] = np.nan


@pytest.fixture(scope="module")
def model():
    linear = cp.Linear({"score": "normal", "visits": "poisson"}, cp.priors.Independent(), scale="constant")
    return cp.MultiTaskCopula(linear, cp.Independent(), cp.SVI()).fit(X, Y)


@pytest.fixture(scope="module")
def data(model):
    return model.to_arviz(posterior_predictive=True, random_state=0, log_likelihood="task")


def assert_equal_up_to_constant(actual, expected):
    assert np.ptp(np.ravel(expected)) > 0.1
    assert np.ptp(np.ravel(actual) - np.ravel(expected)) < 1e-7


@pytest.mark.slow
def test_task_terms_cover_the_observed_entries(model, data):
    posterior = data.posterior.to_dataset().sel(task="visits")
    observed_mask = Y.visits.notna()
    effects = posterior["arm_effect"].sel(arm_level=X.arm[observed_mask].to_numpy()).values
    slopes = posterior["coef"].values * X.dose[observed_mask].to_numpy()
    expected = stats.poisson(np.exp(posterior["intercept"].values[..., None] + slopes + effects))
    terms = data.log_likelihood["Y"]
    np.testing.assert_allclose(terms[..., terms["task"] == "visits"], expected.logpmf(Y.visits[observed_mask]))
    np.testing.assert_allclose(terms.groupby("row").sum(), model.to_arviz().log_likelihood["Y"])
    assert terms.sizes["observation"] == Y.notna().sum().sum()


def test_arviz_checks_run_with_missing_values_and_mixed_outputs(model, data, tmp_path):
    assert np.isfinite(az.loo(data).elpd)
    assert stats.kstest(az.loo_pit(data, random_state=0)["Y"], "uniform").pvalue > 0.01
    sensitivity = az.psense_summary(data, var_names=["coef"])
    assert (sensitivity["prior"] < 0.05).all()
    assert (sensitivity["likelihood"] > 0.05).all()
    data.to_netcdf(tmp_path / "fit.nc")
    counts = model.to_arviz(posterior_predictive=True, random_state=0, tasks="visits")
    assert counts.posterior_predictive["Y"].shape[2:] == (78,)
    az.plot_ppc_pit(counts)
    az.plot_ppc_rootogram(counts)
    plt.close("all")
    with pytest.raises(ValueError, match="log_likelihood must be one of"):
        model.to_arviz(log_likelihood=True)
    with pytest.raises(ValueError, match="tasks names 'cost'"):
        model.to_arviz(tasks="cost")


def test_the_log_prior_is_that_of_the_reported_parameters(model, data):
    posterior = data.posterior
    log_prior = data.log_prior
    assert set(log_prior.data_vars) <= set(posterior.data_vars)
    units = model.marginals_.model.response.std
    weight_scales = posterior["weight_scale"].values[..., None, :] * units / X.dose.std(ddof=0)
    expected = stats.norm(0, weight_scales).logpdf(posterior["coef"]).sum((2, 3))
    assert_equal_up_to_constant(data.log_conditional_prior["coef"], expected)
    expected = stats.lognorm(1.5, scale=0.5).logpdf(posterior["weight_scale"]).sum(-1)
    assert_equal_up_to_constant(log_prior["weight_scale"], expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:SVI.s Gaussian guide")  # The densities hold at any draws.
def test_the_log_prior_of_a_user_model_and_of_the_correlation_with_conditional_terms():
    def sample_marginals(X):
        scale = numpyro.sample("scale", dist.HalfNormal(2))
        weights = cp.priors.Graph([(0, 1), (1, 2)], strength=4.0)("weights", 1, 3)
        effects = cp.group_effect("site", X["site"], scale)
        numpyro.factor("penalty", -scale)
        numpyro.sample("Y", dist.Normal(weights + effects[:, None], 1))

    values = np.random.default_rng(1).multivariate_normal(np.zeros(3), 0.5 + 0.5 * np.eye(3), 40)
    sites = np.arange(40) % 4
    fitted = cp.MultiTaskCopula(sample_marginals, cp.LKJ(3.0), cp.SVI()).fit({"site": sites}, values)
    data = fitted.to_arviz(log_likelihood="task")
    draws = {name: array.values[0] for name, array in data.posterior.data_vars.items()}
    log_prior = data.log_prior
    np.testing.assert_allclose(log_prior["scale"][0], stats.halfnorm(0, 2).logpdf(draws["scale"]))
    np.testing.assert_allclose(log_prior["penalty"][0], -draws["scale"])
    np.testing.assert_allclose(
        data.log_conditional_prior["site"][0], stats.norm(0, draws["scale"]).logpdf(draws["site"].T).sum(0)
    )
    assert_equal_up_to_constant(log_prior["correlation"], 2 * np.linalg.slogdet(draws["correlation"])[1])
    weights = draws["weights"][:, 0]
    expected = stats.norm(0, draws["weights_mean_scale"]).logpdf(weights.mean(1)) - 2 * (np.diff(weights) ** 2).sum(1)
    assert_equal_up_to_constant(data.log_conditional_prior["weights"], expected)

    residuals = values - weights[7] - draws["site"][7, sites, None]
    precision = np.linalg.inv(draws["correlation"][7])
    expected = stats.norm(0, np.diag(precision) ** -0.5).logpdf(residuals @ precision / np.diag(precision))
    assert data.log_likelihood["Y"].dims == ("chain", "draw", "row", "task")
    np.testing.assert_allclose(data.log_likelihood["Y"][0, 7], expected)


def test_the_summary_has_the_coefficients_and_the_contrasts_of_levels(model, data):
    summary = model.summary()
    table = summary.coefficients.loc["score"]
    assert list(table.index) == ["(intercept)", "dose", "arm[drug - control]"]
    slope = data.posterior["coef"].sel(task="score").values
    np.testing.assert_allclose(table.loc["dose"], [slope.mean(), slope.std(), *np.quantile(slope, [0.025, 0.975])])
    control, drug = model.predict({"dose": 0.0, "arm": ["control", "drug"]})[:, 0]
    np.testing.assert_allclose(table["mean"].iloc[[0, 2]], [control, drug - control], atol=0.3)
    assert "arm[drug - control]" in str(summary)


def test_the_effects_plot_draws_the_posterior_of_the_mean(model):
    ax = cp.plots.effects(model, "dose", tasks="score")[0]
    doses, means = ax.lines[0].get_data()
    assert (doses[0], doses[-1]) == (X.dose.min(), X.dose.max())
    assert means[-1] == pytest.approx(model.predict(X.assign(dose=doses[-1]))[:, 0].mean(), abs=0.4)
    axes = cp.plots.effects(model, "arm", X.assign(high=X.dose > 5), by="high")
    assert [label.get_text() for label in axes[1].get_xticklabels()] == ["control", "drug"]
    assert [label.get_text() for label in axes[0].get_legend().get_texts()] == ["False", "True"]
    with pytest.raises(ValueError, match="80 distinct values"):
        cp.plots.effects(model, "arm", by="dose")
    plt.close("all")


@pytest.mark.slow
def test_the_log_prior_of_group_terms_that_differ_by_task_is_finite_and_free_of_the_data():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"patient": np.arange(48) // 4, "visit": np.arange(48) % 4})
    outputs = rng.normal(size=(12, 2))[rows.patient] + rng.normal(size=(48, 2))
    formula = {"a": "(1 + visit || patient)", "b": "(1 | patient)"}
    model = cp.MultiTaskCopula(cp.Linear("normal", formula=formula), cp.Independent(), cp.SVI(num_samples=40))
    with warnings.catch_warnings(action="ignore"):  # The densities hold at any draws.
        data = model.fit(rows, pd.DataFrame(outputs, columns=["a", "b"])).to_arviz(log_likelihood="task")
    assert not any("noise" in name for name in data.log_prior.data_vars)
    assert all(np.isfinite(term).all() for term in data.log_prior.data_vars.values())
    assert "patient_sd" in data.log_prior


@pytest.mark.slow
def test_the_log_prior_of_a_gate_intercept_is_its_normal_density():
    rng = np.random.default_rng(0)
    y = rng.normal(size=120) + 6 * (np.arange(120) % 2)
    model = cp.MultiTaskCopula(cp.Mixture(), cp.Independent(), cp.SVI(num_samples=40))
    data = model.fit(np.linspace(-1, 1, 120)[:, None], y).to_arviz(log_likelihood="task")
    expected = stats.norm(0, 2).logpdf(data.posterior["gate_intercept"].values.ravel())
    assert np.ptp(data.log_prior["gate_intercept"].values.ravel() - expected) < 1e-6
