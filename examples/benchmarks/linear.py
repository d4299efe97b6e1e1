"""`cp.Linear()` on `sarcos:400`, compared with ridge with a graphical lasso and a hand-written NumPyro model."""

import importlib

from _shared import evaluate_model, print_table, protocol, record_cpu_time

import copula_ppl as cp

data = protocol.split("sarcos:400", seed=0)
rows = [{"model": "cp.Linear()"} | evaluate_model(cp.MultiTaskCopula(cp.Linear()), data)]
for name in ("ridge_glasso", "numpyro_lkj"):
    timing = {}
    with record_cpu_time(timing):
        forecast = importlib.import_module("peers").PEERS[name][0](data, 0)
    rows.append({"model": name} | protocol.score(data, *forecast) | timing)
print_table(rows)
