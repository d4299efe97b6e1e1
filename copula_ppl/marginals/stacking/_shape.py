"""A shape that changes with the input: the stack's unimodal distribution, pooled with a forest's kernel densities.

The posterior of the location, scale, skew and tails comes first, from the unimodal likelihood. Each row's pool then
becomes a spline of the normal score, which applies to every posterior draw.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from numpyro.distributions import Distribution
from scipy.interpolate import make_interp_spline
from scipy.special import ndtr

from copula_ppl._data.dataset import Dataset
from copula_ppl._numerics.cross_validation import compute_effective_sample_fraction
from copula_ppl._runtime.executor import get_executor, split_rows
from copula_ppl._runtime.interpreter import interpret_function
from copula_ppl._runtime.programs import jit
from copula_ppl.distributions import RESHAPED_KNOT_SCORES, normal_score
from copula_ppl.marginals._base import FittedMarginals
from copula_ppl.marginals._inputs import ModelInputs
from copula_ppl.marginals._normal_scores import Scores, compute_new_scores
from copula_ppl.marginals._predictive import Predictive, map_outputs
from copula_ppl.marginals.kernels import Forest
from copula_ppl.marginals.stacking._model import SCORE_SHIFTS, StackModel, get_reshapable_body
from copula_ppl.marginals.stacking._neighbours import find_neighbours, fit_neighbour_forest
from copula_ppl.marginals.stacking._shape_pool import RESIDUAL_GRID, Reference, ShapePool
from copula_ppl.storage import register_state

_FOLD_COUNT = 4
_MIN_EFFECTIVE_ROWS = 200
"""A pool needs this effective sample size. Serially correlated rows repeat values that a later period need not."""

_MIN_HELD_OUT_ROWS = 50
_SCREENING_ROWS = 1000
"""The screening stops adding folds when it has this many held-out rows."""

_SUBSAMPLE_VALUE_COUNT = 100_000
_SUBSAMPLE_ROW_BOUNDS = (400, 4000)
"""A costly screening first tests a sample of about this many values over all tasks, and within these rows per task.
It rejects a task whose gain is two standard errors below `_MIN_IMPROVEMENT` there."""

_MIN_IMPROVEMENT = 0.01
"""The held-out nats per value by which a pool must beat the unimodal distribution, besides two standard errors."""

_SCREENING_SCORES = np.array([-2.3, -1.0, 0.0, 1.0, 2.3])
"""The residuals' quantiles at these scores stand for a fitted skew and tail weight."""

_EXTRAPOLATION_DECAY = 4.0
"""A pool's probability falls by a factor of e where the error of extrapolation is half the noise scale."""

_CHUNK_ROWS = 2048


class ShapeData(NamedTuple):
    """The working rows, their points and validation blocks, and the learners' (row, task) targets and level effects."""

    dataset: Dataset
    points: np.ndarray
    blocks: np.ndarray
    targets: np.ndarray
    level_means: np.ndarray | float


