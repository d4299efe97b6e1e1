"""Detection of a user's function that no longer computes what it did when it was fitted.

A compiled program holds copies of the values that the function read, so it predicts as fitted and needs no check.
Every new trace calls the function again, and is checked first.
"""

import hashlib
import uuid
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jax.extend.core import Literal
from numpyro import handlers
from numpyro.distributions import Distribution, biject_to

from copula_ppl._runtime.programs import jit
from copula_ppl._runtime.scope import enter_runtime_scope
from copula_ppl._runtime.sites import is_latent, isolate_trace
from copula_ppl.distributions import log_density
from copula_ppl.marginals._inputs import ModelInputs
from copula_ppl.marginals._predictive import Outputs, map_outputs
from copula_ppl.marginals.custom._digest import compute_digest, iterate_jaxprs, number_variables, use_trace_cache
from copula_ppl.marginals.custom._program import BoundProgram, Digest, Fingerprint
from copula_ppl.storage import PROBE_ROW_COUNT

_PROCESS_ID = uuid.uuid4()

_invalid_keys: set[Hashable] = set()
"""The compilation keys of fits during which the function changed, so that their programs may hold either version."""


_OUTPUT_VALUES = (0.5, 1.0, 0.0, 2.0, -1.0, 0.1, 10.0)
"""Probe outputs, of which some lie in every usual support."""


_DENSITY_TOLERANCE = 1e-4
_CONSTANT_TOLERANCE = 1e-6
"""Both allow for the rounding of another processor."""


def record_digest(model: BoundProgram) -> Digest:
    """Record what the function computes now as the reference of `model`, and set its compilation key."""
    digest = compute_digest(model)
    model.program.digests[_get_environment()] = digest
    if digest.compilation_key not in _invalid_keys:
        model.program.key = digest.compilation_key
    return digest


def get_digest(model: BoundProgram) -> Digest | None:
    """Return the reference digest that applies in this process, if there is one yet."""
    return model.program.digests.get(_get_environment())


def check_unchanged(model: BoundProgram) -> Digest:
    """Return the digest of `model`, or raise a ValueError if its function has changed. It may be called in a trace."""
    with enter_runtime_scope(), isolate_trace(), jax.core.eval_context():
        try:
            digest = compute_digest(model)
            difference = _find_difference(model, digest)
        except (ValueError, TypeError, IndexError, NameError) as error:
            raise _create_error(f"it now fails with {type(error).__name__}: {error}") from error
    if difference is not None:
        raise _create_error(difference)
    return digest


def check_unchanged_during_fit(model: BoundProgram) -> None:
    """Call `check_unchanged` at the end of a fit, whose traces were not checked individually."""
    try:
        check_unchanged(model)
    except ValueError:
        _invalid_keys.add(model.program.key)
        raise


def check_callbacks_unchanged(model: BoundProgram) -> None:
    """Raise a ValueError if a Python callback, which even a compiled program calls, now gives other log densities."""
    fingerprint = model.program.fingerprint
    if fingerprint is None or not any(digest.is_opaque for digest in list(model.program.digests.values())):
        return
    with enter_runtime_scope():
        if difference := find_density_difference(model, fingerprint):
            raise _create_error(difference)


def _get_environment() -> Hashable:
    """Return what a digest depends on besides the function: the process, and NumPyro's validation setting."""
    return _PROCESS_ID, Distribution._validate_args


def _find_difference(model: BoundProgram, digest: Digest) -> str | None:
    """Compare `digest` with the reference. In a new environment, it becomes the reference if the fingerprint holds."""
    if (expected_digest := get_digest(model)) is not None:
        return None if digest.content == expected_digest.content else "its code, or a value that it reads, differs"
    program = model.program
    # A copy of the program has a unique key, so that its probe is traced from the function as it is now.
    uncached_model = replace(model, program=replace(program))
    with use_trace_cache(digest.cache_namespace):
        if program.fingerprint is None:  # A format-1 file, which `load` verifies with the file's own probe.
            program.fingerprint = create_fingerprint(uncached_model)
        elif difference := (
            find_density_difference(uncached_model, program.fingerprint)
            or find_constant_difference(uncached_model, program.fingerprint)
        ):
            return difference
    program.digests[_get_environment()] = digest
    program.key = uuid.uuid4()  # The fingerprint has a tolerance, so no other model may share what is compiled next.
    return None


def _create_error(difference: str) -> ValueError:
    return ValueError(
        f"The marginals function has changed since it was fitted: {difference}. Restore every global variable, "
        "closure variable and array that it reads, or fit the model again."
    )


def create_fingerprint(model: BoundProgram) -> Fingerprint:
    features = model.program.features.create_synthetic_rows(PROBE_ROW_COUNT)
    outputs = np.tile(np.resize(_OUTPUT_VALUES, (PROBE_ROW_COUNT, 1)), len(model.program.tasks))
    log_densities, latent_values = jax.device_get(_evaluate_probe(_replace_levels(model), features, outputs, {}))
    structure, constants = _summarize_trace(model, features, latent_values)
    return Fingerprint(
        features=features,
        outputs=outputs,
        latent_values=latent_values,
        log_densities=log_densities,
        structure=structure,
        constants=constants,
    )


