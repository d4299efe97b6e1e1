"""XLA executables of flat arguments: compilation, loading, and the environment in which one is valid."""

import functools
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpyro
from jax._src import config as jax_config
from jax._src import stages
from jax._src.interpreters import pxla
from jax._src.lax.linalg import initialize_lapack
from jax._src.lib import xla_client
from jax.core import ShapedArray
from jax.sharding import make_single_device_sharding

from copula_ppl._runtime.executor import get_core_count
from copula_ppl._runtime.programs._code_state import VERSIONED_PACKAGES

type CallSignature = tuple[frozenset[int], bool]
"""The indices of the arguments that an executable reads, and whether its outputs are committed to its device."""

_IGNORED_SETTING_PREFIXES = (
    "jax_compilation_cache_",
    "jax_enable_compilation_cache",
    "jax_explain_cache_misses",
    "jax_log",
    "jax_persistent_cache_",
    "jax_pprint_",
    "jax_traceback_",
    "jax_default_device",  # The key has the device itself.
)
"""The JAX settings that cannot change a program. Every other one is part of its key, including any that is new."""

_EMPTY_CONTEXTS = ("abstract_mesh_context_manager", "axis_env_state")
"""The parts of JAX's trace context that are empty whenever a program is run through this module."""


@dataclass(frozen=True)
class Executable:
    """A compiled function of flat arguments, and the size of its serialisation."""

    run: jax.stages.Compiled
    uses_lapack: bool
    code_bytes: int

    def get_signature(self) -> CallSignature:
        unloaded = _get_unloaded_executable(self.run)
        return frozenset(unloaded.kept_var_idx), unloaded.committed


def compile_executable(traced: jax.stages.Traced) -> tuple[Executable, bytes | None]:
    """Return the executable of `traced`, and its machine code, or None if `load_executable` cannot restore it."""
    with jax_config.traceback_in_locations_limit(0):  # The locations would name the user's files and functions.
        lowered = traced.lower()
    compiled = lowered.compile()
    code = _serialize_executable(compiled)
    content = code or lowered.as_text().encode()
    return Executable(compiled, b"lapack_" in content, len(content)), code


def load_executable(
    code: bytes,
    signature: CallSignature,
    name: str,
    leaves: Sequence[Any],
    output_avals: Sequence[ShapedArray],
    device: jax.Device,
) -> Executable:
    """Return the executable that `compile_executable` serialised as `code`, for arguments of the types of `leaves`."""
    used_indices, is_committed = signature
    initialize_lapack()  # Otherwise only lowering does, and a call of LAPACK would crash.
    devices, sharding = xla_client.DeviceList((device,)), make_single_device_sharding(device)
    avals = list(map(jax.typeof, leaves))
    input_avals = [avals[index] for index in sorted(used_indices)]
    executable = pxla.UnloadedMeshExecutable(
        xla_executable=device.client.deserialize_executable(code, devices),
        device_list=devices,
        backend=device.client,
        input_avals=input_avals,
        input_shardings=[sharding] * len(input_avals),
        output_avals=output_avals,
        output_shardings=[sharding] * len(output_avals),
        committed=is_committed,
        name=f"jit({name})",
        unordered_effects=[],
        ordered_effects=[],
        keepalive=[],
        host_callbacks=[],
        kept_var_idx=used_indices,
        mut=None,
        xla_in_layouts=[None] * len(input_avals),
        dispatch_in_layouts=[None] * len(input_avals),
        xla_out_layouts=[None] * len(output_avals),
        all_args_info=None,
        pgle_profiler=None,
    ).load()
    arguments_info: Any = tuple(stages.ArgInfo(aval, False) for aval in avals), {}
    compiled = stages.Compiled(executable, [], arguments_info, jax.tree.structure([0] * len(output_avals)))
    return Executable(compiled, b"lapack_" in code, len(code))


def describe_environment(device: jax.Device) -> list[Any]:
    """Return everything besides the package's code and the arguments that a program for `device` depends on."""
    contexts = zip(jax_config.trace_context_names(), jax_config.trace_context(), strict=True)
    settings = [*jax.config.values.items(), *(item for item in contexts if item[0] not in _EMPTY_CONTEXTS)]
    return [
        [sys.version, sys.flags.optimize, *(sys.modules[name].__version__ for name in VERSIONED_PACKAGES)],
        [device.id, device.device_kind, device.client.platform_version, _compute_topology_fingerprint(device)],
        get_core_count(),  # XLA partitions operations among its threads when it compiles them.
        [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
        [item for item in settings if item[1] is not None and not item[0].startswith(_IGNORED_SETTING_PREFIXES)],
        get_numpyro_settings(),
    ]


def get_numpyro_settings() -> tuple[bool, bool]:
    return numpyro.distributions.Distribution._validate_args, numpyro.util._DISABLE_CONTROL_FLOW_PRIM


@functools.cache
def _compute_topology_fingerprint(device: jax.Device) -> int:
    """Return a hash of the hardware. For a CPU it covers the target triple, the model and the instruction sets."""
    return xla_client.get_topology_for_devices([device]).fingerprint()


def _get_unloaded_executable(compiled: Any) -> Any:
    return compiled._executable._unloaded_executable


def _serialize_executable(compiled: jax.stages.Compiled) -> bytes | None:
    """Return XLA's serialisation, or None if the program needs anything that `deserialize_program` does not restore."""
    unloaded = _get_unloaded_executable(compiled)
    has_host_state = unloaded.host_callbacks or unloaded.keepalive or unloaded.mut or compiled._params.const_args
    has_effects = unloaded.ordered_effects or unloaded.unordered_effects
    shardings = {*unloaded.input_shardings, *unloaded.output_shardings} - {
        make_single_device_sharding(unloaded.device_list[0])
    }
    if has_host_state or has_effects or shardings or any(unloaded.dispatch_in_layouts):
        return None
    try:
        return unloaded.backend.serialize_executable(unloaded.xla_executable)
    except jax.errors.JaxRuntimeError:  # A backend need not implement it.
        return None
