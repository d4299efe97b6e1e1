"""The log score of automatic Student-t tails on stock returns and on Gaussian data, and against a vine copula.

Name the sections to run, as in `python tails.py stocks gaussian`; all run by default. `vine` needs pyvinecopulib, and
takes minutes.
"""

import argparse
import functools

import numpy as np
import pandas as pd
from _shared import print_table, protocol, record_cpu_time, synthetic
from scipy import special, stats

import copula_ppl as cp

TEST_ROW_COUNT = 4000
SEEDS = range(7200, 7203)
MODEL_CLASSES = (cp.StaticGraph, cp.SpaGraphR)


@functools.cache
def compute_stock_scores():
    """Return the training and test features and normal scores under `cp.Linear(family="student_t")`."""
    data = protocol.split("stocks_daily")
    model = cp.MultiTaskCopula(cp.Linear(family="student_t"), cp.StaticGraph(), random_state=0)
    joint = model.fit(data.X_train, data.Y_train).predict_dist(data.X_test)
    return data.X_train, model.marginals_.scores[0], data.X_test, special.ndtri(joint.marginal_cdf(data.Y_test))


def compare_tails(model_class, X, Z, X_test, Z_test):
    """Return the mean test log copula density under both tails. The marginals are equal, so "gain" is the joint one."""
    record = {}
    for tails in ("gaussian", "auto"):
        with record_cpu_time(record, f"{tails}_cpu_s"):
            model = model_class(tails=tails, random_state=0).fit(X, Z)
            record[tails] = model.log_density(X_test, Z_test).mean()
    return record | {"gain": record["auto"] - record["gaussian"], "df": model.df_}


def benchmark_stocks():
    for model_class in MODEL_CLASSES:
        yield {"model": model_class.__name__} | compare_tails(model_class, *compute_stock_scores())


def compare_with_vine(task_count, **controls):
    import pyvinecopulib as pv

    X, Z, X_test, Z_test = compute_stock_scores()
    Z = Z[:, :task_count]
    Z_test = Z_test[:, :task_count]
    record = {"tasks": task_count}
    with record_cpu_time(record, "vine_cpu_s"):
        vine_copula = pv.Vinecop.from_data(np.asfortranarray(special.ndtr(Z)), pv.FitControlsVinecop(**controls))
        record["vine"] = np.log(vine_copula.pdf(special.ndtr(Z_test))).mean()
    with record_cpu_time(record, "default_cpu_s"):
        record["default"] = cp.SpaGraphR(random_state=0).fit(X, Z).log_density(X_test, Z_test).mean()
    return record


def benchmark_vine():
    """Fit the vine by tau inversion on all 35 stocks, and with its defaults on 12, since 35 take many minutes."""
    from pyvinecopulib import families

    yield {"fit": "tau inversion"} | compare_with_vine(35, family_set=families.itau, parametric_method="itau")
    yield {"fit": "its defaults"} | compare_with_vine(12)


def simulate_static_scores(row_count, task_count, seed):
    """Return irrelevant features, and scores whose correlation between tasks i and j is 0.5 ** |i - j|."""
    rng = np.random.default_rng(seed)
    correlation = 0.5 ** np.abs(np.subtract.outer(*[np.arange(task_count)] * 2))
    return rng.normal(size=(row_count, 10)), rng.multivariate_normal(np.zeros(task_count), correlation, row_count)


def evaluate_simulations(df):
    cases = {
        "static, 3 tasks": (100, lambda row_count, seed: simulate_static_scores(row_count, 3, seed)),
        "static, 10 tasks": (400, lambda row_count, seed: simulate_static_scores(row_count, 10, seed)),
        "static, 30 tasks": (2000, lambda row_count, seed: simulate_static_scores(row_count, 30, seed)),
        "changing, few rows": (400, lambda row_count, seed: synthetic.changing_chain(row_count, 10, seed=seed)[:2]),
        "changing": (2000, lambda row_count, seed: synthetic.changing_chain(row_count, 10, seed=seed)[:2]),
    }
    for name, (row_count, simulate_data) in cases.items():
        records = []
        for seed in SEEDS:
            X, Z = simulate_data(row_count + TEST_ROW_COUNT, seed)
            if df < np.inf:
                t = Z / np.sqrt(np.random.default_rng([seed, 1]).chisquare(df, (len(Z), 1)) / df)
                Z = special.ndtri(stats.t.cdf(t, df))
            records.append(compare_tails(cp.SpaGraphR, X[:row_count], Z[:row_count], X[row_count:], Z[row_count:]))
        table = pd.DataFrame(records)
        statistics = {"df": table.df.median(), "took_t": np.isfinite(table.df).mean(), "least_gain": table.gain.min()}
        yield {"case": name, "rows": row_count} | table.median().to_dict() | {"gain": table.gain.mean()} | statistics


def benchmark_gaussian():
    return evaluate_simulations(np.inf)


def benchmark_student_t():
    return evaluate_simulations(5.0)


SECTIONS = {
    "stocks": benchmark_stocks,
    "vine": benchmark_vine,
    "gaussian": benchmark_gaussian,
    "student": benchmark_student_t,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=", ".join(SECTIONS))
    options = parser.parse_args()
    if unknown_sections := set(options.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown_sections))}")
    for name in options.sections or SECTIONS:
        print(f"\n{name}")
        print_table(list(SECTIONS[name]()))
