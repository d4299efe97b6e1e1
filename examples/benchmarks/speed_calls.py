"""The time of every public call of the default model, on a small and a large table, each beside a peer or a floor.

    python examples/benchmarks/speed_calls.py [small large]

Times are CPU seconds over all threads, without the program cache on disk. `first_s` is a call on a copy of the model
after `jax.clear_caches()`, `new_rows_s` the same call at other rows, and `repeat_s` that call again. A distribution's
times exclude `predict_dist`. `ratio` is `new_rows_s` over the peer's time, or `first_s` for a call on the model alone.
"""

import copy
import io
import os
import pickle
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from _shared import print_table, run_in_new_process
from scipy import optimize, special, stats
from sklearn.covariance import GraphicalLassoCV
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.multioutput import MultiOutputRegressor
from speed_prediction import time_call

import copula_ppl as cp

SIZES = {"small": (200, 3, 100), "large": (3000, 8, 1000)}
"""The training rows, the tasks and the new rows."""

SLOW_CALL_ROWS = 10
"""The new rows of the calls that search or integrate row by row."""

POSTERIOR_DRAW_COUNT = 100


def simulate_table(row_count, task_count, seed):
    """Return six features, and nonlinear outputs with skewed noise whose scale and correlation vary."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (row_count, 6))
    mean = np.sin(X @ np.random.default_rng(0).normal(size=(6, task_count)) / 3)
    scores = rng.normal(size=(row_count, task_count)) + (0.8 + 0.2 * X[:, :1]) * rng.normal(size=(row_count, 1))
    return X, mean + np.exp(0.2 * X[:, 1:2]) * np.sinh(0.4 * scores + 0.3)


def create_distribution_calls(Y):
    """Return, by name, each call on a distribution at the rows of `Y`, its peer's description, and that peer."""
    rng = np.random.default_rng(0)
    task_count = Y.shape[1]
    normal = stats.multivariate_normal(cov=np.corrcoef(Y.T))
    factor = np.linalg.cholesky(normal.cov)
    locations = rng.normal(size=(POSTERIOR_DRAW_COUNT, *Y.shape))
    slow_Y = Y[:SLOW_CALL_ROWS]

    def sample_normals(draw_count, row_count):
        return rng.standard_normal((draw_count * row_count, task_count)) @ factor.T

    def find_normal_modes():
        return [optimize.minimize(lambda y: -normal.logpdf(y), start, method="L-BFGS-B") for start in slow_Y]

    def create_sample_call(draw_count):
        return lambda joint: joint.sample(draw_count, 0), "NumPy's normals", lambda: sample_normals(draw_count, len(Y))

    cdf_peer = "SciPy's normal CDF for each posterior draw", lambda: stats.norm.cdf(Y, locations).mean(0)
    density_peer = (
        "SciPy's normal density for each posterior draw",
        lambda: special.logsumexp(normal.logpdf(Y - locations), 0),
    )
    return {
        "mean": (lambda joint: joint.mean(), *cdf_peer),
        "mean_draws": (lambda joint: joint.mean_draws(), *cdf_peer),
        "marginal_cdf": (lambda joint: joint.marginal_cdf(Y), *cdf_peer),
        "quantile, 2 levels": (lambda joint: joint.quantile([0.05, 0.95]), *cdf_peer),
        "log_prob": (lambda joint: joint.log_prob(Y), *density_peer),
        "sample(1)": create_sample_call(1),
        "sample(200)": create_sample_call(200),
        "sample(1000)": create_sample_call(1000),
        "condition, then mean": (lambda joint: joint.condition({"y0": Y[:, 0]}).mean(), *cdf_peer),
        "correlation": (lambda joint: joint.correlation(), *cdf_peer),
    }, {
        "probability": (
            lambda joint: joint.probability(upper=slow_Y),
            "SciPy's normal CDF",
            lambda: normal.cdf(slow_Y),
        ),
        "mode": (lambda joint: joint.mode(), "SciPy's L-BFGS on a normal density", find_normal_modes),
        "combine, then quantile": (
            lambda joint: joint.combine(np.ones(task_count)).quantile(0.99),
            "the quantile of 100,000 normal sums a row",
            lambda: [np.quantile(sample_normals(100_000, 1).sum(1), 0.99) for _ in slow_Y],
        ),
    }


