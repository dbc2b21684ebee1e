"""Optax's wrappers that choose with `lax.cond`, on gradients whose type is not the updates'."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxmp
from helpers import assert_close, bf16, f32, mesh_of, put, run, via_updates, wrapped_adamw

WRAPPERS = {
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 2),
    "conditionally_mask": lambda tx: optax.conditionally_mask(tx, lambda step: step != 1),
    "conditionally_transform": lambda tx: optax.conditionally_transform(tx, lambda step: step < 9),
}
BATCH = np.arange(32, dtype=f32).reshape(4, 8) - 14


def loss_fn(params, batch):
    return (params * batch).mean()


def expected_weights(wrapper):
    grads = [BATCH.mean(0) / 8] * 4
    return run(WRAPPERS[wrapper](optax.adamw(0.01)), np.ones(8, f32), grads)[0]


def train_on_two_devices(tx, **options):
    mesh = mesh_of(data=2)
    params, batch = put(np.ones(8, bf16), mesh, P()), put(BATCH, mesh, P("data"))

    @jax.jit
    def step(params, state):
        _, grads = jaxmp.value_and_grad(loss_fn, data_axis="data", **options)(params, batch)
        return via_updates(tx)(grads, state, params)

    with jax.set_mesh(mesh):
        state = tx.init(params)
        for _ in range(4):
            params, state = step(params, state)
    return jaxmp.master_params(params, state)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_scattered_gradients_are_refused_with_fixes_that_work(wrapper):
    wrap = WRAPPERS[wrapper]
    tx = wrap(jaxmp.adamw(0.01, shard_axis="data"))
    with pytest.raises(TypeError, match=rf"optax\.{wrapper} .*scatter=False.*with_master_weights"):
        train_on_two_devices(tx)
    assert_close(train_on_two_devices(tx, scatter=False), expected_weights(wrapper), 1e-6)
    inside = jaxmp.with_master_weights(wrap(optax.adamw(0.01)), shard_axis="data")
    assert_close(train_on_two_devices(inside), expected_weights(wrapper), 1e-6)


@pytest.mark.parametrize("make", [jaxmp.adamw, wrapped_adamw])
@pytest.mark.parametrize("wrapper", list(WRAPPERS)[1:])
def test_16_bit_gradients_are_refused_with_a_fix_that_works(wrapper, make):
    tx, params = WRAPPERS[wrapper](optax.chain(optax.clip(9.0), make(0.01))), jnp.ones(8, bf16)
    grads = (BATCH.mean(0) / 8).astype(bf16)
    with pytest.raises(TypeError, match=rf"optax\.{wrapper} .*optax\.tree\.cast\(grads"):
        tx.update(grads, tx.init(params), params)
    found = run(tx, params, [optax.tree.cast(grads, f32)] * 4)
    assert_close(jaxmp.master_params(*found), expected_weights(wrapper), 1e-6)


def test_pairs_are_refused_with_their_fix():
    tx, params = WRAPPERS["conditionally_mask"](jaxmp.adamw(0.01)), jnp.ones(8, bf16)
    with pytest.raises(TypeError, match=r"reduce_dtype=jnp\.float32"):
        tx.update(jaxmp.split(jnp.ones(8)), tx.init(params), params)


def test_branches_that_agree_are_not_refused():
    narrow = optax.stateless(lambda updates, _: updates.astype(bf16))
    ones, ours = jnp.ones(8, bf16), jaxmp.adamw(0.25, weight_decay=0.0)
    for tx in (optax.apply_if_finite(optax.chain(ours, narrow), 2), optax.MultiSteps(ours, 1)):
        assert (run(tx, ones, [ones])[0] == 0.75).all()
