import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
from helpers import as_float64, assert_close, assert_same_bits, bf16, via_updates
from jaxmp import peft
from jaxmp.utils import trees
from tiny_models import logits_of, make_batch, make_model, mean_loss, params_of
from tuned_models import randomize


def arrays(model, kind):
    return trees.by_path(nnx.state(model, kind))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("family", ["gpt", "t5", "bert", "llama"])
@pytest.mark.parametrize("method", [peft.LoRA(targets=("attention", "mlp")), "ia3"])
def test_lora_ia3_and_adapters_start_as_the_identity(family, method):
    model, batch = make_model(family=family), make_batch(2, family=family)
    before = logits_of(model, batch)
    assert_same_bits(logits_of(peft.apply(model, method, "adapter"), batch), before)


def test_dtypes_and_what_trains_follow_from_types():
    methods = "lora", "adapter", peft.PTuning(2, "lstm", 4)
    base = arrays(make_model("bf16-O2"), nnx.Param)
    made_in_o2 = peft.apply(make_model("bf16-O2"), methods[0])
    peft.apply(made_in_o2, *methods[1:])  # It must not freeze the first.
    cast_later = jaxmp.Policy.from_name("bf16-O2").apply(peft.apply(make_model(), *methods))
    for model in (made_in_o2, cast_later):
        assert {x.dtype for x in jax.tree.leaves(model)} == {np.dtype(bf16)}
        assert list(arrays(model, peft.InferenceTable)) == [("prompt", "table")]
        assert arrays(model, peft.Frozen).keys() == base.keys() | {("prompt", "table")}
        assert ("blocks", "0", "adapters", "mlp", "norm", "scale") in arrays(model, nnx.Param)
        assert jax.eval_shape(lambda m: m(make_batch(positions=6)["ids"]), model).dtype == bf16


@pytest.mark.parametrize("family", ["gpt", "t5", "llama"])
def test_a_bottleneck_follows_attention_and_the_mlp(family):
    model = randomize(peft.apply(make_model(family=family), peft.Adapters(5)))
    block, x = model.blocks[0], np.random.default_rng(0).normal(size=(2, 4, 32)).astype("f4")

    def adapted(sublayer, x):
        w, change = as_float64(params_of(block.adapters[sublayer])), as_float64(x)
        centered = change - change.mean(-1, keepdims=True) * (family == "gpt")
        normal = centered / np.sqrt((centered**2).mean(-1, keepdims=True) + model.config.norm_eps)
        low = (normal * w["norm"]["scale"] + w["norm"].get("bias", 0)) @ w["down"]["weight"]
        low += w["down"]["bias"]
        return (change + (low * sigmoid(low)) @ w["up"]["weight"] + w["up"]["bias"]).astype("f4")

    middle = x + adapted("attention", block.attention(block.attention_norm(x)))
    assert_close(block(x), middle + adapted("mlp", block.mlp(block.mlp_norm(middle))), 1e-5)


def test_the_lstm_encoder_against_float64():
    encoder = randomize(peft.apply(make_model(), peft.PTuning(3, "lstm", 4))).prompt.encoder
    w = as_float64(params_of(encoder))

    def direction(w, rows):
        output = cell = np.zeros(4)
        for x in rows:
            gates = x @ w["input"]["weight"] + w["input"]["bias"]
            i, f, g, o = np.split(gates + output @ w["recurrent"]["weight"], 4)
            cell = sigmoid(f) * cell + sigmoid(i) * np.tanh(g)
            yield (output := sigmoid(o) * np.tanh(cell))

    x = w["embedding"]
    for pair in w["lstm"].values():
        x = np.hstack([list(direction(pair[0], x)), list(direction(pair[1], x[::-1]))[::-1]])
    x = np.maximum(x @ w["mlp"][0]["weight"] + w["mlp"][0]["bias"], 0)
    assert_close(encoder(), x @ w["mlp"][1]["weight"] + w["mlp"][1]["bias"], 1e-5)


@pytest.mark.parametrize("method", [peft.LoRA(dropout=0.5), peft.Adapters(dropout=0.5)])
def test_dropout_needs_keys_and_touches_only_what_is_added(method):
    ids, keys = make_batch(2)["ids"], jaxmp.nn.sample_keys(jax.random.key(0), np.arange(2))
    both = jax.jit(lambda model: (model(ids), model(ids, keys=keys)))
    model = peft.apply(make_model(), method)
    assert_same_bits(*both(model))
    without, with_keys = both(randomize(model))
    assert np.abs(with_keys - without).max() > 0.1


