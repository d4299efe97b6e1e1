"""Clayton, Gumbel, Frank and Joe copulas whose Kendall's tau may vary with the input."""

from typing import Any

import numpy as np
from scipy import special, stats

from copula_ppl._data.tables import Table, TableLike, TableSchema
from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl._numerics.truncated_normal import compute_truncated_moments
from copula_ppl._runtime.validation import check_choice
from copula_ppl.dependence._base import Dependence
from copula_ppl.dependence._strength import MAX_TAU, ParameterRegression, check_varying, fit_parameter_regression
from copula_ppl.dependence.copulas._archimedean import ExchangeableArchimedean
from copula_ppl.dependence.latent._imputation import find_observed_entries
from copula_ppl.dependence.latent._training_scores import collapse_duplicate_groups, estimate_design_effect
from copula_ppl.distributions import GENERATORS
from copula_ppl.storage import register_state

_MAX_JOINT_INTERVALS = 6
"""The most intervals in a row for which the full likelihood is fitted. Each doubles its cost."""

_FALSE_POSITIVE_RATE = 1e-4
"""The probability that independent tasks raise the error for negative dependence."""

_MIN_NEGATIVE_CORRELATION = 0.075
"""A weaker rank correlation, about a Kendall's tau of 0.05, raises no error at any row count."""

_SPEARMAN_VARIANCE_FACTOR = 1.06
"""The variance of the Fisher transform of a rank correlation is about this over `n - 3`."""


