"""The figures, panels, colours and labels that the plots share."""

from __future__ import annotations

import textwrap
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

type AxesLike = Axes | Sequence[Axes] | Sequence[Sequence[Axes]] | np.ndarray
type AxisName = Literal["x", "y"]

BLUE = "#2166ac"
RED = "#b2182b"
DARK_GREY = "0.25"
LIGHT_GREY = "0.87"
DIVERGING_COLORMAP = "RdBu_r"


def create_figure(width: float, height: float) -> Figure:
    import matplotlib.pyplot as plt

    return plt.figure(figsize=(width, height), layout="constrained")


def read_axes(axes: AxesLike, panel_count: int, argument: str = "axes") -> np.ndarray:
    """Return the first `panel_count` of a user's `axes`, as a flat array."""
    from matplotlib.axes import Axes

    panels = np.asarray(axes, dtype=object).ravel()
    if not all(isinstance(ax, Axes) for ax in panels):
        raise ValueError(f"{argument} must be Matplotlib axes, got {type(axes).__name__}.")
    if len(panels) < panel_count:
        raise ValueError(f"{argument} has {len(panels)} panels, but this plot needs {panel_count}.")
    return panels[:panel_count]


def compute_grid_shape(panel_count: int) -> tuple[int, int]:
    column_count = panel_count if panel_count <= 3 else min(int(np.ceil(np.sqrt(panel_count))), 6)
    return -(-panel_count // column_count), column_count


def prepare_panels(
    axes: AxesLike | None,
    panel_count: int,
    xlabel: str,
    ylabel: str,
    *,
    panel_size: tuple[float, float] = (2.5, 2.2),
    sharey: bool = False,
) -> np.ndarray:
    """Return a flat array of labelled panels: the user's `axes`, or a new grid with `panel_size` in inches."""
    if axes is not None or panel_count == 1:
        panels = read_axes(create_figure(4.2, 3.4).subplots() if axes is None else axes, panel_count)
        for ax in panels:
            ax.set(xlabel=xlabel, ylabel=ylabel)
    else:
        row_count, column_count = compute_grid_shape(panel_count)
        figure = create_figure(panel_size[0] * column_count + 0.5, panel_size[1] * row_count + 0.6)
        panels = figure.subplots(row_count, column_count, sharey=sharey).ravel()
        for ax in panels[panel_count:]:
            ax.remove()
        figure.supxlabel(xlabel, fontsize="medium")
        figure.supylabel(ylabel, fontsize="medium")
    for ax in panels[:panel_count]:
        apply_style(ax)
    return panels[:panel_count]


def apply_style(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(labelsize="small")


def escape_mathtext(name: Hashable) -> str:
    """Return `name` as a string that Matplotlib does not parse as mathtext."""
    from matplotlib import rcParams

    return str(name).replace("$", r"\$") if rcParams["text.parse_math"] else str(name)


def format_labels(names: Iterable[Hashable], width: int, line_count: int = 2) -> list[str]:
    """Return the escaped `names`, wrapped to `width`. Long ones are truncated in the middle, but stay distinct."""
    strings = [str(name) for name in names]
    max_length = width * line_count
    while len({_truncate_middle(string, max_length) for string in strings}) < len(set(strings)):
        max_length += 4
    return [escape_mathtext(_wrap_label(_truncate_middle(string, max_length), width, line_count)) for string in strings]


def _truncate_middle(string: str, max_length: int) -> str:
    return string if len(string) <= max_length else f"{string[: max_length // 2]}…{string[-((max_length - 1) // 2) :]}"


def _wrap_label(string: str, width: int, line_count: int) -> str:
    if line_count == 1 or len(string) <= width:
        return string
    lines = textwrap.wrap(string, width)
    if len(lines) > line_count:
        lines = [string[start : start + width] for start in range(0, len(string), width)]
    return "\n".join(lines)


def set_level_ticks(ax: Axes, axis: AxisName, levels: Iterable[Hashable]) -> None:
    """Label the positions 0, 1, ... of `axis` with `levels`, rotated if they would overlap."""
    labels = format_labels(levels, 18, 1)
    is_overlapping = axis == "x" and len(labels) * max(map(len, labels)) > 18
    style: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_overlapping else {}
    if len(labels) > 10:
        style = {"rotation": 90 if axis == "x" else 0, "fontsize": "xx-small"}
    step = -(-len(labels) // 24)
    getattr(ax, f"set_{axis}ticks")(range(0, len(labels), step), labels[::step], **style)


def set_date_ticks(ax: Axes, axis: AxisName) -> None:
    """Give an `axis` of datetime64 values few and short tick labels, which fit a small panel."""
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

    locator = AutoDateLocator(minticks=2, maxticks=6)
    getattr(ax, f"{axis}axis").set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))
