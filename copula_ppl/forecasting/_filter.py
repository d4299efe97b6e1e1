"""The recursion that turns past outputs into the predictors of the next step.

The state is a function of the data alone, so given it the steps are conditionally independent rows of a regression,
and all posterior draws share it. One step is written for both NumPy, which filters data, and JAX, which simulates.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import numpy as np
from scipy.signal import lfilter

from copula_ppl.distributions import get_array_module
from copula_ppl.forecasting._intercept import InterceptFilter, InterceptState
from copula_ppl.forecasting._links import StateLink
from copula_ppl.storage import register_state

AVERAGE_HALF_LIVES = (1, 4, 16)
"""The half-lives, in steps, of the moving averages of a series. They stand in for moving-average terms and drifts."""

VOLATILITY_HALF_LIVES = (2, 8, 32, 128)
"""The half-lives of the averages of absolute residuals. One alone is a threshold GARCH; a mixture has long memory."""

UNKNOWN_LEVEL_VARIANCE = 1e8
"""The variance factor of a differenced series before its first observation."""

_MAX_VOLATILITY_JUMP = 10.0
"""A residual counts as at most this multiple of the current volatility, so that an outlier is forgotten."""

_MIN_RELATIVE_SCALE = 0.1
"""Added to the volatility in the intercept's likelihood, so that a run of equal values cannot collapse its scale."""

_MAX_ABS_VALUE = 1e6
"""The limit on a standardised value in the state, which keeps an explosive path finite."""

_AVERAGE_RATES = 1 - 0.5 ** (1 / np.array(AVERAGE_HALF_LIVES))
_VOLATILITY_RATES = np.repeat(1 - 0.5 ** (1 / np.array(VOLATILITY_HALF_LIVES)), 2)
VOLATILITY_SIGNS = np.tile([1.0, -1.0], len(VOLATILITY_HALF_LIVES))
"""The sign of the residuals in each volatility component."""


@register_state("forecasting.lag_structure")
class LagStructure(NamedTuple):
    """The autoregressive lags, whether moving averages are predictors too, and the lag count of the other series."""

    lags: tuple[int, ...]
    has_averages: bool
    cross_lag_count: int

    @property
    def max_lag(self) -> int:
        return max(*self.lags, self.cross_lag_count, 0)

    def get_autoregressive_names(self) -> list[str]:
        averages = [f"average (half-life {half_life})" for half_life in AVERAGE_HALF_LIVES]
        return [f"lag {lag}" for lag in self.lags] + averages * self.has_averages


@register_state("forecasting.filter_state")
class FilterState(NamedTuple):
    """The state before a step. Every array has the task first.

    Attributes
    ----------
    level
        The last linked value, or its prediction if it was missing.
    history, averages
        The recent standardised values, with the latest first, and their moving averages.
    volatility
        The averages of the positive and of the negative parts of the residuals, which are about 1 in training.
    variance_factor
        The factor by which missing values have increased the variance of the next step.
    intercept
        The slow change of the regression's intercept.
    """

    level: np.ndarray
    history: np.ndarray
    averages: np.ndarray
    volatility: np.ndarray
    variance_factor: np.ndarray
    intercept: InterceptState


@register_state("forecasting.point_regression")
class PointRegression(NamedTuple):
    """A (task,) intercept, (task, predictor) weights of `lags`, and (predictor, task) weights of `shared`."""

    intercept: np.ndarray
    lag_weights: np.ndarray
    shared_weights: np.ndarray

    def predict_values(self, lags: np.ndarray, shared: np.ndarray) -> np.ndarray:
        # NumPy reduces a short last axis slowly, and XLA compiles a product and a sum better than a batched dot.
        is_numpy = isinstance(lags, np.ndarray)
        lag_terms = (
            np.einsum("...p,...p->...", lags, self.lag_weights) if is_numpy else (lags * self.lag_weights).sum(-1)
        )
        return self.intercept + lag_terms + shared @ self.shared_weights


