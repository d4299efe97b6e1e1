"""A straight-line program of NumPy calls, which evaluates a jaxpr for a batch of arguments.

Every array has the shape of its jaxpr variable, followed by a batch axis. Any axis may have length 1 in place of its
full length, and then broadcasts. Large arrays are in Fortran order, so that NumPy's inner loops run over the rows.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

type Slot = int
"""The index of a value in a `Graph`."""

type Shape = tuple[int, ...]


class Instruction(NamedTuple):
    """Store `function(*inputs)` in the slot `output`, and then release `dead_slots`."""

    function: Callable[..., Any]
    inputs: tuple[Slot, ...]
    output: Slot
    dead_slots: tuple[Slot, ...] = ()


class UnsupportedError(NotImplementedError):
    """A jaxpr has a primitive, a parameter or a dtype that the interpreter does not implement."""


class Graph:
    """Instructions in single static assignment form.

    Attributes
    ----------
    constants
        For each slot, its constant array, or None.
    instructions
        The instruction that computes each of the other slots, apart from the inputs, in the order of execution.
    unsupported_reasons
        For each slot that no instruction can compute, the reason. It matters only if an output depends on the slot.
    has_loop
        Whether an instruction is a `while` loop.
    """

    def __init__(self) -> None:
        self.constants: list[Any] = []
        self.instructions: dict[Slot, Instruction] = {}
        self.unsupported_reasons: dict[Slot, str] = {}
        self.has_loop = False

    def add_slot(self, constant: Any = None) -> Slot:
        self.constants.append(constant)
        return len(self.constants) - 1

    def add_call(self, function: Callable[..., Any], *inputs: Slot) -> Slot:
        """Append `function(*inputs)`, or evaluate it if `inputs` are constant. Return the slot of its result."""
        arguments = [self.constants[slot] for slot in inputs]
        if all(argument is not None for argument in arguments):
            with np.errstate(all="ignore"):
                return self.add_slot(function(*arguments))
        output = self.add_slot()
        self.instructions[output] = Instruction(function, inputs, output)
        return output

    def find_live_instructions(self, outputs: Sequence[Slot]) -> list[Instruction]:
        """Return the instructions that `outputs` depend on, or raise an UnsupportedError."""
        live_slots = set(outputs)
        live_instructions = []
        for instruction in reversed(self.instructions.values()):
            if instruction.output in live_slots:
                live_slots.update(instruction.inputs)
                live_instructions.append(instruction)
        for slot in live_slots.intersection(self.unsupported_reasons):
            raise UnsupportedError(self.unsupported_reasons[slot])
        return live_instructions[::-1]


def split_instructions(
    instructions: Sequence[Instruction], varying_slots: Collection[Slot], outputs: Collection[Slot]
) -> tuple[list[Instruction], list[Instruction], set[Slot]]:
    """Return the instructions that are invariant in `varying_slots`, the others, and the invariant slots they read.

    The last include any invariant `outputs`.
    """
    varying_slots = set(varying_slots)
    invariant_instructions = []
    varying_instructions = []
    for instruction in instructions:
        if varying_slots.isdisjoint(instruction.inputs):
            invariant_instructions.append(instruction)
        else:
            varying_slots.add(instruction.output)
            varying_instructions.append(instruction)
    read_slots = set(outputs).union(*(instruction.inputs for instruction in varying_instructions)) - varying_slots
    return (
        mark_dead_slots(invariant_instructions, read_slots),
        mark_dead_slots(varying_instructions, read_slots.union(outputs)),
        read_slots,
    )


def mark_dead_slots(instructions: Sequence[Instruction], retained_slots: Collection[Slot]) -> list[Instruction]:
    """Return `instructions` such that each value, apart from `retained_slots`, is released after its last use."""
    used_slots = set(retained_slots)
    marked_instructions = []
    for instruction in reversed(instructions):
        marked_instructions.append(instruction._replace(dead_slots=tuple(set(instruction.inputs) - used_slots)))
        used_slots.update(instruction.inputs)
    return marked_instructions[::-1]


@np.errstate(all="ignore")
def run_instructions(instructions: Sequence[Instruction], values: list[Any]) -> None:
    """Execute `instructions` in place on `values`, which has an entry for each slot."""
    get_value = values.__getitem__
    for function, inputs, output, dead_slots in instructions:
        values[output] = function(*map(get_value, inputs))
        for slot in dead_slots:
            values[slot] = None


def expand_array(array: np.ndarray, shape: Shape) -> np.ndarray:
    """Return a view of `array` with the full `shape` before its batch axis."""
    return array if array.shape[:-1] == shape else np.broadcast_to(array, (*shape, array.shape[-1]))


def get_batch_size(*arrays: np.ndarray) -> int:
    return max(array.shape[-1] for array in arrays)
