"""The fit for any family: the process is a sum of basis functions, whose weights are inferred with the other sites."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array

from copula_ppl._data.design import Design
from copula_ppl._data.observations import Observations
from copula_ppl._data.tables import Table, TableSchema
from copula_ppl._runtime.sites import record_deterministic, sample_log_normal, sample_standard_normal
from copula_ppl.families import Family
from copula_ppl.inference import Inference
from copula_ppl.marginals._base import FittedMarginals, fit_model
from copula_ppl.marginals._inputs import ModelInputs
from copula_ppl.marginals._mean_error import add_location_error, get_function_draw_index
from copula_ppl.marginals._model import MarginalModel
from copula_ppl.marginals._predictive import Outputs
from copula_ppl.marginals._regression import LevelRegression, Regression, add_variance
from copula_ppl.marginals._response import Response, limit_log_ratio
from copula_ppl.marginals.gaussian_process._basis import (
    InitialKernelFit,
    KernelBasis,
    NoiseBasis,
    compute_noise_terms,
    create_shared_kernel,
)
from copula_ppl.marginals.kernels import (
    AnyArray,
    ErrorDraws,
    FeatureEncoding,
    FunctionDraws,
    MaternKernel,
    sample_omitted_functions,
)
from copula_ppl.priors import Evidence, Hierarchical, Independent, sample_normal
from copula_ppl.storage import register_state

MAX_BASIS_ELEMENTS = 2**24
"""The tasks share one kernel if separate bases would have more values than this at the training rows."""

_MIN_INFORMATION = 0.02
"""A function is uninformed if the data add less than this fraction to the prior precision of its weight."""

_FUNCTION_COUNT_MULTIPLE = 16
"""A truncated basis has a multiple of this many functions, so that similar fits share their compiled programs."""

_LOG_AMPLITUDE_PRIOR_SCALE = 0.6
_LOG_NOISE_PRIOR_SCALE = 1.5
"""The prior scales around the initial fit, which assumed normal noise. The amplitude has a shared and a task's term."""

_INTERCEPT_PRIOR_SCALE = 2
"""A weak prior, in standard deviations of the output."""

_OMITTED_FRACTION_PRIOR_MEDIAN = 0.7
_OMITTED_FRACTION_PRIOR_SCALE = 0.7
"""The lognormal prior of the fraction of the omitted variance that counts as noise. FITC would fix it at 1."""

_SCALE_WEIGHT_PRIOR_SCALE = 0.2
"""The noise terms' prior scale for a log scale. That for another parameter, such as a log odds, is 1."""


@register_state("gaussian_process.basis_columns")
@dataclass(frozen=True)
class BasisExpansion:
    """A map from features to the derived inputs of `LatentProcessModel`.

    They are the (row, basis, function) values, the (row, basis) variances that those omit, the noise terms, and
    if `includes_points`, the inputs of the kernel.
    """

    encoding: FeatureEncoding
    bases: tuple[KernelBasis, ...]
    noise_basis: NoiseBasis | None
    includes_points: bool = False

    def __call__(self, X: np.ndarray) -> dict[str, np.ndarray]:
        points = self.encoding(X).compressed
        values = np.stack([basis(points) for basis in self.bases], 1)
        prior_variances = np.stack([basis.kernel.compute_prior_variances(points) for basis in self.bases], 1)
        noise_terms = compute_noise_terms(self.noise_basis, X)
        return {
            "basis": values,
            "residual_variances": np.maximum(prior_variances - (values**2).sum(-1), 0),
            "noise_terms": noise_terms * noise_terms.shape[1] ** 0.5,
        } | ({"points": points} if self.includes_points else {})


