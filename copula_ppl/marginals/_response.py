"""From standardised predictors to every task's distribution in the user's units."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from copula_ppl._data.observations import Observations
from copula_ppl._data.tables import Table, TableSchema
from copula_ppl._runtime.sites import record_deterministic, sample_standard_normal
from copula_ppl.families import Family
from copula_ppl.marginals._predictive import Outputs
from copula_ppl.storage import register_state

MIN_SCALE = 1e-7
"""The minimum noise scale, in standard deviations of the output."""

MAX_LOG_RATIO = 5.0
"""The limit on a regression's change of a log scale or a log concentration: a factor of about 150."""

_MAX_DISTINCT_FRACTION = 0.9
"""An output with a smaller fraction of distinct values counts as rounded."""


@register_state("marginals.task_subset")
class TaskSubset(NamedTuple):
    """The indices of some tasks, and the name of their axis, which is "task" if the subset has all tasks."""

    indices: tuple[int, ...]
    dim: str

    @property
    def axes(self) -> dict[str, int]:
        return {self.dim: len(self.indices)}

    def select(self, values: np.ndarray, among: TaskSubset | None = None) -> np.ndarray:
        """Return these tasks' entries of the last axis of `values`, which runs over all tasks or those of `among`."""
        indices = self.indices if among is None else tuple(map(among.indices.index, self.indices))
        return values if indices == tuple(range(values.shape[-1])) else values[..., np.array(indices)]


