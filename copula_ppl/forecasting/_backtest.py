"""Rolling-origin evaluation of a forecaster, beside a naive forecast."""

from collections.abc import Hashable
from numbers import Integral
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.base import clone

from copula_ppl._data.alignment import check_index_alignment
from copula_ppl._data.tables import TableLike, read_frame
from copula_ppl._evaluation.scorers import compute_crps, compute_energy_scores
from copula_ppl._runtime.executor import CHUNK_ELEMENTS, RandomState, create_generator, create_progress_bar
from copula_ppl._runtime.validation import check_count, check_number
from copula_ppl.forecasting._forecaster import Forecaster
from copula_ppl.forecasting._timeline import is_dated, read_shared_index

_DEFAULT_START = 0.75


class _NaiveForecast(NamedTuple):
    """Each task's value `lags` steps earlier, or its training mean where its lag is zero, with its training errors.

    `errors` is (origin, step, task), with zero at missing values, and `scale` is the one-step mean absolute error.
    """

    lags: np.ndarray
    mean: np.ndarray
    errors: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, Y: np.ndarray, periods: list[int], horizon: int) -> _NaiveForecast:
        """Choose among the mean, the last value and the seasonal values by their one-step absolute errors."""
        frame = pd.DataFrame(Y)
        lags = np.array([0, 1, *(period for period in periods if 2 * (period + horizon) <= len(Y))])
        errors = [(frame - (frame.ffill().shift(lag) if lag else frame.mean())).abs().mean() for lag in lags]
        scale = np.nanmin(errors, 0)
        naive = cls(lags[np.nanargmin(errors, 0)], np.nanmean(Y, 0), Y, np.where(scale > 0, scale, 1))
        origins = np.arange(max(naive.lags.max(), 1), len(Y) - horizon + 1)
        if not len(origins):
            raise ValueError(f"horizon={horizon} must be less than the {len(Y)} rows before start.")
        targets = Y[origins[:, None] + np.arange(horizon)]
        return naive._replace(errors=np.nan_to_num(targets - naive.predict_paths(Y, origins, horizon)))

    def predict_paths(self, Y: np.ndarray, origins: np.ndarray, horizon: int) -> np.ndarray:
        """Return the (origin, step, task) point forecasts from the rows of `Y` before each of `origins`."""
        filled = pd.DataFrame(Y).ffill().fillna(pd.Series(self.mean)).to_numpy()
        lags = np.maximum(self.lags, 1)
        rows = origins[:, None, None] - lags + np.arange(horizon)[:, None] % lags
        return np.where(self.lags > 0, filled[rows, np.arange(len(lags))], self.mean)

    def compute_log_densities(self, Y: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the one-step log densities of `rows`, with normal errors. Missing values are integrated out."""
        errors = self.errors[:, 0] / self.scale
        covariance = (errors.T @ errors + np.eye(len(self.scale))) / (len(errors) + 1)
        residuals = (Y[rows] - self.predict_paths(Y, rows, 1)[:, 0]) / self.scale
        result = np.zeros(len(rows))
        patterns, pattern_indices = np.unique(~np.isnan(residuals), return_inverse=True, axis=0)
        for index, mask in enumerate(patterns):
            if mask.any():
                normal = stats.multivariate_normal(cov=covariance[mask][:, mask])
                row_mask = pattern_indices == index
                result[row_mask] = normal.logpdf(residuals[row_mask][:, mask]) - np.log(self.scale[mask]).sum()
        return result


def backtest(
    forecaster: Forecaster,
    Y: TableLike,
    X: TableLike | None = None,
    start: Hashable = _DEFAULT_START,
    horizon: int = 1,
    refit_every: int | None = None,
    *,
    window: int | None = None,
    level: float = 0.9,
    tail_level: float = 0.01,
    num_draws: int = 1000,
    random_state: RandomState = 0,
) -> pd.DataFrame:
    """Forecast the next `horizon` rows from every origin, using only the rows before it, and score the forecasts.

    Parameters
    ----------
    forecaster
        A `Forecaster`. Its settings are used, and it is not changed.
    Y, X
        The whole series and their features, as for `Forecaster.fit`.
    start
        The first row to forecast: a date, an integer position (negative from the end), or a fraction of the rows.
    horizon
        The number of steps of each forecast.
    refit_every
        The number of origins between warm refits, or None to fit once and then only update the state.
    window
        The number of latest rows that each fit uses, or None for all earlier ones.
    level, tail_level
        The level of the central intervals, and the probability of each tail.
    num_draws, random_state
        The number of paths at each origin, and their seed.

    Returns
    -------
    pd.DataFrame
        A row for each `origin`, which is the label of the first forecast row. Each score is a mean over the steps and
        the observed tasks, and has a `naive_` counterpart.

        - `log_score`: the joint log density of the rows over `horizon`. Higher is better.
        - `crps`, `energy_score`: of single values and of whole paths, in units of the naive forecast's one-step mean
          absolute error. Lower is better.
        - `coverage`, `total_coverage`: the fraction of values, and of each task's totals over the steps, inside the
          central interval.
        - `lower_exceedance`, `upper_exceedance`: the fraction of values in each tail.

        The naive forecast is each task's last value, last seasonal value or mean, whichever was best in training. Its
        paths add resampled training errors, and its density is normal, which is not comparable for a discrete task.
    """
    if not isinstance(forecaster, Forecaster):
        raise ValueError(f"forecaster must be a cp.Forecaster, got {type(forecaster).__name__}.")
    check_count("horizon", horizon)
    check_count("num_draws", num_draws, minimum=2)
    for name, count in (("refit_every", refit_every), ("window", window)):
        if count is not None:
            check_count(name, count)
    check_number("level", level, high=1.0)
    check_number("tail_level", tail_level, high=0.5)
    rng = create_generator(random_state)
    outputs, features = _read_frames(Y, X)
    first_origin = _find_start_position(start, outputs.index)
    stop = len(outputs) - horizon + 1
    if not 0 < first_origin < stop:
        raise ValueError(
            f"start={start!r} must leave rows to fit before it, and horizon={horizon} rows from it. It is row "
            f"{first_origin} of {len(outputs)}."
        )

    def select_rows(first_row: int, stop_row: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        return outputs.iloc[first_row:stop_row], features.iloc[first_row:stop_row]

    model = clone(forecaster).set_params(warm_start=True)
    naive = None
    frames = []
    with create_progress_bar("Backtest", stop - first_origin, "origin") as progress_bar:
        for fit_origin in range(first_origin, stop, refit_every or stop):
            training_outputs, training_features = select_rows(max(fit_origin - (window or stop), 0), fit_origin)
            model.fit(training_outputs, None if X is None else training_features)
            values = model._fit.dataset.outputs.columns.read(outputs, "Y", allow_missing=True).values
            if naive is None:
                periods = [round(season.period) for season in model._fit.structure.known.seasons]
                naive = _NaiveForecast.fit(values[:fit_origin], periods, horizon)
            fit_stop = min(fit_origin + (refit_every or stop), stop)
            chunk_size = max(CHUNK_ELEMENTS // (num_draws * horizon * values.shape[1]), 1)
            for first_row in range(fit_origin, fit_stop, chunk_size):
                origins = np.arange(first_row, min(first_row + chunk_size, fit_stop))
                rows = np.arange(first_row, origins[-1] + horizon)
                Y_new, X_new = select_rows(rows[0], rows[-1] + 1)
                joint = model.predict_dist(Y_new, X_new)
                if horizon == 1:
                    draws = joint.sample(num_draws, rng)[:, :, None]
                    model.update(Y_new, X_new)
                else:
                    draws = np.empty((num_draws, len(origins), horizon, values.shape[1]))
                    for index, origin in enumerate(origins):
                        X_future = features.iloc[origin : origin + horizon]
                        draws[:, index] = model.sample_paths(horizon, num_draws, X_future, rng)
                        model.update(*select_rows(origin, origin + 1))
                error_indices = rng.integers(len(naive.errors), size=num_draws)
                naive_draws = naive.predict_paths(values, origins, horizon) + naive.errors[error_indices, None]
                targets = values[origins[:, None] + np.arange(horizon)] / naive.scale
                scores = {}
                for prefix, paths, log_densities in (
                    ("", draws, joint.log_prob(Y_new)),
                    ("naive_", naive_draws, naive.compute_log_densities(values, rows)),
                ):
                    scores[f"{prefix}log_score"] = np.convolve(log_densities, np.ones(horizon), "valid") / horizon
                    path_scores = _score_paths(paths / naive.scale, targets, level, tail_level)
                    scores |= {prefix + name: column for name, column in path_scores.items()}
                frame = pd.DataFrame(scores, outputs.index[origins].rename("origin"))
                frames.append(frame.where(frame["crps"].notna(), axis=0))
                progress_bar.update(len(origins))
    return pd.concat(frames)


def _read_frames(Y: TableLike, X: TableLike | None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the outputs and the features, which may have no columns, under one time index."""
    check_index_alignment(X=X, Y=Y)
    outputs = _name_columns(Y, "Y", "y")
    features = pd.DataFrame(index=outputs.index) if X is None else _name_columns(X, "X", "x")
    if len(features) != len(outputs):
        raise ValueError(f"X has {len(features)} rows, but Y has {len(outputs)}.")
    index = read_shared_index(Y, X, "Y", "X")
    index = pd.RangeIndex(len(outputs)) if index is None else index
    return outputs.set_axis(index), features.set_axis(index)


def _name_columns(table: TableLike, argument: str, prefix: str) -> pd.DataFrame:
    frame, is_named = read_frame(table, argument)
    return frame if is_named else frame.set_axis([f"{prefix}{index}" for index in range(frame.shape[1])], axis=1)


def _find_start_position(start: Hashable, index: pd.Index) -> int:
    if isinstance(start, Integral):
        return int(start) + len(index) * (int(start) < 0)
    if isinstance(start, float) and 0 < start < 1:
        return int(start * len(index))
    if is_dated(index) and start is not None and not isinstance(start, float):
        try:
            return int(index.slice_indexer(start).start)
        except KeyError, TypeError, ValueError:
            pass
    raise ValueError(f"start must be a date of a dated index, an integer position or a fraction, got {start!r}.")


def _score_paths(paths: np.ndarray, targets: np.ndarray, level: float, tail_level: float) -> dict[str, np.ndarray]:
    """Return the (origin,) scores of (draw, origin, step, task) `paths` at the (origin, step, task) `targets`."""
    draw_count, origin_count = paths.shape[:2]
    observed_mask = ~np.isnan(targets)
    errors = np.where(observed_mask, paths - targets, 0)
    counts = observed_mask.sum((1, 2))
    energy_scores = compute_energy_scores(errors.reshape(draw_count, origin_count, -1))
    central_range = (1 - level) / 2, (1 + level) / 2

    def average_observed(values: np.ndarray, mask: np.ndarray = observed_mask) -> np.ndarray:
        return np.where(counts, (values * mask).sum((1, 2)) / np.maximum(mask.sum((1, 2)), 1), np.nan)

    total_errors = errors.sum(2, keepdims=True)
    return {
        "crps": average_observed(compute_crps(errors)),
        "energy_score": energy_scores / np.sqrt(np.maximum(counts, 1)),
        "coverage": average_observed(_compute_rank_probability(errors, *central_range)),
        "total_coverage": average_observed(
            _compute_rank_probability(total_errors, *central_range), observed_mask.any(1, keepdims=True)
        ),
        "lower_exceedance": average_observed(_compute_rank_probability(errors, 0, tail_level)),
        "upper_exceedance": average_observed(_compute_rank_probability(errors, 1 - tail_level, 1)),
    }


def _compute_rank_probability(errors: np.ndarray, lower: float, upper: float) -> np.ndarray:
    """Return the probability that a target's rank among its draws is between two levels, with ties broken at random.

    `errors` are the (draw, ...) draws less their targets.
    """
    first = (errors < 0).sum(0) / (len(errors) + 1)
    last = ((errors <= 0).sum(0) + 1) / (len(errors) + 1)
    return (np.clip(last, lower, upper) - np.clip(first, lower, upper)) / (last - first)
