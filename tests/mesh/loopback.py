"""Starting and connecting two JAX processes on the loopback interface."""

import functools
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import jax

TIMEOUT_SECONDS = 600


def run_workers(script_name, directory, *arguments):
    """Run `python script_name RANK PORT FILE *arguments` twice. Return their exit codes, FILEs and standard errors."""
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        port = port_socket.getsockname()[1]
    paths = [directory / f"{rank}.pickle" for rank in range(2)]
    workers = []
    try:
        for rank, path in enumerate(paths):
            with path.with_suffix(".log").open("w") as log:
                command = [sys.executable, Path(__file__).with_name(script_name), str(rank), str(port), path]
                workers.append(subprocess.Popen([*command, *arguments], stderr=log))
        exit_codes = [worker.wait(TIMEOUT_SECONDS) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    return exit_codes, paths, [path.with_suffix(".log").read_text() for path in paths]


def collect_results(script_name, directory, *arguments):
    """Return what each process of `run_workers` pickled."""
    exit_codes, paths, logs = run_workers(script_name, directory, *arguments)
    assert exit_codes == [0, 0], "\n".join(logs)
    return [pickle.loads(path.read_bytes()) for path in paths]


def connect_processes(rank, port, device_count):
    from jax._src.lib import _jax  # JAX has no public way to keep gloo on the loopback interface.

    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", device_count)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=20,
    )
