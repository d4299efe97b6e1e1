"""Files that are saved with `include_training_data=False`."""

import pickle
from dataclasses import replace

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import copula_ppl as cp
from copula_ppl._data.features import read_features
from copula_ppl.dependence._input_metric import find_coordinates
from copula_ppl.storage import Redactor
from copula_ppl.storage._file import read_file
from copula_ppl.storage._knots import MIN_KNOT_ROWS

ROW_COUNT = 613


def simulate_table(seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(ROW_COUNT, 2)), columns=["dose", "age"])
    X["site"] = rng.choice(["north", "south"], ROW_COUNT)
    X["patient"] = [f"patient_{seed}_{index}" for index in range(ROW_COUNT)]
    errors = rng.normal(size=(ROW_COUNT, 2))
    correlation = 0.9 * np.tanh(2 * X["dose"])
    errors[:, 1] = correlation * errors[:, 0] + np.sqrt(1 - correlation**2) * errors[:, 1]
    return X, pd.DataFrame(X[["dose", "age"]].to_numpy() + errors, columns=["a", "b"])


def find_training_values(path, model, X, Y):
    """Return the names of the kinds of training data that the file holds."""
    _, document, arrays = read_file(path)
    floats = np.concatenate([array.ravel() for array in arrays if array.dtype.kind == "f"])
    hashes = np.concatenate([array.ravel() for array in arrays if array.dtype == np.uint64] + [np.zeros(0, np.uint64)])
    is_found = {
        "features": np.isin(X[["dose", "age"]], floats).any(),
        "outputs": np.isin(Y, floats).any(),
        "scores": np.isin(model.marginals_.scores.lower, floats[np.isfinite(floats)]).any(),
        "hashes": np.isin(model._warm_start_state.row_hashes, hashes).any(),
        "identifiers": "patient_0" in str(document),
        "rows": any(ROW_COUNT in array.shape for array in arrays),
    }
    return [name for name, found in is_found.items() if found]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    X, Y = simulate_table(0)
    model = cp.MultiTaskCopula(cp.Linear("normal", scale="constant")).fit(X, Y, groups=np.arange(ROW_COUNT) // 2)
    path = tmp_path_factory.mktemp("redaction") / "model.nc"
    model.save(path, include_training_data=False)
    return model, path


def test_file_holds_no_training_value(saved, tmp_path):
    model, path = saved
    assert model.dependence_.coordinates_
    assert find_training_values(path, model, *simulate_table(0)) == []
    model.save(tmp_path / "full.nc")
    assert len(find_training_values(tmp_path / "full.nc", model, *simulate_table(0))) == 6


def test_loaded_model_predicts_and_is_saved_again(saved, tmp_path):
    model, path = saved
    X, Y = simulate_table(1)
    pickle.loads(pickle.dumps(cp.load(path))).save(tmp_path / "again.nc")
    loaded = cp.load(tmp_path / "again.nc")
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    differences = loaded.predict_dist(X).log_prob(Y) - model.predict_dist(X).log_prob(Y)
    assert np.abs(differences).mean() < 0.005
    assert loaded.score(X, Y) == model.score(X, Y)
    assert cp.joint_log_score(loaded, X, Y) == pytest.approx(cp.joint_log_score(model, X, Y), abs=1e-3)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.summary(),
        lambda model: model.edges(),
        lambda model: model.to_arviz(),
        lambda model: model.estimate_effects("dose"),
        lambda model: model.dependence_.edge_probability(simulate_table(1)[0]),
        lambda model: cp.plots.graph(model),
    ],
)
def test_methods_that_need_the_rows_say_so(saved, call):
    with pytest.raises(ValueError, match="needs the training rows"):
        call(cp.load(saved[1]))


def test_anchors_at_single_rows_are_refused(tmp_path):
    X, Y = simulate_table(0)
    graph = cp.SpaGraphR(feature_weights=[1.0], num_seeds=8, num_layers=4, shrinkage=0.0).fit(
        X[["dose"]][:100], Y[:100]
    )
    with pytest.raises(ValueError, match="anchors are single training rows"):
        graph.save(tmp_path / "model.nc", include_training_data=False)
    assert not list(tmp_path.iterdir())


