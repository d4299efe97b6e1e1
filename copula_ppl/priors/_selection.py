"""Inference coordinates for a sparse prior, in which the selected weights compensate for the others.

With correlated features, a small weight can grow only if the large ones change to keep the fit. A small weight is the
product of a scale and its noise, so no Gaussian guide or mass matrix can express that dependence. These coordinates
remove it instead. They do not change the posterior.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from copula_ppl.storage import register_state


@register_state("priors.selection")
class Selection(NamedTuple):
    """The regression of every feature on those that an initial fit selected for a task. A pytree.

    Attributes
    ----------
    indices
        The (task, slot) indices of the selected features. Unused slots have coefficients of zero.
    coefficients
        The (task, slot, feature) least squares coefficients, which are zero for a selected feature.
    """

    indices: np.ndarray
    coefficients: np.ndarray

    @classmethod
    def from_weights(
        cls, X: np.ndarray, observed_mask: np.ndarray, weights: np.ndarray, included_mask: np.ndarray
    ) -> Selection:
        """Return the selection of the nonzero (feature, task) `weights` within `included_mask`.

        Each task's regression uses its rows of (row, feature) `X` in the (row, task) `observed_mask`.
        """
        selected_mask = (weights != 0) & included_mask
        feature_count, task_count = weights.shape
        indices = np.zeros((task_count, selected_mask.sum(0).max(initial=0)), int)
        coefficients = np.zeros((*indices.shape, feature_count))
        for task in np.flatnonzero(selected_mask.any(0)):
            selected_indices = np.flatnonzero(selected_mask[:, task])
            task_rows = X[observed_mask[:, task]]
            selected_columns = task_rows[:, selected_indices] - task_rows[:, selected_indices].mean(0)
            slots = task, slice(len(selected_indices))
            indices[slots] = selected_indices
            coefficients[slots] = np.linalg.pinv(selected_columns) @ task_rows
        return cls(indices, coefficients * (included_mask & ~selected_mask).T[:, None])

    def project_weights(self, weights: Array) -> Array:
        """Return the (feature, task) selected weights whose predictor is closest to that of the other `weights`."""
        projections = (self.coefficients * weights.T[:, None]).sum(-1)
        return jnp.zeros_like(weights).at[self.indices, np.arange(len(self.indices))[:, None]].add(projections)
