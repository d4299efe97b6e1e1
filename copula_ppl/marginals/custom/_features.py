"""The named features that a user's function receives."""

from collections.abc import Hashable, Iterable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from copula_ppl.marginals._levels import Categorical

INDEXING_ADVICE = (
    "For an effect of each level, use cp.group_effect(name, X[column], scale), which also handles new levels. To look "
    "up a fixed table by an integer column, use jnp.asarray(table)[X[column].astype(int)]."
)


@jax.tree_util.register_pytree_node_class
class FeatureColumns(dict):
    """A dict of (row,) columns by name that also acts as their (row, feature) matrix, as in `X[["a", "b"]] @ W`."""

    def __getitem__(self, key: Hashable | list[Hashable]) -> Array | Categorical | FeatureColumns:
        if isinstance(key, list):
            return FeatureColumns({name: self[name] for name in key})
        return super().__getitem__(key)

    def __missing__(self, key: Hashable) -> None:
        raise KeyError(f"X has no column {key!r}. Its columns are {[*self]}.")

    @property
    def shape(self) -> tuple[int, int]:
        return len(next(iter(self.values()), ())), len(self)

    @property
    def T(self) -> Array:
        return self.__jax_array__().T

    def __jax_array__(self) -> Array:
        if categorical_names := [name for name, column in self.items() if isinstance(column, Categorical)]:
            numeric_names = [name for name in self if name not in categorical_names]
            raise ValueError(
                f"X cannot be used as a matrix, because its columns {categorical_names} are categorical. Select the "
                f"others with X[{numeric_names}], and use ==, .isin or cp.group_effect on a categorical column."
            )
        return jnp.stack([*self.values()], axis=-1)

    def __matmul__(self, weights: ArrayLike) -> Array:
        return self.__jax_array__() @ weights

    def tree_flatten(self) -> tuple[list[Array | Categorical], tuple[Hashable, ...]]:
        return [*self.values()], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[Hashable, ...], columns: Iterable[Array]) -> FeatureColumns:
        return cls(zip(names, columns, strict=True))
