"""Simulation of the recursion: one compiled scan over the steps, with one posterior draw for each path."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from copula_ppl._runtime.devices import choose_accelerator_chunk_size, get_accelerator
from copula_ppl._runtime.executor import CHUNK_ELEMENTS, get_executor
from copula_ppl._runtime.programs import jit
from copula_ppl.dependence import Gaussian, GraphRecursion, create_tail_transform, get_gaussian_copula
from copula_ppl.distributions import from_normal_score
from copula_ppl.forecasting._dependence import VOLATILITY_LEVEL_COUNT, find_volatility_level
from copula_ppl.forecasting._filter import Filter, FilterState
from copula_ppl.forecasting._fitting import ForecastFit, ForecastState
from copula_ppl.forecasting._timeline import Steps
from copula_ppl.marginals import MarginalModel, ModelInputs, Predictive, map_outputs
from copula_ppl.prediction import sample_copula_scores

_MAX_PATHS_PER_CALL = 128
_MAX_ACCELERATED_PATHS_PER_CALL = 2**13

_MIN_ACCELERATED_VALUES = 2**22
"""The paths x steps x tasks from which an accelerator is estimated to repay its longer compilation."""


class _StepInputs(NamedTuple):
    """What all paths share at each step. The base model's matrices are (step, volatility level, task, task)."""

    features: np.ndarray
    known_predictors: np.ndarray
    base_precision: np.ndarray | None = None
    base_correlation: np.ndarray | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _ScoreSampler:
    """Draws the normal scores of one step of a path under a changing graph."""

    recursion: GraphRecursion
    volatility_thresholds: np.ndarray
    transform_tails: Callable[[Array, Array], Array]

    def sample_scores(self, step: _StepInputs, state: FilterState, moment: Array, noise: Array) -> Array:
        """Return (task,) scores from `noise`: a standard normal for each task, then a chi-squared draw."""
        assert step.base_precision is not None
        assert step.base_correlation is not None
        level = find_volatility_level(state.volatility, self.volatility_thresholds)
        base = Gaussian(step.base_precision[level], step.base_correlation[level], 1)
        return self.transform_tails(self.recursion.correlate_noise(base, moment, noise[:-1]), noise[-1])


def simulate_paths(
    fit: ForecastFit, state: ForecastState, X: np.ndarray, steps: Steps, path_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return (path, step, task) outputs at `steps`, whose (step, column) features are `X`."""
    dependence = fit.dependence
    step_count, task_count = len(X), len(fit.filter.unit)
    inputs = _StepInputs(X, fit.structure.known.compute_predictors(X, state.last_features, steps))
    sampler = None
    if dependence.recursion is None:
        noise = sample_copula_scores(dependence.model.get_predictive_model().copula, X, task_count, path_count, rng)
    else:
        assert dependence.volatility_thresholds is not None
        features = np.stack(
            [
                dependence.compute_features(X, steps, np.full(step_count, level))
                for level in range(VOLATILITY_LEVEL_COUNT)
            ],
            1,
        )
        copula = dependence.model.get_predictive_model().copula(features.reshape(-1, features.shape[-1]))
        gaussian = get_gaussian_copula(copula)
        shape = step_count, VOLATILITY_LEVEL_COUNT, task_count, task_count
        inputs = inputs._replace(
            base_precision=np.reshape(gaussian.precision(), shape),
            base_correlation=np.reshape(gaussian.correlation(), shape),
        )
        df = copula.degrees_of_freedom
        sampler = _ScoreSampler(dependence.recursion, dependence.volatility_thresholds, create_tail_transform(df))
        noise = rng.standard_normal((path_count, step_count, task_count + 1))
        if df < np.inf:
            noise[..., -1] = rng.chisquare(df, (path_count, step_count))

    posterior = fit.marginals.posterior
    draw_indices = np.resize(rng.permutation(int(np.prod(posterior.shape))), path_count)
    draws = {name: values[draw_indices] for name, values in posterior.thin_draws().items()}
    accelerator = get_accelerator() if path_count * step_count * task_count >= _MIN_ACCELERATED_VALUES else None
    shared = jax.device_put(
        (fit.marginals.model, fit.filter, sampler, inputs, state.marginals, state.moment), accelerator
    )
    elements_per_path = task_count * max(step_count, task_count)
    chunk_size = 2 ** int(np.log2(np.clip(CHUNK_ELEMENTS // elements_per_path, 1, _MAX_PATHS_PER_CALL)))
    if accelerator is not None:
        chunk_size = choose_accelerator_chunk_size(elements_per_path, _MAX_ACCELERATED_PATHS_PER_CALL)
    return get_executor().map_rows(
        lambda *chunk: _simulate_chunk(*shared, *chunk),
        draws,
        noise,
        elements_per_row=elements_per_path,
        chunk_size=chunk_size,
        description="Paths",
    )


@jit
def _simulate_chunk(
    model: MarginalModel,
    filter_: Filter,
    sampler: _ScoreSampler | None,
    inputs: _StepInputs,
    initial_state: FilterState,
    initial_moment: Array,
    draws: dict[str, Array],
    noise: Array,
) -> Array:
    """Return (path, step, task) outputs. Without a `sampler`, `noise` holds the normal scores themselves."""
    predictive = Predictive(model, {}, np.zeros((1, 2), np.uint32))

    def simulate_path(draw: dict[str, Array], path_noise: Array) -> Array:
        def simulate_step(
            carry: tuple[FilterState, Array], step_data: tuple[_StepInputs, Array]
        ) -> tuple[tuple[FilterState, Array], Array]:
            (state, moment), (step, z) = carry, step_data
            if sampler is not None:
                z = sampler.sample_scores(step, state, moment, z)
                moment = sampler.recursion.advance_moment(moment, z)
            predictors = filter_.compute_predictors(state, step.known_predictors)
            row = ModelInputs(step.features, predictors)[None]
            outputs = predictive.compute_outputs(row, draw, jnp.zeros(2, jnp.uint32))
            y = map_outputs(from_normal_score, outputs, 1, z[None])[0]
            return (filter_.advance_state(state, predictors, filter_.link.apply_link(y)[0]), moment), y

        return jax.lax.scan(simulate_step, (initial_state, initial_moment), (inputs, path_noise))[1]

    return jax.vmap(simulate_path)(draws, noise)
