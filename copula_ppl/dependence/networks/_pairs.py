"""Bivariate copulas on the normal-score scale, and the selection of one for an edge by BIC.

`parameter` is a family's natural parameter: a correlation, or an Archimedean theta.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from copula_ppl._data.tables import Table
from copula_ppl._numerics.truncated_normal import compute_normal_log_mass, compute_truncated_quantile
from copula_ppl.dependence._strength import MAX_TAU, ParameterRegression, fit_parameter_regression
from copula_ppl.dependence.copulas._student_tables import (
    Array,
    build_angle_table,
    compute_log_cosh,
    compute_log_normalizer,
    compute_scaled_sinh,
    convert_angle_to_score,
    convert_score_to_angle,
    interpolate_table,
)
from copula_ppl.dependence.latent._imputation import find_observed_entries
from copula_ppl.distributions import GENERATORS, get_array_module
from copula_ppl.storage import register_state

FAMILIES = ("independent", "gaussian", "student_t", *GENERATORS)

_ROTATION_SIGNS = {0: (1.0, 1.0), 90: (-1.0, 1.0), 180: (-1.0, -1.0), 270: (1.0, -1.0)}

_MAX_EXPONENT = 300.0
"""Beyond this log scale, `arcsinh` is a logarithm to machine precision, so the rest of the scale is added outside."""

_DF_GRID = (2.5, 3.0, 4.0, 5.0, 6.5, 8.0, 11.0, 16.0, 25.0)

_CANDIDATE_FAMILY_COUNT = 3
"""Only this many families, the best at the Gaussian estimate of tau, get a full fit. More cost proportional time."""

_MIN_ROWS = 3
"""A pair that is observed together in fewer rows is independent."""

_NODE_COUNT = 10
"""The Gauss-Legendre nodes across the less probable of two intervals."""

_MIN_LOG_LIKELIHOOD = -1e4
"""The floor on a row's log likelihood, which keeps the objective finite."""


