"""Archimedean copulas against other libraries and exact arithmetic, and fitted to simulated rows."""

import itertools
import pickle

import mpmath as mp
import numpy as np
import pandas as pd
import pytest
import pyvinecopulib as pv
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.distributions.copula import api as sm

import copula_ppl as cp
from copula_ppl.dependence.copulas import _archimedean
from copula_ppl.dependence.copulas._archimedean import ExchangeableArchimedean
from copula_ppl.dependence.copulas._copula import compute_conditional_scores, sample_box
from copula_ppl.distributions.archimedean._generators import GENERATORS

KINDS = list(GENERATORS)
INF = np.inf
parametrize_kinds = pytest.mark.parametrize("kind", KINDS)


def create_copula(kind, tau, task_count, row_count=1):
    return ExchangeableArchimedean(
        GENERATORS[kind].invert_kendall_tau(np.broadcast_to(tau, row_count)), kind, task_count
    )


def sample_scores(kind, tau, task_count, row_count, seed=0):
    return create_copula(kind, tau, task_count, row_count).sample(np.random.default_rng(seed), 1)[0]


def create_reference(kind, theta):
    return pv.Bicop(family=getattr(pv.BicopFamily, kind), parameters=np.array([[float(theta)]]))


def compute_exact_log_measure(kind, theta, lower, upper, digits=120):
    """Sum the signed textbook CDF over a box's corners, with an exact entry as a very narrow interval."""
    with mp.workdps(digits):
        a = mp.mpf(float(theta))
        one = mp.mpf(1)
        inverse, psi = {
            "clayton": (lambda u: u**-a - 1, lambda t: (1 + t) ** (-1 / a)),
            "gumbel": (lambda u: (-mp.log(u)) ** a, lambda t: mp.exp(-(t ** (1 / a)))),
            "frank": (
                lambda u: -mp.log(mp.expm1(-a * u) / mp.expm1(-a)),
                lambda t: -mp.log1p(mp.expm1(-a) / mp.exp(t)) / a,
            ),
            "joe": (lambda u: -mp.log1p(-((1 - u) ** a)), lambda t: 1 - (-mp.expm1(-t)) ** (1 / a)),
        }[kind]
        corner_terms = []
        scale = one
        for low, high in zip(lower, upper, strict=True):
            bounds = [mp.ncdf(high), mp.ncdf(low)]
            if low == high:
                step = min(bounds[0], 1 - bounds[0]) * mp.mpf("1e-14")
                bounds[1] = bounds[0] - step
                scale = scale * step
            corner_terms.append([(sign, inverse(u)) for sign, u in zip((1, -1), bounds, strict=True) if u > 0])
        total = sum(
            mp.fprod(s for s, _ in corner) * psi(sum(t for _, t in corner))
            for corner in itertools.product(*corner_terms)
        )
        return float(mp.log(total / scale))


@parametrize_kinds
@pytest.mark.parametrize("tau", [0.05, 0.5, 0.8])
def test_pairs_agree_with_pyvinecopulib(kind, tau):
    generator = GENERATORS[kind]
    z = sample_scores(kind, tau, 2, 200)
    theta = generator.invert_kendall_tau(tau)
    u = special.ndtr(z)
    reference = create_reference(kind, theta)
    assert_allclose(generator.compute_log_density(theta, z), np.log(reference.pdf(u)), atol=1e-8, rtol=0)
    assert_allclose(generator.compute_pair_log_density(theta, *z.T), np.log(reference.pdf(u)), atol=1e-8, rtol=0)
    assert_allclose(
        special.ndtr(generator.compute_conditional_score(theta, z[:, 1], z[:, 0])), reference.hfunc1(u), atol=1e-8
    )
    assert reference.tau == pytest.approx(tau, abs=1e-6)


@pytest.mark.parametrize(
    ("kind", "reference"), [("clayton", sm.ClaytonCopula), ("gumbel", sm.GumbelCopula), ("frank", sm.FrankCopula)]
)
def test_four_tasks_agree_with_statsmodels(kind, reference):
    z = np.random.default_rng(0).normal(size=(50, 4))
    expected = reference(2.5, k_dim=4).logpdf(special.ndtr(z))
    assert_allclose(GENERATORS[kind].compute_log_density(2.5, z), expected, atol=1e-8, rtol=0)


@parametrize_kinds
def test_far_tails_are_exact(kind):
    for z, digits in ([-40, -39], 780), ([40, 39.5], 780), ([-9, 0.3, 9], 200):
        expected = compute_exact_log_measure(kind, 2.0, z, z, digits)
        assert_allclose(GENERATORS[kind].compute_log_density(2.0, np.array(z, float)), expected, atol=1e-8, rtol=1e-11)


