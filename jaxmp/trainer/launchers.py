"""Reads what a launcher's environment variables say about this process and its GPUs.

Under Slurm and Open MPI, JAX gives local rank n the GPU n and no other. That fails when Slurm
shows each task only its own GPUs, and leaves GPUs idle when a node has fewer tasks than GPUs.
JAX's own detection is private and does not count a node's tasks, so the variables are read here.
"""

import dataclasses
import math
import os
import re
import shutil
import subprocess
import warnings


@dataclasses.dataclass(frozen=True)
class LauncherTask:
    """Describes one of the `count` processes of srun or mpirun. Its node has `local_count`.

    Only Slurm gives `gpus_per_task`, and `gpus_on_node` for this node's tasks together.
    """

    count: int
    local_count: int
    local_rank: int
    gpus_per_task: int | None = None
    gpus_on_node: int | None = None


def current_task() -> LauncherTask | None:
    """Returns this process's task, or None outside srun and mpirun, as in sbatch's own script."""
    # Open MPI comes first, as in JAX, because mpirun inside an allocation sees Slurm's variables.
    if count := _number("OMPI_COMM_WORLD_SIZE"):
        local_count = _number("OMPI_COMM_WORLD_LOCAL_SIZE") or count
        return LauncherTask(count, local_count, _number("OMPI_COMM_WORLD_LOCAL_RANK") or 0)
    if "SLURM_STEP_NODELIST" in os.environ and (count := _number("SLURM_NTASKS")):
        return LauncherTask(
            count,
            _slurm_local_count(count),
            _number("SLURM_LOCALID") or 0,
            _number("SLURM_GPUS_PER_TASK"),
            _number("SLURM_GPUS_ON_NODE"),
        )
    return None


def other_launcher(task: LauncherTask | None = None) -> str | None:
    """Returns the variable that shows a job which JAX cannot detect, such as "PMI_SIZE=4".

    MPICH and Intel MPI set the first pair of variables, and torchrun sets the second. They do
    not count if they only repeat the size of `task`'s job, as under `srun --mpi=pmi2`.
    """
    for size, rank in (("PMI_SIZE", "PMI_RANK"), ("WORLD_SIZE", "RANK")):
        if rank in os.environ and (_number(size) or 1) not in (1, task and task.count):
            return f"{size}={os.environ[size]}"
    return None


def is_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


def pod_index() -> int | None:
    """Returns this pod's number in an Indexed Job, the only kind that JAX can join."""
    return _number("JOB_COMPLETION_INDEX") if is_pod() else None


def local_gpus(task: LauncherTask) -> list[int] | None:
    """Returns the GPUs that the task should use, numbered among those that it sees.

    A task takes all of them if they are bound to it. Otherwise the node's tasks see the same GPUs
    and divide them: of 8 GPUs, the second of 2 tasks takes [4, 5, 6, 7]. If the GPUs cannot be
    counted, the result is [], which JAX reads as all of them, or None, to let JAX choose.
    """
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = _count_gpus(task) if listed is None else _count_listed(listed)
    if not visible:
        return [] if task.local_count == 1 else None
    is_bound = visible == task.gpus_per_task or visible * task.local_count == task.gpus_on_node
    # Wrapper scripts often set CUDA_VISIBLE_DEVICES to the local rank.
    if is_bound or (listed is not None and visible == 1 and task.gpus_on_node != 1):
        return list(range(visible))
    share, idle = divmod(visible, task.local_count)
    sharing = f"The {task.local_count} tasks on this node see {visible} GPU(s)"
    if share == 0:
        raise ValueError(
            f"{sharing}, but each needs its own. Start at most one task for each GPU. If every "
            "task sees other GPUs, name them with --local-devices, counting from 0."
        )
    if idle:
        warnings.warn(
            f"{sharing}, so {idle} stay idle. Start a number of tasks that divides {visible}.",
            stacklevel=2,
        )
    return list(range(task.local_rank * share, (task.local_rank + 1) * share))


def _count_listed(listed: str) -> int:
    """Counts the indices and UUIDs in CUDA_VISIBLE_DEVICES. "" and "-1" hide all GPUs."""
    return sum(bool(re.match(r"\s*(\d|GPU-|MIG-)", entry)) for entry in listed.split(","))


def _count_gpus(task: LauncherTask) -> int:
    """Counts the GPUs without JAX, which must not open them before it has joined the job."""
    if shutil.which("nvidia-smi") is None:
        return task.gpus_on_node or 0
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    return len(re.findall(r"^GPU \d+:", listing.stdout, re.MULTILINE))


def _slurm_local_count(count: int) -> int:
    """Returns the number of tasks on this node. Slurm writes "8(x2),4" for 8, 8 and 4 tasks."""
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE")
    counts: list[int] = []
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed or ""):
        counts += [int(tasks)] * int(nodes or 1)
    if (node := _number("SLURM_NODEID") or 0) < len(counts):
        return counts[node]
    nodes = _number("SLURM_STEP_NUM_NODES") or _number("SLURM_NNODES") or 1
    return _number("SLURM_NTASKS_PER_NODE") or math.ceil(count / nodes)


def _number(name: str) -> int | None:
    """Returns the number at the end of a variable, since Slurm may write "h100:4" for 4 GPUs."""
    found = re.search(r"\d+$", os.environ.get(name, "").strip())
    return int(found[0]) if found else None
