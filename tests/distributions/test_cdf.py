"""One table of distributions against their CDFs in mpmath: tails, densities, quantiles and all their gradients."""

import functools
import types
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import transforms
from scipy import special

from copula_ppl import distributions as layer

mp = mpmath.mp.clone()
mp.dps = 250  # Enough to subtract the CDF from one at a score of 31.
STEP = mp.mpf(10) ** -25
SCORES = np.array([-31, -9, -3.2, -0.7, 0, 0.4, 2.5, 7, 31])


class Case(NamedTuple):
    build: Callable
    cdf: Callable
    parameters: list[tuple]


def compute_student_t_cdf(t, df):
    tail_probability = mp.betainc(df / 2, 0.5, 0, df / (df + t**2), regularized=True) / 2
    return tail_probability if t < 0 else 1 - tail_probability


def compute_gamma_cdf(x, shape):
    return x**shape * mp.exp(-x) * mp.hyp1f1(1, shape + 1, x) / mp.gamma(shape + 1)


def compute_laplace_cdf(t, k=1):
    return k**2 / (1 + k**2) * mp.exp(t / k) if t < 0 else 1 - mp.exp(-t * k) / (1 + k**2)


def compute_quantile_laplace_cdf(x, loc, scale, level):
    t = (x - loc) / scale
    return level * mp.exp((1 - level) * t) if t < 0 else 1 - (1 - level) * mp.exp(-level * t)


def create_location_scale_case(family, cdf):
    return Case(family, lambda x, loc, scale: cdf((x - loc) / scale), [(0.3, 1.7)])


def compute_truncated_cdf(cdf, x, low, high):
    return (cdf(x) - cdf(low)) / (cdf(high) - cdf(low))


def create_mixing_distribution(weight):
    return dist.Categorical(jnp.stack([weight, 1 - weight], -1))


CASES = {
    "Normal": create_location_scale_case(dist.Normal, mp.ncdf),
    "Laplace": create_location_scale_case(dist.Laplace, compute_laplace_cdf),
    "Cauchy": create_location_scale_case(dist.Cauchy, lambda t: 0.5 + mp.atan(t) / mp.pi),
    "Logistic": create_location_scale_case(dist.Logistic, lambda t: 1 / (1 + mp.exp(-t))),
    "SoftLaplace": create_location_scale_case(dist.SoftLaplace, lambda t: 2 / mp.pi * mp.atan(mp.exp(t))),
    "Gumbel": create_location_scale_case(dist.Gumbel, lambda t: mp.exp(-mp.exp(-t))),
    "StudentT": Case(
        dist.StudentT,
        lambda x, df, loc, scale: compute_student_t_cdf((x - loc) / scale, df),
        [(4.0, 0.0, 1.0), (1.3, -2.0, 0.5), (17.5, 1.0, 3.0), (300.5, 0.0, 1.0)],
    ),
    "AsymmetricLaplace": Case(
        dist.AsymmetricLaplace, lambda x, loc, scale, k: compute_laplace_cdf((x - loc) / scale, k), [(0.3, 1.7, 0.4)]
    ),
    "AsymmetricLaplaceQuantile": Case(dist.AsymmetricLaplaceQuantile, compute_quantile_laplace_cdf, [(0.3, 1.7, 0.9)]),
    "LogNormal": Case(dist.LogNormal, lambda x, loc, scale: mp.ncdf((mp.log(x) - loc) / scale), [(0.3, 0.8)]),
    "Gamma": Case(
        dist.Gamma, lambda x, shape, rate: compute_gamma_cdf(x * rate, shape), [(2.0, 1.5), (0.15, 1.0), (850.5, 20.0)]
    ),
    "Beta": Case(
        dist.Beta, lambda x, a, b: mp.betainc(a, b, 0, x, regularized=True), [(2.0, 3.0), (0.4, 0.7), (60.5, 210.3)]
    ),
    "Weibull": Case(dist.Weibull, lambda x, scale, k: -mp.expm1(-((x / scale) ** k)), [(2.0, 1.5), (0.5, 0.8)]),
    "Exponential": Case(dist.Exponential, lambda x, rate: -mp.expm1(-rate * x), [(2.5,)]),
    "Gompertz": Case(dist.Gompertz, lambda x, c, rate: -mp.expm1(-c * mp.expm1(rate * x)), [(0.5, 2.0)]),
    "Kumaraswamy": Case(dist.Kumaraswamy, lambda x, a, b: 1 - (1 - x**a) ** b, [(2.0, 5.0)]),
    "Uniform": Case(dist.Uniform, lambda x, low, high: (x - low) / (high - low), [(-1.0, 3.0)]),
    "Pareto": Case(dist.Pareto, lambda x, scale, alpha: 1 - (scale / x) ** alpha, [(2.0, 3.0)]),
    "HalfNormal": Case(dist.HalfNormal, lambda x, scale: mp.erf(x / scale / mp.sqrt(2)), [(1.7,)]),
    "decreasing map": Case(
        lambda loc, scale: dist.TransformedDistribution(dist.Exponential(), transforms.AffineTransform(loc, scale)),
        lambda x, loc, scale: mp.exp(-(x - loc) / scale),
        [(1.0, -2.0)],
    ),
    "logit normal": Case(
        lambda loc, scale: dist.TransformedDistribution(dist.Normal(loc, scale), transforms.SigmoidTransform()),
        lambda x, loc, scale: mp.ncdf((mp.log(x / (1 - x)) - loc) / scale),
        [(0.3, 0.5)],
    ),
    "truncated normal": Case(
        lambda loc, scale, low, high: dist.TruncatedNormal(loc, scale, low=low, high=high),
        lambda x, loc, scale, low, high: compute_truncated_cdf(lambda y: mp.ncdf((y - loc) / scale), x, low, high),
        [(0.3, 1.7, -1.0, 2.0), (0.0, 1.0, 12.0, 14.0)],
    ),
    "normal mixture": Case(
        lambda w, loc, scale: dist.MixtureSameFamily(
            create_mixing_distribution(w), dist.Normal(jnp.stack([loc, -loc], -1), jnp.stack([scale, 2 * scale], -1))
        ),
        lambda x, w, loc, scale: w * mp.ncdf((x - loc) / scale) + (1 - w) * mp.ncdf((x + loc) / scale / 2),
        [(0.3, 1.0, 0.8), (0.3, 50.0, 1.0)],
    ),
    "mixture of two supports": Case(
        lambda w, loc, rate: dist.MixtureGeneral(
            create_mixing_distribution(w), [dist.Normal(loc), dist.Exponential(rate)], support=dist.constraints.real
        ),
        lambda x, w, loc, rate: w * mp.ncdf(x - loc) - (1 - w) * mp.expm1(-rate * max(x, 0)),
        [(0.3, -1.0, 2.0)],
    ),
}


