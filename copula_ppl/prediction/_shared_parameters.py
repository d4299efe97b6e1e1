"""Joint samples in which all rows use the same posterior draw of the parameters."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from copula_ppl._runtime.executor import CHUNK_ELEMENTS, create_progress_bar, get_executor
from copula_ppl._runtime.programs import jit
from copula_ppl.distributions import from_normal_score
from copula_ppl.marginals import ModelInputs, Predictive, map_outputs

_DRAW_BATCH_SIZE = 32
"""The number of posterior draws in one compiled call."""

_CALL_ELEMENTS = 2**16
"""Rows x tasks x posterior draws in one compiled call: few enough to stay in the CPU cache."""


def sample_gaussian_scores(
    correlations: np.ndarray, draw_indices: np.ndarray, row_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return (draw, row, task) normal scores, whose i-th draw has the correlation `correlations[draw_indices[i]]`."""
    # A draw from a prior may be too close to singular for a Cholesky factorization.
    eigenvalues, eigenvectors = np.linalg.eigh(correlations)
    factors = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))[:, None]
    scores = rng.standard_normal((len(draw_indices), row_count, correlations.shape[-1]))
    for draw_scores, draw_index in zip(scores, draw_indices, strict=True):
        draw_scores[...] = draw_scores @ factors[draw_index].T
    return scores


def transform_scores_by_draw(
    predictive: Predictive, draw_indices: np.ndarray, inputs: ModelInputs, scores: np.ndarray
) -> np.ndarray:
    """Overwrite the (draw, row, task) `scores` with their values under the posterior draws `draw_indices`."""
    draw_count, row_count, task_count = scores.shape
    elements_per_row = _DRAW_BATCH_SIZE * task_count
    device_predictive = jax.device_put(predictive.add_function_draws())
    repeat_count = device_predictive.draw_count // predictive.draw_count
    draw_indices = draw_indices * repeat_count + np.arange(draw_count) % repeat_count
    chunk_size = 2 ** round(np.log2(np.clip(_CALL_ELEMENTS / elements_per_row, 8, 256)))
    block_size = chunk_size * max(CHUNK_ELEMENTS // (chunk_size * elements_per_row), 1)
    with create_progress_bar("Sampling", draw_count, "draw") as progress_bar:
        for first_draw in range(0, draw_count, _DRAW_BATCH_SIZE):
            padded_draw_indices = np.minimum(np.arange(first_draw, first_draw + _DRAW_BATCH_SIZE), draw_count - 1)
            batch_size = min(draw_count - first_draw, _DRAW_BATCH_SIZE)
            for start in range(0, row_count, block_size):
                row_slice = slice(start, start + block_size)
                output_values = get_executor().map_rows(
                    functools.partial(_transform_scores, device_predictive, draw_indices[padded_draw_indices]),
                    inputs[row_slice],
                    scores[padded_draw_indices, row_slice].swapaxes(0, 1),
                    elements_per_row=elements_per_row,
                    chunk_size=chunk_size,
                )
                scores[first_draw : first_draw + batch_size, row_slice] = output_values.swapaxes(0, 1)[:batch_size]
            progress_bar.update(batch_size)
    return scores


@jit
def _transform_scores(predictive: Predictive, draw_indices: Array, X: ModelInputs, z: Array) -> Array:
    def transform_draw(draw_index: Array, scores: Array) -> Array:
        draw, seed = jax.tree.map(lambda leaf: jnp.asarray(leaf)[draw_index], (predictive.draws, predictive.seeds))
        return map_outputs(from_normal_score, predictive.compute_outputs(X, draw, seed), len(X), scores)

    return jax.vmap(transform_draw, (0, 1), 1)(draw_indices, z)
