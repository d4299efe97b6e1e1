"""The recovery of a changing graph by `cp.SpaGraphR()`, its loss on a static graph, and the coverage of its intervals.

Name the sections to run, as in `python graphs.py chain real`; all run by default.
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd
from _shared import print_table, protocol, record_cpu_time, synthetic
from scipy import special, stats
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.preprocessing import StandardScaler

import copula_ppl as cp

TASK_COUNT = 10
TEST_ROW_COUNT = 4000
CHAIN_EDGES = [(i, i + 1) for i in range(TASK_COUNT - 1)]
REAL_DATASETS = ("sarcos:400", "sarcos", "stocks_daily", "stock_lags", "enb", "jura", "scm20d", "atp1d")


def simulate_scores(X, partial_correlations, rng):
    """Return scores whose precision has a unit diagonal and minus `partial_correlations[i, j]`, (row,), at (i, j)."""
    precision = np.tile(np.eye(TASK_COUNT), (len(X), 1, 1))
    for (i, j), partial_correlation in partial_correlations.items():
        precision[:, i, j] = precision[:, j, i] = -partial_correlation
    return synthetic.normal_scores(X, precision, rng)


def create_hub_graph(U, rng):
    return U, {(0, j): 0.4 * np.cos(2 * U[:, 2] + j) for j in range(1, TASK_COUNT)}


def create_grid_graph(U, rng):
    chain_correlations = {pair: 0.3 * np.tanh(3 * U[:, 4]) for pair in CHAIN_EDGES if pair != (4, 5)}
    return U, chain_correlations | {(i, i + 5): 0.42 * np.sin(2 * U[:, 7]) for i in range(5)}


def create_regime_graph(U, rng):
    regime = np.digitize(U[:, 5], [-0.4, 0.3])
    return U, {pair: 0.45 * np.roll([1, -1, 0], pair[0])[regime] for pair in CHAIN_EDGES}


def create_interaction_graph(U, rng):
    return U, dict.fromkeys(CHAIN_EDGES, 0.45 * np.tanh(6 * U[:, 3] * U[:, 8]))


def create_categorical_graph(U, rng):
    codes = rng.integers(6, size=len(U))
    X = pd.DataFrame(U).add_prefix("x").assign(site=np.array(list("abcdef"))[codes], flag=rng.random(len(U)) < 0.3)
    return X, {pair: rng.choice([-0.45, 0, 0.45], 6)[codes] for pair in CHAIN_EDGES}


def create_extreme_scale_graph(U, rng):
    """Return Cauchy features, on scales from 1e-9 to 1e9, and a chain that depends on two of them."""
    X = np.tan(np.pi / 2 * U) * 10.0 ** np.linspace(-9, 9, U.shape[1])
    return X, {pair: 0.45 * np.sin(2 * U[:, pair[0] % 2]) for pair in CHAIN_EDGES}


def create_heavy_tailed_graph(U, rng):
    """Return Student-t features with two degrees of freedom, and a chain that changes in the tails of one of them."""
    X = stats.t.ppf((U + 1) / 2, 2)
    return X, dict.fromkeys(CHAIN_EDGES, 0.45 * np.tanh(np.abs(X[:, 6]) - 1.5))


GRAPH_SHAPES = {
    "hub": create_hub_graph,
    "grid": create_grid_graph,
    "regimes": create_regime_graph,
    "interaction": create_interaction_graph,
    "category": create_categorical_graph,
    "wild_units": create_extreme_scale_graph,
    "heavy_tails": create_heavy_tailed_graph,
}


def evaluate_recovery(model, data, row_count):
    """Fit `model` on the first `row_count` rows of `data`, and compare it with the true model on the other rows."""
    record = {}
    true_log_density = data.log_density[row_count:].mean()
    with record_cpu_time(record):
        model.fit(data.X[:row_count], data.Y[:row_count])
    absent_mask = ~data.precision.any(0)
    log_density = model.log_density(data.X[row_count:], data.Y[row_count:]).mean()
    zero_fraction = (model.precision(data.X[row_count:])[:, absent_mask] == 0).mean()
    return {"truth": true_log_density, "share": log_density / true_log_density, "zeros": zero_fraction} | record


def summarize_recovery(records):
    table = pd.DataFrame(records)
    return table.mean().to_dict() | {"least_share": table.share.min(), "least_zeros": table.zeros.min()}


def benchmark_chain(seeds):
    for row_count, feature_count in ((2000, 2), (2000, 10), (2000, 50), (400, 10)):
        datasets = [synthetic.changing_chain(row_count + TEST_ROW_COUNT, feature_count, seed=seed) for seed in seeds]
        yield {"rows": row_count, "features": feature_count} | summarize_recovery(
            evaluate_recovery(cp.SpaGraphR(random_state=0), data, row_count) for data in datasets
        )


def benchmark_shapes(seeds):
    for name, create_graph in GRAPH_SHAPES.items():
        records = []
        for rng in map(np.random.default_rng, seeds):
            data = simulate_scores(*create_graph(rng.uniform(-1, 1, (2000 + TEST_ROW_COUNT, 10)), rng), rng)
            records.append(evaluate_recovery(cp.SpaGraphR(random_state=0), data, 2000))
        yield {"shape": name} | summarize_recovery(records)


def benchmark_ablation(seeds):
    """Yield one result per added component. The hyperparameters that are not fixed are still tuned."""
    disabled_options = {"shrinkage": 0.0, "contrast": 1.0, "support": 0.0}
    equal_weights = {"feature_weights": np.ones(10)}
    models = {
        "static graph": cp.StaticGraph(),
        "seeds alone": cp.SpaGraphR(**disabled_options, **equal_weights, num_layers=0),
        "+ propagation": cp.SpaGraphR(**disabled_options, **equal_weights),
        "+ metric": cp.SpaGraphR(**disabled_options),
        "+ shared support": cp.SpaGraphR(shrinkage=0.0, contrast=1.0),
        "+ contrast, shrinkage (default)": cp.SpaGraphR(),
        "default without propagation": cp.SpaGraphR(num_layers=0),
    }
    datasets = [synthetic.changing_chain(2000 + TEST_ROW_COUNT, 10, seed=seed) for seed in seeds]
    for name, model in models.items():
        if isinstance(model, cp.SpaGraphR):
            model.set_params(random_state=0)
        yield {"model": name} | summarize_recovery(evaluate_recovery(model, data, 2000) for data in datasets)


def compare_with_static_graph(X, Z, X_test, Z_test):
    record = {}
    with record_cpu_time(record):
        model = cp.SpaGraphR(random_state=0).fit(X, Z)
    static_log_density = cp.StaticGraph().fit(X, Z).log_density(X_test, Z_test).mean()
    improvement = model.log_density(X_test, Z_test).mean() - static_log_density
    return {
        "static": static_log_density,
        "gain": improvement,
        "drivers": np.count_nonzero(model.feature_weights_),
    } | record


def benchmark_irrelevant_features(seeds):
    records = []
    for seed in range(seeds[0], seeds[0] + 20):
        rng = np.random.default_rng(seed)
        X, Z, *_ = simulate_scores(rng.normal(size=(300 + TEST_ROW_COUNT, 400)), dict.fromkeys(CHAIN_EDGES, 0.4), rng)
        records.append(compare_with_static_graph(X[:300], Z[:300], X[300:], Z[300:]))
    table = pd.DataFrame(records)
    yield table.mean().to_dict() | {"least_gain": table.gain.min(), "fell_back": (table.drivers == 0).mean()}


def compute_ridge_scores(data):
    """Return the training and test normal scores of ridge residuals, by rank among the out-of-fold residuals."""
    scaler = StandardScaler().fit(data.X_train)
    Y = data.Y_train.to_numpy(float)
    X = scaler.transform(data.X_train)
    ridge = RidgeCV(np.logspace(-2, 4, 13), alpha_per_target=True)
    train_residuals = Y - cross_val_predict(ridge, X, Y, cv=KFold(10))
    test_residuals = data.Y_test.to_numpy(float) - ridge.fit(X, Y).predict(scaler.transform(data.X_test))
    normal_quantiles = special.ndtri((np.arange(len(Y)) + 0.5) / len(Y))
    return [
        np.column_stack(
            [
                np.interp(column, np.sort(train_column), normal_quantiles)
                for column, train_column in zip(residuals.T, train_residuals.T, strict=True)
            ]
        )
        for residuals in (train_residuals, test_residuals)
    ]


def benchmark_real_data(seeds):
    for case in REAL_DATASETS:
        data = protocol.split_stock_lags() if case == "stock_lags" else protocol.split(case, seeds[0])
        Z, Z_test = compute_ridge_scores(data)
        yield {"set": case} | compare_with_static_graph(data.X_train, Z, data.X_test, Z_test)


def compute_edge_coverage(table, precision, is_averaged):
    """Return the coverage of the true partial correlations and the selection frequencies, by type of edge."""
    row_indices, column_indices = np.triu_indices(precision.shape[-1], 1)
    scale = np.sqrt(np.einsum("rii->ri", precision))
    true_values = -precision[:, row_indices, column_indices] / (scale[:, row_indices] * scale[:, column_indices])
    present_mask = true_values.any(0) if is_averaged else true_values.ravel() != 0
    true_values = true_values.mean(0) if is_averaged else true_values.ravel()
    covered_mask = (table.lower <= true_values) & (true_values <= table.upper)
    return {
        "cover_present": covered_mask[present_mask].mean(),
        "cover_absent": covered_mask[~present_mask].mean(),
        "width": (table.upper - table.lower).mean(),
        "select_strong": table.frequency[np.abs(true_values) > 0.3].mean(),
        "select_absent": table.frequency[~present_mask].mean(),
    }


def simulate_static_chain(row_count, feature_count, seed, autocorrelation=0.0):
    """Return scores with a static graph, whose rows are AR(1) with the coefficient `autocorrelation`."""
    rng = np.random.default_rng(seed)
    data = simulate_scores(
        rng.normal(size=(row_count, feature_count)), dict(zip(CHAIN_EDGES, np.linspace(0.1, 0.5, 9), strict=True)), rng
    )
    for row in range(1, row_count):
        data.Y[row] = autocorrelation * data.Y[row - 1] + np.sqrt(1 - autocorrelation**2) * data.Y[row]
    return data


def benchmark_coverage(seeds):
    """Yield the coverage of 90% intervals from known scores."""
    simulate_changing_chain = synthetic.changing_chain
    cases = {
        "static, 60 rows": (cp.StaticGraph(), partial(simulate_static_chain, 60, 1), 7),
        "static, 500 rows": (cp.StaticGraph(), partial(simulate_static_chain, 500, 1), 7),
        "static, 500 rows, penalty=0.2": (cp.StaticGraph(0.2), partial(simulate_static_chain, 500, 1), 7),
        "static, 500 rows in time": (cp.StaticGraph(), partial(simulate_static_chain, 500, 1, autocorrelation=0.6), 7),
        "changing, 400 rows": (cp.SpaGraphR(), partial(simulate_changing_chain, 400, 10), 3),
        "changing, 2000 rows": (cp.SpaGraphR(), partial(simulate_changing_chain, 2000, 10), 3),
    }
    for name, (model, simulate_data, seed_multiplier) in cases.items():
        records = []
        for seed in range(seeds[0], seeds[0] + seed_multiplier * len(seeds)):
            data = simulate_data(seed=seed)
            timing = {}
            model.set_params(random_state=seed).fit(data.X, data.Y)
            with record_cpu_time(timing):
                average_edges = model.edge_summary(None)
            records.append(
                {"at": "average"}
                | compute_edge_coverage(convert_edges_to_table(average_edges), data.precision, True)
                | timing
            )
            if isinstance(model, cp.SpaGraphR):
                row_edges = convert_edges_to_table(model.edge_summary(data.X[:200]))
                records.append({"at": "each input"} | compute_edge_coverage(row_edges, data.precision[:200], False))
        for location, means in pd.DataFrame(records).groupby("at").mean().iterrows():
            yield {"case": name, "at": location} | means.to_dict()


def convert_edges_to_table(edges):
    return pd.DataFrame({name: statistic.ravel() for name, statistic in edges._asdict().items()})


def benchmark_both_stages(seeds):
    """Yield the coverage of the 90% intervals of `model.edges()`, with linear marginals fitted to 150 rows."""
    for feature_count in (3, 60):
        records = []
        for seed in range(seeds[0], seeds[0] + 4 * len(seeds)):
            data = simulate_static_chain(150, feature_count, seed)
            timing = {}
            Y = data.X @ np.random.default_rng([seed, 1]).normal(size=(feature_count, TASK_COUNT)) + data.Y
            model = cp.MultiTaskCopula(cp.Linear("normal", scale="constant"), random_state=seed).fit(data.X, Y)
            with record_cpu_time(timing):
                records.append(compute_edge_coverage(model.edges(), data.precision, True))
            records[-1] |= timing
        yield {"features": feature_count} | pd.DataFrame(records).mean().to_dict()


SECTIONS = {
    "chain": benchmark_chain,
    "shapes": benchmark_shapes,
    "ablation": benchmark_ablation,
    "useless": benchmark_irrelevant_features,
    "real": benchmark_real_data,
    "coverage": benchmark_coverage,
    "both_stages": benchmark_both_stages,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=", ".join(SECTIONS))
    parser.add_argument("--seed", type=int, default=7100, help="the first seed")
    parser.add_argument("--repeats", type=int, default=3, help="seeds for each simulation")
    options = parser.parse_args()
    if unknown_sections := set(options.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown_sections))}")
    for name in options.sections or SECTIONS:
        print(f"\n{name}")
        print_table(list(SECTIONS[name](range(options.seed, options.seed + options.repeats))))
