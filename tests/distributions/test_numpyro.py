"""NumPyro's hurdles and power laws, and classes that define `cdf`, against SciPy and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from copula_ppl import distributions as layer
from copula_ppl.distributions._cdf import RULES

SCORES = np.array([-12, -5, -1.5, -0.2, 0.3, 2, 5, 12])


class Logistic(dist.Distribution):
    """Its `cdf` rounds to zero and to one beyond a score of about 8."""

    support = dist.constraints.real

    def __init__(self, scale):
        self.scale = scale
        super().__init__(jnp.shape(scale))

    def log_prob(self, value):
        return jax.nn.log_sigmoid(value / self.scale) + jax.nn.log_sigmoid(-value / self.scale) - jnp.log(self.scale)

    def cdf(self, value):
        return (1 + jnp.tanh(value / self.scale / 2)) / 2


class Geometric(dist.Distribution):
    support = dist.constraints.nonnegative_integer

    def __init__(self, ratio):
        self.ratio = ratio
        super().__init__(jnp.shape(ratio))

    def log_prob(self, value):
        return value * jnp.log(self.ratio) + jnp.log1p(-self.ratio)

    def cdf(self, value):
        return 1 - self.ratio ** (value + 1)


# The builder, the oracle, the largest size of a score at which SciPy is accurate, and the relative tolerance.
CONTINUOUS = {
    "Dagum": (lambda t: dist.Dagum(t, 2 * t, 3.0), lambda t: stats.burr(2 * t, t, scale=3), 5, 1e-8),
    "Levy": (lambda t: dist.Levy(0.0, t), lambda t: stats.levy(scale=t), 12, 1e-9),
    "lower power law": (lambda t: dist.LowerTruncatedPowerLaw(-1 - t, 2.0), lambda t: stats.pareto(t, 0, 2), 5, 1e-8),
    "double power law": (
        lambda t: dist.DoublyTruncatedPowerLaw(t - 1, 0.0, 2.0),
        lambda t: stats.powerlaw(t, scale=2),
        5,
        1e-8,
    ),
    "folded": (lambda t: dist.FoldedDistribution(dist.Normal(t, 1.0)), stats.foldnorm, 5, 1e-8),
    "cdf method": (Logistic, lambda t: stats.logistic(scale=t), 12, 1e-4),
}


def test_every_scalar_numpyro_class_with_a_cdf_method_has_a_dedicated_rule():
    classes = [cls for cls in vars(dist).values() if isinstance(cls, type) and issubclass(cls, dist.Distribution)]
    required = {cls for cls in classes if "cdf" in vars(cls) or issubclass(cls, dist.HurdleProbs)}
    assert len(required) > 25
    assert not required - RULES.keys()


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distributions_match_scipy(x64, name):
    build, build_oracle, max_score, tolerance = CONTINUOUS[name]
    z = SCORES[np.abs(SCORES) <= max_score]
    oracle = build_oracle(1.5)
    x = np.where(z < 0, oracle.ppf(special.ndtr(z)), oracle.isf(special.ndtr(-z)))

    def compute_expected(parameter):
        oracle = build_oracle(parameter)
        return np.where(z < 0, special.ndtri(oracle.cdf(x)), -special.ndtri(oracle.sf(x)))

    @jax.jit
    def evaluate(parameter):
        d = build(parameter)
        scores, pull_back = jax.vjp(lambda value: layer.normal_score(build(value), x), jnp.full(x.shape, parameter))
        return scores, pull_back(jnp.ones(x.shape))[0], layer.log_density(d, x), layer.from_normal_score(d, scores)

    scores, gradients, log_densities, quantiles = evaluate(1.5)
    assert_allclose(scores, compute_expected(1.5), rtol=tolerance)
    assert_allclose(gradients, (compute_expected(1.5001) - compute_expected(1.4999)) / 2e-4, rtol=1e-4)
    assert_allclose(log_densities, oracle.logpdf(x), rtol=1e-9)
    assert_allclose(quantiles, x, rtol=1e-8)


def test_power_law_is_smooth_at_the_exponent_minus_one_and_has_closed_means(x64):
    @jax.jit
    def evaluate(alpha):
        log_cdf = jax.value_and_grad(lambda alpha: layer.log_cdf(dist.DoublyTruncatedPowerLaw(alpha, 1.0, 9.0), 2.0))
        unbounded = dist.LowerTruncatedPowerLaw(np.array([-3.5, -1.5]), 2.0)
        return *log_cdf(alpha), layer.mean(dist.DoublyTruncatedPowerLaw(alpha, 1.0, 9.0)), *layer.mean(unbounded)

    oracle = stats.loguniform(1, 9)
    expected = [oracle.logcdf(2), np.log(2 / 9) / 2, oracle.mean(), stats.pareto.mean(2.5, scale=2), np.nan]
    assert_allclose(evaluate(-1.0), expected, rtol=1e-12)


def compute_hurdle_masses(gate, values, masses):
    return np.where(values == 0, gate, (1 - gate) * masses / masses[values != 0].sum())


INTEGERS = np.arange(-3.0, 400)
DISCRETE = {
    "HurdlePoisson": (
        lambda t: dist.HurdlePoisson(t / 2, t),
        lambda t: compute_hurdle_masses(t / 2, INTEGERS, stats.poisson.pmf(INTEGERS, t)),
    ),
    "signed hurdle": (
        lambda t: dist.HurdleLogits(dist.DiscreteUniform(-2, 3), t),
        lambda t: compute_hurdle_masses(special.expit(t), INTEGERS, stats.randint.pmf(INTEGERS, -2, 4)),
    ),
    "cdf method": (Geometric, lambda t: stats.geom.pmf(INTEGERS + 1, 1 - t)),
}


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_distributions_match_enumeration(x64, name):
    build, compute_masses = DISCRETE[name]
    count = 100

    def compute_expected(parameter):
        masses = compute_masses(parameter)
        return np.array([masses[:count], masses.cumsum()[:count], masses[::-1].cumsum()[::-1][1 : count + 1]])

    def compute_total(parameter):
        d = build(parameter)
        log_values = jnp.stack([layer.log_density(d, INTEGERS[:count]), *layer.log_tails(d, INTEGERS[:count])])
        return jnp.where(is_positive, log_values, 0).sum(), log_values

    @jax.jit
    def evaluate(parameter):
        d = build(parameter)
        assert layer.is_discrete(d)
        gradient, log_values = jax.grad(compute_total, has_aux=True)(parameter)
        return log_values, gradient, layer.from_normal_score(d, SCORES[1:-1]), layer.mean(d)

    is_positive = compute_expected(0.6) > 0
    log_values, gradient, quantiles, mean = evaluate(0.6)
    assert_allclose(np.exp(log_values), compute_expected(0.6), rtol=1e-5)
    ratios = compute_expected(0.60001)[is_positive] / compute_expected(0.59999)[is_positive]
    assert_allclose(gradient, np.log(ratios).sum() / 2e-5, rtol=1e-6)
    assert_array_equal(quantiles, INTEGERS[np.searchsorted(compute_masses(0.6).cumsum(), special.ndtr(SCORES[1:-1]))])
    assert_allclose(mean, INTEGERS @ compute_masses(0.6), rtol=1e-9)


@pytest.mark.parametrize(
    ("build", "base"),
    [
        (lambda gate: dist.HurdleLogNormal(gate, 0.3, 1.0), stats.lognorm(1, scale=np.exp(0.3))),
        (lambda gate: dist.HurdleDistribution(dist.Normal(0.8, 1.0), gate=gate), stats.norm(0.8)),
    ],
    ids=["positive", "signed"],
)
def test_continuous_hurdles_match_scipy(x64, build, base):
    x = np.array([-9, -0.5, 0, 0.5, 12])

    @jax.jit
    def evaluate(gate):
        d = build(gate)
        return layer.log_density(d, x), layer.score_interval(d, x), layer.from_normal_score(d, SCORES), layer.mean(d)

    log_density, scores, quantiles, mean = jax.device_get(evaluate(0.3))
    assert_allclose(np.exp(log_density), np.where(x == 0, 0.3, 0.7 * base.pdf(x)), rtol=1e-10)
    assert_allclose(special.ndtr(scores), 0.7 * base.cdf(x) + 0.3 * np.array([x > 0, x >= 0]), rtol=1e-10)
    negative = base.ppf(np.minimum(special.ndtr(SCORES) / 0.7, 1))
    positive = base.isf(np.minimum(special.ndtr(-SCORES) / 0.7, 1))
    assert_allclose(quantiles, np.minimum(negative, 0) + np.maximum(positive, 0), rtol=1e-10)
    assert_allclose(mean, 0.7 * base.mean())


def test_cdf_method_is_rejected_where_it_may_not_describe_the_distribution():
    class Shifted(Logistic):
        def log_prob(self, value):
            return super().log_prob(value - 1)

    class Mixed(dist.HurdleLogNormal):
        def log_prob(self, value):
            return super().log_prob(value / 2)

        def cdf(self, value):
            return self.gate + (1 - self.gate) * self.base_dist.cdf(value / 2)

    with pytest.raises(ValueError, match=r"Shifted, which has no CDF here: define cdf in the class"):
        layer.check_has_cdf(Shifted(1.0), "y")
    with pytest.raises(ValueError, match=r"Mixed, which has no CDF here: it inherits both atoms and a density"):
        jax.eval_shape(lambda: layer.check_has_cdf(Mixed(0.5), "y"))
