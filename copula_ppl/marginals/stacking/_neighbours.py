"""A forest that returns each row's neighbours, and the histograms of their outputs (Meinshausen, 2006)."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.tree import ExtraTreeRegressor

from copula_ppl._runtime.executor import get_executor
from copula_ppl.marginals.kernels import Forest, choose_split_feature_fraction

BIN_COUNT = 128
"""The bins of a histogram, which have equal probabilities under the row's unimodal distribution."""

_TREE_COUNT = 24
"""The trees that leave out each fold."""

_MIN_SPLIT_ROWS = 4
_MIN_ANCESTOR_ROWS = 40
_NEIGHBOURS_PER_LEAF = 3
"""Leaves resolve sharp local structure. Their large ancestors estimate a shape that changes slowly with less noise."""

_MAX_TREE_ROWS = 12_000
_MAX_SPLIT_TASKS = 8
"""Each tree takes a sample of at most so many rows and tasks, which bounds its time and its stored size."""


def fit_neighbour_forest(
    points: np.ndarray, targets: np.ndarray, training_mask: np.ndarray, rng: np.random.Generator
) -> Forest:
    """Return trees of the ranks of the (row, task) `targets`, whose leaves hold indices of rows in `training_mask`."""
    points = np.ascontiguousarray(points, np.float32)
    ranks = pd.DataFrame(targets).rank(pct=True)
    ranks = ranks.fillna(ranks.mean()).to_numpy()
    training_indices = np.flatnonzero(training_mask)

    def fit_tree(tree_rng: np.random.Generator) -> tuple[Any, np.ndarray]:
        row_indices = tree_rng.permutation(training_indices)[:_MAX_TREE_ROWS]
        task_indices = tree_rng.permutation(ranks.shape[1])[:_MAX_SPLIT_TASKS]
        regressor = ExtraTreeRegressor(
            min_samples_split=_MIN_SPLIT_ROWS,
            max_features=choose_split_feature_fraction(points.shape[1]),
            random_state=tree_rng.integers(2**31),
        )
        tree = regressor.fit(points[row_indices], ranks[np.ix_(row_indices, task_indices)], check_input=False).tree_
        return tree, _sample_members(tree, row_indices, tree.apply(points[row_indices]), tree_rng)

    return Forest.from_trees(*zip(*get_executor().map_local(fit_tree, rng.spawn(_TREE_COUNT)), strict=True))


def _sample_members(
    tree: Any, row_indices: np.ndarray, leaf_indices: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return (node, 2 * `_NEIGHBOURS_PER_LEAF`) row indices: from each leaf, and then from a large node above it."""
    node_indices = np.arange(tree.node_count)
    split_indices = np.flatnonzero(tree.children_left >= 0)
    parent_indices = np.zeros(tree.node_count, int)
    parent_indices[tree.children_left[split_indices]] = parent_indices[tree.children_right[split_indices]] = (
        split_indices
    )
    ancestor_indices = np.where(tree.n_node_samples >= _MIN_ANCESTOR_ROWS, node_indices, parent_indices)
    for _ in range(_MIN_ANCESTOR_ROWS.bit_length()):  # Each step doubles the distance that an index can ascend.
        ancestor_indices = ancestor_indices[ancestor_indices]
    # Nodes are numbered depth first, so the rows below a node are contiguous once they are sorted by leaf.
    leaf_sizes = np.bincount(leaf_indices, minlength=tree.node_count)
    source_indices = np.repeat(np.c_[node_indices, ancestor_indices], _NEIGHBOURS_PER_LEAF, 1)
    fractions = (np.tile(np.arange(_NEIGHBOURS_PER_LEAF), 2) + rng.random((tree.node_count, 1))) / _NEIGHBOURS_PER_LEAF
    positions = (leaf_sizes.cumsum() - leaf_sizes)[source_indices] + fractions * tree.n_node_samples[source_indices]
    members = row_indices[np.argsort(leaf_indices, kind="stable")].take(positions.astype(int), mode="clip")
    return np.where(leaf_sizes[:, None] > 0, members, 0).astype(np.int32)


def find_neighbours(forests: tuple[Forest, ...], points: np.ndarray) -> np.ndarray:
    """Return the (row, 2, neighbour) indices of training rows in the leaves of `points`, and in larger nodes."""
    members = np.concatenate([forest.get_leaf_values(points.astype(np.float32)) for forest in forests])
    return members.reshape(*members.shape[:2], 2, -1).transpose(1, 2, 0, 3).reshape(len(points), 2, -1)


def compute_rounding_radii(values: np.ndarray) -> np.ndarray:
    """Return the (row, 2) distances from each of the (row,) `values` halfway to the adjacent ones, or NaN.

    Only values of a comparable frequency count as adjacent, so that a few precise values among rounded ones, or
    among repeated prices, do not make those into spikes.
    """
    observed_mask = ~np.isnan(values)
    distinct_values, indices, counts = np.unique(values[observed_mask], return_inverse=True, return_counts=True)
    distinct_radii = np.zeros((len(counts), 2))
    min_count = 1
    while len(frequent_indices := np.flatnonzero(counts >= min_count)) > 1:
        half_spacings = np.pad(np.diff(distinct_values[frequent_indices]) / 2, 1, mode="edge")
        tied_mask = (counts[frequent_indices] >= 2 * min_count) | (min_count == 1)
        distinct_radii[frequent_indices[tied_mask]] = np.c_[half_spacings[:-1], half_spacings[1:]][tied_mask]
        min_count *= 2
    radii = np.full((len(values), 2), np.nan)
    radii[observed_mask] = distinct_radii[indices]
    return radii


def build_histograms(lower: np.ndarray, upper: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the (row, bin) densities of uniform distributions on (row, neighbour) subintervals of [0, 1].

    A neighbour's probability is its entry of `weights`. Where those sum to less than 1, the remainder is uniform.
    """
    widths = np.maximum((upper - lower) * BIN_COUNT, 1)
    starts = np.clip((lower + upper) * BIN_COUNT / 2 - widths / 2, 0, BIN_COUNT - widths)
    offsets = np.arange(len(lower))[:, None] * (BIN_COUNT + 2)
    increments = np.zeros(len(lower) * (BIN_COUNT + 2))
    for edges, interval_densities in ((starts, weights / widths), (starts + widths, -weights / widths)):
        bin_indices = edges.astype(np.intp)
        next_densities = interval_densities * (edges - bin_indices)
        flat_indices = (offsets + bin_indices).ravel()
        increments += np.bincount(flat_indices, (interval_densities - next_densities).ravel(), len(increments))
        increments += np.bincount(flat_indices + 1, next_densities.ravel(), len(increments))
    densities = BIN_COUNT * increments.reshape(len(lower), -1).cumsum(1)[:, :BIN_COUNT]
    return np.maximum(densities + 1 - weights.sum(1, keepdims=True), 0)
