"""The Student-t copula of a chunk of rows, and the multivariate Student-t inside a box.

Given some entries, the next is a Student-t with one more degree of freedom for each. So exact entries are conditioned
on in closed form, and intervals are sampled sequentially (Genz and Bretz 2002). The least probable is first, and
determines the scale of the rest. Each draw's normal score is tilted toward a higher probability of the later intervals.
Values are *ratios*, `t / sqrt(df)`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike
from scipy.special import logsumexp, ndtri

from copula_ppl._numerics.truncated_normal import (
    LOG_SQRT_2PI,
    compute_normal_log_mass,
    compute_truncated_quantile,
    create_sobol_points,
)
from copula_ppl.dependence.copulas._copula import Copula, find_interval_entries
from copula_ppl.dependence.copulas._gaussian import (
    BOX_POINT_COUNT,
    Gaussian,
    SortedBox,
    TiltedNormalSampler,
    compute_conditional_moments,
    split_box,
)
from copula_ppl.dependence.copulas._student_tables import (
    approximate_ratio_score,
    build_angle_table,
    compute_angle_log_density,
    compute_log_cosh,
    compute_log_normalizer,
    compute_scaled_sinh,
    convert_angle_to_score,
    convert_score_to_angle,
    interpolate_table,
)

_SCALE_STEP_COUNT = 3
"""The fixed-point steps for the typical scale of a box. Any tilt gives valid weights, so a few suffice."""

_MAX_ANGLE = 600.0
"""A box beyond this angle is scaled down to it, so that ratios do not overflow. That far out, only scale changes."""

_NARROW_THRESHOLD = 1e-5
"""The density is treated as constant on an interval across which its logarithm changes by less than this."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class StudentT(Copula):
    """A Student-t copula for each row. Create it with `StudentT.from_gaussian`.

    Attributes
    ----------
    gaussian
        The Gaussian copula with the same matrices.
    df
        The degrees of freedom, which all rows share.
    angle_table, log_normalizers
        Derived from `df`: the map from a score to its t quantile, and the density's constant for each task count.
    """

    gaussian: Gaussian
    df: float
    angle_table: np.ndarray
    log_normalizers: np.ndarray

    @classmethod
    def from_gaussian(cls, gaussian: Gaussian, df: float) -> StudentT:
        """Return the Student-t copula with the matrices of `gaussian`."""
        task_counts = np.arange(gaussian.precision_matrix.shape[-1] + 1)
        return cls(gaussian, float(df), build_angle_table(float(df)), compute_log_normalizer(df, task_counts))

    @property
    def degrees_of_freedom(self) -> float:
        return float(self.df)

    @property
    def _numpy_correlation(self) -> np.ndarray:
        return np.asarray(self.gaussian.correlation_matrix)

    def log_density(self, z: ArrayLike) -> jax.Array:
        precision = self.gaussian.precision_matrix
        ratio, log_scale, marginal_terms = self._compute_scaled_ratios(jnp.asarray(z))
        quadratic_form = jnp.sum(ratio * jnp.einsum("...ij,...j->...i", precision, ratio), -1)
        half_log_det = jnp.log(jnp.diagonal(jnp.linalg.cholesky(precision), axis1=-2, axis2=-1)).sum(-1)
        return half_log_det + marginal_terms + self._compute_joint_term(quadratic_form, log_scale, ratio.shape[-1])

    def observed_log_density(self, z: ArrayLike, observed: ArrayLike) -> jax.Array:
        observed_mask = jnp.asarray(observed)
        ratio, log_scale, marginal_terms = self._compute_scaled_ratios(jnp.where(observed_mask, z, 0))
        cholesky_factor = self.gaussian.compute_observed_cholesky(observed_mask)
        whitened_ratios = solve_triangular(cholesky_factor, ratio[..., None], lower=True)[..., 0]
        half_log_det = -jnp.log(jnp.diagonal(cholesky_factor, axis1=-2, axis2=-1)).sum(-1)
        joint_term = self._compute_joint_term(jnp.sum(whitened_ratios**2, -1), log_scale, observed_mask.sum(-1))
        return half_log_det + marginal_terms + joint_term

    def log_measure(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        return compute_student_log_measure(self._numpy_correlation, self.degrees_of_freedom, lower, upper)

    @np.errstate(all="ignore")
    def propose(self, lower: np.ndarray, upper: np.ndarray, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        df = self.degrees_of_freedom
        point_count = uniforms.shape[1]
        z = np.repeat(lower[..., None], point_count, 2)
        log_weights = np.empty((len(lower), point_count))
        for row_indices, task_indices, box in split_box(
            self._numpy_correlation, lower, upper, point_count, include_free=True
        ):
            sampler = _TiltedStudentSampler(box, df, point_count)
            levels = uniforms if len(uniforms) == 1 else uniforms[row_indices]
            ratio = np.empty_like(sampler.whitened)
            for i, entry in enumerate(range(box.exact_count, task_indices.shape[1])):
                if i < box.interval_count:
                    ratio[:, i] = sampler.sample_interval(entry, levels[..., i])
                else:
                    ratio[:, i] = sampler.transform_score(entry, ndtri(levels[..., i]))
            if box.interval_count or sampler.bounds.log_scale.any():
                draws = sampler.bounds.convert_to_scores(ratio, df)
            else:
                draws = approximate_ratio_score(ratio, df)
            z[row_indices[:, None], task_indices[:, box.exact_count :]] = draws
            log_weights[row_indices] = sampler.log_weights
        return z.clip(lower[..., None], upper[..., None]), log_weights

    def conditional_quantile(self, lower: np.ndarray, upper: np.ndarray, score: np.ndarray) -> np.ndarray:
        result = _compute_quantiles(self._numpy_correlation, self.degrees_of_freedom, lower, lower == upper, score)
        if len(row_indices := np.flatnonzero(find_interval_entries(lower, upper).any(1))):
            result[row_indices] = Copula.conditional_quantile(
                self.take(row_indices), lower[row_indices], upper[row_indices], score[row_indices]
            )
        return result

    def given(self, z: np.ndarray, exact: np.ndarray) -> Gaussian:
        # The other tasks have a Student-t copula again, whose matrices and tau are those of the Gaussian case.
        return self.gaussian.given(z, exact)

    def take(self, rows: np.ndarray) -> StudentT:
        return replace(self, gaussian=self.gaussian.take(rows))

    def sample(self, rng: np.random.Generator, num_draws: int) -> np.ndarray:
        ratio = self.gaussian.sample(rng, num_draws).transpose(1, 2, 0)
        ratio *= 1 / np.sqrt(rng.chisquare(self.df, (len(ratio), 1, num_draws)))
        return approximate_ratio_score(ratio, self.degrees_of_freedom).transpose(2, 0, 1)

    def kendall_tau(self) -> np.ndarray:
        return self.gaussian.kendall_tau()

    def correlation(self) -> np.ndarray | jax.Array:
        return self.gaussian.correlation()

    def precision(self) -> np.ndarray | jax.Array:
        return self.gaussian.precision()

    def _compute_scaled_ratios(self, z: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the ratios over a scale that keeps them finite, its logarithm, and the sum of the marginal terms."""
        u = interpolate_table(self.angle_table, z, jnp)
        log_scale = jax.lax.stop_gradient(jnp.abs(u).max(-1, keepdims=True))
        ratio = compute_scaled_sinh(u, log_scale, jnp)
        return ratio, log_scale[..., 0], (self.df + 1) * compute_log_cosh(u, jnp).sum(-1)

    def _compute_joint_term(
        self, quadratic_form: jax.Array, log_scale: jax.Array, task_count: int | jax.Array
    ) -> jax.Array:
        log_radius = log_scale + jnp.log(jnp.exp(-2 * log_scale) + quadratic_form) / 2
        return jnp.asarray(self.log_normalizers)[task_count] - (self.df + task_count) * log_radius


class _RatioBounds(NamedTuple):
    """A box's (row, entry) bounds and log widths as ratios, all divided by `exp(log_scale)`, which is (row, 1)."""

    lower: np.ndarray
    upper: np.ndarray
    log_width: np.ndarray
    log_scale: np.ndarray

    @classmethod
    def from_scores(cls, lower: np.ndarray, upper: np.ndarray, df: float) -> _RatioBounds:
        angles = convert_score_to_angle(lower, df), convert_score_to_angle(upper, df)
        log_scale = np.abs(np.clip(0, *angles)).max(1, keepdims=True, initial=_MAX_ANGLE) - _MAX_ANGLE
        ratios = [-np.sign(u) * np.exp(np.abs(u) - log_scale) * np.expm1(-2 * np.abs(u)) / 2 for u in angles]
        width = angles[1] - angles[0]
        log_width = compute_log_cosh(angles[0] + width / 2) + width / 2 + np.log(-np.expm1(-width)) - log_scale
        return cls(ratios[0], ratios[1], log_width, log_scale)

    def convert_to_scores(self, ratio: np.ndarray, df: float) -> np.ndarray:
        """Return the normal scores of (row, entry, point) ratios on this scale."""
        return convert_angle_to_score(np.arcsinh(ratio) + np.sign(ratio) * self.log_scale[..., None], df)


class _TiltedStudentSampler:
    """Samples the entries of a `SortedBox` in order, conditional on its exact ones, and accumulates `log_weights`.

    The next entry's ratio is its row of `cholesky_factor` times `whitened`, whose new element is `radius` times a
    Student-t ratio.
    """

    def __init__(self, box: SortedBox, df: float, point_count: int) -> None:
        row_count, entry_count = box.lower.shape
        self.df = df
        self.exact_count = box.exact_count
        self.bounds = _RatioBounds.from_scores(box.lower, box.upper, df)
        self.cholesky_factor = np.linalg.cholesky(box.correlation)
        exact_slice = slice(box.exact_count)
        whitened_exact_ratios = np.linalg.solve(
            self.cholesky_factor[:, exact_slice, exact_slice], self.bounds.lower[:, exact_slice, None]
        )
        self.location = self.cholesky_factor[:, :, exact_slice] @ whitened_exact_ratios
        self.whitened = np.empty((row_count, entry_count - box.exact_count, point_count))
        self.radius = np.hypot.reduce(whitened_exact_ratios, 1, initial=1.0)
        log_diagonal = np.log(np.diagonal(self.cholesky_factor, 0, 1, 2)[:, exact_slice])
        marginal_terms = (df + 1) * compute_log_cosh(
            convert_score_to_angle(box.lower[:, exact_slice], df)
        ) - log_diagonal
        joint_term = (df + box.exact_count) * (np.log(self.radius) + self.bounds.log_scale)
        log_normalizer = compute_log_normalizer(df, box.exact_count)
        self.log_weights = log_normalizer + marginal_terms.sum(1, keepdims=True) - joint_term
        self.tilt = np.zeros((row_count, box.interval_count))
        if box.interval_count > 1:
            self.tilt[:, :-1] = np.nan_to_num(self._compute_tilt(box)[:, :-1], posinf=0, neginf=0)

    def _compute_tilt(self, box: SortedBox) -> np.ndarray:
        """Return the derivative of the later intervals' log mass in each interval's score, on a typical path.

        The ratios are normal scores over a random `scale`. The path is that of the normal box at the scale that is
        typical given the box. An entry affects the later ones as it does there, and also through the scale.
        """
        interval_count = box.interval_count
        entry_slice = slice(self.exact_count + interval_count)
        df = self.df + self.exact_count
        correlation = box.correlation[:, entry_slice, entry_slice]
        lower = self.bounds.lower[:, entry_slice]
        upper = self.bounds.upper[:, entry_slice]
        location = self.location[:, entry_slice, 0]
        distances = np.abs(np.clip(location, lower, upper) - location)[:, self.exact_count :]
        scale = np.sqrt(df + 1) / np.hypot(self.radius, distances.max(1, keepdims=True))
        for _ in range(_SCALE_STEP_COUNT):
            normal_box = SortedBox(correlation, scale * lower, scale * upper, self.exact_count, interval_count)
            tilt, mean, variance = TiltedNormalSampler(normal_box).find_saddle_point()
            exact_squares = (scale * self.radius) ** 2
            scale = scale * np.sqrt((df + (1 - variance).sum(1)) / (exact_squares[:, 0] + (mean**2).sum(1)))[:, None]
        cumulative_squares = exact_squares + np.cumsum(mean**2 + variance, 1)
        dfs = df + np.arange(interval_count)
        radii = np.sqrt(np.hstack([exact_squares, cumulative_squares[:, :-1]]))
        derivative = tilt + mean * ((dfs + 1) / cumulative_squares - (df + interval_count) / cumulative_squares[:, -1:])
        u = np.arcsinh(mean / radii)
        z = np.column_stack([convert_angle_to_score(u[:, i], float(dfs[i])) for i in range(interval_count)])
        log_jacobian = compute_log_cosh(u) - z**2 / 2 - LOG_SQRT_2PI - compute_angle_log_density(u, dfs)
        return derivative * radii * np.exp(log_jacobian)

    def sample_interval(self, entry: int, levels: np.ndarray | None) -> np.ndarray | None:
        """Add the next interval's log mass to the weights, and return its ratios at `levels`, unless that is None."""
        df = self.df + entry
        lower = self.bounds.lower[:, entry, None]
        upper = self.bounds.upper[:, entry, None]
        location, scale = self._compute_location_scale(entry)
        lower_angle = np.arcsinh((lower - location) / scale)
        upper_angle = np.arcsinh((upper - location) / scale)
        tilt = self.tilt[:, entry - self.exact_count, None]
        lower_score = convert_angle_to_score(lower_angle, df) - tilt
        upper_score = convert_angle_to_score(upper_angle, df) - tilt
        if levels is None:
            log_mass = compute_normal_log_mass(lower_score, upper_score)
        else:
            z, log_mass = compute_truncated_quantile(lower_score, upper_score, levels)
            log_mass = log_mass - tilt * (z + tilt / 2)
        if (narrow_mask := (upper_angle - lower_angle) * (df + 1) < _NARROW_THRESHOLD).any():
            midpoint = (lower_angle + upper_angle) / 2
            log_density = compute_angle_log_density(midpoint, df) - compute_log_cosh(midpoint) - np.log(scale)
            log_mass = np.where(narrow_mask, self.bounds.log_width[:, entry, None] + log_density, log_mass)
        self.log_weights = self.log_weights + log_mass
        if levels is None:
            return None
        return np.where(narrow_mask, lower + levels * (upper - lower), self.transform_score(entry, z + tilt))

    def transform_score(self, entry: int, z: np.ndarray) -> np.ndarray:
        """Return the next entry's ratios at the normal scores `z` of its conditional, and condition on them."""
        location, scale = self._compute_location_scale(entry)
        innovation = np.sinh(convert_score_to_angle(z, self.df + entry))
        self.whitened[:, entry - self.exact_count] = self.radius * innovation
        self.radius = self.radius * np.hypot(1, innovation)
        return location + scale * innovation

    def _compute_location_scale(self, entry: int) -> tuple[np.ndarray, np.ndarray]:
        location = self.location[:, entry]
        if sampled_count := entry - self.exact_count:
            coefficients = self.cholesky_factor[:, entry, None, self.exact_count : entry]
            location = location + (coefficients @ self.whitened[:, :sampled_count])[:, 0]
        return location, self.cholesky_factor[:, entry, entry, None] * self.radius


@np.errstate(all="ignore")
def compute_student_log_measure(
    correlation: np.ndarray, df: float, lower: np.ndarray, upper: np.ndarray, point_count: int = BOX_POINT_COUNT
) -> np.ndarray:
    """Return `Copula.log_measure` for one `correlation`, or one per row. It is exact for up to one interval."""
    result = np.empty(len(lower))
    for row_indices, _, box in split_box(correlation, lower, upper, point_count, include_free=False):
        sampled_count = max(box.interval_count - 1, 0)
        points = create_sobol_points(point_count if sampled_count else 1, sampled_count)
        sampler = _TiltedStudentSampler(box, df, len(points))
        for i in range(box.interval_count):
            sampler.sample_interval(box.exact_count + i, points[:, i] if i < sampled_count else None)
        result[row_indices] = logsumexp(sampler.log_weights, 1) - np.log(sampler.log_weights.shape[1])
    return result


@np.errstate(all="ignore")
def _compute_quantiles(
    correlation: np.ndarray, df: float, z: np.ndarray, exact_mask: np.ndarray, score: np.ndarray
) -> np.ndarray:
    """Return the (row, task, point) quantiles at the levels `Phi(score)`, given the scores `z` in `exact_mask`."""
    exact_scores = np.where(exact_mask, z, 0)
    bounds = _RatioBounds.from_scores(exact_scores, exact_scores, df)
    mean, covariance = compute_conditional_moments(correlation, bounds.lower, exact_mask)
    exact_block = np.where(exact_mask[:, :, None] & exact_mask[:, None], correlation, np.eye(z.shape[1]))
    radius = np.hypot.reduce(np.linalg.solve(np.linalg.cholesky(exact_block), bounds.lower[..., None]), 1, initial=1.0)
    scale = radius * np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
    innovations = np.empty(score.shape)
    exact_counts = exact_mask.sum(1)
    for exact_count in np.unique(exact_counts).tolist():
        innovations[exact_counts == exact_count] = np.sinh(
            convert_score_to_angle(score[exact_counts == exact_count], df + exact_count)
        )
    result = bounds.convert_to_scores(mean[..., None] + scale[..., None] * innovations, df)
    result = np.where((exact_counts == 0)[:, None, None], score, result)
    return np.where(exact_mask[..., None] & ~np.isnan(score), z[..., None], result)
