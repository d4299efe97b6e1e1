"""Censoring in the scorers, and the splits, pipelines and standard errors of `compare`.

Most tests use a model with a known predictive distribution, so SciPy gives the expected scores and nothing is compiled.
"""

import functools
import inspect
import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import integrate, sparse, stats
from sklearn import config_context
from sklearn import model_selection as selection
from sklearn.inspection import permutation_importance
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import copula_ppl as cp
from copula_ppl._data.observations import read_outputs
from copula_ppl._data.tables import read_frame

ROW_COUNT = 120
RNG = np.random.default_rng(5)
X = RNG.normal(size=(ROW_COUNT, 1))
LATENT = X[:, 0] + RNG.normal(size=ROW_COUNT)
LOWER_LIMIT = -0.5
Y = np.maximum(LATENT, LOWER_LIMIT)
CENSORED = -(LATENT <= LOWER_LIMIT).astype(int)
GROUPS = RNG.permutation(np.arange(ROW_COUNT) % 12)
EXACT_SCORES = stats.norm.logpdf(LATENT - X[:, 0])
CENSORED_SCORES = np.where(CENSORED, stats.norm.logcdf(Y - X[:, 0]), EXACT_SCORES)


class NormalPrediction:
    """Independent unit normals around the (row, 1) `means`."""

    def __init__(self, means):
        self.means = means

    def marginal_log_prob(self, Y, censored=None):
        residuals = read_frame(Y, "Y")[0].to_numpy(float) - self.means
        codes = 0 if censored is None else np.reshape(censored, residuals.shape)
        return np.where(codes, stats.norm.logcdf(-codes * residuals), stats.norm.logpdf(residuals))

    def log_prob(self, Y, censored=None):
        return self.marginal_log_prob(Y, censored).sum(1)

    def sample(self, num_draws, rng):
        return rng.normal(self.means, size=(num_draws, *self.means.shape))


class KnownModel(cp.MultiTaskCopula):
    """Predicts a unit normal around the first feature, whatever it is fitted on."""

    def fit(self, X, Y, *, censored=None, groups=None):
        self.outputs_ = read_outputs(Y, censored, groups)
        self._dataset = SimpleNamespace(outputs=self.outputs_)
        return self

    def predict_dist(self, X=None):
        return NormalPrediction(read_frame(X, "X")[0].to_numpy(float)[:, :1])


def create_nested_pipeline(model):
    return make_pipeline(FunctionTransformer(), make_pipeline(FunctionTransformer(), model))


def test_routing_passes_censored_to_both_scorers_of_a_search_over_a_pipeline():
    scoring = {"log": cp.joint_log_score, "energy": cp.neg_energy_score}
    with config_context(enable_metadata_routing=True):
        pipeline = create_nested_pipeline(KnownModel().set_fit_request(censored=True))
        search = selection.GridSearchCV(pipeline, {}, scoring=scoring, refit="log", cv=3, error_score="raise")
        search = pickle.loads(pickle.dumps(search)).fit(X, Y, censored=CENSORED)
        assert search.score(X, Y, censored=CENSORED) == pytest.approx(CENSORED_SCORES.mean())
    assert search.best_score_ == pytest.approx(CENSORED_SCORES.mean())
    # In one dimension, the score is the integral of the Brier score over the uncensored range.
    thresholds = np.linspace(LOWER_LIMIT, 9, 2000)[:, None]
    brier_scores = (stats.norm.cdf(thresholds - X[:, 0]) - (thresholds >= Y)) ** 2
    expected = -integrate.trapezoid(brier_scores.mean(1), thresholds[:, 0]) / Y.std()
    assert search.cv_results_["mean_test_energy"][0] == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("scorer", [cp.joint_log_score, cp.neg_energy_score])
@pytest.mark.parametrize("is_routing_enabled", [False, True])
def test_a_scorer_that_does_not_receive_censored_raises(scorer, is_routing_enabled):
    with config_context(enable_metadata_routing=is_routing_enabled):
        model = KnownModel().set_fit_request(censored=True) if is_routing_enabled else KnownModel()
        scoring = {"score": functools.partial(scorer) if is_routing_enabled else scorer}
        with pytest.raises(ValueError, match="enable_metadata_routing=True"):
            selection.cross_validate(model, X, Y, scoring=scoring, params={"censored": CENSORED}, error_score="raise")


def test_exact_values_can_be_scored_under_a_model_that_was_fitted_with_censored():
    model = KnownModel().fit(X, Y, censored=CENSORED)
    assert cp.joint_log_score(model, X, LATENT) == pytest.approx(EXACT_SCORES.mean())
    assert cp.neg_energy_score(model, X, LATENT) == cp.neg_energy_score(model, X, LATENT, censored=0)
    scoring = functools.partial(cp.joint_log_score, censored=0)
    assert permutation_importance(model, X, LATENT, scoring=scoring, random_state=0).importances_mean[0] > 0.5
    assert list(inspect.signature(cp.joint_log_score).parameters) == ["estimator", "X", "y", "censored"]


