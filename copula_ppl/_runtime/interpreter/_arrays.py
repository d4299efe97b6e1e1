"""Translations of JAX's primitives that rearrange, reduce or contract axes. Each returns its outputs' slots."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from copula_ppl._runtime.interpreter._contraction import sum_product
from copula_ppl._runtime.interpreter._graph import Graph, Shape, Slot, UnsupportedError, expand_array, get_batch_size

type Rule = Callable[..., Slot | list[Slot]]
"""A function of `(graph, equation, *input_slots)` that appends the equation's instructions to the graph."""

_ALL = slice(None)


def get_shape(variable: Any) -> Shape:
    return variable.aval.shape


def get_dtype(variable: Any) -> np.dtype:
    return variable.aval.dtype


def _add_view(graph: Graph, slot: Slot, shape: Shape, index: tuple) -> Slot:
    return graph.add_call(lambda x: expand_array(x, shape)[index], slot)


def _translate_broadcast(graph: Graph, equation: JaxprEqn, slot: Slot) -> Slot:
    axes = list(equation.params["broadcast_dimensions"])
    if axes != sorted(axes):
        raise UnsupportedError(f"broadcast_dimensions={axes} are not increasing.")
    index = tuple(_ALL if axis in axes else None for axis in range(len(get_shape(equation.outvars[0]))))
    return graph.add_call(itemgetter(index), slot) if None in index else slot


def _translate_reshape(graph: Graph, equation: JaxprEqn, slot: Slot) -> Slot:
    """Translate `reshape` or `squeeze`."""
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        raise UnsupportedError("reshape also permutes the axes.")
    input_shape, shape = get_shape(equation.invars[0]), get_shape(equation.outvars[0])
    if [length for length in input_shape if length != 1] != [length for length in shape if length != 1]:
        return graph.add_call(lambda x: expand_array(x, input_shape).reshape(*shape, x.shape[-1]), slot)
    index: list[Any] = []
    remaining_lengths = list(shape)
    for length in input_shape:
        while length != 1 and remaining_lengths.pop(0) == 1:
            index.append(None)
        index.append(0 if length == 1 else _ALL)
    return graph.add_call(itemgetter((*index, *[None] * len(remaining_lengths))), slot)


def _translate_transpose(graph: Graph, equation: JaxprEqn, slot: Slot) -> Slot:
    axes = (*equation.params["permutation"], -1)
    return graph.add_call(lambda x: x.transpose(axes), slot)


def _translate_reverse(graph: Graph, equation: JaxprEqn, slot: Slot) -> Slot:
    return graph.add_call(partial(np.flip, axis=tuple(equation.params["dimensions"])), slot)


def _translate_tile(graph: Graph, equation: JaxprEqn, slot: Slot) -> Slot:
    shape, repeat_counts = get_shape(equation.invars[0]), (*equation.params["reps"], 1)
    return graph.add_call(lambda x: np.tile(expand_array(x, shape), repeat_counts), slot)


def _translate_slice(graph: Graph, equation: JaxprEqn, slot: Slot) -> Slot:
    parameters = equation.params
    strides = parameters["strides"] or itertools.repeat(1)
    index = tuple(map(slice, parameters["start_indices"], parameters["limit_indices"], strides, strict=False))
    return _add_view(graph, slot, get_shape(equation.invars[0]), index)


def _get_part_indices(axis: int, parts: Sequence[Any], full_shape: Shape) -> list[tuple]:
    """Return the index of each of the variables `parts` in their concatenation, or their stack, along `axis`."""
    if any(len(get_shape(part)) < len(full_shape) for part in parts):
        return [(*[_ALL] * axis, index) for index in range(len(parts))]
    bounds = itertools.accumulate((get_shape(part)[axis] for part in parts), initial=0)
    return [(*[_ALL] * axis, slice(start, stop)) for start, stop in itertools.pairwise(bounds)]


def _translate_split(graph: Graph, equation: JaxprEqn, slot: Slot) -> list[Slot]:
    """Translate `split` or `unstack`."""
    shape = get_shape(equation.invars[0])
    indices = _get_part_indices(equation.params["axis"], equation.outvars, shape)
    return [_add_view(graph, slot, shape, index) for index in indices]


def assemble_array(shape: Shape, dtype: np.dtype, indices: Sequence[Any], *parts: np.ndarray) -> np.ndarray:
    """Return a new array with each of `parts` at its entry of `indices`. Later parts overwrite earlier ones."""
    result = np.empty((*shape, get_batch_size(*parts)), dtype, "F")
    for index, part in zip(indices, parts, strict=True):
        result[index] = part
    return result


def _translate_concatenate(graph: Graph, equation: JaxprEqn, *slots: Slot) -> Slot:
    """Translate `concatenate` or `stack`."""
    (output,) = equation.outvars
    axis = equation.params["dimension" if equation.primitive.name == "concatenate" else "axis"]
    indices = _get_part_indices(axis, equation.invars, get_shape(output))
    return graph.add_call(partial(assemble_array, get_shape(output), get_dtype(output), indices), *slots)


