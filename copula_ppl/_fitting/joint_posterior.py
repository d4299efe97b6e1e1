"""One posterior of the marginals and of a Gaussian copula's correlation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.tree_util import Partial
from scipy.special import log_ndtr, logsumexp
from scipy.stats import chi2

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.observations import Observations
from copula_ppl._numerics.importance_sampling import compute_leave_one_out_log_weights
from copula_ppl._numerics.truncated_normal import convert_log_masses_to_score
from copula_ppl._runtime.executor import PyTree, get_executor
from copula_ppl._runtime.programs import jit
from copula_ppl.dependence import TASK_PAIR_DIM, JointDependence
from copula_ppl.distributions import (
    compute_rectangle_log_dependence,
    gaussian_log_density,
    has_atoms,
    invert_by_cholesky,
    log_likelihood,
    score_interval,
)
from copula_ppl.inference import (
    MAX_BLOCK_SIZE,
    CheckSettings,
    Guide,
    Inference,
    PosteriorDensity,
    create_initial_guide,
    trace_at_prior_center,
)
from copula_ppl.marginals import (
    FittedMarginals,
    MarginalModel,
    Marginals,
    ModelInputs,
    ObservationLayout,
    Outputs,
    ParametricMarginals,
    Predictive,
    Scores,
    check_scores,
    create_predictive,
    map_outputs,
)

CHOLESKY_SITE = "_correlation_root"
"""The latent site of the correlation's Cholesky factor."""

_INITIAL_JITTER = 1e-3
"""Moves the initial point off the saddle at the centre of a model with symmetries."""

_INITIAL_SCALE = 0.1

_SIGNIFICANCE_LEVEL = 0.05


def fit_jointly(
    marginals: Marginals, dependence: JointDependence, dataset: Dataset, inference: Inference, rng: np.random.Generator
) -> FittedMarginals:
    """Infer one posterior, store its correlations in `dependence`, and return the marginals' part of it.

    If the rows of a group have similar errors, the likelihood is weighted down to their effective sample size.
    """
    fitted = _infer_posterior(marginals, dependence, dataset, inference, 1.0, rng)
    if (design_effect := _estimate_design_effect(fitted.scores, dataset)) == 1:
        return fitted
    return _infer_posterior(marginals, dependence, dataset, inference, 1 / design_effect, rng)


def _estimate_design_effect(scores: Scores, dataset: Dataset) -> float:
    """Return the largest factor by which the groups inflate the variance of a task's mean score, if significant."""
    distinct_dataset, distinct_indices, _ = dataset.select_distinct_rows()
    if (groups := distinct_dataset.outputs.groups) is None:
        return 1.0
    mean_scores = scores.compute_moments()[0][distinct_indices]
    design_effect = max(map(distinct_dataset.folds.estimate_design_effect, mean_scores.T))
    degrees_of_freedom = max(len(np.unique(groups)) - 1, 1)
    threshold = chi2.isf(_SIGNIFICANCE_LEVEL / mean_scores.shape[1], degrees_of_freedom) / degrees_of_freedom
    return design_effect if design_effect > threshold else 1.0


