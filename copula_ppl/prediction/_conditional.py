"""The joint distribution of a chunk of rows, conditioned on a region."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
from scipy.special import ndtr

from copula_ppl._numerics.truncated_normal import LOG_SQRT_2PI, compute_normal_log_mass, map_score_to_interval
from copula_ppl.dependence import (
    Copula,
    CopulaMixture,
    compute_conditional_kendall_tau,
    compute_conditional_scores,
    compute_log_measure_with_bounds,
    create_weighted_points,
    sample_box,
)
from copula_ppl.prediction._marginal import MarginalPredictive
from copula_ppl.prediction._quantile_table import QuantileTable
from copula_ppl.prediction._region import Region

_MEAN_POINT_COUNT = 4096
"""The quasi-random points of a mean given intervals. Their count trades time against the integration error."""

_MEAN_NODE_COUNT = 24
"""The Gauss-Hermite nodes of a mean given exact scores. Each costs one evaluation of the marginals."""

_MIN_REFINED_FRACTION = 1e-6
"""A node that has a smaller fraction of the mean absolute deviation keeps the table's error, of at most about 1%."""

_MIN_SEARCHED_FRACTION = 1e-8
"""A node beyond the table that has a smaller fraction of that deviation takes the value at the table's limit."""

_MIN_TAIL_MASS = 1e-5
"""An outer tail with a smaller conditional probability counts toward a mean as if it lay on its bound."""

_DISCRETE_MEAN_GRID = np.linspace(-4.75, 4.75, 257)
"""The conditional normal scores over which a discrete mean is summed. They omit a mass of 1e-6 on each side."""

_LOOKUP_ELEMENTS = 2**18
"""The number of values that are looked up together."""

NEXT_VALUE_OFFSET = 1e-11
"""Added to the score of a support point, this exceeds the tie tolerance of the root search and gives the next point."""


