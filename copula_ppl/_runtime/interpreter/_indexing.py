"""Translations of JAX's primitives that read or write windows of an operand at computed indices.

Each first converts the indices to offsets into the operand in Fortran order. That instruction does not depend on the
operand, so it usually runs once for all calls. The offset of a window that is out of bounds is the operand's size.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from copula_ppl._runtime.interpreter._arrays import Rule, get_dtype, get_shape
from copula_ppl._runtime.interpreter._graph import Graph, Shape, Slot, UnsupportedError, expand_array, get_batch_size


class _Windows(NamedTuple):
    """The layout of the windows that an equation reads or writes.

    Attributes
    ----------
    operand_shape, window_shape, shape
        The shapes of the operand, of one window in it, and of the array that holds all windows.
    axis_map
        For each axis of the operand whose index increases along an axis of that array, that axis.
    indexed_axes
        The axes of the operand along which a window has a computed start.
    is_clipped
        Whether a window that is out of bounds is moved into them. Otherwise it is ignored.
    """

    operand_shape: Shape
    window_shape: Shape
    shape: Shape
    axis_map: Mapping[int, int]
    indexed_axes: Sequence[int]
    is_clipped: bool = True

    def compute_offsets(self, *starts: np.ndarray) -> np.ndarray:
        """Return the offset of each entry of the windows, given their `starts` along the `indexed_axes`."""
        strides = np.cumprod([1, *self.operand_shape])
        offsets = np.zeros((*self.shape, 1), np.intp, "F")
        for operand_axis, axis in self.axis_map.items():
            offsets += strides[operand_axis] * np.arange(self.shape[axis]).reshape(-1, *[1] * (len(self.shape) - axis))
        invalid_mask = np.False_
        for axis, start in zip(self.indexed_axes, starts, strict=True):
            clipped_start = np.clip(start.astype(np.intp), 0, self.operand_shape[axis] - self.window_shape[axis])
            if not self.is_clipped:
                invalid_mask = invalid_mask | (clipped_start != start)
            offsets = np.add(offsets, strides[axis] * clipped_start, order="F")
        return np.asfortranarray(offsets if self.is_clipped else np.where(invalid_mask, strides[-1], offsets))


def _add_offsets(graph: Graph, equation: JaxprEqn, index_slot: Slot, shape: Shape) -> tuple[Slot, bool]:
    """Append the offsets of a `gather` or a `scatter` whose windows have `shape`. Also return `is_clipped`."""
    operand_shape, index_shape = map(get_shape, equation.invars[:2])
    window_axes, collapsed_axes, indexed_axes, batching_axes, index_batching_axes = equation.params["dimension_numbers"]
    start_axes = [axis for axis in range(len(shape)) if axis not in window_axes]
    sliced_axes = [axis for axis in range(len(operand_shape)) if axis not in (*collapsed_axes, *batching_axes)]
    axis_map = dict(zip(sliced_axes, window_axes, strict=True))
    window_shape = tuple(shape[axis_map[axis]] if axis in axis_map else 1 for axis in range(len(operand_shape)))
    axis_map |= {axis: start_axes[index] for axis, index in zip(batching_axes, index_batching_axes, strict=True)}
    is_clipped = equation.params["mode"] == lax.GatherScatterMode.CLIP or (
        equation.params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS and equation.primitive.name == "gather"
    )
    windows = _Windows(operand_shape, window_shape, shape, axis_map, indexed_axes, is_clipped)

    def compute_offsets(indices: np.ndarray) -> np.ndarray:
        starts = np.moveaxis(expand_array(indices, index_shape), -2, 0)
        return windows.compute_offsets(*(np.expand_dims(start, tuple(window_axes)) for start in starts))

    return graph.add_call(compute_offsets, index_slot), is_clipped


def _add_slice_offsets(graph: Graph, operand_shape: Shape, shape: Shape, start_slots: Sequence[Slot]) -> Slot:
    """Append the offsets of a single window of `shape`."""
    axes = range(len(shape))
    windows = _Windows(operand_shape, shape, shape, {axis: axis for axis in axes}, axes)
    return graph.add_call(windows.compute_offsets, *start_slots)


def _read_offsets(shape: Shape, operand: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    rows = expand_array(operand, shape).T.reshape(operand.shape[-1], -1)
    if offsets.shape[-1] == 1:
        return rows.take(offsets.T[0], 1, mode="clip").T
    return rows.take((offsets + rows.shape[1] * np.arange(len(rows))).T, mode="clip").T


def _write_offsets(
    shape: Shape, is_sum: bool, operand: np.ndarray, offsets: np.ndarray, updates: np.ndarray
) -> np.ndarray:
    batch_size = get_batch_size(operand, offsets, updates)
    size = math.prod(shape)
    flat_offsets = (offsets + (size + 1) * np.arange(batch_size)).ravel("F")
    flat_updates = np.broadcast_to(updates, (*offsets.shape[:-1], batch_size)).ravel("F")
    if is_sum:
        flat_result = np.bincount(flat_offsets, flat_updates, (size + 1) * batch_size).astype(operand.dtype, copy=False)
    else:
        flat_result = np.empty((size + 1) * batch_size, operand.dtype)
    result = flat_result.reshape(batch_size, -1)[:, :size].reshape(batch_size, *shape[::-1]).T
    if is_sum:
        return result + operand
    result[...] = operand
    flat_result[flat_offsets] = flat_updates
    return result


def _find_selected_axis(graph: Graph, equation: JaxprEqn, index_slot: Slot, shape: Shape) -> tuple | None:
    """Return the NumPy index of windows of `shape` that are distinct, constant entries of one axis, or else None.

    This is how a model selects some of its tasks. It needs no offsets.
    """
    operand_shape = get_shape(equation.invars[0])
    window_axes, collapsed_axes, indexed_axes, batching_axes, _ = equation.params["dimension_numbers"]
    if len(indexed_axes) != 1 or batching_axes or tuple(collapsed_axes) != tuple(indexed_axes):
        return None
    (axis,) = indexed_axes
    other_axes = [other_axis for other_axis in range(len(operand_shape)) if other_axis != axis]
    if list(window_axes) != other_axes or len(shape) != len(operand_shape):
        return None
    if any(shape[other_axis] != operand_shape[other_axis] for other_axis in other_axes):
        return None
    if (indices := graph.constants[index_slot]) is None:
        return None
    indices = np.broadcast_to(indices.ravel(), shape[axis]).astype(np.intp)
    if len(np.intersect1d(indices, np.arange(operand_shape[axis]))) < max(len(indices), 1):
        return None
    is_contiguous = (np.diff(indices) == 1).all()
    return ..., slice(indices[0], indices[-1] + 1) if is_contiguous else indices, *[slice(None)] * axis


def _add_selection(shape: Shape, index: tuple, operand: np.ndarray, updates: np.ndarray) -> np.ndarray:
    result = np.empty((*shape, get_batch_size(operand, updates)), operand.dtype, "F")
    result[...] = operand
    result.T[index] += updates.T
    return result


def _translate_gather(graph: Graph, equation: JaxprEqn, slot: Slot, index_slot: Slot) -> Slot:
    shape = get_shape(equation.invars[0])
    if 0 in shape:
        raise UnsupportedError(f"gather reads from the empty shape {shape}.")
    if (index := _find_selected_axis(graph, equation, index_slot, get_shape(equation.outvars[0]))) is not None:
        return graph.add_call(lambda x: expand_array(x, shape).T[index].T, slot)
    offset_slot, is_clipped = _add_offsets(graph, equation, index_slot, get_shape(equation.outvars[0]))
    result_slot = graph.add_call(partial(_read_offsets, shape), slot, offset_slot)
    if is_clipped:
        return result_slot
    fill_value = np.array(equation.params["fill_value"], get_dtype(equation.outvars[0]))
    size = math.prod(shape)
    return graph.add_call(lambda x, offsets: np.where(offsets == size, fill_value, x), result_slot, offset_slot)


def _translate_scatter(graph: Graph, equation: JaxprEqn, slot: Slot, index_slot: Slot, update_slot: Slot) -> Slot:
    """Translate `scatter` or `scatter-add`."""
    is_sum = equation.primitive.name != "scatter"
    if not is_sum and equation.params["update_jaxpr"] is not None:
        raise UnsupportedError("scatter applies a function to the operand.")
    if is_sum and get_dtype(equation.invars[0]).kind != "f":
        raise UnsupportedError(f"scatter-add has the dtype {get_dtype(equation.invars[0])}.")
    shape, _, update_shape = map(get_shape, equation.invars)
    if is_sum and (index := _find_selected_axis(graph, equation, index_slot, update_shape)) is not None:
        return graph.add_call(partial(_add_selection, shape, index), slot, update_slot)
    offset_slot, _ = _add_offsets(graph, equation, index_slot, update_shape)
    return graph.add_call(partial(_write_offsets, shape, is_sum), slot, offset_slot, update_slot)


def _translate_dynamic_slice(graph: Graph, equation: JaxprEqn, slot: Slot, *start_slots: Slot) -> Slot:
    shape = get_shape(equation.invars[0])
    offset_slot = _add_slice_offsets(graph, shape, get_shape(equation.outvars[0]), start_slots)
    return graph.add_call(partial(_read_offsets, shape), slot, offset_slot)


def _translate_dynamic_update(graph: Graph, equation: JaxprEqn, slot: Slot, update_slot: Slot, *starts: Slot) -> Slot:
    shape, update_shape = map(get_shape, equation.invars[:2])
    offset_slot = _add_slice_offsets(graph, shape, update_shape, starts)
    return graph.add_call(partial(_write_offsets, shape, False), slot, offset_slot, update_slot)


INDEXING_RULES: dict[str, Rule] = {
    "dynamic_slice": _translate_dynamic_slice,
    "dynamic_update_slice": _translate_dynamic_update,
    "gather": _translate_gather,
    "scatter": _translate_scatter,
    "scatter-add": _translate_scatter,
}
