"""Stage 2 counts copies of a row once, and obeys groups."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone

import copula_ppl as cp
from copula_ppl._data.features import read_features
from copula_ppl._numerics.cross_validation import FoldAssignment
from copula_ppl.dependence._input_metric import evaluate_coordinates, find_coordinates
from copula_ppl.dependence.latent._tails import choose_df
from copula_ppl.dependence.latent._training_scores import (
    collapse_duplicate_groups,
    find_duplicate_groups,
    read_intervals,
)

ROW_COUNT = 150
TRIPLED_ROWS = np.tile(np.arange(ROW_COUNT), 3)
MODELS = [
    cp.SpaGraphR(random_state=0),
    cp.StaticGraph(random_state=0),
    cp.TreeCopula(families=["independent", "gaussian"]),
    cp.CopulaNetwork(),
]


def simulate_scores():
    """Return features, and scores of four tasks with one constant edge."""
    rng = np.random.default_rng(2)
    X = rng.normal(size=(ROW_COUNT, 3))
    Z = rng.normal(size=(ROW_COUNT, 4))
    Z[:, 1] = 0.6 * Z[:, 0] + 0.8 * Z[:, 1]
    return X, Z


def create_table(X, groups=None):
    return replace(read_features(X, len(X), "Z"), groups=groups)


def threshold_scores(Z):
    """Return the intervals of binary outputs."""
    return np.where(Z > 0, 0, -np.inf), np.where(Z > 0, np.inf, 0)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
@pytest.mark.parametrize("rows", [np.r_[np.arange(ROW_COUNT), 9], np.r_[TRIPLED_ROWS, 4, 4]], ids=["pair", "tripled"])
def test_copies_with_an_id_give_the_fit_of_the_distinct_rows(model, rows):
    X, Z = simulate_scores()
    X[::7, 0] = np.nan
    features = np.c_[X[rows], np.arange(len(rows))]
    expected = clone(model).fit(features[:ROW_COUNT], Z)
    actual = clone(model).fit(features, Z[rows])
    np.testing.assert_allclose(actual.correlation(features[1:6]), expected.correlation(features[1:6]), atol=0.01)


def test_copies_of_intervals_are_found_and_coincidental_ties_are_not():
    X, Z = simulate_scores()
    lower, upper = threshold_scores(Z)
    rows = np.r_[np.arange(ROW_COUNT), np.arange(40)]
    columns = create_table(X).columns
    np.testing.assert_array_equal(find_duplicate_groups(X[rows], columns, lower[rows], upper[rows]), rows)
    binary_features = (X > 0).astype(float)
    offsets = binary_features @ np.random.default_rng(0).normal(size=(3, 4))
    assert find_duplicate_groups(binary_features, columns, lower + offsets, upper + offsets) is None


def test_only_groups_of_near_copies_are_collapsed():
    X, Z = simulate_scores()
    noise = np.random.default_rng(1).normal(size=(len(TRIPLED_ROWS), 4))
    table = create_table(X[TRIPLED_ROWS], TRIPLED_ROWS)
    for noise_scale, row_count in ((0.1, ROW_COUNT), (0.7, 3 * ROW_COUNT)):
        scores = read_intervals(Z[TRIPLED_ROWS] + noise_scale * noise, None)
        np.testing.assert_array_equal(collapse_duplicate_groups(table, *scores)[3], np.arange(row_count))


def test_the_bootstrap_rescores_the_original_rows():
    X, Z = simulate_scores()
    rows = np.repeat(np.arange(ROW_COUNT), 2)
    model = cp.StaticGraph(0.05, random_state=0, tails="gaussian").fit(X[rows], Z[rows, :2])

    def rescore(indices, count, rng):
        return tuple(np.broadcast_to(Z[rows[indices], :2], (2, count, len(indices), 2)))

    np.testing.assert_allclose(model.edge_summary(None, rescore=rescore), model.edge_summary(None))


def test_copies_inside_larger_groups_add_no_structure_and_no_confidence():
    X, Z = simulate_scores()
    table = create_table(np.c_[X[TRIPLED_ROWS], np.arange(len(TRIPLED_ROWS))], TRIPLED_ROWS // 3)
    graph, _, tree, network = (clone(model).fit(table, Z[TRIPLED_ROWS]) for model in MODELS)
    assert not graph.feature_weights_.any()
    assert graph.df_ == np.inf
    assert (tree.summary().family != "independent").sum() == len(network.summary()) == 1
    assert not tree.summary().varies.any()
    assert not network.summary().varies.any()
    actual = graph.edge_summary(None)
    expected = cp.StaticGraph(random_state=0).fit(X, Z).edge_summary(None)
    assert np.mean(actual.upper - actual.lower) == pytest.approx(np.mean(expected.upper - expected.lower), rel=0.2)


def test_a_changing_correlation_is_found_under_groups():
    rng = np.random.default_rng(0)
    groups = np.arange(400) % 40
    X = rng.uniform(-1, 1, (40, 2))[groups]
    Z = rng.normal(size=(400, 2))
    Z[:, 1] = 0.9 * X[:, 0] * Z[:, 0] + np.sqrt(1 - 0.81 * X[:, 0] ** 2) * Z[:, 1]
    correlations = cp.CopulaNetwork().fit(create_table(X, groups), Z).correlation([[-0.8, 0], [0.8, 0]])[:, 0, 1]
    np.testing.assert_allclose(correlations, [-0.72, 0.72], atol=0.15)


def test_the_improvement_of_student_t_tails_is_tested_by_groups():
    groups = np.arange(400) % 20
    improvements = np.where(groups == 0, 1.0, -0.02)

    def compute_log_densities(df):
        return improvements * 2 / df

    assert choose_df(compute_log_densities, "auto", FoldAssignment(400)) == 2
    assert choose_df(compute_log_densities, "auto", FoldAssignment(400, groups)) == np.inf


def test_negative_dependence_needs_enough_groups():
    noise = np.random.default_rng(0).normal(size=(40, 2))
    Z = np.linalg.qr(noise - noise.mean(0))[0] @ [[1, -0.3], [0, 1]] * np.sqrt(40)
    rows = np.tile(np.arange(40), 20)
    model = cp.Archimedean("clayton", varying=False)
    with pytest.raises(ValueError, match="negative dependence"):
        model.fit(create_table(np.empty((800, 0))), Z[rows])
    assert model.fit(create_table(np.empty((800, 0)), rows // 2), Z[rows]).strength_(np.empty((1, 0))) < 0.05


def test_rare_levels_of_a_large_category_get_no_coordinate():
    levels = np.r_[np.arange(3000) % 1000, np.zeros(50, int)]
    X = pd.DataFrame({"store": [f"s{level}" for level in levels], "id": [f"row {row}" for row in range(len(levels))]})
    assert [coordinate.feature_index for coordinate in find_coordinates(create_table(X))] == [0]


@pytest.mark.parametrize("level_count", [2, 10, 100])
def test_coordinates_do_not_depend_on_the_spelling_of_levels(level_count):
    levels = np.arange(1500) % level_count
    spellings = [f"a{level:03}" for level in levels], [f"b{999 - level}" for level in levels]
    tables = [create_table(pd.DataFrame({"store": labels})) for labels in spellings]
    np.testing.assert_array_equal(*(evaluate_coordinates(find_coordinates(table), table.values) for table in tables))


def test_the_design_effect_counts_copies():
    X, Z = simulate_scores()
    folds = FoldAssignment(len(TRIPLED_ROWS), TRIPLED_ROWS)
    assert folds.estimate_design_effect(Z[TRIPLED_ROWS]) == pytest.approx(3, rel=0.01)
    np.testing.assert_allclose(folds.estimate_term_design_effects(X[TRIPLED_ROWS], Z[TRIPLED_ROWS]), 3, rtol=0.01)
    assert FoldAssignment(ROW_COUNT, np.arange(ROW_COUNT)).estimate_design_effect(Z) == pytest.approx(1)


@given(st.lists(st.integers(0, 60), min_size=2, max_size=200).filter(lambda labels: len(set(labels)) > 1))
def test_no_partition_splits_a_group(labels):
    folds = FoldAssignment(len(labels), np.array(labels))
    observed_mask = np.array(labels)[:, None] % 3 == np.arange(3)
    blocks = folds.assign_bootstrap_blocks(7, np.random.default_rng(0))
    assert 0 < blocks.max() < 7
    for partition in (blocks, folds.assign_task_folds(observed_mask), *folds.split_rows()):
        assert len(set(zip(labels, partition, strict=True))) == len(set(labels))


def test_a_duplicated_pair_leaves_every_task_in_every_fold():
    observed_mask = np.arange(1000)[:, None] // 50 == np.arange(20)
    groups = np.r_[np.arange(999), 998]
    folds = FoldAssignment(1000, groups).assign_task_folds(observed_mask)
    assert all(len(set(folds[task_mask])) == 5 for task_mask in observed_mask.T)
