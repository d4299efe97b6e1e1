"""Pooled effects of categorical features under each kind of marginal."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import copula_ppl as cp
from copula_ppl._numerics.level_effects import Factor, fit_level_effects

LEVEL_COUNT = 80
EFFECT_SCALE = 1.5
NOISE_SCALE = 0.4


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    codes = np.sort(rng.integers(LEVEL_COUNT, size=400))
    effects = rng.normal(size=LEVEL_COUNT)
    effects = EFFECT_SCALE * (effects - effects.mean()) / effects.std()
    X = pd.DataFrame({"dose": rng.normal(size=400), "ward": [f"w{code}" for code in codes]})
    return X, X["dose"] + effects[codes] + NOISE_SCALE * rng.normal(size=400), codes, effects


def test_closed_form_effects_agree_with_statsmodels(table):
    X, y, codes, _ = table
    residuals = (y - X["dose"]).to_numpy() / 2
    fit = fit_level_effects([Factor(codes, LEVEL_COUNT)], residuals[:, None])
    expected = sm.MixedLM(residuals, np.ones((400, 1)), codes).fit()
    expected_effects = expected.fe_params + np.array(
        [expected.random_effects[code].item() for code in np.unique(codes)]
    )
    np.testing.assert_allclose(fit.effects.means[0][np.unique(codes), 0], expected_effects, atol=0.01)
    assert fit.noise_variance.item() == pytest.approx(expected.scale, rel=0.02)
    assert fit.effects.variances[0][-1].item() == pytest.approx(expected.cov_re.item(), rel=0.06)


def test_held_out_effects_ignore_the_rows_of_the_same_group(table):
    _, y, codes, _ = table
    factors = [Factor(codes, LEVEL_COUNT)]
    by_row = fit_level_effects(factors, y.to_numpy()[:, None] / 2)
    by_group = fit_level_effects(factors, y.to_numpy()[:, None] / 2, groups=codes)
    assert by_row.held_out_means.std() > 0.5
    np.testing.assert_allclose(by_group.held_out_means, by_group.effects.means[0][-1].item(), atol=1e-9)


@pytest.mark.parametrize(
    ("marginals", "inference"),
    [
        (cp.Linear("normal", scale="constant"), "svi"),
        (cp.Linear("normal", scale="constant"), "map"),
        (cp.Stack("normal"), "svi"),
        (cp.GaussianProcess("normal", scale="constant"), "svi"),
        (cp.GaussianProcess("laplace", scale="constant", num_inducing=8), "svi"),
    ],
    ids=["linear", "map", "stack", "collapsed_process", "latent_process"],
)
def test_every_level_has_an_effect_and_unseen_levels_are_exchangeable(table, marginals, inference):
    X, y, codes, effects = table
    model = cp.MultiTaskCopula(marginals, cp.Independent(), inference).fit(X, y)
    known = np.unique(codes)
    joint = model.predict_dist({"dose": 0.0, "ward": [*(f"w{code}" for code in known), "annex", "zenith"]})
    lower, median, upper = joint.quantile([0.16, 0.5, 0.84])[..., 0]
    scales = (upper - lower) / 2
    assert np.sqrt(np.mean((median[:-2] - effects[known]) ** 2)) < 0.3
    assert np.median(scales[:-2]) == pytest.approx(NOISE_SCALE * 1.1, rel=0.25)
    assert scales[-1] == pytest.approx(np.hypot(EFFECT_SCALE, NOISE_SCALE), rel=0.15)
    np.testing.assert_allclose([median[-2], scales[-2]], [median[-1], scales[-1]], atol=1e-9)
    if inference != "map":
        unseen = model.predict_dist({"dose": 0.0, "ward": ["annex", "annex", "zenith"]})
        same_level, other_level = np.corrcoef(unseen.mean_draws()[..., 0].T)[0, 1:]
        assert same_level > 0.8
        assert abs(other_level) < 0.35


@pytest.mark.slow
def test_unseen_levels_are_independent_in_totals_and_bounded_under_a_log_link():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"plot": np.resize(["a", "b", "c", "d"], 80), "id": [f"row{index}" for index in range(80)]})
    counts = rng.poisson(np.resize([0.01, 0.02, 9, 20], 80))
    model = cp.MultiTaskCopula(cp.Linear("poisson"), cp.Independent()).fit(X, {"count": counts})
    joint = model.predict_dist({"plot": ["new", "new", "other"], "id": ["row2", "x", "y"]})
    assert np.ptp(joint.mean()) < 1e-9
    assert joint.mean().max() < 2 * counts.max()
    same_level, other_level = np.corrcoef(np.log(joint.mean_draws()[..., 0]).T)[0, 1:]
    assert same_level == pytest.approx(1)
    assert abs(other_level) < 0.35


@pytest.mark.slow
def test_level_observed_only_for_another_task_counts_as_unseen():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"plot": np.resize(["a", "b", "c", "d"], 80)})
    Y = pd.DataFrame(rng.poisson(np.resize([1, 7, 55, 7], 80)[:, None], (80, 2))).astype(float)
    Y.loc[X["plot"] == "d", 1] = np.nan
    model = cp.MultiTaskCopula(cp.Linear("poisson"), cp.Independent()).fit(X, Y)
    means = model.predict({"plot": ["d", "new"]})
    assert means[0, 0] == pytest.approx(7, rel=0.2)
    assert means[0, 1] == pytest.approx(means[1, 1], rel=0.3)


@pytest.mark.slow
def test_features_that_are_constant_within_levels_do_not_leak_the_level_effects():
    rng = np.random.default_rng(1)
    codes = np.tile(np.arange(200), 6)
    X = pd.DataFrame(rng.normal(size=(200, 2))[codes], columns=["latitude", "longitude"])
    X = X.assign(store=[f"s{code}" for code in codes], price=rng.normal(size=1200))
    y = (2 * rng.normal(size=200))[codes] + 1.5 * np.sin(2 * X["price"]) + rng.normal(size=1200)
    model = cp.MultiTaskCopula(cp.Stack("normal"), cp.Independent()).fit(X[:600], y[:600])
    lower, upper = model.predict_dist(X[600:]).quantile([0.05, 0.95])[..., 0]
    assert 0.86 < np.mean((lower < y[600:]) & (y[600:] < upper)) < 0.95
