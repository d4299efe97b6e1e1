import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from scipy import stats

import copula_ppl as cp
from copula_ppl import priors
from copula_ppl._data.tables import TableSchema
from copula_ppl.priors import Evidence, Weights
from copula_ppl.priors._base import create_indexed_tasks, sample_gamma

AXES = {"feature": 3, "task": 4}
EDGES = [(0, 1), (1, 2, 2.0), (0, 2), (2, 3, 0.5)]
EVIDENCE = Evidence(np.linspace(-1, 1, 12).reshape(3, 4), np.linspace(2, 9, 12).reshape(3, 4))


def sample_weights(prior, feature_count=3, task_count=4):
    sample_predictive = Predictive(lambda: prior("w", feature_count, task_count), num_samples=20000, parallel=True)
    return np.asarray(jax.jit(sample_predictive)(jax.random.key(0))["w"])


def compute_weight_densities(prior, site, evidence, **fixed_sites):
    """Return matrices, and their log densities by a change of variables from one noise site."""

    def sample_model():
        return prior.sample(Weights("w", AXES, evidence))

    def compute_matrix(noise):
        return handlers.substitute(sample_model, {site: noise, **fixed_sites})()

    def evaluate_noise(noise):
        log_determinant = jax.numpy.linalg.slogdet(jax.jacfwd(compute_matrix)(noise).reshape(12, 12))[1]
        return compute_matrix(noise), log_density(sample_model, (), {}, {site: noise, **fixed_sites})[
            0
        ] - log_determinant

    return map(np.asarray, jax.jit(jax.vmap(evaluate_noise))(np.random.default_rng(0).standard_normal((5, 3, 4))))


def sum_over_edges(W, compute_norm):
    return sum((weight[0] if weight else 1) * compute_norm(W[:, a] - W[:, b]).sum() for a, b, *weight in EDGES)


def sum_over_nodes(W):
    return np.abs(W).sum() + np.linalg.norm(W, axis=1).sum() + np.linalg.norm(W[:, :2], axis=1).sum()


@pytest.mark.parametrize("evidence", [None, EVIDENCE])
@pytest.mark.parametrize(
    ("prior", "penalty"),
    [
        (priors.GroupLasso(np.inf, strength=2.0), lambda W: np.abs(W).max(1).sum()),
        (priors.GroupLasso(np.inf, "tasks", 2.0), lambda W: np.abs(W).max(0).sum()),
        (priors.Tree([[0, 1]], 2.0), sum_over_nodes),
        # The free mean has a normal prior of variance 1 / 12 at the median of its scale.
        (priors.Graph(EDGES, 2.0), lambda W: sum_over_edges(W, np.square) / 2 + 3 * (W.mean(1) ** 2).sum()),
        (priors.Fused(EDGES, 2.0), lambda W: sum_over_edges(W, np.abs) + 3 * (W.mean(1) ** 2).sum()),
    ],
)
def test_density_follows_the_penalty(prior, penalty, evidence, x64):
    matrices, densities = compute_weight_densities(prior, "w_raw", evidence, w_mean_scale_raw=0.0)
    assert np.ptp(densities + 2.0 * np.array([penalty(W) for W in matrices])) < 1e-8


def test_lasso_is_laplace():
    assert stats.kstest(sample_weights(priors.Lasso(2.0))[:, 0, 0], stats.laplace(scale=0.5).cdf).pvalue > 1e-3


def test_horseshoe_is_a_product_of_half_cauchy_scales():
    rng = np.random.default_rng(0)
    scale = 0.1 * np.abs(rng.standard_cauchy((2, 20000))).prod(0)
    expected = rng.normal(0, (scale**-2 + 0.25) ** -0.5)
    assert stats.ks_2samp(sample_weights(priors.Horseshoe(10.0))[:, 0, 0], expected).pvalue > 1e-3


