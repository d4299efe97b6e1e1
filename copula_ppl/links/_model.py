"""The parameters of collective link prediction and their prior. `_ratings` defines subject, point and group.

Every parameter is a function of standard normal *sites*. The model is in NumPy with an explicit gradient, because
compiling it would take longer than a fit to 40,000 ratings.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from copula_ppl.distributions import HyperbolicWarp
from copula_ppl.links._likelihood import RatingBatch, SlotParameters, compute_log_likelihood
from copula_ppl.storage import register_state

type SiteValues = dict[str, np.ndarray]

MIN_NOISE_SCALE = 1e-2
"""The noise floor of standardized ratings, which keeps the covariance of constant or repeated ratings invertible."""

FEATURE_EFFECT_SCALE = 0.4
"""The prior standard deviation of a feature's effect on a coordinate, relative to the unexplained part."""

_EFFECT_SCALE_MEDIAN = 0.4
_NOISE_SCALE_MEDIAN = 0.7
"""The prior medians of the offset, level and taste scales and of the noise scale. The four variances sum to about 1."""

_NOISE_LOG_STD = 0.7
_POSITION_LOG_STD = 0.5
"""The prior standard deviations of the logarithms of the noise and position scales. That of the other scales is 1."""

_MEAN_STD = 0.5
"""The prior standard deviation of the mean of a group's linked ratings."""

_LINK_CURVATURE_SCALE = 0.3
"""The prior standard deviation of a link's curvature at a knot. A smaller one keeps the links closer to linear."""

_CURVATURE_STEP = 1e-7
"""The step of the finite differences of the links in the sites of their curvatures."""


@register_state("links.shared_parameters")
class DomainParameters(NamedTuple):
    """The parameters that all points share. The group is the first axis of each, but the last axis of `warp`.

    Attributes
    ----------
    loading
        Unit rows, whose inner products are the domain similarity.
    mean
        The mean of the linked ratings.
    level_scale, taste_scale, noise_scale
        The standard deviations of a subject's intercept, of the kernel term, and of a single rating.
    point_scale
        The (group, 1 + rank) prior standard deviations of a point's offset and of its position.
    warp
        The links.
    """

    loading: np.ndarray
    mean: np.ndarray
    level_scale: np.ndarray
    taste_scale: np.ndarray
    noise_scale: np.ndarray
    point_scale: np.ndarray
    warp: HyperbolicWarp


