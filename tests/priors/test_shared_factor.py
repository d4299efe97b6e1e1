"""The default prior: invariance to the outputs' signs, pooling, and its MAP penalty."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import Predictive
from scipy.optimize import minimize

import copula_ppl as cp

SIGNS = np.array([1, -1, -1, 1, -1, 1, 1, -1])


def simulate_shared_weights(seed=0, row_count=40, feature_count=10):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, feature_count))
    W = (rng.normal(size=(feature_count, 1)) + 0.1 * rng.normal(size=(feature_count, len(SIGNS)))) * SIGNS / 3
    return X, X @ W + rng.normal(size=(row_count, len(SIGNS))), W


def sample_coefficients(X, Y, prior, inference="svi"):
    marginals = cp.Linear("normal", prior, "constant")
    model = cp.MultiTaskCopula(marginals, dependence=cp.Independent(), inference=inference, random_state=0).fit(X, Y)
    assert model.converged_
    draws = model.to_arviz().posterior["coef"].values
    return draws.reshape(-1, *draws.shape[2:])


@pytest.mark.slow
def test_posterior_is_invariant_to_signs_and_units_and_pools_tasks():
    X, Y, W = simulate_shared_weights()
    multipliers = SIGNS * np.geomspace(1e-3, 1e3, len(SIGNS))
    original = sample_coefficients(X, Y, cp.priors.SharedFactor())
    transformed = sample_coefficients(X, Y * multipliers, cp.priors.SharedFactor()) / multipliers
    assert np.abs((original.mean(0) - transformed.mean(0)) / original.std(0)).max() < 0.25
    least_squares = np.linalg.lstsq(X - X.mean(0), Y)[0]
    assert np.mean((original.mean(0) - W) ** 2) < 0.4 * np.mean((least_squares - W) ** 2)


@pytest.mark.parametrize("other_effect", [0.0, 2.0])
def test_single_coefficient_matches_least_squares(other_effect):
    arm = np.arange(150) % 2.0
    Y = np.outer(arm, [other_effect] * 5 + [0.4]) + np.random.default_rng(0).normal(size=(150, 6))
    draws = sample_coefficients(arm[:, None], Y, cp.priors.SharedFactor())[:, 0, -1]
    (slope, _), covariance = np.polyfit(arm, Y[:, -1], 1, cov=True)
    assert draws.mean() == pytest.approx(slope, abs=0.1 * draws.std())
    assert draws.std() == pytest.approx(covariance[0, 0] ** 0.5, rel=0.1)


def test_map_is_invariant_to_signs():
    X, Y, _ = simulate_shared_weights()
    original, negated = (sample_coefficients(X, Y * signs, cp.priors.SharedFactor(), "map") for signs in (1, SIGNS))
    np.testing.assert_allclose(original, negated * SIGNS, atol=1e-4)


@pytest.mark.parametrize("shape", [(2, 4), (4, 3)])
def test_penalty_and_its_proximal_map(shape):
    weights = np.random.default_rng(0).normal(size=shape)
    ((penalty, _),) = cp.priors.SharedFactor().create_penalty_terms(shape[1])
    first, *others = np.linalg.svdvals(weights) ** 2
    assert penalty(weights) == pytest.approx((first / (shape[1] + 1) + sum(others)) / 2)
    result = minimize(lambda v: ((v - weights.ravel()) ** 2).sum() / 2 + 2 * penalty(v.reshape(shape)), weights.ravel())
    np.testing.assert_allclose(penalty.apply_prox(weights, 2.0).ravel(), result.x, atol=1e-4)


def test_forward_draws_have_no_preferred_sign():
    draws = Predictive(lambda: cp.priors.SharedFactor(1.0)("w", 3, 2), num_samples=4000)(jax.random.key(0))["w"]
    np.testing.assert_allclose(np.cov(np.reshape(draws, (-1, 6)).T), 2 * np.eye(6), atol=0.25)


@pytest.mark.parametrize("settings", [{"min_scale": -1}, {"strength": 1, "min_scale": 1}])
def test_invalid_min_scale_raises(settings):
    with pytest.raises(ValueError, match="min_scale"):
        cp.priors.SharedFactor(**settings).check()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:SVI.s Gaussian guide is a poor approximation")  # That of the scales is.
def test_user_model_pools_tasks_and_labels_the_axes():
    X, Y, W = simulate_shared_weights()
    features, tasks = list("abcdefghij"), list("stuvwxyz")

    def sample_outputs(X):
        basis = jnp.column_stack([X[name] for name in features])
        weights = cp.priors.SharedFactor()("w", len(features), len(tasks))
        cp.priors.Independent(1.0)("subset", 2, len(tasks))
        numpyro.sample("Y", dist.Normal(basis @ weights, 1.0))

    model = cp.MultiTaskCopula(sample_outputs, dependence=cp.Independent(), inference="svi", random_state=0)
    posterior = model.fit(pd.DataFrame(X, columns=features), pd.DataFrame(Y, columns=tasks)).to_arviz().posterior
    means = posterior["w"].mean(("chain", "draw")).sel(feature=features, task=tasks).values
    assert np.mean((means - W) ** 2) < 0.4 * np.mean((np.linalg.lstsq(X, Y)[0] - W) ** 2)
    assert posterior["w_loading"].dims[2:] == ("task",)
    assert posterior["subset"].dims[2:] == ("subset_feature", "task")


@pytest.mark.slow
def test_svi_matches_nuts():
    X, Y, _ = simulate_shared_weights()
    actual, expected = (sample_coefficients(X, Y, cp.priors.SharedFactor(), method) for method in ("svi", "nuts"))
    assert np.abs((actual.mean(0) - expected.mean(0)) / expected.std(0)).max() < 0.3
    np.testing.assert_allclose(actual.std(0), expected.std(0), rtol=0.25)
