"""The learners of the size of each task's errors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from copula_ppl._numerics.ridge import Ridge, RidgeSmoother, fit_ridge
from copula_ppl._runtime.executor import get_executor
from copula_ppl.marginals.kernels import (
    TREE_COUNT,
    EncodedFeatures,
    Forest,
    PosteriorMean,
    fit_forest,
    fit_kernel_ridge,
)
from copula_ppl.marginals.stacking._linear import blend_with_sparse_fit
from copula_ppl.marginals.stacking._processes import group_tasks
from copula_ppl.storage import register_state

_ERROR_OFFSET = 0.15
"""This fraction of the mean absolute error is added to each, so that errors near zero do not dominate the logarithm."""


@register_state("stacking.scale_learners")
@dataclass(frozen=True)
class ScaleLearners:
    """The learners of the log absolute errors. `linear` replaces a task's kernel regression where that is None."""

    linear: Ridge
    kernel_regressions: tuple[PosteriorMean | None, ...]
    forest: Forest

    def __call__(self, features: EncodedFeatures) -> list[np.ndarray]:
        """Return each learner's (row, task) predictions."""
        points = features.compressed
        linear_predictions = self.linear(features.scale_terms)
        kernel_predictions = linear_predictions.copy()
        regressions = {task: mean for task, mean in enumerate(self.kernel_regressions) if mean is not None}
        keys = [np.r_[mean.kernel.relevance, mean.points.ravel()].tobytes() for mean in regressions.values()]
        for indices in group_tasks(keys):  # Each distinct kernel is evaluated once.
            task_indices = np.array(list(regressions))[indices]
            weights = np.stack([regressions[task].weights for task in task_indices], 1)
            kernel_predictions[:, task_indices] = regressions[task_indices[0]]._replace(weights=weights)(points)
        return [linear_predictions, kernel_predictions, self.forest(points)]


def fit_scale_learners(
    features: EncodedFeatures,
    errors: np.ndarray,
    relevances: Sequence[np.ndarray],
    folds: np.ndarray,
    prior_factors: np.ndarray,
    rng: np.random.Generator,
) -> tuple[ScaleLearners, list[np.ndarray]]:
    """Return the learners of the centred log absolute (row, task) `errors`, and each one's held-out predictions.

    `prior_factors` multiply the prior scales of the linear learner's first weights. `relevances` are the metrics of
    the tasks' kernel regressions.
    """
    points = features.compressed
    log_errors = np.log(np.abs(errors) + _ERROR_OFFSET * np.nanmean(np.abs(errors), 0) + 1e-12)
    log_errors -= np.nanmean(log_errors, 0)
    observed_mask = ~np.isnan(log_errors)
    factors = np.pad(prior_factors, (0, features.scale_terms.shape[1] - len(prior_factors)), constant_values=1)
    smoother = RidgeSmoother(features.scale_terms * factors, folds)
    linear_learner, linear_predictions = blend_with_sparse_fit(smoother, log_errors, *fit_ridge(smoother, log_errors))
    linear_learner = linear_learner._replace(weights=linear_learner.weights * factors[:, None])

    def fit_kernel_regressions(item: tuple[np.ndarray, np.random.Generator]) -> dict[int, PosteriorMean]:
        task_indices, group_rng = item
        row_mask = observed_mask[:, task_indices[0]]
        entries = np.ix_(row_mask, task_indices)
        means, kernel_predictions[entries] = fit_kernel_ridge(
            points[row_mask], log_errors[entries], folds[row_mask], relevances[task_indices[0]], group_rng
        )
        return dict(zip(task_indices, means, strict=True))

    kernel_predictions = linear_predictions.copy()
    groups = group_tasks(
        [mask.tobytes() + metric.tobytes() for mask, metric in zip(observed_mask.T, relevances, strict=True)]
    )
    results = get_executor().map_local(fit_kernel_regressions, zip(groups, rng.spawn(len(groups)), strict=True))
    regressions = {task: mean for result in results for task, mean in result.items()}

    # Log errors are noisy, so the leaves grow with the rows. More tasks make the splits reliable in smaller leaves.
    min_leaf_rows = int(np.clip(min(len(errors), 4000) / (40 * errors.shape[1] ** 0.5), 4, 40))
    reference = (linear_predictions + kernel_predictions) / 2
    filled_targets = np.where(observed_mask, log_errors, reference)
    forest, forest_predictions = fit_forest(points, filled_targets, folds, TREE_COUNT, min_leaf_rows, rng, reference)
    learners = ScaleLearners(linear_learner, tuple(regressions[task] for task in sorted(regressions)), forest)
    return learners, [linear_predictions, kernel_predictions, forest_predictions]
