"""Stage 1: from settings and data to a posterior, its predictive distribution, and out-of-sample scores."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
import pandas as pd

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.duplicates import hash_rows
from copula_ppl._data.expansion import expand_row_indices, get_expansion_limit, is_expandable
from copula_ppl._data.observations import Observations
from copula_ppl._data.tables import Table, TableLike
from copula_ppl._numerics.occurrences import number_occurrences
from copula_ppl._runtime.settings import Settings
from copula_ppl.families import FamilyLike, resolve_families
from copula_ppl.inference import FitError, Inference, Posterior
from copula_ppl.marginals._inputs import ModelInputs
from copula_ppl.marginals._model import MarginalModel, condition_model, create_model_guide
from copula_ppl.marginals._normal_scores import (
    Scores,
    compute_new_scores,
    compute_out_of_sample_scores,
    create_predictive,
)
from copula_ppl.marginals._predictive import Predictive
from copula_ppl.marginals._response import Response
from copula_ppl.storage import register_state


@register_state("marginals.fitted_marginals")
@dataclass(frozen=True)
class FittedMarginals:
    """The result of stage 1.

    Attributes
    ----------
    scores
        The intervals of normal scores of the training outputs, each under a posterior that excludes it.
    log_scores
        The (row, task) log likelihoods under that posterior, with NaN for a missing value.
    inputs
        The model's inputs at the training rows: the features, and any derived arrays.
    derive_inputs
        A function from new (row, column) features to those derived arrays, or None. It is called once per row,
        outside JAX, so it suits costly work that is the same for every posterior draw.
    findings
        Results for the user, by name, such as the reason for the choice of model.
    rows
        The indices of the working rows, which the posterior and the arrays here describe, or None for all rows.
    padded_shape
        The padded shape of the posterior density's rows. A refit reuses it to avoid recompilation.
    is_flexible_choice
        Whether `"auto"` chose a stack or a mixture, which a refit for informative missingness would discard.
    """

    model: MarginalModel
    posterior: Posterior
    predictive: Predictive
    scores: Scores
    log_scores: np.ndarray
    inputs: ModelInputs
    derive_inputs: Callable[[np.ndarray], dict[str, np.ndarray]] | None = None
    findings: dict[str, Any] = field(default_factory=dict)
    rows: np.ndarray | None = None
    padded_shape: tuple[int, int] | None = None
    is_flexible_choice: bool = False

    def compute_inputs(self, features: np.ndarray) -> ModelInputs:
        """Return the model's inputs at new (row, column) `features`."""
        if self.derive_inputs is None:
            return self.model.create_inputs(features)
        return ModelInputs(features, self.derive_inputs(features))

    def bind_labels(self, X: TableLike | None) -> FittedMarginals:
        """Return the fit for predictions at `X`. The user's learners need its unseen labels, not only their codes."""
        bind_labels = getattr(self.derive_inputs, "bind_labels", None)
        return self if bind_labels is None or X is None else replace(self, derive_inputs=bind_labels(X))


class Marginals(Settings, ABC):
    """A kind of marginal model."""

    accepts_missing_indicators: ClassVar[bool] = True
    """Whether the features may be extended with indicator columns for their missing values."""

    @abstractmethod
    def fit_marginals(
        self, dataset: Dataset, inference: Inference, rng: np.random.Generator, warm_start_from: WarmStart | None = None
    ) -> FittedMarginals:
        """Run stage 1. `warm_start_from` is a fit with the same settings to a subset of the rows."""


class ParametricMarginals(Marginals):
    """Marginals with one NumPyro model of the features alone, which can also be inferred jointly with a copula."""

    @property
    def supports_joint_fit(self) -> bool:
        """Whether `build_model` can represent these settings."""
        return True

    @abstractmethod
    def build_model(self, dataset: Dataset) -> MarginalModel:
        """Validate the settings and the data, and return the model."""

    def fit_marginals(
        self, dataset: Dataset, inference: Inference, rng: np.random.Generator, warm_start_from: WarmStart | None = None
    ) -> FittedMarginals:
        if warm_start_from is not None:
            return warm_start_from.update_marginals(dataset, inference, rng)
        inputs = ModelInputs(dataset.features.values)
        return fit_model(self.build_model(dataset), inputs, dataset.outputs, inference, rng)


