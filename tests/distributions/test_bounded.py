"""`Bounded` and `BoundedCount` against SciPy, mpmath, quadrature and finite differences."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

from copula_ppl import distributions as layer
from copula_ppl.distributions import Bounded, BoundedCount, apply_bounded_link, invert_bounded_link

LOWER = np.array([0, 0, -np.inf, -np.inf])
UPPER = np.array([5, np.inf, 5, np.inf])
LINK_SCALE = 0.7
TAIL_SCALE = 2.0
VALUES = np.array([-400, -1, 0, 1e-200, 1e-3, 1, 2, 3.5, 5 - 1e-9, 5, 6, 400])[:, None]
SCORES = np.array([-9, -4.8, -4, -2, -1, -0.3, 0.2, 0.9, 1.5, 4, 4.8, 9])[:, None]


def compute_link(y, lower, upper):
    with np.errstate(all="ignore"):
        ratio = np.expm1((lower - y) / LINK_SCALE) / np.expm1((y - upper) / LINK_SCALE)
        derivative = 1 + 1 / np.expm1((y - lower) / LINK_SCALE) + 1 / np.expm1((upper - y) / LINK_SCALE)
        return y + LINK_SCALE * np.log(ratio), derivative


def compute_reference(y, base, atoms, logits):
    """Return the density or mass, `P(Y < y)`, `P(Y <= y)` and `P(Y > y)`."""
    lower_mass = 1e-6 * np.isfinite(LOWER)
    upper_mass = 1e-6 * np.isfinite(UPPER)
    body_mass, *atom_masses = np.outer(special.softmax([0, *logits]), 1 - lower_mass - upper_mass)
    linked, derivative = compute_link(y, LOWER, UPPER)
    linked = np.where(y <= LOWER, -np.inf, np.where(y >= UPPER, np.inf, linked))
    tail = stats.lomax(3, scale=TAIL_SCALE)
    density = 1e-6 * tail.pdf(np.maximum(LOWER - y, y - UPPER))
    density += np.where(np.isfinite(linked), body_mass * base.pdf(linked) * np.nan_to_num(derivative), 0)
    cdf = lower_mass * tail.sf(LOWER - y) + body_mass * base.cdf(linked) + upper_mass * tail.cdf(y - UPPER)
    survival = lower_mass * tail.cdf(LOWER - y) + body_mass * base.sf(linked) + upper_mass * tail.sf(y - UPPER)
    strict_cdf = cdf.copy()
    for value, mass in zip(atoms, atom_masses, strict=True):
        density = np.where(y == value, mass, density)
        strict_cdf += mass * (value < y)
        cdf += mass * (value <= y)
        survival += mass * (value > y)
    return density, strict_cdf, cdf, survival


@pytest.mark.parametrize(("lower", "upper", "scale"), [(0, 1, 0.1), (0, 1, 1e4), (0, np.inf, 3), (-np.inf, 0, 3)])
def test_link_keeps_relative_precision_near_a_bound(lower, upper, scale):
    y = np.array([1e-200, 1e-9, 0.3, 0.9]) * (1 if upper else -1)
    value, log_derivative = apply_bounded_link(y, lower, upper, scale)

    def compute_exact_link(y):
        return y + scale * mpmath.log(mpmath.expm1((lower - y) / scale) / mpmath.expm1((y - upper) / scale))

    with mpmath.workdps(40):
        points = [mpmath.mpf(point) for point in y]
        expected = [float(compute_exact_link(point)) for point in points]
        derivatives = [float(mpmath.diff(compute_exact_link, point, h=point * 1e-12)) for point in points]
    assert type(value) is np.ndarray
    assert_allclose(value, expected, rtol=1e-13)
    assert_allclose(np.exp(log_derivative), derivatives, rtol=1e-12)
    assert_allclose(invert_bounded_link(value, lower, upper, scale), y, rtol=1e-11)
    extremes = invert_bounded_link(np.array([-1e300, 1e300]), lower, upper, scale)
    assert ((extremes > lower) & (extremes < upper)).all()


@pytest.mark.parametrize(
    ("build_base", "oracle", "atoms"),
    [
        (lambda loc: dist.Logistic(loc, 0.75), lambda loc: stats.logistic(loc, 0.75), np.empty(0)),
        (
            lambda loc: layer.JohnsonSU(loc, 1.0, 0.5, 0.0),
            lambda loc: stats.johnsonsu(0, 2, loc, 2),
            np.array([0, 2, 5]),
        ),
    ],
    ids=["no atoms", "three atoms"],
)
def test_bounded_matches_scipy(x64, build_base, oracle, atoms):
    logit_weights = np.array([-1.0, 0.5, -2.0])[: len(atoms)]

    def build(parameter):
        return Bounded(build_base(parameter), LOWER, UPPER, LINK_SCALE, TAIL_SCALE, atoms, parameter * logit_weights)

    def compute_log_values(parameter):
        d = build(parameter)
        return jnp.stack([d.log_prob(VALUES), layer.log_tails_below(d, VALUES)[0], *layer.log_tails(d, VALUES)])

    def compute_expected(parameter, y=VALUES):
        return np.array(compute_reference(y, oracle(parameter), atoms, parameter * logit_weights))

    @jax.jit
    def evaluate(parameter):
        d = build(parameter)
        assert layer.has_atoms(d) == bool(len(atoms))
        assert not layer.is_discrete(d)
        log_values, pull_back = jax.vjp(compute_log_values, parameter)
        return log_values, pull_back(jnp.ones_like(log_values))[0], layer.from_normal_score(d, SCORES), d.mean

    log_values, gradient, quantiles, mean = jax.device_get(evaluate(1.2))
    assert_allclose(np.exp(log_values), compute_expected(1.2), rtol=1e-9)
    assert_allclose(gradient, np.log(compute_expected(1.20001) / compute_expected(1.19999)).sum() / 2e-5, rtol=1e-6)

    # The quantile lies between the floats next to the result.
    margin = np.maximum(np.abs(quantiles) * 1e-15, 1e-300)
    _, _, cdf, survival = compute_expected(1.2, quantiles + margin)
    assert np.where(SCORES < 0, cdf / special.ndtr(SCORES), special.ndtr(-SCORES) / survival).min() > 1 - 1e-8
    _, _, cdf, survival = compute_expected(1.2, quantiles - margin)
    assert np.where(SCORES < 0, cdf / special.ndtr(SCORES), special.ndtr(-SCORES) / survival).max() < 1 + 1e-8
    assert np.isin(atoms, quantiles).all()

    def integrate_tail(index, *limits):
        return integrate.quad_vec(lambda y: compute_expected(1.2, y)[index], *limits, epsabs=1e-6, epsrel=0)[0]

    expected_mean = sum(integrate_tail(3, *limits) for limits in [(0, 2), (2, 5), (5, np.inf)])
    assert_allclose(mean, expected_mean - integrate_tail(2, -np.inf, 0), atol=1e-4)


def test_body_samples_never_round_onto_an_atom_at_a_bound():
    d = Bounded(dist.Normal(np.array([-1e4, 1e4]), 1.0), 0, 100, 1.0, 1.0, [0, 50, 100], [0, -np.inf, 0])
    samples = np.asarray(jax.jit(lambda key: d.sample(key, (20_000,)))(jax.random.key(0)))
    assert_allclose([(samples == value).mean(0) for value in (0, 100)], 1 / 3, atol=0.015)
    assert not (samples == 50).any()


def test_mean_exists_only_between_finite_bounds_for_a_cauchy_base():
    mean = jax.jit(lambda: Bounded(dist.Cauchy(2.5), LOWER, UPPER, 1.0, 1.0).mean)()
    assert_allclose(mean, [2.5, np.nan, np.nan, np.nan], rtol=1e-5)


def test_bounded_count_matches_enumeration(x64):
    lower = np.array([0, 3, 1, 4])
    upper = np.array([np.inf, np.inf, 31, 6])
    counts = np.arange(300.0)[:, None]
    atoms = np.array([4, 6])

    def compute_log_values(parameter):
        base = layer.ZeroInflated(-parameter, dist.Poisson(4 * parameter))
        d = BoundedCount(base, lower, upper, atoms, parameter * np.array([-1, -2]))
        return jnp.stack([d.log_prob(counts[:40]), *layer.log_tails(d, counts[:40])]), d

    def compute_masses(parameter):
        base = stats.poisson(4 * parameter)
        gate = special.expit(-parameter)
        body = np.where(counts == upper, base.sf(counts - lower - 1), base.pmf(counts - lower)) * (counts <= upper)
        body = (1 - gate) * body + gate * (counts == lower)
        weights = special.softmax([0, -parameter, -2 * parameter])
        tails = 1e-6 * (counts < lower) / np.maximum(lower, 1)
        tails[:, 2:] += 1e-6 * stats.geom.pmf(counts - upper[2:], [1 / 4, 1 / 2])
        return tails + (1 - tails.sum(0)) * (weights[0] * body + ((counts == atoms) @ weights[1:])[:, None])

    def compute_expected(parameter):
        masses = compute_masses(parameter)
        return np.array([masses[:40], masses.cumsum(0)[:40], masses[::-1].cumsum(0)[::-1][1:41]])

    @jax.jit
    def evaluate(parameter):
        log_values, pull_back, d = jax.vjp(compute_log_values, parameter, has_aux=True)
        assert layer.is_discrete(d)
        gradient = pull_back(jnp.ones_like(log_values))[0]
        return log_values, gradient, layer.from_normal_score(d, SCORES[1:-1]), d.mean

    log_values, gradient, quantiles, mean = jax.device_get(evaluate(1.2))
    masses = compute_masses(1.2)
    assert_allclose(np.exp(log_values), compute_expected(1.2), rtol=1e-9)
    assert_allclose(gradient, np.log(compute_expected(1.20001) / compute_expected(1.19999)).sum() / 2e-5, rtol=1e-6)
    assert_array_equal(quantiles, (masses.cumsum(0) < special.ndtr(SCORES[1:-1, None])).sum(1))
    assert_allclose(mean, (counts * masses).sum(0), rtol=1e-10)


def test_count_without_an_upper_bound_needs_no_continued_fraction():
    assert "while" not in str(jax.make_jaxpr(lambda rate: BoundedCount(dist.Poisson(rate), 1, np.inf).log_prob(3))(1.0))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Bounded(dist.Gamma(2.0), 0, 1, 1, 1), "base must be continuous on the whole real line"),
        (lambda: Bounded(dist.Normal(), 1, 1, 1, 1), "lower must be below upper"),
        (lambda: Bounded(dist.Normal(), 0, 1, 0, 1), "link_scale must be positive"),
        (lambda: Bounded(dist.Normal(), 0, 1, 1, 1, [0]), r"must both have the shape \(..., K\)"),
        (lambda: Bounded(dist.Normal(), 0, 1, 1, 1, [1, 0], [0, 0]), "atom_values must be finite, increasing"),
        (lambda: Bounded(dist.Normal(), 0, 1, 1, 1, [2], [0]), r"within \[lower, upper\]"),
        (lambda: BoundedCount(dist.Normal(), 0, 1), "base must be a distribution on the integers from 0"),
        (lambda: BoundedCount(dist.Poisson(1.0), 0.5, 3), "lower must hold integers"),
        (lambda: BoundedCount(dist.Poisson(1.0), 4, 3), "lower must be finite and at most upper"),
    ],
)
def test_invalid_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(build)
