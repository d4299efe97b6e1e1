"""Plot the weights that each prior fits to data of the structure that it expects. Needs Matplotlib.

Usage: python examples/priors.py [picture.png]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np

import copula_ppl as cp
from copula_ppl import priors

ROW_COUNT = 40
FEATURE_COUNT = 16
TASK_COUNT = 12
rng = np.random.default_rng(0)
dense_weights = rng.standard_normal((FEATURE_COUNT, TASK_COUNT))
feature_indices, task_indices = np.indices(dense_weights.shape)
row_sparse_weights = dense_weights * (feature_indices % 5 == 1)
cases = [
    (priors.Horseshoe(), 2 * np.sign(dense_weights) * (rng.random(dense_weights.shape) < 0.12)),
    (priors.GroupLasso(), 1.5 * row_sparse_weights),
    (priors.LowRank(), np.outer(dense_weights[:, 0], dense_weights[0])),
    (priors.Clustered(3), dense_weights[feature_indices, task_indices // 4]),
    (priors.RobustFeatures(), np.where(task_indices == 8, dense_weights, 1.5 * row_sparse_weights)),
]
X = rng.standard_normal((ROW_COUNT, FEATURE_COUNT))


def fit_weights(prior, Y):
    model = cp.MultiTaskCopula(cp.Linear("normal", prior), cp.Independent()).fit(X, Y)
    return model.predict(np.eye(FEATURE_COUNT)) - model.predict(np.zeros((FEATURE_COUNT, FEATURE_COUNT)))


figure, axes = plt.subplots(3, len(cases), figsize=(8, 6), layout="constrained")
for column_axes, (prior, W) in zip(axes.T, cases, strict=True):
    Y = X @ W + 1.5 * rng.standard_normal((ROW_COUNT, TASK_COUNT))
    panels = {"Truth": W} | {
        type(candidate).__name__: fit_weights(candidate, Y) for candidate in (priors.Independent(), prior)
    }
    for axis, (title, weights) in zip(column_axes, panels.items(), strict=True):
        axis.imshow(weights, cmap="RdBu_r", vmin=-2.5, vmax=2.5)
        axis.set(title=title, xticks=[], yticks=[])
figure.supxlabel("tasks")
figure.supylabel("features")
figure.savefig(sys.argv[1] if sys.argv[1:] else "priors.png", dpi=80)
