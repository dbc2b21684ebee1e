"""Joins the processes of a job, and ends one that is stuck."""

import collections
import dataclasses
import faulthandler
import ipaddress
import os
import sys

import jax

from jaxmp.config.sections import ClusterConfig, check_address
from jaxmp.trainer import launchers

_ADDRESS = "JAX_COORDINATOR_ADDRESS"
_FLAGS = "--coordinator HOST:PORT, --num-processes and --process-id"
_ALONE = "To train this process alone, give --num-processes 1."


def join(config: ClusterConfig, *, uses_gpus: bool = True) -> None:
    """Starts `jax.distributed` if the flags or the environment show a job of several processes.

    JAX's own detection finds the other processes. It is used only if there is a sign of such a job,
    because in any Kubernetes pod it would query the API server and then fail.
    """
    task = launchers.current_task()
    if _is_alone(config, task):
        if config.local_devices:
            jax.config.update("jax_cuda_visible_devices", ",".join(map(str, config.local_devices)))
        return
    # Slurm's variables do not describe a job of several one-task sruns, or of torchrun under srun.
    if task is not None and (task.count == 1 or launchers.other_launcher(task)):
        task = None
    if task is None:
        config = _without_launcher(config)
    gpus = list(config.local_devices) or None
    if task and uses_gpus and gpus is None and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        gpus = launchers.local_gpus(task)
    _initialize(config, gpus, detect=task is not None or not _is_complete(config))
    counts = collections.Counter(device.process_index for device in jax.devices())
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"The processes have {list(counts.values())} devices. Give each the same number, with "
            "--local-devices or --cpu-devices."
        )
    expect_progress(config)


def expect_progress(config: ClusterConfig) -> None:
    """Restarts a watchdog that prints all stacks and exits after --stall-timeout seconds.

    A process that is stuck, say on a file system, still sends heartbeats, so JAX misses it.
    """
    if jax.process_count() > 1:
        faulthandler.dump_traceback_later(config.stall_timeout, exit=True)


def _is_alone(config: ClusterConfig, task: launchers.LauncherTask | None) -> bool:
    if config.num_processes is not None:
        return config.num_processes == 1
    if config.process_id or launchers.other_launcher():
        return False
    if task is not None:
        if task.count == 1 and _coordinator(config):
            _say(f"The job has one task, so it trains alone. To join other jobs, give {_FLAGS}.")
        return task.count == 1
    if _coordinator(config) or config.process_id is not None or launchers.pod_index() is not None:
        return False
    if launchers.is_pod():
        # Only the API server knows whether a Deployment or a plain Job has further pods.
        _say(f"This pod is not in an Indexed Job, so it trains alone. To join pods, give {_FLAGS}.")
    return True


def _without_launcher(config: ClusterConfig) -> ClusterConfig:
    """Returns the settings of a process that neither srun nor mpirun started.

    JAX can ask Kubernetes for those that are missing. Anywhere else, all must be given.
    """
    index = launchers.pod_index()
    if index is not None:
        number = index if config.process_id is None else config.process_id
        return dataclasses.replace(config, process_id=number)
    if not _is_complete(config):
        sign = launchers.other_launcher() or (_ADDRESS if os.environ.get(_ADDRESS) else "A flag")
        raise ValueError(
            f"{sign} says that this process is one of several. Outside Slurm, Open MPI and an "
            f"Indexed Job of Kubernetes, the processes need all of {_FLAGS}. {_ALONE}"
        )
    return config


def _initialize(config: ClusterConfig, gpus: list[int] | None, *, detect: bool) -> None:
    coordinator = _coordinator(config)
    # JAX's preemption service would catch SIGTERM, and the process would keep running.
    jax.config.update("jax_enable_preemption_service", False)
    taken = f" It takes the GPUs {' '.join(map(str, gpus))} of those that it sees." if gpus else ""
    _say(f"Waiting for the other processes. After {config.join_timeout} s this one aborts.{taken}")
    try:
        jax.distributed.initialize(
            coordinator_address=coordinator,
            num_processes=config.num_processes,
            process_id=config.process_id,
            local_device_ids=gpus,
            cluster_detection_method=None if detect else "deactivate",
            coordinator_bind_address=coordinator if _is_loopback(coordinator) else None,
            initialization_timeout=config.join_timeout,
            heartbeat_timeout_seconds=config.peer_timeout,
        )
    except Exception as error:  # The clients of Kubernetes and MPI have error types of their own.
        advice = f"Without JAX's detection, each process needs {_FLAGS}. {_ALONE}" if detect else ""
        if detect and launchers.pod_index() is not None:
            advice = f'In Kubernetes, JAX needs `pip install "jax[k8s]"`. {advice}'
        raise ValueError(f"Could not join the job: {error}\n{advice}".rstrip()) from None


def _coordinator(config: ClusterConfig) -> str | None:
    if config.coordinator:
        return config.coordinator
    if address := os.environ.get(_ADDRESS):
        check_address(_ADDRESS, address)
    return address or None


def _is_complete(config: ClusterConfig) -> bool:
    return None not in (_coordinator(config), config.num_processes, config.process_id)


def _is_loopback(coordinator: str | None) -> bool:
    """Returns whether the host is a loopback address. By default JAX binds every interface."""
    host = (coordinator or "").rpartition(":")[0].strip("[]")
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _say(text: str) -> None:
    print(text, file=sys.stderr)
