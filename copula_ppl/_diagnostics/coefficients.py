"""The table of a regression's coefficients."""

import itertools
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pandas as pd

from copula_ppl._data.dataset import Dataset
from copula_ppl.marginals import FittedMarginals, compute_reported_draws

INTERCEPT = "(intercept)"

_MAX_CONTRASTED_LEVELS = 10
"""A categorical feature with more levels is a grouping, whose effects would outnumber the coefficients."""


def create_coefficient_table(fitted: FittedMarginals, dataset: Dataset) -> pd.DataFrame:
    """Return the posterior `mean`, `sd`, and central 95% interval from `lower` to `upper`, by (task, term).

    The terms are the intercept, the entries of the site `coef`, and each level's pooled effect less the first level's.
    The intercept includes the first levels' effects. A formula adds its group terms' standard deviations and
    correlations. Marginals without a linear predictor give an empty table.
    """
    tasks = dataset.outputs.columns
    terms, draws = _collect_terms(fitted, dataset)
    statistics = np.zeros((4, len(terms), len(tasks)))
    if terms:
        term_draws = np.stack(draws, 1)
        statistics[:] = term_draws.mean(0), term_draws.std(0), *np.quantile(term_draws, [0.025, 0.975], axis=0)
    if fitted.posterior.is_point_estimate:
        statistics[1:] = np.nan
    task_indices, term_indices = np.indices((len(tasks), len(terms))).reshape(2, -1)
    index = pd.MultiIndex.from_arrays(
        [
            pd.Index(list(names), tupleize_cols=False)[indices]
            for names, indices in ((tasks.names, task_indices), (terms, term_indices))
        ],
        names=["task", "term"],
    )
    table = pd.DataFrame(statistics[:, term_indices, task_indices].T, index, ["mean", "sd", "lower", "upper"])
    return table[(table["mean"] != 0) | (table["sd"] > 0)]  # A term that a task does not have is fixed at zero.


def _collect_terms(fitted: FittedMarginals, dataset: Dataset) -> tuple[list[Hashable], list[np.ndarray]]:
    """Return the names of the terms, and the (draw, task) values of each."""
    features = dataset.features
    task_count = len(dataset.outputs.columns)
    sites = compute_reported_draws(fitted.model, fitted.posterior.thin_draws(), fitted.inputs)
    coords = fitted.model.get_coords(features.columns, dataset.outputs.columns)

    def get_site(name: str, *dims: str) -> np.ndarray | None:
        site_dims, values = sites.get(name, (None, None))
        shape = (*(len(coords.get(dim, ())) for dim in dims), task_count)
        return values if values is not None and site_dims == (*dims, "task") and values.shape[1:] == shape else None

    intercept = get_site("intercept")
    coef = get_site("coef", "feature")
    if coef is None and intercept is None:
        return [], []
    terms: list[Hashable] = [] if coef is None else list(coords["feature"])
    draws = [] if coef is None else list(coef.swapaxes(0, 1))
    design = fitted.model.level_design
    for label, column, _ in () if design is None else design.categorical_features:
        effects = get_site(f"{label}_effect", f"{label}_level")
        first_code, *codes = np.unique(features.values[:, column]).astype(int)
        if effects is not None and len(codes) < _MAX_CONTRASTED_LEVELS:
            levels = coords[f"{label}_level"]
            terms += [f"{label}[{levels[code]} - {levels[first_code]}]" for code in codes]
            draws += [effects[:, code] - effects[:, first_code] for code in codes]
            intercept = None if intercept is None else intercept + effects[:, first_code]
    for label in fitted.model.get_level_counts():
        if f"{label}_term" in coords:
            group_terms = _collect_group_terms(label, sites, coords, dataset.outputs.columns.names)
            terms += group_terms
            draws += group_terms.values()
    return (terms, draws) if intercept is None else ([INTERCEPT, *terms], [intercept, *draws])


def _collect_group_terms(
    label: str,
    sites: Mapping[str, tuple[tuple[str | None, ...], np.ndarray]],
    coords: Mapping[str, Sequence[Hashable]],
    task_names: Sequence[Hashable],
) -> dict[Hashable, np.ndarray]:
    """Return the (draw, task) standard deviations and correlations of a formula's grouping `label`, by name."""
    names = coords[f"{label}_term"]
    dims, stds = sites[f"{label}_sd"]
    draws = {f"sd({name} | {label})": stds[:, index] for index, name in enumerate(names)}
    if f"{label}_correlation" in sites:
        for first_index, second_index in itertools.combinations(range(len(names)), 2):
            draws[f"cor({names[first_index]}, {names[second_index]} | {label})"] = sites[f"{label}_correlation"][1][
                :, first_index, second_index
            ]
    selection_matrix = np.array(
        [[name == task_name for task_name in task_names] for name in coords[str(dims[-1])]], float
    )
    return {name: values @ selection_matrix for name, values in draws.items()}
