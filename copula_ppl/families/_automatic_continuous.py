"""The automatic family of a continuous task: its bounds, its link and its tails."""

from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import ndtr

from copula_ppl._numerics.quantiles import compute_smoothed_quantiles
from copula_ppl.distributions import apply_bounded_link
from copula_ppl.families._base import Family
from copula_ppl.families._bounded import Bounded
from copula_ppl.families._discrete import Ordinal
from copula_ppl.families._real import JohnsonSU, StudentT
from copula_ppl.families._screening import PARAMETER_PENALTY, Candidate, TaskValues
from copula_ppl.families._screening_fits import score_johnson_su, score_student_t

MIN_SCORED_ROWS = 20
"""With fewer values, the likelihood of a six-parameter fit cannot rank links or tails."""

BOUND_PROBABILITY = 1e-5
"""The values are near a natural bound if a normal regression puts more than this beyond it: ten times the
probability that a soft bound leaves there."""

MIN_EXPECTED_EXCEEDANCES = 3.0
"""If that regression expects this many values beyond a bound, their absence has a probability under 5%."""

DOMINANT_SIGNAL_FRACTION = 0.8
"""If the features explain more of the variance, they, and not the noise, cause most of the approach to a bound."""

OUTLIER_DEVIATIONS = 20.0
"""Student-t tails are a candidate if a residual exceeds this many median absolute deviations: 13 normal standard
deviations, so that ordinary heavy tails remain with the Johnson SU family."""

_LOG_LINK_RANGE = 10.0
"""The most curved link turns linear at this multiple of the largest value, which keeps the mean finite."""

_LINK_PENALTY = 0.005
"""The nats a row by which a curved link must beat the one closest to the identity, whose coefficients are simpler."""


class _LinkFit(NamedTuple):
    """The fits of (row, link) values: scaled `residuals`, and (link,) log likelihoods in the output's units."""

    residuals: np.ndarray
    signals: np.ndarray
    codes: np.ndarray
    log_jacobians: np.ndarray
    log_likelihoods: np.ndarray


class _BoundsProposal(NamedTuple):
    """Bounds, and the nats by which they must beat the last proposal that was accepted."""

    lower: float
    upper: float
    required_improvement: float


def choose_continuous_family(task: TaskValues, point_masses: np.ndarray) -> Candidate:
    """Return the family of `task`, given the `point_masses` that its ties show."""
    proposals = _propose_bounds(task, point_masses)
    # The body has no density on a bound. Every proposal leaves out the same values, so that their scores compare.
    on_bound_mask = np.isin(task.values, proposals[-1][:2])
    point_masses = np.union1d(point_masses, task.values[on_bound_mask])
    if on_bound_mask.any():
        proposals = [proposal for proposal in proposals if np.isin(task.values[on_bound_mask], proposal[:2]).all()]
    best_candidate = _fit_within_bounds(task, point_masses, *proposals[0][:2])
    for lower, upper, required_improvement in proposals[1:]:
        candidate = _fit_within_bounds(task, point_masses, lower, upper)
        if not candidate.log_score < best_candidate.log_score + required_improvement:
            best_candidate = candidate
    return best_candidate


def _fit_within_bounds(task: TaskValues, point_masses: np.ndarray, lower: float, upper: float) -> Candidate:
    """Return the best link and tails for these bounds, which may be infinite."""
    row_indices, y, split_log_likelihood = task.split_sample(point_masses)
    if not len(y):
        return Candidate(JohnsonSU() if len(task.censored_row_indices) else Ordinal(), split_log_likelihood)
    row_indices, y, censoring_codes = task.append_censored(row_indices, y)
    interior_mask = (y > lower) & (y < upper)
    row_indices = row_indices[interior_mask]
    y = y[interior_mask]
    censoring_codes = censoring_codes[interior_mask]
    link_scales = _propose_link_scales(y, lower, upper)
    body_family: Family = JohnsonSU()
    link_index = 0
    log_likelihood = -np.inf
    if len(y) >= MIN_SCORED_ROWS and np.ptp(y):
        link_fit = _fit_links(
            task, row_indices, censoring_codes, *apply_bounded_link(y[:, None], lower, upper, link_scales)
        )
        penalties = (np.arange(len(link_scales)) > 0) * (PARAMETER_PENALTY + _LINK_PENALTY * len(y))
        link_index = int((link_fit.log_likelihoods - penalties).argmax())
        body_family, log_likelihood = _choose_tails(link_fit, link_index)
        log_likelihood = max(log_likelihood, link_fit.log_likelihoods.max())
    family: Family = body_family
    if np.isfinite([lower, upper]).any() or len(point_masses):
        bounds = [float(bound) if np.isfinite(bound) else None for bound in (lower, upper)]
        family = Bounded(
            body_family, bounds[0], bounds[1], tuple(point_masses.tolist()), float(link_scales[link_index])
        )
    return Candidate(family, log_likelihood + split_log_likelihood)


