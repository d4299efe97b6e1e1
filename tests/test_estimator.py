import subprocess
import sys

import arviz as az
import numpy as np
import pytest
from scipy import stats
from sklearn.base import clone
from sklearn.datasets import load_diabetes
from sklearn.exceptions import ConvergenceWarning

import copula_ppl as cp

DATA = load_diabetes(as_frame=True, scaled=False).data
X = DATA[["age", "bmi", "bp"]]
Y = DATA[["s1", "s2", "s5"]]
LINEAR = cp.Linear("normal", scale="constant")


@pytest.fixture(scope="module")
def model():
    return cp.MultiTaskCopula(LINEAR).fit(X, Y)


def test_the_same_seed_gives_the_same_results(model):
    refitted = clone(model).fit(X, Y)
    draws = [fit.predict_dist(X[:5]).sample(20, random_state=1) for fit in (model, refitted)]
    np.testing.assert_array_equal(*draws)
    assert draws[0].dtype == np.float64


def test_the_copula_increases_the_log_density(model):
    joint = model.predict_dist(X)
    assert (joint.log_prob(Y) - joint.marginal_log_prob(Y).sum(1)).mean() > 0.8
    assert 0.1 < model.score(X, Y) < 0.25


def test_arviz_gets_the_log_likelihood_of_the_exported_coefficients(model):
    data = model.to_arviz()
    draw = data.posterior.isel(chain=0, draw=7)
    expected = stats.norm(draw["intercept"].values + X.to_numpy() @ draw["coef"].values, draw["scale"]).logpdf(Y)
    task_terms = model.to_arviz(log_likelihood="task").log_likelihood["Y"]
    np.testing.assert_allclose(task_terms[0, 7], expected)
    # The row terms are at the uncoupled draws, which have the same posterior for each task.
    np.testing.assert_allclose(data.log_likelihood["Y"].mean("draw"), task_terms.sum("task").mean("draw"), atol=0.05)
    assert "coef[bmi, s5]" in az.summary(data, var_names=["coef"]).index
    assert np.max(az.loo(data, pointwise=True).pareto_k) < 0.7


def test_nuts_agrees_with_svi(model):
    nuts_data = cp.MultiTaskCopula(LINEAR, cp.Independent(), cp.NUTS(200, 300, 2)).fit(X, Y).to_arviz()
    exact, approximate = (data.posterior["coef"] for data in (nuts_data, model.to_arviz()))
    std = exact.std(("chain", "draw"))
    assert abs((exact.mean(("chain", "draw")) - approximate.mean(("chain", "draw"))) / std).max() < 0.25
    np.testing.assert_allclose(approximate.std(("chain", "draw")), std, rtol=0.2)
    assert nuts_data.sample_stats["diverging"].shape == (2, 300)


def test_a_fit_that_did_not_converge_warns():
    with pytest.warns(ConvergenceWarning, match="max_steps"):
        assert not cp.MultiTaskCopula(LINEAR, cp.Independent(), cp.SVI(max_steps=1)).fit(X, Y).converged_


@pytest.mark.parametrize(
    ("features", "outputs", "message"),
    [
        (X[:-1], Y, "X has 441 rows, but Y has 442"),
        (X, Y.replace(157.0, np.inf), "'s1' of Y has an infinite value"),
        (X.assign(bp=-np.inf), Y, "'bp' of X has an infinite value"),
        (X, Y.assign(s2=1.5), "'s2' of Y is constant"),
    ],
)
def test_invalid_data_raises_and_leaves_the_previous_fit_unchanged(model, features, outputs, message):
    expected = model.predict(X[:3])
    with pytest.raises(ValueError, match=message):
        model.fit(features, outputs)
    np.testing.assert_array_equal(model.predict(X[:3]), expected)


def test_importing_changes_no_global_setting():
    script = """
import warnings, arviz, jax
before = list(warnings.filters), dict(jax.config.values)
import copula_ppl, numpyro
numpyro.factor("works after ArviZ", 0.0)
assert warnings.filters == before[0] and all(jax.config.values[k] == v for k, v in before[1].items())
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
