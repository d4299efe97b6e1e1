"""Edge errors of related networks learnt jointly and separately, and a learnt tree against pyvinecopulib's.

Name the sections to run, as in `python networks.py related`; all run by default.
"""

import argparse
import itertools

import numpy as np
import pyvinecopulib as pv
from _shared import print_table, record_cpu_time
from scipy import special

import copula_ppl as cp

TASK_COUNT = 10
EDGE_COUNT = 12
GROUP_COUNT = 3
ROW_COUNT = 100
STRONG_WEIGHT_RANGE = (0.3, 0.8)
WEAK_WEIGHT_RANGE = (0.15, 0.6)
PAIRS = np.array(list(itertools.combinations(range(TASK_COUNT), 2)))


def sample_related_networks(moved_count, rng):
    """Return (group, parent, child) masks: one random graph, of which each group moves `moved_count` edges.

    The groups are unrelated if `moved_count` is None.
    """
    pairs = rng.permutation(PAIRS)
    order = rng.permutation(TASK_COUNT)
    edges = np.zeros((GROUP_COUNT, TASK_COUNT, TASK_COUNT), bool)
    for edge_mask in edges:
        if moved_count is None:
            selected_pairs = rng.permutation(PAIRS)[:EDGE_COUNT]
        else:
            selected_pairs = np.vstack(
                [rng.permutation(pairs[:EDGE_COUNT])[moved_count:], rng.permutation(pairs[EDGE_COUNT:])[:moved_count]]
            )
        edge_mask[tuple(order[selected_pairs].T)] = True
    return edges


def simulate_scores(edges, weight_range, rng):
    """Return (group, row, task) scores. The weights and their signs differ by group, so only `edges` is shared."""
    weights = edges * rng.uniform(*weight_range, edges.shape) * rng.choice([-1, 1], edges.shape)
    mixing = np.linalg.inv(np.eye(TASK_COUNT) - weights)
    return (
        rng.normal(size=(GROUP_COUNT, ROW_COUNT, TASK_COUNT)) @ mixing / np.linalg.norm(mixing, axis=1, keepdims=True)
    )


def count_edge_errors(group_parents, edges):
    """Return the mean number of missing and extra edges per network, ignoring their direction."""
    true_edge_sets = [{frozenset((f"z{a}", f"z{b}")) for a, b in np.argwhere(edge_mask)} for edge_mask in edges]
    learnt_edge_sets = [
        {frozenset((child, parent)) for child in parents for parent in parents[child]} for parents in group_parents
    ]
    return np.mean([len(a ^ b) for a, b in zip(true_edge_sets, learnt_edge_sets, strict=True)])


def benchmark_related_networks(seed_count):
    for weight_range, moved_count in [
        (STRONG_WEIGHT_RANGE, 0),
        (STRONG_WEIGHT_RANGE, 1),
        (STRONG_WEIGHT_RANGE, 2),
        (STRONG_WEIGHT_RANGE, None),
        (WEAK_WEIGHT_RANGE, 0),
        (WEAK_WEIGHT_RANGE, 1),
    ]:
        results = []
        for seed in range(seed_count):
            rng = np.random.default_rng(seed)
            edges = sample_related_networks(moved_count, rng)
            Z = simulate_scores(edges, weight_range, rng)
            timing = {}
            with record_cpu_time(timing):
                model = cp.CopulaNetwork(by=0).fit(np.repeat(range(GROUP_COUNT), ROW_COUNT), np.vstack(Z))
            separate_parents = [cp.CopulaNetwork().fit(None, z).parents_ for z in Z]
            errors = [
                count_edge_errors(group_parents, edges)
                for group_parents in (separate_parents, model.group_parents_.values())
            ]
            results.append([*errors, model.sharing_, timing["cpu_s"]])
        separate_errors, joint_errors, sharing, seconds = np.transpose(results)
        ratio = joint_errors.mean() / separate_errors.mean()
        yield {
            "weights": weight_range,
            "edges moved": "unrelated" if moved_count is None else moved_count,
            "apart": separate_errors.mean(),
            "together": joint_errors.mean(),
            "fewer": 1 - ratio,
            "se": (joint_errors - ratio * separate_errors).std(ddof=1) / separate_errors.mean() / seed_count**0.5,
            "sharing": sharing.mean(),
            "cpu_s": seconds.mean(),
        }


def benchmark_tree(seed_count):
    """Yield the loss in nats per row against the true copula: a random tree of eight tasks, from pyvinecopulib."""
    families = [getattr(pv.BicopFamily, name) for name in ("gaussian", "student", "clayton", "gumbel", "frank", "joe")]
    controls = pv.FitControlsVinecop(
        family_set=[pv.BicopFamily.indep, *families], trunc_lvl=1, selection_criterion="bic"
    )
    for row_count in (200, 2000):
        results = []
        for seed in range(max(seed_count // 10, 1)):
            rng = np.random.default_rng(seed)
            u = rng.random((row_count + 4000, 8))
            true_log_density = 0
            for child in range(1, 8):
                pair = sample_pair_copula(families[rng.integers(6)], rng)
                endpoints = [rng.integers(child), child]
                u[:, child] = pair.hinv1(u[:, endpoints])
                true_log_density += np.log(pair.pdf(u[row_count:, endpoints])).mean()
            z = special.ndtri(u)
            record = {}
            with record_cpu_time(record):
                model = cp.TreeCopula().fit(None, z[:row_count])
            with record_cpu_time(record, "peer cpu_s"):
                peer = pv.Vinecop.from_data(u[:row_count], controls=controls)
            log_density = model.copula(np.empty((4000, 0))).log_measure(z[row_count:], z[row_count:]).mean()
            results.append(
                {
                    "loss": true_log_density - log_density,
                    "peer loss": true_log_density - np.log(peer.pdf(u[row_count:])).mean(),
                }
                | record
            )
        yield {"rows": row_count} | {key: np.mean([result[key] for result in results]) for key in results[0]}


def sample_pair_copula(family, rng):
    tau = rng.uniform(0.2, 0.6)
    if family == pv.BicopFamily.student:
        return pv.Bicop(family=family, parameters=np.array([[np.sin(np.pi / 2 * tau)], [rng.uniform(3, 8)]]))
    rotation = 0 if family in (pv.BicopFamily.gaussian, pv.BicopFamily.frank) else int(90 * rng.integers(4))
    return pv.Bicop(family=family, rotation=rotation, parameters=pv.Bicop(family=family).tau_to_parameters(tau))


if __name__ == "__main__":
    sections = {"related": benchmark_related_networks, "tree": benchmark_tree}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(sections), help=", ".join(sections))
    parser.add_argument("--seeds", type=int, default=50)
    arguments = parser.parse_args()
    for name in arguments.sections:
        print_table(list(sections[name](arguments.seeds)))
