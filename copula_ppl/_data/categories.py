"""The levels of categorical columns: their inference from strings, and the matching of later values to them."""

import datetime as dt
import hashlib
import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from decimal import Decimal
from numbers import Number

import numpy as np
import pandas as pd

type Levels = tuple[Hashable, ...]

_UNSEEN_CODE_OFFSET = 2**32
"""Exceeds every level count. With a 48-bit hash added, the code is still exact in float64."""

_INTEGER_PATTERN = re.compile(r"([-+]?\d{1,100})(?:\.0+)?")
_DECIMAL_PATTERN = re.compile(r"[-+]?\d*\.\d+")

_MAX_LABEL_COUNT = 8
"""Up to this many recurring amounts, such as "3 months" and "6 months", are the labels of a factor."""

_MAX_UNIT_COUNT = 6
"""A column with more distinct suffixes than this holds identifiers or addresses."""

_UNIT_LETTERS = "dghklmstyCFKLMVW"
"""The ASCII letters that are a unit by themselves. Any other, as in "2B", marks an identifier."""

_CURRENCY_SYMBOLS = "".join(symbol for symbol in map(chr, range(0x2100)) if unicodedata.category(symbol) == "Sc")
_CURRENCY_CODES = (
    "AED|ARS|AUD|BRL|BTC|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|JPY|KES|KRW|MXN|MYR|NGN|NOK|NZD|"
    "PHP|PKR|PLN|RMB|RON|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
)
_SIGN = "[-+\N{MINUS SIGN}]?"
_NUMBER = rf"{_SIGN}(?:\d(?:[\d.,'\s]*[\d.,])?|[.,]\d+)(?:[eE][-+]?\d+)?"
_SYMBOL = rf"[A-Z]{{0,3}}[{_CURRENCY_SYMBOLS}\N{{FULLWIDTH YEN SIGN}}]"
_CURRENCY = rf"(?:{_SYMBOL}|(?:{_CURRENCY_CODES}|usd|eur|gbp|Rs\.?|Rp|kr\.?|zł|Kč)(?!0\d))"
_UNIT = r"""(?!(?:to|and|or)\b)(?:[^\W\d_]|[°'"‰])\D{0,20}?[23]?"""
_CLOCK = r"\d+:\d\d(?::\d\d)?(?:\.\d+)?"

# Accounts put a negative amount in parentheses, but "(1, 2)" is a tuple or a bin.
_NUMBER_PATTERN = re.compile(
    rf"(?:\((?!.*,\s))?{_SIGN}(?:{_CURRENCY}\s*\(?{_NUMBER}\s*[kKmMB]?|{_NUMBER})\s*(?:%|{_CURRENCY})?\)?",
)
_AMOUNT_PATTERN = re.compile(
    rf"{_NUMBER}(?!(?:st|nd|rd|th)\b)\s*(?P<unit>{_UNIT})(?:\s{_NUMBER}\s*{_UNIT}|\s\+?{_CLOCK})?"
    rf"|{_CLOCK}\s*(?i:[ap]m)?"
)


def strip_label(label: Hashable) -> Hashable:
    """Return a string without its surrounding whitespace, and any other label unchanged."""
    return label.strip() if isinstance(label, str) else label


def get_declared_levels(column: pd.Series) -> Levels:
    """Return the categories of a categorical `column`: all of them if it is ordered, and otherwise the used ones."""
    categories = (column if column.cat.ordered else column.cat.remove_unused_categories()).cat.categories
    return tuple(dict.fromkeys(level for level in map(strip_label, categories.tolist()) if level != ""))


def infer_levels(column: pd.Series, label: str) -> Levels:
    """Return the sorted levels of a string `column`, which `label` names in errors."""
    row_counts = column.value_counts()
    _check_no_numbers(row_counts, label)
    levels = sorted(set(map(strip_label, row_counts.index.tolist())) - {""}, key=str)
    level_by_key: dict[str, Hashable] = {}
    for level in levels:
        existing_level = level_by_key.setdefault(_fold_case(str(level)), level)
        if unicodedata.normalize("NFC", str(existing_level)) != unicodedata.normalize("NFC", str(level)):
            raise ValueError(
                f"{label} has the strings {existing_level!r} and {level!r}, which differ only in case. "
                "Give them one spelling, or use the dtype 'category' if they are different levels."
            )
    return tuple(level_by_key.values())


def encode_levels(column: pd.Series, levels: Levels) -> np.ndarray:
    """Return the float64 `encode_labels` of `column`, with NaN for a missing value or a blank string."""
    row_indices, distinct_values = pd.factorize(column)
    labels = list(map(strip_label, distinct_values.tolist()))
    codes = [np.nan if label == "" else code for label, code in zip(labels, encode_labels(labels, levels), strict=True)]
    return np.array([*codes, np.nan])[row_indices]  # `factorize` gives a missing value the index -1.


