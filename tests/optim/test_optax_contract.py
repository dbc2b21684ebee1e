"""Both optimizers inside Optax's and Flax's wrappers, against Optax on fp32 weights."""

import copy
import pickle

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxmp
from helpers import (
    assert_close,
    assert_same_bits,
    bf16,
    cast,
    f16,
    f32,
    random_tree,
    run,
    wrapped_adamw,
)

SHAPES = {"w": (12, 8), "b": (8,)}
GRADS = [random_tree(SHAPES, f32, seed) for seed in range(1, 7)]
both = pytest.mark.parametrize("make", [jaxmp.adamw, wrapped_adamw])
WRAPPERS = {
    "chain": lambda make: optax.chain(optax.clip_by_global_norm(1.0), make(0.01)),
    "MultiSteps": lambda make: optax.MultiSteps(make(0.01), 3),
    "apply_if_finite": lambda make: optax.apply_if_finite(make(0.01), 2),
    "masked": lambda make: optax.chain(
        optax.masked(optax.set_to_zero(), {"w": False, "b": True}),
        optax.masked(make(0.01), {"w": True, "b": False}),
    ),
    "partition": lambda make: optax.partition({0: make(0.01), 1: make(0.1)}, {"w": 0, "b": 1}),
    "inject_hyperparams": lambda make: optax.inject_hyperparams(
        lambda rate: make(rate), hyperparam_dtype=f32
    )(optax.linear_schedule(0.1, 0.0, 10)),
}


@both
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_in_an_optax_wrapper(make, wrapper):
    params = random_tree(SHAPES, bf16)
    expected, _ = run(WRAPPERS[wrapper](optax.adamw), cast(params, f32), GRADS)
    params, state = run(WRAPPERS[wrapper](make), params, GRADS)
    assert params["w"].dtype == bf16
    assert_close(jaxmp.master_params(params, state), expected, 1e-6)
    assert jaxmp.stats(state).count == (2 if wrapper == "MultiSteps" else 6)


@pytest.mark.parametrize(
    "rebuild",
    [
        copy.copy,
        copy.deepcopy,
        lambda tx: pickle.loads(pickle.dumps(tx)),
        lambda tx: type(tx)(*tx),
        lambda tx: tx._replace(init=jax.jit(tx.init)),
        lambda tx: jax.tree.map(lambda function: function, tx),
    ],
    ids=["copy", "deepcopy", "pickle", "unpack", "replace", "pytree"],
)
def test_a_rebuilt_optimizer_still_has_step(rebuild):
    tx, ones = rebuild(jaxmp.adamw(0.25, weight_decay=0.0)), jnp.ones(2, bf16)
    state = tx.init(ones)
    assert (tx.step(ones, state, ones)[0] == 0.75).all()
    assert (tx.update(ones, state, ones)[0] == -0.25).all()


def test_step_does_not_bypass_a_replaced_update():
    tx, ones = jaxmp.adamw(0.25), jnp.ones(2, bf16)
    with pytest.raises(TypeError, match="update function was replaced"):
        tx._replace(update=jax.jit(tx.update)).step(ones, tx.init(ones), ones)


@both
def test_masked_may_exclude_every_leaf(make):
    params = random_tree(SHAPES, bf16)
    tx = optax.masked(make(0.1, clip_norm=1.0), {"w": False, "b": False})
    assert_same_bits(tx.update(GRADS[0], tx.init(params), params)[0], GRADS[0])


def test_inject_hyperparams_in_bf16_is_refused():
    with pytest.raises(TypeError, match=r"hyperparam_dtype=jnp\.float32"):
        optax.inject_hyperparams(jaxmp.adamw)(0.1).init(random_tree(SHAPES, bf16))


def test_injected_hyperparameters_can_change():
    tx = optax.inject_hyperparams(jaxmp.adamw, hyperparam_dtype=f32)(
        0.1, clip_norm=9.0, loss_scale=4
    )
    params = random_tree(SHAPES, bf16)
    state = tx.init(params)
    state.hyperparams["learning_rate"] = f32(0)
    updates, state = jax.jit(tx.update)(GRADS[0], state, params)
    assert not any(x.any() for x in updates.values())
    assert_close(jaxmp.stats(state).grad_norm, optax.tree.norm(GRADS[0]) / 4, 1e-6)


def test_stats_of_a_partition():
    tx = optax.partition({0: jaxmp.adamw(0.1), 1: jaxmp.adamw(0.2)}, [0, 1])
    _, state = run(tx, [f32(0), f32(0)], [[f32(3), f32(4)]])
    assert jaxmp.stats(state).grad_norm == pytest.approx(5)
    scaled = optax.partition(dict.fromkeys((0, 1), jaxmp.adamw(0.1, loss_scale="dynamic")), [0, 1])
    with pytest.raises(ValueError, match="groups="):
        jaxmp.stats(scaled.init([f32(0), f32(0)]))


