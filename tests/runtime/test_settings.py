"""The caller's JAX, NumPy and NumPyro settings neither change a result nor are changed."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import copula_ppl as cp
from copula_ppl._runtime.executor import get_executor
from copula_ppl._runtime.scope import run_in_runtime_scope

STRICT_SETTINGS = {
    "jax_numpy_dtype_promotion": "strict",
    "jax_numpy_rank_promotion": "raise",
    "jax_debug_nans": True,
    "jax_debug_infs": True,
    "jax_default_prng_impl": "rbg",
    "jax_threefry_partitionable": False,
    "jax_default_matmul_precision": "bfloat16",
    "jax_disable_jit": True,
    "jax_transfer_guard": "disallow",
    "jax_check_tracer_leaks": True,
}


@contextlib.contextmanager
def set_global_settings(settings):
    original_values = {name: jax.config.values[name] for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in original_values.items():
            jax.config.update(name, value)


def sample_marginals(X):
    effect = cp.group_effect("clinic", X["clinic"])
    numpyro.sample("Y", dist.Normal(effect[:, None] + jnp.arange(2), 1))


def compute_results():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"clinic": rng.choice(["north", "south"], 30)})
    Y = rng.normal(size=(30, 2)) + np.arange(2)
    Y[0, 0] = np.nan
    model = cp.MultiTaskCopula(sample_marginals, cp.Independent(), cp.SVI(num_samples=4)).fit(X, Y)
    return model.predict_dist(pd.DataFrame({"clinic": ["north", "unseen"]})).mean_draws()


def test_results_do_not_depend_on_the_callers_settings():
    mesh = jax.make_mesh((1,), ("rows",))
    with set_global_settings(STRICT_SETTINGS), jax.set_mesh(mesh), np.errstate(all="raise"):
        settings = dict(jax.config.values)
        with numpyro.validation_enabled(False):
            actual = compute_results()
        assert jax.config.values == settings
        assert jax.sharding.get_mesh() == mesh
        assert set(np.geterr().values()) == {"raise"}
    np.testing.assert_array_equal(actual, compute_results())


def test_worker_threads_ignore_global_settings():
    def draw_values(seed):
        return np.asarray(jax.random.normal(jax.random.key(seed), (2, 1)) + jnp.arange(2) + np.array([np.nan, 0]))

    expected = get_executor().map_local(draw_values, range(2))
    with set_global_settings(STRICT_SETTINGS):
        np.testing.assert_array_equal(get_executor().map_local(draw_values, range(2)), expected)
    assert expected[0].dtype == np.float64


def test_global_nan_check_still_applies_after_a_call():
    compute_log = jax.jit(jnp.log)

    def call_and_compute_nan():
        run_in_runtime_scope(list)()
        compute_log(1.0)  # The next call takes the cached path, which has its own check.
        return compute_log(-1.0)

    with set_global_settings({"jax_debug_nans": True}), ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(call_and_compute_nan).exception(), FloatingPointError)
