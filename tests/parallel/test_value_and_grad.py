import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxmp
from helpers import (
    assert_close,
    assert_same_bits,
    bf16,
    collectives,
    equations,
    f16,
    f32,
    mesh_of,
    put,
    random_tree,
)
from jaxmp import nn
from jaxmp_kernels import interpret_mode

SHAPES = {"embedding": (8, 16), "up": (16, 32), "down": (32, 3), "bias": (3,), "mix": (16, 16)}
SPECS = {
    "embedding": P(),
    "up": P(None, "tensor"),
    "down": P("tensor"),
    "bias": P(),
    "mix": P("data"),
}
PARAMS = random_tree(SHAPES, f32, scale=0.3)
BATCH = random_tree({"x": (24, 8), "y": (24, 3)}, f32, 1)


def loss_fn(params, batch):
    hidden = jnp.tanh(batch["x"] @ params["embedding"] @ params["mix"] @ params["up"])
    explicit = jax.typeof(hidden).sharding.mesh.explicit_axes
    output = jnp.dot(hidden, params["down"], out_sharding=P() if explicit else None)
    return jnp.mean((output + params["bias"] - batch["y"]) ** 2)


def linear(w, x):
    return (w.astype(f32) * x).sum()


EXPECTED = jax.value_and_grad(loss_fn)(PARAMS, BATCH)


@pytest.mark.parametrize("microbatches", [1, 3, np.int64(4)])
def test_microbatches_give_the_whole_batchs_gradient(microbatches):
    f = jax.jit(jaxmp.value_and_grad(loss_fn, microbatches=microbatches))
    assert_close(f(PARAMS, BATCH), EXPECTED, 1e-6)
    loss, grads = f(PARAMS, BATCH, loss_scale=8.0)
    assert_close((loss, jax.tree.map(lambda g: g / 8, grads)), EXPECTED, 1e-6)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("scatter", [True, False])
def test_any_sharding_gives_one_devices_gradient(kind, scatter):
    mesh, specs = mesh_of(kind, data=4, tensor=2), SPECS if kind == AxisType.Auto else None
    params = put(PARAMS, mesh, SPECS)
    options = {"data_axis": "data", "param_specs": specs, "scatter": scatter}
    found = jax.jit(jaxmp.value_and_grad(loss_fn, microbatches=3, **options))(params, BATCH)
    assert_close(found, EXPECTED, 1e-6)
    like = (
        jaxmp.adamw(0.1, shard_axis="data", param_specs=specs).init(params).mu
        if scatter
        else params
    )
    for name, grad in found[1].items():
        assert grad.sharding.is_equivalent_to(like[name].sharding, grad.ndim)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_one_reduce_scatter_after_the_last_microbatch(kind):
    mesh, specs = mesh_of(kind, data=4), P() if kind == AxisType.Auto else None
    f = jaxmp.value_and_grad(loss_fn, microbatches=3, data_axis="data", param_specs=specs)
    tx = jaxmp.adamw(0.1, shard_axis="data", param_specs=specs)
    params = put(PARAMS, mesh, P())
    step = jax.jit(lambda p, s, b: tx.step(f(p, b)[1], s, p)[1])
    compiled = step.lower(params, tx.init(params), put(BATCH, mesh, P("data"))).compile()
    assert "while(" in compiled.as_text()
    found = collectives(compiled)
    assert not any(c.in_loop for c in found)
    [bucket] = [c for c in found if c.kind == "reduce-scatter"]
    assert bucket.size == (128 + 512 + 96 + 256) / 4
    assert max(c.size for c in found if c.kind != "reduce-scatter") == 3  # The bias.


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_a_shard_map_with_the_optimizer(check_vma):
    mesh, tx = mesh_of(data=4), jaxmp.adamw(0.1, b1=0.0, shard_axis="data")
    params = put(PARAMS, mesh, P())
    state = tx.init(params)
    specs = jax.tree.map(lambda x: x.sharding.spec, state)

    @jax.shard_map(mesh=mesh, out_specs=(P(), specs), check_vma=check_vma)
    def step(params, state, batch):
        loss, grads = jaxmp.value_and_grad(loss_fn, microbatches=2, data_axis="data", scatter=True)(
            params, batch
        )
        return loss, tx.step(grads, state, params)[1]

    compiled = jax.jit(step).lower(params, state, batch := put(BATCH, mesh, P("data"))).compile()
    loss, state = compiled(params, state, batch)
    assert_close((loss, state.mu), EXPECTED, 1e-6)
    assert not any(c.in_loop for c in collectives(compiled))


