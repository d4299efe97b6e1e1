"""A copula whose rows come from two others."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from copula_ppl.dependence.copulas._copula import Copula


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class RowwiseCopula(Copula):
    """The rows of `replacement` inside the (row,) `mask`, and those of `base` outside it."""

    base: Copula
    replacement: Copula
    mask: np.ndarray

    @property
    def has_precision(self) -> bool:
        return self.base.has_precision and self.replacement.has_precision

    def log_density(self, z: ArrayLike) -> jax.Array:
        return jnp.where(self.mask, self.replacement.log_density(z), self.base.log_density(z))

    def observed_log_density(self, z: ArrayLike, observed: ArrayLike) -> jax.Array:
        replacement_log_density, base_log_density = (
            copula.observed_log_density(z, observed) for copula in (self.replacement, self.base)
        )
        return jnp.where(self.mask, replacement_log_density, base_log_density)

    def log_measure(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        return self._select_rows(self.replacement.log_measure(lower, upper), self.base.log_measure(lower, upper))

    def propose(self, lower: np.ndarray, upper: np.ndarray, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        proposals = (copula.propose(lower, upper, uniforms) for copula in (self.replacement, self.base))
        z, log_weights = map(self._select_rows, *proposals, strict=True)
        return z, log_weights

    def conditional_quantile(self, lower: np.ndarray, upper: np.ndarray, score: np.ndarray) -> np.ndarray:
        quantiles = (copula.conditional_quantile(lower, upper, score) for copula in (self.replacement, self.base))
        return self._select_rows(*quantiles)

    def take(self, rows: np.ndarray) -> Copula:
        mask = np.asarray(self.mask)[rows]
        if mask.all() or not mask.any():
            return (self.replacement if mask.any() else self.base).take(rows)
        return RowwiseCopula(self.base.take(rows), self.replacement.take(rows), mask)

    def sample(self, rng: np.random.Generator, num_draws: int) -> np.ndarray:
        return np.where(self.mask[:, None], self.replacement.sample(rng, num_draws), self.base.sample(rng, num_draws))

    def kendall_tau(self) -> np.ndarray:
        return self._select_rows(self.replacement.kendall_tau(), self.base.kendall_tau())

    def correlation(self) -> np.ndarray:
        return self._select_rows(self.replacement.correlation(), self.base.correlation())

    def precision(self) -> np.ndarray:
        return self._select_rows(self.replacement.precision(), self.base.precision())

    def _select_rows(self, replacement: np.ndarray, base: np.ndarray) -> np.ndarray:
        return np.where(np.reshape(self.mask, (-1, *[1] * (base.ndim - 1))), replacement, base)