@register_state("marginals.response")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Response:
    """The tasks' families and units. A pytree.

    Attributes
    ----------
    families
        Each task's template. `task_families` has their settings too.
    offsets
        For each task, the column of the features that is its exposure or its number of trials, or None.
    centre, std
        The (task,) mean and standard deviation that standardise the location.
    min_scale
        The (task,) minimum noise scale. For tied values it is their rounding error, which bounds the density.
    constants
        The families' constants, by name, with the task first.
    """

    families: tuple[Family, ...] = field(metadata={"static": True})
    offsets: tuple[int | None, ...] = field(metadata={"static": True})
    centre: np.ndarray
    std: np.ndarray
    min_scale: np.ndarray
    constants: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def from_data(
        cls, families: Sequence[Family], X: Table, Y: Observations, shared_units: bool
    ) -> tuple[Response, np.ndarray]:
        """Return the response of `Y`, and its standardised (row, task) values on the scale of the link."""
        offsets = tuple(
            None if family.offset is None else X.columns.index(family.offset, _get_offset_argument(family))
            for family in families
        )
        templates = tuple(family.get_template() for family in families)
        response = cls(templates, offsets, *np.zeros((3, len(families))))
        response.check_features(X, Y.columns)
        linked_outputs = np.full_like(Y.values, np.nan)
        offset = np.broadcast_to(response._compute_offset(X.values) + response._get_trials(X.values), Y.values.shape)
        _check_successes(families, offset, Y)
        tasks_by_unit: dict[Family | int, list[int]] = {}
        for task, family in enumerate(families):
            tasks_by_unit.setdefault(family if shared_units else task, []).append(task)
        for task_indices in tasks_by_unit.values():
            family = families[task_indices[0]]
            output_values = Y.values[:, task_indices]
            interval_mask = Y.interval_mask[:, task_indices]
            if Y.upper is not None:
                limits = Y.upper[:, task_indices][interval_mask]
                output_values[interval_mask] = family.find_interval_points(output_values[interval_mask], limits)
            usable_mask = ~np.isnan(output_values) & family.accepts(output_values)
            usable_values = output_values[usable_mask]
            centre = 0.0
            std = 0.0
            if usable_mask.any():
                output_values[usable_mask], centre, std = family.link_outputs(
                    output_values[usable_mask], offset[:, task_indices][usable_mask]
                )
            if not std > 1e-14 * abs(centre):
                raise ValueError(
                    f"Column {Y.columns.names[task_indices[0]]!r} of Y has too few distinct values to fit."
                )
            linked_outputs[:, task_indices] = np.where(usable_mask, (output_values - centre) / std, np.nan)
            response.centre[task_indices] = centre
            response.std[task_indices] = std
            response.min_scale[task_indices] = _compute_min_scale(
                output_values[usable_mask & ~np.isnan(output_values) & ~interval_mask], std
            )
            for name, constant in family.compute_constants(usable_values).items():
                response.constants.setdefault(name, np.zeros((len(families), *constant.shape)))[task_indices] = constant
        return response, linked_outputs

    @property
    def task_families(self) -> tuple[Family, ...]:
        """Each task's family with all its settings. It needs concrete constants, so it is not for traced code."""
        return tuple(
            template.bind_constants({name: task_constants[task] for name, task_constants in self.constants.items()})
            for task, template in enumerate(self.families)
        )

    def compute_log_units(self) -> np.ndarray:
        """Return each task's change of the log output per unit of the standardised location, or zero if it varies."""
        return self.std * [
            family.get_log_slope(centre) for family, centre in zip(self.task_families, self.centre, strict=True)
        ]

    def compute_indicators(self, Y: np.ndarray) -> dict[str, np.ndarray]:
        """Return, by the name of its logit, whether each of the (row, task) outputs is at a point mass, or NaN."""
        indicators: dict[str, np.ndarray] = {}
        for task, family in enumerate(self.task_families):
            for name, value in family.get_point_masses().items():
                indicator = np.where(np.isnan(Y[:, task]), np.nan, Y[:, task] == value)
                indicators.setdefault(name, np.full(Y.shape, np.nan))[:, task] = indicator
        return indicators

    def check_features(self, X: Table, tasks: TableSchema) -> None:
        for name, family, column in zip(tasks.names, self.families, self.offsets, strict=True):
            if column is None:
                continue
            offset_values = X.values[:, column]
            valid_mask = (
                (offset_values >= 0) & (offset_values == np.floor(offset_values))
                if family.has_trials_column
                else offset_values > 0
            )
            if X.columns.levels[column] is not None or not valid_mask.all():
                requirement = "a non-negative integer" if family.has_trials_column else "a positive number"
                raise ValueError(
                    f"The {_get_offset_argument(family)} of the output {name!r}, column {X.columns.names[column]!r} of "
                    f"X, must be {requirement}, but is not in row {valid_mask.argmin()}."
                )

    def _create_subset(self, indices: Sequence[int], label: str) -> TaskSubset:
        return TaskSubset(tuple(indices), "task" if len(indices) == len(self.families) else f"{label}_task")

    @property
    def tasks(self) -> TaskSubset:
        return self._create_subset(range(len(self.families)), "")

    def group_by_family(self) -> Iterator[tuple[Family, TaskSubset]]:
        """Yield each distinct family and its tasks."""
        distinct_families = list(dict.fromkeys(self.families))
        for index, family in enumerate(distinct_families):
            same_name_count = sum(other_family.name == family.name for other_family in distinct_families[:index])
            task_indices = [task for task, other_family in enumerate(self.families) if other_family == family]
            yield (
                family,
                self._create_subset(task_indices, f"{family.name}{same_name_count + 1 if same_name_count else ''}"),
            )

    def get_varying_tasks(self) -> dict[str, TaskSubset]:
        """Return, for each parameter besides the location that can vary with the features, the tasks that have it."""
        task_indices: dict[str, list[int]] = {}
        for task, family in enumerate(self.families):
            for name in ["scale"] * family.has_scale + [
                name for name, shape in family.shapes().items() if shape.varies
            ]:
                task_indices.setdefault(name, []).append(task)
        return {name: self._create_subset(indices, name) for name, indices in task_indices.items()}

    def get_concentration_tasks(self) -> TaskSubset | None:
        """Return the tasks with a count's concentration. A user's shape of that name is an ordinary one."""
        shapes = (family.shapes().get("concentration") for family in self.families)
        return (
            self.get_varying_tasks()["concentration"]
            if any(shape and shape.varies and shape.is_positive for shape in shapes)
            else None
        )

    def compute_scale(self, log_scale: Array) -> Array:
        """Return the noise scale in the user's units from the standardised `log_scale`, for the tasks that have one."""
        tasks = self.get_varying_tasks()["scale"]
        return jnp.sqrt(tasks.select(self.min_scale) ** 2 + (tasks.select(self.std) * jnp.exp(log_scale)) ** 2)

    def sample_outputs(
        self,
        X: Array,
        predictor: Array,
        parameters: Mapping[str, Array],
        fixed_raw_shapes: Mapping[str, Array] | None = None,
    ) -> list[Outputs]:
        """Sample the families' shape parameters, and return the distributions.

        Parameters
        ----------
        predictor
            The standardised (..., task) location.
        parameters
            By varying parameter, an array over the tasks that have it: the standardised log scale, and each other
            parameter's regression.
        fixed_raw_shapes
            For shapes that are not to be sampled, their raw values over the tasks that have them.
        """
        location = self.centre + self.std * predictor + self._compute_offset(X)
        varying_tasks = self.get_varying_tasks()
        scale = self.compute_scale(parameters["scale"]) if "scale" in varying_tasks else None
        outputs = []
        used_names = set()
        for family, tasks in self.group_by_family():
            shapes = {name: task_constants[np.array(tasks.indices)] for name, task_constants in self.constants.items()}
            if family.has_trials_column:
                shapes["trials"] = tasks.select(self._get_trials(X))
            for name, shape in family.shapes().items():
                site = f"{tasks.dim.removesuffix('_task')}_{name}" if name in used_names else name
                used_names.add(name)
                if fixed_raw_shapes and name in fixed_raw_shapes:
                    shape_task_indices = [
                        task for task, other_family in enumerate(self.families) if name in other_family.shapes()
                    ]
                    shapes[name] = shape.function(
                        tasks.select(fixed_raw_shapes[name], self._create_subset(shape_task_indices, name))
                    )
                    continue
                axes = tasks.axes | ({} if shape.size is None else {f"{site}_index": shape.size})
                shapes[name] = record_deterministic(site, shape.function(sample_standard_normal(site, axes)), *axes)
                if shape.varies and name in parameters:
                    shift = tasks.select(parameters[name], varying_tasks[name])
                    shapes[name] = (
                        shapes[name] * jnp.exp(limit_log_ratio(shift)) if shape.is_positive else shapes[name] + shift
                    )
            task_scale = tasks.select(scale, varying_tasks["scale"]) if family.has_scale else jnp.ones(())
            outputs.append(Outputs(tasks.indices, family.distribution(tasks.select(location), task_scale, shapes)))
        return outputs

    def _compute_offset(self, X: np.ndarray | Array) -> np.ndarray | Array | float:
        """Return the (row, task) log exposures, which are zero for a task without one."""
        exposure_mask = np.array(
            [family.offset is not None and not family.has_trials_column for family in self.families]
        )
        xp = np if isinstance(X, np.ndarray) else jnp
        return xp.log(xp.where(exposure_mask, self._select_offset_columns(X), 1)) if exposure_mask.any() else 0.0

    def _get_trials(self, X: np.ndarray | Array) -> np.ndarray | Array | float:
        """Return the (row, task) numbers of trials, or zero for a task without them. Imputed ones are rounded."""
        trials_mask = np.array([family.has_trials_column for family in self.families])
        return self._select_offset_columns(X).round() * trials_mask if trials_mask.any() else 0.0

    def _select_offset_columns(self, X: np.ndarray | Array) -> np.ndarray | Array:
        column_indices = np.array([column or 0 for column in self.offsets])
        return X[:, column_indices] if X.ndim == 2 else X[:, np.arange(len(column_indices)), column_indices]

    def get_task_indices(self) -> dict[str, Sequence[int]]:
        subsets = [self.tasks, *self.get_varying_tasks().values(), *(tasks for _, tasks in self.group_by_family())]
        return {tasks.dim: tasks.indices for tasks in subsets}

    def get_coords(self, tasks: TableSchema) -> dict[str, Sequence[Hashable]]:
        return {
            dim: [tasks.names[task] for task in task_indices] for dim, task_indices in self.get_task_indices().items()
        }


