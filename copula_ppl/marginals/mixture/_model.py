"""Mixtures of regressions, whose weights depend on the features."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro import handlers
from numpyro.distributions import CategoricalLogits, Distribution, constraints
from scipy.special import softmax

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.design import Design
from copula_ppl._data.observations import Observations
from copula_ppl._data.tables import Table, TableSchema
from copula_ppl._runtime.executor import PyTree
from copula_ppl._runtime.sites import get_site_dims, isolate_trace, record_deterministic, sample_standard_normal
from copula_ppl._runtime.validation import check_count
from copula_ppl.distributions import RULES, MixtureRule, RuleDistribution
from copula_ppl.families import Family, Normal, get_task_choices, resolve_families
from copula_ppl.inference import Inference, LatentSite, PosteriorDensity, find_latent_sites
from copula_ppl.marginals._base import (
    FittedMarginals,
    Marginals,
    ParametricMarginals,
    WarmStart,
    fit_distinct_rows,
    fit_model,
)
from copula_ppl.marginals._inputs import ModelInputs
from copula_ppl.marginals._model import MarginalModel
from copula_ppl.marginals._predictive import Outputs
from copula_ppl.marginals._regression import Regression
from copula_ppl.marginals._response import Response
from copula_ppl.marginals.gaussian_process import GaussianProcess, KernelFeatures, fit_kernel_features
from copula_ppl.marginals.linear._marginals import Linear
from copula_ppl.marginals.linear._model import INTERCEPT_PRIOR_STD, LinearModel
from copula_ppl.marginals.mixture._expectation_maximisation import (
    MIN_GATE_CURVATURE,
    TYPICAL_LOGIT,
    Experts,
    compute_min_component_scale,
    fit_experts,
)
from copula_ppl.priors import Evidence, Independent, sample_normal
from copula_ppl.storage import register_state

_MAX_BASIS_COUNT = 40
"""The most basis functions by default. Each adds a weight to every component and gate."""


_GATE_INTERCEPT_PRIOR_STD = 2.0
"""Within one prior standard deviation, a component's base probability is between 12% and 88%."""

_MAX_EM_ROWS = 1500
_MAX_EM_LEVELS = 30
"""EM uses at most this many rows of a task, and the categorical features with at most this many levels."""


@register_state("mixture.mixture")
@dataclass(repr=False, eq=False)
class Mixture(ParametricMarginals):
    """For each task, a mixture of regressions whose weights are a softmax of the features.

    Inference starts from the best of several EM runs and explores that one solution, so a component keeps its label
    in all draws and chains. Components are numbered by their mean, from the lowest up.

    Parameters
    ----------
    component
        A `cp.Linear`, whose family, prior and scale each component takes, by default `cp.Linear("normal",
        scale="constant")`. Or a `cp.GaussianProcess`: the components and the gate are then sums of `num_inducing`
        basis functions of one kernel, plus a linear term, and the noise scales are constant.
    n_components
        How many components each task has.
    """

    component: Marginals | None = None
    n_components: int = 2

    @property
    def supports_joint_fit(self) -> bool:
        return not isinstance(self.component, GaussianProcess)

    def fit_marginals(
        self, dataset: Dataset, inference: Inference, rng: np.random.Generator, warm_start_from: WarmStart | None = None
    ) -> FittedMarginals:
        if inference.is_point_estimate:
            raise ValueError("cp.Mixture has no MAP. Use inference='svi' or 'nuts'.")
        if not isinstance(self.component, GaussianProcess):
            return super().fit_marginals(dataset, inference, rng, warm_start_from)
        check_count("n_components", self.n_components, 2)
        fit_dataset = (
            partial(self._fit_processes, self.component)
            if warm_start_from is None
            else warm_start_from.update_marginals
        )
        return fit_distinct_rows(partial(fit_dataset, inference=inference, rng=rng), self.component.family, dataset)

    def _fit_processes(
        self, process: GaussianProcess, dataset: Dataset, inference: Inference, rng: np.random.Generator
    ) -> FittedMarginals:
        X = dataset.features
        Y = dataset.outputs
        template, table, derive_inputs = _create_kernel_component(process, X, Y, rng)
        basis_names = table.columns.names[len(X.columns) :]
        model = replace(_create_mixture(template, table, Y, self.n_components), basis_names=basis_names)
        inputs = ModelInputs(X.values, {"basis": table.values[:, len(X.columns) :]})
        return replace(fit_model(model, inputs, Y, inference, rng), derive_inputs=derive_inputs)

    def build_model(self, dataset: Dataset) -> MarginalModel:
        check_count("n_components", self.n_components, 2)
        component = Linear("normal", scale="constant") if self.component is None else self.component
        if not isinstance(component, Linear):
            raise ValueError(f"component must be a cp.Linear or a cp.GaussianProcess, got {component!r}.")
        dataset = dataset.expand_weights()
        if component.formula is not None:
            raise ValueError("The component of a cp.Mixture cannot have a formula. Add its terms to X as columns.")
        return _create_mixture(component.build_model(dataset), dataset.features, dataset.outputs, self.n_components)


