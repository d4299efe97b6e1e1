"""The stack's Gaussian processes, with predictions that are held out from the kernels' hyperparameters too."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh, lapack

from copula_ppl._runtime.executor import get_executor
from copula_ppl.marginals.kernels import (
    Kernel,
    MaternKernel,
    PosteriorMean,
    compute_local_variance,
    compute_predictive_variance,
    condition_mean,
    invert_covariance,
)
from copula_ppl.marginals.stacking._process_kernels import (
    MAX_SMALL_ROWS,
    ProcessKernels,
    TaskKernel,
    TaskScreening,
    search_process_kernels,
)
from copula_ppl.storage import register_state

MAX_EXACT_ROWS = 3500
_MAX_EXACT_COST = 5
"""An exact fit is cubic in the rows. All processes together may cost as much as this many of the largest size."""

_INDUCING_COST = 4e9
_MIN_TOTAL_INDUCING_COUNT = 550
_INDUCING_COUNT_BOUNDS = (300, 1000)
"""The inducing points keep `process_count * row_count * inducing_count**2` near this cost, or near that of one process
with the minimum count if that is higher, and stay within these bounds."""

_INDUCING_REFERENCE_ROWS = 50_000
"""Beyond this many rows, the number of inducing points grows as the square root of the rows."""

_PIVOT_CANDIDATE_COUNT = 1000
_MAX_PIVOT_COUNT = 400
_MAX_OMITTED_FRACTION = 0.01
"""A smooth kernel needs few inducing points: those of a pivoted Cholesky factorisation that leaves each of so many
candidate rows at most this fraction of the noise variance."""

_NOISE_FACTORS = (1 / 16, 1 / 4, 1.0, 4.0, 16.0, 128.0, 2048.0)
_LOG_NOISE_FACTOR_PRIOR_SCALE = 2.0
"""Held-out blocks choose a factor of the kernel's noise variance for each combination of the tasks. The combinations
differ in their signal, and the likelihood mistakes the noise of serially dependent rows for signal."""

_MAX_TUNED_EXACT_ROWS = 1200
"""That choice needs an eigendecomposition, which would dominate an exact fit to more rows."""

_MIN_ROWS_PER_AXIS = 20
_COVARIANCE_SHRINKAGE = 0.02
"""The rows per task that suffice to estimate the combinations, and the inflation of the errors' variances."""

_MAX_VARIANCE_ROWS = 4000
_THINNED_VARIANCE_ROWS = 200
"""In a larger task the predictive variance is mostly noise, and a few rows suffice to show where the data end."""

_MAX_GLOBAL_VARIANCE_ROWS = 700
"""The rows on which the global variance is conditioned. Its cost for each prediction is quadratic in them."""

_SCREENING_TASK_COUNT = 4
"""Of over twice this many tasks, so many get a kernel first. The rest get one only if one of those needs it."""

_MAX_SEPARATE_FRACTION = 0.7
"""If more tasks than this have a better kernel, the others' searches have probably stopped at a local mode."""

_MIN_NONLINEARITY = 1.015
"""Outliers and serial dependence mislead the likelihood. So a separate process also needs the linear learner's held-out
error to exceed that of a nonlinear one by this factor."""

_NOISE_EXPONENT = 2.4
"""A variance is the square of a scale. The exponent exceeds 2 because the learnt log scales are shrunk toward zero."""

_MIN_LOG_SCALE_STD = 0.2
"""Log scales that vary less make a weighted fit under about a quarter more efficient: `exp((2.4 * 0.2)**2) = 1.26`."""

_MAX_SEPARATE_METRIC_VALUES = 400_000
"""A scale regression in a separate metric needs its own basis. If the separate processes have more values than this in
all, every task's regression uses the shared metric."""

_MAX_REFIT_ROWS = 1500
"""A weighted refit doubles the cost of conditioning, which dominates a fit to more rows."""


class ProcessData(NamedTuple):
    """Some tasks that are observed in the rows of `row_mask`, and those rows."""

    task_indices: np.ndarray
    row_mask: np.ndarray
    X: np.ndarray
    Y: np.ndarray
    folds: np.ndarray
    rng: np.random.Generator


