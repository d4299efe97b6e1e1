"""From a formula and the training data to the prior and the inference coordinates of its location."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.special import erf, ndtri

from copula_ppl._data.dataset import Dataset
from copula_ppl._numerics.effect_correlation import MAX_RANK, estimate_loadings
from copula_ppl.marginals._regression import compute_max_excess, compute_smoothing_fraction, fit_initial_estimate
from copula_ppl.marginals._response import Response, TaskSubset
from copula_ppl.marginals.linear.formula._design import (
    INTERCEPT_NAME,
    Columns,
    FormulaDesign,
    FormulaStructure,
    GroupStructure,
)
from copula_ppl.marginals.linear.formula._group_effects import MAX_JOINT_SIZE, GroupEffects, get_block_entries
from copula_ppl.marginals.linear.formula._initial_fit import GroupColumns, InitialFit, TaskData, fit_task
from copula_ppl.marginals.linear.formula._model import FormulaLocation, Smooth
from copula_ppl.priors import Evidence, Prior

GROUP_SCALE_PRIOR_STD = 2.5
"""The scale of the half-normal prior on the standard deviation of a standardised group effect."""

_MIN_EIGENVALUE = 1e-12
"""A direction of the standardised design with a smaller variance is rounding error."""

_MAX_PROJECTION_SIZE = 2**18
"""The entries of a `GroupEffects.projection` up to which it covers the effects of coarser groupings."""

_PACKAGE_PREFIX = f"{Path(__file__).parents[3]}{os.sep}"


class LocationFit(NamedTuple):
    """The location, and the (row, task) standardised residuals and the (task,) noise scale of its initial fit."""

    location: FormulaLocation
    residuals: np.ndarray
    noise_scale: np.ndarray


def create_location(
    design: FormulaDesign,
    structure: FormulaStructure,
    response: Response,
    linked: np.ndarray,
    dataset: Dataset,
    prior: Prior | None,
) -> LocationFit:
    """Return the location of the standardised (row, task) `linked` outputs, under `prior` or the default one."""
    features = dataset.features.values
    Y = dataset.outputs
    derived = design.derive_inputs(features)
    basis = derived["basis"]
    offset = derived.get("offset", np.zeros((1, len(Y.columns))))
    offset_mean = offset.mean(0)
    patterns, formula_indices = np.unique(structure.coefficient_mask.T, axis=0, return_inverse=True)
    gram = basis.T @ (Y.frequencies[:, None] * basis) / Y.frequencies.sum()
    embeddings = np.array([_create_embedding(design.population, pattern) for pattern in patterns])
    transforms = np.array(
        [_orthonormalize(embedding, gram, design.population, prior is None) for embedding in embeddings]
    )
    # Without an intercept, the prior is centred on the coefficients that best reproduce the outputs' mean.
    shifts = ~structure.coefficient_mask[0] * (response.centre - offset_mean) / response.std
    constant = np.eye(len(gram))[0]
    origin = (transforms @ transforms.mT @ gram[0] - constant)[formula_indices].T * shifts

    smooth_bases = {name: derived[f"smooth {name}"] for name in sorted(design.smooths)}
    stops = np.cumsum([len(gram), *(values.shape[1] for values in smooth_bases.values())])
    smooth_slices = dict(zip(smooth_bases, map(slice, stops[:-1], stops[1:], strict=True), strict=True))
    groups = [_create_group_columns(derived, grouping.label, len(grouping.keys)) for grouping in design.groupings]
    offsets = basis @ origin + (offset - offset_mean) / response.std
    fits = []
    for task, family in enumerate(response.task_families):
        column = None if (index := response.offsets[task]) is None else features[:, index]
        log_exposure = 0.0 if column is None or family.has_trials_column else np.log(column)
        trials = column if family.has_trials_column else None
        data = TaskData(
            family, response.centre[task], Y.values[:, task], linked[:, task], Y.frequencies, trials, log_exposure
        )
        task_bases = [values * structure.smooth_masks[name][task] for name, values in smooth_bases.items()]
        task_basis = np.hstack([basis @ transforms[formula_indices[task]], *task_bases])
        masks = [_create_covariance_mask(group, task) for group in structure.groups]
        fits.append(fit_task(data, task_basis, offsets[:, task], list(smooth_slices.values()), groups, masks))

    estimates, precisions, prior_precisions, residuals = (
        np.column_stack([getattr(fit, name) for fit in fits])
        for name in ("coefficients", "precisions", "prior_precisions", "residuals")
    )
    likelihood = Evidence(estimates * (1 + prior_precisions / np.maximum(precisions, 1e-12)), precisions)
    coefficients = origin + np.einsum("tij,jt->it", transforms[formula_indices], estimates[: len(gram)])
    residuals = np.where(np.isnan(linked), np.nan, residuals)
    smooths = {}
    for name, columns in smooth_slices.items():
        tasks = _create_subset(structure.smooth_masks[name], name)
        smooths[name] = Smooth(tasks, Evidence(*(tasks.select(array[columns]) for array in likelihood)))
    likelihood = Evidence(*(array[: len(gram)] for array in likelihood))
    if prior is not None:
        transforms = embeddings
        origin = -np.outer(constant, shifts)
        initial = fit_initial_estimate(basis[:, 1:], basis[:, 1:] @ coefficients[1:] + residuals, prior.is_sparse)
        prior = prior.resolve_tasks(Y.columns, initial.weights)
        intercepts = Evidence(coefficients[0], np.array([fit.weights.sum() for fit in fits]))
        parts = zip(intercepts, initial.likelihood, strict=True)
        likelihood = Evidence(*(np.vstack(part) * structure.coefficient_mask for part in parts))

    preceding_basis = sparse.csr_array(np.hstack([basis, *smooth_bases.values()]))
    preceding_coefficients = np.vstack([coefficients, estimates[len(gram) :]])
    group_effects = []
    for index, (grouping, group) in enumerate(zip(design.groupings, groups, strict=True)):
        is_affordable = (
            grouping.keys.shape[0] * group.columns.shape[1] * len(preceding_coefficients) <= _MAX_PROJECTION_SIZE
        )
        width = len(preceding_coefficients) if is_affordable else stops[-1]
        group_effects.append(
            _create_group_effects(
                grouping.label,
                index,
                groups,
                structure.groups[index],
                fits,
                preceding_basis[:, :width],
                preceding_coefficients[:width],
            )
        )
        preceding_basis = sparse.hstack([preceding_basis, _create_effect_basis(group, group.columns)], "csr")
        preceding_coefficients = np.vstack(
            [preceding_coefficients, np.column_stack([fit.effects[index].ravel() for fit in fits])]
        )
    location = FormulaLocation(
        design=design,
        prior=prior,
        formula_indices=tuple(formula_indices.tolist()),
        transforms=transforms,
        origin=origin,
        likelihood=likelihood,
        coefficient_mask=structure.coefficient_mask,
        offset_mean=offset_mean,
        smooths=smooths,
        groups=tuple(group_effects),
        max_excess=compute_max_excess(response),
        smoothing_fraction=compute_smoothing_fraction(response),
    )
    return LocationFit(location, residuals, np.array([fit.noise_scale for fit in fits]))


def _create_embedding(columns: Columns, mask: np.ndarray) -> np.ndarray:
    """Return the map from the coefficients in `mask` to all of them. Without an intercept, it undoes the centring."""
    embedding = np.diag(mask.astype(float))
    if not mask[0]:
        embedding[0, 1:] = mask[1:] * columns.center / columns.scale
    return embedding


def _orthonormalize(embedding: np.ndarray, gram: np.ndarray, columns: Columns, should_warn: bool) -> np.ndarray:
    """Return the map to the coefficients from orthonormal coordinates. An aliased direction keeps its scale."""
    mask = embedding.any(0)
    variances, axes = np.linalg.eigh(embedding[:, mask].T @ gram @ embedding[:, mask])
    aliased_mask = variances < _MIN_EIGENVALUE * variances.max(initial=1)
    if aliased_mask.any() and should_warn:
        indices = np.flatnonzero(mask)[(axes[:, aliased_mask] ** 2).sum(1) > 1e-6]
        warnings.warn(
            f"The columns {[(INTERCEPT_NAME, *columns.names)[index] for index in indices]} of the formula are constant "
            "or collinear, so the data do not identify their coefficients, which keep the width of their prior.",
            skip_file_prefixes=(_PACKAGE_PREFIX,),
        )
    transform = np.zeros_like(embedding)
    transform[:, mask] = embedding[:, mask] @ (axes / np.sqrt(np.where(aliased_mask, 1, variances))) @ axes.T
    return transform


def _create_subset(task_mask: np.ndarray, label: str) -> TaskSubset:
    return TaskSubset(tuple(np.flatnonzero(task_mask).tolist()), "task" if task_mask.all() else f"{label}_task")


def _create_group_columns(derived: dict[str, np.ndarray], label: str, level_count: int) -> GroupColumns:
    codes = derived[f"codes {label}"].astype(int)
    membership = sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))), (level_count, len(codes)))
    return GroupColumns(codes, derived[f"columns {label}"], membership)


def _create_effect_basis(group: GroupColumns, columns: np.ndarray) -> sparse.csr_array:
    """Return the (row, level * term) matrix with each row's (row, term) `columns` at its level."""
    row_count, term_count = columns.shape
    indices = term_count * group.codes[:, None] + np.arange(term_count)
    shape = row_count, group.membership.shape[0] * term_count
    return sparse.csr_array((columns.ravel(), indices.ravel(), term_count * np.arange(row_count + 1)), shape)


