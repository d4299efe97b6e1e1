"""The estimator interface of stage 2: normal scores in, a copula for each input out."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from copula_ppl._data.alignment import check_index_alignment
from copula_ppl._data.features import read_features
from copula_ppl._data.tables import Table, TableLike, TableSchema
from copula_ppl._runtime.executor import RandomState, create_generator, disable_communication, get_executor
from copula_ppl._runtime.programs import jit
from copula_ppl._runtime.scope import run_in_runtime_scope
from copula_ppl._runtime.validation import check_count, check_result_size
from copula_ppl.dependence._edges import Edges, Rescore
from copula_ppl.dependence.copulas._copula import Copula, sample_copula_scores
from copula_ppl.dependence.latent._imputation import impute_scores, latent_correlation
from copula_ppl.dependence.latent._training_scores import find_duplicate_groups, read_intervals
from copula_ppl.storage import PROBE_ROW_COUNT, Savable, raise_rows_needed


class DependenceModel(Savable, BaseEstimator, ABC):
    """What prediction reads from a fitted dependence model. Subclass `Dependence` to write one.

    Attributes
    ----------
    features_, tasks_
        The columns of `X` and of `Z` in training.
    """

    features_: TableSchema
    tasks_: TableSchema

    @property
    def component_count(self) -> int:
        """The number of (task, task) matrices in one row's copula, which limits the rows of a chunk."""
        return 1

    def check(self, tasks: TableSchema) -> None:
        """Raise a ValueError for an invalid parameter, or one that names a task not in `tasks`, before stage 1 runs."""

    def check_features(self, X: Table) -> None:
        """Raise a ValueError for training features that the parameters cannot use, before stage 1 runs."""

    @abstractmethod
    def copula(self, X_values: np.ndarray) -> Copula:
        """Return the copula of each row of the (row, feature) matrix `X_values`. It is called in float64."""

    def create_graph_copula(self, X_values: np.ndarray) -> Copula:
        """Return the copula that `precision` and `correlation` describe: `copula` without any dense corrections."""
        return self.copula(X_values)

    def get_predictive_model(self) -> DependenceModel:
        """Return the model whose copulas predictions use: this one, or one that allows for its estimation error."""
        return self

    def precision(self, X: TableLike | None = None) -> np.ndarray:
        """Return the inverse of `correlation`, (row, task, task). A zero is an absent edge."""
        return self._map_copulas(lambda copula: copula.precision(), self._read_features(X), is_graph=True)

    def correlation(self, X: TableLike | None = None) -> np.ndarray:
        """Return the correlation of the normal scores, or a Student-t copula's parameter, (row, task, task)."""
        return self._map_copulas(lambda copula: copula.correlation(), self._read_features(X), is_graph=True)

    def log_density(self, X: TableLike | None, Z: TableLike) -> np.ndarray:
        """Return the log copula density of the normal scores `Z`, (row,). A score that is NaN is integrated out."""
        check_index_alignment(X=X, Z=Z)
        features = self._read_features(X)
        scores = self.tasks_.read(Z, "Z", allow_missing=True).values
        if X is None:
            features = np.empty((len(scores), 0))
        if len(features) != len(scores):
            raise ValueError(f"X has {len(features)} rows, but Z has {len(scores)}.")
        function = _compute_observed_log_density if np.isnan(scores).any() else _compute_log_density
        return self._map_copulas(function, features, scores)

    @run_in_runtime_scope
    def sample(self, X: TableLike | None = None, num_draws: int = 1, random_state: RandomState = None) -> np.ndarray:
        """Return normal scores from the copula of `log_density` at each row of `X`, (draw, row, task).

        `scipy.special.ndtr` maps them to uniform levels, for the quantile functions of any marginals.
        """
        check_count("num_draws", num_draws)
        features = self._read_features(X)
        check_result_size("sample", num_draws, len(features), len(self.tasks_))
        return sample_copula_scores(self.copula, features, len(self.tasks_), num_draws, create_generator(random_state))

    def edge_summary(self, X_values: np.ndarray | None, level: float = 0.9, rescore: Rescore | None = None) -> Edges:
        """Return the statistics of `MultiTaskCopula.edges` at each row of the matrix `X_values`.

        For None there is one row: the average over the training inputs. `rescore` carries the uncertainty of the
        scores; the result of its first use is cached until the next fit.
        """
        raise ValueError(f"edges needs a graph, and dependence={type(self).__name__}() has none.")

    def _remove_training_rows(self) -> Self:
        if any(levels is not None for levels in self.features_.levels):
            raise_rows_needed("a dependence model that is saved alone cannot tell levels from row identifiers.")
        return super()._remove_training_rows()

    def _create_probe(self) -> dict[str, Any]:
        features = self.features_.create_synthetic_rows(PROBE_ROW_COUNT)
        # A spawned stream cannot coincide with training data that were simulated from a small seed.
        rng = np.random.default_rng(0).spawn(1)[0]
        return {"features": features, "scores": rng.normal(size=(len(features), len(self.tasks_)))}

    def _evaluate_probe(self, probe: dict[str, Any]) -> dict[str, np.ndarray]:
        with disable_communication():
            return {"copula's log density": self._map_copulas(_compute_log_density, probe["features"], probe["scores"])}

    def _read_features(self, X: TableLike | None) -> np.ndarray:
        check_is_fitted(self)
        return self.features_.read(X, "X").values

    def _map_copulas(
        self, function: Callable[..., Any], features: np.ndarray, *arrays: np.ndarray, is_graph: bool = False
    ) -> np.ndarray:
        """Return `function(copula, *arrays)`, evaluated on chunks of the rows of `features` and `arrays`."""
        create_copula = self.create_graph_copula if is_graph else self.copula
        return get_executor().map_rows(
            lambda chunk, *array_chunks: function(create_copula(chunk), *array_chunks),
            features,
            *arrays,
            elements_per_row=max(self.component_count * len(self.tasks_) ** 2, len(self.features_)),
        )


