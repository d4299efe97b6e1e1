"""A JSON encoding of static arguments and pytree structures that is the same in every process.

Two values have the same encoding only if a trace cannot tell them apart. A value for which that is not certain, such
as an array, a closure or an instance of the user's class, has no encoding, and its program stays in memory.
"""

import dataclasses
import enum
import functools
import re
import sys
from collections.abc import Iterable
from types import FunctionType, NoneType
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from copula_ppl._runtime.programs._code_state import is_covered_module
from copula_ppl._runtime.settings import Settings

type Json = Any

_BUILTIN_TYPES: dict[str, Any] = {cls.__name__: cls for cls in (NoneType, bool, int, float, str, tuple, list, dict)}


class UnencodableError(Exception):
    """A value has no encoding, or an encoding does not describe a value that can be rebuilt."""


class Encoder:
    """Encodes values, and collects their `strings`, which may be the user's text.

    Each of `hidden_strings` is replaced by its index wherever it occurs in a string, so that an encoding can be
    written to disk without the names of the user's columns.
    """

    def __init__(self, hidden_strings: Iterable[str] = ()) -> None:
        self.strings: set[str] = set()
        self._index_by_string = {string: index for index, string in enumerate(_sort_strings(hidden_strings))}

    def encode_value(self, value: Any) -> Json:
        cls = type(value)
        if value is None or cls in (bool, int):
            return value
        if cls is str:
            return self._encode_string(value)
        if cls is float:
            return ["float", value.hex()]
        if cls in (tuple, list):
            return [cls.__name__, *map(self.encode_value, value)]
        if cls is dict:
            return ["dict", *map(self.encode_value, value.items())]
        if cls is frozenset:
            return ["frozenset", *sorted(map(self.encode_value, value), key=str)]
        if cls is PyTreeDef:
            return ["tree", *map(self.encode_value, [value.node_data(), *value.children()])]
        if isinstance(value, np.dtype) and value.isbuiltin == 1 and value.kind in "biufc":
            return ["dtype", value.name]
        if cls.__module__ == "numpy" and isinstance(value, np.bool | np.integer | np.float32 | np.float64 | np.str_):
            return ["scalar", *map(self.encode_value, [cls, value.item()])]
        if cls is FunctionType:
            return self._encode_function(value)
        if isinstance(value, enum.Enum):
            return ["enum", _encode_global(cls), value.name]
        if isinstance(value, tuple) and hasattr(cls, "_fields") and not hasattr(value, "__dict__"):
            return ["named_tuple", _encode_global(cls), *map(self.encode_value, value)]
        if (dataclasses.is_dataclass(cls) or isinstance(value, Settings)) and cls.__eq__ is not object.__eq__:
            return self.encode_object(value)
        return _encode_global(value)

    def encode_object(self, value: object) -> Json:
        """Encode the class and the attributes of a `value` that has no other state."""
        if getattr(value, "_has_training_values", False):  # A trace would embed them as constants.
            raise UnencodableError(f"A {type(value).__qualname__} holds values of the user's table.")
        return ["object", _encode_global(type(value)), *map(self.encode_value, sorted(_get_attributes(value).items()))]

    def _encode_string(self, value: str) -> Json:
        self.strings.add(value)
        if not self._index_by_string:
            return value
        if value in self._index_by_string:
            return ["string", self._index_by_string[value]]
        return ["string", *(self._index_by_string.get(part, part) for part in self._hidden_pattern.split(value))]

    @functools.cached_property
    def _hidden_pattern(self) -> re.Pattern[str]:
        return re.compile(f"({'|'.join(map(re.escape, self._index_by_string))})")

    def _encode_function(self, function: FunctionType) -> Json:
        """Identify a function by its source position, since its name may be a decorator's result or a lambda's."""
        code, module_name = function.__code__, function.__globals__.get("__name__")
        module_path = getattr(sys.modules.get(str(module_name)), "__file__", None)
        if function.__closure__ or not is_covered_module(module_name) or code.co_filename != module_path:
            return _encode_global(function)
        position = (code.co_firstlineno, *max(filter(_is_source_position, code.co_positions()), default=()))
        defaults = self.encode_value((function.__defaults__, function.__kwdefaults__))
        return ["function", module_name, code.co_qualname, position, defaults]


class Decoder:
    """Inverts an `Encoder` with the same `hidden_strings`. It imports no module, and finds only covered classes."""

    def __init__(self, hidden_strings: Iterable[str] = ()) -> None:
        self._strings = _sort_strings(hidden_strings)

    def decode_value(self, encoding: Json) -> Any:
        match encoding:
            case None | bool() | int() | str():
                return encoding
            case ["string", *parts]:
                return "".join(self._strings[part] if isinstance(part, int) else part for part in parts)
            case ["float", digits]:
                return float.fromhex(digits)
            case ["tuple" | "list" | "dict" as name, *items]:
                return _BUILTIN_TYPES[name](map(self.decode_value, items))
            case ["frozenset", *items]:
                return frozenset(map(self.decode_value, items))
            case ["tree", node_data, *children]:
                return PyTreeDef.from_node_data_and_children(
                    jax.tree_util.default_registry, self.decode_value(node_data), list(map(self.decode_value, children))
                )
            case ["dtype", name]:
                return np.dtype(name)
            case ["scalar", cls, item]:
                return np.array(self.decode_value(item), self.decode_value(cls))[()]
            case ["builtin", name]:
                return _BUILTIN_TYPES[name]
            case ["global" | "function", module_name, name, *_]:
                return _find_global(module_name, name)
            case ["enum", cls, name]:
                return self.decode_value(cls)[name]
            case ["named_tuple", cls, *items]:
                return tuple.__new__(self.decode_value(cls), map(self.decode_value, items))
            case ["object", cls, *attributes]:
                value = object.__new__(self.decode_value(cls))
                for name, attribute in map(self.decode_value, attributes):
                    object.__setattr__(value, name, attribute)
                return value
        raise UnencodableError(f"Unknown encoding {encoding!r}.")


def _sort_strings(strings: Iterable[str]) -> list[str]:
    """Return the non-empty `strings`, longest first, which is the order in which a pattern must try them."""
    return sorted(filter(None, strings), key=lambda string: (-len(string), string))


def _is_source_position(position: tuple[int | None, ...]) -> bool:
    return None not in position


def _get_attributes(value: object) -> dict[str, Any]:
    """Return every instance attribute, including those in slots and those that `==` ignores."""
    state: Any = object.__getstate__(value)
    dictionary, slots = state if isinstance(state, tuple) else (state, None)
    return (dictionary or {}) | (slots or {})


def _encode_global(value: Any) -> Json:
    """Encode a class or a callable that a covered module holds under its qualified name."""
    if any(value is cls for cls in _BUILTIN_TYPES.values()):
        return ["builtin", value.__name__]
    if callable(value):
        module_name, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
        if _find_global(module_name, name) is value:
            return ["global", module_name, name]
    raise UnencodableError(f"A {type(value).__qualname__} has no encoding.")


def _find_global(module_name: str, name: str) -> Any:
    if not is_covered_module(module_name):
        raise UnencodableError(f"{module_name}.{name} is not in the package or its dependencies.")
    try:
        return functools.reduce(getattr, name.split("."), sys.modules[module_name])
    except AttributeError, KeyError:
        raise UnencodableError(f"{module_name}.{name} is not a global name.") from None
