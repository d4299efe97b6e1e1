"""The joint predictive distribution of the tasks at some rows of features."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import log_ndtr, ndtr, ndtri
from sklearn.exceptions import ConvergenceWarning

from copula_ppl._data.alignment import check_index_alignment
from copula_ppl._data.tables import Table, TableLike
from copula_ppl._numerics.truncated_normal import compute_normal_log_mass
from copula_ppl._runtime.executor import (
    RandomState,
    create_generator,
    get_executor,
)
from copula_ppl._runtime.programs import jit
from copula_ppl._runtime.validation import check_choice, check_count, check_flag, check_result_size
from copula_ppl.dependence import Copula, sample_copula_scores
from copula_ppl.prediction._arguments import check_support, read_quantile_levels, read_task_weights
from copula_ppl.prediction._grid_table import GridTable
from copula_ppl.prediction._interpolation import MAX_SCORE
from copula_ppl.prediction._quantile_table import QuantileTable
from copula_ppl.prediction._region import Region
from copula_ppl.prediction._rowwise import RowwiseDistribution
from copula_ppl.prediction._sampling import MAX_SEARCHED_DRAWS, MIN_GRID_DRAWS, RootSearch, sample_block
from copula_ppl.prediction._shared_parameters import transform_scores_by_draw
from copula_ppl.prediction._unseen_levels import UnseenLevelDependence
from copula_ppl.prediction._weighted_sum import WeightedSum
from copula_ppl.prediction.mode import SOLVERS, find_continuous_mode, find_mode_by_pattern_search

if TYPE_CHECKING:
    import xarray

_MIN_TABULATED_LEVELS = 5
"""From this many levels, a quantile table repays its cost, by starting each root search next to its root."""

_MAX_UNCOMPILED_ELEMENTS = 2**21
"""Up to this many rows x tasks x tasks, NumPy evaluates a copula's density in less time than XLA compiles it."""


