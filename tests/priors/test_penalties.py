import cvxpy as cvx
import numpy as np
import pytest

from copula_ppl import MAP, priors
from copula_ppl.marginals.linear._penalised import PenalisedProblem

TASK_COUNT = 6
EDGES = [(0, 1, 1.0), (1, 2, 2.0), (0, 2, 0.5), (3, 4, 1.0)]
NODES = [[0, 1, 2, 3, 4, 5], [0, 1, 2], [0, 1], [3, 4], *([task] for task in range(TASK_COUNT))]


def compute_l1_norm(W):
    return cvx.sum(cvx.abs(W))


def sum_row_norms(W, q=2):
    return cvx.sum(cvx.norm(W, q, axis=1))


def compute_ridge_penalty(W):
    return cvx.sum_squares(W) / 2


def compute_hierarchical_penalty(W):
    mean = cvx.Variable((W.shape[0], 1))
    return compute_ridge_penalty(mean) + compute_ridge_penalty(W - mean @ np.ones((1, TASK_COUNT)))


def compute_cluster_penalty(W, constraints):
    M = cvx.Variable((TASK_COUNT, TASK_COUNT), symmetric=True)
    U = np.full((TASK_COUNT, TASK_COUNT), 1 / TASK_COUNT)
    eye = np.eye(TASK_COUNT)
    # M leaves the constant vector alone, so the inequalities are written on its complement, where they can be strict.
    contrasts = np.linalg.eigh(U)[1][:, :-1]
    projected_matrix = contrasts.T @ M @ contrasts
    constraints += [M @ U[0] == U[0], projected_matrix >> 0, projected_matrix << eye[1:, 1:], cvx.trace(M) == 3]
    return cvx.matrix_frac(W.T, U / 0.01 + (M - U) / 0.02 + eye - M) / 2


CASES = {
    "independent": (priors.Independent(8.0), [(8, compute_ridge_penalty)]),
    "hierarchical": (priors.Hierarchical(8.0), [(8, compute_hierarchical_penalty)]),
    "lasso": (priors.Lasso(8.0), [(8, compute_l1_norm)]),
    "group": (priors.GroupLasso(strength=20.0), [(20, sum_row_norms)]),
    "group_max": (priors.GroupLasso(np.inf, strength=40.0), [(40, lambda W: sum_row_norms(W, "inf"))]),
    "tasks": (priors.GroupLasso(over="tasks", strength=20.0), [(20, lambda W: sum_row_norms(W.T))]),
    "tasks_max": (priors.GroupLasso(np.inf, "tasks", 40.0), [(40, lambda W: sum_row_norms(W.T, "inf"))]),
    "low_rank": (priors.LowRank(25.0), [(25, cvx.normNuc)]),
    "graph": (
        priors.Graph(EDGES, 8.0),
        [(8, lambda W: sum(w * compute_ridge_penalty(W[:, a] - W[:, b]) for a, b, w in EDGES))],
    ),
    "fused": (
        priors.Fused(EDGES, 5.0),
        [(5, lambda W: sum(w * compute_l1_norm(W[:, a] - W[:, b]) for a, b, w in EDGES))],
    ),
    "tree": (priors.Tree(NODES[1:4], 3.0), [(3, lambda W: sum(sum_row_norms(W[:, node]) for node in NODES))]),
    "clustered": (priors.Clustered(3, 100.0), [(100, compute_cluster_penalty)]),
    "dirty": (priors.Dirty(20.0, 6.0), [(20, lambda W: sum_row_norms(W, "inf")), (6, compute_l1_norm)]),
    "aso": (priors.ASO(15.0, 30.0), [(15, cvx.normNuc), (30, compute_ridge_penalty)]),
    "sparse_low_rank": (priors.SparseLowRank(15.0, 6.0), [(15, cvx.normNuc), (6, compute_l1_norm)]),
    "robust_low_rank": (priors.RobustLowRank(15.0, 12.0), [(15, cvx.normNuc), (12, lambda W: sum_row_norms(W.T))]),
    "robust_features": (priors.RobustFeatures(12.0, 12.0), [(12, sum_row_norms), (12, lambda W: sum_row_norms(W.T))]),
}


def simulate_data(row_count=40, feature_count=7, missing_fraction=0.0):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, feature_count)) + 0.7 * rng.normal(size=(row_count, 1))
    Y = X[:, :2] @ rng.normal(size=(2, TASK_COUNT)) + rng.normal(size=(row_count, TASK_COUNT))
    return X, Y, rng.random(Y.shape) >= missing_fraction


def solve_with_prior(prior, X, Y, observed_mask):
    penalties, strengths = zip(*prior.create_penalty_terms(TASK_COUNT), strict=True)
    problem = PenalisedProblem(np.c_[X, np.ones(len(X))], np.zeros(1), observed_mask, Y, penalties)
    solution = problem.minimize_objective(strengths, problem.create_zero_solution(), MAP.tolerance, MAP.max_steps)
    assert solution.converged
    return problem.compute_objective(solution.point, strengths), problem.compute_coefficients(solution.point)[:-1]


def solve_with_cvxpy(terms, X, Y, observed_mask):
    parts = [cvx.Variable((X.shape[1], TASK_COUNT)) for _ in terms]
    constraints = []
    residuals = X @ sum(parts) + np.ones((len(X), 1)) @ cvx.Variable((1, TASK_COUNT)) - Y
    objective = compute_ridge_penalty(cvx.multiply(observed_mask, residuals))
    for (strength, penalty), part in zip(terms, parts, strict=True):
        objective += strength * (penalty(part, constraints) if penalty is compute_cluster_penalty else penalty(part))
    return cvx.Problem(cvx.Minimize(objective), constraints).solve("CLARABEL", canon_backend="SCIPY")


@pytest.mark.parametrize("missing_fraction", [0.0, 0.3])
@pytest.mark.parametrize("name", CASES)
def test_reaches_the_objective_of_cvxpy(name, missing_fraction):
    prior, terms = CASES[name]
    arrays = simulate_data(missing_fraction=missing_fraction)
    assert solve_with_prior(prior, *arrays)[0] == pytest.approx(solve_with_cvxpy(terms, *arrays), rel=1e-4)


@pytest.mark.parametrize("name", ["lasso", "group_max"])
def test_working_sets_reach_the_objective_of_cvxpy(name):
    prior, terms = CASES[name]
    arrays = simulate_data(15, 160, missing_fraction=0.1)
    assert solve_with_prior(prior, *arrays)[0] == pytest.approx(solve_with_cvxpy(terms, *arrays), rel=1e-4)


def test_zeros_ties_and_low_ranks_are_exact():
    weights = {
        name: solve_with_prior(CASES[name][0], *simulate_data())[1] for name in ("group", "tree", "low_rank", "fused")
    }
    assert 2 <= weights["group"].any(1).sum() < 7
    assert 0 < (weights["tree"] == 0).mean() < 1
    assert np.linalg.matrix_rank(weights["low_rank"]) < TASK_COUNT - 1
    differences = np.abs(weights["fused"][:, 0] - weights["fused"][:, 1])
    assert (differences == 0).any()
    assert ((differences == 0) | (differences > 1e-4)).all()
    assert np.linalg.matrix_rank(solve_with_prior(priors.LowRank(1.0, rank=1), *simulate_data())[1]) == 1
