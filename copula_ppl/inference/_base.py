"""The interface of an inference method, and its result."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from sklearn.base import BaseEstimator

from copula_ppl._runtime.errors import FitError
from copula_ppl.inference._approximation_check import CheckSettings
from copula_ppl.inference._guide import Guide
from copula_ppl.inference._posterior_density import PosteriorDensity
from copula_ppl.storage import register_state


@register_state("inference.posterior")
@dataclass(frozen=True)
class Posterior:
    """Posterior draws, with their convergence diagnostics.

    Attributes
    ----------
    method
        The name of the inference method.
    draws
        The (chain, draw, ...) values of each latent site.
    stats
        The (chain, draw) sample statistics, under ArviZ's names.
    guide
        A Gaussian approximation, from which fits to similar data can start.
    diagnostics
        Convergence statistics, which depend on the method.
    problem
        None if the fit converged; otherwise a message with the cause and the setting to change.
    uncoupled_draws
        The draws as the method returned them, if `draws` were corrected afterwards for dependent observations.
    """

    method: str
    draws: dict[str, np.ndarray]
    stats: dict[str, np.ndarray]
    guide: Guide
    diagnostics: dict[str, float]
    problem: str | None
    uncoupled_draws: dict[str, np.ndarray] | None = None

    def __post_init__(self) -> None:
        if non_finite_names := [name for name, values in self.draws.items() if not np.isfinite(values).all()]:
            raise FitError(
                f"The fit gave NaN or infinite draws of {non_finite_names}. Give them proper, tighter priors."
            )

    @property
    def is_point_estimate(self) -> bool:
        """Whether the posterior is a single optimum."""
        return self.method == "map"

    @property
    def shape(self) -> tuple[int, int]:
        """The chain count, and the draw count per chain."""
        chain_count, draw_count = next(iter(self.stats.values())).shape
        return chain_count, draw_count

    def thin_draws(self, max_count: int | None = None) -> dict[str, np.ndarray]:
        """Return at most `max_count` evenly spaced (draw, ...) values of each site, with the chains concatenated."""
        total_count = int(np.prod(self.shape))
        draw_count = min(max_count or total_count, total_count)
        indices = np.arange(draw_count) * total_count // draw_count
        return {name: values.reshape(total_count, *values.shape[2:])[indices] for name, values in self.draws.items()}


class Inference(BaseEstimator, ABC):
    """A method that computes posterior draws. A subclass implements `check` and `_run_inference`."""

    is_point_estimate: ClassVar[bool] = False
    """Whether the result is one point, without uncertainty."""

    @abstractmethod
    def check(self) -> None:
        """Raise a ValueError that names any invalid setting."""

    def infer_posterior(self, density: PosteriorDensity, initial_guide: Guide, rng: np.random.Generator) -> Posterior:
        """Return the posterior of `density`, starting from `initial_guide`. Call it in the runtime scope."""
        if not density.size:
            return Posterior("none", {}, {"lp": np.zeros((1, 1))}, initial_guide, {}, None)
        return self._run_inference(density, initial_guide, rng)

    def check_posterior(
        self, posterior: Posterior, density: PosteriorDensity, settings: CheckSettings | None, rng: np.random.Generator
    ) -> Posterior:
        """Return this method's `posterior`, with a `problem` if it approximates `density` poorly, or a better one.

        Call it on a posterior that users will read. Nothing is checked if `settings` is None.
        """
        return posterior

    def infer_with_curvature(
        self,
        density: PosteriorDensity,
        initial_guide: Guide,
        rng: np.random.Generator,
        optimize_mean: Callable[..., Posterior],
    ) -> Posterior:
        """Return the posterior of a model that has computed the covariance of `initial_guide` from its curvature.

        `optimize_mean` is the model's variational fit with that covariance fixed, which needs far fewer gradients.
        Only `SVI` calls it, with itself as the settings.
        """
        return self.infer_posterior(density, initial_guide, rng)

    @abstractmethod
    def _run_inference(self, density: PosteriorDensity, initial_guide: Guide, rng: np.random.Generator) -> Posterior:
        """Implement `infer_posterior` for a `density` with at least one parameter."""
