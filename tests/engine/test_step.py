import functools
import re

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
import reference_gpt
from helpers import (
    assert_close,
    assert_same_bits,
    collectives,
    mesh_of,
)
from jaxmp import nn
from tiny_models import CONFIG, flat, make_batch, make_model, params_of

DROPOUT = {"dropout": 0.1, "attention_dropout": 0.1}


def train(model, tx, mesh, steps=4, **options):
    step = jaxmp.make_train_step(model, tx, mesh, **options)
    state, metrics = step.init(), []
    for number in range(steps):
        state, row = step(state, make_batch(seed=number % 2))
        metrics.append(jax.device_get(row))
    return step, state, jax.tree.map(lambda *x: np.array(x), *metrics)


def sharded_adam(**options):
    return jaxmp.adamw(0.01, eps=1e-4, clip_norm=1.0, shard_axis="data", **options)


def all_but_tokens(tx, for_tokens):
    return optax.partition({False: tx, True: for_tokens}, lambda p: {k: k == "tokens" for k in p})


@functools.cache
def on_one_device():
    return train(make_model(**DROPOUT), sharded_adam(), jaxmp.make_mesh())


def test_follows_a_plain_optax_loop():
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01, eps=1e-4))
    params = params_of(make_model())
    state, expected = tx.init(params), []

    @jax.jit
    def plain(params, state, batch):
        loss, grads = jax.value_and_grad(reference_gpt.mean_loss)(params, batch, CONFIG)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, (loss, optax.tree.norm(grads))

    for number in range(4):
        params, state, row = plain(params, state, make_batch(seed=number % 2))
        expected.append(row)
    for ours, mesh in ((sharded_adam(), jaxmp.make_mesh()), (tx, jaxmp.make_mesh(2, 2))):
        _, found, metrics = train(make_model(), ours, mesh)
        assert_close(np.stack([metrics.loss, metrics.grad_norm], 1), np.array(expected), 2e-6)
        assert_close(flat(found.params), flat(params), 1e-5)


@pytest.mark.parametrize(
    ("data", "tensor", "options"),
    [
        (2, 4, {}),
        (2, 2, {"microbatches": 3, "accumulate_dtype": "remainder"}),
    ],
)
def test_any_mesh_trains_as_one_device_with_dropout(data, tensor, options):
    mesh = jaxmp.make_mesh(data, tensor)
    step, state, metrics = train(make_model(**DROPOUT), sharded_adam(), mesh, **options)
    one_step, one_state, expected = on_one_device()
    assert_close(metrics[:2], expected[:2], 2e-6)
    assert_close(flat(state.params), flat(one_state.params), 1e-5)
    assert_close(
        step.evaluate(state, make_batch()), one_step.evaluate(one_state, make_batch()), 2e-6
    )


def test_dropout_differs_by_step_and_is_off_in_evaluation():
    step, state, metrics = train(make_model(**DROPOUT), optax.sgd(0.0), jaxmp.make_mesh(), 3)
    assert metrics.loss[0] != metrics.loss[2]
    total, count = step.evaluate(state, make_batch())
    assert_close(total / count, reference_gpt.mean_loss(state.params, make_batch(), CONFIG), 2e-6)


def test_a_chain_with_zero_scatters_gradients_and_gathers_16_bits():
    tx = optax.chain(optax.clip_by_global_norm(1.0), jaxmp.adamw(0.01, shard_axis="data"))
    step = jaxmp.make_train_step(make_model("bf16-O2"), tx, jaxmp.make_mesh(4), microbatches=3)
    state = step.init()
    found = collectives(step.lower(state, make_batch()).compile())
    size = sum(x.size for x in jax.tree.leaves(state.params))
    assert not any(c.in_loop for c in found)
    totals = {}
    for c in found:
        if c.size > 1:
            totals[c.kind, c.dtype] = totals.get((c.kind, c.dtype), 0) + c.size
    assert totals == {("reduce-scatter", "f32"): size / 4, ("all-gather", "u16"): size}


def test_a_profile_can_tell_the_phases_of_a_step():
    step = jaxmp.make_train_step(make_model(), sharded_adam(), jaxmp.make_mesh(2))
    text = step.lower(step.abstract_state(), make_batch()).compile().as_text()
    scopes = {
        operation: " ".join(re.findall(rf' {operation}\(.*op_name="([^"]*)"', text))
        for operation in ("dot", "reduce-scatter", "all-gather")
    }
    assert "/forward/" in scopes["dot"]
    assert "/backward/" in scopes["dot"]
    assert "/reduce_gradients/" in scopes["reduce-scatter"]
    assert "/optimizer/" in scopes["all-gather"]


def test_bf16_weights_get_gradients_of_fp32_precision():
    model = make_model("bf16-O2", checkpointing="full")
    _, state, _ = train(model, jaxmp.adamw(0.0, b1=0.0), jaxmp.make_mesh(), 2)
    for gradient in jax.tree.leaves(state.optimizer.mu["blocks"][0]["mlp"]):
        low_bits = np.asarray(gradient).view(np.uint32) & 0xFFFF
        assert (low_bits != 0).mean() > 0.5


