"""The speed of NUTS on a hierarchical Student-t regression, against NumPyro's default NUTS and nutpie.

    python examples/benchmarks/speed_inference.py

nutpie runs if the environment variable NUTPIE_PYTHON names an interpreter with `pymc` and `nutpie`. Times are CPU
seconds, and each side starts with nothing compiled. A figure is the median over `SEEDS` of the runs whose chains mixed.
"""

import json
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from _shared import print_table, protocol, record_cpu_time
from numpyro.infer import MCMC, NUTS

import copula_ppl as cp

SAMPLER_OPTIONS = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4}
SEEDS = (0, 1, 2)
MAX_R_HAT = 1.1
"""A run with a larger R-hat has stuck chains, and is counted apart."""


def create_regression(task_count, is_centered):
    """Return a Student-t regression whose tasks share a mean and a scale for each feature's weight."""

    def model(X):
        shape = X.shape[1], task_count
        weight_mean = numpyro.sample("shared", dist.Normal(0, 1).expand([X.shape[1], 1]))
        weight_scale = numpyro.sample("spread", dist.HalfNormal(0.5).expand([X.shape[1], 1]))
        if is_centered:
            w = numpyro.sample("w", dist.Normal(weight_mean, weight_scale).expand(shape))
        else:
            w = numpyro.deterministic(
                "w", weight_mean + weight_scale * numpyro.sample("offset", dist.Normal().expand(shape))
            )
        bias = numpyro.sample("bias", dist.Normal(0, 1).expand([task_count]))
        scale = numpyro.sample("scale", dist.HalfNormal(1).expand([task_count]))
        df = numpyro.sample("df", dist.Gamma(2, 0.1).expand([task_count]))
        numpyro.sample("Y", dist.StudentT(df, X @ w + bias, scale))

    return model


def load_sarcos():
    data = protocol.split("sarcos:400", 0)
    return [np.asarray((table - table.mean()) / table.std()) for table in (data.X_train, data.Y_train)]


def simulate_data(row_count=1500, feature_count=10, task_count=5):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, feature_count)) + rng.normal(size=(row_count, 1))
    w = rng.normal(0, 0.3, (feature_count, 1)) + rng.normal(0, 0.2, (feature_count, task_count))
    return X, X @ w + 0.5 * rng.standard_t(4, (row_count, task_count))


def sample_with_copula_ppl(model, X, Y, seed):
    return cp.MultiTaskCopula(model, inference=cp.NUTS(**SAMPLER_OPTIONS), random_state=seed).fit(X, Y).to_arviz()


def sample_with_numpyro(model, X, Y, seed):
    sampler = MCMC(NUTS(numpyro.handlers.condition(model, {"Y": Y})), progress_bar=False, **SAMPLER_OPTIONS)
    sampler.run(jax.random.key(seed), X)
    return az.from_numpyro(sampler, log_likelihood=True)


def measure_sampler(sample_posterior, is_centered, X, Y, seed):
    """Return a run's CPU seconds, its minimum bulk effective sample size and its maximum R-hat."""
    jax.clear_caches()
    record = {}
    with record_cpu_time(record):
        result = sample_posterior(create_regression(Y.shape[1], is_centered), X, Y, seed)
    ess = min(float(values.min()) for values in az.ess(result).data_vars.values())
    r_hat = max(float(values.max()) for values in az.rhat(result).data_vars.values())
    return {"cpu_s": record["cpu_s"], "ess": ess, "r_hat": r_hat}


def measure_nutpie(is_centered, X, Y, seed):
    """Return the results of `measure_sampler` from nutpie, in its own interpreter with empty compilation caches."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "data.npz")
        np.savez(path, X=X, Y=Y, is_centered=is_centered, seed=seed, **SAMPLER_OPTIONS)
        environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={directory}", "NUMBA_CACHE_DIR": directory}
        command = [os.environ["NUTPIE_PYTHON"], Path(__file__).with_name("_nutpie_peer.py"), path]
        return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def summarize_runs(measure_run, *arguments):
    """Return the median CPU seconds per 1,000 effective draws, and the number of runs with stuck chains."""
    runs = [measure_run(*arguments, seed) for seed in SEEDS]
    seconds = [1000 * run["cpu_s"] / run["ess"] for run in runs if run["r_hat"] <= MAX_R_HAT]
    return np.median(seconds) if seconds else np.nan, len(runs) - len(seconds)


def compare_with_peers(name, X, Y):
    """Return the CPU seconds per 1,000 effective draws of the worst parameter, for both parameterizations."""
    peers = [("NumPyro", partial(measure_sampler, sample_with_numpyro), 5)]
    if "NUTPIE_PYTHON" in os.environ:
        peers.append(("nutpie", measure_nutpie, 2))
    rows = []
    for parameterization in ("centred", "non-centred"):
        arguments = parameterization == "centred", X, Y
        model_seconds, stuck_count = summarize_runs(partial(measure_sampler, sample_with_copula_ppl), *arguments)
        for peer_name, measure_peer, target in peers:
            peer_seconds, peer_stuck_count = summarize_runs(measure_peer, *arguments)
            rows.append(
                {
                    "work": f"NUTS, {parameterization}, {name}, against {peer_name}: 1,000 effective draws",
                    "ours_s": model_seconds,
                    "peer_s": peer_seconds,
                    "ratio": peer_seconds / model_seconds,
                    "target": target,
                    "stuck": stuck_count,
                    "peer_stuck": peer_stuck_count,
                }
            )
    return rows


def benchmark_nuts_simulated():
    return compare_with_peers("simulated", *simulate_data())


def benchmark_nuts_sarcos():
    return compare_with_peers("SARCOS", *load_sarcos())


BENCHMARKS = {"nuts_simulated": benchmark_nuts_simulated, "nuts_sarcos": benchmark_nuts_sarcos}

if __name__ == "__main__":
    for benchmark in BENCHMARKS.values():
        print_table(benchmark())
