"""The arithmetic inside a formula's terms. It is interpreted from a list of operators, and never run as Python."""

import ast
from dataclasses import dataclass, field

import jax
import numpy as np
from scipy.special import expit, logit

from copula_ppl._data.categories import get_level_code
from copula_ppl._data.tables import Table
from copula_ppl.marginals.linear.formula._parser import get_column_index
from copula_ppl.storage import register_state

_FUNCTIONS = {
    "I": np.positive,
    "abs": np.abs,
    "cos": np.cos,
    "exp": np.exp,
    "expit": expit,
    "log": np.log,
    "log10": np.log10,
    "log1p": np.log1p,
    "log2": np.log2,
    "logit": logit,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "sin": np.sin,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
}
_OPERATORS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mult": np.multiply,
    "Div": np.divide,
    "FloorDiv": np.floor_divide,
    "Mod": np.mod,
    "Pow": np.power,
    "UAdd": np.positive,
    "USub": np.negative,
    "Eq": np.equal,
    "NotEq": np.not_equal,
    "Lt": np.less,
    "LtE": np.less_equal,
    "Gt": np.greater,
    "GtE": np.greater_equal,
    "BitAnd": np.logical_and,
    "BitOr": np.logical_or,
}
_UFUNCS = _FUNCTIONS | _OPERATORS
_STEP_OPERATORS = ("FloorDiv", "Mod", "Eq", "NotEq", "Lt", "LtE", "Gt", "GtE", "BitAnd", "BitOr")
_STANDARDIZERS = ("center", "scale", "standardize")
_TERM_FUNCTIONS = ("C", "factor", "ns", "offset", "poly", "s")


@register_state("formula.expression")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Expression:
    """A function of the features. A pytree.

    Attributes
    ----------
    operator
        A column's index, or the name of a listed function or operator.
    operands
        Its arguments: expressions or scalar arrays.
    """

    operator: str | int = field(metadata={"static": True})
    operands: tuple[Expression | np.ndarray, ...] = ()

    def evaluate(self, features: np.ndarray) -> np.ndarray:
        """Return the (row,) values at (row, column) `features`, which are NaN outside a function's domain."""
        if isinstance(self.operator, int):
            return features[:, self.operator]
        if self.operator not in _UFUNCS or len(self.operands) != _UFUNCS[self.operator].nin:
            raise ValueError(f"A formula cannot use {self.operator!r} with {len(self.operands)} arguments.")
        values = [item.evaluate(features) if isinstance(item, Expression) else item for item in self.operands]
        with np.errstate(all="ignore"):
            return np.broadcast_to(_UFUNCS[self.operator](*values), len(features)).astype(float)

    def reads_column(self, index: int) -> bool:
        """Return whether it reads the column `index`."""
        operands = [item for item in self.operands if isinstance(item, Expression)]
        return self.operator == index or any(item.reads_column(index) for item in operands)

    def has_step(self, index: int) -> bool:
        """Return whether a discontinuous operator reads the column `index`."""
        if self.operator in _STEP_OPERATORS:
            return self.reads_column(index)
        return any(item.has_step(index) for item in self.operands if isinstance(item, Expression))


def get_function_name(node: ast.expr) -> str | None:
    """Return the name of the function that `node` calls, without a prefix `np.`, or None if it is not a call."""
    return ast.unparse(node.func).removeprefix("np.") if isinstance(node, ast.Call) else None


def get_levels(node: ast.expr, X: Table) -> tuple | None:
    """Return the levels of `node` if it is a categorical column of `X`, or None."""
    index = get_column_index(node)
    return None if index is None else X.columns.levels[index]


def compile_expression(node: ast.expr, X: Table) -> Expression:
    """Return the numeric expression of `node`. `center` and `scale` take their constants from the training `X`."""
    if get_levels(node, X) is not None:
        raise ValueError(f"the column {ast.unparse(node)} is categorical, so it has no arithmetic")
    if (index := get_column_index(node)) is not None:
        return Expression(index)
    name = get_function_name(node)
    match node:
        case ast.Constant(value=int() | float() as value):
            return Expression("I", (np.array(float(value)),))
        case ast.Name(id="pi") | ast.Attribute(value=ast.Name(id="np"), attr="pi"):
            return Expression("I", (np.array(np.pi),))
        case ast.Name() | ast.Attribute():
            raise ValueError(f"{ast.unparse(node)!r} is not one of the columns {list(X.columns.names)} of X")
        case ast.Compare(
            left=left, ops=[ast.Eq() | ast.NotEq() as operator], comparators=[ast.Constant(value=level)]
        ) if (levels := get_levels(left, X)) is not None:
            if (code := get_level_code(level, levels)) >= len(levels):
                raise ValueError(f"{level!r} is not a level of {ast.unparse(left)}")
            column = Expression(int(get_column_index(left) or 0))
            return Expression(type(operator).__name__, (column, np.array(float(code))))
        case (
            ast.Compare(left=left, ops=[operator], comparators=[right]) | ast.BinOp(left=left, op=operator, right=right)
        ) if type(operator).__name__ in _OPERATORS:
            return Expression(type(operator).__name__, (compile_expression(left, X), compile_expression(right, X)))
        case ast.UnaryOp(op=sign, operand=operand) if type(sign).__name__ in _OPERATORS:
            return Expression(type(sign).__name__, (compile_expression(operand, X),))
        case ast.Call(args=[operand], keywords=[]) if name in _STANDARDIZERS:
            expression = compile_expression(operand, X)
            values = evaluate_finite(expression, X.values)
            centered = Expression("Sub", (expression, np.array(values.mean())))
            return centered if name == "center" else Expression("Div", (centered, np.array(values.std(ddof=1) or 1.0)))
        case ast.Call(args=operands, keywords=[]) if name in _FUNCTIONS and len(operands) == _FUNCTIONS[name].nin:
            return Expression(name, tuple(compile_expression(operand, X) for operand in operands))
        case ast.Call() if name in _TERM_FUNCTIONS:
            raise ValueError(f"{name}() cannot be used here")
        case ast.Call() if name in _FUNCTIONS or name in _STANDARDIZERS:
            raise ValueError(f"{name}() has invalid arguments")
    allowed_names = ", ".join(sorted([*_FUNCTIONS, *_STANDARDIZERS, *_TERM_FUNCTIONS], key=str.lower))
    raise ValueError(
        f"a formula may use only columns, numbers, arithmetic, comparisons, and the functions {allowed_names}"
    )


def evaluate_finite(expression: Expression, features: np.ndarray) -> np.ndarray:
    """Return the (row,) values of `expression`, or raise a ValueError that names the first row without a finite one."""
    values = expression.evaluate(features)
    if not (finite_mask := np.isfinite(values)).all():
        raise ValueError(f"its value is {values[finite_mask.argmin()]} in row {finite_mask.argmin()} of X")
    return values