def test_fp16_o2_skips_until_the_scale_fits_and_then_learns():
    tx = sharded_adam(loss_scale=jaxmp.DynamicLossScale(2.0**26, hysteresis=1, factor=16))
    _, state, metrics = train(make_model("fp16-O2"), tx, jaxmp.make_mesh(2), 30)
    skipped = int(metrics.skipped.sum())
    assert metrics.skipped.tolist() == [True] * skipped + [False] * (30 - skipped)
    assert 0 < skipped < 5
    assert metrics.loss_scale[-1] == 2.0**26 / 16**skipped
    assert metrics.loss[-1] < metrics.loss[0] / 3
    masters = jaxmp.master_params(state.params, state.optimizer)
    assert_same_bits(state.params, jax.tree.map(lambda x: np.asarray(x).astype("f2"), masters))


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (jaxmp.adamw(0.1), 'loss_scale="dynamic"'),
        (jaxmp.adamw(0.1, loss_scale="dynamic", master="none"), 'master="full"'),
        (jaxmp.adamw(0.1, loss_scale="dynamic", master="remainder"), 'master="full"'),
        (optax.adamw(0.1), 'master="full"'),
        (optax.MultiSteps(jaxmp.adamw(0.1, loss_scale="dynamic"), 2), "Use microbatches="),
        (
            all_but_tokens(jaxmp.adamw(0.1, loss_scale=8), optax.sgd(0.1)),
            "not cover 'tokens/weight'",
        ),
    ],
)
def test_fp16_o2_is_refused_without_its_safeguards(tx, message):
    with pytest.raises(ValueError, match=message):
        jaxmp.make_train_step(make_model("fp16-O2"), tx, jaxmp.make_mesh())


def test_bad_meshes_models_and_batches_are_named():
    model, tx = make_model(), optax.sgd(0.1)
    with pytest.raises(ValueError, match=r"6 devices do not divide by tensor 2 x pipeline 2 = 4"):
        jaxmp.make_mesh(None, 2, 2, devices=jax.devices()[:6])
    with pytest.raises(ValueError, match="needs 16 devices, but there are 8"):
        jaxmp.make_mesh(4, 4)
    with pytest.raises(ValueError, match="tensor size must be"):
        jaxmp.make_mesh(1, 0)
    with pytest.raises(ValueError, match=r"jaxmp\.make_mesh"):
        jaxmp.make_train_step(model, tx, mesh_of(data=2))
    with pytest.raises(ValueError, match="tensor size of 2 or 4, or 3 or 6 heads"):
        jaxmp.make_train_step(model, tx, jaxmp.make_mesh(tensor=3))
    with pytest.raises(TypeError, match="no method 'loss'"):
        jaxmp.make_train_step(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), tx, jaxmp.make_mesh())
    step = jaxmp.make_train_step(model, tx, jaxmp.make_mesh(8))
    with pytest.raises(ValueError, match="batch of 12 does not divide"):
        step(step.abstract_state(), make_batch())


class OwnLoss(nnx.Module):
    """Computes a user's loss from GPT's gathered logits."""

    def __init__(self):
        self.gpt = make_model()

    def loss(self, batch, keys):
        return nn.cross_entropy(self.gpt(batch["ids"], keys=keys), batch["targets"]).sum()

    def count(self, batch):
        return batch["targets"].size


def test_a_loss_on_gathered_logits_does_not_depend_on_the_tensor_size():
    loss, grads = jax.jit(jax.value_and_grad(reference_gpt.mean_loss), static_argnums=2)(
        params_of(make_model()), make_batch(), CONFIG
    )
    _, _, metrics = train(OwnLoss(), optax.sgd(0.1), jaxmp.make_mesh(tensor=2), 1)
    assert_close((metrics.loss[0], metrics.grad_norm[0]), (loss, optax.tree.norm(grads)), 2e-6)


@pytest.mark.parametrize(
    "tx",
    [
        all_but_tokens(sharded_adam(), optax.set_to_zero()),
        optax.chain(optax.add_decayed_weights(0.1), sharded_adam()),
        optax.MultiSteps(sharded_adam(), 2),
        optax.chain(optax.contrib.muon(0.1), optax.contrib.reduce_on_plateau()),
        optax.adamw(0.1),
        optax.chain(optax.adaptive_grad_clip(0.1), sharded_adam()),
        all_but_tokens(optax.contrib.muon(0.1), sharded_adam()),
    ],
    ids=[
        "frozen",
        "decay first",
        "MultiSteps",
        "muon",
        "plain",
        "clip by unit",
        "muon beside ours",
    ],
)
def test_any_chain_keeps_the_states_dtypes_and_shardings_on_a_mesh(tx):
    step = jaxmp.make_train_step(make_model("bf16-O2"), tx, jaxmp.make_mesh(2, 2))
    after, _ = step.lower(step.abstract_state(), make_batch()).out_info
    for state in (after, step.init()):
        for x, like in zip(*map(jax.tree.leaves, (state, step.abstract_state())), strict=True):
            assert (x.shape, x.dtype) == (like.shape, like.dtype)
            assert x.sharding.shard_shape(x.shape) == like.sharding.shard_shape(x.shape)


def test_a_chain_sees_unscaled_gradients():
    tx = optax.chain(optax.clip_by_global_norm(1.0), jaxmp.adamw(0.01, eps=1e-4, loss_scale=1024))
    tx = optax.GradientTransformation(*tx)  # As some wrappers do, it takes no extra arguments.
    _, state, metrics = train(make_model(**DROPOUT), tx, jaxmp.make_mesh())
    _, expected_state, expected = on_one_device()
    assert_close(metrics[:2], expected[:2], 2e-6)
    assert_close(flat(state.params), flat(expected_state.params), 1e-5)
