"""The regressions of a linear model's parameters other than the location: scales, concentrations and log odds."""

from dataclasses import replace

import jax
import numpy as np

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.design import Design
from copula_ppl._numerics.level_effects import fit_level_effects
from copula_ppl.families import Bernoulli
from copula_ppl.marginals._regression import (
    MAX_LOG_SCALE_EXCESS,
    Regression,
    count_rows,
    fit_initial_estimate,
)
from copula_ppl.marginals._response import Response, TaskSubset
from copula_ppl.priors import Evidence, Hierarchical, Independent, SharedFactor

_MAX_RELATIVE_RESIDUAL = 5
"""Absolute residuals are capped at this multiple of their mean, so that outliers do not set the initial scale."""

_WEAK_INFORMATION_DIVISOR = 10
"""A row counts this much less for a shape than for a location. It affects only the coordinates of inference."""

_TYPICAL_LOG_SCALE = 0.2
"""The prior magnitude of the log scale's regression: the noise typically varies by about 20%."""


_LOG_CONCENTRATION_PER_LOG_SCALE = -2.0
"""The standard deviation of a large overdispersed count is inversely proportional to sqrt(concentration)."""


def create_parameter_regressions(
    response: Response, design: Design, dataset: Dataset, residuals: np.ndarray | None
) -> dict[str, Regression]:
    """Return the regressions by parameter name. Without the location's (row, task) `residuals`, scales are constant."""
    regressions = _create_point_mass_regressions(response, design, dataset)
    if residuals is None:
        return regressions
    return _create_dispersion_regressions(response, design, dataset.features.values, residuals) | regressions


def _create_dispersion_regressions(
    response: Response, design: Design, features: np.ndarray, residuals: np.ndarray
) -> dict[str, Regression]:
    """Return the regressions of the log scale and the log concentration, centred on fits to the absolute residuals.

    From weights of zero, their shared scale could collapse before they grow, and SVI would stay there.
    """
    mean_magnitudes = np.nansum(np.abs(residuals), 0) / np.maximum((~np.isnan(residuals)).sum(0), 1)
    relative_magnitudes = np.minimum(np.abs(residuals) / (mean_magnitudes + 1e-300), _MAX_RELATIVE_RESIDUAL) - 1
    standardised_features = design.standardise_features(features)
    varying_tasks = response.get_varying_tasks()
    regressions = {}
    if tasks := varying_tasks.get("scale"):
        factors = design.get_scale_prior_factors()
        basis = design.append_magnitudes(standardised_features) * factors
        regression = _create_regression(
            "scale", tasks, design, features, basis, relative_magnitudes, _TYPICAL_LOG_SCALE
        )
        regressions["scale"] = replace(regression, mask=factors[:, None], max_excess=np.array(MAX_LOG_SCALE_EXCESS))
    if tasks := response.get_concentration_tasks():
        factor = _LOG_CONCENTRATION_PER_LOG_SCALE
        targets = factor * relative_magnitudes
        typical_scale = abs(factor) * _TYPICAL_LOG_SCALE
        regression = _create_regression(
            "concentration", tasks, design, features, standardised_features, targets, typical_scale
        )
        # Poisson noise changes the residuals too, so they say much less about the concentration than about a scale.
        regressions["concentration"] = jax.tree.map(
            lambda likelihood: likelihood._replace(precision=likelihood.precision / _WEAK_INFORMATION_DIVISOR),
            regression,
            is_leaf=lambda node: isinstance(node, Evidence),
        )
    return regressions


def _create_point_mass_regressions(response: Response, design: Design, dataset: Dataset) -> dict[str, Regression]:
    """Return the regressions of the shapes that are log odds."""
    features = dataset.features.values
    basis = design.standardise_features(features)
    indicators = response.compute_indicators(dataset.outputs.values)
    regressions = {}
    for name, tasks in response.get_varying_tasks().items():
        if name in indicators:
            linked_indicators = np.column_stack([Bernoulli().link_indicators(column) for column in indicators[name].T])
            regressions[name] = _create_regression(name, tasks, design, features, basis, linked_indicators, 1.0)
        elif name != "scale" and (name != "concentration" or not response.get_concentration_tasks()):
            # A shape of a user's family.
            information = {
                label: count / _WEAK_INFORMATION_DIVISOR
                for label, count in count_rows(design, features, dataset.observed_mask).items()
            }
            regressions[name] = Regression.create_centred(
                f"{name}_", tasks, Independent(), 1.0, basis.shape[1], information
            )
    return regressions


def _create_regression(
    name: str,
    tasks: TaskSubset,
    design: Design,
    features: np.ndarray,
    basis: np.ndarray,
    targets: np.ndarray,
    typical_scale: float,
) -> Regression:
    """Return a regression on `basis` whose coordinates are centred on a fit to the centred (row, task) `targets`."""
    initial_estimate = fit_initial_estimate(basis, tasks.select(targets))
    levels = fit_level_effects(design.get_factors(features), tasks.select(targets) - basis @ initial_estimate.weights)
    # The floor is about the variance of one row's score for a log scale.
    noise_variance = np.maximum(initial_estimate.noise_scale**2, 0.5)
    level_likelihoods = {
        label: Evidence(means, counts / noise_variance)
        for (label, _, _), means, counts in zip(
            design.categorical_features, levels.level_means, levels.level_counts, strict=True
        )
    }
    # Negating an output changes no scale or concentration, but it swaps the point masses at its two bounds.
    prior = Hierarchical() if name in ("scale", "concentration") else SharedFactor(min_scale=0.0)
    return Regression(f"{name}_", tasks, prior, typical_scale, initial_estimate.likelihood, level_likelihoods)