@register_state("gaussian_process.latent_model")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LatentProcessModel(MarginalModel):
    """The NumPyro model in which each task's location is a sum of basis functions.

    Attributes
    ----------
    weight_likelihood
        A normal approximation to the likelihood of the (function, task) weights.
    auxiliary_regressions
        By the name of each other parameter that varies, its regression on the noise terms.
    noise_scales, amplitudes
        Each task's standardised noise scale and Matern standard deviation in the initial fit.
    max_residual_variances
        The largest variance that each basis omits at a training row.
    levels
        The effects of the categorical features, or None.
    function_draws
        Draws of the part of each process that its basis omits, or None in a file that predates them.
    """

    response: Response
    weight_likelihood: Evidence
    auxiliary_regressions: dict[str, Regression]
    noise_scales: AnyArray
    amplitudes: AnyArray
    max_residual_variances: AnyArray
    levels: LevelRegression | None = None
    function_draws: FunctionDraws | None = None

    @property
    def families(self) -> tuple[Family, ...]:
        return self.response.task_families

    def __call__(self, inputs: ModelInputs, *, training: bool = False) -> Sequence[Outputs]:
        response = self.response
        task_axes = response.tasks.axes
        basis = inputs.derived["basis"]
        residual_variances = inputs.derived["residual_variances"]
        amplitude_factors = jnp.exp(
            _LOG_AMPLITUDE_PRIOR_SCALE * sample_standard_normal("amplitude_mean", {})
            + _LOG_AMPLITUDE_PRIOR_SCALE * sample_standard_normal("amplitude", task_axes)
        )
        record_deterministic("amplitude", response.std * self.amplitudes * amplitude_factors, "task")
        weight_axes = {"basis": len(self.weight_likelihood.estimate)} | task_axes
        weights = sample_normal("basis_weight", 0.0, amplitude_factors, weight_axes, self.weight_likelihood)
        location = _apply_basis(basis, weights)
        intercept = _INTERCEPT_PRIOR_SCALE * sample_standard_normal("intercept", task_axes)
        location += intercept
        level_variance = None
        if self.levels is not None:
            effects = self.levels(inputs.features, training, intercept, response.std)
            location += effects.value
            level_variance = effects.variance

        auxiliary_predictors = {
            name: regression(inputs.derived["noise_terms"], {}, training).value
            for name, regression in self.auxiliary_regressions.items()
        }
        draw_index = None if self.function_draws is None else get_function_draw_index(training)
        error_variances = residual_variances * amplitude_factors**2
        if tasks := response.get_varying_tasks().get("scale"):
            log_scale = jnp.log(tasks.select(self.noise_scales)) + _LOG_NOISE_PRIOR_SCALE * sample_standard_normal(
                "scale", tasks.axes
            )
            record_deterministic("scale", response.compute_scale(log_scale), tasks.dim)
            log_scale += limit_log_ratio(jnp.asarray(auxiliary_predictors.get("scale", 0)))
            omitted_fraction = sample_log_normal(
                "missed_share", _OMITTED_FRACTION_PRIOR_MEDIAN, _OMITTED_FRACTION_PRIOR_SCALE, tasks.axes
            )
            omitted_variances = omitted_fraction * tasks.select(error_variances)
            if draw_index is None:
                log_scale = jnp.log(jnp.exp(2 * log_scale) + omitted_variances) / 2
            else:
                error_variances = error_variances.at[:, np.array(tasks.indices)].set(omitted_variances)
            auxiliary_predictors["scale"] = add_variance(log_scale, level_variance, tasks)
        no_scale_mask = np.array([not family.has_scale for family in response.families])
        excess_scales = jnp.sqrt(jnp.maximum(residual_variances - self.max_residual_variances, 0))
        excess_scales = no_scale_mask * amplitude_factors * excess_scales
        if draw_index is not None and self.function_draws is not None:
            points = inputs.derived["points"]
            values, variances = self.function_draws.evaluate_draw(points, points[:, :0], draw_index)
            values *= jnp.sqrt(error_variances / (variances + 1e-300))
            # The marginal mean includes the effect of the excess variance, so only the rest is corrected for.
            location = add_location_error(response, location, ErrorDraws(values, error_variances - excess_scales**2))
        elif no_scale_mask.any() and not training:
            # Far from the inducing points the functions decay, and the location must regain its prior variance.
            prior = dist.Normal(0.0, 1.0, validate_args=False).expand([len(no_scale_mask)])
            deviations = numpyro.sample("_far_raw", prior, infer={"prior_only": True})
            location += excess_scales * deviations
        return response.sample_outputs(inputs.features, location, auxiliary_predictors)

    def check_features(self, X: Table, tasks: TableSchema) -> None:
        self.response.check_features(X, tasks)

    def find_unseen_rows(self, inputs: ModelInputs) -> np.ndarray | None:
        return None if self.levels is None else self.levels.find_unseen_rows(inputs.features)

    def get_task_indices(self) -> Mapping[str, Sequence[int]]:
        return self.response.get_task_indices()

    @property
    def level_design(self) -> Design | None:
        return None if self.levels is None else self.levels.design

    def get_coords(self, features: TableSchema, tasks: TableSchema) -> dict[str, Sequence[Hashable]]:
        return {
            **({} if self.levels is None else self.levels.design.get_coords(features)),
            **self.response.get_coords(tasks),
        }