def limit_log_ratio(log_ratio: Array) -> Array:
    """Return `log_ratio`, smoothly limited to `MAX_LOG_RATIO`: features within range can combine to one far beyond."""
    return log_ratio / jnp.sqrt(1 + (log_ratio / MAX_LOG_RATIO) ** 2)


def _get_offset_argument(family: Family) -> str:
    return "trials" if family.has_trials_column else "exposure"


def _check_successes(families: Sequence[Family], trials: np.ndarray, Y: Observations) -> None:
    """Raise a ValueError if an output exceeds its (row, task) number of `trials`."""
    censoring_codes = 0 if Y.censored is None else Y.censored
    invalid_mask = np.where(censoring_codes > 0, Y.values >= trials, (censoring_codes == 0) & (Y.values > trials))
    for row, task in np.argwhere(invalid_mask & [family.has_trials_column for family in families])[:1]:
        raise ValueError(
            f"Column {Y.columns.names[task]!r} of Y has more successes in row {row} than the {trials[row, task]:g} "
            f"trials in column {families[task].offset!r} of X."
        )


def _compute_min_scale(values: np.ndarray, std: float) -> float:
    """Return the standard deviation of uniform rounding error in `values`, capped at a quarter of their `std`."""
    distinct_values = np.unique(values)
    rounding_std = (
        np.diff(distinct_values).min() / 12**0.5
        if 1 < len(distinct_values) < _MAX_DISTINCT_FRACTION * len(values)
        else 0.0
    )
    return max(MIN_SCALE * std, min(rounding_std, std / 4))
