"""One of two processes on the loopback interface: `python worker.py RANK PORT FILE` pickles its results to FILE."""

import collections
import gc
import pickle
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.sharding import Mesh
from jax.tree_util import Partial
from loopback import connect_processes
from sklearn.base import clone

import copula_ppl as cp
from copula_ppl._runtime import executor as _runtime
from copula_ppl._runtime import mesh as _mesh
from copula_ppl._runtime.collectives import ProcessGroup
from copula_ppl._runtime.executor import create_generator, get_executor
from copula_ppl.dependence.graphical.spagraphr import _tuning
from copula_ppl.dependence.latent import _imputation
from copula_ppl.inference import MAP, PosteriorDensity, _posterior_density, create_initial_guide
from copula_ppl.marginals import ModelInputs
from copula_ppl.marginals.stacking import _processes


class Bounds(NamedTuple):
    lower: np.ndarray
    upper: np.ndarray


def run_and_capture_error(executor, function):
    try:
        with executor.activate("a test"):
            return function()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def run_row_primitives():
    """Return the results of the executor's primitives, and the rows that this process visited."""
    x = np.arange(3001.0)
    visited_rows = {"map": [], "sum": [], "join": []}

    def map_nested(chunk):
        visited_rows["map"] += chunk.tolist()
        doubled = jax.numpy.asarray(get_executor().map_rows(lambda values: 2 * values, chunk, elements_per_row=1))
        return doubled, np.full(len(chunk), doubled.device.id)

    def record_rows(name, row_slice):
        visited_rows[name] += x[row_slice].tolist()
        return x[row_slice]

    return {
        "map": get_executor().map_rows(map_nested, x, elements_per_row=2**22, chunk_size=64),
        "one row": get_executor().map_rows(np.sqrt, x[9:10], elements_per_row=1),
        "sum": get_executor().sum_rows(
            lambda row_slice: [record_rows("sum", row_slice).sum(), np.ones((2, 3)) * x[row_slice].size], len(x), "sum"
        ),
        "join": get_executor().concatenate_rows(
            lambda row_slice: np.outer(record_rows("join", row_slice), np.ones(5)), len(x), "join"
        ),
        "threads": get_executor().map_local(
            lambda count: get_executor().map_rows(abs, x[:count], elements_per_row=1), [2, 3]
        ),
        "entropy": create_generator(None).random(),
        "visited": visited_rows,
    }


def map_pytrees():
    """Return the `repr` of a map with custom nodes over one chunk, which only one process gets, and over several."""

    def build_pytree(chunk):
        return {"bounds": Bounds(chunk, chunk + 1), "inputs": ModelInputs(chunk, {"is_zero": chunk == 0})}

    arrays = np.arange(1.0), np.arange(5.0)
    actual = [get_executor().map_rows(build_pytree, array, elements_per_row=1) for array in arrays]
    items = [None, 1.5, Bounds(np.int32(1), True), [np.ones(2)], "text", (), {"count": 2}]
    actual.append(get_executor().map_tasks(lambda item: item, items, "mixed structures"))
    return {"actual": repr(actual), "expected": repr([*map(build_pytree, arrays), items])}


def sample_location(data, weight):
    present_mask, y = data
    center = numpyro.sample("center", dist.Normal(1, 0.1))
    numpyro.factor("likelihood", weight * (present_mask * dist.Normal(center, 1).log_prob(y)).sum())


@_runtime.run_in_runtime_scope
def evaluate_gradients():
    """Return a normal mean's potential on 4 minibatches, which do not divide evenly among 3 devices."""
    y = np.random.default_rng(0).normal(size=1100)
    density = PosteriorDensity.from_rows(Partial(sample_location), y, 8)
    points = np.linspace(-1, 1, 7)[:, None]
    assert density.shape[0] == 4
    posterior = MAP().infer_posterior(density, create_initial_guide(density.sites, np.zeros(1), 0.1), None)
    return {
        "y": y,
        "all rows": density.evaluate_points(points),
        "mean": density.evaluate_mean(np.zeros((8, 1)), np.arange(8) % 4),
        "mode": posterior.draws["center"].item(),
        "local shards": [np.asarray(shard.data[1])[np.asarray(shard.data[0])] for shard in density._shards.values()],
    }


