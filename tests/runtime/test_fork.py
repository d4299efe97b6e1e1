"""A child that was forked after JAX started raises an error, and one that was forked earlier works."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux reports a fork that precedes the import.")

SETUP = """
import os, signal
import jax, numpy as np

def fit_graph():
    import copula_ppl as cp
    return cp.StaticGraph(penalty=0.0).fit(None, np.random.default_rng(0).normal(size=(50, 2)))

def run_in_child(function):
    if process_id := os.fork():
        os.waitpid(process_id, 0)
        return
    signal.alarm(120)
    try:
        function()
        print("finished", flush=True)
    except RuntimeError as error:
        print(error, flush=True)
    finally:
        os._exit(0)
"""

IMPORT_FIRST = """
import copula_ppl as cp
run_in_child(lambda: fit_graph().log_density(None, np.zeros((1, 2))))
jax.numpy.zeros(1)
run_in_child(fit_graph)
run_in_child(lambda: cp.MultiTaskCopula().fit(None, np.arange(9.0)))
model = fit_graph()
run_in_child(lambda: model.log_density(None, np.zeros((1, 2))))
run_in_child(lambda: model.edge_probability())
"""

IMPORT_IN_CHILD = """
jax.numpy.zeros(1)
run_in_child(fit_graph)
"""


def run_script(script):
    result = subprocess.run([sys.executable, "-c", SETUP + script], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_only_a_child_of_a_process_that_started_jax_raises():
    before_start, *after_start = run_script(IMPORT_FIRST)
    assert before_start == "finished"
    assert ["'spawn' or 'forkserver'" in line for line in after_start] == [True] * 4


def test_child_that_imports_the_package_after_the_fork_raises():
    [line] = run_script(IMPORT_IN_CHILD)
    assert "forked after JAX started" in line
