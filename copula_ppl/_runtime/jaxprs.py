"""Inspection of jaxprs, for the code that stores, interprets or transforms them."""

from jax.extend.core import Jaxpr, JaxprEqn

_CALL_PRIMITIVES = frozenset({"closed_call", "custom_jvp_call", "custom_vjp_call", "eval_jaxpr", "jit", "remat2"})
"""The primitives that only evaluate the one jaxpr among their parameters."""


def get_called_jaxpr(equation: JaxprEqn) -> Jaxpr | None:
    """Return the jaxpr that can be inlined for `equation`, or None. Inlining drops any custom derivative."""
    if equation.primitive.name not in _CALL_PRIMITIVES:
        return None
    (jaxpr,) = (value for value in equation.params.values() if isinstance(value, Jaxpr))
    return jaxpr
