import numpy as np
import pandas as pd
import pytest
from scipy import stats

import copula_ppl as cp


def fit_model(marginals, X, Y):
    return cp.MultiTaskCopula(marginals, cp.Independent()).fit(X, Y)


@pytest.mark.slow
def test_mixed_families_recover_their_coefficients_in_the_users_units():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": rng.normal(50, 10, 1500), "one": 1.0, "dose": rng.normal(0, 0.01, 1500)})
    signal = 0.05 * (X.age - 50) + 30 * X.dose
    Y = pd.DataFrame(
        {
            "cost": rng.gamma(4, 1000 * np.exp(signal) / 4),
            "low": 10 * signal + rng.gamma(2, size=1500),
            "heavy_tailed": signal + 0.3 * rng.standard_cauchy(1500),
        }
    )
    family = {"cost": "gamma", "low": cp.families.AsymmetricLaplace(0.25), "heavy_tailed": "cauchy"}
    model = fit_model(cp.Linear(family, scale="constant"), X, Y)
    posterior = model.to_arviz().posterior
    coef = posterior["coef"].mean(("chain", "draw"))
    assert list(coef.feature.values) == ["age", "dose"]
    np.testing.assert_allclose(coef, [[0.05, 0.5, 0.05], [30, 300, 30]], rtol=0.15)
    assert float(posterior["scale"].sel(task="cost").mean()) == pytest.approx(0.5, abs=0.03)
    linear_predictor = (
        posterior["intercept"].mean(("chain", "draw")).values + X[["age", "dose"]].to_numpy() @ coef.values
    )
    assert (Y.low < linear_predictor[:, 1]).mean() == pytest.approx(0.25, abs=0.02)
    np.testing.assert_allclose(
        model.predict(X[:8])[:, 2], linear_predictor[:8, 2], atol=0.01
    )  # Cauchy noise has no mean.


@pytest.mark.slow
def test_the_default_follows_a_varying_scale_and_pools_levels():
    rng = np.random.default_rng(1)
    X = pd.DataFrame({"x": rng.uniform(-1, 1, 2000), "site": rng.choice(list("abcdef"), 2000)})
    centre = X.x + X.site.map(dict(zip("abcdef", [-2, -1, 0, 0, 1, 2], strict=True)))
    Y = pd.DataFrame({"u": rng.normal(centre, np.exp(X.x)), "v": rng.normal(-centre, 1)})
    model = fit_model(cp.Linear(), X[:1000], Y[:1000])
    truth = stats.norm(centre, np.exp(X.x)).logpdf(Y.u) + stats.norm(-centre).logpdf(Y.v)
    assert model.predict_dist(X[1000:]).log_prob(Y[1000:]).mean() > truth[1000:].mean() - 0.04
    low, high = model.predict_dist(pd.DataFrame({"x": 0.0, "site": ["c", "new"]})).quantile([0.05, 0.95])[..., 1]
    assert high[1] - low[1] > 1.4 * (high[0] - low[0])


@pytest.mark.slow
@pytest.mark.parametrize("feature_count", [8, 70])
def test_scores_are_out_of_sample(feature_count):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(80, feature_count))
    Y = X @ rng.normal(size=(feature_count, 4)) + rng.normal(size=(80, 4))
    model = fit_model(cp.Linear("normal", cp.priors.Independent(), "constant"), X, Y)
    assert model.marginals_.scores.upper.std() == pytest.approx(1, abs=0.2)
    if feature_count == 8:
        basis = np.linalg.qr(np.c_[np.ones(80), X])[0]
        held_out_residuals = (Y - basis @ basis.T @ Y) / np.sqrt(1 - (basis**2).sum(1, keepdims=True))
        np.testing.assert_allclose(
            model.marginals_.scores.upper, held_out_residuals / held_out_residuals.std(0), atol=0.35
        )


@pytest.mark.parametrize(
    ("marginals", "message"),
    [
        (cp.Linear("gamma"), "'b' of Y has the value -1 in row 1.*positive"),
        (cp.Linear({"c": "normal"}), "family names 'c'"),
        (cp.Linear("gaussian"), "family must be one of"),
        (cp.Linear(cp.families.AsymmetricLaplace(1.5)), "quantile"),
        (cp.Linear(scale="free"), "scale"),
        (cp.Linear(prior="ridge"), "prior"),
        (cp.Linear(prior=cp.priors.Independent(-1)), "strength"),
    ],
)
def test_errors_name_their_cause(marginals, message):
    with pytest.raises(ValueError, match=message):
        fit_model(marginals, None, pd.DataFrame({"a": [1.0, 2, 3], "b": [1.0, -1, 2]}))


@pytest.mark.slow
def test_ragged_tasks_in_shared_units_pool_and_get_no_edges():
    rng = np.random.default_rng(3)
    school = np.r_[rng.integers(29, size=599), 29]
    X = pd.DataFrame({"x": rng.normal(size=600), "band": rng.choice(["a", "b"], 600)})
    levels = rng.normal(50, 3, 30)
    slopes = rng.normal(5, 0.5, 30)
    truth = levels + np.outer(X.x, slopes) + 4 * (X.band == "b").to_numpy()[:, None]
    Y = pd.DataFrame(np.where(school[:, None] == np.arange(30), rng.normal(truth, 4), np.nan))
    model = cp.MultiTaskCopula(cp.Linear("normal", shared_units=True)).fit(X, Y)
    assert np.sqrt(np.mean((model.predict(X) - truth) ** 2)) < 1.6
    assert np.nanstd(np.where(Y.isna(), np.nan, model.marginals_.scores.upper)) == pytest.approx(1, abs=0.06)
    np.testing.assert_array_equal(model.predict_dist(X[:1]).precision()[0], np.eye(30))


def test_the_weights_of_a_varying_scale_start_near_the_truth():
    """From zero, their shared scale can collapse, and SVI then stops at a constant noise."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 2))
    slopes = np.array([0.2, -0.2])
    Y = np.exp(X[:, :1] * slopes) * rng.normal(size=(len(X), 2))
    scale = fit_model(cp.Linear("normal"), X, Y).marginals_.model.parameter_regressions["scale"]
    np.testing.assert_allclose(scale.weight_likelihood.estimate, np.outer([1, 0, 0, 0], slopes), atol=0.08)
