"""The built-in learners of each task's location."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from copula_ppl._numerics.ridge import Ridge
from copula_ppl.marginals.kernels import MIN_NOISE_VARIANCE, EncodedFeatures, Forest, MaternKernel, average_kernels
from copula_ppl.marginals.stacking._processes import BaggedProcess, SharedProcess
from copula_ppl.marginals.stacking._warp import LogWarp
from copula_ppl.storage import register_state


@register_state("stacking.location_learners")
@dataclass(frozen=True)
class LocationLearners:
    """The learners of `Ensemble.learner_names`. All but `linear` predict the warped outputs.

    The defaults are those of a file that predates the field.

    Attributes
    ----------
    processes
        Each task's separate Gaussian process, or None where the shared one, or else `warped_linear`, replaces it.
    residual_forest, residual_scale
        A forest of the processes' standardised residuals, and their (task,) standard deviation.
    blend_weights
        The (task, learner) least-squares weights.
    shared_processes
        The processes of all tasks under one kernel: one for each set of observed rows.
    task_kernels
        A single-term kernel of each task that was screened for a separate process, and None for the others.
    has_compressed_inputs
        Whether `warped_linear` takes the compressed features, and not the standardised ones.
    """

    warps: tuple[LogWarp, ...]
    linear: Ridge
    warped_linear: Ridge
    processes: tuple[BaggedProcess | None, ...]
    forest: Forest
    residual_forest: Forest
    residual_scale: np.ndarray
    blend_weights: np.ndarray
    shared_processes: tuple[SharedProcess, ...] = ()
    task_kernels: tuple[MaternKernel | None, ...] = ()
    boosted_trees: Forest | None = None
    has_compressed_inputs: bool = False

    def __call__(self, features: EncodedFeatures) -> np.ndarray:
        """Return the (row, task, learner) locations."""
        points = features.compressed
        linear_means = self.warped_linear(points if self.has_compressed_inputs else features.standardised)
        shared_means = linear_means.copy()
        for task_indices, process in self.shared_processes:
            shared_means[:, task_indices] = process.predict_means(points)
        process_means = shared_means.copy()
        for task_indices, process in self.list_processes()[len(self.shared_processes) :]:
            process_means[:, task_indices] = process.predict_means(points)
        corrected_means = process_means + self.residual_scale * self.residual_forest(points)
        warped_means = [linear_means, process_means, self.forest(points), corrected_means]
        if self.boosted_trees is not None:
            warped_means += [shared_means, self.boosted_trees(points)]
        return stack_locations(self.linear(features.standardised), self.warps, warped_means)

    def list_processes(self) -> list[SharedProcess]:
        """Return the shared processes, and then the separate ones."""
        return [
            *self.shared_processes,
            *(SharedProcess(np.array([task]), process) for task, process in enumerate(self.processes) if process),
        ]

    def blend_locations(self, locations: np.ndarray) -> np.ndarray:
        """Return the (row, task) weighted mean of (row, task, learner) `locations`."""
        return (locations * self.blend_weights).sum(-1)

    def get_task_kernels(self) -> list[MaternKernel]:
        """Return each task's single-term kernel. A task without one gets the others' average."""
        kernels = self.task_kernels or [
            process and average_kernels([bag.kernel for bag in process.bags if isinstance(bag.kernel, MaternKernel)])
            for process in self.processes
        ]
        fallback_kernel = average_kernels([kernel for kernel in kernels if kernel is not None])
        return [
            fallback_kernel._replace(noise_variance=scale**2 + MIN_NOISE_VARIANCE) if kernel is None else kernel
            for kernel, scale in zip(kernels, self.residual_scale, strict=True)
        ]

    def compute_log_jacobians(self, locations: np.ndarray) -> np.ndarray:
        """Return the log ratio of an error to its warped value, at the (row, task) `locations`."""
        return np.stack(
            [-np.log(warp.compute_derivative(locations[:, task])) for task, warp in enumerate(self.warps)], 1
        )


def stack_locations(linear_means: np.ndarray, warps: Sequence[LogWarp], warped_means: list[np.ndarray]) -> np.ndarray:
    """Return the (row, task, learner) locations: `linear_means`, and then each of `warped_means` unwarped."""
    stacked_means = np.stack(warped_means, -1)
    return np.dstack(
        [linear_means, np.stack([warp.apply_inverse(stacked_means[:, task]) for task, warp in enumerate(warps)], 1)]
    )
