"""A test of whether a Gaussian guide has the posterior's marginal means and widths.

Short chains of Hamiltonian Monte Carlo start from draws of the guide. They leave the posterior invariant, so if the
guide is the posterior, no marginal changes, and otherwise each moves toward the posterior's. Unlike the Pareto shape of
importance weights, which accumulates the errors of all parameters, the test does not become stricter with the
dimension. It is local: it finds no distant mode, and it underestimates an error that short chains cannot remove.

The integrator is exact for the guide, and a trajectory lasts a quarter of its period. If the guide is the posterior, a
trajectory therefore ends at its initial momentum, which is an independent draw of the guide. Comparing each end with
that draw cancels most of the Monte Carlo error. The chains use the gradient that SVI has compiled.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from copula_ppl.inference._guide import Guide
from copula_ppl.inference._posterior_density import POINTS_PER_CALL, PosteriorDensity

MAX_MEAN_ERROR = 0.2
MAX_WIDTH_RATIO = 1.2
"""The tolerances: of a mean in posterior standard deviations, and of the ratio of the widths in either direction."""

_FALSE_ALARM_PROBABILITY = 0.05
"""The bound on the probability that a guide fails although all its errors are within the tolerances."""

_CHAIN_COUNT_RANGE = (POINTS_PER_CALL, 16 * POINTS_PER_CALL)
_COST_PER_LEAPFROG_STEP = 2**17
"""The range of the chain count, and the cost, in observations, of one step of all chains: time against power."""

_BURN_IN_COUNT = 2
_MEASURED_COUNT = 4
"""The transitions to discard, and to measure. Two transitions remove most of an error of a factor of two in width."""

_STEP_COUNTS = (2, 4, 8, 16, 32)
_MIN_ACCEPTANCE_RATE = 0.7
"""The leapfrog step counts of a trajectory. The first one that reaches this acceptance rate is used."""

_MIN_MOVING_RATE = 0.2
"""Below this acceptance rate the chains hardly move, because the posterior's curvature is far from the guide's."""

_STD_PER_MEAN_DEVIATION = np.sqrt(np.pi / 2)
"""Widths are mean absolute deviations, which a heavy tail disturbs less than a standard deviation."""


class CheckSettings(NamedTuple):
    """What a model requires of its approximate posterior.

    Attributes
    ----------
    is_checked
        Whether the latent or deterministic site with this name is checked.
    max_nuts_cost
        The largest cost of one gradient, in observations, at which `inference="auto"` runs NUTS after a failed check.
    cost_per_observation
        The cost of one observation's likelihood, relative to that of a marginal density.
    """

    is_checked: Callable[[str], bool]
    max_nuts_cost: float
    cost_per_observation: float = 1.0

    def estimate_gradient_cost(self, density: PosteriorDensity, guide: Guide) -> float:
        """Return the cost of a gradient on all rows in the coordinates of `guide`, in observations."""
        observation_count = density.shape[0] * density.minibatch_observation_count
        factor_entry_count = sum(factor.size for factor in guide.factors)
        return self.cost_per_observation * observation_count + density.size + factor_entry_count / 64


class CheckResult(NamedTuple):
    """The result of `check_guide`.

    Attributes
    ----------
    mean_error, width_ratio
        Lower confidence bounds of the largest errors, in the units of `MAX_MEAN_ERROR` and `MAX_WIDTH_RATIO`.
    failure
        None if the guide passed, and otherwise a description of the errors that names their sites.
    """

    mean_error: float
    width_ratio: float
    failure: str | None


class MarginalErrors(NamedTuple):
    """For each quantity, the chains' mean less the guide's in standard deviations, and the log ratio of the widths."""

    mean_error: np.ndarray
    mean_standard_error: np.ndarray
    log_width_ratio: np.ndarray
    log_width_standard_error: np.ndarray


def check_guide(density: PosteriorDensity, guide: Guide, settings: CheckSettings) -> CheckResult:
    """Test the marginals of `guide` at the sites that `settings` selects."""
    affordable_count = _COST_PER_LEAPFROG_STEP / settings.estimate_gradient_cost(density, guide)
    chain_count = int(np.clip(affordable_count, *_CHAIN_COUNT_RANGE)) // POINTS_PER_CALL * POINTS_PER_CALL
    # A generator of its own, so that a posterior that passes has the same draws as an unchecked one.
    noise, acceptance_rate = _run_chains(density, guide, chain_count, np.random.default_rng(0))
    points = guide.mean + guide.scale_noise(noise.reshape(-1, density.size))
    errors_by_site = {
        name: compare_marginals(*values.reshape(*noise.shape[:-1], -1))
        for name, values in density.compute_site_values(points).items()
        if values.size and settings.is_checked(name)
    }
    test_count = 4 * max(sum(len(errors.mean_error) for errors in errors_by_site.values()), 1)
    threshold = -stdtrit(chain_count - 1, _FALSE_ALARM_PROBABILITY / test_count)
    max_mean_error = max_log_ratio = 0.0
    mean_failure = width_failure = None
    for name, errors in errors_by_site.items():
        bounds = np.abs(errors.mean_error) - threshold * errors.mean_standard_error
        if bounds.max() > max_mean_error:
            max_mean_error = float(bounds.max())
            estimate = abs(errors.mean_error[bounds.argmax()])
            mean_failure = f"the mean of {name!r} is off by about {estimate:.2f} standard deviations"
        bounds = np.abs(errors.log_width_ratio) - threshold * errors.log_width_standard_error
        if bounds.max() > max_log_ratio:
            max_log_ratio = float(bounds.max())
            estimate = np.exp(-errors.log_width_ratio[bounds.argmax()])
            width_failure = f"{name!r} has about {estimate:.2f} times the posterior's width"
    width_ratio = float(np.exp(max_log_ratio))
    failures = [
        mean_failure if max_mean_error > MAX_MEAN_ERROR else None,
        width_failure if width_ratio > MAX_WIDTH_RATIO else None,
        "the posterior's curvature is far from the guide's" if acceptance_rate < _MIN_MOVING_RATE else None,
    ]
    return CheckResult(max_mean_error, width_ratio, ", and ".join(filter(None, failures)) or None)


@np.errstate(all="ignore")
def compare_marginals(chain_values: np.ndarray, guide_values: np.ndarray) -> MarginalErrors:
    """Compare paired (transition, chain, quantity) values. A constant or non-finite quantity has no error."""
    chain_deviations, guide_deviations = (
        np.abs(values - values.mean((0, 1))).mean(0) for values in (chain_values, guide_values)
    )
    chain_width = chain_deviations.mean(0)
    guide_width = guide_deviations.mean(0)
    mean_errors = (chain_values - guide_values).mean(0) / (_STD_PER_MEAN_DEVIATION * chain_width)
    width_errors = chain_deviations / chain_width - guide_deviations / guide_width
    sqrt_degrees_of_freedom = np.sqrt(len(mean_errors) - 1)
    errors = np.array(
        [
            mean_errors.mean(0),
            mean_errors.std(0) / sqrt_degrees_of_freedom,
            np.log(chain_width / guide_width),
            width_errors.std(0) / sqrt_degrees_of_freedom,
        ]
    )
    varying_mask = np.isfinite(errors).all(0) & find_varying_quantities(chain_values)
    return MarginalErrors(*np.where(varying_mask, errors, 0))


@np.errstate(all="ignore")
def find_varying_quantities(values: np.ndarray) -> np.ndarray:
    """Return the mask of the last axis of 3-D `values` where they are finite and vary by more than rounding error."""
    return np.ptp(values, (0, 1)) > 1e-12 * np.abs(values).max((0, 1))


class _ChainStates(NamedTuple):
    """(chain, size) positions in the guide's noise, with the potential less the guide's, and its gradient."""

    positions: np.ndarray
    residuals: np.ndarray
    gradients: np.ndarray


@np.errstate(all="ignore")
def _run_chains(
    density: PosteriorDensity, guide: Guide, chain_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Return the (2, transition, chain, size) positions and their paired draws of noise, and the acceptance rate."""
    # On many minibatches, one point at a time bounds the memory of their gradients.
    call_count = chain_count if density.shape[0] > 4 * POINTS_PER_CALL else 1

    def evaluate_positions(positions: np.ndarray) -> _ChainStates:
        results = map(density.evaluate_points, np.split(guide.mean + guide.scale_noise(positions), call_count))
        potentials, gradients = map(np.concatenate, zip(*results, strict=True))
        finite_mask = np.isfinite(potentials) & (np.abs(gradients).max(1) < 1e100)
        return _ChainStates(
            positions,
            np.where(finite_mask, potentials - (positions**2).sum(1) / 2, np.inf),
            np.where(finite_mask[:, None], guide.whiten_gradients(gradients) - positions, 0),
        )

    states = evaluate_positions(rng.standard_normal((chain_count, density.size)))
    step_count, *larger_step_counts = _STEP_COUNTS
    pairs: list[np.ndarray] = []
    acceptance_rates = []
    while len(pairs) < _BURN_IN_COUNT + _MEASURED_COUNT:
        momenta, burn_in_momenta = rng.standard_normal((2, *states.positions.shape))
        step_size = np.pi / 2 / step_count
        if len(pairs) < _BURN_IN_COUNT:  # A full trajectory only reflects a marginal of half the guide's width.
            states = _run_transition(evaluate_positions, states, burn_in_momenta, step_size, step_count // 2, rng)[0]
        states, acceptance_rate = _run_transition(evaluate_positions, states, momenta, step_size, step_count, rng)
        if acceptance_rate < _MIN_ACCEPTANCE_RATE and larger_step_counts and len(pairs) < _BURN_IN_COUNT:
            step_count = larger_step_counts.pop(0)
            continue
        pairs.append(np.stack([states.positions, momenta]))
        acceptance_rates.append(acceptance_rate)
    return np.stack(pairs[_BURN_IN_COUNT:], 1), float(np.mean(acceptance_rates))


def _run_transition(
    evaluate_positions: Callable[[np.ndarray], _ChainStates],
    initial: _ChainStates,
    momenta: np.ndarray,
    step_size: float,
    step_count: int,
    rng: np.random.Generator,
) -> tuple[_ChainStates, float]:
    """Run one Metropolis-adjusted trajectory of split HMC (Shahbaba et al., 2014). Also return its acceptance rate."""

    def compute_energy(states: _ChainStates, momenta: np.ndarray) -> np.ndarray:
        return states.residuals + (states.positions**2 + momenta**2).sum(1) / 2

    initial_energy = compute_energy(initial, momenta)
    cosine, sine = np.cos(step_size), np.sin(step_size)
    states = initial
    for _ in range(step_count):
        momenta = momenta - step_size / 2 * states.gradients
        positions, momenta = cosine * states.positions + sine * momenta, cosine * momenta - sine * states.positions
        states = evaluate_positions(positions)
        momenta = momenta - step_size / 2 * states.gradients
    accepted_mask = rng.exponential(size=len(momenta)) > compute_energy(states, momenta) - initial_energy
    selected_fields = (
        np.where(accepted_mask, proposed_field.T, initial_field.T).T
        for proposed_field, initial_field in zip(states, initial, strict=True)
    )
    return _ChainStates(*selected_fields), float(accepted_mask.mean())
