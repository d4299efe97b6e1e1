"""A cheap cross-fitted kernel ridge regression, for targets that do not justify a search for hyperparameters."""

import numpy as np

from copula_ppl._numerics.ridge import RidgeSmoother
from copula_ppl.marginals.kernels._kernel import MaternKernel
from copula_ppl.marginals.kernels._posterior_mean import PosteriorMean

_MAX_CENTRES = 100
_PENALTIES = np.geomspace(1e-3, 1e2, 6)
"""The basis size and the ridge penalties. Log absolute errors and indicators are too noisy for a more flexible fit."""


def fit_kernel_ridge(
    points: np.ndarray,
    Y: np.ndarray,
    folds: np.ndarray,
    relevance: np.ndarray,
    rng: np.random.Generator,
    linear_variance: float = 0.0,
) -> tuple[list[PosteriorMean], np.ndarray]:
    """Return a regression of each column of `Y` in the metric of `relevance`, at the best of a few bandwidths.

    Also return their held-out (row, column) predictions. Neither includes the intercept.
    """
    centres = points[rng.choice(len(Y), min(len(Y) // 2, _MAX_CENTRES), replace=False)]
    if not np.ptp(points, axis=0).any():  # The centred basis would be rounding error, with arbitrarily large weights.
        mean = PosteriorMean(MaternKernel(relevance, 1.0, 0.0, 0.0), centres, np.zeros(len(centres)))
        return [mean] * Y.shape[1], np.zeros(Y.shape)
    radius = np.sqrt(np.sum(relevance**2 * points.var(0))) + 1e-12
    means = []
    predictions = []
    # The data's radius in length scales. Only few features can resolve a short length scale.
    for scaled_radius in (0.7, 2.0) if len(relevance) > 3 else (0.7, 1.5, 3.0):
        kernel = MaternKernel(relevance * scaled_radius / radius, 1.0, linear_variance, 0.0)
        whitening = kernel.compute_whitening(centres)
        smoother = RidgeSmoother(kernel(points, centres) @ whitening, folds)
        ridge, held_out = smoother.fit(Y, smoother.choose_penalties(Y, _PENALTIES))
        means.append([PosteriorMean(kernel, centres, whitening @ weights) for weights in ridge.weights.T])
        predictions.append(held_out - ridge.intercept)
    indices = (Y - predictions).std(1).argmin(0)
    return [means[index][column] for column, index in enumerate(indices)], np.choose(indices, predictions)
