import contextlib
import functools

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
    bytes_on_one_device,
    collectives,
    equations,
    f32,
    mesh_of,
    put,
    random_tree,
    run,
    via_updates,
)
from jaxmp.optim import layout
from jaxmp_kernels import interpret_mode

# Each leaf's shape, its spec, and its state's shard on a 2 x 2 x 2 mesh.
LEAVES = {
    "replicated": ((16, 24), P(), (8, 24)),
    "column": ((16, 24), P(None, "tensor"), (8, 12)),
    "row": ((24, 16), P("tensor"), (6, 16)),
    "stacked": ((2, 8, 6), P("pipeline", None, "tensor"), (1, 4, 3)),
    "fsdp": ((8, 6), P(("data", "tensor")), (2, 6)),
    "second": ((7, 8), P(), (7, 4)),
    "odd": ((7, 3), P(), (7, 3)),
    "scalar": ((), P(), ()),
}
SHAPES, SPECS, SHARDS = ({name: row[i] for name, row in LEAVES.items()} for i in range(3))
PARAMS = random_tree(SHAPES, bf16)
GRADS = [random_tree(SHAPES, f32, seed) for seed in (1, 2, 3)]
axis_types = pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])


def cube(axis_type=AxisType.Explicit):
    return mesh_of(axis_type, pipeline=2, data=2, tensor=2)


def zero(axis_type, make=jaxmp.adamw, first=0.01, specs=SPECS, axis="data", **options):
    specs = specs if axis_type == AxisType.Auto else None
    return make(first, shard_axis=axis, param_specs=specs, **options)


def shard_shapes(tree):
    return jax.tree.map(lambda x: x.addressable_shards[0].data.shape, tree)


def specs_of(tree):
    return jax.tree.map(lambda x: x.sharding.spec, tree)


def everything(params, state):
    return params, jaxmp.master_params(params, state), state.mu, state.nu


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(jaxmp.adamw, 0.01, weight_decay=0.5, mask=lambda x: {"a": 0, "b": 1}),
        # Multiplications by powers of two are exact, whichever of them XLA fuses with a sum.
        functools.partial(jaxmp.with_master_weights, optax.lion(2**-7, weight_decay=0.5)),
    ],
)
def test_a_long_tree_takes_short_shard_maps_and_the_same_steps(make, monkeypatch):
    monkeypatch.setattr(layout, "BUCKET_LEAVES", 2)
    shapes = {"a": [(4, 2), (3,), (2,)], "b": [(3, 6), (5,)]}
    params, grads = (
        {k: list(random_tree(dict(enumerate(x)), dtype).values()) for k, x in shapes.items()}
        for dtype in (bf16, f32)
    )
    steps = [grads, grads | {"b": [grads["b"][0], grads["b"][1] * jnp.inf]}, grads]
    mesh, tx = mesh_of(data=2), make(shard_axis="data", skip_nonfinite=True)
    found = run(tx, put(params, mesh, P()), put(steps, mesh, P()))
    expected = run(make(skip_nonfinite=True), params, steps)
    assert_same_bits(*(jaxmp.master_params(*pair) for pair in (found, expected)))
    assert_close(jaxmp.stats(found[1]), (2, 1, optax.tree.norm(grads), 1), 1e-6)

    traced = jax.make_jaxpr(lambda x: tx.step(x, tx.init(x), x))(found[0])
    maps = [x for x in equations(traced.jaxpr) if x.primitive.name == "shard_map"]
    arrays = [sum(x.aval.ndim > 0 for x in equation.outvars) for equation in maps]
    assert max(arrays) <= 2 * (4 if "mu" in found[1]._fields else 2)


@axis_types
@pytest.mark.parametrize("in_place", [True, False])
def test_equals_one_device_and_keeps_its_shards(axis_type, in_place):
    mesh, tx, plain = cube(axis_type), zero(axis_type), jaxmp.adamw(0.01)
    start, grads = put(PARAMS, mesh, SPECS), [put(g, mesh, SPECS) for g in GRADS]
    params, state = run(tx, start, grads, tx.step if in_place else None)
    expected = run(plain, PARAMS, GRADS)
    assert_same_bits(everything(params, state), everything(*expected))
    assert_close(state.grad_norm, optax.tree.norm(GRADS[-1]), 1e-6)
    assert shard_shapes(params) == shard_shapes(start)
    for field in (state.mu, state.nu, state.remainder):
        assert shard_shapes(field) == SHARDS


