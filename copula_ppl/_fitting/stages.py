"""The order of a fit: marginals, normal scores, dependence."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.expansion import find_identifying_patterns, resample_row_indices
from copula_ppl._data.tables import Table
from copula_ppl._fitting.informative_missingness import refit_informative_missingness
from copula_ppl._fitting.joint_posterior import fit_jointly
from copula_ppl.dependence import Dependence, DependenceModel, JointDependence
from copula_ppl.inference import Inference
from copula_ppl.marginals import FittedMarginals, Marginals, Scores, WarmStart, couple_tasks


class FitResult(NamedTuple):
    """The fitted marginals, and the rows of the dataset that they used."""

    marginals: FittedMarginals
    dataset: Dataset


class PreviousFit(NamedTuple):
    """The two stages of the fit that a warm start begins from; None for a cold fit."""

    marginals: WarmStart | None = None
    dependence: DependenceModel | None = None


def fit_marginals_and_dependence(
    marginals: Marginals,
    dependence: Dependence | JointDependence,
    dataset: Dataset,
    inference: Inference,
    rng: np.random.Generator,
    warm_start_from: PreviousFit,
) -> FitResult:
    """Fit `marginals`, and `dependence` in place."""
    dependence.check_features(dataset.features)
    if isinstance(dependence, JointDependence):
        return FitResult(fit_jointly(marginals, dependence, dataset, inference, rng), dataset)
    return fit_two_stage(marginals, dependence, dataset, inference, rng, warm_start_from)


def fit_two_stage(
    marginals: Marginals,
    dependence: Dependence,
    dataset: Dataset,
    inference: Inference,
    rng: np.random.Generator,
    warm_start_from: PreviousFit,
) -> FitResult:
    """Fit the marginals, and then `dependence` in place to their out-of-sample normal scores."""
    fitted, dataset = fit_first_stage(marginals, dependence, dataset, inference, rng, warm_start_from.marginals)
    return FitResult(fit_second_stage(fitted, dependence, dataset, warm_start_from.dependence), dataset)


def fit_first_stage(
    marginals: Marginals,
    dependence: Dependence,
    dataset: Dataset,
    inference: Inference,
    rng: np.random.Generator,
    warm_start_from: WarmStart | None = None,
) -> FitResult:
    """Fit the marginals. On a large table they may use only a subset of the rows."""
    fitted = marginals.fit_marginals(dataset, inference, rng, warm_start_from)
    if (row_indices := fitted.rows) is not None:
        dataset = dataset.select_rows(row_indices)
    if dependence.predicts_missing_outputs:
        fitted, dataset = refit_informative_missingness(marginals, fitted, dataset, inference, rng)
    return FitResult(replace(fitted, rows=row_indices), dataset)


def fit_second_stage(
    fitted: FittedMarginals,
    dependence: Dependence,
    dataset: Dataset,
    warm_start_from: DependenceModel | None = None,
    working_fraction: float = 1.0,
) -> FittedMarginals:
    """Fit `dependence` in place to the scores of `fitted`, and return `fitted` with its tasks' draws coupled.

    `dataset` holds `working_fraction` of the rows that the posterior is conditioned on.
    """
    fitted = couple_tasks(fitted, dataset, not dependence.predicts_missing_outputs, working_fraction)

    # The normal scores. A discrete, censored or missing output has an interval of them.
    features, scores = _expand_scores(dataset.features, fitted.scores)
    lower_scores, upper_scores = (Table(bound, dataset.outputs.columns) for bound in scores)

    # Stage 2: the dependence.
    previous_dependence = warm_start_from if isinstance(warm_start_from, Dependence) else None
    dependence.fit(features, lower_scores, upper_scores, like=previous_dependence)
    return fitted


def _expand_scores(X: Table, scores: Scores) -> tuple[Table, Scores]:
    """Return the features and scores of the observations that weighted rows stand for, by `resample_row_indices`."""
    if X.weights is None:
        return X, scores
    row_indices = resample_row_indices(X)
    patterns = find_identifying_patterns(X) if X.groups is None else None
    X = replace(X.take(row_indices), weights=None, patterns=None if patterns is None else patterns[row_indices])
    return X, Scores(*(bound[row_indices] for bound in scores))
