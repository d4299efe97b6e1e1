"""The coordinates and the guide of a sparse prior."""

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import stats

from copula_ppl import priors
from copula_ppl.inference import LatentSite, create_initial_guide


def create_selection(rng):
    X = rng.normal(size=(30, 5)) + rng.normal(size=(30, 1))
    observed_mask = rng.random((30, 3)) < 0.8
    weights = np.zeros((5, 3))
    weights[[0, 3, 2], [0, 0, 1]] = 1
    return X, observed_mask, priors.Selection.from_weights(X, observed_mask, weights, np.ones((5, 3), bool))


def test_projection_is_the_least_squares_fit_on_the_selected_features(x64):
    rng = np.random.default_rng(0)
    X, observed_mask, selection = create_selection(rng)
    weights = rng.normal(size=(5, 3))
    expected = np.zeros((5, 3))
    for task, selected in enumerate(([0, 3], [2])):
        rows = X[observed_mask[:, task]]
        target = np.delete(rows, selected, 1) @ np.delete(weights[:, task], selected)
        expected[selected, task] = np.linalg.lstsq(np.c_[np.ones(len(rows)), rows[:, selected]], target)[0][1:]
    np.testing.assert_allclose(selection.project_weights(weights), expected, atol=1e-12)


def test_selection_leaves_the_prior_unchanged(x64):
    rng = np.random.default_rng(1)
    noise, estimate = rng.normal(size=(2, 5, 3))
    scales, precision = rng.uniform(0.3, 3, (2, 5, 3))
    evidence = priors.Evidence(estimate, precision)
    weights = priors.Weights("w", {"feature": 5, "task": 3}, evidence, selection=create_selection(rng)[2])

    def sample_matrix():
        return priors.Horseshoe().sample_conditional(weights, scales)

    def compute_matrix(noise):
        return handlers.substitute(sample_matrix, {"w_raw": noise})()

    jacobian = jax.jit(jax.jacfwd(compute_matrix))(noise).reshape(15, 15)
    assert np.count_nonzero(jacobian) > 15
    log_prior = stats.norm.logpdf(jax.jit(compute_matrix)(noise), 0, scales).sum()
    actual = jax.jit(lambda noise: log_density(sample_matrix, (), {}, {"w_raw": noise})[0])(noise)
    np.testing.assert_allclose(actual, log_prior + np.linalg.slogdet(jacobian)[1])


def test_masked_entries_leave_their_blocks():
    sites = [LatentSite("intercept", (2,), ("task",), True), LatentSite("w", (1500, 2), ("feature", "task"), True)]
    independent_mask = np.ones((1500, 2), bool)
    independent_mask[[5, 7, 9], [0, 0, 1]] = False
    guide = create_initial_guide(sites, np.zeros(3002), 1.0, {"task": [0, 1]}, (), {"w": independent_mask})
    blocks = guide.split_blocks(guide.order.argsort()[None])
    assert [block.ravel().tolist() for block in blocks[1:]] == [[1, 21], [0, 12, 16]]
