"""Extremely randomised forests and boosted trees of several tasks, with predictions that leave out each row's fold."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn import config_context
from sklearn.tree import ExtraTreeRegressor

from copula_ppl.storage import register_state

TREE_COUNT = 64
"""The size of a full forest. A held-out prediction averages a quarter of its trees."""

_PART_COUNT = 4
"""The folds are merged into this many parts, and each tree leaves out one part."""

_MAX_TREE_ROWS = 4000
"""Each tree is fitted to a sample of at most this many rows, which bounds its time and its stored size."""

_MAX_SPLIT_COLUMNS = 6
"""The splits of more tasks follow this many random projections (Joly et al., 2014), which bounds their cost."""

_SHRINKAGE_ROWS = np.array([0, 3, 10, 30, 100, 1000], np.float32)
"""The candidates for hierarchical shrinkage (Agarwal et al., 2022), which halves the splits of a node of this size."""

_POOLING_WEIGHT = 1.0
"""The weight of all tasks' mean log error in a task's choice of shrinkage."""

_MIN_ERROR_REDUCTION = 0.002
_MIN_BOOSTING_ERROR_REDUCTION = 0.01
_SINGLE_TASK_FACTOR = 8
"""The mean fraction of the squared error that a screening forest, or the costlier boosting, must remove. A single task
suffices if it gains this multiple of that."""

_MAX_BOOSTING_STAGES = 8
_STAGE_ROUND_COUNT = 10
"""The held-out error of boosting is checked after each stage of this many rounds."""

_MAX_BOOSTING_ROWS = 1000
_BOOSTING_LEAF_COUNT = 8
_LEARNING_RATE = 0.2
_LEAF_PRIOR_ROWS = 5
"""The settings of a boosted tree. A leaf's value is shrunk as if it had this many more rows, with no residual."""

_DESCENT_STEP_COUNT = 4
"""The steps down the trees between two checks for rows that have reached a leaf."""


