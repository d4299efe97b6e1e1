"""The search for the metric and the settings, scored on folds that the metric was not learnt from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from copula_ppl._numerics.cross_validation import FoldAssignment, compute_effective_sample_fraction
from copula_ppl._runtime.executor import create_progress_bar, get_executor
from copula_ppl.dependence.graphical._static_fit import StaticFit
from copula_ppl.dependence.graphical.spagraphr._folds import (
    ERROR_BLOCK_COUNT,
    OUTER_FOLD_COUNT,
    OuterSplit,
    TuningData,
    sample_row_indices,
    split_tuning_data,
)
from copula_ppl.dependence.graphical.spagraphr._metric_learning import (
    compute_influences,
    learn_metric,
    screen_coordinates,
)
from copula_ppl.dependence.graphical.spagraphr._propagation import (
    TRIAL_TOLERANCE,
    GraphRegression,
    SpaGraphRSettings,
)
from copula_ppl.dependence.refinement._local import LocalSettings, LocalValidator

MIN_SEARCH_ROWS = ERROR_BLOCK_COUNT
"""With fewer rows than blocks for a standard error, there is no search."""

MAX_TUNING_ROWS = 20_000
MAX_METRIC_ROWS = 2048
MAX_SCREENING_ROWS = 2 * MAX_METRIC_ROWS
"""The subsample sizes, which bound the cost. That of learning the metric is quadratic in its rows."""

SHORT_METRIC_ROWS = 1024
"""The rows of a fold's metric in the short search, which precedes a refinement."""

SHORT_SCREENING_LEVEL = 0.01
"""If one coordinate has a smaller adjusted p-value, the short search tests no products of coordinates."""

MIN_FULL_SEARCH_IMPROVEMENT = 0.02
"""The short search continues only if the graph gains this many nats per row, and more than the kernel regression."""

MIN_PARALLEL_ELEMENTS = 1_000_000
"""The rows x tasks^2 from which the folds are distributed over the cores and the mesh."""

MAX_ANCHOR_ELEMENTS = 10_000_000
"""The search tries no more anchors x tasks^2 than this, or than it starts with."""

SCREENING_LEVEL = 0.05
"""The graph is static unless some coordinate has an adjusted p-value of at most this."""

MIN_Z_STATISTIC = 1.5
"""The standard errors by which a changing graph must beat the static one, if the rows are independent."""

MIN_IMPROVEMENT = 3e-4
BASE_TASK_COUNT = 20
"""The nats per row for which a setting is changed. Beyond this many tasks it grows with them, as improvements do."""

GRIDS: dict[str, tuple[float, ...]] = {
    "support": (0.0, 0.9, 1.2, 1.5, 1.8, 2.2, 3.0, 4.5),
    "shrinkage": (0.0, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95),
    "bandwidth": (0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8, 4.0),
    "contrast": (0.5, 0.7, 0.85, 1.0, 1.12, 1.25, 1.4),
    "step": (0.0002, 0.001, 0.003, 0.007, 0.015, 0.04, 0.1),
    "prediction_bandwidth": (0.1, 0.22, 0.4, 0.6, 0.85, 1.2),
    "propagation_bandwidth": (0.1, 0.22, 0.4, 0.6, 0.85, 1.2),
    "num_seeds": (8, 16, 32, 64),
    "penalty": (0.0, 0.01, 0.03, 0.06, 0.12),
    "threshold": (0.0, 0.01, 0.03),
    "num_layers": (1, 2, 3),
}
"""The values tried for each setting, which include its default. A finer grid costs more trials, and overfits more."""

PRIMARY_SETTINGS = ("support", "shrinkage", "bandwidth")
"""These are searched first, so that the search can stop early if a changing graph is no better."""

SECONDARY_SETTINGS = tuple(name for name in GRIDS if name not in PRIMARY_SETTINGS)

DENSE_INITIAL_SETTINGS = SpaGraphRSettings(support=0.0, shrinkage=0.5)
"""The second starting point: a search from a sparse graph does not reach a dense one shrunk toward the static graph."""


