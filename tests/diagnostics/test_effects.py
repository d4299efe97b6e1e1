"""`estimate_effects`, against closed forms in the exported coefficients."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import copula_ppl as cp
from copula_ppl._diagnostics import interventions

RNG = np.random.default_rng(0)
ROW_COUNT = 90
X = pd.DataFrame(
    {
        "dose": RNG.gamma(4, size=ROW_COUNT),
        "smoker": RNG.random(ROW_COUNT) < 0.4,
        "site": RNG.choice(["north", "south", "west"], ROW_COUNT),
        "constant": 1.0,
    }
)
Y = pd.DataFrame(
    {
        "score": 20 + 0.5 * X.dose - X.smoker + 2 * (X.site == "west") + RNG.normal(size=ROW_COUNT),
        "visits": RNG.poisson(np.exp(0.5 + 0.2 * X.dose + 0.3 * X.smoker)),
    }
)


@pytest.fixture(scope="module")
def model():
    linear = cp.Linear({"score": "normal", "visits": "poisson"}, scale="constant")
    return cp.MultiTaskCopula(linear, cp.Independent(), cp.SVI()).fit(X, Y)


@pytest.fixture(scope="module")
def posterior(model):
    return model.to_arviz().posterior


def compute_visit_means(posterior, rows):
    """Return the (chain, draw, row) means of the count."""
    draws = posterior.to_dataset().sel(task="visits")
    numeric = draws["coef"].sel(feature=["dose", "smoker"]).values @ rows[["dose", "smoker"]].to_numpy(float).T
    levels = draws["site_effect"].sel(site_level=rows["site"].to_numpy()).values
    return np.exp(draws["intercept"].values[..., None] + numeric + levels)


def test_contrasts_use_every_posterior_draw(model, posterior):
    effects = model.estimate_effects("dose", (2, 5))
    assert effects.dims == ("chain", "draw", "task")
    np.testing.assert_allclose(effects.sel(task="score"), 3 * posterior["coef"].sel(feature="dose", task="score"))
    low, high = (compute_visit_means(posterior, X.assign(dose=dose)).mean(-1) for dose in (2, 5))
    np.testing.assert_allclose(effects.sel(task="visits"), high - low)
    np.testing.assert_allclose(model.estimate_effects("dose", (2, 5), scale="ratio").sel(task="visits"), high / low)
    assert len(az.summary(effects, kind="stats")) == 2


def test_levels_and_booleans_are_contrasted(model, posterior):
    levels = posterior["site_effect"].sel(task="score")
    expected = levels.sel(site_level="west") - levels.sel(site_level="north")
    np.testing.assert_allclose(model.estimate_effects("site", ("north", "west")).sel(task="score"), expected)
    for values in (None, (False, True)):
        ratio = model.estimate_effects("smoker", values, scale="ratio").sel(task="visits")
        np.testing.assert_allclose(np.log(ratio), posterior["coef"].sel(feature="smoker", task="visits"))


def test_slopes_are_average_derivatives(model, posterior):
    coef = posterior["coef"].sel(feature="dose").values
    expected = coef * np.stack([np.ones(coef.shape[:2]), compute_visit_means(posterior, X).mean(-1)], -1)
    np.testing.assert_allclose(model.estimate_effects("dose"), expected, rtol=1e-5)
    ratio = model.estimate_effects("dose", scale="ratio").sel(task="visits")
    np.testing.assert_allclose(np.log(ratio), coef[..., 1], rtol=1e-5)


def test_groups_are_averaged_separately_in_any_block_size(model, posterior, monkeypatch):
    monkeypatch.setattr(interventions, "_BLOCK_ELEMENTS", 1)
    rows = X.assign(task=np.where(X.site == "west", "b", "a")).drop(columns="dose")
    effects = model.estimate_effects("dose", (2, 5), rows, by=["site", "task"])
    assert effects.dims == ("chain", "draw", "site", "task_group", "task")
    low, high = (compute_visit_means(posterior, X[X.site == "west"].assign(dose=dose)).mean(-1) for dose in (2, 5))
    np.testing.assert_allclose(effects.sel(site="west", task_group="b", task="visits"), high - low)
    assert effects.sel(site="west", task_group="a").isnull().all()
    training_effects = model.estimate_effects("dose", (2, 5), by="site")
    np.testing.assert_allclose(training_effects.sel(site="west", task="visits"), high - low)


def test_imputations_do_not_follow_the_changed_feature(model, posterior):
    effects = model.estimate_effects("smoker", (0, 1), X.assign(dose=np.nan)).sel(task="score")
    np.testing.assert_allclose(effects, posterior["coef"].sel(feature="smoker", task="score"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"feature": "age"}, "feature names 'age'"),
        ({"feature": ["dose"]}, "feature must name a column"),
        ({"feature": "constant"}, "constant in training"),
        ({"feature": "site"}, "categorical.*'north', 'south', 'west'"),
        ({"feature": "site", "values": ("north", "east")}, "'east', which is not among"),
        ({"feature": "site", "values": "ab"}, "must be a pair"),
        ({"feature": "dose", "values": (1, 2, 3)}, "must be a pair"),
        ({"feature": "dose", "values": (1, np.nan)}, "must not be missing"),
        ({"feature": "dose", "values": ("low", "high")}, "must hold numbers"),
        ({"feature": "dose", "X": X.drop(columns="dose")}, "needs its values"),
        ({"feature": "dose", "by": "region"}, "by names 'region'"),
        ({"feature": "dose", "scale": "odds"}, "scale must be one of"),
    ],
)
def test_invalid_arguments_are_named(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.estimate_effects(**arguments)


def test_a_user_model_has_effects_through_its_interactions_and_dates():
    def sample_marginals(X):
        slope = numpyro.sample("slope", dist.Normal(0, 2))
        numpyro.sample("y", dist.Normal(slope * jnp.square(X["dose"]) * (X["day"] - 19_723), 1))

    days = np.arange(ROW_COUNT)
    features = pd.DataFrame({"dose": X.dose / 9, "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")})
    fitted = cp.MultiTaskCopula(sample_marginals, inference=cp.SVI()).fit(features, {"y": RNG.normal(size=ROW_COUNT)})
    slope = fitted.to_arviz().posterior["slope"].values[..., None]
    mean_square = (features.dose**2).mean()
    np.testing.assert_allclose(fitted.estimate_effects("dose"), slope * (2 * features.dose * days).mean(), rtol=1e-5)
    np.testing.assert_allclose(fitted.estimate_effects("day"), slope * mean_square)
    np.testing.assert_allclose(fitted.estimate_effects("day", ("2024-01-01", "2024-01-08")), 7 * slope * mean_square)
    with pytest.warns(UserWarning, match="both signs"):
        fitted.estimate_effects("dose", (0.1, 0.2), scale="ratio")


@pytest.mark.slow
@pytest.mark.parametrize("marginals", [cp.Stack(), cp.GaussianProcess(), cp.Mixture(cp.Linear("normal"))], ids=str)
def test_flexible_marginals_agree_with_their_predictions(marginals):
    fitted = cp.MultiTaskCopula(marginals, cp.Independent()).fit(X, Y[["score"]])
    effects = fitted.estimate_effects("dose", (3, 5))
    low, high = (fitted.predict(X.assign(dose=dose)).mean() for dose in (3, 5))
    assert effects.mean() == pytest.approx(high - low, abs=0.05)
    assert fitted.estimate_effects("dose").mean() == pytest.approx(0.5, abs=0.2)
    log_prior = fitted.to_arviz(log_likelihood="task").log_prior
    assert all(np.isfinite(terms).all() for terms in log_prior.data_vars.values())
    assert fitted.summary().coefficients.empty


@pytest.mark.slow
def test_the_default_rows_are_counted_by_their_weights():
    weights = np.where(X.dose > 4, 5, np.arange(ROW_COUNT) % 2)
    fitted = cp.MultiTaskCopula(cp.Linear("poisson")).fit(X, Y[["visits"]], sample_weight=weights)
    repeated_rows = X.loc[X.index.repeat(weights)]
    np.testing.assert_allclose(fitted.estimate_effects("smoker"), fitted.estimate_effects("smoker", X=repeated_rows))


def test_a_formula_decides_which_numeric_features_have_a_slope():
    rows = X.assign(grade=np.arange(ROW_COUNT) % 3, age=np.linspace(20, 80, ROW_COUNT))
    y = Y.score + 5 * (rows.age > 50)
    linear = cp.Linear("normal", formula="C(grade) + I(age > 50)")
    model = cp.MultiTaskCopula(linear, cp.Independent(), "map").fit(rows, y)
    with pytest.raises(ValueError, match="'grade' is categorical, so it has no slope"):
        model.estimate_effects("grade")
    with pytest.raises(ValueError, match="not among the training levels of 'grade': 0, 1, 2"):
        model.estimate_effects("grade", (0, 0.5))
    with pytest.raises(ValueError, match="No formula has the feature 'dose'"):
        model.estimate_effects("dose")
    jump = model.estimate_effects("age", (20, 80)).item()
    assert model.estimate_effects("age").item() == pytest.approx(jump / 60, rel=0.3)  # Few rows are near the jump.


@pytest.mark.slow
def test_a_stack_with_fewer_posterior_draws_than_functions_has_effects():
    model = cp.MultiTaskCopula(cp.Stack("normal"), cp.Independent(), cp.SVI(num_samples=20)).fit(X, Y.score)
    effects = model.estimate_effects("dose")
    assert effects.shape == (1, 100, 1)
    assert effects.mean() == pytest.approx(0.5, abs=0.2)
