"""The effects of one grouping of a formula: normal, and correlated across its terms and across tasks."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jax.scipy.special import erfc

from copula_ppl._runtime.sites import record_deterministic
from copula_ppl.marginals._effect_coordinates import (
    compute_log_normalizer,
    eliminate_columns,
    multiply_matrices,
    sample_whitened_effects,
)
from copula_ppl.marginals._response import TaskSubset
from copula_ppl.priors import Evidence, sample_normal
from copula_ppl.storage import register_state

MAX_JOINT_SIZE = 8
"""The most effects of one level, over terms and tasks, whose correlation is inferred in full. Time is cubic in it."""

_MAX_EXPORTED_SIZE = 64
"""The most effects of one level whose correlations across tasks are exported with every draw."""

_MAX_SCALE_SCORE = 7.0
"""The normal CDF of a larger value rounds to one, where the half-normal quantile is infinite."""


class GroupDraw(NamedTuple):
    """The (level, task, term) `effects`, and a (task, term, any) `factor` of the covariance of one level's."""

    effects: Array
    factor: Array


@register_state("formula.group_effects")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GroupEffects:
    """The prior and the inference coordinates of a grouping's standardised effects. A pytree.

    A level's effects form *blocks*, each with an LKJ correlation. Without `loadings`, there is one block of all
    (task, term) pairs. With them, each task is a block, and fixed factors correlate the blocks.

    Attributes
    ----------
    components
        The sets of terms that correlate.
    prior_scales
        The (task, term) scales of the half-normal priors on the standard deviations. An absent effect has zero.
    scale_likelihood, correlation_likelihoods
        Normal approximations of the likelihood of the standard deviations' normal scores, and for each component, of
        its (block, pair) transformed partial correlations.
    likelihood
        That of the (level, block, effect) effects, with a precision matrix for each block.
    projection
        The (level, term, coefficient) regression of the earlier coefficients' columns on each level's own columns.
        The effects' coordinates move with those coefficients, which decorrelates them.
    loadings
        The (task, term, factor) loadings of the effects, after each task's block is whitened.
    noise_likelihoods
        Two stacked versions of `likelihood`: with the correlation of a row's noise across tasks, and without it.
        Their ratio keeps that noise from passing for correlated effects where the tasks' likelihoods are independent.
    """

    label: str = field(metadata={"static": True})
    tasks: TaskSubset = field(metadata={"static": True})
    components: tuple[tuple[int, ...], ...] = field(metadata={"static": True})
    prior_scales: np.ndarray
    scale_likelihood: Evidence
    correlation_likelihoods: tuple[Evidence, ...]
    likelihood: Evidence
    projection: np.ndarray
    loadings: np.ndarray | None
    noise_likelihoods: Evidence | None

    def __call__(self, coefficients: Array) -> GroupDraw:
        """Sample the effects. The earlier (coefficient, any task) `coefficients` only set their coordinates."""
        name = f"{self.label}_effect"
        task_count, term_count = self.prior_scales.shape
        level_count, block_count, size = self.likelihood.estimate.shape
        term_axes = self.tasks.axes | {f"{self.label}_term": term_count}
        axes = {f"{self.label}_level": level_count} | term_axes
        scores = sample_normal(f"{self.label}_sd", 0.0, 1.0, term_axes, self.scale_likelihood)
        scales = self.prior_scales * 2**0.5 * jax.lax.erf_inv(erfc(-jnp.minimum(scores, _MAX_SCALE_SCORE) / 2**0.5) / 2)
        factor = scales.reshape(block_count, size, 1) * self._sample_correlation_factor()

        preceding_coefficients = self.tasks.select(coefficients[: self.projection.shape[-1]])
        offset = (self.projection @ preceding_coefficients).mT.reshape(level_count, block_count, size)
        precision, information = _whiten_likelihood(self.likelihood.subtract_offset(offset), factor)
        if self.noise_likelihoods is not None:
            correlated, independent = compute_log_normalizer(*_whiten_likelihood(self.noise_likelihoods, factor))
            numpyro.factor(f"{name}_noise_correction", (correlated - independent).sum())
        if self.loadings is None:
            z = sample_whitened_effects(name, axes, precision, information)
            full_factor = factor
        else:
            unique_scales = jnp.sqrt(1 - (self.loadings**2).sum(-1))
            z = _sample_through_factors(name, axes, precision, information, self.loadings, unique_scales)
            unique_factor = np.eye(task_count)[:, None, :, None] * (factor * unique_scales[:, None])[:, :, None]
            full_factor = jnp.concatenate([factor @ self.loadings, unique_factor.reshape(task_count, size, -1)], -1)
        effects = (factor * z[..., None, :]).sum(-1).reshape(level_count, task_count, term_count)
        return GroupDraw(effects, full_factor.reshape(task_count, term_count, -1))

    def _sample_correlation_factor(self) -> Array:
        """Sample a (block, effect, effect) factor of correlations that are uniform within each component."""
        _, block_count, size = self.likelihood.estimate.shape
        factor = jnp.broadcast_to(np.eye(size), (block_count, size, size))
        pairs = zip(self.components, self.correlation_likelihoods, strict=True)
        for index, (component, likelihood) in enumerate(pairs):
            entries = get_block_entries(component, self.prior_scales.shape[1], size)
            if len(entries) < 2:
                continue
            name = f"{self.label}_correlation_{index}"
            rows, columns = np.tril_indices(len(entries), -1)
            block_axis = self.tasks.axes if block_count == len(self.tasks.indices) else {f"{name}_block": 1}
            x = sample_normal(name, 0.0, 1.0, block_axis | {f"{name}_pair": len(rows)}, likelihood)
            # The partial correlations tanh(x) of a C-vine are independent betas (Lewandowski et al., 2009).
            log_complements = -2 * jnp.log(jnp.cosh(x))
            numpyro.factor(f"{name}_density", ((len(entries) - columns) / 2 * log_complements + x**2 / 2).sum())
            positions = np.zeros((len(rows), size, size))
            positions[np.arange(len(rows)), entries[rows], entries[columns]] = 1
            later_mask = positions.cumsum(-1) - positions
            remaining_norms = jnp.exp((log_complements[..., None, None] * later_mask).sum(1) / 2)
            factor = (factor + (jnp.tanh(x)[..., None, None] * positions).sum(1)) * remaining_norms
        return factor

    def record_sites(self, draw: GroupDraw, term_scales: Array, task_units: Array) -> None:
        """Record the effects, their standard deviations and their correlations in the user's units."""
        label = self.label
        term_dim = f"{label}_term"
        task_dim = self.tasks.dim
        task_count, term_count = self.prior_scales.shape
        units = self.tasks.select(task_units) / term_scales[:, None]
        record_deterministic(f"{label}_effect", draw.effects.mT * units, f"{label}_level", term_dim, task_dim)
        is_present = self.prior_scales > 0  # The square root has no derivative at an absent effect's zero.
        stds = is_present * jnp.sqrt(jnp.where(is_present, (draw.factor**2).sum(-1), 1))
        record_deterministic(f"{label}_sd", stds.T * units, term_dim, task_dim)
        normalized = draw.factor / jnp.where(stds > 0, stds, 1)[..., None]
        if any(len(component) > 1 for component in self.components):
            correlation = jnp.einsum("tik,tjk->ijt", normalized, normalized)
            record_deterministic(f"{label}_correlation", correlation, term_dim, f"other_{term_dim}", task_dim)
        if task_count > 1 and task_count * term_count <= _MAX_EXPORTED_SIZE:
            correlation = jnp.einsum("sik,tjk->isjt", normalized, normalized)
            dims = term_dim, task_dim, f"other_{term_dim}", f"other_{task_dim}"
            record_deterministic(f"{label}_task_correlation", correlation, *dims)


