"""The trainer and the planner take the records, objective, head and metrics from the task."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from commands import FIXTURES, rows, tiny_run, train
from jaxmp import nn
from jaxmp.cli.settings import parse_train
from jaxmp.data.objectives import Objective
from jaxmp.plan import abstract_run
from jaxmp.tasks.registry import TASKS
from jaxmp.tasks.task import Task


class Classifier(nnx.Module):
    """Tells two classes apart by the last token's hidden state. Its first logits are zeros."""

    def __init__(self, backbone):
        self.backbone = backbone
        self.classes = nnx.Param(jnp.zeros((backbone.config.hidden, 2)))

    def loss(self, batch, keys=None):
        hidden = self.backbone.stream(batch, keys)
        logits = self.backbone.features(hidden)[:, -1] @ self.classes[...]
        return (nn.cross_entropy(logits, batch["targets"][:, 0]) * batch["mask"][:, 0]).sum()

    def count(self, batch):
        return batch["mask"].sum()


class YesOrNo(Objective):
    description = "yes or no"

    def __init__(self, corpus):
        self.corpus, self.count = corpus, corpus.pairs

    def sample(self, number, rng):
        question, answer = self.corpus.pair(number)
        label = np.array([answer[0] == ord("y")], np.int32)
        return {"ids": question, "targets": label, "mask": np.ones(1, bool)}

    def shortage(self, needed):
        return "Give more questions."


class Classification(Task):
    def objective(self):
        return YesOrNo(self.corpus)

    def head(self, model):
        return Classifier(model)

    def metrics(self, evaluator, objective, samples):
        found = super().metrics(evaluator, objective, samples)
        return found | {"held_out": float(found["tokens"])}

    def final_report(self, evaluator, data_ranks):
        return f"Classified on {data_ranks} rank."


def test_a_task_brings_its_records_objective_head_and_metrics(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(TASKS, ("decoder", "pairs"), Classification)
    records = [{"question": "is a", "answer": "yes"}, {"question": "is b", "answer": "no"}] * 15
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert train(tmp_path / "run", f"--data {tmp_path}/a.jsonl --precision fp32 --steps 8") == 0
    first, *_, last = rows(tmp_path / "run")
    assert first["loss"] == pytest.approx(np.log(2))  # The LM head would give log(256).
    assert last["val_loss"] < 0.9 * np.log(2)
    assert last["val_held_out"] == 3
    output = capsys.readouterr().out
    assert output.startswith("Classifier of ")
    assert "Objective: yes or no" in output
    assert output.endswith("Classified on 1 rank.\n")


def test_a_plan_has_the_head_of_the_task(tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, ("decoder", "text"), Classification)
    model = abstract_run.model_of(parse_train(tiny_run(tmp_path)))
    assert model.classes.shape == (8, 2)


def test_a_combination_without_a_task_is_refused(tmp_path, capsys):
    assert train(tmp_path / "run", f"bert-tiny --data {FIXTURES}/prepared-v1") == 2
    error = capsys.readouterr().err
    assert "No task trains the encoder architecture on pairs" in error
    assert "decoder on pairs" in error
    assert not (tmp_path / "run").exists()
