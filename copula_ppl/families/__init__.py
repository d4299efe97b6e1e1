"""Families: from a task's predictors to its distribution."""

from copula_ppl.families._base import Family, Shape
from copula_ppl.families._base import create_family as create_family
from copula_ppl.families._binomial import Binomial
from copula_ppl.families._bounded import Bounded, BoundedCount, Censored
from copula_ppl.families._discrete import (
    Bernoulli,
    NegativeBinomial,
    Ordinal,
    Poisson,
    ZeroInflatedNegativeBinomial,
    ZeroInflatedPoisson,
)
from copula_ppl.families._positive import Beta, Gamma, HurdleGamma, LogNormal, Weibull
from copula_ppl.families._real import AsymmetricLaplace, Cauchy, JohnsonSU, Laplace, Normal, StudentT, Warped
from copula_ppl.families._resolve import FamilyLike as FamilyLike
from copula_ppl.families._resolve import get_task_choices as get_task_choices
from copula_ppl.families._resolve import resolve_families as resolve_families

__all__ = [
    "AsymmetricLaplace",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Bounded",
    "BoundedCount",
    "Cauchy",
    "Censored",
    "Family",
    "Gamma",
    "HurdleGamma",
    "JohnsonSU",
    "Laplace",
    "LogNormal",
    "NegativeBinomial",
    "Normal",
    "Ordinal",
    "Poisson",
    "Shape",
    "StudentT",
    "Warped",
    "Weibull",
    "ZeroInflatedNegativeBinomial",
    "ZeroInflatedPoisson",
]
