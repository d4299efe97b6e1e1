"""The default notices a nonlinear confounder that is too mild to improve held-out predictions."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit

import copula_ppl as cp
from copula_ppl._data.features import read_features
from copula_ppl.marginals._confounding import find_confounded_feature
from copula_ppl.marginals.kernels import FeatureEncoding

ROW_COUNT = 300
EFFECT = 0.4


def simulate_trial(seed, curvature, is_randomized=False):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(ROW_COUNT, 2)), columns=["age", "bmi"])
    probabilities = 0.5 if is_randomized else 0.15 + 0.7 * expit(1.5 * (X.age**2 - 0.8))
    X["arm"] = (rng.random(ROW_COUNT) < probabilities).astype(float)
    return X, (EFFECT * X.arm + 0.5 * X.bmi + curvature * X.age**2 + rng.normal(size=ROW_COUNT)).to_numpy()


def find_feature(X, targets):
    table = read_features(X, len(X), "Y")
    return find_confounded_feature(FeatureEncoding.from_table(table), table, targets.reshape(len(X), -1))


@pytest.mark.parametrize(
    ("curvature", "is_randomized", "min_rate", "max_rate"),
    [(0.15, False, 0.85, 1), (0, False, 0, 0.3), (1, True, 0, 0.06)],
)
def test_detection_needs_both_nonlinearities(curvature, is_randomized, min_rate, max_rate):
    names = [find_feature(*simulate_trial(seed, curvature, is_randomized)) for seed in range(50)]
    assert min_rate <= names.count("arm") / len(names) <= max_rate


def test_a_categorical_treatment_with_missing_outputs_is_found():
    X, y = simulate_trial(0, 0.3)
    targets = np.c_[np.where(np.arange(ROW_COUNT) % 4, y, np.nan), np.random.default_rng(1).normal(size=ROW_COUNT)]
    assert find_feature(X.assign(arm=np.where(X.arm, "drug", "control")), targets).startswith("arm=")


@pytest.mark.slow
def test_the_default_removes_the_bias_of_a_mild_confounder():
    X, y = simulate_trial(0, 0.12)
    model = cp.MultiTaskCopula().fit(X, y)
    assert "confounder" in model.findings_["reason"]
    expected = sm.OLS(y, sm.add_constant(X.assign(square=X.age**2))).fit()
    assert model.estimate_effects("arm").mean() == pytest.approx(expected.params["arm"], abs=0.5 * expected.bse["arm"])
