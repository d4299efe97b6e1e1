"""The estimator for related time series."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.design import Design
from copula_ppl._data.features import read_features
from copula_ppl._data.observations import read_outputs
from copula_ppl._data.tables import TableLike, format_column_label, read_frame
from copula_ppl._diagnostics.arviz_export import export_to_arviz
from copula_ppl._diagnostics.edges import format_edge_table, replicate_scores
from copula_ppl._runtime.executor import RandomState, create_generator
from copula_ppl._runtime.mesh import create_executor
from copula_ppl._runtime.settings import describe_settings
from copula_ppl._runtime.validation import check_count, check_flag, check_result_size
from copula_ppl.dependence import Dependence, DependenceModel, Edges, as_dependence
from copula_ppl.forecasting._deferred_coupling import DeferredCoupling
from copula_ppl.forecasting._dependence import FilteredDependence, find_observed_steps
from copula_ppl.forecasting._fitting import (
    FitSettings,
    ForecastFit,
    ForecastState,
    Lags,
    Seasonality,
    check_series_length,
    fit_series,
    read_lags,
    read_marginals,
    read_periods,
)
from copula_ppl.forecasting._paths import simulate_paths
from copula_ppl.forecasting._selection import Series
from copula_ppl.forecasting._timeline import (
    Steps,
    Timeline,
    decode_labels,
    encode_labels,
    is_dated,
    read_shared_index,
    read_time_index,
)
from copula_ppl.inference import SVI, Inference, resolve_inference
from copula_ppl.marginals import Linear, ModelInputs, describe_miscalibration
from copula_ppl.prediction import JointDistribution
from copula_ppl.storage import PROBE_ROW_COUNT, Savable, register_state

if TYPE_CHECKING:
    from xarray import DataTree

_MAX_STATE_REGRESSION_TASKS = 16
"""With more series and no features, the automatic graph follows only the recent scores. Tuning a regression on the
state as well would take most of the fit's time, and adds about 0.01 nats a row to the recursion."""

_LARGE_ENTRY_COUNT = 2**15
_LARGE_SVI_TOLERANCE = 5e-3
"""The automatic inference's tolerance from this many entries of `Y`. The minibatch noise of the volatility parameters
exceeds the default, under which SVI continues for twice the steps after its ELBO has stopped rising."""

_MIN_WARM_OVERLAP = 0.5
"""The fraction of a window's rows that must have been in the previous fit for a warm start."""


