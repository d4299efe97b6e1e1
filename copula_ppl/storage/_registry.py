"""The classes that a file may hold, each under a tag that does not depend on its name or its module."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable

from sklearn.base import BaseEstimator

CLASS_BY_TAG: dict[str, type] = {}
TAG_BY_CLASS: dict[type, str] = {}


def register_state[T: type](tag: str) -> Callable[[T], T]:
    """Return a decorator that lets files hold an estimator, a dataclass or a named tuple under `tag`.

    The tag and the names of the fields belong to the file format. A field may be added without a migration if its
    default reproduces the behaviour of files that lack it. An estimator's private attributes are stored only if its
    class annotates them.
    """

    def register_class(cls: T) -> T:
        if CLASS_BY_TAG.setdefault(tag, cls).__qualname__ != cls.__qualname__:
            raise ValueError(f"The tag {tag!r} is already registered for {CLASS_BY_TAG[tag].__qualname__}.")
        CLASS_BY_TAG[tag] = cls
        TAG_BY_CLASS[cls] = tag
        return cls

    return register_class


def is_package_member(item: object) -> bool:
    """Return whether a class, a function or an object's class is defined in this package."""
    return str(getattr(item, "__module__", "")).partition(".")[0] == "copula_ppl"


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def get_field_defaults(cls: type) -> dict[str, object]:
    """Return the default of each constructor parameter of `cls`, in order; `inspect.Parameter.empty` if it has none."""
    parameters = inspect.signature(cls).parameters.values()
    defaults = {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    if dataclasses.is_dataclass(cls):
        factories = {field.name: field.default_factory for field in dataclasses.fields(cls)}
        defaults |= {name: factory() for name, factory in factories.items() if callable(factory)}
    return defaults


def get_private_attribute_names(cls: type) -> list[str]:
    """Return the private fitted attributes that an estimator class or its bases in this package annotate."""
    bases = filter(is_package_member, cls.__mro__) if issubclass(cls, BaseEstimator) else ()
    annotations = {name: hint for base in bases for name, hint in inspect.get_annotations(base).items()}
    return sorted(name for name, hint in annotations.items() if name.startswith("_") and "ClassVar" not in str(hint))


def format_signature(class_name: str, field_names: Iterable[str]) -> str:
    """Return the identifier of a class that has no tag, such as a user's `Wide(width)`."""
    return f"{class_name}({', '.join(sorted(field_names))})"


def format_class_signature(cls: type) -> str:
    return format_signature(cls.__name__, get_field_defaults(cls))
