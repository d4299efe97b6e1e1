"""The binomial family, whose number of trials may differ by row."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from numbers import Number

import numpy as np
import numpyro.distributions as dist
from jax import Array
from scipy.special import logit

from copula_ppl._runtime.validation import check_count
from copula_ppl.families._base import Family, LinkedValues
from copula_ppl.storage import register_state


@register_state("families.binomial")
@dataclass(repr=False, eq=False)
class Binomial(Family):
    """The number of successes in independent trials. The location is the log odds of a success.

    Parameters
    ----------
    trials
        The name of the column of `X` that holds each row's number of trials, or one integer for all rows. The columns
        of an array are named `"x0"`, `"x1"`, ...
    """

    trials: Hashable = 1
    name = "binomial"
    support = "integers from 0 to trials"

    def check(self) -> None:
        if self.trials is None or not isinstance(self.trials, Hashable):
            raise ValueError(f"trials must be an integer or the name of a column of X, got {self.trials!r}.")
        if not self.has_trials_column:
            check_count("trials", self.trials)

    @property
    def has_scale(self) -> bool:
        return False

    @property
    def has_trials_column(self) -> bool:
        return not isinstance(self.trials, Number)

    @property
    def offset(self) -> Hashable | None:
        return self.trials if self.has_trials_column else None

    @property
    def support_maximum(self) -> float:
        return np.inf if self.has_trials_column else float(np.asarray(self.trials))

    def accepts(self, y: np.ndarray) -> np.ndarray:
        return (y >= 0) & (y <= self.support_maximum) & (y == np.floor(y))

    def link_outputs(self, y: np.ndarray, offset: np.ndarray) -> LinkedValues:
        trials = offset if self.has_trials_column else np.full(y.shape, self.support_maximum)
        y = np.minimum(y, trials)  # A censoring limit may exceed the trials.
        probability = (y.sum() + 0.5) / (trials.sum() + 1)
        centre = logit(probability)
        # A smoothed logit whose slope at the expected count is that of the link, however few the trials.
        prior_trials = 0.5 / (probability * (1 - probability))
        deviations = logit((y + prior_trials * probability) / (trials + prior_trials)) - centre
        deviations *= 1 + prior_trials / np.where(trials > 0, trials, np.nan)
        return LinkedValues(centre + deviations - np.nansum(deviations) / max((trials > 0).sum(), 1), centre, 1.0)

    def distribution(self, location: Array, scale: Array, shapes: Mapping[str, Array]) -> dist.Distribution:
        trials = shapes["trials"] if self.has_trials_column else self.support_maximum
        return dist.BinomialLogits(location, trials, validate_args=False)
