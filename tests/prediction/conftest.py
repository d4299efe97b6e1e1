from dataclasses import dataclass

import jax
import numpy as np
import pandas as pd
import pytest

from copula_ppl._data.tables import read_table
from copula_ppl.dependence import Dependence, Gaussian
from copula_ppl.marginals import ModelInputs
from copula_ppl.marginals._predictive import Predictive
from copula_ppl.prediction import JointDistribution


@dataclass
class FixedCorrelation(Dependence):
    """A fixed correlation matrix, or a function from one row of features to its matrix."""

    matrix: object

    def _fit(self, X, Z):
        return {}

    def copula(self, X_values):
        matrix = np.array([self.matrix(x) for x in X_values]) if callable(self.matrix) else np.array(self.matrix)
        return Gaussian(np.linalg.inv(matrix), matrix, len(X_values))


def call_with_features(model, inputs):
    return model(inputs.features)


@pytest.fixture(scope="session")
def build_distribution():
    """Return a function that builds the joint distribution of a model, its draws, a correlation and one feature."""

    def build_joint(model, draws, correlation, x):
        draws = {name: np.asarray(value, float) for name, value in draws.items()}
        seeds = np.zeros((len(next(iter(draws.values()))), 2), np.uint32)
        features = read_table(np.reshape(x, (-1, 1)), "X")
        task_count = len(correlation(features.values[0]) if callable(correlation) else correlation)
        tasks = read_table(pd.DataFrame(np.zeros((1, task_count))).add_prefix("task"), "Y").columns
        predictive = Predictive(jax.tree_util.Partial(call_with_features, jax.tree_util.Partial(model)), draws, seeds)
        return JointDistribution(predictive, FixedCorrelation(correlation), ModelInputs(features.values), tasks)

    return build_joint
