"""The learners of the probabilities of point masses."""

from typing import NamedTuple

import numpy as np
from scipy.special import logit

from copula_ppl._numerics.ridge import Ridge, RidgeSmoother, fit_ridge
from copula_ppl.families import Bernoulli
from copula_ppl.marginals.kernels import TREE_COUNT, EncodedFeatures, Forest, fit_forest
from copula_ppl.storage import register_state

POINT_MASS_LEARNERS = ("linear", "spline", "forest")

_KNOTS = np.array([-1.0, 0.0, 1.0])
"""The knots of the linear splines, in standard deviations of each feature."""

_LEAF_ROWS = 15
"""A leaf of this size estimates a probability to about 0.1."""

_PRIOR_WEIGHT = 0.05
"""The weight of the overall frequency in the forest's probabilities, which keeps their log odds finite."""


@register_state("stacking.point_mass_learners")
class PointMassLearners(NamedTuple):
    """Learners of the indicators of all point masses.

    Attributes
    ----------
    columns
        By the name of a logit, the indices of the indicators of the tasks that have it.
    frequencies
        Each indicator's smoothed mean.
    """

    columns: dict[str, np.ndarray]
    frequencies: np.ndarray
    linear: Ridge
    spline: Ridge
    forest: Forest

    def predict(self, features: EncodedFeatures) -> dict[str, np.ndarray]:
        """Return, by the name of a logit, the centred (row, learner, task) log odds."""
        return self._stack_log_odds(
            self.linear(features.compressed),
            self.spline(_expand_splines(features.compressed)),
            self.forest(features.compressed),
        )

    def _stack_log_odds(
        self, linear: np.ndarray, spline: np.ndarray, probabilities: np.ndarray
    ) -> dict[str, np.ndarray]:
        smoothed_probabilities = probabilities + _PRIOR_WEIGHT * (self.frequencies - probabilities)
        log_odds = np.stack([linear, spline, logit(smoothed_probabilities) - logit(self.frequencies)], 1)
        return {name: log_odds[..., indices] for name, indices in self.columns.items()}


def fit_point_mass_learners(
    features: EncodedFeatures, indicators: dict[str, np.ndarray], blocks: np.ndarray, rng: np.random.Generator
) -> tuple[PointMassLearners, dict[str, np.ndarray]]:
    """Return the learners of the (row, task) `indicators` with NaN for missing values, and their held-out results."""
    indicator_matrix = np.hstack(list(indicators.values()))
    offsets = np.cumsum([values.shape[1] for values in indicators.values()])
    column_indices = dict(zip(indicators, np.split(np.arange(offsets[-1]), offsets[:-1]), strict=True))
    frequencies = (np.nansum(indicator_matrix, 0) + 0.5) / ((~np.isnan(indicator_matrix)).sum(0) + 1)
    linked_indicators = np.column_stack([Bernoulli().link_indicators(column) for column in indicator_matrix.T])
    linear_learner, linear_predictions = fit_ridge(RidgeSmoother(features.compressed, blocks), linked_indicators)
    spline_learner, spline_predictions = fit_ridge(
        RidgeSmoother(_expand_splines(features.compressed), blocks), linked_indicators
    )
    filled_indicators = np.where(np.isnan(indicator_matrix), frequencies, indicator_matrix)
    forest, forest_predictions = fit_forest(features.compressed, filled_indicators, blocks, TREE_COUNT, _LEAF_ROWS, rng)
    learners = PointMassLearners(column_indices, frequencies, linear_learner, spline_learner, forest)
    return learners, learners._stack_log_odds(linear_predictions, spline_predictions, forest_predictions)


def _expand_splines(basis: np.ndarray) -> np.ndarray:
    """Return the (row, feature) `basis` followed by each feature's distances from the knots."""
    return np.c_[basis, np.abs(basis[..., None] - _KNOTS).reshape(len(basis), -1)]
