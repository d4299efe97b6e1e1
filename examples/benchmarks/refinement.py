"""What `SpaGraphR(refine=True)` adds to the graph, on the default's marginals.

    python examples/benchmarks/refinement.py [CASE ...]

The gain is in held-out nats a row, on the first split of each case. Times are the CPU seconds of stage 2.
"""

import argparse
import time

import numpy as np
from _shared import protocol

import copula_ppl as cp

CASES = ("air_pollutants", "atp1d", "dutch_boys", "enb", "jura", "sarcos:400", "sarcos", "scm20d", "stocks_daily")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    for case in parser.parse_args().cases:
        data = protocol.split(case, 0)
        model = cp.MultiTaskCopula(dependence=cp.Independent()).fit(data.X_train, data.Y_train)
        dataset = model._dataset
        scores = [type(dataset.features)(bound, dataset.outputs.columns) for bound in model.marginals_.scores]
        log_densities, durations = [], []
        for refine in (False, True):
            start = time.process_time()
            model.dependence_ = cp.SpaGraphR(refine=refine, random_state=0).fit(dataset.features, *scores)
            durations.append(time.process_time() - start)
            log_densities.append(model.predict_dist(data.X_test).log_prob(data.Y_test).mean())
        gain = np.diff(log_densities)[0]
        print(f"{case}: gain {gain:.3f}, graph {durations[0]:.1f} s, refined {durations[1]:.1f} s", flush=True)


if __name__ == "__main__":
    main()