def sample_marginals(X):
    slope = numpyro.sample("slope", dist.Normal(0, 1))
    numpyro.sample("a", dist.Normal(slope * X["dose"], 1.0))
    numpyro.sample("b", dist.Normal(slope * X["age"], 1.0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("marginals", "dependence"),
    [
        (cp.ExternalForecasts({"a": "dose", "b": "age"}), cp.TreeCopula()),
        (cp.Linear("normal", formula="dose * site + age"), cp.LKJ()),
        (sample_marginals, cp.Archimedean("frank")),
    ],
)
def test_other_models_hold_no_training_value(marginals, dependence, tmp_path):
    X, Y = simulate_table(0)
    X = X.drop(columns="patient")
    model = cp.MultiTaskCopula(marginals, dependence, "svi").fit(X, Y)
    model.save(tmp_path / "model.nc", include_training_data=False)
    assert find_training_values(tmp_path / "model.nc", model, X, Y) == []
    loaded = cp.load(tmp_path / "model.nc", marginals if callable(marginals) else None)
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))


@pytest.mark.slow
def test_a_level_with_one_row_is_refused(tmp_path):
    X, Y = simulate_table(0)
    X.loc[0, "site"] = "west"
    model = cp.MultiTaskCopula(cp.Linear("normal", scale="constant"), cp.Independent()).fit(X, Y)
    with pytest.raises(ValueError, match="'west' of the feature 'site' has one training row"):
        model.save(tmp_path / "model.nc", include_training_data=False)


def test_dependence_model_with_levels_raises_an_error(tmp_path):
    scores = np.random.default_rng(0).normal(size=(30, 2))
    graph = cp.StaticGraph().fit({"patient": [f"id{index}" for index in range(30)]}, scores)
    with pytest.raises(ValueError, match="row identifiers"):
        graph.save(tmp_path / "graph.nc", include_training_data=False)


def iterate_numbers(node):
    """Yield the floats of a JSON document."""
    if isinstance(node, float):
        yield node
    elif isinstance(node, dict | list):
        for item in node.values() if isinstance(node, dict) else node:
            yield from iterate_numbers(item)


def find_rare_values(table, stored_values):
    """Return the values that few rows of a column of `table` have, and that are among `stored_values`."""
    counts = pd.concat([column.value_counts() for _, column in table.select_dtypes("number").items()])
    rare_values = counts.index[counts < MIN_KNOT_ROWS].to_numpy()
    return rare_values[np.isin(rare_values.round(10), np.round(stored_values, 10))].tolist()


def find_rare_values_in_file(path, table):
    """Search every array and scalar of the file, and the ranges that it stores in standardised units."""
    _, document, arrays = read_file(path)
    stored_values = [array.ravel() for array in arrays if array.dtype.kind == "f"] + [list(iterate_numbers(document))]
    for entry in document["objects"]:
        if entry["tag"] == "data.standardisation":
            fields = {name: arrays[entry["fields"][name]["array"]] for name in ("mean", "std", "minimum", "maximum")}
            stored_values += [fields["mean"] + fields["std"] * fields[name] for name in ("minimum", "maximum")]
    return find_rare_values(table, np.concatenate(stored_values))


def simulate_column(rng, row_counts):
    """Return shuffled values with two decimals, which occur `row_counts` times in increasing order."""
    values = np.sort(rng.choice(np.arange(10_000, 90_000), len(row_counts), replace=False)) / 100
    return rng.permutation(np.repeat(values, row_counts))


ROW_COUNTS = st.lists(
    st.tuples(st.sampled_from([1, 2, 3, 4, 40, 300]), st.sampled_from([1, 1, 2, 5, 30])), min_size=2, max_size=8
).map(lambda runs: np.repeat(*np.transpose(runs)))
"""The row counts of consecutive values: runs of rare and of frequent ones."""


