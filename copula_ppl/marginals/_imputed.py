"""The marginals at new rows. Each posterior draw takes a separate imputation of the missing feature values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array

from copula_ppl._data.features import FeatureSchema
from copula_ppl._data.tables import TableLike, TableSchema
from copula_ppl._runtime.executor import get_executor, split_rows
from copula_ppl._runtime.scope import enter_runtime_scope
from copula_ppl._runtime.validation import check_result_size
from copula_ppl.marginals._base import FittedMarginals
from copula_ppl.marginals._inputs import ModelInputs
from copula_ppl.marginals._model import MarginalModel
from copula_ppl.marginals._normal_scores import PREDICTIVE_DRAW_COUNT
from copula_ppl.marginals._predictive import Model, Outputs, Predictive
from copula_ppl.marginals.kernels import FunctionDraws

_DRAW_INDEX_SITE = "_imputation"
_IMPUTATION_CHUNK_SIZE = 64
"""The incomplete rows that are imputed together. Each expands to one row per posterior draw."""

_DERIVATION_CHUNK_SIZE = 1024
"""The rows whose derived inputs are one unit of parallel work."""

_BLOCK_ELEMENTS = 2**22
"""The input elements of one block of rows, which bounds the memory of a prediction."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _ImputedModel:
    """A model whose inputs come from the (row, draw, ...) `imputations` where `imputation_index` is not -1."""

    model: Model
    imputations: ModelInputs

    @property
    def function_draws(self) -> FunctionDraws | None:
        return getattr(self.model, "function_draws", None)

    @property
    def lacks_mean_uncertainty(self) -> bool:
        return getattr(self.model, "lacks_mean_uncertainty", False)

    @property
    def extrapolation_correlation(self) -> np.ndarray | None:
        return getattr(self.model, "extrapolation_correlation", None)

    def compute_extrapolation_fractions(self, inputs: ModelInputs) -> np.ndarray:
        """Return the result of a `model` that has an `extrapolation_correlation`, at the completed `inputs`."""
        return self.model.compute_extrapolation_fractions(inputs)  # type: ignore[attr-defined]

    def find_unseen_rows(self, inputs: ModelInputs) -> np.ndarray | None:
        return self.model.find_unseen_rows(inputs) if isinstance(self.model, MarginalModel) else None

    def __call__(self, inputs: ModelInputs) -> Sequence[Outputs]:
        imputation_indices = inputs.derived["imputation_index"]
        draw_index = numpyro.param(_DRAW_INDEX_SITE)

        def select_imputation(imputations: Array, values: Array) -> Array:
            complete_mask = (imputation_indices < 0).reshape(-1, *[1] * (values.ndim - 1))
            return jnp.where(complete_mask, values, jnp.asarray(imputations)[imputation_indices, draw_index])

        derived_inputs = {
            name: select_imputation(imputations, inputs.derived[name])
            for name, imputations in self.imputations.derived.items()
        }
        return self.model(ModelInputs(select_imputation(self.imputations.features, inputs.features), derived_inputs))


def prepare_prediction(
    fit: FittedMarginals, features: FeatureSchema, tasks: TableSchema, X: TableLike
) -> tuple[Predictive, ModelInputs]:
    """Return the posterior predictive at the new features `X`, and the inputs to call it with."""
    raw_values, feature_values = _read_features(fit, features, tasks, X)
    check_result_size("predict_dist", len(feature_values), fit.inputs.elements_per_row)
    return _prepare_block(fit.bind_labels(X), features, raw_values, feature_values)


def prepare_prediction_blocks(
    fit: FittedMarginals, features: FeatureSchema, tasks: TableSchema, X: TableLike
) -> Iterator[tuple[Predictive, ModelInputs]]:
    """Yield `prepare_prediction` for successive blocks of rows, since the inputs may be many times the size of `X`."""
    raw_values, feature_values = _read_features(fit, features, tasks, X)
    fit = fit.bind_labels(X)
    imputation_count = fit.predictive.draw_count if np.isnan(raw_values).any() else 1
    block_size = _choose_block_size(fit.inputs.elements_per_row * imputation_count)
    for start in range(0, len(raw_values), block_size):
        yield _prepare_block(
            fit, features, raw_values[start : start + block_size], feature_values[start : start + block_size]
        )


