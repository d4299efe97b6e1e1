"""A JSON encoding of a jaxpr, for an interpreter in another process.

Calls are inlined and unused equations are dropped. The decoded jaxpr computes the same values, but it lacks the custom
derivatives of the original, so it must not be differentiated.
"""

import base64
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core as jax_core
from jax._src.flattree import FlatTree
from jax._src.interpreters import mlir
from jax._src.random import prng
from jax._src.util import Either
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var

from copula_ppl._runtime.jaxprs import get_called_jaxpr
from copula_ppl._runtime.programs._encoding import Decoder, Encoder, Json, UnencodableError


class JaxprEncoder(Encoder):
    """Also encodes jaxprs, and the types of their equations' parameters."""

    def encode_value(self, value: Any) -> Json:
        match value:
            case Jaxpr():
                return ["jaxpr", *_FlatJaxpr(value).encode(self)]
            case Primitive() if _get_primitives().get(value.name) is value:
                return ["primitive", value.name]
            case jax_core.ShapedArray():
                return ["aval", *map(self.encode_value, (value.shape, value.dtype, value.weak_type))]
            case FlatTree() | Either():
                return self.encode_object(value)
            case prng.PRNGImpl() if prng.prngs.get(value.name) is value:
                return ["prng", value.name]
            case prng.KeyTy():
                return ["key_dtype", self.encode_value(value._impl)]
            case jax.NamedSharding() if value.mesh.empty:
                return None
        return super().encode_value(value)


class JaxprDecoder(Decoder):
    def decode_value(self, encoding: Json) -> Any:
        match encoding:
            case ["jaxpr", *parts]:
                return self._decode_jaxpr(*parts)
            case ["primitive", name]:
                return _get_primitives()[name]
            case ["aval", shape, dtype, is_weak]:
                return jax_core.ShapedArray(self.decode_value(shape), self.decode_value(dtype), weak_type=is_weak)
            case ["prng", name]:
                return prng.prngs[name]
            case ["key_dtype", implementation]:
                return prng.KeyTy(self.decode_value(implementation))
        return super().decode_value(encoding)

    def _decode_jaxpr(self, table: Json, values: Json, inputs: list[int], outputs: list[int], equations: Json) -> Jaxpr:
        items = list(map(self.decode_value, table))
        atoms: dict[int, Any] = {}
        for index, aval_index, content in values:
            aval = items[aval_index]
            if content is None:
                atoms[index] = Var(aval)
            else:
                atoms[index] = Literal(np.frombuffer(base64.b64decode(content), aval.dtype).reshape(aval.shape), aval)
        # One equation supplies the source and the context of all, which are slow to create.
        template = jax_core.new_jaxpr_eqn([], [], Primitive("template"), {}, jax_core.no_effects)
        decoded_equations = []
        for operation_index, operands, results in equations:
            primitive, parameters = items[operation_index]
            variables = [atoms[index] for index in operands], [atoms[index] for index in results]
            decoded_equations.append(
                JaxprEqn(*variables, primitive, dict(parameters), template.effects, template.source_info, template.ctx)
            )
        return Jaxpr(
            [],
            [atoms[index] for index in inputs],
            [atoms[index] for index in outputs],
            decoded_equations,
            debug_info=jax_core.DebugInfo("copula_ppl", "<stored>", None, None),
        )


class _FlatJaxpr:
    """A jaxpr with its calls inlined. Each variable and constant is an index into `avals`."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        if jaxpr.effects:
            raise UnencodableError(f"A jaxpr has the effects {jaxpr.effects}.")
        self.avals: list[Any] = []
        self.constants: dict[int, Any] = {}
        self.equations: list[tuple[JaxprEqn, list[int], list[int]]] = []
        self.inputs = list(map(self._add_variable, jaxpr.invars))
        self.outputs = self._add_jaxpr(jaxpr, self.inputs)

    def encode(self, encoder: JaxprEncoder) -> list[Json]:
        """Return the arguments of `JaxprDecoder._decode_jaxpr`. Each distinct type and operation is encoded once."""
        table: dict[Hashable, int] = {}
        used_indices = {*self.inputs, *self.outputs}
        equations = []
        for equation, operands, results in reversed(self.equations):
            if not used_indices.isdisjoint(results):
                used_indices.update(operands, results)
                operation = equation.primitive, tuple(equation.params.items())
                equations.append([table.setdefault(operation, len(table)), operands, results])
        values = [
            [index, table.setdefault(self.avals[index], len(table)), self._encode_constant(index)]
            for index in used_indices
        ]
        return [list(map(encoder.encode_value, table)), values, self.inputs, self.outputs, equations[::-1]]

    def _encode_constant(self, index: int) -> str | None:
        if index not in self.constants:
            return None
        return base64.b64encode(np.asarray(self.constants[index], self.avals[index].dtype).tobytes()).decode()

    def _add_variable(self, variable: Var | Literal) -> int:
        self.avals.append(variable.aval)
        return len(self.avals) - 1

    def _add_constant(self, variable: Var | Literal, value: Any) -> int:
        self.constants[len(self.avals)] = value
        return self._add_variable(variable)

    def _add_jaxpr(self, jaxpr: Jaxpr, inputs: Sequence[int]) -> list[int]:
        indices = dict(zip(jaxpr.invars, inputs, strict=True))
        indices.update(
            zip(jaxpr.constvars, map(self._add_constant, jaxpr.constvars, jaxpr.consts, strict=True), strict=True)
        )

        def get_index(atom: Var | Literal) -> int:
            return self._add_constant(atom, atom.val) if isinstance(atom, Literal) else indices[atom]

        for equation in jaxpr.eqns:
            operands = list(map(get_index, equation.invars))
            if (called_jaxpr := get_called_jaxpr(equation)) is not None:
                results = self._add_jaxpr(called_jaxpr, operands)
            else:
                results = list(map(self._add_variable, equation.outvars))
                self.equations.append((equation, operands, results))
            indices.update(zip(equation.outvars, results, strict=True))
        return list(map(get_index, jaxpr.outvars))


@functools.cache
def _get_primitives() -> dict[str, Primitive]:
    """Return JAX's primitives by name. It lists them only in its tables of lowering rules."""
    tables = [mlir._lowerings, *mlir._platform_specific_lowerings.values()]
    return {primitive.name: primitive for table in reversed(tables) for primitive in reversed(table)}
