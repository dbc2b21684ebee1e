"""Writes labelled records, and runs `jaxmp eval` and `jaxmp predict` within the test's process."""

import json

from helpers import PEERS
from jaxmp.cli import main

CLASSIFIERS = PEERS / "classifiers"
"""Random models, with what transformers and scikit-learn make of the records beside them."""
RECORDS = [json.loads(line) for line in (CLASSIFIERS / "records.jsonl").read_text().splitlines()]
ANSWERS = json.loads((CLASSIFIERS / "answers.json").read_text())
PEER_LABELS = ["no", "no go", "up", "ok"]


def animals(count=24):
    """The first word decides the label, and the records are sorted by it."""
    words = {"cat": "pet", "two": "count", "here": "place"}
    return [
        {"text": f"{word} {'the ' * (n % 3)}it", "label": label}
        for word, label in words.items()
        for n in range(count // 3)
    ]


def output_of(capsys, line, status=0):
    capsys.readouterr()
    found, printed = main(line.split()), capsys.readouterr()
    assert found == status, printed.err
    return printed


def evaluated(capsys, source, data, flags=""):
    return json.loads(output_of(capsys, f"eval {source} --data {data} --json {flags}").out)


def predicted(capsys, source, data, flags=""):
    printed = output_of(capsys, f"predict {source} --data {data} {flags}").out
    return [json.loads(line) for line in printed.splitlines()]


def refusal(capsys, line):
    printed = output_of(capsys, line, status=2)
    assert printed.out == ""
    return printed.err
