"""Checkpoints with compact moments, and resuming with other dtypes or another master mode."""

import shutil

import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

import jaxmp
from commands import FIXTURES, losses, run
from helpers import as_float64, assert_close, assert_same_bits
from jaxmp.checkpoint import step_folder
from jaxmp.utils import trees
from tiny_models import make_model

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")
TRAIN = f"train --config {FIXTURES}/tiny.yaml --data {FIXTURES}/text.txt"
COMPACT = "--optimizer.mu-dtype int8 --optimizer.nu-dtype fp16"


def format_of(where):
    return ocp.metadata(where.resolve()).custom_metadata["format_version"]


def test_a_stored_compact_run_opens_and_continues_with_other_moment_dtypes(tmp_path, capsys):
    """Made by TRAIN with COMPACT and --steps 2. Never make it again: users have such runs."""
    out = shutil.copytree(FIXTURES / "run-compact", tmp_path / "run")
    stored = ocp.load(out / "checkpoints/2")
    weight = jaxmp.open_pretrained(out).weights()["tokens", "weight"]
    halves = (stored[f"{prefix}.tokens.weight"] for prefix in ("params", "optimizer.remainder"))
    assert_same_bits(weight, jaxmp.join(*halves))
    assert run(f"{TRAIN} --optimizer.mu-dtype int8 --steps 4 --out {out}") == 0
    assert "Converted nu of 8 arrays from fp16 to fp32." in capsys.readouterr().out
    with_fp32_moments = [5.5551, 5.4399, 5.2971, 4.9907]
    np.testing.assert_allclose(losses(out), with_fp32_moments, rtol=1e-3)
    assert [format_of(out / "checkpoints" / step) for step in "24"] == [3, 3]


def test_a_stored_run_with_padded_arrays_opens_and_continues(tmp_path):
    """Made by TRAIN with these flags, --steps 2 and --zero-stage 3, in three processes with data 3
    and tensor 2. Never make it again: users have such runs."""
    out, flags = (
        shutil.copytree(FIXTURES / "run-padded", tmp_path / "run"),
        "--global-batch 6 --precision fp32",
    )
    assert run(f"{TRAIN} {flags} --steps 2 --out {tmp_path}/alone") == 0
    found, expected = (jaxmp.open_pretrained(x).weights() for x in (out, tmp_path / "alone"))
    matrices = [path for path, x in expected.items() if x.ndim > 1]
    assert_close([found[p] for p in matrices], [expected[p] for p in matrices], 1e-4)
    for folder in (out, tmp_path / "alone"):
        assert run(f"{TRAIN} {flags} --steps 4 --out {folder}") == 0
    np.testing.assert_allclose(losses(out), losses(tmp_path / "alone"), rtol=1e-5)
    assert [format_of(out / "checkpoints" / step) for step in "24"] == [4, 1]


def test_an_adapter_run_resumes_with_other_moment_dtypes(tmp_path, capsys):
    out, base = shutil.copytree(FIXTURES / "run-adapter", tmp_path / "run"), FIXTURES / "run-v1"
    command = f"{TRAIN} --init-from {base} --peft adapter+ptuning --adapter.width 2 --steps 3"
    command += f" --ptuning.encoder lstm --ptuning.width 2 --out {out} --optimizer.master none"
    assert run(f"{command} --optimizer.nu-dtype int8") == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "from fp32 to int8, which rounds them" in said
    assert "from remainders to none, which drops their low bits" in said


def make_step(sizes, pad, **options):
    model = make_model("bf16-O2", layers=2, hidden=8, heads=2, mlp_hidden=4096, pad_vocab_to=pad)
    tx = jaxmp.adamw(0.1, shard_axis="data", **options)
    return jaxmp.make_train_step(model, tx, jaxmp.make_mesh(*sizes))


def contents(step, state):
    """Returns the masters and moments in fp32, without the rows that pad the vocabulary."""
    state = jax.device_get(step.unstack(state))
    found = jaxmp.master_params(state.params, state.optimizer), *jaxmp.moments(state.optimizer)
    return [np.asarray(x)[: 29 if "tokens" in p else None] for p, x in trees.by_path(found).items()]


def test_a_checkpoint_changes_its_storage_format_and_its_mesh(tmp_path):
    first = make_step((1, 1, 1), 8, master="full")
    generator, like = np.random.default_rng(0), first.abstract_state()
    # Every storage format holds powers of two exactly.
    state = jax.tree.map(
        lambda x: np.asarray(2 ** generator.integers(0, 9, x.shape), x.dtype), like
    )
    masters = jax.tree.map(lambda x: np.float32(1.001 * x), state.optimizer.master)
    state = first.stack(state._replace(optimizer=state.optimizer._replace(master=masters)))
    expected, said = contents(first, state), []
    second = make_step((2, 2, 2), 20, mu_dtype="int8", nu_dtype="fp16")
    last = make_step((1, 1, 1), 8, mu_dtype="int8", master="none")
    with jaxmp.Checkpoints(tmp_path / "a", first) as checkpoints:
        checkpoints.save(state)
    assert format_of(tmp_path / "a" / str(state.step)) == step_folder.FULL_FORMAT
    with jaxmp.Checkpoints(tmp_path / "a", second) as checkpoints:
        with pytest.raises(ValueError, match=r"convert mu of 16 arrays .*on_conversion=print"):
            checkpoints.restore()
        state = checkpoints.restore(on_conversion=said.append)
    assert_same_bits(contents(second, state), expected)
    for x, like in zip(*map(jax.tree.leaves, (state, second.abstract_state())), strict=True):
        assert x.sharding.is_equivalent_to(like.sharding, x.ndim)

    with jaxmp.Checkpoints(tmp_path / "b", second) as checkpoints:
        checkpoints.save(state)
    with jaxmp.Checkpoints(tmp_path / "b", last) as checkpoints:
        found = contents(last, checkpoints.restore(on_conversion=said.append))
    count = len(expected) // 3
    assert_same_bits(found[count:], expected[count:])
    assert_same_bits(
        as_float64(found[:count]), [np.round(x / 1.001) for x in as_float64(expected[:count])]
    )
    assert said[-2:] == [
        "Converted nu of 16 arrays from fp16 to fp32.",
        f"Converted the master weights of {count} arrays from remainders to none, which drops "
        "their low bits.",
    ]
