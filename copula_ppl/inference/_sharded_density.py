"""The posterior density of rows that are divided among the processes of a mesh."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from copula_ppl._runtime.executor import PyTree, use_executor
from copula_ppl._runtime.mesh import MeshExecutor
from copula_ppl.inference._posterior_density import PosteriorDensity, _choose_minibatch_shape, _multiply_weight


@dataclass(frozen=True)
class ShardedDensity(PosteriorDensity):
    """The mean over the processes of their `local` densities, each with its likelihood times the process count.

    Minibatch `m` is the union of every process's minibatch `m`, so it represents all rows however they are divided.
    Only potentials and gradients are communicated. It is no pytree, so no compiled program can take it as all the rows.

    Attributes
    ----------
    reference
        A density of the same model that all processes share. It maps points to the values of sites.
    global_shape
        The minibatch count, and the row count of a minibatch in all processes.
    """

    local: PosteriorDensity = field(kw_only=True)
    reference: PosteriorDensity = field(kw_only=True)
    executor: MeshExecutor = field(kw_only=True)
    global_shape: tuple[int, int] = field(kw_only=True)

    @classmethod
    def from_local_rows(
        cls, reference: PosteriorDensity, rows: PyTree, observations_per_row: int, executor: MeshExecutor
    ) -> ShardedDensity:
        """Return the density of the model of `reference` on every process's `rows`, as `from_rows` takes them."""
        group = executor.process_group
        row_count = len(jax.tree.leaves(rows)[0])
        [row_counts] = group.concatenate_arrays("counting a density's rows", [row_count])
        minibatch_count = _choose_minibatch_shape(int(row_counts.max()), observations_per_row)[0]
        minibatch_sizes = -(-row_counts // minibatch_count)
        # A process with fewer rows than minibatches repeats them, at a fraction of their weight.
        if (copy_count := -(-minibatch_count // row_count)) > 1:
            rows = jax.tree.map(lambda array: np.repeat(array, copy_count, 0), rows)
        shape = minibatch_count, -(-row_count * copy_count // minibatch_count)
        with use_executor(executor.local_executor):
            model = Partial(_multiply_weight, reference.model, len(group) / copy_count)
            local = PosteriorDensity.from_rows(model, rows, observations_per_row, shape=shape)
        return cls(
            reference.model,
            None,
            reference.sites,
            int(minibatch_sizes.max()) * observations_per_row,
            local=local,
            reference=reference,
            executor=executor,
            global_shape=(minibatch_count, int(minibatch_sizes.sum())),
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.global_shape

    def evaluate_points(
        self, points: np.ndarray, minibatch_indices: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        potentials, gradients = self._average_processes(lambda: self.local.evaluate_points(points, minibatch_indices))
        return potentials, gradients

    def evaluate_mean(self, points: np.ndarray, minibatch_indices: np.ndarray) -> tuple[float, np.ndarray]:
        potential, gradient = self._average_processes(lambda: self.local.evaluate_mean(points, minibatch_indices))
        return float(potential), gradient

    def evaluate_on_all_rows(
        self, function: Callable[..., Sequence[Array]], *arguments: PyTree
    ) -> Sequence[np.ndarray]:
        return self._average_processes(lambda: self.local.evaluate_on_all_rows(function, *arguments))

    def map_points(self, *arguments: Any, **options: Any) -> PyTree:
        return self.reference.map_points(*arguments, **options)

    def _average_processes(self, evaluate_local: Callable[[], Sequence[np.ndarray | float]]) -> list[np.ndarray]:
        with use_executor(self.executor.local_executor):
            terms = evaluate_local()
        group = self.executor.process_group
        return [total / len(group) for total in group.sum_arrays("the gradients of all rows", terms)]
