"""Simulate levels that drift together, and recover the correlation of the errors of the mean."""

import numpy as np
import pandas as pd
import pytest

import copula_ppl as cp
from copula_ppl.marginals.stacking._extrapolation import estimate_drift


def simulate_residuals(row_count, std, correlation, seed, task_count=3):
    rng = np.random.default_rng(seed)
    covariance = std**2 * (correlation + (1 - correlation) * np.eye(task_count))
    levels = rng.multivariate_normal(np.zeros(task_count), covariance, row_count).cumsum(0)
    return levels + rng.normal(size=levels.shape)


@pytest.mark.parametrize("missing_fraction", [0.0, 0.3])
@pytest.mark.parametrize("correlation", [0.0, 0.8, -0.4])
def test_the_correlation_of_the_increments_is_recovered(correlation, missing_fraction):
    residuals = simulate_residuals(20_000, 0.2, correlation, 0)
    residuals[np.random.default_rng(1).random(residuals.shape) < missing_fraction] = np.nan
    drift = estimate_drift(0, np.linspace(-1, 1, 20_000), residuals)
    np.testing.assert_allclose(drift.correlation[np.triu_indices(3, 1)].mean(), correlation, atol=0.07)


def test_a_weak_common_drift_is_found_in_all_tasks_and_white_noise_in_few():
    times = np.linspace(-1, 1, 500)
    true_rate = 0.05**2 * 500 / 2

    def compute_detection_rate(std):
        drifts = (estimate_drift(0, times, simulate_residuals(500, std, 1.0, seed, 12)) for seed in range(100))
        return np.mean([np.zeros(12) if drift is None else drift.variance_rates > true_rate / 2 for drift in drifts])

    assert compute_detection_rate(0.05) > 0.7
    assert compute_detection_rate(0.0) < 0.05


@pytest.mark.slow
def test_a_drift_along_the_row_order_widens_intervals_unless_the_rows_are_shuffled_or_sorted():
    Y = simulate_residuals(300, 0.2, 0.9, 1, task_count=2)
    X = np.random.default_rng(2).normal(size=(300, 1))
    orders = np.arange(300), np.random.default_rng(3).permutation(300), np.argsort(Y[:, 0])
    models = [cp.MultiTaskCopula(cp.Stack("normal")).fit(X[order], Y[order]) for order in orders]
    assert [model.marginals_.derive_inputs.forward_variances is not None for model in models] == [True, False, False]
    ordered_width, shuffled_width = (
        np.ptp(model.predict_dist(X[:1]).quantile([0.05, 0.95]), 0) for model in models[:2]
    )
    assert (ordered_width > 1.15 * shuffled_width).all()


@pytest.mark.slow
def test_the_correlation_of_the_draws_rises_with_the_horizon():
    Y = simulate_residuals(300, 0.2, 0.9, 0, task_count=2)
    model = cp.MultiTaskCopula(cp.Stack("normal")).fit(pd.DataFrame({"time": np.arange(300.0)}), Y)
    joints = [model.predict_dist(pd.DataFrame({"time": [time]})) for time in (150.0, 600.0)]
    for shared_parameters in (False, True):
        draws = (joint.sample(4000, random_state=0, shared_parameters=shared_parameters) for joint in joints)
        inside, beyond = (np.corrcoef(values[:, 0].T)[0, 1] for values in draws)
        assert beyond > max(inside + 0.1, 0.6)
    # Another row's missing feature must not change the copula of this one.
    correlations = model.predict_dist(pd.DataFrame({"time": [600.0, np.nan]})).correlation()
    np.testing.assert_allclose(correlations[:1], joints[1].correlation(), atol=1e-4)


@pytest.mark.slow
def test_an_output_in_every_third_row_does_not_hide_a_drift_along_the_row_order():
    Y = simulate_residuals(300, 0.2, 0.9, 1, task_count=2)
    Y[np.arange(300) % 3 > 0, 1] = np.nan
    X = np.random.default_rng(2).normal(size=(300, 1))
    model = cp.MultiTaskCopula(cp.Stack("normal"), cp.Independent()).fit(X, Y)
    assert model.marginals_.derive_inputs.forward_variances[0] > 0
