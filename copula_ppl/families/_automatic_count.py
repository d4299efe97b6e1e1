"""The automatic family of a task whose values are non-negative integers."""

import numpy as np
from scipy.special import betainc, expit, gammaincc, gammaln, log_expit, log_softmax, logit

from copula_ppl.families._bounded import BoundedCount
from copula_ppl.families._discrete import (
    NegativeBinomial,
    Ordinal,
    Poisson,
    ZeroInflatedNegativeBinomial,
    ZeroInflatedPoisson,
)
from copula_ppl.families._screening import PARAMETER_PENALTY, Candidate, TaskValues
from copula_ppl.families._screening_fits import maximise_terms

MIN_INFLATED_COUNT = 10
"""The rows at the lower bound from which its inflation is a candidate, and a minimum above one is a floor."""

_ROWS_PER_FLOOR_VALUE = 20
"""A floor must also hold one in this many rows, since a rarer minimum may be the start of a tail."""

_MIN_RELATIVE_MEAN = 0.1
"""A linear prediction of a count can be negative, so it is clipped at this fraction of the overall mean."""

MIN_POISSON_ROWS = 100
"""Fewer rows cannot rule out overdispersion, so Poisson tails then need as much evidence as any others."""


def choose_count_family(task: TaskValues, point_masses: np.ndarray, allow_ordinal: bool) -> Candidate:
    """Return the best count family of `task`, given the `point_masses` that its ties show."""
    minimum = task.values.min()
    maximum = task.values.max()
    # The zero-inflated families cover a point mass at the lower bound.
    point_masses = point_masses[point_masses > minimum]
    upper = float(maximum) if maximum in point_masses and not len(task.right_limits) else None
    if (task.left_limits > maximum).any():
        upper = None
    row_indices, y, split_log_likelihood = task.split_sample(point_masses)
    is_floor = minimum == 1 or (
        minimum > 1 and (y == minimum).sum() >= max(MIN_INFLATED_COUNT, len(y) / _ROWS_PER_FLOOR_VALUE)
    )
    candidates = []
    for lower in (0.0, float(minimum)) if is_floor and not len(task.left_limits) else (0.0,):
        for family, log_score in _score_count_families(task, row_indices, y - lower, upper and upper - lower):
            if lower or len(point_masses):
                family = BoundedCount(family, lower, upper, tuple(point_masses.tolist()))
            penalty = PARAMETER_PENALTY * (bool(lower) + 2 * len(point_masses))
            candidates.append(Candidate(family, log_score + split_log_likelihood - penalty))
    if allow_ordinal:
        candidates.append(_score_ordinal(task))
    return max(candidates, key=lambda candidate: candidate.log_score)


def _predict_log_mean(task: TaskValues, row_indices: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the log of the mean count, and each row's held-out deviation from it."""
    linked_counts = Poisson().link_outputs(y, np.zeros(len(y)))
    log_means, means = task.predict_held_out(row_indices, np.c_[linked_counts.values, y]).T
    # The mean may be linear in the features instead of its logarithm.
    candidate_signals = [
        log_means - linked_counts.centre,
        np.log(np.maximum(means / np.exp(linked_counts.centre), _MIN_RELATIVE_MEAN)),
    ]
    return linked_counts.centre, max(candidate_signals, key=lambda signal: y @ log_softmax(signal))


def _score_count_families(
    task: TaskValues, row_indices: np.ndarray, y: np.ndarray, upper_bound: float | None
) -> list[Candidate]:
    """Return the candidates for the counts `y`, which are those below any `upper_bound`."""
    centre, signal = _predict_log_mean(task, row_indices, y)
    log_factorials = gammaln(y + 1)
    distinct_counts, count_indices = np.unique(y, return_inverse=True)
    zero_mask = y == 0

    def compute_log_likelihood(is_overdispersed: bool, is_inflated: bool) -> float:
        def compute_terms(parameters: np.ndarray) -> np.ndarray:
            # A negative slope would exploit that the mean of the other blocks is low where that of this block is high.
            log_mean = centre + parameters[0] + np.exp(parameters[1]) * signal
            if is_overdispersed:
                concentration = np.exp(parameters[2])
                log_total = np.log(np.exp(log_mean) + concentration)
                terms = (gammaln(distinct_counts + concentration) - gammaln(concentration))[:, count_indices]
                terms += concentration * (parameters[2] - log_total) + y * (log_mean - log_total)
                log_normaliser = (
                    np.log(betainc(concentration, upper_bound, np.exp(parameters[2] - log_total))) if upper_bound else 0
                )
            else:
                terms = y * log_mean - np.exp(log_mean)
                log_normaliser = np.log(gammaincc(upper_bound, np.exp(log_mean))) if upper_bound else 0
            terms = terms - log_factorials - log_normaliser
            if not is_inflated:
                return terms
            gate_logit = parameters[3] - 1 + parameters[4] * signal
            terms[:, zero_mask] = np.logaddexp(gate_logit[:, zero_mask], terms[:, zero_mask])
            return terms + log_expit(-gate_logit)

        return maximise_terms(compute_terms, 5 if is_inflated else 3, len(y))

    candidates = [
        Candidate(Poisson(), compute_log_likelihood(False, False) - PARAMETER_PENALTY * (len(y) < MIN_POISSON_ROWS)),
        Candidate(NegativeBinomial(), compute_log_likelihood(True, False) - PARAMETER_PENALTY),
    ]
    if (y == 0).sum() >= MIN_INFLATED_COUNT:
        candidates.append(Candidate(ZeroInflatedPoisson(), compute_log_likelihood(False, True) - 3 * PARAMETER_PENALTY))
        candidates.append(
            Candidate(ZeroInflatedNegativeBinomial(), compute_log_likelihood(True, True) - 4 * PARAMETER_PENALTY)
        )
    return candidates


def _score_ordinal(task: TaskValues) -> Candidate:
    row_indices, y, _ = task.split_sample(np.zeros(0))
    signal = _predict_log_mean(task, row_indices, y)[1]
    _, level_indices, level_counts = np.unique(y, return_inverse=True, return_counts=True)
    cutpoints = np.r_[-1e3, logit(np.cumsum(level_counts)[:-1] / len(y)), 1e3]

    def compute_terms(parameters: np.ndarray) -> np.ndarray:
        shift = parameters[1] * signal + parameters[2]
        lower, upper = (np.exp(parameters[0]) * cutpoints[level_indices + side] - shift for side in (0, 1))
        return np.log(expit(upper) - expit(lower) + 1e-300)

    return Candidate(Ordinal(), maximise_terms(compute_terms, 3, len(y)) - PARAMETER_PENALTY * (len(level_counts) + 2))
