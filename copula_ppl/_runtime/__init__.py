"""Execution of JAX code (chunks, threads, float64, meshes), NumPyro site helpers and argument validation."""