@axis_types
@pytest.mark.parametrize("context", [True, False])
@pytest.mark.parametrize("jit", [True, False])
def test_state_is_sharded_from_init(axis_type, context, jit):
    mesh, tx = cube(axis_type), zero(axis_type)
    with jax.set_mesh(mesh) if context else contextlib.nullcontext():
        state = (jax.jit(tx.init) if jit else tx.init)(put(PARAMS, mesh, SPECS))
    assert shard_shapes(state.mu) == shard_shapes(state.remainder) == SHARDS
    assert len(state.count.sharding.device_set) == 8


@pytest.mark.parametrize(("axis", "num_shards"), [("data", 4), (("data", "tensor"), 8)])
def test_ten_bytes_over_the_shards(axis, num_shards):
    params = put(random_tree({"w": (64, 8), "b": (8,)}, bf16), jaxmp.make_mesh(4, 2), P())
    state = jaxmp.adamw(0.1, shard_axis=axis).init(params)
    assert bytes_on_one_device(state) == 10 * 520 / num_shards


@axis_types
@pytest.mark.parametrize("make", ["step", "update", "wrapper"])
def test_only_16_bit_parameters_are_gathered(axis_type, make):
    mesh, tx = cube(axis_type), zero(axis_type, clip_norm=1.0, skip_nonfinite=True)
    if make == "wrapper":
        tx = zero(axis_type, jaxmp.with_master_weights, optax.lion(0.1), clip_norm=1.0)
    params = put(PARAMS, mesh, SPECS)
    step = jax.jit(via_updates(tx) if make == "update" else tx.step)
    found = collectives(step.lower(params, tx.init(params), params).compile())
    assert {(c.kind, c.dtype) for c in found if c.size > 1} == {("all-gather", "u16")}
    gathered = 16 * 24 + 16 * 12 + 12 * 16 + 8 * 3 + 7 * 8
    assert sum(c.size for c in found if c.kind == "all-gather") == gathered


def test_awkward_shapes_over_four_devices():
    shapes = {"prime": (50257,), "odd": (7, 3), "second": (7, 8), "empty": (0, 4)}
    params, grads = random_tree(shapes, bf16), [random_tree(shapes, bf16, 1)] * 2
    found = run(jaxmp.adamw(0.01, shard_axis="data"), put(params, jaxmp.make_mesh(4), P()), grads)
    assert_same_bits(everything(*found), everything(*run(jaxmp.adamw(0.01), params, grads)))


def test_a_large_leaf_that_cannot_be_sharded_is_reported():
    params = put({"embedding": jnp.zeros(2**20 + 1, bf16)}, jaxmp.make_mesh(4), P())
    with pytest.warns(UserWarning, match="'embedding'.*optimizer state is replicated"):
        jaxmp.adamw(0.1, shard_axis="data").init(params)


def test_an_infinity_in_one_shard_skips_all():
    mesh, tx = cube(), jaxmp.adamw(0.01, shard_axis="data", skip_nonfinite=True)
    bad = GRADS[1] | {"row": GRADS[1]["row"].at[23, 15].set(np.inf)}
    before = run(tx, put(PARAMS, mesh, SPECS), GRADS[:1], tx.step)
    params, state = tx.step(bad, before[1], before[0])
    assert_same_bits((everything(params, state), state.count), (everything(*before), np.int32(1)))
    assert state.skipped == 1


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("wrapped", [False, True])
def test_inside_a_shard_map(check_vma, wrapped):
    """The gradients come in already summed, and are not summed again."""
    make = jaxmp.with_master_weights if wrapped else jaxmp.adamw
    make = functools.partial(make, optax.sgd(0.1, 0.9) if wrapped else 0.01, clip_norm=1.0)
    mesh, tx = cube(), make(shard_axis="data", param_specs=None if check_vma else SPECS)
    params = put(PARAMS, mesh, SPECS)
    state_specs = specs_of(tx.init(params))

    def two_steps(params, grads):
        state = tx.init(params)
        params, state = tx.step(grads[0], state, params)
        return via_updates(tx)(grads[1], state, params)

    mapped = jax.shard_map(
        two_steps, mesh=mesh, out_specs=(SPECS, state_specs), check_vma=check_vma
    )
    params, state = jax.jit(mapped)(params, [put(g, mesh, SPECS) for g in GRADS[:2]])
    expected = run(make(), PARAMS, GRADS[:2])
    assert_close(state.grad_norm, expected[1].grad_norm, 1e-6)
    assert_close(jaxmp.master_params(params, state), jaxmp.master_params(*expected), 1e-6)
    assert shard_shapes(state.remainder) == SHARDS


