"""Sums of products, by BLAS wherever the operands' shapes make them matrix products."""

import functools
import math
from collections.abc import Callable

import numpy as np

from copula_ppl._runtime.interpreter._graph import Shape

_MIN_PRODUCT_SIZE = 64
"""The multiplications in one matrix product below which a call of BLAS costs more than elementwise arithmetic."""


def sum_product(shape: Shape, axes: Shape, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the sum over `axes` of `x * y`, which broadcasts to `shape` before its batch axis."""
    return _plan_contraction(shape, axes, x.shape, y.shape)(x, y)


@functools.lru_cache(4096)
def _plan_contraction(
    shape: Shape, axes: Shape, x_shape: Shape, y_shape: Shape
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    rank = len(shape) + 1
    x_shape, y_shape = ((1,) * (rank - len(lengths)) + lengths for lengths in (x_shape, y_shape))
    product_shape = np.broadcast_shapes(x_shape, y_shape)
    output_axes = [axis for axis in range(rank) if axis not in axes]

    def find_free_axis(lengths: Shape, other_lengths: Shape) -> tuple[int, list[int]]:
        """Return the length of the longest axis of the result that only one operand has, and that axis or none."""
        candidates = [(lengths[axis], [axis]) for axis in output_axes if lengths[axis] > other_lengths[axis]]
        return max(candidates, default=(1, []))

    (row_count, row_axes), (column_count, column_axes) = (
        find_free_axis(x_shape, y_shape),
        find_free_axis(y_shape, x_shape),
    )
    term_count = math.prod(shape[axis] for axis in axes)
    is_contraction = all(x_shape[axis] == y_shape[axis] == shape[axis] for axis in axes)
    if not is_contraction or 0 in product_shape or row_count * term_count * column_count < _MIN_PRODUCT_SIZE:
        full_shape = tuple(shape[axis] if axis in axes else product_shape[axis] for axis in range(rank))
        if full_shape == product_shape:
            return lambda x, y: np.add.reduce(x * y, axes)
        return lambda x, y: np.add.reduce(np.broadcast_to(x * y, full_shape), axes)
    if row_count > column_count:  # The columns of a product are contiguous, so they should be the longer side.
        multiply_swapped = _plan_contraction(shape, axes, y_shape, x_shape)
        return lambda x, y: multiply_swapped(y, x)

    stack_axes = [axis for axis in output_axes[::-1] if axis not in (*row_axes, *column_axes)]
    operand_axes = (*stack_axes, *row_axes, *column_axes, *axes[::-1])
    left_shape = (*(x_shape[axis] for axis in stack_axes), row_count, term_count)
    right_shape = (*(y_shape[axis] for axis in stack_axes), column_count, term_count)
    result_shape = tuple(product_shape[axis] for axis in output_axes)
    result_axes = [output_axes.index(axis) for axis in (*stack_axes, *row_axes, *column_axes)]
    matrix_shape = (*(product_shape[axis] for axis in stack_axes), row_count, column_count)

    def multiply_matrices(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        left = x.reshape(x_shape).transpose(operand_axes).reshape(left_shape)
        right = y.reshape(y_shape).transpose(operand_axes).reshape(right_shape)
        result = np.empty(result_shape, x.dtype, "F")
        np.matmul(left, right.mT, result.transpose(result_axes).reshape(matrix_shape, copy=False))
        return result

    return multiply_matrices
