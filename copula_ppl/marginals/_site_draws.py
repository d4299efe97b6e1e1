"""Draws of a fitted marginal model's sites, from its prior and from its posterior."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from sklearn.exceptions import ConvergenceWarning

from copula_ppl._runtime.executor import PyTree, get_executor, to_numpy
from copula_ppl._runtime.interpreter import interpret_function
from copula_ppl._runtime.programs import jit
from copula_ppl._runtime.scope import enter_runtime_scope
from copula_ppl._runtime.sites import get_site_dims, is_latent, is_standard_normal, isolate_trace
from copula_ppl.inference import NUTS, PosteriorDensity, trace_at_prior_center
from copula_ppl.marginals._base import FittedMarginals
from copula_ppl.marginals._inputs import ModelInputs
from copula_ppl.marginals._model import MarginalModel, create_model_guide
from copula_ppl.priors import Evidence

PRIOR_DRAW_COUNT = 500
"""The draws of a prior predictive check. The Monte Carlo error of a probability is then at most about 0.02."""


def check_has_prior(fit: FittedMarginals) -> None:
    """Raise a ValueError if the marginals have no prior that is independent of the training outputs."""
    if fit.derive_inputs is not None:
        raise ValueError(
            "prior_predictive is not defined for these marginals. A stack of learners, which marginals='auto' may "
            "choose, and a Gaussian process are built on fits to the outputs, so draws from their prior would already "
            "resemble the data. Use posterior_predictive=True, or fit cp.Linear() or your own NumPyro function."
        )
    if fit.posterior.is_point_estimate:
        raise ValueError("prior_predictive is not defined after inference='map'. Fit with 'svi' or 'nuts'.")


def sample_prior_sites(fit: FittedMarginals, rng: np.random.Generator) -> tuple[MarginalModel, dict[str, np.ndarray]]:
    """Return a model and prior draws of its latent sites. It needs the float64 scope, and `check_has_prior` to pass.

    Forward sampling is exact unless the model has log factors that vary. In that case the draws come from NUTS.
    """
    # Likelihood approximations only set the coordinates of inference. At zero, the coordinates are the prior's.
    model = jax.tree.map(_reset_likelihood, fit.model, is_leaf=lambda node: isinstance(node, Evidence))
    X = fit.inputs
    seeds = rng.integers(2**32, size=(PRIOR_DRAW_COUNT, 2), dtype=np.uint32)
    try:
        draws, log_factors = to_numpy(_sample_forward(model, X, seeds, _sample_standard_normal_sites(model, X, rng)))
    except NotImplementedError:
        raise ValueError(
            "prior_predictive needs priors that can be sampled, and the marginals have an improper one."
        ) from None
    if not np.ptp(log_factors) < 1e-6:
        target = PosteriorDensity.from_rows(jax.tree_util.Partial(_run_prior, model), (X[:2],), 1)
        nuts_result = NUTS(500, PRIOR_DRAW_COUNT, 4).infer_posterior(
            target, create_model_guide(model, target, rng), rng
        )
        if nuts_result.problem:
            message = "The prior draws come from NUTS, which did not converge. They are only approximate."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        draws = nuts_result.thin_draws(PRIOR_DRAW_COUNT)
    return model, draws


def _reset_likelihood(node: PyTree) -> PyTree:
    return jax.tree.map(np.zeros_like, node) if isinstance(node, Evidence) else node


def _sample_standard_normal_sites(
    model: MarginalModel, X: ModelInputs, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return NumPy draws of the standard normal sites, whose JAX samplers would take most of the compilation time."""

    def trace_sites(inputs: ModelInputs) -> dict[str, Array]:
        trace = trace_at_prior_center(lambda: model(inputs, training=True))
        return {name: site["value"] for name, site in trace.items() if is_standard_normal(site)}

    return {
        name: rng.standard_normal((PRIOR_DRAW_COUNT, *value.shape))
        for name, value in jax.eval_shape(trace_sites, X).items()
    }


def _run_prior(model: MarginalModel, data: PyTree, weight: float) -> None:
    model(data[1][0], training=True)


@jit
def _sample_forward(
    model: MarginalModel, X: ModelInputs, seeds: Array, normal_draws: dict[str, Array]
) -> tuple[dict[str, Array], Array]:
    """Return, for each seed, the latent sites and the sum of the log factors."""

    def sample_draw(seed: Array, normal_draw: dict[str, Array]) -> tuple[dict[str, Array], Array]:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        with (
            isolate_trace(),
            handlers.trace() as trace,
            handlers.seed(rng_seed=key),
            handlers.substitute(data=normal_draw),
        ):
            model(X, training=True)
        log_factors = [site["fn"].log_prob(site["value"]).sum() for site in trace.values() if site.get("is_observed")]
        return {name: site["value"] for name, site in trace.items() if is_latent(site)}, sum(log_factors, jnp.zeros(()))

    return jax.vmap(sample_draw)(seeds, normal_draws)


def compute_reported_draws(
    model: MarginalModel, draws: dict[str, np.ndarray], X: ModelInputs
) -> dict[str, tuple[tuple[str | None, ...], np.ndarray]]:
    """Return the axis names and (draw, ...) values of each latent and derived site that has no row axis."""
    dims: dict[str, tuple[str | None, ...]] = {}

    def trace_sites(draw: dict[str, Array], inputs: ModelInputs) -> dict[str, Array]:
        reported_sites = _trace_reported_sites(model, draw, inputs)
        dims.update({site["name"]: get_site_dims(site) for site in reported_sites})
        return {site["name"]: site["value"] for site in reported_sites}

    first_draw = {name: site_values[0] for name, site_values in draws.items()}
    two_row_shapes, three_row_shapes = (jax.eval_shape(trace_sites, first_draw, X.resize(count)) for count in (2, 3))
    site_names = [name for name in dims if two_row_shapes[name].shape == three_row_shapes[name].shape]
    if not draws or not site_names:
        return {}

    data = model, X, dict.fromkeys(site_names)
    elements_per_draw = len(X) + sum(two_row_shapes[name].size for name in site_names)
    with enter_runtime_scope():
        function = interpret_function(_evaluate_sites, data, None, first_draw)
    if function is not None:
        site_values = function(draws, elements_per_draw)
    else:
        site_values = get_executor().map_rows(
            lambda chunk: _map_sites(data, chunk), draws, elements_per_row=elements_per_draw, description="Posterior"
        )
    return {name: (dims[name], site_values[name]) for name in site_names}


def _trace_reported_sites(model: MarginalModel, draw: dict[str, Array], X: ModelInputs) -> list[dict[str, Any]]:
    with isolate_trace(), handlers.trace() as trace, handlers.seed(rng_seed=0), handlers.substitute(data=draw):
        model(X, training=True)
    return [
        site
        for site in trace.values()
        if (is_latent(site) or site["type"] == "deterministic") and not is_standard_normal(site)
    ]


def _evaluate_sites(
    data: tuple[MarginalModel, ModelInputs, dict[str, None]], _: None, draw: dict[str, Array]
) -> dict[str, Array]:
    """Return the sites that `data` names. It has every row, since a site may sum over them; unused work is pruned."""
    model, X, site_names = data
    return {site["name"]: site["value"] for site in _trace_reported_sites(model, draw, X) if site["name"] in site_names}


@jit
def _map_sites(data: tuple[MarginalModel, ModelInputs, dict[str, None]], draws: dict[str, Array]) -> dict[str, Array]:
    return jax.vmap(lambda draw: _evaluate_sites(data, None, draw))(draws)
