"""The main paths on a GPU beside the same machine's CPU: their times, and the differences between their results.

    python examples/benchmarks/gpu.py [case ...]

It needs JAX's CUDA plugin. Each case runs in one new process for each platform, without the program cache on disk.
Times are elapsed seconds: `first` includes compilation, and `repeat` is the same call again. `difference` is the
largest absolute difference between the platforms' results, over the standard deviation of the CPU's. Every model that
is fitted on the GPU is also saved there and loaded on the CPU, which verifies its fingerprint.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import copula_ppl as cp

JAX_PLATFORMS = {"gpu": "cuda,cpu", "cpu": "cpu"}
FEATURE_COUNT = 10
TASK_COUNT = 4


def simulate_table(row_count, kind="linear", seed=0):
    """Return features, and correlated outputs that are "linear" with heavy tails, "nonlinear", or "counts"."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, FEATURE_COUNT))
    location = X @ np.random.default_rng(0).normal(size=(FEATURE_COUNT, TASK_COUNT)) / 4
    noise = 0.8 * rng.normal(size=location.shape) + 0.6 * rng.normal(size=(row_count, 1))
    if kind == "nonlinear":
        return X, np.sin(location) + np.exp(0.2 * X[:, :1]) * np.sinh(0.4 * noise + 0.3)
    if kind == "counts":
        return X, rng.poisson(np.exp(2 + 0.5 * location + 0.4 * noise))
    return X, location + noise / np.sqrt(rng.chisquare(5, location.shape) / 5)


def sample_regression_outputs(X):
    """A user's NumPyro model: a Student-t regression."""
    weights = numpyro.sample("weights", dist.Normal(0, 1).expand([FEATURE_COUNT, TASK_COUNT]))
    scale = numpyro.sample("scale", dist.HalfNormal(1).expand([TASK_COUNT]))
    numpyro.sample("Y", dist.StudentT(5, X @ weights, scale))


def measure_fit(measure, marginals, row_count, kind="linear", repeats=True, **settings):
    """Time a fit and the log densities of 1,000 new rows, which are its result."""
    X, Y = simulate_table(row_count, kind)
    new_X, new_Y = simulate_table(1000, kind, seed=1)
    model = cp.MultiTaskCopula(marginals, random_state=0, **settings)
    measure("fit", lambda: model.fit(X, Y).predict_dist(new_X).log_prob(new_Y), repeats)
    return model


def measure_predictions(measure, marginals, kind, row_count):
    """Time each call on a new distribution at `row_count` rows, or at fewer for the calls that search row by row."""
    model = cp.MultiTaskCopula(marginals, random_state=0).fit(*simulate_table(2000, kind))
    X, Y = simulate_table(row_count, kind, seed=1)
    Y_partial = np.where(np.arange(TASK_COUNT) == 0, Y, np.nan)
    mode_row_count = 20 if kind == "counts" else row_count // 10
    measure("log_prob", lambda: model.predict_dist(X).log_prob(Y))
    measure("quantile", lambda: model.predict_dist(X).quantile([0.05, 0.95]))
    measure("sample", lambda: model.predict_dist(X).sample(100, 0)[:2])
    measure("condition, sample", lambda: model.predict_dist(X).condition(Y_partial).sample(10, 0)[:2])
    measure("mode", lambda: model.predict_dist(X[:mode_row_count]).mode())
    return model


def measure_forecaster(measure):
    rng = np.random.default_rng(0)
    Y = rng.standard_t(6, (1000, 10)) + rng.normal(size=(1000, 1))
    for step_index in range(1, len(Y)):
        Y[step_index] += 0.5 * Y[step_index - 1]
    model = cp.Forecaster(random_state=0)
    measure("fit", lambda: model.fit(Y[:900]).predict_dist(Y[900:]).log_prob(Y[900:]))
    for path_count in (1000, 200_000):
        measure(f"{path_count} paths", lambda count=path_count: model.sample_paths(30, count, random_state=0)[:100])
    return model


