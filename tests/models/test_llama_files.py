"""The checkpoints and their answers are transformers' own: see fixtures/peers/make_llamas.py."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import jaxmp
from helpers import PEERS, assert_close, assert_same_bits
from jaxmp import peft
from jaxmp.models import LlamaConfig
from jaxmp.models.llama.hugging_face import CONVERTERS

LLAMAS = PEERS / "llamas"
NAMES = ["llama", "llama-biases", "mistral", "qwen2", "qwen3"]
VARIANTS = json.loads((LLAMAS / "variants.json").read_text())
ANSWERS = dict(np.load(LLAMAS / "answers.npz"))
ABSENT = "(absent)"


def settings(folder, file="config.json"):
    return json.loads((folder / file).read_text())


def tensors_in(folder):
    return {k: x for file in folder.glob("*.safetensors") for k, x in load_file(file).items()}


def variant(folder, name, changes):
    stored = settings(shutil.copytree(LLAMAS / name, folder)) | changes
    (folder / "config.json").write_text(
        json.dumps({k: x for k, x in stored.items() if x != ABSENT})
    )
    return folder


def tiny(**changes):
    config = LlamaConfig(layers=2, hidden=8, heads=2, vocab_size=16, sequence_length=8)
    return dataclasses.replace(config, **changes).build(policy=jaxmp.Policy(), rngs=nnx.Rngs(0))


@pytest.mark.parametrize("case", [*NAMES, *VARIANTS])
def test_logits_past_position_256_and_an_export_with_the_same_settings(case, tmp_path):
    folder = variant(tmp_path / "source", *VARIANTS.get(case, (case, {})))
    model = jaxmp.load_pretrained(folder)
    logits = jax.jit(lambda model: model(ANSWERS["ids"]))(model)
    assert_close(np.asarray(logits)[:, ANSWERS["positions"]], ANSWERS[case], 3e-5)
    jaxmp.save_pretrained(model, tmp_path / "export", dtype="bfloat16")
    assert jaxmp.open_pretrained(tmp_path / "export").config.resolved() == model.config.resolved()
    ours, theirs = settings(tmp_path / "export"), settings(folder)
    for name in ("model_type", "architectures"):
        assert ours[name] == theirs[name]
    assert "rope_parameters" not in ours  # transformers 4 would ignore it.
    ours, theirs = tensors_in(tmp_path / "export"), tensors_in(folder)
    assert ours.keys() == theirs.keys()
    assert_same_bits(ours, theirs)


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_greedy_output(name):
    model = jaxmp.load_pretrained(LLAMAS / name)
    found = jaxmp.generate(model, ANSWERS["ids"][0, :10].tolist(), max_tokens=12, end_tokens=())
    assert found == ANSWERS[f"{name} greedy"].tolist()


@pytest.mark.parametrize("converter", CONVERTERS, ids=lambda x: x.model_type)
def test_a_missing_setting_has_transformers_default(converter):
    spelled_out = settings(LLAMAS, "defaults.json")[converter.model_type]
    bare, full = (LlamaConfig(**converter.from_json(x, "x")) for x in ({}, spelled_out))
    assert bare.resolved() == full.resolved()
    assert bare.window == (4096 if converter.model_type == "mistral" else None)
    assert converter.from_json({"num_key_value_heads": None}, "x")["kv_heads"] is None


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type 'dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "rope_type 'longrope'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("qwen2", {"rope_scaling": {"mrope_section": [1, 1]}}, r"rope_scaling\.mrope_section"),
        ("qwen2", {"rope_parameters": {"full_attention": {}}}, r"rope_parameters\.full_attention"),
        ("llama", {"rope_scaling": {"type": "llama3", "factor": 2}}, "lacks high_freq_factor"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": "2"}}, "factor must be of the"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 0}}, "rope_factor"),
        ("llama", {"rope_scaling": {"factor": 2}}, r"rope_scaling\.factor = 2"),
        ("llama", {"rope_scaling": "yarn"}, "rope_scaling must be of the type dict"),
        ("llama", {"is_causal": False}, "is_causal = False"),
        ("llama", {"per_layer_config": {"0": {"head_dim": 2}}}, "per_layer_config"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"num_key_value_heads": 3}, "3 key-value heads"),
        ("llama", {"attention_bias": True}, r"lacks the tensors .*k_proj\.bias"),
        ("qwen2", {"layer_types": ["linear_attention"] * 2}, "'linear_attention' in layer_types"),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types has 1 entries, not 2"),
        ("qwen2", {"use_sliding_window": False}, "no sliding_window is in use"),
        ("qwen3", {"model_type": "qwen3_moe", "architectures": ABSENT}, "'qwen3_moe'"),
        ("qwen3", {"head_dim": ABSENT}, r"has the shape \(32, 16\), but .* \(256"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, name, changes, message):
    with pytest.raises(ValueError, match=message):
        jaxmp.open_pretrained(variant(tmp_path / "model", name, changes)).weights()


@pytest.mark.parametrize(
    ("scaling", "idle"),
    [
        ({"type": "yarn", "factor": 4}, {"finetuned": True}),
        ({"type": "yarn", "factor": 4}, {"attn_factor": 0.88}),
        ({"type": "linear", "factor": 4}, {"original_max_position_embeddings": 64}),
        ({"type": "default"}, {"factor": 1.0}),
    ],
)
def test_rotary_keys_that_transformers_reads_past_change_nothing(scaling, idle, recwarn):
    plain, found = (CONVERTERS[0].from_json({"rope_scaling": scaling | x}, "x") for x in ({}, idle))
    assert found == plain
    assert ["attn_factor = 0.88" in str(x.message) for x in recwarn] == [True] * (
        "attn_factor" in idle
    )


def test_a_context_can_be_stretched_when_loading(tmp_path):
    jaxmp.save_pretrained(tiny(rope_theta=100.0), source := tmp_path / "source")
    longer = {"rope_theta": 200.0, "rope_scaling": "yarn", "rope_factor": 4.0}
    longer["rope_original_positions"] = 8
    model, ids = jaxmp.load_pretrained(source, **longer), np.arange(16)[None]
    run = jax.jit(lambda model: model(ids))
    assert_same_bits(run(model), run(tiny(**longer)))
    with pytest.raises(ValueError, match=r"model.rope_theta differs .* an adapter's files"):
        jaxmp.open_pretrained(source).checked(model.config).weights_for(peft.apply(model, "lora"))
    jaxmp.save_pretrained(model, export := tmp_path / "export")
    for forgotten in ({"rope_theta": 100.0}, {"rope_scaling": "linear"}, {"rope_factor": 2.0}):
        with pytest.raises(ValueError, match=r"the weights of .* need"):
            jaxmp.open_pretrained(export).check(dataclasses.replace(model.config, **forgotten))


@pytest.mark.parametrize("kind", ["Qwen2Tokenizer", "GPT2Tokenizer", "bytes"])
def test_a_qwen2_export_warns_unless_its_tokenizer_is_qwens(tmp_path, kind, recwarn):
    shutil.copy(PEERS / "tokenizers" / "byte-level.json", tmp_path / "tokenizer.json")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
    tokenizer = jaxmp.load_tokenizer(kind if kind == "bytes" else tmp_path)
    model = tiny(qkv_bias=True, vocab_size=tokenizer.size)
    jaxmp.save_pretrained(model, tmp_path / "export", tokenizer=tokenizer)
    assert any("as Qwen's" in str(x.message) for x in recwarn) == (kind != "Qwen2Tokenizer")
    if kind == "bytes":
        assert jaxmp.load_tokenizer(tmp_path / "export").encode("é 12") == [*"é 12".encode()]


def test_an_old_checkpoint_without_a_head(tmp_path):
    tensors = {k.removeprefix("model."): x for k, x in tensors_in(LLAMAS / "llama").items()}
    tensors["layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8, "f4")
    folder = variant(tmp_path / "old", "llama", {"architectures": ["LlamaModel"]})
    save_file(tensors, folder / "model.safetensors")
    assert_same_bits(*(jaxmp.open_pretrained(x).weights() for x in (folder, LLAMAS / "llama")))


def test_an_export_keeps_the_generation_settings_and_the_longer_context(tmp_path):
    model = jaxmp.load_pretrained(LLAMAS / "qwen3", sequence_length=600, vocab_size=256)
    jaxmp.save_pretrained(model, tmp_path, tokenizer=jaxmp.load_tokenizer("bytes"))
    ids = {"bos_token_id": 3, "eos_token_id": [2, 3], "pad_token_id": 3}
    assert settings(tmp_path).items() >= (ids | {"max_position_embeddings": 600}).items()
    kept = settings(LLAMAS / "qwen3", "generation_config.json")
    del kept["transformers_version"], kept["_from_model_config"]
    assert settings(tmp_path, "generation_config.json") == kept
    assert kept.items() >= (ids | {"top_k": 20}).items()


@pytest.mark.parametrize(
    ("changes", "model_type"),
    [
        ({}, "llama"),
        ({"window": 4}, "mistral"),
        ({"heads": 3, "head_size": 4}, "mistral"),
        ({"qkv_bias": True}, "qwen2"),
        ({"qk_norm": True, "window": 4, "window_layers": (0,)}, "qwen3"),
    ],
)
def test_a_new_model_is_exported_as_the_first_type_that_fits(tmp_path, changes, model_type):
    jaxmp.save_pretrained(model := tiny(**changes), tmp_path)
    assert settings(tmp_path)["model_type"] == model_type
    assert settings(tmp_path)["bos_token_id"] is None  # transformers' default may be 1.
    assert not jaxmp.open_pretrained(tmp_path).misfit(model.config)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qk_norm": True, "mlp_bias": True}, "llama needs model.qk_norm.*qwen3 needs model.mlp_b"),
        ({"output_bias": True}, "model.qkv_bias and model.output_bias to be equal"),
        ({"window": 4, "export_type": "llama"}, "llama needs model.window.*export_type is llama"),
    ],
)
def test_a_model_that_no_type_can_express_is_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        jaxmp.save_pretrained(tiny(**changes), tmp_path)
    assert not list(tmp_path.iterdir())
