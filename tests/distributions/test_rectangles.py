"""The Gaussian copula over discrete, censored and missing entries, against SciPy and in a user's model."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import log_density
from scipy import stats

from copula_ppl.distributions import GaussianCopula, gaussian_copula_factor, gaussian_log_measure, log_likelihood

CORRELATION = np.array([[1, 0.6, -0.3, 0.5], [0.6, 1, 0.2, 0.7], [-0.3, 0.2, 1, 0.1], [0.5, 0.7, 0.1, 1]])
INF = np.inf


def compute_reference_log_measure(lower, upper, correlation):
    exact_mask = lower == upper
    interval_mask = ~exact_mask & (np.isfinite(lower) | np.isfinite(upper))
    z = lower[exact_mask]
    exact_correlation = correlation[np.ix_(exact_mask, exact_mask)]
    cross_correlation = correlation[np.ix_(exact_mask, interval_mask)]
    value = (
        stats.multivariate_normal(cov=exact_correlation).logpdf(z) - stats.norm.logpdf(z).sum()
        if exact_mask.any()
        else 0
    )
    if not interval_mask.any():
        return value
    coefficients = np.linalg.solve(exact_correlation, cross_correlation)
    conditional = stats.multivariate_normal(
        z @ coefficients, correlation[np.ix_(interval_mask, interval_mask)] - cross_correlation.T @ coefficients, seed=0
    )
    return value + np.log(conditional.cdf(upper[interval_mask], lower_limit=lower[interval_mask]))


def test_every_pattern_of_intervals_and_the_gradient(x64):
    intervals = [(0.4, 0.4), (-INF, -0.2), (-0.5, 1.0), (-INF, INF)]
    lower, upper = np.array(list(itertools.product(intervals, repeat=4)))[::5].transpose(2, 0, 1)
    lower[:3] = [[40, -INF, -INF, -INF], [-INF, 30, 0, -INF], [1, -INF, -INF, -INF]]
    upper[:3] = [[INF, INF, INF, INF], [INF, INF, INF, INF], [1 + 1e-13, INF, INF, INF]]

    def compute_log_measure(t):
        values = gaussian_log_measure(lower + t[0], upper + t[0], CORRELATION + t[1] * (1 - np.eye(4)))
        return values[3:].sum(), values

    compute_value_and_gradient = jax.jit(jax.value_and_grad(compute_log_measure, has_aux=True))
    (_, values), gradient = jax.device_get(compute_value_and_gradient(np.zeros(2)))
    assert_allclose(values[:3], [*stats.norm.logsf([40, 30]), stats.norm.logpdf(1) + np.log(upper[2, 0] - 1)])
    assert_allclose(
        values[3:],
        [compute_reference_log_measure(a, b, CORRELATION) for a, b in zip(lower[3:], upper[3:], strict=True)],
        atol=3e-3,
    )
    t = np.array([0.013, 0.017])  # Away from ties in the order of the entries.
    expected = [
        (float(compute_value_and_gradient(t + h)[0][0]) - float(compute_value_and_gradient(t - h)[0][0])) / 2e-7
        for h in 1e-7 * np.eye(2)
    ]
    assert np.isfinite(gradient).all()
    assert_allclose(compute_value_and_gradient(t)[1], expected, rtol=1e-5)


def test_joint_masses_sum_to_one_and_agree_with_the_samples():
    grid = np.array(
        [*itertools.product(range(9), (0, 1), (0, 1), range(3)), (0.5, 0, 0, 0), (np.nan, 1, np.nan, np.nan)]
    )

    @jax.jit
    def evaluate(key):
        marginals = [dist.Poisson(0.5), dist.Bernoulli(0.3), dist.Bernoulli(0.6), dist.DiscreteUniform(0, 2)]
        joint = GaussianCopula(marginals, CORRELATION)
        return joint.log_prob(grid), joint.sample(key, (10_000,))

    value, y = jax.device_get(evaluate(jax.random.key(0)))
    mass = np.exp(value)
    assert_allclose(mass[-2:], [0, 0.3], rtol=1e-5)
    assert_allclose(mass[:-2].sum(), 1, atol=2e-3)
    assert_array_equal(y, y.round())
    assert_allclose((y == grid[:-2, None]).all(-1).mean(1), mass[:-2], atol=0.012)


def test_continuous_entries_with_missing_values(x64):
    y = np.array([[0.3, np.nan, 1, -2], [np.nan, np.nan, 0.5, 1], [1, 2, 3, 4]])
    value = jax.jit(lambda y: GaussianCopula([dist.Normal()] * 4, CORRELATION).log_prob(y))(y)
    observed_masks = ~np.isnan(y)
    assert_allclose(
        value,
        [
            stats.multivariate_normal(cov=CORRELATION[mask][:, mask]).logpdf(row[mask])
            for row, mask in zip(y, observed_masks, strict=True)
        ],
    )


def model(y, censored, as_factor=False):
    loc = numpyro.sample("loc", dist.Normal())
    rho = numpyro.sample("rho", dist.Uniform(-1, 1))
    marginals = [dist.Normal(loc), dist.Bernoulli(0.5)]
    correlation = jnp.eye(2) + rho * (1 - np.eye(2))
    with numpyro.plate("row", len(y)):
        if as_factor:
            for i, marginal in enumerate(marginals):
                numpyro.factor(f"y{i}", log_likelihood(marginal, y[:, i], censored[:, i]))
            gaussian_copula_factor("copula", marginals, y, correlation, censored=censored)
        else:
            numpyro.sample("y", GaussianCopula(marginals, correlation, censored=censored, num_points=8), obs=y)


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    z = rng.multivariate_normal([0, 0], CORRELATION[:2, :2], 300)
    y = np.where(rng.random(z.shape) < 0.1, np.nan, np.c_[np.minimum(z[:, 0], 0.5), z[:, 1] > 0])
    return y, (z > [0.5, INF]).astype(int)


def test_nuts_recovers_the_correlation_of_censored_binary_and_missing_entries(data):
    def run_inference(key):
        mcmc = MCMC(NUTS(model, max_tree_depth=2), num_warmup=40, num_samples=40, progress_bar=False)
        mcmc.run(key, *data, init_params={"loc": jnp.float32(0.5), "rho": jnp.float32(0)})
        return mcmc.get_samples()

    draws = jax.device_get(jax.jit(run_inference)(jax.random.key(0)))
    assert_allclose([draws["loc"].mean(), draws["rho"].mean()], [0, 0.6], atol=0.12)


def test_the_factor_completes_the_marginal_likelihoods(x64, data):
    y, censored = (table[:25] for table in data)
    value = jax.jit(lambda point: log_density(model, (y, censored, True), {}, point)[0])({"loc": 0.0, "rho": 0.6})
    lower = np.where(np.isnan(y), -INF, np.c_[y[:, 0], np.where(y[:, 1] == 1, 0, -INF)])
    upper = np.where(np.isnan(y) | (censored == 1), INF, np.c_[y[:, 0], np.where(y[:, 1] == 1, INF, 0)])
    expected = sum(
        map(
            functools.partial(compute_reference_log_measure, correlation=CORRELATION[:2, :2]), lower, upper, strict=True
        )
    )
    prior = stats.norm.logpdf(0) + np.log(0.5)
    assert_allclose(value, prior + expected + stats.norm.logpdf(y[lower == upper]).sum(), atol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"censored": [0, 0, 2, 0]}, "censored must hold only"),
        ({"censored": [0, 1]}, "censored has the shape"),
        ({"num_points": 0}, "num_points must be"),
    ],
)
def test_errors_name_the_argument(options, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: GaussianCopula([dist.Normal()] * 4, CORRELATION, **options))
