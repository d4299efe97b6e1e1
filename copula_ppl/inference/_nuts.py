"""The No-U-Turn sampler: its chains, and the warm-up that fits a `Reparameterization` and the step size."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from tqdm import tqdm

from copula_ppl._runtime.devices import get_default_device
from copula_ppl._runtime.errors import FitError
from copula_ppl._runtime.executor import PyTree, create_progress_bar, get_executor, to_numpy
from copula_ppl._runtime.mesh import get_mesh_executor
from copula_ppl._runtime.programs import jit
from copula_ppl._runtime.validation import check_count, check_number
from copula_ppl.inference._base import Inference, Posterior
from copula_ppl.inference._guide import Guide
from copula_ppl.inference._layout import transpose_narrow_arrays
from copula_ppl.inference._nuts_kernel import (
    ITERATIONS_PER_CALL,
    ChainResult,
    ChainState,
    IterationInputs,
    IterationStatistics,
    run_iterations,
)
from copula_ppl.inference._posterior_density import POINTS_PER_CALL, PosteriorDensity
from copula_ppl.inference._reparameterization import Reparameterization, adapt_reparameterization
from copula_ppl.inference._svi import maximize_elbo
from copula_ppl.storage import register_state

MAX_R_HAT = 1.05
MIN_EFFECTIVE_DRAWS = 50
MAX_DIVERGENT_FRACTION = 0.01
"""The limits of a converged run. They are lenient because they apply to the worst of possibly many parameters."""

_FIRST_WINDOW_SIZE = 15
_WINDOW_GROWTH = 1.5
"""The iterations before the first refit of the coordinates, and the ratio of each window to the previous one."""

_FIRST_MAX_STEP_COUNT = 15
"""The limit on a trajectory in the first window, since poor coordinates waste long ones. Each window doubles it."""

_FINAL_WINDOW_RANGE = (15, 40)
"""The iterations after the last refit, which tune the step size again."""

_MIN_WARMUP_ESS = 120
"""The warm-up ends once a window has this many effective draws of every parameter and passes `MAX_R_HAT`."""

_MAX_ADAPTATION_DRAWS = 512
"""The draws of a window whose gradients are evaluated, or twice the guide's widest block if that is more."""

_MIN_TRANSPOSED_OBSERVATIONS = 2**11
"""The observations from which `transpose_narrow_arrays` saves more time than it adds to the compilation."""

_INITIAL_STEP_SIZE = 0.3
"""A conservative step for a posterior that is nearly standard normal."""