def _infer_posterior(
    marginals: Marginals,
    dependence: JointDependence,
    dataset: Dataset,
    inference: Inference,
    likelihood_weight: float,
    rng: np.random.Generator,
) -> FittedMarginals:
    name = f"cp.{type(dependence).__name__}()"
    if inference.is_point_estimate:
        raise ValueError(f"{name} gives a posterior, and has no MAP. Use inference='svi' or 'nuts'.")
    X = dataset.features
    Y = dataset.outputs
    task_count = len(Y.columns)
    model = _build_marginal_model(marginals, dataset, name)
    inputs = model.create_inputs(X.values)
    likelihood = CopulaLikelihood.from_observations(Y, dependence.num_points)
    joint_model = Partial(_sample_joint_model, model, dependence.create_prior(task_count))
    density = PosteriorDensity.from_rows(
        joint_model, (inputs, likelihood, likelihood_weight * Y.frequencies), task_count
    )
    posterior = inference.infer_posterior(density, _create_initial_guide(model, density, task_count, rng), rng)
    posterior = inference.check_posterior(posterior, density, _create_check_settings(model, inputs, likelihood), rng)

    marginal_draws = dict(posterior.draws)
    factors = marginal_draws.pop(CHOLESKY_SITE, np.ones((*posterior.shape, 1, 1)))
    correlations = np.where(np.eye(task_count, dtype=bool), 1.0, factors @ factors.swapaxes(-1, -2))
    correlation_posterior = replace(posterior, draws={"correlation": correlations})
    posterior = replace(posterior, draws=marginal_draws)
    predictive = create_predictive(model, posterior, rng)
    paired_correlations = correlation_posterior.thin_draws(predictive.draw_count)["correlation"]
    scores, log_scores = _compute_leave_one_out_scores(predictive, paired_correlations, inputs, likelihood)
    check_scores(scores, Y)
    dependence.set_posterior(
        correlation_posterior.thin_draws()["correlation"], paired_correlations, X.columns, Y.columns
    )
    return FittedMarginals(model, posterior, predictive, scores, log_scores, inputs)


def compute_copula_log_likelihood(
    dependence: JointDependence, predictive: Predictive, inputs: ModelInputs, Y: Observations
) -> np.ndarray:
    """Return the copula's (row, draw) term of the log likelihood. `predictive` holds every posterior draw."""
    likelihood = CopulaLikelihood.from_observations(Y, dependence.num_points)
    return _map_terms(lambda *terms: terms[-1], predictive, dependence.correlation_draws_, inputs, likelihood)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CopulaLikelihood:
    """The likelihood of the training outputs under a Gaussian copula. A pytree of arrays whose first axis is the row.

    Attributes
    ----------
    values, censoring, observed_mask
        (row, task); `censoring` is the rest of `Observations.likelihood_arrays`.
        A missing value is replaced by a copy of an observed one, so that its terms are finite.
    missing_indices
        (row, any) task indices, which include all of the row's missing values.
    censored_tasks
        The indices of the tasks that have a censored value.
    """

    values: np.ndarray
    censoring: tuple[np.ndarray, ...]
    observed_mask: np.ndarray
    missing_indices: np.ndarray
    censored_tasks: tuple[int, ...] = field(metadata={"static": True})
    point_count: int = field(metadata={"static": True})

    @classmethod
    def from_observations(cls, Y: Observations, point_count: int) -> CopulaLikelihood:
        layout = ObservationLayout.from_outputs(Y.values, allow_ragged=False)
        observed_mask = layout.observed_mask
        # A row without any observation has no likelihood term, so it need not widen `missing_indices`.
        max_missing_count = int(((~observed_mask).sum(1) * observed_mask.any(1)).max())
        width = max_missing_count and 1 << (max_missing_count - 1).bit_length()
        missing_indices = np.argsort(observed_mask, 1, kind="stable")[:, :width]
        censoring = tuple(map(layout.pack, Y.likelihood_arrays[1:])) if Y.censored_task_mask.any() else ()
        censored_tasks = tuple(np.flatnonzero(Y.censored_task_mask).tolist())
        return cls(layout.pack(Y.values), censoring, observed_mask, missing_indices, censored_tasks, int(point_count))

    def compute_terms(self, outputs: Sequence[Outputs], correlation: Array) -> tuple[Array, Array, Array, Array]:
        """Return the (row, task) marginal log likelihoods, lower and upper scores, and the (row,) copula term."""
        observations = (self.values, *self.censoring)
        row_count = len(self.values)
        marginal_terms = map_outputs(log_likelihood, outputs, row_count, *observations)
        marginal_terms = jnp.where(self.observed_mask, marginal_terms, 0)
        lower, upper = map_outputs(score_interval, outputs, row_count, *observations)
        # XLA may compute an exact value's score once for each bound and round differently, which empties its interval.
        lower, upper = jax.lax.optimization_barrier((lower, upper))
        lower = jnp.where(self.observed_mask, jnp.minimum(lower, upper), -jnp.inf)
        upper = jnp.where(self.observed_mask, upper, jnp.inf)
        if interval_tasks := {*_find_atom_tasks(outputs), *self.censored_tasks}:
            point_count = self.point_count if len(interval_tasks) > 1 else 1
            copula_term = compute_rectangle_log_dependence(lower, upper, correlation, point_count)
        else:
            scores = jnp.where(self.observed_mask, upper, 0)
            copula_term = self._compute_log_density(scores, invert_by_cholesky(correlation))
        return marginal_terms, lower, upper, jnp.where(self.observed_mask.any(1), copula_term, 0)

    def _compute_log_density(self, scores: Array, precision: Array) -> Array:
        """Integrate the missing scores out, at the cube of their count and not of the task count."""
        log_density = gaussian_log_density(scores, precision)
        indices = self.missing_indices
        if not indices.shape[1]:
            return log_density
        missing_mask = ~jnp.take_along_axis(self.observed_mask, indices, 1)
        gradient = jnp.where(missing_mask, jnp.take_along_axis(scores @ precision, indices, 1), 0)
        block = precision[indices[:, :, None], indices[:, None]]
        block = jnp.where(missing_mask[:, :, None] & missing_mask[:, None], block, jnp.eye(indices.shape[1]))
        cholesky_factor = jnp.linalg.cholesky(block)
        whitened_gradient = solve_triangular(cholesky_factor, gradient[..., None], lower=True)[..., 0]
        return log_density + (whitened_gradient**2 / 2 - jnp.log(jnp.diagonal(cholesky_factor, axis1=1, axis2=2))).sum(
            1
        )


