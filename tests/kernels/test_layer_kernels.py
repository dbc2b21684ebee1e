"""Checks the layers' kernels against float64: in XLA, in the interpreter, and on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import as_float64, assert_close, bf16, f16, f32, random_tree
from jaxmp_kernels.activation import Form, matmul_activation, matmul_activation_backward
from jaxmp_kernels.layer_norm import Statistics, normalize, normalize_backward
from jaxmp_kernels.softmax import losses_and_dlogits
from kernel_cases import assert_rounded, call, cases


@pytest.mark.parametrize(
    ("way", "shape", "dtype", "centered", "residual"),
    cases(
        [
            ((2, 4, 768), bf16, True, True),
            ((8, 128), f32, False, False),
            ((16, 576), bf16, False, True),
            ((8, 4224), bf16, True, False),
        ],
        [
            ((8, 1001, 768), bf16, True, True),
            ((4096, 2048), f16, True, False),
            ((2, 1024, 4096), bf16, False, True),
            ((1000, 1664), f32, True, True),
            ((1000, 8192), bf16, False, True),
            ((600, 8192), f32, True, True),
            ((600, 5120), f16, True, False),
            ((4104, 576), bf16, False, False),
            ((2408, 1600), bf16, True, True),
            ((64, 32), bf16, True, True),
        ],
    ),
)
def test_norms_and_their_gradients(way, shape, dtype, centered, residual):
    x, grad, other = random_tree(dict.fromkeys("abc", shape), dtype).values()
    scale, bias = random_tree(dict.fromkeys("ab", shape[-1:]), f32, 1).values()
    inputs = x + 3, scale, bias if centered else None, grad, other if residual else None

    def both(x, scale, bias, grad, other, **options):
        y, statistics = normalize(x, scale, bias, 1e-3, dtype, **options)
        options |= {"sum_residual": residual}
        return y, normalize_backward(x, scale, statistics, grad, other, **options)

    y, grads = call(way, both, *inputs)
    x, scale, bias, grad, other = as_float64(inputs)
    x = x - centered * x.mean(-1, keepdims=True)
    std = np.sqrt((x * x).mean(-1, keepdims=True) + 1e-3)
    assert_rounded(y, x / std * scale + (bias if centered else 0), dtype)
    direct = grad * scale / std - x * (grad * scale * x).mean(-1, keepdims=True) / std**3
    direct -= centered * direct.mean(-1, keepdims=True)
    assert_rounded(grads.x, direct + (other if residual else 0), dtype)
    rows = tuple(range(x.ndim - 1))
    sums = (grad * x / std).sum(rows), grad.sum(rows) if centered else None
    assert_close(grads[1:], (*sums, other.sum(rows) if residual else None), 2e-6)


@pytest.mark.parametrize("way", ["xla", "interpreted"])
def test_a_mean_far_from_zero_does_not_cancel_the_variance(way):
    x = 1000 + random_tree({"x": (8, 128)}, f32)["x"]
    function = lambda x, **options: normalize(x, x[0], x[0], 1e-12, bf16, **options)  # noqa: E731
    found = call(way, function, x).statistics
    np.testing.assert_allclose(found.inverse_std, 1 / as_float64(x).std(1), rtol=1e-5)


def shaped(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


def every_kernel(x, weight, row, column, targets):
    options = {"implementation": "pallas"}
    y, statistics = normalize(x, column, column, 1e-5, x.dtype, **options)
    rms = normalize_backward(x, column, Statistics(None, row), y, weights=False, **options)
    y = normalize_backward(x, column, statistics, y, rms.x, **options)
    inner, kept = matmul_activation([(y.x, weight)], Form("gelu"), biases=[column], **options)
    logits, _, sums, _ = matmul_activation_backward(
        [(inner, weight)], Form("gelu"), kept, **options
    )
    return y, sums, losses_and_dlogits(logits, targets, row, 700, **options)


def test_the_kernels_lower_for_cuda():
    inputs = shaped(bf16, 512, 768), shaped(bf16, 768, 768), shaped(f32, 512), shaped(f32, 768)
    traced = jax.jit(every_kernel).trace(*inputs, shaped(jnp.int32, 512))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("mosaic_gpu_v2") == 6


@pytest.mark.parametrize("dtype", [bf16, f32])
@pytest.mark.parametrize("width", [96, 128, 256, 384, 2048, 8192])
def test_the_norms_lower_for_cuda_however_many_elements_a_thread_stores(width, dtype):
    def both(x, scale):
        y, statistics = normalize(x, scale, scale, 1e-5, dtype, implementation="pallas")
        return normalize_backward(x, scale, statistics, y, x, implementation="pallas")

    traced = jax.jit(both).trace(shaped(dtype, 8, width), shaped(f32, width))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("mosaic_gpu_v2") == 2


def test_a_kernel_that_is_asked_for_names_the_shape_it_needs():
    x, options = jnp.zeros((8, 100), bf16), {"implementation": "pallas"}
    with pytest.raises(ValueError, match=r"multiple of 128 features .* not \(8, 100\)"):
        normalize(x, jnp.ones(100), None, 1e-5, bf16, **options)
    with pytest.raises(ValueError, match="multiple of 256 rows"):
        matmul_activation([(x, x.T)], Form("relu"), **options)
    with pytest.raises(ValueError, match="padded to a multiple of 8"):
        losses_and_dlogits(x, jnp.zeros(8, jnp.int32), jnp.ones(8), 100, **options)
