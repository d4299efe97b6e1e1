import jax
import numpy as np
import pytest
from numpyro import handlers
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from scipy import stats

import copula_ppl as cp
from copula_ppl.priors import Evidence
from copula_ppl.priors._base import sample_normal


def test_evidence_changes_the_coordinates_but_not_the_prior(x64):
    def sample_model():
        return sample_normal("w", 0.3, 0.8, {"feature": 1}, Evidence(np.array([2.0]), np.array([5.0])))

    def evaluate_noise(noise):
        point = {"w_raw": np.array([noise])}
        return float(handlers.substitute(sample_model, point)()[0]), float(log_density(sample_model, (), {}, point)[0])

    derivative = evaluate_noise(1.0)[0] - evaluate_noise(0.0)[0]
    for value, density in map(evaluate_noise, [-3.0, 0.5]):
        assert density - np.log(derivative) == pytest.approx(stats.norm(0.3, 0.8).logpdf(value))


def test_hierarchical_weights_in_a_users_model_share_half_their_variance():
    draws = Predictive(lambda: cp.priors.Hierarchical(4.0)("w", 3, 2), num_samples=4000)(jax.random.key(0))["w"]
    assert draws.shape == (4000, 3, 2)
    np.testing.assert_allclose(np.cov(np.reshape(draws, (-1, 2)).T), [[0.5, 0.25], [0.25, 0.5]], atol=0.03)
