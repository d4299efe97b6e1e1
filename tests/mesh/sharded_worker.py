"""One of two processes that each hold their own rows: `python sharded_worker.py RANK PORT FILE SCENARIO...`."""

import os
import pickle
import sys
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax.sharding import Mesh
from loopback import connect_processes
from sklearn.exceptions import ConvergenceWarning

import copula_ppl as cp
from copula_ppl._data.sharding import _sampling
from copula_ppl._numerics import cross_validation
from copula_ppl.marginals.stacking import _processes, _sharded

ROW_COUNT = 4000
SPLIT_INDEX = 1500
"""Process 0 holds the rows before this one."""

EXIT_CODE = 7


def select_shard(rank, **tables):
    """Return the rows of each of `tables` that process `rank` holds."""
    rows = slice(SPLIT_INDEX) if rank == 0 else slice(SPLIT_INDEX, None)
    return {name: table[rows] for name, table in tables.items()}


def simulate_linear_data(row_count=ROW_COUNT, seed=0):
    """Return one feature, and two linear outputs whose noise has a correlation of 0.9 times the feature."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, row_count)
    noise = rng.normal(size=(row_count, 2))
    noise[:, 1] = 0.9 * x * noise[:, 0] + np.sqrt(1 - 0.81 * x**2) * noise[:, 1]
    return pd.DataFrame({"x": x}), pd.DataFrame(np.outer(x, [1, -2]) + noise, columns=["a", "b"])


def simulate_irregular_data():
    """Return rows with weights, censoring and groups. One process alone has the level "rare", and the output "b"."""
    X, Y = simulate_linear_data()
    rng = np.random.default_rng(1)
    X["site"] = rng.choice(["north", "south"], ROW_COUNT)
    X.loc[ROW_COUNT - 20 :, "site"] = "rare"
    Y["a"] += 3 * (X.site == "rare")
    Y.loc[: SPLIT_INDEX - 1, "b"] = np.nan
    censored = pd.DataFrame({"a": ((Y.a > 1) & (Y.index < SPLIT_INDEX)).astype(int)})
    Y["a"] = Y.a.where(censored.a == 0, 1)
    weights = np.where(Y.index < SPLIT_INDEX, 1, 2)
    return {"X": X, "Y": Y, "censored": censored, "sample_weight": weights, "groups": np.arange(ROW_COUNT) % 500}


def simulate_nonlinear_data(row_count=ROW_COUNT, seed=0):
    X, Y = simulate_linear_data(row_count, seed)
    means = np.c_[np.sin(6 * X.x), np.cos(6 * X.x)]
    return X, means + 0.5 * (Y - np.outer(X.x, [1, -2])), means


def sample_known_scale_model(X):
    slopes = numpyro.sample("slopes", dist.Normal(0, 0.1).expand([2]).to_event(1))
    numpyro.sample("Y", dist.Normal(X["x"][:, None] * slopes, 1.0))


def fit_user_model(rank, mesh):
    X, Y = simulate_linear_data()
    model = cp.MultiTaskCopula(sample_known_scale_model, inference="svi", mesh=mesh).fit(
        **select_shard(rank, X=X, Y=Y), sharded=True
    )
    return {
        "data": (X.x.to_numpy(), Y.to_numpy()),
        "slopes": model.marginals_.posterior.thin_draws()["slopes"],
        "rows": model.marginals_.rows,
        "scores": model.marginals_.scores.upper,
        "correlation": model.dependence_.correlation(pd.DataFrame({"x": [-0.7, 0, 0.7]}))[:, 0, 1],
    }


def fit_static_graphs(rank, mesh):
    """Return the correlations of a fit to exact scores, and of one to partly missing scores."""
    X, Y = simulate_linear_data()
    Y["b"] += 0.5 * (Y.a - X.x) * (Y.index < SPLIT_INDEX)
    results = {}
    for name, outputs in {"exact": Y, "missing": Y.assign(b=Y.b.where(Y.index % 5 > 0))}.items():
        model = cp.MultiTaskCopula(sample_known_scale_model, cp.StaticGraph(0.0, tails="gaussian"), "svi", mesh=mesh)
        model.fit(**select_shard(rank, X=X, Y=outputs), sharded=True)
        results[name] = model.dependence_.correlation_[0, 1], outputs.to_numpy() - model.predict(X)
    return results


def fit_irregular_table(rank, mesh):
    tables = simulate_irregular_data()
    model = cp.MultiTaskCopula(cp.Linear("normal", scale="constant"), cp.Independent(), "svi", mesh=mesh)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Of the scale of three levels.
        model.fit(**select_shard(rank, **tables), sharded=True)
    means = model.predict(tables["X"])
    return {"tables": tables, "means": means, "rows": model.marginals_.rows, "summary": str(model.summary())}


def fit_many_levels(rank, mesh):
    """Return the intercept's draws under 200 levels of 20 rows, of which about 5 are working rows."""
    X, Y = simulate_linear_data()
    X["level"] = np.arange(ROW_COUNT) // 20
    y = Y.a - X.x + np.random.default_rng(1).normal(0, 0.5, 200)[X.level]
    model = cp.MultiTaskCopula(cp.Linear("normal", formula="(1 | level)"), inference="svi", mesh=mesh)
    model.fit(**select_shard(rank, X=X, Y=y), sharded=True)
    return {"level means": y.groupby(X.level).mean(), "draws": model.to_arviz().posterior["intercept"].to_numpy()}


