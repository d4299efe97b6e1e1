"""The pointwise log likelihood of the training outputs under each posterior draw."""

import contextlib
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from copula_ppl._data.observations import Observations
from copula_ppl._diagnostics.draws import create_full_predictive
from copula_ppl._fitting.joint_posterior import compute_copula_log_likelihood
from copula_ppl._runtime.executor import CHUNK_ELEMENTS, PyTree, choose_chunk_size, get_executor
from copula_ppl._runtime.interpreter import interpret_function
from copula_ppl._runtime.programs import jit
from copula_ppl.dependence import DependenceModel, JointDependence
from copula_ppl.distributions import log_likelihood
from copula_ppl.marginals import FittedMarginals, ObservationLayout, Predictive

_MAX_INTERPRETED_TERMS = 2**23
"""Up to this many rows x tasks x draws, NumPy evaluates the terms in less time than XLA compiles them."""


def compute_log_likelihood(
    fitted: FittedMarginals, dependence: DependenceModel, Y: Observations, task_indices: list[int], is_by_task: bool
) -> np.ndarray:
    """Return the terms of the tasks `task_indices`: (row, task, draw) if `is_by_task`, and otherwise (row, draw).

    A missing value has the term zero. Under a `JointDependence`, a term is conditional on its row's other outputs.
    """
    predictive = jax.device_put(create_full_predictive(fitted))
    terms = _compute_marginal_terms(predictive, fitted, Y, np.array(task_indices), is_by_task)
    if not isinstance(dependence, JointDependence):
        return terms

    def compute_copula_terms(omitted_indices: list[int]) -> np.ndarray | float:
        if len(Y.columns) - len(omitted_indices) < 2:
            return 0.0
        values = Y.values.copy()
        values[:, omitted_indices] = np.nan
        return compute_copula_log_likelihood(dependence, predictive, fitted.inputs, replace(Y, values=values))

    joint_terms = compute_copula_terms([])
    if not is_by_task:
        return terms + joint_terms - compute_copula_terms(task_indices)
    for column_index, task_index in enumerate(task_indices):
        terms[:, column_index] += joint_terms - compute_copula_terms([task_index])
    return terms


def _compute_marginal_terms(
    predictive: Predictive, fitted: FittedMarginals, Y: Observations, task_indices: np.ndarray, is_by_task: bool
) -> np.ndarray:
    """Return the terms without the copula. A ragged task is evaluated only at its observed rows."""
    layout = ObservationLayout.from_outputs(Y.values, fitted.model.supports_ragged_tasks)
    column_count = predictive.draw_count * len(Y.columns)
    observations = [layout.observed_mask, *map(layout.pack, Y.likelihood_arrays)]
    chunk_size = choose_chunk_size(
        len(layout.observed_mask), 8 * column_count
    )  # A density has many intermediate arrays.

    def evaluate_chunks(sum_tasks: bool, *arrays: PyTree) -> np.ndarray:
        data = predictive, task_indices
        rows = jax.tree.map(lambda array: array[:, None], arrays)
        function = None
        if len(layout.observed_mask) * column_count <= _MAX_INTERPRETED_TERMS:
            # A user's function may fail on a single row. Compiling it raises any other error again.
            with contextlib.suppress(TypeError, ValueError, IndexError):
                function = interpret_function(_evaluate_terms, data, None, jax.tree.map(lambda array: array[0], rows))
        if function is not None:
            terms = function(rows, column_count)[:, 0]
            return terms.sum(1) if sum_tasks else terms
        return get_executor().map_rows(
            lambda *chunk: _compute_terms(data, chunk, sum_tasks),
            *arrays,
            elements_per_row=column_count,
            description="Log likelihood",
            chunk_size=chunk_size,
        )

    if layout.row_indices is None:
        return evaluate_chunks(not is_by_task, fitted.inputs, *observations)
    terms = np.zeros((len(Y), len(task_indices) if is_by_task else 1, predictive.draw_count))
    block_size = chunk_size * max(CHUNK_ELEMENTS // (chunk_size * column_count), 1)
    for start in range(0, len(layout.row_indices), block_size):
        row_indices, observed_mask, *values = (
            array[start : start + block_size] for array in (layout.row_indices, *observations)
        )
        chunk_terms = evaluate_chunks(False, fitted.inputs[row_indices], observed_mask, *values)
        slot_indices, column_indices = np.nonzero(observed_mask[:, task_indices])
        np.add.at(
            terms,
            (row_indices[slot_indices, task_indices[column_indices]], column_indices * is_by_task),
            chunk_terms[slot_indices, column_indices],
        )
    return terms if is_by_task else terms[:, 0]


def _evaluate_terms(data: tuple[Predictive, Array], _: None, rows: PyTree) -> Array:
    """Return the (row, task, draw) terms of the tasks whose indices follow the predictive in `data`."""
    (predictive, task_indices), (X, observed_mask, *observations) = data, rows
    terms = jnp.where(observed_mask, predictive.map_draws(log_likelihood, X, *observations), 0)
    return terms[..., task_indices].transpose(1, 2, 0)


@jit(static_argnames="sum_tasks")
def _compute_terms(data: tuple[Predictive, Array], rows: PyTree, sum_tasks: bool) -> Array:
    terms = _evaluate_terms(data, None, rows)
    return terms.sum(1) if sum_tasks else terms
