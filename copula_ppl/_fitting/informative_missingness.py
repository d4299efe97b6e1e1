"""Missing values that depend on the other outputs, which bias stage 1 unless it is refitted through the copula.

Under a Gaussian copula, all that a row's other outputs imply about one task's score passes through one linear index
of their scores. So a task with informative missingness is refitted on its likelihood given that index, whose
correlation with the task is inferred with the marginal. Those conditional likelihoods multiply to the joint one.
"""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.expansion import resample_row_indices
from copula_ppl._data.observations import AuxiliaryIndexMoments
from copula_ppl._numerics.cross_validation import compute_serial_correlation
from copula_ppl.dependence import impute_scores, latent_correlation
from copula_ppl.inference import SVI, Inference
from copula_ppl.marginals import FittedMarginals, Marginals, Scores

MIN_Z_STATISTIC = 2.5
"""The standard errors by which the other outputs must differ between a task's missing and observed rows."""

FALSE_POSITIVE_RATE = 0.001
"""The probability that random missingness makes the default replace its stack or mixture by the linear refit."""

MIN_ROWS = 5
_MIN_PREDICTOR_STD = 0.01
"""If no other output's score varies this much where a task is observed, their correlation is not identified."""

_IMPUTATION_COUNT = 16
_MAX_AUTOCORRELATION = 0.95
_MIN_VARIANCE_FRACTION = 0.1
"""A floor under an index's variance, since moments taken pair by pair need not be positive definite."""


def refit_informative_missingness(
    marginals: Marginals,
    fitted: FittedMarginals,
    dataset: Dataset,
    inference: Inference,
    rng: np.random.Generator,
) -> tuple[FittedMarginals, Dataset]:
    """Return the marginals, refitted if any missingness is informative, and the dataset that they used."""
    observed_mask = dataset.observed_mask
    if observed_mask.all() or dataset.outputs.frequencies @ (observed_mask.sum(1) > 1) < MIN_ROWS:
        return fitted, dataset
    row_indices = resample_row_indices(dataset.outputs)
    is_refit_costly = fitted.is_flexible_choice
    z_statistics = _compute_z_statistics(
        _select_scores(fitted.scores, row_indices),
        observed_mask[row_indices],
        allow_for_autocorrelation=is_refit_costly,
    )
    task_indices = [task for task, z_statistic in z_statistics.items() if z_statistic > MIN_Z_STATISTIC]
    if not task_indices:
        return fitted, dataset
    if is_refit_costly and max(z_statistics.values()) < -ndtri(
        FALSE_POSITIVE_RATE / (4 * len(z_statistics))
    ):  # Two two-sided tests a task.
        return fitted, dataset
    # The first indices come from biased scores, so they are recomputed after one refit.
    for method in (SVI(num_samples=200), inference):
        outputs = replace(
            dataset.outputs,
            index_moments=_compute_auxiliary_indices(fitted.scores, observed_mask, row_indices, task_indices, rng),
        )
        dataset = replace(dataset, outputs=outputs)
        fitted = marginals.fit_marginals(dataset, method, rng)
    return fitted, dataset


def extend_auxiliary_indices(
    scores: Scores, dataset: Dataset, new_scores: Scores, new_observed_mask: np.ndarray, rng: np.random.Generator
) -> AuxiliaryIndexMoments:
    """Return the moments at new rows of the auxiliary indices of `dataset`, estimated from its `scores`."""
    observed_mask = dataset.observed_mask
    tasks = np.argsort(-observed_mask.sum(0), kind="stable")
    index_moments = _compute_auxiliary_indices(
        Scores(*map(np.vstack, zip(scores, new_scores, strict=True))),
        np.vstack([observed_mask, new_observed_mask]),
        resample_row_indices(dataset.outputs),
        tasks[dataset.outputs.auxiliary_index_mask[tasks]].tolist(),
        rng,
    )
    return AuxiliaryIndexMoments(*(np.asarray(moments)[len(dataset) :] for moments in index_moments))


def _select_scores(scores: Scores, row_indices: np.ndarray) -> Scores:
    return Scores(*(bound[row_indices] for bound in scores))


