"""A digest of the source that traces run, and detection of changes to that code after it was imported.

A stored program is valid only for the code on disk. Monkeypatching, reloading a module, or registering a rule for a
built-in class changes what a trace computes without changing any file, so each of them suspends the disk cache.
"""

import hashlib
import operator
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpyro.distributions

HASHED_PACKAGES = ("copula_ppl", "numpyro")
"""The packages whose source files and live namespaces are both covered."""

VERSIONED_PACKAGES = ("jax", "jaxlib", "numpy", "scipy")
"""The packages that are covered by their versions."""

_INDIRECT_DEPENDENCIES = ("ml_dtypes", "multipledispatch", "opt_einsum", "tqdm", "typing_extensions")

_WATCHED_JAX_MODULES = ("lax", "nn", "numpy", "numpy.linalg", "random", "scipy.linalg", "scipy.special")

_NUMPYRO_SWITCHES = {"_VALIDATION_ENABLED", "_validate_args", "_DISABLE_CONTROL_FLOW_PRIM"}
"""NumPyro's settings, which are part of a program's key instead."""

_IMPORT_START_NS = time.time_ns()

_MISSING = object()

type Registry = Mapping[Any, Any]

_registry_getters: list[Callable[[], Registry]] = []


class CodeState(NamedTuple):
    """Unmodified code.

    Attributes
    ----------
    source_digest
        A hash of the source files of `HASHED_PACKAGES`.
    user_names
        The strings that the user has added to a registry. A trace that is given one may run the user's code.
    """

    source_digest: str
    user_names: frozenset[str]


@dataclass
class _Snapshot:
    """Each live namespace and registry, with its shallow copy from the end of the package's import."""

    source_digest: str
    namespaces: list[tuple[Mapping[str, Any], dict[str, Any]]]
    registries: list[tuple[Callable[[], Registry], dict[Any, Any]]]

    def has_modified_namespace(self) -> bool:
        return any(
            _is_namespace_modified(live, original)
            for live, original in self.namespaces
            if len(live) != len(original) or any(map(operator.is_not, live.values(), original.values(), strict=False))
        )

    def find_user_names(self) -> frozenset[str] | None:
        """Return the strings that were added to the registries, or None if a built-in key has a new value."""
        names = set()
        for get_registry, original in self.registries:
            live = dict(get_registry())
            if any(live.get(key, _MISSING) is not value for key, value in original.items()):
                return None
            for key in live.keys() - original.keys():
                if isinstance(key, str):
                    names.add(key)
                elif not isinstance(key, type) or is_covered_module(key.__module__):
                    return None
        return frozenset(names)


_snapshot: _Snapshot | None = None

MODIFICATION_SEEN = threading.Event()
"""Set once a check has found modified code. JAX's caches may keep a trace of it after the modification is undone."""


def watch_registry(get_registry: Callable[[], Registry]) -> None:
    """Declare a mapping in which a trace may find the user's code. Module-level dict constants are found without it."""
    _registry_getters.append(get_registry)


def is_covered_module(module_name: object) -> bool:
    """Return whether a program's key covers the code of the module `module_name`."""
    return str(module_name).partition(".")[0] in HASHED_PACKAGES + VERSIONED_PACKAGES


def record_code_state() -> None:
    """Record the source and the namespaces. The package calls it at the end of its import, and a reload is ignored."""
    global _snapshot
    if _snapshot is not None:
        return
    package_namespaces = _list_namespaces("copula_ppl")
    jax_modules = (sys.modules.get(f"jax.{name}") for name in _WATCHED_JAX_MODULES)
    library_namespaces = [*_list_namespaces("numpyro"), *(vars(module) for module in jax_modules if module)]
    is_patched = any(_is_foreign_function(value) for namespace in library_namespaces for value in namespace.values())
    if is_patched or (source_digest := _hash_source()) is None:
        return
    namespaces = package_namespaces + library_namespaces
    constant_registries = [
        value
        for namespace in namespaces
        for name, value in namespace.items()
        if name.isupper() and type(value) is dict and value  # One that starts empty is a cache.
    ]
    constant_registries.append(numpyro.distributions.biject_to._registry)
    getters = [*_registry_getters, *{id(registry): registry.copy for registry in constant_registries}.values()]
    _snapshot = _Snapshot(
        source_digest,
        [(namespace, dict(namespace)) for namespace in namespaces],
        [(get_registry, dict(get_registry())) for get_registry in getters],
    )


def check_code_state() -> CodeState | None:
    """Return the state of the code, or None if it differs from its source files. It takes about 2 ms."""
    if _snapshot is None:
        return None
    if _snapshot.has_modified_namespace() or (user_names := _snapshot.find_user_names()) is None:
        MODIFICATION_SEEN.set()
        return None
    return CodeState(_snapshot.source_digest, user_names)


def _list_namespaces(package: str) -> list[Mapping[str, Any]]:
    """Return the live namespace of each imported module of `package`, and of each class that those define."""
    namespaces: list[Mapping[str, Any]] = []
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package and module is not None:
            classes = [value for value in vars(module).values() if isinstance(value, type) and value.__module__ == name]
            namespaces += map(vars, [module, *classes])
    return namespaces


def _is_foreign_function(value: object) -> bool:
    """Return whether `value` is a function that JAX and NumPyro do not ship, and so a patch from before the import."""
    value = value.fget if type(value) is property else value
    if type(value) is not FunctionType:
        return False
    package = str(value.__globals__.get("__name__")).partition(".")[0]
    return not (is_covered_module(package) or package in sys.stdlib_module_names or package in _INDIRECT_DEPENDENCIES)


def _hash_source() -> str | None:
    """Return a hash of the source files, or None if they are unreadable or one has changed during the import."""
    digest = hashlib.sha256(numpyro.__version__.encode())  # NumPyro may have been upgraded since its own import.
    for package in HASHED_PACKAGES:
        directory = Path(sys.modules[package].__path__[0])
        if not (paths := sorted(directory.rglob("*.py"), key=str)):
            return None
        for path in paths:
            try:
                content = path.read_bytes()
                if _IMPORT_START_NS <= path.stat().st_mtime_ns <= time.time_ns():
                    return None
            except OSError:
                return None
            digest.update(os.fsencode(f"{str(path).removeprefix(str(directory))}:{len(content)}:") + content)
    return digest.hexdigest()


def _is_namespace_modified(live: Mapping[str, Any], original: dict[str, Any]) -> bool:
    is_module = isinstance(live, dict)  # The namespace of a class is a proxy.
    current = dict(live)
    for name in current.keys() | original.keys():
        old_value, new_value = original.get(name, _MISSING), current.get(name, _MISSING)
        if old_value is new_value or name in _NUMPYRO_SWITCHES or (is_module and old_value is _MISSING):
            continue
        is_code = any(callable(value) or isinstance(value, ModuleType) for value in (old_value, new_value))
        # The rest are a module's global variables, and attributes that Python caches, such as `__slotnames__`.
        if is_code or (name.isupper() if is_module else not name.startswith("__")):
            return True
    return False
