"""A fit with frequency weights as the fit of its expanded table, for tools that take each row as one observation."""

import warnings
from dataclasses import replace

import numpy as np

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.expansion import get_expansion_limit, is_expandable
from copula_ppl.marginals import FittedMarginals, Scores


def expand_observations(fitted: FittedMarginals, dataset: Dataset) -> tuple[FittedMarginals, Dataset]:
    """Return both with each row repeated by its weight, in order. Beyond the expansion limit, warn and keep them."""
    Y = dataset.outputs
    if Y.weights is None:
        return fitted, dataset
    if not is_expandable(Y):
        warnings.warn(
            f"sample_weight sums to {Y.weights.sum():,.0f}, and ArviZ needs a term for each observation, of which at "
            f"most {get_expansion_limit(len(Y)):,} are exported. The result has no group log_likelihood. Its group "
            "row_log_likelihood holds the term of one observation of each row, and constant_data holds the weights.",
            stacklevel=2,
        )
        return fitted, dataset
    row_indices = np.repeat(np.arange(len(Y)), Y.weights.astype(int))
    scores = Scores(*(bound[row_indices] for bound in fitted.scores))
    fitted = replace(
        fitted, inputs=fitted.inputs[row_indices], scores=scores, log_scores=fitted.log_scores[row_indices], rows=None
    )
    return fitted, dataset.repeat_rows(row_indices)