@pytest.mark.parametrize(("storage", "expected"), [(None, 512), ("remainder", 512), (bf16, 256)])
def test_512_gradients_of_one(storage, expected):
    f = jaxmp.value_and_grad(linear, microbatches=512, average=False, accumulate_dtype=storage)
    _, grad = f(bf16(1), jnp.ones(512))
    assert (jaxmp.join(*grad) if storage == "remainder" else grad) == expected


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_remainder_accumulation_in_the_kernel_equals_fp32(on_gpu):
    w, x = random_tree({"w": (256,), "x": (4, 256)}, bf16).values()
    options = {"microbatches": 4, "implementation": None if on_gpu else "pallas"}
    f = jaxmp.value_and_grad(linear, accumulate_dtype="remainder", **options)
    with contextlib.nullcontext() if on_gpu else interpret_mode():
        pair = jax.block_until_ready(jax.jit(f)(w, x)[1])
    assert_same_bits(jaxmp.join(*pair), jaxmp.value_and_grad(linear, microbatches=4)(w, x)[1])


def test_large_fp16_gradients_average_without_overflow():
    f = jaxmp.value_and_grad(linear, data_axis="data", accumulate_dtype=f16)
    _, grad = jax.jit(f)(put(jnp.zeros(4, f16), mesh_of(data=4), P()), jnp.full((4, 4), 20000.0))
    assert_same_bits(grad, jnp.full(4, 20000, f16))


@pytest.mark.parametrize("data", [1, 3])
def test_the_mean_is_over_tokens(data):
    batch = {
        "loss": f32([[4, 9, 9], [1, 1, 1], [9, 9, 9]]),
        "mask": f32([[1, 0, 0], [1, 1, 1], [0] * 3]),
    }
    f = jaxmp.value_and_grad(
        lambda w, b: (w * b["loss"] * b["mask"]).sum(),
        count_fn=lambda b: b["mask"].sum(),
        microbatches=3 // data,
        data_axis="data",
    )
    w = put(f32(1), mesh_of(data=data), P())
    assert jax.jit(f)(w, batch) == (1.75, 1.75)
    assert jax.jit(f)(w, batch | {"mask": jnp.zeros((3, 3))}) == (0, 0)


def test_dtypes_per_leaf():
    def sent(params):
        return {name: f32 if name == "embedding" else bf16 for name in params}

    f = jaxmp.value_and_grad(
        loss_fn, microbatches=2, data_axis="data", accumulate_dtype="remainder", reduce_dtype=sent
    )
    traced = jax.jit(f).trace(params := put(PARAMS, mesh_of(data=4), P()), BATCH)
    scatters = [e for e in equations(traced.jaxpr.jaxpr) if e.primitive.name == "reduce_scatter"]
    assert sorted(str(e.invars[0].aval.dtype) for e in scatters) == ["bfloat16", "float32"]
    _, grads = traced.lower().compile()(params, BATCH)
    assert {name: grad.dtype for name, grad in grads.items()} == sent(params)
    assert_close(grads["embedding"], EXPECTED[1]["embedding"], 1e-6)
    assert_close(grads, EXPECTED[1], 2**-7)


def test_a_penalty_on_the_leaves_of_bf16_weights_has_its_gradient():
    layer = nn.Linear(2, 2, policy=jaxmp.Policy.from_name("bf16-O2"), rngs=nnx.Rngs(0))
    f = jaxmp.value_and_grad(lambda layer, _: sum((x**2).sum() for x in jax.tree.leaves(layer)))
    assert_same_bits(f(layer, np.ones(1))[1].weight[...], 2 * layer.weight[...].astype(f32))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_shard_map_over_the_data_axis_alone_gathers_no_tensor_shard(kind):
    mesh = mesh_of(kind, data=2, tensor=2)
    f = jaxmp.value_and_grad(lambda p, x: (p["a"] * p["b"]).sum() * x.sum(), data_axis="data")
    params = put(random_tree({"a": (2, 4), "b": (2, 4)}, f32), mesh, P(None, "tensor"))
    specs = {"in_specs": (P(), P("data")), "out_specs": P()}
    step = jax.jit(jax.shard_map(f, mesh=mesh, axis_names={"data"}, **specs))
    compiled = step.lower(params, x := put(f32([1, 3]), mesh, P("data"))).compile()
    assert {c.kind for c in collectives(compiled)} == {"all-reduce"}
    assert_close(compiled(params, x)[1], {"a": 2 * params["b"], "b": 2 * params["a"]}, 1e-6)


def test_aux_and_further_arguments():
    f = jaxmp.value_and_grad(
        lambda w, x, k: (linear(w, x) * k, {"x": x.mean()}),
        microbatches=2,
        data_axis="data",
        has_aux=True,
    )
    (loss, aux), grad = jax.jit(f)(put(f32(2), mesh_of(data=2), P()), f32([1, 2, 3, 6]), 10.0)
    assert (loss, aux, grad) == (60, {"x": 3}, 30)


def test_bad_arguments_are_named():
    params = put(PARAMS, mesh_of(data=4), P())
    with pytest.raises(ValueError, match=r"batch of 24 .* 4 microbatches .* 4 data.* 16 or 32"):
        jaxmp.value_and_grad(loss_fn, microbatches=4, data_axis="data")(params, BATCH)
    with pytest.raises(ValueError, match="data_axis names the axis 'batch'"):
        jaxmp.value_and_grad(loss_fn, data_axis="batch")(params, BATCH)
    with pytest.raises(ValueError, match="share a leading dimension"):
        jaxmp.value_and_grad(loss_fn)(PARAMS, BATCH | {"y": np.ones(3)})
    with pytest.raises(ValueError, match="reduce_dtype cannot be 'int8'"):
        jaxmp.value_and_grad(loss_fn, reduce_dtype=jnp.int8)(PARAMS, BATCH)
    with pytest.raises(TypeError, match="must return one number"):
        jaxmp.value_and_grad(lambda w, x: w * x)(f32(1), jnp.ones(2))
    with pytest.raises(ValueError, match="microbatches must be"):
        jaxmp.value_and_grad(loss_fn, microbatches=0)


