import dataclasses
import json
import re
import resource
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import jaxmp
from commands import FIXTURES, run
from helpers import PEERS, assert_same_bits, cast, f32
from jaxmp.checkpoint.adapted import abstract_model
from jaxmp.models.pretrained import weights_of
from jaxmp.utils import trees
from tiny_models import make_model


def tensors_in(folder):
    return {k: x for file in folder.glob("*.safetensors") for k, x in load_file(file).items()}


def rewritten(folder, name, change=lambda tensors: tensors, **settings):
    config = json.loads((PEERS / name / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    save_file(change(tensors_in(PEERS / name)), folder / "model.safetensors")
    return folder


def weights(source):
    return dict(jaxmp.open_pretrained(source).weights())


@pytest.mark.parametrize("name", ["gpt", "gpt-untied", "t5", "t5-gated", "bert", "bert-untied"])
def test_an_export_holds_what_transformers_saved(tmp_path, name):
    jaxmp.save_pretrained(jaxmp.load_pretrained(PEERS / name), tmp_path)
    found, expected = tensors_in(tmp_path), tensors_in(PEERS / name)
    if name == "bert-untied":  # transformers saves this one, and never reads it.
        expected["cls.predictions.bias"] = expected["cls.predictions.decoder.bias"]
    expected = {k: x for k, x in expected.items() if "embed_tokens" not in k}
    assert sorted(found) == sorted(expected)
    assert_same_bits(found, expected)
    ours, theirs = (json.loads((x / "config.json").read_text()) for x in (tmp_path, PEERS / name))
    differing = {key for key in ours if ours[key] != theirs[key] and "drop" not in key}
    assert differing <= {"n_inner", "tie_word_embeddings", "feed_forward_proj"}
    assert_same_bits(weights(tmp_path), weights(PEERS / name))
    with pytest.raises(FileExistsError, match="is not an empty folder"):
        jaxmp.save_pretrained(jaxmp.open_pretrained(PEERS / name), tmp_path)


@pytest.mark.parametrize("name", ["gpt", "t5-gated"])
def test_a_large_model_goes_in_shards_and_a_few_rows_at_a_time(tmp_path, monkeypatch, name):
    monkeypatch.setattr("jaxmp.models.hugging_face.tensors._SHARD_BYTES", 6000)
    monkeypatch.setattr("jaxmp.parallel.host_weights._CHUNK", 100)
    jaxmp.save_pretrained(jaxmp.load_pretrained(PEERS / name), tmp_path)
    shards = {file.name: load_file(file) for file in tmp_path.glob("model-*-of-*.safetensors")}
    sizes = [sum(x.nbytes for x in shard.values()) for shard in shards.values()]
    assert max(sizes) <= 6000 < sum(sizes)
    assert json.loads((tmp_path / "model.safetensors.index.json").read_text()) == {
        "metadata": {"total_size": sum(sizes)},
        "weight_map": {key: file for file, shard in shards.items() for key in shard},
    }
    assert_same_bits(weights(tmp_path), weights(PEERS / name))


def test_a_run_is_read_only_as_its_weights_are_asked_for(tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES / "run-v3", tmp_path / "run")
    expected = weights(folder)
    monkeypatch.setattr(
        "jaxmp.checkpoint.weights._GROUP", sum(x.size for x in expected.values()) // 2
    )
    monkeypatch.setattr("jaxmp.parallel.host_weights._CHUNK", 100)
    found = jaxmp.open_pretrained(folder).weights()
    assert_same_bits(found, expected)
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(ValueError, match="was deleted while it was read"):
        dict(found)


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "float8_e4m3fn"])
def test_any_float_dtype(tmp_path, dtype):
    rewritten(tmp_path, "t5", lambda tensors: {k: x.astype(dtype) for k, x in tensors.items()})
    expected = {path: x.astype(dtype).astype("f4") for path, x in weights(PEERS / "t5").items()}
    assert_same_bits(weights_of(jaxmp.load_pretrained(tmp_path)), expected)


def as_gpt2_stores_it(tensors):
    bare = {name.removeprefix("transformer."): x for name, x in tensors.items()}
    return bare | {
        "h.0.attn.bias": np.ones((1, 1, 4, 4), bool),
        "lm_head.weight": bare["wte.weight"],
    }


def as_t5_small_stores_it(tensors):
    unused = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
    tensors["decoder.embed_tokens.weight"] = tensors.pop("shared.weight")
    return tensors | {unused: np.ones((8, 2), "f4")}


def as_old_bert_stores_it(tensors):
    return {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for name, x in tensors.items()
    } | {"bert.embeddings.position_ids": np.arange(32)}