@pytest.mark.parametrize("loop", ["nnx", "step", "update", "wrapped"])
def test_a_loop_of_ones_own_leaves_the_base_and_the_table_alone(loop):
    model = make_model("bf16-O2", peft=("adapter", peft.PTuning(2, width=4)))
    model.tokens.weight[...] = model.tokens.weight[...].at[0, 0].set(-0.0)
    batch = make_batch(2, positions=6)
    frozen, before = arrays(model, peft.Frozen), arrays(model, nnx.Param)
    tx = jaxmp.adamw(0.05, weight_decay=0.1)
    if loop == "wrapped":
        tx = jaxmp.with_master_weights(optax.adamw(0.05, weight_decay=0.1))
    if loop == "nnx":
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        nnx.jit(lambda m, o: o.update(m, nnx.grad(mean_loss)(m, batch)))(model, optimizer)
    else:
        _, grads = jax.jit(jaxmp.value_and_grad(mean_loss))(model, batch)
        step = via_updates(tx) if loop == "update" else tx.step
        model, state = jax.jit(step)(grads, tx.init(model), model)
        assert trees.by_path(state.remainder).keys() == before.keys()
    assert_same_bits(arrays(model, peft.Frozen), frozen)
    assert not any(np.array_equal(x, before[p]) for p, x in arrays(model, nnx.Param).items())


def test_generation_reads_the_table_and_refreshes_it_first(monkeypatch):
    model = randomize(peft.apply(make_model(), peft.PTuning(2, "embedding")))
    prompt = np.array([[3, 4, 5]])
    for _ in range(3):
        prompt = np.hstack([prompt, logits_of(model, {"ids": prompt})[:, -1:].argmax(-1)])
    assert jaxmp.generate(model, [3, 4, 5], max_tokens=3) == prompt[0, 3:].tolist()
    assert_same_bits(model.prompt.table[...], model.prompt.encoder.embedding[...])
    with pytest.raises(ValueError, match="6 positions beside its virtual tokens"):
        jaxmp.generate(model, [3, 4, 5], max_tokens=5)
    monkeypatch.setattr(type(model.prompt), "refresh", lambda self: None)
    model.prompt.encoder.embedding[...] *= np.nan
    assert jaxmp.generate(model, [3, 4, 5], max_tokens=3) == prompt[0, 3:].tolist()


def test_berts_binary_head_and_target_positions_count_from_the_text():
    model = make_model(family="bert", max_positions=10, peft=(peft.PTuning(2, "embedding"),))
    batch = make_batch(3, family="bert")
    stream = jax.jit(lambda model: model.stream(batch))(model)
    assert_close(model.order_logits(stream), model.order(np.tanh(model.pooler(stream[:, 2]))), 1e-6)
    chosen = {key: batch[key][:, ::-1] for key in ("targets", "mask")}
    chosen["target_positions"] = np.tile(np.arange(8)[::-1], (3, 1))
    assert_close(model.finish(stream, batch | chosen), model.finish(stream, batch), 1e-6)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ((), "needs a method"),
        (("prefix",), "Unknown method 'prefix'"),
        ((peft.LoRA,), "Unknown method"),
        (("lora+ia3",), "LoRA or IA3 but not both"),
        (("adapter", "adapter"), "each method once"),
        ((peft.LoRA(rank=0),), "lora.rank must be at least 1"),
        ((peft.LoRA(rank=(8,)),), "lora.rank must be a whole number"),
        ((peft.LoRA(alpha=float("nan")),), "lora.alpha must be above 0"),
        ((peft.LoRA(targets=()),), "lora.targets is empty"),
        (("adapter", peft.LoRA(targets="c_attn")), "'c_attn', which names no layer.*query"),
        ((peft.Adapters(dropout=1),), "adapter.dropout must be"),
        ((peft.PTuning(8),), "leaves none of the model's 8 positions"),
        ((peft.PTuning(2, "gru"),), "Use embedding, mlp, lstm"),
    ],
)
def test_a_refused_method_leaves_the_model_as_it_was(methods, message):
    model = make_model()
    paths = list(arrays(model, nnx.Param))
    with pytest.raises(ValueError, match=message):
        peft.apply(model, *methods)
    assert list(arrays(model, nnx.Param)) == paths


def test_a_seed_in_place_of_rngs_leaves_the_model_as_it_was():
    with pytest.raises(TypeError, match=r"nnx\.Rngs\(0\)"):
        peft.apply(model := make_model(), "lora", rngs=0)
    assert not arrays(model, peft.Frozen)


def test_what_cannot_be_merged_or_exported_is_refused(tmp_path):
    model = peft.apply(make_model(), "adapter", peft.PTuning(2, "embedding"))
    with pytest.raises(ValueError, match="Only LoRA and IA3"):
        peft.merge(model)
    with pytest.raises(ValueError, match=r"cannot hold adapter\+ptuning"):
        jaxmp.save_pretrained(model, tmp_path / "merged")
    with pytest.raises(ValueError, match="peft loads one of"):
        jaxmp.save_adapter(model, tmp_path / "adapter")
    with pytest.raises(ValueError, match="2 virtual tokens take the other positions"):
        model(make_batch()["ids"])
    with_a_head = peft.apply(make_model(), "lora")
    with_a_head.extra = nnx.Param(np.zeros(2))
    with pytest.raises(ValueError, match="also trains 'extra'"):
        jaxmp.save_adapter(with_a_head, tmp_path / "adapter")
    assert not list(tmp_path.iterdir())
