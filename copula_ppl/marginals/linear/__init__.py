"""Generalised linear marginals."""
