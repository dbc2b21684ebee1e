import json
import shutil
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorstore
from orbax.checkpoint import v1 as ocp

from commands import FIXTURES, files, rows, train
from helpers import assert_same_bits
from jaxmp.cli import main
from jaxmp.trainer.run_folder import RunFolder


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_an_interrupted_run_resumes_exactly(tmp_path, monkeypatch, capsys):
    """test_faults.py kills and resumes a run with the default settings."""
    flags = "--precision fp16-O2 --mesh.data 2 --micro-batch 1 --steps 10 --checkpoint-every 3"
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    assert train(whole, flags) == 0
    log = RunFolder.log

    def interrupt(folder, row):
        log(folder, row)
        if row["step"] == 8:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "log", interrupt)
        assert train(resumed, flags) == 130
    assert train(resumed, flags) == 0
    assert "Resuming after step 6" in capsys.readouterr().out
    assert rows(resumed) == rows(whole)
    assert_same_bits(*(ocp.load(out / "checkpoints/10") for out in (resumed, whole)))
    assert sorted(path.name for path in (resumed / "checkpoints").iterdir()) == ["10", "9"]

    found = rows(whole, drop=())
    names = {
        "step",
        "loss",
        "grad_norm",
        "learning_rate",
        "loss_scale",
        "skipped",
        "tokens_per_second",
        "model_flops_per_second",
    }
    assert set(found[0]) == names
    assert [row["step"] for row in found] == list(range(1, 11))
    assert [row["step"] for row in found if "val_loss" in row] == [4, 8, 10]
    assert found[-1]["val_loss"] < found[3]["val_loss"] < found[0]["loss"]


def test_a_stored_run_opens_whole_and_continues_on_another_mesh(old_run, capsys):
    stored, before = rows(old_run), files(old_run)
    assert train(old_run, "--steps 4") == 0
    assert "Nothing is left to train" in capsys.readouterr().out
    assert files(old_run) == before
    assert (
        train(
            old_run,
            "--steps 7 --mesh.data 2 --mesh.tensor 2 --mesh.pipeline 2 --mesh.stage-layers 1 0"
            " --sample-bytes 5",
        )
        == 0
    )
    assert "--mesh.data was 1 and is now 2" in capsys.readouterr().out
    assert rows(old_run)[:4] == stored
    # These losses come from an uninterrupted run on one device, whose bf16 sums round differently.
    np.testing.assert_allclose(
        [row["loss"] for row in rows(old_run)[4:]], [4.8797, 4.6412, 4.5816], rtol=2e-3
    )
    record = json.loads((old_run / "run.json").read_text())
    assert (record["format_version"], record["dropout_masks"]) == (6, "drawn")


def test_a_run_of_format_3_continues_with_its_own_masks(tmp_path):
    """This command made the fixture, with --steps 2. Never remake it: users have such runs."""
    out = Path(shutil.copytree(FIXTURES / "run-v3", tmp_path / "run"))
    flags = "--precision fp32 --optimizer.decay-steps 4 --optimizer.warmup-steps 1 --steps 4"
    assert train(out, flags) == 0
    uninterrupted = [5.552789, 5.437619, 5.315191, 5.130686]
    np.testing.assert_allclose([row["loss"] for row in rows(out)], uninterrupted, rtol=1e-5)


def test_non_finite_steps_are_skipped_and_reported(tmp_path, capsys):
    assert train(tmp_path, "--steps 3 --precision fp16-O1 --optimizer.loss-scale 1e12") == 2
    output = capsys.readouterr().out
    assert "step 2/3  skipped: the gradient is not finite" in output
    assert [(row["skipped"], row["grad_norm"]) for row in rows(tmp_path)] == [(True, None)] * 3
    assert len({row["learning_rate"] for row in rows(tmp_path)}) == 1
    assert np.isfinite(rows(tmp_path)[-1]["val_loss"])


def test_a_new_static_loss_scale_holds_from_the_first_resumed_step(tmp_path):
    assert train(tmp_path, "--steps 1 --val-fraction 0 --optimizer.loss-scale 4") == 0
    assert train(tmp_path, "--steps 2 --val-fraction 0 --optimizer.loss-scale 8") == 0
    assert [row["loss_scale"] for row in rows(tmp_path)] == [4, 8]


def test_batches_reach_the_devices_from_the_thread_that_steps(old_run, monkeypatch):
    """A transfer from another thread can break cuDNN's first launch."""
    threads = []

    def interrupt(*_):
        threads.append(threading.current_thread())
        raise KeyboardInterrupt

    monkeypatch.setattr(jax, "make_array_from_process_local_data", interrupt)
    assert train(old_run, "--steps 6") == 130
    assert threads == [threading.current_thread()]


