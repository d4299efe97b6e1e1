"""The result of tracing a function of flat arguments, and its conversion to and from an entry of the disk cache.

An entry is a line of JSON followed by any machine code. JAX's `serialize_executable` is not used, because it needs
pickle and cannot store the structure of the outputs.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.tree_util import PyTreeDef

from copula_ppl._runtime.executor import PyTree
from copula_ppl._runtime.programs._encoding import Decoder, Encoder, UnencodableError
from copula_ppl._runtime.programs._executables import Executable, compile_executable, load_executable
from copula_ppl._runtime.programs._jaxprs import JaxprDecoder, JaxprEncoder

type ArrayType = tuple[tuple[int, ...], np.dtype, bool]
"""The shape, the dtype and whether the type is weak."""

type Stage = Literal["shapes", "jaxpr", "executable"]
"""What a program holds besides the structure of its outputs."""

_MEMORY_PER_CODE_BYTE = 8
"""The approximate resident bytes of a loaded executable for each serialised byte."""


@dataclass(frozen=True)
class Program:
    """A traced function. `jaxpr`, `out_tree` and `out_info` are as in `jax.stages.Traced`."""

    out_tree: PyTreeDef
    output_types: tuple[ArrayType, ...]
    jaxpr: Jaxpr | None = None
    executable: Executable | None = None

    @property
    def out_info(self) -> PyTree:
        return self.out_tree.unflatten(
            jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak) for shape, dtype, is_weak in self.output_types
        )

    def estimate_memory_bytes(self) -> int:
        return 0 if self.executable is None else _MEMORY_PER_CODE_BYTE * self.executable.code_bytes


def build_program(
    function: Callable[[Sequence[Any]], PyTree],
    name: str,
    leaves: Sequence[Any],
    stage: Stage,
    options: Mapping[str, Any],
) -> tuple[Program, bytes | None]:
    """Take `function` of `leaves` to `stage`, with the `options` of `jax.jit`.

    JAX's caches of the trace and the executable hold the flat function weakly, so they end with the result.

    Returns
    -------
    The program, and its machine code: empty if it is not compiled, and None if another process cannot load it.
    """
    output_trees = []

    def run_flat(*tracers: Any) -> list[Any]:
        output_leaves, output_tree = jax.tree.flatten(function(tracers))
        output_trees.append(output_tree)
        return output_leaves

    run_flat.__name__ = run_flat.__qualname__ = name
    traced = jax.jit(run_flat, **options).trace(*leaves)
    program = Program(output_trees[0], tuple((info.shape, info.dtype, info.weak_type) for info in traced.out_info))
    if stage != "executable":
        return replace(program, jaxpr=traced.jaxpr if stage == "jaxpr" else None), b""
    executable, code = compile_executable(traced)
    return replace(program, executable=executable), code


def serialize_program(program: Program, code: bytes, hidden_strings: Iterable[str]) -> bytes:
    """Return the bytes that `deserialize_program` reads, in which no string of the outputs has a hidden string.

    Raises
    ------
    UnencodableError
        If the program cannot be rebuilt.
    """
    tree_encoding = Encoder(hidden_strings).encode_value(program.out_tree)
    if Encoder(hidden_strings).encode_value(Decoder(hidden_strings).decode_value(tree_encoding)) != tree_encoding:
        raise UnencodableError("The structure of the outputs changes when it is decoded.")
    signature = program.executable and program.executable.get_signature()
    header = [tree_encoding, JaxprEncoder().encode_value((program.output_types, program.jaxpr, signature))]
    return json.dumps(header, separators=(",", ":")).encode() + b"\n" + code


def deserialize_program(
    payload: bytes, name: str, leaves: Sequence[Any], device: jax.Device, hidden_strings: Iterable[str]
) -> Program:
    """Load the program of `leaves` on `device`, without tracing, lowering or compiling."""
    header, _, code = payload.partition(b"\n")
    tree_encoding, encoding = json.loads(header)
    output_types, jaxpr, signature = JaxprDecoder().decode_value(encoding)
    output_avals = [jax.core.ShapedArray(shape, dtype, weak_type=is_weak) for shape, dtype, is_weak in output_types]
    executable = signature and load_executable(code, signature, name, leaves, output_avals, device)
    return Program(Decoder(hidden_strings).decode_value(tree_encoding), output_types, jaxpr, executable)
