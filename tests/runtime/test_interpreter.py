"""The NumPy interpreter against XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.scipy import special

from copula_ppl._runtime.interpreter import interpret_function
from copula_ppl._runtime.interpreter._contraction import sum_product
from copula_ppl._runtime.scope import enter_runtime_scope
from copula_ppl.distributions._ndtri_exp import ndtri_exp

ENTRY_INDICES = np.array([2, 0, 0, 1, 2])
EDGE_VALUES = np.array([-np.inf, -1e300, -2.5, -1, -0.5, 0, 0.5, 1, 1.5, 2.5, 1e300, np.inf, np.nan])


@pytest.fixture(autouse=True)
def enter_scope():
    with enter_runtime_scope():
        yield


def assert_matches_xla(function, data, stacked_data, items):
    """Compare the results for chunks of one item and of all items."""
    entries = jax.tree.map(lambda leaf: leaf[ENTRY_INDICES], stacked_data)
    expected = jax.jit(jax.vmap(function, (None, 0, 0)))(data, entries, items)
    interpreted_function = interpret_function(function, data, stacked_data, jax.tree.map(lambda leaf: leaf[0], items))
    for elements_per_item in (1, 10**9):
        actual = interpreted_function(items, elements_per_item, ENTRY_INDICES)
        assert jax.tree.structure(actual) == jax.tree.structure(expected)
        for (path, values), expected_values in zip(
            jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
        ):
            assert (values.dtype, values.shape) == (expected_values.dtype, expected_values.shape), path
            np.testing.assert_allclose(values, expected_values, 1e-11, 1e-12, err_msg=str(path))


def apply_elementwise(y, _, x):
    unary_functions = (
        "abs arccos arccosh arcsin arcsinh arctan arctanh ceil cosh exp exp2 expm1 floor isfinite log log1p negative "
        "round sign sinh sqrt square tanh"
    )
    binary_functions = "add arctan2 divide equal greater greater_equal less less_equal maximum minimum not_equal power"
    bounded = jnp.clip(x, -3, 3)
    integers = jnp.nan_to_num(7 * bounded).astype(int)
    return {
        "unary": {name: getattr(jnp, name)(x) for name in unary_functions.split()},
        "binary": {name: getattr(jnp, name)(x, y[:, None]) for name in binary_functions.split()},
        "special": [function(x) for function in (special.erf, special.erfc, special.erfinv, lax.logistic, lax.rsqrt)],
        "gamma": [special.gammaln(bounded + 3.2), special.digamma(bounded + 3.2), special.ndtri(bounded / 4 + 0.5)],
        "periodic": [jnp.sin(bounded), jnp.cos(bounded), jnp.tan(bounded), bounded % 0.7, lax.round(x)],
        "powers": [x**exponent for exponent in (-3, 0, 1, 2, 5)],
        "integers": [integers // 4, integers % -4, integers >> 1, integers << 2, integers ^ 5, ~integers | 3],
        "conversions": [x.astype(np.int32), x.astype(np.uint8), x.astype(bool), bounded.astype(np.float32)],
        "bits": lax.bitcast_convert_type(jnp.nan_to_num(x), np.int64) >> 52,
        "selections": [lax.clamp(-1.0, x, 2.0), lax.select_n((integers % 3).astype(np.int32), x, -x, y)],
    }


def test_elementwise_functions_at_edge_values():
    assert_matches_xla(apply_elementwise, EDGE_VALUES, None, np.array([np.roll(EDGE_VALUES, k) for k in range(5)]))


def apply_integer_operations(divisors, _, x):
    operands = [x[:, None], divisors[None]]
    return (
        [(lax.div(*arrays), lax.rem(*arrays)) for arrays in (operands, [array.astype(np.uint8) for array in operands])],
        lax.select_n((x % 70).astype(np.int32), *(x + shift for shift in range(70))),
        jax.checkpoint(jnp.square)(x),
    )


def test_integer_overflow_division_by_zero_and_many_cases():
    values = np.array([-(2**63), -7, -1, 0, 1, 3, 69, 2**31])
    assert_matches_xla(apply_integer_operations, values, None, np.array([np.roll(values, k) for k in range(5)]))


@pytest.mark.parametrize("function", [ndtri_exp, special.ndtri_exp])
def test_ndtri_exp_keeps_its_axes_under_vmap(function):
    log_cdfs = -np.random.default_rng(0).exponential(size=(5, 4, 4))
    assert_matches_xla(lambda _, __, x: jax.vmap(function, 1, 1)(x), None, None, log_cdfs)


def test_ndtri_exp_primitive_has_the_derivatives_of_the_jax_function():
    def differentiate(function):
        derivatives = jax.jit(jax.vmap(jax.value_and_grad(jax.grad(function))))
        return derivatives(np.array([-1e8, -30, -2, -0.5, -1e-9]))

    np.testing.assert_allclose(differentiate(ndtri_exp), differentiate(special.ndtri_exp), 1e-12)


def rearrange_arrays(matrix, entry, x):
    rows, indices = entry
    # These are stored with axes of length 1, which every operation must expand.
    constant = jnp.broadcast_to(x[0, 0], (70, 4))
    repeated = jnp.broadcast_to(x[0], (70, 4))
    results = []
    for array in (rows * x[1] + matrix[:, :4], constant, repeated):
        results += [
            array.reshape(4, 70)[::-1, 3:50:4].T,
            jnp.squeeze(array[None, :, None, :1]),
            jnp.concatenate([array, rows], 1),
            jnp.tile(array, (2, 1, 3)),
            jnp.stack(jnp.unstack(array, axis=1)[::2], 1),
            jnp.split(array, [1, 3], 1),
            lax.pad(array, x[2, 1], [(1, 2, 0), (0, 1, 2)]),
            [array.sum(0), array.max(1), array.min(), array.prod(1), (array > 0).any(0), (array > 0).sum(1)],
            [array.cumsum(1), lax.cumprod(array, 1, reverse=True), lax.cummax(array), lax.cumlogsumexp(array)],
            [array.T @ matrix, array @ x.T, (array * rows).sum(0), (array * x[1, 1]).sum(), jnp.outer(array[0], x[0])],
            [jnp.einsum("rt,kt,rj->jtk", array, x, matrix), jnp.einsum("rt,rt->", array, rows)],
            [array[indices], array[:, np.array([3, 0])], array[:, np.array([1, 2])], array[:, np.array([1, 1])]],
            [array.at[indices].get(mode="fill"), jnp.take_along_axis(array, indices[:, None] % 70, 0)],
            [array.at[indices].add(x[0]), array.at[indices[:2], 1].set(x[1, :2]), array.at[:, 2].set(rows[:, 0])],
            [array[indices[0]], lax.dynamic_update_slice(array, x[:, :2], (indices[1], 1))],
        ]
    return results


def differentiate_arrays(matrix, entry, x):
    def compute_total(x):
        rows, indices = entry
        array = jnp.tanh(rows * x[1] + matrix[:, :3] @ x)
        parts = [array[indices], array[:, np.array([3, 0])], array[1::2, 1:3], x[indices % 3], array[indices[0]]]
        return sum(jax.nn.logsumexp(part) for part in parts)

    return jax.value_and_grad(compute_total)(x)


@pytest.mark.parametrize("function", [pytest.param(rearrange_arrays, marks=pytest.mark.slow), differentiate_arrays])
def test_array_operations(function):
    rng = np.random.default_rng(0)
    indices = np.array([[3, 69, 3, -2], [0, 1, 70, 5], [99, 7, 7, 7]])
    assert_matches_xla(
        function, rng.normal(size=(70, 9)), (rng.normal(size=(3, 70, 4)), indices), rng.normal(size=(5, 3, 4))
    )


def run_control_flow(values, limit, x):
    def accumulate(total, value):
        return total * x + value, (total, value)

    return (
        lax.while_loop(lambda state: state[1].max() < limit, lambda state: (state[0] + 1, state[1] + x), (0, values)),
        jax.vmap(lambda start: lax.while_loop(lambda y: y.max() < limit, lambda y: y + x, start + values))(values),
        lax.switch(jnp.int32(3 * x), [jnp.sin, lambda y: y * x, jnp.zeros_like], values),
        lax.cond(limit > 4, jnp.exp, jnp.negative, x),
        [lax.scan(accumulate, 1.0, values, reverse=is_reversed) for is_reversed in (False, True)],
    )


def test_control_flow_that_differs_between_items():
    assert_matches_xla(run_control_flow, np.arange(4.0), np.array([0.0, 5, 9]), np.array([0.1, 0.4, 0.8, 2.0, 0.5]))


@pytest.mark.parametrize(
    "function",
    [
        lambda _, __, x: jnp.linalg.cholesky(x),
        lambda _, __, x: x + jax.random.normal(jax.random.key(0)),
        lambda _, __, x: x.at[0].apply(jnp.exp),
        lambda _, __, x: (x * 1j).imag,
        lambda _, __, x: lax.fori_loop(0, 1000, lambda _, y: jnp.sin(y), x),
        lambda _, __, x: (jax.debug.print("{}", x), x)[1],
    ],
)
def test_unsupported_function_is_left_to_xla(function):
    assert interpret_function(function, None, None, np.eye(2)) is None


def test_unused_unsupported_primitive_is_ignored():
    function = interpret_function(lambda _, __, x: (jax.random.key(0), jnp.sort(x), 2 * x)[2], None, None, np.ones(2))
    np.testing.assert_array_equal(function(np.eye(2), 2), 2 * np.eye(2))


@settings(max_examples=200, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([1, 2, 9, 70]), *[st.booleans()] * 3), min_size=2, max_size=3))
def test_sum_product_matches_dense_sum(axis_settings):
    lengths, x_mask, y_mask, summed_mask = map(np.array, zip(*axis_settings, strict=True))
    rng = np.random.default_rng(0)
    x, y = (np.asfortranarray(rng.normal(size=np.where(mask, lengths, 1))) for mask in (x_mask, y_mask))
    axes = tuple(np.flatnonzero(summed_mask[:-1]).tolist())
    expected = np.broadcast_to(x * y, lengths).sum(axes)
    actual = sum_product(tuple(lengths[:-1].tolist()), axes, x, y)
    assert actual.ndim == expected.ndim
    np.testing.assert_allclose(np.broadcast_to(actual, expected.shape), expected, atol=1e-10)
