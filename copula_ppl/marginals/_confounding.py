"""A test for the bias that a linear fit leaves in a treatment's effect if a confounder acts nonlinearly.

That bias is the product of two nonlinearities: the treatment's and the output's. A curvature too mild to improve
held-out predictions can therefore move an effect by several standard errors. The test has the form of Hausman's: it
finds the polynomial terms that predict the treatment, and measures how far they would move its coefficient.
"""

from collections.abc import Hashable

import numpy as np
from scipy import linalg, stats

from copula_ppl._data.tables import Table
from copula_ppl.marginals.kernels import FeatureEncoding

_MIN_ARM_FRACTION = 0.1
"""A two-valued column is a possible treatment if each of its values has this fraction of the rows."""

_MAX_ELEMENTS = 2**22
"""Of a larger table of features, evenly spaced rows are tested."""

_MIN_ROWS_PER_COLUMN = 5
_MAX_INTERACTING_FEATURES = 8
_MAX_ABS_VALUE = 3.0
"""In standard deviations. Features are clipped to it, so that no outlier dominates a power."""

_TREATMENT_TEST_LEVEL = 0.02
_OUTPUT_TEST_LEVEL = 0.2
"""The family-wise levels. The second is high, since a false positive only costs the time of a stack."""

_MIN_BIAS = 0.4
"""In standard errors. A 95% interval with this bias covers 93%."""


def find_confounded_feature(encoding: FeatureEncoding, X: Table, targets: np.ndarray) -> Hashable | None:
    """Return the name of a two-valued column whose linear effect on the (row, task) `targets` is biased, or None."""
    row_slice = slice(None, None, -(-X.values.size // _MAX_ELEMENTS))
    features = encoding(X.values[row_slice]).standardised
    targets = targets[row_slice]
    continuous_indices = list(encoding.design.nonbinary_indices)
    treatment_mask = np.abs((features > features.mean(0)).mean(0) - 0.5) <= 0.5 - _MIN_ARM_FRACTION
    treatment_mask[continuous_indices] = False
    if not continuous_indices or not treatment_mask.any() or len(features) < _MIN_ROWS_PER_COLUMN * features.shape[1]:
        return None
    terms = _create_polynomial_terms(features[:, continuous_indices])
    terms, treatments = np.split(
        _remove_linear_fit(np.c_[terms, features[:, treatment_mask]], features[:, ~treatment_mask]), [terms.shape[1]], 1
    )
    z_statistics = _compute_z_statistics(terms, treatments)
    significant_mask = np.abs(z_statistics) > stats.norm.isf(_TREATMENT_TEST_LEVEL / (2 * z_statistics.size))
    if not (treatment_indices := np.flatnonzero(significant_mask.any(0))).size:
        return None
    propensities = np.column_stack(
        [
            treatments[:, i] - _remove_linear_fit(treatments[:, i], terms[:, significant_mask[:, i]])
            for i in treatment_indices
        ]
    )
    threshold = stats.norm.isf(_OUTPUT_TEST_LEVEL / (2 * len(treatment_indices) * targets.shape[1]))
    observed_masks, task_patterns = np.unique(~np.isnan(targets.T), axis=0, return_inverse=True)
    for pattern_index, row_mask in enumerate(observed_masks):
        directions, residuals = np.split(
            _remove_linear_fit(
                np.c_[propensities, targets[:, task_patterns == pattern_index]][row_mask], features[row_mask]
            ),
            [len(treatment_indices)],
            1,
        )
        standard_errors = np.outer(np.linalg.norm(treatments[row_mask][:, treatment_indices], axis=0), residuals.std(0))
        biased_mask = np.abs(directions.T @ residuals) > _MIN_BIAS * standard_errors
        biased_mask &= np.abs(_compute_z_statistics(directions, residuals)) > threshold
        if biased_mask.any():
            column_index = np.flatnonzero(treatment_mask)[treatment_indices[biased_mask.any(1).argmax()]]
            return encoding.get_column_names(X.columns)[column_index]
    return None


def _create_polynomial_terms(values: np.ndarray) -> np.ndarray:
    """Return the squares and cubes of the standardised (row, feature) `values`, and the products of a few features."""
    values = np.clip(values, -_MAX_ABS_VALUE, _MAX_ABS_VALUE)
    first_indices, second_indices = np.triu_indices(values.shape[1] * (values.shape[1] <= _MAX_INTERACTING_FEATURES), 1)
    return np.c_[values**2, values**3, values[:, first_indices] * values[:, second_indices]]


def _remove_linear_fit(targets: np.ndarray, predictors: np.ndarray) -> np.ndarray:
    """Return the least-squares residuals of `targets` on an intercept and `predictors`, which may be collinear."""
    basis = linalg.orth(np.c_[np.ones(len(predictors)), predictors], 1e-9)
    return targets - basis @ (basis.T @ targets)


def _compute_z_statistics(left_columns: np.ndarray, right_columns: np.ndarray) -> np.ndarray:
    """Return the (left column, right column) z statistics of the inner products, robust to unequal variances."""
    return left_columns.T @ right_columns / np.sqrt(left_columns.T**2 @ right_columns**2 + 1e-12)
