"""Linear marginals."""

from dataclasses import dataclass, replace

import numpy as np

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.design import Design
from copula_ppl._runtime.validation import check_choice, check_flag
from copula_ppl.families import FamilyLike, resolve_families
from copula_ppl.inference import Inference
from copula_ppl.marginals._base import FittedMarginals, ParametricMarginals, WarmStart, fit_model
from copula_ppl.marginals._regression import (
    Regression,
    fit_with_levels,
)
from copula_ppl.marginals._response import Response
from copula_ppl.marginals.linear._model import LinearModel
from copula_ppl.marginals.linear._parameter_regressions import create_parameter_regressions
from copula_ppl.marginals.linear._penalised import fit_penalised
from copula_ppl.marginals.linear.formula._build import build_formula_model
from copula_ppl.marginals.linear.formula._design import FormulaLike
from copula_ppl.priors import Evidence, Hierarchical, Prior, Selection, SharedFactor
from copula_ppl.storage import register_state

ROWS_PER_SCALE_FEATURE = 5
"""With fewer observed rows per task and feature than this, `scale="auto"` is constant."""


@register_state("linear.linear")
@dataclass(repr=False, eq=False)
class Linear(ParametricMarginals):
    """A generalised linear model for each task, with a prior that ties the tasks' weights together.

    Each level of a categorical feature gets a partially pooled effect. Constant features are left out. A `formula`
    states the terms instead.

    Parameters
    ----------
    family
        `"auto"`, a name, an object from `cp.families`, or a dict of these by task name.
    prior
        An object from `cp.priors`, for the weights of the standardised data. The default is `SharedFactor()`, which
        does not depend on an output's sign or units, or `Hierarchical()` with `shared_units`.
    scale
        `"constant"`, or `"varying"`: the log noise scale is then linear in each feature and in its distance from its
        mean, and a rising scale continues linearly beyond the training range. A negative binomial's log concentration
        is linear in the features. `"auto"` varies both given five rows per feature.
    shared_units
        Whether all tasks measure the same quantity, and so share one centre and scale in standardising.
    formula
        The right-hand side of the location, such as `"arm * sex + s(age) + (1 + visit | patient)"`, or a dict of them
        by task name. Population-level terms then get a weakly informative prior unless `prior` is given, and
        `scale="auto"` is constant. It may call only a fixed list of functions, and runs no other code.
    """

    family: FamilyLike = "auto"
    prior: Prior | None = None
    scale: str = "auto"
    shared_units: bool = False
    formula: FormulaLike | None = None

    @property
    def accepts_missing_indicators(self) -> bool:  # type: ignore[override]
        return self.formula is None

    def fit_marginals(
        self, dataset: Dataset, inference: Inference, rng: np.random.Generator, warm_start_from: WarmStart | None = None
    ) -> FittedMarginals:
        if self.formula is None and inference.is_point_estimate:
            return fit_penalised(self.build_model(dataset), dataset, inference, rng)
        if self.prior is not None and inference.is_point_estimate:
            raise ValueError("inference='map' takes a formula or a prior, not both. Use inference='svi' or 'nuts'.")
        if warm_start_from is not None:
            previous_fit = warm_start_from.fitted
            # A numeric column can have new levels without a change of the features' schema.
            inputs = previous_fit.compute_inputs(dataset.features.values)
            if self.formula is None or not np.any(previous_fit.model.find_unseen_rows(inputs)):
                return warm_start_from.update_marginals(dataset, inference, rng)
        model = self.build_model(dataset)
        return fit_model(model, model.create_inputs(dataset.features.values), dataset.outputs, inference, rng)

    def build_model(self, dataset: Dataset) -> LinearModel:
        check_choice("scale", self.scale, ("auto", "constant", "varying"))
        check_flag("shared_units", self.shared_units)
        default_prior = Hierarchical() if self.shared_units else SharedFactor()
        prior = default_prior if self.prior is None else self.prior
        if not isinstance(prior, Prior):
            raise ValueError(f"prior must be an object from cp.priors, such as cp.priors.Independent(), got {prior!r}.")
        prior.check()
        if self.formula is not None:
            varies_scale = self.scale == "varying"
            return build_formula_model(
                self.formula, self.family, self.prior, varies_scale, bool(self.shared_units), dataset
            )
        dataset = dataset.expand_weights()
        X = dataset.features
        Y = dataset.outputs
        families = resolve_families(self.family, dataset, self.shared_units)
        response, linked_outputs = Response.from_data(families, X, Y, self.shared_units)
        design = Design.from_table(X, excluded_indices=response.offsets if len(set(response.offsets)) == 1 else ())
        basis = design.standardise_features(X.values)
        initial_estimate, levels = fit_with_levels(basis, design.get_factors(X.values), linked_outputs, prior.is_sparse)
        prior = prior.resolve_tasks(Y.columns, initial_estimate.weights)
        location = Regression.create_location(
            response, design, X.values, levels, prior, initial_estimate.weights, initial_estimate.likelihood
        )
        # A task's exposure enters through its offset alone.
        included_mask = np.not_equal.outer(design.numeric_indices, np.array(response.offsets))
        location = replace(location, mask=included_mask.astype(float))
        if prior.is_sparse:
            selection = Selection.from_weights(
                basis, ~np.isnan(linked_outputs), initial_estimate.weights, included_mask
            )
            location = replace(location, selection=selection)

        row_counts = (~np.isnan(linked_outputs)).sum(0)
        residuals = linked_outputs - basis @ initial_estimate.weights
        has_enough_rows = row_counts.mean() >= ROWS_PER_SCALE_FEATURE * len(design.numeric_indices)
        varies_scale = self.scale == "varying" or (self.scale == "auto" and has_enough_rows)
        regressions = create_parameter_regressions(
            response, design, dataset, residuals - levels.held_out_means if varies_scale else None
        )
        return LinearModel(
            design=design,
            response=response,
            shared_units=bool(self.shared_units),
            location=location,
            parameter_regressions=regressions,
            initial_scale=np.full_like(initial_estimate.noise_scale, np.median(initial_estimate.noise_scale))
            if self.shared_units
            else initial_estimate.noise_scale,
            intercept_likelihood=Evidence(
                np.nansum(residuals, 0) / np.maximum(row_counts, 1), row_counts / initial_estimate.noise_scale**2
            ),
            extrapolates_scale=True,
        )
