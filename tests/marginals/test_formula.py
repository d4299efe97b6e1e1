"""Fits of `cp.Linear` with a formula, against statsmodels and simulated truths."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.base import clone

import copula_ppl as cp


def fit_formula(formula, X, Y, family="normal", inference="svi", dependence=None, **settings):
    marginals = cp.Linear(family, formula=formula, **settings)
    return cp.MultiTaskCopula(marginals, dependence or cp.Independent(), inference).fit(X, Y)


def get_draws(model):
    return model.to_arviz().posterior.to_dataset().stack(sample=("chain", "draw"))


@pytest.fixture(scope="module")
def trial():
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(40), 6)
    X = pd.DataFrame({"patient": patient + 100, "visit": np.tile(np.arange(6.0), 40)})
    X["arm"] = np.where(patient % 2, "drug", "control")
    effects = rng.multivariate_normal([0, 0], [[4, 0.5], [0.5, 0.25]], 40)[patient]
    y = 50 + effects[:, 0] + (effects[:, 1] + 0.6 * (patient % 2)) * X.visit + rng.normal(size=240)
    return X, y.rename("y")


@pytest.fixture(scope="module")
def multilevel_model(trial):
    return fit_formula("arm * visit + (1 + visit | patient)", *trial)


@pytest.mark.slow
def test_random_slopes_agree_with_reml(trial, multilevel_model):
    X, y = trial
    expected = smf.mixedlm("y ~ arm * visit", X.assign(y=y), groups="patient", re_formula="visit").fit(method="powell")
    draws = get_draws(multilevel_model).sel(task="y")
    names = list(draws.feature.values)
    assert names == ["arm[T.drug]", "visit", "arm[T.drug]:visit"]
    stds = draws.coef.std("sample").values
    assert np.abs((draws.coef.mean("sample").values - expected.fe_params[names]) / stds).max() < 0.1
    np.testing.assert_allclose(stds, expected.bse_fe[names], rtol=0.15)
    np.testing.assert_allclose(draws.patient_sd.median("sample"), np.sqrt(np.diag(expected.cov_re)), rtol=0.08)
    effects = draws.patient_effect.sel(patient_level=107).mean("sample")
    np.testing.assert_allclose(effects, expected.random_effects[107], atol=0.15)

    table = multilevel_model.summary().coefficients.loc["y"]
    assert list(table.index[-2:]) == ["sd(visit | patient)", "cor(Intercept, visit | patient)"]

    joint = multilevel_model.predict_dist({"arm": "control", "visit": 4.0, "patient": [-1, -2]})
    variance = np.array([1, 4]) @ expected.cov_re.values @ [1, 4] + expected.scale
    np.testing.assert_allclose(np.diff(joint.quantile([0.1587, 0.8413]), axis=0) / 2, variance**0.5, rtol=0.1)
    assert abs(np.corrcoef(joint.mean_draws()[..., 0].T)[0, 1]) < 0.35


def test_changed_features_unseen_levels_and_copies(trial, multilevel_model, tmp_path):
    X = pd.DataFrame({"arm": ["control", "drug", "other", None], "visit": [5, 5, 5, np.nan], "patient": 100})
    joint = multilevel_model.predict_dist(X)
    draws = joint.mean_draws()[..., 0]
    assert draws[:, 2].mean() == pytest.approx(draws[:, :2].mean(), abs=0.5)
    assert (draws[:, 2:].std(0) > 1.2 * draws[:, 0].std()).all()
    multilevel_model.save(tmp_path / "model.cp")
    for copy in (cp.load(tmp_path / "model.cp"), pickle.loads(pickle.dumps(multilevel_model))):
        np.testing.assert_array_equal(copy.predict_dist(X).mean_draws()[..., 0], draws)
    assert clone(multilevel_model).marginals.formula == multilevel_model.marginals.formula


def test_formulas_by_task_agree_with_maximum_likelihood():
    rng = np.random.default_rng(1)
    X = pd.DataFrame({"year": rng.uniform(2000, 2020, 300), "arm": rng.choice(["a", "b"], 300)})
    X["time"] = rng.uniform(500, 3000, 300)
    trend = (X.year - 2010) / 10 * (X.arm == "b")
    Y = pd.DataFrame({"events": rng.poisson(X.time * np.exp(trend - 6)), "level": rng.normal(1000 + (X.arm == "b"))})
    formulas = {"events": "arm * year + offset(log(time))", "level": "0 + arm"}
    model = fit_formula(formulas, X, Y, {"events": "poisson", "level": "normal"})
    draws = get_draws(model)
    data = X.join(Y)
    references = {
        "events": smf.glm("events ~ arm * year", data, family=sm.families.Poisson(), exposure=X.time).fit(),
        "level": smf.ols("level ~ 0 + arm", data).fit(),
    }
    for task, expected in references.items():
        actual = draws.coef.sel(task=task).to_pandas()
        actual.loc["Intercept"] = draws.intercept.sel(task=task).values
        names = expected.params.index
        assert (np.abs(actual.loc[names].mean(axis=1) - expected.params) < 0.15 * expected.bse).all()
        np.testing.assert_allclose(actual.loc[names].std(axis=1), expected.bse, rtol=0.1)
        assert not actual.drop(names).any(axis=None)
    with pytest.raises(ValueError, match=r"offset\(log\(time\)\)"):
        model.predict(X.assign(time=0))


@pytest.mark.slow
def test_smooths_recover_curves_in_a_rank_deficient_design():
    rng = np.random.default_rng(2)
    X = pd.DataFrame({"x": rng.uniform(0, 6, 300), "arm": rng.choice(["a", "b"], 300)})
    mean = np.where(X.arm == "a", np.sin(2 * X.x), 0.3 * X.x)
    with pytest.warns(UserWarning, match="collinear"):
        model = fit_formula("arm + s(x, by=arm) + I(2 * x)", X, mean + 0.3 * rng.normal(size=300))
    draws = model.predict_dist(X).mean_draws()[..., 0]
    errors = draws.mean(0) - mean
    assert np.sqrt(np.mean(errors**2)) < 0.09
    assert np.mean(np.abs(errors) < 2 * draws.std(0)) > 0.85
    assert draws.std(0)[X.arm == "b"].mean() < 0.75 * draws.std(0)[X.arm == "a"].mean()


@pytest.mark.slow
def test_named_prior_shrinks_and_map_has_none(trial):
    formula = "arm * visit + (1 | patient)"
    model = fit_formula(formula, *trial, prior=cp.priors.Independent(strength=1e8))
    assert np.abs(get_draws(model).coef).max() < 0.01
    with pytest.raises(ValueError, match="not both"):
        fit_formula(formula, *trial, inference="map", prior=cp.priors.Lasso())
    with pytest.raises(ValueError, match="cannot have a formula"):
        cp.MultiTaskCopula(cp.Mixture(cp.Linear(formula=formula))).fit(*trial)


@pytest.mark.slow
def test_joint_posterior_separates_effects_from_noise(trial):
    X = trial[0]
    rng = np.random.default_rng(3)
    effects = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 40)
    Y = effects[X.patient - 100] + rng.multivariate_normal([0, 0], [[1, -0.6], [-0.6, 1]], 240)
    model = fit_formula("1 + (1 | patient)", X, Y, inference=cp.NUTS(200, 200, 2), dependence=cp.LKJ())
    draws = get_draws(model)
    assert draws.correlation[0, 1].mean() == pytest.approx(-0.6, abs=0.12)
    assert draws.patient_task_correlation[0, 0, 0, 1].mean() == pytest.approx(np.corrcoef(effects.T)[0, 1], abs=0.2)
    correlation = model.predict_dist(X[:2].assign(patient=[100, -1])).correlation()[:, 0, 1]
    np.testing.assert_allclose(correlation, [-0.6, np.corrcoef(Y.T)[0, 1]], atol=0.15)
