"""Concurrent and failed calls give the serial results, and leave the process's shared state as it was."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.primitives import _PYRO_STACK
from threadpoolctl import ThreadpoolController

import copula_ppl as cp
from copula_ppl._runtime.executor import get_executor
from copula_ppl._runtime.scope import enter_runtime_scope
from copula_ppl._runtime.sites import isolate_trace

TIMEOUT = 300
X, Y = np.random.default_rng(0).normal(size=(2, 30, 1))


@pytest.fixture
def get_blas_limits():
    """Set the BLAS limit to 2, and yield a function that returns the set of current limits."""
    libraries = ThreadpoolController().select(user_api="blas")
    original_limits = libraries.limit(limits=2)
    with libraries.limit():  # Leaving a scope lets other threads set limits.
        pass
    yield lambda: {library["num_threads"] for library in libraries.info()}
    original_limits.restore_original_limits()


def test_concurrent_fits_and_predictions_equal_serial_ones(get_blas_limits):
    def fit_and_predict(prior_scale):
        def sample_marginals(X):
            with numpyro.plate("feature", 1):
                slope = numpyro.sample("slope", dist.Normal(0, prior_scale))
            threading.Event().wait(0.01)  # Lets another thread run in the middle of the trace.
            numpyro.sample("Y", dist.Normal(X * slope, 1))

        return cp.MultiTaskCopula(sample_marginals, cp.Independent(), "map").fit(X, Y).predict(X[:3])

    prior_scales = (0.1, 0.1, 1.0)
    with ThreadPoolExecutor(3) as pool:
        actual = list(pool.map(fit_and_predict, prior_scales, timeout=TIMEOUT))
    np.testing.assert_array_equal(actual, list(map(fit_and_predict, prior_scales)))
    assert not _PYRO_STACK
    assert get_blas_limits() == {2}


def test_blas_limit_holds_until_the_last_thread_leaves(get_blas_limits):
    first_scope = enter_runtime_scope()
    second_scope = enter_runtime_scope()
    with ThreadPoolExecutor(1) as first_thread, ThreadPoolExecutor(1) as second_thread:
        first_thread.submit(first_scope.__enter__).result()
        second_thread.submit(second_scope.__enter__).result()
        first_thread.submit(first_scope.__exit__, None, None, None).result()
        assert second_thread.submit(get_blas_limits).result() == {1}
        second_thread.submit(second_scope.__exit__, None, None, None).result()
        assert get_blas_limits() == {2}


@pytest.mark.parametrize("error_type", [ZeroDivisionError, KeyboardInterrupt])
def test_failed_fit_restores_the_handler_stack_and_the_blas_limit(error_type, get_blas_limits):
    def sample_marginals(X):
        numpyro.plate("row", len(X)).__enter__()
        numpyro.sample("slope", dist.Normal())
        raise error_type

    with numpyro.handlers.trace() as user_trace:
        expected_handlers = list(_PYRO_STACK)
        with pytest.raises(error_type):
            cp.MultiTaskCopula(sample_marginals).fit(X, Y)
        assert expected_handlers == _PYRO_STACK
    assert not user_trace
    assert get_blas_limits() == {2}
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(isolate_trace()(lambda: len(_PYRO_STACK))).result(TIMEOUT) == 1


def test_batched_linear_algebra_on_more_threads_than_cores_finishes():
    factorize = jax.jit(jax.numpy.linalg.cholesky)
    matrices = np.tile(4 * np.eye(30), (256, 1, 1))
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(get_executor().map_rows, factorize, matrices, elements_per_row=900) for _ in range(16)]
        assert all((future.result(TIMEOUT) == matrices / 2).all() for future in futures)


def test_worker_threads_use_the_callers_default_device():
    device = jax.devices()[0]
    with jax.default_device(device):
        assert get_executor().map_local(lambda _: jax.config.jax_default_device, range(2)) == [device, device]
