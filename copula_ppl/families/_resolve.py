"""From the `family` argument to one validated family for each task.

`family="auto"` chooses from a task's values, and from the held-out likelihood of screening fits.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.design import Design
from copula_ppl._data.observations import Observations
from copula_ppl._data.tables import TableSchema, format_column_label
from copula_ppl._numerics.ridge import ScreeningRegression
from copula_ppl.families._automatic_continuous import choose_continuous_family
from copula_ppl.families._automatic_count import choose_count_family
from copula_ppl.families._base import Family, create_family
from copula_ppl.families._discrete import Bernoulli, Ordinal
from copula_ppl.families._screening import PARAMETER_PENALTY, TaskValues, find_point_masses

type FamilyLike = str | Family | Mapping[Hashable, str | Family]

MAX_ORDINAL_LEVELS = 12
_MIN_LEVEL_COUNT = 3
_MIN_MEAN_LEVEL_COUNT = 10
"""An ordinal family has a cutpoint for each level, so the levels must be few and each must have enough rows."""

_MIN_EXTREME_LEVEL_COUNT = 5
_ROWS_PER_EXTREME_LEVEL = 100
"""An ordinal family excludes every unobserved value, so both extremes must be too frequent to start a tail."""

_MAX_RATING = 10
_MIN_RATING_COUNT = 10
_ROWS_PER_MAXIMUM_RATING = 10
"""A rating scale usually ends by 10. Unlike a count, it can have a frequent maximum, or skip an integer."""

_MAX_RELATIVE_MINIMUM = 0.4
_MAX_COUNT_MEDIAN = 20
"""A heuristic for counts whose minimum exceeds 1. Looser limits would let more rounded measurements pass as counts."""

MIN_MEASUREMENT_VALUE = 4
"""A density approximates the mass of integers from this value up. It competes with the count families if 95% of the
values outside the point masses are such integers."""

_MEASUREMENT_PENALTY = 0.02
"""The nats a row by which a density must beat the count families, which have the advantage of integer samples."""


def resolve_families(family: FamilyLike, dataset: Dataset, shared_units: bool = False) -> tuple[Family, ...]:
    """Return each task's family, which accepts all of the task's values.

    With `shared_units`, the automatic tasks are pooled and get one family.
    """
    Y = dataset.outputs
    families = [None if choice == "auto" else create_family(choice) for choice in get_task_choices(family, Y.columns)]
    automatic_task_indices = [
        task_index
        for task_index, family in enumerate(families)
        if family is None and Y.declared_levels[task_index] is None
    ]
    if automatic_task_indices:
        dataset = dataset.expand_weights()
        outputs = _impute_intervals(dataset.outputs)
        design = Design.from_table(dataset.features)
        features = dataset.features.values
        regression = ScreeningRegression(
            design.standardise_features(features), design.get_factors(features), dataset.folds
        )
        for task_indices in (
            [automatic_task_indices] if shared_units else [[task_index] for task_index in automatic_task_indices]
        ):
            selected_family = _choose_family(_select_task_values(regression, outputs, task_indices))
            for task_index in task_indices:
                families[task_index] = selected_family
    return tuple(_bind_to_task(family, Y, task_index, shared_units) for task_index, family in enumerate(families))


def get_task_choices(family: FamilyLike, tasks: TableSchema) -> list[str | Family]:
    """Return each task's entry of the `family` argument, which is `"auto"` for a task that a dict omits."""
    if not isinstance(family, Mapping):
        return [family] * len(tasks)
    choices: list[str | Family] = ["auto"] * len(tasks)
    for name, choice in family.items():
        choices[tasks.index(name, "family")] = choice
    return choices


