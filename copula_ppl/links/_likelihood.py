"""The Gaussian likelihood of the subjects' linked ratings, on minibatches, with its gradient.

A *segment* is one subject's ratings, or a random part of a long history. A *stack* holds segments that are padded to
one size, so that one NumPy call processes them all.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import get_lapack_funcs

MAX_SEGMENT_SIZE = 128
"""The time of a segment is cubic in its size, so a subject with more ratings is split into independent segments."""

_PADDED_SIZES = np.array([2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, MAX_SEGMENT_SIZE])
"""More sizes waste less time on padding, and more on the overhead of each stack."""

_MAX_FLOAT32_VARIANCE_RATIO = 100
"""The largest ratio of a signal variance to a noise variance in float32. Condition numbers stay below 1e4."""


class RatingBatch(NamedTuple):
    """The ratings of a minibatch, in the order of its stacks.

    Attributes
    ----------
    point, group, rating
        The (row,) codes, and the ratings, standardized within their group.
    present_masks
        For each stack, the (segment, slot) mask of the slots that hold the next rows.
    """

    point: np.ndarray
    group: np.ndarray
    rating: np.ndarray
    present_masks: list[np.ndarray]


class SlotParameters(NamedTuple):
    """The parameters of each rating, or the gradients in them. The last three have a trailing axis.

    Within a segment, the covariance of `residual` is `L L' + S S' * kernel(position) + diag(noise_variance)`, where
    `L` is `level_loading` and `S` is `taste_loading`.
    """

    residual: np.ndarray
    noise_variance: np.ndarray
    level_loading: np.ndarray
    taste_loading: np.ndarray
    position: np.ndarray


def split_histories(subject_codes: np.ndarray) -> np.ndarray:
    """Return the (segment,) sizes, in the order of the subjects. A subject's segments have nearly equal sizes."""
    rating_counts = np.unique(subject_codes, return_counts=True)[1]
    segment_counts = -(-rating_counts // MAX_SEGMENT_SIZE)
    segment_indices = np.arange(segment_counts.sum()) - np.repeat(
        segment_counts.cumsum() - segment_counts, segment_counts
    )
    return (np.repeat(rating_counts, segment_counts) + segment_indices) // np.repeat(segment_counts, segment_counts)


def partition_ratings(
    subject_codes: np.ndarray, segment_sizes: np.ndarray, minibatch_count: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
    """Yield the row indices and the `present_masks` of each minibatch of a random partition of the ratings.

    The segments are stratified by size, and each is equally likely to be in any minibatch.
    """
    sorted_rows = np.argsort(subject_codes + rng.random(len(subject_codes)) / 2)
    segment_starts = segment_sizes.cumsum() - segment_sizes
    sorted_segments = np.argsort(segment_sizes + rng.random(len(segment_sizes)) / 2)
    sorted_segments = np.pad(sorted_segments, (-len(sorted_segments) % minibatch_count, 0), constant_values=-1)
    for segment_indices in rng.permuted(sorted_segments.reshape(-1, minibatch_count), axis=1).T:
        segment_indices = segment_indices[segment_indices >= 0]
        sizes = segment_sizes[segment_indices]
        padded_sizes = _PADDED_SIZES[_PADDED_SIZES.searchsorted(sizes)]
        stacks = [sizes[padded_sizes == padded_size] for padded_size in np.unique(padded_sizes)]
        offsets = np.repeat(segment_starts[segment_indices] - (sizes.cumsum() - sizes), sizes)
        yield (
            sorted_rows[offsets + np.arange(len(offsets))],
            [np.arange(stack[-1]) < stack[:, None] for stack in stacks],
        )


def compute_log_likelihood(rows: SlotParameters, batch: RatingBatch, kernel: str) -> tuple[float, SlotParameters]:
    """Return the log density of the residuals of `batch`, and its gradients in the parameters of the `rows`."""
    kernel_diagonal = 1 if kernel == "rbf" else (rows.position**2).sum(1).max()
    max_variance = (rows.level_loading**2 + kernel_diagonal * rows.taste_loading**2).sum(1).max()
    dtype = np.float32 if max_variance < _MAX_FLOAT32_VARIANCE_RATIO * rows.noise_variance.min() else np.float64
    factor_stop = 2 + rows.level_loading.shape[1]
    position_start = factor_stop + rows.taste_loading.shape[1]

    def unpack_columns(table: np.ndarray) -> SlotParameters:
        loadings = table[..., 2:factor_stop], table[..., factor_stop:position_start]
        return SlotParameters(table[..., 0], table[..., 1], *loadings, table[..., position_start:])

    present_mask = np.concatenate(batch.present_masks, axis=None)
    slots = np.zeros((len(present_mask), position_start + rows.position.shape[1]), dtype)
    unpack_columns(slots).noise_variance[:] = 1
    slots[present_mask] = np.column_stack(rows)
    gradients = np.empty_like(slots)
    log_density = -len(rows.residual) * np.log(2 * np.pi) / 2
    stop = 0
    for stack_mask in batch.present_masks:
        start, stop = stop, stop + stack_mask.size
        stack, stack_gradients = (
            unpack_columns(table[start:stop].reshape(*stack_mask.shape, -1)) for table in (slots, gradients)
        )
        log_density += _evaluate_stack(stack, kernel, stack_gradients)
    return log_density, unpack_columns(gradients[present_mask].astype(float))


def _evaluate_stack(stack: SlotParameters, kernel: str, gradients: SlotParameters) -> float:
    """Return the sum over the segments of `-(r' inv(C) r + log det C) / 2`, and write its gradients to `gradients`."""
    residual, noise_variance, level_loading, taste_loading, position = stack
    kernel_matrix = _multiply_by_transpose(position)
    if kernel == "rbf":
        half_norms = _get_diagonals(kernel_matrix) / 2
        kernel_matrix -= half_norms[:, None]
        kernel_matrix -= half_norms[..., None]
        # The floor avoids subnormal numbers, whose arithmetic is slow.
        np.exp(np.maximum(kernel_matrix, -20, out=kernel_matrix), out=kernel_matrix)
    taste_covariance = _multiply_by_transpose(taste_loading)
    covariance = _multiply_by_transpose(level_loading)
    covariance += taste_covariance * kernel_matrix
    _get_diagonals(covariance)[:] += noise_variance
    precision, log_determinant = _invert_in_place(covariance)
    alpha = precision @ residual[..., None]

    weights = alpha * alpha.mT
    weights -= precision  # Twice the gradient in the covariance.
    gradients.residual[:] = -alpha[..., 0]
    gradients.noise_variance[:] = _get_diagonals(weights) / 2
    gradients.level_loading[:] = weights @ level_loading
    kernel_matrix *= weights
    gradients.taste_loading[:] = taste_gradient = kernel_matrix @ taste_loading
    if kernel == "rbf":
        taste_covariance *= kernel_matrix
        row_sums = (taste_gradient * taste_loading).sum(-1, keepdims=True)
        gradients.position[:] = taste_covariance @ position - row_sums * position
    else:
        gradients.position[:] = (taste_covariance * weights) @ position
    return -(float(np.vdot(alpha, residual)) + log_determinant) / 2


def _multiply_by_transpose(matrices: np.ndarray) -> np.ndarray:
    return matrices @ matrices.mT.copy()  # Without the copy NumPy calls SYRK, which is slower at these sizes.


def _get_diagonals(matrices: np.ndarray) -> np.ndarray:
    """Return a writable view of the diagonals of contiguous (segment, size, size) `matrices`."""
    return matrices.reshape(len(matrices), -1)[:, :: matrices.shape[-1] + 1]


def _invert_in_place(matrices: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the inverses of positive definite `matrices`, which are overwritten, and their total log determinant."""
    factorize, invert_factor = get_lapack_funcs(("potrf", "potri"), dtype=matrices.dtype)
    for matrix in matrices.mT:
        if factorize(matrix, lower=True, clean=True, overwrite_a=True)[1]:
            matrix[:] = np.nan
    log_determinant = 2 * float(np.log(_get_diagonals(matrices)).sum())
    for matrix in matrices.mT:
        invert_factor(matrix, lower=True, overwrite_c=True)
    _get_diagonals(matrices)[:] /= 2
    return matrices + matrices.mT, log_determinant
