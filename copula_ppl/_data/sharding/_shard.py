"""One process's rows of the arguments of `fit`: first as frames, then encoded like the gathered working rows."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from copula_ppl._data.alignment import check_index_alignment
from copula_ppl._data.categories import encode_levels
from copula_ppl._data.dataset import Dataset
from copula_ppl._data.expansion import get_expansion_limit
from copula_ppl._data.interval_censoring import read_upper, replace_negative_infinity
from copula_ppl._data.observations import Observations
from copula_ppl._data.sharding._gathering import gather_frame
from copula_ppl._data.sharding._sampling import RowSampler, compute_priorities
from copula_ppl._data.tables import Table, TableLike, TableSchema, UnnamedFrame, infer_schema, read_censored, read_frame
from copula_ppl._data.weights import drop_zero_weight_rows, read_weights
from copula_ppl._numerics.cross_validation import count_working_rows
from copula_ppl._runtime.collectives import ProcessGroup
from copula_ppl._runtime.errors import FitError
from copula_ppl._runtime.mesh import compute_checksum

_SCHEMA_ROW_COUNT = 2000
"""The evenly spaced rows of each process from which the type of each column is inferred."""

_MAX_OUTPUT_LEVELS = 100
_MAX_NON_INTEGER_LEVELS = 1000
"""A numeric output with more distinct values is not ordinal, and a non-integer feature with more labels no groups."""

_MIN_COMPARED_ROWS = 1000
"""Smaller tables of discrete values can be equal in two processes by chance."""

_MIN_MINORITY_ROWS = 5
"""So can outputs with fewer rows that differ from their most common value, such as those of a rare event."""

_ROW_PATTERN = re.compile(r"\bin row (\d+)")


@dataclass(frozen=True)
class WorkingRows:
    """The origin of the rows that every process gathers.

    Attributes
    ----------
    local_indices
        The indices of this process's working rows in its table.
    global_indices
        The indices of every process's working rows in the concatenation of the processes' tables.
    processes, offsets
        The process indices, and the index in that concatenation of each one's first row, followed by its length.
    """

    local_indices: np.ndarray
    global_indices: np.ndarray
    processes: list[int]
    offsets: np.ndarray

    @property
    def global_row_count(self) -> int:
        return int(self.offsets[-1])

    @contextlib.contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Enter a scope whose errors name a working row by its process, and by its index in that process's table."""

        def locate_row(match: re.Match[str]) -> str:
            if (index := int(match[1])) >= len(self.global_indices):
                return match[0]
            rank = np.searchsorted(self.offsets, self.global_indices[index], "right") - 1
            return f"in row {self.global_indices[index] - self.offsets[rank]} of process {self.processes[rank]}"

        try:
            yield
        except (ValueError, FitError) as error:
            if len(error.args) == 1 and isinstance(error.args[0], str):
                error.args = (_ROW_PATTERN.sub(locate_row, error.args[0]),)
            raise


@dataclass(frozen=True)
class Shard:
    """This process's rows of a table that is too large to gather.

    Attributes
    ----------
    dataset
        All of them, in the schemas of the working rows. Its groups are None.
    group_codes
        A code for each row's group that is the same in every process, or None.
    """

    dataset: Dataset
    group_codes: np.ndarray | None
    working_rows: WorkingRows

    @property
    def remaining_indices(self) -> np.ndarray:
        """The indices in `dataset` of the rows that are no working rows."""
        return np.delete(np.arange(len(self.dataset)), self.working_rows.local_indices)


