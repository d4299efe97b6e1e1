"""The translation of a jaxpr to a `Graph`: calls are inlined, and equal equations are computed once."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from copula_ppl._runtime.interpreter._arrays import ARRAY_RULES, Rule, assemble_array, get_dtype, get_shape
from copula_ppl._runtime.interpreter._elementwise import get_elementwise_function, select_case
from copula_ppl._runtime.interpreter._graph import (
    Graph,
    Slot,
    UnsupportedError,
    expand_array,
    mark_dead_slots,
    run_instructions,
)
from copula_ppl._runtime.interpreter._indexing import INDEXING_RULES
from copula_ppl._runtime.jaxprs import get_called_jaxpr

_MAX_SCAN_LENGTH = 32
"""A `scan` is unrolled. A longer one, such as a filter over time, has too many small steps to interpret."""

_MAX_SHARED_CONSTANT_SIZE = 1024
"""Equal constants up to this size share a slot, so that equal expressions of them are computed once."""

_IDENTITY_PRIMITIVES = frozenset({"convert_element_type", "copy", "name", "stop_gradient"})
"""These return their operand, if the result has its dtype."""

_DTYPES = frozenset(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"]))


class Translator(Graph):
    """A graph to which jaxprs can be appended."""

    def __init__(self) -> None:
        super().__init__()
        self._slots_by_expression: dict[Hashable, list[Slot]] = {}

    def add_jaxpr(self, jaxpr: Jaxpr, inputs: Sequence[Slot]) -> list[Slot]:
        """Append `jaxpr` applied to `inputs`, and return the slots of its outputs."""
        if jaxpr.effects:
            raise UnsupportedError(f"The jaxpr has the effects {jaxpr.effects}.")
        slots = dict(zip(jaxpr.invars, inputs, strict=True))
        slots.update(
            zip(jaxpr.constvars, map(self._add_constant, jaxpr.constvars, jaxpr.consts, strict=True), strict=True)
        )

        def get_slot(variable: Any) -> Slot:
            return self._add_constant(variable, variable.val) if isinstance(variable, Literal) else slots[variable]

        for equation in jaxpr.eqns:
            outputs = self._add_equation(equation, list(map(get_slot, equation.invars)))
            slots.update(zip(equation.outvars, outputs, strict=True))
        return list(map(get_slot, jaxpr.outvars))

    def _add_constant(self, variable: Any, value: Any) -> Slot:
        if get_dtype(variable) not in _DTYPES:
            return self._add_unsupported(f"A constant has the dtype {get_dtype(variable)}.")
        # A copy, because a jaxpr may share a constant with a user's mutable array.
        array = np.array(value, get_dtype(variable), order="F")[..., None]
        if array.size > _MAX_SHARED_CONSTANT_SIZE:
            return self.add_slot(array)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._slots_by_expression:
            self._slots_by_expression[key] = [self.add_slot(array)]
        return self._slots_by_expression[key][0]

    def _add_unsupported(self, reason: str) -> Slot:
        slot = self.add_slot()
        self.unsupported_reasons[slot] = reason
        return slot

    def _add_equation(self, equation: JaxprEqn, inputs: list[Slot]) -> list[Slot]:
        name = equation.primitive.name
        if (called_jaxpr := get_called_jaxpr(equation)) is not None:
            return self.add_jaxpr(called_jaxpr, inputs)
        if name in _IDENTITY_PRIMITIVES and get_dtype(equation.invars[0]) == get_dtype(equation.outvars[0]):
            return inputs
        # Broadcasting shares one slot between variables of different shapes.
        key = name, *inputs, *map(get_shape, equation.invars), *equation.params.items()
        try:
            if key not in self._slots_by_expression:
                self._slots_by_expression[key] = self._apply_rule(equation, inputs)
            return self._slots_by_expression[key]
        except (UnsupportedError, TypeError) as error:  # A TypeError means that a parameter is not hashable.
            return [self._add_unsupported(str(error))] * len(equation.outvars)

    def _apply_rule(self, equation: JaxprEqn, inputs: list[Slot]) -> list[Slot]:
        name = equation.primitive.name
        variables = (*equation.invars, *equation.outvars)
        if not all(getattr(variable.aval, "dtype", None) in _DTYPES for variable in variables):
            raise UnsupportedError(f"The primitive {name!r} has an operand or a result that is not a real array.")
        if name not in _RULES:
            return [self.add_call(get_elementwise_function(equation), *inputs)]
        outputs = _RULES[name](self, equation, *inputs)
        return outputs if isinstance(outputs, list) else [outputs]


def _create_jaxpr_evaluator(jaxpr: Jaxpr) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    """Return a function that evaluates `jaxpr`, for a branch or the body of a loop."""
    graph = Translator()
    inputs = [graph.add_slot() for _ in jaxpr.invars]
    outputs = graph.add_jaxpr(jaxpr, inputs)
    instructions = mark_dead_slots(graph.find_live_instructions(outputs), outputs)
    constants = graph.constants[len(inputs) :]

    def evaluate_jaxpr(arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = [*arguments, *constants]
        run_instructions(instructions, values)
        return [values[slot] for slot in outputs]

    return evaluate_jaxpr


def _add_results(graph: Graph, equation: JaxprEqn, function: Callable[..., Any], *inputs: Slot) -> list[Slot]:
    slot = graph.add_call(function, *inputs)
    return [graph.add_call(itemgetter(index), slot) for index in range(len(equation.outvars))]


def _translate_while(graph: Graph, equation: JaxprEqn, *slots: Slot) -> list[Slot]:
    parameters = equation.params
    graph.has_loop = True
    # Under `vmap`, the condition has the leading axes of every variable of the state.
    rank = len(get_shape(parameters["cond_jaxpr"].outvars[0]))
    mask_indices = [(..., *[None] * (len(get_shape(output)) - rank), slice(None)) for output in equation.outvars]
    evaluate_condition = _create_jaxpr_evaluator(parameters["cond_jaxpr"])
    evaluate_body = _create_jaxpr_evaluator(parameters["body_jaxpr"])
    body_start = parameters["cond_nconsts"]
    state_start = body_start + parameters["body_nconsts"]

    def run_loop(*arguments: np.ndarray) -> Sequence[np.ndarray]:
        state: Sequence[np.ndarray] = arguments[state_start:]
        while (active_mask := evaluate_condition([*arguments[:body_start], *state])[0]).any():
            next_state = evaluate_body([*arguments[body_start:state_start], *state])
            state = list(
                map(select_case, (active_mask[index] for index in mask_indices), state, next_state, strict=True)
            )
        return state

    return _add_results(graph, equation, run_loop, *slots)


def _translate_cond(graph: Graph, equation: JaxprEqn, *slots: Slot) -> list[Slot]:
    branches = list(map(_create_jaxpr_evaluator, equation.params["branches"]))

    def run_branches(index: np.ndarray, *arguments: np.ndarray) -> Sequence[np.ndarray]:
        branch_indices, case_indices = np.unique(np.clip(index, 0, len(branches) - 1), return_inverse=True)
        results = [branches[branch_index](arguments) for branch_index in branch_indices]
        return results[0] if len(results) == 1 else list(map(partial(select_case, case_indices), *results, strict=True))

    return _add_results(graph, equation, run_branches, *slots)


def _translate_scan(graph: Translator, equation: JaxprEqn, *slots: Slot) -> list[Slot]:
    parameters = equation.params
    length = parameters["length"]
    if not 0 < length <= _MAX_SCAN_LENGTH:
        raise UnsupportedError(f"A scan has the length {length}.")
    constants, state, sequences = map(list, parameters["ft_in"].update(slots).unpack())
    sequence_shapes = [get_shape(variable) for variable in equation.invars[len(constants) + len(state) :]]
    indices = range(length)[:: -1 if parameters["reverse"] else 1]
    step_outputs = []
    for index in indices:
        items = [
            graph.add_call(lambda x, shape=shape, index=index: expand_array(x, shape)[index], slot)
            for slot, shape in zip(sequences, sequence_shapes, strict=True)
        ]
        outputs = graph.add_jaxpr(parameters["jaxpr"], [*constants, *state, *items])
        state = outputs[: len(state)]
        step_outputs.append(outputs[len(state) :])
    return state + [
        graph.add_call(partial(assemble_array, get_shape(variable), get_dtype(variable), indices), *parts)
        for variable, *parts in zip(equation.outvars[len(state) :], *step_outputs, strict=True)
    ]


_RULES: dict[str, Rule] = {
    **ARRAY_RULES,
    **INDEXING_RULES,
    "cond": _translate_cond,
    "scan": _translate_scan,
    "while": _translate_while,
}
