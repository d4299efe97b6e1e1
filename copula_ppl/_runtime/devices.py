"""The placement of JAX programs: on the host by default, and on the caller's accelerator if they are large.

Most programs are small steps between NumPy code, for which an accelerator's compilation, launches and transfers take
longer than the arithmetic. So the runtime scope makes the host the default device. A large program runs on the
accelerator because its arguments are committed to it, with `jax.device_put(arguments, accelerator)`.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import jax

ACCELERATOR_CHUNK_ELEMENTS = 2**22
"""The elements of one call on an accelerator: enough to occupy it, in intermediate arrays of 32 MiB."""

_ACCELERATOR: ContextVar[jax.Device | None] = ContextVar("accelerator", default=None)


def get_default_device() -> jax.Device:
    device = jax.config.jax_default_device
    return jax.local_devices(backend=device)[0] if device is None or isinstance(device, str) else device


def get_host_device() -> jax.Device | None:
    """Return the CPU device, or None if JAX's CPU backend is disabled."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def get_accelerator() -> jax.Device | None:
    """Return the device for large programs. It is None if the caller's default device is a CPU, and under a mesh."""
    return _ACCELERATOR.get()


def choose_accelerator_chunk_size(elements_per_item: int, max_size: int) -> int:
    """Return the items of one call on an accelerator: a power of two, or `max_size` if that is fewer."""
    return min(2 ** max(ACCELERATOR_CHUNK_ELEMENTS // max(elements_per_item, 1), 1).bit_length() // 2, max_size)


@contextlib.contextmanager
def use_devices(default_device: jax.Device | str | None, accelerator: jax.Device | None = None) -> Iterator[None]:
    """Enter a scope with JAX's `default_device`, in which `get_accelerator` returns `accelerator`."""
    token = _ACCELERATOR.set(accelerator)
    try:
        with jax.default_device(default_device):
            yield
    finally:
        _ACCELERATOR.reset(token)


def default_to_host() -> contextlib.AbstractContextManager[None]:
    """Return a scope in which a default device that is not a CPU becomes the accelerator, and the host the default."""
    device = get_default_device()
    return contextlib.nullcontext() if device.platform == "cpu" else use_devices(get_host_device() or device, device)