def fit_stack(rank, mesh):
    X, Y, _ = simulate_nonlinear_data()
    X_new, _, means = simulate_nonlinear_data(1000, 1)
    model = cp.MultiTaskCopula(dependence=cp.Independent(), mesh=mesh)
    model.fit(**select_shard(rank, X=X, Y=Y), sharded=True)
    path = Path(sys.argv[3]).with_suffix(".nc")
    model.save(path)
    return {
        "choice": model.findings_["choice"],
        "rows": model.marginals_.rows,
        "errors": model.predict(X_new) - means,
        "loaded errors": cp.load(path).predict(X_new) - means,
    }


def count_added_observations(rank, mesh):
    """Return the observations that each call adds to a stack of a weighted random walk. The last call is shared."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"date": pd.date_range("2020", periods=ROW_COUNT, freq="D")})
    Y = pd.DataFrame({"a": rng.normal(size=ROW_COUNT).cumsum() + rng.normal(size=ROW_COUNT)})
    model = cp.MultiTaskCopula(cp.Stack(), cp.Independent(), mesh=mesh)
    with (
        mock.patch.object(_sharded, "_add_rows", side_effect=lambda fitted, *_: fitted) as add_rows,
        warnings.catch_warnings(action="ignore"),
    ):
        model.fit(**select_shard(rank, X=X, Y=Y), sample_weight=2, sharded=True)
    expected_total = 2 * (ROW_COUNT - len(model.marginals_.rows))
    return [len(call.args[2]) for call in add_rows.call_args_list], expected_total


def read_small_table(rank, mesh):
    """Return the training data of a table that is gathered whole, and those of the concatenated table."""
    X = pd.DataFrame(
        {
            "number": pd.array([1, None, 3, 4, 5, 6], "Int64"),
            "string": ["b", "b", None, "a", "c", "a"],
            "late": [None, None, "u", "v", "u", "v"],
            "time": pd.date_range("2024-03-30", periods=6, tz="Europe/Paris"),
        }
    )
    Y = pd.DataFrame({"a": [0.1, 0.5, 0.2, 0.9, 0.4, 0.3], "b": [np.nan, np.nan, 1.5, 0.2, 0.7, 0.3]})
    labels = pd.Series(["z", "z", "y", "x", "y", "x"])
    rows = slice(2) if rank == 0 else slice(2, None)
    local_features = X[rows].assign(category=labels[rows].astype("category"))
    local_features = local_features.assign(late=np.nan) if rank == 0 else local_features.iloc[:, ::-1]

    def sample_outputs(X):
        numpyro.sample("Y", dist.Normal(np.zeros((len(X["number"]), 2)), 1.0))

    model = cp.MultiTaskCopula(sample_outputs, cp.Independent(), mesh=mesh)
    actual = model.fit(local_features, Y[rows], groups=labels[rows], sharded=True)._dataset
    expected = model.set_params(mesh=None).fit(X.assign(category=labels.astype("category")), Y, groups=labels)._dataset
    return {"actual": actual, "expected": expected}


def collect_errors(rank, mesh):
    X, Y = simulate_linear_data()
    local = select_shard(rank, X=X, Y=Y)
    counts = Y.abs().round()
    counts.loc[SPLIT_INDEX + 7, "b"] = -1
    cases = {
        "infinite value": ({}, select_shard(rank, X=X.mask(X.index.to_numpy()[:, None] == 1507, np.inf), Y=Y)),
        "support": ({"marginals": cp.Linear("poisson")}, select_shard(rank, X=X, Y=counts)),
        "row counts": ({}, local | {"X": local["X"][rank:]}),
        "no rows": ({}, {name: table[: rank * 10] for name, table in local.items()}),
        "columns": ({}, local | {"X": local["X"].add_suffix("_" * rank)}),
        "dtypes": ({}, local | {"X": local["X"].assign(site="north" if rank else 1)}),
        "arguments": ({}, local | {"sample_weight": 2 if rank else None}),
        "weights": ({}, local | {"sample_weight": -1 if rank else 1}),
        "same rows": ({}, {"X": X, "Y": Y}),
        "seed": ({"random_state": rank}, local),
        "flag": ({}, local | {"sharded": bool(rank)}),
        "nuts": ({"inference": "nuts"}, local),
        "lkj": ({"dependence": cp.LKJ()}, local),
    }
    errors = {}
    for name, (parameters, arguments) in cases.items():
        try:
            cp.MultiTaskCopula(mesh=mesh, **parameters).fit(**{"sharded": True} | arguments)
        except Exception as error:
            errors[name] = f"{type(error).__name__}: {error}"
    return errors


def exit_during_fit(rank, mesh):
    if rank == 1:
        _sampling.RowSampler.add_rare_tasks = lambda *_: os._exit(EXIT_CODE)
    fit_user_model(rank, mesh)


def main(rank, port, path, scenarios):
    warnings.simplefilter("error")
    connect_processes(rank, port, device_count=1)
    # Small limits, so that a table of 4,000 rows has about 840 working rows.
    cross_validation.MIN_WORKING_ROWS = cross_validation.MAX_WORKING_ROWS = _sampling.MIN_WORKING_ROWS = 500
    _processes.MAX_EXACT_ROWS = 400
    mesh = Mesh(jax.devices(), "rows")
    Path(path).write_bytes(pickle.dumps({name: globals()[name](rank, mesh) for name in scenarios}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4:])
