"""Mixtures against the models that made their data, and their mode against a grid."""

import numpy as np
import pytest
from scipy import special, stats

import copula_ppl as cp
from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl.marginals.mixture._expectation_maximisation import estimate_mixture_improvement


def compute_components(X):
    """Return the (component, row, task) means and log weights of gated parallel lines, and of crossing lines."""
    x = X[:, 0]
    means = np.array([[x - 2, 2 * x], [x + 2, -2 * x]]).swapaxes(1, 2)
    logit = np.column_stack([1.5 * X[:, 1], np.full(len(x), -0.7)])
    return means, special.log_expit([-logit, logit])


def simulate_data(row_count, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 2))
    means, log_weights = compute_components(X)
    return X, np.where(np.log(rng.random((row_count, 2))) < log_weights[0], *means) + 0.4 * rng.normal(
        size=(row_count, 2)
    )


@pytest.fixture(scope="module")
def model():
    X, Y = simulate_data(400, 0)
    Y[::9, 1] = np.nan
    return cp.MultiTaskCopula(cp.Mixture(), cp.Independent()).fit(X, Y)


def test_recovers_parallel_and_crossing_lines(model):
    X, Y = simulate_data(500, 1)
    means, log_weights = compute_components(X)
    expected_log_density = special.logsumexp(log_weights + stats.norm.logpdf(Y, means, 0.4), 0)
    assert model.converged_
    assert (np.abs((expected_log_density - model.predict_dist(X).marginal_log_prob(Y)).mean(0)) < 0.05).all()


def test_mode_is_the_higher_peak(model):
    X = np.array([[1.0, 0.5], [-1.0, -0.5]])
    np.testing.assert_allclose(model.predict_dist(X).mode(), [[3, 2], [-3, -2]], atol=0.15)


def test_posterior_has_named_components(model):
    posterior = model.to_arviz().posterior
    assert posterior["coef"].dims[2:] == ("component", "feature", "task")
    assert posterior["gate_coef"].dims[2:] == ("gate_component", "gate_feature", "task")
    np.testing.assert_allclose(posterior["intercept"].mean(("chain", "draw"))[:, 0], [-2, 2], atol=0.1)
    np.testing.assert_allclose(posterior["gate_coef"].mean(("chain", "draw"))[0, :, 0], [0, 1.5], atol=0.4)


def test_no_spike_on_a_tied_value():
    X, Y = simulate_data(400, 2)
    Y[::3] = 0
    joint = cp.MultiTaskCopula(cp.Mixture(), cp.Independent()).fit(X, Y).predict_dist(X[:20])
    assert (joint.marginal_log_prob(np.zeros((20, 2))) < 0).all()


def test_screening_distinguishes_mixtures_from_heavy_tails():
    rng = np.random.default_rng(3)
    X, Y = simulate_data(600, 3)
    X_wide = np.hstack([X, rng.normal(size=(600, 12))])
    folds = FoldAssignment(600)
    assert min(estimate_mixture_improvement(features, y, folds) for y in Y.T for features in (X, X_wide)) > 0.3
    assert estimate_mixture_improvement(X_wide, X[:, 0] + rng.normal(size=600), folds) < 0.01
    assert estimate_mixture_improvement(X, X[:, 0] + rng.standard_t(3, size=600), folds) < 0.01
    assert estimate_mixture_improvement(X[:, :0], Y[:, 0], folds) > 0


@pytest.mark.parametrize(
    ("settings", "message"), [({"n_components": 1}, "n_components"), ({"component": "normal"}, "component must")]
)
def test_invalid_settings_raise(settings, message):
    with pytest.raises(ValueError, match=message):
        cp.MultiTaskCopula(cp.Mixture(**settings)).fit(*simulate_data(30, 0))


def test_gaussian_processes_follow_two_curves():
    rng = np.random.default_rng(4)
    X = rng.uniform(-3, 3, (600, 1))
    curves = np.array([np.sin(2 * X) + 1.5, -np.sin(2 * X) - 1.5])
    Y = np.where(rng.random((600, 1)) < 0.5, *curves) + 0.2 * rng.normal(size=(600, 1))
    expected_log_density = special.logsumexp(stats.norm.logpdf(Y, curves, 0.2), 0, b=0.5)
    model = cp.MultiTaskCopula(cp.Mixture(cp.GaussianProcess()), cp.Independent()).fit(X[:400], Y[:400])
    assert abs((expected_log_density[400:] - model.predict_dist(X[400:]).marginal_log_prob(Y[400:])).mean()) < 0.12
