"""The three quantile functions of `sample`, and the two evaluators of the marginals, against SciPy's CDFs."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from copula_ppl.distributions import Bounded, Censored
from copula_ppl.marginals._predictive import Outputs
from copula_ppl.prediction import _statistics
from copula_ppl.prediction._grid_table import build_grid_table
from copula_ppl.prediction._quantile_table import build_quantile_table

SHIFTS = np.array([-1.0, 0.1, 0.3, 1.0])
X = np.array([0.05, 0.5, 4.0])
ATOM = 0.3
ATOM_LOGIT = -9.0


def create_outputs(X):
    """Return a smooth, a skewed, a kinked, a censored and a discrete output, and one with a small interior atom."""
    shift = X[:, 0] * numpyro.sample("shift", dist.Normal())
    marginals = [
        dist.Normal(shift, 1.0),
        dist.LogNormal(shift, 1.5),
        dist.Laplace(shift, 1.0),
        Censored(dist.Normal(shift, 1.0), lower=0.0),
        dist.Bernoulli(logits=shift),
        Bounded(dist.Normal(shift, 1.0), -np.inf, np.inf, 1.0, 1.0, np.array([ATOM]), np.array([ATOM_LOGIT])),
    ]
    return [Outputs(task, marginal) for task, marginal in enumerate(marginals)]


def compute_continuous_cdfs(y):
    """Return the CDFs of the first three tasks at (row, task, point) values."""
    shift = SHIFTS[:, None, None] * X[:, None]
    marginals = [stats.norm(shift), stats.lognorm(1.5, scale=np.exp(shift)), stats.laplace(shift)]
    return np.stack([marginal.cdf(y[:, task]).mean(0) for task, marginal in enumerate(marginals)], 1)


@pytest.fixture(scope="module")
def build_joint(build_distribution):
    return lambda: build_distribution(create_outputs, {"shift": SHIFTS}, np.eye(6), X)


def test_grid_table_is_accurate_and_keeps_every_atom(build_joint):
    marginals = build_joint()._marginals
    table = build_quantile_table(marginals)
    grid_table = build_grid_table(marginals, table)
    z = np.tile(np.r_[-7.0, np.linspace(-5.2, 5.2, 100_001), 7.0], (len(X), 6, 1))
    y = grid_table.compute_values(marginals, z)
    table_y = table.compute_values(marginals, z)
    assert np.isnan(grid_table.slopes[:2, 0, 2:-2]).mean() < 0.05
    assert np.abs(compute_continuous_cdfs(y[..., ::20]) - special.ndtr(z[:, :3, ::20])).max() < 2.5e-4
    assert_array_equal(y[:, 3] == 0, table_y[:, 3] == 0)
    assert_array_equal(y[:, 4], table_y[:, 4])
    assert (table_y[:, 5] == ATOM).any(1).all()
    assert_array_equal(y[:, 5] == ATOM, table_y[:, 5] == ATOM)
    assert_allclose(y[..., [0, -1]], table_y[..., [0, -1]])


def test_a_single_draw_is_exact_and_builds_no_table(build_joint):
    joint = build_joint()
    (y,) = joint.sample(1, random_state=4)
    z = np.random.default_rng(4).standard_normal(y.shape)
    assert_allclose(compute_continuous_cdfs(y[..., None])[..., 0], special.ndtr(z[:, :3]), rtol=1e-9)
    assert not joint._table_cache


@pytest.mark.parametrize("draw_count", [1, 20, 600])
def test_seeded_draws_do_not_depend_on_previous_calls(build_joint, draw_count):
    joint = build_joint()
    for previous_draw_count in (700, 5, 1):
        joint.sample(previous_draw_count, random_state=1)
    assert_array_equal(joint.sample(draw_count, random_state=0), build_joint().sample(draw_count, random_state=0))


def test_many_quantile_levels_equal_single_ones(build_joint):
    levels = [0, 1e-9, 0.05, 0.5, 0.9, 1]
    joint = build_joint()
    assert_allclose(joint.quantile(levels), [joint.quantile(level) for level in levels], rtol=1e-9, atol=1e-12)


def test_scores_stay_accurate_where_probabilities_underflow(build_joint):
    y = np.full((len(X), 6), np.nan)
    y[:, 0] = [-60.0, 36.0, 500.0]
    log_tails = special.logsumexp(stats.norm.logsf(np.abs(y[:, 0] - SHIFTS[:, None] * X)), 0) - np.log(len(SHIFTS))
    expected_scores = -np.sign(y[:, 0]) * special.ndtri_exp(log_tails)
    assert_allclose(build_joint()._marginals.compute_scores(y)[:, 0], expected_scores, rtol=1e-12)


def create_sorted_outputs(X):
    """Return a normal output by way of `sort`, which the interpreter lacks."""
    shift = X[:, 0] * numpyro.sample("shift", dist.Normal())
    return [Outputs(0, dist.Normal(jnp.sort(jnp.stack([shift + 1, shift]), 0)[0], 1.0))]


def test_a_model_is_compiled_only_if_the_interpreter_lacks_an_operation(build_distribution, build_joint):
    y = np.linspace(-1, 1, len(X))[:, None]
    compiled_joint = build_distribution(create_sorted_outputs, {"shift": SHIFTS}, np.eye(1), X)
    for joint, is_compiled in ((compiled_joint, True), (build_joint(), False)):
        cdf = joint.marginal_cdf(np.broadcast_to(y, joint.shape))[:, 0]
        assert_allclose(cdf, stats.norm.cdf(y[:, 0], SHIFTS[:, None] * X).mean(0), rtol=1e-12)
        assert bool(_statistics._get_cache(joint._marginals.predictive).device_predictives) == is_compiled
