"""The coverage and the volume of 90% conformal regions, over 50 divisions of the held-out rows into two halves.

python conformal.py [cases]

Each case is fitted once. A volume is the geometric mean over the test rows, relative to that of the copula's box.
The baselines are conformal too: Bonferroni intervals of each output's normal score, and one threshold for the largest
standardised residual. Bonferroni's box is infinite with fewer than `10 * tasks - 1` calibration rows.
"""

import argparse
import json
import math

import numpy as np
from _shared import print_table, protocol, record_cpu_time
from scipy.special import ndtr, ndtri

import copula_ppl as cp
from copula_ppl.prediction import compute_box_bounds, compute_box_nonconformity, compute_density_nonconformity

LEVEL = 0.9
DIVISION_COUNT = 50


def list_cases():
    """Return the randomly split tables with several outputs, all continuous."""
    specs = json.loads((protocol.DATA / "datasets.json").read_text())
    return [
        name
        for name, spec in specs.items()
        if spec["split"] == "random" and len(spec["kinds"]) > 1 and set(spec["kinds"].values()) <= {"real", "positive"}
    ]


def find_threshold(scores, level):
    rank = math.ceil(round(level * (len(scores) + 1), 9))
    return np.sort(scores, 0)[rank - 1] if rank <= len(scores) else np.full(scores.shape[1:], np.inf)


def interpolate_log_widths(compute_bounds, thresholds):
    """Return the (division, row, task) log widths at (division,) or (division, task) `thresholds`, from a grid."""
    if np.isinf(thresholds).any():
        return np.full((len(thresholds), 1, 1), np.inf)
    grid = np.linspace(thresholds.min(), thresholds.max() + 1e-6, 3 if thresholds.ndim == 1 else 9)
    log_widths = np.array([np.log(-np.subtract(*compute_bounds(value))) for value in grid])
    basis = np.array([np.interp(thresholds.reshape(len(thresholds), -1), grid, unit) for unit in np.eye(len(grid))])
    return (basis[:, :, None] * log_widths[:, None]).sum(0)


def evaluate_case(case):
    data = protocol.split(case)
    model = cp.MultiTaskCopula().fit(data.X_train, data.Y_train)
    joint = model.predict_dist(data.X_test)
    Y = data.Y_test.to_numpy(float)
    row_count, task_count = Y.shape
    rng = np.random.default_rng(0)
    calibration, test = np.split([rng.permutation(row_count) for _ in range(DIVISION_COUNT)], [row_count // 2], 1)

    # A row's score does not depend on the division, so each is computed once.
    timing = {}
    with record_cpu_time(timing, "box"):
        box_scores = compute_box_nonconformity(joint, data.Y_test, LEVEL)
    with record_cpu_time(timing, "density"):
        density_scores = compute_density_nonconformity(joint, data.Y_test)
    stds = joint.sample(2000, random_state=0).std(0)
    scores = {"box": box_scores, "density": density_scores, "residual": (np.abs(Y - joint.mean()) / stds).max(1)}
    thresholds = {
        name: np.array([find_threshold(scores[name][rows], LEVEL) for rows in calibration]) for name in scores
    }
    region = cp.ConformalRegion(model, LEVEL).fit(data.X_test.iloc[calibration[0]], data.Y_test.iloc[calibration[0]])
    np.testing.assert_allclose(region.threshold_, thresholds["box"][0], rtol=1e-6)

    normal_scores = np.abs(ndtri(joint.marginal_cdf(Y))).clip(max=8)
    task_level = 1 - (1 - LEVEL) / task_count
    task_thresholds = np.array([find_threshold(normal_scores[rows], task_level) for rows in calibration])
    log_widths = {
        "box": interpolate_log_widths(lambda scale: compute_box_bounds(joint, LEVEL, scale), thresholds["box"]),
        "residual": np.log(2 * thresholds["residual"][:, None, None] * stds),
        "bonferroni": interpolate_log_widths(lambda z: joint.quantile(ndtr([-z, z])), task_thresholds),
    }
    log_volumes = {
        name: np.take_along_axis(np.broadcast_to(values.sum(2), (DIVISION_COUNT, row_count)), test, 1).mean()
        for name, values in log_widths.items()
    }
    row = {"case": case, "tasks": task_count, "calibration_rows": row_count // 2}
    row["mean_abs_tau"] = np.abs(joint.kendall_tau().mean(0)[np.triu_indices(task_count, 1)]).mean()
    row |= {f"{name}_coverage": (scores[name][test] <= thresholds[name][:, None]).mean() for name in ("box", "density")}
    row |= {f"{name}_volume": np.exp(log_volumes[name] - log_volumes["box"]) for name in ("bonferroni", "residual")}
    return row | {f"{name}_ms_per_row": 1000 * timing[name] / row_count for name in ("box", "density")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list_cases())
    print_table([evaluate_case(case) for case in parser.parse_args().cases])
