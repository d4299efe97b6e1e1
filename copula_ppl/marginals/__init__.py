"""Marginal models, and their posterior-predictive distributions."""

from collections.abc import Callable
from typing import Any

from copula_ppl.marginals._automatic import Automatic
from copula_ppl.marginals._base import (
    FittedMarginals,
    Marginals,
    ParametricMarginals,
    WarmStart,
    check_scores,
    fit_model,
    hash_training_rows,
)
from copula_ppl.marginals._coupling import couple_tasks
from copula_ppl.marginals._imputed import prepare_prediction, prepare_prediction_blocks
from copula_ppl.marginals._inputs import ModelInputs, ObservationLayout
from copula_ppl.marginals._levels import group_effect
from copula_ppl.marginals._model import MarginalModel
from copula_ppl.marginals._normal_scores import Scores, compute_new_scores, create_predictive, describe_miscalibration
from copula_ppl.marginals._predictive import Model, Outputs, Predictive, RowDraws, list_task_distributions, map_outputs
from copula_ppl.marginals._regression import fit_initial_estimate
from copula_ppl.marginals._response import Response
from copula_ppl.marginals._sharded import infer_on_shards
from copula_ppl.marginals._site_draws import (
    PRIOR_DRAW_COUNT,
    check_has_prior,
    compute_reported_draws,
    sample_prior_sites,
)
from copula_ppl.marginals._unseen_levels import UNSEEN_DRAW_COUNT, compute_unseen_covariance
from copula_ppl.marginals.custom._model import UserMarginals
from copula_ppl.marginals.gaussian_process import GaussianProcess
from copula_ppl.marginals.linear._marginals import Linear
from copula_ppl.marginals.mixture._model import Mixture
from copula_ppl.marginals.stacking._external_forecasts import ExternalForecasts
from copula_ppl.marginals.stacking._marginals import Stack
from copula_ppl.marginals.stacking._model import StackModel
from copula_ppl.marginals.stacking._sharded import add_sharded_rows, is_stack

__all__ = [
    "PRIOR_DRAW_COUNT",
    "UNSEEN_DRAW_COUNT",
    "ExternalForecasts",
    "FittedMarginals",
    "GaussianProcess",
    "Linear",
    "MarginalModel",
    "Marginals",
    "Mixture",
    "Model",
    "ModelInputs",
    "ObservationLayout",
    "Outputs",
    "ParametricMarginals",
    "Predictive",
    "Response",
    "RowDraws",
    "Scores",
    "Stack",
    "StackModel",
    "UserMarginals",
    "WarmStart",
    "add_sharded_rows",
    "as_marginals",
    "check_has_prior",
    "check_scores",
    "compute_new_scores",
    "compute_reported_draws",
    "compute_unseen_covariance",
    "couple_tasks",
    "create_predictive",
    "describe_miscalibration",
    "fit_initial_estimate",
    "fit_model",
    "group_effect",
    "hash_training_rows",
    "infer_on_shards",
    "is_stack",
    "list_task_distributions",
    "map_outputs",
    "prepare_prediction",
    "prepare_prediction_blocks",
    "sample_prior_sites",
]


def as_marginals(marginals: str | Marginals | Callable[[Any], Any]) -> Marginals:
    """Return the `Marginals` for `"auto"`, a `Marginals` object or a NumPyro function."""
    if isinstance(marginals, Marginals):
        return marginals
    if callable(marginals) and not isinstance(marginals, type):
        return UserMarginals(marginals)
    if isinstance(marginals, str) and marginals == "auto":
        return Automatic()
    raise ValueError(f"marginals must be 'auto', an object such as cp.Linear(), or a function, got {marginals!r}.")
