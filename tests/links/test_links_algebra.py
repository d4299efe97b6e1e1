"""The likelihood, the predictions and the optimizer against dense algebra."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from copula_ppl.distributions import HyperbolicWarp, WarpedDistribution, mean
from copula_ppl.inference import FitError
from copula_ppl.links import _likelihood, _predictive
from copula_ppl.links._fitting import fit_mean_field
from copula_ppl.links._likelihood import MAX_SEGMENT_SIZE, RatingBatch, partition_ratings, split_histories
from copula_ppl.links._model import FEATURE_EFFECT_SCALE, RatingModel


@pytest.mark.parametrize("learns_similarity", [True, False])
@pytest.mark.parametrize("kernel", ["rbf", "linear", "dual"])
def test_likelihood_and_gradient_match_dense_normals(kernel, learns_similarity, monkeypatch):
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(6), [3, 40, 17, 1, 30, 25])
    item = rng.integers(50, size=116)
    domain = item % 2
    y = rng.normal(size=116)
    knots = np.sort(rng.normal(size=(2, 3)))
    point_groups = np.arange(50) % (1 if learns_similarity else 2)
    model = RatingModel(knots, rng.normal(size=(50, 3)), point_groups, 2, kernel, learns_similarity)
    vector = 0.7 * rng.normal(size=model.size)

    def compute_dense_log_likelihood(vector):
        sites = model.unpack_sites(vector)
        parameters = model.compute_domain_parameters(sites)
        points = (parameters.loading @ sites["point"]).reshape(50, 3) if kernel == "dual" else sites["point"]
        effects = np.einsum("pf,pfc->pc", model.features, sites["coefficient"][point_groups])
        scaled_points = (points + FEATURE_EFFECT_SCALE * effects)[item] * parameters.point_scale[domain]
        v = scaled_points[:, 1:]
        kernel_matrix = np.exp(-((v[:, None] - v) ** 2).sum(-1) / 2) if kernel == "rbf" else v @ v.T
        level_scale = parameters.level_scale[domain]
        taste_scale = parameters.taste_scale[domain]
        covariance = (parameters.loading @ parameters.loading.T)[np.ix_(domain, domain)] * (
            np.outer(level_scale, level_scale) + np.outer(taste_scale, taste_scale) * kernel_matrix
        )
        covariance = covariance * (subject[:, None] == subject) + np.diag(parameters.noise_scale[domain] ** 2)
        linked, derivative = HyperbolicWarp(*(array[:, domain] for array in parameters.warp)).forward(y)
        normal = stats.multivariate_normal(parameters.mean[domain] + scaled_points[:, 0], covariance)
        return normal.logpdf(linked) + np.log(derivative).sum()

    ((rows, present_masks),) = partition_ratings(subject, split_histories(subject), 1, rng)
    batch = RatingBatch(item[rows], domain[rows], y[rows], present_masks)
    monkeypatch.setattr(_likelihood, "_MAX_FLOAT32_VARIANCE_RATIO", 0)
    value, gradient = model.compute_log_likelihood(vector, batch)
    np.testing.assert_allclose(value, compute_dense_log_likelihood(vector), rtol=1e-10)
    for name in model.site_shapes:
        step = np.zeros(model.size)
        model.unpack_sites(step)[name][:] = 1e-5 * rng.normal(size=model.site_shapes[name])
        difference = compute_dense_log_likelihood(vector + step) - compute_dense_log_likelihood(vector - step)
        np.testing.assert_allclose(2 * gradient @ step, difference, rtol=1e-5, err_msg=name)
    monkeypatch.undo()
    np.testing.assert_allclose(model.compute_log_likelihood(vector, batch)[1], gradient, atol=1e-3)


def test_links_in_numpy_match_those_in_jax(x64):
    rng = np.random.default_rng(0)
    knots = np.sort(rng.normal(size=(5, 4)))
    curvatures = rng.normal(0, 0.3, (5, 4))
    y = rng.normal(size=5)

    def evaluate_warp(knots, curvatures, y):
        warp = HyperbolicWarp.from_knots(knots, curvatures)
        return *warp.forward(y), warp.inverse(y)

    results = evaluate_warp(knots, curvatures, y)
    assert all(type(result) is np.ndarray for result in results)
    np.testing.assert_allclose(results, jax.jit(evaluate_warp)(knots, curvatures, y))
    warp = HyperbolicWarp.from_knots(knots, curvatures)
    expected = jax.jit(lambda y: mean(WarpedDistribution(dist.Normal(y, 0.7), warp)))(y)
    np.testing.assert_allclose(warp.compute_inverse_mean(y, 0.7), expected)


@given(st.lists(st.integers(1, 3000) | st.integers(1, 70), min_size=1, max_size=30), st.integers(1, 12))
def test_a_partition_has_each_rating_once_with_little_padding(counts, minibatch_count):
    rng = np.random.default_rng(0)
    subject = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    sizes = split_histories(subject)
    row_indices, masks = zip(*partition_ratings(subject, sizes, min(minibatch_count, len(sizes)), rng), strict=True)
    row_indices = np.concatenate(row_indices)
    np.testing.assert_array_equal(np.sort(row_indices), np.arange(len(subject)))
    segment_masks = [mask for stacks in masks for stack in stacks for mask in stack]
    assert all(len(mask) <= min(2 * mask.sum(), MAX_SEGMENT_SIZE) for mask in segment_masks)
    segments = np.split(subject[row_indices], np.cumsum([mask.sum() for mask in segment_masks])[:-1])
    segment_subjects = np.concatenate([np.unique(segment) for segment in segments])
    np.testing.assert_array_equal(np.bincount(segment_subjects), -(-np.array(counts) // MAX_SEGMENT_SIZE))


@pytest.mark.parametrize("name", ["collective", "independent", "dual", "merged"])
def test_predictions_match_dense_conditioning(name, get_fitted_model, ratings):
    """The oracle takes the moments of the ratings over simulated positions, with every subject in one matrix."""
    model = get_fitted_model(name)
    rng = np.random.default_rng(0)
    process = model._process
    subject_column = "item" if name == "dual" else "user"
    subjects = ["i4"] if name == "dual" else [3, 100]
    history, queries = (table[table[subject_column].isin(subjects)] for table in (ratings.train, ratings.test))
    unknown_row = history[:1].assign(user=-1) if name == "dual" else history[:1].assign(item="new")
    queries = pd.concat([queries[::4], history[:2], unknown_row])
    table = pd.concat([history, queries])
    history_size = len(history)
    parameters = process.parameters

    codes = process.layout.convert_codes(model._catalogue.encode_table(table)[0])
    points, index = np.unique(np.minimum(codes.point, len(process.point_mean) - 1), return_inverse=True)
    noise = stats.qmc.MultivariateNormalQMC(np.zeros(4 * len(points)), seed=rng).random(1024).reshape(1024, -1, 4)
    draws = (process.point_mean[points] + np.sqrt(process.point_variance[points]) * noise)[
        :, index
    ] * parameters.point_scale[codes.group]
    kernel_matrix = 0
    for v in draws[..., 1:]:
        squares = (v**2).sum(1)
        kernel_matrix += (
            np.exp(v @ v.T - (squares[:, None] + squares) / 2) if model.kernel == "rbf" else v @ v.T
        ) / len(draws)
    domain = [model.domains_.index(label) for label in table.domain]
    level_scale = parameters.level_scale[codes.group]
    taste_scale = parameters.taste_scale[codes.group]
    covariance = np.outer(level_scale, level_scale) + np.outer(taste_scale, taste_scale) * kernel_matrix
    covariance *= model.domain_similarity_[np.ix_(domain, domain)]
    covariance += (index[:, None] == index) * draws[..., 0].var(0) + np.diag(parameters.noise_scale[codes.group] ** 2)
    covariance *= table[subject_column].to_numpy()[:, None] == table[subject_column].to_numpy()
    mean = parameters.mean[codes.group] + draws[..., 0].mean(0)

    linked = np.array([model.apply_link(row.rating, row.domain) for row in history.itertuples()])
    weights = np.linalg.solve(covariance[:history_size, :history_size], covariance[:history_size, history_size:])
    predictive = model.predict_dist(queries)
    np.testing.assert_allclose(
        predictive.location, mean[history_size:] + (linked - mean[:history_size]) @ weights, atol=5e-3
    )
    variance = np.diag(covariance[history_size:, history_size:] - covariance[history_size:, :history_size] @ weights)
    np.testing.assert_allclose(predictive.scale, np.sqrt(variance), rtol=5e-3)


def test_density_mean_quantiles_and_samples_describe_one_distribution(get_fitted_model, ratings):
    row = ratings.test[ratings.test.domain == "books"][:1]
    single_distribution = get_fitted_model().predict_dist(row)
    grid = np.linspace(*single_distribution.quantile([1e-9, 1 - 1e-9])[:, 0], 2001)
    grid_distribution = get_fitted_model().predict_dist(row.iloc[np.zeros(len(grid), int)])
    density = np.exp(grid_distribution.log_prob(grid))
    np.testing.assert_allclose(
        integrate.cumulative_simpson(density, x=grid, initial=0), grid_distribution.cdf(grid), atol=1e-6
    )
    np.testing.assert_allclose(integrate.simpson(grid * density, x=grid), single_distribution.mean(), atol=1e-4)
    np.testing.assert_allclose(single_distribution.cdf(single_distribution.quantile(0.3)), 0.3)
    assert single_distribution.quantile([0, 1]).tolist() == [[-np.inf], [np.inf]]
    assert (
        stats.kstest(
            grid_distribution.cdf(single_distribution.sample(len(grid), random_state=0)[:, 0]), "uniform"
        ).pvalue
        > 0.01
    )


def test_a_long_history_is_truncated_to_the_last_ratings_of_each_domain(get_fitted_model, ratings, monkeypatch):
    user_rows = ratings.test[ratings.test.user == 100].assign(user="new")
    books = user_rows[user_rows.domain == "books"]
    films = user_rows[user_rows.domain == "films"][:1]
    history = pd.concat([films, *[books] * 1000])
    truncated_history = pd.concat([films, books[-4:]])
    expected = get_fitted_model().condition(truncated_history, truncated_history.rating).predict(user_rows)
    monkeypatch.setattr(_predictive, "MAX_HISTORY_SIZE", 5)
    monkeypatch.setattr(_predictive, "QUERY_CHUNK_SIZE", 7)
    np.testing.assert_allclose(get_fitted_model().condition(history, history.rating).predict(user_rows), expected)


def test_mean_field_svi_reaches_the_best_independent_normals():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2048, 3)) @ np.array([[1, 0.5, 0], [0, 1, 0], [0, 0, 0.2]]) / 8
    y = X @ [2, -1, 1] + rng.normal(size=len(X))
    precision = X.T @ X + np.eye(3)
    initial_std = np.full(3, 0.1)

    def estimate_potential(weights):
        rows = rng.permutation(len(y))[:1024]
        residuals = X[rows] @ weights - y[rows]
        return residuals @ residuals + weights @ weights / 2, 2 * residuals @ X[rows] + weights

    result = fit_mean_field(estimate_potential, np.zeros(3), initial_std, 3000, 0.02, rng)
    assert result.is_converged
    errors = (result.mean - np.linalg.solve(precision, X.T @ y)) * np.sqrt(np.diag(precision))
    np.testing.assert_allclose(errors, 0, atol=0.25)  # In posterior standard deviations.
    np.testing.assert_allclose(result.std, np.diag(precision) ** -0.5, rtol=0.15)

    assert not fit_mean_field(estimate_potential, np.full(3, 30.0), initial_std, 20, 0.05, rng).is_converged
    y *= np.nan
    with pytest.raises(FitError, match="NaN"):
        fit_mean_field(estimate_potential, np.zeros(3), initial_std, 20, 0.05, rng)