class ShapeCandidates(NamedTuple):
    """The tasks that passed the screening, its forests, and the held-out result of `find_neighbours`."""

    data: ShapeData
    task_indices: list[int]
    forests: tuple[Forest, ...] = ()
    neighbours: np.ndarray | None = None

    @property
    def fold_codes(self) -> np.ndarray:
        return np.unique(self.data.blocks, return_inverse=True)[1] % _FOLD_COUNT

    def add_forests(self, min_row_count: int, rng: np.random.Generator) -> ShapeCandidates:
        """Return it with the forests of further folds, until `min_row_count` rows have neighbours."""
        fold_codes = self.fold_codes
        forests = self.forests
        neighbours = self.neighbours
        while (fold_codes < len(forests)).sum() < min(min_row_count, len(fold_codes)):
            validation_mask = fold_codes == len(forests)
            forest = fit_neighbour_forest(self.data.points, self.data.targets, ~validation_mask, rng)
            fold_neighbours = find_neighbours((forest,), self.data.points[validation_mask])
            if neighbours is None:
                neighbours = np.zeros((len(fold_codes), *fold_neighbours.shape[1:]), fold_neighbours.dtype)
            neighbours[validation_mask] = fold_neighbours
            forests += (forest,)
        return self._replace(forests=forests, neighbours=neighbours)

    def fit_pool(self, task: int, reference: Reference, residual_cdf: np.ndarray) -> tuple[ShapePool, float] | None:
        """Return the task's pool and its mean held-out gain in nats, or None unless that is clearly positive."""
        assert self.neighbours is not None
        targets = self.data.targets[:, task]
        row_indices = np.flatnonzero(~np.isnan(targets) & (self.fold_codes < len(self.forests)))
        if len(row_indices) < _MIN_HELD_OUT_ROWS:
            return None
        level_means = np.broadcast_to(self.data.level_means, self.data.targets.shape)[:, task]
        pool = ShapePool.from_targets(targets, level_means, reference, residual_cdf)
        subsample_row_count = np.clip(_SUBSAMPLE_VALUE_COUNT // len(self.task_indices), *_SUBSAMPLE_ROW_BOUNDS)
        if len(self.forests) == 1 and (stride := len(row_indices) // subsample_row_count) > 1:
            gains = pool.fit_weights(row_indices[::stride], self.neighbours[row_indices[::stride]], reference)[1]
            if gains.mean() + 2 * gains.std() / len(gains) ** 0.5 < _MIN_IMPROVEMENT:
                return None
        pool, gains = pool.fit_weights(row_indices, self.neighbours[row_indices], reference)
        standard_error = self.data.dataset.folds.select_rows(row_indices).estimate_standard_error(gains)
        return (pool, gains.mean()) if gains.mean() >= max(_MIN_IMPROVEMENT, 2 * standard_error) else None


def screen_shapes(
    data: ShapeData, task_mask: np.ndarray, locations: np.ndarray, log_scales: np.ndarray, rng: np.random.Generator
) -> ShapeCandidates:
    """Return the tasks of `task_mask` whose pools beat an approximation from the learners' held-out predictions."""
    residuals = (data.targets - locations) / np.exp(log_scales)
    effective_counts = (~np.isnan(residuals)).sum(0) * compute_effective_sample_fraction(
        residuals, data.dataset.outputs.groups
    )
    task_indices = np.flatnonzero(task_mask & (effective_counts >= _MIN_EFFECTIVE_ROWS)).tolist()
    if not task_indices:
        return ShapeCandidates(data, [])
    candidates = ShapeCandidates(data, task_indices).add_forests(_SCREENING_ROWS, rng)

    def is_promising(task: int) -> bool:
        quantiles = np.nanquantile(residuals[:, task], ndtr(_SCREENING_SCORES))
        if not (np.diff(quantiles) > 0).all():
            return False
        scale = (quantiles[-2] - quantiles[1]) / 2
        residual_cdf = ndtr(make_interp_spline(quantiles / scale, _SCREENING_SCORES, 1)(RESIDUAL_GRID))
        reference = Reference(locations[:, task], scale * np.exp(log_scales[:, task]))
        return candidates.fit_pool(task, reference, residual_cdf) is not None

    promising_flags = get_executor().map_tasks(is_promising, task_indices, "screening the shapes")
    return candidates._replace(task_indices=np.compress(promising_flags, task_indices).tolist())


@register_state("stacking.shape_learner")
@dataclass(frozen=True)
class ShapeLearner:
    """A map from the stack's inputs to the derived input `SCORE_SHIFTS`.

    Attributes
    ----------
    unimodal
        The model without splines, at its posterior mean.
    pools
        The pools of the tasks in `task_indices`.
    """

    unimodal: Predictive
    forests: tuple[Forest, ...]
    task_indices: tuple[int, ...]
    pools: tuple[ShapePool, ...]

    def __call__(self, inputs: ModelInputs, level_means: np.ndarray | float) -> np.ndarray:
        references = _compute_references(self.unimodal, inputs, level_means)[0]
        return self.compute_shifts(inputs, references, find_neighbours(self.forests, inputs.derived["points"]))

    def compute_shifts(
        self, inputs: ModelInputs, references: Sequence[Reference], neighbours: np.ndarray
    ) -> np.ndarray:
        """Return the (row, pooled task, knot) unimodal scores at the knots, less `RESHAPED_KNOT_SCORES`."""
        assert isinstance(self.unimodal.model, StackModel)
        unseen_mask = self.unimodal.model.find_unseen_rows(inputs)
        shifts = np.empty((len(inputs), len(self.pools), len(RESHAPED_KNOT_SCORES)), np.float32)
        for index, (task, pool) in enumerate(zip(self.task_indices, self.pools, strict=True)):
            # The neighbours say nothing about the error of a continued trend, or about the effect of an unseen level.
            variance_fractions = inputs.derived["extrapolation_variance"][:, task] / references[task].scales ** 2
            strengths = np.exp(-_EXTRAPOLATION_DECAY * variance_fractions / np.maximum(1 - variance_fractions, 1e-9))
            if unseen_mask is not None:
                strengths[unseen_mask] = 0
            for row_slice in split_rows(len(inputs), _CHUNK_ROWS):
                base_scores = pool.compute_base_scores(
                    neighbours[row_slice],
                    references[task].select_rows(row_slice),
                    inputs.derived["debiasing_terms"][row_slice],
                    strengths[row_slice],
                )
                shifts[row_slice, index] = base_scores - RESHAPED_KNOT_SCORES
        return shifts


def fit_shapes(
    fitted: FittedMarginals, candidates: ShapeCandidates, rng: np.random.Generator
) -> tuple[FittedMarginals, ShapeLearner | None]:
    """Return the unimodal stack `fitted` with the pools that beat it, and their learner for new rows, or None."""
    assert isinstance(fitted.model, StackModel)
    data = candidates.data
    candidates = candidates.add_forests(len(data.points), rng)
    neighbours = candidates.neighbours
    assert neighbours is not None
    mean_draw = {name: values.mean(0) for name, values in fitted.predictive.draws.items()}
    unimodal = Predictive(replace(fitted.model, function_draws=None), mean_draw, fitted.predictive.seeds[0])
    references, residual_cdfs = _compute_references(unimodal, fitted.inputs, data.level_means)

    def fit_task(task: int) -> tuple[ShapePool, float] | None:
        if (result := candidates.fit_pool(task, references[task], residual_cdfs[task])) is None:
            return None
        row_indices = np.flatnonzero(~np.isnan(data.targets[:, task]))
        terms = fitted.inputs.derived["debiasing_terms"]
        return result[0].calibrate(row_indices, neighbours[row_indices], references[task], terms), result[1]

    task_results = zip(
        candidates.task_indices, get_executor().map_local(fit_task, candidates.task_indices), strict=True
    )
    if not (results := {task: result for task, result in task_results if result is not None}):
        return fitted, None
    pools, gains = zip(*results.values(), strict=True)
    learner = ShapeLearner(unimodal, candidates.forests, tuple(results), pools)
    model = replace(fitted.model, reshaped_tasks=learner.task_indices)
    predictive = replace(fitted.predictive, model=model)
    inputs = fitted.inputs.add_derived(**{SCORE_SHIFTS: learner.compute_shifts(fitted.inputs, references, neighbours)})
    outputs = data.dataset.outputs
    scores, log_scores = compute_new_scores(
        model, predictive, inputs, outputs, fitted.padded_shape[1] if fitted.padded_shape else None
    )
    reshaped_mask = np.isin(np.arange(len(references)), learner.task_indices)
    shape_table = pd.DataFrame(
        {"unimodal_weight": [pool.weights[0] for pool in pools], "gain": gains},
        pd.Index([outputs.columns.names[task] for task in results], tupleize_cols=False),
    )
    reshaped_fit = replace(
        fitted,
        model=model,
        predictive=predictive,
        inputs=inputs,
        scores=Scores(*np.where(reshaped_mask, scores, fitted.scores)),
        log_scores=np.where(reshaped_mask, log_scores, fitted.log_scores),
        findings=fitted.findings | {"shapes": shape_table},
    )
    return reshaped_fit, learner


def _compute_references(
    unimodal: Predictive, inputs: ModelInputs, level_means: np.ndarray | float
) -> tuple[list[Reference], np.ndarray]:
    """Return each task's reference, and its (task, grid) CDF of `RESIDUAL_GRID`. A task without a scale has NaN."""
    assert isinstance(unimodal.model, StackModel)
    response = unimodal.model.response
    residual_scores = []

    def evaluate_chunk(chunk: ModelInputs) -> tuple[Array, Array]:
        if (function := interpret_function(_evaluate_bodies, unimodal, None, chunk)) is None:
            parameters, scores = _evaluate_bodies(unimodal, None, chunk)
        else:
            parameters, scores = jax.tree.map(itemgetter(0), function(chunk[None], 1))
        residual_scores.append(scores)
        return parameters

    locations, scales = get_executor().map_rows(
        evaluate_chunk, inputs, elements_per_row=inputs.elements_per_row, description="Shapes", chunk_size=256
    )
    locations = (locations - response.centre) / response.std - level_means
    references = list(map(Reference, locations.T, (scales / response.std).T, strict=True))
    return references, ndtr(np.asarray(residual_scores[0])[:, 0].T)


@jit
def _evaluate_bodies(unimodal: Predictive, _: None, inputs: ModelInputs) -> tuple[tuple[Array, Array], Array]:
    """Return the (row, task) locations and scales of the bodies, and the (grid, 1, task) scores of `RESIDUAL_GRID`."""

    def get_parameters(distribution: Distribution) -> tuple[Array | float, Array | float]:
        body = get_reshapable_body(distribution)
        return (np.nan, np.nan) if body is None else (body.loc, body.scale)

    def score_residuals(distribution: Distribution, residuals: Array) -> Array | float:
        body = get_reshapable_body(distribution)
        return np.nan if body is None else normal_score(body, body.loc + body.scale * residuals)

    outputs, first_outputs = (
        unimodal.compute_outputs(rows, unimodal.draws, unimodal.seeds) for rows in (inputs, inputs[:1])
    )
    parameters = map_outputs(get_parameters, outputs, len(inputs))
    residuals = jnp.tile(RESIDUAL_GRID[:, None, None], parameters[0].shape[1])
    return parameters, map_outputs(score_residuals, first_outputs, 1, residuals)
