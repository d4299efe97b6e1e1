"""A copula parameter, such as Kendall's tau, as a function of the features: a sparse additive model, or a constant."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit

from copula_ppl._data.tables import Table
from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl.dependence._input_metric import Coordinate, evaluate_coordinates, find_coordinates
from copula_ppl.storage import register_state

type LogLikelihood = Callable[[np.ndarray], np.ndarray]
"""Maps one parameter for all rows, as an array without axes, to the (row,) log likelihoods."""

MAX_TAU = 0.98
"""The largest fitted Kendall's tau. The parameters of all families diverge at 1."""

MIN_VARYING_ROWS = 40
"""`"auto"` fits a constant to fewer rows, which would leave under two rows for each of 20 validation blocks."""

_LOGIT_GRID = np.linspace(-6, 6, 37)
"""The logits at which each row's log likelihood is tabulated. A varying parameter is clipped to their range."""

_PENALTIES = (3.0, 2.0, 1.2, 0.6, 0.2)
"""Lasso penalties, as the z statistic that a term needs to become nonzero."""

_MIN_SCREENING_STATISTIC = 2.0
"""`"auto"` skips the regression unless some term's score statistic reaches this: about the 5% level."""

_MAX_TERMS = 100
"""Only the terms with the largest score statistics enter the lasso, which bounds its cost."""


@register_state("dependence.parameter_regression")
@dataclass(frozen=True, eq=False)
class ParameterRegression:
    """The function `low + (high - low) expit(intercept + (terms(x) - term_means) @ weights)`.

    The terms are cubics in each numeric feature's rank, so they are constant beyond the data, and indicators of levels.
    A level that was absent in training contributes nothing. A constant has no `coordinates`.
    """

    low: float
    high: float
    intercept: float
    coordinates: tuple[Coordinate, ...]
    term_means: np.ndarray
    weights: np.ndarray

    @classmethod
    def create_constant(cls, low: float = 0.0, high: float = 0.0, intercept: float = 0.0) -> ParameterRegression:
        """Return a function without terms. The default is zero."""
        return cls(low, high, intercept, (), np.empty(0), np.empty(0))

    @property
    def varies(self) -> bool:
        return bool(self.coordinates)

    def __call__(self, X_values: np.ndarray) -> np.ndarray:
        """Return the (row,) parameter at the (row, feature) matrix `X_values`."""
        logit = np.full(len(X_values), self.intercept)
        if self.varies:
            terms = np.nan_to_num(_build_terms(self.coordinates, X_values) - self.term_means)
            logit = np.clip(logit + terms @ self.weights, _LOGIT_GRID[0], _LOGIT_GRID[-1])
        return self.low + (self.high - self.low) * expit(logit)


def check_varying(varying: object) -> None:
    if not isinstance(varying, bool | np.bool_) and not (isinstance(varying, str) and varying == "auto"):
        raise ValueError(f"varying must be 'auto', True or False, got {varying!r}.")


def fit_parameter_regression(
    X: Table, log_likelihood: LogLikelihood, low: float, high: float, varying: bool | str = "auto"
) -> ParameterRegression:
    """Fit a parameter between `low` and `high` by penalised maximum likelihood.

    Parameters
    ----------
    log_likelihood
        It is called about 15 times for a constant, and 37 more for a regression.
    varying
        "auto" selects the regression only if it exceeds the constant on validation blocks by a standard error.
    """

    def evaluate_logit(logit: float) -> np.ndarray:
        return np.nan_to_num(log_likelihood(np.asarray(low + (high - low) * expit(logit))), nan=-1e6, neginf=-1e6)

    constant_logit = minimize_scalar(
        lambda logit: -evaluate_logit(logit).sum(), bounds=(-10, 8), method="bounded", options={"xatol": 1e-3}
    ).x
    constant_regression = ParameterRegression.create_constant(low, high, float(constant_logit))
    is_automatic = varying == "auto"
    if not varying or len(X) < (MIN_VARYING_ROWS if is_automatic else 5) or not (coordinates := find_coordinates(X)):
        return constant_regression
    terms = _build_terms(coordinates, X.values)
    term_means = terms.mean(0)
    terms = terms - term_means
    folds = FoldAssignment(len(X), X.groups)
    gradients = evaluate_logit(constant_logit + 0.01) - evaluate_logit(constant_logit - 0.01)
    error_inflation = np.sqrt(folds.estimate_term_design_effects(terms, gradients - gradients.mean()))
    score_statistics = _compute_score_statistics(terms, gradients) / error_inflation
    if is_automatic and score_statistics.max() < _MIN_SCREENING_STATISTIC:
        return constant_regression
    terms = terms / error_inflation  # A term's penalty is then in units of its standard error under the groups.
    splines = CubicSpline(_LOGIT_GRID, np.array([evaluate_logit(logit) for logit in _LOGIT_GRID])).c
    initial_logit = float(np.clip(constant_logit, -3, 3))
    validation_scores = np.empty((len(_PENALTIES) + 1, len(X)))
    for validation_mask in folds.split_rows():
        row_indices = np.flatnonzero(validation_mask)
        path = _fit_lasso_path(splines, np.flatnonzero(~validation_mask), terms, initial_logit, _PENALTIES)
        for index, coefficients in enumerate(path):
            logits = coefficients[0] + terms[row_indices] @ coefficients[1:]
            validation_scores[index, row_indices] = _evaluate_splines(splines, row_indices, logits)[0]
    best_index = int(validation_scores[1:].sum(1).argmax()) + 1
    if is_automatic and not _is_significant(validation_scores[best_index] - validation_scores[0], folds):
        return constant_regression
    coefficients = _fit_lasso_path(splines, np.arange(len(X)), terms, initial_logit, _PENALTIES[:best_index])[-1]
    weights = coefficients[1:] / error_inflation
    return ParameterRegression(low, high, float(coefficients[0]), coordinates, term_means, weights)


