"""The posterior of a model that was built on the working rows, given the rows of every process."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pandas as pd

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.observations import Observations
from copula_ppl._data.sharding import Shard
from copula_ppl._data.weights import split_weights
from copula_ppl._runtime.executor import use_executor
from copula_ppl._runtime.mesh import MeshExecutor
from copula_ppl.inference import Inference, Posterior, ShardedDensity, trace_at_prior_center
from copula_ppl.marginals._base import FittedMarginals, check_scores
from copula_ppl.marginals._inputs import ModelInputs, ObservationLayout
from copula_ppl.marginals._model import MarginalModel, condition_model, pack_observations
from copula_ppl.marginals._normal_scores import (
    Scores,
    assign_score_folds,
    compute_new_scores,
    compute_weighted_scores,
    create_predictive,
    create_refit_inference,
    is_optimism_small,
    sum_optimism,
)
from copula_ppl.marginals._unseen_levels import find_validation_groups
from copula_ppl.marginals.custom._model import UserModel
from copula_ppl.marginals.custom._program import BoundProgram
from copula_ppl.marginals.linear._model import LinearModel
from copula_ppl.marginals.linear._sharded import update_level_coordinates
from copula_ppl.marginals.linear.formula._model import FormulaModel

_FOLD_COUNT = 5

_MIN_UNCORRECTED_LEVEL_ROWS = 100
"""With this many rows a level, correlated noise adds at most about 1% of its covariance to that of the effects."""


def infer_on_shards(
    fitted: FittedMarginals,
    working_dataset: Dataset,
    shard: Shard,
    inference: Inference,
    rng: np.random.Generator,
    executor: MeshExecutor,
) -> tuple[FittedMarginals, Scores]:
    """Return `fitted` with the posterior given all processes' rows, and the out-of-sample scores of `shard`.

    `fitted` is the fit to `working_dataset`, from whose guide inference starts. The result describes those rows too.
    """
    group = executor.process_group
    Y = shard.dataset.outputs
    model = _remove_noise_correction(fitted.model, shard.working_rows.global_row_count)
    with use_executor(executor.local_executor):
        model.check_features(shard.dataset.features, Y.columns)
        inputs = fitted.compute_inputs(shard.dataset.features.values)
        _check_known_levels(model, inputs)
    if isinstance(model, LinearModel):
        model = update_level_coordinates(model, fitted.predictive, inputs, shard, executor)
    reference = condition_model(model, fitted.inputs, working_dataset.outputs, shape=fitted.padded_shape)
    layout = ObservationLayout.from_outputs(Y.values, model.supports_ragged_tasks)
    filled_outputs = _fill_unobserved_tasks(Y, working_dataset.outputs)

    def create_density(excluded_counts: np.ndarray | float) -> ShardedDensity:
        rows = pack_observations(layout, inputs, filled_outputs, Y.frequencies - excluded_counts)
        return ShardedDensity.from_local_rows(reference, rows, len(Y.columns), executor)

    posterior = _infer_posterior(model, create_density(0.0), fitted.posterior, inference, rng)
    predictive = create_predictive(model, posterior, rng)
    with use_executor(executor.local_executor):
        lower, upper, log_scores, optimism = compute_weighted_scores(model, predictive, inputs, Y, leave_out=True)
    optimism_totals, counts = group.sum_arrays("the optimism", [sum_optimism(optimism, Y), Y.observation_counts])
    keeps_groups = shard.group_codes is not None and (
        find_validation_groups(model, fitted.inputs, working_dataset.outputs) is not None
    )
    if keeps_groups or posterior.is_point_estimate or not is_optimism_small(optimism_totals, counts):
        folds = _assign_group_folds(shard, executor) if keeps_groups else assign_score_folds(model, inputs, Y)
        excluded_counts = dict(
            zip(np.unique(folds), split_weights(replace(Y, groups=folds if keeps_groups else None), folds), strict=True)
        )
        for fold in np.unique(group.concatenate_arrays("the folds", np.unique(folds))[0]):
            fold_posterior = create_refit_inference(posterior, predictive).infer_posterior(
                create_density(excluded_counts.get(fold, 0.0)), posterior.guide, rng
            )
            fold_predictive = create_predictive(model, fold_posterior, rng)
            if (mask := folds == fold).any():
                with use_executor(executor.local_executor):
                    (lower[mask], upper[mask]), log_scores[mask] = compute_new_scores(
                        model, fold_predictive, inputs[mask], Y.take(mask)
                    )
    local_scores = Scores(lower, upper)
    check_scores(local_scores, Y)
    *working_bounds, working_log_scores = group.concatenate_arrays(
        "gathering the scores", *(array[shard.working_rows.local_indices] for array in (lower, upper, log_scores))
    )
    fitted = replace(fitted, model=model, posterior=posterior, predictive=predictive)
    return replace(fitted, scores=Scores(*working_bounds), log_scores=working_log_scores), local_scores


def _infer_posterior(
    model: MarginalModel, density: ShardedDensity, initial: Posterior, inference: Inference, rng: np.random.Generator
) -> Posterior:
    posterior = inference.infer_posterior(density, initial.guide, rng)
    settings = model.get_check_settings()
    # A chain of NUTS needs all rows in one process.
    return inference.check_posterior(posterior, density, settings and settings._replace(max_nuts_cost=0), rng)


def _fill_unobserved_tasks(Y: Observations, working_outputs: Observations) -> Observations:
    """Return `Y` with a valid value for each task that it never observes, so that its unused terms are finite."""
    if not (unobserved_mask := np.isnan(Y.values).all(0)).any():
        return Y
    fill_values = np.nanquantile(working_outputs.values, 0.5, axis=0, method="lower")
    return replace(Y, values=np.where(unobserved_mask, fill_values, Y.values))


def _assign_group_folds(shard: Shard, executor: MeshExecutor) -> np.ndarray:
    """Return each local row's fold, which all rows of its group have in every process."""
    assert shard.group_codes is not None
    [working_codes] = executor.process_group.concatenate_arrays(
        "the groups", pd.unique(shard.group_codes[shard.working_rows.local_indices])
    )
    indices = pd.Index(pd.unique(working_codes)).get_indexer(shard.group_codes)
    return np.where(indices >= 0, indices, shard.group_codes).astype(np.int64) % _FOLD_COUNT


