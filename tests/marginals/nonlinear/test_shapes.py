"""The stack's input-dependent shapes, against simulated densities."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import copula_ppl as cp
from copula_ppl.marginals.stacking._neighbours import BIN_COUNT, build_histograms, compute_rounding_radii
from copula_ppl.marginals.stacking._shape_pool import RESIDUAL_GRID, Reference, ShapePool

NOISE_SCALE = 0.2


def simulate_branches(row_count, seed):
    """Return a table whose output `branching` has two modes that separate with `x`, beside a normal output."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"x": rng.uniform(0, 2, row_count), "treated": rng.integers(2, size=row_count).astype(float)})
    means = 0.3 * X.treated.to_numpy()[:, None] + X.x.to_numpy()[:, None] * [-1, 1]
    noise = NOISE_SCALE * rng.normal(size=(row_count, 2))
    branching = means[np.arange(row_count), rng.integers(2, size=row_count)] + noise[:, 0]
    Y = pd.DataFrame({"branching": branching, "normal": X.x + noise[:, 1]})
    return X, Y, np.log(stats.norm.pdf(branching[:, None], means, NOISE_SCALE).mean(1))


@pytest.fixture(scope="module")
def model():
    return cp.MultiTaskCopula(cp.Stack(), cp.Independent()).fit(*simulate_branches(1200, 0)[:2])


@pytest.mark.slow
def test_recovers_two_modes_and_leaves_a_normal_output_unchanged(model):
    X, Y, true_log_densities = simulate_branches(1000, 1)
    joint = model.predict_dist(X)
    assert list(model.findings_["shapes"].index) == ["branching"]
    # The best unimodal density is about 0.7 nats behind.
    assert np.mean(true_log_densities - joint.marginal_log_prob(Y)[:, 0]) < 0.2
    lower, upper = joint.quantile([0.05, 0.95])
    assert np.mean((lower <= Y) & (upper >= Y)) == pytest.approx(0.9, abs=0.025)


@pytest.mark.slow
def test_samples_mean_and_mode_follow_the_reshaped_density(model):
    joint = model.predict_dist(pd.DataFrame({"x": [1.7], "treated": [0.0]}))
    samples = joint.sample(20_000, random_state=0)[:, 0, 0]
    assert np.mean(np.abs(samples) < 0.7) < 0.08
    for limit in (-1.8, -1.0, 1.5):
        assert np.mean(samples <= limit) == pytest.approx(joint.probability(upper={"branching": limit})[0], abs=0.012)
    assert samples.mean() == pytest.approx(joint.mean()[0, 0], abs=0.04)
    assert abs(joint.mode()[0, 0]) == pytest.approx(1.7, abs=0.35)


@pytest.mark.slow
def test_interval_of_a_treatment_effect_covers_the_truth(model):
    lower, upper = np.quantile(model.estimate_effects("treated", (0, 1)).sel(task="branching"), [0.005, 0.995])
    assert lower < 0.3 < upper


@pytest.mark.slow
def test_shape_fades_beyond_the_training_range(model):
    shifts = model.marginals_.compute_inputs(np.array([[1.9, 0.0], [200.0, 0.0]])).derived["score_shifts"]
    assert np.abs(shifts[1]).max() < 0.01 * np.abs(shifts[0]).max()


@given(st.integers(0, 2**20))
def test_histograms_match_the_overlap_of_each_interval_with_each_bin(seed):
    rng = np.random.default_rng(seed)
    lower = rng.uniform(0, 0.9, (3, 5))
    upper = rng.uniform(lower + 1 / BIN_COUNT, 1)
    weights = rng.dirichlet(np.ones(6), 3)
    bin_masses = np.diff(
        stats.uniform.cdf(np.linspace(0, 1, BIN_COUNT + 1)[:, None, None], lower, upper - lower), axis=0
    )
    expected_densities = BIN_COUNT * (bin_masses * weights[:, :5]).sum(-1).T + weights[:, 5:]
    np.testing.assert_allclose(build_histograms(lower, upper, weights[:, :5]), expected_densities, atol=1e-9)


def test_precise_values_do_not_narrow_the_intervals_of_rounded_ones():
    values = np.r_[np.repeat([0.0, 10.0, 20.0], 16), 9.9, 10.2, np.nan]
    radii = compute_rounding_radii(values)
    np.testing.assert_allclose(radii[:48], 5)
    np.testing.assert_allclose(radii[48:], [[4.95, 0.05], [0.1, 4.9], [np.nan, np.nan]])


@pytest.mark.parametrize("level_effect_scale", [0.0, 0.002])
def test_rounded_normal_noise_gives_the_pool_no_gain(level_effect_scale):
    rng = np.random.default_rng(0)
    row_count = 1000
    level_means = level_effect_scale * rng.normal(size=row_count)
    targets = np.round(2 * rng.normal(size=row_count)) / 2 + 0.1 - level_means
    reference = Reference(0.01 * rng.normal(size=row_count), np.ones(row_count))
    row_indices = np.arange(row_count)
    neighbours = (row_indices[:, None, None] + rng.integers(1, row_count, (row_count, 2, 72))) % row_count
    pool = ShapePool.from_targets(targets, level_means, reference, stats.norm.cdf(RESIDUAL_GRID))
    assert pool.fit_weights(row_indices, neighbours, reference)[1].mean() < 0.01