def _impute_intervals(Y: Observations) -> Observations:
    """Return `Y` with a uniform draw in place of each interval, for the screening fits.

    The draw is an integer only if the task has exact values, and those and all its limits are integers.
    """
    if Y.upper is None or Y.censored is None:
        return Y
    interval_mask = Y.interval_mask
    widths = np.where(interval_mask, Y.upper - Y.values, 0)
    integer_task_mask = Y.exact_mask.any(0) & ~((Y.values % 1 > 0) | (widths % 1 > 0)).any(0)
    offsets = widths * (1 - np.random.default_rng(0).random(widths.shape))
    imputed_values = Y.values + np.where(integer_task_mask, np.ceil(offsets), offsets)
    return replace(Y, values=imputed_values, censored=np.where(interval_mask, 0, Y.censored), upper=None)


def _select_task_values(regression: ScreeningRegression, Y: Observations, tasks: list[int]) -> TaskValues:
    values = Y.values[:, tasks]
    exact_mask = Y.exact_mask[:, tasks]
    # Where a task has no exact entry, its limits are all the information there is.
    value_mask = np.where(exact_mask.any(0), exact_mask, ~np.isnan(values))
    censoring_codes = np.zeros(values.shape) if Y.censored is None else Y.censored[:, tasks]
    return TaskValues(
        regression=regression,
        row_indices=np.nonzero(value_mask)[0],
        values=values[value_mask],
        left_limits=values[censoring_codes < 0],
        right_limits=values[censoring_codes > 0],
        censored_row_indices=np.r_[np.nonzero(censoring_codes < 0)[0], np.nonzero(censoring_codes > 0)[0]],
        has_informative_missingness=bool(Y.auxiliary_index_mask[tasks].any()),
    )


def _choose_family(task: TaskValues) -> Family:
    """Return the automatic family of one task, or of several in the same units."""
    y = task.values
    distinct_values, row_counts = np.unique(y, return_counts=True)
    is_uncensored = not len(task.left_limits) and not len(task.right_limits)
    if set(distinct_values) <= {0, 1} and is_uncensored:
        return Bernoulli()
    # Informative missingness may hide a count's tail, so such values from zero up are never taken for levels.
    is_complete = is_uncensored and not (task.has_informative_missingness and distinct_values[0] == 0)
    point_masses = find_point_masses(y, task.assign_blocks())
    if not _is_count(task):
        is_ordinal = is_complete and _has_frequent_levels(row_counts)
        return Ordinal() if is_ordinal else choose_continuous_family(task, point_masses).family

    allow_ordinal = is_complete and (_has_frequent_levels(row_counts) or _is_rating_scale(distinct_values, row_counts))
    count_candidate = choose_count_family(task, point_masses, allow_ordinal)
    body_values = y[~np.isin(y, point_masses)]
    if len(distinct_values) <= MAX_ORDINAL_LEVELS or np.quantile(body_values, 0.05) < MIN_MEASUREMENT_VALUE:
        return count_candidate.family
    continuous_candidate = choose_continuous_family(task, point_masses)
    threshold = 3 * PARAMETER_PENALTY + _MEASUREMENT_PENALTY * len(task.sample_indices)
    is_continuous = continuous_candidate.log_score > count_candidate.log_score + threshold
    return continuous_candidate.family if is_continuous else count_candidate.family


def _is_count(task: TaskValues) -> bool:
    """Return whether the values are non-negative integers that come close to zero, unlike a rounded measurement."""
    minimum = task.values.min()
    median = np.median(task.values)
    is_near_zero = 0 <= minimum <= 1 or (0 < minimum <= _MAX_RELATIVE_MINIMUM * median and median <= _MAX_COUNT_MEDIAN)
    values = np.r_[task.values, task.left_limits]
    return bool(is_near_zero and (values == np.floor(values)).all() and values.min() >= 0)