def _propose_bounds(task: TaskValues, point_masses: np.ndarray) -> list[_BoundsProposal]:
    """Return the tied extremes as bounds, then those with a natural bound at zero, then with one at 1 or 100 too."""
    values_and_limits = np.r_[task.values, task.left_limits, task.right_limits]
    minimum = values_and_limits.min()
    maximum = values_and_limits.max()
    row_indices, y, _ = task.split_sample(point_masses)
    if not len(y):
        return [_BoundsProposal(minimum, maximum, 0.0)]
    clipped_values = JohnsonSU().link(y)
    predictions = task.predict_held_out(row_indices, clipped_values[:, None])[:, 0]
    scale = np.sqrt(np.mean((clipped_values - predictions) ** 2)) or np.ptp(values_and_limits) or 1.0

    def estimate_probability_beyond(bound: float) -> float:
        margins = predictions - bound if bound <= minimum else bound - predictions
        return max(float(ndtr(-margins / scale).mean()), float((y == bound).mean()))

    is_near_zero = estimate_probability_beyond(0.0) > BOUND_PROBABILITY
    upper_bound = np.inf
    if minimum >= 0 and maximum <= 1:
        # Few quantities other than proportions fill the unit interval, and a skewed one has a tail far from normal.
        threshold = BOUND_PROBABILITY**2 if is_near_zero else BOUND_PROBABILITY
        upper_bound = 1.0 if estimate_probability_beyond(1.0) > threshold else np.inf
    elif minimum >= 0 and maximum <= 100:
        # Many measurements happen to stay below 100, so it needs zero as a bound too, or significant evidence.
        threshold = BOUND_PROBABILITY if is_near_zero else MIN_EXPECTED_EXCEEDANCES / len(y)
        upper_bound = (
            100.0 if (values_and_limits == 100).sum() > 1 or estimate_probability_beyond(100.0) >= threshold else np.inf
        )

    # A trend can approach a natural bound by chance and cross it later. With little noise, a true bound curves it.
    is_signal_dominant = scale**2 < (1 - DOMINANT_SIGNAL_FRACTION) * clipped_values.var()
    zero_improvement, upper_bound_improvement = (
        (2 * PARAMETER_PENALTY, 2 * PARAMETER_PENALTY) if is_signal_dominant else (-np.inf, -PARAMETER_PENALTY)
    )
    proposals = [_BoundsProposal(-np.inf, np.inf, 0.0)]
    if maximum <= 0 and is_near_zero:
        proposals.append(_BoundsProposal(-np.inf, 0.0, zero_improvement))
    # A value below a positive detection limit is the usual sign of a positive quantity.
    if minimum >= 0 and (is_near_zero or len(task.left_limits)):
        proposals.append(_BoundsProposal(0.0, np.inf, zero_improvement))
    if upper_bound < np.inf:
        proposals.append(_BoundsProposal(0.0, upper_bound, upper_bound_improvement))
    if len(proposals) > 1 and proposals[1].required_improvement == -np.inf:
        del proposals[0]

    def apply_ties_and_censoring(proposal: _BoundsProposal) -> _BoundsProposal:
        lower = minimum if minimum in point_masses else proposal.lower
        upper = maximum if maximum in point_masses else proposal.upper
        # A censored entry must leave some of the body on its side.
        is_open_below = (task.left_limits <= lower).any() or (len(task.left_limits) and lower != 0)
        is_open_above = len(task.right_limits) or (task.left_limits >= upper).any()
        return proposal._replace(lower=-np.inf if is_open_below else lower, upper=np.inf if is_open_above else upper)

    return [*map(apply_ties_and_censoring, proposals)]


def _propose_link_scales(y: np.ndarray, lower: float, upper: float) -> np.ndarray:
    """Return the scales of a link that is linear over most values, over the upper half, and over none of them."""
    if np.isinf(lower) and np.isinf(upper):
        return np.ones(1)
    distances = np.minimum(y - lower, upper - y)
    return compute_smoothed_quantiles(distances, [0.05, 0.5, 1]) * [1 / 3, 1, _LOG_LINK_RANGE]


def _fit_links(
    task: TaskValues, row_indices: np.ndarray, codes: np.ndarray, linked_values: np.ndarray, log_derivatives: np.ndarray
) -> _LinkFit:
    clipped_values = np.apply_along_axis(JohnsonSU().link, 0, linked_values)
    predictions = task.predict_held_out(row_indices, clipped_values)
    residuals = linked_values - predictions
    scales = np.maximum(stats.median_abs_deviation(residuals), 1e-3 * clipped_values.std(0))
    residuals = (residuals - np.median(residuals, 0)) / scales
    signals = (predictions - predictions.mean(0)) / clipped_values.std(0)
    log_jacobians = (log_derivatives - np.log(scales))[codes == 0].sum(0)
    log_likelihoods = np.array(
        [score_johnson_su(*columns, codes) for columns in zip(residuals.T, signals.T, strict=True)]
    )
    return _LinkFit(residuals, signals, codes, log_jacobians, log_likelihoods + log_jacobians)


def _choose_tails(fit: _LinkFit, link_index: int) -> tuple[Family, float]:
    """Return the family of the residuals under one link, and its log likelihood."""
    residuals = fit.residuals[:, link_index]
    # Power-law tails under a logarithmic link would give a mean far above the data.
    is_logarithmic = link_index == len(fit.log_likelihoods) - 1 > 0
    if np.abs(residuals).max() > OUTLIER_DEVIATIONS and not is_logarithmic and not fit.codes.any():
        log_likelihood = score_student_t(residuals, fit.signals[:, link_index]) + fit.log_jacobians[link_index]
        if log_likelihood > fit.log_likelihoods[link_index] + PARAMETER_PENALTY:
            return StudentT(), log_likelihood
    return JohnsonSU(), fit.log_likelihoods[link_index]
