"""Conformal regions, and the scorers of samples against scoringrules."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scoringrules
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import copula_ppl as cp
from copula_ppl.dependence import Gaussian
from copula_ppl.prediction._region_scores import _EDGE_SCORES, _minimize_volume

CORRELATION = np.array([[1, 0.95, 0], [0.95, 1, 0], [0, 0, 1]])


def simulate_table(row_count, seed, noise_scale=1.0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"x": rng.normal(size=row_count)})
    noise = noise_scale * rng.multivariate_normal(np.zeros(3), CORRELATION, row_count)
    return X, pd.DataFrame(X.to_numpy() + noise * [1, 10, 1] + [0, 50, 0], columns=list("abc"))


def create_model(family="normal"):
    marginals = cp.Linear(family, scale="constant")
    return cp.MultiTaskCopula(marginals, cp.StaticGraph(penalty=0.001, tails="gaussian"), cp.SVI(num_samples=8))


@pytest.fixture(scope="module")
def model():
    return create_model().fit(*simulate_table(200, 0))


def is_inside_box(region, X, Y):
    lower, upper = region.predict(X)
    return ((lower <= Y) & (upper >= Y)).all(axis=1)


@pytest.mark.parametrize("shape", ["box", "density"])
def test_region_of_an_overconfident_model_has_the_conformal_rank_and_covers(model, shape):
    X, Y = simulate_table(199, 1, noise_scale=2)
    region = cp.ConformalRegion(model, 0.9, shape).fit(X, Y)
    assert region.contains(X, Y).sum() == 180
    X_new, Y_new = simulate_table(200, 2, noise_scale=2)
    inside_mask = region.contains(X_new, Y_new)
    assert 0.82 < inside_mask.mean() < 0.97
    assert_array_equal(region.contains(X_new[:3], Y_new[:3]), inside_mask[:3])
    if shape == "box":
        assert_array_equal(is_inside_box(region, X_new, Y_new), inside_mask)
    else:
        with pytest.raises(ValueError, match="shape='density'"):
            region.predict(X_new)


def test_box_has_the_least_volume_that_a_general_optimizer_finds():
    """The third output is log-normal, so its shortest interval is not central."""

    def compute_log_volume(edges):
        return np.log([*edges[:, :2].sum(0), np.exp(edges[1, 2]) - np.exp(-edges[0, 2])]).sum()

    def compute_coverage(edges):
        pair = stats.multivariate_normal(cov=CORRELATION[:2, :2]).cdf(edges[1, :2], lower_limit=-edges[0, :2])
        return pair * (stats.norm.cdf(edges[1, 2]) - stats.norm.cdf(-edges[0, 2]))

    values = np.tile(_EDGE_SCORES, (2, 3, 1))
    values[:, 2] = -np.exp(-_EDGE_SCORES), np.exp(_EDGE_SCORES)
    edges = _minimize_volume(Gaussian(np.linalg.inv(CORRELATION), CORRELATION, 1), values, np.zeros(3), 0.9)
    assert_allclose(compute_coverage(edges), 0.9, atol=0.005)
    constraint = {"type": "eq", "fun": lambda x: compute_coverage(x.reshape(2, 3)) - compute_coverage(edges)}
    optimum = optimize.minimize(
        lambda x: compute_log_volume(x.reshape(2, 3)), np.full(6, 2.0), bounds=[(0.5, 5)] * 6, constraints=constraint
    )
    assert_allclose(compute_log_volume(edges), optimum.fun, atol=0.01)


@pytest.mark.slow
def test_box_of_outputs_with_atoms_agrees_with_contains():
    _, Y = simulate_table(500, 0)
    Y = Y.assign(a=np.exp(Y["a"] / 2).round(), b=(Y["b"] - 50).clip(lower=0), c=Y["c"] > 1.5)
    model = create_model({"a": "poisson", "b": "hurdle_gamma", "c": "bernoulli"}).fit(None, Y[:200])
    for shape in ("density", "box"):
        region = cp.ConformalRegion(model, 0.8, shape).fit(None, Y[200:350])
        assert 0.7 < region.contains(None, Y[350:]).mean() < 0.95
    assert_array_equal(is_inside_box(region, None, Y.to_numpy(float)), region.contains(None, Y))


@pytest.mark.parametrize(("level", "row_count"), [(0.9, 9), (0.95, 19), (0.7, 3)])
def test_too_few_rows_raise_with_the_number_needed(model, level, row_count):
    X, Y = simulate_table(row_count, 1)
    assert cp.ConformalRegion(model, level).fit(X, Y).contains(X, Y).all()
    with pytest.raises(ValueError, match=f"at least {row_count} calibration rows, but Y has {row_count - 1}"):
        cp.ConformalRegion(model, level).fit(X[1:], Y[1:])


def test_invalid_arguments_raise(model):
    X, Y = simulate_table(20, 1)
    for region, outputs, message in (
        (cp.ConformalRegion(model, level=90), Y, "level"),
        (cp.ConformalRegion(model, shape="ball"), Y, "shape"),
        (cp.ConformalRegion("auto"), Y, "model must be"),
        (cp.ConformalRegion(model), Y.assign(b=Y["b"].shift()), "'b' of Y has a missing value, in row 0"),
        (cp.ConformalRegion(model), Y.to_numpy()[1:], "X has 20 rows, but Y has 19"),
    ):
        with pytest.raises(ValueError, match=message):
            region.fit(X, outputs)
    with pytest.raises(NotFittedError):
        cp.ConformalRegion(model).predict(X)


def test_region_survives_storage_cloning_pipelines_and_a_refit_of_its_model(model, tmp_path):
    X, Y = simulate_table(20, 1)
    region = cp.ConformalRegion(pickle.loads(pickle.dumps(model))).fit(X, Y)
    expected = region.predict(X)
    region.save(tmp_path / "region.nc")
    region.save(tmp_path / "small.nc", include_training_data=False)
    with pytest.raises(ValueError, match="include_training_data"):
        cp.load(tmp_path / "small.nc").model.to_arviz()
    pipeline = make_pipeline(FunctionTransformer(), model)
    for other in (
        cp.load(tmp_path / "region.nc"),
        cp.load(tmp_path / "small.nc"),
        pickle.loads(pickle.dumps(region)),
        clone(region).fit(X, Y),
        cp.ConformalRegion(pipeline).fit(X, Y),
    ):
        assert_allclose(other.predict(X), expected)
    region.model.fit(*simulate_table(200, 3, noise_scale=5))
    assert_allclose(region.predict(X), expected)


@pytest.fixture(scope="module")
def standardized_draws(model):
    """Return the test rows, their standardised (row, task) values, and the (row, draw, task) draws of the scorers."""
    X, Y = simulate_table(20, 1)
    training = simulate_table(200, 0)[1].to_numpy()
    draws = model.predict_dist(X).sample(50, random_state=0).swapaxes(0, 1)
    return X, Y, *((values - training.mean(0)) / training.std(0) for values in (Y.to_numpy(), draws))


def test_crps_matches_scoringrules(model, standardized_draws):
    X, Y, targets, draws = standardized_draws
    expected = scoringrules.crps_ensemble(targets, draws, m_axis=1, estimator="fair")
    assert_allclose(cp.neg_crps(model, X, Y, num_draws=50), -expected.mean())
    assert_allclose(cp.neg_crps(model, X, Y.assign(a=np.nan), num_draws=50), -expected[:, 1:].mean())


@pytest.mark.parametrize("p", [0.5, 1.0])
def test_variogram_score_matches_scoringrules(model, standardized_draws, p):
    X, Y, targets, draws = standardized_draws
    for outputs, tasks in ((Y, slice(None)), (Y.assign(a=np.nan), slice(1, None))):
        expected = scoringrules.vs_ensemble(targets[:, tasks], draws[..., tasks], p=p, estimator="fair")
        assert_allclose(cp.neg_variogram_score(model, X, outputs, num_draws=50, p=p), -expected.mean())
    with pytest.raises(ValueError, match="p must be"):
        cp.neg_variogram_score(model, X, Y, p=0)