@register_state("dependence.pair_copula")
@dataclass(frozen=True)
class PairCopula:
    """A one-parameter family of bivariate copulas.

    Attributes
    ----------
    family
        One of `FAMILIES`.
    rotation
        In degrees: 90 reflects the first score, 270 the second, and 180 both.
    df
        The degrees of freedom of "student_t".
    """

    family: str
    rotation: int = 0
    df: float = np.inf

    @property
    def is_gaussian(self) -> bool:
        return self.family in ("independent", "gaussian")

    @property
    def is_signed(self) -> bool:
        """Whether tau can take either sign without a rotation."""
        return self.family not in GENERATORS or GENERATORS[self.family].has_negative_dependence

    @property
    def sign(self) -> float:
        """-1 if the rotation negates tau, and otherwise 1."""
        return float(np.prod(_ROTATION_SIGNS[self.rotation]))

    def swap_arguments(self) -> PairCopula:
        """Return the same copula with its two arguments exchanged."""
        return replace(self, rotation=-self.rotation % 360)

    def compute_tau(self, parameter: np.ndarray) -> np.ndarray:
        if self.family in GENERATORS:
            return self.sign * GENERATORS[self.family].compute_kendall_tau(parameter)
        return np.asarray(2 / np.pi * np.arcsin(parameter))

    def compute_parameter(self, tau: np.ndarray) -> np.ndarray:
        """Return the parameter with this Kendall's `tau`, or with the nearest that the family can express."""
        if self.family in GENERATORS:
            return GENERATORS[self.family].invert_kendall_tau(tau if self.is_signed else np.maximum(self.sign * tau, 0))
        return np.asarray(np.sin(np.pi / 2 * tau) * (self.family != "independent"))

    def log_density(self, first: Array, second: Array, parameter: Array) -> Array:
        """Return the log copula density at the scores `first` and `second`, for NumPy or JAX arrays."""
        xp = get_array_module(first, second, parameter)
        if self.family in GENERATORS:
            first_sign, second_sign = _ROTATION_SIGNS[self.rotation]
            return GENERATORS[self.family].compute_pair_log_density(parameter, first_sign * first, second_sign * second)
        determinant = (1 - parameter) * (1 + parameter)
        if self.is_gaussian:
            return (second**2 - (second - parameter * first) ** 2 / determinant - xp.log(determinant)) / 2
        u = interpolate_table(build_angle_table(self.df), first, xp)
        v = interpolate_table(build_angle_table(self.df), second, xp)
        log_scale = xp.maximum(xp.abs(u), xp.abs(v))
        log_scale = jax.lax.stop_gradient(log_scale) if xp is jnp else log_scale
        x = compute_scaled_sinh(u, log_scale, xp)
        y = compute_scaled_sinh(v, log_scale, xp)
        log_radius = log_scale + xp.log(xp.exp(-2 * log_scale) + x**2 + (y - parameter * x) ** 2 / determinant) / 2
        marginal_terms = (self.df + 1) * (compute_log_cosh(u, xp) + compute_log_cosh(v, xp))
        log_normalizer = compute_log_normalizer(self.df, 2) - xp.log(determinant) / 2
        return log_normalizer + marginal_terms - (self.df + 2) * log_radius

    def compute_conditional_score(self, first: np.ndarray, second: np.ndarray, parameter: np.ndarray) -> np.ndarray:
        """Return the normal score of `second`, which may be infinite, under its distribution given `first`."""
        if self.is_gaussian:
            return (second - parameter * first) / np.sqrt(1 - parameter**2)
        is_infinite = np.isinf(second)
        finite_second = np.where(is_infinite, 0.0, second)
        if self.family in GENERATORS:
            first_sign, second_sign = _ROTATION_SIGNS[self.rotation]
            score = GENERATORS[self.family].compute_conditional_score(
                parameter, second_sign * finite_second, first_sign * first
            )
            return np.where(is_infinite, second, second_sign * score)
        # Given the first ratio, the second is a Student-t with one more degree of freedom and the scale cosh(u).
        u = convert_score_to_angle(first, self.df)
        v = convert_score_to_angle(finite_second, self.df)
        log_scale = np.maximum(np.abs(u), np.abs(v))
        residual = compute_scaled_sinh(v, log_scale) - parameter * compute_scaled_sinh(u, log_scale)
        angle = _compute_scaled_arcsinh(residual / np.sqrt(1 - parameter**2), log_scale - compute_log_cosh(u))
        return np.where(is_infinite, second, convert_angle_to_score(angle, self.df + 1))

    def compute_conditional_bounds(
        self, first: np.ndarray, lower: np.ndarray, upper: np.ndarray, parameter: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `compute_conditional_score` at both bounds of an interval of the second score."""
        return (
            self.compute_conditional_score(first, lower, parameter),
            self.compute_conditional_score(first, upper, parameter),
        )

    def invert_conditional_score(self, first: np.ndarray, score: np.ndarray, parameter: np.ndarray) -> np.ndarray:
        """Return the `second` at which `compute_conditional_score` is the finite `score`."""
        if self.is_gaussian:
            return parameter * first + np.sqrt(1 - parameter**2) * score
        if self.family in GENERATORS:
            first_sign, second_sign = _ROTATION_SIGNS[self.rotation]
            return second_sign * GENERATORS[self.family].invert_conditional_score(
                parameter, second_sign * score, first_sign * first
            )
        u = convert_score_to_angle(first, self.df)
        v = convert_score_to_angle(score, self.df + 1)
        location = parameter * np.tanh(u) * np.exp(-np.abs(v))
        ratio = location + np.sqrt(1 - parameter**2) * compute_scaled_sinh(v, np.abs(v))
        return convert_angle_to_score(_compute_scaled_arcsinh(ratio, compute_log_cosh(u) + np.abs(v)), self.df)


def sum_pair_log_densities(
    pairs: tuple[PairCopula, ...], first: jax.Array, second: jax.Array, parameters: jax.Array
) -> jax.Array:
    """Sum the log densities over the last axis, of edges. Edges of one family are batched, so each compiles once."""
    unrotated_pairs = [replace(pair, rotation=0) for pair in pairs]
    first_signs, second_signs = np.array([_ROTATION_SIGNS[pair.rotation] for pair in pairs]).T
    first = first_signs * first
    second = second_signs * second
    total = jnp.zeros(first.shape[:-1])
    for distinct_pair in dict.fromkeys(unrotated_pairs):
        edge_indices = np.flatnonzero([pair == distinct_pair for pair in unrotated_pairs])
        total += distinct_pair.log_density(
            first[..., edge_indices], second[..., edge_indices], parameters[..., edge_indices]
        ).sum(-1)
    return total


def _compute_scaled_arcsinh(x: np.ndarray, log_scale: np.ndarray) -> np.ndarray:
    """Return `arcsinh(x * exp(log_scale))`, without overflow."""
    exponent = np.minimum(log_scale, _MAX_EXPONENT)
    return np.arcsinh(x * np.exp(exponent)) + np.sign(x) * (log_scale - exponent)


@register_state("dependence.tree_edge")
class FittedEdge(NamedTuple):
    """An edge's family, its Kendall's tau, and its log likelihood less the penalty of its parameters."""

    pair: PairCopula
    tau: ParameterRegression
    bic_score: float

    def swap_arguments(self) -> FittedEdge:
        return self._replace(pair=self.pair.swap_arguments())


_INDEPENDENT_EDGE = FittedEdge(PairCopula("independent"), ParameterRegression.create_constant(), 0.0)


class _Quadrature(NamedTuple):
    """The (row, node) scores of task `side` of a pair, and their weights, for `rows` whose other task is an interval.

    An exact entry is one node.
    """

    side: int
    rows: np.ndarray
    nodes: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class _PairSample:
    """The rows in which both tasks of a pair are observed.

    Attributes
    ----------
    lower, upper
        The (row, 2) bounds of the scores.
    quadratures
        The integrals of the rows that have an interval, each over the less probable entry.
    design_effect
        The number of rows that have the information of one independent row.
    """

    X: Table
    lower: np.ndarray
    upper: np.ndarray
    quadratures: list[_Quadrature]
    design_effect: float

    @classmethod
    def from_intervals(cls, X: Table, lower: np.ndarray, upper: np.ndarray, design_effect: float) -> _PairSample:
        observed_mask = find_observed_entries(lower, upper).all(1)
        lower = lower[observed_mask]
        upper = upper[observed_mask]
        quadratures = []
        exact_mask = lower == upper
        narrower_sides = compute_normal_log_mass(lower, upper).argmin(1)
        levels, weights = special.roots_sh_legendre(_NODE_COUNT)
        for side in (0, 1):
            if len(row_indices := np.flatnonzero(exact_mask[:, side] & ~exact_mask[:, 1 - side])):
                quadratures.append(_Quadrature(side, row_indices, lower[row_indices, side, None], np.ones(1)))
            if len(row_indices := np.flatnonzero(~exact_mask.any(1) & (narrower_sides == side))):
                nodes = compute_truncated_quantile(
                    lower[row_indices, side, None], upper[row_indices, side, None], levels
                )[0]
                quadratures.append(_Quadrature(side, row_indices, nodes, weights))
        return cls(X.take(observed_mask), lower, upper, quadratures, design_effect)

    @np.errstate(all="ignore")
    def compute_log_likelihoods(self, pair: PairCopula, tau: np.ndarray) -> np.ndarray:
        """Return each row's log likelihood ratio to independence, for one `tau` or one per row."""
        parameter = pair.compute_parameter(tau)
        result = np.empty(len(self.X))
        exact_mask = (self.lower == self.upper).all(1)
        first, second = self.lower[exact_mask].T
        result[exact_mask] = pair.log_density(first, second, parameter[exact_mask] if parameter.ndim else parameter)
        for side, row_indices, nodes, weights in self.quadratures:
            bounds = self.lower[row_indices, 1 - side, None], self.upper[row_indices, 1 - side, None]
            row_parameters = parameter[row_indices, None] if parameter.ndim else parameter
            oriented_pair = pair.swap_arguments() if side else pair
            log_masses = compute_normal_log_mass(
                *oriented_pair.compute_conditional_bounds(nodes, *bounds, row_parameters)
            )
            result[row_indices] = np.logaddexp.reduce(
                log_masses - compute_normal_log_mass(*bounds) + np.log(weights), 1
            )
        return np.fmax(result, _MIN_LOG_LIKELIHOOD)

    def compute_bic_score(self, pair: PairCopula, tau: np.ndarray) -> float:
        """Return the log likelihood less the BIC penalty of the family, both for the effective sample size."""
        parameter_count = {"independent": 0, "student_t": 2}.get(pair.family, 1)
        effective_row_count = max(len(self.X) / self.design_effect, _MIN_ROWS)
        log_likelihood = self.compute_log_likelihoods(pair, tau).sum() / self.design_effect
        return float(log_likelihood - parameter_count * np.log(effective_row_count) / 2)

    def fit_tau(self, pair: PairCopula, varying: bool | str) -> FittedEdge:
        """Fit Kendall's tau for `pair`. Each nonzero regression weight lowers the score by one nat."""
        low, high = (-MAX_TAU, MAX_TAU) if pair.is_signed else sorted((0.0, pair.sign * MAX_TAU))
        tau = fit_parameter_regression(self.X, lambda tau: self.compute_log_likelihoods(pair, tau), low, high, varying)
        return FittedEdge(
            pair, tau, self.compute_bic_score(pair, self.predict_tau(tau)) - np.count_nonzero(tau.weights)
        )

    def predict_tau(self, regression: ParameterRegression) -> np.ndarray:
        """Return the (row,) tau, or an array without axes for a constant."""
        return regression(self.X.values) if regression.varies else np.asarray(regression(self.X.values[:1])[0])

    def rank_families(self, families: Collection[str], tau: np.ndarray) -> list[PairCopula]:
        """Return each family with its best rotation or degrees of freedom at `tau`, by decreasing BIC score."""
        bic_scores = {}
        for pair in map(PairCopula, families):
            variants = [pair]
            if pair.family == "student_t":
                variants = [replace(pair, df=df) for df in _DF_GRID]
            elif not pair.is_signed:
                rotations = (0, 180) if tau.mean() >= 0 else (90, 270)
                variants = [replace(pair, rotation=rotation) for rotation in rotations]
            variant_scores = [self.compute_bic_score(variant, tau) for variant in variants]
            bic_scores[variants[np.argmax(variant_scores)]] = max(variant_scores)
        return sorted(bic_scores, key=lambda pair: -bic_scores[pair])


def fit_edge(
    X: Table, lower: np.ndarray, upper: np.ndarray, families: Collection[str], varying: bool | str, design_effect: float
) -> FittedEdge:
    """Select among `families`, and fit Kendall's tau, for (row, 2) intervals of scores."""
    sample = _PairSample.from_intervals(X, lower, upper, design_effect)
    dependent_families = [family for family in families if family != "independent"]
    if len(sample.X) < _MIN_ROWS or not dependent_families:
        return _INDEPENDENT_EDGE
    # A varying tau resembles heavy tails, so the families are compared at the tau of a varying Gaussian fit.
    gaussian_edge = sample.fit_tau(PairCopula("gaussian"), varying)
    candidates = sample.rank_families(dependent_families, sample.predict_tau(gaussian_edge.tau))
    candidate_varying = varying if gaussian_edge.tau.varies else False
    edges = [
        gaussian_edge if pair == gaussian_edge.pair else sample.fit_tau(pair, candidate_varying)
        for pair in candidates[:_CANDIDATE_FAMILY_COUNT]
    ]
    best_edge = max(edges, key=lambda edge: edge.bic_score)
    if not best_edge.pair.is_gaussian:
        pair = sample.rank_families([best_edge.pair.family], sample.predict_tau(best_edge.tau))[0]
        if pair != best_edge.pair or (varying and not gaussian_edge.tau.varies):
            best_edge = max(best_edge, sample.fit_tau(pair, varying), key=lambda edge: edge.bic_score)
    return _INDEPENDENT_EDGE if "independent" in families and best_edge.bic_score <= 0 else best_edge
