"""Start-up time on small tables, with an empty and a filled program cache, and memory over many refits.

    python examples/benchmarks/startup.py [processes memory]

Each measurement runs in a new process with a temporary cache. Times are the CPU seconds of a default fit, samples and
log densities, after the import. `ratio` is that time over the import of the dependencies.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from _shared import print_table, protocol, record_cpu_time, run_in_new_process

import copula_ppl as cp

CASE_PAIRS = [("jura", "jura:150"), ("sarcos:400", "sarcos:100")]
"""A table, and the same columns with another row count."""

DEPENDENCIES = "numpyro, pandas, scipy.stats, sklearn.base"

REFIT_COUNT = 30


def time_import(module_names):
    code = f"import time; start = time.process_time(); import {module_names}; print(time.process_time() - start)"
    return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(2))


def fit_and_predict(X_train, Y_train, X_test, Y_test):
    joint = cp.MultiTaskCopula(random_state=0).fit(X_train, Y_train).predict_dist(X_test)
    joint.sample(protocol.NUM_SAMPLES, random_state=0)
    joint.log_prob(Y_test)


def time_case(case):
    data, record = protocol.split(case), {}
    with record_cpu_time(record):
        fit_and_predict(data.X_train, data.Y_train, data.X_test[:100], data.Y_test[:100])
    return {"rows": len(data.X_train), "cpu_s": record["cpu_s"]}


def benchmark_processes():
    import_seconds = time_import(DEPENDENCIES)
    rows = [
        {"work": f"import {DEPENDENCIES}", "cpu_s": import_seconds},
        {"work": "import copula_ppl", "cpu_s": time_import("copula_ppl")},
    ]
    for case, resized_case in CASE_PAIRS:
        with tempfile.TemporaryDirectory() as directory:
            os.environ["COPULA_PPL_CACHE_DIR"] = directory
            for process, name, target in (("first", case, 2), ("second", case, 1), ("second", resized_case, 1)):
                result = run_in_new_process(time_case, name)
                rows.append({"work": f"{process} process, {name}", **result, "target": target})
    return [row | {"ratio": row["cpu_s"] / import_seconds} for row in rows]


def read_resident_mib():
    """Return the current resident memory of this process, on Linux."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def measure_refits():
    """Return the growth of memory after the first fit, over tables that each have another shape."""
    rng = np.random.default_rng(0)
    resident_mib = []
    for index in range(REFIT_COUNT + 1):
        row_count, feature_count, task_count = 100 + 10 * index, 2 + index % 7, 2 + index % 5
        X = rng.normal(size=(row_count, feature_count))
        noise = rng.normal(size=(row_count, task_count)) + rng.normal(size=(row_count, 1))
        Y = X @ rng.normal(size=(feature_count, task_count)) + noise
        fit_and_predict(X, Y, X[:20], Y[:20])
        resident_mib.append(read_resident_mib())
    return {f"growth_mib_{count}": resident_mib[count] - resident_mib[0] for count in range(10, REFIT_COUNT + 1, 10)}


def benchmark_memory():
    with tempfile.TemporaryDirectory() as directory:
        os.environ["COPULA_PPL_CACHE_DIR"] = directory
        return [{"work": f"{REFIT_COUNT} refits of different shapes", **run_in_new_process(measure_refits)}]


BENCHMARKS = {"processes": benchmark_processes, "memory": benchmark_memory}

if __name__ == "__main__":
    os.environ["COPULA_PPL_CACHE_SIZE_MIB"] = "512"
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    for benchmark_name in sys.argv[1:] or BENCHMARKS:
        print_table(BENCHMARKS[benchmark_name]())
