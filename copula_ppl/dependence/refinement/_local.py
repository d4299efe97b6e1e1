"""The combination of a graph with the kernel regression, and its validation on the graph's outer folds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl._numerics.linear_algebra import invert_lower_triangular, invert_positive_definite
from copula_ppl.dependence._input_metric import Coordinate, evaluate_coordinates
from copula_ppl.dependence.graphical.spagraphr._folds import ERROR_BLOCK_COUNT, OuterSplit, TuningData
from copula_ppl.dependence.refinement._kernel_regression import KernelBasis, RidgePath, TangentSpace, apply_deviations
from copula_ppl.storage import register_state

_PENALTIES = 3.0 ** np.arange(9)
"""The ridge grid. A penalty is the inverse prior variance of one entry of the deviation."""

_PENALTY_TOLERANCE = 0.15
"""The largest penalty within this fraction of the best improvement is taken: it degrades least if the inputs shift."""

_MAX_KERNEL_WEIGHT = 1.5
_STEP_FACTORS = (1.0, 0.7, 0.45)
"""The multiples of the second-order weight of the regression that the exact likelihood compares, in this order."""

_MAX_GRADIENT_ELEMENTS = 2**23
_MAX_SCORED_ELEMENTS = 2**20
"""The rows x tasks^2 of the regression, and of an evaluation of the exact likelihood."""

MIN_Z_STATISTIC = 1.0
MIN_IMPROVEMENT = 0.005
"""The standard errors and the nats per row by which the combination must beat the graph alone."""


@register_state("dependence.local_settings")
class LocalSettings(NamedTuple):
    """The regression's ridge `penalty`, its weight, and that of the graph's difference from the static one."""

    penalty: float
    kernel_weight: float
    graph_weight: float


@register_state("dependence.local_refinement")
@dataclass(frozen=True, eq=False)
class LocalRefinement:
    """A dense correction of a graph's correlation at each input.

    Attributes
    ----------
    coordinates
        Those that `basis` uses.
    coefficients
        The (centre, entry) weights of the packed deviations from `static_precision`.
    """

    settings: LocalSettings
    coordinates: tuple[Coordinate, ...]
    basis: KernelBasis
    coefficients: np.ndarray
    static_precision: np.ndarray

    @classmethod
    def fit(
        cls,
        settings: LocalSettings,
        coordinates: tuple[Coordinate, ...],
        data: TuningData,
        static_precision: np.ndarray,
    ) -> Self:
        """Fit the regression to `data`, whose points are the values of `coordinates`."""
        path = _fit_path(data, TangentSpace(static_precision))
        coefficients = settings.kernel_weight * path.rotation @ path.solve_coefficients(settings.penalty)
        used_coordinates = tuple(coordinates[index] for index in path.basis.coordinate_indices)
        return cls(settings, used_coordinates, path.basis, coefficients, static_precision)

    def refine_correlations(self, X_values: np.ndarray, graph_correlations: np.ndarray) -> np.ndarray:
        """Return the (row, task, task) correlations at `X_values`, from the graph's (..., task, task) ones there."""
        packed = self.basis.evaluate(evaluate_coordinates(self.coordinates, X_values)) @ self.coefficients
        return _combine_models(TangentSpace(self.static_precision), packed, graph_correlations, self.settings)


