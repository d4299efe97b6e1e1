"""A fitted model in one screen of text."""

import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.expansion import resample_row_indices
from copula_ppl._data.observations import Observations
from copula_ppl._data.tables import Table
from copula_ppl._diagnostics.coefficients import INTERCEPT, create_coefficient_table
from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl._numerics.truncated_normal import compute_normal_log_mass
from copula_ppl._runtime.executor import choose_chunk_size
from copula_ppl._runtime.scope import run_in_runtime_scope
from copula_ppl.dependence import CopulaMixture, DependenceModel
from copula_ppl.marginals import ExternalForecasts, FittedMarginals, Scores, describe_miscalibration

_WIDTH = 100
_INDENT = 12
_NAME_WIDTH = 24
_MAX_DISPLAYED_TASKS = 8
_MAX_DISPLAYED_PAIRS = 3
_MAX_DISPLAYED_COEFFICIENTS = 12
_MAX_ROWS = 2000
_MAX_PAIRS = 2**24
"""The dependence is scored on this many rows at most, and on fewer if they hold more pairs of tasks than this."""

_ERROR_BLOCK_COUNT = 40
"""A standard error from this many blocks has a relative error of about 11%."""


@dataclass(frozen=True, repr=False)
class Summary:
    """What `MultiTaskCopula.summary` gives. It prints as text, and holds the statistics in it.

    Attributes
    ----------
    tasks
        A row for each task: its `family`, the number of values `observed`, their mean `log_score`, and the `coverage`
        of the central 90% predictive interval. Each value is scored under a posterior that omits it.
    dependence_gain, dependence_gain_error
        The mean log density that the copula adds to a row, in nats, and its standard error. These rows also fitted the
        copula, so the gain is optimistic; `cp.compare` gives the held-out one.
    coefficients
        A row for each (task, term) of a linear predictor, in the user's units on the scale of the link: the posterior
        `mean` and `sd`, and the central 95% interval from `lower` to `upper`. It is empty for other marginals.
    """

    text: str
    tasks: pd.DataFrame
    dependence_gain: float
    dependence_gain_error: float
    coefficients: pd.DataFrame

    def __repr__(self) -> str:
        return self.text


@run_in_runtime_scope
def create_summary(
    marginals: object, fitted: FittedMarginals, dependence: DependenceModel, dataset: Dataset
) -> Summary:
    """Return the summary of a fit whose parameter was `marginals`."""
    X = dataset.features
    Y = dataset.outputs
    tasks = _create_task_table(fitted, Y)
    posterior = fitted.posterior
    chain_count, draw_count = fitted.posterior.shape
    log_score_difference, standard_error, scored_row_count = _estimate_dependence_gain(dependence, fitted.scores, X, Y)
    structure_descriptions, pair_description = _describe_dependence(dependence, X, Y)
    masks = {"missing": np.isnan(Y.values), "censored": dataset.observed_mask & ~Y.exact_mask}
    counts = {name: int(Y.frequencies @ mask.sum(1)) for name, mask in masks.items()}
    data_descriptions = [
        _format_count(len(Y), "row"),
        _format_count(len(X.columns.raw_schema), "feature"),
        _format_count(len(tasks), "output"),
    ]
    data_descriptions[0] += (
        "" if Y.weights is None else f" weighted as {_format_count(int(Y.weights.sum()), 'observation')}"
    )
    data_descriptions[0] += "" if fitted.rows is None else " (a working subset)"
    data_descriptions += [_format_count(count, f"{name} value") for name, count in counts.items() if count]
    distinct_dataset = dataset.select_distinct_rows()[0]
    data_descriptions += (
        [] if len(distinct_dataset) == len(Y) else [_format_count(len(Y) - len(distinct_dataset), "duplicate row")]
    )
    data_descriptions += (
        []
        if distinct_dataset.outputs.groups is None
        else [_format_count(len(np.unique(distinct_dataset.outputs.groups)), "group")]
    )
    families = Counter(family.name for family in fitted.model.families).most_common()
    findings = [
        f"{name}: {value}".removeprefix("reason: ") for name, value in fitted.findings.items() if type(value) is str
    ]
    statistics = ", ".join(f"{name} {value:.6g}" for name, value in _round_diagnostics(posterior.diagnostics).items())
    draw_description = f"{_format_count(chain_count, 'chain')} of " * (chain_count > 1) + _format_count(
        draw_count, "draw"
    )
    lines = {
        "Data": ", ".join(data_descriptions),
        "Marginals": "; ".join([_format_setting(marginals), *findings]),
        "Families": ", ".join(f"{name} ({count})" for name, count in families),
        "Inference": f"{posterior.method.upper()}, {draw_description}" + f" ({statistics})" * bool(statistics),
        "Converged": f"NO. {posterior.problem}" if posterior.problem else "yes",
        "Warning": describe_miscalibration(fitted.scores, Y),
        "Dependence": ", ".join([_format_setting(dependence), *structure_descriptions]),
        "Strongest": pair_description,
        "Gain": f"{log_score_difference:.3f} ± {standard_error:.3f} nats a row over independent outputs, "
        f"on {_format_count(scored_row_count, 'training row')}. "
        "The copula was fitted to them, so this is optimistic; cp.compare gives the held-out gain."
        if pair_description
        else "none: " + ("the outputs are independent given the features" if len(tasks) > 1 else "there is one output"),
    }
    paragraphs = [
        textwrap.fill(line, _WIDTH, initial_indent=name.ljust(_INDENT), subsequent_indent=" " * _INDENT, max_lines=4)
        for name, line in lines.items()
        if line
    ]
    coefficients = create_coefficient_table(fitted, dataset)
    is_external = isinstance(marginals, ExternalForecasts)
    paragraphs += ["", _format_task_table(tasks, "on the training forecasts" if is_external else "out of sample")]
    if len(coefficients):
        paragraphs += ["", _format_coefficient_table(coefficients)]
    elif fitted.model.families and len(X.columns) and not is_external:
        paragraphs += ["", "These marginals have no single table of coefficients. Use model.estimate_effects(feature)."]
    return Summary("\n".join(paragraphs), tasks, log_score_difference, standard_error, coefficients)


