"""Gaussian process algebra against dense references, and `cp.GaussianProcess`."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.gaussian_process.kernels import Matern

import copula_ppl as cp
from copula_ppl._data.tables import read_table
from copula_ppl.marginals.gaussian_process import fit_kernel_features
from copula_ppl.marginals.gaussian_process._basis import KernelBasis
from copula_ppl.marginals.kernels import (
    MaternKernel,
    compute_dense_log_likelihood,
    compute_exact_posterior,
    compute_kronecker_log_likelihood,
    condition_dense_multi_task,
    condition_fitc,
    condition_kronecker,
    select_inducing_points,
)

KERNEL = MaternKernel(np.array([0.9, 0.4]), 1.3, 0.2, 0.05)
TASK_COVARIANCE = np.array([[1.0, 0.6, -0.3], [0.6, 1.5, 0.1], [-0.3, 0.1, 0.8]])


def compute_covariance(A, B, kernel=KERNEL):
    return (
        kernel.matern_variance * Matern(1 / kernel.relevance, nu=2.5)(A, B)
        + kernel.linear_variance * A @ B.T / A.shape[1]
        + 1
    )


def compute_conditional(joint, noise, values, known_indices, query_indices):
    """Return the latent means and variances at `query_indices`, given noisy `values` at `known_indices`."""
    coefficients = np.linalg.solve(
        joint[np.ix_(known_indices, known_indices)] + np.diag(noise[known_indices]),
        joint[np.ix_(known_indices, query_indices)],
    ).T
    return coefficients @ values[known_indices], np.diag(
        joint[np.ix_(query_indices, query_indices)] - coefficients @ joint[np.ix_(known_indices, query_indices)]
    )


def simulate_data(seed, row_count, task_shape=()):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 2))
    X[1] = X[0]
    return X, rng.normal(size=(row_count, *task_shape)), rng.uniform(0.02, 0.3, (row_count, *task_shape))


@given(st.integers(0, 10**6))
def test_exact_process_and_its_leave_one_out_match_dense_algebra(seed):
    X, z, noise = simulate_data(seed, 15)
    posterior, held_out = compute_exact_posterior(KERNEL, X[:12], z[:12], noise[:12], np.arange(12)[:, None])
    joint = compute_covariance(X, X)
    training_indices = np.arange(12)
    np.testing.assert_allclose(
        posterior(X[12:]), compute_conditional(joint, noise, z, training_indices, [12, 13, 14]), atol=1e-9
    )
    expected_by_row = np.hstack(
        [compute_conditional(joint, noise, z, np.delete(training_indices, row), [row]) for row in training_indices]
    )
    np.testing.assert_allclose(held_out, expected_by_row, atol=1e-9)
    blocks = training_indices.reshape(3, 4)
    expected_by_block = np.hstack(
        [compute_conditional(joint, noise, z, np.delete(training_indices, block), block) for block in blocks]
    )
    np.testing.assert_allclose(
        compute_exact_posterior(KERNEL, X[:12], z[:12], noise[:12], blocks)[1], expected_by_block, atol=1e-9
    )


@pytest.mark.parametrize("has_missing_values", [False, True])
def test_kronecker_form_and_its_leave_row_out_match_dense_algebra(has_missing_values):
    X, Z, noise = simulate_data(0, 13, (3,))
    if has_missing_values:
        Z[[0, 3, 3, 5, 5, 5], [1, 0, 2, 0, 1, 2]] = np.nan
        posterior, held_out = condition_dense_multi_task(KERNEL, TASK_COVARIANCE, X[:10], Z[:10], noise[:10])
    else:
        noise[:] = noise[0]
        posterior, held_out = condition_kronecker(KERNEL, TASK_COVARIANCE, X[:10], Z[:10], noise[0])
    data = (np.kron(compute_covariance(X, X), TASK_COVARIANCE), noise.ravel(), Z.ravel())
    known_indices = np.flatnonzero(~np.isnan(Z[:10]))
    np.testing.assert_allclose(
        np.reshape(posterior(X[10:]), (2, -1)), compute_conditional(*data, known_indices, range(30, 39))
    )
    for row in range(10):
        expected = compute_conditional(*data, known_indices[known_indices // 3 != row], range(3 * row, 3 * row + 3))
        observed_mask = ~np.isnan(Z[row])
        np.testing.assert_allclose(np.array(held_out)[:, row, observed_mask], np.array(expected)[:, observed_mask])


@pytest.mark.parametrize("form", ["dense", "kronecker"])
def test_log_likelihood_and_its_gradient_match_scipy(x64, form):
    X, Z, noise = simulate_data(1, 8, (3,))
    X[2] = X[0]  # Three equal rows repeat an eigenvalue.
    rng = np.random.default_rng(0)
    K = compute_covariance(X, X)
    point = (K, TASK_COVARIANCE, noise[0], Z)
    observed_mask = (np.arange(24) % 5 > 0) | (form == "kronecker")

    def compute_expected(K, B, noise, Z):
        covariance = np.kron(K, B) + np.diag(np.tile(noise, 8))
        return stats.multivariate_normal(cov=covariance[np.ix_(observed_mask, observed_mask)]).logpdf(
            Z.ravel()[observed_mask]
        )

    def compute_dense(K, B, noise, Z):
        return compute_dense_log_likelihood(jax.numpy.kron(K, B), jax.numpy.tile(noise, 8), Z.ravel(), observed_mask)

    compute_log_likelihood = compute_dense if form == "dense" else compute_kronecker_log_likelihood
    value, gradients = jax.jit(jax.value_and_grad(compute_log_likelihood, (0, 1, 2, 3)))(*point)
    assert value == pytest.approx(compute_expected(*point))
    for index, gradient in enumerate(gradients):
        step = 1e-7 * rng.normal(size=gradient.shape)
        step = step + step.T if index < 2 else step
        upper, lower = (
            compute_expected(*point[:index], point[index] + shift, *point[index + 1 :]) for shift in (step, -step)
        )
        assert np.vdot(gradient, step) == pytest.approx((upper - lower) / 2, rel=1e-4)


def test_kernel_derivatives_match_finite_differences():
    X, weights, _ = simulate_data(3, 9, (2,))
    log_parameters = np.log(np.r_[KERNEL.relevance, KERNEL[1:]])
    for step, actual in zip(
        1e-6 * np.eye(5), np.moveaxis(KERNEL.differentiate_product(X, weights), -1, 0), strict=False
    ):
        upper, lower = (
            compute_covariance(X, X, MaternKernel.from_log_parameters(log_parameters + shift)) @ weights
            for shift in (step, -step)
        )
        np.testing.assert_allclose(actual, (upper - lower) / 2e-6, atol=1e-6)


def test_approximations_approach_the_exact_process():
    X, _, noise = simulate_data(2, 260)
    rng = np.random.default_rng(0)
    X_new = X[200:]
    X = X[:200]
    noise = noise[:200]
    z = np.sin(2 * X[:, 0]) + noise**0.5 * rng.normal(size=200)
    posterior, held_out = compute_exact_posterior(KERNEL, X, z, noise, np.arange(200)[:, None])
    errors = []
    for count in (10, 40, 120, 200):
        approximate, approximate_held_out = condition_fitc(
            KERNEL, X, z, noise, select_inducing_points(KERNEL, X, count, rng)
        )
        basis = KernelBasis.from_points(KERNEL, X, count, rng)(X)
        pairs = (
            (approximate(X_new), posterior(X_new)),
            (approximate_held_out, held_out),
            (basis @ basis.T, compute_covariance(X, X)),
        )
        errors.append([np.abs(np.subtract(*pair)).mean() for pair in pairs])
    assert (np.diff(errors, axis=0) < 0).all()
    assert max(errors[-1]) < 1e-5


def test_kernel_features_span_a_smooth_function():
    X = np.random.default_rng(0).uniform(-2, 2, (100, 1))
    y = np.sin(3 * X) / 0.7
    basis = pickle.loads(pickle.dumps(fit_kernel_features(read_table(X, "X"), y, 20, np.random.default_rng(0))))(X)[
        "basis"
    ]
    assert basis.shape == (100, 20)
    assert np.abs(basis @ np.linalg.lstsq(basis, y)[0] - y).max() < 0.05


def simulate_mixed_features(rng, row_count):
    """Return each row twice, with an irrelevant, a constant and a categorical feature."""
    X = pd.DataFrame(
        {"x": rng.uniform(-2, 2, row_count // 2), "irrelevant": rng.normal(size=row_count // 2), "constant": 3.0}
    )
    return pd.concat([X.assign(group=rng.choice(["a", "b"], row_count // 2))] * 2, ignore_index=True)


def fit_model(marginals, X, Y, **options):
    return cp.MultiTaskCopula(marginals, dependence=cp.Independent()).fit(X, Y, **options)


@pytest.fixture(scope="module")
def fitted_case():
    rng = np.random.default_rng(0)
    X = simulate_mixed_features(rng, 240)
    Y = pd.DataFrame({"wave": 5 + np.sin(3 * X.x) + (X.group == "a"), "parabola": 10 * X.x**2})
    Y += rng.normal(size=Y.shape) * np.c_[0.15 * np.exp(0.6 * X.x), np.ones(240)]
    Y.loc[::7, "parabola"] = np.nan
    return fit_model(cp.GaussianProcess("normal"), X, Y), X, Y


def test_fit_finds_the_function_its_noise_and_the_irrelevant_feature(fitted_case):
    model, _, _ = fitted_case
    X_new = pd.DataFrame({"x": np.linspace(-1.7, 1.7, 8), "irrelevant": 0.0, "constant": 3.0, "group": "a"})
    joint = pickle.loads(pickle.dumps(model)).predict_dist(X_new)
    assert (np.abs(joint.mean() - np.c_[6 + np.sin(3 * X_new.x), 10 * X_new.x**2]).mean(0) < [0.12, 0.5]).all()
    widths = np.diff(joint.quantile([0.16, 0.84]), axis=0)[0] / 2
    assert widths[-1, 0] > 3 * widths[0, 0]
    np.testing.assert_allclose(widths[:, 1], 1, rtol=0.4)
    scales = model.marginals_.findings["length_scale"]
    assert (scales.loc["irrelevant"] > 5 * scales.loc["x"]).all()
    assert model.converged_


def test_scores_are_the_held_out_ones_of_dense_algebra(fitted_case):
    _, X, Y = fitted_case
    model = fit_model(cp.GaussianProcess("normal"), X.drop(columns="group"), Y)
    samples = model.marginals_.derive_inputs
    response = model.marginals_.model.response
    values = model.marginals_.inputs.features
    points = samples.encoding(values).compressed
    terms = samples.noise_basis(values)[None]
    z = ((Y.parabola - response.centre[1]) / response.std[1]).to_numpy()
    row = 3
    known_indices = np.concatenate(np.array_split(np.flatnonzero(~np.isnan(z)), 20)[1:])
    moments = []
    for hyperparameters in samples.hyperparameters:
        noise = hyperparameters.compute_noise_variances(terms, samples.min_noise_scales)[:, 1]
        mean, variance = compute_conditional(
            compute_covariance(points, points, hyperparameters.get_kernel(1)), noise, z, known_indices, [row]
        )
        moments.append((mean[0], np.sqrt(variance[0] + noise[row])))
    normals = stats.norm(*np.transpose(moments))
    score = stats.norm.ppf(np.average(normals.cdf(z[row]), weights=1 / normals.pdf(z[row])))
    assert model.marginals_.scores.upper[row, 1] == pytest.approx(score, abs=1e-5)
    assert np.isinf(model.marginals_.scores.upper[0, 1])


def test_arviz_has_the_hyperparameters(fitted_case):
    posterior = fitted_case[0].to_arviz().posterior
    assert posterior["length_scale"].dims == ("chain", "draw", "feature", "task")
    assert set(posterior["feature"].values) == {"x", "irrelevant", "group=a", "group=b"}
    assert float(posterior["length_scale"].std("draw").min()) > 0
    assert float(posterior["scale"].sel(task="parabola").mean()) == pytest.approx(1, rel=0.25)


def test_duplicate_rows_count_once(fitted_case):
    model, X, Y = fitted_case
    X = X.assign(irrelevant=X.irrelevant + np.arange(240) / 240)
    repeated_indices = np.repeat(np.arange(240), 2)
    distinct, duplicated = (
        fit_model(model.marginals, X.iloc[indices], Y.iloc[indices]) for indices in (np.arange(240), repeated_indices)
    )
    np.testing.assert_allclose(duplicated.predict(X[:8]), distinct.predict(X[:8]))
    np.testing.assert_allclose(duplicated.marginals_.scores.upper, distinct.marginals_.scores.upper[repeated_indices])


def test_inducing_points_predict_like_the_exact_fit(fitted_case):
    model, X, Y = fitted_case
    approximate = fit_model(cp.GaussianProcess("normal", method="approximate", num_inducing=60), X, Y)
    assert [candidate.findings_["method"] for candidate in (model, approximate)] == ["exact", "inducing points"]
    assert (np.abs(approximate.predict(X[:8]) - model.predict(X[:8])).mean(0) < 0.02 * Y.std()).all()


def test_kronecker_form_learns_which_tasks_are_correlated():
    rng = np.random.default_rng(1)
    X = rng.uniform(-3, 3, (90, 2))
    wave = np.sin(2 * X[:, 0]) * np.cos(X[:, 1])
    other = np.cos(X[:, 0] + 2 * X[:, 1])
    Y = np.c_[wave, -3 * wave, other] + 0.1 * rng.normal(size=(90, 3))
    similarity = fit_model(cp.GaussianProcess("normal", tasks="kronecker"), X, Y).marginals_.findings["task_similarity"]
    assert similarity.iloc[0, 1] < -0.9
    assert abs(similarity.iloc[0, 2]) < 0.4


def test_automatic_family_learns_skew_and_heavy_tails():
    rng = np.random.default_rng(3)
    X = rng.uniform(-2, 2, (700, 1))
    noise = stats.t(4, np.sin(2 * X), 0.15)
    log_outputs = noise.rvs(random_state=rng)
    model = fit_model(cp.GaussianProcess(scale="constant"), X[:200], np.exp(log_outputs[:200]) - 1)
    actual = model.predict_dist(X[200:]).marginal_log_prob(np.exp(log_outputs[200:]) - 1)
    assert abs((noise.logpdf(log_outputs) - log_outputs)[200:].mean() - actual.mean()) < 0.1


@pytest.mark.slow
def test_counts_follow_a_nonlinear_rate_despite_censoring():
    rng = np.random.default_rng(2)
    X = simulate_mixed_features(rng, 300)
    rate = np.exp(1 + np.sin(2.5 * X.x)).to_numpy()
    counts = rng.poisson(rate)[:, None]
    model = fit_model(cp.GaussianProcess("poisson"), X, np.minimum(counts, 6), censored=(counts > 6).astype(int))
    assert np.abs(np.log(model.predict(X)[:, 0] / rate)).mean() < 0.15


@pytest.mark.parametrize("settings", [{"method": "exact"}, {"tasks": "kronecker"}])
def test_an_exact_process_too_large_for_memory_raises_value_error(settings):
    X = np.random.default_rng(0).normal(size=(400_000, 1))
    with pytest.raises(ValueError, match=r"GiB.*method='approximate'"):
        fit_model(cp.GaussianProcess(**settings), X, X)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tasks": "all"}, "tasks must be"),
        ({"method": "fast"}, "method must be"),
        ({"scale": 1}, "scale must be"),
        ({"num_inducing": 0}, "num_inducing must be"),
        ({"tasks": "kronecker", "method": "approximate"}, "no approximation"),
        ({"tasks": "kronecker", "family": "laplace"}, "'y0' of Y has the family 'laplace'"),
    ],
)
def test_invalid_settings_raise_value_error(settings, message):
    X, Y, _ = simulate_data(0, 30, (2,))
    with pytest.raises(ValueError, match=message):
        fit_model(cp.GaussianProcess(**settings), X, Y)
