"""A forecaster's dependence: any dependence model on known features, and for `SpaGraphR` on the state too."""

from typing import NamedTuple

import numpy as np

from copula_ppl._data.tables import Table, TableSchema
from copula_ppl.dependence import (
    Copula,
    Dependence,
    DependenceModel,
    GraphRecursion,
    SpaGraphR,
    fit_graph_recursion,
    impute_scores,
)
from copula_ppl.distributions import get_array_module
from copula_ppl.forecasting._known_features import compute_phase
from copula_ppl.forecasting._timeline import Season, Steps
from copula_ppl.marginals import Scores
from copula_ppl.storage import register_state

VOLATILITY_LEVEL_COUNT = 8
"""The graph sees the common volatility as one of this many quantile bins, so that a simulation can tabulate it."""

_VOLATILITY_COMPONENTS = slice(2, 6)
"""The components with the middle half-lives."""


@register_state("forecasting.series_dependence")
class SeriesDependence(NamedTuple):
    """A fitted dependence model, and what it reads besides the features.

    Attributes
    ----------
    seasons, volatility_thresholds
        The cycles whose phases follow the features, and the edges of the bins of the last column, or None.
    recursion
        How the graph follows recent scores, or None if it does not.
    """

    model: Dependence
    seasons: tuple[Season, ...] = ()
    volatility_thresholds: np.ndarray | None = None
    recursion: GraphRecursion | None = None

    def compute_features(self, X: np.ndarray, steps: Steps, volatility_levels: np.ndarray | None) -> np.ndarray:
        """Return the (step, column) inputs of `model`."""
        waves = [wave(compute_phase(season, steps)) for season in self.seasons for wave in (np.cos, np.sin)]
        return np.column_stack([X, *np.round(waves, 9), *([] if volatility_levels is None else [volatility_levels])])

    def compute_state_features(self, X: np.ndarray, steps: Steps, components: np.ndarray) -> np.ndarray:
        """Return `compute_features` for the (step, task, component) volatility `components`."""
        thresholds = self.volatility_thresholds
        levels = None if thresholds is None else find_volatility_level(components, thresholds)
        return self.compute_features(X, steps, levels)

    def filter_scores(
        self, moment: np.ndarray, scores: Scores, row_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the flattened moments before the steps `row_indices` of `scores`, and the moment after all steps."""
        if self.recursion is None:
            return np.empty((len(row_indices), 0)), moment
        moments, moment = self.recursion.filter_scores(moment, *_compute_score_moments(scores), row_indices)
        return moments.reshape(len(moments), moment.size), moment

    def create_initial_moment(self) -> np.ndarray:
        return np.empty((0, 0)) if self.recursion is None else self.recursion.mean_correlation


class FilteredDependence(DependenceModel):
    """The dependence of a `JointDistribution` whose features end with each row's flattened moment."""

    def __init__(self, dependence: SeriesDependence) -> None:
        self.dependence = dependence

    def copula(self, X_values: np.ndarray) -> Copula:
        model, recursion = self.dependence.model, self.dependence.recursion
        features, moments = np.split(X_values, [len(model.features_)], 1)
        copula = model.get_predictive_model().copula(features)
        if recursion is None:
            return copula
        return recursion.create_copula(copula, moments.reshape(-1, *recursion.mean_correlation.shape))


def find_volatility_level(components: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return the bin of the common volatility of (..., task, component) `components`, in NumPy or JAX."""
    return get_array_module(components).searchsorted(thresholds, _compute_common_volatility(components))


def find_observed_steps(scores: Scores) -> np.ndarray:
    """Return the indices of the steps with an observation, which are the dependence model's training rows."""
    return np.flatnonzero(np.isfinite(scores).any((0, 2)))


def _compute_common_volatility(components: np.ndarray) -> np.ndarray:
    return components[..., _VOLATILITY_COMPONENTS].mean((-2, -1))


def _compute_score_moments(scores: Scores) -> tuple[np.ndarray, np.ndarray]:
    means, mean_squares = scores.compute_moments()
    return means, np.maximum(mean_squares - means**2, 0)


def create_series_dependence(
    model: Dependence, seasons: tuple[Season, ...], components: np.ndarray
) -> SeriesDependence:
    """Return the unfitted dependence. `components` are the (step, task, component) training volatilities."""
    if isinstance(model, SpaGraphR) and model.refine:
        raise ValueError("cp.Forecaster needs cp.SpaGraphR(refine=False): its graph follows the recent scores instead.")
    if not isinstance(model, SpaGraphR) or components.shape[1] == 1:
        return SeriesDependence(model)
    levels = np.arange(1, VOLATILITY_LEVEL_COUNT) / VOLATILITY_LEVEL_COUNT
    thresholds = np.quantile(_compute_common_volatility(components), levels)
    return SeriesDependence(model, tuple(season for season in seasons if season.harmonic_count), thresholds)


def fit_series_dependence(
    dependence: SeriesDependence,
    X: Table,
    features: np.ndarray,
    scores: Scores,
    tasks: TableSchema,
    rng: np.random.Generator,
    previous: SeriesDependence | None,
) -> SeriesDependence:
    """Fit `dependence.model` in place on the result of `compute_features`, and return it with its recursion."""
    model = dependence.model
    if dependence.volatility_thresholds is not None:
        names = [f"{season.name} ({wave})" for season in dependence.seasons for wave in ("cos", "sin")]
        names.append("common volatility")
        schema = TableSchema((*X.columns.names, *names), X.columns.levels + (None,) * len(names), True)
        X = Table(features, schema)
    observed_rows = find_observed_steps(scores)
    lower, upper = (Table(bound[observed_rows], tasks) for bound in scores)
    model.fit(X.take(observed_rows), lower, upper, like=None if previous is None else previous.model)
    if not isinstance(model, SpaGraphR) or len(tasks) == 1:
        return dependence
    z = lower.values
    if not np.array_equal(z, upper.values):
        correlation = np.asarray(model.copula(features[:1]).correlation())[0]
        z = impute_scores(z, upper.values, correlation, 1, rng)[0]
    moments = _compute_score_moments(Scores(lower.values, upper.values))
    return dependence._replace(recursion=fit_graph_recursion(model, features[observed_rows], z, *moments))
