"""An Archimedean copula's measure of entries that are points or intervals, for NumPy and JAX arrays.

On the generator's scale an entry's interval is `[a, a + w)`. With `k` exact entries, and `s` the sum of their arguments
and of every `a`, the measure is `|psi^(k)|` at `s`, differenced once by each finite width `w`.
"""

from typing import NamedTuple

import numpy as np

from copula_ppl.distributions._log_space import NumericArray, get_array_module
from copula_ppl.distributions.archimedean._generators import ArchimedeanGenerator
from copula_ppl.distributions.archimedean._log_neg_log import (
    LOG_ZERO,
    compute_finite_log,
    compute_log_complement,
    compute_logsumexp,
)

MAX_INTERVAL_COUNT = 12
"""The maximum number of entries with a lower bound in one row. Each doubles the number of terms in the sum."""

_LOG_NODES = np.log(0.5 + np.array([-0.5, 0.5]) / np.sqrt(3))
"""Two-point Gauss-Legendre quadrature on the unit interval."""


class GeneratorBox(NamedTuple):
    """A box on the generator's scale.

    Attributes
    ----------
    log_start, log_width
        Each (..., task) entry's `log a` and `log w`. The width is infinite except for an interval with a lower bound.
    log_total, order
        `log s` and `k`, (...).
    log_derivative_sum
        The sum of `log |psi'|` over the exact entries, (...).
    """

    log_start: NumericArray
    log_width: NumericArray
    log_total: NumericArray
    order: NumericArray
    log_derivative_sum: NumericArray


def reflect_negative_theta(
    theta: NumericArray, lower: NumericArray, upper: NumericArray
) -> tuple[NumericArray, NumericArray, NumericArray]:
    """Return `|theta|` and the bounds, with the second task negated where `theta` is negative.

    Frank's copula with a negative `theta` is the one with `-theta` after that reflection.
    """
    xp = get_array_module(theta, lower, upper)
    reflected_mask = (theta < 0)[..., None] & (np.arange(lower.shape[-1]) == 1)
    return (
        xp.where(theta < 0, -theta, theta),
        xp.where(reflected_mask, -upper, lower),
        xp.where(reflected_mask, -lower, upper),
    )


def create_generator_box(
    generator: ArchimedeanGenerator, theta: NumericArray, lower: NumericArray, upper: NumericArray
) -> GeneratorBox:
    """Return the box of a non-negative (...) `theta` and the (..., task) bounds of the normal scores."""
    xp = get_array_module(theta, lower, upper)
    theta = theta[..., None]
    exact_mask = lower == upper
    upper_bounded_mask = upper < np.inf
    lower_bounded_mask = (lower > -np.inf) & (lower < upper)
    log_start, log_stop = generator.compute_log_argument(
        theta, xp.stack([xp.where(upper_bounded_mask, upper, 0), xp.where(lower_bounded_mask, lower, 0)])
    )
    log_derivative_sum = xp.where(exact_mask, generator.compute_log_derivative(theta, log_start, 1), 0).sum(-1)
    log_start = xp.where(upper_bounded_mask, log_start, LOG_ZERO)
    log_width = xp.where(
        lower_bounded_mask, log_stop + compute_log_complement(compute_finite_log(log_stop - log_start)), np.inf
    )
    return GeneratorBox(log_start, log_width, compute_logsumexp(log_start), exact_mask.sum(-1), log_derivative_sum)


def compute_derivative_ratio(
    generator: ArchimedeanGenerator,
    theta: NumericArray,
    log_endpoints: NumericArray,
    order: NumericArray,
    max_order: int,
) -> tuple[NumericArray, NumericArray, NumericArray]:
    """Compare `|psi^(order)|` at the two points stacked in `log_endpoints`.

    Return its log at the first point, `log(-log ratio)` for the ratio of the second value to the first, and the mask of
    ratios so close to one that rounding makes the latter inaccurate.
    """
    xp = get_array_module(theta, log_endpoints, order)
    start_log_derivative, stop_log_derivative = generator.compute_log_derivative(theta, log_endpoints, order, max_order)
    difference = start_log_derivative - stop_log_derivative
    log_neg_log_ratio = compute_finite_log(start_log_derivative - stop_log_derivative)
    if xp is not np or np.any(order == 0):
        start_log_neg_log, stop_log_neg_log = generator.compute_log_neg_log(theta, log_endpoints)
        difference = xp.where(order == 0, stop_log_neg_log - start_log_neg_log, difference)
        log_neg_log_ratio = xp.where(
            order == 0,
            stop_log_neg_log + compute_log_complement(compute_finite_log(stop_log_neg_log - start_log_neg_log)),
            log_neg_log_ratio,
        )
    return start_log_derivative, log_neg_log_ratio, difference < xp.finfo(difference.dtype).eps ** (1 / 3)


