"""A family that jaxmp has never seen needs one line in the registry, and nothing else."""

import ast
import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jaxmp
from commands import FIXTURES, rows, run
from helpers import assert_same_bits
from jaxmp import nn
from jaxmp.cli.settings import parse_train
from jaxmp.models.config import ModelConfig
from jaxmp.models.decoder_only import DecoderOnly
from jaxmp.models.families import FAMILIES
from jaxmp.models.family import Family
from jaxmp.models.hugging_face.converter import QKV, Converter
from jaxmp.models.layers import LayerFactory
from jaxmp.models.pretrained import weights_of
from jaxmp.nn.block import Block
from jaxmp.utils.ranges import Count
from jaxmp.utils.unprintable import printable
from tiny_models import CONFIG, logits_of


@dataclasses.dataclass(frozen=True)
class ToyConfig(ModelConfig):
    family = "toy"
    architecture = "decoder"

    widening: Count = 1
    """Block n's MLP has n times this many more features."""

    def build(self, *, policy, rngs):
        return Toy(self, policy=policy, rngs=rngs)


class Toy(DecoderOnly):
    """A decoder with RMS norms and gated MLPs of growing width, and no positions at all."""

    def __init__(self, config, *, policy, rngs):
        make = LayerFactory(config, policy, rngs)
        shared = make.shared | {"bias": False, "output_std": config.init_std}
        self.config, self.policy = config, policy
        self.tokens = make.token_embedding()
        self.blocks = nnx.List(
            Block(
                attention_norm=make.norm(nn.RMSNorm),
                attention=nn.SelfAttention(config.hidden, config.heads, **shared),
                mlp_norm=make.norm(nn.RMSNorm),
                mlp=nn.MLP(config.hidden, 8 + n * config.widening, gated=True, **shared),
                policy=policy,
                dropout=config.dropout,
                checkpointing=config.checkpointing,
            )
            for n in range(config.layers)
        )
        self.final_norm = make.norm(nn.RMSNorm)
        self.output = make.token_embedding()


MODEL = ToyConfig(2, 8, 2, sequence_length=8, vocab_size=256, tie_embeddings=False, init_std=0.5)
PRESET = {
    "model": dataclasses.replace(MODEL, dropout=0.1),
    "global_batch": 4,
    "sample_bytes": 4,
    "mesh": {"data": 1},
    "optimizer": {"learning_rate": 0.02, "warmup_steps": 1, "decay_steps": 10},
}
TOY = Family(ToyConfig, presets={"toy-tiny": PRESET})


def build(**changes):
    return dataclasses.replace(MODEL, **changes).build(policy=jaxmp.Policy(), rngs=nnx.Rngs(0))


def greedy(model, prompt, count):
    """Takes a full forward pass for each token. The mask is causal, so one shape serves all."""
    ids = np.zeros((1, 32), np.int32)
    ids[0, : len(prompt)] = prompt
    for position in range(len(prompt), len(prompt) + count):
        ids[0, position] = np.asarray(logits_of(model, {"ids": ids}))[0, position - 1].argmax()
    return ids[0, len(prompt) : len(prompt) + count].tolist()


