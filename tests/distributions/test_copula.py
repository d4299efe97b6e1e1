"""The Gaussian copula against SciPy and quadrature, and in a user's own NumPyro model."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, init_to_feasible
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.util import log_density
from scipy import special, stats

from copula_ppl.distributions import GaussianCopula, gaussian_copula_factor, standardise_precision

CORRELATION_2D = np.array([[1, 0.7], [0.7, 1]])
CORRELATION_3D = np.array([[1, 0.6, -0.3], [0.6, 1, 0.2], [-0.3, 0.2, 1]])


def create_correlation(rho):
    return jnp.eye(2) + rho * (1 - jnp.eye(2))


@pytest.mark.parametrize("form", ["correlation", "precision"])
def test_normal_marginals_give_the_multivariate_normal_out_to_40_deviations(x64, form):
    loc = np.array([1.0, -2.0, 0.5])
    scale = np.array([0.1, 3.0, 1.0])
    covariance = CORRELATION_3D * np.outer(scale, scale)
    matrix = CORRELATION_3D if form == "correlation" else np.linalg.inv(covariance)
    y = loc + scale * np.stack(np.meshgrid(*[[-40, -9, -1, 0, 0.3, 6, 40]] * 3), -1).reshape(-1, 3)
    value = jax.jit(
        lambda y: GaussianCopula(list(map(dist.Normal, loc, scale, strict=True)), **{form: matrix}).log_prob(y)
    )(y)
    assert_allclose(value, stats.multivariate_normal(loc, covariance).logpdf(y), rtol=1e-10)


def test_families_and_matrices_that_differ_by_row(x64):
    loc = np.array([0.0, 1.0, -1.0])
    matrices = np.stack([CORRELATION_3D, np.eye(3), CORRELATION_3D[::-1, ::-1]])

    @jax.jit
    def evaluate(loc, matrices, key):
        joint = GaussianCopula([dist.Laplace(loc, 2.0), dist.Weibull(1.5, 2.0), dist.Laplace(-loc, 0.5)], matrices)
        y = joint.sample(key, (20_000,))
        return y, joint.log_prob(y[:5]), joint.mean

    y, value, mean = jax.device_get(evaluate(loc, matrices, jax.random.key(0)))
    oracles = [stats.laplace(loc, 2), stats.weibull_min(2, scale=1.5), stats.laplace(-loc, 0.5)]
    z = np.stack([special.ndtri(oracle.cdf(y[..., i])) for i, oracle in enumerate(oracles)], -1)
    marginal = sum(oracle.logpdf(y[:5, :, i]) - stats.norm.logpdf(z[:5, :, i]) for i, oracle in enumerate(oracles))
    for row, matrix in enumerate(matrices):
        assert_allclose(z[:, row].T @ z[:, row] / len(z), matrix, atol=0.04)
        assert_allclose(value[:, row], marginal[:, row] + stats.multivariate_normal(cov=matrix).logpdf(z[:5, row]))
    assert_allclose(mean, y.mean(0), atol=0.08)


def test_the_density_integrates_to_one_and_agrees_with_the_samples(x64):
    edges = np.linspace(-12, 4, 401), np.linspace(-8, 8, 401)
    u, v = np.meshgrid(*((edge[1:] + edge[:-1]) / 2 for edge in edges), indexing="ij")

    @jax.jit
    def evaluate(grid, key):
        joint = GaussianCopula([dist.Gamma(3.0, 2.0), dist.StudentT(5.0)], CORRELATION_2D)
        return joint.log_prob(grid), joint.sample(key, (20_000,))

    value, y = jax.device_get(evaluate(np.stack([np.exp(u), np.sinh(v)], -1), jax.random.key(0)))
    mass = np.exp(value + u) * np.cosh(v) * 0.04**2
    assert_allclose(mass.sum(), 1, rtol=1e-6)
    for a, b in [(0, 0), (0.4, -0.4), (-0.8, -1.2), (1.2, 0.8)]:
        fraction = np.mean((y[:, 0] < np.exp(a)) & (y[:, 1] < np.sinh(b)))
        assert_allclose(mass[(u < a) & (v < b)].sum(), fraction, atol=0.01)


def test_the_gradient_of_the_density_agrees_with_finite_differences(x64):
    def compute_log_prob(p):
        marginals = [dist.StudentT(p[0], p[1], p[2]), dist.LogNormal(p[3], p[4])]
        return (
            GaussianCopula(marginals, create_correlation(p[5]))
            .log_prob(np.array([[1e6, 0.5], [0.0, 1e-20], [-1, 2]]))
            .sum()
        )

    compute_value_and_gradient = jax.jit(jax.value_and_grad(compute_log_prob))
    point = np.array([4.0, 0.0, 1.5, 0.2, 0.9, 0.5])
    expected = [
        (float(compute_value_and_gradient(point + h)[0]) - float(compute_value_and_gradient(point - h)[0])) / 2e-5
        for h in 1e-5 * np.eye(6)
    ]
    assert_allclose(compute_value_and_gradient(point)[1], expected, rtol=1e-6)


def test_a_value_outside_the_support_has_no_density():
    def compute_log_prob(y):
        return GaussianCopula([dist.Exponential(), dist.Normal()], CORRELATION_2D, validate_args=False).log_prob(y)

    assert_array_equal(jax.jit(compute_log_prob)(np.array([[-1, 0], [1, np.inf], [np.nan] * 2])), [-np.inf, -np.inf, 0])


def test_a_rescaled_precision_keeps_its_zeros(x64):
    precision, correlation = jax.device_get(standardise_precision(np.array([[4, 1, 0], [1, 2, -1], [0, -1, 9.0]])))
    assert precision[0, 2] == 0
    assert_array_equal(np.diag(correlation), 1)
    assert_allclose(precision @ correlation, np.eye(3), atol=1e-14)


# The models run in NumPyro's default float32.


def sample_parameters():
    shape = numpyro.sample("shape", dist.LogNormal(1, 1))
    df = numpyro.sample("df", dist.LogNormal(2, 1))
    rho = numpyro.sample("rho", dist.Uniform(-1, 1))
    return [dist.Gamma(shape, 2.0), dist.StudentT(df, 1.0, 0.5)], create_correlation(rho)


def joint_model(y=None):
    joint = GaussianCopula(*sample_parameters())
    with numpyro.plate("row", 300):
        numpyro.sample("y", joint, obs=y)


def factor_model(y):
    marginals, correlation = sample_parameters()
    with numpyro.plate("row", len(y)):
        values = [numpyro.sample(f"y{i}", marginal, obs=y[:, i]) for i, marginal in enumerate(marginals)]
        gaussian_copula_factor("copula", marginals, values, correlation)


@pytest.fixture(scope="module")
def data():
    u = special.ndtr(np.random.default_rng(0).multivariate_normal([0, 0], CORRELATION_2D, 300))
    return np.stack([stats.gamma.ppf(u[:, 0], 3, scale=0.5), stats.t.ppf(u[:, 1], 4, 1, 0.5)], -1)


def run_nuts(model, *arguments, draw_count=60):
    def run_inference(key):
        mcmc = MCMC(NUTS(model, max_tree_depth=4), num_warmup=80, num_samples=draw_count, progress_bar=False)
        mcmc.run(key, *arguments)
        return mcmc.get_samples()

    return jax.device_get(jax.jit(run_inference)(jax.random.key(0)))


def test_nuts_recovers_the_correlation_of_a_gamma_and_a_student_t(data):
    draws = run_nuts(joint_model, data)
    assert draws["rho"].dtype == np.float32
    assert_allclose(draws["rho"].mean(), 0.7, atol=0.06)
    assert_allclose(draws["shape"].mean(), 3, rtol=0.1)
    assert_allclose(np.median(draws["df"]), 4, rtol=0.4)


def test_svi_recovers_the_correlation_through_the_factor(data):
    def run_inference(key):
        guide = AutoNormal(factor_model, init_loc_fn=init_to_feasible)
        svi = SVI(factor_model, guide, numpyro.optim.Adam(lambda step: 0.1 / (1 + step / 30)), Trace_ELBO())
        return guide.median(svi.run(key, 150, data, progress_bar=False).params)

    fitted = jax.jit(run_inference)(jax.random.key(0))
    assert_allclose(fitted["rho"], 0.7, atol=0.06)
    assert_allclose(fitted["shape"], 3, rtol=0.1)


def test_the_factor_gives_the_density_of_the_distribution(data):
    def compute_log_densities(point):
        return [log_density(model, (data,), {}, point)[0] for model in (joint_model, factor_model)]

    assert_allclose(*jax.jit(compute_log_densities)({"shape": 2.5, "df": 6.0, "rho": 0.4}), rtol=1e-5)


def test_predictive_draws_joint_samples():
    draws = {"shape": np.full(20, 3.0), "df": np.full(20, 4.0), "rho": np.full(20, 0.7)}
    y = np.asarray(jax.jit(lambda key: Predictive(joint_model, draws)(key)["y"])(jax.random.key(0)))
    assert y.shape == (20, 300, 2)
    gamma_draws, student_t_draws = y.reshape(-1, 2).T
    assert_allclose(stats.kendalltau(gamma_draws, student_t_draws).statistic, 2 / np.pi * np.arcsin(0.7), atol=0.025)
    assert stats.kstest(gamma_draws, stats.gamma(3, scale=0.5).cdf).pvalue > 1e-3
    assert stats.kstest(student_t_draws, stats.t(4, 1, 0.5).cdf).pvalue > 1e-3


def test_a_latent_site_stays_in_its_support():
    def model():
        numpyro.sample("y", GaussianCopula([dist.Exponential(), dist.Uniform(2.0, 3.0)], CORRELATION_2D))

    y = run_nuts(model, draw_count=2000)["y"]
    assert ((y > [0, 2]) & (y < [np.inf, 3])).all()
    assert_allclose(y.mean(0), [1, 2.5], atol=0.12)
    assert_allclose(stats.kendalltau(*y.T).statistic, 2 / np.pi * np.arcsin(0.7), atol=0.06)


def create_normals():
    return [dist.Normal(), dist.Normal()]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GaussianCopula(create_normals()), "got neither"),
        (lambda: GaussianCopula(create_normals(), CORRELATION_2D, CORRELATION_2D), "got both"),
        (lambda: GaussianCopula(create_normals(), CORRELATION_3D), r"correlation must have the shape \(..., 2, 2\)"),
        (lambda: GaussianCopula(create_normals(), 2 * CORRELATION_2D), "ones on its diagonal"),
        (lambda: GaussianCopula(create_normals(), np.linalg.cholesky(CORRELATION_2D)), "symmetric.*Cholesky"),
        (lambda: GaussianCopula(create_normals(), precision=[[1, 2], [2, 1]]), "precision must be positive definite"),
        (lambda: GaussianCopula(create_normals(), CORRELATION_2D * np.nan), "NaN or infinite"),
        (lambda: GaussianCopula(dist.Normal(), CORRELATION_2D), "marginals must be a list"),
        (
            lambda: GaussianCopula([dist.Normal(), dist.VonMises(0.0, 1.0)], CORRELATION_2D),
            r"marginals\[1\].*VonMises.*no CDF",
        ),
        (
            lambda: GaussianCopula([dist.Normal(), dist.Normal().mask(False)], CORRELATION_2D),
            r"marginals\[1\] is masked",
        ),
        (lambda: GaussianCopula([dist.Normal(np.zeros(2)).to_event(1)], [[1]]), "must be a scalar distribution"),
        (lambda: GaussianCopula([dist.Normal(np.zeros(3)), dist.Normal(np.zeros(4))], CORRELATION_2D), "batch shapes"),
        (lambda: GaussianCopula(create_normals(), CORRELATION_2D).log_prob(np.zeros(3)), "each of the 2 marginals"),
        (
            lambda: GaussianCopula(create_normals(), [CORRELATION_2D] * 3).log_prob(np.zeros((4, 2))),
            "does not broadcast",
        ),
        (lambda: gaussian_copula_factor("c", create_normals(), [0.0], CORRELATION_2D), "values has 1 arrays"),
        (
            lambda: gaussian_copula_factor("c", create_normals(), [np.zeros(3), np.zeros(4)], CORRELATION_2D),
            "must broadcast",
        ),
        (lambda: gaussian_copula_factor("c", create_normals(), None, CORRELATION_2D), "values is None"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call)
