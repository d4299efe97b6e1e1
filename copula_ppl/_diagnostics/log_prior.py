"""The log prior density of each posterior draw, in the coordinates that the exported posterior reports.

Built-in models sample standard normal sites, and derive each reported parameter from one of them and from the
parameters before it. The Jacobian of that map is block triangular, so a parameter's density given the earlier ones is
its site's density over the determinant of one block. Forward differentiation gives those blocks for any prior.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers

from copula_ppl._runtime.executor import choose_chunk_size, get_executor, split_rows, to_numpy
from copula_ppl._runtime.programs import jit
from copula_ppl._runtime.sites import is_latent, is_standard_normal, isolate_trace
from copula_ppl.dependence import JointDependence
from copula_ppl.marginals import FittedMarginals, MarginalModel, ModelInputs

type Draws = dict[str, np.ndarray]
type Trace = dict[str, dict[str, Any]]

_MAX_BLOCK_SIZE = 512
"""The largest dense block of a Jacobian, which costs the cube of its size in every draw."""

_JACOBIAN_ELEMENTS = 2**23
_RANK_TOLERANCE = 1e-9
_SCALE_TOLERANCE = 1e-6
_COORDINATE_FACTOR_SUFFIXES = ("_coordinates", "_density")
"""The ends of the names of the factors that turn a standard normal site's density into the intended one."""

_LIKELIHOOD_FACTOR_SUFFIX = "_noise_correction"
"""The end of the name of a factor that depends on the outputs, and so is no part of the prior."""


class LogPrior(NamedTuple):
    """The (draw,) log densities by parameter, whose sum is the joint log prior.

    `conditional` holds the built-in terms whose scale is itself a parameter, such as pooled effects. Power-scaling one
    with `n` entries would multiply the prior of that scale by its power `n`, and report a conflict for any data.
    """

    top_level: Draws
    conditional: Draws


def compute_log_prior(fitted: FittedMarginals) -> LogPrior:
    """Return the (draw,) log prior density of each parameter given the ones before it, up to a constant."""
    draws = fitted.posterior.thin_draws()
    if not draws:
        return LogPrior({}, {})
    model = jax.device_put(fitted.model)
    inputs = fitted.inputs
    first_draw = {name: values[0] for name, values in draws.items()}
    term_names, candidates_by_site = _describe_sites(model, first_draw, inputs)
    reported_names = tuple(dict.fromkeys(name for names in candidates_by_site.values() for name in names))
    elements_per_draw = len(inputs) + sum(values.size for values in first_draw.values())
    draw_count = int(np.prod(fitted.posterior.shape))
    chunk_size = choose_chunk_size(draw_count, 8 * elements_per_draw)

    def evaluate_draws(draws: Draws, tangents: Draws) -> tuple[Draws, Draws]:
        tangents = {name: np.broadcast_to(tangents.get(name, 0.0), draws[name].shape) for name in candidates_by_site}
        return get_executor().map_rows(
            lambda *chunks: _differentiate_sites(model, inputs, *chunks, reported_names=reported_names),
            draws,
            tangents,
            elements_per_row=elements_per_draw,
            description="Log prior",
            chunk_size=chunk_size,
        )

    site_terms = evaluate_draws(draws, {})[0]
    terms: Draws = {}
    for site_name, term_name in term_names.items():
        terms[term_name] = terms.get(term_name, 0) + site_terms[site_name]
    reported_by_site: dict[str, str] = {}
    conditional_names = set()
    for site_name, names in candidates_by_site.items():
        shape = first_draw[site_name].shape
        # Two draws that differ in every site but this one.
        probe = {name: values[[0, 0 if name == site_name else -1]] for name, values in draws.items()}
        probe_terms, derivatives = evaluate_draws(probe, {site_name: np.random.default_rng(0).normal(size=shape)})
        names = [name for name in names if derivatives[name].any() and name not in reported_by_site.values()]
        if not names:  # It is a latent variable that no reported parameter determines, or a constant multiple of one.
            if np.ptp(sum(probe_terms[name] for name, term in term_names.items() if term == site_name)) > 1e-9:
                conditional_names.add(site_name)
            continue
        reported_by_site[site_name] = names[0]
        if not np.allclose(*derivatives[names[0]], rtol=_SCALE_TOLERANCE, atol=0):
            conditional_names.add(site_name)

        def differentiate_site(
            draws: Draws, tangent: np.ndarray, site: str = site_name, name: str = names[0]
        ) -> np.ndarray:
            return evaluate_draws(draws, {site: tangent})[1][name].reshape(draws[site].shape)

        terms[site_name] = terms[site_name] - _compute_log_determinants(differentiate_site, draws, shape, names[0])
    result = LogPrior({}, {})
    for name, term in terms.items():
        label = (
            name.removesuffix("_raw")
            if name in candidates_by_site and _is_base_name_unused(name, terms, reported_by_site)
            else name
        )
        (result.conditional if name in conditional_names else result.top_level)[reported_by_site.get(name, label)] = (
            term
        )
    return result


