"""Dates as float64 days since 1970-01-01 on the local clock, durations as days, and the calendar terms of a date.

A calendar term is `"weekend"`, or a cycle, a function and a harmonic, such as `"yearly sin 1"`. Saved files hold these
names.
"""

import contextlib
import datetime as dt
import re
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pandas.api import types

from copula_ppl._data.categories import is_majority

type TimeZone = str | dt.timedelta | None
"""An IANA key, a fixed offset from UTC, or None if times are read as written."""

type DateOrder = Literal["day_first", "month_first"] | None

_MICROSECONDS_PER_DAY = 86_400_000_000
_DATE_ORDERS: tuple[DateOrder, ...] = ("day_first", "month_first")
_DATE_TYPES = (dt.date, np.datetime64, pd.Period)

_YEAR = r"(?:1[89]|2[01])\d\d"
_MONTH = r"(?:0?[1-9]|1[0-2])"
_DAY = r"(?:0?[1-9]|[12]\d|3[01])"
_ORDINAL_DAY = rf"{_DAY}(?:st|nd|rd|th|\.)?"
_MONTH_NAME = r"(?:(?:jan|febr?)(?:uary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|oct(?:ober)?"
_MONTH_NAME += r"|(?:sept?|nov|dec)(?:ember)?)\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+)?"
_TIME = r"(?:(?:T|,?\s+)\d\d?(?::\d\d.*|\s*[ap]m|Z)?)?"
_SEPARATOR = r"[-/,\s]"

_ISO_PATTERN = re.compile(rf"\d{{4}}-{_MONTH}-{_DAY}{_TIME}|{_YEAR}-?W\d\d(?:-?\d)?|\d{{8}}T\d{{4}}.*")
_UNAMBIGUOUS_PATTERN = re.compile(
    rf"{_YEAR}[/.]{_MONTH}[/.]{_DAY}{_TIME}|{_YEAR}-(?:0[1-9]|1[0-2])|{_MONTH}/{_YEAR}"
    rf"|{_WEEKDAY}(?:{_ORDINAL_DAY}{_SEPARATOR}*{_MONTH_NAME}|{_MONTH_NAME}\s+{_ORDINAL_DAY}),?{_SEPARATOR}*{_YEAR}{_TIME}"
    rf"|{_MONTH_NAME}{_SEPARATOR}+{_YEAR}|{_YEAR}{_SEPARATOR}{_MONTH_NAME}(?:{_SEPARATOR}{_DAY})?",
    re.IGNORECASE,
)
_QUARTER_PATTERN = re.compile(rf"{_YEAR}-?Q[1-4]")
_YEAR_LAST_PATTERN = re.compile(rf"({_DAY})[-/.]\s?({_DAY})[-/.]\s?({_YEAR})({_TIME})", re.IGNORECASE)
_INCOMPLETE_PATTERN = re.compile(
    rf"(?:{_DAY}/{_DAY}/\d\d|(?=\d\d.\d\d){_DAY}([-.]){_DAY}\1\d\d"
    rf"|(?:{_ORDINAL_DAY}{_SEPARATOR}{_MONTH_NAME}|{_MONTH_NAME}{_SEPARATOR}\d\d?)(?:{_SEPARATOR}+\d\d)?){_TIME}"
    r"|\d{4}-\d\d-\d\d/\d{4}-\d\d-\d\d",
    re.IGNORECASE,
)
"""Dates without a four-digit year, and intervals of dates. They are recognised, but not parsed."""

_DATE_PATTERNS = (_ISO_PATTERN, _UNAMBIGUOUS_PATTERN, _QUARTER_PATTERN, _YEAR_LAST_PATTERN, _INCOMPLETE_PATTERN)

_PERIOD_DAYS = {"weekly": 7.0, "daily": 1.0, "yearly": 365.2425}
_MAX_HARMONIC = {"weekly": 3, "daily": 3, "yearly": 2}
"""Three harmonics span all seven weekdays. More would sharpen the other cycles, at two columns each."""

_MIN_ROW_COUNT_BY_HARMONIC = {1: 0, 2: 200, 3: 500}
"""A heuristic that trades the detail of a cycle against the variance of its coefficients."""

_FUNCTIONS = {"sin": np.sin, "cos": np.cos}

_MAX_WEEKDAY_SPACING = 6.0
"""If no two dates are within this many days, they label weeks or months, and their weekdays are arbitrary."""

_MIN_RESIDUAL_VARIANCE = 0.02
"""The variance that a term must add to the trend and the earlier terms. A fully resolved sinusoid has 0.5."""

_CYCLE_TOLERANCE = 0.02
"""Months differ in length, so twelve monthly dates may span slightly less than a year."""

_EPOCH_WEEKDAY = 3
"""1970-01-01 was a Thursday, and Monday is 0."""


class DateFormat(NamedTuple):
    """What a training column determines about the reading of later dates."""

    time_zone: TimeZone = None
    order: DateOrder = None