def encode_labels(labels: Sequence[Hashable], levels: Levels) -> list[int]:
    """Return each label's index in `levels`, or for an unseen label a larger code that depends on its string alone.

    A label that equals no level matches the only level, if there is one, that is another spelling of it.
    """
    code_by_level = {level: code for code, level in enumerate(levels)}
    code_by_string = {str(level): code for code, level in enumerate(levels)}
    codes = [code_by_level.get(label, code_by_string.get(str(label))) for label in labels]
    if None in codes:
        code_by_key = _index_unique_keys(map(_compute_spelling_key, levels))
        code_by_number = _index_unique_keys(map(_parse_number, levels))
        for index, label in enumerate(labels):
            if codes[index] is None:
                codes[index] = code_by_key.get(_compute_spelling_key(label))
            code = code_by_number.get(_parse_number(label))
            # Two strings of equal value, such as "1.1" and "1.10", are different labels.
            if codes[index] is None and code is not None and isinstance(label, str) != isinstance(levels[code], str):
                codes[index] = code
    return [_hash_label(label) if code is None else code for label, code in zip(labels, codes, strict=True)]


def get_level_code(level: Hashable, levels: Levels) -> int:
    """Return the index of `level` in `levels`, or for an unseen level a larger code that depends on its string."""
    return levels.index(level) if level in levels else encode_labels([strip_label(level)], levels)[0]


def _index_unique_keys(keys: Iterable[Hashable]) -> dict[Hashable, int | None]:
    """Return the index of each of `keys`, or None for a key that is repeated or is None."""
    index_by_key: dict[Hashable, int | None] = {None: None}
    for index, key in enumerate(keys):
        index_by_key[key] = None if key in index_by_key else index
    return index_by_key


def _fold_case(string: str) -> str:
    return unicodedata.normalize("NFC", string).casefold()


def _compute_spelling_key(label: Hashable) -> str:
    string = str(label)
    if isinstance(label, dt.datetime):
        return string.removesuffix(" 00:00:00")
    match = _INTEGER_PATTERN.fullmatch(string)
    return match[1] if match else _fold_case(string)


def _parse_number(label: Hashable) -> Hashable:
    """Return the numeric value of `label`, or None if it has none."""
    if isinstance(label, str | Decimal):
        if match := _INTEGER_PATTERN.fullmatch(str(label)):
            return int(match[1])
        return float(label) if _DECIMAL_PATTERN.fullmatch(str(label)) else None
    return label if isinstance(label, Number) else None


def _hash_label(label: Hashable) -> int:
    string = str(int(label) if isinstance(label, float) and label.is_integer() else label)
    return _UNSEEN_CODE_OFFSET + int.from_bytes(hashlib.blake2b(string.encode(), digest_size=6).digest())


def is_majority(row_counts: pd.Series, mask: np.ndarray) -> bool:
    """Return whether `mask` selects most rows, or most distinct values, of a column with these `row_counts` by value.

    The second condition holds where one marker, such as "n/a" or "<0.1", fills most rows.
    """
    return bool(row_counts[mask].sum() > row_counts.sum() / 2 or mask.sum() > max(len(row_counts) / 2, 2))


def _check_no_numbers(row_counts: pd.Series, label: str) -> None:
    """Raise a ValueError if a column with these `row_counts` by value holds numbers, bare or with a unit."""
    strings = [str(value).strip() for value in row_counts.index.tolist()]
    number_mask = np.array([_NUMBER_PATTERN.fullmatch(string) is not None for string in strings], bool)
    amount_mask = _compute_amount_mask(strings) & ~number_mask
    distinct_count = (number_mask | amount_mask).sum()
    if distinct_count > _MAX_LABEL_COUNT or row_counts[number_mask | amount_mask].sum() < 2 * distinct_count:
        number_mask |= amount_mask
    if is_majority(row_counts, number_mask):
        other_values = "" if number_mask.all() else f", and other values such as {strings[number_mask.argmin()]!r}"
        raise ValueError(
            f"{label} holds numbers stored as strings, such as {strings[number_mask.argmax()]!r}{other_values}. "
            "Convert it to numbers, or to the dtype 'category' if they are labels."
        )


def _compute_amount_mask(strings: list[str]) -> np.ndarray:
    """Return the mask of the `strings` that are a number and a unit, or a time of day."""
    matches = [_AMOUNT_PATTERN.fullmatch(string) for string in strings]
    units = {match["unit"] for match in matches if match and match["unit"]}
    has_decimals = any(re.match(r"\d+[.,]\d", match[0]) for match in matches if match)
    has_identifiers = len(units) > _MAX_UNIT_COUNT or any(
        re.fullmatch(r"[A-Za-z]", unit) and unit not in _UNIT_LETTERS for unit in units
    )
    return np.array([match is not None for match in matches], bool) & (has_decimals or not has_identifiers)
