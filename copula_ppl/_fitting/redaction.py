"""The checks of a fit that is to be saved without its training rows."""

import numpy as np

from copula_ppl._data.dataset import Dataset
from copula_ppl.marginals import FittedMarginals
from copula_ppl.storage import Redactor, raise_rows_needed


def create_redactor(fitted: FittedMarginals, dataset: Dataset) -> Redactor:
    """Return the `Redactor` of a fit, or raise a ValueError if a level's effect describes a single training row."""
    features = dataset.features
    names = features.columns.names
    design = fitted.model.level_design
    used_indices = [] if design is None else [index for _, index, _ in design.categorical_features]
    identifier_indices = []
    for index, levels in enumerate(features.columns.levels):
        codes, counts = np.unique(features.values[:, index], return_counts=True)
        if levels is None:
            if len(codes) == 2 and counts.min() == 1:
                raise_rows_needed(
                    f"the feature {names[index]!r} is constant but for one training row, which its mean and its effect "
                    "would reveal. Drop the column."
                )
            continue
        # The built-in marginals ignore a column in which no level repeats. A user's function may read it.
        if len(codes) == len(features) and fitted.model.families and index not in used_indices:
            identifier_indices.append(index)
        elif counts.min() == 1:
            raise_rows_needed(
                f"the level {levels[int(codes[counts.argmin()])]!r} of the feature {names[index]!r} has one training "
                "row, which its effect would reveal. Merge the rare levels, or drop the column."
            )
    if any(np.unique(codes, return_counts=True)[1].min() == 1 for codes in fitted.model.get_level_codes(fitted.inputs)):
        raise_rows_needed("a group of the formula has one training row, which its effect would reveal.")
    return Redactor(features.values, tuple(identifier_indices))
