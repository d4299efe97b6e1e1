"""A user's NumPyro function, the records of what it computes, and how it is run."""

import uuid
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypedDict

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.primitives import Messenger

from copula_ppl._data.tables import TableSchema
from copula_ppl.distributions import check_has_cdf
from copula_ppl.marginals._inputs import ModelInputs
from copula_ppl.marginals._levels import Categorical, KnownLevels, use_known_levels
from copula_ppl.marginals._predictive import Outputs
from copula_ppl.marginals.custom._features import FeatureColumns
from copula_ppl.storage import register_state

JOINT_SITE = "Y"


class Digest(NamedTuple):
    """The result of `compute_digest`.

    Attributes
    ----------
    content
        A hash that stays the same in one process for as long as the model computes the same.
    compilation_key
        Equal for models that may share compiled programs. It also covers the identities of classes and callbacks.
    is_opaque
        Whether the compiled program reads state that its trace does not show, as through a Python callback.
    cache_namespace
        The argument of `use_trace_cache` for the user's function. It is None unless JAX caches the trace of some of
        the user's code, such as a jitted helper, which would then keep the values that it read in an earlier fit.
    """

    content: bytes
    compilation_key: Hashable
    is_opaque: bool
    cache_namespace: bytes | None


class Fingerprint(TypedDict):
    """A record of what a user's model computes that holds in another process, unlike its digest.

    Log densities at synthetic rows detect a change of code, and accept an equivalent rewrite. Checksums of the traced
    constants detect a changed value that those rows do not reach, such as one entry of a lookup table. The keys belong
    to the file format.

    Attributes
    ----------
    features, outputs, latent_values
        The probe: synthetic (row, column) and (row, task) values, and a value of each latent site.
    log_densities
        The (row, task) log densities at the probe.
    structure
        A hash of the traced operations without their constants, and of the versions of JAX and NumPyro.
    constants
        The (constant, 2) checksum and norm of each traced constant. They are comparable only under one `structure`.
    """

    features: np.ndarray
    outputs: np.ndarray
    latent_values: dict[str, np.ndarray]
    log_densities: np.ndarray
    structure: str
    constants: np.ndarray


@register_state("custom.program")
@dataclass(eq=False)
class Program:
    """A user's function with its columns, its group effects' labels, and the record of what it computed in the fit.

    Programs with the same `key` are equal, and so share their compilations. Files hold only the fields.
    """

    function: Callable[[Any], Any]
    features: TableSchema
    tasks: TableSchema
    labels: dict[str, list[Hashable]]
    fingerprint: Fingerprint | None = None

    is_fitting = False
    """While True, traces skip `check_unchanged`, which would take most of the time of a refit."""

    @cached_property
    def key(self) -> Hashable:
        """Unique, unless a fit has set it to the digest's compilation key."""
        return uuid.uuid4()

    @cached_property
    def digests(self) -> dict[Hashable, Digest]:
        """The reference digest in each environment where the function is known to be the fitted one."""
        return {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.key == other.key

    def __hash__(self) -> int:
        return len(self.tasks)


@dataclass(frozen=True)
class BoundProgram:
    """A user's program with the training `levels` of each group effect. It runs without checking for changes."""

    program: Program = field(metadata={"static": True})
    levels: dict[str, np.ndarray]

    def run_function(self, inputs: ModelInputs, *, training: bool, placeholder: ArrayLike = 1.0) -> Sequence[Outputs]:
        """Return the outputs of the function as it is now. `placeholder` is what sampling an output returns to it."""
        X = inputs.features
        names = [str(name) for name in self.program.tasks.names]
        registry = KnownLevels(self.levels, self.program.labels, training)
        with use_known_levels(registry), _OutputCapture({*names, JOINT_SITE}, placeholder) as capture:
            self.program.function(self._convert_features(X))
        sites = capture.sites
        if JOINT_SITE in sites and not sites.keys() >= set(names):
            if len(sites) > 1:
                raise ValueError(
                    f"The marginals function has both the site 'Y' and the sites {[*sites]}; keep one kind."
                )
            return [
                Outputs(
                    tuple(range(len(names))),
                    _get_scalar_distribution(sites[JOINT_SITE], JOINT_SITE, (len(X), len(names))),
                )
            ]
        if missing_names := [name for name in names if name not in sites]:
            raise ValueError(
                f"The marginals function has no site for the outputs {missing_names}. Sample one site per column of Y, "
                "named after it, or one (row, task) site named 'Y'."
            )
        if JOINT_SITE in sites and JOINT_SITE not in names:
            raise ValueError("The marginals function has both the site 'Y' and a site per output; keep one kind.")
        return [
            Outputs(task, _get_scalar_distribution(sites[name], name, (len(X),))) for task, name in enumerate(names)
        ]

    def _convert_features(self, X: Array) -> Array | FeatureColumns:
        features = self.program.features
        if not features.is_named:
            return X
        return FeatureColumns(
            (name, X[:, column] if levels is None else Categorical(name, X[:, column], levels))
            for column, (name, levels) in enumerate(zip(features.names, features.levels, strict=True))
        )


class _OutputCapture(Messenger):
    """Record the output sites' distributions, and hide those sites from the outer handlers."""

    def __init__(self, names: set[str], placeholder: ArrayLike) -> None:
        self.names = names
        self.placeholder = placeholder
        self.sites: dict[str, dist.Distribution] = {}
        super().__init__()

    def __enter__(self) -> _OutputCapture:
        super().__enter__()
        return self

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "sample" or msg["name"] not in self.names:
            return
        name = msg["name"]
        distribution = msg["fn"]
        if name in self.sites:
            raise ValueError(f"The marginals function samples the output {name!r} twice.")
        if msg["is_observed"] or msg["scale"] is not None or isinstance(distribution, dist.MaskedDistribution):
            raise ValueError(
                f"The output site {name!r} is observed, scaled or masked. Leave that out: the library attaches the "
                "observations, and masks the missing ones."
            )
        self.sites[name] = distribution
        msg["value"] = jnp.full(distribution.shape(), self.placeholder)
        msg["stop"] = True


def _get_scalar_distribution(distribution: dist.Distribution, name: str, shape: tuple[int, ...]) -> dist.Distribution:
    """Return the scalar base of `distribution`. Raise a ValueError unless it has a CDF and broadcasts to `shape`."""
    site_shape = distribution.shape()
    while isinstance(distribution, dist.Independent | dist.ExpandedDistribution):
        distribution = distribution.base_dist
    check_has_cdf(distribution, f"The output site {name!r}")
    if len(site_shape) > len(shape) or any(
        size not in (1, full_size) for size, full_size in zip(site_shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"The output site {name!r} has the shape {site_shape}, but its values have the shape {shape}.")
    return distribution
