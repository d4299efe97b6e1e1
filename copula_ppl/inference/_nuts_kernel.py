"""The compiled kernel of the No-U-Turn sampler with multinomial draws (Hoffman & Gelman, 2014; Betancourt, 2017).

It expects coordinates in which the posterior is close to a standard normal. The mass matrix is the identity, and the
integrator is exact for a standard normal (Shahbaba et al., 2014), so only the remainder limits the step size. Momenta
and seeds are drawn beforehand in NumPy. That leaves a program with one gradient and little else, which compiles
quickly. examples/benchmarks/samplers.py compares it with BlackJAX's kernel.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from copula_ppl._runtime.executor import PyTree

ITERATIONS_PER_CALL = 25
"""The iterations of one compiled call. More amortize its overhead; fewer update the progress bar more often."""

_MAX_STEP_SIZE = 0.7
"""On a standard normal every step size is exact, but larger ones give trajectories of only three steps, whose
draws are more correlated."""

_MAX_ENERGY_ERROR = 1000.0
"""The energy error that counts as a divergence, as in Hoffman & Gelman (2014)."""

_REVERSE_MOMENTUM = np.array([[1.0], [-1.0], [1.0]])


class ChainState(NamedTuple):
    """A (size,) position, with its potential and the gradient of that."""

    position: Array
    potential: Array
    gradient: Array


class IterationInputs(NamedTuple):
    """The inputs of one compiled call. The arrays have `ITERATIONS_PER_CALL` rows, of which the first are used.

    A trajectory stops doubling at `max_step_count` steps, which unlike the maximum depth needs no new compilation.
    """

    iteration_count: int
    momenta: np.ndarray
    seeds: np.ndarray
    adaptation_rates: np.ndarray
    target_accept_prob: float
    max_step_count: float = np.inf


class IterationStatistics(NamedTuple):
    """The sample statistics of one iteration, or (chain, draw) float arrays of them."""

    energy: np.ndarray
    acceptance_rate: np.ndarray
    step_count: np.ndarray
    is_diverging: np.ndarray
    step_size: np.ndarray
    potential: np.ndarray


type ChainResult = tuple[ChainState, Array, Array, Array]
"""The last state and log step size, the (iteration, size) positions, and the (iteration, statistic) statistics."""


def run_iterations(
    evaluate_position: Callable[[Array], tuple[Array, Array]],
    state: ChainState,
    log_step_size: Array,
    inputs: IterationInputs,
    max_depth: int,
) -> ChainResult:
    """Run `inputs.iteration_count` iterations from `state`, with stochastic approximation of `log_step_size`.

    `evaluate_position` returns the potential and its gradient.
    """

    def run_iteration(index: Array, carry: ChainResult) -> ChainResult:
        state, log_step_size, positions, statistic_rows = carry
        step_size = jnp.exp(log_step_size)
        tree = _build_tree(
            evaluate_position,
            state,
            inputs.momenta[index],
            inputs.seeds[index],
            step_size,
            max_depth,
            inputs.max_step_count,
        )
        acceptance_rate = tree.acceptance_sum / tree.step_count
        state = tree.proposal
        statistics = IterationStatistics(
            tree.proposal_energy, acceptance_rate, tree.step_count, tree.is_diverging, step_size, state.potential
        )
        statistic_row = jnp.array(statistics, float)
        log_step_size += inputs.adaptation_rates[index] * (acceptance_rate - inputs.target_accept_prob)
        log_step_size = jnp.minimum(log_step_size, np.log(_MAX_STEP_SIZE))
        return (
            state,
            log_step_size,
            positions.at[index].set(state.position),
            statistic_rows.at[index].set(statistic_row),
        )

    statistic_rows = jnp.zeros((ITERATIONS_PER_CALL, len(IterationStatistics._fields)))
    return lax.fori_loop(
        0, inputs.iteration_count, run_iteration, (state, log_step_size, inputs.momenta, statistic_rows)
    )


class _TrajectoryTree(NamedTuple):
    """A trajectory, or the subtree that doubles it. `log_weight` is that of its states, relative to the initial one."""

    proposal: ChainState
    proposal_energy: Array
    log_weight: Array
    acceptance_sum: Array
    step_count: Array
    is_turning: Array
    is_diverging: Array

    @property
    def is_valid(self) -> Array:
        return ~(self.is_turning | self.is_diverging)


type _LeapfrogCarry = tuple[Array, Array, _TrajectoryTree, Array]


def _build_tree(
    evaluate_position: Callable[[Array], tuple[Array, Array]],
    initial_state: ChainState,
    initial_momentum: Array,
    seed: Array,
    step_size: Array,
    max_depth: int,
    max_step_count: float,
) -> _TrajectoryTree:
    """Double a trajectory until it turns. An endpoint is the (3, size) position, outward momentum and gradient."""
    initial_energy = initial_state.potential + initial_momentum @ initial_momentum / 2
    cosine, sine = jnp.cos(step_size), jnp.sin(step_size)
    subtree_sizes = 2 ** np.arange(1, max(max_depth, 2))

    def take_leapfrog_step(carry: _LeapfrogCarry) -> _LeapfrogCarry:
        (position, momentum, gradient), checkpoints, subtree, previous_step_count = carry
        momentum -= step_size / 2 * (gradient - position)
        position, momentum = cosine * position + sine * momentum, cosine * momentum - sine * position
        potential, gradient = evaluate_position(position)
        endpoint = jnp.stack([position, momentum - step_size / 2 * (gradient - position), gradient])
        energy_error = potential + endpoint[1] @ endpoint[1] / 2 - initial_energy
        energy_error = jnp.where(jnp.isfinite(energy_error), energy_error, jnp.inf)
        log_weight = jnp.logaddexp(subtree.log_weight, -energy_error)
        uniform_draw = _generate_uniform(seed, 3 * (previous_step_count + subtree.step_count))
        is_accepted = uniform_draw < jnp.exp(-energy_error - log_weight)
        # For each size of nested subtree, `checkpoints` holds the first endpoint of the current one.
        checkpoints = jnp.where((subtree.step_count & (subtree_sizes - 1) == 0)[:, None, None], endpoint, checkpoints)
        complete_mask = (subtree.step_count + 1) & (subtree_sizes - 1) == 0
        candidate = ChainState(position, potential, gradient), initial_energy + energy_error
        proposal, proposal_energy = _select_pytree(is_accepted, candidate, subtree[:2])
        subtree = _TrajectoryTree(
            proposal,
            proposal_energy,
            log_weight,
            subtree.acceptance_sum + jnp.exp(-jnp.maximum(energy_error, 0)),
            subtree.step_count + 1,
            (complete_mask & _is_turning(checkpoints * _REVERSE_MOMENTUM, endpoint, step_size)).any(),
            energy_error > _MAX_ENERGY_ERROR,
        )
        return endpoint, checkpoints, subtree, previous_step_count

    def double_tree(carry: tuple[Array, _TrajectoryTree]) -> tuple[Array, _TrajectoryTree]:
        endpoints, tree = carry
        keeps_direction = _generate_uniform(seed, 3 * tree.step_count + 1) < 0.5
        moving_endpoint, fixed_endpoint = jnp.where(keeps_direction, endpoints, endpoints[::-1])
        empty_subtree = tree._replace(log_weight=jnp.float64(-np.inf), step_count=jnp.int64(0))
        moving_endpoint, _, subtree, _ = lax.while_loop(
            lambda carry: carry[2].is_valid & (carry[2].step_count <= tree.step_count),
            take_leapfrog_step,
            (moving_endpoint, jnp.zeros((len(subtree_sizes), *moving_endpoint.shape)), empty_subtree, tree.step_count),
        )
        uniform_draw = _generate_uniform(seed, 3 * tree.step_count + 2)
        is_accepted = subtree.is_valid & (uniform_draw < jnp.exp(subtree.log_weight - tree.log_weight))
        proposal, proposal_energy = _select_pytree(is_accepted, subtree[:2], tree[:2])
        return jnp.stack([moving_endpoint, fixed_endpoint]), _TrajectoryTree(
            proposal,
            proposal_energy,
            jnp.logaddexp(tree.log_weight, subtree.log_weight),
            subtree.acceptance_sum,
            tree.step_count + subtree.step_count,
            subtree.is_turning | _is_turning(fixed_endpoint, moving_endpoint, step_size),
            subtree.is_diverging,
        )

    endpoints = jnp.array(
        [[initial_state.position, sign * initial_momentum, initial_state.gradient] for sign in (1, -1)]
    )
    tree = _TrajectoryTree(
        initial_state, initial_energy, jnp.float64(0), jnp.float64(0), jnp.int64(0), jnp.bool_(False), jnp.bool_(False)
    )
    return lax.while_loop(
        lambda carry: carry[1].is_valid & (carry[1].step_count < jnp.minimum(max_step_count, 2**max_depth - 1)),
        double_tree,
        (endpoints, tree),
    )[1]


def _is_turning(first_endpoint: Array, last_endpoint: Array, step_size: Array) -> Array:
    """Return whether the distance between the endpoints stops growing at either, one step ahead.

    On a nearly standard normal, a trajectory that has not quite turned doubles to a full circle, where it grows again,
    so the standard test misses the turn. Any test that is symmetric in the endpoints leaves the posterior invariant.
    """
    displacement = last_endpoint[0] - first_endpoint[..., 0, :]

    def compute_growth_rate(endpoint: Array, outward_displacement: Array) -> Array:
        momentum = endpoint[..., 1, :]
        gradient = endpoint[..., 2, :]
        return (outward_displacement * (momentum - step_size * gradient) + step_size * momentum**2).sum(-1)

    first_rate = compute_growth_rate(first_endpoint, -displacement)
    return jnp.minimum(first_rate, compute_growth_rate(last_endpoint, displacement)) <= 0


def _select_pytree(condition: ArrayLike, on_true: PyTree, on_false: PyTree) -> PyTree:
    return jax.tree.map(partial(jnp.where, condition), on_true, on_false)


def _generate_uniform(seed: Array, index: Array) -> Array:
    """Return the number at `index` in a SplitMix64 stream (Steele et al., 2014). JAX's generator is slow to compile."""
    word = seed + index.astype(jnp.uint64) * np.uint64(0x9E3779B97F4A7C15)
    word = (word ^ (word >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> 27)) * np.uint64(0x94D049BB133111EB)
    return ((word ^ (word >> 31)) >> 11).astype(float) * 2.0**-53
