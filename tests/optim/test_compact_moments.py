import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from orbax.checkpoint import v1 as ocp

import jaxmp
from helpers import (
    adam_float64,
    as_float64,
    assert_close,
    assert_same_bits,
    bf16,
    bytes_on_one_device,
    f32,
    mesh_of,
    put,
    random_tree,
    run,
    via_updates,
)


def compact(mu="int8", nu="int8", rate=1.0, **options):
    return jaxmp.adamw(rate, mu_dtype=mu, nu_dtype=nu, weight_decay=0.0, **options)


@pytest.mark.parametrize(
    ("mu", "nu", "error"),
    [
        ("int8", "int8", 0.06),
        ("fp16", "fp16", 3e-3),
        ("int8", "fp32", 0.06),
    ],
)
def test_2000_steps_follow_float64(mu, nu, error):
    """Each row has another kind of gradient.

    Rounding makes the root of `nu` wander by about 4 of its code's steps: 3e-3 in fp16.
    """
    noise = np.random.default_rng(0).normal(size=(2000, 256))
    steady, lonely = np.ones_like(noise), np.where(np.arange(256) % 32, 1e-7, 1) * noise
    grads = np.stack([noise + 0.1, 1e-15 * noise, steady, 5e-7 * steady, lonely, 0 * steady], 1)
    tx, start = compact(mu, nu, eps=1e-20), jnp.zeros(grads.shape[1:])

    def step(carry, grad):
        params, state = tx.step(grad, carry[1], carry[0])
        return (params, state), jnp.abs(params - carry[0]).max()

    (params, state), longest = jax.lax.scan(step, (start, tx.init(start)), f32(grads))
    w, _, expected_nu = adam_float64(start, grads, 1.0, eps=1e-20)
    params, found_nu = as_float64((params, jaxmp.moments(state)[1]))
    for row in range(4):
        assert np.linalg.norm(params[row] - w[row]) < error * np.linalg.norm(w[row])
        assert found_nu[row].mean() == pytest.approx(expected_nu[row].mean(), rel=error / 2, abs=0)
    assert longest.max() < 1.5
    assert not params[5].any()


def test_bytes_per_parameter_and_the_storage_of_each_shape():
    shapes = {"matrix": (8, 64), "ragged": (2, 3, 33), "long": (4100,), "short": (64,), "one": ()}
    params = {name: jax.ShapeDtypeStruct(shape, bf16) for name, shape in shapes.items()}
    state = jax.eval_shape(compact(jnp.int8, jnp.float16).init, params)
    for field, dtype in ((state.mu, "int8"), (state.nu, "float16")):
        assert jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", field) == {
            "matrix": (f"{dtype}[8, 64]", "int16[8, 2]"),
            "ragged": (f"{dtype}[2, 3, 33]", "int16[2, 3, 2]"),
            "long": (f"{dtype}[4100]", "int16[129]"),
            "short": "float32[64]",
            "one": "float32[]",
        }
    matrix = put(jnp.zeros((8, 64), bf16), jaxmp.make_mesh(4), P())
    assert bytes_on_one_device(compact(shard_axis="data").init(matrix)) == 4.125 * 512 / 4


# No axis splits a block of the first; the tensor axis splits the second's, and data the third's.
SHAPES = {"unsplit": (4, 64), "cut": (2, 80), "half": (3, 64)}
SPECS = dict.fromkeys(SHAPES, P(None, "tensor"))
PARAMS = random_tree(SHAPES, bf16)
# With b1 0.5 and b2 0.75 the first moments are powers of two, which every code holds exactly.
GRADS = jax.tree.map(lambda x: np.sign(x) * 2 ** np.round(x), as_float64(PARAMS))
GRADS = jax.tree.map(f32, GRADS)
exact = functools.partial(compact, "int8", "fp16", 0.01, b1=0.5, b2=0.75, skip_nonfinite=True)


STEP = jax.jit(exact().step)


