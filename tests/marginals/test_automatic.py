import numpy as np
import pandas as pd
import pytest
from scipy import stats

import copula_ppl as cp


@pytest.mark.slow
def test_nonlinear_heteroscedastic_data_get_a_calibrated_stack():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {"x": rng.uniform(-2, 2, 1500), "noise": rng.normal(size=1500), "kind": rng.choice(["a", "b"], 1500)}
    )
    true_distribution = stats.norm(
        np.c_[np.sin(3 * X.x) + (X.kind == "a"), X.x**2], np.c_[0.1 + 0.2 * X.x**2, np.full(1500, 0.3)]
    )
    Y = true_distribution.rvs(random_state=rng)
    model = cp.MultiTaskCopula().fit(X[:500], np.where(rng.random((500, 2)) < 0.1, np.nan, Y[:500]))
    joint = model.predict_dist(X[500:])
    assert model.findings_["choice"] == "stack"
    assert joint.log_prob(Y[500:]).mean() > true_distribution.logpdf(Y)[500:].sum(1).mean() - 0.2
    assert (np.abs(joint.marginal_cdf(Y[500:]) - 0.5) < 0.45).mean() == pytest.approx(0.9, abs=0.035)
    np.testing.assert_allclose(model.predict(X[500:503]), joint.mean()[:3], rtol=1e-9)
    assert model.to_arviz().posterior["learner_weight"].sel(learner="linear").mean() < 0.2


def test_linear_data_get_the_linear_model():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(200, 2))
    model = cp.MultiTaskCopula().fit(X, X @ [[1], [2]] + rng.normal(size=(200, 1)))
    assert model.findings_["choice"] == "linear"
    assert "nats" in model.findings_["reason"]


@pytest.mark.slow
def test_two_modes_get_a_mixture():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(400, 1))
    model = cp.MultiTaskCopula().fit(X, X + rng.choice([-2, 2], (400, 1)) + 0.4 * rng.normal(size=(400, 1)))
    trough_log_density, peak_log_density = model.predict_dist([[0.0]]).log_prob([[0.0], [2.0]])
    assert model.findings_["choice"] == "mixture"
    assert peak_log_density > trough_log_density + 5