@pytest.mark.parametrize("summed_by", ["autodiff", "the optimizer"])
def test_each_devices_gradient_counts_once(summed_by):
    mesh, tx = mesh_of(data=4), jaxmp.adamw(0.1, shard_axis="data")
    params = put({"even": jnp.zeros(8, bf16), "odd": jnp.zeros(3, bf16)}, mesh, P())
    state = tx.init(params)

    @jax.shard_map(mesh=mesh, out_specs=specs_of(state))
    def step(params, state, x):
        at = params if summed_by == "autodiff" else jax.lax.pcast(params, "data", to="varying")
        grads = jax.grad(lambda p: (p["even"].sum() + p["odd"].sum()) * x[0])(at)
        return tx.step(grads, state, params)[1]

    state = jax.jit(step)(params, state, put(bf16([1, 2, 3, 4]), mesh, P("data")))
    assert_close(state.mu, {"even": np.ones(8), "odd": np.ones(3)}, 1e-6)


def test_inside_a_shard_map_over_the_data_axis_alone():
    names = ["replicated", "column", "odd"]
    pick = lambda tree: {name: tree[name] for name in names}  # noqa: E731
    mesh, tx = cube(), jaxmp.adamw(0.01, shard_axis="data", clip_norm=1.0)
    params, grads = (put(pick(tree), mesh, pick(SPECS)) for tree in (PARAMS, GRADS[0]))
    state = tx.init(params)
    specs = jax.tree.map(lambda x: P("data") if x.shape[:1] == (16,) else P(), state)
    with jax.set_mesh(mesh):
        step = jax.shard_map(
            tx.step, in_specs=(P(), specs, P()), out_specs=(P(), specs), axis_names={"data"}
        )
        assert_close(jax.jit(step)(grads, state, params), tx.step(grads, state, params), 1e-6)


@pytest.mark.parametrize("inside", [False, True])
def test_the_kernel_lowers_on_shards(inside):
    mesh, tx = cube(), jaxmp.adamw(0.01, shard_axis="data", implementation="pallas")
    params = put({"column": PARAMS["column"]}, mesh, SPECS["column"])
    state = tx.init(params)
    step = (
        jax.shard_map(tx.step, mesh=mesh, out_specs=specs_of((params, state)))
        if inside
        else tx.step
    )
    traced = jax.jit(step).trace(params, state, params)
    [call] = [
        x
        for x in traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
        if "@mosaic" in x
    ]
    assert "tensor<96xi16>" in call


def test_the_interpreted_kernel_on_shards():
    params, grads = (
        put(random_tree({"w": (2, 128)}, bf16, s), mesh_of(data=2), P()) for s in (0, 1)
    )
    results = []
    for implementation in ("pallas", "xla"):
        tx = jaxmp.adamw(0.01, shard_axis="data", implementation=implementation)
        with interpret_mode():
            new, state = jax.block_until_ready(run(tx, params, [grads], tx.step))
        results.append((everything(new, state)[1:], state.grad_norm))
    assert_close(*results, 5e-7)


@axis_types
@pytest.mark.parametrize(
    "inner", [optax.lion(0.01), optax.contrib.muon(0.01)], ids=["lion", "muon"]
)
def test_any_optimizer_is_sharded(axis_type, inner):
    mesh, tx = cube(axis_type), zero(axis_type, jaxmp.with_master_weights, inner)
    start = put(PARAMS, mesh, SPECS)
    params, state = run(tx, start, GRADS, tx.step)
    expected = run(jaxmp.with_master_weights(inner), PARAMS, GRADS)
    assert_close(jaxmp.master_params(params, state), jaxmp.master_params(*expected), 1e-5)
    for found in (state, jax.jit(tx.init)(start)):
        mirrors = [x for x in jax.tree.leaves(found.inner_state) if x.shape == (24, 16)]
        assert shard_shapes(mirrors) == [SHARDS["row"]]


