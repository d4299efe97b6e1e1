"""Linear marginals under MAP: a penalised regression of the location, then the noise from its held-out residuals.

The penalty weights are chosen by cross-validation along warm-started paths.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpyro import handlers

from copula_ppl._data.dataset import Dataset
from copula_ppl._data.tables import Table
from copula_ppl._data.weights import split_weights
from copula_ppl._runtime.executor import PyTree, create_progress_bar, to_numpy
from copula_ppl._runtime.programs import jit
from copula_ppl._runtime.sites import isolate_trace, sample_standard_normal
from copula_ppl.distributions import log_likelihood
from copula_ppl.families import AsymmetricLaplace, Laplace, Normal, create_family
from copula_ppl.inference import (
    MAP,
    SVI,
    Guide,
    Posterior,
    PosteriorDensity,
    ProximalResult,
    minimize_proximal_gradient,
)
from copula_ppl.marginals._base import FittedMarginals, check_scores
from copula_ppl.marginals._inputs import ModelInputs, ObservationLayout
from copula_ppl.marginals._model import compute_missingness_terms, create_model_guide, observe_rows, pack_observations
from copula_ppl.marginals._normal_scores import Scores, assign_score_folds, compute_weighted_scores, create_predictive
from copula_ppl.marginals._predictive import Predictive, map_outputs
from copula_ppl.marginals._regression import Regression, fit_with_levels
from copula_ppl.marginals._response import Response
from copula_ppl.marginals.linear._model import LinearModel, PenalisedModel, PointRegression
from copula_ppl.priors import AdditivePrior, Penalty, PenaltyTerm

KINK_WIDTH = 0.01
"""The half width, in noise scales, over which the kink of a Laplace loss is rounded."""

_DIFFERENCE_WIDTH = 1e-4
"""The half width, in noise scales, of the difference quotient of a smooth loss."""

_NOISE_INFERENCE = SVI(num_samples=32)
"""The inference of the scales and shapes at a fixed location. They have few parameters, so few draws suffice."""

PATH_LENGTH = 30
"""The maximum number of penalty weights on a path."""

MAX_WORSE_STEPS = 4
"""A path ends after this many successive penalty weights have scored worse than its best."""


_DECAY = {1: 0.65, 2: 0.45}
"""The ratio of successive penalty weights, by the penalty's degree. A finer grid costs more fits."""


_STEP_OFFSETS = (0, -2, 2)
"""For a sum of penalties, the offsets in path steps of the first part's weight from the others'."""


_LEVEL_PENALTY_BOUNDS = 1e-4, 1e4
"""Bounds on the ratio of the noise variance to a factor's variance, which keep the problem well conditioned."""

_MAX_RIDGE_RATIO = 30
"""A quadratic penalty's path starts at this multiple of the loss's curvature, which shrinks weights to about 3%."""

_INTERIM_TOLERANCE = 0.03
"""The tolerance on a working set that is still growing, whose solution only selects the next features."""

_PATH_TOLERANCE_FACTOR = 10
"""The factor on the tolerance of fits along a path, which only rank the penalty weights."""

_WORKING_SET_SIZE = 50
"""The minimum number of features that may enter the working set of a sparse penalty in one round."""


class _PenalisedBasis(NamedTuple):
    """The regressors: the features, each level's indicator times its entry of `indicator_scales`, then ones."""

    values: np.ndarray
    indicator_scales: np.ndarray
    level_penalties: dict[str, float]
    ridge: np.ndarray


