"""Marginals that the user wrote as a NumPyro function."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import biject_to

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.observations import Observations
from copula_ppl._data.tables import Table, TableSchema
from copula_ppl._runtime.executor import get_executor
from copula_ppl._runtime.programs import jit
from copula_ppl._runtime.sites import is_latent, isolate_trace
from copula_ppl.distributions import log_density, round_down, support_bounds
from copula_ppl.inference import CheckSettings, Inference, PosteriorDensity, trace_at_prior_center
from copula_ppl.marginals._base import FittedMarginals, ParametricMarginals, WarmStart, fit_model
from copula_ppl.marginals._inputs import ModelInputs
from copula_ppl.marginals._levels import LevelsNeededError
from copula_ppl.marginals._model import MarginalModel
from copula_ppl.marginals._predictive import Outputs, map_outputs
from copula_ppl.marginals.custom._changes import (
    check_callbacks_unchanged,
    check_unchanged,
    check_unchanged_during_fit,
    create_fingerprint,
    get_digest,
    record_digest,
)
from copula_ppl.marginals.custom._digest import use_trace_cache
from copula_ppl.marginals.custom._features import INDEXING_ADVICE
from copula_ppl.marginals.custom._program import BoundProgram, Program
from copula_ppl.storage import register_state

_PERTURBATIONS = (1e-6, 1e-3, 0.3)
"""Distances from the prior's centre at which a model is validated. Small ones avoid overflow, and large ones reveal
weak dependence."""

_INVALID_INDEX_PATTERN = re.compile(
    r"(?i)\bind(exer|ices) must |only integers|index.*_levels\.Categorical|at path indices"
)
"""Matches the errors of JAX and NumPy for an index of the wrong type, which have no class of their own."""

_CHECK_SETTINGS = CheckSettings(is_checked=lambda name: True, max_nuts_cost=2**15)
"""A user may read any site of their model, and expects to wait longer for it than for the built-in marginals."""


@dataclass(repr=False, eq=False)
class UserMarginals(ParametricMarginals):
    """A generative NumPyro function of the features, with one site per task or one (row, task) site named `Y`."""

    function: Callable[[Any], Any]

    accepts_missing_indicators = False

    def fit_marginals(
        self, dataset: Dataset, inference: Inference, rng: np.random.Generator, warm_start_from: WarmStart | None = None
    ) -> FittedMarginals:
        # The function may read values that have changed since a warm start's fit, so the model is always rebuilt.
        inputs = ModelInputs(dataset.features.values)
        previous_fit = None if warm_start_from is None else warm_start_from.fitted
        model = self._start_fit(dataset)
        fitted = fit_model(model, inputs, dataset.outputs, inference, rng, previous_fit)
        _finish_fit(model)
        return fitted

    def build_model(self, dataset: Dataset) -> UserModel:
        model = self._start_fit(dataset)
        _finish_fit(model)
        return model

    def _start_fit(self, dataset: Dataset) -> UserModel:
        """Return the validated model, whose traces are not checked for changes until `_finish_fit`."""
        X = dataset.features
        Y = dataset.outputs
        for task in range(len(Y.columns)):
            Y.check_varies(task)
        program = Program(self.function, X.columns, Y.columns, {})
        program.is_fitting = True
        model = UserModel(program, {})

        def discover_levels(features: Array) -> None:
            trace_at_prior_center(lambda: model(ModelInputs(features), training=True))

        try:
            try:
                jax.eval_shape(discover_levels, X.values)
            except LevelsNeededError:
                # Slower, as it computes, so only for models that need the data. Folds get the same number of rows.
                discover_levels(jnp.asarray(np.resize(X.values, (1 << (len(X) - 1).bit_length(), X.values.shape[1]))))
            check_shapes(model, X)
            digest = record_digest(model)
            check_values(model, X, Y)
            with use_trace_cache(digest.cache_namespace):
                program.fingerprint = create_fingerprint(model)
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise ValueError(
                "The marginals function uses NumPy, or a Python `if`, on X or on a sampled value. "
                f"Use jax.numpy and jnp.where, so that it can be compiled. {INDEXING_ADVICE}"
            ) from error
        except (TypeError, IndexError, ValueError) as error:
            if not _INVALID_INDEX_PATTERN.search(str(error)):
                raise
            raise ValueError(
                "The marginals function indexes an array by a value that is not an integer. Every column of X is "
                f"categorical or has the type float. {INDEXING_ADVICE}"
            ) from error
        return model


def _finish_fit(model: UserModel) -> None:
    model.program.is_fitting = False
    check_unchanged_during_fit(model)


@register_state("custom.user_model")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class UserModel(BoundProgram, MarginalModel):
    """The model of `UserMarginals`, which checks in each new trace that the function is unchanged."""

    def __call__(
        self, inputs: ModelInputs, *, training: bool = False, placeholder: ArrayLike = 1.0
    ) -> Sequence[Outputs]:
        """Call `run_function`, or raise a ValueError if the function has changed since the fit."""
        digest = get_digest(self) if self.program.is_fitting else check_unchanged(self)
        with use_trace_cache(None if digest is None else digest.cache_namespace):
            return self.run_function(inputs, training=training, placeholder=placeholder)

    def check_features(self, X: Table, tasks: TableSchema) -> None:
        check_callbacks_unchanged(self)

    def get_coords(self, features: TableSchema, tasks: TableSchema) -> dict[str, Sequence[Hashable]]:
        levels = {f"{name}_level": labels for name, labels in self.program.labels.items()}
        return {"feature": features.names, "task": tasks.names, **levels}

    def get_check_settings(self) -> CheckSettings:
        return _CHECK_SETTINGS

    def get_initial_point(self, target: PosteriorDensity) -> np.ndarray:
        return target.compute_prior_center()


def check_values(model: UserModel, X: Table, Y: Observations) -> None:
    """Raise a ValueError if outputs or rows depend on each other, or if a value of `Y` is outside its support."""
    probe_indices = _choose_probe_rows(X)
    output_values = np.where(np.isnan(Y.values), np.nanmax(Y.values, axis=0), Y.values)

    def evaluate_all_rows(*settings: float) -> tuple[np.ndarray, np.ndarray]:
        def evaluate_chunk(*chunk: np.ndarray) -> tuple[Array, Array]:
            return _evaluate_near_centre(model, *chunk, *settings)

        return get_executor().map_rows(
            evaluate_chunk, X.values, output_values, elements_per_row=X.values.shape[1] + output_values.shape[1]
        )

    # Away from the prior's centre, since a weight of zero would hide what it multiplies.
    for perturbation in _PERTURBATIONS:
        log_densities, outside_mask = evaluate_all_rows(perturbation, 1.0)
        shifted_log_densities = evaluate_all_rows(perturbation, -2.0)[0]
        if (task := _find_differing_task(log_densities, shifted_log_densities)) is not None:
            raise ValueError(
                f"In the marginals function, the output {Y.columns.names[task]!r} depends on the value of another "
                "output. Write each output's distribution given X alone; the copula ties them together."
            )
        for row_indices in (
            probe_indices,
            np.full_like(probe_indices, probe_indices[0]),
            np.full_like(probe_indices, probe_indices[-1]),
        ):
            subset_log_densities = np.asarray(
                _evaluate_near_centre(model, X.values[row_indices], output_values[row_indices], perturbation, 1.0)[0]
            )
            if (task := _find_differing_task(log_densities[row_indices], subset_log_densities)) is not None:
                raise ValueError(
                    f"In the marginals function, the rows of {Y.columns.names[task]!r} depend on each other or on "
                    "their order (through X.mean(), say), so it would predict wrongly. "
                    "Compute such statistics outside it."
                )
    if (outside_mask := outside_mask & Y.exact_mask).any():
        row, task = np.argwhere(outside_mask)[0]
        raise ValueError(
            f"Column {Y.columns.names[task]!r} of Y has the value {output_values[row, task]:g} in row {row}, which is "
            "outside the support of its distribution, or on its edge."
        )


def _choose_probe_rows(X: Table) -> np.ndarray:
    return np.unique(np.linspace(0, len(X) - 1, min(7, max(len(X) - 1, 1))).astype(int))[::-1]


def check_shapes(model: UserModel, X: Table) -> None:
    """Raise a ValueError unless `model` accepts any number of rows, with the same latent sites."""

    def trace_latent_sites(features: Array) -> dict[str, Array]:
        trace = trace_at_prior_center(lambda: model(ModelInputs(features), training=True))
        return {name: site["value"] for name, site in trace.items() if is_latent(site)}

    full_shapes = jax.eval_shape(trace_latent_sites, X.values)
    probe_rows = X.values[_choose_probe_rows(X)]
    try:
        subset_shapes = jax.eval_shape(trace_latent_sites, probe_rows)
    except (TypeError, ValueError, AssertionError) as error:
        raise ValueError(
            "The marginals function only works on the training rows: it has a latent value per row, a fixed number "
            f"of rows, or data that is not in X. On {len(probe_rows)} rows it failed with: {error}"
        ) from error
    for name in sorted(full_shapes.keys() | subset_shapes.keys()):
        if name not in full_shapes or name not in subset_shapes or full_shapes[name].shape != subset_shapes[name].shape:
            raise ValueError(
                f"The site {name!r} has a latent value per row, which a new row would not have. Integrate it out, "
                "or use cp.group_effect for an effect that rows share."
            )


@jit
def _evaluate_near_centre(
    model: UserModel, X: Array, Y: Array, perturbation: Array, placeholder: Array
) -> tuple[Array, Array]:
    """Return the (row, task) log densities near the prior's centre, and a mask of values outside a fixed support."""
    centre = trace_at_prior_center(lambda: model(ModelInputs(X), training=True))
    rng = np.random.default_rng(0)

    def compute_outputs(distance: Array) -> Sequence[Outputs]:
        def perturb_site(site: dict[str, Any]) -> Array | None:
            if not is_latent(site):
                return None
            transform = biject_to(site["fn"].support)
            point = transform.inv(centre[site["name"]]["value"])
            return transform(point + distance * rng.uniform(0.5, 1.5, jnp.shape(point)))

        with isolate_trace(), handlers.seed(rng_seed=0), handlers.substitute(substitute_fn=perturb_site):
            return model(ModelInputs(X), training=True, placeholder=placeholder)

    outputs = compute_outputs(perturbation)
    lower, upper = map_outputs(support_bounds, outputs, len(X))
    other_lower, other_upper = map_outputs(support_bounds, compute_outputs(-perturbation), len(X))
    log_densities = map_outputs(log_density, outputs, len(X), Y)
    outside_mask = ((lower >= Y) & (lower == other_lower)) | ((upper <= Y) & (upper == other_upper))
    return log_densities, (outside_mask & (log_densities == -jnp.inf)) | (
        map_outputs(round_down, outputs, len(X), Y) < Y
    ) & (upper > Y)


def _find_differing_task(first_log_densities: np.ndarray, second_log_densities: np.ndarray) -> int | None:
    differing_mask = ~np.isclose(first_log_densities, second_log_densities, rtol=1e-8, atol=1e-10, equal_nan=True).all(
        0
    )
    return int(differing_mask.argmax()) if differing_mask.any() else None
