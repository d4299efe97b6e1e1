"""Average contrasts and slopes of the mean outputs, as posterior draws."""

import warnings
from collections.abc import Hashable, Iterable, Mapping, Set
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.tables import TableLike
from copula_ppl._diagnostics.draws import create_coordinate, escape_slashes
from copula_ppl._diagnostics.interventions import (
    GroupColumns,
    Population,
    compute_average_means,
    decode_feature_values,
    is_feature_categorical,
    read_population,
    restore_raw_values,
)
from copula_ppl._runtime.executor import get_executor
from copula_ppl._runtime.validation import check_choice
from copula_ppl.marginals import FittedMarginals

if TYPE_CHECKING:
    import xarray

_SMOOTH_STEP = 1e-4
_SECANT_STEP = 0.05
"""The half-width of a central difference, in standard deviations of the feature: for a differentiable mean, and for
one with jumps, such as a forest's or a calendar term's."""

_MAX_SHOWN_LEVELS = 8
_RESERVED_DIMS = ("chain", "draw", "task")


def estimate_effects(
    fitted: FittedMarginals,
    dataset: Dataset,
    feature: Hashable,
    values: Iterable[object] | None,
    X: TableLike | None,
    by: GroupColumns,
    scale: str,
) -> xarray.DataArray:
    """Return the draws that `MultiTaskCopula.estimate_effects` documents. Call it in the runtime scope."""
    import xarray  # Importing it is slow.

    check_choice("scale", scale, ("difference", "ratio"))
    population = read_population(dataset, feature, X, by)
    fitted = fitted.bind_labels(X)
    tasks = dataset.outputs.columns
    feature_index = population.feature_index
    name = population.schema.names[feature_index]
    training_values = restore_raw_values(dataset.features)[:, feature_index]
    training_values = training_values[~np.isnan(training_values)]
    distinct_values = np.unique(training_values)
    is_categorical = is_feature_categorical(fitted, population)
    has_secant = population.schema.levels[feature_index] is None and len(distinct_values) == 2
    if values is None and is_categorical and not has_secant:
        raise ValueError(
            f"The feature {name!r} is categorical, so it has no slope. Pass values=(reference, level), with two of "
            f"{_format_levels(population, distinct_values)}."
        )
    if values is None and len(distinct_values) > 2:
        population = population.select_rows(~np.isnan(population.feature_values))
        if not len(population.weights):
            raise ValueError(f"The slope of {name!r} needs its values, and X has none. Add them, or pass values.")
        is_smooth = fitted.derive_inputs is None and feature_index not in population.schema.date_indices
        is_smooth &= fitted.model.get_feature_usage(feature_index) == "smooth"
        lower, upper = _choose_endpoints(population.feature_values, distinct_values, training_values.std(), is_smooth)
        coefficients = np.array([[-1 / (upper - lower), 1 / (upper - lower)], np.full((2, len(lower)), 0.5)])
        derivatives, means = compute_average_means(fitted, tasks, population, [lower, upper], coefficients)
        effects = derivatives
        if scale == "ratio":
            _warn_if_sign_changes(means, means, tasks.names)
            effects = np.exp(derivatives / means)
    else:
        endpoints = (
            distinct_values if values is None else _read_values(population, values, distinct_values, is_categorical)
        )
        get_executor().check_consistent(values=endpoints)
        # The slope of a feature with two training values is their secant.
        unit_count = np.ptp(endpoints) if values is None else 1
        reference_means, means = compute_average_means(fitted, tasks, population, list(endpoints))
        effects = (means - reference_means) / unit_count
        if scale == "ratio":
            _warn_if_sign_changes(reference_means, means, tasks.names)
            effects = (
                means / reference_means if unit_count == 1 else np.abs(means / reference_means) ** (1 / unit_count)
            )

    chain_count = fitted.posterior.shape[0]
    draw_count = len(effects) // chain_count  # A few posterior draws are repeated, with one function draw each.
    coords: dict[str, object] = {"chain": np.arange(chain_count), "draw": np.arange(draw_count)}
    for column, labels in population.group_labels.items():
        dim = escape_slashes(str(column))
        coords[f"{dim}_group" if dim in _RESERVED_DIMS else dim] = labels.to_numpy()
    coords["task"] = create_coordinate(tasks.names)
    return xarray.DataArray(
        effects.reshape(chain_count, draw_count, *effects.shape[1:]),
        coords,
        list(coords),
        name="effect",
        attrs={"feature": str(name), "scale": scale, "estimand": "slope" if values is None else "contrast"},
    )


