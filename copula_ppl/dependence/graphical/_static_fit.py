"""The static graph that every graph model starts from, fitted on exact scores or on intervals."""

from typing import NamedTuple

import numpy as np

from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl.dependence.graphical._graph import (
    FOLD_COUNT,
    MIN_TUNING_ROWS,
    GraphSettings,
    estimate_graph,
    search_settings,
    tune_graph,
)
from copula_ppl.dependence.latent._imputation import (
    APPROXIMATE_EM_STEP_COUNT,
    LatentCorrelationEstimator,
    find_informative_rows,
    find_observed_entries,
    impute_scores,
    subsample_rows,
)
from copula_ppl.dependence.latent._moments import (
    compute_second_moment,
    limit_intervals,
    limit_scores,
    rescale_to_unit_variance,
)
from copula_ppl.dependence.latent._tails import (
    StudentTWeights,
    choose_df_and_ridge,
    compute_student_ratios,
    estimate_dense_weights,
)
from copula_ppl.dependence.latent._training_scores import estimate_design_effect
from copula_ppl.storage import register_state

IMPUTED_ENTRY_BUDGET = 300_000
"""The imputations x rows x tasks to draw. More imputations reduce Monte Carlo noise, and slow every later step."""

MIN_IMPUTATIONS = 2
"""Two are needed to estimate the variance between imputations."""

MAX_IMPUTATIONS = 16


@register_state("dependence.intervals")
class ScoreIntervals(NamedTuple):
    """The (row, task) bounds of the scores, and their unpenalised static correlation, (task, task)."""

    lower: np.ndarray
    upper: np.ndarray
    correlation: np.ndarray


class WarmStartSettings(NamedTuple):
    """What a warm start reuses: the static graph's settings, and the degrees of freedom."""

    settings: GraphSettings
    df: float


class StaticFitOptions(NamedTuple):
    """The (task, task) mask of allowed edges, the rows' folds, the user's `penalty` and `tails`, and a warm start."""

    allowed_mask: np.ndarray
    folds: FoldAssignment
    penalty: float | None = None
    tails: str = "gaussian"
    warm_start_from: WarmStartSettings | None = None

    @property
    def fixed_settings(self) -> GraphSettings | None:
        """The graph's settings, or None if they must be tuned."""
        if self.warm_start_from is not None:
            return self.warm_start_from.settings
        return None if self.penalty is None else GraphSettings(float(self.penalty))


class StaticFit(NamedTuple):
    """The training scores, and their static graph.

    Attributes
    ----------
    row_indices
        The training rows that are informative about dependence.
    scores
        Their scores, (imputation, row, task), imputed under the static graph if there are `intervals`. They are
        working scores if there are `t_weights`.
    allowed_mask, unobserved_mask
        The edges that may be present, and the pairs that were never observed in one row, (task, task).
    precision, settings
        The static graph.
    folds, design_effect
        The folds of the rows, and the factor by which their groups inflate the variance of a correlation.
    intervals
        None if the scores are exact.
    t_weights, z
        The row weights of a Student-t copula, and the unweighted (row, task) scores; None for a Gaussian copula.
    """

    row_indices: np.ndarray
    scores: np.ndarray
    allowed_mask: np.ndarray
    unobserved_mask: np.ndarray
    precision: np.ndarray
    settings: GraphSettings
    folds: FoldAssignment
    design_effect: float = 1.0
    intervals: ScoreIntervals | None = None
    t_weights: StudentTWeights | None = None
    z: np.ndarray | None = None

    @property
    def weights(self) -> np.ndarray:
        """The (row,) frequency weights, which sum to the effective sample size."""
        return np.full(len(self.row_indices), 1 / self.design_effect)


