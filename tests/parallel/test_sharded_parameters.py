"""`value_and_grad` on parameters that the data axis shards, against plain JAX on one device."""

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmp
from helpers import assert_close, bf16, collectives, equations, f32, mesh_of, put, random_tree
from jaxmp import nn
from jaxmp.parallel.gather_on_use import GatheredWeightsWarning, gather_on_use
from jaxmp.parallel.sharded import Sharded

KINDS = [AxisType.Explicit, AxisType.Auto]
LAYERS, WIDTH = 8, 12
STACK = random_tree({"w": (LAYERS, WIDTH, WIDTH)}, f32, scale=0.3)["w"]
X = random_tree({"x": (8, WIDTH)}, f32, 1)["x"]


def layer(x, w):
    return jnp.tanh(x @ w)


def scanned(w, x, layer=layer):
    return (lax.scan(lambda x, w: (layer(x, w), None), x, w)[0] ** 2).mean()


def unrolled(w, x, layer=layer):
    for one in w:
        x = layer(x, one)
    return (x**2).mean()


def in_groups(w, x):
    group = jax.checkpoint(lambda x, w: lax.scan(lambda x, w: (layer(x, w), None), x, w)[0])
    return scanned(w.reshape(4, -1, *w.shape[1:]), x, group)


def by_index(w, x):
    return (lax.fori_loop(0, len(w), lambda i, x: layer(x, w[i]), x) ** 2).mean()


def saving_all(x, w):
    return jax.checkpoint(layer, policy=jax.checkpoint_policies.everything_saveable)(x, w)


MODELS = {
    "recomputed scan": lambda w, x: scanned(w, x, jax.checkpoint(layer)),
    "scan": scanned,
    "unrolled": unrolled,
    "recomputed and unrolled": lambda w, x: unrolled(w, x, jax.checkpoint(layer)),
    "recomputed as a whole": jax.checkpoint(unrolled),
    "a policy that saves all": lambda w, x: scanned(w, x, saving_all),
    "groups of layers": in_groups,
    "a loop over indices": by_index,
    "static indices": lambda w, x: unrolled([w[i] for i in range(len(w))], x),
    "a penalty": lambda w, x: scanned(w, x) + 0.01 * (w**2).sum() + optax.tree.norm(w),
    "a constant mask": lambda w, x: scanned(w * (np.asarray(STACK) > 0), x),
    "a changed stack": lambda w, x: scanned(jnp.swapaxes(0.5 * w, 1, 2)[1:], x),
    "a reversed stack": lambda w, x: scanned(checkpoint_name(w[::-1], "weights"), x),
    "restacked": lambda w, x: scanned(jnp.stack(list(w)[::-1]), x),
    "a weight of weights": lambda w, x: scanned(w, x, lambda x, w: layer(x, w + jnp.sin(w))),
}


def compiled_for(loss_fn, params, batch, specs, *args, **options):
    """Compiles for arrays of these shapes, on 4 devices."""
    mesh = mesh_of(options.pop("kind", AxisType.Explicit), data=4)

    def placed(spec, tree):
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    f = jaxmp.value_and_grad(loss_fn, data_axis="data", param_specs=specs, **options)
    inputs = jax.tree.map(
        placed, (specs, P("data"), *[P("data")] * len(args)), (params, batch, *args)
    )
    return jax.jit(f).lower(*inputs).compile()


def temporary_mib(compiled):
    return compiled.memory_analysis().temp_size_in_bytes / 2**20


def largest_gather(compiled):
    return max(c.size for c in collectives(compiled) if c.kind == "all-gather")


