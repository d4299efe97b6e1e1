"""Normal scores that are known only as intervals: their imputation, and their correlation by Monte Carlo EM.

A discrete or censored value is an interval, a missing value is the real line, and an exact value has equal bounds. The
Gibbs sampler runs on each row's observed entries only, so missing values cost nothing and do not slow its mixing.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from copula_ppl._numerics.linear_algebra import scale_to_unit_diagonal
from copula_ppl._numerics.truncated_normal import (
    compute_truncated_moments,
    compute_truncated_quantile,
    sample_positive_uniforms,
)
from copula_ppl._runtime.executor import CHUNK_ELEMENTS, get_executor, split_rows
from copula_ppl.dependence.latent._moments import convert_to_correlation, limit_intervals

_MIN_SWEEPS = 6
_MAX_SWEEPS = 150
_SWEEPS_PER_PRECISION = 3
"""A Gibbs step's variance is the inverse of a precision's diagonal, so the required sweeps grow with that diagonal."""

_MAX_ROWS = 20_000
_MAX_ENTRIES = 200_000
"""EM runs on a subsample with about this many rows or observed entries, which bounds its cost."""

_EM_STEP_COUNT = 40
APPROXIMATE_EM_STEP_COUNT = 10
"""The steps of an estimate from reweighted rows, of which only the variability is used."""

_EM_MOMENTUM = 0.5
"""The fraction of its last step by which EM extrapolates. More converges faster, and amplifies Monte Carlo noise."""

_PRIOR_DECAY_ROWS_PER_TASK = 10
"""Beyond this many rows per task, the weight of the prior in EM falls as the inverse of the row count."""

_DRAWS_PER_STEP = 20_000
_MAX_CHAINS = 32
"""Small tables get several Gibbs chains, so that an EM step averages about `_DRAWS_PER_STEP` draws."""

_MAX_MARGINALIZED_TASKS = 16
_DENSE_ROW_FRACTION = 0.6
"""With more tasks, a row with this fraction observed samples its missing values: an inverse per pattern costs more."""


def find_observed_entries(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return the mask of the entries that are not missing."""
    return (lower > -np.inf) | (upper < np.inf)


