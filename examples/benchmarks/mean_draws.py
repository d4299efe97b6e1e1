"""The coverage of `mean_draws` under the default, for a treatment whose assignment depends on a nonlinear confounder.

python mean_draws.py [scenarios] [--trials N] [--process]
"""

import argparse

import numpy as np
import pandas as pd
from _shared import print_table
from scipy.special import expit

import copula_ppl as cp

ROW_COUNT = 300
SCENARIOS = ("correlated", "step", "binary", "count", "hurdle")


def compute_means(scenario, X):
    """Return the true (row, task) means."""
    treated = (X.arm == "drug").to_numpy()
    if scenario == "correlated":
        return np.c_[0.4 * treated + X.a**2 + 0.5 * X.b, 0.2 * treated + 2 * np.cos(1.5 * X.a)]
    if scenario == "step":
        return np.c_[0.3 * treated * (1 + X.c) + 2.0 * (X.a.abs() > 0.8) + X.b * X.c]
    predictor = np.c_[0.4 * treated - 1.5 * np.cos(1.5 * X.a) + 0.3 * X.b]
    if scenario == "binary":
        return expit(1.5 * predictor)
    return np.exp(0.5 + 0.7 * predictor) * (expit(0.5 + predictor) if scenario == "hurdle" else 1)


def simulate_trial(scenario, rng):
    X = pd.DataFrame(rng.normal(size=(ROW_COUNT, 3)), columns=["a", "b", "c"])
    X["arm"] = np.where(rng.random(ROW_COUNT) < expit(1.5 * X.a.abs() - 1.2 + 0.5 * X.b), "drug", "control")
    means = compute_means(scenario, X)
    if scenario == "correlated":
        return X, means + rng.multivariate_normal([0, 0], [[1, -0.6], [-0.6, 1]], ROW_COUNT)
    if scenario == "step":
        return X, means + rng.normal(size=means.shape)
    if scenario == "binary":
        return X, rng.binomial(1, means)
    if scenario == "count":
        return X, rng.poisson(means)
    probabilities = expit(0.5 + 0.4 * (X.arm == "drug") - 1.5 * np.cos(1.5 * X.a) + 0.3 * X.b).to_numpy()[:, None]
    return X, rng.binomial(1, probabilities) * rng.gamma(4, means / probabilities / 4)


def find_covered(draws, expected):
    """Return whether the 95% intervals cover. Weibull's plotting positions are exact for few independent draws."""
    lower, upper = np.quantile(draws, [0.025, 0.975], axis=0, method="weibull")
    return (lower < expected) & (expected < upper)


def run_trial(scenario, marginals, seed):
    """Yield a record for each task's average effect, and with two tasks, for a weighted difference of them."""
    X, Y = simulate_trial(scenario, np.random.default_rng(seed))
    model = cp.MultiTaskCopula(marginals, random_state=seed).fit(X, Y)
    tables = X.assign(arm="drug"), X.assign(arm="control")
    contrasts = {"effect": [1]}
    if Y.shape[1] == 2:
        contrasts = {"first": [1, 0], "second": [0, 1], "first - 2 second": [1, -2]}
    weights = np.transpose(list(contrasts.values()))
    treated, control = (model.predict_dist(table).mean_draws() @ weights for table in tables)
    true_treated, true_control = (compute_means(scenario, table) @ weights for table in tables)
    draws = (treated - control).mean(1)
    expected = (true_treated - true_control).mean(0)
    for index, name in enumerate(contrasts):
        yield {
            "quantity": name,
            "coverage": find_covered(draws, expected)[index],
            "bias": draws[:, index].mean() - expected[index],
            "posterior_std": draws[:, index].std(),
            "row_coverage": find_covered(treated, true_treated)[:, index].mean(),
            "stack_fraction": model.findings_.get("choice") == "stack",
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*")
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--process", action="store_true", help="use cp.GaussianProcess() instead of the default")
    options = parser.parse_args()
    marginals = cp.GaussianProcess() if options.process else "auto"
    for scenario in options.scenarios or SCENARIOS:
        records = [record for seed in range(options.trials) for record in run_trial(scenario, marginals, seed)]
        groups = pd.DataFrame(records).groupby("quantity", sort=False)
        table = groups.mean().assign(error_std=groups.bias.std())
        print_table(table.reset_index().assign(scenario=scenario).to_dict("records"))
