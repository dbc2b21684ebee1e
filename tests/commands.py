"""Runs the command line within the test's process."""

import json

from helpers import PEERS
from jaxmp.cli import main

FIXTURES = PEERS.parent


def run(command, *more):
    return main([*command.split(), *more])


def losses(out):
    return [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]


def tiny_run(out, flags=""):
    """The arguments of `jaxmp train` for a model of 3,000 parameters."""
    data = [] if "--data" in flags else ["--data", str(FIXTURES / "text.txt")]
    return ["--config", str(FIXTURES / "tiny.yaml"), *data, "--out", str(out), *flags.split()]


def train(out, flags=""):
    return main(["train", *tiny_run(out, flags)])


def rows(out, drop=("tokens_per_second", "model_flops_per_second", "mfu")):
    lines = (out / "metrics.jsonl").read_text().splitlines()
    return [{k: v for k, v in json.loads(line).items() if k not in drop} for line in lines]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