def fit_penalised(
    linear_model: LinearModel, dataset: Dataset, method: MAP, rng: np.random.Generator
) -> FittedMarginals:
    """Run stage 1 of the model `linear_model` under MAP."""
    X = dataset.features
    Y = dataset.outputs
    terms = linear_model.location.prior.create_penalty_terms(len(Y.columns))
    expanded_dataset = dataset.expand_weights()  # Its first rows are those of `dataset`.
    linked_outputs = Response.from_data(
        linear_model.families, expanded_dataset.features, expanded_dataset.outputs, linear_model.shared_units
    )[1]
    model, level_penalties = _create_penalised_model(linear_model, expanded_dataset.features, linked_outputs)
    layout = ObservationLayout.from_outputs(Y.values, model.supports_ragged_tasks)
    features = layout.gather_rows(X.values)
    rows = pack_observations(layout, ModelInputs(X.values), Y, Y.frequencies)
    basis = _create_basis(model, features, expanded_dataset.observed_mask, level_penalties)
    weight_mask = model.location.mask
    problem = PenalisedProblem(
        basis.values,
        basis.ridge,
        layout.pack_counts(Y.frequencies),
        np.nan_to_num(layout.pack(linked_outputs[: len(Y)])),
        tuple(term.penalty for term in terms),
        None if weight_mask is None or weight_mask.all() else weight_mask,
    )
    row_folds = assign_score_folds(model, ModelInputs(X.values), Y)
    fold_row_masks = [row_folds == fold for fold in np.unique(row_folds)]
    fold_counts = list(map(layout.pack_counts, split_weights(Y, row_folds)))

    def fit_noise(
        choice: PenaltyChoice, calibration_scale: float | None, initial_guide: Guide | None
    ) -> tuple[Posterior, dict[str, np.ndarray]]:
        held_out_predictor = sum(
            layout.pack_counts(row_mask) * problem.predict(fit.point)
            for row_mask, fit in zip(fold_row_masks, choice.fits, strict=True)
        )
        target = PosteriorDensity.from_rows(
            Partial(_observe_at_location, model, calibration_scale), (rows, held_out_predictor), len(Y.columns)
        )
        posterior = _NOISE_INFERENCE.infer_posterior(
            target, initial_guide or create_model_guide(model, target, rng), rng
        )
        return posterior, target.constrain_points(posterior.guide.mean)

    prior_attributes: dict[str, object] = {"level_strengths_": basis.level_penalties} if basis.level_penalties else {}
    if all(type(family) is Normal for family in model.families) and Y.standard_likelihood_mask.all():
        choice = cross_validate(problem, terms, fold_counts, method)
        noise_posterior, noise_sites = fit_noise(choice, None, None)
    else:
        # Least squares on the scale of the link gives the scales and shapes that define the loss.
        initial_posterior, noise_sites = fit_noise(cross_validate(problem, terms, fold_counts, method), 1.0, None)
        loss, prior_attributes["loss_scale_"] = _create_likelihood_loss(model, noise_sites, rows)
        problem = replace(problem, loss=loss)
        choice = cross_validate(problem, terms, fold_counts, method)
        noise_posterior, noise_sites = fit_noise(choice, 0.0, initial_posterior.guide)
    initial_solution = choice.fits[0]._replace(point=np.mean([fit.point for fit in choice.fits], 0))
    solution = problem.minimize_objective(choice.penalty_weights, initial_solution, method.tolerance, method.max_steps)

    noise_predictive = create_predictive(model, noise_posterior, rng)
    fold_sites = [_compute_location_sites(model, basis, problem, fit.point) for fit in choice.fits]
    scores, log_scores = _score_folds(model, noise_predictive, dataset, fold_row_masks, fold_sites)
    check_scores(scores, Y)

    sites = {name: value for name, value in noise_sites.items() if not name.startswith("_pilot")}
    sites |= _compute_location_sites(model, basis, problem, solution.point)
    objective = problem.compute_objective(solution.point, choice.penalty_weights)
    convergence_message = (
        f"MAP did not converge in {method.max_steps} steps. Increase cp.MAP(max_steps=), or the prior's strength."
    )
    posterior = Posterior(
        method="map",
        draws={name: value[None, None] for name, value in sites.items()},
        stats={"objective": np.full((1, 1), objective)},
        guide=noise_posterior.guide,
        diagnostics={"objective": objective, "steps": solution.steps, "held_out_loss": choice.loss},
        problem=noise_posterior.problem if solution.converged else convergence_message,
    )
    prior_attributes["strength_"] = choice.penalty_weights if len(terms) > 1 else choice.penalty_weights[0]
    predictive = replace(noise_predictive, draws=posterior.thin_draws(), seeds=noise_predictive.seeds[:1])
    return FittedMarginals(
        replace(model, prior_attributes=prior_attributes),
        posterior,
        predictive,
        scores,
        log_scores,
        ModelInputs(X.values),
    )


