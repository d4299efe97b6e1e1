"""Outside models as marginals: recalibrated quantiles, and LightGBM as the stack's only learner.

python external.py [cases] [--quantiles]
"""

import argparse

import numpy as np
import pandas as pd
from _shared import evaluate_model, load_peer_results, print_table, protocol
from lightgbm import LGBMRegressor
from scipy import stats

import copula_ppl as cp

PEER_RESULTS = load_peer_results().query("peer == 'lightgbm_copula' and seed == 0").set_index("case")
CASES = tuple(PEER_RESULTS.drop("wq").sort_values("cpu_s").index)  # The outputs of `wq` are not continuous.
LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
TASK_COUNT = 4


def create_learner(row_count):
    """Return LightGBM with the peer's settings for the location, and a fixed tree count for its early stopping."""
    return LGBMRegressor(
        objective="huber",
        alpha=1.0,
        n_estimators=200,
        learning_rate=0.08,
        num_leaves=24,
        min_child_samples=int(np.clip(row_count // 100, 4, 30)),
        colsample_bytree=0.5,
        extra_trees=True,
        n_jobs=1,
        verbose=-1,
    )


def compare_with_peer(case):
    data = protocol.split(case, 0)
    result = evaluate_model(cp.MultiTaskCopula(cp.Stack(learners=[create_learner(len(data.X_train))])), data)
    peer = PEER_RESULTS.loc[case]
    return {
        "case": case,
        "nll": result["nll"],
        "peer_nll": peer.nll,
        "energy_ratio": result["energy"] / peer.energy,
        "coverage90": result["coverage90"],
        "cpu_s": result["cpu_s"],
        "peer_cpu_s": peer.cpu_s,
    }


def simulate_quantiles(row_count, rng):
    """Return normal quantiles of half the true width, the outputs, and their true joint log density."""
    means = rng.normal(size=(row_count, TASK_COUNT))
    scales = 0.5 * np.exp(0.4 * rng.normal(size=(row_count, TASK_COUNT)))
    noise = stats.multivariate_normal(cov=0.7 ** np.abs(np.subtract.outer(*[np.arange(TASK_COUNT)] * 2)))
    errors = noise.rvs(row_count, rng)
    quantiles = means[..., None] + 0.5 * scales[..., None] * stats.norm.ppf(LEVELS)
    X = pd.DataFrame(quantiles.reshape(row_count, -1))
    return X, pd.DataFrame(means + scales * errors), noise.logpdf(errors) - np.log(scales).sum(1)


def measure_recalibration(seed):
    rng = np.random.default_rng(seed)
    X, Y, _ = simulate_quantiles(2000, rng)
    columns = dict(enumerate(np.split(X.columns, TASK_COUNT)))
    model = cp.MultiTaskCopula(cp.ExternalForecasts(columns, LEVELS)).fit(X, Y)
    X, Y, log_density = simulate_quantiles(10_000, rng)
    return {"seed": seed, "excess_nll": np.mean(log_density - model.predict_dist(X).log_prob(Y))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--quantiles", action="store_true")
    arguments = parser.parse_args()
    if arguments.quantiles:
        print_table(map(measure_recalibration, range(3)))
    else:
        for case in arguments.cases:
            print_table([compare_with_peer(case)])
