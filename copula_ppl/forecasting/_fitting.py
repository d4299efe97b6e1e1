"""The order of a forecaster's fit, and the state that it and later rows leave."""

from collections.abc import Collection
from dataclasses import replace
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
import pandas as pd

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.design import Design
from copula_ppl._data.observations import Observations
from copula_ppl._data.tables import Table, format_column_label
from copula_ppl._runtime.validation import check_choice
from copula_ppl.dependence import Dependence
from copula_ppl.forecasting._dependence import SeriesDependence, create_series_dependence, fit_series_dependence
from copula_ppl.forecasting._filter import UNKNOWN_LEVEL_VARIANCE, Filter, FilterState
from copula_ppl.forecasting._known_features import KnownFeatures
from copula_ppl.forecasting._links import propose_families
from copula_ppl.forecasting._model import build_model
from copula_ppl.forecasting._selection import Series, Structure, fit_filter, select_structure
from copula_ppl.forecasting._timeline import Season, Steps, Timeline
from copula_ppl.inference import Inference
from copula_ppl.marginals import FittedMarginals, Linear, ModelInputs, compute_new_scores, couple_tasks, fit_model
from copula_ppl.priors import Hierarchical, Prior
from copula_ppl.storage import register_state

MIN_ROW_COUNT = 16
"""The observations that each series needs beyond its longest lag."""

_MAX_SELECTION_ENTRIES = 2**17
_MIN_SELECTION_ROWS = 4000
"""The structure is chosen on the latest rows: as many as these limits allow, and two cycles of each season."""

_CONCENTRATED_ROWS_PER_PARAMETER = 50
"""With this many rows for each parameter of the guide's widest block, the coupling of the tasks' draws changes a
one-step variance by under 2%, so it is deferred."""

_UNDATED_PERIODS = (4, 5, 7, 12, 24, 52)
"""The candidate seasons of a series without dates."""

type Lags = str | int | Collection[int]
type Seasonality = str | float | Collection[float] | None


@register_state("forecasting.state")
class ForecastState(NamedTuple):
    """All that the consumed rows pass on to later ones. Its size does not depend on their number."""

    timeline: Timeline
    marginals: FilterState
    moment: np.ndarray
    last_features: np.ndarray


@register_state("forecasting.fit")
class ForecastFit(NamedTuple):
    """The result of a fit.

    Attributes
    ----------
    dataset
        The training steps. Its outputs are NaN where the likelihood leaves them out.
    is_coupling_deferred
        Whether `marginals` still need `couple_tasks` before their draws are used jointly.
    """

    structure: Structure
    filter: Filter
    marginals: FittedMarginals
    dependence: SeriesDependence
    dataset: Dataset
    is_coupling_deferred: bool = False

    def consume_steps(self, state: ForecastState, series: Series) -> tuple[ModelInputs, ForecastState]:
        """Return the inputs of each row of `series` from the steps before it, and the state after them all.

        The caller advances the state's timeline.
        """
        known_predictors = self.structure.known.compute_predictors(series.features, state.last_features, series.steps)
        derived, filter_state = self.filter.filter_outputs(state.marginals, series.outputs, known_predictors)
        features = self.dependence.compute_state_features(series.features, series.steps, derived["volatility"])
        rows = series.steps.row_indices
        inputs = ModelInputs(features, derived)[rows]
        moment = state.moment
        if self.dependence.recursion is not None:
            outputs = replace(self.dataset.outputs, values=series.outputs[rows])
            scores, _ = compute_new_scores(self.marginals.model, self.marginals.predictive, inputs, outputs)
            moments, moment = self.dependence.filter_scores(moment, scores, np.arange(len(rows)))
            inputs = replace(inputs, features=np.hstack([inputs.features, moments]))
        return inputs, ForecastState(state.timeline, filter_state, moment, series.features[-1])


class FitSettings(NamedTuple):
    """A forecaster's validated arguments. `lags` and `periods` are None where they are automatic."""

    marginals: Linear
    dependence: Dependence
    inference: Inference
    lags: tuple[int, ...] | None
    periods: tuple[float, ...] | None


