"""Collective link prediction: ratings in several domains, predicted together."""

from copula_ppl.links._estimator import CollectiveLinkGP
from copula_ppl.links._predictive import RatingDistribution

__all__ = ["CollectiveLinkGP", "RatingDistribution"]
