"""The mean outputs of a population of rows after one feature is set to other values, under each posterior draw."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.dates import decode_dates
from copula_ppl._data.features import FeatureSchema
from copula_ppl._data.tables import Table, TableLike, TableSchema, find_varying_columns, read_frame
from copula_ppl._diagnostics.draws import create_full_predictive
from copula_ppl._runtime.executor import create_progress_bar, get_executor, split_rows
from copula_ppl._runtime.validation import check_result_size
from copula_ppl.marginals import FittedMarginals, StackModel
from copula_ppl.prediction import MarginalPredictive

type GroupColumns = Hashable | list[Hashable] | None

_BLOCK_ELEMENTS = 2**22
"""Rows x (draws x tasks + inputs) in one block, which bounds the memory."""

_MIN_BLOCK_ROWS = 8


@dataclass(frozen=True)
class Population:
    """The rows that a mean is averaged over, and the feature that is changed in them.

    Attributes
    ----------
    schema, feature_index
        The features' schema, and the index of the feature among the user's columns.
    raw_values
        The (row, column) values of the user's columns, with NaN for a missing one.
    weights, group_indices
        Each row's frequency, and the flat index of its combination of `group_labels`.
    group_labels
        The labels of each column that `by` names.
    """

    schema: FeatureSchema
    feature_index: int
    raw_values: np.ndarray
    weights: np.ndarray
    group_indices: np.ndarray
    group_labels: dict[Hashable, pd.Index]

    @property
    def group_shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.group_labels.values()))

    @property
    def feature_values(self) -> np.ndarray:
        return self.raw_values[:, self.feature_index]

    def select_rows(self, rows: np.ndarray | slice) -> Population:
        return replace(
            self, raw_values=self.raw_values[rows], weights=self.weights[rows], group_indices=self.group_indices[rows]
        )

    def encode_intervention(self, values: np.ndarray) -> Table:
        """Return the model's columns with the feature at the (row,) `values`.

        The other features keep their imputations: those depend on the feature by association, and not by its effect.
        """
        columns = self.schema.encode_raw_values(self.raw_values).values.copy()
        raw_values = self.raw_values.copy()
        raw_values[:, self.feature_index] = values
        raw_column_count = raw_values.shape[1]
        columns[:, raw_column_count:] = self.schema.encode_raw_values(raw_values).values[:, raw_column_count:]
        columns[:, self.feature_index] = values
        return Table(columns, self.schema)


def read_population(dataset: Dataset, feature: Hashable, X: TableLike | None, by: GroupColumns) -> Population:
    """Return the rows of `X`, which may omit the column `feature`, or the training rows with their frequencies."""
    schema: FeatureSchema = dataset.features.columns
    raw_schema = schema.raw_schema
    feature_index = raw_schema.index(_check_name(feature, "feature"), "feature")
    name = raw_schema.names[feature_index]
    if not find_varying_columns(dataset.features.values[:, feature_index]):
        raise ValueError(f"The feature {name!r} was constant in training, so the model has no estimate of its effect.")
    frame = None
    if X is None:
        raw_values = restore_raw_values(dataset.features)
        weights = dataset.outputs.frequencies
    else:
        frame, is_named = read_frame(X, "X")
        if is_named and raw_schema.is_named and name not in frame.columns:
            completed_frame = frame.copy(deep=False)
            completed_frame[name] = None
            X = completed_frame
        raw_values = schema.read_raw_values(X, "X")
        weights = np.ones(len(raw_values))
        frame = frame if is_named else None
    group_indices = np.zeros(len(raw_values), int)
    group_labels: dict[Hashable, pd.Index] = {}
    for column in [] if by is None else by if isinstance(by, list) else [by]:
        if frame is not None and _check_name(column, "by") in frame.columns and column not in raw_schema.names:
            codes, labels = pd.factorize(frame[column], sort=True, use_na_sentinel=False)
        else:
            index = raw_schema.index(_check_name(column, "by"), "by")
            column = raw_schema.names[index]
            codes, labels = _factorize_feature(raw_schema, index, raw_values[:, index], schema, frame)
        if column in group_labels:
            raise ValueError(f"by names {column!r} more than once.")
        group_labels[column] = pd.Index(np.asarray(labels))
        group_indices = group_indices * len(labels) + codes
    get_executor().check_consistent(X=raw_values, feature=np.array(feature_index), by=group_indices)
    return Population(schema, feature_index, raw_values, weights, group_indices, group_labels)


def is_feature_categorical(fitted: FittedMarginals, population: Population) -> bool:
    """Return whether the changed feature has levels, by type or in a formula. Raise a ValueError if it is unused."""
    index = population.feature_index
    usage = fitted.model.get_feature_usage(index)
    if usage == "unused":
        name = population.schema.names[index]
        raise ValueError(f"No formula has the feature {name!r}, so the model has no estimate of its effect.")
    return usage == "label" or population.schema.levels[index] is not None


def restore_raw_values(features: Table[FeatureSchema]) -> np.ndarray:
    """Return the user's columns of the training `features`, with NaN where a flag marks a missing value."""
    column_count = len(features.columns.raw_schema)
    raw_values = features.values[:, :column_count].copy()
    for flag_index, column_indices in enumerate(features.columns.flagged_indices, column_count):
        raw_values[np.ix_(features.values[:, flag_index] == 1, column_indices)] = np.nan
    return raw_values


