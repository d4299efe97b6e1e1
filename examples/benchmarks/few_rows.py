"""The coverage of 90% joint predictive intervals from few rows of six normal outputs that correlate at 0.35.

Usage: few_rows.py [repeats] [row counts...]
"""

import sys

import numpy as np
from _shared import print_table

import copula_ppl as cp

TASK_COUNT = 6
CORRELATION = np.where(np.eye(TASK_COUNT, dtype=bool), 1.0, 0.35)
WEIGHTS = np.array([np.ones(TASK_COUNT), np.eye(TASK_COUNT)[0] - np.eye(TASK_COUNT)[1]]).T


def compute_coverages(row_count, seed):
    """Return the coverage of the sum, of a difference, and of the first output given the others."""
    Y = np.random.default_rng(seed).multivariate_normal(np.zeros(TASK_COUNT), CORRELATION, row_count + 200)
    Y_train, Y_test = np.split(Y, [row_count])
    joint = (
        cp.MultiTaskCopula(cp.Linear("normal"), inference="svi", random_state=seed).fit(None, Y_train).predict_dist()
    )
    lower, upper = np.quantile(joint.sample(2000, random_state=seed)[:, 0] @ WEIGHTS, [0.05, 0.95], axis=0)
    conditional = joint.condition(np.where(np.arange(TASK_COUNT) == 0, np.nan, Y_test))
    levels = conditional.marginal_cdf(Y_test)[:, 0]
    return [*((lower < Y_test @ WEIGHTS) & (upper > Y_test @ WEIGHTS)).mean(0), (np.abs(levels - 0.5) < 0.45).mean()]


if __name__ == "__main__":
    repeat_count, *row_counts = map(int, sys.argv[1:] or [100])
    rows = []
    for row_count in row_counts or (15, 25, 40):
        coverages = np.mean([compute_coverages(row_count, seed) for seed in range(repeat_count)], 0)
        rows.append({"rows": row_count} | dict(zip(("sum", "difference", "conditional"), coverages, strict=True)))
    print_table(rows)
