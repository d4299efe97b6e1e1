"""The generators of the Clayton, Gumbel, Frank and Joe copulas, in log space.

The copula is `C(u) = psi(t_1 + ... + t_d)` with `psi(t_i) = u_i`. Methods take NumPy or JAX arrays, which broadcast,
and return the same kind. `theta` is the parameter, `z` a normal score and `log_t` the log of the generator's argument.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import jax
import numpy as np
from scipy import special
from scipy.interpolate import CubicSpline

from copula_ppl.distributions._log_space import NumericArray, get_array_module
from copula_ppl.distributions.archimedean._log_neg_log import (
    LOG_ZERO,
    complement_log_neg_log,
    compute_finite_log,
    compute_log_complement,
    compute_log_exprel,
    compute_log_neg_log,
    compute_log_odds_against,
    compute_log_softplus,
    compute_logsumexp,
    convert_log_neg_log_to_score,
    convert_score_to_log_neg_log,
)

_NEWTON_STEPS = 12
"""The fixed number of Newton steps in JAX. NumPy takes up to twice as many, and stops at convergence."""


class RandomSource(NamedTuple):
    """NumPy's or JAX's random numbers, for parameters of one `shape`.

    `sample_uniform` maps a shape to numbers strictly between zero and one, and `sample_gamma` maps an array of
    concentrations to gamma variates.
    """

    shape: tuple[int, ...]
    sample_uniform: Callable[[tuple[int, ...]], NumericArray]
    sample_gamma: Callable[[NumericArray], NumericArray]

    def sample_log_exponential(self, *event_shape: int) -> NumericArray:
        uniform_draws = self.sample_uniform((*self.shape, *event_shape))
        xp = get_array_module(uniform_draws)
        return xp.log(-xp.log(uniform_draws))

    def sample_log_gamma(self, concentration: NumericArray) -> NumericArray:
        """Sample the log of a gamma variate, without underflow at a small `concentration`."""
        xp = get_array_module(concentration)
        return xp.log(self.sample_gamma(concentration + 1)) + xp.log(self.sample_uniform(self.shape)) / concentration

    def sample_log_geometric(self, log_rate: NumericArray) -> NumericArray:
        """Sample the log of one plus the floor of an exponential variate with the rate `exp(log_rate)`."""
        xp = get_array_module(log_rate)
        log_time = self.sample_log_exponential() - log_rate
        return xp.where(log_time > 30, log_time, xp.log1p(xp.floor(xp.exp(xp.minimum(log_time, 30)))))


class ArchimedeanGenerator(ABC):
    """One Archimedean family.

    Attributes
    ----------
    independence_theta
        The `theta` of independent tasks. Any larger one is valid in any dimension.
    is_independence_valid
        Whether `independence_theta` is itself valid, and not only a limit.
    has_negative_dependence
        Whether a smaller `theta`, for negative dependence, is valid in two dimensions.
    has_rsample
        Whether the frailty is continuous, so that samples are differentiable in `theta`.
    """

    independence_theta: float
    is_independence_valid = True
    has_negative_dependence = False
    has_rsample = False

    def compute_log_argument(self, theta: NumericArray, z: NumericArray) -> NumericArray:
        """Return the `log_t` with `psi(t) = Phi(z)`."""
        return self.invert_log_neg_log(theta, convert_score_to_log_neg_log(z))

    def compute_score(self, theta: NumericArray, log_t: NumericArray) -> NumericArray:
        """Invert `compute_log_argument`."""
        return convert_log_neg_log_to_score(self.compute_log_neg_log(theta, log_t))

    def compute_log_derivative(
        self, theta: NumericArray, log_t: NumericArray, order: NumericArray | int, max_order: int | None = None
    ) -> NumericArray:
        """Return `log |psi^(order)(t)|` for `order >= 0`. A traced `order` needs its upper bound `max_order`."""
        xp = get_array_module(theta, log_t, order)
        max_order = int(np.max(order, initial=0)) if max_order is None else max_order
        if isinstance(order, int) and order > 0:
            return self._compute_log_derivative(theta, log_t, order, max_order)
        positive_order_result = (
            self._compute_log_derivative(theta, log_t, xp.maximum(order, 1), max(max_order, 1)) if max_order else 0
        )
        return xp.where(order == 0, -xp.exp(self.compute_log_neg_log(theta, log_t)), positive_order_result)

    def compute_log_density(
        self, theta: NumericArray, z: NumericArray, observed_mask: NumericArray | None = None
    ) -> NumericArray:
        """Return the log copula density of (..., task) scores for a (...) `theta`, at `observed_mask`."""
        xp = get_array_module(theta, z, observed_mask)
        theta = xp.asarray(theta)
        task_count = z.shape[-1]
        log_t = self.compute_log_argument(
            theta[..., None], z if observed_mask is None else xp.where(observed_mask, z, 0)
        )
        log_derivatives = self.compute_log_derivative(theta[..., None], log_t, 1)
        if observed_mask is None:
            return self.compute_log_derivative(theta, compute_logsumexp(log_t), task_count) - log_derivatives.sum(-1)
        observed_count = observed_mask.sum(-1)
        log_total = compute_logsumexp(xp.where(observed_mask | (observed_count == 0)[..., None], log_t, LOG_ZERO))
        joint_log_derivative = self._compute_log_derivative(theta, log_total, xp.maximum(observed_count, 1), task_count)
        return xp.where(
            observed_count > 1, joint_log_derivative - xp.where(observed_mask, log_derivatives, 0).sum(-1), 0
        )

    def compute_pair_log_density(
        self, theta: NumericArray, first_score: NumericArray, second_score: NumericArray
    ) -> NumericArray:
        """Return the bivariate log copula density."""
        first_log_t = self.compute_log_argument(theta, first_score)
        second_log_t = self.compute_log_argument(theta, second_score)
        joint_log_derivative = self.compute_log_derivative(
            theta, get_array_module(first_log_t, second_log_t).logaddexp(first_log_t, second_log_t), 2
        )
        return (
            joint_log_derivative
            - self.compute_log_derivative(theta, first_log_t, 1)
            - self.compute_log_derivative(theta, second_log_t, 1)
        )

    def compute_conditional_score(
        self, theta: NumericArray, z: NumericArray, other_score: NumericArray
    ) -> NumericArray:
        """Return the normal score of `z` conditional on the `other_score` of a pair: the h-function."""
        return convert_log_neg_log_to_score(
            self._compute_conditional_cdf(
                theta, self.compute_log_argument(theta, z), self.compute_log_argument(theta, other_score)
            )
        )

    def invert_conditional_score(
        self, theta: NumericArray, score: NumericArray, other_score: NumericArray
    ) -> NumericArray:
        """Return the `z` at which `compute_conditional_score` is `score`."""
        return self.compute_score(
            theta,
            self._invert_conditional_cdf(
                theta, convert_score_to_log_neg_log(score), self.compute_log_argument(theta, other_score)
            ),
        )

    @abstractmethod
    def sample_log_frailty(self, theta: NumericArray, source: RandomSource) -> NumericArray:
        """Sample the log of the frailty, whose Laplace transform is the generator, for a non-negative `theta`."""

    @abstractmethod
    def compute_kendall_tau(self, theta: NumericArray) -> np.ndarray:
        """Return Kendall's tau, for a NumPy `theta`."""

    @abstractmethod
    def invert_kendall_tau(self, tau: NumericArray) -> np.ndarray:
        """Return the `theta` whose Kendall's tau is the NumPy array `tau`."""

    @abstractmethod
    def invert_log_neg_log(self, theta: NumericArray, log_neg_log_u: NumericArray) -> NumericArray:
        """Return the `log_t` at which `log(-log psi(t))` is `log_neg_log_u`."""

    @abstractmethod
    def compute_log_neg_log(self, theta: NumericArray, log_t: NumericArray) -> NumericArray:
        """Return `log(-log psi(t))`."""

    @abstractmethod
    def _compute_log_derivative(
        self, theta: NumericArray, log_t: NumericArray, order: NumericArray | int, max_order: int
    ) -> NumericArray:
        """Return `compute_log_derivative` for an `order` of at least one."""

    @abstractmethod
    def _compute_conditional_cdf(self, theta: NumericArray, log_t: NumericArray, log_s: NumericArray) -> NumericArray:
        """Return `log(-log u)` for the conditional CDF `u = psi'(s + t) / psi'(s)`."""

    @abstractmethod
    def _invert_conditional_cdf(
        self, theta: NumericArray, log_neg_log_u: NumericArray, log_s: NumericArray
    ) -> NumericArray:
        """Return the `log_t` at which `_compute_conditional_cdf` is `log_neg_log_u`."""