@dataclass(frozen=True)
class RatingModel:
    """The map from the sites to the parameters, and the log likelihood of the sites.

    Attributes
    ----------
    knots
        The (group, knot) standardized ratings at which the links have curvature. Without knots they are linear.
    features, point_groups
        The (point, feature) predictors of the points' prior means, and the (point,) index of their coefficients.
    learns_similarity
        Whether the similarity is learned. Otherwise it is the identity.
    """

    knots: np.ndarray
    features: np.ndarray
    point_groups: np.ndarray
    rank: int
    kernel: str
    learns_similarity: bool

    @cached_property
    def site_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each site, in the order of their entries in a vector."""
        group_count = len(self.knots)
        point_count, feature_count = self.features.shape
        # Correlated domains share one space of positions, and otherwise each group has one.
        space_count = 1 if self.learns_similarity else group_count
        factor_count = group_count + self.learns_similarity
        point_shape = (point_count // group_count, factor_count) if self.kernel == "dual" else (point_count,)
        return {
            "loading": (group_count, factor_count if self.learns_similarity else 0),
            **dict.fromkeys(("mean", "offset_scale", "level_scale", "taste_scale", "noise_scale"), (group_count,)),
            "position_scale": (space_count, self.rank),
            "curvature": self.knots.shape,
            "point": (*point_shape, 1 + self.rank),
            "coefficient": (space_count, feature_count, 1 + self.rank),
        }

    @property
    def size(self) -> int:
        """The length of the vector of all sites."""
        return sum(map(prod, self.site_shapes.values()))

    def unpack_sites(self, vector: np.ndarray) -> SiteValues:
        """Return a view of each site in the (size,) `vector`."""
        sites = {}
        stop = 0
        for name, shape in self.site_shapes.items():
            start, stop = stop, stop + prod(shape)
            sites[name] = vector[start:stop].reshape(shape)
        return sites

    def compute_domain_parameters(self, sites: SiteValues) -> DomainParameters:
        return self._compute_parameters(sites, self._create_links(sites["curvature"]))

    def _compute_parameters(self, sites: SiteValues, warp: HyperbolicWarp) -> DomainParameters:
        group_count = len(self.knots)
        # Normalized rows of a normal matrix with one extra column are uniform over correlation matrices.
        loading = sites["loading"] if self.learns_similarity else np.eye(group_count)
        point_scale = np.empty((group_count, 1 + self.rank))
        point_scale[:, 0] = _EFFECT_SCALE_MEDIAN * np.exp(sites["offset_scale"])
        point_scale[:, 1:] = self.rank**-0.5 * np.exp(_POSITION_LOG_STD * sites["position_scale"])
        return DomainParameters(
            loading=loading / np.linalg.norm(loading, axis=1, keepdims=True),
            mean=_MEAN_STD * sites["mean"],
            level_scale=_EFFECT_SCALE_MEDIAN * np.exp(sites["level_scale"]),
            taste_scale=_EFFECT_SCALE_MEDIAN * np.exp(sites["taste_scale"]),
            noise_scale=MIN_NOISE_SCALE + _NOISE_SCALE_MEDIAN * np.exp(_NOISE_LOG_STD * sites["noise_scale"]),
            point_scale=point_scale,
            warp=warp,
        )

    def _create_links(self, curvature_sites: np.ndarray) -> HyperbolicWarp:
        """Return the links at (..., group, knot) `curvature_sites`."""
        *shape, knot_count = curvature_sites.shape
        if knot_count:
            return HyperbolicWarp.from_knots(self.knots, _LINK_CURVATURE_SCALE * curvature_sites)
        return HyperbolicWarp(np.zeros((0, *shape)), np.zeros((1, *shape)), np.ones((1, *shape)))

    def compute_log_likelihood(self, vector: np.ndarray, batch: RatingBatch) -> tuple[float, np.ndarray]:
        """Return the log density of the ratings in `batch` at the (size,) `vector` of sites, and its gradient."""
        sites = self.unpack_sites(vector)
        group_count, knot_count = self.knots.shape
        group = batch.group
        # Entry 0 of the links' new axis is at `vector`, and each other entry is one step ahead at one knot.
        links = self._create_links(
            sites["curvature"] + _CURVATURE_STEP * np.eye(1 + knot_count, knot_count, -1)[:, None]
        )
        linked_ratings, link_derivatives = select_links(links, group).forward(batch.rating)
        log_derivatives = np.log(link_derivatives)
        parameters = self._compute_parameters(sites, links)

        points = parameters.loading @ sites["point"] if self.kernel == "dual" else sites["point"]
        points = points.reshape(-1, 1 + self.rank).take(batch.point, 0)
        features = FEATURE_EFFECT_SCALE * self.features.take(batch.point, 0)
        point_groups = self.point_groups[batch.point]
        points += compute_feature_effects(features, point_groups, sites["coefficient"])
        point_scale = parameters.point_scale.take(group, 0)
        points *= point_scale
        slots = SlotParameters(
            residual=linked_ratings[0] - parameters.mean[group] - points[:, 0],
            noise_variance=parameters.noise_scale[group] ** 2,
            level_loading=(parameters.loading * parameters.level_scale[:, None]).take(group, 0),
            taste_loading=(parameters.loading * parameters.taste_scale[:, None]).take(group, 0),
            position=points[:, 1:],
        )
        log_likelihood, slot_gradients = compute_log_likelihood(slots, batch, self.kernel)

        gradient = np.zeros_like(vector)
        gradients = self.unpack_sites(gradient)
        link_terms = slot_gradients.residual * linked_ratings + log_derivatives
        gradients["curvature"][:] = (
            _sum_by_code((link_terms[1:] - link_terms[0]).T, group, group_count) / _CURVATURE_STEP
        )
        gradients["mean"][:] = -_MEAN_STD * np.bincount(group, slot_gradients.residual, group_count)
        noise_gradient = 2 * parameters.noise_scale * np.bincount(group, slot_gradients.noise_variance, group_count)
        gradients["noise_scale"][:] = _NOISE_LOG_STD * (parameters.noise_scale - MIN_NOISE_SCALE) * noise_gradient

        loading_gradient = np.zeros_like(parameters.loading)
        for name, scale, slot_gradient in (
            ("level_scale", parameters.level_scale, slot_gradients.level_loading),
            ("taste_scale", parameters.taste_scale, slot_gradients.taste_loading),
        ):
            term = scale[:, None] * _sum_by_code(slot_gradient, group, group_count)
            gradients[name][:] = (term * parameters.loading).sum(1)
            loading_gradient += term

        point_gradients = np.column_stack([-slot_gradients.residual, slot_gradients.position])
        log_scale_gradient = _sum_by_code(point_gradients * points, group, group_count)
        gradients["offset_scale"][:] = log_scale_gradient[:, 0]
        position_terms = log_scale_gradient[:, 1:].reshape(-1, *sites["position_scale"].shape)
        gradients["position_scale"][:] = _POSITION_LOG_STD * position_terms.sum(0)
        point_gradients *= point_scale
        for space_index, coefficient_gradient in enumerate(gradients["coefficient"]):
            space_mask = point_groups == space_index if len(gradients["coefficient"]) > 1 else slice(None)
            coefficient_gradient[:] = features[space_mask].T @ point_gradients[space_mask]
        point_gradients = _sum_by_code(point_gradients, batch.point, len(self.features))
        if self.kernel == "dual":
            point_gradients = point_gradients.reshape(-1, group_count, 1 + self.rank)
            loading_gradient += np.tensordot(point_gradients, sites["point"], ([0, 2], [0, 2]))
            point_gradients = parameters.loading.T @ point_gradients
        gradients["point"][:] = point_gradients
        if self.learns_similarity:
            loading_gradient -= parameters.loading * (loading_gradient * parameters.loading).sum(1, keepdims=True)
            gradients["loading"][:] = loading_gradient / np.linalg.norm(sites["loading"], axis=1, keepdims=True)
        return log_likelihood + log_derivatives[0].sum(), gradient


def compute_feature_effects(features: np.ndarray, point_groups: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Return the (point, coordinate) products of `features` with their group's `coefficients`."""
    if len(coefficients) == 1:
        return features @ coefficients[0]
    return (features[:, None] @ coefficients[point_groups])[:, 0]


def select_links(warp: HyperbolicWarp, group: np.ndarray) -> HyperbolicWarp:
    """Return the link of each entry of `group`."""
    return HyperbolicWarp(*(np.take(parameter, group, -1) for parameter in warp))


def _sum_by_code(values: np.ndarray, codes: np.ndarray, code_count: int) -> np.ndarray:
    """Return the (code, column) sums of the rows of `values` that have each code."""
    sums = [np.bincount(codes, column, code_count) for column in values.T]
    return np.reshape(sums, (values.shape[1], code_count)).T
