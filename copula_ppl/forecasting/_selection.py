"""The choice of links, differences, lags and seasons, by rolling-origin validation of a fast ridge regression."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from copula_ppl.families import Family
from copula_ppl.forecasting._filter import Filter, LagStructure, PointRegression
from copula_ppl.forecasting._intercept import InterceptFilter, fit_intercept_filter
from copula_ppl.forecasting._known_features import KnownFeatures
from copula_ppl.forecasting._links import StateLink
from copula_ppl.forecasting._ridge import DEGREES_OF_FREEDOM, fit_pooled_ridge
from copula_ppl.forecasting._timeline import Steps
from copula_ppl.storage import register_state

_ORIGIN_COUNT = 5
_FIRST_ORIGIN_FRACTION = 0.35

_LAG_COUNTS = (1, 2, 3, 4, 6, 8)
_HARMONIC_COUNTS = (0, 1, 2, 3, 4, 6, 12)
_MAX_CROSS_LAG_COUNT = 3
_MAX_SEASONAL_LAG = 170
_ROWS_PER_LAG = 12

_MAX_CROSS_TASKS = 12
_COMPONENT_COUNT = 4
"""With more tasks than `_MAX_CROSS_TASKS`, the cross lags are those of this many principal components."""

_MIN_IMPROVEMENT = 1.0
_MIN_IMPROVEMENT_PER_ENTRY = 0.001
"""The nats by which a structure with more predictors must improve the validation score: their sum."""

_LEVEL_AUTOCORRELATIONS = (0.6, 0.9)
_LEVEL_PENALTIES = (-5.0, 2.0)
"""The nats by which levels must beat differences, interpolated in the lag-1 autocorrelation. One-step scores barely
separate the two, but the totals of a stationary series that is differenced are too wide, and conversely too narrow."""

_MAX_WHITE_NOISE_AUTOCORRELATION = 0.15
_MIN_WHITE_NOISE_ROWS = 500
"""Series of this length without features, whose lag-1 autocorrelations are all below this, are not differenced."""

_LEVEL_LINK_PENALTIES = np.array([0.0, 1.0, 1.0])
"""The nats by which each link of `propose_families` must beat the first, for a series in levels."""

_DIFFERENCE_LINK_PENALTIES = np.array([0.1, 0.08, 0.0])
"""The nats a row by which a link must beat the logarithm, for a differenced series. A changing volatility hides
geometric growth within the training range, but a random walk leaves that range, where its drift and bound matter."""

_MAX_POOLED_EVIDENCE = 4.0
"""The limit, in nats, on how far the other tasks' mean preference shifts one task's choice."""

_SCALE_DECAY = 0.94


@register_state("forecasting.structure")
class Structure(NamedTuple):
    """The discrete choices of a forecaster's marginals, which a warm start keeps."""

    families: tuple[Family, ...]
    is_differenced: np.ndarray
    lags: LagStructure
    known: KnownFeatures


class Series(NamedTuple):
    """The (step, task) outputs and the (step, column) features of consecutive `steps`."""

    outputs: np.ndarray
    features: np.ndarray
    steps: Steps

    def compute_known_predictors(self, known: KnownFeatures) -> np.ndarray:
        return known.compute_predictors(self.features, self.features[0], self.steps)


def create_filter(structure: Structure, Y: np.ndarray) -> Filter:
    """Return the filter of `structure` for the training outputs `Y`, without a regression."""
    link = StateLink.from_families(structure.families, Y)
    linked = pd.DataFrame(link.apply_link(Y)[0])
    positions = pd.DataFrame(np.where(np.isnan(Y), np.nan, np.arange(len(Y))[:, None]))
    differences, intervals = ((frame - frame.ffill().shift()).to_numpy() for frame in (linked, positions))
    values = np.where(structure.is_differenced, differences, linked)
    intervals = np.where(structure.is_differenced, intervals, 1 + 0 * values)
    centre = np.nansum(values, 0) / np.nansum(intervals, 0)
    deviations = (values - centre * intervals) / np.sqrt(intervals)
    unit = np.maximum(np.sqrt(np.nanmean(deviations**2, 0)), 1e-9 * np.nanstd(linked, 0) + 1e-300)
    standardised = np.nan_to_num(deviations / unit)
    components = np.linalg.eigh(standardised.T @ standardised)[1][:, ::-1]
    signs = np.where(components[:, 0] * components[:, 0].sum() < 0, -1.0, 1.0)
    is_small = len(unit) <= _MAX_CROSS_TASKS
    return Filter(
        structure=structure.lags,
        link=link,
        is_differenced=structure.is_differenced,
        centre=centre,
        unit=signs * unit,
        loadings=np.eye(len(unit)) if is_small else signs[:, None] * components[:, :_COMPONENT_COUNT],
        regression=None,
        residual_unit=np.ones(len(unit)),
        persistence=structure.is_differenced.astype(float),
        intercept=InterceptFilter.create_constant(len(unit)),
    )