class ClaytonGenerator(ArchimedeanGenerator):
    """`psi(t) = (1 + t)^(-1 / theta)`: lower tail dependence."""

    independence_theta = 0.0
    is_independence_valid = False
    has_rsample = True

    def sample_log_frailty(self, theta: NumericArray, source: RandomSource) -> NumericArray:
        return source.sample_log_gamma(1 / theta)

    def compute_kendall_tau(self, theta: NumericArray) -> np.ndarray:
        return np.asarray(theta / (theta + 2))

    def invert_kendall_tau(self, tau: NumericArray) -> np.ndarray:
        return np.asarray(np.maximum(2 * tau / (1 - tau), 1e-12))

    def invert_log_neg_log(self, theta: NumericArray, log_neg_log_u: NumericArray) -> NumericArray:
        return compute_log_odds_against(log_neg_log_u + get_array_module(theta).log(theta))

    def compute_log_neg_log(self, theta: NumericArray, log_t: NumericArray) -> NumericArray:
        return compute_log_softplus(log_t) - get_array_module(theta).log(theta)

    def _compute_log_derivative(
        self, theta: NumericArray, log_t: NumericArray, order: NumericArray | int, max_order: int
    ) -> NumericArray:
        xp = get_array_module(theta, log_t, order)
        indices = np.arange(max_order)
        log_factors = xp.where(
            indices < xp.asarray(order)[..., None], xp.log(1 / xp.asarray(theta)[..., None] + indices), 0
        )
        return log_factors.sum(-1) - (1 / theta + order) * xp.logaddexp(0, log_t)

    def _compute_conditional_cdf(self, theta: NumericArray, log_t: NumericArray, log_s: NumericArray) -> NumericArray:
        xp = get_array_module(log_t, log_s)
        return xp.log1p(1 / theta) + compute_log_softplus(log_t - xp.logaddexp(0, log_s))

    def _invert_conditional_cdf(
        self, theta: NumericArray, log_neg_log_u: NumericArray, log_s: NumericArray
    ) -> NumericArray:
        xp = get_array_module(log_neg_log_u, log_s)
        return compute_log_odds_against(log_neg_log_u - xp.log1p(1 / theta)) + xp.logaddexp(0, log_s)


