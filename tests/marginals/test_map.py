import pickle

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso, LogisticRegression, MultiTaskLasso, PoissonRegressor

import copula_ppl as cp


def fit_model(X, Y, family, prior, dependence=None, **options):
    marginals = cp.Linear(family, prior=prior, scale="constant")
    return cp.MultiTaskCopula(marginals, dependence or cp.Independent(), "map").fit(X, Y, **options)


def get_coefficients(model):
    return model.to_arviz().posterior["coef"].values[0, 0]


def standardise_columns(values):
    return (values - values.mean(0)) / values.std(0)


@pytest.fixture(scope="module")
def wide_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2060, 200))
    weights = np.zeros((200, 4))
    weights[:3] = rng.choice([-1.0, 1.0], (3, 4))
    return X, X @ weights + rng.normal(size=(2060, 4))


def test_lasso_and_group_lasso_match_scikit_learn(wide_data):
    X, Y = (standardise_columns(array[:60]) for array in wide_data)
    for prior, reference_class in [(cp.priors.Lasso, Lasso), (cp.priors.GroupLasso, MultiTaskLasso)]:
        actual = get_coefficients(fit_model(X, Y, "normal", prior(strength=60 * 0.15)))
        expected = reference_class(alpha=0.15, tol=1e-10).fit(X, Y).coef_.T
        np.testing.assert_allclose(actual, expected, atol=1e-3)
        np.testing.assert_array_equal(actual == 0, expected == 0)


def test_more_features_than_rows_stay_calibrated(wide_data):
    X, Y = wide_data
    model = fit_model(X[:60], Y[:60], "normal", cp.priors.GroupLasso(), cp.StaticGraph())
    assert model.converged_
    assert model.prior_.strength is None
    assert model.prior_.strength_ > 0
    assert get_coefficients(model)[:3].all()
    assert get_coefficients(model).any(1).mean() < 0.3
    assert model.marginals_.scores.lower.std() == pytest.approx(1, abs=0.1)
    levels = pickle.loads(pickle.dumps(model)).predict_dist(X[60:]).marginal_cdf(Y[60:])
    assert 0.86 < (np.abs(levels - 0.5) < 0.45).mean() < 0.96
    assert len(model.edges()) == 6


def test_count_and_binary_outputs_with_missing_values_match_scikit_learn():
    rng = np.random.default_rng(1)
    X = standardise_columns(rng.normal(size=(150, 3)))
    Y = np.c_[rng.poisson(np.exp(1 + X[:, 0] / 2)), rng.random(150) < norm.cdf(X[:, 1])].astype(float)
    Y[:30, 0] = np.nan
    actual = get_coefficients(
        fit_model(X, Y, {"y0": "poisson", "y1": "bernoulli"}, cp.priors.Independent(strength=5.0))
    )
    poisson_model = PoissonRegressor(alpha=5 / 120, tol=1e-10).fit(X[30:], Y[30:, 0])
    logistic_model = LogisticRegression(alpha=5, tol=1e-10).fit(X, Y[:, 1])
    np.testing.assert_allclose(actual, np.c_[poisson_model.coef_, logistic_model.coef_[0]], atol=1e-3)


def test_censored_outputs_and_categorical_features_are_recovered():
    rng = np.random.default_rng(2)
    X = pd.DataFrame({"x": rng.normal(size=400), "site": rng.choice(list("abc"), 400)})
    latent = (2 * X.x + X.site.map({"a": -1.0, "b": 0.0, "c": 1.0}) + 0.5 * rng.normal(size=400)).to_numpy()[:, None]
    model = fit_model(X, np.minimum(latent, 0.5), "normal", None, censored=(latent > 0.5).astype(int))
    posterior = model.to_arviz().posterior
    assert posterior["coef"].item() == pytest.approx(2, abs=0.15)
    assert posterior["scale"].item() == pytest.approx(0.5, abs=0.08)
    X_new = pd.DataFrame({"x": 0.0, "site": ["a", "c", "unseen"]})
    np.testing.assert_allclose(model.predict(X_new)[:, 0], [-1, 1, 0], atol=0.2)


def test_user_model_gets_its_mode_and_scores_from_folds():
    def sample_marginals(X):
        weights = numpyro.sample("w", dist.Normal(0, 1).expand([8]))
        variance = numpyro.sample("variance", dist.InverseGamma(2.0, 1.0))
        numpyro.sample("y0", dist.Normal(X @ weights, variance**0.5))

    rng = np.random.default_rng(3)
    X = rng.normal(size=(30, 8))
    y = X[:, 0] + rng.normal(size=30)
    model = cp.MultiTaskCopula(sample_marginals, cp.Independent(), "map").fit(X, y[:, None])
    weights, variance = (model.marginals_.posterior.draws[name][0, 0] for name in ("w", "variance"))
    np.testing.assert_allclose(weights, np.linalg.solve(X.T @ X + variance * np.eye(8), X.T @ y), atol=1e-4)
    residuals = y - X @ weights
    assert variance == pytest.approx((1 + residuals @ residuals / 2) / (3 + 15), rel=1e-4)
    assert model.marginals_.scores.lower.std() > 1.15 * residuals.std() / variance**0.5


@pytest.mark.filterwarnings("ignore:The marginal of")
def test_a_collapsing_hierarchical_scale_is_reported():
    def sample_marginals(X):
        scale = numpyro.sample("scale", dist.HalfNormal(1.0))
        numpyro.sample("y0", dist.Normal(X @ numpyro.sample("w", dist.Normal(0, scale).expand([8])), 1))

    rng = np.random.default_rng(4)
    with pytest.warns(ConvergenceWarning, match="hierarchical scale"):
        cp.MultiTaskCopula(sample_marginals, cp.Independent(), "map").fit(
            rng.normal(size=(30, 8)), rng.normal(size=(30, 1))
        )


def test_errors_name_the_cause(wide_data):
    X, Y = (array[:20, :3] for array in wide_data)
    with pytest.raises(ValueError, match="Horseshoe has no MAP"):
        fit_model(X, Y, "normal", cp.priors.Horseshoe())
    with pytest.raises(ValueError, match="max_steps"):
        cp.MultiTaskCopula(inference=cp.MAP(max_steps=0)).fit(X, Y)


def test_rows_sorted_by_task_leave_every_task_in_every_fold():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(1200, 2))
    task = np.arange(1200) // 60
    weights = rng.normal(0, 2, (2, 20))
    Y = np.full((1200, 20), np.nan)
    Y[np.arange(1200), task] = (X * weights.T[task]).sum(1) + rng.normal(size=1200)
    model = fit_model(X, Y, "normal", cp.priors.Independent())
    assert np.mean((get_coefficients(model) - weights) ** 2) < 0.05
    assert np.median(model.to_arviz().posterior["scale"]) == pytest.approx(1, abs=0.15)