@pytest.mark.parametrize(
    ("name", "spec"),
    [(name, P(None, "data")) for name in MODELS]
    + [(name, P("data")) for name in ("scan", "static indices", "groups of layers")],
)
def test_a_stack_is_gathered_a_layer_at_a_time(name, spec):
    compiled = compiled_for(MODELS[name], STACK, X, spec)
    mesh = mesh_of(data=4)
    found = compiled(put(STACK, mesh, spec), put(X, mesh, P("data")))
    assert_close(found, jax.jit(jax.value_and_grad(MODELS[name]))(STACK, X), 1e-5)
    assert found[1].sharding.is_equivalent_to(NamedSharding(mesh, spec), 3)
    assert largest_gather(compiled) == WIDTH * WIDTH


BIG = jax.ShapeDtypeStruct((16, 512, 512), f32)
BIG_LIST, BIG_X = [jax.ShapeDtypeStruct((512, 512), f32)] * 16, np.zeros((32, 512), np.float32)


@pytest.mark.parametrize("kind", KINDS)
def test_16_mib_of_recomputed_layers_need_a_shard_and_two_layers(kind):
    model = MODELS["recomputed scan"]
    compiled = compiled_for(model, BIG, BIG_X, P(None, "data"), microbatches=2, kind=kind)
    assert temporary_mib(compiled) < 4 + 2.3


@pytest.mark.parametrize("name", ["scan", "a policy that saves all", "a weight of weights"])
def test_a_scan_keeps_no_gathered_weight_for_the_backward_pass(name):
    assert temporary_mib(compiled_for(MODELS[name], BIG, BIG_X, P(None, "data"))) < 4


@pytest.mark.parametrize("name", ["unrolled", "recomputed and unrolled", "recomputed as a whole"])
def test_unrolled_layers_keep_no_gathered_weight(name):
    assert temporary_mib(compiled_for(MODELS[name], BIG_LIST, BIG_X, P("data"))) < 4


class LinenStack(flax.linen.Module):
    @flax.linen.compact
    def __call__(self, x):
        def block(module, x, _):
            return jnp.tanh(flax.linen.Dense(x.shape[-1], dtype=bf16)(x)).astype(f32), None

        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 16}
        return flax.linen.scan(flax.linen.remat(block), **options)(self, x, None)[0]


def linen_stack():
    params = jax.eval_shape(LinenStack().init, jax.random.key(0), BIG_X)
    return params, lambda params, x: LinenStack().apply(params, x).mean()


def nnx_stack():
    make = nnx.vmap(lambda key: nnx.Linear(512, 512, dtype=bf16, rngs=nnx.Rngs(key)))
    graph, params = nnx.split(nnx.eval_shape(lambda: make(jax.random.split(jax.random.key(0), 16))))
    run = nnx.scan(nnx.remat(lambda x, m: jnp.tanh(m(x)).astype(f32)), out_axes=nnx.Carry)

    def twice(params, x):
        model = nnx.merge(graph, params)
        return run(run(x, model), model).mean()

    return params, twice


@pytest.mark.parametrize("make", [linen_stack, nnx_stack])
def test_flaxs_scans_gather_one_layer_in_the_compute_dtype(make):
    params, loss_fn = make()
    compiled = compiled_for(loss_fn, params, BIG_X, P(None, "data"), kind=AxisType.Auto)
    assert largest_gather(compiled) == 512 * 512
    assert temporary_mib(compiled) < 12
    sent = {(c.kind, c.dtype) for c in collectives(compiled) if c.size > 512}
    assert sent == {("all-gather", "u16"), ("reduce-scatter", "f32")}


def test_linens_partitioned_parameters_are_unboxed_first():
    init = flax.linen.with_partitioning(flax.linen.initializers.lecun_normal(), ("data", None))
    model, mesh = flax.linen.Dense(WIDTH, kernel_init=init), mesh_of(AxisType.Auto, data=4)
    boxed = model.init(jax.random.key(0), X)
    params, specs = flax.linen.unbox(boxed), flax.linen.get_partition_spec(boxed)

    def loss_fn(params, x):
        return (model.apply(params, x) ** 2).mean()

    f = jax.jit(jaxmp.value_and_grad(loss_fn, data_axis="data", param_specs=specs))
    with jax.set_mesh(mesh):
        with pytest.raises(ValueError, match=r"flax\.linen\.unbox"):
            f(put(boxed, mesh, specs), X)
        found = f(put(params, mesh, specs), X)
    assert_close(found, jax.value_and_grad(loss_fn)(params, X), 1e-5)


