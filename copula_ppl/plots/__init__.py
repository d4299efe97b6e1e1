"""Plots of a fitted model. Each function draws on the axes that it is given, or on a new figure, and returns them.

Matplotlib is imported at the first call. No function shows a figure or changes `rcParams`.
"""

from copula_ppl.plots._calibration import calibration, qq
from copula_ppl.plots._effects import effects
from copula_ppl.plots._forecasts import edges_over_time, fan
from copula_ppl.plots._graph import anchors, edges_along, graph
from copula_ppl.plots._links import domain_similarity, link_functions
from copula_ppl.plots._pairs import pairs

__all__ = [
    "anchors",
    "calibration",
    "domain_similarity",
    "edges_along",
    "edges_over_time",
    "effects",
    "fan",
    "graph",
    "link_functions",
    "pairs",
    "qq",
]