def _score_folds(
    model: PenalisedModel,
    noise_predictive: Predictive,
    dataset: Dataset,
    fold_row_masks: Sequence[np.ndarray],
    fold_sites: Sequence[dict[str, np.ndarray]],
) -> tuple[Scores, np.ndarray]:
    """Return the (row, task) normal scores and log likelihoods, each under the location fitted without its fold."""
    Y = dataset.outputs
    lower, upper, log_scores = np.empty((3, *Y.values.shape))
    draw_count = noise_predictive.draw_count
    for row_mask, sites in zip(fold_row_masks, fold_sites, strict=True):
        location_draws = {name: np.broadcast_to(value, (draw_count, *value.shape)) for name, value in sites.items()}
        predictive = replace(noise_predictive, draws=noise_predictive.draws | location_draws)
        inputs = ModelInputs(dataset.features.values[row_mask])
        lower[row_mask], upper[row_mask], log_scores[row_mask], _ = compute_weighted_scores(
            model, predictive, inputs, Y.take(row_mask), leave_out=True
        )
    return Scores(lower, upper), log_scores


def _create_penalised_model(
    linear_model: LinearModel, X: Table, linked: np.ndarray
) -> tuple[PenalisedModel, dict[str, float]]:
    """Return the point-estimate form of `linear_model`, and the ridge penalty of each categorical feature's effects."""
    levels = fit_with_levels(
        linear_model.design.standardise_features(X.values), linear_model.design.get_factors(X.values), linked
    )[1]
    labels = [label for label, _, _ in linear_model.design.categorical_features]
    level_variances = {label: variances[-1] for label, variances in zip(labels, levels.effects.variances, strict=True)}
    level_penalties = {
        label: float(np.clip(np.mean(linear_model.initial_scale**2) / variances.mean(), *_LEVEL_PENALTY_BOUNDS))
        for label, variances in level_variances.items()
    }
    location = PointRegression(
        **_get_fields(linear_model.location), level_scales=jax.tree.map(np.sqrt, level_variances)
    )
    overrides: dict[str, Any] = {"location": location}
    return PenalisedModel(**_get_fields(linear_model) | overrides), level_penalties


def _get_fields(instance: LinearModel | Regression) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def _create_basis(
    model: LinearModel, X: np.ndarray, observed_mask: np.ndarray, level_penalties: dict[str, float]
) -> _PenalisedBasis:
    columns = [model.design.standardise_features(X)]
    indicator_scales = [np.zeros(0)]
    ridge = []
    for label, codes in model.design.get_codes(X).items():
        counts = model.location.level_likelihoods[label].precision * model.initial_scale**2
        penalty = level_penalties[label]
        # Rescaled indicators have the curvature of a standardised feature, so that one step size suits all.
        indicator_scales.append(np.sqrt(observed_mask.sum(0).max() / (counts.max(1) + penalty)))
        columns.append((codes[..., None] == np.arange(len(counts))) * indicator_scales[-1])
        ridge.append(penalty * indicator_scales[-1] ** 2)
    basis_values = np.concatenate([*columns, np.ones((*X.shape[:-1], 1))], -1)
    return _PenalisedBasis(
        basis_values, np.concatenate(indicator_scales), level_penalties, np.concatenate([*ridge, [0.0]])
    )