def trigger_failures(executor, rank):
    def raise_if(should_raise):
        if should_raise:
            raise KeyError("only here")
        return np.zeros(8)

    def activate_in_thread():
        results = []
        thread = threading.Thread(target=lambda: results.append(run_and_capture_error(executor, list)))
        thread.start()
        thread.join()
        return results[0]

    def map_ones(row_count):
        return get_executor().map_rows(abs, np.ones(row_count), elements_per_row=1)

    return {
        "in a shard": run_and_capture_error(
            executor, lambda: get_executor().map_rows(lambda _: raise_if(rank), np.ones(9), elements_per_row=1)
        ),
        "between shards": run_and_capture_error(executor, lambda: (raise_if(rank), map_ones(9))),
        "other rows": run_and_capture_error(executor, lambda: map_ones(9 + rank)),
        "one stops early": run_and_capture_error(executor, lambda: rank and map_ones(9)),
        "object": run_and_capture_error(
            executor, lambda: executor.process_group.gather_arrays("a step", [{rank} if rank else 0])
        ),
        "thread": activate_in_thread(),
        "afterwards": run_and_capture_error(executor, lambda: map_ones(9).sum()),
    }


def simulate_data(row_count, seed):
    """Return features, two mean curves, and noise whose correlation depends on the second feature."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (row_count, 2))
    Z = rng.normal(size=(row_count, 2))
    Z[:, 1] = 0.9 * X[:, 1] * Z[:, 0] + np.sqrt(1 - 0.81 * X[:, 1] ** 2) * Z[:, 1]
    return X, np.c_[np.sin(4 * X[:, 0]), np.cos(4 * X[:, 0])], Z


def fit_default_model(mesh):
    X, mean, Z = simulate_data(500, 0)
    X_new, true_mean, _ = simulate_data(100, 1)
    model = cp.MultiTaskCopula(mesh=mesh).fit(X, mean + 0.2 * Z)
    return {"truth": true_mean, "mean": model.predict(X_new), "correlation": model.dependence_.correlation(X_new)}


def fit_graphs(mesh):
    """Fit stage 2 alone, with Student-t tails and with censored scores."""
    X, _, Z = simulate_data(500, 2)
    tuned = cp.SpaGraphR(tails="student_t", random_state=0, mesh=mesh).fit(X, Z)
    upper = np.where(Z > 1, np.inf, Z)
    refitted = clone(tuned).fit(X, Z.clip(max=1), upper, like=tuned)
    return {"tuned": tuned.correlation(X), "censored": refitted.precision(X)}


def run_end_to_end(mesh, rank):
    """Run small fits with thresholds that shard their rows. Each process repeats one of them without the mesh."""
    _runtime.SHARD_ROWS = 400
    _tuning.MIN_PARALLEL_ELEMENTS = 0
    _imputation.CHUNK_ELEMENTS = 4096
    _processes.MAX_EXACT_ROWS = 400
    _posterior_density.MIN_MINIBATCH_OBSERVATIONS = 1
    _posterior_density.MIN_MINIBATCH_ROWS = 200
    steps = collections.Counter()
    check_status = ProcessGroup._check_status

    def count_and_check_status(process_group, step, *arguments):
        steps[step] += 1
        return check_status(process_group, step, *arguments)

    ProcessGroup._check_status = count_and_check_status
    results = {"default": fit_default_model(mesh), "graphs": fit_graphs(mesh), "steps": steps}
    X, _, Z = simulate_data(50, rank)
    results["other data"] = run_and_capture_error(get_executor(), lambda: cp.SpaGraphR(mesh=mesh).fit(X, Z))
    return results | {"single process": (fit_default_model, fit_graphs)[rank](None)}


def main(rank, port, path):
    gc.set_threshold(100_000)
    connect_processes(rank, port, device_count=2)
    devices = np.array(jax.devices())
    _runtime.SHARD_ROWS = 256
    uneven_executor = _mesh.MeshExecutor(Mesh(devices[[0, 2, 1]], "rows"))
    local_executor = _mesh.MeshExecutor(Mesh([jax.local_devices()], ("a", "b")))
    results = {
        "failures": trigger_failures(uneven_executor, rank),
        "local": run_and_capture_error(local_executor, run_row_primitives),
    }
    with uneven_executor.activate("a test"):
        results |= {"rows": run_row_primitives(), "gradients": evaluate_gradients(), "pytrees": map_pytrees()}
    results |= run_end_to_end(Mesh(devices[::2], "rows"), rank)
    Path(path).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3])
