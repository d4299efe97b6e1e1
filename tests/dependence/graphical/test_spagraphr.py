"""Simulate a graph that changes with the input, and recover it."""

import numpy as np
import pandas as pd
import pytest

from copula_ppl.dependence import SpaGraphR, StaticGraph

TASK_COUNT = 6
LAGS = np.abs(np.subtract.outer(range(TASK_COUNT), range(TASK_COUNT)))
ROW_COUNT = 1000
X = np.random.default_rng(0).uniform(-1, 1, (2 * ROW_COUNT, 8))


def simulate_chain(correlation):
    """Return AR(1) scores along the tasks, with the (row,) `correlation`, and their log copula density."""
    noise = np.random.default_rng(1).normal(size=(len(correlation), TASK_COUNT))
    Z = noise.copy()
    for i in range(1, TASK_COUNT):
        Z[:, i] = correlation * Z[:, i - 1] + np.sqrt(1 - correlation**2) * noise[:, i]
    return Z, (Z**2 - noise**2).sum(1) / 2 - (TASK_COUNT - 1) * np.log(1 - correlation**2) / 2


def compute_log_density_fraction(model, features, Z, true_log_density):
    return model.log_density(features[ROW_COUNT:], Z[ROW_COUNT:]).mean() / true_log_density[ROW_COUNT:].mean()


@pytest.fixture(scope="module")
def smooth_fit():
    Z, true_log_density = simulate_chain(0.6 * np.sin(2 * X[:, 3]))
    return SpaGraphR(random_state=0).fit(X[:ROW_COUNT], Z[:ROW_COUNT]), Z, true_log_density


def test_a_smooth_change_is_recovered_with_its_zeros_and_its_feature(smooth_fit):
    model, Z, true_log_density = smooth_fit
    assert compute_log_density_fraction(model, X, Z, true_log_density) > 0.9
    assert (model.precision(X)[:, LAGS > 1] == 0).mean() > 0.95
    assert model.feature_weights_[3] > 2 * np.delete(model.feature_weights_, 3).max()


def test_heavy_tailed_features_and_sorted_rows_keep_the_accuracy(smooth_fit):
    _, Z, true_log_density = smooth_fit
    X_cauchy = np.tan(np.pi / 2 * X)
    order = np.argsort(X[:ROW_COUNT, 3])
    assert (
        compute_log_density_fraction(
            SpaGraphR(random_state=0).fit(X_cauchy[order], Z[order]), X_cauchy, Z, true_log_density
        )
        > 0.9
    )


def test_a_change_is_still_found_in_a_series(smooth_fit):
    _, Z, true_log_density = smooth_fit
    repeated_indices = np.repeat(np.arange(ROW_COUNT // 2), 2)
    assert (
        compute_log_density_fraction(
            SpaGraphR(random_state=0).fit(X[repeated_indices], Z[repeated_indices]), X, Z, true_log_density
        )
        > 0.75
    )


def test_the_same_seed_gives_the_same_graph_in_any_units(smooth_fit):
    model, Z, _ = smooth_fit
    X_rescaled = X * 10.0 ** np.arange(-12, 12, 3)
    refitted_model = SpaGraphR(random_state=0).fit(X_rescaled[:ROW_COUNT], Z[:ROW_COUNT])
    np.testing.assert_allclose(refitted_model.precision(X_rescaled), model.precision(X), atol=1e-8)


def test_extrapolation_is_constant(smooth_fit):
    X_extreme = np.zeros((2, 8))
    X_extreme[:, 3] = -1e6, 1e6
    np.testing.assert_allclose(smooth_fit[0].correlation(X_extreme)[:, 0, 1], [-0.55, 0.55], atol=0.15)


def test_an_interaction_is_found():
    Z, true_log_density = simulate_chain(0.6 * np.sign(X[:, 0] * X[:, 5]))
    assert (
        compute_log_density_fraction(
            SpaGraphR(random_state=0).fit(X[:ROW_COUNT], Z[:ROW_COUNT]), X, Z, true_log_density
        )
        > 0.75
    )


def test_a_categorical_feature_is_selected_and_an_unseen_level_gets_an_intermediate_graph():
    codes = np.random.default_rng(2).integers(0, 4, len(X))
    frame = pd.DataFrame(X[:, :2], columns=["a", "b"]).assign(site=np.array(list("pqrs"))[codes])
    Z, true_log_density = simulate_chain(np.array([0.6, -0.6, 0.6, -0.6])[codes])
    model = SpaGraphR(random_state=0).fit(frame[:ROW_COUNT], Z[:ROW_COUNT])
    assert compute_log_density_fraction(model, frame, Z, true_log_density) > 0.9
    assert model.feature_weights_.argmax() == 2
    assert abs(model.correlation(frame[:1].assign(site="new"))[0, 0, 1]) < 0.3
    assert np.isfinite(model.edge_probability(frame[:1].assign(site="new"))).all()


def test_irrelevant_features_give_the_static_graph():
    features = np.random.default_rng(2).normal(size=(300, 400))
    Z, _ = simulate_chain(np.full(300, 0.5))
    model = SpaGraphR(random_state=0).fit(features, Z)
    assert not model.feature_weights_.any()
    np.testing.assert_array_equal(model.precision(features), StaticGraph().fit(features, Z).precision(features))


def test_fixed_settings_are_used(smooth_fit):
    fixed_settings = {
        "num_seeds": 5,
        "num_layers": 1,
        "bandwidth": 0.77,
        "step": 0.002,
        "support": 0.0,
        "shrinkage": 0.1,
    }
    model = SpaGraphR(feature_weights={"x3": 2.0}, **fixed_settings).fit(X[:ROW_COUNT], smooth_fit[1][:ROW_COUNT])
    assert fixed_settings.items() <= model.settings_._asdict().items()
    np.testing.assert_array_equal(model.feature_weights_, [0, 0, 0, 2, 0, 0, 0, 0])
    assert model.anchors_.precisions.shape == (5 + 10, TASK_COUNT, TASK_COUNT)
    assert model.precision(X[:5]).all()


def test_the_tuned_settings_reproduce_the_fit(smooth_fit):
    model, Z, _ = smooth_fit
    settings = model.settings_._asdict()
    refitted_model = SpaGraphR(feature_weights=model.feature_weights_, **settings).fit(X[:ROW_COUNT], Z[:ROW_COUNT])
    # Not exactly: a fixed penalty also applies to the static graph, toward which the seeds are shrunk.
    np.testing.assert_allclose(refitted_model.precision(X), model.precision(X), atol=0.01)
