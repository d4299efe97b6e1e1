"""The joint posterior of the marginals and the correlation, against closed-form normal results and quadrature."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import optimize, special, stats

import copula_ppl as cp
from copula_ppl._data.observations import read_outputs
from copula_ppl._fitting.joint_posterior import CopulaLikelihood
from copula_ppl.dependence._lkj import compute_pairwise_uniform_log_density
from copula_ppl.marginals._predictive import Outputs

TRUE_CORRELATION = np.array([[1.0, 0.7, 0.3], [0.7, 1.0, -0.2], [0.3, -0.2, 1.0]])
TASK_NAMES = ["a", "b", "c"]
X_NEW = np.array([[0.5, -1.0], [6.0, 5.0]])  # The second row extrapolates, so the draws differ.


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(120, 2))
    Y = X @ rng.normal(size=(2, 3)) + rng.multivariate_normal(np.zeros(3), TRUE_CORRELATION, 120) * [1, 2, 0.5]
    Y[::7, 0] = Y[::5, 2] = Y[3] = np.nan
    return X, pd.DataFrame(Y, columns=TASK_NAMES)


@pytest.fixture(scope="module")
def model(data):
    # All 100 draws are then in the predictive distribution.
    return cp.MultiTaskCopula(cp.Linear("normal", scale="constant"), cp.LKJ(), cp.SVI(num_samples=100)).fit(*data)


@pytest.fixture(scope="module")
def inference_data(model):
    return model.to_arviz()


def compute_normal_moments(inference_data, x):
    """Return the (draw, task) means and (draw, task, task) covariances at the feature row `x`."""
    coef, intercept, scale, correlation = (
        inference_data.posterior[name].values[0] for name in ("coef", "intercept", "scale", "correlation")
    )
    return intercept + x @ coef, correlation * scale[:, :, None] * scale[:, None]


def compute_log_densities(inference_data, x, y):
    observed_mask = ~np.isnan(y)
    pairs = zip(*compute_normal_moments(inference_data, x), strict=True)
    return np.array(
        [
            stats.multivariate_normal.logpdf(
                y[observed_mask], mean[observed_mask], covariance[np.ix_(observed_mask, observed_mask)]
            )
            for mean, covariance in pairs
        ]
    )


def condition_on_first_task(inference_data, x, value):
    """Return the draws' weights, and the other tasks' means and covariances, conditional on the first at `value`."""
    means, covariances = compute_normal_moments(inference_data, x)
    coefficients = covariances[:, 1:, 0] / covariances[:, :1, 0]
    weights = special.softmax(stats.norm.logpdf(value, means[:, 0], np.sqrt(covariances[:, 0, 0])))
    conditional_covariances = covariances[:, 1:, 1:] - coefficients[:, :, None] * covariances[:, None, 0, 1:]
    return weights, means[:, 1:] + coefficients * (value - means[:, :1]), conditional_covariances


@pytest.mark.slow
def test_posterior_has_a_labelled_correlation_close_to_the_true_one(model, inference_data):
    site = inference_data.posterior["correlation"]
    assert site.dims == ("chain", "draw", "task", "other_task")
    assert list(site["task"].values) == list(site["other_task"].values) == TASK_NAMES
    assert (np.abs(site.mean(("chain", "draw")) - TRUE_CORRELATION) <= 3 * site.std(("chain", "draw"))).all()
    joint = model.predict_dist(X_NEW)
    np.testing.assert_allclose(joint.correlation()[1], site.values[0].mean(0))
    np.testing.assert_allclose(joint.precision()[0] @ joint.correlation()[0], np.eye(3), atol=1e-12)
    np.testing.assert_allclose(joint.kendall_tau()[0], np.arcsin(site.values[0]).mean(0) * 2 / np.pi)


def test_exported_log_likelihood_is_the_joint_one(data, inference_data):
    actual = inference_data.log_likelihood["Y"].isel(chain=0)
    X, Y = data
    for row in (0, 1, 5, 7):
        np.testing.assert_allclose(
            actual.sel(row=row), compute_log_densities(inference_data, X[row], Y.values[row]), atol=1e-8
        )
    assert 3 not in actual["row"]  # It has no observed value.


def test_edges_are_posterior_intervals(model, inference_data):
    precision = np.linalg.inv(inference_data.posterior["correlation"].values[0])
    partial_correlations = -precision[:, 1, 2] / np.sqrt(precision[:, 1, 1] * precision[:, 2, 2])
    edge = model.edges(level=0.8).set_index(["task_a", "task_b"]).loc["b", "c"]
    np.testing.assert_allclose(edge, [partial_correlations.mean(), *np.quantile(partial_correlations, [0.1, 0.9]), 1])
    assert len(model.edges(X_NEW)) == 6


def test_training_scores_are_standard_normal_and_unbounded_where_missing(model, data):
    lower, upper = model.marginals_.scores
    missing_mask = data[1].isna().values
    assert (lower[missing_mask] == -np.inf).all()
    assert (upper[missing_mask] == np.inf).all()
    assert (lower[~missing_mask] == upper[~missing_mask]).all()
    assert upper[~missing_mask].std() == pytest.approx(1, abs=0.1)


def test_density_is_the_average_over_draws(model, inference_data):
    joint = pickle.loads(pickle.dumps(model)).predict_dist(X_NEW)
    Y = joint.mean() + np.array([[0.3, np.nan, -1.0], [1.0, -3.0, 0.4]])
    expected = [
        special.logsumexp(compute_log_densities(inference_data, x, y), b=0.01) for x, y in zip(X_NEW, Y, strict=True)
    ]
    np.testing.assert_allclose(joint.log_prob(Y), expected, atol=1e-8)


def test_samples_and_probabilities_agree_with_the_mixture(model, inference_data):
    joint = model.predict_dist(X_NEW[1:])
    means, covariances = compute_normal_moments(inference_data, X_NEW[1])
    draws = joint.sample(20_000, random_state=0)[:, 0]
    center = means.mean(0)
    total_covariance = covariances.mean(0) + np.cov(means.T, bias=True)
    scale = np.sqrt(np.diag(total_covariance))
    np.testing.assert_allclose(draws.mean(0) / scale, center / scale, atol=0.03)
    np.testing.assert_allclose(np.cov((draws / scale).T), total_covariance / np.outer(scale, scale), atol=0.04)
    assert abs(stats.pearsonr(draws[1:, 0], draws[:-1, 0])[0]) < 0.03
    pairs = zip(means, covariances, strict=True)
    expected = np.mean(
        [stats.multivariate_normal(mean[:2], covariance[:2, :2], seed=0).cdf(center[:2]) for mean, covariance in pairs]
    )
    assert joint.probability(upper={"a": center[0], "b": center[1]})[0] == pytest.approx(expected, abs=1e-4)
    truncated = joint.condition(lower={"a": center[0]})
    np.testing.assert_allclose(truncated.mean()[0], draws[draws[:, 0] > center[0]].mean(0), atol=0.08)


def test_a_condition_reweights_the_draws(model, inference_data):
    joint = model.predict_dist(X_NEW[1:])
    value = joint.mean()[0, 0] + 4
    conditional = joint.condition({"a": value})
    weights, means, covariances = condition_on_first_task(inference_data, X_NEW[1], value)
    stds = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2))
    center = weights @ means
    assert np.abs(center - means.mean(0)).max() > 0.1
    np.testing.assert_allclose(conditional.mean()[0], [value, *center], atol=1e-4)
    np.testing.assert_allclose(conditional.sample(4000, random_state=0).mean((0, 1)), [value, *center], atol=0.1)
    y = conditional.quantile(0.9)
    np.testing.assert_allclose(weights @ stats.norm.cdf(y[0, 1:], means, stds), 0.9, atol=1e-7)
    np.testing.assert_allclose(conditional.marginal_cdf(y)[0], [1, 0.9, 0.9], atol=1e-7)
    expected = np.log(weights @ stats.norm.pdf(y[0, 1:], means, stds))
    np.testing.assert_allclose(conditional.marginal_log_prob(y)[0, 1:], expected, atol=1e-8)
    assert conditional.correlation()[0, 1, 2] == pytest.approx(weights @ (covariances[:, 0, 1] / stds.prod(1)))


def test_mode_is_the_maximum_of_the_average(model, inference_data):
    means, covariances = compute_normal_moments(inference_data, X_NEW[1])
    precisions = np.linalg.inv(covariances)
    log_dets = np.linalg.slogdet(covariances)[1]

    def compute_nll(y):
        return -special.logsumexp(-(np.einsum("si,sij,sj->s", y - means, precisions, y - means) + log_dets) / 2)

    np.testing.assert_allclose(
        model.predict_dist(X_NEW).mode()[1], optimize.minimize(compute_nll, means.mean(0)).x, atol=2e-3
    )


def sample_count_and_size(X):
    numpyro.sample("count", dist.Poisson(jnp.exp(numpyro.sample("log_rate", dist.Normal(0, 1)))))
    numpyro.sample("size", dist.Normal(0, 1))


@pytest.mark.slow
def test_nuts_on_a_user_model_with_counts_and_informative_missingness_matches_quadrature():
    z = np.random.default_rng(1).multivariate_normal(np.zeros(2), TRUE_CORRELATION[:2, :2], 40)
    count = np.where(z[:, 1] < 0.5, stats.poisson.ppf(special.ndtr(z[:, 0]), 3), np.nan)
    size = z[:, 1]
    inference = cp.NUTS(num_warmup=100, num_samples=500, num_chains=1)
    model = cp.MultiTaskCopula(sample_count_and_size, cp.LKJ(concentration=2.0), inference)
    model.fit(None, pd.DataFrame({"count": count, "size": size}))

    log_rate, rho = np.meshgrid(np.linspace(0.4, 1.8, 60), np.linspace(-0.5, 0.98, 75))
    observed_mask = ~np.isnan(count)
    correlation = rho[..., None]
    bounds = special.ndtri(
        stats.poisson.cdf(count[observed_mask] - np.c_[[1, 0]][:, None, None], np.exp(log_rate)[..., None])
    )
    masses = np.diff(special.ndtr((bounds - correlation * size[observed_mask]) / np.sqrt(1 - correlation**2)), axis=0)[
        0
    ]
    weights = special.softmax(np.log(masses + 1e-300).sum(-1) - log_rate**2 / 2 + np.log1p(-(rho**2)))
    posterior_draws = model.marginals_.posterior.draws["log_rate"], model.dependence_.correlation_draws_[:, 0, 1]
    for draws, grid in zip(posterior_draws, (log_rate, rho), strict=True):
        mean = (weights * grid).sum()
        std = np.sqrt((weights * (grid - mean) ** 2).sum())
        assert draws.mean() == pytest.approx(mean, abs=0.2 * std)
        assert draws.std() == pytest.approx(std, rel=0.15)

    conditional = model.predict_dist().condition({"size": 1.0})
    counts = np.arange(30.0)
    masses = np.exp(conditional.log_prob(np.c_[counts, np.full(30, np.nan)]))
    assert masses.sum() == pytest.approx(1)
    assert conditional.quantile(0.8)[0, 0] == np.searchsorted(masses.cumsum(), 0.8)
    assert conditional.mode()[0].tolist() == [masses.argmax(), 1.0]


@pytest.mark.usefixtures("x64")
def test_pairwise_prior_is_an_inverse_wishart_with_its_scales_integrated_out():
    scales = np.exp(np.stack(np.meshgrid(*[np.linspace(-1.8, 2.7, 14)] * 3)).reshape(3, -1))

    def integrate_scales(correlation):
        # With three tasks, the Jacobian from log scales to a covariance is each scale to the fourth power.
        covariances = correlation[..., None] * scales * scales[:, None]
        return special.logsumexp(stats.invwishart.logpdf(covariances, 4, np.eye(3)) + 4 * np.log(scales).sum(0))

    actual = jax.jit(compute_pairwise_uniform_log_density)(np.linalg.cholesky(TRUE_CORRELATION))
    assert actual == pytest.approx(integrate_scales(TRUE_CORRELATION) - integrate_scales(np.eye(3)), abs=0.01)


@pytest.mark.usefixtures("x64")
def test_likelihood_of_censored_values_matches_scipy():
    Y = read_outputs(np.array([[0.3, -0.5, 1.0], [0.2, np.nan, 0.7]]), np.array([[-1, -1, 0], [1, 0, 0]]))
    compute_terms = jax.jit(
        lambda rows: rows.compute_terms([Outputs((0, 1, 2), dist.Normal(0.0, 1.0))], jnp.array(TRUE_CORRELATION))
    )
    marginal, _, _, factor = compute_terms(CopulaLikelihood.from_observations(Y, cp.LKJ().num_points))
    coefficients = TRUE_CORRELATION[:2, 2]
    bivariate_log_mass = stats.multivariate_normal(
        coefficients, TRUE_CORRELATION[:2, :2] - np.outer(coefficients, coefficients), seed=0
    ).logcdf([0.3, -0.5])
    univariate_log_mass = stats.norm.logsf(0.2, 0.3 * 0.7, np.sqrt(1 - 0.3**2))
    np.testing.assert_allclose(
        marginal.sum(1) + factor,
        stats.norm.logpdf([1.0, 0.7]) + np.r_[bivariate_log_mass, univariate_log_mass],
        atol=3e-3,
    )


@pytest.mark.parametrize(("concentration", "shape"), [(None, 1), (1.0, 3), (2.5, 4.5)])
def test_prior_draws_of_each_correlation_are_beta(concentration, shape):
    draws = cp.LKJ(concentration).sample_prior(6, 2000, np.random.default_rng(0))
    for pair in (draws[:, 0, 1], draws[:, 4, 5]):
        assert stats.kstest(pair, stats.beta(shape, shape, -1, 2).cdf).pvalue > 1e-3


def sample_conflicting_site(X):
    center = numpyro.sample("correlation", dist.Normal(0, 1))
    numpyro.sample("Y", dist.Normal(center * jnp.ones((len(X), 3)), 1))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"marginals": cp.GaussianProcess()}, "cp.GaussianProcess"),
        ({"marginals": cp.Mixture(cp.GaussianProcess())}, "cp.GaussianProcess"),
        ({"marginals": sample_conflicting_site}, "site named 'correlation'"),
        ({"inference": "map"}, "no MAP"),
        ({"dependence": cp.LKJ(concentration=0)}, "concentration"),
        ({"dependence": cp.LKJ(num_points=1)}, "num_points"),
    ],
)
def test_unsupported_settings_raise_with_their_cause(data, settings, message):
    with pytest.raises(ValueError, match=message):
        cp.MultiTaskCopula(dependence=cp.LKJ()).set_params(**settings).fit(*data)


def test_fit_to_scores_raises(data):
    with pytest.raises(ValueError, match="together with the marginals"):
        cp.LKJ().fit(*data)


@pytest.mark.slow
def test_groups_widen_the_posterior_to_the_cluster_robust_error():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(40), 8)
    X = pd.DataFrame({"dose": rng.normal(size=40)[groups]})
    Y = pd.DataFrame(X.to_numpy() + rng.normal(size=(40, 2))[groups] + rng.normal(size=(320, 2)), columns=["a", "b"])
    model = cp.MultiTaskCopula(cp.Linear("normal", scale="constant"), cp.LKJ()).fit(X, Y, groups=groups)
    group_means = Y.groupby(groups).mean()
    expected_errors = [stats.linregress(X.dose[::8], group_means[name]).stderr for name in Y]
    posterior_errors = model.to_arviz().posterior["coef"].std(("chain", "draw")).to_numpy().ravel()
    np.testing.assert_allclose(posterior_errors, expected_errors, rtol=0.3)
