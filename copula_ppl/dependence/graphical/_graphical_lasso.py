"""A batched graphical lasso, by block coordinate ascent on the dual.

The problem is to minimise ``tr(C S) - log det S + sum_{i != j} penalty_ij |S_ij|`` over precisions S. Its dual is to
maximise ``log det W`` over ``W = C + U`` with ``|U_ij| <= penalty_ij``. Every step raises that determinant from a
feasible start, so W stays positive definite however ill-conditioned C is, and however early the solver stops.

Inside the solver the batch is the last axis, so that one coordinate step is one vector instruction for all matrices.
"""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning

from copula_ppl._numerics.linear_algebra import invert_positive_definite
from copula_ppl._runtime.devices import get_host_device
from copula_ppl._runtime.executor import get_executor
from copula_ppl._runtime.programs import jit
from copula_ppl._runtime.scope import run_in_runtime_scope
from copula_ppl.dependence.graphical._projected_newton import MAX_NEWTON_TASK_COUNT, solve_by_newton

BATCH_SIZE = 16
"""Small matrices solved at once. The size is fixed, so that all calls with one task count use one compilation."""

MAX_SMALL_TASK_COUNT = 40
"""With more tasks the batches are smaller, to fit in the cache, and are distributed over the cores."""

MAX_SWEEPS = 10_000
MAX_APPROXIMATE_SWEEPS = 500
APPROXIMATE_TOLERANCE = 1e-4
"""A tolerance of at least this marks one trial of a search, which gets fewer sweeps and no convergence warning."""

DUALITY_GAP_WARNING_THRESHOLD = 1e-3
"""A smaller duality gap costs under a thousandth of a nat per row, and gives no warning."""

RELAXATION = 1.4
"""The over-relaxation of each coordinate step. Below 2 it still ascends, and it is faster on correlated tasks."""

type _SweepState = tuple[jax.Array | int, jax.Array, jax.Array, jax.Array]
"""The sweep count, the (batch,) duality gaps, and the (task, task, batch) offsets U and precisions."""


@run_in_runtime_scope
def solve_graphical_lasso(covariance: ArrayLike, penalty: ArrayLike, tolerance: float = 1e-8) -> np.ndarray:
    """Return sparse precision matrices, with a penalty on the off-diagonal entries only.

    Parameters
    ----------
    covariance
        (..., task, task). A singular one needs a positive penalty on every pair.
    penalty
        A scalar, or symmetric matrices that broadcast against `covariance`. Infinity forbids an edge.
    tolerance
        The approximate duality gap at which to stop.

    Returns
    -------
    np.ndarray
        Positive definite matrices with exact zeros, (..., task, task).

    Warns
    -----
    ConvergenceWarning
        If the sweep limit is reached far from the optimum, and `tolerance` is below `APPROXIMATE_TOLERANCE`.
    """
    covariance, penalty = np.broadcast_arrays(np.asarray(covariance, float), np.asarray(penalty, float))
    shape = covariance.shape
    covariance = covariance.reshape(-1, *shape[-2:])
    penalty = np.where(np.eye(shape[-1], dtype=bool), 0.0, penalty.reshape(covariance.shape))

    precision = np.empty_like(covariance)
    unpenalised_mask = ~penalty.any((1, 2))
    inverse = np.linalg.inv(covariance[unpenalised_mask])
    precision[unpenalised_mask] = (inverse + inverse.mT) / 2
    penalised_indices = np.flatnonzero(~unpenalised_mask)
    max_sweeps = MAX_APPROXIMATE_SWEEPS if tolerance >= APPROXIMATE_TOLERANCE else MAX_SWEEPS
    duality_gap = 0.0
    if len(penalised_indices):
        penalty = penalty[penalised_indices]
        solver = _solve_fixed_support if _has_large_fixed_support(penalty) else _solve_in_batches
        solver = _solve_small_matrices if shape[-1] <= MAX_NEWTON_TASK_COUNT else solver
        duality_gap, precision[penalised_indices] = solver(
            covariance[penalised_indices], penalty, float(tolerance), max_sweeps
        )
    if tolerance < APPROXIMATE_TOLERANCE and duality_gap > DUALITY_GAP_WARNING_THRESHOLD:
        warnings.warn(
            f"The graphical lasso did not converge in {max_sweeps} sweeps, so the graph may fit poorly. "
            "Some tasks may be nearly collinear: drop those, or increase penalty.",
            ConvergenceWarning,
            stacklevel=3,
        )
    return precision.reshape(shape)


