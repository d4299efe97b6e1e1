"""Simulate dependence that a sparse graph misses, and recover it with `SpaGraphR(refine=True)`."""

import pickle

import numpy as np
import pytest
from scipy import stats

import copula_ppl as cp

TASK_COUNT = 5


def simulate_dense_change(row_count, seed):
    """Return features and one-factor scores, in which each task's loading depends on its own direction."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 10))
    loadings = 0.9 * np.tanh(0.6 + X @ np.random.default_rng(9).normal(size=(10, TASK_COUNT)) / 4)
    noise = rng.normal(size=(row_count, TASK_COUNT))
    return X, loadings * rng.normal(size=(row_count, 1)) + np.sqrt(1 - loadings**2) * noise


def simulate_periods(row_count, seed):
    """Return scores whose common correlation alternates between 0.85 and 0.1 over four periods."""
    rng = np.random.default_rng(seed)
    correlation = np.where(np.arange(row_count) * 4 // row_count % 2, 0.85, 0.1)[:, None]
    factor, noise = rng.normal(size=(row_count, 1)), rng.normal(size=(row_count, 3))
    return np.sqrt(correlation) * factor + np.sqrt(1 - correlation) * noise


@pytest.fixture(scope="module")
def refined_graph():
    return cp.SpaGraphR(refine=True, random_state=0).fit(*simulate_dense_change(800, 0))


def test_a_dense_change_is_predicted_better_than_by_the_graph(refined_graph):
    graph = cp.SpaGraphR(random_state=0).fit(*simulate_dense_change(800, 0))
    table = simulate_dense_change(2000, 1)
    assert refined_graph.log_density(*table).mean() > graph.log_density(*table).mean() + 0.03


def test_draws_have_unit_variances_far_from_the_training_rows(refined_graph):
    z = refined_graph.sample(np.array([[0.0] * 10, [1e6] * 10]), 20_000, random_state=0)
    np.testing.assert_allclose(z.std(0), 1, atol=0.02)


def test_a_refinement_survives_storage_and_a_warm_start(refined_graph, tmp_path):
    X, Z = simulate_dense_change(900, 1)
    expected = refined_graph.log_density(X, Z)
    refined_graph.save(tmp_path / "graph.nc")
    for restored_graph in (cp.load(tmp_path / "graph.nc"), pickle.loads(pickle.dumps(refined_graph))):
        np.testing.assert_allclose(restored_graph.log_density(X, Z), expected)
    warm_graph = cp.SpaGraphR(refine=True, random_state=0).fit(X, Z, like=refined_graph)
    assert warm_graph.local_refinement_.settings == refined_graph.local_refinement_.settings
    assert warm_graph.log_density(X, Z).mean() > expected.mean()


@pytest.mark.parametrize("seed", range(3))
def test_a_constant_copula_is_not_refined(seed):
    rng = np.random.default_rng(seed)
    Z = 0.6 * rng.normal(size=(500, 1)) + 0.8 * rng.normal(size=(500, TASK_COUNT))
    model = cp.SpaGraphR(refine=True, random_state=0).fit(rng.normal(size=(500, 4)), Z)
    assert model.local_refinement_ is None
    assert model.period_mixture_ is None


def test_ordered_periods_get_a_mixture_and_shuffled_rows_do_not():
    Z = simulate_periods(1200, 0)
    mixture_model, shuffled_model = (
        cp.SpaGraphR(refine=True).fit(None, scores) for scores in (Z, np.random.default_rng(0).permutation(Z))
    )
    assert shuffled_model.period_mixture_ is None
    Z_test = simulate_periods(4000, 1)
    assert mixture_model.log_density(None, Z_test).mean() > shuffled_model.log_density(None, Z_test).mean() + 0.02


def test_unsupported_combinations_raise():
    Z = simulate_periods(200, 0)
    with pytest.raises(ValueError, match="forbidden"):
        cp.SpaGraphR(refine=True, forbidden=[(0, 1)]).fit(None, Z)
    with pytest.raises(ValueError, match="refine"):
        cp.SpaGraphR(refine="yes").fit(None, Z)


@pytest.mark.slow
def test_the_joint_distribution_under_a_mixture_agrees_with_its_draws():
    dependence = cp.SpaGraphR(refine=True, tails="student_t")
    model = cp.MultiTaskCopula(cp.Linear("normal", scale="constant"), dependence).fit(None, simulate_periods(1200, 0))
    assert "mixture over 8 periods" in str(model.summary())
    joint = model.predict_dist()
    np.testing.assert_allclose(joint.mode(), 0, atol=0.15)
    np.testing.assert_allclose(joint.correlation()[0] @ joint.precision()[0], np.eye(3), atol=1e-9)
    unconditional_draws = joint.sample(200_000, random_state=0)[:, 0]
    probability = joint.probability(lower={0: 1.0, 1: 1.0})[0]
    assert probability == pytest.approx((unconditional_draws[:, :2] > 1).all(1).mean(), rel=0.03)
    conditional = joint.condition({0: 1.5})
    conditional_draws = conditional.sample(100_000, random_state=0)[:, 0]
    near_mask = np.abs(unconditional_draws[:, 0] - 1.5) < 0.1
    assert stats.ks_2samp(conditional_draws[:, 1], unconditional_draws[near_mask, 1]).pvalue > 1e-3
    for distribution, draws in ((joint, unconditional_draws), (conditional, conditional_draws)):
        levels = [0.01, 0.5, 0.95]
        quantiles = distribution.combine([1, 1, 1]).quantile(levels)[:, 0]
        np.testing.assert_allclose((draws.sum(1)[:, None] <= quantiles).mean(0), levels, atol=0.004, rtol=0.002)
        np.testing.assert_allclose(distribution.mean()[0], draws.mean(0), atol=0.015)
        tau = stats.kendalltau(draws[:, 1], draws[:, 2]).statistic
        assert distribution.kendall_tau()[0, 1, 2] == pytest.approx(tau, abs=0.015)
    assert 0 < conditional.correlation()[0, 1, 2] < 1
