"""Events on the outputs: a value or a range for each entry, in the user's units and as a box of normal scores."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from copula_ppl.dependence import Copula
from copula_ppl.prediction._marginal import MarginalPredictive

_MAX_SCORE = -ndtri(np.finfo(float).tiny)

_MIN_INTERVAL_WIDTH = 1e-6
"""An atom whose scores span less than this counts as a point, because their difference has lost its digits."""


class Region(NamedTuple):
    """For each (row, task) entry, the event that it lies in `(low, high]`, and equals `value` unless that is NaN.

    Attributes
    ----------
    lower_score, upper_score
        The same event as a box of normal scores; see `Copula`.
    marginal_log_density
        The factor that the box's measure omits: the marginal log density of an entry whose score is exact, `-inf` for
        an entry that is impossible, and otherwise zero.
    """

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    lower_score: np.ndarray
    upper_score: np.ndarray
    marginal_log_density: np.ndarray

    @classmethod
    def create_unconstrained(cls, shape: tuple[int, ...]) -> Region:
        """Return the region that contains every value."""
        return cls(*(np.full(shape, fill_value) for fill_value in (np.nan, -np.inf, np.inf, -np.inf, np.inf, 0.0)))

    @classmethod
    @np.errstate(invalid="ignore")
    def from_values(cls, marginals: MarginalPredictive, y: np.ndarray) -> Region:
        """Return the region in which each entry equals `y`, or is unconstrained where `y` is NaN."""
        missing_mask = np.isnan(y)
        infinity = np.full(y.shape, np.inf)
        upper, log_density = marginals.compute_scores_and_log_densities(y)
        lower = upper
        if marginals.has_atoms.any():
            lower = np.where(marginals.has_atoms, marginals.compute_left_scores(y), upper)
        point_mask = ~(upper - lower > _MIN_INTERVAL_WIDTH)
        # Inside the support, a score is infinite only where a user's CDF has rounded to zero or one.
        z = np.nan_to_num(upper, posinf=_MAX_SCORE, neginf=-_MAX_SCORE)
        lower = np.where(missing_mask, -np.inf, np.where(point_mask, z, lower))
        upper = np.where(missing_mask, np.inf, np.where(point_mask, z, upper))
        log_density = np.where(missing_mask | ~point_mask, 0, np.where(np.isnan(log_density), -np.inf, log_density))
        return cls(y, -infinity, infinity, lower, upper, log_density)

    @classmethod
    def from_ranges(cls, marginals: MarginalPredictive, low: np.ndarray, high: np.ndarray) -> Region:
        """Return the region in which each entry lies in `(low, high]`. NaN means no bound."""
        low = np.fmax(low, -np.inf)
        high = np.fmin(high, np.inf)
        lower, upper = (
            np.where(np.isinf(bound), bound, marginals.compute_scores(bound)) if np.isfinite(bound).any() else bound
            for bound in (low, high)
        )
        return cls(np.full(low.shape, np.nan), low, high, lower, upper, np.where(lower < upper, 0, -np.inf))

    @classmethod
    def from_observations(
        cls, marginals: MarginalPredictive, y: np.ndarray, censored: np.ndarray | None, upper: np.ndarray | None = None
    ) -> Region:
        """Return the region of the values `y` with the censoring codes `censored` and the limits `upper`."""
        if censored is None:
            return cls.from_values(marginals, y)
        range_region = cls.from_ranges(
            marginals, np.where(censored > 0, y, np.nan), np.where(censored < 0, y, np.nan if upper is None else upper)
        )
        return range_region.select_entries(censored != 0, cls.from_values(marginals, y))

    @property
    def has_value(self) -> np.ndarray:
        """Whether each entry is fixed at a value."""
        return ~np.isnan(self.value)

    @property
    def is_interval(self) -> np.ndarray:
        """Whether each entry's score is neither exact nor unconstrained."""
        return (self.lower_score < self.upper_score) & (np.isfinite(self.lower_score) | np.isfinite(self.upper_score))

    def select_rows(self, rows: np.ndarray | slice) -> Region:
        return Region(*(field[rows] for field in self))

    def select_entries(self, mask: np.ndarray, other_region: Region) -> Region:
        """Return this region where `mask` is true, and `other_region` elsewhere."""
        return Region(*(np.where(mask, *fields) for fields in zip(self, other_region, strict=True)))

    def intersect(self, other_region: Region) -> Region:
        """Return the event that both this region and `other_region` hold."""
        value = np.fmax(self.value, other_region.value)
        low = np.fmax(self.low, other_region.low)
        high = np.fmin(self.high, other_region.high)
        lower = np.maximum(self.lower_score, other_region.lower_score)
        upper = np.minimum(self.upper_score, other_region.upper_score)
        range_region = Region(value, low, high, lower, upper, np.where(lower < upper, 0, -np.inf))
        result = self.select_entries(self.has_value, other_region.select_entries(other_region.has_value, range_region))
        impossible_mask = (np.fmin(self.value, other_region.value) < value) | (value <= low) | (value > high)
        impossible_mask |= (self.marginal_log_density == -np.inf) | (other_region.marginal_log_density == -np.inf)
        log_density = np.where(impossible_mask, -np.inf, result.marginal_log_density)
        return result._replace(low=low, high=high, marginal_log_density=log_density)

    @np.errstate(all="ignore")
    def compute_log_measure(self, copula: Copula) -> np.ndarray:
        """Return each row's log density of the continuous values plus the log probability of the rest given them."""
        log_measures = self.marginal_log_density.sum(1)
        if len(row_indices := np.flatnonzero(log_measures > -np.inf)):
            log_measures[row_indices] += copula.take(row_indices).log_measure(
                self.lower_score[row_indices], self.upper_score[row_indices]
            )
        return np.where(np.isnan(log_measures), -np.inf, log_measures)
