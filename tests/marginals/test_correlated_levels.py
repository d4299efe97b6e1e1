"""Group effects that correlate across tasks, and the dependence at known and at unseen levels."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro import handlers

import copula_ppl as cp
from copula_ppl._numerics.level_effects import Factor, fit_level_effects
from copula_ppl.marginals._effect_coordinates import compute_log_normalizer, sample_whitened_effects


def simulate_subjects(effect_correlation, noise_correlation, task_count=2, level_count=80, seed=0):
    """Return five rows for each subject, with effects of standard deviation 1.5 and noise of 1."""
    rng = np.random.default_rng(seed)
    codes = np.repeat(np.arange(level_count), 5)

    def sample_normal(correlation, count):
        return rng.multivariate_normal(
            np.zeros(task_count), (1 - correlation) * np.eye(task_count) + correlation, count
        )

    X = pd.DataFrame({"visit": rng.normal(size=len(codes)), "subject": [f"s{code}" for code in codes]})
    return (
        X,
        1.5 * sample_normal(effect_correlation, level_count)[codes] + sample_normal(noise_correlation, len(X)),
        codes,
    )


def estimate_correlation(Y, codes):
    factors = [Factor(codes, codes.max() + 1)]
    loadings = fit_level_effects(factors, Y / np.nanstd(Y)).estimate_loadings(factors, 0)
    return (loadings @ loadings.T)[np.triu_indices(Y.shape[1], 1)]


def test_loadings_recover_the_effects_and_ignore_the_noise():
    _, Y, codes = simulate_subjects(0.6, -0.02, task_count=30, level_count=1000)
    Y[np.random.default_rng(0).random(Y.shape) < 0.3] = np.nan
    np.testing.assert_allclose(estimate_correlation(Y, codes), 0.6, atol=0.13)
    _, Y, codes = simulate_subjects(0.0, 0.9, task_count=3, level_count=3000)
    np.testing.assert_allclose(estimate_correlation(Y, codes), 0, atol=0.04)


def test_coordinates_are_those_of_the_exact_normal_posterior():
    rng = np.random.default_rng(0)
    root, (information, noise) = rng.normal(size=(4, 4)), rng.normal(size=(2, 4))
    precision = root @ root.T
    posterior_precision = np.eye(4) + precision
    mean = np.linalg.solve(posterior_precision, information)
    with jax.enable_x64(), handlers.substitute(data={"z_raw": noise}):
        z = np.asarray(sample_whitened_effects("z", {"entry": 4}, precision, information))
        log_normalizer = float(compute_log_normalizer(precision, information))
    np.testing.assert_allclose(np.linalg.cholesky(posterior_precision).T @ (z - mean), noise)
    assert log_normalizer == pytest.approx((information @ mean - np.linalg.slogdet(posterior_precision)[1]) / 2)


LINEAR = cp.Linear("normal", scale="constant")


@pytest.mark.parametrize(
    ("marginals", "dependence", "task_count"),
    [
        pytest.param(LINEAR, cp.StaticGraph(), 2, id="linear"),
        pytest.param(cp.Stack("normal"), cp.StaticGraph(), 2, id="stack", marks=pytest.mark.slow),
        pytest.param(LINEAR, cp.Archimedean("frank"), 2, id="archimedean", marks=pytest.mark.slow),
        pytest.param(
            cp.Linear("normal", formula="(1 + visit | subject)"),
            cp.StaticGraph(),
            5,
            id="formula",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_known_and_unseen_levels_each_get_their_dependence(marginals, dependence, task_count):
    noise_correlation = -0.4 / (task_count - 1)
    X, Y, codes = simulate_subjects(0.85, noise_correlation, task_count)
    model = cp.MultiTaskCopula(marginals, dependence, "svi").fit(X, Y, groups=codes)
    joint = model.predict_dist({"visit": 0.0, "subject": ["s0", "new"]})
    draws = joint.sample(20_000, random_state=0)
    known, unseen = (np.corrcoef(values.T)[0, 1] for values in draws.swapaxes(0, 1))
    assert known == pytest.approx(noise_correlation, abs=0.15)
    assert unseen == pytest.approx(np.corrcoef(Y.T)[0, 1], abs=0.12)

    lower = np.full(task_count, np.nan)
    lower[:2] = 0.5
    np.testing.assert_allclose(joint.probability(lower=lower[None]), (draws[..., :2] > 0.5).all(2).mean(0), atol=0.01)
    if marginals is LINEAR:
        conditional = joint.condition({"y0": 1.0})
        assert conditional.mean()[1, 1] == pytest.approx(draws[np.abs(draws[:, 1, 0] - 1) < 0.3, 1, 1].mean(), abs=0.1)
        y = np.ones((2, 2))
        np.testing.assert_allclose(
            joint.log_prob(y), joint.marginal_log_prob(y)[:, 0] + conditional.log_prob(y * [np.nan, 1])
        )


def test_subject_observed_for_one_task_informs_the_other():
    X, Y, codes = simulate_subjects(0.85, -0.4)
    masked = np.where((codes < 20)[:, None] & [False, True], np.nan, Y)
    model = cp.MultiTaskCopula(LINEAR, cp.Independent(), "svi").fit(X, masked)
    assert np.mean((model.predict(X)[:100, 1] - Y[:100, 1]) ** 2) < 0.75 * np.mean(Y[:100, 1] ** 2)
