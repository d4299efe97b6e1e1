"""The kernels of the stack's Gaussian processes: one for all tasks, and others for the tasks that it fits badly.

One smoother for all tasks gives them correlated errors, which the copula can use, and needs one factorisation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from copula_ppl.marginals.kernels import Kernel, KernelSearch, MaternKernel

MAX_SMALL_ROWS = 700
_MIN_VALUES_PER_PARAMETER = 50
_VALIDATION_KERNEL_COUNT = 3
"""On few rows, with fewer values per hyperparameter, a kernel fits over 2% of the noise variance. Held-out predictions
then come from kernels that omit their folds."""

_MAX_SINGLE_SUBSET_ROWS = 600
_SUBSET_ROW_COUNT = 384
_SMALL_SUBSET_ROW_COUNT = 256
"""The rows of one term of the likelihood: in a small table, in a larger one, and in a small table's screening."""

_MAX_EVALUATIONS = 32
_VALIDATION_EVALUATIONS = 8
_SEARCH_TOLERANCE = 0.004
"""The limits of a search. The tolerance, in nats a value, ends that of a noisy table early."""

_MIN_COMPLETE_FRACTION = 0.6
_SUFFICIENT_COMPLETE_ROWS = 800
"""A task joins the shared search if the rows that are complete remain this fraction of the first task's, or so many."""

_MAX_COMPONENTS = 16
_ROWS_PER_COMPONENT = 12
_MIN_COMPONENT_VARIANCE = 1e-3
"""The search uses the tasks' leading principal components, whose covariance its rows must suffice to estimate."""

_MAX_MIXED_FEATURES = 32
_MIXING_SCALE = 0.025
"""The prior scale of a kernel's mixing is this times the square root of the values per entry."""

_MIN_ROW_IMPROVEMENT = 0.02
_MIN_FEATURE_IMPROVEMENT = 0.4
_MAX_FREE_FEATURES = 24
"""A task gets a separate process if its kernel beats the shared one by these nats per row, plus those per feature,
which it gains by chance. The prior of further features' relevances is too narrow for that."""


class TaskKernel(NamedTuple):
    """A task's single-term kernel, and whether it is clearly better than the shared kernel."""

    kernel: MaternKernel
    is_better: bool


class ProcessKernels(NamedTuple):
    """The kernel of a process, and any `k` validation kernels, of which number `i` omits the folds `i` modulo `k`."""

    kernel: Kernel
    validation_kernels: tuple[Kernel, ...] = ()


