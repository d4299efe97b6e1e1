"""The tabulated distribution of one row's weighted sum."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

_BIN_WIDTH = 0.02
"""The range of normal scores whose distinct values share a bin."""

_TIE_TOLERANCE = 1e-13
"""Values that differ by less than this, relative to the magnitude of their terms, differ by rounding only."""


class SumTable(NamedTuple):
    """Disjoint bins in increasing order, each uniform from `lower` to `upper`. A bin without width is an atom.

    Attributes
    ----------
    mass, mean
        Each bin's probability and mean.
    tolerance
        The rounding error of a value.
    """

    lower: np.ndarray
    upper: np.ndarray
    mass: np.ndarray
    mean: np.ndarray
    tolerance: float

    @classmethod
    def from_points(cls, values: np.ndarray, masses: np.ndarray, magnitude: float, is_discrete: bool) -> SumTable:
        """Return the table of the sorted `values`, whose terms have the typical absolute sum `magnitude`.

        A repeated value is an atom, and with `is_discrete` every value is.
        """
        values, masses = values[masses > 0], masses[masses > 0]
        tolerance = _TIE_TOLERANCE * magnitude
        is_new = np.diff(values, prepend=-np.inf) > tolerance
        is_atom = ~is_new | ~np.r_[is_new[1:], True] | is_discrete
        bin_indices = np.floor(ndtri(np.minimum(masses.cumsum(), 1 - 1e-16)) / _BIN_WIDTH)
        is_start = np.r_[True, (np.diff(bin_indices) > 0) | is_atom[:-1] | is_atom[1:]]
        start_indices = np.flatnonzero(is_new & is_start)
        lower = values[start_indices]
        upper = np.where(is_atom[start_indices], lower, values[np.r_[start_indices[1:], len(values)] - 1])
        mass = np.add.reduceat(masses, start_indices)
        return cls(
            lower, upper, mass, np.clip(np.add.reduceat(masses * values, start_indices) / mass, lower, upper), tolerance
        )

    @property
    def nbytes(self) -> int:
        return 4 * self.mass.nbytes

    def compute_cdf(self, values: np.ndarray) -> np.ndarray:
        """Return the probabilities of being at most `values`, and NaN for NaN."""
        indices = np.searchsorted(self.lower, values + self.tolerance, side="right") - 1
        width = (self.upper - self.lower)[indices]
        fractions = np.where(width > 0, (values - self.lower[indices]) / np.where(width > 0, width, 1), 1).clip(0, 1)
        cumulative_mass = self.mass.cumsum()
        probabilities = (cumulative_mass[indices] - (1 - fractions) * self.mass[indices]) / cumulative_mass[-1]
        return np.where(np.isnan(values), np.nan, np.where(indices < 0, 0, probabilities.clip(0, 1)))

    def compute_quantiles(self, levels: np.ndarray) -> np.ndarray:
        indices, fractions = self._locate_levels(levels)
        return self.lower[indices] + fractions * (self.upper - self.lower)[indices]

    def compute_tail_means(self, levels: np.ndarray, is_upper: bool) -> np.ndarray:
        """Return the means up to the quantiles at `levels`, or from those at `1 - levels`, with any atom there."""
        indices, fractions = self._locate_levels(1 - levels if is_upper else levels)
        table = self
        if is_upper:
            table = SumTable(-self.upper[::-1], -self.lower[::-1], self.mass[::-1], -self.mean[::-1], self.tolerance)
            indices, fractions = len(self.mass) - 1 - indices, 1 - fractions
        lower = table.lower[indices]
        partial_mass = np.where(table.upper[indices] > lower, np.maximum(fractions, 1e-12), 1) * table.mass[indices]
        partial_mean = lower + fractions * (table.mean[indices] - lower)
        preceding_mass = np.r_[0, table.mass.cumsum()][indices]
        preceding_weighted_sum = np.r_[0, (table.mass * table.mean).cumsum()][indices]
        means = (preceding_weighted_sum + partial_mass * partial_mean) / (preceding_mass + partial_mass)
        return -means if is_upper else means

    def _locate_levels(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first bins at which the CDF reaches `levels`, and the fraction of each bin that this takes."""
        cumulative_mass = self.mass.cumsum()
        indices = np.minimum(np.searchsorted(cumulative_mass, levels), len(cumulative_mass) - 1)
        return indices, (1 - (cumulative_mass[indices] - levels) / self.mass[indices]).clip(0, 1)
