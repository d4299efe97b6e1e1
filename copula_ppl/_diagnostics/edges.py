"""The table of edges, with the uncertainty of both stages."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pandas as pd

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.expansion import resample_row_indices
from copula_ppl._data.observations import Observations
from copula_ppl._data.tables import TableLike, TableSchema
from copula_ppl._runtime.executor import get_executor
from copula_ppl._runtime.programs import jit
from copula_ppl.dependence import DependenceModel, Edges
from copula_ppl.distributions import score_interval
from copula_ppl.marginals import FittedMarginals, ModelInputs, Predictive


def create_edge_table(
    marginals: FittedMarginals, dependence: DependenceModel, dataset: Dataset, X: TableLike | None, level: float
) -> pd.DataFrame:
    """Return a row for each pair of tasks at each row of `X`, or for the average over the training features."""
    X_values = None if X is None else dataset.features.columns.read(X, "X").values
    edges = dependence.edge_summary(X_values, level, partial(replicate_scores, marginals, dataset.outputs))
    row_labels = None if X_values is None else pd.RangeIndex(len(X_values), name="row")
    return format_edge_table(edges, dataset.outputs.columns, row_labels)


def format_edge_table(edges: Edges, tasks: TableSchema, row_labels: pd.Index | None) -> pd.DataFrame:
    """Return a row for each pair of `tasks` at each row of `edges`, with any `row_labels` under their name."""
    row_count, pair_count = edges.frequency.shape
    names = pd.Index(list(tasks.names), tupleize_cols=False)
    first_indices, second_indices = np.tile(np.triu_indices(len(names), 1), row_count)
    labels = {} if row_labels is None else {row_labels.name: row_labels.repeat(pair_count)}
    statistics = {name: values.ravel() for name, values in edges._asdict().items()}
    return pd.DataFrame(labels | {"task_a": names[first_indices], "task_b": names[second_indices]} | statistics)


def replicate_scores(
    marginals: FittedMarginals,
    outputs: Observations,
    row_indices: np.ndarray,
    replicate_count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (replicate, row, task) lower and upper scores of some training rows, one posterior draw a replicate.

    A draw was fitted to these rows, so with many features its scores are too small. Each replicate is therefore the
    out-of-sample scores, shifted by the difference between its draw's scores and the median draw's.
    """
    row_indices = resample_row_indices(outputs)[row_indices]  # Stage 2 saw weighted rows in this order.
    predictive = marginals.predictive
    draw_indices = np.resize(rng.permutation(predictive.draw_count), replicate_count)
    draws, seeds = jax.tree.map(lambda leaf: leaf[draw_indices], (predictive.draws, predictive.seeds))
    lower_by_draw, upper_by_draw = get_executor().map_rows(
        partial(_compute_score_intervals, replace(predictive, draws=draws, seeds=seeds)),
        marginals.inputs[row_indices],
        *[values[row_indices] for values in outputs.likelihood_arrays],
        elements_per_row=replicate_count * len(outputs.columns),
        description="Scores",
    )
    lower, upper = (bound[row_indices] for bound in marginals.scores)
    shifted_lower = _shift_bound(lower, lower_by_draw)
    if np.array_equal(lower, upper):
        return shifted_lower, shifted_lower
    # The bounds shift separately, so an interval that would become empty keeps its width.
    shifted_upper = _shift_bound(upper, upper_by_draw)
    empty_mask = (lower == upper) | (shifted_upper <= shifted_lower)
    return shifted_lower, np.add(shifted_lower, upper - lower, out=shifted_upper, where=empty_mask)


def _shift_bound(bound: np.ndarray, bound_by_draw: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # A bound can be infinite, and a value can lie outside one draw's support.
        shifts = bound_by_draw.swapaxes(0, 1) - np.median(bound_by_draw, axis=1)
    np.nan_to_num(shifts, copy=False, posinf=0.0, neginf=0.0)
    shifts += bound
    return shifts


@jit
def _compute_score_intervals(
    predictive: Predictive, inputs: ModelInputs, *observations: jax.Array
) -> tuple[jax.Array, jax.Array]:
    lower, upper = predictive.map_draws(score_interval, inputs, *observations)
    return lower.swapaxes(0, 1), upper.swapaxes(0, 1)
