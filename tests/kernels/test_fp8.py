"""Checks FP8's scales, casts and matmul against float64: in XLA, interpreted, and on a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp8_reference import E4M3, E5M2, LARGEST, least_scale, relative_error, rounded
from helpers import as_float64, assert_same_bits, bf16, f16, f32
from jaxmp_kernels import fp8, interpret_mode
from jaxmp_kernels.fp8 import Copies, Quantized, activation, scaling
from kernel_cases import gpu

SMALL, LARGE = (192, 64), (8256, 2112)  # The second is sampled, and has odd numbers of tiles.
UNSAMPLED = 130, 37  # No sample has this element's row.


@pytest.fixture(autouse=True)
def small_matrices_are_sampled(request, monkeypatch):
    if getattr(request.node, "callspec", None) and request.node.callspec.params.get("sampled"):
        monkeypatch.setattr(scaling, "_LARGE", 0)


def normal(shape, seed=0, dtype=bf16):
    return np.random.default_rng(seed).standard_normal(shape, "f4").astype(dtype)


@functools.cache
def compiled(way, function, copies, is_sampled):
    implementation = "xla" if way == "xla" else "pallas"
    return jax.jit(
        lambda *inputs: fp8.quantize_results(
            function, inputs, copies, implementation=implementation
        )
    )


def quantized(way, function, copies, *inputs):
    run = compiled(way, function, tuple(copies), scaling.is_sampled(list(map(jnp.asarray, inputs))))
    if way != "interpreted":
        return jax.device_get(run(*inputs))
    with interpret_mode():
        return jax.device_get(run(*inputs))


def with_element(x, value):
    x = x.copy()
    x[UNSAMPLED] = value
    return x


CASTS = pytest.mark.parametrize(
    ("way", "shape", "dtype", "sampled"),
    [
        ("xla", SMALL, E4M3, False),
        ("xla", SMALL, E4M3, True),
        ("xla", SMALL, E5M2, True),
        ("interpreted", SMALL, E4M3, True),
        *(
            pytest.param("gpu", shape, dtype, shape == LARGE, marks=gpu)
            for shape in (SMALL, LARGE)
            for dtype in (E4M3, E5M2)
        ),
    ],
)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_a_scale_is_the_least_power_of_two_that_fits(dtype):
    edges = np.float32(LARGEST[dtype]) * 2 ** np.arange(-100, 100, dtype="f4")
    largest = np.concatenate([edges, np.nextafter(edges, np.inf), edges / 1.75, edges / 1.3])
    expected = [least_scale(x, dtype) for x in largest]
    np.testing.assert_array_equal(scaling.scale_for(jnp.asarray(largest), dtype), expected)


@CASTS
@pytest.mark.parametrize(
    ("factor", "outlier"), [(1, 0), (1e-20, 0), (1, 300), (1, -3e7), (0, 5), (0, 0)]
)
def test_a_cast_rounds_once_and_clips_nothing(way, shape, dtype, sampled, factor, outlier):
    x = with_element((factor * normal(shape, dtype="f4")).astype(bf16), outlier)
    [found] = quantized(way, scaling.identity, [Copies(dtype, True, True)], x)
    assert_same_bits(found.transposed, found.matrix.T)
    np.testing.assert_array_equal(
        as_float64(found.matrix) * found.scale, rounded(x, dtype, found.scale)
    )
    if not x.any():
        assert 0 < found.scale < np.inf
        return
    # A sample leaves room above the mean magnitude, unless the maximum needs more.
    room = least_scale(2 * LARGEST[dtype] * np.abs(as_float64(x[::127])).mean(), dtype)
    assert found.scale == max(least_scale(x, dtype), room if sampled and factor else 0)


@CASTS
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_one_value_that_is_not_finite_spoils_the_product(way, shape, dtype, sampled, value):
    [left] = quantized(
        way, scaling.identity, [Copies(dtype, True, True)], with_element(normal(shape), value)
    )
    right = Quantized(None, np.ones((64, shape[1]), E4M3), np.float32(1))
    assert np.isnan(as_float64(jax.jit(fp8.matmul, static_argnums=2)(left, right, bf16))).all()


def silu(x):
    return x / (1 + np.exp(-x))


def gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


@pytest.mark.parametrize(
    ("way", "shape", "sampled", "name", "dtype"),
    [
        ("xla", SMALL, False, "gelu-tanh", bf16),
        ("interpreted", SMALL, True, "silu", bf16),
        pytest.param("gpu", SMALL, False, "gelu-tanh", f16, marks=gpu),
        pytest.param("gpu", (4160, 2112), True, "silu", bf16, marks=gpu),
    ],
)
@pytest.mark.parametrize("outlier", [1, 2e4])
def test_the_activation_and_its_gradients_are_cast_as_they_are_computed(
    way, shape, sampled, name, dtype, outlier
):
    function, is_gated = (silu, True) if name == "silu" else (gelu, False)
    grad, *inputs = (normal(shape, seed, dtype) for seed in range(2 + is_gated))
    inputs[-1] = with_element(inputs[-1], outlier)
    x, *factors = as_float64(inputs)
    factor, slope = factors[0] if is_gated else 1, (function(x + 1e-6) - function(x - 1e-6)) / 2e-6
    expected = [as_float64(grad) * y for y in (slope * factor, function(x))[: len(inputs)]]
    expected += [function(x) * factor] * 2

    copies = [Copies(E5M2, True, True)] * len(inputs) + [Copies(E4M3, transposed=True)]
    found = quantized(way, activation.Backward(name), copies, grad, *inputs)
    found += quantized(way, activation.Forward(name), [Copies(E4M3, matrix=True)], *inputs)
    for (matrix, transposed, scale), y in zip(found, expected, strict=True):
        for copy in (
            x for x in (matrix, None if transposed is None else transposed.T) if x is not None
        ):
            # Half a unit in the last place, and as much again near zero for a GPU's fast tanh.
            info = jnp.finfo(copy.dtype)
            rtol, atol = 0.505 * float(info.eps), float(info.smallest_subnormal) * scale / 2 + 1e-3
            np.testing.assert_allclose(as_float64(copy) * scale, y, rtol, atol)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=gpu)])
@pytest.mark.parametrize(
    ("left", "fast", "dtype", "rows", "depth"),
    [(E4M3, True, bf16, 40, 2048), (E5M2, False, f32, 48, 2050), (E5M2, False, f16, 1, 64)],
)
def test_a_matmul_is_that_of_the_rounded_operands(on_gpu, left, fast, dtype, rows, depth):
    a, b = 1e3 * normal((rows, depth), dtype="f4"), 1e-4 * normal((depth, 96), 1, "f4")

    def multiply(a, b):
        operands = fp8.quantize(a, Copies(left, True)), fp8.quantize(b, Copies(E4M3, False, True))
        return fp8.matmul(*operands, dtype, fast=fast)

    with jax.default_device(jax.devices(None if on_gpu else "cpu")[0]):
        product = jax.jit(multiply)(a, b)
    # FP8 tensor cores keep about 14 bits of a sum, and with `fast` they never widen it.
    limit = max(float(jnp.finfo(dtype).eps), 2**-11 if on_gpu else 1e-6)
    assert product.dtype == dtype
    assert relative_error(product, rounded(a, left) @ rounded(b, E4M3)) < limit
