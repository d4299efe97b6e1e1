"""Tabulated and exact quantiles of ill-conditioned mixtures, against SciPy's CDFs."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from copula_ppl.marginals._predictive import Outputs
from copula_ppl.prediction import _interpolation
from copula_ppl.prediction._quantile_table import build_quantile_table

SHIFTS = np.array([-1.0, 0.1, 0.3, 1.0])
X = np.array([1e-3, 0.3, 1.0, 3.0])


def create_ill_conditioned_outputs(X):
    """Return outputs whose draws of `shift` diverge as the feature grows, until some mixtures are multimodal."""
    shift = X[:, 0] * numpyro.sample("shift", dist.Normal())
    negation = dist.transforms.AffineTransform(0.0, -1.0)
    marginals = [
        dist.Normal(1e6 + 1e-2 * shift, 1e-3),
        dist.Cauchy(1e4 + 5 * shift, 1.0),
        dist.AsymmetricLaplace(shift, 0.25, 3.0),
        dist.LogNormal(shift, 3.0),
        dist.Weibull(2.0**shift, 0.4),
        dist.Uniform(shift, shift + 1),
        dist.TransformedDistribution(dist.Exponential(3.0**shift), negation),
    ]
    return [Outputs(task, marginal) for task, marginal in enumerate(marginals)]


def compute_scores(y):
    """Return the normal scores of (row, task, any) values."""
    shift = SHIFTS[:, None, None] * X[:, None]
    marginals = [
        stats.norm(1e6 + 1e-2 * shift, 1e-3),
        stats.cauchy(1e4 + 5 * shift, 1.0),
        stats.laplace_asymmetric(3.0, shift, 0.25),
        stats.lognorm(3.0, scale=np.exp(shift)),
        stats.weibull_min(0.4, scale=2.0**shift),
        stats.uniform(shift, 1),
        stats.weibull_max(1.0, scale=3.0**-shift),
    ]
    with np.errstate(all="ignore"):
        cdf = np.stack([marginal.cdf(y[:, task]).mean(0) for task, marginal in enumerate(marginals)], 1)
        sf = np.stack([marginal.sf(y[:, task]).mean(0) for task, marginal in enumerate(marginals)], 1)
    return np.where(cdf < sf, special.ndtri(cdf), -special.ndtri(sf))


@pytest.fixture(scope="module")
def joint(build_distribution):
    return build_distribution(create_ill_conditioned_outputs, {"shift": SHIFTS}, np.eye(7), X)


def create_score_grid(max_score, point_count):
    return np.tile(np.linspace(-max_score, max_score, point_count), (len(X), 7, 1))


def test_table_is_accurate_and_monotone_and_covers_nearly_all_scores(joint):
    z = create_score_grid(5.5, 4000)
    y = build_quantile_table(joint._marginals).continuous.interpolate(z)
    assert np.average(np.isnan(y), -1, stats.norm.pdf(z)).max() < 1e-3
    error = np.nanmax(np.abs(special.ndtr(compute_scores(y)) - special.ndtr(z)), (0, 2))
    assert np.delete(error, 5).max() < 2e-4
    assert error[5] < 1e-3  # The uniform mixture's density jumps.
    assert np.nanmax(np.abs(compute_scores(y) - z)) < 0.015
    assert np.nanmin(np.diff(y)) >= 0


def test_root_search_is_used_beyond_the_table_and_where_it_is_coarse(joint, monkeypatch):
    monkeypatch.setattr(_interpolation, "MAX_KNOTS", 7)
    table = build_quantile_table(joint._marginals)
    z = create_score_grid(6.5, 30)
    unresolved_mask = np.isnan(table.continuous.interpolate(z))
    assert unresolved_mask.mean() > 0.5
    error = np.abs(compute_scores(table.compute_values(joint._marginals, z)) - z)
    assert error[unresolved_mask].max() < 1e-5
    assert error.max() < 0.015


def test_a_table_does_not_depend_on_the_other_rows(joint):
    z = create_score_grid(5, 50)
    single_row_values = build_quantile_table(joint._marginals.select_rows([1])).continuous.interpolate(z[1:2])
    assert_allclose(
        single_row_values, build_quantile_table(joint._marginals).continuous.interpolate(z)[1:2], rtol=1e-12
    )


def test_quantiles_are_exact_and_reach_the_bounds_of_the_support(joint):
    levels = np.array([1e-6, 0.1, 0.5, 0.975])
    actual_levels = special.ndtr(compute_scores(joint.quantile(levels).transpose(1, 2, 0)))
    assert_allclose(actual_levels, np.broadcast_to(levels, actual_levels.shape), rtol=1e-6)
    assert_allclose(joint.quantile(0)[2], [-np.inf, -np.inf, -np.inf, 0, 0, -1, -np.inf])
    assert_allclose(joint.quantile(1)[2], [np.inf, np.inf, np.inf, np.inf, np.inf, 2, 0])


def test_undefined_mean_is_replaced_by_the_median(joint):
    shift = SHIFTS[:, None] * X
    assert_allclose(compute_scores(joint.mean()[..., None])[:, 1], 0, atol=1e-9)
    assert_allclose(joint.mean()[:, 3], np.exp(shift + 4.5).mean(0))
    assert_allclose(joint.mean_draws()[..., 1], 1e4 + 5 * shift)
    assert_allclose(joint.mean_draws()[..., 3], np.exp(shift + 4.5))
