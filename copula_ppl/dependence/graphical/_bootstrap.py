"""A block bootstrap of a fitted graph's partial correlations.

The fitted graph is shrunk and smoothed, so replicates of the fit itself would centre on a biased value. Each replicate
instead corrects the fit: it adds the difference between the unpenalised partial correlations of the reweighted rows
near a node, and those that the same rows would give if the fit were true. All of this is on Fisher's z scale.

Imputed scores vary less than the estimate from their intervals does, so there each replicate runs a short EM.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import stats

from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl._runtime.executor import CHUNK_ELEMENTS, create_progress_bar, split_rows
from copula_ppl.dependence._edges import Edges, compute_partial_correlations
from copula_ppl.dependence.graphical._block_length import choose_block_count
from copula_ppl.dependence.graphical._graph import SEARCH_TOLERANCE, estimate_sparse_precision
from copula_ppl.dependence.graphical._static_fit import ScoreIntervals, StaticFit
from copula_ppl.dependence.latent._imputation import APPROXIMATE_EM_STEP_COUNT, LatentCorrelationEstimator
from copula_ppl.dependence.latent._moments import (
    compute_second_moment,
    convert_to_correlation,
    limit_intervals,
    limit_scores,
    match_second_moment,
)
from copula_ppl.dependence.latent._tails import StudentTWeights, compute_student_ratios
from copula_ppl.storage import register_state

REPLICATE_COUNT = 100
"""A standard error from this many replicates has a relative error of 1 / sqrt(2 * 100), or 7%."""

MAX_ROWS = 20_000
RUN_COUNT = 100
"""More than `MAX_ROWS` rows are represented by this many runs of consecutive rows, which keep a serial correlation."""

MIN_ROWS_PER_TASK = 3
"""With fewer rows for each task, the inverse of their correlation is biased, and its variance is understated."""

SELECTION_Z_STATISTIC = 2.5
"""The standard errors from zero at which a replicate selects an edge that its sparse estimate contains."""


@register_state("dependence.training_scores")
@dataclass(frozen=True, eq=False)
class TrainingScores:
    """What a fitted model stores for its bootstrap.

    Attributes
    ----------
    row_indices
        The indices of the stored rows among the training rows.
    points, scores
        Their (row, coordinate) points in the model's metric, and their (imputation, row, task) scores.
    allowed_mask, unobserved_mask, intervals, t_weights, design_effect
        As in `StaticFit`.
    groups
        The rows' group codes, or None.
    seed
        Seeds the replicates.
    """

    row_indices: np.ndarray
    points: np.ndarray
    scores: np.ndarray
    allowed_mask: np.ndarray
    unobserved_mask: np.ndarray
    intervals: ScoreIntervals | None
    seed: int
    t_weights: StudentTWeights | None = None
    groups: np.ndarray | None = None
    design_effect: float = 1.0

    @property
    def folds(self) -> FoldAssignment:
        return FoldAssignment(len(self.row_indices), self.groups)

    @classmethod
    def from_static_fit(cls, points: np.ndarray, static_fit: StaticFit, rng: np.random.Generator) -> TrainingScores:
        """Return at most `MAX_ROWS` of the rows of `static_fit`, which are at the (row, coordinate) `points`."""
        indices = np.arange(len(points))
        if len(indices) > MAX_ROWS:
            run_length = MAX_ROWS // RUN_COUNT
            run_starts = np.linspace(0, len(indices) - run_length, RUN_COUNT).astype(int)
            indices = (run_starts[:, None] + np.arange(run_length)).ravel()
        intervals = static_fit.intervals
        t_weights = static_fit.t_weights
        return cls(
            row_indices=static_fit.row_indices[indices],
            points=points[indices],
            scores=static_fit.scores[:, indices],
            allowed_mask=static_fit.allowed_mask,
            unobserved_mask=static_fit.unobserved_mask,
            intervals=intervals and intervals._replace(lower=intervals.lower[indices], upper=intervals.upper[indices]),
            seed=int(rng.integers(2**31)),
            t_weights=t_weights and t_weights._replace(factors=t_weights.factors[indices]),
            groups=static_fit.folds.select_rows(indices).groups,
            design_effect=static_fit.design_effect,
        )


class BootstrapNodes(NamedTuple):
    """Where the fit is corrected: each row's node, the (node, coordinate) points, and their (node, node) kernel."""

    labels: np.ndarray
    points: np.ndarray
    kernel: np.ndarray


class EdgeReplicates(NamedTuple):
    """The bootstrap at some inputs.

    Attributes
    ----------
    estimates, frequency
        The fit's partial correlations, and the fraction of replicates that select each edge, (row, pair).
    fisher_z
        The replicates of the partial correlations, on Fisher's z scale, (row, replicate, pair).
    """

    estimates: np.ndarray
    fisher_z: np.ndarray
    frequency: np.ndarray


