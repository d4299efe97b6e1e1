"""Joint prediction of related outcomes: NumPyro marginals under an input-dependent sparse copula."""

import warnings

with warnings.catch_warnings():  # NumPyro and others add warning filters when they are imported.
    from copula_ppl import distributions, families, plots, priors
    from copula_ppl._estimator import MultiTaskCopula
    from copula_ppl._evaluation.comparison import compare
    from copula_ppl._evaluation.conformal import ConformalRegion
    from copula_ppl._evaluation.scorers import joint_log_score, neg_crps, neg_energy_score, neg_variogram_score
    from copula_ppl._runtime import programs as _programs
    from copula_ppl.dependence import LKJ, Archimedean, CopulaNetwork, Independent, SpaGraphR, StaticGraph, TreeCopula
    from copula_ppl.distributions import ArchimedeanCopula, GaussianCopula, gaussian_copula_factor, register_cdf
    from copula_ppl.forecasting import Forecaster, backtest
    from copula_ppl.inference import MAP, NUTS, SVI, FitError
    from copula_ppl.links import CollectiveLinkGP
    from copula_ppl.marginals import ExternalForecasts, GaussianProcess, Linear, Mixture, Stack, group_effect
    from copula_ppl.prediction import JointDistribution
    from copula_ppl.storage import load

_programs.record_code_state()

__all__ = [
    "LKJ",
    "MAP",
    "NUTS",
    "SVI",
    "Archimedean",
    "ArchimedeanCopula",
    "CollectiveLinkGP",
    "ConformalRegion",
    "CopulaNetwork",
    "ExternalForecasts",
    "FitError",
    "Forecaster",
    "GaussianCopula",
    "GaussianProcess",
    "Independent",
    "JointDistribution",
    "Linear",
    "Mixture",
    "MultiTaskCopula",
    "SpaGraphR",
    "Stack",
    "StaticGraph",
    "TreeCopula",
    "backtest",
    "compare",
    "distributions",
    "families",
    "gaussian_copula_factor",
    "group_effect",
    "joint_log_score",
    "load",
    "neg_crps",
    "neg_energy_score",
    "neg_variogram_score",
    "plots",
    "priors",
    "register_cdf",
]
