"""The mode with atoms or a condition: a pattern search on the exact `log_prob`, from several starting points.

A round tries a step in each direction of every task, and a Newton step from those differences. The marginals are
separable, so all the steps of a round need only a few evaluations of them.
"""

import itertools

import numpy as np
from scipy.special import ndtri

from copula_ppl.dependence import create_weighted_points
from copula_ppl.prediction._conditional import NEXT_VALUE_OFFSET, ConditionalDistribution
from copula_ppl.prediction._quantile_table import QuantileTable
from copula_ppl.prediction._region import Region
from copula_ppl.prediction.mode._peaks import MarginalPeaks, ModeResult, find_marginal_peaks

_MAX_ROUNDS = 300

_POINT_COUNT = 512
"""The quasi-random points that estimate the mean and the correlation of the scores, which only guide the search."""

# These two trade time against the probability of missing the highest maximum.
_CANDIDATE_COUNT = 64
_EXTRA_START_COUNT = 3

_INITIAL_STEP_SIZE = 0.3
_MIN_STEP_SIZE = 1e-5
"""Step sizes are in units of each entry's scale. The smallest sets the precision of the mode."""

_JUMP_STEP_SIZE = 1e-2
"""A task with outer tails jumps to or from an atom only once the step is this short, near a local maximum."""

_MIN_IMPROVEMENT = 1e-11
"""A smaller increase of the log density may be a rounding error."""

_CHUNK_ELEMENTS = 2**20
"""The floats in one stack of matrices."""


@np.errstate(all="ignore")
def find_mode_by_pattern_search(conditional: ConditionalDistribution, table: QuantileTable) -> ModeResult:
    """Return the highest of the local maxima that the searches from each row's starting points reach."""
    marginals = conditional.marginals
    points, scale, coupling = _estimate_geometry(conditional, table)
    peaks = find_marginal_peaks(marginals, table)
    # The values to which one task can jump: its atoms and, to leave them, the peak of its body.
    jump_values = marginals.layout.atoms
    if (task_mask := marginals.has_outer_tails & marginals.is_mixed).any():
        jump_values = np.concatenate([jump_values, np.where(task_mask[:, None], peaks.highest, np.nan)], -1)
    row_indices, y = _select_starts(
        conditional, _list_candidates(conditional, points, peaks, jump_values), peaks.valleys
    )

    # From here, the first axis is the search, and `row_indices` holds the row of each.
    log_density = np.empty(len(y))
    step_size = np.full(len(y), _INITIAL_STEP_SIZE)
    active_mask = np.ones(len(y), bool)
    jump_values = np.moveaxis(jump_values[row_indices], -1, 0)
    can_jump = ~np.isnan(jump_values)
    iterates, *jumps = _project_to_regions(conditional.select_rows(row_indices), y, *np.where(can_jump, jump_values, y))
    for round_index in range(_MAX_ROUNDS):
        indices = np.flatnonzero(active_mask)
        active_row_indices = row_indices[indices]
        active_conditional = conditional.select_rows(active_row_indices)
        current_region = iterates.select_rows(indices)
        is_allowed = can_jump[:, indices] & (~marginals.has_outer_tails | (step_size[indices, None] < _JUMP_STEP_SIZE))
        allowed_jumps = [
            jump.select_rows(indices).select_entries(mask, current_region)
            for jump, mask in zip(jumps, is_allowed, strict=True)
        ]
        step = step_size[indices, None] * scale[active_row_indices]
        best_region, log_density[indices], is_converged = _run_round(
            active_conditional,
            current_region,
            allowed_jumps,
            step,
            coupling[active_row_indices],
            step_size[indices] < _MIN_STEP_SIZE,
        )
        _assign_rows(iterates, indices, best_region)
        distance = (np.abs(best_region.value - y[indices]) / scale[active_row_indices]).max(1)
        y[indices] = best_region.value
        step_size[indices] = np.clip(distance / 2, step_size[indices] / 30, np.minimum(3 * step_size[indices], 1))
        active_mask[indices] = ~is_converged

        atoms = _find_atom_at_pole(active_conditional, best_region.value, scale[active_row_indices])
        if (restart_mask := ~np.isnan(atoms).all(1)).any():
            indices = indices[restart_mask]
            y[indices] = np.where(np.isnan(atoms), best_region.value, atoms)[restart_mask]
            restart_conditional = conditional.select_rows(row_indices[indices])
            _assign_rows(iterates, indices, _project_to_regions(restart_conditional, y[indices])[0])
            can_jump[:, indices] &= np.isnan(atoms[restart_mask])
            log_density[indices] = restart_conditional.compute_log_measure(iterates.select_rows(indices))
            step_size[indices] = _INITIAL_STEP_SIZE
            active_mask[indices] = True
        if round_index >= 2:  # Of the searches that have reached the same atoms and peaks, only the best continues.
            best_indices = _select_best_per_basin(conditional, row_indices, y, log_density, peaks.valleys)
            active_mask &= np.isin(np.arange(len(y)), best_indices)
        if not active_mask.any():
            break
    order = np.lexsort((-log_density, row_indices))
    best_indices = order[np.unique(row_indices[order], return_index=True)[1]]
    is_at_edge = _is_at_edge(conditional, y[best_indices], scale)
    return ModeResult(y[best_indices], is_at_edge, active_mask[best_indices] & ~is_at_edge)


