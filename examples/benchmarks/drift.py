"""Coverage of 90% intervals of each task and of their sum, in a later period and beyond a feature's range.

    python examples/benchmarks/drift.py [--seeds 30]

Four tasks have independent noise. `noise only` is the same fit with the correlation of the noise at all rows, and
without the forward variance of a table that has no time feature.
"""

import argparse
from dataclasses import replace

import numpy as np
import pandas as pd

import copula_ppl as cp

TRAINING_ROW_COUNT = 400
TEST_ROW_COUNT = 100
TASK_COUNT = 4
DRIFTS = {
    "common drift": (0.1, 0.8),
    "weak common drift": (0.04, 0.8),
    "independent drifts": (0.1, 0.0),
    "common drift without a time feature": (0.1, 0.8),
}
"""By scenario, the standard deviation and the correlation of the increments of the tasks' levels."""

SCENARIOS = (*DRIFTS, "common curve")


def simulate_table(scenario, rng):
    row_count = TRAINING_ROW_COUNT + TEST_ROW_COUNT
    X = pd.DataFrame({"time": np.arange(row_count, dtype=float), "dose": rng.uniform(-2, 2, row_count)})
    Y = rng.normal(size=(row_count, TASK_COUNT))
    if scenario in DRIFTS:
        std, correlation = DRIFTS[scenario]
        increments = rng.multivariate_normal(
            np.zeros(TASK_COUNT), correlation + (1 - correlation) * np.eye(TASK_COUNT), row_count
        )
        if "without" in scenario:
            X["time"] = rng.normal(size=row_count)
        return X, Y + np.sin(2 * X[["dose"]].to_numpy()) + std * increments.cumsum(0)
    X["time"] = rng.normal(size=row_count)
    X.loc[TRAINING_ROW_COUNT:, "dose"] = rng.choice([-1, 1], TEST_ROW_COUNT) * rng.uniform(2, 3.5, TEST_ROW_COUNT)
    curve = 2 * np.sin(rng.uniform(0.5, 1.2) * X[["dose"]].to_numpy() + rng.uniform(0, 2 * np.pi))
    return X, Y + curve * rng.uniform(0.7, 1.3, TASK_COUNT)


def score_model(model, X, Y):
    """Return the coverage of the tasks, that of their sum, and the mean log density."""
    joint = model.predict_dist(X)
    samples = joint.sample(1000, random_state=0)
    coverages = []
    for draws, values in ((samples, Y), (samples.sum(2), Y.sum(1))):
        lower, upper = np.quantile(draws, [0.05, 0.95], axis=0)
        coverages.append(((lower <= values) & (values <= upper)).mean())
    return *coverages, joint.log_prob(Y).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--scenarios", nargs="*", choices=SCENARIOS, default=SCENARIOS)
    arguments = parser.parse_args()
    for scenario in arguments.scenarios:
        scores = []
        for seed in range(arguments.seeds):
            X, Y = simulate_table(scenario, np.random.default_rng(seed))
            model = cp.MultiTaskCopula(cp.Stack("normal")).fit(X[:TRAINING_ROW_COUNT], Y[:TRAINING_ROW_COUNT])
            test_table = X[TRAINING_ROW_COUNT:], Y[TRAINING_ROW_COUNT:]
            default_scores = score_model(model, *test_table)
            predictive = model.marginals_.predictive
            predictive = replace(predictive, model=replace(predictive.model, extrapolation_correlation=None))
            learners = replace(model.marginals_.derive_inputs, forward_variances=None)
            model.marginals_ = replace(model.marginals_, predictive=predictive, derive_inputs=learners)
            scores.append((default_scores, score_model(model, *test_table)))
        for label, means in zip(("default", "noise only"), np.mean(scores, 0), strict=True):
            print(
                f"{scenario}, {label}: tasks {means[0]:.2f}, sum {means[1]:.2f}, log density {means[2]:.2f}", flush=True
            )


if __name__ == "__main__":
    main()
