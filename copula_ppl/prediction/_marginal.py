"""The posterior-predictive marginal distribution of each (row, task) entry, with NumPy arrays in and out."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import numpy as np
from scipy.special import ndtri

from copula_ppl._numerics.occurrences import number_occurrences
from copula_ppl._numerics.root_finding import find_discrete_roots, find_roots, nudge_down
from copula_ppl._numerics.truncated_normal import LOG_SQRT_2PI, compute_normal_log_mass, convert_log_masses_to_score
from copula_ppl._runtime.executor import PyTree
from copula_ppl.distributions import MIN_PROBABILITY
from copula_ppl.marginals import ModelInputs, Predictive
from copula_ppl.prediction._segments import Segments, SupportLayout, find_segments, sort_unique
from copula_ppl.prediction._statistics import (
    Statistic,
    TaskProperties,
    compute_layout,
    compute_log_probabilities,
    compute_mean_draws,
    compute_means,
    compute_median_draws,
    compute_probabilities,
    evaluate_statistic,
    get_task_properties,
    round_values_down,
    transform_first_draw_scores,
)

_MIN_ACCURATE_PROBABILITY = 1e20 * MIN_PROBABILITY
"""A smaller average may owe digits to `MIN_PROBABILITY`, and is computed again from logarithms."""

_TIE_TOLERANCE = 1e-12
"""A discrete value reaches a normal score that exceeds its own by less than this, which is a rounding error."""


@dataclass(frozen=True)
class MarginalPredictive:
    """The posterior-predictive marginals at the rows of `inputs`. Arrays have the shape (row, task).

    `total_row_count` is the row count of the distribution that these rows were selected from, if any.
    """

    predictive: Predictive
    inputs: ModelInputs
    task_count: int
    total_row_count: int | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.inputs)

    def select_rows(self, rows: np.ndarray | slice) -> MarginalPredictive:
        """Return the marginals at `rows`, with those rows of any cached `layout` and `segments`."""
        result = replace(self, inputs=self.inputs[rows], total_row_count=self.total_row_count or len(self))
        for name in ("layout", "segments"):
            if name in vars(self):
                vars(result)[name] = vars(self)[name].select_rows(rows)
        return result

    @functools.cached_property
    def _task_properties(self) -> TaskProperties:
        return get_task_properties(self.predictive, self.inputs)

    @property
    def is_discrete(self) -> np.ndarray:
        """Whether each task has only atoms."""
        return np.array(self._task_properties.is_discrete)

    @property
    def has_atoms(self) -> np.ndarray:
        """Whether each task is discrete or mixed."""
        return np.array(self._task_properties.has_atoms)

    @property
    def is_mixed(self) -> np.ndarray:
        """Whether each task has both atoms and a density."""
        return self.has_atoms & ~self.is_discrete

    @property
    def has_outer_tails(self) -> np.ndarray:
        """Whether each task has a negligible mass beyond the bounds of its body."""
        return np.array(self._task_properties.has_outer_tails)

    @property
    def has_breakpoints(self) -> np.ndarray:
        """Whether each task has a density that atoms or the bounds of its body divide into segments."""
        return self.is_mixed | self.has_outer_tails

    @functools.cached_property
    def layout(self) -> SupportLayout:
        """The center, the bounds and the atoms. Computing them evaluates no CDF."""
        layout = self._evaluate(compute_layout, options=(self._task_properties.max_atom_count,))
        return layout._replace(atoms=sort_unique(layout.atoms))

    @functools.cached_property
    def segments(self) -> Segments:
        """The segments of the tasks that have breakpoints. Each other task has one that holds all its mass."""
        compute_left_scores = self.compute_left_scores if self.is_mixed.any() else None
        return find_segments(self.layout, self.has_breakpoints, self.compute_scores, compute_left_scores)

    def get_center_and_bounds(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the center and the bounds of the support."""
        return self.layout.center, self.layout.support_lower, self.layout.support_upper

    def compute_scores_and_log_densities(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the normal scores of `P(Y <= y)` and the log densities of `y`, which are log masses at atoms."""
        return self._evaluate_values(y, is_strict=False)

    def compute_scores(self, y: np.ndarray) -> np.ndarray:
        """Return the normal scores of `P(Y <= y)`."""
        return self.compute_scores_and_log_densities(y)[0]

    def compute_left_scores(self, y: np.ndarray) -> np.ndarray:
        """Return the normal scores of `P(Y < y)`."""
        return self._evaluate_values(y, is_strict=True)[0]

    def round_down(self, y: np.ndarray) -> np.ndarray:
        """Return the largest support points that are at most `y`, and `-inf` below the support."""
        return self._evaluate(round_values_down, y)

    def find_previous_values(self, y: np.ndarray) -> np.ndarray:
        """Return the largest support points below `y`, for discrete tasks."""
        return self.round_down(nudge_down(y))

    def compute_mean(self) -> np.ndarray:
        """Return the means, with NaN where one is undefined."""
        return self._evaluate(compute_means)

    def compute_mean_draws(self) -> np.ndarray:
        """Return the (draw, row, task) mean under each posterior draw, or the median where the mean is undefined."""
        self.predictive.check_mean_uncertainty()
        marginals = replace(self, predictive=self.predictive.add_function_draws())
        means = marginals._evaluate(compute_mean_draws)
        if (row_mask := np.isnan(means).any((1, 2))).any():
            medians = marginals.select_rows(row_mask)._evaluate(compute_median_draws)
            means[row_mask] = np.where(np.isnan(means[row_mask]), medians, means[row_mask])
        return means.swapaxes(0, 1)

    def transform_single_draw_scores(self, z: np.ndarray) -> np.ndarray:
        """Return the values at the (row, task, point) scores `z`, for a predictive that has one posterior draw."""
        return self._evaluate(transform_first_draw_scores, z)

    @np.errstate(all="ignore")
    def invert_scores(self, z: np.ndarray, initial_guess: np.ndarray) -> np.ndarray:
        """Return the smallest values whose normal scores reach `z`, by root search.

        A NaN in `z` gives NaN, and a NaN in `initial_guess` is ignored.
        """
        _, lower, upper = self.get_center_and_bounds()
        y = np.where(z == -np.inf, lower, np.where(z == np.inf, upper, np.nan))
        invert_density = self._invert_in_segments if self.has_breakpoints.any() else self._invert_continuous
        for task_mask, invert_tasks in ((~self.is_discrete, invert_density), (self.is_discrete, self._invert_discrete)):
            if (entry_mask := np.isfinite(z) & task_mask).any():
                row_indices, task_indices = np.nonzero(entry_mask)
                y[entry_mask] = invert_tasks(row_indices, task_indices, z[entry_mask], initial_guess[entry_mask])
        return y

    def invert_entries(
        self, rows: np.ndarray, tasks: np.ndarray, z: np.ndarray, initial_guess: np.ndarray
    ) -> np.ndarray:
        """Return `invert_scores` at the entries `(rows, tasks)`."""
        return self.map_entries(MarginalPredictive.invert_scores, rows, tasks, z, initial_guess)

    def evaluate_entries(self, rows: np.ndarray, tasks: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `compute_scores_and_log_densities` at the entries `(rows, tasks)`."""
        return self.map_entries(MarginalPredictive.compute_scores_and_log_densities, rows, tasks, y)

    def round_down_entries(self, rows: np.ndarray, tasks: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return `round_down` at the entries `(rows, tasks)`."""
        return self.map_entries(MarginalPredictive.round_down, rows, tasks, y)

    def map_entries(
        self, function: Callable[..., PyTree], rows: np.ndarray, tasks: np.ndarray, *values: np.ndarray
    ) -> PyTree:
        """Return `function(marginals, *values)` at the entries `(rows, tasks)`, which may repeat. Arrays are flat."""
        # The n-th occurrences of all the entries of a row are evaluated on one copy of that row.
        occurrences = number_occurrences(rows * self.task_count + tasks)
        copy_keys, copy_indices = np.unique(occurrences * len(self) + rows, return_inverse=True)
        arguments = np.full((len(values), len(copy_keys), self.task_count), np.nan)
        arguments[:, copy_indices, tasks] = values
        results = function(self.select_rows(copy_keys % len(self)), *arguments)
        return jax.tree.map(lambda result: result[copy_indices, tasks], results)

    def _invert_continuous(
        self, rows: np.ndarray, tasks: np.ndarray, z: np.ndarray, initial_guess: np.ndarray
    ) -> np.ndarray:
        def compute_residuals(indices: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            scores, log_densities = self.evaluate_entries(rows[indices], tasks[indices], y)
            return scores - z[indices], log_densities + scores**2 / 2 + LOG_SQRT_2PI

        _, lower, upper = self.get_center_and_bounds()
        return find_roots(compute_residuals, lower[rows, tasks], upper[rows, tasks], initial_guess)

    def _invert_in_segments(
        self, rows: np.ndarray, tasks: np.ndarray, z: np.ndarray, initial_guess: np.ndarray
    ) -> np.ndarray:
        """Return the breakpoint that each score falls on, or else search on the normal score within its segment."""
        segments = self.segments.locate_scores(rows, tasks, z)
        result = segments.get_breakpoint_values(z)
        interior_mask = np.isnan(result)
        rows, tasks, z, initial_guess = (array[interior_mask] for array in (rows, tasks, z, initial_guess))
        segments = segments.select_rows(interior_mask)
        target_scores = segments.compute_segment_scores(z)
        segment_log_masses = compute_normal_log_mass(segments.start, segments.stop)

        def compute_residuals(indices: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            scores, log_densities = self.evaluate_entries(rows[indices], tasks[indices], y)
            segment_scores = segments.select_rows(indices).compute_segment_scores(scores)
            # A segment with little mass magnifies the rounding error of a score that is already exact.
            residuals = np.where(np.abs(scores - z[indices]) < 1e-14, 0, segment_scores - target_scores[indices])
            return residuals, log_densities - segment_log_masses[indices] + segment_scores**2 / 2 + LOG_SQRT_2PI

        result[interior_mask] = find_roots(compute_residuals, segments.lower, segments.upper, initial_guess)
        return result

    def _invert_discrete(
        self, rows: np.ndarray, tasks: np.ndarray, z: np.ndarray, initial_guess: np.ndarray
    ) -> np.ndarray:
        def compute_residuals(indices: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            scores, log_masses = self.evaluate_entries(rows[indices], tasks[indices], y)
            return scores - (z[indices] - _TIE_TOLERANCE), log_masses + scores**2 / 2 + LOG_SQRT_2PI

        def round_down(indices: np.ndarray, y: np.ndarray) -> np.ndarray:
            return self.round_down_entries(rows[indices], tasks[indices], y)

        _, lower, upper = self.get_center_and_bounds()
        return find_discrete_roots(compute_residuals, round_down, lower[rows, tasks], upper[rows, tasks], initial_guess)

    @np.errstate(all="ignore")
    def _evaluate_values(self, y: np.ndarray, is_strict: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the normal scores of `P(Y <= y)`, or of `P(Y < y)` if `is_strict`, and the log densities."""
        strict_mask = np.full(y.shape, is_strict)
        cdf, sf, log_densities = self._evaluate(compute_probabilities, y, strict_mask)
        smaller_tail = np.minimum(cdf, sf)
        z = np.where(sf < cdf, -1, 1) * ndtri(smaller_tail)
        underflow_mask = (smaller_tail < _MIN_ACCURATE_PROBABILITY) & (smaller_tail > 0)
        if (row_mask := underflow_mask.any(1)).any():
            log_masses = self.select_rows(row_mask)._evaluate(
                compute_log_probabilities, y[row_mask], strict_mask[row_mask]
            )
            z[underflow_mask] = convert_log_masses_to_score(*log_masses)[underflow_mask[row_mask]]
        return z, log_densities

    def _evaluate(self, function: Callable[..., PyTree], *values: np.ndarray, options: tuple[int, ...] = ()) -> PyTree:
        """Return the `Statistic` of `function` and `options` at `values`."""
        statistic = Statistic(function, options)
        total_row_count = self.total_row_count or len(self)
        return evaluate_statistic(statistic, self.predictive, self.inputs, values, self.task_count, total_row_count)
