"""The examples run, as users start them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.slow
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_runs_without_a_convergence_warning(path, tmp_path):
    environment = os.environ | {"MPLBACKEND": "agg"}
    result = subprocess.run([sys.executable, path], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "ConvergenceWarning" not in result.stderr
    assert result.stdout or any(tmp_path.glob("*.png"))
