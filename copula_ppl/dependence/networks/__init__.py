"""Copulas that are built along a graph of the tasks: trees of pair copulas, and Bayesian networks."""

from copula_ppl.dependence.networks._network_model import CopulaNetwork
from copula_ppl.dependence.networks._tree_model import TreeCopula

__all__ = ["CopulaNetwork", "TreeCopula"]