@settings(max_examples=100, deadline=None, derandomize=True)
@given(row_counts=ROW_COUNTS, seed=st.integers(0, 99))
def test_a_rank_keeps_its_frequent_knots_and_no_rare_one(row_counts, seed):
    X = pd.DataFrame({"dose": simulate_column(np.random.default_rng(seed), row_counts)})
    features = read_features(X, len(X), "Y")
    [coordinate] = find_coordinates(features)
    redacted = Redactor().redact(coordinate)
    assert find_rare_values(X, redacted.knots) == []
    assert (np.diff(redacted.knots) > 0).all()
    frequent_knots = coordinate.knots[X["dose"].value_counts()[coordinate.knots].to_numpy() >= MIN_KNOT_ROWS, None]
    np.testing.assert_array_equal(redacted(frequent_knots), coordinate(frequent_knots))
    np.testing.assert_array_equal(Redactor().redact(redacted).knots, redacted.knots)
    from_old_file = Redactor(features.values).redact(replace(coordinate, row_counts=None))
    np.testing.assert_array_equal(from_old_file.knots, redacted.knots)


@pytest.mark.slow
def test_no_stored_number_is_a_rare_training_value(tmp_path):
    rng = np.random.default_rng(0)
    dose = simulate_column(rng, [60, 60, 60, 1, 60, 60, 60])
    X = pd.DataFrame({"dose": dose, "age": simulate_column(rng, [1] * len(dose))})
    noise = rng.normal(size=(len(X), 2))
    Y = pd.DataFrame({"a": np.exp(noise[:, 0]), "b": noise.sum(1) + np.sin(X["age"] / 150) + dose / 300})
    marginals = cp.Linear({"a": "auto", "b": "warped"}, formula="s(age, k=7) + ns(dose, df=6)", scale="constant")
    dependence = cp.Archimedean("frank", varying=True)
    model = cp.MultiTaskCopula(marginals, dependence, "svi").fit(X, Y)
    path = tmp_path / "model.nc"
    model.save(path, include_training_data=False)
    assert find_rare_values_in_file(path, X.join(Y)) == []
    assert model.families_["a"].link_scale / 30 != pytest.approx(Y["a"].max())
    assert np.abs(cp.load(path).predict(X) - model.predict(X)).max() < 0.02
    model.save(path)
    assert find_rare_values_in_file(path, X)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "values", "message"),
    [("age + rare", [0.0], "'rare' is constant but for one"), ("age + C(rare)", [0.0, 1.0], r"level of 'C\(rare\)'")],
)
def test_a_numeric_level_with_one_row_is_refused(formula, values, message, tmp_path):
    X, Y = simulate_table(0)
    X = X[["age"]].assign(rare=np.r_[7.0, np.resize(values, ROW_COUNT - 1)])
    model = cp.MultiTaskCopula(cp.Linear("normal", formula=formula, scale="constant"), cp.Independent(), "map")
    with pytest.raises(ValueError, match=message):
        model.fit(X, Y).save(tmp_path / "model.nc", include_training_data=False)


@pytest.mark.parametrize("shape", ["box", pytest.param("density", marks=pytest.mark.slow)])
def test_a_region_is_calibrated_for_the_model_in_its_file(saved, shape, tmp_path):
    X, Y = (table[:99] for table in simulate_table(1))
    region = cp.ConformalRegion(saved[0], 0.9, shape).fit(X, Y)
    region.save(tmp_path / "full.nc")
    cp.load(tmp_path / "full.nc").save(tmp_path / "region.nc", include_training_data=False)
    loaded = cp.load(tmp_path / "region.nc")
    expected = cp.ConformalRegion(loaded.model_, 0.9, shape).fit(X, Y)
    assert loaded.threshold_ == expected.threshold_
    assert shape == "box" or loaded.threshold_ != region.threshold_
    assert loaded.contains(X, Y).sum() == 90
    expected.save(tmp_path / "again.nc", include_training_data=False)
    for name in ("region.nc", "again.nc"):
        assert find_rare_values_in_file(tmp_path / name, X.join(Y)) == []
