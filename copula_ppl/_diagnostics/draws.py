"""All the posterior draws of a fit, and their labels in xarray."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from copula_ppl.marginals import FittedMarginals, Predictive


def create_full_predictive(fitted: FittedMarginals) -> Predictive:
    """Return the predictive of every posterior draw, with the chains concatenated. Each call gives the same seeds."""
    rng = np.random.default_rng(fitted.predictive.seeds.ravel())
    seeds = rng.integers(2**32, size=(int(np.prod(fitted.posterior.shape)), 2), dtype=np.uint32)
    return replace(fitted.predictive, draws=fitted.posterior.thin_draws(), seeds=seeds, stratifies_levels=False)


def escape_slashes(name: str) -> str:
    """Replace the slashes in `name`, which xarray reads as a path."""
    return name.replace("/", "\N{DIVISION SLASH}")


def create_coordinate(labels: Sequence[Hashable] | np.ndarray) -> np.ndarray:
    """Return `labels` as numbers if all of them are, and otherwise as strings."""
    is_numeric = all(isinstance(label, int | float | np.number) for label in labels)
    return np.array(labels if is_numeric else [str(label) for label in labels])
