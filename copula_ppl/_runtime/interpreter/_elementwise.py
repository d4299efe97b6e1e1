"""NumPy implementations of JAX's elementwise primitives, with XLA's results for NaN and out-of-range arguments."""

from collections.abc import Callable
from functools import partial

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from scipy import special

from copula_ppl._runtime.interpreter._graph import UnsupportedError


def select_case(index: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    """Implement `select_n`. Most masks guard against invalid values and are uniform, so that nothing is copied."""
    if index.dtype != bool:
        return np.select([index <= case_index for case_index in range(len(cases))], cases, cases[-1])
    true_count = np.count_nonzero(index)
    return cases[0] if not true_count else cases[1] if true_count == index.size else np.where(index, cases[1], cases[0])


def _evaluate_polynomial(x: np.ndarray, *coefficients: np.ndarray) -> np.ndarray:
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _compute_integer_power(exponent: int, x: np.ndarray) -> np.ndarray:
    if exponent < 0:
        return 1 / _compute_integer_power(-exponent, x)
    if exponent < 2:
        return x if exponent else np.ones_like(x)
    square = np.square(_compute_integer_power(exponent // 2, x))
    return square * x if exponent % 2 else square


def _convert_float_to_integer(dtype: np.dtype, x: np.ndarray) -> np.ndarray:
    limits = np.iinfo(dtype)
    integers = np.where(x > limits.min, x, np.where(np.isnan(x), 0, limits.min)).astype(dtype)
    return np.where(x >= limits.max, dtype.type(limits.max), integers)


def _divide_integers(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Round toward zero. A division by zero sets every bit."""
    return np.where(y == 0, ~x.dtype.type(0), (x - np.fmod(x, y)) // y)


def _round_half_away(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x - np.trunc(x)) == 0.5, x + np.copysign(0.5, x), np.rint(x))


_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "abs": np.abs,
    "acos": np.arccos,
    "acosh": np.arccosh,
    "add": np.add,
    "add_any": np.add,
    "and": np.bitwise_and,
    "asin": np.arcsin,
    "asinh": np.arcsinh,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "atanh": np.arctanh,
    "ceil": np.ceil,
    "clamp": lambda lower, x, upper: np.minimum(np.maximum(x, lower), upper),
    "cos": np.cos,
    "cosh": np.cosh,
    "digamma": special.digamma,
    "eq": np.equal,
    "erf": special.erf,
    "erf_inv": special.erfinv,
    "erfc": special.erfc,
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "floor": np.floor,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "lgamma": special.gammaln,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": special.expit,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ndtri_exp": special.ndtri_exp,
    "ne": np.not_equal,
    "neg": np.negative,
    "nextafter": np.nextafter,
    "not": np.invert,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "or": np.bitwise_or,
    "polynomial": _evaluate_polynomial,
    "pow": lambda x, exponent: np.power(x, exponent, dtype=x.dtype),
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": select_case,
    "shift_left": np.left_shift,
    "sign": np.sign,
    "sin": np.sin,
    "sinh": np.sinh,
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "tan": np.tan,
    "tanh": np.tanh,
    "xor": np.bitwise_xor,
}


def get_elementwise_function(equation: JaxprEqn) -> Callable[..., np.ndarray]:
    """Return the function of the operands of `equation`, or raise an UnsupportedError."""
    name = equation.primitive.name
    input_dtype = equation.invars[0].aval.dtype if equation.invars else None  # type: ignore[attr-defined]
    dtype = equation.outvars[0].aval.dtype  # type: ignore[attr-defined]
    match name:
        case "convert_element_type" if input_dtype.kind == "f" and dtype.kind in "iu":  # type: ignore[union-attr]
            return partial(_convert_float_to_integer, dtype)
        case "convert_element_type":
            return lambda x: x.astype(dtype)
        case "bitcast_convert_type" if input_dtype.itemsize == dtype.itemsize:  # type: ignore[union-attr]
            return lambda x: x.view(dtype)
        case "div":
            return np.divide if dtype.kind == "f" else _divide_integers
        case "rem" if dtype.kind != "f":
            return lambda x, y: np.where(y == 0, x, np.fmod(x, y))
        case "integer_pow":
            return np.square if equation.params["y"] == 2 else partial(_compute_integer_power, equation.params["y"])
        case "round":
            is_even = equation.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
            return np.rint if is_even else _round_half_away
        case "shift_right_arithmetic" if dtype.kind == "i":
            return np.right_shift
        case _ if name in _FUNCTIONS and equation.params.get("out_dtype") is None:
            return _FUNCTIONS[name]
    raise UnsupportedError(f"The primitive {name!r} has no NumPy implementation.")
