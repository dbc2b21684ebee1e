"""Computes attention without storing its scores, with any `Mask`, a bias and keyed dropout.

The kernels in `forward.py` and `backward.py` skip the blocks of scores that the mask hides. They
take whole blocks and heads of 64 or 128, so this module pads other shapes, at the cost of a copy.
A query that sees no key, as padding on the left does, gets a finite output that means nothing.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxmp_kernels import backend, hardware
from jaxmp_kernels.attention import backward, forward, reference
from jaxmp_kernels.attention.mask import Mask
from jaxmp_kernels.attention.operands import Bias, Diagonals, Operands, Settings
from jaxmp_kernels.attention.warpgroups import BLOCK, Problem
from jaxmp_kernels.backend import Implementation

__all__ = [
    "KERNEL",
    "Diagonals",
    "Mask",
    "Operands",
    "Settings",
    "attention",
    "needs_padding",
    "unsupported",
]

# Only Hopper has the wgmma instruction.
KERNEL = hardware.Kernel("attention", (9, 0), (9, 0), hardware.H100.shared_memory, in_layer=True)
_HEAD_SIZES = 64, 128


def unsupported(dtype: Any, head_size: int, scale: float) -> str | None:
    if jnp.dtype(dtype).itemsize != 2:
        return "needs a 16-bit compute dtype"
    if head_size > _HEAD_SIZES[-1]:
        return f"needs a head size of at most {_HEAD_SIZES[-1]}, not {head_size}"
    return None if scale > 0 else f"needs a positive scale, not {scale}"


def needs_padding(queries: int, keys: int, head_size: int) -> bool:
    return bool(queries % BLOCK or keys % BLOCK) or head_size not in _HEAD_SIZES


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 2))
def attention(
    settings: Settings, operands: Operands, implementation: Implementation = None
) -> jax.Array:
    """Returns `dropout(softmax(scale * query @ key.T + bias)) @ value`, in the query's shape."""
    return _forward(settings, operands, implementation)[0]


def _forward(settings: Settings, operands: Operands, implementation: Implementation) -> Any:
    results = _dispatch(implementation, _forward_pallas, reference.forward, settings, operands)
    return results[0], (operands, results)


def _backward(settings: Settings, implementation: Implementation, saved: Any, grad: Any) -> Any:
    arguments = settings, *saved, grad
    return (_dispatch(implementation, _backward_pallas, reference.backward, *arguments),)


attention.defvjp(_forward, _backward)


def _dispatch(
    implementation: Implementation, pallas: Any, xla: Any, settings: Settings, *arrays: Any
) -> Any:
    query, per_sample = arrays[0].query, arrays[0].bias is None
    reason = unsupported(query.dtype, query.shape[-1], settings.scale)
    return backend.dispatch(
        KERNEL, implementation, pallas, xla, (settings,), arrays, reason, per_sample=per_sample
    )


@functools.partial(jax.jit, static_argnums=0)
def _forward_pallas(settings: Settings, operands: Operands) -> tuple[jax.Array, jax.Array]:
    problem, padded = _prepare(settings, operands)
    if operands.bias is not None:
        bias = _tiled_bias(padded, operands.bias, transpose=False)
        padded = padded._replace(bias=bias.astype(_bias_dtype(operands)))
    output, logsumexp = forward.run(problem, padded)
    return _cut(output, operands.query), logsumexp[..., : operands.query.shape[1]]


@functools.partial(jax.jit, static_argnums=0)
def _backward_pallas(
    settings: Settings, operands: Operands, results: tuple[jax.Array, jax.Array], grad: jax.Array
) -> Operands:
    problem, padded = _prepare(settings, operands)
    (output, logsumexp), bias_grad = results, None
    logsumexp = _pad(logsumexp, (*logsumexp.shape[:2], padded.query.shape[1]))
    if operands.bias is not None:
        bias, untile = jax.vjp(
            functools.partial(_tiled_bias, padded, transpose=True), operands.bias
        )
        padded = padded._replace(bias=bias.astype(_bias_dtype(operands)))
    output, grad = (_pad(x, padded.query.shape) for x in (output, grad))
    grads = backward.run(problem, padded, output, logsumexp, grad)
    if operands.bias is not None:
        [bias_grad] = untile(grads.bias)
    query_grad, key_grad, value_grad = map(_cut, grads[:3], operands[:3])
    return Operands(query_grad, key_grad, value_grad, bias=bias_grad)


def _prepare(settings: Settings, operands: Operands) -> tuple[Problem, Operands]:
    """Pads the sequences and the heads, and moves causality into the mask."""
    operands.check()
    query, key, value, mask, bias, seeds = operands
    (batch, queries, _, size), keys = query.shape, key.shape[1]
    size = min(n for n in _HEAD_SIZES if n >= size)
    query, key, value = (
        _pad(x, (batch, -(-x.shape[1] // BLOCK) * BLOCK, x.shape[2], size))
        for x in (query, key, value)
    )
    mask = Mask.hiding_nothing(1, queries, keys) if mask is None else mask
    mask = (mask.causal() if settings.causal else mask).padded(query.shape[1], key.shape[1])
    rate = 0.0 if seeds is None else settings.dropout_rate
    problem = Problem(settings.scale, rate, keys, isinstance(bias, Diagonals))
    return problem, Operands(query, key, value, mask, None, seeds if rate else None)


def _bias_dtype(operands: Operands) -> Any:
    """Keeps a matrix in fp32, since it may hold large positions, and rounds learned diagonals."""
    return operands.query.dtype if isinstance(operands.bias, Diagonals) else jnp.float32


def _tiled_bias(padded: Operands, bias: Bias, *, transpose: bool) -> jax.Array:
    """Returns the fp32 matrices in which `Problem.bias_origin` finds a block's bias."""
    queries, keys = padded.query.shape[1], padded.key.shape[1]
    if isinstance(bias, Diagonals):
        values = jnp.pad(bias.values.astype(jnp.float32), ((0, 0), (queries - bias.queries, 0)))
        values = _pad(values, (len(values), queries + keys - 1))
        return Diagonals(values[:, ::-1] if transpose else values, BLOCK).dense()
    matrices = _pad(bias.astype(jnp.float32), (len(bias), queries, keys))
    return matrices.swapaxes(1, 2) if transpose else matrices


def _pad(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.pad(x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)])


def _cut(x: jax.Array, like: jax.Array) -> jax.Array:
    return x[tuple(map(slice, like.shape))]
