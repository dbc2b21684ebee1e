"""Runs the command line within the test's process."""

import json

from helpers import PEERS
from jaxmp.cli import main

FIXTURES = PEERS.parent


def run(command, *more):
    return main([*command.split(), *more])


def losses(out):
    return [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]
