"""`jaxmp plan` as a user calls it."""

import json
import re
from unittest import mock

import jax
import pytest

from commands import FIXTURES, run
from jaxmp.cli.settings import parse_train
from jaxmp.plan.hardware import Hardware
from jaxmp.trainer.out_of_memory import explaining_memory

TINY = "plan --model.hidden 16 --model.heads 2 --model.sequence-length 8 --model.layers 1"


@pytest.fixture
def printed(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(flags):
        assert run(f"{TINY} {flags}") == 0
        output, errors = capsys.readouterr()
        assert (errors, list(tmp_path.iterdir())) == ("", [])
        return json.loads(output) if "--json" in flags else output

    return call


def test_the_text_and_the_json_agree_and_the_fit_follows_jaxs_share(printed):
    flags = "--cpu-devices 4 --mesh.tensor 2 --global-batch 4096"
    plan = printed(f"{flags} --json")
    assert (plan["mesh"], plan["fits"]) == ({"data": 2, "tensor": 2, "pipeline": 1}, "yes")
    total, reused = plan["memory"].pop("total"), plan["memory"].pop("reused")
    assert total == sum(plan["memory"].values()) - reused

    text = printed(f"{flags} --device-memory {total / 2**30 / 0.85}")
    assert re.search(rf"total +{total / 2**20:.2f} MiB", text)
    assert re.search(rf"tensor axis +{plan['sent']['tensor'] / 2**20:.2f} MiB", text)
    assert "It fits only with --memory-fraction 0.95" in text
    assert "That is close" in text
    text = printed(f"{flags} --device-memory {total / 2**30 / 0.96} --memory-fraction 0.97")
    assert re.search("It fits: .* with --memory-fraction 0.97", text)


@pytest.mark.parametrize(
    ("gib", "fit"),
    [(60, "yes"), (60.1, "with a larger share"), (76, "with a larger share"), (76.1, "no")],
)
def test_jax_takes_three_quarters_of_a_device(gib, fit):
    assert Hardware(device_memory=80).fits(gib * 2**30) == fit


def test_a_plan_that_does_not_fit_says_what_would_help(printed):
    text = printed("--mesh.data 3 --global-batch 6 --device-memory 1e-6")
    for phrase in ("It does not fit", "more devices", "no dimension that divides by --mesh.data 3"):
        assert phrase in text
    assert not suggestions(text)


def suggestions(text):
    return re.findall(r"^  (--.*?) +[\d.]+ [MG]iB", text, re.MULTILINE)


def test_the_suggested_micro_batch_is_the_largest_that_fits(printed):
    flags = "--global-batch 961 --model.checkpointing full --model.sequence-length 512"
    flags += " --optimizer.mu-dtype int8 --optimizer.nu-dtype int8"
    needed = printed(f"{flags} --micro-batch 31 --json")["memory"]["total"] / 2**30 / 0.75
    assert suggestions(printed(f"{flags} --device-memory {needed * 1.01}")) == ["--micro-batch 31"]
    assert suggestions(printed(f"{flags} --device-memory {needed * 0.99}")) == ["--micro-batch 1"]


def test_savings_that_fit_only_together_are_suggested_together(printed):
    flags = "--global-batch 4 --mesh.data 4 --model.hidden 512 --model.checkpointing full"
    flags += " --model.layers 6 --optimizer.no-zero"
    savings = "--optimizer.zero --zero-stage 3 --optimizer.mu-dtype int8 --optimizer.nu-dtype int8"
    needed = printed(f"{flags} {savings} --json")["memory"]["total"] / 2**30 / 0.75
    assert suggestions(printed(f"{flags} --device-memory {needed * 1.01}")) == [savings]


def test_a_remedy_has_the_fewest_recomputed_blocks_and_no_needless_saving(printed):
    def suggested(flags, savings):
        needed = printed(f"{flags} {savings} --json")["memory"]["total"] / 2**30 / 0.75
        return suggestions(printed(f"{flags} --device-memory {needed * 1.001}"))

    compact = "--optimizer.mu-dtype int8 --optimizer.nu-dtype int8"
    wide = "--global-batch 1 --model.hidden 1024 --model.layers 2"
    assert suggested(wide, lean := f"{compact} --grad-dtype bf16") == [lean]
    long = f"--global-batch 1 --model.sequence-length 4096 --model.layers 4 {compact}"
    assert suggested(long, some := "--model.checkpointing full --model.checkpointed-layers 2") == [
        some
    ]


def advice_on_a_device(limit, flags, error=None):
    device = mock.Mock(**{"memory_stats.return_value": limit and {"bytes_limit": limit}})
    config = parse_train(f"{TINY} {flags}".split()[1:])
    with (
        mock.patch.object(jax, "local_devices", return_value=[device]),
        pytest.raises(MemoryError) as refusal,
        explaining_memory(config, 1),
    ):
        raise error or ValueError("RESOURCE_EXHAUSTED: Out of memory")
    return str(refusal.value)


def test_a_run_out_of_memory_is_told_what_fits_on_its_gpu(printed, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    flags = "--global-batch 4 --model.checkpointing full --model.sequence-length 4096"
    flags += " --optimizer.mu-dtype int8 --optimizer.nu-dtype int8"
    limit = printed(f"{flags} --micro-batch 1 --json")["memory"]["total"] * 1.2
    advice = advice_on_a_device(limit, flags)
    assert suggestions(advice) == ["--micro-batch 1"]
    assert "50% of a GPU now. --memory-fraction 0.95 gives it more" in advice


def test_out_of_memory_is_recognized_under_any_status_code_and_other_errors_pass():
    late = "INTERNAL: Error dispatching computation: Out of memory allocating 8 bytes."
    assert "8 bytes)" in advice_on_a_device(None, "", jax.errors.JaxRuntimeError(late))
    with pytest.raises(jax.errors.JaxRuntimeError, match="Shared memory"):
        advice_on_a_device(
            None, "", jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Shared memory")
        )


def test_a_run_out_of_memory_is_told_no_setting_that_would_be_refused():
    assert "--mesh.sequence-parallel" in advice_on_a_device(None, "--mesh.tensor 2")
    odd = "--mesh.tensor 2 --model.sequence-length 9"
    assert "--mesh.sequence-parallel" not in advice_on_a_device(None, odd)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data absent.txt", "absent.txt does not exist"),
        ("--data absent.txt --devices 2 --json", "absent.txt does not exist"),
        ("--data .", "There are no files in ."),
        ("--model.vocab-size 100", "--model.vocab-size must be at least 256"),
        (f"--init-from {FIXTURES}/run-v3 --tokenizer ./absent", "There is no folder './absent'"),
        (f"--init-from {FIXTURES}/run-v3 --model.layers 5", "but the weights of"),
    ],
)
def test_a_plan_refuses_the_inputs_that_a_run_would(capsys, monkeypatch, tmp_path, flags, cause):
    monkeypatch.chdir(tmp_path)
    assert run(f"plan {flags}") == 2
    assert cause in capsys.readouterr().err