def _remove_noise_correction(model: MarginalModel, row_count: int) -> MarginalModel:
    """Return `model` without a correction that describes the working rows, or raise if all rows would need one."""
    if not isinstance(model, FormulaModel):
        return model
    for effects in model.location.groups:
        level_count = len(effects.likelihood.estimate)
        if effects.noise_likelihoods is not None and row_count < _MIN_UNCORRECTED_LEVEL_ROWS * level_count:
            raise ValueError(
                f"With sharded=True, a formula's group that several outputs share needs {_MIN_UNCORRECTED_LEVEL_ROWS} "
                f"rows a level, but {effects.label!r} has {row_count / level_count:.0f}. Make it a categorical feature "
                "of cp.Linear() without a formula, or pass all rows in every process."
            )
    return model.remove_noise_correction()


def _check_known_levels(model: MarginalModel, inputs: ModelInputs) -> None:
    """Raise a ValueError if the rows `inputs` have a level that `model` has no effect for."""
    design = model.level_design
    features = () if design is None else design.categorical_features
    labels = [repr(label) for label, index, count in features if (inputs.features[:, index] >= count).any()]
    if isinstance(model, FormulaModel) and model.find_unseen_rows(inputs).any():
        labels.append("a term of the formula")
    if isinstance(model, UserModel) and model.levels:
        program = BoundProgram(replace(model.program, labels={}), {})
        try:
            trace_at_prior_center(
                lambda: program.run_function(ModelInputs(jnp.asarray(inputs.features)), training=True)
            )
        except IndexError:  # A code is beyond the labels of its column.
            labels.append("a group effect")
        labels += [repr(name) for name, codes in program.levels.items() if not np.isin(codes, model.levels[name]).all()]
    if labels:
        raise ValueError(
            f"With sharded=True, every level needs a working row, but {labels[0]} has too many levels, or combines "
            "several columns. Merge rare levels, give a combination a categorical column of its own, or pass all rows "
            "in every process."
        )
