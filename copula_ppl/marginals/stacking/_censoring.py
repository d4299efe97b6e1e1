"""Imputation of censored outputs, for the learners and for initial estimates."""

import numpy as np
from scipy import stats

from copula_ppl._numerics.ridge import RidgeSmoother

_IMPUTATION_ITERATION_COUNT = 25
"""Stochastic EM converges at a rate of about the censored fraction, so this suffices up to 85% censoring."""


def sample_censored_values(
    basis: np.ndarray, limits: np.ndarray, codes: np.ndarray, blocks: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the (row, task) values `limits`, with each censored one drawn beyond its limit from a Tobit regression.

    `codes` are -1, 0 or 1, and `blocks` choose the ridge penalty on the (row, feature) `basis`.
    """
    imputed_outputs = limits.copy()
    for task in np.flatnonzero(codes.any(0)):
        row_indices = np.flatnonzero(~np.isnan(limits[:, task]))
        smoother = RidgeSmoother(basis[row_indices], blocks[row_indices])
        task_outputs = limits[row_indices, task, None]
        penalties = smoother.choose_penalties(task_outputs)
        censored_indices = np.flatnonzero(codes[row_indices, task])
        signs = codes[row_indices[censored_indices], task]
        censored_limits = task_outputs[censored_indices, 0]
        for _ in range(_IMPUTATION_ITERATION_COUNT):
            predictions = smoother.fit(task_outputs, penalties)[1]
            scale = (task_outputs - predictions).std() + 1e-12
            means = predictions[censored_indices, 0]
            excess = stats.truncnorm.rvs(signs * (censored_limits - means) / scale, np.inf, random_state=rng)
            task_outputs[censored_indices, 0] = means + signs * scale * excess
        imputed_outputs[row_indices, task] = task_outputs[:, 0]
    return imputed_outputs
