"""Scores of a joint prediction, in the form that scikit-learn's `scoring=` takes. Higher is better."""

import functools
import math
from collections.abc import Callable, Iterator
from numbers import Integral

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest
from sklearn.utils.validation import check_is_fitted

from copula_ppl._data.alignment import check_index_alignment
from copula_ppl._data.observations import Observations
from copula_ppl._data.tables import TableLike, read_censored
from copula_ppl._estimator import MultiTaskCopula
from copula_ppl._evaluation.splits import check_row_count, select_rows
from copula_ppl._runtime.executor import RandomState, create_generator
from copula_ppl._runtime.validation import check_count, check_number, is_called_by_scikit_learn

_MAX_CHUNK_ELEMENTS = 2**23
_MAX_CLIPPED_FRACTION = 0.5
"""The fraction of an output's exact values that a score of samples may clip to a censoring limit."""


def _create_metadata_request(scorer_name: str) -> MetadataRequest:
    request = MetadataRequest(owner=scorer_name)
    request.score.add_request(param="censored", alias=True)
    return request


def _request_censored[Scorer: Callable[..., float]](scorer: Scorer) -> Scorer:
    """Make metadata routing pass `censored` to `scorer`, which stays a function and so pickles by name."""
    vars(scorer)["get_metadata_routing"] = functools.partial(_create_metadata_request, scorer.__name__)
    return scorer


@_request_censored
def joint_log_score(
    estimator: BaseEstimator, X: TableLike | None, y: TableLike, censored: TableLike | None = None
) -> float:
    """Return the mean joint log density of the rows of `y`, in nats.

    Parameters
    ----------
    estimator
        A fitted `MultiTaskCopula`, or a pipeline or a search that ends in one.
    X, y
        The features and the outputs. Missing values in `y` are integrated out.
    censored
        A table like `y` of -1 (at most this value), 0 (exact) or 1 (more than it), or the scalar 0 if every value is
        exact. A censored value contributes its probability. scikit-learn passes it if metadata routing is enabled.

    Raises
    ------
    ValueError
        If scikit-learn calls the scorer without `censored`, on a model that was fitted with censored values.
    """
    check_index_alignment(X=X, Y=y, censored=censored)
    model, features = unwrap_estimator(estimator, X)
    censored = _resolve_censored(model, censored)
    return float(model.predict_dist(features).log_prob(y, censored).mean())


@_request_censored
def neg_energy_score(
    estimator: BaseEstimator,
    X: TableLike | None,
    y: TableLike,
    *,
    num_draws: int = 500,
    random_state: RandomState = 0,
    censored: TableLike | None = None,
) -> float:
    """Return the negative mean energy score, `E|Y - y| - E|Y - Y'| / 2`, estimated without bias.

    Each output is divided by its standard deviation in training, and missing values in `y` are left out of the
    distances.

    Parameters
    ----------
    estimator, X, y
        As for `joint_log_score`.
    num_draws, random_state
        The number of draws for each row, and their seed.
    censored
        As for `joint_log_score`. With a table, both `y` and the draws are clipped at each output's tightest censoring
        limits among the training rows and these rows. This threshold-weighted energy score is proper.

    Raises
    ------
    ValueError
        As for `joint_log_score`; or if more than half of an output's exact values lie beyond those limits, as when
        the censoring time differs by row.
    """
    chunks = _sample_standardized_chunks(estimator, X, y, num_draws, random_state, censored)
    return -float(np.concatenate([compute_energy_scores(_subtract_observed(*chunk)) for chunk in chunks]).mean())


@_request_censored
def neg_crps(
    estimator: BaseEstimator,
    X: TableLike | None,
    y: TableLike,
    *,
    num_draws: int = 500,
    random_state: RandomState = 0,
    censored: TableLike | None = None,
) -> float:
    """Return the negative continuous ranked probability score, averaged over the observed entries of `y`.

    It is the energy score of each output alone, in its training standard deviations, so it ignores the copula. The
    estimate is unbiased, and the arguments are those of `neg_energy_score`.
    """
    total_score, entry_count = 0.0, 0
    for draws, targets in _sample_standardized_chunks(estimator, X, y, num_draws, random_state, censored):
        total_score += compute_crps(_subtract_observed(draws, targets)).sum()
        entry_count += int(np.count_nonzero(~np.isnan(targets)))
    if not entry_count:
        raise ValueError("Y has no observed value to score.")
    return float(-total_score / entry_count)


@_request_censored
def neg_variogram_score(
    estimator: BaseEstimator,
    X: TableLike | None,
    y: TableLike,
    *,
    num_draws: int = 500,
    random_state: RandomState = 0,
    censored: TableLike | None = None,
    p: float = 0.5,
) -> float:
    """Return the negative mean variogram score, the sum over ordered pairs of `(E|Y_i - Y_j|^p - |y_i - y_j|^p)^2`.

    It responds to the dependence more than the energy score does. Each output is standardised by its mean and its
    standard deviation in training, and a pair with a missing value is left out. The estimate is unbiased.

    Parameters
    ----------
    estimator, X, y, num_draws, random_state, censored
        As for `neg_energy_score`.
    p
        The positive order.
    """
    check_number("p", p)
    scores = []
    for draws, targets in _sample_standardized_chunks(estimator, X, y, num_draws, random_state, censored):
        if targets.shape[1] < 2:
            raise ValueError("The variogram score compares pairs of outputs, but Y has one. Use cp.neg_crps.")
        scores.append(_compute_variogram_scores(draws, targets, p))
    return -float(np.concatenate(scores).mean())