class LocalTables:
    """This process's arguments of `fit`, and the choice of the working rows that every process gathers.

    Parameters
    ----------
    tables
        The row-wise arguments of `fit` by name.
    has_numeric_levels
        Whether the marginals may read a numeric feature as the labels of groups.
    """

    def __init__(
        self,
        group: ProcessGroup,
        tables: dict[str, TableLike | None],
        has_numeric_levels: bool,
        rng: np.random.Generator,
    ) -> None:
        self._group = group
        self._arguments = list(tables)
        self._frames = _read_frames(group, tables)
        row_count = len(self._frames["Y"])
        self._weights = self._frames["sample_weight"][0].to_numpy() if "sample_weight" in self._frames else None
        self._group_codes = encode_levels(self._frames["groups"][0], ()) if "groups" in self._frames else None
        total_weight = row_count if self._weights is None else self._weights.sum()
        row_counts, total_weights = group.concatenate_arrays("counting the rows", [row_count], [float(total_weight)])
        self._offsets = np.r_[0, np.cumsum(row_counts)]
        indices = self._select_rows(int(total_weights.sum()), has_numeric_levels, rng)
        [global_indices] = group.concatenate_arrays("gathering the row indices", self._offsets[group.rank] + indices)
        self.working_rows = WorkingRows(indices, global_indices, group.processes, self._offsets)

    def gather_working_rows(self) -> dict[str, TableLike | None]:
        """Return the arguments of `fit` at the working rows of all processes, which for a small table are all rows."""
        return dict.fromkeys(self._arguments) | {
            argument: self._gather_rows(argument, self.working_rows.local_indices) for argument in self._frames
        }

    def create_shard(self, working_dataset: Dataset) -> Shard | None:
        """Return this process's rows, or None if all rows were gathered. It releases the frames."""
        frames, self._frames = self._frames, {}
        if len(self.working_rows.global_indices) == self._offsets[-1]:
            return None
        outputs = _read_outputs(frames, working_dataset.outputs, self._weights)
        schema = working_dataset.features.columns
        with warnings.catch_warnings(action="ignore"):  # The working rows have reported any extreme value.
            features = schema.read(frames["X"], "X").values if "X" in frames else np.empty((len(outputs), 0))
        dataset = Dataset(Table(features, schema, weights=outputs.weights), outputs)
        return Shard(dataset, self._group_codes, self.working_rows)

    def _gather_rows(self, argument: str, row_indices: np.ndarray) -> pd.DataFrame:
        frame = self._frames[argument]
        return gather_frame(self._group, type(frame)(frame.iloc[row_indices]), argument)

    def _select_rows(self, total_weight: int, has_numeric_levels: bool, rng: np.random.Generator) -> np.ndarray:
        row_count, task_count = self._frames["Y"].shape
        global_row_count = int(self._offsets[-1])
        if count_working_rows(global_row_count, task_count) is None:
            return np.arange(row_count)
        # The learners repeat each row by its weight.
        observation_count = min(total_weight, get_expansion_limit(global_row_count))
        working_count = count_working_rows(observation_count, task_count) or observation_count
        first_index = int(self._offsets[self._group.rank])
        priorities = compute_priorities(first_index, row_count, self._group_codes, int(rng.integers(2**63)))
        sampler = RowSampler(self._group, priorities, working_count / observation_count, working_count)

        observed_columns = []
        for values, is_categorical in self._encode_columns("Y"):
            observed_columns.append(~np.isnan(values))
            sampler.add_extremes(values)
            sampler.add_values(values, working_count if is_categorical else _MAX_OUTPUT_LEVELS)
        observed_masks = np.array(observed_columns)
        sampler.add_rare_tasks(observed_masks.T)
        # Tasks that are observed in the same rows need no separate search for the rows of a level.
        [checksums] = self._group.concatenate_arrays(
            "the missing outputs", [list(map(compute_checksum, observed_masks))]
        )
        observed_masks = observed_masks[np.unique(checksums, axis=1, return_index=True)[1]]
        for values, is_categorical in self._encode_columns("X"):
            sampler.add_extremes(values)
            if is_categorical:
                sampler.add_values(values, working_count)
                sampler.add_levels(values, observed_masks)
            elif has_numeric_levels:
                [fraction_count] = self._group.sum_arrays("the integers", [(values > np.floor(values)).sum()])
                sampler.add_levels(values, observed_masks, _MAX_NON_INTEGER_LEVELS if fraction_count else None)
        for argument in ("censored", "upper", "sample_weight"):
            for values, _ in self._encode_columns(argument):
                sampler.add_extremes(values)
        if self._group_codes is not None:
            sampler.add_missing(self._group_codes)
        return np.flatnonzero(sampler.mask)

    def _encode_columns(self, argument: str) -> Iterator[tuple[np.ndarray, bool]]:
        """Yield each column's values in an encoding that all processes share, and whether it is categorical."""
        if (frame := self._frames.get(argument)) is None:
            return
        spaced_indices = np.arange(0, len(frame), -(-len(frame) // _SCHEMA_ROW_COUNT))
        first_observed_indices = np.array([column.notna().argmax() for _, column in frame.items()], int)
        gathered_frame = self._gather_rows(argument, np.union1d(spaced_indices, first_observed_indices))
        schema: TableSchema = infer_schema(
            gathered_frame, not isinstance(frame, UnnamedFrame), argument, allow_dates=argument == "X"
        )
        for index, name in enumerate(gathered_frame.columns):
            values = schema.encode_column(index, frame[name], argument, allow_inf=True)
            yield values, schema.levels[index] is not None


def _read_frames(group: ProcessGroup, tables: dict[str, TableLike | None]) -> dict[str, pd.DataFrame]:
    """Return the arguments that are not None as frames of one length, without the rows of weight zero."""
    [presence_masks] = group.concatenate_arrays(
        "the arguments of fit", [[data is not None for data in tables.values()]]
    )
    for argument, presence_mask in zip(tables, presence_masks.T, strict=True):
        if presence_mask.any() and not presence_mask.all():
            raise ValueError(
                f"With sharded=True, pass {argument} in every process or in none, but it is None in process "
                f"{group.processes[presence_mask.argmin()]}."
            )
    if tables["Y"] is None:
        raise ValueError("fit requires y to be passed, but the target y is None.")
    check_index_alignment(**tables)
    tables = drop_zero_weight_rows(tables)
    frames = {}
    for argument, data in tables.items():
        if data is not None and argument != "sample_weight":
            frame, is_named = read_frame(data, argument)
            frames[argument] = frame if is_named else UnnamedFrame(frame)
    row_count = len(frames["Y"])
    for argument, frame in frames.items():
        if len(frame) != row_count:
            raise ValueError(f"{argument} has {len(frame)} rows, but Y has {row_count}.")
    if "groups" in frames:
        if frames["groups"].shape[1] != 1:
            raise ValueError(f"groups must have one label for each row, got the shape {frames['groups'].shape}.")
        frames["groups"] = UnnamedFrame(frames["groups"].set_axis([0], axis=1))
    if tables["sample_weight"] is not None:
        weights = read_weights(tables["sample_weight"], row_count)
        frames["sample_weight"] = UnnamedFrame(np.ones(row_count) if weights is None else weights)
    _check_distinct_shards(group, frames)
    return frames


def _check_distinct_shards(group: ProcessGroup, frames: dict[str, pd.DataFrame]) -> None:
    """Raise a ValueError if two processes pass the same rows, which would count once for each."""
    row_count = len(frames["Y"])
    samples = {name: frame.iloc[:: -(-row_count // _SCHEMA_ROW_COUNT)] for name, frame in frames.items()}
    values = np.hstack([frame.select_dtypes("number").to_numpy(float, na_value=np.nan) for frame in samples.values()])
    labels = [frame.select_dtypes(exclude="number").map(str).to_numpy(str) for frame in samples.values()]
    minority_counts = (
        len(column) - column.astype(object).map(str).value_counts().max() for _, column in samples["Y"].items()
    )
    is_comparable = any(count >= min(_MIN_MINORITY_ROWS, row_count // 2) for count in minority_counts) and (
        row_count >= _MIN_COMPARED_ROWS or (values > np.floor(values)).mean(0).max(initial=0) > 0.5
    )
    checksum = compute_checksum([row_count, values, labels])
    checksums, comparable_mask = group.concatenate_arrays("comparing the rows", [checksum], [is_comparable])
    if len(pairs := np.argwhere(np.triu(checksums[:, None] == checksums, 1) & comparable_mask)):
        first_process, second_process = (group.processes[rank] for rank in pairs[0])
        raise ValueError(
            f"With sharded=True each process passes only its own rows, but processes {first_process} and "
            f"{second_process} passed the same ones. Divide the rows among the processes, or pass sharded=False."
        )


def _read_outputs(
    frames: dict[str, pd.DataFrame], working_outputs: Observations, weights: np.ndarray | None
) -> Observations:
    tasks = working_outputs.columns
    frame = frames["Y"]
    if "upper" in frames:
        frame = type(frame)(replace_negative_infinity(frame))
    values = tasks.read(frame, "Y", allow_missing=True).values
    censored = read_censored(frames.get("censored"), tasks, values)
    values, censored, upper = read_upper(frames.get("upper"), tasks, values, censored)
    weights = None if working_outputs.weights is None else weights
    return replace(working_outputs, values=values, censored=censored, upper=upper, groups=None, weights=weights)
