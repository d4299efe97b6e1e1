"""`jit`: the package's replacement for `jax.jit`, whose programs are bounded in memory and shared between processes."""

from copula_ppl._runtime.programs._code_state import record_code_state, watch_registry
from copula_ppl._runtime.programs._jit import JittedFunction, jit

__all__ = ["JittedFunction", "jit", "record_code_state", "watch_registry"]
