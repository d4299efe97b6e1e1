"""NumPyro sites with named axes, which label the posterior and tell a guide which parameters belong together."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.primitives import _PYRO_STACK, apply_stack

type Axes = Mapping[str, int]
"""The name and the length of each axis of a site, in order."""

_TRACE_LOCK = threading.RLock()
"""Held while a model is traced, because NumPyro keeps one handler stack for all threads."""


def sample_standard_normal(name: str, axes: Axes) -> Array:
    """Sample the standard normal site behind the quantity `name`. The exported posterior omits it."""
    prior = dist.Normal(0.0, 1.0, validate_args=False).expand(tuple(axes.values()))
    with suspend_plates():
        return numpyro.sample(f"{name}_raw", prior, infer={"dims": tuple(axes), "noise": True})


def sample_log_normal(name: str, median: ArrayLike, log_scale: float, axes: Axes) -> Array:
    """Sample a positive quantity whose logarithm is normal with the standard deviation `log_scale`."""
    return record_deterministic(name, median * jnp.exp(log_scale * sample_standard_normal(name, axes)), *axes)


def record_deterministic(name: str, value: Array, *dims: str) -> Array:
    """Record a derived quantity, as `numpyro.deterministic` does, with the names of its axes."""
    message = {"type": "deterministic", "name": name, "value": value, "cond_indep_stack": [], "infer": {"dims": dims}}
    with suspend_plates():
        return apply_stack(message)["value"]


@contextmanager
def suspend_plates() -> Iterator[None]:
    """These sites have all their axes already, so a user's plate over the rows must not broadcast them."""
    handlers = list(_PYRO_STACK)
    _PYRO_STACK[:] = [handler for handler in handlers if not isinstance(handler, numpyro.plate)]
    try:
        yield
    finally:
        _PYRO_STACK[:] = handlers


@contextmanager
def isolate_trace() -> Iterator[None]:
    """Enter the scope in which a model is traced, one thread at a time, and hidden from the caller's handlers.

    Enter every NumPyro handler and call every NumPyro primitive inside it. The handler stack is restored on any exit.
    """
    with _TRACE_LOCK:
        outer_handlers = list(_PYRO_STACK)
        try:
            _PYRO_STACK.append(numpyro.handlers.block())
            yield
        finally:
            _PYRO_STACK[:] = outer_handlers


def is_latent(site: Mapping[str, Any]) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_standard_normal(site: Mapping[str, Any]) -> bool:
    return site.get("infer", {}).get("noise", False) and site["scale"] is None


def get_site_dims(site: Mapping[str, Any]) -> tuple[str | None, ...]:
    """Return the name of each axis of a traced `site`, declared or from its plates, or None where it has none."""
    shape = jnp.shape(site["value"])
    names: list[str | None] = [None] * len(shape)
    event_dim = len(site["fn"].event_shape) if site["type"] == "sample" else 0
    for frame in site["cond_indep_stack"]:
        axis = frame.dim - event_dim
        if -axis <= len(shape) and shape[axis] == frame.size:
            names[axis] = frame.name
    declared_names = site.get("infer", {}).get("dims", ())
    names[: len(declared_names)] = declared_names
    return tuple(names)