@register_state("forecasting.forecaster")
class Forecaster(Savable, BaseEstimator):
    """The joint forecast of related time series: Bayesian marginals with lags and volatility, under a changing graph.

    Parameters
    ----------
    marginals
        `"auto"`, or `cp.Linear(family, prior, scale)` to set the families, the prior on the weights of lags and
        features, or `scale="constant"` for a volatility that does not change.
    dependence
        `"auto"`, which is `cp.SpaGraphR()`: its graph follows the recent scores, the common volatility, the season and
        `X`; for over 16 series without `X`, only the scores. Any other dependence model but `cp.LKJ()` sees only `X`.
    inference
        As for `MultiTaskCopula`.
    lags
        `"auto"`; a count `p`, for the lags 1 to `p`; or a list of lags. Only `"auto"` adds moving averages and lets the
        intercept change slowly.
    seasonality
        `"auto"`, which tries the day, the week and the year of a dated index; None; or periods in steps.
    random_state
        A seed or a NumPy generator. The same seed gives the same fit.
    warm_start
        Whether `fit` keeps the last fit's choices and starts from its posterior, when it gets a window that ends no
        earlier and has at least half of its rows in common. With any other data or settings it starts cold.

    Attributes
    ----------
    task_names_, task_levels_, families_
        As for `MultiTaskCopula`.
    findings_
        The choices of the fit, by name: `differenced`, `lags`, `moving_averages`, `cross_lags`, `seasons`,
        `intercept_gains`, and for a changing graph `correlation_weight`, `correlation_half_life` and `is_sparse`.
    dependence_
        The fitted dependence model, without the recursion on recent scores.
    converged_, diagnostics_
        Whether inference converged, and its summary statistics.
    warm_started_
        Whether the fit started from the one before it.
    """

    _fit: ForecastFit
    _state: ForecastState
    _settings: str
    _training_labels: np.ndarray
    _training_steps: np.ndarray

    def __init__(
        self,
        marginals: str | Linear = "auto",
        dependence: str | DependenceModel = "auto",
        inference: str | Inference = "auto",
        lags: Lags = "auto",
        seasonality: Seasonality = "auto",
        random_state: RandomState = 0,
        warm_start: bool = False,
    ) -> None:
        self.marginals = marginals
        self.dependence = dependence
        self.inference = inference
        self.lags = lags
        self.seasonality = seasonality
        self.random_state = random_state
        self.warm_start = warm_start

    def fit(self, Y: TableLike, X: TableLike | None = None) -> Self:
        """Fit the model, and set the state to the end of `Y`. A fit that fails leaves the previous one intact.

        Parameters
        ----------
        Y
            The series, (step, task), in time order: a frame, usually with a `DatetimeIndex`, or an array. NaN is a
            missing value, and so is a row that a regular index skips. Weekends and holidays are no steps.
        X
            Features that are known before their row of `Y`, (step, feature), or None.
        """
        with create_executor(None).activate("fit"):
            settings = self._read_settings()
            description = describe_settings(list(settings))
            rng = create_generator(self.random_state)
            index = read_shared_index(Y, X, "Y", "X")
            outputs = read_outputs(Y)
            check_series_length(outputs, settings)
            dataset = Dataset(read_features(X, len(outputs), "Y"), outputs)
            index = pd.RangeIndex(len(outputs)) if index is None else index
            timeline, steps = Timeline.from_index(index)
            if (
                isinstance(self.inference, str)
                and self.inference == "auto"
                and outputs.values.size >= _LARGE_ENTRY_COUNT
            ):
                assert isinstance(settings.inference, SVI)
                settings = settings._replace(inference=replace(settings.inference, tolerance=_LARGE_SVI_TOLERANCE))
            dependence = settings.dependence
            if isinstance(self.dependence, str) and X is None and len(outputs.columns) > _MAX_STATE_REGRESSION_TASKS:
                dependence.set_params(feature_weights={})
            dependence.check(outputs.columns)
            dependence.check_features(dataset.features)
            if dependence.get_params().get("random_state", 0) is None:
                dependence.set_params(random_state=int(rng.integers(2**31)))

            previous = self._fit if self._can_start_warm(description, dataset, index) else None
            fit, state = fit_series(settings, dataset, timeline, steps, rng, previous)

            if problem := fit.marginals.posterior.problem:
                warnings.warn(problem, ConvergenceWarning, stacklevel=2)
            if problem := describe_miscalibration(fit.marginals.scores, fit.dataset.outputs):
                warnings.warn(problem, UserWarning, stacklevel=2)
            self._state = state
            self._settings = description
            self._training_labels = encode_labels(index)
            self._training_steps = steps.row_indices
            self._set_fitted_attributes(fit)
            self.warm_started_ = previous is not None
        return self

    def _read_settings(self) -> FitSettings:
        check_flag("warm_start", self.warm_start)
        dependence = as_dependence(self.dependence)
        if not isinstance(dependence, Dependence):
            raise ValueError(f"A Forecaster cannot use dependence={dependence!r}. Use 'auto' or cp.StaticGraph().")
        return FitSettings(
            read_marginals(self.marginals),
            dependence,
            resolve_inference(self.inference),
            read_lags(self.lags),
            read_periods(self.seasonality),
        )

    def _can_start_warm(self, description: str, dataset: Dataset, index: pd.Index) -> bool:
        """Return whether the last fit has the same settings and columns, and its window overlaps and ends no later."""
        if not (self.warm_start and self.__sklearn_is_fitted__() and description == self._settings):
            return False
        previous, structure = self._fit.dataset, self._fit.structure
        X, Y = dataset.features, dataset.outputs
        labels = encode_labels(index)
        if previous.outputs.columns != Y.columns or previous.features.columns.names != X.columns.names:
            return False
        if labels.dtype.kind != self._training_labels.dtype.kind or labels[-1] < self._training_labels[-1]:
            return False
        _, rows, previous_rows = np.intersect1d(labels, self._training_labels, return_indices=True)
        previous_values = previous.outputs.values[self._training_steps[previous_rows]]
        shared_count = ((previous_values == Y.values[rows]) | np.isnan(previous_values)).all(1).sum()
        known = structure.known._replace(schema=X.columns, design=Design.from_table(X))
        return (
            shared_count >= _MIN_WARM_OVERLAP * len(labels)
            and len(labels) >= 3 * structure.lags.max_lag
            and known.get_names() == structure.known.get_names()
            and X.columns.levels == previous.features.columns.levels
            and all(
                family.accepts(y[~np.isnan(y)]).all() for family, y in zip(structure.families, Y.values.T, strict=True)
            )
        )

    def _set_fitted_attributes(self, fit: ForecastFit) -> None:
        self._fit = fit
        structure, recursion = fit.structure, fit.dependence.recursion
        self.task_names_ = list(fit.dataset.outputs.columns.names)
        self.task_levels_ = fit.dataset.outputs.get_task_levels()
        self.families_ = dict(zip(self.task_names_, fit.marginals.model.families, strict=True))
        self.dependence_ = fit.dependence.model
        self.converged_ = fit.marginals.posterior.problem is None
        self.diagnostics_ = fit.marginals.posterior.diagnostics
        mean_gains = fit.filter.intercept.initial_state.probabilities @ fit.filter.intercept.gains
        self.findings_: dict[str, Any] = {
            "differenced": [self.task_names_[task] for task in np.flatnonzero(structure.is_differenced)],
            "lags": list(structure.lags.lags),
            "moving_averages": structure.lags.has_averages,
            "cross_lags": structure.lags.cross_lag_count,
            "seasons": {
                season.name: season.harmonic_count for season in structure.known.seasons if season.harmonic_count
            },
            "intercept_gains": dict(zip(self.task_names_, mean_gains.tolist(), strict=True)),
        }
        if recursion is not None:
            self.findings_ |= {
                "correlation_weight": recursion.weight,
                "correlation_half_life": recursion.half_life,
                "is_sparse": recursion.edge_mask is not None,
            }

    def _get_coupling(self) -> DeferredCoupling:
        """Return the coupling of the current fit. It is a cache, which `save` does not store."""
        if "_coupling" not in vars(self) or vars(self)["_coupling"].fit is not self._fit:
            self._coupling = DeferredCoupling(self._fit)
        return self._coupling

    def __sklearn_is_fitted__(self) -> bool:
        return "_fit" in vars(self)

    def predict_dist(self, Y_new: TableLike, X_new: TableLike | None = None) -> JointDistribution:
        """Return the distribution whose row `t` is the forecast of row `t` of `Y_new`, from all rows before it.

        `Y_new` continues the rows consumed so far, and the state stays as it is. For the next step alone, pass one row
        of NaN.
        """
        with create_executor(None).activate("predict_dist"):
            index, inputs, _ = self._consume_rows(Y_new, X_new)
            index = Y_new.index if isinstance(Y_new, pd.DataFrame | pd.Series) else index
            return self._get_coupling().create_distribution(inputs, index)

    def update(self, Y_new: TableLike, X_new: TableLike | None = None) -> Self:
        """Advance the state past the rows of `Y_new` in place, without a refit. The cost depends only on those rows."""
        with create_executor(None).activate("update"):
            self._state = self._consume_rows(Y_new, X_new)[2]
        return self

    def sample_paths(
        self, horizon: int, num_draws: int, X_future: TableLike | None = None, random_state: RandomState = None
    ) -> np.ndarray:
        """Return joint draws of the next steps, (draw, step, task). Each path uses one posterior draw throughout.

        Parameters
        ----------
        horizon, num_draws
            The number of steps and of paths.
        X_future
            The features of those steps, if the fit had any. A dated index, also of a frame without columns, sets their
            dates. Otherwise the dates are those of `get_future_index`.
        random_state
            Seeds the draws.
        """
        check_is_fitted(self)
        check_count("horizon", horizon)
        check_count("num_draws", num_draws)
        check_result_size("sample_paths", num_draws, horizon, len(self.task_names_))
        rng = create_generator(random_state)
        with create_executor(None).activate("sample_paths"):
            features = self._read_features(X_future, "X_future", horizon, f"horizon is {horizon}")
            index = read_time_index(X_future, "X_future")
            _, steps = self._state.timeline.locate_rows(index if is_dated(index) else None, horizon, "X_future")
            fit = self._get_coupling().coupled_fit
            paths = simulate_paths(fit, self._state, steps.expand_features(features), steps, num_draws, rng)
        return paths[:, steps.row_indices]

    def get_future_index(self, horizon: int) -> pd.Index:
        """Return the labels of the next `horizon` steps. They skip weekends if training did, but no holidays."""
        check_is_fitted(self)
        check_count("horizon", horizon)
        return self._state.timeline.create_future_index(horizon)

    def edges(self, Y_new: TableLike | None = None, X_new: TableLike | None = None, level: float = 0.9) -> pd.DataFrame:
        """Return the graph at each time, given the rows before it. The first call runs a block bootstrap.

        Parameters
        ----------
        Y_new, X_new
            As for `predict_dist`, or None for the training rows.
        level
            The confidence level of the intervals.

        Returns
        -------
        pd.DataFrame
            A row for each `time` and pair of tasks, with the columns of `MultiTaskCopula.edges`. The intervals include
            the sampling noise of the recent scores. `frequency` is that of `dependence_`, without the recursion.
        """
        with create_executor(None).activate("edges"):
            index, features = self._compute_graph_features(Y_new, X_new)
            fit = self._fit
            check_result_size("edges", 4, len(index), len(self.task_names_) ** 2)
            observed_steps = find_observed_steps(fit.marginals.scores)
            rescore = partial(replicate_scores, fit.marginals, fit.dataset.outputs)
            model = fit.dependence.model
            distinct_features, inverse_indices = np.unique(
                features[:, : len(model.features_)], return_inverse=True, axis=0
            )
            edges = model.edge_summary(
                distinct_features, level, lambda rows, *arguments: rescore(observed_steps[rows], *arguments)
            )
            edges = Edges(*(statistic[inverse_indices] for statistic in edges))
            if fit.dependence.recursion is not None:
                precision = np.asarray(FilteredDependence(fit.dependence).copula(features).precision())
                edges = fit.dependence.recursion.shift_edges(edges, precision, level)
        return format_edge_table(edges, fit.dataset.outputs.columns, index.rename("time"))

    def to_arviz(self, posterior_predictive: bool = False, random_state: RandomState = None) -> DataTree:
        """Return the marginals' posterior, sample statistics, one-step log likelihood and observed data, for ArviZ.

        Parameters
        ----------
        posterior_predictive
            Whether to add that group: for each posterior draw, a joint draw of each training step given its past.
        random_state
            Seeds those draws.
        """
        check_is_fitted(self)
        fit = self._get_coupling().coupled_fit
        features = fit.dataset.features
        features = type(features)(self._compute_training_features(np.arange(len(features))), features.columns)
        return export_to_arviz(
            fit.marginals,
            FilteredDependence(fit.dependence),
            Dataset(features, fit.dataset.outputs),
            posterior_predictive=posterior_predictive,
            random_state=random_state,
        )

    def _compute_graph_features(self, Y_new: TableLike | None, X_new: TableLike | None) -> tuple[pd.Index, np.ndarray]:
        """Return the labels of the rows of `Y_new`, or of the training rows, and the features of their copulas."""
        check_is_fitted(self)
        if Y_new is not None:
            index, inputs, _ = self._consume_rows(Y_new, X_new)
            return index, inputs.features
        if X_new is not None:
            raise ValueError("X_new was given without Y_new. Pass both, or neither for the training rows.")
        index = decode_labels(self._training_labels, self._state.timeline.last_label)
        return index, self._compute_training_features(self._training_steps)

    def _compute_training_features(self, step_indices: np.ndarray) -> np.ndarray:
        marginals, dependence = self._fit.marginals, self._fit.dependence
        moments, _ = dependence.filter_scores(dependence.create_initial_moment(), marginals.scores, step_indices)
        return np.hstack([marginals.inputs.features[step_indices], moments])

    def _consume_rows(self, Y_new: TableLike, X_new: TableLike | None) -> tuple[pd.Index, ModelInputs, ForecastState]:
        """Return the labels of the rows, the inputs of their forecasts, and the state after them."""
        check_is_fitted(self)
        if Y_new is None:
            raise ValueError("Y_new is None. To forecast the next step, pass one row of NaN, or call sample_paths.")
        index = read_shared_index(Y_new, X_new, "Y_new", "X_new")
        outputs = self._fit.dataset.outputs.columns.read(Y_new, "Y_new", allow_missing=True).values
        self._check_outputs(outputs)
        features = self._read_features(X_new, "X_new", len(outputs), f"Y_new has {len(outputs)}")
        timeline = self._state.timeline
        index, steps = timeline.locate_rows(index, len(outputs), "Y_new")
        series = Series(steps.expand_outputs(outputs), steps.expand_features(features), steps)
        inputs, state = self._fit.consume_steps(self._state, series)
        return index, inputs, state._replace(timeline=timeline.advance(index, steps))

    def _check_outputs(self, outputs: np.ndarray) -> None:
        """Raise a ValueError for a value without a density under its family. Inferred bounds are soft."""
        for (name, family), y in zip(self.families_.items(), outputs.T, strict=True):
            invalid_mask = ~np.isnan(y) & ~family.body.accepts(y)
            if family.name == "bounded_count":
                invalid_mask &= (y < 0) | (y != np.floor(y))
            if invalid_mask.any():
                raise ValueError(
                    f"{format_column_label(name, 'Y_new')} has the value {y[invalid_mask][0]:g} in row "
                    f"{invalid_mask.argmax()}, outside the support of its family {family.name!r}: {family.support}."
                )

    def _read_features(self, X: TableLike | None, argument: str, row_count: int, expectation: str) -> np.ndarray:
        """Return the (row, column) features of later rows. `expectation` explains `row_count` in errors."""
        schema = self._fit.dataset.features.columns
        if X is None and len(schema):
            raise ValueError(
                f"{argument} is required, because the forecaster was fitted with the features "
                f"{list(schema.raw_schema.names)}."
            )
        if X is None:
            return np.empty((row_count, 0))
        if not len(schema) and read_frame(X, argument)[0].shape[1]:
            raise ValueError(f"{argument} has columns, but the forecaster was fitted without X.")
        table = schema.read(X, argument)
        if len(table) != row_count:
            raise ValueError(f"{argument} has {len(table)} rows, but {expectation}.")
        self._fit.marginals.model.check_features(table, self._fit.dataset.outputs.columns)
        return table.values

    def _create_probe(self) -> dict[str, Any]:
        dataset = self._fit.dataset
        levels = (np.arange(PROBE_ROW_COUNT) + 0.5) / PROBE_ROW_COUNT
        quantiles = np.nanquantile(dataset.outputs.values[-4 * PROBE_ROW_COUNT :], levels, axis=0, method="nearest")
        rng = np.random.default_rng(0)
        return {
            "features": dataset.features.values[np.arange(-PROBE_ROW_COUNT, 0) % len(dataset)],
            "outputs": rng.permuted(quantiles, axis=0),
            "scores": rng.normal(size=quantiles.shape),
        }

    def _evaluate_probe(self, probe: dict[str, Any]) -> dict[str, np.ndarray]:
        with create_executor(None).activate("a prediction"):
            steps: Steps = self._state.timeline.locate_rows(None, PROBE_ROW_COUNT, "the probe")[1]
            series = Series(steps.expand_outputs(probe["outputs"]), steps.expand_features(probe["features"]), steps)
            inputs, _ = self._fit.consume_steps(self._state, series)
            copula = FilteredDependence(self._fit.dependence).copula(inputs.features)
            predictive = self._fit.marginals.predictive
            return {
                "marginal log density": predictive.compute_probe_log_densities(inputs, probe["outputs"]),
                "copula's log density": np.asarray(copula.log_density(probe["scores"])),
            }