def _find_atom_tasks(outputs: Sequence[Outputs]) -> list[int]:
    return [int(task) for group in outputs if has_atoms(group.distribution) for task in np.ravel(group.tasks)]


def _build_marginal_model(marginals: Marginals, dataset: Dataset, dependence_name: str) -> MarginalModel:
    if not isinstance(marginals, ParametricMarginals) or not marginals.supports_joint_fit:
        raise ValueError(
            f"{dependence_name} cannot be fitted with cp.GaussianProcess or cp.Stack, which are conditioned on the "
            "outputs before any copula sees them, as cp.ExternalForecasts is. Use cp.Linear() or your own NumPyro "
            "function, or dependence=cp.StaticGraph()."
        )
    model = marginals.build_model(dataset).remove_noise_correction()
    site_names = set[str]()
    jax.eval_shape(
        lambda inputs: site_names.update(trace_at_prior_center(lambda: model(inputs, training=True))),
        model.create_inputs(dataset.features.values),
    )
    if "correlation" in site_names:
        raise ValueError(f"The marginals have a site named 'correlation', which {dependence_name} needs. Rename it.")
    return model


def _sample_joint_model(
    model: MarginalModel, prior: Partial, data: tuple[Array, tuple[ModelInputs, CopulaLikelihood, Array]], weight: float
) -> None:
    row_mask, (inputs, likelihood, counts) = data
    outputs = model(inputs, training=True)
    task_count = likelihood.values.shape[1]
    cholesky_factor = prior(CHOLESKY_SITE, task_count) if task_count > 1 else jnp.ones((1, 1))
    marginal_terms, _, _, copula_term = likelihood.compute_terms(outputs, cholesky_factor @ cholesky_factor.T)
    numpyro.factor("_likelihood", weight * (counts * jnp.where(row_mask, marginal_terms.sum(1) + copula_term, 0)).sum())


