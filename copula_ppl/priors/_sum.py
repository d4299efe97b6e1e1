"""Priors under which the weights are the sum of two matrices."""

from abc import abstractmethod
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from copula_ppl._data.tables import TableSchema
from copula_ppl._runtime.sites import record_deterministic
from copula_ppl.priors._base import Prior, ScaleMixture, Weights, check_strength
from copula_ppl.priors._low_rank import LowRank
from copula_ppl.priors._penalties import PenaltyTerm
from copula_ppl.priors._shrinkage import Independent
from copula_ppl.priors._sparse import GroupLasso, Lasso
from copula_ppl.storage import register_state


class AdditivePrior(Prior):
    """`W = A + B`. A subclass implements `get_parts`."""

    @abstractmethod
    def get_parts(self) -> tuple[Prior, Prior]:
        """Return the priors of `A` and `B`."""

    def check(self) -> None:
        for name, value in vars(self).items():
            if name.endswith("strength"):
                check_strength(value, name)
        for name, component_prior in zip("ab", self.get_parts(), strict=True):
            if not isinstance(component_prior, Prior):
                raise ValueError(
                    f"{name} must be an object from cp.priors, such as cp.priors.Lasso(), got {component_prior!r}."
                )
            component_prior.check()

    def create_penalty_terms(self, task_count: int) -> list[PenaltyTerm]:
        return [
            term for component_prior in self.get_parts() for term in component_prior.create_penalty_terms(task_count)
        ]

    def sample(self, weights: Weights) -> Array:
        prior_a, prior_b = self.get_parts()
        likelihood = weights.evidence
        total_likelihood = weights.total_evidence or likelihood
        weights_a, weights_b = (
            weights._replace(name=f"{weights.name}_{suffix}", total_evidence=total_likelihood) for suffix in "ab"
        )
        # B acts as noise in the likelihood of A, so its scales are sampled first where its prior allows that.
        if isinstance(prior_b, ScaleMixture):
            scales = prior_b.sample_scales(weights_b)
        else:
            scales = weights.predictor_scale / (2 * weights.shape[0] ** 0.5)  # The median of `sample_scale`.
        A = prior_a.sample(weights_a._replace(evidence=likelihood and likelihood.add_variance(scales**2)))
        weights_b = weights_b._replace(evidence=likelihood and likelihood.subtract_offset(A))
        if isinstance(prior_b, ScaleMixture):
            B = prior_b.sample_conditional(weights_b, scales)
        else:
            B = prior_b.sample(weights_b)
        record_deterministic(f"{weights_b.name}_norm", jnp.linalg.norm(B, axis=0), *weights.tasks)
        A = record_deterministic(weights_a.name, A, *weights.axes)
        return A + record_deterministic(weights_b.name, B, *weights.axes)


@register_state("priors.sum")
@dataclass(repr=False, eq=False)
class Sum(AdditivePrior):
    """`W = A + B`, each with its own prior. The penalty is the minimum sum of the two, each with its strength.

    The posterior has the standardized parts as `weight_a` and `weight_b`, and the norm of each task's column of
    `B` as `weight_b_norm`.

    Parameters
    ----------
    a, b
        The priors of `A` and `B`. Inference is fastest with the sparse one second.
    """

    a: Prior
    b: Prior

    def get_parts(self) -> tuple[Prior, Prior]:
        return self.a, self.b

    def resolve_tasks(self, tasks: TableSchema, estimates: np.ndarray) -> Prior:
        return Sum(self.a.resolve_tasks(tasks, estimates), self.b.resolve_tasks(tasks, estimates))


@register_state("priors.dirty")
@dataclass(repr=False, eq=False)
class Dirty(AdditivePrior):
    """Shared features, and a few task-specific ones (Jalali et al., 2010).

    It is `Sum(GroupLasso(q=np.inf, strength=strength), Lasso(sparse_strength))`.
    """

    strength: float | None = None
    sparse_strength: float | None = None

    def get_parts(self) -> tuple[Prior, Prior]:
        return GroupLasso(q=np.inf, strength=self.strength), Lasso(self.sparse_strength)


@register_state("priors.aso")
@dataclass(repr=False, eq=False)
class ASO(AdditivePrior):
    """Alternating structure optimization: a shared subspace, and small deviations from it.

    It is `Sum(LowRank(strength, rank), Independent(ridge_strength))`.
    """

    strength: float | None = None
    ridge_strength: float | None = None
    rank: int | None = None

    def get_parts(self) -> tuple[Prior, Prior]:
        return LowRank(self.strength, self.rank), Independent(self.ridge_strength)


@register_state("priors.sparse_low_rank")
@dataclass(repr=False, eq=False)
class SparseLowRank(AdditivePrior):
    """A shared subspace, and a few task-specific features (ISLR).

    It is `Sum(LowRank(strength, rank), Lasso(sparse_strength))`.
    """

    strength: float | None = None
    sparse_strength: float | None = None
    rank: int | None = None

    def get_parts(self) -> tuple[Prior, Prior]:
        return LowRank(self.strength, self.rank), Lasso(self.sparse_strength)


@register_state("priors.robust_low_rank")
@dataclass(repr=False, eq=False)
class RobustLowRank(AdditivePrior):
    """A shared subspace, and a few outlier tasks (rMTL), which have a large `weight_b_norm` in the posterior.

    It is `Sum(LowRank(strength, rank), GroupLasso(over="tasks", strength=outlier_strength))`.
    """

    strength: float | None = None
    outlier_strength: float | None = None
    rank: int | None = None

    def get_parts(self) -> tuple[Prior, Prior]:
        return LowRank(self.strength, self.rank), GroupLasso(over="tasks", strength=self.outlier_strength)


@register_state("priors.robust_features")
@dataclass(repr=False, eq=False)
class RobustFeatures(AdditivePrior):
    """Shared features, and a few outlier tasks (rMTFL), which have a large `weight_b_norm` in the posterior.

    It is `Sum(GroupLasso(strength=strength), GroupLasso(over="tasks", strength=outlier_strength))`.
    """

    strength: float | None = None
    outlier_strength: float | None = None

    def get_parts(self) -> tuple[Prior, Prior]:
        return GroupLasso(strength=self.strength), GroupLasso(over="tasks", strength=self.outlier_strength)
