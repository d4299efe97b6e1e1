"""Fitted models keep the bounds, the point masses and the dispersion that the data show."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import copula_ppl as cp


@pytest.mark.slow
def test_default_follows_a_nonlinear_point_mass_and_a_bound(tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": rng.uniform(-2, 2, 500)})
    is_zero = rng.random(500) < expit(2 - 2 * X["age"] ** 2)
    refunds = np.where(is_zero, 0, -rng.gamma(4, 50 * np.exp(np.sin(2 * X["age"]))))
    model = cp.MultiTaskCopula().fit(X, {"refund": refunds})
    assert model.findings_["choice"] == "stack"
    ages = np.array([-1.8, 0, 0.8, 1.8])
    joint = model.predict_dist({"age": ages})
    draws = joint.sample(4000, random_state=0)[..., 0]
    assert draws.max() == 0
    probabilities = expit(2 - 2 * ages**2)
    np.testing.assert_allclose((draws == 0).mean(0), probabilities, atol=0.12)
    np.testing.assert_allclose(draws[:, 0].mean(), -200 * np.exp(np.sin(-3.6)) * (1 - probabilities[0]), rtol=0.2)
    assert (joint.log_prob(np.full((4, 1), 5.0)) > -25).all()

    model.save(tmp_path / "fit.nc")
    assert cp.load(tmp_path / "fit.nc").marginals_.model.families == (model.families_["refund"],)


@pytest.mark.slow
@pytest.mark.parametrize("marginals", [cp.Linear("negative_binomial"), cp.Stack("negative_binomial")], ids=repr)
def test_count_dispersion_varies_with_the_input(marginals):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 800)
    concentration = 3 * np.exp(-2 * x)
    counts = rng.negative_binomial(concentration, concentration / (concentration + 20))
    joint = cp.MultiTaskCopula(marginals, cp.Independent()).fit(x, counts).predict_dist(np.array([-0.8, 0.8]))
    expected_concentration = 3 * np.exp([1.6, -1.6])
    expected = stats.nbinom.cdf(8, expected_concentration, expected_concentration / (expected_concentration + 20))
    np.testing.assert_allclose(joint.marginal_cdf(np.full((2, 1), 8))[:, 0], expected, atol=0.06)


def test_gaussian_process_keeps_a_proportion_within_its_bounds():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 120)
    Y = {"fraction": expit(3 * np.sin(2 * x) + 0.5 * rng.normal(size=120)), "signed": x + rng.normal(size=120)}
    model = cp.MultiTaskCopula(cp.GaussianProcess(scale="constant"), cp.Independent()).fit(x, Y)
    lower, median, upper = model.predict_dist(np.array([-0.8, 0.8])).quantile([1e-4, 0.5, 1 - 1e-4])[..., 0]
    assert lower.min() > 0
    assert upper.max() < 1
    np.testing.assert_allclose(median, expit([-3, 3]), atol=0.03)


@pytest.mark.parametrize(
    ("stack", "message"),
    [(cp.Stack(learners="forest"), "learners must be 'auto'"), (cp.Stack(), "column 'y' of Y has 10")],
)
def test_invalid_stack_raises(stack, message):
    with pytest.raises(ValueError, match=message):
        cp.MultiTaskCopula(stack).fit(np.arange(10.0), {"y": np.sin(np.arange(10))})


def test_stack_predicts_beyond_a_censoring_limit():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    y = 2 * x + 0.7 * rng.normal(size=300)
    model = cp.MultiTaskCopula(cp.Stack("normal"), cp.Independent())
    model.fit(x, np.minimum(y, 1), censored=(y > 1).astype(int))
    lower, upper = model.predict_dist(np.array([0.0, 1.2])).quantile([0.1, 0.9])[..., 0]
    assert (lower < [0, 2.4]).all()
    assert (upper > [0, 2.4]).all()
