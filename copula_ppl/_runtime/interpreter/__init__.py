"""An interpreter that runs a traced JAX function with NumPy, for work that takes less time than XLA's compilation."""

from copula_ppl._runtime.interpreter._program import MAX_INTERPRETED_OBSERVATIONS, BatchFunction, interpret_function

__all__ = ["MAX_INTERPRETED_OBSERVATIONS", "BatchFunction", "interpret_function"]
