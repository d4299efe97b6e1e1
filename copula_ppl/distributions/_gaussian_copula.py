"""The Gaussian copula as a NumPyro distribution and as a factor, and an LKJ prior for its Cholesky factor."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, biject_to, constraints
from numpyro.distributions.transforms import CorrCholeskyTransform
from numpyro.distributions.util import matrix_to_tril_vec, vec_to_tril_matrix

from copula_ppl._runtime.programs import jit
from copula_ppl.distributions._cdf import has_atoms
from copula_ppl.distributions._copula import (
    CopulaDistribution,
    is_known_complete,
    stack_columns,
    use_default_promotion,
    validate_marginals,
)
from copula_ppl.distributions._gaussian_measure import (
    DEFAULT_POINT_COUNT,
    compute_gaussian_log_dependence,
    compute_inverse_norm,
    compute_log_density_from_cholesky,
    compute_observed_log_density,
    gaussian_log_density,
    invert_by_cholesky,
    standardise_precision,
)
from copula_ppl.distributions._log_space import convert_to_float

_MATRIX_TOLERANCE = 1e-4
"""How far from symmetry, or from a unit diagonal, rounding in float32 may leave a valid matrix."""


class GaussianCopula(CopulaDistribution):
    """Scalar distributions of any families, joined by a Gaussian copula.

    The normal scores `z_i = Phi^-1(F_i(y_i))` are jointly normal with correlation `R`, so with `S` its inverse

        log p(y) = sum_i log p_i(y_i) + log det(S) / 2 - z'(S - I)z / 2.

    A discrete or censored entry is an interval of `z`, which contributes its probability given the exact entries, and a
    NaN entry is integrated out. With continuous marginals, samples are reparameterised and the site may be latent.

    Parameters
    ----------
    marginals
        One scalar distribution for each output. Their batch shapes and the matrix's broadcast together.
    correlation
        The (..., task, task) correlation of the scores.
    precision
        Instead of `correlation`, any positive definite (..., task, task) matrix. It is rescaled so that its
        inverse has a unit diagonal, which keeps its zeros and its partial correlations.
    censored
        (..., task) codes for the values passed to `log_prob`: -1 for at most that value, 0 for exactly it, and 1 for
        more than it. Samples are never censored.
    num_points
        The number of fixed quasi-random points that integrate over two or more intervals in a row.
    scale_tril
        Instead of `correlation`, its (..., task, task) lower Cholesky factor, as from `LKJCholesky`. The correlation
        is never formed, so the attributes `correlation` and `precision` are None. To stay finite for a nearly singular
        factor, `log_prob` is compressed where a score is more than 1e4 (in float64, 1e60) conditional standard
        deviations from its conditional mean. From about 20 tasks, sample it from
        `cp.distributions.LKJCholesky`, because NumPyro's class has no finite density at its default initial values.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> joint = GaussianCopula([dist.Gamma(2.0), dist.StudentT(4.0)], correlation=[[1.0, 0.7], [0.7, 1.0]])
    >>> joint.sample(jax.random.key(0), (5,)).shape
    (5, 2)
    """

    pytree_data_fields = ("correlation", "precision", "scale_tril")
    pytree_aux_fields = ("num_points",)

    correlation: Array | None
    precision: Array | None
    scale_tril: Array | None

    @use_default_promotion
    def __init__(
        self,
        marginals: Sequence[Distribution],
        correlation: ArrayLike | None = None,
        precision: ArrayLike | None = None,
        *,
        censored: ArrayLike | None = None,
        num_points: int = DEFAULT_POINT_COUNT,
        validate_args: bool | None = None,
        scale_tril: ArrayLike | None = None,
    ) -> None:
        marginals = validate_marginals(marginals)
        matrix = _validate_matrix(len(marginals), correlation=correlation, precision=precision, scale_tril=scale_tril)
        if scale_tril is not None:
            self.precision = None
            self.correlation = None
        elif precision is not None:
            self.precision, self.correlation = standardise_precision(matrix)
        else:
            self.precision = invert_by_cholesky(matrix)
            self.correlation = matrix
        self.scale_tril = None if scale_tril is None else jnp.tril(matrix)
        if not isinstance(num_points, int | np.integer) or num_points < 1:
            raise ValueError(f"num_points must be a positive integer, got {num_points!r}.")
        self.num_points = num_points
        super().__init__(marginals, matrix.shape[:-2], "the matrix's leading axes", censored, validate_args)

    def _sample_scores(self, key: Array, shape: tuple[int, ...]) -> Array:
        scale_tril = jnp.linalg.cholesky(self.correlation) if self.scale_tril is None else self.scale_tril
        return jnp.einsum("...ij,...j->...i", scale_tril, jax.random.normal(key, shape))

    def _compute_log_copula(self, lower: Array, upper: Array, missing_mask: Array | None) -> Array:
        interval_count = len(self.marginals) if self.censored is not None else sum(map(has_atoms, self.marginals))
        num_points = self.num_points if interval_count > 1 else 1
        if self.scale_tril is not None:
            if interval_count:
                return compute_gaussian_log_dependence(
                    lower, upper, self.scale_tril, num_points, is_cholesky_factor=True
                )
            return _compute_continuous_log_density(upper, missing_mask, self.scale_tril)
        if interval_count:
            return compute_gaussian_log_dependence(lower, upper, self.correlation, num_points)
        if missing_mask is None:
            return _compute_complete_log_density(upper, self.precision)
        return _compute_incomplete_log_density(upper, missing_mask, self.precision, self.correlation)


@use_default_promotion
def gaussian_copula_factor(
    name: str,
    marginals: Sequence[Distribution],
    values: ArrayLike | Sequence[ArrayLike],
    correlation: ArrayLike | None = None,
    precision: ArrayLike | None = None,
    *,
    censored: ArrayLike | None = None,
    num_points: int = DEFAULT_POINT_COUNT,
    scale_tril: ArrayLike | None = None,
) -> None:
    """Add a Gaussian copula's log density to a NumPyro model that already has a site for each marginal.

    The factor is the joint log likelihood minus the marginal ones. So the site of a censored entry must contribute its
    tail probability, and that of a NaN entry nothing, as `log_likelihood` does.

    A factor changes the density but not the way sites are drawn, so `Predictive` draws those sites independently. Use
    `GaussianCopula` for joint samples.

    Parameters
    ----------
    name
        The name of the factor's site.
    marginals, correlation, precision, censored, num_points, scale_tril
        As for `GaussianCopula`.
    values
        A (..., task) array, or a list or tuple with one array for each marginal.
    """
    copula = GaussianCopula(
        marginals, correlation, precision, censored=censored, num_points=num_points, scale_tril=scale_tril
    )
    is_complete = values is not None and is_known_complete(values)
    if isinstance(values, list | tuple):
        if len(values) != len(copula.marginals):
            raise ValueError(f"values has {len(values)} arrays, but there are {len(copula.marginals)} marginals.")
        columns = [convert_to_float(column) for column in values]
        try:
            values = stack_columns(columns)
        except TypeError, ValueError:
            raise ValueError(
                f"The arrays in values must broadcast, got {[column.shape for column in columns]}."
            ) from None
    elif values is None:
        raise ValueError("values is None. Pass the observations, or what numpyro.sample returned for each marginal.")
    numpyro.factor(name, copula.compute_log_dependence(copula.validate_values(values, "values"), is_complete))


@jit
def _compute_continuous_log_density(z: Array, missing_mask: Array | None, scale_tril: Array) -> Array:
    """Return the copula's log density at the observed scores. It solves by row only if an entry is missing."""
    outside_mask = jnp.isinf(z) if missing_mask is None else jnp.isinf(z) & ~missing_mask
    z = jnp.where(jnp.isinf(z), 0, z)
    if missing_mask is None:
        return jnp.where(outside_mask.any(-1), -jnp.inf, compute_log_density_from_cholesky(z, scale_tril))
    is_well_conditioned = compute_inverse_norm(scale_tril) <= jnp.finfo(z.dtype).eps ** -0.5

    @jax.checkpoint
    def marginalize_by_qr(z: Array, scale_tril: Array) -> Array:
        # Under vmap every branch runs, and an overflow in an unused one would make the gradient NaN.
        identity = jnp.broadcast_to(jnp.eye(z.shape[-1]), scale_tril.shape)
        return compute_observed_log_density(z, missing_mask, jnp.where(is_well_conditioned, scale_tril, identity))

    @jax.checkpoint
    def marginalize_sequentially(z: Array, scale_tril: Array) -> Array:
        lower = jnp.where(missing_mask, -jnp.inf, z)
        upper = jnp.where(missing_mask, jnp.inf, z)
        return compute_gaussian_log_dependence(lower, upper, scale_tril, 1, is_cholesky_factor=True)

    branches = compute_log_density_from_cholesky, marginalize_by_qr, marginalize_sequentially
    branch_index = jnp.where(missing_mask.any(), jnp.where(is_well_conditioned, 1, 2), 0)
    return jnp.where(outside_mask.any(-1), -jnp.inf, jax.lax.switch(branch_index, branches, z, scale_tril))