@register_state("mixture.gate")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gate:
    """The (row, task) logit of one component against the first. A pytree."""

    regression: Regression
    intercept_likelihood: Evidence

    def __call__(self, design: Design, X: Array, training: bool) -> Array:
        intercept = sample_normal(
            "gate_intercept", 0.0, _GATE_INTERCEPT_PRIOR_STD, self.regression.tasks.axes, self.intercept_likelihood
        )
        predictor = self.regression(design.clip_to_range(design.standardise_features(X)), design.get_codes(X), training)
        self.regression.record_sites(predictor, "gate_coef", 1 / design.std)
        record_deterministic("gate_intercept", intercept - (design.mean / design.std) @ predictor.weights, "task")
        return intercept + predictor.value


@register_state("mixture.mixture_model")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MixtureModel(MarginalModel):
    """The NumPyro model of `Mixture`.

    Attributes
    ----------
    template
        The linear model of which each component is a copy.
    components, gates
        Stacked on a first axis: each component's fields of that model, and the gate of all but the first.
    component_sites, gate_sites
        The latent sites of one of each.
    basis_names
        The names of the basis functions that follow the features.
    """

    template: LinearModel
    components: dict[str, PyTree]
    gates: Gate
    component_sites: tuple[LatentSite, ...] = field(metadata={"static": True})
    gate_sites: tuple[LatentSite, ...] = field(metadata={"static": True})
    basis_names: tuple[Hashable, ...] = field(default=(), metadata={"static": True})

    @property
    def families(self) -> tuple[Family, ...]:
        return self.template.families

    def __call__(self, inputs: ModelInputs, *, training: bool = False) -> Sequence[Outputs]:
        X = jnp.hstack([inputs.features, inputs.derived["basis"]]) if self.basis_names else inputs.features

        def sample_component(state: dict[str, PyTree]) -> list[Distribution]:
            model = replace(
                self.template,
                location=state["location"],
                intercept_likelihood=state["means"],
                initial_scale=state["noise"],
            )
            return [group.distribution for group in model(ModelInputs(X), training=training)]

        def sample_gate(gate: Gate) -> Array:
            return gate(self.template.design, X, training)

        stacked_distributions = sample_copies(sample_component, self.components, self.component_sites, "component")
        logits = sample_copies(sample_gate, self.gates, self.gate_sites, "gate_component")
        logits = jnp.concatenate([jnp.zeros_like(logits[:1]), logits])
        return [
            Outputs(tasks.indices, StackedMixture(jnp.moveaxis(tasks.select(logits), 0, -1), distribution))
            for (_, tasks), distribution in zip(
                self.template.response.group_by_family(), stacked_distributions, strict=True
            )
        ]

    def get_initial_point(self, target: PosteriorDensity) -> np.ndarray:
        point = np.zeros(target.size)
        if not self.template.shared_units:  # The likelihood approximations centre the other sites.
            target.unpack_points(point)["intercept_raw"][:] = self.components["means"].estimate / INTERCEPT_PRIOR_STD
        return point

    def check_features(self, X: Table, tasks: TableSchema) -> None:
        self.template.check_features(X, tasks)

    def find_unseen_rows(self, inputs: ModelInputs) -> np.ndarray | None:
        return self.template.find_unseen_rows(inputs)

    def get_task_indices(self) -> Mapping[str, Sequence[int]]:
        return self.template.get_task_indices()

    @property
    def level_design(self) -> Design | None:
        return self.template.design

    def get_coords(self, features: TableSchema, tasks: TableSchema) -> dict[str, Sequence[Hashable]]:
        features = _add_basis_columns(features, self.basis_names)
        coords = self.template.get_coords(features, tasks)
        component_count = len(self.components["noise"])
        return coords | {
            "gate_feature": coords["feature"],
            "component": range(component_count),
            "gate_component": range(1, component_count),
        }


def _add_basis_columns(features: TableSchema, names: tuple[Hashable, ...]) -> TableSchema:
    return replace(features, names=features.names + names, levels=features.levels + (None,) * len(names))


