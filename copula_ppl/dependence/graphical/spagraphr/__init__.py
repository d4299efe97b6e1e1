"""Sparse graph regression: a precision matrix that changes with the input."""

from copula_ppl.dependence.graphical.spagraphr._estimator import SpaGraphR

__all__ = ["SpaGraphR"]
