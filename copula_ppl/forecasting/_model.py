"""The NumPyro model of a forecaster's marginals, given the predictors from its filter."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from copula_ppl._data.observations import Observations
from copula_ppl._data.tables import Table, TableSchema
from copula_ppl._runtime.sites import record_deterministic, sample_standard_normal
from copula_ppl.families import Family
from copula_ppl.forecasting._filter import VOLATILITY_HALF_LIVES, VOLATILITY_SIGNS, Filter
from copula_ppl.forecasting._selection import Structure
from copula_ppl.marginals import MarginalModel, ModelInputs, Outputs, Response, fit_initial_estimate
from copula_ppl.priors import Evidence, Hierarchical, Prior, Weights, sample_normal
from copula_ppl.storage import register_state

_MIN_LAG_PAIR_COUNT = 5
"""A lag with fewer observed pairs is left out. Its weight would keep its prior, under which paths can explode."""

_LOG_SCALE_PRIOR_STD = 1.0
_NORMAL_STD_PER_MAGNITUDE = float(np.sqrt(np.pi / 2))

_COMPONENT_LOGIT_STD = 1.3
"""The prior standard deviation of the logit of a volatility component's weight, which all tasks share."""

_TASK_LOGIT_STD = 0.6
"""The prior standard deviation of one task's deviation from the shared persistence and asymmetry."""

_PERSISTENCE_LOGIT = 1.0
_PERSISTENCE_LOGIT_STD = 1.5
"""Two prior standard deviations span the persistences from 0.12 to 0.98."""

_MAX_PERSISTENCE = 0.995
"""A constant part of the scale remains, so a run of equal values cannot collapse it."""


@register_state("forecasting.predictor_group")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PredictorGroup:
    """Predictors whose weights have one multi-task prior. A pytree.

    Attributes
    ----------
    source, start, names
        The derived input, the index of the group's first column in it, and the names of its columns.
    mean, std
        The training moments: (task, column) for `lags`, and (column,) for `shared`.
    mask
        The (column, task) factor on the weights, which is zero for one that is left out.
    likelihood
        A normal approximation of the likelihood of the location's weights.
    """

    label: str = field(metadata={"static": True})
    source: str = field(metadata={"static": True})
    start: int = field(metadata={"static": True})
    names: tuple[str, ...] = field(metadata={"static": True})
    prior: Prior = field(metadata={"static": True})
    mean: np.ndarray
    std: np.ndarray
    mask: np.ndarray
    likelihood: Evidence

    def standardise_predictors(self, inputs: ModelInputs) -> np.ndarray:
        return (inputs.derived[self.source][..., self.start : self.start + len(self.names)] - self.mean) / self.std


