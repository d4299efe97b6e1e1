"""Stacked marginals: cross-fitted learners in NumPy, and the Bayesian model that combines their predictions."""
