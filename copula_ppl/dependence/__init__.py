"""Stage 2: normal scores in, a copula for each input out."""

from sklearn.base import clone

from copula_ppl.dependence._archimedean import Archimedean
from copula_ppl.dependence._base import Dependence, DependenceModel, JointDependence
from copula_ppl.dependence._edges import Edges
from copula_ppl.dependence._independent import Independent
from copula_ppl.dependence._lkj import LKJ, TASK_PAIR_DIM
from copula_ppl.dependence.copulas._copula import (
    Copula,
    compute_conditional_kendall_tau,
    compute_conditional_scores,
    compute_log_measure_with_bounds,
    create_weighted_points,
    sample_box,
    sample_copula_scores,
)
from copula_ppl.dependence.copulas._gaussian import Gaussian
from copula_ppl.dependence.copulas._innovations import transform_innovations
from copula_ppl.dependence.copulas._mixture import CopulaMixture, map_correlations
from copula_ppl.dependence.copulas._rowwise import RowwiseCopula
from copula_ppl.dependence.copulas._student import StudentT
from copula_ppl.dependence.graphical._graph_model import StaticGraph
from copula_ppl.dependence.graphical._recursion import (
    GraphRecursion,
    create_tail_transform,
    fit_graph_recursion,
    get_gaussian_copula,
)
from copula_ppl.dependence.graphical._sharded import refit_on_shards
from copula_ppl.dependence.graphical.spagraphr import SpaGraphR
from copula_ppl.dependence.latent._imputation import impute_scores, latent_correlation
from copula_ppl.dependence.networks import CopulaNetwork, TreeCopula

__all__ = [
    "LKJ",
    "TASK_PAIR_DIM",
    "Archimedean",
    "Copula",
    "CopulaMixture",
    "CopulaNetwork",
    "Dependence",
    "DependenceModel",
    "Edges",
    "Gaussian",
    "GraphRecursion",
    "Independent",
    "JointDependence",
    "RowwiseCopula",
    "SpaGraphR",
    "StaticGraph",
    "StudentT",
    "TreeCopula",
    "as_dependence",
    "compute_conditional_kendall_tau",
    "compute_conditional_scores",
    "compute_log_measure_with_bounds",
    "create_tail_transform",
    "create_weighted_points",
    "fit_graph_recursion",
    "get_gaussian_copula",
    "impute_scores",
    "latent_correlation",
    "map_correlations",
    "refit_on_shards",
    "sample_box",
    "sample_copula_scores",
    "transform_innovations",
]


def as_dependence(value: object, *, refine: bool = False) -> Dependence | JointDependence:
    """Return an unfitted dependence model: `SpaGraphR(refine=refine)` for "auto", or a copy of the one given."""
    if isinstance(value, str) and value == "auto":
        return SpaGraphR(refine=refine)
    if isinstance(value, Dependence | JointDependence):
        return clone(value)
    if isinstance(value, type) and issubclass(value, Dependence | JointDependence):
        raise ValueError(f"dependence must be an object, not a class: write {value.__name__}().")
    raise ValueError(
        "dependence must be 'auto' or an object: cp.SpaGraphR(), cp.StaticGraph(), cp.Archimedean(kind), "
        f"cp.TreeCopula(), cp.CopulaNetwork(), cp.LKJ() or cp.Independent(). Got {value!r}."
    )
