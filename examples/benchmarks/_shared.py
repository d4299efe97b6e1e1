"""Helpers shared by the benchmarks: the scoring protocol and timing.

The environment variable COPULA_PPL_SHARED names the directory that contains `scoring/` and `data/`. The default is
`shared`, next to the repository. Times include compilation, so importing this module disables the program cache.
"""

import importlib
import multiprocessing
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

os.environ.setdefault("COPULA_PPL_CACHE_SIZE_MIB", "0")

SHARED_DIRECTORY = Path(os.environ.get("COPULA_PPL_SHARED", Path(__file__).resolve().parents[3] / "shared"))
sys.path.insert(0, str(SHARED_DIRECTORY / "scoring"))

protocol = importlib.import_module("protocol")
synthetic = importlib.import_module("synthetic")


def load_peer_results():
    return pd.read_csv(SHARED_DIRECTORY / "scoring" / "peers.csv")


@contextmanager
def record_cpu_time(record, key="cpu_s"):
    """Store the block's CPU seconds, over all threads, in `record[key]`, and its elapsed seconds as "wall_s"."""
    cpu_start = time.process_time()
    wall_start = time.perf_counter()
    yield
    record[key] = time.process_time() - cpu_start
    record["wall_s"] = time.perf_counter() - wall_start


def run_in_new_process(job, *arguments):
    """Return the dict `job(*arguments)` from a new process with no compiled code, with its peak memory as "gib"."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run_with_peak_memory, job, *arguments).result()


def _run_with_peak_memory(job, *arguments):
    return job(*arguments) | {"gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def evaluate_model(model, data):
    """Fit `model` on the split `data` and return its scores, with the total time of the fit, samples and densities."""
    timing = {}
    with record_cpu_time(timing):
        joint = model.fit(data.X_train, data.Y_train).predict_dist(data.X_test)
        samples = joint.sample(protocol.NUM_SAMPLES, random_state=0)
        joint.log_prob(data.Y_test)
    # The protocol's density bounds the score of point masses. It is slow and users do not need it, so it is not timed.
    return protocol.score(data, samples, protocol.compute_log_density(joint, data.Y_train, data.Y_test)) | timing


def print_table(rows):
    print(pd.DataFrame(rows).round(4).to_string(index=False), flush=True)
