"""The coupling of the tasks' posterior draws, which stage 1 infers as if a row's outputs were independent.

The draws are mapped to the sandwich covariance of the observations' log likelihood gradients. It assumes no copula,
keeps the posterior of a parameter of one task, and corrects the width of one that several tasks share.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import biject_to
from scipy import linalg, sparse, stats

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.observations import Observations
from copula_ppl._numerics.sandwich import GradientBlock, apply_sandwich, gaussianize_columns, restore_columns
from copula_ppl._runtime.sites import is_latent, isolate_trace
from copula_ppl.inference import MAX_BLOCK_SIZE, Guide, PosteriorDensity, assign_minibatch_rows
from copula_ppl.marginals._base import FittedMarginals
from copula_ppl.marginals._inputs import ModelInputs, ObservationLayout
from copula_ppl.marginals._model import TERMS_SITE, MarginalModel, condition_model, remove_likelihood, select_tasks
from copula_ppl.marginals._normal_scores import Scores

_SIGNIFICANCE_LEVEL = 0.05
"""The level of each test of the scores' correlations. If none rejects independence, the draws stay as they are."""

_MIN_COSCALE_STATISTIC = 3.0
"""The z statistic of the squared scores' correlation, which reveals a correlation whose sign changes with the input."""

_MAX_GRADIENT_ELEMENTS = 2**23
_ROW_COUNT_RANGE = (512, 8192)
"""The size of the (row, task, width) gradients, and the range of the rows that are sampled to meet it."""

_MAX_MERGED_WIDTH = 256
"""The width up to which parameters with a diagonal guide, such as the effects of many levels, join a block."""

_PRIOR_GROUP_COUNT = 5
"""The covariance between groups is shrunk to that between rows, with the weight of this many groups."""

_MIN_EXCESS_STATISTIC = 2.0
"""The self-normalised z statistic beyond which one direction's gradients count as correlated within groups."""

_STEP_SIZE = 1e-4
"""The finite-difference step, in posterior standard deviations."""

_MAX_PROBED_MINIBATCHES = 16
"""The minibatches whose gradients show which tasks a parameter affects."""

_MAX_MASKED_OBSERVATIONS = 2**20
"""Up to this many, evaluating the prior with masked observations is faster than tracing it without the likelihood."""

_SHARED = -1


class _Block(NamedTuple):
    """The entries of a point that only `task` depends on, or `_SHARED` ones, and a factor of their covariance."""

    task: int
    indices: np.ndarray
    factor: np.ndarray


