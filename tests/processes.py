"""Starts jobs of real processes on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax

ROOT = Path(__file__).parents[1]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def sharing_one_gpu(number):
    """NCCL refuses two ranks on one card of one host, so each claims a host of its own."""
    return {
        "NCCL_HOSTID": f"rank{number}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_P2P_DISABLE": "1",
        "NCCL_SHM_DISABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_PLATFORMS": "cuda",
    }


def shared_compilations():
    """Returns the variables with which a subprocess uses the test session's compilation cache."""
    threshold = jax.config.jax_persistent_cache_min_compile_time_secs
    return {
        "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir or "",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": str(threshold),
    }


@contextlib.contextmanager
def job(folder, launches):
    """Starts Python with each (arguments, environment). Process i writes to `folder`/i.log."""
    paths = [*(str(ROOT / name) for name in (".", "kernels")), os.environ.get("PYTHONPATH", "")]
    shared = {k: v for k, v in os.environ.items() if "_proxy" not in k.lower()}
    shared |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    processes = []
    try:
        for number, (arguments, environment) in enumerate(launches):
            with (folder / f"{number}.log").open("w") as log:
                command = [sys.executable, *map(str, arguments)]
                processes.append(
                    subprocess.Popen(command, env=shared | environment, stdout=log, stderr=log)
                )
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def wait_for_step(out, step, processes):
    """Waits until the run in `out` has logged `step`."""
    metrics = out / "metrics.jsonl"
    while not (metrics.exists() and metrics.read_bytes().count(b"\n") >= step):
        assert all(process.poll() is None for process in processes)
        time.sleep(0.05)


def run_job(folder, launches, timeout=240):
    """Runs a `job` to its end, and returns the exit codes and the outputs."""
    with job(folder, launches) as processes:
        codes = [process.wait(timeout) for process in processes]
    return codes, [(folder / f"{number}.log").read_text() for number in range(len(codes))]
