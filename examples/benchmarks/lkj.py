"""cp.LKJ(): how often its intervals cover the true correlation, and a fit of 40 tasks.

Usage: lkj.py [coverage|forty] [svi|nuts] [repeats]. Every simulation has one shape, so the model compiles once.
"""

import sys

import numpy as np
from _shared import print_table, record_cpu_time
from scipy import stats

import copula_ppl as cp

LEVELS = (0.5, 0.8, 0.9)


def simulate_data(rng, correlation, row_count, feature_count=2):
    task_count = len(correlation)
    X = rng.normal(size=(row_count, feature_count))
    weights = rng.normal(size=(feature_count, task_count))
    scales = rng.uniform(0.5, 2, task_count)
    noise = rng.multivariate_normal(np.zeros(task_count), correlation, row_count)
    log_density = stats.multivariate_normal.logpdf(noise, cov=correlation) - np.log(scales).sum()
    return X, X @ weights + scales * noise, log_density


def create_estimator(inference, seed, concentration=1.0):
    return cp.MultiTaskCopula(cp.Linear("normal", scale="constant"), cp.LKJ(concentration), inference, seed)


def convert_to_correlation(covariance):
    return covariance / np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))


def sample_uniform_correlation(rng, task_count):
    """Return a draw from the LKJ prior with concentration one."""
    return convert_to_correlation(stats.wishart.rvs(task_count + 1, np.eye(task_count), random_state=rng))


def sample_three_factor_correlation(rng, task_count):
    loadings = rng.normal(size=(task_count, 3)) / 2
    return convert_to_correlation(loadings @ loadings.T + np.eye(task_count))


def compute_coverages(model, true_correlation):
    """Return, for each of `LEVELS`, the fraction of pairs whose central interval contains the true correlation."""
    row_indices, column_indices = np.triu_indices(len(true_correlation), 1)
    ranks = (model.dependence_.correlation_draws_ < true_correlation)[:, row_indices, column_indices].mean(0)
    return [np.mean(np.abs(ranks - 0.5) < level / 2) for level in LEVELS]


def benchmark_coverage(method, repeat_count=200):
    """Return the coverage with four tasks and 100 rows, over correlation matrices that are drawn uniformly."""
    inference = cp.NUTS(num_warmup=200, num_samples=500, num_chains=1) if method == "nuts" else method
    coverages = []
    convergence_flags = []
    row = {"inference": method, "simulations": repeat_count}
    with record_cpu_time(row):
        for seed in range(repeat_count):
            rng = np.random.default_rng(seed)
            true_correlation = sample_uniform_correlation(rng, 4)
            model = create_estimator(inference, seed).fit(*simulate_data(rng, true_correlation, 100)[:2])
            coverages.append(compute_coverages(model, true_correlation))
            convergence_flags.append(model.converged_)
    for level, mean_coverage, standard_error in zip(LEVELS, np.mean(coverages, 0), stats.sem(coverages), strict=True):
        row[f"{level:.0%}"] = f"{mean_coverage:.3f} ± {standard_error:.3f}"
    return [row | {"converged": sum(convergence_flags)}]


def benchmark_forty_tasks(method):
    return [evaluate_forty_tasks(method, concentration) for concentration in (1.0, None)]


def evaluate_forty_tasks(method, concentration):
    """Return the results for 40 tasks with three common factors, from 400 training rows and 200 test rows."""
    rng = np.random.default_rng(0)
    true_correlation = sample_three_factor_correlation(rng, 40)
    X, Y, true_log_density = simulate_data(rng, true_correlation, 600)
    inference = cp.NUTS(num_warmup=150, num_samples=400, num_chains=1) if method == "nuts" else method
    row = {"inference": method, "concentration": concentration}
    with record_cpu_time(row, "fit_s"):
        model = create_estimator(inference, 0, concentration).fit(X[:400], Y[:400])
    with record_cpu_time(row, "predict_s"):
        joint = model.predict_dist(X[400:])
        row["nats_below_truth"] = np.mean(true_log_density[400:] - joint.log_prob(Y[400:]))
        joint.sample(100, random_state=0)
    row["rmse"] = np.sqrt(np.mean((model.dependence_.correlation_ - true_correlation)[np.triu_indices(40, 1)] ** 2))
    coverages = dict(zip((f"{level:.0%}" for level in LEVELS), compute_coverages(model, true_correlation), strict=True))
    return row | coverages | {"converged": model.converged_} | model.diagnostics_


if __name__ == "__main__":
    sections = {"coverage": benchmark_coverage, "forty": benchmark_forty_tasks}
    for run_section in map(sections.__getitem__, sys.argv[1:2] or sections):
        print_table(
            [row for method in sys.argv[2:3] or ("svi", "nuts") for row in run_section(method, *map(int, sys.argv[3:]))]
        )