def fit_exact_scores(z: np.ndarray, options: StaticFitOptions) -> StaticFit:
    """Fit (row, task) scores `z`. The degrees of freedom are chosen first, so that the graph is tuned only once."""
    allowed_mask = options.allowed_mask
    folds = options.folds
    design_effect = estimate_design_effect(folds, z)
    weights = np.full(len(z), 1 / design_effect)
    if options.warm_start_from is None:
        df, ridge = choose_df_and_ridge(z, options.tails, folds)
    else:
        df = options.warm_start_from.df
        ridge = max(options.warm_start_from.settings.ridge, z.shape[1] / sum(z.shape))
    scaled_quantiles = compute_student_ratios(z, df)
    t_weights = None if df == np.inf else estimate_dense_weights(scaled_quantiles, df, ridge)
    scores = limit_scores(z[None]) if t_weights is None else t_weights.compute_working_scores(scaled_quantiles)
    settings = options.fixed_settings or tune_graph(scores, weights, allowed_mask, folds)
    precision = estimate_graph(compute_second_moment(scores, weights), settings, allowed_mask)
    if t_weights is not None:  # One more step of EM, now under the sparse graph.
        t_weights = StudentTWeights.from_precision(scaled_quantiles, df, precision)
        scores = t_weights.compute_working_scores(scaled_quantiles)
        precision = estimate_graph(compute_second_moment(scores, weights), settings, allowed_mask)
    unobserved_mask = np.zeros_like(allowed_mask)
    static_fit = StaticFit(
        np.arange(len(z)), scores, allowed_mask, unobserved_mask, precision, settings, folds, design_effect
    )
    return static_fit if t_weights is None else static_fit._replace(t_weights=t_weights, z=z)


def fit_score_intervals(
    lower: np.ndarray, upper: np.ndarray, options: StaticFitOptions, rng: np.random.Generator
) -> StaticFit:
    """Fit (row, task) intervals. The penalty is applied once, after an unpenalised EM: inside EM it would compound."""
    row_indices = find_informative_rows(lower, upper)
    identity = np.eye(lower.shape[1])
    lower = lower[row_indices]
    upper = upper[row_indices]
    folds = options.folds.select_rows(row_indices)
    observed_indicators = find_observed_entries(lower, upper).astype(np.float32)
    unobserved_mask = observed_indicators.T @ observed_indicators + identity == 0
    allowed_mask = options.allowed_mask & ~unobserved_mask
    settings = options.fixed_settings or GraphSettings(1.0)
    if not len(row_indices):
        scores = np.zeros((1, 1, len(allowed_mask)))
        return StaticFit(np.zeros(1, int), scores, allowed_mask, unobserved_mask, identity, settings, FoldAssignment(1))
    if np.array_equal(lower, upper):
        exact_options = options._replace(allowed_mask=allowed_mask, folds=folds)
        return fit_exact_scores(lower, exact_options)._replace(row_indices=row_indices)

    lower, upper = limit_intervals(lower, upper)
    sample_indices = subsample_rows(lower, upper, rng)
    latent_estimator = LatentCorrelationEstimator(
        lower[sample_indices], upper[sample_indices], int(rng.integers(2**31))
    )
    correlation = latent_estimator.estimate_correlation()
    if options.fixed_settings is None and len(sample_indices) >= MIN_TUNING_ROWS:
        sample_folds = folds.select_rows(sample_indices)
        sample_design_effect = estimate_design_effect(sample_folds, lower[sample_indices], upper[sample_indices])
        effective_row_count = len(sample_indices) / sample_design_effect
        settings = _tune_on_intervals(
            latent_estimator, sample_folds.split_rows(FOLD_COUNT), effective_row_count, allowed_mask
        )
    precision = estimate_graph(correlation, settings, allowed_mask)
    imputation_count = int(np.clip(IMPUTED_ENTRY_BUDGET // lower.size, MIN_IMPUTATIONS, MAX_IMPUTATIONS))
    scores = impute_scores(lower, upper, rescale_to_unit_variance(precision)[1], imputation_count, rng)
    design_effect = estimate_design_effect(folds, lower, upper)
    intervals = ScoreIntervals(lower, upper, correlation)
    return StaticFit(
        row_indices, scores, allowed_mask, unobserved_mask, precision, settings, folds, design_effect, intervals
    )


def _tune_on_intervals(
    latent_estimator: LatentCorrelationEstimator,
    validation_masks: list[np.ndarray],
    effective_row_count: float,
    allowed_mask: np.ndarray,
) -> GraphSettings:
    """Cross-validate without imputing a validation row, since an imputation favours the correlation that drew it.

    A fold's validation moment is its jackknife pseudo-value: the moment of its rows that explains how the estimate
    moved when they were omitted. For exact scores, that is their sample moment.
    """
    fold_fractions = np.mean(validation_masks, axis=1)
    training_moments = np.array(
        [latent_estimator.estimate_correlation(1.0 * ~mask, APPROXIMATE_EM_STEP_COUNT) for mask in validation_masks]
    )
    full_moment = np.average(training_moments, 0, 1 - fold_fractions)
    validation_moments = training_moments + (full_moment - training_moments) / fold_fractions[:, None, None]
    return search_settings(training_moments, validation_moments, fold_fractions, effective_row_count, allowed_mask)
