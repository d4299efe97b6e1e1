"""Plots of a `Forecaster`: a fan chart of its paths, and its edges over time."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from copula_ppl._data.tables import TableLike
from copula_ppl._diagnostics.task_selection import TaskSelection, read_tasks
from copula_ppl._runtime.executor import RandomState
from copula_ppl._runtime.validation import check_count, check_number
from copula_ppl.forecasting import Forecaster, read_time_index
from copula_ppl.plots._canvas import BLUE, DARK_GREY, AxesLike, format_labels, prepare_panels, set_date_ticks
from copula_ppl.plots._graph import _read_pairs, _select_edges
from copula_ppl.plots._reading import check_model

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PANEL_SIZE = (3.8, 2.3)
_HISTORY_PER_STEP = 3
_MIN_HISTORY = 20


def fan(
    forecaster: Forecaster,
    horizon: int,
    Y: TableLike | None = None,
    X_future: TableLike | None = None,
    *,
    tasks: TaskSelection = None,
    levels: Sequence[float] = (0.5, 0.8, 0.95),
    num_draws: int = 2000,
    random_state: RandomState = 0,
    axes: AxesLike | None = None,
) -> np.ndarray:
    """Draw each task's median and central intervals over the next steps, and return the panels.

    Parameters
    ----------
    forecaster, horizon, X_future, num_draws, random_state
        A fitted forecaster, and the arguments of its `sample_paths`.
    Y
        Observed values to draw too. Of a frame with the forecaster's kind of index, the recent rows and any within the
        horizon are drawn. The rows of an array are the latest steps.
    tasks
        A task's name or a list of names; all by default.
    levels
        The levels of the intervals.
    axes
        Where to draw, one panel for each task; a new figure if None.
    """
    check_model(forecaster, "fan", Forecaster)
    schema = forecaster._fit.dataset.outputs.columns
    task_indices = read_tasks(tasks, schema)
    sorted_levels = sorted(np.ravel(levels).tolist(), reverse=True)
    for level in sorted_levels:
        check_number("Each of levels", level, high=1.0)
    paths = forecaster.sample_paths(horizon, num_draws, X_future, random_state)
    future_index = read_time_index(X_future, "X_future")
    if not isinstance(future_index, pd.DatetimeIndex | pd.PeriodIndex):
        future_index = forecaster.get_future_index(horizon)
    future_times = _convert_to_times(future_index)
    if Y is not None:
        observed_values = schema.read(Y, "Y", allow_missing=True).values
        index = read_time_index(Y, "Y")
        times = np.arange(-len(observed_values), 0) + 1 if index is None else _convert_to_times(index)
        if index is None:
            future_times = np.arange(1, horizon + 1)
        elif (times.dtype.kind == "M") != (future_times.dtype.kind == "M"):
            raise ValueError("Y must have the kind of index that the forecaster was fitted with, or be an array.")
        history_count = max(_HISTORY_PER_STEP * horizon, _MIN_HISTORY)
        first_row = max(np.searchsorted(times, future_times[0]) - history_count, 0)
        row_slice = slice(first_row, np.searchsorted(times, future_times[-1], "right"))

    panels = prepare_panels(axes, len(task_indices), "", "", panel_size=_PANEL_SIZE)
    names = format_labels(schema.names, 30, 1)
    for ax, task_index in zip(panels, task_indices, strict=True):
        for rank, level in enumerate(sorted_levels):
            bounds = np.quantile(paths[..., task_index], [(1 - level) / 2, (1 + level) / 2], axis=0)
            draw_band = ax.fill_between if horizon > 1 else ax.vlines
            alpha = 0.12 + 0.2 * rank / len(sorted_levels)
            style = {"color": BLUE, "alpha": alpha, "linewidth": 0 if horizon > 1 else 6}
            draw_band(future_times, *bounds, label=f"{100 * level:g}%", **style)
        ax.plot(
            future_times, np.median(paths[..., task_index], 0), "-" if horizon > 1 else "o", color=BLUE, label="median"
        )
        if Y is not None:
            ax.plot(
                times[row_slice], observed_values[row_slice, task_index], color=DARK_GREY, linewidth=1, label="observed"
            )
        _label_panel(ax, names[task_index], future_times)
    panels[0].legend(fontsize="x-small", frameon=False, ncols=2)
    return panels


def edges_over_time(
    forecaster: Forecaster,
    Y_new: TableLike | None = None,
    X_new: TableLike | None = None,
    *,
    edges: int | Iterable[tuple[Hashable, Hashable]] = 6,
    level: float = 0.9,
    axes: AxesLike | None = None,
) -> np.ndarray:
    """Draw the partial correlations of `Forecaster.edges` against time, with their intervals, and return the panels.

    Parameters
    ----------
    forecaster, Y_new, X_new, level
        A fitted forecaster, and the arguments of its `edges`.
    edges
        A list of pairs of tasks, or the number of edges to draw, from those that change the most.
    axes
        Where to draw, one panel for each edge; a new figure if None.
    """
    check_model(forecaster, "edges_over_time", Forecaster)
    schema = forecaster._fit.dataset.outputs.columns
    if len(schema) < 2:
        raise ValueError(f"edges_over_time needs at least two series, but the forecaster has only {schema.names[0]!r}.")
    if isinstance(edges, int):
        check_count("edges", edges)
    else:
        pairs = _read_pairs(edges, schema)
    table = forecaster.edges(Y_new, X_new, level)
    first_indices, second_indices = np.triu_indices(len(schema), 1)
    times = _convert_to_times(pd.Index(table["time"].iloc[:: len(first_indices)]))
    curves = np.zeros((3, len(times), len(schema), len(schema)))
    curves[..., first_indices, second_indices] = (
        table[["partial_correlation", "lower", "upper"]].to_numpy().T.reshape(3, len(times), -1)
    )
    if isinstance(edges, int):
        if not curves[0].any():
            raise ValueError("edges_over_time has nothing to draw: the fitted graph has no edges.")
        pairs = _select_edges(curves[0], edges)

    ylabel = f"partial correlation ({100 * level:g}% interval)"
    panels = prepare_panels(axes, len(pairs), "", ylabel, panel_size=_PANEL_SIZE, sharey=True)
    names = format_labels(schema.names, 20, 1)
    for ax, pair in zip(panels, pairs, strict=True):
        estimate, lower, upper = curves[:, :, min(pair), max(pair)]
        ax.plot(times, estimate, color=BLUE, linewidth=1)
        ax.fill_between(times, lower, upper, color=BLUE, alpha=0.2, linewidth=0)
        ax.axhline(0, color=DARK_GREY, linewidth=0.6, zorder=1)
        _label_panel(ax, f"{names[pair[0]]} \N{EN DASH} {names[pair[1]]}", times)
    return panels


def _convert_to_times(index: pd.Index) -> np.ndarray:
    """Return `index` as numbers or as wall-clock datetime64 values."""
    index = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
    return np.asarray(index.tz_localize(None) if isinstance(index, pd.DatetimeIndex) else index)


def _label_panel(ax: Axes, title: str, times: np.ndarray) -> None:
    ax.set_title(title, fontsize="medium")
    if times.dtype.kind == "M":
        set_date_ticks(ax, "x")
