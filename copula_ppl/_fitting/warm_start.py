"""The conditions under which a fit may start from the previous one."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.features import FeatureSchema, find_extreme_values
from copula_ppl._data.observations import Observations
from copula_ppl._data.tables import Table, find_varying_columns
from copula_ppl.marginals import FittedMarginals, WarmStart, hash_training_rows
from copula_ppl.storage import register_state

MAX_GROWTH = 1.25
"""The largest ratio of the row count to that of the last cold fit."""

_OBSERVATION_SLACK = 10
"""The observations that a task may gain beyond `MAX_GROWTH`, so that a sparse task does not force cold fits."""


@register_state("warm_start_state")
@dataclass(frozen=True)
class WarmStartState:
    """What a fit records for a later warm start.

    Attributes
    ----------
    settings
        A description of the marginals, the dependence and the inference.
    row_hashes
        The hash of every training row.
    cold_row_count, cold_observation_counts
        The row count of the last cold fit, and each task's observation count in it.
    varying_mask
        The mask of the features that were not constant in that fit.
    """

    settings: str
    row_hashes: np.ndarray
    cold_row_count: int
    cold_observation_counts: np.ndarray
    varying_mask: np.ndarray

    @classmethod
    def from_cold_fit(cls, settings: str, X: Table, Y: Observations) -> WarmStartState:
        return cls(settings, hash_training_rows(X, Y), len(Y), Y.observation_counts, find_varying_columns(X.values))

    def prepare_warm_start(
        self,
        settings: str,
        fitted: FittedMarginals,
        previous_dataset: Dataset,
        cold_schema: FeatureSchema,
        raw_values: np.ndarray,
        dataset: Dataset,
    ) -> tuple[WarmStartState, WarmStart, Table[FeatureSchema]] | None:
        """Return the next state, the warm start and the features, or None if the fit must be cold.

        Parameters
        ----------
        settings
            The description of the new fit's settings.
        fitted, previous
            The marginals and the data of the previous fit.
        cold_schema
            The feature schema that a cold fit would use.
        raw_values
            The user's feature columns. The previous schema imputes them, so that the old rows keep their hashes.
        dataset
            The new fit's data.
        """
        Y = dataset.outputs
        schema = previous_dataset.features.columns
        if settings != self.settings or cold_schema != schema or not _has_same_schema(previous_dataset.outputs, Y):
            return None
        if Y.weights is not None and (fitted.is_flexible_choice or fitted.derive_inputs is not None):
            return None  # Learners are fitted to an expanded table, whose rows the hashes do not describe.
        max_observation_counts = MAX_GROWTH * self.cold_observation_counts + _OBSERVATION_SLACK
        if len(Y) > MAX_GROWTH * self.cold_row_count or (Y.observation_counts > max_observation_counts).any():
            return None
        extreme_mask = find_extreme_values(raw_values, schema.valid_ranges)
        if not np.array_equal(extreme_mask, find_extreme_values(raw_values, cold_schema.valid_ranges)):
            return None
        X = replace(schema.encode_raw_values(np.where(extreme_mask, np.nan, raw_values)), groups=Y.groups)
        warm_start = WarmStart(fitted, self.row_hashes)
        previous_indices = warm_start.find_previous_indices(X, Y)
        # A row that was dropped or corrected would still influence the previous fit's choices.
        if (previous_indices >= 0).sum() < len(self.row_hashes) or (
            find_varying_columns(X.values) != self.varying_mask
        ).any():
            return None
        if not _is_in_support(fitted, Y.take(previous_indices < 0)):
            return None
        has_user_groups = any(
            checked_dataset.select_distinct_rows()[0].outputs.groups is not None
            for checked_dataset in (previous_dataset, dataset)
        )
        if has_user_groups and not _has_consistent_groups(
            fitted, previous_dataset.outputs.groups, Y.groups, previous_indices
        ):
            return None
        return replace(self, row_hashes=hash_training_rows(X, Y)), warm_start, X


def _is_in_support(fitted: FittedMarginals, added_outputs: Observations) -> bool:
    """Return whether each task's `added_outputs` observations are possible in its family."""
    right_censored_mask = (
        np.zeros(added_outputs.values.shape, bool) if added_outputs.censored is None else added_outputs.censored == 1
    )
    return all(
        family.accepts(task_values[~np.isnan(task_values)]).all()
        and (task_values[censored_mask] < family.support_maximum).all()
        for family, task_values, censored_mask in zip(
            fitted.model.families, added_outputs.values.T, right_censored_mask.T, strict=False
        )
    )


def _has_consistent_groups(
    fitted: FittedMarginals, previous_groups: np.ndarray | None, groups: np.ndarray | None, previous_indices: np.ndarray
) -> bool:
    """Return whether the old rows are grouped as before and share no group with new rows, which would leak."""
    if previous_groups is None or groups is None:
        return previous_groups is groups
    old_mask = previous_indices >= 0
    old_groups = groups[old_mask][np.argsort(previous_indices[old_mask])]
    scored_groups = old_groups if fitted.rows is None else old_groups[fitted.rows]
    is_same_partition = np.array_equal(pd.factorize(scored_groups)[0], pd.factorize(previous_groups)[0])
    return is_same_partition and not np.isin(groups[~old_mask], old_groups).any()


def _has_same_schema(previous_outputs: Observations, Y: Observations) -> bool:
    has_same_columns = (previous_outputs.columns, previous_outputs.declared_levels, previous_outputs.is_ordered) == (
        Y.columns,
        Y.declared_levels,
        Y.is_ordered,
    )
    return (
        has_same_columns
        and np.array_equal(previous_outputs.standard_likelihood_mask, Y.standard_likelihood_mask)
        and previous_outputs.index_moments is None
    )
