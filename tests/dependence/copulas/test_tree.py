"""Pair copulas, the tree's integrals, and `cp.TreeCopula`."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import pyvinecopulib as pv
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import copula_ppl as cp
from copula_ppl.dependence.networks._pairs import PairCopula
from copula_ppl.dependence.networks._tree import PairCopulaTree

PAIRS = [
    PairCopula("gaussian"),
    PairCopula("student_t", df=2.5),
    PairCopula("student_t", df=11.0),
    PairCopula("frank"),
] + [PairCopula(family, rotation) for family in ("clayton", "gumbel", "joe") for rotation in (0, 90, 180, 270)]
EDGES = ((0, 1), (1, 2), (1, 3))
MIXED = (PairCopula("clayton"), PairCopula("gumbel", 90), PairCopula("student_t", df=4.0))
TAUS = (0.5, -0.4, 0.6)
INF = np.inf


def create_reference(pair, parameter):
    family = getattr(pv.BicopFamily, pair.family.removesuffix("_t"))
    parameters = [[float(parameter)]] + [[pair.df]] * (pair.family == "student_t")
    return pv.Bicop(family=family, rotation=pair.rotation, parameters=np.array(parameters))


def create_tree(row_count, pairs=MIXED, taus=TAUS, edges=EDGES):
    parameters = [
        pair.compute_parameter(np.broadcast_to(tau, row_count)) for pair, tau in zip(pairs, taus, strict=True)
    ]
    return PairCopulaTree(np.stack(parameters, 1), edges, pairs)


def sample_scores(copula, seed=0):
    return copula.sample(np.random.default_rng(seed), 1)[0]


@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_pairs_agree_with_pyvinecopulib(pair):
    u = np.random.default_rng(0).uniform(0.01, 0.99, (200, 2))
    a, b = special.ndtri(u).T
    for tau in (0.1 * pair.sign, 0.6 * pair.sign, -0.4)[: 2 + pair.is_signed]:
        parameter = pair.compute_parameter(np.array(tau))
        reference = create_reference(pair, parameter)
        np.testing.assert_allclose(pair.log_density(a, b, parameter), np.log(reference.pdf(u)), rtol=0, atol=1e-8)
        np.testing.assert_allclose(
            special.ndtr(pair.compute_conditional_score(a, b, parameter)), reference.hfunc1(u), rtol=0, atol=1e-8
        )
        np.testing.assert_allclose(
            special.ndtr(pair.swap_arguments().compute_conditional_score(b, a, parameter)),
            reference.hfunc2(u),
            atol=1e-8,
        )
        assert pair.compute_tau(parameter) == pytest.approx(reference.tau, abs=1e-6)


@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_pairs_stay_finite_far_in_the_tails(pair):
    z = np.array([-40.0, -9, 0, 9, 40])
    parameter = pair.compute_parameter(np.array(0.6 * pair.sign))
    assert np.isfinite(pair.log_density(z[:, None], z, parameter)).all()
    assert (np.diff(pair.compute_conditional_score(z[:, None], np.r_[-INF, z, INF], parameter)) >= 0).all()


@given(st.sampled_from(PAIRS), st.floats(0.01, 0.9), st.floats(-8, 8), st.floats(-6, 6))
def test_the_conditional_score_is_invertible(pair, tau, first, score):
    parameter = pair.compute_parameter(np.array(tau * pair.sign))
    first = np.array([first])
    assert pair.compute_conditional_score(
        first, pair.invert_conditional_score(first, np.array([score]), parameter), parameter
    ) == pytest.approx(score, abs=1e-6)


def test_density_is_the_product_of_reference_pairs_and_missing_values_are_integrated(x64):
    copula = create_tree(8)
    z = sample_scores(copula)
    references = [
        create_reference(pair, parameter) for pair, parameter in zip(MIXED, copula.parameters[0], strict=True)
    ]
    expected = sum(
        np.log(reference.pdf(special.ndtr(z[:, edge]))) for reference, edge in zip(references, EDGES, strict=True)
    )
    np.testing.assert_allclose(jax.jit(PairCopulaTree.log_density)(copula, z), expected, atol=1e-8)
    np.testing.assert_allclose(copula.log_measure(z, z), expected, atol=1e-8)

    grid = np.linspace(-8, 8, 1601)
    grid_scores = np.repeat(z, len(grid), 0)
    grid_scores[:, 1] = np.tile(grid, len(z))
    dense = (
        np.exp(create_tree(len(grid_scores)).log_measure(grid_scores, grid_scores)).reshape(len(z), -1)
        @ stats.norm.pdf(grid)
        * 0.01
    )
    actual = jax.jit(PairCopulaTree.observed_log_density)(copula, z, np.tile([True, False, True, True], (len(z), 1)))
    np.testing.assert_allclose(actual, np.log(dense), atol=1e-6)


def test_boxes_of_a_gaussian_tree_agree_with_dense_algebra():
    model = cp.TreeCopula(EDGES, "gaussian").fit(None, sample_scores(create_tree(200)))
    rng = np.random.default_rng(1)
    z = rng.normal(size=(60, 4))
    kind = rng.integers(4, size=(60, 4))
    lower = np.choose(kind, [z, -INF, z, -INF])
    upper = np.choose(kind, [z, INF, z + 1, z])
    taus = model.summary()["tau"]
    copula = create_tree(60, (PairCopula("gaussian"),) * 3, taus)
    dense = model.copula(np.empty((60, 0)))
    np.testing.assert_allclose(copula.log_measure(lower, upper), dense.log_measure(lower, upper), atol=5e-3)
    np.testing.assert_allclose(copula.take([0]).kendall_tau()[0], dense.kendall_tau()[0], atol=2e-4)
    lower = np.where(kind == 0, z, -INF)
    upper = np.where(kind == 0, z, INF)
    np.testing.assert_allclose(copula.log_measure(lower, upper), dense.log_measure(lower, upper), atol=1e-7)
    score = np.broadcast_to([-5.0, 0.0, 2.0], (60, 4, 3))
    quantiles = [candidate.conditional_quantile(lower, upper, score) for candidate in (copula, dense)]
    np.testing.assert_allclose(*quantiles, atol=1e-3)


def test_samples_boxes_and_tau_describe_one_distribution():
    rng = np.random.default_rng(2)
    copula = create_tree(1)
    z = copula.sample(rng, 200_000)[:, 0]
    tau = [[stats.kendalltau(a, b)[0] for a in z[:20_000].T] for b in z[:20_000].T]
    np.testing.assert_allclose(copula.kendall_tau()[0], tau, atol=0.012)
    tail_mask = z[:, 0] < special.ndtri(0.01)  # Clayton's lower tail dependence is 2^(-1 / theta).
    assert (z[tail_mask, 1] < special.ndtri(0.01)).mean() == pytest.approx(2**-0.5, abs=0.03)

    lower = np.array([[-INF, -1.5, -0.5, -INF]])
    upper = np.array([[0.0, 1.0, INF, INF]])
    accepted_draws = z[((z > lower) & (z <= upper)).all(1)]
    assert np.exp(copula.log_measure(lower, upper)[0]) == pytest.approx(len(accepted_draws) / len(z), abs=0.004)
    proposals = copula.propose(lower, upper, rng.random((1, 4000, 4)))[0][0]
    assert min(stats.ks_2samp(a, b).pvalue for a, b in zip(proposals, accepted_draws.T, strict=True)) > 0.005
    np.testing.assert_allclose(np.corrcoef(proposals), np.corrcoef(accepted_draws.T), atol=0.05)
    quantiles = copula.conditional_quantile(lower, upper, np.broadcast_to(special.ndtri([0.1, 0.7]), (1, 4, 2)))
    np.testing.assert_allclose(quantiles[0].T, np.quantile(accepted_draws, [0.1, 0.7], axis=0), atol=0.03)


def test_learns_the_tree_and_its_families():
    Z = pd.DataFrame(sample_scores(create_tree(2000)), columns=list("abcd"))
    z_test = sample_scores(create_tree(4000), 1)
    model = cp.TreeCopula().fit(np.random.default_rng(5).normal(size=(2000, 2)), Z)
    table = model.summary()
    assert model.edges_ == [("a", "b"), ("b", "c"), ("b", "d")]
    assert list(zip(table["family"], table["rotation"], strict=True)) == [(p.family, p.rotation) for p in MIXED]
    np.testing.assert_allclose(table["tau"], TAUS, atol=0.03)
    assert not table["varies"].any()
    actual = pickle.loads(pickle.dumps(model)).copula(np.zeros((4000, 2))).log_measure(z_test, z_test)
    assert (create_tree(4000).log_measure(z_test, z_test) - actual).mean() < 0.02


def test_a_rotation_follows_the_order_of_the_tasks():
    z = sample_scores(create_tree(500, (PairCopula("clayton", 90),), (-0.5,), ((0, 1),)))
    for edge in [(0, 1), (1, 0)]:
        assert cp.TreeCopula([edge], "clayton").fit(None, z).summary()["rotation"].item() == 90


def test_finds_taus_that_vary_even_around_zero():
    X = np.random.default_rng(3).uniform(-1, 1, (1500, 3))
    taus = (0.45 + 0.3 * X[:, 0], 0.6 * X[:, 1], 0.0)
    model = cp.TreeCopula().fit(
        X,
        sample_scores(create_tree(1500, (PairCopula("clayton"), PairCopula("gaussian"), PairCopula("gaussian")), taus)),
    )
    table = model.summary(X[:200]).set_index(["task_a", "task_b"]).sort_index()
    for edge, family, tau in [(("z0", "z1"), "clayton", taus[0]), (("z1", "z2"), "gaussian", taus[1])]:
        assert set(table.loc[edge, "family"]) == {family}
        assert np.abs(table.loc[edge, "tau"] - tau[:200]).mean() < 0.05
    assert "independent" in set(table["family"])


def test_fits_discrete_censored_and_missing_scores_without_attenuation():
    z = sample_scores(create_tree(1500))
    lower = z.copy()
    upper = z.copy()
    lower[:, 0] = np.floor(z[:, 0])
    upper[:, 0] = np.floor(z[:, 0]) + 1
    lower[z[:, 1] > 0.5, 1] = 0.5
    upper[z[:, 1] > 0.5, 1] = INF
    lower[::3, 2] = upper[::3, 2] = np.nan
    families = ["gaussian", "student_t", "clayton", "gumbel", "frank"]  # Rotated Joe is almost Clayton.
    table = cp.TreeCopula(families=families, random_state=0).fit(None, lower, upper).summary()
    assert list(table["family"]) == [pair.family for pair in MIXED]
    np.testing.assert_allclose(table["tau"], TAUS, atol=0.04)


@pytest.mark.parametrize("shape", [(30, 1), (2, 3), (30, 2)])
def test_tiny_tables_and_copied_tasks(shape):
    z = np.random.default_rng(0).normal(size=shape)
    z[:, -1] = z[:, 0]
    model = cp.TreeCopula().fit(None, z)
    assert len(model.summary()) == shape[1] - 1
    assert np.isfinite(model.copula(np.empty((len(z), 0))).log_measure(z, z)).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"edges": [("a", "b"), ("b", "c"), ("c", "a")]}, r"not a tree: \('c', 'a'\) closes a cycle"),
        ({"edges": [("a", "b"), ("b", "a")]}, "is repeated"),
        ({"edges": [("a", "a")]}, "to itself"),
        ({"edges": [("a", "b")]}, r"does not join \['c'\]"),
        ({"edges": [("a", "b"), ("b", "q")]}, "edges names 'q'"),
        ({"edges": ["ab", "bc"]}, "pairs of tasks"),
        ({"families": ["clayton", "normal"]}, "families must be one of"),
        ({"families": []}, "families must be one of"),
        ({"varying": "yes"}, "varying"),
    ],
)
def test_errors_name_the_cause(settings, message):
    with pytest.raises(ValueError, match=message):
        cp.TreeCopula(**settings).fit(None, pd.DataFrame(np.eye(3), columns=list("abc")))


def test_the_full_predictive_interface():
    Y = pd.DataFrame(sample_scores(create_tree(300, MIXED[:2], TAUS[:2], EDGES[:2])), columns=list("abc"))
    dependence = cp.TreeCopula(families="clayton")  # Each further family adds seconds of compilation to the mode.
    model = cp.MultiTaskCopula(cp.Linear("normal", scale="constant"), dependence, "map").fit(None, Y)
    joint = model.predict_dist()
    draws = joint.sample(20_000, random_state=0)[:, 0]
    assert joint.kendall_tau()[0, 0, 2] == pytest.approx(stats.kendalltau(draws[:, 0], draws[:, 2])[0], abs=0.015)
    assert joint.probability(upper=np.zeros(3))[0] == pytest.approx((draws <= 0).all(1).mean(), abs=0.012)
    conditional = joint.condition(upper={"a": -0.5})
    np.testing.assert_allclose(conditional.quantile(0.5)[0], np.median(draws[draws[:, 0] <= -0.5], axis=0), atol=0.05)
    point = np.array([[0.3, -0.2, 0.5]])
    observed = np.array([[0.3, np.nan, 0.5]])
    np.testing.assert_allclose(
        joint.condition(observed).log_prob(point) + joint.log_prob(observed), joint.log_prob(point)
    )
    mode = joint.mode()
    assert (joint.log_prob(mode + 0.05 * np.r_[np.eye(3), -np.eye(3)]) < joint.log_prob(mode)).all()
    with pytest.raises(ValueError, match="correlation is not defined for a TreeCopula"):
        joint.correlation()
    with pytest.raises(ValueError, match="summary"):
        model.edges()
