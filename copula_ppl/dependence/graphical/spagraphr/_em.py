"""EM under a changing graph, for its two kinds of latent variable: Student-t row scales, and scores in intervals."""

from functools import partial

import numpy as np

from copula_ppl._runtime.executor import CHUNK_ELEMENTS, get_executor, split_rows
from copula_ppl.dependence.graphical._graph import FOLD_COUNT
from copula_ppl.dependence.graphical._static_fit import ScoreIntervals, StaticFit
from copula_ppl.dependence.graphical.spagraphr._propagation import (
    TRIAL_TOLERANCE,
    Anchors,
    GraphRegression,
    SpaGraphRSettings,
)
from copula_ppl.dependence.graphical.spagraphr._smoother import GraphSmoother
from copula_ppl.dependence.graphical.spagraphr._tuning import MAX_TUNING_ROWS
from copula_ppl.dependence.latent._imputation import impute_scores
from copula_ppl.dependence.latent._moments import limit_scores, rescale_to_unit_variance
from copula_ppl.dependence.latent._tails import (
    MIN_DF_ROWS,
    StudentTWeights,
    choose_df,
    compute_partial_log_density,
    compute_student_ratios,
    select_df_rows,
)

SUFFICIENT_VALIDATION_ROWS = 4000
"""The degrees of freedom are chosen on the fewest folds that contain this many rows, since each fold costs a fit."""

MAX_VALIDATION_ELEMENTS = 20_000_000
MIN_VALIDATION_ROWS = 100
"""The maximum rows x tasks^2 of the precisions stored for that choice, and the minimum of those rows."""

IMPUTATION_ROUND_COUNT = 4
"""The rounds of Monte Carlo EM. Each recovers more of a change of the graph, and amplifies noise."""

IMPUTATION_BANDWIDTH_FACTOR = 0.5
"""The seeds' bandwidth in those rounds, as a fraction of the tuned one."""


def estimate_student_t_anchors(
    points: np.ndarray,
    z: np.ndarray,
    static_fit: StaticFit,
    settings: SpaGraphRSettings,
    tails: str,
    df: float | None = None,
) -> tuple[Anchors, StaticFit]:
    """Return the anchors, and `static_fit` with the Student-t weights and working scores under them.

    Rows that mix several correlations look heavy-tailed under one, so the degrees of freedom are chosen again from
    the (row, task) scores `z`, unless `df` fixes them. `settings` are not tuned again.
    """
    regression = _create_trial_regression(points, static_fit, slice(None))
    if len(z) < MIN_DF_ROWS:
        return regression.replace_scores(static_fit.scores).estimate_anchors(settings), static_fit
    if df is None:
        df = _cross_validate_df(points, z, static_fit, settings, tails)
    if df == np.inf:
        static_fit = static_fit._replace(scores=limit_scores(z[None]), t_weights=None)
    else:
        smoother = regression.fit_smoother(settings)
        scaled_quantiles = compute_student_ratios(z, df)
        quadratic_form = get_executor().concatenate_rows(
            lambda rows: smoother.compute_density_terms(points[rows], scaled_quantiles[rows])[0],
            len(z),
            "the scales",
            elements_per_row=smoother.elements_per_row,
        )
        t_weights = StudentTWeights.from_quadratic(quadratic_form, df, z.shape[1])
        static_fit = static_fit._replace(scores=t_weights.compute_working_scores(scaled_quantiles), t_weights=t_weights)
    return regression.replace_scores(static_fit.scores).estimate_anchors(settings), static_fit


def _create_trial_regression(points: np.ndarray, static_fit: StaticFit, rows: np.ndarray | slice) -> GraphRegression:
    scores = static_fit.scores[:, rows]
    weights = static_fit.weights[rows]
    return GraphRegression(
        points[rows], scores, weights, static_fit.allowed_mask, static_fit.precision, TRIAL_TOLERANCE
    )


