"""The CDF layer's extremes, bounds of supports, means, float32, registration and errors."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import transforms
from scipy import special, stats

from copula_ppl import distributions as layer


class Rayleigh(dist.Distribution):
    support = dist.constraints.positive
    pytree_data_fields = ("scale",)

    def __init__(self, scale):
        self.scale = scale
        super().__init__(jnp.shape(scale))

    def log_prob(self, value):
        return jnp.log(value / self.scale**2) - (value / self.scale) ** 2 / 2


@given(st.floats(-1e6, 1e6) | st.floats(-45, 45))
def test_scores_round_trip(z):
    with jax.enable_x64(True):
        log_cdf_sf = layer.tails_from_score(z)
        assert_allclose(log_cdf_sf, special.log_ndtr([z, -z]), rtol=1e-12, atol=1e-300)
        assert_allclose(layer.score_from_tails(*log_cdf_sf), z, rtol=1e-12, atol=1e-15)


def test_student_t_over_all_degrees_of_freedom(x64):
    df = np.geomspace(0.05, 1e12, 60)[:, None]
    t = np.linspace(-12, 12, 241)

    def evaluate(d):
        return *layer.log_tails(d, t), layer.log_density(d, t)

    log_cdfs, log_sfs, density = jax.jit(lambda df: evaluate(dist.StudentT(df)))(df)
    assert_allclose(np.exp(log_cdfs), stats.t.cdf(t, df), rtol=1e-10)
    assert_allclose(np.exp(log_sfs), stats.t.sf(t, df), rtol=1e-10)
    with mpmath.workdps(40):  # SciPy's constant has only 11 digits at some df.
        log_peak = [[-float(mpmath.log(mpmath.beta(value / 2, 0.5) * mpmath.sqrt(value)))] for value in df[:, 0]]
    assert_allclose(density, log_peak - (df + 1) / 2 * np.log1p(t**2 / df), rtol=1e-13)


def test_gamma_over_all_shapes(x64):
    shape = np.geomspace(0.01, 1e4, 60)[:, None]
    x = stats.gamma.isf(special.ndtr(np.linspace(-8, 3, 221)), shape)
    log_cdfs, log_sfs = jax.jit(lambda shape, x: layer.log_tails(dist.Gamma(shape), x))(shape, x)
    assert_allclose(np.exp(log_cdfs), stats.gamma.cdf(x, shape), rtol=1e-10)
    assert_allclose(np.exp(log_sfs), stats.gamma.sf(x, shape), rtol=1e-10)


def test_tails_far_below_the_smallest_float(x64):
    student, gamma = jax.jit(lambda: (layer.log_cdf(dist.StudentT(30.0), -1e200), layer.log_sf(dist.Gamma(2.5), 1e5)))()
    with mpmath.workdps(30):
        tail_probability = mpmath.betainc(15, 0.5, 0, 30 / mpmath.mpf(1e200) ** 2, regularized=True) / 2
        assert_allclose(student, float(mpmath.log(tail_probability)), rtol=1e-12)
        assert_allclose(gamma, float(mpmath.log(mpmath.gammainc(2.5, 1e5, regularized=True))), rtol=1e-12)


@pytest.mark.parametrize(
    ("build", "oracle"),
    [
        (lambda: dist.StudentT(4.0, 1.0, 2.0), stats.t(4, 1, 2)),
        (lambda: dist.Gamma(3.0, 2.0), stats.gamma(3, scale=0.5)),
        (lambda: dist.Beta(2.0, 40.0), stats.beta(2, 40)),
    ],
    ids=["StudentT", "Gamma", "Beta"],
)
def test_float32(build, oracle):
    z = np.linspace(-12, 12, 49)
    x = np.where(z < 0, oracle.ppf(special.ndtr(z)), oracle.isf(special.ndtr(-z)))
    scores, values = jax.jit(lambda x, z: (layer.normal_score(build(), x), layer.from_normal_score(build(), z)))(x, z)
    assert scores.dtype == values.dtype == np.float32
    assert_allclose(scores, z, atol=1e-4)
    assert_allclose(values, x, rtol=2e-4, atol=1e-30)


def test_bounds_of_the_support_and_nan():
    def evaluate(rate):
        d = dist.Exponential(rate).expand((2, 1))
        x = np.array([-1, 0, np.inf, np.nan])
        return layer.normal_score(d, x), layer.log_density(d, x), layer.quantile(d, np.array([0, 1, 2, np.nan]))

    scores, densities, quantiles = jax.jit(evaluate)(2.0)
    assert_array_equal(scores, [[-np.inf, -np.inf, np.inf, np.nan]] * 2)
    assert_array_equal(densities, [[-np.inf, -np.inf, -np.inf, np.nan]] * 2)
    assert_array_equal(quantiles, [[0, np.inf, np.nan, np.nan]] * 2)


def test_a_value_outside_the_support_leaves_the_gradient_finite():
    gradient = jax.jit(jax.grad(lambda loc: layer.log_sf(dist.LogNormal(loc), np.array([-1.0, 1.0])).sum()))(0.0)
    assert_allclose(gradient, 2 * stats.norm.pdf(0), rtol=1e-5)


def test_means(x64):
    def compute_means():
        exp = transforms.ExpTransform()
        cases = [
            dist.TruncatedNormal(0.0, 1.0, low=20.0),
            dist.TransformedDistribution(dist.Normal(0.3, 2.0), exp),
            dist.MixtureSameFamily(dist.Categorical(np.array([0.3, 0.7])), dist.Normal(np.array([1.0, 2.0]))),
            dist.Cauchy(),
            dist.StudentT(0.9),
            dist.TransformedDistribution(dist.Cauchy(), exp),
        ]
        return [layer.mean(d) for d in cases]

    assert_allclose(
        jax.jit(compute_means)(), [stats.truncnorm.mean(20, np.inf), np.exp(2.3), 1.7, *[np.nan] * 3], rtol=1e-7
    )


@pytest.mark.parametrize("has_all_functions", [False, True], ids=["log_cdf alone", "all three functions"])
def test_register_cdf(x64, has_all_functions):
    class RegisteredRayleigh(Rayleigh):
        pass

    def compute_log_sf(d, x):
        return -((x / d.scale) ** 2) / 2

    def compute_log_cdf(d, x):
        return jnp.log(-jnp.expm1(compute_log_sf(d, x)))

    with pytest.raises(ValueError, match=r"RegisteredRayleigh, which has no CDF.*register_cdf"):
        layer.log_cdf(RegisteredRayleigh(1.0), 1.0)
    optional_functions = (
        (compute_log_sf, lambda d, p: d.scale * jnp.sqrt(-2 * jnp.log1p(-p))) if has_all_functions else ()
    )
    layer.register_cdf(RegisteredRayleigh, compute_log_cdf, *optional_functions)

    z = np.array([-30, -1, 0.5, 30 if has_all_functions else 4])
    expected = np.sqrt(-2 * special.log_ndtr(-z))
    values, derivatives = jax.jit(
        lambda scale: jax.jvp(lambda scale: layer.from_normal_score(RegisteredRayleigh(scale), z), (scale,), (1.0,))
    )(2.0)
    assert_allclose(values, 2 * expected, rtol=1e-9)
    assert_allclose(derivatives, expected, rtol=1e-9)
    assert_allclose(
        jax.jit(lambda scale: layer.mean(RegisteredRayleigh(scale)))(2.0), stats.rayleigh.mean(scale=2), rtol=1e-6
    )


def test_register_cdf_names_an_invalid_argument():
    with pytest.raises(TypeError, match="cls must be a subclass"):
        layer.register_cdf(Rayleigh(1.0), print)
    with pytest.raises(TypeError, match="log_sf must be a function"):
        layer.register_cdf(Rayleigh, print, log_sf=1.0)


def test_a_subclass_that_changes_the_density_inherits_no_cdf():
    class Renamed(dist.Normal):
        pass

    class Changed(dist.Normal):
        def log_prob(self, value):
            return super().log_prob(value - 1)

    layer.check_has_cdf(Renamed(), "y")
    with pytest.raises(ValueError, match="y uses the distribution Changed"):
        layer.check_has_cdf(Changed(), "y")
