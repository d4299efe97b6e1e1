"""The syntax of a formula: formulaic's term algebra, with lme4's group terms. Nothing here evaluates a term."""

import ast
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator
from typing import NamedTuple

from copula_ppl._data.tables import TableSchema

MAX_INTERACTION_POWER = 4
"""The largest `n` in `(a + b)**n`, whose expansion takes time exponential in it."""

_STRING = r"""'[^']*'|"[^"]*\""""
_LEXEME_PATTERN = re.compile(rf"(?P<string>{_STRING})|`(?P<quoted>[^`]*)`|(?<![\w.])(?P<name>[^\W\d][\w.]*)|\^|\s")
_DELIMITER_PATTERN = re.compile(rf"{_STRING}|[()]|\|\|?")
_COLUMN_PATTERN = re.compile(r"__column_(\d+)__")
_GROUP_PATTERN = re.compile(r"__group_(\d+)__")
_ANSI_PATTERN = re.compile(r"\x1b\[[\d;]*m")

type TermSyntax = tuple[str, ...]
"""The source of each factor of an interaction, with placeholders for the columns. The intercept has no factors."""


class GroupSyntax(NamedTuple):
    """The group term `(terms | grouping)`. Unless `is_correlated`, it was written with `||`."""

    terms: tuple[TermSyntax, ...]
    grouping: TermSyntax
    is_correlated: bool


class FormulaSyntax(NamedTuple):
    """A formula's population-level terms in the order of their degree, and its group terms."""

    terms: tuple[TermSyntax, ...]
    groups: tuple[GroupSyntax, ...]


def parse_formula(formula: str, schema: TableSchema, reserved_indices: Collection[int | None] = ()) -> FormulaSyntax:
    """Parse a right-hand side. A dot stands for the columns of `schema`, less groupings and `reserved_indices`."""
    source = _replace_columns(formula, schema).strip().removeprefix("~")
    if "~" in re.sub(_STRING, "", source):
        raise ValueError(f"formula must be a right-hand side, without an output and '~', got {formula!r}.")
    source, group_parts = _extract_groups(source)

    def parse_terms(text: str, include_intercept: bool, dot_names: Collection[str] = ()) -> tuple[TermSyntax, ...]:
        try:
            return _parse_terms(text, include_intercept, dot_names)
        except Exception as error:  # formulaic also raises built-in exceptions of several types for invalid input.
            reason = restore_names(_ANSI_PATTERN.sub("", str(error)).partition("\n")[0], schema)
            raise ValueError(f"The formula {formula!r} is not valid: {reason}") from None

    groups_by_index = [
        [GroupSyntax(parse_terms(left, True), grouping, bar == "|") for grouping in parse_terms(right, False)]
        for left, bar, right in group_parts
    ]
    if not all(groups and all(group.terms and group.grouping for group in groups) for groups in groups_by_index):
        raise ValueError(f"In the formula {formula!r}, a group term needs terms before its '|' and columns after it.")
    excluded_names = {name for _, _, right in group_parts for name in re.findall(r"\w+", right)}
    excluded_names |= {f"__column_{index}__" for index in reserved_indices}
    dot_names = [name for index in range(len(schema)) if (name := f"__column_{index}__") not in excluded_names]
    terms = []
    groups: list[GroupSyntax] = []
    for term in parse_terms(source, True, dot_names):
        if len(term) == 1 and (match := _GROUP_PATTERN.fullmatch(term[0])):
            groups += groups_by_index[int(match[1])]
        elif any(map(_GROUP_PATTERN.search, term)):
            raise ValueError(f"In the formula {formula!r}, a group term must be added with '+', not nested in a term.")
        else:
            terms.append(term)
    return FormulaSyntax(tuple(terms), tuple(groups))


def get_column_index(node: ast.expr) -> int | None:
    """Return the index of the column that `node` is the placeholder of, or None."""
    match = _COLUMN_PATTERN.fullmatch(node.id) if isinstance(node, ast.Name) else None
    return int(match[1]) if match else None


