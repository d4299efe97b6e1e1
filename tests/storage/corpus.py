"""The models of the storage corpus, and the predictions that every release must reproduce from their files."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy.special import expit
from sklearn.neighbors import KNeighborsRegressor

import copula_ppl as cp
from copula_ppl.storage import RemovedRows

PROBE_ROW_COUNT = 5


class Case(NamedTuple):
    """An unfitted estimator, its training tables, and the arguments of its `fit` and its `save`."""

    estimator: object
    X: pd.DataFrame
    Y: pd.DataFrame
    fit_options: dict | None = None
    include_training_data: bool = True


def sample_user_marginals(X):
    slope = numpyro.sample("slope", dist.Normal(0, 1).expand([2]))
    site_scale = numpyro.sample("site_scale", dist.HalfNormal(1))
    site_effect = cp.group_effect("site", X["site"], site_scale)
    numpyro.sample("a", dist.Normal(slope[0] * X["dose"] + site_effect, 1.0))
    numpyro.sample("b", dist.StudentT(5, slope[1] * jnp.tanh(X["dose"]), 1.0))


def create_user_learners():
    return [KNeighborsRegressor()]


def simulate_table(row_count, seed=0):
    """Return features with one categorical column, and (row, 3) correlated standard normal errors."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["dose", "age"])
    X["site"] = rng.choice(["north", "south", "east"], row_count)
    errors = 0.8 * rng.normal(size=(row_count, 1)) + 0.6 * rng.normal(size=(row_count, 3))
    return X, pd.DataFrame(errors, columns=["a", "b", "c"]), rng


def create_model(marginals="auto", dependence=None, inference=None):
    return cp.MultiTaskCopula(marginals, dependence or cp.Independent(), inference or cp.SVI(num_samples=8))


def generate_family_cases():
    X, Z, rng = simulate_table(60)
    signal = Z["a"] + X["dose"]
    real_families = {
        "johnson_su": "johnson_su",
        "student_t": "student_t",
        "laplace": "laplace",
        "cauchy": "cauchy",
        "quantile": cp.families.AsymmetricLaplace(0.25),
        "warped": "warped",
    }
    Y = pd.DataFrame({name: signal + rng.normal(size=60) for name in real_families})
    yield "families_real", Case(create_model(cp.Linear(real_families, scale="varying")), X, Y)

    times = np.arange(60.0) % 5
    Y = pd.DataFrame({"time": times, "dead": np.arange(60.0) % 3})
    marginals = cp.Linear({"time": "weibull", "dead": cp.families.Binomial("size")}, scale="constant")
    options = {"upper": {"time": times + 1}, "sample_weight": 1 + np.arange(60) % 4}
    yield "weighted_intervals", Case(create_model(marginals), X.assign(size=2 + np.arange(60) % 7), Y, options)

    bounded_families = {name: name for name in ("lognormal", "gamma", "beta", "hurdle_gamma")}
    bounded_families["floored"] = cp.families.Censored("normal", lower=0)
    Y = pd.DataFrame({name: rng.gamma(3, np.exp(signal / 3)) for name in bounded_families})
    Y["beta"] = expit(signal / 2)
    Y["hurdle_gamma"] *= rng.random(60) < 0.7
    Y["floored"] = np.maximum(signal + rng.normal(size=60), 0)
    yield "families_bounded", Case(create_model(cp.Linear(bounded_families, scale="constant")), X, Y)

    count_names = ("negative_binomial", "zero_inflated_poisson", "zero_inflated_negative_binomial")
    count_families = {name: name for name in count_names} | {"poisson": cp.families.Poisson(exposure="effort")}
    Y = pd.DataFrame({name: rng.poisson(np.exp(1 + signal / 3)) * (rng.random(60) < 0.8) for name in count_families})
    yield "families_count", Case(create_model(cp.Linear(count_families)), X.assign(effort=rng.uniform(1, 2, 60)), Y)

    grade = pd.cut(Z["b"] + X["dose"], [-np.inf, -1, 1, np.inf], labels=["low", "medium", "high"]).cat.codes
    Y = pd.DataFrame({"relapse": np.where(signal > 0, "yes", "no"), "grade": grade, "pulse": Z["c"]})
    yield "families_discrete", Case(create_model(cp.Linear({"grade": "ordinal"}), cp.StaticGraph()), X, Y)


