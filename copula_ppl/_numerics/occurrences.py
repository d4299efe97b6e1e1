"""The numbering of repeated keys."""

import numpy as np


def number_occurrences(keys: np.ndarray) -> np.ndarray:
    """Return, for each of the one-dimensional `keys`, the number of equal ones before it."""
    order = np.argsort(keys, kind="stable")
    sorted_keys = keys[order]
    occurrences = np.empty(len(keys), np.intp)
    occurrences[order] = np.arange(len(keys)) - np.searchsorted(sorted_keys, sorted_keys)
    return occurrences
