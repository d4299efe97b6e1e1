"""From the settings of `Linear` with a formula, and the training data, to its model."""

from dataclasses import replace

import numpy as np

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.design import Design
from copula_ppl.families import FamilyLike, create_family, get_task_choices, resolve_families
from copula_ppl.marginals._regression import Regression
from copula_ppl.marginals._response import Response
from copula_ppl.marginals.linear._parameter_regressions import create_parameter_regressions
from copula_ppl.marginals.linear.formula._design import FormulaLike, create_design
from copula_ppl.marginals.linear.formula._location import create_location
from copula_ppl.marginals.linear.formula._model import FormulaModel
from copula_ppl.priors import Evidence, Prior


def build_formula_model(
    formula: FormulaLike,
    family: FamilyLike,
    prior: Prior | None,
    varies_scale: bool,
    shared_units: bool,
    dataset: Dataset,
) -> FormulaModel:
    """Return the model of `formula`. The other parameters that vary are regressed on the columns that it reads."""
    X = dataset.features
    tasks = dataset.outputs.columns
    offset_names = [create_family(choice).offset for choice in get_task_choices(family, tasks) if choice != "auto"]
    offset_indices = [X.columns.index(name, "family") for name in offset_names if name is not None]
    formula_design, structure = create_design(formula, X, tasks, offset_indices)

    # Constant columns are left out of every design, so the result does not depend on those outside the formula.
    is_used = structure.variable_mask.any(1)
    expanded = dataset.expand_weights()  # Its first rows are those of `dataset`.
    values = expanded.features.values
    is_offset = np.isin(np.arange(len(is_used)), offset_indices)
    expanded = replace(expanded, features=replace(expanded.features, values=values * (is_used | is_offset)))
    families = resolve_families(family, expanded, shared_units)
    response, linked = Response.from_data(families, expanded.features, expanded.outputs, shared_units)
    location, residuals, noise_scale = create_location(
        formula_design, structure, response, linked[: len(X)], dataset, prior
    )

    design = Design.from_table(X, excluded_indices=np.flatnonzero(~is_used).tolist())
    design = replace(
        design, categorical_features=tuple(item for item in design.categorical_features if is_used[item[1]])
    )
    regressions = create_parameter_regressions(response, design, dataset, residuals if varies_scale else None)
    row_counts = (~np.isnan(linked)).sum(0)
    return FormulaModel(
        design=design,
        response=response,
        shared_units=shared_units,
        location=location,
        parameter_regressions={
            name: _mask_variables(regression, design, structure.variable_mask)
            for name, regression in regressions.items()
        },
        initial_scale=np.full_like(noise_scale, np.median(noise_scale)) if shared_units else noise_scale,
        intercept_likelihood=Evidence(np.zeros(len(tasks)), row_counts / noise_scale**2),
        extrapolates_scale=True,
    )


def _mask_variables(regression: Regression, design: Design, variable_mask: np.ndarray) -> Regression:
    """Return `regression` with each task restricted to its columns of the (column, task) `variable_mask`."""
    variable_mask = regression.tasks.select(variable_mask).astype(float)
    mask = variable_mask[list(design.numeric_indices)]
    mask = np.vstack([mask, mask[list(design.nonbinary_indices)]])[: len(regression.weight_likelihood.estimate)]
    return replace(
        regression,
        mask=mask if regression.mask is None else mask * regression.mask,
        task_masks={label: variable_mask[index] for label, index, _ in design.categorical_features},
    )
