"""The base class of the sparse graph estimators, and `StaticGraph`, whose graph is the same at every input."""

import copy
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np

from copula_ppl._data.tables import Table, TableLike, TableSchema
from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl._runtime.executor import CHUNK_ELEMENTS, RandomState, create_generator, get_executor, split_rows
from copula_ppl._runtime.scope import enter_runtime_scope
from copula_ppl._runtime.settings import describe_settings
from copula_ppl._runtime.validation import check_choice, check_number
from copula_ppl.dependence._base import Dependence, DependenceModel
from copula_ppl.dependence._edges import Edges, Rescore
from copula_ppl.dependence.copulas._copula import Copula
from copula_ppl.dependence.copulas._gaussian import Gaussian
from copula_ppl.dependence.copulas._student import StudentT
from copula_ppl.dependence.graphical._bootstrap import (
    REPLICATE_COUNT,
    BootstrapNodes,
    BootstrapResult,
    EdgeReplicates,
    TrainingScores,
    compute_fisher_z,
    run_bootstrap,
)
from copula_ppl.dependence.graphical._graph import GraphSettings, TaskPairs, read_allowed_mask, select_static_edges
from copula_ppl.dependence.graphical._small_sample import CorrectedGraph, SmallSampleCorrection
from copula_ppl.dependence.graphical._static_fit import (
    StaticFit,
    StaticFitOptions,
    WarmStartSettings,
    fit_exact_scores,
    fit_score_intervals,
)
from copula_ppl.dependence.latent._moments import rescale_to_unit_variance
from copula_ppl.dependence.latent._tails import TAILS, choose_df_for_intervals
from copula_ppl.dependence.latent._training_scores import collapse_duplicate_groups
from copula_ppl.storage import register_state


