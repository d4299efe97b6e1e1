"""The time index of a series: its validation, its step, skipped steps, seasonal periods and future labels."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from copula_ppl._data.alignment import check_index_alignment
from copula_ppl._data.tables import TableLike
from copula_ppl.storage import register_state

_DAYS_PER_YEAR = 365.2425
_MIN_DAYS_PER_MONTH = 27
_MINUTES_PER_DAY = 1440

_MIN_REGULAR_FRACTION = 0.85
"""An index is regular if its rows fill this fraction of its steps. Business days fill 69%."""

_MIN_HOLIDAY_STEPS = 7
"""In an irregular index, an interval up to this many steps, or up to the longest in training, is a single step."""

_MAX_SKIPPED_STEPS = 100_000
_MIN_CYCLE_COUNT = 1.5
"""A calendar period is a candidate season if the series covers this many cycles."""


@register_state("forecasting.season")
class Season(NamedTuple):
    """A seasonal cycle.

    Attributes
    ----------
    period
        Its length in steps.
    follows_calendar
        Whether its phase comes from the date, and not from the step count.
    harmonic_count
        The number of Fourier frequencies.
    """

    name: str
    period: float
    follows_calendar: bool
    harmonic_count: int = 0


class Steps(NamedTuple):
    """Consecutive time steps, which include the skipped ones.

    Attributes
    ----------
    row_indices
        The index among the steps of each row of the user's table.
    positions, times
        The (step,) count since the start of training, and the calendar time in steps.
    """

    row_indices: np.ndarray
    positions: np.ndarray
    times: np.ndarray

    def expand_outputs(self, values: np.ndarray) -> np.ndarray:
        """Return the (step, task) outputs, with NaN at skipped steps."""
        result = np.full((len(self.positions), values.shape[1]), np.nan)
        result[self.row_indices] = values
        return result

    def expand_features(self, values: np.ndarray) -> np.ndarray:
        """Return the (step, column) features. A skipped step has those of the next row."""
        return values[np.searchsorted(self.row_indices, np.arange(len(self.positions)))]


def read_time_index(table: object, argument: str) -> pd.Index | None:
    """Return the dates, periods or numbers that label the rows of `table`, or None if it has no index."""
    if not isinstance(table, pd.DataFrame | pd.Series):
        return None
    index = table.index
    if not isinstance(index, pd.DatetimeIndex | pd.PeriodIndex) and not types.is_numeric_dtype(index):
        try:
            index = pd.to_datetime(index, format="ISO8601")
        except ValueError, TypeError:
            raise ValueError(
                f"The index of {argument} must hold dates, periods or numbers, got {index[:1].tolist()}. Convert it "
                "with pd.to_datetime, or call .reset_index(drop=True)."
            ) from None
    if index.hasnans:
        raise ValueError(f"The index of {argument} has a missing value, in row {index.isna().argmax()}.")
    if index.has_duplicates:
        raise ValueError(
            f"The index of {argument} has the duplicate {index[index.duplicated()][0]}. It needs one row per time "
            "step, and one column per series."
        )
    if not index.is_monotonic_increasing:
        row = (index[1:] < index[:-1]).argmax()
        raise ValueError(
            f"The index of {argument} is not sorted: {index[row + 1]} follows {index[row]}. Call .sort_index()."
        )
    return index


def is_dated(index: pd.Index | None) -> bool:
    return isinstance(index, pd.DatetimeIndex | pd.PeriodIndex)


def read_shared_index(Y: TableLike, X: TableLike | None, Y_argument: str, X_argument: str) -> pd.Index | None:
    """Return the time index of `Y`, or that of `X` if only that has dates."""
    index, feature_index = read_time_index(Y, Y_argument), read_time_index(X, X_argument)
    check_index_alignment(**{X_argument: X, Y_argument: Y})
    if index is None or feature_index is None:
        return feature_index if is_dated(feature_index) else index
    are_comparable = is_dated(index) and type(index) is type(feature_index) and len(index) == len(feature_index)
    if are_comparable and (index != feature_index).any():
        raise ValueError(f"The index of {X_argument} differs from that of {Y_argument}. Give each row its date.")
    return feature_index if is_dated(feature_index) and not is_dated(index) else index


def encode_labels(index: pd.Index) -> np.ndarray:
    """Return `index` as an array that a file can hold: numbers, period ordinals, or UTC dates."""
    if isinstance(index, pd.PeriodIndex):
        return index.asi8
    return np.asarray(index.tz_convert(None) if getattr(index, "tz", None) else index)


def decode_labels(labels: np.ndarray, example_label: object) -> pd.Index:
    """Invert `encode_labels`, with the frequency or the time zone of `example_label`."""
    if isinstance(example_label, pd.Period):
        return pd.PeriodIndex.from_ordinals(labels, freq=example_label.freq)
    time_zone = getattr(example_label, "tz", None)
    return pd.Index(labels) if time_zone is None else pd.DatetimeIndex(labels, tz="UTC").tz_convert(time_zone)


@register_state("forecasting.timeline")
@dataclass(frozen=True)
class Timeline:
    """The spacing of a series, and the last step that has been consumed.

    Attributes
    ----------
    last_label, last_position
        The index label and the position of that step.
    step_length
        The typical interval: in months if `is_monthly`, in days for other dates, and otherwise in label units.
    is_regular
        Whether every skipped step counts as a row of missing values. Otherwise only an interval longer than
        `max_interval` does, so that weekends and holidays are no steps.
    mean_interval, max_interval
        The training intervals, in steps.
    week_minutes
        For an irregular index, the minutes of the week at which it has rows, or None.
    """

    last_label: Any
    last_position: int = -1
    step_length: float = 1.0
    is_monthly: bool = False
    is_month_end: bool = False
    is_regular: bool = True
    mean_interval: float = 1.0
    max_interval: float = 1.0
    week_minutes: np.ndarray | None = None

    @classmethod
    def from_index(cls, index: pd.Index) -> tuple[Timeline, Steps]:
        """Return the timeline at the end of the training `index`, and that index's steps."""
        if not is_dated(index):
            timeline = cls(index[0].item() if isinstance(index[0], np.generic) else index[0])
            timeline = replace(timeline, step_length=float(np.median(np.diff(index))))
            steps = timeline._create_steps(index, np.ones(len(index), int))
            return timeline.advance(index, steps), steps
        dates = _convert_to_dates(index)
        step_days = float(np.quantile((dates[1:] - dates[:-1]) / pd.Timedelta(days=1), 0.5, method="lower"))
        month_count = step_days * 12 / _DAYS_PER_YEAR
        is_monthly = (
            step_days >= _MIN_DAYS_PER_MONTH
            and abs(month_count - round(month_count)) < 0.15
            and bool(np.diff(dates.year * 12 + dates.month).all())
        )
        timeline = cls(
            last_label=index[0],
            step_length=float(round(month_count)) if is_monthly else step_days,
            is_monthly=is_monthly,
            is_month_end=bool((dates.day >= dates.days_in_month - 3).all()),
        )
        intervals = np.diff(timeline._compute_times(index, is_elapsed=True))
        minutes = np.unique(_compute_week_minutes(dates))
        is_regular = intervals.min() > 0.5 and intervals.mean() < 1 / _MIN_REGULAR_FRACTION
        is_weekly_pattern = step_days <= 1 and 3 * len(minutes) <= len(index)
        if is_weekly_pattern and len(minutes) < round(7 / step_days):
            is_regular = False
        timeline = replace(
            timeline,
            is_regular=bool(is_regular),
            mean_interval=float(intervals.mean()),
            max_interval=float(max(intervals.max(), _MIN_HOLIDAY_STEPS)),
            week_minutes=minutes if is_weekly_pattern and not is_regular else None,
        )
        steps = timeline._create_steps(index, np.r_[1, timeline._count_steps(intervals)])
        return timeline.advance(index, steps), steps

    @property
    def has_dates(self) -> bool:
        return isinstance(self.last_label, pd.Timestamp | pd.Period)

    def locate_rows(self, index: pd.Index | None, row_count: int, argument: str) -> tuple[pd.Index, Steps]:
        """Return the labels and the steps of later rows. Rows without dates are the next consecutive steps."""
        if index is None or not (is_dated(index) or (not self.has_dates and index[0] != 0)):
            index = self.create_future_index(row_count)
        elif is_dated(index) != self.has_dates:
            return self.locate_rows(None, row_count, argument)
        last_index = pd.Index([self.last_label])
        if self.has_dates:
            last_date, dates = _convert_to_dates(last_index), _convert_to_dates(index)
            if (last_date.tz is None) != (dates.tz is None):
                raise ValueError(f"The index of {argument} has the time zone {dates.tz}, but Y had {last_date.tz}.")
            if dates.tz is not None:
                index = dates.tz_convert(last_date.tz)
        times = np.r_[self._compute_times(last_index, True), self._compute_times(index, True)]
        if times[1] <= times[0]:
            raise ValueError(
                f"The index of {argument} starts at {index[0]}, but the forecaster has already consumed the rows up to "
                f"{self.last_label}. Pass only later rows."
            )
        step_counts = self._count_steps(np.diff(times)) if self.has_dates else np.ones(row_count, int)
        if step_counts.sum() - row_count > _MAX_SKIPPED_STEPS:
            raise ValueError(
                f"The index of {argument} skips {step_counts.sum() - row_count} steps after {self.last_label}."
            )
        return index, self._create_steps(index, step_counts)

    def advance(self, index: pd.Index, steps: Steps) -> Timeline:
        """Return the timeline after the rows `index`."""
        (last_label,) = index[-1:].tolist()
        return replace(self, last_label=last_label, last_position=int(steps.positions[-1]))

    def create_future_index(self, step_count: int) -> pd.Index:
        """Return the labels of the next `step_count` steps. They skip weekends if training did, but no holidays."""
        multiples = np.arange(1, step_count + 1)
        if not self.has_dates:
            is_integer = isinstance(self.last_label, int) and self.step_length.is_integer()
            return pd.Index(self.last_label + multiples * (int(self.step_length) if is_integer else self.step_length))
        if isinstance(self.last_label, pd.Period):
            dates = replace(self, last_label=self.last_label.start_time).create_future_index(step_count)
            return pd.DatetimeIndex(dates).to_period(self.last_label.freq)
        if self.is_monthly:
            offset = pd.DateOffset(day=31) if self.is_month_end else pd.DateOffset(days=0)
            months = (multiples * int(self.step_length)).tolist()
            return pd.DatetimeIndex([self.last_label + pd.DateOffset(months=count) + offset for count in months])
        if self.week_minutes is None:
            return self._add_steps(multiples)
        week_count = step_count // len(self.week_minutes) + 2
        dates = self._add_steps(np.arange(1, week_count * round(7 / self.step_length) + 1))
        dates = dates[np.isin(_compute_week_minutes(dates), self.week_minutes)]
        return dates[:step_count] if len(dates) >= step_count else self._add_steps(multiples)

    def find_seasons(self, steps: Steps) -> tuple[Season, ...]:
        """Return the day, the week and the year, where the series has several steps a cycle and several cycles."""
        if self.is_monthly:
            periods = {"year": 12 / self.step_length}
        else:
            days = {"day": 1, "week": 7, "year": _DAYS_PER_YEAR}
            periods = {name: round(length / self.step_length, 6) for name, length in days.items()}
        span = steps.times[-1] - steps.times[0]
        return tuple(
            Season(name, period, True) for name, period in periods.items() if 2 <= period <= span / _MIN_CYCLE_COUNT
        )

    def _add_steps(self, multiples: np.ndarray) -> pd.DatetimeIndex:
        offsets = pd.to_timedelta(multiples * round(self.step_length * 86_400e9), unit="ns")
        if self.step_length < 1:
            return self.last_label + offsets
        dates = self.last_label.tz_localize(None) + offsets  # A day keeps its wall-clock time.
        return dates.tz_localize(self.last_label.tz, np.ones(len(dates), bool), "shift_forward")

    def _compute_times(self, index: pd.Index, is_elapsed: bool = False) -> np.ndarray:
        """Return the (row,) times in steps: of the wall clock, or for steps under a day if `is_elapsed`, of UTC."""
        if not is_dated(index):
            return np.asarray(index, float) / self.step_length
        dates = _convert_to_dates(index)
        if self.is_monthly:
            return np.asarray((dates.year * 12 + dates.month - 1) // self.step_length, float)
        if dates.tz is not None:
            dates = dates.tz_convert(None) if is_elapsed and self.step_length < 1 else dates.tz_localize(None)
        return np.asarray((dates - pd.Timestamp("1970-01-01").as_unit("s")) / pd.Timedelta(days=1)) / self.step_length

    def _count_steps(self, intervals: np.ndarray) -> np.ndarray:
        if not self.is_regular:
            intervals = np.where(intervals > self.max_interval, intervals / self.mean_interval, 1)
        return np.maximum(np.rint(intervals), 1).astype(int)

    def _create_steps(self, index: pd.Index, step_counts: np.ndarray) -> Steps:
        row_indices = step_counts.cumsum() - 1
        offsets = np.arange(row_indices[-1] + 1)
        previous_time = self._compute_times(pd.Index([self.last_label]))
        times = np.interp(offsets, np.r_[-1, row_indices], np.r_[previous_time, self._compute_times(index)])
        return Steps(row_indices, self.last_position + 1 + offsets, times)


def _convert_to_dates(index: pd.Index) -> pd.DatetimeIndex:
    return index.to_timestamp() if isinstance(index, pd.PeriodIndex) else pd.DatetimeIndex(index)


def _compute_week_minutes(dates: pd.DatetimeIndex) -> np.ndarray:
    return np.asarray(dates.day_of_week * _MINUTES_PER_DAY + dates.hour * 60 + dates.minute)
