"""Inference for the collapsed model, in which every gradient costs a factorisation of the covariance.

The guide's precision is the prior's plus the likelihood's average information, and SVI optimises only its mean
(metric Gaussian variational inference: Knollmueller & Ensslin, 2019). That takes tens of gradients, not thousands.
"""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import OptimizeResult, minimize

from copula_ppl._numerics.linear_algebra import compute_inverse_cholesky
from copula_ppl._runtime.executor import create_progress_bar, to_numpy
from copula_ppl._runtime.programs import jit
from copula_ppl.inference import SVI, Guide, Inference, Posterior, PosteriorDensity
from copula_ppl.marginals.gaussian_process._collapsed_model import CollapsedModel, KernelHyperparameters, TrainingSubset
from copula_ppl.marginals.kernels import condition_dense_multi_task, condition_kronecker

MAX_DENSE_GUIDE_SIZE = 2000
"""With more parameters than this, the guide leaves the tasks uncorrelated."""

_FINITE_DIFFERENCE_STEP = 1e-5
_MAX_MODE_STEPS = 15
_MODE_TOLERANCE = 2e-3
"""The mode only locates the guide's curvature, so its search stops at this improvement in nats per parameter."""

_STEP_OPERATION_BUDGET = 2**28
"""An SVI step averages over as many antithetic pairs as this many operations allow, between 3 and 16."""


def infer_hyperparameters(
    density: PosteriorDensity,
    model: CollapsedModel,
    subset: TrainingSubset,
    initial_point: np.ndarray,
    inference: Inference,
    rng: np.random.Generator,
) -> Posterior:
    """Approach the mode of `density`, build a guide from the curvature there, and finish with `inference`."""
    tolerance_scale = density.size + 10
    initial_guide = _create_guide(density, model, subset, initial_point)
    mode, _ = _minimise_potential(
        density, initial_guide, np.zeros((1, density.size)), _MAX_MODE_STEPS, _MODE_TOLERANCE * tolerance_scale
    )
    guide = _create_guide(density, model, subset, mode)

    def optimise_mean(settings: SVI) -> Posterior:
        pair_count = int(np.clip(_STEP_OPERATION_BUDGET / subset.Y.size / len(subset.Y) ** 2, 3, 16))
        offsets = guide.scale_noise(_sample_antithetic_normal(2 * pair_count, density.size, rng))
        min_improvement = settings.tolerance * tolerance_scale
        mean, losses = _minimise_potential(density, guide, offsets, settings.max_steps, min_improvement)
        noise = _sample_antithetic_normal(settings.num_samples, density.size, rng)
        step_count = len(losses) - 1
        is_converged = step_count < settings.max_steps or losses[-2] - losses[-1] < min_improvement
        message = f"SVI did not converge in {step_count} steps. Increase cp.SVI(max_steps=), or use NUTS."
        return Posterior(
            method="svi",
            draws=density.unpack_points((mean + guide.scale_noise(noise))[None]),
            stats={"log_guide": (density.size - (noise**2).sum(1))[None] / 2 - guide.compute_entropy()},
            guide=guide._replace(mean=mean),
            diagnostics={"elbo": guide.compute_entropy() - losses[-1], "steps": step_count},
            problem=None if is_converged else message,
        )

    return inference.infer_with_curvature(density, guide, rng, optimise_mean)