def on_one_device(steps=1):
    return run(exact(), PARAMS, [GRADS] * steps, STEP)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_a_mesh_stores_what_one_device_does_and_orbax_moves_it(tmp_path, axis_type):
    mesh = mesh_of(axis_type, data=2, tensor=2)
    tx = exact(shard_axis="data", param_specs=SPECS if axis_type == AxisType.Auto else None)
    step = jax.jit(tx.step if axis_type == AxisType.Explicit else via_updates(tx))
    params = put(PARAMS, mesh, SPECS)
    params, state = step(put(GRADS, mesh, SPECS), tx.init(params), params)
    assert_same_bits((params, state[:5]), (on_one_device()[0], on_one_device()[1][:5]))
    only_cut = state._replace(mu=state.mu["cut"], nu=None)
    assert_same_bits(jaxmp.moments(only_cut), np.asarray(GRADS["cut"]) / 2)
    shards = {name: x.scales.addressable_shards[0].data.shape for name, x in state.mu.items()}
    assert shards == {"unsplit": (2, 1), "cut": (1, 3), "half": (3, 1)}

    bad = put(GRADS | {"cut": GRADS["cut"].at[1, 79].set(np.inf)}, mesh, SPECS)
    assert_same_bits(step(bad, state, params)[1][:5], state[:5])
    # The second step reads what the first stored.
    second = step(put(GRADS, mesh, SPECS), state, params)
    assert_same_bits((second[0], second[1][:5]), (on_one_device(2)[0], on_one_device(2)[1][:5]))
    if axis_type == AxisType.Auto:
        return
    ocp.save(tmp_path / "state", state)
    params = put(params, jaxmp.make_mesh(4), P())
    loaded = ocp.load(tmp_path / "state", tx.init(params))
    assert_same_bits(loaded, state)


def test_inside_a_shard_map():
    mesh, tx = mesh_of(data=4), exact(shard_axis="data")
    params = put(PARAMS, mesh, P())
    specs = jax.tree.map(lambda x: x.sharding.spec, tx.init(params))

    @jax.shard_map(mesh=mesh, out_specs=specs)
    def first_step(params, grads):
        state = tx.init(params)
        new = tx.step(grads, state, params)[1]
        assert jax.tree.map(jax.typeof, new[:5]) == jax.tree.map(jax.typeof, state[:5])
        return new

    state = jax.jit(first_step)(params, put(GRADS, mesh, P()))
    assert_same_bits(state[:5], on_one_device()[1][:5])


def test_in_a_chain_in_an_nnx_optimizer():
    model = nnx.Linear(2, 40, rngs=nnx.Rngs(0))
    before = np.array(model.kernel[...])
    optimizer = nnx.Optimizer(model, optax.chain(optax.clip(0.5), exact()), wrt=nnx.Param)
    grads = jax.tree.map(jnp.ones_like, nnx.state(model))
    nnx.jit(lambda model, optimizer: optimizer.update(model, grads))(model, optimizer)
    assert_close(model.kernel[...], before - 0.01, 1e-6)
    assert_same_bits(jaxmp.moments(optimizer)[0]["kernel"], np.full((2, 40), 0.25, "f4"))


def test_a_state_converts_and_comes_back():
    params, state = on_one_device()
    weights = jaxmp.master_params(params, state)
    wide = jaxmp.adamw(0.1, master="full", nu_dtype=bf16)
    _, other = converted = jaxmp.convert_state(params, state, wide)
    assert_same_bits((other.master, other.mu), (weights, jax.tree.map(lambda g: g / 2, GRADS)))
    assert (other.count, other.nu["cut"].dtype) == (1, bf16)
    assert_same_bits(jaxmp.convert_state(*converted, exact()), (params, state))


def test_states_that_do_not_fit_are_named():
    params, state = on_one_device()
    with pytest.raises(ValueError, match=r"mu for 'cut' is int8\[2, 80\], but float32"):
        jaxmp.adamw(0.1).step(GRADS, state, params)
    bare = {name: x.values for name, x in state.mu.items()}
    with pytest.raises(ValueError, match=r"mu for 'cut' needs scales of int16\[2, 3\]"):
        exact().step(GRADS, state._replace(mu=bare), params)
    with pytest.raises(ValueError, match="differs from the state's optimizer in more"):
        jaxmp.convert_state(params, state, exact(loss_scale=2))
    with pytest.raises(ValueError, match="this holds 2"):
        jaxmp.moments((state, state))


def test_a_converted_state_is_sharded_for_its_new_optimizer():
    with jax.set_mesh(mesh_of(data=2)):
        params = {"w": jnp.ones((4, 64), bf16)}
        zero, replicated = compact(nu="fp32", shard_axis="data"), compact(nu="fp32")
        _, state = jax.jit(zero.step)(params, zero.init(params), params)
        _, converted = jaxmp.convert_state(params, state, replicated)
        assert bytes_on_one_device(converted) == bytes_on_one_device(replicated.init(params))
        assert_same_bits((converted.mu, converted.nu), (state.mu, state.nu))
