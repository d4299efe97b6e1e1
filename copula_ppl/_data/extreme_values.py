"""Detection of isolated extreme feature values, such as -999, that the outputs do not follow."""

import re

import numpy as np
from scipy.special import fdtrc

_MIN_ROW_COUNT = 10
"""Fewer values do not determine the scale of the bulk."""

_MAX_EXTREME_FRACTION = 0.3
"""A cluster with a larger fraction of the rows is a second mode."""

_MIN_DISTANCE_RATIO = 2.5
"""An extreme value is at least this many times as far from the median as the next value inward."""

_MIN_SEPARATION = 3.0
"""The empty interval between an extreme value and the bulk spans at least this many standard deviations of the bulk."""

_MIN_COMPACT_SEPARATION = 1.5
_MIN_DIFFUSE_SEPARATION = 20.0
"""Unless the values are sentinels, that interval also spans these multiples of the range of the bulk."""

_MAX_SCATTERED_COUNT = 3
"""Up to this many values are too few for a second regime, whatever their range."""

_MIN_ATTENUATION = 0.1
"""The fraction of a least-squares slope that extreme values must remove."""

_LIGHT_TAIL_RATIO = 5.0
"""The maximum of 300 normal values is 4.3 times as far from their median as their upper quartile is."""

_MAX_TAIL_P_VALUE = 1e-3
"""Both sides of every feature are tested, and a false positive discards valid values, so the level is strict."""

_MIN_DISTINCT_COUNT = 10
"""A bulk with fewer distinct values has no tail to extrapolate."""

_MIN_DATE_SEPARATION = 3650.0
"""The days between a placeholder date and the bulk. A shorter interval is a pause in the data collection."""

_MIN_ASSOCIATION_Z = 3.0
"""The z statistic from which an output's slope in the bulk is extrapolated to the extreme values."""

_SENTINEL_PATTERN = re.compile(r"-9|-?(?:9{2,}[78]?|9[78]|7{2,}|8{2,})(?:\.9+)?|-9\.99+")
"""The conventional codes of a missing value."""


def find_valid_range(values: np.ndarray, outputs: np.ndarray, *, is_date: bool = False) -> tuple[float, float]:
    """Return the bounds beyond which a feature's values are missing values. A side with none has an infinite bound.

    Parameters
    ----------
    values
        The feature's (row,) training values, with NaN for a missing value.
    outputs
        The (row, task) outputs of the same rows.
    is_date
        Whether `values` are dates, in days.
    """
    sorted_values = np.sort(values[~np.isnan(values)])
    if len(sorted_values) < _MIN_ROW_COUNT:
        return -np.inf, np.inf
    lower = -_find_upper_bound(-sorted_values[::-1], values, outputs, -1, is_date)
    return lower, _find_upper_bound(sorted_values, values, outputs, 1, is_date)


