"""Joint prediction regions with the coverage guarantee of split conformal prediction."""

import copy
import math
from dataclasses import replace
from fractions import Fraction
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from copula_ppl._data.alignment import check_index_alignment
from copula_ppl._data.tables import Table, TableLike
from copula_ppl._estimator import MultiTaskCopula
from copula_ppl._evaluation.scorers import unwrap_estimator
from copula_ppl._evaluation.splits import check_row_count
from copula_ppl._runtime.validation import check_choice, check_number
from copula_ppl.prediction import (
    JointDistribution,
    compute_box_bounds,
    compute_box_nonconformity,
    compute_density_nonconformity,
)
from copula_ppl.storage import Savable, raise_rows_needed, register_state

_SHAPES = ("box", "density")

_TIE_TOLERANCE = 1e-9
"""A score within this of the threshold is a tie, as discrete outputs have, and its row is inside the region."""


@register_state("conformal_region")
class ConformalRegion(Savable, BaseEstimator):
    """A region for all outputs at once, which contains a new row with a probability of at least `level`.

    The guarantee holds whether or not the model is right, on average over the rows, if new rows are exchangeable with
    the calibration rows and the model was not fitted on those.

    Parameters
    ----------
    model
        A fitted `MultiTaskCopula`, or a pipeline or a search that ends in one. Neither `fit` nor `clone` changes it.
    level
        The coverage, in (0, 1).
    shape
        `"box"`: an interval for each output. The copula divides the error rate among their ends to minimise the volume.
        `"density"`: a highest-density set, which is smaller, and has `contains` but no bounds.

    Attributes
    ----------
    model_
        The model as it was in `fit`. A later refit of `model` does not change the region.
    threshold_
        The largest nonconformity score inside the region. For a box it multiplies the normal scores of the model's own
        box, so a value above 1 means that the model was overconfident.
    level_, shape_
        The settings that `threshold_` belongs to.
    """

    _calibration_tables: tuple[Table, Table] | None

    def __init__(self, model: BaseEstimator, level: float = 0.9, shape: str = "box") -> None:
        self.model = model
        self.level = level
        self.shape = shape

    def __sklearn_clone__(self) -> Self:
        return type(self)(self.model, self.level, self.shape)

    def fit(self, X: TableLike | None, Y: TableLike) -> Self:
        """Calibrate the region on rows that the model has not seen, whose outputs `Y` are complete and exact.

        Raises
        ------
        ValueError
            If there are fewer than `level / (1 - level)` rows.
        """
        check_number("level", self.level, 0, 1)
        check_choice("shape", self.shape, _SHAPES)
        joint, outputs = _read_rows(self.model, X, Y)
        self.threshold_ = _compute_threshold(joint, outputs, float(self.level), self.shape)
        self._calibration_tables = None
        if isinstance(self.model, MultiTaskCopula):
            features = self.model._dataset.features.columns.raw_schema.read(X, "X", allow_missing=True)
            self._calibration_tables = (
                replace(features, values=features.values.copy()),
                replace(outputs, values=outputs.values.copy()),
            )
        self.model_ = _freeze_model(self.model)
        self.level_ = float(self.level)
        self.shape_ = self.shape
        return self

    def contains(self, X: TableLike | None, Y: TableLike) -> np.ndarray:
        """Return whether each row of `Y` lies in the region at its row of `X`, (row,)."""
        check_is_fitted(self)
        scores = _compute_nonconformity(*_read_rows(self.model_, X, Y), self.level_, self.shape_)
        return scores <= self.threshold_ + _TIE_TOLERANCE

    def predict(self, X: TableLike | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the (row, task) lower and upper bounds of the box, both inclusive."""
        check_is_fitted(self)
        if self.shape_ != "box":
            raise ValueError(
                "predict returns the bounds of a box, and a region of shape='density' is not one. Use contains, or fit "
                "with shape='box'."
            )
        model, features = unwrap_estimator(self.model_, X)
        return compute_box_bounds(model.predict_dist(features), self.level_, self.threshold_ + _TIE_TOLERANCE)

    def _remove_training_rows(self) -> Self:
        """Return a copy without training or calibration rows, which is calibrated for the model without them."""
        region = copy.copy(self)
        region.model = region.model_ = self._get_savable_model()._remove_training_rows()
        region._calibration_tables = None
        if region.model_ is not self.model_:
            if self._calibration_tables is None:
                raise_rows_needed("its threshold must be recomputed, and its file has no calibration rows. Refit it.")
            features, outputs = self._calibration_tables
            region.threshold_ = _compute_threshold(
                region.model_.predict_dist(features), outputs, self.level_, self.shape_
            )
        return region

    def _create_probe(self) -> dict[str, Any]:
        return self._get_savable_model()._create_probe()

    def _evaluate_probe(self, probe: dict[str, Any]) -> dict[str, np.ndarray]:
        return self._get_savable_model()._evaluate_probe(probe) | {"threshold": np.array([self.threshold_])}

    def _get_savable_model(self) -> MultiTaskCopula:
        if not isinstance(self.model_, MultiTaskCopula):
            raise ValueError(f"Cannot save a region whose model is a {type(self.model_).__name__}. Use pickle.")
        return self.model_


def _read_rows(estimator: BaseEstimator, X: TableLike | None, Y: TableLike) -> tuple[JointDistribution, Table]:
    """Return the distribution at `X`, and the outputs, which must have no missing value."""
    check_index_alignment(X=X, Y=Y)
    model, features = unwrap_estimator(estimator, X, "model")
    outputs = model._dataset.outputs.columns.read(Y, "Y", allow_missing=True)
    check_row_count(features, len(outputs))
    if (missing_mask := np.isnan(outputs.values)).any():
        row, task = np.argwhere(missing_mask)[0]
        raise ValueError(
            f"Column {model.task_names_[task]!r} of Y has a missing value, in row {row}, but a region needs every "
            "output. Drop the incomplete rows; the coverage then holds for complete rows."
        )
    return model.predict_dist(features), outputs


def _compute_threshold(joint: JointDistribution, outputs: Table, level: float, shape: str) -> float:
    """Return the order statistic of the calibration rows' nonconformity that gives the coverage `level`."""
    exact_level = Fraction(level).limit_denominator(10**12)  # Exactly 9/10 for the float 0.9.
    rank = math.ceil(exact_level * (len(outputs) + 1))
    if rank > len(outputs):
        raise ValueError(
            f"level={level} needs at least {math.ceil(exact_level / (1 - exact_level))} calibration rows, but Y has "
            f"{len(outputs)}. Pass more rows, or a lower level."
        )
    return float(np.sort(_compute_nonconformity(joint, outputs, level, shape))[rank - 1])


def _compute_nonconformity(joint: JointDistribution, outputs: Table, level: float, shape: str) -> np.ndarray:
    if shape == "box":
        return compute_box_nonconformity(joint, outputs, level)
    return compute_density_nonconformity(joint, outputs)


def _freeze_model(model: BaseEstimator) -> BaseEstimator:
    """Return a copy that a refit of `model` does not change. `MultiTaskCopula.fit` only replaces attributes."""
    if not isinstance(model, MultiTaskCopula):
        return copy.deepcopy(model)
    frozen = copy.copy(model)
    frozen.mesh = model.mesh
    return frozen
