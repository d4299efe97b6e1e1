"""The variational family: a Gaussian on the unconstrained scale with a block-diagonal covariance."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from copula_ppl.inference._posterior_density import LatentSite
from copula_ppl.storage import register_state

MAX_BLOCK_SIZE = 1024
"""The largest parameter count of one dense block. A step of SVI takes time cubic in it."""

SMALL_BLOCK_SIZE = 96
"""The parameter count up to which the cost of a dense block is negligible."""


@register_state("inference.guide")
class Guide(NamedTuple):
    """The distribution of `mean + scale_noise(noise)`, for standard normal noise. A pytree.

    Attributes
    ----------
    mean
        The (size,) mean.
    factors
        For each block size, the (block, width, width) square roots of the covariances. They are not triangular.
    order
        For each entry of a point, its index in the concatenated blocks, which is the layout of the noise.
    """

    mean: np.ndarray
    factors: tuple[np.ndarray, ...]
    order: np.ndarray

    def split_blocks(self, noise: np.ndarray | Array) -> list[np.ndarray]:
        """Split (draw, size) `noise` into one (block, draw, width) array for each factor."""
        blocks = []
        start = 0
        for factor in self.factors:
            block_count, width, _ = factor.shape
            stop = start + block_count * width
            blocks.append(noise[:, start:stop].reshape(len(noise), block_count, width).swapaxes(0, 1))
            start = stop
        return blocks

    @staticmethod
    def join_blocks(blocks: Sequence[np.ndarray]) -> np.ndarray:
        """Invert `split_blocks`."""
        xp = blocks[0].__array_namespace__()
        return xp.concatenate([block.swapaxes(0, 1).reshape(block.shape[1], -1) for block in blocks], axis=1)

    def scale_noise(self, noise: np.ndarray | Array) -> np.ndarray:
        """Convert (draw, size) `noise` to deviations from the mean, in NumPy or JAX."""
        blocks = [block @ factor.mT for block, factor in zip(self.split_blocks(noise), self.factors, strict=True)]
        return self.join_blocks(blocks)[:, self.order]

    def standardize_deviations(self, deviations: np.ndarray) -> np.ndarray:
        """Invert `scale_noise`."""
        pairs = self._pair_with_factors(deviations)
        return self.join_blocks([np.linalg.solve(factor, block.mT).mT for block, factor in pairs])

    def whiten_gradients(self, gradients: np.ndarray) -> np.ndarray:
        """Convert (draw, size) `gradients` with respect to the point to gradients with respect to the noise."""
        return self.join_blocks([block @ factor for block, factor in self._pair_with_factors(gradients)])

    def _pair_with_factors(self, values: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Return each factor's blocks of (draw, size) `values`, which are in point order, paired with that factor."""
        reordered_values = np.empty_like(values)
        reordered_values[:, self.order] = values
        return zip(self.split_blocks(reordered_values), self.factors, strict=True)

    def multiply_scale(self, multiplier: float) -> Guide:
        """Return a guide whose standard deviations are multiplied by `multiplier`."""
        return self._replace(factors=tuple(multiplier * factor for factor in self.factors))

    def compute_entropy(self) -> float:
        log_determinant = sum(np.linalg.slogdet(factor)[1].sum() for factor in self.factors)
        return float(log_determinant + len(self.mean) * np.log(2 * np.pi * np.e) / 2)


def create_initial_guide(
    sites: Sequence[LatentSite],
    mean: np.ndarray,
    scale: float,
    block_indices: Mapping[str, Sequence[int]] | None = None,
    independent_dims: Collection[str] = (),
    independent_masks: Mapping[str, np.ndarray] | None = None,
) -> Guide:
    """Return an isotropic guide at `mean` with the standard deviation `scale`, and a block structure for `sites`.

    Parameters
    ----------
    block_indices
        For each axis whose entries are nearly independent in the posterior, such as the task, the block of each entry.
        All other parameters are in one shared block. Sites are added to their blocks from the smallest up, and a site
        that would exceed the size limit gets a diagonal covariance.
    independent_dims
        A site with one of these axes gets a diagonal covariance too.
    independent_masks
        By site name, the mask of further entries with a diagonal covariance.
    """
    if not block_indices or len(mean) <= SMALL_BLOCK_SIZE:
        block_indices = {}
    labels = _assign_block_labels(sites, block_indices, independent_dims, independent_masks or {})
    _, entry_blocks, widths = np.unique(labels, return_inverse=True, return_counts=True)
    sorted_entries = np.lexsort((entry_blocks, widths[entry_blocks]))
    shapes = zip(*np.unique(widths, return_counts=True), strict=True)
    factors = tuple(np.tile(scale * np.eye(width), (block_count, 1, 1)) for width, block_count in shapes)
    return Guide(mean, factors, sorted_entries.argsort())


def _assign_block_labels(
    sites: Sequence[LatentSite],
    block_indices: Mapping[str, Sequence[int]],
    independent_dims: Collection[str],
    independent_masks: Mapping[str, np.ndarray],
) -> np.ndarray:
    """Return the (size,) label of the block of each entry of a point."""
    shared_label = 1 + max((max(indices) for indices in block_indices.values()), default=-1)

    def get_requested_labels(site: LatentSite) -> np.ndarray:
        for axis, dim in enumerate(site.dims):
            if dim is not None and dim in block_indices:
                axis_labels = np.expand_dims(np.array(block_indices[dim]), tuple(range(1, len(site.shape) - axis)))
                return np.broadcast_to(axis_labels, site.shape).ravel()
        return np.full(site.size, shared_label)

    labels = [get_requested_labels(site) for site in sites]
    widths = np.zeros(shared_label + 1, int)
    next_label = shared_label + 1
    for index in sorted(range(len(sites)), key=lambda index: (shared_label in labels[index], sites[index].size)):
        site = sites[index]
        independent_mask = np.broadcast_to(independent_masks.get(site.name, False), site.shape).ravel()
        new_widths = widths + np.bincount(labels[index][~independent_mask], minlength=shared_label + 1)
        # The widest block sets the draws per step, so the shared block may not be wider than the others.
        is_within_limit = new_widths.max() <= MAX_BLOCK_SIZE and (
            not block_indices or new_widths[shared_label] <= max(SMALL_BLOCK_SIZE, new_widths[:shared_label].max())
        )
        if is_within_limit and set(site.dims).isdisjoint(independent_dims):
            widths = new_widths
        else:
            independent_mask = np.ones(site.size, bool)
        labels[index] = np.where(independent_mask, next_label + np.arange(site.size), labels[index])
        next_label += site.size
    return np.concatenate([np.zeros(0, int), *labels])
