"""`cp.ExternalForecasts`: forecasts in the columns of `X`, recalibrated by the stack's Bayesian model."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.features import FeatureSchema
from copula_ppl._data.tables import TableSchema, format_column_label
from copula_ppl._numerics.cross_validation import compute_effective_sample_fraction
from copula_ppl.families import Bernoulli, FamilyLike, Ordinal, resolve_families
from copula_ppl.inference import Inference
from copula_ppl.marginals._base import FittedMarginals, Marginals, WarmStart, fit_distinct_rows, fit_model
from copula_ppl.marginals._inputs import ModelInputs
from copula_ppl.marginals._response import Response
from copula_ppl.marginals.kernels import blend_predictions
from copula_ppl.marginals.stacking._censoring import sample_censored_values
from copula_ppl.marginals.stacking._forecast_summaries import (
    FORECAST_LOCATIONS,
    FORECAST_LOG_ODDS,
    FORECAST_LOG_SCALES,
    ForecastSummaries,
    TaskForecast,
)
from copula_ppl.marginals.stacking._model import StackModel, estimate_noise_scales
from copula_ppl.marginals.stacking._prediction_links import PredictionLink
from copula_ppl.storage import register_state

type Levels = Sequence[float] | np.ndarray

_SPREAD_FLOORS = np.array([0.01, 0.1, 0.2, 0.35, 0.6, 1.0, 2.0, 5.0])
"""The candidate errors that a forecast's spread does not account for, as fractions of its mean spread."""

_MIN_UNEXPLAINED_FRACTION = 0.1

_NOTE = "the scores leave each row out of the recalibration, but not out of the models that made your forecasts."


@register_state("stacking.external_forecasts")
@dataclass(repr=False, eq=False)
class ExternalForecasts(Marginals):
    """Your own forecasts, which are columns of `X`, recalibrated to distributions with each output's support.

    The training rows' forecasts must have been made without those rows' outputs. Otherwise intervals are too narrow.

    Parameters
    ----------
    columns
        For each task by name, a column of `X` with its point forecast, or a list of columns with its quantiles or its
        ensemble members. Forecasts are in the output's units.
    levels
        The levels of the quantiles in the order of the columns, each in (0, 1): one list for all tasks, or a dict by
        task name. Without levels, several columns are ensemble members. Quantiles that cross are sorted.
    family
        `"auto"`, a name, an object from `cp.families`, or a dict of these by task name.
    """

    columns: Mapping[Hashable, Hashable | Sequence[Hashable]]
    levels: Levels | Mapping[Hashable, Levels | None] | None = None
    family: FamilyLike = "auto"

    def fit_marginals(
        self, dataset: Dataset, inference: Inference, rng: np.random.Generator, warm_start_from: WarmStart | None = None
    ) -> FittedMarginals:
        fit_dataset = self._fit_dataset if warm_start_from is None else warm_start_from.update_marginals
        if dataset.outputs.weights is not None:  # The likelihood takes frequency weights as they are.
            return fit_dataset(dataset, inference, rng)
        return fit_distinct_rows(partial(fit_dataset, inference=inference, rng=rng), self.family, dataset)

    def _fit_dataset(self, dataset: Dataset, inference: Inference, rng: np.random.Generator) -> FittedMarginals:
        schema: FeatureSchema = dataset.features.columns
        features = dataset.features.values
        Y = dataset.outputs
        column_indices = _read_columns(self.columns, schema.raw_schema, Y.columns)
        levels = _read_levels(self.levels, column_indices, Y.columns)
        response, linked_outputs = Response.from_data(
            resolve_families(self.family, dataset), dataset.features, Y, shared_units=False
        )
        flags = list(enumerate(schema.flagged_indices, len(schema.raw_schema)))
        forecasts = []
        for task, (indices, family) in enumerate(zip(column_indices, response.task_families, strict=True)):
            flag_indices = np.array(
                [flag_index for flag_index, flagged_columns in flags if np.isin(flagged_columns, indices).any()], int
            )
            link = PredictionLink.from_response(response, task, features, Y.values[:, task])
            forecast = TaskForecast(indices, levels[task], flag_indices, link, family.get_point_masses())
            if Y.censored is not None:
                codes = np.where(Y.interval_mask, 0, Y.censored)[:, [task]]
                basis = forecast.compute_moments(features).locations
                blocks = dataset.folds.assign_blocks()
                linked_outputs[:, [task]] = sample_censored_values(basis, linked_outputs[:, [task]], codes, blocks, rng)
            forecasts.append(_calibrate_forecast(forecast, features, linked_outputs[:, task]))
        summaries = ForecastSummaries(tuple(forecasts), {})
        point_mass_names = dict.fromkeys(name for forecast in forecasts for name in forecast.point_masses)
        summaries = replace(
            summaries,
            log_odds_means={name: summaries.compute_log_odds(features, name).mean(0) for name in point_mass_names},
        )

        inputs = ModelInputs(features, summaries(features))
        blended_locations, weights = blend_predictions(inputs.derived["locations"].swapaxes(1, 2), linked_outputs)
        residuals = (linked_outputs - blended_locations) * np.exp(
            -inputs.derived["log_scales"][:, FORECAST_LOG_SCALES.index("spread")]
        )
        model = StackModel(
            response,
            weights,
            estimate_noise_scales(residuals),
            max(compute_effective_sample_fraction(residuals, groups) for groups in (None, Y.groups)),
            varies_concentration=True,
            learner_names=FORECAST_LOCATIONS,
            scale_learner_names=FORECAST_LOG_SCALES,
            point_mass_learner_names=FORECAST_LOG_ODDS,
            has_learnt_mean=False,
        )
        fitted = fit_model(model, inputs, Y, inference, rng)
        return replace(fitted, derive_inputs=summaries, findings={"note": _NOTE})