@register_state("inference.nuts")
@dataclass(repr=False)
class NUTS(Inference):
    """The No-U-Turn sampler, with its chains on all cores.

    A short variational fit comes first, and the chains move in the coordinates that make its guide a standard normal.
    The warm-up refits those coordinates to the draws of all chains, and removes the funnels between scales and their
    effects, so a hierarchy may be written centered or non-centered. None of that changes the stationary distribution.

    Parameters
    ----------
    num_warmup
        The maximum iterations per chain that adapt the sampler and are discarded. The warm-up ends sooner once its
        latest window has 120 effective draws of every parameter, and an R-hat of at most 1.05.
    num_samples
        The iterations per chain to keep.
    num_chains
        The number of chains, which start from different draws of the guide.
    target_accept_prob
        Higher values take smaller steps, which diverge less.
    max_tree_depth
        An iteration takes fewer than `2 ** max_tree_depth` steps.
    """

    num_warmup: int = 500
    num_samples: int = 500
    num_chains: int = 4
    target_accept_prob: float = 0.85
    max_tree_depth: int = 10

    def check(self) -> None:
        check_count("num_warmup", self.num_warmup, 0)
        check_count("num_samples", self.num_samples, 4)
        check_count("num_chains", self.num_chains)
        check_number("target_accept_prob", self.target_accept_prob, 0, 1)
        check_count("max_tree_depth", self.max_tree_depth)

    def _run_inference(self, density: PosteriorDensity, initial_guide: Guide, rng: np.random.Generator) -> Posterior:
        guide = maximize_elbo(density, initial_guide, rng, max_steps=15, tolerance=1e-2).guide
        return self.sample_from_guide(density, guide, rng)

    def sample_from_guide(
        self,
        density: PosteriorDensity,
        guide: Guide,
        rng: np.random.Generator,
        min_ess: float = 0,
        compute_quantities: Callable[[np.ndarray], np.ndarray] = np.asarray,
        max_step_count: float = np.inf,
    ) -> Posterior:
        """Run the chains from a fitted `guide`, and double their length up to twice to reach `min_ess`.

        The diagnostics are those of `compute_quantities`, a map from (chain, draw, size) points to (chain, draw, any).
        A run that needs over `max_step_count` leapfrog steps raises a FitError, and none is extended beyond that.
        """
        with create_progress_bar("NUTS", self.num_warmup + self.num_samples) as progress_bar:
            chains = ChainRunner(self, density, guide, rng, progress_bar, max_step_count)
            chains.run_warmup()
            points, statistics = chains.sample_points(np.zeros(self.num_samples))
            diagnostics = _compute_diagnostics(compute_quantities(points), statistics.is_diverging > 0)
            while diagnostics["min_ess"] < min_ess and (draw_count := points.shape[1]) < 4 * self.num_samples:
                if 2 * statistics.step_count.sum() > chains.remaining_step_count:
                    break
                progress_bar.total += draw_count
                points, statistics = jax.tree.map(
                    lambda *arrays: np.concatenate(arrays, 1),
                    (points, statistics),
                    chains.sample_points(np.zeros(draw_count)),
                )
                diagnostics = _compute_diagnostics(compute_quantities(points), statistics.is_diverging > 0)
        stats = {
            "lp": -statistics.potential,
            "diverging": statistics.is_diverging > 0,
            "energy": statistics.energy,
            "n_steps": statistics.step_count.astype(int),
            "acceptance_rate": statistics.acceptance_rate,
            "step_size": statistics.step_size,
            "tree_depth": np.ceil(np.log2(statistics.step_count + 1)).astype(int),
            "reached_max_treedepth": statistics.step_count >= 2**self.max_tree_depth - 1,
        }
        message = self._describe_nonconvergence(diagnostics, statistics.potential.size)
        return Posterior("nuts", density.constrain_points(points), stats, guide, diagnostics, message)

    def _describe_nonconvergence(self, diagnostics: dict[str, float], draw_count: int) -> str | None:
        causes = []
        if diagnostics["max_r_hat"] > MAX_R_HAT or diagnostics["min_ess"] < MIN_EFFECTIVE_DRAWS:
            causes.append(
                f"the largest R-hat is {diagnostics['max_r_hat']:.2f} and the smallest effective sample size is "
                f"{diagnostics['min_ess']:.0f}; increase cp.NUTS(num_warmup=, num_samples=), or tighten the priors"
            )
        if diagnostics["divergences"] > MAX_DIVERGENT_FRACTION * draw_count:
            causes.append(
                f"{diagnostics['divergences']} draws diverged; increase cp.NUTS(target_accept_prob=) toward 0.99, "
                "or write hierarchical parameters in non-centered form"
            )
        return f"NUTS did not converge: {'. Also, '.join(causes)}." if causes else None


def _compute_diagnostics(points: np.ndarray, diverging_mask: np.ndarray) -> dict[str, float]:
    """Return the worst convergence statistics over the entries of (chain, draw, size) `points`."""
    with np.errstate(all="ignore"):  # A chain that never moved has no variance.
        r_hat = np.nan_to_num(split_gelman_rubin(points), nan=np.inf, posinf=np.inf)
        ess = effective_sample_size(points)
    # Antithetic chains can push the estimated autocorrelation time below zero.
    ess = np.nan_to_num(np.where(ess < 0, diverging_mask.size, ess))
    return {"max_r_hat": float(r_hat.max()), "min_ess": float(ess.min()), "divergences": int(diverging_mask.sum())}


type _ChainArguments = tuple[ChainState, float, IterationInputs]


