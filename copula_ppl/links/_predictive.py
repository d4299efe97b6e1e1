"""Prediction: the fitted Gaussian process of the linked ratings, and the distribution of the ratings themselves."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import cholesky, solve_triangular
from scipy.special import ndtr, ndtri
from scipy.stats import norm

from copula_ppl._data.tables import TableLike
from copula_ppl._runtime.executor import RandomState, create_generator
from copula_ppl._runtime.validation import check_count, check_result_size
from copula_ppl.distributions import HyperbolicWarp
from copula_ppl.links._model import DomainParameters, select_links
from copula_ppl.links._ratings import ProcessCodes, ProcessLayout, read_ratings
from copula_ppl.prediction import read_quantile_levels
from copula_ppl.storage import register_state

MAX_HISTORY_SIZE = 2048
"""The largest number of one subject's ratings that a prediction is conditioned on. The time is cubic in it."""

QUERY_CHUNK_SIZE = 1024
"""The rows of one subject that are predicted at a time, which bounds the memory of the cross-covariance."""

_TABLE_CHUNK_SIZE = 32
"""The rows of a table of covariances that are computed at a time, so that the intermediate arrays stay in cache."""


@register_state("links.posterior_process")
@dataclass(frozen=True)
class RatingProcess:
    """The Gaussian process of the linked ratings, with its mean and covariance averaged over the points' posterior.

    Attributes
    ----------
    parameters
        The domain parameters, with links that take ratings in their original units.
    point_mean, point_variance
        The (point + 1, 1 + rank) posterior moments of the standardized offsets and positions. The last row is the
        prior, which applies to every unknown point.
    """

    layout: ProcessLayout
    parameters: DomainParameters
    point_mean: np.ndarray
    point_variance: np.ndarray

    def compute_conditional_moments(
        self, query_codes: ProcessCodes, rated_codes: ProcessCodes, linked_ratings: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (row,) mean and standard deviation at `query_codes`, given `linked_ratings` at `rated_codes`."""
        noise_scale = self.parameters.noise_scale
        location, variance = self._compute_prior_moments(query_codes)
        residuals = linked_ratings - self._compute_prior_moments(rated_codes)[0]
        histories = {
            subject: _truncate_history(row_indices, rated_codes.group)
            for subject, row_indices in _group_indices(rated_codes.subject)
        }
        # The rated rows come first in `codes`.
        codes = ProcessCodes(*map(np.concatenate, zip(rated_codes, query_codes, strict=True)))
        pair_count = sum(len(history_indices) ** 2 for history_indices in histories.values())
        compute_covariance = self._create_covariance_function(codes, pair_count)
        for subject, query_indices in _group_indices(query_codes.subject):
            if (history_indices := histories.get(subject)) is None:
                continue
            covariance = compute_covariance(history_indices, history_indices)
            covariance += np.diag(noise_scale[rated_codes.group[history_indices]] ** 2)
            cholesky_factor = cholesky(covariance, lower=True)
            whitened_residuals = solve_triangular(cholesky_factor, residuals[history_indices], lower=True)
            for chunk_indices in np.split(query_indices, range(QUERY_CHUNK_SIZE, len(query_indices), QUERY_CHUNK_SIZE)):
                cross_covariance = compute_covariance(history_indices, len(residuals) + chunk_indices)
                whitened_covariance = solve_triangular(cholesky_factor, cross_covariance, lower=True)
                location[chunk_indices] += whitened_residuals @ whitened_covariance
                variance[chunk_indices] -= (whitened_covariance**2).sum(0)
        return location, np.sqrt(variance + noise_scale[query_codes.group] ** 2)

    def _create_covariance_function(
        self, codes: ProcessCodes, pair_count: int
    ) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        """Return `_compute_covariance` as a function of two arrays of indices of `codes`.

        The subjects share a table of the distinct points if it is smaller than their `pair_count` pairs of ratings.
        """
        keys = codes.point * self.layout.group_count + codes.group
        _, first_indices, table_indices = np.unique(keys, return_index=True, return_inverse=True)
        if len(first_indices) ** 2 >= pair_count or len(first_indices) > MAX_HISTORY_SIZE:
            return lambda left, right: self._compute_covariance(codes.select_rows(left), codes.select_rows(right))
        distinct_codes = codes.select_rows(first_indices)
        chunks = np.split(first_indices, range(_TABLE_CHUNK_SIZE, len(first_indices), _TABLE_CHUNK_SIZE))
        table = np.vstack([self._compute_covariance(codes.select_rows(chunk), distinct_codes) for chunk in chunks])
        return lambda left, right: table.take(len(table) * table_indices[left, None] + table_indices[right])

    def _compute_point_moments(self, codes: ProcessCodes) -> tuple[np.ndarray, np.ndarray]:
        """Return the (row, 1 + rank) means and variances of the offsets and positions."""
        point_indices = np.minimum(codes.point, len(self.point_mean) - 1)
        scale = self.parameters.point_scale[codes.group]
        return self.point_mean[point_indices] * scale, self.point_variance[point_indices] * scale**2

    def _compute_prior_moments(self, codes: ProcessCodes) -> tuple[np.ndarray, np.ndarray]:
        """Return the (row,) mean and noise-free variance for a subject without ratings."""
        point_mean, point_variance = self._compute_point_moments(codes)
        parameters = self.parameters
        kernel_diagonal = 1.0 if self.layout.kernel == "rbf" else (point_mean**2 + point_variance)[:, 1:].sum(1)
        level_variance = parameters.level_scale[codes.group] ** 2
        taste_variance = parameters.taste_scale[codes.group] ** 2 * kernel_diagonal
        return parameters.mean[codes.group] + point_mean[:, 0], point_variance[:, 0] + level_variance + taste_variance

    def _compute_covariance(self, left_codes: ProcessCodes, right_codes: ProcessCodes) -> np.ndarray:
        """Return the (left, right) noise-free covariance of one subject's linked ratings."""
        left_mean, left_variance = (moment[:, 1:].T.copy() for moment in self._compute_point_moments(left_codes))
        right_mean, right_variance = (moment[:, 1:].T.copy() for moment in self._compute_point_moments(right_codes))
        if self.layout.kernel == "rbf":
            # For d ~ N(m, v), the mean of exp(-d^2 / 2) is exp(-m^2 / (2 (1 + v))) / sqrt(1 + v).
            exponent = np.zeros((len(left_codes.point), len(right_codes.point)))
            determinant = np.ones_like(exponent)
            for axis in range(len(left_mean)):
                variance = np.add.outer(1 + left_variance[axis], right_variance[axis])
                exponent += np.subtract.outer(left_mean[axis], right_mean[axis]) ** 2 / variance
                determinant *= variance
            kernel_matrix = np.exp(-exponent / 2) / np.sqrt(determinant)
        else:
            kernel_matrix = left_mean.T @ right_mean
        loading = self.parameters.loading
        level_covariance, taste_covariance = (
            (loading @ loading.T * np.outer(scale, scale))[left_codes.group].take(right_codes.group, 1)
            for scale in (self.parameters.level_scale, self.parameters.taste_scale)
        )
        same_point_mask = left_codes.point[:, None] == right_codes.point
        prior_variance = self._compute_prior_moments(left_codes)[1][:, None]
        return np.where(same_point_mask, prior_variance, level_covariance + taste_covariance * kernel_matrix)


def _group_indices(codes: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Return each distinct value of `codes`, paired with its ascending indices."""
    order = np.argsort(codes, kind="stable")
    distinct_codes, starts = np.unique(codes[order], return_index=True)
    return zip(distinct_codes.tolist(), np.split(order, starts[1:]), strict=False)


def _truncate_history(row_indices: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Return at most `MAX_HISTORY_SIZE` rows: the latest of each group in turn, so that a small group is complete."""
    if len(row_indices) <= MAX_HISTORY_SIZE:
        return row_indices
    recency_ranks = np.empty(len(row_indices), int)
    for _, indices in _group_indices(group[row_indices]):
        recency_ranks[indices] = np.arange(len(indices))[::-1]
    return row_indices[np.argsort(recency_ranks, kind="stable")[:MAX_HISTORY_SIZE]]


@dataclass(frozen=True, repr=False, eq=False)
class RatingDistribution:
    """The predictive distribution of the rating in each row, as `CollectiveLinkGP.predict_dist` returns it.

    It is continuous and unbounded, also where the ratings lie on a grid. The probability of a value `y` of a grid with
    the step `h` is `cdf(y + h / 2) - cdf(y - h / 2)`, and the first and last values include the tails.

    Attributes
    ----------
    location, scale
        The (row,) mean and standard deviation of the linked rating, which is normal.
    warp, domain
        The links, and the (row,) index of each row's link.
    """

    location: np.ndarray
    scale: np.ndarray
    warp: HyperbolicWarp
    domain: np.ndarray

    def __len__(self) -> int:
        return len(self.location)

    def __repr__(self) -> str:
        return f"RatingDistribution(rows={len(self)})"

    def mean(self) -> np.ndarray:
        """Return the (row,) means."""
        return select_links(self.warp, self.domain).compute_inverse_mean(self.location, self.scale)

    def quantile(self, level: ArrayLike) -> np.ndarray:
        """Return the (row,) quantiles at `level`. A list of levels adds a leading axis."""
        levels = read_quantile_levels(level)
        check_result_size("quantile", levels.size, len(self))
        return self._invert_normal_scores(ndtri(levels)[..., None])

    def sample(self, num_draws: int = 1, random_state: RandomState = None) -> np.ndarray:
        """Return (draw, row) samples. Rows are sampled independently, also those of one user."""
        check_count("num_draws", num_draws)
        check_result_size("sample", num_draws, len(self))
        return self._invert_normal_scores(create_generator(random_state).standard_normal((num_draws, len(self))))

    def log_prob(self, y: TableLike | float) -> np.ndarray:
        """Return the (row,) log densities per unit of rating at `y`, which has one value per row or is a scalar."""
        z, link_derivatives = self._compute_normal_scores(y)
        return norm.logpdf(z) + np.log(link_derivatives / self.scale)

    def cdf(self, y: TableLike | float) -> np.ndarray:
        """Return the (row,) probabilities of a rating of at most `y`, which has one value per row or is a scalar."""
        return ndtr(self._compute_normal_scores(y)[0])

    def _compute_normal_scores(self, y: TableLike | float) -> tuple[np.ndarray, np.ndarray]:
        """Return the (row,) normal scores of `y`, and the derivatives of the links there."""
        ratings = read_ratings(np.full(len(self), y) if np.isscalar(y) else y, len(self))
        linked_ratings, link_derivatives = apply_links(self.warp, self.domain, ratings)
        return (linked_ratings - self.location) / self.scale, link_derivatives

    def _invert_normal_scores(self, z: np.ndarray) -> np.ndarray:
        linked_ratings = self.location + self.scale * z
        ratings = select_links(self.warp, self.domain).inverse(linked_ratings)
        return np.where(np.isinf(linked_ratings), linked_ratings, ratings)


def apply_links(warp: HyperbolicWarp, group: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (row,) linked values of the ratings `y`, and the derivatives of the links there."""
    return select_links(warp, group).forward(y)