@given(st.sampled_from(KINDS), st.floats(0, 0.98), st.lists(st.floats(-200, 200), min_size=2, max_size=40))
def test_densities_are_finite_and_exchangeable(kind, tau, z):
    z = np.array([z, z[::-1]])
    value = create_copula(kind, tau, z.shape[1], 2).log_measure(z, z)
    assert np.isfinite(value).all()
    assert value[0] == pytest.approx(value[1], rel=1e-8, abs=1e-6)


def sample_boxes(rng, row_count, task_count, std):
    lower = std * (rng.normal(size=(row_count, task_count)) + rng.normal(size=(row_count, 1))) / 2**0.5
    upper = lower + 10 ** rng.uniform(-3, 0.5, lower.shape)
    pattern = rng.integers(7, size=lower.shape)
    upper = np.where(pattern == 0, lower, np.where(np.isin(pattern, (1, 2, 4)), INF, upper))
    return np.where(np.isin(pattern, (3, 4)), -INF, lower), upper


CASES = [*itertools.product(KINDS, [0.02, 0.7], [4]), ("frank", -0.7, 2), ("frank", 1e-9, 3)]


@pytest.mark.parametrize(("kind", "tau", "task_count"), CASES)
def test_boxes_keep_their_relative_accuracy(kind, tau, task_count):
    lower, upper = sample_boxes(np.random.default_rng(1), 8, task_count, np.repeat([[1], [4]], 4, 0))
    joint = create_copula(kind, tau, task_count, len(lower))
    expected = [compute_exact_log_measure(kind, joint.theta[0], *box, 200) for box in zip(lower, upper, strict=True)]
    assert_allclose(joint.log_measure(lower, upper), expected, atol=1e-6, rtol=0)


@parametrize_kinds
def test_many_intervals(kind, monkeypatch):
    lower = np.floor(sample_scores(kind, 0.4, 12, 3) / 0.7) * 0.7
    joint = create_copula(kind, 0.4, 12, 3)
    upper = np.where(lower > 0, INF, lower + 0.7)
    corner_sums = joint.log_measure(lower, upper)
    assert corner_sums[0] == pytest.approx(
        compute_exact_log_measure(kind, joint.theta[0], lower[0], upper[0], 25), abs=1e-4
    )
    monkeypatch.setattr(_archimedean, "MAX_INTERVAL_COUNT", 0)
    assert_allclose(joint.log_measure(lower, upper), corner_sums, atol=0.02)


@parametrize_kinds
def test_samples_have_the_expected_tau_and_tail_dependence(kind):
    z = sample_scores(kind, 0.5, 3, 200_000)
    theta = GENERATORS[kind].invert_kendall_tau(0.5)
    assert stats.kstest(z[:20_000, 1], "norm").pvalue > 1e-3
    assert stats.kendalltau(z[:50_000, 0], z[:50_000, 2]).statistic == pytest.approx(0.5, abs=0.01)
    limits = {"clayton": (2 ** (-1 / theta), 0), "frank": (0, 0)}.get(kind, (0, 2 - 2 ** (1 / theta)))
    for sign, limit in zip((-1, 1), limits, strict=True):
        tail_mask = sign * z > -special.ndtri(0.003)
        assert tail_mask[tail_mask[:, 0], 1].mean() == pytest.approx(limit, abs=0.1)


@pytest.mark.parametrize(("kind", "tau", "task_count"), CASES)
def test_quantiles_and_draws_inside_boxes_match_the_measure(kind, tau, task_count):
    rng = np.random.default_rng(2)
    lower, upper = sample_boxes(rng, 9, task_count, np.repeat([[1], [4]], [5, 4], 0))
    lower[::3] = -INF
    upper[::3] = INF
    lower[::3, 0] = upper[::3, 0] = [0.5, 12, -12]
    joint = create_copula(kind, tau, task_count, len(lower))
    free_mask = lower < upper
    levels = np.broadcast_to([-5, -0.8, 1.0], (*lower.shape, 3))
    quantiles = joint.conditional_quantile(lower, upper, levels)
    assert_allclose(compute_conditional_scores(joint, lower, upper, quantiles[..., 0])[free_mask], -5, atol=1e-4)
    z = sample_box(joint, lower, upper, rng, 1500)
    fractions = (z[:, :, None] <= quantiles[..., None]).mean(-1)
    assert_allclose(fractions[free_mask], special.ndtr(levels[free_mask]), atol=0.045)


