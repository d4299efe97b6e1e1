"""The coordinates in which NUTS samples, and their adaptation during the warm-up.

A *position* maps to a point of the density through an affine map, a `SkewTransform`, `MarginalFunnels` and a
`FunnelTransform`. All are chosen to bring the posterior close to a standard normal in Fisher divergence, the mean of
`|position - gradient|^2`. Gradients are much more informative than positions alone, so a few hundred draws determine a
dense matrix.

The funnel transform removes the funnels of a hierarchical posterior, however the model was written. Take an effect `x`
with the log scale `u`. Its conditional precision is `a + b exp(-2u)` in centered form, and `1 + b exp(2u)` in
non-centered form. No one step size suits both extremes of either. But the effect's distance from its prior's location,
times the square root of that precision, has a constant precision: it is centered where the data are strong and
non-centered where they are weak. Finite differences of the gradient identify each effect's scale and location.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from copula_ppl.inference._guide import Guide
from copula_ppl.inference._marginal_funnels import MarginalFunnels, find_marginal_funnels, gather_entries
from copula_ppl.inference._posterior_density import PosteriorDensity
from copula_ppl.inference._skew import SkewTransform, find_skew

MAX_FUNNEL_SEARCH_SIZE = 2048
"""The largest parameter count at which funnels are searched for, since the search holds (size, size) matrices."""

_MIN_LOG_PRECISION_RISE = 0.7
"""The rise in log precision over three standard deviations of a scale that counts as a funnel: about a doubling."""

_MAX_LOG_PRECISION_DERIVATIVE = 3.0
"""A log precision has a derivative of at most 2 in its log scale, so a much larger one has another cause."""

_MULTIPLIER_TOLERANCE = 0.03
"""The deviation from 1 that a coefficient of the identity in `_find_multipliers` may have, for numerical error."""

_PRIOR_DRAW_COUNT = 2
"""The weight of the current coordinates in their refit, in draws, which regularizes a short window's covariance."""

_MIN_EXCESS_WIDTH = 0.08
_MIN_CONDITIONAL_WIDTH = 2 / 3
_MAX_WIDENING = 2.0
"""`_widen_heavy_tails` needs this relative excess of an entry's standard deviation, and this ratio of its conditional
standard deviation to that. A factor above the maximum would shorten the step more than it speeds up the entry."""