def fit_model(
    model: MarginalModel,
    inputs: ModelInputs,
    Y: Observations,
    inference: Inference,
    rng: np.random.Generator,
    warm_start_from: FittedMarginals | None = None,
    precomputed_scores: tuple[Scores, np.ndarray] | None = None,
) -> FittedMarginals:
    """Infer the posterior of `model`, and score the observations of `Y` out of sample.

    Inference starts from the guide of `warm_start_from` if that has the same size. `precomputed_scores` are the normal
    scores and log likelihoods, if the caller has them.
    """
    target = condition_model(model, inputs, Y, shape=warm_start_from.padded_shape if warm_start_from else None)
    guide = warm_start_from.posterior.guide if warm_start_from else None
    if guide is None or len(guide.mean) != target.size:
        guide = create_model_guide(model, target, rng)
    posterior = inference.infer_posterior(target, guide, rng)
    posterior = inference.check_posterior(posterior, target, model.get_check_settings(), rng)
    predictive = create_predictive(model, posterior, rng)
    scores, log_scores = precomputed_scores or compute_out_of_sample_scores(
        model, posterior, predictive, inputs, Y, rng, target.shape
    )
    check_scores(scores, Y)
    return FittedMarginals(model, posterior, predictive, scores, log_scores, inputs, padded_shape=target.shape)


def check_scores(scores: Scores, Y: Observations) -> None:
    """Raise a FitError if an observation of `Y` has no probability under the fitted model."""
    if (invalid_mask := ~((scores.lower < np.inf) & (scores.upper > -np.inf))).any():
        row, task = np.argwhere(invalid_mask)[0]
        raise FitError(f"The fitted model gives {Y.columns.names[task]!r} no probability, or NaN, in row {row}.")


def hash_training_rows(X: Table, Y: Observations) -> np.ndarray:
    """Return a (row,) hash of each row's features, outputs, censoring and weight."""
    return hash_rows(X.values, *Y.likelihood_arrays, *([] if Y.weights is None else [Y.weights[:, None]]))


class WarmStart(NamedTuple):
    """A previous stage 1, and the hashes of all its training rows, which a fit to more rows can start from."""

    fitted: FittedMarginals
    row_hashes: np.ndarray

    def find_previous_indices(self, X: Table, Y: Observations) -> np.ndarray:
        """Return each row's index in the previous fit, or -1 if it is new. Equal rows are matched in order."""
        return pd.Index(_number_duplicates(self.row_hashes)).get_indexer(_number_duplicates(hash_training_rows(X, Y)))

    def update_marginals(self, dataset: Dataset, inference: Inference, rng: np.random.Generator) -> FittedMarginals:
        """Return the previous model's posterior given `dataset`, with inference started from the previous posterior.

        Old rows keep their inputs and scores. New rows get theirs from the previous fit, so they are out of sample.
        """
        X = dataset.features
        Y = dataset.outputs
        fitted = self.fitted
        row_indices = None
        previous_indices = self.find_previous_indices(X, Y)
        if fitted.rows is not None:  # New rows join the working rows at the same rate.
            joining_mask = (previous_indices < 0) & (
                rng.random(len(Y)) < len(fitted.rows) / (previous_indices >= 0).sum()
            )
            previous_indices = pd.Index(fitted.rows).get_indexer(previous_indices)
            row_indices = np.flatnonzero((previous_indices >= 0) | joining_mask)
            dataset = dataset.select_rows(row_indices)
            X = dataset.features
            Y = dataset.outputs
            previous_indices = previous_indices[row_indices]
        inputs = fitted.inputs[previous_indices]
        lower, upper, log_scores = (array[previous_indices] for array in (*fitted.scores, fitted.log_scores))
        if (new_mask := previous_indices < 0).any():
            fitted.model.check_features(X, Y.columns)
            new_inputs = fitted.compute_inputs(X.values[new_mask])
            for array, new_values in zip(jax.tree.leaves(inputs), jax.tree.leaves(new_inputs), strict=True):
                array[new_mask] = new_values
            (lower[new_mask], upper[new_mask]), log_scores[new_mask] = compute_new_scores(
                fitted.model, fitted.predictive, inputs[new_mask], Y.take(new_mask)
            )
            if (observation_ids := dataset.observation_ids) is not None:
                # The previous fit included the original of a new duplicate, which therefore takes its scores.
                source_indices = (
                    pd.Series(np.where(new_mask, -1, np.arange(len(new_mask))))
                    .groupby(observation_ids)
                    .transform("max")
                    .to_numpy()
                )
                duplicate_mask = new_mask & (source_indices >= 0)
                for array in (lower, upper, log_scores):
                    array[duplicate_mask] = array[source_indices[duplicate_mask]]
        updated_fit = fit_model(fitted.model, inputs, Y, inference, rng, fitted, (Scores(lower, upper), log_scores))
        return replace(
            updated_fit,
            derive_inputs=fitted.derive_inputs,
            findings=fitted.findings,
            rows=row_indices,
            is_flexible_choice=fitted.is_flexible_choice,
        )


