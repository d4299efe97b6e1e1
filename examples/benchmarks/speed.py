"""Every speed measurement, with its peer's from the same run.

    python examples/benchmarks/speed.py [benchmarks]

Times are CPU seconds over all threads, and `ratio` is the peer's time over ours unless `target` says "at most".
`default_fit` needs torch and gpytorch.
"""

import argparse

import speed_calls
import speed_fit
import speed_graph
import speed_inference
import speed_prediction
from _shared import print_table

MODULES = (speed_fit, speed_inference, speed_graph, speed_prediction, speed_calls)
BENCHMARKS = {name: benchmark for module in MODULES for name, benchmark in module.BENCHMARKS.items()}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmarks", nargs="*", help=f"Any of {', '.join(BENCHMARKS)}. By default, all.")
    for name in parser.parse_args().benchmarks or BENCHMARKS:
        print_table(BENCHMARKS[name]())
