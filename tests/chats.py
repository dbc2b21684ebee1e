"""Writes conversations for `fixtures/chat-tokenizer`, which has a token for each character.

Its template gives "<s>", the day of the month, and "<|ROLE|>CONTENT<|end|>" for each message.
"""

import datetime
import json

import numpy as np

from commands import FIXTURES, tiny_run
from jaxmp.cli.settings import parse_train
from jaxmp.data.batches import Batches
from jaxmp.tasks import registry

TOKENIZER = FIXTURES / "chat-tokenizer"
LLAMA = f"llama-tiny --tokenizer {TOKENIZER} --model.kv-heads 1 --model.mlp-hidden 8"


def chat(*contents):
    """The user and the assistant speak in turn."""
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": x, "content": y} for x, y in zip(roles, contents, strict=False)]}


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def set_day(monkeypatch, day):
    monkeypatch.setattr(registry, "common_date", lambda: datetime.date(2030, 1, day))


def task_of(out, flags):
    return registry.open_tasks(parse_train(tiny_run(out, flags)))[0]


def batches_of(task):
    config = task.config
    return Batches(
        task.objective(),
        size=config.global_batch,
        val_fraction=config.val_fraction,
        seed=config.seed,
    )


def segments(batch):
    """Returns the (ids, targets, mask) of each segment with a loss, without what follows that."""
    found = []
    for row, ids in enumerate(batch["ids"]):
        numbers = batch.get("segment_ids", np.zeros_like(batch["ids"]))[row]
        for where in np.split(np.arange(len(ids)), np.flatnonzero(np.diff(numbers)) + 1):
            if len(trained := np.flatnonzero(batch["mask"][row, where])):
                kept = where[: trained[-1] + 1]
                names = "ids", "targets", "mask"
                found.append(tuple(tuple(batch[x][row, kept].tolist()) for x in names))
    return found
