"""A resumed run reads its data as it began to, whichever release began it.

Each fixture has a run of 2 steps, and in `batches.npz` the next 6 batches as its writer made them.
Commit 8e9b072 wrote those of format 3. Never make one again: users have such runs.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from chats import LLAMA, TOKENIZER, set_day, task_of, write
from commands import FIXTURES, rows, tiny_run, train
from jaxmp.checkpoint import run_record
from jaxmp.cli.settings import parse_train
from jaxmp.trainer.startup import RunSetup
from labelled import evaluated

GPT = f"--tokenizer {TOKENIZER} --model.pad-vocab-to 1"
RUNS = {
    "run-v3-table": f"{GPT} --data words.csv",
    "run-v3-pairs": f"{GPT} --data words.jsonl",
    "run-v4": f"{LLAMA} --model.pad-vocab-to 1 --model.sequence-length 48 --data chats.jsonl",
}


@pytest.fixture
def enter(tmp_path, monkeypatch):
    set_day(monkeypatch, 9)  # The run of format 4 began on a 29th.
    return lambda name: monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / "copy"))


def stored():
    with open("run/run.json") as file:
        return json.load(file)


def assert_same_batches(flags):
    setup, expected = RunSetup(parse_train(tiny_run("run", flags))), np.load("batches.npz")
    batches = [setup.batches().training(step) for step in range(2, 8)]
    assert set(batches[0]) == set(expected)
    for name in expected:
        np.testing.assert_array_equal([batch[name] for batch in batches], expected[name])
    return setup


@pytest.mark.parametrize("name", ["run-v3-table", "run-v3-pairs"])
def test_a_released_run_keeps_its_data_however_often_its_record_is_rewritten(enter, name):
    enter(name)
    assert stored()["format_version"] == 3
    for _ in range(2):
        assert_same_batches(RUNS[name]).begin(2)
        assert (stored()["format_version"], stored()["reader"]) == (6, 1)
    shutil.rmtree("run/tokenizer")  # Then the given one serves, which has a start token.
    assert_same_batches(RUNS[name]).begin(2)
    assert_same_batches(RUNS[name])
    assert task_of("new", RUNS[name]).corpus.kind == "conversations"


@pytest.mark.parametrize(
    ("name", "flag", "message"),
    [
        ("run-v3-pairs", "--pack", "--pack was False and is now True"),
        ("run-v3-pairs", "--chat-template chatml", "began without a chat template"),
        ("run-v4", "--no-pack", "--pack was True and is now False"),
    ],
)
def test_a_resumed_run_cannot_change_its_samples(enter, capsys, name, flag, message):
    enter(name)
    assert train("run", f"{RUNS[name]} {flag}") == 2
    assert message in capsys.readouterr().err


def test_a_packed_run_on_conversations_resumes_on_another_day(enter, tmp_path, capsys):
    enter("run-v4")
    assert_same_batches(RUNS["run-v4"])
    assert train("run", f"{RUNS['run-v4']} --steps 4 --sample-bytes 3") == 0
    shown = capsys.readouterr().out
    assert "  | <s>29<|system|>de<|end|><|user|>red<|end|><|assistant|>[[rot<|end|>]]" in shown
    assert "4 step(s) make 3.2 epoch(s) of 5 sequence(s)" in shown
    assert "Resuming after step 2" in shown
    assert "The model's own first answer" in shown
    assert [row["step"] for row in rows(tmp_path / "copy/run")] == [1, 2, 3, 4]
    assert_same_batches(RUNS["run-v4"])
    assert stored()["date"].endswith("-29")
    assert stored()["settings"]["model.end_tokens"] == [6, 2]


def test_a_classifier_and_its_export_keep_their_task(enter, capsys):
    enter("run-v5")
    flags = "--data tickets.csv --model.sequence-length 16 --model.pad-vocab-to 1"
    assert_same_batches(flags)
    expected = rows(Path("run"))[-1]
    for source in ("run", "export"):
        found = evaluated(capsys, source, "tickets.csv", "--mesh.data 1")
        assert [*found["classes"]] == ["no", "yes"]
        assert found["loss"] == pytest.approx(expected["val_loss"], rel=0.02)  # That was in bf16.


def test_a_blend_keeps_its_order_its_phases_and_muons_state(enter):
    enter("run-v6")  # Its second phase starts at its checkpoint.
    flags = "--data c.txt a.txt b.txt --data-weights 3 5 2 --global-batch 6 --optimizer.name muon"
    assert_same_batches(flags := f"{flags} --model.pad-vocab-to 1")
    assert train("run", f"{flags} --steps 3 --keep-checkpoints 1") == 0
    assert sorted(x.name for x in Path("run/checkpoints").iterdir()) == ["2", "3"]


@pytest.mark.parametrize(
    "change",
    [
        {"phases": []},
        {"phases": [{"step": 0, "global_batch": 4}]},
        {"phases": [{"step": 0, "global_batch": 0, "data_weights": [1, 1, 1]}]},
        {"phases": [{"step": 0, "global_batch": 4, "data_weights": [1, -1, 1]}]},
        {"kept": ["2"]},
    ],
)
def test_damaged_phases_are_refused(enter, change):
    enter("run-v6")
    Path("run/run.json").write_text(json.dumps(stored() | change))
    with pytest.raises(ValueError, match="is damaged"):
        run_record.find("run")


def test_a_run_remembers_its_fields(tmp_path):
    records = [{"q": "a", "r": "b", "text": "something else"}] * 4
    flags, out = f"--data {write(tmp_path / 'a.jsonl', records)}", tmp_path / "run"
    setup = RunSetup(parse_train(tiny_run(out, f"{flags} --input-field q --output-field r")))
    shutil.copytree(FIXTURES / "run-v3/checkpoints", out / "checkpoints")
    setup.begin(0)
    assert str(task_of(out, flags).corpus).endswith("(4 pairs, 8 tokens)")
    assert task_of(out, f"{flags} --text-field text").corpus.kind == "text"
