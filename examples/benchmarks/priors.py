"""Each prior on simulated weights of the structure that it expects: 50 rows, 40 features and 24 tasks.

Usage: python examples/benchmarks/priors.py [seed] [structure or prior ...]

The error is the mean squared distance from the noise-free mean on new rows, and `ratio` divides it by that of
`Independent`. The last column reports the norms of the simulated outlier tasks, or whether the clusters are recovered.
"""

import sys
import time

import numpy as np
from sklearn.metrics import adjusted_rand_score

import copula_ppl as cp
from copula_ppl import priors

ROW_COUNT = 50
FEATURE_COUNT = 40
TASK_COUNT = 24
CLUSTER_LABELS = np.arange(TASK_COUNT) // 8
OUTLIER_TASKS = [1, 11, 20]
CHAIN_EDGES = [(task, task + 1) for task in range(TASK_COUNT - 1) if CLUSTER_LABELS[task] == CLUSTER_LABELS[task + 1]]
CASES = {
    "low_rank": [priors.LowRank(), priors.ASO(), priors.SparseLowRank()],
    "features": [priors.GroupLasso(), priors.Horseshoe(), priors.Dirty(), priors.Lasso()],
    "clusters": [priors.Clustered(3), priors.Graph(), priors.Fused(CHAIN_EDGES)],
    "branches": [priors.Tree(np.arange(TASK_COUNT).reshape(3, 8).tolist())],
    "low_rank_outliers": [priors.RobustLowRank()],
    "features_outliers": [priors.RobustFeatures()],
}


def simulate_weights(structure, rng):
    """Return (feature, task) weights whose signal has, on average, four times the variance of the noise."""
    W = rng.standard_normal((FEATURE_COUNT, TASK_COUNT))
    if structure.startswith("low_rank"):
        W = W[:, :3] @ rng.standard_normal((3, TASK_COUNT))
    elif structure.startswith("features"):
        W[5:] = 0
    elif structure == "branches":
        W *= np.arange(FEATURE_COUNT)[:, None] // 5 == CLUSTER_LABELS
    else:
        W = rng.standard_normal((FEATURE_COUNT, 3))[:, CLUSTER_LABELS] + 0.1 * W
    W *= 2 / np.sqrt((W**2).sum(0).mean())
    if structure.endswith("outliers"):
        W[:, OUTLIER_TASKS] = 2 * rng.standard_normal((FEATURE_COUNT, len(OUTLIER_TASKS))) / np.sqrt(FEATURE_COUNT)
    return W


def describe_recovery(model):
    if isinstance(model.prior_, priors.Clustered):
        return adjusted_rand_score(CLUSTER_LABELS, model.prior_.clusters_) == 1
    if isinstance(model.prior_, priors.RobustLowRank | priors.RobustFeatures):
        norms = np.asarray(model.to_arviz().posterior["weight_b_norm"]).mean((0, 1))
        return f"outliers >= {norms[OUTLIER_TASKS].min():.2f}, others <= {np.delete(norms, OUTLIER_TASKS).max():.2f}"
    return ""


def main(seed, requested_names):
    for structure, candidates in CASES.items():
        selected_priors = [
            prior for prior in candidates if not requested_names or {structure, type(prior).__name__} & requested_names
        ]
        rng = np.random.default_rng(seed)
        W = simulate_weights(structure, rng)
        X, X_new = np.split(rng.standard_normal((ROW_COUNT + 200, FEATURE_COUNT)), [ROW_COUNT])
        Y = X @ W + rng.standard_normal((ROW_COUNT, TASK_COUNT))
        errors = []
        for prior in [priors.Independent(), *selected_priors] if selected_priors else []:
            start = time.process_time()
            model = cp.MultiTaskCopula(cp.Linear("normal", prior), dependence=cp.Independent(), random_state=0)
            errors.append(np.mean((model.fit(X, Y).predict(X_new) - X_new @ W) ** 2))
            cpu_seconds = time.process_time() - start
            statistics = f"error {errors[-1]:.3f}  ratio {errors[-1] / errors[0]:.2f}  {cpu_seconds:.1f} s"
            recovery = describe_recovery(model)
            print(f"{structure:18} {type(prior).__name__:15} {statistics}  {recovery}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0, set(sys.argv[2:]))
