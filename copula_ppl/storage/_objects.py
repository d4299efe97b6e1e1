"""Conversion of fitted objects to JSON and a list of arrays, and of parsed records back to objects.

None, booleans, integers, finite floats, strings and lists are encoded as themselves. Any other value is a JSON object
with one key that names its kind: `{"tuple": [...]}`, `{"date": "2024-02-29"}`, `{"array": 3}` for an index into the
arrays, or `{"object": 5}` for an index into the table of objects. A value that is referenced twice is stored once.
"""

import functools
import inspect
import itertools
import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from sklearn.base import BaseEstimator, clone

from copula_ppl.storage._file import ARRAY_KINDS
from copula_ppl.storage._records import Record, UserFunctionReference, UserLearnerReference
from copula_ppl.storage._registry import (
    CLASS_BY_TAG,
    TAG_BY_CLASS,
    format_class_signature,
    get_field_defaults,
    get_private_attribute_names,
    is_named_tuple,
    is_package_member,
)
from copula_ppl.storage._user_code import UserCode, describe_learner, find_learners, get_function_name
from copula_ppl.storage._values import CODECS, get_codec_tag

_CACHE_ATTRIBUTES = {"_replicates"}
"""Dicts that are filled on demand, and so are stored empty."""

_SKLEARN_ATTRIBUTES = {"_metadata_request", "_skl_callbacks"}
"""Attributes that scikit-learn attaches to an estimator for an enclosing search or pipeline."""

_FUNCTION_FIELDS = {"marginals", "function"}
"""The fields that may hold a user's NumPyro function."""


class Encoder:
    """Collects the `objects` and `arrays` of a model, and the user's function and classes as `required_code`."""

    def __init__(self) -> None:
        self.objects: list[dict[str, Any]] = []
        self.arrays: list[np.ndarray] = []
        self.required_code: dict[str, Any] = {}
        self._function: object = None
        # Each value is retained with its reference, so that no id is reused.
        self._references: dict[int, tuple[object, dict[str, int]]] = {}

    def encode(self, value: Any, path: str) -> Any:
        """Return the JSON of `value`. `path` names it in errors."""
        value_type = type(value)
        if value is None or value_type in (bool, int, str) or (value_type is float and math.isfinite(value)):
            return value
        if value_type is list:
            return [self.encode(item, path) for item in value]
        if id(value) in self._references:
            return self._references[id(value)][1]
        if isinstance(value, np.ndarray | jax.Array) and getattr(value.dtype, "kind", "?") in ARRAY_KINDS:
            self.arrays.append(np.asarray(value))
            return self._add_reference(value, {"array": len(self.arrays) - 1})
        if codec_tag := get_codec_tag(value):
            return {codec_tag: self.encode(CODECS[codec_tag].encode(value), path)}
        return self._encode_object(value, path)

    def _add_reference(self, value: object, reference: dict[str, int]) -> dict[str, int]:
        self._references[id(value)] = value, reference
        return reference

    def _encode_object(self, value: object, path: str) -> dict[str, int]:
        cls = type(value)
        entry: dict[str, Any]
        if cls in TAG_BY_CLASS:
            entry = {"tag": TAG_BY_CLASS[cls]}
        elif _is_user_subclass(cls):
            entry = {"tag": format_class_signature(cls), "is_user_class": True}
            self.required_code["classes"] = sorted({*self.required_code.get("classes", ()), entry["tag"]})
        else:
            raise ValueError(
                f"Cannot save {path}, which holds a {cls.__module__}.{cls.__qualname__}: {value!r:.80}. "
                "A file holds only numbers, strings, dates, arrays, frames and this package's plain-data objects."
            )
        self.objects.append(entry)
        reference = self._add_reference(value, {"object": len(self.objects) - 1})
        entry["fields"] = {name: self._encode_field(value, name, f"{path}.{name}") for name in get_field_defaults(cls)}
        if isinstance(value, BaseEstimator):
            entry["attributes"] = {
                name: self.encode({} if name in _CACHE_ATTRIBUTES else attribute, f"{path}.{name}")
                for name, attribute in vars(value).items()
                if name not in entry["fields"] and _is_stored_attribute(cls, name)
            }
        return reference

    def _encode_field(self, instance: object, name: str, path: str) -> Any:
        value = None if name == "mesh" else getattr(instance, name)
        if name == "learners" and (learners := find_learners(value)):
            descriptions = list(map(describe_learner, learners))
            if self.required_code.setdefault("learners", descriptions) != descriptions:
                raise ValueError(f"Cannot save {path}: learners is no longer what was fitted. Fit again.")
            return self._encode_learners(value, itertools.count(), path)
        if name not in _FUNCTION_FIELDS or not callable(value) or is_package_member(value):
            return self.encode(value, path)
        if self._function is not None and self._function != value:
            raise ValueError(f"Cannot save {path}: marginals is no longer the function that was fitted. Fit again.")
        self._function = value
        self.required_code["function"] = get_function_name(value)
        return {"function": None}

    def _encode_learners(self, value: Any, indices: Iterator[int], path: str) -> Any:
        """Return the JSON of a `learners` field, with each regressor replaced by the next of `indices`."""
        if isinstance(value, list | tuple):
            items = [self._encode_learners(item, indices, path) for item in value]
            return items if isinstance(value, list) else {"tuple": items}
        return {"learner": next(indices)} if isinstance(value, BaseEstimator) else self.encode(value, path)


def _is_user_subclass(cls: type) -> bool:
    return issubclass(cls, BaseEstimator) and not is_package_member(cls) and any(map(is_package_member, cls.__mro__))


def _is_stored_attribute(cls: type, name: str) -> bool:
    if name in _SKLEARN_ATTRIBUTES or isinstance(inspect.getattr_static(cls, name, None), functools.cached_property):
        return False
    return cls not in TAG_BY_CLASS or not name.startswith("_") or name in get_private_attribute_names(cls)


class Decoder:
    """Instantiates records. It sets fields, and calls no constructor of a stored class."""

    def __init__(self, user_code: UserCode) -> None:
        self._user_code = user_code
        self._instances: dict[Record, object] = {}

    def decode(self, value: Any) -> Any:
        """Return `value` with every record in it replaced by its object."""
        if isinstance(value, Record):
            return self._instances[value] if value in self._instances else self._instantiate(value)
        if isinstance(value, UserFunctionReference):
            return self._user_code.function
        if isinstance(value, UserLearnerReference):
            return clone(self._user_code.learners[value.index])
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(map(self.decode, value))
        if type(value) in (dict, OrderedDict):
            return type(value)((self.decode(key), self.decode(item)) for key, item in value.items())
        return value

    def _instantiate(self, record: Record) -> object:
        cls: Any = (self._user_code.classes if record.is_user_class else CLASS_BY_TAG).get(record.tag)
        if cls is None:
            raise ValueError(f"it holds a {record.tag}, which this release doesn't have. Upgrade copula-ppl.")
        # `Settings` compare by their attributes in order, so the fields keep the order of the constructor.
        defaults = get_field_defaults(cls)
        fields = defaults | record.fields
        if invalid_names := [
            name for name in fields if name not in defaults or fields[name] is inspect.Parameter.empty
        ]:
            raise ValueError(f"the fields {invalid_names} of its {record.tag} are absent or unknown to this release.")
        if is_named_tuple(cls):
            self._instances[record] = tuple.__new__(cls, map(self.decode, fields.values()))
            return self._instances[record]
        instance = self._instances[record] = object.__new__(cls)
        vars(instance).update(self.decode(fields | record.attributes))
        return instance
