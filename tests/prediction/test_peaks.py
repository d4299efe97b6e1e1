"""The mode of marginals with several peaks, against a grid of a density written with SciPy."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

from copula_ppl.marginals._predictive import Outputs

WEIGHTS = np.array([[0.65, 0.35], [0.45, 0.55]])
MEANS = np.array([-2.0, 2.0])
SCALES = np.array([[0.6, 0.4], [0.5, 0.55]])
CORRELATIONS = np.array([-0.9, -0.5, 0.0, 0.5, 0.9, 0.98])
GRID = np.linspace(-3.5, 3.5, 701)


def create_mixture_outputs(X):
    components = dist.Normal(numpyro.sample("shift", dist.Normal()) + MEANS, SCALES)
    return [Outputs((0, 1), dist.MixtureSameFamily(dist.Categorical(jnp.array(WEIGHTS)), components))]


def compute_log_density(y0, y1, rho):
    tasks = [(WEIGHTS[task], stats.norm(MEANS, SCALES[task]), y[..., None]) for task, y in enumerate((y0, y1))]
    z0, z1 = (special.ndtri(components.cdf(y) @ weights) for weights, components, y in tasks)
    copula_term = -(rho**2 * (z0**2 + z1**2) - 2 * rho * z0 * z1) / (2 * (1 - rho**2))
    return copula_term + sum(np.log(components.pdf(y) @ weights) for weights, components, y in tasks)


def test_mode_is_the_highest_joint_peak(build_distribution):
    joint = build_distribution(
        create_mixture_outputs, {"shift": [0.0]}, lambda x: np.array([[1, x[0]], [x[0], 1]]), CORRELATIONS
    )
    mode = joint.mode()
    for rho, y in zip(CORRELATIONS, mode, strict=True):
        assert compute_log_density(*y, rho) > compute_log_density(GRID[:, None], GRID, rho).max() - 1e-6
    assert len(np.unique(np.sign(mode), axis=0)) > 1

    for value in (-2.0, 1.7):
        conditional_mode = joint.condition(np.tile([np.nan, value], (len(mode), 1))).mode()
        for rho, y in zip(CORRELATIONS, conditional_mode, strict=True):
            assert compute_log_density(*y, rho) > compute_log_density(GRID, np.array(value), rho).max() - 1e-6