class GumbelGenerator(ArchimedeanGenerator):
    """`psi(t) = exp(-t^(1 / theta))`: upper tail dependence."""

    independence_theta = 1.0
    has_rsample = True

    def sample_log_frailty(self, theta: NumericArray, source: RandomSource) -> NumericArray:
        # Positive stable, by Kanter's formula.
        xp = get_array_module(theta)
        fraction = source.sample_uniform(source.shape)
        angle = np.pi * fraction
        sine = xp.sin(np.pi * xp.minimum(fraction, 1 - fraction))
        log_ratio = compute_finite_log(xp.sin(angle * (1 - 1 / theta))) - source.sample_log_exponential()
        return xp.log(xp.sin(angle / theta)) - theta * xp.log(sine) + (theta - 1) * log_ratio

    def compute_kendall_tau(self, theta: NumericArray) -> np.ndarray:
        return np.asarray(1 - 1 / theta)

    def invert_kendall_tau(self, tau: NumericArray) -> np.ndarray:
        return np.asarray(1 / (1 - tau))

    def invert_log_neg_log(self, theta: NumericArray, log_neg_log_u: NumericArray) -> NumericArray:
        return theta * log_neg_log_u

    def compute_log_neg_log(self, theta: NumericArray, log_t: NumericArray) -> NumericArray:
        return log_t / theta

    def _compute_log_derivative(
        self, theta: NumericArray, log_t: NumericArray, order: NumericArray | int, max_order: int
    ) -> NumericArray:
        # psi(t) t^-k times a polynomial in t^(1 / theta).
        log_polynomial = _evaluate_log_polynomial(
            lambda a, k, j: (k - a * j, a), theta, log_t / theta, order, max_order
        )
        return log_polynomial - order * log_t - get_array_module(theta, log_t).exp(log_t / theta)

    def _compute_conditional_cdf(self, theta: NumericArray, log_t: NumericArray, log_s: NumericArray) -> NumericArray:
        return self._evaluate_reparameterized_cdf(theta, compute_log_softplus(log_t - log_s), log_s)

    def _evaluate_reparameterized_cdf(self, theta: NumericArray, x: NumericArray, log_s: NumericArray) -> NumericArray:
        """Return `_compute_conditional_cdf` in terms of `x = log(log(1 + t / s))`."""
        xp = get_array_module(x, log_s)
        return xp.logaddexp(
            log_s / theta + compute_log_odds_against(x - xp.log(theta)), compute_finite_log(1 - 1 / theta) + x
        )

    def _invert_conditional_cdf(
        self, theta: NumericArray, log_neg_log_u: NumericArray, log_s: NumericArray
    ) -> NumericArray:
        xp = get_array_module(log_neg_log_u, log_s)
        log_exponent = compute_finite_log(1 - 1 / theta)

        def take_newton_step(x: NumericArray) -> NumericArray:
            log_neg_log_cdf = self._evaluate_reparameterized_cdf(theta, x, log_s)
            log_derivative = x + xp.logaddexp((log_s + xp.exp(x)) / theta - xp.log(theta), log_exponent)
            return x + xp.expm1(log_neg_log_u - log_neg_log_cdf) * xp.exp(log_neg_log_cdf - log_derivative)

        start = xp.minimum(
            compute_log_softplus(log_neg_log_u - log_s / theta) + xp.log(theta), log_neg_log_u - log_exponent
        )
        return log_s + compute_log_odds_against(_solve_convex_equation(take_newton_step, start))


