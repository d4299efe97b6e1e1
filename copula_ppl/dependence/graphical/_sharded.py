"""The graphs of a model that was tuned on the working rows, from the summed moments of every process's rows."""

from typing import NamedTuple, Self

import numpy as np

from copula_ppl._runtime.collectives import ProcessGroup
from copula_ppl._runtime.executor import get_executor, use_executor
from copula_ppl._runtime.mesh import ShardedRowsExecutor
from copula_ppl.dependence._base import DependenceModel
from copula_ppl.dependence.graphical._graph import estimate_graph
from copula_ppl.dependence.graphical._graph_model import StaticGraph
from copula_ppl.dependence.graphical._static_fit import MIN_IMPUTATIONS
from copula_ppl.dependence.graphical.spagraphr import SpaGraphR
from copula_ppl.dependence.graphical.spagraphr._em import IMPUTATION_ROUND_COUNT, remove_regularisation
from copula_ppl.dependence.graphical.spagraphr._propagation import Anchors, GraphRegression
from copula_ppl.dependence.graphical.spagraphr._smoother import GraphSmoother
from copula_ppl.dependence.latent._imputation import find_informative_rows, impute_scores
from copula_ppl.dependence.latent._moments import (
    convert_to_correlation,
    limit_intervals,
    limit_scores,
    rescale_to_unit_variance,
    sum_outer_products,
)
from copula_ppl.dependence.latent._tails import StudentTWeights, compute_student_ratios


class _LocalRows(NamedTuple):
    """This process's (row, coordinate) points, (row, task) bounds of the scores, and (row,) weights."""

    points: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    weights: np.ndarray


class _ShardedRegression(GraphRegression):
    """A regression on this process's rows, whose sums `ShardedRowsExecutor` completes."""

    def set_clustered_points(self, points: np.ndarray) -> Self:
        """Find the clusters among `points`, which are the same in every process."""
        self._clustered_points = points
        self._clustered_weights = np.ones(len(points))
        return self


def refit_on_shards(
    model: DependenceModel,
    features: np.ndarray,
    bounds: tuple[np.ndarray, np.ndarray],
    frequencies: np.ndarray,
    seed: int,
    group: ProcessGroup,
) -> None:
    """Estimate the fitted `model`'s graphs again in place, at its settings, from the rows that every process passes.

    `bounds` are the (row, task) lower and upper scores. A model without a graph stays as it is.
    """
    if not isinstance(model, StaticGraph | SpaGraphR) or len(model.tasks_) == 1:
        return
    training_scores = model._training_scores
    lower, upper = bounds
    # A row without information about dependence gets no weight, so that no process is left without rows.
    weights = np.zeros(len(lower))
    row_indices = find_informative_rows(lower, upper)
    weights[row_indices] = frequencies[row_indices] / training_scores.design_effect
    if not group.sum_arrays("the rows of the graph", [weights.sum()])[0]:
        return
    rows = _LocalRows(model._compute_points(features), lower, upper, weights)
    rng = np.random.default_rng([seed, group.rank])
    with use_executor(ShardedRowsExecutor(group)):
        scores, precision = _estimate_static_graph(model, rows, rng)
        if isinstance(model, StaticGraph):
            model.precision_, model.correlation_ = rescale_to_unit_variance(precision)
        elif model.coordinates_:
            model.anchors_ = _estimate_anchors(model, rows, scores, precision, rng)
            model.static_precision_ = precision
        else:
            model.anchors_ = Anchors(np.empty((1, 0)), precision[None])
            model.static_precision_ = precision


def _estimate_static_graph(
    model: StaticGraph | SpaGraphR, rows: _LocalRows, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (imputation, row, task) working scores and the static precision, by EM from the fitted ones."""
    training_scores = model._training_scores
    if (intervals := training_scores.intervals) is not None:
        moment = intervals.correlation
        for _ in range(IMPUTATION_ROUND_COUNT):
            scores = _impute_rows(rows, convert_to_correlation(moment), rng)
            moment = _sum_moment(scores, rows.weights)
    else:
        scores = _compute_working_scores(model, rows)
        moment = _sum_moment(scores, rows.weights)
    return scores, estimate_graph(moment, model._get_static_settings(), training_scores.allowed_mask)


def _compute_working_scores(model: StaticGraph | SpaGraphR, rows: _LocalRows) -> np.ndarray:
    """Return the working scores where the working rows' were all exact. A rare interval among `rows` is imputed."""
    z = rows.lower
    if (interval_mask := (rows.lower < rows.upper).any(1)).any():
        z = z.copy()
        precision = model.precision_ if isinstance(model, StaticGraph) else model.static_precision_
        correlation = rescale_to_unit_variance(precision)[1]
        z[interval_mask] = impute_scores(
            rows.lower[interval_mask], rows.upper[interval_mask], correlation, 1, np.random.default_rng(0)
        )[0]
    if model.df_ == np.inf:
        return limit_scores(z[None])
    ratios = compute_student_ratios(z, model.df_)
    if isinstance(model, StaticGraph) or not model.coordinates_:
        precision = model.precision_ if isinstance(model, StaticGraph) else model.static_precision_
        return StudentTWeights.from_precision(ratios, model.df_, precision).compute_working_scores(ratios)
    smoother = model._create_smoother()
    quadratic_form = get_executor().concatenate_rows(
        lambda row_slice: smoother.compute_density_terms(rows.points[row_slice], ratios[row_slice])[0],
        len(z),
        "the scales",
        elements_per_row=smoother.elements_per_row,
    )
    return StudentTWeights.from_quadratic(quadratic_form, model.df_, z.shape[1]).compute_working_scores(ratios)


def _estimate_anchors(
    model: SpaGraphR, rows: _LocalRows, scores: np.ndarray, static_precision: np.ndarray, rng: np.random.Generator
) -> Anchors:
    """Return the anchors, by the steps of `estimate_interval_anchors` if the scores are intervals."""
    training_scores = model._training_scores
    settings = model.settings_

    def create_regression(scores: np.ndarray, allowed_mask: np.ndarray) -> GraphRegression:
        regression = _ShardedRegression(rows.points, scores, rows.weights, allowed_mask, static_precision)
        return regression.set_clustered_points(training_scores.points)

    regression = create_regression(scores, training_scores.allowed_mask)
    if training_scores.intervals is None:
        return regression.estimate_anchors(settings)
    edge_mask = regression.select_edges(settings)
    for _ in range(IMPUTATION_ROUND_COUNT):
        regression = create_regression(scores, edge_mask | (static_precision != 0))
        scores = _impute_rows(rows, regression.fit_smoother(remove_regularisation(settings)), rng)
    return create_regression(scores, edge_mask).estimate_anchors(settings._replace(support=0.0))


def _impute_rows(rows: _LocalRows, graph: np.ndarray | GraphSmoother, rng: np.random.Generator) -> np.ndarray:
    """Return imputed scores under a (task, task) correlation, or under the precisions of a smoother."""
    correlation = (
        graph
        if isinstance(graph, np.ndarray)
        else lambda row_slice: rescale_to_unit_variance(graph.average_precisions(rows.points[row_slice]))[1]
    )
    return impute_scores(*limit_intervals(rows.lower, rows.upper), correlation, MIN_IMPUTATIONS, rng)


def _sum_moment(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    total, total_weight = get_executor().sum_rows(
        lambda rows: [sum_outer_products(scores[:, rows], weights[rows]), weights[rows].sum()],
        len(weights),
        "the moment",
    )
    return total / total_weight
