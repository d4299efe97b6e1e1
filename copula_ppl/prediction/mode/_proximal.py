"""The mode of continuous marginals, by ADMM or accelerated proximal gradient ascent on the normal scores.

With `h_i = log(dz_i / dy_i)`, the joint log density is `q(z) + sum_i h_i(z_i)`, where `q` is the log density of the
scores. `q` is smooth and couples the tasks. The `h_i` are separable and may have kinks, so both solvers use only their
proximal maps.

Each round maximizes a piecewise-quadratic model of the `h_i`, and then adds knots around the solution. It costs two
evaluations of the marginals however many steps the solver takes, and needs none of their derivatives. Where they are
smooth, Newton steps after the first round converge in a quarter of the evaluations.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from copula_ppl._runtime.executor import PyTree, get_executor
from copula_ppl._runtime.programs import jit
from copula_ppl.dependence import Copula
from copula_ppl.distributions import invert_by_cholesky
from copula_ppl.prediction._interpolation import (
    ContinuousMarginals,
    ContinuousTable,
    Knots,
    ValueTransform,
    evaluate_knots,
    take_along_last_axis,
)
from copula_ppl.prediction._marginal import MarginalPredictive
from copula_ppl.prediction._quantile_table import QuantileTable
from copula_ppl.prediction.mode._peaks import ModeResult, get_continuous_part, label_basins, select_starting_knots

_MAX_ROUNDS = 100
_MAX_SADDLE_ESCAPES = 4
_MAX_SOLVER_STEPS = 2000
_SOLVER_TOLERANCE = 1e-6

_RESIDUAL_REDUCTION = 1e-2
"""A solver stops once its residual has fallen to this fraction, because the pieces are about to be refined."""

_MAX_SCORE = 36.0
"""A search that passes this score, whose tail probability is close to underflow, is treated as unbounded."""

_MODEL_TOLERANCE = 1e-7
"""The error per task that the model of the log density may have next to the mode."""

_MAX_CURVATURE = 1.5
"""The largest second derivative of a piece. Every proximal weight is at least twice this, so the maps are unique."""

_WINDOW_SIZE = 24
"""The number of pieces around each score that a solver receives in one round."""

_MIN_PIECE_WIDTH = 1e-7
"""Below this width, rounding errors dominate a piece's slope."""

_DIFFERENCE_STEPS = (2e-2, 3e-3, 3e-3)
"""For each Newton step, the distance in scores over which it takes finite differences."""

_MULTIMODAL_CHUNK_SIZE = 256
"""The number of rows with several peaks that are searched together."""


@np.errstate(all="ignore")
def find_continuous_mode(
    marginals: MarginalPredictive, table: QuantileTable, copula: Copula, method: str
) -> ModeResult:
    """Return the highest of the local maxima reached from the marginal peaks. `method` is a key of `SOLVERS`."""
    body_marginals, body_table = get_continuous_part(marginals, table)
    knots = body_table.knots
    # The 1e-12 selects the middle of a flat density.
    knot_log_density = knots.log_jacobian - (0.5 + 1e-12) * knots.z**2
    peak_indices = np.fmax(knot_log_density, -np.inf).argmax(-1, keepdims=True)
    result = _find_local_maximum(body_marginals, body_table, copula, peak_indices, method)
    multimodal_row_indices = np.flatnonzero(label_basins(knots)[1][..., -1].any(1))
    for start in range(0, len(multimodal_row_indices), _MULTIMODAL_CHUNK_SIZE):
        row_indices = multimodal_row_indices[start : start + _MULTIMODAL_CHUNK_SIZE]
        hessian = _map_rows(
            _compute_score_derivatives, copula, row_indices, np.zeros((len(row_indices), body_marginals.task_count))
        )[1]
        chunk_row_indices, start_indices = select_starting_knots(
            knots.select_rows(row_indices), copula.take(row_indices), hessian
        )
        start_row_indices = row_indices[chunk_row_indices]
        alternative_results = _find_local_maximum(
            body_marginals.select_rows(start_row_indices),
            body_table.select_rows(start_row_indices),
            copula.take(start_row_indices),
            start_indices[..., None],
            method,
        )
        candidate_row_indices = np.concatenate([row_indices, start_row_indices])
        candidates = ModeResult(
            *(
                np.concatenate([field[row_indices], alternative_field])
                for field, alternative_field in zip(result, alternative_results, strict=True)
            )
        )
        z, log_density = body_marginals.select_rows(candidate_row_indices).compute_scores_and_log_densities(
            candidates.y
        )
        is_valid = np.isfinite(z).all(1) & (~candidates.is_at_edge | (np.arange(len(z)) < len(row_indices)))
        z = np.where(is_valid[:, None], z, 0)
        objective = np.where(
            is_valid, copula.take(candidate_row_indices).log_measure(z, z) + log_density.sum(1), -np.inf
        )
        order = np.lexsort((-objective, candidate_row_indices))
        best_indices = order[np.searchsorted(candidate_row_indices[order], row_indices)]
        for destination, field in zip(result, candidates, strict=True):
            destination[row_indices] = field[best_indices]
    return result


