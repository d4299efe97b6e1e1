"""Discrete and mixed distributions against SciPy and enumeration."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions.transforms import AffineTransform
from scipy import special, stats

from copula_ppl import distributions as layer
from copula_ppl.distributions import Censored, Hurdle, Ordinal, ZeroInflated

K = np.arange(400.0)
CUTPOINTS = np.array([-1, 0.5, 3])
WEIGHTS = np.array([0.3, 0.7])
X = np.array([-np.inf, -1, 0, 0.5, 1, 2, 2.5, 3, 5, 9, 40, np.inf])
Z = np.array([-7, -2, -0.6, 0.1, 0.9, 2.2, 7])


class Geometric(dist.Distribution):
    """The number of failures before the first success, where `ratio` is the probability of a failure."""

    support = dist.constraints.nonnegative_integer

    def __init__(self, ratio):
        self.ratio = ratio
        super().__init__(jnp.shape(ratio))

    def log_prob(self, value):
        return value * jnp.log(self.ratio) + jnp.log1p(-self.ratio)


layer.register_cdf(Geometric, lambda d, k: jnp.log1p(-(d.ratio ** (k + 1))))


def compute_ordinal_masses(t):
    return np.diff(special.expit(CUTPOINTS - t), prepend=0, append=1)


def compute_inflated_masses(gate, masses):
    return K, (1 - gate) * masses + gate * (K == 0)


# Each case has the parameter t, and gives its values and their masses.
DISCRETE = {
    "Binomial": (lambda t: dist.Binomial(9, t), lambda t: (K[:10], stats.binom.pmf(K[:10], 9, t))),
    "BetaBinomial": (lambda t: dist.BetaBinomial(t, 2.0, 9), lambda t: (K[:10], stats.betabinom.pmf(K[:10], 9, t, 2))),
    "Bernoulli": (dist.Bernoulli, lambda t: (K[:2], np.array([1 - t, t]))),
    "Categorical": (
        lambda t: dist.Categorical(logits=t * CUTPOINTS),
        lambda t: (K[:3], special.softmax(t * CUTPOINTS)),
    ),
    "Ordinal": (
        lambda t: Ordinal(t, CUTPOINTS, (0.5, 1, 3, 5)),
        lambda t: (np.array([0.5, 1, 3, 5]), compute_ordinal_masses(t)),
    ),
    "registered": (Geometric, lambda t: (K, (1 - t) * t**K)),
    "ZeroInflated": (
        lambda t: ZeroInflated(t, dist.NegativeBinomial2(3.0, t)),
        lambda t: compute_inflated_masses(special.expit(t), stats.nbinom.pmf(K, t, t / (t + 3))),
    ),
    "Censored": (
        lambda t: Censored(dist.Poisson(5 * t), 0.5, 5),
        lambda t: (np.clip(K, 0.5, 5), stats.poisson.pmf(K, 5 * t)),
    ),
    "mixture": (
        lambda t: dist.MixtureSameFamily(dist.Categorical(WEIGHTS), Geometric(t * np.array([0.2, 1.4]))),
        lambda t: (K, WEIGHTS @ [(1 - p) * p**K for p in (0.2 * t, 1.4 * t)]),
    ),
}


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_distributions_against_enumeration(x64, name):
    build, enumerate_masses = DISCRETE[name]
    codes = np.array([[0], [-1], [1]])

    @jax.jit
    def evaluate(t):
        d = build(t)
        assert layer.is_discrete(d)
        likelihood = jax.jvp(lambda t: layer.log_likelihood(build(t), X, codes), (t,), (1.0,))
        return (
            *likelihood,
            layer.score_interval(d, X),
            layer.from_normal_score(d, Z),
            layer.round_down(d, X),
            layer.mean(d),
        )

    def compute_probabilities(t, *comparisons):
        values, masses = enumerate_masses(t)
        return np.array([compare(values, X[:, None]) @ masses for compare in comparisons])

    likelihood, derivatives, scores, quantiles, rounded, mean = jax.device_get(evaluate(0.6))
    events = np.equal, np.less_equal, np.greater
    assert_allclose(np.exp(likelihood), compute_probabilities(0.6, *events), rtol=1e-9)
    expected = (compute_probabilities(0.6 + 1e-6, *events) - compute_probabilities(0.6 - 1e-6, *events)) / 2e-6
    assert_allclose(np.exp(likelihood) * derivatives, expected, rtol=1e-6, atol=1e-8)
    assert_allclose(special.ndtr(scores), compute_probabilities(0.6, np.less, np.less_equal), rtol=1e-9)
    values, masses = enumerate_masses(0.6)
    assert_array_equal(quantiles, values[np.searchsorted(masses.cumsum(), special.ndtr(Z))])
    assert_array_equal(rounded[:-1], [values[values <= x].max(initial=-np.inf) for x in X[:-1]])
    assert_allclose(mean, values @ masses, rtol=1e-9)


def test_every_parameterisation(x64):
    cases = [
        (lambda: dist.GammaPoisson(2.5, 0.5), stats.nbinom(2.5, 1 / 3).pmf(2)),
        (lambda: dist.NegativeBinomialProbs(2.5, 0.3), stats.nbinom(2.5, 0.7).pmf(2)),
        (lambda: dist.NegativeBinomialLogits(2.5, 0.3), stats.nbinom(2.5, special.expit(-0.3)).pmf(2)),
        (lambda: dist.Geometric(0.3), 0.7**2 * 0.3),
        (lambda: dist.Geometric(logits=np.log(3)), 0.25**2 * 0.75),
        (lambda: dist.Binomial(5, logits=np.log(3)), stats.binom(5, 0.75).pmf(2)),
        (lambda: dist.OrderedLogistic(0.3, CUTPOINTS), compute_ordinal_masses(0.3)[2]),
        (lambda: dist.DiscreteUniform(-2, 5), 1 / 8),
        (lambda: dist.ZeroInflatedPoisson(0.2, 3.0), 0.8 * stats.poisson(3).pmf(2)),
        (lambda: dist.ZeroInflatedNegativeBinomial2(3.0, 1.0, gate_logits=0.0), 0.5 * stats.nbinom(1, 0.25).pmf(2)),
    ]
    masses = jax.jit(lambda k: [layer.log_density(build(), k) for build, _ in cases])(2)
    assert_allclose(np.exp(masses), [mass for _, mass in cases], rtol=1e-12)


@pytest.mark.parametrize("family", ["poisson", "negative binomial"])
def test_counts_of_every_size(x64, family):
    mean = np.geomspace(0.01, 5e6, 9)[:, None, None]
    r = np.geomspace(0.01, 1e6, 9)[:, None]
    oracle = stats.poisson(mean) if family == "poisson" else stats.nbinom(r, r / (r + mean))

    @jax.jit
    def evaluate(mean, r):
        d = dist.Poisson(mean) if family == "poisson" else dist.NegativeBinomial2(mean, r)
        k = layer.from_normal_score(d, Z)
        return k, *layer.log_tails(d, jnp.stack([k - 1, k])), layer.log_density(d, k)

    k, lower, upper, mass = jax.device_get(evaluate(mean, r))
    scores = np.where(lower < upper, special.ndtri_exp(lower), -special.ndtri_exp(upper))
    assert ((scores[0] < Z) & (scores[1] >= Z)).all()
    assert_allclose(np.exp(lower[1]), oracle.cdf(k), rtol=1e-6)
    assert_allclose(np.exp(mass), oracle.pmf(k), rtol=1e-6)
    # SciPy's upper tail loses digits at rates in the millions, so that one is checked through its steps.
    assert_allclose(np.exp(upper[0]), np.exp(upper[1]) + oracle.pmf(k), rtol=1e-6)


def create_scaled_hurdle(t):
    return dist.TransformedDistribution(Hurdle(t, dist.LogNormal(t)), AffineTransform(0.5, 0.3))


# Each case gives its CDF between the bounds, its density, the bounds, and its mean.
MIXED = {
    "Censored": (
        lambda t: Censored(dist.Normal(t, 2.0), 0, 3),
        stats.norm(1, 2).cdf,
        stats.norm(1, 2).pdf,
        (0, 3),
        stats.norm(1, 2).expect(lb=0, ub=3) + 3 * stats.norm.sf(1),
    ),
    "scaled Hurdle": (
        create_scaled_hurdle,
        lambda x: 1 - special.expit(-1) * stats.lognorm.sf(x, 1, 0.5, 0.3 * np.e),
        lambda x: special.expit(-1) * stats.lognorm.pdf(x, 1, 0.5, 0.3 * np.e),
        (0.5, np.inf),
        0.5 + special.expit(-1) * 0.3 * np.exp(1.5),
    ),
    "mixture": (
        lambda t: dist.MixtureSameFamily(dist.Categorical(WEIGHTS), Hurdle(0.0, dist.Exponential(t * WEIGHTS))),
        lambda x: 1 - np.exp(-np.outer(x, WEIGHTS)) @ WEIGHTS / 2,
        lambda x: np.exp(-np.outer(x, WEIGHTS)) @ WEIGHTS**2 / 2,
        (0, np.inf),
        1,
    ),
}


@pytest.mark.parametrize("name", MIXED)
def test_mixed_distributions(x64, name):
    build, cdf, pdf, (lower_bound, upper_bound), expected_mean = MIXED[name]
    x = X[1:-1]

    @jax.jit
    def evaluate(t):
        d = build(t)
        assert layer.has_atoms(d)
        assert not layer.is_discrete(d)
        return layer.score_interval(d, x), layer.log_density(d, x), layer.from_normal_score(d, Z), layer.mean(d)

    (lower, upper), density, quantiles, mean = jax.device_get(evaluate(1.0))
    strict_cdf = np.where(x <= lower_bound, 0, np.where(x > upper_bound, 1, cdf(x)))
    expected_cdf = np.where(x < lower_bound, 0, np.where(x >= upper_bound, 1, cdf(x)))
    assert_allclose(special.ndtr([lower, upper]), [strict_cdf, expected_cdf], rtol=1e-10)
    assert_array_equal(lower == upper, (x != lower_bound) & (x != upper_bound))
    assert_allclose(
        np.exp(density), np.where((x > lower_bound) & (x < upper_bound), pdf(x), expected_cdf - strict_cdf), rtol=1e-10
    )
    assert_allclose(cdf(quantiles), np.clip(special.ndtr(Z), *cdf(np.array([lower_bound, upper_bound]))), rtol=1e-10)
    assert quantiles[0] == lower_bound
    assert_allclose(mean, expected_mean, rtol=1e-8)


def test_censored_and_missing_entries():
    x = np.array([1, 1, 1, np.nan])
    codes = np.array([0, -1, 1, 1])
    scores, value = jax.jit(
        lambda: (layer.score_interval(dist.Normal(), x, codes), layer.log_likelihood(dist.Normal(), x, codes))
    )()
    assert_array_equal(scores, [[1, -np.inf, 1, -np.inf], [1, 1, np.inf, np.inf]])
    assert_allclose(value, [stats.norm.logpdf(1), stats.norm.logcdf(1), stats.norm.logsf(1), 0], rtol=1e-5)


def test_an_exact_likelihood_runs_no_continued_fraction():
    assert "while" not in str(jax.make_jaxpr(lambda t: layer.log_likelihood(ZeroInflated(t, dist.Poisson(t)), X))(1.0))


def test_samples():
    def sample_cases(key):
        cases = Hurdle(1.0, dist.Exponential()), Censored(dist.Normal(), 0), Ordinal(0.0, [-1, 1], (0, 1, 5))
        return [d.sample(key, (20_000,)) for d in cases]

    draws = np.array(jax.jit(sample_cases)(jax.random.key(0)))
    assert_allclose((draws == 0).mean(1), special.expit([1, 0, -1]), atol=0.015)
    assert_allclose(draws.mean(1), [special.expit(-1), stats.norm.pdf(0), 1 + 3 * special.expit(-1)], atol=0.04)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Ordinal(0.0, CUTPOINTS, (0, 2, 1, 3)), "values must be .* increasing"),
        (lambda: Ordinal(0.0, CUTPOINTS, (0, 1)), r"cutpoints must have the shape \(..., 1\)"),
        (lambda: Hurdle(0.0, dist.Poisson(1.0)), "base must be continuous"),
        (lambda: Hurdle(0.0, dist.Normal()), "base must have no negative values"),
        (lambda: ZeroInflated(0.0, dist.Exponential()), "base must be discrete"),
        (lambda: Censored(dist.Normal(), 1, 1), "lower must be below upper"),
        (lambda: layer.check_has_cdf(dist.LeftCensoredDistribution(dist.Normal()), "y"), "y uses.*censored=.*Censored"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call)
