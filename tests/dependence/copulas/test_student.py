"""Student-t tails: the copula against SciPy and quadrature, and their fit on simulated rows."""

import pickle

import jax
import numpy as np
import pytest
import pyvinecopulib as pv
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats
from statsmodels.distributions.copula.api import StudentTCopula

import copula_ppl as cp
from copula_ppl._runtime.scope import run_in_runtime_scope
from copula_ppl.dependence import Gaussian, StudentT
from copula_ppl.dependence.copulas._copula import compute_conditional_scores, sample_box
from copula_ppl.dependence.copulas._student_tables import (
    approximate_ratio_score,
    convert_angle_to_score,
    convert_score_to_angle,
)

R = np.array([[1.0, 0.6, -0.3], [0.6, 1.0, 0.1], [-0.3, 0.1, 1.0]])
INF = np.inf


def create_copula(df, row_count=1, correlation=R):
    return StudentT.from_gaussian(Gaussian(np.linalg.inv(correlation), correlation, row_count), df)


def convert_to_t(z, df):
    return np.sign(z) * stats.t.isf(special.ndtr(-np.abs(z)), df)


def compute_reference_log_density(z, df, correlation=R):
    t = convert_to_t(z, df)
    return stats.multivariate_t(shape=correlation, df=df).logpdf(t) - stats.t.logpdf(t, df).sum(-1)


def simulate_scores(rng, row_count, df, correlation=R):
    t = stats.multivariate_t(shape=correlation, df=df).rvs(row_count, random_state=rng)
    return special.ndtri(stats.t.cdf(t, df))


compute_log_density = run_in_runtime_scope(jax.jit(lambda copula, z: copula.log_density(z)))


@pytest.mark.parametrize("df", [2.0, 4.3, 30.0, 200.0])
def test_density_matches_scipy_and_is_finite_far_out(df):
    z = 2 * np.random.default_rng(0).normal(size=(50, 3))
    copula = create_copula(df, 50)
    np.testing.assert_allclose(compute_log_density(copula, z), compute_reference_log_density(z, df), atol=1e-8, rtol=0)
    np.testing.assert_allclose(copula.log_measure(z, z), compute_reference_log_density(z, df), atol=1e-8, rtol=0)
    extreme_score = np.random.default_rng(1).choice([-40.0, 0.0, 1.0, 40.0, 300.0], (50, 3))
    assert np.isfinite(np.asarray(compute_log_density(copula, extreme_score))).all()
    np.testing.assert_allclose(
        copula.log_measure(extreme_score, extreme_score),
        compute_log_density(copula, extreme_score),
        rtol=1e-9,
        atol=1e-8,
    )


def test_density_matches_other_libraries():
    z = 1.5 * np.random.default_rng(0).normal(size=(50, 3))
    expected = StudentTCopula(R, df=4.3, k_dim=3).logpdf(special.ndtr(z))
    np.testing.assert_allclose(create_copula(4.3, 50).log_measure(z, z), expected, atol=1e-8, rtol=0)
    pair = z[:, :2]
    expected = pv.Bicop(pv.BicopFamily.student, parameters=np.array([[0.6], [4.3]])).pdf(special.ndtr(pair))
    np.testing.assert_allclose(
        create_copula(4.3, 50, R[:2, :2]).log_measure(pair, pair), np.log(expected), atol=1e-8, rtol=0
    )


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.floats(2, 500), st.floats(-60, 60))
def test_the_tables_invert_each_other(df, z):
    u = convert_score_to_angle(np.array([z]), df)
    assert convert_angle_to_score(u, df) == pytest.approx(z, abs=1e-9)
    if abs(z) < 20:
        assert approximate_ratio_score(np.sinh(u), df) == pytest.approx(z, abs=3e-6)
        assert stats.t.logsf(np.sqrt(df) * np.sinh(abs(u)), df) == pytest.approx(special.log_ndtr(-abs(z)), rel=1e-9)


@run_in_runtime_scope
def test_missing_values_and_curvature():
    z = np.array([[0.0, 1.3, -2.0]])
    copula = create_copula(4.0)
    actual = jax.jit(lambda z: copula.observed_log_density(z, np.array([[False, True, True]])))(z)
    assert float(actual[0]) == pytest.approx(compute_reference_log_density(z[0, 1:], 4.0, R[1:, 1:]), abs=1e-9)
    hessian = np.asarray(jax.jit(jax.hessian(lambda z: copula.log_density(z)))(z[0]))
    steps = 1e-3 * np.eye(3)
    corners = [
        a * b * compute_reference_log_density(z + a * steps[:, None] + b * steps, 4.0) for a in (-1, 1) for b in (-1, 1)
    ]
    np.testing.assert_allclose(hessian, sum(corners) / 4e-6, atol=1e-4)


