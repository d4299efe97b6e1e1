import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats
from scipy.integrate import trapezoid
from sklearn.exceptions import ConvergenceWarning

import copula_ppl as cp


def sample_gamma_and_t(X):
    w = numpyro.sample("w", dist.Normal(0, 1).expand([2]))
    shape = numpyro.sample("shape", dist.Gamma(2, 0.5))
    df = numpyro.sample("df", dist.Gamma(2, 0.1))
    numpyro.sample("cost", dist.Gamma(shape, shape / jnp.exp(w[0] * X["x"])))
    numpyro.sample("gain", dist.StudentT(df, w[1] * X["x"], 1.0))


def test_a_gamma_and_t_model_recovers_its_correlation_and_is_one_distribution():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    u = stats.norm.cdf(rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 1000))
    Y = pd.DataFrame(
        {"cost": stats.gamma(4, scale=np.exp(x / 2) / 4).ppf(u[:, 0]), "gain": stats.t(6, -x).ppf(u[:, 1])}
    )
    model = cp.MultiTaskCopula(sample_gamma_and_t, cp.StaticGraph()).fit(pd.DataFrame({"x": x}), Y)
    joint = model.predict_dist(pd.DataFrame({"x": [0.3]}))
    assert joint.correlation()[0, 0, 1] == pytest.approx(0.7, abs=0.04)

    cost, gain = np.meshgrid(np.geomspace(0.01, 12, 80), np.sinh(np.linspace(-4, 4, 80)), indexing="ij")
    density = np.exp(joint.log_prob(np.c_[cost.ravel(), gain.ravel()])).reshape(cost.shape)
    draws = joint.sample(40_000, random_state=0)[:, 0]

    def compute_expectation(values):
        return trapezoid(trapezoid(values * density, gain[0]), cost[:, 0])

    assert compute_expectation(1) == pytest.approx(1, abs=5e-3)
    assert compute_expectation(cost * gain) == pytest.approx(draws.prod(1).mean(), abs=0.04)


@pytest.mark.slow
def test_group_effects_are_pooled_and_fresh_for_an_unseen_level():
    def sample_marginals(X):
        effect_scale = numpyro.sample("effect_scale", dist.HalfNormal(3).expand([2]))
        treated = numpyro.sample("treated", dist.Normal(0, 3))
        centre = cp.group_effect("clinic", X["clinic"], effect_scale) + treated * (X["arm"] == "drug")[:, None]
        numpyro.sample("Y", dist.Normal(centre, 0.5).to_event(1))

    rng = np.random.default_rng(1)
    clinic = rng.integers(20, size=400)
    arm = rng.integers(2, size=400)
    effects = rng.normal(0, 2, (20, 2))
    X = pd.DataFrame({"clinic": [f"c{i}" for i in clinic], "arm": np.where(arm, "drug", "none")})
    model = cp.MultiTaskCopula(sample_marginals, cp.Independent()).fit(
        X, rng.normal(effects[clinic] + arm[:, None], 0.5)
    )
    means = model.predict_dist(pd.DataFrame({"clinic": ["c3", "new", "new", "other"], "arm": "none"})).mean_draws()
    np.testing.assert_allclose(means[:, 0].mean(0), effects[3], atol=0.35)
    np.testing.assert_allclose(means[:, 1].std(0), effects.std(0), rtol=0.25)
    assert (means[:, 1] == means[:, 2]).all()
    assert (means[:, 1] != means[:, 3]).all()
    assert "c3" in model.to_arviz().posterior["clinic"].clinic_level


def sample_weight():
    return numpyro.sample("w", dist.Normal())


def sample_without_second_site(X):
    numpyro.sample("y0", dist.Normal(sample_weight()))


def sample_with_centred_features(X):
    numpyro.sample("Y", dist.Normal(sample_weight() * (X - X.mean(0))))


def sample_with_row_trend(X):
    numpyro.sample("Y", dist.Normal(sample_weight() * jnp.arange(len(X))[:, None]))


