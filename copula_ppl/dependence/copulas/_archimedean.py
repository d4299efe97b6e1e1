"""The Archimedean copula of a chunk of rows.

`psi` is the generator, and `t = psi^-1(u)` a task's value on the generator's scale. Given `order` tasks whose values
sum to `s`, the next has the survival function `psi^(order)(s + t) / psi^(order)(s)`.
"""

from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from scipy import special

from copula_ppl._numerics.truncated_normal import LOG_SQRT_2PI, create_sobol_points, sample_positive_uniforms
from copula_ppl.dependence.copulas._copula import Copula, NonEllipticalCopula
from copula_ppl.distributions import (
    GENERATORS,
    MAX_INTERVAL_COUNT,
    ArchimedeanGenerator,
    ClaytonGenerator,
    GeneratorBox,
    compute_derivative_ratio,
    compute_log_box_measure,
    compute_log_complement,
    compute_log_neg_log,
    compute_log_odds_against,
    convert_score_to_log_neg_log,
    create_generator_box,
    reflect_negative_theta,
    sample_archimedean_scores,
)

_CHUNK_ELEMENTS = 2**18
"""The maximum number of floats in one intermediate array."""

_POINT_COUNT = 512
"""The Sobol points for a row with too many intervals to sum over the corners of its box."""

_NARROW_THRESHOLD = 1e-5
"""A narrower interval is evaluated at its midpoint, because the difference between its bounds would cancel."""