@pytest.mark.parametrize(
    ("exact_score", "low", "high"), [(0.5, -1.0, 0.3), (-3.0, 5.0, 6.0), (40.0, 0.0, 1.0), (1, 40, 41)]
)
def test_one_interval_matches_quadrature(exact_score, low, high):
    grid = np.linspace(low, high, 4001)
    z = np.column_stack([np.full_like(grid, exact_score), grid])
    log_densities = create_copula(3.0, len(z), R[:2, :2]).log_measure(z, z) + stats.norm.logpdf(grid)
    expected = log_densities.max() + np.log(integrate.simpson(np.exp(log_densities - log_densities.max()), x=grid))
    measure = create_copula(3.0).log_measure(np.array([[exact_score, low, -INF]]), np.array([[exact_score, high, INF]]))
    assert measure[0] == pytest.approx(expected, abs=1e-7)


def test_rectangles_match_scipy_and_the_tail_coefficient():
    lower = np.array([[-1.0, 0.5, -INF]])
    upper = np.array([[1.5, INF, 0.2]])
    expected = stats.multivariate_t(shape=R, df=4).cdf(
        convert_to_t(upper[0], 4), lower_limit=convert_to_t(lower[0], 4), maxpts=50_000, random_state=0
    )
    assert np.exp(create_copula(4.0).log_measure(lower, upper)[0]) == pytest.approx(expected, rel=2e-3)
    coefficient = 2 * stats.t.cdf(-np.sqrt(5 * 0.4 / 1.6), 5)
    for threshold in (8.0, 40.0, 100.0):
        log_probability = create_copula(4.0).log_measure(
            np.array([[threshold, threshold, -INF]]), np.full((1, 3), INF)
        )[0]
        assert np.exp(log_probability - special.log_ndtr(-threshold)) == pytest.approx(coefficient, rel=3e-3)


@pytest.mark.parametrize("df", [3.0, 32.0])
def test_many_intervals_match_a_factor_model(df):
    log_scale = np.linspace(-25, 6, 600)[:, None]
    factor = np.linspace(-9, 12, 100)
    log_probabilities = special.log_ndtr(factor - np.sqrt(2) * convert_to_t(3.0, df) * np.sqrt(np.exp(log_scale) / df))
    terms = stats.chi2.logpdf(np.exp(log_scale), df) + log_scale + stats.norm.logpdf(factor) + 20 * log_probabilities
    expected = special.logsumexp(terms) + np.log(31 / 599 * 21 / 99)
    copula = create_copula(df, 1, (1 + np.eye(20)) / 2)
    box = (np.full((1, 20), 3.0), np.full((1, 20), INF))
    assert copula.log_measure(*box)[0] == pytest.approx(expected, abs=0.03)
    assert (sample_box(copula, *box, np.random.default_rng(0), 50) > 3).all()


@pytest.mark.parametrize("extreme_score", [40.0, 300.0])
def test_an_ordinary_interval_beside_an_outlier_is_finite(extreme_score):
    grid = np.linspace(0, 1, 201)
    z = np.column_stack([np.full_like(grid, extreme_score), grid])
    log_densities = create_copula(2.0, len(z), R[:2, :2]).log_measure(z, z) + stats.norm.logpdf(grid)
    expected = log_densities.max() + np.log(integrate.simpson(np.exp(log_densities - log_densities.max()), x=grid))
    measure = create_copula(2.0).log_measure(
        np.array([[extreme_score, 0.0, -INF]]), np.array([[extreme_score, 1.0, INF]])
    )
    assert measure[0] == pytest.approx(expected, abs=1e-6)


def test_samples_have_normal_margins_the_expected_tau_and_joint_tails():
    copula = create_copula(3.0)
    z = copula.sample(np.random.default_rng(0), 200_000)[:, 0]
    assert stats.kstest(z[:20_000, 2], "norm").pvalue > 0.001
    assert stats.kendalltau(*z[:20_000, :2].T).statistic == pytest.approx(copula.kendall_tau()[0, 0, 1], abs=0.015)
    threshold = convert_to_t(np.full(2, -2.5), 3)
    expected = stats.multivariate_t(shape=R[:2, :2], df=3).cdf(threshold, maxpts=50_000, random_state=0)
    assert (z[:, :2] < -2.5).all(1).mean() == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize(
    ("lower", "upper"), [([2.5, -INF, -INF], [2.5, INF, INF]), ([1.5, 0.0, -INF], [INF, 1.0, INF])]
)
def test_conditional_draws_and_quantiles_agree_with_the_measure(lower, upper):
    copula = create_copula(4.0)
    box = (np.array([lower]), np.array([upper]))
    levels = np.broadcast_to([-1.5, 0.3], (1, 3, 2))
    quantiles = copula.conditional_quantile(*box, levels)
    assert compute_conditional_scores(copula, *box, quantiles[..., 0])[0, 2] == pytest.approx(-1.5, abs=1e-6)
    draws = sample_box(copula, *box, np.random.default_rng(0), 20_000)[0]
    np.testing.assert_allclose((draws[2, :, None] < quantiles[0, 2]).mean(0), special.ndtr(levels[0, 2]), atol=0.012)