class JoeGenerator(ArchimedeanGenerator):
    """`psi(t) = 1 - (1 - exp(-t))^(1 / theta)`: upper tail dependence, and weak dependence of low values."""

    independence_theta = 1.0

    def sample_log_frailty(self, theta: NumericArray, source: RandomSource) -> NumericArray:
        # Sibuya: geometric, with a beta-distributed probability of success.
        complement = get_array_module(theta).maximum(1 - 1 / theta, 1e-12)
        log_odds = source.sample_log_gamma(1 / theta) - source.sample_log_gamma(complement)
        return source.sample_log_geometric(compute_log_softplus(log_odds))

    def compute_kendall_tau(self, theta: NumericArray) -> np.ndarray:
        offset = 2 / np.asarray(theta, float) - 1
        is_near_zero = np.abs(offset) < 1e-4
        difference_quotient = (special.digamma(2 + offset) - special.digamma(2)) / np.where(is_near_zero, 1, offset)
        series = special.zeta(2, 2) - offset * special.zeta(3, 2) + offset**2 * special.zeta(4, 2)
        return np.asarray(1 - (1 + offset) * np.where(is_near_zero, series, difference_quotient))

    def invert_kendall_tau(self, tau: NumericArray) -> np.ndarray:
        return np.asarray(np.maximum(1 + _interpolate_theta_excess(type(self), tau), 1))

    def invert_log_neg_log(self, theta: NumericArray, log_neg_log_u: NumericArray) -> NumericArray:
        return complement_log_neg_log(complement_log_neg_log(log_neg_log_u) + get_array_module(theta).log(theta))

    def compute_log_neg_log(self, theta: NumericArray, log_t: NumericArray) -> NumericArray:
        return complement_log_neg_log(complement_log_neg_log(log_t) - get_array_module(theta).log(theta))

    def _compute_log_derivative(
        self, theta: NumericArray, log_t: NumericArray, order: NumericArray | int, max_order: int
    ) -> NumericArray:
        # 1 - psi(t) times a polynomial in 1 / (exp(t) - 1).
        log_polynomial = _evaluate_log_polynomial(
            lambda a, k, j: (j, j - 1 - a), theta, -compute_log_odds_against(log_t), order, max_order
        )
        return log_polynomial + compute_log_complement(log_t) / theta

    def _compute_conditional_cdf(self, theta: NumericArray, log_t: NumericArray, log_s: NumericArray) -> NumericArray:
        log_increment = compute_log_softplus(compute_log_complement(log_t) - compute_log_odds_against(log_s))
        return get_array_module(log_t, log_s).logaddexp(log_t, compute_finite_log(1 - 1 / theta) + log_increment)

    def _invert_conditional_cdf(
        self, theta: NumericArray, log_neg_log_u: NumericArray, log_s: NumericArray
    ) -> NumericArray:
        xp = get_array_module(log_neg_log_u, log_s)
        log_exponent = compute_finite_log(1 - 1 / theta)

        def take_newton_step(x: NumericArray) -> NumericArray:
            log_neg_log_cdf = self._compute_conditional_cdf(theta, x, log_s)
            log_derivative = x + xp.logaddexp(0, log_exponent - compute_log_odds_against(xp.logaddexp(x, log_s)))
            return x + xp.expm1(log_neg_log_u - log_neg_log_cdf) * xp.exp(log_neg_log_cdf - log_derivative)

        second_term_solution = compute_log_odds_against(
            xp.minimum(log_neg_log_u - log_exponent, 50)
        ) + compute_log_odds_against(log_s)
        bound = complement_log_neg_log(xp.log(-xp.where(second_term_solution < 0, second_term_solution, -1)))
        return _solve_convex_equation(
            take_newton_step, xp.where(second_term_solution < 0, xp.minimum(bound, log_neg_log_u), log_neg_log_u)
        )


