"""The tree copula of a chunk of rows, and its integrals over a box by message passing between quadrature grids.

Exact entries separate the tree, free branches integrate to one, and an interval at a leaf has a closed form. Every
other entry gets a Gauss-Legendre grid, which is moved to that entry's mass and refined until the integral converges.
"""

import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from scipy import special
from scipy.interpolate import CubicSpline

from copula_ppl._numerics.truncated_normal import LOG_SQRT_2PI, compute_normal_log_mass, compute_truncated_quantile
from copula_ppl.dependence.copulas._copula import Copula, NonEllipticalCopula
from copula_ppl.dependence.networks._pairs import PairCopula, sum_pair_log_densities

_CHUNK_ELEMENTS = 2**18
"""The maximum number of floats in one intermediate array."""

_GRID_SIZES = (32, 32, 48, 72, 108, 162, 256, 384, 640, 1024)
"""The node counts of successive passes. The first only locates the mass."""

_TOLERANCE = 1e-6
"""The change between two passes at which the finer one, whose error is far smaller, is accepted."""

_LOG_DENSITY_RANGE = 50.0
"""A grid covers the scores whose log density is within this of the maximum."""

_INITIAL_HALF_WIDTH = 10.5
"""The score at which the standard normal log density is a little over `_LOG_DENSITY_RANGE` below its maximum."""

_MAX_GRID_SCORE = 8.8
"""The largest normal score of a level whose quantile is computed from the grids. Others use a root search."""

_QUANTILE_KNOT_COUNT = 1025
_SAMPLING_KNOT_COUNT = 193
_TAU_BIN_COUNT = 128

