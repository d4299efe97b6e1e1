"""An approximate fit of a gated mixture of regressions by EM, which gives inference its starting point."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl.marginals._regression import fit_initial_estimate

TYPICAL_LOGIT = 3.0
"""The prior magnitude of a gate's logit, which lets a component's probability range from about 5% to 95%."""


MIN_GATE_CURVATURE = 0.005
"""Added to `p * (1 - p)`, so that a saturated gate keeps a finite Newton step."""

_MAX_SCREENING_ROWS = 1000
_MAX_SCREENING_FEATURES = 8
"""The screening fit's limits on rows and features, which trade its power for speed."""

_MIN_FOLD_ROWS = 20
"""The rows that each of the two screening folds needs to fit two regressions and a gate."""

_MIN_ROW_IMPROVEMENT = -5
"""The floor, in nats, on one row's score difference, so that an outlier does not hide two modes."""

_DEGREES_OF_FREEDOM = np.array([2.5, 4, 8, 30, 300])[:, None]
"""The degrees of freedom that the Student-t baseline tries, from heavy-tailed to nearly normal."""


class Experts(NamedTuple):
    """One task's fit. The first column of its basis is the intercept. Any leading axis runs over starts.

    Attributes
    ----------
    weights, gate
        (component, column): the regressions, and the logits relative to the first component.
    variance, penalty
        (component,): the noise variance, and the weights' prior precision.
    responsibilities
        (component, row): each row's probability of each component.
    log_marginal_likelihood
        The approximate log marginal likelihood.
    """

    weights: np.ndarray
    gate: np.ndarray
    variance: np.ndarray
    penalty: np.ndarray
    responsibilities: np.ndarray
    log_marginal_likelihood: np.ndarray

    def compute_log_joint(self, basis: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the (component, row) joint log density of each component and value."""
        logits = self.gate @ basis.T
        variance = self.variance[..., None]
        log_density = -((y - self.weights @ basis.T) ** 2 / variance + np.log(2 * np.pi * variance)) / 2
        return logits - _normalise_logits(logits)[1] + log_density


def compute_min_component_scale(y: np.ndarray, noise_scale: float) -> float:
    """Return a component's minimum scale, so that none collapses on ties. `noise_scale` is a single regression's."""
    distinct_values, counts = np.unique(y, return_counts=True)
    if len(distinct_values) < 2:
        return noise_scale
    # 0.4 is 1 / sqrt(2 pi): at this fraction of the rounding step, no density implies a mass above one.
    rounding_scale = 0.4 * np.median(np.diff(distinct_values)) if len(distinct_values) < 0.9 * len(y) else 0.0
    neighbour_counts = np.maximum(np.append(counts[1:], 0), np.append(0, counts[:-1]))
    is_heaped = ((counts >= max(4, 0.01 * len(y))) & (counts > 3 * neighbour_counts)).any()
    return max(float(rounding_scale), noise_scale * (0.3 if is_heaped else 0.005))


def fit_experts(
    X: np.ndarray,
    y: np.ndarray,
    component_count: int,
    min_scale: float,
    rng: np.random.Generator,
    is_thorough: bool = True,
) -> Experts:
    """Continue the best of several short EM runs on the standardised `X` and `y`. Components are sorted by mean."""
    basis = _add_intercept(X)
    responsibilities = _create_starts(basis, y, component_count, 10 if is_thorough else 0, rng)
    weights = np.zeros((*responsibilities.shape[:2], basis.shape[1]))
    ones = np.ones(responsibilities.shape[:2])
    fit = Experts(weights, weights, ones, ones, responsibilities, ones[:, 0])
    for step_count, survivor_count in ((12, 4), (30, 1), (30, 1)) if is_thorough else ((6, 1), (12, 1)):
        for _ in range(step_count):
            fit = _run_em_step(fit, basis, y, min_scale)
        fit = Experts(*(array[np.argsort(-fit.log_marginal_likelihood)[:survivor_count]] for array in fit))
    order = np.argsort(fit.weights[0] @ basis.mean(0))
    weights, gate, variance, penalty, responsibilities = (array[0, order] for array in fit[:-1])
    return Experts(weights, gate - gate[0], variance, penalty, responsibilities, fit.log_marginal_likelihood[0])


def estimate_mixture_improvement(X: np.ndarray, y: np.ndarray, assignment: FoldAssignment) -> float:
    """Return the held-out log score per row of two gated normal regressions, less that of a Student-t regression.

    `X` is standardised, and `y` may have missing values. Several modes give a positive result, and so do skew, a
    varying noise scale and a nonlinear mean.
    """
    row_indices = np.flatnonzero(~np.isnan(y))
    row_indices = row_indices[
        np.linspace(0, len(row_indices) - 1, min(len(row_indices), _MAX_SCREENING_ROWS)).astype(int)
    ]
    if len(row_indices) < 2 * _MIN_FOLD_ROWS or not np.ptp(y[row_indices]):
        return 0.0
    X = X[row_indices]
    y = (y[row_indices] - y[row_indices].mean()) / y[row_indices].std()
    improvements = np.empty(len(y))
    folds = assignment.select_rows(row_indices).assign_folds(2)
    rng = np.random.default_rng(0)
    if np.bincount(folds, minlength=2).min() < _MIN_FOLD_ROWS:  # One group has nearly all the rows.
        return 0.0
    for validation_mask in (folds == 0, folds != 0):
        selected_features = _select_features(X, y, ~validation_mask)
        basis = _add_intercept(selected_features)
        baseline_scores, noise_scale = _fit_student_t(basis, y, ~validation_mask)
        fit = fit_experts(
            selected_features[~validation_mask],
            y[~validation_mask],
            2,
            compute_min_component_scale(y, noise_scale),
            rng,
            is_thorough=False,
        )
        improvements[validation_mask] = (
            _normalise_logits(fit.compute_log_joint(basis[validation_mask], y[validation_mask]))[1][0]
            - baseline_scores[validation_mask]
        )
    return float(np.maximum(improvements, _MIN_ROW_IMPROVEMENT).mean())


def _add_intercept(X: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(X)), X])


def _normalise_logits(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the softmax over the component axis, and the logarithm of its denominator."""
    max_logits = logits.max(-2, keepdims=True)
    odds = np.exp(np.maximum(logits - max_logits, -100))
    normaliser = odds.sum(-2, keepdims=True)
    return odds / normaliser, max_logits + np.log(normaliser)


def _compute_gram(basis: np.ndarray, weights: np.ndarray, ridge: np.ndarray) -> np.ndarray:
    return (weights[..., None, :] * basis.T) @ basis + ridge[..., None] * np.eye(basis.shape[1])


def _create_starts(
    basis: np.ndarray, y: np.ndarray, component_count: int, random_start_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return (start, component, row) responsibilities that suit parallel lines, crossing lines or regimes."""
    X = basis[:, 1:]
    predictions = basis @ np.linalg.solve(_compute_gram(basis, np.ones(len(y)), np.ones(1)), y @ basis)
    residual = y - predictions
    sort_keys = [residual, np.abs(residual), y]
    if X.shape[1]:
        # Crossing lines diverge along the direction in which their slopes differ.
        excess_variance = np.minimum(residual**2, 9 * residual.var())
        excess_variance -= excess_variance.mean()
        variance_eigh, curvature_eigh = (
            np.linalg.eigh((X.T * row_weights) @ X) for row_weights in (excess_variance, residual)
        )
        sort_keys += [
            residual * (X @ variance_eigh[1][:, -1]),
            X @ curvature_eigh[1][:, np.abs(curvature_eigh[0]).argmax()],
            X @ (excess_variance @ X),
        ]
        sort_keys += [residual * (basis @ rng.standard_normal(basis.shape[1])) for _ in range(random_start_count)]
    labels = [key.argsort().argsort() * component_count // len(y) for key in sort_keys]
    # Bins of equal width, unlike bins of equal count, find a rare mode.
    lower_quantile, upper_quantile = np.quantile(residual, [0.01, 0.99])
    labels.append(np.searchsorted(np.linspace(lower_quantile, upper_quantile, component_count + 1)[1:-1], residual))
    return 0.999 * (np.array(labels)[:, None] == np.arange(component_count)[:, None]) + 0.001 / component_count


def _run_em_step(fit: Experts, basis: np.ndarray, y: np.ndarray, min_scale: float) -> Experts:
    """Update the ridge regressions and their penalties (MacKay's rule), the gate (Newton) and the responsibilities."""
    responsibilities = fit.responsibilities
    component_count = fit.responsibilities.shape[1]
    column_count = basis.shape[1]
    slope_mask = np.arange(column_count) > 0
    ridge = np.where(slope_mask, fit.penalty[..., None], 0.1)
    precision = responsibilities / fit.variance[..., None]
    covariance = np.linalg.inv(_compute_gram(basis, precision, ridge))
    weights = (covariance @ ((precision * y) @ basis)[..., None])[..., 0]
    effective_parameters = 1 - ridge * np.diagonal(covariance, axis1=-2, axis2=-1)
    squared_residuals = (y - weights @ basis.T) ** 2
    # Half a pseudo-observation of the pooled variance keeps a component from collapsing onto a few rows.
    residual_sums_of_squares = (responsibilities * squared_residuals).sum(-1)
    residual_sums_of_squares = residual_sums_of_squares + residual_sums_of_squares.sum(-1, keepdims=True) / (2 * len(y))
    variance = np.maximum(
        residual_sums_of_squares / np.maximum(responsibilities.sum(-1) - effective_parameters.sum(-1), 0.5),
        min_scale**2,
    )
    penalty = (effective_parameters @ slope_mask + 1) / (weights**2 @ slope_mask + 1 / column_count)

    gate = fit.gate.copy()
    probabilities = _normalise_logits(fit.gate @ basis.T)[0][:, 1:]
    gate_ridge = np.where(slope_mask, max(column_count - 1, 1) / TYPICAL_LOGIT**2, 0.25)
    curvature = _compute_gram(
        basis,
        probabilities * (1 - probabilities) * (1 if component_count == 2 else 1.5) + MIN_GATE_CURVATURE,
        gate_ridge,
    )
    gradient = (responsibilities[:, 1:] - probabilities) @ basis - gate_ridge * gate[:, 1:]
    gate[:, 1:] += np.linalg.solve(curvature, gradient[..., None])[..., 0]

    fit = Experts(weights, gate, variance, penalty, responsibilities, fit.log_marginal_likelihood)
    responsibilities, log_likelihood = _normalise_logits(fit.compute_log_joint(basis, y))
    complexity_penalty = (ridge * weights**2 - np.log(ridge) + gate_ridge * gate**2).sum((1, 2))
    complexity_penalty += (np.linalg.slogdet(curvature)[1] - np.log(gate_ridge).sum()).sum(1)
    complexity_penalty -= np.linalg.slogdet(covariance)[1].sum(1)
    return fit._replace(
        responsibilities=responsibilities, log_marginal_likelihood=log_likelihood.sum((1, 2)) - complexity_penalty / 2
    )


def _select_features(X: np.ndarray, y: np.ndarray, training_mask: np.ndarray) -> np.ndarray:
    """Return the ridge prediction, and the features most correlated with `y` or with its absolute residual."""
    if X.shape[1] <= _MAX_SCREENING_FEATURES:
        return X
    predictions = X @ fit_initial_estimate(X[training_mask], y[training_mask, None]).weights[:, 0]
    X_train = X[training_mask]
    residual = np.abs(y - predictions)[training_mask]
    residual = (residual - residual.mean()) / (residual.std() + 1e-300)
    # 0.36 is 1 - 2 / pi, the variance of a standard normal's absolute value.
    relevance = (y[training_mask] @ X_train) ** 2 + (residual @ X_train) ** 2 + (residual @ np.abs(X_train)) ** 2 / 0.36
    return np.column_stack(
        [predictions / (predictions.std() + 1e-300), X[:, np.argsort(-relevance)[: _MAX_SCREENING_FEATURES - 1]]]
    )


def _fit_student_t(basis: np.ndarray, y: np.ndarray, training_mask: np.ndarray) -> tuple[np.ndarray, float]:
    """Fit a Student-t regression on `training_mask`, and return every row's log density and the residual scale."""
    training_basis = basis[training_mask]
    df = _DEGREES_OF_FREEDOM
    weights = np.ones((len(df), len(training_basis)))
    variance = np.ones_like(df)
    for _ in range(8):
        gram = _compute_gram(training_basis, weights, variance * basis.shape[1])
        squared_residuals = (
            y - np.linalg.solve(gram, ((weights * y[training_mask]) @ training_basis)[..., None])[..., 0] @ basis.T
        ) ** 2
        variance = (weights * squared_residuals[:, training_mask]).sum(1, keepdims=True) / weights.sum(1, keepdims=True)
        variance = np.maximum(variance * len(training_basis) / (len(training_basis) - basis.shape[1]), 1e-12)
        weights = (df + 1) / (df + squared_residuals[:, training_mask] / variance)
    log_normaliser = gammaln((df + 1) / 2) - gammaln(df / 2) - np.log(np.pi * df * variance) / 2
    log_density = log_normaliser - (df + 1) / 2 * np.log1p(squared_residuals / (df * variance))
    return log_density[log_density[:, training_mask].sum(1).argmax()], max(
        float(squared_residuals[-1, training_mask].mean()) ** 0.5, 1e-6
    )
