"""Every method on a Llama with grouped keys, QK norms, biases and a sliding window."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
from helpers import assert_close
from jaxmp import peft
from tiny_models import flat, logits_of, make_batch, make_model, mean_loss

LLAMA = {"family": "llama", "qk_norm": True, "qkv_bias": True, "window": 5}
METHODS = {
    "lora+adapter": (peft.LoRA(rank=2, targets=("attention", "mlp")), peft.Adapters(4)),
    "ia3+ptuning": (peft.IA3(), peft.PTuning(2, "mlp", 4)),
}


@pytest.mark.parametrize("name", METHODS)
def test_a_step_on_two_tensor_ranks_follows_the_gradient_of_one_device(name):
    model, batch = make_model(peft=METHODS[name], **LLAMA), make_batch(2, family="llama")
    before = jax.tree.map(np.array, nnx.state(model, nnx.Param))
    loss, grads = jax.jit(jaxmp.value_and_grad(mean_loss))(model, batch)
    grads = nnx.state(grads, nnx.Param)
    assert all(np.any(x) for x in jax.tree.leaves(grads))
    mesh = jaxmp.make_mesh(1, 2, devices=jax.devices()[:2])
    step = jaxmp.make_train_step(model, optax.sgd(1.0), mesh, sequence_parallel=True)
    state, metrics = step(step.init(), batch)
    assert_close(metrics.loss, loss, 1e-5)
    assert_close(flat(before) - flat(nnx.state(step.model(state), nnx.Param)), flat(grads), 1e-4)


@pytest.mark.parametrize("name", METHODS)
def test_cached_generation_and_merging_keep_the_logits(name):
    model, prompt = make_model(peft=METHODS[name], **LLAMA), [3, 14, 15]
    new = jaxmp.generate(model, prompt, max_tokens=8)
    batch = {"ids": np.array([prompt + new[:-1]])}
    logits = jax.jit(logits_of)(model, batch)
    assert new == logits[0, len(prompt) - 1 :].argmax(-1).tolist()
    assert_close(jax.jit(logits_of)(peft.merge(model), batch), logits, 1e-5)
