"""A graph that follows the recent scores of a time series, as dynamic conditional correlation does (Engle 2002).

The *moment* is an exponentially weighted average of the scores' outer products. A step's correlation is a weighted mean
of it and of a base model's correlation at that step.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtri, softmax

from copula_ppl._numerics.linear_algebra import invert_positive_definite, scale_to_unit_diagonal
from copula_ppl.dependence._edges import Edges, compute_partial_correlations
from copula_ppl.dependence.copulas._copula import Copula
from copula_ppl.dependence.copulas._gaussian import Gaussian, compute_conditional_moments
from copula_ppl.dependence.copulas._student import StudentT
from copula_ppl.dependence.copulas._student_tables import _build_score_table, interpolate_table
from copula_ppl.dependence.graphical._graph import SEARCH_TOLERANCE, estimate_graphs, read_allowed_mask
from copula_ppl.dependence.graphical._graph_model import GraphModel
from copula_ppl.dependence.latent._moments import rescale_to_unit_variance
from copula_ppl.dependence.latent._tails import compute_partial_log_density
from copula_ppl.distributions import get_array_module
from copula_ppl.storage import register_state

_WEIGHTS = (0.1, 0.2, 0.35, 0.5, 0.7, 0.85)
_HALF_LIVES = (15.0, 45.0, 135.0)
"""The grid of the recursion's parameters. Their estimates are posterior means under a uniform prior on it."""

_MAX_ABS_SCORE = 4.0
_MAX_TUNING_ELEMENTS = 2**19
_MIN_TUNING_ROWS = 100
"""Tuning scores evenly spaced rows, as many as keep rows x tasks^2 within the limit."""

_ORIGIN_FRACTIONS = (0.25, 0.4, 0.55, 0.7, 0.85)
"""The fractions of the rows from which tuning re-estimates the static graph."""

_MIN_DENSE_IMPROVEMENT = 3.0
"""The nats by which a recursion on all edges must beat one on the base model's edges alone."""

_MAX_DROPPED_NORM = 0.8
"""Removing entries whose norm relative to a precision is below 1 leaves it positive definite."""


