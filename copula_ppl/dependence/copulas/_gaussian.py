"""The Gaussian copula of a chunk of rows, and the multivariate normal inside a box.

Exact entries are conditioned on in closed form. Intervals are then sampled sequentially from their truncated
conditionals (Genz 1992), with the minimax tilt of Botev (2017), which keeps the weights nearly equal far into a tail.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike
from scipy.special import logsumexp, ndtri

from copula_ppl._numerics.truncated_normal import (
    compute_normal_log_mass,
    compute_truncated_moments,
    compute_truncated_quantile,
    create_sobol_points,
)
from copula_ppl.dependence.copulas._copula import Copula, find_interval_entries
from copula_ppl.distributions import gaussian_log_density

BOX_POINT_COUNT = 512
"""The Sobol points of an integral over several intervals. The cost is proportional, and the error falls with it."""

_CHUNK_ELEMENTS = 2**17
"""The maximum number of floats in one intermediate array."""

_MAX_TILT_STEPS = 20
_TILT_TOLERANCE = 1e-5


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Gaussian(Copula):
    """A Gaussian copula for each of `num_rows` rows.

    Attributes
    ----------
    precision_matrix, correlation_matrix
        Inverses of each other: (row, task, task), or (task, task) if all rows share them.
    num_rows
        The number of rows.
    """

    precision_matrix: np.ndarray | jax.Array
    correlation_matrix: np.ndarray | jax.Array
    num_rows: int = field(metadata={"static": True})

    def log_density(self, z: ArrayLike) -> jax.Array:
        return gaussian_log_density(z, self.precision_matrix)

    def observed_log_density(self, z: ArrayLike, observed: ArrayLike) -> jax.Array:
        # An unobserved task becomes an independent one with a score of zero, which contributes nothing.
        z = jnp.where(observed, z, 0)
        cholesky_factor = self.compute_observed_cholesky(jnp.asarray(observed))
        whitened_scores = solve_triangular(cholesky_factor, z[..., None], lower=True)[..., 0]
        log_diagonal = jnp.log(jnp.diagonal(cholesky_factor, axis1=-2, axis2=-1))
        return jnp.sum((z - whitened_scores) * (z + whitened_scores) / 2 - log_diagonal, -1)

    def compute_observed_cholesky(self, observed_mask: jax.Array) -> jax.Array:
        """Return the Cholesky factors of the correlations, with the tasks outside `observed_mask` made independent."""
        pair_mask = observed_mask[..., :, None] & observed_mask[..., None, :]
        return jnp.linalg.cholesky(jnp.where(pair_mask, self.correlation_matrix, jnp.eye(observed_mask.shape[-1])))

    def log_measure(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        return compute_gaussian_log_measure(np.asarray(self.correlation_matrix), lower, upper)

    @np.errstate(all="ignore")
    def propose(self, lower: np.ndarray, upper: np.ndarray, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        point_count = uniforms.shape[1]
        z = np.repeat(lower[..., None], point_count, 2)
        log_weights = np.empty((len(lower), point_count))
        correlation = np.asarray(self.correlation_matrix)
        for row_indices, task_indices, box in split_box(correlation, lower, upper, point_count, include_free=True):
            sampler = TiltedNormalSampler(box)
            interval_count = box.interval_count
            sampled_count = task_indices.shape[1] - box.exact_count
            levels = uniforms if len(uniforms) == 1 else uniforms[row_indices]
            innovations = np.empty((len(row_indices), sampled_count, point_count))
            innovations[:, :interval_count], log_weights[row_indices] = sampler.sample_sequentially(
                levels, interval_count
            )
            innovations[:, interval_count:] = ndtri(levels[..., interval_count:sampled_count]).swapaxes(1, 2)
            draws = sampler.mean[..., None] + sampler.cholesky_factor @ innovations
            z[row_indices[:, None], task_indices[:, box.exact_count :]] = draws
        return z.clip(lower[..., None], upper[..., None]), log_weights

    def conditional_quantile(self, lower: np.ndarray, upper: np.ndarray, score: np.ndarray) -> np.ndarray:
        exact_mask = lower == upper
        mean, covariance = compute_conditional_moments(np.asarray(self.correlation_matrix), lower, exact_mask)
        std = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))[..., None]
        result = mean[..., None] + std * np.where(exact_mask[..., None] & np.isinf(score), 0, score)
        if len(row_indices := np.flatnonzero(find_interval_entries(lower, upper).any(1))):
            result[row_indices] = Copula.conditional_quantile(
                self.take(row_indices), lower[row_indices], upper[row_indices], score[row_indices]
            )
        return result

    def given(self, z: np.ndarray, exact: np.ndarray) -> Gaussian:
        covariance = compute_conditional_moments(np.asarray(self.correlation_matrix), z, exact)[1]
        identity = np.eye(z.shape[1])
        std = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2) + exact)
        scale = std[:, :, None] * std[:, None]
        conditioned_mask = exact[:, :, None] | exact[:, None]
        precision = np.where(conditioned_mask, identity, np.asarray(self.precision_matrix) * scale)
        return Gaussian(precision, np.where(conditioned_mask, identity, covariance / scale), len(z))

    def take(self, rows: np.ndarray) -> Gaussian:
        precision = np.asarray(self.precision_matrix)
        correlation = np.asarray(self.correlation_matrix)
        if precision.ndim == 2:
            return Gaussian(precision, correlation, len(rows))
        return Gaussian(precision[rows], correlation[rows], len(rows))

    def sample(self, rng: np.random.Generator, num_draws: int) -> np.ndarray:
        cholesky_factor = np.linalg.cholesky(np.asarray(self.correlation_matrix))
        # The draws of one entry are contiguous in memory, which is the order in which its quantile table reads them.
        innovations = rng.standard_normal((self.num_rows, num_draws, cholesky_factor.shape[-1]))
        return (cholesky_factor @ innovations.mT).transpose(2, 0, 1)

    def kendall_tau(self) -> np.ndarray:
        correlation = np.asarray(self.correlation_matrix)
        # The arcsine magnifies a rounding error of 1e-16 on the diagonal to 1e-8.
        correlation = np.where(np.eye(correlation.shape[-1], dtype=bool), 1.0, correlation)
        return np.asarray(self._broadcast_to_rows(2 / np.pi * np.arcsin(np.clip(correlation, -1, 1))))

    def correlation(self) -> np.ndarray | jax.Array:
        return self._broadcast_to_rows(self.correlation_matrix)

    def precision(self) -> np.ndarray | jax.Array:
        return self._broadcast_to_rows(self.precision_matrix)

    def _broadcast_to_rows(self, matrix: np.ndarray | jax.Array) -> np.ndarray | jax.Array:
        return matrix.__array_namespace__().broadcast_to(matrix, (self.num_rows, *matrix.shape[-2:]))


class SortedBox(NamedTuple):
    """Rows with their entries in sampling order: exact, then intervals from the least probable, then free.

    `correlation` is (row, entry, entry), and `lower` and `upper` are (row, entry). All rows have the same counts.
    """

    correlation: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    exact_count: int
    interval_count: int


def split_box(
    correlation: np.ndarray, lower: np.ndarray, upper: np.ndarray, point_count: int, include_free: bool
) -> Iterator[tuple[np.ndarray, np.ndarray, SortedBox]]:
    """Yield chunks of rows with equal entry counts: their indices, their (row, entry) tasks, and their box."""
    row_count, task_count = lower.shape
    exact_mask = lower == upper
    free_mask = (lower == -np.inf) & (upper == np.inf)
    task_order = np.argsort(np.where(free_mask, np.inf, compute_normal_log_mass(lower, upper)), 1, kind="stable")
    correlation = np.broadcast_to(correlation, (row_count, task_count, task_count))
    count_codes = exact_mask.sum(1) * (task_count + 1) + (~exact_mask & ~free_mask).sum(1)
    for count_code in np.unique(count_codes):
        exact_count, interval_count = divmod(int(count_code), task_count + 1)
        entry_count = task_count if include_free else exact_count + interval_count
        sampled_count = entry_count if include_free else max(interval_count - 1, 0)
        row_indices = np.flatnonzero(count_codes == count_code)
        chunk_size = max(_CHUNK_ELEMENTS // max(entry_count**2, sampled_count * point_count, 1), 1)
        for start in range(0, len(row_indices), chunk_size):
            chunk_indices = row_indices[start : start + chunk_size]
            task_indices = task_order[chunk_indices, :entry_count]
            sorted_correlations = correlation[
                chunk_indices[:, None, None], task_indices[:, :, None], task_indices[:, None]
            ]
            entry_indices = chunk_indices[:, None], task_indices
            yield (
                chunk_indices,
                task_indices,
                SortedBox(sorted_correlations, lower[entry_indices], upper[entry_indices], exact_count, interval_count),
            )


class TiltedNormalSampler:
    """Samples the intervals of a `SortedBox` sequentially, from exponentially tilted truncated normals.

    Given the exact entries, the others are `mean + cholesky_factor @ innovations`.
    """

    def __init__(self, box: SortedBox) -> None:
        exact_count = box.exact_count
        factor = np.linalg.cholesky(box.correlation)
        z = box.lower[:, :exact_count]
        whitened_scores = np.empty_like(z)
        for i in range(exact_count):
            whitened_scores[:, i] = (
                z[:, i] - np.einsum("rj,rj->r", factor[:, i, :i], whitened_scores[:, :i])
            ) / factor[:, i, i]
        diagonal = np.diagonal(factor, axis1=1, axis2=2)
        self.exact_log_density = (
            (z - whitened_scores) * (z + whitened_scores) / 2 - np.log(diagonal[:, :exact_count])
        ).sum(1)
        self.mean = np.einsum("rij,rj->ri", factor[:, exact_count:, :exact_count], whitened_scores)
        self.cholesky_factor = factor[:, exact_count:, exact_count:]
        interval_slice = slice(exact_count, exact_count + box.interval_count)
        self.lower = (box.lower[:, interval_slice] - self.mean[:, : box.interval_count]) / diagonal[:, interval_slice]
        self.upper = (box.upper[:, interval_slice] - self.mean[:, : box.interval_count]) / diagonal[:, interval_slice]
        self.unit_factor = factor[:, interval_slice, interval_slice] / diagonal[:, interval_slice, None]

    def find_saddle_point(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the tilt, and the mean and the variance of the innovations under it, each (row, interval).

        Newton's method finds the proposal means that minimise the largest weight. Any other tilt is valid too.
        """
        identity = np.eye(self.unit_factor.shape[1])
        coupling_matrix = self.unit_factor @ self.unit_factor.swapaxes(1, 2) - identity
        multipliers = np.zeros_like(self.lower)
        active_indices = np.arange(len(self.lower))
        variances = np.ones_like(self.lower)
        for _ in range(_MAX_TILT_STEPS):
            shift = np.einsum("rij,rj->ri", coupling_matrix[active_indices], multipliers[active_indices])
            mean, variance = compute_truncated_moments(
                self.lower[active_indices] - shift, self.upper[active_indices] - shift
            )
            variances[active_indices] = variance
            error = np.nan_to_num(mean - multipliers[active_indices], posinf=0, neginf=0)
            jacobian = identity + np.nan_to_num(1 - variance)[..., None] * coupling_matrix[active_indices]
            multipliers[active_indices] += np.linalg.solve(jacobian, error[..., None])[..., 0]
            if not len(active_indices := active_indices[np.abs(error).max(1) > _TILT_TOLERANCE]):
                break
        tilt = np.einsum("rji,rj->ri", self.unit_factor - identity, multipliers)
        return tilt, tilt + multipliers, variances

    def sample_sequentially(self, uniforms: np.ndarray, sampled_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the (row, interval, point) innovations of the first `sampled_count` intervals, and all log weights."""
        row_count, interval_count = self.lower.shape
        tilt = self.find_saddle_point()[0] if interval_count > 1 else np.zeros_like(self.lower)
        innovations = np.empty((row_count, sampled_count, uniforms.shape[1]))
        log_weights = np.zeros((row_count, uniforms.shape[1])) + self.exact_log_density[:, None]
        for i in range(interval_count):
            mean = tilt[:, i, None]
            shift = mean + (self.unit_factor[:, i, None, :i] @ innovations[:, :i])[:, 0] if i else mean
            lower = self.lower[:, i, None] - shift
            upper = self.upper[:, i, None] - shift
            if i < sampled_count:
                z, log_mass = compute_truncated_quantile(lower, upper, uniforms[..., i])
                innovations[:, i] = z + mean
                log_weights += log_mass - mean * (z + mean / 2)
            else:
                log_weights += compute_normal_log_mass(lower, upper)
        return innovations, log_weights


@np.errstate(all="ignore")
def compute_gaussian_log_measure(
    correlation: np.ndarray, lower: np.ndarray, upper: np.ndarray, point_count: int = BOX_POINT_COUNT
) -> np.ndarray:
    """Return `Copula.log_measure` for one `correlation`, or one per row. It is exact for up to one interval."""
    result = np.empty(len(lower))
    for row_indices, _, box in split_box(correlation, lower, upper, point_count, include_free=False):
        sampled_count = max(box.interval_count - 1, 0)
        points = create_sobol_points(point_count if sampled_count else 1, sampled_count)
        log_weights = TiltedNormalSampler(box).sample_sequentially(points[None], sampled_count)[1]
        result[row_indices] = logsumexp(log_weights, 1) - np.log(len(points))
    return result


def compute_conditional_moments(
    correlation: np.ndarray, z: np.ndarray, exact_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the covariance of the scores given those in `exact_mask`, which have zero variance."""
    exact_block = np.where(exact_mask[:, :, None] & exact_mask[:, None], correlation, np.eye(z.shape[1]))
    cross_block = np.where(exact_mask[:, :, None], correlation, 0)
    coefficients = np.linalg.solve(exact_block, cross_block)
    covariance = correlation - cross_block.swapaxes(1, 2) @ coefficients
    mean = np.einsum("ri,rij->rj", np.where(exact_mask, z, 0), coefficients)
    return np.where(exact_mask, z, mean), np.where(exact_mask[:, :, None] | exact_mask[:, None], 0, covariance)