def test_a_terminal_gets_a_progress_bar(old_run, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert train(old_run, "--steps 5 --val-fraction 0.1") == 0
    [*_, bar] = [line for line in capsys.readouterr().out.splitlines() if "━" in line]
    assert all(part in bar for part in ("5/5", "loss", "tokens/s"))


def test_a_failed_background_save_stops_the_run(old_run, monkeypatch, capsys):
    async def full_disk(*_, **__):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        save = ocp.save_async

        def failing_save(*args, **kwargs):
            patch.setattr(tensorstore, "open", full_disk)
            return save(*args, **kwargs)

        patch.setattr(ocp, "save_async", failing_save)
        assert train(old_run, "--steps 40 --checkpoint-every 5") == 2
    assert "No space left on device" in capsys.readouterr().err
    assert len(rows(old_run)) <= 10
    assert train(old_run, "--steps 4") == 0
    assert "Resuming after step 4" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seed 1", "--seed was 0 and is now 1"),
        ("--model.layers 2", "--model.layers was 1 and is now 2"),
        (f"--data {FIXTURES / 'tiny.yaml'}", "--data gave another dataset"),
        ("--optimizer.loss-scale dynamic", "was auto and is now dynamic, which adds or removes"),
        ("--reduce-dtype fp16", "is now fp16, which adds or removes the loss scale"),
    ],
)
def test_another_run_is_not_resumed_or_overwritten(old_run, capsys, flags, message):
    before = files(old_run)
    assert train(old_run, flags) == 2
    assert message in capsys.readouterr().err
    assert files(old_run) == before


def test_a_newer_format_and_a_foreign_folder_are_refused(old_run, capsys):
    record = old_run / "run.json"
    record.write_text(record.read_text().replace('"format_version": 1', '"format_version": 99'))
    assert train(old_run) == 2
    assert "has run format 99" in capsys.readouterr().err
    assert train(old_run.parent) == 2
    assert "is not a jaxmp run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data missing.txt", "missing.txt does not exist"),
        ("--data", "--data has no path"),
        ("--data a --data b", "after one --data"),
        ("--config missing.yaml", "no config file missing.yaml"),
        ("gpt-huge", "Unknown preset 'gpt-huge'"),
        ("--precision int8", "Unknown precision 'int8'"),
        ("--steps 0", "--steps must be at least 1"),
        ("--micro-batch 3", "--global-batch 4 does not divide by --micro-batch 3"),
        ("--mesh.data 3", "--mesh.data 3. Use a multiple of 3, such as 3 or 6"),
        ("--mesh.data 16 --global-batch 16", "needs 16 devices"),
        ("--mesh.tensor 4", "2 heads do not divide among 4 tensor ranks. Use a tensor size of 2,"),
        ("--mesh.pipeline 2", "Use 2 layers or more, or pipeline 1"),
        ("--mesh.virtual-stages 2", "need a pipeline of 2"),
        ("--mesh.pipeline 2 --mesh.stage-layers 1 1", "2 numbers that add up to 1"),
        ("--mesh.tensor 2 --mesh.sequence-parallel --model.sequence-length 7", "length of 6 or 8"),
        ("--coordinator 127.0.0.1", "must be HOST:PORT"),
        ("--num-processes 2", "need all of --coordinator"),
        ("--num-processes 2 --process-id 2", "Count from 0 to 1"),
        ("--model.sequence-length 999", "lower --model.sequence-length"),
        ("--model.vocab-size 100", "at least 256"),
        ("--model.attention cudnn", "cuDNN attention needs"),
        ("--optimizer.implementation pallas", "needs an NVIDIA GPU"),
        ("--optimizer.b2 1", "b2 must be"),
        ("--precision fp16-O2 --optimizer.master remainder", "--optimizer.master full"),
        ("--precision fp16-O2 --optimizer.master none", "--optimizer.master full"),
        ("--precision fp16-O2 --optimizer.loss-scale none", "--optimizer.loss-scale"),
    ],
)
def test_bad_arguments_are_named_before_any_write(tmp_path, capsys, flags, message):
    assert train(tmp_path / "run", "--seed 0 " + flags) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags", ["--precision fp16-O2", "--micro-batch 8 --accumulate-dtype remainder"]
)
def test_trains_on_the_gpu_with_cudnn_and_the_kernel(tmp_path, capsys, flags):
    assert (
        main(
            ["train", "--steps", "100", "--mesh.data", "1", "--out", str(tmp_path), *flags.split()]
        )
        == 0
    )
    shown = capsys.readouterr().out
    assert "cuDNN attention and Pallas Adam" in shown
    assert "Fused kernels: norms, cuDNN attention, the MLP, cross entropy" in shown
    assert "Not fused" not in shown
    assert rows(tmp_path)[-1]["val_loss"] < 3
