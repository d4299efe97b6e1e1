"""The dispatch of a jitted function: to the memory cache, then to the disk cache, and then to the compiler."""

import contextlib
import functools
import hashlib
import inspect
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import MethodType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import config as jax_config
from jax._src import core as jax_core
from jax._src import util as jax_util
from jax._src.array import ArrayImpl
from jax.sharding import make_single_device_sharding
from jax.tree_util import PyTreeDef

from copula_ppl._runtime.devices import get_default_device
from copula_ppl._runtime.executor import PyTree
from copula_ppl._runtime.programs._code_state import MODIFICATION_SEEN, check_code_state
from copula_ppl._runtime.programs._disk_cache import open_disk_cache
from copula_ppl._runtime.programs._encoding import Encoder, UnencodableError
from copula_ppl._runtime.programs._executables import describe_environment, get_numpyro_settings
from copula_ppl._runtime.programs._memory_cache import MemoryCache
from copula_ppl._runtime.programs._program import (
    ArrayType,
    Program,
    Stage,
    build_program,
    deserialize_program,
    serialize_program,
)
from copula_ppl._runtime.scope import is_in_runtime_scope

MEMORY_CACHE = MemoryCache()
jax_util.register_cache(MEMORY_CACHE, "copula_ppl")

_LOGGER = logging.getLogger("copula_ppl.cache")

_IS_BUILDING: ContextVar[bool] = ContextVar("is_building", default=False)


class _Signature(NamedTuple):
    """Everything in a call that selects its program.

    Attributes
    ----------
    static_arguments
        The position or keyword, and the value, of each static argument.
    argument_tree
        The structure of the positional and keyword arguments, with None for the static ones.
    committed_device
        The device that an argument is committed to, if any.
    """

    stage: Stage
    static_arguments: tuple[tuple[int | str, Any], ...]
    argument_tree: PyTreeDef
    leaf_types: tuple[ArrayType, ...]
    committed_device: jax.Device | None


