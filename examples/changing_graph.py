"""Find a graph that changes with the input, and compare it with the truth.

The data are simulated loads at five substations. Beyond what the weather explains, north and east move together in
the cold, and south and west in the heat. It saves changing_graph.png, changing_edges.png and changing_anchors.png.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import expit

import copula_ppl as cp

STATIONS = ["north", "east", "centre", "south", "west"]
ROW_COUNT = 3000
TRAIN_ROW_COUNT = 2000


def compute_true_edges(temperature):
    """Return the (row, edge) partial correlations of a chain of the stations. Only the first and the last change."""
    heat_weight = expit((np.asarray(temperature) - 15) / 3)
    return np.column_stack(
        [0.7 * (1 - heat_weight), np.full_like(heat_weight, 0.3), np.full_like(heat_weight, -0.3), 0.7 * heat_weight]
    )


rng = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "temperature": rng.uniform(-5, 35, ROW_COUNT),
        "wind": rng.gamma(3, 2, ROW_COUNT),
        "humidity": rng.uniform(20, 90, ROW_COUNT),
    }
)
precision = np.tile(np.eye(5), (ROW_COUNT, 1, 1))
precision[:, range(4), range(1, 5)] = precision[:, range(1, 5), range(4)] = -compute_true_edges(X["temperature"])
covariance = np.linalg.inv(precision)
noise = (np.linalg.cholesky(covariance) @ rng.standard_normal((ROW_COUNT, 5, 1)))[..., 0]
noise /= np.sqrt(covariance.diagonal(axis1=1, axis2=2))
Y = pd.DataFrame(100 + X.to_numpy() @ rng.normal(0, 0.3, (3, 5)) + 5 * noise, columns=STATIONS)

# SpaGraphR, the default dependence, learns a weight for each feature, so it selects the relevant ones itself.
marginals = cp.Linear("normal", scale="constant")
model = cp.MultiTaskCopula(marginals).fit(X[:TRAIN_ROW_COUNT], Y[:TRAIN_ROW_COUNT])
print("Weights in the metric:", dict(zip(X, model.dependence_.feature_weights_.round(2).tolist(), strict=True)))

# Test whether the graph changes: compare the held-out log density with that of a static graph.
static_model = cp.MultiTaskCopula(marginals, cp.StaticGraph()).fit(X[:TRAIN_ROW_COUNT], Y[:TRAIN_ROW_COUNT])
X_test = X[TRAIN_ROW_COUNT:]
Y_test = Y[TRAIN_ROW_COUNT:]
improvement = model.predict_dist(X_test).log_prob(Y_test) - static_model.predict_dist(X_test).log_prob(Y_test)
standard_error = improvement.std(ddof=1) / len(improvement) ** 0.5
print(f"Held-out gain over a static graph: {improvement.mean():.3f} nats per row (standard error {standard_error:.3f})")

# The graph in the cold and in the heat, with the other features at their medians.
figure, axes = plt.subplots(1, 2, figsize=(7.5, 3.8), layout="constrained")
for ax, temperature in zip(axes, (0, 30), strict=True):
    cp.plots.graph(model, {"temperature": temperature}, threshold=0.1, ax=ax).set_title(f"{temperature} °C")
figure.savefig("changing_graph.png", dpi=80)

# The chain's edges with their intervals. The panels are ordinary axes, so the true values can be added.
temperature_grid = np.linspace(-5, 35, 100)
axes = cp.plots.edges_along(model, "temperature", [STATIONS[i : i + 2] for i in range(4)])
for ax, true_values in zip(axes, compute_true_edges(temperature_grid).T, strict=True):
    ax.plot(temperature_grid, true_values, "k--", linewidth=1, label="truth")
axes[0].legend(frameon=False)
axes[0].figure.savefig("changing_edges.png", dpi=80)

# The anchors, from which every prediction is smoothed.
cp.plots.anchors(model)
plt.savefig("changing_anchors.png", dpi=80)
