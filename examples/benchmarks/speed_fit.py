"""The speed and memory of the default fit: against Gaussian process peers, on large tables, and with warm starts."""

import importlib

import numpy as np
import pandas as pd
from _shared import evaluate_model, protocol, record_cpu_time, run_in_new_process
from default import evaluate_peer

import copula_ppl as cp

CASES = ("atp1d", "enb", "jura", "sarcos:400", "sarcos", "scm20d", "stocks_daily", "wq")
PEERS = ("gp_copula", "gpytorch")


def simulate_data(row_count, task_count, seed=0, feature_count=6):
    """Return sines and products of the features, plus heteroscedastic correlated noise. `seed` changes only rows."""
    weight_rng = np.random.default_rng(0)
    rng = np.random.default_rng([1, seed])
    sine_weights, product_weights = weight_rng.normal(0, feature_count**-0.5, (2, feature_count, task_count))
    X = rng.normal(size=(row_count, feature_count))
    noise = 0.6 * rng.normal(size=(row_count, 1)) + 0.8 * rng.normal(size=(row_count, task_count))
    return X, np.sin(2 * X @ sine_weights) + 0.5 * (X @ product_weights) * X[:, :1] + 0.3 * np.exp(
        0.3 * np.tanh(X[:, 1:2])
    ) * noise


def compute_test_nll(model, task_count):
    X, Y = simulate_data(5000, task_count, seed=1)
    return -model.predict_dist(X).log_prob(Y).mean()


def time_all_cases(peer):
    splits = {case: protocol.split(case, 0) for case in CASES}
    measurements = (
        evaluate_peer(peer, data) if peer else evaluate_model(cp.MultiTaskCopula(), data) for data in splits.values()
    )
    return {case: measurement["cpu_s"] for case, measurement in zip(splits, measurements, strict=True)}


def benchmark_default_fit():
    """Time the fit and prediction of every case, in one process per library, against each case's faster peer."""
    times = pd.DataFrame({name or "ours": run_in_new_process(time_all_cases, name) for name in (None, *PEERS)})
    peak_memory = times.ours["gib"]
    times = times.drop("gib")
    times.loc["all cases"] = times.sum()
    peer_seconds = times[list(PEERS)].min(axis=1)
    results = [
        {
            "work": f"default, {case}",
            "ours_s": model_seconds,
            "peer_s": peer_seconds[case],
            "ratio": peer_seconds[case] / model_seconds,
            "target": "",
        }
        for case, model_seconds in times.ours.items()
    ]
    return [*results[:-1], results[-1] | {"target": "2", "gib": peak_memory}]


def measure_large_fit(row_count, task_count):
    X, Y = simulate_data(row_count, task_count)
    record = {}
    with record_cpu_time(record):
        model = cp.MultiTaskCopula().fit(X, Y)
        model.predict(X if task_count <= 10 else X[:1000])
    return record | {"nll": compute_test_nll(model, task_count)}


def measure_large_peer(row_count, task_count):
    """Time `lightgbm_copula` on the table of `measure_large_fit`. It predicts only the test rows."""
    tables = (*simulate_data(row_count, task_count), *simulate_data(5000, task_count, seed=1))
    data = protocol.Split(*map(pd.DataFrame, tables), {})
    forecast_function = importlib.import_module("peers").PEERS["lightgbm_copula"][0]
    record = {}
    with record_cpu_time(record):
        log_densities = forecast_function(data, 0)[1]
    return record | {"nll": -log_densities.mean()}


def benchmark_large_peer():
    results = []
    for row_count in (30_000, 100_000):
        measurement = run_in_new_process(measure_large_peer, row_count, 10)
        description = f"lightgbm_copula, {row_count} rows"
        results.append({"work": description, "peer_s": measurement["cpu_s"], "peer_nll": measurement["nll"]})
    return results


def benchmark_million_rows():
    small, large = (run_in_new_process(measure_large_fit, row_count, 10) for row_count in (100_000, 1_000_000))
    result = {"work": "1,000,000 rows against 100,000", "ours_s": large["cpu_s"], "peer_s": small["cpu_s"]}
    result |= {"ratio": large["cpu_s"] / small["cpu_s"], "target": "at most 11, 2 GiB", "gib": large["gib"]}
    return [result | {"nll": large["nll"], "peer_nll": small["nll"]}]


def benchmark_many_tasks():
    measurement = run_in_new_process(measure_large_fit, 10_000, 200)
    result = {"work": "200 tasks, 10,000 rows", "ours_s": measurement["cpu_s"], "target": "69 s, 4 GiB"}
    return [result | {"gib": measurement["gib"], "nll": measurement["nll"]}]


def measure_refit(marginals, row_count, task_count):
    """Time a first fit, which compiles, a warm start on 5% more rows, and a compiled cold fit of those rows."""
    X, Y = simulate_data(row_count + row_count // 20, task_count)
    record = {}
    model = cp.MultiTaskCopula(marginals, warm_start=True)
    with record_cpu_time(record, "first"):
        model.fit(X[:row_count], Y[:row_count])
    with record_cpu_time(record, "warm"):
        model.fit(X, Y)
    with record_cpu_time(record, "cold"):
        cold_model = cp.MultiTaskCopula(marginals).fit(X, Y)
    return record | {"nll": compute_test_nll(model, task_count), "peer_nll": compute_test_nll(cold_model, task_count)}


def benchmark_warm_start():
    results = []
    for marginals, row_count, task_count in (("auto", 1000, 5), ("auto", 10_000, 10), (cp.Linear(), 10_000, 10)):
        measurement = run_in_new_process(measure_refit, marginals, row_count, task_count)
        for baseline, target in (("first", "10"), ("cold", "")):
            label = "compiled" if baseline == "cold" else baseline
            description = f"warm start, {marginals}, {row_count} rows, against a {label} fit"
            result = {
                "work": description,
                "ours_s": measurement["warm"],
                "peer_s": measurement[baseline],
                "ratio": measurement[baseline] / measurement["warm"],
            }
            results.append(
                result | {"target": target} | ({} if target else {key: measurement[key] for key in ("nll", "peer_nll")})
            )
    return results


BENCHMARKS = {
    "default_fit": benchmark_default_fit,
    "million_rows": benchmark_million_rows,
    "large_peer": benchmark_large_peer,
    "many_tasks": benchmark_many_tasks,
    "warm_start": benchmark_warm_start,
}
