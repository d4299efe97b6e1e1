"""`cp.GaussianProcess`: its settings, and the choice between the collapsed and the latent form."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.expansion import find_identifying_patterns
from copula_ppl._runtime.validation import check_choice, check_count, get_memory_limit
from copula_ppl.families import Family, FamilyLike, Warped, get_task_choices, resolve_families
from copula_ppl.inference import Inference
from copula_ppl.marginals._base import FittedMarginals, Marginals, WarmStart, fit_distinct_rows
from copula_ppl.marginals._response import Response
from copula_ppl.marginals.gaussian_process._basis import (
    InitialKernelFit,
    NoiseBasis,
    create_shared_kernel,
    estimate_log_parameters,
)
from copula_ppl.marginals.gaussian_process._collapsed_fit import (
    MIN_SAMPLE_COUNT,
    CollapsedFitOptions,
    fit_collapsed_model,
)
from copula_ppl.marginals.gaussian_process._latent import fit_latent_model
from copula_ppl.marginals.kernels import FeatureEncoding, estimate_level_effects
from copula_ppl.marginals.linear._marginals import ROWS_PER_SCALE_FEATURE
from copula_ppl.storage import register_state

MAX_EXACT_ELEMENTS = 2**26 + 2**24
MAX_EXACT_ROWS = 4000
"""`method="auto"` is exact while the tasks' covariances have this many elements in all, and no task has more rows."""

_DEFAULT_INDUCING_COUNT = 800
_DEFAULT_FUNCTION_COUNT = 160
"""The default size of the approximation for normal noise, and for other families."""

_MIN_VARYING_SCALE_ROWS = 30
_TEMPORARY_MATRIX_COUNT = 10
"""The allowance for temporary copies of the largest covariance, in the estimate of the required memory."""


