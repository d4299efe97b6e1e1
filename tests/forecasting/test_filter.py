"""The filter's vectorised predictors, and the intercept that follows a random walk."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

import copula_ppl as cp
from copula_ppl.families import Normal
from copula_ppl.forecasting._filter import LagStructure, PointRegression
from copula_ppl.forecasting._intercept import InterceptFilter, InterceptState, fit_intercept_filter
from copula_ppl.forecasting._selection import Structure, create_filter


def create_normal_filter(Y, is_differenced, lags):
    return create_filter(Structure((Normal(),) * Y.shape[1], np.asarray(is_differenced), lags, None), Y)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 999),
    task_count=st.sampled_from([1, 3, 14]),
    lags=st.sampled_from([((), False, 0), ((1,), True, 1), ((1, 2, 7), True, 2), ((3,), False, 0)]),
    missing_fraction=st.sampled_from([0, 0.4]),
)
def test_vectorised_predictors_equal_those_of_the_recursion(seed, task_count, lags, missing_fraction):
    rng = np.random.default_rng(seed)
    Y = (1 + rng.normal(size=(40, task_count))).cumsum(0)
    Y[rng.random(Y.shape) < missing_fraction] = np.nan
    filter_ = create_normal_filter(Y, rng.random(task_count) < 0.5, LagStructure(*lags))
    known_predictors = rng.normal(size=(len(Y), 2))
    expected, _ = filter_.filter_outputs(filter_.create_initial_state(), Y, known_predictors)
    actual = filter_.compute_location_predictors(Y, known_predictors)
    assert actual.keys() == expected.keys() - {"volatility"}
    for name, values in actual.items():
        np.testing.assert_allclose(values, expected[name], atol=1e-10, err_msg=name)


def test_intercept_shift_is_an_exponential_moving_average_that_clips_outliers():
    Y = np.random.default_rng(0).normal(size=(60, 1))
    filter_ = replace(
        create_normal_filter(Y, [False], LagStructure((), False, 0)),
        regression=PointRegression(np.zeros(1), np.zeros((1, 0)), np.zeros((0, 1))),
        intercept=InterceptFilter(np.array([0.1]), InterceptState(np.zeros((1, 1)), np.ones((1, 1))), np.zeros((1, 1))),
    )
    Y[50] = 1e6
    offsets = filter_.filter_outputs(filter_.create_initial_state(), Y, np.zeros((60, 0)))[0]["offset"][:, 0]
    expected = pd.Series(np.r_[0, Y[:50, 0] - filter_.centre]).ewm(alpha=0.1, adjust=False).mean()
    np.testing.assert_allclose(offsets[:51], expected, atol=1e-12)
    assert np.abs(offsets).max() < 3


def fit_local_levels(Y, is_adaptive):
    row_count, task_count = Y.shape
    return fit_intercept_filter(
        lambda task: (np.c_[np.ones(row_count), Y[:, task]], np.ones(row_count)),
        np.full(task_count, row_count),
        np.asarray(is_adaptive),
    )[1]


def test_errors_match_the_kalman_filter_and_the_gain_is_small_for_a_constant_level():
    rng = np.random.default_rng(0)
    Y = rng.normal(size=(1500, 3)) + rng.normal(size=(1500, 3)).cumsum(0) * [0.05, 0, 0.05]
    intercept = fit_local_levels(Y, [True, True, False])
    gains = intercept.initial_state.probabilities @ intercept.gains
    optimal_gain = (np.sqrt(0.05**4 + 4 * 0.05**2) - 0.05**2) / 2  # The solution of the Riccati equation.
    optimal_errors = Y[1:, 0] - pd.Series(Y[:-1, 0]).ewm(alpha=optimal_gain).mean()
    assert np.mean(intercept.compute_innovations(Y)[1:, 0] ** 2) == pytest.approx(np.mean(optimal_errors**2), rel=0.01)
    assert 0 < gains[1] < 2 / len(Y)
    assert gains[2] == 0


def test_later_rows_raise_the_gain_after_a_break_that_training_did_not_show():
    rng = np.random.default_rng(0)
    intercept = fit_local_levels(rng.normal(size=(300, 2)), [True, False])
    state = intercept.initial_state
    for values in 3 + rng.normal(size=(25, 2)):
        state = intercept.advance_state(state, values - state.compute_mean_shift(), np.ones(2), np.ones(2, bool))
    np.testing.assert_allclose(state.probabilities.sum(1), 1)
    assert state.compute_mean_shift()[0] == pytest.approx(3, abs=0.6)
    assert state.compute_mean_shift()[1] == intercept.initial_state.compute_mean_shift()[1]


def test_innovations_of_the_training_rows_equal_those_of_the_recursion():
    Y = np.random.default_rng(0).normal(size=(50, 2)).cumsum(0)
    intercept = fit_local_levels(Y, [True, True])._replace(learning_rate=0.0)
    Y[[0, 7, 8], [0, 1, 1]] = np.nan
    state = intercept.initial_state
    for values, expected in zip(Y, intercept.compute_innovations(Y), strict=True):
        residual = values - state.compute_mean_shift()
        np.testing.assert_allclose(residual, expected, atol=1e-10)
        state = intercept.advance_state(state, np.nan_to_num(residual), np.ones(2), ~np.isnan(values))


@pytest.mark.slow
def test_totals_cover_after_half_a_cycle_of_an_unknown_season():
    rng = np.random.default_rng(0)
    phases = 2 * np.pi * (np.arange(364)[:, None] / 365 + np.arange(8) / 8)
    Y = pd.DataFrame(-4 * np.cos(phases) + lfilter([1], [1, -0.5], rng.normal(size=phases.shape), 0))
    forecaster = cp.Forecaster(cp.Linear("normal", scale="constant"), cp.Independent(), seasonality=None).fit(Y[:182])
    is_covered = []
    for origin in range(182, 364, 14):
        future = Y[origin : origin + 14]
        lower, upper = np.quantile(forecaster.sample_paths(14, 256, random_state=0).sum(1), [0.05, 0.95], 0)
        is_covered.append(future.sum().between(lower, upper))
        forecaster.update(future)
    assert 0.83 < np.mean(is_covered) < 0.97