@pytest.mark.parametrize(
    ("name", "change"),
    [("gpt", as_gpt2_stores_it), ("t5", as_t5_small_stores_it), ("bert", as_old_bert_stores_it)],
)
def test_other_spellings(tmp_path, name, change):
    assert_same_bits(weights(rewritten(tmp_path, name, change)), weights(PEERS / name))


def test_the_generation_config_names_the_end_tokens(tmp_path):
    (rewritten(tmp_path, "gpt") / "generation_config.json").write_text('{"eos_token_id": [2, 3]}')
    assert jaxmp.open_pretrained(tmp_path).config.end_tokens == (2, 3)


def without(pattern):
    return lambda tensors: {k: x for k, x in tensors.items() if not re.search(pattern, k)}


def with_norm(value):
    return lambda tensors: tensors | {"transformer.ln_f.bias": np.full(16, value)}


@pytest.mark.parametrize(
    ("name", "change", "settings", "message"),
    [
        ("gpt", dict, {"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}, "GemmaFor"),
        ("bert", dict, {"architectures": ["BertForTokenClassification"]}, "BertForTokenClass"),
        ("bert", dict, {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("gpt", dict, {"activation_function": "mish"}, "the activation 'mish'"),
        ("gpt", dict, {"n_layer": "2"}, "n_layer must be of the type int"),
        ("gpt", dict, {"n_embd": 32}, r"has the shape .*config\.json calls for"),
        (
            "gpt",
            without(r"h\.1\.mlp\.c_fc\.w"),
            {},
            r"lacks the tensor transformer\.h\.1\.mlp\.c_fc",
        ),
        ("t5", dict, {"tie_word_embeddings": False}, r"lacks the tensor lm_head\.weight"),
        ("bert", without("^cls"), {}, r"lacks the tensors cls\.predictions\.bias, .* 2 more"),
        ("gpt", with_norm(1), {}, r"ln_f\.bias is I64"),
        ("gpt", with_norm(np.nan), {}, "final_norm.bias holds nan"),
        ("gpt", with_norm(1e5), {}, "holds 100000, which is not finite in float16"),
    ],
)
def test_what_cannot_load_is_named(tmp_path, name, change, settings, message):
    with pytest.raises(ValueError, match=message):
        jaxmp.load_pretrained(rewritten(tmp_path, name, change, **settings), "fp16-O2")


def test_unused_tensors_and_settings_that_do_not_fit_are_named(tmp_path):
    with pytest.warns(UserWarning, match=r"no use for the tensors transformer\.h\.1"):
        weights(rewritten(tmp_path, "gpt", n_layer=1))
    with pytest.raises(ValueError, match=r"model\.heads is 4, but the weights of .* need 2"):
        jaxmp.load_pretrained(PEERS / "gpt", heads=4)


@pytest.mark.parametrize("family", ["gpt", "t5", "bert"])
def test_an_export_fits_the_settings_that_it_came_from(tmp_path, family):
    jaxmp.save_pretrained(model := make_model(family=family, mlp_ratio=2), tmp_path)
    exported = jaxmp.open_pretrained(tmp_path)
    assert_same_bits(dict(exported.weights(model.config)), weights_of(model))
    for config in (model.config, exported.config):
        with pytest.raises(ValueError, match=r"model\.mlp_"):
            exported.weights(dataclasses.replace(config, mlp_ratio=3))


def test_missing_and_damaged_files_are_named(tmp_path):
    folder = shutil.copytree(PEERS / "gpt", tmp_path / "gpt")
    shard = folder / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"00002\.safetensors is not a whole safetensors"):
        weights(folder)
    for file in (shard.name, "model.safetensors.index.json", "config.json"):
        (folder / file).unlink()
        with pytest.raises(FileNotFoundError, match=f"has no {file.removesuffix('.index.json')}"):
            weights(folder)
    with pytest.raises(FileNotFoundError, match="There is no folder"):
        weights(str(tmp_path / "absent"))


def test_an_export_that_finds_no_room_says_so_and_leaves_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # The limit would cut it.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        status = run(f"export {PEERS}/gpt {tmp_path}/export")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2
    assert re.search("safetensors could not be written.*too large", capsys.readouterr().err)
    assert not list(tmp_path.iterdir())


def test_a_hub_name_is_read_through_the_hubs_cache(tmp_path, monkeypatch):
    from huggingface_hub import constants

    home, commit = tmp_path / "models--someone--tiny", "0" * 40
    shutil.copytree(PEERS / "gpt", home / "snapshots" / commit)
    (home / "refs").mkdir()
    (home / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same_bits(weights("someone/tiny"), weights(PEERS / "gpt"))
    with pytest.raises(FileNotFoundError, match="someone/other is not a folder, and the Hugging"):
        weights("someone/other")


@pytest.mark.parametrize(
    ("precision", "tx"),
    [
        ("bf16-O2", jaxmp.adamw(0.1, shard_axis="data")),
        ("fp16-O2", jaxmp.with_master_weights(optax.sgd(0.1), shard_axis="data", loss_scale=8)),
    ],
)
def test_an_initial_state_on_three_axes_keeps_every_bit(tmp_path, precision, tx):
    def with_low_bits(tensors):  # The bias's are a tie, which a cast would round the other way.
        tie = np.full(61, 1 + 2**-8, "f4")
        return {k: x * np.float32(1.001) for k, x in tensors.items()} | {
            "cls.predictions.bias": tie
        }

    pretrained = jaxmp.open_pretrained(rewritten(tmp_path, "bert", with_low_bits))
    policy = jaxmp.Policy.from_name(precision)
    step = jaxmp.make_train_step(
        lambda: pretrained.config.build(policy=policy, rngs=nnx.Rngs(0)),
        tx,
        jaxmp.make_mesh(2, 2, 2),
    )
    state = step.unstack(step.init(pretrained=pretrained))
    _, params, optimizer = jax.tree.map(lambda x: jnp.asarray(np.asarray(x)), state)
    masters, expected = trees.by_path(jaxmp.master_params(params, optimizer)), pretrained.weights()
    assert {x.dtype for x in trees.by_path(params).values()} == {policy.param_dtype}
    assert_same_bits({p: x[: len(expected[p])] for p, x in masters.items()}, cast(expected, f32))
    assert not jnp.any(masters["tokens", "weight"][61:])


@pytest.mark.parametrize(
    ("name", "alias", "setting"),
    [
        ("gpt", "num_attention_heads", "heads"),
        ("gpt", "hidden_size", "hidden"),
        ("gpt", "num_hidden_layers", "layers"),
        ("gpt", "max_position_embeddings", "max_positions"),
        ("t5", "num_attention_heads", "heads"),
        ("t5", "hidden_size", "hidden"),
        ("t5", "num_hidden_layers", "layers"),
        ("t5", "head_dim", "head_size"),
    ],
)
def test_an_alias_overrules_the_setting_as_in_transformers(tmp_path, name, alias, setting):
    config = jaxmp.open_pretrained(rewritten(tmp_path, name, **{alias: 4})).config
    assert getattr(config, setting) == 4


def test_the_alias_of_t5s_layers_leaves_the_decoder_alone(tmp_path):
    rewritten(tmp_path, "t5", num_hidden_layers=4, num_decoder_layers=None)
    config = jaxmp.open_pretrained(tmp_path).config
    assert (config.layers, config.decoder_layers) == (4, 2)  # As T5Config.from_dict gives them.


@pytest.mark.parametrize("name", ["gpt", "gpt-untied", "t5", "t5-gated", "bert", "bert-untied"])
def test_an_embedding_grows_by_rows_that_are_its_mean(tmp_path, name):
    jaxmp.save_pretrained(jaxmp.load_pretrained(PEERS / name, vocab_size=63), tmp_path)
    before, after = weights(PEERS / name), weights(tmp_path)
    for path, x in before.items():
        np.testing.assert_array_equal(after[path][: len(x)], x)
        new = [x.mean(0), x.mean(0)] if path[0] in ("tokens", "output") else x[:0]
        np.testing.assert_allclose(after[path][len(x) :], new, atol=1e-6)


def test_a_frozen_embedding_does_not_grow():
    pretrained = jaxmp.open_pretrained(PEERS / "gpt")
    config = dataclasses.replace(pretrained.config, vocab_size=63)
    model = abstract_model(config, [jaxmp.peft.LoRA()], jaxmp.Policy())
    with pytest.raises(ValueError, match="its embedding cannot grow from 61"):
        pretrained.checked(config).weights_for(model)


def test_what_only_jaxmps_models_can_do_refuses_any_other(tmp_path):
    own, extended = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), make_model()
    for save in (jaxmp.save_pretrained, jaxmp.save_adapter):
        with pytest.raises(TypeError, match=r"not a Linear.*jaxmp\.Checkpoints"):
            save(own, tmp_path)
    with pytest.raises(TypeError, match="GPT, T5, BERT or Llama, not a Linear"):
        jaxmp.open_pretrained(PEERS / "gpt").weights_for(own)
    with pytest.raises(TypeError, match=r"must come from jaxmp\.load_tokenizer"):
        jaxmp.save_pretrained(extended, tmp_path, tokenizer="bytes")
    with pytest.raises(TypeError, match=r"must come from jaxmp\.load_tokenizer"):
        jaxmp.generate(extended, "a", tokenizer="bytes")
    extended.value_head = own
    with pytest.raises(ValueError, match="differs from a plain GPT in the parameter value_head"):
        jaxmp.save_pretrained(extended, tmp_path)
    assert not list(tmp_path.iterdir())