@dataclass(frozen=True, eq=False)
class BootstrapResult:
    """The bootstrap at the nodes.

    Attributes
    ----------
    node_points
        (node, coordinate).
    corrections
        What to add to the fit's partial correlations on Fisher's z scale, (node, replicate, pair).
    smoothed_estimates
        The fit's partial correlations after the nodes' smoothing, on Fisher's z scale, (node, pair).
    covariance
        That of the corrections at the nodes, if the rows were independent and Gaussian, (node, node).
    edge_mask
        Whether the sparse estimate had the edge, (replicate, pair).
    block_count
        The effective number of blocks that were reweighted.
    """

    node_points: np.ndarray
    corrections: np.ndarray
    smoothed_estimates: np.ndarray
    covariance: np.ndarray
    edge_mask: np.ndarray
    block_count: int

    def correct_estimates(self, precision: np.ndarray, node_weights: np.ndarray) -> EdgeReplicates:
        """Return the replicates at inputs with the fitted (row, task, task) `precision` and (row, node) weights."""
        estimates = compute_partial_correlations(precision)
        fisher_z = compute_fisher_z(estimates)[:, None] + np.tensordot(node_weights, self.corrections, 1)
        selected_mask = self.edge_mask & (np.abs(fisher_z) > SELECTION_Z_STATISTIC * fisher_z.std(1, keepdims=True))
        return EdgeReplicates(estimates, fisher_z, selected_mask.mean(1))

    def summarise_replicates(
        self, replicates: EdgeReplicates, level: float, node_weights: np.ndarray | None = None
    ) -> Edges:
        """Return Student-t intervals at `level`, extended if necessary to contain the fit's estimates.

        Pass `node_weights` for single inputs of a changing graph. Few rows are near each, so the replicates' variance
        is noisy, and gets the Gaussian one as a lower bound. The fit's variation that is finer than the nodes is not
        checked, so all of it counts as error.
        """
        estimates, fisher_z, frequency = replicates
        centre = fisher_z.mean(1)
        half_width = np.inf
        if self.block_count > 1:
            # Weights that are normalised by their sum give (blocks - 1) / (blocks + 1) of a mean's variance.
            standard_error = fisher_z.std(1, ddof=1) * np.sqrt((self.block_count + 1) / (self.block_count - 1))
            if node_weights is not None:
                gaussian_variance = ((node_weights @ self.covariance) * node_weights).sum(1, keepdims=True)
                variance = np.maximum(standard_error**2, gaussian_variance * (standard_error > 0))
                smoothing_error = compute_fisher_z(estimates) - node_weights @ self.smoothed_estimates
                standard_error = np.sqrt(variance + smoothing_error**2)
            half_width = stats.t.isf((1 - level) / 2, min(self.block_count, fisher_z.shape[1]) - 1) * standard_error
        lower = np.minimum(np.tanh(centre - half_width), estimates)
        upper = np.maximum(np.tanh(centre + half_width), estimates)
        return Edges(estimates, lower, upper, frequency * (self.block_count > 1))


