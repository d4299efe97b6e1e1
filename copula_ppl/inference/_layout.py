"""A transformation that evaluates a JAX function with its (row, task) arrays stored as (task, row).

XLA's CPU backend stores every array in row-major order, and vectorizes along the last axis. With a few tasks, most of
each vector is empty. The transformation wraps each operation on such an array in transposes. XLA cancels adjacent
ones, which leaves the long axis last throughout.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from copula_ppl._runtime.executor import PyTree
from copula_ppl._runtime.jaxprs import get_called_jaxpr

type _Values = dict[Any, Any]
"""The value of each variable of a jaxpr."""

_MIN_ROW_COUNT = 64
_MAX_COLUMN_COUNT = 31
"""The shapes of the matrices that are transposed. With more columns, the vectors are full enough."""

_ELEMENTWISE_PRIMITIVES = {
    "abs", "add", "add_any", "and", "asinh", "atan", "atan2", "atanh", "bitcast_convert_type", "ceil", "clamp",
    "convert_element_type", "copy", "cos", "cosh", "digamma", "div", "eq", "erf", "erf_inv", "erfc", "exp", "exp2",
    "expm1", "floor", "ge", "gt", "integer_pow", "is_finite", "le", "lgamma", "log", "log1p", "logistic", "lt", "max",
    "min", "mul", "ndtri_exp", "ne", "neg", "not", "one_minus_square", "or", "pow", "rem", "round", "rsqrt",
    "select_n", "shift_left", "shift_right_arithmetic", "shift_right_logical", "sign", "sin", "sinh", "sqrt", "square",
    "stop_gradient", "sub", "tan", "tanh", "xor",
}  # fmt: skip
"""Any other operation receives its arguments in their original layout, which is correct but needs a copy."""


def transpose_narrow_arrays(function: Callable[[Array], PyTree], example: Array) -> Callable[[Array], PyTree]:
    """Return an equivalent of `function` for arguments like `example`. Custom derivatives are not preserved.

    All that does not depend on the argument is computed now, so call this outside the loop that calls the result.
    """
    closed_jaxpr, outputs = jax.make_jaxpr(function, return_shape=True)(example)
    jaxpr = jax.make_jaxpr(lambda argument: _inline_calls(closed_jaxpr, [argument]))(example)
    constants = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
    equations = []
    for equation in jaxpr.eqns:
        is_constant = all(isinstance(variable, Literal) or variable in constants for variable in equation.invars)
        if is_constant and not equation.effects:
            constants.update(zip(equation.outvars, _bind_equation(equation, constants), strict=True))
        # A broadcast is free inside the loop, where XLA fuses it.
        if not is_constant or equation.effects or equation.primitive.name == "broadcast_in_dim":
            equations.append(equation)
    transposed_variables = dict.fromkeys(
        variable for variable in constants if _is_narrow(jnp.shape(constants[variable]))
    )
    for variable in transposed_variables:
        constants[variable] = lax.optimization_barrier(jnp.transpose(constants[variable]))

    def evaluate_function(argument: Array) -> PyTree:
        values = {
            variable: value.T if variable in transposed_variables else value for variable, value in constants.items()
        }
        values[jaxpr.invars[0]] = argument
        for equation in equations:
            values.update(zip(equation.outvars, _bind_transposed(equation, values), strict=True))
        return jax.tree.unflatten(jax.tree.structure(outputs), _get_values(jaxpr.outvars, values))

    return evaluate_function


def _is_narrow(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and shape[0] >= _MIN_ROW_COUNT and shape[1] <= _MAX_COLUMN_COUNT


def _get_values(variables: Sequence[Any], values: _Values) -> list[Any]:
    return [variable.val if isinstance(variable, Literal) else values[variable] for variable in variables]


def _inline_calls(jaxpr: Jaxpr, arguments: Sequence[Any]) -> list[Any]:
    """Evaluate `jaxpr`, and the equations of the functions that it calls in place of those calls."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *arguments], strict=True))
    for equation in jaxpr.eqns:
        if (called_jaxpr := get_called_jaxpr(equation)) is None:
            outputs = _bind_equation(equation, values)
        else:
            outputs = _inline_calls(called_jaxpr, _get_values(equation.invars, values))
        values.update(zip(equation.outvars, outputs, strict=True))
    return _get_values(jaxpr.outvars, values)


def _bind_equation(equation: JaxprEqn, values: _Values) -> Sequence[Any]:
    primitive = equation.primitive
    outputs = primitive.bind(*_get_values(equation.invars, values), **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


def _bind_transposed(equation: JaxprEqn, values: _Values) -> Sequence[Any]:
    """Evaluate `equation`. A narrow output is computed as the transpose of its transpose, where that is possible."""
    primitive = equation.primitive
    inputs = _get_values(equation.invars, values)
    if len(equation.outvars) == 1 and _is_narrow(getattr(equation.outvars[0].aval, "shape", ())):
        if primitive.name in _ELEMENTWISE_PRIMITIVES:
            return [primitive.bind(*(value.T if jnp.ndim(value) else value for value in inputs), **equation.params).T]
        if primitive.name == "dot_general" and [jnp.ndim(value) for value in inputs] == [2, 2]:
            contracted_axes, batch_axes = equation.params["dimension_numbers"]
            if not batch_axes[0]:
                parameters = equation.params | {"dimension_numbers": (contracted_axes[::-1], batch_axes)}
                return [primitive.bind(*inputs[::-1], **parameters).T]
    return _bind_equation(equation, values)
