"""The Clayton, Gumbel, Frank and Joe copulas as a NumPyro distribution."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from copula_ppl._runtime.programs import jit
from copula_ppl._runtime.validation import check_choice
from copula_ppl.distributions._cdf import has_atoms
from copula_ppl.distributions._copula import CopulaDistribution, use_default_promotion, validate_marginals
from copula_ppl.distributions._log_space import NumericArray, collapse_narrow_intervals, compute_independent_log_mass
from copula_ppl.distributions.archimedean._box_measure import (
    MAX_INTERVAL_COUNT,
    compute_log_box_measure,
    create_generator_box,
    reflect_negative_theta,
)
from copula_ppl.distributions.archimedean._generators import GENERATORS, sample_archimedean_scores


class ArchimedeanCopula(CopulaDistribution):
    """Scalar distributions of any families, joined by a Clayton, Gumbel, Frank or Joe copula.

    With the family's generator `psi`, the joint CDF is `psi(t_1 + ... + t_d)`, where `psi(t_i) = F_i(y_i)`.

    A discrete or censored entry contributes its probability given the exact entries, and a NaN is integrated out.
    Each discrete or right-censored entry of a row doubles the cost of `log_prob`, which raises ValueError for more
    than 12. With continuous marginals the site may be latent, and Clayton's and Gumbel's samples are reparameterised.

    Parameters
    ----------
    marginals
        One scalar distribution for each output. Their batch shapes and the shape of `theta` broadcast together.
    kind
        "clayton", "gumbel", "frank" or "joe".
    theta
        The parameter: above 0 for Clayton, at least 1 for Gumbel and Joe, and at least 0 for Frank, whose `theta` may
        also be negative with two marginals. A traced value outside the range has a log density of minus infinity.
    censored
        (..., task) codes for the values passed to `log_prob`: -1 for at most that value, 0 for exactly it, and 1 for
        more than it. Samples are never censored.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> joint = ArchimedeanCopula([dist.Gamma(2.0), dist.StudentT(4.0), dist.Normal()], "clayton", 2.0)
    >>> joint.sample(jax.random.key(0), (5,)).shape
    (5, 3)
    """

    pytree_data_fields = ("theta",)
    pytree_aux_fields = ("kind", "_interval_count")

    @use_default_promotion
    def __init__(
        self,
        marginals: Sequence[Distribution],
        kind: str,
        theta: ArrayLike,
        *,
        censored: ArrayLike | None = None,
        validate_args: bool | None = None,
    ) -> None:
        marginals = validate_marginals(marginals)
        check_choice("kind", kind, GENERATORS)
        self.kind = kind
        self.theta = _validate_theta(kind, theta, len(marginals))
        super().__init__(marginals, self.theta.shape, "the shape of theta", censored, validate_args)
        interval_mask = np.array([has_atoms(marginal) for marginal in marginals])
        if self.censored is not None:
            interval_mask = interval_mask | (isinstance(censored, jax.core.Tracer) or self.censored > 0)
        self._interval_count = int(interval_mask.sum(-1).max(initial=0))

    @property
    def has_rsample(self) -> bool:
        return GENERATORS[self.kind].has_rsample and super().has_rsample

    def _sample_scores(self, key: Array, shape: tuple[int, ...]) -> Array:
        return _sample_scores(key, jnp.broadcast_to(self.theta, shape[:-1]), self.kind, shape[-1])

    def _compute_log_copula(self, lower: Array, upper: Array, missing_mask: Array | None) -> Array:
        if self._interval_count > MAX_INTERVAL_COUNT:
            raise ValueError(
                f"ArchimedeanCopula.log_prob takes at most {MAX_INTERVAL_COUNT} discrete or right-censored "
                f"entries in a row, got {self._interval_count}. "
                "Use GaussianCopula, or dependence=Archimedean() in MultiTaskCopula."
            )
        if self._interval_count or self.censored is not None:
            return _compute_log_dependence(self.theta, lower, upper, self.kind, self._interval_count)
        return _compute_log_density(self.theta, upper, missing_mask, self.kind)


def _is_valid_theta(kind: str, theta: NumericArray, task_count: int) -> NumericArray:
    generator = GENERATORS[kind]
    min_theta = -np.inf if generator.has_negative_dependence and task_count <= 2 else generator.independence_theta
    return (theta >= min_theta if generator.is_independence_valid else theta > min_theta) & (abs(theta) < np.inf)


def _validate_theta(kind: str, theta: ArrayLike, task_count: int) -> Array:
    try:
        with jax.ensure_compile_time_eval():
            theta = jnp.asarray(theta, float)
    except TypeError, ValueError:
        raise ValueError(f"theta must be a number or an array of numbers, got {theta!r}.") from None
    if (
        not isinstance(theta, jax.core.Tracer)
        and not (is_valid := _is_valid_theta(kind, np.asarray(theta), task_count)).all()
    ):
        invalid_value = np.asarray(theta)[~is_valid].flat[0]
        generator = GENERATORS[kind]
        if not np.isfinite(invalid_value):
            raise ValueError(f"theta must be finite, got {invalid_value}.")
        relation = "at least" if generator.is_independence_valid else "above"
        raise ValueError(
            f"theta must be {relation} {generator.independence_theta:g} for kind={kind!r}, got {invalid_value:g}. "
            "Only kind='frank' with two marginals can express negative dependence; GaussianCopula can with any number."
        )
    return theta


@jit(static_argnames=("kind", "task_count"))
def _sample_scores(key: Array, theta: Array, kind: str, task_count: int) -> Array:
    keys = (jax.random.fold_in(key, index) for index in itertools.count())
    z = sample_archimedean_scores(
        kind,
        theta,
        task_count,
        lambda shape: jnp.maximum(jax.random.uniform(next(keys), shape), jnp.finfo(theta.dtype).eps / 2),
        lambda concentration: jax.random.gamma(next(keys), concentration),
    )
    return jnp.where(_is_valid_theta(kind, theta, task_count)[..., None], z, jnp.nan)


@jit(static_argnames="kind")
def _compute_log_density(theta: Array, z: Array, missing_mask: Array | None, kind: str) -> Array:
    is_valid = _is_valid_theta(kind, theta, z.shape[-1])
    outside_mask = jnp.isinf(z)
    observed_mask = None if missing_mask is None else ~missing_mask
    log_density = GENERATORS[kind].compute_log_density(
        jnp.where(is_valid, theta, 2), jnp.where(outside_mask, 0, z), observed_mask
    )
    return jnp.where(
        is_valid & ~(outside_mask if observed_mask is None else outside_mask & observed_mask).any(-1),
        log_density,
        -jnp.inf,
    )


@jit(static_argnames=("kind", "interval_count"))
def _compute_log_dependence(theta: Array, lower: Array, upper: Array, kind: str, interval_count: int) -> Array:
    """Return the log measure of the entries minus its value for independent entries."""
    is_valid = _is_valid_theta(kind, theta, lower.shape[-1])
    nan_mask = jnp.isnan(lower) | jnp.isnan(upper)
    possible_mask = (lower < upper) | ((lower == upper) & jnp.isfinite(lower))
    _, lower, upper = collapse_narrow_intervals(
        jnp.where(possible_mask, lower, -jnp.inf), jnp.where(possible_mask, upper, jnp.inf)
    )
    independent_log_mass = compute_independent_log_mass(lower, upper)
    theta, lower, upper = reflect_negative_theta(
        jnp.broadcast_to(jnp.where(is_valid, theta, 2), lower.shape[:-1]), lower, upper
    )
    generator = GENERATORS[kind]
    # Reflecting a task gives a lower bound to an entry that had only an upper one.
    interval_count = 2 if generator.has_negative_dependence and lower.shape[-1] == 2 else interval_count
    log_dependence = (
        compute_log_box_measure(generator, theta, create_generator_box(generator, theta, lower, upper), interval_count)
        - independent_log_mass
    )
    return jnp.where(nan_mask.any(-1), jnp.nan, jnp.where(is_valid & possible_mask.all(-1), log_dependence, -jnp.inf))
