"""Blends, phases, a growing batch, branches, kept checkpoints and the time limit."""

import json
import shutil
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmp
from commands import files, rows, tiny_run, train
from jaxmp.cli.settings import parse_train
from jaxmp.engine.step import TrainStep
from jaxmp.trainer import time_limit
from jaxmp.trainer.startup import RunSetup

BLEND = "--data a.txt b.txt --data-weights 3 1"
RAMP = "--ramp-batches 2 --ramp-steps 2"
MUON = "--optimizer.name muon --optimizer.warmup-steps 2 --micro-batch 2 --checkpoint-every 2"
STABLE = f"{BLEND} {RAMP} {MUON} --optimizer.schedule constant"


def write_corpora(folder):
    """Each byte tells its corpus, and each window of 9 its place in that."""
    for number, name in enumerate("abc"):
        letters = [chr(33 + 30 * number + n) * 9 for n in range(30)]
        (folder / f"{name}.txt").write_text("".join(letters))


@pytest.fixture(scope="module")
def stable(tmp_path_factory):
    write_corpora(folder := tmp_path_factory.mktemp("stable"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert train("run", f"{STABLE} --steps 8 --keep-every 4 --keep-checkpoints 1") == 0
    return folder


@pytest.fixture
def run(stable, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stable, tmp_path / "copy"))
    return Path("run")


@pytest.fixture
def drawn(monkeypatch):
    """The first token of each sequence that a step trains on, in a list for each step."""
    found, call = [], TrainStep.__call__

    def spy(step, state, batch):
        found.append(np.asarray(batch["ids"])[:, 0].tolist())
        return call(step, state, batch)

    monkeypatch.setattr(TrainStep, "__call__", spy)
    return found


def saved(out):
    return sorted(int(x.name) for x in (out / "checkpoints").iterdir())


def record(out):
    return json.loads((out / "run.json").read_text())


def test_a_blend_reports_each_corpus_and_compiles_once_for_each_size(run, capsys, caplog, drawn):
    with jax.log_compiles():
        assert train("new", f"{STABLE} --epochs 0.5") == 0
    assert caplog.text.count("Compiling jit(_step)") == 2
    assert [len(x) for x in drawn] == [2, 2, 4, 4, 4, 4, 4, 4]
    shown, last = capsys.readouterr().out, rows(Path("new"))[-1]
    assert "Global batch: 2 from step 1, 4 from step 3" in shown
    assert "75.00% a.txt: 0.78 epoch(s) of 27" in shown
    assert "25.00% b.txt: 0.26 epoch(s) of 27" in shown
    assert f"{last['val_loss/b.txt']:.3f} on b.txt" in shown
    assert last["val_loss"] == pytest.approx(
        0.75 * last["val_loss/a.txt"] + 0.25 * last["val_loss/b.txt"]
    )
    assert rows(Path("new")) == rows(run)


def test_a_phase_goes_on_where_each_corpus_stopped(run, drawn, capsys):
    before = RunSetup(parse_train(tiny_run(run, STABLE))).batches()
    earlier = [x for step in range(8) for x in before.training(step)["ids"][:, 0].tolist()]
    Path("b.txt").rename("moved.txt")
    flags = f"{MUON} --optimizer.schedule constant --global-batch 2 --new-phase"
    flags += " --data c.txt moved.txt a.txt --data-weights 1 2 1"
    assert train(run, f"{flags} --steps 14") == train(run, f"{flags} --steps 20") == 0
    assert capsys.readouterr().out.count("a new phase starts, in which --global-batch was 4") == 1
    tokens = np.array([*earlier, *np.ravel(drawn)])
    by_corpus = [tokens[(tokens - 33) // 30 == number] for number in range(3)]
    assert [len(x) for x in by_corpus] == [27, 19, 6] == [len(set(x)) for x in by_corpus]
    assert [(x["step"], x["data_weights"]) for x in record(run)["phases"]] == [
        (0, [3, 1]),
        (8, [1, 2, 1]),
    ]
    assert {"val_loss/b.txt", "val_loss/c.txt"} <= rows(run)[-1].keys()
    assert saved(run) == [4, 8, 18, 20]  # Two stay for good, though --keep-every is gone.

    # Going back past the phase's start repeats the earlier phase, as the record has it.
    expected = rows(run)
    for step in (8, 18, 20):
        shutil.rmtree(run / f"checkpoints/{step}")
    assert train(run, f"{flags} --steps 10") == 0
    assert [x["loss"] for x in rows(run)] == [x["loss"] for x in expected[:10]]
    assert rows(run)[7]["val_loss"] == pytest.approx(expected[7]["val_loss"], rel=1e-5)
    assert "steps 5 to 8 repeat an earlier phase" in capsys.readouterr().out


def test_a_corpus_that_no_checkpoint_has_seen_can_be_withdrawn(run):
    def begin(flags):
        RunSetup(parse_train(tiny_run(run, f"{MUON} --steps 9 {flags}"))).begin(8)
        return [x["name"] for x in record(run)["corpora"]], len(record(run)["phases"])

    assert begin("--data a.txt b.txt c.txt --data-weights 1 1 1 --new-phase")[1] == 2
    with pytest.raises(ValueError, match="no checkpoint has seen it, so --new-phase may drop it"):
        begin(BLEND)
    assert begin(f"{BLEND} --new-phase") == (["a.txt", "b.txt"], 1)


def test_each_corpus_keeps_its_validation_samples_in_a_new_phase(run):
    def samples(flags):
        setup = RunSetup(parse_train(tiny_run(run, f"{MUON} --eval-batches 1 {flags}")))
        return [len(x) for _, x in setup.validation._held_out]

    phase = "--data a.txt b.txt c.txt --data-weights 1 1 1 --global-batch 2 --new-phase"
    assert (samples(BLEND), samples(phase)) == ([3, 3], [3, 3, 2])


def test_a_run_on_one_corpus_becomes_a_blend(old_run, run, drawn):
    assert train(old_run, "--steps 6") == 0
    first = record(old_run)["settings"]["data"][0]
    assert train(old_run, f"--steps 7 --data {first} c.txt --data-weights 0 1 --new-phase") == 0
    assert min(drawn[-1]) >= 93
    assert len(record(old_run)["corpora"]) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data a.txt b.txt --data-weights 3 -1", "--data-weights must be at least 0, not -1"),
        ("--data a.txt b.txt --data-weights 1 nan", "--data-weights must be at least 0, not nan"),
        ("--data a.txt b.txt --data-weights 0 0", "--data-weights are all 0"),
        ("--data a.txt b.txt --data-weights 1", "--data-weights has 1 weight(s) for the 2 path(s)"),
        ("--data a.txt b.txt --data-weights", "--data-weights has no number after it"),
        ("--data a.txt b.txt", "it blends 2 corpora, and now has no --data-weights"),
        (
            "--data a.txt b.txt --data-weights 1 1",
            "--data-weights was 3 1 and is now 1 1. To change",
        ),
        ("--data a.txt b.txt c.txt --data-weights 3 1 0", "--data has 1 more"),
        (
            "--data a.txt c.txt --data-weights 3 1 --new-phase",
            "--data lacks the 271 tokens of b.txt",
        ),
        ("--data a.txt b.txt twin.txt --data-weights 3 1 1 --new-phase", "are the same corpus"),
        (
            f"{BLEND} --global-batch 6",
            "--global-batch was 4 and is now 6. To change that from step 9",
        ),
        (
            f"{BLEND} --ramp-batches 2 --ramp-steps 10",
            "--ramp-batches was 2 until step 2 and is now",
        ),
        (f"{BLEND} --ramp-batches 2 --ramp-steps 6 --new-phase", "step 6 a batch of 2, but it has"),
        (f"{BLEND} --ramp-batches 2", "--ramp-steps has 0 step(s) for the 1 size(s)"),
        (f"{BLEND} --ramp-batches 2 4 --ramp-steps 5 5", "--ramp-steps must rise"),
        (f"{BLEND} --ramp-batches 3 --ramp-steps 12", "--ramp-batches 3 does not divide by"),
        (f"{BLEND} --ramp-batches 8 --ramp-steps 12", "--ramp-batches 8 exceeds --global-batch 4"),
        (f"{BLEND} --optimizer.name adamw", "--optimizer.name was muon and is now adamw"),
        (f"{BLEND} --branch-from run/checkpoints/4", "is the run that --branch-from names"),
        (f"{BLEND} --out new --new-phase", "new has none"),
        (f"{BLEND} --out new --branch-from run", "with one of the steps 4, 8"),
        (f"{BLEND} --out new --branch-from run/checkpoints/5", "no checkpoint of step 5"),
        (f"{BLEND} --out new --branch-from a.txt", "is not a checkpoint of a run"),
        (
            f"{BLEND} --out new --branch-from run/checkpoints/4 --seed 1",
            "--seed was 0 and is now 1",
        ),
        (
            f"{BLEND} --out new --branch-from run/checkpoints/8 --optimizer.decay-steps 4",
            "ends the decay before this branch starts",
        ),
        (f"{BLEND} --out new --branch-from run/checkpoints/4 --steps 4", "nothing to train"),
    ],
)
def test_a_wrong_setting_is_named_and_changes_nothing(run, capsys, flags, message):
    shutil.copy("a.txt", "twin.txt")
    before = files(Path())
    assert train(run, f"{MUON} --steps 12 {flags}") == 2
    assert message in capsys.readouterr().err
    assert files(Path()) == before
    assert not Path("new").exists()


def test_a_branch_that_decays_is_the_run_that_was_planned_so(run, capsys):
    flags = f"{BLEND} {RAMP} {MUON} --optimizer.schedule wsd"
    assert train("straight", f"{flags} --steps 10") == 0
    before = files(run)
    assert train("branch", f"{flags} --steps 9 --branch-from run/checkpoints/8") == 0
    assert "Branching from" in capsys.readouterr().out
    assert files(run) == before
    shutil.rmtree(run)
    assert train("branch", f"{flags} --steps 10 --branch-from moved/checkpoints/8") == 0
    assert "jumps" not in capsys.readouterr().out
    assert [x["loss"] for x in rows(Path("branch"))] == [x["loss"] for x in rows(Path("straight"))]
    weights = [jax.tree.leaves(jaxmp.load_pretrained(x)) for x in ("branch", "straight")]
    assert all(map(np.array_equal, *weights))


def test_a_branch_knows_only_the_phases_before_it(run):
    later = f"{MUON} --data a.txt b.txt c.txt --data-weights 1 1 1 --new-phase --steps 9"
    RunSetup(parse_train(tiny_run(run, f"{later} --optimizer.schedule constant"))).begin(8)
    flags = f"{BLEND} {MUON} --steps 9"
    setup = RunSetup(parse_train(tiny_run("branch", f"{flags} --branch-from run/checkpoints/8")))
    assert len(setup.folder.record.phases) == 1
    assert len(setup.folder.record.corpora) == 2


def test_a_run_ends_saved_before_its_time_limit(run, monkeypatch, capsys):
    """Each step takes a minute on the clock that the trainer sees."""
    now, call = [time.monotonic()], TrainStep.__call__

    def a_minute_later(*arguments):
        now[0] += 60
        return call(*arguments)

    started = now[0]
    monkeypatch.setattr(TrainStep, "__call__", a_minute_later)
    monkeypatch.setattr(time_limit, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    assert train(run, f"{STABLE} --steps 100 --checkpoint-every 50 --time-limit 7") == 124
    assert "stopped by --time-limit. Step 13 is saved" in capsys.readouterr().err
    assert (saved(run)[-1], now[0] - started) == (13, pytest.approx(300))