def couple_tasks(
    fitted: FittedMarginals, dataset: Dataset, are_tasks_independent: bool = False, working_fraction: float = 1.0
) -> FittedMarginals:
    """Return `fitted` with draws that allow for the dependence between the outputs of a row, or of a group's rows.

    With `are_tasks_independent`, only the dependence between a group's rows within each task counts. `dataset` holds
    `working_fraction` of the rows that the posterior is conditioned on.
    """
    posterior = fitted.posterior
    if fitted.padded_shape is None or posterior.is_point_estimate or np.prod(posterior.shape) < 4:
        return fitted
    distinct_dataset, distinct_indices, _ = dataset.select_distinct_rows()
    has_groups = distinct_dataset.outputs.groups is not None
    if not has_groups and (are_tasks_independent or not are_scores_dependent(fitted.scores, dataset.outputs)):
        return fitted
    Y = dataset.outputs
    inputs = fitted.inputs
    if fitted.derive_inputs is not None:  # These marginals were fitted to the distinct rows.
        Y = distinct_dataset.outputs
        inputs = inputs[distinct_indices]
    density = condition_model(fitted.model, inputs, Y, shape=fitted.padded_shape)
    guide = posterior.guide
    if density.size != len(guide.mean):
        return fitted
    rng = np.random.default_rng(0)
    points = _unconstrain_draws(density, posterior.thin_draws())
    is_gaussian = posterior.method == "svi"
    deviations = points - guide.mean if is_gaussian else gaussianize_columns(points)
    coupled_points = points.copy()
    for blocks in _partition_parameters(density, guide, Y, rng):
        if not is_gaussian:
            blocks = [_estimate_factor(block, deviations) for block in blocks]
        statistics = _compute_statistics(fitted.model, inputs, Y, has_groups, density, guide.mean, blocks, rng)
        statistics = [block_statistics.scale_row_count(1 / working_fraction) for block_statistics in statistics]
        noise = np.hstack([deviations[:, block.indices] @ np.linalg.inv(block.factor).T for block in blocks])
        boundaries = np.cumsum([len(block.indices) for block in blocks])[:-1]
        if are_tasks_independent:
            block_noises = [
                apply_sandwich(
                    block_noise,
                    [block_statistics._replace(gradients=block_statistics.gradients.reshape(-1, block_noise.shape[1]))],
                )
                for block_noise, block_statistics in zip(np.split(noise, boundaries, 1), statistics, strict=True)
            ]
        else:
            statistics = [
                block_statistics._replace(gradients=block_statistics.gradients.sum(1))
                for block_statistics in statistics
            ]
            block_noises = np.split(apply_sandwich(noise, statistics), boundaries, 1)
        for block, block_noise in zip(blocks, block_noises, strict=True):
            coupled_deviations = block_noise @ block.factor.T
            coupled_points[:, block.indices] = (
                guide.mean[block.indices] + coupled_deviations
                if is_gaussian
                else restore_columns(coupled_deviations, points[:, block.indices])
            )
    draws = density.constrain_points(coupled_points.reshape(*posterior.shape, -1))
    posterior = replace(posterior, draws=posterior.draws | draws, uncoupled_draws=posterior.draws)
    thinned_draws = posterior.thin_draws(fitted.predictive.draw_count)
    predictive = replace(
        fitted.predictive, draws=fitted.predictive.draws | {name: thinned_draws[name] for name in draws}
    )
    return replace(fitted, posterior=posterior, predictive=predictive)


def are_scores_dependent(scores: Scores, Y: Observations) -> bool:
    """Return whether the tasks' normal scores correlate in some pair, over all pairs, or in their magnitudes."""
    observed_mask = ~np.isnan(Y.values)
    pair_indices = np.triu_indices(len(Y.columns), 1)
    if not (pair_mask := (observed_mask.T @ observed_mask.astype(float))[pair_indices] > 1).any():
        return False

    def compute_z_statistics(values: np.ndarray) -> np.ndarray:
        weights = Y.frequencies[:, None] * observed_mask
        centred_moments = (values - np.average(values, 0, weights)) * observed_mask
        standardised_moments = centred_moments / np.sqrt(np.average(centred_moments**2, 0, weights) + 1e-300)
        products = (weights * standardised_moments).T @ standardised_moments
        return products[pair_indices][pair_mask] / np.sqrt((weights.T @ observed_mask)[pair_indices][pair_mask])

    z, coscale_z = (compute_z_statistics(np.clip(moment, -9, 9)) for moment in scores.compute_moments())
    return bool(
        np.abs(z).max() > stats.norm.isf(_SIGNIFICANCE_LEVEL / (2 * len(z)))
        or z @ z > stats.chi2.isf(_SIGNIFICANCE_LEVEL, len(z))
        or max(abs(z.sum()), coscale_z.sum()) > _MIN_COSCALE_STATISTIC * np.sqrt(len(z))
    )