def _is_significant(improvements: np.ndarray, folds: FoldAssignment) -> bool:
    """Return whether the sum of (row,) `improvements` exceeds its standard error, and one nat of independent rows."""
    # The blocks are longer under serial correlation, unlike those of `FoldAssignment.estimate_standard_error`.
    block_totals = np.bincount(folds.assign_validation_blocks(improvements[:, None]), improvements)
    standard_error = block_totals.std(ddof=1) * len(block_totals) ** 0.5
    return bool(block_totals.sum() > max(folds.estimate_design_effect(improvements), standard_error))


def _build_terms(coordinates: tuple[Coordinate, ...], X_values: np.ndarray) -> np.ndarray:
    """Return (row, term) Legendre polynomials. The nonlinear ones are scaled down, and so are penalised more."""
    columns = []
    for coordinate, x in zip(coordinates, evaluate_coordinates(coordinates, X_values).T, strict=True):
        columns += [x, 0.9 * (x**2 - 1), 0.8 * (x**3 - 1.8 * x)][: 1 if coordinate.is_categorical else 3]
    return np.stack(columns, 1)


def _compute_score_statistics(terms: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Return the absolute score statistic of each term, from the (row,) `gradients` of the log likelihood."""
    gradients = gradients - gradients.mean()
    return np.asarray(np.abs(gradients @ terms) / np.sqrt(gradients**2 @ terms**2 + 1e-300))


def _evaluate_splines(splines: np.ndarray, rows: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the log likelihoods of `rows` at `logits` and their derivatives, from (4, piece, row) coefficients."""
    clipped_logits = np.clip(logits, _LOGIT_GRID[0], _LOGIT_GRID[-1])
    spacing = _LOGIT_GRID[1] - _LOGIT_GRID[0]
    piece_indices = np.minimum(((clipped_logits - _LOGIT_GRID[0]) / spacing).astype(int), len(_LOGIT_GRID) - 2)
    a, b, c, d = splines[:, piece_indices, rows]
    x = clipped_logits - _LOGIT_GRID[piece_indices]
    return ((a * x + b) * x + c) * x + d, np.where(clipped_logits == logits, (3 * a * x + 2 * b) * x + c, 0)


def _fit_lasso_path(
    splines: np.ndarray, rows: np.ndarray, terms: np.ndarray, initial_logit: float, penalties: tuple[float, ...]
) -> np.ndarray:
    """Return the (1 + penalty, 1 + term) intercept and weights on `rows`: for a constant, then at each penalty."""
    constant_logit = minimize_scalar(
        lambda logit: -_evaluate_splines(splines, rows, np.full(len(rows), logit))[0].sum(), bounds=_LOGIT_GRID[[0, -1]]
    ).x
    gradients = _evaluate_splines(splines, rows, np.full(len(rows), initial_logit))[1]
    scale = max(float(np.linalg.norm(gradients - gradients.mean())), 1.0)
    term_indices = np.argsort(-_compute_score_statistics(terms[rows], gradients))[:_MAX_TERMS]
    design_matrix = terms[np.ix_(rows, term_indices)]
    term_count = len(term_indices)

    def unpack_parameters(x: np.ndarray) -> tuple[float, np.ndarray]:
        # Each weight is a difference of two non-negative numbers, in units of its standard error.
        return initial_logit + x[0] / scale, (x[1 : term_count + 1] - x[term_count + 1 :]) / scale

    def compute_loss(x: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        intercept, weights = unpack_parameters(x)
        log_likelihoods, derivatives = _evaluate_splines(splines, rows, intercept + design_matrix @ weights)
        gradient = (weights - derivatives @ design_matrix) / scale
        loss = penalty * x[1:].sum() + weights @ weights / 2 - log_likelihoods.sum()
        return loss, np.r_[-derivatives.sum() / scale, penalty + gradient, penalty - gradient]

    x = np.zeros(2 * term_count + 1)
    path = np.zeros((len(penalties) + 1, terms.shape[1] + 1))
    path[0, 0] = constant_logit
    bounds = [(None, None)] + [(0, None)] * 2 * term_count
    options = {"gtol": 0.02, "maxiter": 60}
    for coefficients, penalty in zip(path[1:], penalties, strict=True):
        x = minimize(compute_loss, x, (penalty,), "L-BFGS-B", jac=True, bounds=bounds, options=options).x
        coefficients[0], coefficients[1 + term_indices] = unpack_parameters(x)
    return path