def find_column_indices(term: TermSyntax) -> set[int]:
    """Return the indices of the columns that `term` reads."""
    return {int(index) for factor in term for index in _COLUMN_PATTERN.findall(factor)}


def restore_names(source: str, schema: TableSchema) -> str:
    """Return `source` with the columns' names in place of their placeholders."""
    return _COLUMN_PATTERN.sub(lambda match: str(schema.names[int(match[1])]), source)


def _replace_columns(formula: str, schema: TableSchema) -> str:
    """Replace each column name by a placeholder, so that any name is an identifier, and R's `^` by `**`."""
    index_by_name = {str(name): index for index, name in enumerate(schema.names)}

    def replace_lexeme(match: re.Match[str]) -> str:
        if match["string"]:
            return match[0]
        if match.lastgroup is None:
            return "**" if match[0] == "^" else " "
        name = match[match.lastgroup]
        is_function_or_keyword = match["name"] and re.match(r"\(|\s*=(?!=)", formula[match.end() :])
        if name in index_by_name and not is_function_or_keyword:
            return f"__column_{index_by_name[name]}__"
        if match["name"] and not _COLUMN_PATTERN.search(name) and not _GROUP_PATTERN.search(name):
            return name
        raise ValueError(f"The formula names {name!r}, which is not one of the columns {list(schema.names)} of X.")

    source = _LEXEME_PATTERN.sub(replace_lexeme, formula)
    # Python's parser normalises identifiers, which must not turn another name into a placeholder.
    if _COLUMN_PATTERN.findall(unicodedata.normalize("NFKC", source)) != _COLUMN_PATTERN.findall(source):
        raise ValueError(
            f"The formula {formula!r} has a name that is not one of the columns {list(schema.names)} of X."
        )
    return source


def _extract_groups(source: str) -> tuple[str, list[tuple[str, str, str]]]:
    """Return `source` with a placeholder for each group term, and each one's left side, bar and right side."""
    parts: list[tuple[str, str, str]] = []
    for start, bar, stop in reversed(list(_find_groups(source))):
        parts.append((source[start + 1 : bar.start()], bar[0], source[bar.end() : stop - 1]))
        source = f"{source[:start]} __group_{len(parts) - 1}__ {source[stop:]}"
    return source, parts


def _find_groups(source: str) -> Iterator[tuple[int, re.Match[str], int]]:
    """Yield the start, the bar and the stop of each outermost pair of parentheses that has a bar and is not a call."""
    depth = start = 0
    bar = None
    for match in _DELIMITER_PATTERN.finditer(source):
        if match[0] == "(":
            if not depth:
                start, bar = match.start(), None
            depth += 1
        elif match[0] == ")":
            depth -= 1
            if not depth and bar and not source[start - 1 : start].isalnum():
                yield start, bar, match.end()
        elif match[0][0] == "|" and depth == 1:
            bar = match


def _parse_terms(source: str, include_intercept: bool, dot_names: Collection[str]) -> tuple[TermSyntax, ...]:
    from formulaic.parser import DefaultFormulaParser  # Importing it is slow.
    from formulaic.parser.algos.tokenize import tokenize

    tokens = [token.token for token in tokenize(source)]
    if "|" in tokens or "||" in tokens:
        raise ValueError("a group term needs its own parentheses, as in (1 + x | group).")
    for operator, operand in itertools.pairwise(tokens):
        if operator == "**" and not (operand.isdigit() and int(operand) <= MAX_INTERACTION_POWER):
            raise ValueError(f"the order of interactions must be 1 to {MAX_INTERACTION_POWER}. A power is I(x**2).")
    parser = DefaultFormulaParser(include_intercept=include_intercept, feature_flags=set())
    context = {"__formulaic_variables_available__": dot_names, "__formulaic_variables_used_lhs__": []}
    terms = [tuple(factor.expr for factor in term.factors) for term in parser.get_terms(source, context=context).root]
    return tuple(sorted((() if term == ("1",) else term for term in terms), key=len))
