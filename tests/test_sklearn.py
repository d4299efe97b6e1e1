"""Compatibility with scikit-learn, the scorers, and cross-validation."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multivariate_normal
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import copula_ppl as cp
from copula_ppl._numerics.cross_validation import FoldAssignment

COVARIANCE = np.array([[1, 0.8], [0.8, 1]])
EXPECTED_FAILED_CHECKS = {
    "check_estimators_empty_data_messages": "A table without columns is a fit without features.",
    "check_fit1d": "A vector is taken as one feature.",
    "check_sample_weight_equivalence_on_dense_data": (
        "It passes Y as y=, and needs two Monte Carlo fits to agree to 1e-7. test_weights.py tests the equivalence."
    ),
}


def create_linear_model(dependence=None):
    dependence = dependence or cp.StaticGraph(tails="gaussian")
    return cp.MultiTaskCopula(cp.Linear("normal", scale="constant"), dependence, "svi")


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((400, 2))
    return X, X + rng.multivariate_normal([0, 0], COVARIANCE, 400)


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([create_linear_model()], expected_failed_checks=lambda _: EXPECTED_FAILED_CHECKS)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_a_search_over_nested_settings_in_a_pipeline(data):
    X, Y = data
    grid = {"multitaskcopula__dependence__penalty": [5.0, 0.01]}
    search = GridSearchCV(
        make_pipeline(StandardScaler(), create_linear_model()), grid, scoring=cp.joint_log_score, cv=2, refit=False
    )
    search.fit(X, Y)
    assert search.best_params_ == {"multitaskcopula__dependence__penalty": 0.01}
    assert search.best_score_ == pytest.approx(multivariate_normal(cov=COVARIANCE).logpdf(Y - X).mean(), abs=0.04)


def test_the_energy_score_matches_draws_from_the_truth(data):
    X, Y = data
    model = pickle.loads(pickle.dumps(create_linear_model().fit(X[:200], Y[:200])))
    std = Y[:200].std(0)
    Y_test = Y[200:].copy()
    Y_test[::3, 0] = np.nan
    first_draws, second_draws = np.random.default_rng(1).multivariate_normal([0, 0], COVARIANCE, (2, 300, 200)) / std
    errors = first_draws + (X[200:] - Y_test) / std
    error_distance, pair_distance = (
        np.sqrt(np.nansum(differences**2, -1)).mean()
        for differences in (errors, first_draws - second_draws + 0 * Y_test)
    )
    assert cp.neg_energy_score(model, X[200:], Y_test) == pytest.approx(pair_distance / 2 - error_distance, rel=0.02)


def test_compare_agrees_with_cross_validation_and_pairs_its_errors(data):
    models = {"independent": create_linear_model(cp.Independent()), "dependent": create_linear_model()}
    table = cp.compare(models, *data, cv=KFold(2))
    expected = cross_val_score(clone(models["dependent"]), *data, cv=KFold(2), scoring=cp.joint_log_score).mean()
    assert list(table.index) == ["dependent", "independent"]
    assert table.log_score["dependent"] == pytest.approx(expected)
    assert table.difference["independent"] == pytest.approx(np.log(1 - 0.8**2) / 2, abs=0.1)
    assert table.difference_error["independent"] == pytest.approx(0.8 / 400**0.5, rel=0.5)
    assert table.dependence_gain["independent"] == pytest.approx(0, abs=1e-9)
    assert not hasattr(models["dependent"], "marginals_")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cv": 1}, "cv must be"),
        ({"groups": [1, 2]}, "groups must have one label for each of the 400 rows"),
        ({"groups": ["a"] * 400}, "at least 2 different labels"),
        ({"groups": ["a", "b", None, "c"] * 100}, "groups has a missing label, in row 2"),
    ],
)
def test_compare_names_an_invalid_argument(data, options, message):
    with pytest.raises(ValueError, match=message):
        cp.compare({"a": create_linear_model()}, *data, **options)


@given(st.lists(st.integers(0, 40), min_size=2, max_size=300).filter(lambda labels: len(set(labels)) > 1))
def test_folds_do_not_split_groups(labels):
    groups = np.array(labels)
    folds = FoldAssignment(len(groups), groups).assign_folds(5)
    assert len(set(zip(groups, folds, strict=True))) == len(set(labels))
    assert len(set(folds)) > 1


@pytest.mark.slow
def test_groups_calibrate_the_default_for_new_groups():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((250, 2))
    groups = np.tile(np.arange(50), 4)
    Y = X + rng.standard_normal((250, 2))
    visits = X[groups] + 0.01 * rng.standard_normal((200, 2)), Y[groups] + 0.1 * rng.standard_normal((200, 2))
    lower, upper = cp.MultiTaskCopula().fit(*visits, groups=groups).predict_dist(X[50:]).quantile([0.05, 0.95])
    assert 0.8 < np.mean((lower < Y[50:]) & (Y[50:] < upper)) < 0.97


def test_no_score_treats_censored_values_as_exact_when_only_the_test_fold_has_them(data):
    X, Y = data
    censored = np.zeros(Y.shape, int)
    censored[-20:, 0] = 1
    options = {"cv": [(np.arange(200), np.arange(200, 400))], "params": {"censored": censored}, "error_score": "raise"}
    for scoring in (None, cp.joint_log_score):
        with pytest.raises(ValueError, match="The model was fitted with censored"):
            cross_val_score(create_linear_model(), X, Y, scoring=scoring, **options)
    pipeline = make_pipeline(create_linear_model()).fit(X[:200], Y[:200], multitaskcopula__censored=censored[:200])
    assert pipeline.score(X, Y) > 0.3