def compute_log_box_measure(
    generator: ArchimedeanGenerator, theta: NumericArray, box: GeneratorBox, interval_count: int
) -> NumericArray:
    """Return the (...) log copula density of the exact entries plus the conditional log probability of the others.

    No row may have more than `interval_count` finite widths. Differences over a narrow interval would cancel, so there
    the next derivative is integrated at two points. In both cases an interval doubles the number of terms.
    """
    xp = get_array_module(theta, *box)
    max_order = box.log_start.shape[-1] + 1
    undifferenced_log_measure = (
        generator.compute_log_derivative(theta, box.log_total, box.order, max_order) - box.log_derivative_sum
    )
    if not interval_count:
        return undifferenced_log_measure
    log_width = xp.sort(box.log_width, -1)[..., :interval_count]
    finite_mask = log_width < np.inf
    log_width = xp.where(finite_mask, log_width, 0)
    narrow_mask = finite_mask & _is_narrow(generator, theta, box, log_width, box.order + finite_mask.sum(-1))
    log_nodes = xp.where(
        narrow_mask[..., None], log_width[..., None] + _LOG_NODES, xp.stack([0 * log_width + LOG_ZERO, log_width], -1)
    )

    # Enumerate the nodes of all intervals but the narrowest, whose two terms are combined in log space.
    log_total = box.log_total[..., None]
    sign = xp.ones_like(log_width[..., :1])
    for interval_index in range(1, interval_count):
        log_total = xp.concatenate(
            [xp.logaddexp(log_total, log_nodes[..., interval_index, node_index, None]) for node_index in (0, 1)], -1
        )
        sign = xp.concatenate(
            [
                sign,
                sign * xp.where(narrow_mask[..., interval_index, None], 1, -1) * finite_mask[..., interval_index, None],
            ],
            -1,
        )
    theta = theta[..., None]
    order = (box.order + narrow_mask.sum(-1))[..., None]
    log_endpoints = xp.stack([xp.logaddexp(log_total, log_nodes[..., 0, node_index, None]) for node_index in (0, 1)])
    start_log_derivative, log_neg_log_ratio, is_close = compute_derivative_ratio(
        generator, theta, log_endpoints, order, max_order
    )
    midpoint_log_derivative = generator.compute_log_derivative(
        theta, xp.logaddexp(log_total, log_width[..., :1] - np.log(2)), order + 1, max_order
    )
    log_difference = xp.where(
        is_close,
        midpoint_log_derivative + log_width[..., :1],
        start_log_derivative + compute_log_complement(log_neg_log_ratio),
    )
    log_terms = xp.where(
        narrow_mask[..., :1], start_log_derivative + xp.logaddexp(0, -xp.exp(log_neg_log_ratio)), log_difference
    )

    log_terms = xp.where(sign != 0, log_terms, LOG_ZERO)
    max_term = log_terms.max(-1)
    scaled_sum = xp.maximum((sign * xp.exp(log_terms - max_term[..., None])).sum(-1), xp.finfo(max_term.dtype).eps)
    log_measure = (
        max_term + xp.log(scaled_sum) + xp.where(narrow_mask, log_width - np.log(2), 0).sum(-1) - box.log_derivative_sum
    )
    return xp.where(finite_mask[..., 0], log_measure, undifferenced_log_measure)


def _is_narrow(
    generator: ArchimedeanGenerator,
    theta: NumericArray,
    box: GeneratorBox,
    log_width: NumericArray,
    order: NumericArray,
) -> NumericArray:
    """Return the mask of intervals for which quadrature is more accurate than differences.

    If the integrand changes by a fraction `x` over each of `m` intervals, the errors are about `x^4 / 200` and
    `eps (4 / x)^m`.
    """
    xp = get_array_module(theta, *box)
    max_order = box.log_start.shape[-1] + 1
    log_t = xp.logaddexp(box.log_total, log_width[..., 0] - 10)
    log_derivative, next_log_derivative = generator.compute_log_derivative(
        theta, log_t, xp.stack([order, order + 1]), max_order
    )
    interval_count = order - box.order
    log_threshold = xp.minimum(
        (np.log(200 * float(xp.finfo(log_width.dtype).eps)) + interval_count * np.log(4)) / (interval_count + 4), 0
    )
    return log_width < (log_threshold + log_derivative - next_log_derivative)[..., None]