@jit
def _compute_complete_log_density(z: Array, precision: Array) -> Array:
    outside_mask = jnp.isinf(z)
    return jnp.where(outside_mask.any(-1), -jnp.inf, gaussian_log_density(jnp.where(outside_mask, 0, z), precision))


@jit
def _compute_incomplete_log_density(z: Array, missing_mask: Array, precision: Array, correlation: Array) -> Array:
    """Return the copula's log density at the observed scores. It inverts by row only if an entry is missing."""

    @jax.checkpoint
    def invert_by_row(z: Array, precision: Array, correlation: Array) -> Array:
        # A missing entry becomes an independent one, which adds nothing to a copula's density.
        missing_pair_mask = missing_mask[..., :, None] | missing_mask[..., None, :]
        identity = jnp.broadcast_to(jnp.eye(z.shape[-1]), missing_pair_mask.shape)
        return _compute_complete_log_density(z, invert_by_cholesky(jnp.where(missing_pair_mask, identity, correlation)))

    def use_shared_precision(z: Array, precision: Array, correlation: Array) -> Array:
        return _compute_complete_log_density(z, precision)

    return jax.lax.cond(
        missing_mask.any(), invert_by_row, use_shared_precision, jnp.where(missing_mask, 0, z), precision, correlation
    )


