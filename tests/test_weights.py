"""Frequency weights, against statsmodels and against fits to the expanded table."""

import pickle

import arviz as az
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st

import copula_ppl as cp
from copula_ppl._data.expansion import MAX_EXPANDED_ROWS, resample_row_indices
from copula_ppl._data.tables import Table, TableSchema
from copula_ppl._data.weights import split_weights

COVARIANCE = np.array([[1, 0.6], [0.6, 1]])


def create_linear_model(dependence=None, **options):
    marginals = cp.Linear("normal", scale="constant")
    return cp.MultiTaskCopula(marginals, dependence or cp.StaticGraph(tails="gaussian"), **options)


def get_draws(model, name):
    draws = model.to_arviz().posterior[name].to_numpy()
    return draws.reshape(-1, *draws.shape[2:])


def aggregate_rows(X, Y):
    """Return the distinct rows, sorted by their values, and their counts."""
    counts = pd.concat([X, Y], axis=1).value_counts(dropna=False).sort_index()
    table = counts.index.to_frame(index=False)
    return table[X.columns], table[Y.columns], counts.to_numpy()


@pytest.fixture(scope="module")
def weighted_data():
    """Continuous rows whose weights depend on the errors, so that ignoring them changes both stages."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((200, 2))
    errors = rng.standard_normal((200, 2))
    weights = 1 + 6 * (errors.prod(1) > 0) + 4 * (errors[:, 0] * X[:, 0] > 0)
    return X, X + errors, weights


def check_least_squares(model, X, Y, weights, draws=None):
    draws = get_draws(model, "coef") if draws is None else draws
    residuals = np.empty(Y.shape)
    for task in range(2):
        expected = sm.GLM(Y[:, task], sm.add_constant(X), freq_weights=weights).fit()
        residuals[:, task] = expected.resid_response
        np.testing.assert_allclose(draws[..., task].mean(0), expected.params[1:], atol=0.4 * expected.bse.max())
        np.testing.assert_allclose(draws[..., task].std(0), expected.bse[1:], rtol=0.25)
    covariance = np.cov(residuals.T, fweights=weights)
    correlation = covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])
    edge = model.edges().iloc[0]
    assert edge.partial_correlation == pytest.approx(correlation, abs=0.03)
    return edge, correlation


@pytest.mark.parametrize("factor", [1, 10])
def test_weights_agree_with_statsmodels_in_both_stages(weighted_data, factor):
    X, Y, weights = weighted_data
    model = create_linear_model().fit(X, Y, sample_weight=factor * weights)
    edge, correlation = check_least_squares(model, X, Y, factor * weights)
    standard_error = (1 - correlation**2) / np.sqrt(factor * weights.sum())
    assert edge.upper - edge.lower == pytest.approx(2 * 1.645 * standard_error, rel=0.4)
    assert (model.summary().tasks["observed"] == factor * weights.sum()).all()


def test_large_weights_are_not_expanded(weighted_data):
    X, Y, weights = weighted_data
    weights = weights * 100_000
    model = create_linear_model().fit(X, Y, sample_weight=weights)
    assert model.converged_
    assert len(model.marginals_.log_scores) == len(Y)
    with pytest.warns(UserWarning, match="no group log_likelihood"):
        check_least_squares(model, X, Y, weights)
    with pytest.raises(ValueError, match="sample_weight sums to"):
        cp.MultiTaskCopula(cp.Stack()).fit(X, Y, sample_weight=weights)
    with pytest.raises(ValueError, match="sample_weight repeats rows"):
        cp.MultiTaskCopula(cp.GaussianProcess()).fit(X, Y, sample_weight=weighted_data[2])


def test_zero_weights_drop_rows_before_validation(weighted_data):
    X, Y, weights = weighted_data
    expected = create_linear_model().fit(X, Y, sample_weight=weights)
    model = create_linear_model().fit(np.r_[[[np.inf, 0]], X], np.r_[[[1e9, 0]], Y], sample_weight=[0, *weights])
    np.testing.assert_array_equal(model.predict(X), expected.predict(X))
    assert model.task_names_ == expected.task_names_


def test_weights_survive_warm_starts_and_files(weighted_data, tmp_path):
    X, Y, weights = weighted_data
    model = create_linear_model(warm_start=True).fit(X[:190], Y[:190], sample_weight=weights[:190])
    assert model.fit(X, Y, sample_weight=weights).warm_started_
    check_least_squares(model, X, Y, weights)
    model.save(tmp_path / "model.nc")
    for loaded in (cp.load(tmp_path / "model.nc"), pickle.loads(pickle.dumps(model))):
        pd.testing.assert_frame_equal(loaded.summary().tasks, model.summary().tasks)
    assert not model.fit(X, Y, sample_weight=weights[::-1]).warm_started_


@pytest.mark.parametrize("weight", [-1, np.nan, 0.5, np.inf, "one", 1e15])
def test_an_invalid_weight_is_an_error(weighted_data, weight):
    X, Y, weights = weighted_data
    with pytest.raises(ValueError, match="sample_weight"):
        create_linear_model().fit(X, Y, sample_weight=[weight, *weights[1:]])


@given(st.lists(st.integers(1, 10**5), min_size=2, max_size=30))
def test_resampling_and_folds_preserve_the_weights(counts):
    weights = np.array(counts, float)
    table = Table(np.empty((len(weights), 0)), TableSchema((), (), False), weights=weights)
    expected = weights * min(MAX_EXPANDED_ROWS / weights.sum(), 1)
    assert (np.abs(np.bincount(resample_row_indices(table), minlength=len(weights)) - expected) < 1).all()
    folds = np.arange(len(weights)) % 5
    fold_counts = split_weights(table, folds)
    np.testing.assert_array_equal(fold_counts.sum(0), weights)
    assert (fold_counts[folds, np.arange(len(weights))] >= 1).all()


@pytest.mark.slow
def test_a_contingency_table_agrees_with_its_observations():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"dose": rng.integers(3, size=1500).astype(float)})
    latent = rng.multivariate_normal([0, 0], COVARIANCE, 1500) + 0.5 * X.to_numpy()
    Y = pd.DataFrame({"cured": latent[:, 0] > 0.5, "grade": np.digitize(latent[:, 1], [-0.5, 0.5, 1.5])}, dtype=float)
    distinct_X, distinct_Y, counts = aggregate_rows(X, Y)
    expected = cp.MultiTaskCopula().fit(X, Y)
    model = cp.MultiTaskCopula().fit(distinct_X, distinct_Y, sample_weight=counts)
    assert model.families_ == expected.families_
    np.testing.assert_allclose(model.predict(X[:9]), expected.predict(X[:9]), atol=0.02)
    pd.testing.assert_frame_equal(model.summary().tasks, expected.summary().tasks, atol=0.005)
    assert model.summary().dependence_gain == pytest.approx(expected.summary().dependence_gain, abs=0.005)
    pd.testing.assert_frame_equal(model.edges(), expected.edges(), atol=0.025)
    assert az.loo(model.to_arviz()).elpd == pytest.approx(az.loo(expected.to_arviz()).elpd, abs=3)


@pytest.mark.slow
def test_weights_under_map(weighted_data):
    X, Y, weights = weighted_data
    model = create_linear_model(inference="map").fit(X, Y, sample_weight=100 * weights)
    expected = sm.WLS(Y, sm.add_constant(X), weights).fit().params[1:]
    with pytest.warns(UserWarning, match="no group log_likelihood"):
        np.testing.assert_allclose(get_draws(model, "coef")[0], expected, atol=0.01)


@pytest.mark.slow
def test_weights_in_a_users_model_with_lkj_and_nuts(weighted_data):
    def sample_marginals(X):
        coef = numpyro.sample("coef", dist.Normal(0, 5).expand([3, 2]).to_event(2))
        scale = numpyro.sample("scale", dist.HalfNormal(2).expand([2]).to_event(1))
        numpyro.sample("Y", dist.Normal(coef[0] + X @ coef[1:], scale))

    X, Y, weights = weighted_data
    inference = cp.NUTS(num_warmup=200, num_samples=400, num_chains=2)
    model = cp.MultiTaskCopula(sample_marginals, cp.LKJ(), inference).fit(X, Y, sample_weight=weights)
    check_least_squares(model, X, Y, weights, get_draws(model, "coef")[:, 1:])


@pytest.mark.slow
def test_the_default_does_not_memorise_weighted_rows():
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (1300, 2))
    Y = 2 * np.sin(2 * X) + rng.multivariate_normal([0, 0], COVARIANCE, 1300)
    model = cp.MultiTaskCopula().fit(X[:300], Y[:300], sample_weight=rng.integers(1, 6, 300))
    assert model.findings_["choice"] == "stack"
    joint = model.predict_dist(X[300:])
    lower, upper = joint.quantile([0.05, 0.95])
    assert 0.85 < np.mean((lower < Y[300:]) & (Y[300:] < upper)) < 0.95
    assert np.mean(joint.log_prob(Y[300:]) - joint.marginal_log_prob(Y[300:]).sum(1)) > 0.15