class JittedFunction:
    """The result of `jit`. It uses `jax.jit` in a transformation, on several devices or outside the runtime scope."""

    def __init__(
        self,
        function: Callable[..., Any],
        static_argnums: int | Sequence[int] = (),
        static_argnames: str | Sequence[str] = (),
        compiler_options: dict[str, Any] | None = None,
        inline: bool = False,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = getattr(function, "__name__", "function")
        self._options: dict[str, Any] = {"compiler_options": compiler_options}
        positions = {static_argnums} if isinstance(static_argnums, int) else set(static_argnums)
        names = {static_argnames} if isinstance(static_argnames, str) else set(static_argnames)
        if positions or names:
            for position, parameter in enumerate(inspect.signature(function).parameters.values()):
                if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and (
                    position in positions or parameter.name in names
                ):
                    positions.add(position)
                    names.add(parameter.name)
        self._static_positions, self._static_names = sorted(positions), sorted(names)

        @functools.wraps(function)
        def trace_function(*args: Any, **kwargs: Any) -> Any:
            if not _IS_BUILDING.get() and not MODIFICATION_SEEN.is_set():
                check_code_state()  # JAX keeps this trace, and a stored program may later include it.
            return function(*args, **kwargs)

        self._jax_function = jax.jit(
            trace_function,
            static_argnums=self._static_positions,
            static_argnames=self._static_names,
            inline=inline,
            **self._options,
        )
        self.lower = self._jax_function.lower

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        program, leaves = self._find_program("executable", args, kwargs)
        if program is None or program.executable is None:
            return self._jax_function(*args, **kwargs)
        return program.out_tree.unflatten(program.executable.run(*leaves))

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        return vars(self)["__qualname__"]

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """Return the outputs with a `jax.ShapeDtypeStruct` for each array, without compiling."""
        return (self._find_program("shapes", args, kwargs)[0] or self._jax_function.trace(*args, **kwargs)).out_info

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        """Return an object with the `jaxpr`, `out_tree` and `out_info` of a call, which is cached only on disk.

        The jaxpr may be evaluated, but not differentiated.
        """
        return self._find_program("jaxpr", args, kwargs)[0] or self._jax_function.trace(*args, **kwargs)

    def uses_lapack(self, *args: Any, **kwargs: Any) -> bool:
        """Compile the program of these arguments, and return whether it calls LAPACK. See `Executor.map_local`."""
        program, _ = self._find_program("executable", args, kwargs)
        if program is None or program.executable is None:
            return "lapack_" in self.lower(*args, **kwargs).as_text()
        return program.executable.uses_lapack

    def _find_program(self, stage: Stage, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Program | None, list]:
        """Return the program of a call, or None if the call is left to `jax.jit`, and its flat arguments."""
        if not (is_in_runtime_scope() and jax_core.trace_state_clean() and _has_plain_context()):
            return None, []
        args, kwargs = list(args), dict(kwargs)
        static_arguments: list[tuple[int | str, Any]] = []
        for position in self._static_positions:
            if position < len(args):
                static_arguments.append((position, args[position]))
                args[position] = None
        static_arguments += [(name, kwargs.pop(name)) for name in self._static_names if name in kwargs]
        leaves, argument_tree = jax.tree.flatten((args, kwargs))
        if (description := _describe_leaves(leaves, allow_abstract=stage != "executable")) is None:
            return None, []
        signature = _Signature(stage, tuple(static_arguments), argument_tree, *description)
        if stage == "jaxpr":  # A jaxpr keeps JAX's caches of its transformations alive, and is translated only once.
            return self._load_or_build(signature, leaves), leaves
        static_types = tuple(type(value) for _, value in static_arguments)  # 1, 1.0 and True are equal.
        key: Any = (self, signature, static_types, jax_config.trace_context(), get_numpyro_settings())
        return MEMORY_CACHE.get_or_build(key, lambda: self._load_or_build(signature, leaves)), leaves

    def _load_or_build(self, signature: _Signature, leaves: list[Any]) -> Program:
        disk_cache, code_state = open_disk_cache(), check_code_state()
        if disk_cache is None or code_state is None:
            return self._build_program(signature, leaves)[0]
        device = signature.committed_device or get_default_device()
        key, strings = None, set[str]()
        with self._suppress_errors("was not loaded"):
            key, strings = self._compute_key(signature, device, *code_state)
            if (payload := disk_cache.read_entry(key)) is not None:
                program = deserialize_program(payload, self._name, leaves, device, strings)
                _LOGGER.debug("%s was loaded.", self._name)
                return program
        if key is None or MODIFICATION_SEEN.is_set():
            return self._build_program(signature, leaves)[0]
        # XLA would serialise an executable that came from JAX's own disk cache without its machine code.
        with jax_config.enable_compilation_cache(False):
            program, code = self._build_program(signature, leaves)
        check_code_state()  # Another thread may have modified the code during the trace.
        with self._suppress_errors("was not stored"):
            if code is None or MODIFICATION_SEEN.is_set():
                raise UnencodableError("The program depends on the state of this process.")
            disk_cache.write_entry(key, serialize_program(program, code, strings))
        return program

    def _compute_key(
        self, signature: _Signature, device: jax.Device, source_digest: str, user_names: frozenset[str]
    ) -> tuple[bytes, set[str]]:
        """Return the disk cache's key, and the strings in the arguments. Raise an UnencodableError if it has none."""
        encoder = Encoder()
        arguments = encoder.encode_value((signature.static_arguments, signature.argument_tree))
        if not encoder.strings.isdisjoint(user_names):
            raise UnencodableError("An argument names a class that the user has registered.")
        leaf_types = [(shape, str(dtype), is_weak) for shape, dtype, is_weak in signature.leaf_types]
        flags = (signature.stage, signature.committed_device is not None)
        context = Encoder().encode_value((self._function, self._options, flags, describe_environment(device)))
        return hashlib.sha256(
            json.dumps([source_digest, context, arguments, leaf_types]).encode()
        ).digest(), encoder.strings

    def _build_program(self, signature: _Signature, leaves: list[Any]) -> tuple[Program, bytes | None]:
        def call_function(tracers: Sequence[Any]) -> PyTree:
            args, kwargs = signature.argument_tree.unflatten(tracers)
            for parameter, value in signature.static_arguments:
                (args if isinstance(parameter, int) else kwargs)[parameter] = value
            return self._function(*args, **kwargs)

        _LOGGER.debug("%s is being %s.", self._name, "compiled" if signature.stage == "executable" else "traced")
        token = _IS_BUILDING.set(True)
        try:
            return build_program(call_function, self._name, leaves, signature.stage, self._options)
        finally:
            _IS_BUILDING.reset(token)

    @contextlib.contextmanager
    def _suppress_errors(self, consequence: str) -> Iterator[None]:
        """Log any error of the disk cache, which a call must survive because it can compile instead."""
        try:
            yield
        except Exception as error:
            _LOGGER.debug("%s %s: %r", self._name, consequence, error)


def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Compile a module-level `function`, as `jax.jit` does. Use it as `@jit` or `@jit(static_argnames=...)`.

    A program is reused by another process only if its static arguments and the static fields of its pytrees are
    plain values, or the package's dataclasses, settings and module-level functions. Pass no closure, pass every value
    that depends on the data as an array, and let the trace read no state besides its arguments and constants.

    `function.eval_shape(...)` and `function.trace(...)` are reused too, unlike `jax.eval_shape` and `jax.make_jaxpr`.
    To find metadata by tracing, return it as a frozen dataclass with `jax.tree_util.register_static`, not through a
    side effect. An eager `jax.numpy` or `jax.random` call compiles in every process, so use NumPy outside `jit`.

    The options are `static_argnums`, `static_argnames`, `compiler_options` and `inline`.
    """
    return functools.partial(jit, **options) if function is None else JittedFunction(function, **options)


def _has_plain_context() -> bool:
    """Return whether the package's own code has left jit enabled and has set no mesh."""
    return not jax_config.disable_jit.value and jax.sharding.get_abstract_mesh().empty


def _describe_leaves(
    leaves: list[Any], *, allow_abstract: bool
) -> tuple[tuple[ArrayType, ...], jax.Device | None] | None:
    """Return the types of `leaves` and the device they are committed to, or None unless they are arrays on one."""
    leaf_types, shardings = [], set()
    for leaf in leaves:
        if type(leaf) is np.ndarray:
            leaf_types.append((leaf.shape, leaf.dtype, False))
            continue
        if type(leaf) is ArrayImpl or isinstance(leaf, jax.Array):
            if isinstance(leaf, jax.core.Tracer):
                return None
            if leaf.committed:
                shardings.add(leaf.sharding)
            aval = leaf.aval
        elif isinstance(leaf, int | float | np.number | np.bool) or (allow_abstract and _is_unsharded_struct(leaf)):
            aval = jax_core.shaped_abstractify(leaf)
        else:
            return None
        leaf_types.append((aval.shape, aval.dtype, aval.weak_type))
    if not shardings:
        return tuple(leaf_types), None
    device = next(iter(next(iter(shardings)).device_set))
    return (tuple(leaf_types), device) if shardings == {make_single_device_sharding(device)} else None


def _is_unsharded_struct(leaf: object) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct) and leaf.sharding is None
