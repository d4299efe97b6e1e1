import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.covariance import graphical_lasso as sklearn_lasso
from sklearn.exceptions import ConvergenceWarning

from copula_ppl.dependence.graphical import _graphical_lasso, _projected_newton
from copula_ppl.dependence.graphical._graphical_lasso import BATCH_SIZE, solve_graphical_lasso

TASK_COUNT = 6


@pytest.fixture(scope="module", autouse=True, params=[0, TASK_COUNT], ids=["coordinate_ascent", "newton"])
def select_solver(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_graphical_lasso, "MAX_NEWTON_TASK_COUNT", request.param)
        yield


def sample_covariance(seed, row_count=40):
    rng = np.random.default_rng(seed)
    return np.cov(
        rng.normal(size=(row_count, TASK_COUNT))
        @ (np.eye(TASK_COUNT) + 0.4 * rng.normal(size=(TASK_COUNT, TASK_COUNT))),
        rowvar=False,
    )


@pytest.mark.parametrize("penalty", [0.0, 0.02, 0.2, 10.0])
def test_a_batch_agrees_with_scikit_learn(penalty):
    matrices = np.array([sample_covariance(seed) for seed in range(BATCH_SIZE + 2)])
    for matrix, actual in zip(matrices, solve_graphical_lasso(matrices, penalty, 1e-14), strict=True):
        expected = sklearn_lasso(matrix, penalty, tol=1e-9, enet_tol=1e-12, max_iter=2000)[1]
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
        np.testing.assert_array_equal(actual == 0, expected == 0)


@given(st.integers(0, 1000), st.sampled_from([3, 40]))
def test_an_elementwise_penalty_meets_the_optimality_conditions(seed, row_count):
    matrix = sample_covariance(seed, row_count)
    penalty = np.triu(np.random.default_rng(seed).choice([0.1, 0.3, np.inf], (TASK_COUNT, TASK_COUNT)), 1)
    penalty = penalty + penalty.T
    precision = solve_graphical_lasso(matrix, penalty, 1e-14)
    dual_offset = np.linalg.inv(precision) - matrix
    nonzero_mask = precision != 0
    assert np.linalg.eigvalsh(precision).min() > 0
    assert not nonzero_mask[np.isinf(penalty)].any()
    np.testing.assert_allclose(
        dual_offset[nonzero_mask], penalty[nonzero_mask] * np.sign(precision[nonzero_mask]), atol=1e-4
    )
    assert (np.abs(dual_offset) <= penalty + 1e-4).all()


def test_a_refit_on_a_chain_has_the_closed_form():
    matrix = sample_covariance(0)
    chain_mask = np.abs(np.subtract.outer(range(TASK_COUNT), range(TASK_COUNT))) <= 1
    expected = -np.diag(np.r_[0, 1 / np.diag(matrix)[1:-1], 0])
    for i in range(TASK_COUNT - 1):
        expected[i : i + 2, i : i + 2] += np.linalg.inv(matrix[i : i + 2, i : i + 2])
    np.testing.assert_allclose(
        solve_graphical_lasso(matrix, np.where(chain_mask, 0, np.inf), 1e-14), expected, atol=1e-6
    )


def test_a_refit_of_many_tasks_meets_the_optimality_conditions():
    task_count = _graphical_lasso.MAX_SMALL_TASK_COUNT + 1
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(2, 200, task_count)) + rng.normal(size=(2, 200, 1))
    edge_mask = np.triu(rng.random((task_count, task_count)) < 0.08)
    edge_mask = edge_mask | edge_mask.T | np.eye(task_count, dtype=bool)
    precision = solve_graphical_lasso(Z.mT @ Z / 200, np.where(edge_mask, 0, np.inf), 1e-14)
    np.testing.assert_array_equal(precision != 0, [edge_mask, edge_mask])
    np.testing.assert_array_equal(precision, precision.mT)
    np.testing.assert_allclose(np.linalg.inv(precision)[:, edge_mask], (Z.mT @ Z / 200)[:, edge_mask], atol=1e-5)


def test_reaching_the_sweep_limit_warns(monkeypatch):
    monkeypatch.setattr(_graphical_lasso, "MAX_SWEEPS", 1)
    monkeypatch.setattr(_projected_newton, "_MAX_STEP_COUNT", 1)
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        solve_graphical_lasso(sample_covariance(0, row_count=3), 0.01)