def _read_values(
    population: Population, values: Iterable[object], training_values: np.ndarray, is_categorical: bool
) -> np.ndarray:
    """Return the codes of the pair `values`. A level must be among the distinct `training_values`."""
    schema = population.schema
    feature_index = population.feature_index
    name = schema.names[feature_index]
    is_sequence = isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping | Set)
    pair = list(values) if is_sequence else []
    if len(pair) != 2:
        raise ValueError(f"values must be a pair (reference, value) of the feature {name!r}, got {values!r}.")
    codes = schema.raw_schema.encode_column(feature_index, pd.Series(pair), "values")
    for value, code in zip(pair, codes, strict=True):
        if np.isnan(code):
            raise ValueError(f"values must not be missing, got {values!r}.")
        if is_categorical and code not in training_values:
            raise ValueError(
                f"values has {value!r}, which is not among the training levels of {name!r}: "
                f"{_format_levels(population, training_values)}."
            )
        if any(column == feature_index and not lower <= code <= upper for column, lower, upper in schema.valid_ranges):
            raise ValueError(f"values has {value!r}, an extreme value of {name!r} that the model treats as missing.")
    return codes


def _format_levels(population: Population, codes: np.ndarray) -> str:
    levels = decode_feature_values(population.schema, population.feature_index, codes[:_MAX_SHOWN_LEVELS])
    return ", ".join(map(repr, levels.tolist())) + (", ..." if len(codes) > _MAX_SHOWN_LEVELS else "")


def _choose_endpoints(
    values: np.ndarray, distinct_values: np.ndarray, std: float, is_smooth: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (row,) endpoints of a finite difference at `values`, for a feature with these training values.

    A row inside the training range stays inside it, where the model is defined. Unless the mean `is_smooth`, the
    interval reaches the neighbouring training values, between which the mean may have a single jump.
    """
    step = np.maximum((_SMOOTH_STEP if is_smooth else _SECANT_STEP) * std, 1e-12 * np.abs(values))
    lower = values - step
    upper = values + step
    if not is_smooth:
        previous_indices = np.maximum(np.searchsorted(distinct_values, values, "left") - 1, 0)
        next_indices = np.minimum(np.searchsorted(distinct_values, values, "right"), len(distinct_values) - 1)
        is_inside = (values >= distinct_values[0]) & (values <= distinct_values[-1])
        lower = np.where(is_inside, np.minimum(lower, distinct_values[previous_indices]), lower)
        upper = np.where(is_inside, np.maximum(upper, distinct_values[next_indices]), upper)
    return (
        np.maximum(lower, np.minimum(values, distinct_values[0])),
        np.minimum(upper, np.maximum(values, distinct_values[-1])),
    )


def _warn_if_sign_changes(reference_means: np.ndarray, means: np.ndarray, task_names: tuple[Hashable, ...]) -> None:
    """Warn about the tasks whose (draw, ..., task) averages have both signs."""
    has_positive = ((reference_means >= 0) | (means >= 0)).any(0)
    has_negative = ((reference_means <= 0) | (means <= 0)).any(0)
    if (task_mask := (has_positive & has_negative).reshape(-1, len(task_names)).any(0)).any():
        names = [name for name, is_affected in zip(task_names, task_mask, strict=True) if is_affected]
        warnings.warn(
            f"The mean of the outputs {names} has both signs among the draws, so its ratio is not interpretable. "
            "Use scale='difference' for them.",
            stacklevel=4,
        )
