"""`cp.Stack` with scikit-learn regressors."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, SplineTransformer
from sklearn.tree import ExtraTreeRegressor

import copula_ppl as cp
from copula_ppl._data.features import read_features
from copula_ppl._data.frames import decode_features, find_unseen_labels


class RecordingRegressor(RegressorMixin, BaseEstimator):
    """A line in the column `x` that records its tables in a class attribute, which `clone` does not copy."""

    calls: list = []  # noqa: RUF012

    def fit(self, X, y):
        self.X_ = X
        self.coefficients_ = np.polyfit(X["x"], y, 1)
        return self

    def predict(self, X):
        self.calls.append((self.X_, X))
        return np.polyval(self.coefficients_, X["x"])


def simulate_table(row_count, seed):
    """Return features, outputs, and their true joint log density."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"x": rng.uniform(-2, 2, row_count), "arm": rng.choice(["control", "drug"], row_count)})
    means = np.c_[2 * np.sin(2 * X["x"]) + (X["arm"] == "drug"), X["x"] ** 2 - 2]
    noise = stats.multivariate_normal(cov=0.25 * np.array([[1, 0.6], [0.6, 1]]))
    errors = noise.rvs(row_count, rng)
    return X, pd.DataFrame(means + errors, columns=["a", "b"]), noise.logpdf(errors)


def create_learners(alpha=0.01):
    encoder = make_column_transformer((SplineTransformer(8), ["x"]), (OneHotEncoder(handle_unknown="ignore"), ["arm"]))
    numeric = make_column_transformer(("passthrough", ["x"]))
    return [make_pipeline(encoder, Ridge(alpha)), ("tree", make_pipeline(numeric, ExtraTreeRegressor()))]


@pytest.fixture(scope="module")
def model():
    X, Y, _ = simulate_table(400, 0)
    return cp.MultiTaskCopula(cp.Stack("normal", create_learners()), cp.StaticGraph()).fit(X, Y)


def test_held_out_weights_prefer_the_accurate_learner_to_an_interpolating_one(model):
    X, Y, log_density = simulate_table(1000, 1)
    assert (model.findings_["weights"]["pipeline"] > 0.8).all()
    assert np.mean(log_density - model.predict_dist(X).log_prob(Y)) < 0.1


