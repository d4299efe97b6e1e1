"""SVI, NUTS and MAP, which turn the `PosteriorDensity` of a NumPyro model into a `Posterior`."""

from copula_ppl._runtime.errors import FitError
from copula_ppl._runtime.validation import check_choice
from copula_ppl.inference._approximation_check import CheckSettings
from copula_ppl.inference._automatic import AutomaticInference
from copula_ppl.inference._base import Inference, Posterior
from copula_ppl.inference._guide import MAX_BLOCK_SIZE, Guide, create_initial_guide
from copula_ppl.inference._map import MAP
from copula_ppl.inference._nuts import NUTS
from copula_ppl.inference._posterior_density import (
    LatentSite,
    PosteriorDensity,
    assign_minibatch_rows,
    find_latent_sites,
    trace_at_prior_center,
)
from copula_ppl.inference._proximal_gradient import ProximalResult, minimize_proximal_gradient
from copula_ppl.inference._sharded_density import ShardedDensity
from copula_ppl.inference._svi import SVI

__all__ = [
    "MAP",
    "MAX_BLOCK_SIZE",
    "NUTS",
    "SVI",
    "CheckSettings",
    "FitError",
    "Guide",
    "Inference",
    "LatentSite",
    "Posterior",
    "PosteriorDensity",
    "ProximalResult",
    "ShardedDensity",
    "assign_minibatch_rows",
    "create_initial_guide",
    "find_latent_sites",
    "minimize_proximal_gradient",
    "resolve_inference",
    "trace_at_prior_center",
]

_CLASS_BY_NAME: dict[str, type[Inference]] = {"auto": AutomaticInference, "svi": SVI, "nuts": NUTS, "map": MAP}


def resolve_inference(inference: str | Inference) -> Inference:
    """Return the validated method for `inference`, which is a name or an instance."""
    if not isinstance(inference, Inference):
        check_choice("inference", inference, _CLASS_BY_NAME)
        inference = _CLASS_BY_NAME[inference]()
    inference.check()
    return inference
