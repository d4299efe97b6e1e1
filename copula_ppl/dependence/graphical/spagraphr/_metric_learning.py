"""Which coordinates the dependence changes along, and how fast.

Both steps work on each row's influence on the static graph: values whose mean near x is, to first order, how the graph
at x differs from the static one. That makes the problem a regression, with no matrix to invert for each row.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl._numerics.linear_algebra import scale_to_unit_diagonal
from copula_ppl.dependence.latent._moments import compute_second_moment, convert_to_correlation

MAX_SCREENED_EDGES = 1024
MAX_TARGET_COUNT = 48
MAX_CANDIDATE_COUNT = 12
"""The strongest edges that are screened, and the best targets and coordinates in the metric's fit. They bound cost."""

MAX_INTERACTION_COORDINATES = 64
"""Products are tested among this many coordinates, to find dependence on an interaction."""

FREQUENCY_COUNT = 6
"""The cosines tested along each coordinate. More would detect faster changes, with less power for slow ones."""

FACTOR_COUNT = 3
"""The leading principal components whose variances are targets."""

CANDIDATE_LEVEL = 1.0
"""The number of irrelevant coordinates that each kind of test is expected to pass."""

SIGNIFICANT_LEVEL = 0.01
"""A coordinate with a smaller adjusted p-value starts at twice the weight of the other candidates."""

WEIGHT_PENALTY = 2.0
"""The l1 penalty on a coordinate's weight, in nats."""

MIN_WEIGHT = 0.2
"""A smaller weight is set to zero: the whole range of its coordinate is then under 0.7 bandwidths."""

MAX_WEIGHT = 30.0
"""At this weight, one bandwidth is about 1% of the range of a rank."""


class ScreeningResult(NamedTuple):
    """The result of `screen_coordinates`.

    Attributes
    ----------
    adjusted_p_values
        For each coordinate, the expected number of irrelevant ones that are as significant. It may exceed 1.
    target_statistics
        For each target, its largest squared z statistic.
    """

    adjusted_p_values: np.ndarray
    target_statistics: np.ndarray


def compute_influences(
    scores: np.ndarray, weights: np.ndarray, static_precision: np.ndarray, allowed_mask: np.ndarray
) -> np.ndarray:
    """Return each row's standardised influence on the partial correlations and the leading factors, (row, target).

    A change in the scale of the scores is not a change of the copula, and leaves the mean influence at zero.
    """
    first_indices, second_indices = np.nonzero(np.triu(allowed_mask, 1))
    magnitudes = np.abs(scale_to_unit_diagonal(static_precision)[first_indices, second_indices])
    edge_indices = np.argsort(-magnitudes, kind="stable")[:MAX_SCREENED_EDGES]
    first_indices = first_indices[edge_indices]
    second_indices = second_indices[edge_indices]
    residuals, correlation = _scale_to_unit_variance(scores @ static_precision, weights)
    targets = sum(
        z[:, first_indices] * z[:, second_indices]
        - correlation[first_indices, second_indices] * (z[:, first_indices] ** 2 + z[:, second_indices] ** 2) / 2
        for z in residuals
    )
    # A change in all correlations at once hardly moves any one partial correlation.
    if len(static_precision) > FACTOR_COUNT:
        z, correlation = _scale_to_unit_variance(scores, weights)
        eigenvalues, eigenvectors = (array[..., -FACTOR_COUNT:] for array in np.linalg.eigh(correlation))
        targets = np.c_[targets, ((z @ eigenvectors) ** 2 - eigenvalues * (z**2 @ eigenvectors**2)).sum(0)]
    targets = (targets - np.average(targets, 0, weights)) * weights[:, None]
    return targets / np.maximum(targets.std(0), 1e-12)


def screen_coordinates(
    points: np.ndarray, targets: np.ndarray, folds: FoldAssignment, sufficient_level: float = 0.0
) -> ScreeningResult:
    """Test whether the mean of (row, target) `targets` changes along each coordinate, or a product of two.

    The products, which cost the most, are omitted if a coordinate's adjusted p-value is below `sufficient_level`.
    """
    targets = targets.astype(np.float32)
    squared_targets = targets**2
    target_count = targets.shape[1]
    # Satterthwaite: a sum of correlated squares is about a multiple of a chi-square with fewer degrees of freedom.
    chi_square_scale = max(float(((targets.T @ targets / len(targets)) ** 2).sum()) / target_count, 1.0)
    target_statistics = np.zeros(target_count)

    def compute_p_values(basis: np.ndarray) -> np.ndarray:
        """Combine a test of the sum over targets and one of their maximum, for each column of `basis`."""
        basis = (basis - basis.mean(0)).astype(np.float32)
        statistics = ((basis.T @ targets) ** 2 / (basis.T**2 @ squared_targets + 1e-6)).astype(float)
        statistics /= folds.estimate_term_design_effects(basis, targets)[:, None]
        np.maximum(target_statistics, statistics.max(0), out=target_statistics)
        sum_p_values = special.chdtrc(target_count / chi_square_scale, statistics.sum(1) / chi_square_scale)
        return 2 * np.minimum(sum_p_values, target_count * special.chdtrc(1, statistics.max(1)))

    angles = np.pi * (points - points.min(0)) / np.maximum(np.ptp(points, axis=0), 1e-12)
    frequencies = np.arange(1, FREQUENCY_COUNT + 1)
    cosine_p_values = np.array([compute_p_values(np.cos(frequency * angles)) for frequency in frequencies])
    bonferroni_factors = frequencies**2 * (1 / frequencies**2).sum()  # Low frequencies are more likely a priori.
    p_values = (cosine_p_values * bonferroni_factors[:, None]).min(0) * points.shape[1]
    if p_values.min() < sufficient_level:
        return ScreeningResult(p_values, target_statistics)

    indices = np.argsort(p_values, kind="stable")[:MAX_INTERACTION_COORDINATES]
    centred_points = points[:, indices] - points[:, indices].mean(0)
    pair_count = len(indices) * (len(indices) - 1) / 2
    for i in range(1, len(indices)):
        product_p_values = compute_p_values(centred_points[:, :i] * centred_points[:, i, None]) * pair_count
        p_values[indices[:i]] = np.minimum(p_values[indices[:i]], product_p_values)
        p_values[indices[i]] = min(p_values[indices[i]], product_p_values.min())
    return ScreeningResult(p_values, target_statistics)


