"""The root finders behind the quantiles, against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from copula_ppl._numerics.root_finding import find_discrete_roots, find_roots

INFINITY = np.full(3, np.inf)


@pytest.mark.parametrize("has_derivative", [True, False])
@pytest.mark.parametrize("lower", [0.0, -np.inf])
def test_continuous_roots_are_found_without_a_bracket(has_derivative, lower):
    expected = np.array([1e-3, 2.0, 1e9])

    def compute_residuals(indices, y):
        log_derivative = -np.log(np.hypot(1, y)) if has_derivative else np.full(len(y), np.nan)
        return np.arcsinh(y) - np.arcsinh(expected[indices]), log_derivative

    roots = find_roots(compute_residuals, np.full(3, lower), INFINITY, np.array([np.nan, 50, 1]))
    assert_allclose(roots, expected, rtol=1e-9)


def test_nan_residual_after_the_first_step_is_treated_as_an_overflow():
    def compute_residuals(indices, y):
        return np.where(np.abs(y) < 100, np.tanh(y - 8), np.nan), -2 * np.log(np.cosh(y - 8))

    roots = find_roots(compute_residuals, -INFINITY, INFINITY, np.array([0.0, 16, 1000]))
    assert_allclose(roots, [8, 8, np.nan])


@pytest.mark.parametrize("log_derivative", [0.0, np.nan])
def test_discrete_roots_are_the_smallest_integers_that_reach_zero(log_derivative):
    thresholds = np.array([-1e6 - 0.5, 7.0, 1e12 + 0.5])
    roots = find_discrete_roots(
        lambda indices, y: (y - thresholds[indices], np.full(len(y), log_derivative)),
        lambda _, y: np.floor(y),
        np.array([-np.inf, 0, 0]),
        INFINITY,
        np.full(3, np.nan),
    )
    assert_array_equal(roots, np.ceil(thresholds))