class FrankGenerator(ArchimedeanGenerator):
    """`psi(t) = -log(1 - (1 - exp(-theta)) exp(-t)) / theta`: no tail dependence."""

    independence_theta = 0.0
    has_negative_dependence = True

    def sample_log_frailty(self, theta: NumericArray, source: RandomSource) -> NumericArray:
        # Logarithmic: geometric, with a random probability of success.
        xp = get_array_module(theta)
        log_rate = complement_log_neg_log(
            xp.maximum(compute_finite_log(theta), -50) - xp.exp(source.sample_log_exponential())
        )
        return source.sample_log_geometric(log_rate)

    def compute_kendall_tau(self, theta: NumericArray) -> np.ndarray:
        theta = np.asarray(theta, float)
        is_small = np.abs(theta) < 0.1
        abs_theta = np.where(is_small, 1, np.abs(theta))
        debye = special.spence(np.exp(-np.minimum(abs_theta, 700))) / abs_theta
        series = theta / 9 - theta**3 / 900 + theta**5 / 52920 - theta**7 / 2721600
        return np.where(is_small, series, np.sign(theta) * (1 - 4 * (1 - debye) / abs_theta))

    def invert_kendall_tau(self, tau: NumericArray) -> np.ndarray:
        return np.asarray(np.sign(tau) * _interpolate_theta_excess(type(self), np.abs(tau)))

    def invert_log_neg_log(self, theta: NumericArray, log_neg_log_u: NumericArray) -> NumericArray:
        xp = get_array_module(theta, log_neg_log_u)
        log_u = -xp.exp(log_neg_log_u)
        log_complement_u = compute_log_complement(log_neg_log_u)
        return compute_log_neg_log(
            log_u + compute_log_exprel(-theta * xp.exp(log_u)) - compute_log_exprel(-theta),
            log_complement_u + compute_log_exprel(theta * xp.exp(log_complement_u)) - compute_log_exprel(theta),
        )

    def compute_log_neg_log(self, theta: NumericArray, log_t: NumericArray) -> NumericArray:
        log_a = -get_array_module(log_t).exp(log_t)
        log_b = compute_log_complement(log_t)
        return compute_log_neg_log(
            self._compute_log_probability(-theta, log_a, log_b), self._compute_log_probability(theta, log_b, log_a)
        )

    @staticmethod
    def _compute_log_probability(theta: NumericArray, log_a: NumericArray, log_b: NumericArray) -> NumericArray:
        """Return `log(log(a exp(theta) + b) / theta)` for `a + b = 1`."""
        xp = get_array_module(theta, log_a)
        log_leading_term = log_a + compute_log_exprel(theta)
        x = theta * xp.exp(xp.minimum(log_leading_term, 30))
        is_small = xp.abs(x) < 0.5
        is_tiny = xp.abs(x) < 1e-4
        log1p_argument = xp.where(is_small & ~is_tiny, x, 0.5)
        ratio = xp.where(is_tiny, 1 - x / 2 + x**2 / 3 - x**3 / 4, xp.log1p(log1p_argument) / log1p_argument)
        direct_value = xp.logaddexp(log_a + theta, log_b) / xp.where(is_small, 1, theta)
        return xp.where(is_small, log_leading_term, 0) + xp.log(xp.where(is_small, ratio, direct_value))

    @staticmethod
    def _compute_log_denominator(theta: NumericArray, log_t: NumericArray) -> NumericArray:
        """Return `log(1 - x)` for `x = (1 - exp(-theta)) exp(-t)`."""
        xp = get_array_module(theta, log_t)
        return xp.logaddexp(compute_log_complement(log_t), -theta - xp.exp(log_t))

    def _compute_log_derivative(
        self, theta: NumericArray, log_t: NumericArray, order: NumericArray | int, max_order: int
    ) -> NumericArray:
        # x / (theta (1 - x)^k) times an Eulerian polynomial in x, which is one for the first two orders.
        xp = get_array_module(theta, log_t, order)
        log_leading_term = compute_log_exprel(-theta) - xp.exp(log_t)
        log_derivative = log_leading_term - order * self._compute_log_denominator(theta, log_t)
        if max_order < 3:
            return log_derivative
        log_powers = (log_leading_term + compute_finite_log(theta))[..., None] * np.arange(max_order - 1)
        return log_derivative + compute_logsumexp(
            xp.asarray(_compute_log_eulerian_numbers(max_order))[order - 1] + log_powers
        )

    def _compute_conditional_cdf(self, theta: NumericArray, log_t: NumericArray, log_s: NumericArray) -> NumericArray:
        return compute_log_softplus(compute_log_odds_against(log_t) - self._compute_log_denominator(theta, log_s))

    def _invert_conditional_cdf(
        self, theta: NumericArray, log_neg_log_u: NumericArray, log_s: NumericArray
    ) -> NumericArray:
        return compute_log_softplus(
            compute_log_odds_against(log_neg_log_u) + self._compute_log_denominator(theta, log_s)
        )