@register_state("dependence.graph_recursion")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GraphRecursion:
    """The parameters of the recursion. A pytree.

    Attributes
    ----------
    weight, half_life
        The weight of the moment in a step's correlation, and the half-life of the moment in steps.
    mean_correlation
        The base model's average (task, task) correlation, which is the initial moment.
    edge_mask
        The (task, task) entries of the precision that may be nonzero, or None for all.
    """

    weight: float
    half_life: float
    mean_correlation: np.ndarray
    edge_mask: np.ndarray | None

    def advance_moment(self, moment: np.ndarray, z: np.ndarray, covariance: np.ndarray | float = 0.0) -> np.ndarray:
        """Return the moment after (task,) scores with the mean `z` and this `covariance`, in NumPy or JAX."""
        xp = get_array_module(z)
        z = xp.minimum(xp.maximum(z, -_MAX_ABS_SCORE), _MAX_ABS_SCORE)
        return moment + (1 - 0.5 ** (1 / self.half_life)) * (z[:, None] * z + covariance - moment)

    def filter_scores(
        self, moment: np.ndarray, means: np.ndarray, variances: np.ndarray, row_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the moments before the increasing `row_indices`, and the moment after all rows.

        `means` and `variances` are those of the (row, task) scores within their intervals: 0 and 1 if missing.
        """
        result = np.empty((len(row_indices), *moment.shape))
        result_indices = dict(zip(row_indices.tolist(), range(len(result)), strict=True))
        is_exact = ~(variances > 0).any(1)
        for row, z in enumerate(means):
            if row in result_indices:
                result[result_indices[row]] = moment
            if is_exact[row]:
                moment = self.advance_moment(moment, z)
            elif (observed_mask := (z != 0) | (variances[row] < 1 - 1e-9)).any():
                (z,), (covariance,) = compute_conditional_moments(self.mean_correlation, z[None], observed_mask[None])
                std = np.sqrt(np.maximum(variances[row], 0)) * observed_mask
                moment = self.advance_moment(moment, z, covariance + std[:, None] * std * self.mean_correlation)
        return result, moment

    def compute_precision(self, base: Gaussian, moment: np.ndarray) -> np.ndarray:
        """Return the (..., task, task) precision, before its rescaling to unit variances, in NumPy or JAX."""
        xp = get_array_module(moment)
        covariance = self._mix_correlations(base, moment)
        precision = invert_positive_definite(covariance) if xp is np else xp.linalg.inv(covariance)
        if self.edge_mask is None:
            return precision
        relative_dropped_entries = xp.where(self.edge_mask, 0, precision) @ covariance
        norm = xp.sqrt(
            xp.maximum((relative_dropped_entries * relative_dropped_entries.mT).sum((-2, -1), keepdims=True), 0)
        )
        # `precision` is at most the base's over `1 - weight`, so this mixture with the base's is positive definite.
        fraction = 1 / (1 + 2 * xp.maximum(norm - _MAX_DROPPED_NORM, 0) / (1 - self.weight))
        return fraction * xp.where(self.edge_mask, precision, 0) + (1 - fraction) * base.precision_matrix

    def create_copula(self, base: Copula, moments: np.ndarray) -> Copula:
        """Return the copula of each row, from the base model's and the (row, task, task) `moments`."""
        precision = self.compute_precision(get_gaussian_copula(base), moments)
        gaussian_copula = Gaussian(*rescale_to_unit_variance(precision), len(moments))
        return replace(base, gaussian=gaussian_copula) if isinstance(base, StudentT) else gaussian_copula

    def correlate_noise(self, base: Gaussian, moment: Array, noise: Array) -> Array:
        """Return standard normal (task,) `noise` with the correlation of one step, in JAX."""
        if self.edge_mask is None:
            covariance = self._mix_correlations(base, moment)
            factor = jnp.linalg.cholesky(covariance, symmetrize_input=False)
        else:
            precision_factor = jnp.linalg.cholesky(self.compute_precision(base, moment))
            factor = jax.scipy.linalg.solve_triangular(precision_factor, jnp.eye(len(noise)), lower=True).T
        return (factor * noise).sum(1) / jnp.sqrt((factor**2).sum(1))

    def shift_edges(self, base_edges: Edges, precision: np.ndarray, level: float) -> Edges:
        """Return `base_edges`, moved to the (row, task, task) `precision` and widened by the moment's noise."""
        estimates = compute_partial_correlations(precision)
        rate = 1 - 0.5 ** (1 / self.half_life)
        is_changing = True if self.edge_mask is None else self.edge_mask[np.triu_indices(len(self.edge_mask), 1)]
        margin = is_changing * ndtri((1 + level) / 2) * self.weight * np.sqrt(rate / (2 - rate))
        with np.errstate(divide="ignore"):
            lower, upper = (
                np.tanh(np.arctanh(estimates) + sign * np.hypot(np.arctanh(bound) - np.arctanh(base_edges[0]), margin))
                for sign, bound in ((-1, base_edges.lower), (1, base_edges.upper))
            )
        return Edges(estimates, lower, upper, base_edges.frequency)

    def _mix_correlations(self, base: Gaussian, moment: np.ndarray) -> np.ndarray:
        return (1 - self.weight) * base.correlation_matrix + self.weight * moment


def get_gaussian_copula(copula: Copula) -> Gaussian:
    """Return the Gaussian copula with the matrices of a Gaussian or Student-t `copula`."""
    gaussian_copula = copula.gaussian if isinstance(copula, StudentT) else copula
    assert isinstance(gaussian_copula, Gaussian)
    return gaussian_copula


def create_tail_transform(df: float) -> Callable[[Array, Array], Array]:
    """Return a pytree function from correlated normals and a chi-squared draw to the normal scores of the copula."""
    if df == np.inf:
        return jax.tree_util.Partial(_keep_scores)
    return jax.tree_util.Partial(_convert_to_student_scores, _build_score_table(df), df)


def _keep_scores(z: Array, chi_squared: Array) -> Array:
    return z


def _convert_to_student_scores(table: Array, df: Array, z: Array, chi_squared: Array) -> Array:
    return interpolate_table(table, jnp.arcsinh(z / jnp.sqrt(chi_squared)) * jnp.sqrt(df), jnp)


def fit_graph_recursion(
    base: GraphModel, features: np.ndarray, scores: np.ndarray, means: np.ndarray, variances: np.ndarray
) -> GraphRecursion:
    """Estimate the recursion around the fitted `base` by the likelihood of each row given the earlier ones.

    `scores` are the (row, task) scores with intervals imputed. See `filter_scores` for `means` and `variances`.
    """
    row_count, task_count = scores.shape
    origin_indices = np.ceil(np.array(_ORIGIN_FRACTIONS) * row_count).astype(int)
    tuning_row_count = min(row_count - origin_indices[0], max(_MAX_TUNING_ELEMENTS // task_count**2, _MIN_TUNING_ROWS))
    row_indices = origin_indices[0] + np.arange(tuning_row_count) * (row_count - origin_indices[0]) // tuning_row_count
    gaussian_copula = get_gaussian_copula(base.copula(features[row_indices]))
    z = np.clip(scores[row_indices], -_MAX_ABS_SCORE, _MAX_ABS_SCORE)
    allowed_mask = read_allowed_mask(base.forbidden, base.tasks_)
    recursion = GraphRecursion(0.0, _HALF_LIVES[1], np.asarray(gaussian_copula.correlation()).mean(0), None)
    base_mask = (np.asarray(gaussian_copula.precision()) != 0).any(0)

    # The base model has seen the later rows, which would understate the moment's weight. So its correlations are
    # transformed as the static graph of all rows would be into that of the earlier rows.
    limited = np.clip(scores, -_MAX_ABS_SCORE, _MAX_ABS_SCORE)
    static_moments = np.array([limited[:stop].T @ limited[:stop] / stop for stop in (*origin_indices, row_count)])
    (precisions,) = estimate_graphs(static_moments, [base._get_static_settings()], base_mask, SEARCH_TOLERANCE)
    factors = np.linalg.cholesky(rescale_to_unit_variance(precisions)[1])
    transforms = (factors[:-1] @ np.linalg.inv(factors[-1]))[np.searchsorted(origin_indices, row_indices, "right") - 1]
    correlation = scale_to_unit_diagonal(transforms @ np.asarray(gaussian_copula.correlation()) @ transforms.mT)
    gaussian_copula = Gaussian(invert_positive_definite(correlation), correlation, tuning_row_count)

    def filter_moments(half_life: float) -> np.ndarray:
        candidate = replace(recursion, half_life=half_life)
        return candidate.filter_scores(np.asarray(gaussian_copula.correlation())[0], means, variances, row_indices)[0]

    def compute_log_likelihood(candidate: GraphRecursion, moments: np.ndarray) -> float:
        if candidate.edge_mask is None:
            precision = invert_positive_definite(
                scale_to_unit_diagonal(candidate._mix_correlations(gaussian_copula, moments))
            )
        else:
            precision = rescale_to_unit_variance(candidate.compute_precision(gaussian_copula, moments))[0]
        return float(
            compute_partial_log_density(z, base.df_, precision).sum() + np.linalg.slogdet(precision)[1].sum() / 2
        )

    moments_by_half_life = {half_life: filter_moments(half_life) for half_life in _HALF_LIVES}
    static_score = compute_log_likelihood(recursion, moments_by_half_life[recursion.half_life])

    def estimate_parameters(edge_mask: np.ndarray) -> tuple[float, GraphRecursion]:
        """Return the best log likelihood on the grid, and the posterior mean."""
        template = replace(recursion, edge_mask=None if edge_mask.all() else edge_mask)
        grid = np.array(list(product(_HALF_LIVES, (0.0, *_WEIGHTS))))
        log_likelihoods = np.where(grid[:, 1] == 0, static_score, -np.inf)
        for index, (half_life, weight) in enumerate(grid):
            # The likelihood is unimodal in the weight, so the search stops once it is negligible.
            if weight and log_likelihoods[index - 1] > log_likelihoods[grid[:, 0] == half_life].max() - 3:
                candidate = replace(template, weight=weight)
                log_likelihoods[index] = compute_log_likelihood(candidate, moments_by_half_life[half_life])
        probabilities = softmax(log_likelihoods)
        weight, half_life = probabilities @ grid[:, 1], np.exp(probabilities @ np.log(grid[:, 0]))
        return log_likelihoods.max(), replace(template, weight=float(weight), half_life=float(half_life))

    dense_score, dense_recursion = estimate_parameters(allowed_mask)
    if np.array_equal(base_mask, allowed_mask):
        return dense_recursion
    sparse_score, sparse_recursion = estimate_parameters(base_mask)
    return dense_recursion if dense_score > sparse_score + _MIN_DENSE_IMPROVEMENT else sparse_recursion