def _sample_standardized_chunks(
    estimator: BaseEstimator,
    X: TableLike | None,
    y: TableLike,
    num_draws: int,
    random_state: RandomState,
    censored: TableLike | None,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the (draw, row, task) draws and the (row, task) targets of chunks of rows, clipped and standardised."""
    check_count("num_draws", num_draws, minimum=2)
    rng = create_generator(random_state)
    check_index_alignment(X=X, Y=y, censored=censored)
    model, features = unwrap_estimator(estimator, X)
    censored = _resolve_censored(model, censored)
    training_outputs = model._dataset.outputs
    values = training_outputs.columns.read(y, "Y", allow_missing=True).values
    check_row_count(features, len(values))
    limits = (-np.inf, np.inf) if censored is None else _find_censoring_limits(training_outputs, values, censored)
    means = np.nanmean(training_outputs.values, 0)
    stds = np.nanstd(training_outputs.values, 0)
    stds = np.where(stds > 0, stds, 1)
    chunk_count = min(math.ceil(values.size * num_draws / _MAX_CHUNK_ELEMENTS), len(values))
    for row_indices in np.array_split(np.arange(len(values)), chunk_count):
        draws = model.predict_dist(select_rows(features, row_indices)).sample(num_draws, rng)
        yield (np.clip(draws, *limits) - means) / stds, (np.clip(values[row_indices], *limits) - means) / stds


def _subtract_observed(draws: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return `draws` less `targets`, and zero where a target is missing."""
    return np.where(np.isnan(targets), 0, draws - targets)


def _compute_variogram_scores(draws: np.ndarray, targets: np.ndarray, p: float) -> np.ndarray:
    """Return the (row,) scores. Subtracting the variance of a mean over the draws removes the bias of its square."""
    scores = np.zeros(len(targets))
    for task in range(1, targets.shape[1]):
        powers, target_powers = (np.abs(array[..., :task] - array[..., task, None]) ** p for array in (draws, targets))
        scores += 2 * np.nansum((powers.mean(0) - target_powers) ** 2 - powers.var(0, ddof=1) / len(draws), 1)
    return scores


def compute_crps(errors: np.ndarray) -> np.ndarray:
    """Return the unbiased CRPS of each entry, from independent (draw, ...) draws less their targets."""
    draw_count = len(errors)
    rank_weights = (2 * np.arange(1, draw_count + 1) - draw_count - 1) / (draw_count * (draw_count - 1))
    return np.abs(errors).mean(0) - np.tensordot(rank_weights, np.sort(errors, 0), 1)


def compute_energy_scores(errors: np.ndarray) -> np.ndarray:
    """Return the (row,) energy scores of independent (draw, row, entry) draws less their targets."""
    pairwise_distances = np.linalg.norm(errors - np.roll(errors, 1, 0), axis=-1).mean(0)
    return np.linalg.norm(errors, axis=-1).mean(0) - pairwise_distances / 2


def unwrap_estimator(
    estimator: BaseEstimator, X: TableLike | None, argument: str = "estimator"
) -> tuple[MultiTaskCopula, TableLike | None]:
    """Return the fitted model inside a pipeline or a search, and its features. Errors name it `argument`."""
    if isinstance(estimator, Pipeline):
        return unwrap_estimator(estimator[-1], estimator[:-1].transform(X) if len(estimator) > 1 else X, argument)
    if hasattr(estimator, "best_estimator_"):
        return unwrap_estimator(estimator.best_estimator_, X, argument)
    if not isinstance(estimator, MultiTaskCopula):
        raise ValueError(f"{argument} must be a MultiTaskCopula, or a pipeline that ends in one, got {estimator!r}.")
    check_is_fitted(estimator)
    return estimator, X


def _resolve_censored(model: MultiTaskCopula, censored: TableLike | None) -> TableLike | None:
    """Return the table of censoring codes, or None if the scored values are known to be exact."""
    if isinstance(censored, Integral) and censored == 0:
        return None
    if censored is None and model._is_fitted_with_censored() and is_called_by_scikit_learn():
        raise ValueError(
            "The model was fitted with censored, but scikit-learn did not pass censored to the scorer, so censored "
            "values would be scored as exact. Call sklearn.set_config(enable_metadata_routing=True) and "
            "model.set_fit_request(censored=True), pass the codes under the name censored, and use the scorer without "
            "a wrapper; or use cp.compare. If every scored value is exact, pass "
            "scoring=functools.partial(scorer, censored=0)."
        )
    return censored


def _find_censoring_limits(
    training_outputs: Observations, values: np.ndarray, censored: TableLike
) -> tuple[np.ndarray, np.ndarray]:
    """Return the widest (task,) lower and upper limits at which every value, censored or exact, is known if clipped.

    The training rows count too: limits that depended on which scored values are censored would make the score improper.
    """
    tables = [
        (training_outputs.values, training_outputs.censored),
        (values, read_censored(censored, training_outputs.columns, values)),
    ]
    all_values = np.concatenate([table for table, _ in tables])
    all_codes = np.concatenate([np.zeros(table.shape) if codes is None else codes for table, codes in tables])
    lower = all_values.max(0, where=all_codes < 0, initial=-np.inf)
    upper = all_values.min(0, where=all_codes > 0, initial=np.inf)
    exact_mask = (all_codes == 0) & ~np.isnan(all_values)
    clipped_counts = (exact_mask & ((all_values < lower) | (all_values > upper))).sum(0)
    uninformative_mask = (clipped_counts > _MAX_CLIPPED_FRACTION * exact_mask.sum(0)) | (lower >= upper)
    if uninformative_mask.any():
        task = uninformative_mask.argmax()
        raise ValueError(
            f"censored has limits that vary too much by row for this score: clipping column "
            f"{training_outputs.columns.names[task]!r} to [{lower[task]:g}, {upper[task]:g}] would discard most of its "
            "information. Use cp.joint_log_score."
        )
    return lower, upper
