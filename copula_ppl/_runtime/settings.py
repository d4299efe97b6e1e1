"""Estimators that hold only parameters, and compare by value."""

from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator


class Settings(BaseEstimator):
    """Settings that scikit-learn can clone and search over, and that compare by value.

    Equal settings are the same static argument to `jax.jit`, so a second fit reuses the first one's compilations.
    """

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and _to_hashable(vars(self)) == _to_hashable(vars(other))

    def __hash__(self) -> int:
        return hash((type(self), _to_hashable(vars(self))))


def describe_settings(value: object) -> str:
    """Return a string that identifies the settings `value` in every process. A function is identified by its name."""
    if isinstance(value, BaseEstimator):
        name = getattr(value, "settings_name", type(value).__name__)
        return f"{name}({describe_settings(value.get_params(deep=False))})"
    if isinstance(value, pd.DataFrame | pd.Series):
        return describe_settings(value.to_dict())
    if isinstance(value, Mapping | np.ndarray):
        return describe_settings(list(value.items()) if isinstance(value, Mapping) else value.tolist())
    if isinstance(value, set | frozenset):
        return describe_settings(sorted(map(describe_settings, value)))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe_settings, value))}]"
    return getattr(value, "__qualname__", type(value).__name__) if callable(value) else repr(value)


def _to_hashable(value: object) -> Hashable:
    if isinstance(value, Mapping):
        return tuple((key, _to_hashable(item)) for key, item in value.items())
    if isinstance(value, np.ndarray):
        return _to_hashable(value.tolist())
    if isinstance(value, set):
        return frozenset(value)
    return tuple(map(_to_hashable, value)) if isinstance(value, list | tuple) else value
