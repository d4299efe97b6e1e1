"""The fast copula term of interval scores, against SciPy."""

import jax
import numpy as np
import pytest
from scipy import stats

from copula_ppl._runtime.scope import run_in_runtime_scope
from copula_ppl.distributions import compute_rectangle_log_dependence

CORRELATION = np.array([[1, 0.6, -0.3], [0.6, 1, 0.1], [-0.3, 0.1, 1]])
LOWER = np.array([[-np.inf, 0.2, -1.0], [1.5, -np.inf, 0.5], [0.7, 1.0, -np.inf], [40.0, -np.inf, -1.0]])
UPPER = np.array([[-0.5, 0.9, np.inf], [np.inf, np.inf, 0.8], [0.7, 2.0, np.inf], [41.0, -20.0, 1.0]])


@pytest.mark.parametrize("point_count", [1, 256])
@run_in_runtime_scope
def test_values_and_gradients(point_count):
    def compute_terms(shift):
        correlation = CORRELATION + shift[0] * (1 - np.eye(3))
        return compute_rectangle_log_dependence(LOWER + shift[1], UPPER + shift[1], correlation, point_count)

    terms = compute_terms(np.zeros(2))
    conditional_mass = np.diff(stats.norm(0.6 * 0.7, 0.8).cdf([1, 2])) / np.diff(stats.norm.cdf([1, 2]))
    assert terms[2] == pytest.approx(np.log(conditional_mass[0]), abs=1e-10 if point_count == 1 else 1e-5)
    if point_count > 1:
        masses = stats.multivariate_normal(cov=CORRELATION, seed=0).cdf(UPPER[:2], lower_limit=LOWER[:2])
        expected = np.log(masses / (stats.norm.cdf(UPPER[:2]) - stats.norm.cdf(LOWER[:2])).prod(1))
        np.testing.assert_allclose(terms[:2], expected, atol=5e-3)
    differences = np.array([compute_terms(step) - compute_terms(-step) for step in 1e-3 * np.eye(2)]).T / 2e-3
    np.testing.assert_allclose(jax.jacrev(compute_terms)(np.zeros(2)), differences, rtol=0.02, atol=2e-3)
