"""The speed of prediction, each measurement with a peer's from the same run.

    python examples/benchmarks/speed_prediction.py [sample mode mixed_mode latency importing compilations]

Each benchmark returns rows of `work`, `ours_s`, `peer_s`, `ratio` and `target`. Times are CPU seconds over all threads,
and `ratio` is the peer's time over ours unless the target says otherwise.
"""

import copy
import functools
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
from _shared import record_cpu_time
from scipy import optimize, special
from sklearn.linear_model import BayesianRidge
from sklearn.multioutput import MultiOutputRegressor

import copula_ppl as cp

FEATURE_COUNT = 4
TASK_COUNT = 10


def time_call(function, repeat_count=1):
    """Return the minimum CPU seconds of `repeat_count` calls of `function`."""
    records = [{} for _ in range(repeat_count)]
    for record in records:
        with record_cpu_time(record):
            function()
    return min(record["cpu_s"] for record in records)


def create_result(description, model_seconds, peer_seconds=np.nan, target=""):
    return {
        "work": description,
        "ours_s": model_seconds,
        "peer_s": peer_seconds,
        "ratio": peer_seconds / model_seconds,
        "target": target,
    }


def sample_features(row_count, seed=1):
    return np.random.default_rng(seed).uniform(-2, 2, (row_count, FEATURE_COUNT))


def sample_scores(X):
    """Return a chain of normal scores whose correlation depends on the first feature."""
    Z = np.random.default_rng(2).normal(size=(len(X), TASK_COUNT))
    correlation = 0.4 + 0.2 * X[:, 0]
    for task in range(1, TASK_COUNT):
        Z[:, task] = correlation * Z[:, task - 1] + np.sqrt(1 - correlation**2) * Z[:, task]
    return Z


def simulate_training_data(kind):
    X = sample_features(400, 0)
    Z = sample_scores(X)
    mean = X @ np.random.default_rng(3).normal(size=(FEATURE_COUNT, TASK_COUNT)) / 2
    if kind == "gamma":
        return X, np.exp(mean / 2) * special.gammaincinv(12, special.ndtr(Z))
    if kind == "mixed":
        latent = mean / 2 + Z
        columns = [latent[:, 0], np.exp(latent[:, 1]), np.floor(np.exp(1 + latent[:, 2] / 2)), latent[:, 3] > 0]
        return X, np.column_stack([*columns, np.maximum(latent[:, 4] + 0.5, 0)])
    return X, (3 * np.sin(2 * mean) if kind == "default" else mean) + special.stdtrit(5, special.ndtr(Z))


@functools.cache
def fit_model(kind):
    """Return a fitted model: `kind` is a family of Linear marginals, "mixed" for five families, or "default"."""
    mixed_families = ["normal", "lognormal", "poisson", "bernoulli", "hurdle_gamma"]
    family = {f"y{task}": name for task, name in enumerate(mixed_families)} if kind == "mixed" else kind
    settings = () if kind == "default" else (cp.Linear(family, scale="constant"), cp.StaticGraph(tails="gaussian"))
    return cp.MultiTaskCopula(*settings).fit(*simulate_training_data(kind))


def fit_copulas():
    X = sample_features(400, 0)
    fixed_options = {"feature_weights": [1, 0, 0, 0], "shrinkage": 0.0}
    for tails in ("gaussian", "student_t"):
        yield f"static {tails}", cp.StaticGraph(tails=tails).fit(X, sample_scores(X))
        yield f"changing {tails}", cp.SpaGraphR(tails=tails, random_state=0, **fixed_options).fit(X, sample_scores(X))


def benchmark_sample():
    """Time 1,000 draws at 2,000 rows of 10 Student-t tasks, against NumPy's correlated normals of that shape."""
    rng = np.random.default_rng(0)
    cholesky_factor = np.linalg.cholesky(np.corrcoef(sample_scores(sample_features(400)).T))

    def time_warm_sample(name, joint):
        peer_seconds = time_call(lambda: rng.standard_normal((1000 * 2000, TASK_COUNT)) @ cholesky_factor.T, 3)
        return create_result(
            f"later sample, {name}", time_call(lambda: joint.sample(1000, 0), 3), peer_seconds, ">= 1/2"
        )

    def time_first_sample(name, joint):
        first_seconds, later_seconds = (time_call(lambda: joint.sample(1000, 0)) for _ in range(2))
        return create_result(f"first sample, {name}, against a later one", first_seconds, later_seconds, ">= 1/2")

    for kind in ("student_t", "default"):
        fit_model(kind).predict_dist(sample_features(5, 2)).sample(2, 0)  # Trace the model.
    linear, default = (fit_model(kind).predict_dist(sample_features(2000)) for kind in ("student_t", "default"))
    rows = [time_first_sample("Linear", linear), time_first_sample("default", default)]
    new_rows = sample_features(1000, 3)
    rows.append(
        create_result(
            "one draw at 1,000 new rows", time_call(lambda: fit_model("default").predict_dist(new_rows).sample())
        )
    )
    for name, dependence in fit_copulas():
        joint_copy = copy.copy(linear)  # The tables depend on the marginals alone.
        joint_copy._dependence = dependence
        rows.append(time_warm_sample(f"Linear, {name} copula", joint_copy))
    return [*rows, time_warm_sample("default", default)]


