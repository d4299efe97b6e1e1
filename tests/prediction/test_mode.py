"""The mode against closed forms, and against SciPy's optimiser on densities written with SciPy."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from copula_ppl.marginals._predictive import Outputs

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.parametrize("method", ["admm", "gradient"]),
]


def sample_parameter():
    return numpyro.sample("parameter", dist.Normal())


def create_lognormal_outputs(X):
    return [Outputs(tuple(range(6)), dist.LogNormal(sample_parameter(), X))]


def create_gamma_outputs(X):
    return [Outputs(tuple(range(6)), dist.Gamma(X, sample_parameter()))]


def create_kinked_outputs(X):
    shift = sample_parameter()
    return [
        Outputs(0, dist.Laplace(shift, 1.0)),
        Outputs(1, dist.AsymmetricLaplace(shift, 2.0, 0.3)),
        Outputs(2, dist.LogNormal(shift, 0.8)),
    ]


def create_normal_outputs(X):
    return [Outputs((0, 1), dist.Normal(X * sample_parameter(), 1.0))]


def create_equicorrelation(correlation, size):
    return correlation + (1 - correlation) * np.eye(size)


def find_local_maximum(marginals, correlation, start):
    """Return SciPy's local maximum of the log density. Each marginal has one batch entry per posterior draw."""

    def compute_loss(y):
        z = special.ndtri([np.mean(marginal.cdf(value)) for marginal, value in zip(marginals, y, strict=True)])
        density = np.prod([np.mean(marginal.pdf(value)) for marginal, value in zip(marginals, y, strict=True)])
        if density == 0 or not np.isfinite(z).all():
            return 1e10
        quadratic = z @ np.linalg.solve(correlation, z) - z @ z
        return (quadratic + np.linalg.slogdet(correlation)[1]) / 2 - np.log(density)

    return -optimize.minimize(compute_loss, start, method="Nelder-Mead", options={"xatol": 1e-5, "fatol": 1e-6}).fun


def test_the_lognormal_mode_has_a_closed_form_even_far_in_the_tail(build_distribution, method):
    scale = np.array([0.1, 1.0, 2.0])
    joint = build_distribution(create_lognormal_outputs, {"parameter": [1.0]}, create_equicorrelation(0.7, 6), scale)
    assert_allclose(np.log(joint.mode(method)), np.tile(1 - 4.5 * scale[:, None] ** 2, 6), atol=1e-4)


def test_warning_lists_the_rows_without_an_interior_maximum(build_distribution, method):
    joint = build_distribution(
        create_gamma_outputs, {"parameter": [1.0]}, create_equicorrelation(0.7, 6), [30.0, 4.0, 0.5, 8.0]
    )
    with pytest.warns(RuntimeWarning, match=r"no interior maximum in 2 of 4 rows \(1, 2\)"):
        mode = joint.mode(method)
    assert np.all((mode[1:3] > 0) & (mode[1:3] < 0.05))
    expected = find_local_maximum([stats.gamma(8.0)] * 6, create_equicorrelation(0.7, 6), mode[3] * 1.02)
    assert joint.log_prob(mode)[3] == pytest.approx(expected, abs=1e-4)


def test_without_dependence_the_mode_is_the_marginal_one(build_distribution, method):
    joint = build_distribution(create_gamma_outputs, {"parameter": [2.0]}, np.eye(6), [1.05, 3.0, 500.0, 1.0])
    with pytest.warns(RuntimeWarning, match=r"1 of 4 rows \(3\)"):
        mode = joint.mode(method)
    assert_allclose(mode[:3, 0], [0.025, 1.0, 249.5], rtol=1e-3)


@pytest.mark.parametrize("shifts", [[0.0], np.linspace(-0.05, 0.05, 20)], ids=["one draw", "twenty draws"])
def test_mode_of_kinked_densities_matches_scipy(build_distribution, method, shifts):
    shifts = np.array(shifts)
    correlations = [0.0, 0.5, 0.95, -0.4]
    joint = build_distribution(
        create_kinked_outputs, {"parameter": shifts}, lambda x: create_equicorrelation(x[0], 3), correlations
    )
    marginals = [stats.laplace(shifts), stats.laplace_asymmetric(0.3, shifts, 2), stats.lognorm(0.8, 0, np.exp(shifts))]
    mode = joint.mode(method)
    log_density = joint.log_prob(mode)
    for row, correlation in enumerate(correlations):
        assert (
            log_density[row]
            > find_local_maximum(marginals, create_equicorrelation(correlation, 3), mode[row] + 0.05) - 1e-4
        )
    assert_allclose(log_density, joint.log_prob(joint.mode("admm")), atol=1e-4)
    assert all((joint.log_prob(draw) <= log_density).all() for draw in joint.sample(100, random_state=0))


def test_search_escapes_a_saddle_at_the_marginal_modes(build_distribution, method):
    # Flat-topped symmetric marginals: by symmetry the center is stationary, and the copula makes it a saddle.
    joint = build_distribution(
        create_normal_outputs, {"parameter": [-1.0, 1.0]}, create_equicorrelation(0.8, 2), [0.98]
    )
    mode = joint.mode(method)
    assert joint.log_prob(mode) > joint.log_prob([0, 0]) + 0.01
    expected = find_local_maximum([stats.norm([-0.98, 0.98])] * 2, create_equicorrelation(0.8, 2), [0.5, 0.5])
    assert joint.log_prob(mode)[0] == pytest.approx(expected, abs=1e-5)


def test_search_starts_from_the_highest_marginal_peak(build_distribution, method):
    joint = build_distribution(
        create_normal_outputs, {"parameter": [[-1, 1], [-1, 1], [2, -2]]}, create_equicorrelation(0.0, 2), [10.0]
    )
    assert_allclose(joint.mode(method), [[-10, 10]], atol=1e-3)