def _calibrate_forecast(forecast: TaskForecast, features: np.ndarray, y: np.ndarray) -> TaskForecast:
    """Return `forecast` with the initial estimates that centre the priors, for the (row,) linked outputs `y`."""
    observed_mask = ~np.isnan(y)
    locations, forecast_std = forecast.compute_moments(features[observed_mask])
    y = y[observed_mask]
    centred_means = locations[:, 0] - locations[:, 0].mean()
    slope = centred_means @ y / (centred_means @ centred_means + 1e-12)
    residuals = y - y.mean() - slope * centred_means
    if isinstance(forecast.link.family, Bernoulli | Ordinal):
        # By Stein's lemma, least squares shrinks a logistic slope by the unexplained fraction of the variance.
        slope /= max(residuals.var() / y.var(), _MIN_UNEXPLAINED_FRACTION)
    forecast = forecast._replace(intercepts=y.mean() - slope * locations.mean(0), slope=float(slope))
    if not forecast_std.mean() > 1e-12:
        return forecast
    std_floors = forecast_std.mean() * _SPREAD_FLOORS
    candidate_log_stds = np.log(np.hypot(forecast_std[:, None], std_floors))
    # The profile likelihood of Laplace errors, which outliers affect less than that of normal ones.
    losses = np.log(
        (np.abs(residuals)[:, None] * np.exp(-candidate_log_stds)).mean(0) + 1e-300
    ) + candidate_log_stds.mean(0)
    log_std = candidate_log_stds[:, losses.argmin()]
    return forecast._replace(
        spread_floor=float(std_floors[losses.argmin()]),
        min_log_spread=float(log_std.min() - np.log(2)),
        mean_log_spread=float(log_std.mean()),
    )


def _read_columns(columns: Any, features: TableSchema, tasks: TableSchema) -> list[np.ndarray]:
    """Return the indices of each task's forecast columns."""
    if not isinstance(columns, Mapping):
        raise ValueError(f"columns must be a dict from each output's name to its columns of X, got {columns!r:.80}.")
    names_by_task = {tasks.index(task_name, "columns"): names for task_name, names in columns.items()}
    column_indices = []
    for task, task_name in enumerate(tasks.names):
        names = names_by_task.get(task, [])
        is_single = not pd.api.types.is_list_like(names) or (isinstance(names, tuple) and names in features.names)
        argument = f"columns[{task_name!r}]"
        indices = [features.index(name, argument) for name in ([names] if is_single else names)]
        if not indices:
            raise ValueError(f"columns has no forecast of the output {task_name!r}. Every output needs one.")
        for index in indices:
            if indices.count(index) > 1:
                raise ValueError(f"{argument} names {features.names[index]!r} more than once.")
            if features.levels[index] is not None or index in features.date_indices:
                label = format_column_label(features.names[index], "X")
                raise ValueError(f"{label} is a forecast of {task_name!r}, so it must hold numbers.")
        column_indices.append(np.array(indices))
    return column_indices


def _read_levels(levels: Any, column_indices: list[np.ndarray], tasks: TableSchema) -> list[np.ndarray | None]:
    """Return each task's increasing levels, or None if its columns are no quantiles."""
    levels_by_task = dict.fromkeys(range(len(tasks)), levels)
    if isinstance(levels, Mapping):
        levels_by_task = {tasks.index(task_name, "levels"): level_values for task_name, level_values in levels.items()}
    sorted_levels: list[np.ndarray | None] = []
    for task, indices in enumerate(column_indices):
        if (task_levels := levels_by_task.get(task)) is None:
            sorted_levels.append(None)
            continue
        level_values = np.atleast_1d(task_levels)
        if level_values.ndim != 1 or level_values.dtype.kind not in "iuf":
            raise ValueError(f"levels must be a list of numbers, or a dict of such lists, got {task_levels!r:.80}.")
        if (invalid_mask := ~((level_values > 0) & (level_values < 1))).any():
            raise ValueError(f"levels must be strictly between 0 and 1, but has {level_values[invalid_mask][0]:g}.")
        if len(np.unique(level_values)) < len(level_values):
            raise ValueError(f"levels must be distinct, got {level_values.tolist()}.")
        if len(level_values) != len(indices):
            raise ValueError(
                f"levels has {len(level_values)} entries, but columns[{tasks.names[task]!r}] has {len(indices)}. "
                "Pass levels as a dict by output if the outputs have different quantiles."
            )
        sorted_levels.append(np.sort(level_values))
    return sorted_levels