def generate_prior_cases():
    X, Z, _ = simulate_table(40)
    X = X[["dose", "age"]]
    Y = Z + X[["dose"]].to_numpy()
    priors = cp.priors
    edges = [("a", "b"), ("b", "c", 2.0)]
    for prior in (
        priors.Independent(),
        priors.SharedFactor(2.0),
        priors.Lasso(),
        priors.Horseshoe(),
        priors.LowRank(),
        priors.Graph(edges),
        priors.Fused(edges),
        priors.Tree([["a", "b"]]),
        priors.Clustered(2),
        priors.Sum(priors.Hierarchical(), priors.Lasso()),
        priors.Dirty(),
        priors.ASO(),
        priors.SparseLowRank(),
        priors.RobustLowRank(),
        priors.RobustFeatures(),
    ):
        yield f"prior_{type(prior).__name__.lower()}", Case(create_model(cp.Linear("normal", prior, "constant")), X, Y)


def generate_marginal_cases():
    X, Z, rng = simulate_table(60)
    site_effects = X["site"].map({"north": 1.0, "south": -1.0, "east": 0.0}).to_numpy()[:, None]
    linear_outputs = Z[["a", "b"]] + X[["dose"]].to_numpy() + site_effects
    nonlinear_outputs = 0.3 * Z[["a", "b"]] + 3 * np.sin(2 * X[["dose"]].to_numpy()) + site_effects
    counts = pd.DataFrame(rng.poisson(np.exp(1 + nonlinear_outputs / 4)), columns=["a", "b"])
    normal = cp.Linear("normal", scale="constant")

    yield "automatic_linear", Case(create_model(), X, linear_outputs)
    mixed_outputs = nonlinear_outputs.assign(b=np.exp(nonlinear_outputs["b"] / 2), c=counts["a"])
    yield "automatic_stack", Case(create_model(), X, mixed_outputs)
    yield "nuts", Case(create_model(normal, inference=cp.NUTS(200, 25, 1)), X, linear_outputs)
    yield "map", Case(create_model(cp.Linear("normal", cp.priors.Dirty()), inference=cp.MAP()), X, linear_outputs)
    yield "user_function", Case(create_model(sample_user_marginals, cp.StaticGraph()), X, linear_outputs)
    formulas = {"a": "s(dose, k=5) + site + offset(age / 9) + (1 | ward)", "b": "poly(dose, 2) + (1 + age | ward)"}
    wards = X.assign(ward=np.arange(60) % 10)
    yield "formula", Case(create_model(cp.Linear("normal", formula=formulas), cp.StaticGraph()), wards, linear_outputs)
    numeric = X[["dose", "age"]]
    yield "user_learners", Case(create_model(cp.Stack("normal", create_user_learners())), numeric, nonlinear_outputs)
    forecasts = cp.ExternalForecasts({"a": ["dose", "age"], "b": "dose"}, {"a": [0.25, 0.75]}, "normal")
    yield "external_forecasts", Case(create_model(forecasts), numeric, linear_outputs)
    yield "without_rows", Case(create_model(normal, cp.StaticGraph()), X, linear_outputs, include_training_data=False)
    yield "lkj", Case(create_model(normal, cp.LKJ()), X, linear_outputs)

    for name, process, outputs in (
        ("exact", cp.GaussianProcess(), nonlinear_outputs),
        ("inducing", cp.GaussianProcess("normal", method="approximate", num_inducing=12), nonlinear_outputs),
        ("kronecker", cp.GaussianProcess("normal", tasks="kronecker"), nonlinear_outputs),
        ("coupled", cp.GaussianProcess("normal", tasks="kronecker"), nonlinear_outputs.mask(Z[["c"]].values > [9, 1])),
        ("latent", cp.GaussianProcess({"a": "poisson", "b": "student_t"}, num_inducing=12), counts),
    ):
        yield f"process_{name}", Case(create_model(process), X[:40], outputs[:40])

    bimodal_outputs = 0.4 * linear_outputs + rng.choice([-2, 2], (60, 2))
    yield "mixture_linear", Case(create_model(cp.Mixture()), X, bimodal_outputs)
    yield "mixture_process", Case(create_model(cp.Mixture(cp.GaussianProcess())), X, bimodal_outputs)

    censored = (linear_outputs > 1.5).astype(int)
    options = {"censored": censored, "groups": np.arange(60) // 3}
    yield "censored_groups", Case(create_model(normal, cp.StaticGraph()), X, linear_outputs.clip(upper=1.5), options)

    X, Z, rng = simulate_table(100)
    Y = (Z + X[["dose"]].to_numpy()).mask(np.outer(Z["a"] > 0.3, [False, True, False]))
    X = X.mask(rng.random((100, 3)) < [0.2, 0.03, 0.1])
    yield "missing_values", Case(create_model(normal, cp.StaticGraph()), X, Y)

    Y = (Z + X[["dose"]].fillna(0).to_numpy()).where(np.arange(100)[:, None] % 4 == np.arange(3))
    yield "ragged_tasks", Case(create_model(cp.Linear("normal", shared_units=True)), X[["age"]], Y)


def generate_dependence_cases():
    X, Z, rng = simulate_table(300)
    correlation = 0.9 * np.tanh(3 * X["dose"])
    Z["b"] = correlation * Z["a"] + np.sqrt(1 - correlation**2) * rng.normal(size=300)
    heavy_tailed = Z / np.sqrt(rng.chisquare(4, (300, 1)) / 4)
    normal = cp.Linear("normal", scale="constant")
    yield "changing_graph", Case(create_model(normal, cp.SpaGraphR()), X, Z)
    yield "changing_graph_student_t", Case(cp.SpaGraphR(tails="student_t", random_state=0), X, Z)
    student_t = cp.Linear("student_t", scale="constant")
    yield "static_graph_student_t", Case(create_model(student_t, cp.StaticGraph(tails="student_t")), X, heavy_tailed)
    yield "changing_tree", Case(create_model(normal, cp.TreeCopula()), X, Z)
    yield "changing_network", Case(cp.CopulaNetwork(), X, Z)
    yield "changing_archimedean", Case(cp.Archimedean("frank"), X, Z[["a", "b"]])
    X, Z = (
        pd.DataFrame(rng.normal(size=(600, 6))).add_prefix("x"),
        pd.DataFrame(rng.normal(size=(600, 4))).add_prefix("z"),
    )
    correlations = 0.9 * np.tanh(X.sum(axis=1) / 2), np.where(np.arange(600) // 150 % 2, 0.9, -0.5)
    for (first, second), correlation in zip((("z0", "z1"), ("z2", "z3")), correlations, strict=True):
        Z[second] = correlation * Z[first] + np.sqrt(1 - correlation**2) * Z[second]
    yield "refined_graph", Case(create_model(normal, cp.SpaGraphR(refine=True)), X, Z)


def generate_support_cases():
    """Yield the models whose states are new in format 2."""
    X, Z, rng = simulate_table(80)
    X["day"] = pd.date_range("2024-01-01", periods=80).astype(str)
    signal = 2 * np.sin(2 * X["dose"]) + (X["site"] == "north")
    Y = pd.DataFrame({"cost": np.exp(signal / 2 + 0.3 * Z["a"]) * (Z["b"] < 0.6), "nights": 1 + rng.poisson(2, 80)})
    families = {"nights": cp.families.BoundedCount("poisson", lower=1)}
    copied_rows = np.r_[0:80, 0:20]
    yield "bounded_stack", Case(create_model(cp.Stack(families)), X.iloc[copied_rows], Y.iloc[copied_rows])
    many_features, noise, rng = simulate_table(260)
    two_modes = pd.DataFrame({"a": many_features["dose"] * rng.choice([-1, 1], 260) + 0.1 * noise["a"]})
    yield "reshaped_stack", Case(create_model(cp.Stack()), many_features[["dose"]], two_modes)
    steps = 0.1 * noise[["a", "b"]] + np.sign(many_features[["dose", "age"]].to_numpy())
    yield "boosted_stack", Case(create_model(cp.Stack("normal")), many_features[["dose", "age"]], steps)
    horseshoe = cp.Linear("normal", cp.priors.Horseshoe(), scale="constant")
    yield "horseshoe_selection", Case(create_model(horseshoe), many_features[["dose", "age"]][:60], steps[:60])
    random_walk = np.cumsum(Z[["c"]], axis=0)
    yield "drifting_stack", Case(create_model(cp.Stack("normal")), X[["dose", "day"]], random_walk)
    process = cp.GaussianProcess("normal", scale="constant")
    yield "process_levels", Case(create_model(process), X[["dose", "site"]][:40], (signal + Z["a"])[:40].to_frame("a"))


def generate_region_cases():
    X, Z, _ = simulate_table(80)
    model = create_model(cp.Linear("normal", scale="constant"), cp.StaticGraph()).fit(X[:60], Z[:60])
    yield (
        "conformal_region",
        Case(cp.ConformalRegion(model), X[60:].reset_index(drop=True), Z[60:].reset_index(drop=True)),
    )


def generate_forecasting_cases():
    """Yield a forecaster. Its `fit` takes the series first, so they are the case's `X`, and the features its `Y`."""
    X, Z, _ = simulate_table(72)
    series = (Z[["a", "b"]].assign(b=Z["b"].cumsum())).set_axis(pd.date_range("2020-01-01", periods=72, freq="MS"))
    forecaster = cp.Forecaster(cp.Linear("normal"), inference=cp.SVI(num_samples=8), seasonality=12)
    yield "forecaster", Case(forecaster, series, X[["dose"]].set_axis(series.index))
    forecaster = cp.Forecaster(cp.Linear("normal"), inference=cp.SVI(num_samples=8), seasonality=None)
    yield "forecaster_intercept", Case(forecaster, series, X[["dose"]].set_axis(series.index))


def generate_cases():
    """Yield the name and the `Case` of every corpus model."""
    yield from generate_family_cases()
    yield from generate_prior_cases()
    yield from generate_marginal_cases()
    yield from generate_dependence_cases()
    yield from generate_support_cases()
    yield from generate_forecasting_cases()
    yield from generate_region_cases()


def create_probe_tables(X, Y):
    """Return the first rows, with one beyond the training range, one unseen level and one missing feature."""
    X = X[:PROBE_ROW_COUNT].copy()
    X.iloc[1, 0] = 6.0
    X.iloc[2, 0] = np.nan
    if "site" in X:
        X.loc[3, "site"] = "west"
    return X, Y[:PROBE_ROW_COUNT]


def record_predictions(model, X, Y, names):
    """Return the results that `names` lists, by name, as arrays or lists of strings."""
    if isinstance(model, cp.CollectiveLinkGP):
        return {"log_prob": model.predict_dist(X).log_prob(Y["rating"])}
    if isinstance(model, cp.ConformalRegion):
        return {"bounds": np.array(model.predict(X))}
    if isinstance(model, cp.Forecaster):
        return {"log_prob": model.predict_dist(X, Y).log_prob(X)}
    if not isinstance(model, cp.MultiTaskCopula):
        return {"log_density": model.log_density(X, Y)}
    joint = model.predict_dist(X)
    functions = {
        "log_prob": lambda: joint.log_prob(Y),
        "mean": joint.mean,
        "quantile": lambda: joint.quantile([0.05, 0.5, 0.95]),
        "kendall_tau": joint.kendall_tau,
        "variable_names": lambda: sorted(model.to_arviz().posterior.data_vars),
    }
    if isinstance(model._dataset.outputs, RemovedRows):
        del functions["variable_names"]
    return {name: functions[name]() for name in names or functions}