class TuningResult(NamedTuple):
    """A weight for each coordinate, the settings, and their held-out nats per row over the static graph, or NaN.

    `local_settings` are those of a refinement that beats this graph, or None.
    """

    metric: np.ndarray
    settings: SpaGraphRSettings
    improvement: float = np.nan
    local_settings: LocalSettings | None = None


def tune_spagraphr(
    data: TuningData,
    static_fit: StaticFit,
    fixed_settings: Mapping[str, Any],
    fixed_metric: np.ndarray | None,
    rng: np.random.Generator,
    refines: bool = False,
) -> TuningResult:
    """Choose the metric, unless it is fixed, and the settings not in `fixed_settings`. A zero metric is a static graph.

    Pass at most `MAX_TUNING_ROWS` rows. A fixed shrinkage disables the fallback to the static graph. With
    `refines`, a kernel regression is validated on the same folds, and the search is short where that is the better.
    """
    allowed_mask = static_fit.allowed_mask
    coordinate_count = data.points.shape[1]
    initial_settings = SpaGraphRSettings(**fixed_settings)
    static_result = TuningResult(np.zeros(coordinate_count), initial_settings._replace(shrinkage=1.0))
    has_fallback = "shrinkage" not in fixed_settings
    has_coordinates = coordinate_count > 0 if fixed_metric is None else fixed_metric.any()
    if not has_coordinates or not np.triu(allowed_mask, 1).any() or initial_settings.shrinkage == 1:
        return static_result
    if len(data) < MIN_SEARCH_ROWS:
        metric = np.ones(coordinate_count) if fixed_metric is None else fixed_metric
        return static_result if has_fallback else TuningResult(metric, initial_settings)
    if not refines and fixed_metric is not None and len(fixed_settings) == len(initial_settings):
        return TuningResult(fixed_metric, initial_settings)
    if fixed_metric is None and has_fallback:
        sample = data.sample_rows(MAX_SCREENING_ROWS, rng)
        targets = compute_influences(sample.scores, sample.weights, static_fit.precision, allowed_mask)
        screening = screen_coordinates(sample.points, targets, sample.folds, sufficient_level=SCREENING_LEVEL)
        if screening.adjusted_p_values.min() > SCREENING_LEVEL:
            return static_result

    splits, scored_folds = split_tuning_data(data, static_fit, refines, rng)
    local_validator = LocalValidator(splits, scored_folds) if refines else None
    with create_progress_bar("Tuning the graph", None, "fit") as progress_bar:
        metric_row_count = SHORT_METRIC_ROWS if refines else MAX_METRIC_ROWS
        validator = _CrossValidator(
            splits, scored_folds, allowed_mask, fixed_metric, metric_row_count, rng, progress_bar.update
        )
        search = _SettingsSearch(validator, fixed_settings, data.estimate_information_fraction())
        settings = search.optimise_settings(
            DENSE_INITIAL_SETTINGS._replace(**fixed_settings), ("shrinkage", "bandwidth")
        )
        settings = max(settings, initial_settings, key=validator.compute_improvement)
        settings = search.optimise_settings(settings, PRIMARY_SETTINGS)
        is_full_search = not has_fallback or validator.compute_z_statistic(settings) >= MIN_Z_STATISTIC / 2
        if local_validator is not None:
            threshold = max(local_validator.estimate_improvement(), MIN_FULL_SEARCH_IMPROVEMENT)
            is_full_search = is_full_search and validator.compute_improvement(settings) > threshold
        if is_full_search:
            settings = search.optimise_settings(settings, (*SECONDARY_SETTINGS, *PRIMARY_SETTINGS, "contrast", "step"))

    improvement = validator.compute_improvement(settings)
    folds = validator.outer_folds
    is_static = has_fallback and validator.compute_z_statistic(settings) < _compute_min_z_statistic(data)
    local_settings = None
    if local_validator is not None:
        local_settings = local_validator.choose_settings(
            None if is_static else [fold.predict_precisions(settings) for fold in folds]
        )
    if is_static:
        return static_result._replace(improvement=improvement, local_settings=local_settings)
    has_distinct_subsamples = len(folds) < OUTER_FOLD_COUNT and len(splits[0].training) >= (
        1.5 * SHORT_METRIC_ROWS if refines else MAX_SCREENING_ROWS
    )
    if fixed_metric is not None:
        metric = fixed_metric
    elif has_distinct_subsamples and (not refines or not is_full_search):
        # Each fold's metric comes from a different subsample, so their mean is better than one from another.
        metric = np.sqrt(np.mean(np.square([fold.metric for fold in folds]), 0))
    else:
        metric = _fit_metric(
            data, static_fit.precision, allowed_mask, MAX_METRIC_ROWS if is_full_search else metric_row_count, rng
        )
    return TuningResult(metric, settings, improvement, local_settings)


