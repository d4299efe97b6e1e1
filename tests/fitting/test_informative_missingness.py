"""The test for missingness that depends on other outputs, on data whose missingness mechanism is known."""

import numpy as np
import pytest
from scipy.signal import lfilter

import copula_ppl as cp
from copula_ppl._fitting.informative_missingness import MIN_Z_STATISTIC, _compute_z_statistics
from copula_ppl.marginals import Scores

ROW_COUNT = 2000
TASK_COUNT = 4


def sample_scores(rng, autocorrelation=0.0):
    z = rng.multivariate_normal(np.zeros(TASK_COUNT), 0.6 + 0.4 * np.eye(TASK_COUNT), ROW_COUNT)
    return lfilter([np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], z, axis=0)


def compute_test_statistics(z, observed_mask):
    statistics = _compute_z_statistics(
        Scores(np.where(observed_mask, z, -np.inf), np.where(observed_mask, z, np.inf)), observed_mask, True
    )
    return np.array(list(statistics.values()))


@pytest.mark.parametrize(
    ("autocorrelation", "sample_missing_mask"),
    [
        pytest.param(0, lambda rng: rng.random((ROW_COUNT, TASK_COUNT)) < 0.2, id="scattered"),
        pytest.param(
            0, lambda rng: rng.random((ROW_COUNT, TASK_COUNT)) < rng.choice([0.05, 0.6], (ROW_COUNT, 1)), id="together"
        ),
        pytest.param(0.8, lambda rng: np.repeat(rng.random((ROW_COUNT // 50, TASK_COUNT)) < 0.2, 50, 0), id="outages"),
    ],
)
def test_random_missingness_has_a_low_false_positive_rate(autocorrelation, sample_missing_mask):
    rng = np.random.default_rng(0)
    statistics = np.concatenate(
        [compute_test_statistics(sample_scores(rng, autocorrelation), ~sample_missing_mask(rng)) for _ in range(100)]
    )
    assert (statistics > MIN_Z_STATISTIC).mean() < 0.05  # Two normal tests: 0.025.


@pytest.mark.parametrize("autocorrelation", [0, 0.8])
@pytest.mark.parametrize("transform", [np.positive, np.abs])
def test_missingness_that_depends_on_another_output_is_detected(autocorrelation, transform):
    z = sample_scores(np.random.default_rng(0), autocorrelation)
    observed_mask = np.ones((ROW_COUNT, TASK_COUNT), bool)
    observed_mask[transform(z[:, 0]) > 1, 1] = False
    assert compute_test_statistics(z, observed_mask).max() > 6


def test_marginally_significant_missingness_does_not_replace_the_stack():
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (400, 2))
    noise = rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 400)
    mean = np.c_[np.sin(2 * X[:, 0]), X[:, 0] * X[:, 1]]
    # Of many random masks, select the one that appears the most informative.
    missing_mask = max((rng.random(400) < 0.2 for _ in range(300)), key=lambda mask: noise[mask, 0].sum())
    Y = mean + 0.2 * noise
    Y[missing_mask, 1] = np.nan
    model = cp.MultiTaskCopula(dependence=cp.StaticGraph(tails="gaussian")).fit(X, Y)
    assert _compute_z_statistics(model.marginals_.scores, ~np.isnan(Y), True)[1] > MIN_Z_STATISTIC
    assert model.findings_["choice"] == "stack"
    assert np.abs(model.predict(X) - mean).mean() < 0.1