def decode_feature_values(schema: TableSchema, index: int, values: np.ndarray) -> pd.Index:
    """Return the levels, dates or numbers that `values` of the column `index` encode."""
    if (levels := schema.levels[index]) is not None:
        return pd.Index([levels[code] for code in values.astype(int)], tupleize_cols=False)
    if index in schema.date_indices:
        return pd.DatetimeIndex(decode_dates(np.nan_to_num(values))).where(~np.isnan(values))
    return pd.Index(values.astype(int) if (np.abs(values) < 2**53).all() and (values % 1 == 0).all() else values)


def _factorize_feature(
    raw_schema: TableSchema, index: int, values: np.ndarray, schema: FeatureSchema, frame: pd.DataFrame | None
) -> tuple[np.ndarray, pd.Index]:
    """Return each row's group code, and the groups' labels in the order of the feature's levels or values."""
    levels = schema.levels[index]
    if levels is not None:
        values = np.where(np.isnan(values), schema.fill_values[index], values)
    distinct_values, first_row_indices, codes = np.unique(values, return_index=True, return_inverse=True)
    if levels is None or distinct_values.max() < len(levels):
        return codes, decode_feature_values(schema, index, distinct_values)
    if frame is None or raw_schema.names[index] not in frame.columns:
        raise ValueError(f"by names {raw_schema.names[index]!r}, which has unseen levels. Pass X as a frame.")
    return codes, pd.Index(frame[raw_schema.names[index]].iloc[first_row_indices])


def _check_name(name: object, argument: str) -> Hashable:
    if not pd.api.types.is_hashable(name):
        raise ValueError(f"{argument} must name a column, got a value of the type {type(name).__name__}.")
    return name


def compute_average_means(
    fitted: FittedMarginals,
    tasks: TableSchema,
    population: Population,
    interventions: Sequence[np.ndarray | float],
    coefficients: np.ndarray | None = None,
) -> np.ndarray:
    """Return each group's weighted average of the mean outputs, with the shape (result, draw, *group, task).

    Parameters
    ----------
    interventions
        The values that the feature is set to: each a scalar, or (row,). A group without rows has NaN averages.
    coefficients
        The (result, intervention, row) factors of linear combinations of each row's means. By default each
        intervention is one result.
    """
    if isinstance(fitted.model, StackModel):
        fitted.model.check_has_effects()
    predictive = create_full_predictive(fitted).add_function_draws()
    row_count = len(population.weights)
    group_count = int(np.prod(population.group_shape))
    result_count = len(interventions if coefficients is None else coefficients)
    column_count = predictive.draw_count * len(tasks)
    check_result_size("averaging the mean by group", result_count, group_count, column_count)
    totals = np.zeros((result_count, group_count, column_count))
    block_size = max(_BLOCK_ELEMENTS // (column_count + fitted.inputs.elements_per_row), _MIN_BLOCK_ROWS)
    with create_progress_bar("Effects", row_count * len(interventions), "row") as progress_bar:
        for row_slice in split_rows(row_count, block_size):
            block = population.select_rows(row_slice)
            group_indices, group_codes = np.unique(block.group_indices, return_inverse=True)
            averaging_matrix = sparse.csr_array((block.weights, (group_codes, np.arange(len(group_codes)))))
            for index, values in enumerate(interventions):
                table = block.encode_intervention(np.broadcast_to(values, row_count)[row_slice])
                fitted.model.check_features(table, tasks)
                marginals = MarginalPredictive(predictive, fitted.compute_inputs(table.values), len(tasks))
                means = marginals.compute_mean_draws().swapaxes(0, 1).reshape(len(table), column_count)
                if coefficients is None:
                    totals[index, group_indices] += averaging_matrix @ means
                else:
                    for total, factors in zip(totals, coefficients[:, index, row_slice], strict=True):
                        total[group_indices] += averaging_matrix @ (factors[:, None] * means)
                progress_bar.update(len(table))
    group_weights = np.bincount(population.group_indices, population.weights, group_count)
    totals /= np.where(group_weights > 0, group_weights, np.nan)[:, None]
    averages = totals.reshape(result_count, *population.group_shape, predictive.draw_count, len(tasks))
    return np.moveaxis(averages, -2, 1)
