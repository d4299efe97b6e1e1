"""Linear terms that remove the regularisation bias of a flexible fit from the average effects of some features.

Kernels and forests shrink a treatment's effect, and attribute part of it to its confounders. Each term is a feature
less its regression on the other features: for a treatment, less its propensity score. With a weak prior on the term's
weight, the remaining bias is the product of the two regressions' errors, as in double machine learning.
"""

from typing import NamedTuple

import numpy as np

from copula_ppl._runtime.executor import get_executor
from copula_ppl.marginals.kernels._features import FeatureEncoding
from copula_ppl.marginals.kernels._kernel_ridge import fit_kernel_ridge
from copula_ppl.marginals.kernels._posterior_mean import PosteriorMean
from copula_ppl.storage import register_state

DEBIASING_PRIOR_SCALE = 0.5
"""The prior scale of a term's weight, in noise scales: one noise scale between the arms of a balanced treatment."""

_ROWS_PER_BINARY_TERM = 12
_ROWS_PER_OTHER_TERM = 40
"""A term of an irrelevant feature costs `1 / (2 * row_count)` nats a value, so the rows limit the number of terms."""

_MAX_BINARY_TERMS = 16
_MAX_OTHER_TERMS = 8
"""Each term costs a regression, and a parameter for each task."""

_MAX_LEVEL_COUNT = 4
"""A categorical feature with more levels is no treatment but a grouping, whose effects should be pooled."""

_MAX_CONTINUOUS_ROWS = 2000
"""With more rows, the learners barely shrink the average slope of a continuous feature."""

_MIN_RELEVANCE_FRACTION = 0.25
"""The part of the squared relevances that is uniform, since a confounder may act on the outputs only linearly."""


@register_state("kernels.debiasing_terms")
class DebiasingTerms(NamedTuple):
    """A map from the (row, column) points of a kernel to (row, term) residualised features.

    Attributes
    ----------
    column_indices
        Each term's column.
    feature_masks
        The (term, column) mask of the columns that encode the term's feature.
    is_level
        Whether each term is the indicator of a level. It is zero at an unseen level.
    regressions, offsets
        Each term's regression on the other columns, and its intercept.
    lower_bounds, upper_bounds
        The training range of each column, beyond which the terms are constant.
    """

    column_indices: np.ndarray
    feature_masks: np.ndarray
    is_level: np.ndarray
    regressions: tuple[PosteriorMean, ...]
    offsets: np.ndarray
    lower_bounds: np.ndarray
    upper_bounds: np.ndarray

    def __call__(self, points: np.ndarray) -> np.ndarray:
        points = np.clip(points, self.lower_bounds, self.upper_bounds)
        terms = points[:, self.column_indices] - self.offsets
        for index, (regression, feature_mask) in enumerate(zip(self.regressions, self.feature_masks, strict=True)):
            terms[:, index] -= regression(points * ~feature_mask)
        return np.where(self.is_level & (points @ self.feature_masks.T == 0), 0, terms)


def fit_debiasing_terms(
    encoding: FeatureEncoding,
    points: np.ndarray,
    relevance: np.ndarray,
    folds: np.ndarray,
    effective_row_count: float,
    rng: np.random.Generator,
    includes_continuous: bool = True,
) -> tuple[DebiasingTerms, np.ndarray]:
    """Return the terms, and their held-out (row, term) values. `relevance` is that of the outputs' kernels."""
    feature_indices = get_feature_indices(encoding)
    column_indices = _select_columns(encoding, points, feature_indices, effective_row_count, includes_continuous)
    feature_masks = feature_indices[column_indices, None] == feature_indices

    def fit_term(item: tuple[int, np.ndarray, np.random.Generator]) -> tuple[PosteriorMean, np.ndarray]:
        column, feature_mask, term_rng = item
        squared_relevances = relevance**2 * ~feature_mask
        metric = (
            np.sqrt(squared_relevances + _MIN_RELEVANCE_FRACTION * squared_relevances.mean() + 1e-12) * ~feature_mask
        )
        (regression,), predictions = fit_kernel_ridge(
            points * ~feature_mask, points[:, [column]], folds, metric, term_rng, linear_variance=1.0
        )
        return regression, points[:, column] - predictions[:, 0]

    arguments_by_term = list(zip(column_indices, feature_masks, rng.spawn(len(column_indices)), strict=True))
    fits = get_executor().map_tasks(fit_term, arguments_by_term, "the debiasing terms")
    residuals = np.reshape([fit[1] for fit in fits], (len(fits), len(points))).T
    offsets = residuals.mean(0)
    is_level = column_indices >= len(encoding.design.numeric_indices)
    regressions = tuple(fit[0] for fit in fits)
    terms = DebiasingTerms(column_indices, feature_masks, is_level, regressions, offsets, points.min(0), points.max(0))
    return terms, residuals - offsets


def get_feature_indices(encoding: FeatureEncoding) -> np.ndarray:
    """Return the feature of each column of the points, counting the numeric features and then the categorical ones."""
    column_counts = [1] * len(encoding.design.numeric_indices) + [len(levels) for levels in encoding.frequent_levels]
    return np.repeat(np.arange(len(column_counts)), column_counts) if sum(column_counts) else np.array([-1])


def _select_columns(
    encoding: FeatureEncoding,
    points: np.ndarray,
    feature_indices: np.ndarray,
    row_count: float,
    includes_continuous: bool,
) -> np.ndarray:
    """Return the terms' columns: the most balanced two-valued features, then each other kind if all of it fits."""
    design = encoding.design
    numeric_count = len(design.numeric_indices)
    binary_columns = [column for column in range(numeric_count) if column not in design.nonbinary_indices]
    level_columns = []
    for index, (_, _, level_count) in enumerate(design.categorical_features):
        columns = np.flatnonzero(feature_indices == numeric_count + index).tolist()
        if len(columns) == level_count == 2:
            binary_columns.append(columns[0])
        elif len(columns) == level_count <= _MAX_LEVEL_COUNT:
            level_columns += columns
    binary_columns.sort(key=lambda column: abs(np.mean(points[:, column] > points[:, column].mean()) - 0.5))
    selected_columns = binary_columns[: int(np.clip(row_count / _ROWS_PER_BINARY_TERM, 1, _MAX_BINARY_TERMS))]
    if len(selected_columns) + len(level_columns) <= min(row_count / _ROWS_PER_BINARY_TERM, _MAX_BINARY_TERMS):
        selected_columns += level_columns
    continuous_columns = [column for column in design.nonbinary_indices if column not in design.time_indices]
    max_count = min(row_count / _ROWS_PER_OTHER_TERM, _MAX_OTHER_TERMS)
    is_affordable = len(points) <= _MAX_CONTINUOUS_ROWS and len(selected_columns) + len(continuous_columns) <= max_count
    if includes_continuous and is_affordable:
        selected_columns += continuous_columns
    return np.array(sorted(selected_columns), int)
