"""Stochastic variational inference: natural gradient ascent of the evidence lower bound (ELBO) over a `Guide`.

At the optimum, the expected gradient of the potential under the guide is zero, and the guide's precision is the
expected Hessian. Each step estimates both from gradients alone, by Stein's identity, so the likelihood need not be
twice differentiable. All updates are in the coordinates of the guide's noise, which makes them invariant to the
parameters' units and collinearity.

Against NumPyro's SVI with AutoMultivariateNormal and 20,000 Adam steps (examples/benchmarks/samplers.py), it is 5 to 9
times faster on two small models, compilation included. It stops on a plateau of the ELBO, about 1 nat below the optimum
on a hierarchical regression and 2 nats below on centered eight schools. There the mean and the covariance can improve
only together, along a funnel, which alternating updates do slowly. `check_guide` measures the resulting error.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import OptimizeResult, minimize

from copula_ppl._runtime.errors import FitError
from copula_ppl._runtime.executor import create_progress_bar
from copula_ppl._runtime.validation import check_count, check_number
from copula_ppl.inference._approximation_check import CheckSettings, check_guide
from copula_ppl.inference._base import Inference, Posterior
from copula_ppl.inference._guide import Guide
from copula_ppl.inference._posterior_density import POINTS_PER_CALL, PosteriorDensity
from copula_ppl.storage import register_state

_SIZE_OFFSET = 10
"""Added to the parameter count in thresholds per parameter, so that a small model's stay above the ELBO's noise."""

_WINDOW_STEPS = 3
"""The steps over which the ELBO is averaged to detect a plateau. More reject noise better, but stop later."""

_MAX_PLATEAU_IMPROVEMENT = 0.05
"""The nats per parameter that the mean update may still gain on a plateau of the ELBO."""

_MAX_ELBO_DROP = 5
_MAX_ELBO_DROP_PER_PARAMETER = 0.05
"""The largest decrease of the ELBO, in nats, that is attributed to Monte Carlo noise. A larger one rejects the step."""

_ELBO_DROP_SIGNIFICANCE = 4
"""The standard errors at which a smaller decrease rejects the step too. Accepted, it would pass for a plateau."""

_MAX_INITIAL_EXCESS = 100
"""The nats per parameter by which the initial guide's mean potential may exceed the potential at its mean."""

_INITIAL_SHRINKAGE = 0.2
_MAX_SHRINKAGE_STEPS = 24
"""The factor on the scale of an initial guide that is too wide, and the attempts: together about float64's epsilon."""

_MIN_PRECISION_RATE = 0.25
"""The smallest learning rate of a precision. A lower one averages more noise, but converges more slowly."""

_CURVATURE_SIGNIFICANCE = 4
"""The standard errors of a change in curvature at which its learning rate is one half."""

_MAX_SCALE_GROWTH = 10.0
"""The largest factor on a standard deviation in one step, since a curvature estimate near zero is unreliable."""

_MEAN_ITERATIONS = 12
"""The L-BFGS iterations per step. More would overfit the fixed draws, under a covariance that is about to change."""

_MIN_ITERATION_GAIN = 0.02
"""L-BFGS stops when an iteration gains less than this fraction of the step's total. The next step corrects the rest."""

_COARSE_MEAN_DRAW_COUNT = 4
"""The fixed draws of L-BFGS in the first steps. In later ones it would overfit so few in a hierarchical funnel."""

_MAX_CORRECTED_STEP = 3
"""The step, in standard deviations, at which the linear correction of the mean's objective saturates."""

_REFINEMENT_ROWS_PER_PARAMETER = 64
"""The rows per parameter of the widest block in the last steps on minibatches. More reduce the curvature's noise."""

_OBSERVATIONS_PER_ESTIMATE = 2**18
_PAIR_COUNT_RANGE = (16, 256)
"""The observations that an estimate may evaluate, and the range of its antithetic pairs: time against variance."""

_COARSE_STEP_COUNT = 2
"""The first steps, which are too far from the optimum to need more than the fewest draws."""

_MIN_COARSE_OBSERVATIONS = 2**9
"""On fewer observations every step takes all its draws: they cost little, and the posterior may be far from normal."""


