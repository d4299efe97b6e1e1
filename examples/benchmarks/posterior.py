"""Coverage and bias of `estimate_effects` over simulated trials of two outputs with correlated residuals.

    python examples/benchmarks/posterior.py [--trials 400] [--first-seed 0] [scenario ...]

Each trial estimates the effect of `arm` on each output, and a weighted difference of the two. The estimand is the
true mean difference, averaged over that trial's rows. The targets are a coverage of the central 95% interval of 91 to
99%, and a bias below a quarter of the posterior standard deviation. All trials of a scenario have one shape, so they
share their compilations.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit, ndtr

import copula_ppl as cp

ROW_COUNT = 200
LEVEL = 0.95


class Scenario(NamedTuple):
    """A simulated trial and its model.

    `compute_means` maps the features to each output's true mean. `transform_scores` maps those means and the (2, row)
    normal scores, which have this `correlation`, to the outputs. `weights` combine the two effects, with the signs for
    which the correlation widens the interval.
    """

    marginals: object
    compute_means: Callable
    transform_scores: Callable
    correlation: float
    weights: tuple[float, float]
    is_confounded: bool = False


SCENARIOS = {
    "normal": Scenario(
        cp.Linear("normal"),
        lambda X: {"cost": 8000 + 1000 * X.arm + 600 * X.age, "qaly": 0.6 + 0.03 * X.arm - 0.04 * X.age + 0.02 * X.bmi},
        lambda means, z: {"cost": means["cost"] + 2000 * z[0], "qaly": means["qaly"] + 0.1 * z[1]},
        correlation=-0.6,
        weights=(-1, 20_000),
    ),
    "gamma": Scenario(
        cp.Linear({"cost": "gamma", "qaly": "normal"}),
        lambda X: {"cost": 4000 * np.exp(0.25 * X.arm + 0.2 * X.age), "qaly": 0.6 + 0.04 * X.arm - 0.04 * X.age},
        lambda means, z: {
            "cost": means["cost"] * stats.gamma(3).ppf(ndtr(z[0])) / 3,
            "qaly": means["qaly"] + 0.12 * z[1],
        },
        correlation=-0.5,
        weights=(-1, 20_000),
    ),
    "discrete": Scenario(
        cp.Linear({"response": "bernoulli", "events": "poisson"}),
        lambda X: {
            "response": expit(-0.4 + 0.6 * X.arm - 0.5 * X.age),
            "events": np.exp(1 - 0.2 * X.arm + 0.25 * X.bmi),
        },
        lambda means, z: {
            "response": (ndtr(z[0]) > 1 - means["response"]).astype(int),
            "events": stats.poisson(means["events"]).ppf(ndtr(z[1])),
        },
        correlation=-0.5,
        weights=(1, -0.3),
    ),
    "confounded": Scenario(
        "auto",
        lambda X: {"first": 0.4 * X.arm + X.age**2, "second": 0.2 * X.arm + 1.5 * np.cos(1.5 * X.age) + 0.5 * X.bmi},
        lambda means, z: {"first": means["first"] + z[0], "second": means["second"] + z[1]},
        correlation=-0.5,
        weights=(1, -1),
        is_confounded=True,
    ),
}


def simulate_trial(scenario, seed):
    """Return the features, the outputs, and the true effect on each output."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"age": rng.normal(size=ROW_COUNT), "bmi": rng.normal(size=ROW_COUNT)})
    if scenario.is_confounded:  # The treatment is more probable at both extremes of age, with overlap everywhere.
        X["arm"] = (rng.random(ROW_COUNT) < 0.15 + 0.7 * expit(1.5 * (X.age**2 - 0.8))).astype(float)
    else:
        X["arm"] = rng.permutation(np.arange(ROW_COUNT) % 2.0)
    scores = rng.multivariate_normal([0, 0], [[1, scenario.correlation], [scenario.correlation, 1]], ROW_COUNT).T
    Y = pd.DataFrame(scenario.transform_scores(scenario.compute_means(X), scores))
    control, treated = (pd.DataFrame(scenario.compute_means(X.assign(arm=arm))) for arm in (0.0, 1.0))
    return X, Y, (treated - control).mean()


def run_trial(scenario, seed):
    """Return a record for each effect and for their weighted difference."""
    X, Y, true_effects = simulate_trial(scenario, seed)
    with warnings.catch_warnings(action="ignore"):  # The table counts the fits that did not converge.
        model = cp.MultiTaskCopula(scenario.marginals, random_state=seed).fit(X, Y)
    draws = model.estimate_effects("arm", values=(0, 1)).values.reshape(-1, 2)
    combinations = np.c_[np.eye(2), scenario.weights]
    errors = (draws - true_effects.to_numpy()) @ combinations
    lower, upper = np.quantile(errors, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0)
    return pd.DataFrame(
        {
            "estimand": [*Y.columns, "weighted difference"],
            "is_covered": (lower < 0) & (upper > 0),
            "error": errors.mean(0),
            "sd": errors.std(0),
            "is_converged": model.converged_,
        }
    )


def summarize_trials(records):
    groups = pd.concat(records).groupby("estimand", sort=False)
    coverage = groups["is_covered"].mean()
    sd = groups["sd"].mean()
    return pd.DataFrame(
        {
            "coverage": coverage,
            "coverage_se": np.sqrt(coverage * (1 - coverage) / len(records)),
            "bias/sd": groups["error"].mean() / sd,
            "bias/sd_se": groups["error"].sem() / sd,
            "error_sd/sd": groups["error"].std() / sd,
            "sd": sd,
            "converged": groups["is_converged"].mean(),
        }
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="*", choices=list(SCENARIOS), help="the default is all of them")
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--report-every", type=int, default=25, help="the trials between running totals")
    arguments = parser.parse_args()
    for name in arguments.scenarios or SCENARIOS:
        records = []
        cpu_times = []
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.trials):
            start = time.process_time()
            records.append(run_trial(SCENARIOS[name], seed))
            cpu_times.append(time.process_time() - start)
            if len(records) % arguments.report_every == 0 or len(records) == arguments.trials:
                timing = f"the first took {cpu_times[0]:.1f} CPU s"
                timing += f", the others {np.mean(cpu_times[1:]):.2f} each" if len(cpu_times) > 1 else ""
                print(f"\n{name}: {len(records)} trials from seed {arguments.first_seed}; {timing}")
                print(summarize_trials(records).round(3).to_string(), flush=True)


if __name__ == "__main__":
    main()
