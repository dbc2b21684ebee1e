"""The plan's times, against steps that an H100 has been timed on and against arithmetic."""

import json

import jax
import numpy as np
import pytest

from commands import run
from common import RESULTS
from jaxmp.plan import ir
from jaxmp.plan.estimate import estimate
from workloads import configured

SMALL = "plan llama-tiny --model.layers 1 --model.hidden 2048 --model.sequence-length 2048 --json"


@pytest.mark.parametrize("name", ["llama of width 768: jaxmp", "llama of width 1536: jaxmp, FP8"])
def test_it_is_within_15_percent_of_a_stored_timing(name):
    with configured(name) as config:
        time = estimate(config).time
    timed = json.loads((RESULTS / "train_step.json").read_text())[name]
    assert time.basis == "checked against runs"
    assert time.tokens_per_second == pytest.approx(timed["tokens_per_second"], rel=0.15)
    assert time.mfu == pytest.approx(timed["mfu"], rel=0.15)


def test_code_that_only_a_cpu_runs_is_not_counted():
    def double(x):
        return jax.lax.platform_dependent(x, cpu=lambda x: x @ x, default=lambda x: x + x)

    program = ir.read(jax.make_jaxpr(double)(np.ones((4, 4), "f4")))
    assert [x.primitive.name for x in program.operations] == ["add"]


def test_the_runs_time_follows_from_its_tokens_its_gpus_and_their_rates(capsys):
    def planned(flags):
        assert run(f"{SMALL} --model.heads 16 {flags}") == 0
        return json.loads(capsys.readouterr().out)

    plans = {gpu: planned(f"--gpu {gpu}") for gpu in ("a100", "h100", "h200", "b200")}
    a100, h100, h200, b200 = (plan["time"]["step_seconds"] for plan in plans.values())
    assert 2039 / 3350 > h100 / a100 > 312 / 989  # It lies between the ratios of the two rates.
    assert 1 > h200 / h100 > 3350 / 4800
    assert b200 / h100 == pytest.approx(989 / 2250, rel=0.1)
    assert plans["h200"]["limits"]["default"] == pytest.approx(0.75 * 139.8 * 2**30)
    assert plans["b200"]["time"]["basis"] == "calculated"
    assert planned("--document-length 64")["cost"] < h100
    assert planned("--epochs 2")["time"]["gpu_days"] is None

    time = planned("--mesh.data 4 --steps 100 --ramp-batches 4 --ramp-steps 10")["time"]
    assert (time["basis"], time["tokens"]) == ("calculated", (10 * 4 + 90 * 16) * 2048)
    assert time["gpu_days"] == pytest.approx(4 * 92.5 * time["step_seconds"] / 86400)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--no-pack --document-length 64", "--document-length needs --pack"),
        ("--document-length 0", "--document-length must be at least 1"),
        ("--gpu a100 --precision fp8", "The A100 has no FP8"),
    ],
)
def test_settings_that_cannot_be_timed_are_refused(capsys, flags, message):
    assert run(f"{SMALL} {flags}") == 2
    assert message in capsys.readouterr().err