_get_legendre_rule = functools.cache(special.roots_legendre)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class PairCopulaTree(NonEllipticalCopula):
    """A product of pair copulas along the edges of a tree.

    Attributes
    ----------
    parameters
        The (row, edge) parameters: correlations, or Archimedean thetas.
    edges
        The (parent, child) task indices, from the root outward.
    pairs
        Each edge's family, with the parent as its first argument.
    """

    parameters: np.ndarray | jax.Array
    edges: tuple[tuple[int, int], ...] = field(metadata={"static": True})
    pairs: tuple[PairCopula, ...] = field(metadata={"static": True})

    def get_parameter(self, edge: int) -> np.ndarray:
        return np.asarray(self.parameters)[:, edge]

    def log_density(self, z: ArrayLike) -> jax.Array:
        parents, children = np.array(self.edges).T
        z = jnp.asarray(z)
        return sum_pair_log_densities(self.pairs, z[..., parents], z[..., children], jnp.asarray(self.parameters))

    def observed_log_density(self, z: ArrayLike, observed: ArrayLike) -> jax.Array:
        # The grids adapt to each row, so this runs in NumPy. A callback may run on a thread outside the float64 scope,
        # where JAX would round floats, so they are passed as their bits.
        def integrate_missing(*bits: np.ndarray) -> np.ndarray:
            parameters, scores = (np.ascontiguousarray(array).view(np.float64)[..., 0] for array in bits)
            box = np.where(np.isnan(scores), -np.inf, scores), np.where(np.isnan(scores), np.inf, scores)
            return replace(self, parameters=parameters).log_measure(*box)[:, None].view(np.uint32)

        z = jnp.where(observed, z, jnp.nan)
        parameters = jnp.broadcast_to(self.parameters, (*z.shape[:-1], len(self.edges)))
        matrices = [array.astype(jnp.float64).reshape(-1, array.shape[-1]) for array in (parameters, z)]
        bits = [jax.lax.bitcast_convert_type(matrix, jnp.uint32) for matrix in matrices]
        result = jax.pure_callback(integrate_missing, jax.ShapeDtypeStruct((len(matrices[0]), 2), jnp.uint32), *bits)
        return jax.lax.bitcast_convert_type(result, jnp.float64).reshape(z.shape[:-1])

    def log_measure(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        result = np.empty(len(lower))
        for beliefs in _compute_beliefs(self, lower, upper):
            result[beliefs.rows] = beliefs.log_measure
        return result

    def propose(self, lower: np.ndarray, upper: np.ndarray, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        uniforms = np.broadcast_to(uniforms.mT, (*lower.shape, uniforms.shape[1]))
        z = np.empty(uniforms.shape)
        for beliefs in _compute_beliefs(self, lower, upper):
            row_indices = beliefs.rows
            z[row_indices] = self.take(row_indices)._sample_box(
                beliefs, lower[row_indices, :, None], upper[row_indices, :, None], uniforms[row_indices]
            )
        return z, np.zeros(z[:, 0].shape)

    def conditional_quantile(self, lower: np.ndarray, upper: np.ndarray, score: np.ndarray) -> np.ndarray:
        grid_mask = (np.abs(score) <= _MAX_GRID_SCORE) & (lower < upper)[..., None]
        result = Copula.conditional_quantile(self, lower, upper, np.where(grid_mask, np.nan, score))
        for beliefs in _compute_beliefs(self, lower, upper, all_on_grids=True):
            for task in range(lower.shape[1]):
                if len(row_indices := np.flatnonzero(grid_mask[beliefs.rows, task].any(1))):
                    entry_indices = beliefs.rows[row_indices], task
                    knots, log_density = beliefs.interpolate_grid(
                        beliefs.marginal, row_indices, task, _QUANTILE_KNOT_COUNT
                    )
                    quantiles = _compute_grid_quantiles(knots, log_density, score[entry_indices])
                    result[entry_indices] = np.where(grid_mask[entry_indices], quantiles, result[entry_indices])
        return result

    def take(self, rows: np.ndarray) -> PairCopulaTree:
        return replace(self, parameters=np.asarray(self.parameters)[rows])

    def sample(self, rng: np.random.Generator, num_draws: int) -> np.ndarray:
        z = rng.standard_normal((len(self.edges) + 1, num_draws, len(self.parameters)))
        for edge, (parent, child) in enumerate(self.edges):
            z[child] = self.pairs[edge].invert_conditional_score(z[parent], z[child], self.get_parameter(edge))
        return z.transpose(1, 2, 0)

    def kendall_tau(self) -> np.ndarray:
        distinct_parameters, row_indices = np.unique(np.asarray(self.parameters), axis=0, return_inverse=True)
        fine_tau, coarse_tau = (
            np.array([self._compute_binned_tau(parameters, bin_count) for parameters in distinct_parameters])
            for bin_count in (_TAU_BIN_COUNT, _TAU_BIN_COUNT // 2)
        )
        tau = (4 * fine_tau - coarse_tau) / 3  # Richardson extrapolation: the error is quadratic in the bin width.
        for edge, (parent, child) in enumerate(self.edges):
            tau[:, parent, child] = tau[:, child, parent] = self.pairs[edge].compute_tau(distinct_parameters[:, edge])
        return np.where(np.eye(tau.shape[1], dtype=bool), 1.0, tau)[row_indices.ravel()]

    def _format_undefined_message(self, method_name: str) -> str:
        families = sorted({pair.family for pair in self.pairs if not pair.is_gaussian})
        return (
            f"{method_name} is not defined for a TreeCopula with edges of the families {families}. Use kendall_tau, or "
            "fit with families='gaussian'."
        )

    def _sample_box(self, beliefs: _Beliefs, lower: np.ndarray, upper: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """Sample the entries on grids from the root outward, then each other entry given its one sampled neighbour."""
        exact_mask, leaf_mask, grid_mask, _ = beliefs.masks
        z = np.where(exact_mask[..., None], lower, np.zeros(uniforms.shape))
        scores = special.ndtri(uniforms)
        self._sample_grids(beliefs, scores, z)
        sampled_mask = exact_mask | grid_mask
        first_mask = ~sampled_mask.any(1, keepdims=True) & (np.arange(z.shape[1]) == leaf_mask.argmax(1)[:, None])
        z[first_mask] = compute_truncated_quantile(lower[first_mask], upper[first_mask], uniforms[first_mask])[0]
        sampled_mask |= first_mask
        outward_edges = [(edge, self.pairs[edge], *tasks) for edge, tasks in enumerate(self.edges)]
        inward_edges = [(edge, pair.swap_arguments(), child, parent) for edge, pair, parent, child in outward_edges]
        for edge, pair, source, target in inward_edges[::-1] + outward_edges:
            if (row_indices := np.flatnonzero(sampled_mask[:, source] & ~sampled_mask[:, target])).size:
                source_z = z[row_indices, source]
                parameter = self.get_parameter(edge)[row_indices, None]
                target_lower = lower[row_indices, target]
                target_upper = upper[row_indices, target]
                score = scores[row_indices, target]
                if (is_leaf := leaf_mask[row_indices, target]).any():
                    bounds = pair.compute_conditional_bounds(
                        source_z[is_leaf], target_lower[is_leaf], target_upper[is_leaf], parameter[is_leaf]
                    )
                    score[is_leaf] = compute_truncated_quantile(*bounds, uniforms[row_indices[is_leaf], target])[0]
                target_z = pair.invert_conditional_score(source_z, score, parameter)
                z[row_indices, target] = np.clip(target_z, target_lower, target_upper)
                sampled_mask[row_indices, target] = True
        return z

    def _sample_grids(self, beliefs: _Beliefs, scores: np.ndarray, z: np.ndarray) -> None:
        """Set the entries of `z` that are on grids to their quantiles at `Phi(scores)`, both (row, task, point)."""
        grid_mask = beliefs.masks.grid_mask
        knot_count = max(_SAMPLING_KNOT_COUNT, 2 * beliefs.upward.shape[-1])
        point_chunks = np.array_split(np.arange(z.shape[2]), z.shape[2] * knot_count // _CHUNK_ELEMENTS + 1)
        root = self.edges[0][0]
        for edge, (parent, child) in [(-1, (root, root)), *enumerate(self.edges)]:
            linked_mask = grid_mask[:, child] & grid_mask[:, parent] & beliefs.masks.edge_mask[:, edge] & (edge >= 0)
            if len(row_indices := np.flatnonzero(grid_mask[:, child] & ~linked_mask)):
                knots, log_density = beliefs.interpolate_grid(beliefs.upward, row_indices, child, _QUANTILE_KNOT_COUNT)
                z[row_indices, child] = _compute_grid_quantiles(knots, log_density, scores[row_indices, child])
            for row in np.flatnonzero(linked_mask):
                knots, log_density = beliefs.interpolate_grid(beliefs.upward, np.array([row]), child, knot_count)
                parameter = self.get_parameter(edge)[row]
                for point_indices in point_chunks:
                    log_kernel = self.pairs[edge].log_density(z[row, parent, point_indices, None], knots, parameter)
                    score = scores[row, child, point_indices, None]
                    z[row, child, point_indices] = _compute_grid_quantiles(knots, log_density + log_kernel, score)[:, 0]

    def _compute_binned_tau(self, parameters: np.ndarray, bin_count: int) -> np.ndarray:
        """Return the (task, task) Kendall's tau of the Markov tree on `bin_count` bins of each score."""
        knots = np.sqrt(2) * special.ndtri(np.linspace(0, 1, 2 * bin_count + 1))
        bin_edges = knots[::2]
        bin_centers = knots[1::2, None]
        signs = np.sign(np.subtract.outer(np.arange(bin_count), np.arange(bin_count))).astype(float)
        root = self.edges[0][0]
        tau = np.zeros((len(self.edges) + 1,) * 2)
        joint_masses = {(root, root): np.diag(np.diff(special.ndtr(bin_edges)))}
        visited_tasks = [root]
        for pair, parameter, (parent, child) in zip(self.pairs, parameters, self.edges, strict=True):
            transition = np.diff(special.ndtr(pair.compute_conditional_score(bin_centers, bin_edges, parameter)))
            for task in visited_tasks:
                joint_mass = joint_masses[task, parent] @ transition
                joint_masses[task, child] = joint_mass
                joint_masses[child, task] = joint_mass.T
                tau[task, child] = tau[child, task] = (signs @ joint_mass * (joint_mass @ signs)).sum()
            joint_masses[child, child] = np.diag(joint_masses[parent, child].sum(0))
            visited_tasks.append(child)
        return tau


class _IntegrationMasks(NamedTuple):
    """The (row, task) entries that are exact, a leaf in closed form or on a grid, and the (row, edge)s in use."""

    exact_mask: np.ndarray
    leaf_mask: np.ndarray
    grid_mask: np.ndarray
    edge_mask: np.ndarray

    @classmethod
    def from_box(
        cls, tree: PairCopulaTree, lower: np.ndarray, upper: np.ndarray, all_on_grids: bool
    ) -> _IntegrationMasks:
        exact_mask = lower == upper
        edge_mask = np.ones((len(lower), len(tree.edges)), bool)
        if all_on_grids:
            return cls(exact_mask, np.zeros_like(exact_mask), ~exact_mask, edge_mask)
        observed_mask = np.isfinite(lower) | np.isfinite(upper)
        subtree_counts = observed_mask.astype(int)
        degrees = np.zeros(lower.shape, int)
        for edge, (parent, child) in reversed(list(enumerate(tree.edges))):
            subtree_counts[:, parent] += subtree_counts[:, child]
            edge_mask[:, edge] = (subtree_counts[:, child] > 0) & (subtree_counts[:, child] < observed_mask.sum(1))
            degrees[:, [parent, child]] += edge_mask[:, edge, None]
        leaf_mask = observed_mask & ~exact_mask & (degrees <= 1)
        for edge, (parent, child) in enumerate(tree.edges):
            leaf_mask[:, parent] &= ~(edge_mask[:, edge] & leaf_mask[:, child])
        return cls(exact_mask, leaf_mask, ~exact_mask & ~leaf_mask & (degrees > 0), edge_mask)


class _GridWindow(NamedTuple):
    """The range of each (row, task) grid, whose nodes are concentrated within `scale` of `center`."""

    lower: np.ndarray
    upper: np.ndarray
    center: np.ndarray
    scale: np.ndarray

    def map_nodes(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores at `t` in [-1, 1], and the log of their derivative in `t`, on a new last axis."""
        lower, upper, center, scale = (array[..., None] for array in self)
        start = np.arcsinh((lower - center) / scale)
        stop = np.arcsinh((upper - center) / scale)
        angle = start + (stop - start) * (t + 1) / 2
        derivative = np.maximum(scale * np.cosh(angle) * (stop - start) / 2, 1e-300)
        return np.clip(center + scale * np.sinh(angle), lower, upper), np.log(derivative)

    def select_entries(self, *index: np.ndarray | int) -> _GridWindow:
        return _GridWindow(*(array[index] for array in self))


@dataclass
class _Beliefs:
    """The result of message passing for `rows`, as (row, task, node) log densities on the grids, up to a constant.

    `upward` combines the messages from an entry's subtree and its neighbours without a grid, and `marginal` all.
    """

    rows: np.ndarray
    masks: _IntegrationMasks
    window: _GridWindow
    log_measure: np.ndarray
    upward: np.ndarray
    marginal: np.ndarray

    def select_rows(self, row_mask: np.ndarray) -> _Beliefs:
        masks = _IntegrationMasks(*(mask[row_mask] for mask in self.masks))
        arrays = (array[row_mask] for array in (self.log_measure, self.upward, self.marginal))
        return _Beliefs(self.rows[row_mask], masks, self.window.select_entries(row_mask), *arrays)

    def interpolate_grid(
        self, log_densities: np.ndarray, rows: np.ndarray, task: int, knot_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (row, knot) scores across one task's grid, bounds included, and `log_densities` at them."""
        t = np.linspace(-1, 1, knot_count)
        node_log_densities = log_densities[rows, task]
        node_log_densities = np.maximum(node_log_densities - node_log_densities.max(1, keepdims=True), -1e6)
        spline = CubicSpline(_get_legendre_rule(node_log_densities.shape[1])[0], node_log_densities, axis=1)
        return self.window.select_entries(rows, task).map_nodes(t)[0], spline(t)


def _compute_beliefs(
    tree: PairCopulaTree, lower: np.ndarray, upper: np.ndarray, all_on_grids: bool = False
) -> Iterator[_Beliefs]:
    """Yield the beliefs of all rows, in batches as they converge. With `all_on_grids`, only exact entries have none."""
    chunk_size = max(4 * _CHUNK_ELEMENTS // (64 * lower.shape[1]), 1)
    for start in range(0, len(lower), chunk_size):
        row_indices = np.arange(start, min(start + chunk_size, len(lower)))
        masks = _IntegrationMasks.from_box(tree, lower[row_indices], upper[row_indices], all_on_grids)
        center = np.clip(0, lower[row_indices], upper[row_indices])
        bound = np.broadcast_to(_INITIAL_HALF_WIDTH + np.abs(center).max(1, keepdims=True), center.shape)
        window = _GridWindow(
            np.maximum(lower[row_indices], -bound), np.minimum(upper[row_indices], bound), center, bound
        )
        previous_log_measure = np.full(len(row_indices), np.nan)
        for iteration, node_count in enumerate(_GRID_SIZES):
            with np.errstate(all="ignore"):
                beliefs = _pass_messages(
                    tree.take(row_indices),
                    lower[row_indices],
                    upper[row_indices],
                    row_indices,
                    masks,
                    window,
                    node_count,
                )
                window, is_covered = _adapt_window(beliefs, lower[row_indices], upper[row_indices])
                log_measure = beliefs.log_measure
                error = np.where(log_measure == previous_log_measure, 0, np.abs(log_measure - previous_log_measure))
            converged_mask = ~masks.grid_mask.any(1) | (is_covered & (error < _TOLERANCE) & (iteration > 1))
            if node_count == _GRID_SIZES[-1] and not converged_mask.all():
                if not (error[~converged_mask] < 100 * _TOLERANCE).all():
                    warnings.warn(
                        "TreeCopula's dependence is too strong for its quadrature at some missing or discrete values: "
                        f"a log probability may be off by {error[~converged_mask].max():.1g}.",
                        RuntimeWarning,
                        stacklevel=2,
                    )
                converged_mask[:] = True
            if converged_mask.any():
                yield beliefs.select_rows(converged_mask)
            if converged_mask.all():
                break
            unconverged_beliefs = beliefs.select_rows(~converged_mask)
            row_indices = unconverged_beliefs.rows
            masks = unconverged_beliefs.masks
            window = window.select_entries(~converged_mask)
            previous_log_measure = unconverged_beliefs.log_measure


def _pass_messages(
    tree: PairCopulaTree,
    lower: np.ndarray,
    upper: np.ndarray,
    rows: np.ndarray,
    masks: _IntegrationMasks,
    window: _GridWindow,
    node_count: int,
) -> _Beliefs:
    """Run the sum-product algorithm once, on grids of `node_count` nodes: to the root, and then outward."""
    exact_mask, leaf_mask, grid_mask, edge_mask = masks
    nodes, weights = _get_legendre_rule(node_count)
    z, log_weights, upward_log_density = np.zeros((3, *grid_mask.shape, node_count))
    z[grid_mask], log_weights[grid_mask] = window.select_entries(grid_mask).map_nodes(nodes)
    log_weights += np.log(weights)
    upward_log_density -= z**2 / 2 + LOG_SQRT_2PI
    isolated_mask = leaf_mask & ~edge_mask.any(1, keepdims=True)
    log_measure = np.where(isolated_mask, compute_normal_log_mass(lower, upper), 0).sum(1)
    root_mask = grid_mask.copy()
    grid_messages = []
    for edge, (parent, child) in reversed(list(enumerate(tree.edges))):
        pair = tree.pairs[edge]
        parameter = tree.get_parameter(edge)[:, None]
        is_active = edge_mask[:, edge]
        if (row_mask := is_active & exact_mask[:, parent] & exact_mask[:, child]).any():
            log_measure[row_mask] += pair.log_density(
                lower[row_mask, parent], lower[row_mask, child], parameter[row_mask, 0]
            )
        for oriented_pair, target, source in ((pair, parent, child), (pair.swap_arguments(), child, parent)):
            source_lower = lower[:, source, None]
            source_upper = upper[:, source, None]
            if (row_mask := is_active & exact_mask[:, target] & leaf_mask[:, source]).any():
                bounds = oriented_pair.compute_conditional_bounds(
                    lower[row_mask, target, None], source_lower[row_mask], source_upper[row_mask], parameter[row_mask]
                )
                log_measure[row_mask] += compute_normal_log_mass(*bounds)[:, 0]
            if (row_mask := is_active & grid_mask[:, target] & leaf_mask[:, source]).any():
                bounds = oriented_pair.compute_conditional_bounds(
                    z[row_mask, target], source_lower[row_mask], source_upper[row_mask], parameter[row_mask]
                )
                upward_log_density[row_mask, target] += compute_normal_log_mass(*bounds)
            if (row_mask := is_active & grid_mask[:, target] & exact_mask[:, source]).any():
                upward_log_density[row_mask, target] += oriented_pair.log_density(
                    z[row_mask, target], source_lower[row_mask], parameter[row_mask]
                )
        if len(indices := np.flatnonzero(is_active & grid_mask[:, parent] & grid_mask[:, child])):
            log_mass = upward_log_density[indices, child] + log_weights[indices, child]
            message = _compute_message(pair, parameter[indices], z[indices, parent], z[indices, child], log_mass)
            upward_log_density[indices, parent] += message
            root_mask[indices, child] = False
            grid_messages.append((pair.swap_arguments(), parameter[indices], indices, parent, child, message))
    log_measure += np.where(root_mask, _sum_in_log_space(upward_log_density + log_weights), 0).sum(1)
    marginal_log_density = upward_log_density.copy()
    for pair, parameter, indices, parent, child, message in reversed(grid_messages):
        log_mass = marginal_log_density[indices, parent] - message + log_weights[indices, parent]
        marginal_log_density[indices, child] += _compute_message(
            pair, parameter, z[indices, child], z[indices, parent], log_mass
        )
    return _Beliefs(rows, masks, window, log_measure, upward_log_density, marginal_log_density)


def _compute_message(
    pair: PairCopula, parameter: np.ndarray, target: np.ndarray, source: np.ndarray, log_mass: np.ndarray
) -> np.ndarray:
    """Return the log sum over the nodes `source` of their mass times the pair's density, at (row, node) `target`."""
    result = np.empty(target.shape)
    chunk_size = max(_CHUNK_ELEMENTS // target.shape[1] ** 2, 1)
    for start in range(0, len(target), chunk_size):
        chunk = slice(start, start + chunk_size)
        log_kernel = pair.log_density(target[chunk, :, None], source[chunk, None], parameter[chunk, None])
        result[chunk] = _sum_in_log_space(log_kernel + log_mass[chunk, None])
    return result


def _sum_in_log_space(terms: np.ndarray) -> np.ndarray:
    """Return `logsumexp` over the last axis, with floors that keep it finite and avoid subnormal numbers."""
    maximum = np.maximum(terms.max(-1), -1e300)
    return np.maximum(maximum + np.log(np.exp(np.maximum(terms - maximum[..., None], -700)).sum(-1)), -1e300)


def _adapt_window(beliefs: _Beliefs, lower: np.ndarray, upper: np.ndarray) -> tuple[_GridWindow, np.ndarray]:
    """Return windows around the mass of `beliefs`, and whether each row's previous windows covered all of it."""
    grid_mask = beliefs.masks.grid_mask
    node_count = beliefs.marginal.shape[-1]
    nodes, weights = _get_legendre_rule(node_count)
    previous_window = beliefs.window.select_entries(grid_mask)
    z, log_derivative = previous_window.map_nodes(nodes)
    log_ratio = beliefs.marginal[grid_mask].max(1, keepdims=True) - beliefs.marginal[grid_mask]
    mass = special.softmax(log_derivative + np.log(weights) - log_ratio, axis=1)
    center = (mass * z).sum(1)
    std = np.sqrt((mass * (z - center[:, None]) ** 2).sum(1))
    node_spacing = (mass * np.exp(log_derivative) * weights).sum(1)
    scale = np.maximum(3 * std, np.maximum(node_spacing, 1e-300))
    width = (previous_window.upper - previous_window.lower)[:, None]
    support_mask = log_ratio < _LOG_DENSITY_RANGE
    padded_z = np.hstack([previous_window.lower[:, None] - width / 4, z, previous_window.upper[:, None] + width / 4])
    entry_indices = np.arange(len(z))
    new_lower = np.maximum(padded_z[entry_indices, support_mask.argmax(1)], lower[grid_mask])
    new_upper = np.minimum(padded_z[entry_indices, node_count + 1 - support_mask[:, ::-1].argmax(1)], upper[grid_mask])
    window = _GridWindow(*(array.copy() for array in beliefs.window))
    for array, values in zip(window, (new_lower, new_upper, center, scale), strict=True):
        array[grid_mask] = values
    has_boundary_mass = log_ratio[:, [0, -1]] < _LOG_DENSITY_RANGE / 2
    is_extensible = np.column_stack(
        [previous_window.lower > lower[grid_mask], previous_window.upper < upper[grid_mask]]
    )
    truncated_mask = np.zeros(grid_mask.shape, bool)
    truncated_mask[grid_mask] = (has_boundary_mass & is_extensible).any(1)
    return window, np.asarray(~truncated_mask.any(1))


@np.errstate(all="ignore")
def _compute_grid_quantiles(z: np.ndarray, log_density: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Return the (..., point) quantiles at `Phi(score)` of a density that is log-linear between the (..., knot) `z`."""
    log_density = np.maximum(log_density - log_density.max(-1, keepdims=True), -600)
    increment = np.diff(log_density)
    width = np.diff(z)
    increment = np.where(np.abs(increment) < 1e-9, 1e-9, increment)
    mass = width * np.exp(log_density[..., :-1]) * np.expm1(increment) / increment
    mass /= mass.sum(-1, keepdims=True)
    # Each half accumulates from its own bound, which keeps the upper tail as accurate as the lower.
    cdf = mass.cumsum(-1)
    reversed_sf = mass[..., ::-1].cumsum(-1)
    tail_mass = special.ndtr(-np.abs(score))
    is_upper = score > 0
    last_piece = mass.shape[-1] - 1
    offset = np.where(is_upper, _search_sorted(reversed_sf, tail_mass), _search_sorted(cdf, tail_mass))
    offset = np.minimum(offset, last_piece)
    piece_indices = np.where(is_upper, last_piece - offset, offset)
    start, width, increment, mass = (
        np.take_along_axis(array, piece_indices, -1) for array in (z, width, increment, mass)
    )
    cumulative_mass = np.where(
        is_upper, np.take_along_axis(reversed_sf, offset, -1), np.take_along_axis(cdf, offset, -1)
    )
    mass_fraction = np.clip(np.nan_to_num(1 - (cumulative_mass - tail_mass) / mass), 0, 1)
    increment = np.where(is_upper, -increment, increment)
    width_fraction = np.clip(np.log1p(mass_fraction * np.expm1(increment)) / increment, 0, 1)
    return start + width * np.where(is_upper, 1 - width_fraction, width_fraction)


def _search_sorted(sorted_values: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `np.searchsorted` along the last axis."""
    indices = np.zeros(values.shape, int)
    size = sorted_values.shape[-1]
    for bit in reversed(range(size.bit_length())):
        candidates = np.minimum(indices + 2**bit, size)
        indices = np.where(np.take_along_axis(sorted_values, candidates - 1, -1) < values, candidates, indices)
    return indices
