import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P
from orbax.checkpoint import v1 as ocp

import jaxmp
from helpers import assert_same_bits, bf16, f16, f32, put, random_tree, run

TX = jaxmp.adamw(0.01, shard_axis="data", loss_scale="dynamic")
PARAMS = {"h": jnp.ones((12, 2), bf16), "q": jnp.ones(12, f16), "w": jnp.ones(5)}
GRADS = random_tree(jax.tree.map(jnp.shape, PARAMS), f32, scale=2.0**16)


@pytest.mark.parametrize(("saved_on", "loaded_on"), [(4, 1), (4, 3), (1, 2)])
def test_plain_orbax_restores_on_another_mesh(tmp_path, saved_on, loaded_on):
    saved = run(TX, put(PARAMS, jaxmp.make_mesh(saved_on), P()), [GRADS], TX.step)
    ocp.save(tmp_path / "state", saved)
    params = put(PARAMS, jaxmp.make_mesh(loaded_on), P())
    params, state = ocp.load(tmp_path / "state", (params, TX.init(params)))
    assert_same_bits((params, state), saved)
    assert state.remainder["h"].addressable_shards[0].data.shape == (12 // loaded_on, 2)
    after = jax.jit(TX.step)(GRADS, state, params)
    assert_same_bits(
        jaxmp.master_params(*after), jaxmp.master_params(*TX.step(GRADS, *saved[::-1]))
    )


def test_a_remainder_survives_a_checkpoint_and_becomes_a_full_master(tmp_path):
    zero, weight = jnp.zeros(1, bf16), f32([0.1])
    fresh = zero, jaxmp.adamw(0.1).init(zero)
    ocp.save(tmp_path / "state", jaxmp.set_master_params(*fresh, weight))
    params, state = ocp.load(tmp_path / "state", fresh)
    assert state.remainder == -13107
    full = jaxmp.adamw(0.1, master="full").init(params)
    _, full = jaxmp.set_master_params(params, full, jaxmp.master_params(params, state))
    assert_same_bits(full.master, weight)