def _validate_matrix(task_count: int, **arguments: ArrayLike | None) -> Array:
    """Return the one matrix among `arguments` that is not None. A traced matrix has only its shape checked."""
    names = [name for name, value in arguments.items() if value is not None]
    if len(names) != 1:
        descriptions = {0: "neither a matrix nor a factor", 2: f"both {' and '.join(names)}", 3: "all three"}
        raise ValueError(f"Pass one of correlation, precision and scale_tril, got {descriptions[len(names)]}.")
    name = names[0]
    with jax.ensure_compile_time_eval():
        matrix = jnp.asarray(arguments[name], float)
    if matrix.shape[-2:] != (task_count, task_count):
        raise ValueError(
            f"{name} must have the shape (..., {task_count}, {task_count}) for {task_count} marginals, "
            f"got {matrix.shape}."
        )
    if isinstance(matrix, jax.core.Tracer):
        return matrix
    values = np.asarray(matrix, np.float64)
    if not np.isfinite(values).all():
        raise ValueError(f"{name} has an entry that is NaN or infinite.")
    if name == "scale_tril":
        _check_cholesky_factor(values)
    else:
        _check_matrix(values, name)
    return matrix


def _check_cholesky_factor(scale_tril: np.ndarray) -> None:
    if (np.abs(np.triu(scale_tril, 1)) > _MATRIX_TOLERANCE).any():
        raise ValueError(
            "scale_tril must be lower triangular. Transpose an upper factor, or pass a full matrix as correlation."
        )
    if (np.diagonal(scale_tril, axis1=-2, axis2=-1) <= 0).any():
        raise ValueError("scale_tril must have a positive diagonal.")
    if (np.abs((scale_tril**2).sum(-1) - 1) > _MATRIX_TOLERANCE).any():
        raise ValueError(
            "scale_tril must have rows of unit norm. If it is the factor of a covariance, divide each row by its norm."
        )


def _check_matrix(matrix: np.ndarray, name: str) -> None:
    diagonal = np.diagonal(matrix, axis1=-2, axis2=-1)
    scale = np.sqrt(np.abs(diagonal[..., :, None] * diagonal[..., None, :]))
    if (np.abs(matrix - matrix.mT) > _MATRIX_TOLERANCE * scale).any():
        raise ValueError(f"{name} must be symmetric. If it is a Cholesky factor, pass it as scale_tril.")
    if name == "correlation" and (np.abs(diagonal - 1) > _MATRIX_TOLERANCE).any():
        raise ValueError("correlation must have ones on its diagonal. If it is a covariance, rescale it first.")
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        min_eigenvalue = np.linalg.eigvalsh(matrix).min()
        raise ValueError(f"{name} must be positive definite, but has the eigenvalue {min_eigenvalue:.3g}.") from None


class StableCorrCholeskyTransform(CorrCholeskyTransform):
    """NumPyro's bijection to Cholesky factors of correlations, with an inverse and a Jacobian free of cancellation.

    NumPyro computes a row's remaining squared norm as `1 - cumsum(y^2)`. At its default initial values that is zero or
    negative from about 20 rows in float32 and 40 in float64, so no model with such an `LKJCholesky` site can start.
    """

    def _inverse(self, y: Array) -> Array:
        # With t = tanh(x), an entry over the norm of the entries to its right is t / sqrt(1 - t^2) = sinh(x).
        suffix_norms = lax.associative_scan(jnp.hypot, jnp.asarray(y), reverse=True, axis=y.ndim - 1)
        return jnp.arcsinh(matrix_to_tril_vec(y, -1) / matrix_to_tril_vec(jnp.roll(suffix_norms, -1, -1), -1))

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        log_tanh_derivatives = -2 * (jnp.logaddexp(x, -x) - math.log(2))
        log_squared_norms = jnp.cumsum(vec_to_tril_matrix(log_tanh_derivatives, -1), -1)
        return matrix_to_tril_vec(log_squared_norms, -2).sum(-1) / 2 + log_tanh_derivatives.sum(-1)


class _CholeskySupport(constraints.Constraint):
    """`constraints.corr_cholesky` as a separate type, so that only `LKJCholesky` gets the stable bijection."""

    event_dim = 2

    def __call__(self, x: Array) -> Array:
        return constraints.corr_cholesky(x)

    def feasible_like(self, prototype: Array) -> Array:
        return constraints.corr_cholesky.feasible_like(prototype)

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (), ((), {})


biject_to.register(_CholeskySupport, lambda constraint: StableCorrCholeskyTransform())


class LKJCholesky(dist.LKJCholesky):
    """NumPyro's `LKJCholesky`, with a log density that is finite at the default initial values in any dimension."""

    support = _CholeskySupport()  # type: ignore[assignment]
