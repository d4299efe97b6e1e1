import ast
import copy
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from scipy import stats
from sklearn.exceptions import NotFittedError

import copula_ppl as cp
from copula_ppl import plots
from copula_ppl._data.tables import Table
from copula_ppl.plots._calibration import (
    LEVELS,
    TaskScores,
    _compute_reliability,
    compute_ecdf_band,
    compute_order_band,
)
from copula_ppl.plots._canvas import format_labels
from copula_ppl.plots._pairs import _select_correlated_tasks

ROW_COUNT = 300
COST = r"$\cost$"
LOAD = "_load"


def simulate_tables(seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"heat": rng.uniform(-1, 1, ROW_COUNT), "site": rng.choice(["$a$", "_b", "c"], ROW_COUNT)})
    z = rng.standard_normal((3, ROW_COUNT))
    rho = 0.9 * X["heat"].to_numpy()
    cost = X["heat"] + z[0]
    load = rho * z[0] + np.sqrt(1 - rho**2) * z[1]
    sold = np.where(2 * X["heat"] + 0.6 * z[0] + 0.8 * z[2] > 0, "yes", "no")
    Y = pd.DataFrame(
        {COST: np.minimum(cost, 1.2), LOAD: np.where(np.arange(ROW_COUNT) % 10, load, np.nan), "sold": sold}
    )
    return X, Y, {COST: (cost > 1.2).astype(int)}


X, Y, CENSORED = simulate_tables(0)


@pytest.fixture(scope="module")
def model():
    marginals = cp.Linear({COST: "normal", LOAD: "normal"}, cp.priors.Independent(1.0), scale="constant")
    graph = cp.SpaGraphR(feature_weights={"heat": 1, "site": 0.2}, shrinkage=0, num_layers=1, tails="gaussian")
    return cp.MultiTaskCopula(marginals, graph, "map").fit(X, Y, censored=CENSORED)


def replace_dependence(model, dependence):
    """Return the same marginals under another dependence, fitted to a chain of exact scores."""
    z = np.random.default_rng(0).multivariate_normal(
        np.zeros(3), [[1, 0.7, 0.4], [0.7, 1, 0.6], [0.4, 0.6, 1]], ROW_COUNT
    )
    other = copy.copy(model)
    other.dependence_ = dependence.fit(X, Table(z, model.dependence_.tasks_))
    return other


@pytest.fixture(autouse=True)
def check_rc_params():
    plt.switch_backend("agg")
    before = dict(matplotlib.rcParams)
    yield
    plt.close("all")
    assert dict(matplotlib.rcParams) == before


def read_drawn_edges(ax):
    """Return the signed strengths by pair of positions, read back from the widths and colours."""
    signs = [1 if edge.get_edgecolor()[0] > 0.5 else -1 for edge in ax.patches]
    return {
        tuple(map(int, edge.get_gid().split("-")[1:])): sign * (edge.get_linewidth() - 0.4) / 6
        for edge, sign in zip(ax.patches, signs, strict=True)
    }


def compute_partial_correlations(precision):
    scales = np.sqrt(precision.diagonal(axis1=-2, axis2=-1))
    return -precision / scales[..., None] / scales[..., None, :]


def test_no_module_imports_matplotlib_when_it_is_imported():
    for path in Path(cp.__file__).parent.rglob("*.py"):
        for line in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(line, ast.Import | ast.ImportFrom):  # ArviZ loads Matplotlib.
                assert not ast.unparse(line).split()[1].startswith(("matplotlib", "arviz")), path


@pytest.mark.parametrize("heat", [-0.8, 0.8])
def test_the_graph_is_that_of_the_input(model, heat):
    row = pd.DataFrame({"heat": [heat], "site": X["site"].mode()})
    expected = compute_partial_correlations(model.predict_dist(row).precision()[0])
    edges = {(a, b): expected[a, b] for a, b in [(0, 1), (0, 2), (1, 2)] if abs(expected[a, b]) > 0.01}
    assert edges[0, 1] * heat > 0.3
    for x in (row, row.iloc[0], row.to_numpy()[0], {"heat": heat}):
        assert read_drawn_edges(plots.graph(model, x, ax=Figure().subplots())) == pytest.approx(edges)
    assert not plt.get_fignums()


def test_the_average_graph_and_the_threshold(model):
    expected = compute_partial_correlations(model.predict_dist(X).precision()).mean(0)
    assert read_drawn_edges(plots.graph(model))[0, 2] == pytest.approx(expected[0, 2])
    empty = plots.graph(model, threshold=0.99)
    assert not empty.patches
    assert empty.get_legend().get_title().get_text() == "no edges"


