"""The training data of a fit."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from copula_ppl._data.duplicates import find_original_rows, merge_groups
from copula_ppl._data.expansion import expand_row_indices, find_identifying_patterns
from copula_ppl._data.features import FeatureSchema
from copula_ppl._data.observations import Observations
from copula_ppl._data.tables import Table
from copula_ppl._numerics.cross_validation import FoldAssignment, RowIndices, select_groups
from copula_ppl.storage import register_state


@register_state("data.dataset")
@dataclass(frozen=True)
class Dataset:
    """The features and the outputs of the same rows. `outputs` has the censoring; both have groups and weights.

    Attributes
    ----------
    observation_ids
        A (row,) label that the copies of one observation share, or None if there are none. Copies also share a group.
    """

    features: Table
    outputs: Observations
    observation_ids: np.ndarray | None = None

    @classmethod
    def from_tables(cls, features: Table[FeatureSchema], raw_features: np.ndarray, outputs: Observations) -> Dataset:
        """Return the data with their duplicate rows identified. `raw_features` has NaN for the missing values."""
        if outputs.weights is not None:  # The user has stated how many observations each row is.
            return cls(replace(features, groups=outputs.groups, weights=outputs.weights), outputs)
        original_row_indices = find_copies(Table(raw_features, features.columns.raw_schema), outputs)
        groups = merge_groups(outputs.groups, original_row_indices)
        has_copies = (original_row_indices != np.arange(len(outputs))).any()
        return cls(
            replace(features, groups=groups),
            replace(outputs, groups=groups),
            original_row_indices if has_copies else None,
        )

    def __len__(self) -> int:
        return len(self.outputs)

    @property
    def folds(self) -> FoldAssignment:
        """The source of every internal validation's folds."""
        return FoldAssignment(len(self), self.outputs.groups)

    @property
    def observed_mask(self) -> np.ndarray:
        """The (row, task) mask of the outputs that are not missing."""
        return ~np.isnan(self.outputs.values)

    def select_rows(self, row_indices: RowIndices) -> Dataset:
        observation_ids = None if self.observation_ids is None else self.observation_ids[row_indices]
        return Dataset(self.features.take(row_indices), self.outputs.take(row_indices), observation_ids)

    def repeat_rows(self, row_indices: np.ndarray) -> Dataset:
        """Return the unweighted dataset in which each of `row_indices` is one observation."""
        dataset = self.select_rows(row_indices)
        return Dataset(replace(dataset.features, weights=None), replace(dataset.outputs, weights=None))

    def expand_weights(self) -> Dataset:
        """Return the unweighted dataset of `expand_row_indices`, or this one if it has no weights.

        It serves choices, initial estimates and learners. If the features identify the rows, their copies are a group.
        """
        if self.outputs.weights is None:
            return self
        row_indices = expand_row_indices(self.outputs)
        dataset = self.repeat_rows(row_indices)
        feature_values = dataset.features.values
        for index, levels in enumerate(self.features.columns.levels):
            if levels is not None and len(np.unique(feature_values[:, index])) == len(self):
                feature_values[:, index] = 0  # An identifier stays no predictor, although the copies repeat its levels.
        groups = dataset.outputs.groups
        if groups is None:
            groups = select_groups(find_identifying_patterns(self.features), row_indices)
        return Dataset(replace(dataset.features, groups=groups), replace(dataset.outputs, groups=groups))

    def select_distinct_rows(self) -> tuple[Dataset, np.ndarray, np.ndarray]:
        """Return the first row of each observation, the indices of those rows, and each row's index among them."""
        if self.observation_ids is None:
            return self, np.arange(len(self)), np.arange(len(self))
        inverse_indices = pd.factorize(self.observation_ids)[0]
        row_indices = np.unique(inverse_indices, return_index=True)[1]
        distinct_dataset = self.select_rows(row_indices)
        groups = distinct_dataset.outputs.groups
        groups = None if groups is not None and len(np.unique(groups)) == len(groups) else groups
        dataset = Dataset(
            replace(distinct_dataset.features, groups=groups), replace(distinct_dataset.outputs, groups=groups)
        )
        return dataset, row_indices, inverse_indices


def find_copies(raw_features: Table, outputs: Observations) -> np.ndarray:
    """Return each row's first copy, which may be the row itself. `raw_features` has NaN for the missing values."""
    schema = raw_features.columns
    label_indices = [index for index, levels in enumerate(schema.levels) if levels is not None]
    outputs_with_codes = np.hstack([np.where(np.isinf(array), 0, array) for array in outputs.likelihood_arrays])
    return find_original_rows(raw_features.values, outputs_with_codes, label_indices, schema.date_indices)