class QuantileFunction(Protocol):
    """A map from (row, task, point) normal scores to values, such as a `QuantileTable`."""

    def compute_values(self, marginals: MarginalPredictive, z: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class ConditionalDistribution:
    """The marginals and the copula of some rows, given that the outputs lie in `region`."""

    marginals: MarginalPredictive
    copula: Copula
    region: Region

    def select_rows(self, rows: np.ndarray) -> Self:
        return replace(
            self,
            marginals=self.marginals.select_rows(rows),
            copula=self.copula.take(rows),
            region=self.region.select_rows(rows),
        )

    @property
    def box(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper normal scores of the condition."""
        return self.region.lower_score, self.region.upper_score

    def split_components(self, table: QuantileTable) -> tuple[ConditionalDistribution, QuantileTable, np.ndarray]:
        """Return this one row as a mixture of rows that each have one copula, with their table and probabilities."""
        copula, probabilities = self.copula.split_components(*self.box)
        if copula is self.copula:
            return self, table, probabilities
        row_indices = np.zeros(len(probabilities), int)
        return replace(self.select_rows(row_indices), copula=copula), table.select_rows(row_indices), probabilities

    def compute_log_measure(self, event: Region) -> np.ndarray:
        """Return the (row,) unconditional log measure of `event`."""
        return event.compute_log_measure(self.copula)

    def log_prob(self, event: Region) -> np.ndarray:
        """Return the (row,) conditional log measure of `event`."""
        return self.compute_log_measure(self.region.intersect(event)) - self.compute_log_measure(self.region)

    def compute_marginal_log_prob(self, event: Region, mask: np.ndarray) -> np.ndarray:
        """Return the (row, task) conditional log measure of each entry of `event` alone, and NaN outside `mask`."""
        intersection = self.region.intersect(event)
        result = np.where(mask, intersection.marginal_log_density - self.region.marginal_log_density, np.nan)
        row_indices, task_indices = entry_indices = np.nonzero((result > -np.inf) & ~self.region.has_value)
        bounds = intersection.lower_score[entry_indices], intersection.upper_score[entry_indices]
        result[entry_indices] += compute_log_measure_with_bounds(
            self.copula, *self.box, row_indices, task_indices, *bounds
        )
        result[entry_indices] -= self.copula.log_measure(*self.box)[row_indices]
        return np.where(mask & np.isnan(result), -np.inf, result)

    def compute_marginal_cdf(self, y: np.ndarray) -> np.ndarray:
        """Return the (row, task) conditional probability of each entry being at most `y`."""
        z = np.where(self.region.has_value, np.nan, self.marginals.compute_scores(y))
        probabilities = ndtr(compute_conditional_scores(self.copula, *self.box, z))
        return np.where(self.region.has_value & ~np.isnan(y), y >= self.region.value, probabilities)

    def compute_quantiles(self, scores: np.ndarray) -> np.ndarray:
        """Return the (row, task) conditional quantiles at the levels `Phi(scores)`."""
        scores = np.where(self.region.has_value, np.nan, scores)
        z = self.copula.conditional_quantile(*self.box, scores[..., None])[..., 0]
        z = np.where(self.marginals.has_atoms, np.maximum(z, self.region.lower_score + NEXT_VALUE_OFFSET), z)
        return self.clip_to_region(self.marginals.invert_scores(z, self.marginals.layout.center)[..., None])[..., 0]

    def compute_kendall_tau(self) -> np.ndarray:
        """Return the (row, task, task) Kendall's tau. An entry that has a value is independent of the others."""
        has_value = self.region.has_value
        task_count = self.marginals.task_count
        # The components of a mixture have different conditional means, so its tau has no closed form.
        copula = None if isinstance(self.copula, CopulaMixture) else self._condition_copula()
        result = np.empty((*has_value.shape, task_count)) if copula is None else np.array(copula.kendall_tau())
        if len(row_indices := np.flatnonzero(self.region.is_interval.any(1) | (copula is None))):
            result[row_indices] = compute_conditional_kendall_tau(
                self.copula.take(row_indices), *self.select_rows(row_indices).box
            )
        return np.where(has_value[:, :, None] | has_value[:, None], np.eye(task_count), result)

    def compute_parameter(
        self, get_parameter: Callable[[Copula], np.ndarray], parameter_name: str, task_names: Sequence[Hashable]
    ) -> np.ndarray:
        """Return `get_parameter` of the conditional copula, (row, task, task). The names are for the error message."""
        interval_mask = self.region.is_interval
        copula = self._condition_copula()
        if copula is None or interval_mask.any():
            task_mask = (interval_mask if interval_mask.any() else self.region.has_value).any(0)
            names = [task_names[task] for task in np.flatnonzero(task_mask)]
            raise ValueError(
                f"{parameter_name} is not defined under the condition on {names}, which changes the kind of the "
                "copula, as a range or a discrete value always does. Use kendall_tau or sample."
            )
        return np.array(get_parameter(copula))

    def sample(self, quantile_function: QuantileFunction, rng: np.random.Generator, draw_count: int) -> np.ndarray:
        """Return independent (row, task, draw) samples."""
        return self.compute_values(quantile_function, sample_box(self.copula, *self.box, rng, draw_count))

    @np.errstate(all="ignore")
    def compute_values(self, quantile_function: QuantileFunction, z: np.ndarray) -> np.ndarray:
        """Return the values at the (row, task, point) scores `z`, which lie inside `box`."""
        marginals = self.marginals
        _, low, high, lower, upper, _ = (field[..., None] for field in self.region)
        has_value = self.region.has_value[..., None]
        y = quantile_function.compute_values(marginals, np.ascontiguousarray(np.where(has_value, 0.0, z)))
        # The error of a table would be a large fraction of a narrow range, so rescale to make both endpoints exact.
        narrow_mask = (upper - lower < 1) & np.isfinite(high - low) & ~has_value & ~marginals.is_discrete[:, None]
        if narrow_mask.any() and marginals.has_breakpoints.any():
            # Rescaling would move an atom, or move values across a bound.
            breakpoints = marginals.layout.list_breakpoints()
            narrow_mask &= ~((breakpoints > low) & (breakpoints <= high)).any(-1, keepdims=True)
        if narrow_mask.any():
            endpoint_scores = np.where(narrow_mask, np.concatenate([lower, upper], -1), 0.0)
            endpoints = quantile_function.compute_values(marginals, endpoint_scores)
            y = np.where(narrow_mask, low + (y - endpoints[..., :1]) * (high - low) / np.diff(endpoints), y)
        return self.clip_to_region(y)

    @np.errstate(all="ignore")
    def clip_to_region(self, y: np.ndarray) -> np.ndarray:
        """Return the (row, task, point) values `y` moved into the region. An entry that has a value gets that value."""
        value, low, high = (field[..., None] for field in self.region[:3])
        is_discrete = self.marginals.is_discrete[:, None]
        min_value = np.where(is_discrete, np.floor(low) + 1, low + np.maximum(np.abs(low) * 2.0**-52, 1e-300))
        y = np.where((y <= low) & np.isfinite(low), min_value, y)
        y = np.where(y > high, np.where(is_discrete, np.floor(high), high), y)
        return np.where(np.isnan(value), y, value)

    def compute_mean(self, table: QuantileTable) -> np.ndarray:
        """Return the (row, task) means: by quadrature given exact scores, and from weighted points given intervals."""
        means = np.empty(self.region.value.shape)
        points_chunk_size = max(_LOOKUP_ELEMENTS // (_MEAN_POINT_COUNT * self.marginals.task_count), 1)
        has_interval = self.region.is_interval.any(1)
        for row_mask, chunk_size, integrate_means in (
            (has_interval, points_chunk_size, _integrate_by_points),
            (~has_interval, 16 * points_chunk_size, _integrate_by_quadrature),
        ):
            for start in range(0, row_mask.sum(), chunk_size):
                row_indices = np.flatnonzero(row_mask)[start : start + chunk_size]
                means[row_indices] = integrate_means(self.select_rows(row_indices), table.select_rows(row_indices))
        return self._complete_means(means)

    def _complete_means(self, means: np.ndarray) -> np.ndarray:
        """Return `means` with the median where the mean is undefined, and the value of an entry that has one."""
        undefined_mask = np.isnan(self.marginals.compute_mean()) & np.isinf(self.region.high - self.region.low)
        if undefined_mask.any():
            means = np.where(undefined_mask, self.compute_quantiles(np.where(undefined_mask, 0.0, np.nan)), means)
        return np.where(self.region.has_value, self.region.value, means)

    def _condition_copula(self) -> Copula | None:
        """Return the copula given the exact scores, or None if it has no closed form."""
        lower, upper = self.box
        return self.copula.given(lower, lower == upper)


def _integrate_by_points(conditional: ConditionalDistribution, table: QuantileTable) -> np.ndarray:
    z, weights = create_weighted_points(conditional.copula, *conditional.box, _MEAN_POINT_COUNT)
    return np.einsum("rtp,rp->rt", conditional.compute_values(table, z), weights)


@np.errstate(all="ignore")
def _integrate_by_quadrature(conditional: ConditionalDistribution, table: QuantileTable) -> np.ndarray:
    """Return the means by Gauss-Hermite quadrature of the quantile function over each segment, plus the atoms."""
    marginals = conditional.marginals
    has_density = ~marginals.is_discrete & ~conditional.region.has_value
    result = np.zeros(has_density.shape)
    if has_density.any():
        previous_stop = np.full(has_density.shape, -np.inf)
        for segment in marginals.segments.unstack():
            start, stop = (
                compute_conditional_scores(conditional.copula, *conditional.box, np.where(has_density, score, np.nan))
                for score in (segment.start, segment.stop)
            )
            atom_mass = np.exp(compute_normal_log_mass(previous_stop, start))
            result += np.where(atom_mass > 0, atom_mass * segment.lower, 0)
            mass = np.exp(compute_normal_log_mass(start, stop))
            is_integrated = mass > np.where(segment.is_body, 0, _MIN_TAIL_MASS)
            segment_value = np.clip(marginals.layout.body_lower, segment.lower, segment.upper)
            if is_integrated.any():
                segment_mean = _integrate_segment(conditional, table, is_integrated, start, stop)
                segment_value = np.where(is_integrated, segment_mean, segment_value)
            result += np.where(mass > 0, mass * segment_value, 0)
            previous_stop = stop
    if table.discrete is not None:
        result = np.where(marginals.is_discrete, _sum_discrete_means(conditional, table, table.discrete.z), result)
    return result


def _integrate_segment(
    conditional: ConditionalDistribution, table: QuantileTable, mask: np.ndarray, start: np.ndarray, stop: np.ndarray
) -> np.ndarray:
    """Return the mean of each (row, task) entry in `mask` between its conditional scores `start` and `stop`."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(_MEAN_NODE_COUNT)
    scores = np.where(mask[..., None], map_score_to_interval(start[..., None], stop[..., None], nodes), np.nan)
    z = conditional.copula.conditional_quantile(*conditional.box, scores)
    z = np.where(np.isfinite(z), z, 0)
    weights /= weights.sum()
    lower, upper = table.find_score_limits(conditional.marginals)
    clipped_z = z.clip(lower[..., None], upper[..., None])
    y = table.compute_values(conditional.marginals, clipped_z)
    terms = weights * np.abs(y - y[..., [_MEAN_NODE_COUNT // 2]])
    fractions = np.fmax(terms / terms.sum(-1, keepdims=True), weights)
    # Each node beyond the table needs a root search, which only a heavy tail or an extreme condition repays.
    if (search_mask := ((clipped_z != z) & (fractions > _MIN_SEARCHED_FRACTION)).any(-1, keepdims=True)).any():
        y = table.compute_values(conditional.marginals, np.where(search_mask, z, clipped_z))
    # One Newton step removes the error of the table. A long step comes from rounding next to an atom.
    entry_indices = np.nonzero(mask[..., None] & (fractions > _MIN_REFINED_FRACTION))
    exact_z, log_density = conditional.marginals.evaluate_entries(entry_indices[0], entry_indices[1], y[entry_indices])
    newton_step = (z[entry_indices] - exact_z) * np.exp(-(exact_z**2) / 2 - LOG_SQRT_2PI - log_density)
    y[entry_indices] += np.where(np.abs(newton_step) < 0.05 * np.gradient(y, axis=-1)[entry_indices], newton_step, 0)
    return y @ weights


def _sum_discrete_means(
    conditional: ConditionalDistribution, table: QuantileTable, jump_scores: np.ndarray
) -> np.ndarray:
    """Sum each discrete quantile function over a fine grid of levels that is also split at its `jump_scores`."""
    grid = _DISCRETE_MEAN_GRID
    free_discrete_mask = conditional.marginals.is_discrete & ~conditional.region.has_value
    grid_z = conditional.copula.conditional_quantile(
        *conditional.box, np.where(free_discrete_mask[..., None], grid, np.nan)
    )
    z, weights = np.zeros((2, *free_discrete_mask.shape, len(grid) + jump_scores.shape[-1] - 1))
    table_columns = np.cumsum(conditional.marginals.is_discrete) - 1
    for row_index, task_index in np.argwhere(free_discrete_mask):
        conditional_jumps = np.interp(
            jump_scores[row_index, table_columns[task_index]], grid_z[row_index, task_index], grid
        )
        edges = np.sort(np.concatenate([grid, conditional_jumps]))
        z[row_index, task_index] = np.interp((edges[1:] + edges[:-1]) / 2, grid, grid_z[row_index, task_index])
        weights[row_index, task_index] = np.diff(ndtr(edges[1:-1]), prepend=0, append=1)
    return (table.compute_values(conditional.marginals, np.where(weights > 0, z, 0)) * weights).sum(-1)