def _has_large_fixed_support(penalty: np.ndarray) -> bool:
    """Return whether the matrices are large, with one sparse set of unpenalised edges and all others forbidden."""
    edge_mask = penalty[0] == 0
    is_large_and_sparse = len(edge_mask) > MAX_SMALL_TASK_COUNT and edge_mask.mean() < 1 / 3
    return is_large_and_sparse and bool((penalty == np.where(edge_mask, 0, np.inf)).all())


def _solve_fixed_support(
    covariance: np.ndarray, penalty: np.ndarray, tolerance: float, max_sweeps: int
) -> tuple[float, np.ndarray]:
    """Return the largest duality gap and the precisions, by regressing each task on its neighbours in turn."""
    edge_mask = penalty[0] == 0
    dual_matrix = covariance.copy()
    neighbours_by_task = [np.flatnonzero(row) for row in edge_mask & ~np.eye(len(edge_mask), dtype=bool)]
    for _ in range(max_sweeps):
        for j, neighbour_indices in enumerate(neighbours_by_task):
            neighbour_rows = dual_matrix[:, neighbour_indices]
            coefficients = np.linalg.solve(
                neighbour_rows[..., neighbour_indices], covariance[:, neighbour_indices, j, None]
            )
            column = (coefficients.mT @ neighbour_rows)[:, 0]
            column[:, j] = covariance[:, j, j]
            dual_matrix[:, j] = column
            dual_matrix[:, :, j] = column
        inverse = invert_positive_definite(dual_matrix)
        product = dual_matrix @ np.where(edge_mask, 0.0, inverse)
        if (duality_gap := np.einsum("bij,bji->b", product, product).max() / 2) <= tolerance:
            break
    return duality_gap, np.where(edge_mask, inverse, 0.0)


