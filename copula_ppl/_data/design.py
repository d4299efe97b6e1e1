"""Standardised features: free of units, and without the constant columns."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from copula_ppl._data.tables import Table, TableSchema, find_varying_columns
from copula_ppl._numerics.level_effects import Factor
from copula_ppl.storage import register_state

TIME_PRIOR_FACTOR = 8.0
"""A noise scale often drifts in time, and every future row lies beyond the training range of a time. So its trend is
shrunk much less than the weights of the other features, most of which are zero."""


@register_state("data.standardisation")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Design:
    """The map from features to a design matrix. A pytree, whose methods work on the last axis of NumPy and JAX arrays.

    Attributes
    ----------
    numeric_indices
        The indices of the numeric columns that varied in training.
    nonbinary_indices
        The indices, among the numeric columns, of those with more than two values.
    categorical_features
        The label, the column index and the level count of each categorical column that varied. One in which no level
        repeats is an identifier, and is omitted.
    mean, std
        Each numeric column's training mean and standard deviation.
    minimum, maximum
        The bounds of each numeric column's standardised training range.
    mean_magnitude
        The mean absolute value of each standardised nonbinary column.
    time_indices
        The indices, among the numeric columns, of the nonbinary ones that are dates, or are sorted as times are.
    """

    numeric_indices: tuple[int, ...] = field(metadata={"static": True})
    nonbinary_indices: tuple[int, ...] = field(metadata={"static": True})
    categorical_features: tuple[tuple[str, int, int], ...] = field(metadata={"static": True})
    mean: np.ndarray
    std: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray
    mean_magnitude: np.ndarray
    time_indices: tuple[int, ...] = field(default=(), metadata={"static": True})

    @classmethod
    def from_table(cls, X: Table, excluded_indices: Collection[int | None] = ()) -> Design:
        """Return the design of the training features `X`, without the numeric columns `excluded_indices`."""
        schema = X.columns
        varying_indices = np.flatnonzero(find_varying_columns(X.values)).tolist()
        numeric_indices = tuple(
            index for index in varying_indices if schema.levels[index] is None and index not in excluded_indices
        )
        categorical_features = tuple(
            (str(schema.names[index]), index, len(levels))
            for index in varying_indices
            if (levels := schema.levels[index]) is not None and len(np.unique(X.values[:, index])) < len(X)
        )
        numeric_values = X.values[:, numeric_indices]
        mean = numeric_values.mean(0)
        std = numeric_values.std(0)
        standardised_features = (numeric_values - mean) / std
        minimum = standardised_features.min(0)
        maximum = standardised_features.max(0)
        nonbinary_indices = tuple(
            np.flatnonzero(((standardised_features > minimum) & (standardised_features < maximum)).any(0)).tolist()
        )
        differences = np.diff(standardised_features, axis=0)
        sorted_mask = (differences >= 0).all(0) | (differences <= 0).all(0)
        time_indices = tuple(
            index for index in nonbinary_indices if sorted_mask[index] or numeric_indices[index] in schema.date_indices
        )
        return cls(
            numeric_indices=numeric_indices,
            nonbinary_indices=nonbinary_indices,
            categorical_features=categorical_features,
            mean=mean,
            std=std,
            minimum=minimum,
            maximum=maximum,
            mean_magnitude=np.abs(standardised_features[:, nonbinary_indices]).mean(0),
            time_indices=time_indices,
        )

    def get_scale_prior_factors(self) -> np.ndarray:
        """Return the relative prior std of a log scale's weight on each column of `append_magnitudes`."""
        factors = np.ones(len(self.numeric_indices) + len(self.nonbinary_indices))
        factors[list(self.time_indices)] = TIME_PRIOR_FACTOR
        return factors

    def standardise_features[A: np.ndarray | jax.Array](self, X: A) -> A:
        """Return the numeric columns of (..., column) `X`, with mean 0 and variance 1 in training."""
        numeric_values = X if len(self.numeric_indices) == X.shape[-1] else X[..., np.array(self.numeric_indices, int)]
        return (numeric_values - self.mean) / self.std

    def clip_to_range[A: np.ndarray | jax.Array](self, standardised_features: A) -> A:
        """Return `standardised_features` clipped to their training range, for terms that must not extrapolate."""
        xp = np if isinstance(standardised_features, np.ndarray) else jnp
        return xp.clip(standardised_features, self.minimum, self.maximum)

    def append_magnitudes[A: np.ndarray | jax.Array](self, standardised_features: A) -> A:
        """Return the clipped `standardised_features`, then the centred absolute values of the nonbinary ones."""
        xp = np if isinstance(standardised_features, np.ndarray) else jnp
        clipped_features = self.clip_to_range(standardised_features)
        magnitudes = xp.abs(clipped_features[..., np.array(self.nonbinary_indices, int)])
        return xp.concatenate([clipped_features, magnitudes - self.mean_magnitude], -1)

    def get_codes(self, X: np.ndarray | jax.Array) -> dict[str, np.ndarray | jax.Array]:
        """Return the level codes of each categorical feature of (..., column) `X`, by label."""
        return {label: X[..., index] for label, index, _ in self.categorical_features}

    def get_factors(self, X: np.ndarray) -> list[Factor]:
        """Return the categorical features of (row, column) `X`."""
        return [Factor(X[:, index].astype(int), level_count) for _, index, level_count in self.categorical_features]

    def get_coords(self, schema: TableSchema) -> dict[str, list[Hashable]]:
        """Return the xarray labels of the feature and level dimensions, from the features' `schema`."""
        names = [schema.names[index] for index in self.numeric_indices]
        levels = {f"{label}_level": list(schema.levels[index] or ()) for label, index, _ in self.categorical_features}
        scale_names: list[Hashable] = [*map(str, names), *(f"|{names[index]}|" for index in self.nonbinary_indices)]
        return {"feature": names, "zero_feature": names, "scale_feature": scale_names, **levels}
