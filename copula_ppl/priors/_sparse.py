"""Priors that select weights, features or tasks."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jax.nn import softplus
from jax.scipy.special import log_ndtr, ndtr

from copula_ppl._data.tables import TableSchema
from copula_ppl._runtime.sites import Axes, record_deterministic, sample_log_normal, sample_standard_normal
from copula_ppl._runtime.validation import check_choice
from copula_ppl.priors._base import (
    Evidence,
    FloatArray,
    Prior,
    ScaleMixture,
    Weights,
    create_indexed_tasks,
    is_list_like,
    reweight_density,
    sample_gamma,
    sample_normal,
)
from copula_ppl.priors._penalties import GroupNorm, L1Norm, NestedGroupNorm, PenaltyTerm
from copula_ppl.storage import register_state

_GROUP_SCALE_LOG_STD = 1.5
"""The standard deviation of the groups' log scales. A larger one selects more sharply, but is harder to infer."""

_ACTIVE_TASK_EVIDENCE = Evidence(1.6, 1.0)
"""Coordinates that start a fit with every task active, since one that starts inactive can stay so against the data."""

_GLOBAL_SCALE_LOG_STD = 3.0
"""The standard deviation of the horseshoe's log global scale, which is wide because the sparsity is unknown."""

_SLAB_SCALE = 2.0
"""The horseshoe's largest scale, relative to the predictor's. It bounds the weights that the data identify weakly."""

_LOCAL_SCALE_LOG_STD = 1.3
"""The unit of the coordinate of a log local scale, near a log half-Cauchy's standard deviation. The prior is exact."""

_SIGNIFICANCE_MARGIN = 6
"""The amount by which a significant weight's squared z statistic exceeds the universal threshold, 2 log(features)."""


@register_state("priors.lasso")
@dataclass(repr=False, eq=False)
class Lasso(ScaleMixture):
    """Each task uses few features. The penalty is `sum(abs(W))`, so each weight has a Laplace prior.

    Parameters
    ----------
    strength
        The penalty's multiplier. By default it is inferred.
    """

    strength: float | None = None

    def create_penalty_terms(self, task_count: int) -> list[PenaltyTerm]:
        return [PenaltyTerm(L1Norm(), self.strength)]

    def sample_scales(self, weights: Weights) -> Array:
        scale = weights.sample_scale("scale", {}) if self.strength is None else 1 / self.strength
        exponential_draws = -log_ndtr(-sample_standard_normal(f"{weights.name}_local_scale", weights.axes))
        return scale * jnp.sqrt(2 * exponential_draws + 1e-30)


@register_state("priors.group_lasso")
@dataclass(repr=False, eq=False)
class GroupLasso(ScaleMixture):
    """All tasks use the same few features, or few tasks have any weights. The penalty is the sum of the groups' norms.

    Parameters
    ----------
    q
        The norm within a group: 2, or `np.inf` for the largest absolute weight.
    over
        `"features"`: each row of the (feature, task) matrix is a group. `"tasks"`: each column is.
    strength
        The penalty's multiplier. By default it is inferred for each group.
    """

    q: float = 2
    over: str = "features"
    strength: float | None = None

    def check(self) -> None:
        super().check()
        check_choice("over", self.over, ("features", "tasks"))
        if self.q not in (2, np.inf):
            raise ValueError(f"q must be 2 or np.inf, got {self.q!r}.")

    @property
    def _norm_axis(self) -> int:
        return int(self.over == "features")

    def create_penalty_terms(self, task_count: int) -> list[PenaltyTerm]:
        return [PenaltyTerm(GroupNorm(self.q, self._norm_axis), self.strength)]

    def sample_scales(self, weights: Weights) -> FloatArray:
        name = f"{weights.name}_scale"
        group_size = weights.shape[self._norm_axis]
        group_axes = weights.features if self.over == "features" else weights.tasks
        if self.strength is None and self.over == "tasks":
            # A soft spike and slab: nearly zero for the 63% of the prior below 1/3, and otherwise of a typical size.
            # A shared scale would be pulled to zero by the many tasks without weights.
            activation = sample_normal(name, 0.0, 1.0, group_axes, weights.evidence and _ACTIVE_TASK_EVIDENCE)
            scale = 0.7 * weights.predictor_scale / group_size**0.5 * softplus(3 * activation - 1)
            scale = record_deterministic(name, scale, *group_axes)
        elif self.strength is None:
            scale = sample_log_normal(name, weights.sample_scale("typical_scale", {}), _GROUP_SCALE_LOG_STD, group_axes)
        elif self.q == 2:
            scale = jnp.sqrt(2 * sample_gamma(name, (group_size + 1) / 2, group_axes)) / self.strength
            scale = record_deterministic(name, scale, *group_axes)
        else:
            return _compute_max_norm_std(group_size) / self.strength
        return jnp.expand_dims(scale, self._norm_axis)

    def sample_conditional(self, weights: Weights, scales: FloatArray) -> Array:
        matrix = super().sample_conditional(weights, scales)
        if self.q != 2:
            z = matrix / scales
            std = _compute_max_norm_std(weights.shape[self._norm_axis])
            reweight_density(weights.name, (z**2).sum() / 2 - std * jnp.abs(z).max(self._norm_axis).sum())
        return matrix


