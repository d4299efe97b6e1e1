"""Coordinates in which the correlated effects of each level have a nearly standard normal posterior.

The matrices are tiny and there is one per level, so elimination is written out: a call of LAPACK costs more.
"""

import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array

from copula_ppl._runtime.sites import Axes, sample_standard_normal


def multiply_matrices(left: Array, right: Array) -> Array:
    """Return `left @ right` for small matrices, in a form that XLA fuses with its neighbours."""
    return (left[..., :, :, None] * right[..., None, :, :]).sum(-2)


def eliminate_columns(precision: Array, right_sides: Array) -> tuple[Array, Array]:
    """Return the upper Cholesky factor `U` of `I + precision`, (..., d, d), and `solve(U.T, right_sides)`."""
    size = precision.shape[-1]
    remainder = jnp.concatenate([precision + np.eye(size), right_sides], -1)
    rows = []
    for index in range(size):
        # Every pivot is at least 1, apart from rounding.
        row = remainder[..., :1, :] / jnp.sqrt(jnp.maximum(remainder[..., :1, index : index + 1], 0.5))
        remainder = remainder[..., 1:, :] - row[..., index + 1 : size].mT * row
        rows.append(row)
    result = jnp.concatenate(rows, -2)
    return result[..., :size], result[..., size:]


def compute_log_normalizer(precision: Array, information: Array) -> Array:
    """Return the log mean of `exp(information @ z - z @ precision @ z / 2)` over a standard normal `z`."""
    factor, whitened_information = eliminate_columns(precision, information[..., None])
    return (whitened_information[..., 0] ** 2 / 2 - jnp.log(_get_diagonal(factor))).sum(-1)


def sample_whitened_effects(name: str, axes: Axes, precision: Array, information: Array) -> Array:
    """Sample standard normal (..., d) variables, in the coordinates of their posterior under a normal likelihood.

    That likelihood is `exp(information @ z - z @ precision @ z / 2)`. It does not change the prior. The site has the
    `axes`, whose size is that of `information`.
    """
    noise = sample_standard_normal(name, axes).reshape(information.shape)
    factor, whitened_information = eliminate_columns(precision, information[..., None])
    diagonal = _get_diagonal(factor)
    remainder = whitened_information[..., 0] + noise
    entries = []
    for index in reversed(range(noise.shape[-1])):
        entries.append(remainder[..., index:] / diagonal[..., index : index + 1])
        remainder = remainder[..., :index] - factor[..., :index, index] * entries[-1]
    z = jnp.concatenate(entries[::-1], -1)
    numpyro.factor(f"{name}_coordinates", ((noise**2 - z**2) / 2 - jnp.log(diagonal)).sum())
    return z


def _get_diagonal(matrices: Array) -> Array:
    return (matrices * np.eye(matrices.shape[-1])).sum(-1)
