"""Plots of the task graph: at one input, along one feature, and at SpaGraphR's anchors."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import csgraph

from copula_ppl._data.dates import decode_dates
from copula_ppl._data.tables import TableLike, TableSchema
from copula_ppl._estimator import MultiTaskCopula
from copula_ppl._runtime.validation import check_count, check_number
from copula_ppl.dependence import CopulaNetwork, SpaGraphR, TreeCopula
from copula_ppl.plots._canvas import (
    BLUE,
    DARK_GREY,
    DIVERGING_COLORMAP,
    RED,
    AxesLike,
    apply_style,
    compute_grid_shape,
    create_figure,
    escape_mathtext,
    format_labels,
    prepare_panels,
    read_axes,
    set_date_ticks,
    set_level_ticks,
)
from copula_ppl.plots._reading import (
    check_graph,
    compute_average_graph,
    compute_graphs,
    compute_partial_correlations,
    get_training_features,
    read_feature_row,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_ANNOTATED_EDGES = 10
"""Up to this many edges are annotated with their strengths. More get a legend."""

MAX_HORIZONTAL_LABELS = 12
"""Up to this many task labels are horizontal. More are radial."""

GRID_SIZE = 64
MAX_DISCRETE_COUNT = 8
"""A numeric feature with at most this many values gets a marker at each, as a categorical one does."""

DEFAULT_EDGE_COUNT = 6

MAX_AVERAGED_ROWS = 2000
MAX_LAYOUT_ROWS = 128
"""The training rows over which the drawn graph is averaged, and the graph that orders the tasks on the circle."""


def graph(
    model: MultiTaskCopula, x: TableLike | None = None, *, threshold: float = 0.01, ax: Axes | None = None
) -> Axes:
    """Draw the graph of the tasks. Red edges are positive, blue ones negative, and the wider the stronger.

    An edge is a partial correlation of the normal scores; for a `TreeCopula`, Kendall's tau; and for a
    `CopulaNetwork`, an arrow from parent to child with the strength of its `summary`. A model's tasks keep their
    positions at every input, and widths have one scale, so plots can be compared.

    Parameters
    ----------
    model
        A fitted model.
    x
        One row of features, or a dict of some, with the others at their median or most frequent level. None gives
        the average over the training inputs, of which at most 2,000 are used.
    threshold
        Edges no stronger than this are omitted.
    ax
        Where to draw; a new figure if None.
    """
    check_graph(model, "graph")
    check_number("threshold", threshold, high=1.0, brackets="[)")
    dependence = model.dependence_
    task_count = len(model.task_names_)
    if x is None and isinstance(dependence, CopulaNetwork) and dependence.by is not None:
        raise ValueError(f"Each value of {dependence.by!r} has its own network. Pass x={{{dependence.by!r}: value}}.")
    if x is None:
        graphs = compute_average_graph(model, MAX_AVERAGED_ROWS)[0]
    else:
        schema = get_training_features(model).columns
        graphs = compute_graphs(model, schema.encode_raw_values(read_feature_row(model, x, "x")))
    strengths = graphs.strengths[0] if graphs.is_directed else np.triu(graphs.strengths[0])
    edges = sorted(map(tuple, np.argwhere(np.abs(strengths) > threshold)), key=lambda edge: abs(strengths[edge]))

    names = format_labels(model.task_names_, *((16, 3) if task_count <= MAX_HORIZONTAL_LABELS else (28, 1)))
    ax = _prepare_graph_axes(ax, names)
    magnitudes = compute_average_graph(model, MAX_LAYOUT_ROWS)[1]
    angles = np.empty(task_count)
    angles[_order_tasks(magnitudes + magnitudes.T)] = np.pi / 2 + np.pi * (1 - 2 * np.arange(task_count)) / task_count
    positions = np.column_stack([np.cos(angles), np.sin(angles)])
    _draw_edges(ax, positions, edges, strengths, graphs.is_directed)
    _draw_tasks(ax, positions, names)
    _draw_legend(ax, graphs.measure, np.array([strengths[edge] for edge in edges]))
    return ax


def _prepare_graph_axes(ax: Axes | None, names: list[str]) -> Axes:
    """Return frameless axes around the unit circle, with margins for the labels `names` and for the legend."""
    from matplotlib import rcParams

    em = rcParams["font.size"] / 72
    label_lines = [name.split("\n") for name in names]
    line_length = max(len(line) for lines in label_lines for line in lines)
    is_horizontal = len(names) <= MAX_HORIZONTAL_LABELS
    x_margin = em * (1.5 + (0.6 if is_horizontal else 0.48) * line_length)
    y_margin = em * (1.2 + 1.25 * max(map(len, label_lines))) if is_horizontal else x_margin
    legend_height = 2.6 * em
    margins = np.array([2 * x_margin, 2 * y_margin + legend_height])
    if ax is None:
        axes_size = margins + max(2.8, 0.12 * len(names) + 0.6)
        ax = create_figure(*(axes_size + 0.3)).subplots()
    else:
        ax = read_axes(ax, 1, "ax")[0]
        axes_size = np.array(ax.get_position(original=True).size) * ax.figure.bbox.size / ax.figure.dpi
    radius = max((axes_size - margins).min(), axes_size.min() / 3) / 2
    ax.set_xlim(-1 - x_margin / radius, 1 + x_margin / radius)
    ax.set_ylim(-1 - (y_margin + legend_height) / radius, 1 + y_margin / radius)
    ax.set_aspect("equal")
    ax.set_axis_off()
    return ax


def _order_tasks(magnitudes: np.ndarray) -> np.ndarray:
    """Return a depth-first order of the maximum spanning tree. On a circle in that order, its edges do not cross."""
    tree = csgraph.minimum_spanning_tree(3 - magnitudes)
    leaf = csgraph.breadth_first_order(tree, 0, directed=False)[0][-1]
    return np.asarray(csgraph.depth_first_order(tree, leaf, directed=False)[0])


def _compute_edge_style(strength: float) -> dict[str, Any]:
    return {
        "color": RED if strength > 0 else BLUE,
        "linewidth": 0.4 + 6 * abs(strength),
        "alpha": min(0.25 + 2 * abs(strength), 0.9),
    }


def _draw_edges(
    ax: Axes, positions: np.ndarray, edges: list[tuple[int, ...]], strengths: np.ndarray, is_directed: bool
) -> None:
    from matplotlib.patches import FancyArrowPatch

    for first_index, second_index in edges:
        start_point = positions[first_index]
        end_point = positions[second_index]
        strength = strengths[first_index, second_index]
        # With many tasks, short edges curve inward to avoid the tasks between their endpoints.
        orientation = np.sign(start_point[0] * end_point[1] - start_point[1] * end_point[0])
        curvature = -orientation * 0.3 * (1 + start_point @ end_point) * (len(positions) > MAX_HORIZONTAL_LABELS)
        arrow = FancyArrowPatch(
            tuple(start_point),
            tuple(end_point),
            arrowstyle="-|>" if is_directed else "-",
            connectionstyle=f"arc3,rad={curvature}",
            mutation_scale=11,
            shrinkA=0,
            shrinkB=6 if is_directed else 0,
            joinstyle="miter",
            gid=f"edge-{first_index}-{second_index}",
            **_compute_edge_style(strength),
        )
        ax.add_patch(arrow)
        if len(edges) <= MAX_ANNOTATED_EDGES:
            # Diagonals cross at their midpoints, so their annotations are offset.
            fraction = 0.5 if start_point @ end_point > np.cos(2.5 * np.pi / len(positions)) or curvature else 0.33
            x, y = (
                start_point
                + fraction * (end_point - start_point)
                + curvature / 2 * (end_point - start_point)[::-1] * [1, -1]
            )
            box_style = {"boxstyle": "round,pad=0.15", "facecolor": "white", "edgecolor": "none"}
            label = f"{strength:.2f}".replace("-", "\N{MINUS SIGN}")
            ax.text(x, y, label, ha="center", va="center", fontsize="small", color=DARK_GREY, bbox=box_style, zorder=4)


def _draw_tasks(ax: Axes, positions: np.ndarray, names: list[str]) -> None:
    is_horizontal = len(names) <= MAX_HORIZONTAL_LABELS
    marker_size = 110 if is_horizontal else 40
    ax.scatter(
        positions[:, 0], positions[:, 1], s=marker_size, facecolor="white", edgecolor=DARK_GREY, linewidth=1.3, zorder=3
    )
    for (x, y), name in zip(positions, names, strict=True):
        style: dict[str, Any]
        if is_horizontal:
            style = {
                "ha": "center" if abs(x) < 0.1 else "left" if x > 0 else "right",
                "va": "center" if abs(y) < 0.8 else "bottom" if y > 0 else "top",
            }
        else:
            angle = np.degrees(np.arctan2(y, x)) + 180 * (x < 0)
            style = {"ha": "right" if x < 0 else "left", "va": "center", "rotation": angle, "fontsize": "small"}
        ax.annotate(name, (x, y), (10 * x, 10 * y), textcoords="offset points", rotation_mode="anchor", **style)


def _draw_legend(ax: Axes, measure: str, strengths: np.ndarray) -> None:
    from matplotlib.lines import Line2D

    legend_values: list[float] = []
    if len(strengths) > MAX_ANNOTATED_EDGES:
        limit = max(round(float(np.abs(strengths).max()), 1), 0.1)
        legend_values = [value for value in (-limit, -limit / 5, limit / 5, limit) if (strengths * value > 0).any()]
    ax.legend(
        [Line2D([], [], **_compute_edge_style(value)) for value in legend_values],
        [f"{value:.2g}".replace("-", "\N{MINUS SIGN}") for value in legend_values],
        title=measure if len(strengths) else "no edges",
        loc="lower center",
        borderaxespad=0,
        ncols=4,
        frameon=False,
        fontsize="small",
        title_fontsize="small",
    )


def edges_along(
    model: MultiTaskCopula,
    feature: Hashable,
    edges: Iterable[tuple[Hashable, Hashable]] | None = None,
    *,
    at: TableLike | None = None,
    level: float = 0.9,
    axes: AxesLike | None = None,
) -> np.ndarray:
    """Draw edges' strengths along one feature, a panel for each, with the pointwise intervals of `model.edges`.

    A `TreeCopula` or a `CopulaNetwork` has no intervals, and gets the strengths of its `summary` alone.

    Parameters
    ----------
    model
        A fitted model.
    feature
        A column of `X`. A number or a date runs from its 1st to its 99th percentile; grey dots mark its deciles.
    edges
        Pairs of tasks, as (parent, child) in a network. None takes up to six: those that change most, and then the
        strongest.
    at
        The other features: one row, or a dict of some. The rest are at their median or most frequent level.
    level
        The confidence level of the intervals.
    axes
        A panel for each edge; a new figure if None.

    Returns
    -------
    np.ndarray
        The panels, flat.
    """
    check_graph(model, "edges_along")
    check_number("level", level, high=1.0)
    features = get_training_features(model)
    schema = features.columns
    tasks = model.dependence_.tasks_
    if not len(schema):
        raise ValueError("edges_along needs a feature, but the model was fitted without any. Use graph.")
    feature_index = schema.raw_schema.index(feature, "feature")
    pairs = None if edges is None else _read_pairs(edges, tasks)
    training_values = features.values[:, feature_index]
    levels = schema.levels[feature_index]
    grid = np.unique(training_values)
    is_discrete = levels is not None or len(grid) <= MAX_DISCRETE_COUNT
    if not is_discrete:  # Observed values only, since a number may also be a label.
        grid = np.unique(np.quantile(training_values, np.linspace(0.01, 0.99, GRID_SIZE), method="nearest"))
    raw_values = np.repeat(read_feature_row(model, at, "at"), len(grid), 0)
    raw_values[:, feature_index] = grid
    feature_table = schema.encode_raw_values(raw_values)

    graphs = compute_graphs(model, feature_table)
    if pairs is None:
        edge_count = DEFAULT_EDGE_COUNT if axes is None else np.size(axes)
        pairs = _select_edges(graphs.strengths if graphs.is_directed else np.triu(graphs.strengths), edge_count)
    curves = graphs.strengths[None]
    ylabel = graphs.measure
    if not isinstance(model.dependence_, TreeCopula | CopulaNetwork):
        table = model.edges(feature_table, level)[["partial_correlation", "lower", "upper"]]
        curves = np.zeros((3, *graphs.strengths.shape))
        curves[..., *np.triu_indices(len(tasks), 1)] = table.to_numpy().T.reshape(3, len(grid), -1)
        curves = curves + curves.mT
        ylabel = f"{ylabel} ({100 * level:g}% interval)"

    panel_size = 3.0, 2.2 + 0.04 * min(max(len(str(name)) for name in levels or [""]), 18)
    xlabel = escape_mathtext(schema.names[feature_index])
    panels = prepare_panels(axes, len(pairs), xlabel, ylabel, panel_size=panel_size, sharey=True)
    names = format_labels(model.task_names_, 26, 1)
    connector = "\N{RIGHTWARDS ARROW}" if graphs.is_directed else "\N{EN DASH}"
    positions = grid if levels is None else np.arange(len(grid))
    deciles = np.quantile(training_values, np.arange(1, 10) / 10)
    if is_date := feature_index in schema.date_indices:
        positions = decode_dates(positions)
        deciles = decode_dates(deciles)
    for ax, (first_index, second_index) in zip(panels, pairs, strict=True):
        estimate, *bounds = curves[:, :, first_index, second_index]
        ax.plot(positions, estimate, "o" if is_discrete else "-", color=BLUE, markersize=5)
        if bounds and is_discrete:
            ax.vlines(positions, *bounds, color=BLUE)
        elif bounds:
            ax.fill_between(positions, *bounds, color=BLUE, alpha=0.2, linewidth=0)
        ax.axhline(0, color=DARK_GREY, linewidth=0.6, zorder=1)
        if levels is not None:
            set_level_ticks(ax, "x", [levels[int(code)] for code in grid])
            ax.set_xlim(-0.5, len(grid) - 0.5)
        elif is_discrete:
            ax.set_xticks(positions)
            ax.margins(x=0.2)
        else:
            ax.plot(deciles, np.full(9, 0.02), ".", color="0.6", markersize=4, transform=ax.get_xaxis_transform())
        if is_date:
            set_date_ticks(ax, "x")
        is_long = len(names[first_index] + names[second_index]) > 24
        separator = "\n" if is_long else " "
        ax.set_title(
            f"{names[first_index]} {connector}{separator}{names[second_index]}",
            fontsize="small" if is_long else "medium",
        )
    return panels


def _read_pairs(edges: Iterable[tuple[Hashable, Hashable]], tasks: TableSchema) -> list[tuple[int, int]]:
    pairs = []
    for edge in edges if isinstance(edges, Iterable) else [edges]:
        if isinstance(edge, str) or not isinstance(edge, Iterable) or len(names := tuple(edge)) != 2:
            raise ValueError(f"edges must be a list of pairs of tasks, but contains {edge!r}.")
        first_index, second_index = (tasks.index(name, "edges") for name in names)
        if first_index == second_index:
            raise ValueError(f"edges pairs the task {tasks.names[first_index]!r} with itself.")
        pairs.append((first_index, second_index))
    if not pairs:
        raise ValueError("edges is empty.")
    return pairs


def _select_edges(strengths: np.ndarray, edge_count: int) -> list[tuple[int, int]]:
    """Return up to `edge_count` edges, by the range of their (row, task, task) `strengths` and then by magnitude."""
    magnitudes = np.abs(strengths).max(0)
    ranges = np.ptp(strengths, axis=0).round(9)
    if not magnitudes.any():
        raise ValueError("edges_along has nothing to draw: the fitted graph has no edges there.")
    pairs = [(first_index, second_index) for first_index, second_index in np.argwhere(magnitudes).tolist()]
    return sorted(pairs, key=lambda pair: (-ranges[pair], -magnitudes[pair]))[:edge_count]


def anchors(model: MultiTaskCopula, num_graphs: int = 6, *, axes: AxesLike | None = None) -> np.ndarray:
    """Draw where SpaGraphR's anchors lie, and the sparse graphs of some, as in Figure 2 of Zhou and Tao (2014).

    The map has the two features that matter most to the graph, and colours each anchor by the edge that changes most.
    If only one feature matters, that edge is the vertical axis. Each numbered anchor gets a matrix of partial
    correlations, in which white is an absent edge.

    Parameters
    ----------
    model
        A fitted model whose `SpaGraphR` changes with the input.
    num_graphs
        How many anchors get a matrix, at most. They are chosen to lie far apart.
    axes
        The map's panel, and then one for each matrix; a new figure if None.

    Returns
    -------
    np.ndarray
        The panels in that order, flat.
    """
    check_graph(model, "anchors")
    check_count("num_graphs", num_graphs)
    dependence = model.dependence_
    if not isinstance(dependence, SpaGraphR):
        raise ValueError(f"anchors needs dependence=SpaGraphR(), and {type(dependence).__name__} has none. Use graph.")
    if not dependence.coordinates_:
        raise ValueError("This SpaGraphR has no anchors: its graph does not change with the input. Use graph.")
    points = dependence.anchors_.points
    correlations = compute_partial_correlations(dependence.anchors_.precisions)
    coordinate_indices = np.argsort(-points.std(0), kind="stable")[:2]
    anchor_indices = _select_farthest_points(points, coordinate_indices[0], num_graphs)
    matrix_count = len(anchor_indices)
    task_count = len(model.task_names_)
    names = format_labels(model.task_names_, 20, 1)
    if axes is None:
        panels = _create_anchor_panels(matrix_count, task_count, max(map(len, names)))
    else:
        panels = read_axes(axes, 1 + matrix_count)
    map_ax = panels[0]
    colour_limit = max(np.abs(correlations).max(), 0.1)
    colour_scale: dict[str, Any] = {"cmap": DIVERGING_COLORMAP, "vmin": -colour_limit, "vmax": colour_limit}

    first_index, second_index = sorted(np.unravel_index(correlations.std(0).argmax(), (task_count, task_count)))
    strengths = correlations[:, first_index, second_index]
    separator = " " if len(names[first_index] + names[second_index]) <= 33 else "\n"
    edge_name = f"{names[first_index]} \N{EN DASH}{separator}{names[second_index]}"
    x, xlabel = _compute_axis_values(dependence, coordinate_indices[0])
    if len(coordinate_indices) > 1:
        y, ylabel = _compute_axis_values(dependence, coordinate_indices[1])
    else:
        y = strengths
        ylabel = "partial correlation"
    map_ax.scatter(x, y, c=strengths, s=36, edgecolor="0.5", linewidth=0.5, **colour_scale)
    map_ax.set(xlabel=xlabel, ylabel=ylabel)
    map_ax.set_title(f"{len(points)} anchors, coloured by\n{edge_name}", fontsize="medium")
    map_ax.margins(0.08)
    apply_style(map_ax)
    if x.dtype.kind == "M":
        set_date_ticks(map_ax, "x")
    if y.dtype.kind == "M":
        set_date_ticks(map_ax, "y")

    column_count = compute_grid_shape(matrix_count)[1]
    for index, (ax, anchor_index) in enumerate(zip(panels[1:], anchor_indices, strict=True)):
        circle_style = {"boxstyle": "circle,pad=0.25", "facecolor": "white", "edgecolor": DARK_GREY}
        map_ax.text(
            x[anchor_index], y[anchor_index], str(index + 1), ha="center", va="center", size="small", bbox=circle_style
        )
        ax.set_facecolor("0.8")
        image = ax.imshow(np.where(np.eye(task_count, dtype=bool), np.nan, correlations[anchor_index]), **colour_scale)
        ax.set_title(f"anchor {index + 1}", fontsize="medium")
        label_left = axes is not None or index % column_count == 0
        label_bottom = axes is not None or index + column_count >= matrix_count
        _set_task_ticks(ax, names, label_left, label_bottom)
    panels[-1].figure.colorbar(image, ax=list(panels[1:]), label="partial correlation", shrink=0.7, aspect=30)
    return panels


def _select_farthest_points(points: np.ndarray, coordinate_index: int, max_count: int) -> list[int]:
    """Return the indices of a farthest-point sample of `points`, sorted by the coordinate `coordinate_index`."""
    selected_indices: list[int] = []
    distances = np.full(len(points), np.inf)
    farthest_index = int(points[:, coordinate_index].argmin())
    while len(selected_indices) < max_count and distances[farthest_index] > 1e-12:
        selected_indices.append(farthest_index)
        distances = np.minimum(distances, ((points - points[farthest_index]) ** 2).sum(1))
        farthest_index = int(distances.argmax())
    return sorted(selected_indices, key=lambda index: points[index, coordinate_index])


def _compute_axis_values(dependence: SpaGraphR, coordinate_index: int) -> tuple[np.ndarray, str]:
    """Return the anchors' values on one coordinate, in its feature's units, and the label of that axis."""
    coordinate = dependence.coordinates_[coordinate_index]
    axis_values = dependence.anchors_.points[:, coordinate_index] / dependence.metric_[coordinate_index]
    schema = dependence.features_
    name = schema.names[coordinate.feature_index]
    if (levels := schema.levels[coordinate.feature_index]) is None:
        axis_values = np.interp(axis_values, coordinate.values, coordinate.knots)
        return decode_dates(
            axis_values
        ) if coordinate.feature_index in schema.date_indices else axis_values, escape_mathtext(name)
    level = levels[int(coordinate.knots[coordinate.values.argmax()])]
    return axis_values / coordinate.values.max(), escape_mathtext(f"fraction of rows with {name} = {level}")


def _create_anchor_panels(matrix_count: int, task_count: int, label_length: int) -> np.ndarray:
    row_count, column_count = compute_grid_shape(matrix_count)
    matrix_size = max(1.5, 0.095 * task_count)
    margin = 0.06 * label_length + 0.3
    height = max(row_count * (matrix_size + 0.35) + margin, 3.4)
    widths = [min(height - 0.9, 4.0)] + [matrix_size] * column_count
    figure = create_figure(sum(widths) + 0.15 * column_count + margin + 1.7, height)
    grid = figure.add_gridspec(row_count, 1 + column_count, width_ratios=widths)
    matrix_axes = [figure.add_subplot(grid[i // column_count, 1 + i % column_count]) for i in range(matrix_count)]
    return np.array([figure.add_subplot(grid[:, 0]), *matrix_axes], dtype=object)


def _set_task_ticks(ax: Axes, names: list[str], label_left: bool, label_bottom: bool) -> None:
    font_size = "small" if len(names) <= 10 else "xx-small"
    ax.set_xticks(range(len(names)), names, rotation=90, fontsize=font_size)
    ax.set_yticks(range(len(names)), names, fontsize=font_size)
    ax.tick_params(length=0, labelleft=label_left, labelbottom=label_bottom)
    ax.grid(False)
    ax.spines[:].set_color("0.7")