def _create_kernel_component(
    process: GaussianProcess, X: Table, Y: Observations, rng: np.random.Generator
) -> tuple[LinearModel, Table, KernelFeatures]:
    """Return a linear model of `X` and a kernel's basis functions, its input table, and the function of the basis."""
    process.check_settings()
    if process.tasks != "hierarchical" or process.method == "exact" or process.scale == "varying":
        raise ValueError(
            "A mixture's GaussianProcess cannot have tasks='kronecker', method='exact' or scale='varying'."
        )
    # The mixture itself supplies skew and heavy tails.
    resolved_families = resolve_families(process.family, Dataset(X, Y))
    families = [
        family.replace_body(Normal()) if choice == "auto" and family.has_scale else family
        for choice, family in zip(get_task_choices(process.family, Y.columns), resolved_families, strict=True)
    ]
    linked_outputs = Response.from_data(families, X, Y, False)[1]
    # Branches that mirror each other have a flat mean, and show their length scale only in their distance from it.
    distance = np.abs(linked_outputs - np.nanmedian(linked_outputs, 0))
    distance = (distance - np.nanmean(distance, 0)) / np.maximum(np.nanstd(distance, 0), 1e-9)
    basis_count = process.num_inducing or int(np.clip(len(X) // 10, 8, _MAX_BASIS_COUNT))
    derive_inputs = fit_kernel_features(X, np.hstack([linked_outputs, distance]), basis_count, rng)
    names = tuple(f"basis_{index}" for index in range(basis_count))
    inputs = Table(np.hstack([X.values, derive_inputs(X.values)["basis"]]), _add_basis_columns(X.columns, names))
    template = Linear(dict(zip(Y.columns.names, families, strict=True)), Independent(), "constant").build_model(
        Dataset(inputs, Y)
    )

    # The functions share one unit, since their relative magnitudes make the prior smooth.
    design = template.design
    basis_mask = np.array(template.design.numeric_indices) >= len(X.columns)
    scale = np.where(basis_mask, np.sqrt(basis_mask @ design.std**2 / max(basis_mask.sum(), 1)), design.std)
    minimum, maximum = np.array([design.minimum, design.maximum]) * design.std / scale
    return (
        replace(template, design=replace(design, std=scale, minimum=minimum, maximum=maximum)),
        inputs,
        derive_inputs,
    )


def _create_mixture(template: LinearModel, X: Table, Y: Observations, component_count: int) -> MixtureModel:
    """Return the mixture of copies of `template`, in coordinates that are centred on each task's EM fit."""
    design = template.design
    rng = np.random.default_rng(0)
    response, linked_outputs = Response.from_data(template.families, X, Y, template.shared_units)
    columns = {"": design.standardise_features(X.values)}
    for label, column_index, level_count in design.categorical_features:
        if level_count <= _MAX_EM_LEVELS:
            columns[label] = X.values[:, column_index, None] == np.arange(level_count)
    features = np.hstack(list(columns.values()))

    initial_estimates = []
    min_scale = response.min_scale.copy()
    for task, y in enumerate(linked_outputs.T):
        row_indices = np.flatnonzero(~np.isnan(y))
        if len(row_indices) < 3 * component_count:
            raise ValueError(
                f"Column {Y.columns.names[task]!r} of Y has {len(row_indices)} values, "
                f"too few for {component_count} components."
            )
        min_task_scale = compute_min_component_scale(y[row_indices], template.initial_scale[task])
        min_scale[task] = max(min_scale[task], min_task_scale * response.std[task])
        sample_indices = rng.permutation(row_indices)[:_MAX_EM_ROWS]
        fit = fit_experts(features[sample_indices], y[sample_indices], component_count, min_task_scale, rng)
        initial_estimates.append(
            _approximate_likelihoods(fit, features[sample_indices], len(row_indices) / len(sample_indices))
        )
    location, gate, noise_scales = jax.tree.map(lambda *tasks: np.stack(tasks, -1), *initial_estimates)

    def split_likelihood(likelihood: Evidence, base: Regression) -> tuple[Regression, Evidence]:
        """Return `base` with the (column, task) `likelihood` of its weights and levels, and that of the intercepts."""
        boundaries = np.cumsum([1, *(block.shape[1] for block in columns.values())])[:-1]
        intercepts, weights, *levels = map(
            Evidence, *(np.split(array, boundaries) for array in likelihood), strict=True
        )
        level_likelihoods = {
            label: Evidence(0 * level.estimate, level.precision / component_count)
            for label, level in base.level_likelihoods.items()
        }
        level_likelihoods |= zip(list(columns)[1:], levels, strict=True)
        regression = replace(
            base, weight_likelihood=weights, level_likelihoods=level_likelihoods, level_feature_means=None
        )
        return regression, Evidence(*(array[0] for array in intercepts))

    components = []
    gates = []
    base_gate = replace(template.location, prefix="gate_", prior=Independent(), typical_scale=TYPICAL_LOGIT)
    base_gate = replace(base_gate, max_excess=None, smoothing_fraction=None, level_loadings=None)
    for index in range(component_count):
        regression, intercept_likelihood = split_likelihood(
            Evidence(*(array[index] for array in location)), template.location
        )
        components.append({"location": regression, "means": intercept_likelihood, "noise": noise_scales[index]})
        gates.append(Gate(*split_likelihood(Evidence(*(array[index] for array in gate)), base_gate)))
    template = replace(template, response=replace(response, min_scale=min_scale))
    row = X.values[:1]
    component_sites = find_latent_sites(
        jax.tree_util.Partial(lambda model, X: model(ModelInputs(X), training=True), template, row)
    )
    gate_sites = find_latent_sites(
        jax.tree_util.Partial(lambda gate, *arguments: gate(*arguments, True), gates[0], design, row)
    )
    if nonstandard_names := [site.name for site in component_sites if not site.is_standard_normal]:
        raise ValueError(
            f"The prior of a mixture's component must be one from cp.priors, but has the site {nonstandard_names[0]!r}."
        )
    stacked_pytrees = [jax.tree.map(lambda *leaves: np.stack(leaves), *pytrees) for pytrees in (components, gates[1:])]
    return MixtureModel(template, stacked_pytrees[0], stacked_pytrees[1], component_sites, gate_sites)


def _approximate_likelihoods(
    fit: Experts, features: np.ndarray, row_weight: float
) -> tuple[Evidence, Evidence, np.ndarray]:
    """Return the (component, column) likelihoods of the regressions and the gate, and each component's noise scale."""
    weighted_squared_basis = row_weight * np.column_stack([np.ones(len(features)), features**2])
    location = Evidence(fit.weights, fit.responsibilities @ weighted_squared_basis / fit.variance[:, None])
    probabilities = softmax(fit.gate[:, :1] + fit.gate[:, 1:] @ features.T, axis=0)
    return (
        location,
        Evidence(fit.gate, (probabilities * (1 - probabilities) + MIN_GATE_CURVATURE) @ weighted_squared_basis),
        np.sqrt(fit.variance),
    )


def sample_copies(
    function: Callable[[PyTree], PyTree], stacked: PyTree, sites: Sequence[LatentSite], dim: str
) -> PyTree:
    """Run the model `function` on each entry of a stacked pytree. Its sites and results gain a first axis, `dim`.

    `sites` are its latent sites, which are all standard normal.
    """
    copy_count = len(jax.tree.leaves(stacked)[0])
    dims = {}
    draws = {}
    for site in sites:
        axes = zip(site.dims, site.shape, strict=True)
        site_axes = {name or f"{site.name}_dim_{axis}": size for axis, (name, size) in enumerate(axes)}
        draws[site.name] = sample_standard_normal(site.name.removesuffix("_raw"), {dim: copy_count} | site_axes)

    def run_copy(
        entry: PyTree, draw: dict[str, Array], key: Array
    ) -> tuple[PyTree, dict[str, Array], dict[str, Array]]:
        with isolate_trace(), handlers.trace() as trace, handlers.seed(rng_seed=key), handlers.substitute(data=draw):
            result = function(entry)
        deterministic_sites = {name: site for name, site in trace.items() if site["type"] == "deterministic"}
        dims.update({name: get_site_dims(site) for name, site in deterministic_sites.items()})
        log_factors = {
            name: site["fn"].log_prob(site["value"]).sum() for name, site in trace.items() if site.get("is_observed")
        }
        return result, {name: site["value"] for name, site in deterministic_sites.items()}, log_factors

    result, deterministic_sites, log_factors = jax.vmap(run_copy)(
        stacked, draws, jax.random.split(numpyro.prng_key(), copy_count)
    )
    for name, factor_values in log_factors.items():  # The exported log prior assigns each factor to a site by its name.
        numpyro.factor(name, factor_values.sum())
    for name, value in deterministic_sites.items():
        record_deterministic(name, value, dim, *dims[name])  # type: ignore[arg-type]
    return result


class StackedMixture(RuleDistribution):
    """A mixture with (..., component) `logits`, of a distribution whose leaves have the component first."""

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    pytree_data_fields = ("logits", "stacked")

    def __init__(self, logits: Array, stacked: Distribution) -> None:
        self.logits = logits
        self.stacked = stacked
        super().__init__(jnp.broadcast_shapes(logits.shape[:-1], stacked.batch_shape), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return self.first_component.support

    @property
    def first_component(self) -> Distribution:
        return jax.tree.map(lambda leaf: leaf[0], self.stacked)

    @property
    def mixing_distribution(self) -> Distribution:
        return CategoricalLogits(self.logits, validate_args=False)


class _StackedRule(MixtureRule):
    def map_components(self, function: Callable[..., PyTree], d: StackedMixture, *values: Array) -> PyTree:
        component_count = d.logits.shape[-1]
        return jax.vmap(lambda component: function(component, *values), out_axes=-1, axis_size=component_count)(
            d.stacked
        )

    def get_base_distributions(self, d: StackedMixture) -> Sequence[Distribution]:
        return (d.first_component,)


RULES[StackedMixture] = _StackedRule()
