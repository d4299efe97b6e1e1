"""The families of a forecaster's tasks, and the scale on which their past values become predictors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.observations import Observations
from copula_ppl._data.tables import Table, TableSchema
from copula_ppl.distributions import apply_bounded_link, get_array_module
from copula_ppl.families import (
    AsymmetricLaplace,
    Bounded,
    Cauchy,
    Family,
    FamilyLike,
    JohnsonSU,
    Laplace,
    Normal,
    StudentT,
    get_task_choices,
    resolve_families,
)
from copula_ppl.storage import register_state

_LOCATION_FAMILIES = (Normal, StudentT, JohnsonSU, Laplace, Cauchy, AsymmetricLaplace)

_COUNT_OFFSET = 0.5
_BOUND_QUANTILE = 0.05
"""A value on a bound has no link. As a predictor it counts as this quantile of the values between the bounds."""

_LOG_LINK_RANGE = 30.0
"""The logarithmic link turns linear at this multiple of the largest training value, which keeps the mean finite."""

_MAX_TIED_FRACTION = 0.05
_OUTLIER_DEVIATIONS = 60.0
"""A series of both signs is screened for its family only if one value fills more than this fraction of its rows, or
one is this many median absolute deviations out."""

_PERSISTENT_AUTOCORRELATION = 0.9
"""Above this lag-1 autocorrelation, a repeated interior value is a level that was held, and no point mass."""


@register_state("forecasting.state_link")
class StateLink(NamedTuple):
    """The (task,) settings of the map from outputs to the scale of their family's location. A pytree.

    Attributes
    ----------
    lower, upper, link_scale
        The arguments of `apply_bounded_link`, which is the identity for infinite bounds.
    lower_substitute, upper_substitute
        The replacements for a value on or beyond a bound.
    is_logarithmic, log_offset
        Whether the link is `log(y + log_offset)` instead.
    is_exact
        Whether the result is on the scale of the location, as differencing requires. Otherwise it is the output.
    """

    lower: np.ndarray
    upper: np.ndarray
    link_scale: np.ndarray
    lower_substitute: np.ndarray
    upper_substitute: np.ndarray
    is_logarithmic: np.ndarray
    log_offset: np.ndarray
    is_exact: np.ndarray

    @classmethod
    def from_families(cls, families: Sequence[Family], Y: np.ndarray) -> StateLink:
        settings = [_get_link_settings(family, y[~np.isnan(y)]) for family, y in zip(families, Y.T, strict=True)]
        return cls(*map(np.array, zip(*settings, strict=True)))

    def apply_link(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the linked (..., task) values and the log derivatives, in NumPy or JAX. NaN gives NaN."""
        xp = get_array_module(y)
        y = xp.where(y <= self.lower, self.lower_substitute, xp.where(y >= self.upper, self.upper_substitute, y))
        values, log_derivatives = apply_bounded_link(y, self.lower, self.upper, self.link_scale)
        logarithms = xp.log(xp.where(self.is_logarithmic, y + self.log_offset, 1))
        return (
            xp.where(self.is_logarithmic, logarithms, values),
            xp.where(self.is_logarithmic, -logarithms, log_derivatives),
        )


def _get_link_settings(family: Family, y: np.ndarray) -> tuple[float, float, float, float, float, bool, float, bool]:
    """Return one task's entries of a `StateLink`."""
    lower, upper = -np.inf, np.inf
    link_scale = float(y.std()) or 1.0
    is_logarithmic = family.has_log_link
    log_offset = 0.0 if family.has_scale else _COUNT_OFFSET
    if isinstance(family, Bounded):
        lower, upper = family.bounds
        link_scale = family.link_scale or link_scale
    elif is_logarithmic:
        lower = -log_offset
    is_exact = (is_logarithmic and family.offset is None) or isinstance(family.body, _LOCATION_FAMILIES)
    interior_values = y[(y > lower) & (y < upper)]
    lowest, highest = np.quantile(interior_values, [_BOUND_QUANTILE, 1 - _BOUND_QUANTILE])
    return float(lower), float(upper), link_scale, lowest, highest, is_logarithmic, log_offset, is_exact


def propose_families(family: FamilyLike, Y: Observations, known_predictors: np.ndarray) -> list[tuple[Family, ...]]:
    """Return alternatives for the tasks' families: those of `resolve_families`, then any with more curved links."""
    choices = get_task_choices(family, Y.columns)
    automatic_mask = [choice == "auto" for choice in choices]
    for task, y in enumerate(Y.values.T):
        if automatic_mask[task] and Y.declared_levels[task] is None and _is_ordinary_real(y[~np.isnan(y)]):
            choices[task] = JohnsonSU()
    frame = pd.DataFrame(Y.values)
    predictors = np.hstack([frame.ffill().shift().bfill(), known_predictors])
    schema = TableSchema(tuple(range(predictors.shape[1])), (None,) * predictors.shape[1], False)
    families = resolve_families(dict(zip(Y.columns.names, choices, strict=True)), Dataset(Table(predictors, schema), Y))
    proposals = [
        _propose_links(task_family, frame[task]) if automatic_mask[task] else [task_family] * 3
        for task, task_family in enumerate(families)
    ]
    return list(dict.fromkeys(zip(*proposals, strict=True)))


def _is_ordinary_real(y: np.ndarray) -> bool:
    has_both_signs = min((y < 0).mean(), (y > 0).mean()) > _MAX_TIED_FRACTION
    deviations = np.abs(y - np.median(y))
    has_outliers = deviations.max() > _OUTLIER_DEVIATIONS * np.median(deviations)
    return bool(
        has_both_signs
        and not has_outliers
        and np.unique(y, return_counts=True)[1].max() <= max(_MAX_TIED_FRACTION * len(y), 1)
    )


def _propose_links(family: Family, series: pd.Series) -> list[Family]:
    """Return the automatic `family` of a task, then for a positive one, a half-logarithmic and a logarithmic link."""
    if isinstance(family, Bounded) and series.autocorr() > _PERSISTENT_AUTOCORRELATION:
        family = replace(family, point_masses=tuple(mass for mass in family.point_masses if mass in family.bounds))
    is_open = not isinstance(family, Bounded) or (family.upper is None and not family.point_masses)
    if not (is_open and isinstance(family.body, _LOCATION_FAMILIES) and series.min() > 0):
        return [family] * 3
    link_scales = float(series.median()), _LOG_LINK_RANGE * float(series.max())
    return [family, *(Bounded(JohnsonSU(), 0.0, link_scale=link_scale) for link_scale in link_scales)]
