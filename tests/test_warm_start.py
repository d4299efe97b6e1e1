import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal
from sklearn.base import clone

import copula_ppl as cp
from copula_ppl._numerics import cross_validation as _folds

NOISE = multivariate_normal([0, 0], 0.04 * np.array([[1, 0.6], [0.6, 1]]))


def compute_true_mean(X):
    return np.c_[np.sin(2 * X[:, 0]), X[:, 0] * X[:, 1]]


def simulate_data(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (row_count, 2))
    return X, compute_true_mean(X) + NOISE.rvs(row_count, rng)


X, Y = simulate_data(460)
X_TEST, Y_TEST = simulate_data(256, 1)
TRUE_SCORE = NOISE.logpdf(Y_TEST - compute_true_mean(X_TEST)).mean()


def compute_log_score(model):
    return model.predict_dist(X_TEST).log_prob(Y_TEST).mean()


def create_linear_model():
    return cp.MultiTaskCopula(cp.Linear("normal", scale="constant"), cp.StaticGraph(tails="gaussian"), warm_start=True)


def test_a_warm_linear_fit_is_least_squares_on_all_rows():
    Y_shifted = Y + 3.0 * (np.arange(len(Y)) >= 400)[:, None]
    order = np.random.default_rng(0).permutation(420)
    model = create_linear_model().fit(X[:400], Y_shifted[:400]).fit(X[order], Y_shifted[order])
    assert model.warm_started_
    weights = np.linalg.lstsq(np.c_[X[:420], np.ones(420)], Y_shifted[:420])[0]
    assert model.predict(np.zeros((1, 2)))[0] == pytest.approx(weights[-1], abs=0.02)  # 0.14 less on the old rows.
    assert (model.marginals_.scores.upper[order >= 400].mean(0) > 2).all()


@pytest.mark.parametrize("change", ["corrected", "dropped", "renamed", "settings", "groups", "off"])
def test_changed_data_or_settings_cause_a_cold_fit(change):
    groups = np.arange(410) % 50 if change == "groups" else None
    model = create_linear_model().fit(X[:400], Y[:400], groups=groups if groups is None else groups[:400])
    features, outputs = (X[1:411], Y[1:411]) if change == "dropped" else (X[:410], Y[:410].copy())
    features = pd.DataFrame(features, columns=["a", "b"]) if change == "renamed" else features
    outputs[7, 0] += change == "corrected"
    model.set_params(warm_start=change != "off", dependence__tails="auto" if change == "settings" else "gaussian")
    model.fit(features, outputs, groups=groups)
    assert not model.warm_started_
    cold = clone(model).fit(features, outputs, groups=groups)
    np.testing.assert_array_equal(model.predict(features), cold.predict(features))


def test_growth_is_counted_from_the_last_cold_fit():
    model = create_linear_model()
    assert [model.fit(X[:row_count], Y[:row_count]).warm_started_ for row_count in (360, 400, 440, 460)] == [
        False,
        True,
        True,
        False,
    ]


def test_repeated_rows_are_counted():
    repeated_indices = np.r_[:400, :20]
    model = create_linear_model().fit(X[repeated_indices], Y[repeated_indices])
    scores = model.marginals_.scores.upper
    order = np.random.default_rng(0).permutation(420)
    assert model.fit(X[repeated_indices[order]], Y[repeated_indices[order]]).warm_started_
    np.testing.assert_allclose(model.marginals_.scores.upper, scores[order], atol=0.05)

    extended_indices = np.r_[repeated_indices, [Y[:400, 1].argmax()] * 20]
    assert model.fit(X[extended_indices], Y[extended_indices]).warm_started_
    weights = np.linalg.lstsq(np.c_[X[extended_indices], np.ones(440)], Y[extended_indices])[0]
    assert model.predict(np.zeros((1, 2)))[0] == pytest.approx(weights[-1], abs=0.03)

    swapped_indices = np.r_[
        extended_indices[:-1], 400
    ]  # The same row count, and every previous value is still present.
    assert not model.fit(X[swapped_indices], Y[swapped_indices]).warm_started_


