"""The check of a Gaussian guide, and the fallback of `inference="auto"` to NUTS."""

import re
from dataclasses import replace

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from sklearn.exceptions import ConvergenceWarning

import copula_ppl as cp
from copula_ppl.inference import CheckSettings, PosteriorDensity, create_initial_guide, resolve_inference
from copula_ppl.inference._approximation_check import check_guide
from copula_ppl.marginals.linear._check_settings import create_check_settings

ALL_SITES = CheckSettings(lambda name: True, max_nuts_cost=np.inf)
SIZE = 500


def create_density(sample_sites):
    model = jax.tree_util.Partial(lambda data, weight: sample_sites())
    return PosteriorDensity.from_rows(model, np.zeros(1), 1, use_minibatches=False)


def sample_normals():
    numpyro.sample("first", dist.Normal())
    numpyro.sample("others", dist.Normal().expand([SIZE - 1]))


@pytest.fixture(scope="module")
def normal_density():
    with jax.enable_x64(True):
        return create_density(sample_normals)


def create_diagonal_guide(density, means, stds):
    guide = create_initial_guide(density.sites, means, 1.0)
    return guide._replace(factors=(stds[:, None, None],), order=np.arange(density.size))


def test_small_errors_in_many_dimensions_pass(x64, normal_density):
    rng = np.random.default_rng(0)
    # The importance weights of this guide have a log standard deviation near 3.
    guide = create_diagonal_guide(normal_density, rng.choice([-0.08, 0.08], SIZE), rng.choice([0.93, 1.07], SIZE))
    result = check_guide(normal_density, guide, ALL_SITES)
    assert result.failure is None
    assert result.mean_error < 0.08
    assert result.width_ratio < 1.08


@pytest.mark.parametrize(
    ("mean", "std", "message"),
    [
        (0.5, 1.0, r"mean of 'first' is off by about 0\.[45]"),
        (0.0, 0.6, r"about 0\.[56]"),
        (0.0, 2.0, r"about (1\.9|2\.0)"),
    ],
)
def test_one_wrong_marginal_among_many_fails(x64, normal_density, mean, std, message):
    guide = create_diagonal_guide(normal_density, np.r_[mean, np.zeros(SIZE - 1)], np.r_[std, np.ones(SIZE - 1)])
    assert re.search(message, check_guide(normal_density, guide, ALL_SITES).failure)
    assert check_guide(normal_density, guide, ALL_SITES._replace(is_checked="others".__eq__)).failure is None


def test_a_derived_site_reveals_a_missing_correlation(x64):
    def sample_correlated():
        pair = numpyro.sample("pair", dist.MultivariateNormal(np.zeros(2), np.array([[1, 0.8], [0.8, 1]])))
        numpyro.deterministic("difference", pair[0] - pair[1])
        numpyro.deterministic("constant", 0 * pair[0] + 0.1)

    density = create_density(sample_correlated)
    result = check_guide(density, create_diagonal_guide(density, np.zeros(2), np.ones(2)), ALL_SITES)
    assert "'difference' has about 2." in result.failure


def sample_skewed(X):
    """The log of `rate` has a long left tail, which a Gaussian guide cannot represent."""
    rate = numpyro.sample("rate", dist.Gamma(0.4, 1))
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    numpyro.deterministic("log_rate", jax.numpy.log(rate))
    numpyro.sample("y0", dist.Normal(mean, 1))


Y = np.random.default_rng(0).normal(size=(30, 1))
X = np.ones((30, 1))


def test_auto_replaces_a_poor_guide_by_nuts():
    model = cp.MultiTaskCopula(sample_skewed).fit(X, Y)
    posterior = model.marginals_.posterior
    assert model.converged_
    assert posterior.method == "nuts"
    assert not posterior.stats["reached_max_treedepth"].any()
    draws = posterior.thin_draws()
    assert stats.kstest(draws["rate"], stats.gamma(0.4).cdf).statistic < 0.08


def test_auto_abandons_nuts_at_its_step_limit(monkeypatch):
    monkeypatch.setattr("copula_ppl.inference._automatic._MAX_STEP_COUNT", 100)
    with pytest.warns(ConvergenceWarning, match="poor approximation"):
        model = cp.MultiTaskCopula(sample_skewed).fit(X, Y)
    assert model.marginals_.posterior.method == "svi"
    assert not model.converged_


def test_explicit_svi_reports_a_poor_guide():
    with pytest.warns(ConvergenceWarning, match=r"poor approximation.*rate.*inference='nuts'"):
        model = cp.MultiTaskCopula(sample_skewed, inference="svi").fit(X, Y)
    assert not model.converged_
    assert model.diagnostics_["width_ratio"] > 1.2


def test_auto_reports_a_poor_guide_if_nuts_is_unaffordable(x64, normal_density):
    method = resolve_inference("auto")
    rng = np.random.default_rng(0)
    guide = create_diagonal_guide(normal_density, np.zeros(SIZE), np.ones(SIZE))
    posterior = method.infer_posterior(normal_density, guide, rng)
    assert method.check_posterior(posterior, normal_density, ALL_SITES, rng).draws is posterior.draws

    posterior = replace(posterior, guide=guide.multiply_scale(0.5))
    checked = method.check_posterior(posterior, normal_density, ALL_SITES._replace(max_nuts_cost=1), rng)
    assert checked.method == "svi"
    assert "poor approximation" in checked.problem


def test_a_linear_model_checks_its_estimands_whatever_the_features_are_called():
    is_checked = create_check_settings(["scale_"], is_multilevel=True).is_checked
    assert all(map(is_checked, ["coef", "intercept", "scale", "weight_effect", "clinic_effect_scale"]))
    assert not any(map(is_checked, ["weight_scale", "scale_weight", "clinic_scale_effect", "tail"]))
