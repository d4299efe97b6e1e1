"""The copy of a fitted model that `save(include_training_data=False)` writes, which holds no training row.

Like the migrations, the rules refer to stored classes by their tags. A class whose tag is not listed as free of rows is
refused, so a new kind of state cannot put rows into such a file unnoticed.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from copula_ppl.storage._knots import MIN_KNOT_ROWS, merge_rare_knots, round_knots
from copula_ppl.storage._registry import TAG_BY_CLASS, is_named_tuple, is_package_member, register_state

_ROW_FREE_TAGS = (
    "custom.",
    "data.",
    "dependence.",
    "distributions.",
    "families.",
    "formula.",
    "inference.",
    "linear.",
    "marginals.",
    "mixture.",
    "multi_task_copula",
    "numerics.",
    "priors.",
    "stacking.external_forecasts",
    "stacking.forecast_summaries",
    "stacking.prediction_link",
    "stacking.stack",
    "stacking.task_forecast",
    "storage.removed_rows",
    "warm_start_state",
)
"""The prefixes of the tags whose states hold no training row once `_RULES` have been applied."""

_OTHER_MARGINALS = "Fit cp.Linear(), whose formula can have smooths, cp.ExternalForecasts or your own NumPyro function."
_REQUIREMENTS: dict[str | tuple[str, ...], str] = {
    ("stacking.", "gaussian_process.", "kernels."): (
        "its marginals are a stack of learners or a Gaussian process, whose kernels and inducing points hold training "
        f"rows. {_OTHER_MARGINALS}"
    ),
    ("forecasting.", "dependence.graph_recursion"): "a forecaster predicts from its latest rows.",
    "links.": "CollectiveLinkGP stores a posterior for each user and item, and the ratings that link them.",
}
"""By the prefixes of tags, why those states need the training rows."""

_RANGE_STEPS_PER_STD = 16
"""The ends of a feature's range, which are training values, are rounded to this fraction of its standard deviation."""


@register_state("storage.removed_rows")
@dataclass(frozen=True)
class RemovedRows:
    """Replaces a table of training rows. Reading any attribute but these raises a ValueError.

    Attributes
    ----------
    columns
        The table's schema.
    censored
        For the outputs, an array without rows if some were censored, and otherwise None.
    """

    columns: Any = None
    censored: np.ndarray | None = None

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Pickle, copy and IPython look up optional methods.
            raise AttributeError(name)
        self.__len__()

    def __len__(self) -> NoReturn:
        raise ValueError(
            "This call needs the training rows, and the model was saved with include_training_data=False. Use the "
            "model that was fitted, or a file that was saved with its training data. Predictions do not need them."
        )


class Redactor:
    """Copies the stored states of a model without their training rows.

    Attributes
    ----------
    features
        The (row, column) training features, or None if they are unknown.
    identifier_indices
        The indices of the categorical features in which every row has another level. Those levels are removed.
    """

    def __init__(self, features: np.ndarray | None = None, identifier_indices: tuple[int, ...] = ()) -> None:
        self.features = features
        self.identifier_indices = identifier_indices
        self._copies: dict[int, tuple[object, object]] = {}

    def redact(self, value: Any) -> Any:
        """Return `value` without training rows, or raise a ValueError that names the part which needs them."""
        if type(value) in (list, tuple):
            return type(value)(map(self.redact, value))
        if type(value) is dict:
            return {key: self.redact(item) for key, item in value.items()}
        if id(value) not in self._copies:
            self._copies[id(value)] = value, self._redact_object(value)
        return self._copies[id(value)][1]

    def _redact_object(self, value: Any) -> Any:
        tag = TAG_BY_CLASS.get(type(value))
        if tag is None:
            if hasattr(value, "features_") and any(map(is_package_member, type(value).__mro__)):
                raise_rows_needed(f"the fitted attributes of your {type(value).__name__} may hold any data.")
            return value
        if not tag.startswith(_ROW_FREE_TAGS) or tag.startswith("dependence.graph_recursion"):
            reasons = (reason for prefixes, reason in _REQUIREMENTS.items() if tag.startswith(prefixes))
            raise_rows_needed(next(reasons, f"its {type(value).__name__} holds training rows."))
        if tag in ("data.table", "data.observations"):
            censored = getattr(value, "censored", None)
            return RemovedRows(self.redact(value.columns), None if censored is None else censored[:0])
        if tag == "dependence.training_scores":
            return RemovedRows()
        fields = value._asdict() if is_named_tuple(type(value)) else vars(value)
        changes = _RULES[tag](value, self) if tag in _RULES else {}
        fields = {name: self.redact(changes.get(name, item)) for name, item in fields.items()}
        if is_named_tuple(type(value)):
            return value._replace(**fields)
        result = copy.copy(value)
        vars(result).update(fields)
        return result


def raise_rows_needed(reason: str) -> NoReturn:
    """Raise the ValueError of a model that cannot be saved without its training rows, for this `reason`."""
    raise ValueError(f"This model cannot be saved with include_training_data=False: {reason}")