def _create_initial_offset(covariance: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """Return the U as far toward the diagonal of C as the bounds allow, which makes a singular C positive definite."""
    off_diagonal = covariance * (1 - np.eye(covariance.shape[-1]))
    magnitudes = np.abs(off_diagonal)
    max_shrinkage = np.divide(penalty, magnitudes, out=np.ones_like(penalty), where=magnitudes > penalty)
    return -max_shrinkage.min((1, 2), keepdims=True) * off_diagonal


def _solve_small_matrices(
    covariance: np.ndarray, penalty: np.ndarray, tolerance: float, max_sweeps: int
) -> tuple[float, np.ndarray]:
    """Return the result of `_solve_in_batches`, which is compiled only if Newton's method fails for some matrix."""
    try:
        duality_gaps, precision = solve_by_newton(
            covariance, penalty, _create_initial_offset(covariance, penalty), tolerance
        )
    except np.linalg.LinAlgError:
        return _solve_in_batches(covariance, penalty, tolerance, max_sweeps)
    if (failed_mask := ~(duality_gaps <= tolerance)).any():
        duality_gaps[failed_mask], precision[failed_mask] = _solve_in_batches(
            covariance[failed_mask], penalty[failed_mask], tolerance, max_sweeps
        )
    return duality_gaps.max(), precision


def _solve_in_batches(
    covariance: np.ndarray, penalty: np.ndarray, tolerance: float, max_sweeps: int
) -> tuple[float, np.ndarray]:
    """Return the largest duality gap and the (matrix, task, task) precisions, for any penalty."""
    matrix_count, task_count = covariance.shape[:2]
    initial_offset = _create_initial_offset(covariance, penalty)

    def solve_matrices(matrix_indices: np.ndarray) -> tuple[float, np.ndarray]:
        batch = (np.moveaxis(array[matrix_indices], 0, -1) for array in (covariance, penalty, initial_offset))
        with jax.default_device(get_host_device()):
            duality_gap, precision = map(np.asarray, _solve_batch(*batch, tolerance, max_sweeps))
        return duality_gap.max(), np.moveaxis(precision, -1, 0)

    is_small = task_count <= MAX_SMALL_TASK_COUNT
    batch_size = BATCH_SIZE if is_small else 4 if task_count <= 3 * MAX_SMALL_TASK_COUNT else 1
    padded_indices = np.minimum(np.arange(matrix_count + -matrix_count % batch_size), matrix_count - 1)
    batches = list(padded_indices.reshape(-1, batch_size))
    if is_small:
        results = list(map(solve_matrices, batches))
    else:
        results = get_executor().map_tasks(solve_matrices, batches, "the graphical lasso")
    duality_gaps, precisions = zip(*results, strict=True)
    return max(duality_gaps), np.concatenate(precisions)[:matrix_count]


@jit
def _solve_batch(
    covariance: jax.Array, penalty: jax.Array, initial_offset: jax.Array, tolerance: jax.Array, max_sweeps: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the (batch,) duality gaps and the precisions. All matrices are (task, task, batch)."""
    task_count = len(covariance)
    task_indices = jnp.arange(task_count)[:, None]

    def update_column(j: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        offset, inverse = state
        pivot = inverse[j]
        bound = penalty[j]
        previous_column = offset[j]
        ratio = pivot / pivot[j]

        # Column w of W minimises w'A w, where A = inverse - pivot ratio' inverts the rest of W. `gradient` is A w.
        def update_entry(i: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            column, gradient = carry
            row = inverse[i] - pivot[i] * ratio
            step = RELAXATION * gradient[i] / jnp.where(i == j, 1.0, row[i])
            entry = jnp.clip(previous_column[i] - step, -bound[i], bound[i])
            return lax.dynamic_update_index_in_dim(column, entry, i, 0), gradient + row * (entry - previous_column[i])

        column, gradient = lax.fori_loop(0, task_count, update_entry, (previous_column, -ratio))
        direction = jnp.where(task_indices == j, 1.0, -gradient)
        residual_variance = ((covariance[j] + column) * direction).sum(0)
        inverse = inverse - pivot[:, None] * ratio + direction[:, None] * (direction / residual_variance)
        offset = lax.dynamic_update_index_in_dim(offset, column, j, 0)
        return lax.dynamic_update_index_in_dim(offset, column, j, 1), inverse

    def run_sweep(state: _SweepState) -> _SweepState:
        sweep_count, _, offset, _ = state
        offset, inverse = lax.fori_loop(0, task_count, update_column, (offset, _invert_batch(covariance + offset)))
        inverse = (inverse + inverse.swapaxes(0, 1)) / 2
        # At the optimum an entry is zero unless U is at the bound of the same sign. Dropping the others, E, costs
        # about tr(W E W E) / 2, and keeps the matrix positive definite if that trace is below one.
        inactive_entries = jnp.where(jnp.sign(inverse) * offset >= penalty, 0.0, inverse)
        product = jnp.einsum("ijb,jkb->bik", covariance + offset, inactive_entries)
        duality_gap = (product * product.swapaxes(1, 2)).sum((1, 2)) / 2
        return sweep_count + 1, duality_gap, offset, inverse - inactive_entries

    def is_unconverged(state: _SweepState) -> jax.Array:
        sweep_count, duality_gap, _, _ = state
        return (sweep_count < max_sweeps) & (duality_gap > tolerance).any()

    initial_state: _SweepState = 0, jnp.full(initial_offset.shape[-1], jnp.inf), initial_offset, initial_offset
    _, duality_gap, _, precision = lax.while_loop(is_unconverged, run_sweep, initial_state)
    return duality_gap, precision


def _invert_batch(matrix: jax.Array) -> jax.Array:
    """Invert positive definite matrices, (task, task, batch), by the sweep operator."""
    task_indices = jnp.arange(len(matrix))[:, None]

    def eliminate_task(j: jax.Array, swept_matrix: jax.Array) -> jax.Array:
        pivot = jnp.where(task_indices == j, -1.0, swept_matrix[j])
        remainder = jnp.where((task_indices == j) | (task_indices == j)[:, None], 0.0, swept_matrix)
        return remainder - pivot[:, None] * (pivot / swept_matrix[j, j])

    return -lax.fori_loop(0, len(matrix), eliminate_task, matrix)
