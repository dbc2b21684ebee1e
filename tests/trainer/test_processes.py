"""`jaxmp train` in real processes on loopback."""

import json
import os
import signal

import numpy as np
import pytest

from chats import write
from commands import FIXTURES, rows, tiny_run
from jaxmp.cli import main
from labelled import animals, predicted
from processes import free_port, job, run_job, sharing_one_gpu, wait_for_step


def settings(out, flags):
    files = ["--config", FIXTURES / "tiny.yaml", "--data", FIXTURES / "text.txt", "--out", out]
    fixed = "--precision fp32 --model.layers 2 --model.no-tie-embeddings"
    return ["train", *map(str, files), *fixed.split(), *flags.split()]


def launches(out, flags, launcher="flags", processes=2):
    port = free_port()
    for number in range(processes):
        own = f" --coordinator 127.0.0.1:{port} --num-processes {processes} --process-id {number}"
        environment = {
            "flags": {},
            "flags, on a GPU": sharing_one_gpu(number),
            "slurm": {
                "SLURM_JOB_ID": "1",
                "SLURM_STEP_NODELIST": "127.0.0.1",
                "SLURM_NTASKS": "2",
                "SLURM_PROCID": str(number),
                "SLURM_LOCALID": str(number),
            },
            "mpi": {
                "OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1",
                "OMPI_COMM_WORLD_SIZE": "2",
                "OMPI_COMM_WORLD_RANK": str(number),
                "OMPI_COMM_WORLD_LOCAL_RANK": str(number),
            },
        }[launcher]
        if not launcher.startswith("flags"):
            own = ""
            environment["JAX_COORDINATOR_PORT"] = str(port)
            environment["JAX_COORDINATOR_BIND_ADDRESS"] = f"127.0.0.1:{port}"
        yield ["-m", "jaxmp", *settings(out, flags.format(number=number) + own)], environment


@pytest.mark.slow
def test_two_processes_classify_and_predict_as_one_does(tmp_path, capsys):
    data = write(tmp_path / "a.jsonl", animals())
    flags = f"--task classify --data {data} --model.sequence-length 64 --steps 8"
    mesh = "--cpu-devices 1 --mesh.data 2"
    port, out = free_port(), tmp_path / "run"

    def run(*words):
        job_flags = f"{mesh} --coordinator 127.0.0.1:{port} --num-processes 2 --process-id"
        each = [(["-m", "jaxmp", *words, *job_flags.split(), n], {}) for n in range(2)]
        codes, outputs = run_job(tmp_path, each)
        assert codes == [0, 0], "\n".join(outputs)
        return outputs

    assert "The best checkpoint" in run("train", *tiny_run(out, flags))[0]
    first, second = run("predict", out, "--data", data)
    lines = [json.loads(line) for line in first.splitlines() if line.startswith("{")]
    expected = predicted(capsys, out, data, "--mesh.data 1")
    assert lines == [pytest.approx(line, abs=1e-5) for line in expected]
    assert "{" not in second


def test_two_processes_train_save_and_resume_as_one_device_does(tmp_path):
    out, alone = tmp_path / "run", tmp_path / "alone"
    first = "--steps 3 --cpu-devices 2 --mesh.data 4 --sample-bytes 4"
    codes, outputs = run_job(tmp_path, launches(out, first))
    assert codes == [0, 0], "\n".join(outputs)
    assert "4 x cpu in 2 processes (data 4, tensor 1, pipeline 1)" in outputs[0]
    assert "Sample:" in outputs[0]
    assert "step" not in outputs[1]

    # Each process holds one stage, so it has no shard of the other's blocks.
    second = "--steps 6 --cpu-devices 2 --mesh.pipeline 2 --mesh.tensor 2 --mesh.sequence-parallel"
    codes, outputs = run_job(tmp_path, launches(out, second, "slurm"))
    assert codes == [0, 0], "\n".join(outputs)
    assert "Resuming after step 3" in outputs[0]
    assert "4 x cpu in 2 processes (data 1, tensor 2, pipeline 2)" in outputs[0]

    assert main(settings(out, "--steps 8 --optimizer.no-zero")) == 0
    assert main(settings(alone, "--steps 8")) == 0
    found, expected = rows(out), rows(alone)
    assert [row["step"] for row in found] == list(range(1, 9))
    for name, steps in (("loss", range(8)), ("grad_norm", range(8)), ("val_loss", (3, 7))):
        np.testing.assert_allclose(
            [found[i][name] for i in steps], [expected[i][name] for i in steps], rtol=1e-4
        )


