"""Applies an RMSNorm to each attention head and then rotary positions, in one pass each way.

Rotation alone needs no kernel, since XLA does it at the speed of the memory. But after a norm, as
in Qwen3, XLA's backward pass takes three kernels. Here a thread block takes a few heads of 16
tokens. It holds each head as the two halves that the rotation pairs, so that a thread has both
features of a pair. The backward pass computes the norm's statistic again.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxmp_kernels import launch
from jaxmp_kernels.backend import Implementation, dispatch
from jaxmp_kernels.layer_norm import KERNEL
from jaxmp_kernels.row_tiles import Rows, ShortRows

_HEADS_PER_BLOCK = 2
_MAX_HEAD_SIZE = 256

type _Halves = tuple[jax.Array, jax.Array]


class Angles(NamedTuple):
    """Holds fp32 arrays of shape (batch or 1, sequence, 1, half the head size)."""

    cos: jax.Array
    sin: jax.Array


def normalize_and_rotate(
    x: jax.Array,
    scale: jax.Array,
    angles: Angles,
    eps: float,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """Takes `x` of shape (batch, sequence, heads, head size), and rounds once, to its dtype."""
    arrays, reason = (x, scale, angles), unsupported(x, angles)
    return dispatch(KERNEL, implementation, _forward_pallas, _forward_xla, (eps,), arrays, reason)


def normalize_and_rotate_backward(
    x: jax.Array,
    scale: jax.Array,
    angles: Angles,
    grad: jax.Array,
    eps: float,
    *,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the gradient of `x`, and that of `scale` in fp32."""
    arrays, reason = (x, scale, angles, grad), unsupported(x, angles)
    return dispatch(KERNEL, implementation, _backward_pallas, _backward_xla, (eps,), arrays, reason)


def unsupported(x: jax.Array, angles: Angles) -> str | None:
    positions, size = math.prod(angles.cos.shape[:2]), x.shape[-1]
    if positions % ShortRows.ROWS or size % 32 or size > _MAX_HEAD_SIZE or not x.size:
        return (
            f"needs, for the norm of a head, a multiple of {ShortRows.ROWS} positions and of 32 "
            f"features up to {_MAX_HEAD_SIZE}, not {positions} and {size}"
        )
    return None


def _mean(a: _Halves, b: _Halves) -> jax.Array:
    """Returns each head's mean of `a * b`."""
    return (a[0] * b[0] + a[1] * b[1]).sum(-1) * (0.5 / a[0].shape[-1])


def _times(a: _Halves, b: _Halves) -> _Halves:
    return a[0] * b[0], a[1] * b[1]


def _x_hat(rows: Rows, eps: float, x: _Halves) -> tuple[_Halves, jax.Array]:
    inverse_rms = rows.per_row(lax.rsqrt(_mean(x, x) + eps), x[0])
    return _times(x, (inverse_rms, inverse_rms)), inverse_rms


def _forward(rows: Rows, eps: float, scale: _Halves, angles: Angles, x: _Halves) -> _Halves:
    (first, second), (cos, sin) = _times(_x_hat(rows, eps, x)[0], scale), angles
    return first * cos - second * sin, second * cos + first * sin


def _backward(
    rows: Rows, eps: float, scale: _Halves, angles: Angles, x: _Halves, grad: _Halves
) -> tuple[_Halves, _Halves]:
    """Returns the gradient of `x`, and what sums to that of the scale."""
    (x_hat, inverse_rms), (cos, sin) = _x_hat(rows, eps, x), angles
    grad = grad[0] * cos + grad[1] * sin, grad[1] * cos - grad[0] * sin
    x_hat_grad = _times(grad, scale)
    along_x = rows.per_row(_mean(x_hat_grad, x_hat), x[0])
    first, second = ((x_hat_grad[i] - x_hat[i] * along_x) * inverse_rms for i in range(2))
    return (first, second), _times(grad, x_hat)