_STUDENT_T = cp.Linear(family="student_t")
_SHORT_NUTS = cp.NUTS(num_warmup=150, num_samples=150)
CASES = {
    "default_small": partial(measure_fit, marginals="auto", row_count=300, kind="nonlinear"),
    "default_large": partial(measure_fit, marginals="auto", row_count=100_000, kind="nonlinear", repeats=False),
    "svi_small": partial(measure_fit, marginals=_STUDENT_T, row_count=300, inference="svi"),
    "svi_large": partial(measure_fit, marginals=_STUDENT_T, row_count=1_000_000, inference="svi"),
    "nuts_small": partial(measure_fit, marginals=_STUDENT_T, row_count=300, inference="nuts"),
    "nuts_medium": partial(measure_fit, marginals=_STUDENT_T, row_count=50_000, inference=_SHORT_NUTS),
    "nuts_large": partial(measure_fit, marginals=_STUDENT_T, row_count=1_000_000, inference=_SHORT_NUTS, repeats=False),
    "user_small": partial(measure_fit, marginals=sample_regression_outputs, row_count=300),
    "user_large": partial(measure_fit, marginals=sample_regression_outputs, row_count=1_000_000),
    "user_map": partial(measure_fit, marginals=sample_regression_outputs, row_count=1_000_000, inference="map"),
    "predict_default": partial(measure_predictions, marginals="auto", kind="nonlinear", row_count=100_000),
    "predict_student_t": partial(measure_predictions, marginals=_STUDENT_T, kind="linear", row_count=100_000),
    "predict_counts": partial(
        measure_predictions, marginals=cp.Linear(family="negative_binomial"), kind="counts", row_count=50_000
    ),
    "forecaster": measure_forecaster,
}


def run_case(case_name, platform, output_directory):
    """Write the times and results of a case to `output_directory`, with its model."""
    assert jax.default_backend() == platform
    records = {}

    def measure(call_name, call, repeats=True):
        seconds = [np.nan, np.nan]
        for index in range(1 + repeats):
            start = time.perf_counter()
            result = call()
            seconds[index] = time.perf_counter() - start
        records[call_name] = seconds, result
        print(f"{case_name}, {call_name}, {platform}: {seconds[0]:.2f} s, then {seconds[1]:.2f} s", flush=True)

    model = CASES[case_name](measure)
    Path(output_directory, f"{case_name}.{platform}.pickle").write_bytes(pickle.dumps(records))
    model.save(Path(output_directory, f"{case_name}.{platform}.nc"))


def compare_platforms(case_name, output_directory):
    """Return a table row for each call of a case, after loading the GPU's model in this process."""
    marginals = getattr(CASES[case_name], "keywords", {}).get("marginals")
    user_code = {"marginals": marginals} if case_name.startswith("user") else {}
    cp.load(Path(output_directory, f"{case_name}.gpu.nc"), **user_code)
    cpu_records, gpu_records = (
        pickle.loads(Path(output_directory, f"{case_name}.{platform}.pickle").read_bytes())
        for platform in ("cpu", "gpu")
    )
    rows = []
    for call_name, (cpu_seconds, cpu_result) in cpu_records.items():
        gpu_seconds, gpu_result = gpu_records[call_name]
        difference = np.abs(gpu_result - cpu_result).max() / cpu_result.std()
        rows.append([case_name, call_name, *np.round([*cpu_seconds, *gpu_seconds], 2), f"{difference:.0e}"])
    return rows


def main(case_names):
    jax.config.update("jax_platforms", "cpu")
    rows = []
    with tempfile.TemporaryDirectory() as output_directory:
        for case_name in case_names:
            for platform, jax_platforms in JAX_PLATFORMS.items():
                environment = os.environ | {"JAX_PLATFORMS": jax_platforms, "COPULA_PPL_CACHE_SIZE_MIB": "0"}
                command = [sys.executable, __file__, "--worker", case_name, platform, output_directory]
                subprocess.run(command, env=environment, check=True)
            rows += compare_platforms(case_name, output_directory)
    columns = ["case", "call", "cpu_first", "cpu_repeat", "gpu_first", "gpu_repeat", "difference"]
    print(pd.DataFrame(rows, columns=columns).to_string(index=False))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        run_case(*sys.argv[2:])
    else:
        main(sys.argv[1:] or CASES)