def _sample_antithetic_normal(draw_count: int, dimension: int, rng: np.random.Generator) -> np.ndarray:
    draws = rng.standard_normal((-(-draw_count // 2), dimension))
    return np.r_[draws, -draws][:draw_count]


def _minimise_potential(
    density: PosteriorDensity, guide: Guide, offsets: np.ndarray, max_steps: int, min_improvement: float
) -> tuple[np.ndarray, list[float]]:
    """Return the point that minimises the mean potential at these `offsets` from it, and the loss after each step."""
    losses: list[float] = []

    def compute_loss(step: np.ndarray) -> tuple[float, np.ndarray]:
        points = guide.mean + guide.scale_noise(step[None]) + offsets
        potentials, gradients = zip(
            *(to_numpy(_differentiate_potential(density, point)) for point in points), strict=True
        )
        loss = np.mean(potentials, 0)
        gradient = np.mean(gradients, 0)
        if not (np.isfinite(loss) and np.isfinite(gradient).all()):
            loss = 1e10
            gradient = np.zeros_like(step)
        if not losses:
            losses.append(float(loss))
        return float(loss), guide.whiten_gradients(gradient[None])[0]

    def record_step(intermediate_result: OptimizeResult) -> None:
        losses.append(float(intermediate_result.fun))
        progress_bar.update()
        # The first step has unit length whatever the gradient, so its improvement is uninformative.
        if len(losses) > 2 and losses[-2] - losses[-1] < min_improvement:
            raise StopIteration

    with create_progress_bar("SVI", None, "step") as progress_bar:
        options = {"maxiter": max_steps, "maxcor": 30, "maxls": 8}
        result = minimize(
            compute_loss, np.zeros(density.size), jac=True, method="L-BFGS-B", callback=record_step, options=options
        )
    return guide.mean + guide.scale_noise(result.x[None])[0], losses


@jit
def _differentiate_potential(density: PosteriorDensity, point: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(density.compute_potential)(point, 0)


def _create_guide(density: PosteriorDensity, model: CollapsedModel, subset: TrainingSubset, point: np.ndarray) -> Guide:
    """Return the normal guide at `point` whose precision is the prior's plus the likelihood's average information."""
    site_indices = density.unpack_points(np.arange(density.size))
    block_indices = _find_independent_blocks(density, model)
    information_matrices = _compute_average_information(density, model, subset, point, block_indices)
    prior_diagonal = np.ones(density.size)
    prior_off_diagonals = []
    for name, prior in model.prior.site_priors.items():
        mean_indices = site_indices[f"{name}_mean"]
        prior_diagonal[mean_indices] = prior.mean_scale**-2
        if name in site_indices:
            prior_diagonal[mean_indices] += model.prior.task_count / prior.task_scale**2
            prior_diagonal[site_indices[name]] = prior.task_scale**-2
            prior_off_diagonals.append((site_indices[name], mean_indices[..., None], -(prior.task_scale**-2)))

    blocks = zip(block_indices, information_matrices, strict=True)
    if density.size <= MAX_DENSE_GUIDE_SIZE:
        precision = np.diag(prior_diagonal)
        for task_indices, mean_indices, value in prior_off_diagonals:
            precision[task_indices, mean_indices] = value
            precision[mean_indices, task_indices] = value
        for indices, information in blocks:
            precision[np.ix_(indices, indices)] += information
        return Guide(point, (_compute_covariance_factor(precision),), np.arange(density.size))
    factors = [
        _compute_covariance_factor(information + np.diag(prior_diagonal[indices])) for indices, information in blocks
    ]
    shared_indices = np.setdiff1d(np.arange(density.size), np.concatenate(block_indices))
    if len(shared_indices):
        factors.append(prior_diagonal[shared_indices, None, None] ** -0.5)
    return Guide(point, tuple(factors), np.concatenate([*block_indices, shared_indices]).argsort())


def _compute_covariance_factor(precision: np.ndarray) -> np.ndarray:
    """Return a (1, size, size) triangular factor of the inverse of `precision`."""
    cholesky_factor = cholesky(precision + 1e-10 * np.diag(precision.diagonal()))
    return solve_triangular(cholesky_factor, np.eye(len(cholesky_factor)))[None]


def _find_independent_blocks(density: PosteriorDensity, model: CollapsedModel) -> list[np.ndarray]:
    """Return the indices of the parameters on which each independent factor of the likelihood depends."""
    if model.prior.is_kronecker:
        return [np.arange(density.size)]
    parameter_tasks = np.full(density.size, -1)
    tasks_by_dimension = model.response.get_task_indices()
    for site, site_tasks in zip(density.sites, density.unpack_points(parameter_tasks).values(), strict=True):
        for axis, dimension in enumerate(site.dims):
            if dimension is not None and dimension in tasks_by_dimension:
                np.moveaxis(site_tasks, axis, -1)[...] = tasks_by_dimension[dimension]  # A view of `parameter_tasks`.
    return [np.flatnonzero(parameter_tasks == task) for task in range(model.prior.task_count)]


def _compute_average_information(
    density: PosteriorDensity,
    model: CollapsedModel,
    subset: TrainingSubset,
    point: np.ndarray,
    block_indices: list[np.ndarray],
) -> list[np.ndarray]:
    """Return each block's `2 V' inv(S) V`, where `V` is the derivative of `z - S a / 2` at fixed `a = inv(S) z`."""
    hyperparameters, Z, _ = model.evaluate_draw(density.unpack_points(point), subset.Y)
    noise_variances = hyperparameters.compute_noise_variances(subset.noise_terms, model.min_noise_scales)
    apply_precision = _create_precision_operator(hyperparameters, subset, Z, noise_variances)
    weights = apply_precision(Z)
    kernel_weights = [weights] if model.prior.is_kronecker else weights.T[..., None]
    kernel_derivatives = [
        hyperparameters.get_kernel(task).differentiate_product(points, kernel_weights[task])
        for task, points in enumerate(subset.points)
    ]

    def compute_perturbed_residuals(position: int) -> np.ndarray:
        perturbed_point = point.copy()  # The blocks are independent, so one evaluation perturbs them all.
        perturbed_point[[indices[position] for indices in block_indices if position < len(indices)]] += (
            _FINITE_DIFFERENCE_STEP
        )
        perturbed_hyperparameters, Z, _ = model.evaluate_draw(density.unpack_points(perturbed_point), subset.Y)
        # The product is linear in the two variances. Its change with the relevances is taken to first order.
        coefficients = np.c_[perturbed_hyperparameters.kernels[:3]] / np.c_[hyperparameters.kernels[:3]]
        coefficients[:, :-2] -= 1
        product = np.hstack([derivatives @ coefficients[task] for task, derivatives in enumerate(kernel_derivatives)])
        product += weights.sum(0)
        if model.prior.is_kronecker:
            product = product @ perturbed_hyperparameters.task_covariance
        return (
            Z
            - (
                product
                + perturbed_hyperparameters.compute_noise_variances(subset.noise_terms, model.min_noise_scales)
                * weights
            )
            / 2
        )

    # The last position is beyond every block, so it perturbs nothing.
    *residuals, base_residuals = map(compute_perturbed_residuals, range(max(map(len, block_indices)) + 1))
    jacobian = subset.observed_mask * (np.array(residuals) - base_residuals) / _FINITE_DIFFERENCE_STEP
    weighted_jacobian = apply_precision(jacobian)
    if model.prior.is_kronecker:
        return [2 * np.tensordot(jacobian, weighted_jacobian, ([1, 2], [1, 2]))]
    return [
        2 * jacobian[: len(indices), :, task] @ weighted_jacobian[: len(indices), :, task].T
        for task, indices in enumerate(block_indices)
    ]


def _create_precision_operator(
    hyperparameters: KernelHyperparameters, subset: TrainingSubset, Z: np.ndarray, noise_variances: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Return the function that multiplies (..., row, task) values by the data's precision."""
    if hyperparameters.task_covariance is not None:
        prior = hyperparameters.get_kernel(0), hyperparameters.task_covariance, subset.points[0]
        if subset.observed_indices is None:
            return condition_kronecker(*prior, Z, noise_variances[0])[0].apply_precision
        return condition_dense_multi_task(*prior, np.where(subset.observed_mask, Z, np.nan), noise_variances)[
            0
        ].apply_precision

    precision_factors = []
    for task, row_mask in enumerate(subset.observed_mask.T):
        covariance = hyperparameters.get_kernel(task).compute_noisy_covariance(
            subset.points[task, row_mask], noise_variances[row_mask, task], relative_jitter=0.0
        )
        precision_factors.append(compute_inverse_cholesky(covariance))

    def apply_precision(values: np.ndarray) -> np.ndarray:
        product = np.zeros_like(values)
        for task, (factor, row_mask) in enumerate(zip(precision_factors, subset.observed_mask.T, strict=True)):
            product[..., row_mask, task] = values[..., row_mask, task] @ factor.T @ factor
        return product

    return apply_precision
