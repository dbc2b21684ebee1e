"""Checks the norm and rotation of heads against float64: in XLA, interpreted, and on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gpus
from helpers import as_float64, assert_close, bf16, f16, f32, random_tree
from jaxmp import Policy, nn
from jaxmp.nn.head_norm import norm_and_rotate
from jaxmp.nn.norm import HeadNorm
from jaxmp_kernels import choices, interpret_mode
from jaxmp_kernels.head_norm import Angles, normalize_and_rotate, normalize_and_rotate_backward
from kernel_cases import assert_rounded, call, cases


@pytest.mark.parametrize(
    ("way", "shape", "shares_angles", "dtype"),
    cases(
        [((2, 16, 4, 32), True, bf16)],
        [
            ((3, 528, 16, 128), True, bf16),
            ((2, 24, 3, 96), False, f16),
            ((2, 64, 2, 256), False, f32),
        ],
    ),
)
def test_the_result_and_its_gradients(way, shape, shares_angles, dtype):
    x, grad = random_tree(dict.fromkeys("ab", shape), dtype).values()
    rows = 1 if shares_angles else shape[0]
    shapes = {"angles": (rows, shape[1], 1, shape[3] // 2), "scale": shape[3:]}
    angles, scale = random_tree(shapes, f32, 1).values()
    inputs = x, scale, Angles(jnp.cos(angles), jnp.sin(angles)), grad

    def both(*inputs, **options):
        y = normalize_and_rotate(*inputs[:3], 1e-2, **options)
        return y, *normalize_and_rotate_backward(*inputs, 1e-2, **options)

    y, x_grad, scale_grad = call(way, both, *inputs)
    x, scale, (cos, sin), grad = as_float64(inputs)

    def turned(x, factors):
        points = (x[..., : shape[3] // 2] + 1j * x[..., shape[3] // 2 :]) * factors
        return np.concatenate([points.real, points.imag], -1)

    rms, grad = np.sqrt((x * x).mean(-1, keepdims=True) + 1e-2), turned(grad, cos - 1j * sin)
    assert_rounded(y, turned(x / rms * scale, cos + 1j * sin), dtype)
    expected = grad * scale / rms - x * (grad * scale * x).mean(-1, keepdims=True) / rms**3
    assert_rounded(x_grad, expected, dtype)
    assert_close(scale_grad, (grad * x / rms).sum((0, 1, 2)), 2e-6)


def gradients(norm, x, rotary=nn.Rotary(scaling="yarn", factor=4, original_positions=8)):  # noqa: B008
    def loss(norm, x):
        y = norm_and_rotate(norm, rotary, x, jnp.arange(x.shape[1])[None])
        return jnp.sin(y.astype(f32)).sum()

    return jax.value_and_grad(loss, (0, 1))(norm, x)


def test_the_fused_layer_has_the_gradients_of_the_two_apart():
    norm = HeadNorm(32, policy=Policy())
    norm.scale[...], x = random_tree({"scale": (32,), "x": (1, 16, 1, 32)}, f32).values()
    with interpret_mode(), choices.recording() as found:
        fused = jax.jit(gradients)(norm, x)
    assert (found.used, found.reasons) == (["norms"], {})
    assert_close(fused, jax.jit(gradients)(norm, x), 2e-6)


class Unturned(nn.Rotary):
    def __call__(self, x, positions):
        return x


@pytest.mark.parametrize(
    ("rotary", "length", "reason"),
    [(nn.Rotary(), 32, ""), (nn.Rotary(), 8, "16 positions"), (Unturned(), 32, "own __call__")],
)
def test_the_layer_takes_the_kernels_or_says_why_not(rotary, length, reason):
    norm = HeadNorm(128, policy=Policy.from_name("bf16-O2"))
    x = jax.ShapeDtypeStruct((2, length, 4, 128), bf16)
    with gpus.attached("9.0"), choices.recording() as found:
        used = gpus.kernels_in(jax.jit(gradients, static_argnums=2).trace(norm, x, rotary))
    assert used == (set() if reason else {"head_norm", "head_norm_backward"})
    assert reason in found.reasons.get("norms", "")