def test_it_trains_resumes_and_generates(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(FAMILIES, "toy", TOY)
    straight, resumed = tmp_path / "straight", tmp_path / "resumed"
    train = f"train toy-tiny --model.widening 4 --data {FIXTURES}/text.txt --val-fraction 0"
    assert run(f"{train} --steps 8 --out {straight}") == 0
    assert run(f"{train} --steps 3 --out {resumed}") == 0
    assert run(f"{train} --steps 8 --out {resumed}") == 0
    assert "Resuming after step 3" in capsys.readouterr().out
    assert rows(resumed) == rows(straight)
    assert rows(straight)[-1]["loss"] < rows(straight)[0]["loss"]
    model = jaxmp.load_pretrained(resumed)
    assert_same_bits(model, jaxmp.load_pretrained(straight))
    assert model.blocks[1].mlp.up.weight.shape == (8, 12)

    # The output is longer than a training sequence, which learned positions would not allow.
    assert run(f"generate {resumed} --prompt the --max-tokens 12") == 0
    expected = jaxmp.load_tokenizer(resumed).decode([*b"the", *greedy(model, list(b"the"), 12)])
    assert capsys.readouterr().out == printable(expected) + "\n"

    tuning = parse_train(f"--init-from {resumed} --peft lora".split())
    assert (tuning.model.widening, tuning.optimizer.learning_rate) == (4, 5e-4)
    assert run(f"export {resumed} {tmp_path}/export") == 2
    assert "A TOY cannot be exported" in capsys.readouterr().err
    assert not (tmp_path / "export").exists()

    monkeypatch.delitem(FAMILIES, "toy")
    assert run(f"generate {resumed} --prompt the") == 2
    assert "names the model family 'toy', but this jaxmp has gpt" in capsys.readouterr().err


def test_a_config_that_would_load_as_another_family_is_refused():
    settings = parse_train([])
    unnamed = type("Unnamed", (type(settings.model),), {})
    with pytest.raises(ValueError, match="would not load again as a Unnamed"):
        dataclasses.replace(settings, model=unnamed()).check()


def test_a_config_must_name_one_of_the_three_architectures():
    with pytest.raises(TypeError, match=r"Odd\.architecture must be"):
        type("Odd", (ToyConfig,), {"architecture": "gpt2-small"})().check()


@pytest.mark.parametrize(
    "changes", [{"end_tokens": {3}}, {"end_tokens": None}, {"mlp_ratio": None}]
)
def test_a_program_may_give_any_collection_of_end_tokens_and_none_for_an_unread_setting(changes):
    config = dataclasses.replace(CONFIG, mlp_hidden=8, **changes)
    assert config.build(policy=jaxmp.Policy(), rngs=nnx.Rngs(0)).config == config


def test_a_range_counts_in_a_postponed_annotation():
    @dataclasses.dataclass(frozen=True)
    class Windowed(ToyConfig):
        window: "Count" = 0

    with pytest.raises(ValueError, match=r"model\.window must be at least 1"):
        Windowed().check()


def test_it_is_planned_and_its_setting_is_checked(monkeypatch, capsys):
    monkeypatch.setitem(FAMILIES, "toy", TOY)
    assert run("plan toy-tiny --model.widening 4") == 0
    parameters = 2 * 256 * 8 + 8 + 2 * (2 * 8 + 4 * 8 * 8) + 3 * 8 * (8 + 12)
    assert f"TOY of {parameters:,} parameters" in capsys.readouterr().out
    assert run("plan toy-tiny --model.widening 0") == 2
    assert "widening must be at least 1" in capsys.readouterr().err


def test_cached_generation_of_padded_prompts_after_virtual_tokens():
    model = jaxmp.peft.apply(build(), "lora", "adapter", jaxmp.peft.PTuning(2, "embedding"))
    prompts = [[5], list(range(20))]
    expected = [greedy(model, prompt, 10) for prompt in prompts]
    assert len({*expected[0], *expected[1]}) > 4
    assert jaxmp.generate(model, prompts, max_tokens=10) == expected


class PlainConverter(Converter):
    model_type = "plain"
    architectures = ("PlainForCausalLM",)
    fields = {
        name: (name, getattr(MODEL, name))
        for name in ("layers", "hidden", "heads", "vocab_size", "tie_embeddings", "activation")
    }
    modules = {"tokens": "embed", "final_norm": "norm", "output": "lm_head"}

    def block_module(self, config, number, path):
        return f"layers.{number}.{path}"

    def unsupported_reason(self, config):
        return None if config.widening == 1 else "A plain model has no widening."


class FusedConverter(PlainConverter):
    model_type = "fused"
    architectures = ("FusedForCausalLM",)
    fields = PlainConverter.fields | {"widening": ("widening", 1)}

    def link(self, config, path):
        link = super().link(config, path)
        if path[-2] not in QKV:
            return link
        return link._replace(name=link.name.replace(path[-2], "qkv"), qkv_index=QKV.index(path[-2]))

    def unsupported_reason(self, config):
        return None


@pytest.mark.parametrize(("widening", "model_type"), [(1, "plain"), (2, "fused")])
def test_several_model_types_load_as_one_family(monkeypatch, tmp_path, widening, model_type):
    monkeypatch.setitem(
        FAMILIES, "toy", Family(ToyConfig, {}, (PlainConverter(), FusedConverter()))
    )
    jaxmp.save_pretrained(model := build(widening=widening), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == model_type
    tensors, ours = load_file(tmp_path / "model.safetensors"), weights_of(model)
    name = "layers.1.attention.{}.weight"
    key = tensors[name.format("key")] if widening == 1 else tensors[name.format("qkv")][8:16]
    np.testing.assert_array_equal(key, ours["blocks", "1", "attention", "key", "weight"].T)
    assert_same_bits(weights_of(jaxmp.load_pretrained(tmp_path)), ours)


def test_no_adapter_is_exported_without_a_converter(monkeypatch, tmp_path):
    monkeypatch.setitem(FAMILIES, "toy", TOY)
    with pytest.raises(ValueError, match="A TOY cannot be exported"):
        jaxmp.save_adapter(jaxmp.peft.apply(build(), "ptuning"), tmp_path)


def test_the_registry_has_no_clashing_names():
    assert all(name == family.config.family for name, family in FAMILIES.items())
    presets = [name for family in FAMILIES.values() for name in family.presets]
    model_types = [x.model_type for family in FAMILIES.values() for x in family.converters]
    assert len(presets) == len(set(presets))
    assert len(model_types) == len(set(model_types))


ALLOWED = {
    "checkpoint/run_record.py": {"gpt"},  # Format 1 stored no family.
    "data/conversation.py": {"gpt"},  # ShareGPT calls the assistant this.
    "data/tokenizer/base.py": {"gpt", "t5", "bert"},  # Runs store these in byte tokenizers' names.
    "data/tokenizer/classes.py": {"t5", "bert", "llama"},  # These are transformers' model types.
}


def families_named_in(source):
    """Returns the families that `source` imports, takes from `models`, or spells as a string."""
    names = "|".join(FAMILIES)
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and node.value in FAMILIES:
            found.add(node.value)
        elif isinstance(node, ast.Import | ast.ImportFrom | ast.Attribute):
            pattern = rf"\bmodels(?:\.| import (?:.*, )?)({names})(?:Config)?\b"
            found.update(map(str.lower, re.findall(pattern, ast.unparse(node), re.IGNORECASE)))
    return found


@pytest.mark.parametrize(
    "source",
    [
        "from jaxmp.models import T5Config",
        "from jaxmp.models import base, t5",
        "from jaxmp.models.t5.model import T5",
        "import jaxmp.models.t5",
        "isinstance(model, models.T5)",
        "config.family == 't5'",
        "{'t5': 3}[config.family]",
    ],
)
def test_the_scan_finds_each_way_to_name_a_family(source):
    assert families_named_in(source) == {"t5"}


def test_only_its_folder_and_the_registry_name_a_family():
    root, found = Path(jaxmp.__file__).parent, {}
    for file in root.rglob("*.py"):
        path = file.relative_to(root).as_posix()
        if path not in ("models/__init__.py", "models/families.py"):
            own = {name for name in FAMILIES if path.startswith(f"models/{name}/")}
            if named := families_named_in(file.read_text()) - own - ALLOWED.get(path, set()):
                found[path] = named
    assert found == {}