class GraphModel(Dependence):
    """A Gaussian or Student-t copula with a sparse precision, and a bootstrap of its edges.

    The methods that a subclass may override default to those of a static graph.
    """

    penalty: float | None
    forbidden: TaskPairs | None
    tails: str
    random_state: RandomState
    df_: float
    _training_scores: TrainingScores
    _replicates: dict[str, BootstrapResult]
    _correction: SmallSampleCorrection | None = None

    def check(self, tasks: TableSchema) -> None:
        check_choice("tails", self.tails, TAILS)
        read_allowed_mask(self.forbidden, tasks)

    def copula(self, X_values: np.ndarray) -> Copula:
        return self.create_graph_copula(X_values)

    def create_graph_copula(self, X_values: np.ndarray) -> Copula:
        return self._add_tails(self._create_gaussian_copula(self._compute_points(X_values)))

    def get_predictive_model(self) -> DependenceModel:
        return self if self._correction is None else CorrectedGraph(self, self._correction)

    def edge_probability(self, X: TableLike | None = None) -> np.ndarray:
        """Return how often a block bootstrap selects each edge at each input, (row, task, task). It is no posterior.

        A replicate selects an edge if the fitted settings retain it, and its partial correlation at that input is 2.5
        standard errors from zero. The diagonal is one. The first call runs the bootstrap, and later calls reuse it.
        """
        frequency = self.edge_summary(self._read_features(X)).frequency
        first_indices, second_indices = np.triu_indices(len(self.tasks_), 1)
        result = np.ones((len(frequency), len(self.tasks_), len(self.tasks_)))
        result[:, first_indices, second_indices] = frequency
        result[:, second_indices, first_indices] = frequency
        return result

    def edge_summary(self, X_values: np.ndarray | None, level: float = 0.9, rescore: Rescore | None = None) -> Edges:
        check_number("level", level, high=1.0)
        edges = self._summarise_edges(X_values, level, rescore)
        unobserved_mask = self._training_scores.unobserved_mask[np.triu_indices(len(self.tasks_), 1)]
        return edges._replace(
            lower=np.where(unobserved_mask, -1.0, edges.lower), upper=np.where(unobserved_mask, 1.0, edges.upper)
        )

    @abstractmethod
    def _complete_fit(
        self, X: Table, static_fit: StaticFit, rng: np.random.Generator, warm_start_from: Self | None
    ) -> dict[str, Any]:
        """Return the fitted attributes that follow from `static_fit`, which must include `_training_scores`."""

    @abstractmethod
    def _get_static_settings(self) -> GraphSettings:
        """Return the settings of the fitted static graph."""

    @abstractmethod
    def _create_gaussian_copula(self, points: np.ndarray) -> Gaussian:
        """Return the Gaussian copula with the fitted matrices, at the results of `_compute_points`."""

    @abstractmethod
    def _select_edges(self, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the (task, task) edge mask at the fitted settings, for new `scores` and `weights` of the same rows."""

    def _add_tails(self, gaussian: Gaussian, df: float | None = None) -> Gaussian | StudentT:
        """Return the copula with the matrices of `gaussian` and with `df`, or `df_` if that is None."""
        df = df or self.df_
        return gaussian if df == np.inf else StudentT.from_gaussian(gaussian, df)

    def _compute_points(self, X_values: np.ndarray) -> np.ndarray:
        """Return the (row, coordinate) points of `X_values` in the model's metric."""
        return X_values[:, :0]

    def _find_bootstrap_nodes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the node of each row of `_training_scores`, and the (node, coordinate) points of the nodes."""
        return np.zeros(len(self._training_scores.row_indices), dtype=int), np.empty((1, 0))

    def _compute_node_weights(self, points: np.ndarray, node_points: np.ndarray) -> np.ndarray:
        """Return the (point, node) weights of the bootstrap's corrections."""
        return np.ones((len(points), 1))

    def _fit(self, X: Table, Z: Table) -> dict[str, Any]:
        return self._fit_graph(X, Z, None, None)

    def _fit_intervals(self, X: Table, Z: Table, upper: np.ndarray) -> dict[str, Any]:
        return self._fit_graph(X, Z, upper, None)

    def _fit_warm(self, X: Table, Z: Table, upper: np.ndarray | None, warm_start_from: Self) -> dict[str, Any]:
        self._check_warm_start(warm_start_from, X.columns, Z.columns)
        return self._fit_graph(X, Z, upper, warm_start_from)

    def _fit_graph(self, X: Table, Z: Table, upper: np.ndarray | None, warm_start_from: Self | None) -> dict[str, Any]:
        rng = create_generator(self.random_state)
        get_executor().check_consistent(
            settings=describe_settings(self._get_model_params()), X=X.values, Z=(Z.values, upper)
        )
        get_executor().check_consistent(random_state=rng.bit_generator.state)
        X, Z, upper, original_row_indices = collapse_duplicate_groups(X, Z, upper)
        folds = FoldAssignment(len(X), X.groups)
        order = folds.sort_rows()
        options = StaticFitOptions(
            read_allowed_mask(self.forbidden, Z.columns), folds.select_rows(order), self.penalty, self.tails
        )
        if warm_start_from is not None:
            warm_start_settings = WarmStartSettings(warm_start_from._get_static_settings(), warm_start_from.df_)
            options = options._replace(warm_start_from=warm_start_settings)
        if upper is None:
            static_fit = fit_exact_scores(Z.values[order], options)
        else:
            static_fit = fit_score_intervals(Z.values[order], upper[order], options, rng)
        static_fit = static_fit._replace(row_indices=order[static_fit.row_indices])
        attributes = self._complete_fit(X, static_fit, rng, warm_start_from)
        df = self._estimate_df(attributes, Z.values, upper, rng) if warm_start_from is None else warm_start_from.df_
        training_scores = attributes["_training_scores"]
        training_scores = replace(training_scores, row_indices=original_row_indices[training_scores.row_indices])
        correction = SmallSampleCorrection.from_static_fit(
            static_fit,
            df,
            corrects_matrix=self.penalty is None
            and bool(options.allowed_mask[np.triu_indices(len(Z.columns), 1)].all()),
            corrects_tails=self.tails != "gaussian",
        )
        return attributes | {
            "df_": df,
            "_training_scores": training_scores,
            "_replicates": {},
            "_correction": correction,
        }

    def _estimate_df(
        self, attributes: dict[str, Any], lower: np.ndarray, upper: np.ndarray | None, rng: np.random.Generator
    ) -> float:
        """Return the degrees of freedom: those fitted with exact scores, or for intervals, the best under the graph."""
        training_scores: TrainingScores = attributes["_training_scores"]
        if upper is not None and self.tails != "gaussian":
            lower = lower[training_scores.row_indices]
            upper = upper[training_scores.row_indices]
            if not np.array_equal(lower, upper):
                fitted_model = copy.copy(self)
                fitted_model.__dict__.update(attributes)

                def create_copula(row_indices: np.ndarray) -> Gaussian:
                    return fitted_model._create_gaussian_copula(training_scores.points[row_indices])

                return choose_df_for_intervals(create_copula, lower, upper, self.tails, training_scores.folds, rng)
        return training_scores.t_weights.df if training_scores.t_weights else np.inf

    def _get_model_params(self) -> dict[str, Any]:
        """Return the parameters that describe the model, and not how it is run."""
        return {name: value for name, value in self.get_params().items() if name not in ("random_state", "mesh")}

    def _check_warm_start(self, warm_start_from: Self, features: TableSchema, tasks: TableSchema) -> None:
        """Raise a ValueError that names `fit`'s keyword `like`, unless the class, parameters and columns match."""
        if type(warm_start_from) is not type(self) or "tasks_" not in vars(warm_start_from):
            raise ValueError(f"like must be a fitted {type(self).__name__}, got {warm_start_from!r}.")
        for name, value in self._get_model_params().items():
            if not np.array_equal(value, previous_value := getattr(warm_start_from, name)):
                raise ValueError(f"like has {name}={previous_value!r}, but this model has {name}={value!r}.")
        for argument, columns, previous_columns in (
            ("X", features, warm_start_from.features_),
            ("Z", tasks, warm_start_from.tasks_),
        ):
            if (columns.names, columns.levels) != (previous_columns.names, previous_columns.levels):
                raise ValueError(f"like was fitted with other columns or levels than those of {argument}.")

    def _summarise_edges(self, X_values: np.ndarray | None, level: float, rescore: Rescore | None) -> Edges:
        points = self._training_scores.points if X_values is None else self._compute_points(X_values)
        row_count = 1 if X_values is None else len(points)
        if len(self.tasks_) == 1:
            return Edges(*np.empty((4, row_count, 0)))
        with enter_runtime_scope():
            bootstrap = self._get_bootstrap(rescore)
            if not points.shape[1]:
                replicates, _ = next(self._iterate_replicates(bootstrap, points[:1]))
                edges = bootstrap.summarise_replicates(replicates, level)
                return Edges(*(np.repeat(statistic, row_count, 0) for statistic in edges))
            if X_values is None:
                return bootstrap.summarise_replicates(self._average_replicates(bootstrap, points), level)
            chunks = [
                bootstrap.summarise_replicates(replicates, level, node_weights)
                for replicates, node_weights in self._iterate_replicates(bootstrap, points)
            ]
            return Edges(*map(np.concatenate, zip(*chunks, strict=True)))

    def _average_replicates(self, bootstrap: BootstrapResult, points: np.ndarray) -> EdgeReplicates:
        """Return the replicates of the mean partial correlations over `points`, as one row."""
        totals = [np.zeros(1)] * 3
        for (estimates, fisher_z, frequency), _ in self._iterate_replicates(bootstrap, points):
            for index, statistic in enumerate((estimates, np.tanh(fisher_z), frequency)):
                totals[index] = totals[index] + statistic.sum(0, keepdims=True)
        estimates, correlations, frequency = (total / len(points) for total in totals)
        return EdgeReplicates(estimates, compute_fisher_z(correlations), frequency)

    def _iterate_replicates(
        self, bootstrap: BootstrapResult, points: np.ndarray
    ) -> Iterator[tuple[EdgeReplicates, np.ndarray]]:
        """Yield the replicates and the (point, node) weights of each chunk of `points`."""
        for row_slice in split_rows(len(points), CHUNK_ELEMENTS // bootstrap.edge_mask.size):
            precision = np.asarray(self._create_gaussian_copula(points[row_slice]).precision())
            node_weights = self._compute_node_weights(points[row_slice], bootstrap.node_points)
            yield bootstrap.correct_estimates(precision, node_weights), node_weights

    def _get_bootstrap(self, rescore: Rescore | None) -> BootstrapResult:
        """Return the cached bootstrap, which the first call runs."""
        key = "fixed" if rescore is None else "rescored"
        if key not in self._replicates:
            training_scores = self._training_scores
            labels, node_points = self._find_bootstrap_nodes()
            rng = np.random.default_rng([training_scores.seed, 1])
            self._replicates[key] = run_bootstrap(
                training_scores,
                BootstrapNodes(labels, node_points, self._compute_node_weights(node_points, node_points)),
                lambda points: np.asarray(self._create_gaussian_copula(points).correlation()),
                self._select_edges,
                rescore(training_scores.row_indices, REPLICATE_COUNT, rng) if rescore else None,
            )
        return self._replicates[key]


@register_state("dependence.static_graph")
class StaticGraph(GraphModel):
    """A sparse graph of the tasks that does not change with the input: the graphical lasso on the normal scores.

    Parameters
    ----------
    penalty
        The lasso penalty on the off-diagonal entries of the precision. If None, held-out copula likelihood chooses
        it, along with a shrinkage toward independence and a second, reweighted lasso.
    forbidden
        Pairs of tasks that must have no edge.
    tails
        `"gaussian"`, `"student_t"`, or `"auto"`, which takes Student-t tails if held-out blocks of rows favour them.
        If some scores are intervals or missing, the graph is fitted as for Gaussian tails, and the tails afterwards.
    random_state
        Seeds the bootstrap of `edge_probability`, and the fit if some scores are intervals or missing.

    Attributes
    ----------
    df_
        The degrees of freedom; infinite for Gaussian tails.
    precision_, correlation_
        Inverses of each other, (task, task).
    settings_
        The penalty, ridge and reweighting that were used.
    """

    precision_: np.ndarray
    correlation_: np.ndarray
    settings_: GraphSettings

    def __init__(
        self,
        penalty: float | None = None,
        forbidden: TaskPairs | None = None,
        random_state: RandomState = None,
        *,
        tails: str = "auto",
    ) -> None:
        self.penalty = penalty
        self.forbidden = forbidden
        self.tails = tails
        self.random_state = random_state

    def check(self, tasks: TableSchema) -> None:
        if self.penalty is not None:
            check_number("penalty", self.penalty, brackets="[)")
        super().check(tasks)

    def _complete_fit(
        self, X: Table, static_fit: StaticFit, rng: np.random.Generator, warm_start_from: Self | None
    ) -> dict[str, Any]:
        precision, correlation = rescale_to_unit_variance(static_fit.precision)
        points = np.empty((len(static_fit.row_indices), 0))
        return {
            "precision_": precision,
            "correlation_": correlation,
            "settings_": static_fit.settings,
            "_training_scores": TrainingScores.from_static_fit(points, static_fit, rng),
        }

    def _get_static_settings(self) -> GraphSettings:
        return self.settings_

    def _create_gaussian_copula(self, points: np.ndarray) -> Gaussian:
        return Gaussian(self.precision_, self.correlation_, len(points))

    def _select_edges(self, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return select_static_edges(scores, weights, self.settings_, self._training_scores.allowed_mask)
