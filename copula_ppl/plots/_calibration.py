"""Plots that check each output's predictive distribution against observed values.

Their confidence bands are simultaneous. All points have one pointwise level (equal local levels), which a simulation
with a fixed seed calibrates.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import special, stats
from scipy.special import ndtr, ndtri

from copula_ppl._data.expansion import resample_row_indices
from copula_ppl._data.tables import TableLike
from copula_ppl._diagnostics.task_selection import TaskSelection, read_tasks
from copula_ppl._estimator import MultiTaskCopula
from copula_ppl._numerics.truncated_normal import compute_truncated_quantile
from copula_ppl._runtime.executor import RandomState, create_generator
from copula_ppl._runtime.scope import run_in_runtime_scope
from copula_ppl._runtime.validation import check_number
from copula_ppl.plots._canvas import BLUE, DARK_GREY, LIGHT_GREY, RED, AxesLike, format_labels, prepare_panels
from copula_ppl.plots._reading import check_model
from copula_ppl.prediction import Region

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_SCORE = 6.0
"""A score beyond this is clipped and drawn as a triangle, so that one outlier does not compress the axis."""

SIMULATION_COUNT = 2000
MAX_POINT_COUNT = 400
"""A larger sample is drawn at about this many ranks, which include all the extreme ones."""

LEVELS = np.linspace(0.01, 0.99, 99)

_BISECTION_COUNT = 8


class TaskScores(NamedTuple):
    """One task's observations: the bounds of their normal scores, their values, and which are censored."""

    lower: np.ndarray
    upper: np.ndarray
    values: np.ndarray
    censored_mask: np.ndarray
    is_binary: bool


def qq(
    model: MultiTaskCopula,
    X: TableLike | None = None,
    Y: TableLike | None = None,
    *,
    censored: TableLike | None = None,
    tasks: TaskSelection = None,
    level: float = 0.95,
    random_state: RandomState = 0,
    axes: AxesLike | None = None,
) -> np.ndarray:
    """Draw each output's sorted normal scores against those of a calibrated model, a panel for each.

    A discrete or censored observation is an interval of scores, and gets a random score within it, which is exactly
    normal if the model is correct. Censored observations are hollow, since their scores come from the model. Missing
    values are omitted.

    Parameters
    ----------
    model
        A fitted model.
    X, Y, censored
        New data, as for `fit`. Without them, the training rows are checked by their out-of-sample scores.
    tasks
        The outputs to draw; all if None.
    level
        The probability that all of a panel's points lie in its band, for a correct model and independent rows.
    random_state
        Seeds the scores within intervals.
    axes
        A panel for each output; a new figure if None.

    Returns
    -------
    np.ndarray
        The panels, flat.
    """
    # A separate stream, since data that were simulated from the same seed would share these uniform numbers.
    rng = np.random.default_rng(create_generator(random_state).integers(2**63))
    axis_labels = "expected score", "observed score"
    panels, panel_scores = _prepare_plot("qq", model, X, Y, censored, tasks, level, axes, axis_labels)
    for ax, scores in panel_scores:
        sample_size = len(scores.values)
        sampled_scores = compute_truncated_quantile(scores.lower, scores.upper, rng.random(sample_size))[0]
        z = np.where(scores.lower < scores.upper, sampled_scores, scores.upper)
        ranks, band = compute_order_band(sample_size, level)
        row_indices = np.argsort(z)[ranks - 1]
        z = z[row_indices]
        expected_scores = ndtri((ranks - 0.375) / (sample_size + 0.25))
        ax.plot(expected_scores, expected_scores, color=DARK_GREY, linewidth=0.7)
        ax.fill_between(expected_scores, *band, color=LIGHT_GREY, linewidth=0, zorder=0)
        colours = np.where((z < band[0]) | (z > band[1]), RED, BLUE)
        markers = np.where(z > MAX_SCORE, "^", np.where(z < -MAX_SCORE, "v", "o"))
        for marker in np.unique(markers).tolist():
            marker_mask = markers == marker
            ax.scatter(
                expected_scores[marker_mask],
                np.clip(z[marker_mask], -MAX_SCORE, MAX_SCORE),
                s=9 if marker == "o" else 25,
                marker=marker,
                facecolor=np.where(scores.censored_mask[row_indices], "white", colours)[marker_mask],
                edgecolor=colours[marker_mask],
                linewidth=0.5,
                zorder=3,
            )
    return panels


