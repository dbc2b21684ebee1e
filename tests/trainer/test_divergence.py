"""A run that learns nothing ends with an error, and leaves nothing to export unawares."""

import math
import shutil

import pytest

from commands import rows, run, train
from jaxmp.config.schema import TrainConfig
from jaxmp.config.sections import OptimizerConfig
from jaxmp.trainer.divergence import Divergence

FP16 = "--val-fraction 0 --precision fp16-O1"


@pytest.mark.parametrize(
    ("flags", "first", "advice"),
    [
        ("--precision fp16-O1 --optimizer.loss-scale 1e12", 1, "Lower --optimizer.loss-scale"),
        (
            "--precision fp16-O1 --optimizer.loss-scale 1 --optimizer.learning-rate 1000",
            2,
            "The loss is not finite. Resume from an earlier checkpoint",
        ),
    ],
)
def test_a_run_that_skips_step_after_step_stops(tmp_path, capsys, flags, first, advice):
    assert train(tmp_path, f"--steps 100 --val-fraction 0 {flags}") == 2
    error = capsys.readouterr().err
    assert f"Steps {first} to {first + 24} were all skipped, 25 in a row" in error
    assert advice in error
    assert len(rows(tmp_path)) == first + 24


def test_skips_between_good_steps_do_not_add_up():
    skips = Divergence(TrainConfig(max_skipped_steps=3), 1, 0)
    row = {"step": 9, "loss": 1.0}
    for skipped in (True, True, False, True, True):
        skips.check(row | {"skipped": skipped})
    with pytest.raises(FloatingPointError, match="Steps 7 to 9"):
        skips.check(row | {"skipped": True})


def test_a_short_run_that_skips_every_step_fails_and_can_be_repeated_as_advised(tmp_path, capsys):
    out = tmp_path / "run"
    assert train(out, f"--steps 20 {FP16} --optimizer.loss-scale 1e12") == 2
    assert (
        "Every step was skipped, so the run has learned nothing. The gradient overflows at a loss "
        "scale of 1e+12. Lower --optimizer.loss-scale"
    ) in capsys.readouterr().err
    assert run(f"export {out} {tmp_path / 'exported'}") == 2
    assert "has no checkpoint" in capsys.readouterr().err
    assert train(out, "--steps 4") == 0


@pytest.mark.filterwarnings("default:Every step before")
def test_a_checkpoint_without_an_update_is_named_and_recovers_as_advised(
    tmp_path, capsys, monkeypatch
):
    out = tmp_path / "run"
    with monkeypatch.context() as patch:  # A signal saves such a state, as the first release did.
        patch.setattr(Divergence, "failure", lambda *_: None)
        assert train(out, f"--steps 2 {FP16} --optimizer.loss-scale 1e12") == 0
    assert train(out, f"--steps 2 {FP16}") == 2
    assert run(f"export {out} {tmp_path / 'exported'}") == 0
    error = capsys.readouterr().err
    assert "were skipped, so it has learned nothing" in error
    assert "was skipped, so it holds the initial weights" in error
    assert train(out, f"--steps 9 {FP16}") == 0
    assert rows(out)[2]["loss_scale"] == 2**16
    skipped = sum(row["skipped"] for row in rows(out))
    assert f"Skipped {skipped} of 9 steps" in capsys.readouterr().out


def test_one_skipped_step_after_a_resume_is_no_failure():
    config = TrainConfig(precision="fp16-O2", optimizer=OptimizerConfig(loss_scale=1024.0))
    divergence, row = Divergence(config, 98, 76), {"step": 98, "loss": 1.0, "skipped": True}
    divergence.check(row)
    assert divergence.failure(row) is None


def test_a_finite_loss_far_above_guessing_gets_a_warning():
    divergence = Divergence(TrainConfig(), 1, 0)
    divergence.check({"step": 1, "loss": 5.0, "skipped": False})
    assert divergence.warning({"loss": 6.0}) is None
    assert "from 5 to 4e+08" in divergence.warning({"loss": 4e8})


def test_a_run_that_ends_at_nan_fails_and_keeps_its_last_state_aside(tmp_path, capsys):
    out, flags = tmp_path / "run", f"{FP16} --optimizer.loss-scale 1"
    for steps in (1, 6):  # The first step's own loss is finite.
        assert train(out, f"{flags} --steps {steps} --optimizer.learning-rate 1000") == 2
        error = capsys.readouterr().err
        assert f"diverged by its last step, {steps}. The loss is not finite" in error
        assert f"The last state is in {out}/diverged/{steps}" in error
    assert not (out / "diverged/1").exists()
    assert run(f"export {out} {tmp_path / 'exported'}") == 2
    (out / "checkpoints").mkdir(exist_ok=True)
    shutil.move(out / "diverged/6", out / "checkpoints")
    assert run(f"export {out} {tmp_path / 'exported'}") == 0


@pytest.mark.parametrize(
    ("precision", "scale", "steps", "last", "expected"),
    [
        ("fp16-O2", "dynamic", "xxx", {"loss": math.nan}, "exceeds fp16's range"),
        ("fp16-O2", "dynamic", "xxx", {}, "still falling, so raise --steps"),
        ("bf16-O2", None, "xxx", {"loss": math.inf}, "Lower --model.init-std"),
        ("bf16-O2", None, "...", {"val_loss": math.nan}, "lower --optimizer.learning-rate"),
        ("fp16-O2", 1024.0, ".xx", {}, "Steps 2 to 3 were all skipped"),
        ("fp16-O2", 1024.0, "..x", {}, None),
        ("fp16-O2", 1e-45, "xxx", {"loss_scale": 1e-45}, "raise it to 1"),
        ("fp16-O2", "dynamic", ".xx", {}, None),
        ("fp16-O2", "dynamic", "xxxx.", {}, None),
    ],
)
def test_which_endings_fail_and_why(precision, scale, steps, last, expected):
    """An x is a skipped step."""
    optimizer = OptimizerConfig(loss_scale=scale) if scale else OptimizerConfig()
    divergence = Divergence(TrainConfig(precision=precision, optimizer=optimizer), 1, 0)
    for step, mark in enumerate(steps, 1):
        row = {"step": step, "loss": 1.0, "loss_scale": 1024, "skipped": mark == "x"}
        divergence.check(row)
    failure = divergence.failure(row | last)
    assert failure is None if expected is None else expected in failure