def _compute_z_statistics(
    scores: Scores, observed_mask: np.ndarray, allow_for_autocorrelation: bool
) -> dict[int, float]:
    """Return the z statistic of each task's missingness against its prediction from the others, most complete first.

    With `allow_for_autocorrelation`, the standard errors allow for runs of missing values in a time series.
    """
    mean_scores = scores.compute_moments()[0]
    z_statistics = {}
    products = mean_scores.T @ mean_scores / np.maximum(observed_mask.T @ observed_mask.astype(float), 1)
    for task in np.argsort(-observed_mask.sum(0), kind="stable"):
        task_mask = observed_mask[:, task]
        predictor_indices = np.flatnonzero(
            (observed_mask[task_mask].sum(0) >= MIN_ROWS) & (observed_mask[~task_mask].sum(0) >= MIN_ROWS)
        )
        if not (mean_scores[task_mask][:, predictor_indices].std(0) > _MIN_PREDICTOR_STD).any():
            continue
        weights = _fit_index_weights(mean_scores[task_mask][:, predictor_indices], mean_scores[task_mask, task])
        predictable_mask = observed_mask[:, predictor_indices].any(1)
        task_mask = task_mask[predictable_mask]
        row_weights = observed_mask[predictable_mask][:, predictor_indices] * weights
        covariance = products[np.ix_(predictor_indices, predictor_indices)]
        # An index of fewer outputs varies less, so unless it is scaled, tasks missing together look informative.
        variance = np.maximum(
            (row_weights @ covariance * row_weights).sum(1),
            _MIN_VARIANCE_FRACTION * row_weights**2 @ np.diag(covariance),
        )
        auxiliary_index = (mean_scores[:, predictor_indices] @ weights)[predictable_mask] / np.sqrt(variance + 1e-300)
        moments = np.c_[auxiliary_index, (auxiliary_index - auxiliary_index.mean()) ** 2]
        standard_errors = moments.std(0) * np.sqrt(1 / task_mask.sum() + 1 / (~task_mask).sum()) + 1e-300
        if allow_for_autocorrelation:  # The product of two autoregressions has the product of their correlations.
            autocorrelation = np.clip(
                compute_serial_correlation(auxiliary_index[:, None]) * compute_serial_correlation(task_mask[:, None]),
                0,
                _MAX_AUTOCORRELATION,
            )
            standard_errors *= np.sqrt((1 + autocorrelation) / (1 - autocorrelation))
        z_statistics[int(task)] = float(
            (np.abs(moments[task_mask].mean(0) - moments[~task_mask].mean(0)) / standard_errors).max()
        )
    return z_statistics


def _compute_auxiliary_indices(
    scores: Scores, observed_mask: np.ndarray, row_indices: np.ndarray, tasks: list[int], rng: np.random.Generator
) -> AuxiliaryIndexMoments:
    """Return each row's index moments. The indices are estimated from `row_indices`, which repeat weighted rows."""
    row_counts = np.bincount(row_indices, minlength=len(observed_mask))
    index_moments = AuxiliaryIndexMoments(np.zeros(observed_mask.shape), np.ones(observed_mask.shape))
    correlation = latent_correlation(*_select_scores(scores, row_indices), rng)
    mean_scores = scores.compute_moments()[0]
    for position, task in enumerate(tasks):
        task_mask = observed_mask[:, task]
        predictor_indices = np.setdiff1d(np.flatnonzero(observed_mask[task_mask].any(0)), tasks[position:])
        if not len(predictor_indices):
            continue
        covariance = correlation[np.ix_(predictor_indices, predictor_indices)]
        imputations = impute_scores(
            scores.lower[task_mask][:, predictor_indices],
            scores.upper[task_mask][:, predictor_indices],
            covariance,
            _IMPUTATION_COUNT,
            rng,
        )
        repeated_indices = np.repeat(np.arange(task_mask.sum()), row_counts[task_mask])
        weights = _fit_index_weights(
            imputations.mean(0)[repeated_indices], mean_scores[task_mask, task][repeated_indices]
        )
        auxiliary_index = imputations @ weights / np.sqrt(weights @ covariance @ weights + 1e-300)
        index_moments.mean[task_mask, task] = auxiliary_index.mean(0)
        index_moments.variance[task_mask, task] = np.minimum(auxiliary_index.var(0), 1 - 1e-9)
    return index_moments


def _fit_index_weights(predictors: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Return the ridge weights of one task's `score` on other tasks', with one pseudo-observation per predictor."""
    centred_predictors = predictors - predictors.mean(0)
    return np.linalg.solve(
        centred_predictors.T @ centred_predictors + predictors.shape[1] * np.eye(predictors.shape[1]),
        centred_predictors.T @ score,
    )
