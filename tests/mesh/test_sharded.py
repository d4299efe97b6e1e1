"""`sharded=True`: two processes on the loopback interface, each with its own rows, fit one model to all of them."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from jax import devices
from jax.sharding import Mesh
from scipy.optimize import minimize
from scipy.stats import norm

import copula_ppl as cp
from copula_ppl._data.sharding._shard import _check_distinct_shards

from .loopback import collect_results, run_workers


def run_scenarios(tmp_path_factory, *scenarios):
    return collect_results("sharded_worker.py", tmp_path_factory.mktemp("sharded"), *scenarios)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_scenarios(tmp_path_factory, "collect_errors", "read_small_table")


@pytest.fixture(scope="module")
def slow_results(tmp_path_factory):
    scenarios = "fit_user_model", "fit_static_graphs", "fit_irregular_table", "fit_many_levels", "fit_stack"
    return run_scenarios(tmp_path_factory, *scenarios)


@pytest.mark.slow
def test_a_user_model_has_the_exact_posterior_of_all_rows(slow_results):
    first, second = (process["fit_user_model"] for process in slow_results)
    np.testing.assert_equal(first, second)
    assert len(first["rows"]) < 1500
    x, Y = first["data"]
    precision = 100 + x @ x
    np.testing.assert_allclose(first["slopes"].mean(0), x @ Y / precision, atol=0.2 * precision**-0.5)
    np.testing.assert_allclose(first["slopes"].std(0), precision**-0.5, rtol=0.12)
    np.testing.assert_allclose(first["scores"], (Y - np.outer(x, x @ Y / precision))[first["rows"]], atol=0.03)


@pytest.mark.slow
def test_a_changing_graph_is_recovered(slow_results):
    np.testing.assert_allclose(slow_results[0]["fit_user_model"]["correlation"], [-0.63, 0, 0.63], atol=0.12)


def test_a_small_table_is_read_as_the_concatenation(results):
    for process in results:
        actual, expected = (process["read_small_table"][name] for name in ("actual", "expected"))
        assert actual.features.columns == expected.features.columns
        np.testing.assert_array_equal(actual.features.values, expected.features.values)
        np.testing.assert_array_equal(actual.outputs.values, expected.outputs.values)
        np.testing.assert_array_equal(actual.outputs.groups, expected.outputs.groups)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("infinite value", "Column 'x' of X has an infinite value, in row 7."),
        ("support", "Column 'b' of Y has the value -1 in row 7 of process 1, outside the support"),
        ("row counts", "X has 2499 rows, but Y has 2500."),
        ("no rows", "X has no rows."),
        ("columns", "a frame with ['x'] in process 0 and a frame with ['x_'] in process 1"),
        ("dtypes", "Column 'site' of X holds numbers in one process and strings or objects in another"),
        ("arguments", "pass sample_weight in every process or in none, but it is None in process 0"),
        ("weights", "sample_weight must hold non-negative integers"),
        ("same rows", "processes 0 and 1 passed the same ones"),
        ("seed", "random_state differs among the processes"),
        ("flag", "sharded differs among the processes"),
        ("nuts", "inference='nuts' needs all rows in each process"),
        ("lkj", "cp.LKJ needs all rows in each process"),
    ],
)
def test_invalid_input_raises_in_every_process(results, case, message):
    for process in results:
        assert process["collect_errors"][case].startswith("ValueError")
        assert message in process["collect_errors"][case]


def check_shards(outputs):
    """Run the check of each process in turn, for shards that have the same features."""
    contributions = []

    def concatenate_arrays(step, *arrays):
        contributions.append(arrays)
        return list(map(np.concatenate, zip(*contributions, strict=True)))

    group = SimpleNamespace(processes=range(len(outputs)), concatenate_arrays=concatenate_arrays)
    for y in outputs:
        _check_distinct_shards(group, {"X": pd.DataFrame({"day": range(len(y))}), "Y": pd.DataFrame({"y": y})})


@pytest.mark.parametrize("levels", [[0.5, 1.5], [False, True], ["no", "yes"]])
def test_any_two_equal_shards_are_rejected_whatever_their_dtype(levels):
    first, second = np.random.default_rng(0).choice(levels, (2, 1000))
    constant = np.repeat(levels[0], 1000)
    check_shards([first, second, constant, constant])
    with pytest.raises(ValueError, match="processes 0 and 2 passed the same ones"):
        check_shards([first, second, first])


def test_sharded_is_a_flag_that_needs_a_mesh():
    Y = pd.DataFrame({"a": [0.1, 0.5, 0.2]})
    with pytest.raises(ValueError, match="sharded=True needs the mesh"):
        cp.MultiTaskCopula().fit(None, Y, sharded=True)
    with pytest.raises(ValueError, match="sharded must be"):
        cp.MultiTaskCopula(mesh=Mesh(devices(), "rows")).fit(None, Y, sharded="yes")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["exact", "missing"])
def test_a_static_graph_has_the_moments_of_all_rows(slow_results, case):
    first, second = (process["fit_static_graphs"] for process in slow_results)
    np.testing.assert_equal(first[case], second[case])
    correlation, residuals = first[case]
    moment = pd.DataFrame(residuals).corr().iloc[0, 1]
    assert correlation == pytest.approx(moment, abs=0.003 if case == "exact" else 0.012)


@pytest.mark.slow
def test_levels_outputs_weights_and_censoring_may_differ_by_process(slow_results):
    first, second = (process["fit_irregular_table"] for process in slow_results)
    np.testing.assert_equal(first["means"], second["means"])
    assert len(first["rows"]) < 2000
    assert "a working subset" in first["summary"]
    X, Y, censored, weights = (first["tables"][name] for name in ("X", "Y", "censored", "sample_weight"))
    basis = np.c_[X.x, pd.get_dummies(X.site)].astype(float)

    def compute_tobit_loss(parameters):
        mean, scale = basis @ parameters[1:], np.exp(parameters[0])
        return -np.average(
            np.where(censored.a, norm.logsf(Y.a, mean, scale), norm.logpdf(Y.a, mean, scale)), 0, weights
        )

    errors = first["means"][:, 0] - basis @ minimize(compute_tobit_loss, np.zeros(5)).x[1:]
    assert np.abs(errors[X.site != "rare"]).max() < 0.01
    assert np.abs(errors[X.site == "rare"]).max() < 0.1
    observed_mask = Y.b.notna()
    slope = np.linalg.lstsq(basis[observed_mask], Y.b[observed_mask])[0][0]
    assert np.linalg.lstsq(basis, first["means"][:, 1])[0][0] == pytest.approx(slope, abs=0.01)


@pytest.mark.slow
def test_the_intercept_of_many_levels_has_the_width_of_their_means(slow_results):
    result = slow_results[0]["fit_many_levels"]
    assert result["draws"].mean() == pytest.approx(result["level means"].mean(), abs=0.005)
    assert result["draws"].std() == pytest.approx(result["level means"].sem(), rel=0.12)


@pytest.mark.slow
def test_the_default_stack_takes_in_the_rows_that_are_not_gathered(slow_results):
    first, second = (process["fit_stack"] for process in slow_results)
    np.testing.assert_equal(first, second)
    assert first["choice"] == "stack"
    assert len(first["rows"]) < 1500
    np.testing.assert_allclose(first["loaded errors"], first["errors"], atol=1e-9)
    # About 10 degrees of freedom give 0.5 * sqrt(10 / 4000) = 0.025 for all rows, and 0.055 for the working rows.
    assert np.sqrt(np.mean(first["errors"] ** 2)) < 0.04


@pytest.mark.slow
def test_a_drifting_stack_adds_each_remaining_row_as_often_as_its_weight(tmp_path_factory):
    results = run_scenarios(tmp_path_factory, "count_added_observations")
    ((first_count, recent_count), expected_total), ((second_count, _), _) = (
        process["count_added_observations"] for process in results
    )
    assert first_count + second_count + recent_count == expected_total


@pytest.mark.slow
def test_a_process_that_exits_ends_the_other_with_an_error(tmp_path):
    exit_codes, paths, logs = run_workers("sharded_worker.py", tmp_path, "exit_during_fit")
    assert exit_codes[0] not in (0, 7)
    assert exit_codes[1] == 7
    assert not paths[0].exists()
    assert "RuntimeError: A collective among the processes of mesh failed" in logs[0]
