"""Checks the block's seams: given modules, users' subclasses and wrappers, and named scopes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmp
from helpers import assert_close, assert_same_bits
from jaxmp import nn
from jaxmp.nn.attention_inputs import AttentionInputs
from jaxmp.nn.block import Block
from jaxmp.nn.kernels import overrides
from jaxmp_kernels import backend, choices
from tiny_models import make_batch, make_model

POLICY = jaxmp.Policy()
X, SOURCE = np.random.default_rng(0).normal(size=(2, 2, 6, 8)).astype("f4")
LENGTHS = np.int32([6, 3])
MASK = np.arange(6) < LENGTHS[:, None]
BIAS = np.random.default_rng(1).normal(size=(2, 6, 6)).astype("f4")


def make_block(**options):
    return nn.TransformerBlock(8, 2, 16, policy=POLICY, rngs=nnx.Rngs(0), init_std=0.5, **options)


def subclass(module, **methods):
    """Turns `module` into an instance of a new subclass, named Custom, that has `methods`."""
    object.__setattr__(module, "__class__", type("Custom", (type(module),), methods))


def doubled(cls, name="__call__"):
    return {name: lambda *args, **options: 2 * getattr(cls, name)(*args, **options)}


def test_a_block_computes_with_the_modules_that_it_is_given():
    class PrefixSum(nnx.Module):
        def __call__(self, x, keys=None, *, mask=None, position_bias=None, cache=None):
            return jnp.cumsum(x * mask[..., None], 1)

    block = Block(
        attention_norm=jnp.tanh,
        attention=PrefixSum(),
        mlp_norm=jnp.sin,
        mlp=lambda x, keys: x**2,
        policy=POLICY,
        checkpointing="full",
    )
    middle = X + np.cumsum(np.tanh(X) * MASK[..., None], 1)
    assert_close(block(X, mask=MASK), middle + np.sin(middle) ** 2, 1e-6)


def test_lengths_and_a_mask_hide_the_same_padding():
    attention = make_block(causal=False).attention
    alone = jax.jit(type(attention).__call__)(attention, X[1:, :3])
    for inputs in (AttentionInputs(key_lengths=LENGTHS), AttentionInputs(key_mask=MASK)):
        found = jax.jit(type(attention).call_with)(attention, X, None, inputs)
        assert_close(found[1:, :3], alone, 1e-6)


def test_padding_of_a_wrong_shape_or_in_both_forms_is_refused():
    block = make_block()
    for mask in (LENGTHS[:1], MASK[:, :5], MASK[:, None]):
        with pytest.raises(ValueError, match=r"Give \(2, 6\), .* or \(2,\)"):
            jax.eval_shape(lambda mask: block(X, mask=mask), mask)
    with pytest.raises(ValueError, match="not both"):
        jax.eval_shape(lambda: block.call_with(X, None, AttentionInputs(LENGTHS, MASK)))


@pytest.mark.parametrize("checkpointing", ["none", "full"])
def test_subclasses_and_wrappers_get_the_public_keyword_arguments(checkpointing):
    seen = {}

    def self_attention(self, x, keys=None, *, mask=None, position_bias=None, cache=None):
        seen["attention"] = mask.shape, position_bias.shape
        return nn.SelfAttention.__call__(self, x, keys, mask=mask, position_bias=position_bias)

    class Wrapper(nnx.Module):
        def __init__(self, inner):
            self.inner = inner

        def __call__(self, x, **options):
            seen[type(self.inner).__name__] = set(options)
            return self.inner(x, **options)

    plain, custom = (make_block(cross_attention=True, checkpointing=checkpointing) for _ in "ab")
    subclass(custom.attention, __call__=self_attention)
    custom.cross_attention, custom.mlp = Wrapper(custom.cross_attention), Wrapper(custom.mlp)
    run = jax.jit(lambda f: f(X, mask=LENGTHS, position_bias=BIAS, source=SOURCE, source_mask=MASK))
    assert_same_bits(run(custom), run(plain))
    assert seen == {
        "attention": ((2,), (2, 6, 6)),
        "CrossAttention": {"keys", "source", "mask", "cache"},
        "MLP": {"keys"},
    }


def test_overrides_sees_subclasses_instance_attributes_and_other_classes():
    first, second = (nn.Embedding(4, 2, policy=POLICY, rngs=nnx.Rngs(0)) for _ in range(2))
    subclass(first, **doubled(nn.Embedding))
    assert not overrides(first, nn.Embedding, "logits")
    assert overrides(first, nn.Embedding, "logits", "__call__")
    assert overrides(first, nn.Linear, "__call__")
    second.logits = first.logits
    assert overrides(second, nn.Embedding, "logits")


def traced_for_an_h100(change):
    """Returns the kernel choices and the gradient's program of a GPT that `change` has changed."""
    model = make_model("bf16-O2", hidden=128, heads=2, sequence_length=64, pad_vocab_to=128)
    change(model)
    with backend.abstract_mode(), choices.recording() as found:
        jaxpr = jax.make_jaxpr(jax.grad(lambda m: m.loss(make_batch(4, 0, 64))))(model)
    return found, re.sub("0x[0-9a-f]+", "", str(jaxpr))


