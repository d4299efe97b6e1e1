"""The interface that prediction needs from a copula, and the conditional distribution that follows from it."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import jax
import numpy as np
from jax.typing import ArrayLike

from copula_ppl._numerics.truncated_normal import (
    convert_log_masses_to_score,
    create_sobol_points,
    map_score_to_interval,
    sample_positive_uniforms,
)
from copula_ppl._runtime.executor import choose_chunk_size

_CHUNK_ELEMENTS = 2**20
"""The maximum number of floats in one intermediate array."""

_MAX_SECANT_STEPS = 60
_QUANTILE_TOLERANCE = 1e-9

_BOUND_POINT_COUNT = 512
"""The Sobol points from which rejection sampling takes its initial bound on the weights."""

MIN_ACCEPTANCE_RATE = 1e-3
"""Rejection sampling raises ValueError below this rate, which bounds its cost per draw."""

_TAU_POINT_COUNT = 2048
_TAU_PARTNER_COUNT = 32
"""Kendall's tau in a box compares each point with this many others, not with all, so its cost is linear."""


class Copula(ABC):
    """The copula of each row of a chunk, on the normal-score scale.

    A subclass is a pytree, so that it can be an argument of a jitted function.

    Discrete, censored and missing values, conditions and probabilities all reach a copula as a *box*: NumPy arrays
    `lower` and `upper` of scores, (row, task). An entry is *exact* where the two are equal and finite, *free* where
    they are `-inf` and `inf`, and otherwise the *interval* `(lower, upper]`. No entry is empty, and the pattern may
    differ by row. A subclass that implements `log_measure` and `propose` supports all of these. Override
    `conditional_quantile` and `given` with closed forms. Methods that take a box are called outside `jax.jit`, in
    float64.
    """

    @property
    def degrees_of_freedom(self) -> float:
        """The degrees of freedom of a Student-t copula, and infinity for any other."""
        return np.inf

    @property
    def has_precision(self) -> bool:
        """Whether `correlation` and `precision` are defined. If not, they raise ValueError."""
        return True

    @abstractmethod
    def log_density(self, z: ArrayLike) -> jax.Array:
        """Return the twice differentiable log copula density, (..., row), at the scores `z`, (..., row, task)."""

    @abstractmethod
    def observed_log_density(self, z: ArrayLike, observed: ArrayLike) -> jax.Array:
        """Return `log_density` with the entries outside the (row, task) mask `observed` integrated out."""

    @abstractmethod
    def log_measure(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """Return the log copula density of the exact entries plus the conditional log probability of the intervals.

        The (row,) result is deterministic, and keeps its relative accuracy far into the tails.
        """

    @abstractmethod
    def propose(self, lower: np.ndarray, upper: np.ndarray, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Transform uniform numbers into importance samples of the scores inside a box.

        Parameters
        ----------
        uniforms
            Random or quasi-random numbers in (0, 1), as (row, point, task), or (1, point, task) if rows share them.

        Returns
        -------
        z, log_weight
            The (row, task, point) scores, and their (row, point) log weights up to a constant per row. Sampling accepts
            a draw in proportion to its weight, so weights should be bounded, and equal if at most one entry is an
            interval.
        """

    def conditional_quantile(self, lower: np.ndarray, upper: np.ndarray, score: np.ndarray) -> np.ndarray:
        """Return each task's quantiles inside a box at the levels `Phi(score)`, (row, task, point). NaN gives NaN."""
        return _search_quantiles(self, lower, upper, score)

    def given(self, z: np.ndarray, exact: np.ndarray) -> Copula | None:
        """Return a copula with the matrices and the tau conditional on the `exact` scores, or None without closed form.

        The tasks in the (row, task) mask `exact` become independent.
        """
        return None

    def split_components(self, lower: np.ndarray, upper: np.ndarray) -> tuple[Copula, np.ndarray]:
        """Return a copula of one row as the rows of its mixture components, with their probabilities inside the box."""
        return self, np.ones(1)

    @abstractmethod
    def take(self, rows: np.ndarray) -> Copula:
        """Return the copula of the rows with the indices `rows`. Call it outside `jax.jit`."""

    @abstractmethod
    def sample(self, rng: np.random.Generator, num_draws: int) -> np.ndarray:
        """Draw normal scores, (draw, row, task). Call it outside `jax.jit`."""

    @abstractmethod
    def kendall_tau(self) -> np.ndarray:
        """Return Kendall's tau of each pair of tasks, (row, task, task). Call it outside `jax.jit`."""

    @abstractmethod
    def correlation(self) -> np.ndarray | jax.Array:
        """Return the correlation parameter, (row, task, task), if `has_precision`."""

    @abstractmethod
    def precision(self) -> np.ndarray | jax.Array:
        """Return the inverse of `correlation`, (row, task, task), if `has_precision`."""


class NonEllipticalCopula(Copula):
    """A copula that has no correlation parameter."""

    @property
    def has_precision(self) -> bool:
        return False

    def correlation(self) -> np.ndarray:
        raise ValueError(self._format_undefined_message("correlation"))

    def precision(self) -> np.ndarray:
        raise ValueError(self._format_undefined_message("precision"))

    @abstractmethod
    def _format_undefined_message(self, method_name: str) -> str:
        """Return the error message for a call of `method_name`, with an alternative."""


def find_interval_entries(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return the mask of the entries of a box that are neither exact nor free."""
    return (lower < upper) & (np.isfinite(lower) | np.isfinite(upper))


def compute_conditional_scores(copula: Copula, lower: np.ndarray, upper: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Return the normal score of `z`, (row, task), under each task's marginal inside the box. NaN gives NaN."""
    result = np.where(z >= upper, np.inf, np.where(z <= lower, -np.inf, np.nan))
    row_indices, task_indices = np.nonzero((z > lower) & (z < upper))
    result[row_indices, task_indices] = _compute_entry_scores(
        copula, lower, upper, row_indices, task_indices, z[row_indices, task_indices]
    )
    return result


def compute_log_measure_with_bounds(
    copula: Copula,
    lower: np.ndarray,
    upper: np.ndarray,
    rows: np.ndarray,
    tasks: np.ndarray,
    entry_lower: np.ndarray,
    entry_upper: np.ndarray,
) -> np.ndarray:
    """Return, for each entry `(rows[i], tasks[i])`, its row's log measure with that entry's bounds replaced."""
    result = np.empty(len(rows))
    chunk_size = max(_CHUNK_ELEMENTS // lower.shape[1] ** 2, 1)
    for start in range(0, len(rows), chunk_size):
        chunk = slice(start, start + chunk_size)
        chunk_lower = lower[rows[chunk]]
        chunk_upper = upper[rows[chunk]]
        entry_indices = np.arange(len(chunk_lower)), tasks[chunk]
        chunk_lower[entry_indices] = entry_lower[chunk]
        chunk_upper[entry_indices] = entry_upper[chunk]
        result[chunk] = copula.take(rows[chunk]).log_measure(chunk_lower, chunk_upper)
    return result


def _compute_entry_scores(
    copula: Copula, lower: np.ndarray, upper: np.ndarray, rows: np.ndarray, tasks: np.ndarray, z: np.ndarray
) -> np.ndarray:
    entry_lower = lower[rows, tasks]
    entry_upper = upper[rows, tasks]
    log_below = compute_log_measure_with_bounds(copula, lower, upper, rows, tasks, entry_lower, z)
    log_above = compute_log_measure_with_bounds(copula, lower, upper, rows, tasks, z, entry_upper)
    return convert_log_masses_to_score(
        np.where(z > entry_lower, log_below, -np.inf), np.where(z < entry_upper, log_above, -np.inf)
    )


@np.errstate(all="ignore")
def _search_quantiles(copula: Copula, lower: np.ndarray, upper: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Return `Copula.conditional_quantile` by a safeguarded secant search, with each interval mapped to the real line.

    SciPy's `find_root` needs a bracket first; this search starts at the root under independence, with a unit slope.
    """
    result = np.where(np.isnan(score), np.nan, np.where(score < 0, lower[..., None], upper[..., None]))
    row_indices, task_indices, point_indices = np.nonzero(np.isfinite(score) & (lower < upper)[..., None])
    x = score[row_indices, task_indices, point_indices]
    lower_bracket = np.full(len(x), -np.inf)
    upper_bracket = np.full(len(x), np.inf)
    previous_x = np.full(len(x), np.nan)
    previous_error = np.full(len(x), np.nan)
    for _ in range(_MAX_SECANT_STEPS):
        if not len(x):
            break
        z = map_score_to_interval(lower[row_indices, task_indices], upper[row_indices, task_indices], x)
        result[row_indices, task_indices, point_indices] = z
        error = (
            _compute_entry_scores(copula, lower, upper, row_indices, task_indices, z)
            - score[row_indices, task_indices, point_indices]
        )
        lower_bracket = np.where(error < 0, x, lower_bracket)
        upper_bracket = np.where(error < 0, upper_bracket, x)
        derivative = (error - previous_error) / (x - previous_x)
        max_step = 4 + 2 * np.abs(x)
        secant_x = x - np.clip(error / np.where(derivative > 0, derivative, 1), -max_step, max_step)
        is_stalled = ~((secant_x > lower_bracket) & (secant_x < upper_bracket)) | (
            np.abs(error) > np.abs(previous_error) / 2
        )
        next_x = np.where(
            is_stalled & np.isfinite(upper_bracket - lower_bracket), (lower_bracket + upper_bracket) / 2, secant_x
        )
        active_mask = (
            (np.abs(error) > _QUANTILE_TOLERANCE)
            & (upper_bracket - lower_bracket > _QUANTILE_TOLERANCE)
            & np.isfinite(next_x)
        )
        row_indices, task_indices, point_indices, lower_bracket, upper_bracket, previous_x, previous_error, x = (
            array[active_mask]
            for array in (row_indices, task_indices, point_indices, lower_bracket, upper_bracket, x, error, next_x)
        )
    return result


def create_weighted_points(
    copula: Copula, lower: np.ndarray, upper: np.ndarray, point_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return deterministic (row, task, point) scores inside the box, and (row, point) weights that sum to one."""
    z, log_weights = copula.propose(lower, upper, create_sobol_points(point_count, lower.shape[1])[None])
    weights = np.exp(log_weights - log_weights.max(1, keepdims=True))
    return z, weights / weights.sum(1, keepdims=True)


def sample_copula_scores(
    create_copula: Callable[[np.ndarray], Copula],
    features: np.ndarray,
    task_count: int,
    draw_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return independent (draw, row, task) normal scores from the copula at each row of `features`."""
    scores = np.empty((draw_count, len(features), task_count))
    chunk_size = choose_chunk_size(len(features), task_count * max(task_count, draw_count))
    for start in range(0, len(features), chunk_size):
        padded_indices = np.minimum(np.arange(start, start + chunk_size), len(features) - 1)
        copula = create_copula(features[padded_indices]).take(np.arange(padded_indices[-1] + 1 - start))
        scores[:, start : start + chunk_size] = copula.sample(rng, draw_count)
    return scores


def sample_box(
    copula: Copula, lower: np.ndarray, upper: np.ndarray, rng: np.random.Generator, draw_count: int
) -> np.ndarray:
    """Draw independent (row, task, draw) scores inside the box, by rejection sampling from `Copula.propose`.

    The bound on the weights starts as the maximum over Sobol points, and rises whenever a proposal exceeds it.
    """
    row_count, task_count = lower.shape
    max_log_weights = np.full(row_count, -np.inf)
    if len(row_indices := np.flatnonzero(find_interval_entries(lower, upper).sum(1) > 1)):
        points = create_sobol_points(_BOUND_POINT_COUNT, task_count)[None]
        max_log_weights[row_indices] = (
            copula.take(row_indices).propose(lower[row_indices], upper[row_indices], points)[1].max(1)
        )
    result = np.empty((row_count, task_count, draw_count))
    accepted_counts = np.zeros(row_count, int)
    row_indices = np.arange(row_count)
    batch_size = draw_count
    proposal_count = 0
    while len(row_indices):
        uniforms = sample_positive_uniforms(rng, (len(row_indices), batch_size, task_count))
        z, log_weights = copula.take(row_indices).propose(lower[row_indices], upper[row_indices], uniforms)
        max_log_weights[row_indices] = np.fmax(max_log_weights[row_indices], log_weights.max(1))
        accepted_mask = rng.random(log_weights.shape) < np.exp(log_weights - max_log_weights[row_indices, None])
        draw_indices = accepted_counts[row_indices, None] + accepted_mask.cumsum(1) - 1
        batch_row_indices, points = np.nonzero(accepted_mask & (draw_indices < draw_count))
        result[row_indices[batch_row_indices], :, draw_indices[batch_row_indices, points]] = z[
            batch_row_indices, :, points
        ]
        accepted_counts[row_indices] += accepted_mask.sum(1)
        row_indices = row_indices[accepted_counts[row_indices] < draw_count]
        proposal_count += batch_size
        # The margin of 20 draws prevents an error from the Poisson noise of a small count.
        if (accepted_counts[row_indices] + 20 < MIN_ACCEPTANCE_RATE * proposal_count).any():
            raise ValueError("sample accepts under one proposal in 1,000 under this condition. Give fewer ranges.")
        required_counts = (
            (draw_count - accepted_counts[row_indices]) * proposal_count / (accepted_counts[row_indices] + 1)
        )
        batch_size = int(min(1.2 * required_counts.max(initial=0) + 8, max(draw_count, 512)))
    return result


def compute_conditional_kendall_tau(copula: Copula, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return Kendall's tau inside the box, (row, task, task), from the weighted concordance of pairs of points."""
    rng = np.random.default_rng(0)
    partner_indices = np.array([rng.permutation(_TAU_POINT_COUNT) for _ in range(_TAU_PARTNER_COUNT)])
    result = np.empty((*lower.shape, lower.shape[1]))
    for row in np.arange(len(lower))[:, None]:
        (z,), (weights,) = create_weighted_points(copula.take(row), lower[row], upper[row], _TAU_POINT_COUNT)
        signs = np.sign(z[:, None] - z[:, partner_indices]).reshape(len(z), -1)
        pair_weights = (weights * weights[partner_indices] * (partner_indices != np.arange(_TAU_POINT_COUNT))).ravel()
        result[row] = (signs * pair_weights) @ signs.T / pair_weights.sum()
    return np.where(np.eye(lower.shape[1], dtype=bool), 1.0, result)