def _redact_factor_model(model: Any, redactor: Redactor) -> dict[str, Any]:
    """Round the bounds of imputations inward, so that they stay in the domain of any function of the feature."""
    steps = model.std / _RANGE_STEPS_PER_STD
    return {
        name: model.mean + np.trunc((getattr(model, name) - model.mean) / steps) * steps
        for name in ("minimum", "maximum")
    }


def _redact_design(design: Any, redactor: Redactor) -> dict[str, Any]:
    """Round the standardised range outward, which changes no prediction within it."""
    return {
        "minimum": np.floor(design.minimum * _RANGE_STEPS_PER_STD) / _RANGE_STEPS_PER_STD,
        "maximum": np.ceil(design.maximum * _RANGE_STEPS_PER_STD) / _RANGE_STEPS_PER_STD,
    }


def _redact_variable(variable: Any, redactor: Redactor) -> dict[str, Any]:
    """Move the knots of a formula's spline off the training values, or raise a ValueError for a level of one row."""
    if variable.kind == "spline":
        knots = round_knots(variable.nodes)
        return {"nodes": knots, "matrix": variable.evaluate_spline(knots)}
    if variable.kind == "levels":
        assert redactor.features is not None
        if (np.unique(variable.expression.evaluate(redactor.features), return_counts=True)[1] == 1).any():
            raise_rows_needed(f"a level of {variable.name!r} has one training row, which its effect would reveal.")
    return {}


def _redact_feature_schema(schema: Any, redactor: Redactor) -> dict[str, Any]:
    """Remove the identifiers' levels, and the fill values that imputation never reads, which are the first row."""
    fill_values = schema.fill_values.copy()
    fill_values[schema.factor_model.column_indices] = 0

    def remove_identifiers(levels: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(() if index in redactor.identifier_indices else item for index, item in enumerate(levels))

    raw_schema = copy.copy(schema.raw_schema)
    vars(raw_schema)["levels"] = remove_identifiers(raw_schema.levels)
    return {"fill_values": fill_values, "levels": remove_identifiers(schema.levels), "raw_schema": raw_schema}


def _redact_coordinate(coordinate: Any, redactor: Redactor) -> dict[str, Any]:
    """Replace the knots of a numeric feature's rank that are rare training values."""
    if coordinate.feature_index in redactor.identifier_indices:
        raise_rows_needed("the copula depends on a feature that identifies the training rows. Drop that column.")
    if coordinate.is_categorical:
        return {}
    if coordinate.row_counts is None:  # The model is from a file of format 3 or earlier.
        if redactor.features is None:
            raise_rows_needed("it was loaded from a file that does not record which knots are rare values. Refit it.")
        column = np.sort(redactor.features[:, coordinate.feature_index])
        row_counts = np.searchsorted(column, coordinate.knots, "right") - np.searchsorted(column, coordinate.knots)
    else:
        row_counts = coordinate.row_counts
    knots, values = merge_rare_knots(coordinate.knots, coordinate.values, row_counts)
    # With these counts, a second redaction changes nothing.
    return {"knots": knots, "values": values, "row_counts": np.full(len(knots), MIN_KNOT_ROWS)}


def _check_anchors(model: Any, redactor: Redactor) -> dict[str, Any]:
    """Raise a ValueError if an anchor of SpaGraphR is the point of one training row, whose scores its graph has."""
    training_scores = getattr(model, "_training_scores", RemovedRows())
    if not isinstance(training_scores, RemovedRows) and training_scores.points.shape[1]:
        points, counts = np.unique(training_scores.points.round(10), axis=0, return_counts=True)
        single_points = set(map(tuple, points[counts == 1].tolist()))
        if single_count := sum(tuple(point) in single_points for point in model.anchors_.points.round(10).tolist()):
            raise_rows_needed(
                f"{single_count} of the graph's {len(model.anchors_.points)} anchors are single training rows. "
                "Fit cp.SpaGraphR with a smaller num_layers or num_seeds, or cp.StaticGraph()."
            )
    return {}


_RULES: dict[str, Callable[[Any, Redactor], dict[str, Any]]] = {
    "data.dataset": lambda dataset, _: {"observation_ids": None},
    "data.factor_model": _redact_factor_model,
    "data.feature_schema": _redact_feature_schema,
    "data.standardisation": _redact_design,
    "dependence.coordinate": _redact_coordinate,
    "dependence.spagraphr": lambda model, redactor: _check_anchors(model, redactor) | {"_replicates": {}},
    "dependence.static_graph": lambda model, _: {"_replicates": {}},
    "formula.variable": _redact_variable,
    "marginals.fitted_marginals": lambda fitted, _: {"log_scores": fitted.log_scores[:0], "rows": None},
    "marginals.model_inputs": lambda inputs, _: vars(inputs[:0]),
    "marginals.scores": lambda scores, _: {"lower": scores.lower[:0], "upper": scores.upper[:0]},
    # No settings equal the empty string, so the next fit is cold.
    "warm_start_state": lambda state, _: {"settings": "", "row_hashes": state.row_hashes[:0]},
}
"""By tag, a function that returns the fields to replace."""