@register_state("forecasting.model")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ForecastModel(MarginalModel):
    """A regression on lags and known predictors around a random walk or a constant, with a changing volatility.

    Attributes
    ----------
    centre, unit
        The location is `offset + centre + unit * regression`, on the scale of the link. The filter's `offset` is the
        last value of a differenced series, plus the shift of the intercept.
    initial_scale
        The noise scale of the initial fit, in units of `unit`, which centres a weak prior.
    row_counts
        The (task,) number of observations.
    """

    response: Response
    groups: tuple[PredictorGroup, ...]
    has_volatility: bool = field(metadata={"static": True})
    centre: np.ndarray
    unit: np.ndarray
    initial_scale: np.ndarray
    row_counts: np.ndarray

    @property
    def families(self) -> tuple[Family, ...]:
        return self.response.task_families

    def __call__(self, inputs: ModelInputs, *, training: bool = False) -> Sequence[Outputs]:
        response = self.response
        axes = response.tasks.axes
        bases = [group.standardise_predictors(inputs) for group in self.groups]
        intercept_likelihood = Evidence(0 * self.unit, self.row_counts / self.initial_scale**2)
        regression = sample_normal("intercept", 0.0, 1.0, axes, intercept_likelihood)
        record_deterministic("intercept", self.centre + self.unit * regression, "task")
        for group, basis in zip(self.groups, bases, strict=True):
            group_axes = {group.label: len(group.names)} | axes
            weights = group.mask * group.prior.sample(Weights(f"{group.label}_weight", group_axes, group.likelihood))
            coefficients = weights / group.std.T if basis.ndim == 3 else weights * self.unit / group.std[:, None]
            record_deterministic(f"{group.label}_coef", coefficients, *group_axes)
            regression += _apply_weights(basis, weights)
        location = inputs.derived["offset"] + self.centre + self.unit * regression

        parameters = {}
        for name, tasks in response.get_varying_tasks().items():
            if name == "scale":
                parameters[name] = tasks.select(self._sample_log_scale(inputs))
            elif name != "concentration" and bases:  # The log odds of a point mass.
                parameters[name] = sum(
                    _apply_weights(
                        tasks.select(basis.mT).mT if basis.ndim == 3 else basis,
                        self._sample_shape_weights(f"{name}_{group.label}_weight", group, tasks.indices, tasks.axes),
                    )
                    for group, basis in zip(self.groups, bases, strict=True)
                )
        return response.sample_outputs(inputs.features, (location - response.centre) / response.std, parameters)

    def _sample_shape_weights(
        self, name: str, group: PredictorGroup, task_indices: tuple[int, ...], task_axes: dict[str, int]
    ) -> Array:
        axes = {group.label: len(group.names)} | task_axes
        # A row has at most a quarter of a unit of information about a log odds.
        precision = jnp.broadcast_to(self.row_counts[np.array(task_indices)] / 8, tuple(axes.values()))
        weights = Hierarchical().sample(Weights(name, axes, Evidence(0 * precision, precision)))
        return record_deterministic(name, weights, *axes)

    def _sample_log_scale(self, inputs: ModelInputs) -> Array:
        """Sample the (row, task) log noise scale, in the standard deviations of the `Response`."""
        likelihood = Evidence(0 * self.unit, self.row_counts)
        offset = sample_normal("scale", 0.0, _LOG_SCALE_PRIOR_STD, self.response.tasks.axes, likelihood)
        scale = record_deterministic("scale", jnp.abs(self.unit) * self.initial_scale * jnp.exp(offset), "task")
        factor = jnp.sqrt(inputs.derived["variance_factor"])
        if self.has_volatility:
            factor *= self._sample_volatility(inputs.derived["volatility"])
        return jnp.log(scale / self.response.std) + jnp.log(factor)

    def _sample_volatility(self, components: np.ndarray) -> Array:
        """Sample the (row, task) volatility, whose mean is about 1, from its (row, task, component) components."""
        task_count, component_count = components.shape[1:]
        task_axes = self.response.tasks.axes
        component_axes = {"volatility_component": component_count}

        def sample_pooled_logit(name: str, std: float) -> Array:
            shared_logit = std * sample_standard_normal(f"{name}_mean", {})
            return shared_logit + _TASK_LOGIT_STD * sample_standard_normal(name, task_axes)

        logits = _COMPONENT_LOGIT_STD * sample_standard_normal("volatility_weight", component_axes)
        asymmetry = sample_pooled_logit("volatility_asymmetry", _TASK_LOGIT_STD) / 2
        weights = jax.nn.softmax(logits + asymmetry[:, None] * VOLATILITY_SIGNS)
        record_deterministic("volatility_weight", weights.T, *component_axes, "task")
        volatility = (components * weights).sum(-1)
        if task_count > 1:
            common_components = components.mean(1) + 1e-9
            common_logits = _COMPONENT_LOGIT_STD * sample_standard_normal("common_weight", component_axes)
            common_weights = record_deterministic("common_weight", jax.nn.softmax(common_logits), *component_axes)
            fraction, exponent = (
                record_deterministic(name, jax.nn.sigmoid(1.5 * sample_standard_normal(name, {})))
                for name in ("common_fraction", "common_exponent")
            )
            # The common volatility replaces part of a task's, and scales it by its faster movement.
            average = (common_components @ weights.mean(0))[:, None]
            ratio = (common_components @ common_weights)[:, None] / average
            volatility = (volatility + fraction * (average - volatility)) * ratio**exponent
        logit = _PERSISTENCE_LOGIT + sample_pooled_logit("volatility_persistence", _PERSISTENCE_LOGIT_STD)
        persistence = record_deterministic("volatility_persistence", _MAX_PERSISTENCE * jax.nn.sigmoid(logit), "task")
        return 1 + persistence * (volatility - 1)

    def check_features(self, X: Table, tasks: TableSchema) -> None:
        self.response.check_features(X, tasks)

    def get_task_indices(self) -> Mapping[str, Sequence[int]]:
        return self.response.get_task_indices()

    def get_coords(self, features: TableSchema, tasks: TableSchema) -> dict[str, Sequence[Hashable]]:
        components = [f"{sign} (half-life {half_life})" for half_life in VOLATILITY_HALF_LIVES for sign in "+-"]
        groups = {group.label: group.names for group in self.groups}
        return {**groups, "volatility_component": components, **self.response.get_coords(tasks)}


