"""The posterior density of a NumPyro model, as a function of one unconstrained vector.

A *point* is such a vector. The *potential* is the negative log joint density, with the Jacobian of the constraints.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer.util import constrain_fn, potential_energy

from copula_ppl._runtime.devices import choose_accelerator_chunk_size, get_accelerator
from copula_ppl._runtime.executor import PyTree, get_executor, to_numpy
from copula_ppl._runtime.interpreter import MAX_INTERPRETED_OBSERVATIONS, BatchFunction, interpret_function
from copula_ppl._runtime.mesh import get_mesh_executor
from copula_ppl._runtime.programs import jit
from copula_ppl._runtime.sites import get_site_dims, is_latent, is_standard_normal, isolate_trace
from copula_ppl.storage import register_state

type BoundModel = Callable[[], object]
"""A NumPyro model without arguments."""

type MinibatchModel = Callable[[PyTree, float], object]
"""A NumPyro model of `(data, weight)` that multiplies its log likelihood by `weight`: a `jax.tree_util.Partial`."""

type PointFunction = Callable[[PosteriorDensity, PyTree, ArrayLike], PyTree]
"""A module-level JAX function of `(density, point, minibatch_index)`."""

POINTS_PER_CALL = 16
"""The point count of one call of the compiled gradient. More amortize the call's overhead, and waste more padding."""

MIN_MINIBATCH_OBSERVATIONS = 2**11
MIN_MINIBATCH_ROWS = 256
"""The lower bounds on a minibatch's size. Smaller minibatches give cheaper but noisier gradients."""

_MAX_INTERPRETED_SIZE = 2**14
"""With more parameters, XLA's fusion of a prior's elementwise operations repays the compilation."""

_CONSTRAIN_CHUNK_SIZE = 200
"""The point count of one call of the compiled constraints, which is fixed so that they compile once."""

_MIN_ACCELERATED_OBSERVATIONS = 2**20
"""The observations from which gradients run on an accelerator: an estimate of where they repay its compilation."""

_MAX_ACCELERATED_POINTS_PER_CALL = 256
"""More points would mostly be padding in the calls that evaluate one point for each of few minibatches."""


@register_state("inference.site")
class LatentSite(NamedTuple):
    """A latent site: its name, its unconstrained shape, its axis names, and whether its prior is `Normal(0, 1)`."""

    name: str
    shape: tuple[int, ...]
    dims: tuple[str | None, ...]
    is_standard_normal: bool

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))


def trace_at_prior_center(model: BoundModel) -> dict[str, Any]:
    """Trace `model` with each latent site at its prior mean or, without one, at zero on the unconstrained scale."""

    def compute_center(site: dict[str, Any]) -> Array | None:
        if site["type"] == "param":
            raise ValueError(f"The site {site['name']!r} is a numpyro.param. Give it a prior with numpyro.sample.")
        if not is_latent(site):
            return None
        prior = site["fn"]
        if prior.support.is_discrete:
            raise ValueError(
                f"The latent site {site['name']!r} is discrete, which SVI and NUTS cannot infer. "
                "Marginalize it out, for example with a mixture distribution."
            )
        transform = biject_to(prior.support)
        shape = prior.shape(site["kwargs"].get("sample_shape") or ())
        try:
            point = transform.inv(jnp.broadcast_to(prior.mean, shape).astype(float))
        except NotImplementedError:  # NumPyro has no other way to say that a distribution lacks a mean.
            point = jnp.zeros(transform.inverse_shape(shape))
        return transform(jnp.where(jnp.isfinite(point), point, 0.0))

    with isolate_trace():
        return handlers.trace(handlers.substitute(handlers.seed(model, 0), substitute_fn=compute_center)).get_trace()


def find_latent_sites(model: Callable[..., object], *arguments: PyTree) -> tuple[LatentSite, ...]:
    """Return the latent sites of `model(*arguments)`, where `model` is a pytree, by abstract evaluation."""
    return _trace_latent_sites.eval_shape(model, arguments).sites


@jax.tree_util.register_static
@dataclass(frozen=True)
class _LatentSites:
    sites: tuple[LatentSite, ...]


