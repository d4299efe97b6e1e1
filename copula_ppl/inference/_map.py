"""Maximum a posteriori estimation."""

from dataclasses import dataclass

import jax
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.infer.util import constrain_fn, log_density
from scipy.optimize import minimize

from copula_ppl._runtime.errors import FitError
from copula_ppl._runtime.programs import jit
from copula_ppl._runtime.sites import isolate_trace
from copula_ppl._runtime.validation import check_count, check_number
from copula_ppl.inference._base import Inference, Posterior
from copula_ppl.inference._guide import Guide
from copula_ppl.inference._posterior_density import PosteriorDensity
from copula_ppl.storage import register_state

_MAX_MODE_GRADIENT = 0.5
"""The gradient, in nats per unit of a log or logit, above which a constrained parameter has not reached a mode."""

_LBFGS_OPTIONS = {"maxfun": 10**9, "maxcor": 30, "maxls": 50, "ftol": 1e-13}
"""Loose limits, so that `max_steps` and `tolerance` decide when to stop."""


@register_state("inference.map")
@dataclass(repr=False)
class MAP(Inference):
    """A point estimate of the parameters in place of a posterior.

    For `cp.Linear` it solves the penalized problem of the prior by an accelerated proximal gradient method, so that
    zeros and low ranks are exact, and chooses an unset strength by cross-validation.

    For any other model it is the mode of the density of the sampled sites as they are written, with no Jacobian for
    their constraints, by L-BFGS. Effects whose scale is inferred too have no useful joint mode: fix that scale, or
    use SVI or NUTS.

    Parameters
    ----------
    max_steps
        The maximum step count of each optimization.
    tolerance
        For a penalized problem, the relative residual between the gradients of the loss and of the penalty.
        Otherwise, the improvement in log density below which a restart from the result counts as converged.
    """

    max_steps: int = 10_000
    tolerance: float = 1e-3

    is_point_estimate = True

    def check(self) -> None:
        check_count("max_steps", self.max_steps)
        check_number("tolerance", self.tolerance)

    def _run_inference(self, density: PosteriorDensity, initial_guide: Guide, rng: np.random.Generator) -> Posterior:
        point = initial_guide.mean
        loss, gradient = density.evaluate_on_all_rows(_compute_loss_and_gradient, point)
        if not (np.isfinite(loss) and np.isfinite(gradient).all()):
            raise FitError("The model's log density or its gradient is NaN or infinite where the fit starts.")

        def evaluate_objective(trial_point: np.ndarray) -> tuple[float, np.ndarray]:
            trial_loss, trial_gradient = density.evaluate_on_all_rows(_compute_loss_and_gradient, trial_point)
            if np.isfinite(trial_loss) and np.isfinite(trial_gradient).all():
                return float(trial_loss), trial_gradient
            return float(loss + 1 + abs(loss)), trial_point - point  # Make the line search backtrack.

        step_count = 0
        improvement = np.inf
        while step_count < self.max_steps and improvement > self.tolerance:
            options = {"maxiter": self.max_steps - step_count, **_LBFGS_OPTIONS}
            result = minimize(evaluate_objective, point, jac=True, method="L-BFGS-B", options=options)
            improvement = loss - result.fun
            step_count += max(result.nit, 1)
            if improvement > 0:
                point = result.x
                loss = result.fun
                gradient = result.jac

        draws = density.constrain_points(point[None, None])
        unconstrained_values = density.unpack_points(point)
        site_gradients = density.unpack_points(gradient)
        diverging_names = [
            name
            for name, values in draws.items()
            if not np.array_equal(values[0, 0], unconstrained_values[name])
            and np.abs(site_gradients[name]).max() > _MAX_MODE_GRADIENT
        ]
        message = None
        if diverging_names:
            message = (
                f"MAP found no mode: the density is still changing with {diverging_names}. A hierarchical scale has no "
                "joint mode, since the density grows without bound as it shrinks. Fix the scale, or use SVI or NUTS."
            )
        elif improvement > self.tolerance:
            message = (
                f"MAP did not converge in {self.max_steps} steps. Increase cp.MAP(max_steps=), or rescale the features."
            )
        diagnostics = {"log_density": -float(loss), "steps": step_count, "max_gradient": float(np.abs(gradient).max())}
        guide = initial_guide._replace(mean=point)
        return Posterior("map", draws, {"lp": np.full((1, 1), -loss)}, guide, diagnostics, message)


@jit
def _compute_loss_and_gradient(density: PosteriorDensity, point: Array) -> tuple[Array, Array]:
    """Return the negative log joint density at `point`, without the Jacobian of the constraints, and its gradient."""

    def compute_loss(point: Array) -> Array:
        with isolate_trace():
            values = constrain_fn(handlers.seed(density.bind_model(), 0), (), {}, density.unpack_points(point))
            return -log_density(handlers.seed(density.bind_model(), 0), (), {}, values)[0]

    return jax.value_and_grad(compute_loss)(point)