def compute_nll(step, distribution, start, scale):
    return -distribution.log_prob((start + scale * step)[None])[0]


def benchmark_mode(peer_row_count=5):
    """Time 1,000 rows of 10 tasks, against L-BFGS from each row's means, extrapolated from `peer_row_count` rows."""
    rows = []
    X = sample_features(1000)
    for family in ("gamma", "student_t", "default"):
        model = fit_model(family)
        joint = model.predict_dist(X)
        modes = joint.mode()
        model_seconds = time_call(joint.mode)
        peer_seconds = 0.0
        max_peer_improvement = -np.inf
        for row in range(peer_row_count):
            row_joint = model.predict_dist(X[row : row + 1])
            start = row_joint.mean()[0]
            scale = np.ptp(row_joint.quantile([0.16, 0.84]), axis=0)[0] / 2
            row_joint.log_prob(start)
            with record_cpu_time(record := {}):
                result = optimize.minimize(
                    compute_nll, np.zeros(TASK_COUNT), (row_joint, start, scale), method="L-BFGS-B"
                )
            peer_seconds += record["cpu_s"] * len(X) / peer_row_count
            max_peer_improvement = max(max_peer_improvement, -result.fun - row_joint.log_prob(modes[row])[0])
        description = f"warm mode, {family} (peer higher by at most {max_peer_improvement:.0e} nats)"
        rows.append(create_result(description, model_seconds, peer_seconds, ">= 50"))
    return rows


def benchmark_mixed_mode():
    joint = fit_model("mixed").predict_dist(sample_features(100))
    joint.mode()
    return [create_result("warm mode, 100 rows of 5 mixed tasks", time_call(joint.mode))]


def benchmark_latency():
    """Time one row, from the features to the result, against scikit-learn's Bayesian ridge for each task."""
    rows = []
    x = sample_features(1)
    for kind, name in (("student_t", "Linear"), ("default", "default")):
        model = fit_model(kind)
        X, Y = simulate_training_data(kind)
        peer_seconds = time_call(functools.partial(MultiOutputRegressor(BayesianRidge()).fit(X, Y).predict, x), 20)
        calls = {
            "predict": lambda model=model: model.predict(x),
            "log_prob": lambda model=model, Y=Y: model.predict_dist(x).log_prob(Y[:1]),
            "sample(1)": lambda model=model: model.predict_dist(x).sample(1, 0),
            "sample(1000)": lambda model=model: model.predict_dist(x).sample(1000, 0),
        }
        jax.clear_caches()
        for call_name, function in calls.items():
            rows.append(create_result(f"one row, {name}, first {call_name}", time_call(function)))
            rows.append(
                create_result(
                    f"one row, {name}, later {call_name}",
                    time_call(function, 20),
                    peer_seconds if call_name == "predict" else np.nan,
                )
            )
    return rows


def benchmark_import():
    """Time the import in a new process, against the import of the main dependencies."""

    def time_import(module_names):
        code = f"import time; start = time.process_time(); import {module_names}; print(time.process_time() - start)"
        return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(2))

    return [create_result("import copula_ppl", time_import("copula_ppl"), time_import("numpyro, pandas, sklearn.base"))]


def benchmark_compilations():
    """Count the programs compiled by calls with ten new row counts, after calls with 1, 50 and 300 rows."""
    model = fit_model("default")
    _, Y = simulate_training_data("default")
    durations = []

    def run_predictions(row_count):
        joint = model.predict_dist(sample_features(row_count))
        return joint.mean(), joint.log_prob(np.resize(Y, joint.shape)), joint.quantile(0.9), joint.sample(row_count, 0)

    for row_count in (1, 50, 300):
        run_predictions(row_count)
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, duration, **_: durations.append(duration) if event.endswith("backend_compile_duration") else None
    )
    for row_count in (2, 3, 7, 9, 17, 33, 100, 129, 257, 411):
        run_predictions(row_count)
    return [
        {
            **create_result(f"{len(durations)} compilations over 10 new row counts", np.nan, target="0"),
            "ours_s": sum(durations),
        }
    ]


BENCHMARKS = {
    "sample": benchmark_sample,
    "mode": benchmark_mode,
    "mixed_mode": benchmark_mixed_mode,
    "latency": benchmark_latency,
    "importing": benchmark_import,
    "compilations": benchmark_compilations,
}

if __name__ == "__main__":
    for name, benchmark in BENCHMARKS.items():
        if name in sys.argv[1:] or len(sys.argv) == 1:
            print(pd.DataFrame(benchmark()).to_string(index=False, float_format="{:.3g}".format), flush=True)
