"""Checks the Adam and accumulation kernels: in XLA, in the interpreter, and on a GPU."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import as_float64, assert_close, assert_same_bits, bf16, cast, f16, f32, random_tree
from jaxmp_kernels import (
    AdamLeaf,
    AdamRule,
    AdamScalars,
    SplitArray,
    accumulate,
    adam_step,
    interpret_mode,
    join,
    split,
)
from jaxmp_kernels.adam import read_master
from jaxmp_kernels.remainder import widen

# The ragged leaf needs a full tile, a narrow tile and single elements.
SHAPES = {"ragged": (1155,), "even": (3, 256), "scalar": (), "empty": (0, 3)}
SCALARS = AdamScalars(
    learning_rate=0.01,
    weight_decay=0.1,
    b1=0.9,
    b2=0.99,
    one_minus_b1=0.1,
    one_minus_b2=0.01,
    eps=1e-3,
    eps_root=1e-4,
    mu_weight=1.25,
    grad_weight=0.5,
    nu_weight=1.5,
    grad_scale=0.25,
    skip=False,
    seed=7,
)
FORMATS = [
    ("remainder", bf16, bf16, AdamRule()),
    ("remainder", bf16, "pair", AdamRule(nesterov=True)),
    ("full", f16, f16, AdamRule(decoupled=False)),
    ("none", f32, f32, AdamRule()),
]


@pytest.fixture(params=["xla", "interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
def implementation(request):
    with interpret_mode() if request.param == "interpreted" else contextlib.nullcontext():
        yield "xla" if request.param == "xla" else "pallas"


@pytest.fixture
def shapes(request, implementation):
    on_gpu = request.node.get_closest_marker("gpu")
    return SHAPES | {"large": (1031, 1033), "odd": (7, 3)} if on_gpu else SHAPES


def make_leaves(master, dtype, shapes=SHAPES, moments=f32):
    weights, mus, roots = (random_tree(shapes, f32, seed).values() for seed in range(3))
    leaves = []
    for weight, mu, root in zip(weights, mus, roots, strict=True):
        leaf = AdamLeaf(weight.astype(dtype), mu.astype(moments), (root**2).astype(moments))
        if master == "remainder":
            leaf = leaf._replace(param=split(weight).high, remainder=split(weight).remainder)
        leaves.append(leaf._replace(master=weight) if master == "full" else leaf)
    return leaves


def make_grads(dtype, shapes=SHAPES, seed=9):
    grads = list(random_tree(shapes, f32, seed).values())
    return list(map(split, grads)) if isinstance(dtype, str) else cast(grads, dtype)


def weight_of(leaf):
    return read_master(leaf.param, leaf.remainder, leaf.master)


def step(leaves, grads, implementation, scalars=SCALARS, rule=AdamRule()):
    options = {"rule": rule, "sum_squares": True, "implementation": implementation}
    return jax.jit(functools.partial(adam_step, **options))(leaves, grads, scalars)


@pytest.mark.parametrize(("master", "dtype", "grad_dtype", "rule"), FORMATS)
def test_adam_matches_float64(implementation, shapes, master, dtype, grad_dtype, rule):
    leaves, grads, s = make_leaves(master, dtype, shapes), make_grads(grad_dtype, shapes), SCALARS
    stepped, squares = step(leaves, grads, implementation, rule=rule)
    expected_squares = 0
    for old, grad, new in zip(leaves, grads, stepped, strict=True):
        w, mu, nu, g = as_float64((weight_of(old), old.mu, old.nu, widen(grad)))
        g = g * s.grad_scale
        expected_squares += (g * g).sum()
        g = g if rule.decoupled else g + s.weight_decay * w
        mu, nu = s.b1 * mu + s.one_minus_b1 * g, s.b2 * nu + s.one_minus_b2 * g * g
        numerator = s.mu_weight * mu + rule.nesterov * s.grad_weight * g
        direction = numerator / (np.sqrt(s.nu_weight * nu + s.eps_root) + s.eps)
        w = w - s.learning_rate * (direction + rule.decoupled * s.weight_decay * w)
        assert_close((weight_of(new), new.mu, new.nu), (w, mu, nu), 4e-7)
        if master == "full":
            assert_same_bits(new.param, np.asarray(new.master).astype(dtype))
    assert_close(squares, expected_squares, 1e-6)


def test_remainders_equal_a_full_master_bit_for_bit(implementation, shapes):
    paired = make_leaves("remainder", bf16, shapes)
    full = [leaf._replace(remainder=None, master=weight_of(leaf)) for leaf in paired]
    for seed in range(2):
        grads = make_grads(bf16, shapes, seed)
        paired, full = (step(leaves, grads, implementation)[0] for leaves in (paired, full))
    assert_same_bits(
        *([(x.param, weight_of(x), x.mu, x.nu) for x in leaves] for leaves in (paired, full))
    )


def test_the_skip_flag_keeps_every_bit(implementation, shapes):
    leaves = make_leaves("remainder", bf16, shapes)
    grads = [jnp.full_like(grad, jnp.inf) for grad in make_grads(bf16, shapes)]
    scalars = SCALARS._replace(skip=True, grad_scale=np.nan)
    assert_same_bits(step(leaves, grads, implementation, scalars)[0], leaves)


def test_bf16_moments_round_to_a_neighbour_without_bias(implementation):
    shapes = {"w": (4099,)}
    [leaf] = make_leaves("none", f32, shapes, moments=bf16)
    leaf = leaf._replace(nu=jnp.ones_like(leaf.nu))
    [new], _ = step([leaf], [jnp.full(4099, 4.5)], implementation)
    exact = 0.99 + 0.01 * 1.125**2
    nu = as_float64(new.nu)
    assert set(nu) == {1.0, 1 + 2**-7}
    assert nu.mean() == pytest.approx(exact, abs=2e-4)


@pytest.mark.parametrize("dtype", [f32, bf16, f16])
def test_accumulation_equals_fp32_bit_for_bit(implementation, shapes, dtype):
    expected = [np.asarray(x) for x in make_grads(f32, shapes)]
    accumulators = list(map(split, expected))
    add = jax.jit(functools.partial(accumulate, implementation=implementation))
    for seed in range(2):
        grads = make_grads(dtype, shapes, seed)
        accumulators = add(accumulators, grads)
        expected = [x + np.asarray(g).astype(f32) for x, g in zip(expected, grads, strict=True)]
    assert_same_bits([join(*accumulator) for accumulator in accumulators], expected)


def lowered_for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(("master", "dtype", "grad_dtype", "rule"), FORMATS)
def test_adam_lowers_for_cuda_in_place(master, dtype, grad_dtype, rule):
    leaves = make_leaves(master, dtype, moments=bf16 if master == "none" else f32)
    function = functools.partial(step, implementation="pallas", rule=rule)
    text = lowered_for_cuda(function, leaves, make_grads(grad_dtype))
    assert text.count("custom_call @mosaic_gpu") == 1
    assert text.count("output_operand_alias<") == 3 * len(jax.tree.leaves(leaves[0]))


def test_leaves_of_over_2_to_the_31_lower_for_cuda():
    def like(dtype):
        return jax.ShapeDtypeStruct((2**31 + 1155,), dtype)

    leaf, pair = AdamLeaf(*map(like, (bf16, f32, f32, "i2"))), SplitArray(like(bf16), like("i2"))
    adam = functools.partial(step, implementation="pallas")
    add = functools.partial(accumulate, implementation="pallas")
    assert "@mosaic_gpu" in lowered_for_cuda(adam, [leaf], [like(bf16)])
    assert "@mosaic_gpu" in lowered_for_cuda(add, [pair], [like(bf16)])


@pytest.mark.gpu
def test_a_leaf_of_over_2_to_the_31_is_stepped_everywhere():
    size, period = 2**31 + 1155, 251
    [small] = make_leaves("remainder", bf16, {"w": (period,)})
    [grad] = make_grads(bf16, {"w": (period,)})
    [expected], _ = step([small], [grad], "pallas")
    tile = jax.jit(lambda x: jnp.tile(x, size // period + 1)[:size])
    in_place = jax.jit(functools.partial(adam_step, implementation="pallas"), donate_argnums=0)
    [new], _ = in_place([jax.tree.map(tile, small)], [tile(grad)], SCALARS)
    matches = jax.jit(lambda x, pattern: (x == tile(pattern)).all())
    assert all(jax.tree.leaves(jax.tree.map(matches, new, expected)))


@pytest.mark.gpu
def test_leaves_may_be_slices_of_one_buffer():
    def from_slices(implementation, flat):
        grad, param, mu, nu = (flat[32 + 512 * i :][:512] for i in range(4))
        leaf = AdamLeaf(param, mu, nu, None, None)
        return adam_step([leaf], [grad], SCALARS, implementation=implementation)[0]

    run, flat = jax.jit(from_slices, static_argnums=0), jnp.linspace(1, 2, 4096)
    assert_close(run("pallas", flat), run("xla", flat), 1e-6)


def test_pallas_is_refused_where_it_cannot_run():
    args = jax.device_put((make_leaves("none", f32), make_grads(f32)), jax.devices("cpu")[0])
    with pytest.raises(ValueError, match=r'needs an NVIDIA GPU.*implementation="xla"'):
        step(*args, "pallas")
    with pytest.raises(ValueError, match="Unknown implementation 'triton'"):
        step(*args, "triton")


@pytest.mark.gpu
def test_the_default_is_the_kernel_on_the_gpu_and_xla_on_its_host():
    args = make_leaves("none", f32), make_grads(f32)
    default = functools.partial(step, implementation=None)
    assert "mosaic_gpu" in jax.jit(default).lower(*args).as_text()
    assert_close(default(*jax.device_put(args, jax.devices("cpu")[0])), default(*args), 1e-6)
