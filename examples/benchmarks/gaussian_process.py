"""Gaussian process marginals against the best recorded peer, on the first split of each case.

python gaussian_process.py [cases]
"""

import sys

from _shared import evaluate_model, load_peer_results, print_table, protocol

import copula_ppl as cp


def compare_with_peers(case):
    best_peer_nll = load_peer_results().query("case == @case and seed == 0").nll.min()
    model = cp.MultiTaskCopula(cp.GaussianProcess())
    return {"case": case, "best_peer_nll": best_peer_nll} | evaluate_model(model, protocol.split(case, 0))


if __name__ == "__main__":
    print_table([compare_with_peers(case) for case in sys.argv[1:] or ("jura", "sarcos:400")])