def _number_duplicates(row_hashes: np.ndarray) -> np.ndarray:
    """Return hashes that also distinguish the first, second and later occurrences of a row."""
    return row_hashes + number_occurrences(row_hashes).astype(np.uint64)


def _fit_expanded_rows(fit_dataset: Callable[[Dataset], FittedMarginals], dataset: Dataset) -> FittedMarginals:
    """Run `fit_dataset` on a row for each observation, and give each weighted row the results of its first copy."""
    Y = dataset.outputs
    if not is_expandable(Y):
        raise ValueError(
            f"sample_weight sums to {Y.frequencies.sum():,.0f}. cp.Stack and cp.GaussianProcess repeat each row by its "
            f"weight, and take at most {get_expansion_limit(len(Y)):,} observations from {len(Y):,} rows. Use "
            "cp.Linear() or your own NumPyro function, which take any weights."
        )
    fitted = fit_dataset(dataset.expand_weights())
    working_row_indices = slice(None) if fitted.rows is None else fitted.rows
    row_indices, first_indices = np.unique(expand_row_indices(Y)[working_row_indices], return_index=True)
    return replace(_select_results(fitted, first_indices), rows=None if fitted.rows is None else row_indices)


def _select_results(fitted: FittedMarginals, row_indices: np.ndarray) -> FittedMarginals:
    return replace(
        fitted,
        scores=Scores(*(bound[row_indices] for bound in fitted.scores)),
        log_scores=fitted.log_scores[row_indices],
        inputs=fitted.inputs[row_indices],
    )


def fit_distinct_rows(
    fit_dataset: Callable[[Dataset], FittedMarginals], family: FamilyLike, dataset: Dataset
) -> FittedMarginals:
    """Run `fit_dataset` on the first row of each observation, and give its duplicates that row's inputs and scores.

    A flexible model would otherwise treat duplicates as noise-free replicates. Frequency weights are expanded.
    """
    if dataset.outputs.weights is not None:
        return _fit_expanded_rows(fit_dataset, dataset)
    if dataset.observation_ids is None:
        return fit_dataset(dataset)
    if family != "auto":  # A value outside a declared support is reported with its row number in the user's table.
        Response.from_data(resolve_families(family, dataset), dataset.features, dataset.outputs, shared_units=False)
    distinct_dataset, row_indices, inverse_indices = dataset.select_distinct_rows()
    fitted = fit_dataset(distinct_dataset)
    if fitted.rows is not None:
        return replace(fitted, rows=row_indices[fitted.rows])
    return _select_results(fitted, inverse_indices)