def _fit_path(data: TuningData, space: TangentSpace) -> RidgePath:
    data = data.select_rows(_select_evenly(len(data), 2 * _MAX_GRADIENT_ELEMENTS // space.factor.size))
    return RidgePath.fit(data.points, space.compute_gradients(data.scores))


def _select_evenly(row_count: int, max_row_count: int) -> np.ndarray:
    sample_size = min(row_count, max_row_count)
    return np.arange(sample_size) * row_count // sample_size


def _combine_models(
    space: TangentSpace, packed: np.ndarray, graph_correlations: np.ndarray, settings: LocalSettings
) -> np.ndarray:
    static_correlation = space.factor @ space.factor.T
    correlations = settings.graph_weight * graph_correlations + (1 - settings.graph_weight) * static_correlation
    return apply_deviations(correlations, space.unpack_deviations(packed))


class _FoldRegression:
    """The regression on one split's training rows, and its second-order statistics on the validation rows."""

    def __init__(self, split: OuterSplit) -> None:
        self.space = TangentSpace(split.static_precision)
        self.path = _fit_path(split.training, self.space)
        self.scores = split.validation.scores
        self.gradients = self.space.compute_gradients(self.scores)
        self.components = self.path.compute_components(split.validation.points).astype(np.float32)
        self._filters = 1 / (self.path.eigenvalues + _PENALTIES[:, None])
        gram = (self.components.T @ self.components) * (self.path.projections @ self.path.projections.T)
        self.squared_norms = (self._filters @ gram * self._filters).sum(1)
        self.gradient_products = self.multiply_predictions(self.gradients)

    def multiply_predictions(self, deviations: np.ndarray) -> np.ndarray:
        """Return the (penalty,) inner products of the predictions with the (row, entry) `deviations`."""
        return self._filters @ (self.components.T @ deviations * self.path.projections).sum(1)


class LocalValidator:
    """Validates the kernel regression on `splits`, alone and combined with a graph.

    `scored_folds` are the blocks of the validation rows of all `splits`, in their order.
    """

    def __init__(self, splits: Sequence[OuterSplit], scored_folds: FoldAssignment) -> None:
        self._folds = [_FoldRegression(split) for split in splits]
        self._scored_folds = scored_folds
        self._squared_norms = sum(fold.squared_norms for fold in self._folds) + 1e-12
        self._gradient_products = sum(fold.gradient_products for fold in self._folds)

    def estimate_improvement(self) -> float:
        """Return the second-order improvement of the regression alone on the static graph, in nats per row."""
        weights = np.clip(self._gradient_products / self._squared_norms, 0, _MAX_KERNEL_WEIGHT)
        improvements = weights * self._gradient_products - weights**2 * self._squared_norms / 2
        return float(improvements.max()) / self._scored_folds.row_count

    def choose_settings(self, graph_precisions: Sequence[np.ndarray] | None) -> LocalSettings | None:
        """Return the best settings, or None unless they beat the graph.

        `graph_precisions` are each split's (row, task, task) validation precisions, or None for the static graph.
        """
        if graph_precisions is None:
            graph_correlations = [fold.space.factor @ fold.space.factor.T for fold in self._folds]
            settings = self._solve_weights(np.zeros(len(_PENALTIES)), 0.0, 0.0)
        else:
            graph_correlations = list(map(invert_positive_definite, graph_precisions))
            statistics = []
            for fold, correlations in zip(self._folds, graph_correlations, strict=True):
                packed = fold.space.pack_correlations(correlations)
                statistics.append(
                    (fold.multiply_predictions(packed), np.vdot(packed, packed), np.vdot(packed, fold.gradients))
                )
            settings = self._solve_weights(*map(sum, zip(*statistics, strict=True)))
        if not settings.kernel_weight:
            return None

        row_count = self._scored_folds.row_count
        stride = -(-row_count * self._folds[0].space.factor.size // _MAX_SCORED_ELEMENTS)
        baseline = self._compute_log_densities(None, graph_correlations, stride)
        best_settings, best_improvements = None, np.zeros(1)
        for factor in _STEP_FACTORS:
            candidate = settings._replace(kernel_weight=factor * settings.kernel_weight)
            improvements = self._compute_log_densities(candidate, graph_correlations, stride) - baseline
            if np.nanmean(improvements) > np.nanmean(best_improvements):
                best_settings, best_improvements = candidate, improvements
            elif best_settings is not None:
                break
        if best_settings is None:
            return None
        standard_error = self._scored_folds.estimate_standard_error(best_improvements, ERROR_BLOCK_COUNT)
        is_better = np.nanmean(best_improvements) > max(MIN_Z_STATISTIC * standard_error, MIN_IMPROVEMENT)
        return best_settings if is_better else None

    def _solve_weights(self, cross_products: np.ndarray, graph_norm: float, graph_product: float) -> LocalSettings:
        """Return the settings with the best second-order likelihood, by projected coordinate ascent at each penalty.

        The arguments are the inner products of the graph's deviations with the predictions, with themselves and with
        the gradients.
        """
        kernel_weights = graph_weights = np.zeros(len(_PENALTIES))
        for _ in range(50):
            graph_weights = np.clip((graph_product - kernel_weights * cross_products) / (graph_norm + 1e-12), 0, 1)
            kernel_weights = np.clip(
                (self._gradient_products - graph_weights * cross_products) / self._squared_norms, 0, _MAX_KERNEL_WEIGHT
            )
        improvements = kernel_weights * (
            self._gradient_products - kernel_weights * self._squared_norms / 2 - graph_weights * cross_products
        ) + graph_weights * (graph_product - graph_weights * graph_norm / 2)
        index = np.flatnonzero(improvements >= improvements.max() - _PENALTY_TOLERANCE * np.ptp(improvements))[-1]
        return LocalSettings(float(_PENALTIES[index]), float(kernel_weights[index]), float(graph_weights[index]))

    def _compute_log_densities(
        self, settings: LocalSettings | None, graph_correlations: Sequence[np.ndarray], stride: int
    ) -> np.ndarray:
        """Return the log density of every `stride`-th validation row, and NaN for the others. None is the graph."""
        results = []
        for fold, correlations in zip(self._folds, graph_correlations, strict=True):
            correlations = correlations[::stride] if correlations.ndim == 3 else correlations
            if settings is not None:
                packed = fold.components[::stride] @ fold.path.solve_coefficients(settings.penalty)
                correlations = _combine_models(fold.space, settings.kernel_weight * packed, correlations, settings)
            inverse_factors = invert_lower_triangular(np.linalg.cholesky(correlations))
            whitened_scores = inverse_factors @ fold.scores[:, ::stride].transpose(1, 2, 0)
            log_densities = np.full(len(fold.components), np.nan)
            half_log_determinants = np.log(np.diagonal(inverse_factors, 0, -2, -1)).sum(-1)
            log_densities[::stride] = half_log_determinants - (whitened_scores**2).sum(1).mean(1) / 2
            results.append(log_densities)
        return np.concatenate(results)
