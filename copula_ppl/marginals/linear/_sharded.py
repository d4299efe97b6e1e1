"""The coordinates of a linear model's level effects, moved from the working rows to the rows of every process.

The coordinates do not change the posterior. But the guide leaves the effects of many levels uncorrelated, which is
accurate only if their coordinates are centred on the likelihood of all rows. Otherwise intervals are too narrow.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from copula_ppl._data.sharding import Shard
from copula_ppl._runtime.executor import use_executor
from copula_ppl._runtime.mesh import MeshExecutor
from copula_ppl.marginals._inputs import ModelInputs
from copula_ppl.marginals._normal_scores import compute_new_scores
from copula_ppl.marginals._predictive import Predictive
from copula_ppl.marginals._regression import Regression
from copula_ppl.marginals._response import TaskSubset
from copula_ppl.marginals.linear._model import LinearModel
from copula_ppl.marginals.linear.formula._group_effects import GroupEffects
from copula_ppl.marginals.linear.formula._model import FormulaModel
from copula_ppl.priors import Evidence

_MAX_ABS_RESIDUAL = 6.0


class _LevelStatistics(NamedTuple):
    """The (subset, level, task, term, term) Gram matrices of a factor's columns, and their products with residuals.

    The two subsets are the working rows and all rows. The residuals are normal scores.
    """

    grams: np.ndarray
    products: np.ndarray

    def select_tasks(self, tasks: TaskSubset) -> _LevelStatistics:
        return _LevelStatistics(*(array[:, :, list(tasks.indices)] for array in self))

    def update_likelihood(self, likelihood: Evidence) -> Evidence:
        """Return the likelihood of (level, task, term) effects in all rows, from their `likelihood` in working rows."""
        traces = np.trace(self.grams[0], axis1=-2, axis2=-1)
        noise_precisions = np.trace(likelihood.precision, axis1=-2, axis2=-1) / np.maximum(traces, 1e-300)
        working_means, means = (np.linalg.pinv(self.grams, 1e-10, hermitian=True) @ self.products[..., None])[..., 0]
        noise_scales = np.where(noise_precisions > 0, noise_precisions, np.inf)[..., None] ** -0.5
        return Evidence(
            likelihood.estimate + noise_scales * (means - working_means),
            likelihood.precision + noise_precisions[..., None, None] * (self.grams[1] - self.grams[0]),
        )


def update_level_coordinates(
    model: LinearModel, predictive: Predictive, inputs: ModelInputs, shard: Shard, executor: MeshExecutor
) -> LinearModel:
    """Return `model` with the coordinates for all shards. `predictive` is its fit to the working rows."""
    if not model.get_level_counts():
        return model
    Y = shard.dataset.outputs
    mean_draw = jax.tree.map(lambda draws: draws.mean(0, keepdims=True), predictive.draws)
    with use_executor(executor.local_executor):
        scores = compute_new_scores(model, replace(predictive, draws=mean_draw, seeds=predictive.seeds[:1]), inputs, Y)
    residuals = np.clip(np.nan_to_num(scores[0].compute_moments()[0]), -_MAX_ABS_RESIDUAL, _MAX_ABS_RESIDUAL)
    weights = Y.frequencies[:, None] * shard.dataset.observed_mask

    def sum_levels(codes: np.ndarray, level_count: int, columns: np.ndarray) -> _LevelStatistics:
        grams, products = [], []
        for rows in (shard.working_rows.local_indices, np.arange(len(Y))):
            matrices = [
                sparse.csr_array((column[rows], (codes[rows].astype(int), rows)), (level_count, len(Y)))
                for column in columns.T
            ]
            products.append(np.stack([matrix @ (weights * residuals) for matrix in matrices], -1))
            gram = [[matrix @ (weights * column[:, None]) for matrix in matrices] for column in columns.T]
            grams.append(np.transpose(gram, (2, 3, 0, 1)))
        return _LevelStatistics(*executor.process_group.sum_arrays("the levels' statistics", [grams, products]))

    statistics = {
        label: sum_levels(inputs.features[:, index], level_count, np.ones((len(Y), 1)))
        for label, index, level_count in model.design.categorical_features
    }
    regressions = {
        name: _update_regression(regression, statistics, is_location=False)
        for name, regression in model.parameter_regressions.items()
    }
    if not isinstance(model, FormulaModel):
        location = _update_regression(model.location, statistics, is_location=True)
        return replace(model, location=location, parameter_regressions=regressions)
    groups = []
    for group in model.location.groups:
        codes, columns = (inputs.derived[f"{name} {group.label}"] for name in ("codes", "columns"))
        groups.append(_update_group(group, sum_levels(codes, len(group.likelihood.estimate), columns)))
    return replace(model, location=replace(model.location, groups=tuple(groups)), parameter_regressions=regressions)


def _update_regression(
    regression: Regression, statistics: dict[str, _LevelStatistics], *, is_location: bool
) -> Regression:
    """Return `regression` with updated level likelihoods. The residuals move only a location's estimates."""
    likelihoods = {}
    for label, likelihood in regression.level_likelihoods.items():
        estimate, precision = (
            statistics[label]
            .select_tasks(regression.tasks)
            .update_likelihood(Evidence(likelihood.estimate[..., None], likelihood.precision[..., None, None]))
        )
        likelihoods[label] = Evidence(estimate[..., 0] if is_location else likelihood.estimate, precision[..., 0, 0])
    return replace(regression, level_likelihoods=likelihoods)


def _update_group(group: GroupEffects, statistics: _LevelStatistics) -> GroupEffects:
    task_count, term_count = group.prior_scales.shape
    estimate, precision = group.likelihood
    is_joint = precision.shape[-1] > term_count  # One block then has the tasks' precisions on its diagonal.
    if is_joint:
        precision = np.einsum("lsisj->lsij", precision.reshape(-1, task_count, term_count, task_count, term_count))
    estimate, precision = statistics.select_tasks(group.tasks).update_likelihood(
        Evidence(estimate.reshape(-1, task_count, term_count), precision)
    )
    if is_joint:
        precision = np.einsum("lsij,st->lsitj", precision, np.eye(task_count))
    return replace(
        group,
        likelihood=Evidence(
            estimate.reshape(group.likelihood.estimate.shape), precision.reshape(group.likelihood.precision.shape)
        ),
    )