def read_marginals(marginals: object) -> Linear:
    """Return the `Linear` whose `family`, `prior` and `scale` a forecaster uses."""
    if isinstance(marginals, str) and marginals == "auto":
        return Linear()
    if type(marginals) is not Linear:
        raise ValueError(f"marginals must be 'auto' or cp.Linear(family, prior, scale), got {marginals!r}.")
    defaults = Linear().get_params(deep=False)
    for name, value in marginals.get_params(deep=False).items():
        if name not in ("family", "prior", "scale") and value != defaults[name]:
            raise ValueError(f"A Forecaster uses only family, prior and scale of cp.Linear, but got {name}={value!r}.")
    check_choice("scale", marginals.scale, ("auto", "constant", "varying"))
    if marginals.prior is not None:
        if not isinstance(marginals.prior, Prior):
            raise ValueError(f"prior must be an object from cp.priors, got {marginals.prior!r}.")
        marginals.prior.check()
    return marginals


def read_lags(lags: Lags) -> tuple[int, ...] | None:
    if isinstance(lags, str) and lags == "auto":
        return None
    if isinstance(lags, Integral) and not isinstance(lags, bool) and int(lags) >= 0:
        return tuple(range(1, int(lags) + 1))
    if isinstance(lags, Collection) and all(isinstance(lag, Integral) and int(lag) > 0 for lag in lags):
        return tuple(sorted(set(map(int, lags))))
    raise ValueError(f"lags must be 'auto', a count from 0 up, or a list of positive integers, got {lags!r}.")


def read_periods(seasonality: Seasonality) -> tuple[float, ...] | None:
    if isinstance(seasonality, str) and seasonality == "auto":
        return None
    if seasonality is None or seasonality is False:
        return ()
    periods = seasonality if isinstance(seasonality, Collection) else [seasonality]
    if not all(isinstance(period, Real) and 2 <= float(period) < np.inf for period in periods):
        raise ValueError(
            f"seasonality must be 'auto', None, a period of at least 2 steps, or a list of them, got {seasonality!r}."
        )
    return tuple(sorted(set(map(float, periods))))


def check_series_length(Y: Observations, settings: FitSettings) -> None:
    """Raise a ValueError if a task has too few observations for the lags and the periods."""
    counts = (~np.isnan(Y.values)).sum(0)
    max_lag = max(settings.lags or [0])
    if counts.min() < MIN_ROW_COUNT + max_lag:
        reason = f" with lags up to {max_lag}" if max_lag else ""
        raise ValueError(
            f"{format_column_label(Y.columns.names[counts.argmin()], 'Y')} is too short: it has {counts.min()} "
            f"observed rows, and a Forecaster{reason} needs at least {MIN_ROW_COUNT + max_lag}."
        )
    if len(Y) < max(settings.periods or [0]):
        raise ValueError(f"Y is too short for seasonality={max(settings.periods or [0]):g}: it has {len(Y)} rows.")