def _compute_max_norm_std(size: int) -> float:
    """Return the standard deviation of an entry of a (size,) vector with density proportional to `exp(-max|w|)`."""
    return ((size + 1) * (size + 2) / 3) ** 0.5


@register_state("priors.tree")
@dataclass(repr=False, eq=False)
class Tree(ScaleMixture):
    """Tasks in the same branch of a tree use the same features (Kim & Xing, 2010).

    The penalty is the sum of `norm(W[feature, node])` over the features and the tree's nodes. The nodes are the
    groups, the root (all tasks) and the leaves (each task alone), each counted once.

    Parameters
    ----------
    groups
        Lists of tasks, in a list or as a dict's values. Any two must be nested or disjoint.
    strength
        The penalty's multiplier. By default each feature has an inferred scale in the root and in each group, and a
        weight is normal with the product of its ancestors' scales.
    """

    groups: Sequence[Sequence[Hashable]] | Mapping[Hashable, Sequence[Hashable]]
    strength: float | None = None

    @property
    def _group_list(self) -> Sequence[Sequence[Hashable]]:
        return list(self.groups.values()) if isinstance(self.groups, Mapping) else self.groups

    def check(self) -> None:
        super().check()
        groups = self._group_list
        if not is_list_like(groups) or not all(is_list_like(group) and len(group) for group in groups):
            raise ValueError(f"groups must be lists of tasks, such as [['a', 'b'], ['c', 'd']], got {self.groups!r}.")

    def resolve_tasks(self, tasks: TableSchema, estimates: np.ndarray) -> Prior:
        return replace(self, groups=self._index_groups(tasks))

    def _index_groups(self, tasks: TableSchema) -> tuple[tuple[int, ...], ...]:
        """Return the sorted task indices of each group."""
        groups = [{tasks.index(task, "groups") for task in group} for group in self._group_list]
        for first_group, second_group in combinations(groups, 2):
            if first_group & second_group and not (first_group <= second_group or second_group <= first_group):
                names = [[tasks.names[index] for index in sorted(group)] for group in (first_group, second_group)]
                raise ValueError(f"groups must be nested or disjoint, but {names[0]} and {names[1]} overlap.")
        return tuple(tuple(sorted(group)) for group in groups)

    def _create_membership_mask(self, task_count: int) -> np.ndarray:
        """Return the (node, task) mask of each node's tasks, from the root down to the leaves."""
        task_indices = range(task_count)
        leaves = ((index,) for index in task_indices)
        nodes = {tuple(task_indices), *self._index_groups(create_indexed_tasks(task_count)), *leaves}
        return np.array([np.isin(task_indices, node) for node in sorted(nodes, key=lambda node: (-len(node), node))])

    def create_penalty_terms(self, task_count: int) -> list[PenaltyTerm]:
        return [PenaltyTerm(NestedGroupNorm(self._create_membership_mask(task_count)), self.strength)]

    def sample_scales(self, weights: Weights) -> FloatArray:
        name = weights.name
        membership_mask = self._create_membership_mask(weights.shape[1])
        if self.strength is not None:
            return 2**0.5 / (self.strength * (membership_mask.sum(1) ** -0.5 @ membership_mask))
        internal_mask = membership_mask[: max(1, len(membership_mask) - weights.shape[1])]
        noise = sample_standard_normal(f"{name}_scale", {**weights.features, f"{name}_node": len(internal_mask)})
        relative_scale = jnp.exp(_GROUP_SCALE_LOG_STD * noise @ (internal_mask / np.sqrt(internal_mask.sum(0).max())))
        scale = weights.sample_scale("typical_scale", {}) * relative_scale
        return record_deterministic(f"{name}_scale", scale, *weights.axes)

    def sample_conditional(self, weights: Weights, scales: FloatArray) -> Array:
        matrix = super().sample_conditional(weights, scales)
        if self.strength is not None:
            norms = jnp.sqrt(matrix**2 @ self._create_membership_mask(weights.shape[1]).T.astype(float) + 1e-30)
            reweight_density(weights.name, ((matrix / scales) ** 2).sum() / 2 - self.strength * norms.sum())
        return matrix


