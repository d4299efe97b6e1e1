"""Whether the training rows are a time series with correlated residuals, which makes totals over rows too narrow."""

import numpy as np
import pandas as pd
from scipy.special import ndtri
from scipy.stats import zscore

from copula_ppl._data.dataset import Dataset
from copula_ppl._diagnostics.row_order import (
    compute_autoregression_log_evidence,
    compute_group_log_evidence,
    fit_trends,
)
from copula_ppl.marginals import Scores

_FALSE_ALARM_RATE = 1e-3
_MAX_LAG = 14
_ROWS_PER_LAG = 10

_MIN_VARIANCE_RATIO = 1.3
"""A total whose variance is too small by this factor has a 90% interval that covers 85%."""

_MIN_RUN_LENGTH = 10
"""Serial correlation is tested within the runs of equal sort keys if they have this many rows on average."""

_MAX_RESET_FRACTION = 0.2
"""A column that is sorted within groups of 5 rows changes direction at this fraction of the rows."""

_MAX_REMAINDER_Z = 2.5
_MAX_REMAINDER_EXCESS = 0.05
"""A trend explains a serial correlation if the remainder's is insignificant, or changes a total's variance by less."""

_MAX_SHORT_ROW_COUNT = 200
"""Up to this length a trend absorbs much of an autoregression, so its marginal likelihood must be the higher too."""

_MAX_COMPARISON_ROWS = 3000
_MAX_COMPARISON_TASKS = 4
"""The limits on the data on which consecutive groups are compared with an autoregression."""


def describe_serial_correlation(dataset: Dataset, scores: Scores, index: pd.Index | None) -> str | None:
    """Return an error message if the training `scores` are serially correlated and sorting does not explain it.

    `index` labels the rows to predict. If it holds increasing dates, the rows are taken to be in time order.
    """
    if dataset.outputs.weights is not None:  # A weighted row stands for independent observations.
        return None
    dataset, row_indices, _ = dataset.select_distinct_rows()
    residuals = pd.DataFrame(np.where(dataset.observed_mask, scores.compute_moments()[0][row_indices], np.nan))
    has_dates = isinstance(index, pd.DatetimeIndex | pd.PeriodIndex) and index.is_monotonic_increasing
    date_columns = dataset.features.values[:, list(dataset.features.columns.date_indices)].T
    has_dates = has_dates or any(_is_sorted(column, np.zeros(len(column) - 1, bool)) for column in date_columns)
    run_indices = np.zeros(len(dataset), int) if has_dates else _find_runs(dataset)
    if (run_indices[-1] + 1) * _MIN_RUN_LENGTH > len(dataset):
        return None
    centred = (residuals - residuals.groupby(run_indices).transform("mean")).to_numpy()
    variance_ratios, z_statistics = _compute_variance_ratios(centred)
    threshold = -ndtri(_FALSE_ALARM_RATE / (2 * len(z_statistics)))
    if not (correlated_mask := (z_statistics > threshold) & (variance_ratios > _MIN_VARIANCE_RATIO)).any():
        return None
    if not has_dates and _has_unobserved_sort_key(centred, np.flatnonzero(correlated_mask)):
        return None
    task = int(np.argmax(variance_ratios * correlated_mask))
    return (
        "shared_parameters=True draws each row's noise independently, but the training residuals of "
        f"{dataset.outputs.columns.names[task]!r} are serially correlated: a total of "
        f"{_count_lags(len(dataset)) + 1} consecutive rows has {variance_ratios[task]:.1f} times the variance of "
        "independent ones. For a time series, use cp.Forecaster and its sample_paths. If the row order has no "
        "meaning, shuffle the rows or pass groups to fit."
    )