def infer_date_format(column: pd.Series, label: str, *, parse_strings: bool) -> DateFormat | None:
    """Return the format of a training `column`, or None if it does not hold dates. `label` names it in errors."""
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        return DateFormat(_get_time_zone(column.dtype.tz))
    if types.is_datetime64_dtype(column.dtype) or isinstance(column.dtype, pd.PeriodDtype):
        return DateFormat()
    if not types.is_string_dtype(column.dtype):
        return None
    row_counts = column.value_counts()
    row_counts = row_counts[np.array([not _is_blank(value) for value in row_counts.index.tolist()], bool)]
    distinct_values = row_counts.index.tolist()
    date_mask = np.array([_is_date(value, parse_strings) for value in distinct_values], bool)
    if not is_majority(row_counts, date_mask) or all(map(_is_year_range, distinct_values)):
        return None
    order = _infer_order(distinct_values, label)
    return DateFormat(_infer_time_zone([_parse_date(value, order, label) for value in distinct_values]), order)


def encode_dates(column: pd.Series, date_format: DateFormat, label: str) -> np.ndarray:
    """Return `column` in days since 1970-01-01, with NaN for a missing value.

    Times with a zone or an offset are converted to `date_format.time_zone`, if there is one.
    """
    zone = date_format.time_zone
    tzinfo = None if zone is None else ZoneInfo(zone) if isinstance(zone, str) else dt.timezone(zone)
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.start_time
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        column = (column if tzinfo is None else column.dt.tz_convert(tzinfo)).dt.tz_localize(None)
    if types.is_datetime64_dtype(column.dtype):
        return _count_days(column.to_numpy().astype("datetime64[us]"))
    row_indices, distinct_values = pd.factorize(column)
    local_times = [
        None if _is_blank(value) else _convert_to_local(_parse_date(value, date_format.order, label), tzinfo)
        for value in distinct_values.tolist()
    ]
    return _count_days(pd.DatetimeIndex([*local_times, None], dtype="datetime64[us]").to_numpy())[row_indices]


def decode_dates(days: ArrayLike) -> np.ndarray:
    """Return the datetime64 values of `days` since 1970-01-01, to the nearest millisecond."""
    return np.round(np.asarray(days) * (_MICROSECONDS_PER_DAY / 1000)).astype(np.int64).astype("datetime64[ms]")


def encode_durations(column: pd.Series, label: str) -> np.ndarray:
    """Return a `column` of timedeltas, or of their strings, in days, with NaN for a missing value."""
    try:
        durations = pd.to_timedelta(column.astype(object) if column.dtype == "category" else column)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{label} must hold durations or numbers of days: {error}") from None
    return np.asarray(durations / pd.Timedelta(days=1), float)


def _count_days(times: np.ndarray) -> np.ndarray:
    return np.where(np.isnat(times), np.nan, times.astype(np.int64) / _MICROSECONDS_PER_DAY)


def _is_blank(value: Hashable) -> bool:
    return isinstance(value, str) and value.strip() in ("", "NaT")


def _is_date(value: Hashable, parse_strings: bool) -> bool:
    if isinstance(value, str):
        return parse_strings and any(pattern.fullmatch(value.strip()) for pattern in _DATE_PATTERNS)
    return isinstance(value, _DATE_TYPES)


def _is_year_range(value: Hashable) -> bool:
    """Return whether `value` names two consecutive years, as the season "2010-11" does."""
    match = re.fullmatch(r"\d\d(\d\d)-(\d\d)", value.strip()) if isinstance(value, str) else None
    return match is not None and (int(match[1]) + 1) % 100 == int(match[2])


def _infer_order(values: Sequence[Hashable], label: str) -> DateOrder:
    """Return the one order of day and month that fits all `values` with the year last, or None if there are none."""
    strings = (value.strip() for value in values if isinstance(value, str))
    matches = [match for string in strings if (match := _YEAR_LAST_PATTERN.fullmatch(string))]
    if not matches:
        return None
    orders = [order for order in _DATE_ORDERS if all(_reorder_date(match, order) for match in matches)]
    if len(orders) != 1:
        raise _create_ambiguity_error(matches[0][0], label)
    return orders[0]


def _reorder_date(match: re.Match[str], order: DateOrder) -> str | None:
    """Return a match of `_YEAR_LAST_PATTERN` with the year first, or None if its month is invalid in this `order`."""
    day, month = map(int, match.group(1, 2) if order == "day_first" else match.group(2, 1))
    return f"{match[3]}-{month:02}-{day:02}{match[4]}" if month <= 12 else None


def _parse_date(value: Hashable, order: DateOrder, label: str) -> dt.datetime:
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(value, _DATE_TYPES):
            return pd.Timestamp(value.start_time if isinstance(value, pd.Period) else value).to_pydatetime(warn=False)
        if isinstance(value, str) and (parsed_date := _parse_string(value.strip(), order)):
            return parsed_date
    string = value.strip() if isinstance(value, str) else ""
    if _INCOMPLETE_PATTERN.fullmatch(string) or (order is None and _YEAR_LAST_PATTERN.fullmatch(string)):
        raise _create_ambiguity_error(string, label)
    raise ValueError(
        f"{label} holds dates, but {value!r} is not a valid date in its format. Correct it, or make it a missing value."
    )


