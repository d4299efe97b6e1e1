"""The search for the posterior mode of a kernel's hyperparameters, in NumPy, which needs no compilation.

For a covariance `S` and `a = inv(S) y`, the negative log likelihood has the differential `tr((inv(S) - a a') dS) / 2`.
"""

import copy
from collections.abc import Sequence

import numpy as np
from scipy.optimize import OptimizeResult, minimize

from copula_ppl._numerics.linear_algebra import invert_with_log_determinant
from copula_ppl._runtime.executor import get_executor
from copula_ppl.marginals.kernels._hyperparameters import (
    MIN_RELEVANCE_DEVIATION,
    PRIOR_LOG_VARIANCES,
    compute_prior_log_relevance,
    compute_relevance_prior_scale,
)
from copula_ppl.marginals.kernels._kernel import (
    MIN_NOISE_VARIANCE,
    Kernel,
    MaternKernel,
    TwoScaleKernel,
    compute_linear_covariance,
    compute_matern_terms,
    compute_squared_distances,
)

_LOG_VARIANCE_PRIOR_SCALES = np.array([2, 2, 3])
_LOG_VARIANCE_STEP_SCALES = np.array([1.0, 1.5, 0.6])
_MEAN_RELEVANCE_PRIOR_SCALE = 1.5
"""The prior scales of the log variances, and of a term's mean log relevance. They only rule out extremes."""

_LOCAL_LOG_RELEVANCE_OFFSET = 1.0
_LOCAL_LOG_VARIANCE_OFFSET = -3.0
"""A priori, the second Matern term has about a third of the first one's length scales and 5% of its variance."""

_SUBSET_ROW_COUNT = 400
"""The search's cost is cubic in the rows. Above 1.5 times this many, it uses subsets of this size."""

_CLUSTER_COUNT = 16
"""A subset of neighbours consists of this many clusters."""

_MAX_SECOND_START_NOISE = 0.1
_MAX_SECOND_START_FEATURES = 12
"""A smaller noise variance may be fine structure, which has its own mode. Only few features can resolve it."""

_TASK_COVARIANCE_PRIOR_ROWS = 1
"""The weight of the identity in the tasks' covariance, which would otherwise absorb the scale of the kernel."""

_LOG_PARAMETER_BOUNDS = (-30, 12)
_SHARED_STEP_SCALE = 0.3
"""Each term has one more coordinate in the search, in these units, that moves all its log relevances together."""

_MAX_MIXING_STEP_SCALE = 0.2

_MAX_FLOAT32_VARIANCE_RATIO = 5e3
"""Up to this ratio of the prior variance to the noise, float32 halves the time and is accurate enough for a search."""

_FAILURE_LOSS = 1e10


