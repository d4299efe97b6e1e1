import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import copula_ppl as cp
from copula_ppl.inference import Posterior, PosteriorDensity, create_initial_guide


def run_inference(method, sample_sites, *data):
    def sample_model(minibatch, weight):
        present_mask, rows = minibatch
        sample_sites(lambda log_likelihood: numpyro.factor("y", weight * (present_mask * log_likelihood).sum()), *rows)

    density = PosteriorDensity.from_rows(jax.tree_util.Partial(sample_model), data, 8)
    return method.infer_posterior(
        density, create_initial_guide(density.sites, density.compute_prior_center(), 0.1), np.random.default_rng(0)
    )


def sample_regression(add_likelihood, X, y):
    w = numpyro.sample("w", dist.Normal(0, 10).expand([X.shape[1]]))
    add_likelihood(dist.Normal(X @ w, 1).log_prob(y))


def sample_poisson_counts(add_likelihood, y):
    add_likelihood(dist.Poisson(numpyro.sample("rate", dist.Gamma(1.5, 1))).log_prob(y))


@pytest.mark.parametrize(
    ("method", "row_count"), [(cp.SVI(4000), 60), (cp.SVI(4000), 20_001), (cp.NUTS(200, 1000, 2), 601)]
)
def test_a_collinear_regression_with_extreme_feature_scales_gets_its_exact_posterior(x64, method, row_count):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(row_count, 1)) + 0.1 * rng.normal(size=(row_count, 4))) * [1, 1e3, 1e-2, 30]
    y = X @ [1, 0.002, 3, 0] + rng.normal(size=row_count)
    covariance = np.linalg.inv(X.T @ X + np.eye(4) / 100)
    posterior = run_inference(method, sample_regression, X, y)
    whitened_draws = np.linalg.solve(
        np.linalg.cholesky(covariance), (posterior.thin_draws()["w"] - covariance @ X.T @ y).T
    )
    assert posterior.problem is None
    np.testing.assert_allclose(whitened_draws.mean(1), 0, atol=0.1)
    np.testing.assert_allclose(np.cov(whitened_draws), np.eye(4), atol=0.15)


def test_nuts_finds_a_skewed_posterior_that_its_guide_cannot(x64):
    draws = run_inference(cp.NUTS(200, 1500, 2), sample_poisson_counts, np.array([0, 1, 0])).thin_draws()["rate"]
    assert stats.kstest(draws, stats.gamma(2.5, scale=1 / 4).cdf).statistic < 0.04


def test_a_fit_that_did_not_converge_names_the_setting_to_change(x64):
    rng = np.random.default_rng(0)
    data = 100 * rng.normal(size=(60, 4)), 100 * rng.normal(size=60)
    assert "max_steps" in run_inference(cp.SVI(max_steps=1), sample_regression, *data).problem


@pytest.mark.parametrize(("method", "expected"), [(cp.SVI(), "svi"), (cp.NUTS(), "none"), (cp.MAP(), "none")])
def test_only_svi_calls_a_models_mean_optimizer(method, expected):
    density = PosteriorDensity.from_rows(jax.tree_util.Partial(lambda data, weight: None), np.zeros(1), 1)
    guide = create_initial_guide(density.sites, np.zeros(0), 0.1)

    def optimize_mean(settings):
        assert settings is method
        return Posterior("svi", {}, {}, guide, {}, None)

    assert method.infer_with_curvature(density, guide, np.random.default_rng(0), optimize_mean).method == expected


def test_a_model_that_is_nan_everywhere_raises(x64):
    def sample_nan_density(add_likelihood, y):
        numpyro.factor("nan", jax.numpy.log(-1 - numpyro.sample("w", dist.Normal()) ** 2))

    with pytest.raises(cp.FitError, match="NaN"):
        run_inference(cp.SVI(), sample_nan_density, np.zeros(1))


EFFECTS, ERRORS = np.array([[28.0, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])


def create_schools_model(is_centered):
    def sample_sites(add_likelihood, effects, errors, school_indices):
        mean = numpyro.sample("mean", dist.Normal(0, 5))
        scale = numpyro.sample("scale", dist.HalfCauchy(5))
        effect = numpyro.sample("effect", (dist.Normal(mean, scale) if is_centered else dist.Normal()).expand([8]))
        add_likelihood(
            dist.Normal((effect if is_centered else mean + scale * effect)[school_indices], errors).log_prob(effects)
        )

    return sample_sites


@pytest.mark.parametrize(("is_centered", "errors"), [(True, ERRORS), (False, ERRORS / 2)])
def test_nuts_reaches_both_extremes_of_the_eight_schools_funnel(x64, is_centered, errors):
    posterior = run_inference(cp.NUTS(600, 3000, 2), create_schools_model(is_centered), EFFECTS, errors, np.arange(8))
    draws = posterior.thin_draws()
    mean, log_scale = np.meshgrid(np.linspace(-20, 25, 301), np.linspace(-9, 6, 601), sparse=True)
    scale = np.exp(log_scale)
    weight = stats.norm.pdf(EFFECTS, mean[..., None], np.hypot(errors, scale[..., None])).prod(-1)
    weight *= stats.norm.pdf(mean, 0, 5) * stats.halfcauchy.pdf(scale, 0, 5) * scale
    weight /= weight.sum()
    for values, grid, mass in (draws["mean"], mean, weight.sum(0)), (np.log(draws["scale"]), log_scale, weight.sum(1)):
        levels = np.interp(values, grid.ravel(), mass.cumsum() - mass / 2)
        assert stats.kstest(levels, "uniform").statistic < 0.03
        np.testing.assert_allclose([(levels < 0.02).mean(), (levels > 0.98).mean()], 0.02, atol=0.01)
    assert posterior.problem is None

    effect_prior = stats.norm(draws["mean"][:, None], draws["scale"][:, None]) if is_centered else stats.norm()
    effects = draws["effect"] if is_centered else draws["mean"][:, None] + draws["scale"][:, None] * draws["effect"]
    log_joint = (effect_prior.logpdf(draws["effect"]) + stats.norm.logpdf(EFFECTS, effects, errors)).sum(1)
    log_joint += stats.norm.logpdf(draws["mean"], 0, 5) + stats.halfcauchy.logpdf(draws["scale"], 0, 5)
    stats_by_name = {name: values.ravel() for name, values in posterior.stats.items()}
    np.testing.assert_allclose(stats_by_name["lp"], log_joint + np.log(draws["scale"]), atol=1e-6)
    assert stats_by_name.keys() == {
        "lp",
        "diverging",
        "energy",
        "n_steps",
        "acceptance_rate",
        "step_size",
        "tree_depth",
        "reached_max_treedepth",
    }
    excess_acceptance = stats_by_name["acceptance_rate"].mean() - cp.NUTS().target_accept_prob
    is_step_size_capped = 0.6 < stats_by_name["step_size"].max() <= 0.7
    assert abs(excess_acceptance) < 0.06 or (excess_acceptance > 0 and is_step_size_capped)
