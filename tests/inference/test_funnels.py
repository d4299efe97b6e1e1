import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import copula_ppl as cp

FEATURE_COUNT = 4
TASK_COUNT = 6


def sample_non_centered_model(X):
    mean = numpyro.sample("mean", dist.Normal().expand([FEATURE_COUNT, 1]))
    scale = numpyro.sample("scale", dist.HalfNormal(0.5).expand([FEATURE_COUNT, 1]))
    offset = numpyro.sample("offset", dist.Normal().expand([FEATURE_COUNT, TASK_COUNT]))
    numpyro.sample("Y", dist.StudentT(3.0, X @ numpyro.deterministic("w", mean + scale * offset), 0.1))


@pytest.mark.usefixtures("optimised")
def test_a_non_centered_hierarchy_mixes_in_few_steps_under_strong_heavy_tailed_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, FEATURE_COUNT))
    w = rng.normal(0, 0.7, (FEATURE_COUNT, TASK_COUNT))
    model = cp.MultiTaskCopula(sample_non_centered_model, cp.Independent(), cp.NUTS(num_chains=2))
    data = model.fit(X, X @ w + 0.1 * rng.standard_t(3, (100, TASK_COUNT))).to_arviz()
    np.testing.assert_allclose(data.posterior["w"].mean(("chain", "draw")), w, atol=0.05)
    assert model.marginals_.posterior.diagnostics["min_ess"] > 100
    assert data.sample_stats["n_steps"].mean() < 20
