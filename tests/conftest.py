import gc
import os
import tempfile

import jax
import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="Run with users' settings: XLA's optimisations are on.")


def configure_program_cache(config):
    """Give the run one temporary program cache, which its workers and subprocesses inherit and share."""
    if hasattr(config, "workerinput"):
        return
    directory = tempfile.TemporaryDirectory(prefix="copula_ppl_tests_", ignore_cleanup_errors=True)
    config.add_cleanup(directory.cleanup)
    os.environ["COPULA_PPL_CACHE_DIR"] = directory.name
    # A stored program bypasses JAX's own cache, which is the better one here because it outlasts edits of the source.
    os.environ["COPULA_PPL_CACHE_SIZE_MIB"] = "0" if os.environ.get("JAX_COMPILATION_CACHE_DIR") else "2048"
    os.environ["COPULA_PPL_CACHE_MEMORY_MIB"] = "1024"


def pytest_configure(config):
    configure_program_cache(config)
    if config.getoption("--optimized"):
        return
    # The tests compile many programs and run each on few values, so quick compilation halves their time. The
    # environment carries these settings to the processes that tests start.
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    jax.config.update("jax_disable_most_optimizations", True)
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    threadpool_limits(1)
    gc.set_threshold(100_000)  # Tracing creates many small objects, and JAX's caches retain them.


@pytest.fixture
def x64():
    """Enable float64 for a test of JAX-level functions. Estimators are tested without it, as users call them."""
    with jax.enable_x64(True):
        yield


@pytest.fixture
def optimised():
    """Enable XLA's optimisations for a test that runs its programs for longer than it compiles them."""
    was_disabled = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", was_disabled)