def _is_base_name_unused(name: str, terms: Draws, reported_by_site: dict[str, str]) -> bool:
    """Return whether `name` without its suffix names no other term."""
    return name.removesuffix("_raw") not in {*terms, *reported_by_site.values()}


def compute_correlation_log_prior(dependence: JointDependence) -> np.ndarray:
    """Return the (draw,) log prior density of the correlation matrix, and not that of its Cholesky factor."""
    factors = np.linalg.cholesky(dependence.correlation_draws_)
    task_count = factors.shape[-1]
    if task_count == 1:
        return np.zeros(len(factors))
    prior = dependence.create_prior(task_count)

    def evaluate_factor(factor: Array) -> Array:
        with isolate_trace(), handlers.trace() as trace, handlers.substitute(data={"factor": factor}):
            prior("factor", task_count)
        return sum(map(_compute_site_term, trace.values()), jnp.zeros(()))

    log_jacobians = np.log(np.diagonal(factors, axis1=1, axis2=2)) @ np.arange(task_count)[::-1]
    return to_numpy(jax.jit(jax.vmap(evaluate_factor))(factors)) - log_jacobians


def _trace_model(model: MarginalModel, draw: dict[str, Array], inputs: ModelInputs) -> Trace:
    with isolate_trace(), handlers.trace() as trace, handlers.seed(rng_seed=0), handlers.substitute(data=draw):
        model(inputs, training=True)
    return trace