@register_state("dependence.archimedean")
class Archimedean(Dependence):
    """One Clayton, Gumbel, Frank or Joe copula over all tasks, in which every pair has the same Kendall's tau.

    Only Frank's, with two tasks, can express negative dependence. Otherwise `fit` raises ValueError for a pair whose
    dependence is significantly negative.

    Parameters
    ----------
    kind
        "clayton" (lower tail dependence), "gumbel" or "joe" (upper tail dependence), or "frank" (neither).
    varying
        Whether Kendall's tau is a sparse additive function of the features. "auto" selects that function if it is
        better than a constant on validation blocks of rows.

    Attributes
    ----------
    kind_
        The family that was fitted.
    strength_
        Kendall's tau as a function of the features; `strength_.varies` is whether it changes.
    """

    kind_: str
    strength_: ParameterRegression

    def __init__(self, kind: str, *, varying: bool | str = "auto") -> None:
        self.kind = kind
        self.varying = varying

    def check(self, tasks: TableSchema) -> None:
        check_choice("kind", self.kind, GENERATORS)
        check_varying(self.varying)

    def _fit(self, X: Table, Z: Table) -> dict[str, Any]:
        return self._fit_intervals(X, Z, Z.values)

    def _fit_intervals(self, X: Table, Z: Table, upper: np.ndarray) -> dict[str, Any]:
        X, Z, upper, _ = collapse_duplicate_groups(X, Z, upper)
        generator = GENERATORS[self.kind]
        lower = Z.values
        task_count = len(Z.columns)
        is_signed = generator.has_negative_dependence and task_count == 2
        if not is_signed:
            _check_positive_dependence(self.kind, Z, upper, FoldAssignment(len(X), X.groups))
        # Any subset of tasks has the same copula, so a composite likelihood over subsets estimates the same tau.
        max_interval_count = ((lower < upper) & np.isfinite(lower)).sum(1).max()
        subset_count = -(-task_count // _MAX_JOINT_INTERVALS) if max_interval_count > _MAX_JOINT_INTERVALS else 1
        task_subsets = np.array_split(np.arange(task_count), subset_count)

        def compute_log_likelihoods(tau: np.ndarray) -> np.ndarray:
            theta = np.full(len(lower), generator.invert_kendall_tau(tau))
            log_measures = [
                ExchangeableArchimedean(theta, self.kind, len(task_indices)).log_measure(
                    lower[:, task_indices], upper[:, task_indices]
                )
                for task_indices in task_subsets
            ]
            return np.sum(log_measures, 0)

        if (find_observed_entries(lower, upper).sum(1) > 1).any():
            min_tau = -MAX_TAU if is_signed else 0.0
            regression = fit_parameter_regression(X, compute_log_likelihoods, min_tau, MAX_TAU, self.varying)
        else:
            regression = ParameterRegression.create_constant()
        return {"strength_": regression, "kind_": self.kind}

    def copula(self, X_values: np.ndarray) -> ExchangeableArchimedean:
        theta = GENERATORS[self.kind_].invert_kendall_tau(self.strength_(X_values))
        return ExchangeableArchimedean(theta, self.kind_, len(self.tasks_))

    def theta(self, X: TableLike | None = None) -> np.ndarray:
        """Return the family's parameter, (row,), as `ArchimedeanCopula` takes it."""
        features = self._read_features(X)
        return np.asarray(self.copula(features).theta)

    def kendall_tau(self, X: TableLike | None = None) -> np.ndarray:
        """Return Kendall's tau of each pair of tasks, (row, task, task)."""
        features = self._read_features(X)
        return self.copula(features).kendall_tau()


@np.errstate(all="ignore")
def _check_positive_dependence(kind: str, Z: Table, upper: np.ndarray, folds: FoldAssignment) -> None:
    """Raise ValueError if a pair's rank correlation is significantly negative, given serial correlation and groups."""
    observed_mask = find_observed_entries(Z.values, upper)
    scores = np.where(Z.values == upper, upper, compute_truncated_moments(Z.values, upper)[0])
    ranks = stats.rankdata(np.where(observed_mask, scores, np.nan), axis=0, nan_policy="omit")
    ranks = np.where(observed_mask, ranks - (observed_mask.sum(0) + 1) / 2, 0)
    indicators = observed_mask.astype(float)
    pair_counts = indicators.T @ indicators
    rank_sums = ranks.T @ indicators
    sums_of_squares = (ranks**2).T @ indicators - rank_sums**2 / pair_counts
    correlation = np.clip(
        (ranks.T @ ranks - rank_sums * rank_sums.T / pair_counts) / np.sqrt(sums_of_squares * sums_of_squares.T),
        -0.99,
        0.99,
    )
    autocorrelations = (ranks[1:] * ranks[:-1]).sum(0) / (ranks**2).sum(0)
    product_autocorrelations = np.clip(np.outer(autocorrelations, autocorrelations), 0, 0.99)
    # Contiguous groups appear as serial correlation too, so the two corrections are not multiplied.
    effective_counts = pair_counts * np.minimum(
        (1 - product_autocorrelations) / (1 + product_autocorrelations),
        1 / estimate_design_effect(folds, Z.values, upper),
    )
    z_statistics = np.arctanh(correlation) * np.sqrt(np.maximum(effective_counts - 3, 0) / _SPEARMAN_VARIANCE_FACTOR)
    task_count = len(Z.columns)
    critical_value = special.ndtri(_FALSE_POSITIVE_RATE / max(task_count * (task_count - 1) // 2, 1))
    negative_mask = (z_statistics < critical_value) & (correlation < -_MIN_NEGATIVE_CORRELATION) & (pair_counts >= 10)
    if negative_mask.any():
        pair = np.unravel_index(np.where(negative_mask, correlation, 0).argmin(), negative_mask.shape)
        name_a, name_b = (Z.columns.names[task] for task in sorted(pair))
        condition = " with more than two tasks" if GENERATORS[kind].has_negative_dependence else ""
        alternative = "Archimedean('frank')" if task_count == 2 else "TreeCopula()"
        raise ValueError(
            f"Tasks {name_a!r} and {name_b!r} have negative dependence (rank correlation {correlation[pair]:.2f}), "
            f"which Archimedean({kind!r}) cannot express{condition}. Use {alternative} or SpaGraphR(), or negate a "
            "task."
        )