@parametrize_kinds
def test_a_fit_on_2000_rows_is_close_to_the_truth(kind):
    X = np.random.default_rng(3).normal(size=(6000, 5))
    Z = sample_scores(kind, 0.5, 4, 6000)
    fitted = cp.Archimedean(kind).fit(X[:2000], Z[:2000])
    expected = create_copula(kind, 0.5, 4, 4000).log_measure(Z[2000:], Z[2000:])
    assert abs((expected - fitted.copula(X[2000:]).log_measure(Z[2000:], Z[2000:])).mean()) < 0.005


@pytest.mark.parametrize(("kind", "task_count", "low"), [("clayton", 3, 0.1), ("frank", 2, -0.6)])
def test_tau_follows_the_input(kind, task_count, low):
    X = np.random.default_rng(4).uniform(size=(2000, 6))
    tau = low + (0.7 - low) * X[:, 2]
    Z = sample_scores(kind, tau, task_count, 2000)
    assert np.abs(cp.Archimedean(kind).fit(X, Z).kendall_tau(X)[:, 0, 1] - tau).mean() < 0.04
    assert np.ptp(cp.Archimedean(kind, varying=False).fit(X, Z).theta(X)) == 0


@pytest.mark.parametrize("task_count", [3, 14])
def test_binary_and_missing_values_do_not_attenuate_the_fit(task_count):
    z = sample_scores("gumbel", 0.5, task_count, 6000 // task_count)
    missing_mask = np.random.default_rng(5).random(z.shape) < 0.1
    fitted = cp.Archimedean("gumbel").fit(
        None, np.where((z > 0) & ~missing_mask, 0, -INF), np.where((z > 0) | missing_mask, INF, 0)
    )
    assert fitted.kendall_tau()[0, 0, 1] == pytest.approx(0.5, abs=0.04)


@parametrize_kinds
def test_negative_dependence_raises_but_noise_does_not(kind):
    Z = pd.DataFrame(sample_scores(kind, 0.4, 3, 150) * [1, 1, -1], columns=["a", "b", "c"])
    with pytest.raises(ValueError, match=f"and 'c' have negative dependence.*{kind}"):
        cp.Archimedean(kind).fit(None, Z)
    rng = np.random.default_rng(6)
    for shape in [(3, 2), (20, 10), (500, 3), (500, 30), (50, 1)]:
        assert np.isfinite(cp.Archimedean(kind).fit(None, rng.normal(size=shape)).theta()).all()


@pytest.mark.parametrize(
    ("settings", "name"), [({"kind": "Clayton"}, "kind"), ({"kind": "joe", "varying": 2}, "varying")]
)
def test_invalid_settings_are_named(settings, name):
    with pytest.raises(ValueError, match=name):
        cp.Archimedean(**settings).fit(None, np.eye(3))


def test_the_full_predictive_interface():
    X = np.random.default_rng(7).normal(size=(600, 2))
    Z = sample_scores("gumbel", 0.5, 3, 600)
    model = cp.MultiTaskCopula(cp.Linear("normal", scale="constant"), cp.Archimedean("gumbel"), "map", random_state=0)
    Y = X[:, :1] + Z
    joint = pickle.loads(pickle.dumps(model.fit(X, Y))).predict_dist(X[:4])
    Y = Y[:4]
    assert_allclose(joint.kendall_tau()[:, 0, 1], 0.5, atol=0.04)

    pair = np.where([True, True, False], Y, np.nan)
    reference = create_reference("gumbel", model.dependence_.theta(X[:1])[0])
    expected = np.log(reference.pdf(joint.marginal_cdf(Y)[:, :2])) + joint.marginal_log_prob(Y)[:, :2].sum(1)
    assert_allclose(joint.log_prob(pair), expected, atol=1e-6)
    assert_allclose(joint.condition(pair).log_prob(Y), joint.log_prob(Y) - expected, atol=1e-6)

    draws = joint.sample(20_000, random_state=0)
    bound = joint.quantile(0.7)
    assert_allclose(joint.probability(lower=bound), (draws > bound).all(-1).mean(0), atol=0.01)
    assert_allclose(joint.log_prob(bound, censored=np.ones((4, 3))), np.log(joint.probability(lower=bound)), atol=1e-6)
    conditional = joint.condition(lower=np.where([True, False, False], bound, np.nan))
    accepted_draws = draws[draws[:, 0, 0] > bound[0, 0], 0]
    assert_allclose(conditional.mean()[0], accepted_draws.mean(0), atol=0.05)
    assert conditional.kendall_tau()[0, 1, 2] == pytest.approx(
        stats.kendalltau(*accepted_draws[:, 1:].T).statistic, abs=0.03
    )
    assert (joint.log_prob(joint.mode()) >= joint.log_prob(joint.mean()) - 1e-9).all()
    for name in ("correlation", "precision"):
        with pytest.raises(ValueError, match=f"{name} is not defined.*Archimedean"):
            getattr(joint, name)()