def test_trees_and_networks_show_their_summaries(model):
    tree = replace_dependence(model, cp.TreeCopula(families="gaussian", varying=False))
    tau = tree.dependence_.summary()["tau"]
    assert read_drawn_edges(plots.graph(tree)) == pytest.approx({(0, 1): tau[0], (1, 2): tau[1]})
    assert plots.edges_along(tree, "heat")[0].lines[0].get_ydata() == pytest.approx(tau[0])

    network = replace_dependence(model, cp.CopulaNetwork({COST: [LOAD]}, by="site", varying=False))
    strengths = network.dependence_.summary()["strength"].to_numpy()
    assert read_drawn_edges(plots.graph(network, {"site": "_b"})) == pytest.approx({(1, 0): strengths[1]})
    assert plots.edges_along(network, "site")[0].lines[0].get_ydata() == pytest.approx(strengths)
    with pytest.raises(ValueError, match="Each value of 'site' has its own network"):
        plots.graph(network)


def test_edges_along_a_number_are_those_of_the_table(model):
    (ax,) = plots.edges_along(model, "heat", [(LOAD, COST)], at={"site": "c"}, level=0.8)
    heat, centre = ax.lines[0].get_data()
    table = model.edges(pd.DataFrame({"heat": heat, "site": "c"}), 0.8)[::3]
    band = pd.DataFrame(ax.collections[0].get_paths()[0].vertices).groupby(0)[1]
    np.testing.assert_allclose([centre, band.min(), band.max()], table[["partial_correlation", "lower", "upper"]].T)
    assert np.corrcoef(heat, centre)[0, 1] > 0.9
    assert LOAD in plots.edges_along(model, "heat")[0].get_title()


def test_edges_along_a_category_are_those_of_the_table(model):
    (ax,) = plots.edges_along(model, "site", [(COST, LOAD)], at={"heat": 0.5})
    table = model.edges(pd.DataFrame({"heat": 0.5, "site": ["$a$", "_b", "c"]}))[::3]
    np.testing.assert_allclose(np.array(ax.collections[0].get_segments())[..., 1], table[["lower", "upper"]])
    assert [text.get_text() for text in ax.get_xticklabels()] == [r"\$a\$", "_b", "c"]


def test_anchors_are_in_the_features_units_with_matching_matrices(model):
    map_ax, *matrices = plots.anchors(model, 4)
    positions = map_ax.collections[0].get_offsets()
    expected = compute_partial_correlations(model.dependence_.anchors_.precisions)
    assert map_ax.get_xlabel() == "heat"
    assert np.corrcoef(positions[:, 0], expected[:, 0, 1])[0, 1] > 0.9
    assert 0.8 < np.abs(positions[:, 0]).max() < 1
    for number, ax in zip(map_ax.texts, matrices, strict=True):
        candidates = expected[(positions == number.get_position()).all(1)]
        assert np.abs(candidates - ax.images[0].get_array()).max((1, 2)).min() < 1e-12


def count_points_outside_band(ax):
    return sum((markers.get_edgecolor()[:, 0] > 0.5).sum() for markers in ax.collections[1:])


def test_qq_draws_the_scores_and_skips_missing_values(model):
    X_new, Y_new, censored = simulate_tables(1)
    scores = stats.norm.ppf(model.predict_dist(X_new).marginal_cdf(Y_new))[:, 1]
    new = plots.qq(model, X_new, Y_new, censored=censored, level=0.999)
    training = plots.qq(model, level=0.999)
    for axes, z in ((new, scores), (training, model.marginals_.scores.lower[:, 1])):
        np.testing.assert_allclose(axes[1].collections[1].get_offsets()[:, 1], np.sort(z[np.isfinite(z)]), atol=1e-8)
        assert not any(map(count_points_outside_band, axes))
    assert (new[0].collections[1].get_facecolor()[:, :3] == to_rgb("white")).all(1).sum() == censored[COST].sum()
    assert count_points_outside_band(plots.qq(model, X_new, Y_new.assign(**{LOAD: 1.5 * Y_new[LOAD]}), tasks=LOAD)[0])


def test_qq_keeps_an_outlier_in_view_and_accepts_an_empty_column(model):
    outlier_ax, empty, _ = plots.qq(model, X, Y.assign(**{COST: [1e6, *Y[COST][1:]], LOAD: np.nan}))
    assert 6 < outlier_ax.get_ylim()[1] < 7
    assert not empty.collections


def test_calibration_draws_the_fractions_below_the_quantiles(model):
    X_new, Y_new, censored = simulate_tables(1)
    u = model.predict_dist(X_new).marginal_cdf(Y_new.assign(sold="no"))
    cost, load, sold = (ax.lines[0].get_data() for ax in plots.calibration(model, X_new, Y_new, censored=censored))
    np.testing.assert_allclose(sum(load), (u[Y_new[LOAD].notna(), 1, None] <= LEVELS).mean(0))
    censored_cdf = np.where(censored[COST].to_numpy()[:, None], stats.uniform(u[:, :1], 1 - u[:, :1]).cdf(LEVELS), 0)
    exact = (u[:, :1] <= LEVELS) & (censored[COST].to_numpy()[:, None] == 0)
    np.testing.assert_allclose(sum(cost), (censored_cdf + exact).mean(0), atol=1e-9)
    bins = np.argsort(-u[:, 2]).reshape(10, -1)
    np.testing.assert_allclose(sold[0], 1 - u[bins, 2].mean(1))
    np.testing.assert_allclose(sum(sold), (Y_new["sold"] == "yes").to_numpy()[bins].mean(1), atol=1e-12)