def jaxmp_layers(count, width):
    policy, rngs = jaxmp.Policy.from_name("bf16-O2"), nnx.Rngs(0)
    return nnx.Sequential(
        *(nn.Linear(width, width, policy=policy, rngs=rngs) for _ in range(count))
    )


def mean_square(model, x):
    return (model(x).astype(f32) ** 2).mean()


def test_jaxmps_layers_send_bf16_weights_and_get_unrounded_gradients():
    model, mesh = jaxmp_layers(2, WIDTH), mesh_of(data=4)
    f = jaxmp.value_and_grad(mean_square, microbatches=2, data_axis="data")
    f = jax.jit(f, compiler_options={"xla_allow_excess_precision": False})
    found = f(put(model, mesh, P("data")), X)
    assert_close(found, f(put(model, mesh, P()), X), 1e-6)
    big = compiled_for(mean_square, nnx.eval_shape(lambda: jaxmp_layers(16, 512)), BIG_X, P("data"))
    assert {c.dtype for c in collectives(big) if c.kind == "all-gather"} == {"u16"}
    assert temporary_mib(big) < 6


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "spec",
    [
        P(None, "data", "model"),
        P("data", None, "model"),
        P(None, None, ("data", "model")),
        P(None, None, ("model", "data")),
        P(None, "replica", ("data", "model")),
    ],
)
def test_with_a_model_axis_and_two_data_axes(kind, spec):
    mesh = mesh_of(kind, replica=2, data=2, model=2)

    def whole(x, w):
        return jnp.tanh(jax.reshard(x @ w, P()) if kind == AxisType.Explicit else x @ w)

    def loss_fn(w, x):
        if spec == P(None, "data", "model"):
            place = jax.reshard if kind == AxisType.Explicit else lax.with_sharding_constraint
            w = place(w, P(None, None, "model"))
        return scanned(w, x, whole)

    f = jaxmp.value_and_grad(
        loss_fn,
        microbatches=2,
        data_axis=("replica", "data"),
        param_specs=spec,
        scatter=False,
    )
    compiled = jax.jit(f).lower(w := put(STACK, mesh, spec), X).compile()
    found = compiled(w, X)
    assert_close(found, jax.value_and_grad(scanned)(STACK, X), 1e-5)
    if spec == P(None, "data", "model"):
        assert largest_gather(compiled) == WIDTH * WIDTH / 2
    assert found[1].sharding.is_equivalent_to(NamedSharding(mesh, spec), 3)


def test_each_device_may_pick_its_own_layer_and_branch():
    def loss_of(device, w, x):
        _, x = lax.fori_loop(0, 2, lambda _, c: (c[0] + device, layer(c[1], w[c[0]])), (0, x))
        return lax.cond(device % 2, lambda: layer(x, w[device]), lambda: x).mean()

    f = jaxmp.value_and_grad(lambda w, x: loss_of(lax.axis_index("data"), w, x), data_axis="data")
    by_device = jax.vmap(loss_of, (0, None, 0))
    expected = jax.value_and_grad(lambda w: by_device(jnp.arange(4), w, X.reshape(4, 2, -1)).mean())
    found = jax.jit(f)(put(STACK, mesh_of(data=4), P(None, "data")), X)
    assert_close(found, jax.jit(expected)(STACK), 1e-5)


