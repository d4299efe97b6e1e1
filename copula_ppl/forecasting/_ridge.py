"""The fast ridge regression of all tasks, which chooses a forecaster's structure and defines its residuals."""

import numpy as np

DEGREES_OF_FREEDOM = 6.0
"""The Student-t tails of the regression's validation score and row weights."""

_RIDGE_ITERATIONS = 5


def fit_pooled_ridge(moments: np.ndarray, row_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (task, column) weights, and the (task,) log marginal likelihoods up to a constant.

    The weights' prior variance per column is estimated from all tasks (MacKay 1992). `moments` are the
    (task, column + 1, column + 1) products, with the intercept first and the target last.
    """
    gram, cross_products, total_squares = moments[:, :-1, :-1], moments[:, :-1, -1], moments[:, -1, -1]
    noise_variance = (total_squares + 1) / (row_counts + 1) / 4
    prior_variance = np.r_[1.0, np.full(gram.shape[1] - 1, 0.05)]
    for _ in range(_RIDGE_ITERATIONS):
        penalties = noise_variance[:, None] / prior_variance
        inverse = np.linalg.inv(gram + penalties[:, None] * np.eye(gram.shape[1]))
        weights = np.matvec(inverse, cross_products)
        fitted_fractions = 1 - penalties * np.diagonal(inverse, axis1=1, axis2=2)
        residual_squares = total_squares - (weights * (2 * cross_products - np.matvec(gram, weights))).sum(1)
        residual_counts = np.maximum(row_counts - fitted_fractions.sum(1), 0)
        noise_variance = np.maximum((residual_squares + noise_variance) / (residual_counts + 1), 1e-10)
        floor = 0.02 * noise_variance.mean() / len(weights) ** 0.5
        prior_variance[1:] = (((weights**2).sum(0) + floor) / (fitted_fractions.sum(0) + 1))[1:]
    penalised_squares = np.maximum(residual_squares + (penalties * weights**2).sum(1), 1e-10 * row_counts + 1e-300)
    log_determinants = np.linalg.slogdet(inverse * penalties[:, None])[1]
    return weights, (log_determinants - row_counts * np.log(penalised_squares)) / 2