def search_process_kernels(
    X: np.ndarray, Y: np.ndarray, folds: np.ndarray, rng: np.random.Generator, small_term_count: int = 2
) -> ProcessKernels:
    """Return the kernels of all tasks of `Y`, which has NaN for missing values.

    They have two Matern terms, or `small_term_count` on few rows.
    """
    row_mask, task_mask = _select_complete_entries(~np.isnan(Y))
    X, folds, components = X[row_mask], folds[row_mask], _compute_components(Y[row_mask][:, task_mask])
    if len(X) <= MAX_SMALL_ROWS:
        search = KernelSearch(X, components, rng, small_term_count, _MAX_SINGLE_SUBSET_ROWS)
        search.minimise_loss(_MAX_EVALUATIONS, _SEARCH_TOLERANCE)
        if components.size >= _MIN_VALUES_PER_PARAMETER * len(search.log_parameters):
            return ProcessKernels(search.kernel)
        subsets = [np.flatnonzero(folds % _VALIDATION_KERNEL_COUNT != part) for part in range(_VALIDATION_KERNEL_COUNT)]
        kernels = (
            search.refit_on_rows(rows, _VALIDATION_EVALUATIONS) if len(rows) else search.kernel for rows in subsets
        )
        return ProcessKernels(search.kernel, tuple(kernels))
    search = KernelSearch(X, components, rng, 2, _SUBSET_ROW_COUNT)
    search.minimise_loss(_MAX_EVALUATIONS // 3, _SEARCH_TOLERANCE)
    for _ in range(1 if len(X) < 5 * _SUBSET_ROW_COUNT or Y.shape[1] == 1 else 2):
        search.add_neighbour_subset()
    if 1 < X.shape[1] <= _MAX_MIXED_FEATURES:
        value_count = sum(map(len, search.subset_indices)) * components.shape[1]
        search.enable_mixing(_MIXING_SCALE * value_count**0.5 / X.shape[1])
    search.minimise_loss(_MAX_EVALUATIONS * 2 // 3, _SEARCH_TOLERANCE)
    return ProcessKernels(search.kernel)


class TaskScreening(NamedTuple):
    """A random subset `X` of some tasks' rows, with the eigendecomposition of the shared kernel's covariance there.

    `noise_variances` are those that the shared process can choose from.
    """

    row_indices: np.ndarray
    X: np.ndarray
    shared_kernel: Kernel
    noise_variances: np.ndarray
    eigenvalues: np.ndarray
    eigenvectors: np.ndarray

    @classmethod
    def from_rows(
        cls, X: np.ndarray, shared_kernel: Kernel, noise_factors: Sequence[float], rng: np.random.Generator
    ) -> TaskScreening:
        subset_size = _SMALL_SUBSET_ROW_COUNT if len(X) <= MAX_SMALL_ROWS else _SUBSET_ROW_COUNT
        row_indices = rng.permutation(len(X))[:subset_size]
        eigenvalues, eigenvectors = np.linalg.eigh(shared_kernel.compute_noisy_covariance(X[row_indices], 0.0))
        noise_variances = shared_kernel.noise_variance * np.array(noise_factors)
        return cls(row_indices, X[row_indices], shared_kernel, noise_variances, eigenvalues, eigenvectors)

    def search_task_kernel(self, y: np.ndarray) -> TaskKernel:
        """Return the kernel of the task with the (row,) outputs `y`, compared with the shared one at its best scale."""
        y = y[self.row_indices]
        variances = np.maximum(self.eigenvalues, 0) + self.noise_variances[:, None]
        scales = ((y @ self.eigenvectors) ** 2 / variances).mean(1) + 1e-12
        shared_losses = (1 + np.log(scales[:, None] * variances)).sum(1) / 2
        index = shared_losses.argmin()
        shared_kernel = self.shared_kernel
        initial_variances = np.r_[np.sum(shared_kernel[1]), shared_kernel.linear_variance, self.noise_variances[index]]
        search = KernelSearch(self.X, y, np.random.default_rng(0))
        search.log_parameters = np.log(np.r_[shared_kernel.relevance, scales[index] * initial_variances])
        improvement = shared_losses[index] - search.minimise_loss(_MAX_EVALUATIONS // 2, _SEARCH_TOLERANCE)
        kernel = MaternKernel.from_log_parameters(search.log_parameters)
        threshold = _MIN_ROW_IMPROVEMENT * len(y) + _MIN_FEATURE_IMPROVEMENT * min(self.X.shape[1], _MAX_FREE_FEATURES)
        return TaskKernel(kernel, improvement > threshold)


def _select_complete_entries(observed_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (row,) and (task,) masks of a large complete part of the (row, task) `observed_mask`."""
    row_counts = observed_mask.sum(0)
    min_row_count = min(_MIN_COMPLETE_FRACTION * row_counts.max(), _SUFFICIENT_COMPLETE_ROWS)
    row_mask = np.ones(len(observed_mask), bool)
    task_mask = np.zeros(len(row_counts), bool)
    for task in np.argsort(-row_counts, kind="stable"):
        if (row_mask & observed_mask[:, task]).sum() >= min_row_count:
            row_mask &= observed_mask[:, task]
            task_mask[task] = True
    return row_mask, task_mask


def _compute_components(Y: np.ndarray) -> np.ndarray:
    """Return the leading (row, component) principal components of the standardised `Y`, with unit mean squares."""
    variances, axes = np.linalg.eigh(Y.T @ Y / len(Y))
    count = min(_MAX_COMPONENTS, len(Y) // _ROWS_PER_COMPONENT, (variances > _MIN_COMPONENT_VARIANCE).sum())
    return (Y @ axes / np.sqrt(np.maximum(variances, _MIN_COMPONENT_VARIANCE)))[:, -max(count, 1) :]