def find_density_difference(model: BoundProgram, fingerprint: Fingerprint) -> str | None:
    """Return a description of the first output whose log density at the probe has changed, or None."""
    probe = fingerprint["features"], fingerprint["outputs"], fingerprint["latent_values"]
    actual_log_densities = np.asarray(_evaluate_probe(_replace_levels(model), *probe)[0])
    close_mask = np.isclose(
        actual_log_densities, fingerprint["log_densities"], _DENSITY_TOLERANCE, _DENSITY_TOLERANCE, equal_nan=True
    )
    if close_mask.all():
        return None
    task_index = int(close_mask.all(0).argmin())
    return f"the log density of output {task_index}, {str(model.program.tasks.names[task_index])!r}, differs"


def find_constant_difference(model: BoundProgram, fingerprint: Fingerprint) -> str | None:
    """Return a description if the model has the recorded operations but other constants, or None."""
    structure, constants = _summarize_trace(model, fingerprint["features"], fingerprint["latent_values"])
    if structure != fingerprint["structure"]:
        return None
    checksums, norms = fingerprint["constants"].T
    close_mask = np.abs(constants[:, 0] - checksums) <= _CONSTANT_TOLERANCE * norms + 1e-12
    return None if close_mask.all() else "a value that it reads differs"


def _replace_levels(model: BoundProgram) -> BoundProgram:
    """Return `model` with the levels 0, 1, ..., because its levels may be tracers."""
    levels = {name: np.arange(float(len(codes))) for name, codes in model.levels.items()}
    return type(model)(model.program, levels)


def _run_model(
    model: BoundProgram, features: Array, latent_values: dict[str, Array]
) -> tuple[Sequence[Outputs], dict[str, Array]]:
    """Return the outputs and the latent values. A site that `latent_values` lacks gets a fixed, irregular value."""

    def get_value(site: dict[str, Any]) -> Array | None:
        if not is_latent(site) or site["name"] in latent_values:
            return latent_values.get(site["name"])
        transform = biject_to(site["fn"].support)
        shape = transform.inverse_shape(site["fn"].shape(site["kwargs"].get("sample_shape") or ()))
        return transform(jnp.asarray(rng.uniform(0.2, 0.8, shape)))

    rng = np.random.default_rng(0)
    with isolate_trace(), handlers.trace() as trace, handlers.seed(rng_seed=0):
        outputs = handlers.substitute(model.run_function, substitute_fn=get_value)(ModelInputs(features), training=True)
    return outputs, {name: site["value"] for name, site in trace.items() if is_latent(site)}


@jit
def _evaluate_probe(
    model: BoundProgram, features: Array, values: Array, latent_values: dict[str, Array]
) -> tuple[Array, dict[str, Array]]:
    outputs, latent_values = _run_model(model, features, latent_values)
    return map_outputs(log_density, outputs, len(features), values), latent_values


def _summarize_trace(
    model: BoundProgram, features: np.ndarray, latent_values: dict[str, np.ndarray]
) -> tuple[str, np.ndarray]:
    """Return the `structure` and the `constants` of a `Fingerprint`."""

    def compute_parameters(model: BoundProgram, features: Array, latent_values: dict[str, Array]) -> list[object]:
        leaves = jax.tree.leaves([group.distribution for group in _run_model(model, features, latent_values)[0]])
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array | np.ndarray | np.generic | float | int)]

    operations: list[object] = [jax.__version__, numpyro.__version__]
    constants: list[object] = []
    for jaxpr in iterate_jaxprs(jax.make_jaxpr(compute_parameters)(_replace_levels(model), features, latent_values)):
        indices = number_variables(jaxpr)
        operations.append(len(jaxpr.consts))
        constants.extend(jaxpr.consts)
        equations = [(equation.primitive.name, equation.invars) for equation in jaxpr.eqns]
        for name, atoms in [*equations, ("return", jaxpr.outvars)]:
            operations.append((name, [None if isinstance(atom, Literal) else indices[atom] for atom in atoms]))
            constants.extend(atom.val for atom in atoms if isinstance(atom, Literal))
    structure = hashlib.sha256(repr(operations).encode()).hexdigest()
    return structure, np.reshape(list(map(_compute_checksum, constants)), (-1, 2))


def _compute_checksum(constant: object) -> tuple[float, float]:
    """Return a sum of the entries with a distinct weight for each index, and their norm, on a compressed scale."""
    if isinstance(constant, jax.core.Tracer | jax.Ref):
        return 0.0, 0.0
    if isinstance(constant, jax.Array) and jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key):
        constant = jax.random.key_data(constant)
    entries = np.asarray(constant, complex).ravel()
    compressed_entries = np.nan_to_num(
        np.arcsinh([entries.real, entries.imag]), nan=7.5, posinf=8.5, neginf=-8.5
    ).ravel()
    weights = 1 + np.arange(len(compressed_entries)) * (np.sqrt(5) - 1) / 2 % 1
    return float(compressed_entries @ weights), float(np.linalg.norm(compressed_entries))
