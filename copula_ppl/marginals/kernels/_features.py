"""The numeric encodings of the features, and the effects of categorical ones, which are subtracted from the targets."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.design import Design
from copula_ppl._data.tables import Table, TableSchema
from copula_ppl._numerics.level_effects import LevelFit, fit_level_effects
from copula_ppl._numerics.ridge import RidgeSmoother, fit_ridge
from copula_ppl.marginals.kernels._baseline import predict_baseline
from copula_ppl.storage import register_state

_MIN_LEVEL_FRACTION = 0.04
_MIN_LEVEL_ROWS = 10
"""A level with this fraction and this number of the rows gets an indicator column, from which the learners can find its
interactions. Every level also has a pooled main effect."""

_COMPRESSION_WIDTH = 2.5
"""A feature is compressed beyond this multiple of its interdecile range, so that only outliers are affected."""

_MIN_LOG_SKEWNESS = 1.0
_LOG_OFFSET_FRACTION = 0.3
"""A more skewed feature may be replaced by the logarithm of its distance from its minimum. That is linear up to this
fraction of the distance to the upper quartile, so that it does not isolate the smallest values."""

_MAX_QUANTILE_ROWS = 50_000


class EncodedFeatures(NamedTuple):
    """Three (row, column) encodings of the features, each with a column for every frequent categorical level.

    Attributes
    ----------
    standardised
        The inputs of a linear model of the location.
    compressed
        The inputs of kernels and forests, with outliers compressed by `arcsinh`.
    scale_terms
        The inputs of a linear model of the log scale: `compressed` clipped to the training range, and absolute values.
    """

    standardised: np.ndarray
    compressed: np.ndarray
    scale_terms: np.ndarray


@register_state("stacking.encoding")
@dataclass(frozen=True)
class FeatureEncoding:
    """A map from (row, column) features to `EncodedFeatures`.

    A standardised feature `x` is compressed to `arcsinh((x - medians) / compression_scales)`, and standardised again.
    After `take_logarithms`, `medians` holds the minimum of each skewed feature.
    """

    design: Design
    frequent_levels: tuple[np.ndarray, ...]
    medians: np.ndarray
    compression_scales: np.ndarray
    compressed_means: np.ndarray
    compressed_stds: np.ndarray

    @classmethod
    def from_table(cls, X: Table) -> FeatureEncoding:
        design = Design.from_table(X)
        standardised_features = design.standardise_features(X.values[:: -(-len(X) // _MAX_QUANTILE_ROWS)])
        lower_deciles, medians, upper_deciles = (
            np.quantile(standardised_features, [0.1, 0.5, 0.9], axis=0)
            if standardised_features.size
            else np.zeros((3, 0))
        )
        scales = _COMPRESSION_WIDTH * np.where(upper_deciles > lower_deciles, upper_deciles - lower_deciles, 2.0)
        compressed_features = np.arcsinh((standardised_features - medians) / scales)
        stds = compressed_features.std(0)
        min_count = max(_MIN_LEVEL_FRACTION * len(X), _MIN_LEVEL_ROWS)
        level_counts = (np.bincount(codes.astype(int)) for codes in design.get_codes(X.values).values())
        frequent_levels = tuple(np.flatnonzero(counts >= min_count) for counts in level_counts)
        return cls(design, frequent_levels, medians, scales, compressed_features.mean(0), np.where(stds > 0, stds, 1))

    def __call__(self, X: np.ndarray) -> EncodedFeatures:
        design = self.design
        standardised_features = design.standardise_features(X)
        # An indicator of a balanced level, times 2, has unit variance like the numeric columns.
        indicators = [
            2.0 * (codes[:, None] == levels)
            for codes, levels in zip(design.get_codes(X).values(), self.frequent_levels, strict=True)
        ]
        if not standardised_features.shape[1] + sum(map(len, self.frequent_levels)):  # The learners need a column.
            indicators = [np.zeros((len(X), 1))]
        clipped_features = self._compress_outliers(design.clip_to_range(standardised_features))
        encodings = (
            standardised_features,
            self._compress_outliers(standardised_features),
            np.c_[clipped_features, np.abs(clipped_features[:, design.nonbinary_indices])],
        )
        return EncodedFeatures(*(np.hstack([values, *indicators]) for values in encodings))

    def take_logarithms(self, X: np.ndarray) -> FeatureEncoding | None:
        """Return an encoding that compresses the right-skewed features logarithmically, or None if there are none."""
        features = self.design.standardise_features(X)
        if not features.size:
            return None
        minima, upper_quartiles = np.quantile(features, [0, 0.75], axis=0)
        skewed_mask = ((self._compress_outliers(features) ** 3).mean(0) > _MIN_LOG_SKEWNESS) & (
            upper_quartiles > minima
        )
        skewed_mask &= np.isin(np.arange(len(minima)), self.design.nonbinary_indices)
        skewed_mask[list(self.design.time_indices)] = False
        if not skewed_mask.any():
            return None
        centres = np.where(skewed_mask, minima, self.medians)
        scales = np.where(skewed_mask, _LOG_OFFSET_FRACTION * (upper_quartiles - minima), self.compression_scales)
        values = np.arcsinh((features - centres) / scales)
        return replace(
            self,
            medians=centres,
            compression_scales=scales,
            compressed_means=np.where(skewed_mask, values.mean(0), self.compressed_means),
            compressed_stds=np.where(skewed_mask, values.std(0), self.compressed_stds),
        )

    def get_column_names(self, features: TableSchema) -> tuple[Hashable, ...]:
        """Return the names of the `compressed` columns: each numeric feature that varies, then each frequent level."""
        level_names = [
            f"{label}={(features.levels[column] or ())[code]}"
            for (label, column, _), codes in zip(self.design.categorical_features, self.frequent_levels, strict=True)
            for code in codes
        ]
        return (*(features.names[column] for column in self.design.numeric_indices), *level_names) or ("constant",)

    def _compress_outliers(self, standardised_features: np.ndarray) -> np.ndarray:
        compressed_features = np.arcsinh((standardised_features - self.medians) / self.compression_scales)
        return (compressed_features - self.compressed_means) / self.compressed_stds


def estimate_level_effects(
    encoding: FeatureEncoding, dataset: Dataset, linked: np.ndarray, folds: np.ndarray, rng: np.random.Generator
) -> LevelFit:
    """Return the categorical features' effects on (row, task) `linked`, backfitted with fits to the numeric ones."""
    features = dataset.features.values
    factors = encoding.design.get_factors(features)
    if not factors or not (numeric_count := len(encoding.design.numeric_indices)):
        return fit_level_effects(factors, linked)
    basis = encoding(features).compressed[:, :numeric_count]
    smoother = RidgeSmoother(basis, folds)
    levels = fit_level_effects(factors, linked - fit_ridge(smoother, linked)[1])
    targets = linked - levels.held_out_means
    predictions = predict_baseline(basis, targets, fit_ridge(smoother, targets)[1], folds, rng)
    return fit_level_effects(factors, linked - predictions)