GENERATORS: dict[str, ArchimedeanGenerator] = {
    "clayton": ClaytonGenerator(),
    "gumbel": GumbelGenerator(),
    "frank": FrankGenerator(),
    "joe": JoeGenerator(),
}


def sample_archimedean_scores(
    kind: str,
    theta: NumericArray,
    task_count: int,
    sample_uniform: Callable[[tuple[int, ...]], NumericArray],
    sample_gamma: Callable[[NumericArray], NumericArray],
) -> NumericArray:
    """Sample (..., task) normal scores for a (...) `theta`, by the method of Marshall and Olkin (1988).

    Given the frailty `V`, the arguments `t_i` are exponential with rate `V`. See `RandomSource` for the two functions.
    """
    xp = get_array_module(theta)
    generator = GENERATORS[kind]
    source = RandomSource(theta.shape, sample_uniform, sample_gamma)
    is_negative = theta < 0
    theta = xp.where(is_negative, -theta, theta)
    log_frailty = generator.sample_log_frailty(theta, source)
    z = generator.compute_score(theta[..., None], source.sample_log_exponential(task_count) - log_frailty[..., None])
    return xp.where(is_negative[..., None] & (np.arange(task_count) == 1), -z, z)


def _evaluate_log_polynomial(
    compute_factors: Callable[..., tuple],
    theta: NumericArray,
    log_x: NumericArray,
    order: NumericArray | int,
    max_order: int,
) -> NumericArray:
    """Return `log sum_j c[order, j] x^j` over `j >= 1`. No term is negative, so none cancels.

    With `a = 1 / theta` and `p, q = compute_factors(a, k, j)`, the coefficients follow from `c[1, 1] = a` and
    `c[k + 1, j] = p c[k, j] + q c[k, j - 1]`.
    """
    xp = get_array_module(theta, log_x, order)
    j = np.arange(1, max_order + 1)
    if max_order == 1:
        return log_x - xp.log(theta)
    a = 1 / xp.asarray(theta)[..., None]
    order = xp.asarray(order)[..., None]

    def advance_order(k: int, log_coefficients: NumericArray) -> NumericArray:
        log_p, log_q = map(compute_finite_log, compute_factors(a, k, j))
        return xp.where(
            k < order,
            xp.logaddexp(log_p + log_coefficients, log_q + xp.where(j > 1, xp.roll(log_coefficients, 1, -1), LOG_ZERO)),
            log_coefficients,
        )

    log_coefficients = xp.where((j == 1) & (order > 0), xp.log(a), LOG_ZERO)
    if xp is np:
        for k in range(1, max_order):
            log_coefficients = advance_order(k, log_coefficients)
    else:
        log_coefficients = jax.lax.fori_loop(1, max_order, advance_order, log_coefficients.astype(float))
    return compute_logsumexp(log_coefficients + xp.asarray(log_x)[..., None] * j)


