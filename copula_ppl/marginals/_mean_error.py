"""The error of a learnt mean: part of the noise in one row's distribution, but shared by the rows of a posterior draw.

`Predictive.add_function_draws` gives each draw the site `FUNCTION_DRAW_SITE`. A model that finds it moves the variance
of its mean from the scale into the location, so that the mixture over the draws keeps its mean and variance.
"""

import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array

from copula_ppl.families import Bernoulli
from copula_ppl.marginals._predictive import FUNCTION_DRAW_SITE
from copula_ppl.marginals._response import Response
from copula_ppl.marginals.kernels import ErrorDraws


def get_function_draw_index(training: bool) -> Array | None:
    """Return the index of the function draw that the model is to use, or None if it is to integrate over them."""
    return None if training else numpyro.param(FUNCTION_DRAW_SITE)


def add_location_error(response: Response, location: Array, error: ErrorDraws) -> Array:
    """Return the standardised (row, task) `location` plus `error`, corrected so that the mean over the draws stays."""
    families = response.families
    log_mean_mask = np.array([family.has_log_link and not family.is_transformed_normal for family in families])
    log_odds_mask = np.array([isinstance(family, Bernoulli) for family in families])
    # By the probit approximation, noise of variance `v` divides the log odds of the mean by `sqrt(1 + pi * v / 8)`.
    inflation = jnp.sqrt(1 + np.pi / 8 * response.std**2 * error.variances) - 1
    correction = log_odds_mask * inflation * (location + response.centre / response.std)
    return location + error.values + correction - log_mean_mask * response.std * error.variances / 2


def expand_scales(response: Response, log_scale: Array | None, fallback: Array | float) -> Array:
    """Return the (row, task) standardised scales, given the `log_scale` of the tasks that have one."""
    if log_scale is None:
        return jnp.asarray(fallback)
    scales = jnp.broadcast_to(fallback, (len(log_scale), len(response.families)))
    return scales.at[:, np.array(response.get_varying_tasks()["scale"].indices)].set(jnp.exp(log_scale))
