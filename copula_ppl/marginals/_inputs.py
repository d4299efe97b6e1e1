"""The row-wise inputs of a marginal model, and the layout of its training observations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from copula_ppl.storage import register_state

MAX_RAGGED_FRACTION = 0.3
"""Tasks are ragged if none is observed in over this fraction of the rows. Packing then saves most of the likelihood's
terms, at the cost of a copy of the features per task."""


@register_state("marginals.model_inputs")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ModelInputs:
    """A pytree of NumPy or JAX arrays whose first axis is the row. Indexing selects rows.

    Attributes
    ----------
    features
        The (row, column) features, or (row, task, column) for ragged tasks in training.
    derived
        Arrays that are computed once per row outside JAX, such as the learners' predictions, by name.
    """

    features: np.ndarray
    derived: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, row_indices: np.ndarray | slice | None) -> ModelInputs:
        return jax.tree.map(lambda array: array[row_indices], self)

    @property
    def elements_per_row(self) -> int:
        return sum(math.prod(array.shape[1:]) for array in jax.tree.leaves(self))

    def add_derived(self, **arrays: np.ndarray) -> ModelInputs:
        """Return a copy that also has these derived arrays."""
        return ModelInputs(self.features, self.derived | arrays)

    def resize(self, row_count: int) -> ModelInputs:
        """Return `row_count` rows, repeating these cyclically."""
        return self[np.arange(row_count) % len(self)]

    @staticmethod
    def concatenate(chunks: Sequence[ModelInputs]) -> ModelInputs:
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *chunks)


class ObservationLayout(NamedTuple):
    """The arrangement of the training observations: by row, or for ragged tasks, each task's observed rows packed.

    `row_indices` holds the (slot, task) row of each entry for ragged tasks, and is None otherwise. `observed_mask` is
    False at missing values and padding.
    """

    row_indices: np.ndarray | None
    observed_mask: np.ndarray
    row_count: int

    @classmethod
    def from_outputs(cls, Y: np.ndarray, allow_ragged: bool) -> ObservationLayout:
        observed_mask = ~np.isnan(Y)
        counts = observed_mask.sum(0)
        if not allow_ragged or counts.max() > MAX_RAGGED_FRACTION * len(Y):
            return cls(None, observed_mask, len(Y))
        filled_mask = np.arange(max(counts.max(), 1))[:, None] < counts
        row_indices = np.zeros(filled_mask.shape, int)
        row_indices.T[filled_mask.T] = np.nonzero(observed_mask.T)[1]
        return cls(row_indices, filled_mask, len(Y))

    def gather_rows[T: (np.ndarray, ModelInputs)](self, X: T) -> T:
        """Return the row-wise `X` in this layout. For ragged tasks, it gains a task axis after the first."""
        return X if self.row_indices is None else X[self.row_indices]

    def pack(self, values: np.ndarray) -> np.ndarray:
        """Return (row, task) `values` in this layout. A missing entry copies an observed one, so its term is finite."""
        packed_values = values if self.row_indices is None else np.take_along_axis(values, self.row_indices, 0)
        return np.where(
            self.observed_mask, packed_values, packed_values[self.observed_mask.argmax(0), np.arange(values.shape[1])]
        )

    def pack_counts(self, row_counts: np.ndarray) -> np.ndarray:
        """Return the number of observations in each entry of this layout, given that of each row."""
        return self.observed_mask * self.gather_rows(row_counts).reshape(len(self.observed_mask), -1)

    def unpack(self, packed_values: np.ndarray, fill_value: float) -> np.ndarray:
        """Invert `pack`, with `fill_value` at the missing entries."""
        if self.row_indices is None:
            return np.where(self.observed_mask, packed_values, fill_value)
        values = np.full((self.row_count, packed_values.shape[1]), fill_value)
        values[self.row_indices[self.observed_mask], np.nonzero(self.observed_mask)[1]] = packed_values[
            self.observed_mask
        ]
        return values
