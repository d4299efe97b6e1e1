"""The estimator that joins the two stages."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from jax.sharding import Mesh
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from copula_ppl._data.alignment import check_index_alignment, get_row_index
from copula_ppl._data.dataset import Dataset
from copula_ppl._data.expansion import expand_row_indices
from copula_ppl._data.features import read_features
from copula_ppl._data.observations import read_outputs
from copula_ppl._data.tables import TableLike, is_vector
from copula_ppl._data.weights import drop_zero_weight_rows
from copula_ppl._diagnostics.arviz_export import export_to_arviz
from copula_ppl._diagnostics.edges import create_edge_table
from copula_ppl._diagnostics.effects import estimate_effects
from copula_ppl._diagnostics.serial_correlation import describe_serial_correlation
from copula_ppl._diagnostics.summary import Summary, create_summary
from copula_ppl._diagnostics.task_selection import TaskSelection
from copula_ppl._fitting.redaction import create_redactor
from copula_ppl._fitting.sharded import check_sharded_settings, fit_sharded, read_training_rows
from copula_ppl._fitting.stages import FitResult, PreviousFit, fit_marginals_and_dependence
from copula_ppl._fitting.warm_start import WarmStartState
from copula_ppl._runtime.executor import RandomState, create_generator, disable_communication, get_executor
from copula_ppl._runtime.mesh import MeshMixin, create_executor
from copula_ppl._runtime.scope import enter_runtime_scope
from copula_ppl._runtime.settings import describe_settings
from copula_ppl._runtime.validation import check_flag, is_called_by_scikit_learn
from copula_ppl.dependence import DependenceModel, JointDependence, as_dependence
from copula_ppl.inference import Inference, resolve_inference
from copula_ppl.marginals import (
    FittedMarginals,
    Marginals,
    ModelInputs,
    Predictive,
    as_marginals,
    compute_reported_draws,
    describe_miscalibration,
    prepare_prediction,
    prepare_prediction_blocks,
)
from copula_ppl.prediction import JointDistribution, add_unseen_levels, create_joint_distribution
from copula_ppl.storage import PROBE_ROW_COUNT, RemovedRows, Savable, register_state

if TYPE_CHECKING:
    from xarray import DataArray, DataTree


@register_state("multi_task_copula")
class MultiTaskCopula(MeshMixin, Savable, MultiOutputMixin, RegressorMixin, BaseEstimator):
    """The joint predictive distribution of several outputs: Bayesian marginals under a copula.

    Parameters
    ----------
    marginals
        `"auto"`, `cp.Linear(...)`, `cp.Stack(...)`, `cp.GaussianProcess(...)`, `cp.Mixture(...)`,
        `cp.ExternalForecasts(...)`, or a NumPyro function of the features.
    dependence
        `"auto"`, which is `cp.SpaGraphR(refine=True)`; `cp.StaticGraph()`; `cp.Archimedean(kind)`; `cp.TreeCopula()`;
        `cp.CopulaNetwork()`; `cp.Independent()`; or `cp.LKJ()`, which is inferred in one model with the marginals.
    inference
        `"auto"`, which is SVI, and then NUTS if the Gaussian guide is inaccurate and the table is small enough;
        `"svi"`; `"nuts"`; `"map"`; or `cp.SVI(...)`, `cp.NUTS(...)` or `cp.MAP(...)`.
    random_state
        A seed or a NumPy generator. The same seed gives the same fit.
    warm_start
        Whether `fit` starts from the last fit, and keeps its choices, when it gets that fit's rows and up to a quarter
        more. With any other data or settings it starts cold.
    mesh
        A `jax.sharding.Mesh` among whose devices and processes to shard the rows. It is not saved or pickled.

    Attributes
    ----------
    task_names_
        The outputs' names, in the order of every result's task axis.
    task_levels_
        For each output with string levels, those levels in the order of their codes 0, 1, ...
    families_
        Each output's family by name, given or chosen. It is empty for your own marginals.
    prior_
        The prior on the weights, with what it found, such as clusters of tasks; None if the marginals have none.
    findings_
        What the marginals found, by name. For `"auto"`, the `choice`, the `reason` for it, and the learners' `weights`.
    marginals_
        The result of stage 1, with the out-of-sample normal scores of the training outputs as `scores`.
    dependence_
        The fitted dependence model.
    converged_, diagnostics_
        Whether inference converged and any check of its approximation passed, and its summary statistics.
    warm_started_
        Whether the fit started from the one before it.
    """

    marginals_: FittedMarginals
    dependence_: DependenceModel
    _dataset: Dataset
    _is_single_output: bool
    _warm_start_state: WarmStartState
    _received_censored = False  # Not annotated, so files do not store it.

    def __init__(
        self,
        marginals: str | Marginals | Callable[..., object] = "auto",
        dependence: str | DependenceModel = "auto",
        inference: str | Inference = "auto",
        random_state: RandomState = 0,
        warm_start: bool = False,
        mesh: Mesh | None = None,
    ) -> None:
        self.marginals = marginals
        self.dependence = dependence
        self.inference = inference
        self.random_state = random_state
        self.warm_start = warm_start
        self.mesh = mesh

    def fit(
        self,
        X: TableLike | None,
        Y: TableLike,
        *,
        censored: TableLike | None = None,
        groups: TableLike | None = None,
        sample_weight: TableLike | None = None,
        upper: TableLike | None = None,
        sharded: bool = False,
    ) -> Self:
        """Fit the marginals and the dependence of their scores. A fit that fails leaves the previous one intact.

        Parameters
        ----------
        X
            The features, (row, feature): a frame, an array, or None for no features.
        Y
            The outputs, (row, task): a frame or an array, with NaN for a missing value. Keep any time order.
            Rows are paired by position, and pandas indexes that contradict this raise a `ValueError`.
        censored
            A table like `Y` holding -1 (at most this value), 0 (exact) or 1 (more than it).
        groups
            A label for each row, such as a patient's id. The folds that choose and calibrate the marginals and the
            dependence keep a group's rows together, so that the model suits new groups.
        sample_weight
            Frequency weights: for each row, the integer number of independent observations that it stands for. A row
            of weight 0 is dropped.
        upper
            A table like `Y` for interval censoring: each output lies in `(Y, upper]`. It is exact where `upper` equals
            `Y` or is NaN. `upper` may be `inf`, and `Y` may be `-inf` or NaN, for an interval that is open on one side.
        sharded
            Whether each process of `mesh` passes only its own rows. The table is their concatenation in process order,
            and every process gets the same model.
        """
        with create_executor(self.mesh).activate("fit"):
            check_flag("warm_start", self.warm_start)
            marginals = as_marginals(self.marginals)
            inference = resolve_inference(self.inference)
            dependence = as_dependence(self.dependence, refine=True)
            rng = create_generator(self.random_state)

            tables = {"X": X, "Y": Y, "censored": censored, "groups": groups}
            tables |= {"sample_weight": sample_weight, "upper": upper}
            read_dataset = partial(_read_dataset, marginals=marginals)
            (dataset, raw_features), shard = read_training_rows(read_dataset, tables, sharded, marginals, rng)
            dependence.check(dataset.outputs.columns)
            settings = describe_settings([marginals, dependence, inference])
            if shard is not None:
                check_sharded_settings(marginals, dependence, inference, self.warm_start, shard)
                settings += " on working rows"  # No later fit can start from it.
            dataset, state, warm_start_from = self._prepare_warm_start(settings, dataset, raw_features)
            if dependence.get_params().get("random_state", 0) is None:
                dependence.set_params(random_state=int(rng.integers(2**31)))

            # Marginals, normal scores, dependence.
            if shard is None:
                result = fit_marginals_and_dependence(marginals, dependence, dataset, inference, rng, warm_start_from)
            else:
                result = fit_sharded(marginals, dependence, dataset, shard, inference, rng)

            for message, category in _find_problems(result):
                warnings.warn(message, category, stacklevel=2)
            self._set_fitted_attributes(result, dependence)
            self._warm_start_state = state
            self._is_single_output = is_vector(Y)
            self._received_censored = censored is not None or upper is not None
            self.warm_started_ = warm_start_from.marginals is not None
        return self

    def _prepare_warm_start(
        self, settings: str, dataset: Dataset, raw_features: np.ndarray
    ) -> tuple[Dataset, WarmStartState, PreviousFit]:
        """Return the dataset to fit, the state for the next warm start, and the fit to start from, if any."""
        cold_state = WarmStartState.from_cold_fit(settings, dataset.features, dataset.outputs)
        get_executor().check_consistent(settings=settings, data=cold_state.row_hashes, groups=dataset.outputs.groups)
        if self.warm_start and "_warm_start_state" in vars(self):
            warm_start_result = self._warm_start_state.prepare_warm_start(
                settings, self.marginals_, self._dataset, dataset.features.columns, raw_features, dataset
            )
            if warm_start_result:
                state, previous_marginals, features = warm_start_result
                return (
                    replace(dataset, features=replace(features, weights=dataset.outputs.weights)),
                    state,
                    PreviousFit(previous_marginals, self.dependence_),
                )
        return dataset, cold_state, PreviousFit()

    def _set_fitted_attributes(self, result: FitResult, dependence: DependenceModel) -> None:
        fitted, dataset = result
        self.prior_ = fitted.model.create_fitted_prior(
            lambda site: compute_reported_draws(fitted.model, fitted.predictive.draws, fitted.inputs)[site][1],
            dataset.outputs.columns,
        )
        self.findings_ = fitted.findings
        self.marginals_ = fitted
        self.dependence_ = dependence
        self._dataset = dataset
        self.task_names_ = list(dataset.outputs.columns.names)
        self.task_levels_ = dataset.outputs.get_task_levels()
        self.families_ = dict(zip(self.task_names_, fitted.model.families, strict=False))
        self.n_features_in_ = len(dataset.features.columns.raw_schema)
        self.converged_ = fitted.posterior.problem is None
        self.diagnostics_ = fitted.posterior.diagnostics

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The features' names, if the model was fitted on a frame whose names are all strings."""
        schema = self._dataset.features.columns.raw_schema
        if not schema.is_named or not all(isinstance(name, str) for name in schema.names):
            raise AttributeError("The model was not fitted on features with string names.")
        return np.array(schema.names, object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def predict_dist(self, X: TableLike | None = None) -> JointDistribution:
        """Return the joint distribution of the outputs at each row of `X`; one row if the model has no features."""
        check_is_fitted(self)
        tasks = self._dataset.outputs.columns
        with create_executor(self.mesh).activate("predict_dist"):
            predictive, inputs = prepare_prediction(self.marginals_, self._dataset.features.columns, tasks, X)
            index = get_row_index(X)
            joint = self._create_distribution(predictive, inputs, index)
        joint._describe_serial_correlation = partial(
            describe_serial_correlation, self._dataset, self.marginals_.scores, index
        )
        return joint

    def _create_distribution(
        self, predictive: Predictive, inputs: ModelInputs, index: pd.Index | None = None
    ) -> JointDistribution:
        # A joint posterior's draws are too few for correlated unseen effects, which therefore use its mean correlation.
        dependence = add_unseen_levels(self.dependence_, predictive, inputs)
        correlations = dependence.get_paired_correlations() if isinstance(dependence, JointDependence) else None
        return create_joint_distribution(
            predictive, dependence, inputs, self._dataset.outputs.columns, index, correlations
        )

    def predict(self, X: TableLike | None = None) -> np.ndarray:
        """Return the (row, task) predictive means, or medians for a family without one; (row,) if `Y` was a vector."""
        means = self._compute_means(X)
        return means[:, 0] if self._is_single_output else means

    def _compute_means(self, X: TableLike | None) -> np.ndarray:
        check_is_fitted(self)
        tasks = self._dataset.outputs.columns
        blocks = prepare_prediction_blocks(self.marginals_, self._dataset.features.columns, tasks, X)
        with create_executor(self.mesh).activate("predict"):
            joints = (self._create_distribution(predictive, inputs) for predictive, inputs in blocks)
            return np.concatenate([joint.mean() for joint in joints])

    def score(self, X: TableLike | None, y: TableLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the R^2 of `predict` on the observed entries of `y`, averaged over the tasks. They must be exact."""
        check_index_alignment(X=X, Y=y, sample_weight=sample_weight)
        check_is_fitted(self)
        if self._is_fitted_with_censored() and is_called_by_scikit_learn():
            raise ValueError(
                "The model was fitted with censored, and score, which is R^2, would treat censored values as exact. "
                "Pass scoring=cp.joint_log_score with metadata routing enabled, or use cp.compare. If every scored "
                "value is exact, pass scoring='r2'."
            )
        predicted_values = self._compute_means(X)
        actual_values = self._dataset.outputs.columns.read(y, "Y", allow_missing=True).values
        if X is not None and len(actual_values) != len(predicted_values):
            raise ValueError(f"X has {len(predicted_values)} rows, but Y has {len(actual_values)}.")
        predicted_values = np.broadcast_to(predicted_values, actual_values.shape)
        weights = np.ones(len(actual_values)) if sample_weight is None else np.asarray(sample_weight, float)
        scores = [
            r2_score(
                actual_values[observed_mask, task_index],
                predicted_values[observed_mask, task_index],
                sample_weight=weights[observed_mask],
            )
            for task_index, observed_mask in enumerate(~np.isnan(actual_values.T))
            if observed_mask.sum() > 1
        ]
        return float(np.mean(scores))

    def _is_fitted_with_censored(self) -> bool:
        """Return whether `fit` received `censored`, even if this training fold had no censored value."""
        return self._received_censored or self._dataset.outputs.censored is not None

    def _remove_training_rows(self) -> Self:
        if isinstance(self._dataset.outputs, RemovedRows):
            return self
        return create_redactor(self.marginals_, self._dataset).redact(self)

    def _create_probe(self) -> dict[str, Any]:
        features = self._dataset.features.columns.create_synthetic_rows(PROBE_ROW_COUNT)
        inputs = self.marginals_.compute_inputs(features)
        if isinstance(self._dataset.outputs, RemovedRows):
            with disable_communication(), enter_runtime_scope():
                outputs = self._create_distribution(self.marginals_.predictive, inputs).sample(1, random_state=0)[0]
        else:
            levels = (np.arange(PROBE_ROW_COUNT) + 0.5) / PROBE_ROW_COUNT
            quantiles = np.nanquantile(self._dataset.outputs.values, levels, axis=0, method="nearest")
            outputs = np.random.default_rng(0).permuted(quantiles, axis=0)
        return {"inputs": inputs, "outputs": outputs, "dependence": self.dependence_._create_probe()}

    def _evaluate_probe(self, probe: dict[str, Any]) -> dict[str, np.ndarray]:
        inputs = probe["inputs"]
        log_densities = self.marginals_.predictive.compute_probe_log_densities(inputs, probe["outputs"])
        results = {
            f"log density of output {index}, {str(name)!r},": log_densities[..., index]
            for index, name in enumerate(self.task_names_)
        }
        derived_inputs = self.marginals_.compute_inputs(inputs.features).derived
        results |= {f"derived input {name!r}": values for name, values in derived_inputs.items()}
        return results | (self.dependence_._evaluate_probe(probe["dependence"]) if "dependence" in probe else {})

    def edges(self, X: TableLike | None = None, level: float = 0.9) -> pd.DataFrame:
        """Return the task graph with its uncertainty. The first call runs a block bootstrap, which later calls reuse.

        Parameters
        ----------
        X
            The inputs at which to give the graph, or None for its average over the training inputs.
        level
            The confidence level of the intervals.

        Returns
        -------
        pd.DataFrame
            A row for each pair `task_a`, `task_b`, and for each `row` of `X` by position: the `partial_correlation`
            of the normal scores, its interval from `lower` to `upper`, and the `frequency` with which replicates select
            the edge. These carry the marginals' uncertainty too, but are not a posterior. Under `cp.LKJ()` they are the
            posterior mean and central interval, and `frequency` is the highest level whose interval excludes zero.
        """
        check_is_fitted(self)
        return create_edge_table(self.marginals_, self.dependence_, self._dataset, X, level)

    def estimate_effects(
        self,
        feature: Hashable,
        values: Iterable[object] | None = None,
        X: TableLike | None = None,
        by: Hashable | list[Hashable] | None = None,
        scale: str = "difference",
    ) -> DataArray:
        """Return posterior draws of a feature's average effect on the mean of each output, in the output's units.

        The feature is set in every row, the terms that are derived from it follow, and the other features stay as they
        are. The effect is causal only if those include all confounders.

        Parameters
        ----------
        feature
            The name of a column of the features.
        values
            A pair of numbers, booleans, levels or dates: the effect is the average mean at `values[1]` less that at
            `values[0]`. None gives the average slope per unit, or per day, over the rows that have the feature.
        X
            The rows to average over. The default is the training rows, each counted by its `sample_weight`.
        by
            A column of the features or of `X`, or a list of them. Each adds a dimension of its distinct values, whose
            rows are averaged separately. A combination without rows is NaN.
        scale
            `"difference"`, or `"ratio"` to divide the two averages. For a slope, the ratio is the factor per unit.

        Returns
        -------
        xarray.DataArray
            The (chain, draw, *by, task) effects. The draws are those of `to_arviz`, so they are joint over the tasks,
            the groups and separate calls.
        """
        check_is_fitted(self)
        with create_executor(self.mesh).activate("estimate_effects"):
            return estimate_effects(self.marginals_, self._dataset, feature, values, X, by, scale)

    def summary(self) -> Summary:
        """Return a summary of the fitted model, its convergence, its calibration, and the copula's log-score gain.

        The result prints as text. Its frames `tasks` and `coefficients` have every output and every coefficient.
        """
        check_is_fitted(self)
        return create_summary(self.marginals, self.marginals_, self.dependence_, self._dataset)

    def to_arviz(
        self,
        prior_predictive: bool = False,
        posterior_predictive: bool = False,
        random_state: RandomState = None,
        log_likelihood: str = "row",
        tasks: TaskSelection = None,
    ) -> DataTree:
        """Return the marginals' posterior, sample statistics, log likelihood and observed data, for ArviZ.

        The log likelihood is each row's sum over the tasks, without the copula, which the posterior does not include.
        Under `cp.LKJ()` it is the joint one, and the posterior has the site `correlation` too.

        Parameters
        ----------
        prior_predictive
            Whether to add the groups `prior` and `prior_predictive`. Built-in priors act on standardised data, so they
            are centred on the outputs, and the copula is the fitted one unless it is `cp.LKJ()`. Marginals that are
            built on fits to the outputs, as a stack of learners and a Gaussian process are, raise a `ValueError`.
        posterior_predictive
            Whether to add that group: for each posterior draw, one joint draw of the outputs at the training rows.
        random_state
            Seeds those draws.
        log_likelihood
            `"row"`, or `"task"` for a (row, task) term for each observation, as `az.loo_pit` needs, and the group
            `log_prior`. Under `cp.LKJ()` a term is conditional on the row's other outputs. If some values are missing,
            the observed ones lie on one axis `observation`, with the coordinates `row` and `task`.
        tasks
            The name of an output, or a list: the log likelihood, the observed data and the predictive draws then cover
            only these. They hold integers if all of them are discrete, as `az.plot_ppc_rootogram` needs.
        """
        check_is_fitted(self)
        return export_to_arviz(
            self.marginals_,
            self.dependence_,
            self._dataset,
            prior_predictive,
            posterior_predictive,
            random_state,
            log_likelihood,
            tasks,
        )


def _read_dataset(
    X: TableLike | None, Y: TableLike, marginals: Marginals, **row_arguments: TableLike | None
) -> tuple[Dataset, np.ndarray]:
    """Return the dataset of the arguments of `fit`, and the (row, column) features before imputation."""
    check_index_alignment(X=X, Y=Y, **row_arguments)
    tables = drop_zero_weight_rows({"X": X, "Y": Y, **row_arguments})
    X = tables.pop("X")
    outputs = read_outputs(**tables)
    row_indices = slice(None) if outputs.weights is None else expand_row_indices(outputs)
    features = read_features(
        X,
        len(outputs),
        "Y",
        derive_columns=marginals.accepts_missing_indicators,
        outputs=outputs.values,
        row_indices=row_indices,
    )
    raw_features = features.values if X is None else features.columns.raw_schema.read(X, "X", allow_missing=True).values
    return Dataset.from_tables(features, raw_features, outputs), raw_features


def _find_problems(result: FitResult) -> Iterator[tuple[str, type[Warning]]]:
    """Yield the message and the category of each warning about a fit."""
    if problem := result.marginals.posterior.problem:
        yield problem, ConvergenceWarning
    if problem := describe_miscalibration(result.marginals.scores, result.dataset.outputs):
        yield problem, UserWarning
