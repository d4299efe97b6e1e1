"""A fitted model whose user function has changed predicts as fitted, or raises an error."""

import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import copula_ppl as cp
from copula_ppl.marginals.custom import _changes

CHANGED = "has changed since it was fitted"
THIS_MODULE = sys.modules[__name__]
X = np.arange(30.0)[:, None] % 3
Y = np.random.default_rng(0).normal(size=30)
RARE_ROW = [[900.0]]


def create_aligned_zeros(size):
    """Return an array that XLA can use without a copy."""
    buffer = np.zeros(size + 8)
    return buffer[-buffer.ctypes.data % 64 // 8 :][:size]


OFFSETS = create_aligned_zeros(1000)
IS_SQUARED = False
PRIOR_SCALE = 1.0


def sample_marginals(X):
    slope = numpyro.sample("slope", dist.Normal(0, PRIOR_SCALE))
    feature = X[:, 0] ** 2 if IS_SQUARED else X[:, 0]
    numpyro.sample("y0", dist.Normal(slope * feature + jnp.asarray(OFFSETS)[X[:, 0].astype(int)], 1))


def fit_model(function):
    return cp.MultiTaskCopula(function, cp.Independent(), "map").fit(X, Y)


@pytest.fixture(scope="module")
def model():
    return fit_model(sample_marginals)


@pytest.fixture
def mutate_offset():
    """Yield a function that changes an entry of `OFFSETS` which neither the training rows nor a probe reach."""
    yield lambda: OFFSETS.put(900, 0.01)
    OFFSETS[900] = 0


@pytest.fixture
def unpickle_in_new_process(model, monkeypatch):
    """Return a function that unpickles `model` as another process would, where the fit's digest does not apply."""
    pickled_model = pickle.dumps(model)
    monkeypatch.setattr(_changes, "_PROCESS_ID", "another process")
    return lambda: pickle.loads(pickled_model)


def test_compiled_calls_predict_as_fitted_and_new_traces_raise(model, mutate_offset, tmp_path):
    expected = model.predict(RARE_ROW)
    joint = model.predict_dist(RARE_ROW)
    mutate_offset()
    assert model.predict(RARE_ROW) == joint.mean()[0] == expected
    for call in (
        joint.mean_draws,
        model.to_arviz,
        lambda: model.save(tmp_path / "model.nc"),
        lambda: pickle.loads(pickle.dumps(model)).predict_dist(RARE_ROW).mean_draws(),
    ):
        with pytest.raises(ValueError, match=CHANGED):
            call()
    OFFSETS[900] = 0
    assert "slope" in model.to_arviz().posterior


def test_load_accepts_a_rewrite_and_detects_a_change_outside_the_probe(model, mutate_offset, tmp_path):
    def sample_rewritten_marginals(X):
        slope = numpyro.sample("slope", dist.Normal())
        numpyro.sample("y0", dist.Normal(jnp.asarray(OFFSETS)[X[:, 0].astype(int)] + X[:, 0] * slope, 1))

    model.save(tmp_path / "model.nc")
    loaded = cp.load(tmp_path / "model.nc", sample_rewritten_marginals)
    mutate_offset()
    with pytest.raises(ValueError, match=CHANGED):
        loaded.predict(RARE_ROW)
    with pytest.raises(ValueError, match=f"{CHANGED}: a value that it reads differs"):
        cp.load(tmp_path / "model.nc", sample_marginals)


def test_pickle_in_another_process_is_checked_by_its_fingerprint(unpickle_in_new_process, monkeypatch):
    restored = unpickle_in_new_process()
    monkeypatch.setattr(THIS_MODULE, "IS_SQUARED", True)
    with pytest.raises(ValueError, match=f"{CHANGED}: the log density of output 0"):
        restored.predict_dist(X).mean_draws()
    monkeypatch.setattr(THIS_MODULE, "IS_SQUARED", False)
    slope = restored.marginals_.posterior.draws["slope"].item()
    np.testing.assert_allclose(restored.predict_dist(X).mean_draws()[0], slope * X)


def test_numpyro_validation_is_not_a_change(model):
    restored = pickle.loads(pickle.dumps(model))
    with numpyro.validation_enabled(False):
        assert "slope" in restored.to_arviz().posterior


def test_function_that_now_fails_raises_the_same_error(model, monkeypatch):
    monkeypatch.delattr(THIS_MODULE, "PRIOR_SCALE")
    with pytest.raises(ValueError, match=f"{CHANGED}: it now fails with NameError"):
        model.to_arviz()


def test_jitted_helper_hides_no_change():
    offset = 0.0
    add_offset = jax.jit(lambda values: values + offset)

    def sample_shifted_marginals(X):
        numpyro.sample("y0", dist.Normal(add_offset(0 * X[:, 0]), 1))

    first_model = fit_model(sample_shifted_marginals)
    offset = 0.25
    with pytest.raises(ValueError, match=CHANGED):
        first_model.predict(X)
    np.testing.assert_array_equal(fit_model(sample_shifted_marginals).predict(X), 0.25)


def test_changed_callback_raises_in_a_compiled_call():
    offset = 0.0

    def sample_callback_marginals(X):
        location = jax.pure_callback(lambda: np.float32(offset), jax.ShapeDtypeStruct((), np.float32))
        numpyro.sample("y0", dist.Normal(location.astype(float), 1))

    model = fit_model(sample_callback_marginals)
    np.testing.assert_array_equal(model.predict(X), 0)
    offset = 0.25
    with pytest.raises(ValueError, match=CHANGED):
        model.predict(X)


def test_change_during_a_fit_raises_and_reaches_no_later_fit():
    offset = 0.125

    def sample_shifted_marginals(X):
        numpyro.sample("y0", dist.Normal(offset, 1))

    class ChangingMAP(cp.MAP):
        def infer_posterior(self, *arguments):
            nonlocal offset
            offset = 0.5
            return super().infer_posterior(*arguments)

    with pytest.raises(ValueError, match=CHANGED):
        cp.MultiTaskCopula(sample_shifted_marginals, cp.Independent(), ChangingMAP()).fit(X, Y)
    offset = 0.125
    np.testing.assert_allclose(fit_model(sample_shifted_marginals).marginals_.scores.lower[:, 0], Y - offset)