def _format_coefficient_table(coefficients: pd.DataFrame) -> str:
    is_point_estimate = coefficients["sd"].isna().all()
    details = "point estimates" if is_point_estimate else "95% interval"
    title = f"Coefficients, on the scale of the link ({details}):"
    if (total_count := len(coefficients)) > _MAX_DISPLAYED_COEFFICIENTS:
        is_intercept = coefficients.index.get_level_values("term") == INTERCEPT
        z_statistics = np.where(is_intercept, -1, (coefficients["mean"] / coefficients["sd"]).abs().fillna(0))
        coefficients = coefficients.iloc[
            np.sort(np.argsort(-z_statistics, kind="stable")[:_MAX_DISPLAYED_COEFFICIENTS])
        ]
        selection = "" if is_point_estimate else ", by |mean| / sd"
        title = f"{len(coefficients)} of {total_count:,} coefficients{selection} (link scale; {details}; "
        title += "see .coefficients):"
    labels = pd.MultiIndex.from_tuples([(_truncate(task), _truncate(term)) for task, term in coefficients.index])
    displayed_coefficients = coefficients.set_axis(labels).dropna(axis=1, how="all")
    return f"{title}\n{displayed_coefficients.to_string(float_format='{:.4g}'.format)}"


def _create_task_table(fitted: FittedMarginals, Y: Observations) -> pd.DataFrame:
    observed_mask = ~np.isnan(Y.values)
    observation_counts = observed_mask * Y.frequencies[:, None]
    lower, upper = ndtr(fitted.scores)
    with np.errstate(
        all="ignore"
    ):  # A discrete or censored value counts by the fraction of its levels that is covered.
        fraction = (np.clip(upper, 0.05, 0.95) - np.clip(lower, 0.05, 0.95)) / (upper - lower)
    covered_fractions = np.where(upper - lower > 1e-12, fraction, np.abs(fitted.scores.upper) < ndtri(0.95))
    columns = {
        "family": [family.name for family in fitted.model.families] or "custom",
        "observed": observation_counts.sum(0).astype(int),
        "log_score": np.average(np.where(observed_mask, fitted.log_scores, 0), 0, observation_counts),
        "coverage": np.average(covered_fractions, 0, observation_counts),
    }
    return pd.DataFrame(columns, pd.Index(list(Y.columns.names), name="task", tupleize_cols=False))


def _format_task_table(tasks: pd.DataFrame, validation: str) -> str:
    title = f"Outputs, {validation} (coverage of the central 90% interval):"
    if len(tasks) > _MAX_DISPLAYED_TASKS:
        title = (
            f"The {_MAX_DISPLAYED_TASKS} worst calibrated of {len(tasks)} outputs, "
            f"{validation} (90% interval; see .tasks):"
        )
        coverage_errors = np.abs(tasks["coverage"].to_numpy() - 0.9) * np.sqrt(tasks["observed"].to_numpy())
        tasks = tasks.iloc[np.argsort(-coverage_errors, kind="stable")[:_MAX_DISPLAYED_TASKS]]
    displayed_tasks = tasks.set_axis([_truncate(name) for name in tasks.index])
    return (
        f"{title}\n{displayed_tasks.to_string(formatters={'log_score': '{:.3f}'.format, 'coverage': '{:.0%}'.format})}"
    )


