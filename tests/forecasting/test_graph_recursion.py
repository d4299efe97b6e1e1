import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import copula_ppl as cp
from copula_ppl.dependence import Gaussian, GraphRecursion, create_tail_transform, fit_graph_recursion

CHAIN_CORRELATION = 0.7 ** np.abs(np.subtract.outer(range(5), range(5)))
CHAIN_MASK = np.abs(np.subtract.outer(range(5), range(5))) <= 1
CHAIN = Gaussian(np.linalg.inv(CHAIN_CORRELATION) * CHAIN_MASK, CHAIN_CORRELATION, 1)


@given(st.integers(0, 1000), st.floats(0.05, 0.9), st.integers(1, 6))
def test_a_sparse_recursion_keeps_its_zeros_and_stays_positive_definite(seed, weight, rank):
    factor = 3 * np.random.default_rng(seed).normal(size=(5, rank))
    precision = GraphRecursion(weight, 20.0, CHAIN_CORRELATION, CHAIN_MASK).compute_precision(CHAIN, factor @ factor.T)
    assert not precision[~CHAIN_MASK].any()
    assert np.linalg.eigvalsh(precision).min() > 0


@pytest.mark.parametrize("edge_mask", [None, CHAIN_MASK])
def test_simulated_scores_have_the_correlation_of_the_copula(edge_mask, x64):
    recursion = GraphRecursion(0.5, 20.0, CHAIN_CORRELATION, edge_mask)
    moment = np.cov(np.random.default_rng(0).normal(size=(5, 30)))
    correlate_noise = jax.jit(jax.vmap(recursion.correlate_noise, (None, None, 0)))
    factor = np.asarray(correlate_noise(CHAIN, moment, np.eye(5)))
    np.testing.assert_allclose(factor.T @ factor, recursion.create_copula(CHAIN, moment[None]).correlation()[0])


def test_student_t_scores_match_scipy(x64):
    z = np.array([-6.0, -0.3, 2.0])
    expected = stats.norm.ppf(stats.t.cdf(z / np.sqrt(3 / 5), 5))
    np.testing.assert_allclose(jax.jit(lambda transform: transform(z, 3.0))(create_tail_transform(5.0)), expected, 1e-6)


@pytest.mark.parametrize("is_changing", [False, True])
def test_the_weight_is_large_only_if_the_correlation_changes(is_changing):
    scores = np.random.default_rng(0).normal(size=(1200, 4))
    correlation = 0.3 + 0.6 * is_changing * np.sin(np.arange(1200) / 50)
    scores[:, 1] = correlation * scores[:, 0] + np.sqrt(1 - correlation**2) * scores[:, 1]
    base = cp.SpaGraphR(tails="gaussian", random_state=0).fit(None, scores)
    recursion = fit_graph_recursion(base, np.empty((1200, 0)), scores, scores, np.zeros_like(scores))
    assert (recursion.weight > 0.5) == is_changing
    assert recursion.edge_mask is not None
