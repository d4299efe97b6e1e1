"""Validation of arguments, with errors that name them."""

import contextlib
import math
import os
import sys
import traceback
from collections.abc import Collection
from numbers import Integral, Real
from pathlib import Path

import numpy as np

_FORWARDING_MODULES = ("sklearn.pipeline", "sklearn.utils")
"""The modules of scikit-learn that pass on the user's own arguments, and select no rows to score."""


def check_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}.")


def check_number(name: str, value: object, low: float = 0.0, high: float = np.inf, brackets: str = "()") -> None:
    """Raise a ValueError unless `value` is in the interval from `low` to `high`, with `brackets` such as "[)"."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        is_above = number >= low if brackets[0] == "[" else number > low
        is_below = number <= high if brackets[1] == "]" else number < high
        if is_above and is_below:
            return
    raise ValueError(f"{name} must be a number in {brackets[0]}{low:g}, {high:g}{brackets[1]}, got {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, got {value!r}.")


def get_memory_limit() -> int:
    """Return the bytes of memory of the machine or its container, or 64 GiB where the system does not say."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**36]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def check_result_size(name: str, *shape: int) -> None:
    """Raise a ValueError if the float64 result of the call `name`, of this `shape`, exceeds the memory."""
    shape = tuple(map(int, shape))
    if (nbytes := 8 * math.prod(shape)) > (memory_limit := get_memory_limit()):
        raise ValueError(
            f"The result of {name} would have the shape {shape} and take {nbytes / 2**30:,.1f} GiB, but there are only "
            f"{memory_limit / 2**30:,.1f} GiB of memory. Ask for less at a time, for example for fewer rows."
        )


def is_called_by_scikit_learn() -> bool:
    """Return whether a search, a cross-validation or another scikit-learn tool is on this thread's call stack.

    scikit-learn calls a scorer exactly as a user does, so the arguments cannot tell the two apart. Its parallel workers
    call the scorer from its own modules too, and a wrapper around the scorer only adds frames.
    """
    module_names = (frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(name.startswith("sklearn.") and not name.startswith(_FORWARDING_MODULES) for name in module_names)
