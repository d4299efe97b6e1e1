"""The paper's algorithm at fixed settings: layers of anchors, seed graphs, and their propagation to finer layers.

Equation numbers are those of Zhou and Tao, "Multi-task copula by sparse graph regression" (KDD 2014).
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from copula_ppl._numerics.linear_algebra import invert_positive_definite, scale_to_unit_diagonal
from copula_ppl._runtime.executor import get_executor
from copula_ppl.dependence._input_metric import compute_log_kernel, exponentiate_log_kernel
from copula_ppl.dependence.graphical._graph import estimate_sparse_precision
from copula_ppl.dependence.graphical.spagraphr._smoother import GraphSmoother
from copula_ppl.dependence.latent._moments import (
    convert_to_correlation,
    enforce_min_eigenvalue,
    rescale_to_unit_variance,
    sum_outer_products,
)
from copula_ppl.storage import register_state

FINAL_TOLERANCE = 1e-6
TRIAL_TOLERANCE = 1e-3
"""The duality gaps of the seed graphs: in the fitted model, and in a trial that only compares settings."""

CACHE_SIZE = 3
"""The results of each stage that a `GraphRegression` caches: enough for a setting's value and its two neighbours."""

LLOYD_STEP_COUNT = 5
"""The iterations of each 2-means split. Anchors only need to cover the inputs, so convergence is not required."""

MAX_CLUSTERED_ROWS = 8192
"""The clusters are found among this many rows. The others are assigned to them."""


@register_state("dependence.spagraphr_settings")
class SpaGraphRSettings(NamedTuple):
    """The settings that `SpaGraphR` documents. The defaults are where their search starts."""

    num_seeds: int = 16
    bandwidth: float = 1.0
    support: float = 1.5
    penalty: float = 0.0
    num_layers: int = 2
    propagation_bandwidth: float = 0.4
    step: float = 0.003
    threshold: float = 0.0
    contrast: float = 1.0
    shrinkage: float = 0.0
    prediction_bandwidth: float = 0.4


@register_state("dependence.anchors")
class Anchors(NamedTuple):
    """Points, (anchor, coordinate), and the precision at each, (anchor, task, task)."""

    points: np.ndarray
    precisions: np.ndarray

    def create_smoother(self, bandwidth: float) -> GraphSmoother:
        return GraphSmoother(self.points, self.precisions, bandwidth)


class AnchorLayer(NamedTuple):
    """The clusters of one level of the hierarchy: their centres, total row weights and second moments."""

    points: np.ndarray
    counts: np.ndarray
    moments: np.ndarray


class SeedStatistics(NamedTuple):
    """The seeds' points, their smoothed correlations (eq 13), and the (task, task) root mean square z statistics."""

    points: np.ndarray
    correlations: np.ndarray
    z_statistics: np.ndarray


