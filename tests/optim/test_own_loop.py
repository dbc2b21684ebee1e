"""What wrappers and JAX's transformations do to the optimizers in a user's own loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxmp
from helpers import assert_close, bf16, f16, f32, mesh_of, put, run, via_updates, wrapped_adamw

both = pytest.mark.parametrize("make", [jaxmp.adamw, wrapped_adamw])


@pytest.mark.parametrize(
    "inner",
    [
        jaxmp.adamw(0.1, loss_scale="dynamic"),
        optax.chain(optax.clip(1.0), wrapped_adamw(0.1, loss_scale=8)),
    ],
)
def test_a_loss_scale_inside_with_master_weights_is_refused(inner):
    with pytest.raises(ValueError, match="Move it to the wrapper"):
        jax.eval_shape(jaxmp.with_master_weights(inner).init, np.ones(2, f16))


def test_a_skip_inside_with_master_weights_is_the_wrappers_too():
    def around(tx):
        return optax.chain(optax.ema(0.9), tx, optax.scale(0.1))

    tx = jaxmp.with_master_weights(around(jaxmp.adamw(0.01, skip_nonfinite=True)))
    good = [np.float32([1, 2]), np.float32([3, -1])]
    params, state = run(tx, np.ones(2, bf16), [good[0], np.float32([1, np.inf]), good[1]])
    expected, _ = run(around(optax.adamw(0.01)), np.ones(2, f32), good)
    assert_close(jaxmp.master_params(params, state), expected, 2e-7)
    assert jaxmp.stats(state)[:2] == (2, 1)


@pytest.mark.parametrize(
    ("tx", "dtype"), [(jaxmp.adamw(0.05), f16), (wrapped_adamw(0.05, master="full"), bf16)]
)
def test_a_full_master_follows_lookahead(tx, dtype):
    def train(fast, dtype):
        params = optax.LookaheadParams.init_synced(np.ones(2, dtype))
        return run(optax.lookahead(fast, 3, 0.5), params, [np.ones(2, f32)] * 8)[0]

    # Lookahead itself keeps its slow weights in 16 bits, and rounds them at each of two syncs.
    assert_close(train(tx, dtype), train(optax.adamw(0.05), f32), 2 * float(jnp.finfo(dtype).eps))


def after_a_step(make, dtype, learning_rate, grads):
    tx, params = make(learning_rate), jnp.ones(2, dtype)
    updates, _ = tx.update(grads, tx.init(params), params)
    return optax.apply_updates(params, updates).sum(dtype=f32)


@both
@pytest.mark.parametrize("argument", [0, 1], ids=["learning rate", "gradient"])
def test_a_derivative_of_a_bf16_step_is_refused(make, argument):
    step = jax.jit(lambda rate, grads: after_a_step(make, bf16, rate, grads))
    with pytest.raises(TypeError, match="Give it float32 parameters"):
        jax.eval_shape(jax.grad(step, argument), 0.1, np.ones(2, f32))


def test_a_derivative_of_a_sharded_fp16_step_in_a_scan_is_refused():
    tx = jaxmp.adamw(0.1, shard_axis="data")

    def train(grads, params):
        def step(carry, _):
            return tx.step(grads, carry[1], carry[0]), None

        return jax.lax.scan(step, (params, tx.init(params)), length=2)[0][0].sum(dtype=f32)

    with jax.set_mesh(mesh_of(data=2)), pytest.raises(TypeError, match="with shard_axis"):
        jax.eval_shape(jax.grad(train), jnp.ones(2), jnp.ones(2, f16))


@pytest.mark.parametrize("dtype", [f32, f16])
def test_other_steps_have_their_derivative(dtype):
    derivative = jax.grad(lambda rate: after_a_step(jaxmp.adamw, dtype, rate, np.ones(2, f32)))
    # The first step moves each of two weights by the learning rate, and by its decay.
    assert jax.jit(derivative)(0.1) == pytest.approx(-2 * (1 + 1e-4), rel=1e-5)


def in_a_shard_map(inner):
    tx, mesh = jaxmp.with_master_weights(inner, shard_axis="data"), mesh_of(data=2)
    step = jax.shard_map(lambda x: tx.step(x, tx.init(x), x)[0], mesh=mesh, out_specs=P())
    return step, put(np.arange(8, dtype=f32), mesh, P())


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (optax.noisy_sgd(0.1, key=0), "the same random numbers"),
        (optax.stateless(lambda grads, _: jnp.roll(grads, 1)), "combines elements"),
        (optax.stateless(lambda grads, _: grads * jnp.arange(len(grads))), "their positions"),
    ],
    ids=["noise", "roll", "position"],
)
def test_what_is_not_elementwise_is_refused_in_a_shard_map(inner, message):
    with pytest.raises(ValueError, match=f"{message}.*outside the shard_map"):
        jax.eval_shape(*in_a_shard_map(inner))


def test_flattening_and_a_schedules_lookup_table_are_allowed_in_a_shard_map():
    inner = optax.flatten(optax.sgd(lambda count: jnp.array([0.5, 0.2, 0.1])[count]))
    step, params = in_a_shard_map(inner)
    assert_close(jax.jit(step)(params), np.arange(8) / 2, 0)


def test_an_average_of_the_master_weights_is_that_of_fp32_training():
    def averaged(tx, params, read):
        ema, state = optax.ema(0.99), tx.init(params)

        def step(carry, _):
            params, state = via_updates(tx)(jnp.ones(2), carry[1], carry[0])
            average, ema_state = ema.update(read(params, state), carry[2])
            return (params, state, ema_state), average

        return jax.lax.scan(step, (params, state, ema.init(read(params, state))), length=300)[1]

    expected = averaged(optax.adamw(1e-4), jnp.ones(2), lambda params, _: params)
    assert_close(
        averaged(jaxmp.adamw(1e-4), jnp.ones(2, bf16), jaxmp.master_params), expected, 1e-6
    )