def _read_features(
    fit: FittedMarginals, features: FeatureSchema, tasks: TableSchema, X: TableLike
) -> tuple[np.ndarray, np.ndarray]:
    """Return the raw columns of `X`, with NaN for missing values, and the model's completed columns."""
    raw_values = features.read_raw_values(X, "X")
    get_executor().check_consistent(X=raw_values)
    table = features.encode_raw_values(raw_values)
    fit.model.check_features(table, tasks)
    return raw_values, table.values


def _choose_block_size(elements_per_row: int) -> int:
    return 2 ** int(np.log2(np.clip(_BLOCK_ELEMENTS / max(elements_per_row, 1), 256, 2**16)))


def _compute_inputs(fit: FittedMarginals, values: np.ndarray) -> ModelInputs:
    if (derive_inputs := fit.derive_inputs) is None:
        return fit.model.create_inputs(values)
    with enter_runtime_scope():
        derived_chunks = get_executor().map_tasks(
            lambda row_indices: derive_inputs(values[row_indices]),
            split_rows(len(values), _DERIVATION_CHUNK_SIZE),
            f"Inputs of {len(values)} rows",
        )
    return ModelInputs(values, jax.tree.map(lambda *arrays: np.concatenate(arrays), *derived_chunks))


def _prepare_block(
    fit: FittedMarginals, features: FeatureSchema, raw_values: np.ndarray, values: np.ndarray
) -> tuple[Predictive, ModelInputs]:
    predictive = fit.predictive
    level_counts = [np.inf if levels is None else len(levels) for levels in features.levels]
    # A point estimate or a few conditioned processes are too few draws for the effect of an unseen level.
    has_few_draws = predictive.draw_count < max(min(PREDICTIVE_DRAW_COUNT, np.prod(fit.posterior.shape)), 2)
    inputs = _compute_inputs(fit, np.array(values, float))
    if (
        has_few_draws
        and predictive.stratifies_levels
        and ((values >= level_counts).any() or np.any(fit.model.find_unseen_rows(inputs)))
    ):
        predictive = predictive.repeat_draws(PREDICTIVE_DRAW_COUNT // predictive.draw_count)
    draw_count = predictive.draw_count
    row_indices = (
        np.flatnonzero(features.find_unflagged_missing(raw_values).any(1))
        if np.isnan(raw_values).any()
        else np.arange(0)
    )
    if not len(row_indices) or fit.predictive.draw_count == 1:
        return predictive, inputs
    shape = 2 ** (len(row_indices) - 1).bit_length(), draw_count  # Padded, so that few shapes are compiled.
    check_result_size("imputing the missing values in X", *shape, inputs.elements_per_row)
    imputations = jax.tree.map(lambda array: np.zeros((*shape, *array.shape[1:])), inputs)
    for chunk_indices in np.array_split(np.arange(len(row_indices)), -(-len(row_indices) // _IMPUTATION_CHUNK_SIZE)):
        imputed_inputs = _compute_inputs(
            fit,
            features.sample_imputations(raw_values[row_indices[chunk_indices]], draw_count).reshape(-1, len(features)),
        )
        for array, imputed_values in zip(jax.tree.leaves(imputations), jax.tree.leaves(imputed_inputs), strict=True):
            array[chunk_indices] = imputed_values.reshape(len(chunk_indices), *array.shape[1:])
    imputation_indices = np.full(len(inputs), -1)
    imputation_indices[row_indices] = np.arange(len(row_indices))
    draws = predictive.draws | {_DRAW_INDEX_SITE: np.arange(draw_count)}
    predictive = replace(predictive, model=_ImputedModel(predictive.model, imputations), draws=draws)
    return predictive, inputs.add_derived(imputation_index=imputation_indices)