def _find_local_maximum(
    marginals: ContinuousMarginals, table: ContinuousTable, copula: Copula, start_indices: np.ndarray, method: str
) -> ModeResult:
    """Return the maximum that is reached from the knots at the (row, task, 1) `start_indices`."""
    knots = table.knots
    z = take_along_last_axis(knots.z, start_indices)
    edge_direction = np.where(start_indices == 0, -1, start_indices == knots.last_index)

    is_at_edge, is_unconverged = np.zeros((2, len(marginals)), bool)
    row_indices = np.arange(len(marginals))
    escape_counts = np.zeros(len(marginals), int)
    for round_number in range(1, _MAX_ROUNDS + 1):
        z, is_converged = _maximize_in_window(copula, row_indices, knots, z, method)
        if round_number == 1:
            y = _refine_by_newton(marginals, table, copula, z)
            if not len(row_indices := np.flatnonzero(np.isnan(y).any(1))):
                break
            z = z[row_indices]
            is_converged = is_converged[row_indices]
            escape_counts = escape_counts[row_indices]
            knots = knots.select_rows(row_indices)
        transform = table.transform.select_rows(row_indices)
        u, is_outer, is_on_kink, curvature = _propose_knots(knots, z)
        new_knots = evaluate_knots(marginals.select_rows(row_indices), transform, u)

        # Next to an edge, a density that is highest there is too flat on the scale of the scores for further progress.
        is_diverging = (edge_direction[row_indices] * z > 5) | (np.abs(z) > _MAX_SCORE)
        is_blocked = (is_outer & ~(np.abs(new_knots.z) > np.abs(z))).any(-1, keepdims=True)
        edge_mask = (is_diverging | is_blocked).any((1, 2))
        is_stationary = is_converged & np.isnan(new_knots.z).all((1, 2)) & ~edge_mask
        if (indices := np.flatnonzero(is_stationary & (escape_counts < _MAX_SADDLE_ESCAPES))).size:
            direction = _find_escape_direction(
                copula, row_indices[indices], z[indices, :, 0], is_on_kink[indices], curvature[indices]
            )
            z[indices, :, 0] += 0.25 * direction
            saddle_indices = indices[direction.any(1)]
            is_stationary[saddle_indices] = False
            escape_counts[saddle_indices] += 1

        is_done = is_stationary | edge_mask | (round_number == _MAX_ROUNDS)
        if is_done.any():
            done_row_indices = row_indices[is_done]
            y[done_row_indices] = _compute_values(
                marginals.select_rows(done_row_indices),
                transform.select_rows(is_done),
                knots.select_rows(is_done),
                z[is_done],
            )
            is_at_edge[done_row_indices] = edge_mask[is_done]
            is_unconverged[done_row_indices] = ~(is_stationary | edge_mask)[is_done]
        if is_done.all():
            break
        row_indices = row_indices[~is_done]
        z = z[~is_done]
        escape_counts = escape_counts[~is_done]
        knots = knots.select_rows(~is_done).insert_knots(new_knots.select_rows(~is_done))
    return ModeResult(y, is_at_edge, is_unconverged)