class GraphRegression:
    """Estimates the anchors' graphs from one set of weighted rows, and caches the stages that settings have in common.

    Parameters
    ----------
    points
        (row, coordinate), in the learnt metric.
    scores
        (imputation, row, task).
    weights
        The frequency weights, (row,).
    allowed_mask
        The edges that may be present, (task, task).
    static_precision
        The static graph of the same rows.
    tolerance
        That of the graphical lasso.
    """

    def __init__(
        self,
        points: np.ndarray,
        scores: np.ndarray,
        weights: np.ndarray,
        allowed_mask: np.ndarray,
        static_precision: np.ndarray,
        tolerance: float = FINAL_TOLERANCE,
    ) -> None:
        row_selection = slice(None) if weights.all() else weights > 0
        self.points = points[row_selection]
        self.scores = scores[:, row_selection]
        self.weights = weights[row_selection]
        self.allowed_mask = allowed_mask
        self.static_precision = static_precision
        self.tolerance = tolerance
        clustered_indices = _select_clustered_rows(len(self.points))
        self._clustered_points = self.points[clustered_indices]
        self._clustered_weights = self.weights[clustered_indices]
        self._caches: dict[str, dict[Hashable, Any]] = {}

    def estimate_anchors(self, settings: SpaGraphRSettings) -> Anchors:
        """Return the anchors of all layers, with their final graphs."""
        # Propagation does not read these three settings, so they are reset in its cache key.
        propagation_settings = settings._replace(contrast=1.0, shrinkage=0.0, prediction_bandwidth=1.0)
        points, precisions = self._call_cached(self._propagate_seeds, propagation_settings)
        if settings.contrast != 1:
            mean_precision = precisions.mean(0)
            precisions = mean_precision + settings.contrast * (precisions - mean_precision)
            precisions = _apply_eigenvalue_floor(precisions)
        return Anchors(points, (1 - settings.shrinkage) * precisions + settings.shrinkage * self.static_precision)

    def fit_smoother(self, settings: SpaGraphRSettings) -> GraphSmoother:
        """Return the predictor of the graph at new points."""
        return self.estimate_anchors(settings).create_smoother(settings.prediction_bandwidth)

    def replace_scores(self, scores: np.ndarray) -> GraphRegression:
        """Return the regression of other `scores` of the same rows, at `FINAL_TOLERANCE`. It reuses the clusters."""
        regression = GraphRegression(self.points, scores, self.weights, self.allowed_mask, self.static_precision)
        stage_name = self._create_hierarchy.__name__
        regression._caches[stage_name] = self._caches.setdefault(stage_name, {})
        return regression

    def select_edges(self, settings: SpaGraphRSettings) -> np.ndarray:
        """Return the (task, task) mask of the edges that the anchors may have."""
        statistics = self._call_cached(self._compute_seed_statistics, settings.num_seeds, settings.bandwidth)
        return self.allowed_mask & (statistics.z_statistics >= settings.support)

    def _call_cached[T](self, stage: Callable[..., T], *arguments: Hashable) -> T:
        """Return `stage(*arguments)`, through a least recently used cache for each stage."""
        cache = self._caches.setdefault(stage.__name__, {})
        result = cache.pop(arguments) if arguments in cache else stage(*arguments)
        cache[arguments] = result
        if len(cache) > CACHE_SIZE:
            del cache[next(iter(cache))]
        return result

    def _create_hierarchy(self, seed_count: int) -> list[Clustering]:
        """Return a list of the seeds' clustering, to which `_compute_layers` appends the finer ones."""
        return [find_clusters(self._clustered_points, self._clustered_weights, seed_count)]

    def _compute_layers(self, seed_count: int, layer_count: int) -> list[AnchorLayer]:
        """Return the layers after the seeds. One pass over the rows fills the finest, and the others are its sums."""
        hierarchy = self._call_cached(self._create_hierarchy, seed_count)
        while len(hierarchy) <= layer_count:
            hierarchy.append(split_clusters(self._clustered_points, self._clustered_weights, hierarchy[-1]))
        finest_clustering = hierarchy[layer_count]
        cluster_count = len(finest_clustering.centres)

        def sum_cluster_moments(rows: slice) -> list[np.ndarray]:
            labels = finest_clustering.assign_points(self.points[rows])
            scores = self.scores[:, rows]
            weights = self.weights[rows]
            boundaries = np.bincount(labels, minlength=cluster_count).cumsum()[:-1]
            totals = [
                sum_outer_products(scores, weights, indices) for indices in np.split(np.argsort(labels), boundaries)
            ]
            return [np.bincount(labels, weights, cluster_count), np.array(totals)]

        if not layer_count:
            return []
        counts, totals = get_executor().sum_rows(sum_cluster_moments, len(self.points), "the clusters' moments")
        layers = []
        for clustering in hierarchy[layer_count:0:-1]:
            layers.append(AnchorLayer(clustering.centres, counts, totals / np.maximum(counts, 1e-300)[:, None, None]))
            first_child_indices = clustering.splits[-1].children[:, 0]
            counts = np.add.reduceat(counts, first_child_indices)
            totals = np.add.reduceat(totals, first_child_indices)
        return layers[::-1]

    def _compute_seed_statistics(self, seed_count: int, bandwidth: float) -> SeedStatistics:
        seeds = self._call_cached(self._create_hierarchy, seed_count)[0]
        max_log_kernel = compute_log_kernel(seeds.centres, self._clustered_points).max(1, keepdims=True)
        # Rounding must not exclude the nearest row, at any bandwidth.
        max_log_kernel -= 1e-12 * (1 + np.abs(max_log_kernel))

        def sum_seed_moments(rows: slice) -> list[np.ndarray]:
            log_kernel = compute_log_kernel(seeds.centres, self.points[rows])
            kernel = exponentiate_log_kernel(log_kernel, max_log_kernel, bandwidth)
            weighted_kernel = kernel * self.weights[rows]
            scores = self.scores[:, rows]
            totals = [sum_outer_products(scores, seed_weights) for seed_weights in weighted_kernel]
            return [weighted_kernel.sum(1), np.einsum("sr,sr->s", weighted_kernel, kernel), np.array(totals)]

        kernel_mass, squared_mass, totals = get_executor().sum_rows(
            sum_seed_moments, len(self.points), "the seeds' moments"
        )
        effective_row_counts = kernel_mass**2 / squared_mass
        cluster_sizes = np.bincount(seeds.labels, self._clustered_weights)
        # The static graph counts as one row for each task, which keeps a seed with few neighbours well-conditioned.
        task_count = len(self.static_precision)
        prior_weight = (task_count / (task_count + effective_row_counts))[:, None, None]
        static_correlation = invert_positive_definite(self.static_precision)
        correlations = convert_to_correlation(
            (1 - prior_weight) / kernel_mass[:, None, None] * totals + prior_weight * static_correlation
        )
        squared_partial_correlations = scale_to_unit_diagonal(invert_positive_definite(correlations)) ** 2
        z_statistics = np.sqrt(
            np.tensordot(cluster_sizes * effective_row_counts, squared_partial_correlations, 1) / cluster_sizes.sum()
        )
        return SeedStatistics(seeds.centres, correlations, (z_statistics + z_statistics.T) / 2)

    def _estimate_seeds(
        self, seed_count: int, bandwidth: float, support: float, penalty: float
    ) -> tuple[Anchors, np.ndarray]:
        """Return the seed graphs (eq 12), and the mask of `select_edges`."""
        statistics = self._call_cached(self._compute_seed_statistics, seed_count, bandwidth)
        edge_mask = self.select_edges(SpaGraphRSettings(num_seeds=seed_count, bandwidth=bandwidth, support=support))
        edge_penalties = np.where(edge_mask, penalty, np.inf)
        precisions = estimate_sparse_precision(statistics.correlations, edge_penalties, self.tolerance)
        return Anchors(statistics.points, precisions), edge_mask

    def _propagate_seeds(self, settings: SpaGraphRSettings) -> Anchors:
        anchors, edge_mask = self._call_cached(
            self._estimate_seeds, settings.num_seeds, settings.bandwidth, settings.support, settings.penalty
        )
        threshold = np.where(edge_mask, settings.threshold, np.inf)
        for layer in self._call_cached(self._compute_layers, settings.num_seeds, settings.num_layers):
            precisions = propagate_graphs(anchors, layer, settings.propagation_bandwidth, settings.step, threshold)
            anchors = Anchors(np.vstack([anchors.points, layer.points]), np.vstack([anchors.precisions, precisions]))
        return anchors