@pytest.mark.slow
def test_padded_shards_are_saved_and_converted_by_processes_that_hold_none_of_them(tmp_path):
    """Three data ranks divide no dimension, so a checkpoint's matrices lie on the first two."""
    out, alone = tmp_path / "run", tmp_path / "alone"
    both = "--precision bf16-O2 --global-batch 6 --model.layers 1 --optimizer.decay-steps 4"
    for flags in ("--steps 2 --zero-stage 3 --sample-bytes 4", "--steps 4 --optimizer.master full"):
        flags = f"{both} {flags} --cpu-devices 2 --mesh.data 3 --mesh.tensor 2"
        codes, outputs = run_job(tmp_path, launches(out, flags, processes=3))
        assert codes == [0, 0, 0], "\n".join(outputs)
    assert "--zero-stage was 3 and is now 1" in outputs[0]
    assert "from remainders to full copies" in outputs[0]
    assert main(settings(alone, f"{both} --steps 4")) == 0
    losses = ([row["loss"] for row in rows(run)] for run in (out, alone))
    np.testing.assert_allclose(*losses, rtol=2**-9)


@pytest.mark.gpu
def test_the_command_trains_and_resumes_a_pipeline_over_nccl(tmp_path):
    out, flags = tmp_path / "run", "--mesh.pipeline 2 --local-devices 0 --steps "
    for steps in ("2", "4 --sample-bytes 2"):
        codes, outputs = run_job(tmp_path, launches(out, flags + steps, "flags, on a GPU"))
        assert codes == [0, 0], "\n".join(outputs)
    assert "Resuming after step 2" in outputs[0]
    assert main(settings(tmp_path / "alone", "--steps 4")) == 0
    losses = ([row["loss"] for row in rows(run)] for run in (out, tmp_path / "alone"))
    np.testing.assert_allclose(*losses, rtol=1e-4)


def test_processes_that_differ_are_refused(tmp_path):
    flags = "--cpu-devices 1 --mesh.data 2 --seed {number}"
    codes, outputs = run_job(tmp_path, launches(tmp_path / "run", flags, "mpi"))
    assert all(codes)
    assert "The processes differ in --seed" in "".join(outputs)
    assert not (tmp_path / "run").exists()


def test_a_stuck_process_ends_the_job(tmp_path):
    os.mkfifo(tmp_path / "0")  # Reading it never returns.
    (tmp_path / "1").symlink_to(FIXTURES / "text.txt")
    stuck = [
        ([str(tmp_path / str(n)) if x.endswith("text.txt") else x for x in arguments], environment)
        for n, (arguments, environment) in enumerate(
            launches(tmp_path / "run", "--cpu-devices 1 --mesh.data 2 --stall-timeout 8")
        )
    ]
    codes, outputs = run_job(tmp_path, stuck, timeout=90)
    assert all(codes)
    assert "Timeout (0:00:08)" in "".join(outputs)


@pytest.mark.parametrize(("victim", "how"), [(0, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_when_one_process_dies_or_freezes_the_other_exits_with_an_error(tmp_path, victim, how):
    flags = "--steps 1000000 --cpu-devices 1 --mesh.data 2 --peer-timeout 5"
    flags += " --model.layers 1 --model.dropout 0"
    with job(tmp_path, launches(tmp_path / "run", flags)) as processes:
        wait_for_step(tmp_path / "run", 1, processes)
        processes[victim].send_signal(how)
        assert processes[1 - victim].wait(60) != 0
