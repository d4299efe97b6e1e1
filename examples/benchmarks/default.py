"""The default model against the peers: on the recorded cases, on validation tables, and on a known density.

python default.py [cases] [--seeds N] [--ablation] [--point-masses] [--peer]
python default.py --validation {development,reserved}
python default.py --wavy

Each case runs in a new process with an empty program cache, and its time is that of the first split.
"""

import argparse
import importlib
import os
import tempfile

import numpy as np
import pandas as pd
from _shared import (
    evaluate_model,
    load_peer_results,
    print_table,
    protocol,
    record_cpu_time,
    run_in_new_process,
    synthetic,
)

import copula_ppl as cp

CASES = tuple(sorted(set(load_peer_results().case)))
VALIDATION_PEERS = ("lightgbm_copula", "mixture_network", "ridge_glasso")


def evaluate_peer(name, data):
    forecast_function, module_names = importlib.import_module("peers").PEERS[name]
    for module_name in module_names:
        importlib.import_module(module_name)
    timing = {}
    with record_cpu_time(timing):
        forecast = forecast_function(data, 0)
    return protocol.score(data, *forecast) | timing


def evaluate_default(splits, options):
    """Return the default's mean scores over `splits`, with the time and the diagnostics of the first one."""
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["COPULA_PPL_CACHE_DIR"] = cache_directory
        models = [cp.MultiTaskCopula() for _ in splits]
        scores = pd.DataFrame(map(evaluate_model, models, splits, strict=True))
        result = {"choice": models[0].findings_["choice"], **scores[["nll", "energy", "coverage90"]].mean()}
        result["cpu_s"] = scores.cpu_s[0]
        if options.ablation:
            result |= compute_ablation(models[0], splits[0], scores.nll[0])
        if options.point_masses:
            result["point_masses_add"] = compute_point_mass_gain(models[0], splits[0], scores.nll[0])
    return result


def compare_with_peers(name, splits, peer_scores, options):
    """Return a row of results, given each peer's mean scores on `splits`."""
    result = run_in_new_process(evaluate_default, splits, options)
    # The peers fit the levels of `wq` with densities, so its log scores do not compare.
    lead = np.nan if name == "wq" else peer_scores.nll.min() - result["nll"]
    row = {"case": name, "lead": lead, "energy_ratio": result.pop("energy") / peer_scores.energy.min(), **result}
    row |= {"best_peer": peer_scores.nll.idxmin(), "lightgbm_cpu_s": peer_scores.cpu_s["lightgbm_copula"]}
    print(row, flush=True)
    return row


def benchmark_case(case, options):
    peer_results = load_peer_results().query("case == @case and seed < @options.seeds")
    splits = [protocol.split(case, seed) for seed in sorted(set(peer_results.seed))]
    peer_scores = peer_results.groupby("peer")[["nll", "energy", "cpu_s"]].mean()
    if options.peer:
        peer_scores.loc["lightgbm_copula", "cpu_s"] = evaluate_peer("lightgbm_copula", splits[0])["cpu_s"]
    return compare_with_peers(case, splits, peer_scores, options)


def benchmark_validation_tables(options):
    tables = importlib.import_module("validation_tables")
    for name in tables.RESERVED_TABLES if options.validation == "reserved" else tables.DEVELOPMENT_TABLES:
        data = tables.split_table(name)
        peer_scores = pd.DataFrame({peer: evaluate_peer(peer, data) for peer in VALIDATION_PEERS}).T
        yield compare_with_peers(name, [data], peer_scores, options)


def compute_point_mass_gain(model, data, nll):
    """Return how much higher than `nll` the NLL is when each output with point masses has a smooth density instead."""
    families = {
        name: "johnson_su"
        for name, family in model.families_.items()
        if isinstance(family, cp.families.Bounded) and family.point_masses
    }
    if not families:
        return 0.0
    marginals = cp.Linear(families) if model.findings_["choice"] == "linear" else cp.Stack(families)
    return evaluate_model(cp.MultiTaskCopula(marginals), data)["nll"] - nll


def compute_ablation(model, data, nll):
    """Return the NLL of the marginals alone, and its reductions by a static copula and then by the varying graph.

    `nll` is the NLL of `model` under `protocol.compute_log_density`. All three statistics use that density, because
    `log_prob` differs from it at point masses. It is the sum of windowed marginal terms and the log copula density.
    """
    joint = model.predict_dist(data.X_test)
    log_copula_density = joint.log_prob(data.Y_test) - joint.marginal_log_prob(data.Y_test).sum(1)
    marginal_nll = nll + log_copula_density.mean()
    static_model = cp.MultiTaskCopula(dependence=cp.StaticGraph()).fit(data.X_train, data.Y_train)
    static_log_density = protocol.compute_log_density(static_model.predict_dist(data.X_test), data.Y_train, data.Y_test)
    static_nll = -static_log_density.mean() - np.log(data.Y_train.std()).sum()
    return {"marginals": marginal_nll, "static_adds": marginal_nll - static_nll, "varying_adds": static_nll - nll}


def benchmark_wavy_pair(row_count, seed_count):
    excess_nlls = []
    for seed in range(seed_count):
        train = synthetic.wavy_pair(row_count, 100 + seed)
        test = synthetic.wavy_pair(2000, 200 + seed)
        joint = cp.MultiTaskCopula().fit(train.X, train.Y).predict_dist(test.X)
        excess_nlls.append(np.mean(test.log_density - joint.log_prob(test.Y)))
    return {"wavy_pair rows": row_count, "excess_nll": np.mean(excess_nlls)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--validation", choices=["development", "reserved"])
    parser.add_argument("--peer", action="store_true", help="Time lightgbm_copula in this run.")
    for flag in ("--ablation", "--point-masses", "--wavy"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    if options.wavy:
        print_table([benchmark_wavy_pair(row_count, options.seeds) for row_count in (500, 1000, 5000)])
    else:
        if options.validation:
            table = pd.DataFrame(benchmark_validation_tables(options))
        else:
            table = pd.DataFrame(benchmark_case(case, options) for case in options.cases or CASES)
        print_table(table)
        print(f"Median lead: {table.lead.median():.2f} nats")
        print(f"CPU time: {table.cpu_s.sum():.0f} s, against {table.lightgbm_cpu_s.sum():.0f} s for lightgbm_copula")