def test_tokens_aux_loss_scale_and_dtypes():
    def loss_fn(w, x):
        return scanned(w, x) * len(x), lax.psum(x.sum(), "data")

    options = {"count_fn": len, "has_aux": True, "accumulate_dtype": "remainder"}
    f = jaxmp.value_and_grad(
        loss_fn, microbatches=2, data_axis="data", reduce_dtype=bf16, **options
    )
    w = put(STACK, mesh_of(data=4), P(None, "data"))
    (loss, aux), grad = jax.jit(f)(w, X, loss_scale=8.0)
    expected = jax.value_and_grad(scanned)(STACK, X)
    assert_close((loss, aux), (expected[0], X.sum() / 2), 1e-5)
    assert_close(grad.astype(f32) / 8, expected[1], 2**-6)
    scatters = equations(jax.make_jaxpr(f)(w, X).jaxpr)
    sent = {e.invars[0].aval.dtype for e in scatters if e.primitive.name == "reduce_scatter"}
    assert sent == {grad.dtype} == {jnp.dtype(bf16)}


def behind_frozen(scale, x, frozen):
    return unrolled(frozen, x * scale)


@pytest.mark.parametrize("kind", KINDS)
def test_frozen_weights_stay_sharded(kind):
    options = {"arg_specs": (P("data"),)} if kind == AxisType.Auto else {}
    big = compiled_for(behind_frozen, f32(1), BIG_X, P(), BIG_LIST, kind=kind, **options)
    assert temporary_mib(big) < 4
    assert "reduce-scatter" not in {c.kind for c in collectives(big)}

    mesh = mesh_of(kind, data=4)
    f = jaxmp.value_and_grad(behind_frozen, data_axis="data", param_specs=P(), **options)
    found = jax.jit(f)(put(f32(1), mesh, P()), X, put(STACK, mesh, P("data")))
    assert_close(found, jax.value_and_grad(behind_frozen)(f32(1), X, STACK), 1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_integer_weights_among_the_parameters_stay_sharded(kind):
    params = {"scale": f32(0.01), "w": [jax.ShapeDtypeStruct((512, 512), jnp.int8)] * 16}

    def dequantized(p, x):
        return unrolled([w.astype(f32) for w in p["w"]], x * p["scale"])

    compiled = compiled_for(dequantized, params, BIG_X, {"scale": P(), "w": P("data")}, kind=kind)
    assert temporary_mib(compiled) < 4


def test_nothing_is_gathered_in_silence():
    auto = {"kind": AxisType.Auto}
    with pytest.raises(ValueError, match="Auto axes needs param_specs"):
        jaxmp.value_and_grad(scanned, data_axis="data")(put(STACK, mesh_of(**auto, data=4), P()), X)
    with pytest.raises(GatheredWeightsWarning, match=r"4,194,304 elements\. Pass arg_specs"):
        compiled_for(behind_frozen, f32(1), BIG_X, P(), BIG_LIST, **auto)
    with pytest.raises(ValueError, match=r"spec for 'args/0/0' is .*'rows'"):
        compiled_for(behind_frozen, f32(1), BIG_X, P(), BIG_LIST, arg_specs=P("rows"), **auto)
    with pytest.raises(GatheredWeightsWarning, match="One `cond` needs 100% of the sharded"):
        compiled_for(
            lambda w, x: lax.cond(x[0, 0] > 0, scanned, by_index, w, x), BIG, BIG_X, P("data")
        )


def test_a_padded_shard():
    stack, mesh = STACK[:6, :10, :10], mesh_of(data=4)
    padded = jnp.pad(stack, ((0, 2), (0, 0), (0, 0)))

    def on_device(shard, x):
        return gather_on_use(scanned)(Sharded.of(shard, P("data"), padding=2), x) / 4

    f = jax.shard_map(jax.grad(on_device), mesh=mesh, out_specs=P("data"), check_vma=False)
    found = jax.jit(f)(*put((padded, X[:, :10]), mesh, P("data")))
    expected = jnp.pad(jax.grad(scanned)(stack, X[:, :10]), ((0, 2), (0, 0), (0, 0)))
    assert_close(found, expected, 1e-5)
