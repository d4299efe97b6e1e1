"""Archimedean copulas over NumPyro marginals, against pyvinecopulib and in a user's own model."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import pyvinecopulib as pv
from numpy.testing import assert_allclose
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from scipy import special, stats

from copula_ppl import ArchimedeanCopula


def create_reference_copula(kind, theta):
    return pv.Bicop(family=getattr(pv.BicopFamily, kind), parameters=np.array([[theta]]))


@pytest.mark.parametrize(("kind", "theta"), [("frank", -4.0), ("joe", 2.5)])
def test_densities_gradients_and_samples(x64, kind, theta):
    y = np.concatenate([np.random.default_rng(0).normal(size=(20, 2)), [[-40, 40], [40, 40], [1, np.nan]]])

    @jax.jit
    def evaluate(theta, key):
        def create_copula(theta):
            return ArchimedeanCopula([dist.Normal(1.0, 2.0), dist.Normal(0.0, 1.0)], kind, theta)

        value, pull_back = jax.vjp(lambda theta: create_copula(theta).log_prob(y), theta)
        return value, pull_back(jnp.ones(len(y)))[0], create_copula(theta).sample(key, (10_000,))

    value, gradient, draws = jax.device_get(evaluate(theta, jax.random.key(0)))
    normal = stats.norm([1, 0], [2, 1])
    reference = create_reference_copula(kind, theta)
    assert_allclose(
        value[:20], np.log(reference.pdf(normal.cdf(y[:20]))) + normal.logpdf(y[:20]).sum(1), atol=1e-8, rtol=0
    )
    assert value[-1] == pytest.approx(stats.norm(1, 2).logpdf(1))
    forward, backward = (np.asarray(evaluate(theta + step, jax.random.key(0))[0]).sum() for step in (1e-5, -1e-5))
    assert gradient == pytest.approx((forward - backward) / 2e-5, rel=1e-5)
    assert stats.kendalltau(*draws.T).statistic == pytest.approx(reference.tau, abs=0.02)
    corners = np.array([[0.05, 0.05], [0.95, 0.95], [0.5, 1 - 1e-9]])
    assert_allclose((normal.cdf(draws)[:, None] < corners).all(-1).mean(0), reference.cdf(corners), atol=0.012)


def test_binary_censored_and_missing_entries(x64):
    y = np.array([[1, 0.5], [0, 0.5], [1, 0.5], [1, 0.5], [np.nan, 0.5]])
    censored = np.array([[0, 0], [0, 0], [0, -1], [0, 1], [0, 1]])

    def compute_log_prob(parameters):
        return ArchimedeanCopula(
            [dist.Bernoulli(parameters[1]), dist.Normal()], "gumbel", parameters[0], censored=censored
        ).log_prob(y)

    def compute_expected(parameters):
        reference = create_reference_copula("gumbel", parameters[0])
        v = special.ndtr(0.5)
        (h,), (joint_cdf,) = (
            function(np.array([[1 - parameters[1], v]])) for function in (reference.hfunc2, reference.cdf)
        )
        return np.log(
            [
                (1 - h) * stats.norm.pdf(0.5),
                h * stats.norm.pdf(0.5),
                v - joint_cdf,
                parameters[1] - v + joint_cdf,
                1 - v,
            ]
        )

    parameters = np.array([2.0, 0.3])
    gradient, value = jax.jit(
        jax.grad(lambda parameters: (lambda value: (value.sum(), value))(compute_log_prob(parameters)), has_aux=True)
    )(parameters)
    assert_allclose(value, compute_expected(parameters), atol=1e-8)
    assert_allclose(
        gradient,
        [(compute_expected(parameters + h) - compute_expected(parameters - h)).sum() / 2e-6 for h in 1e-6 * np.eye(2)],
        rtol=1e-5,
    )


def test_nuts_svi_and_predictive_in_float32():
    def model(y=None):
        theta = numpyro.sample("theta", dist.LogNormal(0, 1))
        loc = numpyro.sample("loc", dist.Normal(0, 3))
        with numpyro.plate("row", 300):
            numpyro.sample("y", ArchimedeanCopula([dist.Normal(loc, 1.0)] * 3, "clayton", theta), obs=y)

    @jax.jit
    def run_inference(key):
        y = Predictive(model, {"theta": jnp.array([2.0]), "loc": jnp.array([1.0])})(key)["y"][0]
        mcmc = MCMC(NUTS(model), num_warmup=100, num_samples=100, progress_bar=False)
        mcmc.run(key, y)
        guide = AutoNormal(model)
        svi = SVI(model, guide, numpyro.optim.Adam(0.02), Trace_ELBO())
        state = jax.lax.fori_loop(0, 400, lambda _, state: svi.update(state, y)[0], svi.init(key, y))
        return jax.tree.map(jnp.mean, mcmc.get_samples()), guide.median(svi.get_params(state))

    for estimates in run_inference(jax.random.key(0)):
        assert estimates["theta"] == pytest.approx(2, abs=0.35)
        assert estimates["loc"] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("task_count", "kind", "theta", "message"),
    [
        (2, "normal", 1.0, "kind"),
        (2, "clayton", 0.0, "theta must be above 0"),
        (2, "gumbel", [2.0, 0.5], "theta must be at least 1.*negative dependence"),
        (3, "frank", -1.0, "negative dependence"),
        (2, "joe", np.nan, "theta must be finite"),
        (2, "joe", "strong", "theta must be a number"),
        (2, "joe", np.ones(3), "shape of theta"),
    ],
)
def test_invalid_arguments_are_named(task_count, kind, theta, message):
    with pytest.raises(ValueError, match=message):
        ArchimedeanCopula([dist.Normal(np.zeros(2))] * task_count, kind, theta)


def test_too_many_discrete_entries_raise():
    with pytest.raises(ValueError, match="at most 12 discrete"):
        jax.eval_shape(ArchimedeanCopula([dist.Bernoulli(0.5)] * 13, "joe", 2.0).log_prob, np.ones(13))