def _find_upper_bound(
    sorted_values: np.ndarray, values: np.ndarray, outputs: np.ndarray, sign: int, is_date: bool
) -> float:
    """Return the upper bound of `sign * values`, whose observed entries are the ascending `sorted_values`."""
    split_indices = _find_split_indices(sorted_values)
    if not split_indices:
        return np.inf
    row_count = len(sorted_values)
    median = sorted_values[(row_count - 1) // 2]
    # Extreme values on the other side must not inflate the scale of the bulk.
    opposite_split_indices = [row_count - index for index in _find_split_indices(-sorted_values[::-1])]
    start = next((index for index in opposite_split_indices if sorted_values[index] < median), 0)
    for split_index, stop in zip(split_indices, [*split_indices[1:], row_count], strict=True):
        bulk_values = sorted_values[start:split_index]
        cluster_values = sorted_values[split_index:stop]
        is_sentinel = not is_date and all(_is_sentinel(sign * value) for value in np.unique(cluster_values))
        if not _is_influential(bulk_values, cluster_values):
            continue
        if is_date and (np.ptp(cluster_values) > 0 or cluster_values[0] - bulk_values[-1] < _MIN_DATE_SEPARATION):
            continue
        if not is_sentinel and not (
            _is_isolated(bulk_values, cluster_values) and _is_beyond_tail(bulk_values, sorted_values[split_index:])
        ):
            continue
        signed_values = sign * values
        bulk_mask = (signed_values >= bulk_values[0]) & (signed_values <= bulk_values[-1])
        cluster_mask = (signed_values >= cluster_values[0]) & (signed_values <= cluster_values[-1])
        if not _is_confirmed_by_outputs(signed_values, outputs, bulk_mask, cluster_mask, is_sentinel):
            margin = (cluster_values[0] - bulk_values[-1]) / 2
            if not is_date:
                # A geometric mean leaves room to extrapolate, and still catches -99 after a training value of -999.
                margin = min(margin, np.sqrt(2 * margin * np.ptp(bulk_values)))
            return float(bulk_values[-1] + margin)
    return np.inf


def _find_split_indices(sorted_values: np.ndarray) -> list[int]:
    """Return the ascending indices of the upper values that are much farther from the median than their predecessor."""
    row_count = len(sorted_values)
    start = row_count - int(_MAX_EXTREME_FRACTION * row_count)
    distances = sorted_values[start - 1 :] - sorted_values[(row_count - 1) // 2]
    return (start + np.flatnonzero(distances[1:] > _MIN_DISTANCE_RATIO * distances[:-1])).tolist()


def _is_sentinel(value: float) -> bool:
    # Seven digits are those that float32 preserves.
    string = f"{value:.0f}" if value.is_integer() else f"{value:.7g}"
    return _SENTINEL_PATTERN.fullmatch(string) is not None


@np.errstate(over="ignore")
def _is_influential(bulk_values: np.ndarray, cluster_values: np.ndarray) -> bool:
    """Return whether `cluster_values` are separated from `bulk_values`, and would attenuate a slope in them."""
    if bulk_values[0] == bulk_values[-1] or cluster_values[0] - bulk_values[-1] < _MIN_SEPARATION * bulk_values.std():
        return False
    pooled_values = np.concatenate([bulk_values, cluster_values])
    return bool(
        len(bulk_values) * bulk_values.var() <= (1 - _MIN_ATTENUATION) * len(pooled_values) * pooled_values.var()
    )


def _is_isolated(bulk_values: np.ndarray, cluster_values: np.ndarray) -> bool:
    """Return whether `cluster_values` are few, narrowly spread or very distant, and so not a second regime."""
    separation = cluster_values[0] - bulk_values[-1]
    is_compact = len(cluster_values) <= _MAX_SCATTERED_COUNT or np.ptp(cluster_values) < separation / 4
    return bool(
        separation >= (_MIN_COMPACT_SEPARATION if is_compact else _MIN_DIFFUSE_SEPARATION) * np.ptp(bulk_values)
    )


def _is_beyond_tail(bulk_values: np.ndarray, extreme_values: np.ndarray) -> bool:
    """Return whether the upper tail of `bulk_values` is too light to produce `extreme_values`. Both are ascending.

    It is False for a bulk with few distinct values or with one dominant value, which has no tail to extrapolate.
    """
    distinct_values, row_counts = np.unique(bulk_values, return_counts=True)
    if len(distinct_values) < _MIN_DISTINCT_COUNT or row_counts.max() > len(bulk_values) / 2:
        return False
    median, upper_quartile = np.quantile(distinct_values, [0.5, 0.75])
    distances = np.append(distinct_values[distinct_values > median], extreme_values[0]) - median
    # The Pareto test has little power against a tail as light as a normal one. A small sample can look light by chance.
    has_light_tail = distances[-2] < _LIGHT_TAIL_RATIO * (upper_quartile - median)
    if has_light_tail and distances[-1] > _LIGHT_TAIL_RATIO * max(100 / len(distinct_values), 1) * distances[-2]:
        return True
    # Where the bulk's values recur, as a group's feature does, tied extremes are one observation too.
    rank = max(len(extreme_values) * len(distinct_values) / len(bulk_values), 1)
    tail_count = min(max(len(distinct_values) // 20, 10), len(distances) // 2)
    # Under a Pareto tail, the log spacings times their ranks are independent exponentials, so their ratio is F.
    spacings = -np.diff(np.log(distances[::-1][: tail_count + 2])) * (rank + np.arange(tail_count + 1))
    return bool(fdtrc(2, 2 * tail_count, spacings[0] / spacings[1:].mean()) < _MAX_TAIL_P_VALUE)


def _is_confirmed_by_outputs(
    values: np.ndarray, outputs: np.ndarray, bulk_mask: np.ndarray, cluster_mask: np.ndarray, is_sentinel: bool
) -> bool:
    """Return whether the outputs in the rows of `cluster_mask`, which has the larger `values`, confirm those values.

    A sentinel needs stronger evidence, since an ordinary row can have the most extreme output by chance.
    """
    outlying_votes = []
    trend_votes = []
    for output in outputs.T:
        observed_bulk_mask = bulk_mask & ~np.isnan(output)
        observed_cluster_mask = cluster_mask & ~np.isnan(output)
        x = values[observed_bulk_mask]
        y = output[observed_bulk_mask]
        if not observed_cluster_mask.any() or len(y) < 3 or np.ptp(x) == 0:
            continue
        cluster_output = np.median(output[observed_cluster_mask])
        outlying_votes.append(abs(cluster_output - (y.min() + y.max()) / 2) > np.ptp(y))
        slope = np.mean((x - x.mean()) * (y - y.mean())) / x.var()
        if abs(slope) * x.std() * np.sqrt(len(y)) <= _MIN_ASSOCIATION_Z * y.std():
            continue
        expected_shift = slope * (np.median(values[observed_cluster_mask]) - x.mean())
        is_linear = (cluster_output - y.mean()) / expected_shift > 0.5
        is_monotone = cluster_output >= y.max() if slope > 0 else cluster_output <= y.min()
        trend_votes.append(is_linear or outlying_votes[-1] or (is_monotone and not is_sentinel))
    if trend_votes and np.mean(trend_votes) >= 0.5:
        return True
    return any(outlying_votes) and (not is_sentinel or np.mean(outlying_votes) >= 0.5)