@both
def test_in_a_linen_train_state(make):
    params = random_tree(SHAPES, bf16)
    state = TrainState.create(apply_fn=None, params=params, tx=make(0.01))
    for grads in GRADS:
        state = jax.jit(lambda s, g: s.apply_gradients(grads=g))(state, grads)
    expected, _ = run(optax.adamw(0.01), cast(params, f32), GRADS)
    assert_close(jaxmp.master_params(state.params, state), expected, 1e-6)


@both
@pytest.mark.parametrize("dtype", [bf16, f16, f32])
def test_in_an_nnx_optimizer(make, dtype):
    model = nnx.Linear(12, 8, param_dtype=dtype, rngs=nnx.Rngs(0))
    start = {"w": model.kernel[...], "b": model.bias[...]}
    optimizer = nnx.Optimizer(model, make(0.01), wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads))
    for grads in GRADS:
        step(
            model,
            optimizer,
            nnx.State({"kernel": nnx.Param(grads["w"]), "bias": nnx.Param(grads["b"])}),
        )
    expected, _ = run(optax.adamw(0.01), cast(start, f32), GRADS)
    assert_close(jaxmp.master_params(nnx.state(model, nnx.Param), optimizer), expected, 1e-6)
    assert jaxmp.stats(optimizer).count == 6


@pytest.mark.parametrize(
    "inner",
    [
        optax.lion(0.01),
        optax.contrib.muon(0.01),
        optax.chain(optax.adam(0.01), optax.scale(0.5), optax.add_decayed_weights(-0.01)),
    ],
)
def test_master_weights_serve_any_optimizer(inner):
    params, tx = random_tree(SHAPES, bf16), jaxmp.with_master_weights(inner)
    expected, _ = run(inner, cast(params, f32), GRADS)
    assert_close(jaxmp.master_params(*run(tx, params, GRADS, tx.step)), expected, 1e-6)


def test_the_wrapper_unscales_clips_skips_and_passes_extra_arguments():
    inner = optax.chain(optax.sgd(1.0, momentum=0.5), optax.contrib.reduce_on_plateau())
    tx, params = jaxmp.with_master_weights(inner, clip_norm=1.0, loss_scale=8), jnp.zeros(2, f16)
    params, state = tx.step(f16([24, 32]), tx.init(params), params, value=f32(3))
    assert_close(jaxmp.master_params(params, state), -f32([0.6, 0.8]), 1e-6)
    assert state.inner_state[1].best_value == 3
    new_params, new = tx.step(f16([1, jnp.inf]), state, params, value=f32(1))
    assert_same_bits((new_params, new[:4]), (params, state[:4]))


@both
def test_check_params_passes_proper_use(make):
    tx = optax.MultiSteps(make(0.01, check_params=True), 2)
    start = random_tree(SHAPES, bf16) | {"b": jnp.full(8, -0.0, f16)}
    assert jaxmp.stats(run(tx, start, GRADS)[1]).count == 3


@both
def test_check_params_finds_a_transformation_after_ours(make):
    tx = optax.chain(make(0.01, check_params=True), optax.scale(0.5))
    params = random_tree(SHAPES, bf16)
    updates, state = tx.update(GRADS[0], tx.init(params), params)
    params = optax.apply_updates(params, updates)
    with pytest.raises(ValueError, match="optimizer last in its"):
        tx.update(GRADS[1], state, params)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="optimizer last in its"):
        jax.block_until_ready(jax.jit(tx.update)(GRADS[1], state, params))


def test_check_params_under_vmap():
    tx, params = jaxmp.adamw(0.25, weight_decay=0.0, check_params=True), jnp.ones((2, 3), bf16)
    new, _ = jax.jit(jax.vmap(tx.step))(params, jax.vmap(tx.init)(params), params)
    assert (new == 0.75).all()


def test_a_loss_scale_around_multisteps_survives_an_overflow():
    tx = jaxmp.with_master_weights(optax.MultiSteps(optax.sgd(0.5), 2), loss_scale=4)
    params, state = run(tx, jnp.ones(1, f16), [f16([4]), f16([jnp.inf]), f16([4])])
    assert (params, state.skipped) == (0.5, 1)


def test_a_pair_that_optax_has_changed_is_refused():
    tx, params = optax.chain(optax.scale(0.5), jaxmp.adamw(0.1)), jnp.ones(1, bf16)
    with pytest.raises(TypeError, match="Give pairs straight"):
        tx.update(jaxmp.split(jnp.ones(1)), tx.init(params), params)