@register_state("stacking.noise_multiplier")
class NoiseMultiplier(NamedTuple):
    """The factor of a process's noise variance, as a function of a row's learnt log scale. The default is 1."""

    exponent: float = 0.0
    log_normaliser: float = 0.0

    @classmethod
    def from_log_scales(cls, log_scales: np.ndarray) -> NoiseMultiplier:
        """Return the multiplier whose mean over the (row,) `log_scales` is 1."""
        return cls(_NOISE_EXPONENT, float(np.log(np.exp(_NOISE_EXPONENT * log_scales).mean())))

    def __call__(self, log_scales: np.ndarray) -> np.ndarray:
        return np.exp(self.exponent * log_scales - self.log_normaliser)


@register_state("stacking.task_process")
class BaggedProcess(NamedTuple):
    """The average of a few posterior means, and the training rows, `variance_points`, that give its variance.

    The means predict the tasks times the (task, column) `axes`, or the tasks themselves if that is None. Only
    a file of formats 1 to 3 has several means.
    """

    bags: tuple[PosteriorMean, ...]
    variance_points: np.ndarray
    noise_multiplier: NoiseMultiplier = NoiseMultiplier()
    axes: np.ndarray | None = None

    def predict_means(self, X: np.ndarray) -> np.ndarray:
        """Return the (row, task) means."""
        means = np.mean([bag(X) for bag in self.bags], 0).reshape(len(X), -1)
        return means if self.axes is None else means @ np.linalg.inv(self.axes)

    def add_rows(self, X: np.ndarray, Y: np.ndarray, log_scales: np.ndarray) -> BaggedProcess:
        """Return the process also conditioned on the (row, task) `Y`. Its mean replaces a missing value."""
        if (incomplete_mask := np.isnan(Y).any(1)).any():
            Y = Y.copy()
            values = Y[incomplete_mask]
            Y[incomplete_mask] = np.where(np.isnan(values), self.predict_means(X[incomplete_mask]), values)
        columns = Y if self.axes is None else Y @ self.axes
        row_factors = self.noise_multiplier(log_scales)
        return self._replace(
            bags=tuple(bag.add_rows(X, columns, bag.kernel.noise_variance * row_factors) for bag in self.bags)
        )

    def compute_precisions(self) -> list[np.ndarray]:
        """Return the `precisions` argument of `predict_log_stds`, which costs far more than a few rows' predictions."""
        return [invert_covariance(bag.kernel, self.variance_points[self._global_rows]) for bag in self.bags]

    def predict_log_stds(
        self, X: np.ndarray, folds: np.ndarray | None = None, precisions: Sequence[np.ndarray] = ()
    ) -> np.ndarray:
        """Return the (row, 2) log predictive standard deviations: given evenly spaced training rows, and the nearest.

        If `X` is the training rows, their `folds` give the held-out values.
        """
        local_folds = None
        global_folds = None
        if folds is not None:
            local_folds = folds[_select_variance_rows(len(folds))], folds
            global_folds = local_folds[0][self._global_rows], folds
        global_points = self.variance_points[self._global_rows]
        bag_variances = [
            compute_predictive_variance(bag.kernel, global_points, X, global_folds, precision)
            for bag, precision in zip_longest(self.bags, precisions)
        ]
        global_variances = np.mean(bag_variances, 0)
        local_variances = global_variances
        if len(self.variance_points) > _MAX_GLOBAL_VARIANCE_ROWS:
            local_variances = compute_local_variance(self.bags[0].kernel, self.variance_points, X, local_folds)
        return np.log(np.c_[global_variances, local_variances]) / 2

    @property
    def _global_rows(self) -> slice:
        return slice(None, None, -(-len(self.variance_points) // _MAX_GLOBAL_VARIANCE_ROWS))


@register_state("stacking.shared_process")
class SharedProcess(NamedTuple):
    """The process of the tasks `task_indices`."""

    task_indices: np.ndarray
    process: BaggedProcess


class ProcessFit(NamedTuple):
    """A process, and its held-out predictions of `data.Y`."""

    data: ProcessData
    process: BaggedProcess
    held_out_means: np.ndarray
    kernels: ProcessKernels


class ProcessFits(NamedTuple):
    """The fits of all tasks under one kernel, those of some single tasks, and each screened task's kernel."""

    shared_fits: list[ProcessFit]
    task_fits: list[ProcessFit]
    task_kernels: tuple[MaternKernel | None, ...]

    def refit_with_varying_noise(self, log_scales: np.ndarray) -> ProcessFits:
        """Return the fits under noise with these (row, task) `log_scales`, each if its weighted error is lower."""
        fits = get_executor().map_local(lambda fit: _refit_process(fit, log_scales), self.shared_fits + self.task_fits)
        return ProcessFits(fits[: len(self.shared_fits)], fits[len(self.shared_fits) :], self.task_kernels)

    def get_relevances(self) -> list[np.ndarray]:
        """Return each task's (feature,) relevances: those of its separate process if affordable, or the shared ones."""
        is_affordable = sum(fit.data.Y.size for fit in self.task_fits) <= _MAX_SEPARATE_METRIC_VALUES
        relevances = {
            task: np.asarray(fit.process.bags[0].kernel.relevance)
            for fit in self.shared_fits + (self.task_fits if is_affordable else [])
            for task in fit.data.task_indices
        }
        return [relevances[task] for task in sorted(relevances)]

    def stack_held_out_means(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (row, task) means of the shared fits, and those with each task fit in its task's column."""
        means = np.empty((2, len(points), len(self.task_kernels)))
        for fits, fit_means in ((self.shared_fits, means), (self.task_fits, means[1:])):
            for data, process, held_out_means, _ in fits:
                columns = np.empty((len(points), len(data.task_indices)))
                columns[data.row_mask] = held_out_means
                # The model reads the location at point masses too, where a substitute would reveal which rows they are.
                if not data.row_mask.all():
                    columns[~data.row_mask] = process.predict_means(points[~data.row_mask])
                fit_means[..., data.task_indices] = columns
        return means[0], means[1]


def group_tasks(keys: Sequence[bytes]) -> list[np.ndarray]:
    """Return the indices of the tasks of each distinct one of `keys`."""
    groups: dict[bytes, list[int]] = {}
    for task, key in enumerate(keys):
        groups.setdefault(key, []).append(task)
    return list(map(np.array, groups.values()))


def fit_processes(
    points: np.ndarray,
    Y: np.ndarray,
    folds: np.ndarray,
    linear_errors: np.ndarray,
    nonlinearities: np.ndarray,
    effective_fraction: float,
    rng: np.random.Generator,
) -> ProcessFits:
    """Return the processes of the (row, task) `Y`, which has NaN for missing values.

    `linear_errors` are the (task,) standard deviations of a linear learner's held-out errors, and `nonlinearities`
    their ratios to a forest's. `effective_fraction` is the effective sample size over the row count.
    """
    observed_mask = ~np.isnan(Y)
    task_count = Y.shape[1]

    def select_data(task_indices: np.ndarray) -> ProcessData:
        row_mask = observed_mask[:, task_indices[0]]
        X = points if row_mask.all() else points[row_mask]
        return ProcessData(task_indices, row_mask, X, Y[np.ix_(row_mask, task_indices)], folds[row_mask], *rng.spawn(1))

    kernels = search_process_kernels(points, Y, folds, rng)
    groups = [select_data(indices) for indices in group_tasks([mask.tobytes() for mask in observed_mask.T])]
    shared_fits = map_processes(
        lambda data: _fit_process(data, kernels, len(groups) / effective_fraction, _NOISE_FACTORS), groups, len(Y)
    )

    def screen_tasks(task_indices: np.ndarray) -> dict[int, TaskKernel]:
        arguments: dict[int, tuple[TaskScreening, np.ndarray]] = {}
        for data, process, *_ in shared_fits:
            if len(columns := np.flatnonzero(np.isin(data.task_indices, task_indices))):
                factors = _NOISE_FACTORS if _has_tuned_noise(len(data.Y), process.bags[0].precision is None) else (1.0,)
                screening = TaskScreening.from_rows(data.X, kernels.kernel, factors, data.rng)
                arguments |= {data.task_indices[column]: (screening, data.Y[:, column]) for column in columns}
        results = get_executor().map_local(lambda item: TaskScreening.search_task_kernel(*item), arguments.values())
        return dict(zip(arguments, results, strict=True))

    nonlinearities = nonlinearities.copy()
    for data, _, held_out_means, _ in shared_fits:
        ratios = linear_errors[data.task_indices] / ((data.Y - held_out_means).std(0) + 1e-12)
        nonlinearities[data.task_indices] = np.maximum(nonlinearities[data.task_indices], ratios)
    task_order = np.argsort(-nonlinearities, kind="stable")
    if task_count > 2 * _SCREENING_TASK_COUNT:
        task_order = task_order[(np.linspace(0, 1, _SCREENING_TASK_COUNT) ** 2 * (task_count - 1)).round().astype(int)]
    results = screen_tasks(task_order)
    is_eligible = (nonlinearities > _MIN_NONLINEARITY) & (task_count > 1)
    if any(result.is_better and is_eligible[task] for task, result in results.items()):
        results |= screen_tasks(np.setdiff1d(np.flatnonzero(is_eligible), task_order))
    better_mask = np.array([task in results and results[task].is_better for task in range(task_count)])
    better_mask |= better_mask.mean() > _MAX_SEPARATE_FRACTION
    tasks = [select_data(task_indices) for task_indices in np.argwhere(better_mask & is_eligible)]
    task_kernels = get_executor().map_local(
        lambda data: search_process_kernels(data.X, data.Y, data.folds, data.rng, small_term_count=1), tasks
    )
    task_fits = map_processes(
        lambda item: _fit_process(*item, len(tasks), (1.0,)), list(zip(tasks, task_kernels, strict=True)), len(Y)
    )
    return ProcessFits(
        shared_fits, task_fits, tuple(results[task].kernel if task in results else None for task in range(task_count))
    )


def map_processes[S, T](function: Callable[[S], T], items: Sequence[S], row_count: int) -> list[T]:
    """Apply `function` to `items`: in parallel, or sequentially if a mesh shards each one's `row_count` rows."""
    if len(items) == 1 or (row_count > MAX_EXACT_ROWS and get_executor().is_sharding(row_count)):
        return list(map(function, items))
    return get_executor().map_local(function, items)


def _fit_process(
    data: ProcessData, kernels: ProcessKernels, cost_divisor: float, noise_factors: Sequence[float]
) -> ProcessFit:
    """Return the fit at the best `noise_factors`, within the cost limits over `cost_divisor`."""
    inducing_points = _choose_inducing_points(data, kernels.kernel, cost_divisor)
    if not _has_tuned_noise(len(data.Y), inducing_points is None):
        noise_factors = (1.0,)
    return _condition_process(data, kernels, inducing_points, np.array(noise_factors), np.ones(len(data.Y)))


def _refit_process(fit: ProcessFit, log_scales: np.ndarray) -> ProcessFit:
    data, process, _, kernels = fit
    log_scales = log_scales[np.ix_(data.row_mask, data.task_indices)].mean(1)
    if log_scales.std() < _MIN_LOG_SCALE_STD or len(log_scales) > _MAX_REFIT_ROWS:
        return fit
    noise_multiplier = NoiseMultiplier.from_log_scales(log_scales)
    row_factors = noise_multiplier(log_scales)
    inducing_points = None if process.bags[0].precision is None else process.bags[0].points
    weighted_fit = _condition_process(
        data, kernels, inducing_points, np.unique(process.bags[0].noise_factors), row_factors
    )
    return min(
        fit,
        weighted_fit._replace(process=weighted_fit.process._replace(noise_multiplier=noise_multiplier)),
        key=lambda candidate: np.log((1 / row_factors) @ (candidate.held_out_means - data.Y) ** 2 + 1e-300).sum(),
    )


def _condition_process(
    data: ProcessData,
    kernels: ProcessKernels,
    inducing_points: np.ndarray | None,
    factors: np.ndarray,
    row_factors: np.ndarray,
) -> ProcessFit:
    """Return the fit with the kernel's noise variance multiplied by `row_factors`, and by the best `factors`."""
    row_count, task_count = data.Y.shape

    def condition(kernel: Kernel, noise_factors: np.ndarray) -> tuple[list[PosteriorMean], np.ndarray]:
        noise_variances = kernel.noise_variance * row_factors
        return condition_mean(kernel, data.X, data.Y, noise_variances, data.folds, inducing_points, list(noise_factors))

    held_out_means = np.empty((len(factors), *data.Y.shape))
    validation_kernels = kernels.validation_kernels or (kernels.kernel,)
    for part, kernel in enumerate(validation_kernels):
        means, predictions = condition(kernel, factors)
        validation_mask = data.folds % len(validation_kernels) == part
        held_out_means[:, validation_mask] = predictions[:, validation_mask]

    errors = (held_out_means - data.Y) / row_factors[:, None] ** 0.5
    is_rotated = len(factors) > 1 and 1 < task_count <= row_count / _MIN_ROWS_PER_AXIS
    axes = _find_canonical_axes(data.Y / row_factors[:, None] ** 0.5, errors) if is_rotated else np.eye(task_count)
    losses = row_count * np.log(((errors @ axes) ** 2).sum(1) + 1e-300)
    indices = (losses + (np.log(factors)[:, None] / _LOG_NOISE_FACTOR_PRIOR_SCALE) ** 2).argmin(0)
    columns = np.arange(task_count)
    held_out_means = (held_out_means @ axes)[indices, :, columns].T @ np.linalg.inv(axes)

    if kernels.validation_kernels:
        factors, indices = np.unique(factors[indices], return_inverse=True)
        means = condition(kernels.kernel, factors)[0]
    weights = ([mean.weights for mean in means] @ axes)[indices, :, columns].T
    mean = means[0]._replace(weights=weights, noise_factors=factors[indices])
    process = BaggedProcess((mean,), data.X[_select_variance_rows(row_count)], axes=axes if is_rotated else None)
    return ProcessFit(data, process, held_out_means, kernels)


def _has_tuned_noise(row_count: int, is_exact: bool) -> bool:
    return not is_exact or row_count <= _MAX_TUNED_EXACT_ROWS


def _find_canonical_axes(Y: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Return the (task, column) combinations of `Y` with uncorrelated signal and (factor, row, task) `errors`."""
    best_errors = errors[np.log((errors**2).sum(1) + 1e-300).sum(1).argmin()]
    scatter_matrix = best_errors.T @ best_errors
    scatter_matrix += np.diag(_COVARIANCE_SHRINKAGE * scatter_matrix.diagonal() + 1e-12)
    return eigh(Y.T @ Y, scatter_matrix)[1]


def _choose_inducing_points(data: ProcessData, kernel: Kernel, cost_divisor: float) -> np.ndarray | None:
    """Return rows of `data.X`, as few as `kernel` needs and the cost allows, or None for an exact fit."""
    row_count = len(data.Y)
    if row_count <= min(MAX_SMALL_ROWS, MAX_EXACT_ROWS):
        return None
    points = data.X[data.rng.permutation(row_count)[:MAX_EXACT_ROWS]]
    scale = max(row_count / _INDUCING_REFERENCE_ROWS, 1) ** 0.5
    covariance = kernel.compute_noisy_covariance(points[:_PIVOT_CANDIDATE_COUNT], 0.0)
    tolerance = _MAX_OMITTED_FRACTION * kernel.noise_variance / scale**2
    factor, pivots, rank, _ = lapack.dpstrf(covariance.T, tolerance, lower=True, overwrite_a=True)
    if rank <= _MAX_PIVOT_COUNT:
        return points[pivots[:rank] - 1]
    if row_count <= MAX_EXACT_ROWS and cost_divisor * row_count**3 <= _MAX_EXACT_COST * MAX_EXACT_ROWS**3:
        return None
    count = (max(_INDUCING_COST / row_count, _MIN_TOTAL_INDUCING_COUNT**2) / cost_divisor) ** 0.5
    count = int(scale * np.clip(count, *_INDUCING_COUNT_BOUNDS))
    # Pivots cover the sparse regions, unless the kernel is too rough for that. Random rows cover the dense ones.
    pivot_count = min(count // 2, rank)
    if factor[pivot_count - 1, pivot_count - 1] ** 2 > kernel.noise_variance:
        return points[:count]
    pivot_indices = pivots[:pivot_count] - 1
    return points[np.r_[pivot_indices, np.setdiff1d(np.arange(len(points)), pivot_indices)[::-1]][:count]]


def _select_variance_rows(row_count: int) -> slice:
    return slice(None, None, 1 if row_count <= _MAX_VARIANCE_ROWS else -(-row_count // _THINNED_VARIANCE_ROWS))
