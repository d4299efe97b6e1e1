"""`inference="auto"`: SVI, and then NUTS if the guide has a measurable error and NUTS is affordable."""

from dataclasses import replace
from functools import partial

import numpy as np

from copula_ppl._runtime.errors import FitError
from copula_ppl.inference._approximation_check import CheckSettings, find_varying_quantities
from copula_ppl.inference._base import Posterior
from copula_ppl.inference._nuts import NUTS
from copula_ppl.inference._posterior_density import PosteriorDensity
from copula_ppl.inference._svi import SVI

_MAX_MEAN_ERROR = 0.08
_MAX_WIDTH_RATIO = 1.08
"""The errors beyond which NUTS runs. They are below those of a failed check, since a 95% interval that is too narrow by
a factor of 1.2 covers only 90%."""

_FIRST_RUN = NUTS(num_warmup=250, num_samples=250)
_SECOND_RUN = NUTS(target_accept_prob=0.97)
"""The first run gives as many draws as SVI. The second follows if it does not converge, and reuses its compilation."""

_MIN_ESS = 400
"""The first run is extended until every checked value has this many effective draws: a mean's error is 0.05 std."""

_MAX_STEP_COUNT = 2**18
"""The leapfrog steps of the first run, about 130 an iteration. A nearly singular posterior, as of noise-free
outputs, takes 1,023 an iteration, and would turn a fit of seconds into one of minutes."""


class AutomaticInference(SVI):
    """The method of `inference="auto"`."""

    settings_name = "SVI"
    """A warm start needs only the guide, which is that of SVI."""

    def check_posterior(
        self, posterior: Posterior, density: PosteriorDensity, settings: CheckSettings | None, rng: np.random.Generator
    ) -> Posterior:
        posterior = super().check_posterior(posterior, density, settings, rng)
        if settings is None or not density.size or _is_accurate(posterior):
            return posterior
        if settings.estimate_gradient_cost(density, posterior.guide) > settings.max_nuts_cost:
            return posterior
        compute_quantities = partial(_compute_checked_values, density, settings)
        try:
            nuts_posterior = _FIRST_RUN.sample_from_guide(
                density, posterior.guide, rng, _MIN_ESS, compute_quantities, _MAX_STEP_COUNT
            )
            if nuts_posterior.problem and posterior.problem:
                nuts_posterior = _SECOND_RUN.sample_from_guide(
                    density, posterior.guide, rng, 0, compute_quantities, 2 * _MAX_STEP_COUNT
                )
        except FitError:  # The chains could not start, left the finite values, or took too many steps.
            return posterior
        if not nuts_posterior.problem:
            return nuts_posterior
        if not posterior.problem:
            return posterior
        return replace(
            nuts_posterior, problem=f"inference='auto' tried SVI and NUTS. {posterior.problem} {nuts_posterior.problem}"
        )


def _compute_checked_values(density: PosteriorDensity, settings: CheckSettings, points: np.ndarray) -> np.ndarray:
    """Return the (chain, draw, any) checked values that vary, or else the (chain, draw, size) `points` themselves.

    Chains need not agree on the others, such as the loadings of a factor, whose sign is not identified.
    """
    values_by_site = density.compute_site_values(points)
    checked_arrays = [values for name, values in values_by_site.items() if values.size and settings.is_checked(name)]
    values = np.concatenate(
        [points[..., :0], *(array.reshape(*points.shape[:2], -1) for array in checked_arrays)], axis=-1
    )
    varying_mask = find_varying_quantities(values)
    return values[..., varying_mask] if varying_mask.any() else points


def _is_accurate(posterior: Posterior) -> bool:
    return (
        posterior.problem is None
        and posterior.diagnostics["mean_error"] <= _MAX_MEAN_ERROR
        and posterior.diagnostics["width_ratio"] <= _MAX_WIDTH_RATIO
    )
