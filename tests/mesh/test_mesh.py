"""Two processes on the loopback interface agree with a single process, and each computes only its shard."""

import pickle

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from scipy.stats import norm
from sklearn.base import clone

import copula_ppl as cp

from .loopback import collect_results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Return the results of each of the two processes."""
    return collect_results("worker.py", tmp_path_factory.mktemp("mesh"))


@pytest.mark.parametrize(("mesh", "device_count"), [("rows", 3), ("local", 2)])
def test_maps_and_sums_are_complete_in_every_process(results, mesh, device_count):
    x = np.arange(3001.0)
    for result in (process[mesh] for process in results):
        np.testing.assert_array_equal(result["map"][0], 2 * x)
        assert len(set(result["map"][1])) == device_count
        np.testing.assert_equal(result["one row"], [3.0])
        np.testing.assert_equal(result["sum"], [x.sum(), np.full((2, 3), len(x))])
        np.testing.assert_array_equal(result["join"], np.outer(x, np.ones(5)))
        np.testing.assert_equal(result["threads"], [x[:2], x[:3]])


@pytest.mark.parametrize("operation", ["map", "sum", "join"])
def test_each_process_visits_only_its_devices_rows(results, operation):
    first, second = (set(process["rows"]["visited"][operation]) for process in results)
    assert sorted([*first, *second]) == list(range(3001))
    assert len(second) == pytest.approx(1000, abs=64)  # It has one device of the three.


def test_named_tuples_and_custom_nodes_keep_their_structure(results):
    for process in results:
        assert process["pytrees"]["actual"] == process["pytrees"]["expected"]


def test_fresh_entropy_is_shared_only_within_a_mesh(results):
    assert results[0]["rows"]["entropy"] == results[1]["rows"]["entropy"]
    assert results[0]["local"]["entropy"] != results[1]["local"]["entropy"]


def test_a_sharded_density_equals_the_full_posterior(results):
    y = results[0]["gradients"]["y"]
    points = np.linspace(-1, 1, 7)
    potential = -norm.logpdf(points, 1, 0.1) - norm.logpdf(y[:, None], points).sum(0)
    gradient = 100 * (points - 1) + len(y) * points - y.sum()
    for result in (process["gradients"] for process in results):
        np.testing.assert_allclose(result["all rows"][0], potential)
        np.testing.assert_allclose(result["all rows"][1][:, 0], gradient)
        np.testing.assert_allclose(np.hstack(result["mean"]), [potential[3], gradient[3]])
        assert result["mode"] == pytest.approx((100 + y.sum()) / (100 + len(y)))
    shards = [shard for process in results for shard in process["gradients"]["local shards"]]
    assert len(shards) == 3
    np.testing.assert_array_equal(np.sort(np.concatenate(shards)), np.sort(y))


@pytest.mark.parametrize(
    ("case", "messages"),
    [
        ("in a shard", ["KeyError: 'only here'"] * 2),
        ("between shards", ["KeyError: 'only here'"] * 2),
        ("other rows", ["process 0 is at Rows of 9 rows, part 0 of 3; process 1 is at Rows of 10 rows"] * 2),
        ("one stops early", ["desynchronized: process 0 is at the end of a test"] * 2),
        ("object", ["ValueError: Object arrays cannot be saved"] * 2),
        ("thread", ["from the main thread"] * 2),
    ],
)
def test_desynchronized_processes_raise_and_recover(results, case, messages):
    for process, message in zip(results, messages, strict=True):
        assert message in process["failures"][case]
        assert process["failures"]["afterwards"] == 9


def test_the_default_model_agrees_with_one_process(results):
    distributed = results[0]["default"]
    single_process = results[0]["single process"]
    np.testing.assert_equal(results[1]["default"], distributed)
    assert np.abs(distributed["mean"] - distributed["truth"]).mean() < 0.05
    for name, values in single_process.items():
        np.testing.assert_allclose(distributed[name], values, atol=1e-4)


def test_stage_two_agrees_with_one_process_up_to_rounding(results):
    np.testing.assert_equal(results[0]["graphs"], results[1]["graphs"])
    for name, matrices in results[1]["single process"].items():
        assert np.ptp(matrices[:, 0, 1]) > 1
        np.testing.assert_allclose(results[0]["graphs"][name], matrices, rtol=1e-8)


@pytest.mark.parametrize(
    "operation",
    ["A process", "gradients", "seeds' moments", "clusters' moments", "folds", "the scales", "imputing", "Rows"],
)
def test_every_operation_is_distributed(results, operation):
    assert any(operation in step for step in results[0]["steps"])


def test_processes_with_different_data_raise(results):
    assert all("ValueError: X differs among the processes" in process["other data"] for process in results)


def test_a_mesh_is_cloned_but_not_pickled_or_saved(tmp_path):
    mesh = Mesh(jax.devices(), "rows")
    Z = np.random.default_rng(0).normal(size=(2, 2))
    assert clone(cp.MultiTaskCopula(dependence=cp.SpaGraphR(mesh=mesh), mesh=mesh)).dependence.mesh is mesh
    assert pickle.loads(pickle.dumps(cp.MultiTaskCopula(mesh=mesh))).mesh is None
    model = cp.SpaGraphR(penalty=0.0, mesh=mesh).fit(None, Z)
    model.save(tmp_path / "model.nc")
    for restored in (cp.load(tmp_path / "model.nc"), pickle.loads(pickle.dumps(model))):
        assert restored.mesh is None
        np.testing.assert_array_equal(restored.precision(), model.precision())
    assert model.mesh is clone(model).mesh is mesh
    with pytest.raises(ValueError, match="mesh must be None or"):
        cp.SpaGraphR(mesh=2).fit(None, Z)
