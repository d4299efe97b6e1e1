"""Cross-validation of complete models."""

from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd
from sklearn import get_config
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline

from copula_ppl._data.alignment import check_index_alignment
from copula_ppl._data.dataset import find_copies
from copula_ppl._data.duplicates import merge_groups
from copula_ppl._data.observations import Observations, read_outputs
from copula_ppl._data.tables import TableLike, read_table
from copula_ppl._estimator import MultiTaskCopula
from copula_ppl._evaluation.scorers import unwrap_estimator
from copula_ppl._evaluation.splits import CrossValidation, Split, check_row_count, create_splits, select_rows
from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl._numerics.occurrences import number_occurrences
from copula_ppl._runtime.executor import create_progress_bar


def compare(
    models: Mapping[Hashable, MultiTaskCopula | Pipeline],
    X: TableLike | None,
    Y: TableLike,
    *,
    cv: CrossValidation = 5,
    groups: TableLike | None = None,
    censored: TableLike | None = None,
) -> pd.DataFrame:
    """Refit both stages of each model on the same folds, and rank the models by held-out joint log score.

    A density is comparable with a probability mass only for an integer output. `models` are not modified.

    Parameters
    ----------
    models
        Models by name, fitted or not: each a `MultiTaskCopula`, or a pipeline that ends in one.
    X, Y, groups, censored
        As for `MultiTaskCopula.fit`. A pipeline's model receives `groups` and `censored` with metadata routing enabled
        or disabled.
    cv
        The number of folds, to which short contiguous blocks of rows or whole groups are assigned round-robin; a
        scikit-learn splitter, such as `TimeSeriesSplit()`; or an iterable of (train, test) row positions or masks.
        Test sets may overlap each other, and need not cover every row.

    Returns
    -------
    pd.DataFrame
        A row for each model, the best first. `log_score` is the mean over all held-out predictions, in nats, and
        `difference` is that less the best model's. `error` and `difference_error` are their standard errors, clustered
        by blocks of rows or of groups; the second is paired. They are NaN if only one row or group is held out.
        `dependence_gain` is the part of `log_score` that the copula adds.
    """
    if not isinstance(models, Mapping) or not models:
        raise ValueError(f"models must be a dict of models by name, such as {{'a': model}}, got {models!r}.")
    for name, model in models.items():
        if not isinstance(_get_final_step(model)[1], MultiTaskCopula):
            raise ValueError(f"models[{name!r}] must be a MultiTaskCopula, or a pipeline that ends in one.")
    check_index_alignment(X=X, Y=Y, censored=censored, groups=groups)
    outputs = read_outputs(Y, censored, groups)
    check_row_count(X, len(outputs))
    folds = _create_fold_assignment(X, outputs)
    splits = create_splits(cv, X, outputs, groups, folds)

    model_scores = []
    with create_progress_bar("Comparing", len(models) * len(splits), "fit") as progress_bar:
        for name, model in models.items():
            split_scores = []
            for split_index, split in enumerate(splits):
                try:
                    split_scores.append(_fit_and_score(clone(model), X, Y, outputs, split))
                except ValueError as error:
                    raise ValueError(
                        f"Model {name!r} failed on fold {split_index}; row numbers are within that fold: {error}"
                    ) from error
                progress_bar.update()
            model_scores.append(np.hstack(split_scores))

    joint_scores, marginal_scores = np.swapaxes(model_scores, 0, 1)
    test_indices = np.concatenate([split.test_indices for split in splits])
    with np.errstate(invalid="ignore"):  # A model may give a row zero probability.
        differences = joint_scores - joint_scores[joint_scores.mean(1).argmax()]
        columns = {
            "log_score": joint_scores.mean(1),
            "error": [_estimate_standard_error(scores, test_indices, folds) for scores in joint_scores],
            "difference": differences.mean(1),
            "difference_error": [_estimate_standard_error(scores, test_indices, folds) for scores in differences],
            "dependence_gain": (joint_scores - marginal_scores).mean(1),
        }
    table = pd.DataFrame(columns, pd.Index(list(models), name="model", tupleize_cols=False))
    return table.sort_values("log_score", ascending=False, kind="stable")


def _create_fold_assignment(X: TableLike | None, outputs: Observations) -> FoldAssignment:
    """Return the source of the default folds and of every standard error: its groups are never divided."""
    try:
        features = read_table(
            np.empty((len(outputs), 0)) if X is None else X, "X", allow_missing=True, allow_dates=True
        )
    except ValueError, TypeError:  # A pipeline may take features that only its transformers can read.
        features = read_table(np.empty((len(outputs), 0)), "X")
    return FoldAssignment(len(outputs), merge_groups(outputs.groups, find_copies(features, outputs)))


def _get_final_step(model: BaseEstimator) -> tuple[str, BaseEstimator]:
    """Return the parameter prefix, such as `"model__"`, and the estimator of the last step of nested pipelines."""
    prefix = ""
    while isinstance(model, Pipeline):
        step_name, model = model.steps[-1]
        prefix += f"{step_name}__"
    return prefix, model


def _fit_and_score(
    model: BaseEstimator, X: TableLike | None, Y: TableLike, outputs: Observations, split: Split
) -> np.ndarray:
    """Fit `model`, and return the test rows' joint log densities and the sums of their marginal ones, as (2, row)."""
    prefix, final_step = _get_final_step(model)
    if get_config()["enable_metadata_routing"]:
        final_step.set_fit_request(censored=True, groups=True)
        prefix = ""
    training_outputs = outputs.take(split.train_indices)
    metadata = {"censored": training_outputs.censored, "groups": training_outputs.groups}
    fit_parameters = {prefix + name: value for name, value in metadata.items() if value is not None}
    model.fit(select_rows(X, split.train_indices), select_rows(Y, split.train_indices), **fit_parameters)

    fitted_model, test_features = unwrap_estimator(model, select_rows(X, split.test_indices))
    joint = fitted_model.predict_dist(test_features)
    test_values = select_rows(Y, split.test_indices)
    test_codes = outputs.take(split.test_indices).censored
    marginal_scores = np.nansum(joint.marginal_log_prob(test_values, test_codes), 1)
    return np.array([joint.log_prob(test_values, test_codes), marginal_scores])


def _estimate_standard_error(scores: np.ndarray, test_indices: np.ndarray, folds: FoldAssignment) -> float:
    """Return the standard error of the mean of `scores`, which belong to the rows `test_indices`.

    The blocks divide only the tested rows. All scores of a row are in its block, so repeats do not shrink the error.
    """
    tested_row_indices, inverse_indices = np.unique(test_indices, return_inverse=True)
    cluster_labels = tested_row_indices if folds.groups is None else folds.groups[tested_row_indices]
    if len(np.unique(cluster_labels)) < 2 or not np.isfinite(scores).all():
        return np.nan
    repeat_indices = number_occurrences(inverse_indices)
    row_scores = np.full((len(tested_row_indices), repeat_indices.max() + 1), np.nan)
    row_scores[inverse_indices, repeat_indices] = scores
    return folds.select_rows(tested_row_indices).estimate_standard_error(row_scores)
