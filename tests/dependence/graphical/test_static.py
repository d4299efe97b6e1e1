import numpy as np
import pytest
from sklearn.covariance import GraphicalLassoCV, LedoitWolf, graphical_lasso

from copula_ppl.dependence import SpaGraphR, StaticGraph

TASK_COUNT = 6
LAGS = np.abs(np.subtract.outer(range(TASK_COUNT), range(TASK_COUNT)))


def sample_scores(correlation, row_count, seed=0):
    return np.random.default_rng(seed).multivariate_normal(np.zeros(TASK_COUNT), correlation, row_count)


def scale_to_correlation(covariance):
    std = np.sqrt(np.diag(covariance))
    return covariance / np.outer(std, std)


def compute_expected_loss(covariance, truth):
    estimate = scale_to_correlation(covariance)
    return (np.linalg.slogdet(estimate)[1] + np.trace(np.linalg.solve(estimate, truth))) / 2


def test_a_fixed_penalty_gives_the_graphical_lasso():
    Z = sample_scores(0.6**LAGS, 100)
    expected = graphical_lasso(scale_to_correlation(Z.T @ Z), 0.1, tol=1e-8, enet_tol=1e-10)[0]
    np.testing.assert_allclose(StaticGraph(penalty=0.1).fit(None, Z).correlation()[0], expected, atol=1e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("truth", [0.6**LAGS, np.where(LAGS, 0.5, 1), np.where(LAGS, 0.999, 1), np.eye(TASK_COUNT)])
def test_it_predicts_as_well_as_scikit_learn(truth):
    losses = []
    for seed in range(3):
        Z = sample_scores(truth, 100, seed)
        baselines = [
            estimator_class(assume_centered=True).fit(Z).covariance_
            for estimator_class in (GraphicalLassoCV, LedoitWolf)
        ]
        losses.append(
            [
                compute_expected_loss(estimate, truth)
                for estimate in (StaticGraph().fit(None, Z).correlation_, *baselines)
            ]
        )
    loss, *baseline_losses = np.mean(losses, 0)
    assert loss < min(baseline_losses) + 0.02


def test_spagraphr_without_features_is_the_static_graph():
    Z = sample_scores(0.6**LAGS, 200)
    np.testing.assert_array_equal(SpaGraphR().fit(None, Z).precision(), StaticGraph().fit(None, Z).precision())