def calibration(
    model: MultiTaskCopula,
    X: TableLike | None = None,
    Y: TableLike | None = None,
    *,
    censored: TableLike | None = None,
    tasks: TaskSelection = None,
    level: float = 0.95,
    axes: AxesLike | None = None,
) -> np.ndarray:
    """Draw how much more often than predicted each output lies below its quantiles, a panel for each.

    A curve that is above zero on the left and below it on the right shows predictions that are too narrow. A discrete
    or censored observation is distributed uniformly over the levels that it spans (Czado, Gneiting and Held, 2009), so
    the curve is deterministic and the band is conservative. Missing values are omitted.

    A binary output gets a reliability diagram: the observations are binned by the predicted probability of its second
    level, and each marker is how much more often that level occurred.

    The parameters and the result are those of `qq`.
    """
    axis_labels = "predicted probability", "observed \N{MINUS SIGN} predicted"
    panels, panel_scores = _prepare_plot("calibration", model, X, Y, censored, tasks, level, axes, axis_labels)
    for ax, scores in panel_scores:
        if scores.is_binary:
            probabilities, frequencies, counts = _compute_reliability(scores)
            band = compute_binomial_band(counts, probabilities, level)
            ax.plot(probabilities, frequencies - probabilities, "o", color=BLUE, markersize=4, zorder=3)
            ax.vlines(probabilities, *(band - probabilities), color=LIGHT_GREY, linewidth=6, zorder=0)
        else:
            probabilities = LEVELS
            frequencies = _compute_pit_ecdf(scores)
            band = compute_ecdf_band(len(scores.values), level)
            ax.plot(probabilities, frequencies - probabilities, color=BLUE)
            ax.fill_between(probabilities, *(band - probabilities), color=LIGHT_GREY, linewidth=0, zorder=0)
        ax.axhline(0, color=DARK_GREY, linewidth=0.7, zorder=1)
        y_limit = 1.3 * max(np.abs(np.vstack([band, frequencies]) - probabilities).max(), 0.01)
        ax.update_datalim([(0, -y_limit), (1, y_limit)])
        ax.margins(0.03, 0)
    return panels


def _compute_pit_ecdf(scores: TaskScores) -> np.ndarray:
    """Return the empirical CDF of the non-randomised probability integral transform at `LEVELS`."""
    lower = ndtr(scores.lower)
    upper = ndtr(scores.upper)
    width = np.where(upper > lower, upper - lower, 1.0)
    return np.array([np.where(upper > lower, np.clip((u - lower) / width, 0, 1), upper <= u).mean() for u in LEVELS])


