"""Copula distributions on the normal-score scale."""
