"""The JAX, NumPy and BLAS settings under which the package computes, whatever the caller's are."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax._src.config import config_states  # Several of these settings have no public context manager.

from copula_ppl._runtime.blas import limit_blas_threads
from copula_ppl._runtime.devices import default_to_host
from copula_ppl._runtime.fork import check_not_forked

_JAX_SETTINGS: dict[str, bool | int | str | None] = {
    "jax_enable_x64": True,
    # An executable may otherwise alias a NumPy array that a user's function reads, and so follow its mutations.
    "jax_embedded_constants_max_bytes": -1,
    # The rest are JAX's defaults. First, checks that reject valid programs of ours.
    "jax_numpy_dtype_promotion": "standard",
    "jax_numpy_rank_promotion": "allow",
    "jax_debug_nans": False,
    "jax_debug_infs": False,
    "jax_allowed_constants_max_bytes": -1,
    "jax_check_tracer_leaks": False,
    "jax_check_static_indices": False,
    "jax_debug_key_reuse": False,
    "jax_legacy_prng_key": "allow",
    "jax_error_checking_behavior_nan": "ignore",
    "jax_error_checking_behavior_divide": "ignore",
    "jax_error_checking_behavior_oob": "ignore",
    # Tracing.
    "jax_disable_jit": False,
    "eager_constant_folding": False,
    # Random streams.
    "jax_default_prng_impl": "threefry2x32",
    "jax_enable_custom_prng": False,
    "jax_threefry_partitionable": True,
    "jax_random_seed_offset": 0,
    "jax_random_normal_mode": "low",
    "jax_legacy_random_uniform": True,
    "jax_high_dynamic_range_gumbel": False,
    # Rounding.
    "jax_default_matmul_precision": None,
    "jax_softmax_custom_jvp": True,
    "jax_accurate_erf_inv": True,
    "jax_accurate_logistic": False,
    "jax_tanh_sech_jvp": False,
    "jax_cpu_flush_subnormals": True,
}

_JAX_STATES = [
    (config_states[name], config_states[name](value).new_val)
    for name, value in _JAX_SETTINGS.items()
    if name in config_states  # A JAX release may retire a setting.
]
"""Each setting with its parsed value. They are swapped directly, because their context managers are slower, and
leaving `jax.debug_nans(False)` disables a global NaN check for the rest of the thread's life."""

_NUMPY_ERROR_DEFAULTS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}


class _ThreadState(threading.local):
    is_in_scope = False


_THREAD_STATE = _ThreadState()


def is_in_runtime_scope() -> bool:
    return _THREAD_STATE.is_in_scope


def _set_local_values(values: list[object]) -> None:
    for (state, _), value in zip(_JAX_STATES, values, strict=True):
        state.set_local(value)


@contextlib.contextmanager
def enter_runtime_scope() -> Iterator[None]:
    """Enter float64, one BLAS thread and otherwise default settings, on the host. Logging stays the caller's.

    BLAS gets one thread because the matrices are small, the executor has its own threads, and idle BLAS threads spin.

    Raises
    ------
    RuntimeError
        If this process was forked after JAX started.
    """
    check_not_forked()
    if _THREAD_STATE.is_in_scope:
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.callback(_set_local_values, [state.get_local() for state, _ in _JAX_STATES])
        _set_local_values([value for _, value in _JAX_STATES])
        stack.enter_context(limit_blas_threads())
        stack.enter_context(default_to_host())
        stack.enter_context(jax.transfer_guard("allow"))
        if not jax.sharding.get_abstract_mesh().empty:
            stack.enter_context(jax.set_mesh(None))
        modes = {kind: _NUMPY_ERROR_DEFAULTS[kind] for kind, mode in np.geterr().items() if mode != "ignore"}
        stack.enter_context(np.errstate(**modes))
        stack.callback(setattr, _THREAD_STATE, "is_in_scope", False)
        _THREAD_STATE.is_in_scope = True
        yield


def run_in_runtime_scope[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` so that it runs inside `enter_runtime_scope`."""

    @functools.wraps(function)
    def call_in_scope(*args: P.args, **kwargs: P.kwargs) -> T:
        with enter_runtime_scope():
            return function(*args, **kwargs)

    return call_in_scope
