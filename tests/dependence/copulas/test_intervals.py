"""Scores that are intervals or missing."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from copula_ppl.dependence import Independent, SpaGraphR, StaticGraph, impute_scores, latent_correlation

THRESHOLDS = {"b": [0.3], "p": stats.norm.isf(stats.poisson(0.5).sf(np.arange(15)))}
RNG = np.random.default_rng


def create_equicorrelation(task_count, correlation):
    return correlation + (1 - correlation) * np.eye(task_count)


def sample_scores(row_count, task_count, correlation, seed=0):
    return RNG(seed).multivariate_normal(
        np.zeros(task_count), create_equicorrelation(task_count, correlation), row_count, method="cholesky"
    )


def discretize_scores(z, kinds):
    """Return the intervals of Poisson (p), binary (b) and normal (n) outputs."""
    lower = z.copy()
    upper = z.copy()
    for task, kind in enumerate(kinds):
        if kind in THRESHOLDS:
            thresholds = np.r_[-np.inf, THRESHOLDS[kind], np.inf]
            level = np.searchsorted(thresholds, z[:, task])
            lower[:, task] = thresholds[level - 1]
            upper[:, task] = thresholds[level]
    return lower, upper


def test_draws_match_rejection_sampling():
    lower = np.array([[0, -1, -np.inf, -np.inf]])
    upper = np.array([[np.inf, 0.5, 1, np.inf]])
    z = sample_scores(200_000, 4, 0.8)
    accepted_draws = z[((z > lower) & (z < upper)).all(1)]
    draws = impute_scores(lower, upper, create_equicorrelation(4, 0.8), 10_000, RNG(1))[:, 0]
    np.testing.assert_allclose(draws.mean(0), accepted_draws.mean(0), atol=0.02)
    np.testing.assert_allclose(np.cov(draws.T), np.cov(accepted_draws.T), atol=0.02)


def test_missing_values_and_far_tails_are_exact_under_each_rows_correlation():
    lower = np.array([[2, -np.inf, -np.inf], [0, 40, -np.inf]])
    upper = np.array([[2, np.inf, np.inf], [0, np.inf, np.inf]])
    matrices = np.array([create_equicorrelation(3, 0.99), create_equicorrelation(3, 0.6)])
    z = impute_scores(lower, upper, lambda rows: matrices[rows], 5000, RNG(0))
    assert ((z >= lower) & (z <= upper)).all()
    assert stats.kstest(z[:, 0, 1], stats.norm(1.98, np.sqrt(1 - 0.99**2)).cdf).pvalue > 0.001
    assert stats.kstest(z[:, 1, 1], stats.truncnorm(50, np.inf, scale=0.8).cdf).pvalue > 0.001


@pytest.mark.parametrize("degradation", ["none", "missing", "censored"])
def test_latent_correlations_are_recovered(degradation):
    estimates = []
    for seed in range(1 if degradation == "none" else 5):
        lower, upper = discretize_scores(sample_scores(3000, 3, 0.6, seed), "pbn")
        if degradation == "missing":
            missing_mask = RNG(seed + 10).random(lower.shape) < 0.4
            lower[missing_mask] = -np.inf
            upper[missing_mask] = np.inf
        if degradation == "censored":
            limits = np.array([THRESHOLDS["p"][0], 0.3, stats.norm.isf(0.3)])
            lower, upper = np.minimum(lower, limits), np.where(lower >= limits, np.inf, upper)
        estimates.append(StaticGraph(random_state=0).fit(None, lower, upper).correlation_)
    np.testing.assert_allclose(np.mean(estimates, 0), create_equicorrelation(3, 0.6), atol=0.05)


def test_missing_values_that_depend_on_another_score_do_not_bias_the_correlation():
    z = sample_scores(3000, 2, 0.8)
    missing_mask = np.c_[np.zeros(3000, bool), z[:, 0] > 1]
    estimate = latent_correlation(np.where(missing_mask, -np.inf, z), np.where(missing_mask, np.inf, z), RNG(0))
    assert estimate[0, 1] == pytest.approx(0.8, abs=0.06)


def test_a_changing_correlation_of_a_binary_output_is_found():
    x = RNG(1).integers(0, 2, (3000, 1))
    z = sample_scores(3000, 2, 0.0, seed=2)
    z[:, 1] = 0.7 * x[:, 0] * z[:, 0] + np.sqrt(1 - 0.49 * x[:, 0]) * z[:, 1]
    model = SpaGraphR(random_state=0).fit(x, *discretize_scores(z, "bn"))
    np.testing.assert_allclose(model.correlation([[0], [1]])[:, 0, 1], [0, 0.7], atol=0.08)


def test_tiny_tables_of_counts_do_not_overfit():
    models = [
        StaticGraph(random_state=0).fit(None, *discretize_scores(sample_scores(21, 6, 0.0, seed), "p" * 6))
        for seed in range(3)
    ]
    assert np.mean([model.log_density(None, sample_scores(500, 6, 0.0, 9)) for model in models]) > -0.1


def test_tasks_never_observed_together_get_no_edge():
    z = sample_scores(600, 3, 0.6)
    z[:300, 0] = np.nan
    z[300:, 2] = np.nan
    model = StaticGraph(random_state=0).fit(None, z)
    assert model.precision_[0, 2] == 0
    np.testing.assert_allclose(model.correlation_[1, [0, 2]], 0.6, atol=0.12)
    np.testing.assert_array_equal(np.ravel(model.edge_summary(None))[1::3], [0, -1, 1, 0])

    pair = stats.multivariate_normal(cov=model.correlation_[1:, 1:]).logpdf(z[:5, 1:])
    np.testing.assert_allclose(model.log_density(None, z[:5]), pair - stats.norm.logpdf(z[:5, 1:]).sum(1), rtol=1e-9)


def test_one_observed_entry_in_each_row_gives_independence():
    z = np.where(np.arange(600)[:, None] % 6 == np.arange(6), sample_scores(600, 6, 0.5), np.nan)
    X = RNG(0).normal(size=(600, 2))
    model = SpaGraphR().fit(X, z)
    np.testing.assert_array_equal(model.precision(X[:1])[0], np.eye(6))
    np.testing.assert_array_equal(model.edge_probability(X[:1])[0], np.eye(6))


def test_intervals_have_the_width_of_the_tetrachoric_standard_error():
    z = sample_scores(2000, 2, 0.0)
    edges = StaticGraph(random_state=0).fit(None, *discretize_scores(z, "bb")).edge_summary(None)
    error = stats.norm.cdf(0.3) * stats.norm.sf(0.3) / stats.norm.pdf(0.3) ** 2 / np.sqrt(2000)
    assert (edges.upper - edges.lower).item() == pytest.approx(2 * 1.645 * error, rel=0.25)


def test_one_outlier_has_little_influence():
    z = sample_scores(200, 2, 0.8)
    clean = StaticGraph(0).fit(None, z).correlation_[0, 1]
    z[0] = 10, 0
    assert StaticGraph(0).fit(None, z).correlation_[0, 1] > clean - 0.04


def test_frames_are_matched_by_name_and_invalid_intervals_are_named():
    lower, upper = (
        pd.DataFrame(bounds, columns=["a", "b"]) for bounds in discretize_scores(sample_scores(50, 2, 0.5), "bn")
    )
    Independent().fit(None, lower, upper[["b", "a"]])
    with pytest.raises(ValueError, match="'a' of Z is above upper, in row 0"):
        Independent().fit(None, lower.clip(-9, 9) + 20, upper.clip(-9, 9))
    with pytest.raises(ValueError, match="'a' of Z is not finite"):
        Independent().fit(None, upper, lower)
    with pytest.raises(ValueError, match="upper has the shape"):
        Independent().fit(None, lower, upper[:5])
