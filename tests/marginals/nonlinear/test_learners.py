"""The stack's learners against refits and finite differences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import approx_fprime
from scipy.stats import matrix_normal
from sklearn.gaussian_process import kernels
from sklearn.linear_model import Ridge

from copula_ppl._numerics.ridge import RidgeSmoother, fit_ridge
from copula_ppl.marginals.kernels import (
    KernelSearch,
    MaternKernel,
    TwoScaleKernel,
    compute_predictive_variance,
    condition_mean,
    fit_boosted_trees,
    fit_forest,
)
from copula_ppl.marginals.kernels._search import compute_negative_log_likelihood
from copula_ppl.marginals.stacking._linear import fit_sparse_regression
from copula_ppl.marginals.stacking._processes import fit_processes
from copula_ppl.marginals.stacking._warp import LogWarp

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3))
FOLDS = np.arange(60) // 12
Y = np.sin(X[:, 0]) + 0.1 * RNG.normal(size=60)
KERNEL = MaternKernel(np.array([1.0, 0.5, 0.2]), 0.8, 0.3, 0.05)
COVARIANCE = 0.8 * kernels.Matern(1 / KERNEL.relevance, nu=2.5)(X) + 0.1 * X @ X.T + 1 + 0.05 * np.eye(60)
MIXING = np.eye(3) + 0.3 * RNG.normal(size=(3, 3))
TWO_SCALE_KERNEL = TwoScaleKernel(np.array([[0.4, 0.3, 0.2], [2.0, 1.0, 0.1]]), np.array([0.8, 0.2]), 0.3, 0.05, MIXING)
TWO_SCALE_COVARIANCE = (
    0.8 * kernels.Matern(nu=2.5)(X * [0.4, 0.3, 0.2] @ MIXING)
    + 0.2 * kernels.Matern([0.5, 1.0, 10.0], nu=2.5)(X)
    + 0.1 * X @ X.T
    + 1
)
TWO_TASKS = np.c_[Y, Y + X[:, 1] + 0.2 * RNG.normal(size=60)]


def compute_rmse(errors):
    return np.sqrt(np.nanmean(errors**2))


@pytest.mark.parametrize("inducing_points", [None, X])
def test_held_out_process_predictions_are_those_of_a_refit(inducing_points):
    held_out = condition_mean(KERNEL, X, Y[:, None], np.full(60, 0.05), FOLDS, inducing_points)[1][0, :, 0]
    weights = np.linalg.solve(COVARIANCE[12:, 12:], COVARIANCE[12:, :12])
    np.testing.assert_allclose(held_out[:12], Y[12:] @ weights, atol=1e-5)
    variances = np.diag(COVARIANCE[:12, :12] - COVARIANCE[:12, 12:] @ weights)
    np.testing.assert_allclose(compute_predictive_variance(KERNEL, X, X, (FOLDS, FOLDS))[:12], variances, rtol=1e-6)


@pytest.mark.parametrize("inducing_points", [None, X])
@pytest.mark.parametrize("noise_factors", [(2.0,), (0.25, 1.0, 4.0, 16.0)])
def test_two_scale_means_match_dense_algebra_at_every_noise_factor(inducing_points, noise_factors):
    noise = np.linspace(0.02, 0.2, 60)
    means, held_out = condition_mean(TWO_SCALE_KERNEL, X, TWO_TASKS, noise, FOLDS, inducing_points, noise_factors)
    for mean, predictions, factor in zip(means, held_out, noise_factors, strict=True):
        covariance = TWO_SCALE_COVARIANCE + np.diag(factor * noise)
        np.testing.assert_allclose(mean(X), TWO_SCALE_COVARIANCE @ np.linalg.solve(covariance, TWO_TASKS), atol=1e-5)
        expected = covariance[:12, 12:] @ np.linalg.solve(covariance[12:, 12:], TWO_TASKS[12:])
        np.testing.assert_allclose(predictions[:12], expected, atol=1e-5)


@pytest.mark.parametrize(("term_count", "targets"), [(1, Y), (2, Y), (2, TWO_TASKS)])
def test_likelihood_gradient_matches_finite_differences(term_count, targets):
    search = KernelSearch(X, targets, np.random.default_rng(0), term_count)
    if term_count == 2:
        search.enable_mixing(0.1)

    def compute_loss(log_parameters, dtype=float):
        search.log_parameters = log_parameters
        subsets = [(X[rows].astype(dtype), targets[rows]) for rows in (slice(35), slice(35, None))]
        return compute_negative_log_likelihood(search.kernel, subsets)

    log_parameters = search.prior_mean + 0.3 * np.random.default_rng(0).normal(size=len(search.prior_mean))
    expected = approx_fprime(log_parameters, lambda point: compute_loss(point)[0], 1e-6)
    np.testing.assert_allclose(compute_loss(log_parameters)[1], expected, atol=1e-3)
    np.testing.assert_allclose(compute_loss(log_parameters, np.float32)[1], expected, atol=1e-2)


def test_likelihood_of_several_tasks_is_matrix_normal():
    def compute_offset(noise_variance):
        covariance = TWO_SCALE_COVARIANCE + noise_variance * np.eye(60)
        task_covariance = (TWO_TASKS.T @ np.linalg.solve(covariance, TWO_TASKS) + np.eye(2)) / 61
        log_density = matrix_normal(rowcov=covariance, colcov=task_covariance).logpdf(TWO_TASKS)
        log_prior = matrix_normal(rowcov=np.eye(1), colcov=task_covariance).logpdf(np.zeros((1, 2)))
        log_prior -= np.trace(np.linalg.inv(task_covariance)) / 2
        kernel = TWO_SCALE_KERNEL._replace(noise_variance=noise_variance)
        return compute_negative_log_likelihood(kernel, [(X, TWO_TASKS)])[0] + log_density + log_prior

    assert compute_offset(0.05) == pytest.approx(compute_offset(0.5), abs=1e-6)


@pytest.mark.parametrize(("feature_indices", "separate_count"), [([0, 0, 0], 0), ([0, 1, 2], 3)])
def test_only_tasks_with_other_features_get_a_separate_process(feature_indices, separate_count):
    rng = np.random.default_rng(0)
    points = rng.uniform(-1.7, 1.7, (150, 4))
    signal = 1.4 * np.sin(2.5 * points[:, feature_indices] + [0, 1, 2])
    targets = signal + 0.2 * rng.normal(size=signal.shape)
    targets[:20, 0] = np.nan
    fits = fit_processes(points, targets, np.arange(150) // 15, np.ones(3), np.ones(3), 1.0, rng)
    assert len(fits.task_fits) == separate_count
    assert [list(fit.data.task_indices) for fit in fits.shared_fits] == [[0], [1, 2]]
    assert compute_rmse(fits.stack_held_out_means(points)[1] - signal) < 0.1


def test_held_out_process_predictions_do_not_fit_noise():
    rng = np.random.default_rng(0)
    points, noise = rng.normal(size=(120, 20)), rng.normal(size=(120, 4))
    fits = fit_processes(points, noise, np.arange(120) // 6, np.ones(4), np.ones(4), 1.0, rng)
    assert compute_rmse(fits.stack_held_out_means(points)[1] - noise) > 0.98 * compute_rmse(noise)


@pytest.mark.parametrize("row_count", [120, 900])
def test_a_shared_process_improves_with_added_rows_that_have_missing_values(row_count):
    rng = np.random.default_rng(0)
    points = rng.uniform(-1.7, 1.7, (4 * row_count, 2))
    signal = np.sin(2 * points[:, :1] + points[:, 1:]) * [1.0, 1.2] + points[:, 1:] * [0, 0.3]
    targets = signal + 0.3 * rng.normal(size=signal.shape)
    folds = np.arange(row_count) * 10 // row_count
    (fit,) = fit_processes(points[:row_count], targets[:row_count], folds, np.ones(2), np.ones(2), 1.0, rng).shared_fits
    targets[::5, 1] = np.nan
    process = fit.process.add_rows(points[row_count:], targets[row_count:], np.zeros(3 * row_count))
    errors = [compute_rmse(candidate.predict_means(points) - signal) for candidate in (fit.process, process)]
    assert errors[1] < 0.8 * errors[0]


def test_a_smooth_process_has_few_inducing_points_that_cover_a_rare_level():
    rng = np.random.default_rng(0)
    points = np.c_[rng.uniform(-1.7, 1.7, 2000), np.where(np.arange(2000) % 125, 0.0, 11.0)]
    signal = np.sin(2 * points[:, :1]) + 0.2 * points[:, 1:]
    targets = signal + 0.3 * rng.normal(size=signal.shape)
    (fit,) = fit_processes(points, targets, np.arange(2000) // 100, np.ones(1), np.ones(1), 1.0, rng).shared_fits
    assert len(fit.process.bags[0].points) < 200
    assert compute_rmse((fit.held_out_means - signal)[::125]) < 0.3


def test_sparse_regression_beats_ridge_when_few_features_matter():
    rng = np.random.default_rng(0)
    basis = rng.normal(size=(100, 80))
    signal = 3 + basis[:, :2] - basis[:, 2:4]
    targets = signal + 0.5 * rng.normal(size=signal.shape)
    targets[::10, 0] = np.nan
    folds = np.arange(100) // 5
    fit, held_out = fit_sparse_regression(basis, targets, folds)
    ridge_held_out = fit_ridge(RidgeSmoother(basis, folds), targets)[1]
    assert (
        compute_rmse(fit(basis) - signal) < compute_rmse(held_out - signal) < compute_rmse(ridge_held_out - signal) / 2
    )


@pytest.mark.parametrize("feature_count", [3, 80])
def test_held_out_ridge_predictions_are_those_of_a_refit(feature_count):
    basis = np.random.default_rng(1).normal(size=(60, feature_count))
    smoother = RidgeSmoother(basis, FOLDS)
    refit = Ridge(0.3 * smoother.penalty_scale[0]).fit(basis[12:], Y[12:])
    np.testing.assert_allclose(smoother.predict_held_out(Y[:, None], 0.3)[:12, 0], refit.predict(basis[:12]), atol=1e-6)


@pytest.mark.parametrize("task_count", [1, 8])
def test_forest_fits_a_signal_closely_and_shrinks_noise(task_count):
    rng = np.random.default_rng(2)
    signal = np.outer(X[:, 0] > 0, 1 + np.arange(task_count) / 8)
    forest, held_out = fit_forest(X, signal, FOLDS, 32, 1, rng)
    assert compute_rmse(forest(X) - signal) < compute_rmse(held_out - signal) / 2 < 0.2
    noise = rng.normal(size=signal.shape)
    forest, held_out = fit_forest(X, noise, FOLDS, 32, 1, rng)
    assert forest(X).std(0).max() < 0.3
    assert np.corrcoef(held_out.ravel(), noise.ravel())[0, 1] < 0.3


def test_forest_stops_early_only_if_it_adds_nothing_to_the_reference():
    targets = Y[:, None]
    references = targets, np.zeros_like(targets)
    forests = [fit_forest(X, targets, FOLDS, 64, 2, np.random.default_rng(0), means)[0] for means in references]
    assert [len(forest.root_indices) for forest in forests] == [16, 64]


def test_boosted_trees_recover_additive_steps():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(1200, 8))
    signal = (points[:, :4] > 0) @ rng.normal(size=(4, 2))
    targets = signal[:600] + 0.2 * rng.normal(size=(600, 2))
    trees, held_out = fit_boosted_trees(points[:600], targets, np.arange(600) // 30, np.zeros_like(targets), rng)
    test_error = compute_rmse(trees(points[600:]) - signal[600:])
    assert test_error < 0.25 * signal.std(0).mean()
    assert compute_rmse(held_out - signal[:600]) > 0.9 * test_error


@given(sign=st.sampled_from([-1.0, 1.0]), y=st.floats(-50, 50))
def test_a_warp_inverts_on_the_real_line(sign, y):
    warp = LogWarp(sign, -3 * sign, -2.0, 2.0, 0.2, 0.5)
    assert warp.apply_inverse(warp(np.array([y])))[0] == pytest.approx(y, abs=1e-9)


@pytest.mark.parametrize("inducing_points", [None, X[::4]])
@pytest.mark.parametrize("noise_factors", [(1.0, 1.0), (0.25, 4.0)])
def test_adding_rows_equals_conditioning_on_all_rows(inducing_points, noise_factors):
    noise = np.linspace(0.02, 0.2, 60)

    def condition_on(rows):
        means = condition_mean(
            KERNEL, X[rows], TWO_TASKS[rows], noise[rows], FOLDS[rows], inducing_points, noise_factors
        )[0]
        weights = np.c_[means[0].weights[:, 0], means[1].weights[:, 1]]
        return means[0]._replace(weights=weights, noise_factors=np.array(noise_factors))

    updated = condition_on(slice(40))
    for rows in (slice(40, 50), slice(50, 60)):
        updated = updated.add_rows(X[rows], TWO_TASKS[rows], noise[rows])
    np.testing.assert_allclose(updated(X + 0.1), condition_on(slice(60))(X + 0.1), atol=1e-7)
