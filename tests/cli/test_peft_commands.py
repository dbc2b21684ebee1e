"""`--peft` runs, from the command line."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from orbax.checkpoint import v1 as ocp
from safetensors.numpy import load_file

import jaxmp
from commands import FIXTURES, losses, run
from helpers import PEERS, assert_close, assert_same_bits
from jaxmp.cli.settings import parse_train
from jaxmp.utils import trees
from tiny_models import logits_of, make_model

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")
ON_TEXT = f"train --config {FIXTURES}/tiny.yaml --data {FIXTURES}/text.txt"


def save_base(folder, **changes):
    model = make_model(vocab_size=360, sequence_length=12, **changes)
    jaxmp.save_pretrained(model, folder, tokenizer=jaxmp.load_tokenizer("bytes"))
    return folder


def test_lora_learns_pairs_resumes_and_exports_both_ways(pairs, tmp_path, capsys):
    base, out = save_base(tmp_path / "base", init_std=0.3), tmp_path / "run"
    train = f"train --peft lora --lora.targets attention mlp --data {pairs} --out {out} "
    train += "--mesh.data 1 --val-fraction 0 --optimizer.learning-rate 0.02 "
    train += "--optimizer.decay-steps 100 --optimizer.final-ratio 1"
    assert run(f"{train} --init-from {base} --steps 149") == 0
    assert "0 pair(s) are cut to 12 tokens" in capsys.readouterr().out
    stored = ocp.load(out / "checkpoints/149")
    assert all(".adapter." in name or not x.ndim for name, x in stored.items())

    moved, other = base.rename(tmp_path / "moved"), save_base(tmp_path / "other", init_std=0.1)
    record = (out / "run.json").read_text()
    for command, message in (
        (f"generate {out} --prompt yes", "is out of reach. If the base has moved"),
        (f"generate {out} --prompt yes --base {other}", "trained on another base"),
        (f"export {out} {tmp_path}/no --base {other}", "trained on another base"),
        (f"export {out} {tmp_path}/no --base {out}", "cannot be its own base"),
        (f"{train} --init-from {other} --steps 150", "trained on another base"),
        (f"{train} --init-from {moved} --lora.alpha 4", "--lora.alpha was 16.0"),
    ):
        assert run(command) == 2
        assert message in capsys.readouterr().err
    assert (out / "run.json").read_text() == record
    assert not (tmp_path / "no").exists()
    assert run(f"{train} --init-from {moved} --steps 149") == 0
    assert run(f"generate {out} --prompt yes") == 0  # It has noted the new path.
    assert run(f"{train} --init-from {moved} --steps 150 --lora.targets mlp attention") == 0
    assert losses(out)[-1] < losses(out)[0] / 20

    merged, adapter = tmp_path / "merged", tmp_path / "adapter"
    assert run(f"export {out} {merged}") == run(f"export {out} {adapter} --adapter") == 0
    assert run(f"generate {out} --prompt blue") == run(f"generate {merged} --prompt two") == 0
    assert capsys.readouterr().out.splitlines()[-2:] == ["blueblau", "twozwei"]
    batch = {"ids": np.array([list(b"redrot")])}
    assert_close(*(logits_of(jaxmp.load_pretrained(x), batch) for x in (merged, out)), 1e-5)
    model = jaxmp.load_pretrained(out)
    step = jaxmp.make_train_step(model, jaxmp.adamw(0.1), jaxmp.make_mesh())
    started = step.model(step.init(pretrained=jaxmp.open_pretrained(out)))
    assert_same_bits(started, model)  # Not merged, and then added again.
    settings = json.loads((adapter / "adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(moved)
    stored, name = ocp.load(out / "checkpoints/150"), "blocks.0.mlp.up.adapter.b.weight"
    master = jaxmp.join(stored[f"params.{name}"], stored[f"optimizer.remainder.{name}"])
    written = load_file(adapter / "adapter_model.safetensors")
    assert_same_bits(written["base_model.model.transformer.h.0.mlp.c_fc.lora_B.weight"], master.T)
    assert run(f"generate {adapter} --prompt blue") == 0
    assert capsys.readouterr().out.splitlines()[-1] == "blueblau"


def test_t5_takes_virtual_tokens_and_exports_them(pairs, tmp_path, capsys):
    base, out = save_base(tmp_path / "base", family="t5"), tmp_path / "run"
    command = f"train --init-from {base} --peft ptuning --ptuning.width 4 --data {pairs} --steps 2"
    command += " --model.sequence-length 5 --model.target-length 8 --mesh.data 1 --val-fraction 0"
    command += f" --precision fp32 --out {out}"
    assert run(command) == run(command) == 0  # The default number of tokens must hold on resuming.
    assert "1 input(s) are cut to 4 tokens" in capsys.readouterr().out
    assert run(f"export {out} {tmp_path}/adapter") == 0
    written = load_file(tmp_path / "adapter/adapter_model.safetensors")["prompt_embeddings"]
    assert_same_bits(written, ocp.load(out / "checkpoints/2")["frozen.prompt.table"])


def test_a_stored_adapter_run_opens_and_continues(tmp_path, capsys):
    """Made by this command with --steps 2. Never make it again: users have such runs."""
    out, base = shutil.copytree(FIXTURES / "run-adapter", tmp_path / "run"), FIXTURES / "run-v1"
    model = jaxmp.load_pretrained(out, "bf16-O2", base=base)
    table = ocp.load(out / "checkpoints/2")["frozen.prompt.table"]
    assert_same_bits([jax.jit(lambda x: x())(model.prompt.encoder)], [model.prompt.table[...]])
    assert_close(model.prompt.table[...], table, 2**-8)  # Another CPU may round otherwise.
    command = f"{ON_TEXT} --init-from {base} --peft adapter+ptuning --adapter.width 2 --steps 4"
    assert run(f"{command} --ptuning.encoder lstm --ptuning.width 2 --out {out}") == 0
    np.testing.assert_allclose(losses(out), [4.903, 4.8308, 4.7631, 4.7767], rtol=5e-4)
    assert run(f"export {out} {tmp_path}/export") == 2
    assert "cannot hold adapter+ptuning" in capsys.readouterr().err
    assert run(f"{ON_TEXT} --init-from {out} --peft ptuning --out {tmp_path}/next") == 2
    assert "repeat its command with more --steps" in capsys.readouterr().err


def test_a_run_and_its_export_are_one_base(tmp_path, capsys):
    out, base = shutil.copytree(FIXTURES / "run-adapter", tmp_path / "run"), FIXTURES / "run-v1"
    exported = tmp_path / "exported"
    assert run(f"export {base} {exported}") == 0
    models = [jaxmp.load_pretrained(out, base=given) for given in (base, exported)]
    assert_same_bits(*models)
    with pytest.raises(ValueError, match="trained on another base"):
        jaxmp.load_pretrained(out, base=PEERS / "gpt")  # It has other sizes.
    command = f"{ON_TEXT} --init-from {exported} --peft adapter+ptuning --adapter.width 2 --steps 2"
    assert run(f"{command} --ptuning.encoder lstm --ptuning.width 2 --out {out}") == 0
    assert "Resuming after step 2" in capsys.readouterr().out
    assert_same_bits(jaxmp.load_pretrained(out), models[0])


def test_a_step_goes_on_from_a_runs_adapter():
    run_folder, base = FIXTURES / "run-adapter", FIXTURES / "run-v1"
    model = jaxmp.load_pretrained(run_folder, "bf16-O2", base=base)
    step = jaxmp.make_train_step(model, jaxmp.adamw(0.1), jaxmp.make_mesh())
    state = step.init(pretrained=jaxmp.open_pretrained(run_folder, base=base))
    stored = ocp.load((run_folder / "checkpoints/2").resolve())
    for prefix, tree in (
        ("params", state.params),
        ("optimizer.remainder", state.optimizer.remainder),
    ):
        for path, x in trees.by_path(tree).items():
            assert_same_bits(x, stored[".".join((prefix, *path))])
    assert_same_bits(state.frozen["blocks"], nnx.state(model.blocks, jaxmp.peft.Frozen))


def test_the_kind_sets_the_rate_and_the_folder(tmp_path):
    config = parse_train(f"--init-from {PEERS}/gpt --peft ptuning".split())
    assert (config.out.name, config.ptuning.tokens, config.text_lengths) == (
        "gpt-ptuning",
        8,
        (24,),
    )
    (file := tmp_path / "run.yaml").write_text("peft: lora\nlora: {rank: 4, targets: [up, down]}")
    config = parse_train(f"--init-from {PEERS}/gpt --config {file}".split())
    assert config.methods == (jaxmp.peft.LoRA(4, targets=("up", "down")),)
    assert config.optimizer.learning_rate == 5e-4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--peft lora", "Name a base with --init-from"),
        ("BASE --lora.rank 4", "settings need --peft lora"),
        ("BASE --peft lora --lora.targets c_attn", "names no layer"),
        ("BASE --peft adapter --adapter.width 0", "adapter.width must be"),
        ("BASE --peft ptuning --ptuning.tokens 8", "too little room for text"),
    ],
)
def test_bad_arguments_are_named_before_any_write(tmp_path, capsys, flags, message):
    flags = flags.replace("BASE", f"--init-from {FIXTURES}/run-v1")
    assert run(f"{ON_TEXT} {flags} --out {tmp_path}/run") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