def test_horseshoe_in_a_sum_moves_smoothly_with_the_other_part(x64):
    def sample_model():
        return priors.Sum(priors.Horseshoe(), priors.Lasso()).sample(
            Weights("w", AXES, Evidence(EVIDENCE.estimate, 10 * EVIDENCE.precision))
        )

    sites = handlers.trace(handlers.seed(sample_model, 0)).get_trace()
    point = {name: site["value"] for name, site in sites.items() if name.endswith("_raw")}
    compute_log_densities = jax.vmap(
        lambda noise: log_density(sample_model, (), {}, point | {"w_b_scale_raw": noise})[0]
    )
    assert np.abs(np.diff(jax.jit(compute_log_densities)(np.linspace(-2, 1, 3000)), 2)).max() < 0.01


def test_fused_reports_its_edges_by_name():
    tasks = TableSchema((7, 0, 1), (None,) * 3, True)
    prior = priors.Fused([(7, 1, 2.0)]).resolve_tasks(tasks, np.zeros((1, 3)))
    assert prior.summarize_weights(np.zeros((1, 1, 3)), tasks) == {"edges_": [(7, 1, 2.0)]}


def test_group_norms_are_gamma():
    norms = np.linalg.norm(sample_weights(priors.GroupLasso(strength=2.0)), axis=2)
    np.testing.assert_allclose(
        np.quantile(norms, [0.25, 0.5, 0.75]), stats.gamma(4, scale=0.5).ppf([0.25, 0.5, 0.75]), 0.05
    )


def test_gamma_density_is_exact(x64):
    noise = np.array([-1.0, 0.3, 2.0])
    log_ratios = []
    for point in ({"g_raw": value} for value in noise):
        value = handlers.substitute(sample_gamma, point)("g", 2.5, {})
        log_ratios.append(
            log_density(sample_gamma, ("g", 2.5, {}), {}, point)[0] - stats.loggamma(2.5).logpdf(np.log(value))
        )
    assert np.ptp(log_ratios) < 1e-10


def test_low_rank_has_its_rank():
    singular = np.linalg.svd(sample_weights(priors.LowRank(2.0, rank=2)), compute_uv=False)
    assert singular[:, 2].max() < 1e-4 < np.median(singular[:, 1])


def test_clustered_has_the_variances_of_its_three_terms():
    W = sample_weights(priors.Clustered(2, strength=2.0, mean=0.1, between=0.25))
    assert 4 * W.mean(2).var() == pytest.approx(1 / 0.2, rel=0.03)
    assert 4 * W.var(2).mean() == pytest.approx(1 / 0.5 + 2 / 2.0, rel=0.03)


def test_evidence_does_not_change_the_prior_of_the_factors(x64):
    """For fixed loadings the matrix is linear in the basis, so its density is a normal one."""
    prior = priors.Clustered(2, 2.0)
    covariances = []
    for evidence in (None, EVIDENCE):

        def sample_model(evidence=evidence):
            return prior.sample(Weights("w", AXES, evidence))

        sites = handlers.trace(handlers.seed(sample_model, 0)).get_trace()
        point = {name: site["value"] for name, site in sites.items() if name.endswith("_raw")}
        initial_noise, unravel = ravel_pytree({name: point[name] for name in ("w_raw", "w_basis_raw")})

        def compute_covariance(initial_noise, sample_model=sample_model, point=point, unravel=unravel):
            jacobian = jax.jacfwd(lambda z: handlers.substitute(sample_model, point | unravel(z))().ravel())(
                initial_noise
            )
            hessian = jax.hessian(lambda z: -log_density(sample_model, (), {}, point | unravel(z))[0])(initial_noise)
            return jacobian @ jax.numpy.linalg.solve(hessian, jacobian.T)

        covariances.append(jax.jit(compute_covariance)(initial_noise))
    np.testing.assert_allclose(*covariances, atol=1e-8)


