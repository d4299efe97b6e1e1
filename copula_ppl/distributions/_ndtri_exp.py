"""JAX's `ndtri_exp` as one primitive, so that the interpreter can call SciPy's instead of some 250 operations."""

from jax import Array
from jax._src.scipy.special import _ndtri_exp_grad_and_shift
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.scipy import special

_PRIMITIVE = Primitive("ndtri_exp")
_PRIMITIVE.def_impl(special.ndtri_exp)
_PRIMITIVE.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(special.ndtri_exp, multiple_results=False))
batching.defvectorized(_PRIMITIVE)
ad.defjvp2(_PRIMITIVE, lambda tangent, z, log_cdf: tangent * _ndtri_exp_grad_and_shift(log_cdf, z)[0])


def ndtri_exp(log_cdf: Array) -> Array:
    """Return the `z` with `log Phi(z) = log_cdf`, for a floating-point array."""
    return _PRIMITIVE.bind(log_cdf)
