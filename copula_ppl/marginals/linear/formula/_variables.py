"""The factors of a formula's terms, each as a map from the features to some columns: numbers, contrasts or splines."""

import ast
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy.interpolate import CubicSpline

from copula_ppl._data.categories import encode_labels
from copula_ppl._data.features import MISSING_LEVEL, FeatureSchema
from copula_ppl._data.tables import Table, TableSchema
from copula_ppl.marginals.linear.formula._expressions import (
    Expression,
    compile_expression,
    evaluate_finite,
    get_function_name,
    get_levels,
)
from copula_ppl.marginals.linear.formula._parser import get_column_index, restore_names
from copula_ppl.storage import register_state

DEFAULT_KNOT_COUNT = 10
"""The default `k` of `s()`, as in mgcv and brms."""

MAX_CONTRAST_LEVELS = 1000
"""A population-level factor has a dense column for each level. More levels need a group term."""

_MAX_POLYNOMIAL_DEGREE = 12
_MAX_KNOT_COUNT = 200
_TREATMENT_NAMES = ("Treatment", "contr.treatment")
_SUM_NAMES = ("Sum", "contr.sum")


@register_state("formula.variable")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Variable:
    """Columns that are computed from one expression. A pytree.

    Attributes
    ----------
    name
        The factor as the user wrote it.
    kind
        "number", or the basis that `matrix` multiplies: "levels", "polynomial" or "spline".
    nodes
        The values of the levels, the center and the scale of a polynomial, or the knots of a spline.
    matrix
        The (basis function, column) coefficients.
    """

    name: str = field(metadata={"static": True})
    kind: str = field(metadata={"static": True})
    expression: Expression
    nodes: np.ndarray | None = None
    matrix: np.ndarray | None = None

    def evaluate(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (row, column) means and mean squares. They differ at an unseen level, which is a random one."""
        values = np.nan_to_num(self.expression.evaluate(features), posinf=0, neginf=0)
        if self.nodes is None or self.matrix is None:
            return values[:, None], values[:, None] ** 2
        if self.kind == "levels":
            level_count = len(self.nodes)
            mean = self.matrix.mean(0)
            # The variance of a new observation, given a sample of `level_count`.
            variance = self.matrix.var(0) * (level_count + 1) / max(level_count - 1, 1)
            indices = pd.Index(self.nodes).get_indexer(values)
            return np.vstack([self.matrix, mean])[indices], np.vstack([self.matrix**2, mean**2 + variance])[indices]
        if self.kind == "polynomial":
            columns = np.vander((values - self.nodes[0]) / self.nodes[1], len(self.matrix), True) @ self.matrix
        else:
            columns = self.evaluate_spline(values)
        return columns, columns**2

    def evaluate_spline(self, values: np.ndarray) -> np.ndarray:
        """Return the (row, column) basis of a spline at (row,) `values` of its expression."""
        assert self.nodes is not None
        assert self.matrix is not None
        return _evaluate_natural_spline(self.nodes, self.matrix, values)

    def check_values(self, features: np.ndarray) -> None:
        """Raise a ValueError that names the factor if it is not finite at (row, column) `features`."""
        with name_term_in_errors(self.name):
            evaluate_finite(self.expression, features)


class Coding(NamedTuple):
    """A variable, and the name of each of its columns."""

    variable: Variable
    names: list[Hashable]


class Factor(NamedTuple):
    """A factor's columns. A categorical one has `contrasts` too, for terms whose margin is already in the model."""

    full: Coding
    contrasts: Coding | None = None


@contextmanager
def name_term_in_errors(name: str, schema: TableSchema | None = None) -> Iterator[None]:
    """Enter a scope whose errors are raised as a ValueError that names the term, and the columns of `schema`."""
    try:
        yield
    except (ValueError, SyntaxError, OverflowError, RecursionError) as error:
        message = f"The term {name!r} of the formula is not valid: {error}."
        raise ValueError(message if schema is None else restore_names(message, schema)) from None


def parse_source(source: str) -> ast.expr:
    """Return the syntax tree of a factor."""
    return ast.parse(source, mode="eval").body


def create_factor(source: str, X: Table) -> Factor:
    """Return the factor that `source` describes, with its levels and constants from the training features `X`."""
    name = restore_names(source, X.columns)
    with name_term_in_errors(source, X.columns):
        node = parse_source(source)
        function_name = get_function_name(node)
        if function_name in ("C", "factor"):
            return _create_categorical(name, X, **bind_arguments(node, "x", "contrasts", "reference"))
        if get_levels(node, X) is not None:
            return _create_categorical(name, X, node)
        if function_name == "poly":
            return Factor(_create_polynomial(name, X, **bind_arguments(node, "x", "degree", "raw")))
        if function_name == "ns":
            arguments = bind_arguments(node, "x", "df")
            expression = compile_expression(arguments["x"], X)
            knots = _choose_knots(expression, X, _read_count(arguments.get("df"), "df", 3, 1, _MAX_KNOT_COUNT) + 1)
            variable = Variable(name, "spline", expression, knots, np.eye(len(knots))[:, 1:])
            return Factor(Coding(variable, [f"{name}[{index}]" for index in range(1, len(knots))]))
        if isinstance(node, ast.Constant):
            raise ValueError("a constant is not a factor; write I(2 * x) for a multiple")
        expression = compile_expression(node, X)
        evaluate_finite(expression, X.values)
    index = get_column_index(node)
    return Factor(Coding(Variable(name, "number", expression), [name if index is None else X.columns.names[index]]))


def create_smooth(name: str, X: Table, x: ast.expr, k: ast.expr | None) -> Variable:
    """Return the penalised part of a natural cubic spline of `x` with `k` knots.

    Independent weights on its columns have the prior of a cubic smoothing spline. On the training rows, the columns
    are orthogonal to each other and to every line, and their variances sum to one.
    """
    expression = compile_expression(x, X)
    knots = _choose_knots(expression, X, _read_count(k, "k", DEFAULT_KNOT_COUNT, 3, _MAX_KNOT_COUNT))
    if len(knots) < 3:
        raise ValueError("a smooth needs at least 3 distinct values")
    unit_knots = (knots - knots[0]) / np.ptp(knots)
    widths = np.diff(unit_knots)
    # Each column has a piecewise linear second derivative with the Gram matrix `gram` (Green & Silverman, 1994).
    gram = np.diag((widths[:-1] + widths[1:]) / 3) + np.diag(widths[1:-1] / 6, 1) + np.diag(widths[1:-1] / 6, -1)
    second_differences = np.diff(np.diff(np.eye(len(knots)), axis=0) / widths[:, None], axis=0)
    matrix = np.linalg.pinv(second_differences) @ np.linalg.cholesky(gram)
    basis = _evaluate_natural_spline(knots, np.eye(len(knots)), expression.evaluate(X.values))
    lines = np.c_[np.ones(len(knots)), unit_knots]
    matrix -= lines @ np.linalg.lstsq(basis @ lines, basis @ matrix)[0]
    _, singular_values, rotation = np.linalg.svd(basis @ matrix / np.sqrt(len(X)), full_matrices=False)
    return Variable(name, "spline", expression, knots, matrix @ rotation.T / np.linalg.norm(singular_values))


def bind_arguments(call: ast.expr, *parameter_names: str) -> dict[str, ast.expr]:
    """Return the arguments of `call` by parameter name. The first parameter is required."""
    assert isinstance(call, ast.Call)
    arguments = dict(zip(parameter_names, call.args, strict=False))
    arguments |= {str(keyword.arg): keyword.value for keyword in call.keywords}
    is_valid = len(arguments) == len(call.args) + len(call.keywords) and set(arguments) <= set(parameter_names)
    if not is_valid or parameter_names[0] not in arguments:
        raise ValueError(f"the arguments of {get_function_name(call)}() are {', '.join(parameter_names)}")
    return arguments


def compile_labels(node: ast.expr, X: Table) -> Expression:
    """Return the expression whose distinct values are the levels of `node`, which may be categorical or numeric."""
    if get_function_name(node) in ("C", "factor"):
        node = bind_arguments(node, "x")["x"]
    expression = compile_expression(node, X) if (index := get_column_index(node)) is None else Expression(index)
    evaluate_finite(expression, X.values)
    return expression


def format_levels(expression: Expression, values: np.ndarray, schema: TableSchema) -> list[Hashable]:
    """Return the label of each of the `values` of `expression`."""
    if isinstance(expression.operator, int) and (levels := schema.levels[expression.operator]) is not None:
        return [levels[int(code)] for code in values]
    return [int(value) if value.is_integer() else value for value in values.tolist()]


def _create_categorical(
    name: str, X: Table, x: ast.expr, contrasts: ast.expr | None = None, reference: ast.expr | None = None
) -> Factor:
    expression = compile_labels(x, X)
    values = expression.evaluate(X.values)
    nodes = np.unique(values[~_find_imputed_rows(expression, X)])
    if len(nodes) > MAX_CONTRAST_LEVELS:
        raise ValueError(f"it has {len(nodes)} levels; use a group term, (1 | {ast.unparse(x)})")
    labels = format_levels(expression, nodes, X.columns)
    contrast_name = _TREATMENT_NAMES[0] if contrasts is None else get_function_name(contrasts) or ast.unparse(contrasts)
    if isinstance(contrasts, ast.Constant):
        contrast_name, reference = _TREATMENT_NAMES[0], contrasts
    elif isinstance(contrasts, ast.Call) and (contrasts.args or contrasts.keywords):
        reference = [*contrasts.args, *(keyword.value for keyword in contrasts.keywords)][0]
    if contrast_name not in _TREATMENT_NAMES + _SUM_NAMES:
        raise ValueError("its contrasts must be Treatment, Treatment(level) or Sum")
    is_sum = contrast_name in _SUM_NAMES
    omitted_index = len(nodes) - 1 if is_sum else int(labels[0] == MISSING_LEVEL and len(labels) > 1)
    if reference is not None:
        level = _read_constant(reference)
        if (omitted_index := encode_labels([level], tuple(labels))[0]) >= len(labels):
            raise ValueError(f"the reference {level!r} is not one of the levels {labels}")
    matrix = np.delete(np.eye(len(nodes)), omitted_index, 1)
    matrix[omitted_index] = -1.0 if is_sum else 0.0
    prefix = "S." if is_sum else "T."
    return Factor(
        Coding(
            Variable(name, "levels", expression, nodes, np.eye(len(nodes))), [f"{name}[{level}]" for level in labels]
        ),
        Coding(
            Variable(name, "levels", expression, nodes, matrix),
            [f"{name}[{prefix}{level}]" for index, level in enumerate(labels) if index != omitted_index],
        ),
    )


def _find_imputed_rows(expression: Expression, X: Table) -> np.ndarray:
    """Return the mask of the rows in which a numeric column of labels was missing. Their values are no levels.

    Imputing an imputed value again reproduces it.
    """
    index = expression.operator
    if not isinstance(index, int) or not isinstance(X.columns, FeatureSchema) or not (X.values[:, index] % 1).any():
        return np.zeros(len(X), bool)
    masked = X.values[:, : len(X.columns.raw_schema)].copy()
    masked[:, index] = np.nan
    imputed = X.columns.factor_model.impute_values(masked)[:, index]
    values = X.values[:, index]
    mask = np.isclose(imputed, values, rtol=1e-9, atol=0)
    # A true level such as 0.5 can equal the mean too, but an imputed value rarely has so few digits.
    return mask & (np.round(values, 3) != values)


def _create_polynomial(
    name: str, X: Table, x: ast.expr, degree: ast.expr | None = None, raw: ast.expr | None = None
) -> Coding:
    """Return R's orthonormal polynomials, or the powers of `x` if `raw`."""
    expression = compile_expression(x, X)
    values = evaluate_finite(expression, X.values)
    width = _read_count(degree, "degree", 1, 1, _MAX_POLYNOMIAL_DEGREE) + 1
    if len(np.unique(values)) < width:
        raise ValueError("the degree must be less than the number of distinct values")
    if raw is not None and _read_constant(raw):
        nodes, matrix = np.array([0.0, 1.0]), np.eye(width)
    else:
        nodes = np.array([values.mean(), values.std()])
        triangle = np.linalg.qr(np.vander((values - nodes[0]) / nodes[1], width, True), "r")
        matrix = np.linalg.inv(triangle) * np.sign(np.diag(triangle))
    variable = Variable(name, "polynomial", expression, nodes, matrix[:, 1:])
    return Coding(variable, [f"{name}[{power}]" for power in range(1, width)])


def _choose_knots(expression: Expression, X: Table, knot_count: int) -> np.ndarray:
    distinct_values = np.unique(evaluate_finite(expression, X.values))
    if len(distinct_values) < 2:
        raise ValueError("its argument is constant")
    return np.quantile(distinct_values, np.linspace(0, 1, min(knot_count, len(distinct_values))))


def _evaluate_natural_spline(knots: np.ndarray, knot_values: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return the (row, column) splines through the (knot, column) `knot_values`, which are linear beyond the knots."""
    spline = CubicSpline(knots, knot_values, bc_type="natural")
    clipped = np.clip(x, knots[0], knots[-1])
    return spline(clipped) + spline(clipped, 1) * (x - clipped)[:, None]


def _read_constant(node: ast.expr) -> Hashable:
    match node:
        case ast.Constant(value=value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.Name(id="TRUE" | "FALSE" as name):
            return name == "TRUE"
    raise ValueError(f"{ast.unparse(node)} must be a number or a quoted string")


def _read_count(node: ast.expr | None, name: str, default: int, minimum: int, maximum: int) -> int:
    value = default if node is None else _read_constant(node)
    if not isinstance(value, int) or not minimum <= value <= maximum:
        raise ValueError(f"{name} must be an integer from {minimum} to {maximum}, got {value!r}")
    return value


def multiply_variables(variables: Sequence[Variable], features: np.ndarray) -> np.ndarray:
    """Return the (2, row, column) means and mean squares of the products of one column of each variable."""
    product = np.ones((2, len(features), 1))
    for variable in variables:
        moments = np.array(variable.evaluate(features))
        product = (moments[..., None] * product[..., None, :]).reshape(2, len(features), -1)
    return product
