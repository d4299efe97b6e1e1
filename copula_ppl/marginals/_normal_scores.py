"""Out-of-sample normal scores of the training outputs, which are the input of stage 2."""

from typing import NamedTuple

import numpy as np

from copula_ppl._data.observations import Observations
from copula_ppl._data.weights import split_weights
from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl._numerics.truncated_normal import compute_truncated_moments
from copula_ppl.inference import MAP, SVI, Posterior
from copula_ppl.marginals._inputs import ModelInputs, ObservationLayout
from copula_ppl.marginals._mixture_scores import score_observations
from copula_ppl.marginals._model import MarginalModel, condition_model
from copula_ppl.marginals._predictive import Predictive
from copula_ppl.marginals._unseen_levels import find_validation_groups
from copula_ppl.storage import register_state

PREDICTIVE_DRAW_COUNT = 100
"""Posterior draws in the predictive mixture."""

MAX_OPTIMISM = 0.2
"""Importance weights are used while leaving a value out costs less than this, in mean nats per value of each task."""


_MAX_OBSERVATION_OPTIMISM = 3
"""The cap, in nats, on one observation's part in that mean, so that a single outlier forces no refit."""

_MAX_ABS_SCORE = 1e3
"""Replaces an infinite bound, so that every interval has a finite width."""

_MIN_INTERVAL_WIDTH = 1e-6
"""A narrower interval of scores counts as a point, because cancellation makes its mass inaccurate."""

_MIN_CALIBRATION_COUNT = 10
"""The observations that a task needs before the mean and the standard deviation of its scores are tested."""


def create_predictive(model: MarginalModel, posterior: Posterior, rng: np.random.Generator) -> Predictive:
    """Return the posterior predictive of `model`, as a mixture of at most `PREDICTIVE_DRAW_COUNT` draws."""
    draw_count = min(PREDICTIVE_DRAW_COUNT, int(np.prod(posterior.shape)))
    seeds = rng.integers(2**32, size=(draw_count, 2), dtype=np.uint32)
    return Predictive(model, posterior.thin_draws(draw_count), seeds, stratifies_levels=True)


@register_state("marginals.scores")
class Scores(NamedTuple):
    """The (row, task) intervals of normal scores: a point for an exact continuous value, the real line if missing."""

    lower: np.ndarray
    upper: np.ndarray

    def compute_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean of each score and of its square, for a standard normal within the interval."""
        lower, upper = np.clip(self, -_MAX_ABS_SCORE, _MAX_ABS_SCORE)
        mean, variance = compute_truncated_moments(lower, upper)
        point_mask = upper - lower < _MIN_INTERVAL_WIDTH
        return np.where(point_mask, lower, mean), np.where(point_mask, lower**2, variance + mean**2)


def compute_out_of_sample_scores(
    model: MarginalModel,
    posterior: Posterior,
    predictive: Predictive,
    X: ModelInputs,
    Y: Observations,
    rng: np.random.Generator,
    shape: tuple[int, int],
) -> tuple[Scores, np.ndarray]:
    """Return the (row, task) out-of-sample normal scores and log likelihoods.

    They come from leave-one-out importance weights. With groups whose effects are not in the model, a point estimate or
    influential rows, they come from a refit without each fold.
    """
    lower, upper, log_scores, optimism = compute_weighted_scores(model, predictive, X, Y, True, shape[1])
    is_point_estimate = posterior.is_point_estimate  # One draw has no importance weights.
    is_reliable = is_optimism_small(sum_optimism(optimism, Y), Y.observation_counts)
    if is_reliable and not is_point_estimate and find_validation_groups(model, X, Y) is None:
        return Scores(lower, upper), log_scores
    folds = assign_score_folds(model, X, Y)
    refit_inference = create_refit_inference(posterior, predictive)
    for fold, excluded_counts in zip(np.unique(folds), split_weights(Y, folds), strict=True):
        validation_mask = folds == fold
        # Masking the rows keeps every shape, so the refit traces nothing.
        fold_predictive = create_predictive(
            model,
            refit_inference.infer_posterior(condition_model(model, X, Y, excluded_counts, shape), posterior.guide, rng),
            rng,
        )
        (lower[validation_mask], upper[validation_mask]), log_scores[validation_mask] = compute_new_scores(
            model, fold_predictive, X[validation_mask], Y.take(validation_mask), shape[1]
        )
    return Scores(lower, upper), log_scores


def sum_optimism(optimism: np.ndarray, Y: Observations) -> np.ndarray:
    """Return each task's total of the (row, task) leave-one-out `optimism`."""
    return Y.frequencies @ np.nan_to_num(np.minimum(optimism, _MAX_OBSERVATION_OPTIMISM))