def _create_covariance_mask(structure: GroupStructure, task: int) -> np.ndarray:
    mask = np.zeros((len(structure.mask),) * 2)
    for component in structure.components:
        mask[np.ix_(component, component)] = 1
    return mask * np.outer(structure.mask[:, task], structure.mask[:, task])


def _create_group_effects(
    label: str,
    index: int,
    groups: Sequence[GroupColumns],
    structure: GroupStructure,
    all_fits: Sequence[InitialFit],
    preceding_basis: sparse.csr_array,
    preceding_coefficients: np.ndarray,
) -> GroupEffects:
    """Return the effects of `groups[index]`. `preceding_coefficients`, (column, task), weigh `preceding_basis`."""
    group = groups[index]
    tasks = _create_subset(structure.mask.any(0), label)
    fits = [all_fits[task] for task in tasks.indices]
    mask = tasks.select(structure.mask).T
    task_count, term_count = mask.shape
    level_count = group.membership.shape[0]
    is_joint = task_count == 1 or mask.size <= MAX_JOINT_SIZE
    block_count, size = (1, mask.size) if is_joint else mask.shape

    weights = np.column_stack([_discount_weights(fit, index, groups) for fit in fits])
    weighted = weights.mean(1, keepdims=True) * group.columns
    cross_products = (_create_effect_basis(group, weighted).T @ preceding_basis).toarray()
    projection = _solve_singular(
        group.sum_products(weighted, group.columns), cross_products.reshape(level_count, term_count, -1)
    )
    precision = np.stack(
        [group.sum_products(column[:, None] * group.columns, group.columns) for column in weights.T], 1
    )
    gradients = np.stack([group.sum_products(group.columns, (fit.weights * fit.residuals)[:, None]) for fit in fits], 1)
    estimate = np.stack([fit.effects[index] for fit in fits], 1) + _solve_singular(precision, gradients)[..., 0]
    # The unpooled effects reproduce these working outputs, apart from the noise.
    targets = np.column_stack([fit.residuals + group.apply_effects(fit.effects[index]) for fit in fits])
    covariances = np.array([fit.covariances[index] for fit in fits])
    stds = np.sqrt(np.maximum(np.diagonal(covariances, axis1=1, axis2=2), 1e-16))
    correlations = np.where(np.eye(term_count), 1, (1 - 1e-9) * covariances / stds[:, :, None] / stds[:, None])
    loadings = noise_likelihoods = None
    if not is_joint:
        factors = (mask * stds)[..., None] * np.linalg.cholesky(correlations)
        loadings = _estimate_group_loadings(group, factors, precision, weights, targets)
    else:
        correlations = linalg.block_diag(*correlations)[None]
        precision = np.einsum("lsij,st->lsitj", precision, np.eye(task_count)).reshape(level_count, 1, size, size)
        if task_count > 1:
            noise = targets - np.column_stack([group.apply_effects(estimate[:, task]) for task in range(task_count)])
            noise_likelihoods = _create_noise_likelihoods(group, weights, targets, noise)

    prior_scales = GROUP_SCALE_PRIOR_STD * mask * _compute_intercept_inflation(group.columns, structure.components)
    scale_scores = ndtri(np.clip(erf(stds / np.maximum(prior_scales, 1e-16) / 2**0.5), 1e-12, 0.999))
    correlation_likelihoods = []
    for component in structure.components:
        entries = get_block_entries(component, term_count, size)
        partials = _compute_partial_correlations(correlations[:, entries[:, None], entries])
        correlation_likelihoods.append(Evidence(np.arctanh(partials), np.full(partials.shape, level_count / 4)))
    estimate += (projection @ tasks.select(preceding_coefficients)).mT
    return GroupEffects(
        label=label,
        tasks=tasks,
        components=structure.components,
        prior_scales=prior_scales,
        scale_likelihood=Evidence(scale_scores * (1 + 1 / level_count), mask * float(level_count)),
        correlation_likelihoods=tuple(correlation_likelihoods),
        likelihood=Evidence(estimate.reshape(level_count, block_count, size), precision),
        projection=projection,
        loadings=loadings,
        noise_likelihoods=noise_likelihoods,
    )