class ChainRunner:
    """The chains of one run of `NUTS`, which start from draws of `guide`."""

    states: list[ChainState]
    reparameterization: Reparameterization

    def __init__(
        self,
        settings: NUTS,
        density: PosteriorDensity,
        guide: Guide,
        rng: np.random.Generator,
        progress_bar: tqdm,
        max_step_count: float = np.inf,
    ) -> None:
        self.settings = settings
        self.density = density
        self.rng = rng
        self.progress_bar = progress_bar
        self.remaining_step_count = max_step_count
        chain_count = settings.num_chains
        points = guide.mean + guide.scale_noise(rng.standard_normal((chain_count + POINTS_PER_CALL // 2, density.size)))
        potentials, gradients = density.evaluate_points(points)
        finite_points = points[np.isfinite(potentials) & np.isfinite(gradients).all(1)]
        if len(finite_points) < chain_count:
            raise FitError("NUTS could not start, because the model's log density is NaN or infinite near its mode.")
        self.log_step_sizes = np.full(chain_count, np.log(_INITIAL_STEP_SIZE))
        self._restart_chains(finite_points[:chain_count], Reparameterization.from_guide(guide))

    def run_warmup(self) -> None:
        """Refit the coordinates to all chains' draws after each window until they mix, and adapt the step size."""
        remaining_count = self.settings.num_warmup
        final_size = min(remaining_count, int(np.clip(remaining_count // 8, *_FINAL_WINDOW_RANGE)))
        remaining_count -= final_size
        draw_count = max(_MAX_ADAPTATION_DRAWS, 2 * self.reparameterization.guide.factors[-1].shape[-1])
        previous_points = previous_gradients = np.zeros((0, self.density.size))
        window_index = 0
        while remaining_count >= (window_size := round(_FIRST_WINDOW_SIZE * _WINDOW_GROWTH**window_index)):
            if remaining_count < (1 + _WINDOW_GROWTH) * window_size:
                window_size = remaining_count
            remaining_count -= window_size
            chain_points, statistics = self._adapt_step_size(window_size, _FIRST_MAX_STEP_COUNT * 2**window_index)
            diagnostics = _compute_diagnostics(chain_points, statistics.is_diverging > 0)
            is_mixed = diagnostics["min_ess"] >= _MIN_WARMUP_ESS and diagnostics["max_r_hat"] <= MAX_R_HAT
            points = chain_points[:, 0 if window_index else window_size // 4 :].reshape(-1, self.density.size)
            points = points[:: -(-len(points) // draw_count)]
            gradients = self.density.evaluate_points(points)[1]
            reparameterization = adapt_reparameterization(
                self.density,
                self.reparameterization,
                np.vstack([previous_points, points]),
                np.vstack([previous_gradients, gradients]),
                searches_funnels=window_index % 2 == 0 and not is_mixed,
            )
            self._restart_chains(chain_points[:, -1], reparameterization)
            previous_points, previous_gradients = points, gradients
            window_index += 1
            if is_mixed:
                self.progress_bar.update(remaining_count)
                remaining_count = 0
        if final_size:
            self._adapt_step_size(remaining_count + final_size, np.inf)

    def _adapt_step_size(self, iteration_count: int, max_step_count: float) -> tuple[np.ndarray, IterationStatistics]:
        """Run `sample_points` with a decaying learning rate, and give all chains their mean step size."""
        points, statistics = self.sample_points(1 / np.sqrt(2 + np.arange(iteration_count)), max_step_count)
        self.log_step_sizes[:] = np.log(statistics.step_size[:, iteration_count // 2 :]).mean()
        return points, statistics

    def sample_points(
        self, adaptation_rates: np.ndarray, max_step_count: float = np.inf
    ) -> tuple[np.ndarray, IterationStatistics]:
        """Run one iteration for each learning rate of the log step size. Return the (chain, draw, size) points."""
        chunks = []
        for start in range(0, len(adaptation_rates), ITERATIONS_PER_CALL):
            rates = adaptation_rates[start : start + ITERATIONS_PER_CALL]
            arguments = [
                (state, log_step_size, self._sample_inputs(rates, max_step_count))
                for state, log_step_size in zip(self.states, self.log_step_sizes, strict=True)
            ]
            states, log_step_sizes, *outputs = zip(*self._advance_chains(arguments), strict=True)
            self.states = list(states)
            self.log_step_sizes = np.array(log_step_sizes)
            chunks.append([np.array(output)[:, : len(rates)] for output in outputs])
            self.progress_bar.update(len(rates))
            self.remaining_step_count -= IterationStatistics(*chunks[-1][1].T).step_count.sum()
            if self.remaining_step_count < 0:
                raise FitError("NUTS exceeded its limit of leapfrog steps.")
        positions, statistic_rows = (np.concatenate(arrays, 1) for arrays in zip(*chunks, strict=True))
        points, log_determinants = map(np.array, zip(*map(self.reparameterization.to_points, positions), strict=True))
        statistics = IterationStatistics(*np.moveaxis(statistic_rows, -1, 0))
        return points, statistics._replace(potential=statistics.potential + log_determinants)

    def _restart_chains(self, points: np.ndarray, reparameterization: Reparameterization) -> None:
        """Continue from (chain, size) `points`, in the coordinates of `reparameterization`."""
        potentials, gradients = self.density.evaluate_points(points)
        positions, gradients = reparameterization.to_positions(points, gradients)
        potentials = potentials - reparameterization.to_points(positions)[1]
        self.states = list(map(ChainState, positions, potentials, gradients, strict=True))
        self.reparameterization = reparameterization

    def _sample_inputs(self, adaptation_rates: np.ndarray, max_step_count: float) -> IterationInputs:
        return IterationInputs(
            iteration_count=len(adaptation_rates),
            momenta=self.rng.standard_normal((ITERATIONS_PER_CALL, self.density.size)),
            seeds=self.rng.integers(2**64, size=ITERATIONS_PER_CALL, dtype=np.uint64),
            adaptation_rates=np.resize(adaptation_rates, ITERATIONS_PER_CALL),
            target_accept_prob=float(self.settings.target_accept_prob),
            max_step_count=float(max_step_count),
        )

    def _advance_chains(self, chains: list[_ChainArguments]) -> list[PyTree]:
        """Run one call for each chain, on all cores. Under a mesh, each device runs entire chains on all the rows."""
        density = self.density.accelerated_density or self.density
        shared_arguments = (density, self.reparameterization)
        is_on_cpu = density is self.density and get_default_device().platform == "cpu"
        options = self.settings.max_tree_depth, is_on_cpu
        if (executor := get_mesh_executor()) is not None:

            def advance_device_chain(chain: _ChainArguments) -> PyTree:
                state, *outputs = to_numpy(_advance_chain(*shared_arguments, *chain, *options))
                return tuple(state), *outputs  # A plain tuple, which a process without a chain can decode too.

            results = executor.map_devices(advance_device_chain, chains, "NUTS")
            return [(ChainState(*state), *outputs) for state, *outputs in results]
        shared_arguments = jax.device_put(shared_arguments)
        return get_executor().map_local(
            lambda chain: to_numpy(_advance_chain(*shared_arguments, *chain, *options)),
            chains,
            reserve_core=_advance_chain.uses_lapack(*shared_arguments, *chains[0], *options),
        )


@jit(static_argnames=("max_depth", "is_on_cpu"))
def _advance_chain(
    density: PosteriorDensity,
    reparameterization: Reparameterization,
    state: ChainState,
    log_step_size: Array,
    inputs: IterationInputs,
    max_depth: int,
    is_on_cpu: bool,
) -> ChainResult:
    def compute_potential(position: Array) -> Array:
        points, log_determinants = reparameterization.to_points(position[None])
        return density.compute_potential(points[0]) - log_determinants[0]

    evaluate_position = jax.value_and_grad(compute_potential)
    observation_count = density.shape[0] * density.minibatch_observation_count
    if is_on_cpu and observation_count >= _MIN_TRANSPOSED_OBSERVATIONS:
        evaluate_position = transpose_narrow_arrays(evaluate_position, state.position)
    return run_iterations(evaluate_position, state, log_step_size, inputs, max_depth)
