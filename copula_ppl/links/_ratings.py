"""Tables of user, item and domain, as integer codes.

In the model, a *subject* has one draw of the Gaussian process, and a *point* has a learned position and offset. Users
are the subjects and items the points. In the dual model items are the subjects, and a point is a user in one domain.
A *group* has one set of domain parameters: it is one domain, or all of them if they are merged.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd

from copula_ppl._data.tables import TableLike, TableSchema, read_frame
from copula_ppl.storage import register_state

COLUMNS = ("user", "item", "domain")


@register_state("links.rating_codes")
class RatingCodes(NamedTuple):
    """The (row,) codes of a table's users, items and domains."""

    user: np.ndarray
    item: np.ndarray
    domain: np.ndarray


class ProcessCodes(NamedTuple):
    """The (row,) codes of each rating's subject, point and group."""

    subject: np.ndarray
    point: np.ndarray
    group: np.ndarray

    def select_rows(self, rows: np.ndarray) -> ProcessCodes:
        """Return the codes at `rows`, which holds indices or a mask."""
        return ProcessCodes(*(codes[rows] for codes in self))


@register_state("links.layout")
@dataclass(frozen=True)
class ProcessLayout:
    """The settings that map `RatingCodes` to `ProcessCodes`."""

    kernel: str
    sharing: str
    domain_count: int

    @property
    def domain_groups(self) -> np.ndarray:
        """The (domain,) code of each domain's group."""
        return np.zeros(self.domain_count, int) if self.sharing == "merged" else np.arange(self.domain_count)

    @property
    def group_count(self) -> int:
        return 1 if self.sharing == "merged" else self.domain_count

    def convert_codes(self, codes: RatingCodes) -> ProcessCodes:
        group_codes = self.domain_groups[codes.domain]
        user_in_group = codes.user * self.group_count + group_codes
        if self.kernel == "dual":
            return ProcessCodes(codes.item, user_in_group, group_codes)
        return ProcessCodes(user_in_group if self.sharing == "independent" else codes.user, codes.item, group_codes)


@register_state("links.catalogue")
@dataclass(frozen=True)
class Catalogue:
    """The known ids, in the order of their codes, and the code of each item's domain."""

    users: tuple[Hashable, ...] = ()
    items: tuple[Hashable, ...] = ()
    domains: tuple[Hashable, ...] = ()
    item_domain: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    def encode_table(self, X: TableLike) -> tuple[RatingCodes, Catalogue]:
        """Return the codes of `X`, and a catalogue with its new users and items. Only an empty one accepts domains."""
        frame = _read_id_columns(X)
        user, users = encode_ids(frame["user"], self.users, "Column 'user' of X")
        item, items = encode_ids(frame["item"], self.items, "Column 'item' of X")
        domain, domains = self.encode_domains(frame["domain"], "Column 'domain' of X")
        item_codes, first_row_indices = np.unique(item, return_index=True)
        item_domain = np.concatenate([self.item_domain, domain[first_row_indices[item_codes >= len(self.items)]]])
        if (conflict_mask := item_domain[item] != domain).any():
            row = conflict_mask.argmax()
            raise ValueError(
                f"The item {items[item[row]]!r} is in two domains, {domains[item_domain[item[row]]]!r} and (in row "
                f"{row} of X) {domains[domain[row]]!r}. Give each item one domain, and different items different ids."
            )
        return RatingCodes(user, item, domain), Catalogue(users, items, domains, item_domain)

    def encode_domains(self, column: pd.Series, label: str) -> tuple[np.ndarray, tuple[Hashable, ...]]:
        """Return the `encode_ids` of a `column` of domains, which the fit has fixed."""
        codes, domains = encode_ids(column, self.domains, label)
        if 0 < len(self.domains) < len(domains):
            raise ValueError(
                f"{label} has the unknown domain {domains[len(self.domains)]!r}. "
                f"The model was fitted with {list(self.domains)}."
            )
        return codes, domains


def encode_ids(column: pd.Series, known_ids: Sequence[Hashable], label: str) -> tuple[np.ndarray, tuple[Hashable, ...]]:
    """Return the code of each id, and `known_ids` followed by the new ids. 7, 7.0 and "7" are one id."""
    try:
        row_indices, distinct_ids = pd.factorize(column)
    except TypeError:
        raise ValueError(f"{label} must hold single ids, which are strings or numbers.") from None
    ids = list(known_ids)
    code_by_key = {_format_id(value, label): code for code, value in enumerate(known_ids)}
    code_by_key[""] = -1
    codes = []
    for value in distinct_ids.tolist():
        codes.append(code_by_key.setdefault(_format_id(value, label), len(ids)))
        if codes[-1] == len(ids):
            ids.append(value.item() if isinstance(value, np.generic) else value)
    row_codes = np.array([*codes, -1])[row_indices]  # `factorize` gives a missing value the index -1.
    if (row_codes < 0).any():
        raise ValueError(f"{label} has a missing value, in row {row_codes.argmin()}.")
    return row_codes, tuple(ids)


def read_ratings(y: TableLike, row_count: int, argument: str = "y") -> np.ndarray:
    """Return one finite rating for each of `row_count` rows."""
    if y is None or np.isscalar(y):
        raise ValueError(f"{argument} must hold one rating for each row of X, got {y!r}.")
    frame = read_frame(y, argument)[0]
    if frame.shape != (row_count, 1):
        raise ValueError(
            f"{argument} must hold one rating for each of {row_count} rows, but has the shape {frame.shape}."
        )
    return TableSchema(("rating",), (None,), False).read(frame, argument).values[:, 0]


def _read_id_columns(X: TableLike) -> pd.DataFrame:
    frame, is_named = read_frame(X, "X")
    if not is_named:
        if frame.shape[1] != len(COLUMNS):
            raise ValueError(f"X must have the three columns {list(COLUMNS)}, but has {frame.shape[1]}.")
        return frame.set_axis(COLUMNS, axis=1)
    if absent_names := [name for name in COLUMNS if name not in frame.columns]:
        raise ValueError(f"X lacks the columns {absent_names}. It has {list(frame.columns)}.")
    return frame


def _format_id(value: Hashable, label: str) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, int | np.integer):
        return str(int(value))
    if isinstance(value, Real) and abs(number := float(value)) < 2**53:
        return str(int(number) if number.is_integer() else number)
    raise ValueError(
        f"{label} has the id {value!r}. Ids must be strings, integers, or floats small enough to be exact."
    )