@jit
def _trace_latent_sites(model: Callable[..., object], arguments: tuple[PyTree, ...]) -> _LatentSites:
    sites = []
    for name, site in trace_at_prior_center(lambda: model(*arguments)).items():
        if is_latent(site):
            shape = biject_to(site["fn"].support).inverse_shape(jnp.shape(site["value"]))
            dims = (*get_site_dims(site), *[None] * len(shape))[: len(shape)]
            sites.append(LatentSite(name, tuple(shape), dims, is_standard_normal(site)))
    return _LatentSites(tuple(sites))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PosteriorDensity:
    """An unnormalized posterior density. A pytree, so that densities of one structure and shape share compilations.

    Attributes
    ----------
    model
        The NumPyro model of one minibatch.
    data
        Arrays whose first two axes are (minibatch, row). Each minibatch's weighted likelihood estimates the full one.
    sites
        The latent sites, in the order of their entries in a point.
    minibatch_observation_count
        The observations in a minibatch, which measure the cost of one evaluation.
    global_counts
        For one device's shard of a density, that density's minibatch count and shard count.
    """

    model: MinibatchModel
    data: PyTree
    sites: tuple[LatentSite, ...] = field(metadata={"static": True})
    minibatch_observation_count: int = field(metadata={"static": True})
    global_counts: tuple[int, int] | None = field(default=None, metadata={"static": True})

    @classmethod
    def from_rows(
        cls,
        model: MinibatchModel,
        rows: PyTree,
        observations_per_row: int,
        use_minibatches: bool = True,
        shape: tuple[int, int] | None = None,
    ) -> PosteriorDensity:
        """Return the density of `model` on `rows`, a pytree of arrays whose first axis is the row.

        With `use_minibatches`, the rows must be independent, and are partitioned into minibatches at random. The
        model's data are `(present_mask, rows)`, and it must ignore the rows outside the mask: they pad the data to one
        of few shapes, with capacity for more rows. `shape`, that of an earlier density, is reused if the rows fit in
        it, so that nothing is recompiled.
        """
        row_count = len(jax.tree.leaves(rows)[0])
        if not (shape and row_count <= shape[0] * shape[1] <= 2 * row_count):
            shape = _choose_minibatch_shape(row_count, observations_per_row) if use_minibatches else (1, row_count)
        row_indices = assign_minibatch_rows(shape)
        data = row_indices < row_count, jax.tree.map(lambda array: array[row_indices % row_count], rows)
        if get_mesh_executor() is None or not use_minibatches:  # Otherwise each device receives only its shard.
            model, data = jax.device_put((model, data))
        zero_minibatch = jax.tree.map(lambda leaf: np.zeros(leaf.shape[1:], leaf.dtype), data)
        sites = find_latent_sites(model, zero_minibatch, 1.0)
        return cls(model, data, sites, shape[1] * observations_per_row)

    @property
    def shape(self) -> tuple[int, int]:
        """The minibatch count, and the row count per minibatch."""
        return self.data[0].shape

    @property
    def size(self) -> int:
        """The length of a point."""
        return sum(site.size for site in self.sites)

    def bind_model(self, minibatch_index: ArrayLike | None = None) -> BoundModel:
        """Return the model of one minibatch, or by default of all the data."""
        minibatch_count, shard_count = self.global_counts or (self.shape[0], 1)
        if minibatch_index is None:
            all_rows = jax.tree.map(lambda leaf: leaf.reshape(np.prod(self.shape), *leaf.shape[2:]), self.data)
            return Partial(self.model, all_rows, float(shard_count))
        return Partial(self.model, jax.tree.map(lambda leaf: leaf[minibatch_index], self.data), float(minibatch_count))

    def unpack_points(self, points: np.ndarray | Array) -> dict[str, np.ndarray]:
        """Return each site's unconstrained values at (..., size) `points`. For NumPy input they are views."""
        stops = np.cumsum([site.size for site in self.sites], dtype=int)
        return {
            site.name: points[..., stop - site.size : stop].reshape(points.shape[:-1] + site.shape)
            for site, stop in zip(self.sites, stops, strict=True)
        }

    def constrain_points(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """Return each site's constrained values at (..., size) `points`."""
        if all(site.is_standard_normal for site in self.sites):
            return self.unpack_points(points)
        constrained_values = self._map_parameters(_constrain_point, points)
        return {site.name: constrained_values[site.name] for site in self.sites}

    def compute_site_values(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """Return the sites that a posterior reports at (..., size) `points`, on the first minibatch.

        Deterministic sites with a leading underscore and standard normal latent sites are left out.
        """
        return self._map_parameters(_compute_site_values, points)

    def _map_parameters(self, function: PointFunction, points: np.ndarray) -> dict[str, np.ndarray]:
        flat_points = points.reshape(int(np.prod(points.shape[:-1])), self.size)
        results = self.map_points(function, flat_points)
        return {name: values.reshape(points.shape[:-1] + values.shape[1:]) for name, values in results.items()}

    def compute_prior_center(self) -> np.ndarray:
        """Return the (size,) point of `trace_at_prior_center`."""
        return self.map_points(_compute_prior_center, np.zeros(1), chunk_size=1)[0]

    def map_points(
        self,
        function: PointFunction,
        points: PyTree,
        minibatch_indices: np.ndarray | None = None,
        chunk_size: int | None = None,
    ) -> PyTree:
        """Return `function` at each of `points`, along the first axis, as NumPy arrays. It runs in this process.

        Without `minibatch_indices` the function must depend on the rows only for their shapes, and is vectorized. A
        small density is interpreted. Otherwise each call of the compiled function takes `chunk_size` points, or
        as many as occupy the accelerator.
        """
        is_vectorized = minibatch_indices is None
        if (interpreted_function := self._interpret(function, points)) is not None:
            element_count = self.size + (0 if is_vectorized else self.minibatch_observation_count)
            return interpreted_function(points, element_count, minibatch_indices)
        density = self._local_density if is_vectorized else self
        point_count = len(jax.tree.leaves(points)[0])
        chunk_size = chunk_size or (_CONSTRAIN_CHUNK_SIZE if is_vectorized else POINTS_PER_CALL)
        accelerated_density = None if is_vectorized else self.accelerated_density
        if accelerated_density is not None:
            density = accelerated_density
            elements_per_point = self.size + self.minibatch_observation_count
            chunk_size = choose_accelerator_chunk_size(elements_per_point, _MAX_ACCELERATED_POINTS_PER_CALL)
        chunks = np.resize(np.arange(point_count), (-(-point_count // chunk_size), chunk_size))

        def evaluate_chunk(indices: np.ndarray) -> PyTree:
            arguments = jax.tree.map(lambda array: array[indices], (points, minibatch_indices))
            return to_numpy(_map_chunk(function, density, *arguments, accelerated_density is not None))

        # The first call runs serially, so that only one thread compiles.
        results = [evaluate_chunk(chunks[0]), *get_executor().map_local(evaluate_chunk, chunks[1:], reserve_core=True)]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[:point_count], *results)

    @cached_property
    def accelerated_density(self) -> PosteriorDensity | None:
        """A copy whose arrays are on the accelerator, or None if there is none or the density is too small for it."""
        is_large = self.shape[0] * self.minibatch_observation_count >= _MIN_ACCELERATED_OBSERVATIONS
        return jax.device_put(self, accelerator) if is_large and (accelerator := get_accelerator()) else None

    def _interpret(self, function: PointFunction, points: PyTree) -> BatchFunction | None:
        """Return the interpreted `function`, or None if it should be compiled, as that of a device's shard is."""
        if self.global_counts or self.shape[0] * self.minibatch_observation_count > MAX_INTERPRETED_OBSERVATIONS:
            return None
        if self.size > _MAX_INTERPRETED_SIZE:
            return None
        if function not in self._interpreted_functions:
            # The minibatch count is an array, so that it does not change the trace.
            model = Partial(_multiply_weight, self.model, float(self.shape[0]))
            data = Partial(function), replace(self, model=model, data=None)
            point = jax.tree.map(lambda array: array[0], points)
            self._interpreted_functions[function] = interpret_function(_call_on_minibatch, data, self.data, point)
        return self._interpreted_functions[function]

    @cached_property
    def _interpreted_functions(self) -> dict[PointFunction, BatchFunction | None]:
        return {}

    def compute_potential(self, point: Array, minibatch_index: ArrayLike | None = None) -> Array:
        """Return the potential at a (size,) `point` in JAX, on one minibatch or by default on all the data."""
        # One sum over all standard normal sites compiles much faster than one sum per site.
        site_values = self.unpack_points(point)
        standard_values = {site.name: site_values[site.name] for site in self.sites if site.is_standard_normal}
        standard_mask = np.repeat([site.is_standard_normal for site in self.sites], [site.size for site in self.sites])
        model = handlers.block(
            handlers.substitute(self.bind_model(minibatch_index), standard_values), hide=list(standard_values)
        )
        with isolate_trace():
            remaining_potential = potential_energy(handlers.seed(model, 0), (), {}, site_values)
        return remaining_potential + (point**2 @ standard_mask + standard_mask.sum() * np.log(2 * np.pi)) / 2

    def evaluate_points(
        self, points: np.ndarray, minibatch_indices: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the potentials and gradients at (point, size) `points`, on one minibatch each or on all the data."""
        if minibatch_indices is None:
            minibatch_count = self.shape[0]
            potentials, gradients = self.evaluate_points(
                np.repeat(points, minibatch_count, 0), np.tile(np.arange(minibatch_count), len(points))
            )
            potentials = potentials.reshape(-1, minibatch_count).mean(1)
            return potentials, gradients.reshape(-1, minibatch_count, self.size).mean(1)
        if (executor := get_mesh_executor()) is None:
            return self._evaluate_locally(points, minibatch_indices, POINTS_PER_CALL)
        device_points, evaluate_device = self._distribute_points(points, minibatch_indices)
        results = executor.map_devices(evaluate_device, range(len(device_points)), f"{len(points)} gradients")
        order = np.concatenate(device_points).argsort()
        potentials, gradients = (np.concatenate(arrays)[order] for arrays in zip(*results, strict=True))
        return potentials, gradients

    def evaluate_mean(self, points: np.ndarray, minibatch_indices: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the means of `evaluate_points` over `points`. Under a mesh, only sums are communicated."""
        with np.errstate(all="ignore"):
            if (executor := get_mesh_executor()) is None:
                totals = [array.sum(0) for array in self.evaluate_points(points, minibatch_indices)]
            else:
                evaluate_device = self._distribute_points(points, minibatch_indices)[1]

                @np.errstate(all="ignore")  # The error state is local to each thread.
                def sum_device(device_index: int) -> list[np.ndarray]:
                    return [array.sum(0) for array in evaluate_device(device_index)]

                jobs = [(device_index, device_index) for device_index in executor.local_indices]
                totals = executor.sum_devices(sum_device, jobs, f"the mean of {len(points)} gradients")
        return float(totals[0]) / len(points), totals[1] / len(points)

    def evaluate_on_all_rows(
        self, function: Callable[..., Sequence[Array]], *arguments: PyTree
    ) -> Sequence[np.ndarray]:
        """Return `function(density, *arguments)`, which must be linear in the log density of `density.bind_model()`.

        Under a mesh it is the mean over the shards, each of which estimates the log density of all the rows.
        """
        if (executor := get_mesh_executor()) is None:
            return to_numpy(function(self.accelerated_density or self, *arguments))
        shard_count = min(self.shape[0], len(executor.devices))
        jobs = [(device_index, shard) for device_index, shard in self._shards.items() if device_index < shard_count]
        totals = executor.sum_devices(
            lambda shard: to_numpy(function(shard, *arguments)), jobs, "the gradient on all rows"
        )
        return [total / shard_count for total in totals]

    def _evaluate_locally(
        self, points: np.ndarray, minibatch_indices: np.ndarray, chunk_size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        if not len(points):
            return np.zeros(0), points
        return self.map_points(_compute_gradient, points, minibatch_indices, chunk_size)

    @cached_property
    def _shards(self) -> dict[int, PosteriorDensity]:
        """The shard on each of this process's devices, by the device's index in the active mesh.

        Minibatch `m` is in shard `m % shard_count`, and device `d` holds shard `d % shard_count`.
        """
        executor = get_mesh_executor()
        assert executor is not None
        minibatch_count = self.shape[0]
        shard_count = min(minibatch_count, len(executor.devices))

        def create_shard(device_index: int) -> PosteriorDensity:
            indices = device_index % shard_count + shard_count * np.arange(-(-minibatch_count // shard_count))
            present_mask, rows = jax.tree.map(lambda leaf: np.asarray(leaf)[indices % minibatch_count], self.data)
            data = present_mask & (indices < minibatch_count)[:, None], rows
            shard = replace(self, data=data, global_counts=(minibatch_count, shard_count))
            return jax.device_put(shard, executor.devices[device_index])

        return {device_index: create_shard(device_index) for device_index in executor.local_indices}

    @property
    def _local_density(self) -> PosteriorDensity:
        """A density on one of this process's devices, for work that needs the model and any one minibatch."""
        return self if get_mesh_executor() is None else next(iter(self._shards.values()))

    def _distribute_points(
        self, points: np.ndarray, minibatch_indices: np.ndarray
    ) -> tuple[list[np.ndarray], Callable[[int], tuple[np.ndarray, np.ndarray]]]:
        """Assign each point to a device that holds its minibatch.

        Return the point indices of each device, and a function of a device index that evaluates those points.
        """
        executor = get_mesh_executor()
        assert executor is not None
        shards = self._shards
        device_count = len(executor.devices)
        shard_count = min(self.shape[0], device_count)
        chunk_size = max(POINTS_PER_CALL // device_count, 2)
        device_points = []
        for device_index in range(device_count):
            replica_index, shard_index = divmod(device_index, shard_count)
            replica_count = len(range(shard_index, device_count, shard_count))
            shard_points = np.flatnonzero(minibatch_indices % shard_count == shard_index)
            device_points.append(shard_points[replica_index::replica_count])

        def evaluate_device(device_index: int) -> tuple[np.ndarray, np.ndarray]:
            point_indices = device_points[device_index]
            local_indices = minibatch_indices[point_indices] // shard_count
            return shards[device_index]._evaluate_locally(points[point_indices], local_indices, chunk_size)

        return device_points, evaluate_device


def assign_minibatch_rows(shape: tuple[int, int]) -> np.ndarray:
    """Return the (minibatch, row) index of each row of a density of `shape`. Indices beyond its rows are padding."""
    create_order = np.random.default_rng(0).permutation if shape[0] > 1 else np.arange
    return create_order(shape[0] * shape[1]).reshape(shape)


def _choose_minibatch_shape(row_count: int, observations_per_row: int) -> tuple[int, int]:
    """Return a minibatch count that fills whole calls of the gradient, and a padded row count per minibatch."""
    max_count = row_count / max(MIN_MINIBATCH_OBSERVATIONS / observations_per_row, MIN_MINIBATCH_ROWS)
    if max_count >= POINTS_PER_CALL:
        minibatch_count = POINTS_PER_CALL * int(max_count / POINTS_PER_CALL)
    else:
        minibatch_count = 2 ** int(np.log2(max(max_count, 1)))
    # Reserve a sixteenth more rows, and round up to four significant bits, so that similar row counts share a shape.
    minibatch_size = -(-(row_count + row_count // 16) // minibatch_count)
    return minibatch_count, minibatch_size + -minibatch_size % 2 ** max(minibatch_size.bit_length() - 4, 0)


def _multiply_weight(model: MinibatchModel, multiplier: float, data: PyTree, weight: float) -> object:
    return model(data, multiplier * weight)


def _call_on_minibatch(data: tuple[PointFunction, PosteriorDensity], minibatch: PyTree, point: PyTree) -> PyTree:
    function, density = data
    return function(replace(density, data=jax.tree.map(lambda leaf: leaf[None], minibatch)), point, 0)


@jit(static_argnames=("function", "is_accelerated"))
def _map_chunk(
    function: PointFunction,
    density: PosteriorDensity,
    points: PyTree,
    minibatch_indices: Array | None,
    is_accelerated: bool,
) -> PyTree:
    if minibatch_indices is None:
        return jax.vmap(lambda point: function(density, point, 0))(points)
    if is_accelerated:  # A loop keeps a minibatch in the CPU's cache, but would leave most of an accelerator idle.
        return jax.vmap(lambda *arguments: function(density, *arguments))(points, minibatch_indices)
    return jax.lax.map(lambda arguments: function(density, *arguments), (points, minibatch_indices))


def _compute_gradient(density: PosteriorDensity, point: Array, minibatch_index: ArrayLike) -> tuple[Array, Array]:
    return jax.value_and_grad(density.compute_potential)(point, minibatch_index)


def _constrain_point(density: PosteriorDensity, point: Array, minibatch_index: ArrayLike) -> dict[str, Array]:
    with isolate_trace():
        return constrain_fn(handlers.seed(density.bind_model(minibatch_index), 0), (), {}, density.unpack_points(point))


def _compute_site_values(density: PosteriorDensity, point: Array, minibatch_index: ArrayLike) -> dict[str, Array]:
    is_reported = {site.name: not site.is_standard_normal for site in density.sites}
    with isolate_trace():
        model = handlers.seed(density.bind_model(minibatch_index), 0)
        site_values = constrain_fn(model, (), {}, density.unpack_points(point), return_deterministic=True)
    return {
        name: jnp.asarray(site_values[name], float) for name in site_values if is_reported.get(name, name[0] != "_")
    }


def _compute_prior_center(density: PosteriorDensity, _: Array, minibatch_index: ArrayLike) -> Array:
    trace = trace_at_prior_center(density.bind_model(minibatch_index))
    unconstrained_values = [
        biject_to(trace[site.name]["fn"].support).inv(trace[site.name]["value"]) for site in density.sites
    ]
    return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, unconstrained_values)])
