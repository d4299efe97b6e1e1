import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from copula_ppl import families
from copula_ppl.distributions import JohnsonSU, from_normal_score, log_density, log_tails, mean, normal_score
from copula_ppl.families._base import create_family

LOC = 0.4
SCALE = 0.7


def create_scipy_johnson_su(loc, scale, tail, skew):
    width = scale / (tail * np.cosh(skew))
    return stats.johnsonsu(-skew / tail, 1 / tail, loc - width * np.sinh(skew), width)


@pytest.mark.parametrize(
    ("family", "shapes", "oracle"),
    [
        (families.Normal(), {}, stats.norm(LOC, SCALE)),
        (families.StudentT(), {"df": 5.0}, stats.t(5, LOC, SCALE)),
        (families.StudentT(df=3), {}, stats.t(3, LOC, SCALE)),
        (families.Laplace(), {}, stats.laplace(LOC, SCALE)),
        (families.Cauchy(), {}, stats.cauchy(LOC, SCALE)),
        (families.AsymmetricLaplace(0.2), {}, stats.laplace_asymmetric(0.5, LOC, SCALE)),
        (families.JohnsonSU(), {"tail": 0.6, "skew": -0.8}, create_scipy_johnson_su(LOC, SCALE, 0.6, -0.8)),
        (families.LogNormal(), {}, stats.lognorm(SCALE, scale=np.exp(LOC))),
        (families.Gamma(), {}, stats.gamma(SCALE**-2, scale=np.exp(LOC) * SCALE**2)),
        (families.Weibull(), {}, stats.weibull_min(1 / SCALE, scale=np.exp(LOC))),
        (families.Beta(), {}, stats.beta(*4 / SCALE**2 * special.expit([LOC, -LOC]))),
    ],
    ids=lambda value: value.name if isinstance(value, families.Family) else "",
)
def test_a_family_is_the_distribution_it_documents(x64, family, shapes, oracle):
    y = oracle.ppf([1e-6, 0.2, 0.5, 0.99])
    distribution = family.distribution(np.float64(LOC), np.float64(SCALE), shapes)
    np.testing.assert_allclose(log_density(distribution, y), oracle.logpdf(y), rtol=1e-7)
    np.testing.assert_allclose(log_tails(distribution, y)[0], oracle.logcdf(y), rtol=1e-6)
    np.testing.assert_allclose(mean(distribution), oracle.mean(), rtol=1e-9)


@given(tail=st.floats(0.01, 1.2), skew=st.floats(-2, 2), z=st.floats(-40, 40))
def test_johnson_scores_invert(tail, skew, z):
    with jax.enable_x64(True):
        distribution = JohnsonSU(1.0, 2.0, tail, skew)
        assert float(normal_score(distribution, from_normal_score(distribution, z))) == pytest.approx(z, abs=1e-8)


def test_equal_settings_are_equal():
    assert families.AsymmetricLaplace(0.2) == families.AsymmetricLaplace(0.2) != families.AsymmetricLaplace(0.3)
    assert len({families.Normal(), families.Normal(), families.Laplace()}) == 2


def test_defining_a_subclass_makes_its_name_a_valid_family():
    class SkewedNormal(families.Normal):
        name = "skewed_normal"

    assert type(create_family("skewed_normal")) is SkewedNormal
    assert not SkewedNormal().is_transformed_normal
    assert families.Warped("normal").is_transformed_normal
    assert not families.Warped("student_t").is_transformed_normal