def _halves(x: jax.Array) -> _Halves:
    first, second = jnp.split(lax.broadcast_to_rank(x.astype(jnp.float32), 4), 2, -1)
    return first, second


def _forward_xla(eps: float, x: jax.Array, scale: jax.Array, angles: Angles) -> jax.Array:
    y = _forward(Rows(), eps, _halves(scale), angles, _halves(x))
    return jnp.concatenate(y, -1).astype(x.dtype)


def _backward_xla(
    eps: float, x: jax.Array, scale: jax.Array, angles: Angles, grad: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x_grad, summands = _backward(Rows(), eps, _halves(scale), angles, _halves(x), _halves(grad))
    return jnp.concatenate(x_grad, -1).astype(x.dtype), jnp.concatenate(summands, -1).sum((0, 1, 2))


def _launch(eps: float, scale: jax.Array, angles: Angles, *arrays: jax.Array) -> list[jax.Array]:
    """Runs the forward pass on `x`, or the backward pass on `x` and `grad`."""
    like, is_backward = arrays[0], len(arrays) == 2
    *_, heads, size = like.shape
    half, tile = size // 2, ShortRows(size // 2)
    own_heads = math.gcd(heads, _HEADS_PER_BLOCK)
    matrices = [a.reshape(-1, heads * size) for a in arrays]
    grid = len(matrices[0]) // tile.rows, heads // own_heads

    def kernel(inputs: Any, result_ref: Any, sums_ref: Any = None) -> None:
        scale_ref, angle_refs, refs = inputs
        block = lax.axis_index("block")
        number, group = lax.div(block, grid[1]), lax.rem(block, grid[1])

        def windows(ref: Any, head: int) -> list[Any]:
            start = (group * own_heads + head) * size
            return [ref.at[:, pl.ds(start + i * half, half)] for i in range(2)]

        def load(ref: Any, head: int) -> Any:
            return [tile.load(window, number).astype(jnp.float32) for window in windows(ref, head)]

        loaded = [[load(ref, head) for ref in refs] for head in range(own_heads)]
        # The sequences of a batch may share their angles.
        position = lax.rem(number, angle_refs.cos.shape[0] // tile.rows)
        angles = Angles(*(tile.load(ref, position) for ref in angle_refs))
        columns = [tile.load_columns(scale_ref.at[pl.ds(i * half, half)]) for i in range(2)]
        scale: Any = [tile.per_column(x, angles.cos) for x in columns]
        summands = []
        for head, operands in enumerate(loaded):
            if is_backward:
                result, summand = _backward(tile, eps, scale, angles, *operands)
                summands.append(summand)
            else:
                result = _forward(tile, eps, scale, angles, *operands)
            for window, value in zip(windows(result_ref, head), result, strict=True):
                launch.store(tile.window(window, number), value.astype(like.dtype))
        for i, halves in enumerate(zip(*summands, strict=True)):
            total = functools.reduce(jnp.add, halves).sum(0)
            launch.store(sums_ref.at[block, pl.ds(i * half, half)], total)

    outputs = [jax.ShapeDtypeStruct(matrices[0].shape, like.dtype)]
    if is_backward:
        outputs.append(jax.ShapeDtypeStruct((math.prod(grid), size), jnp.float32))
    result, *sums = launch.launch(
        kernel,
        (scale, Angles(*(a.reshape(-1, half) for a in angles)), matrices),
        outputs,
        name="head_norm_backward" if is_backward else "head_norm",
        grid=(math.prod(grid),),
        grid_names=("block",),
    )
    return [result.reshape(like.shape), *sums]


@functools.partial(jax.jit, static_argnums=0)
def _forward_pallas(eps: float, x: jax.Array, scale: jax.Array, angles: Angles) -> jax.Array:
    return _launch(eps, scale, angles, x)[0]


@functools.partial(jax.jit, static_argnums=0)
def _backward_pallas(
    eps: float, x: jax.Array, scale: jax.Array, angles: Angles, grad: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x_grad, sums = _launch(eps, scale, angles, x, grad)
    return x_grad, sums.sum(0)
