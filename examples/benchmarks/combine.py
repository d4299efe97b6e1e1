"""The error of `combine` at the 0.1% level, in percent: against closed forms, and against ten million draws.

python combine.py [closed] [simulated] [--draws N]

A quantile's or a shortfall's error is relative to its distance from the median. Each figure is the largest over both
tails, for equal weights and for weights of both signs. The standard error of a tail probability from ten million draws
is 1% itself.
"""

import argparse

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from _shared import print_table, record_cpu_time
from scipy import stats

import copula_ppl as cp
from copula_ppl._data.tables import read_table
from copula_ppl.dependence import Dependence, Gaussian, StudentT
from copula_ppl.marginals import ModelInputs, Predictive
from copula_ppl.marginals._predictive import Outputs

LEVEL = 0.001


class EllipticalCopula(Dependence):
    def __init__(self, matrix, df):
        self.matrix = matrix
        self.df = df

    def _fit(self, X, Z):
        return {}

    def copula(self, X_values):
        gaussian = Gaussian(np.linalg.inv(self.matrix), self.matrix, len(X_values))
        return gaussian if np.isinf(self.df) else StudentT.from_gaussian(gaussian, self.df)


def create_normal_outputs(inputs):
    numpyro.sample("df", dist.Exponential())
    return [Outputs(tuple(range(inputs.features.shape[1])), dist.Normal(inputs.features))]


def create_student_t_outputs(inputs):
    df = numpyro.sample("df", dist.Exponential())
    return [Outputs(tuple(range(inputs.features.shape[1])), dist.StudentT(df, inputs.features))]


def measure_errors(total, median, quantiles, shortfalls):
    """Return the errors of `total` against the (row,) `median`, and the (tail, row) `quantiles` and `shortfalls`."""
    row = {}
    with record_cpu_time(row):
        actual_quantiles = total.quantile([LEVEL, 1 - LEVEL])
    actual_shortfalls = [total.expected_shortfall(LEVEL, tail) for tail in ("lower", "upper")]
    return {
        "quantile": 100 * np.abs((actual_quantiles - quantiles) / (quantiles - median)).max(),
        "shortfall": 100 * np.abs((actual_shortfalls - shortfalls) / (shortfalls - median)).max(),
        "probability": 100 * np.abs(np.abs(total.cdf(quantiles) - [[0], [1]]) / LEVEL - 1).max(),
        "cpu_s_per_row": row["cpu_s"] / len(total.weights),
    }


def evaluate_closed_form(task_count, df):
    rng = np.random.default_rng(0)
    loadings = rng.normal([1, 0, 0], 0.4, (task_count, 3))
    covariance = loadings @ loadings.T + 0.5 * np.eye(task_count)
    correlation = covariance / np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))
    model = jax.tree_util.Partial(create_normal_outputs if np.isinf(df) else create_student_t_outputs)
    predictive = Predictive(model, {"df": np.array([df], float)}, np.zeros((1, 2), np.uint32))
    zeros = np.zeros((1, task_count))
    tasks = read_table(zeros, "Y").columns
    joint = cp.JointDistribution(predictive, EllipticalCopula(correlation, df), ModelInputs(zeros), tasks)
    weights = np.array([np.ones(task_count), rng.normal(size=task_count)])
    total = joint.combine(weights)
    total.sample()  # Compiles the marginals outside the timing.
    standard = stats.t(df)
    scales = np.array([[1], [-1]]) * np.sqrt(np.einsum("ri,ij,rj->r", weights, correlation, weights))
    quantile = standard.ppf(LEVEL)
    errors = measure_errors(total, 0, scales * quantile, scales * standard.expect(ub=quantile) / LEVEL)
    return {"tasks": task_count, "df": df} | errors


def generate_fitted_cases():
    """Yield the name and the one-row distribution of models of skewed, heavy-tailed and count outputs."""
    rng = np.random.default_rng(0)
    Z = (rng.normal(size=(300, 1)) + rng.normal(size=(300, 4))) / np.sqrt(rng.chisquare(5, (300, 1)) / 2.5)
    Y = pd.DataFrame({"a": Z[:, 0], "b": Z[:, 1], "c": np.exp(Z[:, 2] / 2), "d": rng.poisson(np.exp(Z[:, 3] / 3))})
    marginals = cp.Linear({"a": "student_t", "b": "student_t", "c": "lognormal", "d": "negative_binomial"})
    for name, dependence in (
        ("gaussian", cp.StaticGraph(tails="gaussian")),
        ("student_t", cp.StaticGraph(tails="student_t")),
        ("clayton", cp.Archimedean("clayton")),
        ("gumbel", cp.Archimedean("gumbel")),
        ("tree", cp.TreeCopula()),
    ):
        joint = cp.MultiTaskCopula(marginals, dependence, "svi").fit(None, Y).predict_dist()
        yield name, joint
        if name == "student_t":
            yield "student_t, given a value and a range", joint.condition({"a": -2.0}, lower={"d": 0})


def evaluate_simulation(name, joint, draw_count):
    weights = np.array([[1, 1, 1, 1], [1, -1, -2, 0.5]])
    rng = np.random.default_rng(0)
    draws = np.concatenate([joint.sample(draw_count // 10, rng)[:, 0] @ weights.T for _ in range(10)])
    draws.sort(0)
    tail_count = round(LEVEL * len(draws))
    shortfalls = np.array([draws[:tail_count].mean(0), draws[-tail_count:].mean(0)])
    quantiles = draws[[tail_count, -tail_count]]
    return {"copula": name} | measure_errors(joint.combine(weights), draws[len(draws) // 2], quantiles, shortfalls)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["closed", "simulated"])
    parser.add_argument("--draws", type=int, default=10**7)
    arguments = parser.parse_args()
    if "closed" in arguments.parts:
        print_table([evaluate_closed_form(task_count, df) for task_count in (2, 8, 35) for df in (np.inf, 4, 2.5)])
    if "simulated" in arguments.parts:
        for name, joint in generate_fitted_cases():
            print_table([evaluate_simulation(name, joint, arguments.draws)])