class FunnelTransform(NamedTuple):
    """The elementwise map `x = location + width * (y - location)`, in NumPy or JAX. A pytree of (size,) arrays.

    With `u = y[scale_indices]`::

        location = offset + coefficient * y[location_indices]
        width^-2 = 1 - fraction + fraction * exp(rate * (u - reference))

    An entry that is another's scale or location has a `fraction` of zero, so it is unchanged and the map is triangular.
    """

    scale_indices: np.ndarray
    location_indices: np.ndarray
    fraction: np.ndarray
    rate: np.ndarray
    reference: np.ndarray
    offset: np.ndarray
    coefficient: np.ndarray

    @classmethod
    def create_identity(cls, size: int) -> FunnelTransform:
        return cls(np.arange(size), np.arange(size), *np.zeros((5, size)))

    def apply_forward(self, y: np.ndarray | Array) -> tuple[np.ndarray, np.ndarray]:
        """Return the points `x` at (draw, size) `y`, and the (draw,) log determinants of the map."""
        location, width = self._compute_location_and_width(y)
        return location + width * (y - location), width.__array_namespace__().log(width).sum(1)

    def apply_inverse(self, x: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `y` at (draw, size) points `x`, and the gradients of the potential of `y`, from those of `x`."""
        location, width = self._compute_location_and_width(x)
        log_width_derivative = -self.rate / 2 * (1 - (1 - self.fraction) * width**2)
        y_gradients = gradients * width
        np.add.at(y_gradients.T, self.location_indices, (gradients * self.coefficient * (1 - width)).T)
        np.add.at(y_gradients.T, self.scale_indices, ((gradients * (x - location) - 1) * log_width_derivative).T)
        return location + (x - location) / width, y_gradients

    def _compute_location_and_width(self, points: np.ndarray | Array) -> tuple[np.ndarray, np.ndarray]:
        xp = points.__array_namespace__()
        scales, locations = gather_entries(points, self.scale_indices, self.location_indices)
        precision_ratio = xp.exp(self.rate * (scales - self.reference))
        location = self.offset + self.coefficient * locations
        return location, 1 / xp.sqrt(1 - self.fraction + self.fraction * precision_ratio)


class Reparameterization(NamedTuple):
    """The map from positions to points: the affine map of `guide`, then the other fields in order. A pytree."""

    guide: Guide
    skew_transform: SkewTransform
    marginal_funnels: MarginalFunnels
    funnel_transform: FunnelTransform

    @classmethod
    def from_guide(cls, guide: Guide) -> Reparameterization:
        size = len(guide.mean)
        return cls(
            guide,
            SkewTransform.create_identity(size),
            MarginalFunnels.create_identity(size),
            FunnelTransform.create_identity(size),
        )

    def to_points(self, positions: np.ndarray | Array) -> tuple[np.ndarray, np.ndarray]:
        """Return the points at (draw, size) `positions`, and the map's (draw,) log determinants up to a constant."""
        points, log_determinants = self.skew_transform.apply_forward(
            self.guide.mean + self.guide.scale_noise(positions)
        )
        for transform in self.marginal_funnels, self.funnel_transform:
            points, terms = transform.apply_forward(points)
            log_determinants += terms
        return points, log_determinants

    def invert_transforms(self, points: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs of the affine map that give (draw, size) `points`, and the `gradients` in those."""
        for transform in self.funnel_transform, self.marginal_funnels, self.skew_transform:
            points, gradients = transform.apply_inverse(points, gradients)
        return points, gradients

    def to_positions(self, points: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions of (draw, size) `points`, and the potential's `gradients` in those coordinates."""
        y, y_gradients = self.invert_transforms(points, gradients)
        return self.guide.standardize_deviations(y - self.guide.mean), self.guide.whiten_gradients(y_gradients)


@np.errstate(all="ignore")
def adapt_reparameterization(
    density: PosteriorDensity,
    current: Reparameterization,
    points: np.ndarray,
    gradients: np.ndarray,
    searches_funnels: bool = True,
) -> Reparameterization:
    """Return the best fit to the (draw, size) `points` and their `gradients`.

    It has no `FunnelTransform`, the current one or, if `searches_funnels`, a new one, which costs six gradients per
    parameter. The other transforms are added if they improve it.
    """
    affine = Reparameterization.from_guide(current.guide)
    can_search = density.size <= MAX_FUNNEL_SEARCH_SIZE
    transforms = [current.funnel_transform]
    if searches_funnels and can_search and len(density.sites) > 1:
        transforms.append(_find_funnels(density, points, gradients))
    best, loss = _fit_affine_map(affine, points, gradients)

    def select_fit(candidate: Reparameterization) -> tuple[Reparameterization, float]:
        return min((best, loss), _fit_affine_map(candidate, points, gradients), key=lambda fit: fit[1])

    for transform in transforms:
        if transform.fraction.any():
            best, loss = select_fit(affine._replace(funnel_transform=transform))
    if not (can_search and np.isfinite(loss)):
        return best
    best, loss = _fit_affine_map(best, points, gradients)  # The candidates below start from a fit too.
    marginal_funnels = find_marginal_funnels(best.guide, *best.invert_transforms(points, gradients))
    if marginal_funnels.fraction.any():
        best, loss = select_fit(best._replace(marginal_funnels=marginal_funnels))
    skew_transform = find_skew(*best.invert_transforms(points, gradients))
    if skew_transform.sinh_curvature.any():
        best, loss = select_fit(best._replace(skew_transform=skew_transform))
    return best._replace(guide=_widen_heavy_tails(best.guide, best.invert_transforms(points, gradients)[0]))


def _widen_heavy_tails(guide: Guide, points: np.ndarray) -> Guide:
    """Return `guide` with a larger scale for the entries whose (draw, size) `points` are significantly wider than it.

    The Fisher divergence fits the core of a heavy-tailed entry. Its chains would then take many iterations to cross the
    tail, because the other entries end each trajectory. An entry that correlates strongly with others is left as it is.
    """
    identity = np.eye(len(guide.mean))
    std = np.linalg.norm(guide.scale_noise(identity), axis=0)
    conditional_std = 1 / np.linalg.norm(guide.standardize_deviations(identity), axis=1)
    ratios = points.std(0) / std
    is_wider = ratios > 1 + max(_MIN_EXCESS_WIDTH, 3 / np.sqrt(2 * len(points)))
    multipliers = np.where(is_wider & (conditional_std > _MIN_CONDITIONAL_WIDTH * std), ratios**2, 1)
    blocks = guide.split_blocks(np.minimum(multipliers, _MAX_WIDENING)[None, guide.order.argsort()])
    return guide._replace(factors=tuple(block.mT * factor for block, factor in zip(blocks, guide.factors, strict=True)))


def _fit_affine_map(
    initial: Reparameterization, points: np.ndarray, gradients: np.ndarray
) -> tuple[Reparameterization, float]:
    """Refit the affine map by block. Also return the loss: the mean squared norm of its positions, and gradients."""
    guide = initial.guide
    positions, position_gradients = initial.to_positions(points, gradients)
    if not np.abs([positions, position_gradients]).max() < 1e6:
        return initial, np.inf
    mean_position = positions.mean(0, keepdims=True)
    factors = []
    loss = 0.0
    for factor, *blocks in zip(
        guide.factors,
        guide.split_blocks(positions - mean_position),
        guide.split_blocks(position_gradients),
        strict=True,
    ):
        prior_scatter = _PRIOR_DRAW_COUNT * np.eye(factor.shape[-1])
        position_covariance, gradient_covariance = (
            (block.mT @ block + prior_scatter) / (len(points) + _PRIOR_DRAW_COUNT) for block in blocks
        )
        # The optimal covariance C solves C @ gradient_covariance @ C = position_covariance.
        cholesky_factor = np.linalg.cholesky(position_covariance)
        eigenvalues, eigenvectors = np.linalg.eigh(cholesky_factor.mT @ gradient_covariance @ cholesky_factor)
        factors.append(factor @ cholesky_factor @ (eigenvectors * eigenvalues[:, None, :] ** -0.25))
        loss += np.sqrt(eigenvalues).sum()
    if not np.isfinite(loss):
        return initial, np.inf
    mean = guide.mean + guide.scale_noise(mean_position)[0]
    return initial._replace(guide=Guide(mean, tuple(factors), guide.order)), loss


def _find_funnels(density: PosteriorDensity, points: np.ndarray, gradients: np.ndarray) -> FunnelTransform:
    """Return the transform that removes the funnels of `density`, from (draw, size) `points` and their `gradients`."""
    size = density.size
    site_sizes = [site.size for site in density.sites]
    site_indices = np.repeat(np.arange(len(site_sizes)), site_sizes)
    entry_site_sizes = np.repeat(site_sizes, site_sizes)
    entry_indices = np.arange(size)
    # (entry, other): a scale or a location serves several effects, so its site is smaller than theirs.
    parent_mask = entry_site_sizes < entry_site_sizes[:, None]
    steps = 0.5 / gradients.std(0)  # About half a conditional standard deviation.
    # The mean of a curved ridge lies off the ridge, so expand around the draw with the smallest gradient.
    base_point = points[((gradients * steps) ** 2).sum(1).argmin()]
    gradient, hessian, third_derivatives = _estimate_derivatives(density, base_point, steps)
    multiplier_mask = parent_mask & _find_multipliers(density, site_indices, base_point, steps / 1000)
    precision = np.diag(hessian)[:, None]
    funnel_mask, scale_indices, fraction, rate = _find_scales(
        site_indices, parent_mask, multiplier_mask, points, gradients, base_point, precision, third_derivatives
    )

    location_indices = entry_indices
    offset = np.zeros(size)
    coefficient = np.zeros(size)
    if (centered_mask := funnel_mask & (rate < 0)).any():
        # Shrinking the scales adds a multiple of (x - location)^2 to the potential, which identifies the location.
        scale_mask = np.isin(entry_indices, scale_indices[centered_mask])
        shrunk_gradient, shrunk_hessian, _ = _estimate_derivatives(density, base_point - 0.5 * scale_mask, steps)
        hessian_change = shrunk_hessian - hessian
        precision_change = np.diag(hessian_change)
        coefficients = np.where(parent_mask & ~scale_mask, -hessian_change / precision_change[:, None], 0)
        location_indices = np.abs(coefficients * points.std(0)).argmax(1)
        coefficient = np.where(centered_mask, coefficients[entry_indices, location_indices], 0)
        location = base_point - (shrunk_gradient - gradient) / precision_change
        offset = np.where(centered_mask, location - coefficient * base_point[location_indices], 0)
    funnel_mask &= np.isfinite(offset)
    funnel_mask &= ~np.isin(
        entry_indices, [*scale_indices[funnel_mask], *location_indices[funnel_mask & centered_mask]]
    )
    parameters = [fraction, rate, points.mean(0)[scale_indices], offset, coefficient]
    return FunnelTransform(scale_indices, location_indices, *np.where(funnel_mask, parameters, 0))


def _find_scales(
    site_indices: np.ndarray,
    parent_mask: np.ndarray,
    multiplier_mask: np.ndarray,
    points: np.ndarray,
    gradients: np.ndarray,
    base_point: np.ndarray,
    precision: np.ndarray,
    third_derivatives: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the (size,) mask of the entries that have a scale, and each entry's scale index, fraction and rate.

    They follow from the derivatives of the entries' (size, 1) `precision` at `base_point`. Matrices are (entry, other).
    """
    mean = points.mean(0)
    std = points.std(0)
    entry_indices = np.arange(len(site_indices))
    derivative = np.where(multiplier_mask, 2 - 2 / np.maximum(precision, 1.001), third_derivatives / precision)
    fraction = np.clip(np.where(derivative > 0, 1 - 1 / np.maximum(precision, 1), -derivative / 2), 0, 1)
    rate = np.where(multiplier_mask, 2.0, np.where(derivative > 0, derivative / fraction, -2.0))
    fraction = 1 / (1 + (1 / fraction - 1) * np.exp(rate * (base_point - mean)))
    log_precision_increase = np.log1p(fraction * np.expm1(3 * np.abs(rate) * std))
    log_precision_increase = np.where((precision > 0) & np.isfinite(log_precision_increase), log_precision_increase, 0)
    # The curvature at one point can mislead, so the draws must confirm that the gradient grows with the precision.
    magnitudes = np.sqrt(np.abs(gradients))
    magnitude_trend = (magnitudes - magnitudes.mean(0)).T @ (points - mean) / std
    candidate_mask = parent_mask & (magnitude_trend * derivative > 0)
    candidate_mask &= (np.abs(derivative) < _MAX_LOG_PRECISION_DERIVATIVE) & (
        log_precision_increase > _MIN_LOG_PRECISION_RISE
    )
    # An entry with a multiplier needs no other scale, and a multiplier scales nothing else.
    resolved_mask = multiplier_mask.any(1, keepdims=True) | multiplier_mask.any(0)
    # A funnel keeps the draws of its scale close together, so a multiplier counts however little they vary.
    candidate_mask = np.where(resolved_mask, multiplier_mask & (log_precision_increase > 0), candidate_mask)
    scale_indices = np.where(candidate_mask, np.abs(magnitude_trend), 0).argmax(1)
    funnel_mask = candidate_mask.any(1)
    # The other effects of a centered site have funnels too, in the tails of scales that the draws have not reached.
    centered_mask = funnel_mask & (rate[entry_indices, scale_indices] < 0)
    for site_index in np.unique(site_indices[centered_mask]):
        site_mask = site_indices == site_index
        scale_site = np.bincount(site_indices[scale_indices[site_mask & centered_mask]]).argmax()
        derivatives = np.where((site_indices == scale_site) & (log_precision_increase > 0), derivative, 0)
        added_mask = site_mask & ~funnel_mask & (derivatives.min(1) < 0)
        scale_indices = np.where(added_mask, derivatives.argmin(1), scale_indices)
        funnel_mask |= added_mask
    pairs = entry_indices, scale_indices
    return funnel_mask, scale_indices, fraction[pairs], rate[pairs]


def _find_multipliers(
    density: PosteriorDensity, site_indices: np.ndarray, point: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Return the (entry, other) mask of a standard normal `x` and a `u` that enter the likelihood only as `x exp(u)`.

    Apart from the prior of `u`, the potential's derivative in `u` is then the sum of `x (derivative in x - x)` over
    those entries. Unlike a change of curvature, that identity holds under any likelihood. Differentiating it gives a
    linear system for each entry's coefficient, which is 1 or 0.
    """
    gradient, hessian, _ = _estimate_derivatives(density, point, steps)
    multiplier_mask = np.zeros(hessian.shape, bool)
    for site_mask in (site_indices == site_index for site_index in np.unique(site_indices)):
        terms = hessian[site_mask][:, site_mask] * point[site_mask] + np.diag((gradient - 2 * point)[site_mask])
        if np.isfinite(hessian[site_mask]).all():
            unit_mask = np.abs(np.linalg.lstsq(terms, hessian[site_mask])[0] - 1) < _MULTIPLIER_TOLERANCE
            multiplier_mask[site_mask] = unit_mask * (unit_mask.any(1).mean() > 0.5)
    return multiplier_mask


def _estimate_derivatives(
    density: PosteriorDensity, point: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the potential's gradient, its Hessian, and in row `j` the gradient of the Hessian's entry `(j, j)`."""
    gradients = density.evaluate_points(point + np.vstack([np.zeros_like(steps), np.diag(steps), -np.diag(steps)]))[1]
    gradient = gradients[0]
    forward_gradients, backward_gradients = np.split(gradients[1:], 2)
    hessian = (forward_gradients - backward_gradients) / (2 * steps[:, None])
    return gradient, hessian, (forward_gradients + backward_gradients - 2 * gradient) / steps[:, None] ** 2
