"""Checks the block-scaled fp16 and int8 formats, and the Adam kernel on them."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import as_float64, assert_close, assert_same_bits, bf16, f16, f32
from jaxmp_kernels import AdamLeaf, AdamRule, AdamScalars, adam_step, interpret_mode, join, split
from jaxmp_kernels.moments import read_moment, write_moment
from jaxmp_kernels.tiles import ArrayTile

i8 = jnp.int8
SCALARS = AdamScalars(0.01, 0.1, 0.9, 0.99, 0.1, 0.01, 1e-8, 0.0, 1.25, 0.0, 1.5, 0.25, False, 7)
# The largest relative distance between neighbours.
SPACING = {f32: 4e-7, bf16: 2**-7, f16: 2**-10, i8: 2**-3}
on_gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)


@functools.partial(jax.jit, static_argnums=(1, 2))
def stored(x, dtype, signed, seed=0):
    return write_moment(x, dtype, ArrayTile(x).blocks, ArrayTile(x).indices, seed, signed=signed)


@functools.partial(jax.jit, static_argnums=1)
def widened(moment, signed):
    return read_moment(moment, ArrayTile(jax.tree.leaves(moment)[0]).blocks, signed=signed)


def random_values(shape, seed, signed=True):
    """Returns magnitudes within a factor of 50, so that every format can hold them."""
    generator = np.random.default_rng(seed)
    sign = generator.choice([-1, 1] if signed else [1], shape)
    return (sign * 50 ** generator.uniform(-1, 0, shape)).astype("f4")


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("dtype", [f16, i8])
def test_codes_round_to_a_neighbour_without_bias_at_any_size(dtype, signed):
    x = random_values((8, 45), 0, signed) * f32(10.0 ** np.arange(-35, 36, 10))[:, None]
    x = np.array(x)
    x[0, 32:] = 0
    x[1] = x[1, 0] * np.linspace(1, 1.5, 45)
    x[2, :3] = x[2, 3] * np.array([1e-12, 1e-20, 0])
    trip = jax.jit(jax.vmap(lambda seed: widened(stored(x, dtype, signed, seed), signed)))
    found, x = as_float64((trip(np.arange(1024)), x))
    assert not found[:, 0, 32:].any()
    lost = found[:, 2, :3]
    assert not lost.any() if signed else ((x[2, :3] < lost) & (lost < 1e-8 * x[2].max())).all()

    errors = found / np.where(x == 0, 1, x) - 1
    errors[:, 0, 32:] = errors[:, 2, :3] = 0
    assert np.abs(errors).max() < SPACING[dtype]
    assert np.abs(errors.mean(0)).max() < SPACING[dtype] / 16
    assert np.abs(errors[:, 1]).max() < 2**-7  # A narrow block gets finer steps.


def test_the_stored_bits_keep_their_meaning():
    """Checkpoints hold these codes. The expected ones follow from the format's definition."""
    x = f32([[1.0, -0.75, 0.5]])
    # An octave in 64 steps cuts 17 bits, which is 13 + 4.
    assert_same_bits(stored(x, i8, True), (i8([[127, 95 - 128, 63]]), np.int16([[0x3F84]])))
    assert_same_bits(stored(x, f16, True), ((x * 2**14).astype(f16), np.int16([[0x3880]])))
    assert_same_bits(stored(abs(x), i8, False), (i8([[-1, -65, 127]]), np.int16([[0x3F83]])))


@pytest.mark.parametrize("dtype", [f16, i8])
def test_what_is_not_finite_stays_so_within_its_block(dtype):
    x = np.ones((8, 45), "f4")
    x[0, 0], x[1, 0] = np.nan, np.inf
    found = np.asarray(widened(stored(x, dtype, True), True))
    assert not np.isfinite(found[:2, 0]).any()
    assert (found[:, 32:] == 1).all()
    assert (found[2:] == 1).all()


def make_leaves(shapes, mu_dtype, nu_dtype):
    leaves = []
    for shape in shapes:
        high, remainder = split(random_values(shape, 0))
        mu = stored(random_values(shape, 1), mu_dtype, True)
        nu = stored(random_values(shape, 2, False), nu_dtype, False)
        leaves.append(AdamLeaf(high, mu, nu, remainder))
    return leaves, [random_values(shape, 3).astype(bf16) for shape in shapes]


def stepper(implementation, rule=AdamRule()):
    options = {"rule": rule, "sum_squares": True, "implementation": implementation}
    return jax.jit(functools.partial(adam_step, **options))


@pytest.mark.parametrize(
    ("where", "mu_dtype", "nu_dtype"),
    [
        ("interpreted", i8, f16),
        ("interpreted", bf16, i8),
        *(on_gpu("gpu", *pair) for pair in ((i8, i8), (f16, f16), (bf16, i8), (i8, f32))),
    ],
)
def test_the_kernel_matches_float64_and_the_reference(where, mu_dtype, nu_dtype):
    # Tiles cover the first, and not the second. A large leaf is prefetched.
    shapes = [(2, 1024), (8, 45)] if mu_dtype == i8 else [(2, 1024)]
    if where == "gpu":
        shapes.append((1031, 1024))
    (leaves, grads), s, step = make_leaves(shapes, mu_dtype, nu_dtype), SCALARS, stepper("pallas")
    with interpret_mode() if where == "interpreted" else contextlib.nullcontext():
        stepped, squares = step(leaves, grads, s)
        skipped, _ = step(leaves, grads, s._replace(skip=True, grad_scale=np.nan))
    assert_same_bits(skipped, leaves)
    assert_close(squares, sum((x**2).sum() for x in as_float64(grads)) * s.grad_scale**2, 1e-6)
    references, _ = stepper("xla")(leaves, grads, s)
    for old, g, new, reference in zip(leaves, as_float64(grads), stepped, references, strict=True):
        w, mu, nu = as_float64(
            (join(old.param, old.remainder), widened(old.mu, True), widened(old.nu, False))
        )
        g = g * s.grad_scale
        mu, nu = s.b1 * mu + s.one_minus_b1 * g, s.b2 * nu + s.one_minus_b2 * g * g
        direction = s.mu_weight * mu / (np.sqrt(s.nu_weight * nu) + s.eps) + s.weight_decay * w
        assert_close(join(new.param, new.remainder), w - s.learning_rate * direction, 4e-7)
        found = as_float64((widened(new.mu, True), widened(new.nu, False)))
        np.testing.assert_allclose(found[0], mu, SPACING[mu_dtype], 2**-15)
        np.testing.assert_allclose(found[1], nu, SPACING[nu_dtype])
        # The same noise gives the same code, unless a last bit of fp32 tips it.
        for kernel_codes, codes in zip(
            *map(jax.tree.leaves, (new[1:3], reference[1:3])), strict=True
        ):
            assert (
                kernel_codes.dtype == f32
                or np.mean(np.asarray(kernel_codes) != np.asarray(codes)) < 2e-3
            )


@pytest.mark.parametrize(("mu_dtype", "nu_dtype", "deltas"), [(i8, f16, True), (f32, i8, False)])
def test_the_kernel_lowers_for_cuda_in_place(mu_dtype, nu_dtype, deltas):
    leaves, grads = jax.eval_shape(lambda: make_leaves([(2, 1024)], mu_dtype, nu_dtype))
    traced = stepper("pallas", AdamRule(as_updates=deltas)).trace(leaves, grads, SCALARS)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 1
    assert text.count("output_operand_alias<") == len(jax.tree.leaves(leaves)) - deltas