def _compute_location_sites(
    model: LinearModel, basis: _PenalisedBasis, problem: PenalisedProblem, point: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the values of the location's sites at the `point` of `problem`."""
    feature_count = problem.feature_count
    coefficients = problem.compute_coefficients(point)
    prior = model.location.prior
    sites = {"weight_raw": coefficients[:feature_count], "intercept_raw": coefficients[-1]}
    if isinstance(prior, AdditivePrior):
        sites["weight_b_raw"] = problem.split_parts(point)[
            len(prior.get_parts()[0].create_penalty_terms(point.shape[1])) :
        ].sum(0)
    effects = coefficients[feature_count:-1] * basis.indicator_scales[:, None]
    for label, _, count in model.design.categorical_features:
        sites[f"{label}_effect_raw"] = effects[:count]
        effects = effects[count:]
    return sites


def _observe_at_location(model: PenalisedModel, calibration_scale: float | None, data: PyTree, weight: float) -> None:
    """Observe a batch of rows at fixed predictors, to infer the scales and shapes.

    With a `calibration_scale` of 1, the predictors also get a latent shift and slope. 0 disables both in the same
    compiled program, and None omits their sites.
    """
    row_mask, (rows, predictor) = data
    if calibration_scale is not None:
        shift, log_slope = (
            calibration_scale * sample_standard_normal(f"_pilot_{name}", model.response.tasks.axes)
            for name in ("shift", "stretch")
        )
        predictor = 2 * shift + jnp.exp(0.5 * log_slope) * predictor
    observe_rows(model.fix_location(predictor), (row_mask, rows), weight)


def _create_likelihood_loss(
    model: PenalisedModel, sites: dict[str, np.ndarray], rows: PyTree
) -> tuple[ElementwiseLoss, np.ndarray]:
    """Return the loss at the scales and shapes in `sites`, and the (task,) standardised noise scale.

    The loss is the negative log likelihood times that scale squared, so it is least squares for a normal family.
    """
    constant_scale_model = replace(
        model,
        parameter_regressions={
            name: regression for name, regression in model.parameter_regressions.items() if name != "scale"
        },
    )
    device_arguments = jax.device_put((constant_scale_model, sites, rows))
    scale = np.ones(len(model.families))
    if scale_tasks := model.response.get_varying_tasks().get("scale"):
        noise_scale = to_numpy(_compute_log_likelihoods(*device_arguments, np.zeros((2, *rows[2].shape))))[1]
        scale[list(scale_tasks.indices)] = noise_scale / scale_tasks.select(model.response.std)
    base_families = [create_family(family.get_params(deep=False).get("base", family)) for family in model.families]
    # A difference quotient is the exact derivative of the loss averaged over its width, which rounds any kink.
    width = scale * np.where(
        [isinstance(base, Laplace | AsymmetricLaplace) for base in base_families], KINK_WIDTH, _DIFFERENCE_WIDTH
    )

    def compute_losses(predictor: np.ndarray) -> np.ndarray:
        return -(scale**2) * np.asarray(
            _compute_log_likelihoods(*device_arguments, np.stack([predictor - width, predictor + width]))[0]
        )

    @np.errstate(invalid="ignore")
    def compute_derivative(predictor: np.ndarray) -> np.ndarray:
        losses_below, losses_above = compute_losses(predictor)
        return (losses_above - losses_below) / (2 * width)

    return ElementwiseLoss(lambda predictor: compute_losses(predictor).mean(0), compute_derivative), scale


@jit
def _compute_log_likelihoods(
    model: PenalisedModel, sites: dict[str, Array], rows: PyTree, predictors: Array
) -> tuple[Array, Array | None]:
    """Return the log likelihoods at each of the (..., row, task) `predictors`, and the noise scale or None."""
    X, observations, _, index_moments = rows

    def evaluate_predictor(predictor: Array) -> tuple[Array, Array | None]:
        with isolate_trace(), handlers.trace() as trace, handlers.seed(rng_seed=0), handlers.substitute(data=sites):
            outputs = model.fix_location(predictor)(X, training=True)
        terms = map_outputs(log_likelihood, outputs, len(X), *observations)
        if index_moments is not None:
            terms += compute_missingness_terms(outputs, observations, index_moments, sites["_lead_raw"])
        return terms, trace["scale"]["value"] if "scale" in trace else None

    return jax.vmap(evaluate_predictor, out_axes=(0, None))(predictors)


class ElementwiseLoss(NamedTuple):
    """The (row, task) loss and its derivative, as functions of the predictor."""

    value: Callable[[np.ndarray], np.ndarray]
    derivative: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class PenalisedProblem:
    """A loss weighted by `training_counts`, plus penalties. A point stacks the weights' parts on other coefficients.

    Attributes
    ----------
    basis
        The (row, column) regressors, or (row, task, column) for ragged tasks. The penalised features come first.
    ridge
        The precision of the coefficient of each later column.
    loss
        The (row, task) values to fit by least squares, or another loss.
    mask
        Zero for each (feature, task) weight that is left out, or None.
    """

    basis: np.ndarray
    ridge: np.ndarray
    training_counts: np.ndarray
    loss: np.ndarray | ElementwiseLoss
    penalties: tuple[Penalty, ...]
    mask: np.ndarray | None = None

    @cached_property
    def feature_count(self) -> int:
        return self.basis.shape[-1] - len(self.ridge)

    def create_zero_solution(self) -> ProximalResult:
        shape = len(self.penalties) * self.feature_count + len(self.ridge), self.training_counts.shape[1]
        return ProximalResult(np.zeros(shape), max(float(self.training_counts.sum(0).max()), 1.0))

    def split_parts(self, point: np.ndarray) -> np.ndarray:
        return point[: -len(self.ridge)].reshape(len(self.penalties), self.feature_count, point.shape[1])

    def compute_coefficients(self, point: np.ndarray) -> np.ndarray:
        """Return the (column, task) coefficients at `point`."""
        if len(self.penalties) == 1 and self.mask is None:
            return point
        return np.vstack(
            [self.split_parts(point).sum(0) * (1 if self.mask is None else self.mask), point[-len(self.ridge) :]]
        )

    def predict(self, point: np.ndarray) -> np.ndarray:
        coefficients = self.compute_coefficients(point)
        return self.basis @ coefficients if self.basis.ndim == 2 else np.einsum("rtc,ct->rt", self.basis, coefficients)

    def compute_losses(self, point: np.ndarray) -> np.ndarray:
        predictions = self.predict(point)
        return (
            self.loss.value(predictions)
            if isinstance(self.loss, ElementwiseLoss)
            else (predictions - self.loss) ** 2 / 2
        )

    def compute_objective(self, point: np.ndarray, penalty_weights: Sequence[float]) -> float:
        terms = zip(self.penalties, penalty_weights, self.split_parts(point), strict=True)
        penalty = sum(
            penalty_weight * term_penalty(term_coefficients)
            for term_penalty, penalty_weight, term_coefficients in terms
            if self.feature_count
        )
        ridge_penalty = (self.ridge @ point[-len(self.ridge) :] ** 2).sum() / 2
        return float(_weight_entries(self.compute_losses(point), self.training_counts).sum() + penalty + ridge_penalty)

    def compute_gradient(self, point: np.ndarray) -> np.ndarray:
        if self._gram is None:
            predictions = self.predict(point)
            derivatives = (
                self.loss.derivative(predictions) if isinstance(self.loss, ElementwiseLoss) else predictions - self.loss
            )
            coefficient_gradient = self._multiply_transposed(derivatives)
        else:
            gram, moment = self._gram
            coefficients = self.compute_coefficients(point)
            coefficient_gradient = (
                gram @ coefficients if gram.ndim == 2 else (gram @ coefficients.T[..., None])[..., 0].T
            ) - moment
        if len(self.penalties) == 1 and self.mask is None:
            return coefficient_gradient
        feature_gradient = coefficient_gradient[: self.feature_count] * (1 if self.mask is None else self.mask)
        return np.vstack([*[feature_gradient] * len(self.penalties), coefficient_gradient[self.feature_count :]])

    def _multiply_transposed(self, values: np.ndarray) -> np.ndarray:
        values = _weight_entries(values, self.training_counts)
        return self.basis.T @ values if self.basis.ndim == 2 else np.einsum("rtc,rt->ct", self.basis, values)

    @cached_property
    def _gram(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The normal equations, shared or by task, where they are cheaper than the rows."""
        row_count = len(self.basis)
        column_count = self.basis.shape[-1]
        if isinstance(self.loss, ElementwiseLoss) or column_count > 2 * row_count:
            return None
        if self.basis.ndim == 2 and (self.training_counts == self.training_counts[:, :1]).all():
            task_basis = _weight_rows(self.basis, self.training_counts[:, 0])
            return task_basis.T @ task_basis, self._multiply_transposed(self.loss)
        if column_count > (row_count if self.basis.ndim == 3 else row_count / 4):
            return None
        task_bases = (
            _weight_rows(self.basis if self.basis.ndim == 2 else self.basis[:, task], counts)
            for task, counts in enumerate(self.training_counts.T)
        )
        return np.stack([task_basis.T @ task_basis for task_basis in task_bases]), self._multiply_transposed(self.loss)

    @cached_property
    def _initial_gradient(self) -> np.ndarray:
        return self.compute_gradient(self.create_zero_solution().point)

    def _apply_prox(self, point: np.ndarray, step: float, penalty_weights: Sequence[float]) -> np.ndarray:
        feature_count = self.feature_count
        ridge_count = len(self.ridge)
        for index, (penalty, penalty_weight) in enumerate(zip(self.penalties, penalty_weights, strict=True)):
            if feature_count and penalty_weight:
                term_slice = slice(index * feature_count, (index + 1) * feature_count)
                point[term_slice] = penalty.apply_prox(point[term_slice], step * penalty_weight)
        if ridge_count > 1:
            point[-ridge_count:] /= 1 + step * self.ridge[:, None]
        return point

    def minimize_objective(
        self, penalty_weights: Sequence[float], start: ProximalResult, tolerance: float, max_steps: int
    ) -> ProximalResult:
        """Minimise the objective at `penalty_weights`, from `start`."""
        min_gradient_norm = 1e-6 * tolerance * float(np.linalg.norm(self._initial_gradient)) + 1e-12
        is_sparse = len(self.penalties) == 1 and self.penalties[0].is_feature_selecting and self.mask is None
        solver = (
            self._solve_on_subsets if is_sparse and self.feature_count > 3 * _WORKING_SET_SIZE else self._solve_problem
        )
        return solver(penalty_weights, start, tolerance, min_gradient_norm, max_steps)

    def _solve_problem(
        self,
        penalty_weights: Sequence[float],
        start: ProximalResult,
        tolerance: float,
        min_gradient_norm: float,
        max_steps: int,
    ) -> ProximalResult:
        def apply_prox(point: np.ndarray, step: float) -> np.ndarray:
            return self._apply_prox(point, step, penalty_weights)

        return minimize_proximal_gradient(
            self.compute_gradient,
            apply_prox,
            start,
            tolerance,
            min_gradient_norm,
            max_steps,
            not isinstance(self.loss, ElementwiseLoss),
        )

    def _solve_on_subsets(
        self,
        penalty_weights: Sequence[float],
        start: ProximalResult,
        tolerance: float,
        min_gradient_norm: float,
        max_steps: int,
    ) -> ProximalResult:
        """Solve on the features in use and the most promising others, until no other would enter."""
        point = start.point
        curvature = start.curvature
        step_count = 0
        is_final = False
        column_indices = np.zeros(0, int)
        while step_count < max_steps:
            active_mask = np.count_nonzero(point[: self.feature_count], 1) > 0
            violations = (
                self.penalties[0].apply_prox(self.compute_gradient(point)[: self.feature_count], penalty_weights[0])
                ** 2
            ).sum(1) * ~active_mask
            if is_final and np.isin(np.flatnonzero(violations), column_indices).all():
                return ProximalResult(point, curvature, step_count, True)
            max_added_count = max(_WORKING_SET_SIZE, active_mask.sum() // 2)
            active_mask[np.argsort(-violations)[: min(max_added_count, np.count_nonzero(violations))]] = True
            is_final = bool(np.count_nonzero(violations) <= max_added_count // 10)
            column_indices = np.r_[np.flatnonzero(active_mask), self.feature_count : len(point)]
            subset_solution = replace(self, basis=self.basis[..., column_indices])._solve_problem(
                penalty_weights,
                ProximalResult(point[column_indices], curvature),
                tolerance if is_final else max(tolerance, _INTERIM_TOLERANCE),
                min_gradient_norm,
                max_steps - step_count,
            )
            point = np.zeros_like(point)
            curvature = subset_solution.curvature
            step_count = step_count + subset_solution.steps
            point[column_indices] = subset_solution.point
            is_final = is_final and subset_solution.converged
        return ProximalResult(point, curvature, step_count, False)

    def find_max_penalty_weight(self, penalty: Penalty) -> float:
        """Return a weight of `penalty` at which the penalised coefficients are nearly zero."""
        gradient = self._initial_gradient[: self.feature_count]
        if (
            not self.feature_count
            or (gradient_penalty := penalty(gradient)) <= 1e-12 * np.linalg.norm(gradient) ** penalty.degree
        ):
            return 1.0
        penalty_weight = float(np.vdot(gradient, gradient)) / gradient_penalty
        if penalty.degree == 2:
            return _MAX_RIDGE_RATIO * self.create_zero_solution().curvature * penalty_weight
        for _ in range(20):
            if penalty(penalty.apply_prox(gradient, penalty_weight)) < 1e-3 * gradient_penalty:
                break
            penalty_weight /= _DECAY[1]
        return penalty_weight


def _weight_entries(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.where(counts > 0, values, 0) * counts


def _weight_rows(basis: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the rows of `basis` with a positive count, scaled so that their Gram matrix is the weighted one."""
    return basis[counts > 0] * np.sqrt(counts[counts > 0, None])


class PenaltyChoice(NamedTuple):
    """Penalty weights, their mean held-out loss, and the fit without each fold."""

    penalty_weights: tuple[float, ...]
    loss: float
    fits: list[ProximalResult]


def cross_validate(
    problem: PenalisedProblem, terms: Sequence[PenaltyTerm], fold_counts: Sequence[np.ndarray], method: MAP
) -> PenaltyChoice:
    """Return the best penalty weights for the `terms` that have none. `fold_counts` count each fold's observations."""
    fold_problems = [
        replace(problem, training_counts=np.subtract(problem.training_counts, counts, dtype=float))
        for counts in fold_counts
    ]
    tolerance = _PATH_TOLERANCE_FACTOR * method.tolerance
    choices = []
    with create_progress_bar("MAP", None, "strength") as progress_bar:
        for path in _generate_paths(problem, terms):
            fits = [fold_problem.create_zero_solution() for fold_problem in fold_problems]
            best_choice = None
            worse_count = 0
            for penalty_weights in path:
                problem_fit_pairs = zip(fold_problems, fits, strict=True)
                fits = [
                    fold_problem.minimize_objective(penalty_weights, fit, tolerance, method.max_steps)
                    for fold_problem, fit in problem_fit_pairs
                ]
                fold_losses = (
                    _weight_entries(problem.compute_losses(fit.point), counts).sum()
                    for fit, counts in zip(fits, fold_counts, strict=True)
                )
                loss = float(np.nan_to_num(sum(fold_losses) / problem.training_counts.sum(), nan=np.inf))
                progress_bar.update()
                if best_choice is None or loss < best_choice.loss:
                    best_choice = PenaltyChoice(penalty_weights, loss, fits)
                    worse_count = 0
                elif (
                    worse_count := worse_count + (loss > best_choice.loss + 1e-9 * abs(best_choice.loss))
                ) >= MAX_WORSE_STEPS:
                    break
            choices += [best_choice] if best_choice else []
    return min(choices, key=lambda choice: choice.loss)


def _generate_paths(problem: PenalisedProblem, terms: Sequence[PenaltyTerm]) -> Iterator[list[tuple[float, ...]]]:
    """Yield each path as a list of decreasing penalty weights."""
    free_indices = [index for index, term in enumerate(terms) if term.strength is None]
    max_weights = [
        problem.find_max_penalty_weight(term.penalty) if term.strength is None else term.strength for term in terms
    ]
    decays = np.array([_DECAY[term.penalty.degree] if term.strength is None else 1.0 for term in terms])
    for step_offset in _STEP_OFFSETS if len(free_indices) > 1 else (0,):
        step_offsets = np.zeros(len(terms))
        step_offsets[free_indices[:1]] = step_offset
        step_indices = range(PATH_LENGTH if free_indices and problem.feature_count else 1)
        yield [
            tuple((max_weights * decays ** (step_index - step_offsets + step_offsets.min())).tolist())
            for step_index in step_indices
        ]
