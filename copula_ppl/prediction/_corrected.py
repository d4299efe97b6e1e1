"""Prediction under a copula that allows for the error of its own estimate."""

import copy
from collections.abc import Callable

import numpy as np
import pandas as pd

from copula_ppl._data.tables import TableSchema
from copula_ppl.dependence import Copula, DependenceModel
from copula_ppl.marginals import ModelInputs, Predictive
from copula_ppl.prediction._joint import JointDistribution


class CorrectedDistribution(JointDistribution):
    """The distribution under the predictive copula of `dependence`, with the fitted `correlation` and `precision`."""

    def __init__(
        self,
        predictive: Predictive,
        dependence: DependenceModel,
        inputs: ModelInputs,
        tasks: TableSchema,
        index: pd.Index | None,
    ) -> None:
        super().__init__(predictive, dependence.get_predictive_model(), inputs, tasks, index)
        self._fitted_dependence = dependence

    def _compute_parameter(self, get_parameter: Callable[[Copula], np.ndarray], parameter_name: str) -> np.ndarray:
        fitted_distribution = copy.copy(self)
        fitted_distribution._dependence = self._fitted_dependence
        return JointDistribution._compute_parameter(fitted_distribution, get_parameter, parameter_name)
