"""The division of the dependence between the copula, which describes known levels, and the effects of unseen ones."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from numpyro import handlers

from copula_ppl._data.duplicates import hash_rows
from copula_ppl._data.observations import Observations
from copula_ppl._runtime.programs import jit
from copula_ppl.distributions import from_normal_score, score_interval
from copula_ppl.marginals._inputs import ModelInputs
from copula_ppl.marginals._levels import UNSEEN_COVARIANCE_SITE, shift_unseen_effects
from copula_ppl.marginals._model import MarginalModel
from copula_ppl.marginals._predictive import Outputs, Predictive, map_outputs

UNSEEN_DRAW_COUNT = 50
"""The posterior draws over which the covariance of the unseen effects is averaged."""

_MAX_ABS_SCORE = 1e4
_MIN_ROWS_PER_LEVEL = 1.5
"""With fewer distinct rows per level, the levels identify rows or their duplicates, and not groups."""


def find_validation_groups(model: MarginalModel, X: ModelInputs, Y: Observations) -> np.ndarray | None:
    """Return the groups that the folds of the normal scores keep together, or None if the model has their effects.

    A held-out group's levels would be unseen, so its scores would hold the effects as well as the noise.
    """
    if Y.groups is None:
        return None
    for codes in model.get_level_codes(X):
        nested_mask = pd.Series(Y.groups).groupby(codes).transform("nunique").to_numpy() == 1
        distinct_count = len(np.unique(hash_rows(codes[:, None], Y.values)))
        if nested_mask.mean() > 0.5 and distinct_count >= _MIN_ROWS_PER_LEVEL * len(np.unique(codes)):
            return None
    return Y.groups


@jit
def compute_unseen_covariance(predictive: Predictive, X: ModelInputs) -> Array:
    """Return the (row, task, task) covariance of the unseen levels' effects, as a part of the scores' correlation.

    For any family, an effect's size relative to the noise is the change in the score of the median when the effect
    moves by one standard deviation.
    """

    def evaluate_draw(draw: dict[str, Array], seed: Array) -> Array:
        def run_model(shift: Array) -> tuple[Sequence[Outputs], Array]:
            tracer = handlers.trace(predictive.model)
            with shift_unseen_effects(shift):
                outputs = replace(predictive, model=tracer).compute_outputs(X, draw, seed)
            covariances = tracer.trace[UNSEEN_COVARIANCE_SITE]["value"]
            return outputs, covariances.reshape(-1, *covariances.shape[-3:]).mean(0)  # A mixture's are stacked.

        outputs, covariance = run_model(jnp.zeros(()))
        medians = map_outputs(from_normal_score, outputs, len(X), jnp.zeros(covariance.shape[:2]))

        def compute_scores(shift: Array) -> Array:
            return jnp.array(map_outputs(score_interval, run_model(shift)[0], len(X), medians))

        scores_at_negative_shift, scores_at_positive_shift = jnp.clip(
            jax.vmap(compute_scores)(np.array([-1.0, 1.0])), -_MAX_ABS_SCORE, _MAX_ABS_SCORE
        )
        # A discrete median has two thresholds, of which one may be infinite.
        lower_central_mask = (
            jnp.abs(scores_at_negative_shift + scores_at_positive_shift)[0]
            < jnp.abs(scores_at_negative_shift + scores_at_positive_shift)[1]
        )
        lower_change, upper_change = (scores_at_negative_shift - scores_at_positive_shift) / 2
        score_changes = jnp.nan_to_num(jnp.where(lower_central_mask, lower_change, upper_change))
        stds = jnp.sqrt(jnp.diagonal(covariance, axis1=1, axis2=2))
        score_derivatives = score_changes / jnp.where(stds > 0, stds, 1)
        covariance *= score_derivatives[:, :, None] * score_derivatives[:, None]
        # Fractions of the total variance are averaged, since the variances have a heavy tail if levels are few.
        total_stds = jnp.sqrt(1 + score_changes**2)
        return covariance / (total_stds[:, :, None] * total_stds[:, None])

    stride = max(len(predictive.seeds) // UNSEEN_DRAW_COUNT, 1)
    draws = jax.tree.map(lambda values: values[::stride], (predictive.draws, predictive.seeds))
    return jax.vmap(evaluate_draw)(*draws).mean(0)