def propagate_graphs(
    coarser_anchors: Anchors, layer: AnchorLayer, bandwidth: float, step: float, threshold: np.ndarray
) -> np.ndarray:
    """Return the (anchor, task, task) precisions of `layer`, from `coarser_anchors` and the rows of its clusters.

    `step` is 1 - gamma of eq 15: a cluster of one row gets that rank-one update, and one of m rows weighs m times as
    much against the smoothed graph. `threshold` is (task, task), and infinite for an edge that must stay absent.
    """
    smoothed_precisions = coarser_anchors.create_smoother(bandwidth).average_precisions(layer.points)
    data_weight = (layer.counts * step / (1 - step + layer.counts * step))[:, None, None]
    covariances = (1 - data_weight) * invert_positive_definite(smoothed_precisions) + data_weight * layer.moments
    precisions = invert_positive_definite(covariances)
    off_diagonal_threshold = np.where(np.eye(len(threshold), dtype=bool), 0.0, threshold)
    sparse_precisions = precisions - np.clip(precisions, -off_diagonal_threshold, off_diagonal_threshold)
    return rescale_to_unit_variance(_apply_eigenvalue_floor(sparse_precisions))[0]


def _apply_eigenvalue_floor(precisions: np.ndarray) -> np.ndarray:
    """Raise the smallest eigenvalues to half the minimum that the inverse of a correlation matrix can have."""
    return enforce_min_eigenvalue(precisions, 0.5 / precisions.shape[-1])