def compute_negative_log_likelihood(
    kernel: Kernel, subsets: Sequence[tuple[np.ndarray, np.ndarray]]
) -> tuple[float, np.ndarray]:
    """Return the loss of independent `(X, Y)` subsets, up to a constant, and its gradient.

    Several columns of `Y` are matrix normal, with the (task, task) covariance profiled out. The gradient is in the log
    relevances, the log variances, and any entries of `kernel.mixing`. The (row, row) matrices have the dtype of `X`.
    """
    mixing = kernel.mixing if isinstance(kernel, TwoScaleKernel) else None
    relevances, variances = np.atleast_2d(kernel[0]), np.atleast_1d(kernel[1])
    relevance_gradient = np.zeros(relevances.shape)
    variance_gradient = np.zeros(len(variances) + 2)
    mixing_gradient = np.zeros(0 if mixing is None else mixing.shape)
    task_count = subsets[0][1].size // len(subsets[0][1])
    loss = 0.0
    scatter_matrix = np.zeros((task_count, task_count))
    solutions = []
    for X, Y in subsets:
        term_points = kernel.scale_points(X) if isinstance(kernel, TwoScaleKernel) else [X * relevances[0]]
        scaled_points = [points.astype(X.dtype) for points in term_points]
        terms = list(map(compute_matern_terms, scaled_points, variances, strict=True))
        covariance = np.asarray(compute_linear_covariance(X, X, float(kernel.linear_variance)))
        for term_covariance, _ in terms:
            covariance += term_covariance
        covariance.flat[:: len(X) + 1] += kernel.noise_variance
        try:
            precision, log_determinant = invert_with_log_determinant(covariance)
        except np.linalg.LinAlgError:
            return _FAILURE_LOSS, np.zeros(relevances.size + variance_gradient.size + mixing_gradient.size)
        weights = precision @ Y.reshape(len(X), -1).astype(X.dtype)
        scatter_matrix += Y.T @ weights
        loss += task_count * log_determinant / 2
        solutions.append((X, scaled_points, terms, precision, weights))

    task_precision = np.eye(task_count)
    if task_count == 1:
        loss += scatter_matrix.item() / 2
    else:
        row_count = sum(len(X) for X, _ in subsets) + _TASK_COVARIANCE_PRIOR_ROWS
        task_precision = row_count * np.linalg.inv(scatter_matrix + _TASK_COVARIANCE_PRIOR_ROWS * task_precision)
        loss -= row_count * np.linalg.slogdet(task_precision)[1] / 2

    for X, scaled_points, terms, sensitivity, weights in solutions:
        sensitivity -= np.dot((weights @ task_precision / task_count).astype(X.dtype), weights.T)
        for index, (points, (term_covariance, factor)) in enumerate(zip(scaled_points, terms, strict=True)):
            factor *= sensitivity
            point_gradient = 5 / 3 * variances[index] * (factor @ points - factor.sum(1)[:, None] * points)
            if index == 0 and mixing is not None:
                points = X * relevances[0]
                mixing_gradient += points.T @ point_gradient
                point_gradient = point_gradient @ mixing.T
            relevance_gradient[index] += (points * point_gradient).sum(0)
            variance_gradient[index] += np.vdot(sensitivity, term_covariance) / 2
        variance_gradient[-2] += kernel.linear_variance / X.shape[1] * np.vdot(sensitivity @ X, X) / 2
        variance_gradient[-1] += np.trace(sensitivity) * (kernel.noise_variance - MIN_NOISE_VARIANCE) / 2
    return loss, task_count * np.concatenate([relevance_gradient.ravel(), variance_gradient, mixing_gradient.ravel()])


