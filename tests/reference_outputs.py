"""Record seeded fits of the corpus models, and compare a refactored package with them.

    python tests/reference_outputs.py record DIRECTORY [PATTERN ...]
    python tests/reference_outputs.py compare DIRECTORY [PATTERN ...]

A pattern is a glob of the case names in `storage/corpus.py`. Record before a refactoring and compare after it, on one
machine: optimisers amplify the rounding differences between processors, so the outputs are not committed.
"""

import argparse
import fnmatch
import runpy
import sys
import time
import warnings
from pathlib import Path

import numpy as np

import copula_ppl as cp

CORPUS = runpy.run_path(str(Path(__file__).parent / "storage" / "corpus.py"))
TOLERANCE = 1e-7


def compute_outputs(case):
    """Fit `case`, and return its predictions and seeded samples by name."""
    model = case.estimator.fit(case.X, case.Y, **(case.fit_options or {}))
    X, Y = CORPUS["create_probe_tables"](case.X, case.Y)
    if not isinstance(model, cp.MultiTaskCopula):
        return CORPUS["record_predictions"](model, X, Y, None)
    joint = model.predict_dist(X)
    return {"log_prob": joint.log_prob(Y), "sample": joint.sample(3, random_state=0)}


def compute_max_difference(actual, expected):
    """Return the largest difference between two dicts of arrays, relative to 1 + the expected magnitude."""
    differences = [
        np.where(actual[name] == values, 0, np.abs(actual[name] - values) / (1 + np.abs(values)))
        for name, values in expected.items()
    ]
    return np.max([difference.max() for difference in differences])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["record", "compare"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"])
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    changed_names = []
    for name, case in CORPUS["generate_cases"]():
        if not any(fnmatch.fnmatch(name, pattern) for pattern in arguments.patterns):
            continue
        start = time.process_time()
        outputs = compute_outputs(case)
        path = arguments.directory / f"{name}.npz"
        if arguments.command == "record":
            np.savez(path, **outputs)
        difference = compute_max_difference(outputs, np.load(path))
        print(f"{name}: difference {difference:.1e}, {time.process_time() - start:.1f} CPU s", flush=True)
        if not difference <= TOLERANCE:
            changed_names.append(name)
    if changed_names:
        sys.exit(f"The outputs of {changed_names} changed.")


if __name__ == "__main__":
    main()