def _count_lags(row_count: int) -> int:
    return max(min(_MAX_LAG, row_count // _ROWS_PER_LAG), 1)


def _compute_variance_ratios(residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the variance of totals over that of independent rows, and a z statistic, for each centred column."""
    observation_counts = (~np.isnan(residuals)).sum(0)
    residuals = np.nan_to_num(residuals)
    lags = np.arange(1, _count_lags(len(residuals)) + 1)
    lagged_products = np.array([(residuals[lag:] * residuals[:-lag]).sum(0) for lag in lags])
    autocorrelations = lagged_products / ((residuals**2).sum(0) + 1e-300)
    weights = 2 * (1 - lags / (len(lags) + 1))
    excess = weights @ autocorrelations
    return 1 + excess, np.maximum(autocorrelations[0], excess / np.linalg.norm(weights)) * np.sqrt(observation_counts)


def _has_unobserved_sort_key(residuals: np.ndarray, task_indices: np.ndarray) -> bool:
    """Return whether a trend or consecutive groups explain the serial correlation of the tasks `task_indices`."""
    log_ratios: list[float] = []
    for task in task_indices:
        values = residuals[~np.isnan(residuals[:, task]), task]
        if _is_explained_by_trend(zscore(values)):
            continue
        z = zscore(max(np.array_split(values, -(-len(values) // _MAX_COMPARISON_ROWS)), key=np.var))
        log_ratios.append(compute_group_log_evidence(z) - compute_autoregression_log_evidence(z))
        if len(log_ratios) == _MAX_COMPARISON_TASKS:
            break
    return sum(log_ratios) >= 0


def _is_explained_by_trend(z: np.ndarray) -> bool:
    """Return whether the (row,) standardised residuals `z` are a trend plus independent noise."""
    trends = fit_trends(z)
    variance_ratios, z_statistics = _compute_variance_ratios(np.column_stack([trend.remainder for trend in trends]))
    is_independent = (z_statistics < _MAX_REMAINDER_Z) | (np.abs(variance_ratios - 1) < _MAX_REMAINDER_EXCESS)
    min_log_evidence = compute_autoregression_log_evidence(z) if len(z) <= _MAX_SHORT_ROW_COUNT else -np.inf
    return any(
        flag and trend.log_evidence >= min_log_evidence for flag, trend in zip(is_independent, trends, strict=True)
    )


def _find_runs(dataset: Dataset) -> np.ndarray:
    """Return each row's run of consecutive rows that share a group, and the values of the columns that sort the table.

    A counter such as 1, 2, 3, ... is no sort key: rows that follow one may be in time order.
    """
    X = dataset.features.values
    schema = dataset.features.columns
    is_boundary = np.zeros(len(dataset) - 1, bool)
    if dataset.outputs.groups is not None:
        is_boundary = np.diff(dataset.outputs.groups) != 0
    columns = [*X.T, *pd.DataFrame(dataset.outputs.values).ffill().bfill().to_numpy().T]
    for index, levels in enumerate(schema.levels):
        if levels is not None:  # The order of the levels is arbitrary.
            columns[index] = pd.factorize(columns[index])[0]
    # Integer features refine no other key, since a year, a month and a day would then sort every time series.
    is_primary_only = [index < X.shape[1] and (column == np.rint(column)).all() for index, column in enumerate(columns)]
    for is_primary in (True, False):
        key_boundaries = is_boundary.copy()
        for column, is_primary_only_column in zip(columns, is_primary_only, strict=True):
            differences = np.diff(column)
            is_counter = is_primary_only_column and (differences == differences[0]).all()
            if not is_counter and (is_primary or not is_primary_only_column) and _is_sorted(column, key_boundaries):
                is_boundary = is_boundary | (differences != 0)
    for column in columns:
        if _is_sorted_within_groups(column):
            is_boundary = is_boundary | (np.diff(column) != 0)
    return np.r_[0, is_boundary.cumsum()]


def _is_sorted_within_groups(column: np.ndarray) -> bool:
    """Return whether `column` is monotone but for rare, large resets. A clock is not, since it repeats its values."""
    differences = np.diff(column)
    resets = np.abs(min(differences[differences < 0], differences[differences > 0], key=len))
    return bool(
        0 < len(resets) <= _MAX_RESET_FRACTION * np.count_nonzero(differences)
        and np.median(resets) > column.std()
        and 2 * len(np.unique(column)) > len(column)
    )


def _is_sorted(column: np.ndarray, is_boundary: np.ndarray) -> bool:
    """Return whether `column` varies, and is monotone between the boundaries."""
    differences = np.diff(column)[~is_boundary]
    return bool(differences.any() and ((differences >= 0).all() or (differences <= 0).all()))