def fit_filter(structure: Structure, series: Series, has_adaptive_intercept: bool) -> Filter:
    """Return the filter of `structure`, with the regression that defines its residuals."""
    validation = RollingValidation(structure, series)
    filter_ = validation.filter
    regression = validation.fit_all_rows()
    residuals = validation.compute_residuals(regression)[structure.lags.max_lag :]
    residual_variance = np.nanmean(residuals**2, 0)
    # The persistence of the AR(1) process in which the past explains as much variance as it does here.
    known_count = len(structure.known.get_names())
    without_lags = regression._replace(
        lag_weights=0 * regression.lag_weights, shared_weights=regression.shared_weights.copy()
    )
    without_lags.shared_weights[: len(without_lags.shared_weights) - known_count] = 0
    total_variance = np.nanvar(validation.compute_residuals(without_lags), 0)
    persistence = np.sqrt(np.clip(1 - residual_variance / (total_variance + 1e-300), 0, 1))
    # A shift of the linked values is one of the location only under an exact link, and without point masses.
    has_point_masses = np.array([bool(family.get_point_masses()) for family in structure.families])
    regression, intercept = validation.fit_adaptive_regression(
        has_adaptive_intercept & filter_.link.is_exact & ~has_point_masses
    )
    innovations = intercept.compute_innovations(validation.compute_residuals(regression))
    return replace(
        filter_,
        regression=regression,
        intercept=intercept,
        residual_unit=np.maximum(np.nanmean(np.abs(innovations[structure.lags.max_lag :]), 0), 1e-6),
        persistence=np.where(structure.is_differenced, 1.0, persistence),
    )