@cache
def _compute_log_eulerian_numbers(max_order: int) -> np.ndarray:
    log_eulerian_numbers = np.full((max_order, max_order - 1), LOG_ZERO)
    j = np.arange(1, max_order - 1)
    log_eulerian_numbers[:, 0] = 0
    for n in range(2, max_order):
        log_eulerian_numbers[n, 1:] = np.logaddexp(
            np.log(j + 1) + log_eulerian_numbers[n - 1, 1:],
            compute_finite_log(n - j) + log_eulerian_numbers[n - 1, :-1],
        )
    return log_eulerian_numbers


def _solve_convex_equation(take_newton_step: Callable[[NumericArray], NumericArray], x: NumericArray) -> NumericArray:
    """Run Newton's method on a convex increasing function, from `x` above its root.

    Only the last step has a gradient.
    """
    if get_array_module(x) is not np:
        return take_newton_step(
            jax.lax.stop_gradient(jax.lax.fori_loop(0, _NEWTON_STEPS, lambda _, x: take_newton_step(x), x))
        )
    with np.errstate(invalid="ignore"):
        for _ in range(2 * _NEWTON_STEPS):
            previous_x = x
            x = np.where(np.isinf(x), x, take_newton_step(x))
            if not (np.abs(x - previous_x) > 1e-9).any():
                break
    return x


@cache
def _create_tau_spline(generator_class: type[FrankGenerator | JoeGenerator]) -> CubicSpline:
    """Return a spline of `(theta - independence_theta) (1 - tau) / tau`, which is smooth and bounded, against tau."""
    theta_excess = np.geomspace(1e-3, 1e4, 2000)
    tau = generator_class().compute_kendall_tau(generator_class.independence_theta + theta_excess)
    return CubicSpline(tau, theta_excess * (1 - tau) / tau)


def _interpolate_theta_excess(generator_class: type[FrankGenerator | JoeGenerator], tau: NumericArray) -> NumericArray:
    return _create_tau_spline(generator_class)(tau) * tau / (1 - tau)