def _solve_singular(precision: np.ndarray, right_sides: np.ndarray) -> np.ndarray:
    """Return the least-norm solutions for a stack of positive semidefinite matrices."""
    return np.linalg.pinv(precision, rtol=1e-13, hermitian=True) @ right_sides


def _discount_weights(fit: InitialFit, index: int, groups: Sequence[GroupColumns]) -> np.ndarray:
    """Return the (row,) precisions for the effects of `groups[index]`, with those of finer groupings integrated out."""
    weights = fit.weights
    for finer, covariance in zip(groups[index + 1 :], fit.covariances[index + 1 :], strict=True):
        ratios = weights * ((finer.columns @ covariance) * finer.columns).sum(1)
        pair_codes = np.unique(
            finer.codes * groups[index].membership.shape[0] + groups[index].codes, return_inverse=True
        )[1]
        weights = weights * (
            1 - np.bincount(pair_codes, ratios)[pair_codes] / (1 + (finer.membership @ ratios)[finer.codes])
        )
    return weights


def _compute_intercept_inflation(columns: np.ndarray, components: Sequence[Sequence[int]]) -> np.ndarray:
    """Return the (term,) factors on the prior scales. An intercept far from the data inherits its slopes' variance."""
    inflation = np.ones(columns.shape[1])
    for component in map(list, components):
        if len(component) > 1 and not np.ptp(columns[:, component[0]]):
            inflation[component[0]] = np.linalg.norm(columns[:, component].mean(0))
    return inflation