def test_graph_without_edges_joins_neighbors():
    estimates = np.array([[0.0, 0.1, 0.2, 0.3, 5.0, 5.1, 5.2, 5.3]])
    edges = priors.Graph().resolve_tasks(create_indexed_tasks(8), estimates).edges
    assert {edge[:2] for edge in edges} == {(a, b) for b in range(8) for a in range(b) if a // 4 == b // 4}


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (priors.Graph([("a", "z")]), "edges names 'z'"),
        (priors.Sum(priors.Lasso(), priors.Fused([("z", "a")])), "edges names 'z'"),
        (priors.Graph([("a", "b", -1)]), "weight of"),
        (priors.Fused([("a", "a")]), "to itself"),
        (priors.Fused(None), "edges must be"),
        (priors.Tree({"left": ["a", "z"]}), "groups names 'z'"),
        (priors.Tree([["a", "b"], ["b", "c"]]), "nested or disjoint"),
        (priors.Tree(["a", "b"]), "lists of tasks"),
        (priors.Clustered(4), "more clusters than the 3 tasks"),
        (priors.GroupLasso(q=3), "q must be"),
        (priors.LowRank(rank=0), "rank must be"),
        (priors.Lasso(-1.0), "strength must be"),
        (priors.Graph(strength=-1.0), "strength must be"),
        (priors.RobustFeatures(outlier_strength=-1.0), "outlier_strength must be"),
        (priors.Sum(priors.Lasso(), "lasso"), "b must be"),
    ],
)
def test_errors_name_the_cause(prior, message):
    X, Y = np.random.default_rng(0).standard_normal((2, 20, 3))
    with pytest.raises(ValueError, match=message):
        cp.MultiTaskCopula(cp.Linear("normal", prior)).fit(X, pd.DataFrame(Y, columns=list("abc")))


@pytest.mark.parametrize("shape", [(1, 1), (2, 5)])
@pytest.mark.parametrize("strength", [None, 1.0])
@pytest.mark.parametrize("name", ["Horseshoe", "Graph", "Dirty", "ASO", "SparseLowRank", "RobustFeatures"])
def test_a_users_plate_broadcasts_no_site(name, strength, shape):
    def sample_model():
        with numpyro.plate("row", 7):
            getattr(priors, name)(strength=strength)("w", *shape)

    def trace_site_values():
        return {
            name: site["value"] for name, site in handlers.trace(handlers.seed(sample_model, 0)).get_trace().items()
        }

    sites = jax.eval_shape(trace_site_values)
    assert sites["w"].shape == shape
    assert all(7 not in value.shape and name.startswith("w") for name, value in sites.items() if name != "row")


def fit_with_prior(prior, W):
    rng = np.random.default_rng(1)
    X = rng.standard_normal((40, len(W)))
    estimator = cp.MultiTaskCopula(cp.Linear("normal", prior, scale="constant"), cp.Independent())
    return estimator.fit(X, X @ W + 0.5 * rng.standard_normal((40, W.shape[1])))


@pytest.mark.slow
def test_clustered_finds_the_clusters():
    clusters = np.array([0, 0, 1, 2, 1, 2, 0, 1, 2])
    fitted_prior = fit_with_prior(
        priors.Clustered(3), np.random.default_rng(0).standard_normal((10, 3))[:, clusters]
    ).prior_
    np.testing.assert_array_equal(fitted_prior.clusters_, clusters)
    np.testing.assert_allclose(fitted_prior.similarity_, np.equal.outer(clusters, clusters) / 3, atol=0.05)


@pytest.mark.slow
def test_robust_features_finds_the_outlier_task():
    W = np.random.default_rng(0).standard_normal((10, 9))
    W[2:, np.arange(9) != 4] = 0
    norms = np.asarray(fit_with_prior(priors.RobustFeatures(), W).to_arviz().posterior["weight_b_norm"]).mean((0, 1))
    assert norms[4] > 3 * np.delete(norms, 4).max()


def test_low_rank_fits_in_a_users_model():
    def sample_marginals(X):
        mean = X @ priors.LowRank(strength=1.0, rank=1)("w", 3, 2)
        for task in range(2):
            numpyro.sample(f"y{task}", dist.Normal(mean[:, task], 0.3))

    rng = np.random.default_rng(0)
    X = rng.standard_normal((100, 3))
    W = np.outer([1.0, -0.5, 0.0], [1.0, -1.0])
    estimator = cp.MultiTaskCopula(sample_marginals, cp.Independent()).fit(
        X, X @ W + 0.3 * rng.standard_normal((100, 2))
    )
    np.testing.assert_allclose(estimator.predict(np.eye(3)), W, atol=0.1)
