"""Prediction from one joint posterior: an average over draws, each with its marginals and its Gaussian copula."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import logsumexp, ndtr, ndtri

from copula_ppl._data.tables import TableSchema
from copula_ppl._numerics.root_finding import SearchFunction, find_discrete_roots, find_roots
from copula_ppl.dependence import Copula, DependenceModel, Gaussian
from copula_ppl.distributions import compute_adjacent_value
from copula_ppl.marginals import ModelInputs, Predictive, RowDraws
from copula_ppl.prediction._conditional import ConditionalDistribution
from copula_ppl.prediction._corrected import CorrectedDistribution
from copula_ppl.prediction._joint import JointDistribution
from copula_ppl.prediction._marginal import MarginalPredictive
from copula_ppl.prediction._quantile_table import MAX_TABLE_ENTRIES, QuantileTable, build_quantile_table
from copula_ppl.prediction._region import Region
from copula_ppl.prediction._shared_parameters import sample_gaussian_scores

_CHUNK_ELEMENTS = 2**20
"""The floats in one stack of matrices."""

_SAMPLE_BATCH_SIZE = 8
"""The number of samples for which the marginals of a posterior draw are evaluated once."""

_MIN_DRAW_PROBABILITY = 1e-12
"""A weighted sum omits a posterior draw that is less probable than this given the condition."""

_MAX_SCORE = 40
"""This exceeds the normal score of every positive float64, and replaces an infinite score in a root search."""


def create_joint_distribution(
    predictive: Predictive,
    dependence: DependenceModel,
    inputs: ModelInputs,
    tasks: TableSchema,
    index: pd.Index | None = None,
    paired_correlations: np.ndarray | None = None,
) -> JointDistribution:
    """Return the joint predictive distribution, from the arguments of `JointDistribution`.

    `paired_correlations`, (draw, task, task), gives each draw of `predictive` a separate Gaussian copula.
    """
    if dependence.get_predictive_model() is not dependence:
        return CorrectedDistribution(predictive, dependence, inputs, tasks, index)
    if paired_correlations is None:
        return JointDistribution(predictive, dependence, inputs, tasks, index)
    return AveragedDistribution(predictive, dependence, inputs, tasks, index, paired_correlations)


class AveragedDistribution(JointDistribution):
    """The posterior-predictive distribution of a model whose marginals and copula have one joint posterior.

    A condition reweights the draws by its likelihood. `correlation` and `kendall_tau` are posterior means.
    """

    def __init__(
        self,
        predictive: Predictive,
        dependence: DependenceModel,
        inputs: ModelInputs,
        tasks: TableSchema,
        index: pd.Index | None,
        correlations: np.ndarray,
    ) -> None:
        super().__init__(predictive, dependence, inputs, tasks, index)
        self._draw_copulas = Gaussian(np.linalg.inv(correlations), correlations, len(correlations))

    def precision(self) -> np.ndarray:
        """Return the inverse of `correlation`, (row, task, task)."""
        return np.linalg.inv(self.correlation())

    @property
    def _is_factorized(self) -> bool:
        return False

    def _sample_scores(self, draw_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        correlations = np.asarray(self._draw_copulas.correlation_matrix)
        return sample_gaussian_scores(correlations, draw_indices, self.shape[0], rng)

    def _sample_independent_rows(self, draw_count: int, rng: np.random.Generator) -> np.ndarray:
        samples = self._map_conditional(lambda conditional: conditional.sample_mixture(rng, draw_count))
        return np.ascontiguousarray(samples.swapaxes(0, 1))

    def _create_conditional(self, rows: slice, copula: Copula) -> AveragedConditional:
        conditional = super()._create_conditional(rows, copula)
        return AveragedConditional(conditional.marginals, conditional.copula, conditional.region, self._draw_copulas)


@dataclass(frozen=True)
class AveragedConditional(ConditionalDistribution):
    """A mixture with one component for each posterior draw, whose copulas are the rows of `draw_copulas`.

    The scores of `region` and the single `copula` only guide the search for the mode. Every result computes the scores
    again under each draw.
    """

    draw_copulas: Gaussian

    def split_components(self, table: QuantileTable) -> tuple[ConditionalDistribution, QuantileTable, np.ndarray]:
        (probabilities,) = np.exp(self._compute_log_weights())
        draw_indices = np.flatnonzero(probabilities > _MIN_DRAW_PROBABILITY)
        components = self._create_component(np.zeros_like(draw_indices), draw_indices, self.region)
        return (
            components,
            build_quantile_table(components.marginals),
            probabilities[draw_indices] / probabilities[draw_indices].sum(),
        )

    def compute_log_measure(self, event: Region) -> np.ndarray:
        return logsumexp(self._compute_draw_log_measures(event), 1) - np.log(self.draw_copulas.num_rows)

    def compute_marginal_log_prob(self, event: Region, mask: np.ndarray) -> np.ndarray:
        log_weights = self._compute_log_weights()
        result = np.where(mask, -np.inf, np.nan)
        for row_indices, draw_indices, component in self._iterate_components(log_weights):
            component_event = _rescore_region(component.marginals, event.select_rows(row_indices))
            log_probs = component.compute_marginal_log_prob(component_event, mask[row_indices])
            with np.errstate(invalid="ignore"):
                np.logaddexp.at(result, row_indices, log_probs + log_weights[row_indices, draw_indices, None])
        return result

    def compute_marginal_cdf(self, y: np.ndarray) -> np.ndarray:
        return self._average_cdfs(self._compute_log_weights(), y)

    @np.errstate(all="ignore")
    def compute_quantiles(self, scores: np.ndarray) -> np.ndarray:
        """Return the quantiles by root search between the minimum and the maximum of the components' quantiles."""
        log_weights = self._compute_log_weights()
        low = np.full(scores.shape, np.inf)
        high = np.full(scores.shape, -np.inf)
        for row_indices, _, component in self._iterate_components(log_weights):
            quantiles = component.compute_quantiles(scores[row_indices])
            np.fmin.at(low, row_indices, quantiles)
            np.fmax.at(high, row_indices, quantiles)

        def compute_residuals(y: np.ndarray, mask: np.ndarray) -> np.ndarray:
            row_log_weights = np.where(mask.any(1, keepdims=True), log_weights, -np.inf)
            probabilities = self._average_cdfs(row_log_weights, np.where(mask, y, np.nan))
            return np.clip(ndtri(probabilities), -_MAX_SCORE, _MAX_SCORE) - scores

        search_mask = (low < high) & np.isfinite(scores)
        result = np.where(ndtr(scores) == 0, low, high)
        is_discrete = self.marginals.is_discrete
        for task_mask, search_quantiles in ((is_discrete, _search_discrete), (~is_discrete, _search_continuous)):
            if (mask := search_mask & task_mask).any():
                result[mask] = search_quantiles(self.marginals, compute_residuals, low, high, mask)
        return result

    def compute_kendall_tau(self) -> np.ndarray:
        return self._average_matrices(lambda copula: copula.kendall_tau(), ConditionalDistribution.compute_kendall_tau)

    def compute_parameter(
        self, get_parameter: Callable[[Copula], np.ndarray], parameter_name: str, task_names: Sequence[Hashable]
    ) -> np.ndarray:
        return self._average_matrices(
            get_parameter, lambda component: component.compute_parameter(get_parameter, parameter_name, task_names)
        )

    def compute_mean(self, table: QuantileTable) -> np.ndarray:
        log_weights = self._compute_log_weights()
        means = np.zeros(self.region.value.shape)
        chunk_size = MAX_TABLE_ENTRIES // self.marginals.task_count
        for row_indices, draw_indices, component in self._iterate_components(log_weights, chunk_size):
            component_means = component.compute_mean(build_quantile_table(component.marginals))
            np.add.at(means, row_indices, np.exp(log_weights[row_indices, draw_indices, None]) * component_means)
        # Where the mean is undefined, the average of the components' medians is not the median of the mixture.
        return self._complete_means(means)

    def sample_mixture(self, rng: np.random.Generator, sample_count: int) -> np.ndarray:
        """Return independent (row, sample, task) values, each from a randomly selected posterior draw."""
        weights = np.exp(self._compute_log_weights())
        row_count, draw_count = weights.shape
        # These arrays have one element for each (row, draw) pair.
        sample_counts = rng.multinomial(sample_count, weights / weights.sum(1, keepdims=True)).ravel()
        batch_counts = -(-sample_counts // _SAMPLE_BATCH_SIZE)
        first_batches = batch_counts.cumsum() - batch_counts
        # These have one element for each batch.
        pair_indices = np.repeat(np.arange(sample_counts.size), batch_counts)
        batch_offsets = np.arange(len(pair_indices)) - first_batches[pair_indices]
        remaining_counts = sample_counts[pair_indices] - _SAMPLE_BATCH_SIZE * batch_offsets

        samples = []
        chunk_size = self._chunk_size
        for start in range(0, len(pair_indices), chunk_size):
            chunk = slice(start, start + chunk_size)
            row_indices, draw_indices = np.divmod(pair_indices[chunk], draw_count)
            component = self._create_component(row_indices, draw_indices, self.region)
            y = component.sample(_SingleDrawQuantileFunction(), rng, _SAMPLE_BATCH_SIZE).swapaxes(1, 2)
            samples.append(y[np.arange(_SAMPLE_BATCH_SIZE) < remaining_counts[chunk, None]])
        order = rng.permuted(np.tile(np.arange(sample_count), (row_count, 1)), axis=1)
        return np.concatenate(samples)[order + sample_count * np.arange(row_count)[:, None]]

    @property
    def _chunk_size(self) -> int:
        elements_per_row = max(self.marginals.task_count**2, self.marginals.inputs.elements_per_row, 64)
        return max(_CHUNK_ELEMENTS // elements_per_row, 1)

    def _create_component(self, rows: np.ndarray, draws: np.ndarray, region: Region) -> ConditionalDistribution:
        """Return the distribution, given `region`, whose i-th row is `rows[i]` under the posterior draw `draws[i]`."""
        marginals = replace(
            self.marginals,
            predictive=RowDraws.from_predictive(self.marginals.predictive),
            inputs=self.marginals.inputs[rows].add_derived(draw_index=draws),
            total_row_count=self._chunk_size,
        )
        component_region = _rescore_region(marginals, region.select_rows(rows))
        return ConditionalDistribution(marginals, self.draw_copulas.take(draws), component_region)

    def _iterate_components(
        self, log_weights: np.ndarray, chunk_size: int | None = None, region: Region | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray, ConditionalDistribution]]:
        """Yield the rows, the draws and the distribution of each chunk of the (row, draw) pairs with positive weight.

        `region` replaces the condition.
        """
        row_indices, draw_indices = np.nonzero(log_weights > -np.inf)
        chunk_size = chunk_size or self._chunk_size
        for start in range(0, len(row_indices), chunk_size):
            chunk = slice(start, start + chunk_size)
            yield (
                row_indices[chunk],
                draw_indices[chunk],
                self._create_component(row_indices[chunk], draw_indices[chunk], region or self.region),
            )

    def _compute_draw_log_measures(self, event: Region) -> np.ndarray:
        """Return the (row, draw) log measures of `event`."""
        is_possible = (event.marginal_log_density > -np.inf).all(1)
        result = np.repeat(np.where(is_possible, 0, -np.inf)[:, None], self.draw_copulas.num_rows, 1)
        log_weights = np.where(_is_row_constrained(event)[:, None], result, -np.inf)
        for row_indices, draw_indices, component in self._iterate_components(log_weights, region=event):
            result[row_indices, draw_indices] = component.compute_log_measure(component.region)
        return result

    def _compute_log_weights(self) -> np.ndarray:
        """Return the (row, draw) log posterior probabilities of the draws given the condition."""
        log_measures = self._compute_draw_log_measures(self.region)
        return log_measures - logsumexp(log_measures, 1, keepdims=True)

    def _average_cdfs(self, log_weights: np.ndarray, y: np.ndarray) -> np.ndarray:
        result = np.zeros(y.shape)
        total_weights = np.zeros((len(y), 1))
        for row_indices, draw_indices, component in self._iterate_components(log_weights):
            weights = np.exp(log_weights[row_indices, draw_indices, None])
            np.add.at(result, row_indices, weights * component.compute_marginal_cdf(y[row_indices]))
            np.add.at(total_weights, row_indices, weights)
        return result / np.where(total_weights > 0, total_weights, 1)

    def _average_matrices(
        self,
        compute_unconditional: Callable[[Copula], np.ndarray],
        compute_conditional: Callable[[ConditionalDistribution], np.ndarray],
    ) -> np.ndarray:
        """Return the (row, task, task) posterior mean of a matrix that has a unit diagonal."""
        if not _is_row_constrained(self.region).any():
            return np.tile(compute_unconditional(self.draw_copulas).mean(0), (len(self.marginals), 1, 1))
        task_count = self.marginals.task_count
        log_weights = self._compute_log_weights()
        result = np.zeros((len(self.marginals), task_count, task_count))
        for row_indices, draw_indices, component in self._iterate_components(log_weights):
            np.add.at(
                result,
                row_indices,
                np.exp(log_weights[row_indices, draw_indices, None, None]) * compute_conditional(component),
            )
        return np.where(np.eye(task_count, dtype=bool), 1.0, result)


class _SingleDrawQuantileFunction:
    """The exact quantile function of one posterior draw, which is cheaper to call than to tabulate."""

    def compute_values(self, marginals: MarginalPredictive, z: np.ndarray) -> np.ndarray:
        return marginals.transform_single_draw_scores(z)


type _ResidualFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps (row, task) values and a mask to their normal scores minus the targets, which are valid only in the mask."""


def _create_search_function(compute_residuals: _ResidualFunction, mask: np.ndarray) -> SearchFunction:
    """Return `compute_residuals` as a function of the flat list of the entries in `mask`, with no derivative."""
    row_indices, task_indices = np.nonzero(mask)

    def evaluate_entries(indices: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        entry_indices = row_indices[indices], task_indices[indices]
        value_matrix = np.full(mask.shape, np.nan)
        value_matrix[entry_indices] = y
        return compute_residuals(value_matrix, ~np.isnan(value_matrix))[entry_indices], np.full(len(y), np.nan)

    return evaluate_entries


def _search_discrete(
    marginals: MarginalPredictive,
    compute_residuals: _ResidualFunction,
    low: np.ndarray,
    high: np.ndarray,
    mask: np.ndarray,
) -> np.ndarray:
    """Return the root in `[low, high]` for each discrete entry in `mask`."""
    row_indices, task_indices = np.nonzero(mask)
    return find_discrete_roots(
        _create_search_function(compute_residuals, mask),
        lambda indices, y: marginals.round_down_entries(row_indices[indices], task_indices[indices], y),
        low[mask],
        high[mask],
        (low + high)[mask] / 2,
    )


def _search_continuous(
    marginals: MarginalPredictive,
    compute_residuals: _ResidualFunction,
    low: np.ndarray,
    high: np.ndarray,
    mask: np.ndarray,
) -> np.ndarray:
    """Return the root in `[low, high]` for each continuous or mixed entry in `mask`."""
    low_residual = compute_residuals(low, mask)
    high_residual = compute_residuals(high, mask)
    high = np.where(low_residual >= 0, low, high)
    # Probes at and next to each breakpoint find an atom exactly, or leave a bracket within one segment.
    for probe in _list_probes(marginals):
        if (is_inside := mask & (probe > low) & (probe < high)).any():
            residual = compute_residuals(probe, is_inside)
            is_low = is_inside & (residual < 0)
            is_high = is_inside & (residual >= 0)
            low = np.where(is_low, probe, low)
            low_residual = np.where(is_low, residual, low_residual)
            high = np.where(is_high, probe, high)
            high_residual = np.where(is_high, residual, high_residual)

    # Inside a body with outer tails, the search is logarithmic near its bounds.
    layout = marginals.layout
    is_in_body = marginals.has_outer_tails & (low > layout.body_lower) & (high < layout.body_upper)
    search_mask = mask & (low < compute_adjacent_value(high, -1))
    high[search_mask] = find_roots(
        _create_search_function(compute_residuals, search_mask),
        np.where(is_in_body, layout.body_lower, -np.inf)[search_mask],
        np.where(is_in_body, layout.body_upper, np.inf)[search_mask],
        (low + (high - low) * low_residual / (low_residual - high_residual))[search_mask],
        (low[search_mask], high[search_mask]),
    )
    return high[mask]


def _list_probes(marginals: MarginalPredictive) -> list[np.ndarray]:
    """Return (row, task) arrays of the breakpoints and of the floats next to them, with NaN for none."""
    if not marginals.has_breakpoints.any():
        return []
    breakpoints = np.where(marginals.has_breakpoints[:, None], marginals.layout.list_breakpoints(), np.nan)
    probes = np.concatenate(
        [breakpoints, compute_adjacent_value(breakpoints, -1), compute_adjacent_value(breakpoints, 1)], -1
    )
    return list(np.moveaxis(probes, -1, 0))


def _is_row_constrained(region: Region) -> np.ndarray:
    """Return whether each row of `region` has a value or a finite bound."""
    return (region.has_value | np.isfinite(region.low) | np.isfinite(region.high)).any(1)


def _rescore_region(marginals: MarginalPredictive, region: Region) -> Region:
    """Return the values and the ranges of `region` with their normal scores under `marginals`."""
    if region.has_value.any():
        value_region = Region.from_values(marginals, region.value)
    else:
        value_region = Region.create_unconstrained(region.value.shape)
    return value_region.intersect(Region.from_ranges(marginals, region.low, region.high))