def _run_on_executor[D: JointDistribution, **P, T](
    method: Callable[Concatenate[D, P], T],
) -> Callable[Concatenate[D, P], T]:
    """Decorate a public method to run in float64, and on the mesh on which its distribution was created."""

    @functools.wraps(method)
    def run_method(self: D, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._executor.activate(method.__name__):
            return method(self, *args, **kwargs)

    return run_method


class JointDistribution(RowwiseDistribution):
    """For each row of features, the copula over the tasks' posterior-predictive marginals.

    Results are float64 NumPy arrays in the user's units, with the tasks in training order. Wherever a method takes
    `Y`, that is a frame (matched by name) or an array with one row per row of the distribution; a distribution of one
    row takes any number of rows. If the model has a `mesh`, every process must make the same calls.

    Parameters
    ----------
    predictive
        The marginals.
    dependence
        A fitted dependence model.
    inputs
        The rows to predict at.
    tasks
        The columns of the training outputs.
    index
        The row labels, if any.
    """

    def __repr__(self) -> str:
        suffix = "" if self._region is None else ", conditioned"
        return f"JointDistribution(rows={self.shape[0]}, tasks={list(self._tasks.names)}{suffix})"

    @_run_on_executor
    def sample(
        self, num_draws: int = 1, random_state: RandomState = None, *, shared_parameters: bool = False
    ) -> np.ndarray:
        """Return joint draws, (draw, row, task).

        Values come from a table of each marginal quantile function, whose CDF is accurate to about 2e-4. The first call
        builds it and later calls reuse it. A single draw needs no table, and is exact.

        Parameters
        ----------
        shared_parameters
            By default, rows are drawn independently of each other. If True, all rows of a draw use one posterior draw
            of the parameters, as a total over rows requires. It is not defined after `condition`, nor for a time
            series with serially correlated residuals, whose totals need `cp.Forecaster`.
        """
        check_count("num_draws", num_draws)
        check_flag("shared_parameters", shared_parameters)
        rng = create_generator(random_state)
        get_executor().check_consistent(num_draws=num_draws, random_state=rng.bit_generator.state)
        check_result_size("sample", num_draws, *self.shape)
        if not shared_parameters:
            return self._sample_independent_rows(num_draws, rng)
        if self._region is not None:
            raise ValueError(
                "shared_parameters=True is not defined after condition, which acts on each row alone: with shared "
                "parameters, one row's condition would change every other row. Sample before conditioning, or pass "
                "shared_parameters=False."
            )
        self._check_independent_noise()
        predictive = self._marginals.predictive.add_function_draws()
        draw_indices = rng.integers(predictive.draw_count, size=num_draws)
        scores = self._sample_scores(draw_indices, rng)
        return transform_scores_by_draw(predictive, draw_indices, self._marginals.inputs, scores)

    def sample_xarray(
        self, num_draws: int = 1, random_state: RandomState = None, *, shared_parameters: bool = False
    ) -> xarray.DataArray:
        """Return `sample` with the axes `draw`, `row` and `task`, labeled by the index of `X` and the task names."""
        import xarray

        samples = self.sample(num_draws, random_state, shared_parameters=shared_parameters)
        dims = "draw", "row", "task"
        coords = {"draw": np.arange(len(samples)), "task": pd.Index(list(self._tasks.names), tupleize_cols=False)}
        sample_array = xarray.DataArray(samples, coords, dims, name="Y")
        index = self._index
        if isinstance(index, pd.MultiIndex) and not {*index.names} & {*dims}:
            return sample_array.assign_coords(xarray.Coordinates.from_pandas_multiindex(index, "row"))
        row_labels = np.arange(self.shape[0]) if index is None else index.to_flat_index().rename("row")
        return sample_array.assign_coords(row=row_labels)

    @_run_on_executor
    def log_prob(self, Y: TableLike, censored: TableLike | None = None, upper: TableLike | None = None) -> np.ndarray:
        """Return the joint log density, (row,), with masses at atoms. Missing values are integrated out.

        A continuous value outside the support gives `-inf`. One that a discrete task cannot take raises ValueError.

        Parameters
        ----------
        Y
            The values.
        censored
            A table like `Y` of -1 (at most this value), 0 (exact) or 1 (more than it).
        upper
            A table like `Y` of the limits of values that lie in `(Y, upper]`, as for `MultiTaskCopula.fit`.
        """
        joint, (y, censoring_codes, limits) = self._read_observations(Y, censored, upper)
        marginals = joint._marginals
        event = Region.from_observations(marginals, y, censoring_codes, limits)
        is_small = y.size * y.shape[1] <= _MAX_UNCOMPILED_ELEMENTS
        if is_small or not self._is_factorized or censoring_codes is not None or marginals.has_atoms.any():
            return joint._map_conditional(lambda conditional, chunk: conditional.log_prob(chunk), event)
        observed_mask = ~np.isnan(y)
        total_log_density = event.marginal_log_density.sum(1)
        z = np.where(observed_mask, event.upper_score, 0)
        is_complete = observed_mask.all(1)
        for row_mask, function in ((is_complete, _compute_log_density), (~is_complete, _compute_observed_log_density)):
            if row_mask.any():
                copula_term = self._map_copula(
                    function, marginals.inputs.features[row_mask], z[row_mask], observed_mask[row_mask]
                )
                # A score too large to square has a density too small for a float.
                total_log_density[row_mask] += np.where(np.isfinite(copula_term), copula_term, -np.inf)
        return np.where(np.isnan(total_log_density), -np.inf, total_log_density)

    @_run_on_executor
    def marginal_log_prob(
        self, Y: TableLike, censored: TableLike | None = None, upper: TableLike | None = None
    ) -> np.ndarray:
        """Return each task's log density or log mass, (row, task), and NaN where `Y` is NaN. See `log_prob`."""
        joint, (y, censoring_codes, limits) = self._read_observations(Y, censored, upper)
        if self._region is not None:
            event = Region.from_observations(joint._marginals, y, censoring_codes, limits)
            return joint._map_conditional(
                lambda conditional, *chunks: conditional.compute_marginal_log_prob(*chunks), event, ~np.isnan(y)
            )
        z, log_density = joint._marginals.compute_scores_and_log_densities(y)
        if censoring_codes is None:
            return log_density
        log_density = np.where(censoring_codes, log_ndtr(np.where(censoring_codes < 0, z, -z)), log_density)
        if limits is not None:
            interval_mask = np.isfinite(limits)
            limit_scores = joint._marginals.compute_scores(np.where(interval_mask, limits, y))
            log_density[interval_mask] = compute_normal_log_mass(z[interval_mask], limit_scores[interval_mask])
        return log_density

    @_run_on_executor
    def marginal_cdf(self, Y: TableLike) -> np.ndarray:
        """Return each task's probability of being at most `Y`, (row, task), and NaN where `Y` is NaN."""
        joint, (y,) = self._read_tables({"Y": Y})
        if self._region is None:
            return ndtr(joint._marginals.compute_scores(y))
        return joint._map_conditional(lambda conditional, chunk: conditional.compute_marginal_cdf(chunk), y)

    @_run_on_executor
    def probability(self, lower: TableLike | None = None, upper: TableLike | None = None) -> np.ndarray:
        """Return the probability that every task lies in `(lower, upper]`, (row,). See `condition` for the formats."""
        joint, (low, high) = self._read_tables({"lower": lower, "upper": upper}, allow_partial=True)
        event = Region.from_ranges(joint._marginals, low, high)
        log_probabilities = joint._map_conditional(lambda conditional, chunk: conditional.log_prob(chunk), event)
        return np.exp(np.minimum(log_probabilities, 0))

    @_run_on_executor
    def condition(
        self, Y_partial: TableLike | None = None, lower: TableLike | None = None, upper: TableLike | None = None
    ) -> JointDistribution:
        """Return the distribution of every task, given that these values and ranges were observed.

        This is an observation, not an intervention. Each argument is a table like `Y` with NaN for none, a frame with
        only some of its columns, or a dict by task name of one value, or of one for each row.

        Parameters
        ----------
        Y_partial
            Exact values. Results contain exactly these values at these entries.
        lower, upper
            The bounds of ranges `(lower, upper]`.
        """
        arguments = {"Y_partial": Y_partial, "lower": lower, "upper": upper}
        joint, (y, low, high) = self._read_tables(arguments, allow_partial=True)
        marginals = joint._marginals
        check_support(marginals, y, self._tasks, "Y_partial")
        region = Region.from_values(marginals, y).intersect(Region.from_ranges(marginals, low, high))
        region = region if joint._region is None else joint._region.intersect(region)
        result = copy.copy(joint)
        constrained_mask = region.has_value | region.is_interval
        result._region = region if constrained_mask.any() else None
        impossible_mask = region.marginal_log_density == -np.inf
        if not impossible_mask.any() and constrained_mask.any():
            log_measures = result._map_conditional(
                lambda conditional: conditional.compute_log_measure(conditional.region)
            )
            impossible_mask = constrained_mask & np.isinf(log_measures)[:, None]
        if impossible_mask.any():
            names = ", ".join(repr(self._tasks.names[task]) for task in np.flatnonzero(impossible_mask.any(0)))
            raise ValueError(
                f"The condition on {names} has probability zero, in {_format_rows(impossible_mask.any(1))}."
            )
        return result

    @_run_on_executor
    def combine(self, weights: TableLike) -> WeightedSum:
        """Return the distribution of the weighted sum of the tasks, at each row.

        Parameters
        ----------
        weights
            Finite numbers of any sign: (task,), (row, task), or a dict or a frame by task name, in which an omitted
            task has weight zero. A distribution of one row takes any number of rows of weights.
        """
        check_index_alignment(self._index, weights=weights)
        table = Table(read_task_weights(weights, self._tasks), self._tasks)
        joint, (weight_matrix,) = self._read_tables({"weights": table}, allow_partial=True)
        return WeightedSum(joint, weight_matrix)

    @_run_on_executor
    def mean(self) -> np.ndarray:
        """Return the means, (row, task), or the median where the mean is undefined, as for a Cauchy marginal."""
        if self._region is not None:
            return np.concatenate(
                [conditional.compute_mean(table) for _, conditional, table in self._iterate_conditionals("Mean")]
            )
        means = self._marginals.compute_mean()
        if (undefined_mask := np.isnan(means)).any():
            medians = self._marginals.invert_scores(np.where(undefined_mask, 0.0, np.nan), means)
            return np.where(undefined_mask, medians, means)
        return means

    @_run_on_executor
    def mean_draws(self) -> np.ndarray:
        """Return the posterior draws of the means, (draw, row, task), in the same order for every row and call.

        Each draw is one function of the features, under a stack or a Gaussian process too. A draw under which a mean is
        undefined gives that draw's median.
        """
        if self._region is not None:
            raise ValueError(
                "mean_draws is not defined after condition, which acts on the average over the posterior draws and not "
                "on each of them. Use mean, quantile or sample."
            )
        check_result_size("mean_draws", self._marginals.predictive.add_function_draws().draw_count, *self.shape)
        return self._marginals.compute_mean_draws()

    @_run_on_executor
    def quantile(self, level: ArrayLike) -> np.ndarray:
        """Return the smallest value at which each task's CDF reaches `level`, (row, task).

        A list of levels adds a leading axis.
        """
        levels = read_quantile_levels(level)
        get_executor().check_consistent(level=levels)
        check_result_size("quantile", levels.size, *self.shape)
        result = np.empty((levels.size, *self.shape))
        scores = ndtri(levels.ravel())
        if self._region is None and len(scores) >= _MIN_TABULATED_LEVELS:
            for rows, marginals, table, _ in self._iterate_blocks("Quantiles"):
                for index, score in enumerate(scores):
                    z = np.full(table.initial_guess.shape, score)
                    guess = table.interpolate(marginals, z.clip(-MAX_SCORE, MAX_SCORE)[..., None])[..., 0]
                    result[index, rows] = marginals.invert_scores(
                        z, np.where(np.isnan(guess), table.initial_guess, guess)
                    )
            return result.reshape(levels.shape + self.shape)
        for index, score in enumerate(scores):
            z = np.full(self.shape, score)
            if self._region is None:
                result[index] = self._marginals.invert_scores(z, self._marginals.layout.center)
            else:
                result[index] = self._map_conditional(lambda conditional, z: conditional.compute_quantiles(z), z)
        return result.reshape(levels.shape + self.shape)

    @_run_on_executor
    def kendall_tau(self) -> np.ndarray:
        """Return Kendall's rank correlation of each pair of tasks' scores, (row, task, task). Ties are not counted."""
        check_result_size("kendall_tau", *self.shape, self.shape[1])
        if self._is_factorized:
            return self._map_copula(lambda copula: copula.kendall_tau(), self._marginals.inputs.features)
        return self._map_conditional(lambda conditional: conditional.compute_kendall_tau())

    @_run_on_executor
    def correlation(self) -> np.ndarray:
        """Return the copula's correlation parameter, (row, task, task), which is not that of the outputs."""
        return self._compute_parameter(lambda copula: copula.correlation(), "correlation")

    @_run_on_executor
    def precision(self) -> np.ndarray:
        """Return the inverse of `correlation`, (row, task, task). A zero is an absent edge."""
        return self._compute_parameter(lambda copula: copula.precision(), "precision")

    @_run_on_executor
    def mode(self, method: str = "admm") -> np.ndarray:
        """Return the local maximum of the joint density that is reached from the marginal modes, (row, task).

        Where marginals have several peaks, the search also starts from the best combinations of them, and the highest
        maximum is returned.

        With discrete or mixed tasks, or after `condition`, it is the highest of the maxima of `log_prob` that a pattern
        search reaches from several starting points, and `method` has no effect.

        Where the density keeps rising toward an edge of the support, the row gets a point close to that edge, and a
        `RuntimeWarning` names it.

        Parameters
        ----------
        method
            `"admm"`, or `"gradient"` for accelerated proximal gradient ascent.
        """
        check_choice("method", method, SOLVERS)
        modes = np.empty(self.shape)
        is_at_edge, is_unconverged = np.empty((2, self.shape[0]), bool)
        for row_slice, marginals, table, copula in self._iterate_blocks("Mode"):
            if self._is_factorized and not marginals.has_atoms.any():
                result = find_continuous_mode(marginals, table, copula, method)
            else:
                result = find_mode_by_pattern_search(self._create_conditional(row_slice, copula), table)
            modes[row_slice], is_at_edge[row_slice], is_unconverged[row_slice] = result
        if is_at_edge.any():
            warnings.warn(
                f"The joint density has no interior maximum in {_format_rows(is_at_edge)}: it rises toward an edge of "
                "the support, and mode gives a point near that edge. Use mean or quantile for these rows.",
                RuntimeWarning,
                stacklevel=4,
            )
        if is_unconverged.any():
            warnings.warn(
                f"The search for the mode did not converge in {_format_rows(is_unconverged)}. Try the other method, "
                "or mean.",
                ConvergenceWarning,
                stacklevel=4,
            )
        return modes

    def _check_independent_noise(self) -> None:
        """Raise a ValueError if the rows' noise is serially correlated, which would make their total too narrow."""
        describe_correlation = self._describe_serial_correlation
        if self.shape[0] > 1 and describe_correlation is not None and (error_message := describe_correlation()):
            raise ValueError(error_message)

    def _sample_scores(self, draw_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return (draw, row, task) normal scores for the posterior draws `draw_indices`."""
        features = self._marginals.inputs.features
        # Each posterior draw has its own effects for the unseen levels.
        dependence = self._dependence.base if isinstance(self._dependence, UnseenLevelDependence) else self._dependence
        return sample_copula_scores(dependence.copula, features, self.shape[1], len(draw_indices), rng)

    def _sample_independent_rows(self, draw_count: int, rng: np.random.Generator) -> np.ndarray:
        result = np.empty((draw_count, *self.shape))
        for rows, marginals, copula in self._iterate_rows("Sampling"):
            quantile_function: RootSearch | QuantileTable | GridTable = RootSearch()
            if draw_count > MAX_SEARCHED_DRAWS:
                get_table = self._get_grid_table if draw_count >= MIN_GRID_DRAWS else self._get_quantile_table
                quantile_function = get_table(rows, marginals)
            region = None if self._region is None else self._region.select_rows(rows)
            sample_block(result[:, rows], marginals, quantile_function, copula, region, rng)
        return result

    def _compute_parameter(self, get_parameter: Callable[[Copula], np.ndarray], parameter_name: str) -> np.ndarray:
        """Return the (row, task, task) `get_parameter` of each row's copula. `parameter_name` is for error messages."""
        check_result_size(parameter_name, *self.shape, self.shape[1])
        if self._is_factorized:
            return self._map_copula(get_parameter, self._marginals.inputs.features)
        return self._map_conditional(
            lambda conditional: conditional.compute_parameter(get_parameter, parameter_name, self._tasks.names)
        )

    def _find_undefined_means(self) -> np.ndarray:
        """Return the (row, task) mask of the entries whose mean is undefined or infinite, and that have no value."""
        undefined_mask = ~np.isfinite(self._marginals.compute_mean())
        return undefined_mask if self._region is None else undefined_mask & ~self._region.has_value


def _format_rows(row_mask: np.ndarray) -> str:
    """Return the count and the first ten indices of the rows in `row_mask`, for a message."""
    row_indices = np.flatnonzero(row_mask)
    ellipsis = ", ..." if len(row_indices) > 10 else ""
    return f"{len(row_indices)} of {len(row_mask)} rows ({', '.join(map(str, row_indices[:10]))}{ellipsis})"


@jit
def _compute_log_density(copula: Copula, z: jax.Array, _observed_mask: jax.Array) -> jax.Array:
    return copula.log_density(z)


@jit
def _compute_observed_log_density(copula: Copula, z: jax.Array, observed_mask: jax.Array) -> jax.Array:
    return copula.observed_log_density(z, observed_mask)
