"""The SpaGraphR estimator."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from jax.sharding import Mesh

from copula_ppl._data.tables import Table, TableLike, TableSchema
from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl._numerics.linear_algebra import invert_positive_definite
from copula_ppl._runtime.executor import RandomState, get_executor
from copula_ppl._runtime.mesh import MeshMixin, create_executor
from copula_ppl._runtime.validation import check_count, check_flag, check_number
from copula_ppl.dependence._input_metric import (
    Coordinate,
    compute_kernel_weights,
    evaluate_coordinates,
    find_coordinates,
)
from copula_ppl.dependence.copulas._copula import Copula
from copula_ppl.dependence.copulas._gaussian import Gaussian
from copula_ppl.dependence.copulas._mixture import CopulaMixture
from copula_ppl.dependence.graphical._bootstrap import TrainingScores
from copula_ppl.dependence.graphical._graph import GraphSettings, TaskPairs, select_static_edges
from copula_ppl.dependence.graphical._graph_model import GraphModel
from copula_ppl.dependence.graphical._static_fit import StaticFit
from copula_ppl.dependence.graphical.spagraphr._em import estimate_interval_anchors, estimate_student_t_anchors
from copula_ppl.dependence.graphical.spagraphr._folds import TuningData, sample_row_indices
from copula_ppl.dependence.graphical.spagraphr._propagation import (
    Anchors,
    GraphRegression,
    SpaGraphRSettings,
    find_clusters,
)
from copula_ppl.dependence.graphical.spagraphr._smoother import GraphSmoother
from copula_ppl.dependence.graphical.spagraphr._tuning import MAX_TUNING_ROWS, TuningResult, tune_spagraphr
from copula_ppl.dependence.latent._moments import rescale_to_unit_variance
from copula_ppl.dependence.refinement._local import LocalRefinement
from copula_ppl.dependence.refinement._periods import PeriodMixture, fit_period_mixture
from copula_ppl.storage import register_state

type FeatureWeights = Sequence[float] | np.ndarray | Mapping[Hashable, float] | pd.Series

MAX_LAYER_COUNT = 12
"""Each layer doubles the anchors, so this many give 4,096 anchors for each seed."""

MIN_REFINEMENT_ROWS = 100
MAX_REFINEMENT_TASKS = 64
"""Fewer effective rows get `SmallSampleCorrection` instead. The cost of a refined row is cubic in the task count."""

MAX_REFINEMENT_IMPUTATIONS = 6
"""A refined model is tuned on at most this many imputations of score intervals. The cost is proportional."""

BOOTSTRAP_NODE_COUNT = 64
"""The clusters at which the bootstrap corrects the graph. Each costs one graphical lasso in each replicate."""

BOOTSTRAP_BANDWIDTH_FACTOR = 0.5
"""The bootstrap's bandwidth, as a fraction of the seeds'. It is narrow so that its bias is small beside its noise."""


@register_state("dependence.spagraphr")
class SpaGraphR(MeshMixin, GraphModel):
    """Sparse graph regression: a Gaussian or Student-t copula whose sparse precision matrix changes with the input.

    Hierarchical k-means places layers of anchors. The graphical lasso gives the graphs of the first layer, the seeds;
    each finer layer is smoothed from the coarser ones and updated with its own rows; and a new input gets the smoothed
    graph of the anchors near it (Zhou and Tao, KDD 2014). Each setting left as None is chosen by held-out copula
    likelihood. Unless `shrinkage` is given, the result is the static graph where a changing one is not clearly better.

    Parameters
    ----------
    feature_weights
        The metric: a weight for each feature, or a dict by name in which omitted ones have none. Distances are taken
        between the features' ranks, scaled to unit variance and multiplied by these.
    num_seeds
        The number of anchors in the first layer.
    num_layers
        The number of layers after the seeds. Each has twice the anchors of the one before.
    bandwidth, propagation_bandwidth, prediction_bandwidth
        The standard deviations of the Gaussian kernel for the seeds' covariances, for smoothing one layer from the
        coarser ones, and for smoothing a new input's graph from the anchors.
    support
        An edge is absent everywhere unless the root mean square of its partial correlation over the seeds is this many
        standard errors. Zero keeps every edge.
    penalty
        The graphical lasso's penalty, at the seeds and in the static graph.
    step
        The weight of one row against the smoothed graph when an anchor is updated, in [0, 1).
    threshold
        The soft threshold on the off-diagonal entries after an update.
    contrast
        The factor on each anchor's difference from their mean. Above one, it undoes the flattening of the smoothing.
    shrinkage
        The weight of the static graph in the result, in [0, 1].
    forbidden
        Pairs of tasks that must have no edge.
    tails
        `"gaussian"`, `"student_t"`, or `"auto"`, which takes Student-t tails if held-out blocks of rows favour them.
        If some scores are intervals or missing, the graph is fitted as for Gaussian tails, and the tails afterwards.
    random_state
        Seeds the subsamples on which large data are tuned, any imputation, and the bootstrap of `edge_probability`.
    mesh
        A `jax.sharding.Mesh` over whose devices and processes to shard the rows. It is not saved or pickled.
    refine
        Whether to add dense corrections to the graph where held-out rows favour them, as `dependence="auto"` does: a
        kernel regression of the correlation on all features, and for ordered rows a mixture over periods. Predictions,
        `log_density` and `sample` include them. `precision`, `correlation` and the edges describe the graph alone.

    Attributes
    ----------
    df_
        The degrees of freedom; infinite for Gaussian tails.
    feature_weights_
        Each feature's weight in the metric, (feature,): the larger, the faster the graph changes along it. All are zero
        if the graph is static. A categorical feature has the largest weight among its levels.
    settings_
        The settings that were used, fixed or tuned.
    held_out_gain_
        The improvement on the static graph, in nats per row, on the tuning folds; NaN if there was no search.
    anchors_
        The anchors' points in the metric, and their precisions.
    coordinates_, metric_
        The coordinates of those points, and the weight of each.
    static_precision_, static_settings_
        The static graph, and its settings.
    local_refinement_, period_mixture_
        The corrections of `refine`, each None unless it was selected.
    """

    feature_weights_: np.ndarray
    settings_: SpaGraphRSettings
    held_out_gain_: float
    anchors_: Anchors
    coordinates_: tuple[Coordinate, ...]
    metric_: np.ndarray
    static_precision_: np.ndarray
    static_settings_: GraphSettings
    local_refinement_: LocalRefinement | None = None
    period_mixture_: PeriodMixture | None = None
    refine: bool = False  # For a pickle that predates the parameter.

    def __init__(
        self,
        *,
        feature_weights: FeatureWeights | None = None,
        num_seeds: int | None = None,
        num_layers: int | None = None,
        bandwidth: float | None = None,
        propagation_bandwidth: float | None = None,
        prediction_bandwidth: float | None = None,
        support: float | None = None,
        penalty: float | None = None,
        step: float | None = None,
        threshold: float | None = None,
        contrast: float | None = None,
        shrinkage: float | None = None,
        forbidden: TaskPairs | None = None,
        tails: str = "auto",
        random_state: RandomState = None,
        mesh: Mesh | None = None,
        refine: bool = False,
    ) -> None:
        self.feature_weights = feature_weights
        self.num_seeds = num_seeds
        self.num_layers = num_layers
        self.bandwidth = bandwidth
        self.propagation_bandwidth = propagation_bandwidth
        self.prediction_bandwidth = prediction_bandwidth
        self.support = support
        self.penalty = penalty
        self.step = step
        self.threshold = threshold
        self.contrast = contrast
        self.shrinkage = shrinkage
        self.forbidden = forbidden
        self.tails = tails
        self.random_state = random_state
        self.mesh = mesh
        self.refine = refine

    def fit(
        self, X: TableLike | None, Z: TableLike, upper: TableLike | None = None, *, like: Self | None = None
    ) -> Self:
        with create_executor(self.mesh).activate("fit"):
            return super().fit(X, Z, upper, like=like)

    def check(self, tasks: TableSchema) -> None:
        for name, value in self._get_fixed_settings().items():
            if name.startswith("num_"):
                check_count(name, value, minimum=int(name == "num_seeds"))
            elif name.endswith("bandwidth"):
                check_number(name, value)
            else:
                max_value = 1.0 if name in ("step", "shrinkage") else np.inf
                check_number(name, value, high=max_value, brackets="[]" if name == "shrinkage" else "[)")
        if self.num_layers is not None and self.num_layers > MAX_LAYER_COUNT:
            raise ValueError(f"num_layers must be at most {MAX_LAYER_COUNT}, as each doubles the anchors.")
        if (weights := self.feature_weights) is not None:
            if not isinstance(weights, Mapping) and np.ndim(weights) != 1:
                raise ValueError(f"feature_weights must be a list or a dict of numbers, got {weights!r}.")
            for weight in weights.values() if isinstance(weights, Mapping) else weights:
                check_number("Each of feature_weights", weight, brackets="[)")
        check_flag("refine", self.refine)
        if self.refine and self.forbidden is not None and len(self.forbidden):
            raise ValueError("refine=True makes the copula's precision dense, so it cannot be used with forbidden.")
        create_executor(self.mesh)
        super().check(tasks)

    @property
    def component_count(self) -> int:
        return 1 if self.period_mixture_ is None else len(self.period_mixture_.transforms)

    def copula(self, X_values: np.ndarray) -> Copula:
        gaussian = self._create_refined_copula(X_values)
        if self.period_mixture_ is None:
            return self._add_tails(gaussian)
        components = self._add_tails(self.period_mixture_.create_components(gaussian), self.period_mixture_.df)
        return CopulaMixture(components, self.component_count)

    def precision(self, X: TableLike | None = None) -> np.ndarray:
        features = self._read_features(X)
        if not self.coordinates_:
            return super().precision(X)
        smoother = self._create_smoother()  # It needs no inverse, unlike a copula.
        with create_executor(self.mesh).activate("a prediction"):
            get_executor().check_consistent(X=features)
            return get_executor().concatenate_rows(
                lambda rows: smoother.predict_precision(self._compute_points(features[rows])),
                len(features),
                "the precisions",
                elements_per_row=max(self.static_precision_.size, smoother.elements_per_row),
            )

    def _complete_fit(
        self, X: Table, static_fit: StaticFit, rng: np.random.Generator, warm_start_from: Self | None
    ) -> dict[str, Any]:
        folds = (
            static_fit.folds
            if X.patterns is None
            else FoldAssignment(len(X), X.patterns).select_rows(static_fit.row_indices)
        )
        refines = (
            self.refine
            and static_fit.weights.sum() >= MIN_REFINEMENT_ROWS
            and 1 < len(static_fit.precision) <= MAX_REFINEMENT_TASKS
            and not static_fit.unobserved_mask.any()
        )
        tuning_fit = static_fit._replace(scores=static_fit.scores[: MAX_REFINEMENT_IMPUTATIONS if refines else None])
        local_refinement = None
        if warm_start_from is None:
            coordinates = find_coordinates(X)
            tuning_data = _create_tuning_data(X, coordinates, tuning_fit, folds, rng)
            metric, settings, improvement, local_settings = self._tune_settings(
                X, coordinates, tuning_data, static_fit, refines, rng
            )
            if local_settings is not None:
                local_refinement = LocalRefinement.fit(local_settings, coordinates, tuning_data, static_fit.precision)
        else:
            if refines and (previous := warm_start_from.local_refinement_) is not None:
                coordinates = tuple(coordinate.refit(X.values) for coordinate in previous.coordinates)
                tuning_data = _create_tuning_data(X, coordinates, tuning_fit, folds, rng)
                local_refinement = LocalRefinement.fit(
                    previous.settings, coordinates, tuning_data, static_fit.precision
                )
            coordinates = tuple(coordinate.refit(X.values) for coordinate in warm_start_from.coordinates_)
            metric = warm_start_from.metric_
            settings = warm_start_from.settings_
            improvement = warm_start_from.held_out_gain_

        active_coordinates = tuple(coordinates[i] for i in np.flatnonzero(metric))
        points = evaluate_coordinates(active_coordinates, X.values)[static_fit.row_indices] * metric[metric > 0]
        if not metric.any():
            anchors = Anchors(np.empty((1, 0)), static_fit.precision[None])
        elif static_fit.z is not None:
            df = None if warm_start_from is None else warm_start_from.df_
            anchors, static_fit = estimate_student_t_anchors(points, static_fit.z, static_fit, settings, self.tails, df)
        elif static_fit.intervals is not None:
            anchors, static_fit = estimate_interval_anchors(points, static_fit.intervals, static_fit, settings, rng)
        else:
            regression = GraphRegression(
                points, static_fit.scores, static_fit.weights, static_fit.allowed_mask, static_fit.precision
            )
            anchors = regression.estimate_anchors(settings)

        feature_weights = np.zeros(len(X.columns))
        np.maximum.at(feature_weights, _get_feature_indices(coordinates), metric)
        attributes = {
            "feature_weights_": feature_weights,
            "settings_": settings,
            "held_out_gain_": improvement,
            "anchors_": anchors,
            "coordinates_": active_coordinates,
            "metric_": metric[metric > 0],
            "static_precision_": static_fit.precision,
            "static_settings_": static_fit.settings,
            "_training_scores": TrainingScores.from_static_fit(points, static_fit, rng),
            "local_refinement_": local_refinement,
            "period_mixture_": None,
        }
        previous_mixture = warm_start_from and warm_start_from.period_mixture_
        if refines and (warm_start_from is None or previous_mixture is not None):
            model = copy.copy(self)
            model.__dict__.update(attributes)
            attributes["period_mixture_"] = fit_period_mixture(
                static_fit,
                folds,
                lambda rows: np.asarray(
                    model._create_refined_copula(X.values[static_fit.row_indices[rows]]).correlation()
                ),
                self.tails,
                previous_mixture,
            )
        return attributes

    def _tune_settings(
        self,
        X: Table,
        coordinates: tuple[Coordinate, ...],
        tuning_data: TuningData,
        static_fit: StaticFit,
        refines: bool,
        rng: np.random.Generator,
    ) -> TuningResult:
        fixed_metric = None
        if self.feature_weights is not None:
            fixed_metric = _read_feature_weights(self.feature_weights, X.columns)[_get_feature_indices(coordinates)]
        return tune_spagraphr(tuning_data, static_fit, self._get_fixed_settings(), fixed_metric, rng, refines)

    def _map_copulas(
        self, function: Callable[..., Any], features: np.ndarray, *arrays: np.ndarray, is_graph: bool = False
    ) -> np.ndarray:
        with create_executor(self.mesh).activate("a prediction"):
            get_executor().check_consistent(X=features, Z=arrays)
            return super()._map_copulas(function, features, *arrays, is_graph=is_graph)

    def _get_fixed_settings(self) -> dict[str, Any]:
        """Return the settings that the user passed, by name."""
        return {name: getattr(self, name) for name in SpaGraphRSettings._fields if getattr(self, name) is not None}

    def _get_static_settings(self) -> GraphSettings:
        return self.static_settings_

    def _compute_points(self, X_values: np.ndarray) -> np.ndarray:
        return evaluate_coordinates(self.coordinates_, X_values) * self.metric_

    def _create_smoother(self) -> GraphSmoother:
        return self.anchors_.create_smoother(self.settings_.prediction_bandwidth)

    def _create_gaussian_copula(self, points: np.ndarray) -> Gaussian:
        if self.coordinates_:
            precision = self._create_smoother().average_precisions(points)
        else:
            precision = self.anchors_.precisions[0]
        return Gaussian(*rescale_to_unit_variance(precision), len(points))

    def _create_refined_copula(self, X_values: np.ndarray) -> Gaussian:
        gaussian = self._create_gaussian_copula(self._compute_points(X_values))
        if self.local_refinement_ is None:
            return gaussian
        correlations = self.local_refinement_.refine_correlations(X_values, np.asarray(gaussian.correlation_matrix))
        return Gaussian(invert_positive_definite(correlations), correlations, len(X_values))

    def _select_edges(self, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
        points = self._training_scores.points
        allowed_mask = self._training_scores.allowed_mask
        edge_mask = np.zeros_like(allowed_mask)
        if self.coordinates_:
            regression = GraphRegression(points, scores, weights, allowed_mask, self.static_precision_)
            edge_mask |= regression.select_edges(self.settings_)
        if self.settings_.shrinkage > 0:
            edge_mask |= select_static_edges(scores, weights, self.static_settings_, allowed_mask)
        return edge_mask

    def _find_bootstrap_nodes(self) -> tuple[np.ndarray, np.ndarray]:
        if not self.coordinates_:
            return super()._find_bootstrap_nodes()
        points = self._training_scores.points
        clustering = find_clusters(points, np.ones(len(points)), BOOTSTRAP_NODE_COUNT)
        return clustering.labels, clustering.centres

    def _compute_node_weights(self, points: np.ndarray, node_points: np.ndarray) -> np.ndarray:
        return compute_kernel_weights(points, node_points, BOOTSTRAP_BANDWIDTH_FACTOR * self.settings_.bandwidth)


def _create_tuning_data(
    X: Table,
    coordinates: tuple[Coordinate, ...],
    static_fit: StaticFit,
    folds: FoldAssignment,
    rng: np.random.Generator,
) -> TuningData:
    sample_indices = sample_row_indices(len(static_fit.row_indices), MAX_TUNING_ROWS, rng)
    return TuningData(
        evaluate_coordinates(coordinates, X.values[static_fit.row_indices[sample_indices]]),
        static_fit.scores[:, sample_indices],
        static_fit.weights[sample_indices],
        folds.select_rows(sample_indices),
    )


def _get_feature_indices(coordinates: tuple[Coordinate, ...]) -> np.ndarray:
    return np.array([coordinate.feature_index for coordinate in coordinates], dtype=int)


def _read_feature_weights(weights: FeatureWeights, features: TableSchema) -> np.ndarray:
    """Return the (feature,) array of `weights`, in which a feature that a dict or a series omits has zero."""
    if isinstance(weights, Mapping | pd.Series):
        result = np.zeros(len(features))
        for name, weight in weights.items():
            result[features.index(name, "feature_weights")] = weight
        return result
    if len(weights) != len(features):
        raise ValueError(f"feature_weights has {len(weights)} entries, but X has {len(features)} columns.")
    return np.asarray(weights, float)