def test_subclasses_that_override_no_forward_pass_keep_every_kernel():
    def subclass_every_layer(model):
        block = model.blocks[0]
        attention, mlp = block.attention, block.mlp
        for layer in (model.tokens, block.mlp_norm, attention, attention.output, mlp, mlp.down):
            subclass(layer, __init__=lambda self: None)

    found, program = traced_for_an_h100(subclass_every_layer)
    assert (len(found.used), found.reasons) == (4, {})
    assert program == traced_for_an_h100(lambda model: None)[1]


@pytest.mark.parametrize(
    ("layer_of", "method", "reasons"),
    [
        (lambda m: m.blocks[0].mlp_norm, "__call__", {"norms": "Custom has its own __call__"}),
        (lambda m: m.blocks[0].attention, "call_with", {"norms": "Custom or its last linear"}),
        (
            lambda m: m.blocks[0].mlp.down,
            "__call__",
            {"norms": "MLP or its last linear", "the MLP": "Linear.__call__"},
        ),
        (lambda m: m.tokens, "logits", {"cross entropy": "`logits` is overridden"}),
    ],
)
def test_an_override_that_costs_a_kernel_is_reported(layer_of, method, reasons):
    found, _ = traced_for_an_h100(
        lambda model: subclass(layer_of(model), **doubled(type(layer_of(model)), method))
    )
    assert found.reasons.keys() == reasons.keys()
    assert all(words in found.reasons[name] for name, words in reasons.items())


@pytest.mark.parametrize(
    ("layer_of", "method"),
    [
        (lambda block: block.mlp_norm, "__call__"),
        (lambda block: block.attention, "call_with"),
        (lambda block: block.mlp, "__call__"),
        (lambda block: block.mlp.down, "__call__"),
        (lambda block: block.mlp.down, None),
    ],
)
def test_a_subclass_has_the_gradients_of_the_unfused_formula(layer_of, method):
    """The norm's kernel would give the last bias a wrong gradient if it ignored an override."""
    block = make_block()
    subclass(layer_of(block), **(doubled(type(layer_of(block)), method) if method else {}))

    def unfused(block, x):
        x = x + block.attention(block.attention_norm(x))
        return x + block.mlp(block.mlp_norm(x))

    def gradients(forward):
        return jax.jit(jax.value_and_grad(lambda block: (forward(block, X) * SOURCE).sum()))(block)

    found, expected = gradients(Block.__call__), gradients(unfused)
    assert_close(
        *(np.hstack(list(map(np.ravel, jax.tree.leaves(x)))) for x in (found, expected)), 1e-6
    )


def test_layers_are_named_in_the_lowered_step_forward_and_backward():
    step = jaxmp.make_train_step(make_model(family="t5"), jaxmp.adamw(0.1), jaxmp.make_mesh())
    text = step.trace(make_batch(2, family="t5")).lower().as_text(debug_info=True)
    for scope in ("attention", "cross_attention", "mlp", "norm", "embedding", "lm_head_loss"):
        assert re.search(rf'loc\("[^"]*(?<!transpose\()jvp\({scope}\)\)*/', text), scope
        assert re.search(rf'loc\("[^"]*transpose\(jvp\({scope}\)\)', text), scope


def test_like_blocks_are_traced_equally_often_however_many_there_are(monkeypatch):
    traces, forward = [], Block._forward
    monkeypatch.setattr(Block, "_forward", lambda *args: traces.append(None) or forward(*args))
    counts = []
    for layers in (2, 4):
        step = jaxmp.make_train_step(make_model(layers=layers), jaxmp.adamw(0.1), jaxmp.make_mesh())
        traces.clear()
        step.trace(make_batch(2))
        counts.append(len(traces))
    assert counts[0] == counts[1] > 0


def test_a_last_layer_behind_a_property_counts_its_bias_gradient_once():
    class Renamed(nn.MLP):
        down = property(lambda self: self.proj, lambda self, x: setattr(self, "proj", x))

    shared = {"policy": jaxmp.Policy(), "rngs": nnx.Rngs(0)}
    block = nn.TransformerBlock(8, 2, 16, **shared)
    block.mlp = Renamed(8, 16, **shared)
    grads = jax.grad(lambda block: block(jnp.ones((1, 1, 8))).sum())(block)
    assert grads.mlp.down.bias[...].tolist() == [1] * 8


def test_a_subclass_keeps_the_meaning_of_attributes_named_like_newer_options():
    class Local(nn.SelfAttention):
        def __init__(self, *sizes, **options):
            super().__init__(*sizes, **options)
            self.window, self.rotary = 2, True
            self.query_norm = self.key_norm = nn.RMSNorm(4, policy=POLICY)

    own, plain = (
        kind(8, 2, policy=POLICY, rngs=nnx.Rngs(0), init_std=0.5)
        for kind in (Local, nn.SelfAttention)
    )
    assert_same_bits(own(X), plain(X))
