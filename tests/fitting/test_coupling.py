"""The joint width of the two-stage posterior, against closed forms and statsmodels' sandwich estimators."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st

import copula_ppl as cp
from copula_ppl._numerics.sandwich import GradientBlock, apply_sandwich, gaussianize_columns, restore_columns
from copula_ppl.marginals._coupling import _sum_by_group

ROW_COUNT = 200
X = np.random.default_rng(0).normal(size=(ROW_COUNT, 1))
GRAPH = cp.StaticGraph(tails="gaussian", random_state=0)


def sample_errors(correlation, task_count=2, row_count=ROW_COUNT, seed=1):
    covariance = np.where(np.eye(task_count, dtype=bool), 1.0, correlation)
    return np.random.default_rng(seed).multivariate_normal(np.zeros(task_count), covariance, row_count)


def sample_shared_level(X):
    level = numpyro.sample("level", dist.Normal(0, 10))
    slope = numpyro.sample("slope", dist.Normal(0, 10).expand([2]))
    scale = numpyro.sample("scale", dist.HalfNormal(3).expand([2]))
    numpyro.sample("Y", dist.Normal(level + X[:, :1] * slope, scale))


def fit_draws(Y, dependence=GRAPH, inference="svi", **arguments):
    model = cp.MultiTaskCopula(sample_shared_level, dependence, inference).fit(X, Y, **arguments)
    return model.marginals_.posterior.thin_draws()


@settings(max_examples=20, deadline=None)
@given(st.integers(0, 1000), st.sampled_from([4, 40]), st.floats(0.0, 0.99))
def test_the_map_has_the_sandwich_covariance(seed, row_count, information):
    rng = np.random.default_rng(seed)
    gradients = [np.linalg.qr(rng.normal(size=(row_count, width)))[0] for width in (2, 3)]
    blocks = [GradientBlock(3 * G, 9 * G.T @ G, information * np.eye(G.shape[1])) for G in gradients]
    factor = apply_sandwich(np.eye(5), blocks)
    G = np.hstack(gradients)
    np.testing.assert_allclose(factor.T @ factor, (1 - information) * np.eye(5) + information * G.T @ G, atol=1e-9)


def test_restoring_inverts_gaussianizing():
    points = np.random.default_rng(0).exponential(size=(100, 3))
    np.testing.assert_allclose(restore_columns(gaussianize_columns(points), points), points)


@pytest.mark.parametrize("inference", ["svi", pytest.param(cp.NUTS(200, 500, 2), marks=pytest.mark.slow)])
def test_a_shared_parameter_and_a_difference_have_the_width_of_the_dependent_model(inference):
    Y = X * [1, -1] + sample_errors(0.8)
    draws = fit_draws(Y, inference=inference)
    assert draws["level"].std() == pytest.approx(np.sqrt(1.8 / 2 / ROW_COUNT) * Y.std(0).mean() / 2**0.5, rel=0.15)
    assert np.corrcoef(draws["slope"].T)[0, 1] == pytest.approx(0.8, abs=0.1)
    assert np.corrcoef(draws["scale"].T)[0, 1] == pytest.approx(0.64, abs=0.15)
    independent_draws = fit_draws(Y, cp.Independent(), inference)
    assert abs(np.corrcoef(independent_draws["slope"].T)[0, 1]) < 0.15
    for name in ("slope", "scale"):
        np.testing.assert_allclose(draws[name].std(0), independent_draws[name].std(0), rtol=0.08)
        np.testing.assert_allclose(draws[name].mean(0), independent_draws[name].mean(0), atol=0.005)


def test_independent_tasks_keep_their_draws():
    Y = X * [1, -1] + sample_errors(0.0, seed=2)
    np.testing.assert_array_equal(fit_draws(Y)["slope"], fit_draws(Y, cp.Independent())["slope"])


def test_groups_give_the_cluster_robust_width():
    groups = np.arange(ROW_COUNT) // 5
    Y = sample_errors(0.8, row_count=40, seed=2)[groups] + sample_errors(0.0)
    expected = sm.OLS(Y.mean(1), np.ones(ROW_COUNT)).fit(cov_type="cluster", cov_kwds={"groups": groups}).bse[0]
    assert fit_draws(Y, groups=groups)["level"].std() == pytest.approx(expected, rel=0.15)


@pytest.mark.slow
def test_a_sum_over_many_tasks_with_missing_values_has_the_sandwich_width():
    rng = np.random.default_rng(3)
    features = rng.normal(size=(ROW_COUNT, 3))
    errors = sample_errors(0.5, 30)
    Y = np.where(rng.random(errors.shape) < 0.1, np.nan, features @ rng.normal(size=(3, 30)) + errors)
    model = cp.MultiTaskCopula(cp.Linear("normal", scale="constant"), GRAPH).fit(features, Y)
    slopes = model.to_arviz().posterior["coef"].values[0, :, 0]
    expected = (features[:, 0] * errors.sum(1)).std() / features[:, 0].var() / np.sqrt(ROW_COUNT)
    assert slopes.sum(1).std() == pytest.approx(expected, rel=0.15)
    assert slopes.std(0).mean() == pytest.approx(1 / np.sqrt(0.9 * ROW_COUNT), rel=0.15)


def test_groups_widen_each_task_under_independent_dependence():
    groups = np.arange(ROW_COUNT) // 5
    Y = sample_errors(0.0, row_count=40, seed=2)[groups] + sample_errors(0.0)
    expected = sm.OLS(Y.mean(1), np.ones(ROW_COUNT)).fit(cov_type="cluster", cov_kwds={"groups": groups}).bse[0]
    assert fit_draws(Y, cp.Independent(), groups=groups)["level"].std() == pytest.approx(expected, rel=0.2)


def test_contrasts_within_groups_do_not_hide_the_correlation_of_an_intercept():
    groups = np.arange(400) // 2
    rng = np.random.default_rng(0)
    residuals = 2 * rng.normal(size=200)[groups] + rng.normal(size=400)
    contrasts = rng.normal(size=(200, 3))[groups] * (-1) ** np.arange(400)[:, None]
    gradients = (residuals[:, None] * np.c_[np.ones(400), contrasts])[:, None]
    ratios = (_sum_by_group(gradients, gradients, groups) ** 2).sum(0) / (gradients**2).sum(0)
    np.testing.assert_allclose(ratios[0], [1.8, 1, 1, 1], atol=0.1)


@pytest.mark.slow
def test_a_stack_counts_the_correlation_of_sorted_groups_once():
    groups = np.arange(ROW_COUNT) // 5
    y = np.sin(2 * X[:, 0]) + sample_errors(0.0, 1, 40, seed=2)[groups, 0] + 0.6 * sample_errors(0.0, 1)[:, 0]
    model = cp.MultiTaskCopula(cp.Stack("normal"), cp.Independent()).fit(X, y, groups=groups)
    expected = sm.OLS(y - np.sin(2 * X[:, 0]), np.ones(ROW_COUNT)).fit(cov_type="cluster", cov_kwds={"groups": groups})
    assert model.predict_dist(X).mean_draws().mean(1).std() == pytest.approx(expected.bse[0], rel=0.25)


def test_loo_counts_each_parameter_once_when_outputs_are_dependent():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 2))
    Y = X[:, :1] + 0.95 * rng.normal(size=(200, 1)) + 0.3 * rng.normal(size=(200, 3))
    marginals = cp.Linear("normal", cp.priors.Independent(), "constant")
    data = cp.MultiTaskCopula(marginals, cp.StaticGraph(), "svi").fit(X, Y).to_arviz()
    # Each task has two coefficients, an intercept and a scale. Coupled draws would give about 30.
    assert data["log_likelihood"]["Y"].var(("chain", "draw")).sum() == pytest.approx(12, abs=3)