def _refine_by_newton(
    marginals: ContinuousMarginals, table: ContinuousTable, copula: Copula, z: np.ndarray
) -> np.ndarray:
    """Return the maxima near the scores `z` by Newton steps on finite differences, and NaN where those verify none.

    A row has converged once its step stays between the evaluated points, the log density is concave there, and the
    curvatures agree with those of the first, wider differences, which rules out a kink.
    """
    y = np.full(z.shape[:2], np.nan)
    row_indices = np.arange(len(z))
    u, endpoints = _interpolate_coordinates(table.knots, z)
    derivative = np.diff(endpoints.u) / np.diff(endpoints.z)
    identity = np.eye(z.shape[1])
    for iteration, difference_step in enumerate(_DIFFERENCE_STEPS):
        transform = table.transform.select_rows(row_indices)
        stencil = evaluate_knots(
            marginals.select_rows(row_indices), transform, u + difference_step * derivative * np.arange(-1, 2)
        )
        width = np.diff(stencil.z)
        center_z = stencil.z[..., 1]
        derivative = stencil.slope[..., 1:2]
        secant = np.diff(stencil.log_jacobian) / width
        curvature = 2 * np.diff(secant)[..., 0] / width.sum(-1)
        if iteration == 0:
            initial_curvature = curvature
        gradient, hessian = _map_rows(_compute_score_derivatives, copula, row_indices, np.nan_to_num(center_z))
        gradient += secant[..., 0] + curvature * width[..., 0] / 2
        negative_hessian = -hessian - curvature[..., None] * identity
        is_valid = np.isfinite(negative_hessian).all((1, 2)) & (np.abs(center_z) < 4).all(1)
        is_valid &= (np.abs(curvature - initial_curvature) < 0.02 + 0.05 * np.abs(initial_curvature)).all(1)
        is_valid[is_valid] = np.linalg.eigvalsh(negative_hessian[is_valid])[:, 0] > 1e-2
        step = np.linalg.solve(np.where(is_valid[:, None, None], negative_hessian, identity), gradient[..., None])
        u_curvature = (stencil.slope[..., 2:] - stencil.slope[..., :1]) / width.sum(-1, keepdims=True)
        u = stencil.u[..., 1:2] + step * (derivative + step * u_curvature / 2)
        step_length = np.abs(step).max((1, 2))
        is_done = is_valid & (step_length < difference_step) & (iteration > 0)
        y[row_indices[is_done]] = transform.select_rows(is_done).compute_values(u[is_done])[..., 0]
        active_mask = is_valid & (step_length < 0.25) & ~is_done
        row_indices, u, derivative, initial_curvature = (
            array[active_mask] for array in (row_indices, u, derivative, initial_curvature)
        )
        if not len(row_indices):
            break
    return y


def _locate_pieces(knots: Knots, z: np.ndarray) -> np.ndarray:
    """Return the (row, task, 1) index of the piece that contains each score, or of the nearest one."""
    indices = np.count_nonzero(knots.z <= z, axis=-1, keepdims=True) - 1
    return np.clip(indices, 0, np.maximum(knots.last_index - 1, 0))


def _interpolate_coordinates(knots: Knots, z: np.ndarray) -> tuple[np.ndarray, Knots]:
    """Return the `u` at the (row, task, 1) scores `z`, and the two knots around each."""
    endpoints = knots.select_knots(_locate_pieces(knots, z) + np.arange(2))
    u = np.polynomial.polynomial.polyval(z - endpoints.z[..., :1], endpoints.compute_cubics(), tensor=False)
    return u, endpoints


def _compute_values(
    marginals: ContinuousMarginals, transform: ValueTransform, knots: Knots, z: np.ndarray
) -> np.ndarray:
    """Return the (row, task) values at the scores `z`, by interpolation and one exact Newton step."""
    u, endpoints = _interpolate_coordinates(knots, z)
    exact_knots = evaluate_knots(marginals, transform, u)
    u = u + np.nan_to_num((z - exact_knots.z) * exact_knots.slope)
    return transform.compute_values(np.fmin(np.fmax(u, endpoints.u[..., :1]), endpoints.u[..., 1:]))[..., 0]


