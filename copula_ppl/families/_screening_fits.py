"""The maximum likelihood fits of `family="auto"`, over a few parameters of order one."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.optimize import minimize
from scipy.special import digamma, expit, gammaln, log_ndtr

from copula_ppl._numerics.truncated_normal import LOG_SQRT_2PI

type LogLikelihood = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""A function of (parameter,) values that returns the log likelihood and its gradient."""

_MAX_ABS_PARAMETER = 8
_DIFFERENCE_STEP = 1e-7

_LBFGS_OPTIONS = {"maxiter": 60, "ftol": 1e-7}
"""The tolerance is on the mean of the terms. On their sum it is below 0.001 nats, and decisions need 2."""


@np.errstate(all="ignore")
def _maximise(evaluate: LogLikelihood, parameter_count: int, row_count: int) -> float:
    """Return the largest log likelihood. The search minimises its mean's arcsinh, which tames extreme outliers."""

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_likelihood, gradient = evaluate(parameters)
        if not np.isfinite(log_likelihood + gradient.sum()):
            return float(np.arcsinh(1e100)), np.zeros(parameter_count)
        return -np.arcsinh(log_likelihood / row_count), -gradient / np.hypot(log_likelihood, row_count)

    bounds = [(-_MAX_ABS_PARAMETER, _MAX_ABS_PARAMETER)] * parameter_count
    start = np.zeros(parameter_count)
    result = minimize(compute_loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=_LBFGS_OPTIONS)
    return float(np.nan_to_num(evaluate(result.x)[0], nan=-np.inf))


def maximise_terms(compute_terms: Callable[[np.ndarray], np.ndarray], parameter_count: int, row_count: int) -> float:
    """Return the largest sum of the log likelihood terms, by finite differences.

    `compute_terms` maps (parameter, point, 1) values to (point, row) terms.
    """
    steps = _DIFFERENCE_STEP * np.eye(parameter_count, parameter_count + 1, 1)

    def evaluate(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        totals = compute_terms((parameters[:, None] + steps)[..., None]).sum(1)
        return totals[0], (totals[1:] - totals[0]) / _DIFFERENCE_STEP

    return _maximise(evaluate, parameter_count, row_count)


def score_johnson_su(residuals: np.ndarray, signal: np.ndarray, codes: np.ndarray) -> float:
    """Return the log likelihood of Johnson SU `residuals` whose log scale is linear in `signal`.

    With censoring `codes` their location is too, since a regression on the limits is too flat.
    """
    evaluate = partial(evaluate_johnson_su, *map(np.ascontiguousarray, (residuals, signal, codes)))
    return _maximise(evaluate, 5 + int(codes.any()), len(residuals))


def evaluate_johnson_su(
    residuals: np.ndarray, signal: np.ndarray, codes: np.ndarray, parameters: np.ndarray
) -> tuple[float, np.ndarray]:
    """Implement `LogLikelihood` for the location, the log scale and its slope, the tail, the skew and any slope."""
    is_censored = len(parameters) > 5
    location = parameters[0] + (3 * parameters[5] * signal if is_censored else 0)
    tail_fraction, skew_fraction = expit(parameters[3]), np.tanh(parameters[4])
    tail, skew = 0.01 + 1.2 * tail_fraction, 2 * skew_fraction
    log_inverse_scale = np.log(np.cosh(skew)) - parameters[1] - parameters[2] * signal
    factor = np.exp(log_inverse_scale) * tail
    deviation = (residuals - location) * factor
    argument = deviation + np.sinh(skew)
    hypotenuse = np.sqrt(1 + argument**2)
    scores = (np.copysign(np.log(np.abs(argument) + hypotenuse), argument) - skew) / tail
    terms = log_inverse_scale - np.log(hypotenuse) - scores**2 / 2 - LOG_SQRT_2PI
    score_derivatives = -scores
    exact_mask = codes == 0
    if is_censored:
        signed_scores = -(codes * scores)[~exact_mask]
        terms[~exact_mask] = log_ndtr(signed_scores)
        hazards = np.exp(-(signed_scores**2) / 2 - LOG_SQRT_2PI - terms[~exact_mask])
        score_derivatives[~exact_mask] = -codes[~exact_mask] * hazards
    argument_derivatives = (score_derivatives / tail - exact_mask * argument / hypotenuse) / hypotenuse
    scale_derivatives = argument_derivatives * deviation + exact_mask
    location_derivatives = -argument_derivatives * factor
    skew_derivative = (
        np.tanh(skew) * scale_derivatives.sum()
        + np.cosh(skew) * argument_derivatives.sum()
        - score_derivatives.sum() / tail
    )
    gradient = [
        location_derivatives.sum(),
        -scale_derivatives.sum(),
        -scale_derivatives @ signal,
        (argument_derivatives @ deviation - score_derivatives @ scores)
        / tail
        * 1.2
        * tail_fraction
        * (1 - tail_fraction),
        skew_derivative * 2 * (1 - skew_fraction**2),
        3 * location_derivatives @ signal,
    ]
    return terms.sum(), np.array(gradient[: len(parameters)])


def score_student_t(residuals: np.ndarray, signal: np.ndarray) -> float:
    """Return the log likelihood of Student-t `residuals` whose log scale is linear in `signal`."""
    return _maximise(partial(evaluate_student_t, residuals, signal), 4, len(residuals))


def evaluate_student_t(residuals: np.ndarray, signal: np.ndarray, parameters: np.ndarray) -> tuple[float, np.ndarray]:
    """Implement `LogLikelihood` for the location, the log scale and its slope, and `log(df - 2)`."""
    row_count = len(residuals)
    df = 2 + np.exp(parameters[3])
    log_scale = parameters[1] + parameters[2] * signal
    inverse_scale = np.exp(-log_scale)
    t = (residuals - parameters[0]) * inverse_scale
    log_kernel = np.log1p(t**2 / df).sum()
    log_peak = gammaln((df + 1) / 2) - gammaln(df / 2) - np.log(np.pi * df) / 2
    influence = (df + 1) * t / (df + t**2)
    scale_derivatives = influence * t - 1
    df_derivative = row_count * (digamma((df + 1) / 2) - digamma(df / 2)) - log_kernel + scale_derivatives.sum() / df
    gradient = [
        influence @ inverse_scale,
        scale_derivatives.sum(),
        scale_derivatives @ signal,
        df_derivative * (df - 2) / 2,
    ]
    return row_count * log_peak - log_scale.sum() - (df + 1) / 2 * log_kernel, np.array(gradient)