def test_leaving_one_out_does_not_sort_binary_observations_by_value():
    values = np.arange(500) % 2.0
    z = stats.norm.isf((values.sum() - values) / 499)
    scores = TaskScores(np.where(values, z, -np.inf), np.where(values, np.inf, z), values, values < 0, True)
    np.testing.assert_allclose(np.ravel(_compute_reliability(scores)), [0.5, 0.5, 500])


@pytest.mark.parametrize("sample_size", [1, 40, 1000])
def test_the_bands_contain_complete_curves_at_their_level(sample_size):
    u = np.sort(np.random.default_rng(1).random((2000, sample_size)))
    ranks, (low, high) = compute_order_band(sample_size, 0.9)
    z = stats.norm.ppf(u[:, ranks - 1])
    assert ((z >= low) & (z <= high)).all(1).mean() == pytest.approx(0.9, abs=0.03)
    fractions = np.array([sample.searchsorted(LEVELS) for sample in u]) / sample_size
    low, high = compute_ecdf_band(sample_size, 0.9)
    assert 0.87 < ((fractions >= low) & (fractions <= high)).all(1).mean() < 0.94


def test_pairs_draws_the_samples_the_observed_values_and_the_levels(model):
    joint = model.predict_dist(X[1:2])
    grid = plots.pairs(joint, Y[1:2], num_draws=200)
    draws = joint.sample(200, random_state=0)[:, 0]
    np.testing.assert_allclose(grid[1, 0].collections[0].get_offsets(), draws[:, :2])
    np.testing.assert_array_equal(grid[2, 0].collections[0].get_offsets()[:, 1].round(), draws[:, 2])
    assert [bar.get_height() for bar in grid[2, 2].patches] == pytest.approx(np.bincount(draws[:, 2].astype(int)) / 200)
    assert grid[1, 0].lines[0].get_xydata()[0].tolist() == Y.loc[1, [COST, LOAD]].tolist()
    assert [text.get_text() for text in grid[2, 0].get_yticklabels()] == ["no", "yes"]
    assert plots.pairs(joint.condition({LOAD: 1.0}), num_draws=200).shape == (2, 2)


def test_pairs_selects_the_related_tasks_of_many():
    draws = np.random.default_rng(0).standard_normal((300, 30))
    draws[:, ::5] += draws[:, :1] * [1, -1, 1, 1, -1, 1]
    assert _select_correlated_tasks(draws) == [0, 5, 10, 15, 20, 25]


def test_names_are_not_read_as_mathematics(model):
    joint = model.predict_dist(X[:1])
    panels = plots.graph(model), plots.edges_along(model, "site"), plots.anchors(model, 1), plots.calibration(model)
    for axes in (*panels, plots.pairs(joint, tasks=[COST, LOAD], num_draws=200)):
        np.ravel(axes)[0].figure.canvas.draw()  # The unknown symbol in COST would raise.


def test_long_names_are_short_and_distinct():
    labels = format_labels([f"the daily mean concentration at station {i} in parts per million" for i in range(30)], 26)
    assert len(set(labels)) == 30
    assert max(len(line) for label in labels for line in label.splitlines()) <= 26


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: plots.graph(m, X), "x must be one row"),
        (lambda m: plots.graph(m, {"haet": 1}), "x names 'haet'"),
        (lambda m: plots.graph(m.dependence_), "needs a fitted MultiTaskCopula, got SpaGraphR"),
        (
            lambda m: plots.graph(replace_dependence(m, cp.Archimedean("frank", varying=False))),
            "Archimedean copula has",
        ),
        (lambda m: plots.anchors(replace_dependence(m, cp.StaticGraph(tails="gaussian"))), "StaticGraph has none"),
        (
            lambda m: plots.anchors(replace_dependence(m, cp.SpaGraphR(shrinkage=1, feature_weights={}))),
            "does not change",
        ),
        (lambda m: plots.edges_along(replace_dependence(m, cp.Independent()), "heat"), "has no edges"),
        (lambda m: plots.edges_along(m, "wind"), "feature names 'wind'"),
        (lambda m: plots.edges_along(m, "heat", (COST, LOAD)), "list of pairs"),
        (lambda m: plots.qq(m, X), "needs Y"),
        (lambda m: plots.qq(m, axes=Figure().subplots(2)), "has 2 panels, but this plot needs 3"),
        (lambda m: plots.calibration(m, level=95), "level must be"),
        (lambda m: plots.pairs(m), "predict_dist"),
        (lambda m: plots.pairs(m.predict_dist(X)), "joint has 300"),
    ],
)
def test_an_error_names_its_cause_and_opens_no_figure(model, call, message):
    with pytest.raises(ValueError, match=message):
        call(model)
    assert not plt.get_fignums()


def test_an_unfitted_model_raises_an_error():
    with pytest.raises(NotFittedError):
        plots.qq(cp.MultiTaskCopula())
