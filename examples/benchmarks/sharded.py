"""Two processes with half the rows each, against one process with all: `python sharded.py [ROW_COUNT] [auto|linear]`.

Each process is pinned to one core and starts without compiled programs. The two connect on the loopback interface.
`cpu_s` is the fit's CPU time in the busier process, which is its elapsed time on idle cores if the work is balanced.
`data_gib` is the largest peak memory of a process, less that of one which fits 2,000 rows.
"""

import functools
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile

import jax
import numpy as np
from _shared import print_table, record_cpu_time
from speed_fit import compute_test_nll, simulate_data

import copula_ppl as cp

TASK_COUNT = 10
BASELINE_ROW_COUNT = 2000


def connect_processes(rank, port):
    from jax._src.lib import _jax  # JAX has no public way to keep gloo on the loopback interface.

    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    return jax.sharding.Mesh(jax.devices(), "rows")


def measure_fit(row_count, marginals, process_count, rank, port):
    mesh = connect_processes(rank, port) if process_count > 1 else None
    halves = [
        simulate_data(row_count // 2, TASK_COUNT, seed=2 + half) for half in (range(2) if mesh is None else [rank])
    ]
    X, Y = map(np.concatenate, zip(*halves, strict=True))
    del halves
    model = cp.MultiTaskCopula(cp.Linear() if marginals == "linear" else marginals, mesh=mesh)
    record = {}
    with record_cpu_time(record):
        model.fit(X, Y, sharded=mesh is not None)
    record["gib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return record | {"nll": compute_test_nll(model.set_params(mesh=None), TASK_COUNT) if rank == 0 else -np.inf}


def run_processes(row_count, marginals, process_count):
    """Return the maximum over the processes of each result of `measure_fit`."""
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        port = port_socket.getsockname()[1]
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as cache_directory:
        workers = [
            subprocess.Popen(
                [sys.executable, __file__, "--worker", json.dumps([row_count, marginals, process_count, rank, port])],
                stdout=subprocess.PIPE,
                env=os.environ | {"JAX_PLATFORMS": "cpu", "COPULA_PPL_CACHE_DIR": f"{cache_directory}/{rank}"},
                preexec_fn=functools.partial(os.sched_setaffinity, 0, [cores[rank % len(cores)]]),
            )
            for rank in range(process_count)
        ]
        records = [json.loads(worker.communicate()[0].splitlines()[-1]) for worker in workers]
    return {"processes": process_count} | {name: max(record[name] for record in records) for name in records[0]}


def main(row_count=1_000_000, marginals="auto"):
    baseline_memory = run_processes(BASELINE_ROW_COUNT, marginals, 1)["gib"]
    single, sharded = (run_processes(int(row_count), marginals, process_count) for process_count in (1, 2))
    for record in (single, sharded):
        record["data_gib"] = record["gib"] - baseline_memory
    print_table([single, sharded])
    print(
        f"Speed-up {single['cpu_s'] / sharded['cpu_s']:.2f} in CPU time and {single['wall_s'] / sharded['wall_s']:.2f} "
        f"elapsed (target 1.6), memory for the data {sharded['data_gib'] / single['data_gib']:.0%} (target 65%), "
        f"difference of the held-out NLL {sharded['nll'] - single['nll']:.4f} (target 0.01)."
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        print(json.dumps(measure_fit(*json.loads(sys.argv[2]))))
    else:
        main(*sys.argv[1:])
