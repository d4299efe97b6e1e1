"""The accelerated proximal gradient method (FISTA; Beck & Teboulle, 2009), with restarts and backtracking."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from copula_ppl._runtime.errors import FitError

_CURVATURE_DECAY = 0.95
"""The factor on the curvature bound after an accepted step. A smaller one gives longer steps and more backtracks."""


class ProximalResult(NamedTuple):
    """The last iterate and the loss's curvature bound there, from which a similar problem can start."""

    point: np.ndarray
    curvature: float
    steps: int = 0
    converged: bool = False


def minimize_proximal_gradient(
    compute_gradient: Callable[[np.ndarray], np.ndarray],
    apply_prox: Callable[[np.ndarray, float], np.ndarray],
    warm_start_from: ProximalResult,
    relative_tolerance: float,
    absolute_tolerance: float,
    max_steps: int,
    is_quadratic: bool = False,
) -> ProximalResult:
    """Minimize a smooth loss plus a penalty, given the loss's gradient and the penalty's `apply_prox(point, step)`.

    At the optimum, the loss's gradient and a subgradient of the penalty cancel. The method stops once the norm of their
    sum is at most `relative_tolerance` times that of the gradient, plus `absolute_tolerance`. If the loss
    `is_quadratic`, a step needs only one gradient.
    """
    point = lookahead_point = warm_start_from.point
    gradient = lookahead_gradient = compute_gradient(point)
    if not np.isfinite(gradient).all():
        raise FitError("The likelihood's gradient is NaN or infinite where the penalized fit starts.")
    curvature = warm_start_from.curvature
    steps_since_restart = 0
    for step_count in range(1, max_steps + 1):
        new_point = apply_prox(lookahead_point - lookahead_gradient / curvature, 1 / curvature)
        new_gradient = compute_gradient(new_point)
        proximal_step = new_point - lookahead_point
        squared_length = np.vdot(proximal_step, proximal_step)
        residual_norm = curvature * squared_length**0.5
        if residual_norm <= absolute_tolerance:
            return ProximalResult(new_point, curvature, step_count, True)
        # Gradients measure the curvature along the step without the cancellation that losses suffer near the optimum.
        if not abs(np.vdot(new_gradient - lookahead_gradient, proximal_step)) <= curvature * squared_length:
            curvature *= 2
            continue
        if residual_norm <= relative_tolerance * np.vdot(new_gradient, new_gradient) ** 0.5 + absolute_tolerance:
            return ProximalResult(new_point, curvature, step_count, True)
        displacement = new_point - point
        steps_since_restart = steps_since_restart + 1 if np.vdot(proximal_step, displacement) > 0 else 0
        momentum = steps_since_restart / (steps_since_restart + 3)
        lookahead_point = new_point + momentum * displacement
        if is_quadratic or not momentum:
            lookahead_gradient = new_gradient + momentum * (new_gradient - gradient)
        else:
            lookahead_gradient = compute_gradient(lookahead_point)
        point = new_point
        gradient = new_gradient
        curvature = _CURVATURE_DECAY * curvature
        if not is_quadratic and not np.isfinite(lookahead_gradient).all():
            lookahead_point = point
            lookahead_gradient = gradient
            steps_since_restart = 0
    return ProximalResult(point, curvature, max_steps, False)
