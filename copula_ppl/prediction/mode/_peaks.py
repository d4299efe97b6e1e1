"""The peaks of the marginal densities, from which the searches for the mode start, and the result of a search."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from copula_ppl.dependence import Copula
from copula_ppl.prediction._interpolation import ContinuousMarginals, ContinuousTable, Knots, take_along_last_axis
from copula_ppl.prediction._marginal import MarginalPredictive
from copula_ppl.prediction._quantile_table import BodyMarginals, QuantileTable

# These four limits trade time against the probability of missing the highest joint peak.
_MAX_EXTRA_STARTS = 4
_MAX_PEAKS = 32
_MAX_COMBINATIONS = 16
_SWEEP_COUNT = 4

_MIN_VALLEY_DEPTH = 1e-3
"""A shallower local minimum of the log density does not separate two peaks."""


class ModeResult(NamedTuple):
    """The (row, task) modes, which rows have no interior maximum, and which did not converge."""

    y: np.ndarray
    is_at_edge: np.ndarray
    is_unconverged: np.ndarray


class MarginalPeaks(NamedTuple):
    """The peaks of the marginal densities, as (row, task, any) values that are padded with NaN.

    Attributes
    ----------
    values, valleys
        The peaks of the entries that have several, and the minima between them.
    highest
        The highest peak, unless it is at a bound.
    lower, upper
        The range that excludes the poles that `get_continuous_part` removes.
    """

    values: np.ndarray
    valleys: np.ndarray
    highest: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


@np.errstate(all="ignore")
def label_basins(knots: Knots) -> tuple[np.ndarray, np.ndarray]:
    """Return the (row, task, knot) marginal log densities, and the index of the peak in whose basin each knot lies."""
    log_density = np.fmax(knots.log_jacobian - knots.z**2 / 2, -np.inf)
    left_maximum = np.maximum.accumulate(log_density, -1)
    right_maximum = np.maximum.accumulate(log_density[..., ::-1], -1)[..., ::-1]
    is_valley = np.minimum(left_maximum, right_maximum) - log_density > _MIN_VALLEY_DEPTH
    interior_log_density = log_density[..., 1:-1]
    is_valley[..., 1:-1] &= (interior_log_density < log_density[..., :-2]) & (
        interior_log_density <= log_density[..., 2:]
    )
    return log_density, is_valley.cumsum(-1)


def get_continuous_part(
    marginals: MarginalPredictive, table: QuantileTable
) -> tuple[ContinuousMarginals, ContinuousTable]:
    """Return the marginals and the table in which to look for peaks: the bodies of the tasks that are not discrete."""
    assert table.continuous is not None, "Every task is discrete."
    if table.layout is None or table.segments is None:
        return marginals, table.continuous
    knots = _remove_poles(table.continuous.knots, marginals.has_outer_tails[~marginals.is_discrete])
    return BodyMarginals(marginals, table.layout, table.segments), table.continuous._replace(knots=knots)


@np.errstate(all="ignore")
def find_marginal_peaks(marginals: MarginalPredictive, table: QuantileTable) -> MarginalPeaks:
    """Return the peaks of the tasks that are not discrete."""
    shape = len(marginals), marginals.task_count
    has_density = ~marginals.is_discrete
    if not has_density.any():
        return MarginalPeaks(*(np.full((*shape, length), np.nan) for length in (0, 0, 1, 1, 1)))
    transform, knots, _ = get_continuous_part(marginals, table)[1]
    log_density, basins = label_basins(knots)
    knot_values = transform.compute_values(knots.u)
    peak_counts = basins[..., -1:] + 1
    basin_labels = np.arange(peak_counts.max() if peak_counts.max() > 1 else 0)
    has_peak = (basin_labels < peak_counts) & (peak_counts > 1)
    peak_indices = _find_peak_indices(log_density, basins)[..., : len(basin_labels)]
    valley_indices = (basins[..., None, :] == basin_labels[:, None]).argmax(-1)
    max_density_index = log_density.argmax(-1, keepdims=True)
    is_interior = (max_density_index > 0) & (max_density_index < knots.last_index)
    fields = (
        np.where(has_peak, take_along_last_axis(knot_values, peak_indices), np.nan),
        np.where(has_peak & (basin_labels > 0), take_along_last_axis(knot_values, valley_indices), np.nan),
        np.where(is_interior, take_along_last_axis(knot_values, max_density_index), np.nan),
        knot_values[..., :1],
        take_along_last_axis(knot_values, knots.last_index),
    )
    result = MarginalPeaks(*(np.full((*shape, field.shape[-1]), np.nan) for field in fields))
    for destination, field in zip(result, fields, strict=True):
        destination[:, has_density] = field
    return result


def select_starting_knots(knots: Knots, copula: Copula, hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and the (start, task) knot indices of the best points under different combinations of peaks.

    The candidates are the results of `_run_coordinate_ascent` under the (row, task, task) `hessian`, and the first
    `_MAX_COMBINATIONS` combinations of the peaks themselves. They are ranked by their joint density under `copula`.
    """
    log_density, basins = label_basins(knots)
    row_count, task_count, _ = knots.z.shape
    z = np.nan_to_num(knots.z)
    peak_counts = basins[..., -1] + 1
    peak_indices = _find_peak_indices(log_density, basins)
    ascent_indices = _run_coordinate_ascent(z, log_density, basins, peak_indices, hessian)
    strides = np.minimum(np.cumprod(peak_counts, 1, float) / peak_counts, _MAX_COMBINATIONS).astype(int)
    combinations = np.arange(_MAX_COMBINATIONS) // strides[..., None] % peak_counts[..., None]
    candidate_indices = np.concatenate([ascent_indices.mT, take_along_last_axis(peak_indices, combinations)], -1)

    points = take_along_last_axis(z, candidate_indices).mT.reshape(-1, task_count)
    copula_term = copula.take(np.repeat(np.arange(row_count), candidate_indices.shape[-1])).log_measure(points, points)
    marginal_term = take_along_last_axis(log_density, candidate_indices).sum(1)
    joint_log_density = np.fmax(copula_term.reshape(row_count, -1) + marginal_term, -np.inf)
    basin_labels = take_along_last_axis(basins, candidate_indices)
    row_indices = []
    start_indices = []
    for _ in range(_MAX_EXTRA_STARTS):
        best_index = joint_log_density.argmax(1)[:, None, None]
        remaining_row_indices = np.flatnonzero(joint_log_density.max(1) > -np.inf)
        row_indices.append(remaining_row_indices)
        start_indices.append(np.take_along_axis(candidate_indices, best_index, -1)[remaining_row_indices, :, 0])
        joint_log_density[(basin_labels == np.take_along_axis(basin_labels, best_index, -1)).all(1)] = -np.inf
    return np.concatenate(row_indices), np.concatenate(start_indices)