def test_a_chain_inside_a_shard_map_clips_by_the_whole_norm():
    tx = optax.chain(optax.clip_by_global_norm(1.0), jaxmp.adamw(0.1, shard_axis="data"))

    def moment(w, x):
        _, grad = jaxmp.value_and_grad(linear, data_axis="data")(w, x)
        return tx.update(grad, tx.init(w), w)[1][1].mu

    with jax.set_mesh(mesh_of(data=2)):
        x = jax.device_put(f32([[3, 0, 4, 0]] * 2), P("data"))
        mu = jax.jit(jax.shard_map(moment, out_specs=P("data")))(jnp.zeros(4), x)
    assert_close(mu, f32([0.06, 0, 0.08, 0]), 1e-6)


def test_further_arguments_on_a_mesh_outside_jit():
    def loss_fn(w, x, frozen, negate):
        return linear(w, x @ frozen) * (-1 if negate else 1)

    with jax.set_mesh(jaxmp.make_mesh(2)):
        w, x, frozen = jnp.ones(2), jax.device_put(jnp.ones((4, 2)), P("data")), jnp.eye(2)
        assert jaxmp.value_and_grad(loss_fn, data_axis="data")(w, x, frozen, True)[0] == -4
        with pytest.raises(ValueError, match="Pass it as a further argument"):
            jaxmp.value_and_grad(lambda w, x: loss_fn(w, x, frozen, True), data_axis="data")(w, x)
        with pytest.raises(ValueError, match="Pass data_axis='data'"):
            jaxmp.value_and_grad(linear, microbatches=2)(w, x)
    with pytest.raises(TypeError, match="cannot hold a random key"):
        jaxmp.value_and_grad(lambda w, x: (w, jax.random.key(0)), has_aux=True)(1.0, np.ones(2))


def test_many_leaves_are_reduced_in_buckets_of_32():
    mesh = mesh_of(data=2)
    params, batch = put([f32([n]) for n in range(33)], mesh, P()), put(f32([1, 3]), mesh, P("data"))
    f = jaxmp.value_and_grad(lambda p, x: sum(w * w * x for w in p).sum(), data_axis="data")
    assert_same_bits(jax.jit(f)(params, batch)[1], [f32([4 * n]) for n in range(33)])
    jaxpr = jax.make_jaxpr(f)(params, batch).jaxpr
    sums = [e for e in equations(jaxpr) if e.primitive.name.startswith("psum")]
    assert [e.invars[0].aval.shape for e in sums] == [(), (32,), (1,)]


def test_true_counts_as_one_microbatch():
    f = jaxmp.value_and_grad(lambda w, x: (w * x).mean(), microbatches=True)
    assert f(f32(2), f32([1, 3])) == (4, 2)


def test_flaxs_embedding_trains_on_a_mesh_of_auto_axes():
    def loss(model, ids):
        return (model(ids) ** 2).mean()

    model, ids = nnx.Embed(8, 4, rngs=nnx.Rngs(0)), np.arange(16).reshape(8, 2) % 5
    mesh = jaxmp.make_mesh(data=4, axis_types=AxisType.Auto)
    with jax.set_mesh(mesh):
        found = jax.jit(jax.value_and_grad(loss))(put(model, mesh, P()), put(ids, mesh, P("data")))
    assert_close(found, jax.value_and_grad(loss)(model, ids), 1e-6)
    mixed = AxisType.Explicit, AxisType.Auto, AxisType.Explicit
    assert jaxmp.make_mesh(2, axis_types=mixed).auto_axes == ("data",)
    for wrong in ("auto", AxisType.Manual, mixed[:2]):
        with pytest.raises(ValueError, match=r"axis_types is .* Use jax\.sharding\.AxisType"):
            jaxmp.make_mesh(2, axis_types=wrong)


def test_gradients_scatter_inside_a_shard_map_that_leaves_an_axis_explicit():
    mesh = mesh_of(data=2, model=2)
    w, x = np.float32(np.arange(64).reshape(8, 8)), np.float32(np.arange(32).reshape(4, 8))
    f = jaxmp.value_and_grad(lambda w, x: (x @ w).mean(), data_axis="data", scatter=True)
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(
            f, in_specs=(P(), P("data")), out_specs=(P(), P("data")), axis_names={"data"}
        )
        found = jax.jit(mapped)(put(w, mesh, P(None, "model")), put(x, mesh, P("data")))
    assert_close(found, jax.value_and_grad(lambda w: (x @ w).mean())(w), 1e-6)
