"""Intervals and selection frequencies, against simulations and Fisher's formula."""

import pickle

import numpy as np
import pytest
from scipy import signal, stats

from copula_ppl.dependence import SpaGraphR, StaticGraph
from copula_ppl.dependence.graphical import _bootstrap

TASK_COUNT = 6
LAGS = np.abs(np.subtract.outer(range(TASK_COUNT), range(TASK_COUNT)))
PAIR_INDICES = np.triu_indices(TASK_COUNT, 1)
CHAIN_CORRELATION = 0.5**LAGS


def sample_scores(row_count, seed=0):
    return np.random.default_rng(seed).multivariate_normal(np.zeros(TASK_COUNT), CHAIN_CORRELATION, row_count)


def compute_partial_correlations(covariance):
    precision = np.linalg.inv(covariance)
    return (-precision / np.sqrt(np.outer(np.diag(precision), np.diag(precision))))[PAIR_INDICES]


def compute_interval_widths(Z, **options):
    edges = StaticGraph(random_state=0).fit(None, Z).edge_summary(None, **options)
    return edges.upper - edges.lower


def test_intervals_cover_and_absent_edges_are_rarely_selected():
    summaries = [
        StaticGraph(random_state=seed).fit(None, sample_scores(300, seed)).edge_summary(None) for seed in range(15)
    ]
    _, lower, upper, frequency = np.concatenate(summaries, axis=1)
    covered_mask = (lower <= compute_partial_correlations(CHAIN_CORRELATION)) & (
        compute_partial_correlations(CHAIN_CORRELATION) <= upper
    )
    edge_mask = LAGS[PAIR_INDICES] == 1
    assert 0.82 < covered_mask[:, edge_mask].mean() < 0.98
    assert 0.82 < covered_mask[:, ~edge_mask].mean() < 0.98
    assert frequency[:, edge_mask].mean() > 0.95
    assert frequency[:, ~edge_mask].mean() < 0.12


def test_intervals_match_fisher_z_under_a_large_penalty():
    Z = sample_scores(1000)
    edges = StaticGraph(penalty=0.3, random_state=0).fit(None, Z).edge_summary(None, level=0.8)
    expected = np.tanh(
        np.arctanh(compute_partial_correlations(Z.T @ Z)) + stats.norm.ppf(0.9) / np.sqrt(len(Z) - TASK_COUNT)
    )
    edge_mask = LAGS[PAIR_INDICES] == 1
    np.testing.assert_allclose(edges.upper[0, edge_mask], expected[edge_mask], atol=0.012)
    assert (edges.partial_correlation[0, edge_mask] < expected[edge_mask] - 0.15).all()


def test_autocorrelation_and_uncertain_scores_widen_the_intervals():
    Z = sample_scores(1000)
    assert (
        compute_interval_widths(signal.lfilter([0.6], [1, -0.8], Z, axis=0)).mean()
        > 1.4 * compute_interval_widths(Z).mean()
    )

    def sample_score_bounds(row_indices, replicate_count, rng):
        return (Z[row_indices] + 0.3 * rng.normal(size=(replicate_count, 1, TASK_COUNT)),) * 2

    assert compute_interval_widths(Z, rescore=sample_score_bounds).mean() > 1.4 * compute_interval_widths(Z).mean()


def test_a_local_edge_is_selected_only_in_its_region():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (1000, 2))
    Z = rng.normal(size=(1000, TASK_COUNT))
    rho = 0.7 * (X[:, 0] > 0)
    Z[:, 1] = rho * Z[:, 0] + np.sqrt(1 - rho**2) * Z[:, 1]
    model = SpaGraphR(random_state=0).fit(X, Z)
    probability = model.edge_probability(X)
    np.testing.assert_array_equal(probability, probability.mT)
    assert probability[X[:, 0] > 0.4, 0, 1].mean() > 0.9
    assert probability[X[:, 0] < -0.4, 0, 1].mean() < 0.25
    assert probability[:, 2:, :2].mean() < 0.1

    edges = model.edge_summary(X)
    average_edges = model.edge_summary(None)
    assert ((edges.lower[:, 0] <= rho) & (rho <= edges.upper[:, 0])).mean() > 0.7
    assert average_edges.lower[0, 0] < rho.mean() < average_edges.upper[0, 0]
    np.testing.assert_allclose(average_edges.partial_correlation[0], edges.partial_correlation.mean(0), atol=1e-12)
    np.testing.assert_allclose(average_edges.frequency[0], probability.mean(0)[PAIR_INDICES], atol=1e-12)


def test_the_replicates_are_fixed_by_the_fit_and_dropped_by_the_next():
    model = StaticGraph().fit(None, sample_scores(100))
    unpickled_model = pickle.loads(pickle.dumps(model))
    expected = model.edge_probability()
    np.testing.assert_array_equal(unpickled_model.edge_probability(), expected)
    assert model.fit(None, sample_scores(100)[:, :1]).edge_probability().shape == (1, 1, 1)


def test_a_forbidden_edge_is_certainly_absent():
    edges = StaticGraph(forbidden=[(0, 1)], random_state=0).fit(None, sample_scores(100)).edge_summary(None)
    assert not np.array(edges)[:, 0, 0].any()


def test_large_data_are_represented_by_runs_of_rows(monkeypatch):
    monkeypatch.setattr(_bootstrap, "MAX_ROWS", 500)
    Z = sample_scores(5000)
    assert compute_interval_widths(Z).mean() == pytest.approx(compute_interval_widths(Z[:500]).mean(), rel=0.2)
