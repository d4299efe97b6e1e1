"""No dependence between tasks."""

from typing import Any

import numpy as np

from copula_ppl._data.tables import Table
from copula_ppl._runtime.validation import check_number
from copula_ppl.dependence._base import Dependence
from copula_ppl.dependence._edges import Edges, Rescore
from copula_ppl.dependence.copulas._gaussian import Gaussian
from copula_ppl.storage import register_state


@register_state("dependence.independent")
class Independent(Dependence):
    """Tasks that are independent given the features: the baseline for any other copula."""

    predicts_missing_outputs = False

    def _fit(self, X: Table, Z: Table) -> dict[str, Any]:
        return {}

    def _fit_intervals(self, X: Table, Z: Table, upper: np.ndarray) -> dict[str, Any]:
        return {}

    def copula(self, X_values: np.ndarray) -> Gaussian:
        identity = np.eye(len(self.tasks_))
        return Gaussian(identity, identity, len(X_values))

    def edge_summary(self, X_values: np.ndarray | None, level: float = 0.9, rescore: Rescore | None = None) -> Edges:
        check_number("level", level, high=1.0)
        pair_count = len(self.tasks_) * (len(self.tasks_) - 1) // 2
        return Edges(*np.zeros((4, 1 if X_values is None else len(X_values), pair_count)))
