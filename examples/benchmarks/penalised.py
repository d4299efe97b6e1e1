"""MAP: the solver's CPU time against scikit-learn's, and full fits on simulated structure.

Run `python examples/benchmarks/penalised.py solver`, or `fits`.
"""

import sys
import time
from functools import partial

import numpy as np
from sklearn.linear_model import Lasso, MultiTaskLasso
from threadpoolctl import threadpool_limits

import copula_ppl as cp

# The solver has no public entry point: a public fit also builds and compiles the predictive distribution.
from copula_ppl.marginals.linear._penalised import PenalisedProblem


def time_call(function, *arguments, repeat_count=5):
    """Return the result of `function(*arguments)`, and its minimum CPU seconds over `repeat_count` calls."""
    times = []
    for _ in range(repeat_count):
        start = time.process_time()
        result = function(*arguments)
        times.append(time.process_time() - start)
    return result, min(times)


def solve_problem(problem_factory, penalty_weight):
    problem = problem_factory()
    return problem.minimize_objective(
        [penalty_weight], problem.create_zero_solution(), cp.MAP.tolerance, cp.MAP.max_steps
    ).point


def create_problem(prior, X, Y):
    penalties = (prior.create_penalty_terms(Y.shape[1])[0].penalty,)
    return PenalisedProblem(np.c_[X, np.ones(len(X))], np.zeros(1), np.ones(Y.shape, bool), Y, penalties)


def benchmark_solver(rng):
    print("rows, features, tasks | prior | ours (ms) | scikit-learn (ms) | relative excess of our objective")
    for row_count, feature_count, task_count in [(50, 40, 24), (2000, 100, 20), (100, 1000, 10)]:
        X = rng.normal(size=(row_count, feature_count)) + 0.5 * rng.normal(size=(row_count, 1))
        Y = X[:, :5] @ rng.normal(size=(5, task_count)) + rng.normal(size=(row_count, task_count))
        X, Y = ((table - table.mean(0)) / table.std(0) for table in (X, Y))
        for prior, peer in [(cp.priors.Lasso(), Lasso(0.05)), (cp.priors.GroupLasso(), MultiTaskLasso(0.2))]:
            problem_factory = partial(create_problem, prior, X, Y)
            penalty_weight = row_count * peer.alpha
            point, solver_seconds = time_call(solve_problem, problem_factory, penalty_weight)
            _, peer_seconds = time_call(peer.fit, X, Y)
            objective, peer_objective = (
                problem_factory().compute_objective(weights, [penalty_weight])
                for weights in (point, np.vstack([peer.coef_.T, peer.intercept_]))
            )
            print(
                f"{row_count}, {feature_count}, {task_count} | {type(prior).__name__} | "
                f"{1e3 * solver_seconds:.1f} | {1e3 * peer_seconds:.1f} | "
                f"{objective / peer_objective - 1:.0e}"
            )


def benchmark_fits(rng):
    X = rng.normal(size=(1050, 40))
    noise = rng.normal(size=(1050, 24))
    task_groups = np.arange(24) // 8
    chain_edges = [(task, task + 1) for task in range(23) if task_groups[task] == task_groups[task + 1]]
    clustered_weights = rng.normal(size=(40, 3))[:, task_groups] + 0.1 * rng.normal(size=(40, 24))
    row_sparse_weights = rng.normal(size=(40, 24)) * (np.arange(40) < 5)[:, None]
    cases = {
        "low rank": (rng.normal(size=(40, 2)) @ rng.normal(size=(2, 24)), [cp.priors.LowRank(), cp.priors.ASO()]),
        "shared features": (row_sparse_weights, [cp.priors.GroupLasso(), cp.priors.Dirty()]),
        "clusters": (clustered_weights, [cp.priors.Clustered(3), cp.priors.Fused(chain_edges)]),
    }
    print("truth | prior | squared error of the mean | 90% coverage | CPU seconds")
    for name, (weights, priors) in cases.items():
        means = X @ weights / (X @ weights).std() * 1.5
        Y = means + noise
        for prior in [cp.priors.Independent(), *priors]:
            model = cp.MultiTaskCopula(cp.Linear("normal", prior), cp.Independent(), "map")
            seconds = time_call(model.fit, X[:50], Y[:50], repeat_count=1)[1]
            joint = model.predict_dist(X[50:])
            error = ((joint.mean() - means[50:]) ** 2).mean()
            covered_mask = np.abs(joint.marginal_cdf(Y[50:]) - 0.5) < 0.45
            print(
                f"{name} | {type(prior).__name__} | {error:.3f} | {covered_mask.mean():.3f} | {seconds:.1f}", flush=True
            )


if __name__ == "__main__":
    with threadpool_limits(1):
        {"solver": benchmark_solver, "fits": benchmark_fits}[sys.argv[1]](np.random.default_rng(0))