def _compute_partial_correlations(correlations: np.ndarray) -> np.ndarray:
    """Return the (block, pair) partial correlations of the C-vines of the (block, size, size) `correlations`."""
    factors = np.linalg.cholesky(correlations)
    remaining_norms = np.sqrt(np.cumsum(factors[..., ::-1] ** 2, -1)[..., ::-1])
    rows, columns = np.tril_indices(correlations.shape[-1], -1)
    return factors[:, rows, columns] / remaining_norms[:, rows, columns]


def _create_noise_likelihoods(
    group: GroupColumns, weights: np.ndarray, targets: np.ndarray, noise: np.ndarray
) -> Evidence:
    """Return the likelihoods of one block's effects, with and without the correlation of the (row, task) `noise`."""
    identity = np.eye(weights.shape[1])
    roots = np.sqrt(weights)
    standardised = roots * noise
    observed_mask = weights > 0
    # Two pseudo-observations of independent noise leave no correlation where the effects fit every row.
    squares = standardised.T**2 @ observed_mask + 2
    variances, axes = np.linalg.eigh((standardised.T @ standardised + 2 * identity) / np.sqrt(squares * squares.T))
    correlation = (axes * np.maximum(variances, 0.01)) @ axes.T
    patterns, pattern_indices = np.unique(observed_mask, axis=0, return_inverse=True)
    likelihoods = []
    for matrix in (correlation, identity):
        inverses = np.linalg.inv(np.where(patterns[:, :, None] & patterns[:, None], matrix, identity))
        row_precisions = inverses[pattern_indices] * roots[:, :, None] * roots[:, None]
        weighted = (row_precisions[..., None] * group.columns[:, None, None]).reshape(len(noise), len(identity), -1)
        size = weighted.shape[-1]
        precision = np.concatenate(
            [group.sum_products(group.columns, weighted[:, task]) for task in range(len(identity))], 1
        )
        information = group.membership @ (targets[..., None] * weighted).sum(1)
        estimate = _solve_singular(precision, information[..., None])
        likelihoods.append((estimate.reshape(-1, 1, size), precision[:, None]))
    return Evidence(*map(np.array, zip(*likelihoods, strict=True)))


def _estimate_group_loadings(
    group: GroupColumns, factors: np.ndarray, precision: np.ndarray, weights: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Return the (task, term, factor) loadings of the effects that the (task, term, term) `factors` whiten."""
    task_count, term_count, _ = factors.shape
    posterior = np.linalg.inv(np.eye(term_count) + factors.mT @ precision @ factors)
    columns = np.einsum("ri,tij->rtj", group.columns, factors)
    gains = weights[..., None] * (posterior[group.codes] @ columns[..., None])[..., 0]
    parts = [
        estimate_loadings(group.codes, gain * targets, gain * column, max(MAX_RANK // term_count, 1))
        for gain, column in zip(np.moveaxis(gains, -1, 0), np.moveaxis(columns, -1, 0), strict=True)
    ]
    return linalg.block_diag(*parts).reshape(term_count, task_count, -1).swapaxes(0, 1)
