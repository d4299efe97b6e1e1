"""The components of SpaGraphR, against direct transcriptions of their formulas."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from sklearn.covariance import graphical_lasso

from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl.dependence.graphical.spagraphr._metric_learning import compute_metric_loss
from copula_ppl.dependence.graphical.spagraphr._propagation import (
    AnchorLayer,
    Anchors,
    GraphRegression,
    SpaGraphRSettings,
    find_clusters,
    propagate_graphs,
    split_clusters,
)

TASK_COUNT = 6
ALLOWED_MASK = np.ones((TASK_COUNT, TASK_COUNT), dtype=bool)


def standardise_precision(precision):
    D = np.diag(np.sqrt(np.diag(np.linalg.inv(precision))))
    return D @ precision @ D


def sample_precision(rng):
    factor = rng.normal(size=(TASK_COUNT, 2))
    return standardise_precision(np.linalg.inv(factor @ factor.T + 0.2 * np.eye(TASK_COUNT)))


def apply_paper_update(x, z, anchors, bandwidth, gamma, threshold):
    kernel = np.exp(-((anchors.points - x) ** 2).sum(1) / (2 * bandwidth**2))
    S = sum(weight * matrix for weight, matrix in zip(kernel, anchors.precisions, strict=True)) / kernel.sum()
    S = (S - (1 - gamma) / (gamma + (1 - gamma) * z @ S @ z) * np.outer(S @ z, S @ z)) / gamma
    for i, j in np.argwhere(~np.eye(TASK_COUNT, dtype=bool)):
        S[i, j] = np.sign(S[i, j]) * max(abs(S[i, j]) - threshold, 0)
    diagonal_shift = max(0.5 / TASK_COUNT - np.linalg.eigvalsh(S)[0], 0)
    return standardise_precision(S + diagonal_shift * np.eye(TASK_COUNT)), diagonal_shift > 0


@pytest.mark.parametrize(
    ("gamma", "threshold", "is_floored"), [(0.95, 0.0, False), (0.98, 0.3, False), (0.2, 0.01, True)]
)
def test_propagation_matches_the_update_in_the_paper(gamma, threshold, is_floored):
    rng = np.random.default_rng(0)
    anchors = Anchors(rng.uniform(size=(5, 2)), np.array([sample_precision(rng) for _ in range(5)]))
    X = rng.uniform(size=(20, 2))
    Z = rng.normal(size=(20, TASK_COUNT)) * (4 if is_floored else 1)
    layer = AnchorLayer(X, np.ones(20), Z[:, :, None] * Z[:, None, :])
    expected, floored_flags = zip(
        *(apply_paper_update(x, z, anchors, 0.5, gamma, threshold) for x, z in zip(X, Z, strict=True)), strict=True
    )
    result = propagate_graphs(anchors, layer, 0.5, 1 - gamma, np.full((TASK_COUNT, TASK_COUNT), threshold))
    assert any(floored_flags) == is_floored
    np.testing.assert_allclose(result, expected, rtol=1e-8, atol=1e-10)
    np.testing.assert_array_equal(result == 0, np.array(expected) == 0)


def test_a_far_point_takes_the_nearest_anchor():
    anchors = Anchors(np.array([[0.0], [1.0]]), np.array([np.eye(2), 2 * np.eye(2)]))
    np.testing.assert_array_equal(
        anchors.create_smoother(0.1).average_precisions(np.array([[-1e6], [1e6]])), anchors.precisions
    )


def test_seeds_are_the_lasso_on_smoothed_covariances():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(200, 2))
    Z = rng.normal(size=(200, TASK_COUNT)) + rng.normal(size=(200, 1))
    regression = GraphRegression(X, Z[None], np.ones(200), ALLOWED_MASK, np.eye(TASK_COUNT), 1e-12)
    anchors = regression.estimate_anchors(
        SpaGraphRSettings(num_seeds=5, num_layers=0, bandwidth=0.4, support=0, penalty=0.2)
    )
    assert len(anchors.points) == 5
    for point, precision in zip(*anchors, strict=True):
        kernel = np.exp(-((X - point) ** 2).sum(1) / (2 * 0.4**2))
        kernel /= kernel.sum()
        total = (Z.T * kernel) @ Z / (kernel @ kernel) + TASK_COUNT * np.eye(TASK_COUNT)
        correlation = total / np.sqrt(np.outer(np.diag(total), np.diag(total)))
        np.testing.assert_allclose(precision, graphical_lasso(correlation, 0.2, tol=1e-8, enet_tol=1e-10)[1], atol=1e-4)


def test_weights_count_as_repeated_rows_and_imputations_are_averaged():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(150, 2))
    Z = rng.normal(size=(2, 150, TASK_COUNT)) + rng.normal(size=(150, 1))
    counts = rng.integers(0, 3, 150)
    row_indices = np.repeat(np.arange(150), counts)
    settings = SpaGraphRSettings(num_seeds=4, support=1.0)
    weighted_anchors = GraphRegression(X, Z, counts * 1.0, ALLOWED_MASK, np.eye(TASK_COUNT), 1e-14).estimate_anchors(
        settings
    )
    stacked_scores = np.concatenate(Z[:, row_indices])[None]
    half_weights = np.full(2 * len(row_indices), 0.5)
    repeated_regression = GraphRegression(
        np.tile(X[row_indices], (2, 1)), stacked_scores, half_weights, ALLOWED_MASK, np.eye(TASK_COUNT), 1e-14
    )
    for actual, expected in zip(weighted_anchors, repeated_regression.estimate_anchors(settings), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_layers_find_clusters_and_nest():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 4, 200)
    points = np.array([[0, 0], [0, 3], [9, 0], [9, 3]])[labels] + 0.1 * rng.normal(size=(200, 2))
    clustering = find_clusters(points, np.ones(200), 4)
    finer_clustering = split_clusters(points, np.ones(200), clustering)
    assert len(set(zip(clustering.labels, labels, strict=True))) == len(clustering.centres) == 4
    assert len(set(zip(finer_clustering.labels, clustering.labels, strict=True))) == len(finer_clustering.centres) == 8
    assert len(find_clusters(points.round(), np.ones(200), 16).centres) == 4
    np.testing.assert_array_equal(finer_clustering.assign_points(points), finer_clustering.labels)
    np.testing.assert_array_equal(clustering.assign_points(points.round()), clustering.labels)


def test_the_metrics_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(200, 3))
    targets = np.sin(points[:, :2]) + rng.normal(size=(200, 2))
    weights = np.array([1.0, 0.5, 1.5])
    differences = approx_fprime(
        weights, lambda w: compute_metric_loss(w, points, targets, FoldAssignment(200))[0], 2.0**-14
    )
    np.testing.assert_allclose(
        compute_metric_loss(weights, points, targets, FoldAssignment(200))[1], differences, rtol=1e-2, atol=1e-2
    )


@pytest.mark.parametrize(("task_count", "edge_density"), [(6, 0.4), (20, 0.0), (20, 0.12), (20, 1.0)])
def test_sparse_and_dense_graphs_are_rescaled_and_scored_alike(task_count, edge_density):
    rng = np.random.default_rng(0)
    upper = rng.uniform(-1, 1, (3, task_count, task_count)) * np.triu(
        rng.random((task_count, task_count)) < edge_density, 1
    )
    precisions = upper + upper.mT + np.eye(task_count) * (0.1 + np.abs(upper + upper.mT).sum(2, keepdims=True))
    smoother = Anchors(rng.uniform(size=(3, 2)), precisions).create_smoother(0.3)
    X = rng.uniform(size=(40, 2))
    Z = rng.normal(size=(2, 40, task_count))
    expected = np.array(list(map(standardise_precision, smoother.average_precisions(X))))
    np.testing.assert_allclose(smoother.predict_precision(X), expected, rtol=1e-10)
    quadratic, half_log_determinant = smoother.compute_density_terms(X, Z)
    np.testing.assert_allclose(quadratic, np.einsum("cri,rij,crj->cr", Z, expected, Z), rtol=1e-10)
    np.testing.assert_allclose(2 * half_log_determinant, np.linalg.slogdet(expected)[1], atol=1e-10)