def fit_latent_model(
    initial_fit: InitialKernelFit,
    function_count: int,
    truncate_basis: bool,
    X: Table,
    Y: Observations,
    inference: Inference,
    rng: np.random.Generator,
) -> FittedMarginals:
    """Fit `function_count` functions per task, less those that the data cannot inform if `truncate_basis` is set."""
    observed_mask = ~np.isnan(initial_fit.targets)
    row_counts = observed_mask.sum(0)
    response = initial_fit.response
    points = initial_fit.points
    kernels = list(map(MaternKernel.from_log_parameters, initial_fit.log_parameters))
    noise_variances = np.array([kernel.noise_variance for kernel in kernels]) + (response.min_scale / response.std) ** 2
    if observed_mask.size * function_count <= MAX_BASIS_ELEMENTS:
        bases = [
            KernelBasis.from_points(kernel, points[row_mask], function_count, rng)
            for kernel, row_mask in zip(kernels, observed_mask.T, strict=True)
        ]
    else:
        kernels = [create_shared_kernel(initial_fit.log_parameters)] * len(kernels)
        bases = [KernelBasis.from_points(kernels[0], points, function_count, rng)]
    if truncate_basis:
        bases = _truncate_bases(bases, points, row_counts / noise_variances)
    expansion = BasisExpansion(initial_fit.encoding, tuple(bases), initial_fit.noise_basis, includes_points=True)
    inputs = ModelInputs(X.values, expansion(X.values))

    term_count = inputs.derived["noise_terms"].shape[1]
    information = {"": row_counts / 2}
    auxiliary_regressions = {
        name: Regression.create_centred(
            f"{name}_",
            tasks,
            # Negating an output swaps the point masses at its bounds, so their log odds share no mean.
            Hierarchical() if name in ("scale", "concentration") else Independent(),
            _SCALE_WEIGHT_PRIOR_SCALE if name == "scale" else 1.0,
            term_count,
            information,
        )
        for name, tasks in response.get_varying_tasks().items()
        if term_count
    }
    design = initial_fit.encoding.design
    levels = None
    if design.categorical_features:
        levels = LevelRegression(design, Regression.create_location(response, design, X.values, initial_fit.levels))
    likelihood = _approximate_weight_likelihood(inputs, initial_fit.targets, noise_variances)
    weights = likelihood.estimate / (1 + 1 / likelihood.precision)
    residuals = initial_fit.targets - _apply_basis(inputs.derived["basis"], weights)
    task_bases = [bases[task % len(bases)] for task in range(len(kernels))]
    centres = [basis.inducing_points for basis in task_bases]
    projections = [basis.projection for basis in task_bases]
    model = LatentProcessModel(
        response,
        likelihood,
        auxiliary_regressions,
        noise_scales=noise_variances**0.5,
        amplitudes=np.sqrt([kernel.matern_variance for kernel in kernels]),
        max_residual_variances=inputs.derived["residual_variances"].max(0),
        levels=levels,
        function_draws=sample_omitted_functions(kernels, centres, projections, residuals, rng.spawn(1)[0]),
    )
    feature_names = list(initial_fit.encoding.get_column_names(X.columns))
    length_scales = pd.DataFrame(
        np.array([1 / kernel.relevance for kernel in kernels]).T, feature_names, list(Y.columns.names)
    )
    findings = {"method": "basis functions", "length_scale": length_scales}
    return replace(fit_model(model, inputs, Y, inference, rng), derive_inputs=expansion, findings=findings)


def _apply_basis[A: (np.ndarray, Array)](basis: A, weights: A) -> A:
    """Return the (row, task) sum of a (row, task or 1, function) `basis` with (function, task) `weights`."""
    return basis[:, 0] @ weights if basis.shape[1] == 1 else (basis * weights.T).sum(-1)


def _truncate_bases(bases: list[KernelBasis], points: np.ndarray, data_precisions: np.ndarray) -> list[KernelBasis]:
    """Return `bases` without the functions that no task informs. `data_precisions` is rows over noise variance."""
    thinned_points = points[:: -(-len(points) // 2000)]
    information = np.array([(basis(thinned_points) ** 2).mean(0) for basis in bases]) * data_precisions[:, None]
    informed_count = int((information > _MIN_INFORMATION).sum(1).max())
    function_count = _FUNCTION_COUNT_MULTIPLE * (1 + informed_count // _FUNCTION_COUNT_MULTIPLE)
    return [replace(basis, projection=basis.projection[:, :function_count]) for basis in bases]


def _approximate_weight_likelihood(inputs: ModelInputs, targets: np.ndarray, noise_variances: np.ndarray) -> Evidence:
    """Return the diagonal likelihood that, with a standard normal prior, has the posterior mean under normal noise."""
    _, basis_count, function_count = inputs.derived["basis"].shape
    estimates, precisions = np.zeros((2, function_count, targets.shape[1]))
    for task, row_mask in enumerate(~np.isnan(targets.T)):
        basis = inputs.derived["basis"][row_mask, task % basis_count]
        variance = noise_variances[task] + inputs.derived["residual_variances"][row_mask, task % basis_count].mean()
        gram = basis.T @ basis / variance
        precisions[:, task] = gram.diagonal() + 1e-9
        posterior_mean = np.linalg.solve(gram + np.eye(function_count), targets[row_mask, task] @ basis / variance)
        estimates[:, task] = posterior_mean * (1 + 1 / precisions[:, task])
    return Evidence(estimates, precisions)