@register_state("inference.svi")
@dataclass(repr=False)
class SVI(Inference):
    """Stochastic variational inference with a correlated Gaussian guide, run to convergence.

    The guide has a full covariance for up to 1,024 parameters. The built-in marginals use one dense block per task
    and one for the shared parameters. Steps follow natural gradients, so there is no learning rate to set.

    Parameters
    ----------
    num_samples
        The number of draws from the fitted guide.
    max_steps
        The maximum step count. Each step uses many gradients, and most fits need 10 to 40.
    tolerance
        The fit has converged once a step improves the ELBO by less than this, in nats per parameter.
    """

    num_samples: int = 1000
    max_steps: int = 300
    tolerance: float = 1e-3

    def check(self) -> None:
        check_count("num_samples", self.num_samples)
        check_count("max_steps", self.max_steps)
        check_number("tolerance", self.tolerance)

    def check_posterior(
        self, posterior: Posterior, density: PosteriorDensity, settings: CheckSettings | None, rng: np.random.Generator
    ) -> Posterior:
        if settings is None or posterior.problem or not density.size:
            return posterior
        result = check_guide(density, posterior.guide, settings)
        message = result.failure and (
            f"SVI's Gaussian guide is a poor approximation of the posterior: {result.failure}. "
            "Use inference='nuts' before you report intervals of the parameters."
        )
        diagnostics = posterior.diagnostics | {"mean_error": result.mean_error, "width_ratio": result.width_ratio}
        return replace(posterior, diagnostics=diagnostics, problem=message)

    def infer_with_curvature(
        self,
        density: PosteriorDensity,
        initial_guide: Guide,
        rng: np.random.Generator,
        optimize_mean: Callable[[SVI], Posterior],
    ) -> Posterior:
        return optimize_mean(self)

    def _run_inference(self, density: PosteriorDensity, initial_guide: Guide, rng: np.random.Generator) -> Posterior:
        result = maximize_elbo(density, initial_guide, rng, self.max_steps, self.tolerance)
        guide = result.guide
        # Antithetic halves, so that evenly thinned draws have exactly the guide's mean.
        half_noise = rng.standard_normal((-(-self.num_samples // 2), density.size))
        noise = np.vstack([half_noise, -half_noise])[: self.num_samples]
        points = guide.mean + guide.scale_noise(noise)
        log_guide = (density.size - (noise**2).sum(1)) / 2 - guide.compute_entropy()
        message = None
        if result.is_at_boundary:
            message = (
                "SVI did not converge: the density is zero or NaN close to its mode, as when a parameter bounds an "
                "output's support. Restrict that parameter's prior to values that the data allow, or use NUTS."
            )
        elif not result.is_converged:
            message = (
                f"SVI did not converge in {self.max_steps} steps. Increase cp.SVI(max_steps=), tighten the priors, "
                "or use inference='nuts'."
            )
        return Posterior(
            method="svi",
            draws=density.constrain_points(points[None]),
            stats={"log_guide": log_guide[None]},
            guide=guide,
            diagnostics={"elbo": float(result.elbo_history[-1]), "steps": len(result.elbo_history) - 1},
            problem=message,
        )


class ElboResult(NamedTuple):
    """The result of `maximize_elbo`. `is_at_boundary` says that the last steps met a density of zero or NaN."""

    guide: Guide
    elbo_history: list[float]
    is_converged: bool
    is_at_boundary: bool


class _ElboEstimate(NamedTuple):
    """Monte Carlo estimates under `guide`, from antithetic pairs of draws.

    Attributes
    ----------
    elbo
        Minus infinity if a draw has no finite potential or gradient. The arrays are then meaningless.
    standard_error
        The Monte Carlo error of `elbo`.
    mean_gradient
        The (size,) expected gradient of the potential with respect to the point.
    noise, odd_gradients
        The (pair, size) noise, and half the difference of each pair's gradients with respect to the noise.
    """

    guide: Guide
    elbo: float
    standard_error: float
    mean_gradient: np.ndarray
    noise: np.ndarray
    odd_gradients: np.ndarray


def maximize_elbo(
    density: PosteriorDensity, initial_guide: Guide, rng: np.random.Generator, max_steps: int, tolerance: float
) -> ElboResult:
    """Take natural gradient steps until one improves the ELBO by less than `tolerance` nats per parameter."""
    estimate = _find_initial_estimate(density, initial_guide, rng)
    elbo_history = [estimate.elbo]
    step_size = 1.0
    boundary_history = []
    is_converged = False
    threshold = tolerance * (density.size + _SIZE_OFFSET)
    max_plateau_improvement = _MAX_PLATEAU_IMPROVEMENT * (density.size + _SIZE_OFFSET)
    max_decrease = _MAX_ELBO_DROP + _MAX_ELBO_DROP_PER_PARAMETER * density.size
    # Single minibatches give a noisy curvature. The convergence test is then looser, and one step on more rows follows.
    needs_refinement = density.shape[0] > 1
    with create_progress_bar("SVI", None, "step") as progress_bar:
        for step_index in range(max_steps):
            guide, covariance_improvement = _update_covariance(estimate, step_size)
            guide, mean_improvement, is_at_boundary = _update_mean(
                density, estimate, guide, rng, step_size, step_index < _COARSE_STEP_COUNT
            )
            if needs_refinement:
                is_improvement_small = mean_improvement + covariance_improvement / 10 < threshold * 5
            else:
                is_improvement_small = mean_improvement + covariance_improvement < threshold
            is_converged |= step_size == 1 and is_improvement_small
            is_converged |= _has_plateaued(elbo_history, threshold) and mean_improvement < max_plateau_improvement
            use_more_rows = is_converged and needs_refinement
            # No step follows the last estimate, which only guards against an overshoot.
            is_coarse = not use_more_rows and (is_converged or step_index + 1 < _COARSE_STEP_COUNT)
            proposal = _estimate_elbo(density, guide, rng, use_more_rows, is_coarse)
            progress_bar.update()
            boundary_history.append(proposal.elbo == -np.inf or is_at_boundary)
            # A coarse estimate has a larger error, in proportion to the root of its pair count.
            standard_error = estimate.standard_error * max(len(estimate.noise) / len(proposal.noise), 1) ** 0.5
            allowed_decrease = min(threshold + _ELBO_DROP_SIGNIFICANCE * standard_error, max_decrease)
            if not proposal.elbo > estimate.elbo - allowed_decrease:
                if is_converged and not needs_refinement and not boundary_history[-1]:
                    break
                step_size /= 2  # The step overshot, or met NaN.
                if (new_estimate := _estimate_elbo(density, estimate.guide, rng)).elbo > -np.inf:
                    estimate = new_estimate
                continue
            estimate = proposal
            step_size = min(1.0, 2 * step_size)
            elbo_history.append(estimate.elbo)
            progress_bar.set_postfix(elbo=f"{estimate.elbo:.1f}", refresh=False)
            if is_converged:
                if not needs_refinement:
                    break
                needs_refinement = False
    is_at_boundary = sum(boundary_history[-_WINDOW_STEPS:]) >= 2 or all(boundary_history)
    return ElboResult(estimate.guide, elbo_history, is_converged, is_at_boundary)


def _has_plateaued(elbo_history: list[float], threshold: float) -> bool:
    """Return whether the ELBO rose by less than `threshold` per step between the last two windows."""
    if len(elbo_history) < 2 * _WINDOW_STEPS:
        return False
    last_mean = np.mean(elbo_history[-_WINDOW_STEPS:])
    previous_mean = np.mean(elbo_history[-2 * _WINDOW_STEPS : -_WINDOW_STEPS])
    return bool(last_mean - previous_mean < _WINDOW_STEPS * threshold)


def _find_initial_estimate(density: PosteriorDensity, guide: Guide, rng: np.random.Generator) -> _ElboEstimate:
    """Find a mean with a finite potential, and shrink `guide` until the potential is nearly quadratic under it."""
    random_scales = np.geomspace(1e-6, 3, POINTS_PER_CALL - 1)
    random_points = rng.standard_normal((POINTS_PER_CALL - 1, density.size)) * random_scales[:, None]
    candidates = np.vstack([guide.mean, random_points])
    minibatch_indices = np.zeros(POINTS_PER_CALL, int)
    potentials, gradients = density.evaluate_points(candidates, minibatch_indices)
    finite_mask = np.isfinite(potentials) & np.isfinite(gradients).all(1)
    if finite_mask.any():
        first_index = finite_mask.argmax()
        guide = guide._replace(mean=candidates[first_index])
        max_excess = _MAX_INITIAL_EXCESS * (density.size + _SIZE_OFFSET)
        for _ in range(_MAX_SHRINKAGE_STEPS):
            points = guide.mean + _sample_antithetic_deviations(guide, rng, POINTS_PER_CALL)
            excess = density.evaluate_points(points, minibatch_indices)[0].mean() - potentials[first_index]
            if excess < max_excess and (estimate := _estimate_elbo(density, guide, rng, is_coarse=True)).elbo > -np.inf:
                return estimate
            guide = guide.multiply_scale(_INITIAL_SHRINKAGE)
    raise FitError(
        "The model's log density or its gradient is NaN or infinite wherever the fit tried to start. Check for invalid "
        "parameters (such as a negative scale), and for an overflow in exp from features on a large scale."
    )


def _sample_antithetic_deviations(guide: Guide, rng: np.random.Generator, draw_count: int) -> np.ndarray:
    deviations = guide.scale_noise(rng.standard_normal((draw_count // 2, len(guide.mean))))
    return np.vstack([deviations, -deviations])


def _estimate_elbo(
    density: PosteriorDensity,
    guide: Guide,
    rng: np.random.Generator,
    use_more_rows: bool = False,
    is_coarse: bool = False,
) -> _ElboEstimate:
    """Evaluate antithetic draws of `guide`, each on one minibatch or, with `use_more_rows`, on several.

    With `is_coarse`, it takes the fewest pairs that span every block, unless the density is cheap.
    """
    max_width = max(factor.shape[-1] for factor in guide.factors)
    minibatch_count, minibatch_size = density.shape
    repeat_count = 1
    if use_more_rows:
        repeat_count = min(minibatch_count, -(-_REFINEMENT_ROWS_PER_PARAMETER * max_width // minibatch_size))
    affordable_count = _OBSERVATIONS_PER_ESTIMATE / max(density.minibatch_observation_count * repeat_count, 1)
    is_coarse &= density.minibatch_observation_count >= _MIN_COARSE_OBSERVATIONS
    pair_count = max(max_width, int(np.clip(0 if is_coarse else affordable_count, *_PAIR_COUNT_RANGE)))
    pair_count += -pair_count % (POINTS_PER_CALL // 2)
    noise = guide.join_blocks(
        [_sample_orthogonal_noise(factor.shape[0], pair_count, factor.shape[1], rng) for factor in guide.factors]
    )
    deviations = guide.scale_noise(noise)
    points = guide.mean + np.vstack([deviations, -deviations])
    # Control variates: each minibatch's difference from the full data, at the guide's mean.
    potential_offsets = np.zeros(1)
    gradient_offsets = np.zeros((1, density.size))
    if minibatch_count > 1:
        repeated_mean = np.broadcast_to(guide.mean, (minibatch_count, density.size))
        results_at_mean = density.evaluate_points(repeated_mean, np.arange(minibatch_count))
        potential_offsets, gradient_offsets = (array - array.mean(0) for array in results_at_mean)
    potentials = np.zeros(len(points))
    gradients = np.zeros(points.shape)
    first_indices = np.resize(rng.permutation(minibatch_count), pair_count)
    with np.errstate(all="ignore"):
        for repeat_index in range(repeat_count):
            minibatch_indices = np.tile((first_indices + repeat_index) % minibatch_count, 2)
            minibatch_potentials, minibatch_gradients = density.evaluate_points(points, minibatch_indices)
            potentials += (minibatch_potentials - potential_offsets[minibatch_indices]) / repeat_count
            gradients += (minibatch_gradients - gradient_offsets[minibatch_indices]) / repeat_count
    if not (np.isfinite(potentials).all() and np.abs(gradients).max() < 1e100):
        return _ElboEstimate(guide, -np.inf, np.inf, gradients[0], noise, noise)
    odd_gradients = guide.whiten_gradients((gradients[:pair_count] - gradients[pair_count:]) / 2)
    # The noise has exactly unit covariance, so the guide's own quadratic adds no error.
    pair_residuals = potentials.reshape(2, pair_count).mean(0) - (noise**2).sum(1) / 2
    # The errors of minibatches are shared between pairs, so that their scatter understates them.
    standard_error = pair_residuals.std() / np.sqrt(pair_count) if minibatch_count == 1 else np.inf
    elbo = guide.compute_entropy() - potentials.mean()
    return _ElboEstimate(guide, elbo, standard_error, gradients.mean(0), noise, odd_gradients)


def _sample_orthogonal_noise(block_count: int, draw_count: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """Return (block, draw, width) noise with exactly unit covariance per block, which makes a quadratic's exact."""
    basis = np.linalg.qr(rng.standard_normal((draw_count, width)))[0] * np.sqrt(draw_count)
    row_indices = rng.permuted(np.tile(np.arange(draw_count), (block_count, 1)), axis=1)
    return basis[row_indices] * rng.choice([-1.0, 1.0], (block_count, draw_count, 1))


def _update_covariance(estimate: _ElboEstimate, step_size: float) -> tuple[Guide, float]:
    """Move each block's precision toward the expected Hessian. Return the guide and the predicted ELBO improvement."""
    guide = estimate.guide
    factors = []
    improvement = 0.0
    for factor, noise, gradients in zip(
        guide.factors, guide.split_blocks(estimate.noise), guide.split_blocks(estimate.odd_gradients), strict=True
    ):
        _, pair_count, width = noise.shape
        hessian = gradients.mT @ noise / pair_count
        curvatures, eigenvectors = np.linalg.eigh((hessian + hessian.mT) / 2)
        # The residual of the block's quadratic model gives each curvature's Monte Carlo variance.
        residual_variance = ((gradients @ eigenvectors) ** 2).mean(1) - curvatures**2
        variance = np.maximum(residual_variance, 0) * (width + 1) / (2 * pair_count)
        curvature_change = curvatures - 1
        learning_rate = np.maximum(
            curvature_change**2 / (curvature_change**2 + _CURVATURE_SIGNIFICANCE**2 * variance + 1e-12),
            _MIN_PRECISION_RATE,
        )
        min_precision = np.clip(np.sqrt(variance), _MAX_SCALE_GROWTH**-2, 0.5)
        precision = np.maximum(np.abs(1 + learning_rate * curvature_change), min_precision)
        factors.append(factor @ (eigenvectors * precision[:, None, :] ** (-step_size / 2)) @ eigenvectors.mT)
        improvement += np.log(precision).ravel() @ np.log(precision).ravel() / 4
    return guide._replace(factors=tuple(factors)), improvement


def _update_mean(
    density: PosteriorDensity,
    estimate: _ElboEstimate,
    guide: Guide,
    rng: np.random.Generator,
    step_size: float,
    is_coarse: bool,
) -> tuple[Guide, float, bool]:
    """Minimize the mean potential over a few fixed draws, corrected to match the more precise gradient of `estimate`.

    Return the guide, the ELBO improvement, and whether the search met a point without a finite potential.
    """
    minibatch_count = density.shape[0]
    is_coarse &= density.minibatch_observation_count >= _MIN_COARSE_OBSERVATIONS
    draw_count = _COARSE_MEAN_DRAW_COUNT if is_coarse else POINTS_PER_CALL
    # Every minibatch gets antithetic pairs or, where there are many, one half of a pair.
    if minibatch_count > (draw_count if is_coarse else 2 * draw_count) and minibatch_count % 2 == 0:
        minibatch_indices = np.arange(minibatch_count)
    else:
        minibatch_indices = np.tile(np.arange(max(minibatch_count, draw_count // 2)) % minibatch_count, 2)
    deviations = _sample_antithetic_deviations(estimate.guide, rng, len(minibatch_indices))
    initial_potential, initial_gradient = density.evaluate_mean(guide.mean + deviations, minibatch_indices)
    if not np.isfinite(initial_gradient).all():
        return guide, np.inf, True
    step_gradient, correction = guide.whiten_gradients(
        np.array([estimate.mean_gradient, estimate.mean_gradient - initial_gradient])
    )
    # L-BFGS first tries a step of length 1. In this unit that is the natural gradient step, which is often optimal.
    unit = np.clip(np.linalg.norm(step_gradient), 1e-3, _MAX_CORRECTED_STEP * np.sqrt(density.size))
    is_at_boundary = False
    objectives = [0.0]

    def evaluate_objective(scaled_step: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal is_at_boundary
        if not scaled_step.any():
            return 0.0, unit * step_gradient
        step = unit * scaled_step
        points = guide.mean + guide.scale_noise(step[None]) + deviations
        potential, gradient = density.evaluate_mean(points, minibatch_indices)
        if not (np.isfinite(potential) and np.abs(gradient).max() < 1e90):
            is_at_boundary = True
            return 1e10 * (1 + abs(initial_potential)), step
        bounded_step = np.tanh(step / _MAX_CORRECTED_STEP)  # A linear correction could make the objective unbounded.
        objective = potential - initial_potential + _MAX_CORRECTED_STEP * correction @ bounded_step
        return objective, unit * (guide.whiten_gradients(gradient[None])[0] + correction * (1 - bounded_step**2))

    def check_progress(intermediate_result: OptimizeResult) -> None:
        objectives.append(intermediate_result.fun)
        if objectives[-2] - objectives[-1] < -_MIN_ITERATION_GAIN * objectives[-1]:
            raise StopIteration

    options = {"maxiter": _MEAN_ITERATIONS, "maxfun": 3 * _MEAN_ITERATIONS, "gtol": 0.03 * unit, "ftol": 1e-3}
    result = minimize(
        evaluate_objective,
        np.zeros(density.size),
        jac=True,
        method="L-BFGS-B",
        callback=check_progress,
        options=options,
    )
    mean = guide.mean + step_size * unit * guide.scale_noise(result.x[None])[0]
    return guide._replace(mean=mean), -result.fun, is_at_boundary