def _cross_validate_df(
    points: np.ndarray, z: np.ndarray, static_fit: StaticFit, settings: SpaGraphRSettings, tails: str
) -> float:
    """Return the degrees of freedom with the best validation log density.

    Each graph gets as many rows as the settings were tuned for. With fewer it is noisy, which looks like heavy tails.
    """
    sample_size = min(len(z), MAX_TUNING_ROWS)
    sample_indices = np.arange(sample_size) * len(z) // sample_size
    matrix_size = static_fit.precision.size
    max_scored_count = max(MAX_VALIDATION_ELEMENTS // matrix_size, MIN_VALIDATION_ROWS)
    scored_count = min(len(select_df_rows(*z.shape)), max_scored_count)
    validation_masks = static_fit.folds.select_rows(sample_indices).split_rows(FOLD_COUNT)
    validation_masks = validation_masks[
        : 1 + np.searchsorted(np.sum(validation_masks, 1).cumsum(), min(scored_count, SUFFICIENT_VALIDATION_ROWS))
    ]
    scored_positions = np.flatnonzero(np.any(validation_masks, 0))
    scored_positions = scored_positions[:: max(round(len(scored_positions) / scored_count), 1)]
    scored_indices = sample_indices[scored_positions]
    precisions = np.empty((len(scored_indices), *static_fit.precision.shape))
    for validation_mask in validation_masks:
        smoother = _create_trial_regression(points, static_fit, sample_indices[~validation_mask]).fit_smoother(settings)
        fold_indices = np.flatnonzero(validation_mask[scored_positions])
        for chunk in split_rows(len(fold_indices), CHUNK_ELEMENTS // matrix_size):
            precisions[fold_indices[chunk]] = smoother.predict_precision(points[scored_indices[fold_indices[chunk]]])
    scored_folds = static_fit.folds.select_rows(scored_indices)
    return choose_df(lambda df: compute_partial_log_density(z[scored_indices], df, precisions), tails, scored_folds)


def estimate_interval_anchors(
    points: np.ndarray,
    intervals: ScoreIntervals,
    static_fit: StaticFit,
    settings: SpaGraphRSettings,
    rng: np.random.Generator,
) -> tuple[Anchors, StaticFit]:
    """Return the anchors, and `static_fit` with the imputed scores that they were estimated from.

    Imputations under the static graph show only part of the change, so they are drawn again under the estimate. Those
    rounds shrink nothing and smooth little, since either would compound; the last estimate does both once.
    """
    scores = static_fit.scores
    weights = static_fit.weights
    static_precision = static_fit.precision
    # The edges are tested on the first imputations, because the rounds amplify noise beyond its standard errors.
    initial_regression = GraphRegression(points, scores, weights, static_fit.allowed_mask, static_precision)
    edge_mask = initial_regression.select_edges(settings)
    unregularised_settings = remove_regularisation(settings)

    def predict_correlation(smoother: GraphSmoother, rows: slice) -> np.ndarray:
        return rescale_to_unit_variance(smoother.average_precisions(points[rows]))[1]

    regression = GraphRegression(points, scores, weights, edge_mask | (static_precision != 0), static_precision)
    for _ in range(IMPUTATION_ROUND_COUNT):
        smoother = regression.replace_scores(scores).fit_smoother(unregularised_settings)
        correlation = partial(predict_correlation, smoother)
        scores = impute_scores(intervals.lower, intervals.upper, correlation, len(scores), rng)
    regression = GraphRegression(points, scores, weights, edge_mask, static_precision)
    return regression.estimate_anchors(settings._replace(support=0.0)), static_fit._replace(scores=scores)


def remove_regularisation(settings: SpaGraphRSettings) -> SpaGraphRSettings:
    """Return the settings of the graphs under which scores are imputed."""
    bandwidth = IMPUTATION_BANDWIDTH_FACTOR * settings.bandwidth
    return settings._replace(bandwidth=bandwidth, support=0.0, penalty=0.0, threshold=0.0, contrast=1.0, shrinkage=0.0)
