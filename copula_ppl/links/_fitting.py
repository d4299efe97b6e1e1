"""Fit a `RatingProcess`: compute the implicit features, and run mean-field SVI on minibatches of subjects."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from copula_ppl._data.tables import find_varying_columns
from copula_ppl._runtime.errors import FitError
from copula_ppl._runtime.executor import create_progress_bar
from copula_ppl.distributions import HyperbolicWarp
from copula_ppl.links._likelihood import RatingBatch, partition_ratings, split_histories
from copula_ppl.links._model import (
    FEATURE_EFFECT_SCALE,
    DomainParameters,
    RatingModel,
    SiteValues,
    compute_feature_effects,
)
from copula_ppl.links._predictive import RatingProcess
from copula_ppl.links._ratings import ProcessLayout, RatingCodes

MIN_EPOCH_STEPS = 12
"""The steps per epoch. A small table has fewer minibatches, and is passed over several times in an epoch."""

MIN_MINIBATCH_RATINGS = 512
MAX_MINIBATCH_RATINGS = 2**14
"""The range of a minibatch's mean size: gradient noise against step cost."""

CORRESPONDENCE_AXIS_COUNT = 16
"""The axes of the correspondence analysis. More describe a point's raters better, and add coefficients to learn."""

KNOT_LEVELS = np.array([0.05, 0.3, 0.7, 0.95])
"""The quantile levels near which a link has curvature: one in each tail and two in the bulk."""

LEARNING_RATE = 0.08
"""Adam's largest step of a mean or a log standard deviation, for parameters whose prior has a scale near 1."""

_FIRST_MOMENT_DECAY = 0.9
_SECOND_MOMENT_DECAY = 0.98
"""Adam's decay rates. The second is below the usual 0.999, to forget the large gradients of the first steps."""

_MAX_MEAN_ERROR = 2.0
"""The root mean square distance of a converged fit's means from their optimum, in standard deviations."""


class MeanFieldResult(NamedTuple):
    """The (size,) means and standard deviations of independent normals, with the diagnostics of their fit."""

    mean: np.ndarray
    std: np.ndarray
    diagnostics: dict[str, float]
    is_converged: bool


