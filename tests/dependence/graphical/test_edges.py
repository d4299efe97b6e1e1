import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import copula_ppl as cp
from copula_ppl._data.observations import read_outputs
from copula_ppl._diagnostics.edges import replicate_scores

ROW_COUNT = 120
FEATURE_COUNT = 40
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROW_COUNT, FEATURE_COUNT))
NOISE = RNG.multivariate_normal(np.zeros(3), [[1, 0.7, 0], [0.7, 1, 0], [0, 0, 1]], ROW_COUNT)
Y = pd.DataFrame(X @ RNG.normal(size=(FEATURE_COUNT, 3)) + NOISE, columns=["a", "b", "c"])


@pytest.fixture(scope="module")
def model():
    return cp.MultiTaskCopula(cp.Linear("normal", scale="constant"), cp.StaticGraph()).fit(X, Y)


@pytest.mark.slow
def test_the_table_finds_the_edge_among_many_features(model):
    table = model.edges(level=0.99)
    assert list(table) == ["task_a", "task_b", "partial_correlation", "lower", "upper", "frequency"]
    assert list(table.task_a + table.task_b) == ["ab", "ac", "bc"]
    assert ((table.lower < [0.7, 0, 0]) & (table.upper > [0.7, 0, 0])).all()
    assert table.frequency[0] > 0.95
    assert table.frequency[1:].mean() < 0.3
    assert (model.edges(level=0.5).upper < table.upper).all()


def test_the_table_has_one_row_for_each_input_and_pair(model):
    table = model.edges(X[:2])
    precision = model.predict_dist(X[:2]).precision()[1]
    assert list(table.row) == [0, 0, 0, 1, 1, 1]
    assert table.partial_correlation[3] == pytest.approx(-precision[0, 1] / np.sqrt(precision[0, 0] * precision[1, 1]))


@pytest.mark.slow
def test_the_same_seed_gives_the_same_table(model):
    refitted_model = clone(model).fit(X, Y)
    refitted_model.dependence_.edge_probability(X[:1])
    pd.testing.assert_frame_equal(refitted_model.edges(), model.edges())


def test_replicates_are_centred_on_the_out_of_sample_scores(model):
    scores, upper = replicate_scores(model.marginals_, read_outputs(Y), np.arange(ROW_COUNT), 100, RNG)
    np.testing.assert_array_equal(scores, upper)
    np.testing.assert_allclose(np.median(scores, axis=0), model.marginals_.scores.lower, atol=1e-9)
    # The posterior variance of a fitted value is its leverage, in units of the noise's.
    assert scores.var(0).mean() == pytest.approx(FEATURE_COUNT / ROW_COUNT, rel=0.35)


@pytest.mark.slow
def test_missing_values_and_censoring_widen_the_intervals(model):
    Y_missing = Y.mask(np.random.default_rng(1).random(Y.shape) < 0.2)
    censoring_limit = Y.quantile(0.9)
    table = (
        clone(model)
        .fit(X, Y_missing.clip(upper=censoring_limit, axis=1), censored=(Y_missing > censoring_limit).astype(int))
        .edges()
    )
    exact_table = model.edges()
    assert table.partial_correlation[0] > 0.15
    assert (table.upper - table.lower).mean() > (exact_table.upper - exact_table.lower).mean()


@pytest.mark.slow
def test_independent_tasks_have_no_edges(model):
    assert not clone(model).set_params(dependence=cp.Independent()).fit(X, Y).edges().iloc[:, 2:].to_numpy().any()


def test_invalid_arguments_raise_errors(model):
    with pytest.raises(ValueError, match="level"):
        model.edges(level=90)
    with pytest.raises(ValueError, match="X has 2 features"):
        model.edges(X[:, :2])
    with pytest.raises(NotFittedError):
        cp.MultiTaskCopula().edges()