def _compute_reliability(scores: TaskScores) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean probability of a one, the frequency of ones and the count, for up to ten quantile bins."""
    probabilities = ndtr(-np.where(scores.values == 1, scores.lower, scores.upper))
    sample_size = len(probabilities)
    # Equal probabilities must share a bin, or the row order would decide it. Leaving an observation out lowers the
    # probability of its value by about 1 / sample_size, and bins that narrow would sort the observations by value.
    quantiles = np.quantile(probabilities, np.linspace(0, 1, int(np.clip(sample_size // 30, 1, 10)) + 1))
    bin_edges = quantiles[:1].tolist()
    for edge in quantiles[1:-1]:
        if min(edge - bin_edges[-1], quantiles[-1] - edge) > 5 / sample_size:
            bin_edges.append(edge)
    bin_indices = np.unique(np.searchsorted(bin_edges[1:], probabilities), return_inverse=True)[1]
    bin_counts = np.bincount(bin_indices)
    return (
        np.bincount(bin_indices, probabilities) / bin_counts,
        np.bincount(bin_indices, scores.values) / bin_counts,
        bin_counts,
    )


def _prepare_plot(
    plot_name: str,
    model: MultiTaskCopula,
    X: TableLike | None,
    Y: TableLike | None,
    censored: TableLike | None,
    tasks: TaskSelection,
    level: float,
    axes: AxesLike | None,
    axis_labels: tuple[str, str],
) -> tuple[np.ndarray, list[tuple[Axes, TaskScores]]]:
    """Return all titled panels, and the panel and the scores of each task that has observations."""
    check_model(model, plot_name)
    check_number("level", level, high=1.0)
    outputs = model._dataset.outputs
    task_indices = read_tasks(tasks, outputs.columns)
    if Y is not None:
        lower, upper, output_values, censoring_codes = _compute_new_scores(model, X, Y, censored)
    elif X is None and censored is None:
        row_indices = resample_row_indices(outputs)
        outputs = outputs.take(row_indices)
        lower, upper = (bound[row_indices] for bound in model.marginals_.scores)
        output_values = outputs.values
        censoring_codes = outputs.censored
    else:
        raise ValueError(f"{plot_name} needs Y to check new rows. Omit X and censored to check the training rows.")
    censored_mask = np.zeros(output_values.shape, bool) if censoring_codes is None else censoring_codes != 0
    panels = prepare_panels(axes, len(task_indices), *axis_labels)
    titles = format_labels(model.task_names_, 26)
    panel_scores = []
    for ax, task_index in zip(panels, task_indices, strict=True):
        observed_mask = ~np.isnan(output_values[:, task_index])
        entry_index = observed_mask, task_index
        censored_count = censored_mask[entry_index].sum()
        is_half_open = bool((np.isinf(lower[entry_index]) != np.isinf(upper[entry_index])).all())
        is_binary = outputs.is_binary(task_index) and not censored_count and is_half_open
        notes = [f"n = {observed_mask.sum():,}"]
        if censored_count:
            notes.append(f"{censored_count:,} censored")
        if outputs.auxiliary_index_mask[task_index] and not observed_mask.all():
            notes.append("informative missingness")
        ax.set_title(titles[task_index], fontsize="medium" if len(titles[task_index]) <= 22 else "small")
        ax.text(0.03, 0.99, ", ".join(notes), transform=ax.transAxes, va="top", fontsize="x-small", color=DARK_GREY)
        if observed_mask.any():
            scores = TaskScores(
                lower[entry_index],
                upper[entry_index],
                output_values[entry_index],
                censored_mask[entry_index],
                is_binary,
            )
            panel_scores.append((ax, scores))
    return panels, panel_scores


@run_in_runtime_scope
def _compute_new_scores(
    model: MultiTaskCopula, X: TableLike | None, Y: TableLike, censored: TableLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
    """Return the lower and upper normal scores of `Y`, its values and its censoring codes."""
    joint, (output_values, censoring_codes, _) = model.predict_dist(X)._read_observations(Y, censored)
    region = Region.from_observations(joint._marginals, output_values, censoring_codes)
    return region.lower_score, region.upper_score, output_values, censoring_codes


@functools.lru_cache(maxsize=32)
def compute_order_band(sample_size: int, level: float) -> tuple[np.ndarray, np.ndarray]:
    """Return ranks from 1, and the (2, rank) bounds of those order statistics of a standard normal sample."""
    ranks = np.arange(1, sample_size + 1)
    if sample_size > MAX_POINT_COUNT:
        lower_ranks = np.geomspace(1, sample_size // 2, MAX_POINT_COUNT // 2).round().astype(int)
        ranks = np.union1d(lower_ranks, sample_size + 1 - lower_ranks)
    rank_steps = np.diff(ranks, prepend=0, append=sample_size + 1)
    cumulative_sums = np.random.default_rng(0).gamma(rank_steps, size=(SIMULATION_COUNT, len(rank_steps))).cumsum(1)
    curves = cumulative_sums[:, :-1] / cumulative_sums[:, -1:]
    bounds = _calibrate_band(curves, lambda p: special.betaincinv(ranks, sample_size + 1 - ranks, p), level)
    return ranks, special.ndtri(bounds)


@functools.lru_cache(maxsize=32)
def compute_ecdf_band(sample_size: int, level: float) -> np.ndarray:
    """Return the (2, level) bounds of the empirical CDF of a uniform sample at `LEVELS`."""
    counts = np.random.default_rng(0).multinomial(sample_size, np.diff(LEVELS, prepend=0, append=1), SIMULATION_COUNT)
    curves = counts.cumsum(1)[:, :-1]
    return _calibrate_band(curves, lambda p: stats.binom.ppf(p, sample_size, LEVELS), level) / sample_size


def compute_binomial_band(counts: np.ndarray, probabilities: np.ndarray, level: float) -> np.ndarray:
    """Return the (2, bin) bounds of the success fractions of independent bins with these `counts` of trials."""
    return np.array(stats.binom.interval(level ** (1 / len(counts)), counts, probabilities)) / counts


def _calibrate_band(
    curves: np.ndarray, compute_quantile: Callable[[np.ndarray], np.ndarray], level: float
) -> np.ndarray:
    """Return the narrowest band of pointwise quantiles that contains the fraction `level` of the `curves`."""
    max_alpha = 1 - level
    min_alpha = max_alpha / curves.shape[1]  # Bonferroni's.
    for _ in range(_BISECTION_COUNT):
        alpha = np.sqrt(max_alpha * min_alpha)
        lower, upper = compute_quantile(np.array([[alpha / 2], [1 - alpha / 2]]))
        if ((curves >= lower) & (curves <= upper)).all(1).mean() >= level:
            min_alpha = alpha
        else:
            max_alpha = alpha
    return compute_quantile(np.array([[min_alpha / 2], [1 - min_alpha / 2]]))
