"""Gaussian and Student-t copulas with a sparse precision matrix."""
