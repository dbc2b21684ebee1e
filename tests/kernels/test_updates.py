"""`update` with `apply_updates` on the Pallas kernel: when it is chosen, and what it computes."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.mlir.passmanager import PassManager
from jax.sharding import PartitionSpec as P

import gpus
import jaxmp
from helpers import (
    assert_close,
    assert_same_bits,
    bf16,
    f16,
    f32,
    mesh_of,
    put,
    random_tree,
    run,
    via_updates,
)
from jaxmp.optim import traced_clipping
from jaxmp.optim.layout import plan
from jaxmp_kernels import choices, interpret_mode, split
from jaxmp_kernels.elementwise import map_in_place
from jaxmp_kernels.updates import reachable_remainder

SHAPE = (2, 1024)


def on_gpu(*case):
    return pytest.param("gpu", *case, marks=pytest.mark.gpu)


def adamw(moments, **options):
    return jaxmp.adamw(0.01, mu_dtype=moments, nu_dtype=moments, **options)


@contextlib.contextmanager
def kernel(where):
    """Yields the `implementation` that gives the kernel there, with compact moments."""
    with interpret_mode() if where == "interpreted" else contextlib.nullcontext():
        yield "pallas" if where == "interpreted" else None


@pytest.mark.parametrize(
    ("where", "moments", "dtype"),
    [
        ("interpreted", "int8", bf16),
        ("interpreted", "bf16", f16),
        ("interpreted", "bf16", f32),
        *(on_gpu(moments, bf16) for moments in ("bf16", "fp16", "int8")),
        on_gpu("int8", f16),
        on_gpu("int8", f32),
    ],
)
def test_updates_equal_step_bit_for_bit_and_a_skip_changes_nothing(where, moments, dtype):
    shapes = {"w": SHAPE}
    if where == "gpu":
        shapes |= {"large": (1031, 1024), "ragged": (1155,), "scalar": (), "bias": (2048,)}
    params, grads = random_tree(shapes, dtype), random_tree(shapes, dtype, 1)
    overflowed = grads | {"w": grads["w"].at[0, 0].set(jnp.inf)}
    with kernel(where) as implementation:
        tx = adamw(moments, skip_nonfinite=True, implementation=implementation)
        updated, state = run(tx, params, [grads, overflowed, grads])
        stepped, expected = run(tx, params, [grads, grads], tx.step)
    assert state.skipped == 1
    assert_same_bits((updated, state[:5]), (stepped, expected[:5]))


@pytest.mark.parametrize("where", ["interpreted", on_gpu()])
def test_a_kernel_drops_the_remainder_of_a_weight_that_no_update_reaches(where):
    old = jnp.tile(bf16([1, 1, 0.0, -0.0]), 32)
    new = jnp.tile(bf16([0.5, 1.5 * 2.0**-30, -0.0, -0.0]), 32)

    def rule(remainder, pair, *_):
        return reachable_remainder(*pair, remainder), None

    with kernel(where):
        [found], _ = map_in_place(rule, [jnp.full(128, 77, jnp.int16)], [(old, new)], jnp.zeros(1))
    assert found.tolist() == [77, 0, 0, 77] * 32


@pytest.mark.parametrize("where", ["interpreted", on_gpu()])
def test_the_kernel_follows_weights_that_a_wrapper_moved(where):
    ones = jnp.ones(128, f16)
    moved = ones.at[0].set(2)
    with kernel(where) as implementation:
        tx = adamw("bf16", weight_decay=0.0, implementation=implementation)
        params, state = jax.jit(via_updates(tx))(ones, tx.init(ones), moved)
    assert_close(jaxmp.master_params(params, state), np.float64(moved) - 0.01, 1e-6)


def test_a_normal_weight_that_no_update_reaches_has_no_remainder():
    """That is why the kernel for compact moments need not look for such weights."""
    generator = np.random.default_rng(0)
    weights = generator.normal(size=2**16).astype(f32)
    steps = -weights * (1 + generator.normal(size=2**16) * 2.0 ** generator.uniform(-24, -8, 2**16))
    old, (new, remainder) = split(weights).high, split(weights + steps.astype(f32))
    old, new = np.asarray(old).astype(f32), np.asarray(new).astype(f32)
    missed = (old + (new - old)).astype(bf16) != new
    assert missed.any()
    assert not np.asarray(remainder)[missed].any()


def clipped(tx, max_norm, *, hidden=False):
    """Returns the clipped chain. A barrier can hide the clipping, which XLA then has to do."""
    barrier = optax.stateless_with_tree_map(lambda x, _: jax.lax.optimization_barrier(x))
    return optax.chain(
        optax.clip_by_global_norm(max_norm), barrier if hidden else optax.identity(), tx
    )


@pytest.mark.parametrize(
    ("where", "moments", "dtype"),
    [
        ("interpreted", "bf16", bf16),
        *(on_gpu(*case) for case in (("int8", bf16), ("bf16", f16))),
    ],
)
def test_the_kernel_clips_as_optax_does(where, moments, dtype):
    shapes = {"w": SHAPE, "b": (128,)}
    params = random_tree(shapes, bf16)
    # The norms are about 47 and 0.05, so only the first step is clipped.
    grads = [random_tree(shapes, dtype, 1), random_tree(shapes, dtype, 2, 1e-3)]

    def train(tx):
        # XLA would otherwise leave out some of Optax's roundings.
        step = jax.jit(via_updates(tx), compiler_options={"xla_allow_excess_precision": False})
        new, state = params, tx.init(params)
        for gradient in grads:
            new, state = step(gradient, state, new)
        return new, state

    with kernel(where) as implementation:
        tx = adamw(moments, implementation=implementation)
        found, expected = (train(clipped(tx, 0.3, hidden=hidden)) for hidden in (False, True))
    assert_same_bits((found[0], found[1][2][:5]), (expected[0], expected[1][2][:5]))


def live_divisions(traced):
    """Counts the divisions of whole gradients that are left once dead code is removed."""
    module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    with module.context:
        passes = "builtin.module(inline,canonicalize,remove-dead-values,canonicalize)"
        PassManager.parse(passes).run(module.operation)
    return len(re.findall(r"stablehlo.divide .*x1024xbf16>", str(module)))


def select_of_another_array(grads, _):
    return jax.lax.select(grads.sum() < 1, -grads, (grads / grads.sum()) * 0.3)


CLIP = optax.clip_by_global_norm(0.3)


@pytest.mark.parametrize(
    ("before", "divisions"),
    [
        (CLIP, 0),
        (optax.stateless_with_tree_map(select_of_another_array), 2),
        # Each gradient has its own norm here, so the kernel clips only the larger one.
        (optax.partition({0: CLIP, 1: CLIP}, {"w": 0, "b": 1}), 1),
    ],
    ids=["clipped", "not clipping", "two norms"],
)
def test_xla_does_not_write_out_gradients_that_the_kernel_can_clip(before, divisions):
    params = random_tree({"w": SHAPE, "b": (1, 1024)}, bf16) | {"norm": jnp.ones(8)}
    if divisions:  # Only with mixed dtypes does Optax cast the norm for each gradient.
        del params["norm"]
    tx = optax.chain(before, adamw("bf16", implementation="pallas"))
    traced = jax.jit(via_updates(tx)).trace(params, jax.eval_shape(tx.init, params), params)
    assert live_divisions(traced) == divisions


def test_clipping_is_found_on_a_mesh_but_not_on_partial_gradients():
    mesh, found = mesh_of(data=2), []

    def look(grads):
        layout = plan({(): jnp.ones(grads.shape)}, None, None)
        [unclipped] = traced_clipping.find([CLIP.update(grads, ())[0]], layout.leaves).unclipped
        found.append(unclipped is grads)

    grads = put(np.ones(SHAPE, bf16), mesh, P("data"))
    jax.eval_shape(look, grads)
    jax.eval_shape(jax.shard_map(look, mesh=mesh, out_specs=None), grads)
    assert found == [True, False]


def test_zero_shards_go_through_the_kernel():
    mesh = mesh_of(data=2)
    params = put(random_tree({"w": SHAPE}, bf16), mesh, P())
    tx = adamw("int8", shard_axis="data", implementation="pallas")
    traced = jax.jit(via_updates(tx)).trace(params, jax.eval_shape(tx.init, params), params)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    [call] = (line for line in text.splitlines() if "custom_call @mosaic_gpu" in line)
    assert "tensor<32x32xbf16>" in call
    assert "tensor<64x32xbf16>" not in call


@pytest.mark.parametrize(
    ("moments", "implementation", "reason"),
    [
        ("bf16", None, None),
        ("int8", None, None),
        ("fp32", None, "is slower for an update with an fp32 moment"),
        ("fp32", "pallas", None),
        ("int8", "xla", "is turned off"),
    ],
)
def test_the_choice_and_its_reason(moments, implementation, reason):
    tx = optax.chain(optax.clip_by_global_norm(1.0), adamw(moments, implementation=implementation))
    params = jax.ShapeDtypeStruct(SHAPE, bf16)
    state = jax.eval_shape(tx.init, params)
    with gpus.attached("9.0"), choices.recording() as found:
        kernels = gpus.kernels_in(jax.jit(via_updates(tx)).trace(params, state, params))
    assert kernels == (set() if reason else {"AdamRule"})
    assert found.reasons["Adam"].startswith(reason) if reason else not found.reasons


def test_vmap_and_derivatives_leave_the_step_to_xla():
    tx, params = adamw("bf16", weight_decay=0.0), jnp.ones((2, 128))

    def after_a_step(params):
        return via_updates(tx)(params, tx.init(params), params)[0].sum()

    with gpus.attached("9.0"):
        assert gpus.kernels_in(jax.jit(after_a_step).trace(params))
        for transformed in (jax.vmap(after_a_step), jax.grad(after_a_step)):
            assert not gpus.kernels_in(jax.jit(transformed).trace(params))


@pytest.mark.gpu
@pytest.mark.parametrize("clips", [False, True])
def test_a_donated_chain_copies_no_weight_and_stays_near_optax(clips):
    def chain(tx):
        return clipped(tx, 1.0) if clips else tx

    shapes = {"w": (1024, 1024), "b": (1024,)}
    params, grads = random_tree(shapes, bf16), [random_tree(shapes, f32, n) for n in (1, 2, 3)]
    expected, _ = run(chain(optax.adamw(0.01)), optax.tree.cast(params, f32), grads)
    tx = chain(adamw("fp16"))
    state = tx.init(params)
    step = jax.jit(via_updates(tx), donate_argnums=(1, 2)).lower(grads[0], state, params).compile()
    assert "mosaic_gpu" in step.as_text()
    assert not re.search(r"\[\d[\d,]*\]\S* copy\(", step.as_text())  # Scalars may be copied.
    for gradient in grads:
        params, state = step(gradient, state, params)
    # fp16 moments move each of three steps of 0.01 by up to about 2^-10 of it.
    assert_close(jaxmp.master_params(params, state), expected, 2e-5)
    assert_close(jaxmp.stats(state).grad_norm, 1 if clips else optax.tree.norm(grads[-1]), 1e-5)
