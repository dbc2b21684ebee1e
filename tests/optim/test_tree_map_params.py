"""`optax.tree_map_params` pairs each array of a state with its parameter's entry in other trees."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmp
from helpers import assert_same_bits, bf16, f16, f32, mesh_of, put, wrapped_adamw

PARAMS = {"w": jnp.ones((4, 64), bf16), "half": jnp.ones((6, 64), f16), "norm": jnp.ones(8, f32)}
SPECS = {"w": P(None, "data"), "half": P("data", None), "norm": P("data")}


def compact(dtype, **options):
    return jaxmp.adamw(0.1, mu_dtype=dtype, nu_dtype=dtype, **options)


OPTIMIZERS = {
    **{dtype: compact(dtype) for dtype in ("fp32", "bf16", "fp16", "int8")},
    **{mode: compact("int8", master=mode) for mode in ("full", "none")},
    "every option": jaxmp.adamw(
        0.1,
        mask=lambda params: {name: name != "norm" for name in params},
        shard_axis="data",
        loss_scale="dynamic",
        check_params=True,
    ),
    "wrapper": wrapped_adamw(0.1, shard_axis="data"),
    "nested": jaxmp.with_master_weights(compact("int8")),
    "chain": optax.chain(optax.ema(0.9), compact("int8"), compact("fp16")),
    "MultiSteps": optax.MultiSteps(compact("int8"), 2),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_array_gets_its_parameters_spec(name):
    tx = OPTIMIZERS[name]
    state = jax.eval_shape(tx.init, put(PARAMS, mesh_of(data=2), P()))
    specs = optax.tree_map_params(
        tx, lambda _, spec: spec, state, SPECS, transform_non_params=lambda _: P()
    )
    assert jax.tree.structure(specs) == jax.tree.structure(state)
    for path, spec in jax.tree.leaves_with_path(specs):
        keys = [key.key for key in path if isinstance(key, jax.tree_util.DictKey)]
        assert spec == (SPECS[keys[0]] if keys else P())


def test_the_result_places_a_state():
    tx, mesh = compact("int8", master="remainder"), mesh_of(data=2)
    params, specs = {"w": PARAMS["w"]}, {"w": P("data")}
    state = tx.init(params)
    placed = optax.tree_map_params(
        tx.init, lambda x, spec: jax.device_put(x, NamedSharding(mesh, spec)), state, specs
    )
    assert_same_bits(placed, state)
    assert {x.sharding.spec for x in jax.tree.leaves(placed) if x.ndim} == {P("data")}


def test_the_callers_is_leaf_comes_first():
    tx = compact("int8")
    found = optax.tree_map_params(
        tx, lambda _, spec: spec, tx.init(PARAMS), SPECS, is_leaf=lambda x: x is None
    )
    assert found.master == SPECS
    assert found.mu["w"] == (SPECS["w"], SPECS["w"])


def test_specs_may_be_nnx_variables():
    tx, params = compact("int8"), nnx.State({"w": nnx.Param(PARAMS["w"])})
    state, specs = tx.init(params), jax.tree.map(lambda _: P("data"), params)
    found = optax.tree_map_params(tx, lambda _, spec: spec, state, specs)
    assert jax.tree.structure(found) == jax.tree.structure(state)
    assert found.remainder["w"] == P("data")