@register_state("priors.horseshoe")
@dataclass(repr=False, eq=False)
class Horseshoe(ScaleMixture):
    """Most weights are nearly zero, and the rest are hardly shrunk. It has no penalty, and so no MAP.

    A weight's scale is a global scale, times a half-Cauchy scale of its feature that all tasks share, times a local
    half-Cauchy scale. The product saturates at twice the standard deviation of the standardized output.

    Parameters
    ----------
    strength
        The reciprocal of the global scale. By default it is inferred.
    """

    strength: float | None = None
    is_sparse = True

    def sample_scales(self, weights: Weights) -> Array:
        name = weights.name
        feature_count, _ = weights.shape
        if self.strength is None:
            median = 0.5 * weights.predictor_scale / feature_count
            global_scale = sample_log_normal(f"{name}_global_scale", median, _GLOBAL_SCALE_LOG_STD, {})
        else:
            global_scale = jnp.asarray(1 / self.strength)
        feature_scale = global_scale * _sample_half_cauchy(f"{name}_scale", weights.features)
        feature_scale = record_deterministic(f"{name}_scale", feature_scale, *weights.features)
        # An axis other than the task's keeps these out of the guide's dense blocks, which would double in width.
        axes = dict(zip((*weights.features, f"{name}_local_task"), weights.shape, strict=True))
        if weights.evidence is None:
            scale = feature_scale[:, None] * _sample_half_cauchy(f"{name}_local_scale", axes)
        else:
            # The scale of a significant weight is relative to its estimate, and the others' to the feature's scale.
            # Inference then starts at a sparse fit, and the global scale can decrease without changing that fit.
            # The significant set must not depend on a sampled value, or the density would be discontinuous.
            estimate, precision = weights.total_evidence or weights.evidence
            significant_mask = estimate**2 * precision > _SIGNIFICANCE_MARGIN + 2 * np.log(feature_count)
            noise = sample_standard_normal(f"{name}_local_scale", axes)
            offset = jnp.where(significant_mask, jnp.log(jnp.abs(estimate) / feature_scale[:, None] + 1e-300), 0)
            log_local_scale = _LOCAL_SCALE_LOG_STD * noise + offset
            log_density = jnp.log(2 * _LOCAL_SCALE_LOG_STD / jnp.pi) - jnp.logaddexp(log_local_scale, -log_local_scale)
            numpyro.factor(f"{name}_local_coordinates", (log_density + (noise**2 + np.log(2 * np.pi)) / 2).sum())
            scale = feature_scale[:, None] * jnp.exp(log_local_scale)
        return scale / jnp.sqrt(1 + (scale / (_SLAB_SCALE * weights.predictor_scale)) ** 2)


def _sample_half_cauchy(name: str, axes: Axes) -> Array:
    noise = sample_standard_normal(name, axes)
    # The quantile is a tangent, computed from the nearer tail. The offset keeps its square finite in float32.
    sign = jnp.where(noise > 0, -1.0, 1.0)
    lower_quantile = jnp.tan(jnp.pi / 2 * ndtr(sign * noise)) + 1e-9
    return jnp.where(noise > 0, 1 / lower_quantile, lower_quantile)