def _parse_string(string: str, order: DateOrder) -> dt.datetime | None:
    """Return the date in `string`, or None if it has no unique reading. An impossible date raises a ValueError."""
    if _ISO_PATTERN.fullmatch(string):
        with contextlib.suppress(ValueError):  # pandas is slower, but also accepts "2024-1-5 9:30 PM".
            return dt.datetime.fromisoformat(string)
    elif match := _YEAR_LAST_PATTERN.fullmatch(string):
        date_strings = {
            _reorder_date(match, candidate_order) for candidate_order in ((order,) if order else _DATE_ORDERS)
        } - {None}
        return _parse_string(str(date_strings.pop()), None) if len(date_strings) == 1 else None
    elif _QUARTER_PATTERN.fullmatch(string):
        return pd.Period(string).start_time.to_pydatetime()
    elif not _UNAMBIGUOUS_PATTERN.fullmatch(string):
        return None
    return pd.Timestamp(string).to_pydatetime(warn=False)


def _create_ambiguity_error(string: str, label: str) -> ValueError:
    return ValueError(
        f"{label} holds dates in an ambiguous format, such as {string!r}. Convert it with "
        "pd.to_datetime(column, format=...), or to the dtype 'category' if they are labels."
    )


def _get_time_zone(tzinfo: dt.tzinfo | None) -> TimeZone:
    if tzinfo is None:
        return None
    return getattr(tzinfo, "key", None) or getattr(tzinfo, "zone", None) or tzinfo.utcoffset(None)


def _infer_time_zone(times: Sequence[dt.datetime]) -> TimeZone:
    """Return the zone that all `times` share, if any."""
    zones = {_get_time_zone(time.tzinfo) for time in times}
    zone = zones.pop() if len(zones) == 1 else None
    # Local midnights are calendar dates. At a fixed offset, those of summer time would fall on the previous day.
    if isinstance(zone, dt.timedelta) and zone and all(time.time() == dt.time() for time in times):
        return None
    return zone


def _convert_to_local(time: dt.datetime, tzinfo: dt.tzinfo | None) -> dt.datetime:
    if time.tzinfo is None:
        return time
    with contextlib.suppress(OverflowError):  # A placeholder in the year 1 or 9999 may leave the range of datetime.
        time = time if tzinfo is None else time.astimezone(tzinfo)
    return time.replace(tzinfo=None)


def select_calendar_terms(days: np.ndarray) -> list[str]:
    """Return the terms of the cycles that the training dates `days` cover and resolve."""
    observed_days = days[~np.isnan(days)]
    distinct_days = np.unique(observed_days)
    max_term_count = len(distinct_days) // 2 - 1
    if max_term_count < 1:
        return []
    trend = (distinct_days - distinct_days.mean()) / distinct_days.std()
    basis = np.column_stack([np.ones_like(trend), trend]) / np.sqrt(len(trend))
    terms = []
    for term in _list_candidate_terms(distinct_days, len(observed_days)):
        term_values = compute_calendar_term(term, distinct_days)
        residuals = term_values - basis @ (basis.T @ term_values)
        if np.mean(residuals**2) >= _MIN_RESIDUAL_VARIANCE:
            basis = np.column_stack([basis, residuals / np.linalg.norm(residuals)])
            terms.append(term)
    return terms[:max_term_count]


def compute_calendar_term(term: str, days: np.ndarray) -> np.ndarray:
    """Return `term` at `days` since 1970-01-01, and its mean over the cycle where `days` is NaN."""
    weekdays = (np.floor(days) + _EPOCH_WEEKDAY) % 7
    if term == "weekend":
        return np.where(np.isnan(days), 2 / 7, weekdays >= 5)
    cycle, function, harmonic = term.split()
    phases = (weekdays if cycle == "weekly" else days) / _PERIOD_DAYS[cycle] % 1
    return np.nan_to_num(_FUNCTIONS[function](2 * np.pi * int(harmonic) * phases))


def _list_candidate_terms(distinct_days: np.ndarray, row_count: int) -> list[str]:
    """Return the terms that the span of the sorted `distinct_days` allows, with the lowest harmonics first."""
    spacings = np.diff(distinct_days)
    span_days = np.ptp(distinct_days) + np.median(spacings)
    cycle_counts = {cycle: span_days / period + _CYCLE_TOLERANCE for cycle, period in _PERIOD_DAYS.items()}
    if spacings.min() > _MAX_WEEKDAY_SPACING:
        cycle_counts["weekly"] = 0
    candidate_terms = ["weekend"] if cycle_counts["weekly"] >= 1 else []
    for harmonic, min_row_count in _MIN_ROW_COUNT_BY_HARMONIC.items():
        for cycle, cycle_count in cycle_counts.items():
            if row_count >= min_row_count and harmonic <= min(_MAX_HARMONIC[cycle], cycle_count):
                candidate_terms += [f"{cycle} {function} {harmonic}" for function in _FUNCTIONS]
    return candidate_terms
