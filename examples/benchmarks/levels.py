"""The default's time with a categorical feature of 1,000 levels, compared with a numeric table of the same size.

python levels.py
"""

import numpy as np
import pandas as pd
from _shared import print_table, record_cpu_time, run_in_new_process

import copula_ppl as cp

ROW_COUNT = 3000
TEST_ROW_COUNT = 1000
LEVEL_COUNT = 1000


def measure_fit(is_categorical, is_nonlinear, task_count):
    rng = np.random.default_rng(0)
    total_count = ROW_COUNT + TEST_ROW_COUNT
    X = pd.DataFrame(rng.normal(size=(total_count, 3)), columns=["a", "b", "c"])
    codes = rng.integers(LEVEL_COUNT, size=total_count)
    effects = rng.normal(size=LEVEL_COUNT)[codes]
    X["store"] = [f"s{code}" for code in codes] if is_categorical else effects
    signal = 2 * np.sin(2 * X["a"]) if is_nonlinear else X["a"]
    Y = (signal + effects).to_numpy()[:, None] + 0.5 * rng.normal(size=(total_count, task_count))
    result = {"categorical": is_categorical, "nonlinear": is_nonlinear, "tasks": task_count}
    with record_cpu_time(result):
        model = cp.MultiTaskCopula().fit(X[:ROW_COUNT], Y[:ROW_COUNT])
        pit_values = model.predict_dist(X[ROW_COUNT:]).marginal_cdf(Y[ROW_COUNT:])
    return result | {"choice": model.findings_["choice"], "coverage": np.mean(np.abs(pit_values - 0.5) < 0.45)}


if __name__ == "__main__":
    settings = [
        (is_categorical, is_nonlinear, task_count)
        for task_count in (1, 3)
        for is_nonlinear in (0, 1)
        for is_categorical in (0, 1)
    ]
    print_table([run_in_new_process(measure_fit, *setting) for setting in settings])