def _run_coordinate_ascent(
    z: np.ndarray, log_density: np.ndarray, basins: np.ndarray, peak_indices: np.ndarray, hessian: np.ndarray
) -> np.ndarray:
    """Return the (row, start, task) knot indices that coordinate ascent reaches from each peak of a multimodal task.

    The other tasks start at their conditional means given that peak, under a quadratic log density of the scores with
    this `hessian`. Only the last sweep may leave the basin of the peak.
    """
    row_count, task_count, _ = z.shape
    peak_counts = basins[..., -1:] + 1
    max_peak_count = peak_counts.max()
    has_peak = (np.arange(max_peak_count) < peak_counts) & (peak_counts > 1)
    relative_log_density = take_along_last_axis(log_density, peak_indices) - log_density.max(-1, keepdims=True)
    ranking = np.argsort(-np.where(has_peak, relative_log_density, -np.inf).reshape(row_count, -1), 1)
    selected_peaks = ranking[:, : min(has_peak.sum((1, 2)).max(), _MAX_PEAKS)]
    anchor_task_indices, anchor_basins = np.divmod(selected_peaks, max_peak_count)
    row_indices = np.arange(row_count)[:, None]

    eigenvalues, eigenvectors = np.linalg.eigh(-np.nan_to_num(hessian, posinf=0, neginf=0))
    eigenvalues = np.maximum(eigenvalues, 1e-2)[:, None]
    precision = (eigenvectors * eigenvalues) @ eigenvectors.mT
    covariance = (eigenvectors / eigenvalues) @ eigenvectors.mT
    anchor_scores = take_along_last_axis(z, peak_indices).reshape(row_count, -1)[row_indices, selected_peaks]
    scores = (
        covariance[row_indices, anchor_task_indices]
        * (anchor_scores / covariance[row_indices, anchor_task_indices, anchor_task_indices])[..., None]
    )
    knot_indices = np.zeros(scores.shape, int)
    separable_term = log_density + z**2 * (1 - np.diagonal(precision, axis1=1, axis2=2)[..., None]) / 2
    for sweep_index, task_index in np.ndindex(_SWEEP_COUNT, task_count):
        scores[..., task_index] = 0
        objective = (
            separable_term[:, None, task_index] - (scores @ precision[:, task_index, :, None]) * z[:, None, task_index]
        )
        is_outside_basin = (anchor_task_indices == task_index)[..., None] & (
            basins[:, None, task_index] != anchor_basins[..., None]
        )
        knot_indices[..., task_index] = np.where(
            is_outside_basin & (sweep_index < _SWEEP_COUNT - 1), -np.inf, objective
        ).argmax(-1)
        scores[..., task_index] = z[row_indices, task_index, knot_indices[..., task_index]]
    return knot_indices


