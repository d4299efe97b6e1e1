"""Plots of a fitted `CollectiveLinkGP`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from copula_ppl.links import CollectiveLinkGP
from copula_ppl.plots._canvas import (
    DIVERGING_COLORMAP,
    create_figure,
    format_labels,
    prepare_panels,
    read_axes,
    set_level_ticks,
)
from copula_ppl.plots._reading import check_model

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_ANNOTATED_DOMAINS = 8
"""Up to this many domains, the heat map is annotated with their similarities."""

_LINE_STYLES = ("-", "--", ":", "-.")
_COLOUR_COUNT = 10


def domain_similarity(model: CollectiveLinkGP, ax: Axes | None = None) -> Axes:
    """Draw the similarity of the domains as a heat map, on `ax` or on a new figure, and return the axes."""
    check_model(model, "domain_similarity", CollectiveLinkGP)
    similarity = model.domain_similarity_
    ax = _prepare_axes(ax)
    image = ax.imshow(similarity, cmap=DIVERGING_COLORMAP, vmin=-1, vmax=1)
    ax.figure.colorbar(image, ax=ax, label="correlation")
    set_level_ticks(ax, "x", model.domains_)
    set_level_ticks(ax, "y", model.domains_)
    ax.set_title("Domain similarity")
    if len(similarity) <= MAX_ANNOTATED_DOMAINS:
        for (row_index, column_index), value in np.ndenumerate(similarity):
            colour = "w" if abs(value) > 0.6 else "k"
            ax.text(column_index, row_index, f"{value:.2f}", ha="center", va="center", color=colour, fontsize="small")
    return ax


def link_functions(model: CollectiveLinkGP, ax: Axes | None = None) -> Axes:
    """Draw each domain's link over the range of its ratings, on `ax` or on a new figure, and return the axes."""
    check_model(model, "link_functions", CollectiveLinkGP)
    panel = prepare_panels(_prepare_axes(ax), 1, "rating", "linked rating")[0]
    lines = []
    for index, (domain, (lower, upper)) in enumerate(zip(model.domains_, model.rating_range_, strict=True)):
        ratings = np.linspace(lower, upper, 200)
        line_style = _LINE_STYLES[index // _COLOUR_COUNT % len(_LINE_STYLES)]
        lines += panel.plot(ratings, model.apply_link(ratings, domain), linestyle=line_style)
    panel.set_title("Links")
    column_count = -(-len(lines) // _COLOUR_COUNT)
    legend = panel.legend(lines, ["domain"] * len(lines), ncols=column_count, fontsize="small", frameon=False)
    # The names are set afterwards, since a legend may drop one that starts with an underscore.
    for text, name in zip(legend.get_texts(), format_labels(model.domains_, 24, 1), strict=True):
        text.set_text(name)
    return panel


def _prepare_axes(ax: Axes | None) -> Axes:
    return create_figure(5.2, 4.2).subplots() if ax is None else read_axes(ax, 1, "ax")[0]
