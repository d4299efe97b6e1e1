"""The speed of stage 2 on simulated scores, each measurement with a peer's from the same run.

    python examples/benchmarks/speed_graph.py [graph graph_rows graph_tasks]

Each benchmark returns rows of `work`, `ours_s`, `peer_s`, `ratio` and `target`. Times are CPU seconds over all threads,
and `ratio` is the peer's time over ours unless the target says "at most".
"""

import sys
import warnings

import numpy as np
from _shared import print_table, record_cpu_time, run_in_new_process
from sklearn.covariance import graphical_lasso
from sklearn.exceptions import ConvergenceWarning

import copula_ppl as cp

FEATURE_COUNT = 10
PEER_ROW_COUNT = 40
TEST_ROW_COUNT = 4000


def simulate_scores(row_count, task_count, seed=0):
    """Return features, a chain of scores whose correlations depend on two of them, and the true log copula density."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (row_count, FEATURE_COUNT))
    noise = rng.normal(size=(row_count, task_count))
    Z = noise.copy()
    log_density = np.zeros(row_count)
    for task in range(1, task_count):
        correlation = 0.6 * (np.sin(2 * X[:, 0]) if task % 2 else np.clip(2 * X[:, 1], 0, 1))
        Z[:, task] = correlation * Z[:, task - 1] + np.sqrt(1 - correlation**2) * noise[:, task]
        log_density += (Z[:, task] ** 2 - noise[:, task] ** 2 - np.log(1 - correlation**2)) / 2
    return X, Z, log_density


def time_call(function):
    record = {}
    with record_cpu_time(record):
        result = function()
    return result, record["cpu_s"]


def create_result(description, model_seconds, peer_seconds=np.nan, target=""):
    return {
        "work": description,
        "ours_s": model_seconds,
        "peer_s": peer_seconds,
        "ratio": peer_seconds / model_seconds,
        "target": target,
    }


def compute_log_density_ratio(model, task_count):
    X, Z, true_log_density = simulate_scores(TEST_ROW_COUNT, task_count, seed=1)
    return model.log_density(X, Z).mean() / true_log_density.mean()


def time_lasso_per_row(X, Z):
    """Return the time of one graphical lasso per row, extrapolated from `PEER_ROW_COUNT` rows.

    The peer receives the relevant features, and its smoothing is not timed. The result is the faster of its default
    tolerance and a smaller inner one, which often needs fewer sweeps.
    """
    kernels = (np.exp(-((X[:, :2] - x[:2]) ** 2).sum(1) / (2 * 0.15**2)) for x in X[:PEER_ROW_COUNT])
    covariances = [(Z.T * kernel) @ Z / kernel.sum() for kernel in kernels]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        times = [
            time_call(
                lambda inner_tolerance=inner_tolerance: [
                    graphical_lasso(covariance, 0.05, enet_tol=inner_tolerance) for covariance in covariances
                ]
            )[1]
            for inner_tolerance in (1e-4, 1e-8)
        ]
    return min(times) * len(X) / PEER_ROW_COUNT


def compare_with_lasso():
    X_all, Z_all, _ = simulate_scores(21_000, 20)
    X = X_all[:20_000]
    Z = Z_all[:20_000]
    model = cp.SpaGraphR(random_state=0)
    times = {"tuned": time_call(lambda: model.fit(X, Z).precision(X))[1], "peer": time_lasso_per_row(X, Z)}
    for tails in ("gaussian", "auto"):
        fixed_model = cp.SpaGraphR(feature_weights=model.feature_weights_, tails=tails, **model.settings_._asdict())
        times[tails] = time_call(lambda fixed_model=fixed_model: fixed_model.fit(X, Z).precision(X))[1]
    times["cold"] = time_call(lambda: cp.SpaGraphR(random_state=0).fit(X_all, Z_all))[1]
    times["like"] = time_call(lambda: cp.SpaGraphR(random_state=0).fit(X_all, Z_all, like=model))[1]
    return times | {"share": compute_log_density_ratio(model, 20)}


def benchmark_graph():
    """Time the fit and `precision(X)` on 20,000 rows and 20 tasks."""
    result = run_in_new_process(compare_with_lasso)
    return [
        create_result(
            f"SpaGraphR, self-tuned, {result['share']:.1%} of the true density", result["tuned"], result["peer"], "10x"
        ),
        create_result("SpaGraphR, warm, settings given", result["gaussian"], result["peer"], "100x"),
        create_result("The same, but choosing its tails", result["auto"], result["peer"]),
        create_result(
            "SpaGraphR, like= after 5% more rows, against a compiled fit", result["like"], result["cold"], "10x"
        ),
    ]


def measure_large_fit(row_count, task_count):
    X, Z, _ = simulate_scores(row_count, task_count)
    model, seconds = time_call(lambda: cp.SpaGraphR(random_state=0).fit(X, Z))
    return {"seconds": seconds, "share": compute_log_density_ratio(model, task_count)}


def benchmark_large_fit(row_count, task_count):
    result = run_in_new_process(measure_large_fit, row_count, task_count)
    shape = f"{row_count:,} x {task_count}"
    description = f"SpaGraphR, {shape}: {result['gib']:.2f} GiB, {result['share']:.1%} of the true density"
    return create_result(description, result["seconds"], target="under 3 GiB")


def benchmark_row_scaling():
    small_result = benchmark_large_fit(100_000, 10)
    large_result = benchmark_large_fit(1_000_000, 10)
    growth = {
        "peer_s": small_result["ours_s"],
        "ratio": large_result["ours_s"] / small_result["ours_s"],
        "target": "at most 11x",
    }
    return [small_result, large_result | growth]


def benchmark_task_scaling():
    return [benchmark_large_fit(10_000, 200)]


BENCHMARKS = {"graph": benchmark_graph, "graph_rows": benchmark_row_scaling, "graph_tasks": benchmark_task_scaling}

if __name__ == "__main__":
    for name, benchmark in BENCHMARKS.items():
        if name in sys.argv[1:] or len(sys.argv) == 1:
            print_table(benchmark())