def test_old_rows_must_keep_their_groups_but_not_their_labels():
    groups = np.arange(420) // 10
    order = np.random.default_rng(0).permutation(410)
    model = create_linear_model().fit(X[:400], Y[:400], groups=groups[:400])
    assert model.fit(X[order], Y[order], groups=[f"site {99 - group}" for group in groups[order]]).warm_started_
    assert not model.fit(X[:420], Y[:420], groups=np.r_[np.arange(410) % 41, groups[410:]]).warm_started_
    assert not model.fit(X[:420], Y[:420]).warm_started_


def test_a_tasks_growth_is_counted_from_the_last_cold_fit():
    Y_sparse = Y.copy()
    model = create_linear_model().set_params(dependence=cp.Independent())
    Y_sparse[20:400, 1] = np.nan
    warm_start_flags = [
        model.fit(X[:row_count], Y_sparse[:row_count]).warm_started_ for row_count in (400, 410, 420, 460)
    ]
    assert warm_start_flags == [False, True, False, False]


def test_rows_with_missing_features_are_matched():
    rng = np.random.default_rng(0)
    features = np.c_[X, X @ rng.normal(size=(2, 6)) + rng.normal(size=(460, 6))]
    features[rng.random(features.shape) < 0.1] = np.nan
    order = rng.permutation(417)
    model = create_linear_model().set_params(dependence=cp.Independent())
    assert model.fit(features[:400], Y[:400]).fit(np.asfortranarray(features[order]), Y[order]).warm_started_


def test_a_new_value_outside_the_support_raises():
    model = create_linear_model().set_params(marginals__family="lognormal").fit(X[:400], np.exp(Y[:400]))
    with pytest.raises(ValueError, match="row 400, outside the support"):
        model.fit(X[:401], np.r_[np.exp(Y[:400]), [[-1, 1]]])


@pytest.mark.slow
def test_a_warm_stack_learns_from_new_rows_also_after_loading(tmp_path):
    cp.MultiTaskCopula(warm_start=True).fit(X[:400], Y[:400]).save(tmp_path / "model.nc")
    model = cp.load(tmp_path / "model.nc")
    initial_score = compute_log_score(model)
    X_distant = np.random.default_rng(0).normal([3, 0], 0.2, (20, 2))
    initial_error = np.abs(model.predict(X_distant)[:, 0] - 1.5).mean()
    Y_distant = np.c_[np.full(20, 1.5), X_distant.prod(1)] + 0.2 * np.random.default_rng(1).normal(size=(20, 2))
    model.fit(np.r_[X[:400], X_distant], np.r_[Y[:400], Y_distant])
    assert model.warm_started_
    assert model.findings_["choice"] == "stack"
    assert np.abs(model.predict(X_distant)[:, 0] - 1.5).mean() < initial_error / 2
    assert compute_log_score(model) > initial_score - 0.1


def test_working_rows_grow_slowly_and_keep_a_sparse_task():
    observed_mask = np.ones((800_000, 2), bool)
    rng = np.random.default_rng(0)
    observed_mask[:, 1] = np.arange(len(observed_mask)) % 1000 == 0
    assert _folds.select_working_rows(observed_mask[:70_000], rng) is None
    row_indices = _folds.select_working_rows(observed_mask, rng)
    assert 100_000 <= len(row_indices) <= 100_800
    assert observed_mask[row_indices, 1].sum() == 800


def test_a_stack_on_working_rows_conditions_its_processes_on_all(monkeypatch):
    monkeypatch.setattr(_folds, "MIN_WORKING_ROWS", 100)
    monkeypatch.setattr(_folds, "MAX_WORKING_ROWS", 290)
    features, outputs = simulate_data(1100)
    model = cp.MultiTaskCopula(warm_start=True)
    for row_count in (1050, 1100):
        row_indices = model.fit(features[:row_count], outputs[:row_count]).marginals_.rows
        assert 390 < len(row_indices) < 440
        assert len(model.marginals_.derive_inputs.ensemble.location_learners.processes[0].bags[0].points) == row_count
        assert compute_log_score(model) > TRUE_SCORE - 0.1
    assert model.warm_started_
    observed = model.to_arviz().observed_data["Y"]
    np.testing.assert_array_equal(observed, outputs[observed["row"]])
