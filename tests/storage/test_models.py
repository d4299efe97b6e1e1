"""A loaded model supports every operation of the original."""

import pickle
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import copula_ppl as cp

FORMAT_1_DIRECTORY = Path(__file__).parent / "format_1"
RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 1))
Y = X + RNG.normal(size=(40, 1)) + 0.5 * RNG.normal(size=(40, 2))


def sample_regression(X, power=1):
    slope = numpyro.sample("slope", dist.Normal(0, 1).expand([2]))
    numpyro.sample("Y", dist.Normal(X**power * slope, 1.0))


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    model = cp.MultiTaskCopula(sample_regression, cp.StaticGraph(), cp.SVI(num_samples=8)).fit(X, Y)
    path = tmp_path_factory.mktemp("model") / "fit.nc"
    model.save(path)
    return model, path


@pytest.mark.slow
def test_a_new_process_gives_the_same_draws(saved_model, tmp_path):
    model, path = saved_model
    script = (
        "import runpy, sys, numpy, copula_ppl as cp; namespace = runpy.run_path(sys.argv[1]);"
        "model = cp.load(sys.argv[2], namespace['sample_regression']);"
        "numpy.save(sys.argv[3], model.predict_dist(namespace['X'][:3]).sample(4, 1))"
    )
    subprocess.run([sys.executable, "-c", script, __file__, path, tmp_path / "draws.npy"], check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "draws.npy"), model.predict_dist(X[:3]).sample(4, 1))


def test_a_loaded_model_matches_the_original(saved_model, tmp_path):
    model, path = saved_model
    edges = model.edges()
    model.save(tmp_path / "later.nc")
    assert (tmp_path / "later.nc").stat().st_size < path.stat().st_size + 200  # The bootstrap is not stored.

    loaded = cp.load(path, marginals=sample_regression)
    assert repr(loaded.get_params()) == repr(model.get_params())
    assert loaded.marginals_.model is loaded.marginals_.predictive.model
    pd.testing.assert_frame_equal(loaded.edges(), edges)
    assert loaded.to_arviz().posterior["slope"].equals(model.to_arviz().posterior["slope"])
    refitted = loaded.fit(X, Y).marginals_.posterior.draws["slope"]
    np.testing.assert_array_equal(refitted, model.marginals_.posterior.draws["slope"])


def test_a_loaded_model_can_be_pickled_and_saved_again(tmp_path):
    pickle.loads(pickle.dumps(cp.load(FORMAT_1_DIRECTORY / "stack.nc"))).save(tmp_path / "again.nc")
    assert cp.load(tmp_path / "again.nc").findings_["choice"] == "stack"


@pytest.mark.parametrize(
    ("marginals", "message"),
    [
        (None, "fitted with your function 'sample_regression'"),
        (cp.Linear(), "fitted with your function 'sample_regression'"),
        ("auto", "marginals must be your NumPyro function"),
        (lambda X: None, "is not the code.*no site for the outputs"),
        (lambda X: sample_regression(X, power=2), "log density of output 0, 'y0', differs"),
    ],
)
def test_the_function_must_be_the_one_that_was_fitted(saved_model, marginals, message):
    with pytest.raises(ValueError, match=message):
        cp.load(saved_model[1], marginals)


def test_a_function_raises_if_the_model_was_fitted_without_one():
    with pytest.raises(ValueError, match="was not fitted with a function"):
        cp.load(FORMAT_1_DIRECTORY / "tree.nc", sample_regression)


def create_user_family(factor):
    @dataclass(repr=False, eq=False)
    class Wide(cp.families.Normal):
        width: float = 1.0

        def distribution(self, location, scale, shapes):
            return dist.Normal(location, factor * self.width * scale)

    return Wide


def test_a_user_subclass_must_be_passed_to_load(tmp_path):
    path = tmp_path / "fit.nc"
    Wide = create_user_family(1.0)
    cp.MultiTaskCopula(cp.Linear(Wide(2.0), cp.priors.Independent(1.0), "constant"), cp.Independent(), "map").fit(
        X, Y
    ).save(path)
    assert cp.load(path, cp.Linear({"y0": Wide()})).marginals.family == Wide(2.0)
    with pytest.raises(ValueError, match=r"your own Wide\(width\)"):
        cp.load(path)
    with pytest.raises(ValueError, match=r"log density of output 0.* differs"):
        cp.load(path, create_user_family(3.0))