def get_block_entries(component: tuple[int, ...], term_count: int, block_size: int) -> np.ndarray:
    """Return the indices, in a block of `block_size` effects, of the terms `component` of each of its tasks."""
    return np.add.outer(np.arange(0, block_size, term_count), component).ravel()


def _whiten_likelihood(likelihood: Evidence, factor: Array) -> tuple[Array, Array]:
    """Return the precision and the information vector of `z`, from the `likelihood` of `factor @ z`."""
    weighted = multiply_matrices(factor.mT, likelihood.precision)
    return multiply_matrices(weighted, factor), (weighted * likelihood.estimate[..., None, :]).sum(-1)


def _sample_through_factors(
    name: str, axes: dict[str, int], precision: Array, information: Array, loadings: Array, unique_scales: Array
) -> Array:
    """Sample the whitened (level, task, term) effects: first each level's factors, and then the rest given them."""
    unique_precision = precision * unique_scales[:, :, None] * unique_scales[:, None]
    common = jnp.zeros(())
    if rank := loadings.shape[-1]:
        right_sides = jnp.concatenate([information[..., None], multiply_matrices(precision, loadings)], -1)
        reduced = eliminate_columns(unique_precision, unique_scales[..., None] * right_sides)[1]
        marginal = jnp.einsum("tir,ltis->lrs", loadings, right_sides)
        marginal -= jnp.einsum("ltir,ltis->lrs", reduced[..., 1:], reduced)
        factor_axes = dict([next(iter(axes.items())), (f"{name}_factor", rank)])
        factors = sample_whitened_effects(f"{name}_factor", factor_axes, marginal[..., 1:], marginal[..., 0])
        common = jnp.einsum("tir,lr->lti", loadings, factors)
        information -= (precision * common[..., None, :]).sum(-1)
    return common + unique_scales * sample_whitened_effects(name, axes, unique_precision, unique_scales * information)