def fit_series(
    settings: FitSettings,
    dataset: Dataset,
    timeline: Timeline,
    steps: Steps,
    rng: np.random.Generator,
    previous: ForecastFit | None,
) -> tuple[ForecastFit, ForecastState]:
    """Fit the rows of `dataset`, which are the `steps.row_indices` of `steps`. `previous` is a fit to start from."""
    X = replace(dataset.features, values=steps.expand_features(dataset.features.values))
    Y = replace(dataset.outputs, values=steps.expand_outputs(dataset.outputs.values))
    series = Series(Y.values, X.values, steps)
    if previous is None:
        structure = _choose_structure(settings, X, dataset.outputs, series, timeline)
    else:
        structure = previous.structure._replace(known=previous.structure.known._replace(design=Design.from_table(X)))

    # Stage 1: the marginals, given the predictors that the filter computes from each step's past.
    filter_ = fit_filter(structure, series, has_adaptive_intercept=settings.lags is None)
    derived, filter_state = filter_.filter_training_outputs(Y.values, series.compute_known_predictors(structure.known))
    dependence = create_series_dependence(settings.dependence, structure.known.seasons, derived["volatility"])
    features = dependence.compute_state_features(X.values, steps, derived["volatility"])
    inputs = ModelInputs(features, derived)
    has_lags = np.arange(len(Y))[:, None] >= structure.lags.max_lag
    Y = replace(Y, values=np.where(has_lags & (derived["variance_factor"] < UNKNOWN_LEVEL_VARIANCE), Y.values, np.nan))
    prior = Hierarchical() if settings.marginals.prior is None else settings.marginals.prior
    model = build_model(structure, filter_, inputs, X, Y, prior, settings.marginals.scale)
    marginals = fit_model(model, inputs, Y, settings.inference, rng, previous and previous.marginals)
    needs_coupling = settings.dependence.predicts_missing_outputs
    # A feature may vary in few rows, however long the series are.
    is_concentrated = not len(X.columns) and model.row_counts.min() >= _CONCENTRATED_ROWS_PER_PARAMETER * max(
        factor.shape[-1] for factor in marginals.posterior.guide.factors
    )
    if needs_coupling and not is_concentrated:
        marginals = couple_tasks(marginals, Dataset(X, Y))

    # Stage 2: the dependence of their normal scores.
    dependence = fit_series_dependence(
        dependence, X, features, marginals.scores, Y.columns, rng, previous and previous.dependence
    )
    _, moment = dependence.filter_scores(dependence.create_initial_moment(), marginals.scores, np.zeros(0, int))
    fit = ForecastFit(
        structure, filter_, marginals, dependence, Dataset(X, Y), bool(needs_coupling and is_concentrated)
    )
    return fit, ForecastState(timeline, filter_state, moment, X.values[-1])


def _choose_structure(
    settings: FitSettings, X: Table, Y: Observations, series: Series, timeline: Timeline
) -> Structure:
    """Return the validated structure. `X` has a row for each step, and `Y` one for each of the user's rows."""
    if settings.periods is not None:
        seasons = tuple(Season(f"period {period:g}", period, False, 1) for period in settings.periods)
    elif timeline.has_dates:
        seasons = timeline.find_seasons(series.steps)
    else:
        seasons = _find_undated_seasons(series.outputs)
    known = KnownFeatures(X.columns, Design.from_table(X), seasons, includes_previous=False)
    screening_known = known._replace(seasons=tuple(season._replace(harmonic_count=1) for season in seasons))
    screening_predictors = series.compute_known_predictors(screening_known)[series.steps.row_indices]
    proposals = propose_families(settings.marginals.family, Y, screening_predictors)
    seasonal_lags = [round(season.period) for season in seasons if timeline.is_regular or not season.follows_calendar]
    row_count = max(
        _MAX_SELECTION_ENTRIES // len(Y.columns), _MIN_SELECTION_ROWS, *(int(3 * season.period) for season in seasons)
    )
    rows = slice(-row_count, None)
    if ((~np.isnan(series.outputs[rows])).sum(0) >= MIN_ROW_COUNT).all():
        steps = series.steps._replace(positions=series.steps.positions[rows], times=series.steps.times[rows])
        series = Series(series.outputs[rows], series.features[rows], steps)
    return select_structure(series, proposals, known, settings.lags, seasonal_lags)


def _find_undated_seasons(Y: np.ndarray) -> tuple[Season, ...]:
    """Return the shortest common period at which the differences are about as autocorrelated as at any, if they are."""
    differences = pd.DataFrame(Y).diff()
    scores = ((differences - differences.mean()) / differences.std()).fillna(0).to_numpy()
    periods = [period for period in _UNDATED_PERIODS if 3 * period <= len(Y)]
    correlations = np.array([(scores[period:] * scores[:-period]).mean(0).max() for period in periods])
    if correlations.max() < 2 / np.sqrt(len(Y)):
        return ()
    period = periods[int(np.argmax(correlations >= 0.8 * correlations.max()))]
    return (Season(f"period {period}", period, False),)
