"""The contract of every dependence model."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from copula_ppl._data.tables import read_table
from copula_ppl.dependence import Independent, SpaGraphR, StaticGraph, as_dependence

TASK_COUNT = 6
MODELS = {
    "static": StaticGraph(),
    "default": SpaGraphR(random_state=0),
    "never static": SpaGraphR(shrinkage=0.0, num_seeds=8, num_layers=1, support=1.0, random_state=0),
}


def simulate_scores(row_count=120, task_count=TASK_COUNT, correlation=0.5):
    rng = np.random.default_rng(0)
    Z = np.sqrt(correlation) * rng.normal(size=(row_count, 1)) + np.sqrt(1 - correlation) * rng.normal(
        size=(row_count, task_count)
    )
    return rng.normal(size=(row_count, 3)), Z


X, Z = simulate_scores()
EDGE_CASES = {
    "more tasks than rows": simulate_scores(row_count=4),
    "one row": simulate_scores(row_count=1),
    "one task": simulate_scores(task_count=1),
    "correlation of 0.999": simulate_scores(correlation=0.999),
    "duplicated rows": (np.tile(X[:5], (20, 1)), np.tile(Z[:5], (20, 1))),
    "constant features": (np.ones_like(X), Z),
    "a copied task": (X, np.c_[Z[:, :-1], Z[:, 0]]),
    "a task of zeros": (X, np.c_[Z[:, :-1], np.zeros(len(Z))]),
    "an outlier score": (X, np.r_[Z[:-1], [[40.0, -40, 0, 0, 0, 0]]]),
}


CASE_MARKS = {"a copied task": pytest.mark.filterwarnings("ignore:The graphical lasso did not converge")}


@pytest.mark.parametrize("case", [pytest.param(case, marks=CASE_MARKS.get(case, ())) for case in EDGE_CASES])
@pytest.mark.parametrize("name", MODELS)
def test_every_precision_is_valid(name, case):
    features, scores = EDGE_CASES[case]
    model = as_dependence(MODELS[name]).fit(features, scores)
    inputs = np.r_[X[:4], 1e12 * X[:4]]
    precision = model.precision(inputs)
    correlation = model.correlation(inputs)
    assert np.linalg.eigvalsh(precision).min() > 0
    np.testing.assert_array_equal(precision, precision.mT)
    np.testing.assert_allclose(np.linalg.inv(precision), correlation, atol=1e-7)
    np.testing.assert_array_equal(np.einsum("rii->ri", correlation), 1.0)
    if name != "default":
        edges = model.edge_summary(inputs)
        assert (np.diff([edges.lower, edges.partial_correlation, edges.upper], axis=0) >= 0).all()
        assert (np.abs(edges) <= 1).all()
    if case == "correlation of 0.999":
        assert correlation.min() > 0.99
    if case == "an outlier score" and name != "never static":
        assert correlation[:, 0, 1].min() > 0


@pytest.mark.parametrize("name", MODELS)
def test_density_samples_and_tau_describe_one_copula(name, x64):
    model = pickle.loads(pickle.dumps(as_dependence(MODELS[name]).fit(X, Z)))
    correlation = model.correlation(X[:3])
    joint_log_density = [
        stats.multivariate_normal(cov=matrix).logpdf(z) for matrix, z in zip(correlation, Z, strict=False)
    ]
    np.testing.assert_allclose(
        model.log_density(X[:3], Z[:3]), joint_log_density - stats.norm.logpdf(Z[:3]).sum(1), rtol=1e-9
    )

    copula = jax.jit(lambda tree: tree)(model.copula(X[:3]))
    draws = copula.sample(np.random.default_rng(0), 10_000)[:, 2]
    np.testing.assert_allclose(np.cov(draws.T), correlation[2], atol=0.05)
    assert copula.kendall_tau()[2, 0, 1] == pytest.approx(stats.kendalltau(*draws.T[:2]).statistic, abs=0.02)


@pytest.mark.parametrize("name", MODELS)
def test_forbidden_pairs_have_no_edge(name):
    model = as_dependence(MODELS[name]).set_params(forbidden=[("a", "b"), ("f", "c")])
    precision = model.fit(X, pd.DataFrame(Z, columns=list("abcdef"))).precision(X)
    assert not precision[:, [0, 1, 2, 5], [1, 0, 5, 2]].any()


def test_independence_copula_has_zero_log_density():
    np.testing.assert_array_equal(Independent().fit(X, Z).log_density(X, Z), 0.0)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (StaticGraph(penalty=-1), "penalty"),
        (StaticGraph(forbidden=[("z0", "height")]), "forbidden names 'height'"),
        (StaticGraph(forbidden=("z0", "z1")), "forbidden must be a list of pairs"),
        (SpaGraphR(forbidden=[(1, 1)]), "itself"),
        (SpaGraphR(bandwidth=0), "bandwidth"),
        (SpaGraphR(num_seeds=0), "num_seeds"),
        (SpaGraphR(num_layers=1.5), "num_layers"),
        (SpaGraphR(num_layers=50), "num_layers"),
        (SpaGraphR(step=1.0), "step"),
        (SpaGraphR(shrinkage=1.5), "shrinkage"),
        (SpaGraphR(threshold=np.nan), "threshold"),
        (SpaGraphR(feature_weights=[1, -1, 0]), "feature_weights"),
    ],
)
def test_invalid_parameters_raise_in_check_and_in_fit(model, message):
    with pytest.raises(ValueError, match=message):
        model.check(read_table(Z, "Z").columns)
    with pytest.raises(ValueError, match=message):
        model.fit(X, Z)


def test_invalid_tables_raise_with_their_names():
    with pytest.raises(ValueError, match="X has 5 rows, but Z has 120"):
        StaticGraph().fit(X[:5], Z)
    with pytest.raises(ValueError, match="'z0' of Z has an infinite value"):
        StaticGraph().fit(X, Z * np.inf)
    with pytest.raises(ValueError, match="feature_weights has 2 entries"):
        SpaGraphR(feature_weights=[1, 1]).fit(X, Z)
    with pytest.raises(ValueError, match="feature_weights names 'age'"):
        SpaGraphR(feature_weights={"age": 1}).fit(X, Z)


def test_as_dependence():
    assert isinstance(as_dependence("auto"), SpaGraphR)
    copy = as_dependence(StaticGraph(penalty=0.1).fit(X, Z))
    assert copy.penalty == 0.1
    assert not hasattr(copy, "precision_")
    for value in ("gaussian", None, StaticGraph):
        with pytest.raises(ValueError, match="dependence must be"):
            as_dependence(value)
