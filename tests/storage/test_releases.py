"""A saved model opens in every later release, and predicts as it did."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import copula_ppl as cp

DIRECTORY = Path(__file__).parent
CORPUS = runpy.run_path(str(DIRECTORY / "corpus.py"))


def load_model(path):
    if path.stem == "user_learners":
        return cp.load(path, learners=CORPUS["create_user_learners"]())
    return cp.load(path, CORPUS["sample_user_marginals"] if path.stem == "user_function" else None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted(DIRECTORY.glob("format_*/*.nc")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_corpus_model_reproduces_its_predictions(path):
    case = json.loads(path.with_suffix(".json").read_text())
    X = pd.DataFrame(case["X"])
    Y = pd.DataFrame(case["Y"])
    actual = CORPUS["record_predictions"](load_model(path), X, Y, case["expected"])
    for name, expected in case["expected"].items():
        if name == "variable_names":
            assert actual[name] == expected
        elif name == "bounds":
            # A box's edges are chosen on a grid of scores, where a near tie may move one row by a step of 0.025.
            np.testing.assert_allclose(actual[name], expected, atol=0.05)
            assert (~np.isclose(actual[name], expected, rtol=1e-5, atol=1e-5)).any((0, 2)).sum() <= 1
        else:
            np.testing.assert_allclose(actual[name], expected, rtol=1e-5, atol=1e-5, err_msg=name)