def evaluate_functions(build, parameters, x, z):
    d = build(*parameters)
    return jnp.stack([*layer.log_tails(d, x), layer.log_density(d, x), layer.from_normal_score(d, z)])


def compute_reference(cdf, point, z):
    """Return the CDF at `(x, *parameters)`, and its finite differences in each of them."""
    point = [mp.mpf(value) for value in point]
    # The differences must be resolved next to a CDF of one, and next to a huge value.
    with mp.workdps(int(100 + z**2 / 4 + mp.log10(1 + abs(point[0])))):
        value = cdf(*point)
        derivatives = []
        for i, entry in enumerate(point):
            step = STEP * (abs(entry) or 1)
            derivatives.append((cdf(*point[:i], entry + step, *point[i + 1 :]) - value) / step)
    return value, derivatives


@functools.cache
def evaluate_case(name):
    """Compile one program for a case, and evaluate it and the oracle at the quantiles of `SCORES`."""
    case = CASES[name]
    parameters = np.repeat(case.parameters, len(SCORES), 0).T
    z = np.tile(SCORES, len(case.parameters))

    @jax.jit
    def evaluate_with_gradients(parameters, x, z, output):
        # Every element has its own parameters, so one reverse pass gives all their gradients.
        values, pull_back = jax.vjp(functools.partial(evaluate_functions, case.build), parameters, x, z)
        bounds = layer.support_bounds(case.build(*parameters))
        return values, pull_back(jnp.broadcast_to(output[:, None], values.shape)), bounds

    with jax.enable_x64(True):
        outputs = np.eye(4)
        (*_, x), _, (lower, upper) = jax.device_get(evaluate_with_gradients(parameters, np.ones_like(z), z, outputs[0]))
        # A quantile too close to a bound for a float to resolve is replaced by the one at 0.4.
        resolvable_mask = np.minimum(x - lower, upper - x) > np.maximum(1e-7 * np.abs(x), 1e-290)
        assert resolvable_mask[np.abs(z) < 3].all()
        x = np.where(resolvable_mask, x, np.repeat(x[z == 0.4], len(SCORES)))
        z = np.where(resolvable_mask, z, 0.4)
        values, gradients, _ = zip(
            *jax.device_get([evaluate_with_gradients(parameters, x, z, row) for row in outputs]), strict=True
        )
    oracle = [compute_reference(case.cdf, point, score) for score, *point in zip(z, x, *parameters, strict=True)]
    cdf, derivatives = zip(*oracle, strict=True)
    return types.SimpleNamespace(
        x=x, z=z, values=values[0], gradients=gradients, cdf=np.array(cdf), derivatives=np.array(derivatives).T
    )


def compute_logs(values):
    return np.array([float(mp.log(value)) for value in values])


@pytest.mark.parametrize("name", CASES)
def test_tails_and_density(name):
    result = evaluate_case(name)
    assert_allclose(result.values[0], compute_logs(result.cdf), rtol=1e-9)
    assert_allclose(result.values[1], compute_logs(1 - result.cdf), rtol=1e-9)
    assert_allclose(result.values[2], compute_logs(result.derivatives[0]), rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("name", CASES)
def test_quantile_round_trip(name):
    result = evaluate_case(name)
    smaller = np.where(result.z < 0, compute_logs(result.cdf), compute_logs(1 - result.cdf))
    assert_allclose(smaller, special.log_ndtr(-np.abs(result.z)), rtol=1e-8)


@pytest.mark.parametrize("name", CASES)
def test_gradients(name):
    result = evaluate_case(name)
    for tail_index, mass in enumerate([result.cdf, result.cdf - 1]):
        parameter_gradients, x_gradient, _ = result.gradients[tail_index]
        expected = (result.derivatives / mass).astype(float)
        assert_allclose(x_gradient, expected[0], rtol=1e-6, atol=1e-290)
        assert_allclose(parameter_gradients, expected[1:], rtol=1e-6, atol=1e-11)
    assert all(np.isfinite(gradient).all() for gradient in result.gradients[2])

    # The quantile moves so that the CDF stays at Phi(z).
    parameter_gradients, _, z_gradient = result.gradients[3]
    density = result.derivatives[0]
    assert_allclose(parameter_gradients, (-result.derivatives[1:] / density).astype(float), rtol=1e-6, atol=1e-11)
    assert_allclose(z_gradient, (np.array([mp.npdf(z) for z in result.z]) / density).astype(float), rtol=1e-6)