def sample_with_latent_per_row(X):
    numpyro.sample("Y", dist.Normal(numpyro.sample("level", dist.Normal().expand([len(X), 1]))))


def sample_chained_outputs(X):
    numpyro.sample("y1", dist.Normal(sample_weight() * numpyro.sample("y0", dist.Normal())))


def sample_without_cdf(X):
    numpyro.sample("Y", dist.VonMises(sample_weight(), 1.0))


def sample_positive_outputs(X):
    numpyro.sample("Y", dist.LogNormal(sample_weight()))


def sample_with_numpy(X):
    numpyro.sample("Y", dist.Normal(np.sin(sample_weight() * X)))


@pytest.mark.parametrize(
    ("sample_marginals", "message"),
    [
        (sample_without_second_site, r"no site for the outputs \['y1'\]"),
        (sample_with_centred_features, "depend on each other"),
        (sample_with_row_trend, "depend on each other"),
        (sample_with_latent_per_row, "'level' has a latent value per row"),
        (sample_chained_outputs, "'y1' depends on the value of another output"),
        (sample_without_cdf, "VonMises, which has no CDF"),
        (sample_positive_outputs, "'y1' of Y .* outside the support"),
        (sample_with_numpy, "jax.numpy"),
    ],
)
def test_a_model_that_would_predict_wrongly_raises(sample_marginals, message):
    X, Y = np.random.default_rng(2).normal(size=(2, 30, 2))
    with pytest.raises(ValueError, match=message):
        cp.MultiTaskCopula(sample_marginals).fit(X, Y)


def test_a_derived_site_sees_every_row_and_a_group_effect_works_in_a_plate():
    def sample_marginals(X):
        numpyro.deterministic("average", (sample_weight() * X[:, 0]).mean())
        with numpyro.plate("row", len(X)):
            numpyro.sample("y0", dist.Normal(cp.group_effect("effect", X[:, 1]), 1))

    rng = np.random.default_rng(3)
    X = np.c_[rng.normal(size=40), rng.integers(4, size=40)]
    posterior = cp.MultiTaskCopula(sample_marginals).fit(X, rng.normal(size=40)).to_arviz().posterior
    np.testing.assert_allclose(posterior["average"], posterior["w"] * X[:, 0].mean())
    assert posterior["effect"].shape[2:] == (4,)


def test_a_latent_support_bound_and_a_poor_fit_are_reported():
    def sample_with_latent_bound(X):
        numpyro.sample("y0", dist.Uniform(0, numpyro.sample("top", dist.LogNormal(2, 1))))

    y = np.random.default_rng(4).uniform(0, 10, 100)
    with pytest.warns(ConvergenceWarning, match="bounds an output's support"):
        cp.MultiTaskCopula(sample_with_latent_bound).fit(None, y)
    with pytest.warns(UserWarning, match="'y0' fits poorly"):
        cp.MultiTaskCopula(sample_without_second_site).fit(None, 5 * y)


def test_refits_compile_nothing_unless_a_value_that_the_function_reads_has_changed():
    offset = np.zeros(1)
    compilations = []

    def fit_model(row_count):
        def sample_marginals(X):
            numpyro.sample("y0", dist.Normal(numpyro.sample("w", dist.Normal(0, 1e-3)) + offset * X[:, 0]))

        x = np.linspace(-1, 1, row_count)[:, None]
        return cp.MultiTaskCopula(sample_marginals, cp.Independent()).fit(
            x, np.random.default_rng(row_count).normal(size=row_count)
        )

    def record_compilation(event, *_, **details):
        if event.endswith("backend_compile_duration"):
            compilations.append(details)

    first_model = fit_model(40)
    offset += 0.5
    with pytest.raises(ValueError, match="has changed since it was fitted"):
        first_model.predict([[1.0]])
    assert fit_model(40).predict([[1.0]]) == pytest.approx(0.5, abs=0.01)
    offset = np.zeros(1)
    assert fit_model(40).predict([[1.0]]) == pytest.approx(0, abs=0.01)
    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        assert fit_model(39).predict([[1.0]]) == pytest.approx(0, abs=0.01)
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)
    assert not compilations