@register_state("forecasting.filter")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Filter:
    """The constants of the recursion. A pytree.

    Attributes
    ----------
    is_differenced, centre, unit
        A standardised value is `(linked - is_differenced * level - centre) / unit`. The sign of `unit` makes the tasks
        correlate positively with their first principal component, so that pooling does not depend on their signs.
    loadings
        The (task, component) map to the cross predictors: the identity, or principal components for many tasks.
    regression
        The point estimate that defines the residuals and predicts missing values, or None for zero.
    residual_unit, persistence
        The mean absolute residual, and the fraction of a prediction error that remains a step later.
    intercept
        How the regression's intercept follows the residuals.
    """

    structure: LagStructure = field(metadata={"static": True})
    link: StateLink
    is_differenced: np.ndarray
    centre: np.ndarray
    unit: np.ndarray
    loadings: np.ndarray
    regression: PointRegression | None
    residual_unit: np.ndarray
    persistence: np.ndarray
    intercept: InterceptFilter

    def create_initial_state(self) -> FilterState:
        task_count = len(self.unit)
        return FilterState(
            level=np.zeros(task_count),
            history=np.zeros((task_count, max(self.structure.max_lag, 1))),
            averages=np.zeros((task_count, len(_AVERAGE_RATES))),
            volatility=np.ones((task_count, len(_VOLATILITY_RATES))),
            variance_factor=np.where(self.is_differenced, UNKNOWN_LEVEL_VARIANCE, 1.0),
            intercept=self.intercept.initial_state,
        )

    def compute_predictors(self, state: FilterState, known_predictors: np.ndarray) -> dict[str, np.ndarray]:
        """Return one step's derived model inputs. `shared` holds the cross lags, then the known predictors."""
        xp = get_array_module(state.level)
        structure = self.structure
        lags = state.history[:, np.array(structure.lags, int) - 1]
        cross = state.history[:, : structure.cross_lag_count].T @ self.loadings
        return {
            "lags": xp.concatenate([lags, state.averages], 1) if structure.has_averages else lags,
            "shared": xp.concatenate([cross.ravel(), known_predictors]),
            "volatility": state.volatility,
            "variance_factor": state.variance_factor,
            "offset": self.is_differenced * state.level + self.unit * state.intercept.compute_mean_shift(),
        }

    def advance_state(self, state: FilterState, predictors: dict[str, np.ndarray], linked: np.ndarray) -> FilterState:
        """Return the state after a step with these `predictors` and the (task,) `linked` outputs, which may be NaN."""
        xp = get_array_module(state.level)
        missing_mask = xp.isnan(linked)
        expected = self.regression.predict_values(predictors["lags"], predictors["shared"]) if self.regression else 0.0
        expected = expected + state.intercept.compute_mean_shift()
        baseline = self.is_differenced * state.level + self.centre
        error = xp.where(missing_mask, 0.0, (linked - baseline) / self.unit - expected)
        residual = xp.where(state.variance_factor < UNKNOWN_LEVEL_VARIANCE, error / xp.sqrt(state.variance_factor), 0)
        value = expected + xp.where(self.is_differenced, residual, error)
        value = xp.minimum(xp.maximum(value, -_MAX_ABS_VALUE), _MAX_ABS_VALUE)[:, None]
        max_magnitude = xp.minimum(_MAX_VOLATILITY_JUMP * state.volatility.max(1, initial=1.0), _MAX_ABS_VALUE)
        clipped_residual = xp.minimum(xp.maximum(residual / self.residual_unit, -max_magnitude), max_magnitude)
        parts = xp.maximum(clipped_residual[:, None] * VOLATILITY_SIGNS, 0)
        is_informative = ~missing_mask & (state.variance_factor < UNKNOWN_LEVEL_VARIANCE)
        volatility_change = _VOLATILITY_RATES * (2 * parts - state.volatility)
        scale = self.residual_unit * (_MIN_RELATIVE_SCALE + state.volatility.mean(1))
        return FilterState(
            level=xp.where(missing_mask, baseline + self.unit * expected, linked),
            history=xp.concatenate([value, state.history[:, :-1]], 1),
            averages=state.averages + _AVERAGE_RATES * (value - state.averages),
            volatility=state.volatility + is_informative[:, None] * volatility_change,
            variance_factor=1 + missing_mask * self.persistence**2 * state.variance_factor,
            intercept=self.intercept.advance_state(
                state.intercept, self.residual_unit * clipped_residual, scale, is_informative
            ),
        )

    def filter_outputs(
        self, state: FilterState, Y: np.ndarray, known_predictors: np.ndarray
    ) -> tuple[dict[str, np.ndarray], FilterState]:
        """Return each step's predictors from the steps of `Y` before it, and the state after the last."""
        first_predictors = self.compute_predictors(state, known_predictors[0])
        results = {name: np.empty((len(Y), *values.shape)) for name, values in first_predictors.items()}
        for step, linked in enumerate(self.link.apply_link(Y)[0]):
            predictors = self.compute_predictors(state, known_predictors[step])
            for name, values in predictors.items():
                results[name][step] = values
            state = self.advance_state(state, predictors, linked)
        return results, state

    def filter_training_outputs(
        self, Y: np.ndarray, known_predictors: np.ndarray
    ) -> tuple[dict[str, np.ndarray], FilterState]:
        """Return `filter_outputs` for the training rows, which the probabilities of the gains already include."""
        training_filter = replace(self, intercept=self.intercept._replace(learning_rate=0.0))
        return training_filter.filter_outputs(self.create_initial_state(), Y, known_predictors)

    def compute_location_predictors(self, Y: np.ndarray, known_predictors: np.ndarray) -> dict[str, np.ndarray]:
        """Return the predictors of `filter_outputs` from the initial state, except `volatility`, without a loop.

        It needs a filter without a regression, whose predictions of missing values do not depend on the lags.
        """
        assert self.regression is None
        linked = self.link.apply_link(Y)[0]
        steps = np.arange(len(Y))[:, None]
        last_steps = np.maximum.accumulate(np.where(np.isnan(linked), -1, steps))
        last_steps = np.vstack([np.full(len(self.unit), -1), last_steps[:-1]])
        last_values = np.where(last_steps < 0, 0, np.take_along_axis(linked, last_steps, 0))
        missing_counts = self.is_differenced * (steps - last_steps - 1)
        predictors = {
            "offset": self.is_differenced * last_values + missing_counts * self.centre,
            "variance_factor": missing_counts
            + np.where(self.is_differenced & (last_steps < 0), UNKNOWN_LEVEL_VARIANCE, 1.0),
        }
        values = self.standardise_outputs(Y, predictors) / np.sqrt(predictors["variance_factor"])
        values = np.clip(np.nan_to_num(values), -_MAX_ABS_VALUE, _MAX_ABS_VALUE)
        structure = self.structure
        padded_values = np.vstack([np.zeros((structure.max_lag, len(self.unit))), values])
        history = np.lib.stride_tricks.sliding_window_view(padded_values, structure.max_lag + 1, 0)[..., ::-1]
        averages = [lfilter([0, rate], [1, rate - 1], values, 0) for rate in _AVERAGE_RATES if structure.has_averages]
        cross = history[..., 1 : structure.cross_lag_count + 1].mT @ self.loadings
        return predictors | {
            "lags": np.dstack([history[..., list(structure.lags)], *averages]),
            "shared": np.hstack([cross.reshape(len(Y), -1), known_predictors]),
        }

    def standardise_outputs(self, Y: np.ndarray, predictors: dict[str, np.ndarray]) -> np.ndarray:
        """Return the (step, task) standardised values, with NaN for the first value of a differenced series."""
        values = (self.link.apply_link(Y)[0] - predictors["offset"] - self.centre) / self.unit
        return np.where(predictors["variance_factor"] < UNKNOWN_LEVEL_VARIANCE, values, np.nan)

    def create_shared_mask(self, predictor_count: int) -> np.ndarray:
        """Return the (predictor, task) mask of `shared`, which excludes a task from its cross lags."""
        mask = np.ones((predictor_count, len(self.unit)))
        if self.loadings.shape[0] == self.loadings.shape[1]:
            cross_mask = np.tile(1 - self.loadings, (self.structure.cross_lag_count, 1))
            mask[: len(cross_mask)] = cross_mask
        return mask