def _fit_pieces(knots: Knots, first_index: np.ndarray, piece_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the endpoints, left slopes and curvatures of the pieces from `first_index`, with NaN beyond the knots."""
    indices = first_index + np.arange(-1, piece_count + 2)
    clipped_indices = np.clip(indices, 0, knots.z.shape[-1] - 1)
    z = np.where(indices == clipped_indices, take_along_last_axis(knots.z, clipped_indices), np.nan)
    width = np.diff(z)
    secant = np.diff(take_along_last_axis(knots.log_jacobian, clipped_indices)) / width
    second_difference = 2 * np.diff(secant) / (width[..., :-1] + width[..., 1:])
    # The smaller in magnitude of the estimates at the two endpoints, or zero if their signs differ, excludes a kink.
    min_estimate = np.fmin(second_difference[..., :-1], second_difference[..., 1:])
    max_estimate = np.fmax(second_difference[..., :-1], second_difference[..., 1:])
    curvature = np.minimum(np.fmax(min_estimate, 0) + np.fmin(max_estimate, 0), _MAX_CURVATURE)
    return z[..., 1:-1], secant[..., 1:-1] - curvature * width[..., 1:-1] / 2, curvature


def _maximize_in_window(
    copula: Copula, rows: np.ndarray, knots: Knots, z: np.ndarray, method: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the solver's scores, and whether each row converged without stopping at an end of its window."""
    piece_indices = _locate_pieces(knots, z)
    last_piece = knots.last_index - 1
    first_piece = np.maximum(np.minimum(piece_indices - _WINDOW_SIZE // 2, last_piece + 1 - _WINDOW_SIZE), 0)
    endpoints, derivative, curvature = _fit_pieces(knots, first_piece, _WINDOW_SIZE)
    last_index = np.minimum(last_piece - first_piece, _WINDOW_SIZE - 1)[..., 0]
    pieces = _PiecewiseQuadratic(endpoints, derivative, curvature, last_index)  # type: ignore[arg-type]
    run_solver = functools.partial(_run_solver, method=method)
    scores, is_converged = _map_rows(run_solver, copula, rows, pieces, z[..., 0], (piece_indices - first_piece)[..., 0])
    z = scores[..., None]
    is_truncated = (z <= endpoints[..., :1]) & (first_piece > 0)
    is_truncated |= (z >= endpoints[..., -1:]) & (first_piece + _WINDOW_SIZE <= last_piece)
    return z, is_converged & ~is_truncated.any((1, 2))


def _propose_knots(knots: Knots, z: np.ndarray) -> tuple[np.ndarray, ...]:
    """Propose a knot for each of the two pieces that meet at the knot nearest to each score.

    Returns
    -------
    u, is_outer
        (row, task, 2): the new knot, or NaN if the piece needs none, and whether it lies beyond all the others.
    is_on_kink, curvature
        (row, task): whether the score lies on a kink, and the second derivative of the task's term.
    """
    piece_indices = _locate_pieces(knots, z)
    left_z = take_along_last_axis(knots.z, piece_indices)
    nearest_index = piece_indices + (2 * z > left_z + take_along_last_axis(knots.z, piece_indices + 1))
    endpoints, derivative, curvature = _fit_pieces(knots, nearest_index - 2, 4)
    width = np.diff(endpoints)
    derivative_jump = derivative[..., 1:] - (derivative + curvature * width)[..., :-1]
    # A jump in the slope shows a kink nearby, or a change of curvature that the pieces omit.
    error = np.fmax(np.abs(derivative_jump[..., :-1]), np.abs(derivative_jump[..., 1:])) * width[..., 1:3]
    neighbor_u = take_along_last_axis(knots.u, np.clip(nearest_index + np.arange(-1, 2), 0, knots.last_index))
    midpoint = (neighbor_u[..., :-1] + neighbor_u[..., 1:]) / 2
    split_mask = (error > _MODEL_TOLERANCE) & (width[..., 1:3] > _MIN_PIECE_WIDTH)
    u = np.where(split_mask & (midpoint > neighbor_u[..., :-1]) & (midpoint < neighbor_u[..., 1:]), midpoint, np.nan)
    is_outer = np.concatenate([nearest_index == 0, nearest_index == knots.last_index], -1)
    is_outer &= z == endpoints[..., 2:3]
    if is_outer.any():
        u = np.where(is_outer, knots.propose_outer_knot(nearest_index > 0), u)
    is_on_kink = (np.fmin(derivative_jump, 0).sum(-1) < -1e-2) & (np.fmin(width[..., 1], width[..., 2]) < 1e-3)
    return u, is_outer, is_on_kink, np.fmin(curvature[..., 1], curvature[..., 2])


def _find_escape_direction(
    copula: Copula, rows: np.ndarray, z: np.ndarray, is_on_kink: np.ndarray, curvature: np.ndarray
) -> np.ndarray:
    """Return a (row, task) unit direction of positive curvature of the log density, or zero at a maximum."""
    task_count = z.shape[1]
    hessian = _map_rows(_compute_score_derivatives, copula, rows, z)[1] + curvature[..., None] * np.eye(task_count)
    hessian = np.where(is_on_kink[:, None] | is_on_kink[..., None] | ~np.isfinite(hessian), 0, hessian)
    direction = np.zeros_like(z)
    if (is_saddle := np.linalg.eigvalsh(hessian)[:, -1] > 1e-3).any():
        eigenvectors = np.linalg.eigh(hessian[is_saddle])[1][..., -1]
        # The projection on a fixed generic vector makes the sign reproducible.
        signs = np.where(eigenvectors @ np.sqrt(np.arange(2, task_count + 2)) < 0, -1, 1)
        direction[is_saddle] = eigenvectors * signs[:, None]
    return direction


def _map_rows(function: Callable[..., PyTree], copula: Copula, rows: np.ndarray, *arrays: PyTree) -> PyTree:
    """Return `function(copula.take(rows), *arrays)`, in small chunks so that a slow row delays few others."""
    return get_executor().map_rows(
        lambda row_chunk, *chunks: function(copula.take(row_chunk), *chunks),
        rows,
        *arrays,
        elements_per_row=jax.tree.leaves(arrays)[0][0].size,
        description="Mode",
        chunk_size=32,
    )


# The compiled solvers.


class _PiecewiseQuadratic(NamedTuple):
    """The model of each `h_i`. Piece `j` lies between `z[..., j]` and `z[..., j + 1]`, with `slope` at its left end."""

    z: Array
    slope: Array
    curvature: Array
    last_index: Array


class _SolverState(NamedTuple):
    """The scores `z` and the pieces that contain them, with the solver's other variables.

    `auxiliary_z` is ADMM's copy of `z` or Nesterov's extrapolation, and `accumulator` the Lagrange multiplier or the
    step count since the last restart.
    """

    z: Array
    piece_indices: Array
    auxiliary_z: Array
    accumulator: Array


type _SolverStep = Callable[[_SolverState], tuple[_SolverState, Array]]
"""Returns the next state and its (row, task) residuals."""


def _compute_score_gradient(copula: Copula, z: Array) -> Array:
    return jax.grad(lambda z: copula.log_density(z).sum())(z) - z


def _compute_score_hessian(copula: Copula, z: Array) -> Array:
    def compute_column(direction: Array) -> Array:
        tangent = jnp.broadcast_to(direction, z.shape)
        return jax.jvp(functools.partial(_compute_score_gradient, copula), (z,), (tangent,))[1]

    return jax.vmap(compute_column, out_axes=1)(jnp.eye(z.shape[1]))


@jit
def _compute_score_derivatives(copula: Copula, z: Array) -> tuple[Array, Array]:
    """Return the (row, task) gradient and the (row, task, task) Hessian of `q`."""
    return _compute_score_gradient(copula, z), _compute_score_hessian(copula, z)


@jit(static_argnames="method")
def _run_solver(
    copula: Copula, pieces: _PiecewiseQuadratic, z: Array, piece_indices: Array, method: str
) -> tuple[Array, Array]:
    """Return the scores reached from `z`, which lies in the pieces `piece_indices`, and whether each row converged."""
    take_step, initial_state = SOLVERS[method](copula, pieces, z, piece_indices)

    def is_running(carry: tuple[Array, _SolverState, Array, Array]) -> Array:
        step_count, _, residual, tolerance = carry
        return (step_count < _MAX_SOLVER_STEPS) & (residual > tolerance).any()

    def update_rows(carry: tuple[Array, _SolverState, Array, Array]) -> tuple[Array, _SolverState, Array, Array]:
        step_count, state, residual, tolerance = carry
        next_state, task_residuals = take_step(state)
        active_mask = residual > tolerance
        state = jax.tree.map(
            lambda new_leaf, old_leaf: jnp.where(active_mask[:, None], new_leaf, old_leaf), next_state, state
        )
        residual = jnp.where(active_mask, jnp.abs(task_residuals).max(1), residual)
        tolerance = jnp.where(step_count == 0, jnp.maximum(_RESIDUAL_REDUCTION * residual, tolerance), tolerance)
        return step_count + 1, state, residual, tolerance

    carry = (jnp.asarray(0), initial_state, jnp.full(len(z), jnp.inf), jnp.full(len(z), _SOLVER_TOLERANCE))
    _, state, residual, _ = lax.while_loop(is_running, update_rows, carry)
    return state.z, residual <= _SOLVER_TOLERANCE


def _initialize_admm(
    copula: Copula, pieces: _PiecewiseQuadratic, z: Array, piece_indices: Array
) -> tuple[_SolverStep, _SolverState]:
    """Split the scores into a copy for `q`, which a Newton step updates jointly, and one for the `h_i`."""
    negative_hessian = -_compute_score_hessian(copula, z)
    # The best weight is near the curvature of `q` for a task on a kink, and otherwise near one: use the geometric mean.
    weight = 2 * _MAX_CURVATURE + jnp.sqrt(jnp.abs(jnp.diagonal(negative_hessian, axis1=1, axis2=2)))
    inverse_matrix = invert_by_cholesky(negative_hessian + weight[..., None] * jnp.eye(z.shape[1]))
    # Where `q` is far from concave, a bound on its curvature replaces its Hessian.
    curvature_bound = weight + jnp.abs(negative_hessian).sum(2)
    diagonal_inverse = jnp.eye(z.shape[1]) / curvature_bound[..., None]
    inverse_matrix = jnp.where(jnp.isnan(inverse_matrix).any((1, 2), keepdims=True), diagonal_inverse, inverse_matrix)

    def take_step(state: _SolverState) -> tuple[_SolverState, Array]:
        previous_z, piece_indices, joint_z, multiplier = state
        gradient = _compute_score_gradient(copula, joint_z) - multiplier - weight * (joint_z - previous_z)
        joint_z = joint_z + jnp.sum(inverse_matrix * gradient[:, None], 2)
        z, piece_indices = _apply_proximal_map(pieces, joint_z + multiplier / weight, weight, piece_indices)
        residual = weight * (jnp.abs(joint_z - z) + jnp.abs(z - previous_z))
        return _SolverState(z, piece_indices, joint_z, multiplier + weight * (joint_z - z)), residual

    # One short gradient step gives a multiplier that matches the slopes of the `h_i`.
    target = z + _compute_score_gradient(copula, z) / curvature_bound
    z, piece_indices = _apply_proximal_map(pieces, target, curvature_bound, piece_indices)
    return take_step, _SolverState(z, piece_indices, z, curvature_bound * (target - z))


def _initialize_gradient_ascent(
    copula: Copula, pieces: _PiecewiseQuadratic, z: Array, piece_indices: Array
) -> tuple[_SolverStep, _SolverState]:
    """Set up Nesterov's proximal gradient method, which restarts whenever its momentum opposes the gradient."""
    weight = 2 * _MAX_CURVATURE + jnp.abs(_compute_score_hessian(copula, z)).sum(2)

    def take_step(state: _SolverState) -> tuple[_SolverState, Array]:
        previous_z, piece_indices, extrapolated_z, step_count = state
        target = extrapolated_z + _compute_score_gradient(copula, extrapolated_z) / weight
        z, piece_indices = _apply_proximal_map(pieces, target, weight, piece_indices)
        gradient = weight * (z - extrapolated_z)
        step_count = jnp.where(jnp.sum(gradient * (z - previous_z), 1, keepdims=True) < 0, 0, step_count + 1)
        extrapolated_z = z + step_count / (step_count + 3) * (z - previous_z)
        return _SolverState(z, piece_indices, extrapolated_z, step_count), gradient

    return take_step, _SolverState(z, piece_indices, z, jnp.zeros((len(z), 1)))


SOLVERS = {"admm": _initialize_admm, "gradient": _initialize_gradient_ascent}


def _apply_proximal_map(
    pieces: _PiecewiseQuadratic, target: Array, weight: Array, piece_indices: Array
) -> tuple[Array, Array]:
    """Return the local maximum of `h(z) - weight (z - target)^2 / 2` reached from `piece_indices`, and its piece."""

    def visit_piece(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        _, indices, is_moving_up, is_moving_down = state
        low, high, derivative, curvature = (
            jnp.take_along_axis(array, indices[..., None] + shift, 2, mode="clip")[..., 0]
            for array, shift in ((pieces.z, 0), (pieces.z, 1), (pieces.slope, 0), (pieces.curvature, 0))
        )
        maximizer = low + (derivative + weight * (target - low)) / (weight - curvature)
        # A search that would reverse its direction has reached a kink, and stops on it.
        is_moving_up = is_moving_up & (maximizer > high) & (indices < pieces.last_index)
        is_moving_down = is_moving_down & (maximizer < low) & (indices > 0)
        return jnp.clip(maximizer, low, high), indices + is_moving_up - is_moving_down, is_moving_up, is_moving_down

    can_move = jnp.ones(target.shape, bool)
    initial_state = target, piece_indices, can_move, can_move
    return lax.while_loop(lambda state: (state[2] | state[3]).any(), visit_piece, initial_state)[:2]