def _partition_parameters(
    density: PosteriorDensity, guide: Guide, Y: Observations, rng: np.random.Generator
) -> list[list[_Block]]:
    """Return the sets of blocks that are coupled separately: those of single tasks, and the shared one.

    The guide has no covariance between the sets, so a gradient covariance between them could not be whitened.
    """
    guide_blocks = [
        (indices, factor)
        for index_blocks, factors in zip(guide.split_blocks(guide.order.argsort()[None]), guide.factors, strict=True)
        for indices, factor in zip(index_blocks[:, 0], factors, strict=True)
    ]
    if len(guide_blocks) == 1:
        return [[_Block(_SHARED, *guide_blocks[0])]]
    set_bits, clear_bits = _find_dependent_tasks(density, guide, Y, rng)
    blocks_by_task: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
    widths: dict[int, int] = {}
    for indices, factor in reversed(guide_blocks):  # The widest first.
        set_bit_mask, clear_bit_mask = set_bits[:, indices].any(1), clear_bits[:, indices].any(1)
        if not (set_bit_mask | clear_bit_mask).any():
            continue
        task = (
            _SHARED if (set_bit_mask & clear_bit_mask).any() else int(set_bit_mask @ 2 ** np.arange(len(set_bit_mask)))
        )
        width = widths.get(task, 0) + len(indices)
        if width <= (MAX_BLOCK_SIZE if len(indices) > 1 else _MAX_MERGED_WIDTH):
            widths[task] = width
            blocks_by_task.setdefault(task, []).append((indices, factor))
    blocks = []
    for task, task_blocks in blocks_by_task.items():
        index_arrays, factors = zip(*task_blocks, strict=True)
        blocks.append(_Block(task, np.concatenate(index_arrays), linalg.block_diag(*factors)))
    block_sets = [[block for block in blocks if (block.task == _SHARED) == is_shared] for is_shared in (False, True)]
    return [blocks for blocks in block_sets if blocks]


