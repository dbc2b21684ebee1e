"""--val-data, --epochs, and the best checkpoint."""

import shutil

import pytest

from chats import LLAMA, chat, write
from commands import FIXTURES, rows, tiny_run, train
from jaxmp.checkpoint import step_folder
from jaxmp.cli.settings import parse_run
from jaxmp.metrics import plot
from jaxmp.trainer.startup import RunSetup
from jaxmp.trainer.validation import Validation
from labelled import evaluated, output_of, predicted, refusal


def saved(out):
    return step_folder.saved_steps(out / "checkpoints")[::-1]


def test_the_best_checkpoint_stays_beside_the_newest(tmp_path, monkeypatch, capsys):
    scores = iter([(0.5, 1.0), (0.7, 3.0), (0.7, 2.0), (0.6, 0.1), (0.7, 2.5), (0.1, 9), (0.2, 9)])
    monkeypatch.setattr(
        Validation,
        "run",
        lambda *_: dict(zip(("val_accuracy", "val_loss"), next(scores), strict=True)),
    )
    (other := tmp_path / "b.txt").write_text("some other text")
    out, flags = tmp_path / "run", "--eval-every 1 --keep-checkpoints 1"
    assert train(out, f"{flags} --steps 4 --val-fraction 0.1 --keep-best") == 0
    assert saved(out) == [3, 4]
    assert "The best checkpoint is that of step 3" in capsys.readouterr().out
    assert train(out, f"{flags} --steps 5 --val-fraction 0.1 --keep-best") == 0
    assert saved(out) == [3, 5]
    for choice, step in (("best", 3), ("newest", 5), ("3", 3)):
        line = f"export {out} {tmp_path}/{choice} --checkpoint {choice}"
        assert f"step {step} to" in output_of(capsys, line).out
    weights = [(tmp_path / x / "model.safetensors").read_bytes() for x in ("best", "3", "newest")]
    assert weights[0] == weights[1] != weights[2]
    assert "It has those of 3, 5" in refusal(capsys, f"export {out} {tmp_path}/a --checkpoint 4")
    assert train(out / "checkpoints/9") == 2

    # Scores on other data cannot be compared with the earlier ones.
    assert train(out, f"{flags} --steps 6 --val-data {other}") == 0
    assert train(out, f"{flags} --steps 7") == 0
    assert saved(out) == [3, 7]
    assert "The best checkpoint is that of step 7" in capsys.readouterr().out


def test_val_data_gives_the_figures_of_eval_and_is_not_trained_on(tmp_path, capsys):
    (folder := tmp_path / "data").mkdir()
    shutil.copy(FIXTURES / "text.txt", folder)
    (held_out := folder / "more.txt").write_text("A few words, and then a few more.\n")
    out, flags = (
        tmp_path / "run",
        f"--data {folder}/text.txt {held_out} --val-data {held_out} --precision fp32",
    )
    assert train(out, f"{flags} --steps 4 --tensorboard") == 0
    assert "(1 document, " in capsys.readouterr().out.partition("Validation")[0]
    found, last = evaluated(capsys, out, held_out, "--mesh.data 1"), rows(out)[-1]
    assert found["tokens"] == found["bytes"] == 34
    for name in ("loss", "perplexity", "bits_per_byte"):
        assert last[f"val_{name}"] == pytest.approx(found[name], rel=1e-5)
    [events] = (out / "tensorboard").iterdir()
    assert b"val_bits_per_byte" in events.read_bytes()
    panels = {x.get_title("left"): x for x in plot.draw(plot.read_runs([out])).axes}
    assert panels["Validation perplexity"].lines[0].get_ydata().tolist() == [last["val_perplexity"]]


def test_exact_match_counts_the_last_answers_that_the_model_writes(tmp_path, capsys):
    data = write(tmp_path / "a.jsonl", [chat("red", "rot"), chat("two", "zwei")] * 4)
    flags = f"{LLAMA} --model.hidden 16 --model.sequence-length 24 --model.dropout 0 --data {data}"
    out = tmp_path / "run"
    assert train(out, f"{flags} --steps 80 --optimizer.decay-steps 80") == 0
    asked = [chat("red", "rot"), chat("two", "rot"), chat("two", " zwei"), chat("red" * 20, "a")]
    test = write(tmp_path / "b.jsonl", asked)
    found = evaluated(capsys, out, test, "--exact-match --mesh.data 1")
    assert (found["count"], found["answers"], found["exact_match"]) == (4, 4, 0.5)
    assert found["tokens"] == 4 + 4 + 6 + 2  # The sequence grows to hold the last conversation.
    (inputs := tmp_path / "c.csv").write_text("question\ntwo\nred\n")
    assert predicted(capsys, out, inputs, "--mesh.data 1") == [{"text": "zwei"}, {"text": "rot"}]


@pytest.mark.parametrize(("epochs", "steps"), [("1", 25), ("2.2", 55), ("0.001", 1)])
def test_epochs_set_the_steps(tmp_path, epochs, steps):
    data = write(tmp_path / "a.jsonl", [{"input": "a", "output": "b"}] * 100)
    line = tiny_run(tmp_path / "run", f"--data {data} --val-fraction 0 --epochs {epochs}")
    assert RunSetup(*parse_run(line)).config.steps == steps


def test_a_resumed_run_keeps_its_epochs_unless_it_is_given_steps(tmp_path):
    (out := tmp_path / "run").mkdir()
    RunSetup(*parse_run(tiny_run(out, "--epochs 2"))).begin(0)
    shutil.copytree(FIXTURES / "run-v3/checkpoints", out / "checkpoints")
    assert [parse_run(tiny_run(out, x))[0].epochs for x in ("", "--steps 9")] == [2, None]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epochs 1 --steps 3", "Give one of them"),
        ("--epochs 0", "--epochs must be"),
        ("--keep-best --val-fraction 0", "--keep-best needs validation"),
        (f"--val-data {FIXTURES}/prepared-v1", "--data has text, but --val-data has pairs"),
        ("--val-data absent.csv", "absent.csv does not exist"),
    ],
)
def test_contradictions_are_refused(tmp_path, capsys, flags, message):
    assert train(tmp_path / "run", flags) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