_MAX_NEWTON_STEPS = 100


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ExchangeableArchimedean(NonEllipticalCopula):
    """An Archimedean copula of `task_count` tasks, with a (row,) parameter `theta`."""

    theta: np.ndarray | jax.Array
    kind: str = field(metadata={"static": True})
    task_count: int = field(metadata={"static": True})

    @property
    def generator(self) -> ArchimedeanGenerator:
        return GENERATORS[self.kind]

    def log_density(self, z: ArrayLike) -> jax.Array:
        return self.generator.compute_log_density(jnp.asarray(self.theta), jnp.asarray(z))

    def observed_log_density(self, z: ArrayLike, observed: ArrayLike) -> jax.Array:
        return self.generator.compute_log_density(jnp.asarray(self.theta), jnp.asarray(z), jnp.asarray(observed))

    @np.errstate(all="ignore")
    def log_measure(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        narrow_mask = (lower < upper) & ((upper - lower) * (1 + np.abs(lower)) < _NARROW_THRESHOLD)
        midpoint = (lower + upper) / 2
        result = np.where(narrow_mask, np.log(upper - lower) - midpoint**2 / 2 - LOG_SQRT_2PI, 0).sum(1)
        theta, box = self._transform_box(np.where(narrow_mask, midpoint, lower), np.where(narrow_mask, midpoint, upper))
        interval_counts = np.isfinite(box.log_width).sum(1)
        for interval_count in np.unique(interval_counts).tolist():
            term_count = 2**interval_count if interval_count <= MAX_INTERVAL_COUNT else _POINT_COUNT
            for row_indices in _split_rows(
                np.flatnonzero(interval_counts == interval_count), term_count * self.task_count
            ):
                chunk_box = _select_rows(box, row_indices)
                if interval_count <= MAX_INTERVAL_COUNT:
                    result[row_indices] += compute_log_box_measure(
                        self.generator, theta[row_indices], chunk_box, interval_count
                    )
                else:
                    levels = create_sobol_points(_POINT_COUNT, interval_count)[None]
                    log_weights = _sample_sequentially(self.generator, theta[row_indices], chunk_box, levels)[1]
                    result[row_indices] += compute_log_box_measure(self.generator, theta[row_indices], chunk_box, 0)
                    result[row_indices] += special.logsumexp(log_weights, 1) - np.log(_POINT_COUNT)
        return result

    @np.errstate(all="ignore")
    def propose(self, lower: np.ndarray, upper: np.ndarray, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        theta, box = self._transform_box(lower, upper)
        # A width of NaN sorts last, so exact entries are never sampled.
        box = box._replace(log_width=np.where(lower == upper, np.nan, box.log_width))
        uniforms = np.broadcast_to(uniforms, (len(lower), *uniforms.shape[1:]))
        z = np.zeros(uniforms.mT.shape)
        log_weights = np.zeros(uniforms.shape[:2])
        for order in np.unique(box.order[box.order < self.task_count]):
            for row_indices in _split_rows(np.flatnonzero(box.order == order), z[0].size):
                levels = uniforms[row_indices, :, : self.task_count - order]
                chunk_box = _select_rows(box, row_indices)
                log_t, log_weights[row_indices] = _sample_sequentially(
                    self.generator, theta[row_indices], chunk_box, levels
                )
                z[row_indices] = self.generator.compute_score(theta[row_indices, None, None], log_t)
        return np.clip(z * self._compute_signs()[..., None], lower[..., None], upper[..., None]), log_weights

    @np.errstate(all="ignore")
    def conditional_quantile(self, lower: np.ndarray, upper: np.ndarray, score: np.ndarray) -> np.ndarray:
        theta, box = self._transform_box(lower, upper)
        direct_mask = np.isfinite(score) & (lower < upper)[..., None] & np.isinf(box.log_width).all(1)[:, None, None]
        result = Copula.conditional_quantile(self, lower, upper, np.where(direct_mask, np.nan, score))
        signs = self._compute_signs()
        for order in np.unique(box.order[direct_mask.any((1, 2))]).tolist():
            for row_indices in _split_rows(np.flatnonzero(box.order == order), score[0].size):
                row_theta = theta[row_indices, None, None]
                target_log_hazard = convert_score_to_log_neg_log(
                    np.where(direct_mask[row_indices], score[row_indices], 0) * signs[row_indices, :, None]
                )
                log_x = _invert_log_hazard(
                    self.generator, row_theta, box.log_total[row_indices, None, None], order, target_log_hazard
                )
                z = self.generator.compute_score(row_theta, np.logaddexp(box.log_start[row_indices, :, None], log_x))
                result[row_indices] = np.where(
                    direct_mask[row_indices], z * signs[row_indices, :, None], result[row_indices]
                )
        return np.clip(result, lower[..., None], upper[..., None])

    def take(self, rows: np.ndarray) -> ExchangeableArchimedean:
        return replace(self, theta=np.asarray(self.theta)[rows])

    @np.errstate(all="ignore")
    def sample(self, rng: np.random.Generator, num_draws: int) -> np.ndarray:
        theta = np.broadcast_to(np.asarray(self.theta), (num_draws, len(self.theta)))
        return sample_archimedean_scores(
            self.kind, theta, self.task_count, partial(sample_positive_uniforms, rng), rng.gamma
        )

    def kendall_tau(self) -> np.ndarray:
        tau = self.generator.compute_kendall_tau(np.asarray(self.theta))
        return np.where(np.eye(self.task_count, dtype=bool), 1.0, tau[:, None, None])

    def _format_undefined_message(self, method_name: str) -> str:
        return f"{method_name} is not defined for dependence=Archimedean({self.kind!r}). Use kendall_tau."

    def _transform_box(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, GeneratorBox]:
        """Return the non-negative `theta`, and the box on the generator's scale."""
        theta, lower, upper = reflect_negative_theta(np.asarray(self.theta), lower, upper)
        return theta, create_generator_box(self.generator, theta, lower, upper)

    def _compute_signs(self) -> np.ndarray:
        """Return -1 for the (row, task) entries that are reflected for a negative `theta`, and otherwise 1."""
        ones = np.ones((len(self.theta), self.task_count))
        return reflect_negative_theta(np.asarray(self.theta), ones, ones)[1]


def _split_rows(rows: np.ndarray, elements_per_row: int) -> list[np.ndarray]:
    return np.array_split(rows, min(len(rows) * elements_per_row // _CHUNK_ELEMENTS + 1, len(rows)))


def _select_rows(box: GeneratorBox, rows: np.ndarray) -> GeneratorBox:
    return GeneratorBox(*(array[rows] for array in box))


def _sample_sequentially(
    generator: ArchimedeanGenerator, theta: np.ndarray, box: GeneratorBox, levels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Sample one entry for each of the (row, point, step) `levels`, the narrowest first, given the earlier ones.

    Return the (row, task, point) `log t`, and the (row, point) log product of the intervals' probabilities.
    """
    row_indices = np.arange(len(theta))
    theta = theta[:, None]
    log_s = box.log_total[:, None]
    log_t = np.repeat(box.log_start[..., None], levels.shape[1], -1)
    log_weights = np.zeros(log_t[:, 0].shape)
    for step, task_indices in enumerate(np.argsort(box.log_width, 1, kind="stable").T[: levels.shape[2]]):
        log_width = box.log_width[row_indices, task_indices, None]
        order = box.order[:, None] + step
        log_cdf = np.log1p(-levels[..., step])
        if (is_bounded := np.isfinite(log_width)).any():
            log_hazard = _compute_log_hazard(generator, theta, log_s, order, np.where(is_bounded, log_width, 0))[0]
            log_mass = np.where(is_bounded, compute_log_complement(log_hazard), 0)
            log_weights = log_weights + log_mass
            log_cdf = log_cdf + log_mass
        target_log_hazard = compute_log_neg_log(np.log(-np.expm1(log_cdf)), log_cdf)
        log_x = np.minimum(_invert_log_hazard(generator, theta, log_s, order, target_log_hazard), log_width)
        log_t[row_indices, task_indices] = np.logaddexp(log_t[row_indices, task_indices], log_x)
        log_s = np.logaddexp(log_s, log_x)
    return log_t, log_weights


def _compute_log_hazard(
    generator: ArchimedeanGenerator, theta: np.ndarray, log_s: np.ndarray, order: np.ndarray | int, log_x: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the log cumulative hazard `log(-log(psi^(order)(s + x) / psi^(order)(s)))`, and its slope in `log_x`."""
    endpoints = np.stack(np.broadcast_arrays(log_s, np.logaddexp(log_s, log_x)))
    max_order = int(np.max(order))
    log_initial, log_hazard, is_narrow = compute_derivative_ratio(generator, theta, endpoints, order, max_order)
    log_point = np.where(is_narrow, np.logaddexp(log_s, log_x - np.log(2)), endpoints[1])
    log_value = log_initial - np.exp(log_hazard) / np.where(is_narrow, 2, 1)
    log_rate = log_x + generator.compute_log_derivative(theta, log_point, order + 1, max_order + 1) - log_value
    return np.where(is_narrow, log_rate, log_hazard), np.where(is_narrow, 1, np.exp(log_rate - log_hazard))


def _invert_log_hazard(
    generator: ArchimedeanGenerator, theta: np.ndarray, log_s: np.ndarray, order: np.ndarray | int, target: np.ndarray
) -> np.ndarray:
    """Return the `log_x` at which `_compute_log_hazard` equals `target`: a quantile given `order` other tasks.

    It is a safeguarded Newton search. SciPy's `find_root` cannot use the derivative, and needs a finite bracket.
    """
    if isinstance(generator, ClaytonGenerator):
        return compute_log_odds_against(target - np.log(1 / theta + order)) + np.logaddexp(0, log_s)
    # The hazard rate decreases, so its value at `s` bounds the root from below. Order zero has a closed form.
    log_x = (
        target
        + generator.compute_log_derivative(theta, log_s, order)
        - generator.compute_log_derivative(theta, log_s, order + 1)
    )
    if np.any(order == 0):
        log_neg_log_u = generator.compute_log_neg_log(theta, log_s)
        log_sum = generator.invert_log_neg_log(theta, np.logaddexp(log_neg_log_u, target))
        is_accurate = (order == 0) & (target > log_neg_log_u - 10)
        log_x = np.where(is_accurate, log_sum + np.log(-np.expm1(log_s - log_sum)), log_x)
    lower_bracket = np.full(log_x.shape, -np.inf)
    upper_bracket = np.full(log_x.shape, np.inf)
    converged_mask = np.zeros(log_x.shape, bool)
    for _ in range(_MAX_NEWTON_STEPS):
        log_hazard, derivative = _compute_log_hazard(generator, theta, log_s, order, log_x)
        error = log_hazard - target
        lower_bracket = np.where(error < 0, log_x, lower_bracket)
        upper_bracket = np.where(error < 0, upper_bracket, log_x)
        newton_x = log_x - error / derivative
        max_step = 10 + np.abs(log_x)
        is_small_step = np.abs(newton_x - log_x) < 1e-5
        is_accepted = (
            is_small_step
            | ((newton_x > lower_bracket) & (newton_x < upper_bracket))
            | np.isinf(upper_bracket - lower_bracket)
        )
        next_x = np.where(
            is_accepted, np.clip(newton_x, log_x - max_step, log_x + max_step), (lower_bracket + upper_bracket) / 2
        )
        log_x = np.where(converged_mask, log_x, next_x)
        converged_mask |= is_small_step | (upper_bracket - lower_bracket < 1e-10)
        if converged_mask.all():
            break
    return log_x