@axis_types
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.chain(optax.clip_by_global_norm(1.0), tx),
        lambda tx: optax.MultiSteps(tx, 3),
    ],
    ids=["chain", "MultiSteps"],
)
def test_in_optax_wrappers(axis_type, wrap):
    mesh = cube(axis_type)
    with jax.set_mesh(mesh):
        grads = [put(g, mesh, SPECS) for g in GRADS]
        found = jaxmp.master_params(*run(wrap(zero(axis_type)), put(PARAMS, mesh, SPECS), grads))
    assert_close(found, jaxmp.master_params(*run(wrap(jaxmp.adamw(0.01)), PARAMS, GRADS)), 1e-6)


@axis_types
def test_nnx_optimizer_holds_a_quarter(axis_type):
    with jax.set_mesh(mesh_of(axis_type, data=4, tensor=2)):
        init = nnx.with_partitioning(nnx.initializers.normal(), (None, "tensor"))
        model = nnx.Linear(8, 16, kernel_init=init, param_dtype=bf16, rngs=nnx.Rngs(0))
        tx = zero(axis_type, specs=nnx.get_partition_spec(nnx.state(model, nnx.Param)))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        expected = 10 * (8 * 16 / 2 + 16) / 4
        assert bytes_on_one_device(optimizer) == expected
        nnx.jit(lambda m, o: o.update(m, nnx.state(m)))(model, optimizer)
        assert bytes_on_one_device(optimizer) == expected


@axis_types
def test_starting_from_fp32_keeps_the_shardings(axis_type):
    params = put(PARAMS, cube(axis_type), SPECS)
    new, state = jaxmp.set_master_params(params, zero(axis_type).init(params), GRADS[0])
    assert_same_bits(jaxmp.master_params(new, state), GRADS[0])
    assert (shard_shapes(new), shard_shapes(state.remainder)) == (shard_shapes(params), SHARDS)


def test_bad_layouts_are_named():
    explicit, auto = (
        put(PARAMS, cube(axis_type), SPECS) for axis_type in (AxisType.Explicit, AxisType.Auto)
    )
    with pytest.raises(ValueError, match=r"'dp', which the mesh does not have.*'data'"):
        jaxmp.adamw(0.1, shard_axis="dp").init(explicit)
    with pytest.raises(ValueError, match=r"Auto axes needs param_specs.*param_specs=P\(\)"):
        jaxmp.adamw(0.1, shard_axis="data").init(auto)
    with pytest.raises(ValueError, match="param_specs for 'column' names the axis 'tp'"):
        jaxmp.adamw(0.1, param_specs=SPECS | {"column": P("tp")}).init(auto)
    with pytest.raises(ValueError, match=r"7 in shape \(7, 3\) does not divide by 2"):
        jaxmp.adamw(0.1, param_specs=SPECS | {"odd": P("data")}).init(auto)
    tx = jaxmp.adamw(0.1, implementation="pallas")
    with pytest.raises(ValueError, match="Pass param_specs"):
        jax.eval_shape(tx.step, auto, tx.init(auto), auto)


def test_what_cannot_be_right_inside_a_shard_map_is_refused():
    params = put(PARAMS, cube(), SPECS)

    def trace(tx, check_vma):
        def step(p):
            return tx.step(p, tx.init(p), p)[0]

        jax.eval_shape(
            jax.shard_map(step, mesh=cube(), out_specs=SPECS, check_vma=check_vma), params
        )

    with pytest.raises(ValueError, match=r"check_vma=False.*Pass param_specs"):
        trace(jaxmp.adamw(0.1, shard_axis="data", clip_norm=1.0), False)
    with pytest.raises(ValueError, match="sees only shards"):
        trace(jaxmp.with_master_weights(optax.lamb(0.1), shard_axis="data"), True)
