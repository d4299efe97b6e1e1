"""The map from predictions in an output's units to the standardised scale of its family's location."""

from typing import NamedTuple

import numpy as np
from scipy.special import logit

from copula_ppl import families
from copula_ppl.distributions import apply_bounded_link
from copula_ppl.families import Family, create_family
from copula_ppl.marginals._response import Response
from copula_ppl.storage import register_state

_IDENTITY_LINK_FAMILIES = (
    families.AsymmetricLaplace,
    families.Cauchy,
    families.JohnsonSU,
    families.Laplace,
    families.StudentT,
    families.Warped,
)
"""Their `link` clips the outliers of a sample, so it is no function of a single value."""

_MARGIN_QUANTILE = 0.02
"""A prediction stays half of this quantile of the outputs' distances away from a bound, where the link diverges."""

_COUNT_MARGIN_FRACTION = 0.02
"""A count's prediction is at least this fraction of the smaller of its training mean and 1."""

_PROBABILITY_MARGIN = 1e-3


@register_state("stacking.prediction_link")
class PredictionLink(NamedTuple):
    """One task's map. Predictions per unit of exposure or per trial are clipped to `lower` and `upper`, then linked.

    Attributes
    ----------
    offset_index
        The column of the features that is the exposure or the number of trials, or None.
    centre, std
        They standardise the linked values.
    """

    family: Family
    offset_index: int | None
    lower: float
    upper: float
    centre: float
    std: float

    @classmethod
    def from_response(cls, response: Response, task: int, features: np.ndarray, y: np.ndarray) -> PredictionLink:
        """Return the link of `task`, whose (row,) training outputs at (row, column) `features` are `y`."""
        family = response.task_families[task]
        if isinstance(family, families.Censored):
            family = create_family(family.base)
        link = cls(family, response.offsets[task], -np.inf, np.inf, response.centre[task], response.std[task])
        rates = link._divide_by_offset(features, y[:, None])[~np.isnan(y), 0]
        if isinstance(family, families.Ordinal):
            return link._replace(centre=rates.mean(), std=rates.std())
        lower, upper = _choose_prediction_range(family, rates)
        return link._replace(lower=lower, upper=upper)

    def __call__(self, features: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """Return the standardised locations of (row, ...) `predictions` at (row, column) `features`."""
        family = self.family
        values = np.clip(self._divide_by_offset(features, predictions), self.lower, self.upper)
        if isinstance(family, families.Bounded):
            values = apply_bounded_link(values, *family.bounds, family.link_scale)[0]
        elif isinstance(family, families.Bernoulli | families.Binomial):
            values = logit(values)
        elif family.has_log_link:
            values = np.log(values)
        elif not isinstance(family, (*_IDENTITY_LINK_FAMILIES, families.Ordinal)):
            values = family.link(values)
        return (values - self.centre) / self.std

    def _divide_by_offset(self, features: np.ndarray, values: np.ndarray) -> np.ndarray:
        if self.offset_index is not None:
            offsets = features[:, self.offset_index].reshape(-1, *[1] * (values.ndim - 1))
            return values / np.where(offsets > 0, offsets, 1)
        if isinstance(self.family, families.Binomial):
            return values / self.family.support_maximum
        return values - self.family.bounds[0] if isinstance(self.family, families.BoundedCount) else values


def _choose_prediction_range(family: Family, values: np.ndarray) -> tuple[float, float]:
    """Return the range in which the link of `family` is finite, with margins that suit the training `values`."""
    if isinstance(family, families.Bernoulli | families.Binomial):
        margin = min(_PROBABILITY_MARGIN, values.mean() / 10, (1 - values.mean()) / 10) + 1e-12
        return margin, 1 - margin
    if family.has_log_link and not family.has_scale:
        return _COUNT_MARGIN_FRACTION * min(np.abs(values).mean(), 1.0) + 1e-12, np.inf
    if isinstance(family, families.Bounded):
        lower, upper = family.bounds
    elif isinstance(family, families.Beta):
        lower, upper = 0.0, 1.0
    elif family.has_log_link:
        lower, upper = 0.0, np.inf
    elif family.accepts(np.array([-1e300, -0.5, 0.5, 1e300])).all():
        return -np.inf, np.inf
    else:  # The support of a user's family is known only from the values that it accepted.
        return float(values.min()), float(values.max())

    def compute_margin(distances: np.ndarray) -> float:
        distances = distances[np.isfinite(distances) & (distances > 0)]
        return float(np.quantile(distances, _MARGIN_QUANTILE)) / 2 if len(distances) else 0.0

    interior_values = values[(values > lower) & (values < upper)]
    return lower + compute_margin(interior_values - lower), upper - compute_margin(upper - interior_values)
