"""A fitted model as ArviZ's data."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from copula_ppl._data.dataset import Dataset
from copula_ppl._diagnostics.draws import create_coordinate, escape_slashes
from copula_ppl._diagnostics.log_likelihood import compute_log_likelihood
from copula_ppl._diagnostics.log_prior import compute_correlation_log_prior, compute_log_prior
from copula_ppl._diagnostics.task_selection import TaskSelection, is_task_list, read_tasks
from copula_ppl._diagnostics.weighted_rows import expand_observations
from copula_ppl._runtime.executor import (
    RandomState,
    create_generator,
)
from copula_ppl._runtime.scope import run_in_runtime_scope
from copula_ppl._runtime.validation import check_choice, check_flag, check_result_size
from copula_ppl.dependence import DependenceModel, JointDependence
from copula_ppl.marginals import (
    PRIOR_DRAW_COUNT,
    FittedMarginals,
    Model,
    Predictive,
    check_has_prior,
    compute_reported_draws,
    sample_prior_sites,
)
from copula_ppl.prediction import (
    MarginalPredictive,
    sample_copula_scores,
    sample_gaussian_scores,
    transform_scores_by_draw,
)

if TYPE_CHECKING:
    import xarray

type Sites = dict[str, tuple[tuple[str | None, ...], np.ndarray]]
"""By name, the axis names and the (draw, ...) values of some sites of a posterior."""

type Labels = Mapping[str, Sequence[Hashable] | np.ndarray]

_FITTED_COPULA_NOTE = (
    "The copula is the fitted one in every draw: it is estimated after the marginals, and has no prior."
)


@run_in_runtime_scope
def export_to_arviz(
    fitted: FittedMarginals,
    dependence: DependenceModel,
    dataset: Dataset,
    prior_predictive: bool = False,
    posterior_predictive: bool = False,
    random_state: RandomState = None,
    log_likelihood: str = "row",
    tasks: TaskSelection = None,
) -> xarray.DataTree:
    """Return the groups that `MultiTaskCopula.to_arviz` documents."""
    fitted, dataset = expand_observations(fitted, dataset)
    X = dataset.features
    Y = dataset.outputs
    check_flag("prior_predictive", prior_predictive)
    check_flag("posterior_predictive", posterior_predictive)
    check_choice("log_likelihood", log_likelihood, ("row", "task"))
    is_by_task = log_likelihood == "task"
    task_indices = read_tasks(tasks, Y.columns)
    if prior_predictive:
        check_has_prior(fitted)
    posterior = fitted.posterior
    posterior_rng, prior_rng = create_generator(random_state).spawn(2)
    shape = posterior.shape
    draw_count = int(np.prod(posterior.shape))
    check_result_size("to_arviz", draw_count, len(Y), *[len(task_indices)] * is_by_task)
    check_result_size(
        "to_arviz's predictive draws",
        posterior_predictive * draw_count + prior_predictive * PRIOR_DRAW_COUNT,
        *Y.values.shape,
    )
    import xarray  # Importing it is slow.

    labels = {"task": Y.columns.names, "other_task": Y.columns.names} | fitted.model.get_coords(X.columns, Y.columns)
    labels["row"] = np.arange(len(Y)) if fitted.rows is None else fitted.rows
    data_labels = {"row": labels["row"], "task": create_coordinate(Y.columns.names)[task_indices]}
    observed_mask = ~np.isnan(Y.values[:, task_indices])

    def sample_predictive_group(
        model: Model,
        draws: dict[str, np.ndarray],
        copula_sites: Sites,
        group_shape: tuple[int, int],
        rng: np.random.Generator,
    ) -> xarray.Dataset:
        draw_indices = np.arange(np.prod(group_shape))
        predictive = Predictive(model, draws, rng.integers(2**32, size=(len(draw_indices), 2), dtype=np.uint32))
        if copula_sites:
            scores = sample_gaussian_scores(copula_sites["correlation"][1], draw_indices, len(Y), rng)
        else:
            scores = sample_copula_scores(dependence.copula, X.values, len(Y.columns), len(draw_indices), rng)
        draw_values = transform_scores_by_draw(predictive, draw_indices, fitted.inputs, scores)
        draw_values = draw_values if tasks is None else draw_values[..., task_indices]
        group = _create_draws_group({"Y": (("row", "task"), draw_values)}, group_shape, data_labels)
        return group if copula_sites else group.assign_attrs(note=_FITTED_COPULA_NOTE)

    draws = posterior.thin_draws()
    copula_sites: Sites = {}
    if isinstance(dependence, JointDependence):
        copula_sites["correlation"] = ("task", "other_task"), dependence.correlation_draws_.copy()
    stats: Sites = {name: ((), draw_values.ravel()) for name, draw_values in posterior.stats.items()}
    # The importance weights of a row's sum over tasks are valid only for the posterior of that likelihood.
    likelihood_fit = fitted if is_by_task or len(task_indices) == 1 else _remove_coupling(fitted)
    log_likelihood_terms = np.moveaxis(
        compute_log_likelihood(likelihood_fit, dependence, Y, task_indices, is_by_task), -1, 0
    )
    likelihood_group = _create_draws_group(
        {"Y": (("row", "task")[: log_likelihood_terms.ndim - 1], log_likelihood_terms)}, shape, data_labels
    )
    groups = {
        "posterior": _create_draws_group(
            compute_reported_draws(fitted.model, draws, fitted.inputs) | copula_sites, shape, labels
        ),
        "sample_stats": _create_draws_group(stats, shape, {}),
        # A row without an observation has nothing to leave out.
        "log_likelihood": _select_observations(likelihood_group, observed_mask, drop_rows=True, flatten=is_by_task),
    }
    data_groups = {"observed_data": _create_group({"Y": (("row", "task"), Y.values[:, task_indices])}, data_labels)}
    if is_by_task and not posterior.is_point_estimate:
        log_prior = compute_log_prior(fitted)
        if isinstance(dependence, JointDependence):
            log_prior.top_level["correlation"] = compute_correlation_log_prior(dependence)
        for group_name, prior_terms in zip(("log_prior", "log_conditional_prior"), log_prior, strict=True):
            if prior_sites := {name: ((), term) for name, term in prior_terms.items()}:
                groups[group_name] = _create_draws_group(dict(prior_sites), shape, {})
    groups["posterior"].attrs["inference_method"] = posterior.method
    if posterior_predictive:
        data_groups["posterior_predictive"] = sample_predictive_group(
            fitted.model, draws, copula_sites, shape, posterior_rng
        )
    if prior_predictive:
        model, prior = sample_prior_sites(fitted, prior_rng)
        shape = (1, PRIOR_DRAW_COUNT)
        if isinstance(dependence, JointDependence):
            correlations = dependence.sample_prior(len(Y.columns), PRIOR_DRAW_COUNT, prior_rng)
            copula_sites = {"correlation": (copula_sites["correlation"][0], correlations)}
        groups["prior"] = _create_draws_group(
            compute_reported_draws(model, prior, fitted.inputs) | copula_sites, shape, labels
        )
        data_groups["prior_predictive"] = sample_predictive_group(model, prior, copula_sites, shape, prior_rng)
    drop_rows = is_by_task or tasks is not None
    data_groups = {
        name: _select_observations(group, observed_mask, drop_rows, is_by_task) for name, group in data_groups.items()
    }
    is_discrete = MarginalPredictive(fitted.predictive, fitted.inputs, len(Y.columns)).is_discrete
    groups |= _cast_to_integers(data_groups) if is_discrete[task_indices].all() else data_groups
    if tasks is not None and not is_task_list(tasks):  # Several of ArviZ's plots take only one axis of observations.
        for name in ("log_likelihood", *data_groups):
            groups[name] = groups[name].isel(task=0, missing_dims="ignore")
    if Y.weights is not None:
        groups["constant_data"] = _create_group({"sample_weight": (("row",), Y.weights.copy())}, labels)
        groups["row_log_likelihood"] = groups.pop("log_likelihood")
    return xarray.DataTree.from_dict(groups)


def _remove_coupling(fitted: FittedMarginals) -> FittedMarginals:
    """Return `fitted` with the draws of stage 1's own posterior, in which a row's outputs are independent."""
    posterior = fitted.posterior
    return replace(fitted, posterior=replace(posterior, draws=posterior.uncoupled_draws or posterior.draws))


def _select_observations(
    group: xarray.Dataset, observed_mask: np.ndarray, drop_rows: bool, flatten: bool
) -> xarray.Dataset:
    """Return the entries of a (row, task) `group` that are exported, given the mask of the observed ones.

    `drop_rows` omits the rows without an observation. `flatten` puts the observed entries on one axis, if some of the
    remaining entries are missing, since ArviZ would count those as observations.
    """
    import xarray

    row_mask = observed_mask.any(1) | (not drop_rows)
    if flatten and not observed_mask[row_mask].all():
        row_indices, task_indices = (
            xarray.DataArray(indices, dims="observation") for indices in np.nonzero(observed_mask)
        )
        return group.isel(row=row_indices, task=task_indices).assign_coords(observation=np.arange(len(row_indices)))
    return group if row_mask.all() else group.isel(row=row_mask)


def _cast_to_integers(groups: dict[str, xarray.Dataset]) -> dict[str, xarray.Dataset]:
    """Return the `groups` of discrete outputs with an integer `Y`, as ArviZ expects, where that is exact."""

    def is_exact(group: xarray.Dataset) -> bool:
        values = group["Y"].values
        return bool((np.abs(values) < 2**63).all() and (values == np.floor(values)).all())

    if not is_exact(groups["observed_data"]):
        return groups
    return {name: group.astype(np.int64) if is_exact(group) else group for name, group in groups.items()}


def _create_draws_group(sites: Sites, shape: tuple[int, int], labels: Labels) -> xarray.Dataset:
    """Return a group of `sites` whose draws are reshaped to the (chain, draw) `shape`."""
    aliases = _find_prior_axis_aliases(sites, labels)
    variables = {
        name: (
            ("chain", "draw", *(aliases.get(dim, dim) or f"{name}_dim_{axis}" for axis, dim in enumerate(dims))),
            values.reshape(*shape, *values.shape[1:]),
        )
        for name, (dims, values) in sites.items()
    }
    return _create_group(variables, labels)


def _find_prior_axis_aliases(sites: Sites, labels: Labels) -> dict[str | None, str]:
    """Map each axis of a prior that a user's model calls to `feature` or `task`, if it has an entry for each column."""
    aliases: dict[str | None, str] = {}
    for name, (dims, values) in sites.items():
        if dims == (f"{name}_feature", f"{name}_task"):
            for dim, size in zip(("feature", "task"), values.shape[-2:], strict=True):
                if size == len(labels.get(dim, ())):
                    aliases |= {f"{name}_{dim}": dim, f"other_{name}_{dim}": f"other_{dim}"}
    return aliases


def _create_group(variables: Mapping[str, Any], labels: Labels) -> xarray.Dataset:
    import xarray

    def get_dim_name(dim: str) -> str:
        """Return a name that hides no site, as the axis `task` would hide a user's site `task`."""
        return escape_slashes(f"{dim}_index" if dim in variables else dim)

    dataset = xarray.Dataset(
        {escape_slashes(name): (tuple(map(get_dim_name, dims)), data) for name, (dims, data) in variables.items()}
    )
    labels = {get_dim_name(dim): values for dim, values in labels.items()}
    return dataset.assign_coords(
        {
            dim: create_coordinate(labels[dim]) if dim in labels and len(labels[dim]) == size else np.arange(size)
            for dim, size in dataset.sizes.items()
        }
    )