def _estimate_dependence_gain(
    dependence: DependenceModel, scores: Scores, X: Table, Y: Observations
) -> tuple[float, float, int]:
    """Return the mean log ratio of the copula to independence, its standard error, and the count of rows scored."""
    pair_count = len(Y.columns) ** 2
    max_row_count = int(np.clip(_MAX_PAIRS // pair_count, 100, _MAX_ROWS))
    row_indices = resample_row_indices(Y, max_row_count)
    row_indices = row_indices[~np.isnan(Y.values).all(1)[row_indices]]
    row_indices = row_indices[_select_evenly(len(row_indices), max_row_count)]
    chunk_differences = []
    chunk_size = choose_chunk_size(len(row_indices), pair_count)
    for start in range(0, len(row_indices), chunk_size):
        chunk_row_indices = row_indices[start : start + chunk_size]
        lower = scores.lower[chunk_row_indices]
        upper = scores.upper[chunk_row_indices]
        exact_mask = lower >= upper
        independent_log_mass = compute_normal_log_mass(
            np.where(exact_mask, -np.inf, lower), np.where(exact_mask, np.inf, upper)
        ).sum(1)
        chunk_differences.append(
            dependence.copula(X.values[chunk_row_indices]).log_measure(np.minimum(lower, upper), upper)
            - independent_log_mass
        )
    log_score_differences = np.concatenate(chunk_differences)
    folds = FoldAssignment(len(Y), Y.groups).select_rows(row_indices)
    return (
        float(log_score_differences.mean()),
        folds.estimate_standard_error(log_score_differences, _ERROR_BLOCK_COUNT),
        len(row_indices),
    )


def _describe_dependence(dependence: DependenceModel, X: Table, Y: Observations) -> tuple[list[str], str]:
    """Return phrases on the fitted copula, and its strongest pairs, which are none for independent outputs."""
    names = Y.columns.names
    first_indices, second_indices = np.triu_indices(len(Y.columns), 1)
    features = X.values[_select_evenly(len(X), int(np.clip(2**16 // len(names) ** 2, 8, 64)))]
    copula = dependence.copula(features)
    tau = copula.kendall_tau()[:, first_indices, second_indices]
    phrases = list[str]()
    if not (np.abs(tau) > 1e-9).any() and np.isinf(copula.degrees_of_freedom):
        return phrases, ""
    is_varying = np.ptp(tau, axis=0).max(initial=0) > 1e-9
    phrases.append("changing with the input" if is_varying else "the same at every input")
    if copula.has_precision:
        precision = np.asarray(dependence.create_graph_copula(features).precision())
        edge_mask = (np.abs(precision[:, first_indices, second_indices]) > 1e-9).any(0)
        phrases.append(f"{edge_mask.sum():,} of {_format_count(len(edge_mask), 'edge')}")
    if getattr(dependence, "local_refinement_", None) is not None:
        phrases.append("a dense correction by kernel regression")
    if isinstance(copula, CopulaMixture):
        phrases.append(f"a mixture over {copula.component_count} periods")
    if np.isfinite(copula.degrees_of_freedom):
        phrases.append(f"Student-t tails with {copula.degrees_of_freedom:.3g} degrees of freedom")
    pair_descriptions = [
        f"{_truncate(names[first_indices[pair_index]])} & {_truncate(names[second_indices[pair_index]])} "
        + (
            f"{tau[:, pair_index].min():.2f} to {tau[:, pair_index].max():.2f}"
            if is_varying
            else f"{tau[0, pair_index]:.2f}"
        )
        for pair_index in np.argsort(-np.abs(tau).mean(0), kind="stable")[:_MAX_DISPLAYED_PAIRS]
    ]
    return phrases, f"{', '.join(pair_descriptions)} (Kendall's tau)"


def _select_evenly(total: int, count: int) -> np.ndarray:
    """Return at most `count` evenly spaced indices below `total`."""
    return np.arange(min(count, total)) * total // min(count, total)


def _round_diagnostics(diagnostics: dict[str, float]) -> dict[str, float]:
    return {name: round(value) if abs(value) >= 100 else float(f"{value:.3g}") for name, value in diagnostics.items()}


def _format_setting(value: Any) -> str:
    """Return a parameter's `value` on one short line, without the seed that the estimator gave it."""
    if callable(value):
        return f"your function {getattr(value, '__name__', type(value).__name__)}"
    if not isinstance(value, str) and "random_state" in value.get_params():
        value = type(value)(**value.get_params(deep=False) | {"random_state": None})
    return _truncate(" ".join(repr(value).split()), 80)


def _truncate(name: object, width: int = _NAME_WIDTH) -> str:
    return text if len(text := str(name)) <= width else f"{text[: width - 3]}..."


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