class Dependence(DependenceModel):
    """A model of how the tasks' normal scores depend on each other, given the features.

    A subclass implements `_fit` and `copula`, and `check` if it has parameters. One that draws random numbers has a
    `random_state` parameter. `fit` calls `_fit_warm` if it gets `like`, and otherwise `_fit_cold`, which calls `_fit`
    for exact scores and `_fit_intervals` for intervals.
    """

    predicts_missing_outputs: ClassVar[bool] = True
    """Whether a row's other outputs are informative about a missing one."""

    @run_in_runtime_scope
    def fit(
        self, X: TableLike | None, Z: TableLike, upper: TableLike | None = None, *, like: Self | None = None
    ) -> Self:
        """Learn the dependence. A fit that fails leaves the previous one intact.

        Parameters
        ----------
        X
            The features, (row, feature): an array, a frame, or None for no features.
        Z
            The normal scores, (row, task): an array or a frame, with NaN for a missing value. Keep any time order.
            Duplicates of a row count once, also if an ID or a timestamp distinguishes them.
        upper
            If given, each score is only known to lie between `Z` and this, as for a discrete or censored output.
            Either bound may be infinite, and the two are equal for an exact score.
        like
            A warm start: a fitted model of the same class, parameters and columns. Its tuned hyperparameters are
            reused, and the rest is estimated from the rows given. A model without hyperparameters ignores it.
        """
        check_index_alignment(X=X, Z=Z, upper=upper)
        scores, upper_scores = read_intervals(Z, upper)
        self.check(scores.columns)
        features = read_features(X, len(scores), "Z")
        if not isinstance(X, Table):  # The groups of a `Table` already contain its duplicates.
            columns = features.columns
            raw_features = features.values if X is None else columns.read_raw_values(X, "X")
            groups = find_duplicate_groups(raw_features, columns.raw_schema, scores.values, upper_scores)
            features = replace(features, groups=groups)
        if like is None:
            attributes = self._fit_cold(features, scores, upper_scores)
        else:
            attributes = self._fit_warm(features, scores, upper_scores, like)
        self.__dict__.update(attributes, features_=features.columns, tasks_=scores.columns)
        return self

    def _fit_cold(self, X: Table, Z: Table, upper: np.ndarray | None) -> dict[str, Any]:
        return self._fit(X, Z) if upper is None else self._fit_intervals(X, Z, upper)

    def _fit_warm(self, X: Table, Z: Table, upper: np.ndarray | None, warm_start_from: Self) -> dict[str, Any]:
        """Return the fitted attributes. Override it to reuse the hyperparameters of `warm_start_from`."""
        return self._fit_cold(X, Z, upper)

    @abstractmethod
    def _fit(self, X: Table, Z: Table) -> dict[str, Any]:
        """Return the fitted attributes by name, for the exact scores `Z`, without changing `self`."""

    def _fit_intervals(self, X: Table, Z: Table, upper: np.ndarray) -> dict[str, Any]:
        """Return the fitted attributes for score intervals. The default fits one imputation under a static copula."""
        rng = create_generator(getattr(self, "random_state", 0))
        imputed_scores = impute_scores(Z.values, upper, latent_correlation(Z.values, upper, rng), 1, rng)
        return self._fit(X, Table(imputed_scores[0], Z.columns))


class JointDependence(DependenceModel):
    """A Gaussian copula whose correlation is inferred in one posterior with the marginals.

    Attributes
    ----------
    num_points
        The quasi-random points that integrate a rectangle probability in the likelihood.
    correlation_draws_
        The (draw, task, task) posterior draws, with the chains merged.
    correlation_, precision_
        The posterior mean and its inverse.
    """

    num_points: int
    correlation_draws_: np.ndarray
    correlation_: np.ndarray
    precision_: np.ndarray
    _paired_correlations: np.ndarray

    def fit(self, X: TableLike | None, Z: TableLike, upper: TableLike | None = None) -> Self:
        """Raise a ValueError: scores do not exist before the marginals are inferred."""
        name = f"cp.{type(self).__name__}"
        raise ValueError(
            f"{name} is fitted together with the marginals, not to scores. Pass it as "
            f"MultiTaskCopula(dependence={name}()), or fit the scores with cp.StaticGraph()."
        )

    @abstractmethod
    def create_prior(self, task_count: int) -> Partial:
        """Return a NumPyro model that maps a site name and the task count to the correlation's Cholesky factor."""

    @abstractmethod
    def sample_prior(self, task_count: int, draw_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return (draw, task, task) correlations from the prior."""

    def set_posterior(
        self, correlation_draws: np.ndarray, paired_correlations: np.ndarray, features: TableSchema, tasks: TableSchema
    ) -> None:
        """Store all `correlation_draws`, and the `paired_correlations` of the marginals' predictive draws."""
        self.correlation_draws_ = correlation_draws
        self._paired_correlations = paired_correlations
        self.correlation_ = correlation_draws.mean(0)
        self.precision_ = np.linalg.inv(self.correlation_)
        self.features_ = features
        self.tasks_ = tasks

    def get_paired_correlations(self) -> np.ndarray:
        """Return the (draw, task, task) correlation of each of the marginals' predictive draws."""
        return self._paired_correlations


@jit
def _compute_log_density(copula: Copula, z: jax.Array) -> jax.Array:
    return copula.log_density(z)


@jit
def _compute_observed_log_density(copula: Copula, z: jax.Array) -> jax.Array:
    return copula.observed_log_density(z, ~jnp.isnan(z))