def _find_dependent_tasks(
    density: PosteriorDensity, guide: Guide, Y: Observations, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return two (bit, size) masks: whether an entry affects a task whose index has that bit set, and has it clear."""
    task_count = len(Y.columns)
    # Any observation of a task reveals its dense block. A diagonal entry, such as a level's effect, needs its own rows.
    needs_all_rows = np.isnan(Y.values).any() or any(factor.shape[-1] == 1 for factor in guide.factors)
    minibatch_indices = np.arange(min(density.shape[0], _MAX_PROBED_MINIBATCHES if needs_all_rows else 1))
    point = guide.mean + guide.scale_noise(rng.standard_normal((1, density.size)))
    points = np.repeat(point, len(minibatch_indices), 0)

    def compute_gradients(task_mask: np.ndarray) -> np.ndarray:
        return select_tasks(density, task_mask).evaluate_points(points, minibatch_indices)[1]

    prior_gradients = compute_gradients(np.zeros(task_count, bool))
    bit_masks = np.arange(task_count) >> np.arange(max(task_count - 1, 1).bit_length())[:, None] & 1 == 1
    set_bits, clear_bits = (
        np.array([~np.isclose(compute_gradients(mask), prior_gradients, 1e-10, 1e-12).all(0) for mask in masks])
        for masks in (bit_masks, ~bit_masks)
    )
    return set_bits, clear_bits


def _estimate_factor(block: _Block, deviations: np.ndarray) -> _Block:
    """Return `block` with the covariance of the (draw, size) `deviations`, shrunk to the guide's."""
    block_deviations = deviations[:, block.indices]
    guide_weight = 4 * len(block.indices)
    covariance = (block_deviations.T @ block_deviations + guide_weight * block.factor @ block.factor.T) / (
        len(block_deviations) + guide_weight
    )
    return block._replace(factor=np.linalg.cholesky(covariance))


def _compute_statistics(
    model: MarginalModel,
    inputs: ModelInputs,
    Y: Observations,
    has_groups: bool,
    density: PosteriorDensity,
    mean: np.ndarray,
    blocks: Sequence[_Block],
    rng: np.random.Generator,
) -> list[GradientBlock]:
    """Return the statistics of `blocks` at `mean`, by finite differences that move every block at once.

    Their gradients have the shape (cluster, task, width), with only the tasks that depend on the block.
    """
    task_count = len(Y.columns)
    width = max(len(block.indices) for block in blocks)
    # Random signs keep the prior's curvature between blocks from accumulating in a block's own.
    signs = rng.choice([-1.0, 1.0], (len(blocks), width))
    points = np.tile(mean, (width + 1, 1))
    for block, block_signs in zip(blocks, signs, strict=True):
        block_width = len(block.indices)
        points[1 : block_width + 1, block.indices] += _STEP_SIZE * (block.factor * block_signs[:block_width]).T
    if len(points) * density.minibatch_observation_count > _MAX_MASKED_OBSERVATIONS:
        prior_density = remove_likelihood(density)
    else:
        prior_density = select_tasks(density, np.zeros(task_count, bool))
    prior_changes = _compute_difference_quotients(prior_density.evaluate_points(points, np.zeros(len(points), int))[1])

    # The rows of a group are sampled together. The row limit is that of the largest set, so that the sets share shapes.
    groups = Y.groups if has_groups and Y.groups is not None else np.arange(len(Y))
    row_limit = 2 ** int(
        np.log2(np.clip(_MAX_GRADIENT_ELEMENTS / max(density.size, width * task_count), *_ROW_COUNT_RANGE))
    )
    row_indices = _sample_rows(groups, row_limit, rng)
    frequencies = Y.frequencies[row_indices, None, None]
    gradients = _compute_gradients(model, inputs[row_indices], Y.take(row_indices), points, density.shape[1]) * np.sqrt(
        len(Y) / len(row_indices)
    )
    gradients -= frequencies * gradients.sum(0) / frequencies.sum()
    row_gradients = gradients / np.sqrt(frequencies)  # A row with a weight stands for that many independent rows.
    cluster_gradients = _sum_by_group(gradients, row_gradients, groups[row_indices]) if has_groups else row_gradients

    statistics = []
    for block, block_signs in zip(blocks, signs, strict=True):
        block_width = len(block.indices)
        block_signs = block_signs[:block_width]
        entry_slices = np.s_[
            :, slice(None) if block.task == _SHARED else slice(block.task, block.task + 1), :block_width
        ]
        terms = row_gradients[entry_slices].reshape(-1, block_width) * block_signs
        prior_hessian = block_signs[:, None] * prior_changes[:block_width, block.indices] @ block.factor
        statistics.append(
            GradientBlock(
                cluster_gradients[entry_slices] * block_signs, terms.T @ terms, np.eye(block_width) - prior_hessian
            )
        )
    return statistics


def _compute_difference_quotients(values: np.ndarray) -> np.ndarray:
    """Return the difference quotients of `values[1:]` against `values[0]`, with zero for those that are not finite."""
    with np.errstate(invalid="ignore"):
        quotients = (values[1:] - values[0]) / _STEP_SIZE
    quotients[~np.isfinite(quotients)] = 0
    return quotients


def _sample_rows(groups: np.ndarray, row_limit: int, rng: np.random.Generator) -> np.ndarray:
    """Return at most `row_limit` row indices: random groups, and a random part of each if they are large."""
    if len(groups) <= row_limit:
        return np.arange(len(groups))
    _, codes, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    fraction = min(1.0, row_limit / (group_sizes.mean() * min(len(group_sizes), _ROW_COUNT_RANGE[0] // 8)))
    candidate_indices = np.flatnonzero(rng.random(len(groups)) < fraction)
    return np.sort(
        candidate_indices[
            np.argsort(rng.permutation(len(group_sizes))[codes[candidate_indices]], kind="stable")[:row_limit]
        ]
    )


def _sum_by_group(gradients: np.ndarray, row_gradients: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return (cluster, task, width) gradients whose outer products estimate the covariance of grouped rows.

    If sums over groups vary less than the rows imply, the model has fitted each group's effect, or most directions
    are contrasts within groups. The result is then `row_gradients`, plus the excess variance of the directions that
    have a significant one.
    """
    codes = np.unique(groups, return_inverse=True)[1]
    group_count = codes.max() + 1
    membership = sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))
    group_sums = (membership @ gradients.reshape(len(codes), -1)).reshape(group_count, *gradients.shape[1:])
    group_sums *= np.sqrt(group_count / max(group_count - 1, 1))
    weight = group_count / (group_count + _PRIOR_GROUP_COUNT)
    if (group_sums**2).sum() > (row_gradients**2).sum():
        return np.concatenate([np.sqrt(weight) * group_sums, np.sqrt(1 - weight) * row_gradients])
    excess_variances = group_sums**2 - (membership @ row_gradients.reshape(len(codes), -1) ** 2).reshape(
        group_sums.shape
    )
    significant_mask = excess_variances.sum(0) > _MIN_EXCESS_STATISTIC * np.linalg.norm(excess_variances, axis=0)
    if not significant_mask.any():
        return row_gradients
    fractions = significant_mask * excess_variances.sum(0) / ((group_sums**2).sum(0) + 1e-300)
    return np.concatenate([np.sqrt(weight * fractions) * group_sums, row_gradients])


def _compute_gradients(
    model: MarginalModel, inputs: ModelInputs, Y: Observations, points: np.ndarray, minibatch_size: int
) -> np.ndarray:
    """Return the (row, task, direction) derivatives of the log likelihood, from `points[0]` toward the others."""
    layout = ObservationLayout.from_outputs(Y.values, model.supports_ragged_tasks)
    slot_count = len(layout.observed_mask)
    # The fit's minibatch size reuses most of its trace.
    density = condition_model(model, inputs, Y, shape=(-(-slot_count // minibatch_size), minibatch_size))
    minibatch_count = density.shape[0]
    minibatch_indices = np.tile(np.arange(minibatch_count), len(points))
    terms = density.map_points(_compute_terms, np.repeat(points, minibatch_count, 0), minibatch_indices)
    slot_order = assign_minibatch_rows(density.shape).ravel().argsort()[:slot_count]
    derivatives = _compute_difference_quotients(terms.reshape(len(points), -1, terms.shape[-1]))
    return np.array([layout.unpack(values[slot_order], 0.0) for values in derivatives]).transpose(1, 2, 0)


def _compute_terms(density: PosteriorDensity, point: Array, minibatch_index: ArrayLike) -> Array:
    """Return the (row, task) terms of a minibatch's log likelihood."""
    unconstrained_values = density.unpack_points(point)

    def constrain_site(site: dict[str, Any]) -> Array | None:
        return biject_to(site["fn"].support)(unconstrained_values[site["name"]]) if is_latent(site) else None

    with isolate_trace():
        model = handlers.substitute(handlers.seed(density.bind_model(minibatch_index), 0), substitute_fn=constrain_site)
        return handlers.trace(model).get_trace()[TERMS_SITE]["value"]


def _unconstrain_draws(density: PosteriorDensity, draws: dict[str, np.ndarray]) -> np.ndarray:
    """Return the (draw, size) points of `draws`."""
    draws = {site.name: draws[site.name] for site in density.sites}
    if not all(site.is_standard_normal for site in density.sites):
        draws = density.map_points(_unconstrain_draw, draws)
    return np.hstack([draws[site.name].reshape(len(draws[site.name]), site.size) for site in density.sites])


def _unconstrain_draw(
    density: PosteriorDensity, draw: dict[str, Array], minibatch_index: ArrayLike
) -> dict[str, Array]:
    with isolate_trace():
        model = handlers.substitute(handlers.seed(density.bind_model(minibatch_index), 0), draw)
        trace = handlers.trace(model).get_trace()
    return {name: biject_to(trace[name]["fn"].support).inv(value) for name, value in draw.items()}
