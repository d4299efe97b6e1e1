"""Draws of a learnt mean are coherent functions, with the posterior's width."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit

import copula_ppl as cp
from copula_ppl.marginals.kernels import ErrorSources, MaternKernel, sample_posterior_errors

ROW_COUNT = 200


def simulate_trial():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": rng.normal(size=ROW_COUNT), "bmi": rng.normal(size=ROW_COUNT)})
    treated = rng.random(ROW_COUNT) < expit(1.5 * X.age.abs() - 1.2)
    noise = rng.multivariate_normal([0, 0], [[1, -0.6], [-0.6, 1]], ROW_COUNT)
    Y = np.c_[0.4 * treated + X.age**2, 0.2 * treated - X.age**2 + X.bmi] + noise
    return X.assign(arm=np.where(treated, "drug", "control")), Y, np.c_[treated, np.ones(ROW_COUNT), X.age**2, X.bmi]


X, Y, TRUE_DESIGN = simulate_trial()


@pytest.fixture(
    scope="module",
    params=[cp.Stack("normal"), pytest.param(cp.GaussianProcess("normal"), marks=pytest.mark.slow)],
    ids=["stack", "process"],
)
def model(request):
    return cp.MultiTaskCopula(request.param, cp.StaticGraph(), random_state=0).fit(X, Y)


def test_function_draws_have_the_posterior_variance_of_dense_algebra(x64):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(80, 2))
    new_points = 1.5 * rng.normal(size=(30, 2))
    kernel = MaternKernel(np.array([0.8, 0.4]), 1.0, 0.3, 0.25)
    sources = ErrorSources(points, points[:, :0], rng.normal(size=(80, 1)), np.ones(1))
    draws = [sample_posterior_errors([kernel], sources, 80, rng) for _ in range(10)]
    actual = np.mean([item.evaluate_draw(new_points, new_points[:, :0], 0).variances[:, 0] for item in draws], 0)
    cross_covariance = kernel(new_points, points)
    solution = np.linalg.solve(kernel(points, points) + 0.25 * np.eye(80), cross_covariance.T)
    expected = (kernel(new_points, new_points) - cross_covariance @ solution).diagonal()
    np.testing.assert_allclose(actual, expected, rtol=0.25)


def test_confounded_effects_match_least_squares_on_the_true_design(model):
    treated, control = (model.predict_dist(X.assign(arm=arm)).mean_draws() for arm in ("drug", "control"))
    effects = (treated - control).mean(1)
    for task in range(2):
        expected = sm.OLS(Y[:, task], TRUE_DESIGN).fit()
        assert effects[:, task].mean() == pytest.approx(expected.params[0], abs=0.7 * expected.bse[0])
        assert effects[:, task].std() == pytest.approx(expected.bse[0], rel=0.3)
    # A correlation needs more than the 100 draws of `mean_draws`. The independent priors of the weights dilute it.
    all_effects = model.estimate_effects("arm", ("control", "drug")).to_numpy().reshape(-1, 2)
    assert np.corrcoef(all_effects.T)[0, 1] == pytest.approx(-0.6, abs=0.25)


def test_average_over_the_training_rows_has_the_standard_error_of_a_mean(model):
    np.testing.assert_allclose(model.predict_dist(X).mean_draws().mean(1).std(0), ROW_COUNT**-0.5, rtol=0.3)


def test_draws_are_the_same_functions_in_every_call(model, tmp_path):
    expected = model.predict_dist(X).mean_draws()[:, 9:4:-1]
    model.save(tmp_path / "model.nc")
    for restored in (model, pickle.loads(pickle.dumps(model)), cp.load(tmp_path / "model.nc")):
        np.testing.assert_allclose(restored.predict_dist(X[9:4:-1]).mean_draws(), expected, atol=1e-7)


def test_shared_parameters_keep_the_predictive_variance_and_share_that_of_the_mean(model):
    joint = model.predict_dist(pd.DataFrame({"age": [2.2, 2.2], "bmi": -2.0, "arm": "drug"}))
    means = joint.mean_draws()[:, 0]
    independent, shared = (joint.sample(6000, 0, shared_parameters=flag) for flag in (False, True))
    np.testing.assert_allclose(means.mean(0), joint.mean()[0], atol=0.05)
    np.testing.assert_allclose(shared.var(0), independent.var(0), rtol=0.12)
    np.testing.assert_allclose((shared[:, 0] - shared[:, 1]).var(0) / 2, shared[:, 0].var(0) - means.var(0), rtol=0.1)
    assert (means.var(0) > 0.05).all()


def test_an_older_stack_asks_for_a_refit():
    path = Path(__file__).parents[2] / "storage" / "format_1" / "automatic_stack.nc"
    features = pd.DataFrame(json.loads(path.with_suffix(".json").read_text())["X"])
    with pytest.raises(ValueError, match="Refit the model"):
        cp.load(path).predict_dist(features).mean_draws()


@pytest.mark.slow
def test_a_stack_covers_the_probabilities_of_a_binary_output():
    coverages = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        features = rng.normal(size=(300, 4))
        probabilities = expit(0.5 * features[:, 1] - 2.25 * np.cos(1.5 * features[:, 0]))
        model = cp.MultiTaskCopula(cp.Stack(), cp.Independent()).fit(features, rng.binomial(1, probabilities))
        draws = model.predict_dist(features).mean_draws()[..., 0]
        lower, upper = np.quantile(draws, [0.025, 0.975], axis=0, method="weibull")
        coverages.append(np.mean((lower < probabilities) & (probabilities < upper)))
    assert 0.92 < np.mean(coverages) < 0.99
