"""The stack's Gaussian processes and blend on large tables."""

import numpy as np
import pytest

from copula_ppl.marginals.kernels import MaternKernel, _conditioning, blend_predictions, condition_mean


@pytest.mark.parametrize(("noise_variance", "expected_dtype"), [(0.1, np.float32), (1e-6, np.float64)])
def test_large_fitc_uses_float32_only_where_it_matches_float64(noise_variance, expected_dtype, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(10_000, 3))
    Y = np.sin(X[:, :2]) + noise_variance**0.5 * rng.normal(size=(len(X), 2))
    kernel = MaternKernel(np.full(3, 0.3), 4.0, 0.1, noise_variance)
    points = X[:60]
    noise_variances = np.full(len(X), noise_variance)
    dtype = _conditioning.choose_fitc_dtype(kernel, points, kernel.compute_whitening(points), X, noise_variance)
    assert dtype == expected_dtype

    def compute_predictions():
        (mean,), held_out_means = condition_mean(kernel, X, Y, noise_variances, np.arange(len(X)) % 4, points)
        return np.vstack([held_out_means[0], mean.add_rows(X, Y, noise_variances)(X)])

    actual = compute_predictions()
    monkeypatch.setattr(_conditioning, "_MIN_FLOAT32_ROWS", np.inf)
    np.testing.assert_allclose(actual, compute_predictions(), atol=0.01 * noise_variance**0.5)


def test_subsampled_blend_of_many_tasks_recovers_inverse_variance_weights():
    rng = np.random.default_rng(0)
    errors = rng.normal(size=(8000, 100, 2)) * [1.0, 2.0]
    weights = blend_predictions(errors, np.zeros((8000, 100)))[1]
    np.testing.assert_allclose(weights, np.tile([0.8, 0.2], (100, 1)), atol=0.03)