def test_the_energy_score_raises_for_limits_that_differ_by_row():
    limits = np.random.default_rng(0).normal(size=ROW_COUNT)
    model = KnownModel().fit(X, LATENT)
    with pytest.raises(ValueError, match=r"censored has limits that vary.*cp\.joint_log_score"):
        cp.neg_energy_score(model, X, np.minimum(LATENT, limits), censored=(limits < LATENT).astype(int))


@pytest.mark.parametrize("is_routing_enabled", [False, True])
def test_compare_passes_censored_and_groups_through_nested_pipelines(is_routing_enabled):
    class CheckingModel(KnownModel):
        def fit(self, X, Y, *, censored=None, groups=None):
            assert set(np.unique(groups, return_counts=True)[1]) == {10}
            np.testing.assert_array_equal(censored[:, 0] < 0, Y == LOWER_LIMIT)
            return super().fit(X, Y, censored=censored, groups=groups)

    models = {"pipeline": create_nested_pipeline(CheckingModel()), "model": CheckingModel()}
    with config_context(enable_metadata_routing=is_routing_enabled):
        table = cp.compare(models, X, Y, cv=2, groups=GROUPS, censored=CENSORED)
    np.testing.assert_allclose(table.log_score, CENSORED_SCORES.mean())
    assert not models["model"].get_metadata_routing().consumes("fit", ["censored", "groups"])


class FeatureSplitter:
    def split(self, X, y, groups=None):
        assert y.ndim == 1
        yield X[:, 0] < 1, X[:, 0] >= 1


@pytest.mark.parametrize(
    ("splitter", "groups"),
    [
        (selection.TimeSeriesSplit(3), None),
        (selection.ShuffleSplit(4, test_size=0.4, random_state=0), None),
        (selection.GroupShuffleSplit(2, random_state=0), GROUPS),
        (FeatureSplitter(), None),
    ],
)
def test_a_splitter_and_its_splits_give_the_mean_over_the_held_out_predictions(splitter, groups):
    splits = list(splitter.split(X, LATENT, groups))
    expected = np.concatenate([EXACT_SCORES[test] for _, test in splits]).mean()
    for cv in (splitter, splits, iter(splits)):
        table = cp.compare({"model": KnownModel()}, X, LATENT, cv=cv, groups=groups)
        assert table.log_score.item() == pytest.approx(expected)


def test_a_stratified_splitter_stratifies_by_the_binary_outputs():
    outputs = np.c_[LATENT, LATENT > 1]
    splitter = selection.StratifiedShuffleSplit(2, random_state=0)
    actual, expected = (
        cp.compare({"model": KnownModel()}, X, outputs, cv=cv) for cv in (splitter, splitter.split(X, LATENT > 1))
    )
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize(
    ("features", "convert"),
    [
        (sparse.coo_array(X), lambda table: table.toarray()),
        (pl.DataFrame({"a": X[:, 0]}), lambda table: table.select(pl.col("a"))),
        ({"a": X[:, 0]}, lambda table: table[["a"]]),
        (list(map(str, X[:, 0])), lambda table: [float(value) for value in table]),
    ],
)
def test_a_pipeline_receives_the_features_in_their_own_type(features, convert):
    table = cp.compare({"model": make_pipeline(FunctionTransformer(convert), KnownModel())}, features, LATENT)
    assert table.log_score.item() == pytest.approx(EXACT_SCORES.mean())


def test_standard_errors_count_each_tested_row_once():
    def estimate_error(cv, groups=None):
        return cp.compare({"model": KnownModel()}, X, LATENT, cv=cv, groups=groups).error.item()

    holdout = (np.arange(110), np.arange(110, 120))
    assert estimate_error([holdout]) == pytest.approx(stats.sem(EXACT_SCORES[110:]))
    assert estimate_error([holdout] * 4) == pytest.approx(stats.sem(EXACT_SCORES[110:]))
    assert estimate_error(selection.RepeatedKFold(n_splits=2, n_repeats=3)) == pytest.approx(estimate_error(2))
    assert estimate_error(3, GROUPS) == pytest.approx(stats.sem(np.bincount(GROUPS, EXACT_SCORES) / 10))
    assert np.isnan(estimate_error([(GROUPS > 0, GROUPS == 0)], GROUPS))


@pytest.mark.parametrize(
    ("cv", "message"),
    [
        ("five", "cv must be an integer, a splitter or"),
        (2.5, "cv must be an integer, a splitter or"),
        ([], "cv has no splits"),
        ([1, 2], r"Split 0 of cv must be a \(train, test\) pair"),
        ([([0, 1], [ROW_COUNT])], "Split 0 of cv must hold two non-empty sets"),
        ([([0, 1], [2]), ([0, 1], [])], "Split 1 of cv must hold two non-empty sets"),
        ([([0, 1, 2], [2, 3])], "row 2 in both"),
        (selection.GroupKFold(2), "cv=GroupKFold.*groups"),
        (selection.StratifiedKFold(2), "cv is a stratified splitter"),
    ],
)
def test_invalid_cv_raises(cv, message):
    with pytest.raises(ValueError, match=message):
        cp.compare({"model": KnownModel()}, X, LATENT, cv=cv)