def _find_peak_indices(log_density: np.ndarray, basins: np.ndarray) -> np.ndarray:
    """Return the (row, task, basin) index of the knot with the highest density."""
    labels = range(basins.max() + 1)
    return np.stack([np.where(basins == label, log_density, -np.inf).argmax(-1) for label in labels], -1)


@np.errstate(all="ignore")
def _remove_poles(knots: Knots, task_mask: np.ndarray) -> Knots:
    """Drop, in the tasks of `task_mask`, a basin that peaks at a bound and has less mass than the interior basins.

    Under a logarithmic link, a base with heavy tails has a density that is infinite at the bound, however little mass
    lies near it. That pole would be the mode of every row.
    """
    log_density, basins = label_basins(knots)
    last_index = knots.last_index
    last_basin = basins[..., -1:]
    has_lower_pole = np.where(basins == 0, log_density, -np.inf).argmax(-1, keepdims=True) == 0
    has_upper_pole = np.where(basins == last_basin, log_density, -np.inf).argmax(-1, keepdims=True) == last_index
    start = np.where(has_lower_pole, (basins == 1).argmax(-1, keepdims=True), 0)
    stop = np.where(has_upper_pole, (basins == last_basin).argmax(-1, keepdims=True), last_index)
    lower_mass = np.where(has_lower_pole, ndtr(take_along_last_axis(knots.z, start)), 0)
    upper_mass = np.where(has_upper_pole, ndtr(-take_along_last_axis(knots.z, stop)), 0)
    has_interior_peak = last_basin >= has_lower_pole.astype(int) + has_upper_pole
    is_trimmed = task_mask[:, None] & has_interior_peak
    is_trimmed &= np.maximum(lower_mass, upper_mass) < 1 - lower_mass - upper_mass
    source_indices = np.arange(log_density.shape[-1]) + np.where(is_trimmed, start, 0)
    is_valid = source_indices <= np.where(is_trimmed, stop, last_index)
    shifted_knots = knots.select_knots(np.minimum(source_indices, last_index))
    return Knots(*(np.where(is_valid, field, np.nan) for field in shifted_knots))
