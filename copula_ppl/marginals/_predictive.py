"""The posterior-predictive marginals: for each row and task, an equal mixture over posterior draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger

from copula_ppl._runtime.executor import PyTree
from copula_ppl._runtime.interpreter import interpret_function
from copula_ppl._runtime.programs import jit
from copula_ppl._runtime.scope import run_in_runtime_scope
from copula_ppl._runtime.sites import isolate_trace
from copula_ppl.distributions import (
    has_atoms,
    is_discrete,
    log_density,
)
from copula_ppl.marginals._inputs import ModelInputs
from copula_ppl.marginals._levels import stratify_unseen_levels
from copula_ppl.marginals.kernels import FUNCTION_DRAW_COUNT
from copula_ppl.storage import register_state

FUNCTION_DRAW_SITE = "_function_draw"
"""The site that holds the index of each draw's function, for a model with `function_draws`."""

_PROBE_DRAW_COUNT = 4


class Outputs(NamedTuple):
    """The indices of some tasks and their scalar distribution, whose batch shape broadcasts to (row, task).

    With one index instead of a tuple, the batch shape broadcasts to (row,).
    """

    tasks: tuple[int, ...] | int
    distribution: Distribution


type Model = Callable[[ModelInputs], Sequence[Outputs]]
"""A NumPyro model of its inputs that samples its parameters and returns every task's distribution.

It is a pytree, so that models of one structure share their compilations.
"""


def list_task_distributions(outputs: Sequence[Outputs]) -> list[Distribution]:
    """Return the distribution of each task's group, in task order."""
    distribution_by_task = {int(task): group.distribution for group in outputs for task in np.ravel(group.tasks)}
    return [distribution_by_task[task] for task in sorted(distribution_by_task)]


def map_outputs(function: Callable[..., PyTree], outputs: Sequence[Outputs], row_count: int, *values: Array) -> PyTree:
    """Call `function(distribution, *values)` on each group's columns, and join the results as (..., row, task)."""
    task_order = np.hstack([group.tasks for group in outputs])

    def evaluate_group(group: Outputs) -> PyTree:
        has_all_tasks = group.tasks == tuple(range(len(task_order)))
        columns = values if has_all_tasks else [value[..., np.array(group.tasks)] for value in values]
        shape = jnp.broadcast_shapes((row_count, *np.shape(group.tasks)), *(column.shape for column in columns))
        result = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape), function(group.distribution, *columns))
        return jax.tree.map(lambda leaf: leaf[..., None], result) if isinstance(group.tasks, int) else result

    group_results = [evaluate_group(group) for group in outputs]
    if len(group_results) == 1:
        return group_results[0]
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, -1)[..., np.argsort(task_order)], *group_results)


