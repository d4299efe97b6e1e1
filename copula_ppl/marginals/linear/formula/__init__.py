"""Formulas of `Linear`: their syntax, their design matrices, and their multilevel model."""