def is_optimism_small(totals: np.ndarray, observation_counts: np.ndarray) -> bool:
    """Return whether importance weights are reliable. A task with few observations does not justify refitting all."""
    return bool((totals / np.maximum(observation_counts, observation_counts.mean())).max() <= MAX_OPTIMISM)


def create_refit_inference(posterior: Posterior, predictive: Predictive) -> MAP | SVI:
    """Return the method of a refit without one fold, which starts from `posterior`."""
    if posterior.is_point_estimate:
        return MAP(tolerance=1e-2)
    return SVI(num_samples=predictive.draw_count, max_steps=12, tolerance=1e-2)


def assign_score_folds(model: MarginalModel, X: ModelInputs, Y: Observations) -> np.ndarray:
    """Return each row's fold. The rows of a level with a pooled effect are divided among the folds."""
    finest_codes = max(model.get_level_codes(X), key=np.max, default=None)
    folds = FoldAssignment(len(Y), find_validation_groups(model, X, Y))
    return folds.assign_task_folds(
        ~np.isnan(Y.values), level_codes=None if finest_codes is None else finest_codes.astype(int)
    )


def compute_new_scores(
    model: MarginalModel, predictive: Predictive, X: ModelInputs, Y: Observations, minibatch_size: int | None = None
) -> tuple[Scores, np.ndarray]:
    """Return the (row, task) normal scores and log likelihoods of observations that `predictive` was not fitted to."""
    lower, upper, log_scores, _ = compute_weighted_scores(model, predictive, X, Y, False, minibatch_size)
    return Scores(lower, upper), log_scores


def describe_miscalibration(scores: Scores, Y: Observations) -> str | None:
    """Return a warning message if some task's scores are far from standard normal, or None."""
    observed_mask = ~np.isnan(Y.values)
    mean, mean_square = (
        np.average(moment, 0, observed_mask * Y.frequencies[:, None]) for moment in scores.compute_moments()
    )
    std = np.sqrt(np.maximum(mean_square - mean**2, 1e-300))
    # Half a standard deviation of misfit is tolerated, plus four standard errors.
    tolerance = 0.5 + 4 / np.sqrt(Y.observation_counts)
    biased_mask = (
        False if Y.index_moments is None else ~Y.standard_likelihood_mask
    )  # Informative missingness biases the observed scores.
    tested_mask = (Y.observation_counts >= _MIN_CALIBRATION_COUNT) & ~np.asarray(biased_mask)
    if not (failed_mask := tested_mask & ((np.abs(mean) > tolerance) | (np.abs(np.log(std)) > tolerance))).any():
        return None
    task = failed_mask.argmax()
    return (
        f"The marginal of {Y.columns.names[task]!r} fits poorly: its normal scores have mean {mean[task]:.2g} and "
        f"standard deviation {std[task]:.2g}, not 0 and 1. Check for outliers, and that your priors suit its units."
    )


def compute_weighted_scores(
    model: MarginalModel,
    predictive: Predictive,
    X: ModelInputs,
    Y: Observations,
    leave_out: bool,
    minibatch_size: int | None = None,
) -> tuple[np.ndarray, ...]:
    """Return the (row, task) lower and upper normal scores, log likelihoods and leave-one-out optimism.

    With `leave_out`, importance weights remove each observation from the posterior that scores it.
    `minibatch_size` is that of the posterior density, if one has been traced.
    """
    layout = ObservationLayout.from_outputs(Y.values, model.supports_ragged_tasks)
    observations = tuple(map(layout.pack, Y.likelihood_arrays))
    packed_results = score_observations(predictive, layout.gather_rows(X), observations, leave_out, minibatch_size)
    lower, upper, log_scores, optimism, *limit_scores = (layout.unpack(array, np.nan) for array in packed_results)
    missing_mask = np.isnan(Y.values)
    censoring_codes = 0 if Y.censored is None else Y.censored
    return (
        np.where(
            missing_mask | (censoring_codes < 0),
            -np.inf,
            np.where(censoring_codes > 0, upper, np.minimum(lower, upper)),
        ),
        np.where(
            missing_mask, np.inf, np.where(censoring_codes > 0, limit_scores[0] if limit_scores else np.inf, upper)
        ),
        log_scores,
        optimism,
    )