def _describe_sites(
    model: MarginalModel, draw: Draws, inputs: ModelInputs
) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Return the term that each site's density belongs to, and each standard normal site's candidate parameters.

    A candidate is a later derived site of the same size. The one with the site's name comes first.
    """
    term_names: dict[str, str] = {}
    candidates_by_site: dict[str, list[str]] = {}

    def describe_trace(draw: dict[str, Array], inputs: ModelInputs) -> None:
        trace = _trace_model(model, draw, inputs)
        for name, site in trace.items():
            if site["type"] == "deterministic" and f"{name}_raw" in candidates_by_site:
                if jnp.size(site["value"]) == jnp.size(draw[f"{name}_raw"]):
                    candidates_by_site[f"{name}_raw"].insert(0, name)
            elif site["type"] == "deterministic" and f"{name}_raw" not in trace:
                for site_name, names in candidates_by_site.items():
                    if jnp.size(site["value"]) == jnp.size(draw[site_name]):
                        names.append(name)
            elif is_latent(site) and name in draw and not (is_standard_normal(site) and name.startswith("_")):
                term_names[name] = name
                if is_standard_normal(site) and jnp.size(site["value"]):
                    candidates_by_site[name] = []
            elif site["type"] == "sample" and site["is_observed"] and not name.endswith(_LIKELIHOOD_FACTOR_SUFFIX):
                term_names[name] = name
                if candidates_by_site and name.endswith(_COORDINATE_FACTOR_SUFFIXES):
                    site_name = f"{name.rpartition('_')[0]}_raw"
                    term_names[name] = site_name if site_name in candidates_by_site else list(candidates_by_site)[-1]

    jax.eval_shape(describe_trace, draw, inputs)
    return term_names, candidates_by_site


def _compute_site_term(site: dict[str, Any]) -> Array:
    log_density = site["fn"].log_prob(site["value"])
    return jnp.sum(log_density if site["scale"] is None else site["scale"] * log_density)


@jit(static_argnames="reported_names")
def _differentiate_sites(
    model: MarginalModel,
    inputs: ModelInputs,
    draws: dict[str, Array],
    tangents: dict[str, Array],
    reported_names: tuple[str, ...],
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return each draw's log densities by site, and the derivatives of `reported_names` along its `tangents`."""

    def evaluate_draw(draw: dict[str, Array], tangents: dict[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
        def evaluate_sites(values: dict[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
            trace = _trace_model(model, draw | values, inputs)
            terms = {name: _compute_site_term(site) for name, site in trace.items() if site["type"] == "sample"}
            return {name: jnp.asarray(trace[name]["value"], float) for name in reported_names}, terms

        _, derivatives, terms = jax.jvp(evaluate_sites, ({name: draw[name] for name in tangents},), (tangents,), True)
        return terms, derivatives

    return jax.vmap(evaluate_draw)(draws, tangents)


def _compute_log_determinants(
    compute_derivatives: Callable[[Draws, np.ndarray], np.ndarray], draws: Draws, shape: tuple[int, ...], name: str
) -> np.ndarray:
    """Return the (draw,) log determinants of a map between arrays of this `shape`, from its directional derivatives.

    A map of deficient rank, as with a weight that is fixed at zero, gives the volume factor on its image.
    """
    draw_count = len(next(iter(draws.values())))

    def differentiate_first_draw(tangents: np.ndarray) -> np.ndarray:
        return compute_derivatives({site: values[[0] * len(tangents)] for site, values in draws.items()}, tangents)

    mixed_axes = _find_mixed_axes(differentiate_first_draw, shape)
    block_shape = [size if axis in mixed_axes else 1 for axis, size in enumerate(shape)]
    block_size = math.prod(block_shape)
    if block_size > _MAX_BLOCK_SIZE:
        message = f"{name!r} has {block_size} dependent entries, so its log_prior is that of its standardised values."
        warnings.warn(message, stacklevel=2)
        return np.zeros(draw_count)
    tangents = [np.broadcast_to(unit_vector.reshape(block_shape), shape) for unit_vector in np.eye(block_size)]
    log_determinants = np.empty(draw_count)
    rank_mask = None
    for draw_slice in split_rows(draw_count, _JACOBIAN_ELEMENTS // (math.prod(shape) * block_size)):
        chunk = {site: values[draw_slice] for site, values in draws.items()}
        jacobians = np.stack([compute_derivatives(chunk, tangent) for tangent in tangents], -1)
        jacobians = np.moveaxis(jacobians, [axis + 1 for axis in mixed_axes], range(-1 - len(mixed_axes), -1))
        jacobians = jacobians.reshape(len(jacobians), -1, block_size, block_size)
        norms = np.linalg.norm(jacobians, axis=-1)  # Dividing by them frees the rank of the outputs' units.
        norms[norms == 0] = 1
        log_determinants[draw_slice] = np.log(norms).sum((1, 2))
        if block_size > 1:
            singular_values = np.linalg.svd(jacobians / norms[..., None], compute_uv=False)
            rank_mask = singular_values.max(0) > _RANK_TOLERANCE if rank_mask is None else rank_mask
            log_determinants[draw_slice] += np.log(np.maximum(singular_values[:, rank_mask], np.finfo(float).tiny)).sum(
                1
            )
    return log_determinants


def _find_mixed_axes(compute_derivatives: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...]) -> list[int]:
    """Return the axes along which an entry of the result depends on an input with another index.

    `compute_derivatives` takes a stack of tangents, since a call costs as much for one as for a chunk of them.
    """
    axes = []
    masks = []
    for axis, indices in enumerate(np.indices(shape)):
        for bit in range((shape[axis] - 1).bit_length()):  # Any two indices differ in some bit.
            axes += [axis, axis]
            masks += [(indices >> bit) % 2 == value for value in (0, 1)]
    if not masks:
        return []
    derivatives = np.abs(compute_derivatives(np.random.default_rng(0).normal(size=shape) * masks))
    probes = zip(axes, masks, derivatives, strict=True)
    return sorted({axis for axis, mask, values in probes if (values * ~mask > 1e-13 * values.max()).any()})