@register_state("marginals.predictive")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Predictive:
    """Every task's posterior-predictive distribution, in the user's units. A pytree, for use inside `jax.jit`.

    Methods take the model's inputs `X` and values `y` of shape (..., row, task).

    Attributes
    ----------
    model
        The marginal model.
    draws
        Posterior draws of its latent sites, with the draw first.
    seeds
        A (draw, 2) uint32 random key for what a draw does not determine, such as the effect of an unseen group.
    stratifies_levels
        Whether marginal results integrate over unseen levels by stratified draws, and not by those keys.
    """

    model: Model
    draws: dict[str, np.ndarray]
    seeds: np.ndarray
    stratifies_levels: bool = field(default=False, metadata={"static": True})

    @property
    def draw_count(self) -> int:
        return len(self.seeds)

    def map_draws(self, function: Callable[..., PyTree], X: ModelInputs, *values: Array) -> PyTree:
        """Evaluate an elementwise `function(distribution, *values)` under each draw, as (draw, ..., row, task)."""

        def evaluate_draw(draw: dict[str, Array], seed: Array, draw_index: Array) -> PyTree:
            return map_outputs(function, self.compute_outputs(X, draw, seed, draw_index), len(X), *values)

        return jax.vmap(evaluate_draw)(self.draws, self.seeds, jnp.arange(len(self.seeds)))

    def compute_outputs(
        self, X: ModelInputs, draw: dict[str, Array], seed: Array, draw_index: Array | None = None
    ) -> Sequence[Outputs]:
        """Return every task's distribution under one draw. Without `draw_index`, unseen levels are independent."""
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        with (
            stratify_unseen_levels(draw_index if self.stratifies_levels else None, len(self.seeds)),
            isolate_trace(),
            handlers.seed(rng_seed=key),
            _RequireDraws(),
            handlers.substitute(data=draw),
        ):
            return self.model(X)

    def repeat_draws(self, repeat_count: int) -> Predictive:
        """Return a predictive with `repeat_count` copies of each draw, and a different key for each copy."""
        draws, seeds = jax.tree.map(lambda values: np.repeat(values, repeat_count, 0), (self.draws, self.seeds))
        return replace(self, draws=draws, seeds=seeds + np.arange(len(seeds), dtype=np.uint32)[:, None])

    def add_function_draws(self) -> Predictive:
        """Return a predictive in which each draw has one function for the error of a learnt mean, in place of noise.

        A few draws are repeated, so that there is one for each function. A model without `function_draws` is unchanged.
        """
        if getattr(self.model, "function_draws", None) is None or FUNCTION_DRAW_SITE in self.draws:
            return self
        repeat_count = FUNCTION_DRAW_COUNT // self.draw_count
        repeated_predictive = self.repeat_draws(repeat_count) if repeat_count > 1 else self
        return replace(
            repeated_predictive,
            draws=repeated_predictive.draws | {FUNCTION_DRAW_SITE: np.arange(repeated_predictive.draw_count)},
        )

    def check_mean_uncertainty(self) -> None:
        """Raise a ValueError if the model was loaded from a file that lacks the uncertainty of its mean."""
        if getattr(self.model, "lacks_mean_uncertainty", False):
            raise ValueError(
                "Posterior draws of the mean need the uncertainty of the learners or Gaussian processes, which the "
                "version that saved this model did not store. Refit the model. Its predictions are unaffected."
            )

    def classify_tasks(self, X: ModelInputs) -> tuple[tuple[bool, ...], tuple[bool, ...]]:
        """Return whether each task is discrete, and whether it has atoms. Both are static."""
        outputs = self.compute_outputs(X, *jax.tree.map(lambda leaf: jnp.asarray(leaf[0]), (self.draws, self.seeds)))
        distributions = list_task_distributions(outputs)
        return tuple(map(is_discrete, distributions)), tuple(map(has_atoms, distributions))

    @run_in_runtime_scope
    def compute_probe_log_densities(self, X: ModelInputs, y: np.ndarray) -> np.ndarray:
        """Return the (draw, row, task) log densities under the first draws, for a saved file's fingerprint."""
        if (function := interpret_function(_evaluate_log_densities, self, None, (X, y))) is None:
            return np.asarray(_compute_log_densities(self, (X, y)))[:_PROBE_DRAW_COUNT]
        return function(jax.tree.map(lambda array: np.asarray(array)[None], (X, y)), y.size)[0, :_PROBE_DRAW_COUNT]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowDraws(Predictive):
    """Each row under the single posterior draw that the derived input `draw_index` names."""

    @classmethod
    def from_predictive(cls, predictive: Predictive) -> RowDraws:
        return cls(**vars(predictive))

    @property
    def draw_count(self) -> int:
        return 1

    def map_draws(self, function: Callable[..., PyTree], X: ModelInputs, *values: Array) -> PyTree:
        def evaluate_row(row: ModelInputs, *entries: Array) -> PyTree:
            draw_index = row.derived["draw_index"]
            draw, seed = jax.tree.map(lambda leaf: jnp.asarray(leaf)[draw_index], (self.draws, self.seeds))
            outputs = self.compute_outputs(row[None], draw, seed, draw_index)
            result = map_outputs(function, outputs, 1, *(entry[..., None, :] for entry in entries))
            return jax.tree.map(lambda leaf: leaf[None, ..., 0, :], result)

        return jax.vmap(evaluate_row, (0, *[-2] * len(values)), -2)(X, *values)


def _evaluate_log_densities(predictive: Predictive, _: None, rows: tuple[ModelInputs, Array]) -> Array:
    return predictive.map_draws(log_density, *rows)


@jit
def _compute_log_densities(predictive: Predictive, rows: tuple[ModelInputs, Array]) -> Array:
    return _evaluate_log_densities(predictive, None, rows)


class _RequireDraws(Messenger):
    """Raise a ValueError at a latent site without a posterior draw, which would be sampled from its prior."""

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["value"] is None and not msg["infer"].get("prior_only"):
            raise ValueError(f"The fitted model has no posterior draws of the site {msg['name']!r}. Fit it again.")
