"""User tables as validated float64 matrices, with their schemas."""