class KernelSearch:
    """The search for one kernel of all columns of `Y`, under a normal prior on the logarithms of its hyperparameters.

    Parameters
    ----------
    term_count
        The Matern terms: 1 for a `MaternKernel`, or 2 for a `TwoScaleKernel`.
    max_row_count
        The size of the random subset of rows. The default is all rows of a small table.

    Attributes
    ----------
    log_parameters
        The current estimate: each term's log relevances, and the log variances. For one term, this is the argument of
        `MaternKernel.from_log_parameters`. After `enable_mixing`, the entries of `mixing - identity` follow.
    subset_indices
        The rows of each subset of `X` and `Y`. The likelihood treats the subsets as independent.
    """

    def __init__(
        self,
        X: np.ndarray,
        Y: np.ndarray,
        rng: np.random.Generator,
        term_count: int = 1,
        max_row_count: int | None = None,
    ) -> None:
        self.X = X
        self.Y = Y
        self.rng = rng
        self.term_count = term_count
        row_count, feature_count = X.shape
        subset_size = max_row_count or (row_count if row_count <= 1.5 * _SUBSET_ROW_COUNT else _SUBSET_ROW_COUNT)
        is_small = row_count <= subset_size
        self.subset_indices = [np.arange(row_count) if is_small else rng.choice(row_count, subset_size, replace=False)]
        term_indices = np.arange(term_count)
        self.prior_mean = np.concatenate(
            [
                np.repeat(
                    compute_prior_log_relevance(feature_count) + _LOCAL_LOG_RELEVANCE_OFFSET * term_indices,
                    feature_count,
                ),
                PRIOR_LOG_VARIANCES[0] + _LOCAL_LOG_VARIANCE_OFFSET * term_indices,
                PRIOR_LOG_VARIANCES[1:],
            ]
        )
        self.relevance_prior_scale = compute_relevance_prior_scale(len(self.subset_indices[0]), feature_count)
        self.mixing_prior_scale = 1.0
        self.log_parameters = self.prior_mean.copy()

    @property
    def kernel(self) -> Kernel:
        return self._create_kernel(self.log_parameters)

    def fit_independently(self) -> float:
        """Search without regard to other tasks, and return the negative log posterior density at the mode."""
        feature_count = self.X.shape[1]
        loss = self.minimise_loss(16)
        if self.kernel.noise_variance < _MAX_SECOND_START_NOISE and feature_count <= _MAX_SECOND_START_FEATURES:
            first_mode = self.log_parameters
            # Start again at shorter length scales and less noise.
            self.log_parameters = self.prior_mean + np.r_[np.ones(feature_count), 0, 0, -3.5]
            if (second_loss := self.minimise_loss(16)) < loss:
                return second_loss
            self.log_parameters = first_mode
        return loss

    def refit_with_prior(self, relevance_offsets: np.ndarray, relevance_prior_scale: float) -> None:
        """Search again, with the (feature,) `relevance_offsets` added to the prior mean of the log relevances."""
        self.add_neighbour_subset()
        self.prior_mean = self.prior_mean + np.r_[relevance_offsets, 0, 0, 0]
        self.relevance_prior_scale = relevance_prior_scale
        self.minimise_loss(14)

    def refit_on_rows(self, row_indices: np.ndarray, max_evaluations: int) -> Kernel:
        """Return the kernel at the nearby mode for only these rows. The search itself is unchanged."""
        search = copy.copy(self)
        search.subset_indices = [row_indices]
        search.minimise_loss(max_evaluations)
        return search.kernel

    def add_neighbour_subset(self) -> None:
        """Add clusters of neighbours, since a random subset is too sparse to show short-range structure."""
        if (subset_size := len(self.subset_indices[0])) < len(self.Y):
            scaled_points = self.X * self.kernel.relevance
            distances = compute_squared_distances(
                scaled_points[self.rng.choice(len(scaled_points), _CLUSTER_COUNT)], scaled_points
            )
            cluster_size = subset_size // _CLUSTER_COUNT
            self.subset_indices.append(np.unique(np.argpartition(distances, cluster_size)[:, :cluster_size]))

    def enable_mixing(self, prior_scale: float) -> None:
        """Also search for the `mixing` of a `TwoScaleKernel`, whose entries have this scale around the identity."""
        self.mixing_prior_scale = prior_scale
        self.prior_mean, self.log_parameters = np.pad(
            [self.prior_mean, self.log_parameters], ((0, 0), (0, self.X.shape[1] ** 2))
        )

    def minimise_loss(self, max_evaluations: int, tolerance: float = 0.0) -> float:
        """Move `log_parameters` toward the mode, and return the negative log posterior density there.

        The search also ends when three iterations together improve it by less than `tolerance` nats a value.
        """
        feature_count = self.X.shape[1]
        relevance_count = self.term_count * feature_count
        mixing_count = len(self.log_parameters) - relevance_count - self.term_count - 2
        subsets = [(self.X[row_indices], self.Y[row_indices]) for row_indices in self.subset_indices]
        float32_subsets = [(X.astype(np.float32), Y) for X, Y in subsets]

        def expand_values(relevance_value: float, variance_values: np.ndarray, mixing_value: float) -> np.ndarray:
            counts = [relevance_count, self.term_count, 1, 1, mixing_count]
            return np.repeat([relevance_value, *variance_values, mixing_value], counts)

        prior_scales = expand_values(self.relevance_prior_scale, _LOG_VARIANCE_PRIOR_SCALES, self.mixing_prior_scale)
        # A diagonal preconditioner: a unit step changes the loss about equally along each axis.
        step_scales = expand_values(
            min(self.relevance_prior_scale, 1.0) * min(1.0, 3 / feature_count**0.5 + 0.3),
            _LOG_VARIANCE_STEP_SCALES,
            min(2 * self.mixing_prior_scale, _MAX_MIXING_STEP_SCALE),
        )
        relevance_masks = np.arange(len(step_scales)) // feature_count == np.arange(self.term_count)[:, None]

        def apply_step(step: np.ndarray) -> np.ndarray:
            shared_shift = _SHARED_STEP_SCALE * step[-self.term_count :] @ relevance_masks
            return self.log_parameters + step_scales * step[: -self.term_count] + shared_shift

        def compute_loss(step: np.ndarray) -> tuple[float, np.ndarray]:
            log_parameters = apply_step(step)
            kernel = self._create_kernel(np.clip(log_parameters, *_LOG_PARAMETER_BOUNDS))
            variance_ratio = kernel.compute_prior_variances(subsets[0][0]).mean() / kernel.noise_variance
            loss = _FAILURE_LOSS
            if variance_ratio < _MAX_FLOAT32_VARIANCE_RATIO:
                loss, gradient = compute_negative_log_likelihood(kernel, float32_subsets)
            if not loss < _FAILURE_LOSS:
                loss, gradient = compute_negative_log_likelihood(kernel, subsets)
            deviations = log_parameters - self.prior_mean
            mean_deviations = relevance_masks @ deviations @ relevance_masks / feature_count
            prior_gradient = (deviations - mean_deviations) / prior_scales**2
            prior_gradient += mean_deviations / feature_count / _MEAN_RELEVANCE_PRIOR_SCALE**2
            gradient += prior_gradient
            step_gradient = np.concatenate([step_scales * gradient, _SHARED_STEP_SCALE * relevance_masks @ gradient])
            return loss + deviations @ prior_gradient / 2, step_gradient

        losses = []

        def check_progress(intermediate_result: OptimizeResult) -> None:
            losses.append(intermediate_result.fun)
            if len(losses) > 3 and losses[-4] - losses[-1] < tolerance * sum(Y.size for _, Y in subsets):
                raise StopIteration

        options = {
            "maxfun": max_evaluations,
            "maxiter": max_evaluations,
            "ftol": 1e-4 * len(self.Y) / self.Y.size,
            "gtol": 0.3,
            "maxcor": 20,
        }
        initial_step = np.zeros(len(step_scales) + self.term_count)
        result = minimize(
            compute_loss, initial_step, jac=True, method="L-BFGS-B", callback=check_progress, options=options
        )
        self.log_parameters = np.clip(apply_step(result.x), *_LOG_PARAMETER_BOUNDS)
        return float(result.fun)

    def _create_kernel(self, log_parameters: np.ndarray) -> Kernel:
        if self.term_count == 1:
            return MaternKernel.from_log_parameters(log_parameters)
        feature_count = self.X.shape[1]
        log_relevances, log_variances, mixing = np.split(log_parameters, [2 * feature_count, 2 * feature_count + 4])
        variances = np.exp(log_variances)
        return TwoScaleKernel(
            np.exp(log_relevances).reshape(2, -1),
            variances[:2],
            variances[2],
            variances[3] + MIN_NOISE_VARIANCE,
            np.eye(feature_count) + mixing.reshape(feature_count, -1) if mixing.size else None,
        )


def search_kernels(searches: Sequence[KernelSearch]) -> None:
    """Run each task's search, then repeat it with the relevances shrunk toward the others', as far as they agree."""
    get_executor().map_local(KernelSearch.fit_independently, searches)
    log_relevances = np.array([search.log_parameters[:-3] for search in searches])
    log_relevances -= log_relevances.mean(1, keepdims=True)
    max_scale = searches[0].relevance_prior_scale
    for search, task_log_relevances in zip(searches, log_relevances, strict=True):
        offsets = (log_relevances.sum(0) - task_log_relevances) / len(searches)
        # The first search shrank the relevances, so their disagreement is inflated to compensate.
        scale = MIN_RELEVANCE_DEVIATION + 1.5 * (task_log_relevances - offsets).std()
        search.refit_with_prior(offsets, min(max_scale, scale))
