"""The design matrices of all tasks' formulas. Tasks share the columns that their formulas have in common."""

import ast
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

from copula_ppl._data.duplicates import hash_rows
from copula_ppl._data.tables import Table, TableSchema, find_varying_columns
from copula_ppl.marginals._model import FeatureUsage
from copula_ppl.marginals.linear.formula._expressions import Expression, compile_expression, get_function_name
from copula_ppl.marginals.linear.formula._parser import (
    FormulaSyntax,
    TermSyntax,
    find_column_indices,
    parse_formula,
    restore_names,
)
from copula_ppl.marginals.linear.formula._variables import (
    Coding,
    Factor,
    Variable,
    bind_arguments,
    compile_labels,
    create_factor,
    create_smooth,
    format_levels,
    multiply_variables,
    name_term_in_errors,
    parse_source,
)
from copula_ppl.storage import register_state

type FormulaLike = str | Mapping[Hashable, str]
type _CodedTerm = tuple[Coding, ...]

INTERCEPT_NAME = "Intercept"

_UNSEEN_CODE_OFFSET = 2**32
"""Exceeds every level count. With a 48-bit hash added, the code is still exact in float64."""


@register_state("formula.columns")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Columns:
    """A design matrix. A pytree.

    Attributes
    ----------
    names, indices
        Each column's name, and its index among the columns of all `terms`, which may repeat one.
    center, scale
        The (column,) constants that standardise it.
    """

    names: tuple[Hashable, ...] = field(metadata={"static": True})
    indices: tuple[int, ...] = field(metadata={"static": True})
    terms: tuple[tuple[Variable, ...], ...]
    center: np.ndarray
    scale: np.ndarray

    @classmethod
    def from_terms(cls, terms: Sequence[_CodedTerm], features: np.ndarray, is_centered: bool) -> Columns:
        """Return the distinct columns of `terms`, with unit variance at the training `features`."""
        distinct_terms = list({tuple(_get_column_names(term)): term for term in terms}.values())
        all_names = [name for term in distinct_terms for name in _get_column_names(term)]
        names = tuple(dict.fromkeys(all_names))
        variables = tuple(tuple(coding.variable for coding in term) for term in distinct_terms)
        columns = cls(names, tuple(map(all_names.index, names)), variables, np.zeros(len(names)), np.ones(len(names)))
        values = columns.evaluate(features)[0]
        scale = np.where(find_varying_columns(values), values.std(0), np.abs(values[0]) + (values[0] == 0))
        return replace(columns, center=values.mean(0) * is_centered, scale=scale)

    def evaluate(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the standardised (row, column) values, and their variances, which are positive at unseen levels."""
        parts = [np.zeros((2, len(features), 0)), *(multiply_variables(term, features) for term in self.terms)]
        mean, mean_square = np.concatenate(parts, -1)[..., np.array(self.indices, int)]
        variance = np.where(mean_square > (1 + 1e-9) * mean**2, mean_square - mean**2, 0)
        return (mean - self.center) / self.scale, variance / self.scale**2

    @property
    def has_levels(self) -> bool:
        return any(variable.kind == "levels" for term in self.terms for variable in term)

    def create_mask(self, terms: Sequence[_CodedTerm]) -> np.ndarray:
        """Return the (column,) mask of the columns of `terms`."""
        names = {name for term in terms for name in _get_column_names(term)}
        return np.array([name in names for name in self.names], bool)


@register_state("formula.grouping")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Grouping:
    """The columns whose coefficients vary by level, and the (level, variable) `keys` of the levels. A pytree."""

    label: str = field(metadata={"static": True})
    variables: tuple[Variable, ...]
    keys: np.ndarray
    columns: Columns

    def compute_codes(self, features: np.ndarray) -> np.ndarray:
        """Return each row's level index, or for an unseen level a larger code that depends on its values alone."""
        hashes = hash_rows(np.hstack([variable.evaluate(features)[0] for variable in self.variables]) + 0.0)
        indices = pd.Index(hash_rows(self.keys + 0.0)).get_indexer(hashes)
        return np.where(indices >= 0, indices, _UNSEEN_CODE_OFFSET + (hashes >> np.uint64(16)).astype(float))

    def format_labels(self, schema: TableSchema) -> list[Hashable]:
        """Return the label of each level."""
        pairs = zip(self.variables, self.keys.T, strict=True)
        labels = [format_levels(variable.expression, keys, schema) for variable, keys in pairs]
        return labels[0] if len(labels) == 1 else [":".join(map(str, level)) for level in zip(*labels, strict=True)]


@register_state("formula.design")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FormulaDesign:
    """The map from the features to the derived inputs of a formula's model. A pytree.

    Attributes
    ----------
    population
        The population-level columns, without the intercept.
    smooths
        The factors of each penalised smooth, by its name.
    offsets, offset_mask
        The offset terms, and the (offset, task) mask of the tasks that have each.
    """

    population: Columns
    smooths: dict[str, tuple[Variable, ...]]
    groupings: tuple[Grouping, ...]
    offsets: tuple[Variable, ...]
    offset_mask: np.ndarray

    def derive_inputs(self, features: np.ndarray) -> dict[str, np.ndarray]:
        """Return the design matrices and the level codes at (row, column) `features`."""
        basis, variance = self.population.evaluate(features)
        derived = {"basis": np.c_[np.ones(len(features)), basis]}
        if self.population.has_levels:
            derived["basis_variance"] = variance
        for name, variables in self.smooths.items():
            derived[f"smooth {name}"] = multiply_variables(variables, features)[0]
        for grouping in self.groupings:
            derived[f"codes {grouping.label}"] = grouping.compute_codes(features)
            derived[f"columns {grouping.label}"] = grouping.columns.evaluate(features)[0]
        if self.offsets:
            derived["offset"] = np.hstack([offset.evaluate(features)[0] for offset in self.offsets]) @ self.offset_mask
        return derived

    def check_features(self, features: np.ndarray) -> None:
        """Raise a ValueError that names any term without a finite value at (row, column) `features`."""
        for variable in self._collect_variables():
            variable.check_values(features)

    def get_feature_usage(self, index: int) -> FeatureUsage:
        """Return how the formulas use the column `index` of the features."""
        variables = [variable for variable in self._collect_variables() if variable.expression.reads_column(index)]
        labels = [variable for variable in variables if variable.kind == "levels"]
        labels += [variable for grouping in self.groupings for variable in grouping.variables]
        if any(item.expression.reads_column(index) and not item.expression.has_step(index) for item in labels):
            return "label"
        if any(variable.expression.has_step(index) for variable in variables):
            return "step"
        return "smooth" if variables else "unused"

    def _collect_variables(self) -> list[Variable]:
        nodes = jax.tree.leaves(self, is_leaf=lambda node: isinstance(node, Variable))
        return [node for node in nodes if isinstance(node, Variable)]


class GroupStructure(NamedTuple):
    """The (column, task) `mask` of a grouping's effects, and the partition of its columns into correlated sets."""

    mask: np.ndarray
    components: tuple[tuple[int, ...], ...]


class FormulaStructure(NamedTuple):
    """Which parts of a `FormulaDesign` each task has.

    Attributes
    ----------
    coefficient_mask
        The (1 + feature, task) mask of the intercept and the population-level columns.
    smooth_masks, groups
        The (task,) mask of each smooth by name, and the structure of each grouping.
    variable_mask
        The (column, task) mask of the columns of `X` that the formulas read, less offsets and numeric groupings.
    """

    coefficient_mask: np.ndarray
    smooth_masks: dict[str, np.ndarray]
    groups: tuple[GroupStructure, ...]
    variable_mask: np.ndarray


class _TaskTerms(NamedTuple):
    """One formula's coded terms. `groups` holds, for each grouping, its sets of correlated terms."""

    population: list[_CodedTerm]
    smooths: dict[str, tuple[Variable, ...]]
    offsets: dict[str, Variable]
    groups: dict[TermSyntax, list[list[_CodedTerm]]]
    column_indices: set[int]


def create_design(
    formula: FormulaLike, X: Table, tasks: TableSchema, reserved_indices: Collection[int | None] = ()
) -> tuple[FormulaDesign, FormulaStructure]:
    """Return the design of the `formula` argument at the training features. A dot omits `reserved_indices`."""
    formulas = _get_task_formulas(formula, tasks)
    get_factor = functools.cache(lambda source: create_factor(source, X))
    terms_by_formula = {
        text: _code_formula(parse_formula(text, X.columns, reserved_indices), X, get_factor)
        for text in dict.fromkeys(formulas)
    }
    task_terms = [terms_by_formula[text] for text in formulas]
    distinct_terms = list(terms_by_formula.values())
    population = Columns.from_terms(
        [term for terms in distinct_terms for term in terms.population if term], X.values, is_centered=True
    )
    smooths = {name: smooth for terms in distinct_terms for name, smooth in terms.smooths.items()}
    offsets = {name: offset for terms in distinct_terms for name, offset in terms.offsets.items()}
    sources = {frozenset(source): source for terms in reversed(distinct_terms) for source in terms.groups}
    groups = [
        _create_grouping(
            source,
            [
                [part for key, parts in terms.groups.items() if {*key} == {*source} for part in parts]
                for terms in task_terms
            ],
            X,
        )
        for source in sources.values()
    ]
    groups.sort(key=lambda group: (len(group[0].keys), group[0].label))
    design = FormulaDesign(
        population,
        smooths,
        tuple(grouping for grouping, _ in groups),
        tuple(offsets.values()),
        np.array([[name in terms.offsets for terms in task_terms] for name in offsets], float).reshape(-1, len(tasks)),
    )
    design.check_features(X.values)
    return design, FormulaStructure(
        np.array([[() in terms.population, *population.create_mask(terms.population)] for terms in task_terms]).T,
        {name: np.array([name in terms.smooths for terms in task_terms]) for name in smooths},
        tuple(structure for _, structure in groups),
        np.array([np.isin(np.arange(len(X.columns)), list(terms.column_indices)) for terms in task_terms]).T,
    )


def _get_task_formulas(formula: FormulaLike, tasks: TableSchema) -> list[str]:
    if isinstance(formula, str):
        return [formula] * len(tasks)
    if not isinstance(formula, Mapping) or not all(isinstance(text, str) for text in formula.values()):
        raise ValueError(f"formula must be a string, or a dict of strings by task name, got {formula!r}.")
    formula_by_index = {tasks.index(name, "formula"): text for name, text in formula.items()}
    if absent_names := [name for index, name in enumerate(tasks.names) if index not in formula_by_index]:
        raise ValueError(f"formula has no entry for the outputs {absent_names}. Use '1' for an intercept alone.")
    return [formula_by_index[index] for index in range(len(tasks))]


def _code_formula(syntax: FormulaSyntax, X: Table, get_factor: Callable[[str], Factor]) -> _TaskTerms:
    result = _TaskTerms([], {}, {}, {}, set())
    linear_terms: list[TermSyntax] = []
    for term in syntax.terms:
        name = restore_names(":".join(term), X.columns)
        with name_term_in_errors(name, X.columns):
            node = parse_source(term[0]) if len(term) == 1 else ast.Constant(None)
            if get_function_name(node) == "offset":
                result.offsets[name] = Variable(name, "number", compile_expression(bind_arguments(node, "x")["x"], X))
                continue
            result.column_indices.update(find_column_indices(term))
            if get_function_name(node) != "s":
                linear_terms.append(term)
                continue
            arguments = bind_arguments(node, "x", "k", "by")
            smooth = create_smooth(name, X, arguments["x"], arguments.get("k"))
        # A smooth's straight line is not penalised, and is an ordinary term.
        linear_terms.append(tuple(ast.unparse(arguments[key]) for key in ("x", "by") if key in arguments))
        if "by" not in arguments:
            result.smooths[name] = (smooth,)
            continue
        argument_text = linear_terms[-1][0] + (f", k={ast.unparse(arguments['k'])}" if "k" in arguments else "")
        for variable, (column_name,) in _split_columns(get_factor(linear_terms[-1][1]).full):
            result.smooths[f"s({restore_names(argument_text, X.columns)}):{column_name}"] = smooth, variable
    result.population.extend(_code_terms(sorted(linear_terms, key=len), get_factor))
    for group in syntax.groups:
        coded_terms = _code_terms(group.terms, get_factor)
        parts = [coded_terms]
        if not group.is_correlated:
            parts = [[column] for term in coded_terms for column in itertools.product(*map(_split_columns, term))]
        result.groups.setdefault(group.grouping, []).extend(parts)
        result.column_indices.update(index for term in group.terms for index in find_column_indices(term))
        result.column_indices.update(index for index in find_column_indices(group.grouping) if X.columns.levels[index])
    return result


def _code_terms(terms: Sequence[TermSyntax], get_factor: Callable[[str], Factor]) -> list[_CodedTerm]:
    """Return the codings of `terms`, with contrasts wherever earlier terms span a factor's margin, as in patsy."""
    spanned = set()
    coded_terms = []
    for term in terms:
        categorical = [source for source in term if get_factor(source).contrasts is not None]
        numeric = frozenset(term) - {*categorical}
        # Each part maps its categorical factors to whether they have full rank.
        parts: list[dict[str, bool]] = []
        for size in range(len(categorical) + 1):
            for subset in itertools.combinations(categorical, size):
                if numeric | {*subset} not in spanned:
                    spanned.add(numeric | {*subset})
                    parts.append(dict.fromkeys(subset, False))
        for source in categorical:
            for part in [part for part in parts if source in part]:
                if (margin := {key: value for key, value in part.items() if key != source}) in parts:
                    parts.remove(margin)
                    part[source] = True
        for part in parts:
            factors = [(get_factor(source), part.get(source, True)) for source in term if source in numeric | {*part}]
            coded_terms.append(tuple((not is_full and factor.contrasts) or factor.full for factor, is_full in factors))
    return [term for term in coded_terms if _get_column_names(term)]


def _split_columns(coding: Coding) -> Iterator[Coding]:
    """Yield the coding of each single column."""
    matrix = coding.variable.matrix
    for index, name in enumerate(coding.names):
        yield Coding(replace(coding.variable, matrix=None if matrix is None else matrix[:, [index]]), [name])


def _get_column_names(term: _CodedTerm) -> list[Hashable]:
    """Return the names of the columns of `multiply_variables`, in which the first factor varies fastest."""
    if len(term) < 2:
        return term[0].names if term else [INTERCEPT_NAME]
    combinations = itertools.product(*(coding.names for coding in reversed(term)))
    return [":".join(map(str, reversed(names))) for names in combinations]


def _create_grouping(
    source: TermSyntax, task_parts: Sequence[list[list[_CodedTerm]]], X: Table
) -> tuple[Grouping, GroupStructure]:
    """Return the grouping by the factors `source`, from each task's sets of correlated terms."""
    label = restore_names(":".join(source), X.columns)
    with name_term_in_errors(label, X.columns):
        expressions: list[Expression] = [compile_labels(parse_source(factor), X) for factor in source]
        keys = np.unique(np.column_stack([expression.evaluate(X.values) for expression in expressions]) + 0.0, axis=0)
        if len(keys) < 2:
            raise ValueError("a grouping needs at least 2 levels")
    if len(source) == 1 and isinstance(index := expressions[0].operator, int) and X.columns.levels[index]:
        keys = np.arange(len(X.columns.levels[index]), dtype=float)[:, None]
    columns = Columns.from_terms([term for parts in task_parts for part in parts for term in part], X.values, False)
    task_masks = [
        np.array([columns.create_mask(part) for part in parts]).reshape(-1, len(columns.names)) for parts in task_parts
    ]
    component_labels = np.arange(len(columns.names))
    for mask in np.vstack(task_masks).astype(bool):
        component_labels[np.isin(component_labels, component_labels[mask])] = component_labels[mask].min()
    for masks in task_masks:
        if (masks.sum(0) > 1).any() or len({component_labels[mask.argmax()] for mask in masks}) < len(masks):
            raise ValueError(
                f"The group terms of {label!r} in the formula repeat an effect, or correlate effects in one output "
                "that they separate in another. Write (0 + x | group) for a slope without a second intercept."
            )
    components = tuple(
        tuple(np.flatnonzero(component_labels == first).tolist()) for first in np.unique(component_labels)
    )
    variables = tuple(Variable(label, "number", expression) for expression in expressions)
    structure = GroupStructure(np.array([masks.any(0) for masks in task_masks]).T, components)
    return Grouping(label, variables, keys, columns), structure