def test_auto_recovers_the_tails_and_the_correlation():
    rng = np.random.default_rng(0)
    z = simulate_scores(rng, 3000, 4.0)
    z_test = simulate_scores(rng, 250, 4.0)
    model = cp.StaticGraph(random_state=0).fit(None, z)
    assert 3.2 < model.df_ < 5
    np.testing.assert_allclose(model.correlation_, R, atol=0.05)
    restored = pickle.loads(pickle.dumps(model))
    np.testing.assert_allclose(
        restored.log_density(None, z_test),
        compute_reference_log_density(z_test, model.df_, model.correlation_),
        atol=1e-8,
    )
    assert (model.edge_probability() > 0.9).all()
    assert cp.StaticGraph(tails="gaussian").fit(None, z).df_ == INF


def test_gaussian_rows_keep_gaussian_tails():
    z = np.random.default_rng(0).multivariate_normal(np.zeros(3), R, 1000)
    assert cp.StaticGraph().fit(None, z).df_ == INF
    assert 20 < cp.StaticGraph(tails="student_t").fit(None, z).df_ < INF


@pytest.mark.parametrize("df", [5.0, INF])
def test_a_changing_graph_is_not_mistaken_for_tails(df):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (1500, 1))
    z = rng.normal(size=(1500, 3))
    rho = 0.85 * X[:, 0]
    z[:, 1] = rho * z[:, 0] + np.sqrt(1 - rho**2) * z[:, 1]
    if df < INF:
        z = special.ndtri(stats.t.cdf(z / np.sqrt(rng.chisquare(df, (1500, 1)) / df), df))
    model = cp.SpaGraphR(random_state=0).fit(X, z)
    assert 1 / model.df_ == pytest.approx(1 / df, abs=0.05)
    np.testing.assert_allclose(model.correlation([[-0.7], [0.7]])[:, 0, 1], [-0.6, 0.6], atol=0.12)


@pytest.mark.parametrize("shape", [(2, 3), (12, 1), (12, 14)])
def test_small_tables_can_have_student_tails(shape):
    z = np.random.default_rng(0).normal(size=shape)
    model = cp.StaticGraph(tails="student_t").fit(None, z)
    assert np.isfinite(model.df_)
    assert np.isfinite(model.copula(np.empty((len(z), 0))).log_measure(z, z)).all()


def test_errors_name_the_cause():
    z = simulate_scores(np.random.default_rng(0), 100, 3.0)
    with pytest.raises(ValueError, match="tails must be one of"):
        cp.SpaGraphR(tails="heavy").fit(None, z)


@pytest.mark.parametrize("df", [4.0, INF])
@pytest.mark.parametrize("kind", [cp.StaticGraph, cp.SpaGraphR])
def test_tails_are_found_through_missing_values_and_censoring(kind, df):
    rng = np.random.default_rng(0)
    z = simulate_scores(rng, 2000, df) if df < INF else rng.multivariate_normal(np.zeros(3), R, 2000)
    lower = np.minimum(z, 1.0)
    upper = np.where(z > 1, INF, z)
    lower[::5, 0] = upper[::5, 0] = np.nan
    model = kind(random_state=0).fit(None, lower, upper)
    assert 1 / model.df_ == pytest.approx(1 / df, abs=0.07)
    np.testing.assert_allclose(model.correlation()[0], R, atol=0.08)
    assert np.isfinite(cp.StaticGraph(tails="student_t", random_state=0).fit(None, lower[:8], upper[:8]).df_)


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 1))
    Y = X + simulate_scores(rng, 600, 3.0)
    return cp.MultiTaskCopula(cp.Linear("normal", scale="constant"), random_state=0).fit(X, Y)


def test_predictions_have_the_fitted_tails(model):
    graph = model.dependence_
    joint = model.predict_dist([[0.5]])
    df = graph.df_
    correlation = graph.correlation([[0.5]])[0]
    assert 2 < df < 5
    y = np.array([[3.0, 2.5, np.nan]])
    z = special.ndtri(joint.marginal_cdf(y)[0, :2])
    expected = compute_reference_log_density(z, df, correlation[:2, :2]) + joint.marginal_log_prob(y)[0, :2].sum()
    assert joint.log_prob(y)[0] == pytest.approx(expected, abs=1e-6)

    draws = joint.sample(50_000, random_state=0)[:, 0]
    fraction = ((draws[:, 0] > 2) & (draws[:, 2] > 2)).mean()  # A Gaussian copula gives a tenth as many.
    assert joint.probability(lower={0: 2.0, 2: 2.0})[0] == pytest.approx(fraction, rel=0.2)
    central_width, tail_width = (
        np.ptp(joint.condition({0: value}).quantile([0.1, 0.9])[:, 0, 2]) for value in (0.5, 3.0)
    )
    assert tail_width > 1.5 * central_width
    np.testing.assert_allclose(np.sin(np.pi / 2 * joint.kendall_tau()[0]), correlation)


def test_edge_intervals_cover_the_partial_correlations(model):
    precision = np.linalg.inv(R)
    edges = model.edges(level=0.99)
    expected = (-precision / np.sqrt(np.outer(*[precision.diagonal()] * 2)))[np.triu_indices(3, 1)]
    assert ((edges.lower < expected) & (expected < edges.upper)).all()