class ClusterSplit(NamedTuple):
    """A hyperplane through each cluster, as (cluster, coordinate) `normals` and `offsets`, and its two `children`."""

    normals: np.ndarray
    offsets: np.ndarray
    children: np.ndarray


class Clustering(NamedTuple):
    """One level of top-down hierarchical k-means: each row's cluster, the centres, and the splits that lead to them."""

    labels: np.ndarray
    centres: np.ndarray
    splits: tuple[ClusterSplit, ...]

    def assign_points(self, points: np.ndarray) -> np.ndarray:
        """Return the cluster of each of any (row, coordinate) `points`."""
        labels = np.zeros(len(points), dtype=int)
        for normals, offsets, children in self.splits:
            labels = children.take(2 * labels + _is_above_hyperplane(points, labels, normals, offsets))
        return labels


def find_clusters(points: np.ndarray, weights: np.ndarray, max_cluster_count: int) -> Clustering:
    """Return `max_cluster_count` clusters, or fewer if there are fewer distinct `points`."""
    labels = np.zeros(len(points), dtype=int)
    clustering = Clustering(labels, _compute_cluster_means(points, weights, labels, 1), ())
    while (cluster_count := len(clustering.centres)) < max_cluster_count:
        clustering = split_clusters(points, weights, clustering, max_cluster_count - cluster_count)
        if len(clustering.centres) == cluster_count:
            break
    return clustering


def split_clusters(
    points: np.ndarray, weights: np.ndarray, clustering: Clustering, max_split_count: int | None = None
) -> Clustering:
    """Split all clusters, or the `max_split_count` of largest inertia, by 2-means from their axes of most variance."""
    labels = clustering.labels
    cluster_count = len(clustering.centres)
    squared_deviations = (points - clustering.centres.take(labels, 0)) ** 2
    variance = _compute_cluster_means(squared_deviations, weights, labels, cluster_count)
    split_mask = np.zeros(cluster_count, dtype=bool)
    split_mask[np.argsort(-variance.sum(1) * np.bincount(labels, weights), kind="stable")[:max_split_count]] = True
    split_mask &= variance.sum(1) > 1e-20
    normals = np.eye(points.shape[1])[variance.argmax(1)]
    midpoints = clustering.centres
    for step in range(LLOYD_STEP_COUNT + 1):
        normals *= split_mask[:, None]
        offsets = (normals * midpoints).sum(1)
        child_labels = 2 * labels + _is_above_hyperplane(points, labels, normals, offsets)
        centres = _compute_cluster_means(points, weights, child_labels, 2 * cluster_count)
        if step < LLOYD_STEP_COUNT:
            normals = centres[1::2] - centres[::2]
            midpoints = (centres[1::2] + centres[::2]) / 2
    nonempty_mask = np.bincount(child_labels, minlength=2 * cluster_count).reshape(cluster_count, 2) > 0
    children = (nonempty_mask.cumsum() - 1).reshape(cluster_count, 2)
    children = np.where(nonempty_mask, children, children[:, ::-1])
    splits = (*clustering.splits, ClusterSplit(normals, offsets, children))
    return Clustering(children.take(child_labels), centres[nonempty_mask.ravel()], splits)


def _select_clustered_rows(row_count: int) -> np.ndarray | slice:
    if row_count <= MAX_CLUSTERED_ROWS:
        return slice(None)
    return np.random.default_rng(0).choice(row_count, MAX_CLUSTERED_ROWS, replace=False)


def _is_above_hyperplane(
    points: np.ndarray, labels: np.ndarray, normals: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    return np.einsum("rc,rc->r", points, normals.take(labels, 0)) > offsets.take(labels)


def _compute_cluster_means(
    values: np.ndarray, weights: np.ndarray, labels: np.ndarray, cluster_count: int
) -> np.ndarray:
    """Return the (cluster, column) weighted means of the (row, column) `values`; zero in an empty cluster."""
    totals = np.stack([np.bincount(labels, weights * column, cluster_count) for column in values.T], axis=1)
    return totals / np.maximum(np.bincount(labels, weights, cluster_count), 1e-300)[:, None]
