"""The joint predictive distribution: sampling, density, summaries and the mode."""

from copula_ppl.dependence import sample_copula_scores
from copula_ppl.prediction._arguments import read_quantile_levels, read_task_values
from copula_ppl.prediction._averaged import create_joint_distribution
from copula_ppl.prediction._joint import JointDistribution
from copula_ppl.prediction._marginal import MarginalPredictive
from copula_ppl.prediction._region import Region
from copula_ppl.prediction._region_scores import (
    compute_box_bounds,
    compute_box_nonconformity,
    compute_density_nonconformity,
)
from copula_ppl.prediction._shared_parameters import (
    sample_gaussian_scores,
    transform_scores_by_draw,
)
from copula_ppl.prediction._unseen_levels import add_unseen_levels
from copula_ppl.prediction._weighted_sum import WeightedSum

__all__ = [
    "JointDistribution",
    "MarginalPredictive",
    "Region",
    "WeightedSum",
    "add_unseen_levels",
    "compute_box_bounds",
    "compute_box_nonconformity",
    "compute_density_nonconformity",
    "create_joint_distribution",
    "read_quantile_levels",
    "read_task_values",
    "sample_copula_scores",
    "sample_gaussian_scores",
    "transform_scores_by_draw",
]
