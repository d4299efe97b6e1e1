import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special, stats

import copula_ppl as cp


def sample_latent_scores(rng, row_count, task_count, correlation):
    return rng.multivariate_normal(
        np.zeros(task_count), correlation + (1 - correlation) * np.eye(task_count), row_count
    )


@pytest.mark.slow
def test_mixed_outputs_with_missing_and_censored_values_recover_the_latent_correlation():
    rng = np.random.default_rng(0)
    z = sample_latent_scores(rng, 3000, 3, 0.6)
    Y = pd.DataFrame({"n": stats.poisson(0.5).ppf(special.ndtr(z[:, 0])), "yes": np.where(z[:, 1] > 0.3, "y", "n")})
    Y = Y.assign(level=np.minimum(z[:, 2], 0.5)).mask(rng.random((3000, 3)) < 0.15)
    model = cp.MultiTaskCopula(cp.Linear({"level": "normal"})).fit(None, Y, censored={"level": 1 * (z[:, 2] > 0.5)})
    joint = model.predict_dist()
    assert [family.name for family in model.families_.values()] == ["poisson", "bernoulli", "normal"]
    assert model.task_levels_ == {"yes": ["n", "y"]}
    np.testing.assert_allclose(joint.correlation()[0][np.triu_indices(3, 1)], 0.6, atol=0.05)
    np.testing.assert_allclose(joint.mean()[0], [0.5, special.ndtr(-0.3), 0], atol=0.05)
    counts = joint.sample(200, random_state=0)[..., 0]
    assert (counts == counts.round()).all()


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_informative_missingness_does_not_bias_the_marginal():
    Y = sample_latent_scores(np.random.default_rng(1), 3000, 2, 0.8)
    Y[Y[:, 0] > 0, 1] = np.nan
    draws = cp.MultiTaskCopula().fit(None, Y).predict_dist().sample(20_000, random_state=0)[:, 0]
    np.testing.assert_allclose([draws[:, 1].mean(), draws[:, 1].std()], [0, 1], atol=0.1)
    assert np.corrcoef(draws.T)[0, 1] == pytest.approx(0.8, abs=0.05)


@pytest.mark.slow
def test_discrete_families_agree_with_statsmodels_and_the_truth():
    rng = np.random.default_rng(2)
    X = pd.DataFrame({"x": rng.normal(size=2000), "effort": rng.uniform(0.5, 20, 2000)})
    nonzero_mask = rng.random(2000) > special.expit(X.x - 1)
    Y = pd.DataFrame(
        {
            "catch": nonzero_mask * rng.negative_binomial(3, 3 / (3 + X.effort * np.exp(0.5 * X.x))),
            "cost": nonzero_mask * rng.gamma(2, np.exp(-0.4 * X.x)),
            "grade": np.array([1, 2, 5])[np.digitize(X.x + rng.logistic(size=2000), [-1, 0.5])],
            "assay": np.maximum(X.x + rng.normal(size=2000), 0),
            "always": True,
        }
    )
    family = {
        "catch": cp.families.ZeroInflatedNegativeBinomial("effort"),
        "cost": "hurdle_gamma",
        "grade": "ordinal",
        "assay": cp.families.Censored("normal", lower=0),
    }
    model = cp.MultiTaskCopula(cp.Linear(family, scale="constant"), cp.Independent(), cp.SVI(num_samples=50)).fit(X, Y)
    posterior = model.to_arviz().posterior.mean(("chain", "draw"))
    np.testing.assert_allclose(posterior["coef"].sel(feature="x")[:4], [0.5, -0.4, 1, 1], atol=0.1)
    assert posterior["coef"].sel(feature="effort", task="catch") == 0

    logit_probabilities = sm.Logit(1.0 * (Y.cost == 0), sm.add_constant(X)).fit(disp=0).predict()[:200]
    X = X[:200]
    Y = Y[:200]
    joint = model.predict_dist(X)
    np.testing.assert_allclose(
        joint.marginal_cdf(0 * Y.astype(float) + [0, 0, 1, 0, 0])[:, 1], logit_probabilities, atol=0.04
    )
    assert (joint.mean()[:, 4] > 0.99).all()
    assert np.isfinite(joint.log_prob(Y.assign(always=False))).all()
    with pytest.raises(ValueError, match=r"exposure of the output 'catch'"):
        model.predict(X.assign(effort=0.0))
    with pytest.raises(ValueError, match="'grade'"):
        joint.log_prob(Y.assign(grade=3))


def test_a_user_model_accepts_counts():
    def sample_marginals(X):
        numpyro.sample("y0", dist.Poisson(jnp.exp(numpyro.sample("w", dist.Normal()) * X[:, 0])))

    rng = np.random.default_rng(3)
    X = rng.normal(size=(300, 1))
    y = rng.poisson(np.exp(0.7 * X))
    model = cp.MultiTaskCopula(sample_marginals).fit(X, y)
    assert model.predict([[1.0]])[0, 0] == pytest.approx(np.exp(0.7), rel=0.12)
    with pytest.raises(ValueError, match="'y0' of Y has the value"):
        model.fit(X, y + 0.5)


@pytest.mark.parametrize(
    ("family", "values", "message"),
    [
        ("poisson", [1, -1, 2], "'y' of Y has the value -1"),
        ("poisson", [1, 0.5, 2], "'y' of Y has the value 0.5"),
        (cp.families.Ordinal([1, 2]), [1, 2, 3], "'y' of Y has the value 3"),
        (cp.families.Poisson("effort"), [1, 0, 2], "exposure of the output 'y'"),
        ("auto", [np.nan] * 3, "'y' of Y has no observed value"),
        ("auto", ["low", "mid", "high"], "'y' of Y has 3 levels without an order"),
        (cp.families.Censored("normal", lower=1), [0, 1, 2], "'y' of Y has the value 0"),
    ],
)
def test_errors_name_the_output(family, values, message):
    with pytest.raises(ValueError, match=message):
        cp.MultiTaskCopula(cp.Linear(family)).fit({"effort": [1, 0, 2]}, {"y": values})