def _estimate_geometry(
    conditional: ConditionalDistribution, table: QuantileTable
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return typical values, their scales, and the precision of the normal scores scaled to a unit diagonal.

    The shapes are (row, task, point), (row, task) and (row, task, task). The first point is at the mean of the scores.
    """
    z, weights = create_weighted_points(conditional.copula, *conditional.box, _POINT_COUNT)
    mean = np.einsum("rtp,rp->rt", z, weights)[..., None]
    covariance = ((z - mean) * weights[:, None]) @ (z - mean).swapaxes(1, 2)
    std = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))[..., None]
    is_free = ~conditional.region.has_value
    correlation = np.nan_to_num(covariance / std / std.swapaxes(1, 2))
    correlation = np.where(is_free[:, :, None] & is_free[:, None], correlation, 0)
    precision = np.linalg.inv(correlation + np.where(is_free, 1e-6, 1)[..., None] * np.eye(is_free.shape[1]))
    precision_scale = np.sqrt(np.diagonal(precision, axis1=1, axis2=2))
    coupling = precision / precision_scale[:, :, None] / precision_scale[:, None]

    points = conditional.compute_values(table, np.concatenate([mean, z[..., :_CANDIDATE_COUNT]], -1))
    robust_std = np.diff(np.quantile(points, [0.25, 0.75], axis=-1), axis=0)[0] / (2 * ndtri(0.75))
    scale = np.where(robust_std > 0, robust_std, np.where(np.ptp(points, axis=-1) > 0, points.std(-1), 1))
    return points, scale, coupling


def _list_candidates(
    conditional: ConditionalDistribution, points: np.ndarray, peaks: MarginalPeaks, jump_values: np.ndarray
) -> np.ndarray:
    """Return the (row, task, point) `points` moved out of poles, and copies of the first with one task on a peak."""
    layout = conditional.marginals.layout
    has_outer_tails = conditional.marginals.has_outer_tails[:, None]
    is_in_pole = (points > layout.body_lower[..., None]) & (points < peaks.lower)
    is_in_pole |= (points < layout.body_upper[..., None]) & (points > peaks.upper)
    is_in_pole &= has_outer_tails & ~np.isnan(peaks.highest) & ~(points[..., None] == layout.atoms[:, :, None]).any(-1)
    points = conditional.clip_to_region(np.where(is_in_pole, peaks.highest, points))
    replacement_values = peaks.values
    if has_outer_tails.any():
        replacement_values = np.concatenate([replacement_values, np.where(has_outer_tails, jump_values, np.nan)], -1)
    # The points can miss a narrow peak or an atom with little mass.
    is_replaced = np.eye(points.shape[1], dtype=bool)[..., None] & ~np.isnan(replacement_values[:, None])
    modified_points = np.where(is_replaced, replacement_values[:, None], points[..., :1, None]).reshape(
        *points.shape[:2], -1
    )
    return np.concatenate([points, conditional.clip_to_region(modified_points)], -1)


def _select_starts(
    conditional: ConditionalDistribution, points: np.ndarray, valleys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and the (start, task) values of each row's first point, and its best points in a few basins."""
    all_row_indices = np.arange(len(points))
    first_points = points[..., 0]
    if not (conditional.marginals.has_atoms & ~conditional.region.has_value).any() and not valleys.size:
        return all_row_indices, first_points
    row_indices = np.repeat(all_row_indices, points.shape[-1])
    candidates = np.unique(np.column_stack([row_indices, points.swapaxes(1, 2).reshape(len(row_indices), -1)]), axis=0)
    row_indices = candidates[:, 0].astype(int)
    y = candidates[:, 1:]
    candidate_conditional = conditional.select_rows(row_indices)
    event = candidate_conditional.region.intersect(Region.from_values(candidate_conditional.marginals, y))
    indices = _select_best_per_basin(
        conditional, row_indices, y, candidate_conditional.compute_log_measure(event), valleys
    )
    ranks = np.arange(len(indices)) - np.searchsorted(row_indices[indices], row_indices[indices])
    indices = indices[ranks < _EXTRA_START_COUNT]
    return np.concatenate([all_row_indices, row_indices[indices]]), np.concatenate([first_points, y[indices]])


def _select_best_per_basin(
    conditional: ConditionalDistribution, rows: np.ndarray, y: np.ndarray, log_density: np.ndarray, valleys: np.ndarray
) -> np.ndarray:
    """Return the index of the best point of each row, set of atoms and set of peaks, by row and decreasing density."""
    atoms = conditional.marginals.layout.atoms[rows]
    atom_labels = (y[..., None] == atoms) @ np.arange(1, atoms.shape[-1] + 1)
    labels = np.where(conditional.marginals.is_discrete, y, atom_labels)
    labels += (atoms.shape[-1] + 1) * (y[..., None] > valleys[rows]).sum(-1)
    order = np.lexsort((-log_density, rows))
    return order[np.sort(np.unique(np.column_stack([rows, labels])[order], axis=0, return_index=True)[1])]


def _find_atom_at_pole(conditional: ConditionalDistribution, y: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return the atom on the bound of a body that `y` has almost reached, and NaN for other (row, task) entries.

    The density may be infinite next to that atom, which is then the mode.
    """
    layout = conditional.marginals.layout
    region = conditional.region
    bound = np.where(y - layout.body_lower < layout.body_upper - y, layout.body_lower, layout.body_upper)
    is_close = (y > layout.body_lower) & (y < layout.body_upper) & (np.abs(y - bound) < 10 * _MIN_STEP_SIZE * scale)
    is_feasible = ~region.has_value & (bound > region.low) & (bound <= region.high) & layout.is_atom(bound)
    return np.where(conditional.marginals.has_outer_tails & is_close & is_feasible, bound, np.nan)


def _is_at_edge(conditional: ConditionalDistribution, y: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return whether each row of `y` has approached a bound of a body, and was not stopped by the condition first."""
    layout = conditional.marginals.layout
    region = conditional.region
    distance = np.fmin(y - layout.body_lower, layout.body_upper - y) / scale
    is_on_condition_bound = np.fmin(y - region.low, region.high - y) / scale < 1e-12
    is_close = (distance > 0) & (distance < 10 * _MIN_STEP_SIZE) & (~is_on_condition_bound | (distance < 1e-12))
    return (~region.has_value & ~conditional.marginals.is_discrete & is_close).any(1)


def _assign_rows(destination: Region, rows: np.ndarray, source: Region) -> None:
    for field, values in zip(destination, source, strict=True):
        field[rows] = values


def _project_to_regions(conditional: ConditionalDistribution, *points: np.ndarray) -> list[Region]:
    """Return the region of each of the (row, task) `points`, projected onto the support, from one evaluation."""
    row_indices = np.tile(np.arange(len(conditional.marginals)), len(points))
    conditional = conditional.select_rows(row_indices)
    marginals = conditional.marginals
    y = np.concatenate(points)
    y = np.where(marginals.has_atoms, np.clip(y, marginals.layout.support_lower, marginals.layout.support_upper), y)
    if marginals.is_discrete.any():
        y = np.where(marginals.is_discrete, marginals.round_down(y), y)
    # A discrete value outside its range is not clipped, and gets probability zero.
    is_free_discrete = marginals.is_discrete & ~conditional.region.has_value
    y = np.where(is_free_discrete, y, conditional.clip_to_region(y[..., None])[..., 0])
    region = conditional.region.intersect(Region.from_values(marginals, y))
    return [region.select_rows(indices) for indices in np.split(np.arange(len(row_indices)), len(points))]


def _run_round(
    conditional: ConditionalDistribution,
    current_region: Region,
    jumps: list[Region],
    step: np.ndarray,
    coupling: np.ndarray,
    is_min_step: np.ndarray,
) -> tuple[Region, np.ndarray, np.ndarray]:
    """Return the best point around `current_region`, its log density, and whether each search has converged.

    Each of `jumps` holds another value, such as an atom, for some entries. A candidate is a row of `choices`: for each
    task, the index in `candidate_regions` of the region from which it takes its value.
    """
    marginals = conditional.marginals
    is_discrete = marginals.is_discrete
    task_count = marginals.task_count
    y = current_region.value
    is_on_atom = marginals.is_mixed & marginals.layout.is_atom(y)
    # A short step from an atom at a bound would enter the pole of the density.
    step = np.where(is_on_atom & marginals.has_outer_tails, 0, step)
    left_y = y - step
    right_y = y + step
    if is_discrete.any():
        previous_y = marginals.find_previous_values(y)
        next_y = _find_next_values(conditional, current_region)
        is_adjacent = is_discrete & (left_y >= previous_y) & (right_y <= next_y)
        is_min_step = is_min_step | (conditional.region.has_value | is_adjacent).all(1)
        left_y = np.where(is_discrete, np.fmin(left_y, previous_y), left_y)
        right_y = np.where(is_discrete, np.fmax(right_y, next_y), right_y)
    candidate_regions = [current_region, *_project_to_regions(conditional, left_y, right_y), *jumps]
    identity = np.eye(task_count, dtype=int)
    jump_choices = [index * identity[(jump.value != y).any(0)] for index, jump in enumerate(jumps, 3)]
    choices = np.concatenate([0 * identity[:1], identity, 2 * identity, *jump_choices])
    log_densities = _evaluate_candidates(conditional, candidate_regions, choices)

    center_log_density = log_densities[:, :1]
    left_log_density = log_densities[:, 1 : task_count + 1]
    right_log_density = log_densities[:, task_count + 1 : 2 * task_count + 1]
    left_width = y - candidate_regions[1].value
    right_width = candidate_regions[2].value - y
    left_derivative = (center_log_density - left_log_density) / left_width
    right_derivative = (right_log_density - center_log_density) / right_width
    gradient = (left_derivative * right_width + right_derivative * left_width) / (left_width + right_width)
    negative_curvature = 2 * (left_derivative - right_derivative) / (left_width + right_width)
    # A discrete entry whose step has shrunk to the adjacent values takes no Newton step.
    newton_mask = np.isfinite(gradient) & (negative_curvature > 0) & ~(is_discrete & (step < 1)) & ~is_on_atom
    inverse_scale = np.sqrt(np.where(newton_mask, negative_curvature, 1))
    newton_matrix = np.where(newton_mask[:, :, None] & newton_mask[:, None], coupling, identity)
    scaled_gradient = np.where(newton_mask, gradient / inverse_scale, 0)
    newton_step = np.linalg.solve(newton_matrix, scaled_gradient[..., None])[..., 0] / inverse_scale
    combined_step = np.where(
        np.fmax(left_log_density, right_log_density) > center_log_density,
        np.where(right_log_density > left_log_density, right_width, -left_width),
        0,
    )
    rounding_offset = np.where(is_discrete, 0.5, 0) * newton_mask
    moves = newton_step + rounding_offset, 0.4 * newton_step + rounding_offset, combined_step + 1e-9 * is_discrete
    candidate_regions += _project_to_regions(conditional, *(y + move for move in moves))
    move_choices = np.repeat(
        np.arange(len(candidate_regions) - len(moves), len(candidate_regions))[:, None], task_count, 1
    )
    log_densities = np.hstack([log_densities, _evaluate_candidates(conditional, candidate_regions, move_choices)])
    choices = np.concatenate([choices, move_choices])

    threshold = center_log_density[:, 0] + _MIN_IMPROVEMENT
    is_stalled = is_min_step & ~(log_densities.max(1) > threshold)
    if is_stalled.any() and len(joint_choices := _list_joint_steps(is_discrete)):
        row_indices = np.flatnonzero(is_stalled)
        joint_log_densities = np.full((len(y), len(joint_choices)), -np.inf)
        joint_log_densities[row_indices] = _evaluate_candidates(
            conditional.select_rows(row_indices),
            [option.select_rows(row_indices) for option in candidate_regions[:3]],
            joint_choices,
        )
        log_densities = np.hstack([log_densities, joint_log_densities])
        choices = np.concatenate([choices, joint_choices])
    best_indices = np.where(log_densities.max(1) > threshold, log_densities.argmax(1), 0)
    best_choices = choices[best_indices][None]
    best_region = Region(
        *(np.take_along_axis(np.stack(field), best_choices, 0)[0] for field in zip(*candidate_regions, strict=True))
    )
    return best_region, log_densities[np.arange(len(y)), best_indices], is_min_step & (best_indices == 0)


def _find_next_values(conditional: ConditionalDistribution, current_region: Region) -> np.ndarray:
    """Return the support point after the `current_region` value of each discrete entry."""
    marginals = conditional.marginals
    y = current_region.value
    is_consecutive = (marginals.round_down(y + 1) == y + 1) & (marginals.find_previous_values(y + 1) == y)
    search_mask = marginals.is_discrete & ~is_consecutive & (y < marginals.layout.support_upper)
    search_mask &= ~conditional.region.has_value
    if not search_mask.any():
        return y + 1
    next_scores = np.where(search_mask, current_region.upper_score + NEXT_VALUE_OFFSET, np.nan)
    return np.where(search_mask, marginals.invert_scores(next_scores, y), y + 1)


def _list_joint_steps(is_discrete: np.ndarray) -> np.ndarray:
    """Return the choices that step in several discrete tasks: all subsets of up to 5 tasks, or pairs of up to 12."""
    task_indices = np.flatnonzero(is_discrete)
    max_subset_size = len(task_indices) if len(task_indices) <= 5 else 2 if len(task_indices) <= 12 else 0
    choices = [
        np.bincount(subset, directions, len(is_discrete))
        for subset_size in range(2, max_subset_size + 1)
        for subset in itertools.combinations(task_indices, subset_size)
        for directions in itertools.product((1, 2), repeat=subset_size)
    ]
    return np.array(choices, int).reshape(-1, len(is_discrete))


def _evaluate_candidates(
    conditional: ConditionalDistribution, options: list[Region], choices: np.ndarray
) -> np.ndarray:
    """Return the (row, candidate) log measures of the (candidate, task) `choices`, which index `options`.

    A candidate that changes no entry of the first option gets `-inf`, unless it is that option itself.
    """
    fields = [np.stack(field) for field in zip(*options, strict=True)]
    task_indices = np.arange(choices.shape[1])
    is_evaluated = (fields[0][choices, :, task_indices] != options[0].value.T).any(1).T | ~choices.any(1)
    log_measures = np.full(is_evaluated.shape, -np.inf)
    row_indices, candidate_indices = np.nonzero(is_evaluated)
    chunk_size = max(_CHUNK_ELEMENTS // len(task_indices) ** 2, 1)
    for start in range(0, len(row_indices), chunk_size):
        chunk = slice(start, start + chunk_size)
        event = Region(
            *(field[choices[candidate_indices[chunk]], row_indices[chunk, None], task_indices] for field in fields)
        )
        log_measures[row_indices[chunk], candidate_indices[chunk]] = conditional.select_rows(
            row_indices[chunk]
        ).compute_log_measure(event)
    return log_measures
