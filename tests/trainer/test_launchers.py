"""How a process joins its job, with JAX's real detection and stand-ins for everything remote."""

import os
import signal
import socket
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import pytest
from jax._src import clusters, distributed

import jaxmp
from jaxmp.config.sections import ClusterConfig
from jaxmp.trainer import cluster
from jaxmp.trainer.signals import StopRequest

EIGHT = "0,1,2,3,4,5,6,7"
POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
INDEXED = POD | {"JOB_COMPLETION_INDEX": "2"}
ADDRESS = {"JAX_COORDINATOR_ADDRESS": "127.0.0.1:29500"}


def slurm(layout, tasks, rank, visible, node=0, **more):
    variables = {"JOB_ID": 1, "STEP_NODELIST": "127.0.0.1", "STEP_TASKS_PER_NODE": layout}
    variables |= {"NTASKS": tasks, "PROCID": tasks - 1, "LOCALID": rank, "NODEID": node, **more}
    environment = {f"SLURM_{name}": str(value) for name, value in variables.items()}
    return environment | {"CUDA_VISIBLE_DEVICES": visible}


def mpi(local_tasks, rank, **more):
    variables = {"SIZE": 16, "RANK": rank, "LOCAL_SIZE": local_tasks, "LOCAL_RANK": rank}
    environment = {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in variables.items()}
    return environment | {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1"} | more


@pytest.fixture
def join(monkeypatch, tmp_path):
    """Joins on a node of 8 GPUs, and returns what JAX would connect with, or None."""
    lines = "".join(f"echo 'GPU {n}: NVIDIA H100 (UUID: GPU-{n})'\n" for n in range(8))
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{lines}")
    (tmp_path / "nvidia-smi").chmod(0o755)
    runtime, settings = mock.Mock(), {}
    monkeypatch.setattr(distributed, "_jax", runtime)
    monkeypatch.setattr(distributed.config, "update", settings.__setitem__)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(clusters.cloud_tpu_cluster, "running_in_cloud_tpu_vm", False)
    monkeypatch.setattr(socket, "gethostbyname", lambda _: "127.0.0.1")
    monkeypatch.setitem(sys.modules, "kubernetes", None)
    state = distributed.State()
    monkeypatch.setattr(jax.distributed, "initialize", state.initialize)

    def call(environment, **flags):
        with mock.patch.dict(os.environ, {"PATH": str(tmp_path)} | environment, clear=True):
            cluster.join(ClusterConfig(**flags))
        return state.client and SimpleNamespace(
            place=(state.coordinator_address, state.num_processes, state.process_id),
            gpus=settings.get("jax_cuda_visible_devices", "all"),
            service=runtime.get_distributed_runtime_service.call_args,
        )

    return call


@pytest.mark.parametrize(
    ("environment", "gpus"),
    [
        (slurm("8", 8, 5, "0", GPUS_PER_TASK=1, GPUS_ON_NODE=8), "0"),
        (slurm("8(x2)", 16, 5, "5", node=1), "0"),
        (slurm("1(x2)", 2, 0, EIGHT, node=1, GPUS_ON_NODE=8), EIGHT),
        (slurm("2(x3)", 6, 1, EIGHT, node=2, GPUS_ON_NODE=8), "4,5,6,7"),
        (slurm("2", 2, 1, "4,5,6,7", GPUS_PER_TASK="h100:4"), "0,1,2,3"),
        (slurm("2", 2, 1, "0,1,2,3", GPUS_ON_NODE=8), "0,1,2,3"),
        (slurm("2", 2, 1, "GPU-a,GPU-b,GPU-c,GPU-d", GPUS_ON_NODE=4), "2,3"),
        (slurm("8", 8, 5, EIGHT, GPUS_PER_TASK=1, GPUS_ON_NODE=8), "5"),  # --gpu-bind none
        (slurm("8(x2),4", 20, 3, "2,3,6,7", node=2, GPUS_ON_NODE=4), "3"),
        (slurm("2", 2, 1, EIGHT) | {"JAX_LOCAL_DEVICE_IDS": "6,7"}, "6,7"),
        (mpi(1, 0), EIGHT),
        (mpi(1, 0, PATH=""), "all"),
        (mpi(2, 1), "4,5,6,7"),
        (mpi(8, 3), "3"),
        (mpi(8, 3, CUDA_VISIBLE_DEVICES="3"), "0"),
        (slurm("1(x8)", 8, 0, "4,5,6,7", GPUS_PER_TASK=4) | mpi(2, 1), "2,3"),
    ],
)
def test_a_nodes_tasks_use_every_gpu_that_they_were_given(join, environment, gpus):
    assert join(environment).gpus == gpus


def test_the_flag_chooses_the_gpus_under_a_launcher_too(join):
    assert join(slurm("2", 2, 1, EIGHT), local_devices=(2,)).gpus == "2"


def test_gpus_that_stay_idle_are_reported(join):
    with pytest.warns(UserWarning, match="3 tasks on this node see 8 GPU.*2 stay idle"):
        assert join(mpi(3, 2)).gpus == "4,5"


def test_jax_joins_the_pods_of_an_indexed_job(join, monkeypatch):
    monkeypatch.setitem(sys.modules, "kubernetes", mock.MagicMock())
    metadata = SimpleNamespace(name="train", labels={"jobset.sigs.k8s.io/jobset-name": "set"})
    job = SimpleNamespace(metadata=metadata, spec=SimpleNamespace(parallelism=4))
    for name, value in {"_job": job, "_pod": None, "_controller": mock.Mock(kind="Job")}.items():
        monkeypatch.setattr(clusters.K8sCluster, name, mock.Mock(return_value=value))
    joined = join(INDEXED)
    assert (joined.place, joined.gpus) == (("train-0.set:55527", 4, 2), "all")


def test_an_indexed_job_with_an_address_and_a_count_needs_no_api(join):
    assert join(INDEXED | ADDRESS, num_processes=4).place == ("127.0.0.1:29500", 4, 2)


def test_jaxs_variable_names_the_coordinator(join):
    joined = join(POD | ADDRESS, num_processes=2, process_id=0)
    assert joined.place == ("127.0.0.1:29500", 2, 0)
    assert joined.service.args[0] == "127.0.0.1:29500"


@pytest.mark.filterwarnings("ignore:Kubernetes environment detected")
@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (INDEXED, r"jax\[k8s\].*--num-processes 1"),
        (ADDRESS, "JAX_COORDINATOR_ADDRESS says .* --num-processes and --process-id"),
        ({"JAX_COORDINATOR_ADDRESS": "node1"}, "JAX_COORDINATOR_ADDRESS must be HOST:PORT"),
        ({"PMI_SIZE": "4", "PMI_RANK": "1"}, "PMI_SIZE=4 says"),
        (POD | {"WORLD_SIZE": "2", "RANK": "0"}, "WORLD_SIZE=2 says"),
        (slurm("1(x2)", 2, 0, EIGHT) | {"WORLD_SIZE": "16", "RANK": "5"}, "WORLD_SIZE=16 says"),
        (slurm("8", 8, 5, "0,1,2,3", GPUS_ON_NODE=4), "8 tasks on this node see 4 GPU"),
        (slurm("2", 2, 1, "0", GPUS_ON_NODE=1), "2 tasks on this node see 1 GPU"),
    ],
)
def test_a_job_that_cannot_be_joined_is_refused(join, environment, message):
    with pytest.raises(ValueError, match=message):
        join(environment)
    assert join(environment, num_processes=1) is None


