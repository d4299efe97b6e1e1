"""The screening likelihoods and their gradients against SciPy."""

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import approx_fprime
from scipy.special import expit

from copula_ppl.families._screening_fits import evaluate_johnson_su, evaluate_student_t, maximise_terms, score_student_t

RESIDUALS, SIGNAL = np.random.default_rng(0).standard_t(4, (2, 60))


def assert_matches_with_gradient(result, compute_log_likelihood, parameters):
    np.testing.assert_allclose(result[0], compute_log_likelihood(parameters))
    np.testing.assert_allclose(result[1], approx_fprime(parameters, compute_log_likelihood), 1e-4, 1e-4)


@pytest.mark.parametrize("is_censored", [False, True])
def test_johnson_su_log_likelihood(is_censored):
    codes = is_censored * np.resize([0.0, 1, 0, -1], len(RESIDUALS))

    def compute_log_likelihood(parameters):
        tail, skew = 0.01 + 1.2 * expit(parameters[3]), 2 * np.tanh(parameters[4])
        scale = np.exp(parameters[1] + parameters[2] * SIGNAL) / (tail * np.cosh(skew))
        location = parameters[0] + is_censored * 3 * parameters[-1] * SIGNAL - scale * np.sinh(skew)
        distribution = stats.johnsonsu(-skew / tail, 1 / tail, location, scale)
        terms = np.select(
            [codes < 0, codes > 0],
            [distribution.logcdf(RESIDUALS), distribution.logsf(RESIDUALS)],
            distribution.logpdf(RESIDUALS),
        )
        return terms.sum()

    parameters = np.array([0.3, 0.2, -0.1, 0.5, -0.4, 0.1])[: 5 + is_censored]
    result = evaluate_johnson_su(RESIDUALS, SIGNAL, codes, parameters)
    assert_matches_with_gradient(result, compute_log_likelihood, parameters)


def test_student_t_log_likelihood():
    def compute_log_likelihood(parameters):
        scale = np.exp(parameters[1] + parameters[2] * SIGNAL)
        return stats.t.logpdf(RESIDUALS, 2 + np.exp(parameters[3]), parameters[0], scale).sum()

    parameters = np.array([0.3, 0.2, -0.1, 0.5])
    assert_matches_with_gradient(evaluate_student_t(RESIDUALS, SIGNAL, parameters), compute_log_likelihood, parameters)


def test_maxima_match_scipy_fits():
    def compute_normal_terms(parameters):
        return stats.norm.logpdf(RESIDUALS, parameters[0], np.exp(parameters[1]))

    expected = stats.norm.logpdf(RESIDUALS, *stats.norm.fit(RESIDUALS)).sum()
    assert maximise_terms(compute_normal_terms, 2, len(RESIDUALS)) == pytest.approx(expected, abs=1e-3)
    expected = stats.t.logpdf(RESIDUALS, *stats.t.fit(RESIDUALS)).sum()
    assert score_student_t(RESIDUALS, 0 * SIGNAL) == pytest.approx(expected, abs=1e-2)