class RollingValidation:
    """Ridge regressions on subsets of the predictors of `structure`, each scored after its training rows."""

    def __init__(self, structure: Structure, series: Series) -> None:
        self.structure = structure
        self.filter = create_filter(structure, series.outputs)
        predictors = self.filter.compute_location_predictors(
            series.outputs, series.compute_known_predictors(structure.known)
        )
        self.lag_values = predictors["lags"]
        self.shared = predictors["shared"]
        self.gap_scale = np.sqrt(predictors["variance_factor"])
        self.targets = self.filter.standardise_outputs(series.outputs, predictors)
        self.log_jacobians = self.filter.link.apply_link(series.outputs)[1] - np.log(np.abs(self.filter.unit))
        row_count = len(self.targets)
        max_lag = structure.lags.max_lag
        first_origin = max(round(_FIRST_ORIGIN_FRACTION * row_count), min(max_lag + 8, row_count - 2))
        self.origins = np.unique(np.linspace(first_origin, row_count, _ORIGIN_COUNT + 1).astype(int))
        # The rows before a candidate's longest lag are excluded, so each lag starts a block.
        self.boundaries = np.unique(np.r_[np.minimum([0, *structure.lags.lags], first_origin), self.origins])

        shared_std = np.tile(self.shared.std(0), (len(self.filter.unit), 1))
        self.std = np.c_[np.ones(len(shared_std)), self.lag_values.std(0), shared_std]
        self.std[self.std < 1e-9] = 1
        shared_mask = self.filter.create_shared_mask(self.shared.shape[1])
        self.column_scales = np.c_[np.ones((len(self.std), 1 + self.lag_values.shape[2])), shared_mask.T] / self.std

        # Iteratively reweighted least squares, for changing volatility and heavy tails.
        self._accumulate_moments(self.gap_scale**-2)
        residuals = self.compute_residuals(self.fit_all_rows())
        residuals[:max_lag] = np.nan
        self.scales = _estimate_scales(residuals)
        squares = np.nan_to_num(residuals / self.scales) ** 2
        robust_weights = (DEGREES_OF_FREEDOM + 1) / (DEGREES_OF_FREEDOM + squares)
        self._accumulate_moments(robust_weights / (self.scales * self.gap_scale) ** 2)

    def fit_all_rows(self) -> PointRegression:
        return self._fit_regression(
            self._select_columns(self.structure), self.structure.lags.max_lag, len(self.targets)
        )

    def fit_adaptive_regression(self, is_adaptive: np.ndarray) -> tuple[PointRegression, InterceptFilter]:
        """Return the regression on all rows and predictors, and its intercepts' filter. See `fit_intercept_filter`."""
        has_lags = np.arange(len(self.targets)) >= min(self.structure.lags.max_lag, self.origins[0])
        weights = self.weights * self.gap_scale**2 * has_lags[:, None]

        def create_rows(task: int) -> tuple[np.ndarray, np.ndarray]:
            observed_mask = ~np.isnan(self.targets[:, task])
            matrix = self._create_matrix(task) / self.gap_scale[:, [task]]
            return matrix[observed_mask], weights[observed_mask, task]

        row_counts = np.count_nonzero(weights, 0)
        standardised_weights, intercept = fit_intercept_filter(create_rows, row_counts, is_adaptive)
        return self._create_regression(standardised_weights), intercept

    def compute_residuals(self, regression: PointRegression, rows: slice = slice(None)) -> np.ndarray:
        return (
            self.targets[rows] - regression.predict_values(self.lag_values[rows], self.shared[rows])
        ) / self.gap_scale[rows]

    def score_structure(self, structure: Structure) -> tuple[np.ndarray, float]:
        """Return the (step, task) validation log densities up to a constant, and the total gain of a copula."""
        columns = self._select_columns(structure)
        residuals = np.vstack(
            [
                self.compute_residuals(self._fit_regression(columns, structure.lags.max_lag, start), slice(start, stop))
                for start, stop in pairwise(self.origins.tolist())
            ]
        )
        rows = slice(self.origins[0], None)
        relative = residuals / self.scales[rows]
        observed_mask = ~np.isnan(relative)
        scale = np.nansum(np.abs(relative), 0) / np.maximum(observed_mask.sum(0), 1) * 1.1 + 1e-12
        df = DEGREES_OF_FREEDOM
        terms = -(df + 1) / 2 * np.log1p((relative / scale) ** 2 / df)
        log_densities = terms - np.log(scale * self.scales[rows] * self.gap_scale[rows]) + self.log_jacobians[rows]
        scores = np.nan_to_num(np.sign(relative) * np.sqrt(-terms))
        scores /= np.linalg.norm(scores, axis=0) + 1e-300
        ridge = scores.shape[1] / (len(scores) + scores.shape[1])
        log_determinant = np.linalg.slogdet((1 - ridge) * scores.T @ scores + ridge * np.eye(scores.shape[1]))[1]
        return log_densities, -len(scores) * log_determinant / 2

    def _select_columns(self, structure: Structure) -> np.ndarray:
        """Return the indices of the intercept and of the predictors of `structure`, among all predictors."""
        lag_mask = np.isin(self.structure.lags.get_autoregressive_names(), structure.lags.get_autoregressive_names())
        cross_lags = np.repeat(np.arange(self.structure.lags.cross_lag_count), self.filter.loadings.shape[1])
        known_mask = np.isin(self.structure.known.get_names(), structure.known.get_names())
        return np.flatnonzero(np.r_[True, lag_mask, cross_lags < structure.lags.cross_lag_count, known_mask])

    def _accumulate_moments(self, weights: np.ndarray) -> None:
        """Store the cumulative (boundary, task, column, column) products of the standardised predictors and targets."""
        observed_mask = ~np.isnan(self.targets)
        weights = weights * observed_mask
        self.weights = weights * observed_mask.sum(0) / weights.sum(0)
        blocks = list(pairwise(self.boundaries.tolist()))
        moments = np.zeros((len(self.boundaries), len(self.std), self.std.shape[1] + 1, self.std.shape[1] + 1))
        for task in range(len(self.std)):
            matrix = self._create_matrix(task) * np.sqrt(self.weights[:, [task]])
            moments[1:, task] = [matrix[start:stop].T @ matrix[start:stop] for start, stop in blocks]
        self.moments = moments.cumsum(0)
        self.counts = np.vstack([0 * observed_mask[0], observed_mask.cumsum(0)])[self.boundaries]

    def _fit_regression(self, columns: np.ndarray, start: int, stop: int) -> PointRegression:
        first, last = np.searchsorted(self.boundaries, [min(start, self.origins[0]), stop])
        indices = np.r_[columns, -1]
        moments = (self.moments[last] - self.moments[first])[:, indices[:, None], indices]
        weights = np.zeros(self.std.shape)
        weights[:, columns] = fit_pooled_ridge(moments, self.counts[last] - self.counts[first])[0]
        return self._create_regression(weights)

    def _create_matrix(self, task: int) -> np.ndarray:
        """Return the (step, column) intercept, standardised predictors and target of `task`. A missing target is 0."""
        matrix = np.column_stack(
            [np.ones(len(self.shared)), self.lag_values[:, task], self.shared, np.nan_to_num(self.targets[:, task])]
        )
        matrix *= np.append(self.column_scales[task], 1)
        return matrix

    def _create_regression(self, standardised_weights: np.ndarray) -> PointRegression:
        weights = standardised_weights / self.std
        intercept, lag_weights, shared_weights = np.split(weights, [1, 1 + self.lag_values.shape[2]], 1)
        return PointRegression(intercept[:, 0], lag_weights, shared_weights.T)