def _create_check_settings(
    model: MarginalModel, inputs: ModelInputs, likelihood: CopulaLikelihood
) -> CheckSettings | None:
    """Return the settings of `model`, with the cost of the copula's term, which integrates over interval scores."""
    if (settings := model.get_check_settings()) is None:
        return None
    interval_tasks = set(likelihood.censored_tasks)

    def record_atom_tasks(rows: ModelInputs) -> None:
        trace_at_prior_center(lambda: interval_tasks.update(_find_atom_tasks(model(rows, training=True))))

    jax.eval_shape(record_atom_tasks, inputs)
    return settings._replace(cost_per_observation=2 + likelihood.point_count * (len(interval_tasks) > 1))


def _create_initial_guide(
    model: MarginalModel, density: PosteriorDensity, task_count: int, rng: np.random.Generator
) -> Guide:
    """Return a guide at independent tasks. The copula couples all parameters, so its blocks are as large as allowed."""
    mean = model.get_initial_point(density) + _INITIAL_JITTER * rng.standard_normal(density.size)
    if density.size <= MAX_BLOCK_SIZE:
        return create_initial_guide(density.sites, mean, _INITIAL_SCALE)
    factor_row_indices = np.tril_indices(task_count, -1)[0]
    block_indices = dict(model.get_task_indices())
    if density.size - len(factor_row_indices) <= MAX_BLOCK_SIZE:
        block_indices = {dim: [0] * len(task_indices) for dim, task_indices in block_indices.items()}
    block_indices[TASK_PAIR_DIM] = (task_count + factor_row_indices).tolist()
    return create_initial_guide(density.sites, mean, _INITIAL_SCALE, block_indices)


def _map_terms(
    function: Callable[..., PyTree],
    predictive: Predictive,
    correlations: np.ndarray,
    inputs: ModelInputs,
    likelihood: CopulaLikelihood,
) -> PyTree:
    """Apply a row-wise `function` to chunks of `likelihood.compute_terms` under each draw, their second axis."""
    task_count = likelihood.values.shape[1]
    draws = jax.device_put((predictive, correlations))
    atom_task_count = jax.eval_shape(lambda rows: jnp.zeros(sum(predictive.classify_tasks(rows)[1])), inputs).size
    if likelihood.censoring or atom_task_count:
        width = task_count * max(task_count, likelihood.point_count)
    else:
        width = max(task_count, likelihood.missing_indices.shape[1] ** 2)
    return get_executor().map_rows(
        lambda *chunk: function(*map(np.asarray, _compute_terms_by_draw(*draws, *chunk))),
        inputs,
        likelihood,
        elements_per_row=4 * len(correlations) * width,
        description="Log likelihood",
    )


@jit
def _compute_terms_by_draw(
    predictive: Predictive, correlations: Array, inputs: ModelInputs, likelihood: CopulaLikelihood
) -> tuple[Array, ...]:
    def evaluate_draw(draw: dict[str, Array], seed: Array, correlation: Array) -> tuple[Array, ...]:
        return likelihood.compute_terms(predictive.compute_outputs(inputs, draw, seed), correlation)

    return jax.vmap(evaluate_draw, out_axes=1)(predictive.draws, predictive.seeds, correlations)


def _compute_leave_one_out_scores(
    predictive: Predictive, correlations: np.ndarray, inputs: ModelInputs, likelihood: CopulaLikelihood
) -> tuple[Scores, np.ndarray]:
    """Return each observation's scores and log likelihood, under draws that are reweighted to omit its row."""

    def reweight_draws(
        marginal_terms: np.ndarray, lower: np.ndarray, upper: np.ndarray, copula_term: np.ndarray
    ) -> tuple[Scores, np.ndarray]:
        log_weights = compute_leave_one_out_log_weights(marginal_terms.sum(-1) + copula_term, axis=1)[..., None]
        lower, upper = (
            convert_log_masses_to_score(*(logsumexp(log_weights + log_ndtr(z), 1) for z in (bound, -bound)))
            for bound in (lower, upper)
        )
        return Scores(np.minimum(lower, upper), upper), logsumexp(log_weights + marginal_terms, 1)

    scores, log_scores = _map_terms(reweight_draws, predictive, correlations, inputs, likelihood)
    return scores, np.where(likelihood.observed_mask, log_scores, np.nan)