@pytest.mark.parametrize(
    "environment", [{}, {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8"}, slurm("1", 1, 0, EIGHT)]
)
def test_a_lone_process_starts_at_once(join, capsys, environment):
    assert join(environment) is None
    assert capsys.readouterr().err == ""


def test_a_pod_outside_an_indexed_job_says_that_it_trains_alone(join, capsys):
    assert join(POD) is None
    assert "trains alone" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU])
def test_a_schedulers_warning_asks_for_a_stop(number):
    before = signal.signal(number, signal.SIG_IGN)  # Otherwise a failure would kill pytest.
    try:
        with StopRequest(jaxmp.make_mesh()) as stop:
            signal.raise_signal(number)
            assert stop.is_agreed()
        assert (stop.cause, signal.getsignal(number)) == (number, signal.SIG_IGN)
    finally:
        signal.signal(number, before)


def test_a_single_task_that_is_given_a_coordinator_says_that_it_is_alone(join, capsys):
    assert join(slurm("1", 1, 0, EIGHT) | ADDRESS) is None
    assert "one task, so it trains alone" in capsys.readouterr().err


def test_variables_that_repeat_slurms_own_count_do_not_hinder_joining(join):
    assert join(slurm("2", 2, 1, EIGHT) | {"PMI_SIZE": "2", "PMI_RANK": "1"}) is not None
