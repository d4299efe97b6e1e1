"""Held-out evaluation: scikit-learn scorers and model comparison."""