def _estimate_scales(residuals: np.ndarray) -> np.ndarray:
    """Return a (step, task) scale of `residuals` from the earlier ones: mostly their moving average magnitude."""
    magnitudes = np.abs(residuals)
    mean = np.nansum(magnitudes, 0) / np.maximum((~np.isnan(magnitudes)).sum(0), 1) + 1e-12
    deviations = np.nan_to_num(np.minimum(magnitudes / mean, 10) - 1)
    return 1.25 * mean * (1 + 0.8 * lfilter([0, 1 - _SCALE_DECAY], [1, -_SCALE_DECAY], deviations, axis=0))


def select_structure(
    series: Series,
    family_proposals: Sequence[tuple[Family, ...]],
    known: KnownFeatures,
    fixed_lags: tuple[int, ...] | None,
    seasonal_lags: Sequence[int],
) -> Structure:
    """Return the structure with the best validation score.

    `known` has the candidate seasons, with the smallest harmonic count that each may have. `fixed_lags` are the user's
    lags, or None to choose among the first few and the `seasonal_lags`.
    """
    row_count, task_count = series.outputs.shape
    lag_counts = [count for count in _LAG_COUNTS if count <= max(row_count // _ROWS_PER_LAG, 1)]
    seasonal_lags = [lag for lag in seasonal_lags if 1 < lag <= min(_MAX_SEASONAL_LAG, row_count // 3)]
    if fixed_lags is None:
        initial_lags = LagStructure(tuple(lag_counts[:2]), True, 0)
        all_lags = _add_seasonal_lags(range(1, lag_counts[-1] + 1), seasonal_lags)
    else:
        initial_lags = LagStructure(fixed_lags, False, 0)
        all_lags = fixed_lags
    cross_counts = [count for count in range(_MAX_CROSS_LAG_COUNT + 1) if set(range(1, count + 1)) <= set(all_lags)]
    cross_counts = cross_counts if task_count > 1 else [0]
    has_features = bool(known._replace(seasons=()).get_names())

    def limit_harmonics(max_count: int) -> KnownFeatures:
        seasons = (season._replace(harmonic_count=min(max_count, int(season.period // 2))) for season in known.seasons)
        return known._replace(seasons=tuple(seasons), includes_previous=has_features and 1 in all_lags)

    best = _select_transforms(series, family_proposals, initial_lags, limit_harmonics(6))
    largest_lags = LagStructure(all_lags, fixed_lags is None, cross_counts[-1])
    validation = RollingValidation(
        best._replace(lags=largest_lags, known=limit_harmonics(_HARMONIC_COUNTS[-1])), series
    )
    scores: dict[tuple[LagStructure, tuple[str, ...]], float] = {}

    def score_structure(structure: Structure) -> float:
        key = structure.lags, tuple(structure.known.get_names())
        if key not in scores:
            log_densities, copula_gain = validation.score_structure(structure)
            scores[key] = np.nansum(log_densities) + copula_gain
        return scores[key]

    tolerance = _MIN_IMPROVEMENT + _MIN_IMPROVEMENT_PER_ENTRY * validation.targets[validation.origins[0] :].size

    def select_simplest(candidates: Sequence[Structure]) -> Structure:
        candidate_scores = np.array([score_structure(candidate) for candidate in candidates])
        return candidates[int(np.argmax(candidate_scores >= candidate_scores.max() - tolerance))]

    def select_lags(candidates: Iterable[LagStructure]) -> Structure:
        return select_simplest([best._replace(lags=lags) for lags in candidates])

    def select_known(candidates: Iterable[KnownFeatures]) -> Structure:
        return select_simplest([best._replace(known=candidate) for candidate in candidates])

    for index, season in enumerate(known.seasons):
        counts = sorted({min(count, int(season.period // 2)) for count in _HARMONIC_COUNTS})
        seasons = best.known.seasons
        best = select_known(
            best.known._replace(
                seasons=(*seasons[:index], season._replace(harmonic_count=count), *seasons[index + 1 :])
            )
            for count in counts
            if count >= season.harmonic_count
        )
    best = select_known(best.known._replace(includes_previous=flag) for flag in (False, best.known.includes_previous))
    if fixed_lags is None:
        best = select_lags(
            LagStructure(tuple(range(1, count + 1)), has_averages, 0)
            for count, has_averages in product(lag_counts, (False, True))
        )
        for lag in seasonal_lags:
            best = select_lags([best.lags, best.lags._replace(lags=_add_seasonal_lags(best.lags.lags, [lag]))])
    return select_lags(
        best.lags._replace(lags=tuple(sorted({*best.lags.lags, *range(1, count + 1)})), cross_lag_count=count)
        for count in cross_counts
    )


def _add_seasonal_lags(lags: Iterable[int], seasonal_lags: Iterable[int]) -> tuple[int, ...]:
    """Return `lags` with each seasonal lag and the one after it, as in a multiplicative seasonal autoregression."""
    return tuple(sorted({*lags, *(lag + offset for lag in seasonal_lags for offset in (0, 1))}))


def _select_transforms(
    series: Series, family_proposals: Sequence[tuple[Family, ...]], lags: LagStructure, known: KnownFeatures
) -> Structure:
    """Return the structure with each task's best family, and whether it is differenced."""
    candidates = []
    for families in family_proposals:
        is_exact = StateLink.from_families(families, series.outputs).is_exact & (1 in lags.lags)
        candidates += [Structure(families, mask, lags, known) for mask in (is_exact, np.zeros_like(is_exact))]
    autocorrelations = pd.DataFrame(series.outputs).rank().apply(lambda ranks: ranks.dropna().autocorr())
    if (
        len(family_proposals) == 1
        and (autocorrelations.abs() < _MAX_WHITE_NOISE_AUTOCORRELATION).all()
        and len(series.outputs) >= _MIN_WHITE_NOISE_ROWS
        and not len(known.schema)
    ):
        return candidates[1]
    log_densities = np.array(
        [RollingValidation(candidate, series).score_structure(candidate)[0] for candidate in candidates]
    )
    observed_mask = ~np.isnan(log_densities).any(0)
    scores = log_densities.sum(1, where=observed_mask)
    difference_scores, level_scores = scores[::2], scores[1::2]
    penalties = np.interp(autocorrelations.fillna(0), _LEVEL_AUTOCORRELATIONS, _LEVEL_PENALTIES)
    is_differenced = _select_by_task(np.array([difference_scores.max(0), level_scores.max(0) - penalties])) == 0
    is_differenced &= candidates[0].is_differenced
    link_count = len(family_proposals)
    link_scores = np.where(
        is_differenced,
        difference_scores - _DIFFERENCE_LINK_PENALTIES[:link_count, None] * observed_mask.sum(0),
        level_scores - _LEVEL_LINK_PENALTIES[:link_count, None],
    )
    families = tuple(family_proposals[link][task] for task, link in enumerate(_select_by_task(link_scores)))
    return Structure(families, is_differenced, lags, known)


def _select_by_task(scores: np.ndarray) -> np.ndarray:
    """Return each task's best option by the (option, task) `scores`, with the other tasks' median as a weak prior."""
    median_scores = np.median(scores - scores.max(0), 1, keepdims=True)
    pooled_scores = np.maximum(median_scores - median_scores.max(), -_MAX_POOLED_EVIDENCE)
    return (scores + (scores.shape[1] > 1) * pooled_scores).argmax(0)
