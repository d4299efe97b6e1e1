"""The predictors that `StackModel` reads from forecasts in the columns of the features."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import logit, ndtri

from copula_ppl.marginals.stacking._prediction_links import PredictionLink
from copula_ppl.storage import register_state

FORECAST_LOCATIONS = ("mean", "median")
FORECAST_LOG_SCALES = ("spread", "centre", "magnitude", "missing")
FORECAST_LOG_ODDS = ("frequency", "distance")

_MISSING_FLAG_UNIT = 3.0
"""Widens the prior of the log scale at an imputed forecast, to a standard deviation of about 1."""


class ForecastMoments(NamedTuple):
    """The (row, 2) `FORECAST_LOCATIONS` and the (row,) standard deviation that a forecast states, on the link scale."""

    locations: np.ndarray
    spread: np.ndarray


@register_state("stacking.task_forecast")
class TaskForecast(NamedTuple):
    """One task's forecast columns, and the initial calibration of their moments.

    Attributes
    ----------
    levels
        The increasing levels of the columns if they are quantiles, and otherwise None.
    flag_indices
        The columns of the features that flag a missing value among `column_indices`.
    intercepts, slope
        The least-squares map of the locations to the linked output.
    spread_floor, min_log_spread, mean_log_spread
        The spread is added in quadrature to the first. Its logarithm is bounded by the second, less the third.
    """

    column_indices: np.ndarray
    levels: np.ndarray | None
    flag_indices: np.ndarray
    link: PredictionLink
    point_masses: dict[str, float]
    intercepts: np.ndarray | float = 0.0
    slope: float = 1.0
    spread_floor: float = 1.0
    min_log_spread: float = 0.0
    mean_log_spread: float = 0.0

    def compute_moments(self, features: np.ndarray) -> ForecastMoments:
        forecasts = np.sort(features[:, self.column_indices], 1)
        linked_forecasts = self.link(features, forecasts)
        if self.levels is None or len(self.levels) == 1:
            mean = linked_forecasts.mean(1)
            median = np.median(linked_forecasts, 1)
            forecast_std = linked_forecasts.std(1)
        else:  # The least-squares normal distribution through the quantiles.
            scores = ndtri(self.levels)
            forecast_std = linked_forecasts @ (scores - scores.mean()) / (len(scores) * scores.var())
            mean = linked_forecasts.mean(1) - forecast_std * scores.mean()
            weights = np.array([np.interp(0, scores, indicator) for indicator in np.eye(len(scores))])
            median = (linked_forecasts - forecast_std[:, None] * scores) @ weights
        if not self.link.family.has_scale:  # The location links the mean, and a count's quantiles may all be zero.
            mean = self.link(features, forecasts @ self._compute_column_weights())
        return ForecastMoments(np.c_[mean, median], forecast_std)

    def compute_log_spread(self, spread: np.ndarray) -> np.ndarray:
        return np.maximum(np.log(np.hypot(spread, self.spread_floor)), self.min_log_spread) - self.mean_log_spread

    def compute_predictors(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (row, predictor) `FORECAST_LOCATIONS` and `FORECAST_LOG_SCALES`."""
        moments = self.compute_moments(features)
        locations = self.intercepts + self.slope * moments.locations
        centre = np.tanh(locations.mean(1) / 2)
        missing_flags = _MISSING_FLAG_UNIT * features[:, self.flag_indices].max(1, initial=0)
        return locations, np.c_[self.compute_log_spread(moments.spread), centre, np.abs(centre) - 0.3, missing_flags]

    def compute_log_odds(self, features: np.ndarray, name: str) -> np.ndarray:
        """Return the (row, predictor) `FORECAST_LOG_ODDS` of the point mass `name`, before centring."""
        forecasts = np.sort(features[:, self.column_indices], 1)
        point_mass_value = self.point_masses[name]
        bounds = getattr(self.link.family, "bounds", (0.0, np.inf) if self.link.family.has_log_link else (None, None))
        weights = self._compute_column_weights()
        frequency = (np.clip(forecasts, *bounds) == point_mass_value) @ weights
        smoothed_frequency = (len(weights) * frequency + 0.5) / (len(weights) + 1)
        distances = np.abs(
            self.link(features, forecasts @ weights) - self.link(features, np.full(len(features), point_mass_value))
        )
        return np.c_[logit(smoothed_frequency), -np.arcsinh(distances)]

    def _compute_column_weights(self) -> np.ndarray:
        """Return the probability that each sorted column stands for."""
        if self.levels is None:
            return np.full(len(self.column_indices), 1 / len(self.column_indices))
        return np.diff(np.r_[0, (self.levels[1:] + self.levels[:-1]) / 2, 1])


@register_state("stacking.forecast_summaries")
@dataclass(frozen=True)
class ForecastSummaries:
    """A map from (row, column) features to the derived inputs of `StackModel`.

    `log_odds_means` are the (predictor, task) training means of each point mass's predictors, by its name.
    """

    tasks: tuple[TaskForecast, ...]
    log_odds_means: dict[str, np.ndarray]

    def __call__(self, features: np.ndarray) -> dict[str, np.ndarray]:
        locations, log_scales = zip(*(task.compute_predictors(features) for task in self.tasks), strict=True)
        derived_inputs = {"locations": np.stack(locations, -1), "log_scales": np.stack(log_scales, -1)}
        return derived_inputs | {
            f"{name}_log_odds": self.compute_log_odds(features, name) - means
            for name, means in self.log_odds_means.items()
        }

    def compute_log_odds(self, features: np.ndarray, name: str) -> np.ndarray:
        """Return the (row, predictor, task) `FORECAST_LOG_ODDS`, over the tasks that have the point mass `name`."""
        return np.stack([task.compute_log_odds(features, name) for task in self.tasks if name in task.point_masses], -1)