def learn_metric(
    points: np.ndarray, targets: np.ndarray, screening: ScreeningResult, folds: FoldAssignment
) -> np.ndarray:
    """Return a sparse weight for each coordinate, at which a kernel of unit bandwidth predicts `targets` best.

    Memory is quadratic in the rows, so pass a bounded number of them, with each group contiguous.
    """
    p_values = screening.adjusted_p_values
    candidate_count = np.clip((p_values < CANDIDATE_LEVEL).sum(), 1, MAX_CANDIDATE_COUNT)
    candidate_indices = np.argsort(p_values, kind="stable")[:candidate_count]
    targets = targets[:, np.argsort(-screening.target_statistics, kind="stable")[:MAX_TARGET_COUNT]]
    # The objective is quadratic in the targets, and has to be in nats of independent rows, like its penalty.
    targets = targets / np.sqrt(folds.estimate_design_effect(targets))
    kernel_buffer = np.empty((len(points), len(points)), np.float32)
    significant_mask = p_values[candidate_indices] < SIGNIFICANT_LEVEL
    result = optimize.minimize(
        compute_metric_loss,
        np.where(significant_mask, 2.0, 1.0) / np.sqrt(max(significant_mask.sum(), 1)),
        args=(points[:, candidate_indices].astype(np.float32), targets.astype(np.float32), folds, kernel_buffer),
        jac=True,
        method="L-BFGS-B",
        bounds=[(0.0, MAX_WEIGHT)] * candidate_count,
        options={"maxfun": 15, "maxiter": 12, "ftol": 1e-3},
    )
    weights = np.zeros(points.shape[1])
    weights[candidate_indices] = np.where(result.x < MIN_WEIGHT, 0.0, result.x)
    if not weights.any():
        weights[candidate_indices[0]] = MIN_WEIGHT
    return weights


def compute_metric_loss(
    weights: np.ndarray,
    points: np.ndarray,
    targets: np.ndarray,
    folds: FoldAssignment,
    kernel_buffer: np.ndarray | None = None,
) -> tuple[float, np.ndarray]:
    """Return the penalised second-order loss, in nats, of predicting each row from other blocks; and its gradient.

    Each target's prediction is scaled by its least-squares coefficient, so that targets without signal do not count.
    `kernel_buffer` is reused for the (row, row) kernel, which takes longer to allocate than to fill.
    """
    scaled_points = points * weights.astype(np.float32)
    half_norms = (scaled_points**2).sum(1) / 2
    ones = np.ones_like(half_norms)
    kernel = np.matmul(
        np.c_[scaled_points, -half_norms, ones], np.c_[scaled_points, ones, -half_norms].T, out=kernel_buffer
    )
    np.exp(np.maximum(kernel, -30, out=kernel), out=kernel)
    block_boundaries = np.flatnonzero(np.diff(folds.assign_blocks(), prepend=-1, append=-1))
    for start, stop in pairwise(block_boundaries):
        kernel[start:stop, start:stop] = 0
    # The static graph counts as one row, which shrinks the prediction at an isolated point.
    kernel_mass = kernel.sum(1, keepdims=True) + 1
    predictions = kernel @ targets / kernel_mass
    cross_products = np.maximum((predictions * targets).sum(0), 0)
    coefficients = cross_products / ((predictions**2).sum(0) + 1e-6)
    loss = WEIGHT_PENALTY * weights.sum() - float(coefficients @ cross_products) / 2

    # The gradient with respect to the kernel has low rank: it is the product of these two factors.
    scaled_residuals = coefficients * (targets - coefficients * predictions) / kernel_mass
    left_factor = np.c_[scaled_residuals, -(scaled_residuals * predictions).sum(1)]
    right_factor = np.c_[targets, ones].T
    for start, stop in pairwise(block_boundaries):
        kernel[start:stop] *= left_factor[start:stop] @ right_factor
    weighted_distances = (kernel @ ones + ones @ kernel) @ points**2 - 2 * (points * (kernel @ points)).sum(0)
    return loss, WEIGHT_PENALTY + weights * weighted_distances


def _scale_to_unit_variance(scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (imputation, row, task) `scores` with a unit second moment, and their correlation."""
    moment = compute_second_moment(scores, weights)
    return scores / np.sqrt(np.maximum(np.diag(moment), 1e-100)), convert_to_correlation(moment)
