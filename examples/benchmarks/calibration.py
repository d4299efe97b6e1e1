"""The coverage of the default model's central 90% intervals, on tables with random traits.

python calibration.py [--first-seed N] [--count N] [--max-rows N] [--oracle]

A scenario's coverage is the fraction of its test values whose randomised PIT value is between 0.05 and 0.95, averaged
over its outputs. A scenario that raises an exception counts as a coverage of zero.
"""

import argparse
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import batched
from typing import NamedTuple

import numpy as np
import pandas as pd
from calibration_scenarios import MAX_ROW_COUNT, MIN_ROW_COUNT, sample_traits, simulate_scenario

import copula_ppl as cp

MIN_ACCEPTED_COVERAGE = 0.83
MAX_ACCEPTED_COVERAGE = 0.96
SEVERE_COVERAGE = 0.70
SCENARIOS_PER_PROCESS = 5
"""JAX keeps every compiled program, so only a new process releases the memory."""


class Result(NamedTuple):
    coverages: tuple[float, ...]
    description: str
    has_failed: bool = False


def compute_randomized_pit(
    compute_cdf: Callable[[pd.DataFrame], np.ndarray], Y: pd.DataFrame, rng: np.random.Generator
) -> np.ndarray:
    """Return (row, output) values that are uniform between the CDF just below `Y` and the CDF at `Y`."""
    # The adjacent float would be lost when a model rescales the value, and at zero XLA would flush it to zero.
    step = 1e-7 * (Y.abs() + Y.abs().mean().replace(0, 1))
    lower = compute_cdf(Y - step)
    upper = compute_cdf(Y)
    if not np.isfinite([lower, upper]).all():
        raise ValueError("The CDF of a test value is NaN or infinite.")
    return lower + rng.random(Y.shape) * (upper - lower)


def evaluate_scenario(seed: int, max_row_count: int, use_oracle: bool) -> Result:
    scenario = simulate_scenario(seed, max_row_count)
    start_time = time.process_time()
    if use_oracle:
        compute_cdf = scenario.compute_true_cdf
        description = "choice=oracle"
    else:
        model = cp.MultiTaskCopula().fit(scenario.X_train, scenario.Y_train)
        compute_cdf = model.predict_dist(scenario.X_test).marginal_cdf
        description = f"choice={model.findings_['choice']!r} families={','.join(map(str, model.families_.values()))}"
    pit_values = compute_randomized_pit(compute_cdf, scenario.Y_test, np.random.default_rng([seed, 2]))
    coverages = ((pit_values >= 0.05) & (pit_values <= 0.95)).mean(0)
    formatted_coverages = ",".join(f"{coverage:.3f}" for coverage in coverages)
    cpu_seconds = time.process_time() - start_time
    return Result(tuple(coverages), f"{description} coverage={formatted_coverages} cpu_s={cpu_seconds:.1f}")


def evaluate_scenarios(seeds: range, max_row_count: int, use_oracle: bool) -> Iterator[Result]:
    """Yield the result of each seed, computed in a worker process that is replaced periodically and after a failure."""
    for batch in batched(seeds, len(seeds) if use_oracle else SCENARIOS_PER_PROCESS, strict=False):
        pending_seeds = list(batch)
        while pending_seeds:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                try:
                    while pending_seeds:
                        yield pool.submit(evaluate_scenario, pending_seeds.pop(0), max_row_count, use_oracle).result()
                except Exception as error:
                    yield Result((0.0,), f"error={error!r}", has_failed=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=150, help="the number of scenarios")
    parser.add_argument("--max-rows", type=int, default=MAX_ROW_COUNT, help="truncate each training table to this size")
    parser.add_argument("--oracle", action="store_true", help="score the true distribution, to check the benchmark")
    arguments = parser.parse_args()
    for name, minimum in {"first_seed": 0, "count": 1, "max_rows": MIN_ROW_COUNT}.items():
        if getattr(arguments, name) < minimum:
            parser.error(f"--{name.replace('_', '-')} must be at least {minimum}.")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    os.environ.setdefault("TQDM_DISABLE", "1")
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.count)
    accepted_count = 0
    severe_count = 0
    failure_count = 0
    for seed, result in zip(seeds, evaluate_scenarios(seeds, arguments.max_rows, arguments.oracle), strict=True):
        traits = sample_traits(seed, arguments.max_rows)
        coverage = np.mean(result.coverages)
        is_accepted = MIN_ACCEPTED_COVERAGE <= coverage <= MAX_ACCEPTED_COVERAGE
        accepted_count += is_accepted
        severe_count += coverage < SEVERE_COVERAGE
        failure_count += result.has_failed
        print(
            f"{'pass' if is_accepted else 'FAIL'} {coverage:.3f} seed={seed} rows={traits.row_count} "
            f"traits={traits.format_label()} {result.description}",
            flush=True,
        )
    print(
        f"Coverage within {MIN_ACCEPTED_COVERAGE:.0%} to {MAX_ACCEPTED_COVERAGE:.0%}: {accepted_count} of {len(seeds)} "
        f"scenarios ({accepted_count / len(seeds):.1%}). Under {SEVERE_COVERAGE:.0%}: {severe_count}, of which "
        f"{failure_count} raised an exception."
    )


if __name__ == "__main__":
    main()