def create_record(call_name, first_seconds, new_rows_seconds, repeat_seconds, peer_name, peer_seconds):
    return {
        "call": call_name,
        "first_s": first_seconds,
        "new_rows_s": new_rows_seconds,
        "repeat_s": repeat_seconds,
        "peer_s": peer_seconds,
        "ratio": (first_seconds if np.isnan(new_rows_seconds) else new_rows_seconds) / peer_seconds,
        "peer": peer_name,
    }


def create_cold_copy(model):
    jax.clear_caches()
    return copy.deepcopy(model)


def measure_calls(size):
    """Return the records of all calls on the table `size`, under the key "records"."""
    training_row_count, task_count, row_count = SIZES[size]
    X, Y = simulate_table(training_row_count, task_count, 1)
    first_X, _ = simulate_table(row_count, task_count, 2)
    new_X, new_Y = simulate_table(row_count, task_count, 3)
    model = cp.MultiTaskCopula()
    trees = MultiOutputRegressor(HistGradientBoostingRegressor())
    fit_seconds = time_call(lambda: model.fit(X, pd.DataFrame(Y).add_prefix("y")))
    records = [create_record("fit", fit_seconds, np.nan, np.nan, "boosted trees", time_call(lambda: trees.fit(X, Y)))]

    def measure_model_call(call_name, call, peer_name, peer):
        cold_model = create_cold_copy(model)
        seconds = [time_call(lambda: call(cold_model)) for _ in range(2)]
        records.append(create_record(call_name, seconds[0], np.nan, seconds[1], peer_name, time_call(peer, 2)))

    def measure_row_call(call_name, call, rows, peer_name, peer, prepare):
        cold_model = create_cold_copy(model)
        first_argument, argument = (prepare(cold_model, features[rows]) for features in (first_X, new_X))
        seconds = [time_call(lambda value=value: call(value)) for value in (first_argument, argument, argument)]
        records.append(create_record(call_name, *seconds, peer_name, time_call(peer, 2)))

    for suffix, rows in (("", slice(None)), (", one row", slice(1))):
        tree_peer = "boosted trees", lambda rows=rows: trees.predict(new_X[rows])
        for call_name in ("predict_dist", "predict"):
            call = getattr(cp.MultiTaskCopula, call_name)
            measure_row_call(
                call_name + suffix, lambda pair, call=call: call(*pair), rows, *tree_peer, lambda *pair: pair
            )
    calls, slow_calls = create_distribution_calls(new_Y)
    one_row_calls = {
        "log_prob, one row": (lambda joint: joint.log_prob(new_Y[:1]), *tree_peer),
        "sample(1000), one row": (calls["sample(1000)"][0], *tree_peer),
    }
    for group, rows in ((calls, slice(None)), (slow_calls, slice(SLOW_CALL_ROWS)), (one_row_calls, slice(1))):
        for call_name, (call, *peer) in group.items():
            measure_row_call(call_name, call, rows, *peer, cp.MultiTaskCopula.predict_dist)

    def evaluate_densities():
        return stats.norm.logpdf(Y, np.zeros((np.prod(model.marginals_.posterior.shape), 1, task_count))).sum(2)

    def fit_graph():
        return GraphicalLassoCV().fit(stats.zscore(Y))

    measure_model_call("summary", lambda fitted: str(fitted.summary()), "GraphicalLassoCV", fit_graph)
    measure_model_call("edges", lambda fitted: fitted.edges(), "GraphicalLassoCV", fit_graph)
    density_name = "SciPy's normal density for each posterior draw"
    measure_model_call("to_arviz", lambda fitted: fitted.to_arviz(), density_name, evaluate_densities)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.cpl"
        pickled_model = pickle.dumps(model)
        measure_model_call("save", lambda fitted: fitted.save(path), "pickle", lambda: pickle.dump(model, io.BytesIO()))
        measure_model_call("load", lambda _: cp.load(path), "pickle", lambda: pickle.loads(pickled_model))
    return {"records": [{"table": size} | record for record in records]}


def benchmark_calls(sizes=tuple(SIZES)):
    """Time every public call, in a new process for each table."""
    original_environment = os.environ.copy()
    os.environ["COPULA_PPL_CACHE_SIZE_MIB"] = "0"
    try:
        return [record for size in sizes for record in run_in_new_process(measure_calls, size)["records"]]
    finally:
        os.environ.clear()
        os.environ.update(original_environment)


BENCHMARKS = {"calls": benchmark_calls}

if __name__ == "__main__":
    print_table(benchmark_calls(sys.argv[1:] or SIZES))
