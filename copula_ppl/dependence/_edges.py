"""The statistics of a graph's edges."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from copula_ppl._numerics.linear_algebra import scale_to_unit_diagonal

type Rescore = Callable[[np.ndarray, int, np.random.Generator], tuple[np.ndarray, np.ndarray]]
"""From indices of training rows, a replicate count and a generator, to (replicate, row, task) score intervals."""


class Edges(NamedTuple):
    """Statistics of each pair of tasks, (row, pair), with the pairs in the order of `np.triu_indices(tasks, 1)`."""

    partial_correlation: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    frequency: np.ndarray


def compute_partial_correlations(precision: np.ndarray) -> np.ndarray:
    """Return the (..., pair) partial correlations of the (..., task, task) `precision`."""
    first_indices, second_indices = np.triu_indices(precision.shape[-1], 1)
    return (
        0.0 - scale_to_unit_diagonal(precision)[..., first_indices, second_indices]
    )  # Negation would print an absent edge as -0.0.