def test_a_ranking_accounts_for_every_mesh(printed):
    ranking = printed("--devices 4 --json")

    def meshes(entries):
        return [tuple(entry["mesh"].values()) for entry in entries]

    plans = ranking["plans"]
    found = sorted(zip(meshes(plans), (plan["zero_stage"] for plan in plans), strict=True))
    assert found == [(mesh, stage) for mesh in ((2, 2, 1), (4, 1, 1)) for stage in (1, 2, 3)]
    assert sorted(meshes(ranking["left_out"])) == [(1, 1, 4), (1, 2, 2), (1, 4, 1), (2, 1, 2)]
    assert [plan["cost"] for plan in plans] == sorted(plan["cost"] for plan in plans)


def test_a_ranking_takes_a_higher_stage_only_when_the_lower_ones_do_not_fit(printed):
    flags = "--devices 8 --mesh.data 8 --model.hidden 256 --model.layers 6 --micro-batch 1"
    plans = printed(f"{flags} --json")["plans"]
    assert [plan["zero_stage"] for plan in plans] == [1, 2, 3]
    needed = plans[2]["memory"]["total"] / 2**30 / 0.75
    text = printed(f"{flags} --device-memory {needed * 1.01}")
    assert "Best: --mesh.data 8 --mesh.tensor 1 --mesh.pipeline 1 --zero-stage 3" in text
    assert "8x1x1 at ZeRO-1: Parameters, gradients and optimizer state alone" in text


def test_a_mesh_that_fits_comes_before_a_cheaper_one(printed):
    """Sharding the weights saves memory, but here the activations make much more traffic."""
    flags = "--devices 2 --model.hidden 1024 --global-batch 4096 --micro-batch 1 --zero-stage 1"
    cheap, small = printed(f"{flags} --json")["plans"]
    assert (cheap["mesh"]["data"], small["mesh"]["tensor"]) == (2, 2)
    between = (cheap["memory"]["total"] + small["memory"]["total"]) / 2
    text = printed(f"{flags} --device-memory {between / 2**30 / 0.75}")
    assert "Best: --mesh.data 1 --mesh.tensor 2 --mesh.pipeline 1" in text


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ("--devices 7", ["7x1x1: --global-batch 16", "1x7x1: 2 heads", "can run these settings"]),
        ("--devices 2 --device-memory 1e-6", ["state alone do not fit", "Try more --devices"]),
        ("--devices 16 --mesh.tensor 16", ["1x16x1: The tensor axis would span hosts"]),
    ],
)
def test_a_ranking_says_why_no_mesh_is_left(printed, flags, phrases):
    text = printed(flags)
    assert [phrase for phrase in phrases if phrase not in text] == []


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--mesh.tensor 3", "2 heads do not divide among 3"),
        ("--mesh.pipeline 2", "1 layer(s) cannot fill 2 stages"),
        ("--mesh.data 5", "--global-batch 16 does not divide"),
        ("--cpu-devices 3 --mesh.tensor 2", "3 CPU devices do not divide by tensor 2"),
        ("--mesh.tensor 2 --devices-per-host 1", "would span hosts"),
        ("--zero-stage 4", "--zero-stage must be"),
        ("--zero-stage 2 --optimizer.no-zero", "which --optimizer.no-zero forbids"),
        ("--devices 0", "--devices must be at least 1"),
        ("--devices 6 --mesh.tensor 4", "No mesh of --devices 6 has --mesh.tensor 4"),
        ("--device-memory nan", "--device-memory must be above 0"),
        ("--device-memory 80e9", "If that is bytes, give 74.51."),
        ("--devices 2 --device-memory 81559", "If that is MiB, give 79.65."),
    ],
)
def test_a_mesh_that_cannot_work_is_refused(capsys, flags, cause):
    assert run(f"{TINY} {flags}") == 2
    assert cause in capsys.readouterr().err


def test_the_data_ranks_of_a_host_pool_their_links():
    def rate(axis, **sizes):
        return Hardware().link_rate({"data": 1, "tensor": 1, "pipeline": 1} | sizes, axis) / 1e9

    assert [rate("data", data=8), rate("data", data=16)] == [450, 400]
    assert [rate(axis, data=2, tensor=8, pipeline=2) for axis in ("data", "pipeline")] == [50, 50]
