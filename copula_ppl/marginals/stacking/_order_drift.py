"""A level that drifts along the row order of a table without a time feature.

A held-out block has training rows on both sides, so its errors understate those of rows that follow the table.
"""

import numpy as np
from scipy.optimize import isotonic_regression

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.design import Design
from copula_ppl.marginals.stacking._extrapolation import DRIFT_BLOCK_COUNT, Drift, estimate_drift

FORWARD_VARIANCE_FRACTION = 0.22
"""The excess of the forward error variance over the held-out one, as a fraction of the variance of the whole walk.

A level an eighth of the table's length after its end differs from its mean by 1/3 + 1/8 of that variance. One in a
held-out sixth differs from the mean of the other rows by about 0.24."""

_MIN_VARIANCE_RATIO = 2.5
"""The variance of the block means over half their mean squared step. It is 1 for a short memory, and 10 for a walk."""

_MIN_MEDIAN_STEP_RATIO = 0.2
"""The median squared step over the mean one. It is 0.45 for a walk, and near 0 for the jumps between sorted groups."""

_MIN_NONMONOTONE_RATIO = 0.3
"""The variance of the block means about a monotone trend, over half their mean squared step."""


def estimate_order_drift(design: Design, dataset: Dataset, residuals: np.ndarray) -> Drift | None:
    """Return the random walk of the held-out (row, task) `residuals` over a duration of 1, or None.

    A table that is sorted by an output, or by an unobserved column or group, has none.
    """
    outputs = dataset.outputs
    if design.time_indices or outputs.groups is not None or outputs.weights is not None:
        return None
    drift = estimate_drift(-1, np.linspace(0, 1, len(residuals)), residuals)
    if drift is None or any(map(_is_sorted, outputs.values.T)):
        return None
    ratios = []
    variance_rates = drift.variance_rates.copy()
    for task in np.flatnonzero(variance_rates):
        values = residuals[~np.isnan(residuals[:, task]), task]
        means = np.array([block.mean() for block in np.array_split(values, DRIFT_BLOCK_COUNT)])
        # Jumps between a few unobserved groups may pass for a walk. This bounds the excess by the held-out drift.
        variance_rates[task] = min(variance_rates[task], means.var() / FORWARD_VARIANCE_FRACTION)
        half_squared_steps = np.diff(means) ** 2 / 2
        trend_variance = min(np.var(means - isotonic_regression(means, increasing=flag).x) for flag in (True, False))
        ratios.append(
            np.array([means.var(), np.median(half_squared_steps), trend_variance]) / half_squared_steps.mean()
        )
    thresholds = _MIN_VARIANCE_RATIO, _MIN_MEDIAN_STEP_RATIO, _MIN_NONMONOTONE_RATIO
    return drift._replace(variance_rates=variance_rates) if (np.mean(ratios, 0) > thresholds).all() else None


def _is_sorted(values: np.ndarray) -> bool:
    """Return whether the observed entries of the (row,) `values` are monotone."""
    differences = np.diff(values[~np.isnan(values)])
    return bool((differences >= 0).all() or (differences <= 0).all())