@register_state("stacking.forest")
class Forest(NamedTuple):
    """The concatenated nodes of all trees. Both children of a leaf are the leaf itself. `values` is (node, task)."""

    root_indices: np.ndarray
    children: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray
    values: np.ndarray

    def __call__(self, X: np.ndarray) -> np.ndarray:
        chunk_size = max(2**18 // (len(self.root_indices) * self.values.shape[1]), 1)
        starts = range(0, len(X), chunk_size)
        return np.concatenate(
            [self._predict_chunk(X[start : start + chunk_size].astype(np.float32)) for start in starts]
        )

    @classmethod
    def from_trees(cls, trees: Sequence[Any], node_values: Sequence[np.ndarray]) -> Forest:
        """Return the forest of these scikit-learn `tree_` objects, with each one's (node, column) values."""
        root_indices = np.cumsum([0, *(tree.node_count for tree in trees[:-1])], dtype=np.int32)
        children = np.concatenate([np.c_[tree.children_left, tree.children_right] for tree in trees])
        offsets = np.repeat(root_indices, [tree.node_count for tree in trees])[:, None]
        return cls(
            root_indices,
            np.where(children < 0, np.arange(len(children))[:, None], children + offsets).astype(np.int32),
            np.concatenate([np.maximum(tree.feature, 0) for tree in trees]).astype(np.int32),
            np.concatenate([tree.threshold for tree in trees]),
            np.concatenate(node_values),
        )

    def _predict_chunk(self, X: np.ndarray) -> np.ndarray:
        return self.get_leaf_values(X).mean(0, dtype=float)

    def get_leaf_values(self, X: np.ndarray) -> np.ndarray:
        """Return the (tree, row, column) values of the leaves of the float32 rows `X`."""
        # The (tree, row) pairs are ordered by tree, so that the nodes in use stay in the cache.
        leaf_indices = np.repeat(self.root_indices, len(X))
        row_offsets = np.tile(np.arange(len(X)) * X.shape[1], len(self.root_indices))
        node_indices = leaf_indices.astype(np.intp)
        pair_indices = np.arange(len(leaf_indices))
        flat_features = X.ravel()
        while len(node_indices):
            for _ in range(_DESCENT_STEP_COUNT):
                split_values = flat_features.take(row_offsets + self.features.take(node_indices))
                right_mask = split_values > self.thresholds.take(node_indices)
                parent_indices = node_indices
                node_indices = self.children.take(2 * node_indices + right_mask).astype(np.intp)
            leaf_indices[pair_indices] = node_indices
            active_indices = np.flatnonzero(node_indices != parent_indices)
            node_indices = node_indices.take(active_indices)
            pair_indices = pair_indices.take(active_indices)
            row_offsets = row_offsets.take(active_indices)
        return self.values.take(leaf_indices, 0).reshape(len(self.root_indices), len(X), -1)


def get_screening_tree_count(row_count: int) -> int:
    """Return the size of a forest that only informs a decision. With many rows, fewer trees reveal a signal."""
    return 16 if row_count < _MAX_TREE_ROWS // 2 else 8


def fit_forest(
    X: np.ndarray,
    Y: np.ndarray,
    folds: np.ndarray,
    tree_count: int,
    min_leaf_rows: int,
    rng: np.random.Generator,
    reference: np.ndarray | None = None,
) -> tuple[Forest, np.ndarray]:
    """Return the forest, and each row's prediction by the quarter of the trees that left out its fold.

    If its first trees do not improve on other learners' held-out (row, task) `reference`, it gets no more.
    """
    X = np.ascontiguousarray(X, np.float32)
    Y = Y.astype(np.float32)
    fold_codes = np.unique(folds, return_inverse=True)[1]
    random_state = np.random.RandomState(rng.integers(2**31))
    trees = []
    increments = []
    parent_counts = []
    prediction_sums = np.zeros((len(Y), len(_SHRINKAGE_ROWS), Y.shape[1]), np.float32)
    for repeat_count in range(1, tree_count // _PART_COUNT + 1):
        part_codes = rng.permutation(fold_codes.max() + 1)[fold_codes] % _PART_COUNT
        for part in range(_PART_COUNT):
            validation_mask = part_codes == part
            row_indices = _sample_rows(np.flatnonzero(~validation_mask), _MAX_TREE_ROWS, rng)
            tree, means = _fit_tree(X[row_indices], Y[row_indices], random_state, min_samples_leaf=min_leaf_rows)
            parents = _find_parents(tree)
            trees.append(tree)
            increments.append(np.vstack([means[:1], (means - means[parents])[1:]]))
            parent_counts.append(np.r_[np.inf, tree.n_node_samples[parents[1:]]].astype(np.float32)[:, None])
            shrunk_increments = increments[-1][:, None] / (1 + _SHRINKAGE_ROWS / parent_counts[-1])[..., None]
            paths = tree.decision_path(X[validation_mask]).astype(np.float32)
            prediction_sums[validation_mask] += (paths @ shrunk_increments.reshape(len(means), -1)).reshape(
                -1, *prediction_sums.shape[1:]
            )
        if (
            reference is not None
            and len(trees) == get_screening_tree_count(len(Y))
            and not _is_improvement(_choose_shrinkage(prediction_sums / repeat_count, Y)[1], reference, Y)
        ):
            break
    shrinkage_rows, predictions = _choose_shrinkage(prediction_sums / repeat_count, Y)
    forest = Forest.from_trees(trees, increments)
    forest.values[:] /= 1 + shrinkage_rows / np.concatenate(parent_counts)
    _accumulate_increments(forest)
    return forest, predictions.astype(float)


def fit_boosted_trees(
    X: np.ndarray, Y: np.ndarray, folds: np.ndarray, reference: np.ndarray, rng: np.random.Generator
) -> tuple[Forest, np.ndarray]:
    """Return the average of four gradient-boosted sequences of trees, and each row's held-out prediction.

    Boosting stops when the held-out error does, or early if it adds nothing to the held-out (row, task) `reference`.
    """
    X = np.ascontiguousarray(X, np.float32)
    Y = Y.astype(np.float32)
    part_codes = np.unique(folds, return_inverse=True)[1] % _PART_COUNT
    validation_masks = part_codes == np.arange(part_codes.max() + 1)[:, None]
    training_indices = [np.flatnonzero(~mask) for mask in validation_masks]
    random_state = np.random.RandomState(rng.integers(2**31))
    fitted_values = np.zeros((len(validation_masks), *Y.shape), np.float32)
    min_leaf_rows = int(np.clip(len(Y) // 100, 3, 10))
    trees = []
    node_values = []
    best_loss = np.inf
    previous_loss = np.log(Y.var(0, dtype=float) + 1e-300).mean()
    for stage in range(_MAX_BOOSTING_STAGES):
        for _ in range(_STAGE_ROUND_COUNT):
            for part_values, indices in zip(fitted_values, training_indices, strict=True):
                row_indices = _sample_rows(indices, min(_MAX_BOOSTING_ROWS, int(0.8 * len(indices)) + 1), rng)
                residuals = Y[row_indices] - part_values[row_indices]
                tree, means = _fit_tree(
                    X[row_indices],
                    residuals,
                    random_state,
                    min_samples_leaf=min_leaf_rows,
                    max_leaf_nodes=_BOOSTING_LEAF_COUNT,
                    splitter="best",
                )
                trees.append(tree)
                node_values.append(
                    means * (_LEARNING_RATE / (1 + _LEAF_PRIOR_ROWS / tree.n_node_samples[:, None])).astype(np.float32)
                )
                part_values += node_values[-1].take(tree.apply(X), 0)
        predictions = fitted_values[part_codes, np.arange(len(Y))].astype(float)
        loss = np.log(((Y - predictions) ** 2).mean(0) + 1e-300).mean()
        if not stage or loss < best_loss:
            best_loss, best_predictions, tree_count = loss, predictions, len(trees)
        if loss > previous_loss - _MIN_ERROR_REDUCTION:
            break
        min_reduction = _MIN_BOOSTING_ERROR_REDUCTION if stage else _MIN_ERROR_REDUCTION
        if not _is_improvement(predictions, reference, Y, min_reduction):
            break
        previous_loss = loss
    forest = Forest.from_trees(trees[:tree_count], node_values[:tree_count])
    forest.values[:] *= tree_count / len(validation_masks)  # A `Forest` averages its trees.
    return forest, best_predictions


def _sample_rows(row_indices: np.ndarray, max_count: int, rng: np.random.Generator) -> np.ndarray:
    return row_indices if len(row_indices) <= max_count else rng.choice(row_indices, max_count, replace=False)


def _fit_tree(
    X: np.ndarray, Y: np.ndarray, random_state: np.random.RandomState, **settings: int | str
) -> tuple[Any, np.ndarray]:
    """Return the `tree_` of an `ExtraTreeRegressor` with these `settings`, and its (node, task) means of `Y`."""
    is_projected = Y.shape[1] > _MAX_SPLIT_COLUMNS
    split_targets = Y @ random_state.normal(size=(Y.shape[1], _MAX_SPLIT_COLUMNS // 2)) if is_projected else Y
    regressor = ExtraTreeRegressor(
        max_features=choose_split_feature_fraction(X.shape[1]), random_state=random_state, **settings
    )
    with config_context(skip_parameter_validation=True):
        tree = regressor.fit(X, split_targets, check_input=False).tree_
    if not is_projected:
        return tree, tree.value[:, :, 0].astype(np.float32)
    return tree, tree.decision_path(X).astype(np.float32).T @ Y / tree.n_node_samples[:, None].astype(np.float32)


def _find_parents(tree: Any) -> np.ndarray:
    """Return each node's parent, and 0 for the root."""
    parents = np.zeros(tree.node_count, int)
    split_indices = np.flatnonzero(tree.children_left >= 0)
    parents[tree.children_left[split_indices]] = parents[tree.children_right[split_indices]] = split_indices
    return parents


def _accumulate_increments(forest: Forest) -> None:
    """Replace each node's value, in place, by the sum along the path from its root."""
    node_indices = forest.root_indices
    while len(node_indices := node_indices[forest.children[node_indices, 0] != node_indices]):
        child_indices = forest.children[node_indices]
        forest.values[child_indices] += forest.values[node_indices, None]
        node_indices = child_indices.ravel()


def _choose_shrinkage(predictions: np.ndarray, Y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each task's shrinkage, and its (row, task) entries of the (row, shrinkage, task) `predictions`."""
    log_errors = np.log(((predictions - Y[:, None]) ** 2).mean(0, dtype=float) + 1e-300)
    indices = (log_errors + _POOLING_WEIGHT * log_errors.mean(1, keepdims=True)).argmin(0)
    return _SHRINKAGE_ROWS[indices], predictions[:, indices, np.arange(Y.shape[1])]


def _is_improvement(
    predictions: np.ndarray, reference: np.ndarray, Y: np.ndarray, min_reduction: float = _MIN_ERROR_REDUCTION
) -> bool:
    """Return whether a blend of the (row, task) `predictions` and `reference` has a lower error than `reference`."""
    differences = predictions - reference
    residuals = Y - reference
    covariances = np.maximum((differences * residuals).sum(0), 0)
    reductions = covariances**2 / ((differences**2).sum(0) * (residuals**2).sum(0) + 1e-300)
    threshold = min_reduction + 0.5 / len(Y)  # The second term is the mean reduction by chance.
    return bool(reductions.mean() > threshold or reductions.max() > _SINGLE_TASK_FACTOR * threshold)


def choose_split_feature_fraction(feature_count: int) -> float:
    """Return the fraction of the features that a split tries: half of them, but at least 10 and at most 20.

    More candidates find the relevant features more often. Fewer are faster and decorrelate the trees.
    """
    return min(max(feature_count / 2, 10), 20, feature_count) / feature_count
