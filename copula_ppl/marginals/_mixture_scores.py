"""Normal scores and log likelihoods under a mixture of posterior draws, with as many draws as each row needs."""

import math
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from copula_ppl._numerics.importance_sampling import compute_leave_one_out_log_weights
from copula_ppl._numerics.truncated_normal import convert_log_masses_to_score
from copula_ppl._runtime.executor import PyTree, get_executor, to_numpy
from copula_ppl._runtime.interpreter import MAX_INTERPRETED_OBSERVATIONS, interpret_function
from copula_ppl._runtime.programs import jit
from copula_ppl.distributions import has_atoms, log_likelihood, log_tails, log_tails_below
from copula_ppl.marginals._inputs import ModelInputs
from copula_ppl.marginals._predictive import Predictive, map_outputs

_INITIAL_PAIR_COUNT = 8
"""The pairs of draws in the first pass. SVI's pairs are antithetic, which cancels their linear error."""

_MAX_STANDARD_ERROR = 0.01
"""The Monte Carlo error of a row's log likelihoods, as a root mean square over its tasks, beyond which the row is
scored again with all draws. That of its normal scores is smaller, and shrinks a correlation by about its square."""

_MIN_TWO_PASS_OBSERVATIONS = 2**12
"""Fewer observations are scored with all draws at once."""

_DRAWS_PER_CALL = 2 * _INITIAL_PAIR_COUNT
"""The draws of one call of the compiled function, so that both passes share it."""

_DEFAULT_CHUNK_ROWS = 256
_MAX_CHUNK_OBSERVATIONS = 2**15
"""The rows of a chunk without a `minibatch_size`, and the limit on its size, which bounds the memory of its draws."""


