"""The coupling of the tasks' posterior draws, which a fit to long series defers until a call needs joint draws."""

from functools import cached_property

import numpy as np
import pandas as pd

from copula_ppl._runtime.executor import RandomState
from copula_ppl._runtime.mesh import create_executor
from copula_ppl.forecasting._dependence import FilteredDependence
from copula_ppl.forecasting._fitting import ForecastFit
from copula_ppl.marginals import ModelInputs, couple_tasks
from copula_ppl.prediction import JointDistribution


class DeferredCoupling:
    """Computes the coupled version of `fit` once, on demand."""

    def __init__(self, fit: ForecastFit) -> None:
        self.fit = fit

    @cached_property
    def coupled_fit(self) -> ForecastFit:
        if not self.fit.is_coupling_deferred:
            return self.fit
        with create_executor(None).activate("the coupling of the draws"):
            marginals = couple_tasks(self.fit.marginals, self.fit.dataset)
        return self.fit._replace(marginals=marginals, is_coupling_deferred=False)

    def create_distribution(self, inputs: ModelInputs, index: pd.Index) -> JointDistribution:
        """Return the one-step distributions at `inputs`, which do not depend on whether the coupling has run."""
        if not self.fit.is_coupling_deferred:
            return _create_distribution(JointDistribution, self.fit, inputs, index)
        distribution = _create_distribution(OneStepDistribution, self.fit, inputs, index)
        distribution._coupling, distribution._rows = self, (inputs, index)
        return distribution


class OneStepDistribution(JointDistribution):
    """A distribution under uncoupled draws, whose methods that expose single posterior draws use the coupled ones."""

    _coupling: DeferredCoupling
    _rows: tuple[ModelInputs, pd.Index]

    def sample(
        self, num_draws: int = 1, random_state: RandomState = None, *, shared_parameters: bool = False
    ) -> np.ndarray:
        if shared_parameters and self._region is None:
            return self._create_coupled().sample(num_draws, random_state, shared_parameters=shared_parameters)
        return super().sample(num_draws, random_state, shared_parameters=shared_parameters)

    def mean_draws(self) -> np.ndarray:
        return self._create_coupled().mean_draws() if self._region is None else super().mean_draws()

    def _create_coupled(self) -> JointDistribution:
        fit = self._coupling.coupled_fit
        with create_executor(None).activate("predict_dist"):
            return _create_distribution(JointDistribution, fit, *self._rows)


def _create_distribution[T: JointDistribution](
    cls: type[T], fit: ForecastFit, inputs: ModelInputs, index: pd.Index
) -> T:
    return cls(fit.marginals.predictive, FilteredDependence(fit.dependence), inputs, fit.dataset.outputs.columns, index)
