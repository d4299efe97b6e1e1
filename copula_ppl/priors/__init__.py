"""Multi-task priors on the (feature, task) weights.

To add a prior, write one module and export its class here::

    @register_state("priors.fixed_normal")  # The tag under which `save` stores it.
    @dataclass(repr=False, eq=False)
    class FixedNormal(Prior):
        scale: float = 1.0

        def sample(self, weights: Weights) -> Array:
            return sample_normal(weights.name, 0.0, self.scale, weights.axes, weights.evidence)

Only `sample` is required. `_base` has the optional hooks and the sampling functions, and `_penalties` the penalties
for MAP.
"""

from copula_ppl.priors._base import Evidence, Prior, Weights
from copula_ppl.priors._base import sample_normal as sample_normal
from copula_ppl.priors._low_rank import Clustered, LowRank
from copula_ppl.priors._penalties import Penalty as Penalty
from copula_ppl.priors._penalties import PenaltyTerm as PenaltyTerm
from copula_ppl.priors._selection import Selection as Selection
from copula_ppl.priors._shared_factor import SharedFactor
from copula_ppl.priors._shrinkage import Fused, Graph, Hierarchical, Independent
from copula_ppl.priors._sparse import GroupLasso, Horseshoe, Lasso, Tree
from copula_ppl.priors._sum import ASO, Dirty, RobustFeatures, RobustLowRank, SparseLowRank, Sum
from copula_ppl.priors._sum import AdditivePrior as AdditivePrior

__all__ = [
    "ASO",
    "Clustered",
    "Dirty",
    "Evidence",
    "Fused",
    "Graph",
    "GroupLasso",
    "Hierarchical",
    "Horseshoe",
    "Independent",
    "Lasso",
    "LowRank",
    "Prior",
    "RobustFeatures",
    "RobustLowRank",
    "SharedFactor",
    "SparseLowRank",
    "Sum",
    "Tree",
    "Weights",
]