def _has_frequent_levels(row_counts: np.ndarray) -> bool:
    """Return whether the distinct values, with these `row_counts`, are few and frequent enough to be ordinal levels."""
    row_count = row_counts.sum()
    return bool(
        2 <= len(row_counts) <= MAX_ORDINAL_LEVELS
        and min(row_counts[[0, -1]]) >= max(_MIN_EXTREME_LEVEL_COUNT, row_count / _ROWS_PER_EXTREME_LEVEL)
        and row_counts.min() >= _MIN_LEVEL_COUNT
        and row_count >= _MIN_MEAN_LEVEL_COUNT * len(row_counts)
    )


def _is_rating_scale(values: np.ndarray, row_counts: np.ndarray) -> bool:
    """Return whether the distinct integer `values` skip one before a frequent value, or end in a frequent maximum."""
    if len(values) <= MAX_ORDINAL_LEVELS and (row_counts[1:][np.diff(values) > 1] >= _MIN_RATING_COUNT).any():
        return True
    has_frequent_maximum = row_counts[-1] >= max(_MIN_RATING_COUNT, row_counts.sum() / _ROWS_PER_MAXIMUM_RATING)
    return bool(values[0] <= 1 and values[-1] <= _MAX_RATING and has_frequent_maximum)


def _bind_to_task(family: Family | None, Y: Observations, task: int, shared_units: bool) -> Family:
    """Return `family` with the levels of `task`, or the family of its declared levels if `family` is None."""
    label = format_column_label(Y.columns.names[task], "Y")
    declared_levels = Y.declared_levels[task]
    if declared_levels is not None and len(declared_levels) > 2 and not Y.is_ordered[task]:
        raise ValueError(
            f"{label} has {len(declared_levels)} levels without an order. If they have a natural order, make it an "
            "ordered categorical. Otherwise replace it by nested binary outputs: whether it is the first level; "
            "whether it is the second, with NaN where it is the first; and so on, without an output for the last "
            "level. Do not use one-hot indicators, which a copula would let be 1 together, or integer codes, which "
            "imply an order."
        )
    if not shared_units:
        Y.check_varies(task)
    if family is None:
        family = Bernoulli() if Y.is_binary(task) else Ordinal()
    if Y.columns.levels[task] is not None and not isinstance(family, Bernoulli | Ordinal):
        raise ValueError(f"{label} holds string levels, which the family {family.name!r} cannot fit.")
    values = Y.values if shared_units else Y.values[:, task]
    try:
        family = family.bind_levels(declared_levels or tuple(np.unique(values[~np.isnan(values)]).tolist()))
        family.check()
    except ValueError as error:
        raise ValueError(f"{label}: {error}") from None
    _check_support(family, Y, task, label)
    return family


def _check_support(family: Family, Y: Observations, task: int, label: str) -> None:
    """Raise a ValueError if `family` gives an entry of `task` the probability zero. `label` names it in errors."""
    values = Y.values[:, task]
    # "More than" a value below the support is certain, not impossible.
    right_censored_mask = np.zeros(len(Y), bool) if Y.censored is None else Y.censored[:, task] == 1
    if (invalid_mask := ~family.accepts(values) & ~np.isnan(values) & ~right_censored_mask).any():
        row = invalid_mask.argmax()
        raise ValueError(
            f"{label} has the value {values[row]:g} in row {row}, outside the support of its family {family.name!r}: "
            f"{family.support}."
        )
    if Y.upper is not None:
        indices = np.flatnonzero(Y.interval_mask[:, task])
        if len(indices := indices[np.isnan(family.find_interval_points(values[indices], Y.upper[indices, task]))]):
            raise ValueError(
                f"{label} and upper give the interval ({values[indices[0]]:g}, {Y.upper[indices[0], task]:g}] in row "
                f"{indices[0]}, outside the support of its family {family.name!r}: {family.support}."
            )
    if (invalid_mask := right_censored_mask & (values >= family.support_maximum)).any():
        row = invalid_mask.argmax()
        raise ValueError(
            f"{label} is censored as more than {values[row]:g} in row {row}, but its family {family.name!r} has no "
            f"value above {family.support_maximum:g}. The code 1 means strictly more than the value."
        )
