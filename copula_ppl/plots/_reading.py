"""Readers of the plots' arguments: a fitted model, a selection of tasks, a row of features, and the graph at it."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from copula_ppl._data.features import FeatureSchema, mask_extreme_values
from copula_ppl._data.tables import Table, TableLike
from copula_ppl._estimator import MultiTaskCopula
from copula_ppl._numerics.linear_algebra import scale_to_unit_diagonal
from copula_ppl.dependence import Archimedean, CopulaNetwork, TreeCopula

_CHUNK_ELEMENTS = 2**22


class EdgeStrengths(NamedTuple):
    """The (row, task, task) edge strengths, and the name of their measure. A directed edge is at [parent, child]."""

    strengths: np.ndarray
    measure: str
    is_directed: bool = False


def check_model(model: object, plot_name: str, expected_class: type = MultiTaskCopula) -> None:
    if not isinstance(model, expected_class):
        raise ValueError(f"{plot_name} needs a fitted {expected_class.__name__}, got {type(model).__name__}.")
    check_is_fitted(model)


def check_graph(model: MultiTaskCopula, plot_name: str) -> None:
    check_model(model, plot_name)
    if isinstance(model.dependence_, Archimedean):
        raise ValueError(
            f"{plot_name} needs a graph, and an Archimedean copula has none: all pairs have the same Kendall's tau. "
            "Use pairs, or predict_dist(X).kendall_tau()."
        )
    if len(model.task_names_) < 2:
        raise ValueError(f"{plot_name} needs at least two outputs, but the model has only {model.task_names_[0]!r}.")


def get_training_features(model: MultiTaskCopula) -> Table[FeatureSchema]:
    """Return the encoded training features, which `model` has no public attribute for."""
    return model._dataset.features


def read_feature_row(model: MultiTaskCopula, x: TableLike | None, argument: str) -> np.ndarray:
    """Return the user's columns of `x`, with the shape (1, feature). Omitted ones are at their median or mode."""
    features = get_training_features(model)
    schema = features.columns.raw_schema
    if isinstance(x, pd.Series):
        x = x.to_dict() if schema.is_named else x.to_numpy()
    if x is not None and not isinstance(x, Mapping):
        if np.ndim(x) < 2 and not hasattr(x, "columns"):
            is_temporal = np.asarray(x).dtype.kind in "mM"
            x = np.array(x, dtype=None if is_temporal else object).reshape(1, -1)
            if np.size(x) < len(schema):
                raise ValueError(
                    f"{argument} has only {np.size(x)} of the {len(schema)} features. Pass a complete row, or a "
                    f"dict of some by name, such as {{{schema.names[0]!r}: ...}}."
                )
        if len(row := features.columns.read_raw_values(x, argument)) != 1:
            raise ValueError(f"{argument} must be one row of features, but has {len(row)}.")
        return row
    columns = zip(features.values.T, schema.levels, strict=False)
    row = np.array([[_compute_default_value(column, levels is not None) for column, levels in columns]])
    is_complete = set(schema.names) <= set(x or ())  # A complete row of a frame may have further columns.
    for name, value in (x or {}).items():
        if is_complete and name not in schema.names:
            continue
        if np.ndim(value):
            raise ValueError(f"{argument}[{name!r}] must be one value, got {value!r}.")
        index = schema.index(name, argument)
        row[0, index] = schema.encode_column(index, pd.Series([value]), argument)[0]
    return mask_extreme_values(row, schema, features.columns.valid_ranges, argument)


def _compute_default_value(column: np.ndarray, is_categorical: bool) -> float:
    if is_categorical:
        return float(pd.Series(column).mode()[0])
    return float(np.quantile(column, 0.5, method="lower"))  # An observed value, so a 0/1 feature is 0 or 1.


def compute_graphs(model: MultiTaskCopula, rows: Table) -> EdgeStrengths:
    dependence = model.dependence_
    if not isinstance(dependence, TreeCopula | CopulaNetwork):
        return EdgeStrengths(compute_partial_correlations(dependence.precision(rows)), "partial correlation")
    edge_table = dependence.summary(rows)
    index_by_name: dict[Hashable, int] = {name: task for task, name in enumerate(model.task_names_)}
    is_tree = isinstance(dependence, TreeCopula)
    *endpoint_columns, strength_column = ("task_a", "task_b", "tau") if is_tree else ("parent", "child", "strength")
    first_indices, second_indices = (
        np.array([index_by_name[name] for name in edge_table[key]], int) for key in endpoint_columns
    )
    strengths = np.zeros((len(rows), len(index_by_name), len(index_by_name)))
    strengths[edge_table["row"].to_numpy(int), first_indices, second_indices] = edge_table[strength_column].to_numpy(
        float
    )
    return (
        EdgeStrengths(strengths + strengths.mT, "Kendall's tau")
        if is_tree
        else EdgeStrengths(strengths, "strength", True)
    )


def compute_average_graph(model: MultiTaskCopula, max_row_count: int) -> tuple[EdgeStrengths, np.ndarray]:
    """Return the mean graph over evenly spaced training rows, and the (task, task) mean absolute strengths."""
    features = get_training_features(model)
    row_indices = np.arange(0, len(features), -(-len(features) // max_row_count))
    strength_sum = np.zeros((len(model.task_names_), len(model.task_names_)))
    absolute_strength_sum = np.zeros_like(strength_sum)
    chunk_count = min(-(-len(row_indices) * strength_sum.size // _CHUNK_ELEMENTS), len(row_indices))
    for chunk_indices in np.array_split(row_indices, chunk_count):
        graphs = compute_graphs(model, features.take(chunk_indices))
        strength_sum += graphs.strengths.sum(0)
        absolute_strength_sum += np.abs(graphs.strengths).sum(0)
    return graphs._replace(strengths=strength_sum[None] / len(row_indices)), absolute_strength_sum / len(row_indices)


def compute_partial_correlations(precision: np.ndarray) -> np.ndarray:
    """Return the (..., task, task) partial correlations, with a zero diagonal."""
    return np.where(np.eye(precision.shape[-1], dtype=bool), 0.0, 0.0 - scale_to_unit_diagonal(np.asarray(precision)))