def score_observations(
    predictive: Predictive,
    X: ModelInputs,
    observations: tuple[np.ndarray, ...],
    leave_out: bool,
    minibatch_size: int | None = None,
) -> list[np.ndarray]:
    """Return the (row, task) scores just below and at each value, its log likelihood, and the loss from leaving it out.

    If `observations` include the limits of intervals, the scores at those follow. With `leave_out`, importance weights
    remove each observation from the mixture. Chunks of `minibatch_size` rows reuse most of the density's trace.
    """
    task_count = observations[0].shape[1]
    chunk_size = minibatch_size or _DEFAULT_CHUNK_ROWS
    # Each chunk transforms every draw's parameters again, which must not take longer than its observations do.
    parameter_count = sum(math.prod(values.shape[1:]) for values in predictive.draws.values())
    chunk_size = min(max(chunk_size, parameter_count // task_count), max(_MAX_CHUNK_OBSERVATIONS // task_count, 1))
    is_interpreted = observations[0].size <= MAX_INTERPRETED_OBSERVATIONS

    def score_rows(row_indices: np.ndarray | slice, draw_indices: np.ndarray) -> list[np.ndarray]:
        draws = jax.tree.map(lambda leaf: np.asarray(leaf)[draw_indices], (predictive.draws, predictive.seeds))
        return get_executor().map_rows(
            partial(_score_chunk, replace(predictive, draws={}), (*draws, draw_indices), leave_out, is_interpreted),
            X[row_indices],
            tuple(array[row_indices] for array in observations),
            elements_per_row=len(draw_indices) * task_count,
            description="Scores",
            chunk_size=chunk_size,
        )

    all_draw_indices = np.arange(predictive.draw_count)
    if observations[0].size < _MIN_TWO_PASS_OBSERVATIONS or predictive.draw_count <= _DRAWS_PER_CALL:
        return score_rows(slice(None), all_draw_indices)[1:]
    pair_indices = np.add.outer([0, predictive.draw_count // 2], np.arange(_INITIAL_PAIR_COUNT)).ravel()
    standard_errors, *results = score_rows(slice(None), pair_indices)
    if len(row_indices := np.flatnonzero(~(standard_errors <= _MAX_STANDARD_ERROR))):
        for result, values in zip(results, score_rows(row_indices, all_draw_indices)[1:], strict=True):
            result[row_indices] = values
    return results


@np.errstate(all="ignore")
def _score_chunk(
    predictive: Predictive,
    draws: PyTree,
    leave_out: bool,
    is_interpreted: bool,
    X: ModelInputs,
    observations: tuple[np.ndarray, ...],
) -> list[np.ndarray]:
    """Return each row's Monte Carlo error, followed by the results of `score_observations`."""
    log_likelihoods, log_cdf_sf, log_cdf_sf_below, limit_log_cdf_sf = _evaluate_draws(
        (predictive, X, observations), draws, is_interpreted
    )
    draw_count = len(log_likelihoods)
    log_weights = compute_leave_one_out_log_weights(log_likelihoods, axis=0) if leave_out else -np.log(draw_count)
    held_out_log_likelihood = _sum_log_values(log_weights + log_likelihoods)
    optimism = np.zeros_like(held_out_log_likelihood)
    if leave_out:
        optimism = _sum_log_values(log_likelihoods) - np.log(draw_count) - held_out_log_likelihood

    def compute_score(log_probabilities: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        return convert_log_masses_to_score(*(_sum_log_values(log_weights + values) for values in log_probabilities))

    lower = upper = compute_score(log_cdf_sf)
    if (
        atom_mask := (log_cdf_sf_below[0] != log_cdf_sf[0]).any(0) | (log_cdf_sf_below[1] != log_cdf_sf[1]).any(0)
    ).any():
        lower = np.where(atom_mask, compute_score(log_cdf_sf_below), upper)
    standard_errors = np.full(len(X), np.inf)
    if draw_count == _DRAWS_PER_CALL:
        pair_means = (log_likelihoods[:_INITIAL_PAIR_COUNT] + log_likelihoods[_INITIAL_PAIR_COUNT:]) / 2
        standard_errors = np.sqrt(pair_means.var(0).mean(1) / (_INITIAL_PAIR_COUNT - 1))
    return [standard_errors, lower, upper, held_out_log_likelihood, optimism, *map(compute_score, limit_log_cdf_sf)]


def _sum_log_values(log_values: np.ndarray) -> np.ndarray:
    """Return `scipy.special.logsumexp(log_values, 0)`, in a quarter of its time."""
    maxima = log_values.max(0)
    maxima[~np.isfinite(maxima)] = 0
    return maxima + np.log(np.exp(log_values - maxima).sum(0))


def _evaluate_draws(data: PyTree, draws: PyTree, is_interpreted: bool) -> PyTree:
    """Return the (draw, row, task) results of `_evaluate_draw` as NumPy arrays."""
    first_draw = jax.tree.map(lambda leaf: leaf[0], draws)
    if is_interpreted and (function := interpret_function(_evaluate_draw, data, None, first_draw)) is not None:
        return function(draws, data[-1][0].size)
    draw_count = len(draws[-1])
    call_size = min(draw_count, _DRAWS_PER_CALL)
    data = jax.device_put(data)
    results = [
        to_numpy(_map_draws(data, jax.tree.map(lambda leaf, indices=indices: leaf[indices], draws)))
        for indices in np.resize(np.arange(draw_count), (-(-draw_count // call_size), call_size))
    ]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[:draw_count], *results)


@jit
def _map_draws(data: PyTree, draws: PyTree) -> PyTree:
    return jax.vmap(partial(_evaluate_draw, data, None))(draws)


def _evaluate_draw(data: PyTree, _: None, draw: PyTree) -> PyTree:
    """Return the (row, task) log likelihoods, and the log CDF and survival at each value, below it and at its limit."""
    predictive, X, observations = data

    def evaluate_distribution(distribution: Distribution, y: Array, *censored: Array) -> PyTree:
        log_cdf_sf = log_tails(distribution, y)
        return (
            log_likelihood(distribution, y, *censored),
            log_cdf_sf,
            log_tails_below(distribution, y) if has_atoms(distribution) else log_cdf_sf,
            [log_tails(distribution, limit) for limit in censored[1:]],
        )

    return map_outputs(evaluate_distribution, predictive.compute_outputs(X, *draw), len(X), *observations)