class _PackedRows(NamedTuple):
    """Rows with similar counts of observed entries, which are moved to the first slots. Padding is an exact zero.

    Attributes
    ----------
    rows, pattern_indices
        The index of each row, and of its pattern of missing values.
    tasks, slot_mask
        For each (pattern, slot), its task, and whether it is not padding.
    lower, upper
        The (row, slot) bounds.
    interval_rows
        For each slot, the indices of the rows in which it is an interval.
    """

    rows: np.ndarray
    pattern_indices: np.ndarray
    tasks: np.ndarray
    slot_mask: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    interval_rows: list[np.ndarray]

    def initialize_chains(self, chain_count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw (row, chain, slot) scores of independent tasks."""
        z = np.repeat(self.lower[:, None], chain_count, 1)
        for slot, row_indices in enumerate(self.interval_rows):
            levels = sample_positive_uniforms(rng, (len(row_indices), chain_count))
            bounds = self.lower[row_indices, slot, None], self.upper[row_indices, slot, None]
            z[row_indices, :, slot] = compute_truncated_quantile(*bounds, levels)[0]
        return z

    def compute_precision(self, correlation: np.ndarray) -> np.ndarray:
        """Return the (row, slot, slot) precisions, or (1, slot, slot) if all rows share one.

        `correlation` is (task, task), or (row, task, task) for the rows before packing.
        """
        if correlation.ndim == 2:
            slot_mask = self.slot_mask
            block = correlation[self.tasks[:, :, None], self.tasks[:, None]]
        else:
            slot_mask = self.slot_mask[self.pattern_indices]
            task_indices = self.tasks[self.pattern_indices]
            block = correlation[self.rows[:, None, None], task_indices[:, :, None], task_indices[:, None]]
        pair_mask = slot_mask[:, :, None] & slot_mask[:, None]
        precision = np.linalg.inv(np.where(pair_mask, block, np.eye(slot_mask.shape[1]))) * pair_mask
        return precision[self.pattern_indices] if correlation.ndim == 2 and len(precision) > 1 else precision

    def run_gibbs_sweep(self, z: np.ndarray, precision: np.ndarray, rng: np.random.Generator) -> None:
        """Redraw each interval entry of `z` in place, given the others and the result of `compute_precision`."""
        for slot, row_indices in enumerate(self.interval_rows):
            if not len(row_indices):
                continue
            if len(precision) == 1:
                precision_row = precision[:, slot]
                gradient = (z.reshape(-1, z.shape[2]) @ precision_row[0]).reshape(z.shape[:2])[row_indices]
            else:
                precision_row = precision[row_indices, slot]
                gradient = np.einsum("rcs,rs->rc", z[row_indices], precision_row)
            mean = z[row_indices, :, slot] - gradient / precision_row[:, slot, None]
            inverse_std = np.sqrt(precision_row[:, slot, None])
            lower = self.lower[row_indices, slot, None]
            upper = self.upper[row_indices, slot, None]
            levels = sample_positive_uniforms(rng, mean.shape)
            draws = compute_truncated_quantile((lower - mean) * inverse_std, (upper - mean) * inverse_std, levels)[0]
            z[row_indices, :, slot] = np.clip(mean + draws / inverse_std, lower, upper)


def _pack_rows(lower: np.ndarray, upper: np.ndarray, entry_mask: np.ndarray) -> list[_PackedRows]:
    """Pack the entries in `entry_mask` into batches whose counts are within a factor of two. Empty rows are omitted."""
    observed_counts = entry_mask.sum(1)
    buckets = np.floor(np.log2(max(observed_counts.max(initial=0), 1) / np.maximum(observed_counts, 1)))
    batches = []
    for bucket in np.unique(buckets[observed_counts > 0]):
        row_indices = np.flatnonzero((buckets == bucket) & (observed_counts > 0))
        bits = np.ascontiguousarray(np.packbits(entry_mask[row_indices], axis=1))
        _, first_row_indices, pattern_indices = np.unique(
            bits.view(f"V{bits.shape[1]}").ravel(), return_index=True, return_inverse=True
        )
        pattern_masks = entry_mask[row_indices[first_row_indices]]
        task_indices = np.argsort(~pattern_masks, axis=1, kind="stable")[:, : observed_counts[row_indices].max()]
        slot_mask = np.take_along_axis(pattern_masks, task_indices, 1)
        packed_lower = np.where(
            slot_mask[pattern_indices], lower[row_indices[:, None], task_indices[pattern_indices]], 0.0
        )
        packed_upper = np.where(
            slot_mask[pattern_indices], upper[row_indices[:, None], task_indices[pattern_indices]], 0.0
        )
        interval_row_indices = [np.flatnonzero(interval_mask) for interval_mask in (packed_lower < packed_upper).T]
        batches.append(
            _PackedRows(
                row_indices, pattern_indices, task_indices, slot_mask, packed_lower, packed_upper, interval_row_indices
            )
        )
    return batches


def impute_scores(
    lower: np.ndarray,
    upper: np.ndarray,
    correlation: np.ndarray | Callable[[slice], np.ndarray],
    num_copies: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw independent (copy, row, task) scores from a Gaussian copula, given that each lies in its interval.

    Parameters
    ----------
    lower, upper
        The bounds of the intervals, (row, task).
    correlation
        (task, task), (row, task, task), or a function that returns either for a slice of the rows.
    """
    row_count, task_count = lower.shape
    is_static = not callable(correlation) and np.ndim(correlation) == 2
    slot_count = int(find_observed_entries(lower, upper).sum(1).max(initial=1)) if is_static else task_count
    chunks = split_rows(row_count, CHUNK_ELEMENTS // max(slot_count**2, task_count * num_copies, 1))
    # Only one process runs each of several chunks, so none of them may advance the caller's generator.
    rngs = [rng] if len(chunks) == 1 else list(map(np.random.default_rng, rng.integers(2**63, size=len(chunks))))

    def impute_chunk(index: int) -> np.ndarray:
        row_slice = chunks[index]
        chunk_correlation = (
            correlation(row_slice) if callable(correlation) else correlation if is_static else correlation[row_slice]
        )
        return _impute_rows(
            lower[row_slice], upper[row_slice], np.asarray(chunk_correlation), num_copies, rngs[index]
        ).swapaxes(0, 1)

    result = np.empty((num_copies, row_count, task_count))
    return np.concatenate(
        get_executor().map_tasks(impute_chunk, range(len(chunks)), f"imputing {row_count} rows"), axis=1, out=result
    )


def _impute_rows(
    lower: np.ndarray, upper: np.ndarray, correlation: np.ndarray, copy_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw (row, copy, task) scores: the observed entries by Gibbs sampling, then the missing ones exactly."""
    observed_mask = find_observed_entries(lower, upper)
    z = np.zeros((len(lower), copy_count, lower.shape[1]))
    coefficients = np.zeros_like(z)
    has_missing = not observed_mask.all()
    if has_missing:
        z = rng.standard_normal(z.shape) @ np.linalg.cholesky(correlation, upper=True)
    for batch in _pack_rows(lower, upper, observed_mask):
        precision = batch.compute_precision(correlation)
        interval_mask = batch.lower < batch.upper
        coupled_mask = interval_mask & (interval_mask.sum(1, keepdims=True) > 1)
        max_precision = (np.einsum("rss->rs", precision) * coupled_mask).max()
        draws = batch.initialize_chains(copy_count, rng)
        sweep_count = np.clip(_SWEEPS_PER_PRECISION * max_precision, _MIN_SWEEPS, _MAX_SWEEPS) if max_precision else 1
        for _ in range(int(sweep_count)):
            batch.run_gibbs_sweep(draws, precision, rng)
        entry_indices = (
            batch.rows[:, None, None],
            np.arange(copy_count)[:, None],
            batch.tasks[batch.pattern_indices][:, None],
        )
        if has_missing:
            coefficients[entry_indices] = (draws - z[entry_indices]) @ precision
        z[entry_indices] = np.where(batch.slot_mask[batch.pattern_indices][:, None], draws, z[entry_indices])
    # Matheron's rule: an unconditional draw plus the regression on its residuals is a conditional draw.
    return np.where(observed_mask[:, None], z, z + coefficients @ correlation) if has_missing else z


def latent_correlation(lower: np.ndarray, upper: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the (task, task) correlation of a Gaussian copula, from (row, task) intervals of normal scores.

    It is the maximum likelihood estimate after adding a few rows of independent tasks, which regularise small samples.
    """
    row_indices = find_informative_rows(lower, upper)
    if not len(row_indices):
        return np.eye(lower.shape[1])
    row_indices = row_indices[subsample_rows(lower[row_indices], upper[row_indices], rng)]
    estimator = LatentCorrelationEstimator(
        *limit_intervals(lower[row_indices], upper[row_indices]), int(rng.integers(2**31))
    )
    return estimator.estimate_correlation()


def find_informative_rows(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return the indices of the rows with two or more observed entries. Only these inform a correlation."""
    return np.flatnonzero(find_observed_entries(lower, upper).sum(1) > 1)


def subsample_rows(lower: np.ndarray, upper: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the sorted indices of a random subsample that is small enough for EM."""
    entries_per_row = find_observed_entries(lower, upper).sum(1).mean()
    sample_size = int(min(len(lower), _MAX_ROWS, max(_MAX_ENTRIES / entries_per_row, 50 * lower.shape[1])))
    return np.sort(rng.permutation(len(lower))[:sample_size])


class LatentCorrelationEstimator:
    """Estimates the correlation from one table of intervals by Monte Carlo EM, under any weighting of its rows.

    Every estimate uses the same random numbers, so the differences between them have little Monte Carlo noise.
    """

    def __init__(self, lower: np.ndarray, upper: np.ndarray, seed: int) -> None:
        self.observed_mask = find_observed_entries(lower, upper)
        self.seed = seed
        observed_counts = self.observed_mask.sum(1)
        task_count = lower.shape[1]
        is_dense = (observed_counts >= _DENSE_ROW_FRACTION * task_count) & (task_count > _MAX_MARGINALIZED_TASKS)
        self.batches = _pack_rows(lower, upper, self.observed_mask | is_dense[:, None])
        self.prior_row_count = 1 + observed_counts.mean() / 4
        # Rows of independent tasks strongly bias a correlation near one, so their weight in EM decays with the data.
        self.prior_weight = min(
            _PRIOR_DECAY_ROWS_PER_TASK * observed_counts.mean() / self.observed_mask.sum(0).mean(), 1.0
        )
        mean = np.where(lower == upper, lower, 0.0)
        variance = np.zeros(lower.shape)
        interval_mask = self.observed_mask & (lower < upper)
        mean[interval_mask], variance[interval_mask] = compute_truncated_moments(
            lower[interval_mask], upper[interval_mask]
        )
        self.mean = np.nan_to_num(mean)
        self.variance = np.nan_to_num(variance)
        interval_count = sum(len(row_indices) for batch in self.batches for row_indices in batch.interval_rows)
        self.chain_count = int(np.clip(_DRAWS_PER_STEP // interval_count, 1, _MAX_CHAINS)) if interval_count else 1

    def estimate_correlation(self, weights: np.ndarray | None = None, step_count: int = _EM_STEP_COUNT) -> np.ndarray:
        """Return the mean of the second half of `step_count` EM iterates, started from the pairwise estimate."""
        weights = np.ones(len(self.mean)) if weights is None else weights
        rng = np.random.default_rng(self.seed)
        total_weight = weights.sum()
        chains = [batch.initialize_chains(self.chain_count, rng) for batch in self.batches]
        current_correlation = self._estimate_pairwise(weights)
        previous_correlation = current_correlation
        prior = self.prior_weight * self.prior_row_count * np.eye(len(current_correlation))
        iterates = []
        for step in range(step_count):
            extrapolated_correlation = current_correlation + _EM_MOMENTUM * (current_correlation - previous_correlation)
            if np.linalg.eigvalsh(extrapolated_correlation - current_correlation / 2)[0] <= 0:
                extrapolated_correlation = current_correlation
            sweep_count = 1 if step else 4  # The first step includes the burn-in.
            gradient = sum(
                _estimate_gradient(batch, z, extrapolated_correlation, weights, sweep_count, rng)
                for batch, z in zip(self.batches, chains, strict=True)
            )
            moment = (
                total_weight * extrapolated_correlation
                + extrapolated_correlation @ gradient @ extrapolated_correlation
                + prior
            )
            previous_correlation = current_correlation
            current_correlation = convert_to_correlation(moment + moment.T)
            iterates.append(current_correlation)
        return np.mean(iterates[step_count // 2 :], 0)

    def _estimate_pairwise(self, weights: np.ndarray) -> np.ndarray:
        """Return the correlation of the entries' expected scores, corrected for attenuation to first order."""
        entry_weights = self.observed_mask * weights[:, None]
        observed_counts = np.maximum(entry_weights.T @ self.observed_mask, 1e-12)
        sums_of_squares = entry_weights.T @ self.mean**2
        reliability = np.clip(1 - entry_weights.T @ self.variance / observed_counts, 1e-6, 1)
        reliability = reliability * reliability.T
        estimate = (
            (self.mean.T * weights) @ self.mean / np.sqrt(sums_of_squares * sums_of_squares.T * reliability + 1e-100)
        )
        estimate = np.clip(estimate / (1 + self.prior_row_count / (observed_counts * reliability)), -0.99, 0.99)
        np.fill_diagonal(estimate, 1.0)
        eigenvalues, eigenvectors = np.linalg.eigh(estimate)
        # EM converges slowly from a nearly singular start, so the floor rises with the inconsistency of the pairs.
        eigenvalues = np.maximum(eigenvalues, np.clip(-eigenvalues[0], 0.02, 0.3))
        return scale_to_unit_diagonal((eigenvectors * eigenvalues) @ eigenvectors.T)


def _estimate_gradient(
    batch: _PackedRows,
    z: np.ndarray,
    correlation: np.ndarray,
    weights: np.ndarray,
    sweep_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Advance the chains `z`, and return twice the gradient of the rows' log likelihood in the correlation."""
    precision = batch.compute_precision(correlation)
    weights = weights[batch.rows]
    task_count = len(correlation)
    for _ in range(sweep_count):
        batch.run_gibbs_sweep(z, precision, rng)
    if len(precision) == 1:
        products = (z * np.sqrt(weights / z.shape[1])[:, None, None]).reshape(-1, z.shape[2]) @ precision[0]
        task_indices = batch.tasks
        terms = products.T @ products - weights.sum() * precision
    else:
        products = z @ precision
        task_indices = batch.tasks[batch.pattern_indices]
        terms = (products.mT @ products / z.shape[1] - precision) * weights[:, None, None]
    flat_indices = task_indices[:, :, None] * task_count + task_indices[:, None]
    return np.bincount(flat_indices.ravel(), terms.ravel(), task_count**2).reshape(task_count, task_count)
