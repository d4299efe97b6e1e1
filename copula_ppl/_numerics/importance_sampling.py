"""Importance weights that remove one observation from a posterior."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

_MIN_LOG_LIKELIHOOD = -1e100
"""Replaces `-inf` and NaN, whose weights would not normalise."""


def compute_leave_one_out_log_weights[T: (np.ndarray, jax.Array)](log_likelihood: T, axis: int) -> T:
    """Return normalised log weights of the draws along `axis`, in proportion to the inverse of their likelihood.

    They are truncated at the inverse square root of the draw count (Ionides, 2008), which bounds their variance.
    """
    xp, log_softmax = (np, special.log_softmax) if isinstance(log_likelihood, np.ndarray) else (jnp, jax.nn.log_softmax)
    log_weights = log_softmax(-xp.fmax(log_likelihood, _MIN_LOG_LIKELIHOOD), axis)
    return log_softmax(xp.minimum(log_weights, -np.log(log_likelihood.shape[axis]) / 2), axis)