def _translate_pad(graph: Graph, equation: JaxprEqn, slot: Slot, fill_slot: Slot) -> Slot:
    (output,) = equation.outvars
    padding = equation.params["padding_config"]
    if np.min(padding, initial=0) < 0:
        raise UnsupportedError(f"padding_config={padding} is negative.")
    index = tuple(
        slice(low, length - high, interior + 1)
        for length, (low, high, interior) in zip(get_shape(output), padding, strict=True)
    )
    return graph.add_call(partial(assemble_array, get_shape(output), get_dtype(output), [..., index]), fill_slot, slot)


def _translate_iota(graph: Graph, equation: JaxprEqn) -> Slot:
    (output,) = equation.outvars
    axis = equation.params["dimension"]
    values = np.arange(get_shape(output)[axis], dtype=get_dtype(output))
    return graph.add_slot(values.reshape([-1 if index == axis else 1 for index in range(len(get_shape(output)) + 1)]))


def _translate_empty(graph: Graph, equation: JaxprEqn) -> Slot:
    (output,) = equation.outvars
    return graph.add_slot(np.zeros((1,) * (len(get_shape(output)) + 1), get_dtype(output)))


def _translate_reduction(ufunc: np.ufunc, graph: Graph, equation: JaxprEqn, slot: Slot) -> Slot:
    shape, dtype = get_shape(equation.invars[0]), get_dtype(equation.outvars[0])
    axes = tuple(sorted(equation.params["axes"]))
    if 0 in shape and ufunc.identity is None:
        raise UnsupportedError(f"{ufunc.__name__} reduces the empty shape {shape}.")
    if all(shape[axis] == 1 for axis in axes):
        return graph.add_call(itemgetter(tuple(0 if axis in axes else _ALL for axis in range(len(shape)))), slot)
    producer = graph.instructions.get(slot)
    if ufunc is np.add and dtype.kind == "f" and producer is not None and producer.function is np.multiply:
        return graph.add_call(partial(sum_product, shape, axes), *producer.inputs)
    return graph.add_call(lambda x: ufunc.reduce(expand_array(x, shape), axes, dtype), slot)


def _translate_cumulative(ufunc: np.ufunc, graph: Graph, equation: JaxprEqn, slot: Slot) -> Slot:
    shape, axis = get_shape(equation.invars[0]), equation.params["axis"]
    index = (*[_ALL] * axis, slice(None, None, -1 if equation.params["reverse"] else 1))
    return graph.add_call(lambda x: ufunc.accumulate(expand_array(x, shape)[index], axis, x.dtype)[index], slot)


def _translate_dot(graph: Graph, equation: JaxprEqn, *slots: Slot) -> Slot:
    """Translate `dot_general`: align both operands with the contracted axes followed by the result's, and sum."""
    (output,) = equation.outvars
    dtype = get_dtype(output)
    if dtype.kind != "f":
        raise UnsupportedError(f"dot_general has the dtype {dtype}.")
    contracted_axes, group_axes = equation.params["dimension_numbers"]
    shape = (*(get_shape(equation.invars[0])[axis] for axis in contracted_axes[0]), *get_shape(output))
    shared_count = len(contracted_axes[0]) + len(group_axes[0])
    skipped_count = 0
    aligned_slots = []
    for slot, variable, contracted, grouped in zip(slots, equation.invars, contracted_axes, group_axes, strict=True):
        free = [axis for axis in range(len(get_shape(variable))) if axis not in (*contracted, *grouped)]
        index = [_ALL] * shared_count + [None] * skipped_count + [_ALL] * len(free)
        index += [None] * (len(shape) - len(index))
        align_operand = partial(_align_operand, (*contracted, *grouped, *free, -1), tuple(index), dtype)
        aligned_slots.append(graph.add_call(align_operand, slot))
        skipped_count = len(free)
    if not contracted_axes[0]:
        return graph.add_call(np.multiply, *aligned_slots)
    return graph.add_call(partial(sum_product, shape, tuple(range(len(contracted_axes[0])))), *aligned_slots)


def _align_operand(axes: Shape, index: tuple, dtype: np.dtype, x: np.ndarray) -> np.ndarray:
    return x.transpose(axes)[index].astype(dtype, copy=False)


ARRAY_RULES: dict[str, Rule] = {
    "broadcast_in_dim": _translate_broadcast,
    "concatenate": _translate_concatenate,
    "cumlogsumexp": partial(_translate_cumulative, np.logaddexp),
    "cummax": partial(_translate_cumulative, np.maximum),
    "cummin": partial(_translate_cumulative, np.minimum),
    "cumprod": partial(_translate_cumulative, np.multiply),
    "cumsum": partial(_translate_cumulative, np.add),
    "dot_general": _translate_dot,
    "empty": _translate_empty,
    "iota": _translate_iota,
    "pad": _translate_pad,
    "reduce_and": partial(_translate_reduction, np.bitwise_and),
    "reduce_max": partial(_translate_reduction, np.maximum),
    "reduce_min": partial(_translate_reduction, np.minimum),
    "reduce_or": partial(_translate_reduction, np.bitwise_or),
    "reduce_prod": partial(_translate_reduction, np.multiply),
    "reduce_sum": partial(_translate_reduction, np.add),
    "reshape": _translate_reshape,
    "rev": _translate_reverse,
    "slice": _translate_slice,
    "split": _translate_split,
    "squeeze": _translate_reshape,
    "stack": _translate_concatenate,
    "tile": _translate_tile,
    "transpose": _translate_transpose,
    "unstack": _translate_split,
}
