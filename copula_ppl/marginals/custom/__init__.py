"""Marginals that the user writes as a NumPyro function."""