def _apply_weights(basis: np.ndarray, weights: Array) -> Array:
    """Return the (row, task) product of a (row, column) or (row, task, column) `basis` and (column, task) weights."""
    return (basis * weights.T).sum(-1) if basis.ndim == 3 else basis @ weights


def build_model(
    structure: Structure, filter_: Filter, inputs: ModelInputs, X: Table, Y: Observations, prior: Prior, scale: str
) -> ForecastModel:
    """Return the model of the training rows, with inference coordinates that are centred on a ridge regression."""
    response, standardised = Response.from_data(structure.families, X, Y, shared_units=False)
    derived = inputs.derived
    uses_state_link = filter_.is_differenced | (filter_.link.is_exact & ~filter_.link.is_logarithmic)
    linked = np.where(
        uses_state_link, filter_.link.apply_link(Y.values)[0], response.centre + response.std * standardised
    )
    changes = np.where(np.isnan(standardised), np.nan, linked - derived["offset"])
    changes = changes / np.where(filter_.is_differenced, np.sqrt(derived["variance_factor"]), 1)
    centre = np.nanmean(changes, 0)
    unit = np.sign(filter_.unit) * np.maximum(np.nanstd(changes, 0), 1e-9 * response.std)
    targets = (changes - centre) / unit

    lags, shared = derived["lags"], derived["shared"]
    lag_std, shared_std = (np.where(values.std(0) > 1e-9, values.std(0), 1.0) for values in (lags, shared))
    shared_mask = filter_.create_shared_mask(shared.shape[1])
    observed_mask = ~np.isnan(Y.values)
    lag_mask = np.ones((lags.shape[2], len(unit)))
    for index, lag in enumerate(structure.lags.lags):
        lag_mask[index] = (observed_mask[lag:] & observed_mask[:-lag]).sum(0) >= _MIN_LAG_PAIR_COUNT
    weights, estimate, precision = np.zeros((3, lags.shape[2] + shared.shape[1], len(unit)))
    initial_scale = np.ones(len(unit))
    for task in range(len(unit)):
        basis = np.c_[lags[:, task] * lag_mask[:, task] / lag_std[task], shared * shared_mask[:, task] / shared_std]
        basis -= basis.mean(0)
        initial = fit_initial_estimate(basis, targets[:, [task]])
        weights[:, [task]] = initial.weights
        estimate[:, [task]], precision[:, [task]] = initial.likelihood
        residuals = targets[:, task] - basis @ initial.weights[:, 0]
        initial_scale[task] = max(_NORMAL_STD_PER_MAGNITUDE * np.nanmean(np.abs(residuals)), 1e-6)

    def create_group(label: str, source: str, start: int, names: Sequence[str]) -> PredictorGroup:
        columns = slice(start, start + len(names))
        rows = np.arange(start, columns.stop) + (source == "shared") * lags.shape[2]
        return PredictorGroup(
            label=label,
            source=source,
            start=start,
            names=tuple(names),
            prior=prior.resolve_tasks(Y.columns, weights[rows]),
            mean=derived[source][..., columns].mean(0),
            std=lag_std if source == "lags" else shared_std[columns],
            mask=lag_mask if source == "lags" else shared_mask[columns],
            likelihood=Evidence(estimate[rows], precision[rows]),
        )

    component_count = filter_.loadings.shape[1]
    sources = (
        Y.columns.names if component_count == len(unit) else [f"component {i + 1}" for i in range(component_count)]
    )
    cross_names = [f"{name} (lag {lag + 1})" for lag in range(structure.lags.cross_lag_count) for name in sources]
    layout = [
        ("lag", "lags", 0, structure.lags.get_autoregressive_names()),
        ("cross_lag", "shared", 0, cross_names),
        ("feature", "shared", len(cross_names), structure.known.get_names()),
    ]
    return ForecastModel(
        response=response,
        groups=tuple(create_group(*arguments) for arguments in layout if arguments[-1]),
        has_volatility=scale != "constant",
        centre=centre,
        unit=unit,
        initial_scale=initial_scale,
        row_counts=(~np.isnan(targets)).sum(0).astype(float),
    )