@register_state("gaussian_process.gaussian_process")
@dataclass(repr=False, eq=False)
class GaussianProcess(Marginals):
    """A Gaussian process for each task: a Matern 5/2 kernel with a length scale per feature, plus a linear term.

    If every task has normal noise, possibly after a warp, the function is integrated out and only the hyperparameters
    are inferred, under a prior that ties them across tasks. Otherwise, and for censored values, the function is a sum
    of basis functions whose weights are inferred, at length scales from an initial fit with normal noise.

    A row that duplicates another in every feature and output counts once, unless that could be a coincidence.

    Parameters
    ----------
    family
        `"auto"`, a name, an object from `cp.families`, or a dict of these by task name. An `"auto"` continuous task
        gets a learnt warp and heavy tails.
    tasks
        `"hierarchical"`: each task has a separate function and kernel. `"kronecker"`: the functions share one kernel
        and are correlated, by a learnt task similarity. It needs normal noise, and has no approximation.
    scale
        `"constant"`, or `"varying"` for a noise scale that is a smooth function of the features. `"auto"` varies it
        given five rows per feature, except in the Kronecker form.
    method
        `"exact"`; `"approximate"`, whose cost is linear in the rows; or `"auto"`, which chooses by the data's size.
    num_inducing
        The size of the approximation: 800 inducing points for normal noise by default, and else up to 160 functions.
    """

    family: FamilyLike = "auto"
    tasks: str = "hierarchical"
    scale: str = "auto"
    method: str = "auto"
    num_inducing: int | None = None

    def fit_marginals(
        self, dataset: Dataset, inference: Inference, rng: np.random.Generator, warm_start_from: WarmStart | None = None
    ) -> FittedMarginals:
        self.check_settings()
        if dataset.outputs.weights is not None and find_identifying_patterns(dataset.features) is not None:
            raise ValueError(
                "sample_weight repeats rows whose features no other row has, and cp.GaussianProcess would infer from "
                "their equal outputs that there is no noise. Use cp.Stack() or cp.Linear()."
            )
        return fit_distinct_rows(partial(self._fit_dataset, inference=inference, rng=rng), self.family, dataset)

    def check_settings(self) -> None:
        """Raise ValueError for an invalid parameter or combination of parameters."""
        check_choice("tasks", self.tasks, ("hierarchical", "kronecker"))
        check_choice("scale", self.scale, ("auto", "constant", "varying"))
        check_choice("method", self.method, ("auto", "exact", "approximate"))
        if self.num_inducing is not None:
            check_count("num_inducing", self.num_inducing)
        if self.tasks == "kronecker" and self.method == "approximate":
            raise ValueError("tasks='kronecker' has no approximation. Use tasks='hierarchical' or method='auto'.")

    def _fit_dataset(self, dataset: Dataset, inference: Inference, rng: np.random.Generator) -> FittedMarginals:
        X = dataset.features
        Y = dataset.outputs
        row_counts = (~np.isnan(Y.values)).sum(0)
        is_kronecker = self.tasks == "kronecker"
        is_dense = is_kronecker and bool(row_counts.min() < len(Y) or self.scale == "varying")
        self._check_memory(np.array([row_counts.sum()]) if is_dense else row_counts[:1] if is_kronecker else row_counts)
        families, calibrated_mask = self._resolve_families(dataset)
        normal_mask = calibrated_mask | list(map(_has_normal_noise, families))
        # The Kronecker form predicts a missing value from the other tasks, so it ignores informative missingness.
        normal_mask &= ~Y.censored_task_mask if is_kronecker else Y.standard_likelihood_mask
        if is_kronecker and not normal_mask.all():
            task = normal_mask.argmin()
            raise ValueError(
                f"tasks='kronecker' needs normal, lognormal or warped normal noise and no censored values, but column "
                f"{Y.columns.names[task]!r} of Y has the family {families[task].name!r} or is censored. Set its "
                "family, or use tasks='hierarchical'."
            )

        initial_fit = self._create_initial_fit(dataset, families, row_counts.mean(), rng)
        uses_all_rows = self.method == "exact"
        if not normal_mask.all():
            function_count = int(row_counts.max())
            if not uses_all_rows:
                function_count = int(min(function_count, self.num_inducing or _DEFAULT_FUNCTION_COUNT))
            truncate_basis = not uses_all_rows and self.num_inducing is None
            return fit_latent_model(initial_fit, function_count, truncate_basis, X, Y, inference, rng)
        is_small = row_counts @ row_counts <= MAX_EXACT_ELEMENTS and row_counts.max() <= MAX_EXACT_ROWS
        is_exact = uses_all_rows or is_kronecker or (self.method == "auto" and is_small)
        inducing_count = None if is_exact else self.num_inducing or _DEFAULT_INDUCING_COUNT
        options = CollapsedFitOptions(is_kronecker, is_dense, uses_all_rows, inducing_count, calibrated_mask)
        return fit_collapsed_model(initial_fit, options, X, Y, inference, rng)

    def _create_initial_fit(
        self, dataset: Dataset, families: list[Family], mean_row_count: float, rng: np.random.Generator
    ) -> InitialKernelFit:
        X = dataset.features
        response, linked_outputs = Response.from_data(families, X, dataset.outputs, shared_units=False)
        encoding = FeatureEncoding.from_table(X)
        points = encoding(X.values).compressed
        levels = estimate_level_effects(encoding, dataset, linked_outputs, dataset.folds.assign_blocks(), rng)
        targets = linked_outputs - levels.held_out_means
        log_parameters = estimate_log_parameters(points, targets, rng)
        has_enough_rows = mean_row_count >= max(ROWS_PER_SCALE_FEATURE * points.shape[1], _MIN_VARYING_SCALE_ROWS)
        is_scale_varying = self.scale == "varying" or (
            self.scale == "auto" and has_enough_rows and self.tasks != "kronecker"
        )
        noise_basis = None
        if is_scale_varying and points.any() and response.get_varying_tasks():
            noise_basis = NoiseBasis.from_features(
                encoding, X.values, create_shared_kernel(log_parameters).relevance, rng
            )
        return InitialKernelFit(encoding, response, points, targets, log_parameters, noise_basis, levels)

    def _check_memory(self, covariance_sizes: np.ndarray) -> None:
        """Raise ValueError if an exact fit is required and its covariances do not fit in memory."""
        element_counts = covariance_sizes.astype(float) ** 2
        available_bytes = get_memory_limit()
        required_bytes = 8 * (MIN_SAMPLE_COUNT * element_counts.sum() + _TEMPORARY_MATRIX_COUNT * element_counts.max())
        if required_bytes > available_bytes and (self.method == "exact" or self.tasks == "kronecker"):
            raise ValueError(
                f"An exact Gaussian process on {covariance_sizes.max():,} observations needs about "
                f"{required_bytes / 2**30:,.0f} GiB, and this machine has {available_bytes / 2**30:,.0f}. Use "
                "cp.GaussianProcess(method='approximate'), whose cost is linear in the rows."
            )

    def _resolve_families(self, dataset: Dataset) -> tuple[list[Family], np.ndarray]:
        """Return each task's family, and the mask of the `"auto"` tasks that get a learnt warp and tail weight."""
        families = list(resolve_families(self.family, dataset))
        calibrated_mask = np.zeros(len(families), bool)
        is_kronecker = self.tasks == "kronecker"
        for task, choice in enumerate(get_task_choices(self.family, dataset.outputs.columns)):
            family = families[task]
            if choice != "auto" or not family.has_scale:
                continue
            if is_kronecker and family.get_point_masses():  # Normal noise cannot represent them.
                family = family.body
            if is_kronecker or (family.body.is_default_continuous and not family.get_point_masses()):
                families[task] = family.replace_body(Warped("johnson_su"))
                calibrated_mask[task] = True
        return families, calibrated_mask


def _has_normal_noise(family: Family) -> bool:
    return family.body.is_transformed_normal and not family.get_point_masses()
