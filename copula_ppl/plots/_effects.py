"""The mean of each output along one feature."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import pandas as pd

from copula_ppl._data.tables import TableLike
from copula_ppl._diagnostics.interventions import (
    Population,
    compute_average_means,
    decode_feature_values,
    is_feature_categorical,
    read_population,
    restore_raw_values,
)
from copula_ppl._diagnostics.task_selection import TaskSelection, read_tasks
from copula_ppl._estimator import MultiTaskCopula
from copula_ppl._runtime.mesh import create_executor
from copula_ppl._runtime.validation import check_number
from copula_ppl.plots._canvas import (
    BLUE,
    DARK_GREY,
    RED,
    AxesLike,
    escape_mathtext,
    format_labels,
    prepare_panels,
    set_date_ticks,
    set_level_ticks,
)
from copula_ppl.plots._reading import check_model, get_training_features

_POINT_COUNT = 25
_MAX_DATE_POINTS = 92
_MAX_DISCRETE_VALUES = 6
_MAX_LEVELS = 40
_MAX_RUG_TICKS = 300
_MAX_ROWS_PER_GROUP = 1000
"""A larger group is averaged over a sample, which adds about 3% of its means' standard deviation as error."""

_COLORS = (BLUE, RED, "#1b7837", "#e08214", "#762a83", DARK_GREY, "#35978f", "#c51b7d")


def effects(
    model: MultiTaskCopula,
    feature: Hashable,
    X: TableLike | None = None,
    by: Hashable | None = None,
    *,
    tasks: TaskSelection = None,
    level: float = 0.95,
    axes: AxesLike | None = None,
) -> np.ndarray:
    """Plot each output's mean against `feature`, averaged over the rows, with a pointwise credible interval.

    The difference between two points of a curve is the contrast that `model.estimate_effects` gives.

    Parameters
    ----------
    feature
        A numeric, date or categorical feature, which is set to each value of its training range in all the rows. Of
        more than 40 levels, the most frequent are drawn.
    X
        The rows to average over. The default is the training rows. At most 1,000 are sampled for each curve.
    by
        A column with up to eight distinct values. The rows of each get a separate curve.
    tasks
        The names of the outputs to draw. The default is all.
    level
        The posterior probability of the central intervals.
    axes
        One for each output.

    Returns
    -------
    np.ndarray
        The axes, one for each output.
    """
    check_model(model, "effects")
    check_number("level", level, high=1.0)
    task_schema = model._dataset.outputs.columns
    task_indices = read_tasks(tasks, task_schema)
    with create_executor(model.mesh).activate("effects"):
        population = read_population(model._dataset, feature, X, None if by is None else [by])
        group_labels = next(iter(population.group_labels.values()), [None])
        if len(group_labels) > len(_COLORS):
            raise ValueError(
                f"by names {by!r}, which has {len(group_labels)} distinct values, but at most {len(_COLORS)} can be "
                "drawn. Pass X with a binned column."
            )
        schema = population.schema
        feature_index = population.feature_index
        training_values = restore_raw_values(get_training_features(model))[:, feature_index]
        training_values = training_values[~np.isnan(training_values)]
        grid, is_discrete = _choose_grid(training_values, is_feature_categorical(model.marginals_, population))
        if feature_index in schema.date_indices and not is_discrete and np.ptp(grid) > _POINT_COUNT:
            grid = _choose_days(grid[0], grid[-1])
        means = compute_average_means(
            model.marginals_.bind_labels(X), task_schema, _sample_rows(population), list(grid)
        )
    means = means.reshape(len(grid), -1, len(group_labels), len(task_schema))
    lower, center, upper = np.quantile(means, [(1 - level) / 2, 0.5, (1 + level) / 2], axis=1)

    has_interval = means.shape[1] > 1
    ylabel = f"mean, with {100 * level:g}% interval" if has_interval else "mean"
    panels = prepare_panels(axes, len(task_indices), format_labels([schema.names[feature_index]], 60)[0], ylabel)
    grid_values = decode_feature_values(schema, feature_index, grid)
    rug_values = decode_feature_values(
        schema, feature_index, np.sort(training_values)[:: -(-len(training_values) // _MAX_RUG_TICKS)]
    )
    titles = format_labels([task_schema.names[task_index] for task_index in task_indices], 26)
    for ax, task_index, title in zip(panels, task_indices, titles, strict=True):
        handles = []
        for group_index, color in enumerate(_COLORS[: len(group_labels)]):
            bounds = lower[:, group_index, task_index], upper[:, group_index, task_index]
            if is_discrete:
                positions = np.arange(len(grid)) + 0.5 * ((group_index + 0.5) / len(group_labels) - 0.5)
                ax.vlines(positions, *bounds, color=color)
                handles += ax.plot(positions, center[:, group_index, task_index], "o", color=color, markersize=4)
            else:
                ax.fill_between(grid_values, *bounds, color=color, alpha=0.2, linewidth=0)
                handles += ax.plot(grid_values, center[:, group_index, task_index], color=color)
        if is_discrete:
            is_numeric = pd.api.types.is_float_dtype(grid_values)
            set_level_ticks(
                ax, "x", [f"{value:.4g}" for value in grid_values] if is_numeric else grid_values.astype(str)
            )
            ax.set_xlim(-0.5, len(grid) - 0.5)
        else:
            rug_y = np.zeros(len(rug_values))
            ax.plot(rug_values, rug_y, "|", color=DARK_GREY, alpha=0.3, transform=ax.get_xaxis_transform())
            if feature_index in schema.date_indices:
                set_date_ticks(ax, "x")
        ax.set_title(title, fontsize="medium")
        if by is not None and ax is panels[0]:
            labels = format_labels(group_labels, 18, 1)
            ax.legend(handles, labels, title=escape_mathtext(by), fontsize="small", title_fontsize="small")
    return panels


def _choose_grid(training_values: np.ndarray, is_categorical: bool) -> tuple[np.ndarray, bool]:
    """Return the sorted values to draw, and whether they are separate points."""
    distinct_values, counts = np.unique(training_values, return_counts=True)
    if is_categorical or len(distinct_values) <= _MAX_DISCRETE_VALUES:
        return np.sort(distinct_values[np.argsort(-counts, kind="stable")[:_MAX_LEVELS]]), True
    if len(distinct_values) <= _POINT_COUNT:
        return distinct_values, False
    grid = np.linspace(distinct_values[0], distinct_values[-1], _POINT_COUNT)
    return (grid if (distinct_values % 1).any() else np.unique(grid.round())), False


def _choose_days(first_day: float, last_day: float) -> np.ndarray:
    """Return every day, or days that are whole weeks apart, so that a weekly cycle is not aliased."""
    span = last_day - first_day
    step = 1 if span < _MAX_DATE_POINTS else 7 * np.ceil(span / (7 * _MAX_DATE_POINTS))
    return first_day + step * np.arange(span // step + 1)


def _sample_rows(population: Population) -> Population:
    """Return the population with each large group replaced by a sample that follows its weights."""
    rng = np.random.default_rng(0)
    weights = population.weights.astype(float)
    for group_index in np.flatnonzero(np.bincount(population.group_indices) > _MAX_ROWS_PER_GROUP):
        group_mask = population.group_indices == group_index
        weights[group_mask] = rng.multinomial(_MAX_ROWS_PER_GROUP, weights[group_mask] / weights[group_mask].sum())
    return replace(population, weights=weights).select_rows(weights > 0)
