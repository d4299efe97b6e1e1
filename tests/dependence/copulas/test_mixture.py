"""`CopulaMixture` against SciPy's densities and against its own unconditional draws."""

import jax
import numpy as np
import pytest
from scipy import stats

from copula_ppl.dependence import CopulaMixture, Gaussian, StudentT, sample_box

CORRELATIONS = np.array(
    [[[1, 0.9, 0.5], [0.9, 1, 0.4], [0.5, 0.4, 1]], [[1, -0.3, 0.1], [-0.3, 1, 0.6], [0.1, 0.6, 1]]]
)
SCORES = np.array([[0.3, 1.2, -0.4], [-2.0, -1.5, 0.2]])


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[np.inf, 5.0])
def mixture(request):
    """Two rows, of which the second has the first component twice."""
    correlations = CORRELATIONS[[0, 1, 0, 0]]
    gaussian = Gaussian(np.linalg.inv(correlations), correlations, 4)
    return CopulaMixture(gaussian if request.param == np.inf else StudentT.from_gaussian(gaussian, request.param), 2)


def compute_expected_density(z, correlation, df):
    marginal = stats.norm() if df == np.inf else stats.t(df)
    values = marginal.ppf(stats.norm.cdf(z))
    return stats.multivariate_t(shape=correlation, df=df).pdf(values) / marginal.pdf(values).prod()


@pytest.mark.parametrize("task_count", [2, 3])
def test_the_density_is_the_mean_of_the_components(mixture, task_count):
    expected = [
        np.log(
            np.mean(
                [
                    compute_expected_density(
                        z[:task_count], matrix[:task_count, :task_count], mixture.degrees_of_freedom
                    )
                    for matrix in matrices
                ]
            )
        )
        for z, matrices in zip(SCORES, (CORRELATIONS, CORRELATIONS[:1]), strict=True)
    ]
    observed_mask = np.tile(np.arange(3) < task_count, (2, 1))
    box = np.where(observed_mask, SCORES, -np.inf), np.where(observed_mask, SCORES, np.inf)
    np.testing.assert_allclose(mixture.log_measure(*box), expected, atol=1e-7)
    function = (
        type(mixture).log_density
        if task_count == 3
        else lambda *arguments: type(mixture).observed_log_density(*arguments, observed_mask)
    )
    np.testing.assert_allclose(jax.jit(function)(mixture, SCORES), expected, atol=1e-7)


def test_draws_have_normal_marginals_and_the_stated_tau(mixture):
    z = mixture.sample(np.random.default_rng(0), 100_000)
    assert min(stats.kstest(column, "norm").pvalue for column in z.reshape(len(z), -1).T) > 1e-3
    expected = [stats.kendalltau(z[:, row, 0], z[:, row, 1]).statistic for row in range(2)]
    np.testing.assert_allclose(mixture.kendall_tau()[:, 0, 1], expected, atol=0.006)


def test_a_box_agrees_with_rejection_of_unconditional_draws(mixture):
    rng = np.random.default_rng(0)
    copula = mixture.take(np.array([0]))
    lower, upper = np.array([[0.8, 0.0, -np.inf]]), np.array([[np.inf, 2.0, np.inf]])
    z = copula.sample(rng, 200_000)[:, 0]
    inside_mask = ((z > lower) & (z <= upper)).all(1)
    assert np.exp(copula.log_measure(lower, upper)[0]) == pytest.approx(inside_mask.mean(), rel=0.02)
    draws = sample_box(copula, lower, upper, rng, 5000)[0]
    assert min(stats.ks_2samp(*pair).pvalue for pair in zip(draws, z[inside_mask].T, strict=True)) > 1e-3
    quantiles = copula.conditional_quantile(lower, upper, np.ones((1, 3, 1)))[0, :, 0]
    np.testing.assert_allclose(quantiles, np.quantile(z[inside_mask], stats.norm.cdf(1), axis=0), atol=0.03)
