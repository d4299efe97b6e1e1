"""A warm start reuses the settings that an earlier fit tuned."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from copula_ppl.dependence import Independent, SpaGraphR, StaticGraph

TASK_COUNT = 6
ROW_COUNT = 600


def simulate_chain(df=np.inf, sign=1):
    """Return a chain of tasks whose correlation follows the first feature and a level of the last."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(-1, 1, (ROW_COUNT, 2)), columns=["a", "b"]).assign(
        site=rng.choice(list("pqr"), ROW_COUNT)
    )
    correlation = sign * (0.4 * X.a + np.where(X.site == "q", 0.4, -0.4)).to_numpy()
    Z = rng.normal(size=(ROW_COUNT, TASK_COUNT))
    for i in range(1, TASK_COUNT):
        Z[:, i] = correlation * Z[:, i - 1] + np.sqrt(1 - correlation**2) * Z[:, i]
    if df < np.inf:
        Z = stats.norm.ppf(stats.t.cdf(Z / np.sqrt(rng.chisquare(df, (ROW_COUNT, 1)) / df), df))
    return X, Z


@pytest.fixture(scope="module")
def cold_model():
    return SpaGraphR(random_state=0).fit(*simulate_chain(df=4))


def test_the_same_rows_give_the_same_graph(cold_model):
    X, Z = simulate_chain(df=4)
    warm_model = SpaGraphR().fit(X, Z, like=cold_model)
    assert (warm_model.settings_, warm_model.static_settings_, warm_model.df_) == (
        cold_model.settings_,
        cold_model.static_settings_,
        cold_model.df_,
    )
    assert cold_model.df_ < 8
    np.testing.assert_array_equal(warm_model.feature_weights_, cold_model.feature_weights_)
    np.testing.assert_allclose(warm_model.correlation(X), cold_model.correlation(X), atol=0.005)


@pytest.mark.parametrize("has_missing", [False, True])
def test_the_graph_comes_from_the_new_rows(cold_model, has_missing):
    X, Z = simulate_chain(df=4, sign=-1)
    Z[::5, 2] = np.nan if has_missing else Z[::5, 2]
    warm_model = SpaGraphR(random_state=0).fit(X, Z, like=cold_model)
    assert warm_model.df_ == cold_model.df_
    assert np.abs(warm_model.correlation(X) + cold_model.correlation(X))[:, 0, 1].mean() < 0.08


def test_a_static_graph_refits_itself():
    X, Z = simulate_chain()
    model = StaticGraph(tails="gaussian").fit(X, Z)
    precision = model.precision_
    settings = model.settings_
    assert model.fit(X[:40], Z[:40], like=model).settings_ == settings
    np.testing.assert_array_equal(model.fit(X, Z, like=model).precision_, precision)


def test_an_incompatible_warm_start_raises_an_error(cold_model):
    X, Z = simulate_chain()
    for model, warm_start_from, features, message in [
        (SpaGraphR(), SpaGraphR(), X, "like must be a fitted SpaGraphR"),
        (StaticGraph(), cold_model, X, "like must be a fitted StaticGraph"),
        (SpaGraphR(step=0.1), cold_model, X, "like has step=None"),
        (SpaGraphR(), cold_model, X[["b", "a", "site"]], "other columns or levels than those of X"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(features, Z, like=warm_start_from)
    Independent().fit(X, Z, like=Independent().fit(X, Z))
