"""The placement of programs. The CPU device stands in for the accelerator, so these tests need no GPU."""

import contextlib
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import copula_ppl as cp
from copula_ppl._runtime import devices
from copula_ppl._runtime.executor import get_executor
from copula_ppl._runtime.mesh import create_executor
from copula_ppl._runtime.scope import enter_runtime_scope
from copula_ppl.forecasting import _paths
from copula_ppl.inference import _posterior_density
from copula_ppl.prediction import _statistics


@contextlib.contextmanager
def force_acceleration(module, threshold_name):
    """Send the programs of `module` to a stand-in accelerator at any size, and assert that some were sent."""
    device = jax.devices("cpu")[0]
    calls = []
    choose_size = module.choose_accelerator_chunk_size
    with pytest.MonkeyPatch.context() as patch, enter_runtime_scope(), devices.use_devices(device, device):
        patch.setattr(module, threshold_name, 0)
        patch.setattr(module, "choose_accelerator_chunk_size", lambda *args: calls.append(args) or choose_size(*args))
        yield
    assert calls


def simulate_table():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 2))
    return X, X + rng.normal(size=(60, 2)) + rng.normal(size=(60, 1))


def get_placement(_=None):
    return jax.config.jax_default_device, devices.get_accelerator()


def test_cpu_default_device_has_no_accelerator():
    with jax.default_device("cpu"), enter_runtime_scope():
        assert get_placement() == ("cpu", None)


def test_accelerator_is_replaced_by_the_host_in_every_thread_and_then_restored(monkeypatch):
    accelerator = SimpleNamespace(platform="gpu")
    monkeypatch.setattr(devices, "get_default_device", lambda: accelerator)
    expected = jax.devices("cpu")[0], accelerator
    with enter_runtime_scope():
        assert get_placement() == expected
    assert get_executor().map_local(get_placement, range(3)) == [expected] * 3
    assert get_placement() == (None, None)


def test_mesh_overrides_the_accelerator(monkeypatch):
    monkeypatch.setattr(devices, "get_default_device", lambda: SimpleNamespace(platform="gpu"))
    host_devices = jax.devices("cpu")[:1]
    with create_executor(jax.sharding.Mesh(host_devices, "rows")).activate("fit"):
        assert get_executor().map_local(get_placement, range(3)) == [(host_devices[0], None)] * 3


@pytest.mark.parametrize(("elements_per_item", "expected"), [(0, 256), (2**16, 64), (2**16 + 1, 32), (2**30, 1)])
def test_accelerator_chunk_size_is_a_bounded_power_of_two(elements_per_item, expected):
    assert devices.choose_accelerator_chunk_size(elements_per_item, 256) == expected


def test_accelerated_statistics_equal_the_hosts():
    X, Y = simulate_table()
    model = cp.MultiTaskCopula(cp.Linear(family="normal"), cp.Independent(), "svi").fit(X, Y)
    expected = model.predict_dist(X).log_prob(Y)
    with force_acceleration(_statistics, "_MIN_ACCELERATED_ELEMENTS"):
        np.testing.assert_allclose(model.predict_dist(X).log_prob(Y), expected, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("inference", "tolerance"), [("svi", 1e-5), (cp.NUTS(100, 200, 2), 0.1)])
def test_accelerated_fit_equals_the_hosts(inference, tolerance, monkeypatch):
    monkeypatch.setattr(_posterior_density, "MAX_INTERPRETED_OBSERVATIONS", 0)
    X, Y = simulate_table()
    model = cp.MultiTaskCopula(cp.Linear(family="normal"), cp.Independent(), inference)
    expected = model.fit(X, Y).predict(X)
    with force_acceleration(_posterior_density, "_MIN_ACCELERATED_OBSERVATIONS"):
        np.testing.assert_allclose(model.fit(X, Y).predict(X), expected, atol=tolerance)


@pytest.mark.slow
def test_accelerated_paths_equal_the_hosts():
    model = cp.Forecaster(cp.Linear(family="normal"), cp.Independent(), inference="svi").fit(simulate_table()[1])
    expected = model.sample_paths(3, 200, random_state=0)
    with force_acceleration(_paths, "_MIN_ACCELERATED_VALUES"):
        np.testing.assert_allclose(model.sample_paths(3, 200, random_state=0), expected, rtol=1e-9)
