from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

from jaxmp.cli.settings import parse_plan, parse_train
from jaxmp.config.presets import preset
from jaxmp.config.schedule import make_schedule
from jaxmp.config.schema import flatten
from jaxmp.models import GPT


def from_file(tmp_path, text, *flags, encoding="utf-8"):
    (tmp_path / "run.yaml").write_text(text, encoding)
    return parse_train([*flags, "--config", str(tmp_path / "run.yaml")])


def test_flags_override_the_file_which_overrides_the_preset(tmp_path):
    text = "steps: 7\nseed: 3\nmodel:\n  layers: 5\n"
    config = from_file(tmp_path, text, "--steps", "9", "gpt2-124m", "--model.heads", "6")
    assert (config.steps, config.seed, config.out) == (9, 3, Path("runs/gpt2-124m"))
    assert (config.model.layers, config.model.heads, config.model.hidden) == (5, 6, 768)


@pytest.mark.parametrize("parse", [parse_train, lambda argv: parse_plan(argv).config])
@pytest.mark.parametrize(
    ("flags", "name", "values"),
    [
        ("--data a.txt gpt2-124m", "data", ["a.txt"]),
        ("--profile --data=a.txt b.txt GPT2-124M --seed 1", "data", ["a.txt", "b.txt"]),
        ("--mesh.stage_layers 5 7 gpt2-124m", "mesh.stage_layers", [5, 7]),
        ("--out t5-tiny --lora.targets key gpt2-124m", "lora.targets", ["key"]),
        ("--data a.txt t5-tiny --no-kernels gpt2-124m", "data", ["a.txt", "t5-tiny"]),
    ],
)
def test_the_preset_may_follow_a_flag_of_several_values(parse, flags, name, values):
    config = parse(flags.split())
    assert (config.model.hidden, flatten(config)[name]) == (768, values)


def test_a_word_that_is_both_a_preset_and_a_path_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("t5-tiny").touch()
    with pytest.raises(ValueError, match="both a preset and a path"):
        parse_train(["--data", "a.txt", "t5-tiny"])
    for paths in (["a.txt", "./t5-tiny"], ["t5-tiny"]):
        assert parse_train(["--data", *paths]).data[-1] == Path("t5-tiny")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.vocab-size 3000000000", "--model.vocab-size must be at most 2,147,483,647"),
        ("--model.vocab-size 2147483647", "padded .* must be at most .*, not 2147483648"),
        ("--model.max-positions 3000000000", "--model.max-positions must be at most"),
        ("--model.end-tokens 1 3000000000", "--model.end-tokens must be at most"),
        ("--model.hidden 1073741824", "--model.hidden must be at most"),
        ("--model.layers 100000000", "--model.layers must be at most"),
        ("--model.mlp-ratio 100000000", "The MLP's width"),
        ("--global-batch 100000000", "--global-batch x the sequence length"),
        ("--model.sequence-length 16777216 --global-batch 127", "attention scores"),
        ("--optimizer.warmup-steps 3000000000", "--optimizer.warmup-steps must be at most"),
    ],
)
def test_sizes_that_xla_cannot_hold_are_refused(flags, message):
    with pytest.raises(ValueError, match=message):
        parse_train([*flags.split(), "--steps", str(10**12)]).check()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_values_as_people_type_them(tmp_path, encoding):
    text = (
        "Steps: 10_000\r\nseed: 010\r\n\r\nglobal-batch: 1e2\r\ndata: a.txt\r\nmesh:\r\n"
        "optimizer: {learning_rate: 1e-4, loss_scale: 1024,\r\n"
        "  clip_norm: ~, zero: No, master: none}\r\n"
    )
    config = from_file(tmp_path, text, encoding=encoding)
    assert (config.steps, config.seed, config.global_batch) == (10000, 10, 100)
    assert config.data == (Path("a.txt"),)
    o = config.optimizer
    assert (o.learning_rate, o.loss_scale, o.clip_norm, o.zero, o.master) == (
        1e-4,
        1024,
        None,
        False,
        "none",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nstpes: 2", "line 2: unknown setting stpes. Did you mean steps"),
        ("learning_rate: 1", "indented under `optimizer:`"),
        ("steps: 1.5", "steps must be a whole number, not '1.5'"),
        ("steps: 1\nsteps: 2", "set twice"),
        ("model:\n  checkpointing: yes", "line 2: model.checkpointing must be one of none,"),
        ("model: big", "model must hold lines"),
        ("- steps", "the file must hold lines"),
        ("steps: [1", "is not valid YAML"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"run.yaml.*{message}"):
        from_file(tmp_path, text)


def test_the_schedule_warms_up_and_follows_a_cosine():
    flags = "--steps 110 --optimizer.warmup-steps 10 --optimizer.learning-rate 2"
    rates = make_schedule(parse_train(flags.split()))(np.array([0, 4, 9, 59, 109, 500]))
    np.testing.assert_allclose(rates, [0.2, 1, 2, 1.1, 0.2, 0.2], rtol=1e-6)


def test_gpt2_124m_has_gpt2s_parameters():
    config = preset("gpt2-124m")
    model = nnx.eval_shape(lambda: GPT(config.model, policy=config.policy, rngs=nnx.Rngs(0)))
    padding = (50304 - 50257) * 768
    assert sum(x.size for x in jax.tree.leaves(model)) - padding == 124_439_808