def fit_process(
    layout: ProcessLayout,
    rating_codes: RatingCodes,
    y: np.ndarray,
    rank: int,
    learns_links: bool,
    uses_implicit_features: bool,
    epoch_count: int,
    rng: np.random.Generator,
) -> tuple[RatingProcess, MeanFieldResult]:
    """Fit the model to the (row,) ratings `y`. Call it in the runtime scope."""
    codes = layout.convert_codes(rating_codes)
    group_masks = [codes.group == group for group in range(layout.group_count)]
    center, scale, grid_step = np.array([_estimate_rating_units(y[mask]) for mask in group_masks]).T
    standardized_ratings = (y - center[codes.group]) / scale[codes.group]
    knots = np.array([_choose_knots(standardized_ratings[mask]) if learns_links else [] for mask in group_masks])

    features, point_groups = _compute_point_features(layout, rating_codes, uses_implicit_features, rng)
    learns_similarity = layout.sharing == "collective" and layout.group_count > 1
    model = RatingModel(knots, features, point_groups, int(rank), layout.kernel, learns_similarity)
    segment_sizes = split_histories(codes.subject)
    minibatch_count = min(MIN_EPOCH_STEPS, len(y) // MIN_MINIBATCH_RATINGS, len(segment_sizes))
    minibatch_count = max(minibatch_count, -(-len(y) // MAX_MINIBATCH_RATINGS))
    step_count = epoch_count * max(minibatch_count, MIN_EPOCH_STEPS)
    # A link could raise the density without bound by steepening at the values of a grid. Dequantizing each rating
    # over its grid step makes the objective a lower bound on the probability of that step instead.
    jitter_widths = learns_links * grid_step / scale

    def generate_batches() -> Iterator[RatingBatch]:
        while True:
            for row_indices, present_masks in partition_ratings(codes.subject, segment_sizes, minibatch_count, rng):
                group = codes.group[row_indices]
                ratings = standardized_ratings[row_indices] + jitter_widths[group] * rng.uniform(-0.5, 0.5, len(group))
                yield RatingBatch(codes.point[row_indices], group, ratings, present_masks)

    def estimate_potential(vector: np.ndarray) -> tuple[float, np.ndarray]:
        log_likelihood, gradient = model.compute_log_likelihood(vector, next(batches))
        negative_log_prior = (vector @ vector + len(vector) * np.log(2 * np.pi)) / 2
        return negative_log_prior - minibatch_count * log_likelihood, vector - minibatch_count * gradient

    # Freeing one large array raises glibc's trim threshold. Otherwise each step returns its temporary arrays to the
    # operating system, and the page faults take a quarter of the time.
    np.empty(2**21)
    batches = generate_batches()
    result = fit_mean_field(estimate_potential, *_sample_initial_moments(model, rng), step_count, LEARNING_RATE, rng)

    site_means = model.unpack_sites(result.mean)
    parameters = _restore_rating_units(model.compute_domain_parameters(site_means), center, scale)
    point_moments = _compute_point_posterior(model, parameters, site_means, model.unpack_sites(result.std))
    return RatingProcess(layout, parameters, *point_moments), result


def _estimate_rating_units(y: np.ndarray) -> tuple[float, float, float]:
    """Return the center and the scale of one group's ratings, and their grid step, which is 0 if few are tied."""
    if not find_varying_columns(y):
        return y[0], abs(y[0]) / 4 or 1.0, 0.0
    distinct_values = np.unique(y)
    grid_step = float(np.median(np.diff(distinct_values))) if 2 * len(distinct_values) <= len(y) else 0.0
    return y.mean(), y.std(), grid_step


def _choose_knots(standardized_ratings: np.ndarray) -> np.ndarray:
    """Return quantiles that are shrunk toward even spacing, so that tied ratings cannot make them equal."""
    return 0.8 * np.quantile(standardized_ratings, KNOT_LEVELS) + 0.2 * np.linspace(-1.5, 1.5, len(KNOT_LEVELS))


def _sample_initial_moments(model: RatingModel, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the guide's initial mean and standard deviation: points near the origin, and similarities of one half."""
    mean = np.zeros(model.size)
    std = np.full(model.size, 0.05)
    site_means = model.unpack_sites(mean)
    site_means["point"][:] = 0.1 * rng.standard_normal(site_means["point"].shape)
    model.unpack_sites(std)["point"][:] = 0.3
    site_means["coefficient"][:] = 0.3 * rng.standard_normal(site_means["coefficient"].shape)
    if model.learns_similarity:
        group_count = len(site_means["loading"])
        loading = np.column_stack([np.ones(group_count), np.eye(group_count)])
        site_means["loading"][:] = np.sqrt(group_count / 2) * loading
    return mean, std


def _restore_rating_units(parameters: DomainParameters, center: np.ndarray, scale: np.ndarray) -> DomainParameters:
    """Return `parameters` with links that first standardize a rating by its group's `center` and `scale`."""
    curvatures, shifts, multipliers = (array.copy() for array in parameters.warp)
    shifts[0] = center + scale * shifts[0]
    multipliers[0] = multipliers[0] / scale
    return parameters._replace(warp=HyperbolicWarp(curvatures, shifts, multipliers))


def _compute_point_posterior(
    model: RatingModel,
    parameters: DomainParameters,
    site_means: SiteValues,
    site_stds: SiteValues,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (point + 1, 1 + rank) means and variances of the points. The last row is an unknown point's."""
    coordinate_count = 1 + model.rank
    mean = site_means["point"]
    variance = site_stds["point"] ** 2
    if model.kernel == "dual":
        mean = (parameters.loading @ mean).reshape(-1, coordinate_count)
        variance = (parameters.loading**2 @ variance).reshape(-1, coordinate_count)
    prior_variance = np.ones(coordinate_count)
    if model.features.shape[1]:
        features = FEATURE_EFFECT_SCALE * model.features
        effect_mean = compute_feature_effects(features, model.point_groups, site_means["coefficient"])
        effect_variance = compute_feature_effects(features**2, model.point_groups, site_stds["coefficient"] ** 2)
        mean = mean + effect_mean
        variance = variance + effect_variance
        prior_variance = prior_variance + (effect_mean**2 + effect_variance).mean(0)
    return np.vstack([mean, np.zeros(coordinate_count)]), np.vstack([variance, prior_variance])


def _compute_point_features(
    layout: ProcessLayout, rating_codes: RatingCodes, uses_implicit_features: bool, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (point, feature) features, and each point's group. Independent domains use only their own rows."""
    group_count = layout.group_count
    user_count = rating_codes.user.max() + 1
    is_dual = layout.kernel == "dual"
    point_count = user_count * group_count if is_dual else rating_codes.item.max() + 1
    point_groups = np.zeros(point_count, int)
    if not uses_implicit_features:
        features = np.zeros((point_count, 0))
    elif layout.sharing == "independent":
        codes = layout.convert_codes(rating_codes)
        point_groups[codes.point] = codes.group
        subsets = (codes.select_rows(codes.group == group) for group in range(group_count))
        features = sum(_compute_implicit_features(subset.point, subset.subject, point_count, rng) for subset in subsets)
    elif is_dual:
        user_features = _compute_implicit_features(rating_codes.user, rating_codes.item, user_count, rng)
        features = np.repeat(user_features, group_count, axis=0)
    else:
        features = _compute_implicit_features(rating_codes.item, rating_codes.user, point_count, rng)
    return features, point_groups


def _compute_implicit_features(
    point: np.ndarray, subject_codes: np.ndarray, point_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the standardized (point, feature) features of the observed `(point, subject)` pairs; zeros without any.

    They are the log of a point's rating count, and its coordinates in a correspondence analysis of the pairs, in which
    points with similar raters are close.
    """
    feature_count = 1 + CORRESPONDENCE_AXIS_COUNT
    rated_points, row_indices, row_counts = np.unique(point, return_inverse=True, return_counts=True)
    _, column_indices, column_counts = np.unique(subject_codes, return_inverse=True, return_counts=True)
    entries = (row_counts[row_indices] * column_counts[column_indices]) ** -0.5
    table = sparse.csr_array((entries, (row_indices, column_indices)))
    singular_vectors, singular_values, _ = randomized_svd(
        table, min(feature_count, *table.shape), n_iter=10, random_state=rng.integers(2**31)
    )
    # Axes with a zero singular value are arbitrary. The leading axis is constant, so its column takes the counts.
    coordinates = singular_vectors * (singular_values > 1e-6) * np.sqrt(len(point) / row_counts)[:, None]
    coordinates[:, 0] = np.log(row_counts)
    coordinates = (coordinates - coordinates.mean(0)) / np.maximum(coordinates.std(0), 1e-3)
    features = np.zeros((point_count, feature_count))
    features[rated_points, : coordinates.shape[1]] = coordinates
    return features


def fit_mean_field(
    estimate_potential: Callable[[np.ndarray], tuple[float, np.ndarray]],
    initial_mean: np.ndarray,
    initial_std: np.ndarray,
    step_count: int,
    learning_rate: float,
    rng: np.random.Generator,
) -> MeanFieldResult:
    """Fit independent normals by Adam, on one draw per step. Unlike `SVI`, it is linear in the parameter count.

    `estimate_potential` returns unbiased estimates of the negative log density at a vector, and of its gradient.
    `learning_rate` decays to zero over the second half of the steps. The diagnostics average the last fifth.
    """
    parameters = np.stack([initial_mean, np.log(initial_std)])
    mean, log_std = parameters
    first_moment, second_moment = np.zeros((2, *parameters.shape))
    averaged_step_count = -(-step_count // 5)
    elbo = 0.0
    mean_errors = np.zeros(len(mean))
    with create_progress_bar("SVI", step_count, "step") as progress_bar:
        for step_index in range(step_count):
            std = np.exp(log_std)
            noise = rng.standard_normal(len(mean))
            with np.errstate(all="ignore"):
                potential, gradient = estimate_potential(mean + std * noise)
            if not (np.isfinite(potential) and np.isfinite(gradient).all()):
                raise FitError(
                    f"The model's log density or its gradient is NaN or infinite at step {step_index} of SVI."
                )
            # The guide's score has mean zero, and cancels the noise where the guide fits (Roeder et al., 2017).
            mean_gradient = gradient - noise / std
            loss_gradient = np.stack([mean_gradient, mean_gradient * std * noise])
            if step_count - step_index <= averaged_step_count:
                negative_log_guide = log_std.sum() + (noise @ noise + len(mean) * np.log(2 * np.pi)) / 2
                elbo += (negative_log_guide - potential) / averaged_step_count
                mean_errors += mean_gradient * std / averaged_step_count
            first_moment += (1 - _FIRST_MOMENT_DECAY) * (loss_gradient - first_moment)
            second_moment += (1 - _SECOND_MOMENT_DECAY) * (loss_gradient**2 - second_moment)
            step_size = learning_rate * min(1, 2 * (step_count - step_index) / step_count)
            step_size *= (1 - _SECOND_MOMENT_DECAY ** (step_index + 1)) ** 0.5 / (
                1 - _FIRST_MOMENT_DECAY ** (step_index + 1)
            )
            parameters -= step_size * first_moment / (np.sqrt(second_moment) + 1e-8)
            progress_bar.update()

    mean_error = float(np.sqrt(np.mean(mean_errors**2)))
    diagnostics = {"elbo": float(elbo), "steps": step_count, "offset": mean_error}
    return MeanFieldResult(mean, np.exp(log_std), diagnostics, mean_error < _MAX_MEAN_ERROR)
