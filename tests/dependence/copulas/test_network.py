"""`cp.CopulaNetwork`, and its structure search."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special, stats

import copula_ppl as cp
from copula_ppl.dependence.networks._gaussian_network import compute_network_matrices, fit_weights
from copula_ppl.dependence.networks._structure_search import _compute_bge_score

NAMES = list("abcde")
PARENTS = {"a": [], "b": [], "c": ["a", "b"], "d": ["c"], "e": []}
WEIGHTS = np.zeros((5, 5))
WEIGHTS[[0, 1, 2], [2, 2, 3]] = 0.8, -0.7, 1.0


def simulate_scores(weights, row_count, rng):
    """Sample structural equations with (..., parent, child) upper triangular weights, scaled to unit variance."""
    mixing = np.linalg.inv(np.eye(weights.shape[-1]) - weights)
    z = (rng.normal(size=(row_count, 1, weights.shape[-1])) @ mixing)[:, 0]
    return z / np.linalg.norm(mixing, axis=-2)


def get_skeleton(parents):
    return {frozenset((child, parent)) for child, parent_names in parents.items() for parent in parent_names}


@given(arrays(float, (5, 5), elements=st.floats(-3, 3)), st.permutations(range(5)))
def test_any_weights_give_a_correlation_whose_regressions_return_them(values, order):
    weights = np.triu(values, 1)[np.ix_(order, order)]
    precision, correlation = compute_network_matrices(weights)
    np.testing.assert_allclose(precision @ correlation, np.eye(5), atol=1e-8)
    np.testing.assert_allclose(correlation.diagonal(), 1)
    np.testing.assert_allclose(fit_weights(correlation, weights != 0), weights, atol=1e-7)


def test_the_score_is_a_ratio_of_wishart_marginal_likelihoods_and_its_changes_are_exact():
    z = simulate_scores(WEIGHTS, 40, np.random.default_rng(0))
    scatter = z.T @ z + 3 * np.eye(5)

    def compute_log_marginal_likelihood(tasks):
        size = len(tasks)
        df = 4 + len(tasks)
        gammas = special.multigammaln((df + 40) / 2, size) - special.multigammaln(df / 2, size)
        return gammas + df * size / 2 * np.log(3) - (df + 40) / 2 * np.linalg.slogdet(scatter[np.ix_(tasks, tasks)])[1]

    parents = np.array([True, False, False, True, False])
    score, change = _compute_bge_score(scatter, 40, parents, 2)
    for task in (0, 1, 3, 4):
        toggled_mask = parents ^ (np.arange(5) == task)
        assert change[task] == pytest.approx(_compute_bge_score(scatter, 40, toggled_mask, 2)[0] - score)
        parent_indices = list(np.flatnonzero(toggled_mask))
        expected = (
            compute_log_marginal_likelihood([*parent_indices, 2])
            - compute_log_marginal_likelihood(parent_indices)
            - compute_log_marginal_likelihood([0, 3, 2])
            + compute_log_marginal_likelihood([0, 3])
        )
        assert change[task] == pytest.approx(expected)


def test_learns_a_collider_and_gives_the_dense_density():
    rng = np.random.default_rng(0)
    Z = pd.DataFrame(simulate_scores(WEIGHTS, 2000, rng), columns=NAMES)
    model = pickle.loads(pickle.dumps(cp.CopulaNetwork().fit(None, Z)))
    assert (model.parents_, model.group_parents_, model.sharing_) == (PARENTS, {}, None)
    correlation = model.correlation()[0]
    np.testing.assert_allclose(correlation, np.corrcoef(simulate_scores(WEIGHTS, 50_000, rng).T), atol=0.04)
    expected = stats.multivariate_normal(cov=correlation).logpdf(Z[:8]) - stats.norm.logpdf(Z[:8]).sum(1)
    np.testing.assert_allclose(model.log_density(None, Z[:8]), expected, atol=1e-8)
    fixed_model = cp.CopulaNetwork({"c": ["a", "b"], "d": "c"}).fit(None, Z)
    pd.testing.assert_frame_equal(fixed_model.summary(), model.summary())


@pytest.mark.parametrize("is_discrete", [False, True])
def test_finds_an_edge_whose_weight_averages_zero(is_discrete):
    rng = np.random.default_rng(1)
    X = rng.uniform(-1, 1, (1500, 3))
    weights = np.tile(WEIGHTS, (1500, 1, 1))
    weights[:, 0, 4] = 1.2 * X[:, 1]
    lower = upper = simulate_scores(weights, 1500, rng)
    if is_discrete:
        lower = np.floor(lower)
        lower[::4, 1] = np.nan
        upper = lower + 1
    model = cp.CopulaNetwork(random_state=0).fit(X, pd.DataFrame(lower, columns=NAMES), upper)
    assert get_skeleton(model.parents_) == get_skeleton(PARENTS | {"e": ["a"]})
    assert model.summary()["varies"].sum() == 1
    correlation = model.correlation(X[:200])
    assert np.abs(correlation[:, 0, 4] - np.sin(np.arctan(weights[:200, 0, 4]))).mean() < 0.07
    assert correlation[0, 2, 3] == pytest.approx(0.825, abs=0.03)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1]])
def test_an_edge_that_varies_makes_no_false_collider(order):
    rng = np.random.default_rng(3)
    X = rng.uniform(-1, 1, (600, 1))
    weights = np.tile(np.eye(4, k=1), (600, 1, 1))
    weights[:, 1, 2] = 1.5 * X[:, 0]
    model = cp.CopulaNetwork().fit(X, simulate_scores(weights, 600, rng)[:, order])
    assert sorted(map(len, model.parents_.values())) == [0, 1, 1, 1]


def test_groups_keep_their_differences_and_a_new_one_is_pooled():
    rng = np.random.default_rng(2)
    south_weights = WEIGHTS.copy()
    south_weights[3, 4] = 0.6
    Z = pd.DataFrame(np.vstack([simulate_scores(w, 400, rng) for w in (WEIGHTS, south_weights)]), columns=NAMES)
    X = pd.DataFrame({"site": np.repeat(["north", "south"], 400)})
    model = cp.CopulaNetwork(by="site").fit(X, Z)
    assert model.group_parents_ == {"north": PARENTS, "south": PARENTS | {"e": ["d"]}}
    assert model.summary()["group"].value_counts().to_dict() == {"north": 3, "south": 4}
    X_new = pd.DataFrame({"site": ["south", "east", "north"]})
    south, east, north = model.correlation(X_new)
    assert north[3, 4] == 0 < east[3, 4] < south[3, 4]
    np.testing.assert_allclose(east, cp.CopulaNetwork().fit(None, Z).correlation()[0])
    assert model.summary(X_new)["row"].value_counts()[2] == 3
    numeric_model = cp.CopulaNetwork({"e": "d"}, by=0).fit(np.repeat([7, 3], 400), Z)
    assert list(numeric_model.group_parents_) == [3, 7]
    np.testing.assert_allclose(numeric_model.correlation([3, 7])[:, 3, 4], [south[3, 4], 0], atol=0.08)


def test_related_networks_are_learnt_better_together():
    errors = np.zeros(2)
    pairs = np.array(list(itertools.combinations(range(8), 2)))
    for seed in range(12):
        rng = np.random.default_rng(seed)
        weights = np.zeros((8, 8))
        weights[tuple(rng.permutation(pairs)[:8].T)] = rng.uniform(0.25, 0.7, 8) * rng.choice([-1, 1], 8)
        expected_skeleton = {frozenset((f"z{a}", f"z{b}")) for a, b in np.argwhere(weights)}
        samples = [simulate_scores(weights, 100, rng) for _ in range(3)]
        joint_fits = cp.CopulaNetwork(by=0).fit(np.repeat(range(3), 100), np.vstack(samples)).group_parents_.values()
        separate_fits = [cp.CopulaNetwork().fit(None, z).parents_ for z in samples]
        errors += [
            sum(len(get_skeleton(parents) ^ expected_skeleton) for parents in fits)
            for fits in (joint_fits, separate_fits)
        ]
    assert errors[0] < 2 / 3 * errors[1]


@pytest.mark.parametrize("shape", [(30, 1), (2, 3), (30, 2), (6, 12)])
@pytest.mark.parametrize("has_missing", [False, True])
def test_tiny_tables_and_copied_tasks(shape, has_missing):
    z = np.random.default_rng(0).normal(size=shape)
    z[:, -1] = z[:, 0]
    z[0, 0] = np.nan if has_missing else 0
    model = cp.CopulaNetwork(by=0, random_state=0).fit(np.arange(len(z)) == 5, z)
    assert (np.linalg.eigvalsh(model.correlation([0, 1, 2])) > 0).all()


@pytest.mark.parametrize(("by", "message"), [("sight", "by names 'sight'"), ("site", "'site' has missing")])
def test_an_invalid_by_raises_before_the_marginals_are_fitted(by, message):
    def fail_if_called(X):
        pytest.fail("The marginals ran.")

    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": rng.normal(size=60), "site": np.r_[np.nan, np.nan, np.arange(58) % 3]})
    with pytest.raises(ValueError, match=message):
        cp.MultiTaskCopula(fail_if_called, cp.CopulaNetwork(by=by)).fit(X, rng.normal(size=(60, 2)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parents": {"a": ["c"], "b": ["a"], "c": ["b"]}}, "cycle: 'a' -> 'b' -> 'c' -> 'a'"),
        ({"parents": {"a": ["a"]}}, "cycle: 'a' -> 'a'"),
        ({"parents": {"q": []}}, "parents names 'q'"),
        ({"parents": {"a": ["q"]}}, "parents names 'q'"),
        ({"parents": [("a", "b")]}, "must be a dict"),
        ({"by": "site"}, "by names 'site'"),
        ({"by": ["age"]}, "one column"),
        ({"by": "age"}, "column of groups"),
    ],
)
def test_errors_name_the_cause(settings, message):
    with pytest.raises(ValueError, match=message):
        cp.CopulaNetwork(**settings).fit(pd.DataFrame({"age": range(5)}), pd.DataFrame(np.eye(5), columns=NAMES))
