"""The interface of the interpreter: a function of fixed data, evaluated for batches of items such as draws."""

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import util as jax_util
from jax.tree_util import PyTreeDef

from copula_ppl._runtime.executor import PyTree
from copula_ppl._runtime.interpreter._graph import (
    Instruction,
    Shape,
    Slot,
    UnsupportedError,
    run_instructions,
    split_instructions,
)
from copula_ppl._runtime.interpreter._translation import Translator
from copula_ppl._runtime.programs import jit

MAX_INTERPRETED_OBSERVATIONS = 2**18
"""The table size up to which a fit is interpreted. Beyond it, compiled code and its threads repay the compilation."""

_CHUNK_ELEMENTS = 2**16
"""The elements of the largest array of a chunk of items. More amortize NumPy's calls, but overflow the CPU's cache."""

_MAX_PROGRAM_COUNT = 64
"""The translated programs that stay in memory. Each takes well under 1 MiB."""

_LOGGER = logging.getLogger("copula_ppl.interpreter")


class _Program(NamedTuple):
    """A translated function. Its first slots are the leaves of its arguments.

    Attributes
    ----------
    constants
        For each slot, its value if that depends on no argument, and otherwise None.
    live_data_mask
        Whether the outputs depend on each leaf of the data.
    data_instructions, item_instructions
        The instructions that do not depend on the item, and those that do.
    data_slots
        The slots that depend only on the data, and that `item_instructions` or the outputs read.
    """

    constants: list[Any]
    live_data_mask: list[bool]
    data_instructions: list[Instruction]
    item_instructions: list[Instruction]
    data_slots: list[Slot]
    item_slots: slice
    output_slots: list[Slot]
    output_types: list[jax.ShapeDtypeStruct]
    output_tree: PyTreeDef
    has_loop: bool


class BatchFunction:
    """The result of `interpret_function`. Everything that does not depend on the item is already computed."""

    def __init__(self, program: _Program, data_arrays: list[np.ndarray]) -> None:
        self.has_loop = program.has_loop
        self._program = program
        self._values = program.constants.copy()
        for slot in np.flatnonzero(program.live_data_mask):
            self._values[slot] = np.asfortranarray(data_arrays[slot])
        run_instructions(program.data_instructions, self._values)
        self._stacked_slots = [slot for slot in program.data_slots if self._values[slot].shape[-1] > 1]

    def __call__(self, items: PyTree, elements_per_item: int, entry_indices: np.ndarray | None = None) -> PyTree:
        """Return the outputs for each of `items`, with the item axis first in both.

        `entry_indices` selects each item's entry of the stacked data, by default the first. `elements_per_item` is the
        size of the function's typical intermediate array, which sets the number of items that are evaluated together.
        """
        program = self._program
        item_arrays = [np.moveaxis(np.asarray(leaf), 0, -1) for leaf in jax.tree.leaves(items)]
        item_count = item_arrays[0].shape[-1]
        entry_indices = np.zeros(item_count, int) if entry_indices is None else entry_indices
        order = np.argsort(entry_indices, kind="stable")
        results = [np.empty((*output.shape, item_count), output.dtype, "F") for output in program.output_types]
        chunk_count = -(-item_count // max(_CHUNK_ELEMENTS // max(elements_per_item, 1), 1))
        for chunk_index in range(chunk_count):
            item_indices = order[
                chunk_index * item_count // chunk_count : (chunk_index + 1) * item_count // chunk_count
            ]
            entries = entry_indices[item_indices]
            selection = slice(entries[0], entries[0] + 1) if entries[0] == entries[-1] else entries
            values = self._values.copy()
            for slot in self._stacked_slots:
                values[slot] = values[slot].T[selection].T
            values[program.item_slots] = [array.T[item_indices].T for array in item_arrays]
            run_instructions(program.item_instructions, values)
            for result, slot in zip(results, program.output_slots, strict=True):
                result.T[item_indices] = values[slot].T
        return program.output_tree.unflatten([np.moveaxis(result, -1, 0) for result in results])


def interpret_function(
    function: Callable[[PyTree, PyTree, PyTree], PyTree], data: PyTree, stacked_data: PyTree, item: PyTree
) -> BatchFunction | None:
    """Prepare `function(data, entry, item)` for batches of items, or return None if it needs XLA.

    It needs XLA if it has a primitive without a NumPy implementation. Call this in the runtime scope.

    Parameters
    ----------
    function
        A module-level JAX function. It is traced once for each structure and shape of its arguments.
    data
        A pytree that all items share.
    stacked_data
        A pytree, or None, whose arrays have one entry along their first axis for each `entry`, such as a minibatch.
    item
        A pytree with the shapes and dtypes of one item.
    """
    data, stacked_data, item = jax.tree.map(np.asarray, (data, stacked_data, item))
    leaves, tree = jax.tree.flatten((data, jax.tree.map(lambda leaf: leaf[0], stacked_data), item))
    if (program := _translate_function(function, tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves))) is None:
        return None
    arrays = [leaf[..., None] for leaf in jax.tree.leaves(data)]
    arrays += [np.moveaxis(leaf, 0, -1) for leaf in jax.tree.leaves(stacked_data)]
    return BatchFunction(program, arrays)


@jit(static_argnames=("function", "tree"))
def _call_with_leaves(function: Callable[..., PyTree], tree: PyTreeDef, leaves: list[jax.Array]) -> PyTree:
    return function(*tree.unflatten(leaves))


@functools.lru_cache(_MAX_PROGRAM_COUNT)
def _translate_function(
    function: Callable[..., PyTree], tree: PyTreeDef, leaf_types: tuple[tuple[Shape, np.dtype], ...]
) -> _Program | None:
    traced = _call_with_leaves.trace(function, tree, [jax.ShapeDtypeStruct(*leaf_type) for leaf_type in leaf_types])
    graph = Translator()
    inputs = [graph.add_slot() for _ in leaf_types]
    try:
        output_slots = graph.add_jaxpr(traced.jaxpr, inputs)
        instructions = graph.find_live_instructions(output_slots)
    except UnsupportedError as error:
        _LOGGER.debug("%s is compiled: %s", function.__name__, error)
        return None
    # Freeing a large block raises glibc's threshold for returning memory, so that chunks cause no page faults.
    np.empty(32 * _CHUNK_ELEMENTS)
    item_slots = slice(len(inputs) - tree.children()[2].num_leaves, len(inputs))
    data_instructions, item_instructions, read_slots = split_instructions(
        instructions, inputs[item_slots], output_slots
    )
    live_slots = set(output_slots).union(*(instruction.inputs for instruction in instructions))
    data_slots = [slot for slot in read_slots if graph.constants[slot] is None]
    output_types, output_tree = jax.tree.flatten(traced.out_info)
    return _Program(
        [constant if slot in live_slots else None for slot, constant in enumerate(graph.constants)],
        [slot in live_slots for slot in inputs[: item_slots.start]],
        data_instructions,
        item_instructions,
        data_slots,
        item_slots,
        output_slots,
        output_types,
        output_tree,
        graph.has_loop,
    )


jax_util.register_cache(_translate_function, "copula_ppl.interpreter")  # For `jax.clear_caches`.
