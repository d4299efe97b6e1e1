"""The pair plot of joint samples."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.stats import rankdata

from copula_ppl._data.tables import TableLike
from copula_ppl._diagnostics.task_selection import TaskSelection, read_tasks
from copula_ppl._runtime.executor import RandomState, create_generator
from copula_ppl._runtime.validation import check_count
from copula_ppl.plots._canvas import (
    BLUE,
    RED,
    AxesLike,
    AxisName,
    apply_style,
    create_figure,
    format_labels,
    read_axes,
    set_level_ticks,
)
from copula_ppl.prediction import JointDistribution, read_task_values

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_TASK_COUNT = 6
MAX_BIN_COUNT = 40


class TaskAxis(NamedTuple):
    """One task as an axis: its draws without and with jitter, its histogram's bin edges, and its observed value."""

    draws: np.ndarray
    jittered_draws: np.ndarray
    bin_edges: np.ndarray
    observed: float
    levels: tuple[Hashable, ...] | None
    is_integer: bool


def pairs(
    joint: JointDistribution,
    observed: TableLike | None = None,
    *,
    tasks: TaskSelection = None,
    num_draws: int = 1000,
    random_state: RandomState = 0,
    axes: AxesLike | None = None,
) -> np.ndarray:
    """Draw joint samples at one input: each pair of outputs below the diagonal, and each histogram on it.

    Discrete values are jittered. An axis spans the central 99% of the draws, and the observed value.

    Parameters
    ----------
    joint
        The distribution of one row, from `predict_dist` or `condition`.
    observed
        That row's outputs, or a dict of some, to mark in red.
    tasks
        The outputs to draw. None takes those that no condition fixes, or the six most related of them.
    num_draws
        The number of samples.
    random_state
        Seeds the samples and the jitter.
    axes
        A square grid of panels, one row and column for each output; a new figure if None.

    Returns
    -------
    np.ndarray
        The (task, task) panels. Those above the diagonal are hidden.
    """
    if not isinstance(joint, JointDistribution):
        raise ValueError(f"pairs needs the result of MultiTaskCopula.predict_dist, got {type(joint).__name__}.")
    if joint.shape[0] != 1:
        raise ValueError(f"pairs draws one row, but joint has {joint.shape[0]}. Pass model.predict_dist(X[:1]).")
    check_count("num_draws", num_draws, 2)
    schema = joint._tasks
    rng = create_generator(random_state)
    task_indices = read_tasks(tasks, schema)
    observed_values = read_task_values(observed, schema, "observed", allow_partial=True)
    if len(observed_values) != 1:
        raise ValueError(f"observed must be one row, but has {len(observed_values)}.")
    draws = joint.sample(num_draws, rng)[:, 0]
    if tasks is None:
        if joint._region is not None and not (task_indices := np.flatnonzero(~joint._region.has_value[0]).tolist()):
            raise ValueError("pairs has nothing to draw: the condition fixes every output.")
        task_indices = [task_indices[index] for index in _select_correlated_tasks(draws[:, task_indices])]

    task_count = len(task_indices)
    discrete_mask = joint._marginals.is_discrete
    names = format_labels(schema.names, 18, 3)
    task_axes = [
        _create_task_axis(
            draws[:, task_index],
            discrete_mask[task_index],
            observed_values[0, task_index],
            schema.levels[task_index],
            rng,
        )
        for task_index in task_indices
    ]
    if axes is None:
        figure_size = max(1.5 * task_count + 0.9, 3.6)
        axes = create_figure(figure_size, figure_size).subplots(task_count, task_count)
    if np.size(axes) != task_count**2:
        raise ValueError(f"axes must be a grid of {task_count} by {task_count} panels, but has {np.size(axes)}.")
    grid = read_axes(axes, task_count**2).reshape(task_count, task_count)
    for (row_index, column_index), ax in np.ndenumerate(grid):
        if column_index > row_index:
            ax.set_visible(False)
            continue
        x = task_axes[column_index]
        y = task_axes[row_index]
        if row_index == column_index:
            _draw_histogram(ax, x)
        else:
            opacity = float(np.clip(10 / num_draws**0.5, 0.05, 0.7))
            ax.scatter(x.jittered_draws, y.jittered_draws, s=6, color=BLUE, alpha=opacity, linewidth=0, rasterized=True)
            if not np.isnan(x.observed + y.observed):
                ax.plot(x.observed, y.observed, "*", color=RED, markersize=13, markeredgecolor="white")
            _configure_axis(ax, "y", y)
        _configure_axis(ax, "x", x)
        apply_style(ax)
        ax.tick_params(labelbottom=row_index == task_count - 1, labelleft=column_index == 0)
        if row_index == task_count - 1:
            ax.set_xlabel(names[task_indices[column_index]], fontsize="small")
        if column_index == 0 and row_index:
            ax.set_ylabel(names[task_indices[row_index]], fontsize="small")
    if observed_lines := [ax.lines[0] for ax in grid.diagonal() if ax.lines]:
        grid[0, 0].legend(observed_lines[:1], ["observed"], loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        grid[0, 0].get_legend().set_in_layout(task_count == 1)
    grid[0, 0].figure.align_labels([ax for ax in grid.flat if ax.get_visible() and ax.get_subplotspec()])
    return grid


def _select_correlated_tasks(draws: np.ndarray) -> list[int]:
    """Return up to `MAX_TASK_COUNT` task indices, chosen greedily by their absolute rank correlations in `draws`."""
    draw_count, task_count = draws.shape
    if task_count <= MAX_TASK_COUNT:
        return list(range(task_count))
    ranks = rankdata(draws, axis=0) - (draw_count + 1) / 2
    ranks /= np.maximum(np.linalg.norm(ranks, axis=0), 1e-9)
    # The negative diagonal keeps a task from being selected twice.
    correlations = np.abs(ranks.T @ ranks) - 2 * task_count * np.eye(task_count)
    task_indices = [int(correlations.max(0).argmax())]
    while len(task_indices) < MAX_TASK_COUNT:
        task_indices.append(int(correlations[task_indices].sum(0).argmax()))
    return sorted(task_indices)


def _create_task_axis(
    draws: np.ndarray, is_discrete: bool, observed: float, levels: tuple[Hashable, ...] | None, rng: np.random.Generator
) -> TaskAxis:
    bounds = np.quantile(draws, [0.005, 0.995], method="nearest") if levels is None else np.array([0, len(levels) - 1])
    lower = np.fmin(bounds[0], observed)
    upper = np.fmax(bounds[1], observed)
    if not is_discrete:
        return TaskAxis(draws, draws, np.histogram_bin_edges(draws, 25, (lower, upper)), observed, levels, False)
    is_integer = bool((draws == draws.round()).all())
    step = 1.0 if is_integer or np.ptp(draws) == 0 else np.diff(np.unique(draws)).min()
    value_count = round((upper - lower) / step) + 1
    values_per_bin = -(-value_count // MAX_BIN_COUNT)
    bin_edges = lower - step / 2 + step * values_per_bin * np.arange(-(-value_count // values_per_bin) + 1)
    return TaskAxis(draws, draws + step * rng.uniform(-0.3, 0.3, len(draws)), bin_edges, observed, levels, is_integer)


def _draw_histogram(ax: Axes, task_axis: TaskAxis) -> None:
    fractions = np.histogram(task_axis.draws, task_axis.bin_edges)[0] / len(task_axis.draws)
    widths = np.diff(task_axis.bin_edges)
    ax.bar(task_axis.bin_edges[:-1] + widths / 2, fractions, 0.9 * widths, color=BLUE, alpha=0.55, linewidth=0)
    if not np.isnan(task_axis.observed):
        ax.axvline(task_axis.observed, color=RED)
    ax.set_yticks([])
    ax.spines["left"].set_visible(False)


def _configure_axis(ax: Axes, axis: AxisName, task_axis: TaskAxis) -> None:
    from matplotlib.ticker import MaxNLocator

    lower, upper = task_axis.bin_edges[[0, -1]]
    margin = 0.05 * (upper - lower)
    ax.set(**{f"{axis}lim": (lower - margin, upper + margin)})
    if task_axis.levels is None:
        locator = MaxNLocator(
            9 if task_axis.is_integer and upper - lower <= 8 else 4,
            steps=[1, 2, 5, 10],
            integer=task_axis.is_integer,
            min_n_ticks=1 if task_axis.is_integer else 2,
        )
        getattr(ax, f"{axis}axis").set_major_locator(locator)
    else:
        set_level_ticks(ax, axis, task_axis.levels)