def run_bootstrap(
    training: TrainingScores,
    nodes: BootstrapNodes,
    predict_correlation: Callable[[np.ndarray], np.ndarray],
    select_edges: Callable[[np.ndarray, np.ndarray], np.ndarray],
    replicate_bounds: tuple[np.ndarray, np.ndarray] | None,
) -> BootstrapResult:
    """Draw `REPLICATE_COUNT` replicates.

    Parameters
    ----------
    predict_correlation
        Returns the fit's (row, task, task) correlations at (row, coordinate) points.
    select_edges
        Returns the (task, task) mask of the edges that the fit's settings select, from scores and row weights.
    replicate_bounds
        The lower and upper bounds of each replicate's scores, (replicate, row, task), or None for those of `training`.
    """
    rng = np.random.default_rng(training.seed)
    _, row_count, task_count = training.scores.shape
    row_indices_by_node = [np.flatnonzero(nodes.labels == node) for node in range(len(nodes.points))]
    row_counts = np.bincount(nodes.labels)
    kernel_mass = nodes.kernel @ row_counts
    correlation_sums = np.zeros((len(nodes.points), task_count, task_count))
    for row_slice in split_rows(row_count, CHUNK_ELEMENTS // task_count**2):
        np.add.at(correlation_sums, nodes.labels[row_slice], predict_correlation(training.points[row_slice]))
    expected_moments = np.tensordot(nodes.kernel, correlation_sums, 1) / kernel_mass[:, None, None]

    # A node with too few rows is shrunk toward the fit, and its correction is scaled up to compensate.
    effective_row_counts = kernel_mass**2 / (nodes.kernel**2 @ row_counts)
    data_fraction = np.minimum(effective_row_counts / (MIN_ROWS_PER_TASK * task_count), 1.0)[:, None, None]
    penalty = np.where(training.allowed_mask, 0.0, np.inf)

    def estimate_fisher_z(correlation: np.ndarray) -> np.ndarray:
        precision = estimate_sparse_precision(correlation, penalty, SEARCH_TOLERANCE)
        return compute_fisher_z(compute_partial_correlations(precision))

    def estimate_from_moments(moments: np.ndarray) -> np.ndarray:
        correlation = convert_to_correlation(data_fraction * moments + (1 - data_fraction) * expected_moments)
        return estimate_fisher_z(correlation) / data_fraction[:, 0]

    def estimate_from_scores(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
        moments = np.array(
            [compute_second_moment(scores[:, indices], weights[indices]) for indices in row_indices_by_node]
        )
        node_weights = nodes.kernel * np.bincount(nodes.labels, weights)
        return estimate_from_moments(np.tensordot(node_weights / node_weights.sum(1, keepdims=True), moments, 1))

    block_count = int(np.ceil(row_count ** (2 / 3)))  # Blocks of n^(1/3) rows, the optimal rate for a variance.
    if training.groups is None:
        block_count = choose_block_count(training.scores.mean(0), np.linalg.inv(expected_moments), nodes.labels)
    intervals = training.intervals
    is_varying = len(nodes.points) > 1
    latent_estimator = (
        LatentCorrelationEstimator(intervals.lower, intervals.upper, training.seed)
        if intervals and not replicate_bounds
        else None
    )
    replicates = []
    edge_masks = []
    correlation_pairs = []
    with create_progress_bar("Bootstrap", REPLICATE_COUNT, "replicate") as progress_bar:
        for replicate in range(REPLICATE_COUNT):
            weights = _sample_block_weights(training.folds, block_count, rng)
            scores = training.scores
            if replicate_bounds and intervals:
                lower, upper = limit_intervals(replicate_bounds[0][replicate], replicate_bounds[1][replicate])
                latent_estimator = LatentCorrelationEstimator(lower, upper, training.seed)
            elif replicate_bounds:
                scores = _compute_working_scores(replicate_bounds[0][replicate], training.t_weights)
            if latent_estimator:
                em_correlation = latent_estimator.estimate_correlation(weights, APPROXIMATE_EM_STEP_COUNT)
                correlation_pairs.append(
                    [em_correlation, convert_to_correlation(compute_second_moment(scores, weights))]
                )
                scores = match_second_moment(scores, weights, em_correlation)
            replicates.append(
                estimate_from_scores(training.scores if latent_estimator and is_varying else scores, weights)
            )
            edge_masks.append(select_edges(scores, weights / training.design_effect)[np.triu_indices(task_count, 1)])
            progress_bar.update()

    # The replicates are centred. Their mean is biased, since noise added to the scores attenuates a correlation.
    deviations = np.stack(replicates, 1) - np.mean(replicates, 0)[:, None]
    if training.t_weights:  # The replicates fix EM's row weights, which reduces their deviations by this factor.
        deviations *= 1 + 2 / (training.t_weights.df + task_count)
    unit_weights = np.ones(row_count)
    scores = training.scores
    if intervals and is_varying:  # Assume that each node has the same fraction of missing information as all rows.
        em_std, imputed_std = estimate_fisher_z(np.array(correlation_pairs)).std(0)
        deviations *= np.maximum(em_std / np.maximum(imputed_std, 1e-12), 1.0)
    elif intervals:
        scores = match_second_moment(scores, unit_weights, intervals.correlation)
    baseline_estimates = estimate_from_moments(expected_moments)
    row_weights = nodes.kernel / kernel_mass[:, None]
    return BootstrapResult(
        node_points=nodes.points,
        corrections=deviations + (estimate_from_scores(scores, unit_weights) - baseline_estimates)[:, None],
        smoothed_estimates=baseline_estimates * data_fraction[:, 0],
        covariance=(row_weights * row_counts) @ row_weights.T,
        edge_mask=np.array(edge_masks),
        block_count=training.folds.count_effective_blocks(block_count),
    )


def _compute_working_scores(z: np.ndarray, t_weights: StudentTWeights | None) -> np.ndarray:
    """Return the (1, row, task) scores that a replicate with the exact (row, task) scores `z` is estimated from."""
    z = np.nan_to_num(z, neginf=0.0)
    return limit_scores(
        z[None] if t_weights is None else t_weights.compute_working_scores(compute_student_ratios(z, t_weights.df))
    )


def _sample_block_weights(folds: FoldAssignment, block_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return row weights with a mean of one: an exponential draw for each block of rows or of whole groups.

    Unlike counts of resampled blocks, none is zero, so a replicate never loses a rare level or a matrix's rank.
    """
    block_indices = folds.assign_bootstrap_blocks(block_count, rng)
    weights = rng.exponential(size=block_count)[block_indices]
    return weights / weights.mean()


def compute_fisher_z(correlation: np.ndarray) -> np.ndarray:
    return np.arctanh(np.clip(correlation, -1 + 1e-15, 1 - 1e-15))
