"""The `upper` argument: outputs that are only known to lie in an interval `(Y, upper]`."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from copula_ppl._data.tables import TableLike, TableSchema, format_column_label, read_frame


class CensoredValues(NamedTuple):
    """The (row, task) values, censoring codes and upper limits, in the representation of `Observations`."""

    values: np.ndarray
    censored: np.ndarray | None
    upper: np.ndarray | None


def replace_negative_infinity(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the lower limits `frame` with NaN for minus infinity. Under `upper`, both mean that there is no limit."""
    return frame.replace(-np.inf, np.nan)


def read_upper(
    upper: TableLike | None, tasks: TableSchema, values: np.ndarray, censored: np.ndarray | None
) -> CensoredValues:
    """Combine the (row, task) `values` and `censored` codes with the limits `upper`.

    A limit that is NaN or equal to its value changes nothing, and a frame or a dict may omit such tasks. An infinite
    limit censors its value from the right, and a limit without a value is censored from the left.
    """
    if upper is None:
        return CensoredValues(values, censored, None)
    frame, is_named = read_frame(upper, "upper")
    match_by_name = is_named and (tasks.is_named or set(frame.columns) <= set(tasks.names))
    if len(frame) != len(values) or not (match_by_name or frame.shape[1] == len(tasks)):
        raise ValueError(f"upper has the shape {frame.shape}, but Y has {values.shape}.")
    limits = np.full(values.shape, np.nan)
    for index, (name, column) in enumerate(frame.items()):
        task_index = tasks.index(name, "upper") if match_by_name else index
        limits[:, task_index] = tasks.encode_column(task_index, column, "upper", allow_inf=True)
        if (levels := tasks.levels[task_index]) is not None:
            _check_limits(
                limits[:, [task_index]] >= len(levels), tasks.names[task_index : task_index + 1], "is not a level of Y"
            )
    censoring_codes = np.zeros(values.shape, np.int8) if censored is None else censored.copy()
    _check_limits((limits < values) | (limits == -np.inf), tasks.names, "is below Y")
    interval_mask = limits > values
    left_censored_mask = np.isnan(values) & np.isfinite(limits)
    _check_limits(interval_mask & (censoring_codes < 0), tasks.names, "is above Y, but censored is -1 (at most Y)")
    censoring_codes[interval_mask] = 1
    censoring_codes[left_censored_mask] = -1
    interval_upper_limits = np.where(interval_mask, limits, np.inf)
    return CensoredValues(
        np.where(left_censored_mask, limits, values),
        censoring_codes if censoring_codes.any() else None,
        interval_upper_limits if np.isfinite(interval_upper_limits).any() else None,
    )


def _check_limits(invalid_mask: np.ndarray, names: tuple, problem: str) -> None:
    if invalid_mask.any():
        row_index, task_index = np.argwhere(invalid_mask)[0]
        raise ValueError(f"{format_column_label(names[task_index], 'upper')} {problem}, in row {row_index}.")