def _compute_min_z_statistic(data: TuningData) -> float:
    """Return up to twice `MIN_Z_STATISTIC` for a series, whose validation blocks resemble the training rows."""
    return MIN_Z_STATISTIC / np.sqrt(max(compute_effective_sample_fraction(data.scores.mean(0)), 0.25))


def _fit_metric(
    data: TuningData,
    static_precision: np.ndarray,
    allowed_mask: np.ndarray,
    max_row_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the (coordinate,) metric, screened and learnt on subsamples of `data`."""
    data = data.sample_rows(2 * max_row_count, rng)
    targets = compute_influences(data.scores, data.weights, static_precision, allowed_mask)
    sufficient_level = SHORT_SCREENING_LEVEL if max_row_count < MAX_METRIC_ROWS else 0.0
    screening = screen_coordinates(data.points, targets, data.folds, sufficient_level)
    row_indices = sample_row_indices(len(data), max_row_count, rng)
    return learn_metric(data.points[row_indices], targets[row_indices], screening, data.folds.select_rows(row_indices))


class _OuterFold:
    """One outer fold, with a metric from its training rows alone."""

    def __init__(self, split: OuterSplit, metric: np.ndarray, allowed_mask: np.ndarray) -> None:
        training, validation, static_precision = split
        self.metric = metric
        self._regression = GraphRegression(
            training.scale_points(metric),
            training.scores,
            training.weights,
            allowed_mask,
            static_precision,
            TRIAL_TOLERANCE,
        )
        self._points = validation.scale_points(metric)
        self._scores = validation.scores
        quadratic_form = np.einsum("cri,cri->r", self._scores @ static_precision, self._scores) / len(self._scores)
        self._static_log_density = (np.linalg.slogdet(static_precision)[1] - quadratic_form) / 2

    def predict_precisions(self, settings: SpaGraphRSettings) -> np.ndarray:
        """Return the (row, task, task) precisions of the validation rows."""
        return self._regression.fit_smoother(settings).predict_precision(self._points)

    def compute_row_improvements(self, settings: SpaGraphRSettings) -> np.ndarray:
        """Return each validation row's log density, minus that under the static graph."""
        smoother = self._regression.fit_smoother(settings)

        def compute_log_density(rows: slice) -> np.ndarray:
            quadratic_form, half_log_determinant = smoother.compute_density_terms(
                self._points[rows], self._scores[:, rows]
            )
            return half_log_determinant - quadratic_form.mean(0) / 2

        log_density = get_executor().concatenate_rows(
            compute_log_density, len(self._points), "a trial", elements_per_row=smoother.elements_per_row
        )
        return log_density - self._static_log_density


class _CrossValidator:
    """Scores settings against the static graph on the outer folds. It calls `report_progress` for each new trial."""

    def __init__(
        self,
        splits: Sequence[OuterSplit],
        scored_folds: FoldAssignment,
        allowed_mask: np.ndarray,
        fixed_metric: np.ndarray | None,
        metric_row_count: int,
        rng: np.random.Generator,
        report_progress: Callable[[], object],
    ) -> None:
        self.task_count = len(allowed_mask)
        row_count = len(splits[0].training) * OUTER_FOLD_COUNT // (OUTER_FOLD_COUNT - 1)
        self._is_parallel = row_count * allowed_mask.size >= MIN_PARALLEL_ELEMENTS
        self._report_progress = report_progress
        self._row_improvements: dict[SpaGraphRSettings, np.ndarray] = {}
        self._scored_folds = scored_folds
        seeds = rng.integers(2**63, size=len(splits))

        def fit_fold_metric(fold: int) -> np.ndarray:
            if fixed_metric is not None:
                return fixed_metric
            training, _, precision = splits[fold]
            return _fit_metric(training, precision, allowed_mask, metric_row_count, np.random.default_rng(seeds[fold]))

        metrics = self._map_folds(fit_fold_metric, range(len(splits)))
        self.outer_folds = [_OuterFold(*fold, allowed_mask) for fold in zip(splits, metrics, strict=True)]
        self._weights = np.concatenate([split.validation.weights for split in splits])

    def compute_improvement(self, settings: SpaGraphRSettings) -> float:
        """Return the mean validation log density at `settings`, minus that of the static graph."""
        return float(np.average(self._get_row_improvements(settings), weights=self._weights))

    def compute_z_statistic(self, settings: SpaGraphRSettings) -> float:
        """Return the improvement over its standard error, clustered by block since adjacent rows may be correlated."""
        improvements = self._get_row_improvements(settings)
        standard_error = self._scored_folds.estimate_standard_error(improvements, ERROR_BLOCK_COUNT)
        return float(improvements.mean() / (standard_error + 1e-12))

    def _get_row_improvements(self, settings: SpaGraphRSettings) -> np.ndarray:
        if settings not in self._row_improvements:
            improvements = self._map_folds(lambda fold: fold.compute_row_improvements(settings), self.outer_folds)
            self._row_improvements[settings] = np.concatenate(improvements)
            self._report_progress()
        return self._row_improvements[settings]

    def _map_folds[T](self, function: Callable[[T], np.ndarray], items: Sequence[T]) -> list[np.ndarray]:
        if self._is_parallel:
            return get_executor().map_tasks(function, items, "the folds of the graph")
        return list(map(function, items))


class _SettingsSearch:
    """A coordinate search over `GRIDS` for the best validation log density."""

    def __init__(
        self, validator: _CrossValidator, fixed_settings: Mapping[str, Any], information_fraction: float
    ) -> None:
        task_count = validator.task_count
        self._compute_improvement = validator.compute_improvement
        self._fixed_settings = fixed_settings
        # Imputations show only `information_fraction` of a change, and an improvement is quadratic in the change.
        self._min_improvement = MIN_IMPROVEMENT * information_fraction**2 * max(task_count / BASE_TASK_COUNT, 1)
        initial_anchor_count = _count_anchors(SpaGraphRSettings(**fixed_settings))
        self._max_anchor_count = max(MAX_ANCHOR_ELEMENTS // task_count**2, initial_anchor_count)

    def optimise_settings(self, settings: SpaGraphRSettings, names: Iterable[str]) -> SpaGraphRSettings:
        """Return `settings` after a search along each of `names` in turn, except the fixed ones."""
        for name in names:
            if name not in self._fixed_settings:
                settings = self._search_grid(settings, name)
        return settings

    def _search_grid(self, initial_settings: SpaGraphRSettings, name: str) -> SpaGraphRSettings:
        """Increase the setting `name`, or else decrease it, until the validation log density falls."""
        compute_improvement = self._compute_improvement
        min_improvement = self._min_improvement
        best_settings = initial_settings
        grid = GRIDS[name]
        index = grid.index(getattr(initial_settings, name))
        # Of supports that score alike the sparsest is taken, since users interpret its zeros.
        upward_threshold = -min_improvement if name == "support" else min_improvement
        for grid_values, threshold in ((grid[index + 1 :], upward_threshold), (grid[:index][::-1], min_improvement)):
            for value in grid_values:
                update: dict[str, Any] = {name: value}
                candidate = initial_settings._replace(**update)
                if _count_anchors(candidate) > self._max_anchor_count:
                    break
                difference = compute_improvement(candidate) - compute_improvement(best_settings)
                if difference > threshold:
                    best_settings = candidate
                elif name != "support" or difference < -10 * min_improvement:
                    break
            if compute_improvement(best_settings) > compute_improvement(initial_settings) + min_improvement:
                break
        return best_settings


def _count_anchors(settings: SpaGraphRSettings) -> int:
    return settings.num_seeds * (2 ** (settings.num_layers + 1) - 1)