def test_load_refits_the_learners_and_verifies_them(model, tmp_path):
    X, Y, _ = simulate_table(1000, 1)
    path = tmp_path / "model.nc"
    model.save(path)
    for restored in (cp.load(path, learners=create_learners()), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(restored.predict_dist(X).log_prob(Y), model.predict_dist(X).log_prob(Y))
    with pytest.raises(ValueError, match=r"cp.load\(path, learners=\[Pipeline.*Ridge\(alpha=0.01\)"):
        cp.load(path)
    with pytest.raises(ValueError, match="refitted learners do not predict"):
        cp.load(path, learners=create_learners(alpha=10.0))
    with pytest.raises(ValueError, match="stack of learners"):
        model.save(path, include_training_data=False)


def test_settings_are_nested_parameters():
    model = cp.MultiTaskCopula(cp.Stack(learners=["auto", Ridge(), ("knn", KNeighborsRegressor())]))
    changed = clone(model).set_params(marginals__ridge__alpha=3.0, marginals__knn=Ridge(), marginals__knn__alpha=5.0)
    assert changed.get_params()["marginals__ridge__alpha"] == 3.0
    assert clone(changed).get_params()["marginals__knn__alpha"] == 5.0
    assert model.get_params()["marginals__ridge__alpha"] == 1.0


@pytest.mark.parametrize(
    ("learners", "message"),
    [
        ([], "empty"),
        (["forest"], "'forest'"),
        ([Ridge], "Ridge"),
        ([LogisticRegression()], "LogisticRegression"),
        ([("a", Ridge()), ("a", Ridge())], "distinct"),
        (["auto", ("forest", Ridge())], "built-in"),
        ([Ridge()], "'ridge' failed to fit.*string"),
    ],
)
def test_invalid_learners_are_named(learners, message):
    X, Y, _ = simulate_table(40, 0)
    with pytest.raises(ValueError, match=message):
        cp.MultiTaskCopula(cp.Stack("normal", learners)).fit(X, Y)


def test_decoded_features_equal_the_frame():
    row_indices = np.arange(40)
    X = pd.DataFrame(
        {
            "float": np.where(row_indices % 3, row_indices / 7, np.nan).astype(np.float32),
            "integer": row_indices.astype(np.int16),
            "nullable": pd.Series(row_indices, dtype="Int64").where(row_indices % 4 > 0),
            "flag": row_indices % 2 == 0,
            "string": ["u", "v", None, "w"] * 10,
            "grade": pd.Categorical(["low", "high"] * 20, ["low", "medium", "high"], ordered=True),
            "time": pd.date_range("2024-03-20", periods=40, freq="17h", tz="Europe/Paris"),
            "month": pd.period_range("2020-01", periods=40, freq="M"),
            "duration": pd.to_timedelta(row_indices, unit="h"),
        }
    )
    schema = read_features(X, len(X), "Y").columns
    X.loc[0, "string"] = "unseen"
    decoded = decode_features(schema, schema.read(X, "X").values, True, find_unseen_labels(schema, X))
    pd.testing.assert_frame_equal(decoded, X)


@pytest.mark.slow
def test_learners_get_the_frame_and_no_row_of_a_held_out_group():
    X, Y, _ = simulate_table(200, 0)
    X["group"] = np.arange(200) % 50
    X["arm"] = X["arm"].astype("category")
    calls = RecordingRegressor.calls
    calls.clear()
    model = cp.MultiTaskCopula(cp.Stack("normal", ["auto", RecordingRegressor()]), cp.Independent())
    model.fit(X, Y["a"], groups=X["group"])
    assert sum(len(held_out) for _, held_out in calls[:5]) == len(X)
    assert not any(training["group"].isin(held_out["group"]).any() for training, held_out in calls[:5])

    calls.clear()
    effects = model.estimate_effects("arm", ("control", "drug"))
    assert abs(effects.mean() - 1) < 3 * effects.std() < 0.6
    assert all(table.dtypes.equals(X.dtypes) for _, table in calls)
    model.predict(X[:1].assign(arm="placebo"))
    assert calls[-1][1]["arm"].tolist() == ["placebo"]


@pytest.mark.slow
def test_a_poisson_loss_gets_the_counts_and_a_tree_continues_a_trend():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (600, 1))
    counts = stats.poisson(np.exp(1 + X[:, 0]))
    y = counts.rvs(600, rng)
    model = cp.MultiTaskCopula(cp.Stack("poisson", [PoissonRegressor(alpha=0)]), cp.Independent()).fit(X[:300], y[:300])
    assert np.mean(counts.logpmf(y)[300:] - model.predict_dist(X[300:]).log_prob(y[300:])) < 0.03

    model.set_params(marginals=cp.Stack("normal", [ExtraTreeRegressor(min_samples_leaf=10)]))
    model.fit(X, 3 * X[:, 0] + 0.3 * rng.normal(size=600))
    assert model.predict([[2.0]]) == pytest.approx(6, abs=0.7)


@pytest.mark.slow
def test_debiasing_term_of_a_single_feature_is_the_same_in_training_and_prediction():
    X, Y, _ = simulate_table(513, 0)
    fitted = cp.MultiTaskCopula(cp.Stack("normal", [Ridge()]), cp.Independent()).fit(X[["x"]], Y).marginals_
    terms = fitted.compute_inputs(fitted.inputs.features).derived["debiasing_terms"]
    np.testing.assert_allclose(terms, fitted.inputs.derived["debiasing_terms"], atol=1e-10)
    np.testing.assert_allclose(terms, fitted.inputs.derived["points"], atol=1e-10)
